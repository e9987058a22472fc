//! From a folder to a running broker's state.

use std::io;
use std::time::SystemTime;

use hikyaku_core::log::Level;
use hikyaku_core::store::QueueSummary;
use hikyaku_core::{Broker, Config, Instant, Recovery};

use super::{Error, Folder, Log, Options, Settings, Store};

/// A store, and the broker that it held.
pub struct Opened {
    /// For a [`StoreThread`](super::StoreThread).
    pub store: Store,
    /// As it was when it last ran.
    pub broker: Broker,
    /// Where the broker's clock goes on.
    pub now: Instant,
}

/// Locks a store's folder and recovers the broker in it. A first start imports Mosquitto's database.
pub fn open(settings: &Settings, config: Config, seed: u64, log: Log) -> Result<Opened, Error> {
    let open = || {
        let (folder, options) = (Folder::lock(&settings.folder)?, Options::new(fastrand::u64(..)));
        let mut store = Store::open_or_import(folder, options, log, settings.import.as_deref(), &config)?;
        let now = store.resume_time(SystemTime::now());
        Ok(Opened { broker: store.recover(config, seed, now)?, store, now })
    };
    open().map_err(|error| match error {
        Error::Io(cause) => Error::Unusable(settings.folder.clone(), cause),
        other => other,
    })
}

impl Store {
    /// Makes the broker whose state this store holds.
    pub fn recover(&mut self, config: Config, seed: u64, now: Instant) -> io::Result<Broker> {
        let (queues, mut unreadable) = (self.queues()?, 0);
        let mut recovery = Recovery::new(config, seed, now, self.health());
        self.records(|key, value| unreadable += u64::from(recovery.record(key, value).is_err()))?;
        // Damage can bring back the messages of a queue that has gone, so nobody else may get its number.
        if queues.last().map_or(0, |last| last.queue) < self.queues.highest {
            recovery.queue(QueueSummary { queue: self.queues.highest, positions: 0..0, len: 0, bytes: 0 });
        }
        queues.into_iter().for_each(|queue| recovery.queue(queue));
        if unreadable > 0 {
            self.log(Level::Error, format!("Store: {unreadable} records make no sense, and are ignored."));
        }
        self.repair();
        Ok(recovery.finish())
    }
}
