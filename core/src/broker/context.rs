//! The clock, the settings, the accounts and the log.

use alloc::collections::VecDeque;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::{self, Write};
use core::mem::take;

use super::Owner;
use super::lifecycle::Life;
use crate::codec::Violation;
use crate::journal::Promise;
use crate::log::{Level, OneLine};
use crate::queue::Ledger;
use crate::status::{Counters, Loss};
use crate::timers::Timers;
use crate::{Action, Arrival, Config, ConnectionId, Instant};

const LEAST_LOG_ROOM: usize = 2 << 10;

/// What every part of the broker uses, apart from the tables, so that both can be borrowed at once.
pub(super) struct Context {
    pub config: Config,
    pub now: Instant,
    pub ledger: Ledger,
    pub timers: Timers,
    pub actions: VecDeque<Action>,
    /// The bytes of the log lines among those actions, and the lines that have been left out for their sake.
    pub log_bytes: usize,
    pub unlogged: u64,
    pub counters: Counters,
    pub life: Life,
    pub last_arrival: Arrival,
    /// The last change to a publisher's QoS 2 state. A message is not passed on at QoS 2 before the
    /// broker is sure to remember having had it.
    pub qos2_promise: Promise,
    /// Queues that may have something to do.
    pub awake: VecDeque<Owner>,
    /// Connections to end once the step in hand is over.
    pub doomed: VecDeque<(ConnectionId, Violation)>,
    /// Connections with bytes at their gate.
    pub gated: Vec<ConnectionId>,
}

impl Context {
    #[cold]
    pub fn log(&mut self, level: Level, line: fmt::Arguments<'_>) {
        // A few bytes from a peer can cause a long line, and a driver may feed much before it drains.
        if self.log_bytes > (self.ledger.budget.limit() / 64).max(LEAST_LOG_ROOM) {
            return self.unlogged += 1;
        }
        let mut text = OneLine(String::new());
        _ = text.write_fmt(line); // A string takes everything.
        self.log_bytes += text.0.len();
        self.actions.push_back(Action::Log(level, text.0));
    }

    pub fn line_taken(&mut self, len: usize) {
        self.log_bytes -= len;
        if self.log_bytes == 0 && self.unlogged > 0 {
            let count = take(&mut self.unlogged);
            log!(self, Warning, "{count} lines came too fast to be logged.");
        }
    }

    #[inline]
    pub fn arrival(&mut self) -> Arrival {
        self.last_arrival = self.last_arrival.next(self.now);
        self.last_arrival
    }

    pub fn lose(&mut self, cause: Loss, count: u64) {
        self.counters.lost[cause] += count;
    }
}
