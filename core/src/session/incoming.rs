//! Incoming QoS 2. A message is passed on at once, and its packet identifier is kept until its PUBREL, so that a
//! repeat can be recognised [MQTT-4.3.3-10].

use super::Session;
use crate::budget::Tier;
use crate::codec::{Ack, AckKind, QoS, Reason};
use crate::connection::{Connection, Need, Receipt};
use crate::context::Context;
use crate::journal::Commit;
use crate::store::Record;

impl Session {
    /// How many incoming messages await their PUBREL.
    pub fn unreleased_count(&self) -> usize {
        self.state.as_deref().map_or(0, |state| state.received.len())
    }

    /// Whether a PUBLISH repeats one of those.
    #[inline]
    pub fn has_received(&self, receipt: Receipt) -> bool {
        receipt.qos == QoS::ExactlyOnce
            && self.state.as_deref().is_some_and(|state| state.received.contains(receipt.packet_id))
    }

    /// Checks that one more packet identifier can be kept.
    pub fn prepare_to_receive(&mut self, cx: &mut Context) -> Result<(), Need> {
        if self.state.is_none() && !cx.budget.has_room(Tier::State, Self::STATE_COST) {
            return Err(Need::Memory);
        }
        let received = &self.make_state(cx).state_mut().received;
        let has_memory = !received.is_at_capacity() || cx.budget.has_room(Tier::Traffic, received.len());
        if self.is_durable && cx.journal.is_failing() {
            Err(Need::Store)
        } else {
            has_memory.then_some(()).ok_or(Need::Memory)
        }
    }

    /// Keeps the identifier of a message that was routed with this commit. Returns what its PUBREC must wait for.
    pub fn receive(&mut self, cx: &mut Context, packet_id: u16, routed: Commit) -> Commit {
        let record = Record::Received { session: self.number, packet_id };
        let commit = if self.is_durable { cx.journal.put(record) } else { routed };
        self.depend_on(commit);
        self.recover_received(cx, packet_id);
        commit
    }

    /// Keeps the identifier of a message that is acknowledged without being routed, if there is room. Its repeat might
    /// otherwise be judged differently, and be routed.
    pub fn leave_out(&mut self, cx: &mut Context, receipt: Receipt) {
        let is_new = receipt.qos == QoS::ExactlyOnce && !self.has_received(receipt);
        if is_new && self.prepare_to_receive(cx).is_ok() {
            self.receive(cx, receipt.packet_id, Commit::NONE);
        }
    }

    pub fn recover_received(&mut self, cx: &mut Context, packet_id: u16) {
        self.make_state(cx).state_mut().received.insert(&mut cx.budget, packet_id);
    }

    /// PUBREL. Its PUBCOMP lets the peer use the identifier again, so the store must have forgotten it first.
    #[inline]
    pub fn release(&mut self, cx: &mut Context, connection: &mut Connection, packet_id: u16) {
        let was_held = self.forget_one_received(cx, packet_id);
        let reason = if was_held { Reason::SUCCESS } else { Reason::PACKET_ID_NOT_FOUND };
        connection.acknowledge(cx, Ack { kind: AckKind::PubComp, packet_id, reason }, self.commit);
    }

    /// Returns whether the identifier was held.
    #[inline]
    pub fn forget_one_received(&mut self, cx: &mut Context, packet_id: u16) -> bool {
        let was_held = self.state.as_deref_mut().is_some_and(|state| state.received.remove(packet_id));
        if was_held {
            self.unstore_received(cx, packet_id);
        }
        was_held
    }

    pub fn forget_received(&mut self, cx: &mut Context) {
        let Some(state) = self.state.as_deref_mut() else { return };
        for packet_id in state.received.take(&mut cx.budget) {
            self.unstore_received(cx, packet_id);
        }
    }

    fn unstore_received(&mut self, cx: &mut Context, packet_id: u16) {
        if self.is_durable {
            self.commit = cx.journal.delete(Record::Received { session: self.number, packet_id });
        }
    }
}
