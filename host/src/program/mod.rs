//! The command-line program, which is the same for both binaries: flags, subcommands and running as a service.

mod account;
mod arguments;
mod backup;
mod check;
mod control;
mod daemon;
mod explain;
#[cfg(feature = "postgres")]
mod migrate;
mod passwd;
mod progress;
mod service;
mod status;
mod store;

use std::process::ExitCode;
use std::time::SystemTime;
use std::{env, fmt, io};

use hikyaku_core::log::Level;

pub use self::arguments::{Request, Subcommand, parse};
use crate::engine::Runtime;
use crate::log::LogSettings;
use crate::{Error, config};

/// The whole `main` of a binary called `name`.
pub fn main<R: Runtime>(name: &'static str) -> ExitCode {
    let mut log = LogSettings::default();
    let outcome = match parse(name, env::args_os()) {
        Ok(Request::Run { source, daemon }) => source.read().map_err(Failure::from).and_then(|parsed| {
            log = parsed.settings.log.clone();
            service::run::<R>(name, source, parsed, daemon)
        }),
        Ok(Request::Subcommand(subcommand)) => subcommand.run(name, &mut io::stdout()),
        // clap reports `--help` and `--version` as errors too.
        Err(error) => {
            error.print().ok();
            return ExitCode::from(if error.use_stderr() { Exit::Invalid as u8 } else { 0 });
        }
    };
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    print_error(&log, &failure.message);
    ExitCode::from(failure.exit as u8)
}

/// A start that fails says so in the log's format, because a collector may be reading standard error.
fn print_error(log: &LogSettings, cause: &str) {
    eprintln!("{}", log.message(Level::Error, SystemTime::now(), &format!("Error: {cause}")));
}

/// The exit codes of a failure, which are Mosquitto's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// A listener, the store or the log cannot be opened, or a subcommand failed.
    Failed = 1,
    /// A flag, the configuration, or a password or ACL file is invalid.
    Invalid = 3,
    /// A password or ACL file cannot be read.
    Unreadable = 13,
    /// The process cannot change its user, detach, or write its pid file.
    Process = 14,
}

/// Why the program exits with an error.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The exit code.
    pub exit: Exit,
    /// The cause, for the operator.
    pub message: String,
}

impl Failure {
    fn new(exit: Exit, cause: impl fmt::Display) -> Self {
        Self { exit, message: cause.to_string() }
    }
}

fn failed(cause: impl fmt::Display) -> Failure {
    Failure::new(Exit::Failed, cause)
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        match error {
            Error::Config(config::Error::AccessFileUnreadable(..)) => Self::new(Exit::Unreadable, error),
            Error::Config(_) => Self::new(Exit::Invalid, error),
            _ => failed(error),
        }
    }
}
