//! CONNECT: who may come in, and which session they get.

use alloc::borrow::Cow;
use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::Broker;
use crate::codec::property::{self, Value};
use crate::codec::{ConnAck, Connect, Packet, Properties, Reason, Result, Version, Violation, extension};
use crate::config::Secret;
use crate::connection::{CloseReason, Stage, check_connect};
use crate::context::HAS_ADMIN;
use crate::ids::SessionId;
use crate::interface::LoginSubject;
use crate::journal::Commit;
use crate::log::Escaped;
use crate::session::{Identity, Will};
use crate::store::Record;
use crate::{ConnectionId, LoginTicket, Origin, Verdict};

impl Broker {
    /// If the password has to be checked first, the connection is suspended, and this is called again afterwards.
    pub(super) fn connect(&mut self, id: ConnectionId, index: usize, connect: &Connect<'_>) -> Result {
        if self.connections[id].stage() != Stage::Approved {
            self.connections[id].connect_arrival = self.cx.next_arrival();
        }
        let (connection, listener) = (&self.connections[id], &self.cx.config.listeners[index]);
        check_connect(&self.cx, listener, connect)?;
        let proved: Option<Box<[u8]>> = connection.proved_username().map(Into::into);
        let username =
            proved.as_deref().or(connect.username.map(str::as_bytes).filter(|name| !name.is_empty()));
        let client_id = match username {
            _ if !listener.use_username_as_clientid => connect.client_id.as_bytes(),
            Some(name) if !name.is_empty() => name,
            _ => return Err(Reason::NOT_AUTHORIZED.into()),
        };
        let origin = Origin { client_id, username, listener: Some(listener.id) };
        if proved.is_none() && connection.stage() != Stage::Approved {
            if username.is_some() && listener.checks_passwords {
                let password = connect.password.map(Secret::new);
                self.cx.authenticate(LoginSubject::Client(id), origin, password, None);
                self.connections[id].suspend();
                return Ok(());
            } else if !listener.allow_anonymous {
                return Err(Reason::NOT_AUTHORIZED.into());
            }
        }
        let client_id = self.choose_client_id(index, client_id, connect)?;
        let identity = Identity::new(&self.cx.config, Origin { client_id: &client_id, ..origin });
        let will = Will::of(&self.cx.config, &self.cx.config.listeners[index], identity.origin(), connect)?;
        self.log_in(id, identity, will, connect)
    }

