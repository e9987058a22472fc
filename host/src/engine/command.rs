//! How other threads reach the broker's thread.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{Wake, Waker};

use hikyaku_core::{Broker, ConnectionId, Input};

use super::dial::Link;
use super::prepared::Prepared;
use super::{PipeReader, PipeWriter, Token};

/// Work for the store's thread. It is called with `None` if the broker has no store in files.
#[cfg(feature = "program")]
type StoreJob = Box<dyn FnOnce(Option<&mut crate::store::Store>) + Send>;

pub(super) enum Command {
    /// The result of a password check or of the store's work, which goes straight to the core.
    Input(Input<'static>),
    /// A command for the core with this number. A hub gets a new core each time it becomes the active one.
    ForCore(u64, Box<Command>),
    /// A pipe has something to read, or room to write.
    Ready(Token),
    Dialled(ConnectionId, io::Result<Box<Link>>),
    /// A client inside the program wants to connect.
    Client(PipeReader, PipeWriter),
    Inspect(Box<dyn FnOnce(&mut Broker) + Send>),
    Reload(Box<Prepared>),
    #[cfg(feature = "program")]
    Save,
    #[cfg(feature = "program")]
    Administer(hikyaku_core::admin::Command, Sender<super::control::Answer>),
    #[cfg(feature = "program")]
    WithStore(StoreJob),
    Stop,
}

#[derive(Clone)]
pub(super) struct CommandSender {
    sender: Sender<Command>,
    /// Set from a wake-up until the next turn, so that a burst of commands costs one system call.
    is_woken: Arc<AtomicBool>,
    waker: Waker,
    /// The number of the only core that its commands are for, if they are not for any.
    core: Option<u64>,
}

impl CommandSender {
    pub fn new(waker: Waker) -> (Self, Receiver<Command>) {
        let (sender, receiver) = mpsc::channel();
        (Self { sender, is_woken: Arc::default(), waker, core: None }, receiver)
    }

    /// A sender whose commands are ignored once the engine has gone on to the next.
    #[cfg(feature = "postgres")]
    pub fn for_next_core(&self) -> Self {
        Self { core: Some(self.core.map_or(0, |core| core + 1)), ..self.clone() }
    }

    pub fn is_for(&self, core: u64) -> bool {
        self.core == Some(core)
    }

    /// If the broker has stopped, the command is dropped.
    pub fn send(&self, command: Command) {
        let command = match self.core {
            Some(core) => Command::ForCore(core, Box::new(command)),
            None => command,
        };
        if self.sender.send(command).is_ok() {
            self.wake();
        }
    }

    pub fn wake(&self) {
        if !self.is_woken.swap(true, Ordering::AcqRel) {
            self.waker.wake_by_ref();
        }
    }

    /// Whether there has been a wake-up since the last call.
    pub fn take_wake_up(&self) -> bool {
        self.is_woken.load(Ordering::Relaxed) && self.is_woken.swap(false, Ordering::AcqRel)
    }

    /// A waker that reports the connection `token` as ready.
    pub fn waker(&self, token: Token) -> Waker {
        Arc::new(ReadyWaker(self.clone(), token)).into()
    }
}

struct ReadyWaker(CommandSender, Token);

impl Wake for ReadyWaker {
    fn wake(self: Arc<Self>) {
        self.0.send(Command::Ready(self.1));
    }
}
