//! The broker's store on NOR flash. `docs/store-format.md` has its format.
//!
//! Batches are appended to a log in one half of the flash. When that half is full, what is still live is copied to the
//! other, and the log goes on there. The old half is not touched until the new one has a batch of its own, so a power cut
//! always leaves one whole log. Each half is erased from end to end in its turn, which levels the wear.

mod contents;
mod index;
mod log;
mod sectors;

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::fmt;

use embedded_storage_async::nor_flash::NorFlash;
use hikyaku_core::store::{Batch, Change, ChangeWriter, Health, Load, Loaded, QueueSummary, changes};
use hikyaku_core::{Input, Instant};

use self::contents::{Contents, Pass};
use self::log::Log;
use self::sectors::{Half, Sectors};

/// A copy is written in records of about this size, so that damage takes little and reading needs little RAM.
const COPY_RECORD_LEN: usize = 512;

/// Why a flash cannot be used. Nothing has been written to it. Damage is never a reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenError {
    /// Half of it is less than twice `memory_limit` and one sector.
    TooSmall,
    /// A later release has written to it.
    UnknownFormat,
    /// It holds a store that was made for another size of flash, sector or word.
    OtherLayout,
}

impl fmt::Display for OpenError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::TooSmall => "the flash is too small for memory_limit",
            Self::UnknownFormat => "the flash holds a store of a later format",
            Self::OtherLayout => "the flash holds a store of another size",
        })
    }
}

impl core::error::Error for OpenError {}

/// Why a batch has not been written yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteError {
    /// The flash reports errors, or does not hold what was written.
    Flash,
    /// There is no room for it.
    Full,
}

/// What the broker asks of its store.
#[derive(Debug)]
pub enum Job {
    /// From [`Action::Store`](hikyaku_core::Action::Store).
    Store(Batch),
    /// From [`Action::Load`](hikyaku_core::Action::Load).
    Load(Load),
}

/// A store that keeps the rules of [`hikyaku_core::store`]. [`Broker::with_flash`](crate::Broker::with_flash) makes and
/// runs one, and a driver of your own can too.
pub struct FlashStore<F> {
    sectors: Sectors<F>,
    contents: Contents,
    seed: u64,
    /// The highest generation that any sector may have.
    last_generation: u32,
    /// The live bytes at which publishers must wait. The rest of a half is for what the broker writes in order to drain.
    limit: u32,
    /// At least the bytes that a copy would take.
    live: u32,
    /// The largest record that has anything live, and so the most that removing one key or item can free.
    largest: u32,
    /// At least the bytes that have been freed since `live` was measured.
    freed: u32,
    is_full: bool,
    /// The records that the last whole pass could not read.
    damaged: u32,
    /// What the broker was last told.
    is_writable: bool,
}

impl<F: NorFlash> FlashStore<F> {
    /// Opens the store that takes up all of `flash`, and writes nothing. A flash with anything else on it is taken for an
    /// empty store. `seed` should be random.
    pub async fn open(flash: F, memory_limit: usize, seed: u64) -> Result<Self, OpenError> {
        let mut sectors = Sectors::new(flash);
        // A sector that fails must not take the room that draining needs.
        let usable = sectors.end().saturating_sub(Sectors::<F>::BODY);
        if (usable as usize) / 2 < memory_limit.max(1) {
            return Err(OpenError::TooSmall);
        }
        // Each half's latest generation, and the number of sectors that it has reached.
        let mut halves = [false, true].map(|is_second| (Half { is_second, generation: 0 }, 0));
        for (half, used) in &mut halves {
            for sector in 0..sectors.count() {
                if let Some(header) = sectors.header(*half, sector).await?
                    && header.generation >= half.generation
                {
                    (half.generation, *used) = (header.generation, sector + 1);
                }
            }
        }
        if halves[1].0.generation > halves[0].0.generation {
            halves.reverse();
        }
        let last_generation = halves[0].0.generation.saturating_add(1);
        let mut contents =
            Contents::empty(Half { is_second: false, generation: last_generation }, seed, Instant::default());
        for (half, used) in halves {
            let found = Contents::read(&mut sectors, half, used, seed).await;
            if found.is_committed {
                contents = found;
                break;
            }
        }
        let limit = usable - (usable / 8).max(memory_limit as u32);
        let mut store = Self {
            sectors,
            contents,
            seed,
            last_generation,
            limit,
            live: 0,
            largest: 0,
            freed: 0,
            is_full: false,
            damaged: 0,
            is_writable: true,
        };
        _ = store.copy(None).await;
        store.is_writable = !store.is_full;
        Ok(store)
    }

