//! The rows that some batches add, change and delete.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;

use hikyaku_core::store::{Change, changes};
use rangemap::RangeSet;
use sha2::{Digest, Sha256};

use super::connection::{Connection, Parameters};
use super::error::Result;
use super::queues::{BLOCK, Garbage, Queue, Queues, bigint, blocks_of};
use super::run::{Entry, RUN_BYTES, Run};

/// A message for several queues is stored once if that saves this many bytes, as the core assumes.
const SHARED_SAVING: usize = 16 << 10;

const PUT_RECORDS: &str = "INSERT INTO hikyaku_records
    SELECT $1, * FROM unnest($2::bytea[], $3::bytea[], $4::bytea[])
    ON CONFLICT (store, key_hash) DO UPDATE SET value = excluded.value";
const DELETE_RECORDS: &str = "DELETE FROM hikyaku_records WHERE store = $1 AND key_hash = ANY ($2)";
const PUT_BLOCKS: &str = "INSERT INTO hikyaku_queues
    SELECT $1, * FROM unnest($2::bigint[], $3::bigint[], $4::bigint[], $5::bytea[])
    ON CONFLICT (store, queue, block) DO UPDATE SET generation = excluded.generation, unsettled = excluded.unsettled";
/// `OFFSET 0` keeps the planner from turning the join around and reading all the store's blocks.
const DELETE_BLOCKS: &str = "DELETE FROM hikyaku_queues WHERE ctid = ANY (ARRAY(
        SELECT found.ctid FROM unnest($2::bigint[], $3::bigint[]) AS gone (queue, block), LATERAL (
            SELECT ctid FROM hikyaku_queues WHERE store = $1 AND queue = gone.queue AND block = gone.block OFFSET 0
        ) AS found
    ))";
const ADD_RUNS: &str = "INSERT INTO hikyaku_runs
    SELECT $1, * FROM unnest($2::bigint[], $3::bigint[], $4::bigint[], $5::bigint[], $6::bytea[], $7::bytea[])";
const ADD_SHARED: &str =
    "INSERT INTO hikyaku_shared SELECT $1, * FROM unnest($2::bigint[], $3::integer[], $4::bytea[])";

/// The net effect of some batches. An item that they both push and settle is never written.
#[derive(Default)]
pub struct Rows {
    /// The hash of a key, the key and its value. A key can be longer than an index allows.
    records: Vec<(Vec<u8>, Vec<u8>, Vec<u8>)>,
    deleted_records: Vec<Vec<u8>>,
    /// A queue's number, the block's number, the queue's generation, and the block's unsettled positions.
    blocks: Vec<(i64, i64, i64, Vec<u8>)>,
    deleted_blocks: Vec<(i64, i64)>,
    runs: Vec<Run>,
    /// An id, the number of items that use the message, and the message.
    shared: Vec<(i64, i32, Vec<u8>)>,
}

