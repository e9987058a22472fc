//! An operator's commands to a running broker, and the socket that carries them.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use hikyaku_blackbox::{Broker, Link, Message, Process, Program, Signal, eventually, numbers, on_both, run};
use serde_json::{Value, json};

on_both!(
    dead_letters_are_listed_replayed_and_purged,
    a_replay_waits_for_a_full_group_but_not_for_ever,
    dead_letters_of_a_group_that_is_gone_stay,
    clients_are_listed_shown_disconnected_and_deleted,
    a_listing_of_many_pages_has_every_client_once,
    export_and_purge_are_the_same_with_and_without_a_broker,
    a_change_is_synced_whatever_the_interval,
    a_bridge_tries_again_and_sends_its_retained_messages_again,
    the_socket_is_private_and_is_replaced_after_a_kill,
    a_store_with_a_long_path_has_a_socket,
    a_broker_without_a_store_has_a_socket_only_if_asked,
    a_default_socket_that_cannot_be_made_does_not_stop_the_start,
    a_stuck_command_holds_up_nothing,
    a_bad_request_and_too_many_commands_are_refused,
);

const SOCKET: &str = "store/hikyaku.socket";

/// The objects of a listing with `--json`.
pub fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// With single spaces between the columns.
fn rows(table: &str) -> Vec<String> {
    table.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

#[track_caller]
pub fn assert_fails(broker: &Broker, words: &str, expected: &str) {
    let (code, output) = run(&mut broker.subcommand(words));
    assert!(code == Some(1) && output.contains(expected), "{code:?}: {output}");
}

/// Publishes numbered jobs on `GROUP/a` one at a time, each of which this worker refuses.
fn make_dead_letters(hub: &Broker, group: &str, worker: &str, count: usize) {
    let (mut boss, mut worker) = (hub.client("boss").connect(), hub.client(worker).connect());
    worker.subscribe(&format!("$share/{group}/{group}/#"), 1);
    for number in numbers(0..count) {
        boss.publish(&format!("{group}/a"), number, 1);
        let job = worker.receive_unacknowledged();
        worker.refuse(&job);
    }
    worker.disconnect();
}

/// Leaves a persistent session `away`, with these messages queued on `t`.
pub fn queue_for_absent_client(broker: &Broker, payloads: &[String]) {
    let mut away = broker.client("away").persistent().connect();
    away.subscribe("t", 1);
    away.disconnect();
    broker.client("sensor").connect().publish_all("t", payloads);
}

fn dead_letters_are_listed_replayed_and_purged(program: Program) {
    let mut hub = program.start("share_group g g/#\nshare_group h h/#\nshare_group other #");
    assert_eq!(hub.ask("dead list"), "There are no dead letters.\n");
    make_dead_letters(&hub, "g", "w\u{202E}1", 3);
    make_dead_letters(&hub, "h", "w2", 2);

    let (table, json) = (rows(&hub.ask("dead list")), hub.ask("dead list --json"));
    let reason = "refused with 0x80 (unspecified error)";
    assert_eq!((table.len(), &*table[0]), (6, "TIME SOURCE WORKER REASON TOPIC"));
    assert_eq!(table[1].split_once("Z ").unwrap().1, format!(r"g w\u{{202e}}1 {reason} g/a"));
    assert!(json.is_ascii(), "{json}");
    let letters = objects(&json);
    assert_eq!(Vec::from_iter(letters.iter().map(|it| &it["payload"])), ["0", "1", "2", "0", "1"]);
    let facts = ["topic", "source", "filter", "reason", "worker"].map(|key| &letters[0][key]);
    assert_eq!(facts, ["g/a", "g", "g/#", reason, "w\u{202E}1"]);
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    assert!(letters[0]["arrived_ms"].as_u64().unwrap().abs_diff(now) < 600_000);

    assert_eq!(hub.ask("dead replay g"), "Replayed 3 dead letters.\n");
    hub.wait_for_log("An operator has replayed 3 dead letters");
    hub.stop(Signal::KILL);
    hub.start();
    assert_eq!(objects(&hub.ask("store export $share/other/#")).len(), 5);
    let mut worker = hub.client("worker").connect();
    worker.subscribe("$share/g/g/#", 1);
    for number in numbers(0..3) {
        let job = worker.receive();
        assert_eq!((&*job.topic, job.text()), ("g/a", &*number));
    }
    assert_eq!(hub.ask("dead purge g"), "Deleted 0 dead letters.\n");
    assert_eq!(hub.ask("dead purge"), "Deleted 2 dead letters.\n");
    assert_eq!(hub.ask("dead list --json"), "");
}

fn a_replay_waits_for_a_full_group_but_not_for_ever(program: Program) {
    let hub = program.start("share_group g g/#\nshare_max_queued_bytes 1 g");
    make_dead_letters(&hub, "g", "w", 5);
    let output = hub.subcommand("dead replay").output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(1), &b"Replayed 1 dead letter.\n"[..]));
    assert!(errors.contains("Replayed 1; 4 dead letters in the queue. Waiting for room in "), "{errors}");
    assert!(errors.lines().last().unwrap().contains("has been full for 10 seconds"), "{errors}");

    let mut worker = hub.client("worker").connect();
    worker.subscribe("$share/g/g/#", 1);
    let mut replay = Process::spawn(&mut hub.subcommand("dead replay"));
    assert_eq!(worker.receive_texts(5), numbers(0..5));
    assert!(replay.wait().success() && replay.output().ends_with("Replayed 4 dead letters.\n"));
}

