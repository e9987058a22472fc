//! Publishers that wait because there is no room for their messages.

use hikyaku_core::codec::AckKind;

use crate::harness::*;

/// A hub whose group [`JOBS`] holds ten jobs of 1 KiB, and does so already.
fn full_hub(configure: impl FnOnce(&mut Config)) -> Hub {
    let hub = Hub::new(|config| {
        declare_jobs(config);
        config.sharing.defaults.max_queued_bytes = 11 * KIB as u64;
        configure(config);
    });
    hub.publish_all(bulk("jobs/old", 10, KIB));
    hub
}

fn job(number: usize) -> Msg {
    msg("jobs/new", number).padded(KIB)
}

/// What a new worker gets beyond the ten.
fn work(hub: &Hub) -> Vec<Msg> {
    hub.subscriber(JOBS, 1).drain().split_off(10)
}

fn answered(writer: &Peer) -> Vec<(u16, Reason)> {
    list(writer.read_acks().into_iter().map(|answer| (answer.packet_id, answer.reason)))
}

#[test]
fn a_message_with_no_room_is_neither_delivered_nor_acknowledged_until_there_is_some() {
    for (version, qos) in VERSIONS.into_iter().flat_map(|version| [(version, 1), (version, 2)]) {
        let hub = full_hub(|_| {});
        let (reader, writer) =
            (hub.subscriber("#", 1), hub.connect(hello("w").version(version).will(msg("gone", 1))));
        [job(0), msg("other", 1), job(2)]
            .into_iter()
            .for_each(|message| _ = writer.send_publish(message.qos(qos)));
        hub.wait(3600);
        assert_eq!((writer.packets(), reader.take()), (vec![], vec![]));
        let status = hub.status();
        assert_eq!(
            (status.waiting.publishers, status.waiting.messages, status.groups[0].waiting_publishers),
            (1, 3, 1)
        );
        assert_eq!((work(&hub).numbers(), reader.take().numbers()), (vec![0, 2], vec![0, 1, 2]));
        assert_eq!(answered(&writer), [1, 2, 3].map(|id| (id, Reason::SUCCESS)));
        assert_eq!((hub.status().waiting, hub.status().counters.waited), (Default::default(), 3));
    }
}

#[test]
fn pings_subscriptions_acknowledgements_and_qos_0_go_on() {
    let hub = full_hub(|_| {});
    let writer = hub.client();
    writer.send_publish(job(0));
    writer.ping();
    writer.subscribe("chat", 0).send_publish(msg("chat", 1).qos(0));
    assert_eq!(writer.take().topics(), ["chat"]);
    assert_eq!((writer.subscribe(JOBS, 1).drain().len(), writer.read_acks().len()), (11, 1));
}

#[test]
fn a_repeat_takes_no_second_place() {
    for qos in [1, 2] {
        let hub = full_hub(|_| {});
        let writer = hub.connect(hello("w").version(V311));
        (0..2000).for_each(|_| writer.write(job(0).qos(qos).id(7).dup().packet()));
        hub.wait(0);
        assert_eq!((hub.status().waiting.messages, work(&hub).len(), writer.read_acks().len()), (1, 1, 1));
    }
}

#[test]
fn a_repeat_of_qos_2_that_was_taken_is_not_made_new_by_waiting() {
    let hub = full_hub(|_| {});
    let (reader, writer) = (hub.subscriber("once", 2), hub.client());
    writer.send_publish(msg("once", 0).qos(2).id(9));
    writer.send_publish(job(1));
    writer.send_publish(msg("once", 0).qos(2).id(9).dup());
    writer.send(ack(PubRel, 9));
    assert_eq!((work(&hub).len(), reader.drain().len()), (1, 1));
}

