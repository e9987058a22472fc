//! Configurations whose limits are small enough for a short input to reach.

use std::time::Duration;

use hikyaku_core::Config;
use hikyaku_core::acl::Acl;
use hikyaku_core::codec::{QoS, Version};
use hikyaku_core::config::{
    Address, BacklogPolicy, Bridge, DeclaredGroup, Lane, LaneSettings, Limits, Listener, ListenerId, Restart,
    RetryDelay, Secret, ShareSettings, StartType, Strategy, WhenFull,
};
use hikyaku_core::log::Levels;

use crate::Dice;

const ACLS: &[&str] = &[
    "topic #\nuser u\ntopic #\ntopic $dead/#\nuser v\ntopic read a/#",
    "pattern readwrite a/%c\npattern read #\nuser u\ntopic deny a/b\ntopic write #",
];

const RULES: &[&str] = &[
    "# both 1",
    "# both 2",
    "a/# out 2",
    "a/# in 1",
    "# out 0",
    "# both 2 a/ far/",
    "+ both 1 \"\" far/",
    "\"\" both 1 b a/b",
    "a/# out 1 $share/g/ far/",
    "# out 2 $share/h/ \"\"",
    "a/# in 1 \"\" $share/g/",
];

/// The listener that a connection comes through. The second is not always configured.
pub fn listener_id(dice: &mut Dice<'_>) -> ListenerId {
    ListenerId { port: dice.pick(&[0, 0, 0, 1]), ordinal: 0 }
}

/// The defaults, but with every line logged and without `$SYS`, which would take most of the time.
pub fn plain() -> Config {
    Config { log_types: Levels::ALL, sys_interval: None, ..Config::default() }
}

/// Any configuration.
pub fn config(dice: &mut Dice<'_>) -> Config {
    let mut config = plain();
    (0..dice.below(8)).for_each(|_| change(dice, &mut config));
    config
}

/// Changes one thing, as an operator might before a reload.
pub fn change(dice: &mut Dice<'_>, config: &mut Config) {
    match dice.below(16) {
        0..=3 => change_limit(dice, &mut config.limits),
        4 | 5 => change_listener(dice, config),
        6 => config.sharing.declared.push(DeclaredGroup {
            name: dice.pick(&["g", "h"]).into(),
            filter: dice.pick(&["a/#", "#"]).into(),
        }),
        7 => config.sharing.defaults = share_settings(dice),
        8 => config.sharing.by_name = vec![(dice.pick(&["g", "dead"]).into(), share_settings(dice))],
        9..=11 => {
            let bridge = bridge(dice);
            config.bridges.retain(|old| old.name != bridge.name);
            config.bridges.push(bridge);
        }
        12 => match dice.below(4) {
            0 => drop(config.bridges.pop()),
            1 => drop(config.sharing.declared.pop()),
            _ => config.bridges.iter_mut().for_each(|bridge| change_bridge(dice, bridge)),
        },
        _ => change_option(dice, config),
    }
}

fn seconds(dice: &mut Dice<'_>) -> Duration {
    Duration::from_secs(dice.pick(&[1, 2, 10, 100]))
}

fn change_option(dice: &mut Dice<'_>, config: &mut Config) {
    match dice.below(9) {
        0 => config.clientid_prefixes = dice.rarely(2, &["a"]).map(String::from),
        1 => config.check_retain_source ^= true,
        2 => config.retain_available ^= true,
        3 => config.queue_qos0_messages ^= true,
        4 => config.upgrade_outgoing_qos ^= true,
        5 => config.allow_duplicate_messages ^= true,
        6 => config.persistent_client_expiration = Some(seconds(dice)),
        7 => config.retry_interval = Some(seconds(dice)),
        _ => config.sys_interval = dice.one_in(2).then(|| seconds(dice)),
    }
}

fn change_limit(dice: &mut Dice<'_>, limits: &mut Limits) {
    let (count, bytes) = (dice.pick(&[1, 2, 3]), dice.pick(&[100, 40, 400, 2000]));
    match dice.below(24) {
        0 => limits.max_packet_size = bytes,
        1 => limits.max_connect_size = bytes,
        2 => limits.message_size_limit = Some(bytes),
        3 => limits.max_property_bytes = count * 4,
        4 => limits.max_topic_levels = count,
        5 => limits.max_subscriptions = count,
        6 => limits.max_retained_bytes = Some(bytes),
        7 => limits.max_inflight_messages = count as u16,
        8 => limits.max_inflight_bytes = Some(bytes as u64),
        9 => limits.receive_maximum = count as u16,
        10 => limits.max_queued_messages = Some(count as u64),
        11 => limits.max_queued_bytes = Some(bytes as u64),
        12 => limits.max_session_bytes = bytes as u64,
        13 => limits.max_qos0_bytes = bytes,
        14 => limits.max_memory_queue_bytes = bytes as u64,
        15 => limits.global_max_connections = Some(count),
        16 => limits.global_max_clients = count,
        17 => limits.max_pending_logins = count,
        18 => limits.max_keepalive = Some(count as u16),
        _ => limits.memory_limit = dice.pick(&[40, 3, 6, 10, 20, 200]) << 10,
    }
}

