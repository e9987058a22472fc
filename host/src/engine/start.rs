//! Starting an engine from settings, and reloading it with new ones.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time;

use hikyaku_core::log::Level;
use hikyaku_core::{Broker, Input, Instant, Login};

use super::accept::{Listeners, Throttle, Update};
use super::command::{Command, CommandSender};
use super::connections::Connections;
use super::handle::ReloadState;
use super::logins::Logins;
use super::prepared::{Authenticator, Prepared};
use super::{Core, Engine, Handle, Runtime, Stage};
use crate::config::Settings;
use crate::log::Logger;
use crate::store::{self, StoreThread};
use crate::{Error, lock};

/// What a broker is started from: [`Settings`], and optionally the program's own
/// [check of logins](Settings::with_authenticator).
pub struct Options {
    settings: Settings,
    authenticator: Option<Authenticator>,
}

impl From<Settings> for Options {
    fn from(settings: Settings) -> Self {
        Self { settings, authenticator: None }
    }
}

impl Settings {
    /// Checks logins with `accepts` instead of any password file. It is called for each client that gives a user
    /// name, on a pool of threads where it may block.
    pub fn with_authenticator(self, accepts: impl Fn(&Login) -> bool + Send + Sync + 'static) -> Options {
        Options { settings: self, authenticator: Some(Arc::new(accepts)) }
    }
}

impl Engine {
    /// Reads the files that the settings name, binds the listeners and recovers the store, all of which blocks.
    pub fn start<R: Runtime>(Options { settings, authenticator }: Options) -> Result<(Self, R), Error> {
        let (prepared, store) = (Prepared::new(&settings, authenticator)?, settings.store()?);
        let logger = Logger::open(&settings.log, settings.broker.log_types).map_err(Error::Log)?;
        Self::start_prepared(prepared, store, logger)
    }

    /// The second half of [`start`](Self::start). The binaries drop root and detach during the first half.
    pub(crate) fn start_prepared<R: Runtime>(
        prepared: Prepared,
        store: Option<store::Settings>,
        logger: Logger,
    ) -> Result<(Self, R), Error> {
        let (runtime, reactor) = R::new(&prepared.config.limits).map_err(Error::System)?;
        prepared.notes.iter().for_each(|note| note.log(&logger));
        let (commands, inbox) = CommandSender::new(reactor.waker());

        let mut listeners = Listeners::new(commands.clone(), logger.clone());
        let role = prepared.first_role();
        listeners.update(&prepared.endpoints_for(role)).failures.into_iter().next().map_or(Ok(()), Err)?;

        let (config, seed) = (prepared.config_for(role), RandomState::new().hash_one(()));
        let (broker, now, store) = match &store {
            None => (Broker::new(config, seed, Instant::default()), Instant::default(), None),
            Some(location) => {
                let (log, commands) = (logger.clone(), commands.clone());
                let log = Arc::new(move |level, line: String| log.log(level, &line));
                let opened = store::open(location, config, seed, log)?;
                let report = move |input| commands.send(Command::Input(input));
                let thread = StoreThread::spawn(opened.store, location.sync_interval, report);
                (opened.broker, opened.now, Some(thread.map_err(Error::System)?))
            }
        };

        let reload = ReloadState { authenticator: prepared.authenticator.clone(), logger: logger.clone() };
        let reload = Arc::new(Mutex::new(reload));
        let mut engine = Self {
            inbox,
            core: Core { broker, origin: (time::Instant::now(), now), now, logger },
            stage: Stage::Running,
            prepared,
            connections: Connections::new(),
            reactor,
            listeners,
            dials: HashMap::new(),
            logins: Logins::start(&commands).map_err(Error::System)?,
            #[cfg(feature = "program")]
            control: Default::default(),
            jobs: commands.clone(),
            store,
            #[cfg(feature = "postgres")]
            failover: None,
            #[cfg(feature = "status")]
            http: None,
            refusals: Throttle::default(),
            handle: Handle {
                commands,
                addresses: Arc::default(),
                role: Arc::new(Mutex::new(role)),
                reload: Arc::downgrade(&reload),
            },
            _reload: reload,
        };
        engine.listen()?;
        #[cfg(feature = "postgres")]
        engine.start_failover()?;
        Ok((engine, runtime))
    }

    pub(super) fn reload(&mut self, prepared: Prepared) {
        // Add the connections that the old listeners have accepted, so that the reload checks them with the rest.
        for accepted in self.listeners.pause() {
            self.add_client(accepted);
        }
        self.prepared = prepared;
        self.prepared.notes.iter().for_each(|note| note.log(&self.core.logger));
        #[cfg(feature = "postgres")]
        self.reconfigure_failover();
        let role = self.handle.role();
        let Update { closed, failures } = self.listeners.update(&self.prepared.endpoints_for(role));
        self.connections.reload(&closed, &self.prepared.acceptors, &mut self.core);
        self.core.tell(Input::Reconfigure(Box::new(self.prepared.config_for(role))));
        for error in failures.into_iter().chain(self.listen().err()) {
            self.core.logger.log(Level::Error, &format!("Error: {error}. The next reload tries again."));
        }
    }

    /// Starts accepting on the listeners that are open.
    pub(super) fn listen(&mut self) -> Result<(), Error> {
        *lock(&self.handle.addresses) = self.listeners.addresses();
        #[cfg(feature = "status")]
        if self.http.is_none() && !self.prepared.http.is_empty() {
            let commands = self.handle.commands.clone();
            let inspect = move |job| commands.send(Command::Inspect(job));
            let server =
                crate::status::Server::start(inspect, self.handle.role.clone(), self.core.logger.clone());
            self.http = Some(server.map_err(Error::System)?);
        }
        self.listeners.resume().map_err(Error::System)
    }
}
