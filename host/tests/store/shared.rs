//! A message for many queues is stored once.

use std::collections::BTreeSet;

use hikyaku_core::status::StoreUsage;
use hikyaku_core::store::{Change, ChangeWriter, Health, Item, Record, changes};
use hikyaku_core::{Config, Input, Instant};
use hikyaku_host::store::Disk;

use crate::format::message;
use crate::rig::{Rig, load_all, push};

fn spilled(rig: &Rig) -> usize {
    rig.sizes(".spill").into_iter().sum()
}

/// How many times a message of one repeated byte is in the spill files.
fn copies(rig: &Rig, message: &[u8]) -> usize {
    let files = rig.disk.files().into_iter().filter(|(name, _)| name.ends_with(".spill"));
    let count = |bytes: Vec<u8>| {
        bytes.chunk_by(u8::eq).filter(|same| same[0] == message[0] && same.len() >= message.len()).count()
    };
    files.map(|(_, bytes)| count(bytes)).sum()
}

#[test]
fn it_is_written_once_to_the_journal_and_once_to_a_spill_file_and_counts_once() {
    let (mut rig, message) = (Rig::new(8 << 20), vec![7; 256 << 10]);
    let before = rig.disk.usage().written;
    rig.commit((1..=300).map(|queue| push(queue, 0, &message)));
    for _ in 0..3 {
        assert!((256 << 10..280 << 10).contains(&rig.store.queued_bytes()), "{}", rig.store.queued_bytes());
        rig.restart();
    }
    let written = rig.disk.usage().written - before;
    assert!(written < 3 * message.len() as u64, "{written} bytes");
    rig.check();

    rig.commit((1..300).map(|queue| Change::Clear { queue }));
    rig.cut_power();
    rig.check();
    assert!(rig.store.queued_bytes() > 256 << 10);
    rig.commit([Change::Settle { queue: 300, positions: 0..1 }]);
    assert_eq!((rig.store.queued_bytes(), spilled(&rig)), (0, 0));
}

#[test]
fn a_rewrite_moves_it_once() {
    let (mut rig, message) = (Rig::new(64_000), [7; 5_000]);
    rig.commit((1..=50).map(|queue| push(queue, 0, &message)));
    for position in 0..1_000 {
        rig.commit([push(99, position, &[1; 1_000])]);
    }
    let first = rig.disk.files().into_keys().find(|name| name.ends_with(".spill")).unwrap();
    rig.commit((0..20).map(|part| Change::Settle { queue: 99, positions: part * 50 + 1..part * 50 + 50 }));
    // Damage to its header has the file rewritten, whatever its turn.
    if let Some(mut bytes) = rig.disk.files().remove(&first) {
        bytes[0] ^= 1;
        rig.disk.put(&first, bytes);
    }
    rig.cut_power();
    assert!(!rig.disk.files().contains_key(&first));
    assert_eq!(copies(&rig, &message), 1);
    rig.check();
}

#[test]
fn a_queue_that_is_stuck_keeps_only_the_messages_that_it_has() {
    let mut rig = Rig::new(64_000);
    for position in 0..400 {
        let message = [position as u8; 5_000];
        let stuck = (position % 100 == 0).then_some(9);
        rig.commit((1..=3).chain(stuck).map(|queue| push(queue, position, &message)));
    }
    assert!(spilled(&rig) < 2_400_000, "{}", spilled(&rig));
    rig.commit((1..=3).map(|queue| Change::Clear { queue }));
    assert!((20_000..21_000).contains(&rig.store.queued_bytes()), "{}", rig.store.queued_bytes());
    assert!(spilled(&rig) < 300_000, "{}", spilled(&rig));
    rig.commit([Change::Settle { queue: 9, positions: 0..300 }]);
    assert!(rig.store.queued_bytes() < 5_300);
    rig.cut_power();
    rig.check();
}

#[test]
fn queues_that_each_want_other_parts_of_them_read_little_more_than_they_get() {
    let (mut rig, mut total) = (Rig::new(8 << 20), 0);
    for position in 0..120 {
        let message = [position as u8; 2_000];
        let queues = (0..30).filter(|queue| (position + queue) % 3 == 0);
        rig.apply(queues.map(|queue| push(queue, position, &message)).inspect(|_| total += 2_000));
    }
    rig.compact();
    rig.cut_power();
    assert!(spilled(&rig) < 300_000);
    let read = rig.drain(0..10, 4_000) + rig.drain(10..30, 32_000);
    assert!((total..2 * total).contains(&read), "{read} bytes for {total}");
    assert_eq!(spilled(&rig), 0);
}

