//! The groups' part of a status snapshot.

use alloc::vec::Vec;

use super::{Group, Groups};
use crate::collections::{Key, Largest};
use crate::connection::{Connections, Need};
use crate::context::Context;
use crate::ids::Owner;
use crate::queue::Entry;
use crate::session::{Session, Sessions};
use crate::status::{Backlog, GroupStatus, MemberStatus, Status, Throughput, Undeclared, text};

impl Groups {
    /// Lists the declared groups and the `most_undeclared` fullest others, each with its `most_members` slowest members.
    pub fn report(
        &self,
        cx: &Context,
        sessions: &Sessions,
        connections: &Connections,
        status: &mut Status,
        (most_undeclared, most_members): (usize, usize),
    ) {
        let mut fullest = Largest::new(most_undeclared);
        for (id, group) in self.iter().filter(|(_, group)| !group.has_ended()) {
            status.shared_subscriptions += group.members.len();
            if group.is_declared {
                status.groups.push(group.status(cx, sessions, connections, most_members));
            } else {
                let backlog = group.backlog(cx, sessions);
                let Undeclared { groups, messages, bytes, oldest } = &mut status.undeclared;
                (*groups, *oldest) = (*groups + 1, backlog.oldest.max(*oldest));
                (*messages, *bytes) = (*messages + backlog.messages, *bytes + backlog.bytes);
                fullest.offer(backlog.messages, id.raw());
            }
        }
        status
            .groups
            .extend(fullest.keys().map(|id| self[id].status(cx, sessions, connections, most_members)));
    }
}

impl Group {
    fn backlog(&self, cx: &Context, sessions: &Sessions) -> Backlog {
        let oldest_sent =
            |&member| sessions[member].in_flight().sent().iter().find(|it| it.group == Some(self.id));
        let in_flight = self.members.keys().filter_map(oldest_sent).map(|delivery| &delivery.entry);
        let oldest =
            in_flight.chain(self.set_aside.iter()).chain(self.queue.front()).map(Entry::arrival).min();
        self.level(cx).backlog(cx.now, oldest)
    }

    fn status(
        &self,
        cx: &Context,
        sessions: &Sessions,
        connections: &Connections,
        most_members: usize,
    ) -> GroupStatus {
        let most = self.settings.max_inflight_messages.unwrap_or(u16::MAX);
        let window =
            |session: &Session| session.connection().map(|link| connections[link].peer().window.min(most));
        let silence = |session: &Session| {
            let link = session.connection().filter(|_| session.owed_acks() > 0)?;
            Some(cx.now.since(connections[link].awaiting_ack_since()))
        };
        let mut status = GroupStatus {
            name: text(&self.name, self.queue.id()),
            filter: text(&self.pattern, self.queue.id()),
            declared: self.is_declared,
            backlog: self.backlog(cx, sessions),
            delivered: self.delivered,
            throughput: Throughput::default(),
            redeliveries: self.redeliveries,
            retrying: self.retries.len(),
            dead_letters: self.dead_letters,
            waiting_publishers: connections.wait_list().publishers(Need::Queue(Owner::Group(self.id))),
            members_total: self.members.len(),
            members_online: 0,
            window: 0,
            in_flight: 0,
            members: Vec::new(),
        };
        let mut slowest = Largest::new(most_members);
        for session in self.members.keys().map(|&member| &sessions[member]) {
            if let Some(window) = window(session) {
                status.members_online += 1;
                status.window += usize::from(window);
                status.in_flight += session.owed_acks();
            }
            // In whole seconds, so that the order holds still while all are prompt.
            let seconds = silence(session).map_or(0, |silence| silence.as_secs());
            slowest.offer(seconds + u64::from(session.connection().is_some()), session.id().raw());
        }
        for session in slowest.keys().map(|member| &sessions[member]) {
            status.members.push(MemberStatus {
                client_id: text(session.identity().client_id(), session.number()),
                window: window(session),
                in_flight: session.owed_acks(),
                silent: silence(session),
                delivered: self.members[&session.id()].delivered,
                rate: None,
            });
        }
        status
    }
}
