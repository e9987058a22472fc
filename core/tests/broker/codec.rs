//! Packets as the standards spell them, byte for byte.

use hikyaku_core::codec::{ConnAck, Connect, Filters, Frame, Properties, Publish, SubscriptionOptions, Will};

use crate::harness::*;

fn decode(bytes: &[u8], version: Version) -> Result<Packet<'_>, Reason> {
    let frame = Frame::peek(bytes).map_err(|violation| violation.reason)?.expect("a whole header");
    assert_eq!(frame.len(), bytes.len(), "the length in {bytes:02x?}");
    Packet::decode(frame, bytes, version).map_err(|violation| violation.reason)
}

/// Puts a length between a first byte and a short body.
fn framed(first: u8, body: &[u8]) -> Vec<u8> {
    [&[first, body.len().try_into().unwrap()], body].concat()
}

/// Every kind of packet, with its bytes.
fn examples() -> Vec<(Version, Packet<'static>, &'static [u8])> {
    let none = Properties::default();
    let bare = Connect {
        version: V311,
        bridge: false,
        clean: true,
        keep_alive: 10,
        properties: none,
        client_id: "id",
        will: None,
        username: None,
        password: None,
    };
    let will = Will { topic: b"w", payload: b"bye", qos: QoS::AtLeastOnce, ..Will::default() };
    let full = Connect { will: Some(will), username: Some("u"), password: Some(b"p"), ..bare };
    let delayed = Will { retain: true, properties: properties(&[(WILL_DELAY, 5)]), ..will };
    let expiry = properties(&[(SESSION_EXPIRY, 10)]);
    let publish = Publish { topic: b"a/b", payload: b"hi", ..Publish::default() };
    let assured = Publish { qos: QoS::ExactlyOnce, packet_id: 10, dup: true, retain: true, ..publish };
    let connack =
        |session_present, reason| Packet::ConnAck(ConnAck { session_present, reason, properties: none });
    vec![
        (V31, Packet::Connect(Connect { version: V31, ..bare }), b"\x10\x10\0\x06MQIsdp\x03\x02\0\x0a\0\x02id"),
        (V311, Packet::Connect(bare), b"\x10\x0e\0\x04MQTT\x04\x02\0\x0a\0\x02id"),
        (V311, Packet::Connect(Connect { bridge: true, ..bare }), b"\x10\x0e\0\x04MQTT\x84\x02\0\x0a\0\x02id"),
        (V311, Packet::Connect(full), b"\x10\x1c\0\x04MQTT\x04\xce\0\x0a\0\x02id\0\x01w\0\x03bye\0\x01u\0\x01p"),
        (
            V5,
            Packet::Connect(Connect { version: V5, properties: expiry, will: Some(delayed), ..full }),
            b"\x10\x28\0\x04MQTT\x05\xee\0\x0a\x05\x11\0\0\0\x0a\0\x02id\x05\x18\0\0\0\x05\0\x01w\0\x03bye\0\x01u\0\x01p",
        ),
        (V311, connack(true, Reason::SUCCESS), b"\x20\x02\x01\0"),
        (V311, connack(false, Reason::UNSUPPORTED_VERSION), b"\x20\x02\0\x01"),
        (V311, connack(false, Reason::CLIENT_ID_INVALID), b"\x20\x02\0\x02"),
        (V311, connack(false, Reason::SERVER_UNAVAILABLE), b"\x20\x02\0\x03"),
        (V311, connack(false, Reason::NOT_AUTHORIZED), b"\x20\x02\0\x05"),
        (V5, connack(false, Reason::NOT_AUTHORIZED), b"\x20\x03\0\x87\0"),
        (V311, Packet::Publish(publish), b"\x30\x07\0\x03a/bhi"),
        (V311, Packet::Publish(assured), b"\x3d\x09\0\x03a/b\0\x0ahi"),
        (V5, Packet::Publish(publish), b"\x30\x08\0\x03a/b\0hi"),
        (
            V5,
            Packet::Publish(Publish { properties: properties(&[(TOPIC_ALIAS, 1), (SUBSCRIPTION_ID, 300)]), ..assured }),
            b"\x3d\x10\0\x03a/b\0\x0a\x06\x23\0\x01\x0b\xac\x02hi",
        ),
        (V311, ack(PubAck, 0x1234), b"\x40\x02\x12\x34"),
        (V311, ack(PubRec, 1), b"\x50\x02\0\x01"),
        (V311, ack(PubRel, 1), b"\x62\x02\0\x01"),
        (V5, ack(PubComp, 1), b"\x70\x02\0\x01"),
        (V5, nack(PubAck, 1, Reason::QUOTA_EXCEEDED), b"\x40\x03\0\x01\x97"),
        (V311, Packet::Subscribe(10, none, Filters(b"\0\x03a/b\x01")), b"\x82\x08\0\x0a\0\x03a/b\x01"),
        (V5, Packet::Subscribe(10, none, Filters(b"\0\x03a/b\x2d")), b"\x82\x09\0\x0a\0\0\x03a/b\x2d"),
        (V311, Packet::SubAck(10, &[0, 2, 0x80]), b"\x90\x05\0\x0a\0\x02\x80"),
        (V5, Packet::SubAck(10, &[1]), b"\x90\x04\0\x0a\0\x01"),
        (V311, Packet::Unsubscribe(10, Filters(b"\0\x03a/b")), b"\xa2\x07\0\x0a\0\x03a/b"),
        (V5, Packet::Unsubscribe(10, Filters(b"\0\x03a/b")), b"\xa2\x08\0\x0a\0\0\x03a/b"),
        (V311, Packet::UnsubAck(10, &[]), b"\xb0\x02\0\x0a"),
        (V5, Packet::UnsubAck(10, &[0x11]), b"\xb0\x04\0\x0a\0\x11"),
        (V311, Packet::PingReq, b"\xc0\0"),
        (V5, Packet::PingResp, b"\xd0\0"),
        (V311, Packet::Disconnect(Reason::SUCCESS, none), b"\xe0\0"),
        (V5, Packet::Disconnect(Reason::DISCONNECT_WITH_WILL, expiry), b"\xe0\x07\x04\x05\x11\0\0\0\x0a"),
    ]
}

