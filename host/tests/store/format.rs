//! `data/format-1`, `data/format-2` and `data/format-3` are stores in those formats, which every later version must read.

use std::fs;
use std::time::{Duration, SystemTime};

use hikyaku_core::codec::{QoS, SubscriptionOptions};
use hikyaku_core::config::ListenerId;
use hikyaku_core::store::{Change, ChangeWriter, DeliveryOptions, MemoryStore, OwedRetained, Record};
use hikyaku_core::{Arrival, Instant, Message, Origin};
use hikyaku_host::store::{Folder, Options, Store};
use hikyaku_simulator::SimDisk;
use tempfile::TempDir;

use crate::rig::{Lines, Rig, TINY, batch, contents, data, encode, push};

const LISTENER: ListenerId = ListenerId { port: 1883, ordinal: 0 };
const NOW: Instant = Instant::from_millis(5_000);

pub fn message(payload: &[u8]) -> Vec<u8> {
    let origin = Origin { client_id: b"sensor", username: Some(b"sam"), listener: Some(LISTENER) };
    let (arrival, properties) =
        (Arrival::default().next(Instant::from_millis(4_000)), b"\x26\0\x04unit\0\x01C");
    let (topic, qos) = (b"site/a", QoS::ExactlyOnce);
    Message { topic, payload, properties, qos, retain: false, expiry: Some(86_400), arrival, origin }.encode()
}

/// Every kind of record in format 1, and three queues. The last batch was still in the journal.
fn batches() -> [Vec<u8>; 2] {
    let (mut batch, label) = (
        ChangeWriter::default(),
        DeliveryOptions { qos: QoS::ExactlyOnce, retain: false, subscription_id: 0 },
    );
    let (options, offline_since) = (SubscriptionOptions::from_byte(2).unwrap(), Some(NOW));
    let (client_id, username, listener) = (b"away", Some(&b"ann"[..]), LISTENER);
    for record in [
        Record::Session {
            id: 1,
            client_id,
            username,
            listener,
            mqtt5: true,
            edge: false,
            missed_retained: false,
            expiry: u32::MAX,
            offline_since,
        },
        Record::Bridge { id: 2, name: b"up", address: b"hub:1883", owes_retained: OwedRetained::BeforeQueue },
        Record::Group { id: 3, name: b"work", filter: b"site/#", ended: false },
        Record::Scratch { queue: 4 },
        Record::Subscription { session: 1, filter: b"site/#", options, identifier: 7 },
        Record::Replay { session: 1, filter: b"site/#", until: 4_000 << 20, cursor: b"site/a" },
        Record::Will { session: 1, delay: 600, message: &message(b"gone") },
        Record::Received { session: 1, packet_id: 9 },
        Record::InFlight {
            session: 1,
            packet_id: 5,
            order: 0,
            options: label,
            share: b"",
            place: None,
            message: Some(&message(b"sent")),
        },
        Record::Loose { queue: 3, position: 2, options: label, message: &message(b"again") },
        Record::Retained { topic: b"site/a", message: &message(b"kept") },
        Record::Retained { topic: b"site/old", message: &message(b"deleted later") },
    ] {
        record.put(&mut batch);
    }
    let push = |batch: &mut ChangeWriter, position, payload: &[u8]| {
        for queue in 1..=3 {
            batch.write(Change::Push { queue, position, label: label.into(), message: &message(payload) });
        }
    };
    (10..30).for_each(|position| push(&mut batch, position, position.to_string().as_bytes()));
    let first = batch.finish();
    push(&mut batch, 30, b"\xFF\0");
    batch.write(Change::Settle { queue: 1, positions: 10..28 });
    Record::Retained { topic: b"site/old", message: &[] }.delete(&mut batch);
    [first, batch.finish()]
}

/// A copy of the committed store.
pub fn copy() -> TempDir {
    copy_of("format-1")
}

