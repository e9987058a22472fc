//! Damage to the index of runs, which must lose no message that is in a spill file.

use std::collections::BTreeMap;

use hikyaku_core::config::{Address, Bridge};
use hikyaku_core::store::{Change, MemoryStore, Record, changes};
use hikyaku_core::{Action, Config, Input, Instant};
use hikyaku_host::store::{Disk, Options, Store};
use hikyaku_simulator::SimDisk;

use crate::damage::disk_with;
use crate::rig::{Lines, Rig, TINY, Workload, contents, encode, load_all, push, seeds};

/// Where the first frame after a file's header begins, and where it has its body.
const FIRST_FRAME: usize = 52;
const FIRST_BODY: usize = 64;

fn tables(files: &BTreeMap<String, Vec<u8>>) -> impl Iterator<Item = &String> {
    files.keys().filter(|name| name.ends_with(".table"))
}

fn open(disk: &SimDisk) -> MemoryStore {
    contents(&mut Store::open(disk.clone(), TINY, Lines::default().log()).unwrap()).unwrap()
}

#[track_caller]
fn assert_keeps_messages(found: &MemoryStore, model: &MemoryStore, case: &str) {
    for queue in model.queues().map(|summary| summary.queue) {
        let items = found.load(&load_all(queue)).items;
        assert!(items.is_sorted_by(|one, next| one.position < next.position), "{case}");
        for item in model.load(&load_all(queue)).items {
            assert!(items.contains(&item), "{case}: {} of queue {queue} is lost", item.position);
        }
    }
}

/// Three queues in several runs each, all listed in tables. The last has been partly drained.
fn backlog() -> Rig {
    let mut rig = Rig::new(TINY.journal_bytes);
    for position in 0..12 {
        rig.commit([1, 2, 3].map(|queue| push(queue, position, &[7; 40])));
    }
    rig.commit([Change::Settle { queue: 3, positions: 0..5 }]);
    (0..2).for_each(|_| rig.cut_power());
    rig
}

fn flip_first_row(disk: &SimDisk) -> String {
    let files = disk.files();
    let name = tables(&files).next().unwrap();
    let mut bytes = files[name].clone();
    bytes[FIRST_BODY + 16] ^= 1;
    disk.put(name, bytes);
    name.clone()
}

#[test]
fn a_flipped_bit_in_the_index_loses_nothing_and_leaves_other_queues_alone() {
    let mut rig = backlog();
    let name = flip_first_row(&rig.disk);
    for _ in 0..2 {
        rig.cut_power();
        rig.check();
    }
    rig.lines.expect("is rebuilt from the spill files");
    rig.lines.expect(&format!("{name} is set aside"));
}

#[test]
fn runs_of_many_frames_are_found_again() {
    let mut rig = Rig::new(8 << 20);
    rig.commit((0..5_000).map(|position| push(1, position, &[7; 130])));
    (0..8).for_each(|_| rig.cut_power());
    flip_first_row(&rig.disk);
    for _ in 0..2 {
        rig.cut_power();
        rig.check();
    }
    rig.lines.expect("is rebuilt from the spill files");
    assert!(rig.sizes(".table").iter().sum::<usize>() < 2_000, "the index has a row for each frame");
}

#[test]
fn a_power_cut_during_the_repair_loses_nothing() {
    let rig = backlog();
    flip_first_row(&rig.disk);
    assert_repair_keeps_messages(&rig);
}

/// Starts on a copy of its files, with a power cut at each operation in turn.
fn assert_repair_keeps_messages(rig: &Rig) {
    for operations in 0.. {
        let disk = disk_with(&rig.disk.files());
        disk.cut_power_after(operations);
        drop(Store::open(disk.clone(), TINY, Lines::default().log()));
        let has_finished = !disk.is_off();
        disk.cut_power();
        assert_keeps_messages(&open(&disk), &rig.model, &format!("after {operations}"));
        if has_finished {
            break;
        }
    }
}

