//! Which packets wait for the store, and what happens while it is slow or cannot write.

use crate::harness::*;

/// Shows that nothing comes until the store has synced, and gives what comes then.
#[track_caller]
fn after_sync(hub: &Hub, client: &Peer, act: impl FnOnce()) -> Vec<Packet<'static>> {
    hub.hold_syncs();
    act();
    client.expect_nothing();
    hub.release();
    client.packets()
}

#[test]
fn puback_waits_for_whatever_persistent_place_the_message_lands_in() {
    let cases: [(Hub, Msg); 5] = [
        (Hub::default(), msg("own", 1)),
        (Hub::default(), msg("shared", 1)),
        (Hub::default(), msg("t", 1).retained()),
        (Hub::new(declare_jobs), msg("jobs/a", 1)),
        (Hub::new(|config| _ = bridge(config, &["t out 1"])), msg("t", 1)),
    ];
    for (hub, message) in cases {
        hub.absentee("a", "own", 1);
        hub.absentee("b", "$share/g/shared", 1);
        let writer = hub.client();
        let answers = after_sync(&hub, &writer, || _ = writer.send_publish(message));
        assert!(matches!(answers[..], [Packet::Ack(answer)] if !answer.reason.is_error()));
    }
}

#[test]
fn a_message_that_lands_in_nothing_persistent_causes_no_wait() {
    let hub = Hub::default();
    hub.absentee("away", "t", 0);
    let writer = hub.connect(hello("w").persistent());
    hub.hold_syncs();
    hub.client().send_publish(msg("unrelated", 1).retained());
    let readers = [hub.subscriber("t", 2), hub.subscriber("$share/g/t", 2)];
    writer.publish(msg("t", 1));
    hub.publish(msg("t", 2).qos(2));
    assert_eq!(readers.map(|reader| reader.drain().len()), [2, 2]);
}

#[test]
fn acknowledgements_keep_their_order_behind_one_that_waits() {
    let hub = Hub::new(declare_jobs);
    let (_reader, writer) = (hub.subscriber("#", 0), hub.client());
    let answers = after_sync(&hub, &writer, || {
        ["jobs/a", "elsewhere", "jobs/a"]
            .into_iter()
            .for_each(|topic| _ = writer.send_publish(msg(topic, 1)));
    });
    assert_eq!(answers, [1, 2, 3].map(|id| ack(PubAck, id)));
}

#[test]
fn an_acknowledgement_is_not_released_by_an_earlier_sync() {
    let hub = Hub::new(declare_jobs);
    let writer = hub.client();
    hub.hold_syncs();
    writer.send_publish(msg("jobs/a", 1));
    writer.send_publish(msg("jobs/a", 2));
    hub.sync_once();
    let acknowledged = writer.read_acks().len();
    hub.crash_and_start();
    assert!(acknowledged > 0 && hub.subscriber(JOBS, 1).drain().len() >= acknowledged);
}

#[test]
fn many_messages_and_queues_share_a_sync_and_a_payload_is_written_once() {
    let hub = Hub::default();
    (0..20).for_each(|number| hub.absentee(&format!("away{number}"), "t", 1));
    let writer = hub.client();
    hub.wait(2);
    let syncs = hub.disk().syncs;
    let bytes = hub.disk().bytes_written;
    hub.hold_syncs();
    bulk("t", 100, KIB).for_each(|message| _ = writer.send_publish(message));
    hub.release();
    assert_eq!(writer.read_acks().len(), 100);
    let disk = hub.disk();
    assert!(disk.syncs - syncs <= 2 && disk.bytes_written - bytes < 150 * KIB);
}

#[test]
fn a_persistent_session_waits_for_connack_suback_and_unsuback() {
    let hub = Hub::default();
    let client = hub.open(&hello("c")).unwrap();
    let answers = [
        after_sync(&hub, &client, || client.send_bytes(&hello("c").persistent().bytes())),
        after_sync(&hub, &client, || _ = client.send_subscribe(&[("t", 1)], &[])),
        after_sync(&hub, &client, || _ = client.send_unsubscribe(&["t"])),
    ];
    assert!(matches!(answers.concat()[..], [Packet::ConnAck(_), Packet::SubAck(..), Packet::UnsubAck(..)]));
}

