//! Which positions of each queue are unsettled. This is all that memory holds of a queue, however long it is.

use std::collections::BTreeMap;
use std::ops::Range;

use hikyaku_core::store::Corrupt;
use rangemap::RangeSet;

use super::run::{put_numbers, take_numbers};

/// The queues that hold something, by their numbers.
pub type Queues = BTreeMap<u64, Queue>;

/// A *block* is this many positions of a queue. Each that has an unsettled one is a row of `hikyaku_queues`, so what a
/// commit writes does not grow with the holes in the rest of the queue. No run spans two blocks.
pub const BLOCK: u64 = 4096;

/// The blocks that some positions lie in.
pub fn blocks_of(positions: Range<u64>) -> Range<u64> {
    positions.start / BLOCK..positions.end.div_ceil(BLOCK)
}

/// A queue that holds something.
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

    /// The unsettled ranges, cut to these positions.
    pub fn unsettled_in(&self, positions: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = positions;
        let ranges = self.unsettled.overlapping(positions).take_while(move |_| start < end);
        ranges.map(move |range| range.start.max(start)..range.end.min(end))
    }

    /// A block's column `unsettled`: for each range, its distance from the one before or from the block's start, and
    /// its length. It is empty if the block needs no row.
    pub fn encode_block(&self, block: u64) -> Vec<u8> {
        let (mut bytes, mut end) = (Vec::new(), block * BLOCK);
        for range in self.unsettled_in(end..end.saturating_add(BLOCK)) {
            put_numbers(&mut bytes, [range.start - end, range.end - range.start]);
            end = range.end;
        }
        bytes
    }

    pub fn decode_block(&mut self, block: u64, mut bytes: &[u8]) -> Result<(), Corrupt> {
        let mut end = block.checked_mul(BLOCK).ok_or(Corrupt)?;
        while !bytes.is_empty() {
            let [distance, len] = take_numbers(&mut bytes)?;
            let start = end.checked_add(distance).ok_or(Corrupt)?;
            end = start.checked_add(len).filter(|_| len > 0).ok_or(Corrupt)?;
            self.unsettled.insert(start..end);
            self.next_position = self.next_position.max(end);
        }
        Ok(())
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
