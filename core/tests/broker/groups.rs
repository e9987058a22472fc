//! Shared subscriptions: who gets a message, and what happens when a member fails.

use crate::harness::*;

fn member(hub: &Hub, login: Hello) -> Peer {
    hub.connect(login).subscribe(JOBS, 1)
}

#[test]
fn members_of_every_version_take_turns() {
    for qos in 0..=2 {
        let hub = Hub::default();
        let workers = VERSIONS
            .map(|version| hub.connect(hello(&format!("{version:?}")).version(version)).subscribe(JOBS, 2));
        hub.publish_all((0..30).map(|number| msg("jobs/a", number).qos(qos)));
        let shares = sorted(list(workers.iter().map(|worker| worker.drain().numbers())));
        assert_eq!(shares, [0, 1, 2].map(|first| list((first..30).step_by(3))));
    }
}

#[test]
fn turns_stay_even_when_every_publisher_sends_one() {
    let hub = Hub::default();
    let (workers, mut counts) = (members::<3>(&hub), [0; 3]);
    for number in 0..90 {
        hub.publish(msg("jobs/a", number));
        workers.iter().zip(&mut counts).for_each(|(worker, count)| *count += worker.drain().len());
    }
    assert_eq!(counts, [30; 3]);
}

#[test]
fn each_group_and_each_plain_subscriber_gets_its_own_copy() {
    let hub = Hub::default();
    let plain = hub.subscriber("jobs/#", 1);
    let pairs = [JOBS, "$share/g/jobs/a", "$share/h/jobs/#"]
        .map(|filter| [(); 2].map(|()| hub.subscriber(filter, 1)));
    let both =
        hub.subscriber("jobs/a", 1).subscribe("$share/own/jobs/a", 1).subscribe("$share/own/jobs/a", 1);
    hub.publish_numbers("jobs/a", 0..10);
    assert_eq!(pairs.map(|pair| pair.map(|worker| worker.drain().len())), [[5; 2]; 3]);
    assert_eq!((plain.drain().len(), both.drain().len()), (10, 20));
}

#[test]
fn each_member_gets_the_qos_that_it_was_granted() {
    let hub = Hub::default();
    let workers = [0, 1, 2].map(|qos| hub.subscriber(JOBS, qos));
    hub.publish_all((0..3).map(|number| msg("jobs/a", number).qos(2)));
    assert_eq!(workers.map(|worker| worker.one().qos), [0, 1, 2]);
}

#[test]
fn the_rest_take_over_from_members_that_go() {
    let hub = Hub::default();
    hub.absentee("away", JOBS, 1);
    let [stays, crashes, leaves, resigns] = members(&hub);
    crashes.vanish();
    leaves.leave();
    resigns.unsubscribe(&[JOBS]);
    hub.publish_numbers("jobs/a", 0..100);
    assert_eq!(stays.drain().numbers(), list(0..100));
    hub.resume("away").expect_nothing();
    resigns.expect_nothing();
}

#[test]
fn qos_0_is_neither_kept_nor_retried() {
    let hub = Hub::new(declare_jobs);
    hub.publish(msg("jobs/a", 0).qos(0));
    let [failing] = members(&hub);
    hub.publish(msg("jobs/a", 1).qos(0));
    let [other] = members(&hub);
    failing.vanish();
    assert_eq!((failing.take().numbers(), other.take()), (vec![1], vec![]));
}

#[test]
fn qos_0_passes_over_a_member_that_has_no_room() {
    let hub = Hub::new(|config| config.limits.max_qos0_bytes = 100 * KIB);
    let [stalled, prompt] = members(&hub);
    stalled.stall();
    hub.publish_all(bulk("jobs/a", 2000, KIB).map(|message| message.qos(0)));
    stalled.unstall();
    let (few, many) = (stalled.take().len(), prompt.take().len());
    assert!(few < 700 && few + many == 2000, "{few} and {many}");
}

#[test]
fn unacknowledged_messages_move_to_another_member_with_its_identifier() {
    for login in [hello("failing"), hello("failing").persistent()] {
        let hub = Hub::default();
        let failing = hub.connect(login.clone()).subscribe_as(1, JOBS, 1);
        hub.publish_numbers("jobs/a", 0..5);
        let other = hub.client().subscribe_as(2, JOBS, 1);
        failing.vanish();
        for (messages, identifier) in [(failing.take(), 1), (other.drain(), 2)] {
            assert_eq!(messages.numbers(), list(0..5));
            assert!(messages.iter().all(|message| message.property(SUBSCRIPTION_ID) == Some(identifier)));
        }
        hub.connect(login).expect_nothing();
    }
}

