//! The thread that waits for the lease, recovers the broker when it gets it, and waits again when it has lost it.

use std::hash::{BuildHasher, RandomState};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use hikyaku_core::log::Level;
use hikyaku_core::store::Health;
use hikyaku_core::{Broker, Config, Input, Instant, Recovery};

use super::connection::Connection;
use super::error::Result;
use super::lease::{Holder, Lease};
use super::read::StoreRow;
use super::thread::Worker;
use super::writer::{Confirmed, Found, Writer};
use super::{Certainty, Error, Settings, schema};
use crate::lock;
use crate::store::{self, Log, StoreThread};

/// How often a standby asks for the lease.
const ASK_EVERY: Duration = Duration::from_millis(200);

/// What a hub learns from its [`Standby`].
pub enum Event {
    /// Another hub has the lease.
    Waiting,
    /// The database cannot be used now. The cause is in the log.
    Unavailable,
    /// This hub has the lease.
    Active(Box<Active>),
    /// An input for the broker of the last `Active`.
    Input(Input<'static>),
}

/// All that a hub needs to serve.
pub struct Active {
    /// As the last holder left it.
    pub broker: Broker,
    /// What it was recovered with.
    pub config: Config,
    /// The time from which the broker's clock goes on.
    pub now: Instant,
    /// Dropping it gives up the lease, so the hub must first have stopped serving.
    pub store: StoreThread,
    /// The hub must stop serving as soon as this is over.
    pub lease: Certainty,
}

/// A hub's claim to a store, from its start to its stop. The store of the last [`Active`] must be dropped before it.
pub struct Standby {
    config: Arc<Mutex<Config>>,
    /// The thread stops when the channels are dropped.
    running: Option<(Receiver<Event>, Sender<()>, JoinHandle<()>)>,
}

impl Standby {
    /// Makes the first attempt to get the lease, and returns its outcome. It fails only for what waiting cannot mend,
    /// such as a wrong password. `wake` is called for each later event, and when the store has been lost.
    pub fn start(
        settings: Settings,
        config: Config,
        log: Log,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<(Self, Event), store::Error> {
        log(Level::Information, format!("Store: using {settings}."));
        let (config, (sender, events), (stop, stopped)) =
            (Arc::new(Mutex::new(config)), mpsc::channel(), mpsc::channel());
        let mut candidate = Candidate {
            holder: Holder::new()?,
            settings,
            config: Arc::clone(&config),
            events: Events { sender, wake: Arc::new(wake) },
            log,
            connection: None,
            confirmed: None,
            said: String::new(),
            warnings: Vec::new(),
        };
        let first = match candidate.ask() {
            Err(error) if !error.may_pass() => return Err(error.into()),
            outcome => outcome,
        };
        let thread = thread::Builder::new().name("hikyaku-standby".into());
        let thread = thread.spawn(move || candidate.run(first, &stopped))?;
        let first = events.recv().expect("the standby's thread has panicked");
        Ok((Self { config, running: Some((events, stop, thread)) }, first))
    }

    /// The next event, waiting for it for at most this time.
    pub fn next(&self, timeout: Duration) -> Option<Event> {
        self.running.as_ref()?.0.recv_timeout(timeout).ok()
    }

    /// Sets the configuration for the brokers that are recovered from now on.
    pub fn reconfigure(&self, config: Config) {
        *lock(&self.config) = config;
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        if let Some((events, stop, thread)) = self.running.take() {
            drop((stop, events));
            thread.join().ok();
        }
    }
}

#[derive(Clone)]
struct Events {
    sender: Sender<Event>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl Events {
    fn send(&self, event: Event) {
        if self.sender.send(event).is_ok() {
            (self.wake)();
        }
    }
}

enum Answer {
    Taken(Lease),
    /// With the holder's name.
    Refused(Option<String>),
}

struct Candidate {
    settings: Settings,
    holder: Holder,
    config: Arc<Mutex<Config>>,
    events: Events,
    log: Log,
    connection: Option<Connection>,
    /// How far this hub got when it last served, until that has been compared with the database.
    confirmed: Option<Confirmed>,
    /// The last line about the wait, which is not logged twice in a row.
    said: String,
    /// What was wrong with the server's settings at the last connection.
    warnings: Vec<&'static str>,
}

impl Candidate {
    fn run(mut self, mut answer: Result<Answer>, stopped: &Receiver<()>) {
        loop {
            let outcome = answer.and_then(|answer| match answer {
                Answer::Taken(lease) => self.serve(lease),
                Answer::Refused(holder) => {
                    let holder = holder.unwrap_or("another hub".into());
                    self.say(
                        Level::Notice,
                        format!("Store: this hub is a standby. The lease is with {holder}."),
                    );
                    self.events.send(Event::Waiting);
                    Ok(ASK_EVERY)
                }
            });
            let pause = outcome.unwrap_or_else(|error| {
                self.connection = None;
                self.say(
                    Level::Error,
                    format!("Store: this hub is a standby, and cannot use the store: {error}."),
                );
                self.events.send(Event::Unavailable);
                if error.may_pass() { ASK_EVERY } else { self.settings.lease }
            });
            if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            answer = self.ask();
        }
    }

