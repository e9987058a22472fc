//! What a bridge says on a new link: CONNECT, its state and its subscriptions.

use alloc::format;
use alloc::vec::Vec;
use core::time::Duration;

use super::dial::{PROBE_INTERVAL, Phase};
use super::exactly_once::broker_name;
use super::negotiation::RemoteSession;
use super::reporting::Reporting;
use super::silence::SilenceWatch;
use super::subscriptions::Request;
use super::{Forwarder, rules};
use crate::budget::Tier;
use crate::codec::{
    ConnAck, Connect, Filters, Packet, Properties, Publish, QoS, Reason, RetainHandling, Version, Will,
    extension, property,
};
use crate::connection::{CloseReason, Parameters, PeerLimits, Stage, USUAL_ALIASES};
use crate::journal::Commit;
use crate::session::Delivery;
use crate::{Compression, ConnectionId, Instant, config};

/// The windows on MQTT 3, where the remote broker cannot say what it takes. Mosquitto keeps 20 QoS 2 messages
/// that await their PUBREL, and silently drops any QoS 1 or 2 message that comes while it has that many.
const MQTT3_WINDOW: u16 = 100;
const MQTT3_QOS2_WINDOW: u16 = 19;
const MQTT5_WINDOW: u16 = 1024;

/// The Session Expiry Interval that a bridge asks for.
fn session_expiry(config: &config::Bridge) -> u32 {
    config.session_expiry_interval.unwrap_or(if config.cleansession { 0 } else { u32::MAX })
}

