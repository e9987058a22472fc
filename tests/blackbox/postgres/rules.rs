//! The rules of `hikyaku_core::store`, as one suite for memory, files and PostgreSQL.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, mpsc};

use hikyaku_blackbox::{Link, PATIENCE, Postgres};
use hikyaku_core::Input;
use hikyaku_core::store::{Batch, Change, Health, Load, Loaded, MemoryStore};
use hikyaku_host::store::{Options, Store, StoreThread};
use hikyaku_simulator::{Fault, SimDisk};

use crate::driver::{Holder, batch, contents, encode, load_all, push};
use crate::workload::Workload;

/// A store as the broker meets it.
trait Subject {
    /// Whether writing to it can fail.
    const CAN_FAIL: bool = true;

    fn store(&mut self, batch: Batch);
    fn load(&mut self, load: Load);
    /// Waits for its next report.
    fn next(&mut self) -> Input<'static>;
    /// Makes every write fail, or work again.
    fn set_failing(&mut self, is_failing: bool);
    /// Closes it, mends any failure, and opens it again. Gives what it then holds.
    fn restart(&mut self) -> MemoryStore;
}

#[derive(Default)]
struct Memory(MemoryStore, VecDeque<Input<'static>>);

impl Subject for Memory {
    const CAN_FAIL: bool = false;

    fn store(&mut self, batch: Batch) {
        self.0.apply(&batch.changes).unwrap();
        self.1.push_back(Input::Stored(batch.number));
    }

    fn load(&mut self, load: Load) {
        self.1.push_back(Input::Loaded(self.0.load(&load)));
    }

    fn next(&mut self) -> Input<'static> {
        self.1.pop_front().unwrap()
    }

    fn set_failing(&mut self, _: bool) {}

    fn restart(&mut self) -> MemoryStore {
        self.1.clear();
        self.0.clone()
    }
}

struct Files(SimDisk, Option<(StoreThread, mpsc::Receiver<Input<'static>>)>);

impl Subject for Files {
    fn store(&mut self, batch: Batch) {
        self.1.as_ref().unwrap().0.store(batch);
    }

    fn load(&mut self, load: Load) {
        self.1.as_ref().unwrap().0.load(load);
    }

    fn next(&mut self) -> Input<'static> {
        self.1.as_ref().unwrap().1.recv_timeout(PATIENCE).unwrap()
    }

    fn set_failing(&mut self, is_failing: bool) {
        if is_failing { self.0.fail(Fault::Any, 0, u64::MAX) } else { self.0.heal() }
    }

    fn restart(&mut self) -> MemoryStore {
        self.1 = None;
        self.0.cut_power();
        self.0.heal();
        let options = Options { seed: fastrand::u64(..), journal_bytes: 100_000 };
        let mut store = Store::open(self.0.clone(), options, Arc::new(|_, _| ())).unwrap();
        let (held, (sender, reports)) = (contents(&mut store), mpsc::channel());
        self.1 =
            Some((StoreThread::spawn(store, None, move |input| drop(sender.send(input))).unwrap(), reports));
        held
    }
}

struct Database {
    holder: Option<Holder>,
    link: Link,
    name: String,
}

impl Subject for Database {
    fn store(&mut self, batch: Batch) {
        self.holder.as_ref().unwrap().active().store.store(batch);
    }

    fn load(&mut self, load: Load) {
        self.holder.as_ref().unwrap().active().store.load(load);
    }

    fn next(&mut self) -> Input<'static> {
        self.holder.as_ref().unwrap().next(PATIENCE).unwrap()
    }

    fn set_failing(&mut self, is_failing: bool) {
        if is_failing { self.link.cut() } else { self.link.mend() }
    }

    fn restart(&mut self) -> MemoryStore {
        self.holder = None;
        self.link.mend();

        let url = Postgres::url_through(&[self.link.port]);
        let holder = self.holder.insert(Holder::start(&url, &format!("persistence_name {}", self.name)));
        if holder.active.is_none() {
            holder.take_over();
        }
        holder.contents()
    }
}

#[test]
fn memory_keeps_the_rules() {
    suite(Memory::default);
}

#[test]
fn files_keep_the_rules() {
    suite(|| Files(SimDisk::new(1), None));
}

/// The stores all share one database.
#[test]
#[ignore = "needs postgresql"]
fn postgresql_keeps_the_rules() {
    let (server, mut names) = (Postgres::start(""), 0..);
    let mut name = || format!("store{}", names.next().unwrap());
    suite(|| Database { holder: None, link: Link::to(server.port.number), name: name() });
}

fn suite<S: Subject>(mut new: impl FnMut() -> S) {
    let rules: [fn(&mut S); 6] = [
        keys_of_any_length_are_set_and_removed,
        a_load_gives_the_first_unsettled_items_that_fit,
        positions_start_again_after_a_clear,
        batches_and_loads_take_effect_in_order,
        a_crash_leaves_every_reported_batch_and_a_prefix_of_the_rest,
        a_batch_that_cannot_be_written_is_never_given_up,
    ];
    for rule in rules {
        let mut store = new();
        assert_eq!(store.restart(), MemoryStore::default());
        rule(&mut store);
    }
}

fn wait_until_stored(store: &mut impl Subject, number: u64) {
    while !matches!(store.next(), Input::Stored(stored) if stored >= number) {}
}

fn next_loaded(store: &mut impl Subject) -> Loaded {
    loop {
        if let Input::Loaded(loaded) = store.next() {
            return loaded;
        }
    }
}

