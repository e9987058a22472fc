//! The files behind [`hikyaku_core::store`]. A runtime calls [`open`] and hands the [`Store`] to a
//! [`StoreThread`].
//!
//! Every batch is appended to a *journal*, and an acknowledgement waits only until that is synced. Most messages
//! are *settled* (delivered or dropped) within moments, and are never written again. When the journal is long, a
//! *checkpoint* moves the others into *spill files*, as *runs* of one queue's messages, and writes the changed keys
//! as a *table*. Memory holds the messages of the current journal and an index of the runs. A message for many
//! queues is stored once, and *shared* by their runs. `docs/store-format.md` describes the bytes.

#[cfg(feature = "program")]
mod backup;
mod clock;
#[cfg(feature = "program")]
pub(crate) mod command;
mod compaction;
mod disk;
mod error;
mod files;
mod folder;
mod format1;
mod frame;
mod index;
mod item;
mod journal;
mod memtable;
#[cfg(all(feature = "postgres", feature = "program"))]
pub(crate) mod migration;
#[doc(hidden)]
pub mod mosquitto;
mod name;
mod options;
mod owner;
mod parts;
#[cfg(feature = "program")]
mod problems;
mod queues;
mod recovery;
#[cfg(any(feature = "postgres", feature = "program"))]
mod restore;
mod run;
mod salvage;
mod sectors;
mod settings;
mod shared;
#[cfg(feature = "program")]
mod source;
mod space;
mod start;
mod state;
mod table;
mod thread;

#[cfg(feature = "program")]
pub(crate) use self::command::output;
pub use self::error::Error;
pub use self::files::Log;
pub use self::owner::Owner;
#[cfg(feature = "program")]
pub(crate) use self::problems::Problems;
#[cfg(any(feature = "postgres", feature = "program"))]
pub(crate) use self::restore::is_void_after_restore;
pub use self::settings::Settings;
#[cfg(feature = "program")]
#[doc(hidden)]
pub use self::source::Source;
pub use self::start::{Opened, open};
pub use self::state::Store;
pub use self::thread::StoreThread;
#[cfg(feature = "program")]
pub use self::{
    backup::{Backup, Manifest, Snapshot},
    command::{Command, parked_topics},
};
#[cfg(feature = "postgres")]
pub(crate) use self::{clock::Timestamp, frame::VERSION as FORMAT, thread::Request};
// For tests, which drive a store themselves and on other disks.
#[doc(hidden)]
pub use self::{
    disk::{Disk, File},
    folder::Folder,
    options::Options,
    sectors::BadSectors,
    start::open_or_import,
};
