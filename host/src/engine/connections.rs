//! The table of connections, and the queues of those that are ready to be read or written.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::task::Poll;
use std::time::{self, Duration};

use hikyaku_core::config::{Limits, ListenerId};
use hikyaku_core::log::{Escaped, Level};
use hikyaku_core::{Buffer, ConnectionId, Input, Instant, Peer};
use slab::Slab;

use super::connection::{ClientHandshake, Connection, Phase, Written};
use super::handshakes::Handshakes;
use super::{Core, Token};
use crate::describe_error;
use crate::transport::Acceptor;

/// The most bytes that are read from one connection in a turn.
pub(super) const READ_QUANTUM: usize = 256 << 10;
/// The same for a compressed connection, which has to keep what it cannot expand in that turn.
const COMPRESSED_READ_QUANTUM: usize = 16 << 10;
/// The time in a turn for all handshakes together, each of which may have to compute a signature.
const HANDSHAKE_TIME: Duration = Duration::from_millis(1);
/// How long a peer has to take its last bytes and close. Closing a socket with unread input resets the
/// connection, which can destroy acknowledgements that are still on their way.
const LINGER: Duration = Duration::from_secs(2);

/// How many writes that are not replies, and how many hang-ups, one turn handles. Each is several microseconds in
/// the kernel, and one message or one network failure can cause thousands.
const WRITES_PER_TURN: usize = 256;
const HANG_UPS_PER_TURN: usize = 256;

#[derive(Default)]
pub(super) struct Connections {
    table: Slab<Connection>,
    /// The token of each connection that the core knows, by [`ConnectionId::index`].
    tokens: Vec<u32>,
    /// A stale or repeated token in one of these queues costs a wasted call and nothing else.
    readable: VecDeque<Token>,
    readable_handshakes: VecDeque<Token>,
    writable: VecDeque<Token>,
    /// How many of those belong to the current round, in which each connection with output is written to once.
    writes_left: usize,
    /// The connections that were read in this turn. Their replies do not wait for a round that takes several turns.
    just_read: Vec<Token>,
    /// Connections whose peers have gone, with the error if there was one. The core has yet to be told.
    hung_up: VecDeque<(ConnectionId, Option<String>)>,
    /// Connections whose certificates must be checked again after a reload, which is as slow as a handshake.
    unchecked: VecDeque<Token>,
    handshakes: Handshakes,
    /// Connections that are closing, in the order of their deadlines.
    lingering: BTreeSet<(Instant, Token)>,
    /// Whether a connection that the core knew has ended since `take_any_ended` was last called.
    any_ended: bool,
    buffer: Box<[u8]>,
    plain: Vec<u8>,
}