#[test]
fn waiting_connections_take_turns_and_newcomers_go_behind_them() {
    let hub = full_hub(|_| {});
    let writers = [(); 3].map(|()| hub.client());
    for (writer, first) in writers.iter().zip([0, 1, 2]) {
        (first..9).step_by(3).for_each(|number| _ = writer.send_publish(job(number)));
    }
    hub.client().send_publish(msg("jobs/small", 99));
    assert_eq!(work(&hub).numbers(), [0, 1, 2, 99, 3, 4, 5, 6, 7, 8]);
}

#[test]
fn a_connection_that_ends_or_is_taken_over_leaves_nothing_waiting() {
    let hub = full_hub(|_| {});
    let writers = ["gone", "taken"].map(|name| hub.connect(hello(name).persistent()));
    writers.iter().for_each(|writer| _ = writer.send_publish(job(0)));
    writers[0].vanish();
    hub.resume("taken");
    assert_eq!((hub.status().waiting, work(&hub)), (Default::default(), vec![]));
}

#[test]
fn rights_and_expiry_are_checked_when_it_is_routed_and_answers_keep_their_order() {
    let hub = full_hub(|config| (config.limits.max_topic_levels, _) = (3, secure(config, "topic #")));
    let writer = hub.client();
    let messages = [
        job(0),
        msg("a/b/c/d", 1),
        msg("secret", 2),
        job(3).with(MESSAGE_EXPIRY, 5),
        job(4).with(MESSAGE_EXPIRY, 60),
    ];
    messages.into_iter().for_each(|message| _ = writer.send_publish(message));
    hub.reconfigure(|config| secure(config, "topic jobs/#"));
    hub.wait(10);
    let done = work(&hub);
    assert_eq!(
        (done.numbers(), done[1].property(MESSAGE_EXPIRY), hub.lost(Loss::Expired)),
        (vec![0, 4], Some(50), 1)
    );
    let reasons =
        [Reason::SUCCESS, Reason::TOPIC_INVALID, Reason::NOT_AUTHORIZED, Reason::SUCCESS, Reason::SUCCESS];
    assert_eq!(answered(&writer), list((1..).zip(reasons)));
}

#[test]
fn a_qos2_message_that_expires_while_it_waits_is_released_like_any_other() {
    let hub = full_hub(|_| {});
    let (writer, message) = (hub.client(), job(0).qos(2).id(7).with(MESSAGE_EXPIRY, 5));
    writer.send_publish(message.clone());
    hub.wait(10);
    let worker = hub.subscriber(JOBS, 1);
    assert_eq!((worker.drain().len(), answered(&writer)), (10, vec![(7, Reason::SUCCESS)]));
    writer.send_publish(message.dup());
    writer.send(ack(AckKind::PubRel, 7));
    assert_eq!((worker.drain().len(), answered(&writer)), (0, vec![(7, Reason::SUCCESS); 2]));
}

#[test]
fn a_message_that_has_waited_replaces_no_newer_retained_value() {
    let hub = full_hub(|_| {});
    let writer = hub.client();
    writer.send_publish(job(0));
    for (topic, value) in [("set", 1), ("cleared", 1), ("own", 1), ("own", 2)] {
        writer.send_publish(msg(&format!("r/{topic}"), value).retained());
    }
    hub.publish_all([msg("r/set", "newer").retained(), msg("r/cleared", "").retained()]);
    work(&hub);
    assert_eq!(hub.retained("r/#").lines(), ["r/own=2 q1 retain", "r/set=newer q1 retain"]);
}

#[test]
fn a_retained_message_that_has_waited_is_acknowledged_only_once_the_newer_value_is_stored() {
    let hub = Hub::new(|_| {});
    let (writer, other) = (hub.client(), hub.client());
    hub.hold_syncs();
    hub.set_writable(false);
    writer.send_publish(msg("t", 1).retained());
    other.send_publish(msg("t", 2).retained().qos(0));
    hub.wait(5);
    hub.set_writable(true);
    hub.wait(5);
    assert_eq!(writer.read_acks(), []);
    hub.release();
    assert_eq!(writer.read_acks().len(), 1);
    hub.crash_and_start();
    assert_eq!(hub.retained("t").numbers(), [2]);
}