#[test]
fn damage_to_it_loses_that_message_and_no_other() {
    let mut rig = Rig::new(64_000);
    for position in 0..3 {
        let message = [position as u8 + 1; 1_500];
        rig.commit([1, 2].map(|queue| push(queue, position, &message)));
    }
    rig.cut_power();
    let (name, mut bytes) = rig.disk.files().into_iter().find(|(name, _)| name.ends_with(".spill")).unwrap();
    let second = bytes.windows(100).position(|bytes| bytes == [2; 100]).unwrap();
    bytes[second] = 9;
    rig.disk.put(&name, bytes);
    for queue in [1, 2] {
        let items = rig.store.load(&load_all(queue)).unwrap().items;
        assert_eq!(items.iter().map(|item| item.position).collect::<Vec<_>>(), [0, 2]);
        rig.lines.expect(&format!("1 messages of queue {queue} are lost"));
    }
    rig.commit([1, 2].map(|queue| Change::Settle { queue, positions: 1..2 }));
    rig.lines.expect(&format!("{name} is set aside"));
    rig.cut_power();
    rig.check();
}

#[test]
fn a_reference_that_damage_brings_back_leads_to_nobody_elses_message() {
    let mut rig = Rig::new(64_000);
    // The last queue keeps the references' spill file, and not the messages', which is full.
    let (old, new) = (vec![1; 130_000], vec![2; 130_000]);
    rig.commit([push(1, 0, &old), push(2, 0, &old), push(3, 0, b"stays")]);
    rig.commit([Change::Clear { queue: 1 }, Change::Clear { queue: 2 }]);
    assert_eq!(copies(&rig, &old), 0);
    (0..2).for_each(|_| rig.cut_power());
    rig.commit([push(4, 0, &new), push(5, 0, &new)]);
    for name in rig.disk.files().keys().filter(|name| name.ends_with(".table")) {
        rig.disk.remove(name).and_then(|()| rig.disk.sync()).unwrap();
    }
    rig.cut_power();
    assert_eq!(rig.store.queues().unwrap()[0].queue, 1, "no reference has come back");
    assert!(rig.store.load(&load_all(1)).unwrap().items.is_empty());
    assert!(rig.store.load(&load_all(4)).unwrap().items == [Item { position: 0, label: 1, message: new }]);
}

#[test]
fn a_power_cut_in_a_checkpoint_leaves_no_copy_behind() {
    for operations in 0.. {
        let mut rig = Rig::new(8_000);
        rig.apply((1..=40).map(|queue| push(queue, 0, &[7; 9_000])));
        rig.store.sync().unwrap();
        rig.disk.cut_power_after(operations);
        while rig.store.step() && rig.store.sync().is_ok() {}
        let has_finished = !rig.disk.is_off();
        rig.cut_power();
        rig.check();
        rig.commit((1..=40).map(|queue| Change::Clear { queue }));
        assert_eq!((rig.store.queued_bytes(), spilled(&rig)), (0, 0), "after {operations}");
        if has_finished {
            break;
        }
    }
}

/// What a job would take in any store, as `docs/performance.md` counts it: 40 bytes for each item.
const ITEM_BYTES: u64 = 40;

#[test]
fn each_further_queue_costs_few_bytes() {
    const QUEUES: u64 = 20_000;
    let (mut rig, message) = (Rig::new(8 << 20), [7; 600]);
    let before = rig.disk.usage().written;
    rig.commit((1..=QUEUES).map(|queue| push(queue, 0, &message)));
    // The start makes a checkpoint.
    rig.restart();
    assert!(spilled(&rig) > 0);
    let written = rig.disk.usage().written - before;
    assert!(written < 3 * QUEUES * ITEM_BYTES, "{written} bytes");
    rig.check();
}

