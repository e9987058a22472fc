//! Carries out an operator's [commands](crate::admin), and holds each reply back until its changes are durable.

mod clients;
mod dead_letters;
mod queues;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;

use self::dead_letters::Selection;
use super::Broker;
use crate::Action;
use crate::admin::{Command, Cursor, Error, Reply};
use crate::budget::Tier;
use crate::ids::{BridgeId, Owner};
use crate::journal::Commit;
use crate::queue::TailVersion;
use crate::store::{Load, LoadTicket, Loaded};

/// What a command has come to, or `None` if it waits for the store to answer a load.
type Outcome = Result<Option<Reply>, Error>;

/// The rest of a command that has asked the store for a page.
enum AfterLoad {
    /// The queue that was named, and the place in it.
    Read(Owner, Cursor),
    Select(Selection, TailVersion),
}

/// The commands that are under way, each with the driver's number for it.
#[derive(Default)]
pub(super) struct Commands {
    loading: Vec<(u64, LoadTicket, AfterLoad)>,
    last_serial: u32,
    syncing: Vec<(u64, Commit, Reply)>,
}

impl Broker {
    pub(super) fn command(&mut self, id: u64, command: Command) {
        let is_change =
            !matches!(command, Command::Read { .. } | Command::ListClients { .. } | Command::ShowClient(_));
        // A store that is full is mended by deleting, so that must be possible. Its reply waits for the store.
        let needs_room = matches!(command, Command::ReplayDeadLetters { .. });
        let outcome = match command {
            _ if !self.cx.is_running() => Err(Error::Stopping),
            _ if needs_room && self.cx.journal.is_failing() => Err(Error::StoreIsFailing),
            Command::Read { queue, from } => self.read_queue(id, &queue, from),
            Command::Purge { queue } => self.purge(&queue).map(Some),
            Command::ReplayDeadLetters { source, from } => {
                self.select(id, Selection::to_replay(source, from))
            }
            Command::PurgeDeadLetters { source, from } => self.select(id, Selection::to_purge(source, from)),
            Command::ListClients { from } => Ok(Some(self.list_clients(from))),
            Command::ShowClient(client_id) => self.show_client(&client_id).map(Some),
            Command::DisconnectClient(client_id) => self.disconnect_client(&client_id).map(Some),
            Command::DeleteClient(client_id) => self.delete_client(&client_id).map(Some),
            Command::RetryBridge(name) => self.configured_bridge(&name).map(|bridge| {
                self.forwarder(bridge).retry_now();
                Some(Reply::Done)
            }),
            Command::ResyncBridge(name) => self.configured_bridge(&name).map(|bridge| {
                self.forwarder(bridge).resync();
                Some(Reply::Done)
            }),
            Command::Sync => Ok(Some(Reply::Done)),
        };
        self.conclude(id, outcome, is_change);
    }

    fn configured_bridge(&self, name: &str) -> Result<BridgeId, Error> {
        let mut named = self.bridges.iter().filter(|(_, it)| it.is_configured() && it.config().name == name);
        named.next().map(|(id, _)| id).ok_or(Error::NoSuchBridge)
    }

    fn conclude(&mut self, id: u64, outcome: Outcome, is_change: bool) {
        match outcome.transpose() {
            None => {}
            Some(Ok(reply)) if is_change => {
                // The change may have caused dead letters, which belong to the same commit.
                self.work();
                let commit = self.cx.journal.latest();
                self.cx.journal.wait_for(commit);
                self.commands.syncing.push((id, commit, reply));
                self.send_replies();
            }
            Some(answer) => self.cx.actions.push(Action::Reply(id, Box::new(answer))),
        }
    }

    /// Sends the replies whose changes are durable.
    pub(super) fn send_replies(&mut self) {
        let durable = self.cx.journal.durable();
        for (id, _, reply) in self.commands.syncing.extract_if(.., |(_, commit, _)| *commit <= durable) {
            self.cx.actions.push(Action::Reply(id, Box::new(Ok(reply))));
        }
    }

    /// The most bytes of messages that one page of a command handles. It always handles one message.
    fn page_size(&self) -> usize {
        let usual = self.cx.budget.head_size() / 4;
        if self.cx.budget.has_room(Tier::Backlog, 4 * usual) { usual } else { 0 }
    }

    fn load_page(&mut self, id: u64, queue: u64, positions: Range<u64>, then: AfterLoad) {
        let (max_bytes, serial) = (self.page_size(), self.commands.last_serial.wrapping_add(1));
        let ticket = LoadTicket { owner: None, serial, reserved: 2 * max_bytes };
        self.cx.journal.request(&mut self.cx.budget, Load { ticket, queue, positions, max_bytes });
        self.commands.last_serial = serial;
        self.commands.loading.push((id, ticket, then));
    }

    pub(super) fn page_loaded(&mut self, loaded: Loaded) {
        let Some(at) = self.commands.loading.iter().position(|(_, it, _)| *it == loaded.ticket) else {
            return;
        };
        let (id, _, then) = self.commands.loading.remove(at);
        self.cx.turn.spend(loaded.items.len());
        let (reply, is_change) = match then {
            _ if !self.cx.is_running() => return self.conclude(id, Err(Error::Stopping), false),
            AfterLoad::Read(owner, from) => (self.read_page(owner, from, loaded.items, loaded.next), false),
            AfterLoad::Select(selection, version) => (self.select_loaded(selection, version, loaded), true),
        };
        self.conclude(id, Ok(Some(reply)), is_change);
    }
}
