//! A broker starts, serves and stops on a store whose records are missing, stale or garbled.

#![no_main]

use hikyaku_core::store::{Change, ChangeWriter, Load, LoadTicket, MemoryStore};
use hikyaku_fuzz::{Dice, Driver, events, setup};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let dice = &mut Dice(input);
    let mut driver = Driver::new(setup::config(dice), Some(MemoryStore::default()));
    let mut earlier = MemoryStore::default();
    while !dice.is_spent() {
        for _ in 0..dice.below(24) {
            events::any(dice, &mut driver);
            driver.settle();
        }
        if dice.one_in(2) {
            driver.stop();
        }
        let mut store = driver.store().unwrap().clone();
        let (undamaged, mut is_garbled) = (store.clone(), driver.is_store_garbled);
        for _ in 0..dice.below(4) {
            let mut batch = ChangeWriter::default();
            is_garbled |= damage(dice, &store, &earlier, &mut batch);
            store.apply(&batch.finish()).unwrap();
        }
        earlier = undamaged;
        *driver.store().unwrap() = store;
        driver.is_store_garbled = is_garbled;
        driver.restart();
    }
    driver.stop();
});

/// Says whether it made up bytes, which only damage that passes a checksum could do.
fn damage(dice: &mut Dice<'_>, store: &MemoryStore, earlier: &MemoryStore, batch: &mut ChangeWriter) -> bool {
    let (kind, number) = (dice.below(6), usize::from(dice.byte()));
    let record = |store: &MemoryStore| {
        let (key, value) = store.records().nth(number.checked_rem(store.records().count())?)?;
        Some((key.to_vec(), value.to_vec()))
    };
    let item = || {
        let summary = store.queues().nth(number.checked_rem(store.queues().count())?)?;
        let (queue, positions) = (summary.queue, summary.positions);
        let mut items =
            store.load(&Load { ticket: LoadTicket::NONE, queue, positions, max_bytes: 1 << 20 }).items;
        Some((queue, items.swap_remove(number / 4 % items.len())))
    };
    match kind {
        0 if let Some((key, _)) = record(store) => batch.write(Change::Delete { key: &key }),
        1 if let Some((key, value)) = record(earlier) => {
            batch.write(Change::Put { key: &key, value: &value })
        }
        2 if let Some((queue, item)) = item() => {
            batch.write(Change::Settle { queue, positions: item.position..item.position + 1 });
        }
        3 if let Some((mut key, mut value)) = record(store) => {
            let part = if dice.one_in(3) { &mut key } else { &mut value };
            dice.garble(part);
            batch.write(Change::Put { key: &key, value: &value });
        }
        4 if let Some((queue, mut item)) = item() => {
            dice.garble(&mut item.message);
            let label = item.label ^ u32::from(dice.byte());
            batch.write(Change::Push { queue, position: item.position, label, message: &item.message });
        }
        5 => batch.write(Change::Put { key: dice.bytes(), value: dice.bytes() }),
        _ => {}
    }
    kind >= 3
}
