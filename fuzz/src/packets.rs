//! Packets drawn from so few names that they often meet. Most are valid.

use hikyaku_core::codec::property::{self, Id, Value};
use hikyaku_core::codec::{
    Ack, AckKind, ConnAck, Connect, Filters, Packet, Properties, Publish, QoS, Reason, RetainHandling,
    SubscriptionOptions, Version, Will,
};

use crate::Dice;

/// Every version of MQTT.
pub const VERSIONS: &[Version] = &[Version::V5, Version::V311, Version::V31];

const TOPICS: &[&str] =
    &["a/b", "a/a", "a", "b", "a/b/c/d", "far/b", "far", "/", "a/\u{85}", "$SYS/x", "$dead/g/a", "a/+", ""];

const FILTERS: &[&str] = &[
    "a/#",
    "$share/g/a/#",
    "$share/h/#",
    "#",
    "a/b",
    "+/+",
    "$share/g/+/b",
    "$share/dead/$dead/#",
    "$dead/#",
    "$SYS/#",
    "$share/g/$SYS/#",
    "$share/g",
    "a/#/b",
];

static FILLER: [u8; 70_000] = [b'x'; _];

/// A packet as bytes.
pub fn encode(packet: Packet<'_>, version: Version) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.encode(version, &mut bytes);
    bytes
}

fn qos(dice: &mut Dice<'_>) -> QoS {
    dice.pick(&[QoS::AtLeastOnce, QoS::ExactlyOnce, QoS::AtMostOnce])
}

