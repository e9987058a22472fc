//! Jobs that fail, and wait before their next attempt.

use std::collections::BTreeMap;

use hikyaku_core::admin::{Command, Reply};

use crate::harness::*;

fn with_settings(change: impl FnOnce(&mut ShareSettings)) -> Hub {
    Hub::new(|config| {
        declare_jobs(config);
        change(&mut config.sharing.defaults);
    })
}

fn retrying(strategy: Strategy, seconds: u64) -> Hub {
    with_settings(|it| {
        (it.strategy, it.retry_refused) = (strategy, true);
        it.retry_delay = RetryDelay { base: secs(seconds), cap: secs(seconds) };
    })
}

fn refuse(worker: &Peer, job: &Msg) {
    worker.refuse(job, Reason::UNSPECIFIED);
}

#[test]
fn from_its_third_failure_a_job_waits_twice_as_long_each_time() {
    let hub = with_settings(|_| ());
    hub.publish(msg("jobs/a", 1));
    let waits = [(); 20].map(|()| {
        let (before, [worker]) = (hub.now(), members(&hub));
        worker.await_one();
        worker.vanish();
        (hub.now() - before) / 1000
    });
    assert_eq!(waits[..13], [0, 0, 0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300]);
    assert_eq!(waits[13..], [300; 7]);
    assert_eq!(hub.subscriber(DEAD_LETTERS, 1).drain().numbers(), [1]);
}

#[test]
fn workers_that_crash_for_half_an_hour_make_no_dead_letter() {
    for strategy in [Strategy::RoundRobin, Strategy::StickyTopic] {
        let hub = with_settings(|it| it.strategy = strategy);
        hub.publish_all((0..30).map(|number| msg(&format!("jobs/{}", number % 3), number)));
        for _ in 0..1800 {
            hub.subscriber(JOBS, 1).vanish();
            hub.wait(1);
        }
        let [worker] = members(&hub);
        hub.wait(300);
        assert_eq!(sorted(worker.drain_patiently().numbers()), list(0..30));
        assert_eq!(hub.status().counters.dead_letters, 0);
    }
}

#[test]
fn a_refused_job_comes_later_as_a_new_message_to_its_group_alone() {
    for qos in [1, 2] {
        let hub = retrying(Strategy::RoundRobin, 5);
        let (worker, others) =
            (hub.subscriber(JOBS, 2), hub.subscriber("jobs/#", 1).subscribe("$share/h/#", 1));
        hub.publish(msg("jobs/a", 0).qos(qos));
        let first = worker.one();
        refuse(&worker, &first);
        hub.publish(msg("jobs/a", 1).qos(qos));
        assert_eq!(worker.drain().numbers(), [1]);

        let (before, again) = (hub.now(), worker.await_one());
        assert_eq!((hub.now() - before, again.text(), again.qos, again.dup), (5000, "0", qos, false));
        assert_ne!(again.id, first.id);
        assert_eq!(others.drain().numbers(), [0, 0, 1, 1]);
    }
}

#[test]
fn a_wait_and_the_count_of_attempts_survive_a_restart() {
    for (qos, restart) in [1, 2].into_iter().zip([Hub::crash_and_start, Hub::stop_and_start]) {
        let hub = retrying(Strategy::RoundRobin, 100);
        hub.reconfigure(|config| config.sharing.defaults.max_attempts = 3);
        hub.publish(msg("jobs/a", 0).qos(qos));
        let times = [(); 3].map(|()| {
            let worker = hub.connect(hello("worker")).subscribe(JOBS, 2);
            refuse(&worker, &worker.await_one());
            hub.wait(2);
            restart(&hub);
            hub.now() / 1000 - 2
        });
        assert_eq!(times.map(|time| time - times[0]), [0, 100, 200]);
        let letter = hub.subscriber(DEAD_LETTERS, 1).one();
        assert_eq!(letter.user_property("worker"), Some("worker"));
        assert!(letter.user_property("reason").unwrap().contains("0x80"));
    }
}

