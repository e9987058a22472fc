//! The suite of the store's rules, on memory, files and PostgreSQL.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use hikyaku_blackbox::{Link, PATIENCE, Postgres};
use hikyaku_core::Input;
use hikyaku_core::store::suite::{Subject, check};
use hikyaku_core::store::{Batch, Load, MemoryStore};
use hikyaku_host::store::{Options, Store, StoreThread};
use hikyaku_simulator::{Fault, SimDisk};

use crate::driver::{Holder, contents};
use crate::{EXPIRE, LONG_LEASE};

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

struct Database<'a> {
    server: &'a Postgres,
    holder: Option<Holder>,
    link: Link,
    name: String,
}

impl Subject for Database<'_> {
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
        if let Some(holder) = self.holder.take() {
            drop(holder);
            // It could not give its lease up if the link was cut.
            self.server.sql(EXPIRE);
        }
        self.link.mend();
        let lines = format!("{LONG_LEASE}\npersistence_name {}", self.name);
        self.holder.insert(Holder::start(&Postgres::url_through(&[self.link.port]), &lines)).contents()
    }
}

#[test]
fn memory_keeps_the_rules() {
    check(Memory::default);
}

#[test]
fn files_keep_the_rules() {
    check(|| Files(SimDisk::new(1), None));
}

/// The stores all share one database.
#[test]
#[ignore = "needs postgresql"]
fn postgresql_keeps_the_rules() {
    let (server, mut names) = (Postgres::start(""), 0..);
    let mut name = || format!("store{}", names.next().unwrap());
    check(|| Database { server: &server, holder: None, link: Link::to(server.port.number), name: name() });
}