fn dead_letters_of_a_group_that_is_gone_stay(program: Program) {
    let hub = program.start("share_group g g/#");
    make_dead_letters(&hub, "gone", "w", 2);
    make_dead_letters(&hub, "g", "w", 1);
    assert_fails(&hub, "dead replay", "Replayed 1 dead letter.\nError: these stay, because");
    assert_fails(&hub, "dead replay gone", "topic:\n  gone: 2\n");
    assert_fails(&hub, "dead purge gnoe", "no group, bridge or dead letter has that name");
    assert_eq!(objects(&hub.ask("dead list --json")).len(), 2);
    assert_eq!(hub.ask("dead replay g"), "Replayed 0 dead letters.\n");
    assert_eq!(hub.ask("dead purge gone"), "Deleted 2 dead letters.\n");
}

fn clients_are_listed_shown_disconnected_and_deleted(program: Program) {
    let mut hub = program.start("");
    assert_eq!(hub.ask("client list"), "There are no clients.\n");
    queue_for_absent_client(&hub, &numbers(0..3));
    let mut pump = hub.client("pump").persistent().user("ann\u{2028}", "secret").connect();
    pump.subscribe("orders/7", 1);
    pump.subscribe("$share/g/jobs", 2);

    eventually("the sensor to have left", || hub.ask("client list --json").lines().count() == 2);
    let mut table = rows(&hub.ask("client list"));
    table.sort();
    assert_eq!(table[0], "CLIENT USER ADDRESS MQTT IDLE FILTERS WAITING SIZE");
    assert!(table[1].starts_with("away - offline - ") && table[1].ends_with(" 1 3 105 B"), "{table:?}");
    assert!(table[2].starts_with(r"pump ann\u{2028} 127.0.0.1:"), "{table:?}");
    let shown = rows(&hub.ask("client show pump"));
    assert_eq!(
        shown[3..],
        [
            "Session never expires",
            "Waiting 0 messages (0 B)",
            "In flight 0",
            "",
            "FILTER QOS OPTIONS",
            "$share/g/jobs 2 -",
            "orders/7 1 -"
        ]
    );
    let away = objects(&hub.ask("client show away --json")).remove(0);
    let facts = json!([away["online"], away["backlog"]["messages"], away["filters"][0]["filter"]]);
    assert_eq!(facts, json!([false, 3, "t"]));

    assert_eq!(hub.ask("client disconnect pump"), "Disconnected pump.\n");
    assert_eq!(pump.wait_for_close(), "AdministrativeAction");
    assert_fails(&hub, "client disconnect pump", "pump is not connected");
    assert_fails(&hub, "client show no\u{1B}body", r"no client is called no\u{1b}body");
    assert_eq!(hub.ask("client delete away"), "Deleted the session of away, with 3 messages.\n");
    hub.stop(Signal::KILL);
    hub.start();
    assert!(!hub.client("away").persistent().connect().session_present);
    assert!(hub.client("pump").persistent().user("ann\u{2028}", "secret").connect().session_present);
}