    fn choose_client_id<'a>(
        &mut self,
        listener: usize,
        asked: &'a [u8],
        connect: &Connect<'_>,
    ) -> Result<Cow<'a, [u8]>> {
        let may_be_assigned = self.cx.config.listeners[listener].allow_zero_length_clientid
            && (connect.version == Version::V5 || (connect.version == Version::V311 && connect.clean));
        let client_id: Cow<'_, [u8]> = match asked {
            [] if !may_be_assigned => return Err(Reason::CLIENT_ID_INVALID.into()), // [MQTT-3.1.3-8]
            [] => loop {
                let number = self.cx.unguessable_number();
                let made = format!("{}{number:016X}", self.cx.config.listeners[listener].auto_id_prefix)
                    .into_bytes();
                if self.sessions.find(&self.cx, &made).is_none() {
                    break made.into(); // [MQTT-3.1.3-6]
                }
            },
            _ => asked.into(),
        };
        match &self.cx.config.clientid_prefixes {
            Some(prefix) if !client_id.starts_with(prefix.as_bytes()) => Err(Reason::NOT_AUTHORIZED.into()),
            _ => Ok(client_id),
        }
    }

    fn log_in(
        &mut self,
        id: ConnectionId,
        identity: Identity,
        will: Option<Will>,
        connect: &Connect<'_>,
    ) -> Result {
        let extra = will.as_ref().map_or(0, Will::len)
            + self.connections[id].password_to_keep(connect).map_or(0, <[u8]>::len);
        let old = self.sessions.check_login(&self.cx, &identity, connect, extra)?;
        // A client that gives up on a slow password check connects again, and the two checks can end in either order.
        let current = old.and_then(|old| self.sessions[old].connection()).map(|link| &self.connections[link]);
        if current.is_some_and(|it| it.connect_arrival > self.connections[id].connect_arrival) {
            return Err(Violation::new(Reason::SERVER_BUSY, "a later CONNECT has its session"));
        }
        let (session, session_present, mut commit) = self.take_session(id, old, identity, connect);
        // The will of an earlier connection must not come after what the client publishes on this one.
        if let Some(will) = self.sessions.take_due_will_of(&mut self.cx, session) {
            self.route_will(will);
        }
        commit = commit.max(self.sessions[session].set_will(&mut self.cx, will));

        let edge_aliases = self.connections.affordable_aliases(&self.cx);
        let mut properties = self.connections[id].open(&mut self.cx, session, connect, edge_aliases);
        self.connections.count_login(&mut self.cx);
        self.log_login(id, session, connect);
        if HAS_ADMIN {
            let who = self.sessions[session].identity().origin();
            self.sites.logged_in(&mut self.cx, who, &self.connections[id], connect);
        }
        let client_id = self.sessions[session].identity().client_id();
        if client_id != connect.client_id.as_bytes() {
            property::put(&mut properties, property::ASSIGNED_CLIENT_ID, Value::Bytes(client_id)); // [MQTT-3.2.2-16]
        }
        if self.sessions[session].is_edge() {
            commit = commit.max(self.accept_edge(id, session, &mut properties));
        }
        // A failing store must not keep a client from draining its queue.
        if !(self.cx.journal.is_failing() && session_present) {
            self.sessions[session].depend_on(commit);
        }
        let connack =
            ConnAck { session_present, reason: Reason::SUCCESS, properties: Properties(&properties) };
        self.reply(id, session, Packet::ConnAck(connack));
        let has_connack = self.connections[id].outbox().len() > 0;
        self.go_online(session, id);
        if has_connack {
            return self.check_client(id, session);
        }
        // Nothing may be sent before the CONNACK [MQTT-3.2.0-1].
        self.close_connection(id, CloseReason::Lost(Some("there is no room for its CONNACK")));
        self.connections[id].close(&mut self.cx);
        Ok(())
    }

    /// Takes over the client's session or makes one. Says whether it was there, and what the CONNACK must wait for.
    fn take_session(
        &mut self,
        id: ConnectionId,
        old: Option<SessionId>,
        identity: Identity,
        connect: &Connect<'_>,
    ) -> (SessionId, bool, Commit) {
        if let Some(link) = old.and_then(|old| self.sessions[old].connection()) {
            let rival = self.connections[link].as_rival();
            self.connections[id].took_over(&mut self.cx, identity.client_id(), rival);
            self.close_connection(link, CloseReason::ByUs(Reason::SESSION_TAKEN_OVER.into())); // [MQTT-3.1.4-3]
        }
        match old.filter(|&old| self.sessions.contains(old)) {
            Some(old) if !connect.clean => {
                return (old, true, self.sessions.resume(&mut self.cx, old, identity, connect));
            }
            Some(old) => self.end_session(old), // [MQTT-3.1.2-4]
            None => {}
        }
        let (session, commit) = self.sessions.create(&mut self.cx, identity, connect);
        (session, false, commit)
    }

    fn log_login(&mut self, id: ConnectionId, session: SessionId, connect: &Connect<'_>) {
        let (connection, origin) = (&self.connections[id], self.sessions[session].identity().origin());
        if self.cx.config.connection_messages {
            log!(
                self.cx,
                Notice,
                "New {} connected from {} as {} (p{}, c{}, k{}{}).",
                if connection.parameters().is_private_bridge { "bridge" } else { "client" },
                Escaped(connection.address()),
                Escaped(origin.client_id),
                connect.version as u8,
                u8::from(connect.clean),
                connection.parameters().keep_alive,
                origin.username.map_or(String::new(), |name| format!(", u'{}'", Escaped(name)))
            );
        }
    }

    /// Tells another Hikyaku's bridge, in the CONNACK, that this is a Hikyaku too. Returns what that must wait for.
    fn accept_edge(&mut self, link: ConnectionId, id: SessionId, properties: &mut Vec<u8>) -> Commit {
        self.connections[link].mark_as_edge();
        property::put(properties, property::USER_PROPERTY, extension::HUB);
        if HAS_ADMIN {
            property::put(properties, property::USER_PROPERTY, extension::REPORTS);
        }
        if self.store_id.is_none() && self.cx.journal.has_store() && !self.cx.journal.is_failing() {
            let number = self.cx.unguessable_number();
            self.store_id = Some((number, self.cx.journal.put(Record::Identity(number))));
        }
        self.store_id
            .into_iter()
            .for_each(|(number, _)| extension::put_number(properties, extension::STORE, number));
        // The edge will not ask for the retained messages again, so it is sent them if it has missed any.
        let session = &mut self.sessions[id];
        if session.resume_edge(&mut self.cx) {
            for filter in session.filters().map(|filter| self.subscriptions.text(filter)).collect::<Vec<_>>()
            {
                session.begin_replay(&mut self.cx, &self.retained, &self.subscriptions, &filter);
            }
        }
        self.store_id.map_or(Commit::NONE, |(_, commit)| commit)
    }

    /// Whether a login still needs its answer. The driver may skip the password check if the client has gone.
    pub fn awaits(&self, ticket: LoginTicket) -> bool {
        let LoginSubject::Client(id) = ticket.subject else { return true };
        self.connections.get(id).is_some_and(|it| matches!(it.stage(), Stage::Suspended | Stage::Open(_)))
    }

    pub(super) fn authenticated(&mut self, ticket: LoginTicket, verdict: Verdict) {
        let is_current = ticket.configuration == self.cx.reloads;
        match ticket.subject {
            LoginSubject::Client(id) if self.connections.contains(id) => {
                match self.connections[id].authenticated(&mut self.cx, verdict, is_current) {
                    Ok(true) => self.read_buffered(id),
                    outcome => self.close_on_error(id, outcome.map(drop)),
                }
            }
            LoginSubject::Bridge(id) if is_current && self.bridges.contains(id) => {
                if !self.forwarder(id).authenticated(verdict) {
                    self.hang_up(id);
                }
            }
            LoginSubject::Client(_) | LoginSubject::Bridge(_) | LoginSubject::Nobody => {}
        }
    }
}