#[test]
fn past_its_receive_maximum_a_client_is_not_read_until_there_is_room() {
    let hub = full_hub(|config| config.limits.receive_maximum = 5);
    let writer = hub.connect(hello("w").version(V311).keep_alive(60));
    for number in 0..50 {
        writer.send_publish(job(number));
        assert_eq!(writer.is_paused(), number >= 5);
    }
    hub.wait(29);
    assert_eq!(
        (work(&hub).numbers(), writer.read_acks().len(), writer.is_closed()),
        (list(0..50), 50, false)
    );
}

#[test]
fn after_half_a_keep_alive_it_is_read_again_and_closed_once_what_was_kept_is_through() {
    let hub = full_hub(|config| config.limits.receive_maximum = 5);
    let writer = hub.connect(hello("w").version(V311).keep_alive(60));
    (0..50).for_each(|number| _ = writer.send_publish(job(number)));
    hub.wait(30);
    writer.ping();
    writer.send_publish(msg("other", 1));
    assert_eq!((writer.read_acks(), hub.status().waiting.messages), (vec![], 6));
    assert_eq!((work(&hub).numbers(), writer.read_acks().len(), writer.is_closed()), (list(0..6), 6, true));
}

#[test]
fn a_bridge_or_a_client_that_owes_acknowledgements_is_always_read() {
    for is_bridge in [true, false] {
        let hub = full_hub(|config| config.limits.receive_maximum = 5);
        let writer = hub.connect(Hello { bridge: is_bridge, ..hello("w").version(V311) });
        if !is_bridge {
            writer.subscribe("t", 1);
            hub.publish(msg("t", 1));
        }
        (0..50).for_each(|number| _ = writer.send_publish(job(number)));
        writer.ping();
        assert_eq!((work(&hub).numbers(), writer.is_closed()), (list(0..5), true));
    }
}

#[test]
fn all_that_waits_stays_within_its_share_of_the_memory() {
    let hub = full_hub(|config| config.limits.memory_limit = 4 * MIB);
    let writers = [(); 20].map(|()| hub.client());
    for number in 0..100 {
        writers.iter().for_each(|writer| _ = writer.send_publish(job(number)));
    }
    let waiting = hub.status().waiting.bytes;
    assert!((256 * KIB..300 * KIB).contains(&waiting) && writers.iter().all(Peer::is_paused), "{waiting}");
    assert_eq!(work(&hub).len(), 2000);
    assert!(writers.iter().all(|writer| writer.read_acks().len() == 100 && !writer.is_closed()));
}

#[test]
fn an_empty_queue_takes_one_message_of_any_size() {
    let hub = full_hub(|_| {});
    let writer = hub.client();
    (0..2).for_each(|number| _ = writer.send_publish(job(number).padded(MIB)));
    assert_eq!(work(&hub).numbers(), [0, 1]);
}

#[test]
fn a_worker_can_publish_to_its_own_full_group_before_it_acknowledges() {
    let hub = full_hub(|_| {});
    let outsider = hub.client();
    (0..50).for_each(|number| _ = outsider.send_publish(job(number)));
    let (worker, mut results) = (hub.connect(hello("w").with(RECEIVE_MAXIMUM, 1)).subscribe(JOBS, 1), 0);
    while let Some(message) = worker.take().pop() {
        if message.topic == "jobs/result" {
            results += 1;
        } else {
            worker.publish(msg("jobs/result", 0).padded(2 * KIB));
        }
        worker.ack(&message);
    }
    assert_eq!((results, outsider.read_acks().len()), (60, 50));
}