#[test]
fn a_takeover_sends_each_held_message_again_once() {
    let hub = Hub::default();
    member(&hub, hello("a").persistent());
    hub.publish_numbers("jobs/a", 0..5);
    let [other] = members(&hub);
    let heir = hub.resume("a");
    assert_eq!(sorted([heir.drain(), other.drain()].concat().numbers()), list(0..5));
}

#[test]
fn returned_messages_go_to_the_front_in_order() {
    let hub = Hub::new(declare_jobs);
    let workers = members::<2>(&hub);
    hub.publish_numbers("jobs/a", 0..100);
    workers.iter().for_each(Peer::vanish);
    assert_eq!(hub.subscriber(JOBS, 1).drain().numbers(), list(0..100));
}

#[test]
fn a_member_that_unsubscribes_may_still_finish_or_fail_what_it_holds() {
    let hub = Hub::default();
    let [leaving] = members(&hub);
    hub.publish_numbers("jobs/a", 0..2);
    let [other] = members(&hub);
    leaving.unsubscribe(&[JOBS]);
    leaving.ack(&leaving.take()[0]);
    other.expect_nothing();
    leaving.vanish();
    assert_eq!(other.drain().numbers(), [1]);
}

#[test]
fn a_new_member_gets_no_retained_messages() {
    let hub = Hub::default();
    hub.publish(msg("jobs/a", 1).retained());
    let workers = [hub.subscriber(JOBS, 1), hub.subscriber("$share/h/jobs/#", 1 | RETAIN_AS_PUBLISHED)];
    hub.publish(msg("jobs/a", 2).retained());
    assert_eq!(workers.map(|worker| worker.drain().lines()), [["jobs/a=2 q1"], ["jobs/a=2 q1 retain"]]);
}

#[test]
fn work_waits_through_a_crash_for_whoever_comes_first() {
    for newcomer in [|hub: &Hub| hub.subscriber(JOBS, 1), |hub: &Hub| hub.resume("away")] {
        let hub = Hub::default();
        hub.absentee("away", JOBS, 1);
        hub.publish_numbers("jobs/a", 0..100);
        hub.crash_and_start();
        assert_eq!(newcomer(&hub).drain().numbers(), list(0..100));
    }
}

#[test]
fn a_declared_group_collects_work_with_no_member() {
    for (hub, restart) in [
        (Hub::new(declare_jobs), Hub::crash_and_start as fn(&Hub)),
        (Hub::without_store(declare_jobs), |_| {}),
    ] {
        hub.publish_numbers("jobs/a", 0..30);
        hub.subscriber(JOBS, 1).vanish();
        restart(&hub);
        assert_eq!(hub.subscriber(JOBS, 1).drain().numbers(), list(0..30));
    }
}

#[test]
fn a_group_is_stored_with_all_that_it_holds_once_it_gains_a_persistent_member() {
    let hub = Hub::default();
    members::<1>(&hub);
    hub.publish_numbers("jobs/a", 0..50);
    hub.absentee("away", JOBS, 1);
    hub.crash_and_start();
    assert_eq!(hub.resume("away").drain().numbers(), list(0..50));
}

#[test]
fn an_undeclared_group_ends_with_its_last_subscription() {
    let hub = Hub::default();
    hub.subscriber(JOBS, 1).leave();
    hub.publish(msg("jobs/a", 1));
    hub.subscriber(JOBS, 1).expect_nothing();
}

#[test]
fn a_member_with_a_full_window_is_passed_over() {
    for (login, held) in [(hello("busy").with(RECEIVE_MAXIMUM, 1), 1), (hello("busy").version(V311), 20)] {
        let hub = Hub::default();
        let (busy, [prompt]) = (member(&hub, login), members(&hub));
        hub.publish_numbers("jobs/a", 0..100);
        assert_eq!((prompt.drain().len(), busy.take().len()), (100 - held, held));
    }
}

#[test]
fn one_window_serves_a_members_groups_and_its_own_queue_fairly() {
    let hub = Hub::default();
    let worker =
        member(&hub, hello("w").with(RECEIVE_MAXIMUM, 1)).subscribe("$share/h/other", 1).subscribe("own", 1);
    ["jobs/a", "other", "own"].into_iter().for_each(|topic| hub.publish_numbers(topic, 0..200));
    let messages = worker.drain();
    assert_eq!(messages.len(), 600);
    assert!(
        ["jobs/a", "other", "own"].iter().all(|topic| messages[..150].topics().contains(topic)),
        "one starves"
    );
}

