//! The `http_api` listener, with its status page, JSON, metrics and health check.
//!
//! The engine accepts each connection and hands it to the [`Server`], which answers one request on a thread
//! of its own. The broker's thread only takes snapshots.

mod access;
pub(crate) mod format;
mod health;
mod host;
pub(crate) mod json;
mod metrics;
mod monitor;
mod request;
mod search;
mod server;
mod stream;

pub(crate) use self::access::AccessControl;
pub(crate) use self::health::health;
pub(crate) use self::server::Server;
#[cfg(feature = "program")]
pub(crate) use self::{access::Credentials, stream::BlockingStream};
