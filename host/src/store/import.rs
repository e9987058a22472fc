//! Beginning a new store with what Mosquitto's database holds.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use hikyaku_core::Config;
use hikyaku_core::log::Level;

use super::clock::Stamp;
use super::journal::Subject;
use super::mosquitto::{self, Summary, Unreadable};
use super::name::Name;
use super::{Disk, Error, Log, Options, Store};

/// Is in the folder while an import is unfinished, so that the next start begins it again.
const IMPORTING: &str = "hikyaku.importing";

impl Store {
    /// Like [`open`](Self::open), but a new store begins with what Mosquitto's database holds, if that
    /// file is there. An import that is cut short starts afresh the next time.
    pub fn open_or_import(
        disk: impl Disk + 'static,
        options: Options,
        log: Log,
        database: Option<&Path>,
        config: &Config,
    ) -> Result<Self, Error> {
        let names = disk.list()?;
        let own: Vec<_> = names.iter().filter(|name| Name::parse(name).is_some()).collect();
        let was_cut_short = names.iter().any(|name| name == IMPORTING);
        let database = database.filter(|path| path.exists());
        if !was_cut_short && (database.is_none() || !own.is_empty()) {
            return Self::open(disk, options, log);
        }
        let read =
            |path: &Path| fs::read(path).map_err(|cause| Error::Import(path.into(), cause.to_string()));
        let bytes = database.map(read).transpose()?;
        disk.create(IMPORTING)?;
        own.into_iter().try_for_each(|name| disk.remove(name))?;
        disk.sync()?;
        let mut store = Self::open(disk, options, log)?;
        if let Some((path, bytes)) = database.zip(bytes) {
            store.import(path, &bytes, config)?;
        }
        store.sync()?;
        store.files.disk.remove(IMPORTING)?;
        store.files.disk.sync()?;
        Ok(store)
    }

    fn import(&mut self, path: &Path, database: &[u8], config: &Config) -> Result<(), Error> {
        const PROGRESS_EVERY: usize = 64;
        let (file, wall) = (path.display(), SystemTime::now());
        self.log(Level::Information, format!("Importing {file}, {} bytes.", database.len()));
        let now = self.resume_time(wall);
        self.journal.stamp = Stamp::new(now, wall);
        let (mut batches, mut bytes, mut written) = (0, 0, Ok(0));
        let outcome = mosquitto::convert(database, config, now, wall, &mut |changes| {
            (batches, bytes) = (batches + 1, bytes + changes.len());
            if written.is_ok() {
                self.record(Subject::Broker, changes.into());
                written = self.write();
                while self.step() {}
            }
            if batches % PROGRESS_EVERY == 0 {
                self.log(Level::Information, format!("Importing {file}: {} MB stored.", bytes / 1_000_000));
            }
        });
        written?;
        match outcome {
            Ok(Summary { sessions, bridges, subscriptions, queued, retained, expired, damaged }) => {
                let line = format!(
                    "Imported {sessions} sessions, {bridges} bridges, {subscriptions} subscriptions, {queued} \
                     queued and {retained} retained messages from {file}, which is left as it was; {expired} \
                     had expired. It holds no shared subscriptions and no wills: clients must make those again."
                );
                self.log(Level::Notice, line);
                if damaged > 0 {
                    self.log(Level::Error, format!("{file} is damaged: {damaged} of its chunks are lost."));
                }
            }
            Err(error @ Unreadable::Header) => {
                self.log(Level::Error, format!("{file} is not imported: {error}."))
            }
            Err(error) => return Err(Error::Import(path.into(), error.to_string())),
        }
        Ok(())
    }
}
