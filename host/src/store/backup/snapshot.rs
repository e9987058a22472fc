//! A store's files as they were at one moment.
//!
//! A file only ever grows, so its name and length at that moment are all that must be remembered. The store goes
//! on working, and only puts off deleting the files that have yet to be read.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};

use crate::lock;
use crate::store::files::{Files, Pinned};
use crate::store::folder::files_of_store;
use crate::store::name::IMPORTING;
use crate::store::{Error, Folder, Store};

const PIECE_BYTES: u64 = 256 << 10;

/// What a crash would have left of a store at one moment.
pub struct Snapshot {
    folder: PathBuf,
    unread: Pinned,
    /// Keeps a broker from starting on a store that had none.
    _lock: Option<File>,
}

/// What a backup needs to know besides the files.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Manifest {
    /// The length of all the files together.
    pub bytes: u64,
    /// The user and group that own them.
    pub owner: (u32, u32),
}

impl Snapshot {
    /// Of a store that is open in this folder. It has every batch so far, unless writing fails.
    pub fn of_open(store: &mut Store, folder: PathBuf) -> Self {
        // The store logs a failure. All that was acknowledged is in the files even then, and worth saving.
        store.write().ok();
        Self { folder, unread: store.pin_files(), _lock: None }
    }

    /// Of a store that no broker is using.
    pub fn of_closed(folder: &Path) -> Result<Self, Error> {
        // The next start would delete what an unfinished import has stored.
        let is_whole = |names: &Vec<String>| !names.iter().any(|name| name == IMPORTING);
        files_of_store(folder)?.filter(is_whole).ok_or_else(|| Error::no_store(folder))?;
        let lock = Folder::lock_shared(folder)?;
        let mut files = Files::new(Box::new(Folder::unlocked(folder)), Arc::new(|_, _| ()));
        files.scan()?;
        Ok(Self { folder: folder.into(), unread: files.pin(), _lock: lock })
    }

    /// Describes the files.
    pub fn manifest(&self) -> io::Result<Manifest> {
        let unread = lock(&self.unread).clone();
        let (name, _) =
            unread.first_key_value().ok_or_else(|| io::Error::other("the store has no file yet"))?;
        let file = fs::symlink_metadata(self.folder.join(name.to_string()))?;
        Ok(Manifest { bytes: unread.values().sum(), owner: (file.uid(), file.gid()) })
    }

    /// Calls `take` with each file's name and its bytes, in one or more pieces.
    pub fn read(self, mut take: impl FnMut(&str, &[u8]) -> Result<(), Error>) -> Result<(), Error> {
        let (files, mut piece) = (lock(&self.unread).clone(), Vec::new());
        for (name, len) in files {
            let text = name.to_string();
            let cannot = |cause: io::Error| match cause.kind() {
                io::ErrorKind::NotFound => Error::Command(format!(
                    "{name} was deleted before it was copied, as happens when the store's disk is nearly full"
                )),
                _ => Error::Command(format!("cannot read {name}: {cause}")),
            };
            // Root may be reading a folder of the broker's user, who must not get other files through a link.
            let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW;
            let file = rustix::fs::open(self.folder.join(&text), flags, Mode::empty());
            // After a failed write the file may be shorter than `len`, just as a start would find it.
            let mut file = File::from(file.map_err(|errno| cannot(errno.into()))?).take(len);
            lock(&self.unread).remove(&name);
            loop {
                piece.clear();
                let count = file.by_ref().take(PIECE_BYTES).read_to_end(&mut piece).map_err(cannot)?;
                take(&text, &piece)?;
                if (count as u64) < PIECE_BYTES {
                    break;
                }
            }
        }
        Ok(())
    }
}
