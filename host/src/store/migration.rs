//! Copying a whole store between files and a database.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use hikyaku_core::store::{Batch, Change, ChangeWriter, Item, Load, LoadTicket};
use hikyaku_core::{Instant, Message};

use super::clock::Timestamp;
use super::folder::files_of_store;
use super::name::{INCOMPLETE, Name};
use super::problems::Problems;
use super::{Disk, Error, Folder, Source, Store};

const BATCH_BYTES: usize = 1 << 20;
/// How much of the fronts of all queues is in memory at once.
const FRONT_BYTES: usize = 64 << 20;

/// What a store holds, in a form that does not depend on the order in which it was read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    pub records: u64,
    pub messages: u64,
    checksum: u64,
}

impl Totals {
    fn add(&mut self, change: &Change<'_>) {
        let mut bytes = ChangeWriter::default();
        bytes.write(change.clone());
        self.checksum = self.checksum.wrapping_add(crc32fast::hash(&bytes.finish()).into());
        *(if matches!(change, Change::Put { .. }) { &mut self.records } else { &mut self.messages }) += 1;
    }

    /// Reads all of a copy, and fails unless it holds just this.
    pub fn check(self, copy: &mut impl Source) -> Result<(), Error> {
        let found = read_all(copy, |_, _| Ok(()))?;
        if found == self { Ok(()) } else { Err(Error::Command("the copy differs from the store".into())) }
    }
}

/// Reads a whole store as batches of changes. `write` also gets the totals so far.
pub(crate) fn read_all(
    source: &mut impl Source,
    mut write: impl FnMut(Vec<u8>, Totals) -> Result<(), Error>,
) -> Result<Totals, Error> {
    let (mut batch, mut totals, mut outcome) = (ChangeWriter::default(), Totals::default(), Ok(()));
    // The copies of one message stay in one batch, which is what lets a store keep it once.
    let mut add = |changes: &[Change<'_>]| {
        for change in changes {
            totals.add(change);
            batch.write(change.clone());
        }
        if batch.len() >= BATCH_BYTES { write(batch.finish(), totals) } else { Ok(()) }
    };
    source.records(|key, value| {
        if outcome.is_ok() {
            outcome = add(&[Change::Put { key, value }]);
        }
    })?;
    outcome?;

    // The queues are merged in the order in which their messages arrived, so that the copies of one come together.
    let queues = source.queues()?;
    let max_bytes = (FRONT_BYTES / queues.len().max(1)).min(BATCH_BYTES);
    let mut fronts = BTreeMap::<_, Vec<_>>::new();
    let mut advance = |mut cursor: Cursor, fronts: &mut BTreeMap<_, Vec<_>>| {
        if let Some(Item { position, label, message }) = cursor.next(source)? {
            let arrival = Message::decode(&message).map(|message| message.arrival).ok();
            fronts.entry((arrival, message)).or_default().push((cursor, position, label));
        }
        Ok::<_, Error>(())
    };
    for summary in queues {
        let load =
            Load { ticket: LoadTicket::NONE, queue: summary.queue, positions: summary.positions, max_bytes };
        advance(Cursor { load, items: Vec::new().into_iter() }, &mut fronts)?;
    }
    while let Some(((_, message), users)) = fronts.pop_first() {
        let push = |&(ref cursor, position, label): &(Cursor, _, _)| Change::Push {
            queue: cursor.load.queue,
            position,
            label,
            message: &message,
        };
        add(&Vec::from_iter(users.iter().map(push)))?;
        users.into_iter().try_for_each(|(cursor, ..)| advance(cursor, &mut fronts))?;
    }
    write(batch.finish(), totals)?;
    Ok(totals)
}

/// How far a queue has been read.
struct Cursor {
    load: Load,
    items: std::vec::IntoIter<Item>,
}

impl Cursor {
    fn next(&mut self, source: &mut impl Source) -> Result<Option<Item>, Error> {
        while self.items.len() == 0 && !self.load.positions.is_empty() {
            let loaded = source.load(&self.load)?;
            (self.items, self.load.positions.start) = (loaded.items.into_iter(), loaded.next);
        }
        Ok(self.items.next())
    }
}

/// Locks the store in a folder, and reads it without changing it.
pub(crate) fn open_source(folder: &Path, problems: &Problems) -> Result<Store, Error> {
    files_of_store(folder)?.ok_or_else(|| Error::no_store(folder))?;
    problems.read_store(Folder::lock(folder)?)
}

/// Copies a store into a folder that has none. No broker starts on the folder until the copy has been checked,
/// and `confirm` has succeeded.
pub(crate) fn copy_to_files(
    source: &mut impl Source,
    folder: &Path,
    mut progress: impl FnMut(Totals),
    confirm: impl FnOnce() -> Result<(), Error>,
) -> Result<Totals, Error> {
    let (disk, problems) = (Folder::lock(folder)?, Problems::default());
    if disk.list()?.iter().any(|name| name == INCOMPLETE || Name::parse(name).is_some()) {
        return Err(Error::Command(format!("{} already holds a store or a part of one", folder.display())));
    }
    disk.create(INCOMPLETE)?;
    disk.sync()?;
    let (mut store, Timestamp { time, wall }) = (problems.read_store(disk)?, source.stamp());
    let (time, wall) = (Instant::from_millis(time), UNIX_EPOCH + Duration::from_millis(wall));
    store.start_writing()?;
    let totals = read_all(source, |changes, so_far| {
        store.apply(Batch { number: 0, time, awaited: false, changes }, wall);
        store.write()?;
        while store.step() {}
        progress(so_far);
        Ok(())
    })?;
    store.sync()?;
    totals.check(&mut problems.read_store(Folder::unlocked(folder))?)?;
    if let Some(problem) = problems.lines().pop() {
        return Err(io::Error::other(problem).into());
    }
    confirm()?;
    store.files().disk().remove(INCOMPLETE)?;
    store.files().disk().sync()?;
    store.close()?;
    Ok(totals)
}
