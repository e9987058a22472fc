//! The operator's commands on a store in PostgreSQL.

use hikyaku_blackbox::{Broker, Message, Postgres, Signal, eventually, numbers, run};

use crate::{HIKYAKU, LONG_LEASE, is_active};

/// Runs a command with the broker's configuration, and gives what it printed.
#[track_caller]
fn command(broker: &Broker, arguments: &str, code: i32) -> String {
    let arguments = Vec::from_iter(arguments.split(' ').chain(["-c", "broker.conf"]));
    let (found, output) = run(&mut broker.command(&arguments));
    assert_eq!(found, Some(code), "{output}");
    output
}

#[test]
#[ignore = "needs postgresql"]
fn a_store_is_inspected_exported_and_purged() {
    let server = Postgres::start("");
    let mut hub =
        HIKYAKU.prepare(&format!("persistence_url {}\n{LONG_LEASE}\nshare_group work jobs", server.url()));
    assert!(command(&hub, "store inspect", 1).contains("there is no store 'default' in PostgreSQL"));
    hub.start();
    hub.client("writer").connect().publish_all("jobs", &numbers(0..30));
    let listing = command(&hub, "store inspect", 0);
    assert!(listing.contains("Lease: process") && !listing.contains("sesame"), "{listing}");
    assert!(
        listing.lines().any(|line| line.contains(" 30 ") && line.ends_with("$share/work/jobs")),
        "{listing}"
    );
    let exported = command(&hub, "store export $share/work/jobs", 0);
    let payload =
        |line: &str| line.parse::<serde_json::Value>().unwrap()["payload"].as_str().unwrap().to_owned();
    assert_eq!(Vec::from_iter(exported.lines().map(payload)), numbers(0..30));
    assert!(command(&hub, "store purge $share/work/jobs", 1).contains("is in use by process"));
    assert!(command(&hub, "store backup copy", 1).contains("back the database up"));

    hub.stop(Signal::TERM);
    assert_eq!(command(&hub, "store purge $share/work/jobs", 0), "Deleted 30 messages.\n");
    assert_eq!(server.sql("SELECT count(*) FROM hikyaku_runs"), "0");
    hub.start();
    let mut worker = hub.client("worker").connect();
    worker.subscribe("$share/work/jobs", 1);
    worker.publish("jobs", "later", 1);
    assert_eq!(worker.receive().text(), "later");
}

#[test]
#[ignore = "needs postgresql"]
fn a_store_moves_into_the_database_and_back() {
    let (server, readers) = (Postgres::start(""), ["one", "two", "three"]);
    let mut hub = HIKYAKU.start("persistence_location old");
    for reader in readers {
        let mut reader = hub.client(reader).persistent().connect();
        reader.subscribe("jobs", 1);
        reader.disconnect();
    }
    let jobs = Vec::from_iter(
        (0..3_000).map(|number| format!("{number:0$}", if number % 100 == 0 { 50_000 } else { 1 })),
    );
    let mut writer = hub.client("writer").connect();
    writer.publish_all("jobs", &jobs);
    writer.try_publish(Message { retain: true, ..Message::new("state", "on", 1) }).unwrap();
    hub.configure(&format!("persistence_url {}\n{LONG_LEASE}", server.url()));
    assert!(command(&hub, "store migrate --from old", 1).contains("in use by another process"));
    hub.stop(Signal::TERM);

    // A copy that was cut short is refused, and is begun again.
    command(&hub, "store migrate --from old", 0);
    server.sql(
        "UPDATE hikyaku_stores SET is_incomplete = true; DELETE FROM hikyaku_queues WHERE queue % 2 = 0",
    );
    assert!(run(&mut hub.command(&["-c", "broker.conf"])).1.contains("has not finished"));
    assert!(command(&hub, "store migrate --from old", 0).contains("9000 queued messages"));
    assert_eq!(server.sql("SELECT count(*), min(users) FROM hikyaku_shared"), "30|3");
    assert!(command(&hub, "store migrate --from old", 1).contains("is not empty"));

    hub.start();
    let mut reader = hub.client("one").persistent().connect();
    assert!(reader.receive_texts(jobs.len()) == jobs);
    reader.disconnect();
    assert!(command(&hub, "store migrate --to new", 1).contains("is in use by process"));
    hub.stop(Signal::TERM);
    assert!(command(&hub, "store migrate --to old", 1).contains("already holds a store"));
    assert!(command(&hub, "store migrate --to new", 0).contains("6000 queued messages"));

    hub.configure("persistence_location new");
    hub.start();
    assert!(hub.client("two").persistent().connect().receive_texts(jobs.len()) == jobs);
    let mut reader = hub.client("one").persistent().connect();
    reader.subscribe("state", 1);
    assert_eq!(reader.receive().text(), "on");
}

#[test]
#[ignore = "needs postgresql"]
fn commands_reach_the_active_hub_and_a_standby_says_what_it_is() {
    let server = Postgres::start("");
    let lines = format!(
        "persistence_url {}\npersistence_lease 3600\nshare_group work jobs\nshare_max_attempts 1",
        server.url()
    );
    assert!(command(&HIKYAKU.prepare(&lines), "dead list", 1).contains("only if `control_socket` is set"));
    let [mut first, second] = [(); 2].map(|()| HIKYAKU.start(&format!("{lines}\ncontrol_socket control")));
    let mut worker = first.client("worker").connect();
    worker.subscribe("$share/work/jobs", 1);
    first.client("writer").connect().publish("jobs", "poison", 1);
    worker.receive_unacknowledged();
    drop(worker);
    eventually("a dead letter", || command(&first, "dead list --json", 0).contains("poison"));
    for arguments in ["dead list", "dead replay", "client list", "store purge $share/work/jobs"] {
        assert!(command(&second, arguments, 1).contains("is a standby"));
    }

    first.stop(Signal::TERM);
    eventually("the standby to take over", || is_active(&second));
    assert!(command(&second, "dead list --json", 0).contains("poison"));
    command(&second, "dead replay", 0);
    assert!(command(&second, "store export $share/work/jobs", 0).contains("poison"));
    assert_eq!(command(&second, "store purge $share/work/jobs", 0), "Deleted 1 messages.\n");
    assert_eq!(command(&second, "store export $share/work/jobs", 0), "");
}