#[test]
fn a_qos_2_job_that_is_refused_after_a_restart_is_retried_too() {
    let hub = retrying(Strategy::StickyTopic, 5);
    hub.connect(hello("worker").persistent()).subscribe(JOBS, 2);
    hub.publish_all([0, 1].map(|number| msg("jobs/a", number).qos(2)));
    hub.crash_and_start();
    let worker = hub.resume("worker");
    refuse(&worker, &worker.one());
    hub.wait(1);
    hub.crash_and_start();
    let worker = hub.resume("worker");
    worker.expect_nothing();
    hub.wait(5);
    assert_eq!(worker.drain_patiently().numbers(), [0, 1]);
}

#[test]
fn once_a_thousand_jobs_wait_the_group_hands_out_only_those() {
    for has_store in [true, false] {
        let hub = if has_store { Hub::new(declare_jobs) } else { Hub::without_store(declare_jobs) };
        hub.reconfigure(|config| config.sharing.defaults.retry_refused = true);
        hub.publish_all(bulk("jobs/a", 3000, KIB));
        let (worker, mut seen) =
            (hub.connect(hello("w").with(RECEIVE_MAXIMUM, 1)).subscribe(JOBS, 1), Vec::new());
        for _ in 0..2000 {
            let job = worker.await_one();
            refuse(&worker, &job);
            seen.extend([job].numbers());
        }
        assert_eq!(sorted(seen), list((0..2000).map(|number| number / 2)));
        hub.publish(msg("jobs/a", 3000));
        hub.wait(2);
        assert_eq!(sorted(worker.drain_patiently().numbers()), list(0..=3000));
    }
}

#[test]
fn large_jobs_wait_in_the_store() {
    let hub = retrying(Strategy::RoundRobin, 60);
    let [worker] = members(&hub);
    for job in bulk("jobs/a", 100, 100 * KIB) {
        hub.publish(job);
        refuse(&worker, &worker.one());
    }
    hub.wait(1);
    assert!(hub.memory() < 2 * MIB, "{}", hub.memory());
    hub.wait(60);
    assert_eq!(worker.drain_patiently().numbers(), list(0..100));
}

#[test]
fn a_sticky_key_waits_in_the_store_with_its_job_and_holds_up_no_other() {
    for is_refused in [true, false] {
        let hub = retrying(Strategy::StickyTopic, 600);
        hub.reconfigure(|config| config.sharing.defaults.retry_refused = is_refused);
        hub.publish_all(bulk("jobs/stuck", 6000, KIB));
        for _ in 0..if is_refused { 1 } else { 3 } {
            let [worker] = members(&hub);
            if is_refused {
                refuse(&worker, &worker.await_one())
            } else {
                hub.wait(1)
            }
            worker.vanish();
        }
        let [worker] = members(&hub);
        hub.publish_numbers("jobs/other", 0..50);
        let others = worker.drain_patiently();
        assert_eq!((others.topics(), others.numbers()), (vec!["jobs/other"; 50], list(0..50)));
        assert!(hub.memory() < 2 * MIB, "{}", hub.memory());

        hub.wait(600);
        worker.ack(&worker.one());
        hub.publish(msg("jobs/stuck", 6000));
        assert_eq!(worker.drain_patiently().numbers(), list(1..=6000));
    }
}

#[test]
fn a_sticky_key_whose_job_may_be_refused_has_one_job_out_at_a_time() {
    let hub = retrying(Strategy::StickyTopic, 5);
    let [worker] = members(&hub);
    hub.publish_all([msg("jobs/a", 0), msg("jobs/a", 1), msg("jobs/a", 2), msg("jobs/b", 3)]);
    let held = worker.take();
    assert_eq!(held.numbers(), [0, 3]);
    worker.ack(&held[0]);
    refuse(&worker, &worker.one());
    worker.ack(&held[1]);
    worker.expect_nothing();
    hub.wait(5);
    assert_eq!(worker.drain_patiently().numbers(), [1, 2]);
}

