//! Messages that have left a group's queue but cannot be sent yet. Setting them aside lets later ones go.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::mem::take;

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use crate::budget::{Audit, Budget, footprint};
use crate::ids::SessionId;
use crate::queue::{Entry, Queue};

/// What an entry waits for, if it will not wait long.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Awaited {
    /// Room at this member.
    Member(SessionId),
    /// The end of the job that holds this sticky key.
    Key(u64),
    /// Nothing more: it has got its key, and is the next to be handed out.
    Dispatch,
}

#[derive(Default)]
pub(super) struct SetAside {
    waiting: HashMap<Awaited, VecDeque<Entry>, FixedState>,
    waiting_bytes: usize,
    /// The oldest of the entries that no online member can take, or that wait for a retry. The queue leaves the rest
    /// in the store.
    unclaimed: VecDeque<Entry>,
    unclaimed_bytes: usize,
}

impl SetAside {
    pub fn bytes(&self) -> usize {
        self.waiting_bytes + self.unclaimed_bytes
    }

    pub fn waiting_bytes(&self) -> usize {
        self.waiting_bytes
    }

    pub fn unclaimed_len(&self) -> usize {
        self.unclaimed.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.waiting.values().flatten().chain(&self.unclaimed)
    }

    /// The members that have entries waiting.
    pub fn members(&self) -> impl Iterator<Item = SessionId> {
        self.waiting
            .keys()
            .filter_map(|awaited| if let Awaited::Member(id) = awaited { Some(*id) } else { None })
    }

    /// Keeps an entry until what it waits for has happened or, if that is not named, until all are offered again.
    pub fn push(&mut self, budget: &mut Budget, queue: &mut Queue, awaited: Option<Awaited>, entry: Entry) {
        if let Some(awaited) = awaited {
            self.waiting_bytes += entry.message.len();
            return budget.extend(self.waiting.entry(awaited).or_default()).push_back(entry);
        }
        // The oldest stay in memory, where a full group can drop them without reading the rest back.
        let stays = !queue.has_skipped() && self.unclaimed_bytes <= budget.head_size() / 4;
        if let Some(entry) = if stays { Some(entry) } else { queue.skip(budget, entry) } {
            self.unclaimed_bytes += entry.message.len();
            budget.extend(&mut self.unclaimed).push_back(entry);
        }
    }

    pub fn pop_waiting(&mut self, budget: &mut Budget, awaited: Awaited) -> Option<Entry> {
        let entry = self.waiting.get_mut(&awaited)?.pop_front();
        match &entry {
            Some(entry) => self.waiting_bytes -= entry.message.len(),
            None => _ = self.waiting.remove(&awaited).map(|mut list| budget.take(&mut list)),
        }
        entry
    }

    /// Undoes [`pop_waiting`](Self::pop_waiting).
    pub fn put_back(&mut self, budget: &mut Budget, awaited: Awaited, entry: Entry) {
        self.waiting_bytes += entry.message.len();
        budget.extend(self.waiting.entry(awaited).or_default()).push_front(entry);
    }

    /// Takes the oldest entry that no member can take, if `is_wanted` holds for it.
    pub fn pop_unclaimed_if(&mut self, is_wanted: impl FnOnce(&mut Entry) -> bool) -> Option<Entry> {
        self.unclaimed.pop_front_if(is_wanted).inspect(|entry| self.unclaimed_bytes -= entry.message.len())
    }

    pub fn take_all(&mut self, budget: &mut Budget) -> Vec<Entry> {
        let Self { waiting, unclaimed, .. } = take(self);
        waiting.into_values().chain([unclaimed]).flat_map(|mut list| budget.take(&mut list)).collect()
    }

    pub fn audit(&self, audit: &mut Audit) {
        audit.bytes += self.waiting.values().chain([&self.unclaimed]).map(footprint).sum::<usize>();
        self.iter().for_each(|entry| audit.message(&entry.message));
        let bytes = self.iter().map(|entry| entry.message.len()).sum();
        assert_eq!(self.bytes(), bytes, "a group has lost count");
    }
}
