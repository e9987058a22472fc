//! What the store costs: bytes written, room taken, and work between two syncs.

use std::time::{Duration, SystemTime};

use hikyaku_core::Instant;
use hikyaku_core::store::{Batch, Change};
use hikyaku_host::store::{Disk, Options};
use hikyaku_simulator::SimDisk;

use crate::rig::{Rig, contents, push};

const JOURNAL: u64 = 32_000;

fn with_keys(count: u32) -> Rig {
    let mut rig = Rig::new(JOURNAL);
    (0..count).for_each(|key| rig.commit([Change::Put { key: &key.to_le_bytes(), value: &[1; 1_000] }]));
    rig
}

fn total(sizes: Vec<usize>) -> u64 {
    sizes.into_iter().sum::<usize>() as u64
}

#[test]
fn bytes_written_follow_the_changes() {
    let mut rig = with_keys(2_000);
    let before = rig.disk.usage().written;
    (0..5_000u32).for_each(|count| rig.commit([Change::Put { key: b"small", value: &count.to_le_bytes() }]));
    let written = rig.disk.usage().written - before;
    // Each sync also fills its last page.
    assert!(
        written < 5_000 * (70 + rig.disk.page_bytes()),
        "{written} bytes, beside 2 MB that did not change"
    );
    assert!(rig.sizes(".table").len() < 10);
    rig.check();
}

#[test]
fn no_step_does_much_however_large_the_store() {
    let mut rig = with_keys(1_000);
    for round in 0..3_000u32 {
        let key = (round % 1_000).to_le_bytes();
        rig.apply([Change::Put { key: &key, value: &[2; 1_000] }, push(1, round.into(), &[3; 300])]);
        rig.store.sync().unwrap();
        let before = rig.disk.usage().written;
        rig.store.step();
        assert!(rig.disk.usage().written - before < JOURNAL / 2);
    }
    assert!(total(rig.sizes(".table")) < 3_500_000, "merging keeps up");
    rig.check();
}

#[test]
fn the_room_of_deleted_keys_comes_back_at_the_next_start() {
    let mut rig = with_keys(500);
    (0..500u32).for_each(|key| rig.commit([Change::Delete { key: &key.to_le_bytes() }]));
    rig.cut_power();
    rig.check();
    rig.compact();
    assert!(total(rig.sizes(".table")) < 1_000);
}

#[test]
fn a_backlog_is_not_read_at_the_start_and_its_room_comes_back_as_it_drains() {
    let mut rig = Rig::new(JOURNAL * 10);
    (0..4_000).for_each(|position| rig.commit([push(1, position, &[position as u8; 1_000])]));
    let before = rig.disk.usage();
    rig.cut_power();
    assert_eq!(rig.store.queues().unwrap()[0].len, 4_000);
    assert!(rig.disk.usage().read - before.read < 1_000_000);

    let before = rig.disk.usage();
    for start in (0..4_000).step_by(100) {
        assert!(total(rig.sizes(".spill")) < (4_000 - start) * 1_020 + JOURNAL * 25);
        rig.commit([Change::Settle { queue: 1, positions: start..start + 100 }]);
    }
    assert_eq!(rig.sizes(".spill"), [0; 0]);
    assert!(rig.disk.usage().written - before.written < 10_000, "draining in order moves nothing");
}

#[test]
fn a_few_stragglers_do_not_pin_a_drained_backlog() {
    let mut rig = Rig::new(JOURNAL);
    (0..2_000).for_each(|position| rig.commit([push(1, position, &[position as u8; 1_000])]));
    rig.commit((0..40).map(|part| Change::Settle { queue: 1, positions: part * 50 + 1..part * 50 + 50 }));
    assert!(total(rig.sizes(".spill")) < 200_000, "{:?}", rig.sizes(".spill"));
    rig.cut_power();
    rig.check();
}

#[test]
fn a_slow_queue_does_not_gain_a_run_at_every_checkpoint() {
    let mut rig = Rig::new(JOURNAL * 4);
    for position in 0..200 {
        rig.commit([push(1, position, b"slow"), Change::Put { key: b"busy", value: &[0; 130_000] }]);
    }
    rig.commit([Change::Delete { key: b"busy" }]);
    rig.cut_power();
    rig.check();
    rig.compact();
    // The index is all that the tables now hold, at about 100 bytes for a run.
    assert!(total(rig.sizes(".table")) < 1_500, "{:?}", rig.sizes(".table"));
}

#[test]
fn one_sync_serves_any_number_of_queues_and_an_idle_store_writes_nothing() {
    let mut rig = Rig::new(1 << 20);
    let before = rig.disk.usage();
    rig.commit((0..1_000).map(|queue| push(queue, 0, &[7; 10_000])));
    let after = rig.disk.usage();
    assert_eq!(after.syncs - before.syncs, 1);
    assert!(after.written - before.written < 20_000);
    rig.store.health();
    rig.compact();
    assert_eq!(rig.disk.usage(), after);
}