impl Rows {
    /// Applies batches to `queues`, and says what that means for the tables. New ids follow `last_id`.
    pub fn new<'a>(
        batches: impl IntoIterator<Item = &'a [u8]>,
        queues: &mut Queues,
        last_id: &mut i64,
    ) -> (Self, Vec<Garbage>) {
        let mut builder = Builder {
            queues,
            last_id,
            records: BTreeMap::new(),
            touched: BTreeMap::new(),
            messages: Vec::new(),
            garbage: Vec::new(),
        };
        for change in batches.into_iter().flat_map(changes) {
            builder.apply(change.expect("a batch comes from a ChangeWriter"));
        }
        builder.finish()
    }

    pub fn count(&self) -> usize {
        let Self { records, deleted_records, blocks, deleted_blocks, runs, shared } = self;
        records.len()
            + deleted_records.len()
            + blocks.len()
            + deleted_blocks.len()
            + runs.len()
            + shared.len()
    }

    /// The bytes of messages that it adds to the queues.
    pub fn queued_bytes(&self) -> u64 {
        let own = self.runs.iter().map(|run| run.messages.len());
        own.chain(self.shared.iter().map(|(.., message)| message.len())).sum::<usize>() as u64
    }

    pub fn record_bytes(&self) -> u64 {
        self.records.iter().map(|(_, key, value)| (key.len() + value.len()) as u64).sum()
    }

    /// Writes the rows, inside the caller's transaction.
    pub fn write(&self, connection: &Connection, store: i32) -> Result<()> {
        /// One array for each column.
        macro_rules! columns {
            ($rows:expr, |$row:ident| $($column:expr),+) => {
                &[&store, $(&Vec::from_iter($rows.iter().map(|$row| $column))),+]
            };
        }
        let Self { records, deleted_records, blocks, deleted_blocks, runs, shared } = self;
        let statements: [(usize, _, Parameters<'_>); 6] = [
            (records.len(), PUT_RECORDS, columns!(records, |it| &it.0, &it.1, &it.2)),
            (deleted_records.len(), DELETE_RECORDS, &[&store, deleted_records]),
            (blocks.len(), PUT_BLOCKS, columns!(blocks, |it| it.0, it.1, it.2, &it.3)),
            (deleted_blocks.len(), DELETE_BLOCKS, columns!(deleted_blocks, |it| it.0, it.1)),
            (shared.len(), ADD_SHARED, columns!(shared, |it| it.0, it.1, &it.2)),
            (
                runs.len(),
                ADD_RUNS,
                columns!(
                    runs,
                    |it| it.generation,
                    bigint(it.last),
                    bigint(it.first),
                    bigint(it.bytes),
                    &it.items,
                    &it.messages
                ),
            ),
        ];
        let needed = statements.into_iter().filter(|(rows, ..)| *rows > 0);
        connection.pipeline(&Vec::from_iter(needed.map(|(_, sql, parameters)| (sql, parameters))))
    }
}

struct Builder<'a, 'b> {
    queues: &'b mut Queues,
    last_id: &'b mut i64,
    records: BTreeMap<&'a [u8], Option<&'a [u8]>>,
    touched: BTreeMap<u64, Touched>,
    messages: Vec<Message<'a>>,
    garbage: Vec<Garbage>,
}

/// What the batches did to a queue.
#[derive(Default)]
struct Touched {
    /// A position in its present generation, a label, and an index into the messages.
    pushed: Vec<(u64, u32, usize)>,
    /// Positions in its present generation.
    settled: RangeSet<u64>,
    /// The blocks whose rows have changed, in any generation.
    blocks: RangeSet<u64>,
}

impl Touched {
    /// The holes that the batches have made or widened.
    fn garbage_in(&self, queue: &Queue) -> Vec<Garbage> {
        let mut garbage = Vec::new();
        for blocks in self.blocks.iter() {
            // Later commits may add runs from the next position on, before this garbage has been deleted.
            let [start, end] =
                [blocks.start, blocks.end].map(|it| it.saturating_mul(BLOCK).min(queue.next_position));
            for positions in queue.unsettled.gaps(&(start..end)) {
                let from = self.settled.overlapping(&positions).next().map(|settled| settled.start);
                garbage.extend(from.map(|from| Garbage { generation: queue.generation, positions, from }));
            }
        }
        garbage
    }
}

struct Message<'a> {
    bytes: &'a [u8],
    /// How many unsettled items have it.
    users: usize,
    shared: Option<i64>,
}

