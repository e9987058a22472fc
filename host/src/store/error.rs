//! The store's errors.

use std::io;
use std::path::{Path, PathBuf};

use super::frame;
use super::owner::Owner;

/// Why a store cannot be opened, or a subcommand cannot be run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No folder is configured, and the environment names none.
    #[error("there is no home folder to keep the store in: set persistence_location, or `persistence false`")]
    NoFolder,
    /// Another process has the folder.
    #[error(
        "the store in {0} is in use by another process: stop that, or give each broker its own \
         persistence_location"
    )]
    Locked(PathBuf),
    /// The default folder was taken by another broker while this one was starting.
    #[error("the store in {0} is that of {1}: start again, or set persistence_location")]
    Taken(PathBuf, Owner),
    /// The folder cannot be read or written.
    #[error(
        "cannot use the store in {0}: {1}. Let this user read and write it, or set persistence_location to \
         another folder, or set `persistence false`"
    )]
    Unusable(PathBuf, io::Error),
    /// A later version of Hikyaku wrote it.
    #[error(
        "the store's file {file} has format {version}, and this version of Hikyaku reads up to format {}: \
         upgrade, or set persistence_location to another folder",
        frame::VERSION
    )]
    Newer {
        /// The first such file.
        file: String,
        /// Its format.
        version: u32,
    },
    /// The folder holds a backup or a migration that was interrupted, or is still being made.
    #[error("{0} holds a backup or a migration that was never finished: use another copy")]
    IncompleteBackup(PathBuf),
    /// Mosquitto's database is there, but cannot be imported.
    #[error("cannot import {0}: {1}. To start without it, move it away")]
    Import(PathBuf, String),
    /// The store is in a database, which cannot be used for this reason.
    #[error("cannot use the store in PostgreSQL: {0}")]
    Database(String),
    /// A command cannot do what it was asked, for this reason.
    #[error("{0}")]
    Command(String),
    /// Reading or writing failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(super) fn no_store(folder: &Path) -> Self {
        Self::Command(format!("there is no store in {}", folder.display()))
    }
}
