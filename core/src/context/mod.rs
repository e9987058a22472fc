//! What every part of the broker uses: the clock, the settings, memory, the store, the log and the work list.

/// Logs a line, if its level is wanted.
macro_rules! log {
    ($cx:expr, $level:ident, $($format:tt)*) => {
        if $cx.config.log_types.contains($crate::log::Level::$level) {
            $cx.actions.log($crate::log::Level::$level, $cx.budget.limit(), format_args!($($format)*));
        }
    };
}

mod actions;
mod incidents;
mod timers;
mod turn;
mod work;

use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use self::actions::Actions;
use self::incidents::Incidents;
use self::timers::Timers;
pub(crate) use self::timers::{Alarm, Timer};
use self::turn::Turn;
pub(crate) use self::turn::{CHORE_STEPS, Deferred};
pub(crate) use self::work::Task;
use self::work::WorkList;
use crate::accounts::Accounts;
use crate::budget::Budget;
use crate::collections::TextHasher;
use crate::config::Secret;
use crate::ids::Owner;
use crate::interface::LoginSubject;
use crate::journal::Journal;
use crate::status::{Counters, Loss};
use crate::store::Health;
use crate::{Action, Arrival, Config, ConnectionId, Instant, Login, LoginTicket, Message, Origin};

/// Guards what is kept only for an operator's eyes, so that firmware leaves it out.
pub(crate) const HAS_ADMIN: bool = cfg!(feature = "admin");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RunState {
    Running,
    /// The broker has been asked to stop. Until this time at the latest it waits for acknowledgements, and
    /// sends nothing new that would need one.
    Draining(Instant),
    Closing,
    Stopped,
}

/// The state that every part uses. It is apart from the tables, so that it can be borrowed together with any of them.
pub(crate) struct Context {
    pub config: Config,
    /// How often the configuration has been reloaded.
    pub reloads: u32,
    pub now: Instant,
    pub started: Instant,
    pub state: RunState,
    pub budget: Budget,
    pub journal: Journal,
    pub accounts: Accounts,
    pub timers: Timers,
    pub turn: Turn,
    pub work: WorkList,
    pub actions: Actions,
    pub counters: Counters,
    pub incidents: Incidents,
    pub hasher: TextHasher,
    pub random: fastrand::Rng,
    pub last_arrival: Arrival,
    /// The last number under which a session, group or parked topic was stored.
    pub last_number: u64,
    /// The connections whose outboxes hold packets back until the next commit.
    pub awaiting_commit: Vec<ConnectionId>,
}

impl Context {
    pub fn new(config: Config, seed: u64, now: Instant, store: Option<Health>) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            budget: Budget::new(config.limits.memory_limit),
            config,
            reloads: 0,
            now,
            started: now,
            state: RunState::Running,
            journal: Journal::new(store),
            accounts: Accounts::default(),
            timers: Timers::default(),
            turn: Turn::default(),
            work: WorkList::default(),
            actions: Actions::default(),
            counters: Counters::default(),
            incidents: Incidents::default(),
            hasher: TextHasher::new(random.u64(..)),
            random,
            last_arrival: Arrival::default(),
            last_number: 0,
            awaiting_commit: Vec::new(),
        }
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        self.state == RunState::Running
    }

    /// Whether the store is so far behind that those who add to it should wait.
    #[inline]
    pub fn is_store_congested(&self) -> bool {
        self.journal.is_congested(&self.budget)
    }

    /// Whether a record of this size may join the batch, whose buffer may be twice as large as its contents.
    #[inline]
    pub fn has_room_for_record(&self, size: usize) -> bool {
        let unflushed = self.journal.unflushed_bytes();
        self.journal.has_room(&self.budget, size)
            && (unflushed == 0 || unflushed + size <= self.config.limits.largest_allocation() / 2)
    }

    /// The batch must go out before one more packet, or the dead letters of one more group, can take it past the largest
    /// allocation.
    #[inline]
    pub fn end_turn_if_batch_is_large(&mut self) {
        if self.journal.unflushed_bytes() > self.config.limits.largest_allocation() / 8 {
            self.turn.end();
        }
    }

    /// Whether one more line about a single topic may be logged. Peers can make up any number of topics.
    pub fn may_log_topic(&mut self) -> bool {
        const MOST_IN_A_MINUTE: u32 = 100;
        let count = self.actions.count_topic_line(self.now);
        if count == MOST_IN_A_MINUTE + 1 {
            log!(
                self,
                Warning,
                "More topics are denied or parked than are logged in one minute. The status counts them all."
            );
        }
        count <= MOST_IN_A_MINUTE
    }

    #[inline]
    pub fn next_arrival(&mut self) -> Arrival {
        self.last_arrival = self.last_arrival.next(self.now);
        self.last_arrival
    }

    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// A random number that is hashed, so that a peer who sees it learns nothing of the generator's state.
    pub fn unguessable_number(&mut self) -> u64 {
        self.hasher.scatter(self.random.u32(..), &self.random.u64(..).to_le_bytes())
    }

    pub fn lose(&mut self, cause: Loss, count: u64) {
        self.counters.lost[cause] += count;
    }

    /// Has a message routed once the current step is over, and before the next batch goes to the store.
    pub fn publish(&mut self, message: &Message<'_>) {
        self.work.publish(self.budget.keep(message));
    }

    /// Has a queue served after a delay, or sooner if the store commits a batch.
    #[cold]
    pub fn wake_after(&mut self, owner: Owner, delay: Duration) {
        self.work.postpone(&mut self.timers, owner, self.now + delay);
    }

    pub fn wait_for_memory(&mut self, owner: Owner) {
        self.wake_after(owner, Duration::from_millis(50));
    }

    /// Asks the driver to check a login.
    pub fn authenticate(
        &mut self,
        subject: LoginSubject,
        who: Origin<'_>,
        password: Option<Secret>,
        matched_entry: Option<u64>,
    ) {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        self.actions.push(Action::Authenticate(Login {
            ticket: LoginTicket { subject, configuration: self.reloads, matched_entry },
            listener: who.listener.unwrap_or_default(),
            client_id: text(who.client_id),
            username: text(who.username.unwrap_or_default()),
            password,
        }));
    }
}
