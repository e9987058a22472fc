//! The store's files: which there are, how large they are, and which are damaged or no longer needed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use hikyaku_core::log::Level;

use super::disk::Disk;
use super::frame::{Header, Reader, Writer};
use super::name::{DAMAGED, Kind, Name, UNFINISHED};
use crate::lock;

/// Takes the store's log lines.
pub type Log = Arc<dyn Fn(Level, String) + Send + Sync>;

/// The files that a backup has yet to open, with the lengths that it needs. They are not deleted until then.
pub type Pinned = Arc<Mutex<BTreeMap<Name, u64>>>;

/// The last journal with a torn end is kept under this name. Every power cut may make one, so only one is kept.
const LAST_TORN: &str = "last-torn.journal.damaged";

pub struct Files {
    disk: Box<dyn Disk>,
    log: Log,
    random: fastrand::Rng,
    /// The files in use.
    sizes: BTreeMap<Name, u64>,
    /// Files that are no longer in use, and have yet to be deleted or set aside. Journals sort first.
    obsolete: BTreeSet<Name>,
    /// One for each backup that is under way.
    pins: Vec<Weak<Mutex<BTreeMap<Name, u64>>>>,
    /// Files that will be set aside, and not deleted, once they are obsolete.
    damaged: BTreeSet<Name>,
    /// A journal whose end was being written when the broker stopped.
    torn: Option<Name>,
    /// Whether the folder or one of its tables was missing at the last check.
    is_incomplete: bool,
}

impl Files {
    pub fn new(disk: Box<dyn Disk>, log: Log) -> Self {
        let (random, (sizes, obsolete, pins, damaged)) = (fastrand::Rng::with_seed(0), Default::default());
        Self { disk, log, random, sizes, obsolete, pins, damaged, torn: None, is_incomplete: false }
    }

    /// Finds the store's files on the disk, and returns their names in order.
    pub fn scan(&mut self) -> io::Result<Vec<Name>> {
        for name in self.disk.list()?.iter().filter_map(|name| Name::parse(name)) {
            self.sizes.insert(name, self.disk.size(&name.to_string())?);
        }
        Ok(self.sizes.keys().copied().collect())
    }

    pub fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    pub fn random(&mut self) -> &mut fastrand::Rng {
        &mut self.random
    }

    pub fn log(&self, level: Level, line: String) {
        (self.log)(level, line);
    }

    /// The names and sizes of one kind, oldest first.
    pub fn of(&self, kind: Kind) -> impl DoubleEndedIterator<Item = (Name, u64)> + Clone {
        let kind = Name::new(kind, 0, 0)..Name::new(kind, u64::MAX, 0);
        self.sizes.range(kind).map(|(&name, &size)| (name, size))
    }

    pub fn newest(&self, kind: Kind) -> Option<Name> {
        self.of(kind).next_back().map(|(name, _)| name)
    }

    /// The number of the newest file of a kind, or 0.
    pub fn last_number(&self, kind: Kind) -> u64 {
        self.newest(kind).map_or(0, |name| name.number)
    }

    /// The size of a file, if it is in use.
    pub fn size(&self, name: Name) -> Option<u64> {
        self.sizes.get(&name).copied()
    }

    pub fn count(&self) -> usize {
        self.sizes.len()
    }

    pub fn total_bytes(&self) -> u64 {
        self.sizes.values().sum()
    }

    pub fn read(&self, name: Name) -> io::Result<Reader> {
        Reader::open(&*self.disk, name)
    }

    /// Whether this error means that a file no longer exists. A file is not found either while the whole folder
    /// is renamed or unmounted, and then nothing is lost yet.
    pub fn has_gone(&self, name: Name, error: &io::Error) -> bool {
        let is_only_this = |listed: Vec<String>| {
            let names: Vec<_> = listed.iter().filter_map(|name| Name::parse(name)).collect();
            !names.contains(&name) && names.iter().any(|other| self.sizes.contains_key(other))
        };
        error.kind() == io::ErrorKind::NotFound && self.disk.list().is_ok_and(is_only_this)
    }

