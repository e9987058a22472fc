//! Becoming the active hub of a store in a database, and becoming a standby again.
//!
//! A standby's core is an empty one with no store and no bridges, which no MQTT client can reach. Only its `http_api`
//! listeners are open.

use std::sync::Arc;
use std::time::{self, Duration};

use hikyaku_core::log::Level;
use hikyaku_core::status::Role;
use hikyaku_core::{Broker, Input, Instant};

use super::connections::Connections;
use super::logins::Logins;
use super::{Core, Engine, Stage};
use crate::postgres::{Active, Certainty, Event, Standby};
use crate::{Error, lock};

pub(super) struct Failover {
    standby: Standby,
    /// `None` in a standby.
    lease: Option<Certainty>,
}

impl Engine {
    /// Makes the first attempt to become the active hub, if the store is in a database.
    pub(super) fn start_failover(&mut self) -> Result<(), Error> {
        let Some(settings) = self.prepared.database.clone() else { return Ok(()) };
        let (logger, commands) = (self.core.logger.clone(), self.handle.commands.clone());
        let log = Arc::new(move |level, line: String| logger.log(level, &line));
        let (standby, first) =
            Standby::start(settings, self.prepared.config.clone(), log, move || commands.wake())?;
        self.failover = Some(Failover { standby, lease: None });
        self.handle_event(first)
    }

    pub(super) fn reconfigure_failover(&self) {
        self.failover.iter().for_each(|failover| failover.standby.reconfigure(self.prepared.config.clone()));
    }

    /// How long the lease is still certain, in an active hub that has one.
    pub(super) fn lease_left(&self) -> Option<Duration> {
        Some(self.failover.as_ref()?.lease.as_ref()?.left())
    }

    pub(super) fn check_lease(&mut self) {
        if self.lease_left() == Some(Duration::ZERO) {
            self.step_down();
        }
    }

    pub(super) fn handle_events(&mut self) {
        while let Some(event) = self.failover.as_ref().and_then(|it| it.standby.next(Duration::ZERO)) {
            if let Err(error) = self.handle_event(event) {
                self.core.logger.log(Level::Error, &format!("Error: {error}. This hub gives the lease up."));
            }
        }
    }

    fn handle_event(&mut self, event: Event) -> Result<(), Error> {
        match event {
            Event::Waiting => *lock(&self.handle.role) = Role::Standby,
            Event::Unavailable => *lock(&self.handle.role) = Role::Disconnected,
            Event::Active(active) if self.stage == Stage::Running => {
                return self.take_over(*active).inspect_err(|_| self.step_down());
            }
            Event::Input(input) if self.store.is_some() => self.core.tell(input),
            Event::Active(_) | Event::Input(_) => {}
        }
        Ok(())
    }

    fn take_over(&mut self, Active { broker, config, now, store, lease }: Active) -> Result<(), Error> {
        self.store = Some(store);
        self.replace_core(broker, now, Some(lease));
        if config != self.prepared.config {
            self.core.tell(Input::Reconfigure(Box::new(self.prepared.config.clone())));
        }
        // Each core numbers its connections afresh, so it must not get the answer to a login or a dial of another.
        self.jobs = self.jobs.for_next_core();
        self.logins = Logins::start(&self.jobs).map_err(Error::System)?;
        self.open_listeners()
    }

    /// Forgets all that this hub knew, without a word to any client. What the core has yet to send may no longer be
    /// true, and the next holder has all that was acknowledged.
    fn step_down(&mut self) {
        self.connections = Connections::new();
        self.dials.clear();
        #[cfg(feature = "program")]
        self.control.abandon();
        self.logins.retain(|_| false);
        let empty = Broker::new(self.prepared.config_for(Role::Standby), 0, Instant::default());
        self.replace_core(empty, Instant::default(), None);
        if self.stage != Stage::Running {
            self.stage = Stage::Stopping;
            self.core.tell(Input::Stop);
        } else if let Err(error) = self.open_listeners() {
            self.core.logger.log(Level::Error, &format!("Error: {error}. The next reload tries again."));
        }
        // This gives the lease up, so it comes last.
        self.store = None;
    }

    fn replace_core(&mut self, broker: Broker, now: Instant, lease: Option<Certainty>) {
        *lock(&self.handle.role) = if lease.is_some() { Role::Active } else { Role::Standby };
        #[cfg(feature = "status")]
        self.http.iter().for_each(crate::status::Server::forget_history);
        self.failover.as_mut().expect("only a hub on a database changes its core").lease = lease;
        self.core =
            Core { broker, origin: (time::Instant::now(), now), now, logger: self.core.logger.clone() };
    }

    /// Opens the listeners that this hub's role needs, and closes the others.
    fn open_listeners(&mut self) -> Result<(), Error> {
        let accepted = self.listeners.pause();
        accepted.into_iter().for_each(|accepted| self.add_client(accepted));
        let update = self.listeners.update(&self.prepared.endpoints_for(self.handle.role()));
        self.listen()?;
        update.failures.into_iter().next().map_or(Ok(()), Err)
    }
}
