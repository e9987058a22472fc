//! A bridge's backlog: its own queue and those of its lanes and parked topics, which share one size limit.

use alloc::format;
use alloc::string::{String, ToString};

use super::lanes::{self, OWN};
use super::parking::ParkedTopic;
use super::{Bridge, Forwarder};
use crate::accounts::Amount;
use crate::{Arrival, DeadLetter};

use crate::config::{BacklogPolicy, WhenFull};
use crate::context::Context;
use crate::ids::{Owner, ParkedId};
use crate::journal::Commit;
use crate::log::Escaped;
use crate::queue::{DeadLetterReason, Entry, Placement, Queue, QueueLevel, Settlement};
use crate::session::Session;
use crate::status::Loss;

impl Bridge {
    /// All that it has to send.
    #[inline]
    pub(super) fn held(&self, session: &Session) -> Amount {
        let mut held = session.queue().total();
        if !self.parking.is_empty() || self.lanes.is_active() {
            held.add(self.parking.total());
            held.add(self.lanes.total());
        }
        held
    }

    #[inline]
    pub(super) fn level(&self, cx: &Context, session: &Session) -> QueueLevel {
        QueueLevel::of_bridge(cx, self.held(session), self.config.max_queued_bytes)
    }

    /// The level that decides whether one of its queues has room.
    #[inline]
    pub fn level_of(&self, cx: &Context, session: &Session, owner: Owner) -> QueueLevel {
        self.level_of_lane(cx, session, self.lane_of_queue(owner).unwrap_or(OWN))
    }

    #[inline]
    pub(super) fn level_of_lane(&self, cx: &Context, session: &Session, lane: usize) -> QueueLevel {
        let (whole, config) = (self.level(cx, session), self.config.lanes());
        if !self.lanes.is_active() {
            return whole;
        }
        let queues = self.queues(session).filter(|it| it.lane == Some(lane)).map(|it| it.queue);
        let parked = self.parking.iter().filter(|(_, topic)| topic.lane() == lane);
        let held = queues.chain(parked.map(|(_, topic)| topic.queue())).map(Queue::total).sum();
        let max_bytes = lanes::named(config, lane).and_then(|named| named.max_queued_bytes);
        let level = whole.of_lane(held, max_bytes, !config.named.is_empty());
        let latest = self.lanes.find(lane, BacklogPolicy::LatestOnly);
        latest.map_or(level, |latest| level.partly_in_memory(cx, latest.queue.total().bytes))
    }

    pub fn when_full(&self, owner: Owner) -> WhenFull {
        self.when_lane_is_full(self.lane_of_queue(owner).unwrap_or(OWN))
    }

    fn when_lane_is_full(&self, lane: usize) -> WhenFull {
        let named = lanes::named(self.config.lanes(), lane);
        named.and_then(|named| named.queue_full).unwrap_or(self.config.queue_full)
    }

    /// What the log calls one of its queues.
    pub fn name_of(&self, owner: Owner) -> String {
        match self.lane_of_queue(owner).and_then(|lane| lanes::named(self.config.lanes(), lane)) {
            Some(lane) => format!("lane {} of {self}", Escaped(&lane.name)),
            None => self.to_string(),
        }
    }

    /// The part of a dead letter's topic that says where it comes from.
    pub(super) fn dead_letter_source(&self) -> String {
        DeadLetter::source_of_bridge(&self.config.name)
    }
}

