//! Snapshots of the broker, and the check of its running totals.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::Broker;
use crate::accounts::Amount;
use crate::budget::Audit;
use crate::collections::{Key, Largest};
use crate::group::GroupReader;
use crate::ids::Owner;
use crate::retained::Retained;
use crate::session::Session;
use crate::status::{ClientStatus, GroupStatus, Status, text};

const MOST_GROUPS: usize = 100;
const MOST_MEMBERS: usize = 50;

impl Broker {
    /// A snapshot, which lists at most 100 undeclared groups and 50 members of each group. Its time grows with
    /// the number of connections, sites, groups and members. For rates, [measure](Status::measure_since) it.
    pub fn status(&self) -> Status {
        let mut status = self.snapshot(MOST_GROUPS, MOST_MEMBERS);
        status.sites.list = self.sites.list(self.cx.now, &self.connections).collect();
        status
    }

    /// The groups whose name or filter is wanted, or that have a member whose identifier is. It looks at every
    /// group and member, and lists as many as [`status`](Self::status) does, the wanted members first.
    pub fn groups(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Vec<GroupStatus> {
        let reader = GroupReader { is_wanted: &is_wanted, ..self.group_reader(MOST_MEMBERS) };
        reader.list(&self.groups, MOST_GROUPS)
    }

    fn group_reader(&self, most_members: usize) -> GroupReader<'_> {
        let Self { cx, connections, sessions, .. } = self;
        GroupReader { cx, sessions, connections, most_members, is_wanted: &|_| true }
    }

    /// A snapshot that counts the sites, and lists none.
    pub(super) fn snapshot(&self, undeclared_groups: usize, members: usize) -> Status {
        let Self { cx, connections, sessions, .. } = self;
        let bridges = self.bridges.iter().map(|(_, it)| it.status(cx, &sessions[it.session()], connections));
        let mut status = Status {
            uptime: cx.now.since(cx.started),
            counters: cx.counters.clone(),
            clients_connected: connections.logged_in(),
            sessions: sessions.client_count(),
            subscriptions: self.subscriptions.len(),
            retained_messages: self.retained.len(),
            retained_bytes: self.retained.bytes(),
            retained_limit: Retained::limit(cx),
            queued_messages: cx.accounts.total().len,
            queued_bytes: cx.accounts.total().bytes,
            session_bytes: cx.accounts.client_bytes(),
            waiting: connections.wait_list().status(),
            memory_used: cx.budget.used(),
            memory_peak: cx.budget.peak(),
            memory_limit: cx.budget.limit(),
            store: cx.journal.health(),
            store_usage: self.store_usage,
            bridges: bridges.collect(),
            sites: self.sites.totals(),
            groups: self.group_reader(members).list(&self.groups, undeclared_groups),
            recent_dead_letters: cx.incidents.dead_letters(cx.now).collect(),
            ..Status::default()
        };
        for (_, connection) in connections.iter() {
            status.unsent_connections += usize::from(connection.outbox().len() > 0);
            status.unsent_bytes += connection.outbox().len();
            if let Some(session) =
                connection.session().map(|id| &sessions[id]).filter(|_| status.contested.len() < 10)
            {
                let client_id = session.identity().client_id();
                status.contested.extend(connection.contested(cx.now, client_id, session.number()));
            }
        }
        self.groups.count(cx, sessions, &mut status);
        status
    }

    /// Up to `most` of the clients whose identifier, user name or address is wanted: those with the longest
    /// backlogs, and then those that are online. It looks at every session.
    pub fn clients(&self, most: usize, is_wanted: impl Fn(&[u8]) -> bool) -> Vec<ClientStatus> {
        let mut longest = Largest::new(most);
        for (id, session) in self.sessions.iter() {
            let (who, link) =
                (session.identity().origin(), session.connection().map(|it| &self.connections[it]));
            let texts = [Some(who.client_id), who.username, link.map(|link| link.address().as_bytes())];
            if session.bridge().is_none() && texts.into_iter().flatten().any(&is_wanted) {
                let weight = 2 * session.queue().total().len + u64::from(session.connection().is_some());
                longest.offer(weight, id.raw());
            }
        }
        longest.keys().map(|id| self.client_status(&self.sessions[id])).collect()
    }

    pub(super) fn client_status(&self, session: &Session) -> ClientStatus {
        let (origin, connection) =
            (session.identity().origin(), session.connection().map(|link| &self.connections[link]));
        let heard = connection.map_or(session.offline_since(), |it| it.last_heard(self.cx.now));
        ClientStatus {
            client_id: text(origin.client_id, session.number()),
            username: origin.username.map(|name| text(name, session.number())),
            link: connection.map(|connection| (connection.address().into(), connection.version())),
            idle: self.cx.now.since(heard),
            subscriptions: session.subscription_count(),
            backlog: session.level(&self.cx).backlog(self.cx.now, session.oldest()),
            in_flight: session.in_flight().len(),
        }
    }

    /// Counts memory, queue lengths and packet identifiers again. It looks at everything, so it is for tests and fuzzing.
    ///
    /// # Panics
    ///
    /// If they differ from the broker's running totals, which is a bug in the broker.
    #[doc(hidden)]
    pub fn check_invariants(&self) {
        let (mut audit, mut in_flight, mut queued) =
            (Audit::default(), BTreeMap::<Owner, Amount>::new(), Amount::ZERO);
        for (id, connection) in self.connections.iter() {
            assert!(
                connection.session().is_none_or(|it| self.sessions[it].connection() == Some(id)),
                "a link is one-sided"
            );
        }
        for (id, session) in self.sessions.iter() {
            for delivery in session.in_flight().iter() {
                in_flight.entry(delivery.owner(id)).or_default().add(Amount::of(&delivery.entry.message));
            }
        }
        let others = self.bridges.iter().flat_map(|(_, bridge)| bridge.other_queues());
        for (owner, queue) in
            self.sessions.iter().map(|(id, it)| (Owner::Session(id), it.queue())).chain(others)
        {
            queue.audit(&mut audit, in_flight.remove(&owner).unwrap_or_default());
            queued.add(queue.total());
        }
        for (id, group) in self.groups.iter() {
            group.audit(&mut audit, in_flight.remove(&Owner::Group(id)).unwrap_or_default());
            queued.add(group.queue().total());
        }
        self.bridges.iter().for_each(|(_, bridge)| bridge.audit(&mut audit));
        self.connections.audit(&mut audit);
        self.sessions.audit(&mut audit);
        self.sites.audit(&mut audit);
        self.retained.audit(&mut audit);
        self.cx.journal.audit(&mut audit);
        audit.bytes += self.subscriptions.bytes() + self.cx.budget.spare_bytes() + self.driver_bytes;
        assert!(in_flight.is_empty(), "a delivery has outlived its queue");
        assert_eq!(self.cx.accounts.total(), queued, "the total of the queues is wrong");
        assert_eq!(self.cx.budget.used(), audit.total(), "the budget has leaked");
    }
}
