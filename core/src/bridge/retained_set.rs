//! Sends all retained messages to a remote broker that may have none of them.

use core::mem::replace;

use super::parking::Key;
use super::{Bridge, Forwarder, rules};
use crate::Message;
use crate::config::Way;
use crate::session::{Replay, Session};
use crate::store::OwedRetained;
use crate::subscriptions::Subscription;

#[derive(Default)]
pub(super) struct RetainedSet {
    pub owed: OwedRetained,
    /// Whether the remote broker may have lost what the replays that are under way have sent so far.
    pub must_repeat: bool,
}

impl RetainedSet {
    pub fn is_owed(&self) -> bool {
        self.owed != OwedRetained::Nothing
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
        is_next && !(self.catch_up.is_some() && rules::could_echo(&self.config))
    }
}

impl Forwarder<'_> {
    pub(super) fn owe_retained_set(&mut self, owed: OwedRetained) {
        if replace(&mut self.bridge.retained_set.owed, owed) != owed {
            self.store();
        }
    }

    /// Schedules the whole set to be sent again, after any replays that are under way. Restarting those instead would
    /// mean that they never finish over a link that keeps breaking.
    pub(super) fn owe_retained_set_again(&mut self) {
        self.bridge.retained_set.must_repeat = true;
        self.owe_retained_set(self.bridge.retained_set.owed.max(OwedRetained::BeforeQueue));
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
            if rule.covers(Way::Out) && !rule.joins_local_group() {
                let filter = rule.local_filter().as_bytes().into();
                self.session
                    .add_replay(self.cx, Replay { filter, until, behind, rule: index, ..Replay::default() });
            }
        }
    }

    /// How the replay for a rule sends a retained message, if it does.
    pub fn replay_subscription(&mut self, topic: &[u8], rule: usize) -> Option<Subscription> {
        let bridge = &mut *self.bridge;
        let subscription = bridge
            .subscription_of_rule(topic, rule)
            .filter(|_| !bridge.retained.is_synced_or_pending(topic))?;
        if !bridge.queues_replays()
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
        self.bridge.queues(self.session).any(|it| it.queue.holds(value.arrival)) || self.queue_retained(value)
    }

    pub fn replays_finished(&mut self) {
        if self.bridge.retained_set.must_repeat {
            self.begin_replays()
        } else {
            self.owe_retained_set(OwedRetained::Nothing)
        }
    }
}
