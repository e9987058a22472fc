//! The one source of the broker's figures.

use alloc::string::String;

use super::bridge::Bridge;
use super::group::Group;
use super::{Broker, GroupId, Owner};
use crate::flights::Leg;
use crate::queue::{Entry, Queue};
use crate::status::{Backlog, BridgeStatus, GroupStatus, MemberStatus, Status};

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl Broker {
    /// A snapshot. Its cost grows with the number of bridges, groups and members.
    pub fn status(&self) -> Status {
        let (ledger, budget) = (&self.cx.ledger, &self.cx.ledger.budget);
        let groups = self.groups.iter().filter(|(_, group)| !group.has_ended());
        Status {
            uptime: self.cx.now.since(self.started),
            counters: self.cx.counters.clone(),
            clients_connected: self.census.logged_in,
            sessions: self.clients.len(),
            subscriptions: self.census.subscriptions,
            shared_subscriptions: groups.clone().map(|(_, group)| group.members.len()).sum(),
            retained_messages: self.retained.len(),
            retained_bytes: self.retained.bytes(),
            retained_limit: self.retained_limit(),
            queued_messages: ledger.queued.len,
            queued_bytes: ledger.queued.bytes,
            session_bytes: ledger.client_bytes,
            memory_used: budget.used(),
            memory_peak: budget.peak(),
            memory_limit: budget.limit(),
            store: ledger.journal.health,
            bridges: self.bridges.iter().filter_map(|(_, bridge)| self.bridge_status(bridge)).collect(),
            groups: groups.map(|(id, group)| self.group_status(id, group)).collect(),
        }
    }

    fn backlog<'a>(&self, owner: Owner, queue: &'a Queue, taken: impl Iterator<Item = &'a Entry>) -> Backlog {
        let oldest = taken.chain(queue.front()).map(|entry| entry.message.get().arrival).min();
        Backlog {
            messages: queue.total().len,
            bytes: queue.total().bytes,
            limit: self.limit(owner),
            oldest: oldest.map(|arrival| self.cx.now.since(arrival.time())),
        }
    }

    fn bridge_status(&self, bridge: &Bridge) -> Option<BridgeStatus> {
        let traffic = self.sessions[bridge.session].traffic.as_deref()?;
        let in_flight = traffic.flights.iter().map(|flight| &flight.entry);
        Some(BridgeStatus {
            name: bridge.config.name.clone(),
            state: bridge.state(self.cx.now),
            address: bridge.address().cloned(),
            last_error: bridge.last_error.clone(),
            backlog: self.backlog(Owner::Session(bridge.session), &traffic.queue, in_flight),
            in_flight: traffic.flights.len(),
            delivered: bridge.trouble.delivered,
        })
    }

    fn group_status(&self, id: GroupId, group: &Group) -> GroupStatus {
        let traffic = group.members.keys().filter_map(|&member| self.sessions[member].traffic.as_deref());
        let in_flight =
            traffic.filter_map(|it| it.flights.leg(Leg::Sent).iter().find(|flight| flight.group == Some(id)));
        let members = group.members.iter().map(|(&member, its)| {
            let session = &self.sessions[member];
            MemberStatus {
                client_id: text(&session.identity.client_id),
                window: session.link.map(|link| self.connections[link].peer.window),
                in_flight: session.owed_acknowledgements(),
                delivered: its.delivered,
            }
        });
        GroupStatus {
            name: text(group.name()),
            filter: text(group.filter().pattern),
            declared: group.is_declared,
            backlog: self.backlog(
                Owner::Group(id),
                &group.queue,
                in_flight.map(|flight| &flight.entry).chain(group.aside()),
            ),
            redeliveries: group.redeliveries,
            dead_letters: group.dead_letters,
            members: members.collect(),
        }
    }
}
