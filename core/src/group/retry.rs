//! Jobs that have failed, and wait before their next attempt.
//!
//! Such a job stays in the group's queue. When it comes to the front too early it is set aside, like one that no member
//! can take, and so stays in the store if there are many. The group's timer has it offered again.

use alloc::vec::Vec;

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::{Dispatcher, Group};
use crate::codec::Reason;
use crate::context::Context;
use crate::ids::SessionId;
use crate::queue::{DeadLetterReason, Entry, Queue};
use crate::store::Record;
use crate::{Arrival, Instant};

/// Once this many jobs wait, the group hands out no others, as something is then wrong with the workers.
const MOST_WAITING: usize = 1000;

/// A worker may be lost for reasons that have nothing to do with its job, so that is tried twice more at once.
const FIRST_LOSS_TO_WAIT: u16 = 3;

/// The memory of one retry, in a table that has room to grow.
const RETRY_COST: usize = 64;

#[derive(Clone, Copy)]
struct Retry {
    due: Instant,
    attempts: u16,
}

/// The jobs that have had to wait and are not settled yet.
#[derive(Default)]
pub(super) struct Retries {
    by_arrival: HashMap<u64, Retry, FixedState>,
    newest: Arrival,
    /// Stays set until the jobs that it has held back are offered again, so that no later job overtakes them.
    is_full: bool,
}

fn record(queue: &Queue, arrival: u64, Retry { due, attempts }: Retry) -> Record<'static> {
    Record::Retry { queue: queue.id(), arrival, attempts, due }
}

impl Retries {
    #[inline]
    pub fn len(&self) -> usize {
        self.by_arrival.len()
    }

    pub fn bytes(&self) -> usize {
        self.len() * RETRY_COST
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// When a job may be tried again, if it has had to wait.
    #[inline]
    pub fn due(&self, entry: &Entry) -> Option<Instant> {
        (self.len() > 0).then(|| self.by_arrival.get(&entry.arrival().bits()).map(|retry| retry.due))?
    }

    /// Whether neither this job nor any behind it can be handed out, because too many wait.
    #[inline]
    pub fn holds_up(&self, entry: &Entry) -> bool {
        self.is_full && entry.arrival() > self.newest
    }

    pub fn insert(&mut self, cx: &mut Context, arrival: Arrival, due: Instant, attempts: u16) {
        if self.by_arrival.insert(arrival.bits(), Retry { due, attempts }).is_none() {
            cx.budget.charge(RETRY_COST);
        }
        self.newest = self.newest.max(arrival);
        self.is_full |= self.len() >= MOST_WAITING;
    }

    /// Returns whether the group can go on with the jobs that it has held back.
    fn remove(&mut self, cx: &mut Context, queue: &Queue, arrival: u64) -> bool {
        let Some(retry) = self.by_arrival.remove(&arrival) else { return false };
        cx.budget.release(RETRY_COST);
        if queue.is_durable() {
            cx.journal.delete(record(queue, arrival, retry));
        }
        if self.len() == 0 {
            self.by_arrival = HashMap::default();
        }
        self.is_full && self.len() < MOST_WAITING
    }

    /// A job that was sent at QoS 2 is stored as a record of its own, and has to wait in memory. So `in_memory` bytes
    /// of waiting jobs can be too many as well. Without a store, the group's limit sees to that.
    pub fn check_memory(&mut self, cx: &Context, in_memory: usize) {
        self.is_full |= cx.journal.has_store() && in_memory > cx.budget.limit() / 8;
    }

    /// The jobs that were held back are about to be offered again.
    pub fn reconsider(&mut self) {
        self.is_full = self.len() >= MOST_WAITING;
    }

    pub fn store_all(&self, cx: &mut Context, queue: &Queue) {
        self.by_arrival
            .iter()
            .for_each(|(&arrival, &retry)| _ = cx.journal.put(record(queue, arrival, retry)));
    }
}

impl Group {
    pub fn recover_retry(&mut self, cx: &mut Context, arrival: u64, due: Instant, attempts: u16) {
        self.retries.insert(cx, Arrival::from_bits(arrival), due, attempts);
    }

