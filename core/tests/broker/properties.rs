//! What MQTT 5 adds to a message: properties, expiry, aliases and size limits.

use crate::harness::*;

fn request() -> Msg {
    msg("t", "x")
        .with(PAYLOAD_FORMAT, 1)
        .with_value(USER_PROPERTY, Value::Pair("k", "2"))
        .with_value(CONTENT_TYPE, Value::Bytes(b"text/plain"))
        .with_value(RESPONSE_TOPIC, Value::Bytes(b"reply/7"))
        .with_value(CORRELATION_DATA, Value::Bytes(b"\0\xff"))
        .with_value(USER_PROPERTY, Value::Pair("k", "1"))
}

#[test]
fn properties_travel_unchanged_by_every_route() {
    let hub = Hub::default();
    hub.absentee("away", "t", 1);
    let readers = [hub.subscriber("t", 0), hub.subscriber("t", 1), hub.subscriber("$share/g/t", 1)];
    let older = hub.connect(hello("old").version(V311)).subscribe("t", 0);
    hub.publish(request().retained());
    hub.connect(hello("dying").will(request())).vanish();
    let mut copies = list(readers.iter().flat_map(Peer::drain));
    assert_eq!(older.take(), [(); 2].map(|()| msg("t", "x").qos(0)));
    hub.stop_and_start();
    copies.extend([hub.resume("away").drain(), hub.retained("t")].concat());
    assert_eq!(list(copies.into_iter().map(|copy| copy.properties)), vec![request().properties; 9]);
}

#[test]
fn acknowledgements_carry_a_reason_code_and_nothing_else() {
    let hub = Hub::default();
    let login = hello("c").with(REQUEST_PROBLEM_INFORMATION, 0).with(MAXIMUM_PACKET_SIZE, 30);
    let client = hub.connect(login);
    client.send_publish(msg("$SYS/x", 1));
    client.send_publish(msg("$SYS/x", 1).qos(2));
    client.send(ack(PubRec, 9));
    client.send(ack(PubRel, 9));
    client.send_subscribe(&[(&"/".repeat(500), 1)], &[]);
    client.send_unsubscribe(&["never"]);
    client.send_bytes(b"\0\0");
    let sizes = client.sizes();
    assert!(sizes[0] <= 30, "CONNACK has {} bytes", sizes[0]);
    assert_eq!(sizes[1..], [5, 5, 5, 5, 6, 6, 4]);
}

#[test]
fn a_message_that_waits_too_long_is_not_delivered() {
    let hub = Hub::default();
    hub.absentee("away", "t", 1);
    hub.publish_all([10, 100].map(|seconds| msg("t", seconds).with(MESSAGE_EXPIRY, seconds)));
    hub.wait(30);
    let survivor = hub.resume("away").one();
    assert_eq!((&survivor.payload[..], survivor.property(MESSAGE_EXPIRY)), ("100", Some(70)));
    assert_eq!(hub.lost(Loss::Expired), 1);
}

#[test]
fn expiry_does_not_stop_a_qos_2_delivery_that_has_begun() {
    let hub = Hub::default();
    let (reader, writer) = (hub.connect(hello("r").persistent()).subscribe("t", 2), hub.client());
    let id = writer.send_publish(msg("t", 1).qos(2).with(MESSAGE_EXPIRY, 5));
    reader.vanish();
    hub.wait(60);
    writer.send(ack(PubRel, id));
    assert_eq!(writer.packets(), [ack(PubRec, id), ack(PubComp, id)]);
    assert_eq!(hub.resume("r").drain().lines(), ["t=1 q2 dup"]);
}

#[test]
fn a_client_may_set_reset_and_use_every_alias_that_it_is_offered() {
    let hub = Hub::new(|config| config.listeners[0].max_topic_alias = 2);
    let (reader, writer) = (hub.subscriber("#", 1), hub.client());
    assert_eq!(writer.connack.properties.number(TOPIC_ALIAS_MAXIMUM), Some(2));
    for (topic, alias) in [("b", 2), ("a", 1), ("", 1), ("", 2), ("c", 1), ("", 1)] {
        writer.publish(msg(topic, "").with(TOPIC_ALIAS, alias));
    }
    let messages = reader.drain();
    assert_eq!(messages.topics(), ["b", "a", "a", "b", "c", "c"]);
    assert!(messages.iter().all(|message| message.properties.is_empty()), "the reader asked for no aliases");
}

