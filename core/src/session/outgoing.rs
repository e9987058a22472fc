//! What happens to a session's messages in flight: their acknowledgements, their repeats and their end.

use alloc::vec::Vec;
use core::time::Duration;

use super::{Delivery, DeliveryState, Session};
use crate::codec::{Ack, AckKind, QoS, Reason, Result, Version, Violation};
use crate::connection::{Connection, Connections, WIDEST_WINDOW};
use crate::context::Context;
use crate::ids::{GroupId, Owner};
use crate::journal::Commit;
use crate::queue::Entry;
use crate::status::Loss;
use crate::store::{DeliveryOptions, Record};
use crate::{Arrival, Instant};

/// What a PUBACK, PUBREC or PUBCOMP has answered.
pub(crate) enum Acknowledged {
    /// Nothing: it came twice, or answers something that a restart has forgotten.
    Nothing,
    /// A packet of which only the identifier was kept.
    PacketId,
    /// A bridge's message about its state.
    BridgeState,
    /// A message, which the caller goes on to [complete](Session::complete) or retry.
    Message(Delivery, Reason),
}

const WRONG_ACK: Violation = Violation::protocol("the acknowledgement does not fit the QoS");

fn fits(ack: Ack, qos: QoS) -> bool {
    (qos == QoS::ExactlyOnce) == (ack.kind == AckKind::PubRec)
}

impl Session {
    #[inline]
    pub fn acknowledged(
        &mut self,
        cx: &mut Context,
        connection: &mut Connection,
        ack: Ack,
    ) -> Result<Acknowledged> {
        let Ack { packet_id, reason, .. } = ack;
        let Some(in_flight) = self.state.as_deref_mut().map(|state| &mut state.in_flight) else {
            return Ok(self.unexpected(cx, connection, ack));
        };
        if ack.kind == AckKind::PubComp {
            if !in_flight.complete(packet_id) {
                return Ok(Acknowledged::Nothing);
            } else if self.is_durable {
                cx.journal.delete(self.released_record(packet_id, 0));
            }
        } else if let Some(qos) = in_flight.take_id_only(packet_id) {
            if !fits(ack, qos) {
                in_flight.push_id_only(&mut cx.budget, packet_id, qos);
                return Err(WRONG_ACK);
            } else if reason.is_error() {
                cx.lose(Loss::Rejected, 1);
            } else if qos == QoS::ExactlyOnce {
                in_flight.release(&mut cx.budget, packet_id);
                connection.send_pubrel(cx, packet_id, Commit::NONE);
            }
        } else if let Some(mut delivery) = in_flight.take(&mut cx.budget, packet_id) {
            if !fits(ack, delivery.options.qos) {
                delivery.is_overdue = false;
                in_flight.push_front(&mut cx.budget, DeliveryState::Sent, delivery);
                return Err(WRONG_ACK);
            }
            // Some brokers answer like this to a QoS 2 message that they have already, and then wait for its PUBREL.
            let had_it =
                reason == Reason::PACKET_ID_IN_USE && delivery.is_repeat && ack.kind == AckKind::PubRec;
            let reason = if had_it { Reason::SUCCESS } else { reason };
            // A receiver that refuses a message has forgotten its identifier.
            delivery.dup = !reason.is_error();
            return Ok(Acknowledged::Message(delivery, reason));
        } else if in_flight.take_bridge_state(packet_id) {
            return Ok(Acknowledged::BridgeState);
        } else {
            return Ok(self.unexpected(cx, connection, ack));
        }
        Ok(Acknowledged::PacketId)
    }

    /// An unexpected PUBREC still needs its PUBREL.
    #[cold]
    fn unexpected(&self, cx: &mut Context, connection: &mut Connection, ack: Ack) -> Acknowledged {
        if ack.kind == AckKind::PubRec && !ack.reason.is_error() {
            let is_known = self.in_flight().released().contains(&ack.packet_id);
            let reason = if is_known { Reason::SUCCESS } else { Reason::PACKET_ID_NOT_FOUND };
            connection.acknowledge(cx, Ack { kind: AckKind::PubRel, reason, ..ack }, self.commit);
        }
        Acknowledged::Nothing
    }

