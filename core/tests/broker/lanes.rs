//! A bridge's lanes: what goes first, what goes slowly, and what is let go.

use hikyaku_core::config::{BacklogPolicy, Lane, LaneSettings, Lanes, RateLimit};

use crate::harness::*;

const INTERRUPTIONS: [fn(&Hub); 3] = [|_| {}, Hub::crash_and_start, Hub::stop_and_start];

/// Declares a lane for the topics under its name.
fn lane<'a>(bridge: &'a mut Bridge, name: &str) -> &'a mut Lane {
    let lanes = &mut bridge.lanes;
    lanes.filters.push((format!("{name}/#"), lanes.named.len()));
    lanes.named.push(Lane { name: name.into(), ..Lane::default() });
    lanes.named.last_mut().unwrap()
}

fn edge(configure: impl FnOnce(&mut Bridge)) -> Hub {
    Hub::bridged(&["# out 2"], configure)
}

fn with_lane(configure: impl FnOnce(&mut Lane)) -> Hub {
    edge(|bridge| configure(lane(bridge, "a")))
}

/// All that crosses in a minute.
fn crossed(hub: &Hub) -> Vec<Msg> {
    let mut remote = Remote::new(hub);
    remote.serve(60, take_all);
    remote.taken
}

#[test]
fn higher_lanes_go_first_and_equal_ones_take_turns() {
    let hub = edge(|bridge| {
        for (name, priority) in [("low", -1), ("a", 0), ("high", 1)] {
            lane(bridge, name).settings.priority = priority;
        }
    });
    for topic in ["low/t", "a/t", "own", "high/t"] {
        hub.publish_numbers(topic, 0..2);
    }
    let taken = crossed(&hub);
    let topics = taken.topics();
    assert_eq!((&topics[..2], &topics[6..]), (&["high/t"; 2][..], &["low/t"; 2][..]));
    assert!(topics[2..6].windows(2).all(|pair| pair[0] != pair[1]), "{topics:?}");
    assert_eq!(taken.numbers(), [0, 1, 0, 0, 1, 1, 0, 1]);
}

#[test]
fn lanes_are_stored_with_their_order() {
    for (interruption, qos) in INTERRUPTIONS.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
        let hub = with_lane(|lane| lane.settings.priority = 1);
        hub.publish_all((0..600).map(|n| msg(["own", "a/t"][n % 2], n).qos(qos).padded(KIB)));
        interruption(&hub);
        let mut remote = Remote::new(&hub);
        remote.serve(60, take_all);
        assert_eq!(remote.numbers("a/t"), list((1..600).step_by(2)));
        assert_eq!(remote.numbers("own"), list((0..600).step_by(2)));
        assert_eq!(remote.taken[0].topic, "a/t");
        assert_eq!(hub.stored_messages(), 0);
    }
}

#[test]
fn little_is_in_flight_on_a_new_link_so_an_alarm_is_next() {
    let hub = with_lane(|lane| lane.settings.priority = 1);
    hub.publish_all(bulk("own", 1000, 200));
    let link = hub.answer();
    let first = link.take();
    assert!((8..=14).contains(&first.len()), "{}", first.len());
    hub.publish(msg("a/fire", 0));
    link.ack(&first[0]);
    assert_eq!(link.take()[0].topic, "a/fire");
}

#[test]
fn the_window_opens_on_a_link_that_keeps_up() {
    let millis = |hub: Hub| {
        hub.publish_all(bulk("own", 20_000, 200));
        Remote::new(&hub).serve_until(20_000, 600, take_all)
    };
    let (plain, with_lanes) = (millis(edge(|_| {})), millis(with_lane(|_| {})));
    assert!(with_lanes <= plain + 500, "{with_lanes} ms against {plain} ms");
}

#[test]
fn live_messages_pass_the_backlog_and_each_keeps_its_own_order() {
    let hub = edge(|bridge| bridge.lanes.own.backlog = BacklogPolicy::LiveFirst);
    hub.publish_all(bulk("t", 100, 200));
    let link = hub.answer();
    let first = link.take();
    hub.publish_numbers("t", 100..103);
    first.iter().for_each(|message| link.ack(message));
    let expected = (100..103).chain(first.len()..100);
    assert_eq!(link.drain().numbers(), list(expected));
}

