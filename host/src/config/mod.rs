//! Configuration, in the language of `mosquitto.conf`.
//!
//! It comes in two steps. [`Source::read`] or [`parse`] turns text into [`Settings`], and opens no file
//! but those that are included. [`Settings::load`] then reads the password and ACL files, and gives the
//! core its configuration. A reload repeats both, and changes nothing if either fails.
//!
//! ```
//! let settings = hikyaku_host::config::parse("listener 1884 127.0.0.1\nmax_qos 1")?.settings;
//! let config = settings.load()?.config;
//! assert_eq!(config.listeners[0].id.port, 1884);
//! assert!(!config.listeners[0].allow_anonymous);
//! # Ok::<(), hikyaku_host::config::Error>(())
//! ```

mod address;
mod advice;
mod bridge;
#[cfg_attr(not(feature = "postgres"), allow(dead_code, reason = "a URL is then only checked"))]
mod database_url;
mod global;
mod lanes;
mod listener;
mod load;
mod loops;
mod machine;
mod parser;
pub mod password;
mod plugin;
mod report;
mod settings;
pub(crate) mod text;
mod value;

pub use self::database_url::DatabaseUrl;
#[cfg(feature = "postgres")]
pub(crate) use self::database_url::{RootCertificates, SslMode};
pub use self::load::Loaded;
#[cfg(feature = "program")]
pub(crate) use self::load::read_acl;
pub(crate) use self::load::read_password;
pub use self::parser::{Parsed, Source, option_names, parse};
pub use self::report::{Error, Note, Place};
pub use self::settings::{
    Bridge, BridgeSocket, BridgeTls, DEFAULT_PORT, Family, Host, Identity, Listener, ListenerTls,
    Persistence, Protocol, Proxy, ProxyKind, Settings, Socket, TcpKeepalive, TlsVersion,
};
