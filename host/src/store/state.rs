//! The store as its driver sees it. It has no thread and no clock.

use std::io;
use std::time::SystemTime;

use hikyaku_core::log::Level;
use hikyaku_core::store::{Batch, Health, Load, Loaded, QueueSummary};
use hikyaku_core::{Broker, Config, Instant, Recovery};

use super::clock::Timestamp;
use super::compaction::Compaction;
use super::disk::{Disk, is_full};
use super::files::{Files, Log};
use super::journal::{Persist, Subject};
use super::name::Kind;
use super::parts::Parts;
use super::table::{MergedRows, key_rows, row_size};
use super::{Error, Options, recovery};

/// Keys and queues on a disk, under the rules of [`hikyaku_core::store`].
///
/// It does nothing unless it is called, and the same calls give the same files. Its driver
/// [applies](Self::apply) batches, [syncs](Self::sync), takes a [step](Self::step) between syncs, and
/// asks for its [health](Self::health) about once a second.
pub struct Store {
    parts: Parts,
    compaction: Compaction,
    /// The number of the last batch.
    applied: u64,
    /// As last reported.
    health: Health,
}

impl Store {
    /// Opens the store on a disk, which may be empty. Damage is logged, and is not an error.
    #[doc(hidden)]
    pub fn open(disk: impl Disk + 'static, options: Options, log: Log) -> Result<Self, Error> {
        let mut store = Self::read(Box::new(disk), options, log)?;
        store.start_writing()?;
        Ok(store)
    }

    /// Reads the index and the journals, and changes nothing on the disk.
    pub(super) fn read(disk: Box<dyn Disk>, options: Options, log: Log) -> Result<Self, Error> {
        let (parts, has_missing_files) = recovery::read(Files::new(disk, log), options)?;
        let last_spill_file = parts.queues.index().last_file().max(parts.files.last_number(Kind::Spill));
        let mut compaction = Compaction::new(last_spill_file);
        if has_missing_files {
            compaction.merge_all();
        }
        Ok(Self { parts, compaction, applied: 0, health: Health { room: 0, writable: true } })
    }

    /// Begins a new journal and a checkpoint. No file from an earlier start is ever appended to.
    pub(super) fn start_writing(&mut self) -> io::Result<()> {
        let files = &self.parts.files;
        // After a kill the last journal may be only in the system's cache. The next one will say that it is synced.
        if let Some(last) = files.newest(Kind::Journal) {
            files.disk().reopen(&last.to_string())?.sync()?;
        }
        if files.count() > 0 {
            // The name of a new file may be only in the cache too, and the files that it replaces are about to go.
            files.disk().sync()?;
            self.compaction.begin_checkpoint(&mut self.parts);
        }
        self.parts.files.remove_unfinished()?;
        self.parts.space.remove_strays(&self.parts.files);
        // A full disk does not stop the start. Any other error does, and the caller logs it.
        match self.parts.journal.persist(&mut self.parts.files, Persist::Sync) {
            Err(error) if !is_full(&error) => return Err(error),
            _ => drop(self.sync()),
        }
        self.compaction.repair(&mut self.parts);
        self.health();
        Ok(())
    }

    /// Makes the broker whose state this store holds.
    pub fn recover(&mut self, config: Config, seed: u64, now: Instant) -> io::Result<Broker> {
        let (queues, mut unreadable) = (self.queues()?, 0);
        let mut recovery = Recovery::new(config, seed, now, self.health());
        self.records(|key, value| unreadable += u64::from(recovery.record(key, value).is_err()))?;
        // Damage can bring back the messages of a deleted queue, so no new queue may get its number.
        let highest = self.parts.queues.highest();
        if queues.last().map_or(0, |last| last.queue) < highest {
            recovery.queue(QueueSummary { queue: highest, positions: 0..0, len: 0, bytes: 0 });
        }
        for summary in queues {
            let shared = self.parts.queues.shared_items(summary.queue, self.parts.space.options().sharing());
            recovery.shared(summary.queue, summary.bytes / summary.len.max(1) * shared);
            recovery.queue(summary);
        }
        if unreadable > 0 {
            self.log(Level::Error, format!("Store: {unreadable} records make no sense, and are ignored."));
        }
        self.compaction.repair(&mut self.parts);
        Ok(recovery.finish())
    }

    /// The time from which the broker's clock goes on, given the wall clock now.
    pub fn resume_time(&self, wall: SystemTime) -> Instant {
        self.stamp().resume(wall)
    }

    /// Takes a batch, with the wall clock's reading at its [time](Batch::time). Loads see it at once.
    pub fn apply(&mut self, batch: Batch, wall: SystemTime) {
        self.applied = batch.number;
        self.parts.journal.set_stamp(Timestamp::new(batch.time, wall));
        self.apply_changes(batch.changes);
    }

    /// Takes changes that do not come from a broker, and so leave its clock as it is.
    pub(super) fn apply_changes(&mut self, changes: Vec<u8>) {
        self.parts.record(Subject::Broker, changes.into());
    }

    /// Writes every batch, so that it survives a crash but perhaps not a power cut, and returns the number of
    /// the last. After an error nothing is lost: call it again later.
    pub fn write(&mut self) -> io::Result<u64> {
        self.compaction.persist(&mut self.parts, Persist::Write).map(|()| self.applied)
    }

    /// Like [`write`](Self::write), but the batches survive a power cut too.
    pub fn sync(&mut self) -> io::Result<u64> {
        self.compaction.persist(&mut self.parts, Persist::Sync).map(|()| self.applied)
    }

