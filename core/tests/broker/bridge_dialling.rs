//! When a bridge dials, whom, and when it hangs up.

use crate::harness::*;

fn lazy(configure: impl FnOnce(&mut Bridge)) -> Hub {
    Hub::bridged(&["t out 1"], |bridge| {
        (bridge.start_type, bridge.threshold, bridge.idle_timeout) = (StartType::Lazy, 3, secs(200));
        configure(bridge);
    })
}

/// Fails the link, and gives the next dial with the milliseconds until it came.
fn redial(hub: &Hub, remote: &Peer) -> (Peer, u64) {
    remote.vanish();
    let lost = hub.now();
    (hub.call(), hub.now() - lost)
}

/// A bridge that has failed over from `remote` to `spare`.
fn on_the_spare(round_robin: bool) -> (Hub, Peer) {
    let hub = Hub::bridged(&["t out 1"], |bridge| {
        (bridge.addresses, bridge.round_robin) = (vec![address("remote"), address("spare")], round_robin)
    });
    hub.call().vanish();
    let spare = hub.answer();
    spare.drain();
    assert_eq!(spare.host(), "spare");
    (hub, spare)
}

#[test]
fn a_fixed_delay_follows_every_failure_and_moves_to_the_next_address() {
    let hub = Hub::bridged(&["t out 1"], |bridge| {
        (bridge.addresses, bridge.restart_timeout) =
            (list(["a", "b", "c"].map(address)), Restart::fixed(secs(30)));
    });
    hub.answer().vanish();
    (0..4).for_each(|_| hub.call().vanish());
    assert_eq!(
        hub.dials(),
        list((0..5).map(|dial| (1 + dial as u64 * 30_000, ["a", "b", "c"][dial % 3].into())))
    );
}

#[test]
fn the_delay_grows_at_random_to_its_cap_and_a_stable_link_resets_it() {
    let hub = Hub::bridged(&["t out 1"], |bridge| {
        bridge.restart_timeout = Restart { base: secs(2), cap: secs(60), stable: secs(20) }
    });
    let (mut remote, mut delays) = (hub.call(), vec![2000]);
    for attempt in 0..60 {
        let delay;
        (remote, delay) = redial(&hub, &if attempt < 30 { remote } else { remote.welcome(false, &[]) });
        assert!((2000..=(3 * delays[attempt]).min(60_000)).contains(&delay), "{delay} after {delays:?}");
        delays.push(delay);
    }
    assert!(delays[..30].contains(&60_000) && delays[31..].iter().any(|&delay| delay > 6000), "{delays:?}");
    let remote = remote.welcome(false, &[]);
    remote.drain();
    hub.wait(20);
    assert_eq!(redial(&hub, &remote).1, 2000);
}

#[test]
fn a_once_bridge_does_not_come_back_but_still_queues() {
    for attempt in [Hub::call, Hub::answer] {
        let hub = Hub::bridged(&["t out 1"], |bridge| bridge.start_type = StartType::Once);
        attempt(&hub).vanish();
        hub.publish(msg("t", 1));
        hub.wait(DAY);
        assert_eq!(hub.dials().len(), 1);
        hub.stop_and_start();
        assert_eq!(hub.answer().drain().numbers(), [1]);
    }
}

#[test]
fn a_dial_or_handshake_that_hangs_holds_up_nobody_and_is_given_up() {
    for is_picked_up in [false, true] {
        let remote = Hub::remote(|_| {});
        let reader = remote.subscriber("t", 1);
        let hub = remote.beside("local", |config| {
            let stuck = bridge(config, &["t out 1"]);
            (stuck.name, stuck.local_clientid, stuck.addresses) =
                ("stuck".into(), "stuck".into(), vec![address("void")]);
            bridge(config, &["t out 1"]);
        });
        let void = hub.call();
        is_picked_up.then(|| void.pick_up());
        hub.wait(20);
        hub.publish(msg("t", 1));
        assert_eq!((reader.drain().len(), void.is_closed()), (1, false));
        hub.wait(101);
        assert!(void.is_closed());
    }
}

#[test]
fn a_quiet_link_is_pinged_at_the_remote_brokers_interval_if_it_names_one() {
    for (limits, pings) in [(&[][..], 2), (&[(SERVER_KEEP_ALIVE, 10)], 12)] {
        let hub = Hub::bridged(&["t out 1"], |bridge| bridge.protocol_version = Some(V5));
        let remote = hub.call().welcome(false, limits);
        remote.drain();
        hub.wait(125);
        assert_eq!(remote.packets(), vec![Packet::PingReq; pings]);
    }
}

#[test]
fn a_link_that_only_receives_is_still_pinged() {
    let hub = Hub::bridged(&["t out 1"], |bridge| bridge.keepalive_interval = 10);
    let remote = hub.answer();
    remote.drain();
    for _ in 0..4 {
        hub.wait(3);
        remote.publish(msg("down", 1).qos(0));
    }
    assert_eq!(remote.packets(), [Packet::PingReq]);
}

