//! Where a remote broker leaves a bridge in doubt, the bridge takes the course that loses nothing.

use crate::harness::*;

#[test]
fn an_unanswered_state_keeps_its_place_in_the_receive_maximum() {
    let hub = Hub::bridged(&["t out 1"], |bridge| {
        (bridge.notifications, bridge.attempt_unsubscribe) = (true, false)
    });
    let remote = hub.call().welcome(false, &[(RECEIVE_MAXIMUM, 1)]);
    let state = remote.one();
    hub.publish(msg("t", 1));
    let repeat = remote.await_one();
    assert_eq!((repeat.id, repeat.dup, repeat.text()), (state.id, true, "1"));
    remote.ack(&repeat);
    assert_eq!(remote.drain_patiently().lines(), ["t=1 q1"]);
}

#[test]
fn a_trial_of_mqtt_3_1_does_not_mean_that_the_session_was_lost() {
    let hub = Hub::bridged(&["t out 2"], |bridge| bridge.attempt_unsubscribe = false);
    let remote = hub.answer();
    hub.publish(msg("t", 1).qos(2));
    let held = remote.one();
    remote.ack(&held);
    hub.stop_and_start();
    loop {
        let call = hub.call();
        if call.pick_up().version == V31 {
            break call.send_connack(false, Reason::SUCCESS, &[]);
        }
        call.vanish();
    }
    assert_eq!(hub.answer_again().packets(), [ack(PubRel, held.id)]);
}

#[test]
fn a_value_that_comes_ahead_of_an_acknowledgement_may_be_the_newer_one() {
    let hub = Hub::bridged(&["t both 1"], |_| {});
    let remote = hub.answer();
    remote.drain_patiently();
    hub.publish(msg("t", "ours").retained());
    let ours = remote.one();
    remote.publish(msg("t", "theirs").retained());
    remote.ack(&ours);
    assert_eq!(remote.drain_patiently().lines(), ["t=ours q1 retain"]);
    assert_eq!(hub.retained("t").payloads(), ["ours"]);
}

#[test]
fn one_answered_ping_does_not_show_that_the_backlog_is_over() {
    let hub = Hub::bridged(&["t both 1"], |_| {});
    let remote = hub.answer();
    remote.answer_requests();
    remote.publish(msg("t", "old").retained());
    remote.drain_patiently();
    remote.vanish();
    let remote = hub.answer();
    remote.ignore_pings();
    remote.answer_requests();
    hub.wait(1);
    assert_eq!(remote.packets(), [Packet::PingReq]);
    remote.send(Packet::PingResp);
    assert_eq!(remote.take().lines(), [""; 0], "the old value would replace the one that is about to come");
}

#[test]
fn parked_topics_are_still_tried_while_no_more_can_be_parked() {
    let hub = Hub::new(|config| {
        config.limits.memory_limit = 128 * KIB;
        bridge(config, &["# out 1"]).protocol_version = Some(V311);
    });
    // Each topic's second message is in flight behind one that finds no room to be parked.
    hub.publish_all((0..10).map(|number| msg(&format!("t/{}", number % 5), number)));
    let mut remote = Remote::new(&hub);
    remote.serve(60, |message| if message.topic == "t/4" { Answer::Ignore } else { Answer::HangUp });
    assert_eq!(hub.status().bridges[0].parked_topics, 4);
    remote.serve(3000, |message| if message.topic == "t/4" { Answer::Ignore } else { Answer::Take });
    for topic in 0..4 {
        assert_eq!(remote.numbers(&format!("t/{topic}")), [topic, topic + 5]);
    }
}

#[test]
fn unanswered_messages_keep_their_places_when_a_stall_ends() {
    let hub = Hub::new(|config| (config.limits.memory_limit, _) = (128 * KIB, bridge(config, &["# out 1"])));
    hub.publish_all((0..5).map(|number| msg(&format!("t/{number}"), number)));
    let remote = hub.call().welcome(false, &[(RECEIVE_MAXIMUM, 1)]);
    let mut is_full = false;
    while !remote.is_closed() && hub.now() < 600_000 {
        for message in remote.take() {
            assert!(!is_full || message.topic == "t/4", "{message} is one too many");
            is_full |= message.topic == "t/4";
            if !is_full {
                remote.refuse(&message, Reason::QUOTA_EXCEEDED);
            }
        }
        hub.wait(1);
    }
    assert!(is_full);
}