#[test]
fn a_backlog_does_not_undo_a_live_retained_value() {
    let hub = Hub::remote(|_| {});
    let edge = hub.beside("local", |config| {
        bridge(config, &["t out 1"]).lanes.own.backlog = BacklogPolicy::LiveFirst;
        config.bridges[0].lanes.rate_limit.messages = Some(1);
    });
    edge.cut("remote");
    edge.publish_all((0..100).map(|number| msg("t", number).retained()));
    edge.mend("remote");
    edge.wait(60);
    assert!(edge.status().bridges[0].backlog.messages > 0);
    edge.publish(msg("t", 100).retained());
    edge.wait(200);
    assert_eq!((hub.retained("t").numbers(), edge.status().bridges[0].backlog.messages), (vec![100], 0));
}

#[test]
fn latest_only_keeps_one_message_of_each_topic_in_memory_and_in_the_store() {
    for interruption in INTERRUPTIONS {
        let hub = with_lane(|lane| lane.settings.backlog = BacklogPolicy::LatestOnly);
        let round = |round: usize| hub.publish_all((0..50).map(|n| msg(&format!("a/{n}"), round * 50 + n)));
        (10..12).for_each(round);
        let memory = hub.memory();
        interruption(&hub);
        (12..20).for_each(round);
        let backlog = hub.status().bridges[0].backlog.messages;
        assert!(backlog == 50 && hub.memory() <= memory + KIB, "{backlog}, {memory} to {}", hub.memory());
        interruption(&hub);
        assert_eq!(crossed(&hub).numbers(), list(950..1000));
    }
}

#[test]
fn latest_only_replaces_nothing_with_a_message_that_promises_less() {
    let hub = Hub::new(|config| {
        config.queue_qos0_messages = true;
        bridge(config, &["# out 1"]).lanes.own.backlog = BacklogPolicy::LatestOnly;
    });
    hub.publish_all([msg("t", 0), msg("t", 1).retained(), msg("t", 2), msg("t", 3), msg("t", 4).qos(0)]);
    assert_eq!(hub.lost(Loss::Superseded), 2);
    assert_eq!(crossed(&hub).lines(), ["t=1 q1 retain", "t=3 q1", "t=4 q0"]);
}

#[test]
fn latest_only_also_holds_for_a_parked_topic() {
    let hub = edge(|bridge| bridge.lanes.own.backlog = BacklogPolicy::LatestOnly);
    let mut remote = Remote::new(&hub);
    for number in 0..100 {
        hub.publish_all([msg("bad", number), msg("good", number)]);
        remote.serve(1, on_bad(Answer::Refuse(Reason::QUOTA_EXCEEDED)));
    }
    assert_eq!((remote.numbers("good").len(), hub.status().bridges[0].backlog.messages), (100, 2));
    remote.serve(600, take_all);
    assert_eq!(remote.numbers("bad"), [0, 99]);
}

#[test]
fn old_messages_are_dropped_and_counted_but_not_the_retained_value() {
    for interruption in INTERRUPTIONS {
        let hub = with_lane(|lane| lane.settings.max_age = Some(secs(90)));
        hub.publish_all([msg("a/t", 0), msg("a/r", 1).retained(), msg("a/r", 2).retained(), msg("own", 3)]);
        hub.wait(100);
        hub.publish(msg("a/t", 4));
        assert!(hub.lost(Loss::TooOld) >= 2 && hub.status().bridges[0].lanes[1].dropped >= 2);
        interruption(&hub);
        assert_eq!(sorted(crossed(&hub).numbers()), [2, 3, 4]);
    }
}

#[test]
fn a_lanes_rate_is_within_the_bridges_and_leaves_it_the_rest() {
    let by_count = |most| RateLimit { messages: Some(most), bytes: None };
    let by_size = |most: u32| RateLimit { messages: None, bytes: Some(u64::from(most) * 1010) };
    for limit in [by_count, by_size] {
        let hub = edge(|bridge| {
            bridge.lanes.rate_limit = limit(10);
            *lane(bridge, "a") = Lane {
                name: "a".into(),
                rate_limit: limit(2),
                settings: LaneSettings { priority: 1, ..LaneSettings::default() },
                ..Lane::default()
            };
        });
        hub.publish_all(bulk("a/t", 500, 1000).chain(bulk("own", 500, 1000)));
        let mut remote = Remote::new(&hub);
        remote.serve(30, take_all);
        let (lane, all) = (remote.numbers("a/t").len(), remote.taken.len());
        assert!((50..=61).contains(&lane) && (290..=303).contains(&all), "{lane} of {all}");
    }
}

