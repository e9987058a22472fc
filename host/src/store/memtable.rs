//! The queues' items that are only in the journal so far, and so are kept in memory until a checkpoint.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::ops::Range;

use bytes::Bytes;
use foldhash::HashMap;

use super::item::{Body, StoredItem};
use super::options::Sharing;
use super::shared::RefCounts;

/// Items of one queue that have consecutive positions, the same label, and evenly spaced message numbers. So a
/// burst of messages to thousands of queues takes one series for each queue, and nothing for each item.
#[derive(Clone, Copy)]
struct Series {
    position: u64,
    len: u32,
    label: u32,
    /// The number of the first item's message. Messages are numbered in order of arrival, and wrap around.
    message: u32,
    /// What the number goes up by from one item to the next.
    step: u32,
}

impl Series {
    fn end(&self) -> u64 {
        self.position + u64::from(self.len)
    }

    /// The number of the message at a position.
    fn message_at(&self, position: u64) -> u32 {
        self.message.wrapping_add(self.step.wrapping_mul((position - self.position) as u32))
    }

    /// Adds an item, if that continues the series.
    fn extend(&mut self, position: u64, label: u32, message: u32) -> bool {
        if self.len == 1 {
            self.step = message.wrapping_sub(self.message);
        }
        let fits = (position, label) == (self.end(), self.label) && message == self.message_at(position);
        self.len += u32::from(fits);
        fits
    }

    fn part(&self, position: u64, len: u32) -> Self {
        Self { position, len, message: self.message_at(position), ..*self }
    }

    /// Its part at these positions, if it has one.
    fn within(&self, positions: &Range<u64>) -> Option<Self> {
        let (start, end) = (positions.start.max(self.position), positions.end.min(self.end()));
        (start < end).then(|| self.part(start, (end - start) as u32))
    }

    /// Each of its items, as a series of one.
    fn items(self) -> impl Iterator<Item = Self> + Clone {
        (self.position..self.end()).map(move |position| self.part(position, 1))
    }
}

struct Message {
    /// A part of the batch that brought it.
    bytes: Bytes,
    /// How many unsettled items have this message.
    items: u32,
    /// A hash of the set of queues that it was pushed to.
    receivers: u32,
    /// Its identifier, once a checkpoint has stored it as a shared message.
    shared: Option<NonZeroU64>,
}

impl Message {
    /// Whether it is stored as a shared message, or will be.
    fn is_shared(&self, sharing: Sharing) -> bool {
        self.shared.is_some() || sharing.pays(self.bytes.len(), self.items.into())
    }
}

#[derive(Default)]
pub struct Memtable {
    queues: HashMap<u64, VecDeque<Series>>,
    /// The queues that had items when the latest checkpoint began, sorted.
    old_queues: Vec<u64>,
    /// The sum of the capacities of the lists in `queues`.
    capacity: usize,
    /// In order of arrival, from the oldest that still has an unsettled item.
    messages: VecDeque<Message>,
    /// The number of the first message.
    first: u32,
    /// How many of the messages are *old*: they came before the latest checkpoint began, and it is to write them.
    old: usize,
}

impl Memtable {
    /// About how many bytes a checkpoint would free, besides the batches that the messages are in. A queue's
    /// first series does not count, because the run that would replace it takes more memory.
    pub fn memory(&self) -> u64 {
        let further = self.capacity.saturating_sub(self.queues.len());
        (further * size_of::<Series>() + self.messages.len() * size_of::<Message>()) as u64
    }

    /// About the most bytes that its items will take in spill files.
    pub fn spill_bytes(&self, sharing: Sharing) -> u64 {
        let own_size = |message: &Message| u64::from(message.items) * Body::own_size(&message.bytes);
        let (shared, own): (Vec<_>, Vec<_>) = self.messages.iter().partition(|it| it.is_shared(sharing));
        // Shared messages that follow each other to the same queues make one range in each of them.
        let range_size = |range: &[&Message]| -> u64 {
            let is_long =
                range.iter().map(|it| it.bytes.len() as u64).sum::<u64>() >= sharing.min_range_bytes;
            let size = |it: &&Message| {
                let copy = if it.shared.is_none() { Body::own_size(&it.bytes) } else { 0 };
                copy + if is_long { u64::from(it.items) * Body::REFERENCE_SIZE } else { own_size(it) }
            };
            range.iter().map(size).sum()
        };
        let ranges = shared.chunk_by(|one, next| one.receivers == next.receivers);
        own.into_iter().map(own_size).chain(ranges.map(range_size)).sum()
    }