#[test]
fn every_packet_has_the_bytes_that_the_standard_gives() {
    for (version, packet, bytes) in examples() {
        assert_eq!(encode(packet, version), bytes, "{packet:?}");
        assert_eq!(decode(bytes, version), Ok(packet));
    }
}

#[test]
fn a_reason_and_properties_may_be_left_out_or_spelt_in_full() {
    for bytes in [
        &b"\x40\x02\0\x07"[..],
        b"\x40\x03\0\x07\0",
        b"\x40\x04\0\x07\0\0",
        b"\x40\x08\0\x07\0\x04\x1f\0\x01k",
    ] {
        assert_eq!(decode(bytes, V5), Ok(ack(PubAck, 7)));
    }
    for bytes in [&b"\xe0\0"[..], b"\xe0\x01\0", b"\xe0\x02\0\0"] {
        assert_eq!(decode(bytes, V5), Ok(Packet::Disconnect(Reason::SUCCESS, Properties::default())));
    }
}

#[test]
fn a_length_takes_the_fewest_bytes() {
    let edges: [(usize, &[u8]); 6] = [
        (127, b"\x7f"),
        (128, b"\x80\x01"),
        (16_383, b"\xff\x7f"),
        (16_384, b"\x80\x80\x01"),
        (2_097_151, b"\xff\xff\x7f"),
        (2_097_152, b"\x80\x80\x80\x01"),
    ];
    for (len, spelling) in edges {
        let message = msg("t", "").qos(0).padded(len - 3);
        let bytes = encode(message.packet(), V311);
        assert_eq!((&bytes[1..=spelling.len()], bytes.len()), (spelling, 1 + spelling.len() + len));
        assert_eq!(decode(&bytes, V311), Ok(message.packet()));
        assert!((0..=spelling.len()).all(|cut| Frame::peek(&bytes[..cut]) == Ok(None)));
    }
    assert_eq!(Frame::peek(b"\x30\xff\xff\xff\x7f").unwrap().unwrap().len(), 5 + 268_435_455);
    assert_eq!(Frame::peek(b"\x30\xff\xff\xff\xff").unwrap_err().reason, Reason::MALFORMED_PACKET);
}

#[test]
fn subscription_options_are_read_bit_by_bit() {
    let options = SubscriptionOptions::from_byte(0x16).unwrap();
    assert_eq!((options.qos, options.no_local, options.retain_as_published), (QoS::ExactlyOnce, true, false));
    for byte in 0..=u8::MAX {
        let is_valid = byte < 0x30 && byte & 3 != 3;
        assert_eq!(
            SubscriptionOptions::from_byte(byte).ok().map(SubscriptionOptions::to_byte),
            is_valid.then_some(byte)
        );
    }
}

#[test]
fn reserved_flags_and_types_are_malformed() {
    for (version, _, bytes) in examples().into_iter().filter(|(_, _, bytes)| bytes[0] >> 4 != 3) {
        for flags in (1..16).filter(|_| version > V31) {
            let wrong = [&[bytes[0] ^ flags], &bytes[1..]].concat();
            assert_eq!(decode(&wrong, version), Err(Reason::MALFORMED_PACKET), "{wrong:02x?}");
        }
    }
    for (bytes, version) in [(b"\0\0", V5), (b"\xf0\0", V311), (b"\xf1\0", V5)] {
        assert_eq!(decode(bytes, version), Err(Reason::MALFORMED_PACKET));
    }
}

