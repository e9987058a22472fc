//! What is kept in RAM to tell the log's live changes from its dead ones: a little for each key and for each queue,
//! and nothing for a message.

use alloc::vec::Vec;
use core::ops::Range;

use hikyaku_core::store::{Change, changes};
use siphasher::sip::SipHasher13;

use super::log::Cursor;

/// Names a change by the number of its record, and its own number within that.
pub(super) type Place = (u32, u32);

/// The changes in a record, with their places.
pub(super) fn placed(at: Cursor, record: &[u8]) -> impl Iterator<Item = (Change<'_>, Place)> {
    changes(record).flatten().zip(0..).map(move |(change, number)| (change, (at.serial, number)))
}

/// Which of a few positions in a row are settled.
#[derive(Clone, Copy)]
pub(super) struct Window {
    start: u64,
    settled: u128,
}

impl Window {
    const LEN: u64 = u128::BITS as u64;

    pub fn at(start: u64) -> Self {
        Self { start, settled: 0 }
    }

    fn bits(&self, positions: &Range<u64>) -> u128 {
        let from = |position: u64| {
            u128::MAX.unbounded_shl(position.saturating_sub(self.start).min(Self::LEN) as u32)
        };
        from(positions.start) & !from(positions.end)
    }

    /// `None` for a position outside the window.
    pub fn is_settled(&self, position: u64) -> Option<bool> {
        let bit = self.bits(&(position..position + 1));
        (bit != 0).then_some(self.settled & bit != 0)
    }

    /// Follows a change to a queue. To settle a position before it is used does nothing.
    pub fn apply(&mut self, own: u64, change: &Change<'_>) {
        match change {
            Change::Push { queue, position, .. } if *queue == own => {
                self.settled &= !self.bits(&(*position..position + 1))
            }
            Change::Settle { queue, positions } if *queue == own => self.settled |= self.bits(positions),
            _ => {}
        }
    }
}

pub(super) struct Queue {
    pub id: u64,
    /// Pushes before this place are from before the queue was last cleared.
    since: Place,
    /// Where its first push is.
    first: Cursor,
    /// A position that a load has read, and its record. No later position is in an earlier record.
    pub bookmark: (u64, Cursor),
    /// Every position before this window is settled. Nearly all settling happens within it.
    front: Window,
    /// Covers whatever was settled beyond that window. Only the log says which of these positions are.
    doubtful: Range<u64>,
    /// What the log has last said of doubtful positions.
    pub checked: Option<Window>,
    /// The position after its last push.
    pub end: u64,
}

impl Queue {
    /// Whether a push is live. `None` if the log must be searched.
    pub fn is_live(&self, position: u64, place: Place) -> Option<bool> {
        if place < self.since || position < self.front.start || self.front.is_settled(position) == Some(true)
        {
            Some(false)
        } else if self.doubtful.contains(&position) {
            self.checked?.is_settled(position).map(|is_settled| !is_settled)
        } else {
            Some(true)
        }
    }

    /// A cursor from which every item at this position or a later one is found.
    pub fn seek(&self, position: u64) -> Cursor {
        if position.max(self.front.start) >= self.bookmark.0 { self.bookmark.1 } else { self.first }
    }

    /// Moves the front past positions that hold no item, as far as its window reaches.
    fn vacate(&mut self, positions: Range<u64>) {
        let front = &mut self.front;
        front.settled |= front.bits(&positions);
        let mut step =
            if positions.start <= front.start { positions.end.saturating_sub(front.start) } else { 0 };
        while step > 0 {
            front.settled = front.settled.unbounded_shr(step.min(Window::LEN) as u32);
            front.start += step;
            step = front.settled.trailing_ones().into();
        }
    }

    fn settle(&mut self, positions: Range<u64>) {
        let Range { start, end } = positions.start..positions.end.min(self.end);
        self.vacate(start..end);
        if start < end && end > self.front.start.saturating_add(Window::LEN) {
            let known =
                if self.doubtful.end <= self.front.start { start..end } else { self.doubtful.clone() };
            self.doubtful = known.start.min(start)..known.end.max(end);
        }
    }
}

pub(super) struct Index {
    /// It has a secret key, so that no client can choose a topic whose record would pass for another.
    hasher: SipHasher13,
    /// The hash of each key that has a value, and the place of that value. They are sorted.
    keys: Vec<(u64, Place)>,
    queues: Vec<Queue>,
}

impl Index {
    pub fn new(seed: u64) -> Self {
        Self { hasher: SipHasher13::new_with_keys(seed, !seed), keys: Vec::new(), queues: Vec::new() }
    }

    pub fn bytes(&self) -> usize {
        self.keys.capacity() * size_of::<(u64, Place)>() + self.queues.capacity() * size_of::<Queue>()
    }

    pub fn queues(&self) -> &[Queue] {
        &self.queues
    }

    pub fn queue(&mut self, id: u64) -> Option<&mut Queue> {
        self.queues.iter_mut().find(|queue| queue.id == id)
    }

    /// Whether this place has the key's present value.
    pub fn is_current(&self, key: &[u8], place: Place) -> bool {
        self.find(key).1.is_ok_and(|at| self.keys[at].1 == place)
    }

    fn find(&self, key: &[u8]) -> (u64, Result<usize, usize>) {
        let hash = self.hasher.hash(key);
        (hash, self.keys.binary_search_by_key(&hash, |(hash, _)| *hash))
    }

    /// Follows the changes in the log's next record.
    pub fn apply(&mut self, at: Cursor, record: &[u8]) {
        for (change, place) in placed(at, record) {
            for queue in &mut self.queues {
                queue.checked.iter_mut().for_each(|window| window.apply(queue.id, &change));
            }
            match change {
                Change::Put { key, .. } => match self.find(key) {
                    (_, Ok(at)) => self.keys[at].1 = place,
                    (hash, Err(at)) => with_room(&mut self.keys).insert(at, (hash, place)),
                },
                Change::Delete { key } => {
                    self.find(key).1.into_iter().for_each(|at| _ = self.keys.remove(at))
                }
                Change::Push { queue, position, .. } => self.push(queue, position, at, place),
                Change::Settle { queue, positions } if let Some(queue) = self.queue(queue) => {
                    queue.settle(positions)
                }
                Change::Settle { .. } => {}
                Change::Clear { queue } => self.clear(queue),
            }
        }
    }

    fn clear(&mut self, id: u64) {
        self.queues.retain(|queue| queue.id != id);
    }

    fn push(&mut self, id: u64, position: u64, at: Cursor, place: Place) {
        match self.queue(id) {
            Some(queue) if position >= queue.end.min(queue.front.start.saturating_add(1)) => {
                queue.vacate(queue.end..position);
                queue.end = queue.end.max(position + 1);
            }
            // If a queue's positions start again, the record that cleared it has been lost to damage.
            _ => {
                self.clear(id);
                with_room(&mut self.queues).push(Queue {
                    id,
                    since: place,
                    first: at,
                    bookmark: (position, at),
                    front: Window::at(position),
                    doubtful: 0..0,
                    checked: None,
                    end: position + 1,
                });
            }
        }
    }
}

/// Makes room for one more item. Doubling would leave too much unused on a small heap.
fn with_room<T>(list: &mut Vec<T>) -> &mut Vec<T> {
    if list.len() == list.capacity() {
        list.reserve_exact(list.len() / 4 + 1);
    }
    list
}
