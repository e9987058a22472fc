//! The lease, which says whose turn it is to serve. It runs on the database's clock.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hikyaku_core::log::{Escaped, Level};

use super::connection::Connection;
use super::error::Result;
use super::{Error, Settings};
use crate::lock;
use crate::store::Log;

const TAKE: &str = "UPDATE hikyaku_leases
    SET holder = $2, holder_name = $4, expires = clock_timestamp() + make_interval(secs => $3)
    WHERE name = $1 AND (holder = $2 OR expires < clock_timestamp()) RETURNING true";
/// A renewal waits for neither the disk nor a replica, since a hub that stepped down whenever commits were slow would
/// only make things worse. If the database loses it, a standby may take over early, which the token makes safe.
const RENEW: &str = "UPDATE hikyaku_leases SET expires = clock_timestamp() + make_interval(secs => $3)
    WHERE name = $1 AND holder = $2 RETURNING set_config('synchronous_commit', 'off', true)";
const RELEASE: &str = "UPDATE hikyaku_leases SET holder = NULL, expires = '-infinity'
    WHERE name = $1 AND holder = $2 RETURNING set_config('synchronous_commit', 'off', true)";

/// Until when this process is sure of its lease. Once that time has passed, no renewal brings it back.
#[derive(Clone, Debug)]
pub struct Certainty(Arc<Mutex<Instant>>);

impl Certainty {
    /// How long the lease is still certain.
    pub fn left(&self) -> Duration {
        lock(&self.0).saturating_duration_since(Instant::now())
    }

    /// Whether another hub may have the lease by now.
    pub fn is_over(&self) -> bool {
        self.left().is_zero()
    }

    pub(super) fn end(&self) {
        self.set(Instant::now());
    }

    fn set(&self, new: Instant) {
        let mut until = lock(&self.0);
        if *until > Instant::now() {
            *until = new;
        }
    }
}

/// A process that may hold the lease, by a random number.
#[derive(Clone, Copy)]
pub struct Holder(pub i64);

impl Holder {
    pub fn new() -> Result<Self> {
        random().map(Self)
    }
}

/// The system's randomness, since two hubs that were cloned from one image must not draw the same numbers.
pub fn random() -> Result<i64> {
    getrandom::u64().map(u64::cast_signed).map_err(|error| Error::Unavailable(error.to_string()))
}

/// A lease that a thread keeps renewing. Dropping it gives the lease up, so that a standby need not wait.
pub struct Lease {
    pub holder: Holder,
    pub certainty: Certainty,
    renewer: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Lease {
    /// Takes the lease if it has run out, or is this holder's already. It then keeps the connection for itself.
    pub fn take(
        connection: &mut Option<Connection>,
        settings: &Settings,
        holder: Holder,
        log: &Log,
    ) -> Result<Option<Self>> {
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let name = format!("process {} on {machine}", std::process::id());
        let (asked, seconds) = (Instant::now(), settings.lease.as_secs_f64());
        let open = connection.as_ref().expect("the caller has connected");
        if open.query(TAKE, &[&settings.name, &holder.0, &seconds, &name])?.is_empty() {
            return Ok(None);
        }
        let certainty = Certainty(Arc::new(Mutex::new(certain_until(asked, settings))));
        let renewer = Renewer {
            connection: connection.take(),
            settings: settings.clone(),
            holder,
            certainty: certainty.clone(),
            log: log.clone(),
        };
        let (stop, stopped) = mpsc::channel();
        let thread =
            thread::Builder::new().name("hikyaku-lease".into()).spawn(move || renewer.run(&stopped))?;
        Ok(Some(Self { holder, certainty, renewer: Some((stop, thread)) }))
    }

    /// Who has the lease, in words for an operator.
    pub fn holder_name(connection: &Connection, settings: &Settings) -> Result<Option<String>> {
        const READ: &str =
            "SELECT holder_name FROM hikyaku_leases WHERE name = $1 AND expires >= clock_timestamp()";
        let rows = connection.query(READ, &[&settings.name])?;
        rows.first().map(|row| Ok(Escaped(row.try_get::<_, &str>(0)?).to_string())).transpose()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.certainty.end();
        if let Some((stop, thread)) = self.renewer.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

/// The database starts the lease some time after it was `asked`. The last tenth is left for closing the connections.
fn certain_until(asked: Instant, settings: &Settings) -> Instant {
    asked + settings.lease * 9 / 10
}

struct Renewer {
    connection: Option<Connection>,
    settings: Settings,
    holder: Holder,
    certainty: Certainty,
    log: Log,
}

impl Renewer {
    fn run(mut self, stopped: &Receiver<()>) {
        let mut is_failing = false;
        let pause = |is_failing| if is_failing { 20 } else { 5 };
        while stopped.recv_timeout(self.settings.lease / pause(is_failing)) == Err(RecvTimeoutError::Timeout)
        {
            if !self.certainty.is_over() {
                let outcome = self.renew();
                if let (Err(error), false) = (&outcome, is_failing) {
                    (self.log)(Level::Warning, format!("Store: cannot renew the lease: {error}."));
                }
                is_failing = outcome.is_err();
            }
        }
        // If this fails, the lease runs out by itself.
        if let Some(mut connection) = self.connection {
            connection.ignore_lease();
            connection.query(RELEASE, &[&self.settings.name, &self.holder.0]).ok();
        }
    }

    fn renew(&mut self) -> Result<()> {
        let Self { settings, holder, certainty, .. } = self;
        let open = || Connection::open(settings, "lease", Some(certainty.clone()));
        let connection = self.connection.take().map_or_else(open, Ok)?;
        // A connection that has gone silent must leave time to try another.
        connection.set_timeout(settings.lease * 2 / 5);
        let asked = Instant::now();
        if connection.query(RENEW, &[&settings.name, &holder.0, &settings.lease.as_secs_f64()])?.is_empty() {
            certainty.end();
            return Err(Error::Deposed);
        }
        certainty.set(certain_until(asked, settings));
        self.connection = Some(connection);
        Ok(())
    }
}
