//! Bridges. A bridge is a session whose connection is dialled.
//!
//! This file has their settings and their place in the broker, [`link`] when and where they dial,
//! [`handshake`] what they say first, [`exactly_once`] and [`retained`] what a new link must make up for, and
//! [`trouble`] what they do about messages that are turned down.

mod exactly_once;
mod handshake;
mod link;
mod retained;
mod rules;
mod trouble;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

pub(super) use self::exactly_once::Stranded;
use self::handshake::Dialect;
use self::trouble::Trouble;
use super::access::Identity;
use super::route::Source;
use super::session::Session;
use super::{BridgeId, Broker, Owner, SessionId};
use crate::codec::QoS;
use crate::config::{self, StartType, Way};
use crate::interface::LoginSubject;
use crate::journal::Promise;
use crate::log::Escaped;
use crate::status::{BridgeState, Loss};
use crate::store::{Label, Record};
use crate::timers::{Alarm, Timer};
use crate::topic::{self, Filter};
use crate::{ConnectionId, Instant, Message, Origin, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// It dials at this time, or then goes to sleep if it is lazy and has too little to send.
    Waiting(Instant),
    Asleep,
    Dialling,
    /// The link has been up since this time.
    Up(Instant),
    /// It was to start only once.
    Over,
    /// It is not configured. Its backlog stays, in case it comes back.
    Removed,
}

/// Whether `local_username` may log in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LocalLogin {
    Passed,
    Pending,
    AskAgainAt(Instant),
    Failed,
}

pub(super) struct Bridge {
    pub config: config::Bridge,
    /// From a reload, for when the link is next down.
    next_config: Option<Box<config::Bridge>>,
    pub session: SessionId,
    state_topic: String,
    phase: Phase,
    login: LocalLogin,
    alarm: Alarm,
    /// An index into the addresses, and what each has taught.
    address: usize,
    dialects: Vec<Dialect>,
    link: Option<ConnectionId>,
    /// A connection to the primary address while the link is to another, and when the next is due.
    probe: Option<ConnectionId>,
    probe_at: Instant,
    /// The window of the last link.
    window_size: u16,
    /// The last wait between dials.
    delay: Duration,
    /// Whether a lazy bridge has reason to be connected.
    is_wanted: bool,
    /// The state that was last published here.
    state: Option<bool>,
    /// When to tell the far side again.
    announce_at: Instant,
    /// The far broker that its QoS 2 state belongs to.
    far_address: String,
    pub stranded: Vec<Stranded>,
    owes_retained: bool,
    /// Whether the far side may have lost what the walks in hand have sent so far.
    must_walk_again: bool,
    has_new_rules: bool,
    /// SUBSCRIBE packets that await their answers, with their rules.
    subscribing: Vec<(u16, usize)>,
    /// When a message last crossed, when anything was last sent, and when an unanswered PINGREQ was.
    active_at: Instant,
    spoke_at: Instant,
    pinged_at: Option<Instant>,
    last_sent: &'static str,
    /// When the link last came up or went down, and how often it has come up.
    pub changed_at: Instant,
    pub links: u64,
    pub last_error: Option<String>,
    pub trouble: Trouble,
}

impl Bridge {
    fn is_lazy(&self) -> bool {
        self.config.start_type == StartType::Lazy
    }

    /// Whether it holds nothing for a link that is down.
    fn is_forgetful(&self) -> bool {
        self.config.local_cleansession && !self.is_lazy()
    }

    pub fn queues_qos0_offline(&self, is_asked_to: bool) -> bool {
        self.is_lazy() || (is_asked_to && !self.is_forgetful())
    }

    #[inline]
    pub fn is_own_state(&self, topic: &[u8]) -> bool {
        self.config.notifications && topic == self.state_topic.as_bytes()
    }

    #[inline]
    pub fn published(&mut self, label: Label, now: Instant) {
        self.active_at = now;
        self.last_sent = if label.retain { "a PUBLISH with the retain flag" } else { "a PUBLISH" };
    }

    pub fn address(&self) -> Option<&config::Address> {
        self.config.addresses.get(self.address)
    }

    pub fn state(&self, now: Instant) -> BridgeState {
        match (self.phase, self.login) {
            (Phase::Up(_), _) => BridgeState::Connected,
            (Phase::Removed, _) => BridgeState::Removed,
            (Phase::Over, _) | (_, LocalLogin::Failed) => BridgeState::Stopped,
            (Phase::Asleep, _) => BridgeState::Idle,
            (Phase::Waiting(until), LocalLogin::Passed) => BridgeState::Waiting(until.since(now)),
            _ => BridgeState::Connecting,
        }
    }

    fn record(&self, id: u64) -> Record<'_> {
        let (name, address) = (self.config.name.as_bytes(), self.far_address.as_bytes());
        Record::Bridge { id, name, address, owes_retained: self.owes_retained }
    }
}

