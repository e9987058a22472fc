//! Retained messages across a bridge.

use crate::harness::*;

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
    let hub = Hub::bridged(&[r#"r/# out 1 "" R/"#], |_| {});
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
    let hub = Hub::bridged(&["r/# out 0"], |_| {});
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
fn a_value_retained_during_an_outage_ends_up_on_both_sides() {
    let far = Hub::far(|_| {});
    let near = far.beside("near", |config| _ = bridge(config, &["t both 1"]));
    near.publish(msg("t", "old").retained());
    near.cut("far");
    near.publish(msg("t", "new").retained());
    near.mend("far");
    assert_eq!([&near, &far].map(|hub| hub.retained("t").payloads().concat()), ["new", "new"]);
}

#[test]
fn what_comes_in_is_not_retained_where_retaining_is_off() {
    let hub = Hub::new(|config| {
        config.retain_available = false;
        bridge(config, &["t in 1"]);
    });
    let reader = hub.subscriber("t", 1);
    hub.answer().publish(msg("t", 1).retained());
    assert_eq!((reader.drain().len(), hub.retained("t")), (1, vec![]));
}
