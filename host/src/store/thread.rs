//! Runs a [`Store`] on a thread of its own, so that the broker never waits for the disk.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use hikyaku_core::Input;
use hikyaku_core::log::Level;
use hikyaku_core::status::StoreUsage;
use hikyaku_core::store::{Batch, Health, Load, Loaded};

use super::state::Store;

/// How long a batch that nobody waits for may stay unsynced.
const LAZY_SYNC: Duration = Duration::from_secs(5);
/// How many bytes of such batches may stay unsynced. The broker slows down while much is unconfirmed.
const LAZY_BYTES: usize = 512 << 10;
/// How often the disk is checked, and what has failed is tried again.
const CHECK_EVERY: Duration = Duration::from_secs(1);

pub(crate) enum Request {
    Store(Batch, SystemTime),
    Load(Load),
    Sync,
    Run(Box<dyn FnOnce(&mut Store) + Send>),
}

/// The handle of the thread that runs a [`Store`]. Dropping it closes the store.
#[derive(Debug)]
pub struct StoreThread(Option<(Sender<Request>, JoinHandle<io::Result<()>>)>);

impl StoreThread {
    /// Starts the thread, which calls `report` with each input for the broker.
    ///
    /// With a `sync_interval` a batch is reported stored as soon as it is written, and is synced within
    /// that time.
    pub fn spawn(
        store: Store,
        sync_interval: Option<Duration>,
        report: impl FnMut(Input<'static>) + Send + 'static,
    ) -> io::Result<Self> {
        let (reported, health) = store.progress();
        let worker = Worker {
            health,
            reported,
            store,
            report,
            sync_interval: sync_interval.filter(|interval| !interval.is_zero()),
            is_awaited: false,
            unsynced_bytes: 0,
            unsynced_since: None,
            usage: Default::default(),
            reported_usage: Default::default(),
            checked: Instant::now(),
            failed_loads: Vec::new(),
        };
        Self::spawn_with(move |requests| worker.run(requests))
    }

    /// Starts the thread of any kind of store. `work` must return once the channel is closed and all is stored.
    pub(crate) fn spawn_with(
        work: impl FnOnce(&Receiver<Request>) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, requests) = mpsc::channel();
        let thread = thread::Builder::new().name("store".into()).spawn(move || work(&requests))?;
        Ok(Self(Some((sender, thread))))
    }

    /// Hands over a batch. This never blocks: the broker bounds what is outstanding.
    pub fn store(&self, batch: Batch) {
        self.send(Request::Store(batch, SystemTime::now()));
    }

    /// Asks for a load.
    pub fn load(&self, load: Load) {
        self.send(Request::Load(load));
    }

    /// Asks for all that has been handed over to be synced now, whatever the interval.
    pub fn sync(&self) {
        self.send(Request::Sync);
    }

    /// Runs `work` on the thread, after every batch so far. No acknowledgement can be sent meanwhile.
    pub(crate) fn run(&self, work: impl FnOnce(&mut Store) + Send + 'static) {
        self.send(Request::Run(Box::new(work)));
    }

    fn send(&self, request: Request) {
        let is_sent = self.0.as_ref().is_some_and(|(sender, _)| sender.send(request).is_ok());
        assert!(is_sent, "the store's thread has panicked");
    }

    /// Waits until every batch is synced and the store is closed.
    pub fn close(mut self) -> io::Result<()> {
        self.join()
    }

    fn join(&mut self) -> io::Result<()> {
        let Some((sender, thread)) = self.0.take() else { return Ok(()) };
        drop(sender);
        thread.join().unwrap_or_else(|_| Err(io::Error::other("the store's thread has panicked")))
    }
}

impl Drop for StoreThread {
    fn drop(&mut self) {
        // The store has logged any failure.
        let _ = self.join();
    }
}

struct Worker<F> {
    store: Store,
    report: F,
    sync_interval: Option<Duration>,
    /// Whether somebody waits for the next sync.
    is_awaited: bool,
    unsynced_bytes: usize,
    unsynced_since: Option<Instant>,
    /// The number of the last batch that was reported stored.
    reported: u64,
    health: Health,
    usage: StoreUsage,
    reported_usage: StoreUsage,
    checked: Instant,
    /// These get an empty answer at the next check, which makes the broker ask again.
    failed_loads: Vec<Load>,
}