#[test]
fn only_mqtt_3_1_may_mark_other_packets_as_duplicates() {
    assert_eq!(decode(b"\x6a\x02\0\x01", V31), Ok(ack(PubRel, 1)));
    assert!(matches!(decode(b"\x8a\x06\0\x01\0\x01t\0", V31), Ok(Packet::Subscribe(1, ..))));
    assert_eq!(decode(b"\x6a\x02\0\x01", V311), Err(Reason::MALFORMED_PACKET));
}

#[test]
fn every_string_is_utf_8_without_a_null() {
    let places: [(u8, &[u8], &[u8]); 10] = [
        (0x10, b"\0\x04MQTT\x05\x02\0\0\0", b""), // client identifier
        (0x10, b"\0\x04MQTT\x05\x06\0\0\0\0\x01c\0", b"\0\0"), // will topic
        (0x10, b"\0\x04MQTT\x05\x82\0\0\0\0\x01c", b""), // user name
        (0x30, b"", b"\0"),                       // topic
        (0x30, b"\0\x01t\x06\x03", b""),          // content type
        (0x30, b"\0\x01t\x06\x08", b""),          // response topic
        (0x30, b"\0\x01t\x08\x26", b"\0\0"),      // a user property's name
        (0x30, b"\0\x01t\x08\x26\0\0", b""),      // and its value
        (0x82, b"\0\x01\0", b"\0"),
        (0xa2, b"\0\x01\0", b""),
    ];
    for (first, before, after) in places {
        let outcome =
            |text: &[u8; 3]| decode(&framed(first, &[before, b"\0\x03", text, after].concat()), V5).err();
        assert_eq!(outcome(b"\xe9\xa3\x9b"), None);
        for text in [b"a\0b", b"a\xffb", b"\xed\xa0\x80", b"a\xc0\x80", b"ab\xe9"] {
            assert_eq!(outcome(text), Some(Reason::MALFORMED_PACKET), "{text:02x?} after {before:02x?}");
        }
    }
}

#[test]
fn connect_flags_must_agree_with_each_other_and_the_payload() {
    let wrong: [(u8, &[u8]); 11] = [
        (0x03, b"\0\x01c"),               // the reserved flag
        (0x0a, b"\0\x01c"),               // a will's QoS with no will
        (0x22, b"\0\x01c"),               // its retain flag with no will
        (0x1e, b"\0\x01c\0\x01w\0\0"),    // a will at QoS 3
        (0x06, b"\0\x01c"),               // a will that is missing
        (0x02, b""),                      // no client identifier
        (0x82, b"\0\x01c"),               // a user name that is missing
        (0x02, b"\0\x01c\0\x01u"),        // or unannounced
        (0xc2, b"\0\x01c\0\x01u"),        // a password that is missing
        (0x82, b"\0\x01c\0\x01u\0\x01p"), // or unannounced
        (0x42, b"\0\x01c\0\x01p"),        // or alone
    ];
    for (flags, payload) in wrong {
        let bytes = framed(0x10, &[b"\0\x04MQTT\x04", &[flags, 0, 0][..], payload].concat());
        assert_eq!(decode(&bytes, V311), Err(Reason::MALFORMED_PACKET), "{flags:#04x}");
    }
    assert!(
        decode(&framed(0x10, b"\0\x04MQTT\x05\x42\0\0\0\0\x01c\0\x01p"), V5).is_ok(),
        "MQTT 5 allows the last"
    );
}