#[test]
fn a_clean_start_is_confirmed_only_when_the_old_session_is_gone_for_good() {
    let hub = Hub::default();
    hub.absentee("c", "t", 1);
    hub.connect(hello("c"));
    hub.crash_and_start();
    assert!(!hub.connect(hello("c").persistent()).connack.session_present);
}

#[test]
fn nothing_overtakes_a_connack_that_waits() {
    let hub = Hub::new(|config| config.queue_qos0_messages = true);
    hub.absentee("c", "t", 1);
    let writer = hub.client();
    writer.publish(msg("t", 1));
    hub.hold_syncs();
    let client = hub.knock(hello("c").expiring(60));
    client.send(Packet::PingReq);
    writer.publish(msg("t", 2).qos(0));
    hub.release();
    assert!(client.read_connack().session_present);
    assert_eq!(sorted(client.drain().numbers()), [1, 2]);
}

#[test]
fn incoming_qos_2_waits_at_both_steps() {
    let hub = Hub::default();
    let (_reader, writer) = (hub.subscriber("t", 0), hub.connect(hello("w").persistent()));
    let message = msg("t", 1).qos(2).id(7);
    let receipts = after_sync(&hub, &writer, || {
        writer.send_publish(message.clone());
        writer.send_publish(message.dup());
    });
    assert_eq!(receipts, [ack(PubRec, 7); 2]);
    assert_eq!(after_sync(&hub, &writer, || writer.send(ack(PubRel, 7))), [ack(PubComp, 7)]);
}

#[test]
fn a_repeat_on_a_new_connection_waits_for_the_first_copy() {
    let hub = Hub::new(declare_jobs);
    let (first, message) = (hub.connect(hello("w").persistent()), msg("jobs/a", 1).qos(2).id(7));
    hub.hold_syncs();
    first.send_publish(message.clone());
    let second = hub.knock(hello("w").persistent());
    second.send_publish(message.dup());
    assert_eq!(second.read_acks(), []);
}

#[test]
fn outgoing_qos_2_waits_for_its_identifier_and_again_for_pubrel() {
    let hub = Hub::default();
    let (reader, writer) = (hub.connect(hello("r").persistent()).subscribe("t", 2), hub.client());
    let sent = after_sync(&hub, &reader, || _ = writer.send_publish(msg("t", 1).qos(2)));
    let [Packet::Publish(publish)] = sent[..] else { panic!("{sent:?}") };
    let id = publish.packet_id;
    assert_eq!(after_sync(&hub, &reader, || reader.send(ack(PubRec, id))), [ack(PubRel, id)]);
}

#[test]
fn a_bridge_acknowledges_what_comes_in_only_once_it_is_safe() {
    let hub = Hub::new(|config| {
        declare_jobs(config);
        bridge(config, &["jobs/# in 1"]);
    });
    let remote = hub.answer();
    remote.drain();
    remote.packets();
    assert_eq!(
        after_sync(&hub, &remote, || _ = remote.send_publish(msg("jobs/a", 1).id(7))),
        [ack(PubAck, 7)]
    );
}

#[test]
fn what_nobody_waits_for_is_written_within_a_second_and_an_idle_broker_writes_nothing() {
    let hub = Hub::new(|config| {
        config.sys_interval = Some(secs(10));
        bridge(config, &["t out 1"]).notifications = true;
    });
    hub.cut("remote");
    let idle = hub.connect(hello("idle").persistent().keep_alive(600));
    hub.publish(msg("r", 1).qos(0).retained());
    hub.wait(1);
    assert!(hub.disk().written.records().any(|(key, _)| key.ends_with(b"r")));
    hub.wait(100);
    let syncs = hub.disk().syncs;
    idle.ping();
    hub.wait(800);
    assert_eq!(hub.disk().syncs, syncs);
}

#[test]
fn the_broker_rests_when_an_earlier_sync_has_covered_the_batch_that_a_reply_waits_for() {
    let hub = Hub::new(declare_jobs);
    let writer = hub.client();
    let answers = after_sync(&hub, &writer, || {
        writer.send_publish(msg("jobs/a", 1));
        writer.send_publish(msg("r", 1).qos(0).retained());
        hub.wait(1);
        // This changes nothing, so it waits for the batch before, which went out with no request for a sync.
        writer.send_publish(msg("nothing", "").retained());
    });
    assert_eq!(answers.len(), 2);
    let syncs = hub.disk().syncs;
    hub.wait(2);
    assert_eq!(hub.disk().syncs, syncs);
}

