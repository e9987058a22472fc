//! A power cut, or an error, at every write and erase.

use hikyaku_core::store::suite::Workload;

use crate::Rig;
use crate::chip::{Chip, SECTOR};

/// Few enough for the workload to fill each half several times.
const SECTORS: usize = 44;
const BATCHES: u64 = 90;

/// The number of batches between two starts.
const RUN: usize = 10;

/// A workload that has a batch larger than a sector.
fn workload(seed: u64) -> Workload {
    let mut workloads = (100 * seed..).map(|seed| Workload::new(seed, BATCHES));
    workloads.find(|workload| workload.batches.iter().any(|batch| batch.len() > SECTOR)).unwrap()
}

/// Calls `check` for each operation of the workload, with a copy of the chip from the start before it, and the number of
/// batches on that copy.
fn at_every_operation<const WORD: usize>(workload: &Workload, check: impl Fn(Chip<WORD>, usize, u64)) {
    let chip = Chip::<WORD>::new(SECTORS, 1);
    for (run, batches) in workload.batches.chunks(RUN).enumerate() {
        let (before, mut rig) = (chip.copy(), Rig::open(&chip));
        batches.iter().for_each(|batch| rig.write(batch));
        let operations = before.state().operations..chip.state().operations;
        operations.for_each(|operation| check(before.copy(), run * RUN, operation));
    }
    assert!(chip.state().erases[0] > 1, "the log never came back to the first half");
}

/// Writes batches from number `held` on until the power fails or `count` are written. Returns how many the chip then has.
fn write_until_cut<const WORD: usize>(
    chip: &Chip<WORD>,
    workload: &Workload,
    held: usize,
    count: usize,
) -> usize {
    let (mut rig, batches) = (Rig::open(chip), workload.batches[held..].iter().take(count));
    let reported =
        held + batches.take_while(|batch| rig.try_write(batch).map(Result::unwrap).is_some()).count();
    let mut rig = Rig::open(chip);
    let found = rig.contents();
    assert_eq!(rig.store.damaged(), 0, "a power cut is not damage");
    let mut possible = reported..workload.models.len().min(reported + 2);
    possible.find(|count| workload.models[*count] == found).expect("a batch is lost, or is not whole")
}

fn cuts<const WORD: usize>() {
    let workload = workload(WORD as u64);
    at_every_operation::<WORD>(&workload, |chip, held, operation| {
        chip.state().cut_at = Some(operation);
        let held = write_until_cut(&chip, &workload, held, RUN);
        // The power fails again while the store goes on from there, and then it stays.
        chip.state().cut_at = Some(operation + 1 + operation % 23);
        let held = write_until_cut(&chip, &workload, held, 3);
        chip.state().cut_at = None;
        assert_eq!(write_until_cut(&chip, &workload, held, 2), workload.batches.len().min(held + 2));
    });
}

#[test]
fn with_words_of_1_byte() {
    cuts::<1>();
}

#[test]
fn with_words_of_4_bytes() {
    cuts::<4>();
}

#[test]
fn with_words_of_16_bytes() {
    cuts::<16>();
}

/// An operation that reports an error may have done all of its work, and its batch must still take effect only once.
#[test]
fn an_error_loses_and_doubles_nothing() {
    let workload = workload(99);
    at_every_operation::<4>(&workload, |chip, held, operation| {
        chip.state().failing = operation..operation + [1, 2, 9][operation as usize % 3];
        let mut rig = Rig::open(&chip);
        for (number, batch) in workload.batches.iter().enumerate().skip(held).take(RUN) {
            let mut outcome = rig.try_write(batch).unwrap();
            for _ in 0..9 {
                if outcome.is_err() {
                    assert!(!rig.store.health().writable);
                    assert!(workload.models[number..=number + 1].contains(&Rig::open(&chip).contents()));
                    outcome = rig.work().unwrap();
                }
            }
            assert_eq!(outcome, Ok(()));
        }
        assert!(rig.contents() == workload.models[held + RUN]);
        assert!(Rig::open(&chip).contents() == workload.models[held + RUN]);
    });
}
