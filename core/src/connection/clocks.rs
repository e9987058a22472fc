//! How long a connection has been silent, has owed an acknowledgement, or has taken to open or close.

use core::time::Duration;

use super::{Connection, Role, Stage};
use crate::Instant;
use crate::codec::{Reason, Result, Violation};
use crate::context::{Alarm, Context, Timer};
use crate::journal::Commit;

/// A bridge that has needed no commit for this long has no backlog, so its window is not what holds it up.
const QUIET_BRIDGE: Duration = Duration::from_millis(500);

pub(super) struct Clocks {
    last_heard: Instant,
    awaiting_ack_since: Instant,
    /// When a commit last let its replies out.
    last_commit: Instant,
    /// When its handshake, or its closing, has taken too long.
    deadline: Instant,
    alarm: Alarm,
}

impl Clocks {
    pub fn new(now: Instant) -> Self {
        Self {
            last_heard: now,
            awaiting_ack_since: now,
            last_commit: now,
            deadline: now,
            alarm: Alarm::default(),
        }
    }
}

impl Connection {
    /// When the peer last sent anything. One that is not being read cannot be heard, and so counts as heard now.
    pub fn last_heard(&self, now: Instant) -> Instant {
        if self.is_paused() { now } else { self.clocks.last_heard }
    }

    pub fn heard(&mut self, now: Instant) {
        self.clocks.last_heard = now;
    }

    /// When the peer last acknowledged something, or began to owe an acknowledgement.
    pub fn awaiting_ack_since(&self) -> Instant {
        self.clocks.awaiting_ack_since
    }

    pub fn restart_ack_clock(&mut self, now: Instant) {
        self.clocks.awaiting_ack_since = now;
    }

    pub(super) fn note_commit(&mut self, now: Instant) {
        self.clocks.last_commit = now;
    }

    /// Whether the peer is a bridge that has dialled in, and has needed no commit but this one for a while. It loses no
    /// speed if its acknowledgements come a few milliseconds later.
    #[inline]
    pub(super) fn is_quiet_bridge(&self, now: Instant, commit: Commit) -> bool {
        (self.is_broker() && !self.is_dialled())
            && now >= self.clocks.last_commit + QUIET_BRIDGE
            && !self.outbox.awaits_commit_before(commit)
    }

    /// Makes its timer fire at this time or sooner.
    #[inline]
    pub fn set_timer(&mut self, cx: &mut Context, at: Instant) {
        cx.timers.set(&mut self.clocks.alarm, Timer::Connection(self.id), at);
    }

    pub(super) fn cancel_timer(&mut self, cx: &mut Context) {
        cx.timers.cancel(&mut self.clocks.alarm, Timer::Connection(self.id));
    }

    /// Gives it this long to finish its handshake, or to close.
    pub fn set_timeout(&mut self, cx: &mut Context, timeout: Duration) {
        self.clocks.deadline = cx.now + timeout;
        self.set_timer(cx, self.clocks.deadline);
    }

    /// Takes note that its timer has fired, and returns whether its timeout has run out.
    pub fn timer_fired(&mut self, cx: &mut Context) -> bool {
        self.clocks.alarm = Alarm::default();
        let has_timed_out = cx.now >= self.clocks.deadline;
        if !has_timed_out && self.session().is_none() {
            self.set_timer(cx, self.clocks.deadline);
        }
        has_timed_out
    }

    /// Why a connection is closed whose handshake has timed out.
    pub fn handshake_timeout(&self) -> Violation {
        match (self.stage, self.role) {
            (Stage::Dialling, _) => Violation::new(Reason::KEEP_ALIVE_TIMEOUT, "the dial was not answered"),
            (_, Role::Dialled(_)) => Violation::new(Reason::KEEP_ALIVE_TIMEOUT, "no CONNACK came"),
            (Stage::Suspended, _) => {
                Violation::new(Reason::SERVER_BUSY, "its password was not checked in time")
            }
            _ => Violation::new(Reason::KEEP_ALIVE_TIMEOUT, "no CONNECT came"),
        }
    }

    /// Fails if a client has been silent for too long, and otherwise says when to check again.
    pub fn check_keep_alive(&mut self, now: Instant) -> Result<Instant> {
        // The time spent waiting must not count towards `share_ack_timeout`: a worker may be unable to acknowledge its
        // job until its own PUBLISH is acknowledged.
        if self.is_paused() || self.is_waiting() {
            self.restart_ack_clock(now);
        }
        let limit = match self.parameters.keep_alive {
            0 => Instant::NEVER,
            seconds => self.last_heard(now) + Duration::from_millis(u64::from(seconds) * 1500), // [MQTT-3.1.2-22]
        };
        if now < limit { Ok(limit) } else { Err(Reason::KEEP_ALIVE_TIMEOUT.into()) }
    }
}
