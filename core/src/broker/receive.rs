//! Hands each packet that a connection has read to whatever deals with it.

use super::Broker;
use crate::ConnectionId;
use crate::codec::{Frame, Packet, Result, Violation, property};
use crate::connection::{CloseReason, Incoming, Parameters, Pause, Role, Stage};
use crate::ids::SessionId;
use crate::journal::Commit;
use crate::status::Refusal;

impl Broker {
    pub(super) fn receive(&mut self, id: ConnectionId, bytes: &[u8]) {
        self.dialled(id, None); // Bytes prove that, if the driver has not said so yet.
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.heard(self.cx.now);
        self.cx.counters.bytes_received += bytes.len() as u64;
        self.read(id, bytes);
    }

    /// Handles the packets that were buffered during a pause.
    pub(super) fn read_buffered(&mut self, id: ConnectionId) {
        let unread = self.connections[id].take_unread(&mut self.cx);
        self.read(id, &unread);
    }

    /// Handles the packets that did not fit into an earlier turn. Returns whether there were any.
    pub(super) fn read_deferred(&mut self, id: ConnectionId) -> bool {
        let Some(connection) = self.connections.get_mut(id).filter(|it| it.is_paused_for(Pause::Turn)) else {
            return false;
        };
        connection.pause(&mut self.cx, Pause::Turn, false);
        self.read_buffered(id);
        true
    }

    fn read(&mut self, id: ConnectionId, mut bytes: &[u8]) {
        let additions = self.cx.journal.additions();
        let outcome = self.read_begun_packet(id, &mut bytes).and_then(|()| self.read_packets(id, bytes));
        self.close_on_error(id, outcome);
        if self.cx.journal.additions() != additions {
            self.connections.throttle(&mut self.cx, id);
        }
    }

    #[inline]
    fn read_begun_packet(&mut self, id: ConnectionId, bytes: &mut &[u8]) -> Result {
        while let Some(packet) = self.connections[id].finish_packet(&mut self.cx, bytes)? {
            let outcome = self.read_packets(id, &packet);
            self.cx.budget.recycle(packet);
            outcome?;
        }
        Ok(())
    }

    /// What cannot be handled yet is buffered.
    fn read_packets(&mut self, id: ConnectionId, mut bytes: &[u8]) -> Result {
        let len = bytes.len();
        while let (unread, connection) = (bytes, &mut self.connections[id])
            && let Some(incoming) = connection.next_packet(&mut self.cx, &mut bytes, unread.len() == len)?
        {
            match (incoming, connection.session()) {
                (Incoming::Packet(frame, packet), Some(session)) => {
                    self.read_packet(id, session, frame, packet)?
                }
                (Incoming::Packet(frame, packet), None) => self.read_handshake(id, frame, packet)?,
                (Incoming::Oversize(receipt), _) => {
                    let reason = self.refuse(id, receipt.qos, Refusal::TooLarge)?;
                    self.answer_in_order(id, receipt, reason);
                }
            }
            if self.connections[id].stage() == Stage::Suspended {
                bytes = unread;
                break;
            }
            self.cx.counters.packets_received += 1;
            self.work();
            self.cx.end_turn_if_batch_is_large();
        }
        self.connections[id].keep_unread(&mut self.cx, bytes)
    }

    #[cold]
    fn read_handshake(&mut self, id: ConnectionId, frame: Frame, bytes: &[u8]) -> Result {
        let connection = &mut self.connections[id];
        if !connection.is_dialled() {
            // Even a refusal must be in the client's own version of MQTT.
            let version = frame.connect_version(bytes)?;
            connection.advance(connection.stage(), Parameters { version, ..*connection.parameters() });
        }
        match (connection.role(), Packet::decode(frame, bytes, connection.version())?) {
            (Role::Accepted(listener), Packet::Connect(connect)) => {
                return self.connect(id, listener.into(), &connect);
            }
            (Role::Dialled(bridge), Packet::ConnAck(connack)) => {
                self.connack(bridge, id, &connack, frame.is_mqtt3_refusal(bytes))
            }
            _ => return Err(Violation::protocol("the first packet is not CONNACK")),
        }
        Ok(())
    }

    #[inline]
    fn read_packet(&mut self, id: ConnectionId, session: SessionId, frame: Frame, bytes: &[u8]) -> Result {
        if let Some(publish) = frame.publish(bytes, self.connections[id].version()) {
            self.publish(id, session, &publish?)
        } else if let Some(ack) = frame.plain_ack(bytes) {
            self.acknowledged(id, session, ack)
        } else {
            self.read_rare_packet(id, session, frame, bytes)
        }
    }

    /// Sends a packet once the session's changes are durable.
    pub(super) fn reply(&mut self, id: ConnectionId, session: SessionId, packet: Packet<'_>) {
        self.connections[id].send(&mut self.cx, packet, self.sessions[session].commit());
    }

    #[inline(never)]
    fn read_rare_packet(
        &mut self,
        id: ConnectionId,
        session: SessionId,
        frame: Frame,
        bytes: &[u8],
    ) -> Result {
        let connection = &mut self.connections[id];
        match (connection.role(), Packet::decode(frame, bytes, connection.version())?) {
            (_, Packet::Ack(ack)) => self.acknowledged(id, session, ack)?,
            (_, Packet::PingReq) => connection.send(&mut self.cx, Packet::PingResp, Commit::NONE),
            (role, Packet::Disconnect(reason, properties)) => {
                if let (Role::Accepted(_), Some(expiry)) = (role, properties.number(property::SESSION_EXPIRY))
                {
                    self.sessions[session].set_expiry(expiry)?;
                }
                self.close_connection(id, CloseReason::ByPeer(reason));
            }
            (Role::Accepted(_), Packet::Subscribe(packet_id, properties, filters)) => {
                let identifier = properties.number(property::SUBSCRIPTION_ID).unwrap_or(0);
                let codes = self.subscribe(id, session, identifier, filters)?;
                self.reply(id, session, Packet::SubAck(packet_id, &codes));
            }
            (Role::Accepted(_), Packet::Unsubscribe(packet_id, filters)) => {
                let codes = self.unsubscribe(id, session, filters)?;
                self.reply(id, session, Packet::UnsubAck(packet_id, &codes));
            }
            (Role::Dialled(bridge), Packet::PingResp) => self.forwarder(bridge).pingresp(),
            (
                Role::Dialled(bridge),
                Packet::SubAck(packet_id, codes) | Packet::UnsubAck(packet_id, codes),
            ) => self.forwarder(bridge).request_acknowledged(packet_id, codes),
            _ => return Err(Violation::protocol("a packet that is not for this end, or not now")), // [MQTT-3.1.0-2]
        }
        Ok(())
    }
}
