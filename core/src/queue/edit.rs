//! What an operator's commands do to a queue: they read it, and take entries from anywhere in it.

use alloc::vec::Vec;
use core::mem::take;
use core::ops::Range;

use super::{Entry, Queue, Span};
use crate::context::Context;
use crate::status::Loss;
use crate::store::{Change, Item};

/// Tells whether a queue's tail is still as it was when a part of it was asked for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TailVersion(u32);

impl Queue {
    /// The position that the next entry gets.
    pub fn end(&self) -> u64 {
        self.next_position
    }

    /// Whether the store may have items of it.
    pub fn is_in_store(&self) -> bool {
        self.is_in_store
    }

    /// The positions that have yet to be loaded.
    pub fn tail(&self) -> Range<u64> {
        self.tail.positions.clone()
    }

    pub fn tail_version(&self) -> TailVersion {
        TailVersion(self.load_serial)
    }

    /// Cancels the queue's own load, whose answer would come first and change the tail. The owner must be woken.
    pub fn cancel_load(&mut self) -> TailVersion {
        if self.is_loading {
            self.forget_load();
        }
        self.tail_version()
    }

    /// Takes an item out of the tail. The answer to any other load may still hold it.
    pub fn take_from_tail(&mut self, cx: &mut Context, item: Item) -> Option<Entry> {
        self.forget_load();
        self.take_item(cx, item)
    }

    /// The entries of the head at these positions.
    pub fn head_within(&self, positions: Range<u64>) -> impl Iterator<Item = &Entry> {
        self.head
            .range(self.search(positions.start)..)
            .take_while(move |entry| entry.position < positions.end)
    }

    /// Whether an item at a position in the tail is in memory too.
    pub fn is_in_memory(&self, item: &Item) -> bool {
        self.in_memory.binary_search(&item.position).is_ok()
    }

    /// Drops all entries that are only in the store, and returns their number. `kept` are the positions of those that
    /// are in memory.
    pub fn drop_stored(&mut self, cx: &mut Context, mut kept: Vec<u64>) -> u64 {
        let Span { mut amount, .. } = take(&mut self.tail);
        amount.add(take(&mut self.skipped).amount);
        kept.sort_unstable();
        let mut start = 0;
        for end in kept.into_iter().chain([self.next_position]) {
            if start < end && self.is_in_store {
                cx.journal.write(Change::Settle { queue: self.id, positions: start..end });
            }
            start = end + 1;
        }
        self.in_memory = Vec::new();
        self.forget_load();
        self.count_out(cx, amount);
        cx.lose(Loss::Purged, amount.len);
        amount.len
    }
}
