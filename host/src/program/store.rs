//! `hikyaku store`: finding the store that a subcommand is for.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::{Failure, account, backup, failed};
use crate::config::{Settings, Source};
use crate::store;

/// Look into a broker's store, back it up, or empty a queue
#[derive(clap::Args)]
pub(super) struct Command {
    /// The broker's configuration file
    #[arg(short = 'c', long = "config-file", value_name = "FILE", global = true)]
    file: Option<PathBuf>,
    /// The broker's port, if it was started with -p
    #[arg(short, long, global = true)]
    port: Option<u16>,
    /// The store's folder, in place of the one that the configuration leads to
    #[arg(long, value_name = "FOLDER", global = true, conflicts_with_all = ["file", "port"])]
    dir: Option<PathBuf>,
    #[command(subcommand)]
    job: Job,
}

#[derive(clap::Subcommand)]
enum Job {
    #[command(flatten)]
    Queues(store::Command),
    /// Make a copy that works as a persistence_location
    Backup {
        /// A new or empty folder
        #[arg(value_name = "DIR")]
        to: PathBuf,
    },
}

impl Command {
    pub fn run(self, out: &mut impl Write) -> Result<(), Failure> {
        let source = Source { file: self.file, ports: Vec::from_iter(self.port), ..Source::default() };
        let folder = folder_of(&source.read()?.settings, self.dir.as_deref()).map_err(failed)?;
        match self.job {
            Job::Backup { to } => backup::of_closed(&folder, &to, out),
            Job::Queues(command) => {
                if matches!(command, store::Command::Purge { .. }) {
                    account::become_owner_of(&folder)?;
                }
                command.run(&folder, out)
            }
        }
        .map_err(failed)
    }
}

/// Where a broker with these settings keeps its store, unless a folder is `given`.
pub(super) fn folder_of(settings: &Settings, given: Option<&Path>) -> Result<PathBuf, store::Error> {
    let location = given.or(settings.persistence.location.as_deref());
    Ok(store::Settings::new(location, settings.store_owner())?.folder)
}
