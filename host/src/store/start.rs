//! Opening the store in a folder, importing Mosquitto's database into a new one, and recovering the broker.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use hikyaku_core::log::Level;
use hikyaku_core::store::Batch;
use hikyaku_core::{Broker, Config, Instant};

use super::folder::{BAD_SECTOR_DELAY, files_of_store};
use super::mosquitto::{self, Summary, Unreadable};
use super::name::{IMPORTING, Name};
use super::{BadSectors, Disk, Error, Folder, Log, Options, Settings, Store};

/// A store, and the broker that it held.
pub struct Opened {
    /// For a [`StoreThread`](super::StoreThread).
    pub store: Store,
    /// As it was when it last ran.
    pub broker: Broker,
    /// The time from which the broker's clock goes on.
    pub now: Instant,
}

/// Locks a store's folder and recovers the broker in it. A first start imports Mosquitto's database.
pub fn open(settings: &Settings, config: Config, seed: u64, log: Log) -> Result<Opened, Error> {
    log(Level::Information, format!("Store: using {}.", settings.folder.display()));
    // This refuses an unfinished backup, before anything is written to it.
    files_of_store(&settings.folder)?;
    let bad_sectors = BadSectors::after(BAD_SECTOR_DELAY);
    let open = || {
        let folder = Folder::lock(&settings.folder)?;
        settings.claim(&folder, &log)?;
        let options = Options::new(fastrand::u64(..)).within_memory(config.limits.memory_limit);
        let (disk, import) = (folder.with_bad_sectors(bad_sectors.clone()), settings.import.as_deref());
        let mut store = open_or_import(disk, options, log.clone(), import, &config)?;
        let now = store.resume_time(SystemTime::now());
        Ok(Opened { broker: store.recover(config.clone(), seed, now)?, store, now })
    };
    loop {
        match open() {
            Err(Error::Io(cause)) if bad_sectors.is_waiting() => {
                log(Level::Error, format!("Store: cannot read {cause}. Trying again."));
                std::thread::sleep(Duration::from_secs(2));
            }
            Err(Error::Io(cause)) => return Err(Error::Unusable(settings.folder.clone(), cause)),
            outcome => return outcome,
        }
    }
}

/// Like [`Store::open`], but a new store begins with what Mosquitto's database holds, if that
/// file is there. An import that is cut short starts afresh the next time.
pub fn open_or_import(
    disk: impl Disk + 'static,
    options: Options,
    log: Log,
    database: Option<&Path>,
    config: &Config,
) -> Result<Store, Error> {
    let names = disk.list()?;
    let own: Vec<_> = names.iter().filter(|name| Name::parse(name).is_some()).collect();
    let was_cut_short = names.iter().any(|name| name == IMPORTING);
    let database = database.filter(|path| path.exists());
    if !was_cut_short && (database.is_none() || !own.is_empty()) {
        return Store::open(disk, options, log);
    }
    let read = |path: &Path| fs::read(path).map_err(|cause| Error::Import(path.into(), cause.to_string()));
    let bytes = database.map(read).transpose()?;
    disk.create(IMPORTING)?;
    own.into_iter().try_for_each(|name| disk.remove(name))?;
    disk.sync()?;
    let mut store = Store::open(disk, options, log)?;
    if let Some((path, bytes)) = database.zip(bytes) {
        import(&mut store, path, &bytes, config)?;
    }
    store.sync()?;
    store.files().disk().remove(IMPORTING)?;
    store.files().disk().sync()?;
    Ok(store)
}

fn import(store: &mut Store, path: &Path, database: &[u8], config: &Config) -> Result<(), Error> {
    const PROGRESS_EVERY: usize = 64;
    let (file, wall) = (path.display(), SystemTime::now());
    store.log(Level::Information, format!("Importing {file}, {} bytes.", database.len()));
    let now = store.resume_time(wall);
    let (mut batches, mut bytes, mut written) = (0, 0, Ok(0));
    let outcome = mosquitto::convert(database, config, now, wall, &mut |changes| {
        (batches, bytes) = (batches + 1, bytes + changes.len());
        if written.is_ok() {
            store.apply(Batch { number: 0, time: now, awaited: false, changes }, wall);
            written = store.write();
            while store.step() {}
        }
        if batches % PROGRESS_EVERY == 0 {
            store.log(Level::Information, format!("Importing {file}: {} MB stored.", bytes / 1_000_000));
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
            store.log(Level::Notice, line);
            if damaged > 0 {
                store.log(Level::Error, format!("{file} is damaged: {damaged} of its chunks are lost."));
            }
        }
        Err(why @ Unreadable::Header) => store.log(Level::Error, format!("{file} is not imported: {why}.")),
        Err(error) => return Err(Error::Import(path.into(), error.to_string())),
    }
    Ok(())
}