#[test]
fn what_no_online_member_can_take_blocks_nothing() {
    let hub = Hub::default();
    let small = member(&hub, hello("small").with(MAXIMUM_PACKET_SIZE, 100));
    hub.publish_all(
        (0..6000).map(|number| msg("jobs/a", number).padded(if number < 5990 { KIB } else { 10 })),
    );
    assert_eq!(small.drain().numbers(), list(5990..6000));
    assert_eq!(hub.subscriber(JOBS, 1).drain().numbers(), list(0..5990));
}

#[test]
fn a_message_can_expire_in_a_group() {
    let hub = Hub::new(declare_jobs);
    hub.publish_all([10, 100].map(|seconds| msg("jobs/a", seconds).with(MESSAGE_EXPIRY, seconds)));
    hub.wait(30);
    assert_eq!(hub.subscriber(JOBS, 1).one().property(MESSAGE_EXPIRY), Some(70));
}

#[test]
fn a_member_that_acknowledges_nothing_is_disconnected_once_another_is_online() {
    let hub = Hub::default();
    let [hanging] = members(&hub);
    hub.publish_numbers("jobs/a", 0..3);
    hub.wait(1000);
    assert!(!hanging.is_closed(), "nobody else could do the work");
    let [other] = members(&hub);
    hub.wait(301);
    assert!(hanging.is_closed());
    assert_eq!(other.take().numbers(), [0, 1, 2]);
}

#[test]
fn every_acknowledgement_restarts_the_timeout_and_idleness_does_not_count() {
    let hub = Hub::default();
    let [slow] = members(&hub);
    hub.wait(1000);
    hub.publish_numbers("jobs/a", 0..3);
    let [idle] = members(&hub);
    for message in &slow.take()[..2] {
        hub.wait(290);
        slow.ack(message);
    }
    hub.wait(290);
    slow.ping();
    hub.wait(20);
    assert!(slow.is_closed() && !idle.is_closed());
}

#[test]
fn a_share_name_may_have_its_own_settings() {
    let hub = Hub::new(|config| {
        config.sharing.defaults.ack_timeout = None;
        config
            .sharing
            .by_name
            .push(("hasty".into(), ShareSettings { ack_timeout: Some(secs(5)), ..ShareSettings::default() }));
    });
    let filters = [JOBS, "$share/hasty/jobs/#"];
    let hanging = filters.map(|filter| hub.subscriber(filter, 1));
    hub.publish(msg("jobs/a", 1));
    filters.into_iter().for_each(|filter| _ = hub.subscriber(filter, 0));
    hub.wait(DAY);
    assert_eq!(hanging.map(|worker| worker.is_closed()), [false, true]);
}

#[test]
fn a_qos_2_delivery_that_has_begun_stays_with_its_member() {
    for interrupt in [|_: &Hub| {}, Hub::crash_and_start] {
        let hub = Hub::default();
        let failing = hub.connect(hello("failing").persistent()).subscribe(JOBS, 2);
        hub.publish(msg("jobs/a", 1).qos(2));
        let held = failing.one();
        failing.vanish();
        interrupt(&hub);
        let other = hub.subscriber(JOBS, 2);
        assert_eq!(hub.resume("failing").drain(), [held.dup()]);
        other.expect_nothing();
    }
}

#[test]
fn the_queue_empties_although_members_come_and_go_under_load() {
    for strategy in [Strategy::RoundRobin, Strategy::StickyTopic, Strategy::StickyPublisher] {
        let hub = Hub::new(|config| {
            declare_jobs(config);
            config.sharing.defaults.strategy = strategy;
        });
        let (writers, mut random) = (list((0..20).map(|_| hub.client())), fastrand::Rng::with_seed(7));
        let (mut workers, mut done) = (members::<4>(&hub), Vec::new());
        for round in 0..100 {
            writers[round % 20]
                .offer_all((0..30).map(|number| msg(&format!("jobs/{number}"), round * 30 + number)));
            let worker = &mut workers[random.usize(..4)];
            if random.bool() {
                done.extend(worker.drain());
            } else {
                worker.vanish();
                *worker = hub.subscriber(JOBS, 1);
            }
        }
        // A job that was with several of the workers that died waits before it comes again.
        for _ in 0..10 {
            while let more @ [_, ..] = &list(workers.iter().flat_map(Peer::drain))[..] {
                done.extend_from_slice(more);
            }
            hub.wait(30);
        }
        assert_eq!(sorted(done.numbers()), list(0..3000), "{strategy:?}");
    }
}

