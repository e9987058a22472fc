//! `hikyaku store`: finding the store that a subcommand is for.

use std::io::Write;
use std::path::PathBuf;

use super::failed;
use crate::config::Source;
use crate::service::{self, Failure};
use crate::store;

/// Look into a broker's store, or empty a queue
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
    command: store::Command,
}

impl Command {
    pub fn run(self, out: &mut impl Write) -> Result<(), Failure> {
        let source = Source { file: self.file, ports: Vec::from_iter(self.port), ..Source::default() };
        let settings = source.read()?.settings;
        let location = self.dir.as_deref().or(settings.persistence.location.as_deref());
        let folder = store::Settings::new(location, settings.first_port()).map_err(failed)?.folder;
        if matches!(self.command, store::Command::Purge { .. }) {
            service::become_owner_of(&folder)?;
        }
        self.command.run(&folder, out).map_err(failed)
    }
}
