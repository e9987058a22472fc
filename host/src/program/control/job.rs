//! One command inside the broker: what it asks of the core, and what it sends to the operator.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use hikyaku_core::admin::{self, Command, Reply};
use hikyaku_core::log::Escaped;

use super::frame::Frame;
use crate::engine::Handle;
use crate::store::output::unknown_queue;

const FRAME_BYTES: usize = 64 << 10;

/// Its text goes to the operator.
pub(super) type Error = Box<dyn std::error::Error>;
pub(super) type Outcome<T = ()> = Result<T, Error>;

/// For the arm of a `match` on a [`Reply`] that belongs to other commands.
pub(super) const WRONG_REPLY: &str = "the broker gave the answer to another command";

pub(super) struct Job<'a> {
    broker: &'a Handle,
    /// The command's standard output.
    pub out: BufWriter<Output<'a>>,
}

/// Sends all that is written as [`Frame::Output`].
pub(super) struct Output<'a>(&'a UnixStream);

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(FRAME_BYTES)];
        Frame::Output(bytes).write(self.0).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<'a> Job<'a> {
    pub fn new(broker: &'a Handle, stream: &'a UnixStream) -> Self {
        Self { broker, out: BufWriter::with_capacity(FRAME_BYTES, Output(stream)) }
    }

    /// This blocks while the command is not reading, and fails once it has gone.
    pub fn send(&mut self, frame: Frame<'_>) -> io::Result<()> {
        self.out.flush()?;
        frame.write(self.out.get_ref().0)
    }

    pub fn show_progress(&mut self, line: impl Display) -> io::Result<()> {
        self.send(Frame::Progress(&line.to_string()))
    }

    /// Waits for the core or the store, for as long as the operator does.
    pub fn wait<T>(&mut self, answer: &Receiver<T>) -> Outcome<T> {
        loop {
            match answer.recv_timeout(Duration::from_secs(1)) {
                Ok(answer) => return Ok(answer),
                Err(RecvTimeoutError::Timeout) => {
                    self.show_progress("Waiting for the broker and its store.")?
                }
                Err(RecvTimeoutError::Disconnected) => return Err(admin::Error::Stopping.into()),
            }
        }
    }

    pub fn ask(&mut self, command: Command) -> Outcome<Reply> {
        let answer = self.wait(&self.broker.administer(command.clone()))?;
        answer.map_err(|error| explain(error, &command).into())
    }

    /// Asks for a change that takes one step, and syncs it.
    pub fn change(&mut self, command: Command) -> Outcome<Reply> {
        let reply = self.ask(command)?;
        self.sync().map(|()| reply)
    }

    /// With `persistence_sync`, the core replies once a change is written. An operator's must survive a power cut.
    pub fn sync(&mut self) -> Outcome {
        let synced = self.broker.with_store(|store| store.map(|store| store.sync()).transpose());
        let synced = self.wait(&synced)?;
        synced.map(drop).map_err(|cause| format!("the change is made, but cannot be synced: {cause}").into())
    }

    pub fn finish(mut self, outcome: Outcome) {
        let cause = outcome.err().map(|cause| cause.to_string());
        // This fails only if the command has gone.
        self.send(cause.as_deref().map_or(Frame::Done, Frame::Failed)).ok();
    }
}

fn explain(error: admin::Error, command: &Command) -> String {
    use admin::Error::{AmbiguousQueue, NoSuchBridge, NoSuchClient, NoSuchQueue, NotConnected};
    let name = match command {
        Command::Read { queue: name, .. }
        | Command::Purge { queue: name }
        | Command::ShowClient(name)
        | Command::DisconnectClient(name)
        | Command::DeleteClient(name)
        | Command::RetryBridge(name)
        | Command::ResyncBridge(name) => name,
        _ => return error.to_string(),
    };
    match error {
        NoSuchQueue | AmbiguousQueue => unknown_queue(name, error == AmbiguousQueue),
        NoSuchClient => {
            format!("no client is called {}: give an identifier that `client list` lists", Escaped(name))
        }
        NotConnected => format!("{} is not connected", Escaped(name)),
        NoSuchBridge => {
            format!("no bridge is called {}: give the name on its `connection` line", Escaped(name))
        }
        _ => error.to_string(),
    }
}
