//! Fills a session's window: first with what must be sent again, then from its queue and its groups. Takes the
//! acknowledgements that empty it.

use super::Broker;
use crate::ConnectionId;
use crate::bridge::{Next, Retry};
use crate::codec::{Ack, AckKind, QoS, Result};
use crate::ids::{BridgeId, Owner, SessionId};
use crate::message::SharedMessage;
use crate::queue::{Entry, Settlement};
use crate::session::{Acknowledged, Delivery, DeliveryState, Scan, SendError, Sent, Via};
use crate::status::Loss;
use crate::store::DeliveryOptions;
use crate::subscriptions::Subscription;

impl Broker {
    #[inline]
    pub(super) fn acknowledged(&mut self, link: ConnectionId, id: SessionId, ack: Ack) -> Result {
        let (session, connection) = (&mut self.sessions[id], &mut self.connections[link]);
        if ack.kind == AckKind::PubRel {
            session.release(&mut self.cx, connection, ack.packet_id);
            return Ok(());
        }
        match (session.acknowledged(&mut self.cx, connection, ack)?, session.bridge()) {
            (Acknowledged::Nothing, _) => return Ok(()),
            (Acknowledged::BridgeState, Some(bridge)) => {
                self.forwarder(bridge).state_acknowledged(ack.reason)
            }
            (Acknowledged::BridgeState | Acknowledged::PacketId, _) => {}
            (Acknowledged::Message(delivery, reason), Some(bridge)) => {
                self.forwarder(bridge).acknowledged(delivery, reason)
            }
            (Acknowledged::Message(delivery, reason), None) if reason.is_error() => {
                match session.complete(&mut self.cx, &mut self.connections, delivery) {
                    (Owner::Group(group), entry) => self.dispatcher(group).take_refused(id, entry, reason),
                    // A refusal is final [MQTT-4.4.0-2].
                    (owner, entry) => self.settle(owner, entry, Settlement::Lost(Loss::Rejected)),
                }
            }
            (Acknowledged::Message(delivery, _), None) => {
                if let Some(group) = delivery.group {
                    self.groups[group].note_success(self.cx.now.since(connection.awaiting_ack_since()));
                }
                let (owner, entry) = session.complete(&mut self.cx, &mut self.connections, delivery);
                self.settle(owner, entry, Settlement::Delivered);
            }
        }
        self.connections[link].restart_ack_clock(self.cx.now);
        if self.has_work(id) {
            self.sessions[id].wake(&mut self.cx);
        }
        Ok(())
    }

