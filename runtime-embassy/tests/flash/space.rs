//! A full flash, wear, and the store's RAM.

use hikyaku_core::Input;
use hikyaku_core::store::suite::{encode, load_all, push};
use hikyaku_core::store::{Change, Health, Load, MemoryStore};

use crate::chip::Chip;
use crate::{RESERVE, Rig};

fn settle(position: u64) -> Change<'static> {
    Change::Settle { queue: 1, positions: position..position + 1 }
}

#[test]
fn a_full_flash_says_so_and_drains_through_any_number_of_restarts() {
    let chip = Chip::<16>::new(64, 1);
    let (mut rig, mut end) = (Rig::open(&chip), 0);
    let mut add = |rig: &mut Rig<16>| {
        rig.write(&encode([push(1, end, &[7; 100])]));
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
