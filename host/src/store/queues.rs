//! Where each queue's unsettled items are: its older ones in runs, its newer ones still in memory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::ops::{Bound, Range};

use hikyaku_core::store::{Item, Load, Loaded, QueueSummary};

use super::files::Files;
use super::journal::Subject;
use super::name::Name;
use super::run::{Run, RunKey, Slot};
use super::table::Row;

/// Every position.
pub const ALL: Range<u64> = 0..u64::MAX;

#[derive(Default)]
pub struct Queues {
    /// Items that are in no run yet. Their messages point into the batches that brought them.
    pub recent: BTreeMap<u64, VecDeque<Slot>>,
    /// How many there are.
    pub recent_count: usize,
    /// The highest number of any queue that has ever had an item.
    pub highest: u64,
    /// How many checkpoints have begun.
    pub epoch: u32,
    /// The runs that have unsettled items. Those of a run all come before the next run's start.
    pub runs: BTreeMap<RunKey, Run>,
    /// The runs that have come, changed or gone since the last table was begun.
    pub changed: BTreeSet<RunKey>,
    /// The weight of the runs in each spill file that has any.
    pub in_use: BTreeMap<Name, u64>,
    /// Set when a run goes, as a spill file may then be ready to go too.
    pub has_shrunk: bool,
}

impl Queues {
    pub fn push(&mut self, queue: u64, slot: Slot) {
        self.recent_count += 1;
        self.highest = self.highest.max(queue);
        if let Some(slots) = self.recent.get_mut(&queue)
            && slots.back().is_some_and(|last| last.position < slot.position)
        {
            return slots.push_back(slot);
        }
        // Anything at or after this position is there only because damage took the change that removed it.
        self.settle(queue, slot.position..ALL.end);
        self.recent.entry(queue).or_default().push_back(slot);
    }

    pub fn settle(&mut self, queue: u64, positions: Range<u64>) {
        if positions.is_empty() {
            return;
        }
        if let Some(slots) = self.recent.get_mut(&queue) {
            self.recent_count -= slots.drain(indexes(slots, &positions)).len();
        }
        let mut from = positions.start;
        while let Some(key) = self.first_run(queue, from..positions.end) {
            let mut run = self.unlist(key).expect("it was just found");
            from = run.span().end;
            run.settle(&positions);
            match run.unsettled() {
                0 => self.has_shrunk = true,
                _ => self.list(key, run),
            }
        }
    }

    /// The first run with an unsettled item at one of these positions.
    fn first_run(&self, queue: u64, positions: Range<u64>) -> Option<RunKey> {
        if self.runs.is_empty() || positions.is_empty() {
            return None;
        }
        let key = |start| RunKey { queue, start };
        let before = self.runs.range(key(0)..key(positions.start)).next_back();
        let mut candidates =
            before.into_iter().chain(self.runs.range(key(positions.start)..key(positions.end)));
        candidates.find(|(_, run)| run.overlaps(&positions)).map(|(&key, _)| key)
    }

    /// A queue's runs, in order.
    pub fn runs_of(&self, queue: u64) -> impl DoubleEndedIterator<Item = (RunKey, &Run)> {
        let key = |start| RunKey { queue, start };
        self.runs.range(key(0)..=key(u64::MAX)).map(|(&key, run)| (key, run))
    }

    /// Lets a new run take the place of whatever held its items before.
    pub fn place(&mut self, key: RunKey, run: Run) {
        self.settle(key.queue, key.start..run.span().end);
        self.unlist(key);
        self.list(key, run);
    }

    fn list(&mut self, key: RunKey, run: Run) {
        *self.in_use.entry(run.file).or_default() += run.weight();
        self.changed.insert(key);
        self.runs.insert(key, run);
    }

    fn unlist(&mut self, key: RunKey) -> Option<Run> {
        let run = self.runs.remove(&key)?;
        self.changed.insert(key);
        let left = self.in_use.remove(&run.file)? - run.weight();
        self.in_use.extend((left > 0).then_some((run.file, left)));
        Some(run)
    }

