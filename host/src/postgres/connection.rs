//! A blocking connection to the primary, on which every call has a time limit.
//!
//! The `postgres` crate wraps `tokio-postgres` in the same way, but it cannot give up on a call. A database that has
//! vanished without closing its sockets would then hold the store's thread for ever.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::env;
use std::future::poll_fn;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Context;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use hikyaku_core::config::Secret;
use hikyaku_core::log::Escaped;
use tokio::runtime::{self, Runtime};
use tokio_postgres::config::{ChannelBinding, SslMode as Encryption};
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Config, Row, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::error::Result;
use super::{Certainty, Error, Settings};
use crate::config::{SslMode, read_password};
use crate::transport::database_tls;

pub type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

/// How often a call that waits looks at the lease.
const LEASE_CHECK: Duration = Duration::from_millis(50);
/// Looking a host up and logging in may each take this many times `connect_timeout`. That must be short, so that a
/// host that has vanished is soon passed over, but a host that answers may be busy or far away.
const LOGIN_FACTOR: u32 = 5;
/// However short the lease is, a server may take this long to fetch a large message from its disk.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);

/// Every query finds its rows by a primary key. The planner would often choose to read a whole table instead, since a
/// queue's table can be empty when it is analysed and large a minute later.
const SESSION: &str = "
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
    SET default_transaction_isolation = 'read committed'; SET client_min_messages = warning;
    SET statement_timeout = 0;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

/// After any error it must be dropped, which also ends its transaction.
pub struct Connection {
    client: Client,
    statements: RefCell<HashMap<&'static str, Statement>>,
    /// Set when the server has stopped waiting for its replica. It then reports success for a commit that may be lost.
    is_unreplicated: Arc<AtomicBool>,
    waiter: Waiter,
}

impl Connection {
    /// Connects to the first host that takes writes. `purpose` shows in `pg_stat_activity`. With a `lease`, each call
    /// ends as soon as that is no longer certain.
    pub fn open(settings: &Settings, purpose: &str, lease: Option<Certainty>) -> Result<Self> {
        let url = &settings.url;
        let tls = database_tls(url).map_err(|error| Error::Misconfigured(error.to_string()))?;
        let (tls, config) = (MakeRustlsConnect::new(tls), config(settings, purpose)?);
        let mut failures = Vec::new();
        for (host, port) in &url.hosts {
            let mut fail = |error: Error| {
                failures.push((error.may_pass(), format!("{}:{port}: {error}", Escaped(host))))
            };
            // Each address of a name gets its own time limit, and may be the primary's.
            for address in addresses(settings, host, lease.clone()).map_err(&mut fail).unwrap_or_default() {
                let mut config = config.clone();
                config.host(host).port(*port);
                address.into_iter().for_each(|address| _ = config.hostaddr(address));
                let open =
                    |encryption| Self::open_one(settings, config.ssl_mode(encryption), &tls, lease.clone());
                match negotiate(if address.is_some() { url.ssl_mode } else { SslMode::Disable }, open) {
                    outcome @ (Ok(_) | Err(Error::LeaseLost)) => return outcome,
                    Err(error) => fail(error),
                }
            }
        }
        let (may_pass, causes): (Vec<_>, Vec<_>) = failures.into_iter().unzip();
        let kind = if may_pass.contains(&true) { Error::Unavailable } else { Error::Misconfigured };
        Err(kind(causes.join("; ")))
    }

