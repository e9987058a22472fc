//! The store in PostgreSQL, for a hub that must outlive its machine.
//!
//! Any number of hubs may name one store. Two separate things decide which of them serves:
//!
//! - The *lease* says whose turn it is. Its holder renews it on a connection of its own, and stops serving when it can
//!   no longer be sure of it. The others are *standbys*, and wait for it to run out.
//! - The *token* keeps the data safe. A hub that has got the lease writes a new random token into the store's row, and
//!   each commit first locks that row and checks the token and the number of the commit before. So no clock, however
//!   wrong, lets two hubs write.
//!
//! `docs/store-format.md` describes the tables.

#[cfg(feature = "program")]
mod command;
mod commit;
mod connection;
mod error;
mod garbage;
mod lease;
mod queues;
mod read;
mod run;
mod schema;
mod standby;
mod thread;
mod writer;

use std::path::PathBuf;
use std::time::Duration;

#[cfg(feature = "program")]
pub use self::command::Snapshot;
pub use self::error::Error;
pub use self::lease::Certainty;
pub use self::standby::{Active, Event, Standby};
use crate::config::{DatabaseUrl, Persistence};

/// Which store, in which database.
#[derive(Clone, Debug)]
pub struct Settings {
    url: DatabaseUrl,
    password_file: Option<PathBuf>,
    name: String,
    lease: Duration,
    max_bytes: u64,
}

impl Settings {
    /// `None` unless the store is in a database.
    pub fn new(persistence: &Persistence) -> Option<Self> {
        Some(Self {
            url: persistence.database()?.clone(),
            password_file: persistence.password_file.clone(),
            name: persistence.name.clone(),
            lease: persistence.lease,
            max_bytes: persistence.max_bytes,
        })
    }
}

impl std::fmt::Display for Settings {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "'{}' in PostgreSQL at {}", hikyaku_core::log::Escaped(&self.name), self.url)
    }
}
