//! What a bridge knows of each retained topic: which value the remote broker has, and whether a local change
//! has yet to get there. With that it can tell which side has changed a value.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, VecDeque};
use core::time::Duration;

use crate::budget::{Audit, Tier};
use crate::context::Context;
use crate::store::Record;
use crate::{Arrival, Instant};

/// How long after a SUBSCRIBE retained messages are still expected. Some brokers answer later packets first.
const LATE_FETCH: Duration = Duration::from_secs(5);

/// A hash of a retained payload. Digests are stored, so the hash function must not change.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Digest(u64);

impl Digest {
    /// No value, or none that is known.
    const NONE: Self = Self(0);

    pub fn of(payload: &[u8]) -> Self {
        if payload.is_empty() { Self::NONE } else { Self(xxhash_rust::xxh64::xxh64(payload, 0) | 1) }
    }
}

/// A local change that the remote broker has not acknowledged.
#[derive(Clone, Copy, Default, PartialEq)]
enum Change {
    #[default]
    None,
    /// The bridge's queue does not hold it, so the topic's present value must be queued.
    Unqueued,
    /// The change is queued, as the message with this arrival. It has a conflict if a remote value has come in since.
    Queued { arrival: Arrival, has_conflict: bool },
}

impl Change {
    const CONFLICT: u64 = 1 << 63;

    fn to_bits(self) -> u64 {
        match self {
            Self::None => 0,
            Self::Unqueued => 1,
            Self::Queued { arrival, has_conflict } => {
                arrival.bits().max(2) | if has_conflict { Self::CONFLICT } else { 0 }
            }
        }
    }

    fn from_bits(bits: u64) -> Self {
        match bits {
            0 => Self::None,
            1 => Self::Unqueued,
            _ => Self::Queued {
                arrival: Arrival::from_bits(bits & !Self::CONFLICT),
                has_conflict: bits >= Self::CONFLICT,
            },
        }
    }
}

/// What has happened to a topic during one *fetch*: a SUBSCRIBE, and the retained messages that answer it.
#[derive(Clone, Copy, Default)]
struct Fetch {
    /// The value of [`RetainedStates::fetches`] that the other fields belong to.
    number: u32,
    /// The value that the remote broker was known to have when the fetch began.
    expected: Digest,
    /// Whether the fetched value may have come already. Any later message then counts as a new publish.
    has_come: bool,
    /// Whether the remote broker has acknowledged a local change, and may still send older values.
    is_overwritten: bool,
}

#[derive(Clone, Copy, Default)]
struct State {
    remote: Digest,
    change: Change,
    fetch: Fetch,
}

/// The value that this broker retains for a topic.
#[derive(Clone, Copy)]
pub(super) struct LocalValue {
    pub digest: Digest,
    /// Whether it was published here, and the bridge may have yet to send it out.
    pub is_unsent: bool,
}

/// What a retained message from the remote broker does to the local value.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RetainedEffect {
    /// It replaces the local value.
    Change,
    /// A fetch has brought a value that was known already.
    Unchanged,
    /// This side has changed the value too, and wins. The message is delivered, but not retained.
    Overruled,
}

#[derive(Default)]
pub(super) struct RetainedStates {
    /// The bridge's number in the store.
    session: u64,
    topics: BTreeMap<Box<[u8]>, State>,
    bytes: usize,
    /// Topics that have become [`Change::Unqueued`]. Some may have been queued since.
    unqueued: VecDeque<Box<[u8]>>,
    queued: usize,
    fetches: u32,
    /// Until when a fetch may still bring values, once the link has caught up.
    fetch_ends: Instant,
    /// Whether the remote broker may still be sending what it had before it read the subscriptions.
    is_catching_up: bool,
    /// The fetch with which catching up began. It may be that of an earlier link, which broke before the end.
    behind_since: u32,
}

fn cost(topic: &[u8]) -> usize {
    topic.len() + 2 * size_of::<(Box<[u8]>, State)>()
}

impl RetainedStates {
    pub fn new(session: u64) -> Self {
        Self { session, ..Self::default() }
    }

    pub fn recover(&mut self, cx: &mut Context, topic: &[u8], remote: u64, change: u64) {
        let state = State { remote: Digest(remote), change: Change::from_bits(change), ..State::default() };
        self.replace(cx, topic, State::default(), state);
    }

    pub fn is_empty(&self) -> bool {
        self.topics.is_empty()
    }

    fn get(&self, topic: &[u8]) -> State {
        self.topics.get(topic).copied().unwrap_or_default()
    }

    /// A topic's state, with its `fetch` reset if that was about an earlier fetch.
    fn in_current_fetch(&self, topic: &[u8]) -> State {
        let state = self.get(topic);
        let is_overwritten =
            state.fetch.is_overwritten && self.is_catching_up && state.fetch.number >= self.behind_since;
        let fresh = Fetch { number: self.fetches, expected: state.remote, has_come: false, is_overwritten };
        State { fetch: if state.fetch.number == self.fetches { state.fetch } else { fresh }, ..state }
    }