/// Workers refuse, die and come at random, in a group that is stored, that only spills, or that is all in memory.
#[test]
fn each_sticky_key_is_finished_in_order_whatever_the_workers_do() {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let configure = |config: &mut Config| {
            let settings = &mut config.sharing.defaults;
            (settings.strategy, settings.retry_refused) = (Strategy::StickyTopic, seed % 2 == 0);
            (settings.retry_delay.cap, settings.max_attempts) = (secs(2), u16::MAX);
            config.limits.memory_limit = if seed % 3 == 2 { 16 * MIB } else { MIB };
            (seed % 3 == 0).then(|| declare_jobs(config));
        };
        let hub = if seed % 3 == 2 { Hub::without_store(configure) } else { Hub::new(configure) };
        let (mut workers, mut done) = (members::<3>(&hub), BTreeMap::<String, Vec<usize>>::new());
        let mut finish =
            |job: &Msg| done.entry(job.topic.clone()).or_default().push(job.text().parse().unwrap());
        for number in 0..600 {
            hub.publish(msg(&format!("jobs/{}", random.u8(..6)), number).padded(random.usize(4..KIB)));
            let worker = &mut workers[random.usize(..3)];
            for job in worker.take() {
                if random.u8(..4) > 0 {
                    worker.ack(&job);
                    finish(&job);
                } else if seed % 2 == 0 && random.bool() {
                    refuse(worker, &job);
                } else {
                    while random.bool() {
                        std::mem::replace(worker, hub.subscriber(JOBS, 1)).vanish();
                    }
                    std::mem::replace(worker, hub.subscriber(JOBS, 1)).vanish();
                    break;
                }
            }
            hub.wait_millis(random.u64(..30));
        }
        while hub.status().queued_messages > 0 {
            assert!(hub.now() < 3_600_000, "seed {seed} is stuck");
            workers.iter().flat_map(Peer::drain).for_each(|job| finish(&job));
            hub.wait(1);
        }
        assert!(done.values().all(|numbers| numbers.is_sorted()), "seed {seed}: {done:?}");
        assert_eq!(sorted(done.into_values().flatten().collect()), list(0..600), "seed {seed}");
    }
}

#[test]
fn a_group_can_give_its_members_a_smaller_window_than_their_own() {
    let hub = with_settings(|it| it.max_inflight_messages = Some(2));
    let worker = hub.subscriber(JOBS, 1).subscribe("own", 1);
    hub.publish_numbers("jobs/a", 0..5);
    hub.publish_numbers("own", 10..13);
    let held = worker.take();
    assert_eq!(held.numbers(), [0, 1, 10, 11, 12]);
    worker.ack(&held[2]);
    worker.expect_nothing();
    worker.ack(&held[1]);
    assert_eq!(worker.take().numbers(), [2]);
    assert_eq!(hub.subscriber(JOBS, 1).take().numbers(), [3, 4]);
}

/// Refuses all that comes without any time passing, and gives the number.
fn refuse_all(worker: &Peer) -> usize {
    let mut count = 0;
    while let jobs @ [_, ..] = &worker.take()[..] {
        count += jobs.len();
        for job in jobs {
            worker.write(nack([PubAck, PubRec][usize::from(job.qos - 1)], job.id, Reason::UNSPECIFIED));
        }
        worker.ping();
    }
    count
}

#[test]
fn a_purge_ends_the_retries_although_an_offline_member_holds_a_job() {
    let hub = retrying(Strategy::RoundRobin, 600);
    let away = hub.connect(hello("away").persistent()).subscribe(JOBS, 2);
    hub.publish(msg("jobs/held", 0).qos(2));
    away.vanish();
    hub.publish_all(bulk("jobs/a", 1000, KIB));
    let [worker] = members(&hub);
    assert_eq!(refuse_all(&worker), 1000);
    assert_eq!(
        hub.command(Command::Purge { queue: JOBS.into() }),
        Ok(Reply::Purged { deleted: 1000, kept: 1 })
    );
    hub.publish(msg("jobs/new", 7));
    hub.wait(3600);
    assert_eq!(worker.take().numbers(), [7]);
}

/// A worker unsubscribes to finish its last QoS 2 job, and loses its connection. Gives another worker.
fn with_job_at_a_former_member(hub: &Hub) -> Peer {
    let leaver = hub.connect(hello("leaver").persistent()).subscribe(JOBS, 2);
    hub.publish(msg("jobs/a", 0).qos(2));
    leaver.one();
    let [other] = members(hub);
    leaver.unsubscribe(&[JOBS]);
    hub.wait(1);
    leaver.vanish();
    other
}

