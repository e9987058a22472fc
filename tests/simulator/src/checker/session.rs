//! Connections, sessions and subscriptions.

use std::collections::{BTreeMap, VecDeque};

use hikyaku_core::codec::property::{
    MAXIMUM_PACKET_SIZE, MAXIMUM_QOS, RECEIVE_MAXIMUM, SESSION_EXPIRY, Value,
};
use hikyaku_core::codec::{ConnAck, Connect, Filters, Properties, QoS, Reason, Version};

use super::accounts::{Accounts, Cargo, Sink};
use super::inbound::{Arrival, Received};
use super::outbound::{Delivery, Upset};
use super::{BRIDGE, Checker, Ending, Stamp, matches};
use crate::marks::Mark;
use crate::network::Socket;
use crate::plan::{AUDITOR, Rights};
use crate::stream::text;

/// What decides which messages a client can be given.
#[derive(Clone, Debug)]
pub struct Login {
    pub user: String,
    pub max_packet: usize,
}

impl Login {
    /// No payload is near enough to a limit for its header to matter.
    pub fn can_take(&self, rights: &Rights, topic: &str, len: usize) -> bool {
        len <= self.max_packet && rights.allow(&self.user, topic)
    }
}

/// A connection, from its CONNECT on.
pub struct Link {
    /// The stamp of its CONNECT.
    pub number: Stamp,
    pub session: usize,
    pub version: Version,
    /// Whether an MQTT 3 peer says that it is a bridge.
    pub is_bridge: bool,
    /// Whether both ends have said that they are Hikyaku.
    pub is_hikyaku: bool,
    pub clean: bool,
    pub login: Login,
    /// The milliseconds for which its session outlives it.
    lifetime: u64,
    pub window: usize,
    pub max_qos: QoS,
    /// The will, if it is due as soon as the connection fails.
    pub will: Option<Arrival>,
    /// The latest time at which the broker surely had not ended it.
    pub alive_at: u64,

    /// Unanswered SUBSCRIBEs and UNSUBSCRIBEs, with their stamps.
    requests: Vec<(u16, Stamp)>,
    /// Messages to the broker that it has not answered.
    pub unanswered: VecDeque<Arrival>,
    /// QoS 0 that came behind one of those. The broker may have paused, and not have read it yet.
    pub unread: Vec<Arrival>,
    /// Messages from it that fill the window.
    pub unacknowledged: BTreeMap<u16, Option<Cargo>>,
    /// Their topics if it is the bridge's, each with the count of PINGRESPs when it was sent.
    pub topics: BTreeMap<u16, (String, u32)>,
    pub ping_responses: u32,
    /// The bridge's messages that have been accepted on it.
    pub accepted: BTreeMap<u16, Option<Cargo>>,
    /// PUBACKs, with their times, that the broker ignored if it had already ended the connection.
    pub unproven: VecDeque<(u64, Cargo)>,
}

impl Link {
    /// The messages that take a place in the window. MQTT 3 has no Receive Maximum, so there a bridge need not
    /// count one that the remote broker has passed over to answer two pings.
    pub fn in_flight(&self) -> usize {
        let passed_over = self.topics.values().filter(|(_, sent)| sent + 2 <= self.ping_responses);
        self.unacknowledged.len() - if self.version == Version::V5 { 0 } else { passed_over.count() }
    }

