//! An active hub and its standbys, as clients and an operator see them.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpListener;

use hikyaku_blackbox::{Broker, Client, Link, Message, Postgres, Signal, Version, eventually, numbers};

use crate::{EXPIRE, HIKYAKU, LONG_LEASE, is_active, subscribe_at_any};

fn wait_until_active(hub: &Broker) {
    eventually("the hub to serve", || is_active(hub));
}

#[test]
#[ignore = "needs postgresql"]
fn after_a_clean_stop_the_standby_takes_over_at_once_with_all_that_was_stored() {
    let server = Postgres::start("");
    let lines =
        format!("persistence_url {}\npersistence_lease 3600\nmax_memory_queue_bytes 1000", server.url());
    let (mut first, mut second) = (HIKYAKU.start(&lines), HIKYAKU.start(&lines));
    let other = HIKYAKU.start(&format!("{lines}\npersistence_name other"));
    assert!(is_active(&first) && !is_active(&second) && is_active(&other));
    second.wait_for_log(&format!("The lease is with process {} on", first.process().id()));
    first.client("reader").persistent().connect().subscribe("jobs", 1);
    let mut writer = first.client("writer").connect();
    writer.publish_all("jobs", &numbers(0..500));
    writer.try_publish(Message { retain: true, ..Message::new("state", "on", 1) }).unwrap();

    // A standby's reload opens no MQTT port, and is in force when it takes over.
    second.configure(&format!("{lines}\nlistener $PORT2 127.0.0.1"));
    second.reload("Config loaded");
    assert!(!is_active(&second));
    assert!(first.stop(Signal::TERM).success());
    second.wait_for_log(&format!("listen socket on port {}", second.ports[1]));
    let mut reader = second.client("reader").port(second.ports[1].number).persistent().connect();
    assert_eq!(reader.receive_texts(500), numbers(0..500));
    reader.subscribe("state", 1);
    assert_eq!(reader.receive().text(), "on");
    assert!(!other.client("reader").persistent().connect().session_present);
}

#[test]
#[ignore = "needs postgresql"]
fn sticky_keys_stay_with_their_workers() {
    let server = Postgres::start("");
    let group = "share_group work jobs/#\nshare_strategy sticky_topic work";
    let lines = format!("persistence_url {}\n{LONG_LEASE}\n{group}", server.url());
    let (mut first, second) = (HIKYAKU.start(&lines), HIKYAKU.start(&lines));
    let topics = Vec::from_iter((0..20).map(|key| format!("jobs/{key}")));
    // Publishes a job for each key, and says which worker gets which.
    let deal = |hub: &Broker, workers: &mut [(&str, Client)], text: &str| {
        let (mut writer, mut dealt) = (hub.client("writer").connect(), BTreeSet::new());
        topics.iter().for_each(|topic| writer.publish(topic, text, 1));
        eventually("the jobs", || {
            for (name, worker) in workers.iter_mut() {
                // A message to itself shows when a worker has read all that it has been sent so far.
                worker.publish(name, "", 0);
                let sent = std::iter::repeat_with(|| worker.receive()).take_while(|it| it.topic != *name);
                dealt.extend(sent.filter(|job| job.text() == text).map(|job| (name.to_owned(), job.topic)));
            }
            dealt.len() >= topics.len()
        });
        dealt
    };
    let connect = |hub: &Broker, name| (name, hub.client(name).persistent().connect());
    let mut workers = ["a", "b", "c"].map(|name| connect(&first, name));
    for (name, worker) in &mut workers {
        worker.subscribe(name, 0);
        worker.subscribe("$share/work/jobs/#", 1);
    }
    let before = deal(&first, &mut workers, "1");
    assert_eq!(BTreeSet::from_iter(before.iter().map(|(name, _)| name)).len(), workers.len());

    first.stop(Signal::KILL);
    server.sql(EXPIRE);
    wait_until_active(&second);
    let mut workers = ["c", "b", "a"].map(|name| connect(&second, name));
    assert_eq!(deal(&second, &mut workers, "2"), before);
}

