//! Sends all retained messages to a remote broker that may have none of them.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::mem::replace;

use xxhash_rust::xxh64::xxh64;

use super::parking::Key;
use super::{Bridge, Forwarder, rules};
use crate::config::{self, Rule, Way};
use crate::session::{Replay, Session};
use crate::store::{OwedRetained, Record};
use crate::subscriptions::Subscription;
use crate::{Message, topic};

#[derive(Default)]
pub(super) struct RetainedSet {
    pub owed: OwedRetained,
    /// Whether the remote broker may have lost what the replays that are under way have sent so far.
    pub must_repeat: bool,
    /// The digests of the rules that send it, end to end. `None` until the bridge has been configured or recovered them.
    pub rules: Option<Vec<u8>>,
    /// The local filters of the new rules, if nothing else is owed. They are not stored, so a restart owes the whole set.
    new_filters: Vec<Box<[u8]>>,
}

fn sends_retained(rule: &Rule) -> bool {
    rule.covers(Way::Out) && !rule.joins_local_group()
}

/// Tells rules apart by the topics that they send, and the names that those get. Digests are stored, so this must not
/// change.
fn digest(rule: &Rule) -> [u8; 8] {
    xxh64(rule.remote_filter().as_bytes(), xxh64(rule.local_filter().as_bytes(), 0)).to_le_bytes()
}

impl RetainedSet {
    pub fn new(owed: OwedRetained) -> Self {
        Self { owed, ..Self::default() }
    }

    pub fn is_owed(&self) -> bool {
        self.owed != OwedRetained::Nothing
    }

    /// Whether the value of this local topic is owed.
    pub fn includes(&self, topic: &[u8]) -> bool {
        self.owes_any(|filter| topic::matches(filter, topic))
    }

    /// Whether a value that is owed could replace a change that is on its way from the remote broker.
    pub fn could_undo_changes(&self, config: &config::Bridge) -> bool {
        let is_brought_in =
            |filter: &[u8]| rules::local_patterns_in(config).any(|it| topic::overlap(it, filter));
        self.owes_any(is_brought_in) && rules::could_echo(config)
    }

    fn owes_any(&self, is_wanted: impl Fn(&[u8]) -> bool) -> bool {
        self.is_owed() && (self.new_filters.is_empty() || self.new_filters.iter().any(|it| is_wanted(it)))
    }
}

impl Bridge {
    /// Whether replays put their messages into the lanes, instead of sending them behind the backlog.
    pub fn queues_replays(&self) -> bool {
        self.lanes.is_active()
    }

    /// Whether its first replay goes on now. It waits for the remote broker's own values, so as not to undo its changes.
    #[inline]
    pub fn is_replay_due(&self, session: &Session) -> bool {
        let is_next =
            if self.queues_replays() { session.has_replays() } else { session.next_replay().is_some() };
        is_next && !(self.catch_up.is_some() && self.retained_set.could_undo_changes(&self.config))
    }
}

