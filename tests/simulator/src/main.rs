//! Runs a range of seeds, or traces one.

use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use hikyaku_simulator::{Marks, run};

const USAGE: &str = "usage: hikyaku-simulator SEED|FIRST..END [--trace]";

/// Failures after which the rest of the seeds are not tried.
const MOST_FAILURES: usize = 30;

/// A seed takes milliseconds. A call into the broker that never returns can only be told by the real clock.
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let parsed = match &arguments[..] {
        [seeds] => parse_seeds(seeds).zip(Some(false)),
        [seeds, flag] if flag == "--trace" => parse_seeds(seeds).zip(Some(true)),
        _ => None,
    };
    let Some((seeds, trace)) = parsed else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    let (mut marks, mut passed, mut failed) = (Marks::default(), 0, 0);
    let ((sender, outcomes), mut to_run) = (mpsc::channel(), seeds.clone());
    thread::spawn(move || to_run.try_for_each(|seed| sender.send(run(seed, trace)).ok()));
    for seed in seeds {
        let Ok(outcome) = outcomes.recv_timeout(PATIENCE) else {
            println!("seed {seed} never ends");
            return ExitCode::FAILURE;
        };
        print!("{}", outcome.trace.unwrap_or_default());
        marks.add(&outcome.marks);
        match outcome.failure {
            Some(failure) => {
                println!("{failure}");
                failed += 1;
            }
            None => passed += 1,
        }
        if failed == MOST_FAILURES {
            break;
        }
    }
    println!("{marks}{passed} seeds passed, {failed} failed");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn parse_seeds(text: &str) -> Option<std::ops::Range<u64>> {
    match text.split_once("..") {
        Some((first, end)) => Some(first.parse().ok()?..end.parse().ok()?),
        None => text.parse().ok().and_then(|seed: u64| Some(seed..seed.checked_add(1)?)),
    }
    .filter(|seeds| !seeds.is_empty())
}
