//! Flash that has changed, is worn, or was written by something else.

use hikyaku_core::store::Change;
use hikyaku_core::store::suite::{Workload, encode, load_all, push};
use hikyaku_embassy::store::{FlashStore, OpenError, WriteError};

use crate::chip::{Chip, SECTOR};
use crate::{RESERVE, Rig};

fn message(position: u64) -> [u8; 40] {
    [position as u8; 40]
}

fn positions(rig: &mut Rig<4>) -> Vec<u64> {
    let items = rig.contents().load(&load_all(1)).items;
    assert!(items.iter().all(|item| item.message == message(item.position)), "a message has changed");
    items.iter().map(|item| item.position).collect()
}

/// A chip with one batch for each of this many messages.
fn filled(count: u64) -> Chip<4> {
    let chip = Chip::new(40, 1);
    let mut rig = Rig::open(&chip);
    (0..count).for_each(|position| rig.write(&encode([push(1, position, &message(position))])));
    chip
}

#[test]
fn a_changed_byte_costs_at_most_the_messages_of_its_sector() {
    let original = filled(30);
    for at in 0..5 * SECTOR {
        let chip = original.copy();
        chip.state().bytes[at] ^= 1 << (at % 8);
        let mut rig = Rig::open(&chip);
        let mut found = positions(&mut rig);
        assert!(found.len() >= 30 - SECTOR.div_ceil(72), "a change at {at} leaves {found:?}");
        assert_eq!(u64::from(rig.store.damaged()), found.last().unwrap() + 1 - found.len() as u64);
        rig.write(&encode([push(1, 30, &message(30))]));
        found.push(30);
        assert_eq!(positions(&mut Rig::open(&chip)), found);
    }
}

#[test]
fn a_store_with_any_damage_opens_and_goes_on() {
    let (workload, original) = (Workload::new(5, 70), Chip::<4>::new(60, 1));
    let mut rig = Rig::open(&original);
    workload.batches.iter().for_each(|batch| rig.write(batch));
    for seed in 0..200 {
        let (chip, mut random) = (original.copy(), fastrand::Rng::with_seed(seed));
        for _ in 0..random.u8(1..20) {
            let (start, len) = (random.usize(..58 * SECTOR), random.usize(..2 * SECTOR));
            let bytes = &mut chip.state().bytes[start..][..len];
            if random.bool() { random.fill(bytes) } else { bytes.fill([0, 0xFF][len % 2]) }
        }
        let mut rig = Rig::open(&chip);
        (0..20).for_each(|position| rig.write(&encode([push(9, position, &[7; 100])])));
        assert_eq!(chip.run(Rig::open(&chip).store.load(&load_all(9))).unwrap().items.len(), 20);
    }
}

#[test]
fn a_worn_sector_is_passed_over() {
    let workload = Workload::new(6, 90);
    for sector in [0, 1, 7, 29, 30, 31] {
        let chip = Chip::<4>::new(60, 1);
        chip.state().worn = sector..sector + 1;
        let mut rig = Rig::open(&chip);
        workload.batches.iter().for_each(|batch| rig.write(batch));
        assert!(chip.state().erases[sector] > 0);
        assert!(Some(&Rig::open(&chip).contents()) == workload.models.last());
    }
}

#[test]
fn a_batch_of_many_sectors_passes_over_any_run_of_worn_ones() {
    let large = |position| encode([push(1, position, &[7; 5 * SECTOR])]);
    for worn in [4..5, 0..6, 7..13, 40..46, 44..45] {
        let chip = Chip::<4>::new(80, 1);
        chip.state().worn = worn;
        let mut rig = Rig::open(&chip);
        for position in 0..20 {
            rig.write(&encode([Change::Settle { queue: 1, positions: 0..position }]));
            rig.write(&large(position));
        }
        let items = Rig::open(&chip).contents().load(&load_all(1)).items;
        assert_eq!(Vec::from_iter(items.iter().map(|item| item.position)), [19]);
    }
}

#[test]
fn a_copy_leaves_nothing_behind_because_reads_fail_for_a_moment() {
    let chip = filled(30);
    let filler = encode([Change::Put { key: b"k", value: &[0; 900] }]);
    let needs_a_copy = |chip: Chip<4>| {
        Rig::open(&chip).write(&filler);
        chip.state().erases[20] > 0
    };
    while !needs_a_copy(chip.copy()) {
        Rig::open(&chip).write(&filler);
    }
    let mut rig = Rig::open(&chip);
    chip.state().failing_reads = 3;
    assert_eq!(rig.try_write(&filler), Some(Err(WriteError::Flash)));
    assert_eq!(rig.work(), Some(Ok(())));
    assert_eq!(positions(&mut Rig::open(&chip)), Vec::from_iter(0..30));
}

#[test]
fn another_layout_or_format_is_refused_and_left_alone() {
    let open = |chip: &Chip<4>| chip.run(FlashStore::open(chip.clone(), RESERVE, 7)).unwrap().err();
    assert_eq!(open(&Chip::new(8, 1)), Some(OpenError::TooSmall));

    let larger = Chip::new(50, 1);
    larger.state().bytes[..40 * SECTOR].copy_from_slice(&filled(3).state().bytes);
    assert_eq!(open(&larger), Some(OpenError::OtherLayout));

    let later = filled(3);
    later.state().bytes[4] = 2;
    let sum =
        crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(&[&[0; 4], &later.state().bytes[..28]].concat());
    later.state().bytes[28..32].copy_from_slice(&sum.to_le_bytes());
    assert_eq!(open(&later), Some(OpenError::UnknownFormat));
}

/// These bytes are what format 1 wrote, so they must never change.
#[test]
fn a_store_of_format_1_opens() {
    let chip = Chip::<4>::new(40, 1);

    chip.state().bytes[..2 * SECTOR].copy_from_slice(include_bytes!("format-1.bin"));
    assert_eq!(positions(&mut Rig::open(&chip)), Vec::from_iter(0..10));
}
