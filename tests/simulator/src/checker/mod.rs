//! Holds one broker to its guarantees, knowing only the packets that go in and out.
//!
//! When a message arrives, each session, group or bridge that may be subscribed gets a *claim* on it, and
//! nothing may be delivered without one. When the broker acknowledges the message, the claims of those
//! that are surely subscribed become *debts*, which only the receiver's acknowledgement pays. A bridge's
//! debt is paid by the next broker, which takes on debts of its own, so the checks add up end to end.
//!
//! Packets are seen a little after the broker decides to send them, and a crash hides what it decided
//! last. So the model keeps what is sure apart from what is possible, and accuses only when it is sure.

mod accounts;
mod audit;
mod commands;
mod compare;
mod inbound;
mod lanes;
mod outbound;
mod room;
mod session;

use std::collections::{BTreeMap, BTreeSet};

use hikyaku_core::codec::{Ack, AckKind, Packet, Reason};
use hikyaku_core::config::{Direction, Lanes};

use self::accounts::{Accounts, Retained, Sink};
pub use self::audit::Excuses;
use self::outbound::{Suspicion, Upset};
pub use self::room::{Obstacles, lacks_memory};
use self::session::{Link, Session, Standing, Subscription};
use crate::marks::{Mark, Marks};
use crate::network::Socket;
use crate::plan::{Rights, Site};

/// Orders everything that one checker sees.
type Stamp = u64;

/// The milliseconds for which a connection that the broker has ended may stay open for its last output.
const LINGER: u64 = 5000;

/// The session of the site's own bridge. Without a bridge it has no subscriptions.
const BRIDGE: usize = 0;

/// Where an edge tells its hub of its state. That is no message, and reaches nobody else.
const REPORT_TOPIC: &[u8] = b"$SYS/report";

/// How a connection came to its end.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// By either side's doing, or the network's.
    Closed,
    /// The broker was told to stop.
    Stopped,
    Crashed,
}

/// How often a bridge has found that the remote broker may not know it.
#[derive(Clone, Copy, Default)]
pub struct FreshStarts {
    pub new_sessions: u32,
    pub refused_filters: u32,
    /// To what it must take for another broker.
    pub moves: u32,
}

pub struct Checker {
    site: Site,
    /// The broker's clock.
    now: u64,
    /// The last time before the broker was told to stop, if it has been.
    ran_until: Option<u64>,
    stamp: Stamp,
    /// Every ACL so far, with the moment from which it held.
    rights: Vec<(Stamp, Rights)>,
    /// Likewise every setting of the bridge's lanes.
    lanes: Vec<(Stamp, Lanes)>,
    /// The last moment at which the store was failing; in the future while it is.
    store_failed: Stamp,
    /// The last moment at which the broker crashed.
    crashed: Stamp,
    /// The last at which it crashed or stopped.
    went_down: Stamp,
    /// The last at which the bridge lost a link that had come up.
    link_ended: Stamp,
    /// Whether memory is short, or the disk has ever been full or failed. Any queue may then be full.
    is_cramped: bool,
    /// Topics that the remote broker has denied, or that were in flight when a link ended.
    unwelcome: BTreeSet<String>,
    /// Whether a link has ended before all was written, so that a message in flight may not have been seen.
    has_unseen_deliveries: bool,
    /// Topics on which it has refused anything, be it only the deletion of a retained value.
    refused_topics: BTreeSet<String>,
    /// Topics that it has called invalid.
    invalid: BTreeSet<String>,
    /// Whether every link of the bridge so far was between two Hikyakus.
    pub only_met_hikyaku: bool,
    pub fresh_starts: FreshStarts,
    /// Where the bridge's sockets lead, and where each of its links did, with whether the hub named its store.
    hosts: BTreeMap<usize, String>,
    remote_hosts: Vec<(String, bool)>,
    /// By socket, from their CONNECT on.
    links: BTreeMap<usize, Link>,
    sessions: Vec<Session>,
    accounts: Accounts,
    retained: Retained,
    upsets: Vec<(Stamp, Sink, Upset)>,
    suspicions: Vec<Suspicion>,
    pub marks: Marks,
}

