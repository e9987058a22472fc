//! `store inspect`, `export` and `purge`, on the committed store.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use hikyaku_core::codec::{QoS, Reason};
use hikyaku_core::status::ParkReason;
use hikyaku_core::store::{ChangeWriter, DeliveryOptions, OwedRetained, Record};
use hikyaku_host::store::{Command, Error, Folder, Store, parked_topics};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::format::{copy, message};
use crate::rig::{Lines, TINY, batch, push};

fn run(folder: &TempDir, command: Command) -> (String, Result<(), Error>) {
    let mut out = Vec::new();
    let outcome = command.run(folder.path(), &mut out);
    (String::from_utf8(out).unwrap(), outcome)
}

#[track_caller]
fn output(folder: &TempDir, command: Command) -> String {
    let (out, outcome) = run(folder, command);
    outcome.map(|()| out).unwrap()
}

/// With single spaces between the columns.
fn inspect(folder: &TempDir) -> Vec<String> {
    let out = output(folder, Command::Inspect { json: false });
    out.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

fn export(folder: &TempDir, queue: &str) -> Vec<Value> {
    let out = output(folder, Command::Export { queue: queue.into() });
    out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn files(folder: &TempDir) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[test]
fn inspect_lists_what_is_there() {
    let expected = [
        "Retained messages: 1 (56 bytes)",
        "Pending wills: 1 (56 bytes)",
        "",
        "QUEUE KIND SUBSCRIPTIONS MESSAGES BYTES NAME",
        "1 session 1 4 218 away",
        "2 bridge 0 21 1134 up",
        "3 group 0 22 1191 $share/work/site/#",
        "",
        "Damage: none",
    ];
    assert_eq!(inspect(&copy())[2..], expected);
}

#[test]
fn inspect_prints_a_json_object_for_each_queue() {
    let out = output(&copy(), Command::Inspect { json: true });
    let expected = [
        json!({ "queue": 1, "kind": "session", "name": "away", "subscriptions": 1, "messages": 4, "bytes": 218 }),
        json!({ "queue": 2, "kind": "bridge", "name": "up", "subscriptions": 0, "messages": 21, "bytes": 1134 }),
        json!({
            "queue": 3, "kind": "group", "name": "$share/work/site/#", "subscriptions": 0, "messages": 22, "bytes": 1191,
        }),
    ];
    assert_eq!(
        Vec::from_iter(out.lines().map(|line| serde_json::from_str::<Value>(line).unwrap())),
        expected
    );
}

#[test]
fn inspect_gives_the_format_that_is_on_the_disk() {
    let folder = copy();
    assert!(inspect(&folder)[0].ends_with(", format 1"));
    Store::open(Folder::lock(folder.path()).unwrap(), TINY, Lines::default().log()).unwrap().close().unwrap();
    assert!(inspect(&folder)[0].ends_with(", format 3"));
}

#[test]
fn export_writes_a_queue_in_order() {
    let folder = copy();
    let lines = export(&folder, "away");
    let first = json!({
        "topic": "site/a", "payload": "sent", "qos": 2, "retain": false, "client_id": "sensor", "username": "sam",
        "arrived_ms": 1_789_999_999_000_u64, "expiry_interval": 86_400, "user_properties": [["unit", "C"]],
    });
    assert_eq!(lines[0], first);
    assert_eq!(
        [&lines[1]["payload"], &lines[2]["payload"], &lines[3]["payload_base64"]],
        ["28", "29", "/wA="]
    );
    assert_eq!(export(&folder, "queue:3")[0]["payload"], "again");
    let error = run(&folder, Command::Export { queue: "down".into() }).1.unwrap_err();
    assert!(error.to_string().starts_with("no queue is called down"));
}

#[test]
fn damage_is_shown_and_left_as_it_is() {
    let folder = copy();
    let (path, mut bytes) =
        files(&folder).into_iter().find(|(path, _)| path.extension().unwrap() == "spill").unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
    let before = files(&folder);
    assert!(inspect(&folder).last().unwrap().ends_with("20 messages of queue 3 are lost."));
    let (out, outcome) = run(&folder, Command::Export { queue: "queue:3".into() });
    assert!(out.lines().count() == 2 && outcome.is_err());
    assert!(run(&folder, Command::Inspect { json: true }).1.is_err());
    assert_eq!(files(&folder), before);
}

#[test]
fn purge_empties_one_queue() {
    let folder = copy();
    let purge = |queue: &str| output(&folder, Command::Purge { queue: queue.into() });
    assert_eq!(purge("$share/work/site/#"), "Deleted 22 messages.\n");
    assert_eq!(purge("away"), "Deleted 3 messages.\nKept 1 whose delivery has begun.\n");
    assert_eq!(["away", "up", "queue:3"].map(|queue| export(&folder, queue).len()), [1, 21, 0]);
}

#[test]
fn purge_forgets_the_retries_of_its_messages_alone() {
    let (folder, mut changes) = (copy(), ChangeWriter::default());
    for queue in [3, 9] {
        Record::Retry { queue, arrival: 1, attempts: 3, due: Default::default() }.put(&mut changes);
    }
    let mut store = open(&folder);
    store.apply(batch(1, changes.finish()), SystemTime::now());
    store.close().unwrap();
    output(&folder, Command::Purge { queue: "queue:3".into() });
    let mut queues = Vec::new();
    let note = |key: &[u8], value: &[u8]| {
        if let Ok(Record::Retry { queue, .. }) = Record::decode(key, value) {
            queues.push(queue);
        }
    };
    open(&folder).records(note).unwrap();
    assert_eq!(queues, [9]);
}

fn open(folder: &TempDir) -> Store {
    Store::open(Folder::lock(folder.path()).unwrap(), TINY, Lines::default().log()).unwrap()
}

/// The committed store, where the bridge `up` has also parked two topics and has retained changes queued.
fn with_parked_topics() -> TempDir {
    let (folder, mut changes) = (copy(), ChangeWriter::default());
    let (session, denied) = (2, ParkReason::Refused(Reason::NOT_AUTHORIZED));
    let label = DeliveryOptions { qos: QoS::AtLeastOnce, retain: false, subscription_id: 0 };
    for record in [
        Record::Parked { queue: 7, session, topic: b"a\nb", copy: 0, reason: denied },
        Record::Parked { queue: 8, session, topic: b"c", copy: 0, reason: ParkReason::HungUp },
        Record::InFlight {
            session,
            packet_id: 1,
            order: 0,
            options: label,
            share: b"",
            place: None,
            message: Some(&message(b"p0")),
        },
        Record::Loose { queue: 7, position: 0, options: label, message: &message(b"p1") },
        Record::RetainedState { session, topic: b"a\nb", remote: 5, change: 900 },
        Record::RetainedState { session, topic: b"c", remote: 6, change: 901 },
        Record::RetainedState { session, topic: b"d", remote: 7, change: 0 },
        Record::RetainedState { session: 9, topic: b"c", remote: 8, change: 902 },
    ] {
        record.put(&mut changes);
    }
    changes.write(push(7, 1, &message(b"p2")));
    changes.write(push(8, 0, &message(b"p3")));
    let mut store = open(&folder);
    store.apply(batch(1, changes.finish()), SystemTime::now());
    store.close().unwrap();
    folder
}

fn retained_states(folder: &TempDir) -> Vec<(u64, u64)> {
    let mut states = Vec::new();
    let note = |key: &[u8], value: &[u8]| {
        if let Ok(Record::RetainedState { remote, change, .. }) = Record::decode(key, value) {
            states.push((remote, change));
        }
    };
    open(folder).records(note).unwrap();
    states
}

#[test]
fn parked_topics_are_listed_and_exported_with_their_bridge() {
    let folder = with_parked_topics();
    let before = files(&folder);
    let expected = [
        r"bridge up, topic 'a\nb', 2 messages (108 bytes): refused with 0x87 (not authorised)",
        "bridge up, topic 'c', 1 message (54 bytes): the remote broker hangs up on it",
    ];
    assert_eq!(parked_topics(folder.path()).unwrap(), expected);
    let lines = inspect(&folder);
    assert_eq!(lines[7..9], ["2 bridge 0 25 1350 up", "3 group 0 22 1191 $share/work/site/#"]);
    assert_eq!(lines[11..13], [format!("7 {}", expected[0]), format!("8 {}", expected[1])]);
    let payloads = |queue| Vec::from_iter(export(&folder, queue).iter().map(|line| line["payload"].clone()));
    assert_eq!(payloads("up")[..5], ["p0", "p1", "p2", "p3", "10"]);
    assert_eq!(payloads("queue:7"), ["p1", "p2"]);
    assert_eq!(files(&folder), before);
}

#[test]
fn purge_takes_parked_topics_and_leaves_their_retained_values_to_be_queued_again() {
    let folder = with_parked_topics();
    let purge = |queue: &str| output(&folder, Command::Purge { queue: queue.into() });
    assert_eq!(purge("queue:7"), "Deleted 2 messages.\n");
    assert_eq!((export(&folder, "up").len(), parked_topics(folder.path()).unwrap().len()), (23, 1));
    assert_eq!(retained_states(&folder), [(5, 1), (6, 901), (7, 0), (8, 902)]);
    assert_eq!(purge("up"), "Deleted 23 messages.\n");
    assert_eq!((export(&folder, "up").len(), parked_topics(folder.path()).unwrap().len()), (0, 0));
    assert_eq!(retained_states(&folder), [(5, 1), (6, 1), (7, 0), (8, 902)]);
}

#[test]
fn a_bridge_that_is_purged_owes_its_retained_messages() {
    let (folder, mut changes) = (copy(), ChangeWriter::default());
    let bridge = |owes_retained| Record::Bridge { id: 2, name: b"up", address: b"hub:1883", owes_retained };
    bridge(OwedRetained::Nothing).put(&mut changes);
    let mut store = open(&folder);
    store.apply(batch(1, changes.finish()), SystemTime::now());
    store.close().unwrap();
    for (queue, owes_retained) in [("away", OwedRetained::Nothing), ("up", OwedRetained::All)] {
        output(&folder, Command::Purge { queue: queue.into() });
        let mut is_found = false;
        open(&folder)
            .records(|key, value| is_found |= Record::decode(key, value) == Ok(bridge(owes_retained)))
            .unwrap();
        assert!(is_found, "{queue}");
    }
}

#[test]
fn only_inspect_runs_beside_a_broker_and_nothing_runs_without_a_store() {
    let folder = copy();
    let _broker = Folder::lock(folder.path()).unwrap();
    assert!(inspect(&folder)[1].starts_with("A broker is using it."));
    for command in [Command::Export { queue: "up".into() }, Command::Purge { queue: "up".into() }] {
        assert!(matches!(run(&folder, command).1, Err(Error::Locked(_))));
    }
    let empty = TempDir::new().unwrap();
    let error = run(&empty, Command::Purge { queue: "up".into() }).1.unwrap_err();
    assert!(error.to_string().starts_with("there is no store in") && files(&empty).is_empty());
}

#[test]
fn inspect_gives_a_parked_topic_a_json_object_of_its_own() {
    let out = output(&with_parked_topics(), Command::Inspect { json: true });
    let parked: Value = serde_json::from_str(out.lines().last().unwrap()).unwrap();
    assert_eq!([&parked["kind"], &parked["name"]], ["parked", "c"]);
    assert_eq!([&parked["queue"], &parked["bridge"], &parked["messages"]], [8, 2, 1]);
}
