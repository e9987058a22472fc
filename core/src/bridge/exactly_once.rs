//! Keeps QoS 2 from losing messages when a link comes up to another remote broker, or to one that has lost the session.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use core::mem::{replace, take};

use super::{Forwarder, has_id_to_spare};
use crate::Arrival;
use crate::store::Record;

/// Names a remote broker: by its address and then, if it is a Hikyaku, by its store.
pub(super) fn broker_name(address: &str, store: Option<u64>) -> String {
    store.map_or_else(|| address.into(), |store| format!("{address} {store:016x}"))
}

/// Store ids decide if both names have one, as one hub may have several addresses and one address several hubs.
fn is_same_broker(one: &[u8], other: &[u8]) -> bool {
    let [mut one, mut other] = [one, other].map(|name| name.split(|byte| *byte == b' '));
    let has_same_address = one.next() == other.next();
    one.next().zip(other.next()).map_or(has_same_address, |(one, other)| one == other)
}

/// A QoS 2 exchange that the bridge left unfinished when it moved to another remote broker. Until the first broker
/// gets a PUBREL, it would take the next message with this packet identifier for a repeat, and drop it.
pub(super) struct Stranded {
    address: Box<[u8]>,
    packet_id: u16,
    /// The message that had this identifier, or 0 if its PUBREC had come already.
    arrival: Arrival,
}

impl Stranded {
    pub fn new(address: &[u8], packet_id: u16, arrival: u64) -> Self {
        Self { address: address.into(), packet_id, arrival: Arrival::from_bits(arrival) }
    }

    fn record(&self, session: u64) -> Record<'_> {
        let Self { address, packet_id, arrival } = self;
        Record::Stranded { session, address, packet_id: *packet_id, arrival: arrival.bits() }
    }
}

impl Forwarder<'_> {
    /// A crash may have undone the forgetting of incoming identifiers, after the remote broker had lost its session. A
    /// real repeat has the DUP flag [MQTT-3.3.1-1], so a PUBLISH without it is a new message.
    pub fn check_recovered_id(&mut self, packet_id: u16, dup: bool) {
        if let Some(at) = self.bridge.recovered_ids.iter().position(|id| *id == packet_id) {
            self.bridge.recovered_ids.swap_remove(at);
            if !dup {
                self.session.forget_one_received(self.cx, packet_id);
            }
        }
    }

    /// Reconciles the bridge's QoS 2 packet identifiers with those that the remote broker of a new link may be holding.
    /// Returns whether that is another broker than on the last link.
    pub(super) fn carry_over_qos2(&mut self, name: String, has_session: bool) -> bool {
        let last = replace(&mut self.bridge.remote_broker, name);
        let has_moved = !is_same_broker(last.as_bytes(), self.bridge.remote_broker.as_bytes());
        if has_moved {
            self.strand(last.as_bytes());
        }
        if last != self.bridge.remote_broker {
            // QoS 2 waits until the name is stored, so that after a crash the bridge knows who has its identifiers.
            let commit = self.store();
            self.session.depend_on(commit);
        }
        if !has_session {
            self.session.deliveries_mut().for_each(|delivery| delivery.dup = false);
            self.session.forget_released(self.cx);
        }
        if has_moved || !has_session {
            self.session.forget_received(self.cx);
        }
        for stranded in take(&mut self.bridge.stranded) {
            let is_here = is_same_broker(&stranded.address, self.bridge.remote_broker.as_bytes());
            if is_here && (!has_session || self.resume_exchange(&stranded)) {
                self.cx.journal.delete(stranded.record(self.session.number()));
            } else {
                self.bridge.stranded.push(stranded);
            }
        }
        has_moved && !last.is_empty()
    }

    /// Remembers the exchanges that are unfinished at the broker that the bridge has left.
    fn strand(&mut self, address: &[u8]) {
        let in_flight = self.session.in_flight();
        let unanswered = in_flight.iter().filter(|delivery| delivery.needs_pubrel());
        let unanswered = unanswered.map(|delivery| (delivery.packet_id, delivery.entry.arrival().bits()));
        for (packet_id, arrival) in
            unanswered.chain(in_flight.released().iter().map(|&packet_id| (packet_id, 0)))
        {
            let stranded = Stranded::new(address, packet_id, arrival);
            self.cx.journal.put(stranded.record(self.session.number()));
            self.bridge.stranded.push(stranded);
        }
    }

    /// Continues an exchange on a new link to the broker at which it was left. Returns false if no packet identifier
    /// can be spared for that.
    fn resume_exchange(&mut self, &Stranded { packet_id, arrival, .. }: &Stranded) -> bool {
        let (number, in_flight) = (self.session.number(), self.session.in_flight_mut());
        if in_flight.released().contains(&packet_id) {
            return true;
        }
        let (has_spare, spare_id) = (has_id_to_spare(in_flight), in_flight.free_id());
        match in_flight.iter_mut().find(|delivery| delivery.packet_id == packet_id) {
            // The message is still unanswered and will be sent again. After a PUBREL it would arrive twice.
            Some(delivery) if delivery.entry.arrival() == arrival => {
                delivery.dup = true;
                return true;
            }
            _ if !has_spare => return false,
            // Another message has been given the identifier since, and gets a new one.
            Some(delivery) => {
                (delivery.packet_id, delivery.dup) = (spare_id, false);
                if delivery.is_stored {
                    delivery.store(self.cx, number, self.groups.name_and_number(delivery.group));
                }
            }
            None => {}
        }
        in_flight.resume_after(spare_id);
        self.session.await_pubcomp(self.cx, packet_id, false);
        true
    }
}