#[test]
fn a_rate_limit_also_holds_for_qos_0() {
    let hub = edge(|bridge| bridge.lanes.rate_limit.messages = Some(10));
    let link = hub.answer();
    hub.publish_all(bulk("t", 100, 10).map(|message| message.qos(0)));
    hub.wait(2);
    assert!((20..=22).contains(&link.take().len()));
}

#[test]
fn a_full_lane_holds_up_only_its_own_publishers() {
    let hub = with_lane(|lane| lane.max_queued_bytes = Some(room_for(10)));
    assert_eq!((hub.fill("a/full", 20), hub.fill("others", 20)), (10, 20));

    let hub = edge(|bridge| {
        bridge.max_queued_bytes = Some(room_for(80));
        lane(bridge, "a");
    });
    assert_eq!((hub.fill("others", 100), hub.fill("a/fire", 1)), (70, 1));
}

#[test]
fn a_lane_that_drops_its_oldest_drops_nothing_of_another() {
    let hub = with_lane(|lane| {
        (lane.max_queued_bytes, lane.queue_full) = (Some(room_for(10)), Some(WhenFull::DropOldest))
    });
    assert_eq!((hub.fill("others", 5), hub.fill("a/full", 30)), (5, 30));
    let mut remote = Remote::new(&hub);
    remote.serve(60, take_all);
    assert_eq!((remote.numbers("others"), remote.numbers("a/full")), (list(0..5), list(20..30)));
}

#[test]
fn after_a_reload_moves_a_topic_its_older_messages_go_first() {
    let changes: [fn(&mut Bridge); 4] = [
        |bridge| bridge.lanes = Lanes::default(),
        |bridge| bridge.lanes.filters[0].0 = "other/#".into(),
        |bridge| bridge.lanes.named[0].name = "renamed".into(),
        |bridge| {
            lane(bridge, "a/t").settings.priority = 9;
            bridge.lanes.filters.reverse();
        },
    ];
    for (change, interruption) in changes.into_iter().flat_map(|change| INTERRUPTIONS.map(|it| (change, it)))
    {
        let hub = with_lane(|lane| lane.settings.priority = -1);
        hub.publish_all(bulk("a/t", 300, KIB));
        hub.reconfigure(|config| change(&mut config.bridges[0]));
        hub.publish_numbers("a/t", 300..400);
        interruption(&hub);
        assert_eq!(crossed(&hub).numbers(), list(0..400));
        assert_eq!(hub.stored_messages(), 0);
    }
}

#[test]
fn a_lazy_bridge_dials_for_a_retained_value_that_has_grown_too_old() {
    let hub = edge(|bridge| (bridge.start_type, bridge.lanes.own.max_age) = (StartType::Lazy, Some(secs(5))));
    hub.publish(msg("t", 1).retained());
    hub.wait(10);
    hub.publish(msg("u", 2));
    assert_eq!(crossed(&hub).lines(), ["u=2 q1", "t=1 q1 retain"]);
}

#[test]
fn a_moved_topic_keeps_its_order_if_a_crash_catches_it_in_flight() {
    let hub = edge(|_| {});
    hub.publish(msg("a/t", 0));
    hub.reconfigure(|config| lane(&mut config.bridges[0], "a").settings.priority = 1);
    hub.publish(msg("a/t", 1));
    assert_eq!(hub.answer().take().numbers(), [0, 1]);
    hub.publish(msg("a/t", 2));
    hub.crash_and_start();
    assert_eq!(crossed(&hub).numbers(), [0, 1, 2]);
}

