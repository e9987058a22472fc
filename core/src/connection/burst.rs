//! Notices connections that keep replacing each other: two clients with one identifier, or a link that keeps breaking.

use core::time::Duration;

use crate::Instant;

/// This many, each within this time of the last, are taken for a fault and not for a client that reconnects.
const GAP: Duration = Duration::from_secs(120);
const TOO_MANY: u8 = 4;

/// Takeovers of one session, or logins of one site, that have followed each other closely.
#[derive(Clone, Copy, Default)]
pub(crate) struct Burst {
    count: u8,
    last: Instant,
}

impl Burst {
    /// Returns whether this is the one that makes them too many.
    pub fn count(&mut self, now: Instant) -> bool {
        let earlier = if now < self.last + GAP { self.count } else { 0 };
        *self = Self { count: earlier.saturating_add(1), last: now };
        self.count == TOO_MANY
    }

    pub fn are_too_many(self, now: Instant) -> bool {
        self.count >= TOO_MANY && now < self.last + GAP
    }
}