    pub fn shared_items(&self, queue: u64, sharing: Sharing) -> u64 {
        self.entries(queue, 0..u64::MAX).filter(|it| self.messages[self.index(it)].is_shared(sharing)).count()
            as u64
    }

    /// The position of a queue's last item.
    pub fn last_position(&self, queue: u64) -> Option<u64> {
        Some(self.queues.get(&queue)?.back()?.end() - 1)
    }

    /// Adds an item after its queue's others. `message` is a part of `batch`.
    pub fn push(&mut self, queue: u64, position: u64, label: u32, batch: &Bytes, message: &[u8]) {
        // The square keeps sets whose numbers have the same sum apart.
        let receivers = (queue.wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_pow(2) >> 32) as u32;
        match self.messages.back_mut() {
            Some(last) if std::ptr::eq(&*last.bytes, message) => {
                (last.items, last.receivers) = (last.items + 1, last.receivers.wrapping_add(receivers))
            }
            _ => self.messages.push_back(Message {
                bytes: batch.slice_ref(message),
                items: 1,
                receivers,
                shared: None,
            }),
        }
        let message = self.first.wrapping_add(self.messages.len() as u32 - 1);
        let list = self.queues.entry(queue).or_default();
        if !list.back_mut().is_some_and(|last| last.extend(position, label, message)) {
            self.capacity -= list.capacity();
            // Most queues never need a second series.
            list.reserve_exact(usize::from(list.is_empty()));
            list.push_back(Series { position, len: 1, label, message, step: 0 });
            self.capacity += list.capacity();
        }
    }

    pub fn settle(&mut self, queue: u64, positions: &Range<u64>, ref_counts: &mut RefCounts) {
        let Some(list) = self.queues.get_mut(&queue) else { return };
        let touched = indexes(list, positions);
        if touched.is_empty() {
            return;
        }
        let before = list[touched.start].within(&(0..positions.start));
        let after = list[touched.end - 1].within(&(positions.end..u64::MAX));
        let settled = list.drain(touched.clone()).filter_map(|series| series.within(positions));
        for entry in settled.flat_map(Series::items) {
            let message = &mut self.messages[entry.message.wrapping_sub(self.first) as usize];
            message.items -= 1;
            if message.items == 0 {
                message.bytes = Bytes::new();
                message.shared.take().into_iter().for_each(|id| ref_counts.release(id.get()..id.get() + 1));
            }
        }
        self.capacity -= list.capacity();
        after.into_iter().chain(before).for_each(|rest| list.insert(touched.start, rest));
        self.capacity += list.capacity();
        while self.messages.pop_front_if(|message| message.items == 0).is_some() {
            (self.first, self.old) = (self.first.wrapping_add(1), self.old.saturating_sub(1));
        }
    }

    /// Gives back the memory that a queue's settled items had.
    pub fn shrink(&mut self, queue: u64) {
        let Some(list) = self.queues.get_mut(&queue) else { return };
        self.capacity -= list.capacity();
        list.shrink_to(2 * list.len());
        self.capacity += list.capacity();
        if list.is_empty() {
            self.queues.remove(&queue);
        }
    }

    /// Marks all its messages as old.
    pub fn begin_checkpoint(&mut self) {
        self.old = self.messages.len();
        self.messages.shrink_to(2 * self.old);
        Vec::from_iter(self.queues.keys().copied()).into_iter().for_each(|queue| self.shrink(queue));
        self.queues.shrink_to(2 * self.queues.len());
        self.old_queues = self.queues.keys().copied().collect();
        self.old_queues.sort_unstable();
    }

