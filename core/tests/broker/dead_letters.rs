//! What a group gives up on.

use crate::harness::*;

fn with_attempts(max_attempts: u16) -> Hub {
    Hub::new(|config| {
        declare_jobs(config);
        config.sharing.defaults.max_attempts = max_attempts;
    })
}

/// A worker takes what it can, and dies.
fn fail(hub: &Hub) -> Vec<usize> {
    let victim = hub.subscriber(JOBS, 1);
    victim.vanish();
    victim.take().numbers()
}

#[test]
fn only_the_oldest_message_is_charged_an_attempt() {
    let hub = with_attempts(3);
    let morgue = hub.subscriber("$dead/g/#", 2);
    hub.publish_numbers("jobs/a", 0..3);
    assert_eq!([(); 3].map(|()| fail(&hub)), [[0, 1, 2]; 3]);
    let letter = morgue.one();
    assert_eq!(letter.to_string(), "$dead/g/jobs/a=0 q1");
    assert!(letter.user_property("reason").is_some() && hub.logged(&["jobs/a"]) > 0);
    assert_eq!([(); 3].map(|()| fail(&hub)), [[1, 2]; 3]);
    assert_eq!(fail(&hub), [2]);
}

#[test]
fn a_restart_of_the_broker_charges_no_attempt() {
    let hub = with_attempts(1);
    hub.publish(msg("jobs/a", 1));
    for restart in [Hub::stop_and_start, Hub::crash_and_start, Hub::stop_and_start] {
        assert_eq!(hub.subscriber(JOBS, 1).take().numbers(), [1]);
        restart(&hub);
    }
    hub.subscriber(DEAD_LETTERS, 1).expect_nothing();
}

#[test]
fn a_refusal_makes_a_dead_letter_at_once() {
    for qos in [1, 2] {
        let hub = Hub::default();
        let refusing = hub.subscriber(JOBS, 2);
        hub.publish(
            msg("jobs/a", 1).qos(qos).retained().with_value(USER_PROPERTY, Value::Pair("own", "kept")),
        );
        let other = hub.subscriber(JOBS, 2);
        refusing.refuse(&refusing.one(), Reason::UNSPECIFIED);
        refusing.expect_nothing();
        other.expect_nothing();
        let letter = hub.subscriber(DEAD_LETTERS, 2).one();
        assert_eq!(
            (&letter.to_string()[..], letter.user_property("own")),
            ("$dead/g/jobs/a=1 q1", Some("kept"))
        );
        assert_eq!(hub.retained("$dead/#"), []);
    }
}

#[test]
fn a_group_that_ends_leaves_all_its_work_as_dead_letters() {
    let endings: [fn(&Hub); 3] = [
        |hub| hub.wait(61),
        |hub| _ = hub.connect(hello("last")),
        |hub| {
            let last = hub.resume("last");
            last.unsubscribe(&[JOBS]);
            last.vanish();
        },
    ];
    for end in endings {
        let hub = Hub::default();
        hub.connect(hello("last").expiring(60)).subscribe(JOBS, 1).leave();
        hub.publish_all(bulk("jobs/a", 3000, KIB));
        end(&hub);
        hub.crash_and_start();
        hub.subscriber(JOBS, 1).expect_nothing();
        let mut numbers = sorted(hub.subscriber(DEAD_LETTERS, 1).drain().numbers());
        numbers.dedup();
        assert_eq!(numbers, list(0..3000));
    }
}

#[test]
fn a_group_that_begins_again_does_not_inherit_from_one_that_is_ending() {
    let hub = Hub::default();
    hub.absentee("last", JOBS, 1);
    hub.publish_all(bulk("jobs/a", 3000, KIB));
    hub.hold_loads();
    let newcomer = hub.connect(hello("last")).subscribe(JOBS, 1);
    hub.publish(msg("jobs/a", 3000));
    hub.release();
    let (fresh, dead) = (newcomer.drain().numbers(), hub.subscriber(DEAD_LETTERS, 1).drain().numbers());
    assert_eq!((fresh, sorted(dead)), (vec![3000], list(0..3000)));
}

#[test]
fn a_qos_2_delivery_becomes_a_dead_letter_when_its_session_ends() {
    let endings: [fn(&Hub, &Peer); 2] = [|_, holder| holder.vanish(), |hub, _| hub.crash_and_start()];
    for end in endings {
        let hub = Hub::new(declare_jobs);
        let holder = hub.subscriber(JOBS, 2);
        hub.publish_all([1, 2].map(|number| msg("jobs/a", number).qos(2)));
        holder.ack(&holder.take()[0]);
        end(&hub, &holder);
        hub.subscriber(JOBS, 2).expect_nothing();
        assert_eq!(hub.subscriber(DEAD_LETTERS, 1).drain().numbers(), [2], "the first was received");
    }
}

#[test]
fn a_message_is_in_its_group_or_among_the_dead_letters_whenever_the_power_fails() {
    for seconds in [0, 2] {
        let hub = with_attempts(1);
        hub.publish(msg("jobs/a", 1));
        fail(&hub);
        hub.wait(seconds);
        hub.crash_and_start();
        assert_eq!(hub.subscriber(JOBS, 1).subscribe(DEAD_LETTERS, 1).drain().numbers(), [1]);
    }
}

#[test]
fn a_dead_letter_never_makes_another() {
    let hub = with_attempts(1);
    let watcher = hub.subscriber("$dead/#", 0);
    let refusing = [hub.subscriber(DEAD_LETTERS, 1), hub.subscriber("$share/other/$dead/#", 1)];
    hub.publish(msg("jobs/a", 1));
    fail(&hub);
    refusing.iter().for_each(|reader| reader.refuse(&reader.one(), Reason::UNSPECIFIED));
    refusing.iter().for_each(Peer::expect_nothing);
    assert_eq!((watcher.take().topics(), hub.lost(Loss::DeadLetter)), (vec!["$dead/g/jobs/a"], 2));
}

#[test]
fn clients_cannot_forge_dead_letters() {
    let hub = Hub::default();
    let morgue = hub.subscriber(DEAD_LETTERS, 1);
    assert_eq!(hub.client().offer(msg("$dead/g/jobs/a", 1)), Reason::NOT_AUTHORIZED);
    assert_eq!(hub.client().offer(msg("$dead", 1)), Reason::NOT_AUTHORIZED);
    hub.knock(hello("c").will(msg("$dead/g/jobs/a", 1))).vanish();
    morgue.expect_nothing();
}

#[test]
fn the_dead_letter_group_drops_its_oldest_when_full() {
    let hub = Hub::new(|config| config.sharing.defaults.max_queued_bytes = 10 * KIB as u64);
    let refusing = hub.subscriber(JOBS, 1);
    for message in bulk("jobs/a", 30, KIB) {
        hub.publish(message);
        refusing.refuse(&refusing.one(), Reason::UNSPECIFIED);
    }
    let kept = hub.subscriber(DEAD_LETTERS, 1).drain().numbers();
    assert!((7..=10).contains(&kept.len()) && kept == list(30 - kept.len()..30), "{kept:?}");
}

#[test]
fn the_longest_topic_still_makes_a_valid_dead_letter() {
    let hub = with_attempts(1);
    hub.publish(msg(&format!("jobs/{}", "\u{98db}".repeat(21_843)), 1));
    fail(&hub);
    assert_eq!(hub.subscriber(DEAD_LETTERS, 1).drain().numbers(), [1]);
}
