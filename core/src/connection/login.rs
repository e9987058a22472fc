//! A client's CONNECT: what is agreed for the connection, and the credentials that it was let in with.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::mem::take;

use super::{Connection, Parameters, Pause, PeerLimits, Rival, Stage};
use crate::budget::Tier;
use crate::codec::{Connect, QoS, Reason, Result, Version, Violation, extension, property};
use crate::config::{Listener, Secret};
use crate::context::Context;
use crate::ids::SessionId;
use crate::interface::LoginSubject;
use crate::log::Escaped;
use crate::status::{self, Contested};
use crate::{Compression, Instant, Origin, Verdict};

/// What a client was let in with, so that a reload can check it again.
pub(super) enum Credential {
    None,
    /// A password that the driver has accepted, and needs to see in order to check it again.
    Password(Secret),
    /// The driver's number for the entry of the password file that the password matched.
    Entry(u64),
    /// A user name that the transport has proved, as a client certificate does.
    Identity(Box<[u8]>),
}

impl Credential {
    pub fn new(identity: Option<&str>) -> Self {
        let cut = |name: &str| name.as_bytes()[..name.floor_char_boundary(u16::MAX.into())].into();
        identity.map_or(Self::None, |name| Self::Identity(cut(name)))
    }

    pub fn len(&self) -> usize {
        match self {
            Self::None | Self::Entry(_) => 0,
            Self::Password(password) => password.expose().len(),
            Self::Identity(name) => name.len(),
        }
    }
}

/// Checks what can be checked without knowing who the client is.
pub(crate) fn check_connect(cx: &Context, listener: &Listener, connect: &Connect<'_>) -> Result {
    let is_over = |most| connect.keep_alive == 0 || connect.keep_alive > most;
    if !listener.accept_protocol_versions.contains(&connect.version) {
        Err(Reason::UNSUPPORTED_VERSION.into())
    } else if connect.properties.get(property::AUTHENTICATION_METHOD).is_some() {
        Err(Reason::BAD_AUTHENTICATION_METHOD.into()) // [MQTT-4.12.0-1]
    } else if connect.version < Version::V5 && cx.config.limits.max_keepalive.is_some_and(is_over) {
        Err(Violation::new(Reason::CLIENT_ID_INVALID, "its keep alive is over max_keepalive"))
    } else if !cx.is_running() {
        Err(Reason::SHUTTING_DOWN.into())
    } else {
        Ok(())
    }
}

impl Connection {
    /// The user name that the transport has proved.
    pub fn proved_username(&self) -> Option<&[u8]> {
        if let Credential::Identity(name) = &self.credential { Some(name) } else { None }
    }