    /// Returns false if there is no room for one more topic.
    fn set(&mut self, cx: &mut Context, topic: &[u8], new: State) -> bool {
        let has_room =
            || self.bytes < cx.budget.limit() / 8 && cx.budget.has_room(Tier::Bulk, 2 * cost(topic));
        let Some(old) = self.topics.get(topic).copied().or_else(|| has_room().then(State::default)) else {
            return false;
        };
        let stored = |state: State| (state.remote.0, state.change.to_bits());
        let (remote, change) = stored(new);
        let record = Record::RetainedState { session: self.session, topic, remote, change };
        match (remote, change) {
            same if same == stored(old) => {}
            (0, 0) => _ = cx.journal.delete(record),
            _ => _ = cx.journal.put(record),
        }
        self.replace(cx, topic, old, new);
        true
    }

    fn replace(&mut self, cx: &mut Context, topic: &[u8], old: State, new: State) {
        let is_queued = |state: State| usize::from(matches!(state.change, Change::Queued { .. }));
        self.queued = self.queued + is_queued(new) - is_queued(old);
        if new.change == Change::Unqueued && old.change != Change::Unqueued {
            self.charge(cx, topic);
            self.unqueued.push_back(topic.into());
        }
        let is_needed = new.remote != Digest::NONE || new.change != Change::None || self.is_catching_up;
        match (self.topics.get_mut(topic), is_needed) {
            (Some(state), true) => *state = new,
            (None, true) => {
                self.charge(cx, topic);
                self.topics.insert(topic.into(), new);
            }
            (Some(_), false) => {
                self.release(cx, topic);
                self.topics.remove(topic);
            }
            (None, false) => {}
        }
    }

    fn charge(&mut self, cx: &mut Context, topic: &[u8]) {
        cx.budget.charge(cost(topic));
        self.bytes += cost(topic);
    }

    fn release(&mut self, cx: &mut Context, topic: &[u8]) {
        cx.budget.release(cost(topic));
        self.bytes -= cost(topic);
    }

    /// Changes every state for which `change` gives a new one.
    fn update_all(&mut self, cx: &mut Context, change: impl Fn(State) -> Option<State>) {
        let changed = self.topics.iter().filter_map(|(topic, state)| Some((topic.clone(), change(*state)?)));
        for (topic, state) in changed.collect::<alloc::vec::Vec<_>>() {
            self.set(cx, &topic, state);
        }
    }

    /// Forgets what the last link has fetched. If the remote session may have a backlog, catching up goes on, since
    /// that backlog can hold values which this broker has overwritten.
    pub fn link_came_up(&mut self, cx: &mut Context, may_have_backlog: bool) {
        (self.fetches, self.fetch_ends) = (self.fetches.wrapping_add(1).max(1), Instant::default());
        if !may_have_backlog {
            self.has_caught_up(cx);
        }
    }

    /// Makes the next retained set include the values that have crossed this link.
    pub fn forget_what_has_crossed(&mut self) {
        self.fetches = self.fetches.wrapping_add(1).max(1);
    }

    pub fn begin_fetch(&mut self, now: Instant) {
        (self.fetches, self.fetch_ends) = (self.fetches.wrapping_add(1).max(1), now + LATE_FETCH);
        if !core::mem::replace(&mut self.is_catching_up, true) {
            self.behind_since = self.fetches;
        }
    }

    pub fn has_caught_up(&mut self, cx: &mut Context) {
        if core::mem::take(&mut self.is_catching_up) {
            self.update_all(cx, |state| {
                (state.remote == Digest::NONE && state.change == Change::None).then_some(state)
            });
        }
    }

    /// Whether a topic's value has crossed the link since the last fetch began.
    pub fn is_synced(&self, topic: &[u8]) -> bool {
        self.get(topic).fetch.number == self.fetches
    }

    /// The arrival of the topic's latest local change, if that is known to be in the bridge's queue.
    pub fn queued_change(&self, topic: &[u8]) -> Option<Arrival> {
        if let Change::Queued { arrival, .. } = self.get(topic).change { Some(arrival) } else { None }
    }

    /// Whether any local change has yet to be acknowledged.
    #[inline]
    pub fn has_changes(&self) -> bool {
        self.queued > 0 || self.has_unqueued()
    }

    #[inline]
    pub fn has_unqueued(&self) -> bool {
        !self.unqueued.is_empty()
    }

    pub fn has_change(&self, topic: &[u8]) -> bool {
        self.get(topic).change != Change::None
    }

    pub fn change_is_queued(&mut self, cx: &mut Context, topic: &[u8], arrival: Arrival) {
        let change = Change::Queued { arrival, has_conflict: false };
        self.set(cx, topic, State { change, ..self.get(topic) });
    }

    /// Returns false if there is no memory to record that.
    pub fn change_is_unqueued(&mut self, cx: &mut Context, topic: &[u8]) -> bool {
        self.set(cx, topic, State { change: Change::Unqueued, ..self.get(topic) })
    }

    pub fn change_is_given_up(&mut self, cx: &mut Context, topic: &[u8]) {
        self.set(cx, topic, State { change: Change::None, ..self.get(topic) });
    }

