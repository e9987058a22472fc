//! What the status calls a problem, and how soon.

use hikyaku_core::admin::Command;
use hikyaku_core::status::{Backlog, Counters, RECENT, Rate, Severity, Status, Throughput};

use crate::harness::*;

/// Waits until there is a problem with all these words, while somebody watches. It must come within 30 seconds, of
/// which the page's refresh may take 2.
#[track_caller]
fn expect_problem(hub: &Hub, words: &[&str]) {
    for _ in 0..28 {
        hub.ping_quiet_links();
        hub.wait(1);
        if hub.problems().iter().any(|problem| words.iter().all(|word| problem.contains(word))) {
            return;
        }
    }
    panic!("no {words:?} in {:?}", hub.problems());
}

#[test]
fn a_refused_subscribe_is_a_problem_until_it_is_granted_or_its_rule_is_gone() {
    for is_granted_later in [true, false] {
        let hub = Hub::bridged(&["down/# in 1"], |_| {});
        let remote = hub.answer();
        let ids = remote.pick(|packet| if let Packet::Subscribe(id, ..) = packet { Some(id) } else { None });
        remote.send(Packet::SubAck(ids[0], &[0x97]));
        expect_problem(&hub, &["Bridge up gets nothing on 'down/#'", "refused its SUBSCRIBE (quota"]);
        if is_granted_later {
            hub.wait(130);
            remote.drain();
        } else {
            hub.reconfigure(|config| config.bridges[0].rules = vec!["a out 1".parse().unwrap()]);
        }
        assert_eq!(hub.problems(), [""; 0]);
    }
}

#[test]
fn a_dial_or_a_connect_that_is_not_answered_is_a_problem() {
    let hub = Hub::bridged(&["# out 1"], |_| {});
    let remote = hub.call();
    assert_eq!(hub.problems(), [""; 0]);
    expect_problem(&hub, &["Bridge up has been down", "its dial has had no answer"]);
    remote.pick_up();
    expect_problem(&hub, &["Bridge up has been down", "no CONNACK"]);
    assert!(hub.status().bridges[0].is_down());
}

#[test]
fn a_frozen_hub_is_a_problem_with_traffic_or_without() {
    for messages in [0, 1, 2000] {
        let hub = Hub::remote(|_| {});
        let edge = hub.beside("local", |config| _ = bridge(config, &["# out 1"]));
        edge.wait(61);
        edge.freeze("remote");
        edge.publish_all(bulk("a", messages, 100));
        expect_problem(&edge, &["Bridge up has had no answer to a ping", "frozen"]);
    }
}

#[test]
fn a_quiet_link_that_works_is_no_problem_and_is_pinged_early_only_while_somebody_watches() {
    let hub = Hub::bridged(&["# out 1"], |_| {});
    let remote = hub.answer();
    let pings = || remote.pick(|packet| (packet == Packet::PingReq).then_some(())).len();
    hub.wait(600);
    assert_eq!(pings(), 10);
    for _ in 0..60 {
        hub.wait(1);
        hub.ping_quiet_links();
        assert_eq!(hub.problems(), [""; 0]);
    }
    assert_eq!(pings(), 6);
}

#[test]
fn a_hub_that_answers_only_pings_is_a_problem() {
    let hub = Hub::remote(declare_jobs);
    let edge = hub.beside("local", |config| _ = bridge(config, &["# out 1"]));
    hub.hold_syncs();
    edge.publish(msg("jobs/a", 1));
    expect_problem(&edge, &["Bridge up: the remote broker has acknowledged nothing"]);
}

#[test]
fn a_remote_broker_that_refuses_every_message_is_a_problem_although_dead_letters_are_read() {
    for reason in [0x80, 0x83, 0x87, 0x90, 0x97, 0x99].map(Reason) {
        let hub = Hub::bridged(&["up/# out 1"], |_| {});
        let (reader, mut remote) = (hub.subscriber(DEAD_LETTERS, 1), Remote::new(&hub));
        for _ in 0..70 {
            hub.publish(msg("up/a", 1));
            remote.serve(1, |_| Answer::Refuse(reason));
            reader.drain();
            let has_cause = |it: &String| it.starts_with("Bridge up") && it.contains(&reason.to_string());
            assert!(hub.problems().iter().any(has_cause), "{reason}: {:?}", hub.problems());
        }
    }
}

