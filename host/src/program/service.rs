//! The broker as a service: its start, its pid file, signals and systemd.

use std::ffi::c_int;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, process, thread};

use hikyaku_core::Broker;
use hikyaku_core::log::{Escaped, Level};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use super::daemon::{Parent, daemonize};
use super::{Exit, Failure, account, control};
use crate::Error;
use crate::config::{Note, Parsed, Source};
use crate::engine::prepared::Prepared;
use crate::engine::{Engine, Handle, Runtime};
use crate::log::Logger;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Runs the broker until a signal stops it. A reload reads `source` again.
pub(super) fn run<R: Runtime>(
    name: &'static str,
    source: Source,
    Parsed { settings, notes, .. }: Parsed,
    daemon: bool,
) -> Result<(), Failure> {
    let store = settings.store()?;
    let warning = account::drop_root(settings.user.as_deref(), store.as_ref().map(|store| &*store.folder))?;
    let prepared = Prepared::new(&settings, None)?;
    let cannot_detach = |error| Failure::new(Exit::Process, format!("cannot detach: {error}"));
    let mut parent = daemon.then(|| daemonize(&settings.log)).transpose().map_err(cannot_detach)?;
    let logger = Logger::open(&settings.log, settings.broker.log_types);
    let outcome = logger.map_err(|error| Error::Log(error).into()).and_then(|logger| {
        logger.log(Level::Information, &format!("{name} version {VERSION} starting"));
        let service = Service { name, source, logger: logger.clone() };
        service.log_configuration(&notes);
        if let Some(listener) = settings.listeners.first().filter(|_| settings.is_local_only()) {
            let folder = store.as_ref().filter(|_| service.source.file.is_none()).map(|store| &*store.folder);
            logger.log(Level::Warning, &local_only_advice(listener.socket.port(), folder));
        }
        warning.inspect(|warning| logger.log(Level::Warning, warning));
        raise_open_file_limit(&logger);
        let start = || {
            let folder = store.as_ref().map(|store| store.folder.clone());
            let (mut engine, runtime) = Engine::start_prepared::<R>(prepared, store, logger.clone())?;
            control::listen(&mut engine, settings.control_socket.as_deref(), folder, &logger)?;
            Ok((engine, runtime))
        };
        let outcome = service.serve(start, settings.pid_file, &mut parent);
        if let (Err(failure), true) = (&outcome, daemon) {
            // A daemon's standard error is /dev/null.
            logger.log(Level::Error, &format!("Error: {failure}"));
        }
        logger.flush();
        outcome
    });
    if let Some(parent) = parent {
        parent.release(outcome.as_ref().err());
    }
    outcome
}

/// `folder` is the store of a broker that has no configuration file. One that has a file looks for its store elsewhere.
fn local_only_advice(port: u16, folder: Option<&Path>) -> String {
    let keep =
        folder.map(|it| format!(" To keep what is stored, add `persistence_location {}`.", it.display()));
    format!(
        "Starting in local only mode. Only clients on this machine can connect. To let other machines in, put the \
         lines `listener {port}` and `allow_anonymous true` in the file that -c names. To ask for passwords, make \
         the second line `password_file FILE`.{}",
        keep.unwrap_or_default()
    )
}

struct Service {
    name: &'static str,
    source: Source,
    logger: Logger,
}

impl Service {
    fn serve<R: Runtime>(
        self,
        start: impl FnOnce() -> Result<(Engine, R), Error>,
        pid_file: Option<PathBuf>,
        parent: &mut Option<Parent>,
    ) -> Result<(), Failure> {
        // Catch signals before any port opens, so that none of them can kill a broker that is serving.
        let signals = [SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2].into_iter().chain(reopen_signal());
        let mut signals = Signals::new(signals).map_err(Error::System)?;
        let (engine, runtime) = start()?;
        // The pid file comes after the start, or a second broker that fails to start would remove the first one's.
        let _pid_file = pid_file.map(PidFile::create).transpose()?;

        self.logger.log(Level::Information, &format!("{} version {VERSION} running", self.name));
        notify([NotifyState::Ready]);
        if let Some(parent) = parent.take() {
            parent.release(None);
        }
        let handle = engine.handle();
        spawn("hikyaku-signals", move || signals.forever().for_each(|it| self.handle_signal(it, &handle)))?;
        if let Some(timeout) = sd_notify::watchdog_enabled() {
            let handle = engine.handle();
            spawn("hikyaku-watchdog", move || feed_watchdog(&handle, timeout / 2))?;
        }
        Ok(runtime.run(engine)?)
    }

