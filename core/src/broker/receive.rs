//! From bytes to packets. Whole packets are read where they lie, in the driver's buffer.

use alloc::vec::Vec;
use core::mem::take;

use super::connection::{Role, Stage};
use super::disconnect::Ending;
use super::{Broker, NO_MEMORY};
use crate::ConnectionId;
use crate::budget::Tier;
use crate::codec::{Frame, Packet, Reason, Violation};
use crate::journal::Promise;

impl Broker {
    pub(super) fn receive(&mut self, id: ConnectionId, bytes: &[u8]) {
        self.dialled(id); // Bytes prove it, if the driver has not said so yet.
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.heard = self.cx.now;
        self.cx.counters.bytes_received += bytes.len() as u64;
        let additions = self.cx.ledger.journal.additions();
        if let Err(violation) = self.read(id, bytes) {
            self.end_connection(id, Ending::Ours(violation));
        }
        if self.cx.ledger.journal.additions() != additions {
            self.throttle(id);
        }
    }

    /// Reads what a held connection has sent, from the packet that held it.
    pub(super) fn read_again(&mut self, id: ConnectionId, stage: Stage) {
        let connection = &mut self.connections[id];
        connection.stage = stage;
        connection.pause(id, &mut self.cx, false);
        let unread = take(&mut connection.unread);
        let outcome = self.read(id, &unread);
        self.cx.ledger.budget.recycle(unread);
        if let Err(violation) = outcome {
            self.end_connection(id, Ending::Ours(violation));
        }
    }

    /// Keeps the packet in hand, and all after it, unread.
    pub(super) fn hold(&mut self, id: ConnectionId) {
        self.connections[id].stage = Stage::Held;
        self.connections[id].pause(id, &mut self.cx, true);
    }

    #[inline]
    fn is_reading(&self, id: ConnectionId) -> bool {
        matches!(self.connections[id].stage, Stage::Greeting | Stage::Cleared | Stage::Open)
    }

    fn read(&mut self, id: ConnectionId, mut bytes: &[u8]) -> Result<(), Violation> {
        while !self.connections[id].unread.is_empty() && self.is_reading(id) {
            let have = self.connections[id].unread.len();
            let frame = Frame::peek(&self.connections[id].unread)?;
            frame.map_or(Ok(()), |frame| self.check_size(id, frame))?;
            match frame.map_or(1, |frame| frame.len() - have) {
                0 => self.read_unread(id)?,
                _ if bytes.is_empty() => return Ok(()),
                missing => {
                    let (part, rest) = bytes.split_at(missing.min(bytes.len()));
                    self.keep_unread(id, part)?;
                    bytes = rest;
                }
            }
        }
        let rest = self.read_packets(id, bytes)?;
        self.keep_unread(id, rest)
    }

    fn read_unread(&mut self, id: ConnectionId) -> Result<(), Violation> {
        let packet: Vec<u8> = take(&mut self.connections[id].unread);
        let outcome = self.read_packets(id, &packet).and_then(|rest| self.keep_unread(id, rest));
        self.cx.ledger.budget.recycle(packet);
        outcome
    }

    /// Memory is taken as bytes come, never on the word of a length field.
    #[inline]
    fn keep_unread(&mut self, id: ConnectionId, bytes: &[u8]) -> Result<(), Violation> {
        let (connection, budget) = (&mut self.connections[id], &mut self.cx.ledger.budget);
        if bytes.is_empty() || matches!(connection.stage, Stage::Closing | Stage::Closed) {
            return Ok(());
        }
        let tier = budget.tier(connection.unread.len() + bytes.len(), Tier::Bulk);
        if !budget.reserve(&mut connection.unread, bytes.len(), tier) {
            return Err(NO_MEMORY);
        }
        connection.unread.extend_from_slice(bytes);
        Ok(())
    }

