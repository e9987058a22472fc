//! Files that were safe, and then were harmed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::SystemTime;

use hikyaku_core::store::{Change, MemoryStore};
use hikyaku_host::store::{Disk, Error, Options, Store};
use hikyaku_simulator::SimDisk;

use crate::rig::{Lines, Rig, batch, contents, encode, load_all, push};

const OPTIONS: Options = Options { seed: 2, journal_bytes: 200_000 };
const BATCHES: u64 = 500;
const HEADER_LEN: usize = 52;

/// The files of a closed store with a table, a spill file and a journal, and what they hold.
fn sound_files() -> (BTreeMap<String, Vec<u8>>, MemoryStore) {
    static SOUND: OnceLock<(BTreeMap<String, Vec<u8>>, MemoryStore)> = OnceLock::new();
    let write = || {
        let mut rig = Rig::new(OPTIONS.journal_bytes);
        for number in 0..BATCHES {
            let (key, message) = (number.to_le_bytes(), [number as u8; 500]);
            rig.commit([Change::Put { key: &key, value: b"value" }, push(1, number, &message)]);
        }
        rig.store.close().unwrap();
        (rig.disk.files(), rig.model)
    };
    SOUND.get_or_init(write).clone()
}

pub fn disk_with(files: &BTreeMap<String, Vec<u8>>) -> SimDisk {
    let disk = SimDisk::new(1);
    files.iter().for_each(|(name, bytes)| disk.put(name, bytes.clone()));
    disk
}

fn largest<'a>(files: &'a BTreeMap<String, Vec<u8>>, ending: &str) -> &'a String {
    files.iter().filter(|(name, _)| name.ends_with(ending)).max_by_key(|(_, bytes)| bytes.len()).unwrap().0
}

/// The log must count a spill file's lost messages. Of other files it must say which bytes are lost.
fn assert_loss_is_logged(lines: &Lines, name: &str, sound: &[u8], harmed: &[u8], messages: u64) {
    let (all, prefix) = (lines.all(), format!("Store: {name} is damaged: "));
    let (mut counted, mut places) = (0, Vec::<Range<usize>>::new());
    for line in all.iter().filter_map(|line| line.strip_prefix(&prefix)) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            [count, "messages", "of", "queue", "1", "are", "lost."] => {
                counted += count.parse::<u64>().unwrap()
            }
            ["the", "records", "in", len, "bytes", "at", "offset", start, "are", "lost."] => {
                let [start, len] = [start, len].map(|number| number.parse::<usize>().unwrap());
                places.push(start..start + len);
            }
            _ => places.push(match line {
                "its header is lost." => 0..HEADER_LEN,
                "it is empty, and all it held is lost." => 0..sound.len(),
                "it has been cut short, and its last records are lost." => harmed.len()..sound.len(),
                "it may have been cut short there, with the loss of all that followed." => {
                    places.last().filter(|gap| gap.end == harmed.len()).unwrap().start..sound.len()
                }
                _ => panic!("{line:?} names no loss"),
            }),
        }
    }
    let is_changed = |offset: &usize| harmed.get(*offset) != sound.get(*offset);
    // What is left of a frame that was cut ends just before the first changed byte.
    let is_harmed = |place: &Range<usize>| (place.start..=place.end).any(|offset| is_changed(&offset));
    assert!(places.iter().all(is_harmed), "{all:#?}");
    if name.ends_with(".spill") {
        assert_eq!(counted, messages, "{all:#?}");
    } else {
        let is_named = |offset| places.iter().any(|place| place.contains(&offset));
        assert!((0..harmed.len()).filter(is_changed).all(is_named), "{all:#?}");
        let names_the_end = places.iter().any(|place| place.end >= harmed.len());
        assert!(harmed.len() == sound.len() || names_the_end, "{all:#?}");
    }
}

/// Harms one file, and returns how many keys and how many messages are lost.
fn losses(ending: &str, harm: impl Fn(&mut Vec<u8>)) -> (u64, u64) {
    let (mut files, model) = sound_files();
    let name = largest(&files, ending).clone();
    let sound = files[&name].clone();
    harm(files.get_mut(&name).unwrap());
    let (disk, lines) = (disk_with(&files), Lines::default());
    let mut store = Store::open(disk.clone(), OPTIONS, lines.log()).unwrap();
    let found = contents(&mut store).unwrap();
    store.sync().unwrap();
    while store.step() {}
    lines.expect(&format!("{name} is damaged"));
    assert!(disk.files().get(&format!("{name}.damaged")) == Some(&files[&name]), "{name} is not set aside");

    let (items, all_items) = (found.load(&load_all(1)).items, model.load(&load_all(1)).items);
    assert!(items.iter().all(|item| *item == all_items[item.position as usize]));
    assert!(found.records().all(|(_, value)| value == b"value"));
    let messages = BATCHES - items.len() as u64;
    assert_loss_is_logged(&lines, &name, &sound, &files[&name], messages);

    let lines = Lines::default();
    disk.cut_power();
    let mut store = Store::open(disk, OPTIONS, lines.log()).unwrap();
    assert!(contents(&mut store).unwrap() == found, "what was saved stays saved");
    (BATCHES - found.records().count() as u64, messages)
}

#[test]
fn a_flipped_bit_loses_one_frame() {
    let flip = |bytes: &mut Vec<u8>| {
        let middle = bytes.len() / 2;
        bytes[middle] ^= 0x10;
    };
    assert_eq!(losses(".journal", flip), (1, 1));
    assert_eq!(losses(".table", flip), (1, 0));
    assert!(matches!(losses(".spill", flip), (0, 1..=9)));
}