#[test]
fn a_file_that_is_set_aside_stays_so_after_a_power_cut() {
    // The seed decides whether a renaming that was not synced is forgotten.
    for seed in 0..16 {
        // A lone table is rewritten under the same numbers, so it would be read again if it came back.
        let mut rig = Rig::new(64_000);
        rig.commit((0..12).map(|position| push(1, position, &[7; 40])));
        rig.cut_power();
        let files = std::mem::replace(&mut rig.disk, SimDisk::new(seed)).files();
        files.into_iter().for_each(|(name, bytes)| rig.disk.put(&name, bytes));
        let name = flip_first_row(&rig.disk);
        rig.cut_power();
        rig.lines.expect(&format!("{name} is set aside"));
        rig.commit([Change::Settle { queue: 1, positions: 0..5 }]);
        rig.lines = Lines::default();
        rig.cut_power();
        rig.check();
        assert_eq!(rig.lines.all(), [""; 0], "seed {seed}");
        assert!(rig.disk.files().contains_key(&format!("{name}.damaged")), "seed {seed}");
    }
}

#[test]
fn a_repaired_table_never_takes_the_name_of_the_damaged_one() {
    // With some of these seeds, the repair draws the salt that the damaged table has.
    for (seed, starts) in (0..8).flat_map(|seed| (1..4).map(move |starts| (seed, starts))) {
        let mut rig = Rig::new(64_000);
        for _ in 0..starts {
            rig.commit([
                Change::Put { key: b"a", value: b"damaged" },
                Change::Put { key: b"b", value: b"kept" },
            ]);
            rig.cut_power();
            flip_first_row(&rig.disk);
        }
        drop(Store::open(rig.disk.clone(), Options { seed, ..TINY }, rig.lines.log()));
        rig.lines = Lines::default();
        rig.cut_power();
        assert_eq!(rig.lines.all(), [""; 0], "seed {seed}, {starts} starts");
    }
}

#[test]
fn damage_that_a_merge_finds_loses_nothing() {
    let mut rig = backlog();
    rig.compact();
    let name = flip_first_row(&rig.disk);
    for key in 0..100 {
        rig.commit([Change::Put { key: &[key], value: &[0; 300] }]);
    }
    rig.lines.expect(&format!("{name} is set aside"));
    rig.cut_power();
    rig.check();
}

#[test]
fn no_harm_to_any_table_loses_a_message() {
    for (seed, len) in seeds().flat_map(|seed| [(seed, 40), (seed, 90), (seed, 150)]) {
        let mut rig = Rig::new(TINY.journal_bytes);
        for batch in Workload::new(seed, len).batches {
            rig.commit(changes(&batch).map(Result::unwrap));
        }
        let (files, mut random) = (rig.disk.files(), fastrand::Rng::with_seed(seed));
        for (name, harm) in tables(&files).flat_map(|name| (0..6).map(move |harm| (name, harm))) {
            let (disk, mut bytes) = (disk_with(&files), files[name].clone());
            let offset = random.usize(..bytes.len());
            match harm {
                0 | 1 => bytes.truncate(offset),
                2 => bytes[offset..].iter_mut().take(512).for_each(|byte| *byte = 0),
                _ => bytes[offset] ^= 1,
            }
            disk.put(name, bytes);
            if harm == 0 {
                disk.remove(name).unwrap();
            }
            let (found, case) = (open(&disk), format!("seed {seed}, {name}, harm {harm} at {offset}"));
            assert_keeps_messages(&found, &rig.model, &case);
            disk.cut_power();
            assert_keeps_messages(&open(&disk), &found, &case);
        }
    }
}

#[test]
fn a_journal_that_loses_where_a_run_has_moved_loses_no_message() {
    let mut rig = Rig::new(64_000);
    rig.commit([push(1, 0, b"moved")]);
    rig.cut_power();
    // A rewrite moves the run out of a damaged file, and only the journal says where to.
    let (spill, mut bytes) = rig.disk.files().into_iter().find(|(name, _)| name.ends_with(".spill")).unwrap();
    bytes[0] ^= 1;
    rig.disk.put(&spill, bytes);
    rig.cut_power();
    rig.lines.expect(&format!("{spill} is set aside"));
    rig.commit([push(1, 1, b"later")]);
    let (name, mut bytes) =
        rig.disk.files().into_iter().find(|(name, _)| name.ends_with(".journal")).unwrap();
    bytes[FIRST_BODY] ^= 1;
    rig.disk.put(&name, bytes);
    rig.cut_power();
    rig.lines.expect("is rebuilt from the spill files");
    rig.check();
}

