//! QoS 0, 1 and 2 in both directions: handshakes, resends, windows and order.

use crate::harness::*;

#[test]
fn every_version_reaches_every_version_at_the_lower_qos() {
    for hub in [Hub::default(), Hub::without_store(|_| {})] {
        let ends = list(VERSIONS.into_iter().flat_map(|version| [0, 1, 2].map(|qos| (version, qos))));
        let connect =
            |role, (version, qos)| hub.connect(hello(&format!("{role}{version:?}{qos}")).version(version));
        let readers = list(ends.iter().map(|&end| (connect("r", end).subscribe("t", end.1), end.1)));
        for &(version, qos) in &ends {
            connect("w", (version, qos)).publish(msg("t", "x").qos(qos));
            for (reader, granted) in &readers {
                assert_eq!(reader.drain().lines(), [format!("t=x q{}", qos.min(*granted))]);
                reader.expect_nothing();
            }
        }
    }
}

#[test]
fn the_operator_may_raise_messages_to_the_subscriptions_qos() {
    let hub = Hub::new(|config| config.upgrade_outgoing_qos = true);
    let reader = hub.subscriber("t", 2);
    hub.publish(msg("t", 1).qos(0).retained());
    assert_eq!([reader.drain().lines(), hub.retained("t").lines()], [["t=1 q2"], ["t=1 q2 retain"]]);
}

#[test]
fn a_repeated_qos_1_publish_is_a_new_message() {
    let hub = Hub::default();
    let (reader, writer) = (hub.subscriber("t", 1), hub.client());
    writer.send_publish(msg("t", 1).id(7));
    writer.send_publish(msg("t", 1).id(7).dup());
    assert_eq!(writer.packets(), [ack(PubAck, 7); 2]);
    assert_eq!(reader.drain().lines(), ["t=1 q1"; 2], "DUP is not passed on");
}

#[test]
fn a_repeated_qos_2_publish_is_delivered_once() {
    for version in VERSIONS {
        let hub = Hub::default();
        let (reader, login) = (hub.subscriber("t", 2), hello("w").version(version).persistent());
        let (writer, message) = (hub.connect(login.clone()), msg("t", 1).qos(2).id(7));
        writer.send_publish(message.clone());
        writer.send_publish(message.clone().dup());
        assert_eq!(writer.packets(), [ack(PubRec, 7); 2]);

        let writer = hub.connect(login);
        writer.send_publish(message.dup());
        writer.send(ack(PubRel, 7));
        assert_eq!(writer.packets(), [ack(PubRec, 7), ack(PubComp, 7)]);
        writer.publish(msg("t", 2).qos(2).id(7));
        assert_eq!(reader.drain().numbers(), [1, 2]);
    }
}

#[test]
fn a_refused_qos_2_publish_frees_its_identifier() {
    let hub = Hub::default();
    let (reader, writer) = (hub.subscriber("t", 2), hub.client());
    assert_eq!(writer.offer(msg("$SYS/x", 1).qos(2).id(7)), Reason::NOT_AUTHORIZED);
    writer.publish(msg("t", 2).qos(2).id(7));
    assert_eq!(reader.drain().numbers(), [2]);
}

#[test]
fn acknowledgements_of_nothing_do_no_harm() {
    let hub = Hub::default();
    let (new, old) = (hub.client(), hub.connect(hello("old").version(V311)));
    for (client, reason) in [(new, Reason::PACKET_ID_NOT_FOUND), (old, Reason::SUCCESS)] {
        [PubAck, PubComp, PubRec, PubRel].into_iter().for_each(|kind| client.send(ack(kind, 9)));
        assert_eq!(client.packets(), [nack(PubRel, 9, reason), nack(PubComp, 9, reason)]);
    }
}