impl<F: FnMut(Input<'static>)> Worker<F> {
    fn run(mut self, requests: &Receiver<Request>) -> io::Result<()> {
        let mut is_busy = true;
        loop {
            match requests.recv_timeout(if is_busy { Duration::ZERO } else { self.idle_time() }) {
                // All the batches that came during the last sync are synced together by the next.
                Ok(first) => {
                    let others: Vec<_> = requests.try_iter().collect();
                    [first].into_iter().chain(others).for_each(|request| self.take(request));
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self.store.close(),
            }
            let is_check_due = self.checked.elapsed() >= CHECK_EVERY;
            if is_check_due || !self.store.is_journal_failing() {
                self.commit();
            }
            if is_check_due || self.store.problem().is_none() != self.health.writable {
                self.check();
            }
            is_busy = self.store.step();
            while is_busy && self.store.is_behind() {
                is_busy = self.store.step();
            }
        }
    }

    fn idle_time(&self) -> Duration {
        let check = CHECK_EVERY.saturating_sub(self.checked.elapsed());
        self.time_to_sync().filter(|_| !self.store.is_journal_failing()).map_or(check, |sync| sync.min(check))
    }

    fn time_to_sync(&self) -> Option<Duration> {
        Some(self.sync_interval.unwrap_or(LAZY_SYNC).saturating_sub(self.unsynced_since?.elapsed()))
    }

    fn take(&mut self, request: Request) {
        match request {
            Request::Store(batch, wall) => {
                self.unsynced_bytes += batch.changes.len();
                let is_urgent = batch.awaited || self.unsynced_bytes >= LAZY_BYTES;
                self.is_awaited |= is_urgent && self.sync_interval.is_none();
                self.store.apply(batch, wall);
            }
            Request::Sync => self.is_awaited = true,
            Request::Run(work) => work(&mut self.store),
            Request::Load(load) => match self.store.load(&load) {
                Ok(loaded) => (self.report)(Input::Loaded(loaded)),
                Err(error) => {
                    if self.failed_loads.is_empty() {
                        let line = format!("Store: cannot read a queue: {error}. Trying again.");
                        self.store.log(Level::Error, line);
                    }
                    self.failed_loads.push(load);
                }
            },
        }
    }

    fn commit(&mut self) {
        let is_due = self.is_awaited || self.time_to_sync() == Some(Duration::ZERO);
        let Ok(last) = (if is_due { self.sync() } else { self.store.write() }) else { return };
        if self.store.is_synced() {
            (self.is_awaited, self.unsynced_bytes, self.unsynced_since) = (false, 0, None);
        } else {
            self.unsynced_since.get_or_insert_with(Instant::now);
        }
        if last > self.reported && (self.store.is_synced() || self.sync_interval.is_some()) {
            self.reported = last;
            (self.report)(Input::Stored(last));
        }
    }

    fn sync(&mut self) -> io::Result<u64> {
        let (start, has_work) = (Instant::now(), !self.store.is_synced());
        let outcome = self.store.sync();
        if has_work {
            self.usage.last_sync = start.elapsed();
            self.usage.sync_time += self.usage.last_sync;
            self.usage.syncs += 1;
        }
        outcome
    }

    fn check(&mut self) {
        self.checked = Instant::now();
        let health = self.store.health();
        if std::mem::replace(&mut self.health, health) != health {
            (self.report)(Input::StoreHealth(health));
        }
        self.usage.bytes = self.store.files().total_bytes();
        self.usage.queued_bytes = self.store.queued_bytes();
        if std::mem::replace(&mut self.reported_usage, self.usage) != self.usage {
            (self.report)(Input::StoreUsage(self.usage));
        }
        for Load { ticket, positions, .. } in self.failed_loads.drain(..) {
            (self.report)(Input::Loaded(Loaded { ticket, items: Vec::new(), next: positions.start }));
        }
    }
}