#[test]
fn an_alias_out_of_range_or_from_another_connection_is_an_error() {
    let hub = Hub::default();
    hub.connect(hello("w").persistent()).publish(msg("t", "").with(TOPIC_ALIAS, 1));
    for (topic, alias, reason) in [
        ("", 1, Reason::PROTOCOL_ERROR),
        ("t", 0, Reason::TOPIC_ALIAS_INVALID),
        ("t", 11, Reason::TOPIC_ALIAS_INVALID),
    ] {
        let writer = hub.resume("w");
        writer.send_publish(msg(topic, "").with(TOPIC_ALIAS, alias));
        assert_eq!(writer.goodbye(), Some(reason));
    }
}

#[test]
fn an_alias_is_set_even_by_a_publish_that_is_refused_or_repeated() {
    let hub = Hub::new(|config| config.limits.max_topic_levels = 1);
    let (reader, writer) = (hub.subscriber("#", 0), hub.client());
    writer.publish(msg("a", 1).with(TOPIC_ALIAS, 1));
    assert!(["too/deep", ""].iter().all(|topic| writer.offer(msg(topic, 2).with(TOPIC_ALIAS, 1)).is_error()));
    writer.send_publish(msg("c", 3).qos(2).id(9));
    writer.send_publish(msg("c", 3).qos(2).id(9).dup().with(TOPIC_ALIAS, 1));
    writer.send_publish(msg("", 4).with(TOPIC_ALIAS, 1));
    assert_eq!(reader.take().topics(), ["a", "c", "c"]);
}

#[test]
fn the_broker_uses_no_more_aliases_than_both_sides_allow() {
    let topics = ["room/a", "room/b", "room/c", "room/d"].repeat(3);
    for (ours, theirs, highest) in [(10, 2, Some(2)), (3, 100, Some(3)), (0, 5, None), (10, 0, None)] {
        let hub = Hub::new(|config| config.listeners[0].max_topic_alias_broker = ours);
        let login = hello("r").persistent().with(TOPIC_ALIAS_MAXIMUM, theirs);
        let first = hub.connect(login.clone()).subscribe("#", 1);
        hub.publish_all(topics.iter().map(|topic| msg(topic, "")));
        for messages in [first.take(), hub.connect(login).take()] {
            assert_eq!(messages.topics(), topics);
            let aliases = list(messages.iter().filter_map(|message| message.property(TOPIC_ALIAS)));
            assert_eq!((aliases.iter().max().copied(), aliases.contains(&0)), (highest, false));
        }
    }
}

#[test]
fn a_message_too_large_for_a_client_is_skipped_as_if_sent() {
    let hub = Hub::default();
    let login = hello("r").persistent().with(MAXIMUM_PACKET_SIZE, 100).with(RECEIVE_MAXIMUM, 1);
    let (small, other) = (hub.connect(login).subscribe("t", 2), hub.subscriber("t", 2));
    // A PUBLISH on `t` has 8 bytes beside its payload, or 6 at QoS 0.
    let sizes = [(0, 95), (0, 94), (1, 93), (1, 92), (2, 93)];
    hub.publish_all(
        sizes.into_iter().zip(0..).map(|((qos, size), number)| msg("t", number).qos(qos).padded(size)),
    );
    assert_eq!((sorted(small.drain().numbers()), other.drain().len()), (vec![1, 3], 5));
    hub.publish(msg("r", 5).padded(200).retained());
    small.subscribe("r", 1).expect_nothing();
    assert_eq!(hub.lost(Loss::TooLarge), 4);
    hub.resume("r").expect_nothing();
}

#[test]
fn aliases_and_resends_respect_the_clients_packet_size() {
    let hub = Hub::default();
    hub.connect(hello("r").persistent()).subscribe("#", 1);
    hub.publish(msg("room/a", 0).padded(200));
    let small =
        hub.connect(hello("r").persistent().with(MAXIMUM_PACKET_SIZE, 100).with(TOPIC_ALIAS_MAXIMUM, 5));
    hub.publish_all([
        msg("room/a", 1).padded(200),
        msg("room/a", 2).padded(87),
        msg("room/a", 3),
        msg("room/a", 4),
    ]);
    assert_eq!(small.drain().lines(), ["room/a=2 q1", "room/a=3 q1", "room/a=4 q1"]);
    assert_eq!(small.sizes().into_iter().max(), Some(100));
}
