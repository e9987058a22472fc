//! What an operator's commands do to a bridge.

use super::dial::Phase;
use super::rules::UNRENAMED;
use super::{Bridge, Forwarder};
use crate::DeadLetter;
use crate::ids::Owner;

impl Bridge {
    /// The queue that takes a dead letter back, if it is this bridge's and a rule still sends its topic.
    pub fn queue_for_replay(&self, letter: &DeadLetter<'_>) -> Option<Owner> {
        let (topic, is_job) = (letter.topic.as_bytes(), letter.options.subscription_id == UNRENAMED);
        let is_own = self.is_configured() && letter.source == self.dead_letter_source();
        (is_own && (is_job || self.sends_out(topic))).then(|| self.backlog_of((!is_job).then_some(topic)))
    }
}

impl Forwarder<'_> {
    pub fn retry_now(&mut self) {
        log!(self.cx, Notice, "An operator has {} try again now.", self.bridge);
        self.forget_failures();
        self.dial_now();
    }

    /// Sends the whole retained set, also the values that the remote broker is believed to have.
    pub fn resync(&mut self) {
        log!(self.cx, Notice, "An operator has {} send its retained messages again.", self.bridge);
        self.bridge.retained.forget_what_has_crossed();
        self.make_up_for_gaps();
        self.session.wake(self.cx);
        self.dial_now();
    }

    fn dial_now(&mut self) {
        if let Phase::Waiting(_) | Phase::Idle = self.bridge.dialler.phase {
            (self.bridge.dialler.phase, self.bridge.dialler.is_wanted) = (Phase::Waiting(self.cx.now), true);
            self.bridge.check_soon(self.cx);
        }
    }

    /// Messages have been purged without being read. Any may have been a topic's retained value, which must still cross.
    pub fn purged_unread(&mut self) {
        self.bridge.retained.queues_are_empty(self.cx);
        self.make_up_for_gaps();
    }
}
