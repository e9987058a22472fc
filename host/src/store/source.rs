//! What the `store` commands need of a store, whether it is in files or in a database.

use hikyaku_core::log::Level;
use hikyaku_core::store::{Item, Load, LoadTicket, Loaded, QueueSummary};

use super::clock::Timestamp;
use super::queues::ALL;
use super::{Error, Store};

/// A store that does not change while it is read.
pub trait Source {
    /// Reads every key with its value.
    fn records(&mut self, each: impl FnMut(&[u8], &[u8])) -> Result<(), Error>;

    /// Every queue that holds something.
    fn queues(&mut self) -> Result<Vec<QueueSummary>, Error>;

    /// Answers a load.
    fn load(&mut self, load: &Load) -> Result<Loaded, Error>;

    /// The two clocks at the last batch.
    fn stamp(&self) -> Timestamp;

    /// Notes something that is wrong with it, to be shown when the command ends.
    fn report(&self, problem: String);

    /// Reads a whole queue, oldest first, a megabyte at a time.
    fn items(
        &mut self,
        queue: u64,
        mut each: impl FnMut(&Self, Item) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut load = Load { ticket: LoadTicket::NONE, queue, positions: ALL, max_bytes: 1 << 20 };
        while !load.positions.is_empty() {
            let Loaded { items, next, .. } = self.load(&load)?;
            items.into_iter().try_for_each(|item| each(self, item))?;
            load.positions.start = next;
        }
        Ok(())
    }
}

impl Source for Store {
    fn records(&mut self, each: impl FnMut(&[u8], &[u8])) -> Result<(), Error> {
        Ok(Store::records(self, each)?)
    }

    fn queues(&mut self) -> Result<Vec<QueueSummary>, Error> {
        Ok(Store::queues(self)?)
    }

    fn load(&mut self, load: &Load) -> Result<Loaded, Error> {
        Ok(Store::load(self, load)?)
    }

    fn stamp(&self) -> Timestamp {
        Store::stamp(self)
    }

    fn report(&self, problem: String) {
        self.log(Level::Error, problem);
    }
}
