//! Messages that the far side of a bridge refuses or hangs up on.

use crate::harness::*;

fn near_v5(rule: &str) -> Hub {
    Hub::bridged(&[rule], |bridge| bridge.protocol_version = Some(V5))
}

fn dead_letters(hub: &Hub) -> Vec<String> {
    hub.subscriber(DEAD_LETTERS, 1).drain().lines()
}

#[test]
fn a_packet_too_large_for_either_side_becomes_a_dead_letter() {
    for (ours, theirs) in [(Some(100), 1000), (None, 100)] {
        let hub = Hub::bridged(&["t out 1"], |bridge| {
            (bridge.protocol_version, bridge.max_packet_size) = (Some(V5), ours)
        });
        hub.publish_all([msg("t", 1).padded(200), msg("t", 2)]);
        assert_eq!(hub.call().welcome(false, &[(MAXIMUM_PACKET_SIZE, theirs)]).drain().numbers(), [2]);
        assert_eq!(dead_letters(&hub), ["$dead/$bridge/up/t=1 q1"]);
    }
}

#[test]
fn a_refused_message_is_kept_and_sent_anew_after_a_pause() {
    for qos in [1, 2] {
        let hub = near_v5("t out 2");
        let far = hub.answer();
        far.drain();
        hub.publish_all((0..3).map(|number| msg("t", number).qos(qos)));
        far.take().iter().for_each(|message| far.refuse(message, Reason::QUOTA_EXCEEDED));
        assert!(far.take().is_empty() && hub.logged(&["up", "quota exceeded"]) > 0);
        for _ in 0..20 {
            let again = far.await_one();
            assert!(!again.dup);
            far.refuse(&again, Reason::QUOTA_EXCEEDED);
        }
        hub.crash_and_start();
        assert_eq!(
            sorted(hub.answer_again().drain().numbers()),
            [0, 1, 2],
            "nothing else got through, so none is to blame"
        );
    }
}

#[test]
fn a_final_refusal_makes_a_dead_letter_at_once() {
    for reason in [Reason::TOPIC_INVALID, Reason::PAYLOAD_FORMAT_INVALID] {
        let hub = near_v5(r#"t out 1 "" R/"#);
        let far = hub.answer();
        far.drain();
        hub.publish(msg("t", 1));
        far.refuse(&far.one(), reason);
        hub.wait(600);
        assert_eq!((far.take(), dead_letters(&hub)), (vec![], vec!["$dead/$bridge/up/t=1 q1".into()]));
    }
}

#[test]
fn a_message_refused_five_times_while_others_pass_becomes_a_dead_letter() {
    for window in [1, 100] {
        let hub = near_v5("# out 1");
        let (far, mut refusals) = (hub.call().welcome(false, &[(RECEIVE_MAXIMUM, window)]), 0);
        far.drain();
        hub.publish(msg("denied", "x"));
        for number in 0..400 {
            hub.publish(msg("allowed", number));
            for message in far.take() {
                let is_denied = message.topic == "denied";
                refusals += usize::from(is_denied);
                far.refuse(&message, if is_denied { Reason::NOT_AUTHORIZED } else { Reason::SUCCESS });
            }
            hub.wait(1);
        }
        assert_eq!((refusals, dead_letters(&hub)), (5, vec!["$dead/$bridge/up/denied=x q1".into()]));
    }
}

#[test]
fn a_topic_that_the_far_side_hangs_up_on_cannot_jam_the_link() {
    let hub = Hub::bridged(&["# out 1"], |bridge| bridge.attempt_unsubscribe = false);
    hub.publish_all((0..200).map(|number| msg(if number == 3 { "bad.topic" } else { "good" }, number)));
    let (mut arrived, mut next) = (Vec::new(), 200);
    'links: for _ in 0..30 {
        let far = hub.answer_again();
        for _ in 0..100 {
            hub.publish(msg("good", next));
            next += 1;
            for message in far.take() {
                if message.topic == "bad.topic" {
                    far.vanish();
                    continue 'links;
                }
                far.ack(&message);
                arrived.push(message);
            }
            hub.wait(1);
        }
        break;
    }
    assert_eq!(sorted(arrived.numbers()), list((0..next).filter(|&number| number != 3)));
    assert_eq!(dead_letters(&hub), ["$dead/$bridge/up/bad.topic=3 q1"]);
}

#[test]
fn a_link_that_keeps_breaking_sends_one_at_a_time_and_blames_no_message() {
    let hub = Hub::bridged(&["t out 1"], |_| {});
    hub.publish_numbers("t", 0..50);
    for attempt in 0..30 {
        let far = hub.answer_again();
        assert_eq!(far.take().len(), if attempt < 2 { 50 } else { 1 });
        far.vanish();
    }
    let far = hub.answer_again();
    let mut arrived = far.take();
    far.ack(&arrived[0]);
    for _ in 0..300 {
        arrived.extend(far.drain());
        hub.wait(1);
    }
    assert_eq!((sorted(arrived.numbers()), dead_letters(&hub)), (list(0..50), vec![]));
    hub.publish_numbers("t", 0..50);
    assert_eq!(far.take().len(), 50, "the window is back");
}

