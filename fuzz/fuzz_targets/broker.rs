//! Sequences of events against the whole broker, with groups, bridges, a late store, reloads and restarts.

#![no_main]

use hikyaku_core::store::MemoryStore;
use hikyaku_fuzz::{Dice, Driver, events, setup};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let dice = &mut Dice(input);
    let store = (!dice.one_in(4)).then(MemoryStore::default);
    let mut driver = Driver::new(setup::config(dice), store);
    while !dice.is_spent() {
        match dice.byte() {
            // Several inputs in a row, with no drain between them.
            224..=249 => events::any(dice, &mut driver),
            250.. => {
                if dice.one_in(2) {
                    driver.stop();
                }
                if dice.one_in(2) {
                    setup::change(dice, &mut driver.config);
                }
                driver.restart();
            }
            _ => {
                events::any(dice, &mut driver);
                driver.settle();
            }
        }
    }
    driver.stop();
});
