use std::collections::VecDeque;
use std::mem::take;
use std::time::Duration;

use hikyaku_core::admin::{Cursor, Progress, Reply};
use hikyaku_core::codec::Version;
use hikyaku_core::store::{Batch, Health, Load, MemoryStore, Record};
use hikyaku_core::{Action, Broker, Config, ConnectionId, Input, Instant, LoginTicket, Peer, Recovery};

use crate::Wire;

/// No input is long enough to need so many actions in a row.
const MOST_ACTIONS: usize = 100_000;

const HEALTHY: Health = Health { room: 1 << 20, writable: true };

enum Job {
    Store(Batch),
    Load(Load),
}

/// Drives a broker, and panics when that breaks its contract or its own invariants.
pub struct Driver {
    /// What the broker has, or will have after the next reload or restart.
    pub config: Config,
    /// The open connections.
    pub wires: Vec<Wire>,
    /// The logins that await a verdict.
    pub logins: VecDeque<LoginTicket>,
    /// Where the operator's last command would go on.
    pub cursor: Option<Cursor>,
    /// Whether the store works only when it is [told to](Self::run_store).
    pub is_store_late: bool,
    /// Whether the store may hold bytes that the broker did not write, and so may pass on.
    pub is_store_garbled: bool,
    broker: Broker,
    now: Instant,
    store: Option<MemoryStore>,
    jobs: VecDeque<Job>,
    last_batch: u64,
    has_stopped: bool,
}

impl Driver {
    /// Starts a broker, from a store if there is one.
    pub fn new(config: Config, store: Option<MemoryStore>) -> Self {
        Self::start(config, store, false, Instant::from_millis(1000))
    }

    fn start(config: Config, store: Option<MemoryStore>, is_store_garbled: bool, now: Instant) -> Self {
        trace!("start: {config:?}");
        let broker = match &store {
            None => Broker::new(config.clone(), 0, now),
            Some(store) => {
                let mut recovery = Recovery::new(config.clone(), 0, now, HEALTHY);
                for (key, value) in store.records() {
                    trace!("  {:.300}", format!("{:?}", Record::decode(key, value)));
                    let is_read = recovery.record(key, value).is_ok();
                    assert!(is_read || is_store_garbled, "an undamaged record cannot be read");
                }
                store.queues().for_each(|queue| recovery.queue(queue));
                recovery.finish()
            }
        };
        let mut driver = Self {
            config,
            wires: Vec::new(),
            logins: VecDeque::new(),
            cursor: None,
            is_store_late: false,
            is_store_garbled,
            broker,
            now,
            store,
            jobs: VecDeque::new(),
            last_batch: 0,
            has_stopped: false,
        };
        driver.settle();
        driver
    }

    /// Kills the broker, and starts another on what the store has done.
    pub fn restart(&mut self) {
        *self = Self::start(self.config.clone(), self.store.take(), self.is_store_garbled, self.now);
    }

    /// The store, if there is one.
    pub fn store(&mut self) -> Option<&mut MemoryStore> {
        self.store.as_mut()
    }

    /// Tells the broker something.
    pub fn handle(&mut self, input: Input<'_>) {
        trace!("{} ms: {:.300}", self.now.as_millis(), format!("{input:02x?}"));
        self.broker.handle(self.now, input);
    }

    /// Opens a client's connection, unless the broker refuses it.
    pub fn accept(&mut self, peer: Peer<'_>, version: Version) -> Option<&mut Wire> {
        let id = self.broker.accept(self.now, peer)?;
        Some(self.add(Wire::new(id, version, false)))
    }

    fn add(&mut self, wire: Wire) -> &mut Wire {
        assert!(self.wires.iter().all(|it| it.id.index() != wire.id.index()), "an index is in use twice");
        self.wires.push_mut(wire)
    }

    /// The wire of a connection that is open.
    pub fn wire(&mut self, id: ConnectionId) -> Option<&mut Wire> {
        self.wires.iter_mut().find(|wire| wire.id == id)
    }

    /// Ends a connection, or fails its dial.
    pub fn cut(&mut self, index: usize, error: Option<&str>) {
        let id = self.wires.remove(index).id;
        self.handle(Input::Closed(id, error));
    }

    /// Lets the broker read up to `count` bytes from a wire, paused or not. A dial succeeds instead.
    pub fn read(&mut self, index: usize, count: usize) {
        let wire = &mut self.wires[index];
        let id = wire.id;
        if take(&mut wire.is_dialling) {
            return self.handle(Input::Dialled(id));
        }
        let bytes: Vec<u8> = wire.unread.drain(..count.min(wire.unread.len())).collect();
        self.handle(Input::Received(id, &bytes));
    }

