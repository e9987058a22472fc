//! Settings with every file that they name already read, so that applying them cannot fail.

use std::collections::HashMap;
use std::sync::Arc;

use hikyaku_core::config::{self as rules, ListenerId};
use hikyaku_core::status::Role;
use hikyaku_core::{Config, Login, Verdict};

use super::bind::Endpoint;
use super::dial::Dialler;
use crate::Error;
use crate::config::password::Checker;
use crate::config::{Loaded, Note, Protocol, Settings};
use crate::log::Destination;
#[cfg(feature = "status")]
use crate::status::AccessControl;
use crate::transport::{Acceptor, Connector};

/// The listener of clients inside the program. No configured listener can have this identifier.
pub(super) const IN_PROCESS: ListenerId = ListenerId { port: 0, ordinal: u16::MAX };

/// A program's own check of a user name and password. It may be slow, and runs on a pool of threads.
pub(super) type Authenticator = Arc<dyn Fn(&Login) -> bool + Send + Sync>;

pub(crate) struct Prepared {
    pub(super) config: Config,
    pub(super) authenticator: Option<Authenticator>,
    pub(super) checker: Checker,
    pub(super) endpoints: Vec<(ListenerId, Endpoint)>,
    pub(super) acceptors: HashMap<ListenerId, Acceptor>,
    /// One for each `http_api` listener.
    #[cfg(feature = "status")]
    pub(super) http: HashMap<ListenerId, Arc<AccessControl>>,
    /// How to dial each bridge, by its name.
    pub(super) bridges: HashMap<String, Arc<Dialler>>,
    #[cfg(feature = "postgres")]
    pub(super) database: Option<crate::postgres::Settings>,
    pub(super) tcp_nodelay: bool,
    pub(super) logs_to_topic: bool,
    /// Warnings about the files.
    pub(super) notes: Vec<Note>,
}

impl Prepared {
    pub fn new(settings: &Settings, authenticator: Option<Authenticator>) -> Result<Self, Error> {
        if cfg!(not(feature = "postgres")) && settings.persistence.database().is_some() {
            return Err(Error::MissingFeature("postgres"));
        }
        let Loaded { mut config, passwords, notes } = settings.load()?;
        for listener in &mut config.listeners {
            listener.checks_passwords |= authenticator.is_some();
        }
        config.can_compress = true;
        config.listeners.push(rules::Listener { id: IN_PROCESS, ..rules::Listener::default() });
        let verdict = |is_accepted| if is_accepted { Verdict::Accepted } else { Verdict::Rejected };
        let checker: Checker = match authenticator.clone() {
            Some(accepts) => Arc::new(move |login| verdict(accepts(login))),
            None => Arc::new(move |login| passwords.check(login)),
        };

        let keylog = settings.tls_keylog.as_deref();
        let (mut endpoints, mut acceptors, mut bridges) = (Vec::new(), HashMap::new(), HashMap::new());
        #[cfg(feature = "status")]
        let mut http = HashMap::new();
        for (id, listener) in settings.listeners_by_id() {
            let (acceptor, endpoint) = (Acceptor::new(listener, keylog)?, Endpoint::new(listener));
            match listener.protocol {
                Protocol::Mqtt | Protocol::Websockets => _ = acceptors.insert(id, acceptor),
                #[cfg(not(feature = "status"))]
                Protocol::HttpApi => return Err(Error::MissingFeature("status")),
                #[cfg(feature = "status")]
                Protocol::HttpApi => {
                    let mut access = AccessControl::new(&config, id, acceptor, checker.clone());
                    // TLS and passwords already defeat DNS rebinding, so only a listener with neither checks `Host`.
                    let is_open = listener.tls.is_none() && listener.rules.allow_anonymous;
                    access.local_name = endpoint.loopback_name().filter(|_| is_open).map(String::from);
                    http.insert(id, Arc::new(access));
                }
            }
            endpoints.push((id, endpoint));
        }
        for bridge in &settings.bridges {
            let tls = bridge.tls.as_ref().map(|tls| Connector::new(tls, keylog)).transpose()?;
            bridges.insert(bridge.rules.name.clone(), Arc::new(Dialler { bridge: bridge.clone(), tls }));
        }
        Ok(Self {
            config,
            authenticator,
            checker,
            endpoints,
            acceptors,
            #[cfg(feature = "status")]
            http,
            bridges,
            #[cfg(feature = "postgres")]
            database: crate::postgres::Settings::new(&settings.persistence),
            tcp_nodelay: settings.tcp_nodelay,
            logs_to_topic: settings.log.destinations.contains(&Destination::Topic),
            notes,
        })
    }

    /// A broker whose store is in a database is a standby until it has the lease.
    pub(super) fn first_role(&self) -> Role {
        #[cfg(feature = "postgres")]
        if self.database.is_some() {
            return Role::Standby;
        }
        Role::Active
    }

    /// A standby has no bridges and no groups.
    pub(super) fn config_for(&self, role: Role) -> Config {
        let mut config = self.config.clone();
        if role != Role::Active {
            config.bridges.clear();
            config.sharing.declared.clear();
        }
        config
    }

    /// A standby's MQTT ports are closed.
    pub(super) fn endpoints_for(&self, role: Role) -> Vec<(ListenerId, Endpoint)> {
        let is_wanted = |id| role == Role::Active || !self.acceptors.contains_key(id);
        self.endpoints.iter().filter(|(id, _)| is_wanted(id)).cloned().collect()
    }
}
