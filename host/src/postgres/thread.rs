//! The store's thread while this hub is the active one.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, iter};

use hikyaku_core::Input;
use hikyaku_core::log::Level;
use hikyaku_core::status::StoreUsage;
use hikyaku_core::store::{Batch, Health, Load, Loaded};

use super::Error;
use super::error::Result;
use super::writer::Writer;
use crate::store::{Log, Request};

/// A commit takes no further batch once it has this many bytes.
const COMMIT_BYTES: usize = 1 << 20;
const CHECK_EVERY: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_millis(100);
/// How long a stop waits for a database that is away. Nothing that it then leaves unsaved has been acknowledged.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
/// A hub that has failed for this many leases gives the store up, though it can still renew its lease. The fault may be
/// its own, or it may be talking to a primary that has been cut off and replaced.
const FAILING_LEASES: u32 = 12;

enum Job {
    /// With the time at which it arrived.
    Store(Batch, Instant),
    Load(Load),
}

pub struct Worker<F> {
    writer: Writer,
    report: F,
    log: Log,
    jobs: VecDeque<Job>,
    /// The number of the last batch in the writer's pending commit, if that has any.
    committing: Option<u64>,
    /// When the first of the steps that have failed in a row did so.
    failing_since: Option<Instant>,
    health: Health,
    usage: StoreUsage,
    /// `None` if a check is due at once.
    checked: Option<Instant>,
}

impl<F: FnMut(Input<'static>)> Worker<F> {
    pub fn new(writer: Writer, health: Health, log: Log, report: F) -> Self {
        let (jobs, usage) = Default::default();
        Self {
            writer,
            report,
            log,
            jobs,
            committing: None,
            failing_since: None,
            health,
            usage,
            checked: None,
        }
    }

    /// Works until `requests` is closed. If the store is lost before that, it ends the lease's certainty and calls
    /// `wake`, so that the broker stops serving. It fails if a batch was left uncommitted.
    pub fn run(mut self, requests: &Receiver<Request>, wake: impl FnOnce()) -> (Writer, io::Result<()>) {
        let outcome = self.serve(requests).map_err(|error| {
            self.writer.certainty().end();
            (self.log)(Level::Error, format!("Store: {error}. This hub stops serving."));
            wake();
            requests.iter().for_each(drop);
            io::Error::other(error)
        });
        (self.writer, outcome)
    }

    fn serve(&mut self, requests: &Receiver<Request>) -> Result<()> {
        let (mut closed, patience) = (None, self.writer.settings().lease * FAILING_LEASES);
        let is_past = |start: Option<Instant>, time| start.is_some_and(|start| start.elapsed() >= time);
        while closed.is_none() || !self.jobs.is_empty() || self.committing.is_some() {
            let is_idle = self.jobs.is_empty() && !self.writer.has_work();
            match requests.recv_timeout(if is_idle { self.time_to_check() } else { Duration::ZERO }) {
                Ok(first) => {
                    iter::once(first).chain(requests.try_iter()).for_each(|request| self.take(request))
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => _ = closed.get_or_insert_with(Instant::now),
            }
            if self.writer.certainty().is_over() {
                return Err(Error::LeaseLost);
            }
            match self.step() {
                Ok(()) => self.succeeded(),
                Err(error @ (Error::Deposed | Error::LeaseLost)) => return Err(error),
                Err(error) if is_past(closed, STOP_PATIENCE) || is_past(self.failing_since, patience) => {
                    return Err(error);
                }
                Err(error) => self.failed(&error),
            }
        }
        Ok(())
    }

    fn take(&mut self, request: Request) {
        match request {
            Request::Store(batch, _) => self.jobs.push_back(Job::Store(batch, Instant::now())),
            Request::Load(load) => self.jobs.push_back(Job::Load(load)),
            // Every batch is committed as soon as it can be.
            Request::Sync => {}
            Request::Run(_) => unreachable!("the engine has work only for a store in files"),
        }
    }

    fn time_to_check(&self) -> Duration {
        self.checked.map_or(Duration::ZERO, |checked| CHECK_EVERY.saturating_sub(checked.elapsed()))
    }

    /// Commits the batches before the first load, and then answers the loads before the next batch.
    fn step(&mut self) -> Result<()> {
        if matches!(self.jobs.front(), Some(Job::Store(..))) || self.writer.has_work() {
            self.commit()?;
        }
        while let Some(Job::Load(load)) = self.jobs.front() {
            let loaded = self.writer.load(load)?;
            self.jobs.pop_front();
            (self.report)(Input::Loaded(loaded));
        }
        if self.time_to_check().is_zero() {
            self.usage.bytes = self.writer.check()?;
            self.checked = Some(Instant::now());
            if let Some(queued_bytes) = self.writer.queued_bytes() {
                (self.report)(Input::StoreUsage(StoreUsage { queued_bytes, ..self.usage }));
            }
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        let start = Instant::now();
        if !self.writer.is_pending() {
            let (mut batches, mut bytes) = (Vec::new(), 0);
            while let Some(Job::Store(batch, arrived)) =
                self.jobs.pop_front_if(|job| bytes < COMMIT_BYTES && matches!(job, Job::Store(..)))
            {
                bytes += batch.changes.len();
                batches.push((batch, arrived));
            }
            self.committing = batches.last().map(|(batch, _)| batch.number);
            let clock = batches.last().map(|(batch, arrived)| (batch.time, *arrived));
            self.writer.begin(batches.iter().map(|(batch, _)| &batch.changes[..]), clock);
        }
        self.writer.commit()?;
        self.usage.last_sync = start.elapsed();
        self.usage.sync_time += self.usage.last_sync;
        self.usage.syncs += 1;
        if let Some(number) = self.committing.take() {
            (self.report)(Input::Stored(number));
        }
        Ok(())
    }

    fn succeeded(&mut self) {
        self.failing_since = None;
        if !self.health.writable {
            (self.log)(Level::Warning, "Store: storing has resumed.".into());
            self.set_writable(true);
        }
    }

    fn failed(&mut self, error: &Error) {
        // One broken connection is no reason to turn clients away, as the next may work at once.
        if self.failing_since.is_none() {
            self.failing_since = Some(Instant::now());
            return (self.log)(Level::Warning, format!("Store: {error}. Connecting to the database again."));
        }
        if self.health.writable {
            (self.log)(
                Level::Error,
                format!("Store: {error}. New messages that need the database have to wait."),
            );
            self.set_writable(false);
        }
        std::thread::sleep(RETRY_EVERY);
        // An answer with no items, which ends where it began, makes the broker ask again.
        self.jobs.retain(|job| {
            let Job::Load(Load { ticket, positions, .. }) = job else { return true };
            (self.report)(Input::Loaded(Loaded {
                ticket: *ticket,
                items: Vec::new(),
                next: positions.start,
            }));
            false
        });
    }

    fn set_writable(&mut self, writable: bool) {
        self.health.writable = writable;
        (self.report)(Input::StoreHealth(self.health));
    }
}
