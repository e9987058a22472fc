//! A hub's list of the bridges that have dialled in, and what Hikyakus among them report.

use hikyaku_core::admin::{Command, Error};
use hikyaku_core::status::{Rate, Report, SiteState, SiteStatus};

use crate::harness::*;

fn pair(configure: impl FnOnce(&mut Bridge)) -> (Hub, Hub) {
    let hub = Hub::remote(|_| {});
    let edge = hub.beside("local", |config| configure(bridge(config, &["up/# out 1"])));
    (hub, edge)
}

#[track_caller]
fn site(hub: &Hub) -> SiteStatus {
    let [site] = hub.status_now().sites.list.try_into().expect("there is one site");
    site
}

fn scripted_edge(client_id: &str) -> Hello {
    let mut hello = hello(client_id);
    put(&mut hello.properties, USER_PROPERTY, Value::Pair("hikyaku", "edge"));
    hello
}

fn report(peer: &Peer, payload: &[u8]) {
    let publish = hikyaku_core::codec::Publish { topic: b"$SYS/report", payload, ..Default::default() };
    peer.send(Packet::Publish(publish));
}

#[test]
fn only_bridges_that_will_come_back_under_their_name_are_sites() {
    let hub = Hub::default();
    let state = msg("$SYS/broker/connection/mosquitto-5/state", 0).retained();
    let _peers = [
        scripted_edge("hikyaku"),
        scripted_edge(""),
        Hello { bridge: true, ..hello("mosquitto-3").version(V311) },
        hello("mosquitto-5").will(state),
        hello("sensor").will(msg("gone", 1)),
    ]
    .map(|hello| hub.connect(hello));
    let sites = hub.status_now().sites;
    assert_eq!(list(sites.list.iter().map(|it| &it.client_id)), ["hikyaku", "mosquitto-3", "mosquitto-5"]);
    assert_eq!((sites.total, sites.up, hub.problems().len()), (3, 3, 0));
}

#[test]
fn a_site_that_is_down_stays_listed_with_a_stale_report_through_restarts() {
    for restart in [Hub::crash_and_start, Hub::stop_and_start] {
        let (hub, edge) = pair(|bridge| bridge.cleansession = true);
        hub.wait(10);
        assert_eq!(site(&hub).current_report(), Some(&Report::default()));
        edge.cut("remote");
        hub.wait(50);
        restart(&hub);
        hub.wait(10);
        assert_eq!(hub.problems(), ["Site edge has been down for 1 min 0 s: connection reset."]);
        assert_eq!((hub.status_now().sessions, site(&hub).report.map(|it| it.is_stale)), (0, Some(true)));

        edge.mend("remote");
        assert_eq!((site(&hub).state, site(&hub).current_report()), (SiteState::Up, None));
        hub.wait(3);
        assert_eq!((site(&hub).current_report().is_some(), hub.problems().len()), (true, 0));
    }
}

#[test]
fn a_site_that_does_not_come_back_after_a_restart_is_down() {
    for restart in [Hub::crash_and_start, Hub::stop_and_start] {
        let hub = Hub::default();
        hub.connect(scripted_edge("edge"));
        hub.wait(100);
        restart(&hub);
        hub.wait(20);
        hub.crash_and_start();
        let expected = "Site edge has been down for 20 s: it has not dialled since this broker restarted.";
        assert_eq!(hub.problems(), [expected]);
    }
}

#[test]
fn deleting_a_client_forgets_its_site_for_good_with_or_without_a_session() {
    for (is_clean, is_down) in [(true, true), (true, false), (false, true), (false, false)] {
        let hub = Hub::default();
        let peer =
            hub.connect(if is_clean { scripted_edge("edge") } else { scripted_edge("edge").persistent() });
        is_down.then(|| peer.vanish());
        let delete = || hub.command(Command::DeleteClient("edge".into()));
        assert!(delete().is_ok());
        hub.crash_and_start();
        assert_eq!((hub.status().sites.total, delete()), (0, Err(Error::NoSuchClient)));
    }
}

#[test]
fn a_silent_site_has_been_down_since_it_was_last_heard() {
    let hub = Hub::default();
    hub.connect(scripted_edge("edge").keep_alive(20));
    hub.wait(40);
    assert_eq!(hub.problems(), ["Site edge has been down for 40 s: it fell silent."]);
}

#[test]
fn another_client_with_its_identifier_does_not_pass_for_a_site() {
    let hub = Hub::default();
    hub.connect(scripted_edge("edge"));
    let other = hub.connect(hello("edge"));
    let before = site(&hub);
    report(&other, &[1, 1, 1, 0]);
    other.leave();
    assert_eq!((before.state.name(), site(&hub)), ("down", before));
}

#[test]
fn an_idle_lazy_bridge_is_no_problem_but_a_removed_bridge_is() {
    let (hub, edge) = pair(|bridge| (bridge.start_type, bridge.threshold) = (StartType::Lazy, 1));
    edge.publish(msg("up/a", 1));
    hub.wait(100);
    hub.crash_and_start();
    assert_eq!((site(&hub).state, hub.problems().len(), edge.problems().len()), (SiteState::Idle, 0, 0));

    let (hub, edge) = pair(|_| {});
    edge.reconfigure(|config| config.bridges.clear());
    assert_eq!(hub.problems(), ["Site edge has been down for 0 s: it disconnected."]);
}

#[test]
fn a_rate_counts_messages_over_all_links_and_no_reports() {
    let (hub, edge) = pair(|_| {});
    let before = hub.status_now();
    edge.publish_numbers("up/a", 0..30);
    edge.cut("remote");
    edge.publish_numbers("up/a", 0..20);
    edge.mend("remote");
    hub.wait(5);
    let mut status = hub.status_now();
    status.measure_since(&before);
    let site = &status.sites.list[0];
    assert_eq!((site.received, site.links, site.rate), (50, 2, Some(Rate(500))));
}

