//! Bounds the work in one turn of the driver's loop, so that no burst keeps a ping waiting.
//!
//! What does not fit into a turn is deferred. The broker's deadline is then the present, so the driver looks at
//! its sockets and comes straight back with a [`Tick`](crate::Input::Tick), which begins the next turn.

use alloc::collections::VecDeque;

use crate::ids::{ConnectionId, SessionId};

/// The steps in a turn. A step is about as much work as queueing a message, sending one from a queue, copying one
/// straight to two receivers, or matching one retained message.
const STEPS: usize = 32 << 10;

/// The steps that are charged for a timer, a filter, or a connection that opens or closes.
pub(crate) const CHORE_STEPS: usize = 32;

/// Work that has been left for a later turn.
#[derive(Clone, Copy)]
pub(crate) enum Deferred {
    /// Handle the packets that a connection has buffered.
    Read(ConnectionId),
    /// Go on sending a session its retained messages.
    Replay(SessionId),
}

#[derive(Default)]
pub(crate) struct Turn {
    steps: usize,
    most_steps: usize,
    deferred: VecDeque<Deferred>,
}

impl Turn {
    pub fn begin(&mut self) {
        (self.most_steps, self.steps) = (self.most_steps(), 0);
    }

    /// The most steps that any turn has had.
    pub fn most_steps(&self) -> usize {
        self.most_steps.max(self.steps)
    }

    #[inline]
    pub fn spend(&mut self, steps: usize) {
        self.steps = self.steps.saturating_add(steps);
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.steps >= STEPS
    }

    /// Leaves all further work to the next turn.
    pub fn end(&mut self) {
        self.steps = self.steps.max(STEPS);
    }

    /// Whether a packet that may cause much work can be handled now. A turn that is over still takes the first
    /// packet of each read, for a while, so that a quiet client does not queue behind busy ones.
    #[inline]
    pub fn has_time_for(&self, is_first_in_read: bool) -> bool {
        !self.is_over() || (is_first_in_read && self.steps < 2 * STEPS)
    }

    pub fn defer(&mut self, work: Deferred) {
        self.deferred.push_back(work);
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub fn next_deferred(&mut self) -> Option<Deferred> {
        self.deferred.pop_front()
    }
}
