//! Waiting for every socket behind one [`Async`].
//!
//! async-io arms a source anew for each wake-up, which would cost a system call for each message of a quiet
//! client. So the sockets sit in an edge-triggered poller of their own, and async-io watches only that.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use async_io::{Async, Timer};
use hikyaku_host::engine::api::rules::Limits;
use hikyaku_host::engine::{Engine, Reactor, Readiness, Runtime, Socket, Token, Wire};
use mio::unix::SourceFd;
use mio::{Events, Interest, Registry};
use smol::future;

const WAKER: mio::Token = mio::Token(usize::MAX);
const EVENTS_PER_TURN: usize = 1024;
/// How long a thread with no other task stays in the poller before it goes back to async-io.
const PATIENCE: Duration = Duration::from_secs(1);

/// The runtime: one task that waits for all of an engine's sockets.
pub struct Poller {
    poll: mio::Poll,
    events: Events,
    /// Readable while `poll` has events.
    watched: Async<OwnedFd>,
    timer: Timer,
    /// When `timer` fires, if it is set.
    alarm: Option<Instant>,
}

impl Runtime for Poller {
    fn new(_: &Limits) -> io::Result<(Self, Box<dyn Reactor>)> {
        let poll = mio::Poll::new()?;
        let registry = poll.registry().try_clone()?;
        let waker = Arc::new(Nudge(mio::Waker::new(&registry, WAKER)?)).into();
        let watched = Async::new_nonblocking(registry.as_fd().try_clone_to_owned()?)?;
        let events = Events::with_capacity(EVENTS_PER_TURN);
        let poller = Self { poll, events, watched, timer: Timer::never(), alarm: None };
        Ok((poller, Box::new(Registrar { registry, waker })))
    }

    fn run(mut self, engine: &mut Engine) -> io::Result<()> {
        smol::block_on(self.drive(engine, PATIENCE))
    }
}

impl Poller {
    /// Turns the engine until it has stopped. Each wait may block the thread for as long as `patience`,
    /// which makes a wake-up one system call. On a shared executor that must be zero.
    pub(crate) async fn drive(&mut self, engine: &mut Engine, patience: Duration) -> io::Result<()> {
        while engine.turn().is_continue() {
            let timeout = engine.timeout();
            let blocked = timeout.map_or(patience, |timeout| timeout.min(patience));
            if !self.collect(engine, blocked)? && timeout != Some(blocked) {
                self.sleep(timeout.map(|timeout| timeout - blocked)).await?;
                self.collect(engine, Duration::ZERO)?;
            } else if patience.is_zero() {
                future::yield_now().await;
            }
        }
        Ok(())
    }

    /// Tells the engine which sockets are ready, and says whether anything happened.
    fn collect(&mut self, engine: &mut Engine, timeout: Duration) -> io::Result<bool> {
        match self.poll.poll(&mut self.events, Some(timeout)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(true),
            outcome => outcome?,
        }
        for event in self.events.iter().filter(|event| event.token() != WAKER) {
            let ended = event.is_read_closed() || event.is_error();
            let readiness = Readiness {
                readable: event.is_readable() || ended,
                writable: event.is_writable() || ended,
                read_to_end: ended,
            };
            engine.ready(event.token().0, readiness);
        }
        Ok(!self.events.is_empty())
    }

    async fn sleep(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        // A deadline that moves later leaves the timer alone, for an early turn does no harm.
        if let Some(deadline) = timeout.and_then(|timeout| Instant::now().checked_add(timeout))
            && self.alarm.is_none_or(|alarm| deadline < alarm)
        {
            self.timer.set_at(deadline);
            self.alarm = Some(deadline);
        }
        let ring = async {
            (&mut self.timer).await;
            self.alarm = None;
            Ok(())
        };
        future::or(self.watched.readable(), ring).await
    }
}

struct Registrar {
    registry: Registry,
    waker: Waker,
}

impl Reactor for Registrar {
    fn waker(&self) -> Waker {
        self.waker.clone()
    }

    fn attach(&mut self, socket: Socket, token: Token, _: &dyn Fn() -> Waker) -> io::Result<Wire> {
        socket.set_nonblocking(true)?;
        // Closing the socket takes it out of the poller again.
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.registry.register(&mut SourceFd(&socket.as_raw_fd()), mio::Token(token), interest)?;
        Ok(Wire::direct(socket))
    }
}

struct Nudge(mio::Waker);

impl Wake for Nudge {
    fn wake(self: Arc<Self>) {
        self.0.wake().expect("an open poller can be woken");
    }
}
