//! Which positions of each queue are unsettled. This is all that memory holds of a queue, however long it is.

use std::collections::BTreeMap;
use std::ops::Range;

use hikyaku_core::store::Corrupt;
use rangemap::RangeSet;

use super::run::{put_numbers, take_numbers};

/// The queues that hold something, by their numbers.
pub type Queues = BTreeMap<u64, Queue>;

/// A row of `hikyaku_queues`.
pub struct Queue {
    /// Names the queue's runs. A queue that has been empty gets a new one, so its positions can start again while its
    /// old runs are still being deleted.
    pub generation: i64,
    /// After every position in any of its runs.
    pub next_position: u64,
    pub unsettled: RangeSet<u64>,
}

impl Queue {
    pub fn new(generation: i64) -> Self {
        Self { generation, next_position: 0, unsettled: RangeSet::new() }
    }

    /// The first unsettled position among these.
    pub fn first_in(&self, positions: Range<u64>) -> Option<u64> {
        let first = self.unsettled.overlapping(&positions).next().filter(|_| !positions.is_empty())?;
        Some(first.start.max(positions.start))
    }

    /// The column `unsettled`: for each range, its distance from the one before, and its length.
    pub fn encode_unsettled(&self) -> Vec<u8> {
        let (mut bytes, mut end) = (Vec::new(), 0);
        for range in self.unsettled.iter() {
            put_numbers(&mut bytes, [range.start - end, range.end - range.start]);
            end = range.end;
        }
        bytes
    }

    pub fn decode_unsettled(mut bytes: &[u8]) -> Result<RangeSet<u64>, Corrupt> {
        let (mut unsettled, mut end) = (RangeSet::new(), 0_u64);
        while !bytes.is_empty() {
            let [distance, len] = take_numbers(&mut bytes)?;
            let start = end.checked_add(distance).ok_or(Corrupt)?;
            end = start.checked_add(len).filter(|_| len > 0).ok_or(Corrupt)?;
            unsettled.insert(start..end);
        }
        Ok(unsettled)
    }
}

/// Settled positions, in which there may be whole runs to delete.
#[derive(Clone)]
pub struct Garbage {
    pub generation: i64,
    pub positions: Range<u64>,
    /// The runs that end before this position are known to be gone. Starting here spares the database a walk through
    /// the index entries of deleted rows.
    pub from: u64,
}

impl Garbage {
    /// Every run of a generation.
    pub fn all_of(generation: i64) -> Self {
        Self { generation, positions: 0..u64::MAX, from: 0 }
    }
}

/// A position or a size as a `bigint`. The core keeps real ones far below the limit, so only "no end" is changed.
pub fn bigint(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