    fn say(&mut self, level: Level, line: String) {
        if self.said != line {
            self.said.clone_from(&line);
            (self.log)(level, line);
        }
    }

    fn ask(&mut self) -> Result<Answer> {
        let connection = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        let row = StoreRow::read(&connection, &self.settings.name)?.ok_or(Error::Deposed)?;
        if let Some(lost @ 1..) = self.confirmed.map(|confirmed| confirmed.lost_in(&row)) {
            let line = format!(
                "Store: THE DATABASE HAS GONE BACK IN TIME. It lacks {lost} commits that it had confirmed, so \
                 acknowledged messages may be lost, and others may be delivered again. The hubs go on from what it has."
            );
            (self.log)(Level::Error, line);
            // With the token gone, a hub that has already taken the store recovers once more, and sees the mark.
            const MARK: &str =
                "UPDATE hikyaku_stores SET is_restored = true, token = 0, claimed_at_commit = last_commit
                WHERE id = $1";
            connection.query(MARK, &[&row.id])?;
        }
        self.confirmed = None;
        let holder = Lease::holder_name(&connection, &self.settings)?;
        if row.is_incomplete && holder.is_none() {
            return Err(Error::Incomplete);
        }
        self.connection = Some(connection);
        let lease = Lease::take(&mut self.connection, &self.settings, self.holder, &self.log)?;
        Ok(lease.map_or(Answer::Refused(holder), Answer::Taken))
    }

    fn connect(&mut self) -> Result<Connection> {
        let connection = Connection::open(&self.settings, "lease", None)?;
        schema::prepare(&connection, &self.settings)?;
        let warnings = schema::warnings(&connection, &self.settings)?;
        for warning in warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
            (self.log)(Level::Warning, format!("Store: {warning}."));
        }
        self.warnings = warnings;
        Ok(connection)
    }

    /// Recovers the broker and hands it over. Once the hub has stopped serving, it returns how long to stand back.
    fn serve(&mut self, lease: Lease) -> Result<Duration> {
        let (config, health) =
            (lock(&self.config).clone(), Health { room: self.settings.max_bytes, writable: true });
        let begin =
            |found: &Found| Recovery::new(config.clone(), RandomState::new().hash_one(()), found.now, health);
        let mut unreadable = 0;
        let record = |recovery: &mut Recovery, key: &[u8], value: &[u8]| {
            unreadable += u64::from(recovery.record(key, value).is_err());
        };
        let (writer, found, mut recovery) = Writer::claim(&self.settings, lease, begin, record)?;
        if writer.is_incomplete {
            return Err(Error::Incomplete);
        }
        if found.is_restored {
            let line = "Store: the database may have gone back in time, as after a restore or the promotion of an \
                        asynchronous replica. If so, acknowledged messages are lost. Others may be delivered again.";
            (self.log)(Level::Warning, line.into());
        }
        if unreadable > 0 {
            (self.log)(Level::Error, format!("Store: {unreadable} records make no sense, and are ignored."));
        }
        found.queues.into_iter().for_each(|queue| recovery.queue(queue));
        found.shared_bytes.into_iter().for_each(|(queue, bytes)| recovery.shared(queue, bytes));
        let broker = recovery.finish();
        self.say(Level::Notice, "Store: this hub has the lease, and is now the active one.".into());

        let (lease, events, wake) =
            (writer.certainty().clone(), self.events.clone(), Arc::clone(&self.events.wake));
        let worker =
            Worker::new(writer, health, self.log.clone(), move |input| events.send(Event::Input(input)));
        let ((go, gone), (hand_back, handed_back)) = (mpsc::channel::<()>(), mpsc::channel());
        let store = StoreThread::spawn_with(move |requests| {
            // No input may come before the broker that it is for.
            gone.recv().ok();
            let (writer, outcome) = worker.run(requests, &*wake);
            hand_back.send(writer).ok();
            outcome
        })?;
        let sent = self.events.sender.send(Event::Active(Box::new(Active {
            broker,
            config,
            now: found.now,
            store,
            lease,
        })));
        drop(go);
        // If the hub has stopped meanwhile, this closes the store.
        drop(sent);
        (self.events.wake)();

        let writer: Writer = handed_back.recv().expect("the store's thread has panicked");
        self.confirmed = Some(writer.confirmed());
        // A hub that gives up a good lease cannot serve, as when its port is taken. Another should get the next turn.
        Ok(if writer.certainty().is_over() { Duration::ZERO } else { self.settings.lease })
    }
}
