//! Reading a store: its row, its records and its queues.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use hikyaku_core::store::{Corrupt, Item, Load, Loaded, QueueSummary};

use super::Error;
use super::connection::{Connection, server_timeouts};
use super::error::Result;
use super::queues::{Garbage, Queue, Queues, bigint};
use super::run::entries;
use crate::store::{FORMAT, Timestamp};

/// A row of `hikyaku_stores`.
pub struct StoreRow {
    pub id: i32,
    pub token: i64,
    /// The last commit before the token was written.
    pub claimed_at_commit: i64,
    pub last_commit: i64,
    pub last_id: i64,
    /// The broker's clock at the last batch, and the database's clock at that moment.
    pub stamp: Timestamp,
    pub is_incomplete: bool,
    /// Whether the database may have gone back in time since the last commit.
    pub is_restored: bool,
    /// The database's clock now. It is the only wall clock in use, so the hubs' own clocks need not agree.
    pub now: SystemTime,
}

impl StoreRow {
    /// A store in a later format is an error.
    pub fn read(connection: &Connection, name: &str) -> Result<Option<Self>> {
        const READ: &str =
            "SELECT id, token, claimed_at_commit, last_commit, last_id, broker_time, wall_time,
            is_incomplete, clock_timestamp(), is_restored, format FROM hikyaku_stores WHERE name = $1";
        let Some(row) = connection.query(READ, &[&name])?.pop() else { return Ok(None) };
        let format: i32 = row.try_get(10)?;
        if format > FORMAT.cast_signed() {
            return Err(Error::NewerFormat(format));
        }
        let millis = |column| row.try_get(column).map(i64::cast_unsigned);
        Ok(Some(Self {
            id: row.try_get(0)?,
            token: row.try_get(1)?,
            claimed_at_commit: row.try_get(2)?,
            last_commit: row.try_get(3)?,
            last_id: row.try_get(4)?,
            stamp: Timestamp { time: millis(5)?, wall: millis(6)? },
            is_incomplete: row.try_get(7)?,
            now: row.try_get(8)?,
            is_restored: row.try_get(9)?,
        }))
    }
}

