//! Collects changes into batches for the store, and tracks which batches are durable.

use alloc::collections::VecDeque;
use core::time::Duration;

use crate::budget::{Audit, Budget, Tier, footprint};
use crate::message::SharedMessage;
use crate::store::{Batch, Change, ChangeWriter, Health, Load, LoadTicket, Record};
use crate::{Arrival, Instant};

/// Guards the code that only a broker with a store needs, so that a build without one leaves it out.
pub(crate) const CAN_STORE: bool = cfg!(feature = "store");

/// How long a change that nobody waits for may stay here.
const LAZY_DELAY: Duration = Duration::from_millis(500);

/// The least time between two syncs, if only replies that are in no hurry wait for the second.
const UNHURRIED_INTERVAL: Duration = Duration::from_millis(10);

/// The number of a batch. A reply that depends on a change is held back until that change's batch is durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Commit(u64);

impl Commit {
    /// Nothing to wait for.
    pub const NONE: Self = Self(0);
}

#[derive(Default)]
pub(crate) struct Journal {
    /// `None` if there is no store.
    health: Option<Health>,
    writer: ChangeWriter,
    /// The last message that was added to a queue, and to how many more queues it has been added since.
    last_pushed: Option<(usize, Arrival)>,
    copies: u64,
    /// The batch that is being filled.
    current: Commit,
    /// The newest batch that a reply waits for.
    wanted: Commit,
    /// The same, without the replies that are in no hurry.
    urgent: Commit,
    /// The newest batch that the store was asked to confirm, and when.
    asked: Commit,
    asked_at: Instant,
    durable: Commit,
    /// The sizes of the batches that have gone out and are not durable yet. They are charged to the budget.
    unconfirmed: VecDeque<usize>,
    unconfirmed_bytes: usize,
    due: Option<Instant>,
    /// Counts the changes that add to the store, to tell which peers cause them.
    additions: u64,
    /// Loads go out after the current batch. `reserved` is the memory that is charged for their answers.
    loads: VecDeque<Load>,
    reserved: usize,
    /// QoS 2 messages whose publishers' packet identifiers are not durable yet. Such a message is not sent on at
    /// QoS 2, because after a crash its publisher would repeat it and it would be taken for a new one.
    incoming_qos2: VecDeque<(Arrival, Commit)>,
}

impl Journal {
    pub fn new(health: Option<Health>) -> Self {
        Self { health, current: Commit(1), ..Self::default() }
    }

    pub fn has_store(&self) -> bool {
        self.health().is_some()
    }

    #[inline]
    pub fn health(&self) -> Option<Health> {
        self.health.filter(|_| CAN_STORE)
    }

    pub fn set_health(&mut self, health: Health) {
        self.health = self.health.and(Some(health));
    }

    /// The bytes that queues may take in the store, if there is one.
    #[inline]
    pub fn capacity(&self) -> Option<u64> {
        self.health().map(|health| health.room)
    }

    /// Whether there is a store, and it cannot be written.
    pub fn is_failing(&self) -> bool {
        self.health().is_some_and(|health| !health.writable)
    }

    #[inline]
    pub fn write(&mut self, change: Change<'_>) {
        if CAN_STORE {
            self.writer.write(change);
        }
    }

    /// Adds a message to a queue. Returns how many pushes just before had the same message.
    #[inline]
    pub fn push(&mut self, queue: u64, position: u64, label: u32, message: &SharedMessage) -> u64 {
        // Comparing the bytes of a large message for each of its queues would take longer than all the rest.
        let is_again = self.last_pushed.replace(message.identity()) == Some(message.identity());
        self.additions += 1;
        if CAN_STORE && !(is_again && self.writer.push_again(queue, position, label)) {
            self.writer.write(Change::Push { queue, position, label, message: message.bytes() });
        }
        self.copies = if is_again { self.copies + 1 } else { 0 };
        self.copies
    }

    pub fn put(&mut self, record: Record<'_>) -> Commit {
        if !self.has_store() {
            return Commit::NONE;
        }
        self.additions += 1;
        record.put(&mut self.writer);
        self.current
    }

    pub fn delete(&mut self, record: Record<'_>) -> Commit {
        if !self.has_store() {
            return Commit::NONE;
        }
        record.delete(&mut self.writer);
        self.current
    }

    /// The commit of whatever is written before the next flush.
    pub fn current(&self) -> Commit {
        self.current
    }

    /// The commit that covers all that has been written.
    pub fn latest(&self) -> Commit {
        Commit(self.current.0 - u64::from(self.writer.is_empty()))
    }

    pub fn durable(&self) -> Commit {
        self.durable
    }

    /// This commit, or `NONE` if it is durable already.
    #[inline]
    pub fn pending(&self, commit: Commit) -> Commit {
        if commit <= self.durable { Commit::NONE } else { commit }
    }

    /// Asks for a commit to be made durable as soon as possible.
    #[inline]
    pub fn wait_for(&mut self, commit: Commit) {
        self.wait_without_hurry_for(commit);
        self.urgent = self.urgent.max(commit);
    }

