//! Drives a store's thread as the engine would, with no broker.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hikyaku_blackbox::{PATIENCE, eventually};
use hikyaku_core::store::suite::{batch, encode, load_all};
use hikyaku_core::store::{Change, ChangeWriter, MemoryStore};
use hikyaku_core::{Config, Input};
use hikyaku_host::postgres::{Active, Event, Settings, Snapshot, Standby};
use hikyaku_host::store::Source;

/// All that a store holds, as a model. Its summaries must agree with its items.
pub fn contents(store: &mut impl Source) -> MemoryStore {
    let (mut all, mut model) = (ChangeWriter::default(), MemoryStore::default());
    store.records(|key, value| all.write(Change::Put { key, value })).unwrap();
    let summaries = store.queues().unwrap();
    for summary in &summaries {
        for item in store.load(&load_all(summary.queue)).unwrap().items {
            let (queue, position, label) = (summary.queue, item.position, item.label);
            assert!(summary.positions.contains(&position), "{summary:?} does not cover {position}");
            all.write(Change::Push { queue, position, label, message: &item.message });
        }
    }
    model.apply(&all.finish()).unwrap();
    let expected = Vec::from_iter(model.queues().map(|it| (it.queue, it.len, it.bytes)));
    assert_eq!(Vec::from_iter(summaries.iter().map(|it| (it.queue, it.len, it.bytes))), expected);
    model
}

/// The settings for a URL, with more lines of configuration.
pub fn settings(url: &str, more: &str) -> Settings {
    let parsed = hikyaku_host::config::parse(format!("persistence_url {url}\n{more}")).unwrap();
    Settings::new(&parsed.settings.persistence).unwrap()
}

/// One hub's side of a store in PostgreSQL.
pub struct Holder {
    /// This field is dropped first.
    pub active: Option<Box<Active>>,
    standby: Standby,
    settings: Settings,
    lines: Arc<Mutex<String>>,
}

impl Holder {
    /// Starts on a URL, with more lines of configuration. It may be a standby.
    pub fn start(url: &str, more: &str) -> Self {
        let (settings, lines) = (settings(url, more), Arc::new(Mutex::default()));
        let logged: Arc<Mutex<String>> = Arc::clone(&lines);
        let log = Arc::new(move |_, line: String| {
            println!("{line}");
            logged.lock().unwrap().push_str(&line);
        });
        let (standby, first) = Standby::start(settings.clone(), Config::default(), log, || ()).unwrap();
        let active = if let Event::Active(active) = first { Some(active) } else { None };
        Self { active, standby, settings, lines }
    }

    /// Lets go of the store, as a hub does that has lost it, and waits to get it again.
    pub fn take_over(&mut self) {
        self.active = None;
        eventually("the lease", || {
            while let Some(event) = self.standby.next(Duration::ZERO) {
                if let Event::Active(active) = event {
                    self.active = Some(active);
                    return true;
                }
            }
            false
        });
    }

    pub fn active(&self) -> &Active {
        self.active.as_ref().expect("it is a standby")
    }

    pub fn store<'a>(&self, number: u64, changes: impl IntoIterator<Item = Change<'a>>) {
        self.active().store.store(batch(number, encode(changes)));
    }

    /// Stores a batch, and waits until it is reported.
    #[track_caller]
    pub fn commit<'a>(&self, number: u64, changes: impl IntoIterator<Item = Change<'a>>) {
        self.store(number, changes);
        self.wait_for(|input| matches!(input, Input::Stored(stored) if *stored == number));
    }

    pub fn next(&self, timeout: Duration) -> Option<Input<'static>> {
        match self.standby.next(timeout)? {
            Event::Input(input) => Some(input),
            _ => panic!("it is no longer active"),
        }
    }

    /// Waits for an input, and gives all up to that one.
    #[track_caller]
    pub fn wait_for(&self, is_last: impl Fn(&Input<'_>) -> bool) -> Vec<Input<'static>> {
        let (mut inputs, start) = (Vec::new(), Instant::now());
        while !inputs.last().is_some_and(&is_last) {
            inputs.push(self.next(PATIENCE.saturating_sub(start.elapsed())).expect("the store is silent"));
        }
        inputs
    }

    pub fn contents(&self) -> MemoryStore {
        contents(&mut Snapshot::of_complete(&self.settings).unwrap())
    }

    pub fn log(&self) -> String {
        self.lines.lock().unwrap().clone()
    }
}

pub fn is_stored(input: &Input<'_>) -> bool {
    matches!(input, Input::Stored(_))
}

/// Waits until a holder has given the store up, which it must do without reporting any more batches.
#[track_caller]
pub fn expect_deposed(holder: &Holder) {
    eventually("the holder to notice", || {
        let is_over = holder.active().lease.is_over();
        assert!(
            !std::iter::from_fn(|| holder.next(Duration::ZERO)).any(|it| is_stored(&it)),
            "it has committed"
        );
        is_over
    });
}