    fn index(&self, entry: &Series) -> usize {
        entry.message.wrapping_sub(self.first) as usize
    }

    /// The first queue from this one on that may have old items.
    pub fn next_queue(&self, from: u64) -> Option<u64> {
        self.old_queues.get(self.old_queues.partition_point(|&queue| queue < from)).copied()
    }

    /// A queue's old items from this position on, as a checkpoint is to write them.
    pub fn old_items(&self, queue: u64, from: u64, sharing: Sharing) -> impl Iterator<Item = StoredItem> {
        let old = self.entries(queue, from..u64::MAX).take_while(|entry| self.index(entry) < self.old);
        let mut old = old.map(|entry| (entry, &self.messages[self.index(&entry)]));
        let (mut range_end, mut range_bytes) = (0, 0);
        std::iter::from_fn(move || {
            let (Series { position, label, .. }, message) = old.next()?;
            let (id, len) = (message.shared.map(NonZeroU64::get), message.bytes.len());
            if let Some(id) = id
                && position >= range_end
            {
                // A range of consecutive shared messages begins here. Its size decides for all of them.
                (range_end, range_bytes) = (position + 1, len as u64);
                for ((next, message), id) in old.clone().zip(id + 1..) {
                    if (next.position, message.shared) != (range_end, NonZeroU64::new(id)) {
                        break;
                    }
                    (range_end, range_bytes) = (range_end + 1, range_bytes + message.bytes.len() as u64);
                }
            }
            let body = match id.filter(|_| range_bytes >= sharing.min_range_bytes) {
                Some(id) => Body::Shared { id, len: len as u32 },
                None => Body::Own(message.bytes.clone()),
            };
            Some(StoredItem { position, label, body })
        })
    }

    /// A queue's items at these positions, each with its own copy of the message.
    pub fn items(&self, queue: u64, positions: Range<u64>) -> impl Iterator<Item = StoredItem> {
        self.entries(queue, positions).map(|entry| {
            let body = Body::Own(self.messages[self.index(&entry)].bytes.clone());
            StoredItem { position: entry.position, label: entry.label, body }
        })
    }

    fn entries(&self, queue: u64, positions: Range<u64>) -> impl Iterator<Item = Series> + Clone {
        let touched = self.queues.get(&queue).map(|list| list.range(indexes(list, &positions)));
        touched.into_iter().flatten().filter_map(move |it| it.within(&positions)).flat_map(Series::items)
    }

    /// Every item, with its queue. The queues come in any order.
    pub fn all(&self) -> impl Iterator<Item = (u64, StoredItem)> {
        self.queues.keys().flat_map(|&queue| self.items(queue, 0..u64::MAX).map(move |item| (queue, item)))
    }

    /// About `max_bytes` of the old messages that should be shared and are not yet, each with its number.
    pub fn to_share(&self, sharing: Sharing, max_bytes: u64) -> Vec<(u32, Bytes)> {
        let (mut chosen, mut total) = (Vec::new(), 0);
        for (index, Message { bytes, items, shared, .. }) in (0..).zip(self.messages.range(..self.old)) {
            if shared.is_none() && sharing.pays(bytes.len(), (*items).into()) {
                chosen.push((self.first.wrapping_add(index), bytes.clone()));
                total += Body::own_size(bytes);
                if total >= max_bytes {
                    break;
                }
            }
        }
        chosen
    }

    /// Notes that a message has been stored as a shared one, with this identifier.
    pub fn mark_shared(&mut self, number: u32, id: u64, ref_counts: &mut RefCounts) {
        ref_counts.hold(id..id + 1);
        self.messages[number.wrapping_sub(self.first) as usize].shared = NonZeroU64::new(id);
    }
}

/// The indexes of the series that overlap these positions.
fn indexes(list: &VecDeque<Series>, positions: &Range<u64>) -> Range<usize> {
    let first = list.partition_point(|series| series.end() <= positions.start);
    first..list.partition_point(|series| series.position < positions.end).max(first)
}