#[test]
fn a_reload_holds_back_only_the_topics_that_it_moves() {
    for interruption in INTERRUPTIONS {
        let hub = edge(|bridge| {
            lane(bridge, "slow").rate_limit.messages = Some(1);
            lane(bridge, "a").settings.priority = 1;
        });
        hub.publish_numbers("slow/t", 0..100);
        hub.reconfigure(|config| {
            let lanes = &mut config.bridges[0].lanes;
            lanes.filters.push(("never".into(), 1));
            lanes.named[0].name = "renamed".into();
        });
        interruption(&hub);
        hub.publish(msg("a/fire", 0));
        let taken = crossed(&hub);
        assert_eq!(taken[0].topic, "a/fire");
        assert!(taken.len() < 65, "the renamed lane has lost its limit");
    }
}

#[test]
fn a_queued_message_has_the_age_limit_of_its_topics_present_lane() {
    let hub = with_lane(|lane| lane.settings.max_age = Some(secs(10)));
    hub.publish_all([msg("a/t", 0), msg("b/t", 1)]);
    hub.reconfigure(|config| config.bridges[0].lanes.filters[0].0 = "b/#".into());
    hub.wait(20);
    assert_eq!(crossed(&hub).numbers(), [0]);
}

#[test]
fn a_new_rate_limit_starts_afresh() {
    let hub = edge(|bridge| bridge.lanes.rate_limit.bytes = Some(10));
    hub.publish_all(bulk("t", 2, 10 * KIB));
    let link = hub.answer();
    assert_eq!(link.drain().numbers(), [0]);
    hub.reconfigure(|config| config.bridges[0].lanes.rate_limit.bytes = Some(1 << 20));
    assert_eq!(link.drain().numbers(), [1]);
}

#[test]
fn what_a_dead_link_has_left_is_no_longer_live() {
    for interruption in INTERRUPTIONS {
        let hub = edge(|bridge| bridge.lanes.own.backlog = BacklogPolicy::LiveFirst);
        let dead = hub.answer();
        hub.publish_all(bulk("t", 600, KIB));
        dead.vanish();
        interruption(&hub);
        hub.publish_numbers("t", 600..700);
        let link = hub.answer_again();
        hub.publish(msg("t", 700));
        let mut numbers = link.drain().numbers();
        assert!(numbers[..5].contains(&700), "{numbers:?}");
        numbers.retain(|number| *number < 700);
        assert_eq!(numbers, list(0..700));
    }
}

#[test]
fn the_window_opens_again_on_a_path_that_has_become_longer() {
    let hub = with_lane(|_| {});
    hub.publish_all(bulk("own", 3000, 200));
    let link = hub.call().welcome(false, &[(RECEIVE_MAXIMUM, 100)]);
    link.answer_requests();
    let round = |millis| {
        let messages = link.take();
        hub.wait_millis(millis);
        messages.iter().for_each(|message| link.ack(message));
        messages.len()
    };
    let (short, long) = ([50; 8].map(round), [1000; 20].map(round));
    assert!(short[7] > 90 && long[19] > 90, "{short:?} {long:?}");
}

#[test]
fn a_reload_changes_priorities_without_ending_the_link() {
    let hub = with_lane(|lane| lane.settings.priority = -1);
    hub.publish_all(bulk("own", 100, 200).chain([msg("a/t", 0)]));
    let link = hub.answer();
    let first = link.take();
    hub.reconfigure(|config| config.bridges[0].lanes.named[0].settings.priority = 1);
    link.ack(&first[0]);
    assert_eq!(link.take()[0].topic, "a/t");
}

#[test]
fn the_retained_set_leaves_out_a_value_that_is_queued() {
    let hub = with_lane(|_| {});
    hub.publish_all([msg("a/t", 0).retained(), msg("a/t", 1)]);
    assert_eq!(crossed(&hub).lines(), ["a/t=0 q1 retain", "a/t=1 q1"]);
}

#[test]
fn lost_sessions_do_not_pile_up_copies_of_the_retained_set() {
    let hub = with_lane(|_| {});
    hub.publish_all([msg("a/t", 1).retained(), msg("own", 2).retained()]);
    let remote = hub.answer();
    assert_eq!(remote.drain().len(), 2);
    remote.vanish();
    (0..5).for_each(|_| hub.answer().vanish());
    assert_eq!(sorted(hub.answer().drain().numbers()), [1, 2]);
}