#[test]
fn an_old_error_does_not_make_a_lazy_bridge_look_down_when_it_next_dials() {
    let hub =
        Hub::bridged(&["# out 1"], |bridge| (bridge.start_type, bridge.threshold) = (StartType::Lazy, 1));
    hub.publish(msg("a", 1));
    hub.call().vanish();
    assert!(hub.status().bridges[0].is_down());
    hub.answer().drain();
    hub.wait(100);
    hub.publish(msg("a", 2));
    let bridge = &hub.status().bridges[0];
    assert_eq!((bridge.state.name(), bridge.is_down()), ("connecting", false));
    assert!(bridge.last_error_age >= Some(secs(100)));
}

#[test]
fn a_worker_that_refuses_everything_is_a_problem_although_dead_letters_are_read() {
    let hub = Hub::default();
    let [worker] = members(&hub);
    hub.publish(msg("jobs/a", 1));
    worker.refuse(&worker.one(), Reason::UNSPECIFIED);
    let cause = "Group g has given messages up as dead letters. The last was on 'jobs/a': refused with 0x80 (unspecified error).";
    assert_eq!(hub.problems()[1], format!("{cause} To put them back: hikyaku dead replay g"));
    hub.subscriber(DEAD_LETTERS, 1).drain();
    assert_eq!(hub.problems(), [cause]);
    hub.wait(RECENT.as_secs());
    assert_eq!(hub.problems(), [""; 0]);
}

#[test]
fn dead_letters_that_an_operator_has_dealt_with_are_no_problem() {
    let (source, from) = (Some("g".to_owned()), Default::default());
    for command in [
        Command::ReplayDeadLetters { source: source.clone(), from },
        Command::PurgeDeadLetters { source, from },
    ] {
        let hub = Hub::default();
        let [worker] = members(&hub);
        hub.publish(msg("jobs/a", 1));
        worker.refuse(&worker.one(), Reason::UNSPECIFIED);
        hub.command(command).unwrap();
        worker.drain();
        assert_eq!((hub.problems().len(), hub.status().recent_dead_letters.len()), (0, 0));
    }
}

#[test]
fn jobs_that_keep_failing_are_a_problem_until_they_are_done() {
    let hub = Hub::new(|config| config.sharing.defaults.retry_refused = true);
    let [worker] = members(&hub);
    hub.publish_numbers("jobs/a", 0..2);
    for _ in 0..100 {
        worker.take().iter().for_each(|job| worker.refuse(job, Reason::UNSPECIFIED));
        assert_eq!(
            hub.problems(),
            ["Group g (jobs/#) is retrying 2 jobs that its members refused, or lost their connection over."]
        );
        hub.wait(1);
    }
    hub.wait(100);
    assert_eq!((worker.drain().len(), hub.problems().len()), (2, 0));
}

#[test]
fn a_flood_of_dead_letters_hides_no_other_source() {
    let hub = Hub::default();
    for (group, count) in [("rare", 1), ("busy", 100)] {
        let worker = hub.subscriber(&format!("$share/{group}/{group}/#"), 1);
        for number in 0..count {
            hub.publish(msg(&format!("{group}/{number}"), 1));
            worker.refuse(&worker.one(), Reason::UNSPECIFIED);
        }
    }
    let topics = list(hub.status().recent_dead_letters.into_iter().map(|letter| letter.topic));
    assert_eq!((topics.len(), &*topics[0], &*topics[9]), (10, "busy/99", "rare/0"));
}

