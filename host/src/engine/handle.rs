//! Control of a running broker, from any thread.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use hikyaku_core::Broker;
use hikyaku_core::log::Level;
use hikyaku_core::status::Status;

use super::mailbox::{Letter, Mailbox};
use super::pipe::pipe;
use super::plan::{Authenticator, Plan};
use super::start::log_failure;
use super::{Client, ClientError, Session};
use crate::config::{Listener, Settings};
use crate::log::Logger;
use crate::service::{Exit, Failure};

/// Control of a running broker. It is cheap to clone, and holds no port or thread.
#[derive(Clone)]
pub struct Handle {
    pub(super) mailbox: Mailbox,
    pub(super) addresses: Arc<[SocketAddr]>,
    pub(super) reloader: Weak<Reloader>,
}

impl Handle {
    /// The TCP addresses that are listened on, in the order of the listeners, with the ports that
    /// the system chose for port 0.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Connects a client inside this program.
    pub async fn connect(&self, client_id: &str, session: Session) -> Result<Client, ClientError> {
        let ((to_broker, incoming), (outgoing, from_broker)) = (pipe(), pipe());
        self.mailbox.post(Letter::Client(incoming, outgoing));
        Client::connect((to_broker, from_broker), client_id, session).await
    }

    /// The broker's figures, or `None` once it has stopped. This blocks until the broker's next turn.
    pub fn status(&self) -> Option<Status> {
        self.inspect(Broker::status)
    }

    /// Applies new settings as SIGHUP does: all of them, or on an error none. This blocks while it
    /// reads the files that they name. Listeners' sockets and the store stay as they were.
    pub fn reload(&self, settings: Settings) -> Result<(), Failure> {
        let reloader = self.reloader.upgrade();
        reloader.ok_or_else(|| Failure::new(Exit::Failed, "the broker has stopped"))?.reload(settings, self)
    }

    /// Asks the broker to stop cleanly, and returns at once.
    pub fn stop(&self) {
        self.mailbox.post(Letter::Stop);
    }

    /// Waits for the broker's thread to take a look, after all that was asked of it before.
    pub(super) fn inspect<T: Send + 'static>(&self, look: fn(&Broker) -> T) -> Option<T> {
        let (reply, answer) = mpsc::channel();
        self.mailbox.post(Letter::Inspect(Box::new(move |broker| drop(reply.send(look(broker))))));
        answer.recv().ok()
    }
}

/// What a reload must know of the start.
pub(super) struct Reloader {
    /// The listeners that are bound, with their latest options.
    pub listeners: Mutex<Vec<Listener>>,
    pub authenticator: Option<Authenticator>,
    pub logger: Logger,
}

impl Reloader {
    fn reload(&self, mut settings: Settings, handle: &Handle) -> Result<(), Failure> {
        let mut running = self.listeners.lock().unwrap_or_else(PoisonError::into_inner);
        let needs_restart = keep_sockets(&running, &mut settings.listeners);
        let plan = Plan::new(&settings, self.authenticator.clone())?;
        // The last step that can fail.
        self.logger.reconfigure(&settings.log, settings.broker.log_types).map_err(log_failure)?;
        if needs_restart {
            let line =
                "Warning: Listeners that were added, moved or removed stay as they were until a restart.";
            self.logger.log(Level::Warning, line);
        }
        *running = settings.listeners;
        handle.mailbox.post(Letter::Reload(Box::new(plan)));
        Ok(())
    }
}

/// Makes `wanted` list the running listeners in their order, each with its new options if it is still
/// there, and says whether that left a wish unmet.
fn keep_sockets(running: &[Listener], wanted: &mut Vec<Listener>) -> bool {
    let mut unmatched = std::mem::take(wanted);
    let mut some_are_gone = false;
    for old in running {
        let is_same = |new: &Listener| {
            (&new.socket, new.socket_domain, &new.bind_interface, new.protocol)
                == (&old.socket, old.socket_domain, &old.bind_interface, old.protocol)
        };
        let new = unmatched.iter().position(is_same).map(|index| unmatched.remove(index));
        some_are_gone |= new.is_none();
        wanted.push(new.unwrap_or_else(|| old.clone()));
    }
    some_are_gone || !unmatched.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guarded(port: u16) -> Listener {
        Listener { password_file: Some("passwords".into()), ..Listener::local(port) }
    }

    #[test]
    fn reordered_listeners_get_their_own_options() {
        let mut wanted = vec![guarded(2), Listener::local(1)];
        assert!(!keep_sockets(&[guarded(1), Listener::local(2)], &mut wanted));
        assert_eq!(wanted, [Listener::local(1), guarded(2)]);
    }

    #[test]
    fn a_listener_that_left_the_file_stays_guarded() {
        let mut wanted = vec![Listener::local(2)];
        assert!(keep_sockets(&[guarded(1)], &mut wanted));
        assert_eq!(wanted, [guarded(1)]);
    }
}
