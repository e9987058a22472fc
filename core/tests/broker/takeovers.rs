//! Two clients that share one identifier.

use crate::harness::*;

#[test]
fn two_edges_with_one_identifier_are_reported_at_both_ends() {
    let hub = Hub::remote(|_| {});
    let edges = ["one", "two"].map(|host| hub.beside(host, |config| _ = bridge(config, &["t in 1"])));
    hub.wait(60);
    assert_eq!(list(hub.status().contested.into_iter().map(|contested| contested.client_id)), ["edge"]);
    assert_eq!(hub.logged(&["The identifier edge keeps changing hands"]), 1);
    for edge in &edges {
        assert!(edge.status().bridges[0].is_contested);
        assert_eq!(edge.logged(&["Give each its own remote_clientid"]), 1);
    }

    edges[1].reconfigure(|config| config.bridges[0].remote_clientid = "other".into());
    hub.wait(200);
    assert_eq!((hub.status().contested, edges[0].status().bridges[0].is_contested), (vec![], false));
}

#[test]
fn a_client_that_replaces_a_dead_connection_now_and_then_is_no_problem() {
    let hub = Hub::default();
    for _ in 0..10 {
        (0..3).for_each(|_| _ = hub.connect(hello("roaming")));
        assert_eq!(hub.status().contested, []);
        hub.wait(300);
    }
}

#[test]
fn an_earlier_connect_whose_password_check_ends_later_does_not_take_over() {
    let hub = Hub::new(|config| secure(config, ""));
    hub.hold_logins();
    let [earlier, later] = [(); 2].map(|()| hub.knock(hello("c").user("ann")));
    hub.answer_logins_in_reverse();
    assert_eq!([&earlier, &later].map(|it| it.read_connack().reason), [Reason::SERVER_BUSY, Reason::SUCCESS]);
    later.ping();
}
