//! Named timers behind one deadline.
//!
//! A timer only ever moves earlier. One that fires too soon is set again by its owner, so traffic that
//! keeps putting a deadline off costs nothing.

use core::num::NonZeroU32;

use crate::Instant;
use crate::collections::{Key, Ranking, RawKey};
use crate::ids::{BridgeId, ConnectionId, GroupId, HAS_GROUPS, SessionId};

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

impl Timer {
    /// The low bits of a timer's rank say which kind it is, and the rest when it is due.
    const KIND_BITS: u32 = 4;

    #[inline]
    fn rank_and_key(self, at: Instant) -> (u64, RawKey) {
        let none = RawKey { index: 0, generation: NonZeroU32::MIN };
        let (kind, key) = match self {
            Self::Connection(id) => (0, id.raw()),
            Self::Session(id) => (1, id.raw()),
            Self::Bridge(id) => (2, id.raw()),
            Self::Group(id) => (3, id.raw()),
            Self::Postponed => (4, none),
            Self::Report => (5, none),
            Self::RetainedSweep => (6, none),
            Self::Sys => (7, none),
            Self::Stopping => (8, none),
            Self::Waiting => (9, none),
        };
        (at.as_millis().min(u64::MAX >> Self::KIND_BITS) << Self::KIND_BITS | kind, key)
    }

    fn ranked(rank: u64, key: RawKey) -> Self {
        match rank % (1 << Self::KIND_BITS) {
            0 => Self::Connection(Key::wrap(key)),
            1 => Self::Session(Key::wrap(key)),
            2 => Self::Bridge(Key::wrap(key)),
            3 if HAS_GROUPS => Self::Group(Key::wrap(key)),
            4 => Self::Postponed,
            5 => Self::Report,
            6 => Self::RetainedSweep,
            7 => Self::Sys,
            8 => Self::Stopping,
            9 => Self::Waiting,
            _ => unreachable!("every rank is a timer's"),
        }
    }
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
pub(crate) struct Timers(Ranking<RawKey>);

impl Timers {
    /// Makes the timer fire at `at` or sooner.
    #[inline]
    pub fn set(&mut self, alarm: &mut Alarm, timer: Timer, at: Instant) {
        if at < alarm.0 {
            self.cancel(alarm, timer);
            let (rank, key) = timer.rank_and_key(at);
            self.0.insert(rank, key);
            alarm.0 = at;
        }
    }

    pub fn cancel(&mut self, alarm: &mut Alarm, timer: Timer) {
        let (rank, key) = timer.rank_and_key(core::mem::take(alarm).0);
        self.0.remove(rank, key);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.first().map(|(rank, _)| Instant::from_millis(rank >> Timer::KIND_BITS))
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Timer> {
        self.deadline().filter(|at| *at <= now)?;
        self.0.pop_first().map(|(rank, key)| Timer::ranked(rank, key))
    }
}
