//! The publishers that wait for room. There is one line for each full queue, one for the store and one for memory.

use alloc::vec::Vec;
use core::mem::take;
use core::time::Duration;

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::waiting::{Content, Place, WaitingPublish};
use crate::budget::Audit;
use crate::collections::{Ranking, SmallMap};
use crate::context::{Alarm, Context, Timer};
use crate::ids::Owner;
use crate::status::{self, Refusal};
use crate::{Arrival, ConnectionId, Instant, Message};

/// How often every waiting connection is tried, and not only the first of each line. Expiry, a reload or
/// a new job can let one go on while those ahead of it cannot.
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

/// What a waiting message needs room in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    Queue(Owner),
    Store,
    Memory,
}

impl Need {
    /// The cause to report if the message is refused and does not wait.
    pub fn refusal(self) -> Refusal {
        match self {
            Self::Queue(Owner::Group(_)) => Refusal::GroupFull,
            Self::Queue(_) => Refusal::BridgeFull,
            Self::Store => Refusal::Store,
            Self::Memory => Refusal::Memory,
        }
    }
}

/// The order within a line: members that hold a group's job come first, and then by ticket.
fn rank(place: Place) -> u64 {
    u64::from(!place.holds_job) << 63 | place.ticket
}

/// The connections that wait for one need.
#[derive(Default)]
struct Line {
    places: Ranking<ConnectionId>,
    /// The bytes that edges may publish ahead of this line. An edge is refused and does not join a line, so the line
    /// would otherwise take all new room. Each byte that is routed from the line earns the edges one.
    edges_share: u64,
}

/// The waiting retained messages on one topic.
#[derive(Default)]
struct RetainedTopic {
    waiting: usize,
    /// When the topic's present value, or its deletion, reached the broker.
    changed: Arrival,
    /// When a local client's message, after waiting, last changed the value.
    changed_here: Arrival,
}

#[derive(Default)]
pub(crate) struct WaitList {
    lines: SmallMap<Need, Line>,
    last_ticket: u64,
    messages: usize,
    bytes: usize,
    /// By [`key`].
    retained: HashMap<u64, RetainedTopic, FixedState>,
    /// Whether something has happened that may have made room.
    is_due: bool,
    alarm: Alarm,
}

/// The memory of one retained topic, in a table that has room to grow.
const TOPIC_COST: usize = 3 * size_of::<(u64, RetainedTopic)>();

/// The hash is secret, and far too wide for two waiting topics to share one by chance.
fn key(cx: &Context, topic: &[u8]) -> u64 {
    cx.hasher.scatter(0, topic)
}

impl WaitList {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    #[inline]
    pub fn has_line(&self, need: Need) -> bool {
        !self.is_empty() && self.lines.get(need).is_some()
    }

    pub fn publishers(&self, need: Need) -> usize {
        self.lines.get(need).map_or(0, |line| line.places.len())
    }

    pub fn status(&self) -> status::Waiting {
        status::Waiting {
            publishers: self.lines.values().map(|line| line.places.len()).sum(),
            for_store: self.publishers(Need::Store),
            for_memory: self.publishers(Need::Memory),
            messages: self.messages,
            bytes: self.bytes,
        }
    }

    /// Asks for the first of each line to be tried again, once the driver has handed in all its input.
    #[inline]
    pub fn try_again(&mut self) {
        self.is_due = !self.is_empty();
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.is_due
    }