    /// Whether every batch is synced.
    pub fn is_synced(&self) -> bool {
        self.parts.journal.is_synced()
    }

    /// Does a bounded piece of compaction, and says whether it is worth calling again at once.
    pub fn step(&mut self) -> bool {
        self.compaction.step(&mut self.parts)
    }

    /// Whether new batches should wait for a few steps, because they come faster than a checkpoint can move
    /// them out of memory.
    pub fn is_behind(&self) -> bool {
        self.compaction.is_behind(&self.parts)
    }

    /// Answers a load. An error is one that may pass, such as a lack of file descriptors. Damage is only logged.
    pub fn load(&mut self, load: &Load) -> io::Result<Loaded> {
        self.parts.queues.load(&mut self.parts.files, load)
    }

    /// Every queue that holds something.
    pub fn queues(&mut self) -> io::Result<Vec<QueueSummary>> {
        self.parts.queues.summaries(&mut self.parts.files)
    }

    /// Reads every run, so that any damage to the spill files is logged.
    #[cfg(feature = "program")]
    pub(super) fn read_all_runs(&mut self) -> io::Result<()> {
        self.parts.queues.read_runs(&mut self.parts.files, |_| true)
    }

    /// About how many bytes the unsettled items of all queues take in spill files, or will once they are there.
    /// A shared message counts once.
    pub fn queued_bytes(&self) -> u64 {
        let Parts { queues, space, .. } = &self.parts;
        queues.index().live_bytes().values().sum::<u64>()
            + queues.memtable().spill_bytes(space.options().sharing())
    }

    /// Reads every key with its value.
    pub fn records(&mut self, mut each: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        const PROGRESS_EVERY: u64 = 250_000;
        let Parts { files, keys, space, .. } = &mut self.parts;
        let (tables, sizes): (Vec<_>, Vec<_>) = files.of(Kind::Table).unzip();
        let mut rows = MergedRows::of_tables(files, &tables)?;
        let (mut total, mut count, mut live) = (sizes.iter().sum::<u64>(), 0, 0);
        for newer in self.compaction.unwritten_keys().into_iter().chain([key_rows(keys.clone())]) {
            total += newer.iter().map(row_size).sum::<u64>();
            rows.add_keys(newer);
        }
        while let Some(row) = rows.next(files)? {
            live += if row.1.is_some() { row_size(&row) } else { 0 };
            let ((Subject::Broker, key), Some(value)) = row else { continue };
            each(&key, &value);
            count += 1;
            if count % PROGRESS_EVERY == 0 {
                let percent = (100 * rows.consumed() / total).min(100);
                files.log(Level::Information, format!("Store: {count} records read ({percent}%)."));
            }
        }
        // Deletions are small, so by themselves they would take long to cause the merge that frees their room.
        if total > 2 * live + space.options().journal_bytes {
            self.compaction.merge_all();
        }
        Ok(())
    }

    /// Checks the disk, and lets whatever has failed be tried again.
    pub fn health(&mut self) -> Health {
        self.compaction.resume();
        let Parts { files, space, journal, .. } = &mut self.parts;
        files.check_folder();
        journal.verify(files);
        space.replenish(files);
        if let Ok(free) = files.disk().free_bytes() {
            // New messages need the last of the room more than a backup does.
            if free < space.options().reserve_bytes() || !space.has_reserve() {
                files.unpin_all();
            }
            let room = free.saturating_add(files.total_bytes()) / 2;
            // Small changes are not worth reporting.
            if room.abs_diff(self.health.room) > self.health.room / 256 {
                self.health.room = room;
            }
        }
        match (self.health.writable, self.problem()) {
            (true, Some(problem)) => {
                let line = format!("Store: {problem}. New messages that need the disk have to wait.");
                self.log(Level::Error, line);
            }
            (false, None) => self.log(Level::Warning, "Store: storing has resumed.".into()),
            _ => {}
        }
        self.health.writable = self.problem().is_none();
        self.health
    }

    /// Why it cannot take new messages, if it cannot.
    pub(super) fn problem(&self) -> Option<&'static str> {
        if self.parts.files.is_incomplete() {
            Some("its files are not all there")
        } else if !self.parts.space.has_reserve() {
            Some("the disk is full")
        } else {
            (self.is_journal_failing() || self.compaction.is_failing()).then_some("writing fails")
        }
    }

    pub(super) fn is_journal_failing(&self) -> bool {
        self.parts.journal.is_failing()
    }

    /// The number of the last batch, and the health that was last reported.
    pub(super) fn progress(&self) -> (u64, Health) {
        (self.applied, self.health)
    }

    /// The two clocks at the last batch.
    pub(super) fn stamp(&self) -> Timestamp {
        self.parts.journal.stamp()
    }

    pub(super) fn files(&self) -> &Files {
        &self.parts.files
    }

    #[cfg(feature = "program")]
    pub(super) fn pin_files(&mut self) -> super::files::Pinned {
        self.parts.files.pin()
    }

    pub(super) fn log(&self, level: Level, line: String) {
        self.parts.files.log(level, line);
    }

    /// Syncs, and begins an empty journal whose header says where the last one ends. If that one later loses
    /// its end, the next start can then tell that this is damage and not a power cut.
    pub fn close(mut self) -> io::Result<()> {
        self.sync().or_else(|_| self.sync())?;
        self.parts.journal.end_file();
        // No data depends on the new journal.
        let _ = self.parts.journal.persist(&mut self.parts.files, Persist::Sync);
        Ok(())
    }
}
