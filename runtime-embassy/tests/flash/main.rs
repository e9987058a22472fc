//! The flash store on a simulated chip.

mod bridge;
mod chip;
mod damage;
mod exactly_once;
mod power_cuts;
mod space;

use std::cell::RefCell;
use std::collections::VecDeque;

use hikyaku_core::Input;
use hikyaku_core::store::suite::{self, Subject, batch, load_all};
use hikyaku_core::store::{Batch, Change, ChangeWriter, Load, MemoryStore};
use hikyaku_embassy::store::{FlashStore, Job, WriteError};

use self::chip::Chip;

/// The `memory_limit` that stores are opened with, which is what they keep in reserve.
const RESERVE: usize = 2048;

/// A store on a chip, with what it has been asked and has reported.
struct Rig<const WORD: usize> {
    chip: Chip<WORD>,
    store: FlashStore<Chip<WORD>>,
    jobs: RefCell<VecDeque<Job>>,
    reports: VecDeque<Input<'static>>,
}

impl<const WORD: usize> Rig<WORD> {
    fn open(chip: &Chip<WORD>) -> Self {
        let store = chip.run(FlashStore::open(chip.clone(), RESERVE, 7)).unwrap().unwrap();
        Self { chip: chip.clone(), store, jobs: RefCell::default(), reports: VecDeque::new() }
    }

    /// Does the jobs. `None` means that the power has failed.
    fn work(&mut self) -> Option<Result<(), WriteError>> {
        self.chip.run(self.store.work(&self.jobs, &mut |input| self.reports.push_back(input)))
    }

    fn try_write(&mut self, changes: &[u8]) -> Option<Result<(), WriteError>> {
        self.reports.clear();
        self.jobs.get_mut().push_back(Job::Store(batch(1, changes.into())));
        self.work()
    }

    #[track_caller]
    fn write(&mut self, changes: &[u8]) {
        assert_eq!(self.try_write(changes), Some(Ok(())));
    }

    /// All that the store holds, as a model. Its summaries must agree with its items.
    fn contents(&mut self) -> MemoryStore {
        let (mut all, mut model) = (ChangeWriter::default(), MemoryStore::default());
        let summaries =
            self.chip.run(self.store.recover(&mut |key, value| all.write(Change::Put { key, value })));
        for summary in summaries.unwrap() {
            let items = self.chip.run(self.store.load(&load_all(summary.queue))).unwrap().items;
            assert_eq!(items.len() as u64, summary.len);
            assert_eq!(items.iter().map(|item| item.message.len() as u64).sum::<u64>(), summary.bytes);
            for item in items {
                assert!(summary.positions.contains(&item.position));
                let (queue, position, label) = (summary.queue, item.position, item.label);
                all.write(Change::Push { queue, position, label, message: &item.message });
            }
        }
        model.apply(&all.finish()).unwrap();
        model
    }
}

impl<const WORD: usize> Subject for Rig<WORD> {
    fn store(&mut self, batch: Batch) {
        self.jobs.get_mut().push_back(Job::Store(batch));
    }

    fn load(&mut self, load: Load) {
        self.jobs.get_mut().push_back(Job::Load(load));
    }

    fn next(&mut self) -> Input<'static> {
        if self.reports.is_empty() {
            self.work();
        }
        self.reports.pop_front().expect("the store has nothing to report")
    }

    fn set_failing(&mut self, is_failing: bool) {
        self.chip.state().failing = if is_failing { 0..u64::MAX } else { 0..0 };
    }

    fn restart(&mut self) -> MemoryStore {
        self.work();
        self.set_failing(false);
        *self = Self::open(&self.chip);
        self.contents()
    }
}

#[test]
fn flash_keeps_the_rules() {
    suite::check(|| Rig::<1>::open(&Chip::new(2048, 1)));
    suite::check(|| Rig::<4>::open(&Chip::new(2048, 2)));
    suite::check(|| Rig::<16>::open(&Chip::new(2048, 3)));
}
