//! What can go wrong with a database.

use std::error::Error as _;
use std::io;
use std::time::Duration;

use hikyaku_core::log::Escaped;
use hikyaku_core::store::Corrupt;

use super::schema::VERSION;
use crate::store::{self, FORMAT};

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a store in a database cannot be used. No text holds a password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The database is away, or has failed in a way that may pass.
    #[error("{0}")]
    Unavailable(String),
    /// The database has not answered in time.
    #[error("{0}")]
    Timeout(String),
    /// The login, the rights or a file is wrong, and trying again will not help.
    #[error("{0}")]
    Misconfigured(String),
    /// A later version of Hikyaku made the tables.
    #[error(
        "its tables have version {0}, and this version of Hikyaku reads up to version {VERSION}: upgrade"
    )]
    Newer(i32),
    /// A later version of Hikyaku wrote its records.
    #[error("it has format {0}, and this version of Hikyaku reads up to format {FORMAT}: upgrade")]
    NewerFormat(i32),
    /// It holds only a part of another store.
    #[error("`hikyaku store migrate` has not finished copying into it: run that again")]
    Incomplete,
    /// The store's row does not have the token and the commit that this process last wrote.
    #[error("another hub has taken the store, or the database has gone back in time")]
    Deposed,
    /// This process can no longer be sure that it has the lease.
    #[error("the lease could not be renewed")]
    LeaseLost,
}

impl Error {
    pub(super) fn timeout(after: Duration) -> Self {
        Self::Timeout(format!("no answer within {:.1} s", after.as_secs_f32()))
    }

    /// Whether the same call may succeed later, with no help from an operator.
    pub(super) fn may_pass(&self) -> bool {
        !matches!(self, Self::Misconfigured(_) | Self::Newer(_) | Self::NewerFormat(_) | Self::Incomplete)
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else {
            let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
            let io_error = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
            let is_timeout = io_error.is_some_and(|it| it.kind() == io::ErrorKind::TimedOut);
            let kind = if is_timeout { Self::Timeout } else { Self::Unavailable };
            return kind(format!("{error}{cause}"));
        };
        // The error's detail is left out, because it can quote a row.
        let text = Escaped(refusal.message()).to_string();
        // These are the classes of a bad login, an unknown database or schema, and missing rights.
        let is_lasting = ["28", "3D", "3F", "42501"].iter().any(|it| refusal.code().code().starts_with(it));
        if is_lasting { Self::Misconfigured(text) } else { Self::Unavailable(text) }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Unavailable(crate::describe_error(&error))
    }
}

impl From<Corrupt> for Error {
    fn from(error: Corrupt) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<Error> for store::Error {
    fn from(error: Error) -> Self {
        Self::Database(error.to_string())
    }
}