#[test]
fn a_retained_value_that_waits_in_a_lane_gets_the_name_of_a_new_rule() {
    for rule in ["a/# out 1", "a/# both 1"] {
        let hub = Hub::bridged(&[rule], |bridge| _ = lane(bridge, "a"));
        hub.publish(msg("a/t", 1).retained());
        hub.call().vanish();
        hub.reconfigure(|config| config.bridges[0].rules.push(r#"a/# out 1 "" mirror/"#.parse().unwrap()));
        assert!(crossed(&hub).iter().any(|it| it.topic == "mirror/a/t"), "{rule}");
    }
}

#[test]
fn a_retained_set_with_two_names_fits_through_a_small_queue_that_drops_its_oldest() {
    for has_lane in [false, true] {
        let hub = Hub::default();
        hub.publish_all((0..300).map(|number| msg(&format!("r/{number}"), number).padded(KIB).retained()));
        hub.reconfigure(|config| {
            let bridge = bridge(config, &["r/# both 1", r#"r/# out 1 "" mirror/"#]);
            (bridge.max_queued_bytes, bridge.queue_full) = (Some(50_000), WhenFull::DropOldest);
            bridge.max_inflight_messages = Some(5);
            if has_lane {
                lane(bridge, "a");
            }
        });
        let mut remote = Remote::new(&hub);
        remote.serve(200, take_all);
        assert_eq!((remote.taken.len(), hub.lost(Loss::Oldest)), (600, 0));
    }
}

#[test]
fn so_do_values_whose_copies_are_larger_than_that_queue() {
    for has_lane in [false, true] {
        let hub = Hub::bridged(&["r/# out 1", r#"r/# out 1 "" mirror/"#], |bridge| {
            (bridge.max_queued_bytes, bridge.queue_full) = (Some(50_000), WhenFull::DropOldest);
            bridge.max_inflight_messages = Some(1);
            if has_lane {
                lane(bridge, "a");
            }
        });
        hub.publish_all((0..3).map(|number| msg(&format!("r/{number}"), number).padded(30 * KIB).retained()));
        let mut remote = Remote::new(&hub);
        remote.serve_until(100, 200, take_all);
        assert_eq!(
            sorted(remote.taken.topics()),
            ["mirror/r/0", "mirror/r/1", "mirror/r/2", "r/0", "r/1", "r/2"]
        );
    }
}

#[test]
fn such_a_value_is_tried_with_a_back_off_when_one_of_its_names_is_refused() {
    let hub = Hub::bridged(&["bad out 1", r#"bad out 1 "" mirror/"#], |bridge| {
        (bridge.max_queued_bytes, bridge.queue_full) = (Some(50_000), WhenFull::DropOldest);
        bridge.max_inflight_messages = Some(1);
    });
    hub.publish(msg("bad", 1).padded(30 * KIB).retained());
    let mut remote = Remote::new(&hub);
    remote.serve_until(100, 60, on_bad(Answer::Refuse(Reason::NOT_AUTHORIZED)));
    assert_eq!((remote.taken.topics(), hub.lost(Loss::Oldest)), (vec!["mirror/bad"], 0));
}

#[test]
fn the_retained_set_uses_its_topics_lanes() {
    let hub = Hub::new(|_| {});
    hub.publish_all(
        (0..200).map(|n| msg(&format!("{}/{n}", ["a", "0"][n.min(1)]), n).padded(200).retained()),
    );
    hub.reconfigure(|config| lane(bridge(config, &["# out 1"]), "a").settings.priority = 1);
    let taken = crossed(&hub);
    assert_eq!((taken[0].topic.as_str(), sorted(taken.numbers())), ("a/0", list(0..200)));
}

#[test]
fn a_lazy_bridge_counts_its_lanes_and_a_removed_one_keeps_them() {
    let hub = edge(|bridge| {
        (bridge.start_type, bridge.threshold) = (StartType::Lazy, 3);
        lane(bridge, "a");
    });
    hub.publish_numbers("a/t", 0..2);
    assert!(hub.dials().is_empty());
    let mut bridges = Vec::new();
    hub.reconfigure(|config| bridges = std::mem::take(&mut config.bridges));
    hub.crash_and_start();
    hub.reconfigure(|config| config.bridges = bridges);
    hub.publish(msg("a/t", 2));
    assert_eq!(crossed(&hub).numbers(), [0, 1, 2]);
}
