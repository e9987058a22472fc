//! `hikyaku store` for a store in a database.
//!
//! A command that only reads works on a snapshot, so it may run beside a hub. One that writes takes the lease, as a
//! hub would.

use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use hikyaku_core::store::{Change, ChangeWriter, Load, Loaded, QueueSummary};

use super::connection::Connection;
use super::lease::{Holder, Lease};
use super::read::{self, StoreRow, Survey};
use super::writer::{Clock, Writer};
use super::{Error, Settings, schema};
use crate::store::migration::{self, Totals};
use crate::store::{self, Command, Log, Problems, Source, Timestamp, command};

type Result<T> = std::result::Result<T, store::Error>;

impl Settings {
    /// Runs a command on this store.
    pub(crate) fn run(&self, command: Command, out: &mut dyn Write) -> Result<()> {
        let (mut snapshot, mut out) = (Snapshot::of_complete(self)?, BufWriter::new(out));
        match command {
            Command::Inspect { json: true } => command::list_as_json(&mut snapshot, &mut out)?,
            Command::Inspect { json: false } => {
                writeln!(out, "Store {self}")?;
                let holder = Lease::holder_name(&snapshot.connection, self)?;
                writeln!(out, "Lease: {}", holder.as_deref().unwrap_or("free"))?;
                writeln!(out, "Commits: {}", snapshot.row.last_commit)?;
                command::list(&mut snapshot, &mut out)?;
            }
            Command::Export { queue } => command::export(&mut snapshot, &queue, &mut out)?,
            Command::Purge { queue } => {
                let mut writer = self.claim()?;
                snapshot = Snapshot::of_complete(self)?;
                let purge = command::plan_purge(&mut snapshot, &queue)?;
                commit(&mut writer, &purge.changes, None)?;
                purge.describe(&mut out)?;
            }
        }
        out.flush()?;
        snapshot.problems.into_outcome()
    }

    /// Copies the store in a folder into this one, which must be empty, or hold an unfinished copy.
    pub(crate) fn migrate_from(
        &self,
        folder: &Path,
        mut progress: impl FnMut(Totals),
    ) -> Result<(Totals, Problems)> {
        let problems = Problems::default();
        let mut source = migration::open_source(folder, &problems)?;
        let mut writer = self.claim()?;
        let (mut old, mut clear) = (Snapshot::of(self)?, ChangeWriter::default());
        old.records(|key, _| clear.write(Change::Delete { key }))?;
        old.queues()?.iter().for_each(|summary| clear.write(Change::Clear { queue: summary.queue }));
        drop(old);
        if !clear.is_empty() && !writer.is_incomplete {
            return Err(store::Error::Command(format!(
                "the store {self} is not empty: use another persistence_name"
            )));
        }
        writer.is_incomplete = true;
        commit(&mut writer, &clear.finish(), None)?;
        let totals = migration::read_all(&mut source, |changes, so_far| {
            progress(so_far);
            commit(&mut writer, &changes, None)
        })?;
        totals.check(&mut Snapshot::of(self)?)?;
        writer.is_incomplete = false;
        let clock = (source.resume_time(std::time::SystemTime::now()), Instant::now());
        commit(&mut writer, &[], Some(clock))?;
        Ok((totals, problems))
    }

    /// Copies this store into a folder that has none.
    pub(crate) fn migrate_to(
        &self,
        folder: &Path,
        progress: impl FnMut(Totals),
    ) -> Result<(Totals, Problems)> {
        Snapshot::of_complete(self)?;
        let mut writer = self.claim()?;
        let mut source = Snapshot::of_complete(self)?;
        let totals = migration::copy_to_files(&mut source, folder, progress, || {
            // This fails if a hub has taken the store meanwhile, and so has made the copy out of date.
            commit(&mut writer, &[], None)
        })?;
        Ok((totals, source.problems))
    }

    /// Takes the lease, which keeps the hubs away until the writer is dropped.
    fn claim(&self) -> Result<Writer> {
        let (connection, log): (_, Log) = (Connection::open(self, "lease", None)?, Arc::new(|_, _| ()));
        schema::prepare(&connection, self)?;
        let holder = Lease::holder_name(&connection, self)?.unwrap_or("a hub".into());
        let Some(lease) = Lease::take(&mut Some(connection), self, Holder::new()?, &log)? else {
            return Err(store::Error::Command(format!(
                "the store {self} is in use by {holder}: stop its hubs first"
            )));
        };
        Ok(Writer::claim(self, lease, |_| (), |(), _, _| ())?.0)
    }
}

/// Commits a batch, and deletes the runs that it settles.
fn commit(writer: &mut Writer, changes: &[u8], clock: Option<Clock>) -> Result<()> {
    writer.begin([changes], clock);
    writer.commit()?;
    while writer.has_work() {
        writer.begin([], None);
        writer.commit()?;
    }
    Ok(())
}

/// A store as it was at one moment.
pub struct Snapshot {
    connection: Connection,
    row: StoreRow,
    survey: Survey,
    problems: Problems,
}

impl Snapshot {
    fn of(settings: &Settings) -> Result<Self> {
        let connection = Connection::open(settings, "command", None)?;
        read::begin_snapshot(&connection)?;
        let row =
            if schema::exists(&connection)? { StoreRow::read(&connection, &settings.name)? } else { None };
        let row = row.ok_or_else(|| store::Error::Command(format!("there is no store {settings}")))?;
        let survey = Survey::read(&connection, row.id)?;
        Ok(Self { connection, row, survey, problems: Problems::default() })
    }

    /// The store as it is now.
    pub fn of_complete(settings: &Settings) -> Result<Self> {
        let snapshot = Self::of(settings)?;
        if snapshot.row.is_incomplete { Err(Error::Incomplete.into()) } else { Ok(snapshot) }
    }
}

impl Source for Snapshot {
    fn records(&mut self, each: impl FnMut(&[u8], &[u8])) -> Result<()> {
        Ok(read::records(&self.connection, self.row.id, each)?)
    }

    fn queues(&mut self) -> Result<Vec<QueueSummary>> {
        Ok(self.survey.summaries.clone())
    }

    fn load(&mut self, load: &Load) -> Result<Loaded> {
        Ok(read::load(&self.connection, self.row.id, &self.survey.queues, load)?)
    }

    fn stamp(&self) -> Timestamp {
        self.row.stamp
    }

    fn report(&self, problem: String) {
        self.problems.add(problem);
    }
}