fn topic(dice: &mut Dice<'_>) -> &'static [u8] {
    dice.rarely(2, TOPICS).unwrap_or(TOPICS[0]).as_bytes()
}

fn payload(dice: &mut Dice<'_>) -> &'static [u8] {
    &FILLER[..dice.rarely(2, &[0, 60, 300, 1500, 9000, FILLER.len()]).unwrap_or(1)]
}

/// Some of these numeric properties, each with one of its values.
fn numbers(dice: &mut Dice<'_>, choices: &[(Id, &[u32])]) -> Vec<u8> {
    let (wanted, mut properties) = (dice.byte(), Vec::new());
    for (_, (id, values)) in choices.iter().enumerate().filter(|(bit, _)| wanted >> bit & 1 == 1) {
        property::put_number(&mut properties, *id, dice.pick(values));
    }
    properties
}

/// Perhaps one of the user properties that only two Hikyakus send each other.
fn hikyaku_property(dice: &mut Dice<'_>, properties: &mut Vec<u8>, name: &str, values: &[&str]) {
    if let Some(value) = dice.rarely(3, values) {
        property::put(properties, property::USER_PROPERTY, Value::Pair(name, value));
    }
}

const LIFETIMES: &[u32] = &[u32::MAX, 100, 2, 0];
const WINDOW: (Id, &[u32]) = (property::RECEIVE_MAXIMUM, &[1, 2, 65_535]);
const PACKET_SIZE: (Id, &[u32]) = (property::MAXIMUM_PACKET_SIZE, &[1000, 100, 40, 5]);
const ALIASES: (Id, &[u32]) = (property::TOPIC_ALIAS_MAXIMUM, &[1, 2, 100]);

/// A CONNECT.
pub fn connect(dice: &mut Dice<'_>, version: Version) -> Vec<u8> {
    let mut properties =
        numbers(dice, &[(property::SESSION_EXPIRY, LIFETIMES), WINDOW, PACKET_SIZE, ALIASES]);
    hikyaku_property(dice, &mut properties, "hikyaku", &["edge"]);
    hikyaku_property(dice, &mut properties, "hikyaku", &["lazy"]);
    let will_properties = dice
        .one_in(3)
        .then(|| numbers(dice, &[(property::WILL_DELAY, LIFETIMES), (property::MESSAGE_EXPIRY, LIFETIMES)]));
    let will = will_properties.as_deref().map(|properties| Will {
        topic: topic(dice),
        payload: dice.pick(&[&FILLER[..1], &[], &FILLER[..400]]),
        qos: qos(dice),
        retain: dice.one_in(3),
        properties: Properties(properties),
    });
    let username = dice.rarely(3, &["u", "v"]);
    let connect = Connect {
        version,
        bridge: dice.one_in(8),
        clean: dice.one_in(3),
        keep_alive: dice.pick(&[0, 60, 1]),
        properties: Properties(&properties),
        client_id: dice.pick(&["a", "b", "c", "d", "", "local.hub"]),
        will,
        username,
        password: username.map(|_| &b"secret"[..]),
    };
    encode(Packet::Connect(connect), version)
}

/// A CONNACK.
pub fn connack(dice: &mut Dice<'_>, version: Version) -> Vec<u8> {
    let choices = [
        WINDOW,
        PACKET_SIZE,
        ALIASES,
        (property::MAXIMUM_QOS, &[1, 0]),
        (property::RETAIN_AVAILABLE, &[0]),
        (property::SERVER_KEEP_ALIVE, &[1, 0, 65_535]),
        (property::SESSION_EXPIRY, LIFETIMES),
        (property::SHARED_AVAILABLE, &[0]),
    ];
    let mut properties = numbers(dice, &choices);
    hikyaku_property(dice, &mut properties, "hikyaku", &["hub"]);
    hikyaku_property(dice, &mut properties, "hikyaku", &["reports"]);
    hikyaku_property(dice, &mut properties, "hikyaku-store", &["0123456789abcdef", "00000000000000ff", "?"]);
    let reason = Reason(dice.rarely(8, &[0x84, 0x87, 0x88, 0x01, 0x85, 0x9B, 0x9C]).unwrap_or(0));
    let connack = ConnAck { session_present: dice.one_in(2), reason, properties: Properties(&properties) };
    encode(Packet::ConnAck(connack), version)
}

/// From one to many copies of a PUBLISH, with packet identifiers in a row.
pub fn publishes(dice: &mut Dice<'_>, version: Version) -> Vec<u8> {
    if dice.one_in(32) {
        return report(dice, version);
    }
    let mut properties = Vec::new();
    if dice.one_in(3) {
        let choices = [(property::MESSAGE_EXPIRY, LIFETIMES), (property::TOPIC_ALIAS, &[1, 2, 11, 0][..])];
        properties = numbers(dice, &choices);
        if dice.one_in(2) {
            property::put(&mut properties, property::USER_PROPERTY, Value::Pair("reason", "none"));
        }
        hikyaku_property(dice, &mut properties, "hikyaku", &["oldest"]);
    }
    let publish = Publish {
        topic: topic(dice),
        payload: payload(dice),
        qos: qos(dice),
        retain: dice.one_in(4),
        dup: dice.one_in(32),
        packet_id: dice.byte().max(1).into(),
        properties: Properties(&properties),
    };
    let count = if publish.payload.len() > 1500 { 1 } else { dice.rarely(4, &[3, 8, 30]).unwrap_or(1) };
    let mut bytes = Vec::new();
    for packet_id in publish.packet_id..publish.packet_id + count {
        Packet::Publish(Publish { packet_id, ..publish }).encode(version, &mut bytes);
    }
    bytes
}

/// An edge's report with one problem, and perhaps a damaged byte.
fn report(dice: &mut Dice<'_>, version: Version) -> Vec<u8> {
    let mut payload = *b"\x07\x7F\x03\x01\x01\x09a problem";
    if dice.one_in(2) {
        payload[dice.below(payload.len())] = dice.byte();
    }
    encode(
        Packet::Publish(Publish { topic: b"$SYS/report", payload: &payload, ..Publish::default() }),
        version,
    )
}

/// A SUBSCRIBE.
pub fn subscribe(dice: &mut Dice<'_>, version: Version) -> Vec<u8> {
    let mut filters = Vec::new();
    for _ in 0..dice.pick(&[1, 1, 2, 4]) {
        let mut options = SubscriptionOptions { qos: qos(dice), ..SubscriptionOptions::default() };
        if version == Version::V5 && dice.one_in(4) {
            (options.no_local, options.retain_as_published) = (dice.one_in(2), dice.one_in(2));
            options.retain_handling =
                dice.pick(&[RetainHandling::Always, RetainHandling::IfNew, RetainHandling::Never]);
        }
        Filters::put(&mut filters, dice.pick(FILTERS), Some(options));
    }
    let properties = numbers(dice, &[(property::SUBSCRIPTION_ID, &[1, 2, 268_435_455])]);
    encode(Packet::Subscribe(1, Properties(&properties), Filters(&filters)), version)
}

/// An UNSUBSCRIBE.
pub fn unsubscribe(dice: &mut Dice<'_>, version: Version) -> Vec<u8> {
    let mut filters = Vec::new();
    Filters::put(&mut filters, dice.pick(FILTERS), None);
    encode(Packet::Unsubscribe(1, Filters(&filters)), version)
}

/// A DISCONNECT.
pub fn disconnect(dice: &mut Dice<'_>, version: Version) -> Vec<u8> {
    let properties = numbers(dice, &[(property::SESSION_EXPIRY, LIFETIMES)]);
    let reason = Reason(dice.pick(&[0, 0x04, 0x8E, 0x95, 0x97, 0x87, 0x90, 0x96, 0x89]));
    encode(Packet::Disconnect(reason, Properties(&properties)), version)
}

/// A reason that refuses a message.
pub fn refusal(dice: &mut Dice<'_>) -> Reason {
    Reason(dice.pick(&[0x80, 0x87, 0x97, 0x90, 0x91, 0x92, 0x99]))
}

/// An answer to something that may never have been asked.
pub fn stray_answer(dice: &mut Dice<'_>, version: Version) -> Vec<u8> {
    let kinds = [AckKind::PubAck, AckKind::PubRec, AckKind::PubRel, AckKind::PubComp];
    let packet_id = dice.pick(&[1, 2, 3, 4, 5, 65_535]);
    let packet = match dice.below(8) {
        0..=3 => Packet::Ack(Ack { kind: dice.pick(&kinds), packet_id, reason: Reason::SUCCESS }),
        4 => Packet::Ack(Ack { kind: dice.pick(&kinds), packet_id, reason: refusal(dice) }),
        5 => Packet::SubAck(packet_id, &[0x80, 0, 1, 0x87][dice.below(5)..]),
        6 => Packet::PingReq,
        _ => Packet::PingResp,
    };
    encode(packet, version)
}