#[test]
fn the_wrong_kind_of_acknowledgement_settles_nothing() {
    for (qos, wrong) in [(1, PubRec), (1, PubComp), (2, PubAck), (2, PubComp)] {
        let hub = Hub::default();
        let reader = hub.connect(hello("r").persistent()).subscribe("t", 2);
        hub.publish(msg("t", 1).qos(qos));
        let held = reader.one();
        reader.send(ack(wrong, held.id));
        assert_eq!(hub.resume("r").take(), [held.dup()], "{wrong:?} at QoS {qos}");
    }
}

#[test]
fn a_resumed_session_repeats_what_is_unacknowledged_in_order() {
    for version in VERSIONS {
        let (hub, login) = (Hub::default(), hello("r").version(version).persistent());
        let reader = hub.connect(login.clone()).subscribe("t", 2);
        hub.publish_all([2, 1, 1, 2, 1].into_iter().zip(0..).map(|(qos, number)| msg("t", number).qos(qos)));
        let held = reader.take();
        reader.ack(&held[0]);
        reader.ack(&held[2]);
        assert_eq!(reader.packets(), [ack(PubRel, held[0].id)]);
        reader.vanish();

        let reader = hub.connect(login.clone());
        assert_eq!(reader.take(), [1, 3, 4].map(|index| held[index].clone().dup()));
        assert_eq!(reader.packets(), [ack(PubRel, held[0].id)]);
        hub.connect(login.clone()).drain();
        hub.connect(login).expect_nothing();
    }
}

#[test]
fn a_refused_delivery_is_not_repeated() {
    let hub = Hub::default();
    let reader = hub.connect(hello("r").persistent().with(RECEIVE_MAXIMUM, 1)).subscribe("t", 2);
    hub.publish_all([msg("t", 1), msg("t", 2).qos(2)]);
    reader.refuse(&reader.one(), Reason::UNSPECIFIED);
    reader.refuse(&reader.one(), Reason::UNSPECIFIED);
    reader.expect_nothing();
    hub.resume("r").expect_nothing();
    assert_eq!(hub.lost(Loss::Rejected), 2);
}

#[test]
fn only_mqtt_3_is_resent_on_a_timer_and_only_if_asked() {
    for (interval, version, is_resent) in
        [(Some(secs(20)), V311, true), (Some(secs(20)), V5, false), (None, V31, false)]
    {
        let hub = Hub::new(|config| config.retry_interval = interval);
        let reader = hub.connect(hello("r").version(version)).subscribe("t", 2);
        hub.publish_all([msg("t", 1), msg("t", 2).qos(2)]);
        let held = reader.take();
        reader.ack(&held[1]);
        let release = reader.packets();
        hub.wait(19);
        reader.expect_nothing();
        hub.wait(2);
        let wanted = if is_resent { (vec![held[0].clone().dup()], release) } else { Default::default() };
        assert_eq!((reader.take(), reader.packets()), wanted);
    }
}

#[test]
fn receive_maximum_holds_back_only_publishes() {
    let hub = Hub::default();
    let reader = hub.connect(hello("r").with(RECEIVE_MAXIMUM, 2)).subscribe("t", 2);
    hub.publish_all((0..4).map(|number| msg("t", number).qos(2 - number % 2)));
    let held = reader.take();
    assert_eq!(held.numbers(), [0, 1]);
    reader.ping();
    reader.subscribe("other", 0).publish(msg("elsewhere", 1));
    reader.ack(&held[0]);
    assert_eq!(reader.packets(), [ack(PubRel, held[0].id)], "PUBREC frees no room");
    reader.send(ack(PubComp, held[0].id));
    assert_eq!(reader.take().numbers(), [2]);
    reader.ack(&held[1]);
    assert_eq!(reader.take().numbers(), [3]);
}

#[test]
fn resends_obey_a_smaller_receive_maximum() {
    let hub = Hub::default();
    hub.connect(hello("r").persistent()).subscribe("t", 1);
    hub.publish_numbers("t", 0..30);
    let reader = hub.connect(hello("r").persistent().with(RECEIVE_MAXIMUM, 1));
    reader.ack(&reader.one());
    reader.ack(&reader.one());
    assert_eq!(reader.drain().numbers(), list(2..30));
}

