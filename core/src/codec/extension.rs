//! The user properties by which two Hikyaku brokers recognise each other and extend MQTT 5. Others ignore them.
//!
//! The edge is the broker that dials, and the hub is the one that it dials.

use alloc::format;
use alloc::vec::Vec;

use super::Properties;
use super::property::{self, Value};

const NAME: &str = "hikyaku";

/// In CONNACK: the number that names the hub's store.
pub(crate) const STORE: &str = "hikyaku-store";

/// In CONNECT: the number of topic aliases that the edge takes from a Hikyaku, in place of its Topic Alias Maximum.
pub(crate) const ALIASES: &str = "hikyaku-aliases";

/// In CONNECT: the edge asks for [compression](crate::Compression). In CONNACK: the hub agrees.
pub(crate) const DEFLATE: Value<'static> = Value::Pair(NAME, "deflate");

/// In CONNECT: this is a bridge that keeps a refused message, and tries it again.
pub(crate) const EDGE: Value<'static> = Value::Pair(NAME, "edge");

/// In CONNACK: the hub answers every message promptly, and queues every retained publish for the edge.
pub(crate) const HUB: Value<'static> = Value::Pair(NAME, "hub");

/// In CONNECT: the bridge is lazy, so a normal DISCONNECT means only that it has nothing to send.
pub(crate) const LAZY: Value<'static> = Value::Pair(NAME, "lazy");

/// In CONNACK: the hub takes [reports](crate::status::Report).
pub(crate) const REPORTS: Value<'static> = Value::Pair(NAME, "reports");

/// The topic on which an edge publishes a report, at QoS 0. The hub keeps it, and passes it on to nobody.
pub(crate) const REPORT_TOPIC: &[u8] = b"$SYS/report";

/// In PUBLISH: the edge has no older message on this topic, so the hub may stop refusing the topic.
pub(crate) const OLDEST: Value<'static> = Value::Pair(NAME, "oldest");

/// [`OLDEST`] as on the wire. It does not count against the hub's Maximum Packet Size.
pub(crate) const OLDEST_BYTES: &[u8] = b"\x26\0\x07hikyaku\0\x06oldest";

pub(crate) fn has(properties: Properties<'_>, wanted: Value<'_>) -> bool {
    properties.iter().any(|(_, value)| value == wanted)
}

/// Adds one of the numbers, in hexadecimal.
pub(crate) fn put_number(out: &mut Vec<u8>, name: &str, number: u64) {
    property::put(out, property::USER_PROPERTY, Value::Pair(name, &format!("{number:x}")));
}

pub(crate) fn number(properties: Properties<'_>, wanted: &str) -> Option<u64> {
    properties.iter().find_map(|(_, value)| match value {
        Value::Pair(name, number) if name == wanted => u64::from_str_radix(number, 16).ok(),
        _ => None,
    })
}