#[test]
fn a_slow_disk_pauses_its_publishers_and_nobody_else() {
    let hub = Hub::new(declare_jobs);
    let (writer, reader) = (hub.connect(hello("w").keep_alive(10)), hub.subscriber("chat", 1));
    hub.hold_syncs();
    bulk("jobs/a", 400, 64 * KIB).zip(1..).for_each(|(message, id)| writer.write(message.id(id).packet()));
    hub.wait(60);
    assert!(writer.is_paused() && !writer.is_closed() && hub.memory() < 16 * MIB, "{} bytes", hub.memory());
    hub.publish(msg("chat", 1));
    assert_eq!(reader.drain().len(), 1);
    hub.release();
    assert_eq!((writer.read_acks().len(), writer.is_paused()), (400, false));
}

#[test]
fn a_store_that_cannot_write_holds_up_what_needs_it_and_recovers_by_itself() {
    let hub = Hub::new(declare_jobs);
    hub.absentee("away", "own", 1);
    let (reader, writers) = (hub.subscriber("#", 1), [(); 3].map(|()| hub.client()));
    hub.set_writable(false);
    hub.hold_syncs();
    let needy = || [msg("jobs/a", 1), msg("own", 1), msg("r", 1).retained()];
    writers.iter().zip(needy()).for_each(|(writer, message)| assert_eq!(writer.offer_all([message]), []));
    assert_eq!(hub.status().waiting.for_store, 3);
    hub.connect(hello("mortal").will(msg("will", 1))).publish(msg("chat", 1));
    assert_eq!(reader.drain().topics(), ["chat"]);
    hub.release();
    hub.set_writable(true);
    assert_eq!((writers.map(|writer| writer.read_acks().len()), reader.drain().len()), ([1; 3], 3));
}

#[test]
fn sessions_resume_and_queues_drain_on_a_full_disk() {
    let hub = Hub::new(declare_jobs);
    hub.absentee("away", "jobs/#", 2);
    hub.publish_all(bulk("jobs/a", 2000, KIB).map(|message| message.qos(2)));
    hub.set_writable(false);
    hub.crash_and_start();
    assert_eq!([hub.resume("away"), hub.subscriber(JOBS, 1)].map(|reader| reader.drain().len()), [2000; 2]);
    hub.wait(2);
    assert_eq!(hub.stored_messages(), 0);
}

#[test]
fn a_store_that_cannot_write_admits_known_sessions_and_nothing_new() {
    let hub = Hub::default();
    hub.absentee("away", "t", 1);
    hub.publish(msg("t", 1).retained());
    hub.set_writable(false);
    hub.hold_syncs();
    assert_eq!(hub.refusal(hello("new").persistent()), Reason::SERVER_UNAVAILABLE);
    let away = hub.resume("away");
    assert_eq!(away.request(&[("t", 1), ("other", 1)], &[]), [1, 0x97]);
    assert_eq!(away.offer_all([msg("elsewhere", 1).qos(2)]), []);
    assert_eq!(away.drain().lines(), ["t=1 q1", "t=1 q1 retain"]);
}

#[test]
fn what_was_retained_at_qos_0_while_the_store_failed_is_stored_afterwards() {
    let hub = Hub::default();
    hub.set_writable(false);
    hub.publish(msg("r", 1).qos(0).retained());
    hub.set_writable(true);
    hub.wait(2);
    hub.crash_and_start();
    assert_eq!(hub.retained("r").numbers(), [1]);
}

