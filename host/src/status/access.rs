//! An `http_api` listener's TLS, passwords and ACL, applied as they would be to an MQTT client that reads `$SYS`.

use std::collections::HashMap;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use data_encoding::BASE64;
use hikyaku_core::acl::{Access, Acl};
use hikyaku_core::config::{Listener, ListenerId, Secret};
use hikyaku_core::status::Status;
use hikyaku_core::{Config, Login, LoginTicket, Verdict};
use sha2::{Digest, Sha256};

use super::monitor::Snapshot;
use crate::config::password::Checker;
use crate::lock;
use crate::transport::Acceptor;

/// The topic whose ACL entry governs the list of clients. Nothing is published on it.
const CLIENT_LIST: &str = "$SYS/broker/clients/list";
/// How long a successful login is remembered. The page polls every few seconds, and hashing is slow on purpose.
const LOGIN_CACHE_TIME: Duration = Duration::from_secs(60);
/// Slows down password guessing, and keeps it from taking a processor away from the broker.
const DELAY_AFTER_REFUSAL: Duration = Duration::from_millis(100);

/// The rules of one `http_api` listener. A reload makes a new one.
pub(crate) struct AccessControl {
    pub(super) acceptor: Acceptor,
    pub(super) rules: Listener,
    /// If this is set, a request's `Host` must be this name, `localhost` or an IP address.
    pub(crate) local_name: Option<String>,
    acl: Option<Acl>,
    checker: Checker,
    /// Allows one password check at a time, because a check may take tens of megabytes.
    checking: Mutex<()>,
    /// The digests of the names and passwords that passed lately.
    passed: Mutex<HashMap<[u8; 32], Instant>>,
}

/// A user name and a password.
pub(crate) struct Credentials(pub String, pub Secret);

impl Credentials {
    /// Reads an `Authorization` header (RFC 7617).
    pub fn parse(header: &[u8]) -> Option<Self> {
        let (scheme, encoded) = str::from_utf8(header).ok()?.split_once(' ')?;
        let pair =
            BASE64.decode(encoded.trim().as_bytes()).ok().filter(|_| scheme.eq_ignore_ascii_case("Basic"))?;
        let (name, password) = pair.split_at(pair.iter().position(|&byte| byte == b':')?);
        Some(Self(str::from_utf8(name).ok()?.into(), Secret::new(&password[1..])))
    }

    pub fn header(&self) -> String {
        format!("Basic {}", BASE64.encode(&[self.0.as_bytes(), b":", self.1.expose()].concat()))
    }
}

impl AccessControl {
    pub fn new(config: &Config, id: ListenerId, acceptor: Acceptor, checker: Checker) -> Self {
        let rules = config.listeners.iter().find(|rules| rules.id == id).expect("every listener has rules");
        let acl = rules.acl.map(|index| config.acls[index].clone());
        let (checking, passed) = (Mutex::default(), Mutex::default());
        Self { acceptor, rules: rules.clone(), local_name: None, acl, checker, checking, passed }
    }

    /// `identity` is the user name from a client certificate. The password check is skipped if the connection
    /// `is_closed` by the time its turn comes.
    pub(super) fn authenticate(
        &self,
        identity: Option<&str>,
        credentials: Option<&Credentials>,
        is_closed: impl Fn() -> bool,
    ) -> Option<User<'_>> {
        let is_authenticated = match credentials {
            _ if identity.is_some() => true,
            Some(credentials) if self.rules.checks_passwords => self.accepts(credentials, is_closed),
            _ => self.rules.allow_anonymous,
        };
        let user = identity.or(credentials.map(|Credentials(name, _)| name.as_str()));
        is_authenticated.then(|| User { acl: self.acl.as_ref(), name: user.map(Into::into) })
    }

    fn accepts(&self, credentials: &Credentials, is_closed: impl Fn() -> bool) -> bool {
        let digest = Sha256::digest(credentials.header()).into();
        let is_fresh = |at: &Instant| at.elapsed() < LOGIN_CACHE_TIME;
        if lock(&self.passed).get(&digest).is_some_and(is_fresh) {
            return true;
        }
        let _turn = lock(&self.checking);
        let login = Login {
            ticket: LoginTicket::DETACHED,
            listener: self.rules.id,
            client_id: String::new(),
            username: credentials.0.clone(),
            password: Some(credentials.1.clone()),
        };
        if is_closed() {
            return false;
        } else if !matches!((self.checker)(&login), Verdict::Accepted | Verdict::Matched(_)) {
            thread::sleep(DELAY_AFTER_REFUSAL);
            return false;
        }
        let mut passed = lock(&self.passed);
        passed.retain(|_, at| is_fresh(at));
        passed.insert(digest, Instant::now());
        true
    }
}

/// An authenticated or anonymous user, with the ACL that applies.
pub(super) struct User<'a> {
    acl: Option<&'a Acl>,
    pub name: Option<String>,
}

impl User<'_> {
    /// Whether the ACL lets this user read every broker-wide metric.
    pub fn may_see_totals(&self, status: &Status) -> bool {
        self.may_read_all(|visit| status.metrics(visit))
    }

    /// Removes what the ACL does not let this user see.
    pub fn filter(&self, snapshot: &mut Snapshot) {
        // Sites are clients too.
        if !self.may_read(CLIENT_LIST) {
            (snapshot.clients, snapshot.status.sites.list) = (None, Vec::new());
        }
        self.filter_dead_letters(&mut snapshot.status);
        snapshot.found.iter_mut().chain([&mut snapshot.status]).for_each(|status| self.filter_queues(status));
    }

    /// A dead letter is shown to those who may see both the dead letters' group and the letter's source.
    fn filter_dead_letters(&self, status: &mut Status) {
        let hidden_groups =
            Vec::from_iter(status.groups.iter().filter(|it| !self.may_read_all(|visit| it.metrics(visit))));
        let hidden_bridges =
            Vec::from_iter(status.bridges.iter().filter(|it| !self.may_read_all(|visit| it.metrics(visit))));
        status.recent_dead_letters.retain(|letter| {
            // The source may have ended, so the ACL is asked about its name as well.
            self.may_read_all(|visit| letter.metric_of_source(visit))
                && hidden_groups
                    .iter()
                    .all(|group| !group.holds_dead_letters() && group.name != letter.source)
                && hidden_bridges.iter().all(|bridge| Some(&*bridge.name) != letter.bridge())
        });
    }

    /// Removes each bridge, group and member that has a metric which the ACL does not let this user read.
    fn filter_queues(&self, status: &mut Status) {
        status.bridges.retain(|bridge| self.may_read_all(|visit| bridge.metrics(visit)));
        status.groups.retain(|group| self.may_read_all(|visit| group.metrics(visit)));
        for group in &mut status.groups {
            let mut members = std::mem::take(&mut group.members);
            members.retain(|member| self.may_read_all(|visit| member.metrics(group, visit)));
            group.members = members;
            let mut evictions = group.evictions.take();
            evictions.take_if(|it| !self.may_read_all(|visit| it.metric_of_member(group, visit)));
            group.evictions = evictions;
        }
    }

    fn may_read_all(&self, metrics: impl FnOnce(&mut dyn FnMut(&str, &str))) -> bool {
        let mut is_allowed = true;
        if self.acl.is_some() {
            metrics(&mut |topic, _| is_allowed &= self.may_read(topic));
        }
        is_allowed
    }

    fn may_read(&self, topic: &str) -> bool {
        let user = self.name.as_deref().map(str::as_bytes);
        self.acl.is_none_or(|acl| acl.allows(b"", user, Access::Read, topic.as_bytes()))
    }
}