    /// Whether serving an online session could do anything, given room in its window or its outbox.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn has_work(&self, id: SessionId) -> bool {
        let session = &self.sessions[id];
        session.has_backlog() || session.bridge().is_some_and(|bridge| self.bridges[bridge].has_work())
    }

    pub(super) fn serve_session(&mut self, id: SessionId) {
        let session = &mut self.sessions[id];
        match (session.bridge(), session.connection()) {
            _ if !session.has_state() => {}
            (None, None) if session.is_durable() => session.drop_expired(&mut self.cx),
            (None, None) => {}
            (None, Some(_)) => {
                self.fill_window(id, None);
                self.sessions[id].load_tail(&mut self.cx);
            }
            (Some(bridge), None) => self.forwarder(bridge).maintain_queue(),
            (Some(bridge), Some(_)) => {
                if self.forwarder(bridge).begin_sending() {
                    self.send_parked(id, bridge);
                }
                self.fill_window(id, Some(bridge));
                self.send_parked(id, bridge);
                self.forwarder(bridge).finish_sending();
                self.forwarder(bridge).maintain_queue();
            }
        }
    }

    fn fill_window(&mut self, id: SessionId, bridge: Option<BridgeId>) {
        while !self.sessions[id].in_flight().is_all_sent() {
            match bridge.map_or(Next::Send, |bridge| self.forwarder(bridge).divert_due()) {
                Next::Send if self.resend_first(id) => {}
                Next::Parked => {}
                Next::Send | Next::Wait => break,
            }
        }
        if bridge
            .map_or(self.sessions[id].groups_go_first(), |bridge| self.forwarder(bridge).groups_go_first())
        {
            self.pull_from_groups(id);
        }
        while if let Some(bridge) = bridge { self.forward_next(id, bridge) } else { self.send_next(id) } {}
        self.pull_from_groups(id);
    }

    /// Offers a member's room to the groups that found it full, longest waiting first.
    #[inline]
    fn pull_from_groups(&mut self, member: SessionId) {
        for _ in 0..self.sessions[member].stalled_count() {
            let Some(id) = self.sessions[member].stalled().next() else { return };
            let group = self.groups.get(id).filter(|group| group.is_online(member));
            let qos = group
                .and_then(|it| it.subscription_of(member))
                .map(|it| it.options.qos.min(QoS::AtLeastOnce));
            if qos.is_some_and(|qos| !self.sender(member).is_some_and(|sender| sender.has_room(qos))) {
                return;
            }
            self.sessions[member].unstall(qos.is_some());
            if qos.is_some() {
                self.dispatcher(id).member_has_room(member);
            }
        }
    }

    /// Sends a client the next of its queue and of the retained messages that it is owed, in the order in which they
    /// arrived. Returns false if nothing more can be sent now.
    #[inline]
    fn send_next(&mut self, id: SessionId) -> bool {
        if self.sessions[id].next_replay().is_some() {
            return self.replay(id);
        }
        let Some(qos) = self.sessions[id].queue().front().map(|entry| entry.options.qos) else {
            return false;
        };
        let has_room = self.sender(id).is_some_and(|sender| sender.has_room(qos));
        let Some(entry) = has_room.then(|| self.sessions[id].queue_mut().pop(&mut self.cx.budget)).flatten()
        else {
            return false;
        };
        self.sessions[id].give_groups_a_turn();
        if entry.message.has_expired(self.cx.now) {
            self.settle(Owner::Session(id), entry, Settlement::Lost(Loss::Expired)); // [MQTT-3.3.2-5]
            return true;
        }
        self.send(id, Owner::Session(id), entry, Via::Session)
    }

    /// The same for a bridge.
    #[inline]
    fn forward_next(&mut self, id: SessionId, bridge: BridgeId) -> bool {
        if self.bridges[bridge].is_replay_due(&self.sessions[id]) {
            let is_over = self.replay(id);
            // A replay that fills the lanes may be waiting for them to drain.
            if is_over || !self.bridges[bridge].queues_replays() {
                return is_over;
            }
        }
        match self.forwarder(bridge).take_next() {
            Ok((owner @ Owner::Lane(_, lane), entry)) => {
                let queue = self.queue(owner).0.id();
                self.send(id, owner, entry, Via::Lane(lane, queue))
            }
            Ok((owner, entry)) => self.send(id, owner, entry, Via::Session),
            Err(may_go_on) => may_go_on,
        }
    }

    /// Lets a bridge's parked topics take turns, until a whole round of them has done nothing.
    #[inline]
    fn send_parked(&mut self, id: SessionId, bridge: BridgeId) {
        self.forwarder(bridge).start_attempts();
        let mut turns_left = self.bridges[bridge].parked_turns();
        while turns_left > 0
            && let Some((parked, retry)) = self.forwarder(bridge).next_retry()
        {
            let has_progressed = match retry {
                Retry::Nothing => false,
                Retry::Progressed => true,
                Retry::Send(entry, via) => self.send(id, Owner::Parked(id, parked), entry, via),
                Retry::Resend(delivery, is_oldest) => {
                    self.resend(id, delivery.held_state(), delivery, is_oldest)
                }
            };
            turns_left = if has_progressed { self.bridges[bridge].parked_turns() } else { turns_left - 1 };
        }
    }

    /// Sends an entry that is not a group's. Returns false if it had to go back to its queue.
    #[inline]
    pub(super) fn send(&mut self, id: SessionId, owner: Owner, entry: Entry, via: Via<'_>) -> bool {
        let options = self.without_stale_retain(id, &entry, entry.options, matches!(via, Via::Parked(..)));
        match self.send_entry(id, entry, options, via) {
            Ok(None) => {}
            Ok(Some(entry)) => self.settle(owner, entry, Settlement::Delivered),
            Err((entry, SendError::NoMemory)) => {
                let is_by_position =
                    self.bridge_of(owner).is_some_and(|it| self.bridges[it].keeps_latest_only(owner));
                let (queue, cx) = self.queue(owner);
                if is_by_position {
                    queue.restore(cx, [entry].into())
                } else {
                    queue.push_front(&mut cx.budget, entry)
                }
                cx.wait_for_memory(owner);
                return false;
            }
            Err((entry, error)) => self.give_up(owner, entry, error),
        }
        true
    }

    #[inline]
    fn send_entry(
        &mut self,
        id: SessionId,
        entry: Entry,
        options: DeliveryOptions,
        via: Via<'_>,
    ) -> Sent<Entry> {
        self.sender(id).expect("only an online session is served").send(entry, options, via)
    }

    /// Returns false if there is no room for the first delivery that is due.
    fn resend_first(&mut self, id: SessionId) -> bool {
        let in_flight = self.sessions[id].in_flight();
        let Some(first @ &Delivery { options, is_overdue, dup, .. }) =
            in_flight.with_state(DeliveryState::Due).front()
        else {
            return false;
        };
        let is_on_other_topic = |other: &Delivery| other.entry.message.topic() != first.entry.message.topic();
        let is_oldest = self.sessions[id].bridge().is_some()
            && !dup
            && in_flight.sent().iter().rev().all(is_on_other_topic);
        self.sender(id).is_some_and(|sender| sender.has_room_to_retry(options.qos, false, is_overdue))
            && (self.sessions[id].in_flight_mut().pop(&mut self.cx.budget, DeliveryState::Due))
                .is_some_and(|delivery| self.resend(id, DeliveryState::Due, delivery, is_oldest))
    }

    /// Returns false if the delivery had to go back to the state that it was in.
    fn resend(
        &mut self,
        id: SessionId,
        state: DeliveryState,
        mut delivery: Delivery,
        is_oldest: bool,
    ) -> bool {
        delivery.options = self.without_stale_retain(id, &delivery.entry, delivery.options, true);
        let (delivery, error) =
            match self.sender(id).expect("only an online session is served").resend(delivery, is_oldest) {
                Ok(None) => return true,
                Ok(Some(delivery)) => (delivery, None),
                Err((delivery, SendError::NoMemory)) => {
                    self.sessions[id].in_flight_mut().push_front(&mut self.cx.budget, state, delivery);
                    self.cx.wait_for_memory(Owner::Session(id));
                    return false;
                }
                Err((delivery, error)) => (delivery, Some(error)),
            };
        let (owner, entry) = self.sessions[id].complete(&mut self.cx, &mut self.connections, delivery);
        match error {
            None => self.settle(owner, entry, Settlement::Delivered),
            Some(error) => self.give_up(owner, entry, error),
        }
        true
    }

    /// Settles an entry that its receiver may not or cannot have.
    #[cold]
    fn give_up(&mut self, owner: Owner, entry: Entry, error: SendError) {
        let settlement = error.settlement(&entry, self.when_full(owner).is_none());
        self.settle(owner, entry, settlement);
    }

    /// Takes the retain flag off a message that would otherwise replace a newer value at another broker. That can
    /// happen only if it is sent out of its order: again, from a parked topic or a lane, or after a restart, when QoS 2 messages
    /// that were in flight go ahead of older ones.
    #[inline]
    fn without_stale_retain(
        &self,
        id: SessionId,
        entry: &Entry,
        options: DeliveryOptions,
        is_retry: bool,
    ) -> DeliveryOptions {
        let is_stale = || {
            let (session, message, now) = (&self.sessions[id], entry.message.get(), self.cx.now);
            let may_be_late = is_retry || message.arrival <= self.last_recovered;
            match session.bridge() {
                Some(bridge) => {
                    (may_be_late || self.bridges[bridge].may_reorder())
                        && !self.bridges[bridge].is_latest_retained(&self.retained, &message, now)
                }
                None if !session.is_edge() => false,
                None => {
                    session.has_replaced(&self.retained, &message, now)
                        || (may_be_late && !self.retained.is_current(&message, now))
                }
            }
        };
        DeliveryOptions { retain: options.retain && !is_stale(), ..options }
    }

    /// Goes on with a session's first replay of retained messages. Returns whether that is over.
    #[inline(never)]
    fn replay(&mut self, id: SessionId) -> bool {
        let Some(replay) = self.sessions[id].first_replay() else { return false };
        let (rule, sent_before) = (replay.rule, self.cx.counters.messages_sent);
        let subscription = self.subscriptions.get(&replay.filter, Owner::Session(id));
        while let Some(subscription) = subscription {
            match self.sessions[id].scan(&mut self.cx, &self.retained) {
                Scan::End => break,
                Scan::Match(message) if self.send_retained(id, &message, subscription, rule) => {
                    self.sessions[id].pass(message.topic())
                }
                Scan::Match(_) | Scan::Pause => {
                    if self.cx.counters.messages_sent > sent_before {
                        self.sessions[id].store_replay(&mut self.cx);
                    }
                    return false;
                }
            }
        }
        self.sessions[id].finish_replay(&mut self.cx);
        if let Some(bridge) = self.sessions[id].bridge().filter(|_| !self.sessions[id].has_replays()) {
            self.forwarder(bridge).replays_finished();
        }
        true
    }

    /// Returns false if there is no room for it now.
    fn send_retained(
        &mut self,
        id: SessionId,
        shared: &SharedMessage,
        subscription: Subscription,
        rule: usize,
    ) -> bool {
        let (owner, bridge, message) = (Owner::Session(id), self.sessions[id].bridge(), shared.get());
        let subscription =
            bridge.map_or(Some(subscription), |it| self.forwarder(it).replay_subscription(&message, rule));
        let Some(options) =
            subscription.and_then(|it| self.sessions[id].replay_options(&self.cx, it, &message))
        else {
            return true;
        };
        if let Some(bridge) = bridge.filter(|bridge| self.bridges[*bridge].queues_replays()) {
            // That queues all the copies, so it is done only for the first.
            return options.subscription_id > 0 || self.forwarder(bridge).queue_replayed(&message);
        } else if !self.sender(id).is_some_and(|sender| sender.has_room(options.qos)) {
            return false;
        }
        self.sessions[id].give_groups_a_turn();
        let entry = self.sessions[id].queue_mut().adopt(&mut self.cx, Entry::new(shared.clone(), options));
        match self.send_entry(id, entry, options, Via::Session) {
            Ok(None) => {
                bridge.into_iter().for_each(|bridge| self.forwarder(bridge).retained_was_queued(&message))
            }
            Ok(Some(entry)) | Err((entry, SendError::Denied)) => {
                self.settle(owner, entry, Settlement::Delivered)
            }
            Err((entry, SendError::TooLarge)) => self.settle(owner, entry, Settlement::Lost(Loss::TooLarge)),
            Err((entry, SendError::NoMemory)) => {
                // The replay finds the message again, so this entry is not needed.
                self.settle(owner, entry, Settlement::Delivered);
                self.cx.wait_for_memory(owner);
                return false;
            }
        }
        true
    }
}
