//! The threads of the `http_api` listeners: one for each connection, and one that keeps the history.

use std::io;
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use socket2::Socket;

use super::observer::{Look, Observer, SAMPLE_EVERY};
use super::{Gate, site};
use crate::log::Logger;

/// The most connections at once, on all listeners together.
const MOST_VISITS: usize = 32;

/// One connection. Its thread owns it, so the socket closes however that ends.
pub(super) struct Visit {
    pub socket: Socket,
    pub address: String,
    pub gate: Arc<Gate>,
    /// Set once it has logged in, after which it keeps its place.
    pub is_admitted: AtomicBool,
    is_dismissed: AtomicBool,
}

impl Visit {
    pub fn is_dismissed(&self) -> bool {
        self.is_dismissed.load(Ordering::Relaxed)
    }

    fn dismiss(&self) {
        self.is_dismissed.store(true, Ordering::Relaxed);
        self.socket.shutdown(Shutdown::Both).ok();
    }
}

/// Dropping it ends every connection and thread.
pub(crate) struct Server {
    observer: Arc<Observer>,
    logger: Logger,
    /// Oldest first.
    visits: Vec<(Weak<Visit>, JoinHandle<()>)>,
    sampler: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Server {
    /// `inspect` has the broker's thread take a look, or drops it if the broker has stopped.
    pub fn start(inspect: impl Fn(Look) + Send + Sync + 'static, logger: Logger) -> io::Result<Self> {
        let observer = Arc::new(Observer::new(inspect));
        let (sampled, (stop, stopped)) = (Arc::clone(&observer), mpsc::channel());
        let sampler = thread::Builder::new().name("hikyaku-history".into()).spawn(move || {
            sampled.sample();
            while stopped.recv_timeout(SAMPLE_EVERY) == Err(RecvTimeoutError::Timeout) {
                sampled.sample();
            }
        })?;
        Ok(Self { observer, logger, visits: Vec::new(), sampler: Some((stop, sampler)) })
    }

    /// Answers a connection or, if there is no room for it, closes it. This never blocks.
    pub fn serve(&mut self, socket: Socket, address: String, gate: &Arc<Gate>) {
        if !self.make_room(gate) || socket.set_nonblocking(false).is_err() {
            return;
        }
        let (is_admitted, is_dismissed) = Default::default();
        let visit = Arc::new(Visit { socket, address, gate: Arc::clone(gate), is_admitted, is_dismissed });
        let (watch, observer, logger) =
            (Arc::downgrade(&visit), Arc::clone(&self.observer), self.logger.clone());
        let thread = thread::Builder::new().name("hikyaku-http".into());
        if let Ok(thread) = thread.spawn(move || site::answer(&visit, &observer, &logger)) {
            self.visits.push((watch, thread));
        }
    }

    /// The oldest connection that has not logged in gives way, so that silent ones cannot keep an operator out.
    fn make_room(&mut self, gate: &Gate) -> bool {
        self.visits.retain(|(_, thread)| !thread.is_finished());
        let open: Vec<_> = self.open().filter(|visit| !visit.is_dismissed()).collect();
        let own = open.iter().filter(|visit| visit.gate.rules.id == gate.rules.id).count();
        if self.visits.len() >= 4 * MOST_VISITS || gate.rules.max_connections.is_some_and(|most| own >= most)
        {
            return false;
        }
        let stranger = || open.iter().find(|visit| !visit.is_admitted.load(Ordering::Relaxed));
        open.len() < MOST_VISITS || stranger().inspect(|visit| visit.dismiss()).is_some()
    }

    fn open(&self) -> impl Iterator<Item = Arc<Visit>> {
        self.visits.iter().filter_map(|(visit, _)| visit.upgrade())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.open().for_each(|visit| visit.dismiss());
        let sampler = self.sampler.take().map(|(_stop, thread)| thread);
        for thread in self.visits.drain(..).map(|(_, thread)| thread).chain(sampler) {
            thread.join().ok();
        }
    }
}