#[test]
fn the_clock_goes_on_across_starts_that_store_nothing() {
    let mut rig = Rig::new(JOURNAL);
    let wall = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    rig.store
        .apply(Batch { number: 1, time: Instant::from_millis(7_000), awaited: true, changes: vec![] }, wall);
    rig.store.sync().unwrap();
    for _ in 0..3 {
        rig.cut_power();
        assert_eq!(rig.store.resume_time(wall + Duration::from_secs(60)).as_millis(), 67_001);
        assert_eq!(contents(&mut rig.store).unwrap(), rig.model);
    }
}

#[test]
fn a_checkpoint_keeps_pace_with_batches_larger_than_its_steps() {
    static MESSAGES: [[u8; 1_000]; 2] = [[1; 1_000], [2; 1_000]];
    let mut rig = Rig::new(JOURNAL);
    for start in (0..2_000).step_by(8) {
        rig.apply((start..start + 8).map(|position| push(1, position, &MESSAGES[position as usize % 2])));
        rig.store.sync().unwrap();
        let steps = (1..).find(|_| !(rig.store.step() && rig.store.is_behind())).unwrap();
        assert!(steps <= 6, "{steps} steps in a row");
        assert!(total(rig.sizes(".journal")) < 2 * JOURNAL, "{:?}", rig.sizes(".journal"));
    }
}

/// Does all the work, and returns the most that one step has read.
fn most_read(rig: &mut Rig) -> u64 {
    rig.store.sync().unwrap();
    let step = || {
        let before = rig.disk.usage().read;
        rig.store.step().then(|| rig.disk.usage().read - before)
    };
    std::iter::from_fn(step).max().unwrap()
}

#[test]
fn no_step_of_a_rewrite_reads_much_however_little_is_unsettled() {
    let mut rig = Rig::new(JOURNAL * 10);
    for start in (0..200_000).step_by(400) {
        let messages = [[1; 20], [2; 20]];
        rig.commit((start..start + 400).map(|position| push(1, position, &messages[position as usize % 2])));
    }
    rig.apply((0..500).map(|part| Change::Settle { queue: 1, positions: part * 400 + 1..part * 400 + 400 }));
    // The store looks for a file to rewrite only after a checkpoint, or once a whole run has gone.
    rig.apply([Change::Settle { queue: 1, positions: 0..8_000 }]);
    let read = most_read(&mut rig);
    assert!((1..JOURNAL * 10).contains(&read), "{read} bytes");
    rig.check();
}

#[test]
fn nor_does_one_of_a_checkpoint() {
    // As the small runs at the end of one queue, and of many.
    for queues in [1, 60] {
        let (mut rig, messages) = (Rig::new(JOURNAL * 10), [[1; 90], [2; 90]]);
        let parts = (0..60).map(|part| (part % queues, part * 100));
        for (queue, start) in parts.clone() {
            rig.commit((start..start + 100).map(|at| push(queue, at, &messages[at as usize % 2])));
        }
        rig.cut_power();
        rig.apply(parts.map(|(queue, start)| Change::Settle { queue, positions: start + 1..start + 100 }));
        rig.apply((0..queues).map(|queue| push(queue, 6_000, &[3; 90])));
        rig.apply([push(99, 0, &[0; JOURNAL as usize * 10]), Change::Clear { queue: 99 }]);
        let read = most_read(&mut rig);
        assert!(read < JOURNAL * 5, "{read} bytes");
        rig.cut_power();
        rig.check();
    }
}

#[test]
fn draining_reads_little_more_than_the_messages_however_small_the_loads() {
    for (len, max_bytes) in [(100, 4_000), (2_100, 4_000), (20_000, 4_000), (5_000, 32_000), (700, 500_000)] {
        let (mut rig, count) = (Rig::new(8 << 20), 1_000_000 / len as u64);
        let messages = [vec![1; len], vec![2; len]];
        rig.commit((0..count).map(|position| push(1, position, &messages[position as usize % 2])));
        rig.cut_power();
        let read = rig.drain(1..2, max_bytes);
        assert!((1_000_000..2_300_000).contains(&read), "{read} bytes for {len} and {max_bytes}");
    }
}

#[test]
fn rewrites_end_though_their_padding_outweighs_what_they_move() {
    let disk = SimDisk::new(1);
    disk.set_page_bytes(4_096);
    let mut rig = Rig::on(disk, Options { seed: 1, journal_bytes: 16_000 });
    rig.apply((0..2_000).map(|queue| push(queue, 0, b"x")));
    rig.store.sync().unwrap();
    assert!((0..20_000).any(|_| !rig.store.step()));
    rig.check();
}

#[test]
fn a_long_batch_between_short_ones_is_read_back() {
    let mut rig = Rig::new(8 << 20);
    for (position, len) in (0..).zip([10, 2 << 20, 10, 1 << 20]) {
        rig.apply([push(1, position, &vec![position as u8; len])]);
    }
    rig.store.sync().unwrap();
    rig.cut_power();
    rig.check();
    assert_eq!(rig.lines.all(), [""; 0]);
}