#[test]
fn a_link_is_lost_when_a_ping_goes_unanswered() {
    let hub = Hub::bridged(&["t out 1"], |bridge| bridge.keepalive_interval = 10);
    let remote = hub.answer();
    remote.drain();
    remote.stall();
    hub.wait(19);
    assert!(!remote.is_closed());
    hub.wait(7);
    assert!(remote.is_closed());
}

#[test]
fn a_lazy_bridge_dials_at_its_threshold_and_hangs_up_when_idle() {
    let hub = lazy(|bridge| bridge.cleansession = true);
    for round in 0..2 {
        hub.publish_all([msg("t", 0).qos(0), msg("t", 1)]);
        hub.wait(DAY);
        assert_eq!(hub.dials().len(), round);
        hub.publish(msg("t", 2));
        assert_eq!(hub.dials().len(), round + 1);
        let remote = hub.answer();
        assert_eq!(remote.drain().numbers(), [0, 1, 2]);
        hub.wait(150);
        remote.publish(msg("down", 1).qos(0));
        hub.wait(199);
        assert!(!remote.is_closed(), "a message is activity");
        hub.wait(2);
        assert!(remote.is_closed(), "a ping is not");
    }
}

#[test]
fn a_lazy_bridge_retries_and_wakes_on_a_stored_backlog() {
    let hub = lazy(|_| {});
    hub.publish_numbers("t", 0..3);
    assert_eq!(redial(&hub, &hub.call()).1, 5000);
    hub.crash_and_start();
    assert_eq!(hub.answer().drain().numbers(), [0, 1, 2]);
}

#[test]
fn a_lazy_bridge_that_is_full_dials_below_its_threshold() {
    for queue_full in [WhenFull::Refuse, WhenFull::DropOldest] {
        let hub = lazy(|bridge| {
            (bridge.threshold, bridge.max_queued_bytes, bridge.queue_full) = (100, Some(5000), queue_full)
        });
        hub.offer_all(bulk("t", 10, KIB));
        hub.call().vanish();
        let remote = hub.answer();
        assert_eq!(remote.drain().len(), 4);
        hub.publish(msg("t", 1).padded(KIB));
        assert_eq!(remote.drain().len(), 1);
    }
}

#[test]
fn an_idle_lazy_bridge_leaves_its_state_at_0_on_both_sides() {
    let remote = Hub::remote(|_| {});
    let local = remote.beside("local", |config| {
        let bridge = bridge(config, &["t out 1"]);
        (bridge.start_type, bridge.threshold, bridge.notifications) = (StartType::Lazy, 1, true);
    });
    let states =
        || [&local, &remote].map(|hub| hub.retained("$SYS/broker/connection/+/state").payloads().concat());
    local.publish(msg("t", 1));
    assert_eq!(states(), ["1", "1"]);
    local.wait(61);
    assert_eq!(states(), ["0", "0"]);
}

#[test]
fn round_robin_stays_with_the_address_that_works() {
    let (hub, spare) = on_the_spare(true);
    hub.wait(3600);
    assert_eq!((hub.dials().len(), spare.is_closed()), (2, false));
}

#[test]
fn the_spare_is_kept_until_the_primary_accepts_the_session() {
    let (hub, spare) = on_the_spare(false);
    let failures: [fn(&Peer); 3] =
        [Peer::vanish, |probe| probe.send_connack(false, Reason::SERVER_UNAVAILABLE, &[]), |_| {}];
    for fail in failures {
        let probe = hub.call();
        assert_eq!((&probe.host()[..], probe.pick_up().client_id), ("remote", "edge"));
        fail(&probe);
        hub.publish(msg("t", 1));
        assert_eq!(spare.drain().len(), 1);
    }
    let primary = hub.answer();
    hub.publish(msg("t", 2));
    assert_eq!((primary.drain().numbers(), spare.take(), spare.is_closed()), (vec![2], vec![], true));
}

#[test]
fn what_is_in_flight_on_the_spare_is_settled_before_it_is_left() {
    let (hub, spare) = on_the_spare(false);
    hub.publish_numbers("t", 0..3);
    let primary = hub.answer();
    hub.publish_numbers("t", 3..6);
    assert_eq!(spare.drain().numbers(), [0, 1, 2]);
    assert_eq!((primary.drain().numbers(), spare.is_closed()), (vec![3, 4, 5], true));
}