    fn open_one(
        settings: &Settings,
        config: &Config,
        tls: &MakeRustlsConnect,
        lease: Option<Certainty>,
    ) -> Result<Self> {
        let waiter = Waiter::new(settings, lease)?;
        let (client, mut socket) = waiter.wait(config.connect(tls.clone()))?;
        let is_unreplicated = Arc::new(AtomicBool::new(false));
        let (flag, has_traffic) = (Arc::clone(&is_unreplicated), Arc::clone(&waiter.has_traffic));
        waiter.runtime().spawn(async move {
            // This task is woken only when there are bytes to move.
            let mut poll = |cx: &mut Context<'_>| {
                has_traffic.store(true, Ordering::Relaxed);
                socket.poll_message(cx)
            };
            while let Some(Ok(message)) = poll_fn(&mut poll).await {
                if matches!(message, AsyncMessage::Notice(it) if it.routine() == Some("SyncRepWaitForLSN")) {
                    flag.store(true, Ordering::Relaxed);
                }
            }
        });
        let connection = Self { client, statements: RefCell::default(), is_unreplicated, waiter };
        if connection.one("SELECT current_setting('transaction_read_only') = 'on'", &[])?.try_get(0)? {
            return Err(Error::Unavailable("it is read-only".into()));
        }
        connection.run(&format!("{SESSION}; {}", server_timeouts("SESSION", settings.lease)))?;
        connection.wait_at_least(settings.lease);
        Ok(connection)
    }

    /// Sets how long a call goes on while no byte moves.
    pub fn set_timeout(&self, timeout: Duration) {
        self.waiter.timeout.set(timeout);
    }

    /// The same for calls that need not fail quickly.
    pub fn wait_at_least(&self, timeout: Duration) {
        self.set_timeout(timeout.max(LEAST_PATIENCE));
    }

    /// Lets calls go on though the lease is over.
    pub fn ignore_lease(&mut self) {
        self.waiter.lease = None;
    }

    /// Runs statements that have no parameters and no result.
    pub fn run(&self, script: &str) -> Result<()> {
        self.call(self.client.batch_execute(script))
    }

    pub fn query(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        self.call(self.client.query(&self.prepare(sql)?, parameters))
    }

    pub fn one(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<Row> {
        self.call(self.client.query_one(&self.prepare(sql)?, parameters))
    }

    /// Runs statements in order, within one round trip.
    pub fn pipeline(&self, queries: &[(&'static str, Parameters<'_>)]) -> Result<()> {
        let prepared = queries.iter().map(|&(sql, parameters)| Ok((self.prepare(sql)?, parameters)));
        let prepared = prepared.collect::<Result<Vec<_>>>()?;
        let calls = prepared.iter().map(|(statement, parameters)| self.client.execute(statement, parameters));
        self.call(try_join_all(calls)).map(drop)
    }

    /// Reads a result of any size.
    pub fn for_each(
        &self,
        sql: &'static str,
        parameters: Parameters<'_>,
        mut each: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let mut rows =
            pin!(self.call(self.client.query_raw(&self.prepare(sql)?, parameters.iter().copied()))?);
        while let Some(row) = self.call(rows.try_next())? {
            each(row)?;
        }
        Ok(())
    }

    fn prepare(&self, sql: &'static str) -> Result<Statement> {
        if let Some(statement) = self.statements.borrow().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.call(self.client.prepare(sql))?;
        self.statements.borrow_mut().insert(sql, statement.clone());
        Ok(statement)
    }

    fn call<T>(&self, call: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        let answer = self.waiter.wait(call)?;
        if self.is_unreplicated.load(Ordering::Relaxed) {
            return Err(Error::Unavailable("the wait for its synchronous replica was cancelled".into()));
        }
        Ok(answer)
    }
}

/// The addresses of a host. The folder of a Unix socket has a single `None`.
fn addresses(settings: &Settings, host: &str, lease: Option<Certainty>) -> Result<Vec<Option<IpAddr>>> {
    if host.starts_with('/') {
        return Ok(vec![None]);
    }
    let found = Waiter::new(settings, lease)?.wait(tokio::net::lookup_host((host, 0)))?;
    Ok(found.map(|address| Some(address.ip())).collect())
}

