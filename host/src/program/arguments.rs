//! Flags and subcommands.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches};
use hikyaku_core::log::Levels;

use super::{Failure, check, control, explain, failed, passwd, status, store};
use crate::config::Source;

/// What the command line asks for.
pub enum Request {
    /// Run the broker.
    Run {
        /// Its configuration.
        source: Source,
        /// Whether to go into the background.
        daemon: bool,
    },
    /// Anything else.
    Subcommand(Subcommand),
}

/// An MQTT broker for the edge, with durable bridges and shared subscriptions
///
/// It reads a mosquitto.conf and takes Mosquitto's flags. With no arguments it serves this
/// machine alone, on port 1883. Sessions, queues and retained messages are stored by default.
#[derive(clap::Parser)]
#[command(version, args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(args_override_self = true, verbatim_doc_comment, after_long_help = SIGNALS_AND_EXIT_CODES)]
struct Arguments {
    /// The mosquitto.conf to read; without one, only this machine can connect
    #[arg(short = 'c', long = "config-file", value_name = "FILE")]
    file: Option<PathBuf>,
    /// A port for this machine's clients, if the file declares no listener [default: 1883]
    #[arg(short, long = "port", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    ports: Vec<u16>,
    /// Go into the background
    #[arg(short, long)]
    daemon: bool,
    /// Log every kind of line
    #[arg(short, long)]
    verbose: bool,
    /// Log nothing
    #[arg(short, long)]
    quiet: bool,
    /// Check the file, name what differs from Mosquitto and any parked topics, and change nothing
    #[arg(long, requires = "file")]
    test_config: bool,
    /// Write TLS secrets to this file, for Wireshark
    #[arg(long, value_name = "FILE")]
    tls_keylog: Option<PathBuf>,
    #[command(subcommand)]
    job: Option<Job>,
}

const SIGNALS_AND_EXIT_CODES: &str = "\
SIGHUP reloads the configuration, passwords, ACLs and certificates, and reopens the log.
SIGTERM and SIGINT stop the broker cleanly.

The exit code is 0 after a clean stop, 1 if a listener, the store or the log cannot be
opened, 3 for a bad flag or file, 13 if a password or ACL file cannot be read, and 14 if
the user cannot be changed or the pid file written.";

/// A job that ends by itself and needs no runtime.
pub struct Subcommand(Job);

#[derive(clap::Subcommand)]
enum Job {
    #[command(skip)]
    TestConfig(Source),
    Explain(explain::Command),
    Passwd(passwd::Command),
    Status(status::Command),
    /// Succeed if the broker is running and can write its store, for a container's health check
    Health(control::Target),
    Store(store::Command),
    /// List, replay or delete a running broker's dead letters
    Dead(control::Command<control::Dead>),
    /// List, show, disconnect or delete a running broker's clients
    Client(control::Command<control::Client>),
    /// Make a running broker's bridge try again, or send its retained messages again
    Bridge(control::Command<control::Bridge>),
    /// Print the completion script for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the man pages
    Manual {
        /// The folder to write them to
        folder: PathBuf,
    },
}

/// Parses a command line, whose first word is the program's path.
pub fn parse(
    program: &'static str,
    arguments: impl IntoIterator<Item = OsString>,
) -> Result<Request, clap::Error> {
    let Arguments { file, ports, daemon, verbose, quiet, test_config, tls_keylog, job } =
        Arguments::from_arg_matches(&command(program).try_get_matches_from(arguments)?)?;
    let log_types = quiet.then_some(Levels::NONE).or(verbose.then_some(Levels::ALL));
    let source = Source { file, ports, log_types, tls_keylog };
    Ok(match job {
        Some(job) => Request::Subcommand(Subcommand(job)),
        None if test_config => Request::Subcommand(Subcommand(Job::TestConfig(source))),
        None => Request::Run { source, daemon },
    })
}

fn command(program: &'static str) -> clap::Command {
    Arguments::command().name(program).bin_name(program)
}

impl Subcommand {
    /// Does the job for the binary called `program`, and writes its report to `out`.
    pub fn run(self, program: &'static str, out: &mut impl Write) -> Result<(), Failure> {
        let mut command = command(program);
        let report = match self.0 {
            Job::TestConfig(source) => check::report(&source)?,
            Job::Explain(explain) => explain.report()?,
            Job::Passwd(passwd) => return passwd.run().map_err(failed),
            Job::Status(status) => status.report()?,
            Job::Health(target) => return target.ask(&control::Request::Health, out),
            Job::Store(store) => return store.run(out),
            Job::Dead(dead) => return dead.run(control::Request::Dead, out),
            Job::Client(client) => return client.run(control::Request::Client, out),
            Job::Bridge(bridge) => return bridge.run(control::Request::Bridge, out),
            Job::Manual { folder } => {
                return std::fs::create_dir_all(&folder)
                    .and_then(|()| clap_mangen::generate_to(command, &folder))
                    .map_err(|error| failed(format!("cannot write to {}: {error}", folder.display())));
            }
            Job::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command, program, &mut script);
                String::from_utf8(script).map_err(failed)?
            }
        };
        out.write_all(report.as_bytes()).map_err(failed)
    }
}
