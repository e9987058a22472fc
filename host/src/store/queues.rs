//! Where each queue's unsettled items are: its older ones in runs, its newer ones still in memory.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::iter::once;
use std::ops::Range;

use bytes::Bytes;
use hikyaku_core::log::Level;
use hikyaku_core::store::{Item, Load, Loaded, QueueSummary};

use super::files::Files;
use super::index::{Index, IndexRow};
use super::item::{Body, Items, StoredItem, take_fitting};
use super::memtable::Memtable;
use super::options::Sharing;
use super::run::{Run, RunKey};
use super::shared::{RefCounts, SHARED};

/// Every position.
pub const ALL: Range<u64> = 0..u64::MAX;

#[derive(Default)]
pub struct Queues {
    memtable: Memtable,
    index: Index,
    /// Counts the references in both of them.
    ref_counts: RefCounts,
    highest: u64,
    has_shrunk: bool,
}

impl Queues {
    pub fn new(highest: u64) -> Self {
        Self { highest, ..Self::default() }
    }

    /// The highest number of any queue that has ever had an item.
    pub fn highest(&self) -> u64 {
        self.highest
    }

    pub fn memtable(&self) -> &Memtable {
        &self.memtable
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    /// Whether a run has gone or lost items since this was last called, so that a spill file may be ready to go.
    pub fn take_has_shrunk(&mut self) -> bool {
        std::mem::take(&mut self.has_shrunk)
    }

    pub fn begin_checkpoint(&mut self) {
        self.memtable.begin_checkpoint();
    }

    pub fn take_index_changes(&mut self) -> Vec<IndexRow> {
        self.index.take_changes()
    }

    pub fn mark_shared(&mut self, number: u32, id: u64) {
        self.memtable.mark_shared(number, id, &mut self.ref_counts);
    }

    pub fn take_unused_messages(&mut self) -> Vec<Range<u64>> {
        self.ref_counts.take_unused()
    }

    /// Adds an item whose `message` is a part of `batch`.
    pub fn push(&mut self, queue: u64, position: u64, label: u32, batch: &Bytes, message: &[u8]) {
        self.highest = self.highest.max(queue);
        if self.memtable.last_position(queue).is_none_or(|last| last >= position) {
            // An item can be at or after this position only if the change that removed it was lost to damage.
            self.settle(queue, position..ALL.end);
        }
        self.memtable.push(queue, position, label, batch, message);
    }

    pub fn settle(&mut self, queue: u64, positions: Range<u64>) {
        if positions.is_empty() {
            return;
        }
        self.memtable.settle(queue, &positions, &mut self.ref_counts);
        while let Some((key, run)) = self.index.first_run(queue, &positions) {
            run.shared_ids(&positions).for_each(|ids| self.ref_counts.release(ids));
            self.has_shrunk |= self.index.settle(key, &positions);
        }
    }

    /// Adds a run, in place of whatever held its positions before.
    ///
    /// It may end in the middle of another run, as when a journal is replayed over a newer index. The rest of
    /// that run then becomes a run of its own.
    pub fn place(&mut self, key: RunKey, run: &Run) {
        let (queue, end) = (key.queue, run.span().end);
        let last = self.index.range(RunKey { queue, start: 0 }..RunKey { queue, start: end }).next_back();
        if let Some((key, rest)) = last.and_then(|(_, last)| last.cut_to(queue, once(end..ALL.end))) {
            self.place(key, &rest);
        }
        self.settle(queue, key.start..end);
        self.memtable.shrink(queue);
        run.shared_ids(&ALL).for_each(|ids| self.ref_counts.hold(ids));
        self.index.insert(key, run);
    }

    /// Places a run that a table has, and that the next table therefore need not repeat.
    pub fn place_from_table(&mut self, key: RunKey, run: &Run) {
        self.place(key, run);
        self.index.mark_unchanged(key);
    }

    /// Looks for shared messages that nothing refers to. A crash during a checkpoint can leave some.
    pub fn review_shared(&mut self) {
        let runs = self.index.range(RunKey::all_of(SHARED));
        self.ref_counts.review(runs.flat_map(|(_, run)| run.unsettled_in(&ALL).collect::<Vec<_>>()));
    }

    /// Reads some runs, only to find their damage.
    pub fn read_runs(&mut self, files: &mut Files, is_wanted: impl Fn(&Run) -> bool) -> io::Result<()> {
        let keys = self.index.range(..).filter(|(_, run)| is_wanted(run)).map(|(key, _)| key);
        Vec::from_iter(keys).into_iter().try_for_each(|key| self.read(files, key, ALL, u64::MAX).map(drop))
    }

    /// Reads the unsettled items in [a part](Run::read) of a run, until their messages exceed `room` bytes. Any
    /// that are lost to damage are logged and settled.
    pub fn read(&mut self, files: &mut Files, key: RunKey, part: Range<u64>, room: u64) -> io::Result<Items> {
        let (queue, Some(run)) = (key.queue, self.index.get_mut(key)) else { return Ok(Vec::new()) };
        let mut positions = part.start.max(run.span().start)..part.end.min(run.span().end);
        let items = run.read(files, queue, &mut positions, room)?;
        let expected: u64 = run.unsettled_in(&positions).map(|range| range.end - range.start).sum();
        let (lost, mut from) = (expected - items.len() as u64, positions.start);
        if lost > 0 {
            let whose = if queue == SHARED { "several queues".into() } else { format!("queue {queue}") };
            files.report_damage(run.file(), format_args!("{lost} messages of {whose} are lost"));
            for position in items.iter().map(|item| item.position).chain([positions.end]) {
                self.settle(queue, from..position);
                from = position.saturating_add(1);
            }
            self.has_shrunk = true;
        }
        Ok(items)
    }

    /// The messages of items that [continue](StoredItem::is_continued_by) each other. A lost one is `None`.
    fn messages(&mut self, files: &mut Files, items: &[StoredItem]) -> io::Result<Vec<Option<Bytes>>> {
        let first = match &items[0].body {
            Body::Own(message) => return Ok(vec![Some(message.clone())]),
            Body::Shared { id, .. } => *id,
        };
        let (mut ids, mut messages) = (first..first + items.len() as u64, vec![None; items.len()]);
        let bytes = items.iter().map(StoredItem::len).sum();
        while let Some((key, _)) = self.index.first_run(SHARED, &ids) {
            for StoredItem { position: id, body, .. } in self.read(files, key, ids.clone(), bytes)? {
                let index = (id - first) as usize;
                if let Body::Own(message) = body {
                    messages[index] = Some(message).filter(|it| it.len() as u64 == items[index].len());
                }
                ids.start = id + 1;
            }
        }
        Ok(messages)
    }

    /// The first of these positions at which a queue has an item, and its run if it is in one.
    fn first_item(&self, queue: u64, positions: &Range<u64>) -> Option<(u64, Option<RunKey>)> {
        match self.index.first_run(queue, positions) {
            Some((key, run)) => Some((run.unsettled_in(positions).next()?.start, Some(key))),
            None => Some((self.memtable.items(queue, positions.clone()).next()?.position, None)),
        }
    }

    /// Answers a load. It reads little more than it returns, however small the load and however long the runs.
    pub fn load(&mut self, files: &mut Files, load: &Load) -> io::Result<Loaded> {
        let (queue, max_bytes) = (load.queue, load.max_bytes as u64);
        let (mut left, mut items, mut bytes, mut lost) = (load.positions.clone(), Vec::new(), 0, 0);
        let next = loop {
            let Some((first, run)) = self.first_item(queue, &left) else { break left.end };
            let Some(room) = max_bytes.checked_sub(bytes) else { break first };
            let found = match run {
                Some(key) => self.read(files, key, first..left.end, room)?,
                None => take_fitting(&mut self.memtable.items(queue, first..left.end).peekable(), room)
                    .unwrap_or_default(),
            };
            let mut total = bytes;
            let fitting = found.iter().take_while(|item| {
                total += item.len();
                total <= max_bytes
            });
            let (taken, rest) = found.split_at(fitting.count().max(items.is_empty().into()).min(found.len()));
            for range in taken.chunk_by(StoredItem::is_continued_by) {
                let messages = self.messages(files, range)?;
                for (&StoredItem { position, label, .. }, message) in range.iter().zip(messages) {
                    left.start = position + 1;
                    if let Some(message) = message {
                        bytes += message.len() as u64;
                        items.push(Item { position, label, message: message.to_vec() });
                    } else {
                        self.settle(queue, position..position + 1);
                        lost += 1;
                    }
                }
            }
            if let Some(item) = rest.first().filter(|_| !items.is_empty()) {
                break item.position;
            }
        };
        if lost > 0 {
            let line = format!("Store: {lost} messages of queue {queue} are lost with their shared copy.");
            files.log(Level::Error, line);
        }
        Ok(Loaded { ticket: load.ticket, items, next })
    }

    /// How many of a queue's items refer to shared messages, or are likely to after the next checkpoint.
    pub fn shared_items(&self, queue: u64, sharing: Sharing) -> u64 {
        let in_run =
            |(_, run): (_, Cow<'_, Run>)| run.shared_ids(&ALL).map(|ids| ids.end - ids.start).sum::<u64>();
        self.index.range(RunKey::all_of(queue)).map(in_run).sum::<u64>()
            + self.memtable.shared_items(queue, sharing)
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
        let keys = self.index.range(..RunKey { queue: SHARED, start: 0 }).map(|(key, _)| key);
        for key in keys.collect::<Vec<_>>() {
            let bytes = match self.index.get(key).and_then(|run| run.message_bytes()) {
                Some(bytes) => bytes,
                None => self.read(files, key, ALL, u64::MAX)?.iter().map(StoredItem::len).sum(),
            };
            if let Some(run) = self.index.get(key) {
                count(key.queue, run.span(), run.unsettled(), bytes);
            }
        }
        for (queue, item) in self.memtable.all() {
            count(queue, item.position..item.position + 1, 1, item.len());
        }
        Ok(summaries.into_values().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::super::frame::put_numbers;
    use super::*;

    /// A run with these positions unsettled, in the spill file with this number.
    fn run(file: u64, key: RunKey, unsettled: &Range<u64>) -> Run {
        let (mut value, Range { start, end }) = (Vec::new(), unsettled.clone());
        put_numbers(&mut value, [file, 0, 0, 100, 100, 0, 1, start, end - start]);
        Run::decode_row(&key.encode(), &value).unwrap().1
    }

    #[test]
    fn runs_stay_apart_in_whatever_order_they_are_placed() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut queues, mut files) = (Queues::default(), BTreeMap::new());
            for file in 1..40 {
                let start = random.u64(..30);
                let end = start + random.u64(1..12);
                files.retain(|position, _| !(start..end).contains(position));
                if random.u8(..3) == 0 {
                    queues.settle(1, start..end);
                } else {
                    let (key, unsettled) = (RunKey { queue: 1, start }, random.u64(start..end)..end);
                    queues.place(key, &run(file, key, &unsettled));
                    files.extend(unsettled.map(|position| (position, file)));
                }
                let runs: Vec<_> = queues.index.range(RunKey::all_of(1)).collect();
                assert!(runs.is_sorted_by(|(_, one), (next, _)| one.span().end <= next.start), "seed {seed}");
                for position in 0..42 {
                    let run = queues.index.first_run(1, &(position..position + 1));
                    let found = run.map(|(_, run)| run.file().number);
                    assert_eq!(found, files.get(&position).copied(), "seed {seed}, position {position}");
                }
            }
        }
    }
}