/// Tries with and without TLS, in the order that `mode` gives. If both fail, the first error is the more telling.
fn negotiate(mode: SslMode, mut open: impl FnMut(Encryption) -> Result<Connection>) -> Result<Connection> {
    let (first, second) = match mode {
        SslMode::Disable => (Encryption::Disable, None),
        SslMode::Allow => (Encryption::Disable, Some(Encryption::Require)),
        SslMode::Prefer => (Encryption::Prefer, Some(Encryption::Disable)),
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => (Encryption::Require, None),
    };
    open(first).or_else(|error| match second.filter(|_| !matches!(error, Error::Timeout(_))) {
        Some(second) => open(second).or(Err(error)),
        None => Err(error),
    })
}

/// Statements that make the server end a wait for a lock, or an idle transaction, after this time. Zero is never.
/// `scope` is `SESSION` or `LOCAL`.
pub fn server_timeouts(scope: &str, timeout: Duration) -> String {
    let millis = timeout.as_millis();
    format!("SET {scope} lock_timeout = {millis}; SET {scope} idle_in_transaction_session_timeout = {millis}")
}

/// All but the host. The password's file is read each time, so that a new password needs no restart.
fn config(settings: &Settings, purpose: &str) -> Result<Config> {
    let (url, mut config) = (&settings.url, Config::new());
    let from_file =
        settings.password_file.as_ref().map(|path| read_password("persistence_password_file", path));
    let from_environment = || env::var_os("PGPASSWORD").map(|password| Secret::new(password.as_bytes()));
    let password = from_file.transpose().map_err(Error::Misconfigured)?;
    if let Some(password) = password.or_else(|| url.password.clone()).or_else(from_environment) {
        config.password(password.expose());
    }
    url.user.iter().for_each(|user| _ = config.user(user));
    url.database.iter().for_each(|database| _ = config.dbname(database));
    url.options.iter().for_each(|options| _ = config.options(options));
    config.application_name(format!("{} {purpose}", url.application_name.as_deref().unwrap_or("hikyaku")));
    config.connect_timeout(url.connect_timeout);
    // However long the lease is, a server whose machine has vanished is given up on within ten seconds.
    config.keepalives_idle(Duration::from_secs(5)).keepalives_interval(Duration::from_secs(1));
    config.tcp_user_timeout(Duration::from_secs(10));
    config.channel_binding(match url.channel_binding {
        None => ChannelBinding::Prefer,
        Some(true) => ChannelBinding::Require,
        Some(false) => ChannelBinding::Disable,
    });
    Ok(config)
}

/// Blocks on a future, within limits.
struct Waiter {
    /// It has no thread of its own, so the connection does something only during a call.
    runtime: Option<Runtime>,
    timeout: Cell<Duration>,
    /// Set when bytes move, which starts the timeout again.
    has_traffic: Arc<AtomicBool>,
    lease: Option<Certainty>,
}

impl Waiter {
    fn new(settings: &Settings, lease: Option<Certainty>) -> Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let timeout = Cell::new(settings.url.connect_timeout * LOGIN_FACTOR);
        Ok(Self { runtime: Some(runtime), timeout, has_traffic: Arc::default(), lease })
    }

    fn runtime(&self) -> &Runtime {
        self.runtime.as_ref().expect("only a drop takes it")
    }

    fn wait<T, E: Into<Error>>(&self, call: impl Future<Output = Result<T, E>>) -> Result<T> {
        // Counting waits, and not reading a clock, leaves out the time in which this process was busy or frozen.
        let (mut call, mut silence) = (pin!(call), Duration::ZERO);
        self.runtime().block_on(async {
            loop {
                match tokio::time::timeout(LEASE_CHECK, call.as_mut()).await {
                    Ok(answer) => return answer.map_err(Into::into),
                    Err(_) if self.lease.as_ref().is_some_and(Certainty::is_over) => {
                        return Err(Error::LeaseLost);
                    }
                    Err(_) if self.has_traffic.swap(false, Ordering::Relaxed) => silence = Duration::ZERO,
                    Err(_) if silence >= self.timeout.get() => {
                        return Err(Error::timeout(self.timeout.get()));
                    }
                    Err(_) => silence += LEASE_CHECK,
                }
            }
        })
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        // A plain drop would wait for a look-up of the host's name, however long that takes.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
