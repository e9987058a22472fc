//! `hikyaku store`, which asks the broker if one is running, and otherwise works on the files.

use std::io::Write;
use std::path::PathBuf;

use super::control::{Call, Location, Request, Target};
use super::{Failure, account, backup, failed};
use crate::config::Settings;
use crate::store;

/// Look into a broker's store, back it up, or empty a queue
#[derive(clap::Args)]
pub(super) struct Command {
    #[command(flatten)]
    target: Target,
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
    /// Copy a store between a folder and the database that the configuration names
    #[cfg(feature = "postgres")]
    Migrate(super::migrate::Migration),
}

impl Command {
    pub fn run(self, out: &mut impl Write) -> Result<(), Failure> {
        use store::Command::{Export, Inspect, Purge};
        let Location { socket, settings } = self.target.locate()?;
        let is_in_database = settings.persistence.database().is_some();
        let call = match (&self.job, socket) {
            // A database can be read beside any hub, and from any machine.
            (job, _) if is_in_database && !matches!(job, Job::Queues(Purge { .. })) => None,
            (Job::Queues(Inspect { .. }), _) | (_, None) => None,
            (_, Some(socket)) => Call::connect(&socket)?,
        };
        let outcome = match (self.job, call) {
            (Job::Queues(Export { queue }), Some(call)) => {
                return call.print(&Request::Export { queue }, out);
            }
            (Job::Queues(Purge { queue }), Some(call)) => return call.print(&Request::Purge { queue }, out),
            (job, _) if is_in_database => return job.run_on_database(&settings, out),
            #[cfg(feature = "postgres")]
            (Job::Migrate(_), _) => {
                return Err(failed("give -c FILE, with a configuration that has persistence_url"));
            }
            (Job::Backup { to }, Some(call)) => return call.back_up(&to, out),
            (Job::Backup { to }, None) => backup::of_closed(&folder_of(&settings)?, &to, out),
            (Job::Queues(command), _) => {
                let folder = folder_of(&settings)?;
                if matches!(command, Purge { .. }) {
                    account::become_owner_of(&folder)?;
                }
                command.run(&folder, out)
            }
        };
        outcome.map_err(|error| match error {
            store::Error::Locked(folder) => {
                let cause = "It may be starting or stopping, or have another control_socket";
                let folder = folder.display();
                failed(format!("the store in {folder} is in use by another process, which takes no commands there. {cause}"))
            }
            other => failed(other),
        })
    }
}

impl Job {
    #[cfg(feature = "postgres")]
    fn run_on_database(self, settings: &Settings, out: &mut impl Write) -> Result<(), Failure> {
        let database = crate::postgres::Settings::new(&settings.persistence).expect("the caller has checked");
        match self {
            Self::Queues(command) => database.run(command, out).map_err(failed),
            Self::Migrate(migration) => migration.run(&database, settings.user.as_deref(), out),
            Self::Backup { .. } => {
                Err(failed("this store is in PostgreSQL: back the database up, as with pg_dump"))
            }
        }
    }

    #[cfg(not(feature = "postgres"))]
    fn run_on_database(self, _: &Settings, _: &mut impl Write) -> Result<(), Failure> {
        Err(crate::Error::MissingFeature("postgres").into())
    }
}

/// Where a broker with these settings keeps its store.
pub(super) fn folder_of(settings: &Settings) -> Result<PathBuf, store::Error> {
    Ok(store::Settings::new(settings.persistence.location.as_deref(), settings.store_owner())?.folder)
}