    /// Marks the changes that count as queued to be queued again. The queues are empty, so they must have been dropped.
    #[inline]
    pub fn queues_are_empty(&mut self, cx: &mut Context) {
        if self.queued > 0 {
            let unqueue = |state: State| {
                matches!(state.change, Change::Queued { .. })
                    .then_some(State { change: Change::Unqueued, ..state })
            };
            self.update_all(cx, unqueue);
        }
    }

    /// A topic whose present value must be queued. It stays the first until its change is queued or given up.
    #[inline]
    pub fn first_unqueued(&mut self, cx: &mut Context) -> Option<Box<[u8]>> {
        while let Some(topic) = self.unqueued.pop_front() {
            if self.get(&topic).change == Change::Unqueued {
                self.unqueued.push_front(topic.clone());
                return Some(topic);
            }
            self.release(cx, &topic);
        }
        None
    }

    /// Takes the acknowledgement of a retained message. `may_be_old` says that the order is uncertain between it and
    /// the values that come in. `digest` is needed only for topics that are bridged in both directions.
    pub fn acknowledged(
        &mut self,
        cx: &mut Context,
        topic: &[u8],
        sent: Arrival,
        digest: Option<Digest>,
        may_be_old: bool,
    ) {
        let mut state = self.in_current_fetch(topic);
        state.change = match state.change {
            Change::Queued { arrival, has_conflict } if arrival == sent && has_conflict && may_be_old => {
                Change::Unqueued
            }
            Change::Queued { arrival, .. } if arrival == sent => Change::None,
            other => other,
        };
        if digest.is_some() || self.topics.contains_key(topic) {
            state.remote = digest.unwrap_or_default();
            // A broker that keeps the order sends no older value after its acknowledgement. Any other still may.
            *(if may_be_old { &mut state.fetch.is_overwritten } else { &mut state.fetch.has_come }) = true;
            self.set(cx, topic, state);
        }
    }

    /// Decides what an incoming retained message does. One that comes before any SUBACK is not part of a fetch.
    pub fn classify(
        &mut self,
        cx: &mut Context,
        topic: &[u8],
        digest: Digest,
        local: Option<LocalValue>,
        has_suback: bool,
    ) -> RetainedEffect {
        let now = cx.now;
        let (mut state, is_catching_up) = (self.in_current_fetch(topic), self.is_catching_up);
        let is_local = local.map_or(Digest::NONE, |local| local.digest) == digest;
        let has_changed_here = state.change != Change::None || state.fetch.is_overwritten;
        // A message is skipped only if local subscribers have had its value, or a local change has replaced that value.
        let is_known = match digest == state.fetch.expected {
            true => (is_local || has_changed_here) && (is_catching_up || now < self.fetch_ends),
            false => is_local && is_catching_up,
        };
        // With nothing known of the remote value, both sides count as having changed it.
        let both_are_new = state.remote == Digest::NONE && local.is_some_and(|local| local.is_unsent);
        let verdict = if has_suback && is_known && digest != Digest::NONE && !state.fetch.has_come {
            state.remote = if is_local && state.change == Change::None { digest } else { state.remote };
            RetainedEffect::Unchanged
        } else if state.change != Change::None
            || (is_catching_up && !is_local && (state.fetch.is_overwritten || both_are_new))
        {
            // The local value wins. It is queued again unless it is still queued, so that the remote broker ends up
            // with it.
            state.change = match state.change {
                Change::Queued { arrival, .. } => Change::Queued { arrival, has_conflict: true },
                _ => Change::Unqueued,
            };
            state.fetch.expected = digest;
            RetainedEffect::Overruled
        } else {
            return RetainedEffect::Change;
        };
        state.fetch.has_come |= has_suback;
        self.set(cx, topic, state);
        verdict
    }

    /// Records a remote change. This waits until the message is routed, as the remote broker may have to repeat it.
    pub fn came_in(&mut self, cx: &mut Context, topic: &[u8], digest: Digest, has_suback: bool) {
        let mut state = self.in_current_fetch(topic);
        (state.fetch.expected, state.fetch.has_come) = (digest, state.fetch.has_come || has_suback);
        self.set(cx, topic, State { remote: digest, ..state });
    }

    /// Forgets the remote values, as the link may now be to another broker. What this side has overwritten is still
    /// remembered, in case it is the same broker at another address.
    pub fn forget_remote_values(&mut self, cx: &mut Context) {
        let forget = |state: State| State {
            remote: Digest::NONE,
            fetch: Fetch { expected: Digest::NONE, ..state.fetch },
            ..state
        };
        self.update_all(cx, |state| Some(forget(state)));
    }

    pub fn clear(&mut self, cx: &mut Context) {
        self.is_catching_up = false;
        self.update_all(cx, |_| Some(State::default()));
        self.first_unqueued(cx);
    }

    pub fn audit(&self, audit: &mut Audit) {
        audit.bytes += self.topics.keys().chain(&self.unqueued).map(|topic| cost(topic)).sum::<usize>();
    }
}