/// The positions that a load gives, and where the next starts.
fn positions(store: &mut impl Subject, load: Load) -> (Vec<u64>, u64) {
    store.load(load);
    let Loaded { items, next, .. } = next_loaded(store);
    (items.iter().map(|item| item.position).collect(), next)
}

fn keys_of_any_length_are_set_and_removed(store: &mut impl Subject) {
    let long = Vec::from_iter((0..70_000).map(|_| fastrand::u8(..)));
    let put = |key, value| Change::Put { key, value };
    store.store(batch(1, encode([put(b"\0", b"old"), put(b"gone", b"1"), put(&long, b"")])));
    wait_until_stored(store, 1);
    let delete = |key| Change::Delete { key };
    store.store(batch(2, encode([delete(b"\0"), put(b"\0", &long), delete(b"gone"), delete(b"never")])));
    let held = store.restart();
    assert!(held.records().eq(BTreeMap::from([(&b"\0"[..], &long[..]), (&long, b"")])));
}

fn a_load_gives_the_first_unsettled_items_that_fit(store: &mut impl Subject) {
    let message = vec![7; 30_000];
    store.store(batch(1, encode([1, 2, 3, 4, 5, 9].map(|position| push(1, position, &message)))));
    wait_until_stored(store, 1);
    store.store(batch(
        2,
        encode([2..4, 7..8, 10..99].map(|positions| Change::Settle { queue: 1, positions })),
    ));
    // To settle a position before it is used does nothing.
    store.store(batch(3, encode([push(1, 10, &message)])));
    for _ in 0..2 {
        let mut load = |part, max_bytes| positions(store, Load { positions: part, max_bytes, ..load_all(1) });
        assert_eq!(load(0..99, usize::MAX), (vec![1, 4, 5, 9, 10], 99));
        assert_eq!(load(0..99, 90_000), (vec![1, 4, 5], 9));
        assert_eq!(load(2..99, 0), (vec![4], 5));
        assert_eq!(load(5..10, usize::MAX), (vec![5, 9], 10));
        assert_eq!(load(6..9, usize::MAX), (vec![], 9));
        assert_eq!(load(4..4, usize::MAX), (vec![], 4));
        assert_eq!(positions(store, load_all(2)), (vec![], u64::MAX));
        store.restart();
    }
}

fn positions_start_again_after_a_clear(store: &mut impl Subject) {
    store.store(batch(1, encode((0..5).map(|position| push(1, position, b"old")))));
    wait_until_stored(store, 1);
    store.store(batch(2, encode([Change::Clear { queue: 1 }, push(1, 0, b"new"), push(1, 4, b"new")])));
    let loaded = store.restart().load(&load_all(1));
    assert!(
        loaded
            .items
            .iter()
            .map(|item| (item.position, &item.message[..]))
            .eq([(0, &b"new"[..]), (4, b"new")])
    );
}

fn batches_and_loads_take_effect_in_order(store: &mut impl Subject) {
    let (Workload { batches, models }, mut random) = (Workload::new(1, 400), fastrand::Rng::with_seed(1));
    let mut expected = Vec::new();
    for (number, (changes, model)) in (1..).zip(batches.into_iter().zip(&models[1..])) {
        store.store(batch(number, changes));
        if random.bool() {
            let (start, max_bytes) = (random.u64(..number), random.usize(..2_000));
            let load =
                Load { positions: start..start + 200, max_bytes, ..load_all(random.u64(..Workload::QUEUES)) };
            expected.push(model.load(&load));
            store.load(load);
        }
    }
    expected.into_iter().for_each(|expected| assert_eq!(next_loaded(store), expected));
    assert!(Some(&store.restart()) == models.last());
}

fn a_crash_leaves_every_reported_batch_and_a_prefix_of_the_rest(store: &mut impl Subject) {
    let (Workload { batches, models }, mut held) = (Workload::new(2, 240), 0);
    for _ in 0..2 {
        for (number, changes) in (1..=120).zip(&batches[held..]) {
            store.store(batch(number, changes.clone()));
            match number {
                60 => wait_until_stored(store, number),
                90 => store.set_failing(true),
                _ => {}
            }
        }
        let found = store.restart();
        let now = models.iter().position(|model| *model == found).expect("a batch is not whole");
        assert!((held + 60..=held + 120).contains(&now), "it has {now} batches, after {held} and 60 more");
        held = now;
    }
}

fn a_batch_that_cannot_be_written_is_never_given_up<S: Subject>(store: &mut S) {
    store.set_failing(true);
    store.store(batch(1, encode([push(1, 0, b"message")])));
    if S::CAN_FAIL {
        loop {
            match store.next() {
                Input::StoreHealth(Health { writable: false, .. }) => break,
                input => assert!(!matches!(input, Input::Stored(_)), "it cannot have been stored"),
            }
        }
    }
    // The answer either has the message, or has the broker ask again. It never says that the queue is empty.
    let answer = positions(store, load_all(1));
    assert!(answer == (vec![0], u64::MAX) || answer == (vec![], 0), "{answer:?}");
    store.set_failing(false);
    if S::CAN_FAIL {
        wait_until_stored(store, 1);
        while !matches!(store.next(), Input::StoreHealth(Health { writable: true, .. })) {}
    }
    assert_eq!(positions(store, load_all(1)), (vec![0], u64::MAX));
}
