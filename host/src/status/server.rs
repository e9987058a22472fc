//! The threads of the `http_api` listeners: one for each connection, and one that keeps the history.

use std::io;
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use hikyaku_core::status::Role;
use socket2::Socket;

use super::monitor::{Inspection, Monitor, SAMPLE_EVERY};
use super::{AccessControl, request};
use crate::log::Logger;

/// The most connections at once, on all listeners together.
const MAX_CONNECTIONS: usize = 32;

/// One connection. Its thread owns it, so the socket closes however that ends.
pub(super) struct Connection {
    pub socket: Socket,
    pub address: String,
    pub access: Arc<AccessControl>,
    /// Set once it has logged in. After that it is never closed to make room for another.
    pub is_authenticated: AtomicBool,
    is_closed: AtomicBool,
}

impl Connection {
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.socket.shutdown(Shutdown::Both).ok();
    }
}

/// Dropping it ends every connection and thread.
pub(crate) struct Server {
    monitor: Arc<Monitor>,
    logger: Logger,
    /// Oldest first.
    connections: Vec<(Weak<Connection>, JoinHandle<()>)>,
    sampler: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Server {
    /// `inspect` must run its argument on the broker's thread, or drop it if the broker has stopped.
    pub fn start(
        inspect: impl Fn(Inspection) + Send + Sync + 'static,
        role: Arc<Mutex<Role>>,
        logger: Logger,
    ) -> io::Result<Self> {
        let monitor = Arc::new(Monitor::new(inspect, role));
        let (sampled, (stop, stopped)) = (Arc::clone(&monitor), mpsc::channel());
        let sampler = thread::Builder::new().name("hikyaku-history".into()).spawn(move || {
            sampled.sample();
            while stopped.recv_timeout(SAMPLE_EVERY) == Err(RecvTimeoutError::Timeout) {
                sampled.sample();
            }
        })?;
        Ok(Self { monitor, logger, connections: Vec::new(), sampler: Some((stop, sampler)) })
    }

    /// Starts the plots and rates afresh, for a broker whose counters do.
    #[cfg(feature = "postgres")]
    pub fn forget_history(&self) {
        *self.monitor.history() = Default::default();
    }

    /// Answers a connection or, if there is no room for it, closes it. This never blocks.
    pub fn serve(&mut self, socket: Socket, address: String, access: &Arc<AccessControl>) {
        if !self.make_room(access) || socket.set_nonblocking(false).is_err() {
            return;
        }
        let (is_authenticated, is_closed) = Default::default();
        let connection =
            Arc::new(Connection { socket, address, access: Arc::clone(access), is_authenticated, is_closed });
        let (weak, monitor, logger) =
            (Arc::downgrade(&connection), Arc::clone(&self.monitor), self.logger.clone());
        let thread = thread::Builder::new().name("hikyaku-http".into());
        if let Ok(thread) = thread.spawn(move || request::respond(&connection, &monitor, &logger)) {
            self.connections.push((weak, thread));
        }
    }

    /// At the limit, closes the oldest connection that has not logged in, so that idle sockets cannot lock an
    /// operator out. Returns whether a new one fits.
    fn make_room(&mut self, access: &AccessControl) -> bool {
        self.connections.retain(|(_, thread)| !thread.is_finished());
        let open: Vec<_> = self.open().filter(|connection| !connection.is_closed()).collect();
        let own = open.iter().filter(|connection| connection.access.rules.id == access.rules.id).count();
        let is_listener_full = access.rules.max_connections.is_some_and(|most| own >= most);
        if self.connections.len() >= 4 * MAX_CONNECTIONS || is_listener_full {
            return false;
        }
        let unauthenticated =
            || open.iter().find(|connection| !connection.is_authenticated.load(Ordering::Relaxed));
        open.len() < MAX_CONNECTIONS || unauthenticated().inspect(|connection| connection.close()).is_some()
    }

    fn open(&self) -> impl Iterator<Item = Arc<Connection>> {
        self.connections.iter().filter_map(|(connection, _)| connection.upgrade())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.open().for_each(|connection| connection.close());
        let sampler = self.sampler.take().map(|(_stop, thread)| thread);
        for thread in self.connections.drain(..).map(|(_, thread)| thread).chain(sampler) {
            thread.join().ok();
        }
    }
}