fn copy_of(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(data(name)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

#[test]
fn everything_in_the_committed_store_is_found() {
    let (folder, lines, mut expected) = (copy(), Lines::default(), MemoryStore::default());
    batches().iter().for_each(|batch| expected.apply(batch).unwrap());
    let mut store = Store::open(Folder::lock(folder.path()).unwrap(), TINY, lines.log()).unwrap();
    assert_eq!(contents(&mut store).unwrap(), expected);
    let wall = SystemTime::UNIX_EPOCH + Duration::from_secs(1_790_000_060);
    assert_eq!(store.resume_time(wall).as_millis(), 65_001);
    assert_eq!(lines.all(), [""; 0]);
}

/// One message for four queues, another for two of them, and a third that is still in the journal.
fn shared_batches() -> [Vec<u8>; 3] {
    let [first, second, third] = [1, 2, 3].map(|byte| message(&[byte; 600]));
    let settle = Change::Settle { queue: 5, positions: 0..1 };
    [
        encode((5..9).map(|queue| push(queue, 0, &first))),
        encode([push(5, 1, &second), push(6, 1, &second), push(6, 2, b"its own")]),
        encode([settle, push(7, 1, &third), push(8, 1, &third)]),
    ]
}

/// Short messages that two queues share. The last batch settles one in the middle.
fn short_batches() -> [Vec<u8>; 2] {
    let messages = [10, 11, 12, 13].map(|len| message(&vec![4; len]));
    let pushes = (0..).zip(&messages).flat_map(|(at, message)| [9, 10].map(|queue| push(queue, at, message)));
    [encode(pushes), encode([Change::Settle { queue: 9, positions: 1..2 }])]
}

/// `format-2` is `format-1` after those batches, and so has files of both formats.
#[test]
fn and_in_the_one_with_shared_messages() {
    let (folder, lines, mut expected) = (copy_of("format-2"), Lines::default(), MemoryStore::default());
    let all = [&batches()[..], &shared_batches(), &short_batches()].concat();
    all.iter().for_each(|batch| expected.apply(batch).unwrap());
    let mut store = Store::open(Folder::lock(folder.path()).unwrap(), TINY, lines.log()).unwrap();
    assert_eq!(contents(&mut store).unwrap(), expected);
    assert_eq!(lines.all(), [""; 0]);
}

/// The records that format 3 adds.
fn fleet_batch() -> Vec<u8> {
    let (mut batch, message) = (ChangeWriter::default(), Some(&*message(b"job").leak()));
    let options = DeliveryOptions { qos: QoS::ExactlyOnce, retain: false, subscription_id: 7 };
    let (client_id, username, address, cause) = (b"site-7", b"edge", b"192.0.2.7:5000", b"connection reset");
    let report = Some((Instant::from_millis(4_500), &b"as it was sent"[..]));
    for record in [
        Record::Retry { queue: 3, arrival: 4_000 << 20, attempts: 4, due: Instant::from_millis(7_000) },
        Record::InFlight {
            session: 1,
            packet_id: 6,
            order: 1,
            options,
            share: b"work",
            place: Some((3, 9)),
            message,
        },
        Record::Site { client_id, username, address, since: NOW, is_idle: false, cause, report },
    ] {
        record.put(&mut batch);
    }
    batch.finish()
}

/// `format-3` is `format-1` after that batch.
#[test]
fn and_in_the_one_with_retries_and_sites() {
    let (folder, lines, mut expected) = (copy_of("format-3"), Lines::default(), MemoryStore::default());
    batches().into_iter().chain([fleet_batch()]).for_each(|batch| expected.apply(&batch).unwrap());
    let mut store = Store::open(Folder::lock(folder.path()).unwrap(), TINY, lines.log()).unwrap();
    assert_eq!(contents(&mut store).unwrap(), expected);
    assert!(expected.records().all(|(key, value)| Record::decode(key, value).is_ok()));
    assert_eq!(lines.all(), [""; 0]);
}

/// An earlier version wrote `nested-runs`. Its index has a run for position 1 of queue 2 inside the one for 0 to 2.
#[test]
fn an_index_with_one_run_inside_another_is_mended() {
    let disk = SimDisk::new(1);
    for file in fs::read_dir(data("nested-runs")).unwrap().map(Result::unwrap) {
        disk.put(file.file_name().to_str().unwrap(), fs::read(file.path()).unwrap());
    }
    let mut rig = Rig::on(disk, Options { seed: 1, journal_bytes: 32_000 });
    let held =
        [push(1, 0, &[9; 3_650]), push(2, 0, &[0; 500]), push(2, 1, &[1; 100]), push(2, 2, &[2; 3_950])];
    rig.model.apply(&encode(held)).unwrap();
    rig.check();
    rig.commit([push(2, 3, &[3; 100])]);
    for _ in 0..2 {
        rig.cut_power();
        rig.check();
    }
    assert_eq!(rig.lines.all(), [""; 0]);
}

#[test]
fn a_power_cut_at_any_step_of_the_move_from_format_1_loses_nothing() {
    let mut models = vec![MemoryStore::default()];
    batches().iter().for_each(|batch| models[0].apply(batch).unwrap());
    for changes in shared_batches() {
        models.push(models[models.len() - 1].clone());
        models.last_mut().unwrap().apply(&changes).unwrap();
    }
    for seed in 0..8 {
        for operations in 0.. {
            let (disk, lines, mut confirmed) = (SimDisk::new(seed << 32 | operations), Lines::default(), 0);
            for file in fs::read_dir(data("format-1")).unwrap().map(Result::unwrap) {
                disk.put(file.file_name().to_str().unwrap(), fs::read(file.path()).unwrap());
            }
            disk.cut_power_after(operations);
            if let Ok(mut store) = Store::open(disk.clone(), TINY, lines.log()) {
                for (number, changes) in (1..).zip(shared_batches()) {
                    store.apply(batch(number, changes), SystemTime::UNIX_EPOCH);
                    confirmed = store.sync().map_or(confirmed, |last| last as usize);
                    while store.step() {}
                }
            }
            let has_finished = !disk.is_off();
            for _ in 0..2 {
                disk.cut_power();
                let found = contents(&mut Store::open(disk.clone(), TINY, lines.log()).unwrap()).unwrap();
                assert!(models[confirmed..].contains(&found), "seed {seed}, after {operations}");
            }
            assert_eq!(lines.find("is damaged:").or(lines.find("is missing")), None);
            if has_finished {
                assert!(operations > 30 && confirmed == 3);
                // That is what makes an older broker refuse the store.
                assert!(
                    disk.files().iter().all(|(name, bytes)| !name.ends_with(".journal") || bytes[8] == 3)
                );
                break;
            }
        }
    }
}
