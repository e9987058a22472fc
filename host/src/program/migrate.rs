//! `hikyaku store migrate`.

use std::io::Write;
use std::path::PathBuf;

use super::progress::Progress;
use super::{Failure, account, failed};
use crate::postgres::Settings;
use crate::store::Error;
use crate::store::migration::Totals;

/// Which way to copy.
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(super) struct Migration {
    /// Copy the store in this folder into the database
    #[arg(long, value_name = "FOLDER")]
    from: Option<PathBuf>,
    /// Copy the store in the database into this folder
    #[arg(long, value_name = "FOLDER")]
    to: Option<PathBuf>,
}

impl Migration {
    /// `user` is the one that the configuration names.
    pub fn run(self, database: &Settings, user: Option<&str>, out: &mut impl Write) -> Result<(), Failure> {
        if let Some(folder) = &self.to {
            // The broker must be able to use the files.
            account::drop_root(user, Some(folder))?;
        }
        self.copy(database, out).map_err(failed)
    }

    fn copy(self, database: &Settings, out: &mut impl Write) -> Result<(), Error> {
        let describe =
            |totals: Totals| format!("{} records and {} queued messages", totals.records, totals.messages);
        let mut progress = Progress::new();
        let show = |so_far| progress.show(format_args!("Copied {} so far.", describe(so_far)));
        let ((totals, problems), target) = match (self.from, self.to) {
            (Some(folder), _) => (database.migrate_from(&folder, show)?, format!("the store {database}")),
            (_, Some(folder)) => (database.migrate_to(&folder, show)?, folder.display().to_string()),
            (None, None) => unreachable!("the command line has one of them"),
        };
        writeln!(out, "Copied {} to {target}, and checked the copy.", describe(totals))?;
        writeln!(
            out,
            "The original is still there. Start no broker on it, or its messages are delivered twice."
        )?;
        problems.into_outcome()
    }
}