impl<'a> Builder<'a, '_> {
    fn apply(&mut self, change: Change<'a>) {
        match change {
            Change::Put { key, value } => _ = self.records.insert(key, Some(value)),
            Change::Delete { key } => _ = self.records.insert(key, None),
            Change::Push { queue, position, label, message } => self.push(queue, position, label, message),
            Change::Settle { queue, positions } => self.settle(queue, positions),
            Change::Clear { queue } => self.settle(queue, 0..u64::MAX),
        }
    }

    fn push(&mut self, number: u64, position: u64, label: u32, bytes: &'a [u8]) {
        let queue = self.queues.entry(number).or_insert_with(|| Queue::new(next_id(self.last_id)));
        assert!(position >= queue.next_position, "the positions of a queue only go up");
        queue.next_position = position + 1;
        queue.unsettled.insert(position..position + 1);
        if !self.messages.last().is_some_and(|last| ptr::eq(last.bytes, bytes)) {
            self.messages.push(Message { bytes, users: 0, shared: None });
        }
        self.touched.entry(number).or_default().pushed.push((position, label, self.messages.len() - 1));
    }

    fn settle(&mut self, number: u64, positions: Range<u64>) {
        let Some(queue) = self.queues.get_mut(&number) else { return };
        let Some(first) = queue.unsettled_in(positions.clone()).next() else { return };
        let touched = self.touched.entry(number).or_default();
        touched.settled.insert(first.start..positions.end.min(queue.next_position));
        touched.blocks.extend(queue.unsettled_in(positions.clone()).map(blocks_of));
        queue.unsettled.remove(positions);
        if queue.unsettled.is_empty() {
            touched.pushed.clear();
            let from = std::mem::take(&mut touched.settled).first().map_or(0, |range| range.start);
            self.garbage.push(Garbage { from, ..Garbage::all_of(queue.generation) });
            self.queues.remove(&number);
        }
    }

    fn finish(mut self) -> (Rows, Vec<Garbage>) {
        let mut rows = Rows::default();
        for (key, value) in self.records {
            let hash = Sha256::digest(key).to_vec();
            match value {
                Some(value) => rows.records.push((hash, key.into(), value.into())),
                None => rows.deleted_records.push(hash),
            }
        }
        for (&number, touched) in &mut self.touched {
            let queue = self.queues.get(&number);
            if let Some(queue) = queue {
                touched.pushed.retain(|(position, ..)| queue.unsettled.contains(position));
                touched.pushed.iter().for_each(|&(.., message)| self.messages[message].users += 1);
                self.garbage.extend(touched.garbage_in(queue));
            }
            let pushed = touched.pushed.chunk_by(|one, other| one.0 / BLOCK == other.0 / BLOCK);
            touched.blocks.extend(pushed.map(|items| blocks_of(items[0].0..items[0].0 + 1)));
            for block in touched.blocks.iter().cloned().flatten() {
                let (number, row) =
                    (number.cast_signed(), queue.map(|it| (it.generation, it.encode_block(block))));
                match row.filter(|(_, unsettled)| !unsettled.is_empty()) {
                    Some((generation, unsettled)) => {
                        rows.blocks.push((number, bigint(block), generation, unsettled))
                    }
                    None => rows.deleted_blocks.push((number, bigint(block))),
                }
            }
        }
        for message in &mut self.messages {
            if message.bytes.len() * message.users.saturating_sub(1) >= SHARED_SAVING {
                let id = *message.shared.insert(next_id(self.last_id));
                rows.shared.push((id, message.users as i32, message.bytes.into()));
            }
        }
        for (number, touched) in &self.touched {
            for &(position, label, message) in &touched.pushed {
                let (generation, Message { bytes, shared, .. }) =
                    (self.queues[number].generation, &self.messages[message]);
                let takes_it = |run: &Run| {
                    run.generation == generation
                        && run.first / BLOCK == position / BLOCK
                        && run.bytes < RUN_BYTES
                };
                if !rows.runs.last().is_some_and(takes_it) {
                    rows.runs.push(Run { generation, ..Run::default() });
                }
                let run = rows.runs.last_mut().expect("there is one now");
                run.push(Entry { position, label, len: bytes.len() as u64, shared: *shared }, bytes);
            }
        }
        (rows, self.garbage)
    }
}

fn next_id(last_id: &mut i64) -> i64 {
    *last_id += 1;
    *last_id
}
