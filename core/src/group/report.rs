//! The groups' part of a status snapshot.

use alloc::vec::Vec;
use core::time::Duration;

use super::{Group, Groups};
use crate::collections::{Key, Largest};
use crate::connection::{Connections, Need};
use crate::context::{Context, HAS_ADMIN};
use crate::ids::Owner;
use crate::queue::Entry;
use crate::session::{Session, Sessions};
use crate::status::{Backlog, GroupStatus, MemberStatus, Status, Throughput, Undeclared, text};

impl Groups {
    /// Adds the totals over all groups to a snapshot.
    pub fn count(&self, cx: &Context, sessions: &Sessions, status: &mut Status) {
        for (_, group) in self.iter().filter(|(_, group)| !group.has_ended()) {
            status.shared_subscriptions += group.members.len();
            if !group.is_declared {
                let backlog = group.backlog(cx, sessions);
                let Undeclared { groups, messages, bytes, oldest } = &mut status.undeclared;
                (*groups, *oldest) = (*groups + 1, backlog.oldest.max(*oldest));
                (*messages, *bytes) = (*messages + backlog.messages, *bytes + backlog.bytes);
            }
        }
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

    pub(super) fn note_failure(&mut self) {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
    }

    /// A member has acknowledged a job, after it was silent for this long.
    #[inline]
    pub fn note_success(&mut self, silent: Duration) {
        if HAS_ADMIN {
            self.failures_in_a_row = 0;
            // One slow job is forgotten after some dozens of quick ones.
            self.slowest_job = silent.max(Duration::from_secs(self.slowest_job.as_secs() * 15 / 16));
        }
    }

    pub(super) fn note_eviction(&self, cx: &mut Context, member: &Session) {
        if HAS_ADMIN {
            cx.incidents.add_eviction(cx.now, self.id, text(member.identity().client_id(), member.number()));
        }
    }
}

/// Takes snapshots of groups.
pub(crate) struct GroupReader<'a> {
    pub cx: &'a Context,
    pub sessions: &'a Sessions,
    pub connections: &'a Connections,
    pub most_members: usize,
    /// Picks groups by their name, their filter or a member's identifier.
    pub is_wanted: &'a dyn Fn(&[u8]) -> bool,
}

impl GroupReader<'_> {
    /// Of the wanted groups, all that are declared and then the `most_undeclared` fullest others.
    pub fn list(&self, groups: &Groups, most_undeclared: usize) -> Vec<GroupStatus> {
        let (mut list, mut fullest) = (Vec::new(), Largest::new(most_undeclared));
        for (id, group) in groups.iter().filter(|(_, group)| !group.has_ended()) {
            let members = group.members.keys().map(|&member| self.sessions[member].identity().client_id());
            if ![&*group.name, &*group.pattern].into_iter().chain(members).any(self.is_wanted) {
                continue;
            } else if group.is_declared {
                list.push(self.group(group));
            } else {
                fullest.offer(group.queue.total().len, id.raw());
            }
        }
        list.extend(fullest.keys().map(|id| self.group(&groups[id])));
        list
    }

    fn group(&self, group: &Group) -> GroupStatus {
        let Self { cx, sessions, connections, .. } = *self;
        let mut status = GroupStatus {
            name: text(&group.name, group.queue.id()),
            filter: text(&group.pattern, group.queue.id()),
            declared: group.is_declared,
            backlog: group.backlog(cx, sessions),
            delivered: group.delivered,
            throughput: Throughput::default(),
            redeliveries: group.redeliveries,
            retrying: group.retries.len(),
            failures_in_a_row: group.failures_in_a_row,
            dead_letters: group.dead_letters,
            waiting_publishers: connections.wait_list().publishers(Need::Queue(Owner::Group(group.id))),
            members_total: group.members.len(),
            members_online: 0,
            window: 0,
            in_flight: 0,
            held: 0,
            evictions: cx.incidents.evictions(cx.now, group.id),
            members: Vec::new(),
        };
        let mut slowest = Largest::new(self.most_members);
        for session in group.members.keys().map(|&member| &sessions[member]) {
            let member = self.nameless_member(group, session);
            if let Some(window) = member.window {
                status.members_online += 1;
                status.window += usize::from(window);
                status.in_flight += member.in_flight;
                status.held += member.held;
            }
            // In whole seconds, so that the order holds still while all are prompt.
            let slowness =
                member.silent.map_or(0, |silent| silent.as_secs()) + u64::from(member.window.is_some());
            let is_wanted = (self.is_wanted)(session.identity().client_id());
            slowest.offer(u64::from(is_wanted) << 63 | slowness, session.id().raw());
        }
        for session in slowest.keys().map(|member| &sessions[member]) {
            let client_id = text(session.identity().client_id(), session.number());
            status.members.push(MemberStatus { client_id, ..self.nameless_member(group, session) });
        }
        status
    }

    /// The name is left out, as most members of a large group are only counted.
    fn nameless_member(&self, group: &Group, session: &Session) -> MemberStatus {
        let link = session.connection().map(|link| &self.connections[link]);
        let held = session.in_flight().iter().filter(|it| it.group == Some(group.id)).count();
        let shared = link.map(|link| link.peer().window);
        let window =
            shared.map(|shared| shared.min(group.settings.max_inflight_messages.unwrap_or(u16::MAX)));
        // Other messages count against a narrower window of the group's once the rest of the shared one is full.
        let rest = usize::from(shared.unwrap_or(0) - window.unwrap_or(0));
        MemberStatus {
            client_id: Default::default(),
            window,
            in_flight: session.owed_acks().saturating_sub(rest).max(held),
            held,
            silent: link.filter(|_| held > 0).map(|link| self.cx.now.since(link.awaiting_ack_since())),
            slowest_job: group.slowest_job,
            delivered: group.members[&session.id()].delivered,
            rate: None,
        }
    }
}