#[test]
fn an_incoming_value_that_waits_does_not_replace_a_local_one_that_waited_ahead_of_it() {
    let hub = Hub::new(|config| {
        declare_jobs(config);
        config.sharing.defaults.max_queued_bytes = 1;
        bridge(config, &["jobs/t both 1"]);
    });
    let remote = hub.answer();
    remote.drain_patiently();
    hub.publish(msg("jobs/old", 0));
    hub.client().send_publish(msg("jobs/t", "ours").retained());
    remote.send_publish(msg("jobs/t", "theirs").retained());
    assert_eq!(hub.subscriber(JOBS, 1).drain().payloads(), ["0", "ours", "theirs"]);
    assert_eq!(remote.drain().lines(), ["jobs/t=ours q1 retain"]);
    assert_eq!(hub.retained("jobs/t").payloads(), ["ours"]);
}

#[test]
fn a_hub_that_has_restarted_does_not_follow_a_value_with_an_older_one() {
    let (hub, mut edge) = (Hub::default(), hello("edge").persistent());
    put(&mut edge.properties, USER_PROPERTY, Value::Pair("hikyaku", "edge"));
    hub.connect(edge.clone()).subscribe("t", 2 | RETAIN_AS_PUBLISHED);
    hub.publish_all([msg("t", "old").retained(), msg("t", "new").qos(2).retained()]);
    hub.crash_and_start();
    let last = hub.connect(edge).drain().into_iter().rfind(|message| message.retain);
    assert_eq!(last.unwrap().text(), "new");
}

#[test]
fn a_message_that_ends_links_and_cannot_be_parked_leaves_time_for_the_parked_topics() {
    let hub = Hub::new(|config| (config.limits.memory_limit, _) = (128 * KIB, bridge(config, &["# out 1"])));
    hub.publish_all(["t/0", "t/1", "t/2", "t/3", "bad", "t/4"].map(|topic| msg(topic, 0)));
    let mut remote = Remote::new(&hub);
    remote.serve(300, |_| Answer::HangUp);
    assert_eq!(hub.status().bridges[0].parked_topics, 4);
    remote.serve(3000, on_bad(Answer::HangUp));
    assert_eq!(sorted(remote.taken.topics()), ["t/0", "t/1", "t/2", "t/3", "t/4"]);
}

#[test]
fn an_overwritten_value_is_still_overruled_after_the_link_broke_during_the_backlog() {
    let hub = Hub::bridged(&["t both 1"], |_| {});
    hub.answer().drain_patiently();
    hub.stop_and_start();
    hub.publish(msg("t", "ours").retained());
    let remote = hub.answer_again();
    remote.ack(&remote.one());
    remote.vanish();
    hub.answer_again().publish(msg("t", "theirs").retained());
    assert_eq!(hub.retained("t").payloads(), ["ours"]);
}

#[test]
fn a_fetched_value_that_comes_behind_two_answered_pings_does_not_undo_a_local_change() {
    let edge = Hub::bridged(&["r/# both 1"], |_| {});
    edge.publish(msg("r/a", "ours").retained());
    let remote = edge.answer();
    assert_eq!(remote.drain().payloads(), ["ours"]);
    remote.publish(msg("r/a", "older").retained());
    assert_eq!(edge.retained("r/a").payloads(), ["ours"]);
}

#[test]
fn a_subscribe_that_mqtt_3_refuses_is_repeated() {
    let edge = Hub::bridged(&["t in 1"], |bridge| bridge.protocol_version = Some(V311));
    let remote = edge.answer();
    let asked = remote.pick(|packet| if let Packet::Subscribe(id, ..) = packet { Some(id) } else { None });
    remote.send(Packet::SubAck(asked[0], &[0x80]));
    edge.wait(130);
    assert_eq!(remote.requests().first().map(String::as_str), Some("+t 0x01"));
}