impl Broker {
    /// A bridge that is not configured yet. It is stored under its name alone.
    pub(super) fn add_bridge(
        &mut self,
        number: u64,
        name: &str,
        far_address: &str,
        owes_retained: bool,
    ) -> BridgeId {
        let (now, identity) = (self.cx.now, Identity::new(&self.cx.config, Origin::default()));
        let session =
            self.add_session(Session::new(number, identity, self.cx.ledger.journal.has_store(), now));
        let id = self.bridges.insert(Bridge {
            config: config::Bridge::new(name, ""),
            next_config: None,
            session,
            state_topic: String::new(),
            phase: Phase::Removed,
            login: LocalLogin::Passed,
            alarm: Alarm::default(),
            address: 0,
            dialects: Vec::new(),
            link: None,
            probe: None,
            probe_at: Instant::NEVER,
            window_size: 1,
            delay: Duration::ZERO,
            is_wanted: false,
            state: None,
            announce_at: Instant::NEVER,
            far_address: far_address.into(),
            stranded: Vec::new(),
            owes_retained,
            must_walk_again: false,
            has_new_rules: false,
            subscribing: Vec::new(),
            active_at: now,
            spoke_at: now,
            pinged_at: None,
            last_sent: "nothing",
            changed_at: now,
            links: 0,
            last_error: None,
            trouble: Trouble::default(),
        });
        self.sessions[session].bridge = Some(id);
        self.sessions[session].traffic(&mut self.cx);
        id
    }

    fn store_bridge(&mut self, id: BridgeId) -> Promise {
        let bridge = &self.bridges[id];
        self.cx.ledger.journal.put(bridge.record(self.sessions[bridge.session].number))
    }

    /// Makes the bridges agree with the configuration.
    pub(super) fn configure_bridges(&mut self) {
        let mut unclaimed = self.bridges.keys();
        for config in self.cx.config.bridges.clone() {
            let known = unclaimed.iter().position(|&id| self.bridges[id].config.name == config.name);
            let id = known.map(|at| unclaimed.remove(at)).unwrap_or_else(|| {
                let number = self.next_number();
                let id = self.add_bridge(number, &config.name, "", true);
                self.store_bridge(id);
                id
            });
            let bridge = &mut self.bridges[id];
            bridge.next_config = None;
            match bridge.phase {
                phase if phase != Phase::Removed && bridge.config == config => {}
                Phase::Up(_) if !config.reload_immediately => {
                    log!(
                        self.cx,
                        Notice,
                        "Bridge {} takes its new settings when its link is next down.",
                        config.name
                    );
                    bridge.next_config = Some(Box::new(config));
                }
                _ => {
                    self.hang_up(id);
                    self.apply_bridge_config(id, config);
                }
            }
            self.check_local_login(id);
        }
        unclaimed.into_iter().for_each(|id| self.remove_bridge(id));
    }

    /// Sets up a bridge whose link is down. Its queue stays.
    fn apply_bridge_config(&mut self, id: BridgeId, config: config::Bridge) {
        let bridge = &mut self.bridges[id];
        let session = bridge.session;
        let has_new_rules = bridge.phase != Phase::Removed && bridge.config.rules != config.rules;
        bridge.state = bridge.state.filter(|_| bridge.state_topic == config.state_topic());
        (bridge.state_topic, bridge.delay) = (config.state_topic(), config.restart_timeout.base);
        (bridge.address, bridge.dialects) = (0, vec![Dialect::first(&config); config.addresses.len()]);
        bridge.phase = Phase::Waiting(self.cx.now);
        let origin = Origin {
            client_id: config.local_clientid.as_bytes(),
            username: config.local_username.as_deref().map(str::as_bytes),
            listener: config
                .local_username
                .as_ref()
                .map(|_| self.cx.config.listeners.first().map(|it| it.id).unwrap_or_default()),
        };
        let identity = Identity::new(&self.cx.config, origin);
        // The new rules go in before the old come out, so that a group that is in both does not end.
        let filters = config.rules.iter().filter(|rule| rule.covers(Way::Out));
        let filters: Vec<_> = filters
            .map(|rule| (rule.local_filter().as_bytes().to_vec(), rules::terms(rule.qos(), 0)))
            .collect();
        bridge.config = config;
        self.set_identity(session, identity);
        for (filter, terms) in filters.iter().filter_map(|(text, terms)| Some((Filter::parse(text)?, *terms)))
        {
            self.add_subscription(session, filter, terms);
        }
        let outdated =
            self.filters_of(session).into_iter().filter(|old| filters.iter().all(|(new, _)| new != old));
        for text in outdated {
            Filter::parse(&text).map(|filter| self.remove_subscription(session, filter));
        }
        self.drop_walks(session);
        self.bridges[id].trouble.forget_given_up();
        if has_new_rules {
            self.bridges[id].has_new_rules = true;
            self.owe_retained(id, true);
        }
        self.forget_if_told_to(id);
        let is_durable = !self.bridges[id].is_forgetful();
        let (queue, cx) = self.queue(Owner::Session(session));
        queue.set_durable(&mut cx.ledger, is_durable);
        self.publish_state(id, false);
        self.wake(Owner::Session(session));
    }

