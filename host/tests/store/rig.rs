//! What the store's tests share.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

pub use hikyaku_core::store::suite::{Workload, batch, encode, load_all, push};
use hikyaku_core::store::{Change, ChangeWriter, Load, MemoryStore, QueueSummary};
use hikyaku_host::store::{Log, Options, Store};
use hikyaku_simulator::SimDisk;

/// So small that a few dozen batches bring checkpoints, merges and rewrites.
pub const TINY: Options = Options { seed: 1, journal_bytes: 2_000 };

/// What a store has logged.
#[derive(Clone, Default)]
pub struct Lines(Arc<Mutex<Vec<String>>>);

impl Lines {
    pub fn log(&self) -> Log {
        let lines = self.0.clone();
        Arc::new(move |_, line| lines.lock().unwrap().push(line))
    }

    pub fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    pub fn find(&self, part: &str) -> Option<String> {
        self.all().into_iter().find(|line| line.contains(part))
    }

    #[track_caller]
    pub fn expect(&self, part: &str) {
        assert!(self.find(part).is_some(), "no {part:?} in {:#?}", self.all());
    }
}

/// `STORE_SEEDS=500` runs for longer.
pub fn seeds() -> Range<u64> {
    0..std::env::var("STORE_SEEDS").map_or(1, |count| count.parse().unwrap())
}

/// A file or folder in `data`.
pub fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store/data").join(name)
}

/// All that a store holds, as a model. Its summaries must agree with its items.
pub fn contents(store: &mut Store) -> std::io::Result<MemoryStore> {
    let mut all = ChangeWriter::default();
    store.records(|key, value| all.write(Change::Put { key, value }))?;
    for QueueSummary { queue, .. } in store.queues()? {
        for item in store.load(&load_all(queue))?.items {
            all.write(Change::Push {
                queue,
                position: item.position,
                label: item.label,
                message: &item.message,
            });
        }
    }
    let mut model = MemoryStore::default();
    model.apply(&all.finish()).unwrap();
    assert_eq!(store.queues()?, model.queues().collect::<Vec<_>>());
    Ok(model)
}

/// A store on a simulated disk, beside its model.
pub struct Rig {
    pub disk: SimDisk,
    pub store: Store,
    pub model: MemoryStore,
    pub lines: Lines,
    options: Options,
    batches: u64,
}

impl Rig {
    pub fn new(journal_bytes: u64) -> Self {
        Self::with(Options { seed: 1, journal_bytes })
    }

    pub fn with(options: Options) -> Self {
        Self::on(SimDisk::new(1), options)
    }

    pub fn on(disk: SimDisk, options: Options) -> Self {
        let lines = Lines::default();
        let store = Store::open(disk.clone(), options, lines.log()).unwrap();
        Self { disk, store, model: MemoryStore::default(), lines, options, batches: 0 }
    }

    pub fn apply<'a>(&mut self, changes: impl IntoIterator<Item = Change<'a>>) {
        let changes = encode(changes);
        self.model.apply(&changes).unwrap();
        self.batches += 1;
        self.store.apply(batch(self.batches, changes), SystemTime::UNIX_EPOCH);
    }

    /// Applies a batch, syncs it, and does all the work that follows.
    #[track_caller]
    pub fn commit<'a>(&mut self, changes: impl IntoIterator<Item = Change<'a>>) {
        self.apply(changes);
        assert_eq!(self.store.sync().unwrap(), self.batches);
        self.compact();
    }

    pub fn compact(&mut self) {
        while self.store.step() {}
        self.store.sync().unwrap();
        while self.store.step() {}
    }

    pub fn cut_power(&mut self) {
        self.disk.cut_power();
        self.restart();
    }

    /// As after a kill.
    pub fn restart(&mut self) {
        self.store = Store::open(self.disk.clone(), self.options, self.lines.log()).unwrap();
    }

    #[track_caller]
    pub fn check(&mut self) {
        assert!(contents(&mut self.store).unwrap() == self.model, "the store differs from its model");
    }

    /// Loads and settles all that these queues hold, a load for each in turn, and returns the bytes read.
    pub fn drain(&mut self, queues: Range<u64>, max_bytes: usize) -> u64 {
        let (before, mut has_more) = (self.disk.usage().read, true);
        while std::mem::take(&mut has_more) {
            for queue in queues.clone() {
                let load = Load { max_bytes, ..load_all(queue) };
                let loaded = self.store.load(&load).unwrap();
                assert!(loaded == self.model.load(&load), "a load of queue {queue} differs from the model's");
                self.commit([Change::Settle { queue, positions: 0..loaded.next }]);
                has_more |= loaded.next < u64::MAX;
            }
        }
        self.disk.usage().read - before
    }

    /// The sizes of the files whose names end so.
    pub fn sizes(&self, ending: &str) -> Vec<usize> {
        let files = self.disk.files().into_iter();
        files.filter(|(name, _)| name.ends_with(ending)).map(|(_, bytes)| bytes.len()).collect()
    }
}
