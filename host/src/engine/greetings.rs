//! Bounds on clients' unfinished TLS and WebSocket handshakes, of which the core knows nothing.

use std::collections::BTreeMap;

use hikyaku_core::Instant;
use hikyaku_core::config::Limits;

use super::Token;

/// What the layers hold before a byte has come.
const BASE_BYTES: usize = 12 << 10;
/// The most that they hold, whatever comes.
const MOST_BYTES: usize = 128 << 10;

#[derive(Default)]
pub(super) struct Greetings {
    /// The bytes that each may hold by now, in the order of their deadlines.
    held: BTreeMap<(Instant, Token), usize>,
    total: usize,
}

impl Greetings {
    pub fn insert(&mut self, until: Instant, token: Token) {
        self.held.insert((until, token), BASE_BYTES);
        self.total += BASE_BYTES;
    }

    pub fn charge(&mut self, until: Instant, token: Token, bytes_read: usize) {
        if let Some(held) = self.held.get_mut(&(until, token)) {
            let more = bytes_read.min(MOST_BYTES - *held);
            *held += more;
            self.total += more;
        }
    }

    pub fn remove(&mut self, until: Instant, token: Token) {
        self.total -= self.held.remove(&(until, token)).unwrap_or(0);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.held.keys().next().map(|&(until, _)| until)
    }

    /// The next to be dropped, and why. The oldest makes room, so idle sockets cannot lock anybody out.
    pub fn excess(&self, limits: &Limits, now: Instant) -> Option<(Token, &'static str)> {
        let &(until, token) = self.held.keys().next()?;
        let cause = if until <= now {
            "the handshake took too long"
        } else if self.held.len() > limits.max_pending_logins {
            "unfinished handshakes exceed max_pending_logins"
        } else if self.total > (limits.memory_limit / 4).max(MOST_BYTES) {
            "unfinished handshakes exceed a quarter of memory_limit"
        } else {
            return None;
        };
        Some((token, cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_goes_at_each_bound() {
        let limits = Limits { max_pending_logins: 2, memory_limit: 4 * MOST_BYTES, ..Limits::default() };
        let at = Instant::from_millis;
        let victim = |greetings: &Greetings, now| greetings.excess(&limits, at(now)).map(|(token, _)| token);
        let mut greetings = Greetings::default();
        greetings.insert(at(10), 7);
        greetings.insert(at(20), 3);
        assert_eq!((victim(&greetings, 9), victim(&greetings, 10)), (None, Some(7)));

        greetings.insert(at(30), 5);
        assert_eq!(victim(&greetings, 0), Some(7));
        greetings.remove(at(10), 7);
        assert_eq!(victim(&greetings, 0), None);

        greetings.charge(at(30), 5, 1 << 20);
        assert_eq!(victim(&greetings, 0), Some(3));
        greetings.remove(at(20), 3);
        assert_eq!(victim(&greetings, 0), None);
    }
}
