//! A folder on the real disk.

use std::fs::{self, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::disk::{Disk, File};
use super::error::Error;
use super::name::{INCOMPLETE, Name};
use super::sectors::BadSectors;

pub const LOCK: &str = "hikyaku.lock";
/// How long a part of a file must stay unreadable before its records count as lost.
pub const BAD_SECTOR_DELAY: Duration = Duration::from_secs(60);

/// The folder of one store.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    lock: Option<fs::File>,
    bad_sectors: BadSectors,
}

impl Folder {
    /// Makes the folder if it is missing, private to this user, and keeps every other process out.
    pub fn lock(path: &Path) -> Result<Self, Error> {
        let unusable = |cause| Error::Unusable(path.into(), cause);
        make_folder(path).map_err(unusable)?;
        let mut folder = Self { bad_sectors: BadSectors::after(BAD_SECTOR_DELAY), ..Self::unlocked(path) };
        folder.lock_again().map_err(|cause| match cause.kind() {
            io::ErrorKind::WouldBlock => Error::Locked(path.into()),
            _ => unusable(cause),
        })?;
        Ok(folder)
    }

    /// For reading only: it makes nothing and takes no lock. A sector that cannot be read is skipped at once,
    /// which is safe because nothing is deleted.
    pub(super) fn unlocked(path: &Path) -> Self {
        Self { path: path.into(), lock: None, bad_sectors: BadSectors::after(Duration::ZERO) }
    }

    /// Goes on with a record of read errors that an earlier attempt to open the store has begun.
    pub(super) fn with_bad_sectors(self, bad_sectors: BadSectors) -> Self {
        Self { bad_sectors, ..self }
    }

    /// The path of a file that is about to be made, renamed or deleted.
    fn to_change(&self, name: &str) -> io::Result<PathBuf> {
        let lost =
            || io::Error::other(format!("{} has been deleted or replaced", self.path.join(LOCK).display()));
        self.is_locked().then(|| self.path.join(name)).ok_or_else(lost)
    }

    /// Keeps brokers out of a folder until the result is dropped, and makes no file there. A folder that has no
    /// lock's file has never had a broker.
    pub(super) fn lock_shared(path: &Path) -> Result<Option<fs::File>, Error> {
        let lock = match fs::File::open(path.join(LOCK)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(|cause| Error::Unusable(path.into(), cause))?,
        };
        match lock.try_lock_shared() {
            Ok(()) => Ok(Some(lock)),
            Err(TryLockError::WouldBlock) => Err(Error::Locked(path.into())),
            Err(TryLockError::Error(cause)) => Err(Error::Unusable(path.into(), cause)),
        }
    }

    /// Whether a broker has the folder now.
    pub(super) fn is_in_use(path: &Path) -> bool {
        matches!(Self::lock_shared(path), Err(Error::Locked(_)))
    }
}

/// The names of all the files in a folder, if it holds a store. An unfinished backup is an error.
pub fn files_of_store(folder: &Path) -> Result<Option<Vec<String>>, Error> {
    let names = match Folder::unlocked(folder).list() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        listed => listed.map_err(|cause| Error::Unusable(folder.into(), cause))?,
    };
    if names.iter().any(|name| name == INCOMPLETE) {
        return Err(Error::IncompleteBackup(folder.into()));
    }
    Ok(names.iter().any(|name| Name::parse(name).is_some()).then_some(names))
}

/// A new folder survives a power cut only once its parent has been synced.
fn make_folder(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    fs::DirBuilder::new().mode(0o700).recursive(true).create(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync_folder)
}

pub fn sync_folder(path: &Path) -> io::Result<()> {
    fs::File::open(path)?.sync_all()
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(0o600).write(true).create(true);
    options
}

impl Disk for Folder {
    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        Ok(Box::new(private_file().truncate(true).open(self.to_change(name)?)?))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        let (file, path) = (fs::File::open(self.path.join(name))?, self.path.clone());
        Ok(self.bad_sectors.watch(name, Box::new(file), move || sync_folder(&path).is_ok()))
    }

    fn reopen(&self, name: &str) -> io::Result<Box<dyn File>> {
        Ok(Box::new(OpenOptions::new().append(true).open(self.path.join(name))?))
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        Ok(fs::metadata(self.path.join(name))?.len())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.to_change(from)?, self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        // The system frees a deleted file when it is last closed, which takes tens of milliseconds for a large one.
        // Another thread does that, so that the next sync does not wait for it.
        const LARGE: u64 = 24 << 20;
        let path = self.to_change(name)?;
        let large =
            fs::File::open(&path).ok().filter(|file| file.metadata().is_ok_and(|it| it.len() > LARGE));
        fs::remove_file(path)?;
        if let Some(file) = large {
            // If no thread can be started, the file is closed here.
            std::thread::Builder::new().name("store-close".into()).spawn(move || drop(file)).ok();
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        sync_folder(&self.path)
    }

    fn free_bytes(&self) -> io::Result<u64> {
        Ok(rustix::fs::statvfs(&self.path).map(|stats| stats.f_bavail * stats.f_frsize)?)
    }

    fn page_bytes(&self) -> u64 {
        4096
    }

    fn is_locked(&self) -> bool {
        let identity = |file: io::Result<fs::Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        let held = self.lock.as_ref().and_then(|lock| identity(lock.metadata()));
        held.is_some() && held == identity(fs::metadata(self.path.join(LOCK)))
    }

    fn lock_again(&mut self) -> io::Result<()> {
        let lock = private_file().truncate(false).open(self.path.join(LOCK))?;
        lock.try_lock()?;
        self.lock = Some(lock);
        Ok(())
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.sync_data()
    }
}
