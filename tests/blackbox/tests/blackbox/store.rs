//! The store's folder as an operator meets it.

use std::fs;

use hikyaku_blackbox::{Message, Program, Signal, Version, on_both, run};

on_both!(
    #[ignore = "needs mosquitto"]
    mosquittos_database_is_imported_once,
    a_second_broker_is_kept_out_of_the_folder,
    a_queue_is_listed_exported_and_purged,
);

fn mosquittos_database_is_imported_once(program: Program) {
    let mut old = Program::mosquitto().start("persistence true");
    old.client("away").version(Version::V311).persistent().connect().subscribe("door/+", 2);
    let mut sensor = old.client("sensor").connect();
    sensor.publish("door/1", "open", 1);
    sensor.try_publish(Message::new("door/2", "shut", 2).retained()).unwrap();
    old.stop(Signal::TERM);
    let database = fs::read(old.path("mosquitto.db")).unwrap();

    let mut broker = program.prepare("persistence_location data/\npersistence_file old.db");
    fs::create_dir(broker.path("data")).unwrap();
    fs::write(broker.path("data/old.db"), &database).unwrap();
    broker.start();
    broker.wait_for_log("It holds no shared subscriptions");
    let mut away = broker.client("away").persistent().connect();
    assert!(away.session_present);
    assert_eq!(away.receive_texts(2), ["open", "shut"]);
    away.disconnect();

    broker.stop(Signal::TERM);
    broker.start();
    let mut sensor = broker.client("sensor").connect();
    sensor.subscribe("door/2", 1);
    assert_eq!(sensor.receive().text(), "shut");
    sensor.publish("door/3", "new", 1);
    assert_eq!(broker.client("away").persistent().connect().receive().text(), "new");
    assert_eq!(fs::read(broker.path("data/old.db")).unwrap(), database);
}

fn a_second_broker_is_kept_out_of_the_folder(program: Program) {
    let first = program.start("");
    let second = program.prepare(&format!("persistence_location {}", first.path("store").display()));
    let (code, output) = run(&mut second.command(&["-c", "broker.conf"]));
    assert!(code == Some(1) && output.contains("is in use by another process"), "{code:?}: {output}");
}

fn a_queue_is_listed_exported_and_purged(program: Program) {
    let mut broker = program.start("");
    let mut away = broker.client("away").persistent().connect();
    away.subscribe("door/+", 1);
    away.disconnect();
    broker.client("sensor").connect().publish("door/1", "open", 1);
    broker.stop(Signal::KILL);
    for (arguments, expected) in [
        (&["inspect"][..], "  away\n"),
        (&["export", "away"], r#""payload":"open""#),
        (&["purge", "away"], "Deleted 1 messages."),
    ] {
        let (code, output) = run(broker.command(&["store", "-c", "broker.conf"]).args(arguments));
        assert!(code == Some(0) && output.contains(expected), "{code:?}: {output}");
    }
    broker.start();
    broker.client("sensor").connect().publish("door/1", "shut", 1);
    assert_eq!(broker.client("away").persistent().connect().receive().text(), "shut");
}
