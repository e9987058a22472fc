//! An MQTT broker as a state machine, with no I/O, clock or thread of its own.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod acl;
mod broker;
pub mod codec;
pub mod config;
mod interface;
pub mod log;
mod message;
mod slab;
pub mod store;
mod time;
pub mod topic;

pub use config::Config;
pub use interface::{Action, ConnectionId, Input, Login, LoginTicket, Peer, Verdict};
pub use message::{Arrival, Message, Origin};
pub use time::Instant;