    /// Makes all the items in memory old.
    pub fn begin_epoch(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        self.recent.retain(|_, slots| {
            slots.shrink_to(2 * slots.len());
            !slots.is_empty()
        });
    }

    /// The index's changes since this was last called.
    pub fn take_changes(&mut self) -> impl Iterator<Item = Row> {
        std::mem::take(&mut self.changed).into_iter().map(|key| self.row(key))
    }

    /// The whole index.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.runs.keys().map(|&key| self.row(key))
    }

    fn row(&self, key: RunKey) -> Row {
        ((Subject::Runs, key.encode().into()), self.runs.get(&key).map(|run| run.encode().into()))
    }

    /// Reads a run's unsettled items. Those that damage has taken are logged and forgotten.
    pub fn read(&mut self, files: &mut Files, key: RunKey) -> io::Result<Vec<Slot>> {
        let Some(run) = self.runs.get(&key) else { return Ok(Vec::new()) };
        let slots = run.read(files, key.queue)?;
        let (lost, Range { start: mut from, end }) = (run.unsettled() - slots.len() as u64, run.span());
        if lost > 0 {
            let queue = key.queue;
            files.report_damage(run.file, format_args!("{lost} messages of queue {queue} are lost"));
            for position in slots.iter().map(|slot| slot.position).chain([end]) {
                self.settle(queue, from..position);
                from = position.saturating_add(1);
            }
            self.has_shrunk = true;
        }
        Ok(slots)
    }

    pub fn load(&mut self, files: &mut Files, load: &Load) -> io::Result<Loaded> {
        let mut loaded = Loaded { ticket: load.ticket, items: Vec::new(), next: load.positions.end };
        let mut bytes = 0;
        let mut take = |slot: &Slot| {
            bytes += slot.message.len();
            let fits = bytes <= load.max_bytes || loaded.items.is_empty();
            let Slot { position, label, .. } = *slot;
            match fits {
                true => loaded.items.push(Item { position, label, message: slot.message.to_vec() }),
                false => loaded.next = position,
            }
            fits
        };
        let (mut left, mut has_room) = (load.positions.clone(), true);
        while has_room && let Some(key) = self.first_run(load.queue, left.clone()) {
            let after = self.runs[&key].span().end;
            let slots = self.read(files, key)?;
            has_room = slots.iter().filter(|slot| left.contains(&slot.position)).all(&mut take);
            left.start = after;
        }
        if let Some(slots) = self.recent.get(&load.queue).filter(|_| has_room && !left.is_empty()) {
            slots.range(indexes(slots, &left)).all(take);
        }
        Ok(loaded)
    }

    /// Every queue that holds something. Only runs that are partly settled have to be read.
    pub fn summaries(&mut self, files: &mut Files) -> io::Result<Vec<QueueSummary>> {
        let mut summaries = BTreeMap::new();
        let mut count = |queue, positions: Range<u64>, len, bytes| {
            let empty = QueueSummary { queue, positions: positions.clone(), len: 0, bytes: 0 };
            let summary = summaries.entry(queue).or_insert(empty);
            summary.positions.end = summary.positions.end.max(positions.end);
            summary.len += len;
            summary.bytes += bytes;
        };
        let mut after = Bound::Unbounded;
        while let Some((&key, run)) = self.runs.range((after, Bound::Unbounded)).next() {
            let bytes = match run.message_bytes() {
                Some(bytes) => bytes,
                None => self.read(files, key)?.iter().map(|slot| slot.message.len() as u64).sum(),
            };
            if let Some(run) = self.runs.get(&key) {
                count(key.queue, run.span(), run.unsettled(), bytes);
            }
            after = Bound::Excluded(key);
        }
        for (&queue, slots) in &self.recent {
            for slot in slots {
                count(queue, slot.position..slot.position + 1, 1, slot.message.len() as u64);
            }
        }
        Ok(summaries.into_values().collect())
    }
}

/// Where the items with these positions are.
fn indexes(slots: &VecDeque<Slot>, positions: &Range<u64>) -> Range<usize> {
    let index = |position| slots.partition_point(|slot| slot.position < position);
    index(positions.start)..index(positions.end)
}