#[test]
fn a_takeover_within_a_cluster_is_not_a_failure() {
    for is_taken_over_first in [true, false] {
        let (hub, spare) = on_the_spare(false);
        hub.publish_numbers("t", 0..3);
        let primary = hub.call();
        primary.pick_up();
        is_taken_over_first.then(|| spare.vanish());
        primary.send_connack(true, Reason::SUCCESS, &[]);
        spare.vanish();
        assert_eq!(primary.drain().numbers(), [0, 1, 2]);
        hub.wait(600);
        assert_eq!((hub.dials().len(), primary.is_closed()), (3, false));
    }
}

#[test]
fn what_the_primary_sends_while_the_spare_settles_is_not_lost() {
    let (hub, spare) = on_the_spare(false);
    let reader = hub.subscriber("down", 1);
    hub.publish(msg("t", 1));
    let primary = hub.answer_again();
    let id = primary.send_publish(msg("down", 2));
    spare.drain();
    primary.drain();
    assert_eq!((reader.drain().numbers(), primary.packets()), (vec![2], vec![ack(PubAck, id)]));
}

#[test]
fn failing_back_leaves_the_state_true_everywhere() {
    let (primary, state) = (Hub::remote(|_| {}), "$SYS/broker/connection/+/state");
    let spare = primary.beside("spare", |_| {});
    primary.cut("remote");
    let local = primary.beside("local", |config| {
        let bridge = bridge(config, &["t out 1"]);
        (bridge.addresses, bridge.notifications) = (vec![address("remote"), address("spare")], true);
    });
    let states = || [&local, &primary, &spare].map(|hub| hub.retained(state).payloads().concat());
    local.wait(30);
    assert_eq!(states(), ["1", "", "1"]);
    local.mend("remote");
    assert_eq!(states(), ["1", "1", "0"]);
}

#[test]
fn a_spare_that_never_settles_is_left_all_the_same() {
    let (hub, spare) = on_the_spare(false);
    hub.publish(msg("t", 1));
    let primary = hub.answer();
    hub.wait(30);
    assert_eq!((spare.is_closed(), primary.drain().numbers()), (true, vec![1]));
}

#[test]
fn a_lazy_bridge_counts_the_work_of_a_group_that_it_drains() {
    let hub = lazy(|bridge| bridge.rules = vec!["$share/g/jobs/# out 1".parse().unwrap()]);
    hub.publish_numbers("jobs/a", 0..3);
    assert_eq!(hub.answer().drain().numbers(), [0, 1, 2]);
}

#[test]
fn a_long_packet_on_a_slow_link_is_not_taken_for_silence() {
    let hub = Hub::bridged(&["t out 1"], |bridge| bridge.keepalive_interval = 10);
    let remote = hub.answer();
    remote.drain();
    hub.publish(msg("t", 1));
    remote.stall();
    for piece in encode(msg("down", 1).qos(0).padded(1000).packet(), V311).chunks(50) {
        hub.wait(5);
        remote.send_bytes(piece);
    }
    assert!(!remote.is_closed(), "its answers are behind that packet");
}

#[test]
fn losing_the_spare_during_a_try_of_the_primary_leaves_one_dial() {
    let (hub, spare) = on_the_spare(false);
    let probe = hub.call();
    spare.vanish();
    hub.publish(msg("t", 1));
    let primary = hub.answer();
    assert_eq!((probe.is_closed(), &primary.host()[..], primary.drain().len()), (true, "remote", 1));
}

#[test]
fn a_retry_that_falls_due_while_the_spare_is_being_left_waits_for_the_primary() {
    let hub = Hub::bridged(&["t out 1"], |bridge| {
        (bridge.addresses, bridge.protocol_version) = (vec![address("a"), address("b")], Some(V5))
    });
    hub.call().vanish();
    let (spare, primary) = (hub.answer(), hub.call());
    hub.publish_numbers("t", 0..2);
    spare.refuse(&spare.take()[0], Reason::QUOTA_EXCEEDED);
    let primary = primary.welcome(false, &[]);
    hub.wait(30);
    assert_eq!((spare.take(), sorted(primary.drain_patiently().numbers())), (vec![], vec![0, 1]));
}

#[test]
fn a_dial_that_is_called_off_before_the_driver_hears_of_it_is_not_closed_either() {
    use hikyaku_core::{Action, Broker, Input, Instant};

    let (mut config, now) = (Config::default(), Instant::from_millis(1000));
    bridge(&mut config, &["t out 1"]);
    let mut broker = Broker::new(config, 0, now);
    // The line in the log comes just before the dial.
    let is_about_to_dial = |action| matches!(action, Action::Log(_, line) if line.starts_with("Connecting"));
    assert!(std::iter::from_fn(|| broker.next_action()).any(is_about_to_dial));
    broker.handle(now, Input::Reconfigure(Config::default().into()));
    let actions = list(std::iter::from_fn(|| broker.next_action()));
    assert!(!actions.iter().any(|it| matches!(it, Action::Dial { .. } | Action::Close(_))), "{actions:?}");
    broker.check_invariants();
}