    /// The password in a CONNECT, if the driver has accepted it and will need it again after a reload.
    pub fn password_to_keep<'a>(&self, connect: &Connect<'a>) -> Option<&'a [u8]> {
        connect
            .password
            .filter(|_| self.stage == Stage::Approved && matches!(self.credential, Credential::None))
    }

    /// Opens a client's connection, and returns the properties for its CONNACK. An edge may have `edge_aliases`.
    pub fn open(
        &mut self,
        cx: &mut Context,
        session: SessionId,
        connect: &Connect<'_>,
        edge_aliases: u16,
    ) -> Vec<u8> {
        if let Some(password) = self.password_to_keep(connect) {
            cx.budget.charge(password.len());
            self.credential = Credential::Password(Secret::new(password));
        }
        self.cancel_timer(cx);
        let (limits, Some(listener)) = (&cx.config.limits, self.listener(&cx.config)) else {
            return Vec::new();
        };
        let ours = PeerLimits {
            window: limits.max_inflight_messages,
            topic_aliases: listener.max_topic_alias_broker,
            max_qos: listener.max_qos,
            ..PeerLimits::NONE
        };
        self.stage = Stage::Open(session);
        self.parameters = Parameters {
            version: connect.version,
            keep_alive: match (connect.keep_alive, limits.max_keepalive) {
                (0, Some(most)) => most,
                (asked, most) => asked.min(most.unwrap_or(asked)),
            },
            receive_maximum: limits.receive_maximum.max(1),
            alias_maximum: listener.max_topic_alias,
            is_private_bridge: connect.bridge && connect.version < Version::V5,
            peer: ours.lowered_by(connect.properties),
        };
        if let Some(offered) = extension::number(connect.properties, extension::ALIASES)
            && listener.more_aliases_for_edges
        {
            self.parameters.alias_maximum = edge_aliases;
            self.parameters.peer.topic_aliases = edge_aliases.min(offered as u16);
        }
        let Parameters { keep_alive, receive_maximum, alias_maximum, .. } = self.parameters;
        let numbers = [
            (property::RECEIVE_MAXIMUM, receive_maximum.into(), true),
            (property::MAXIMUM_PACKET_SIZE, limits.max_packet_size.try_into().unwrap_or(u32::MAX), true),
            (property::TOPIC_ALIAS_MAXIMUM, alias_maximum.into(), alias_maximum > 0),
            (property::SERVER_KEEP_ALIVE, keep_alive.into(), keep_alive != connect.keep_alive),
            (property::MAXIMUM_QOS, listener.max_qos as u32, listener.max_qos < QoS::ExactlyOnce), // [MQTT-3.2.2-9]
            (property::RETAIN_AVAILABLE, 0, !cx.config.retain_available),
            (property::SHARED_AVAILABLE, 0, !crate::ids::HAS_GROUPS),
        ];
        let mut properties = Vec::new();
        for (property, number, _) in numbers.into_iter().filter(|(.., is_needed)| *is_needed) {
            property::put_number(&mut properties, property, number);
        }
        // A link works without compression, so that is the first thing to go when memory is short.
        if cx.config.can_compress
            && extension::has(connect.properties, extension::DEFLATE)
            && cx.budget.has_room(Tier::Backlog, Compression::MEMORY)
        {
            self.set_compression(&mut cx.budget, Compression::On);
            property::put(&mut properties, property::USER_PROPERTY, extension::DEFLATE);
        }
        properties
    }

    /// The peer's quota starts afresh on each connection (section 4.9), so QoS 2 messages that it left without a
    /// PUBREL on an earlier one must not count against it.
    pub fn raise_receive_maximum(&mut self, unreleased: usize) {
        self.parameters.receive_maximum = self.parameters.receive_maximum.saturating_add(unreleased as u16);
    }

    /// After a reload, a client must still have a login that would let it in.
    pub fn check_login_again(&mut self, cx: &mut Context, who: Origin<'_>) -> Result {
        let Some(listener) = self.listener(&cx.config) else { return Ok(()) };
        let (password, entry) = match &self.credential {
            Credential::Identity(_) => return Ok(()),
            Credential::Password(password) => (Some(password.clone()), None),
            Credential::Entry(entry) => (None, Some(*entry)),
            Credential::None => (None, None),
        };
        if who.username.is_none() || !listener.checks_passwords {
            return listener.allow_anonymous.then_some(()).ok_or(Reason::NOT_AUTHORIZED.into());
        }
        let who = Origin { listener: Some(listener.id), ..who };
        cx.authenticate(LoginSubject::Client(self.id), who, password, entry);
        Ok(())
    }

    /// Repeats that check if the driver was too busy for it.
    pub fn retry_login_check(&mut self, cx: &mut Context, who: Origin<'_>) -> Result {
        if take(&mut self.is_unchecked) { self.check_login_again(cx, who) } else { Ok(()) }
    }

    /// Takes the driver's answer about its password. `is_current` is false if a reload has come since the question.
    /// Returns whether its CONNECT is to be handled again.
    pub fn authenticated(&mut self, cx: &mut Context, verdict: Verdict, is_current: bool) -> Result<bool> {
        let was_suspended = self.stage == Stage::Suspended;
        match (self.stage, verdict) {
            (Stage::Suspended, _) if !is_current => self.resume_handshake(cx, Stage::Handshake),
            (Stage::Suspended, Verdict::Accepted) => self.resume_handshake(cx, Stage::Approved),
            (Stage::Suspended, Verdict::Matched(entry)) => {
                self.credential = Credential::Entry(entry);
                self.resume_handshake(cx, Stage::Approved);
            }
            (Stage::Suspended, Verdict::Busy) => return Err(Reason::SERVER_BUSY.into()),
            (Stage::Suspended | Stage::Open(_), Verdict::Rejected) if is_current => {
                return Err(Reason::NOT_AUTHORIZED.into());
            }
            (Stage::Open(_), Verdict::Busy) if is_current => {
                self.is_unchecked = true;
                self.set_timer(cx, cx.now.plus_secs(1u8));
            }
            _ => {}
        }
        Ok(was_suspended)
    }

    pub fn resume_handshake(&mut self, cx: &mut Context, stage: Stage) {
        self.stage = stage;
        self.pause(cx, Pause::Handshake, false);
    }

    /// Its address and its recent takeovers, for the connection that takes its session over.
    pub fn as_rival(&self) -> Rival {
        (self.address.clone(), self.rival.as_deref().map(|rival| rival.1).unwrap_or_default())
    }

    pub fn took_over(&mut self, cx: &mut Context, client_id: &[u8], mut rival: Rival) {
        if rival.1.count(cx.now) {
            let (client, new, old) = (Escaped(client_id), Escaped(self.address()), Escaped(&*rival.0));
            log!(
                cx,
                Warning,
                "The identifier {client} keeps changing hands, now from {old} to {new}. Two clients may share it."
            );
        }
        self.rival = Some(rival.into());
    }

    /// The status of its client identifier, if that keeps changing hands.
    pub fn contested(&self, now: Instant, client_id: &[u8], number: u64) -> Option<Contested> {
        let (rival, _) = self.rival.as_deref().filter(|(_, takeovers)| takeovers.are_too_many(now))?;
        let addresses = [self.address(), rival].map(Into::into);
        Some(Contested { client_id: status::text(client_id, number), addresses })
    }
}