impl Forwarder<'_> {
    pub(super) fn own(&self) -> Owner {
        Owner::Session(self.bridge.session)
    }

    pub(super) fn parked(&self, id: ParkedId) -> Owner {
        Owner::Parked(self.bridge.session, id)
    }

    /// One of the bridge's queues, or that of a group that it is a member of.
    #[inline]
    pub(super) fn queue(&mut self, owner: Owner) -> (&mut Queue, &mut Context) {
        let queue = match owner {
            Owner::Group(id) => self.groups[id].queue_mut(),
            _ => self.bridge.queue_mut(self.session, owner),
        };
        (queue, self.cx)
    }

    /// Adds a message to the bridge's own queue or to a lane's. Returns what its acknowledgement must wait for.
    ///
    /// A retained value that is queued again was `published` before its entry's arrival.
    pub fn push(&mut self, owner: Owner, entry: Entry, published: Arrival) -> Commit {
        self.session.wake(self.cx);
        if let (Owner::Lane(_, id), true) = (owner, self.bridge.keeps_latest_only(owner)) {
            return self.replace_latest(id, entry, published);
        }
        let (queue, cx) = self.queue(owner);
        let placement =
            if entry.is_qos0() { Placement::Qos0 } else { queue.placement(cx, entry.message.len(), 0) };
        queue.push(cx, entry, placement)
    }

    #[inline]
    pub fn settle(&mut self, owner: Owner, entry: Entry, settlement: Settlement) {
        if let Owner::Group(id) = owner {
            return self.groups[id].settle(self.cx, entry, settlement);
        } else if let Settlement::DeadLetter(reason) = settlement {
            let letter = DeadLetter {
                source: &self.bridge.dead_letter_source(),
                options: entry.options,
                ..DeadLetter::default()
            };
            reason.publish(self.cx, self.bridge, letter, entry.message.get());
        }
        if self.bridge.lanes.is_active() && matches!(settlement, Settlement::Lost(_)) {
            self.bridge.lanes.count_dropped(self.bridge.lane_of_queue(owner));
        }
        if entry.is_missed_retained(settlement) {
            self.retained_was_dropped(&entry.message.get());
        }
        if entry.options.retain {
            self.retained_was_settled(&entry.message.get());
        }
        let (queue, cx) = self.queue(owner);
        queue.settle(cx, entry, settlement);
        if let Owner::Parked(_, id) = owner
            && !self.unpark_if_empty(id)
        {
            self.bridge.parking.give_turns(id);
        }
    }

    /// Returns false if nothing is in memory at the front of the queue.
    pub(super) fn drop_front(&mut self, owner: Owner, cause: Loss) -> bool {
        let entry = self.bridge.queue_mut(self.session, owner).pop(&mut self.cx.budget);
        entry.map(|entry| self.settle(owner, entry, Settlement::Lost(cause))).is_some()
    }

    /// Why a message is no longer to be sent, if it has expired [MQTT-3.3.2-5] or is past its lane's `bridge_max_age`.
    #[inline]
    fn staleness(&self, owner: Owner, entry: &Entry) -> Option<Loss> {
        let (bridge, now) = (&*self.bridge, self.cx.now);
        let max_age = || lanes::settings(bridge.config.lanes(), bridge.lane_of_entry(owner, entry)).max_age;
        let is_too_old =
            bridge.lanes.is_active() && max_age().is_some_and(|most| now > entry.arrival().time() + most);
        if entry.message.has_expired(now) { Some(Loss::Expired) } else { is_too_old.then_some(Loss::TooOld) }
    }

    /// Drops an entry that is about to be sent if it is stale. A topic's current retained value is never too old.
    #[inline]
    pub(super) fn keep_if_fresh(&mut self, owner: Owner, entry: Entry) -> Option<Entry> {
        let is_current = || {
            entry.options.retain
                && self.bridge.is_latest_retained(self.retained, &entry.message.get(), self.cx.now)
        };
        match self.staleness(owner, &entry) {
            Some(cause) if cause == Loss::Expired || !is_current() => {
                self.settle(owner, entry, Settlement::Lost(cause));
                None
            }
            _ => Some(entry),
        }
    }

    /// Drops what is stale from the front of each queue, and loads more to check. A current retained value that is
    /// dropped here is queued again once the link is up.
    #[cold]
    pub fn drop_expired(&mut self) {
        loop {
            let stale = self
                .bridge
                .queues(self.session)
                .find_map(|it| Some((it.owner, self.staleness(it.owner, it.queue.front()?)?)));
            let Some((owner, cause)) = stale else { return self.load_tails() };
            self.drop_front(owner, cause);
        }
    }

    #[inline]
    fn load_tails(&mut self) {
        self.session.load_tail(self.cx);
        if self.bridge.lanes.is_active() {
            self.maintain_lanes();
        }
    }

    /// Enforces the queue's limit and loads more of it from the store. This runs also while the link is down.
    #[inline]
    pub fn maintain_queue(&mut self) {
        let lanes = if self.bridge.lanes.is_active() { self.bridge.config.lanes().named.len() } else { 0 };
        for lane in 0..=lanes {
            while self.bridge.when_lane_is_full(lane) == WhenFull::DropOldest
                && self.level_of_lane(lane).is_over_limit()
                && self.drop_oldest(lane)
            {}
        }
        if let Some((lane, size)) = self.bridge.room_wanted.take() {
            self.make_room(lane, size);
        }
        if self.session.connection().is_none() {
            self.drop_expired();
            self.wake_if_idle();
        } else {
            self.load_tails();
        }
    }

    #[inline]
    fn level_of_lane(&self, lane: usize) -> QueueLevel {
        self.bridge.level_of_lane(self.cx, self.session, lane)
    }

    /// A message has found the queue full. `size` is 0 if it does not wait for room.
    pub fn found_full(&mut self, owner: Owner, size: usize) {
        let lane = self.bridge.lane_of_queue(owner).unwrap_or(OWN);
        // A lazy bridge that is full must not wait for a threshold that it cannot reach.
        self.bridge.dialler.is_wanted = true;
        if size > 0
            && !self.bridge.parking.is_empty()
            && self.bridge.room_wanted.replace((lane, size)).is_none()
        {
            self.session.wake(self.cx);
        }
        self.wake_if_idle();
    }

    /// Makes room for a message of this size by turning parked messages into dead letters, oldest first. Only topics
    /// that need an operator lose messages. They would otherwise keep the publishers of every other topic waiting.
    #[cold]
    fn make_room(&mut self, lane: usize, size: usize) {
        while !self.level_of_lane(lane).has_room_for(size)
            && !self.cx.is_store_congested()
            && let Some((id, topic)) = self.oldest_parked(lane, ParkedTopic::needs_operator)
        {
            let (reason, queue) = (DeadLetterReason::Parked(topic.reason()), topic.queue());
            let average = queue.total().bytes / queue.total().len.max(1);
            let len = queue.front().map_or(average as usize, |entry| entry.message.len());
            if !self.groups.has_room_for_dead_letter(self.cx, len) {
                return;
            }
            let Some(entry) = self.take_parked(id) else {
                return self.bridge.room_wanted = Some((lane, size));
            };
            self.settle(self.parked(id), entry, Settlement::DeadLetter(reason));
            self.connections.wait_list_mut().try_again();
        }
    }

    /// `bridge_queue_full drop_oldest`. Returns false if the oldest message is in flight, has to be loaded first, or is the
    /// only one.
    fn drop_oldest(&mut self, lane: usize) -> bool {
        self.found_full(self.own(), 0);
        // One message stays under all its names. A retained value would otherwise be dropped and queued again for ever.
        let is_only = |topic| self.level_of_lane(lane).held.len <= self.bridge.count_names(topic) as u64;
        let waiting =
            self.bridge.queues(self.session).filter(|it| it.lane == Some(lane) && !it.queue.is_drained());
        let first = waiting.min_by_key(|it| (it.queue.front().map(Entry::arrival), it.owner));
        let front = first.and_then(|it| Some((it.owner, it.queue.front()?)));
        match (self.oldest_parked(lane, |topic| !topic.queue().is_drained()), front) {
            (Some((id, parked)), _) if front.is_none_or(|(_, entry)| parked.oldest() <= entry.arrival()) => {
                let entry = if is_only(parked.topic()) { None } else { self.take_parked(id) };
                entry
                    .map(|entry| self.settle(self.parked(id), entry, Settlement::Lost(Loss::Oldest)))
                    .is_some()
            }
            (_, Some((owner, entry))) => {
                !is_only(entry.message.topic()) && self.drop_front(owner, Loss::Oldest)
            }
            (_, None) => false,
        }
    }

    fn oldest_parked(
        &self,
        lane: usize,
        is_wanted: fn(&ParkedTopic) -> bool,
    ) -> Option<(ParkedId, &ParkedTopic)> {
        let topics =
            self.bridge.parking.iter().filter(|(_, topic)| {
                topic.lane() == lane && topic.queue().total().len > 0 && is_wanted(topic)
            });
        topics.min_by_key(|(_, topic)| topic.oldest())
    }

    /// Takes the front of a parked topic's queue or, once that is empty, a message that waits for its next attempt.
    fn take_parked(&mut self, id: ParkedId) -> Option<Entry> {
        let (owner, queue) = (self.parked(id), self.bridge.parking.queue_mut(id));
        if let Some(entry) = queue.pop(&mut self.cx.budget) {
            let next = queue.front().unwrap_or(&entry).arrival();
            self.bridge.parking.note_front(id, next);
            return Some(entry);
        } else if queue.has_tail() {
            if !queue.load_at_most(self.cx, owner, self.cx.budget.allowance() / 16) {
                self.cx.wait_for_memory(owner);
            }
            return None;
        }
        let packet_id =
            self.session.in_flight().held().find(|delivery| delivery.parked == Some(id))?.packet_id;
        let delivery = self.session.in_flight_mut().take(&mut self.cx.budget, packet_id)?;
        Some(self.session.complete(self.cx, self.connections, delivery).1)
    }
}
