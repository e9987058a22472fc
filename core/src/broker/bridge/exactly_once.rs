//! Keeps QoS 2 from losing messages when a link comes up to another far broker, or to one that has forgotten.

use alloc::boxed::Box;
use alloc::string::String;
use core::mem::{replace, take};

use crate::broker::{BridgeId, Broker};
use crate::journal::Promise;
use crate::store::Record;
use crate::{Arrival, ConnectionId};

/// A packet identifier that a far broker may still hold from when it was left for another. Until it is
/// released, that broker would take the next message with it for a repeat, and drop it.
pub(in crate::broker) struct Stranded {
    pub address: Box<[u8]>,
    pub packet_id: u16,
    /// Which message it stood for, if that was still unanswered.
    pub arrival: Arrival,
}

impl Stranded {
    fn record(&self, session: u64) -> Record<'_> {
        let (address, packet_id, arrival) = (&self.address, self.packet_id, self.arrival.bits());
        Record::Stranded { session, address, packet_id, arrival }
    }
}

impl Broker {
    /// Squares the packet identifiers held here with those that this far broker can be holding.
    pub(super) fn carry_over_qos2(&mut self, id: BridgeId, link: ConnectionId, has_session: bool) {
        let (session, address) = (self.bridges[id].session, String::from(&*self.connections[link].address));
        let has_moved = address != self.bridges[id].far_address;
        if has_moved {
            let left = replace(&mut self.bridges[id].far_address, address);
            self.strand(id, left.as_bytes());
            self.store_bridge(id);
        }
        if !has_session {
            let flights = &mut self.sessions[session].traffic(&mut self.cx).flights;
            flights.iter_mut().for_each(|flight| flight.dup = false);
            self.forget_released(session);
        }
        if has_moved || !has_session {
            self.forget_received(session);
        }
        self.release_stranded(id, link, has_session);
    }

    fn strand(&mut self, id: BridgeId, address: &[u8]) {
        let bridge = &mut self.bridges[id];
        let session = &mut self.sessions[bridge.session];
        let (number, flights) = (session.number, &session.traffic(&mut self.cx).flights);
        let unanswered = flights.iter().filter(|flight| flight.holds_receivers_id());
        let unanswered = unanswered.map(|flight| (flight.packet_id, flight.entry.message.get().arrival));
        let released = flights.released().iter().map(|&packet_id| (packet_id, Arrival::default()));
        for (packet_id, arrival) in unanswered.chain(released) {
            let stranded = Stranded { address: address.into(), packet_id, arrival };
            self.cx.ledger.journal.put(stranded.record(number));
            bridge.stranded.push(stranded);
        }
    }

    /// A handshake that is still under way finishes by itself, and a PUBREL would double its message.
    fn release_stranded(&mut self, id: BridgeId, link: ConnectionId, has_session: bool) {
        let bridge = &mut self.bridges[id];
        let session = &mut self.sessions[bridge.session];
        let (number, flights) = (session.number, &mut session.traffic(&mut self.cx).flights);
        for stranded in take(&mut bridge.stranded) {
            let Stranded { packet_id, arrival, .. } = stranded;
            if *stranded.address != *bridge.far_address.as_bytes() {
                bridge.stranded.push(stranded);
                continue;
            }
            let unanswered = flights.iter_mut().find(|flight| {
                flight.packet_id == packet_id && flight.entry.message.get().arrival == arrival
            });
            if let Some(flight) = unanswered {
                flight.dup |= has_session;
            } else if has_session && !flights.released().contains(&packet_id) {
                self.connections[link].release(link, &mut self.cx, packet_id, Promise::NONE);
                bridge.stranded.push(stranded);
                continue;
            }
            self.cx.ledger.journal.delete(stranded.record(number));
        }
    }

    /// The far side has sent a PUBCOMP that no message awaits.
    pub(in crate::broker) fn stranded_is_free(&mut self, id: BridgeId, packet_id: u16) {
        let bridge = &mut self.bridges[id];
        let is_it =
            |it: &Stranded| it.packet_id == packet_id && *it.address == *bridge.far_address.as_bytes();
        if let Some(at) = bridge.stranded.iter().position(is_it) {
            let number = self.sessions[bridge.session].number;
            self.cx.ledger.journal.delete(bridge.stranded.swap_remove(at).record(number));
        }
    }
}
