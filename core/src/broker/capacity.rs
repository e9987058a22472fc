//! Whether a queue takes one more message, and what happens when it is full.
//!
//! A full group or bridge makes publishers wait. A client's session never does.

use alloc::string::{String, ToString};

use super::Broker;
use super::route::Publisher;
use crate::config::WhenFull;
use crate::connection::Need;
use crate::dead_letter;
use crate::ids::{HAS_GROUPS, Owner};
use crate::queue::{Entry, Placement, QueueLevel, Settlement, has_memory_to_queue};
use crate::status::Loss;
use crate::store::DeliveryOptions;

impl Broker {
    /// `None` for a client's session.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn when_full(&self, owner: Owner) -> Option<WhenFull> {
        match owner {
            Owner::Group(id) => Some(self.groups[id].when_full()),
            _ => self.bridge_of(owner).map(|bridge| self.bridges[bridge].when_full(owner)),
        }
    }

    #[inline]
    fn level(&self, owner: Owner) -> QueueLevel {
        match owner {
            Owner::Group(id) => self.groups[id].level(&self.cx),
            Owner::Session(id) | Owner::Parked(id, _) | Owner::Lane(id, _) => match &self.sessions[id] {
                session if let Some(bridge) = session.bridge() => {
                    self.bridges[bridge].level_of(&self.cx, session, owner)
                }
                session => session.level(&self.cx),
            },
        }
    }

    #[inline]
    fn placement(&self, owner: Owner, size: usize) -> Placement {
        match owner {
            Owner::Group(id) => self.groups[id].placement(&self.cx, size),
            Owner::Session(id) => self.sessions[id].placement(&self.cx, size),
            _ => {
                let queue = self.bridge_of(owner).and_then(|bridge| self.bridges[bridge].queue(owner));
                queue.map_or(Placement::Head, |queue| queue.placement(&self.cx, size, 0))
            }
        }
    }

    pub(super) fn name_of(&self, owner: Owner) -> String {
        match (owner, self.bridge_of(owner)) {
            (_, Some(bridge)) => self.bridges[bridge].name_of(owner),
            (Owner::Group(id), _) => self.groups[id].to_string(),
            (Owner::Session(id) | Owner::Parked(id, _) | Owner::Lane(id, _), _) => {
                self.sessions[id].to_string()
            }
        }
    }

    #[inline]
    pub(super) fn settle(&mut self, owner: Owner, entry: Entry, settlement: Settlement) {
        match owner {
            Owner::Group(id) => self.groups[id].settle(&mut self.cx, entry, settlement),
            Owner::Session(id) | Owner::Parked(id, _) | Owner::Lane(id, _) => {
                match self.sessions[id].bridge() {
                    Some(bridge) => self.forwarder(bridge).settle(owner, entry, settlement),
                    None => self.sessions[id].settle(&mut self.cx, entry, settlement),
                }
            }
        }
    }

    /// Whether a group or bridge has room for `size` more bytes, once expired messages are out of the way.
    #[inline]
    pub(super) fn has_room_in(&mut self, owner: Owner, size: usize) -> bool {
        self.level(owner).has_room_for(size) || {
            match owner {
                Owner::Group(id) => self.dispatcher(id).drop_expired(),
                _ => {
                    self.bridge_of(owner).into_iter().for_each(|bridge| self.forwarder(bridge).drop_expired())
                }
            }
            self.level(owner).has_room_for(size)
        }
    }

    /// Whether a message of this size would now get what it has been waiting for.
    pub(super) fn is_met(&mut self, need: Need, size: usize) -> bool {
        match need {
            Need::Queue(owner) => {
                !self.exists(owner)
                    || self.when_full(owner) == Some(WhenFull::DropOldest)
                    || self.has_room_in(owner, size)
            }
            Need::Store => !self.cx.journal.is_failing(),
            Need::Memory => has_memory_to_queue(&self.cx, size),
        }
    }

    /// Whether this is a bridge with `local_cleansession` whose link is down.
    #[inline]
    pub(super) fn queues_nothing_now(&self, owner: Owner) -> bool {
        self.bridge_of(owner)
            .map(|id| &self.bridges[id])
            .is_some_and(|it| it.is_clean() && self.sessions[it.session()].connection().is_none())
    }

    /// Checks that a queue can take a publisher's message.
    #[inline]
    pub(super) fn check_room_in(
        &mut self,
        owner: Owner,
        size: usize,
        publisher: &Publisher,
    ) -> Result<(), Need> {
        let (when_full, need) = (self.when_full(owner), Need::Queue(owner));
        if self.queues_nothing_now(owner) {
            return Ok(());
        } else if self.cx.journal.is_failing() && self.needs_store(owner, size) {
            return Err(Need::Store);
        } else if !has_memory_to_queue(&self.cx, size) {
            return Err(Need::Memory);
        }
        let is_next =
            || publisher.first_in_line == Some(need) || !self.connections.wait_list().has_line(need);
        if matches!(when_full, None | Some(WhenFull::DropOldest))
            || (is_next() && self.has_room_in(owner, size))
            || (when_full == Some(WhenFull::Wait) && self.may_use_reserve(owner, size, publisher))
        {
            return Ok(());
        }
        self.report_full(owner, size);
        Err(need)
    }

    /// A client whose session is not stored never holds a publisher up, even if its queue would spill to the store.
    #[cold]
    fn needs_store(&mut self, owner: Owner, size: usize) -> bool {
        self.queue(owner).0.is_durable()
            || (self.when_full(owner).is_some() && self.placement(owner, size) == Placement::Tail)
    }

    /// Whether a queue must miss a message that cannot wait, such as a will, because a full store has only the room
    /// that draining needs. A queue that keeps up still gets it. Dead letters only move within the store.
    #[cold]
    fn would_overfill_store(&mut self, owner: Owner, size: usize) -> bool {
        let Some(room) = self.cx.journal.capacity().filter(|_| self.cx.journal.is_failing()) else {
            return false;
        };
        let stored = self.cx.accounts.total().bytes.saturating_sub(self.cx.accounts.shared_bytes());
        let keeps_dead_letters = match owner {
            Owner::Group(id) => self.groups[id].holds_dead_letters(),
            Owner::Session(id) => {
                !HAS_GROUPS && self.sessions[id].identity().client_id() == dead_letter::SESSION
            }
            Owner::Parked(..) | Owner::Lane(..) => false,
        };
        stored.saturating_sub(room) > self.cx.budget.limit() as u64 / 8
            && self.level(owner).held.bytes > self.cx.budget.allowance() as u64
            && !keeps_dead_letters
            && self.needs_store(owner, size)
    }

    /// Whether a message may go above a queue's limit, or ahead of those who wait for it. Each of these three kinds of
    /// publisher might otherwise never get in.
    #[cold]
    fn may_use_reserve(&mut self, owner: Owner, size: usize, publisher: &Publisher) -> bool {
        let (session, need, level) =
            (&self.sessions[publisher.session], Need::Queue(owner), self.level(owner));
        let over = level.held.bytes.saturating_sub(level.limit);
        let reserve = (level.limit / 8).max(self.cx.budget.allowance() as u64);
        if session.holds_job() {
            // A worker may acknowledge its job, and so make room, only after this message is acknowledged.
            over <= reserve
        } else if publisher.first_in_line.is_some_and(|other| other != need) {
            // It is first in line for something else, and would lose that place if it waited here.
            over == 0 && self.connections.wait_list().has_line(need)
        } else {
            session.is_edge()
                && over <= reserve / 2
                && self.connections.wait_list_mut().gives_way_to_edge(need, size)
        }
    }

    /// Where a message goes in a queue, or `None` if the queue misses it. `has_room` says that it has been asked already.
    #[inline]
    pub(super) fn find_place(
        &mut self,
        owner: Owner,
        options: DeliveryOptions,
        size: usize,
        has_room: bool,
    ) -> Option<Placement> {
        let when_full = self.when_full(owner);
        let level = match (owner, when_full) {
            _ if !has_room && self.would_overfill_store(owner, size) => None,
            (Owner::Session(id), None) => {
                self.sessions[id].make_state(&mut self.cx).find_room(&mut self.cx, options, size)
            }
            _ if self.queues_nothing_now(owner) => {
                self.cx.lose(Loss::Offline, 1);
                return None;
            }
            (_, Some(WhenFull::Wait | WhenFull::Refuse)) if !has_room && !self.has_room_in(owner, size) => {
                self.report_full(owner, size);
                None
            }
            _ => Some(self.level(owner)),
        };
        let Some(level) = level else {
            self.cx.lose(Loss::QueueFull, 1);
            return None;
        };
        self.warn_if_high(owner, size, level, when_full);
        Some(self.placement(owner, size))
    }

    #[inline]
    fn warn_if_high(&mut self, owner: Owner, size: usize, level: QueueLevel, when_full: Option<WhenFull>) {
        let ((queue, cx), after) = (self.queue(owner), level.held.bytes + size as u64);
        let (used, limit) =
            match (when_full, cx.config.limits.max_queued_messages, cx.config.limits.max_queued_bytes) {
                (None, Some(most), _) => (queue.waiting().len, most),
                (None, _, Some(most)) => (queue.waiting().bytes, most),
                (Some(WhenFull::DropOldest), ..) => (after, level.limit),
                // Any other queue drops nothing when a message takes it past its limit.
                _ => (after.min(level.limit), level.limit),
            };
        match queue.warning().check(used, limit) {
            None => {}
            Some(100) => self.warn_of_level(owner, "full; its oldest messages are dropped"),
            Some(_) => self.warn_of_level(owner, "80% full"),
        }
    }

    /// A message has found a group or bridge full.
    #[cold]
    fn report_full(&mut self, owner: Owner, size: usize) {
        if self.queue(owner).0.warning().full() {
            let waits = self.when_full(owner) == Some(WhenFull::Wait);
            let state = if waits { "full; its publishers wait" } else { "full; publishes to it are refused" };
            self.warn_of_level(owner, state);
        }
        self.bridge_of(owner).into_iter().for_each(|bridge| self.forwarder(bridge).found_full(owner, size));
    }

    #[cold]
    fn warn_of_level(&mut self, owner: Owner, state: &str) {
        let name = self.name_of(owner);
        self.level(owner).warn(&mut self.cx, &name, state);
    }
}
