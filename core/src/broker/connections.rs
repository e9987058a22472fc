//! Accepting connections, writing to them, their timers and their end.

use super::Broker;
use crate::codec::{Reason, Result};
use crate::connection::{CloseReason, Role, Stage};
use crate::context::HAS_ADMIN;
use crate::ids::SessionId;
use crate::log::Escaped;
use crate::{Compression, ConnectionId, Instant, Peer};

impl Broker {
    /// Takes in a connection that a listener has accepted. `None` means that a limit is reached, which
    /// has been logged: close the socket.
    pub fn accept(&mut self, now: Instant, peer: Peer<'_>) -> Option<ConnectionId> {
        self.cx.now = self.cx.now.max(now);
        self.connections.accept(&mut self.cx, peer)
    }

    /// The bytes that are ready for a connection's socket. More may follow once these are [`sent`](Self::sent).
    #[inline]
    pub fn output(&self, connection: ConnectionId) -> &[u8] {
        self.connections.get(connection).map_or(&[], |connection| connection.outbox().output())
    }

    /// Says that the first `count` bytes of a connection's [`output`](Self::output) have been written.
    pub fn sent(&mut self, connection: ConnectionId, count: usize) {
        let id = connection;
        let Some(connection) = self.connections.get_mut(id).filter(|_| count > 0) else { return };
        let (output_since, session) = (connection.sent(&mut self.cx, count), connection.session());
        if let Role::Dialled(bridge) = connection.role()
            && let Some(bridge) = self.bridges.get_mut(bridge)
        {
            bridge.wrote(id, self.cx.now, count, output_since);
        }
        self.connections.wait_list_mut().try_again();
        if let Some(session) = session.filter(|session| self.has_work(*session)) {
            if self.sessions[session].owed_acks() == 0 {
                self.connections[id].restart_ack_clock(self.cx.now);
            }
            self.sessions[session].wake(&mut self.cx);
            self.work();
        }
        self.connections[id].write_is_over();
    }

    /// Whether the driver is to compress a connection. For one that it has accepted, that is settled once there is
    /// output. For one that it has dialled, it is settled by the last byte of the CONNACK.
    pub fn compression(&self, connection: ConnectionId) -> Compression {
        self.connections.get(connection).map_or(Compression::Off, |connection| connection.compression())
    }

    /// Counts, for the status, bytes that a bridge's socket has read and written, with those of the driver's layers.
    pub fn count_wire_bytes(&mut self, connection: ConnectionId, received: usize, sent: usize) {
        if let Some(Role::Dialled(bridge)) = self.connections.get(connection).map(|it| it.role())
            && let Some(bridge) = self.bridges.get_mut(bridge)
        {
            bridge.count_wire_bytes(received, sent);
        }
    }

    pub(super) fn connection_timer(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        let has_timed_out = connection.timer_fired(&mut self.cx);
        let outcome = match (connection.stage(), connection.role()) {
            (Stage::Open(session), Role::Accepted(_)) => self.check_client(id, session),
            (Stage::Open(_) | Stage::Closed, _) => return,
            _ if !has_timed_out => return,
            (Stage::Closing, _) => return connection.close(&mut self.cx),
            (Stage::Suspended, Role::Dialled(bridge)) => return self.switch_to_primary(bridge, id),
            _ => Err(connection.handshake_timeout()),
        };
        self.close_on_error(id, outcome);
    }

    /// Does what is overdue for a client that is online, and sets its timer for the next check.
    pub(super) fn check_client(&mut self, id: ConnectionId, session: SessionId) -> Result {
        let (cx, connection, session) =
            (&mut self.cx, &mut self.connections[id], &mut self.sessions[session]);
        connection.retry_login_check(cx, session.identity().origin())?;
        let keep_alive = connection.check_keep_alive(cx.now)?;
        let ack_timeout = self.groups.check_ack_timeout(cx, session, connection)?;
        let next = keep_alive.min(ack_timeout).min(session.retry_overdue(cx, connection));
        connection.set_timer(cx, next);
        Ok(())
    }

    /// The driver has found the socket closed.
    pub(super) fn socket_closed(&mut self, id: ConnectionId, error: Option<&str>) {
        // What the peer has sent still counts, and there will be no later turn for it.
        while self.read_deferred(id) {
            self.cx.turn.begin();
        }
        self.close_connection(id, CloseReason::Lost(error));
        self.connections.remove(&mut self.cx, id);
    }

    pub(super) fn close_on_error(&mut self, id: ConnectionId, outcome: Result) {
        outcome.unwrap_or_else(|violation| self.close_connection(id, violation.into()));
    }

    /// Parts a connection from its session. The socket stays open until its last bytes have gone.
    pub(super) fn close_connection(&mut self, id: ConnectionId, reason: CloseReason<'_>) {
        let Some(stage) = self.connections.begin_closing(&mut self.cx, id, reason) else { return };
        let role = self.connections[id].role();
        match role {
            Role::Dialled(bridge) => self.bridge_connection_closed(bridge, id, stage, reason),
            Role::Accepted(_) => self.client_disconnected(id, stage, reason),
        }
        // A link that is given up for its silence would take no more bytes.
        match role {
            Role::Dialled(_) if reason.is_timeout() => self.connections[id].close(&mut self.cx),
            _ => self.connections[id].close_if_flushed(&mut self.cx),
        }
    }

    fn client_disconnected(&mut self, id: ConnectionId, stage: Stage, reason: CloseReason<'_>) {
        let session = if let Stage::Open(session) = stage { Some(session) } else { None };
        if self.cx.config.connection_messages {
            let name =
                Escaped(session.map_or(&b"<unknown>"[..], |id| self.sessions[id].identity().client_id()));
            let address = Escaped(self.connections[id].address());
            log!(self.cx, Notice, "Client {name} [{address}] disconnected{reason}.");
        }
        if let Some(session) = session.filter(|_| HAS_ADMIN) {
            let client_id = self.sessions[session].identity().client_id();
            self.sites.disconnected(&mut self.cx, client_id, &self.connections[id], reason);
        }
        let Some(id) = session else { return };
        if let CloseReason::ByPeer(Reason::SUCCESS) = reason {
            self.sessions[id].set_will(&mut self.cx, None); // [MQTT-3.14.4-3]
        }
        self.go_offline(id);
        if self.sessions[id].ends_with_connection() {
            self.end_session(id);
        } else {
            self.sessions[id].store_departure(&mut self.cx);
            self.check_offline_session(id);
        }
    }
}