    /// Forgets the retry of a job that is leaving the queue.
    pub(super) fn end_retry(&mut self, cx: &mut Context, arrival: u64) {
        if self.retries.remove(cx, &self.queue, arrival) {
            self.reconsider_at(cx, cx.now);
        }
    }

    pub(super) fn end_retries_but(&mut self, cx: &mut Context, kept: &[u64]) {
        let ended: Vec<_> = self.retries.by_arrival.keys().copied().filter(|it| !kept.contains(it)).collect();
        ended.into_iter().for_each(|arrival| self.end_retry(cx, arrival));
    }

    /// Counts a failed attempt. Returns false if it was the last.
    fn count_failure(&mut self, cx: &mut Context, entry: &mut Entry, first_to_wait: u16) -> bool {
        self.note_failure();
        let (arrival, settings) = (entry.arrival(), &self.settings);
        let earlier = self.retries.by_arrival.get(&arrival.bits()).map(|retry| retry.attempts);
        let attempts = earlier.unwrap_or(entry.attempts).saturating_add(1);
        if attempts >= settings.max_attempts {
            return false;
        } else if attempts < first_to_wait && earlier.is_none() {
            entry.attempts = attempts;
            return true;
        }
        let due = cx.now + settings.retry_delay.after(attempts.saturating_sub(first_to_wait));
        // With the count kept here, the entry can be dropped from memory and loaded again.
        entry.attempts = 0;
        self.retries.insert(cx, arrival, due, attempts);
        if self.queue.is_durable() {
            cx.journal.put(record(&self.queue, arrival.bits(), Retry { due, attempts }));
        }
        true
    }
}

impl<P> Dispatcher<'_, P> {
    /// Forgets the retries that the queue is past and that are not in flight. Their jobs have been purged, or lost by
    /// the store.
    #[cold]
    pub(super) fn end_stale_retries(&mut self) {
        let Group { queue, set_aside, retries, .. } = &*self.group;
        let is_past = queue.next().map_or(queue.is_drained(), |next| next.arrival() > retries.newest);
        let in_flight = queue.total().len - queue.waiting().len;
        if is_past && set_aside.bytes() == 0 && !queue.has_skipped() && retries.len() as u64 > in_flight {
            let kept: Vec<_> =
                self.group.jobs_in_flight(self.sessions).map(|(_, job)| job.arrival().bits()).collect();
            self.group.end_retries_but(self.cx, &kept);
        }
    }

    /// Takes back what a member had not acknowledged when its connection ended. Only the oldest job counts as a failed
    /// attempt, so that one which crashes workers does not take its neighbours with it.
    pub fn take_back(&mut self, member: SessionId, mut entries: Vec<Entry>) {
        let (group, worker) = (&mut *self.group, &self.sessions[member]);
        // A link that breaks is no evidence against a job. A bridge parks a job that makes its links break.
        let is_failure = worker.bridge().is_none() && self.cx.is_running();
        if let Some(oldest) = entries.first_mut().filter(|_| is_failure)
            && !group.count_failure(self.cx, oldest, FIRST_LOSS_TO_WAIT)
        {
            group.give_up(self.cx, entries.remove(0), DeadLetterReason::Attempts, worker);
        }
        group.redeliveries += entries.len() as u64;
        group.queue.restore(self.cx, entries);
        if group.is_sticky() {
            // Later messages with the same keys may have been set aside for their next member.
            self.reconsider();
            self.group.handovers.wake_successors(self.cx);
        }
        self.group.wake(self.cx);
    }

    /// Takes a job that a member has answered with an error. MQTT forbids sending it again [MQTT-4.4.0-2]
    /// [MQTT-4.8.2-6], so with `share_retry_refused` it comes as a new message.
    pub fn take_refused(&mut self, member: SessionId, mut entry: Entry, reason: Reason) {
        let group = &mut *self.group;
        let may_retry = group.settings.retry_refused && !group.has_ended();
        if !may_retry {
            group.note_failure();
        }
        if !may_retry || !group.count_failure(self.cx, &mut entry, 1) {
            return group.give_up(self.cx, entry, DeadLetterReason::Refused(reason), &self.sessions[member]);
        }
        group.redeliveries += 1;
        group.suspend_key(self.cx, &entry);
        group.queue.restore(self.cx, [entry].into());
        group.handovers.wake_successors(self.cx);
        group.wake(self.cx);
    }
}
