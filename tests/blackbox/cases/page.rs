//! The status page in a browser. How soon each problem shows is tested in the core, on a virtual clock.

use std::io::{Read, Write};
use std::net::TcpListener;

use hikyaku_blackbox::{Broker, Client, Message, Program, Signal, eventually, numbers, on_both};

use crate::access::guarded;
use crate::bridges::bridge_to;
use crate::browser::Browser;
use crate::status::{LISTENER, MARKUP, cut_off, status, under_pressure};
use crate::tls::serving;

macro_rules! in_chromium {
    ($($name:ident,)+) => { on_both!($(#[ignore = "needs chromium"] $name),+); };
}

in_chromium!(
    markup_is_shown_as_text,
    a_parked_topic_is_shown_as_text,
    it_works_over_tls_with_a_password,
    refused_jobs_are_shown_with_their_command_and_stay_a_problem_once_read,
    jobs_that_keep_failing_are_a_problem,
    a_refused_subscribe_is_a_problem,
    a_missing_connack_is_a_problem,
    a_frozen_hub_is_a_problem,
    a_hub_that_refuses_every_message_is_a_problem,
    a_worker_that_is_evicted_and_comes_back_is_a_problem,
    a_stuck_client_is_blamed_only_where_it_holds_messages,
    a_forgotten_group_is_shown_with_the_command_that_ends_it,
    a_fleet_fits_a_phone_and_shows_who_is_down,
    a_search_finds_anything_on_the_first_screen,
    the_banner_for_old_figures_stays_in_view,
);

const PROBLEMS: &str = ".verdict li";

fn markup_is_shown_as_text(program: Program) {
    let hub = program.prepare("");
    let (edge, _link) = cut_off(program, hub.port());
    let mut worker = edge.client(MARKUP).user(MARKUP, "").persistent().connect();
    worker.subscribe(&format!("$share/{MARKUP}/{MARKUP}"), 1);
    worker.disconnect();
    edge.client("sensor").connect().publish(MARKUP, "nobody is online for it", 1);

    let mut page = Browser::at(&edge);
    // Twice in a problem and twice on the group's card, then as the member, the client and its user.
    assert_eq!(page.text("main").matches(MARKUP).count(), 7);
    assert_eq!(page.evaluate("document.images.length"), 0);
    assert!(
        page.text("title").starts_with("(2) Hikyaku")
            && page.text(PROBLEMS).contains("Bridge hub has been down")
    );
    assert!(page.text(".error").starts_with("Last error, ") && page.text(".error").contains(" s ago: "));
    assert!(page.evaluate("document.querySelectorAll('polyline').length").as_u64() > Some(0));
}

fn a_parked_topic_is_shown_as_text(program: Program) {
    let (edge, hub, _sensor) = under_pressure(program);
    let mut page = Browser::at(&edge);
    // In a problem, in the bridge's last error and in its list of parked topics.
    assert_eq!(page.text("main").matches(MARKUP).count(), 3);
    assert_eq!(page.evaluate("document.images.length"), 0);
    assert!(page.text(".title").contains("MQTT 5") && page.text("dd").contains("1 publisher"));

    let mut page = Browser::at(&hub);
    page.wait_for(".remark", MARKUP);
    assert_eq!(page.evaluate("document.images.length"), 0);
}

fn it_works_over_tls_with_a_password(program: Program) {
    let lines = format!("{LISTENER}{}", serving("server"));
    let broker = guarded(program, &["operator"], "user operator\ntopic read $SYS/#", &lines);
    let url = format!("https://operator:secret@127.0.0.1:{}/", broker.ports[1]);
    // The browser does not know the tests' CA.
    let mut page = Browser::open(&broker, &url, &["--ignore-certificate-errors"]);
    assert_eq!(page.text(".verdict strong"), "No problems");
    let _client = broker.client("latecomer").user("operator", "secret").connect();
    page.wait_for("td", "latecomer");
}

fn refuse_next(worker: &mut Client) {
    let [high, low] = worker.receive_unacknowledged().id.to_be_bytes();
    worker.write(&[0x40, 3, high, low, 0x80]).unwrap();
}

fn jobs_that_keep_failing_are_a_problem(program: Program) {
    let broker = program.start(&format!("{LISTENER}share_retry_refused true"));
    let mut worker = member(&broker, "worker", "$share/g/jobs");
    broker.client("sensor").connect().publish("jobs", "x", 1);
    refuse_next(&mut worker);
    let mut page = Browser::at(&broker);
    page.wait_for(PROBLEMS, "Group g (jobs) is retrying 1 job");
    assert!(page.text("dl > div").contains("Retrying1 job"));
}

fn refused_jobs_are_shown_with_their_command_and_stay_a_problem_once_read(program: Program) {
    let broker = program.start(LISTENER);
    let mut worker = broker.client("worker").connect();
    worker.subscribe("$share/ingest/jobs/#", 1);
    broker.client("sensor").connect().publish_all("jobs/7", &numbers(0..12));
    (0..12).for_each(|_| refuse_next(&mut worker));
    let mut page = Browser::at(&broker);
    page.wait_for("h2", "Dead letters 12 waiting, 12 made since the start");
    assert!(page.text("tr").contains("jobs/7ingest") && page.text(".remark").contains("refused with 0x80"));
    assert!(page.text(".card code").contains("hikyaku dead replay ingest"));

    let mut reader = broker.client("reader").connect();
    reader.subscribe("$share/dead/$dead/#", 1);
    reader.receive_texts(12);
    page.wait_for("h2", "Dead letters 0 waiting");
    assert!(
        page.text(PROBLEMS).starts_with("Group ingest has given messages up") && page.text("code").is_empty()
    );
}

/// An edge, and the socket on which the test plays its remote broker.
fn edge_of_script(program: Program, lines: &str) -> (Broker, TcpListener) {
    let remote = TcpListener::bind("127.0.0.1:0").unwrap();
    let bridge = bridge_to(remote.local_addr().unwrap().port());
    (program.start(&format!("{LISTENER}{bridge}notifications false\n{lines}")), remote)
}

fn a_refused_subscribe_is_a_problem(program: Program) {
    let (edge, remote) = edge_of_script(program, "topic down/# in 1\nbridge_attempt_unsubscribe false");
    let (mut link, _) = remote.accept().unwrap();
    let mut answer = |reply: fn(&[u8]) -> Vec<u8>| {
        let mut packet = [0; 1024];
        let len = link.read(&mut packet).unwrap();
        link.write_all(&reply(&packet[..len])).unwrap();
    };
    answer(|_connect| vec![0x20, 3, 0, 0, 0]);
    answer(|subscribe| vec![0x90, 4, subscribe[2], subscribe[3], 0, 0x87]);
    let expected =
        "Bridge edge gets nothing on 'down/#': the remote broker refused its SUBSCRIBE (not authorised).";
    Browser::at(&edge).wait_for(PROBLEMS, expected);
}

fn a_missing_connack_is_a_problem(program: Program) {
    let (edge, _remote) = edge_of_script(program, "keepalive_interval 600");
    Browser::at(&edge).wait_for(PROBLEMS, "has sent no CONNACK for");
}

fn a_frozen_hub_is_a_problem(program: Program) {
    let mut hub = program.start("");
    let edge = program.start(&format!("{LISTENER}{}keepalive_interval 600", bridge_to(hub.port())));
    let mut page = Browser::at(&edge);
    let mut sensor = edge.client("sensor").connect();
    eventually("the bridge to keep up", || {
        sensor.publish("up/1", "x", 1);
        page.text("dd").contains("keeping up")
    });
    hub.process().signal(Signal::STOP);
    sensor.publish("up/1", "x", 1);
    page.wait_for(PROBLEMS, "Bridge edge has had no answer to a ping for");
    assert!(page.text(".pill").contains("No answer for") && !page.text("dd").contains("keeping up"));
    hub.process().signal(Signal::CONT);
    page.wait_for(".verdict", "No problems");

    // The rate of the last seconds is not zero yet, but the link is down.
    sensor.publish_all("up/1", &numbers(0..100));
    hub.stop(Signal::KILL);
    page.wait_for(PROBLEMS, "Bridge edge has been down");
    assert!(!page.text("dd").contains("keeping up"));
}

fn a_hub_that_refuses_every_message_is_a_problem(program: Program) {
    let hub = program.start("message_size_limit 1");
    let edge = program.start(&format!("{LISTENER}{}", bridge_to(hub.port())));
    let mut reader = edge.client("reader").connect();
    reader.subscribe("$share/dead/$dead/#", 1);
    edge.client("sensor").connect().publish("up/1", "too much", 1);
    reader.receive();
    let expected =
        "Bridge edge has given messages up as dead letters. The last was on 'up/1': refused with 0x95";
    Browser::at(&edge).wait_for(PROBLEMS, expected);
}

fn member(broker: &Broker, id: &str, filter: &str) -> Client {
    let mut member = broker.client(id).connect();
    member.subscribe(filter, 1);
    member
}

fn a_worker_that_is_evicted_and_comes_back_is_a_problem(program: Program) {
    let broker = program.start(&format!("{LISTENER}share_ack_timeout 1"));
    // At QoS 0 it never owes an acknowledgement.
    let mut healthy = broker.client("healthy").connect();
    healthy.subscribe("$share/g/jobs", 0);
    for _ in 0..2 {
        let stuck = member(&broker, "stuck", "$share/g/jobs");
        broker.client("sensor").connect().publish_all("jobs", &numbers(0..4));
        eventually("the eviction", || status(&broker, "find=stuck")["clients"]["list"][0].is_null());
        drop(stuck);
    }
    let _back = member(&broker, "stuck", "$share/g/jobs");
    let expected =
        "stuck was disconnected, as it acknowledged nothing for share_ack_timeout. That has happened 2 times";
    Browser::at(&broker).wait_for(PROBLEMS, expected);
}

fn a_stuck_client_is_blamed_only_where_it_holds_messages(program: Program) {
    let broker = program.start(LISTENER);
    let mut worker = member(&broker, "worker", "$share/busy/jobs");
    worker.subscribe("$share/quiet/other", 1);
    broker.client("sensor").connect().publish("jobs", "x", 1);
    let mut page = Browser::at(&broker);
    page.wait_for(PROBLEMS, "Group busy (jobs): worker holds 1 message");
    assert_eq!(
        (page.text(".verdict strong"), page.text(".pill.critical")),
        ("1 problem".into(), "stuck".into())
    );
}

fn a_forgotten_group_is_shown_with_the_command_that_ends_it(program: Program) {
    let broker = program.start(&format!("{LISTENER}share_max_queued_bytes 1000"));
    let mut trial = broker.client("last year's trial").persistent().connect();
    trial.subscribe("$share/trial/jobs", 1);
    trial.disconnect();
    let mut sensor = broker.client("sensor").connect();
    sensor.publish("jobs", [0; 600], 1);
    assert!(!sensor.is_taken_at_once(Message::new("jobs", [0; 600], 1)));
    let mut page = Browser::at(&broker);
    page.wait_for(PROBLEMS, "Group trial (jobs)'s queue is making 1 publisher wait.");
    assert_eq!(page.text(".verdict code"), r"hikyaku client delete 'last year'\''s trial'");
}

/// A hub with 200 sites that are connected as Mosquitto's bridges are. Each has a long name.
fn fleet(program: Program) -> (Broker, Vec<Client>) {
    let hub = program.start(LISTENER);
    let sites = (0..200).map(|number| {
        let id = format!("{}site{number:03}", "a-very-long-name.".repeat(8));
        let will = Message::new(&format!("$SYS/broker/connection/{id}/state"), "0", 1);
        hub.client(&id).user(&format!("Owner{number}x"), "").will(will).connect()
    });
    let sites = sites.collect();
    (hub, sites)
}

fn a_fleet_fits_a_phone_and_shows_who_is_down(program: Program) {
    let (hub, mut sites) = fleet(program);
    let mut page = Browser::at(&hub);
    page.be_a_phone();
    assert_eq!(page.text(".verdict strong"), "No problems");
    sites.truncate(190);
    page.wait_for(PROBLEMS, "10 of 200 sites are down: ");
    assert!(page.text("h2").contains("Sites 190 of 200 up, 10 down"));
    assert!(page.text("tr:nth-child(2) .name").lines().next().unwrap().ends_with("site190"));
    assert_eq!(page.text(".pill").lines().filter(|pill| pill.starts_with("up ")).count(), 190);
    let tallest =
        page.evaluate("Math.max(...[...document.querySelectorAll('tr')].map((row) => row.offsetHeight))");
    assert!(tallest.as_u64().unwrap() < 45, "a row is {tallest} pixels tall");
    assert_eq!(page.evaluate("document.documentElement.scrollWidth"), 375);
}

fn a_search_finds_anything_on_the_first_screen(program: Program) {
    let (hub, mut sites) = fleet(program);
    // There are more groups, and more members of one, than the page lists.
    for (number, site) in sites.iter_mut().enumerate() {
        site.subscribe(&format!("$share/Own{number}x/topic"), 1);
        site.subscribe("$share/all/jobs", 1);
    }
    let _last = member(&hub, "Last-Worker", "$share/all/jobs");
    let address = status(&hub, "find=last-w")["clients"]["list"][0]["address"].take();
    let mut page = Browser::at(&hub);
    page.be_a_phone();
    for (search, selector, found) in [
        ("OWN199X", "h3", "Own199x"),
        ("owner150X", "td", "site150"),
        ("last-worker", "article td", "Last-Worker"),
        ("no such thing", "p", "Nothing matches “no such thing”."),
        (address.as_str().unwrap(), "td", "Last-Worker"),
    ] {
        page.search(search);
        eventually(&format!("{found} on the first screen"), || page.is_in_view(selector, found));
    }
}

fn the_banner_for_old_figures_stays_in_view(program: Program) {
    let (mut hub, _sites) = fleet(program);
    let mut page = Browser::at(&hub);
    page.be_a_phone();
    hub.stop(Signal::KILL);
    page.wait_for("#silence", "The broker cannot be reached. The figures below are from");
    page.evaluate("scrollTo(0, document.body.scrollHeight)");
    assert!(page.is_in_view("#silence", "") && !page.is_in_view("h1", ""));
}
