//! A session's queue: what may join it, and what is dropped from it.
//!
//! Groups and bridges make publishers wait when they are full. A client's session never holds a publisher up.

use super::{Session, State};
use crate::budget::{MESSAGE_OVERHEAD, Tier};
use crate::codec::Violation;
use crate::connection::Connections;
use crate::context::Context;
use crate::ids::Owner;

use crate::queue::{ENTRY_COST, Entry, Placement, QueueLevel, Settlement};
use crate::retained::Retained;
use crate::status::Loss;
use crate::store::DeliveryOptions;
use crate::{Instant, Message};

impl Session {
    /// Whether nothing of its own waits to go out.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.state
            .as_deref()
            .is_none_or(|it| it.queue.is_drained() && it.replays.is_empty() && it.in_flight.is_all_sent())
    }

    /// Whether messages of its own, or of its groups, wait for room in its window or its outbox.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.is_drained() || self.stalled_count() > 0
    }

    #[inline]
    pub fn level(&self, cx: &Context) -> QueueLevel {
        QueueLevel::of_client(cx, self.queue().total(), self.connection.is_some())
    }

    #[inline]
    pub fn placement(&self, cx: &Context, size: usize) -> Placement {
        // Offline sessions may be many, and most of them stay away for long.
        if self.is_durable && self.is_offline_client() {
            Placement::Tail
        } else {
            self.queue().placement(cx, size, 0)
        }
    }

    /// The level of a client's queue, if it can take a message. A client that is online and has no room is
    /// disconnected, so that it notices the gap.
    #[inline]
    pub fn find_room(
        &mut self,
        cx: &mut Context,
        options: DeliveryOptions,
        size: usize,
    ) -> Option<QueueLevel> {
        if self.is_over_max_queued(cx, size) && !(options.retain && self.is_edge()) {
            self.drop_expired(cx);
            if self.is_over_max_queued(cx, size) {
                if self.queue_mut().warning().full() {
                    log!(cx, Notice, "Outgoing messages are being dropped for {self}.");
                }
                return None;
            }
        }
        let cannot_spill =
            cx.journal.is_failing() && !self.is_durable && self.placement(cx, size) == Placement::Tail;
        // Without a store, each receiver's entry takes memory that was not checked when the message was accepted.
        let has_memory = cx.journal.has_store() || cx.budget.has_room(Tier::Traffic, ENTRY_COST);
        let mut level = self.level(cx);
        if !level.has_room_for(size) {
            self.drop_expired(cx);
            level = self.level(cx);
        }
        if level.has_room_for(size) && has_memory && !cannot_spill {
            return Some(level);
        } else if self.queue_mut().warning().full() {
            level.warn(cx, self, "full; it takes no more");
        }
        self.connection
            .into_iter()
            .for_each(|link| cx.work.close(link, Violation::quota("its queue is full")));
        None
    }

    /// `max_queued_messages` and `max_queued_bytes`, which count what is not yet in flight.
    #[inline]
    fn is_over_max_queued(&self, cx: &Context, size: usize) -> bool {
        let limits = &cx.config.limits;
        if (limits.max_queued_messages, limits.max_queued_bytes) == (None, None) || self.bridge().is_some() {
            return false;
        }
        let waiting = self.queue().waiting();
        let is_next = waiting.len == 0 && self.connection.is_some();
        limits.max_queued_messages.is_some_and(|most| waiting.len >= most)
            || (!is_next && limits.max_queued_bytes.is_some_and(|most| waiting.bytes + size as u64 > most))
    }

    /// `held` is the size of the QoS 0 messages in the queue that it would join.
    pub fn has_room_for_qos0(
        &self,
        cx: &Context,
        connections: &Connections,
        held: usize,
        size: usize,
    ) -> bool {
        let tier = match self.connection {
            Some(link) if held + connections[link].outbox().len() == 0 => cx.budget.tier_of_packet(size),
            Some(_) => cx.budget.tier(held + size, Tier::Backlog),
            None => Tier::Backlog,
        };
        (held == 0 || held + size <= cx.config.limits.max_qos0_bytes)
            && self.queue().head().len() < cx.config.limits.longest_list::<Entry>()
            && cx.budget.has_room(tier, size + MESSAGE_OVERHEAD + size_of::<(Entry, State)>())
            && !self.is_over_max_queued(cx, size)
    }

    /// Counts a QoS 0 message for which there was no room.
    pub fn drop_qos0(&mut self, cx: &mut Context) {
        cx.lose(Loss::SlowReader, 1);
        if self.state.as_deref_mut().is_some_and(|state| state.qos0_warning.full()) {
            log!(cx, Notice, "Outgoing messages are being dropped for {self}.");
        }
    }

    pub fn push_qos0(&mut self, cx: &mut Context, entry: Entry) {
        let state = self.make_state(cx).state_mut();
        if state.queue.qos0_bytes() == 0 {
            state.qos0_warning = Default::default();
        }
        state.queue.push(cx, entry, Placement::Qos0);
        self.wake(cx);
    }

    /// Settles an entry of a client's queue.
    #[inline]
    pub fn settle(&mut self, cx: &mut Context, entry: Entry, settlement: Settlement) {
        if entry.is_missed_retained(settlement) {
            self.note_missed_retained(cx);
        }
        self.queue_mut().settle(cx, entry, settlement);
    }

    /// Drops expired messages from the front of a client's queue, and loads more to check.
    #[cold]
    pub fn drop_expired(&mut self, cx: &mut Context) {
        while let Some(entry) = self.queue_mut().pop_expired(cx) {
            self.settle(cx, entry, Settlement::Lost(Loss::Expired));
        }
        if self.connection.is_some() {
            return self.load_tail(cx);
        }
        // The queue of an offline client stays in the store, and is read only while its oldest message has expired.
        let (owner, queue) = (Owner::Session(self.id), self.queue_mut());
        queue.unload(&mut cx.budget);
        if queue.may_have_expired(cx.now) {
            queue.load_at_most(cx, owner, cx.budget.allowance() / 16);
        }
    }

    #[inline]
    pub fn load_tail(&mut self, cx: &mut Context) {
        let (owner, State { queue, in_flight, .. }) = (Owner::Session(self.id), self.state_mut());
        let held =
            || in_flight.held().filter(|it| it.is_from_session()).map(|it| it.entry.message.len()).sum();
        queue.load(cx, owner, 0, held);
    }

    /// Whether a retained message in an edge's queue would undo what the edge itself has published since.
    pub fn has_replaced(&self, retained: &Retained, message: &Message<'_>, now: Instant) -> bool {
        let current = retained.current(message.topic, now);
        !retained.is_current(message, now)
            && current.is_none_or(|it| it.origin.client_id == self.identity.client_id())
    }
}