    /// Ends a delivery, and returns its entry with the owner of the queue that still counts it.
    ///
    /// A receiver that may hold a QoS 2 identifier is sent a PUBREL, also if the message is given up.
    /// It would otherwise take the next message with that identifier for a repeat.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn complete(
        &mut self,
        cx: &mut Context,
        connections: &mut Connections,
        delivery: Delivery,
    ) -> (Owner, Entry) {
        let packet_id = delivery.packet_id;
        if delivery.needs_pubrel() {
            let commit = self.await_pubcomp(cx, packet_id, delivery.is_stored);
            self.connection.into_iter().for_each(|link| connections[link].send_pubrel(cx, packet_id, commit));
        } else if delivery.is_stored {
            cx.journal.delete(self.released_record(packet_id, 0));
        }
        (delivery.owner(self.id), delivery.entry)
    }

    /// Keeps only the identifier of a QoS 2 delivery. Returns what its PUBREL must wait for: once that is out, the
    /// receiver would take a second PUBLISH for a new message.
    #[inline]
    pub fn await_pubcomp(&mut self, cx: &mut Context, packet_id: u16, is_stored: bool) -> Commit {
        self.in_flight_mut().release(&mut cx.budget, packet_id);
        if self.is_durable {
            let order = cx.next_arrival().bits();
            self.commit = cx.journal.put(self.released_record(packet_id, order));
            return self.commit;
        }
        if is_stored { cx.journal.delete(self.released_record(packet_id, 0)) } else { Commit::NONE }
    }

    /// The record of a delivery that awaits only its PUBCOMP. It has the key of any delivery with that identifier.
    fn released_record(&self, packet_id: u16, order: u64) -> Record<'static> {
        let options = DeliveryOptions { qos: QoS::ExactlyOnce, retain: false, subscription_id: 0 };
        Record::InFlight {
            session: self.number,
            packet_id,
            order,
            options,
            share: &[],
            place: None,
            message: None,
        }
    }

    /// Forgets the deliveries that await only their PUBCOMP.
    pub fn forget_released(&mut self, cx: &mut Context) {
        let Some(state) = self.state.as_deref_mut() else { return };
        for packet_id in state.in_flight.take_released(&mut cx.budget).into_iter().filter(|_| self.is_durable)
        {
            cx.journal.delete(self.released_record(packet_id, 0));
        }
    }

    pub fn resend_pubrels(&self, cx: &mut Context, connection: &mut Connection) {
        self.in_flight().released().iter().for_each(|&id| connection.send_pubrel(cx, id, self.commit));
    }

    /// `retry_interval`: sends an MQTT 3 client again what it has not acknowledged. Says when to check again.
    pub fn retry_overdue(&mut self, cx: &mut Context, connection: &mut Connection) -> Instant {
        let is_retried = connection.version() < Version::V5 && self.owed_acks() > 0;
        let Some(interval) = cx.config.retry_interval.filter(|_| is_retried) else { return Instant::NEVER };
        let state = self.state_mut();
        let oldest = state.in_flight.oldest_sent().map_or(connection.awaiting_ack_since(), |it| it.sent_at);
        let due = oldest.max(state.retried_at) + interval;
        if cx.now < due {
            return due;
        }
        state.retried_at = cx.now;
        if connection.outbox().len() == 0 {
            state.in_flight.retry_sent(&mut cx.budget);
            self.resend_pubrels(cx, connection);
            self.wake(cx);
        }
        cx.now + interval.max(Duration::from_millis(1))
    }

    /// The connection has ended. Returns the messages that their groups may give to other members.
    pub(super) fn stop_sending(&mut self, cx: &mut Context, keeps_qos0: bool) -> Vec<(GroupId, Entry)> {
        let stays_in_store = self.is_durable_client();
        let Some(state) = self.state.as_deref_mut() else { return Vec::new() };
        cx.budget.take(&mut state.stalled);
        let returned = state.in_flight.connection_ended(&mut cx.budget);
        if !keeps_qos0 && state.queue.qos0_bytes() > 0 {
            state.queue.discard_if(cx, Loss::Offline, Entry::is_qos0);
        }
        if stays_in_store {
            state.queue.unload(&mut cx.budget);
        }
        state.queue.trim(&mut cx.budget);
        returned
    }

    /// The arrival of the oldest message that is still in its queue's order, as far as memory shows.
    pub fn oldest_owed(&self) -> Option<Arrival> {
        let is_own = |delivery: &&Delivery| delivery.is_from_session() && delivery.entry.is_in_order();
        let first = |state| self.in_flight().with_state(state).iter().find(is_own).map(|it| &it.entry);
        let entries = [first(DeliveryState::Sent), first(DeliveryState::Due), self.queue().front()];
        entries.into_iter().flatten().map(Entry::arrival).min()
    }

    /// The oldest of its own messages that is in memory.
    pub fn oldest(&self) -> Option<Arrival> {
        let own = self.in_flight().iter().filter(|it| it.group.is_none()).map(|it| &it.entry);
        own.chain(self.queue().front()).map(Entry::arrival).min()
    }

    /// Whether a stored delivery can be taken back without using up the packet identifiers.
    pub fn can_recover_delivery(&self) -> bool {
        self.in_flight().len() < WIDEST_WINDOW.into()
    }
}
