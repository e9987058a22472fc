//! Keeps a sticky key's later jobs behind one that may have to be tried again.
//!
//! Such a job *holds* its key. While it is with a worker, the key's later jobs wait in memory, and the next goes as soon
//! as it is settled. While it waits for a retry, or for a member that is offline, the key is *suspended*: its later
//! jobs are left in the store, where they hold up no other key.

use core::iter::from_fn;

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::set_aside::Awaited;
use super::{Dispatcher, Group};
use crate::Arrival;
use crate::context::Context;
use crate::queue::Entry;

/// The memory of one held key, in a table that has room to grow.
const KEY_COST: usize = 64;

#[derive(Clone, Copy)]
struct Holder {
    job: Arrival,
    /// Stays set until the key's later jobs are offered again, so that no new job overtakes them.
    is_suspended: bool,
}

#[derive(Default)]
pub(super) struct HeldKeys(HashMap<u64, Holder, FixedState>);

impl HeldKeys {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.0.len() * KEY_COST
    }

    fn hold(&mut self, cx: &mut Context, key: u64, job: Arrival, is_suspended: bool) {
        if self.0.insert(key, Holder { job, is_suspended }).is_none() {
            cx.budget.charge(KEY_COST);
        }
    }
}

impl Group {
    /// Any job may be refused and tried again, so with `share_retry_refused` each holds its key.
    fn needs_key(&self, entry: &Entry) -> bool {
        self.is_sticky() && (self.settings.retry_refused || self.retries.due(entry).is_some())
    }

    pub(super) fn has_taken_key(&self, entry: &Entry) -> bool {
        self.held_keys
            .0
            .get(&self.key(&entry.message.get()))
            .is_some_and(|holder| holder.job == entry.arrival())
    }

    /// False if every job may be handed out as it comes.
    #[inline]
    pub(super) fn may_hold_back(&self) -> bool {
        let has_retries = self.retries.len() > 0 || self.retries.is_full();
        has_retries || !self.held_keys.is_empty() || (self.settings.retry_refused && self.is_sticky())
    }

    /// Returns the job if it may be handed out now, and otherwise sets it aside.
    pub(super) fn hold_back(&mut self, cx: &mut Context, entry: Entry) -> Option<Entry> {
        let (key, due) = (self.key(&entry.message.get()), self.retries.due(&entry));
        // With nothing `awaited`, it stays aside until the group's timer has all such jobs offered again.
        let awaited = match (self.held_keys.0.get(&key), due) {
            // An earlier job has its key.
            (Some(holder), _) if holder.job != entry.arrival() => {
                (!holder.is_suspended).then_some(Awaited::Key(key))
            }
            // Only retries are handed out for now.
            (_, None) if self.retries.is_full() => None,
            // It is the next of its key, and goes unless its retry is not due yet.
            (holder, _) => {
                if self.needs_key(&entry) && (holder.is_none() || due.is_some()) {
                    self.held_keys.hold(cx, key, entry.arrival(), due.is_some());
                }
                let Some(due) = due.filter(|due| *due > cx.now) else { return Some(entry) };
                self.reconsider_at(cx, due);
                self.retries.check_memory(cx, self.set_aside.bytes() + entry.message.len());
                None
            }
        };
        self.set_aside.push(&mut cx.budget, &mut self.queue, awaited, entry);
        None
    }

    /// A job that was with a worker now waits for a retry.
    pub(super) fn suspend_key(&mut self, cx: &mut Context, entry: &Entry) {
        if self.is_sticky() {
            let key = self.key(&entry.message.get());
            self.held_keys.hold(cx, key, entry.arrival(), true);
            let later = from_fn(|| self.set_aside.pop_waiting(&mut cx.budget, Awaited::Key(key))).collect();
            self.queue.restore(cx, later);
        }
    }

    /// Passes a key on to its next job, if this one holds it.
    pub(super) fn release_key(&mut self, cx: &mut Context, entry: &Entry) {
        let key = self.key(&entry.message.get());
        let Some(holder) = self.held_keys.0.get_mut(&key).filter(|it| it.job == entry.arrival()) else {
            return;
        };
        if holder.is_suspended {
            self.reconsider_at(cx, cx.now);
        } else if let Some(next) = self.set_aside.pop_waiting(&mut cx.budget, Awaited::Key(key)) {
            holder.job = next.arrival();
            self.set_aside.push(&mut cx.budget, &mut self.queue, Some(Awaited::Dispatch), next);
            self.wake(cx);
        } else {
            self.held_keys.0.remove(&key);
            cx.budget.release(KEY_COST);
        }
    }
}

impl<P> Dispatcher<'_, P> {
    /// Frees the keys of all jobs but those in flight. The others take theirs again as they come to the front.
    pub(super) fn hold_keys_in_flight(&mut self) {
        let group = &mut *self.group;

        let mut held = HeldKeys::default();
        for (worker, job) in group.jobs_in_flight(self.sessions).take_while(|_| group.is_sticky()) {
            let is_suspended = worker.connection().is_none() || group.retries.due(job).is_some();
            if is_suspended || group.needs_key(job) {
                held.hold(self.cx, group.key(&job.message.get()), job.arrival(), is_suspended);
            }
        }
        self.cx.budget.release(core::mem::replace(&mut group.held_keys, held).bytes());
    }
}