impl Checker {
    pub fn new(site: &Site) -> Self {
        let outgoing = site.routes.iter().filter(|route| route.direction != Direction::In);
        let subscriptions = outgoing.map(|route| Subscription {
            filter: format!("{}/#", route.local),
            sink: Sink::Session(BRIDGE),
            qos: route.qos,
            no_local: true,
            standing: Standing::Sure,
            changed: 0,
        });
        let bridge = Session { subscriptions: subscriptions.collect(), ends: u64::MAX, ..Session::default() };
        Self {
            site: site.clone(),
            now: 0,
            ran_until: None,
            stamp: 0,
            rights: vec![(0, site.rights.clone().unwrap_or_default())],
            lanes: vec![(0, site.lanes())],
            went_down: 0,
            link_ended: 0,
            store_failed: 0,
            crashed: 0,
            only_met_hikyaku: true,
            fresh_starts: FreshStarts::default(),
            is_cramped: site.is_short_of_memory(),
            unwelcome: BTreeSet::new(),
            has_unseen_deliveries: false,
            refused_topics: BTreeSet::new(),
            invalid: BTreeSet::new(),
            hosts: BTreeMap::new(),
            remote_hosts: Vec::new(),
            links: BTreeMap::new(),
            sessions: vec![bridge],
            accounts: Accounts::default(),
            retained: Retained::default(),
            upsets: Vec::new(),
            suspicions: Vec::new(),
            marks: Marks::default(),
        }
    }

    /// After a restart the clock may resume from an earlier time.
    pub fn set_time(&mut self, now: u64) {
        if now < self.now {
            self.sessions
                .iter_mut()
                .for_each(|session| session.ends = session.ends.saturating_sub(self.now - now));
        }
        self.now = now;
    }

    pub fn set_store_writable(&mut self, writable: bool) {
        self.stamp += 1;
        self.store_failed = if writable { self.store_failed.min(self.stamp) } else { Stamp::MAX };
    }

    pub fn may_lack_room(&mut self) {
        self.is_cramped = true;
    }

    /// The broker has done all that was due by now. Had it ended a connection that has nothing left to
    /// send, it would have closed it.
    pub fn caught_up(&mut self, may_have_output: impl Fn(Socket) -> bool) {
        for (&socket, link) in &mut self.links {
            let doubt = if may_have_output(Socket(socket)) { LINGER } else { 0 };
            if let Some(time) = self.now.checked_sub(doubt) {
                link.prove_alive(time, &mut self.accounts);
            }
        }
        if let Some(suspicion) = self.suspicions.iter().find(|suspicion| suspicion.until < self.now) {
            panic!("{}", suspicion.charge);
        }
    }

    pub fn dialled(&mut self, socket: Socket, host: String) {
        self.hosts.insert(socket.0, host);
    }

    /// A packet is handed to the broker.
    pub fn heard(&mut self, socket: Socket, packet: Packet<'_>) {
        self.stamp += 1;
        if let Packet::Connect(connect) = packet {
            self.connect(socket, connect, false);
            return self.review_unanswered();
        }
        self.with_link(socket, |this, link| match packet {
            Packet::ConnAck(connack) => this.remote_connack(link, socket, connack),
            _ if this.is_superseded(link) => {}
            Packet::Publish(publish) if publish.topic == REPORT_TOPIC => {}
            Packet::Publish(publish) => this.arrive(link, publish),
            Packet::Ack(ack @ Ack { kind: AckKind::PubRel, .. }) => this.release(link, ack),
            Packet::Ack(ack) => this.receiver_answers(link, ack),
            Packet::Subscribe(packet_id, _, filters) => this.subscribe(link, packet_id, filters),
            Packet::Unsubscribe(packet_id, filters) => this.unsubscribe(link, packet_id, filters),
            // The remote session goes without the filter for a while, as a new one does.
            Packet::SubAck(_, codes) if codes[0] >= 0x80 => this.fresh_starts.refused_filters += 1,
            Packet::PingResp => link.ping_responses += 1,
            Packet::Disconnect(..) => link.will = None,
            _ => {}
        });
        if matches!(packet, Packet::Subscribe(..) | Packet::Unsubscribe(..)) {
            self.review_unanswered();
        }
    }

