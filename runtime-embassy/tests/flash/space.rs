//! A full flash, wear, and the store's RAM.

use hikyaku_core::Input;
use hikyaku_core::store::suite::{encode, load_all, push};
use hikyaku_core::store::{Change, Health, Load, MemoryStore};
use hikyaku_embassy::store::FlashStore;

use crate::chip::{Chip, SECTOR};
use crate::{RESERVE, Rig};

fn settle(position: u64) -> Change<'static> {
    Change::Settle { queue: 1, positions: position..position + 1 }
}

#[test]
fn a_full_flash_says_so_and_drains_through_any_number_of_restarts() {
    let chip = Chip::<16>::new(64, 1);
    let (mut rig, mut end) = (Rig::open(&chip), 0);
    let mut add = |rig: &mut Rig<16>| {
        rig.write(&encode([push(1, end, &[end as u8; 100])]));
        end += 1;
        end
    };
    while rig.store.health().writable {
        add(&mut rig);
    }
    assert!(matches!(rig.reports.back(), Some(Input::StoreHealth(Health { writable: false, .. }))));
    // What the broker had accepted by then must still fit.
    let end = (0..RESERVE / 200).map(|_| add(&mut rig)).last().unwrap();
    assert!(end * 100 > rig.store.health().room);
    assert!(!Rig::open(&chip).store.health().writable);

    for position in 0..end {
        rig = Rig::open(&chip);
        let first = chip.run(rig.store.load(&Load { max_bytes: 0, ..load_all(1) })).unwrap();
        assert_eq!(first.items[0].position, position);
        rig.write(&encode([settle(position)]));
    }
    assert!(rig.store.health().writable);
    assert_eq!(rig.contents(), MemoryStore::default());
}

#[test]
fn draining_a_full_flash_reads_it_no_more_often_if_it_is_larger() {
    for sectors in [300, 1200] {
        let chip = Chip::<4>::new(sectors, 1);
        let (mut rig, mut end) = (Rig::open(&chip), 0);
        while rig.store.health().writable {
            rig.write(&encode([push(1, end, &[end as u8; 45])]));
            end += 1;
        }
        // The broker had accepted more by then.
        (end..end + end / 20)
            .for_each(|position| rig.write(&encode([push(1, position, &[position as u8; 45])])));
        chip.state().bytes_read = 0;
        let settled = (0..end).find(|position| {
            rig.write(&encode([settle(*position)]));
            rig.store.health().writable
        });
        assert!(settled.unwrap() < end / 4);
        let passes = chip.state().bytes_read / (sectors / 2 * SECTOR);
        assert!(passes < 40, "{sectors} sectors were read {passes} times");
    }
}

#[test]
fn one_small_batch_can_end_the_wait() {
    let large = Change::Put { key: b"k", value: &[7; 3000] };
    for change in [
        Change::Clear { queue: 1 },
        Change::Delete { key: b"k" },
        Change::Settle { queue: 1, positions: 0..50 },
    ] {
        let (mut rig, mut end) = (Rig::open(&Chip::<4>::new(64, 1)), 0);
        rig.write(&encode([large.clone()]));
        while rig.store.health().writable {
            rig.write(&encode([push(1, end, &[end as u8; 45])]));
            end += 1;
        }
        rig.write(&encode([change]));
        assert!(rig.store.health().writable);
    }
}

#[test]
fn a_full_flash_of_large_sectors_drains_though_one_of_them_is_worn() {
    for worn in [0, 4] {
        let chip = Chip::<4>::new(8, 1);
        let store = chip.run(FlashStore::open(chip.clone(), 200, 7)).unwrap().unwrap();
        let (mut rig, mut end) =
            (Rig { chip: chip.clone(), store, jobs: Default::default(), reports: [].into() }, 0);
        while rig.store.health().writable {
            rig.write(&encode([push(1, end, &[end as u8; 45])]));
            end += 1;
        }
        chip.state().worn = worn..worn + 1;
        (0..40).for_each(|_| rig.write(&encode([Change::Delete { key: b"k" }])));
        (0..end).for_each(|position| rig.write(&encode([settle(position)])));
        assert!(rig.store.health().writable);
    }
}

#[test]
fn every_sector_wears_alike_though_some_data_never_changes() {
    let chip = Chip::<4>::new(32, 1);
    let mut rig = Rig::open(&chip);
    rig.write(&encode([Change::Put { key: b"still", value: &[1; 2000] }]));
    for position in 0..3000 {
        rig.write(&encode([push(1, position, &[7; 50])]));
        rig.write(&encode([settle(position)]));
    }
    let erases = chip.state().erases.clone();
    let (least, most) = (erases.iter().min().unwrap(), erases.iter().max().unwrap());
    assert!(*least > 20 && most - least <= 1, "{erases:?}");
}

/// A sticky group that has lost a member settles every other message.
#[test]
fn ram_does_not_grow_with_messages_or_with_gaps_between_them() {
    let chip = Chip::<4>::new(800, 1);
    let (mut rig, mut model) = (Rig::open(&chip), MemoryStore::default());
    let mut write = |rig: &mut Rig<4>, changes: Vec<u8>| {
        rig.write(&changes);
        model.apply(&changes).unwrap();
        model.clone()
    };
    write(&mut rig, encode([push(1, 0, &[0; 30])]));
    let at_first = rig.store.memory_used();
    for start in (1..3000).step_by(50) {
        write(
            &mut rig,
            encode((start..start + 50).map(|position| push(1, position, &[0; 30][position as usize % 2..]))),
        );
    }
    // The first two rounds leave gaps that only the log knows of, and the third follows a copy.
    for (step, filler) in [(2, 0), (3, 0), (5, 100)] {
        (0..filler).for_each(|_| _ = write(&mut rig, encode([Change::Delete { key: &[0; 1000] }])));
        let model = write(&mut rig, encode((1..3000).step_by(step).map(settle)));
        for start in [2500, 0, 700, 701, 2990] {
            let load = Load { positions: start..3001, max_bytes: 300, ..load_all(1) };
            assert_eq!(chip.run(rig.store.load(&load)).unwrap(), model.load(&load));
        }
        assert!(rig.contents() == model && Rig::open(&chip).contents() == model);
        assert_eq!([rig.store.memory_used(), Rig::open(&chip).store.memory_used()], [at_first; 2]);
    }
    assert!(chip.state().erases[400] > 0, "there was no copy");
}