/// Begins a transaction that sees one state of the database, and may last as long as the reading takes.
pub fn begin_snapshot(connection: &Connection) -> Result<()> {
    let no_timeouts = server_timeouts("LOCAL", Duration::ZERO);
    connection.run(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {no_timeouts}"))
}

/// Reads every key with its value.
pub fn records(connection: &Connection, store: i32, mut each: impl FnMut(&[u8], &[u8])) -> Result<()> {
    connection.for_each("SELECT key, value FROM hikyaku_records WHERE store = $1", &[&store], |row| {
        each(row.try_get(0)?, row.try_get(1)?);
        Ok(())
    })
}

/// What is known of a store's queues without reading any message.
#[derive(Default)]
pub struct Survey {
    pub queues: Queues,
    pub summaries: Vec<QueueSummary>,
    /// For each queue that has any, the length of its messages that are stored once for several.
    pub shared_bytes: HashMap<u64, u64>,
    /// What the last holder had yet to delete.
    pub garbage: Vec<Garbage>,
    /// The length of all messages in the tables.
    pub queued_bytes: u64,
}

impl Survey {
    /// It must be called within a snapshot.
    pub fn read(connection: &Connection, store: i32) -> Result<Self> {
        const QUEUES: &str =
            "SELECT queue, block, generation, unsettled FROM hikyaku_queues WHERE store = $1";
        const RUNS: &str = "SELECT generation, items FROM hikyaku_runs WHERE store = $1";
        const SHARED: &str = "SELECT length(message) FROM hikyaku_shared WHERE store = $1";
        let (mut queues, mut summaries) = (Queues::new(), HashMap::new());
        connection.for_each(QUEUES, &[&store], |row| {
            let (number, generation) =
                (|column| row.try_get(column).map(i64::cast_unsigned), row.try_get(2)?);
            let queue = queues.entry(number(0)?).or_insert_with(|| Queue::new(generation));
            Ok(queue.decode_block(number(1)?, row.try_get(3)?)?)
        })?;
        for (&queue, Queue { generation, next_position, unsettled }) in &queues {
            let positions = unsettled.first().ok_or(Corrupt)?.start..*next_position;
            summaries.insert(*generation, QueueSummary { queue, positions, len: 0, bytes: 0 });
        }
        let (mut queued_bytes, mut shared_bytes, mut with_garbage) = (0, HashMap::new(), BTreeSet::new());
        connection.for_each(RUNS, &[&store], |row| {
            let (generation, mut is_garbage): (i64, _) = (row.try_get(0)?, true);
            let mut owner = summaries.get_mut(&generation).map(|summary| (&queues[&summary.queue], summary));
            for entry in entries(row.try_get(1)?)? {
                queued_bytes += if entry.shared.is_none() { entry.len } else { 0 };
                let Some((queue, summary)) = &mut owner else { continue };
                summary.positions.end = summary.positions.end.max(entry.position + 1);
                if queue.unsettled.contains(&entry.position) {
                    (summary.len, summary.bytes, is_garbage) =
                        (summary.len + 1, summary.bytes + entry.len, false);
                    if entry.shared.is_some() {
                        *shared_bytes.entry(summary.queue).or_default() += entry.len;
                    }
                }
            }
            if is_garbage {
                with_garbage.insert(generation);
            }
            Ok(())
        })?;
        for summary in summaries.values() {
            queues.entry(summary.queue).and_modify(|queue| queue.next_position = summary.positions.end);
        }
        connection.for_each(SHARED, &[&store], |row| {
            queued_bytes += u64::from(row.try_get::<_, i32>(0)?.cast_unsigned());
            Ok(())
        })?;
        let mut garbage = Vec::new();
        for generation in with_garbage {
            match summaries.get(&generation).map(|summary| &queues[&summary.queue]) {
                Some(queue) => garbage.extend(
                    (queue.unsettled.gaps(&(0..queue.next_position))).map(|positions| Garbage {
                        generation,
                        from: positions.start,
                        positions,
                    }),
                ),
                None => garbage.push(Garbage::all_of(generation)),
            }
        }
        let mut summaries = Vec::from_iter(summaries.into_values());
        summaries.sort_by_key(|summary| summary.queue);
        Ok(Self { queues, summaries, shared_bytes, garbage, queued_bytes })
    }
}

/// Answers a load from the tables, which must be in the state that `queues` describes.
pub fn load(connection: &Connection, store: i32, queues: &Queues, load: &Load) -> Result<Loaded> {
    /// The runs from a position on, up to and including the one that passes a number of bytes.
    const RUNS: &str = "SELECT items, messages FROM (
            SELECT items, messages, last_position, sum(bytes) OVER (ORDER BY last_position) - bytes AS before
            FROM hikyaku_runs WHERE store = $1 AND generation = $2 AND last_position >= $3
            ORDER BY last_position LIMIT 256
        ) AS runs WHERE before <= $4::bigint ORDER BY last_position";
    let mut loaded = Loaded { ticket: load.ticket, items: Vec::new(), next: load.positions.end };
    let Some(queue) = queues.get(&load.queue) else { return Ok(loaded) };
    let (mut rest, mut bytes, mut shared) = (load.positions.clone(), 0, Vec::new());
    'runs: while let Some(Range { start, .. }) = queue.unsettled_in(rest.clone()).next() {
        let wanted = bigint(load.max_bytes.saturating_sub(bytes) as u64);
        let runs = connection.query(RUNS, &[&store, &queue.generation, &bigint(start), &wanted])?;
        for run in &runs {
            let mut messages: &[u8] = run.try_get(1)?;
            for entry in entries(run.try_get(0)?)? {
                let own_len = if entry.shared.is_some() { 0 } else { entry.len as usize };
                let message = messages.split_off(..own_len).ok_or(Corrupt)?;
                if rest.contains(&entry.position) && queue.unsettled.contains(&entry.position) {
                    bytes += entry.len as usize;
                    if bytes > load.max_bytes && !loaded.items.is_empty() {
                        loaded.next = entry.position;
                        break 'runs;
                    }
                    shared.extend(entry.shared.map(|id| (id, loaded.items.len())));
                    loaded.items.push(Item {
                        position: entry.position,
                        label: entry.label,
                        message: message.into(),
                    });
                }
                rest.start = rest.start.max(entry.position + 1);
            }
        }
        // Somebody has deleted rows. The broker counts and logs the messages that it expected and did not get.
        if rest.start <= start {
            break;
        }
    }
    fill_in_shared(connection, store, &shared, &mut loaded.items)?;
    Ok(loaded)
}

/// Fetches the messages with these ids, for the items with these indexes. An item whose message is gone is removed.
fn fill_in_shared(
    connection: &Connection,
    store: i32,
    wanted: &[(i64, usize)],
    items: &mut Vec<Item>,
) -> Result<()> {
    const READ: &str = "SELECT id, message FROM hikyaku_shared WHERE store = $1 AND id = ANY ($2)";
    if wanted.is_empty() {
        return Ok(());
    }
    let rows = connection.query(READ, &[&store, &Vec::from_iter(wanted.iter().map(|(id, _)| id))])?;
    let messages = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
    let messages = messages.collect::<Result<HashMap<i64, &[u8]>>>()?;
    for &(id, index) in wanted.iter().rev() {
        match messages.get(&id) {
            Some(&message) => items[index].message = message.into(),
            None => _ = items.remove(index),
        }
    }
    Ok(())
}
