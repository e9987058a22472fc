//! Pings a link on schedule, and decides when it is dead.
//!
//! A link is alive while bytes come in, or while output that had backed up goes on leaving. A write that
//! succeeds at once proves nothing, since its bytes may only have entered the kernel's buffer.

use core::time::Duration;

use crate::Instant;

/// The most written bytes that are assumed to be still waiting in the buffers of the kernel and the modem.
const BUFFERED_BYTES: u64 = 32 << 10;

/// The bytes a second at which those buffers are assumed to drain, until the link has proved faster.
const SLOW_RATE: u64 = 500;
const SLOWEST_RATE: u64 = 16;

/// A write counts as a sign of life only if the output had been blocked for this long.
const BACKED_UP: Duration = Duration::from_millis(500);

/// Counts the PINGREQs on a link, from 1.
pub(super) type PingNumber = u64;

#[derive(Clone, Copy, Default)]
struct Ping {
    at: Instant,
    /// How many bytes were sent on the link before this PINGREQ.
    offset: u64,
}

#[derive(Default)]
pub(super) struct Liveness {
    keep_alive: Duration,
    sent: PingNumber,
    answered: PingNumber,
    newest: Ping,
    oldest_unanswered: Option<Ping>,
    /// The last ping to be answered, with the time of its answer.
    proven: Ping,
    /// How many bytes the driver has written to the socket.
    written: u64,
    /// When output that had been blocked was last written.
    drained_at: Instant,
    /// The bytes a second that the link carried between its last two answers.
    proven_rate: u64,
    /// How many links in a row timed out before anything was acknowledged. Each doubles the time allowed for buffered
    /// bytes, so that a large message gets through in the end however slow the link is.
    timeouts: u8,
}

impl Liveness {
    pub fn link_came_up(&mut self, now: Instant, keep_alive: u16) {
        let (keep_alive, start) = (Duration::from_secs(keep_alive.into()), Ping { at: now, offset: 0 });
        *self = Self { keep_alive, newest: start, proven: start, timeouts: self.timeouts, ..Self::default() };
    }

    pub fn keep_alive(&self) -> Duration {
        self.keep_alive
    }

    /// Counts bytes that the driver has written. The output has not been empty since `waiting_since`.
    #[inline]
    pub fn wrote(&mut self, now: Instant, count: usize, waiting_since: Instant) {
        self.written += count as u64;
        if now.since(waiting_since) >= BACKED_UP {
            self.drained_at = now;
        }
    }

    /// When the next ping is due, whether or not the last has been answered.
    pub fn next_ping(&self) -> Instant {
        self.newest.at + self.keep_alive
    }

    /// Notes that a PINGREQ is being added to an outbox which holds `unsent` bytes.
    pub fn pinged(&mut self, now: Instant, unsent: usize) {
        self.newest = Ping { at: now, offset: self.written + unsent as u64 };
        self.oldest_unanswered.get_or_insert(self.newest);
        self.sent += 1;
    }

    pub fn next_number(&self) -> PingNumber {
        self.sent + 1
    }

    /// Whether the remote broker has read all that came before this ping.
    pub fn has_answered(&self, ping: PingNumber) -> bool {
        self.answered >= ping
    }

    pub fn answered(&mut self, now: Instant) {
        let Some(ping) = self.oldest_unanswered else { return };
        let elapsed = now.since(self.proven.at).as_millis() as u64;
        self.proven_rate = (ping.offset - self.proven.offset) * 1000 / elapsed.max(1000);
        self.proven = Ping { at: now, ..ping };
        self.answered += 1;
        self.oldest_unanswered = (self.answered < self.sent).then_some(self.newest);
    }

    #[inline]
    pub fn message_crossed(&mut self) {
        self.timeouts = 0;
    }

    pub fn timed_out(&mut self) {
        self.timeouts = self.timeouts.saturating_add(1);
    }

    /// Since when a ping has been unanswered, with no sign of life. `heard` is when bytes last came in.
    pub fn silent_since(&self, heard: Instant) -> Option<Instant> {
        Some(self.oldest_unanswered?.at.max(heard).max(self.drained_at))
    }

    /// When the link is dead, unless there is a sign of life. `heard` is when bytes last came in.
    pub fn deadline(&self, heard: Instant) -> Instant {
        let Some((ping, since)) = self.oldest_unanswered.zip(self.silent_since(heard)) else {
            return Instant::NEVER;
        };
        let buffered = (ping.offset - self.proven.offset).min(BUFFERED_BYTES);
        let rate = self.proven_rate.max(SLOW_RATE >> self.timeouts.min(8)).max(SLOWEST_RATE);
        since + self.keep_alive + Duration::from_secs(buffered / rate)
    }
}