#[test]
fn a_report_tells_of_the_backlog_and_the_problems_whatever_the_acl_and_reaches_no_subscriber() {
    let hub = Hub::remote(|config| {
        config.acls = vec![Acl::parse("topic read $SYS/#").unwrap()];
        config.listeners[0].acl = Some(0);
    });
    let watcher = hub.subscriber("$SYS/#", 0);
    let edge = hub.beside("local", |config| _ = bridge(config, &["up/# out 1"]));
    edge.publish_numbers("up/a", 0..3);
    hub.wait(3);
    let report = site(&hub).report.unwrap().content;
    assert_eq!((report.messages, report.oldest), (3, Some(secs(2))));
    assert_eq!(list(report.problems.iter().map(|it| it.text.clone())), edge.problems());
    assert!(hub.problems().contains(&format!("Site edge reports: {}", edge.problems()[0])));
    watcher.expect_nothing();
}

#[test]
fn reports_go_only_when_changed_and_at_most_once_in_a_keep_alive() {
    let (hub, edge) = pair(|_| {});
    hub.wait(1000);
    assert_eq!(site(&hub).report.unwrap().age.as_secs(), 998);

    // The problem of the group changes every second, as its message grows older.
    edge.reconfigure(declare_jobs);
    edge.publish(msg("jobs/a", 1));
    let ages = list((0..600).map(|_| {
        hub.wait(1);
        site(&hub).report.unwrap().age.as_secs()
    }));
    let arrivals = list((1..600).filter(|&at| ages[at] < ages[at - 1]));
    assert_eq!(list(arrivals.windows(2).map(|pair| pair[1] - pair[0])), [60; 9]);
}

#[test]
fn nothing_is_reported_to_another_broker_or_with_notifications_local_only() {
    let edge = Hub::bridged(&["up/# out 1"], |_| {});
    let remote = edge.answer();
    edge.wait(200);
    assert_eq!(remote.take(), []);

    let (hub, _edge) = pair(|bridge| bridge.notifications_local_only = true);
    hub.wait(200);
    assert_eq!((site(&hub).state, site(&hub).report), (SiteState::Up, None));
}

#[test]
fn the_hub_hears_of_a_failing_store_and_of_what_an_outage_lost() {
    let (hub, edge) = pair(|_| {});
    edge.cut("remote");
    edge.publish(msg("$SYS/denied", 1).qos(0));
    hub.wait(DAY);
    edge.mend("remote");
    edge.hold_syncs();
    edge.set_writable(false);
    hub.wait(3);
    let problems = list(site(&hub).report.unwrap().content.problems.into_iter().map(|it| it.text));
    let store = "The store cannot be written, so messages that need it have to wait.";
    assert_eq!(problems, [store, "Refused lately: 1 message (denied)."]);
}

#[test]
fn a_report_is_cut_to_the_packets_that_the_hub_takes() {
    let hub = Hub::remote(|config| config.limits.max_packet_size = 100);
    let edge = hub.beside("local", |config| {
        declare_jobs(config);
        bridge(config, &["up/# out 1"]);
    });
    edge.publish(msg("jobs/a", 1));
    hub.wait(200);
    assert_eq!((hub.problems(), edge.dials().len()), (vec!["Site edge reports 1 problem.".into()], 1));
}

#[test]
fn a_report_is_only_ever_text_and_one_that_cannot_be_read_makes_the_last_stale() {
    let hub = Hub::default();
    let peer = hub.connect(scripted_edge("edge"));
    let largest = [[0xFF; 9].as_slice(), &[1]].concat();
    let good = [&largest, &largest, &largest, &b"\x01\x01\x04a\n\xFFb"[..]].concat();
    for bad in [&[][..], &good[..good.len() - 1], &[0xFF; 40], &[0; 1025]] {
        report(&peer, &good);
        assert_eq!(hub.problems(), ["Site edge reports: a\\n\u{FFFD}b"]);
        report(&peer, bad);
        assert_eq!((site(&hub).report.unwrap().is_stale, hub.problems().len()), (true, 0));
    }
    peer.ping();
}

#[test]
fn the_list_is_bounded_and_keeps_those_that_are_down() {
    let hub = Hub::new(|config| config.limits.memory_limit = 256 * KIB);
    let before = hub.memory();
    for number in 0..300 {
        let peer = hub.connect(scripted_edge(&format!("site{number:03}")));
        report(&peer, &[0; 1000][..number * 3 + 4]);
        peer.vanish();
    }
    let sites = hub.status_now().sites;
    assert!(sites.total > 10 && hub.memory() - before < 20 * KIB, "{}", hub.memory() - before);
    assert_eq!((&*sites.list[0].client_id, sites.down), ("site000", sites.total));
    let [down, full] = hub.problems().try_into().unwrap();
    assert!(down.contains("sites are down: site000, site001,") && full.contains("is full"), "{down} {full}");
    assert_eq!(hub.logged(&["list of sites is full"]), 1);
}

#[test]
fn sites_that_keep_losing_their_links_are_a_problem_and_many_share_a_sentence() {
    let hub = Hub::default();
    let connect_all = || list((0..10).map(|number| hub.connect(scripted_edge(&format!("s{number}")))));
    for _ in 0..3 {
        connect_all().iter().for_each(Peer::vanish);
        hub.wait(1);
    }
    let _links = connect_all();
    let problems = hub.problems();
    assert_eq!(problems[0], "Site s0 keeps losing its link. It has been up for 0 s.");
    assert_eq!(problems[3..], ["7 more sites have problems."]);
    hub.wait(120);
    assert_eq!(hub.problems(), [""; 0]);
}