#[test]
#[ignore = "needs postgresql"]
fn wills_and_the_expiry_of_sessions_carry_over() {
    let server = Postgres::start("");
    let lines = format!("persistence_url {}\n{LONG_LEASE}\npersistent_client_expiration 1h", server.url());
    let (mut first, mut second) = (HIKYAKU.start(&lines), HIKYAKU.start(&lines));
    let login = |hub: &Broker, id: &str| hub.client(id).version(Version::V311).persistent();
    let leave = |hub: &Broker, id: &str| {
        login(hub, id).will(Message::new("wills", id, 1)).connect().disconnect();
        hub.wait_for_log(&format!("Client {id} ["));
    };
    // The database's clock gives the time between two hubs, so this is an outage of 40 minutes.
    let fail_over_later = |active: &mut Broker, standby: &Broker| {
        // Once this is acknowledged, all before it is stored.
        active.client("writer").connect().try_publish(Message::new("state", "on", 1).retained()).unwrap();
        active.stop(Signal::KILL);
        server.sql("UPDATE hikyaku_stores SET wall_time = wall_time - 2400000");
        server.sql(EXPIRE);
        wait_until_active(standby);
    };
    first.client("watcher").persistent().connect().subscribe("wills", 1);
    leave(&first, "early");
    let _connected = login(&first, "connected").will(Message::new("wills", "connected", 1)).connect();
    fail_over_later(&mut first, &second);
    leave(&second, "late");
    first.start();
    fail_over_later(&mut second, &first);

    let is_kept = |id| login(&first, id).connect().session_present;
    assert_eq!(["early", "late", "connected"].map(is_kept), [false, true, true]);
    let mut watcher = first.client("watcher").persistent().connect();
    watcher.publish("wills", "no more", 1);
    assert_eq!(watcher.receive_texts(2), ["connected", "no more"]);
}

#[test]
#[ignore = "needs postgresql"]
fn while_the_database_is_away_publishers_wait_and_other_traffic_goes_on() {
    let server = Postgres::start("");
    let link = Link::to(server.port.number);
    let url = Postgres::url_through(&[link.port]);
    let mut hub =
        HIKYAKU.start(&format!("persistence_url {url}\npersistence_lease 3600\nshare_group work jobs"));
    let (mut reader, mut writer) = (hub.client("reader").connect(), hub.client("writer").connect());
    reader.subscribe("live", 1);
    link.cut();
    let waiting = std::thread::spawn(move || writer.publish("jobs", "job", 1));
    hub.wait_for_log("New messages that need the database have to wait");
    hub.client("other").connect().publish("live", "now", 1);
    assert_eq!(reader.receive().text(), "now");
    assert!(!waiting.is_finished());
    link.mend();
    waiting.join().unwrap();
    reader.subscribe("$share/work/jobs", 1);
    assert_eq!(reader.receive().text(), "job");

    // A stop does not wait for the whole lease, and says that it could not save.
    link.cut();
    assert_eq!(hub.stop(Signal::TERM).code(), Some(1));
    assert!(hub.log().contains("cannot save the store"));
}

#[test]
#[ignore = "needs postgresql"]
fn a_hub_that_cannot_renew_its_lease_closes_its_connections_and_serves_again_later() {
    let server = Postgres::start("");
    let link = Link::to(server.port.number);
    let url = Postgres::url_through(&[link.port]);
    let hub = HIKYAKU.start(&format!("persistence_url {url}\npersistence_lease 3"));
    let reader = subscribe_at_any(&[&hub], "reader", "jobs");
    link.cut();
    assert_eq!(reader.wait_for_close(), "closed");
    hub.wait_for_log("this hub is a standby, and cannot use the store");
    assert!(!is_active(&hub));
    link.mend();
    assert!(subscribe_at_any(&[&hub], "reader", "jobs").session_present);
}

#[test]
#[ignore = "needs postgresql"]
fn a_hub_that_cannot_open_its_port_leaves_the_lease_to_another() {
    let server = Postgres::start("");
    let lines = format!("persistence_url {}\npersistence_lease 3600", server.url());
    let (mut first, mut second) = (HIKYAKU.start(&lines), HIKYAKU.start(&lines));
    let _in_the_way = TcpListener::bind(("127.0.0.1", second.port())).unwrap();
    first.stop(Signal::TERM);
    second.wait_for_log("This hub gives the lease up");
    first.start();
    wait_until_active(&first);
    assert!(second.stop(Signal::TERM).success());
}

#[test]
#[ignore = "needs postgresql"]
fn a_load_balancer_can_tell_the_active_hub_from_a_standby() {
    let server = Postgres::start("");
    let link = Link::to(server.port.number);
    let status = "persistence_lease 3600\nlistener $PORT2 127.0.0.1\nprotocol http_api";
    let [mut first, second] = [server.url(), Postgres::url_through(&[link.port])]
        .map(|url| HIKYAKU.start(&format!("persistence_url {url}\n{status}")));
    let get = |hub: &Broker, path: &str| {
        let (mut stream, mut answer) = (hub.client("").port(hub.ports[1].number).dial(), String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        answer
    };
    let codes = |hub: &Broker| ["/ready", "/health"].map(|path| get(hub, path)[9..12].to_owned());
    assert_eq!([codes(&first), codes(&second)], [["200", "200"], ["503", "200"]]);
    assert!(get(&second, "/metrics").contains("\nhikyaku_standby 1\n"));
    link.cut();
    eventually("the standby to notice", || codes(&second) == ["503", "503"]);
    assert!(get(&second, "/api/status").contains("This standby cannot use the store"));
    link.mend();
    first.stop(Signal::TERM);
    eventually("the standby to take over", || codes(&second) == ["200", "200"]);
    assert!(is_active(&second) && get(&second, "/metrics").contains("\nhikyaku_standby 0\n"));
}