#[test]
fn a_stuck_worker_that_is_evicted_and_comes_back_stays_a_problem() {
    let hub = Hub::new(|config| config.sharing.defaults.ack_timeout = Some(secs(5)));
    let [healthy] = members(&hub);
    for round in 1..=3 {
        let stuck = hub.connect(hello("stuck")).subscribe(JOBS, 1);
        while !stuck.is_closed() {
            hub.publish(msg("jobs/a", 1));
            healthy.drain();
            assert_eq!(hub.problems().len(), usize::from(round > 1));
            hub.wait(1);
        }
    }
    let expected = "Group g (jobs/#): stuck was disconnected, as it acknowledged nothing for share_ack_timeout. \
        That has happened 3 times in this group.";
    assert_eq!(hub.problems(), [expected]);
}

#[test]
fn a_stuck_client_is_blamed_only_in_the_group_whose_messages_it_holds() {
    let hub = Hub::default();
    let _worker = hub.connect(hello("w1")).subscribe(JOBS, 1).subscribe("$share/other/x", 1);
    hub.publish_numbers("jobs/a", 0..2);
    expect_problem(&hub, &["w1"]);
    assert_eq!(
        hub.problems(),
        ["Group g (jobs/#): w1 holds 2 messages and has acknowledged nothing for 25 s."]
    );
}

#[test]
fn a_forgotten_group_that_makes_publishers_wait_names_what_ends_it() {
    let line = "remove the line 'share_group g jobs/#' and reload";
    for (is_declared, absentees, advice) in [
        (false, &["old one"][..], "delete its absent members: hikyaku client delete 'old one'".into()),
        (
            false,
            &["a", "b", "c", "d"],
            "delete its absent members, each with: hikyaku client delete ID".into(),
        ),
        (true, &[], format!("{line}.")),
        (true, &["a"], format!("{line}, and delete its absent members: hikyaku client delete a")),
    ] {
        let hub = Hub::new(|config| {
            config.sharing.defaults.max_queued_bytes = room_for(2);
            is_declared.then(|| declare_jobs(config));
        });
        absentees.iter().for_each(|id| hub.absentee(id, JOBS, 1));
        hub.fill("jobs/a", 1);
        assert!(!hub.problems()[0].contains("no longer needed"));
        hub.client().offer_all(bulk("jobs/a", 3, KIB));
        let problems = hub.problems();
        assert!(problems[0].ends_with(&format!("If it is no longer needed, {advice}")), "{problems:?}");
        assert!(problems.contains(&"Group g (jobs/#)'s queue is making 1 publisher wait.".into()));
    }
}

/// The problems of a healthy broker with the group `g`, after a change to its status and its earlier counters.
fn after(change: impl FnOnce(&mut Status, &mut Counters)) -> Vec<(Severity, String)> {
    let (mut status, mut earlier) = (Hub::new(declare_jobs).status(), Counters::default());
    change(&mut status, &mut earlier);
    list(status.problems(&earlier, "today").into_iter().map(|problem| (problem.severity, problem.text)))
}

#[test]
fn a_late_queue_is_a_problem_only_while_it_is_not_shrinking_and_not_all_in_flight() {
    let late = |time_to_drain, held| {
        after(|status, _| {
            let group = &mut status.groups[0];
            group.backlog = Backlog { messages: 2000, oldest: Some(secs(60)), ..group.backlog };
            (group.members_online, group.held) = (1, held);
            group.throughput = Throughput { rate: Some(Rate(100)), time_to_drain };
        })
    };
    let text = "Group g (jobs/#) is not catching up. Waiting: 2,000 messages, the oldest for 1 min 0 s.";
    assert_eq!(late(None, 20), [(Severity::Warning, text.into())]);
    assert_eq!([late(Some(secs(60)), 20), late(None, 2000)], [[], []]);
}

#[test]
fn what_publishers_wait_for_is_named() {
    let problems = after(|status, _| {
        (status.waiting.for_store, status.waiting.for_memory) = (1, 2);
        status.groups[0].waiting_publishers = 3;
    });
    let expected = [
        "The store is making 1 publisher wait.",
        "A lack of memory is making 2 publishers wait.",
        "Group g (jobs/#)'s queue is making 3 publishers wait.",
    ];
    assert_eq!(problems, expected.map(|text| (Severity::Critical, text.into())));
}