    pub fn prove_alive(&mut self, time: u64, accounts: &mut Accounts) {
        self.alive_at = self.alive_at.max(time);
        while let Some((_, cargo)) = self.unproven.pop_front_if(|(at, _)| *at <= time) {
            accounts.update(cargo, |claim| {
                claim.loose_copies += u32::from(cargo.counted);
                claim.copied_at = claim.copied_at.max(time);
            });
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Absent,
    Possible,
    Sure,
}

pub struct Subscription {
    /// Without any `$share/NAME/`.
    pub filter: String,
    pub sink: Sink,
    pub qos: QoS,
    pub no_local: bool,
    pub standing: Standing,
    /// The last request about it, whose answer alone decides its standing.
    pub changed: Stamp,
}

/// A CONNECT, which may or may not have taken effect.
pub struct Attempt {
    number: Stamp,
    pub login: Login,
    lifetime: u64,
    /// The earliest end that it could mean for the session.
    ends: u64,
}

#[derive(Default)]
pub struct Session {
    pub client_id: String,
    /// The link that was last accepted.
    pub current: Stamp,
    /// That link's CONNECT, all later ones, and earlier ones if it may not be stored.
    pub attempts: Vec<Attempt>,
    /// The earliest time at which it may have ended.
    pub ends: u64,
    /// When an operator last asked for it to be deleted.
    pub deleted: Stamp,
    /// Every one that it has ever asked for.
    pub subscriptions: Vec<Subscription>,
    /// Incoming QoS 2 messages that await their PUBREL.
    pub received: BTreeMap<u16, Received>,
    /// Outgoing QoS 2 messages that await their PUBCOMP.
    pub deliveries: BTreeMap<u16, Delivery>,
}

impl Session {
    pub fn can_take(&self, rights: &Rights, topic: &str, len: usize) -> bool {
        self.attempts.iter().all(|attempt| attempt.login.can_take(rights, topic, len))
    }

    pub fn is_persistent(&self) -> bool {
        self.attempts.iter().all(|attempt| attempt.lifetime > 0)
    }

    /// The broker goes down. If the last login was not stored, the session's time ran from an earlier one.
    pub fn interrupt(&mut self) {
        if self.attempts.iter().any(|attempt| attempt.number < self.current) {
            self.ends = 0;
        }
    }

    pub fn groups(&self) -> Vec<Sink> {
        let sinks = self.subscriptions.iter().map(|subscription| subscription.sink);
        sinks.filter(|sink| matches!(sink, Sink::Group(_))).collect()
    }
}

fn has_user_property(properties: Properties<'_>, wanted: &str) -> bool {
    properties.iter().any(|(_, value)| matches!(value, Value::Pair(name, _) if name == wanted))
}

impl Checker {
    pub(super) fn is_superseded(&self, link: &Link) -> bool {
        link.number < self.sessions[link.session].current
    }

    fn session_of(&mut self, client_id: &str) -> usize {
        self.sessions.iter().position(|session| session.client_id == client_id).unwrap_or_else(|| {
            self.sessions.push(Session { client_id: client_id.into(), ..Session::default() });
            self.sessions.len() - 1
        })
    }

    pub(super) fn connect(&mut self, socket: Socket, connect: Connect<'_>, dialled: bool) {
        let number = |id| connect.properties.number(id).map(|number| number as usize);
        let lifetime = match connect.version {
            Version::V5 => number(SESSION_EXPIRY).unwrap_or(0) as u64 * 1000,
            _ if connect.clean => 0,
            _ => u64::from(u32::MAX) * 1000,
        };
        let (window, max_packet) = match self.site.settings.bridges.first().filter(|_| dialled) {
            Some(bridge) => {
                let usual = if connect.version == Version::V5 { 1024 } else { 100 };
                (bridge.max_inflight_messages.unwrap_or(usual).into(), bridge.max_packet_size)
            }
            None => {
                let most = self.site.settings.limits.max_inflight_messages.into();
                (number(RECEIVE_MAXIMUM).unwrap_or(most).min(most), number(MAXIMUM_PACKET_SIZE))
            }
        };
        let user = connect.username.expect("everybody has a name").into();
        let mut link = Link {
            number: self.stamp,
            session: if dialled { BRIDGE } else { self.session_of(connect.client_id) },
            version: connect.version,
            is_bridge: connect.bridge,
            is_hikyaku: has_user_property(connect.properties, "hikyaku"),
            clean: connect.clean,
            login: Login { user, max_packet: max_packet.unwrap_or(usize::MAX) },
            lifetime,
            window,
            max_qos: if dialled { QoS::ExactlyOnce } else { self.site.max_qos() },
            will: None,
            alive_at: self.now,

            requests: Vec::new(),
            unanswered: VecDeque::new(),
            unread: Vec::new(),
            unacknowledged: BTreeMap::new(),
            topics: BTreeMap::new(),
            ping_responses: 0,
            accepted: BTreeMap::new(),
            unproven: VecDeque::new(),
        };
        if !dialled {
            let ends = self.now + if connect.clean { 0 } else { lifetime };
            let attempt = Attempt { number: link.number, login: link.login.clone(), lifetime, ends };
            self.sessions[link.session].attempts.push(attempt);
            let taken_over = self.links.values().filter(|old| old.session == link.session);
            let ends = taken_over.map(|old| old.alive_at + old.lifetime).fold(ends, u64::min);
            self.may_end(link.session, ends);
            self.waive_unreadable(link.session);
            link.will = connect.will.and_then(|will| self.register_will(&link, will));
        }
        self.links.insert(socket.0, link);
    }

    pub(super) fn connack(&mut self, link: &mut Link, connack: ConnAck<'_>) {
        if self.sessions[link.session].client_id == AUDITOR {
            self.retained.audited.clear();
        }
        // Only a stored session waits for its will to be stored, and then not for a store that fails.
        let store_failed = self.store_failed > link.number;
        let is_unstored = link.lifetime == 0 || store_failed;
        if let Some(entry) = link.will.as_ref().and_then(|will| will.entry).filter(|_| is_unstored) {
            self.accounts.entries[entry].claims.iter_mut().for_each(|claim| claim.durable = false);
        }
        let session = &mut self.sessions[link.session];
        let may_have_ended = session.ends <= self.now;
        // One that was never answered may have left a new, empty session in place of the old.
        let is_unanswered = |attempt: &Attempt| (session.current + 1..link.number).contains(&attempt.number);
        let followed_another = session.attempts.iter().any(is_unanswered);
        // A failing store does not keep a client from its queue, so a crash may bring back an earlier login.
        session.attempts.retain(|attempt| attempt.number >= link.number || store_failed);
        let later = session.attempts.iter().filter(|attempt| attempt.number > link.number);
        let taken_over = |later: &Attempt| later.ends.min(link.alive_at + link.lifetime);
        session.ends = later.map(taken_over).min().unwrap_or(u64::MAX);
        if session.deleted > link.number {
            session.ends = session.ends.min(self.now);
        }
        session.current = link.number;
        assert!(!(link.clean && connack.session_present), "a clean start found a session");
        let says_nothing = link.version == Version::V31;
        if link.clean || !(connack.session_present || says_nothing) {
            assert!(may_have_ended, "the session of {} was lost", session.client_id);
            session.received.clear();
            session.deliveries.clear();
            session
                .subscriptions
                .iter_mut()
                .for_each(|subscription| subscription.standing = Standing::Absent);
            self.accounts.remove_claims(Sink::Session(link.session));
        } else if may_have_ended && (says_nothing || followed_another) {
            session.received.values_mut().for_each(|received| received.in_doubt = true);
            session.deliveries.values_mut().for_each(|delivery| delivery.in_doubt = true);
            for subscription in &mut session.subscriptions {
                subscription.standing = subscription.standing.min(Standing::Possible);
            }
            self.accounts.forgive(Sink::Session(link.session), |_, _| true);
        } else if !session.deliveries.is_empty() {
            self.marks.hit(Mark::ResumedInQoS2);
        }
        self.upset_groups(link.session, Upset::Disorder);
    }

    /// The answer to the bridge's CONNECT.
    pub(super) fn remote_connack(&mut self, link: &mut Link, socket: Socket, connack: ConnAck<'_>) {
        if connack.reason != Reason::SUCCESS {
            return;
        }
        link.is_hikyaku &= has_user_property(connack.properties, "hikyaku");
        self.only_met_hikyaku &= link.is_hikyaku;
        if connack.properties.number(MAXIMUM_QOS) == Some(1) {
            link.max_qos = QoS::AtLeastOnce;
        }
        let remote_maximum = connack.properties.number(RECEIVE_MAXIMUM);
        link.window = remote_maximum.map_or(link.window, |most| link.window.min(most as usize));
        let (session, host) = (&mut self.sessions[BRIDGE], &self.hosts[&socket.0]);
        let has_store = has_user_property(connack.properties, "hikyaku-store");
        // A crash can make the bridge forget that it had moved.
        let remembered = if self.crashed > session.current { self.remote_hosts.len() } else { 1 };
        // Both addresses lead to one hub, which the bridge can tell only if the hub names its store.
        let is_other = |(earlier, had_store): &(String, bool)| earlier != host && !(has_store && *had_store);
        let has_moved = self.remote_hosts.iter().rev().take(remembered).any(is_other);
        self.fresh_starts.moves += u32::from(has_moved);
        self.fresh_starts.new_sessions +=
            u32::from(!connack.session_present && !self.remote_hosts.is_empty());
        self.remote_hosts.push((host.clone(), has_store));
        // A link that a reload has closed may still be writing its last bytes.
        if self.link_ended < session.current {
            self.link_ended = link.number;
        }
        session.current = link.number;
        if link.clean || !(connack.session_present || link.version == Version::V31) {
            session.received.clear();
            for delivery in
                std::mem::take(&mut session.deliveries).into_values().filter(|delivery| !delivery.released)
            {
                self.marks.hit(Mark::RemoteSessionLostInQoS2);
                delivery.cargo.into_iter().for_each(|cargo| self.accounts.refund(cargo));
            }
        } else if has_moved {
            // It cannot know that both addresses are one broker.
            for delivery in session.deliveries.values_mut().filter(|delivery| !delivery.released) {
                delivery.in_doubt = true;
                delivery.cargo.into_iter().for_each(|cargo| self.accounts.refund(cargo));
            }
            session.received.values_mut().for_each(|received| received.in_doubt = true);
        }
    }

    pub(super) fn end_link(&mut self, link: Link, ending: Ending) {
        if link.session == BRIDGE {
            if link.number == self.sessions[BRIDGE].current {
                self.link_ended = self.stamp;
            }
            return self.unwelcome.extend(link.topics.into_values().map(|(topic, _)| topic));
        }
        let most = self.site.settings.limits.receive_maximum.into();
        let has_waited = link.unanswered.front().is_some_and(|oldest| oldest.time + 1000 < self.now);
        self.marks.count(Mark::Overflowed, (has_waited && link.unanswered.len() > most).into());
        if link.number == self.sessions[link.session].current {
            self.may_end(link.session, link.alive_at + link.lifetime);
            if let Some(will) = link.will.as_ref().filter(|_| ending != Ending::Stopped) {
                self.marks.hit(Mark::WillOwed);
                self.confirm(will);
            }
        }
        let is_for_group = |cargo: &Cargo| matches!(cargo.sink, Sink::Group(_));
        if link.unacknowledged.values().flatten().any(is_for_group) {
            self.marks.hit(Mark::MemberLeftWithWork);
        }
        self.upset_groups(link.session, Upset::Failure);
    }

    /// An undeclared group may have ended with the session, and then took nothing more.
    pub(super) fn may_end(&mut self, session: usize, time: u64) {
        let session = &mut self.sessions[session];
        session.ends = session.ends.min(time);
        for sink in session.groups() {
            if time <= self.now && !self.is_declared(sink) {
                self.accounts.forgive(sink, |_, claim| claim.since >= time);
            }
        }
    }

    pub(super) fn is_declared(&self, sink: Sink) -> bool {
        matches!(sink, Sink::Group(group) if self.site.groups.get(group).is_some_and(|group| group.declared))
    }

    pub(super) fn waive_unreadable(&mut self, number: usize) {
        let (session, (_, rights)) = (&self.sessions[number], self.rights.last().expect("there is a first"));
        self.accounts
            .forgive(Sink::Session(number), |entry, _| !session.can_take(rights, &entry.topic, entry.len));
    }

    /// Any other name than those of the plan is that of the dead letters' group.
    pub(super) fn group_named(&self, name: &str) -> Sink {
        Sink::Group(self.site.groups.iter().position(|group| group.name == name).unwrap_or(usize::MAX))
    }

    /// Notes a request about a filter, which until its answer is only possibly subscribed to.
    fn request(&mut self, link: &mut Link, packet_id: u16, filter: &[u8]) -> &mut Subscription {
        let (sink, filter) = match text(filter).strip_prefix("$share/").and_then(|rest| rest.split_once('/'))
        {
            Some((name, filter)) => (self.group_named(name), filter),
            None => (Sink::Session(link.session), text(filter)),
        };
        self.upset(sink, Upset::Disorder);
        link.requests.push((packet_id, self.stamp));
        let known = &mut self.sessions[link.session].subscriptions;
        let at = known.iter().position(|known| known.sink == sink && known.filter == filter);
        let at = at.unwrap_or_else(|| {
            let (qos, standing) = (QoS::AtMostOnce, Standing::Absent);
            known.push(Subscription {
                filter: filter.into(),
                sink,
                qos,
                no_local: false,
                standing,
                changed: 0,
            });
            known.len() - 1
        });
        known[at].changed = self.stamp;
        &mut known[at]
    }

    pub(super) fn subscribe(&mut self, link: &mut Link, packet_id: u16, filters: Filters<'_>) {
        for (filter, options) in filters.with_options() {
            let subscription = self.request(link, packet_id, filter);
            subscription.standing = subscription.standing.max(Standing::Possible);
            subscription.qos = options.qos;
            let is_own = matches!(subscription.sink, Sink::Session(_));
            subscription.no_local = options.no_local || (link.is_bridge && is_own);
        }
    }

    pub(super) fn unsubscribe(&mut self, link: &mut Link, packet_id: u16, filters: Filters<'_>) {
        for filter in filters.plain() {
            let subscription = self.request(link, packet_id, filter);
            subscription.standing = subscription.standing.min(Standing::Possible);
            let filter = subscription.filter.clone();
            // What is queued already may be delivered or not (MQTT 5, section 3.10.4).
            self.accounts.forgive(Sink::Session(link.session), |entry, _| matches(&filter, &entry.topic));
        }
    }

    /// A SUBACK or UNSUBACK.
    pub(super) fn grant(&mut self, link: &mut Link, packet_id: u16, standing: Standing) {
        let at =
            link.requests.iter().position(|(id, _)| *id == packet_id).expect("a request before its answer");
        let (_, asked) = link.requests.remove(at);
        let subscriptions = &mut self.sessions[link.session].subscriptions;
        if let Some(subscription) =
            subscriptions.iter_mut().find(|subscription| subscription.changed == asked)
        {
            subscription.standing = standing;
        }
    }
}