impl Forwarder<'_> {
    fn owe_retained_set(&mut self, owed: OwedRetained) {
        if replace(&mut self.bridge.retained_set.owed, owed) != owed {
            self.store();
        }
    }

    /// Schedules the whole set to be sent again, after any replays that are under way. Restarting those instead would
    /// mean that they never finish over a link that keeps breaking.
    pub(super) fn owe_retained_set_again(&mut self) {
        self.bridge.retained_set.must_repeat = true;
        self.bridge.retained_set.new_filters.clear();
        self.owe_retained_set(self.bridge.retained_set.owed.max(OwedRetained::BeforeQueue));
    }

    /// Owes the values of the rules that are new, whether they came with a reload or while the broker was stopped.
    pub(super) fn note_out_rules(&mut self, rules: &[Rule]) {
        let digests: Vec<u8> = rules.iter().filter(|rule| sends_retained(rule)).flat_map(digest).collect();
        let known = self.bridge.retained_set.rules.replace(digests.clone());
        if known.as_ref() != Some(&digests) {
            self.cx.journal.put(Record::OutRules { session: self.session.number(), digests: &digests });
        }
        let Some(known) = known else { return };
        for rule in
            rules.iter().filter(|it| sends_retained(it) && !known.chunks(8).any(|old| old == digest(it)))
        {
            let set = &mut self.bridge.retained_set;
            if !set.is_owed() || !set.new_filters.is_empty() {
                set.new_filters.push(rule.local_filter().as_bytes().into());
            }
            self.owe_retained_set(OwedRetained::All);
        }
    }

    /// Sends the whole set, also the values that should be in the queue and may not be.
    pub(super) fn make_up_for_gaps(&mut self) {
        self.owe_retained_set(OwedRetained::All);
        self.owe_retained_set_again();
        self.offer_retained_set();
    }

    pub(super) fn offer_retained_set(&mut self) {
        if self.session.connection().is_some()
            && self.bridge.retained_set.is_owed()
            && !self.session.has_replays()
        {
            self.begin_replays();
        }
    }

    /// Starts a replay for each `out` rule. They go behind the backlog, which they could otherwise delay on every link.
    fn begin_replays(&mut self) {
        let (set, behind) = (&mut self.bridge.retained_set, self.cx.last_arrival);
        set.must_repeat = false;
        // If the queue has gaps, the replays include what it holds. Sending a value twice does no harm.
        let until = (set.owed == OwedRetained::All).then_some(behind);
        for (index, rule) in self.bridge.config.rules.iter().enumerate() {
            if sends_retained(rule) {
                let filter = rule.local_filter().as_bytes().into();
                self.session
                    .add_replay(self.cx, Replay { filter, until, behind, rule: index, ..Replay::default() });
            }
        }
        if self.session.has_replays() { self.catch_up_before_retained_set() } else { self.replays_finished() }
    }

    /// How the replay for a rule sends a retained message, if it does.
    pub fn replay_subscription(&mut self, value: &Message<'_>, rule: usize) -> Option<Subscription> {
        let (has_come_in, topic, bridge) = (self.has_come_in(value), value.topic, &mut *self.bridge);
        let subscription = bridge.subscription_of_rule(topic, rule)?;
        let has_one_name = bridge.count_names(topic) == 1;
        // The bridge knows that a value is queued or has crossed, but not under which of its names.
        let is_not_needed = match bridge.retained.queued_change(topic) {
            Some(_) => has_come_in || has_one_name,
            None if bridge.retained.has_change(topic) => true,
            None => {
                let is_two_way = has_one_name && bridge.config.rules[rule].covers(Way::In);
                bridge.retained.is_synced(topic) && (has_come_in || is_two_way)
            }
        };
        if is_not_needed || !bridge.retained_set.includes(topic) {
            return None;
        } else if !bridge.queues_replays()
            && bridge.parking.find(Key { topic, copy: subscription.identifier }).is_some()
        {
            // It must not overtake the topic's parked messages, so it is queued behind them.
            bridge.retained.change_is_unqueued(self.cx, topic);
            return None;
        }
        Some(subscription)
    }

    /// Puts a value that a replay has found into its lane, unless it is there. Returns false if there is no room now.
    pub fn queue_replayed(&mut self, value: &Message<'_>) -> bool {
        let bridge = &*self.bridge;
        let is_queued = bridge.retained.has_change(value.topic)
            || bridge.queues(self.session).any(|it| it.queue.holds(value.arrival));
        // It may have been queued before a new rule gave it one more name.
        let may_lack_names =
            bridge.retained_set.owed == OwedRetained::All && bridge.count_names(value.topic) > 1;
        (is_queued && !may_lack_names) || self.queue_retained(value)
    }

    pub fn replays_finished(&mut self) {
        if self.bridge.retained_set.must_repeat {
            self.begin_replays()
        } else {
            self.bridge.retained_set.new_filters.clear();
            self.owe_retained_set(OwedRetained::Nothing)
        }
    }
}
