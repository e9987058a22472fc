//! `store inspect`, `export` and `purge`, on the committed store.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use hikyaku_host::store::{Command, Error, Folder};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::format::copy;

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
    let out = output(folder, Command::Inspect);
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
    assert_eq!(files(&folder), before);
}

#[test]
fn purge_empties_one_queue() {
    let folder = copy();
    let purge = |queue: &str| output(&folder, Command::Purge { queue: queue.into() });
    assert_eq!(purge("$share/work/site/#"), "Deleted 22 messages.\n");
    assert_eq!(purge("away"), "Deleted 3 messages.\nKept 1 whose QoS 2 delivery has begun.\n");
    assert_eq!(["away", "up", "queue:3"].map(|queue| export(&folder, queue).len()), [1, 21, 0]);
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
