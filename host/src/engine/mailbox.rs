//! How other threads reach the broker's.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{Wake, Waker};

use hikyaku_core::{Broker, ConnectionId, Input};
use socket2::Socket;

use super::plan::Plan;
use super::{PipeReader, PipeWriter, Token};

pub(super) enum Letter {
    /// The result of a job, for the core as it is.
    Input(Input<'static>),
    /// A piped wire has something to read, or room to write.
    Ready(Token),
    Dialled(ConnectionId, io::Result<Socket>),
    /// A client inside the program.
    Client(PipeReader, PipeWriter),
    Inspect(Box<dyn FnOnce(&Broker) + Send>),
    Reload(Box<Plan>),
    Save,
    Stop,
}

/// Wakes the broker's loop, at the cost of one system call however many letters are waiting.
struct Bell {
    rung: AtomicBool,
    waker: Waker,
}

#[derive(Clone)]
pub(super) struct Mailbox {
    letters: Sender<Letter>,
    bell: Arc<Bell>,
}

impl Mailbox {
    pub fn new(waker: Waker) -> (Self, Receiver<Letter>) {
        let (letters, receiver) = mpsc::channel();
        (Self { letters, bell: Arc::new(Bell { rung: AtomicBool::new(false), waker }) }, receiver)
    }

    /// Once the broker has stopped, the letter is dropped.
    pub fn post(&self, letter: Letter) {
        if self.letters.send(letter).is_ok() {
            self.ring();
        }
    }

    pub fn ring(&self) {
        if !self.bell.rung.swap(true, Ordering::AcqRel) {
            self.bell.waker.wake_by_ref();
        }
    }

    /// Whether the bell has rung since the last call.
    pub fn answer_bell(&self) -> bool {
        self.bell.rung.load(Ordering::Relaxed) && self.bell.rung.swap(false, Ordering::AcqRel)
    }

    /// A waker that reports a piped wire as ready.
    pub fn waker(&self, token: Token) -> Waker {
        struct Ready(Mailbox, Token);

        impl Wake for Ready {
            fn wake(self: Arc<Self>) {
                self.0.post(Letter::Ready(self.1));
            }
        }

        Arc::new(Ready(self.clone(), token)).into()
    }
}