impl Forwarder<'_> {
    /// Sends CONNECT on a connection that the driver has just opened.
    pub fn dialled(&mut self, link: ConnectionId, password: Option<&config::Secret>) {
        let negotiation = self.bridge.dialler.negotiation(link);
        let (protocol, qos, retain) = (negotiation.protocol(), negotiation.will_qos(), negotiation.retains());
        let (config, limits) = (&self.bridge.config, &self.cx.config.limits);
        let parameters = Parameters {
            version: protocol.version,
            alias_maximum: config.max_topic_alias.unwrap_or(self.connections.affordable_aliases(self.cx)),
            receive_maximum: config.receive_maximum.unwrap_or(limits.receive_maximum).max(1),
            ..Parameters::BEFORE_HANDSHAKE
        };
        let numbers = [
            (property::TOPIC_ALIAS_MAXIMUM, config.max_topic_alias.unwrap_or(USUAL_ALIASES).into()),
            (property::SESSION_EXPIRY, session_expiry(config)),
            (property::RECEIVE_MAXIMUM, parameters.receive_maximum.into()),
            (property::MAXIMUM_PACKET_SIZE, limits.max_packet_size.try_into().unwrap_or(u32::MAX)),
        ];
        let mut properties = Vec::new();
        for (property, number) in numbers.into_iter().filter(|(_, number)| *number > 0) {
            property::put_number(&mut properties, property, number);
        }
        property::put(&mut properties, property::USER_PROPERTY, extension::EDGE);
        if self.bridge.is_lazy() {
            property::put(&mut properties, property::USER_PROPERTY, extension::LAZY);
        }
        extension::put_number(&mut properties, extension::ALIASES, parameters.alias_maximum.into());
        if config.compression
            && self.cx.config.can_compress
            && self.cx.budget.has_room(Tier::State, Compression::MEMORY)
        {
            property::put(&mut properties, property::USER_PROPERTY, extension::DEFLATE);
            self.connections[link].set_compression(&mut self.cx.budget, Compression::Offered);
        }
        let will =
            Will { topic: self.bridge.state_topic.as_bytes(), payload: b"0", qos, retain, ..Will::default() };
        let connect = Connect {
            version: protocol.version,
            bridge: protocol.is_private,
            clean: config.cleansession,
            keep_alive: config.keepalive_interval,
            properties: Properties(&properties),
            client_id: &config.remote_clientid,
            will: self.bridge.sends_state().then_some(will),
            username: config.remote_username.as_deref(),
            password: password.or(config.remote_password.as_ref()).map(config::Secret::expose),
        };
        self.connections[link].advance(Stage::Handshake, parameters);
        self.connections[link].send(self.cx, Packet::Connect(connect), Commit::NONE);
    }

    /// CONNACK. Fails if the connection is to be closed. If it opens the link, returns whether the remote broker still
    /// has the subscriptions; the caller then takes the session online and calls [`link_opened`](Self::link_opened).
    pub fn connack(
        &mut self,
        link: ConnectionId,
        connack: &ConnAck<'_>,
        is_mqtt3: bool,
    ) -> Result<Option<bool>, CloseReason<'static>> {
        let (dialler, connection) = (&mut self.bridge.dialler, &mut self.connections[link]);
        if connection.compression() == Compression::Offered {
            let is_agreed = extension::has(connack.properties, extension::DEFLATE);
            connection.set_compression(
                &mut self.cx.budget,
                if is_agreed { Compression::On } else { Compression::Off },
            );
        }
        if connack.reason.is_error() {
            dialler.negotiation(link).refused(connack.reason, is_mqtt3);
            return Err(CloseReason::ByPeer(connack.reason));
        } else if !dialler.negotiation(link).accepted(connack) {
            return Err(CloseReason::NORMAL);
        } else if dialler.probe == Some(link) {
            // The old link has half a keep-alive to settle what is in flight.
            dialler.is_switching = true;
            self.connections[link].suspend();
            let timeout = Duration::from_secs((self.bridge.config.keepalive_interval / 2).into());
            self.connections[link].set_timeout(self.cx, timeout);
            self.bridge.check_soon(self.cx);
            return Ok(None);
        }
        self.open_link(link, connack);
        self.warn_of_link(link, connack);
        Ok(Some(self.resume_remote_session(link, connack)))
    }

    /// Takes the limits in a CONNACK, and resets all that is measured for each link.
    fn open_link(&mut self, link: ConnectionId, connack: &ConnAck<'_>) {
        let (bridge, connection, now) = (&mut *self.bridge, &mut self.connections[link], self.cx.now);
        let (config, dialler) = (&bridge.config, &mut bridge.dialler);
        let (window, qos2_window) = match (config.max_inflight_messages, connection.version()) {
            (Some(set), _) => (set, set),
            (None, Version::V5) => (MQTT5_WINDOW, MQTT5_WINDOW),
            (None, _) => (MQTT3_WINDOW, MQTT3_QOS2_WINDOW),
        };
        let window = usize::from(window).min(self.cx.config.limits.longest_list::<Delivery>()) as u16;
        bridge.is_to_hub = extension::has(connack.properties, extension::HUB);
        bridge.reporting = Reporting::agreed(connack);
        let alias_maximum = match bridge.is_to_hub {
            true => connection.parameters().alias_maximum,
            false => config.max_topic_alias.unwrap_or(USUAL_ALIASES),
        };
        let ours = PeerLimits {
            window,
            qos2_window,
            max_packet_size: config.max_packet_size.and_then(|size| size.try_into().ok()).unwrap_or(u32::MAX),
            topic_aliases: alias_maximum,
            max_qos: QoS::ExactlyOnce,
            retain: dialler.negotiation(link).retains(),
        };
        let told = connack.properties.number(property::SERVER_KEEP_ALIVE).filter(|seconds| *seconds > 0);
        let keep_alive = told.map_or(config.keepalive_interval.max(1), |seconds| seconds as u16);
        let parameters = Parameters {
            keep_alive,
            alias_maximum,
            peer: ours.lowered_by(connack.properties),
            ..*connection.parameters()
        };
        connection.advance(Stage::Open(bridge.session), parameters);
        dialler.probe_at =
            if config.round_robin || dialler.address == 0 { Instant::NEVER } else { now + PROBE_INTERVAL };
        (dialler.phase, dialler.is_switching) = (Phase::Up(now), false);
        (bridge.history.changed_at, bridge.history.links) = (now, bridge.history.links + 1);
        (bridge.active_at, bridge.catch_up) = (now, None);
        bridge.liveness.link_came_up(now, keep_alive);
        bridge.silence = SilenceWatch::new(parameters.version, bridge.liveness.keep_alive());
        bridge.parking.link_came_up(now);
        bridge.subscriptions.link_came_up();
        bridge.lanes.link_came_up(self.cx);
        if let Some(sample) = bridge.hang_ups.link_came_up().filter(|_| !bridge.is_to_hub) {
            bridge.throttle.link_recovered(now, sample);
        }
        log!(self.cx, Notice, "Bridge {} is connected to {}.", config.name, connection.address());
    }

    /// Logs what a link cannot guarantee, unless that has been logged since the last reload.
    fn warn_of_link(&mut self, link: ConnectionId, connack: &ConnAck<'_>) {
        let granted = connack.properties.number(property::SESSION_EXPIRY);
        let warning = match granted.filter(|granted| *granted < session_expiry(&self.bridge.config)) {
            Some(seconds) => format!(
                "the remote broker keeps its session for only {seconds} seconds. What it queues for this side is lost \
                 after a longer outage"
            ),
            None if self.connections[link].version() < Version::V5 => {
                "the link speaks MQTT 3, which cannot report a message that the remote broker acknowledges and discards".into()
            }
            None => return,
        };
        if self.bridge.history.last_warning != warning {
            log!(self.cx, Warning, "Bridge {}: {warning}.", self.bridge.config.name);
            self.bridge.history.last_warning = warning;
        }
    }

    /// Adjusts the QoS 2 and retained state to what this remote broker remembers. Returns whether it has the session.
    fn resume_remote_session(&mut self, link: ConnectionId, connack: &ConnAck<'_>) -> bool {
        let bridge = &mut *self.bridge;
        let found = bridge.dialler.negotiation(link).take_session();
        bridge.dialler.negotiations.iter_mut().for_each(|other| other.session_may_be_in_use());
        // If it is not known whether the session is there, each step makes the assumption that loses nothing.
        let (has_session, may_have_session) = (found == RemoteSession::Resumed, found != RemoteSession::New);
        // Only another broker's backlog can hold overwritten retained values. A Hikyaku hub leaves them out.
        let fetches = bridge.config.rules.iter().any(|rule| rule.covers(config::Way::In));
        bridge.retained.link_came_up(self.cx, may_have_session && !bridge.is_to_hub && fetches);
        let name = broker_name(
            self.connections[link].address(),
            extension::number(connack.properties, extension::STORE),
        );
        let is_other_broker = self.carry_over_qos2(name, may_have_session);
        if is_other_broker {
            self.bridge.retained.forget_remote_values(self.cx);
        }
        // A session that should be there and is not suggests that the remote broker has lost everything.
        if is_other_broker || (!has_session && !self.bridge.config.cleansession) {
            self.owe_retained_set_again();
        }
        has_session && !is_other_broker
    }

    /// The session is online, and its PUBRELs have gone out. They free the remote broker's quota for what follows.
    pub fn link_opened(&mut self, link: ConnectionId, has_subscriptions: bool) {
        self.send_state(link, true);
        self.publish_state(true);
        self.send_subscriptions(link, has_subscriptions);
        self.catch_up_before_retained_set();
        self.offer_retained_set();
        self.bridge.check_soon(self.cx);
    }

    /// Publishes the bridge's state (`1` or `0`) on the remote broker, ahead of any backlog.
    pub(super) fn send_state(&mut self, link: ConnectionId, is_up: bool) {
        let (bridge, connection, in_flight) =
            (&mut *self.bridge, &mut self.connections[link], self.session.in_flight_mut());
        bridge.resend_state_at = Instant::NEVER;
        if !bridge.sends_state() {
            return;
        } else if in_flight.in_window() == 0 {
            connection.restart_ack_clock(self.cx.now);
        }
        let (packet_id, dup) = in_flight.begin_bridge_state(connection.peer(), is_up);
        // If the window is full it goes at QoS 0, which the remote broker may drop, and so is repeated later.
        let may_be_lost = !in_flight.awaits_bridge_state() && connection.peer().max_qos > QoS::AtMostOnce;
        if may_be_lost || in_flight.has_overdue_bridge_state() {
            bridge.resend_state_at = self.cx.now + bridge.liveness.keep_alive();
        }
        let publish = Publish {
            topic: bridge.state_topic.as_bytes(),
            payload: if is_up { b"1" } else { b"0" },
            qos: if packet_id > 0 { QoS::AtLeastOnce } else { QoS::AtMostOnce },
            retain: connection.peer().retain,
            properties: Properties(if bridge.is_to_hub { extension::OLDEST_BYTES } else { &[] }),
            packet_id,
            dup,
        };
        connection.send(self.cx, Packet::Publish(publish), Commit::NONE);
    }

    /// Takes the PUBACK for the state. After a passing error it is sent again, or the remote broker would keep `0`.
    pub fn state_acknowledged(&mut self, reason: Reason) {
        self.bridge.resend_state_at = Instant::NEVER;
        if reason == Reason::NOT_AUTHORIZED {
            let name = &self.bridge.config.name;
            log!(self.cx, Warning, "Bridge {name}: the remote broker refused its state: {reason}.");
        } else if reason.is_error() {
            self.bridge.resend_state_at = self.cx.now + PROBE_INTERVAL;
        }
        self.bridge.check_soon(self.cx);
    }

    /// Sends each SUBSCRIBE and UNSUBSCRIBE that the rules call for, and that has not been sent on this link yet.
    pub(super) fn send_subscriptions(&mut self, link: ConnectionId, has_session: bool) {
        if !has_session {
            self.bridge.subscriptions.session_was_lost();
        }
        let requests = self.bridge.subscriptions.requests(&self.bridge.config);
        if requests.iter().any(|request| request.qos.is_some() && !self.bridge.is_up_to_date(&request.filter))
        {
            self.begin_catch_up();
        }
        requests.into_iter().for_each(|request| self.send_request(link, request));
    }

    pub(super) fn send_request(&mut self, link: ConnectionId, request: Request) {
        let (bridge, connection) = (&mut *self.bridge, &mut self.connections[link]);
        let options = request.qos.map(|qos| {
            let mut options = rules::subscription(qos.min(connection.peer().max_qos), 0).options;
            options.retain_as_published = connection.version() == Version::V5;
            options.no_local = options.retain_as_published && !request.filter.starts_with("$share/"); // [MQTT-3.8.3-4]
            options.retain_handling = if bridge.is_up_to_date(&request.filter) {
                RetainHandling::IfNew
            } else {
                RetainHandling::Always
            };
            options
        });
        let (packet_id, mut list) = (self.session.in_flight_mut().use_id(), Vec::new());
        Filters::put(&mut list, &request.filter, options);
        let packet = match options {
            Some(_) => Packet::Subscribe(packet_id, Properties::default(), Filters(&list)),
            None => Packet::Unsubscribe(packet_id, Filters(&list)),
        };
        connection.send(self.cx, packet, Commit::NONE);
        let ping = bridge.liveness.next_number();
        bridge.subscriptions.sent(self.cx, self.session.number(), request, packet_id, ping);
    }

    /// SUBACK or UNSUBACK.
    pub fn request_acknowledged(&mut self, packet_id: u16, codes: &[u8]) {
        let (bridge, reason) =
            (&mut *self.bridge, codes.first().map_or(Reason::SUCCESS, |&code| Reason(code)));
        let is_repeat = bridge.subscriptions.is_repeat(packet_id);
        let Some(request) = bridge.subscriptions.answered(packet_id, reason) else { return };
        bridge.check_soon(self.cx);
        if reason.is_error() {
            let error = format!("the remote broker refused the {request}: {reason}");
            log!(self.cx, Warning, "Bridge {}: {error}.", bridge.config.name);
            bridge.history.set_error(self.cx.now, error);
        } else if request.qos.is_some() && is_repeat {
            // The filter's retained messages follow this SUBACK, and not the first SUBSCRIBE.
            self.begin_catch_up();
        } else if request.qos.is_none() && bridge.config.addresses.len() == 1 {
            // With more addresses, the session at another may still have the filter.
            bridge.subscriptions.forget(&mut self.cx.journal, self.session.number(), &request.filter);
        }
    }
}
