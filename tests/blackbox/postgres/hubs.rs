//! An active hub and its standbys, as clients and an operator see them.

use std::io::{Read, Write};
use std::net::TcpListener;

use hikyaku_blackbox::{Broker, Link, Message, Postgres, Signal, eventually, numbers};

use crate::{HIKYAKU, is_active, subscribe_at_any};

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
