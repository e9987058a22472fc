//! The Hikyaku MQTT broker as a future, for smol or any other executor.
//!
//! ```
#![doc = include_str!("../examples/inside.rs")]
//! ```

mod poller;

use std::time::Duration;

pub use hikyaku_host::engine::Client;
pub use hikyaku_host::engine::api::*;
use hikyaku_host::engine::{Engine, system_failure};

#[doc(hidden)]
pub use self::poller::Poller;

/// A broker whose ports are bound and whose store is open. It serves while [`run`](Self::run) is polled.
pub struct Server {
    engine: Engine,
    poller: Poller,
}

impl Server {
    /// Starts a broker. This blocks while it reads files and recovers the store.
    pub fn start(settings: impl Into<Options>) -> Result<Self, Failure> {
        Engine::start(settings.into()).map(|(engine, poller)| Self { engine, poller })
    }

    /// The means to connect to the broker from inside the program, and to reload and stop it.
    pub fn handle(&self) -> Handle {
        self.engine.handle()
    }

    /// Serves until [`Handle::stop`], yielding to other tasks after every turn. When it returns, the store
    /// is synced and the ports are free. Dropping the future does the same, but blocks to do it.
    pub async fn run(self) -> Result<(), Failure> {
        let Self { mut engine, mut poller } = self;
        let outcome = poller.drive(&mut engine, Duration::ZERO).await.map_err(system_failure);
        smol::unblock(move || engine.finish()).await.and(outcome)
    }

    /// As [`run`](Self::run) on a thread that has nothing else to do, which saves system calls.
    pub fn run_blocking(self) -> Result<(), Failure> {
        self.engine.run(self.poller)
    }
}
