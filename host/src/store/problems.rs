//! What is wrong with a store, for a command that has no log to write it to.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use hikyaku_core::log::Level;

use super::{Error, Folder, Options, Store};
use crate::lock;

#[derive(Clone, Default)]
pub struct Problems(Arc<Mutex<BTreeSet<String>>>);

impl Problems {
    /// Reads the store in a folder, and collects the errors and warnings that it logs, then or later.
    pub fn read_store(&self, folder: Folder) -> Result<Store, Error> {
        let problems = self.clone();
        let log = move |level, line: String| {
            if level <= Level::Warning {
                problems.add(line.trim_start_matches("Store: ").into());
            }
        };
        Store::read(Box::new(folder), Options::new(fastrand::u64(..)), Arc::new(log))
    }

    pub fn add(&self, line: String) {
        lock(&self.0).insert(line);
    }

    pub fn lines(&self) -> Vec<String> {
        lock(&self.0).iter().cloned().collect()
    }

    /// The outcome of a command that has done all that it could.
    pub fn into_outcome(self) -> Result<(), Error> {
        match self.lines().join("\n") {
            lines if lines.is_empty() => Ok(()),
            lines => Err(Error::Command(format!("done, but the store has problems:\n{lines}"))),
        }
    }
}
