//! Deleting settled runs, a bounded number in each commit. Clearing a queue of any length thus takes one short commit.

use std::collections::BTreeMap;

use super::connection::Connection;
use super::error::Result;
use super::queues::{Garbage, bigint};
use super::run::entries;

/// `OFFSET 0` keeps the planner from turning the join around and reading all the store's runs.
const DELETE_RUNS: &str = "DELETE FROM hikyaku_runs WHERE ctid = ANY (ARRAY(
        SELECT run.ctid
        FROM unnest($2::bigint[], $3::bigint[], $4::bigint[], $5::bigint[]) AS gap (generation, low, high, start),
        LATERAL (
            SELECT ctid FROM hikyaku_runs WHERE store = $1 AND generation = gap.generation
            AND last_position >= gap.start AND last_position < gap.high AND first_position >= gap.low OFFSET 0
        ) AS run LIMIT $6
    )) RETURNING items";
const RELEASE_SHARED: &str = "UPDATE hikyaku_shared SET users = users - released.count
    FROM unnest($2::bigint[], $3::integer[]) AS released (id, count)
    WHERE store = $1 AND hikyaku_shared.id = ANY ($2) AND hikyaku_shared.id = released.id";
const DELETE_SHARED: &str =
    "DELETE FROM hikyaku_shared WHERE store = $1 AND id = ANY ($2) AND users = 0 RETURNING length(message)";

/// What a call of [`delete`] did.
#[derive(Clone, Copy, Default)]
pub struct Deleted {
    /// Whether no run is left in the garbage that it was given.
    pub is_all: bool,
    /// The length of the messages that have gone.
    pub bytes: u64,
}

/// Deletes up to `most` runs, and the shared messages that only they used, inside the caller's transaction.
pub fn delete(connection: &Connection, store: i32, garbage: &[Garbage], most: usize) -> Result<Deleted> {
    if garbage.is_empty() {
        return Ok(Deleted { is_all: true, bytes: 0 });
    }
    let column = |value: fn(&Garbage) -> i64| Vec::from_iter(garbage.iter().map(value));
    let (generations, starts) = (column(|it| it.generation), column(|it| bigint(it.from)));
    let (lows, highs) = (column(|it| bigint(it.positions.start)), column(|it| bigint(it.positions.end)));
    let runs =
        connection.query(DELETE_RUNS, &[&store, &generations, &lows, &highs, &starts, &(most as i64)])?;
    let (mut bytes, mut released) = (0, BTreeMap::<i64, i32>::new());
    for run in &runs {
        for entry in entries(run.try_get(0)?)? {
            match entry.shared {
                Some(id) => *released.entry(id).or_default() += 1,
                None => bytes += entry.len,
            }
        }
    }
    if !released.is_empty() {
        let (ids, counts): (Vec<_>, Vec<_>) = released.into_iter().unzip();
        connection.query(RELEASE_SHARED, &[&store, &ids, &counts])?;
        for message in connection.query(DELETE_SHARED, &[&store, &ids])? {
            bytes += u64::from(message.try_get::<_, i32>(0)?.cast_unsigned());
        }
    }
    Ok(Deleted { is_all: runs.len() < most, bytes })
}
