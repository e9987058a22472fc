//! The log. A thread of its own does the writing, so that no destination can stall the broker.

mod settings;
mod writer;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use hikyaku_core::log::{Level, Levels};

pub use self::settings::{Destination, LogFormat, LogSettings, Timestamp};
use self::writer::{Backlog, Job, Line, Writer};
use crate::lock;

/// Bytes of lines that may wait for a slow destination. More are dropped and counted.
const MAX_WAITING_BYTES: usize = 4 << 20;
/// Lines that may wait for [`Logger::announcements`].
const MAX_ANNOUNCEMENTS: usize = 10_000;
/// How long [`Logger::flush`] waits for a destination that is stuck.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// A handle on the log. Its thread ends with the last clone.
#[derive(Clone, Debug)]
pub struct Logger {
    jobs: Sender<Job>,
    backlog: Arc<Backlog>,
    state: Arc<Mutex<State>>,
}

#[derive(Debug)]
struct State {
    settings: LogSettings,
    levels: Levels,
    announcements: Vec<(&'static str, String)>,
}

impl Logger {
    /// Opens the destinations, for lines of these levels. It starts a thread, so it comes after any fork.
    pub fn open(settings: &LogSettings, levels: Levels) -> io::Result<Self> {
        let (writer, backlog) = (Writer::open(settings)?, Arc::new(Backlog::default()));
        let (jobs, inbox) = mpsc::channel();
        let theirs = Arc::clone(&backlog);
        thread::Builder::new().name("log".into()).spawn(move || writer.run(&inbox, &theirs))?;
        let state = State { settings: settings.clone(), levels, announcements: Vec::new() };
        Ok(Self { jobs, backlog, state: Arc::new(Mutex::new(state)) })
    }

    /// Logs a line, without waiting for it to be written.
    pub fn log(&self, level: Level, text: &str) {
        let mut state = lock(&self.state);
        if !state.levels.contains(level) {
            return;
        }
        let line = Line { level, time: SystemTime::now(), text: text.into() };
        let is_announced = state.settings.destinations.contains(&Destination::Topic);
        if let Some(topic) = topic(level).filter(|_| is_announced) {
            if state.announcements.len() < MAX_ANNOUNCEMENTS {
                let stamped = state.settings.line(level, line.time, text);
                state.announcements.push((topic, stamped));
            } else {
                self.backlog.dropped.fetch_add(1, Relaxed);
            }
        }
        if self.backlog.bytes.load(Relaxed) < MAX_WAITING_BYTES {
            self.backlog.bytes.fetch_add(line.size(), Relaxed);
            self.send(Job::Write(line));
        } else {
            self.backlog.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Takes the topics and lines that `log_dest topic` is to publish.
    pub fn announcements(&self) -> Vec<(&'static str, String)> {
        std::mem::take(&mut lock(&self.state).announcements)
    }

    /// Switches to new settings, and reopens their files. After an error nothing has changed.
    pub fn reconfigure(&self, settings: &LogSettings, levels: Levels) -> io::Result<()> {
        let writer = Writer::open(settings)?;
        let mut state = lock(&self.state);
        (state.settings, state.levels) = (settings.clone(), levels);
        self.send(Job::Replace(Box::new(writer)));
        Ok(())
    }

    /// Reopens the files, as after a rotation. If that fails, it logs a warning and keeps the old ones.
    pub fn reopen(&self) {
        self.send(Job::Reopen);
    }

    /// Waits until the lines so far are written, or a few seconds have passed.
    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        self.send(Job::Flush(done));
        wait.recv_timeout(FLUSH_TIMEOUT).ok();
    }

    fn send(&self, job: Job) {
        // The broker goes on without a log if its thread has died.
        self.jobs.send(job).ok();
    }
}

/// Debug lines have no topic: publishing one would log another.
fn topic(level: Level) -> Option<&'static str> {
    Some(match level {
        Level::Error => "$SYS/broker/log/E",
        Level::Warning => "$SYS/broker/log/W",
        Level::Notice => "$SYS/broker/log/N",
        Level::Information => "$SYS/broker/log/I",
        Level::Subscribe => "$SYS/broker/log/M/subscribe",
        Level::Unsubscribe => "$SYS/broker/log/M/unsubscribe",
        Level::Debug => return None,
    })
}