    fn remove_bridge(&mut self, id: BridgeId) {
        self.hang_up(id);
        let session = self.bridges[id].session;
        self.unsubscribe_all(session);
        self.drop_walks(session);
        let bridge = &mut self.bridges[id];
        (bridge.phase, bridge.login, bridge.next_config) = (Phase::Removed, LocalLogin::Passed, None);
        self.cx.timers.cancel(&mut bridge.alarm, Timer::Bridge(id));
        let (number, traffic) = (self.sessions[session].number, self.sessions[session].traffic(&mut self.cx));
        let left = traffic.queue.total().len.max(traffic.flights.amount().len);
        if left > 0 {
            return log!(
                self.cx,
                Warning,
                "Bridge {} is not configured; its {left} messages are kept until they are purged.",
                Escaped(&bridge.config.name)
            );
        }
        self.cx.ledger.journal.delete(bridge.record(number));
        self.end_session(session);
        self.bridges.remove(id);
    }

    fn check_local_login(&mut self, id: BridgeId) {
        let (bridge, listener) = (&mut self.bridges[id], self.cx.config.listeners.first());
        bridge.login = LocalLogin::Passed;
        if let (Some(username), Some(listener)) =
            (bridge.config.local_username.clone(), listener.filter(|it| it.checks_passwords))
        {
            bridge.login = LocalLogin::Pending;
            let (client_id, password) =
                (bridge.config.local_clientid.clone(), bridge.config.local_password.clone());
            let who = Origin {
                client_id: client_id.as_bytes(),
                username: Some(username.as_bytes()),
                listener: Some(listener.id),
            };
            self.ask_about(LoginSubject::Bridge(id), who, password);
        }
        self.tend_soon(id);
    }

    pub(super) fn bridge_authenticated(&mut self, id: BridgeId, verdict: Verdict) {
        let Some(bridge) = self.bridges.get_mut(id).filter(|bridge| bridge.login == LocalLogin::Pending)
        else {
            return;
        };
        bridge.login = match verdict {
            Verdict::Accepted => LocalLogin::Passed,
            Verdict::Busy => LocalLogin::AskAgainAt(self.cx.now.plus_secs(1u8)),
            Verdict::Rejected => LocalLogin::Failed,
        };
        if verdict == Verdict::Rejected {
            const ERROR: &str = "its local_username and local_password are not in the password file";
            log!(self.cx, Error, "Bridge {} cannot start: {ERROR}. Its queue is kept.", bridge.config.name);
            bridge.last_error = Some(ERROR.into());
            self.hang_up(id);
            self.apply_next_config(id);
        }
        self.tend_soon(id);
    }

    /// Takes the settings that a reload left for when the link is down.
    fn apply_next_config(&mut self, id: BridgeId) {
        if let Some(config) = self.bridges[id].next_config.take() {
            self.apply_bridge_config(id, *config);
            self.check_local_login(id);
        }
    }

    /// Whether this is a bridge that queues nothing because its link is down.
    #[inline]
    pub(super) fn queues_nothing_now(&self, id: SessionId) -> bool {
        let session = &self.sessions[id];
        session.link.is_none() && session.bridge.is_some_and(|bridge| self.bridges[bridge].is_forgetful())
    }

    fn forget_if_told_to(&mut self, id: BridgeId) {
        if self.bridges[id].is_forgetful() {
            self.drop_outgoing(self.bridges[id].session, Loss::Offline);
        }
    }

    /// Publishes a change of the link's state on this broker. The bridge itself does not queue it.
    fn publish_state(&mut self, id: BridgeId, is_up: bool) {
        let bridge = &mut self.bridges[id];
        let topic = bridge.state_topic.clone();
        if bridge.config.notifications
            && topic::is_valid_name(topic.as_bytes())
            && bridge.state.replace(is_up) != Some(is_up)
        {
            let source = Source { session: Some(bridge.session), is_publisher: false };
            let (payload, arrival) = (if is_up { b"1" } else { b"0" }, self.cx.arrival());
            let message = Message {
                topic: topic.as_bytes(),
                payload,
                qos: QoS::AtLeastOnce,
                retain: true,
                arrival,
                ..Message::default()
            };
            self.broadcast(&message, source);
        }
    }
}
