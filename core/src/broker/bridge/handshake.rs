//! What a bridge says on a new link, and what it learns from being turned away.

use alloc::format;
use alloc::vec::Vec;

use super::link::PROBE_INTERVAL;
use super::{Phase, rules};
use crate::broker::connection::{PeerLimits, Role, Stage};
use crate::broker::disconnect::Ending;
use crate::broker::{BridgeId, Broker};
use crate::codec::{
    ConnAck, Connect, Filters, Packet, Properties, Publish, QoS, Reason, Version, Will, property,
};
use crate::config::{self, Way};
use crate::journal::Promise;
use crate::log::Escaped;
use crate::{ConnectionId, Instant, topic};

/// Hang-ups with no CONNACK after which the private bit is suspected.
const SUSPICIOUS_SILENCES: u8 = 3;

/// How to speak to one address.
#[derive(Clone, Copy)]
pub(super) struct Dialect {
    version: Version,
    is_private: bool,
    max_qos: QoS,
    retain: bool,
    /// Hang-ups with no CONNACK, in a row.
    silences: u8,
}

impl Dialect {
    pub fn first(config: &config::Bridge) -> Self {
        let version = config.protocol_version.unwrap_or(Version::V311);
        let is_private = config.try_private && version < Version::V5;
        Self { version, is_private, max_qos: QoS::ExactlyOnce, retain: config.outgoing_retain, silences: 0 }
    }

    fn learn(&mut self, config: &config::Bridge, reason: Reason, is_mqtt3_refusal: bool) {
        let is_free = config.protocol_version.is_none();
        self.silences = 0;
        match (reason, self.version) {
            (Reason::RETAIN_NOT_SUPPORTED, _) => self.retain = false,
            (Reason::QOS_NOT_SUPPORTED, _) => {
                self.max_qos = QoS::from_level((self.max_qos as u8).saturating_sub(1)).unwrap_or_default()
            }
            _ if !is_mqtt3_refusal => {}
            _ if self.is_private => self.is_private = false,
            (_, Version::V5) => (self.version, self.is_private) = (Version::V311, config.try_private),
            (_, Version::V311) if is_free => {
                (self.version, self.is_private) = (Version::V31, config.try_private)
            }
            _ if is_free => *self = Self::first(config),
            _ => {}
        }
    }
}

/// Whether something that goes out could come back in, which only the private bit prevents.
fn could_echo(config: &config::Bridge) -> bool {
    let far_filters = |way| {
        config
            .rules
            .iter()
            .filter(move |rule| rule.covers(way))
            .filter_map(|rule| topic::Filter::parse(rule.remote_filter().as_bytes()))
    };
    far_filters(Way::Out)
        .any(|out| far_filters(Way::In).any(|back| topic::overlap(out.pattern, back.pattern)))
}

fn tells_far_side(config: &config::Bridge) -> bool {
    config.notifications && !config.notifications_local_only
}

impl Broker {
    /// The address that a bridge's connection is to.
    fn address_of(&self, id: BridgeId, link: ConnectionId) -> usize {
        if self.bridges[id].probe == Some(link) { 0 } else { self.bridges[id].address }
    }

    pub(in crate::broker) fn dialled(&mut self, link: ConnectionId) {
        let Some(Role::Dialled(id)) =
            self.connections.get(link).filter(|it| it.stage == Stage::Dialling).map(|it| it.role)
        else {
            return;
        };
        let dialect = self.bridges[id].dialects[self.address_of(id, link)];
        let (bridge, connection) = (&mut self.bridges[id], &mut self.connections[link]);
        let config = &bridge.config;
        (connection.stage, connection.version) = (Stage::Greeting, dialect.version);
        connection.alias_maximum = config.max_topic_alias;
        connection.receive_maximum =
            config.receive_maximum.unwrap_or(self.cx.config.limits.receive_maximum).max(1);
        let expiry = config.session_expiry_interval.unwrap_or(if config.cleansession { 0 } else { u32::MAX });
        let numbers = [
            (property::TOPIC_ALIAS_MAXIMUM, config.max_topic_alias.into()),
            (property::SESSION_EXPIRY, expiry),
            (property::RECEIVE_MAXIMUM, connection.receive_maximum.into()),
        ];
        let mut properties = Vec::new();
        for (property, number) in numbers.into_iter().filter(|(_, number)| *number > 0) {
            property::put_number(&mut properties, property, number);
        }
        let (qos, topic) = (dialect.max_qos.min(QoS::AtLeastOnce), bridge.state_topic.as_bytes());
        let connect = Connect {
            version: dialect.version,
            bridge: dialect.is_private,
            clean: config.cleansession,
            keep_alive: config.keepalive_interval,
            properties: Properties(&properties),
            client_id: &config.remote_clientid,
            will: tells_far_side(config).then_some(Will {
                topic,
                payload: b"0",
                qos,
                retain: dialect.retain,
                ..Will::default()
            }),
            username: config.remote_username.as_deref(),
            password: config.remote_password.as_ref().map(config::Secret::expose),
        };
        connection.send(link, &mut self.cx, Packet::Connect(connect), Promise::NONE);
        if bridge.link == Some(link) {
            bridge.last_sent = "CONNECT";
        }
    }

