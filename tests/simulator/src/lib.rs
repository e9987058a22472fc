//! A deterministic simulator for Hikyaku.
//!
//! Up to three real brokers, each with the real store on a simulated disk, are joined by bridges and used
//! by model clients, on a virtual clock. A seed decides the topology, the limits and every fault. A
//! checker that sees only packets holds each broker to its guarantees.

mod checker;
mod client;
mod dice;
mod disk;
mod env;
mod gateway;
mod letter;
mod marks;
mod network;
mod node;
mod operator;
mod pair;
mod plan;
mod process;
mod storage;
mod stream;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use self::disk::{Fault, SimDisk, SyncSite, Usage};
use self::env::Env;
pub use self::marks::Marks;
use self::world::World;

/// What came of one seed.
#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The guarantee that was broken, or the panic, with the command that replays it.
    pub failure: Option<String>,
    /// The rare paths that were taken.
    pub marks: Marks,
    /// Every packet, fault and log line, if that was asked for.
    pub trace: Option<String>,
}

/// Runs one seed. Tracing changes nothing in the run.
pub fn run(seed: u64, trace: bool) -> Outcome {
    let mut env = Env::new(seed, trace);
    let failure = catch_unwind(AssertUnwindSafe(|| World::new(&mut env).run())).err().map(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        let replay = format!("cargo run -p hikyaku-simulator -- {seed} --trace");
        format!("seed {seed} fails in {:?}: {}\n  replay: {replay}", env.phase, cause.unwrap_or("a panic"))
    });
    Outcome { failure, marks: env.marks, trace: env.trace }
}
