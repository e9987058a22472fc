//! The store in PostgreSQL, with real servers that the tests start on loopback. Run them with
//! `cargo test -p hikyaku-blackbox --test postgres -- --include-ignored`.

#![cfg(target_os = "linux")]

mod commands;
mod commits;
mod connecting;
mod driver;
mod failover;
mod hubs;
mod restores;
mod rules;
mod slowness;
mod tap;
#[path = "../cases/wire.rs"]
#[allow(dead_code, reason = "these tests connect in their own way")]
mod wire;

use std::net::{Ipv4Addr, TcpStream};

use hikyaku_blackbox::{Broker, Client, PATIENCE, Program, eventually};

const HIKYAKU: Program = Program(env!("CARGO_BIN_EXE_blackbox-hikyaku"));

/// So long that no lease runs out, and no renewal comes, unless a test sees to it.
const LONG_LEASE: &str = "persistence_lease 3600";
/// Ends every lease, unknown to its holder.
const EXPIRE: &str = "UPDATE hikyaku_leases SET expires = '-infinity'";

/// Whether a hub's MQTT port is open, as only the active one's is.
fn is_active(hub: &Broker) -> bool {
    TcpStream::connect((Ipv4Addr::LOCALHOST, hub.port())).is_ok()
}

/// Subscribes a persistent session at QoS 2, at whichever hub is active. On a busy machine, a hub with a short lease
/// can become a standby at any moment.
fn subscribe_at_any(hubs: &[&Broker], id: &str, filter: &str) -> Client {
    let attempt = |hub: &&Broker| {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, hub.port())).ok()?;
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut client = hub.client(id).persistent().try_connect_over(stream).ok()?;
        client.try_subscribe(filter, 2).ok().map(|()| client)
    };
    let mut client = None;
    eventually("a hub to take a subscription", || {
        client = hubs.iter().find_map(attempt);
        client.is_some()
    });
    client.unwrap()
}
