//! An MQTT broker as a state machine, with no I/O, clock or thread of its own.
//!
//! A driver tells a [`Broker`] what happened and does what it asks. The same inputs and seed always
//! give the same outputs. The crate needs `alloc` and nothing else.

#![no_std]
#![forbid(unsafe_code)]
#![cfg_attr(
    not(all(feature = "admin", feature = "groups", feature = "store")),
    allow(dead_code, unused_imports, reason = "only the features that are left out use them")
)]

extern crate alloc;

// The modules are in layers. Each imports only from its own layer and those above it in this file.

// Plain data and containers.
pub mod acl;
pub mod admin;
pub mod codec;
mod collections;
pub mod config;
mod dead_letter;
mod ids;
mod interface;
pub mod log;
mod message;
pub mod status;
pub mod store;
mod time;
pub mod topic;
mod warning;

// What every part draws on: memory, the store, the clock and the work list.
mod accounts;
mod budget;
#[macro_use]
mod context;
mod journal;

mod connection;
mod queue;
mod retained;
mod subscriptions;

mod session;
mod sites;

mod group;

mod bridge;

mod broker;

pub use broker::Broker;
#[cfg(feature = "store")]
pub use broker::Recovery;
pub use config::Config;
pub use dead_letter::DeadLetter;
pub use ids::ConnectionId;
pub use interface::{Action, Buffer, Compression, Input, Login, LoginTicket, Peer, Verdict};
pub use message::{Arrival, Message, Origin};
pub use time::Instant;