    /// Asks for a commit to be made durable within a few milliseconds, so that others can share its sync.
    #[inline]
    pub fn wait_without_hurry_for(&mut self, commit: Commit) {
        self.wanted = self.wanted.max(commit);
    }

    pub fn additions(&self) -> u64 {
        self.additions
    }

    /// Notes that the packet identifier of a QoS 2 message is about to be written.
    pub fn add_incoming_qos2(&mut self, budget: &mut Budget, arrival: Arrival) {
        budget.extend(&mut self.incoming_qos2).push_back((arrival, self.current));
    }

    /// Undoes that, for a message that was not accepted after all.
    pub fn cancel_incoming_qos2(&mut self) {
        self.incoming_qos2.pop_back();
    }

    /// What a QoS 2 delivery of the message with this arrival must wait for.
    #[inline]
    pub fn commit_of_qos2(&self, arrival: Arrival) -> Commit {
        let at = self.incoming_qos2.binary_search_by_key(&arrival, |(arrival, _)| *arrival);
        at.map_or(Commit::NONE, |at| self.incoming_qos2[at].1)
    }

    /// The size of the current batch, which is not charged to the budget until it is flushed.
    pub fn unflushed_bytes(&self) -> usize {
        self.writer.len()
    }

    /// How many bytes may be on their way to the store.
    fn backlog_limit(budget: &Budget) -> usize {
        (budget.limit() / 32).min(8 << 20)
    }

    /// While the store fails, nearly all that would add to it is held up anyway, so the rest gets more room.
    pub fn is_congested(&self, budget: &Budget) -> bool {
        let limit = Self::backlog_limit(budget) * if self.is_failing() { 4 } else { 1 };
        self.unconfirmed_bytes + self.writer.len() > limit
    }

    /// Whether a record of this size may be written. A few bytes from a peer can ask for a large one, or for
    /// many, before that peer can be paused.
    #[inline]
    pub fn has_room(&self, budget: &Budget, size: usize) -> bool {
        !self.is_congested(budget) || budget.has_room(Tier::Traffic, self.writer.len() + size)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.due
    }

    /// Makes sure that one more batch goes out, so that the store has the time of the broker's clock.
    pub fn store_time(&mut self) {
        if self.has_store() {
            self.wait_for(self.current);
        }
    }

    /// The next batch, if it is time for one. While one sync is under way the next batch grows, so that
    /// many acknowledgements share a sync.
    #[inline]
    pub fn flush(&mut self, now: Instant, budget: &mut Budget, is_last: bool) -> Option<Batch> {
        let is_wanted = self.wanted > self.asked;
        if !CAN_STORE || (self.writer.is_empty() && !is_wanted) {
            // A sync may cover more than was asked for, which leaves nothing to send at the time that was set.
            self.due = None;
            return None;
        }
        let limit = Self::backlog_limit(budget);
        let due = self.due.get_or_insert(now + LAZY_DELAY);
        if is_wanted && self.asked <= self.durable {
            *due =
                (*due).min(if self.urgent > self.asked { now } else { self.asked_at + UNHURRIED_INTERVAL });
        }
        let is_time = now >= *due || self.writer.len() >= limit / 16 || !self.loads.is_empty() || is_last;
        if !is_time {
            return None;
        }
        let changes = self.writer.finish();
        budget.charge(changes.len());
        self.unconfirmed.push_back(changes.len());
        self.unconfirmed_bytes += changes.len();
        let awaited = is_wanted || self.unconfirmed_bytes > limit / 2;
        if awaited {
            (self.asked, self.asked_at) = (self.current, now);
        }
        let number = self.current.0;
        (self.current, self.due) = (Commit(number + 1), None);
        Some(Batch { number, time: now, awaited, changes })
    }

    /// The store has made every batch up to this one durable.
    pub fn confirm(&mut self, budget: &mut Budget, number: u64) {
        while self.durable.0 < number
            && let Some(bytes) = self.unconfirmed.pop_front()
        {
            self.durable.0 += 1;
            self.unconfirmed_bytes -= bytes;
            budget.release(bytes);
        }
        self.asked = self.asked.max(self.durable);
        self.incoming_qos2.drain(..self.incoming_qos2.partition_point(|(_, it)| *it <= self.durable));
        budget.trim(&mut self.incoming_qos2);
    }

    pub fn request(&mut self, budget: &mut Budget, load: Load) {
        budget.charge(load.ticket.reserved);
        self.reserved += load.ticket.reserved;
        self.loads.push_back(load);
    }

    pub fn next_load(&mut self) -> Option<Load> {
        self.loads.pop_front()
    }

    /// Gives back the memory that was reserved for the answer to a load.
    pub fn loaded(&mut self, budget: &mut Budget, ticket: LoadTicket) {
        let reserved = ticket.reserved.min(self.reserved);
        self.reserved -= reserved;
        budget.release(reserved);
    }

    pub fn audit(&self, audit: &mut Audit) {
        audit.bytes += self.unconfirmed_bytes + self.reserved + footprint(&self.incoming_qos2);
    }
}
