//! Network connections: their stages, their buffers in both directions, and their clocks.

mod aliases;
mod burst;
mod clocks;
mod close;
mod input;
mod login;
mod outbox;
mod output;
mod oversize;
mod packet_ids;
mod refused_topics;
mod table;
mod wait_list;
mod waiting;

use alloc::boxed::Box;
use alloc::vec::Vec;

use self::aliases::Aliases;
pub(crate) use self::aliases::USUAL_ALIASES;
pub(crate) use self::burst::Burst;
use self::clocks::Clocks;
pub(crate) use self::close::CloseReason;
pub(crate) use self::input::{Incoming, Pause, Receipt};
use self::login::Credential;
pub(crate) use self::login::check_connect;
pub(crate) use self::outbox::Order;
use self::outbox::Outbox;
pub(crate) use self::output::{HopProperties, OutgoingPublish};
use self::oversize::Oversize;
pub(crate) use self::packet_ids::PacketIds;
use self::refused_topics::RefusedTopics;
pub(crate) use self::table::Connections;
pub(crate) use self::wait_list::Need;
use self::waiting::WaitingPublishes;
pub(crate) use self::waiting::{Content, WaitingPublish};
use crate::budget::{Audit, Budget};
use crate::codec::{Properties, QoS, Version, property};
use crate::config::Listener;
use crate::context::HAS_ADMIN;
use crate::ids::{BridgeId, SessionId};
use crate::{Arrival, Compression, Config, ConnectionId, Instant};

/// The most messages in flight. The other packet identifiers are left for a bridge's own packets.
pub(crate) const WIDEST_WINDOW: u16 = 65_000;

/// The largest packet that a Remaining Length allows.
const LARGEST_PACKET: u32 = (1 << 28) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// The driver is dialling it.
    Dialling,
    /// It awaits CONNECT or, if it was dialled, CONNACK.
    Handshake,
    /// That packet has come. It stays in the buffer while a password is checked, or a bridge ends its older link.
    Suspended,
    /// The wait is over, and that packet is to be handled now.
    Approved,
    Open(SessionId),
    /// Its last bytes are going out.
    Closing,
    /// The driver has yet to be told to close it.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// With an index into the configuration's listeners.
    Accepted(u16),
    Dialled(BridgeId),
}

/// What the peer can be sent.
#[derive(Clone, Copy)]
pub(crate) struct PeerLimits {
    pub window: u16,
    pub qos2_window: u16,
    pub max_packet_size: u32,
    pub topic_aliases: u16,
    pub max_qos: QoS,
    pub retain: bool,
}

impl PeerLimits {
    pub const NONE: Self = Self {
        window: WIDEST_WINDOW,
        qos2_window: WIDEST_WINDOW,
        max_packet_size: LARGEST_PACKET,
        topic_aliases: u16::MAX,
        max_qos: QoS::ExactlyOnce,
        retain: true,
    };

    /// These limits, lowered to those in a CONNECT or CONNACK.
    pub fn lowered_by(self, properties: Properties<'_>) -> Self {
        let lower = |ours: u32, id, default: u32| ours.min(properties.number(id).unwrap_or(default));
        let window = lower(self.window.clamp(1, WIDEST_WINDOW).into(), property::RECEIVE_MAXIMUM, u32::MAX);
        let max_qos = lower(self.max_qos as u32, property::MAXIMUM_QOS, 2);
        Self {
            window: window as u16,
            qos2_window: self.qos2_window.clamp(1, window as u16),
            max_packet_size: lower(self.max_packet_size, property::MAXIMUM_PACKET_SIZE, u32::MAX)
                .min(LARGEST_PACKET),
            topic_aliases: lower(self.topic_aliases.into(), property::TOPIC_ALIAS_MAXIMUM, 0) as u16,
            max_qos: QoS::from_level(max_qos as u8).unwrap_or_default(),
            retain: lower(self.retain.into(), property::RETAIN_AVAILABLE, 1) == 1,
        }
    }
}

/// What the two ends have told each other in CONNECT and CONNACK.
#[derive(Clone, Copy)]
pub(crate) struct Parameters {
    pub version: Version,
    pub keep_alive: u16,
    /// The Receive Maximum and Topic Alias Maximum that the peer was told.
    pub receive_maximum: u16,
    pub alias_maximum: u16,
    /// Whether the peer has set the bit by which Mosquitto's bridges make themselves known.
    pub is_private_bridge: bool,
    pub peer: PeerLimits,
}

impl Parameters {
    pub const BEFORE_HANDSHAKE: Self = Self {
        version: Version::V311,
        keep_alive: 0,
        receive_maximum: u16::MAX,
        alias_maximum: 0,
        is_private_bridge: false,
        peer: PeerLimits::NONE,
    };
}