    /// This runs on a thread of its own, so that a reload's reading of files holds up no client.
    fn handle_signal(&self, signal: c_int, broker: &Handle) {
        match signal {
            SIGTERM | SIGINT => {
                notify([NotifyState::Stopping]);
                self.logger.log(Level::Information, &format!("{} version {VERSION} terminating", self.name));
                broker.stop();
            }
            SIGHUP => {
                notify([NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()));
                if let Err(error) = self.reload(broker) {
                    // Log rotation must work even when the configuration is broken.
                    self.logger.reopen();
                    self.logger.log(Level::Error, &format!("Error: {error}"));
                    self.logger.log(Level::Error, "The reload failed, so the settings stay as they were.");
                }
                notify([NotifyState::Ready]);
            }
            SIGUSR1 => {
                self.logger.log(Level::Information, "Saving the store.");
                broker.save();
            }
            SIGUSR2 => {
                let table = broker.inspect(list_subscriptions).unwrap_or_default();
                io::stdout().write_all(table.as_bytes()).ok();
            }
            _ => self.logger.reopen(),
        }
    }

    fn reload(&self, broker: &Handle) -> Result<(), Error> {
        self.logger.log(Level::Information, "Reloading config.");
        let Parsed { settings, notes, .. } = self.source.read()?;
        broker.reload(settings).map(|()| self.log_configuration(&notes))
    }

    fn log_configuration(&self, notes: &[Note]) {
        let loaded = self.source.file.as_ref().map(|file| format!("Config loaded from {}.", file.display()));
        self.logger.log(Level::Information, loaded.as_deref().unwrap_or("Using default config."));
        notes.iter().for_each(|note| note.log(&self.logger));
    }
}

/// A file that holds this process's id, and is removed on drop.
struct PidFile(PathBuf);

impl PidFile {
    /// Overwrites any file that a crash left.
    fn create(path: PathBuf) -> Result<Self, Failure> {
        let explain = |error| format!("cannot write the pid file {}: {error}", path.display());
        fs::write(&path, process::id().to_string()).map_err(|it| Failure::new(Exit::Process, explain(it)))?;
        Ok(Self(path))
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

/// Tells systemd, if it started this process. If the message is lost, systemd reports a timeout.
fn notify<'a>(states: impl IntoIterator<Item = NotifyState<'a>>) {
    sd_notify::notify(&Vec::from_iter(states)).ok();
}

/// Starts a thread that lasts as long as the process.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(Error::System)
}

fn feed_watchdog(handle: &Handle, interval: Duration) {
    while handle.inspect(|_| ()).is_some() {
        notify([NotifyState::Watchdog]);
        thread::sleep(interval);
    }
}

/// One line for each subscription, in the format of `log_type subscribe`.
fn list_subscriptions(broker: &Broker) -> String {
    let line = |(client, filter, qos)| format!("{} {} {}\n", Escaped(client), qos as u8, Escaped(filter));
    broker.subscriptions().map(line).collect()
}

fn reopen_signal() -> Option<c_int> {
    cfg_select! {
        target_os = "linux" => Some(nix::libc::SIGRTMIN()),
        _ => None,
    }
}

/// Raises the soft limit to the hard one. The usual 1,024 only protects programs that call `select`.
fn raise_open_file_limit(logger: &Logger) {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        logger.log(Level::Warning, &format!("Warning: Unable to raise the limit of open files: {error}."));
    }
}
