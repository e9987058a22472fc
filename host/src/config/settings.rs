//! A whole configuration, typed.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use hikyaku_core::config::{self as rules, Address, Config, ListenerId, Secret};

use super::DatabaseUrl;
use crate::log::LogSettings;
use crate::store;

/// MQTT's registered port.
pub const DEFAULT_PORT: u16 = 1883;

/// Everything that a `mosquitto.conf` can say. The default is a local-only broker on port 1883, with a store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The core's global options. [`load`](Self::load) fills in its listeners, ACLs and bridges.
    pub broker: Config,
    /// The `listener` blocks.
    pub listeners: Vec<Listener>,
    /// Links to other brokers.
    pub bridges: Vec<Bridge>,
    /// The store.
    pub persistence: Persistence,
    /// Where log lines go. [`Config::log_types`] selects the lines.
    pub log: LogSettings,
    /// The account to run as, if started as root.
    pub user: Option<String>,
    /// Where to write the process id.
    pub pid_file: Option<PathBuf>,
    /// Where the binaries take an operator's commands, in place of the store's folder.
    pub control_socket: Option<PathBuf>,
    /// Whether to turn off Nagle's algorithm on every connection.
    pub tcp_nodelay: bool,
    /// Where to write TLS secrets for Wireshark.
    pub tls_keylog: Option<PathBuf>,
    /// The configuration file and the `-p` that these came from, by which the default store is found.
    pub origin: Option<(PathBuf, Option<u16>)>,
}

impl Default for Settings {
    fn default() -> Self {
        let mut broker = Config { listeners: Vec::new(), ..Config::default() };
        broker.limits.memory_limit = super::machine::half_of_memory().unwrap_or(broker.limits.memory_limit);
        Self {
            broker,
            listeners: vec![Listener::default()],
            bridges: Vec::new(),
            persistence: Persistence::default(),
            log: LogSettings::default(),
            user: None,
            pid_file: None,
            control_socket: None,
            tcp_nodelay: true,
            tls_keylog: None,
            origin: None,
        }
    }
}

impl Settings {
    /// Each listener with the identifier that the core knows it by.
    pub fn listeners_by_id(&self) -> impl Iterator<Item = (ListenerId, &Listener)> {
        let mut seen = std::collections::HashMap::<u16, u16>::new();
        self.listeners.iter().map(move |listener| {
            let port = listener.socket.port();
            let ordinal = *seen.entry(port).and_modify(|last| *last = last.wrapping_add(1)).or_default();
            (ListenerId { port, ordinal }, listener)
        })
    }

    /// Identifies this broker's default store, which is used if no folder is configured.
    pub fn store_owner(&self) -> store::Owner {
        let first_port = self.listeners.first().map_or(0, |listener| listener.socket.port());
        store::Owner::new(self.origin.as_ref().map(|(file, port)| (&**file, *port)), first_port)
    }

    /// Where the store is and how it syncs, or `None` if it is not in files.
    pub(crate) fn store(&self) -> Result<Option<store::Settings>, store::Error> {
        let Persistence { enabled: true, url: None, location, file, sync_interval, .. } = &self.persistence
        else {
            return Ok(None);
        };
        let mut store = store::Settings::new(location.as_deref(), self.store_owner())?;
        store.sync_interval = *sync_interval;
        store.import = store.import.map(|usual| usual.with_file_name(file));
        Ok(Some(store))
    }

    /// Whether only this machine can connect, as when no listener is configured.
    pub fn is_local_only(&self) -> bool {
        self.listeners.iter().all(Listener::is_local)
    }
}

/// A `listener` block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    /// What to bind.
    pub socket: Socket,
    /// Bind only addresses of this family.
    pub socket_domain: Option<Family>,
    /// Accept connections only through this network device.
    pub bind_interface: Option<String>,
    /// The protocol that it serves.
    pub protocol: Protocol,
    /// The `Origin` headers that may open a WebSocket. Empty allows any.
    pub websockets_origins: Vec<String>,
    /// `None` is plain text.
    pub tls: Option<ListenerTls>,
    /// The users and their password hashes.
    pub password_file: Option<PathBuf>,
    /// Who may read and write which topics.
    pub acl_file: Option<PathBuf>,
    /// The core's options for it. [`Settings::load`] fills in `id`, `checks_passwords` and `acl`.
    pub rules: rules::Listener,
}

impl Listener {
    /// Plain MQTT that admits nobody until it is given passwords or `rules.allow_anonymous`.
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            socket_domain: None,
            bind_interface: None,
            protocol: Protocol::Mqtt,
            websockets_origins: Vec::new(),
            tls: None,
            password_file: None,
            acl_file: None,
            rules: rules::Listener { allow_anonymous: false, ..rules::Listener::default() },
        }
    }

    /// Plain MQTT for anybody on this machine.
    pub fn local(port: u16) -> Self {
        Self { rules: rules::Listener::default(), ..Self::new(Socket::Tcp { host: Host::Loopback, port }) }
    }

    pub(super) fn is_local(&self) -> bool {
        matches!(self.socket, Socket::Tcp { host: Host::Loopback, .. })
    }
}

impl Default for Listener {
    fn default() -> Self {
        Self::local(DEFAULT_PORT)
    }
}

/// What a listener binds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Socket {
    /// A TCP port.
    Tcp {
        /// On which addresses.
        host: Host,
        /// The port. 0 lets the system choose, which a configuration file cannot ask for.
        port: u16,
    },
    /// A Unix socket.
    Unix(PathBuf),
}

impl Socket {
    /// The TCP port, or 0.
    pub fn port(&self) -> u16 {
        match self {
            Self::Tcp { port, .. } => *port,
            Self::Unix(_) => 0,
        }
    }
}

