//! When a bridge takes its link for dead.

use crate::harness::*;

fn edge() -> Hub {
    Hub::bridged(&["out out 1", "in in 1"], |bridge| bridge.keepalive_interval = 10)
}

fn pings(remote: &Peer) -> usize {
    remote.pick(|packet| (packet == Packet::PingReq).then_some(())).len()
}

#[test]
fn a_dead_link_is_noticed_although_the_kernel_takes_qos_0() {
    let hub = edge();
    let remote = hub.answer();
    remote.drain();
    remote.ignore_pings();
    for second in 0..20 {
        assert!(!remote.is_closed(), "after {second} s");
        hub.publish(msg("out", second).qos(0));
        hub.wait(1);
    }
    assert!(remote.is_closed() && hub.logged(&["no PINGRESP came", "a PINGREQ"]) == 1);
}

#[test]
fn a_message_that_leaves_slowly_keeps_the_link_alive() {
    let hub = edge();
    let remote = hub.answer();
    remote.drain();
    remote.stall();
    hub.publish(msg("out", 1).padded(500 * KIB));
    for _ in 0..1001 {
        hub.wait(1);
        remote.let_through(512);
    }
    assert_eq!((remote.take().len(), remote.is_closed()), (1, false));
}

#[test]
fn a_message_that_the_kernel_swallows_whole_is_given_longer_on_each_link() {
    let hub = edge();
    hub.publish(msg("out", 1).padded(20 * KIB));
    let lifetimes = [(); 3].map(|()| {
        let (remote, start) = (hub.answer_again(), hub.now());
        remote.ignore_pings();
        while !remote.is_closed() {
            hub.wait(1);
        }
        (hub.now() - start) / 1000
    });
    assert_eq!(lifetimes, [56, 97, 179]);
}

#[test]
fn pings_go_on_schedule_while_a_long_message_comes_in() {
    let hub = edge();
    let (remote, reader) = (hub.answer(), hub.subscriber("in", 1));
    remote.drain();
    pings(&remote);
    remote.ignore_pings();
    for part in encode(msg("in", 1).id(1).padded(100_000).packet(), V5).chunks(1000) {
        remote.send_bytes(part);
        hub.wait(1);
    }
    assert_eq!((reader.take().len(), pings(&remote), remote.is_closed()), (1, 10, false));
}

#[test]
fn a_busy_link_gets_no_extra_pings_while_the_bridge_catches_up() {
    let hub = Hub::bridged(&["t both 1"], |bridge| bridge.keepalive_interval = 10);
    let remote = hub.answer();
    remote.drain();
    let counts = (0..70).map(|number| {
        remote.send_publish(msg("t", number));
        hub.wait_millis(500);
        pings(&remote)
    });
    assert_eq!(counts.sum::<usize>(), 3);
}