    /// Lets the store do up to `count` of its jobs.
    pub fn run_store(&mut self, count: usize) {
        for job in self.jobs.drain(..count.min(self.jobs.len())).collect::<Vec<_>>() {
            let store = self.store.as_mut().expect("a broker with no store asked for one");
            let answer = match job {
                Job::Load(load) => Input::Loaded(store.load(&load)),
                Job::Store(batch) => {
                    store.apply(&batch.changes).expect("a batch cannot be read");
                    Input::Stored(batch.number)
                }
            };
            self.handle(answer);
        }
    }

    /// Lets time pass.
    pub fn wait(&mut self, span: Duration) {
        self.now = self.now + span;
        self.handle(Input::Tick);
    }

    /// Waits for the broker's deadline, if that is within a day.
    pub fn sleep(&mut self) {
        let deadline = self.broker.deadline().unwrap_or(self.now);
        self.wait(deadline.since(self.now).min(Duration::from_secs(86_400)));
    }

    /// Does all that the broker asks, lets prompt peers answer a few times, and checks the broker.
    pub fn settle(&mut self) {
        self.drain();
        for _ in 0..4 {
            let is_due = |wire: &Wire| wire.is_prompt && !wire.is_paused && !wire.owed.is_empty();
            for index in 0..self.wires.len() {
                if is_due(&self.wires[index]) {
                    self.wires[index].answer(usize::MAX);
                    self.read(index, usize::MAX);
                }
            }
            self.drain();
        }
        for wire in self.wires.iter().filter(|wire| !wire.has_output) {
            assert!(self.broker.output(wire.id).is_empty(), "there is output that was not announced");
        }
        self.broker.check_invariants();
    }

    fn drain(&mut self) {
        let mut rooms: Vec<_> = self.wires.iter().map(|wire| (wire.id, wire.room)).collect();
        for _ in 0..MOST_ACTIONS {
            if let Some(action) = self.broker.next_action() {
                self.act(action);
            } else if !self.is_store_late && !self.jobs.is_empty() {
                self.run_store(usize::MAX);
            } else if self.broker.deadline().is_some_and(|at| at <= self.now) {
                // Work that did not fit into one turn goes on in the next.
                self.handle(Input::Tick);
            } else if !rooms.iter_mut().any(|(id, room)| self.write(*id, room)) {
                return;
            }
        }
        panic!("the broker never comes to rest");
    }

    /// Whether some output could be written.
    fn write(&mut self, id: ConnectionId, room: &mut usize) -> bool {
        let Some(wire) = self.wires.iter_mut().find(|wire| wire.id == id && wire.has_output) else {
            return false;
        };
        let output = self.broker.output(id);
        let count = output.len().min(*room);
        wire.hear(&output[..count], self.is_store_garbled);
        *room -= count;
        self.broker.sent(id, count);
        wire.has_output = !self.broker.output(id).is_empty();
        count > 0
    }

    fn act(&mut self, action: Action) {
        const GONE: &str = "an action names a connection that is gone";
        trace!("  {:.300}", format!("{action:?}"));
        match action {
            Action::Send(id) => self.wire(id).expect(GONE).has_output = true,
            Action::Pause(id) => self.wire(id).expect(GONE).is_paused = true,
            Action::Resume(id) => self.wire(id).expect(GONE).is_paused = false,
            Action::Close(id) => {
                self.wires.remove(self.wires.iter().position(|wire| wire.id == id).expect(GONE));
            }
            Action::Dial { connection, .. } => _ = self.add(Wire::new(connection, Version::V311, true)),
            Action::Authenticate(login) => self.logins.push_back(login.ticket),
            Action::Store(batch) => {
                assert!(!self.has_stopped, "a batch came after Stopped");
                self.last_batch += 1;
                assert_eq!(batch.number, self.last_batch, "batches are numbered in order");
                self.jobs.push_back(Job::Store(batch));
            }
            Action::Load(load) => self.jobs.push_back(Job::Load(load)),
            Action::Log(_, line) => {
                assert!(!line.contains(char::is_control), "a log line is not escaped: {line:?}");
            }
            Action::Reply(_, reply) => {
                self.cursor = match *reply {
                    Ok(Reply::Messages { next, .. } | Reply::DeadLetters(Progress { next, .. })) => next,
                    _ => None,
                }
            }
            Action::Stopped => {
                assert!(self.wires.is_empty(), "a connection is open after Stopped");
                self.has_stopped = true;
            }
        }
    }

    /// Stops the broker, which must be done within a few seconds whatever its peers do.
    pub fn stop(&mut self) {
        std::hint::black_box(self.broker.status().problems(&Default::default(), "today"));
        self.is_store_late = false;
        self.handle(Input::Stop);
        for _ in 0..10 {
            self.settle();
            if self.has_stopped {
                return;
            }
            self.wait(Duration::from_secs(1));
        }
        panic!("the broker does not stop");
    }
}