#[test]
fn a_key_stays_with_an_offline_worker_that_has_unsubscribed() {
    let hub = with_settings(|it| it.strategy = Strategy::StickyTopic);
    let other = with_job_at_a_former_member(&hub);
    hub.publish(msg("jobs/a", 1));
    assert_eq!(other.take().numbers(), []);
}

#[test]
fn an_offline_worker_that_has_unsubscribed_holds_up_no_other_key() {
    let hub = retrying(Strategy::StickyTopic, 5);
    let other = with_job_at_a_former_member(&hub);
    hub.publish_all(bulk("jobs/a", 1500, KIB));
    hub.publish(msg("jobs/b", 7));
    hub.wait(3600);
    assert_eq!(other.take().topics(), ["jobs/b"]);
}

#[test]
fn refused_qos_2_jobs_leave_memory_for_their_retries_and_for_others() {
    let hub = retrying(Strategy::RoundRobin, 60);
    hub.reconfigure(|config| config.limits.memory_limit = 8 * MIB);
    hub.publish_all(bulk("jobs/a", 200, 60 * KIB).map(|job| job.qos(2)));
    let worker = hub.subscriber(JOBS, 2);
    for _ in 0..20 {
        refuse_all(&worker);
        hub.wait(1);
    }
    let (memory, reader) = (hub.memory(), hub.subscriber("other", 1));
    let accepted = hub.offer_all(bulk("other", 5, 60 * KIB));
    let passed = reader.drain().len();
    hub.wait(120);
    assert_eq!((accepted, passed, worker.drain_patiently().len()), (5, 5, 200), "{memory} bytes");
}

#[test]
fn a_reload_that_changes_the_keys_moves_none_that_is_in_flight() {
    let hub = with_settings(|it| it.strategy = Strategy::StickyTopic);
    let workers = members::<2>(&hub);
    let publish = |number| hub.publish_all((0..8).map(|key| msg(&format!("jobs/{key}/x"), number)));
    publish(0);
    let held = workers.each_ref().map(|worker| worker.take());
    hub.reconfigure(|config| config.sharing.defaults.sticky_levels = Some(2));
    publish(1);
    for (worker, held) in workers.iter().zip(held) {
        for job in worker.take() {
            assert!(held.iter().any(|it| it.topic == job.topic), "{} is with two workers", job.topic);
        }
    }
}

#[test]
fn a_sticky_worker_that_crashes_in_a_loop_lets_the_group_rest() {
    let hub = retrying(Strategy::StickyTopic, 600);
    hub.publish_all(bulk("jobs/stuck", 6000, KIB));
    let [mut worker] = members(&hub);
    assert_eq!(refuse_all(&worker), 1);
    hub.wait(1);
    let before = hub.now();
    for number in 0..10 {
        hub.publish(msg("jobs/other", number));
        worker.await_one();
        worker.vanish();
        [worker] = members(&hub);
        worker.ack(&worker.await_one());
    }
    assert!(hub.now() - before >= 500, "60,000 jobs were read again in {} ms", hub.now() - before);
}

#[test]
fn a_reload_that_widens_the_window_takes_effect_at_once() {
    let hub = with_settings(|it| it.max_inflight_messages = Some(1));
    let [worker] = members(&hub);
    hub.publish_numbers("jobs/a", 0..3);
    worker.one();
    hub.reconfigure(|config| config.sharing.defaults.max_inflight_messages = Some(3));
    assert_eq!(worker.take().numbers(), [1, 2]);
}

#[test]
fn frequent_retries_do_not_keep_a_slow_store_from_the_jobs_behind_a_waiting_key() {
    let hub = retrying(Strategy::StickyTopic, 1);
    hub.reconfigure(|config| config.sharing.defaults.max_attempts = u16::MAX);
    hub.publish_all(bulk("jobs/stuck", 6000, KIB));
    let [worker] = members(&hub);
    refuse_all(&worker);
    hub.hold_loads();
    hub.wait(1);
    hub.publish(msg("jobs/other", 1));
    let mut topics = Vec::new();
    for _ in 0..40 {
        hub.load_once();
        topics.extend(worker.take().into_iter().inspect(|job| refuse(&worker, job)).map(|job| job.topic));
        hub.wait_millis(500);
    }
    assert!(topics.contains(&"jobs/other".into()), "{topics:?}");
}
