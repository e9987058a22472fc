//! The thread that accepts connections on every listener.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hikyaku_core::config::ListenerId;
use hikyaku_core::log::Level;
use rustix::event::PollFlags;
use rustix::process::{Resource, getrlimit};
use socket2::{SockAddr, Socket};

use super::bind::Bound;
use super::mailbox::Mailbox;
use super::wait::{Cancel, Waiter};
use crate::log::Logger;

/// Connections that the broker takes on in one turn. More wait in the kernel's backlog.
pub(super) const BATCH: usize = 64;
/// File descriptors that clients cannot have, so that the store, bridges and reloads still get theirs.
const RESERVED_DESCRIPTORS: u64 = 128;
const REST_AFTER_ERROR: Duration = Duration::from_millis(100);

pub(super) struct Arrival {
    pub socket: Socket,
    pub listener: ListenerId,
    pub address: String,
}

/// Dropping it closes the listeners.
pub(super) struct Doors {
    open: Option<(Receiver<Arrival>, Cancel)>,
    thread: Option<JoinHandle<()>>,
}

impl Doors {
    pub fn open(listeners: Vec<(ListenerId, Bound)>, mailbox: Mailbox, logger: Logger) -> io::Result<Self> {
        for (_, bound) in &listeners {
            bound.socket.set_nonblocking(true)?;
        }
        let (sender, arrivals) = mpsc::sync_channel(BATCH);
        let (waiter, cancel) = Waiter::new()?;
        let mut porter = Porter { sender, mailbox, logger, complaints: Throttle::default() };
        let thread = thread::Builder::new().name("hikyaku-accept".into());
        let thread = thread.spawn(move || porter.run(&listeners, &waiter))?;
        Ok(Self { open: Some((arrivals, cancel)), thread: Some(thread) })
    }

    pub fn next(&self) -> Option<Arrival> {
        self.open.as_ref()?.0.try_recv().ok()
    }

    pub fn close(&mut self) {
        self.open = None;
    }
}

impl Drop for Doors {
    fn drop(&mut self) {
        self.close();
        self.thread.take().map(JoinHandle::join);
    }
}

struct Porter {
    sender: SyncSender<Arrival>,
    mailbox: Mailbox,
    logger: Logger,
    complaints: Throttle,
}

impl Porter {
    fn run(&mut self, listeners: &[(ListenerId, Bound)], waiter: &Waiter) {
        loop {
            let ready = waiter.wait(listeners.iter().map(|(_, bound)| &bound.socket), PollFlags::IN, None);
            match ready.and_then(|()| listeners.iter().try_for_each(|(id, bound)| self.accept(*id, bound))) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => return,
                Err(error) => {
                    // The connection is still in the backlog, so trying again at once would spin.
                    self.complain(&error.to_string());
                    thread::sleep(REST_AFTER_ERROR);
                }
            }
        }
    }

    fn accept(&mut self, listener: ListenerId, bound: &Bound) -> io::Result<()> {
        use io::ErrorKind::{ConnectionAborted, Interrupted, WouldBlock};
        let (socket, peer) = match bound.socket.accept() {
            Err(error) if matches!(error.kind(), WouldBlock | ConnectionAborted | Interrupted) => {
                return Ok(());
            }
            outcome => outcome?,
        };
        // A new descriptor is the lowest free one, so a high number means that few are left.
        if let Some(limit) = getrlimit(Resource::Nofile).current
            && u64::from(socket.as_raw_fd().unsigned_abs()) >= limit - RESERVED_DESCRIPTORS.min(limit / 4)
        {
            self.complain(&format!("too many open files for the limit of {limit}"));
        } else if self.sender.send(Arrival { socket, listener, address: describe(&peer, bound) }).is_ok() {
            self.mailbox.ring();
        }
        Ok(())
    }

    fn complain(&mut self, cause: &str) {
        if self.complaints.allows() {
            self.logger.log(Level::Error, &format!("Unable to accept new connections: {cause}."));
        }
    }
}

/// The peer as Mosquitto's log shows it, which filters such as fail2ban's expect.
fn describe(peer: &SockAddr, bound: &Bound) -> String {
    match (&bound.file, peer.as_socket()) {
        (_, Some(peer)) => format!("{}:{}", peer.ip(), peer.port()),
        (Some(file), None) => format!("{}:0", file.0.display()),
        (None, None) => String::new(),
    }
}

/// Keeps a complaint that peers can provoke at will from filling the log.
#[derive(Default)]
pub(super) struct Throttle(Option<Instant>);

impl Throttle {
    pub fn allows(&mut self) -> bool {
        let allowed = self.0.is_none_or(|last| last.elapsed() >= Duration::from_secs(10));
        if allowed {
            self.0 = Some(Instant::now());
        }
        allowed
    }
}
