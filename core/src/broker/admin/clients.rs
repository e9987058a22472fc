//! The commands about clients.

use alloc::string::String;
use alloc::vec::Vec;

use crate::Broker;
use crate::admin::{Cursor, Error, Reply};
use crate::codec::{Reason, Violation};
use crate::collections::Key;

use crate::ids::SessionId;
use crate::session::Session;
use crate::status::ClientStatus;
use crate::topic::Filter;

const CLIENTS_IN_A_PAGE: usize = 256;

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl Broker {
    fn find_client(&self, client_id: &str) -> Result<SessionId, Error> {
        self.sessions.find(&self.cx, client_id.as_bytes()).ok_or(Error::NoSuchClient)
    }

    /// The status shortens a long identifier, but an operator needs all of it for the next command.
    fn describe_client(&self, session: &Session) -> ClientStatus {
        ClientStatus { client_id: text(session.identity().client_id()), ..self.client_status(session) }
    }

    pub(super) fn list_clients(&mut self, from: Cursor) -> Reply {
        let mut rest = self.sessions.iter_from(from.position as u32).filter(|(_, it)| it.bridge().is_none());
        let clients: Vec<_> =
            rest.by_ref().take(CLIENTS_IN_A_PAGE).map(|(_, it)| self.describe_client(it)).collect();
        let next = rest.next().map(|(id, _)| Cursor { position: id.raw().index.into(), ..from });
        self.cx.turn.spend(clients.len());
        Reply::Clients { clients, next }
    }

    pub(super) fn show_client(&self, client_id: &str) -> Result<Reply, Error> {
        let id = self.find_client(client_id)?;
        let mut filters = self.filters_of(id);
        filters.sort_unstable();
        let with_options =
            |it: &Vec<u8>| Some((text(it), self.subscription(id, Filter::parse(it)?)?.options));
        let (session, subscriptions) =
            (&self.sessions[id], filters.iter().filter_map(with_options).collect());
        Ok(Reply::Client { status: self.describe_client(session), expiry: session.expiry(), subscriptions })
    }

    pub(super) fn disconnect_client(&mut self, client_id: &str) -> Result<Reply, Error> {
        let id = self.find_client(client_id)?;
        self.sessions[id].connection().ok_or(Error::NotConnected)?;
        log!(self.cx, Notice, "An operator disconnects {}.", self.sessions[id]);
        self.throw_off(id);
        Ok(Reply::Done)
    }

    fn throw_off(&mut self, id: SessionId) {
        let violation = Violation::new(Reason::ADMINISTRATIVE_ACTION, "an operator asked for it");
        self.sessions[id]
            .connection()
            .into_iter()
            .for_each(|link| self.close_connection(link, violation.into()));
    }

    /// Also takes it off the list of sites, where it may be without a session.
    pub(super) fn delete_client(&mut self, client_id: &str) -> Result<Reply, Error> {
        let was_site = self.sites.forget(&mut self.cx, client_id.as_bytes());
        let id = match self.find_client(client_id) {
            Err(_) if was_site => return Ok(Reply::Deleted { messages: None, was_site }),
            found => found?,
        };
        let (session, deleted) = (&self.sessions[id], self.sessions[id].queue().total().len);
        log!(self.cx, Notice, "An operator deletes the session of {session}, with {deleted} messages.");
        self.throw_off(id);
        if self.sessions.contains(id) {
            self.end_session(id);
        }
        Ok(Reply::Deleted { messages: Some(deleted), was_site })
    }
}