    /// Returns the bytes that are left.
    #[inline]
    fn read_packets<'a>(&mut self, id: ConnectionId, mut bytes: &'a [u8]) -> Result<&'a [u8], Violation> {
        while self.is_reading(id)
            && let Some(frame) = Frame::peek(bytes)?
        {
            self.check_size(id, frame)?;
            let Some((packet, rest)) = bytes.split_at_checked(frame.len()) else { break };
            if self.connections[id].stage == Stage::Open {
                self.read_packet(id, frame, packet)?;
            } else {
                self.read_greeting(id, frame, packet)?;
                if self.connections[id].stage == Stage::Held {
                    break;
                }
            }
            self.cx.counters.packets_received += 1;
            self.work();
            bytes = rest;
        }
        Ok(bytes)
    }

    #[inline]
    fn check_size(&self, id: ConnectionId, frame: Frame) -> Result<(), Violation> {
        let (connection, limits) = (&self.connections[id], &self.cx.config.limits);
        let is_open = connection.stage == Stage::Open;
        if !is_open && !frame.is_connect() && matches!(connection.role, Role::Accepted(_)) {
            return Err(Violation::protocol("the first packet is not CONNECT")); // [MQTT-3.1.0-1]
        }
        if frame.len() > limits.max_packet_size || (!is_open && frame.len() > limits.max_connect_size) {
            return Err(Reason::PACKET_TOO_LARGE.into());
        }
        Ok(())
    }

    #[cold]
    fn read_greeting(&mut self, id: ConnectionId, frame: Frame, bytes: &[u8]) -> Result<(), Violation> {
        let connection = &mut self.connections[id];
        if matches!(connection.role, Role::Accepted(_)) {
            connection.version = frame.connect_version(bytes)?;
        }
        match (connection.role, Packet::decode(frame, bytes, connection.version)?) {
            (Role::Accepted(listener), Packet::Connect(connect)) => {
                self.log_in(id, listener.into(), &connect)
            }
            (Role::Dialled(bridge), Packet::ConnAck(connack)) => {
                self.link_answered(bridge, id, &connack, frame.is_mqtt3_version_refusal(bytes));
                Ok(())
            }
            _ => Err(Violation::protocol("the first packet is not CONNACK")),
        }
    }

    #[inline]
    fn read_packet(&mut self, id: ConnectionId, frame: Frame, bytes: &[u8]) -> Result<(), Violation> {
        if let Some(publish) = frame.publish(bytes, self.connections[id].version) {
            self.publish(id, &publish?)
        } else if let Some(ack) = frame.plain_ack(bytes) {
            self.acknowledged(id, ack)
        } else {
            self.read_rare_packet(id, frame, bytes)
        }
    }

    #[inline(never)]
    fn read_rare_packet(&mut self, id: ConnectionId, frame: Frame, bytes: &[u8]) -> Result<(), Violation> {
        let connection = &mut self.connections[id];
        match (connection.role, Packet::decode(frame, bytes, connection.version)?) {
            (_, Packet::Ack(ack)) => return self.acknowledged(id, ack),
            (_, Packet::Disconnect(reason, properties)) => return self.disconnect(id, reason, properties),
            (Role::Accepted(_), Packet::Subscribe(packet_id, properties, filters)) => {
                return self.subscribe(id, packet_id, properties, filters);
            }
            (Role::Accepted(_), Packet::Unsubscribe(packet_id, filters)) => {
                return self.unsubscribe(id, packet_id, filters);
            }
            (_, Packet::PingReq) => connection.send(id, &mut self.cx, Packet::PingResp, Promise::NONE),
            (Role::Dialled(bridge), Packet::PingResp) => self.bridge_pinged(bridge),
            (Role::Dialled(bridge), Packet::SubAck(packet_id, codes)) => {
                self.bridge_subscribed(bridge, packet_id, codes)
            }
            (Role::Dialled(_), Packet::UnsubAck(..)) => {}
            _ => return Err(Violation::protocol("a packet that is not for this end, or not now")), // [MQTT-3.1.0-2]
        }
        Ok(())
    }
}