    pub(in crate::broker) fn link_answered(
        &mut self,
        id: BridgeId,
        link: ConnectionId,
        connack: &ConnAck<'_>,
        is_mqtt3_refusal: bool,
    ) {
        let address = self.address_of(id, link);
        let bridge = &mut self.bridges[id];
        bridge.dialects[address].learn(&bridge.config, connack.reason, is_mqtt3_refusal);
        if connack.reason.is_error() {
            self.end_connection(link, Ending::Theirs(connack.reason));
        } else if bridge.probe == Some(link) {
            // The old link has until then to settle what is in flight.
            let until = self.cx.now.plus_secs(bridge.config.keepalive_interval / 2);
            bridge.trouble.is_switching = true;
            self.hold(link);
            self.connections[link].allow(link, &mut self.cx, until);
            self.tend_soon(id);
        } else {
            self.link_up(id, link, connack);
        }
    }

    /// Some brokers answer what they dislike in a CONNECT by hanging up.
    pub(super) fn learn_from_silence(
        &mut self,
        id: BridgeId,
        address: usize,
        stage: Stage,
        ending: Ending<'_>,
    ) {
        let bridge = &mut self.bridges[id];
        let (dialect, config) = (&mut bridge.dialects[address], &bridge.config);
        bridge.trouble.is_switching = false;
        if stage != Stage::Greeting || !matches!(ending, Ending::Lost(_)) {
            return;
        }
        dialect.silences = (dialect.silences + 1) % SUSPICIOUS_SILENCES;
        if dialect.silences == 0 {
            log!(
                self.cx,
                Warning,
                "Bridge {}: the far side hangs up with no CONNACK. The usual causes are the bridge bit (try_private false), \
                 the will (notifications false) and the client id (remote_clientid).",
                config.name
            );
            dialect.is_private ^= config.try_private && dialect.version < Version::V5 && !could_echo(config);
        }
    }

    fn link_up(&mut self, id: BridgeId, link: ConnectionId, connack: &ConnAck<'_>) {
        let (bridge, connection, now) = (&mut self.bridges[id], &mut self.connections[link], self.cx.now);
        let (config, dialect, session) =
            (&bridge.config, &mut bridge.dialects[bridge.address], bridge.session);
        let (window, qos2_window) = match (config.max_inflight_messages, connection.version) {
            (Some(set), _) => (set, set),
            (None, Version::V5) => (1024, 1024),
            (None, _) => (100, 20),
        };
        let max_packet_size =
            config.max_packet_size.and_then(|size| size.try_into().ok()).unwrap_or(u32::MAX);
        let ours = PeerLimits {
            window,
            qos2_window,
            max_packet_size,
            topic_aliases: config.max_topic_alias,
            max_qos: dialect.max_qos,
            retain: dialect.retain,
        };
        connection.peer = ours.lowered_by(connack.properties);
        bridge.window_size = connection.peer.window;
        let told = connack.properties.number(property::SERVER_KEEP_ALIVE).filter(|seconds| *seconds > 0);
        connection.keep_alive = told.map_or(config.keepalive_interval.max(1), |seconds| seconds as u16);
        (connection.stage, connection.session) = (Stage::Open, Some(session));
        if config.protocol_version.is_none() {
            *dialect = Dialect::first(config);
        }
        let is_on_secondary = !config.round_robin && bridge.address > 0;
        bridge.probe_at = if is_on_secondary { now + PROBE_INTERVAL } else { Instant::NEVER };
        (bridge.phase, bridge.active_at, bridge.spoke_at) = (Phase::Up(now), now, now);
        (bridge.changed_at, bridge.links) = (now, bridge.links + 1);
        bridge.trouble.link_came_up(now);
        log!(self.cx, Notice, "Bridge {} is connected to {}.", config.name, connection.address);
        // MQTT 3.1 does not say whether it has a session, so each guess is the one that loses nothing.
        let may_have_session =
            connack.session_present || (connection.version == Version::V31 && !config.cleansession);
        self.carry_over_qos2(id, link, may_have_session);
        self.send_state(id, link, true);
        self.publish_state(id, true);
        self.send_subscriptions(id, link);
        self.offer_retained(id, connack.session_present);
        self.go_online(session, link);
        self.tend_soon(id);
    }

