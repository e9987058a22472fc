//! The store in PostgreSQL, with real servers that the tests start on loopback. Run them with
//! `cargo test -p hikyaku-blackbox --test postgres -- --include-ignored`.

#![cfg(target_os = "linux")]

mod commands;
mod commits;
mod connecting;
mod driver;
mod failover;
mod hubs;
mod rules;
mod tap;
#[path = "../cases/wire.rs"]
#[allow(dead_code, reason = "these tests connect in their own way")]
mod wire;

use std::net::{Ipv4Addr, TcpStream};

use hikyaku_blackbox::{Broker, Program};

const HIKYAKU: Program = Program(env!("CARGO_BIN_EXE_blackbox-hikyaku"));

/// Whether a hub's MQTT port is open, as only the active one's is.
fn is_active(hub: &Broker) -> bool {
    TcpStream::connect((Ipv4Addr::LOCALHOST, hub.port())).is_ok()
}
