//! Loads an MQTT broker on this machine, and reports what it delivers per second of its own CPU.
//!
//! The load is a closed loop: a publisher sends only while fewer than a window of its messages are
//! undelivered. So no broker is asked to drop anything, and every delivery is counted.

mod client;
mod process;
mod run;
mod tally;
mod workload;

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use crate::workload::Workload;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
#[command(about)]
struct Options {
    /// The broker's process id, for its CPU time and memory. Repeat it for a second broker's CPU time
    #[arg(long, required = true)]
    pid: Vec<u32>,
    /// Its port on 127.0.0.1
    #[arg(long, default_value_t = 1883)]
    port: u16,
    /// Where subscribers connect, if that is another broker at the end of a bridge
    #[arg(long)]
    subscriber_port: Option<u16>,
    /// How long to publish
    #[arg(long, default_value_t = 2)]
    seconds: u64,
    /// Publish this many messages a second in all, and count latency from when each was due
    #[arg(long)]
    rate: Option<NonZeroU32>,
    /// Speak MQTT 3.1.1 and not 5
    #[arg(long)]
    mqtt311: bool,
    /// Spread the messages over this many distinct topics
    #[arg(long, default_value_t = 0)]
    topics: usize,
    /// Connect with this user name
    #[arg(long)]
    username: Option<String>,
    /// Use TLS, and trust this CA for the name `localhost`
    #[arg(long)]
    cafile: Option<PathBuf>,
    /// What to run. Give the broker a fresh start for each
    workload: Workload,
}

fn main() -> ExitCode {
    match run::run(&Options::parse()) {
        Ok(report) => {
            println!("{report}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("hikyaku-load: {error}");
            ExitCode::FAILURE
        }
    }
}
