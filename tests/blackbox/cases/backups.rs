//! `store backup`, and starting a broker on the copy.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use hikyaku_blackbox::{Broker, Message, Process, Program, Signal, eventually, numbers, on_both, run};

use crate::administration::{assert_fails, objects, queue_for_absent_client};

on_both!(
    a_backup_under_load_has_all_that_was_acknowledged_and_no_gap,
    a_backup_belongs_to_the_brokers_user,
    an_interrupted_backup_is_never_taken_for_a_whole_one,
    an_edge_sends_its_retained_messages_to_a_restored_hub,
);

fn on_copy(program: Program, of: &Broker, name: &str) -> Broker {
    program.prepare(&format!("persistence_location {}", of.path(name).display()))
}

fn a_backup_under_load_has_all_that_was_acknowledged_and_no_gap(program: Program) {
    // So little memory makes the journal short, and so its checkpoints frequent.
    let hub = program.start("share_group g jobs\nmemory_limit 8000000");
    let (acknowledged, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let mut backups = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut boss = hub.client("boss").connect();
            for start in (0..50_000).step_by(20).take_while(|_| !is_done.load(SeqCst)) {
                boss.publish_all("jobs", &Vec::from_iter((start..start + 20).map(|it| format!("{it:1000}"))));
                acknowledged.store(start + 20, SeqCst);
            }
        });
        for (name, count) in [("first", 1000), ("second", 2000), ("third", 3000)] {
            eventually("more jobs", || acknowledged.load(SeqCst) >= count);
            backups.push((name, acknowledged.load(SeqCst)));
            assert!(hub.ask(&format!("store backup {name}")).starts_with("Backed up "));
        }
        is_done.store(true, SeqCst);
    });
    hub.wait_for_log("third has read all the store's files");
    assert_fails(&hub, "store backup first", "first already holds a store");
    assert_fails(&hub, "store backup store", "store already holds a store");
    assert_fails(&hub, "store backup missing/copy", "cannot write the backup in missing/copy");

    for (name, at_least) in backups {
        let mut spare = program
            .prepare(&format!("share_group g jobs\npersistence_location {}", hub.path(name).display()));
        spare.start();
        let jobs = objects(&spare.ask("store export $share/g/jobs"));
        let found = jobs.iter().map(|job| job["payload"].as_str().unwrap().trim());
        assert!(jobs.len() >= at_least && found.eq(&numbers(0..jobs.len())), "{name}");
        assert!(!spare.log().contains("damage"));
    }
}

fn a_backup_belongs_to_the_brokers_user(program: Program) {
    let mut hub = program.prepare("");
    fs::set_permissions(hub.path(""), Permissions::from_mode(0o755)).unwrap();
    let start =
        |broker: &mut Broker| broker.start_with(broker.command(&["-c", "broker.conf"]).env("PUID", "54321"));
    start(&mut hub);
    queue_for_absent_client(&hub, &numbers(0..3));
    hub.ask("store backup running");
    hub.stop(Signal::KILL);
    hub.ask("store backup stopped");

    let user = hub.path("store").metadata().unwrap().uid();
    for name in ["running", "stopped"] {
        let files = fs::read_dir(hub.path(name)).unwrap().map(|entry| entry.unwrap().path());
        for path in files.chain([hub.path(name)]) {
            let file = path.metadata().unwrap();
            assert_eq!((file.uid(), file.mode() & 0o077), (user, 0), "{path:?}");
        }
        let mut spare = on_copy(program, &hub, name);
        start(&mut spare);
        assert_eq!(spare.client("away").persistent().connect().receive_texts(3), numbers(0..3));
    }
}

fn an_interrupted_backup_is_never_taken_for_a_whole_one(program: Program) {
    let hub = program.start("");
    queue_for_absent_client(&hub, &vec!["x".repeat(10_000); 100]);
    // The command talks to the broker through this test, which passes on only the first part of the answer.
    let operator = program.prepare("control_socket relay");
    let relay = UnixListener::bind(operator.path("relay")).unwrap();
    let start_backup = |name: &str| {
        let command = Process::spawn(&mut operator.subcommand(&format!("store backup {name}")));
        let (mut near, mut far) =
            (relay.accept().unwrap().0, UnixStream::connect(hub.path("store/hikyaku.socket")).unwrap());
        let mut bytes = vec![0; 600_000];
        let count = near.read(&mut bytes).unwrap();
        far.write_all(&bytes[..count])
            .and_then(|()| far.read_exact(&mut bytes))
            .and_then(|()| near.write_all(&bytes))
            .unwrap();
        eventually("a file of the copy", || fs::read_dir(operator.path(name)).unwrap().count() > 1);
        (command, near)
    };

    let (mut command, connection) = start_backup("cut");
    drop(connection);
    assert!(command.wait().code() == Some(1) && !operator.path("cut").exists());
    hub.wait_for_log("cut is broken off");

    let (mut command, _connection) = start_backup("killed");
    command.signal(Signal::KILL);
    command.wait();
    let (code, output) = run(&mut on_copy(program, &operator, "killed").command(&["-c", "broker.conf"]));
    assert!(
        code == Some(1) && output.contains("holds a backup or a migration that was never finished"),
        "{output}"
    );
}

fn an_edge_sends_its_retained_messages_to_a_restored_hub(program: Program) {
    let mut hub = program.start("");
    let edge = program
        .start(&format!("connection up\naddress 127.0.0.1:{}\nrestart_timeout 1\ntopic t out 1", hub.port()));
    let mut reader = hub.client("reader").connect();
    reader.subscribe("t", 1);
    let mut set = |value: &str| {
        edge.client("sensor").connect().try_publish(Message::new("t", value, 1).retained()).unwrap();
        while reader.receive().text() != value {}
        eventually("the hub's acknowledgement", || edge.ask("store export up").is_empty());
    };
    set("old");
    hub.ask("store backup copy");
    set("new");

    hub.stop(Signal::KILL);
    hub.configure("persistence_location copy");
    hub.start();
    let mut reader = hub.client("reader").connect();
    reader.subscribe("t", 1);
    assert!((0..2).any(|_| reader.receive().text() == "new"));
}