fn change_listener(dice: &mut Dice<'_>, config: &mut Config) {
    let id = listener_id(dice);
    let index = config.listeners.iter().position(|it| it.id == id).unwrap_or_else(|| {
        config.listeners.push(Listener { id, ..Listener::default() });
        config.listeners.len() - 1
    });
    let listener = &mut config.listeners[index];
    match dice.below(11) {
        0 => listener.checks_passwords ^= true,
        1 => listener.allow_anonymous ^= true,
        2 => listener.allow_zero_length_clientid ^= true,
        3 => listener.use_username_as_clientid ^= true,
        4 => listener.mount_point = dice.pick(&["a/", "m", ""]).into(),
        5 => listener.accept_protocol_versions = vec![Version::V5],
        6 => listener.max_connections = Some(2),
        7 => listener.max_qos = dice.pick(&[QoS::AtLeastOnce, QoS::AtMostOnce]),
        8 => (listener.max_topic_alias, listener.max_topic_alias_broker) = (1, dice.pick(&[1, 0])),
        9 => {
            config.acls = vec![Acl::parse(dice.pick(ACLS)).expect("the ACL is valid")];
            listener.acl = Some(0);
        }
        _ if config.listeners.len() > 1 => drop(config.listeners.remove(index)),
        _ => {}
    }
}

fn when_full(dice: &mut Dice<'_>) -> WhenFull {
    dice.pick(&[WhenFull::Wait, WhenFull::Refuse, WhenFull::DropOldest])
}

fn share_settings(dice: &mut Dice<'_>) -> ShareSettings {
    ShareSettings {
        strategy: dice.pick(&[Strategy::RoundRobin, Strategy::StickyTopic, Strategy::StickyPublisher]),
        ack_timeout: dice.one_in(2).then(|| seconds(dice)),
        max_attempts: dice.pick(&[20, 1, 2]),
        retry_delay: RetryDelay {
            base: Duration::from_secs(1),
            cap: Duration::from_secs(dice.pick(&[300, 1])),
        },
        retry_refused: dice.one_in(2),
        max_inflight_messages: dice.pick(&[None, Some(1)]),
        sticky_levels: dice.pick(&[None, Some(1)]),
        max_queued_bytes: dice.pick(&[1 << 30, 100, 1000]),
        queue_full: when_full(dice),
    }
}

/// Any bridge, under one of two names.
pub fn bridge(dice: &mut Dice<'_>) -> Bridge {
    let name = dice.pick(&["hub", "spare"]);
    let mut bridge = Bridge::new(name, name);
    bridge.addresses.push(Address { host: "first".into(), port: 1883 });
    bridge.protocol_version = dice.pick(&[None, Some(Version::V5), Some(Version::V311), Some(Version::V31)]);
    bridge.rules.extend((0..=dice.below(2)).map(|_| rule(dice)));
    (0..dice.below(4)).for_each(|_| change_bridge(dice, &mut bridge));
    bridge
}

fn rule(dice: &mut Dice<'_>) -> hikyaku_core::config::Rule {
    dice.pick(RULES).parse().expect("the rule is valid")
}

fn change_bridge(dice: &mut Dice<'_>, bridge: &mut Bridge) {
    match dice.below(25) {
        0 => bridge.addresses.push(Address { host: "second".into(), port: 1883 }),
        1 => bridge.addresses.reverse(),
        2 => bridge.round_robin ^= true,
        3 => bridge.rules[0] = rule(dice),
        4 => (bridge.local_username, bridge.local_password) = (Some("u".into()), Some(Secret::new("secret"))),
        5 => bridge.local_clientid = "a".into(),
        6 => bridge.try_private ^= true,
        7 => bridge.cleansession ^= true,
        8 => bridge.local_cleansession ^= true,
        9 => bridge.keepalive_interval = 5,
        10 => (bridge.start_type, bridge.threshold) = (StartType::Lazy, dice.pick(&[1, 3])),
        11 => bridge.start_type = StartType::Once,
        12 => bridge.restart_timeout = Restart::fixed(seconds(dice)),
        13 => bridge.notifications ^= true,
        14 => (bridge.notifications_local_only, bridge.notification_topic) = (true, Some("a/b".into())),
        15 => bridge.outgoing_retain ^= true,
        16 => bridge.max_packet_size = Some(100),
        17 => (bridge.receive_maximum, bridge.max_topic_alias) = (Some(1), Some(1)),
        18 => bridge.max_inflight_messages = Some(1),
        19 => (bridge.max_queued_bytes, bridge.queue_full) = (Some(dice.pick(&[100, 1000])), when_full(dice)),
        20 => bridge.lanes.own = lane_settings(dice),
        21 => bridge.lanes.rate_limit.messages = dice.pick(&[Some(1), None]),
        22 => {
            let (lanes, filter) = (&mut bridge.lanes, dice.pick(&["a/#", "+/b", "#"]));
            lanes.filters.insert(0, (filter.into(), lanes.named.len()));
            let (name, settings) = (lanes.named.len().to_string(), lane_settings(dice));
            lanes.named.push(Lane {
                name,
                settings,
                max_queued_bytes: dice.pick(&[None, Some(100)]),
                ..Lane::default()
            });
        }
        23 => drop(bridge.lanes.named.pop()),
        _ => bridge.reload_immediately ^= true,
    }
}

fn lane_settings(dice: &mut Dice<'_>) -> LaneSettings {
    let (priority, backlog) = (dice.pick(&[0, 1]), dice.pick(&BacklogPolicy::NAMES).1);
    LaneSettings { priority, backlog, max_age: (dice.below(2) == 1).then(|| seconds(dice)) }
}