/// The address of the connection that a session was taken from, and the recent takeovers of that session.
type Rival = (Box<str>, Burst);

pub(crate) struct Connection {
    id: ConnectionId,
    stage: Stage,
    role: Role,
    address: Box<str>,
    parameters: Parameters,
    compression: Compression,
    credential: Credential,
    /// Whether the driver was too busy to check the credential again, and is to be asked later.
    is_unchecked: bool,
    clocks: Clocks,
    /// How many messages the peer has sent.
    publishes: u64,
    /// Set if it has taken its session over.
    rival: Option<Box<Rival>>,
    /// When its CONNECT came.
    pub connect_arrival: Arrival,

    /// The start of a packet, or all that has come during a pause.
    unread: Vec<u8>,
    /// The bits of its [`Pause`]s.
    pauses: u8,
    oversize: Option<Box<Oversize>>,
    waiting: Option<Box<WaitingPublishes>>,
    /// `Some` if the peer is another Hikyaku's bridge.
    refused_topics: Option<Box<RefusedTopics>>,

    outbox: Outbox,
    aliases: Option<Box<Aliases>>,
    /// When the driver was told that there is output, if some of that is left.
    output_since: Option<Instant>,
    is_awaiting_commit: bool,
    /// The bytes of acknowledgements and other replies in the outbox.
    unread_replies: usize,
}

impl Connection {
    fn new(id: ConnectionId, role: Role, address: &str, credential: Credential, now: Instant) -> Self {
        Self {
            id,
            stage: if let Role::Dialled(_) = role { Stage::Dialling } else { Stage::Handshake },
            role,
            address: address.into(),
            parameters: Parameters::BEFORE_HANDSHAKE,
            compression: Compression::Off,
            credential,
            is_unchecked: false,
            clocks: Clocks::new(now),
            publishes: 0,
            rival: None,
            connect_arrival: Arrival::default(),
            unread: Vec::new(),
            pauses: 0,
            oversize: None,
            waiting: None,
            refused_topics: None,
            outbox: Outbox::default(),
            aliases: None,
            output_since: None,
            is_awaiting_commit: false,
            unread_replies: 0,
        }
    }

    /// The memory that a connection takes without its buffers, with its share of the table.
    fn cost_of(address: &str, credential: &Credential) -> usize {
        size_of::<Self>() * 5 / 4 + 12 * size_of::<usize>() + 2 * address.len() + credential.len()
    }

    /// What is charged for it, apart from its buffers and its waiting messages.
    fn cost(&self) -> usize {
        Self::cost_of(&self.address, &self.credential)
            + self.aliases.as_deref().map_or(0, Aliases::bytes)
            + self.refused_topics.as_deref().map_or(0, RefusedTopics::bytes)
            + self.compression_cost()
    }

    fn compression_cost(&self) -> usize {
        if self.compression == Compression::Off { 0 } else { Compression::MEMORY }
    }

    pub fn compression(&self) -> Compression {
        self.compression
    }

    pub fn set_compression(&mut self, budget: &mut Budget, compression: Compression) {
        budget.release(self.compression_cost());
        self.compression = compression;
        budget.charge(self.compression_cost());
    }

    pub fn id(&self) -> ConnectionId {
        self.id
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    pub fn version(&self) -> Version {
        self.parameters.version
    }

    pub fn peer(&self) -> &PeerLimits {
        &self.parameters.peer
    }

    pub fn publishes(&self) -> u64 {
        self.publishes
    }

    #[inline]
    pub fn count_publish(&mut self) {
        self.publishes += u64::from(HAS_ADMIN);
    }

    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    #[inline]
    pub fn session(&self) -> Option<SessionId> {
        if let Stage::Open(session) = self.stage { Some(session) } else { None }
    }

    /// `None` if it was dialled.
    #[inline]
    pub fn listener<'a>(&self, config: &'a Config) -> Option<&'a Listener> {
        if let Role::Accepted(index) = self.role { Some(&config.listeners[usize::from(index)]) } else { None }
    }

    pub fn is_dialled(&self) -> bool {
        matches!(self.role, Role::Dialled(_))
    }

    /// Whether the peer is known to be a broker.
    pub fn is_broker(&self) -> bool {
        self.is_dialled() || self.parameters.is_private_bridge || self.is_edge()
    }

    fn is_closing(&self) -> bool {
        matches!(self.stage, Stage::Closing | Stage::Closed)
    }

    /// Moves on in the handshake.
    pub fn advance(&mut self, stage: Stage, parameters: Parameters) {
        (self.stage, self.parameters) = (stage, parameters);
    }

    fn audit(&self, audit: &mut Audit) {
        audit.bytes += self.cost() + self.unread.capacity();
        self.waiting.iter().for_each(|waiting| waiting.audit(audit));
        self.outbox.audit(audit);
    }
}
