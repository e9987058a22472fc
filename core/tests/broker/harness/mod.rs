//! Brokers, their stores and their peers, on a virtual clock.
//!
//! Every call runs until nothing more happens, and then checks each broker's invariants. Peers
//! acknowledge nothing unless the test says so.

mod hub;
mod operator;
mod peer;
mod remote;
mod script;
mod world;

pub use std::time::Duration;

pub use hikyaku_core::acl::Acl;
pub use hikyaku_core::codec::AckKind::{PubAck, PubComp, PubRec, PubRel};
pub use hikyaku_core::codec::Version::{V5, V31, V311};
pub use hikyaku_core::codec::property::*;
pub use hikyaku_core::codec::{Packet, QoS, Reason, Version};
pub use hikyaku_core::config::*;
pub use hikyaku_core::status::{Loss, Refusal};
pub use hikyaku_core::store::Health;
use hikyaku_core::{Message, Origin};

pub use self::hub::Hub;
pub use self::peer::Peer;
pub use self::remote::*;
pub use self::script::*;

/// Brings online whoever drains a queue.
pub type Reader = fn(&Hub) -> Peer;

pub const VERSIONS: [Version; 3] = [V31, V311, V5];
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const DAY: u64 = 24 * 3600;

/// Bits of a subscription's options byte, above the QoS.
pub const NO_LOCAL: u8 = 0x04;
pub const RETAIN_AS_PUBLISHED: u8 = 0x08;
pub const RETAINED_IF_NEW: u8 = 0x10;
pub const NO_RETAINED: u8 = 0x20;

/// The filter of the group that most tests use.
pub const JOBS: &str = "$share/g/jobs/#";
/// The built-in group in which dead letters wait.
pub const DEAD_LETTERS: &str = "$share/dead/$dead/#";

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn list<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    items.into_iter().collect()
}

/// The bytes that hold exactly this many messages from [`Hub::fill`], on a topic of six letters.
pub fn room_for(count: u64) -> u64 {
    let origin = Origin { client_id: b"w", ..Origin::default() };
    count
        * Message { topic: b"jobs/a", payload: &[0; KIB], origin, ..Message::default() }.encoded_len() as u64
}

/// Declares the group [`JOBS`].
pub fn declare_jobs(config: &mut Config) {
    config.sharing.declared.push(DeclaredGroup { name: "g".into(), filter: "jobs/#".into() });
}

/// New members of [`JOBS`], at QoS 1.
pub fn members<const N: usize>(hub: &Hub) -> [Peer; N] {
    [(); N].map(|()| hub.subscriber(JOBS, 1))
}

/// Gives the first listener passwords and this ACL.
pub fn secure(config: &mut Config, acl: &str) {
    config.acls = vec![Acl::parse(acl).unwrap()];
    config.listeners[0].acl = Some(0);
    config.listeners[0].checks_passwords = true;
}

/// Adds a listener.
pub fn listen(config: &mut Config, port: u16) -> &mut Listener {
    config.listeners.push_mut(Listener { id: ListenerId { port, ordinal: 0 }, ..Listener::default() })
}

pub fn address(host: &str) -> Address {
    Address { host: host.into(), port: 1883 }
}

/// Adds the bridge `up`, which dials `remote` as `edge` every 5 seconds and publishes no state.
pub fn bridge<'a>(config: &'a mut Config, rules: &[&str]) -> &'a mut Bridge {
    config.bridges.push_mut(Bridge {
        addresses: vec![address("remote")],
        rules: rules.iter().map(|rule| rule.parse().unwrap()).collect(),
        restart_timeout: Restart::fixed(secs(5)),
        notifications: false,
        ..Bridge::new("up", "edge")
    })
}