#[test]
fn packet_identifiers_wrap_round_one_that_is_in_use() {
    let hub = Hub::without_store(|config| config.limits.max_inflight_messages = 1000);
    let reader = hub.subscriber("t", 1);
    hub.publish(msg("t", "held"));
    let held = reader.one();
    hub.publish_numbers("t", 0..66_000);
    let rest = reader.drain();
    assert!(rest.len() == 66_000 && rest.iter().all(|message| message.id != held.id));
}

#[test]
fn a_reader_that_stalls_loses_nothing_and_keeps_the_order() {
    for hub in [Hub::default(), Hub::without_store(|_| {})] {
        let (slow, prompt) = (hub.subscriber("t", 1).stall(), hub.subscriber("t", 1));
        hub.publish_all(bulk("t", 3000, 2000));
        assert_eq!(prompt.drain().numbers(), list(0..3000));
        slow.unstall();
        assert_eq!(slow.drain().numbers(), list(0..3000));
    }
}

#[test]
fn qos_0_keeps_its_order_through_a_stall() {
    let hub = Hub::default();
    let reader = hub.subscriber("t", 0).stall();
    hub.publish_all((0..300).map(|number| msg("t", number).qos(0).padded([10, 100, 20_000][number % 3])));
    reader.unstall();
    assert_eq!(reader.take().numbers(), list(0..300));
}

#[test]
fn payloads_arrive_whole_from_empty_to_large() {
    let hub = Hub::default();
    hub.absentee("away", "t", 1);
    let messages = [0, 1, 70_000, 5 * MIB, 2].map(|size| msg("t", "x".repeat(size)));
    let reader = hub.subscriber("t", 0);
    for message in &messages {
        hub.publish(message.clone());
        assert!(reader.one().payload == message.payload);
    }
    assert!(hub.resume("away").drain().payloads() == messages.payloads());
}

#[test]
fn what_comes_just_before_a_disconnect_still_counts() {
    let hub = Hub::default();
    let (reader, writer) = (hub.subscriber("t", 1), hub.client());
    writer.write(msg("t", 1).qos(0).packet());
    writer.write(msg("t", 2).id(1).packet());
    writer.write(Packet::Disconnect(Reason::SUCCESS, properties(&[])));
    writer.send(msg("t", 3).qos(0).packet());
    assert_eq!((reader.drain().numbers(), writer.goodbye()), (vec![1, 2], None));
}

#[test]
fn short_writes_change_nothing() {
    let hub = Hub::default();
    let reader = hub.connect(hello("r").persistent()).subscribe("t", 2).sip(997);
    let messages =
        list((0..30).map(|number| msg("t", number).qos(2).padded([10, 3000, 100_000][number % 3])));
    hub.publish_all(messages.clone());
    assert!(reader.drain().iter().map(|got| &got.payload).eq(messages.iter().map(|sent| &sent.payload)));
}

#[test]
fn a_qos_2_identifier_is_released_also_when_its_message_is_given_up() {
    let hub = Hub::default();
    let reader = hub.connect(hello("r").persistent()).subscribe("t", 2);
    hub.publish(msg("t", 1).qos(2).padded(200));
    let held = reader.one();
    let smaller = hub.connect(hello("r").persistent().with(MAXIMUM_PACKET_SIZE, 100));
    assert_eq!(smaller.packets(), [ack(PubRel, held.id)]);
}

#[test]
fn qos_2_may_be_released_in_any_order() {
    let hub = Hub::default();
    let (reader, writer, ids) = (hub.subscriber("t", 0), hub.client(), [9, 65_535, 1, 300]);
    for _ in 0..2 {
        ids.iter().chain(&ids).for_each(|&id| _ = writer.send_publish(msg("t", id).qos(2).id(id)));
        assert_eq!((reader.take().len(), writer.packets().len()), (4, 8));
        [1, 300, 9, 65_535].into_iter().for_each(|id| writer.send(ack(PubRel, id)));
        assert_eq!(writer.packets(), [1, 300, 9, 65_535].map(|id| ack(PubComp, id)));
    }
}