impl Connections {
    pub fn new() -> Self {
        Self { buffer: vec![0; READ_QUANTUM].into(), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Whether a connection that is closing has yet to write its last bytes.
    pub fn is_flushing(&self) -> bool {
        self.lingering.iter().any(|&(_, token)| self.table[token].paused)
    }

    /// Whether anything can be read or written without waiting.
    pub fn has_work(&self) -> bool {
        let queues = [&self.readable, &self.readable_handshakes, &self.writable, &self.unchecked];
        queues.iter().any(|it| !it.is_empty()) || !self.hung_up.is_empty()
    }

    pub fn is_in_write_round(&self) -> bool {
        self.writes_left > 0
    }

    /// Whether a connection that the core knew has ended since the last call.
    pub fn take_any_ended(&mut self) -> bool {
        std::mem::take(&mut self.any_ended)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.lingering.first().copied().into_iter().chain(self.handshakes.oldest()).min().map(|(at, _)| at)
    }

    /// The token that the next connection will have.
    pub fn next_token(&self) -> Token {
        self.table.vacant_key()
    }

    pub fn insert(&mut self, connection: Connection) {
        let (must_read, has_layers) = (connection.stream.needs_draining(), connection.layers.is_some());
        let token = self.table.insert(connection);
        self.enter_phase(token);
        if must_read {
            self.queue_read(token);
        }
        if has_layers {
            self.queue_write(token);
        }
    }

    pub fn ready(&mut self, token: Token, readable: bool, writable: bool) {
        let Some(connection) = self.table.get_mut(token) else { return };
        // A paused connection stays in the poller until an event comes, so a short pause costs no system call.
        connection.update_interest();
        if writable && connection.blocked {
            connection.blocked = false;
            self.queue_write(token);
        }
        if readable {
            self.queue_read(token);
        }
    }

    /// Marks every connection as ready, for the last read after the runtime has stopped polling.
    pub fn assume_all_ready(&mut self) {
        for token in self.all_tokens() {
            self.ready(token, true, true);
        }
    }

    fn all_tokens(&self) -> Vec<Token> {
        self.table.iter().map(|(token, _)| token).collect()
    }

    pub fn send(&mut self, id: ConnectionId) {
        if let Some(token) = self.token(id) {
            self.queue_write(token);
        }
    }

    pub fn set_paused(&mut self, id: ConnectionId, paused: bool) {
        if let Some(token) = self.token(id) {
            self.table[token].paused = paused;
            self.queue_read(token);
        }
    }

    pub fn close(&mut self, id: ConnectionId, now: Instant) {
        if let Some(token) = self.token(id) {
            self.linger(token, now);
        }
    }

    /// Drops every connection at once.
    pub fn abandon(&mut self, core: &mut Core) {
        for token in self.all_tokens() {
            self.report_end(token, None, core);
            self.remove(token, core);
        }
    }

    /// After a reload, ends the connections of the listeners that were closed, and has the rest checked again.
    pub fn reload(
        &mut self,
        closed: &[ListenerId],
        acceptors: &HashMap<ListenerId, Acceptor>,
        core: &mut Core,
    ) {
        self.unchecked.clear();
        for token in self.all_tokens() {
            let Connection { listener: Some(listener), layers, phase, .. } = &mut self.table[token] else {
                continue;
            };
            let verdict = match (acceptors.get(listener).filter(|_| !closed.contains(listener)), layers) {
                _ if matches!(phase, Phase::Closing(_)) => Ok(()),
                (None, _) => Err("its listener was closed".into()),
                (Some(acceptor), None) => acceptor.recheck(None).map_err(|error| error.to_string()),
                (Some(acceptor), Some(layers)) => {
                    layers.unchecked = Some(acceptor.clone());
                    self.unchecked.push_back(token);
                    Ok(())
                }
            };
            if let Err(cause) = verdict {
                self.end(token, Some(&cause), core);
            }
        }
    }

    /// Drops lingering connections whose time is up, and handshakes that are over a limit.
    pub fn expire(&mut self, limits: &Limits, core: &mut Core) {
        while let Some(&(_, token)) = self.lingering.first().filter(|&&(until, _)| until <= core.now) {
            self.remove(token, core);
        }
        while let Some((token, cause)) = self.handshakes.excess(limits, core.now) {
            self.report_end(token, Some(cause), core);
            self.remove(token, core);
        }
    }

    /// How many connections are queued for [`read_next`](Self::read_next).
    pub fn waiting_to_be_read(&self) -> usize {
        self.readable.len()
    }

    /// Reads the connection that has waited longest, and says how many bytes it had.
    pub fn read_next(&mut self, core: &mut Core) -> usize {
        self.readable.pop_front().map_or(0, |token| self.read(token, core))
    }

    pub fn advance_handshakes(&mut self, core: &mut Core) {
        if self.readable_handshakes.is_empty() && self.unchecked.is_empty() {
            return;
        }
        let start = time::Instant::now();
        while start.elapsed() < HANDSHAKE_TIME
            && let Some(token) = self.readable_handshakes.pop_front()
        {
            self.read(token, core);
        }
        // Rechecks get their own time, so that a flood of handshakes cannot keep a revoked client connected.
        let start = time::Instant::now();
        while start.elapsed() < HANDSHAKE_TIME
            && let Some(token) = self.unchecked.pop_front()
        {
            let connection = self.table.get_mut(token);
            if let Some(Connection { layers: Some(layers), phase: Phase::Open(_), .. }) = connection
                && let Err(cause) = layers.recheck()
            {
                self.end(token, Some(&cause), core);
            }
        }
    }

    /// The core hears of it in [`report_hang_ups`](Self::report_hang_ups), because many peers may hang up at once.
    fn peer_hung_up(&mut self, token: Token, error: Option<String>, core: &mut Core) {
        let connection = &mut self.table[token];
        let Phase::Open(id) = connection.phase else { return self.end(token, error.as_deref(), core) };
        connection.paused = true;
        connection.update_interest();
        self.hung_up.push_back((id, error));
    }

    pub fn report_hang_ups(&mut self, core: &mut Core) {
        for _ in 0..HANG_UPS_PER_TURN {
            let Some((id, error)) = self.hung_up.pop_front() else { return };
            self.token(id).into_iter().for_each(|token| self.end(token, error.as_deref(), core));
        }
    }

    /// Goes on with the round. If that takes more than one turn, the replies to what was just read go first.
    pub fn write_some(&mut self, core: &mut Core) {
        if self.is_in_write_round() || self.writable.len() > WRITES_PER_TURN {
            for at in 0..self.just_read.len() {
                self.write(self.just_read[at], core);
            }
        }
        self.just_read.clear();
        if self.writes_left == 0 {
            self.writes_left = self.writable.len();
        }
        let mut writes = 0;
        while writes < WRITES_PER_TURN && self.writes_left > 0 {
            self.writes_left -= 1;
            writes += usize::from(self.writable.pop_front().is_some_and(|token| self.write(token, core)));
        }
    }

    /// Returns whether it had output.
    fn write(&mut self, token: Token, core: &mut Core) -> bool {
        let Some(connection) = self.table.get_mut(token).filter(|it| it.queued_to_write) else {
            return false;
        };
        connection.queued_to_write = false;
        match connection.write(&mut core.broker) {
            Poll::Pending => connection.blocked = true,
            Poll::Ready(Written::Quantum) => self.queue_write(token),
            Poll::Ready(Written::All) if matches!(connection.phase, Phase::Closing(_)) => {
                connection.drop_layers(&mut core.broker);
                connection.blocked = connection.stream.shutdown().is_pending();
                connection.paused = connection.blocked;
                self.queue_read(token);
            }
            Poll::Ready(Written::All) => {}
        }
        self.table[token].update_interest();
        self.charge(token, core);
        true
    }

    /// Counts a connection's layers against `memory_limit`. If they do not fit, unfinished handshakes are dropped,
    /// oldest first, and finally the connection itself.
    fn charge(&mut self, token: Token, core: &mut Core) {
        while let Some(Connection { layers: Some(layers), phase, is_bridge, .. }) = self.table.get_mut(token)
        {
            let (bytes, deadline) = (layers.transport.memory(), phase.handshake_deadline());
            let buffer = match deadline {
                Some(_) if self.handshakes.len() > 2 => Buffer::Connection,
                None if !*is_bridge => Buffer::Input,
                // Bridges and the last two handshakes may use the reserve: such a peer may be the only one that can
                // drain the queues that fill the memory.
                _ => Buffer::Essential,
            };
            if bytes <= layers.charged || core.broker.has_room_for_buffer(buffer, bytes - layers.charged) {
                core.broker.resize_buffer(std::mem::replace(&mut layers.charged, bytes), bytes);
                return deadline.into_iter().for_each(|until| self.handshakes.set(until, token, bytes));
            }
            let dropped = self.handshakes.oldest().map_or(token, |(_, oldest)| oldest);
            self.report_end(dropped, Some("memory_limit is reached"), core);
            self.remove(dropped, core);
        }
    }

    fn read(&mut self, token: Token, core: &mut Core) -> usize {
        let Some(connection) = self.table.get_mut(token) else { return 0 };
        connection.queued_to_read = false;
        if connection.paused {
            return 0;
        }
        connection.update_interest();
        if let (&Phase::Open(id), Some(layers)) = (&connection.phase, &mut connection.layers)
            && layers.transport.can_expand()
        {
            layers.expand(&mut self.plain);
            core.tell(Input::Received(id, &self.plain));
            self.queue_read(token);
            self.finish_read(token, core);
            return self.plain.len();
        }
        // The end is reported one turn after the last bytes, so that the core can pause the connection first.
        if let Some(error) = connection.layers.as_mut().and_then(|layers| layers.end.take()) {
            self.peer_hung_up(token, error, core);
            return 0;
        }
        let is_compressed = connection.layers.as_ref().is_some_and(|layers| layers.transport.is_compressed());
        let quantum = if is_compressed { COMPRESSED_READ_QUANTUM } else { READ_QUANTUM };
        let count = match connection.stream.read(&mut self.buffer[..quantum]) {
            Poll::Pending => return 0,
            Poll::Ready(Ok(count @ 1..)) => count,
            Poll::Ready(outcome) => {
                self.peer_hung_up(token, outcome.err().as_ref().map(describe_error), core);
                return 0;
            }
        };
        connection.count_wire_bytes(&mut core.broker, count, 0);
        let has_more = count == quantum || connection.stream.needs_draining();
        match (&connection.phase, &connection.layers) {
            (Phase::Closing(_), _) => {}
            (Phase::Open(_), None) => connection.hand_in(&self.buffer[..count], core),
            _ => self.decode(token, count, core),
        }
        if has_more || self.table[token].layers.as_ref().is_some_and(|layers| layers.transport.can_expand()) {
            self.queue_read(token);
        }
        self.finish_read(token, core);
        if is_compressed { count.max(self.plain.len()) } else { count }
    }

    fn finish_read(&mut self, token: Token, core: &mut Core) {
        self.just_read.push(token);
        self.charge(token, core);
    }

    /// Passes the first `count` bytes of the buffer through a connection's layers to the core.
    fn decode(&mut self, token: Token, count: usize, core: &mut Core) {
        let Connection { layers: Some(layers), .. } = &mut self.table[token] else { return };
        layers.receive(&self.buffer[..count], &mut self.plain);
        if let Err(cause) = layers.recheck() {
            return self.end(token, Some(&cause), core);
        }
        let (has_reply, has_ended) = (!layers.transport.output().is_empty(), layers.end.is_some());
        if layers.transport.is_ready() {
            self.finish_handshake(token, core);
        }
        self.table[token].hand_in(&self.plain, core);
        if has_reply {
            self.queue_write(token);
        }
        if has_ended {
            self.queue_read(token);
        }
    }

    fn finish_handshake(&mut self, token: Token, core: &mut Core) {
        let Connection { phase, layers, .. } = &self.table[token];
        let id = match *phase {
            Phase::Accepting(ref handshake) => {
                let ClientHandshake { listener, ref address, .. } = **handshake;
                let identity = layers.as_ref().and_then(|layers| layers.transport.identity());
                core.broker.accept(core.now, Peer { listener, address, identity })
            }
            Phase::Connecting(id, ref password) => {
                core.dialled(id, password.as_deref());
                Some(id)
            }
            Phase::Open(_) | Phase::Closing(_) => return,
        };
        match id {
            Some(id) => self.set_phase(token, Phase::Open(id)),
            None => self.linger(token, core.now),
        }
    }

    /// Handles the end of a connection's input, or its failure.
    fn end(&mut self, token: Token, error: Option<&str>, core: &mut Core) {
        if matches!(self.table[token].phase, Phase::Closing(_)) {
            self.remove(token, core);
        } else {
            self.report_end(token, error, core);
            self.linger(token, core.now);
        }
    }

    fn report_end(&self, token: Token, error: Option<&str>, core: &mut Core) {
        match (&self.table[token].phase, error) {
            (&Phase::Open(id), _) => core.tell(Input::Closed(id, error)),
            (&Phase::Connecting(id, _), _) => {
                let error = error
                    .unwrap_or("the remote broker closed the connection in the TLS or WebSocket handshake");
                core.tell(Input::Closed(id, Some(error)));
            }
            (Phase::Accepting(handshake), Some(error)) => {
                let (address, error) = (&handshake.address, Escaped(error));
                core.logger.log(Level::Notice, &format!("Client connection from {address} failed: {error}."));
            }
            (Phase::Accepting(_), None) | (Phase::Closing(_), _) => {}
        }
    }

    /// Starts a graceful close: send the layers' close messages, shut down writing, and read until the peer closes.
    fn linger(&mut self, token: Token, now: Instant) {
        self.set_phase(token, Phase::Closing(now + LINGER));
        let connection = &mut self.table[token];
        connection.paused = true;
        if let Some(layers) = &mut connection.layers {
            layers.transport.close();
            layers.end = None;
        }
        self.queue_write(token);
    }

    fn set_phase(&mut self, token: Token, phase: Phase) {
        self.leave_phase(token);
        self.table[token].phase = phase;
        self.enter_phase(token);
    }

    fn remove(&mut self, token: Token, core: &mut Core) {
        self.leave_phase(token);
        self.table.remove(token).drop_layers(&mut core.broker);
    }

    fn enter_phase(&mut self, token: Token) {
        let connection = &self.table[token];
        if let Some(until) = connection.phase.handshake_deadline() {
            self.handshakes.set(until, token, 0);
        } else if let Phase::Closing(until) = connection.phase {
            self.lingering.insert((until, token));
        }
        if let Some(id) = connection.id() {
            self.tokens.resize(self.tokens.len().max(id.index() + 1), 0);
            self.tokens[id.index()] = token.try_into().expect("each token has a file descriptor or a pipe");
        }
    }

    fn leave_phase(&mut self, token: Token) {
        let phase = &self.table[token].phase;
        self.any_ended |= matches!(phase, Phase::Open(_));
        if let Some(until) = phase.handshake_deadline() {
            self.handshakes.remove(until, token);
        } else if let Phase::Closing(until) = *phase {
            self.lingering.remove(&(until, token));
        }
    }

    fn token(&self, id: ConnectionId) -> Option<Token> {
        let token = *self.tokens.get(id.index())? as Token;
        (self.table.get(token)?.id() == Some(id)).then_some(token)
    }

    fn queue_read(&mut self, token: Token) {
        let connection = &mut self.table[token];
        if !connection.paused && !std::mem::replace(&mut connection.queued_to_read, true) {
            match connection.phase {
                Phase::Accepting(_) | Phase::Connecting(..) => self.readable_handshakes.push_back(token),
                Phase::Open(_) | Phase::Closing(_) => self.readable.push_back(token),
            }
        }
    }

    fn queue_write(&mut self, token: Token) {
        let connection = &mut self.table[token];
        if !connection.blocked && !std::mem::replace(&mut connection.queued_to_write, true) {
            self.writable.push_back(token);
        }
    }
}