    /// Gives `record` every key with its value, and returns the queues. These are what a
    /// [`Recovery`](hikyaku_core::Recovery) needs, with the [`time`](Self::time) and the [`health`](Self::health).
    pub async fn recover(&mut self, record: &mut dyn FnMut(&[u8], &[u8])) -> Vec<QueueSummary> {
        let empty =
            |it: &index::Queue| QueueSummary { queue: it.id, positions: it.end..it.end, len: 0, bytes: 0 };
        let mut queues: Vec<_> = self.contents.index.queues().iter().map(empty).collect();
        let mut visit = |change: Change<'_>| match change {
            Change::Put { key, value } => record(key, value),
            Change::Push { queue, position, message, .. }
                if let Some(summary) = queues.iter_mut().find(|summary| summary.queue == queue) =>
            {
                summary.positions.start = summary.positions.start.min(position);
                summary.len += 1;
                summary.bytes += message.len() as u64;
            }
            _ => {}
        };
        let pass = &mut Pass::default();
        while self.contents.visit_next(&mut self.sectors, pass, &mut visit).await.is_some() {}
        queues
    }

    /// The time of the last batch. The broker's clock must go on from a later one.
    pub fn time(&self) -> Instant {
        self.contents.time
    }

    /// Its condition. Bridges, clients and dead letters each have a share of `room`, and those shares add up to 1.75.
    /// So it is half of what the store takes.
    pub fn health(&self) -> Health {
        Health { room: (self.limit / 2).into(), writable: self.is_writable }
    }

    /// How many records of the log have been found damaged. The last one cannot be told from one that a power cut has
    /// torn, and is not counted.
    pub fn damaged(&self) -> u32 {
        self.damaged
    }

    /// The most heap that its index takes. During a copy there are two.
    pub fn memory_used(&self) -> usize {
        2 * self.contents.index.bytes()
    }

    /// Does the jobs in order until none is left, and reports what is to be fed to the broker. More may be added meanwhile.
    ///
    /// After an error the batch is still first among the jobs: wait, longer each time, and call this again.
    pub async fn work(
        &mut self,
        jobs: &RefCell<VecDeque<Job>>,
        report: &mut dyn FnMut(Input<'static>),
    ) -> Result<(), WriteError> {
        loop {
            let Some(job) = jobs.borrow_mut().pop_front() else { return Ok(()) };
            let batch = match job {
                Job::Store(batch) => batch,
                Job::Load(load) => {
                    report(Input::Loaded(self.load(&load).await));
                    continue;
                }
            };
            let outcome = self.write(&batch).await;
            if outcome.is_ok() {
                report(Input::Stored(batch.number));
            }
            if self.is_writable != (outcome.is_ok() && !self.is_full) {
                self.is_writable = !self.is_writable;
                report(Input::StoreHealth(self.health()));
            }
            if outcome.is_err() {
                jobs.borrow_mut().push_front(Job::Store(batch));
                put_off_loads(jobs, report);
                return outcome;
            }
        }
    }

    /// Answers a load at once.
    pub async fn load(&mut self, load: &Load) -> Loaded {
        self.contents.load(&mut self.sectors, load).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<(), WriteError> {
        let size = Log::size_of::<F>(batch.changes.len());
        while let Err(error) = self.contents.append(&mut self.sectors, true, batch.time, &batch.changes).await
        {
            // Until this half has a batch, the other is the only whole log, and must not be written over.
            if !self.contents.is_committed {
                return Err(error);
            }
            self.last_generation = self.last_generation.saturating_add(1);
            let half =
                Half { is_second: !self.contents.log.half.is_second, generation: self.last_generation };
            let mut copy = Contents::empty(half, self.seed, self.contents.time);
            self.copy(Some(&mut copy)).await?;
            // Failed writes may have used up the room. Once this copy has been offered a batch, it cannot be made again.
            if copy.log.room(&self.sectors) < size {
                return Err(WriteError::Full);
            }
            (self.contents, self.damaged) = (copy, 0);
        }
        (self.live, self.largest) = (self.live + size, self.largest.max(size));
        self.freed = self.freed.saturating_add(removals(&batch.changes).saturating_mul(self.largest));
        // Measuring reads the whole log, so it waits until the answer may differ by the margin.
        let is_due = if self.is_full { self.freed >= self.margin() } else { self.live > self.limit };
        if is_due {
            _ = self.copy(None).await;
        }
        Ok(())
    }

    fn margin(&self) -> u32 {
        self.limit / 16
    }

    /// Measures what is live, and copies it if there is a target.
    async fn copy(&mut self, mut target: Option<&mut Contents>) -> Result<(), WriteError> {
        let (mut pass, mut writer, mut live) = (Pass::default(), ChangeWriter::default(), 0);
        let (mut largest, mut has_more) = (0, true);
        while has_more {
            let visit = &mut |change: Change<'_>| writer.write(change);
            has_more = self.contents.visit_next(&mut self.sectors, &mut pass, visit).await.is_some();
            if writer.len() >= if has_more { COPY_RECORD_LEN } else { 1 } {
                let changes = writer.finish();
                let size = Log::size_of::<F>(changes.len());
                (live, largest) = (live + size, size.max(largest));
                if let Some(target) = &mut target {
                    target.append(&mut self.sectors, false, self.contents.time, &changes).await?;
                }
            }
        }
        (self.live, self.largest, self.freed) = (live, largest, 0);
        self.is_full = live > self.limit - self.margin();
        // Reading may have failed only for a moment. A copy leaves records behind only if two passes have missed as many.
        let damaged = self.contents.log.end().serial - pass.records;
        let is_confirmed = core::mem::replace(&mut self.damaged, damaged) == damaged;
        if is_confirmed || damaged == 0 { Ok(()) } else { Err(WriteError::Flash) }
    }
}

/// The most keys and items that a batch can remove or replace.
fn removals(batch: &[u8]) -> u32 {
    let count = |change| match change {
        Change::Push { .. } => 0,
        Change::Put { .. } | Change::Delete { .. } => 1,
        Change::Settle { positions, .. } => (positions.end - positions.start).try_into().unwrap_or(u32::MAX),
        Change::Clear { .. } => u32::MAX,
    };
    changes(batch).flatten().map(count).fold(0, u32::saturating_add)
}

/// Answers the loads that wait behind a batch with nothing, so that the broker asks again.
fn put_off_loads(jobs: &RefCell<VecDeque<Job>>, report: &mut dyn FnMut(Input<'static>)) {
    let mut answers = Vec::new();
    jobs.borrow_mut().retain(|job| {
        let Job::Load(load) = job else { return true };
        answers.push(Loaded { ticket: load.ticket, items: Vec::new(), next: load.positions.start });
        false
    });
    answers.into_iter().for_each(|answer| report(Input::Loaded(answer)));
}
