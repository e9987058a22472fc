//! Messages across a bridge: outages, windows, far limits, refusals and retained values.

use crate::harness::*;

fn near(rule: &str, configure: impl FnOnce(&mut Bridge)) -> Hub {
    Hub::new(|config| configure(bridge(config, &[rule])))
}

fn near_v5(rule: &str) -> Hub {
    near(rule, |bridge| bridge.protocol_version = Some(V5))
}

fn dead_letters(hub: &Hub) -> Vec<String> {
    hub.subscriber(DEAD_LETTERS, 1).drain().lines()
}

#[test]
fn a_two_way_rule_gives_each_side_one_copy_in_every_version() {
    for version in VERSIONS {
        let far = Hub::far(|_| {});
        let near =
            far.beside("near", |config| bridge(config, &["# both 2 L/ R/"]).protocol_version = Some(version));
        let readers = [&near, &far].map(|hub| hub.subscriber("#", 2));
        for qos in 0..=2 {
            near.publish(msg("L/t", "up").qos(qos));
            far.publish(msg("R/t", "down").qos(qos));
            for (reader, side) in readers.iter().zip(["L", "R"]) {
                assert_eq!(
                    reader.drain().lines(),
                    ["up", "down"].map(|text| format!("{side}/t={text} q{qos}"))
                );
            }
        }
    }
}

