//! Retained messages across a bridge.

use crate::harness::*;

#[test]
fn retained_messages_stay_retained_in_both_directions() {
    for version in VERSIONS {
        let remote = Hub::remote(|_| {});
        remote.publish(msg("down", "old").retained());
        let local = remote.beside("local", |config| {
            bridge(config, &["up out 1", "down in 1"]).protocol_version = Some(version)
        });
        assert_eq!(local.retained("down").payloads(), ["old"]);
        local.publish(msg("up", 1).retained());
        remote.publish(msg("down", 2).retained());
        assert_eq!([remote.retained("up").numbers(), local.retained("down").numbers()], [[1], [2]]);
    }
}

#[test]
fn the_retained_set_is_sent_only_to_a_remote_broker_with_no_session() {
    let hub = Hub::bridged(&[r#"r/# out 1 "" R/"#], |_| {});
    hub.publish_all((0..4).map(|number| msg(&format!("r/{number}"), number).retained()));
    (0..50).for_each(|_| hub.call().vanish());
    for (is_present, wanted) in [(false, 4), (true, 0), (false, 4)] {
        let remote = hub.call().welcome(is_present, &[]);
        assert_eq!(
            sorted(remote.drain().lines()),
            list((0..wanted).map(|number| format!("R/r/{number}={number} q1 retain")))
        );
        remote.vanish();
    }
}

#[test]
fn a_retained_publish_is_queued_even_at_qos_0_and_crosses_at_qos_1() {
    let hub = Hub::bridged(&["r/# out 0"], |_| {});
    hub.answer().vanish();
    hub.publish_all([
        msg("r/1", 1).qos(0).retained(),
        msg("r/2", 2).qos(0),
        msg("r/3", "").qos(0).retained(),
    ]);
    hub.stop_and_start();
    assert_eq!(hub.answer_again().drain().lines(), ["r/1=1 q1 retain", "r/3= q1 retain"]);
}

#[test]
fn a_retained_set_that_is_cut_short_is_finished_on_the_next_link() {
    let hub = Hub::default();
    hub.publish_all((0..500).map(|number| msg(&format!("r/{number}"), number).retained()));
    hub.reconfigure(|config| _ = bridge(config, &["r/# out 1"]));
    hub.answer().vanish();
    hub.wait(2);
    hub.crash_and_start();
    let mut numbers = sorted(hub.answer_again().drain().numbers());
    numbers.dedup();
    assert_eq!(numbers, list(0..500));
}

#[test]
fn a_value_retained_during_an_outage_ends_up_on_both_sides() {
    let remote = Hub::remote(|_| {});
    let local = remote.beside("local", |config| _ = bridge(config, &["t both 1"]));
    local.publish(msg("t", "old").retained());
    local.cut("remote");
    local.publish(msg("t", "new").retained());
    local.mend("remote");
    assert_eq!([&local, &remote].map(|hub| hub.retained("t").payloads().concat()), ["new", "new"]);
}

#[test]
fn what_comes_in_is_not_retained_where_retaining_is_off() {
    let hub = Hub::new(|config| {
        config.retain_available = false;
        bridge(config, &["t in 1"]);
    });
    let reader = hub.subscriber("t", 1);
    hub.answer().publish(msg("t", 1).retained());
    assert_eq!((reader.drain().len(), hub.retained("t")), (1, vec![]));
}

#[test]
fn a_message_that_waits_for_another_try_holds_back_no_other_value() {
    let hub = Hub::bridged(&["# both 1"], |bridge| bridge.protocol_version = Some(V5));
    let remote = hub.answer();
    remote.drain();
    hub.wait(2);
    hub.publish(msg("full", 0));
    remote.refuse(&remote.one(), Reason::QUOTA_EXCEEDED);
    hub.publish_all([msg("a", "ours").retained(), msg("b", "ours").retained()]);
    remote.drain();
    remote.publish(msg("a", "theirs").retained());
    assert_eq!(hub.retained("a").payloads(), ["theirs"]);
    remote.vanish();
    assert!(hub.answer().drain_patiently().lines().contains(&"b=ours q1 retain".into()));
}

#[test]
fn links_too_short_for_the_retained_set_carry_all_of_it_and_the_queue_too() {
    let hub = Hub::default();
    hub.publish_all((0..100).map(|number| msg(&format!("r/{number}"), number).retained()));
    hub.reconfigure(|config| bridge(config, &["# out 1"]).max_inflight_messages = Some(10));
    let mut arrived = Vec::new();
    for link in 0..80 {
        hub.publish(msg("t", 100 + link));
        let remote = hub.answer();
        let window = remote.take();
        window.iter().for_each(|message| remote.ack(message));
        arrived.extend(window);
        remote.vanish();
    }
    let missing = (0..160).filter(|number| !arrived.numbers().contains(number));
    assert_eq!(list(missing), []);
}

#[test]
fn a_remote_broker_that_loses_its_session_in_the_middle_of_the_set_gets_all_of_it() {
    let hub = Hub::default();
    hub.publish_all((0..500).map(|number| msg(&format!("r/{number}"), number).retained()));
    hub.reconfigure(|config| _ = bridge(config, &["r/# out 1"]));
    let remote = hub.answer();
    remote.take().iter().for_each(|message| remote.ack(message));
    remote.vanish();
    let mut numbers = sorted(hub.answer().drain_patiently().numbers());
    numbers.dedup();
    assert_eq!(numbers, list(0..500));
}

#[test]
fn a_retained_value_that_the_remote_broker_hangs_up_on_holds_up_no_other() {
    for (version, cleansession) in [(V31, false), (V311, true)] {
        let hub = Hub::default();
        hub.publish_all(["a", "bad", "c"].map(|topic| msg(topic, 0).retained()));
        hub.reconfigure(|config| {
            let bridge = bridge(config, &["# out 1"]);
            (bridge.protocol_version, bridge.cleansession) = (Some(version), cleansession);
        });
        let mut remote = Remote::new(&hub);
        for number in 0..200 {
            hub.publish(msg("t", number));
            remote.serve(3, on_bad(Answer::HangUp));
        }
        assert_eq!(remote.numbers("t"), list(0..200));
        assert!(
            remote.links < 16
                && !remote.numbers("c").is_empty()
                && hub.status().bridges[0].backlog.messages <= 3
        );
    }
}

#[test]
fn the_retained_set_sends_a_value_under_each_of_its_names() {
    for direction in ["out", "both"] {
        let hub = Hub::default();
        hub.publish(msg("t", 1).retained());
        hub.reconfigure(|config| _ = bridge(config, &[&format!("t {direction} 1"), r#"t out 1 "" mirror/"#]));
        let mut remote = Remote::new(&hub);
        remote.serve(10, take_all);
        assert_eq!(sorted(remote.taken.topics()), ["mirror/t", "t"], "{direction}");
    }
}

#[test]
fn a_value_that_comes_again_is_not_acknowledged_before_its_first_copy_is_on_disk() {
    let hub = Hub::bridged(&["t in 1"], |bridge| bridge.protocol_version = Some(V311));
    hub.absentee("reader", "t", 1);
    let mut remote = hub.answer();
    hub.hold_syncs();
    remote.answer_requests();
    remote.send_publish(msg("t", 1).retained());
    remote.vanish();
    remote = hub.answer();
    remote.answer_requests();
    remote.send_publish(msg("t", 1).retained());
    assert_eq!(remote.read_acks().len(), 0);
    hub.release();
    assert_eq!((remote.read_acks().len(), hub.resume("reader").drain().numbers()), (1, vec![1]));
}

#[test]
fn a_known_value_that_is_fetched_at_qos_2_and_then_repeated_is_not_delivered_again() {
    let hub = Hub::bridged(&["t in 2"], |bridge| bridge.protocol_version = Some(V311));
    let (reader, value) = (hub.subscriber("t", 2), || msg("t", 1).qos(2).retained());
    let remote = hub.answer();
    remote.publish(value());
    remote.vanish();
    let remote = hub.answer();
    remote.drain();
    remote.send_publish(value().id(7));
    remote.vanish();
    hub.answer_again().publish(value().id(7).dup());
    assert_eq!(reader.drain().numbers(), [1]);
}