fn a_listing_of_many_pages_has_every_client_once(program: Program) {
    let hub = program.start("persistence false\ncontrol_socket control");
    numbers(0..1100).iter().for_each(|id| hub.client(id).persistent().connect().disconnect());
    let table = hub.ask("client list");
    let mut ids = Vec::from_iter(
        table.lines().skip(1).map(|row| row.split(' ').next().unwrap().parse::<usize>().unwrap()),
    );
    ids.sort();
    assert_eq!(ids, Vec::from_iter(0..1100));
}

fn export_and_purge_are_the_same_with_and_without_a_broker(program: Program) {
    let mut hub = program.start("max_queued_messages 0");
    let payloads = Vec::from_iter((0..3000).map(|number| format!("{number:1000}")));
    queue_for_absent_client(&hub, &payloads);
    // Each way reads the wall clock for itself.
    let export = |hub: &Broker| {
        let mut messages = objects(&hub.ask("store export away"));
        let times = Vec::from_iter(messages.iter_mut().map(|it| it["arrived_ms"].take().as_u64().unwrap()));
        (messages, times[0], run(&mut hub.subcommand("store export nobody")))
    };
    let (messages, time, error) = export(&hub);
    assert!(messages.iter().map(|it| &it["payload"]).eq(&payloads));
    hub.stop(Signal::KILL);
    let closed = export(&hub);
    assert!(closed.0 == messages && closed.1.abs_diff(time) < 60_000);
    assert_eq!(closed.2, error);

    hub.start();
    assert_eq!(hub.ask("store purge away"), "Deleted 3000 messages.\n");
    hub.client("sensor").connect().publish_all("t", &numbers(0..2));
    hub.stop(Signal::KILL);
    assert_eq!(hub.ask("store purge away"), "Deleted 2 messages.\n");
}

fn a_change_is_synced_whatever_the_interval(program: Program) {
    let hub = program.start("persistence_sync 3600");
    // The store fills the journal's last page only when it syncs.
    let is_synced = || {
        let files = fs::read_dir(hub.path("store")).unwrap().map(|file| file.unwrap().path());
        let journal = files.filter(|path| path.extension().is_some_and(|it| it == "journal")).max();
        journal.unwrap().metadata().unwrap().len().is_multiple_of(4096)
    };
    for words in ["store purge away", "client delete away"] {
        queue_for_absent_client(&hub, &numbers(0..3));
        assert!(!is_synced());
        hub.ask(words);
        assert!(is_synced());
    }
}

fn a_bridge_tries_again_and_sends_its_retained_messages_again(program: Program) {
    let hub = program.start("");
    let mut reader = hub.client("reader").connect();
    reader.subscribe("t", 1);
    let link = Link::to(hub.port());
    let edge = program.start(&format!(
        "connection up\naddress 127.0.0.1:{}\nrestart_timeout 3600\nremote_clientid edge\ntopic t out 1",
        link.port
    ));
    edge.wait_for_bridge("edge", true);
    link.cut();
    edge.wait_for_bridge("edge", false);
    edge.client("sensor").connect().try_publish(Message::new("t", "on", 1).retained()).unwrap();
    link.mend();
    assert_eq!(edge.ask("bridge retry up"), "Bridge up is trying again.\n");
    assert_eq!(reader.receive().text(), "on");

    reader.try_publish(Message::new("t", "", 1).retained()).unwrap();
    assert_eq!(reader.receive().text(), "");
    edge.ask("bridge resync up");
    assert_eq!(reader.receive().text(), "on");
    assert_fails(&edge, "bridge retry down", "no bridge is called down");
}

fn the_socket_is_private_and_is_replaced_after_a_kill(program: Program) {
    let mut hub = program.prepare("");
    assert_fails(&hub, "client list", "no broker is listening on ");
    hub.start_with(hub.command(&["-c", "broker.conf"]).env("UMASK_SET", "0"));
    let socket = hub.path(SOCKET).metadata().unwrap();
    assert!(socket.file_type().is_socket() && socket.mode() & 0o777 == 0o600);

    hub.stop(Signal::KILL);
    assert!(hub.path(SOCKET).exists());
    assert_fails(&hub, "client list", "no broker is listening on ");
    hub.start();
    assert_eq!(run(&mut hub.command(&["client", "list", "--dir", "store"])).0, Some(0));
    hub.stop(Signal::TERM);
    assert!(!hub.path(SOCKET).exists());
}

