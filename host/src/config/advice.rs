//! What a valid configuration may do that its author did not mean.

use std::collections::HashMap;
use std::net::IpAddr;

use hikyaku_core::codec::{QoS, Version};
use hikyaku_core::config::{Address, Bridge, Rule, StartType, Way, WhenFull};
use hikyaku_core::log::Level;
use hikyaku_core::topic::{self, Filter};

use super::bridge::Block;
use super::{Note, Place, Settings};

/// The first line of each option that is given.
type Seen = HashMap<&'static str, Place>;

/// Rules that bring a message back to where it was published.
pub(super) fn loops(settings: &Settings, blocks: &[Block]) -> Vec<Note> {
    let mut by_address = HashMap::<_, Vec<&Block>>::new();
    for block in blocks {
        for Address { host, port } in &block.bridge.addresses {
            by_address.entry((host, port)).or_default().push(block);
        }
    }
    let mut notes = Vec::new();
    for block in blocks {
        let addresses = &block.bridge.addresses;
        let dials_itself = addresses.iter().any(|address| is_own(settings, address));
        let same_far_side = || addresses.iter().flat_map(|Address { host, port }| &by_address[&(host, port)]);
        for (rule, place) in rules(block) {
            let fault = if dials_itself && overlap(rule.local_filter(), rule.remote_filter()) {
                Some("dials this broker, so this rule would carry its own messages in an endless loop".into())
            } else {
                same_far_side().find_map(|other| way_back(&block.bridge, rule, other))
            };
            notes.extend(fault.map(|fault: String| place.warning(block.about(&fault))));
        }
    }
    notes
}

/// How `other`, which has the same far side as `bridge`, brings back what the rule `out` sends.
fn way_back(bridge: &Bridge, out: &Rule, other: &Block) -> Option<String> {
    let is_same = bridge.name == other.bridge.name;
    let has_no_local = bridge.try_private || bridge.protocol_version == Some(Version::V5);
    let outgoing = rules(other).filter(|(back, _)| out.covers(Way::Out) && back.covers(Way::In));
    outgoing.filter(|(back, _)| overlap(out.remote_filter(), back.remote_filter())).find_map(|(back, place)| {
        // No Local guards each end of one bridge, but cannot be set on a shared subscription.
        let is_echoed = !is_same || !has_no_local || back.remote_filter().starts_with("$share/");
        let leaves_again =
            (!is_same || out.joins_local_group()) && overlap(back.local_filter(), out.local_filter());
        match (is_echoed, leaves_again) {
            (true, true) => Some(format!("makes an endless loop of this rule and the one at {place}")),
            (true, false) if is_same => Some(format!(
                "gets back what this rule sends, in a loop through the rule at {place}: the far side holds \
                 back the echo only with `try_private` or MQTT 5, and never for $share"
            )),
            _ => None,
        }
    })
}

fn rules(block: &Block) -> impl Iterator<Item = (&Rule, &Place)> {
    block.bridge.rules.iter().zip(&block.rule_places)
}

fn overlap(one: &str, other: &str) -> bool {
    let filters = Filter::parse(one.as_bytes()).zip(Filter::parse(other.as_bytes()));
    filters.is_some_and(|(one, other)| topic::overlap(one.pattern, other.pattern))
}

fn is_own(settings: &Settings, address: &Address) -> bool {
    let is_loopback =
        address.host == "localhost" || address.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    is_loopback && settings.listeners.iter().any(|listener| listener.socket.port() == address.port)
}

/// Rules and settings under which a message does not survive an outage.
pub(super) fn losses(settings: &Settings, blocks: &[Block], seen: &Seen) -> Vec<Note> {
    let mut notes = Vec::new();
    for block in blocks {
        let bridge = &block.bridge;
        let carries = |way| bridge.rules.iter().any(|rule| rule.covers(way));
        let (sends, receives) = (carries(Way::Out), carries(Way::In));
        let expires = bridge.protocol_version == Some(Version::V5)
            && bridge.session_expiry_interval.is_some_and(|seconds| seconds < u32::MAX);
        let risks = [
            (sends && bridge.local_cleansession, "queues nothing in an outage: `local_cleansession true`"),
            (
                receives && bridge.cleansession,
                "misses what the far side gets in an outage: `cleansession true`",
            ),
            (
                receives && expires,
                "loses its far session in an outage longer than `bridge_session_expiry_interval`",
            ),
            (bridge.start_type == StartType::Once, "does not dial again after an outage: `start_type once`"),
            (
                sends && bridge.queue_full == WhenFull::DropOldest,
                "drops its oldest messages in a long outage: `bridge_queue_full drop_oldest`",
            ),
        ];
        let found = risks.into_iter().filter(|(applies, _)| *applies);
        notes.extend(found.map(|(_, risk)| block.place.warning(block.about(risk))));
        let unsafe_rules = rules(block).filter(|(rule, _)| rule.qos() == QoS::AtMostOnce);
        let risk = block.about("carries this rule at QoS 0, so its messages may be lost in an outage");
        notes.extend(unsafe_rules.map(|(_, place)| place.warning(&risk)));
    }
    let persistence = &settings.persistence;
    let has_queues = !blocks.is_empty() || !settings.broker.sharing.declared.is_empty();
    let mut warn = |option, text| notes.extend(seen.get(option).map(|place| place.warning(text)));
    if !persistence.enabled && has_queues {
        warn(
            "persistence",
            "with `persistence false` the queues of bridges and groups do not survive a restart",
        );
    } else if persistence.enabled && persistence.sync_interval.is_some() {
        warn("persistence_sync", "a power cut loses what was acknowledged since the last `persistence_sync`");
    }
    notes
}