#[test]
fn time_spent_waiting_for_the_disk_is_held_against_no_receiver() {
    let hub = Hub::new(|config| _ = bridge(config, &["jobs/# out 2"]));
    let (remote, worker) = (hub.answer(), hub.connect(hello("w").persistent()).subscribe(JOBS, 2));
    let (_idle, writer) = (hub.subscriber(JOBS, 2), hub.client());
    remote.drain();
    hub.hold_syncs();
    writer.send_publish(msg("jobs/a", 1).qos(2));
    hub.wait(1000);
    hub.release();
    hub.wait(5);
    assert_eq!([remote.take().len(), worker.take().len()], [1, 1]);
    assert!(!remote.is_closed() && !worker.is_closed());
    hub.hold_syncs();
    remote.send(ack(PubRec, 2));
    worker.send(ack(PubRec, 1));
    hub.wait(1000);
    assert!(!remote.is_closed() && !worker.is_closed(), "their PUBRELs have not been sent");
}

#[test]
fn a_connack_that_finds_no_session_waits_until_the_old_one_is_gone_for_good() {
    let hub = Hub::default();
    hub.absentee("gone", "t", 1);
    hub.hold_syncs();
    hub.knock(hello("gone")).vanish();
    let again = hub.knock(hello("gone"));
    again.expect_nothing();
    hub.release();
    assert!(matches!(again.packets()[..], [Packet::ConnAck(connack)] if !connack.session_present));
}

#[test]
fn a_connack_waits_for_the_expiry_of_the_old_session_too() {
    let hub = Hub::default();
    hub.connect(hello("late").expiring(5)).leave();
    hub.wait(2);
    hub.hold_syncs();
    hub.wait(5);
    let again = hub.knock(hello("late").expiring(0));
    again.expect_nothing();
    hub.release();
    assert!(matches!(again.packets()[..], [Packet::ConnAck(connack)] if !connack.session_present));
    hub.crash();
    hub.start_unaware_of_downtime();
    assert!(!hub.connect(hello("late").expiring(5)).connack.session_present);
}

#[test]
fn a_disk_that_hangs_holds_up_only_the_qos_2_message_that_needs_it() {
    let hub = Hub::default();
    let stored = hub.connect(hello("stored").persistent());
    let [held, other] = ["held", "other"].map(|topic| hub.subscriber(topic, 2));
    hub.hold_syncs();
    stored.send_publish(msg("held", 1).qos(2));
    hub.publish(msg("other", 2).qos(2));
    [&stored, &held, &other].into_iter().for_each(Peer::ping);
    assert_eq!((held.take().len(), other.take().len()), (0, 1));
    hub.release();
    assert_eq!(held.take().len(), 1);
}

/// Mosquitto's bridges, each of which has been quiet for a second.
fn quiet_bridges<const N: usize>(hub: &Hub) -> [Peer; N] {
    let bridges = std::array::from_fn(|number| {
        hub.connect(Hello { bridge: true, ..hello(&format!("site{number}")).version(V311) })
    });
    hub.wait(1);
    bridges
}

#[test]
fn quiet_bridges_that_follow_a_sync_share_the_next() {
    let hub = Hub::new(declare_jobs);
    let [first, others @ ..] = quiet_bridges::<4>(&hub);
    first.publish(msg("jobs/a", 0));
    for bridge in &others {
        hub.wait_millis(3);
        bridge.send_publish(msg("jobs/a", 1));
    }
    others.iter().for_each(Peer::expect_nothing);
    hub.wait_millis(1);
    assert!(others.iter().all(|bridge| bridge.read_acks().len() == 1));
}

#[test]
fn a_client_or_a_busy_bridge_gets_its_sync_at_once() {
    let hub = Hub::new(declare_jobs);
    let (client, [busy, quiet]) = (hub.client(), quiet_bridges(&hub));
    let start = hub.now();
    busy.publish(msg("jobs/a", 0));
    busy.publish(msg("jobs/a", 1));
    quiet.send_publish(msg("jobs/a", 2));
    quiet.expect_nothing();
    client.publish(msg("jobs/a", 3));
    assert_eq!((quiet.read_acks().len(), hub.now()), (1, start));
}

#[test]
fn a_lone_bridge_that_sends_again_during_its_sync_gets_the_next_at_once() {
    let hub = Hub::new(declare_jobs);
    let ([bridge], start) = (quiet_bridges(&hub), hub.now());
    let answers =
        after_sync(&hub, &bridge, || (0..2).for_each(|n| _ = bridge.send_publish(msg("jobs/a", n))));
    assert_eq!((answers.len(), hub.now()), (2, start));
}