#[test]
fn each_bad_packet_has_its_reason() {
    let (malformed, protocol) = (Reason::MALFORMED_PACKET, Reason::PROTOCOL_ERROR);
    let cases: [(&str, Version, u8, &[u8], Reason); 23] = [
        ("QoS 3", V5, 0x36, b"\0\x01t\0\x01\0", malformed),
        ("DUP at QoS 0", V311, 0x38, b"\0\x01t", malformed),
        ("a topic past the end", V311, 0x30, b"\0\x09t", malformed),
        ("no property length", V5, 0x30, b"\0\x01t", malformed),
        ("properties past the end", V5, 0x30, b"\0\x01t\x05\x01\x01", malformed),
        ("an unknown property", V5, 0x30, b"\0\x01t\x02\x7f\0", malformed),
        ("another packet's property", V5, 0x30, b"\0\x01t\x05\x11\0\0\0\0", malformed),
        ("a repeated property", V5, 0x30, b"\0\x01t\x04\x01\0\x01\0", protocol),
        ("a flag of 2", V5, 0x30, b"\0\x01t\x02\x01\x02", protocol),
        ("a wildcard to respond to", V5, 0x30, b"\0\x01t\x04\x08\0\x01#", protocol),
        ("a wildcard topic", V311, 0x30, b"\0\x03a/+", Reason::TOPIC_INVALID),
        ("PUBLISH with identifier 0", V311, 0x32, b"\0\x01t\0\0", protocol),
        ("SUBSCRIBE with identifier 0", V311, 0x82, b"\0\0\0\x01t\0", protocol),
        ("SUBSCRIBE with no filter", V311, 0x82, b"\0\x01", protocol),
        ("UNSUBSCRIBE with no filter", V5, 0xa2, b"\0\x01\0", protocol),
        ("MQTT 5 options in MQTT 3", V311, 0x82, b"\0\x01\0\x01t\x04", malformed),
        ("QoS 3 asked for", V311, 0x82, b"\0\x01\0\x01t\x03", malformed),
        ("reserved options", V5, 0x82, b"\0\x01\0\0\x01t\x40", malformed),
        ("subscription identifier 0", V5, 0x82, b"\0\x01\x02\x0b\0\0\x01t\0", protocol),
        ("Receive Maximum 0", V5, 0x10, b"\0\x04MQTT\x05\x02\0\0\x03\x21\0\0\0\0", protocol),
        ("data with no method", V5, 0x10, b"\0\x04MQTT\x05\x02\0\0\x03\x16\0\0\0\0", protocol),
        ("a reason in MQTT 3", V311, 0x40, b"\0\x01\0", malformed),
        ("a ping with a body", V5, 0xc0, b"\0", malformed),
    ];
    for (what, version, first, body, reason) in cases {
        assert_eq!(decode(&framed(first, body), version), Err(reason), "{what}");
    }
}

#[test]
fn whatever_decodes_after_damage_survives_a_round_trip() {
    let mut random = fastrand::Rng::with_seed(1);
    for (version, _, bytes) in examples().into_iter().cycle().take(20_000) {
        let mut body = bytes[2..].to_vec();
        body.push(random.u8(..));
        let at = random.usize(..body.len());
        body[at] ^= 1 << random.u8(..8);
        body.truncate(body.len() - random.usize(..=body.len().min(2)));
        if let Ok(packet) = decode(&framed(bytes[0], &body), version)
            && !matches!(packet, Packet::ConnAck(_) | Packet::UnsubAck(..))
        {
            assert_eq!(decode(&encode(packet, version), version), Ok(packet));
        }
    }
}

#[test]
fn a_conversation_means_the_same_wherever_it_is_split() {
    let subscribe = b"\x82\x07\0\x01\0\0\x01t\x01".to_vec();
    let publish = encode(msg("t", "x").padded(200).id(2).packet(), V5);
    let bytes = [hello("c").bytes(), subscribe, publish, b"\xc0\0".to_vec()].concat();
    let answers = |pieces: Vec<&[u8]>| {
        let hub = Hub::without_store(|_| {});
        let client = hub.open(&hello("c")).unwrap();
        pieces.into_iter().for_each(|piece| client.send_bytes(piece));
        sorted(list(client.packets().iter().map(|packet| format!("{packet:?}"))))
    };
    let whole = answers(vec![&bytes]);
    assert_eq!(whole.len(), 5);
    for cut in 1..bytes.len() {
        assert_eq!(answers(vec![&bytes[..cut], &bytes[cut..]]), whole, "cut at {cut}");
        assert_eq!(answers(list(bytes.chunks(cut))), whole, "pieces of {cut}");
    }
}

#[test]
fn a_bad_packet_closes_only_its_own_connection() {
    let hub = Hub::default();
    let reader = hub.subscriber("#", 1);
    let cases: [(&[u8], Reason); 10] = [
        (b"\x30\x04\0\x01#\0", Reason::TOPIC_INVALID),
        (b"\x30\x04\0\x01\xff\0", Reason::MALFORMED_PACKET),
        (b"\x36\x06\0\x01t\0\x01\0", Reason::MALFORMED_PACKET),
        (b"\x30\xff\xff\xff\xff\x01", Reason::MALFORMED_PACKET),
        (b"\0\0", Reason::MALFORMED_PACKET),
        (b"\xe1\0", Reason::MALFORMED_PACKET),
        (b"\x30\x03\0\0\0", Reason::PROTOCOL_ERROR),
        (b"\x20\x02\0\0", Reason::PROTOCOL_ERROR),
        (b"\x90\x04\0\x01\0\0", Reason::PROTOCOL_ERROR),
        (b"\xf0\0", Reason::PROTOCOL_ERROR),
    ];
    for (bytes, reason) in cases {
        for version in VERSIONS {
            let sender = hub.connect(hello("bad").version(version));
            sender.send_bytes(&[bytes, &encode(msg("t", "after").qos(0).packet(), version)].concat());
            assert_eq!(sender.goodbye(), (version == V5).then_some(reason), "{bytes:02x?}");
        }
    }
    hub.publish(msg("t", 1));
    assert_eq!(reader.drain().payloads(), ["1"]);
}