/// The addresses of a TCP listener. IPv4 or IPv6 is skipped if the machine has only the other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    /// `0.0.0.0` and `::`.
    Any,
    /// `127.0.0.1` and `::1`.
    Loopback,
    /// An IP address without brackets, or every address of a name.
    Named(String),
}

/// A `socket_domain`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    Ipv4,
    /// IPv6.
    Ipv6,
}

/// A listener's `protocol`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// MQTT.
    Mqtt,
    /// MQTT over WebSocket.
    Websockets,
    /// The status page and metrics.
    HttpApi,
}

/// A listener's TLS. Files are PEM.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ListenerTls {
    /// The server's certificate, then its chain.
    pub certfile: PathBuf,
    /// The server's key.
    pub keyfile: PathBuf,
    /// The CAs that clients' certificates are checked against.
    pub cafile: Option<PathBuf>,
    /// A folder of more CAs.
    pub capath: Option<PathBuf>,
    /// Revoked certificates.
    pub crlfile: Option<PathBuf>,
    /// Whether a client must show a certificate.
    pub require_certificate: bool,
    /// Accept a client's certificate outside its dates.
    pub disable_client_cert_date_checks: bool,
    /// The part of a client's certificate that becomes its user name.
    pub identity: Option<Identity>,
    /// The lowest version.
    pub min_version: TlsVersion,
}

/// The part of a certificate that names a user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    /// The CN: `use_identity_as_username`.
    CommonName,
    /// The whole subject in RFC 2253 form: `use_subject_as_username`.
    Subject,
}

/// A version of TLS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum TlsVersion {
    /// TLS 1.2.
    #[default]
    V12,
    /// TLS 1.3.
    V13,
}

/// A `connection` block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bridge {
    /// The core's options for it. [`Settings::load`] fills in `transport_digest`.
    pub rules: rules::Bridge,
    /// Options of its socket.
    pub socket: BridgeSocket,
    /// `None` is plain text.
    pub tls: Option<BridgeTls>,
    /// The addresses that speak MQTT over WebSocket, each with the path and query of its URL.
    pub websockets: BTreeMap<Address, String>,
    /// The proxy through which every address is dialled.
    pub proxy: Option<Proxy>,
    /// A file with the password for the remote broker, which is read for each link.
    pub password_file: Option<PathBuf>,
}

impl From<rules::Bridge> for Bridge {
    fn from(rules: rules::Bridge) -> Self {
        Self {
            rules,
            socket: BridgeSocket::default(),
            tls: None,
            websockets: BTreeMap::new(),
            proxy: None,
            password_file: None,
        }
    }
}

/// A `bridge_proxy` line.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Proxy {
    /// What it speaks.
    pub kind: ProxyKind,
    /// Where it listens.
    pub address: Address,
    /// A user name and a password.
    pub login: Option<(String, Secret)>,
}

/// The protocol by which a proxy is asked for a tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProxyKind {
    /// HTTP CONNECT.
    Http,
    /// SOCKS5.
    Socks5,
}

/// Options of a bridge's socket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct BridgeSocket {
    /// The source address.
    pub bind_address: Option<IpAddr>,
    /// TCP's own keep-alive.
    pub tcp_keepalive: Option<TcpKeepalive>,
    /// `TCP_USER_TIMEOUT`, which only Linux has.
    pub tcp_user_timeout: Option<Duration>,
}

/// A `bridge_tcp_keepalive` line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TcpKeepalive {
    /// The silence before the first probe.
    pub idle: Duration,
    /// The time between probes.
    pub interval: Duration,
    /// Unanswered probes that end the connection.
    pub count: u32,
}

/// A bridge's TLS. Files are PEM.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct BridgeTls {
    /// The CAs to trust.
    pub cafile: Option<PathBuf>,
    /// A folder of more CAs.
    pub capath: Option<PathBuf>,
    /// Trust the system's CAs too. The parser sets this for a bridge that has a certificate but names no CA.
    pub use_os_certs: bool,
    /// The certificate to show. It comes with a `keyfile`.
    pub certfile: Option<PathBuf>,
    /// Its key.
    pub keyfile: Option<PathBuf>,
    /// Skip the check of the host name, and only that.
    pub insecure: bool,
    /// The lowest version.
    pub min_version: TlsVersion,
    /// The ALPN protocol to offer.
    pub alpn: Option<String>,
}

/// The `persistence*` options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Persistence {
    /// If false, everything is kept in memory.
    pub enabled: bool,
    /// The folder; by default the platform's place for state.
    pub location: Option<PathBuf>,
    /// The name of Mosquitto's database in that folder.
    pub file: PathBuf,
    /// Acknowledge once written, and sync this often. `None` syncs before every acknowledgement.
    pub sync_interval: Option<Duration>,
    /// A PostgreSQL database that holds the store in place of a folder. The options below apply only to that.
    pub url: Option<DatabaseUrl>,
    /// A file with the database's password.
    pub password_file: Option<PathBuf>,
    /// Which of the database's stores to use.
    pub name: String,
    /// How long a standby waits for a hub that has gone silent.
    pub lease: Duration,
    /// The bytes of messages that all queues together may hold.
    pub max_bytes: u64,
}

impl Persistence {
    /// The database that holds the store, if one does.
    pub fn database(&self) -> Option<&DatabaseUrl> {
        self.url.as_ref().filter(|_| self.enabled)
    }
}

impl Default for Persistence {
    fn default() -> Self {
        Self {
            enabled: true,
            location: None,
            file: "mosquitto.db".into(),
            sync_interval: None,
            url: None,
            password_file: None,
            name: "default".into(),
            lease: Duration::from_secs(5),
            max_bytes: 10 << 30,
        }
    }
}