#[test]
fn short_messages_for_the_same_queues_are_shared_too() {
    // So many queues that a checkpoint comes after every 30 messages or so.
    let (mut rig, queues, count) = (Rig::new(100_000), 600, 600);
    let before = rig.disk.usage();
    for position in 0..count {
        let message = vec![position as u8; 40 + position as usize % 5];
        rig.commit((1..=queues).map(|queue| push(queue, position, &message)));
    }
    let (after, job) = (rig.disk.usage(), queues * count * ITEM_BYTES);
    let (written, read) = (after.written - before.written, after.read - before.read);
    assert!(written < job && read < job, "{written} bytes written and {read} read for {job}");
    rig.cut_power();
    assert!(rig.store.queued_bytes() < job / 10, "{}", rig.store.queued_bytes());
    rig.check();

    let read = rig.drain(1..11, 4_000);
    assert!(read < 3 * 10 * count * ITEM_BYTES, "{read} bytes");
    rig.commit((1..=queues).map(|queue| Change::Clear { queue }));
    assert_eq!((rig.store.queued_bytes(), spilled(&rig)), (0, 0));
}

#[test]
fn but_not_when_each_would_need_its_own_entry_in_the_index() {
    let mut rig = Rig::new(64_000);
    for position in 0..1_000 {
        // Each queue gets every other message.
        let message = [position as u8; 100];
        rig.commit((0..10).map(|queue| push(queue * 2 + position % 2, position / 2, &message)));
    }
    rig.cut_power();
    rig.check();
    let stored = rig.store.queued_bytes();
    assert!((1_000_000..1_100_000).contains(&stored), "{stored} bytes");
}

#[test]
fn many_queues_alone_bring_on_no_checkpoint() {
    let mut rig = Rig::new(100_000);
    for position in 0..5 {
        rig.commit((1..=2_000).map(|queue| push(queue, position, &[7; 40])));
    }
    assert_eq!(spilled(&rig), 0);
}

#[test]
fn references_take_little_of_the_index_however_many_spill_files_they_lead_to() {
    // Each message fills a spill file.
    let (mut rig, queues, count) = (Rig::new(16_000), 100, 60);
    for position in 0..count {
        let message = vec![position as u8; 32_000];
        rig.commit((1..=queues).map(|queue| push(queue, position, &message)));
    }
    let index = rig.sizes(".table").into_iter().max().unwrap() as u64;
    assert!(index < 4 * queues * count, "{index} bytes");
}

#[test]
fn short_messages_count_once_only_where_they_follow_each_other_to_the_same_queues() {
    for (audiences, expected) in [(1, 80_000..500_000), (2, 8_000_000..9_000_000)] {
        let mut rig = Rig::new(8 << 20);
        for number in 0..200 {
            let (message, first) = ([number as u8; 400], 1 + number % audiences * 100);
            rig.commit((first..first + 100).map(|queue| push(queue, number / audiences, &message)));
        }
        let before = rig.store.queued_bytes();
        rig.restart();
        let after = rig.store.queued_bytes();
        assert!(expected.contains(&before) && expected.contains(&after), "{before} and then {after}");
    }
}

#[test]
fn after_a_restart_sessions_that_share_messages_still_lose_the_oldest_together() {
    let (mut rig, mut records) = (Rig::new(8 << 20), ChangeWriter::default());
    for id in 1..=60 {
        let client_id = &[b'0' + id as u8];
        let (listener, offline_since) = (Default::default(), Some(Instant::from_millis(0)));
        let (mqtt5, edge, missed_retained, expiry) = (true, false, false, u32::MAX);
        Record::Session {
            id,
            client_id,
            username: None,
            listener,
            mqtt5,
            edge,
            missed_retained,
            expiry,
            offline_since,
        }
        .put(&mut records);
    }
    rig.commit(changes(&records.finish()).map(Result::unwrap));
    for position in 0..400 {
        let news = message(&[position as u8; 400]);
        rig.commit((1..=60).map(|queue| push(queue, position, &news)));
    }
    rig.restart();
    let (now, queued_bytes) = (Instant::from_millis(5000), rig.store.queued_bytes());
    let mut broker = rig.store.recover(Config::default(), 1, now).unwrap();
    for room in [2 * queued_bytes, 0] {
        broker.handle(now, Input::StoreHealth(Health { room, writable: true }));
        broker.handle(now, Input::StoreUsage(StoreUsage { queued_bytes, ..StoreUsage::default() }));
        while broker.next_action().is_some() {}
    }
    // They have had their share, and now take a fifth more.
    broker.handle(
        now,
        Input::StoreUsage(StoreUsage { queued_bytes: queued_bytes / 5 * 6, ..StoreUsage::default() }),
    );
    while broker.next_action().is_some() {}
    let kept: BTreeSet<_> =
        broker.clients(60, |_| true).iter().map(|client| client.backlog.messages).collect();
    assert!(kept.len() == 1 && (200..400).contains(kept.first().unwrap()), "{kept:?}");
}