#[test]
fn a_full_hub_pushes_back_and_the_edge_loses_nothing() {
    for version in [V311, V5] {
        let hub = Hub::far(|config| {
            declare_jobs(config);
            config.sharing.defaults.max_queued_bytes = 20 * KIB as u64;
        });
        let edge =
            hub.beside("near", |config| bridge(config, &["jobs/# out 1"]).protocol_version = Some(version));
        edge.publish_all(bulk("jobs/a", 60, KIB));
        edge.wait(3600);
        let (worker, mut done) = (hub.subscriber(JOBS, 1), Vec::new());
        for _ in 0..600 {
            done.extend(worker.drain());
            edge.wait(1);
        }
        assert_eq!((sorted(done.numbers()), dead_letters(&edge)), (list(0..60), vec![]), "{version:?}");
    }
}

#[test]
fn a_hub_that_stays_full_for_long_makes_no_dead_letters_at_the_edge() {
    for version in [V5, V311] {
        let hub = Hub::far(|config| config.sharing.defaults.max_queued_bytes = 20 * KIB as u64);
        let edge =
            hub.beside("near", |config| bridge(config, &["jobs/# out 1"]).protocol_version = Some(version));
        let (worker, mut done) =
            (hub.connect(hello("slow").with(RECEIVE_MAXIMUM, 1)).subscribe(JOBS, 1), Vec::new());
        edge.publish_all(bulk("jobs/a", 100, KIB));
        for _ in 0..400 {
            done.extend(worker.take().into_iter().inspect(|message| worker.ack(message)));
            edge.wait(10);
        }
        assert_eq!((dead_letters(&edge), sorted(done.numbers())), (vec![], list(0..100)), "{version:?}");
    }
}

#[test]
fn a_large_message_that_is_refused_does_not_use_up_the_window() {
    let hub = Hub::new(|config| {
        config.limits.max_inflight_bytes = Some(100);
        bridge(config, &["t out 1"]).protocol_version = Some(V5);
    });
    let far = hub.answer();
    hub.publish(msg("t", 1).padded(KIB));
    far.refuse(&far.one(), Reason::NOT_AUTHORIZED);
    hub.publish(msg("t", 2));
    assert_eq!(far.take().numbers(), [2]);
}

#[test]
fn a_long_run_of_refused_messages_does_not_hold_up_those_behind_it() {
    let hub = near_v5("# out 1");
    let (far, mut arrived) = (hub.call().welcome(false, &[(RECEIVE_MAXIMUM, 10)]), Vec::new());
    hub.publish_numbers("full", 0..105);
    hub.publish_numbers("open", 105..110);
    for _ in 0..600 {
        for message in far.take() {
            let is_full = message.topic == "full";
            far.refuse(&message, if is_full { Reason::QUOTA_EXCEEDED } else { Reason::SUCCESS });
            arrived.extend((!is_full).then_some(message));
        }
        hub.wait(1);
    }
    assert_eq!(arrived.numbers(), list(105..110));
    hub.crash_and_start();
    assert_eq!(sorted(hub.answer_again().drain().numbers()), list(0..105));
}

#[test]
fn refusals_in_the_widest_window_leave_packet_identifiers_over() {
    let hub = Hub::bridged(&["t out 1"], |bridge| {
        (bridge.protocol_version, bridge.max_inflight_messages) = (Some(V5), Some(u16::MAX))
    });
    let far = hub.answer();
    hub.publish_numbers("t", 0..66_000);
    let sent = far.take();
    sent[..1000].iter().for_each(|message| far.write(nack(PubAck, message.id, Reason::QUOTA_EXCEEDED)));
    hub.wait(0);
    assert_eq!((sent.len(), far.take().len()), (65_000, 0));
}

#[test]
fn a_bridge_in_a_local_group_keeps_what_a_full_hub_refuses() {
    for qos in [1, 2] {
        let hub = Hub::far(|config| config.sharing.defaults.max_queued_bytes = 20 * KIB as u64);
        let edge = hub.beside("near", |config| {
            let bridge = bridge(config, &["$share/up/jobs/# out 2"]);
            (bridge.protocol_version, bridge.max_inflight_messages) = (Some(V5), Some(10));
        });
        let (worker, mut done) = (hub.subscriber(JOBS, 1), Vec::new());
        edge.publish_all(bulk("jobs/a", 200, KIB).map(|message| message.qos(qos)));
        for round in 0..150 {
            edge.wait(60);
            if round == 10 {
                edge.cut("far");
                edge.mend("far");
            } else if round == 20 {
                edge.crash_and_start();
            } else if round > 40 {
                done.extend(worker.drain());
            }
        }
        assert_eq!((dead_letters(&edge), sorted(done.numbers())), (vec![], list(0..200)));
    }
}