    /// Tells the far side the link's state, ahead of any backlog.
    pub(super) fn send_state(&mut self, id: BridgeId, link: ConnectionId, is_up: bool) {
        let (bridge, connection) = (&mut self.bridges[id], &mut self.connections[link]);
        bridge.announce_at = Instant::NEVER;
        if !tells_far_side(&bridge.config) {
            return;
        }
        let flights = &mut self.sessions[bridge.session].traffic(&mut self.cx).flights;
        let has_room = flights.in_window() < connection.peer.window.into() && flights.announcement.is_none();
        let qos = connection.peer.max_qos.min(if has_room { QoS::AtLeastOnce } else { QoS::AtMostOnce });
        let packet_id = if qos > QoS::AtMostOnce { flights.use_id() } else { 0 };
        flights.announcement = flights.announcement.or(Some(packet_id).filter(|id| *id > 0));
        let (topic, payload) = (bridge.state_topic.as_bytes(), if is_up { b"1" } else { b"0" });
        let publish =
            Publish { topic, payload, qos, retain: connection.peer.retain, packet_id, ..Publish::default() };
        connection.send(link, &mut self.cx, Packet::Publish(publish), Promise::NONE);
        bridge.last_sent = if publish.retain {
            "the PUBLISH of its state, with the retain flag"
        } else {
            "the PUBLISH of its state"
        };
    }

    /// A far side that had no room for the state would show `0` for as long as the link lasts.
    pub(in crate::broker) fn state_was_refused(&mut self, id: BridgeId, reason: Reason) {
        if reason == Reason::NOT_AUTHORIZED {
            log!(
                self.cx,
                Warning,
                "Bridge {}: the far side refused its state: {reason}.",
                self.bridges[id].config.name
            );
        } else {
            self.bridges[id].announce_at = self.cx.now + PROBE_INTERVAL;
            self.tend_soon(id);
        }
    }

    /// One filter in each packet, as some brokers take no more.
    fn send_subscriptions(&mut self, id: BridgeId, link: ConnectionId) {
        let (bridge, connection) = (&mut self.bridges[id], &mut self.connections[link]);
        let (config, flights) =
            (&bridge.config, &mut self.sessions[bridge.session].traffic(&mut self.cx).flights);
        bridge.subscribing.clear();
        for (index, rule) in config.rules.iter().enumerate() {
            let (filter, mut list) = (rule.remote_filter(), Vec::new());
            let is_wanted_in =
                || config.rules.iter().any(|other| other.covers(Way::In) && other.remote_filter() == filter);
            let packet = if rule.covers(Way::In) {
                let mut options = rules::terms(rule.qos().min(connection.peer.max_qos), 0).options;
                options.retain_as_published = connection.version == Version::V5;
                options.no_local = options.retain_as_published && !filter.starts_with("$share/"); // [MQTT-3.8.3-4]
                Filters::put(&mut list, filter, Some(options));
                bridge.subscribing.push((flights.free_id(), index));
                bridge.last_sent = "SUBSCRIBE";
                Packet::Subscribe(flights.use_id(), Properties::default(), Filters(&list))
            } else if config.attempt_unsubscribe && !is_wanted_in() {
                Filters::put(&mut list, filter, None);
                bridge.last_sent = "UNSUBSCRIBE";
                Packet::Unsubscribe(flights.use_id(), Filters(&list))
            } else {
                continue;
            };
            connection.send(link, &mut self.cx, packet, Promise::NONE);
        }
    }

    pub(in crate::broker) fn bridge_subscribed(&mut self, id: BridgeId, packet_id: u16, codes: &[u8]) {
        let bridge = &mut self.bridges[id];
        let Some((_, rule)) = bridge.subscribing.extract_if(.., |(asked, _)| *asked == packet_id).next()
        else {
            return;
        };
        if let Some(reason) = codes.iter().map(|&code| Reason(code)).find(|reason| reason.is_error()) {
            let error = format!(
                "the far side refused the SUBSCRIBE to '{}': {reason}",
                Escaped(bridge.config.rules[rule].remote_filter())
            );
            log!(self.cx, Warning, "Bridge {}: {error}.", bridge.config.name);
            bridge.last_error = Some(error);
        }
    }
}
