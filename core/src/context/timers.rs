//! Named timers behind one deadline.
//!
//! A timer only ever moves earlier. One that fires too soon is set again by its owner, so traffic that
//! keeps putting a deadline off costs nothing.

use alloc::collections::BTreeSet;

use crate::Instant;
use crate::ids::{BridgeId, ConnectionId, GroupId, SessionId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// Logging in, keep-alive, overdue acknowledgements and closing.
    Connection(ConnectionId),
    /// Will delay and session expiry.
    Session(SessionId),
    Bridge(BridgeId),
    /// Retries, and members that wait to be put to work.
    Group(GroupId),
    Postponed,
    Report,
    RetainedSweep,
    Sys,
    Stopping,
    Waiting,
}

/// When a timer is set for. Its owner keeps this, and resets it when the timer fires.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Alarm(Instant);

impl Default for Alarm {
    fn default() -> Self {
        Self(Instant::NEVER)
    }
}

#[derive(Default)]
pub(crate) struct Timers(BTreeSet<(Instant, Timer)>);

impl Timers {
    /// Makes the timer fire at `at` or sooner.
    #[inline]
    pub fn set(&mut self, alarm: &mut Alarm, timer: Timer, at: Instant) {
        if at < alarm.0 {
            self.cancel(alarm, timer);
            self.0.insert((at, timer));
            alarm.0 = at;
        }
    }

    pub fn cancel(&mut self, alarm: &mut Alarm, timer: Timer) {
        self.0.remove(&(core::mem::take(alarm).0, timer));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.first().map(|(at, _)| *at)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Timer> {
        self.deadline().filter(|at| *at <= now)?;
        self.0.pop_first().map(|(_, timer)| timer)
    }
}
