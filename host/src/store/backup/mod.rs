//! Backing up the store's files. A [`Snapshot`] reads them, and a [`Backup`] writes the copy.
//!
//! The two may be in different processes, because a broker often has no right to write where its operator wants the
//! copy.

mod snapshot;

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use hikyaku_core::log::Escaped;
use hikyaku_core::store::{Change, ChangeWriter};

pub use self::snapshot::{Manifest, Snapshot};
use super::folder::{LOCK, sync_folder};
use super::name::{INCOMPLETE, Name};
use super::problems::Problems;
use super::{Error, Folder, is_void_after_restore};

/// The copy is synced this often, so that a broker on the same disk never has much of it ahead of its own syncs.
const SYNC_BYTES: usize = 4 << 20;

/// A backup that is being written. No broker starts on it until it is finished, and dropping it deletes it.
pub struct Backup {
    folder: PathBuf,
    /// Whether the folder was made for this backup.
    is_new: bool,
    /// The file that is being written.
    current: Option<(String, File)>,
    unsynced_bytes: usize,
}

impl Backup {
    /// Begins a backup in a folder that is new or empty.
    pub fn begin(folder: &Path) -> Result<Self, Error> {
        let cannot = |cause| cannot_write(folder, cause);
        let is_new = match DirBuilder::new().mode(0o700).create(folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => false,
            made => made.map(|()| true).map_err(cannot)?,
        };
        let entries = fs::read_dir(folder).map_err(cannot)?.map(|entry| Ok(entry?.file_name()));
        let names = entries.collect::<io::Result<Vec<_>>>().map_err(cannot)?;
        let refuse = |what| Err(Error::Command(format!("{} {what}", folder.display())));
        if names.iter().any(|name| name == INCOMPLETE) {
            return refuse("holds an unfinished backup: delete it, unless that backup is still running");
        } else if names.iter().any(|name| name.to_str().and_then(Name::parse).is_some()) {
            return refuse("already holds a store: name a new folder");
        } else if !names.is_empty() {
            return refuse("is not empty: name a new folder");
        }
        fs::set_permissions(folder, Permissions::from_mode(0o700)).map_err(cannot)?;
        create(&folder.join(INCOMPLETE)).map_err(cannot)?;
        let backup = Self { folder: folder.into(), is_new, current: None, unsynced_bytes: 0 };
        sync_folder(folder).and_then(|()| sync_folder(&folder.join(".."))).map_err(cannot)?;
        Ok(backup)
    }

    /// Adds a piece of a file, as [`Snapshot::read`] gives it.
    pub fn write(&mut self, name: &str, piece: &[u8]) -> Result<(), Error> {
        if Name::parse(name).is_none() {
            return Err(Error::Command(format!("{} is not the name of a store's file", Escaped(name))));
        }
        self.append(name, piece).map_err(|cause| cannot_write(&self.folder, cause))
    }

    fn append(&mut self, name: &str, piece: &[u8]) -> io::Result<()> {
        if self.unsynced_bytes >= SYNC_BYTES || self.current.as_ref().is_some_and(|(open, _)| open != name) {
            self.sync()?;
        }
        let (_, file) = match &mut self.current {
            Some(current) if current.0 == name => current,
            other => other.insert((name.into(), create(&self.folder.join(name))?)),
        };
        self.unsynced_bytes += piece.len();
        file.write_all(piece)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.unsynced_bytes = 0;
        self.current.iter().try_for_each(|(_, file)| file.sync_data())
    }

    /// Reads the whole copy to check it, and makes it a store that a broker can start on. If the store was damaged,
    /// the copy is finished all the same, and the error lists the damage.
    pub fn finish(mut self, manifest: Manifest) -> Result<(), Error> {
        let problems = Problems::default();
        self.try_finish(manifest, &problems).map_err(|error| match error {
            Error::Io(cause) | Error::Unusable(_, cause) => cannot_write(&self.folder, cause),
            other => other,
        })?;
        problems.into_outcome()
    }

    fn try_finish(
        &mut self,
        Manifest { owner: (user, group), .. }: Manifest,
        problems: &Problems,
    ) -> Result<(), Error> {
        self.sync()?;
        let mut store = problems.read_store(Folder::lock(&self.folder)?)?;
        store.read_all_runs()?;
        let mut changes = ChangeWriter::default();
        store.records(|key, value| {
            if is_void_after_restore(key, value) {
                changes.write(Change::Delete { key });
            }
        })?;
        store.apply_changes(changes.finish());
        store.close()?;
        if rustix::process::geteuid().is_root() {
            let files = fs::read_dir(&self.folder)?.map(|entry| Ok(entry?.path()));
            // The folder goes last, so that its new owner cannot change what is in it meanwhile.
            let mut paths = files.chain([self.folder.canonicalize()]);
            if let Err(cause) = paths.try_for_each(|path| lchown(path?, Some(user), Some(group))) {
                problems.add(format!("The copy could not be given to the broker's user, {user}: {cause}."));
            }
        }
        sync_folder(&self.folder)?;
        fs::remove_file(self.folder.join(INCOMPLETE))?;
        Ok(sync_folder(&self.folder)?)
    }

    /// The marker goes last, and only once all else is gone for good.
    fn discard(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let name = entry?.file_name();
            if name == LOCK || name.to_str().and_then(Name::parse).is_some() {
                fs::remove_file(self.folder.join(name))?;
            }
        }
        sync_folder(&self.folder)?;
        fs::remove_file(self.folder.join(INCOMPLETE))?;
        if self.is_new { fs::remove_dir(&self.folder) } else { Ok(()) }
    }
}

impl Drop for Backup {
    fn drop(&mut self) {
        if self.folder.join(INCOMPLETE).exists() {
            // Whatever stays is still marked as incomplete.
            self.discard().ok();
        }
    }
}

fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

fn cannot_write(folder: &Path, cause: io::Error) -> Error {
    Error::Command(format!("cannot write the backup in {}: {cause}", folder.display()))
}