    /// Fails unless the next start would find what was written. The system lets a file be written and synced
    /// long after it has been deleted, moved away or replaced by a copy.
    pub fn verify(&self, writer: &Writer) -> io::Result<()> {
        match self.size_on_disk(writer.name())? == writer.len() {
            true => Ok(()),
            false => Err(io::Error::other(format!("{} has been changed by another program", writer.name()))),
        }
    }

    /// Fails unless the folder is still this store's, and still has the tables that a new journal depends on.
    pub fn verify_folder(&mut self) -> io::Result<()> {
        self.of(Kind::Table).try_for_each(|(name, _)| self.size_on_disk(name).map(drop))?;
        if !self.disk.is_locked() {
            // If another broker has started in the folder meanwhile, it has deleted this journal.
            self.newest(Kind::Journal).map(|name| self.size_on_disk(name)).transpose()?;
            self.disk.lock_again()?;
        }
        Ok(())
    }

    /// Verifies the folder for [`is_incomplete`](Self::is_incomplete), and logs the first failure of a series.
    pub fn check_folder(&mut self) {
        let outcome = self.verify_folder();
        if let (Err(error), false) = (&outcome, self.is_incomplete) {
            self.log(Level::Error, format!("Store: {error}."));
        }
        self.is_incomplete = outcome.is_err();
    }

    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    fn size_on_disk(&self, name: Name) -> io::Result<u64> {
        self.disk.size(&name.to_string()).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io::Error::other(format!(
                "{name} has been deleted or moved: put it back, or restart the broker to go on without it"
            )),
            _ => error,
        })
    }

    /// A name with a salt that no other file has. A repaired table has the numbers of the one that it replaces,
    /// and with the same salt it would be set aside in that one's place.
    pub fn new_name(&mut self, kind: Kind, number: u64) -> Name {
        loop {
            let salt = self.random.u32(..);
            if self.sizes.keys().chain(&self.obsolete).all(|name| name.salt != salt) {
                return Name::new(kind, number, salt);
            }
        }
    }

    /// Makes a file with its first frames. It gets its real name only when all of them are synced.
    pub fn create(
        &mut self,
        name: Name,
        header: Header,
        fill: impl FnOnce(&mut Writer),
    ) -> io::Result<Writer> {
        let mut writer = Writer::create(&*self.disk, name, header)?;
        fill(&mut writer);
        writer.end_page();
        let made = writer.write().and_then(|()| writer.sync()).and_then(|()| self.publish(&writer));
        made.map(|()| writer).inspect_err(|_| self.abandon(name))
    }

    /// Gives a synced file its real name.
    pub fn publish(&mut self, writer: &Writer) -> io::Result<()> {
        self.disk.rename(&writer.name().with(UNFINISHED), &writer.name().to_string())?;
        self.disk.sync()?;
        self.verify(writer)?;
        self.sizes.insert(writer.name(), writer.len());
        Ok(())
    }

    /// Writes the new frames of a file that has its real name.
    pub fn append(&mut self, writer: &mut Writer) -> io::Result<()> {
        self.sizes.insert(writer.name(), writer.len());
        writer.write()
    }

    /// Deletes a file that could not be finished. If that fails, it does no harm and goes at the next start.
    pub fn abandon(&self, name: Name) {
        for name in [name.with(UNFINISHED), name.to_string()] {
            let _ = self.disk.remove(&name);
        }
    }

    /// Deletes the files that were still being made when the broker stopped.
    pub fn remove_unfinished(&self) -> io::Result<()> {
        let is_unfinished = |name: &&String| name.strip_suffix(UNFINISHED).and_then(Name::parse).is_some();
        self.disk.list()?.iter().filter(is_unfinished).try_for_each(|name| self.disk.remove(name))
    }

    pub fn mark_obsolete(&mut self, name: Name) {
        self.obsolete.extend(self.sizes.remove(&name).map(|_| name));
    }

    /// Marks as obsolete the journals that a table covers, and the tables that a wider one covers.
    pub fn mark_covered_obsolete(&mut self) {
        let covers = |table: Name, name: Name| match name.kind {
            Kind::Journal => name.number <= table.number,
            Kind::Table if (table.first, table.number) == (name.first, name.number) => false,
            Kind::Table => table.first <= name.first && name.number <= table.number,
            Kind::Spill => false,
        };
        let is_covered = |name: &Name| self.of(Kind::Table).any(|(table, _)| covers(table, *name));
        let covered: Vec<_> = self.sizes.keys().copied().filter(is_covered).collect();
        covered.into_iter().for_each(|name| self.mark_obsolete(name));
    }

    /// Keeps the files that are in use now from being deleted.
    pub fn pin(&mut self) -> Pinned {
        let pinned = Arc::new(Mutex::new(self.sizes.clone()));
        self.pins.retain(|pins| pins.strong_count() > 0);
        self.pins.push(Arc::downgrade(&pinned));
        pinned
    }

    pub fn unpin_all(&mut self) {
        self.pins.clear();
    }

    /// Whether there is an obsolete file that can be deleted now.
    pub fn has_obsolete(&self) -> bool {
        self.next_obsolete().is_some()
    }

    fn next_obsolete(&self) -> Option<Name> {
        let is_pinned =
            |name| self.pins.iter().filter_map(Weak::upgrade).any(|it| lock(&it).contains_key(name));
        self.obsolete.iter().find(|name| !is_pinned(*name)).copied()
    }

    /// Deletes or sets aside one obsolete file, and says whether there was one.
    pub fn remove_obsolete(&mut self) -> io::Result<bool> {
        let Some(name) = self.next_obsolete() else { return Ok(false) };
        let outcome = if self.is_damaged(name) {
            // If a power cut undid the renaming, the index would be rebuilt again and more messages repeated.
            let renamed = self.disk.rename(&name.to_string(), &name.with(DAMAGED));
            let line = format!("Store: {name} is set aside as {name}{DAMAGED}.");
            renamed.and_then(|()| self.disk.sync()).inspect(|()| self.log(Level::Warning, line))
        } else if self.torn == Some(name) {
            self.disk.rename(&name.to_string(), LAST_TORN)
        } else {
            self.disk.remove(&name.to_string())
        };
        outcome.or_else(|error| if self.has_gone(name, &error) { Ok(()) } else { Err(error) })?;
        self.damaged.remove(&name);
        self.obsolete.remove(&name);
        Ok(true)
    }

    pub fn damaged(&self) -> impl Iterator<Item = Name> {
        self.damaged.iter().copied()
    }

    pub fn is_damaged(&self, name: Name) -> bool {
        self.damaged.contains(&name)
    }

    pub fn mark_damaged(&mut self, name: Name) {
        self.damaged.insert(name);
    }

    /// A spill file that is missing has been reported as damaged, but there is nothing to set aside.
    pub fn forget_missing_spill_files(&mut self) {
        self.damaged.retain(|name| name.kind != Kind::Spill || self.sizes.contains_key(name));
    }

    /// Marks a file as damaged, and logs what is wrong with it.
    pub fn report_damage(&mut self, name: Name, what: impl Display) {
        self.mark_damaged(name);
        self.log(Level::Error, format!("Store: {name} is damaged: {what}."));
    }

    /// Reports a part of a file that holds no good frame.
    pub fn report_gap(&mut self, name: Name, gap: &Range<u64>) {
        let (len, start) = (gap.end - gap.start, gap.start);
        self.report_damage(name, format_args!("the records in {len} bytes at offset {start} are lost"));
    }

    /// Reports a journal whose last bytes were never synced, and cannot be read.
    pub fn report_torn(&mut self, name: Name, lost: u64) {
        self.torn = Some(name);
        let line = format!(
            "Store: {name} is damaged at its end, as a write is by a crash or a power cut: {lost} bytes are lost. \
             The file is set aside as {LAST_TORN}."
        );
        self.log(Level::Warning, line);
    }
}
