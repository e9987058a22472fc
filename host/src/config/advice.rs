//! Notes about a valid configuration: where it can lose messages, and where Mosquitto would behave otherwise.

use hikyaku_core::codec::{QoS, Version};
use hikyaku_core::config::{StartType, Way, WhenFull};
use hikyaku_core::log::Level;

use super::bridge::Block;
use super::report::Seen;
use super::{Bridge, Note, Settings};
use crate::log::Destination;

/// An option, whether a note about it applies to a bridge, and the note.
type Remark = (&'static str, bool, &'static str);

/// Options under which a bridge loses messages in an outage.
fn risks(bridge: &Bridge) -> [Remark; 5] {
    let (rules, sends) = (&bridge.rules, sends(bridge));
    let receives = rules.rules.iter().any(|rule| rule.covers(Way::In));
    let expires = tries_v5(bridge) && rules.session_expiry_interval != Some(u32::MAX);
    let drops = rules.queue_full == WhenFull::DropOldest;
    [
        ("local_cleansession", sends && rules.local_cleansession, "queues nothing in an outage"),
        ("cleansession", receives && rules.cleansession, "misses what the remote broker gets in an outage"),
        ("bridge_session_expiry_interval", receives && expires, "loses its remote session in a long outage"),
        ("start_type", rules.start_type == StartType::Once, "does not dial again after an outage"),
        ("bridge_queue_full", sends && drops, "drops its oldest messages in a long outage"),
    ]
}

fn sends(bridge: &Bridge) -> bool {
    bridge.rules.rules.iter().any(|rule| rule.covers(Way::Out))
}

fn tries_v5(bridge: &Bridge) -> bool {
    matches!(bridge.rules.protocol_version, None | Some(Version::V5))
}

/// Rules and settings under which a message does not survive an outage, or may be lost unseen.
pub(super) fn losses(settings: &Settings, blocks: &[Block], seen: &Seen) -> Vec<Note> {
    let mut notes = Vec::new();
    for (block, bridge) in blocks.iter().zip(&settings.bridges) {
        for (option, _, risk) in risks(bridge).into_iter().filter(|&(_, applies, _)| applies) {
            let text = block.about(&format!("{risk}, because of `{option}`"));
            notes.extend(block.seen.get(option).map(|place| place.warning(text)));
        }
        let unsafe_rules = block.lines().filter(|line| line.rule.qos() == QoS::AtMostOnce);
        let risk = block.about("carries this rule at QoS 0, so its messages may be lost in an outage");
        notes.extend(unsafe_rules.map(|line| line.place.warning(&risk)));
        if sends(bridge) && !tries_v5(bridge) {
            // Some remote brokers speak only MQTT 3, so this is a notice and not a warning.
            let text = "speaks MQTT 3, which cannot report a message that the remote broker acknowledges and \
                        then discards. Use MQTT 5 if the remote broker has it";
            notes.push(Note::new(
                Level::Notice,
                block.seen.get("bridge_protocol_version"),
                block.about(text),
            ));
        }
    }
    let sharing = &settings.broker.sharing;
    let is_declared = |name: &str| name == "dead" || sharing.declared.iter().any(|group| group.name == name);
    for (name, _) in
        sharing.by_name.iter().filter(|(name, _)| !sharing.declared.is_empty() && !is_declared(name))
    {
        // Groups need not be declared, so this is a notice and not a warning.
        let text = format!("there are settings for the group `{name}`, which no `share_group` line declares");
        notes.push(Note::new(Level::Notice, None, text));
    }
    let persistence = &settings.persistence;
    let has_queues = !blocks.is_empty() || !settings.broker.sharing.declared.is_empty();
    let mut warn = |option, text| notes.extend(seen.get(option).map(|place| place.warning(text)));
    if !persistence.enabled && has_queues {
        let text = "with `persistence false` the queues of bridges and groups do not survive a restart";
        warn("persistence", text);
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
        "connection",
        "A bridge's queue outlives outages and reloads. By default a full one makes publishers wait.",
    ),
    ("local_username", "This login is checked, and the user's ACL applies to the bridge."),
    ("idle_timeout", "This does end a lazy link: pings do not count as traffic."),
];

/// The same for options of a bridge, where it depends on the rest of its block.
fn bridge_differences(bridge: &Bridge) -> [Remark; 6] {
    const FALLBACK: &str =
        "Without `bridge_protocol_version` a bridge tries MQTT 5 first, and then 3.1.1 and 3.1.";
    let rules = &bridge.rules;
    let keeps_queue = rules.cleansession && !rules.local_cleansession;
    let for_ever = tries_v5(bridge) && !rules.cleansession && rules.session_expiry_interval.is_none();
    let has_primary = rules.addresses.len() > 1 && !rules.round_robin;
    let has_no_ca = bridge.tls.as_ref().is_some_and(|tls| tls.cafile.is_none() && tls.capath.is_none());
    [
        ("start_type", rules.start_type == StartType::Lazy, "A lazy bridge does not dial at the start."),
        ("cleansession", keeps_queue, "The local queue is kept; only `local_cleansession true` drops it."),
        ("connection", rules.protocol_version.is_none(), FALLBACK),
        ("connection", for_ever, "An MQTT 5 bridge asks the remote broker to keep its session for ever."),
        ("address", has_primary, "A working link is left only when the first address has accepted CONNECT."),
        ("bridge_certfile", has_no_ca, "A certificate alone turns TLS on, with the system's authorities."),
    ]
}

/// Where Mosquitto would behave otherwise.
pub(super) fn differences(settings: &Settings, blocks: &[Block], seen: &Seen) -> Vec<Note> {
    let logs_to_syslog = settings.log.destinations.contains(&Destination::Syslog);
    let by_value = [
        settings.persistence.enabled.then_some(("persistence", "An acknowledgement waits for the disk.")),
        logs_to_syslog.then_some(("log_dest", "The syslog tag is `hikyaku`.")),
    ];
    let given = IF_GIVEN.iter().copied().chain(by_value.into_iter().flatten());
    let given = given.filter_map(|(option, text)| Some((Some(seen.get(option)?), text)));
    // Each of these is noted once, at the first bridge that it applies to.
    let mut of_bridges = [None; 6];
    for (block, bridge) in blocks.iter().zip(&settings.bridges) {
        for (first, (option, applies, text)) in of_bridges.iter_mut().zip(bridge_differences(bridge)) {
            *first = first.or(block.seen.get(option).filter(|_| applies).map(|place| (Some(place), text)));
        }
    }
    let of_bridges = of_bridges.into_iter().flatten();
    let absent = IF_ABSENT.iter().filter(|(option, _)| !seen.contains_key(option));
    let mut found: Vec<_> = given.chain(of_bridges).chain(absent.map(|&(_, text)| (None, text))).collect();
    found.sort_by_key(|(place, _)| place.map(|place| (&place.file, place.line)));
    found.into_iter().map(|(place, text)| Note::new(Level::Information, place, text)).collect()
}