#[test]
fn readings_from_the_edge_reach_a_worker_through_every_kind_of_failure() {
    let hub = Hub::far(|config| {
        config.sharing.declared.push(DeclaredGroup { name: "g".into(), filter: "site7/#".into() })
    });
    let edge = hub.beside("near", |config| _ = bridge(config, &[r#"sensor/# out 1 "" site7/"#]));
    let workers = [(); 3].map(|()| hub.subscriber("$share/g/site7/#", 1));
    edge.publish_numbers("sensor/1", 0..30);
    assert_eq!(workers.each_ref().map(|worker| worker.drain().len()), [10; 3]);
    edge.publish_numbers("sensor/1", 30..500);
    workers.iter().for_each(Peer::vanish);
    edge.freeze("far");
    edge.publish_numbers("sensor/1", 500..1000);
    edge.crash_and_start();
    hub.crash_and_start();
    edge.mend("far");
    let mut numbers = sorted(hub.subscriber("$share/g/site7/#", 1).drain().numbers());
    numbers.dedup();
    assert!(numbers.ends_with(&list(30..1000)));
}

#[test]
fn an_outage_and_a_crash_lose_nothing_and_keep_the_order() {
    for (was_up, cleansession) in [(true, false), (false, false), (true, true)] {
        let hub = near("t out 1", |bridge| bridge.cleansession = cleansession);
        was_up.then(|| hub.answer().vanish());
        hub.publish_numbers("t", 0..1000);
        hub.wait(3600);
        hub.crash_and_start();
        assert_eq!(hub.answer().drain().numbers(), list(0..1000));
    }
}

#[test]
fn what_is_in_flight_is_sent_again_whether_or_not_the_far_side_remembers() {
    for (is_present, qos) in [(true, 1), (true, 2), (false, 1), (false, 2)] {
        let hub = near("t out 2", |_| {});
        let far = hub.answer();
        hub.publish_all((0..3).map(|number| msg("t", number).qos(qos)));
        let held = far.take();
        far.ack(&held[0]);
        far.vanish();
        let again = hub.call().welcome(is_present, &[]).drain();
        assert_eq!(again.numbers(), [1, 2]);
        assert!(!is_present || again == [1, 2].map(|index| held[index].clone().dup()));
    }
}

#[test]
fn qos_2_crosses_exactly_once_whichever_side_crashes() {
    for (syncs, is_near_crashed) in (0..5).flat_map(|syncs| [(syncs, true), (syncs, false)]) {
        let far = Hub::far(|_| {});
        far.absentee("reader", "t", 2);
        far.cut("far");
        let near = far.beside("near", |config| _ = bridge(config, &["t out 2"]));
        near.publish_all((0..50).map(|number| msg("t", number).qos(2)));
        let victim = if is_near_crashed { &near } else { &far };
        victim.hold_syncs();
        near.mend("far");
        (0..syncs).for_each(|_| victim.sync_once());
        victim.crash_and_start();
        near.wait(10);
        assert_eq!(far.resume("reader").drain().numbers(), list(0..50), "after {syncs} syncs");
    }
}

#[test]
fn half_received_qos_2_is_forgotten_when_the_far_side_has_no_session() {
    let hub = near("t in 2", |_| {});
    let reader = hub.subscriber("t", 0);
    for (number, is_present) in [(1, false), (1, true), (2, false)] {
        let far = hub.call().welcome(is_present, &[]);
        far.send_publish(msg("t", number).qos(2).id(7));
        far.vanish();
    }
    assert_eq!(reader.take().numbers(), [1, 2]);
}

#[test]
fn a_local_clean_session_keeps_nothing_while_the_link_is_down() {
    let hub = near("t out 1", |bridge| bridge.local_cleansession = true);
    let far = hub.answer();
    hub.publish(msg("t", 1));
    far.vanish();
    hub.publish(msg("t", 2));
    let far = hub.answer_again();
    hub.publish(msg("t", 3));
    assert_eq!(far.drain().numbers(), [3]);
}

#[test]
fn qos_0_waits_for_the_link_only_if_asked() {
    for is_queued in [false, true] {
        let hub = Hub::new(|config| {
            config.queue_qos0_messages = is_queued;
            bridge(config, &["t out 1"]);
        });
        hub.publish(msg("t", 1).qos(0));
        assert_eq!(hub.answer().drain().len(), usize::from(is_queued));
    }
}

#[test]
fn the_queue_belongs_to_the_connection_name() {
    let hub = near("t out 1", |_| {});
    hub.publish_numbers("t", 0..3);
    hub.stop();
    hub.reconfigure(|config| config.bridges.clear());
    hub.start();
    hub.stop();
    hub.reconfigure(|config| {
        let moved = bridge(config, &["t out 1"]);
        (moved.remote_clientid, moved.local_clientid, moved.addresses) =
            ("new".into(), "local.new".into(), vec![address("moved")]);
    });
    hub.start();
    assert_eq!(hub.answer().drain().numbers(), [0, 1, 2]);
}

#[test]
fn a_client_cannot_take_over_a_bridges_session() {
    let hub = near("t out 1", |_| {});
    hub.publish(msg("t", 1));
    for login in [hello("local.edge").persistent(), hello("local.edge")] {
        assert_eq!(hub.knock(login).take(), []);
    }
    assert_eq!(hub.answer().drain().numbers(), [1]);
}

#[test]
fn the_window_suits_a_slow_link() {
    for (version, qos, setting, far_limit, window) in [
        (V311, 1, None, None, 100),
        (V311, 2, None, None, 20),
        (V5, 1, None, None, 1024),
        (V5, 2, None, Some(300), 300),
        (V311, 1, Some(7), None, 7),
        (V5, 1, Some(50), Some(10), 10),
    ] {
        let hub = near("t out 2", |bridge| {
            (bridge.protocol_version, bridge.max_inflight_messages) = (Some(version), setting)
        });
        hub.publish_all((0..1100).map(|number| msg("t", number).qos(qos)));
        let limits = list(far_limit.map(|limit| (RECEIVE_MAXIMUM, limit)));
        assert_eq!(hub.call().welcome(false, &limits).take().len(), window);
    }
}

#[test]
fn far_limits_apply_to_what_was_queued_before_they_were_known() {
    let hub = near("# out 2", |bridge| (bridge.protocol_version, bridge.notifications) = (Some(V5), true));
    hub.publish_all(
        (0..50).map(|number| Msg { retain: number % 3 == 0, ..msg(&format!("t/{number}"), number).qos(2) }),
    );
    let far = hub.call().welcome(false, &[(RECEIVE_MAXIMUM, 10), (MAXIMUM_QOS, 1), (RETAIN_AVAILABLE, 0)]);
    let mut messages = far.take();
    assert_eq!(messages.len(), 10, "the state counts too");
    messages.iter().for_each(|message| far.ack(message));
    messages.extend(far.drain());
    assert!(messages.iter().all(|message| message.qos == 1 && !message.retain));
    assert_eq!(messages[1..].numbers(), list(0..50));
}

#[test]
fn a_packet_too_large_for_either_side_becomes_a_dead_letter() {
    for (ours, theirs) in [(Some(100), 1000), (None, 100)] {
        let hub =
            near("t out 1", |bridge| (bridge.protocol_version, bridge.max_packet_size) = (Some(V5), ours));
        hub.publish_all([msg("t", 1).padded(200), msg("t", 2)]);
        assert_eq!(hub.call().welcome(false, &[(MAXIMUM_PACKET_SIZE, theirs)]).drain().numbers(), [2]);
        assert_eq!(dead_letters(&hub), ["$dead/$bridge/up/t=1 q1"]);
    }
}

#[test]
fn aliases_and_properties_cross_in_both_directions() {
    let hub =
        near("# both 1 L/ R/", |bridge| (bridge.protocol_version, bridge.max_topic_alias) = (Some(V5), 2));
    let (far, reader) =
        (hub.call().welcome(false, &[(TOPIC_ALIAS_MAXIMUM, 50)]), hub.subscriber("L/down", 1));
    let tagged = |topic| msg(topic, "").with_value(USER_PROPERTY, Value::Pair("k", "v"));
    hub.publish_all(["L/aaaa", "L/bbbb", "L/cccc", "L/aaaa"].map(tagged));
    let sent = far.drain();
    assert_eq!(sent.topics(), ["R/aaaa", "R/bbbb", "R/cccc", "R/aaaa"]);
    assert_eq!(sent.iter().filter_map(|message| message.property(TOPIC_ALIAS)).max(), Some(2));
    far.offer_all(["R/down", ""].map(|topic| tagged(topic).with(TOPIC_ALIAS, 2).with(SUBSCRIPTION_ID, 1)));
    let received = reader.drain();
    assert_eq!(received.topics(), ["L/down"; 2]);
    assert!(sent.iter().chain(&received).all(|message| message.user_property("k") == Some("v")));
    far.send_publish(msg("R/down", "").with(TOPIC_ALIAS, 3));
    assert_eq!(far.goodbye(), Some(Reason::TOPIC_ALIAS_INVALID));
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
    let hub = near("# out 1", |bridge| bridge.attempt_unsubscribe = false);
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
    let hub = near("t out 1", |_| {});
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
fn retained_messages_stay_retained_in_both_directions() {
    for version in VERSIONS {
        let far = Hub::far(|_| {});
        far.publish(msg("down", "old").retained());
        let near = far.beside("near", |config| {
            bridge(config, &["up out 1", "down in 1"]).protocol_version = Some(version)
        });
        assert_eq!(near.retained("down").payloads(), ["old"]);
        near.publish(msg("up", 1).retained());
        far.publish(msg("down", 2).retained());
        assert_eq!([far.retained("up").numbers(), near.retained("down").numbers()], [[1], [2]]);
    }
}

#[test]
fn the_retained_set_is_sent_only_to_a_far_side_with_no_session() {
    let hub = near(r#"r/# out 1 "" R/"#, |_| {});
    hub.publish_all((0..4).map(|number| msg(&format!("r/{number}"), number).retained()));
    (0..50).for_each(|_| hub.call().vanish());
    for (is_present, wanted) in [(false, 4), (true, 0), (false, 4)] {
        let far = hub.call().welcome(is_present, &[]);
        assert_eq!(
            sorted(far.drain().lines()),
            list((0..wanted).map(|number| format!("R/r/{number}={number} q1 retain")))
        );
        far.vanish();
    }
}

#[test]
fn a_retained_publish_is_queued_even_at_qos_0() {
    let hub = near("r/# out 0", |_| {});
    hub.answer().vanish();
    hub.publish_all([
        msg("r/1", 1).qos(0).retained(),
        msg("r/2", 2).qos(0),
        msg("r/3", "").qos(0).retained(),
    ]);
    hub.stop_and_start();
    assert_eq!(hub.answer_again().drain().lines(), ["r/1=1 q0 retain", "r/3= q0 retain"]);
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
fn two_bridges_share_a_far_group_under_their_own_prefixes() {
    for version in [V311, V5] {
        let far = Hub::far(|_| {});
        let readers = ["a", "b"].map(|site| {
            let near = far.beside(site, |config| {
                let bridge = bridge(config, &[&format!("t/# in 1 {site}/ $share/g/R/")]);
                (bridge.remote_clientid, bridge.protocol_version) = (site.into(), Some(version));
            });
            near.subscriber("#", 1)
        });
        far.publish_numbers("R/t/x", 0..10);
        let [a, b] = readers.map(|reader| reader.drain());
        assert_eq!((a.topics(), b.topics()), (vec!["a/t/x"; 5], vec!["b/t/x"; 5]));
        assert_eq!(sorted([a, b].concat().numbers()), list(0..10));
    }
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
fn a_value_retained_during_an_outage_ends_up_on_both_sides() {
    let far = Hub::far(|_| {});
    let near = far.beside("near", |config| _ = bridge(config, &["t both 1"]));
    near.publish(msg("t", "old").retained());
    near.cut("far");
    near.publish(msg("t", "new").retained());
    near.mend("far");
    assert_eq!([&near, &far].map(|hub| hub.retained("t").payloads().concat()), ["new", "new"]);
}