    /// The broker has written a packet of this size.
    pub fn said(&mut self, socket: Socket, packet: Packet<'_>, size: usize) {
        self.stamp += 1;
        match packet {
            Packet::Connect(connect) => return self.connect(socket, connect, true),
            // A broker that cannot take a connection need not wait for all of its CONNECT.
            Packet::ConnAck(connack) if connack.reason != Reason::SUCCESS => return,
            _ => {}
        }
        self.with_link(socket, |this, link| match packet {
            _ if size > link.login.max_packet => panic!("{size} bytes are more than the receiver allows"),
            Packet::Disconnect(reason, _) => this.disconnect(link, reason),
            Packet::Ack(ack @ Ack { kind: AckKind::PubAck | AckKind::PubRec, .. }) => this.answer(link, ack),

            // The last output of a connection that was taken over. Its peer has stopped listening.
            _ if this.is_superseded(link) => {}
            Packet::ConnAck(connack) => this.connack(link, connack),
            Packet::SubAck(packet_id, codes) if codes[0] < 0x80 => {
                this.grant(link, packet_id, Standing::Sure)
            }
            Packet::UnsubAck(packet_id, _) => this.grant(link, packet_id, Standing::Absent),
            Packet::Publish(publish) if publish.topic == REPORT_TOPIC => {
                assert!(link.is_hikyaku && link.session == BRIDGE, "a report went to somebody who is no hub")
            }
            Packet::Publish(publish) => this.deliver(link, publish),
            Packet::Ack(ack @ Ack { kind: AckKind::PubRel, .. }) => this.released(link, ack),
            _ => {}
        });
        if matches!(packet, Packet::ConnAck(_)) {
            self.review_unanswered();
        }
    }

    fn with_link(&mut self, socket: Socket, work: impl FnOnce(&mut Self, &mut Link)) {
        let mut link = self.links.remove(&socket.0).expect("a CONNECT before any other packet");
        work(self, &mut link);
        self.links.insert(socket.0, link);
    }

    /// Every peer keeps to the protocol, so no reason that blames one is true.
    fn disconnect(&mut self, link: &mut Link, reason: Reason) {
        match reason {
            // Nothing else had ended the connection, so the broker must remember what it heard there.
            Reason::SHUTTING_DOWN => link.prove_alive(self.ran_until.expect("a stop"), &mut self.accounts),
            Reason::SESSION_TAKEN_OVER => self.marks.hit(Mark::Takeover),
            Reason::KEEP_ALIVE_TIMEOUT => self.marks.hit(Mark::KeepAliveTimeout),
            Reason::MALFORMED_PACKET
            | Reason::PROTOCOL_ERROR
            | Reason::RECEIVE_MAXIMUM_EXCEEDED
            | Reason::QOS_NOT_SUPPORTED
            | Reason::TOPIC_ALIAS_INVALID
            | Reason::PACKET_TOO_LARGE => panic!("a peer was sent away for: {reason}"),
            _ => {}
        }
    }

    pub fn link_ended_with_output(&mut self) {
        self.has_unseen_deliveries = true;
    }

    pub fn closed(&mut self, socket: Socket, ending: Ending) {
        self.stamp += 1;
        self.review_unanswered();
        if let Some(link) = self.links.remove(&socket.0) {
            self.end_link(link, ending);
            self.review_unanswered();
        }
    }

    pub fn reloaded(&mut self, site: &Site) {
        self.stamp += 1;
        self.site.settings.sharing.defaults.strategy = site.settings.sharing.defaults.strategy;
        self.rights.push((self.stamp, site.rights.clone().unwrap_or_default()));
        if self.lanes.last().is_some_and(|(_, lanes)| *lanes != site.lanes()) {
            self.marks.hit(Mark::LanesChanged);
            self.lanes.push((self.stamp, site.lanes()));
        }
        (0..self.sessions.len()).for_each(|session| self.waive_unreadable(session));
        self.review_unanswered();
        self.upset_all();
    }

    pub fn told_to_stop(&mut self) {
        self.ran_until.get_or_insert(self.now.saturating_sub(1));
    }

    /// The broker is gone, and all its connections have been reported closed.
    pub fn went_down(&mut self, ending: Ending) {
        self.stamp += 1;
        self.went_down = self.stamp;
        self.sessions.iter_mut().for_each(Session::interrupt);
        if ending == Ending::Crashed {
            self.crashed = self.stamp;
            self.retained.crash();
        }
        self.accounts.restart(ending == Ending::Crashed);
        self.upset_all();
        self.suspicions.clear();
        self.ran_until = None;
    }

    fn rights(&self) -> &Rights {
        &self.rights.last().expect("there is a first").1
    }
}

/// Whether a filter matches a topic [MQTT-4.7].
fn matches(filter: &str, topic: &str) -> bool {
    if topic.starts_with('$') && !filter.starts_with('$') {
        return false;
    }
    let mut levels = topic.split('/');
    for wanted in filter.split('/') {
        match (wanted, levels.next()) {
            ("#", _) => return true,
            ("+", Some(_)) => {}
            (wanted, level) if Some(wanted) == level => {}
            _ => return false,
        }
    }
    levels.next().is_none()
}