    #[inline]
    pub fn take_due(&mut self) -> bool {
        take(&mut self.is_due)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn needs(&self) -> Vec<Need> {
        self.lines.iter().map(|(need, _)| need).collect()
    }

    pub(super) fn plan_sweep(&mut self, cx: &mut Context) {
        cx.timers.set(&mut self.alarm, Timer::Waiting, cx.now + SWEEP_INTERVAL);
    }

    /// Returns every waiting connection, and the time of the next sweep.
    pub fn begin_sweep(&mut self, cx: &mut Context) -> (Vec<ConnectionId>, Instant) {
        self.alarm = Alarm::default();
        if !self.is_empty() {
            self.plan_sweep(cx);
        }
        (self.lines.values().flat_map(|line| line.places.keys()).collect(), cx.now + SWEEP_INTERVAL)
    }

    pub fn first(&self, need: Need) -> Option<ConnectionId> {
        self.lines.get(need)?.places.first().map(|(_, link)| link)
    }

    pub(super) fn next_ticket(&mut self) -> u64 {
        self.last_ticket += 1;
        self.last_ticket
    }

    pub(super) fn join(&mut self, link: ConnectionId, place: Place) {
        self.lines.get_or_insert_with(place.need, Line::default).places.insert(rank(place), link);
    }

    pub(super) fn leave(&mut self, link: ConnectionId, place: Place) {
        let Some(line) = self.lines.get_mut(place.need) else { return };
        line.places.remove(rank(place), link);
        if line.places.is_empty() {
            self.lines.remove(place.need);
        }
    }

    /// Notes that a message which waited for `need` was routed. `local` is its new arrival, if a client published it.
    pub fn routed(&mut self, cx: &Context, need: Need, waited: &Message<'_>, local: Option<Arrival>) {
        self.lines.get_mut(need).into_iter().for_each(|line| line.edges_share += waited.encoded_len() as u64);
        if let Some(topic) = self
            .retained
            .get_mut(&key(cx, waited.topic))
            .filter(|it| waited.retain && it.changed > waited.arrival)
        {
            // Messages that came while this one waited are still newer, and may replace its value.
            (topic.changed, topic.changed_here) = (waited.arrival, local.unwrap_or(topic.changed_here));
        }
    }

    /// Whether an edge's message of this size may go ahead of a line. If so, it is taken from the edges' share.
    pub fn gives_way_to_edge(&mut self, need: Need, size: usize) -> bool {
        let Some(line) = self.lines.get_mut(need) else { return false };
        line.edges_share.checked_sub(size as u64).map(|left| line.edges_share = left).is_some()
    }

    pub(super) fn count_in(&mut self, cx: &mut Context, publish: &WaitingPublish) {
        (self.messages, self.bytes) = (self.messages + 1, self.bytes + publish.cost());
        if let Some(message) = publish.message().filter(|message| message.get().retain) {
            let topic = self.retained.entry(key(cx, message.topic())).or_insert_with(|| {
                cx.budget.charge(TOPIC_COST);
                RetainedTopic::default()
            });
            topic.waiting += 1;
        }
    }

    /// Removes a message from the totals, and frees it.
    pub(super) fn count_out(&mut self, cx: &mut Context, publish: WaitingPublish) {
        (self.messages, self.bytes) = (self.messages - 1, self.bytes - publish.cost());
        let Content::Message(message) = publish.content else { return };
        let key = key(cx, message.topic());
        if let Some(topic) = self.retained.get_mut(&key).filter(|_| message.get().retain) {
            topic.waiting -= 1;
            if topic.waiting == 0 {
                self.retained.remove(&key);
                cx.budget.release(TOPIC_COST);
            }
        }
        if self.retained.is_empty() {
            self.retained = HashMap::default();
        }
        cx.budget.discard(message);
    }

    /// Notes a new retained value or a deletion, which older waiting messages must not replace.
    #[inline]
    pub fn retained_changed(&mut self, cx: &Context, topic: &[u8], arrival: Arrival) {
        if !self.retained.is_empty()
            && let Some(topic) = self.retained.get_mut(&key(cx, topic))
        {
            topic.changed = arrival;
        }
    }

    /// Whether a retained message that has waited would replace a newer value. If a bridge sends its topic `both_ways`,
    /// a local value that went out meanwhile counts as newer, as it replaces this one at the remote broker.
    pub fn is_outdated(&self, cx: &Context, waited: &Message<'_>, both_ways: bool) -> bool {
        let topic = self.retained.get(&key(cx, waited.topic));
        topic.is_some_and(|it| it.changed > waited.arrival || (both_ways && it.changed_here > waited.arrival))
    }

    pub fn audit(&self, audit: &mut Audit) {
        audit.bytes += self.retained.len() * TOPIC_COST;
        assert!(!self.is_empty() || self.bytes == 0, "a message waits without its connection");
    }
}
