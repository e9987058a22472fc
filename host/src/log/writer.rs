//! The log's thread.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::time::SystemTime;

use hikyaku_core::log::Level;
use syslog::{Facility, Formatter3164, LoggerBackend};

use super::{Destination, LogSettings};

pub(super) enum Job {
    Write(Line),
    Replace(Box<Writer>),
    Reopen,
    Flush(Sender<()>),
}

pub(super) struct Line {
    pub level: Level,
    pub time: SystemTime,
    pub text: String,
}

impl Line {
    /// The memory that it takes while it waits.
    pub fn size(&self) -> usize {
        size_of::<Job>() + self.text.len()
    }
}

/// How far the thread is behind.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    pub bytes: AtomicUsize,
    pub dropped: AtomicUsize,
}

pub(super) struct Writer {
    settings: LogSettings,
    sinks: Vec<Sink>,
}

enum Sink {
    Stream(Box<dyn Write + Send>),
    File(LogFile),
    Syslog(Syslog),
    Tracing,
}

impl Writer {
    pub fn open(settings: &LogSettings) -> io::Result<Self> {
        let mut sinks = Vec::new();
        for destination in &settings.destinations {
            sinks.push(match destination {
                Destination::Stdout => Sink::Stream(Box::new(io::stdout())),
                Destination::Stderr => Sink::Stream(Box::new(io::stderr())),
                Destination::File(path) => Sink::File(LogFile::open(path)?),
                Destination::Syslog => Sink::Syslog(Syslog::new("/dev/log".into(), settings.facility)),
                Destination::Tracing => Sink::Tracing,
                Destination::Topic => continue,
            });
        }
        Ok(Self { settings: settings.clone(), sinks })
    }

    pub fn run(mut self, jobs: &Receiver<Job>, backlog: &Backlog) {
        for job in jobs {
            match job {
                Job::Write(line) => {
                    self.write(&line);
                    let has_caught_up = backlog.bytes.fetch_sub(line.size(), Relaxed) == line.size();
                    if has_caught_up && let dropped @ 1.. = backlog.dropped.swap(0, Relaxed) {
                        self.warn(format!("{dropped} log lines were dropped, because the log was too slow."));
                    }
                }
                Job::Replace(writer) => self = *writer,
                Job::Reopen => match Self::open(&self.settings) {
                    Ok(writer) => self = writer,
                    Err(error) => self.warn(error.to_string()),
                },
                Job::Flush(done) => done.send(()).unwrap_or(()),
            }
        }
    }

    fn warn(&mut self, text: String) {
        let text = format!("Warning: {text}");
        self.write(&Line { level: Level::Warning, time: SystemTime::now(), text });
    }

    /// A destination that fails has nowhere to say so. It is tried again with the next line.
    fn write(&mut self, Line { level, time, text }: &Line) {
        let stamped = self.settings.line(*level, *time, text) + "\n";
        for sink in &mut self.sinks {
            match sink {
                Sink::Stream(stream) => stream.write_all(stamped.as_bytes()).unwrap_or(()),
                Sink::File(file) => file.write(stamped.as_bytes()).unwrap_or(()),
                Sink::Syslog(syslog) => syslog.write(*level, &self.settings.message(*level, *time, text)),
                Sink::Tracing => match level {
                    Level::Error => tracing::error!(target: "hikyaku", "{text}"),
                    Level::Warning => tracing::warn!(target: "hikyaku", "{text}"),
                    Level::Notice | Level::Information => tracing::info!(target: "hikyaku", "{text}"),
                    _ => tracing::debug!(target: "hikyaku", "{text}"),
                },
            }
        }
    }
}

/// A file that is reopened when it has been moved or deleted. So rotation works even with a logrotate script that
/// signals `mosquitto` and not this process.
struct LogFile {
    path: PathBuf,
    file: File,
    /// The device and inode of `file`.
    identity: (u64, u64),
}

impl LogFile {
    fn open(path: &Path) -> io::Result<Self> {
        let explain = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot open the log file {}: {error}", path.display()))
        };
        let file = OpenOptions::new().append(true).create(true).mode(0o640).open(path).map_err(explain)?;
        Ok(Self { path: path.into(), identity: identity(file.metadata().map_err(explain)?), file })
    }

    fn write(&mut self, line: &[u8]) -> io::Result<()> {
        if self.path.metadata().ok().map(identity) != Some(self.identity)
            && let Ok(new) = Self::open(&self.path)
        {
            *self = new;
        }
        self.file.write_all(line)
    }
}

fn identity(metadata: Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// Connects when there is a line, since the daemon may start later or restart.
struct Syslog {
    socket: PathBuf,
    format: Formatter3164,
    link: Option<syslog::Logger<LoggerBackend, Formatter3164>>,
}

impl Syslog {
    fn new(socket: PathBuf, local: Option<u8>) -> Self {
        let facility = local.and_then(|n| format!("local{n}").parse().ok()).unwrap_or(Facility::LOG_DAEMON);
        let format =
            Formatter3164 { facility, hostname: None, process: "hikyaku".into(), pid: std::process::id() };
        Self { socket, format, link: None }
    }

    fn write(&mut self, level: Level, text: &str) {
        if !self.send(level, text) {
            self.link = syslog::unix_custom(self.format.clone(), &self.socket).ok();
            self.send(level, text);
        }
    }

    fn send(&mut self, level: Level, text: &str) -> bool {
        let Some(link) = &mut self.link else { return false };
        match level {
            Level::Error => link.err(text),
            Level::Warning => link.warning(text),
            Level::Notice | Level::Subscribe | Level::Unsubscribe => link.notice(text),
            Level::Information => link.info(text),
            Level::Debug => link.debug(text),
        }
        .is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn syslog_gets_facility_severity_and_tag_also_after_its_daemon_restarts() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("log");
        for (local, level, priority) in [(None, Level::Error, "<27>"), (Some(5), Level::Notice, "<173>")] {
            let mut syslog = Syslog::new(socket.clone(), local);
            syslog.write(level, "nobody is listening");
            for text in ["first daemon", "second daemon"] {
                let (daemon, mut buffer) = (UnixDatagram::bind(&socket).unwrap(), [0; 200]);
                daemon.set_nonblocking(true).unwrap();
                syslog.write(level, text);
                let count = daemon.recv(&mut buffer).unwrap();
                let line = str::from_utf8(&buffer[..count]).unwrap();
                assert!(line.starts_with(priority), "{line}");
                assert!(line.ends_with(&format!(" hikyaku[{}]: {text}", std::process::id())), "{line}");
                std::fs::remove_file(&socket).unwrap();
            }
        }
    }
}
