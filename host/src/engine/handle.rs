//! Control of a running broker, from any thread.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak, mpsc};

use hikyaku_core::Broker;
use hikyaku_core::status::{Role, Status};

use super::command::{Command, CommandSender};
use super::pipe::pipe;
use super::prepared::{Authenticator, Prepared};
use super::{Client, ClientError, Session};
use crate::config::Settings;
use crate::log::Logger;
use crate::{Error, lock};

/// Control of a running broker. It is cheap to clone, and holds no port or thread.
#[derive(Clone)]
pub struct Handle {
    pub(super) commands: CommandSender,
    pub(super) addresses: Arc<Mutex<Vec<SocketAddr>>>,
    pub(super) role: Arc<Mutex<Role>>,
    /// Locked throughout a reload, so that the log and the broker end up with the same settings.
    pub(super) reload: Weak<Mutex<ReloadState>>,
}

/// What a reload reuses from the start.
pub(super) struct ReloadState {
    pub authenticator: Option<Authenticator>,
    pub logger: Logger,
}

impl Handle {
    /// The TCP addresses that are listened on, in the order of the listeners, with the ports that
    /// the system chose for port 0.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        lock(&self.addresses).clone()
    }

    /// Whether the broker serves clients. Only one whose store is in a database is ever a standby.
    pub fn role(&self) -> Role {
        *lock(&self.role)
    }

    /// Connects a client inside this program. A standby refuses it.
    pub async fn connect(&self, client_id: &str, session: Session) -> Result<Client, ClientError> {
        let ((to_broker, incoming), (outgoing, from_broker)) = (pipe(), pipe());
        self.commands.send(Command::Client(incoming, outgoing));
        Client::connect((to_broker, from_broker), client_id, session).await
    }

    /// The broker's metrics, or `None` once it has stopped. This blocks until the broker's next turn.
    pub fn status(&self) -> Option<Status> {
        self.inspect(Broker::status).map(|status| Status { role: self.role(), ..status })
    }

    /// Applies new settings as SIGHUP does: all of them, or on an error none. This blocks until they are in force.
    /// The store's settings do not change.
    ///
    /// A listener that cannot be opened does not fail the reload, because the listener that it replaces has already
    /// closed. It is logged, and is missing from [`addresses`](Self::addresses).
    pub fn reload(&self, settings: Settings) -> Result<(), Error> {
        let state = self.reload.upgrade().ok_or(Error::Stopped)?;
        let state = lock(&state);
        let prepared = Prepared::new(&settings, state.authenticator.clone())?;
        // Nothing after this step can fail, so an error leaves the old settings whole.
        state.logger.reconfigure(&settings.log, settings.broker.log_types).map_err(Error::Log)?;
        self.commands.send(Command::Reload(Box::new(prepared)));
        self.inspect(|_| ()).ok_or(Error::Stopped)
    }

    /// Asks the broker to stop cleanly, and returns at once.
    pub fn stop(&self) {
        self.commands.send(Command::Stop);
    }

    /// Asks for the store to be synced now.
    #[cfg(feature = "program")]
    pub(crate) fn save(&self) {
        self.commands.send(Command::Save);
    }

    /// Hands an operator's command to the core. The channel closes with no answer if the broker stops first.
    #[cfg(feature = "program")]
    pub(crate) fn administer(
        &self,
        command: hikyaku_core::admin::Command,
    ) -> mpsc::Receiver<super::control::Answer> {
        let (reply, answer) = mpsc::channel();
        self.commands.send(Command::Administer(command, reply));
        answer
    }

    /// Runs `work` on the store's thread, after every batch so far. It gets `None` if there is no store in files.
    #[cfg(feature = "program")]
    pub(crate) fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(Option<&mut crate::store::Store>) -> T + Send + 'static,
    ) -> mpsc::Receiver<T> {
        let (reply, answer) = mpsc::channel();
        self.commands.send(Command::WithStore(Box::new(move |store| drop(reply.send(work(store))))));
        answer
    }

    /// Runs `read` on the broker's thread, after every earlier command, and waits for its result.
    pub(crate) fn inspect<T: Send + 'static>(&self, read: fn(&Broker) -> T) -> Option<T> {
        let (reply, answer) = mpsc::channel();
        self.commands.send(Command::Inspect(Box::new(move |broker| drop(reply.send(read(broker))))));
        answer.recv().ok()
    }
}
