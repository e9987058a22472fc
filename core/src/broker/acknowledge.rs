//! A receiver's answers to the messages that it was sent.

use super::dead_letter::Epitaph;
use super::session::released_record;
use super::{Broker, Owner, SessionId};
use crate::ConnectionId;
use crate::codec::{Ack, AckKind, QoS, Reason, Violation};
use crate::flights::{Flight, Leg};
use crate::journal::Promise;
use crate::status::Loss;

impl Broker {
    #[inline]
    pub(super) fn acknowledged(&mut self, link: ConnectionId, ack: Ack) -> Result<(), Violation> {
        let Some(id) = self.connections[link].session else { return Ok(()) };
        if ack.kind == AckKind::PubRel {
            self.released(link, id, ack.packet_id);
        } else if self.advance_flight(link, id, ack)? {
            self.connections[link].progress = self.cx.now;
            if self.sessions[id].has_work() {
                self.wake(Owner::Session(id));
            }
        } else {
            self.stray(link, id, ack);
        }
        Ok(())
    }

    /// Returns whether the answer was awaited.
    #[inline]
    fn advance_flight(&mut self, link: ConnectionId, id: SessionId, ack: Ack) -> Result<bool, Violation> {
        let session = &mut self.sessions[id];
        let Some(flights) = session.traffic.as_deref_mut().map(|traffic| &mut traffic.flights) else {
            return Ok(false);
        };
        if ack.kind == AckKind::PubComp {
            let was_released = flights.complete(ack.packet_id);
            if was_released && session.is_durable {
                self.cx.ledger.journal.delete(released_record(session.number, ack.packet_id, 0));
            }
            return Ok(was_released);
        }
        let Some(flight) = flights.take(&mut self.cx.ledger.budget, ack.packet_id) else {
            return Ok(flights.announcement.take_if(|state| *state == ack.packet_id).is_some());
        };
        if (flight.label.qos == QoS::ExactlyOnce) != (ack.kind == AckKind::PubRec) {
            flights.push_front(&mut self.cx.ledger.budget, Leg::Sent, flight);
            return Err(Violation::protocol("the acknowledgement does not fit the QoS"));
        }
        self.answered(link, id, flight, ack.reason);
        Ok(true)
    }

    /// An answer that came twice, or to something that a restart has forgotten. Only PUBREC needs a reply.
    #[cold]
    fn stray(&mut self, link: ConnectionId, id: SessionId, ack: Ack) {
        let session = &self.sessions[id];
        if ack.kind == AckKind::PubRec && !ack.reason.is_error() {
            let is_known =
                session.traffic.as_deref().is_some_and(|it| it.flights.released().contains(&ack.packet_id));
            let reason = if is_known { Reason::SUCCESS } else { Reason::PACKET_ID_NOT_FOUND };
            self.connections[link].acknowledge(
                link,
                &mut self.cx,
                Ack { kind: AckKind::PubRel, reason, ..ack },
                session.promise,
            );
        }
    }

    /// PUBACK or PUBREC.
    #[inline]
    fn answered(&mut self, link: ConnectionId, id: SessionId, mut flight: Flight, reason: Reason) {
        let session = &mut self.sessions[id];
        match (session.bridge, reason.is_error()) {
            (Some(bridge), true) if flight.group.is_none() => {
                return self.far_side_refused(bridge, flight, reason);
            }
            // [MQTT-4.4.0-2] [MQTT-4.8.2-6]
            (_, true) => return self.abandon(id, flight, Loss::Rejected, Epitaph::Refused(reason)),
            (Some(bridge), false) => self.bridges[bridge].delivered(flight.packet_id, self.cx.now),
            (None, false) => {}
        }
        if flight.label.qos == QoS::ExactlyOnce {
            // Once PUBREL is out, the receiver would take a second PUBLISH for a new message.
            let mut promise = Promise::NONE;
            if session.is_durable {
                let record = released_record(session.number, flight.packet_id, self.cx.arrival().bits());
                promise = self.cx.ledger.journal.put(record);
                (session.promise, flight.is_stored) = (promise, false);
            } else if flight.is_stored {
                promise = self.cx.ledger.journal.current();
            }
            session.traffic(&mut self.cx).flights.release(&mut self.cx.ledger.budget, flight.packet_id);
            self.connections[link].release(link, &mut self.cx, flight.packet_id, promise);
        }
        let (owner, entry) = self.land(id, flight);
        self.settle(owner, entry);
    }
}