#[test]
fn a_zeroed_sector_loses_its_frames() {
    let zero = |bytes: &mut Vec<u8>| {
        let middle = bytes.len() / 2;
        bytes[middle..][..512].fill(0);
    };
    assert!(matches!(losses(".journal", zero), (1..=2, 1..=2)));
    assert!(matches!(losses(".table", zero), (1..=20, 0)));
    assert!(matches!(losses(".spill", zero), (0, 1..=18)));
}

#[test]
fn a_damaged_header_loses_nothing() {
    for ending in [".journal", ".table", ".spill"] {
        for offset in [0, 8, 30] {
            assert_eq!(losses(ending, |bytes| bytes[offset] ^= 2), (0, 0));
        }
    }
}

#[test]
fn a_file_cut_short_keeps_its_beginning() {
    // Through the padding, and into the last message.
    let cut = |bytes: &mut Vec<u8>| bytes.truncate(bytes.len() - 100);
    assert_eq!(losses(".journal", cut), (1, 1));
    assert!(matches!(losses(".spill", cut), (0, 1..=2)));
    assert_eq!(losses(".table", |bytes| bytes.truncate(bytes.len() - 20)), (1, 0));
    assert_eq!(losses(".table", |bytes| bytes.truncate(bytes.len() - 13)), (0, 0));
}

#[test]
fn an_emptied_or_zeroed_file_leaves_the_others() {
    for ending in [".journal", ".table", ".spill"] {
        for (keys, messages) in [losses(ending, Vec::clear), losses(ending, |bytes| bytes.fill(0))] {
            assert!(
                keys + messages > 0 && keys < BATCHES && messages < BATCHES,
                "{ending}: {keys}, {messages}"
            );
        }
    }
}

#[test]
fn a_missing_file_is_logged() {
    let (files, _) = sound_files();
    for (ending, line) in
        [(".journal", "is missing"), (".table", "is missing"), (".spill", "of queue 1 are lost")]
    {
        let (disk, lines) = (disk_with(&files), Lines::default());
        disk.remove(largest(&files, ending)).unwrap();
        let mut store = Store::open(disk, OPTIONS, lines.log()).unwrap();
        assert_ne!(contents(&mut store).unwrap(), MemoryStore::default());
        lines.expect(line);
    }
}

#[test]
fn a_half_written_file_goes_and_a_strangers_file_stays() {
    let (files, model) = sound_files();
    let (disk, table) = (disk_with(&files), largest(&files, ".table"));
    disk.put("00000001-00000009-0badcafe.table.new", &files[table][..100]);
    disk.put("1-1.journal", "mine");
    disk.put("notes.new", "mine");
    assert!(
        contents(&mut Store::open(disk.clone(), OPTIONS, Lines::default().log()).unwrap()).unwrap() == model
    );
    let left = disk.files();
    assert!(!left.keys().any(|name| name.ends_with(".table.new")));
    assert!(left["1-1.journal"] == b"mine" && left["notes.new"] == b"mine");
}

#[test]
fn a_torn_end_is_logged_and_set_aside() {
    let mut rig = Rig::new(OPTIONS.journal_bytes);
    rig.commit([push(1, 0, b"safe")]);
    rig.store.apply(batch(2, encode([push(1, 1, b"torn")])), SystemTime::now());
    rig.store.write().unwrap();
    let files = rig.disk.files();
    let name = largest(&files, ".journal");
    let torn = &files[name][..files[name].len() - 1];
    rig.disk.put(name, torn);
    rig.cut_power();
    rig.check();
    rig.lines.expect("is damaged at its end");
    assert_eq!(rig.disk.files()["last-torn.journal.damaged"], torn);
}

#[test]
fn a_frame_copied_into_a_payload_is_never_taken_for_one() {
    let mut rig = Rig::new(OPTIONS.journal_bytes);
    let journal =
        |rig: &Rig| rig.disk.files().into_iter().find(|(name, _)| name.ends_with(".journal")).unwrap();
    let empty_len = journal(&rig).1.len();
    rig.commit([Change::Put { key: b"key", value: b"old" }]);
    let frame = journal(&rig).1.split_off(empty_len);
    rig.commit([Change::Put { key: b"key", value: b"new" }]);
    let carrier = journal(&rig).1.len();
    rig.commit([push(1, 0, &frame)]);
    rig.commit([Change::Clear { queue: 1 }]);
    let (name, mut bytes) = journal(&rig);
    bytes[carrier] ^= 1;
    rig.disk.put(&name, bytes);
    rig.cut_power();
    rig.check();
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let (mut files, _) = sound_files();
    let file = files.get_mut(&largest(&files, ".spill").clone()).unwrap();
    file[8] = 4;
    let checksum = crc32fast::hash(&file[..12]);
    file[12..16].copy_from_slice(&checksum.to_le_bytes());
    let disk = disk_with(&files);
    let error = Store::open(disk.clone(), OPTIONS, Lines::default().log()).err().unwrap();
    assert!(matches!(error, Error::Newer { version: 4, .. }), "{error}");
    assert_eq!(disk.usage().operations, 0);
}

#[test]
fn a_table_cut_within_a_row_is_logged_as_cut_short() {
    let (mut files, _) = sound_files();
    let table = files.get_mut(&largest(&files, ".table").clone()).unwrap();
    table.truncate(table.len() / 2);
    let lines = Lines::default();
    let found = contents(&mut Store::open(disk_with(&files), OPTIONS, lines.log()).unwrap()).unwrap();
    let lost = BATCHES - found.records().count() as u64;
    assert!(lines.find("cut short").is_some(), "{lost} keys are lost, and the log has {:#?}", lines.all());
}
