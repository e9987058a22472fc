//! What an operator's commands allow. A replay forgives no debt, and gives a right to one more copy only to the group
//! or bridge that gave the message up.

use hikyaku_core::Message;
use hikyaku_core::admin::{Command, DEAD_LETTERS};

use super::accounts::{Cargo, Sink};
use super::{BRIDGE, Checker};
use crate::letter;
use crate::marks::Mark;
use crate::stream::text;

impl Checker {
    pub fn client_ids(&self) -> impl Iterator<Item = &str> {
        self.sessions[BRIDGE + 1..].iter().map(|session| &*session.client_id)
    }

    fn client_named(&self, name: &str) -> Option<usize> {
        self.sessions.iter().position(|session| session.client_id == name)
    }

    fn queue_named(&self, name: &str) -> Option<Sink> {
        match name.strip_prefix("$share/").and_then(|rest| rest.split_once('/')) {
            Some((group, _)) => Some(self.group_named(group)),
            None if name == "up" => Some(Sink::Session(BRIDGE)),
            None => self.client_named(name).map(Sink::Session),
        }
    }

    /// A command is about to be handed to the broker.
    pub fn commanded(&mut self, command: &Command) {
        self.stamp += 1;
        match command {
            Command::Purge { queue } if let Some(sink) = self.queue_named(queue) => {
                self.accounts.forgive(sink, |_, _| true);
                self.accounts.put_out_of_order(sink);
                self.may_drop_retained(sink);
            }
            Command::DeleteClient(name) if let Some(session) = self.client_named(name) => {
                self.sessions[session].deleted = self.stamp;
                self.may_end(session, self.now);
                self.accounts.put_out_of_order(Sink::Session(session));
                self.may_drop_retained(Sink::Session(session));
            }
            _ => {}
        }
    }

    /// A bridge forgets deletions of retained values. An edge learns of the values that it has missed on its next link.
    fn may_drop_retained(&mut self, sink: Sink) {
        let (is_bridge, is_edge) = (sink == Sink::Session(BRIDGE), self.name(sink).starts_with("site"));
        let changes = self.retained.writers.iter().filter(|(.., to)| is_edge || (is_bridge && to.is_none()));
        self.retained.purged.extend(changes.map(|(topic, ..)| topic.clone()));
    }

    /// A queue may hold only what its owner has a claim on.
    pub fn listed(&mut self, queue: &str, messages: &[Message<'_>]) {
        self.marks.count(Mark::Listed, messages.len() as u64);
        for message in messages {
            if queue == DEAD_LETTERS {
                self.dead_letter(message);
            } else if let Some(letter) = letter::read(message.topic, message.payload) {
                let entry =
                    &self.accounts.entries[self.accounts.find(letter).expect("a message that has come")];
                assert_eq!(entry.topic, text(message.topic), "m{letter} is listed with the wrong topic");
                let is_claimed = self.queue_named(queue).is_some_and(|sink| entry.claim(sink).is_some());
                let is_clients = matches!(self.queue_named(queue), Some(Sink::Session(it)) if it != BRIDGE);
                // A client's session may have been replaced while the listing was on its way.
                assert!(is_claimed || is_clients || !entry.is_ordinary(), "m{letter} is listed in {queue}");
            }
        }
    }

    fn dead_letter(&mut self, message: &Message<'_>) -> Option<Cargo> {
        let number = self.accounts.find(letter::read(message.topic, message.payload)?);
        let name = text(message.topic).strip_prefix("$dead/").expect("a dead letter's topic");
        Some(self.identify_dead_letter(number.expect("a message that has come"), name))
    }

    pub fn may_replay(&mut self, letter: &Message<'_>) {
        if let Some(cargo) = self.dead_letter(letter) {
            self.accounts
                .update(cargo, |claim| (claim.replays, claim.is_out_of_order) = (claim.replays + 1, true));
        }
    }

    pub fn may_purge(&mut self, letter: &Message<'_>) {
        self.dead_letter(letter)
            .into_iter()
            .for_each(|cargo| self.accounts.update(cargo, |claim| claim.forgive()));
    }
}
