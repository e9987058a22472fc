//! Everything that can be set. Each field is named for the `mosquitto.conf` option that sets it.

mod bridge;
mod lane;
mod limits;
mod rule;
mod sharing;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

pub use self::bridge::{Address, Bridge, Restart, StartType};
pub use self::lane::{BacklogPolicy, Lane, LaneSettings, Lanes, RateLimit};
pub use self::limits::Limits;
pub use self::rule::{Direction, Rule, RuleError, Way};
pub use self::sharing::{DeclaredGroup, RetryDelay, ShareSettings, Sharing, Strategy};
use crate::acl::Acl;
use crate::codec::{QoS, Version};
use crate::log::Levels;

/// A broker's configuration. The default has one listener, open to anybody.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// The listeners. A bridge with a `local_username` uses the passwords and ACL of the first.
    pub listeners: Vec<Listener>,
    /// The ACLs that listeners refer to.
    pub acls: Vec<Acl>,
    /// Bounds on what peers can make the broker hold.
    pub limits: Limits,
    /// Shared subscriptions.
    pub sharing: Sharing,
    /// Links to other brokers. Their names must be unique.
    pub bridges: Vec<Bridge>,
    /// If set, a client identifier must start with this.
    pub clientid_prefixes: Option<String>,
    /// Send a retained message only if its publisher may still write there.
    pub check_retain_source: bool,
    /// Whether clients may retain messages.
    pub retain_available: bool,
    /// The time between sweeps for expired retained messages, which are never sent in any case.
    pub retain_expiry_interval: Duration,
    /// Queue QoS 0 for offline sessions and bridges, in memory.
    pub queue_qos0_messages: bool,
    /// Deliver at the subscription's QoS even if the message has a lower one.
    pub upgrade_outgoing_qos: bool,
    /// If false, an MQTT 3 client with overlapping subscriptions gets one copy.
    pub allow_duplicate_messages: bool,
    /// How long an offline MQTT 3 session is kept; `None` is for ever.
    pub persistent_client_expiration: Option<Duration>,
    /// The time before an unacknowledged message is sent again to a connected MQTT 3 client.
    pub retry_interval: Option<Duration>,
    /// The time between updates of `$SYS`; `None` turns it off.
    pub sys_interval: Option<Duration>,
    /// Which lines to log.
    pub log_types: Levels,
    /// Whether to log clients coming and going.
    pub connection_messages: bool,
    /// Whether the driver compresses a connection when [`Broker::compression`](crate::Broker::compression) says so.
    pub can_compress: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listeners: vec![Listener::default()],
            acls: Vec::new(),
            limits: Limits::default(),
            sharing: Sharing::default(),
            bridges: Vec::new(),
            clientid_prefixes: None,
            check_retain_source: true,
            retain_available: true,
            retain_expiry_interval: Duration::from_secs(60),
            queue_qos0_messages: false,
            upgrade_outgoing_qos: false,
            allow_duplicate_messages: true,
            persistent_client_expiration: None,
            retry_interval: None,
            sys_interval: Some(Duration::from_secs(10)),
            log_types: Levels::default(),
            connection_messages: true,
            can_compress: false,
        }
    }
}

/// Names a listener. Sessions and messages are stored with it, so it should outlive a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ListenerId {
    /// Its port, or 0 if it has none.
    pub port: u16,
    /// Tells apart listeners with the same port, from 0.
    pub ordinal: u16,
}

/// The settings for the clients of one listener. The driver owns its socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    /// Its name.
    pub id: ListenerId,
    /// Lets clients connect without a user name. If `checks_passwords` is false, any user name is accepted too.
    pub allow_anonymous: bool,
    /// Whether the driver can check a password, through [`Action::Authenticate`](crate::Action).
    pub checks_passwords: bool,
    /// An index into [`Config::acls`]; `None` allows everything.
    pub acl: Option<usize>,
    /// Whether a client may leave its identifier to the broker.
    pub allow_zero_length_clientid: bool,
    /// The prefix of the client identifiers that the broker assigns.
    pub auto_id_prefix: String,
    /// Replace the client identifier with the user name.
    pub use_username_as_clientid: bool,
    /// Put before every topic and filter that comes in, and taken off what goes out.
    pub mount_point: String,
    /// The versions of MQTT that are accepted.
    pub accept_protocol_versions: Vec<Version>,
    /// The most connections at once.
    pub max_connections: Option<usize>,
    /// The highest QoS.
    pub max_qos: QoS,
    /// Topic aliases that a client may set.
    pub max_topic_alias: u16,
    /// Topic aliases that the broker may set.
    pub max_topic_alias_broker: u16,
    /// Whether another Hikyaku's bridge may exceed those two, as far as `memory_limit` allows.
    pub more_aliases_for_edges: bool,
}

impl Default for Listener {
    fn default() -> Self {
        Self {
            id: ListenerId::default(),
            allow_anonymous: true,
            checks_passwords: false,
            acl: None,
            allow_zero_length_clientid: true,
            auto_id_prefix: "auto-".into(),
            use_username_as_clientid: false,
            mount_point: String::new(),
            accept_protocol_versions: vec![Version::V31, Version::V311, Version::V5],
            max_connections: None,
            max_qos: QoS::ExactlyOnce,
            max_topic_alias: 10,
            max_topic_alias_broker: 10,
            more_aliases_for_edges: true,
        }
    }
}

/// What a full group or bridge does with one more message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenFull {
    /// Make its publisher wait: the message is neither routed nor acknowledged until there is room.
    #[default]
    Wait,
    /// Refuse the publish. Most MQTT 5 publishers then delete their copy.
    Refuse,
    /// Take it, and drop the oldest.
    DropOldest,
}

/// A password, which `Debug` does not show.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Secret(Box<[u8]>);

impl Secret {
    /// Wraps a password.
    pub fn new(password: impl AsRef<[u8]>) -> Self {
        Self(password.as_ref().into())
    }

    /// The password itself.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Secret(..)")
    }
}