/// Defaults that are not Mosquitto's, by the option that sets them.
const IF_ABSENT: &[(&str, &str)] = &[
    ("persistence", "Sessions, queues and retained messages are stored; `persistence false` turns that off."),
    ("max_queued_messages", "A session queues up to 1 GiB, not 1000 messages; see `max_queued_messages`."),
    ("max_packet_size", "`max_packet_size` is 16 MiB, not 2,000,000 bytes."),
    ("max_inflight_messages", "MQTT 5 clients are told a Receive Maximum of 1024, not 20."),
    ("set_tcp_nodelay", "`set_tcp_nodelay` is true."),
    ("memory_limit", "`memory_limit` is half of the machine's or the cgroup's memory, not unlimited."),
];

/// Options that mean something else than in Mosquitto.
const IF_GIVEN: &[(&str, &str)] = &[
    ("persistence_file", "The store has files of its own; this one is only imported."),
    ("max_queued_messages", "This limits sessions only. A bridge or group has a limit of its own."),
    ("max_queued_bytes", "This limits sessions only. A bridge or group has a limit of its own."),
    ("retry_interval", "MQTT 3 clients get a message again after this time. Mosquitto 2 ignores it."),
    (
        "acl_file",
        "A bridge that dials in with MQTT 3 is disconnected when it is denied a QoS 1 or 2 message.",
    ),
    ("connection", "A bridge's queue outlives outages and reloads. When it is full, publishes are refused."),
    ("local_username", "This login is checked, and the user's ACL applies to the bridge."),
    ("idle_timeout", "This does end a lazy link: pings do not count as traffic."),
];

/// Where Mosquitto would behave otherwise.
pub(super) fn differences(settings: &Settings, seen: &Seen) -> Vec<Note> {
    let any_bridge = |test: fn(&Bridge) -> bool| settings.bridges.iter().any(|bridge| test(&bridge.rules));
    let by_value = [
        (
            "persistence",
            settings.persistence.enabled,
            "An acknowledgement waits until its message is on disk.",
        ),
        (
            "log_dest",
            settings.log.destinations.contains(&crate::log::Destination::Syslog),
            "The syslog tag is `hikyaku`.",
        ),
        (
            "start_type",
            any_bridge(|bridge| bridge.start_type == StartType::Lazy),
            "A lazy bridge does not dial at the start.",
        ),
        (
            "cleansession",
            any_bridge(|bridge| bridge.cleansession && !bridge.local_cleansession),
            "The local queue is kept; only `local_cleansession true` drops it.",
        ),
        (
            "connection",
            any_bridge(|bridge| bridge.protocol_version.is_none()),
            "Without `bridge_protocol_version` a bridge falls back from MQTT 3.1.1 to 3.1.",
        ),
        (
            "bridge_protocol_version",
            any_bridge(|bridge| {
                bridge.protocol_version == Some(Version::V5)
                    && !bridge.cleansession
                    && bridge.session_expiry_interval.is_none()
            }),
            "An MQTT 5 bridge asks the far side to keep its session for ever.",
        ),
        (
            "address",
            any_bridge(|bridge| bridge.addresses.len() > 1 && !bridge.round_robin),
            "A working link is left only when the first address has accepted CONNECT.",
        ),
        (
            "bridge_certfile",
            settings
                .bridges
                .iter()
                .filter_map(|bridge| bridge.tls.as_ref())
                .any(|tls| tls.certfile.is_some() && tls.cafile.is_none() && tls.capath.is_none()),
            "A certificate alone turns TLS on, with the system's authorities.",
        ),
    ];
    let by_value =
        by_value.into_iter().filter_map(|(option, applies, text)| applies.then_some((option, text)));
    let given = IF_GIVEN.iter().copied().chain(by_value).filter(|(option, _)| seen.contains_key(option));
    let absent = IF_ABSENT.iter().copied().filter(|(option, _)| !seen.contains_key(option));
    let note = |(option, text): (&str, &str)| Note {
        level: Level::Information,
        place: seen.get(option).cloned(),
        text: text.into(),
    };
    let mut notes: Vec<_> = given.chain(absent).map(note).collect();
    notes.sort_by_key(|note| note.place.as_ref().map(|place| (place.file.clone(), place.line)));
    notes
}
