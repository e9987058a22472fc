//! A clean stop.

use hikyaku_core::Input;

use crate::harness::*;

#[test]
fn a_clean_stop_tells_clients_why_and_hands_over_everything() {
    let hub = Hub::default();
    let (client, stranger) = (hub.client(), hub.open(&hello("c")).unwrap());
    client.publish(msg("r", 1).qos(0).retained());
    hub.stop_and_start();
    assert_eq!((client.goodbye(), stranger.goodbye()), (Some(Reason::SHUTTING_DOWN), None));
    assert_eq!(hub.retained("r").numbers(), [1]);
}

#[test]
fn acknowledgements_on_their_way_are_waited_for_and_nothing_new_is_sent() {
    let hub = Hub::default();
    let reader = hub.connect(hello("r").persistent()).subscribe("t", 1);
    hub.publish_numbers("t", 0..30);
    hub.input(Input::Stop);
    assert!(hub.open(&hello("late")).is_none());
    assert_eq!(reader.drain().numbers(), list(0..20));
    hub.stop_and_start();
    assert_eq!(hub.resume("r").drain().numbers(), list(20..30));
}

#[test]
fn nothing_that_hangs_can_hold_up_a_stop() {
    let hub = Hub::new(|config| {
        config.listeners[0].checks_passwords = true;
        bridge(config, &["t out 1"]);
    });
    hub.absentee("away", "t", 1);
    hub.subscriber("t", 1).stall();
    hub.publish_numbers("t", 0..30);
    hub.hold_loads();
    hub.hold_logins();
    let hanging = [hub.call(), hub.resume("away"), hub.knock(hello("c").user("ann"))];
    hub.input(Input::Stop);
    hub.wait(7);
    assert!(hub.has_stopped() && hanging.iter().all(Peer::is_closed));
    hub.crash_and_start();
    assert_eq!(hub.resume("away").drain().numbers(), list(0..30));
}

#[test]
fn a_publish_that_waits_for_the_store_is_still_acknowledged() {
    let hub = Hub::new(declare_jobs);
    let writer = hub.client();
    hub.hold_syncs();
    let id = writer.send_publish(msg("jobs/a", 1));
    hub.input(Input::Stop);
    hub.release();
    assert_eq!((writer.goodbye(), writer.packets()), (Some(Reason::SHUTTING_DOWN), vec![ack(PubAck, id)]));
}

#[test]
fn the_work_of_a_group_of_clean_members_is_kept_as_dead_letters() {
    let hub = Hub::default();
    hub.subscriber(JOBS, 1);
    hub.publish_all(bulk("jobs/a", 1500, KIB));
    hub.stop_and_start();
    assert_eq!(hub.subscriber(DEAD_LETTERS, 1).drain().numbers(), list(0..1500));
}

#[test]
fn nothing_is_stored_after_the_stop() {
    let hub = Hub::default();
    hub.connect(hello("a").expiring(10)).leave();
    hub.input(Input::Stop);
    assert!(hub.has_stopped());
    let written = hub.disk().bytes_written;
    for _ in 0..2 {
        hub.wait(60);
        hub.input(Input::Tick);
    }
    assert_eq!(hub.disk().bytes_written, written);
}

#[test]
fn a_stop_hands_over_its_last_batch_although_a_sync_is_under_way() {
    let hub = Hub::default();
    let reader = hub.connect(hello("a").persistent()).subscribe("t", 1);
    hub.hold_syncs();
    let writer = hub.client();
    writer.send_publish(msg("t", 1));
    writer.vanish();
    reader.ack(&reader.one());
    hub.input(Input::Stop);
    assert_eq!((hub.has_stopped(), hub.stored_messages()), (true, 0));
}