/// Members that can take only small messages make the group pass over its backlog and read it again.
#[test]
fn each_message_is_done_once_while_members_of_different_sizes_come_and_go() {
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let hub = Hub::new(|config| {
            declare_jobs(config);
            (config.limits.memory_limit, config.sharing.defaults.max_attempts) = (256 * KIB, u16::MAX);
            config.sharing.defaults.strategy =
                [Strategy::RoundRobin, Strategy::StickyTopic][seed as usize % 2];
        });
        let join = |index: usize| {
            let login = hello(&format!("w{index}")).with(RECEIVE_MAXIMUM, 3);
            member(&hub, login.with(MAXIMUM_PACKET_SIZE, [100, 100, 300, 1000][index]))
        };
        let (mut workers, mut done, mut next) = ([0, 1, 2, 3].map(join), Vec::new(), 0);
        for _ in 0..100 {
            let index = random.usize(..4);
            match random.u8(..8) {
                0 => workers[index] = join(index),
                1 | 2 => workers[random.usize(index..4)].vanish(),
                3 if !workers[index].is_closed() => done.extend(workers[index].drain()),
                4 => hub.hold_loads(),
                5 => {
                    hub.release();
                    hub.wait(1);
                }
                _ => {
                    let size = [10, 200, 500][random.usize(..3)];
                    hub.publish_all(
                        (next..next + 8)
                            .map(|number| msg(&format!("jobs/{}", number % 5), number).padded(size)),
                    );
                    next += 8;
                }
            }
        }
        hub.release();
        workers.iter().for_each(Peer::vanish);
        hub.wait(300);
        done.extend(join(3).drain_patiently());
        assert_eq!((sorted(done.numbers()), hub.status().queued_messages), (list(0..next), 0), "seed {seed}");
    }
}

#[test]
fn a_member_that_can_take_nothing_ties_no_work_to_one_that_is_stuck() {
    let hub = Hub::default();
    let [stuck, prompt] = members(&hub);
    hub.connect(hello("narrow").with(MAXIMUM_PACKET_SIZE, 100)).subscribe(JOBS, 1);
    hub.publish_all(bulk("jobs/a", 3000, KIB));
    let done = prompt.drain().numbers();
    assert_eq!((stuck.take().len(), done.len(), done.is_sorted()), (20, 2980, true));
}

#[test]
fn the_time_for_an_idle_member_runs_from_when_it_falls_behind() {
    let hub = Hub::default();
    (0..2).for_each(|_| _ = hub.subscriber(JOBS, 0).stall());
    hub.wait(1000);
    hub.publish_all(bulk("jobs/a", 3, 600 * KIB));
    hub.wait(299);
    assert_eq!(hub.logged(&["share_ack_timeout"]), 0);
    hub.wait(2);
    assert_eq!(hub.logged(&["share_ack_timeout"]), 1);
}

#[test]
fn a_member_that_was_once_sent_its_window_again_is_not_taken_for_stuck_later() {
    let hub = Hub::new(|config| config.retry_interval = Some(secs(10)));
    let worker = hub.connect(hello("w").version(V311)).subscribe(JOBS, 1);
    hub.publish_numbers("jobs/a", 0..20);
    hub.wait(11);
    assert_eq!(worker.drain().len(), 40);
    hub.wait(1000);
    let other = hub.subscriber(JOBS, 1);
    hub.publish_numbers("jobs/a", 0..2);
    assert_eq!((worker.take().len(), other.take().len(), worker.is_closed()), (1, 1, false));
}

#[test]
fn a_members_retained_messages_take_turns_with_its_work() {
    let hub = Hub::default();
    hub.publish_all((0..100).map(|number| msg(&format!("r/{number}"), number).retained()));
    let worker = hub.connect(hello("w").with(RECEIVE_MAXIMUM, 1)).subscribe(JOBS, 1).subscribe("r/#", 1);
    hub.publish_numbers("jobs/a", 0..3);
    assert_eq!(worker.drain().topics()[..8].iter().filter(|&&topic| topic == "jobs/a").count(), 3);
}

#[test]
fn qos_2_in_flight_goes_to_no_other_member_when_the_group_becomes_durable_and_the_power_fails() {
    let hub = Hub::new(|config| config.limits.memory_limit = MIB);
    let first = hub.connect(hello("first").with(RECEIVE_MAXIMUM, 1)).subscribe(JOBS, 2);
    hub.publish_all(bulk("jobs/a", 100, KIB).map(|job| job.qos(2)));
    // These have waited in the store, although the group does not outlive the broker.
    for _ in 0..50 {
        first.ack(&first.one());
        first.answer_requests();
        hub.wait(0);
    }
    let held = first.take().numbers();
    hub.connect(hello("second").persistent()).subscribe(JOBS, 1).leave();
    hub.wait(1);
    hub.crash_and_start();
    assert_eq!((held, hub.resume("second").drain().numbers()), (vec![50], list(51..100)));
}