/// A store whose last act was to move a run out of a file, which has gone.
fn rewritten() -> Rig {
    let mut rig = Rig::new(64_000);
    rig.commit((0..3).map(|position| push(1, position, b"moved")));
    rig.cut_power();
    let (spill, mut bytes) = file(&rig, ".spill");
    bytes[0] ^= 1;
    rig.disk.put(&spill, bytes);
    rig.cut_power();
    rig.lines.expect(&format!("{spill} is set aside"));
    rig
}

fn file(rig: &Rig, ending: &str) -> (String, Vec<u8>) {
    rig.disk.files().into_iter().find(|(name, _)| name.ends_with(ending)).unwrap()
}

#[test]
fn nor_does_one_that_loses_it_with_its_end() {
    let harms: [fn(&mut Vec<u8>); 2] = [|bytes| bytes[FIRST_BODY] ^= 1, |bytes| bytes.truncate(FIRST_FRAME)];
    for harm in harms {
        let rig = rewritten();
        let (name, mut bytes) = file(&rig, ".journal");
        harm(&mut bytes);
        rig.disk.put(&name, bytes);
        assert_repair_keeps_messages(&rig);
    }
}

#[test]
fn the_search_for_a_run_that_has_moved_brings_back_nothing_settled() {
    let mut rig = Rig::new(64_000);
    for start in [0, 10] {
        (start..start + 10).for_each(|position| rig.commit([push(1, position, &[position as u8; 300])]));
        rig.cut_power();
    }
    rig.commit([Change::Settle { queue: 1, positions: 12..15 }]);
    rig.disk.remove(&file(&rig, ".spill").0).unwrap();
    rig.disk.sync().unwrap();
    rig.model.apply(&encode([Change::Settle { queue: 1, positions: 0..10 }])).unwrap();
    rig.cut_power();
    rig.check();
    rig.lines.expect("10 messages of queue 1 are lost");
}

#[test]
fn the_number_of_a_queue_that_could_come_back_goes_to_nobody_else() {
    let mut rig = Rig::new(TINY.journal_bytes);
    rig.commit([push(9, 0, b"private")]);
    rig.commit([Change::Clear { queue: 9 }]);
    (0..2).for_each(|_| rig.cut_power());
    let mut bridge = Bridge::new("up", "edge");
    bridge.addresses.push(Address { host: "hub".into(), port: 1883 });
    let config = Config { bridges: vec![bridge], ..Config::default() };
    let mut broker = rig.store.recover(config, 1, Instant::from_millis(10)).unwrap();
    broker.handle(Instant::from_millis(20), Input::Stop);
    let mut stored = MemoryStore::default();
    while let Some(action) = broker.next_action() {
        if let Action::Store(batch) = action {
            stored.apply(&batch.changes).unwrap();
        }
    }
    let numbers = stored.records().filter_map(|(key, value)| match Record::decode(key, value).unwrap() {
        Record::Bridge { id, .. } | Record::Group { id, .. } => Some(id),
        _ => None,
    });
    assert_eq!(numbers.min(), Some(10));
    assert!(broker.status().groups.iter().all(|group| group.name != "$lost"));
}

#[test]
fn a_missing_newest_journal_is_noticed() {
    for endings in [&[".journal"][..], &[".journal", ".table"]] {
        let mut rig = rewritten();
        for name in rig.disk.files().keys().filter(|name| endings.iter().any(|end| name.ends_with(end))) {
            rig.disk.remove(name).unwrap();
        }
        rig.disk.sync().unwrap();
        assert_repair_keeps_messages(&rig);
        rig.cut_power();
        rig.lines.expect("is missing");
        rig.lines.expect("is rebuilt from the spill files");
        rig.commit([push(1, 3, b"later")]);
        rig.lines = Lines::default();
        rig.cut_power();
        rig.check();
        assert_eq!(rig.lines.all(), [""; 0], "the repair lasts");
    }
}
