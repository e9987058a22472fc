//! The rows that some batches add, change and delete.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;

use hikyaku_core::store::{Change, changes};
use rangemap::RangeSet;
use sha2::{Digest, Sha256};

use super::connection::{Connection, Parameters};
use super::error::Result;
use super::queues::{Garbage, Queue, Queues, bigint};
use super::run::{Entry, RUN_BYTES, Run};

/// A message for several queues is stored once if that saves this many bytes, as the core assumes.
const SHARED_SAVING: usize = 16 << 10;

const PUT_RECORDS: &str = "INSERT INTO hikyaku_records
    SELECT $1, * FROM unnest($2::bytea[], $3::bytea[], $4::bytea[])
    ON CONFLICT (store, key_hash) DO UPDATE SET value = excluded.value";
const DELETE_RECORDS: &str = "DELETE FROM hikyaku_records WHERE store = $1 AND key_hash = ANY ($2)";
const PUT_QUEUES: &str = "INSERT INTO hikyaku_queues
    SELECT $1, * FROM unnest($2::bigint[], $3::bigint[], $4::bigint[], $5::bytea[])
    ON CONFLICT (store, queue) DO UPDATE
    SET generation = excluded.generation, next_position = excluded.next_position, unsettled = excluded.unsettled";
const DELETE_QUEUES: &str = "DELETE FROM hikyaku_queues WHERE store = $1 AND queue = ANY ($2)";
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
    /// A queue's number, generation, next position and unsettled positions.
    queues: Vec<(i64, i64, i64, Vec<u8>)>,
    deleted_queues: Vec<i64>,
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
        let Self { records, deleted_records, queues, deleted_queues, runs, shared } = self;
        records.len()
            + deleted_records.len()
            + queues.len()
            + deleted_queues.len()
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
        let Self { records, deleted_records, queues, deleted_queues, runs, shared } = self;
        let statements: [(usize, _, Parameters<'_>); 6] = [
            (records.len(), PUT_RECORDS, columns!(records, |it| &it.0, &it.1, &it.2)),
            (deleted_records.len(), DELETE_RECORDS, &[&store, deleted_records]),
            (queues.len(), PUT_QUEUES, columns!(queues, |it| it.0, it.1, it.2, &it.3)),
            (deleted_queues.len(), DELETE_QUEUES, &[&store, deleted_queues]),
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

/// What the batches did to a queue's present generation.
#[derive(Default)]
struct Touched {
    /// A position, a label, and an index into the messages.
    pushed: Vec<(u64, u32, usize)>,
    settled: RangeSet<u64>,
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
        let Some(first) = queue.first_in(positions.clone()) else { return };
        let touched = self.touched.entry(number).or_default();
        touched.settled.insert(first..positions.end.min(queue.next_position));
        queue.unsettled.remove(positions);
        if queue.unsettled.is_empty() {
            let from = std::mem::take(touched).settled.first().map_or(0, |range| range.start);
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
            let Some(queue) = self.queues.get(&number) else {
                rows.deleted_queues.push(number.cast_signed());
                continue;
            };
            let (generation, next_position) = (queue.generation, bigint(queue.next_position));
            rows.queues.push((number.cast_signed(), generation, next_position, queue.encode_unsettled()));
            touched.pushed.retain(|(position, ..)| queue.unsettled.contains(position));
            touched.pushed.iter().for_each(|&(.., message)| self.messages[message].users += 1);
            for positions in queue.unsettled.gaps(&(0..queue.next_position)) {
                let from = touched.settled.overlapping(&positions).next().map(|settled| settled.start);
                self.garbage.extend(from.map(|from| Garbage { generation, positions, from }));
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
                if rows.runs.last().is_none_or(|run| run.generation != generation || run.bytes >= RUN_BYTES) {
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