#[test]
fn a_parked_topic_and_a_rate_limit_are_named() {
    let hub = Hub::bridged(&["# out 1"], |_| {});
    hub.publish_all(["a\u{202E}b", "a\u{202E}b", "c"].map(|topic| msg(topic, 1)));
    Remote::new(&hub).serve(5, |_| Answer::Refuse(Reason::NOT_AUTHORIZED));
    let mut bridge = hub.status().bridges.remove(0);
    bridge.rate_limit = Some(85);
    let expected = [
        r"Bridge up has parked 2 topics, with 3 messages. The largest is 'a\u{202e}b': refused with 0x87 (not authorised).",
        "Bridge up is throttled by the remote broker, and keeps to 85 messages a second.",
    ];
    assert_eq!(list(bridge.problems().into_iter().map(|problem| problem.text)), expected);
}

#[test]
fn only_recent_and_unasked_for_losses_count_and_the_worst_comes_first() {
    let problems = after(|status, earlier| {
        (status.counters.lost, earlier.lost) = ([5; _], [5; _]);
        status.counters.lost[Loss::Offline] += 9;
        status.counters.lost[Loss::SlowReader] += 1;
        (status.memory_used, status.memory_limit) = (80, 100);
        (status.retained_bytes, status.retained_limit) = (95, 100);
    });
    let expected = [
        (Severity::Critical, "The room for retained messages is 95% full: 95 B of 100 B.".into()),
        (Severity::Warning, "Memory is 80% full: 80 B of 100 B.".into()),
        (Severity::Warning, "Dropped today: 1 message (slow reader).".into()),
    ];
    assert_eq!(problems, expected);
}

fn critical_problems(hub: &Hub) -> usize {
    let problems = hub.status_now().problems(&Counters::default(), "today");
    problems.iter().filter(|problem| problem.severity == Severity::Critical).count()
}

#[test]
fn a_lone_worker_that_is_restarted_over_its_job_is_a_problem() {
    let hub = Hub::new(declare_jobs);
    hub.publish(msg("jobs/a", 1));
    let [worker] = members(&hub);
    hub.wait(20);
    worker.vanish();
    let [worker] = members(&hub);
    hub.wait(5);
    assert!(hub.problems()[0].starts_with("Group g (jobs/#) has finished no job since 1 attempt failed."));
    worker.drain();
    assert_eq!(hub.problems(), [""; 0]);
}

#[test]
fn a_slow_worker_is_stuck_only_when_it_takes_much_longer_than_its_jobs_have() {
    let hub = Hub::new(|config| config.sharing.defaults.max_inflight_messages = Some(1));
    let [worker] = members(&hub);
    let is_stuck_after = |seconds| {
        hub.publish(msg("jobs/a", 1));
        hub.wait(seconds);
        let is_stuck = hub.status_now().groups.iter().flat_map(|it| &it.members).any(|it| it.is_stuck());
        worker.drain();
        is_stuck
    };
    assert_eq!([40, 40, 60, 130].map(is_stuck_after), [true, false, false, true]);
}

#[test]
fn it_is_critical_if_every_message_fails_and_not_if_others_get_through() {
    for retry_refused in [false, true] {
        let hub = Hub::new(|config| config.sharing.defaults.retry_refused = retry_refused);
        let [worker] = members(&hub);
        hub.publish_numbers("jobs/a", 0..4);
        let jobs = worker.take();
        jobs[..3].iter().for_each(|job| worker.refuse(job, Reason::UNSPECIFIED));
        assert_eq!(critical_problems(&hub), 1);
        worker.ack(&jobs[3]);
        assert_eq!(critical_problems(&hub), 0);
    }
    let hub = Hub::bridged(&["# out 1"], |_| {});
    let mut remote = Remote::new(&hub);
    for (topic, critical) in [("bad", 1), ("good", 0)] {
        hub.publish(msg(topic, 1));
        remote.serve(1, on_bad(Answer::Refuse(Reason::NOT_AUTHORIZED)));
        assert_eq!(critical_problems(&hub), critical);
    }
}