fn a_store_with_a_long_path_has_a_socket(program: Program) {
    let mut hub = program.start(&format!("persistence_location {}/{0}", "long".repeat(50)));
    hub.stop(Signal::KILL);
    hub.start();
    if cfg!(target_os = "linux") {
        assert_eq!(hub.ask("client list"), "There are no clients.\n");
    } else {
        hub.wait_for_log("Set control_socket to another path");
    }
}

fn a_broker_without_a_store_has_a_socket_only_if_asked(program: Program) {
    let without = program.start("persistence false");
    assert_fails(&without, "client list", "only if `control_socket` is set");
    assert!(!without.path("store").exists());

    let hub = program.start("persistence false\ncontrol_socket control");
    queue_for_absent_client(&hub, &numbers(0..2));
    assert_eq!(objects(&hub.ask("store export away")).len(), 2);
    assert_fails(&hub, "store backup copy", "this broker has no store");
    assert!(!hub.path("copy").exists());

    let rival = program.prepare(&format!("control_socket {}", hub.path("control").display()));
    let (code, output) = run(&mut rival.command(&["-c", "broker.conf"]));
    assert!(code == Some(1) && output.contains("cannot listen on "), "{output}");
    assert_eq!(hub.ask("store purge away"), "Deleted 2 messages.\n");
}

fn a_default_socket_that_cannot_be_made_does_not_stop_the_start(program: Program) {
    let mut hub = program.prepare("");
    fs::create_dir_all(hub.path(SOCKET)).unwrap();
    hub.start();
    hub.wait_for_log("Set control_socket to another path");
    assert_fails(&hub, "store purge away", "in use by another process");
}

/// An export of more than the buffers on its way can hold, whose first line has been read.
fn stuck_export(hub: &Broker) -> Child {
    let mut export =
        hub.subcommand("store export away").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(export.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    export
}

fn a_stuck_command_holds_up_nothing(program: Program) {
    let mut hub = program.start("max_queued_messages 0");
    queue_for_absent_client(&hub, &vec!["x".repeat(10_000); 500]);
    let [mut killed, mut cut_short, outlived] = [(); 3].map(|()| stuck_export(&hub));
    let _silent = UnixStream::connect(hub.path(SOCKET)).unwrap();

    killed.kill().and_then(|()| killed.wait()).unwrap();
    // As `head` does.
    cut_short.stdout = None;
    assert!(cut_short.wait().unwrap().success());
    hub.client("sensor").connect().publish("t", "more", 1);
    assert_eq!(objects(&hub.ask("store export away")).len(), 501);

    assert!(hub.stop(Signal::TERM).success());
    let output = outlived.wait_with_output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && errors.contains("the broker stopped before"), "{errors}");
}

fn a_bad_request_and_too_many_commands_are_refused(program: Program) {
    let hub = program.start("max_queued_messages 0");
    for request in [&b"{\"Future\": 1}\n"[..], b"\xFF\n", &vec![b'['; 2 << 20]] {
        let (mut socket, mut answer) = (UnixStream::connect(hub.path(SOCKET)).unwrap(), Vec::new());
        // The broker hangs up before it has read all of the longest.
        let _ = (socket.write_all(request), socket.read_to_end(&mut answer));
        assert!(String::from_utf8_lossy(&answer).contains("does not know this command"), "{answer:?}");
    }

    queue_for_absent_client(&hub, &vec!["x".repeat(10_000); 200]);
    let start_export = |_| {
        let mut socket = UnixStream::connect(hub.path(SOCKET)).unwrap();
        // The last few are refused, perhaps before this is written.
        let _ = socket.write_all(b"{\"Export\": {\"queue\": \"away\"}}\n");
        socket
    };
    let stuck = Vec::from_iter((0..40).map(start_export));
    assert_fails(&hub, "client list", "already serving 32 commands");
    drop(stuck);
    eventually("room for a command", || run(&mut hub.subcommand("client list")).0 == Some(0));
}
