//! Groups that keep a topic or a publisher with one member.

use std::collections::BTreeMap;

use crate::harness::*;

/// Publishes five numbers on each of 20 keys, and tells which worker got each key.
fn owners(hub: &Hub, strategy: Strategy, workers: &[Peer]) -> BTreeMap<usize, usize> {
    for key in 0..20 {
        let writer =
            hub.connect(hello(&format!("writer{}", if strategy == Strategy::StickyTopic { 0 } else { key })));
        let topic = |step| format!("jobs/{}", if strategy == Strategy::StickyTopic { key } else { step });
        writer.offer_all((0..5).map(|step| msg(&topic(step), key * 5 + step).qos([1, 0][key % 2])));
    }
    let mut owners = BTreeMap::new();
    for (index, worker) in workers.iter().enumerate() {
        let mut numbers = worker.drain().numbers();
        numbers.sort_by_key(|number| number / 5);
        for run in numbers.chunks(5) {
            assert_eq!(run, list(run[0] / 5 * 5..run[0] / 5 * 5 + 5), "a key is split or out of order");
            owners.insert(run[0] / 5, index);
        }
    }
    assert_eq!(owners.len(), 20);
    owners
}

#[test]
fn a_sticky_key_stays_in_order_on_one_member_and_moves_only_with_it() {
    for strategy in [Strategy::StickyTopic, Strategy::StickyPublisher] {
        let hub = Hub::new(|config| config.sharing.defaults.strategy = strategy);
        let mut workers = members::<3>(&hub).to_vec();
        let before = owners(&hub, strategy, &workers);
        assert!((0..3).all(|index| before.values().any(|&owner| owner == index)), "{before:?}");

        workers[0].leave();
        let after = owners(&hub, strategy, &workers);
        assert!((0..20).all(|key| before[&key] == 0 || after[&key] == before[&key]));

        workers.extend(members::<1>(&hub));
        let last = owners(&hub, strategy, &workers);
        assert!((0..20).all(|key| last[&key] == 3 || last[&key] == after[&key]));
    }
}

#[test]
fn a_sticky_key_waits_for_its_member_while_others_in_the_head_pass() {
    let hub = Hub::new(|config| config.sharing.defaults.strategy = Strategy::StickyTopic);
    let workers = members::<2>(&hub);
    let owners = owners(&hub, Strategy::StickyTopic, &workers);
    let topics =
        [0, 1].map(|index| format!("jobs/{}", owners.iter().find(|(_, owner)| **owner == index).unwrap().0));
    hub.publish_all(bulk(&topics[0], 500, KIB));
    hub.publish_numbers(&topics[1], 0..50);
    assert_eq!(workers[1].drain().numbers(), list(0..50));
    assert_eq!(workers[0].drain().numbers(), list(0..500));
}

#[test]
fn a_message_can_expire_while_it_waits_for_its_member() {
    let hub = Hub::new(|config| config.sharing.defaults.strategy = Strategy::StickyTopic);
    let owner = hub.connect(hello("owner").with(RECEIVE_MAXIMUM, 1)).subscribe(JOBS, 1);
    hub.publish_all([msg("jobs/a", 0), msg("jobs/a", 1).with(MESSAGE_EXPIRY, 5), msg("jobs/a", 2)]);
    hub.wait(10);
    assert_eq!((owner.drain().numbers(), hub.lost(Loss::Expired)), (vec![0, 2], 1));
}

#[test]
fn a_key_keeps_its_order_when_its_member_dies_with_work_in_hand_and_more_waiting() {
    let hub = Hub::new(|config| config.sharing.defaults.strategy = Strategy::StickyTopic);
    let workers = members::<2>(&hub);
    hub.publish_all(bulk("jobs/a", 1500, KIB));
    let owner = workers.iter().position(|worker| !worker.take().is_empty()).unwrap();
    workers[owner].vanish();
    assert_eq!(workers[1 - owner].drain().numbers(), list(0..1500));
}

#[test]
fn a_key_moves_to_a_new_member_only_when_nothing_of_it_is_in_flight() {
    let hub = Hub::new(|config| config.sharing.defaults.strategy = Strategy::StickyTopic);
    let round = |round: usize| hub.publish_all((0..10).map(|key| msg(&format!("jobs/{key}"), round)));
    let [old] = members(&hub);
    round(0);
    let (held, [new]) = (old.take(), members(&hub));
    round(1);
    new.expect_nothing();

    held.iter().for_each(|job| old.ack(job));
    let (moved, stayed) = (new.drain(), old.drain());
    assert!(!moved.is_empty() && moved.len() + stayed.len() == 10, "{moved:?}");
}

#[test]
fn a_member_that_has_unsubscribed_keeps_its_keys_until_it_has_finished() {
    let hub = Hub::new(|config| config.sharing.defaults.strategy = Strategy::StickyTopic);
    let workers = members::<2>(&hub);
    hub.publish(msg("jobs/a", 0));
    let owner = workers.iter().position(|worker| !worker.take().is_empty()).unwrap();
    workers[owner].unsubscribe(&[JOBS]);
    hub.publish(msg("jobs/a", 1));
    workers[1 - owner].expect_nothing();
    workers[owner].vanish();
    assert_eq!(workers[1 - owner].drain().numbers(), [0, 1]);
}

#[test]
fn a_key_can_be_the_first_levels_of_the_topic() {
    let hub = Hub::new(|config| {
        (config.sharing.defaults.strategy, config.sharing.defaults.sticky_levels) =
            (Strategy::StickyTopic, Some(2));
    });
    let workers = members::<3>(&hub);
    let topics = |device| ["", "/", "/a", "/b/c"].map(|rest| format!("jobs/{device}{rest}"));
    hub.publish_all((0..15).flat_map(|device| topics(device).map(|topic| msg(&topic, device))));
    for numbers in workers.map(|worker| worker.drain().numbers()) {
        assert!(!numbers.is_empty() && numbers.chunks(4).all(|it| it == [it[0]; 4]), "{numbers:?}");
    }
}

#[test]
fn a_key_goes_to_the_same_member_whatever_the_brokers_seed() {
    let configure = |config: &mut Config| config.sharing.defaults.strategy = Strategy::StickyTopic;
    let first = Hub::new(configure);
    let [one, other] = [first.beside("second", configure), first].map(|hub| {
        let workers = ["a", "b", "c"].map(|name| hub.connect(hello(name)).subscribe(JOBS, 1));
        owners(&hub, Strategy::StickyTopic, &workers)
    });
    assert_eq!(one, other);
}

#[test]
fn a_key_stays_with_an_offline_member_that_holds_a_qos_2_job_of_it() {
    for restart in [|_: &Hub| (), Hub::crash_and_start] {
        let hub = Hub::new(|config| config.sharing.defaults.strategy = Strategy::StickyTopic);
        let holder = hub.connect(hello("holder").persistent()).subscribe(JOBS, 2);
        hub.publish(msg("jobs/a", 0).qos(2));
        holder.vanish();
        restart(&hub);
        let other = hub.subscriber(JOBS, 2);
        hub.publish_all([msg("jobs/a", 1), msg("jobs/b", 2)]);
        assert_eq!(other.drain().numbers(), [2]);

        let holder = hub.resume("holder");
        other.expect_nothing();
        assert_eq!([holder.drain().numbers(), other.drain().numbers()].concat(), [0, 1]);
    }
}