#[test]
fn a_workers_time_to_acknowledge_stands_still_while_its_own_message_waits() {
    let hub = Hub::new(|config| bridge(config, &["results out 1"]).max_queued_bytes = Some(1));
    hub.publish(msg("results", 0).padded(100 * KIB));
    let [worker, _other] = members(&hub);
    hub.publish(msg("jobs/a", 0));
    worker.send_publish(msg("results", 1));
    hub.wait(3600);
    hub.answer().drain();
    hub.wait(299);
    assert_eq!((worker.read_acks().len(), worker.is_closed()), (1, false));
    hub.wait(2);
    assert!(worker.is_closed());
}

#[test]
fn a_message_for_two_busy_groups_gets_its_turn() {
    let hub = Hub::new(|config| config.sharing.defaults.max_queued_bytes = 3 * KIB as u64);
    let workers = ["$share/a/a/+", "$share/b/+/b"].map(|filter| hub.subscriber(filter, 1));
    for topic in ["a/x", "x/b"] {
        let writer = hub.client();
        bulk(topic, 100, KIB).for_each(|message| _ = writer.send_publish(message));
    }
    let both = hub.client();
    both.send_publish(msg("a/b", 0).padded(KIB));
    for _ in 0..5 {
        workers.iter().for_each(|worker| worker.take().iter().for_each(|message| worker.ack(message)));
    }
    assert_eq!(both.read_acks().len(), 1);
}

#[test]
fn the_repeat_of_a_waiting_message_that_a_bridge_no_longer_wants_does_not_use_up_its_identifier() {
    let hub = full_hub(|config| bridge(config, &["jobs/# in 2", "t in 2"]).protocol_version = Some(V311));
    let (remote, reader) = (hub.answer(), hub.subscriber("t", 2));
    remote.drain();
    remote.send_publish(job(1).qos(2).id(7));
    hub.reconfigure(|config| _ = config.bridges[0].rules.remove(0));
    remote.send_publish(job(1).qos(2).id(7).dup());
    assert_eq!(hub.lost(Loss::Denied), 1);
    assert_eq!((work(&hub).numbers(), remote.read_acks().len()), (vec![1], 1));
    remote.send(ack(PubRel, 7));
    remote.send_publish(msg("t", 2).qos(2).id(7));
    assert_eq!(reader.drain().numbers(), [2]);
}

#[test]
fn the_repeat_of_a_routed_message_that_a_bridge_no_longer_wants_is_not_overtaken_by_its_pubrel() {
    let rules = ["old in 2", "jobs/# in 2", "t in 2"];
    let hub = full_hub(|config| bridge(config, &rules).protocol_version = Some(V311));
    let (remote, reader) = (hub.answer(), hub.subscriber("t", 2));
    remote.drain();
    remote.send_publish(msg("old", 1).qos(2).id(7));
    hub.reconfigure(|config| _ = config.bridges[0].rules.remove(0));
    remote.send_publish(job(1).id(8));
    remote.send_publish(msg("old", 1).qos(2).id(7).dup());
    remote.send(ack(PubRel, 7));
    work(&hub);
    remote.send_publish(msg("t", 2).qos(2).id(7));
    assert_eq!(reader.drain().numbers(), [2]);
}

#[test]
fn what_a_bridge_brings_in_waits_and_does_not_stop_what_goes_out() {
    for (version, queue_full) in [(V311, WhenFull::Wait), (V5, WhenFull::Wait), (V5, WhenFull::Refuse)] {
        let hub = full_hub(|config| {
            config.sharing.defaults.queue_full = queue_full;
            bridge(config, &["jobs/# in 1", "t out 1"]).protocol_version = Some(version);
        });
        let remote = hub.answer();
        (0..20).for_each(|number| _ = remote.send_publish(job(number)));
        hub.publish_numbers("t", 0..3000);
        assert_eq!((remote.drain().len(), remote.read_acks()), (3000, vec![]));
        assert_eq!((work(&hub).numbers(), remote.read_acks().len()), (list(0..20), 20));
    }
}
