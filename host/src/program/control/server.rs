//! The broker's end of the control socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use hikyaku_core::admin::{self, Command};
use hikyaku_core::log::{Escaped, Level};

use super::frame::Frame;
use super::job::{Error, Job, Outcome};
use super::{Bridge, Client, Dead, Request, clients, queues, socket_in};
use crate::engine::{Engine, Handle};
use crate::log::Logger;
use crate::status::format::bytes;
use crate::status::health;
use crate::store::Snapshot;

const MAX_COMMANDS: usize = 32;
/// Enough for the longest name, however it is escaped.
const MAX_REQUEST_BYTES: u64 = 1 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a backup waits for the core's latest changes, which a failing disk would never take.
const BACKUP_SYNC_TIMEOUT: Duration = Duration::from_secs(2);

/// Opens the control socket at the `configured` path, or else in the store's folder if there is one.
pub(in crate::program) fn listen(
    engine: &mut Engine,
    configured: Option<&Path>,
    folder: Option<PathBuf>,
    logger: &Logger,
) -> Result<(), crate::Error> {
    let Some(path) = configured.map(PathBuf::from).or(folder.as_deref().map(socket_in)) else {
        return Ok(());
    };
    let server = Arc::new(Server { broker: engine.handle(), folder, logger: logger.clone() });
    match engine.open_control_socket(&path, move |stream| server.take(stream)) {
        Ok(()) => logger.log(Level::Information, &format!("Taking commands on {}.", path.display())),
        Err(cause) if configured.is_some() => {
            return Err(crate::Error::Listen(path.display().to_string(), cause));
        }
        // Some file systems cannot hold a socket, and a full disk must not stop the start.
        Err(cause) => {
            let (path, advice) = (path.display(), "Set control_socket to another path");
            logger
                .log(Level::Warning, &format!("Warning: cannot take commands on {path}: {cause}. {advice}."));
        }
    }
    Ok(())
}

struct Server {
    broker: Handle,
    /// The store's.
    folder: Option<PathBuf>,
    logger: Logger,
}

impl Server {
    /// Serves a connection on a thread that nothing waits for, not even a stop.
    fn take(self: &Arc<Self>, stream: UnixStream) {
        // Each such thread has a clone, and the thread that accepts has the first.
        if Arc::strong_count(self) > MAX_COMMANDS {
            let cause = format!("the broker is already serving {MAX_COMMANDS} commands");
            return drop(Frame::Failed(&cause).write(&stream));
        }
        let server = self.clone();
        let serve = move || {
            let mut job = Job::new(&server.broker, &stream);
            let outcome = read_request(&stream).and_then(|request| server.run(request, &mut job));
            job.finish(outcome);
        };
        if let Err(error) = thread::Builder::new().name("hikyaku-command".into()).spawn(serve) {
            self.logger.log(Level::Error, &format!("Unable to serve a command: {error}."));
        }
    }

    fn run(&self, request: Request, job: &mut Job<'_>) -> Outcome {
        match request {
            Request::Dead(Dead::List { json }) => queues::list_dead_letters(job, json),
            Request::Dead(Dead::Replay { name }) => queues::replay_dead_letters(job, name),
            Request::Dead(Dead::Purge { name }) => queues::purge_dead_letters(job, name),
            Request::Export { queue } => queues::export(job, &queue),
            Request::Purge { queue } => queues::purge(job, queue),
            Request::Client(Client::List { json }) => clients::list(job, json),
            Request::Client(Client::Show { id, json }) => clients::show(job, id, json),
            Request::Client(Client::Disconnect { id }) => clients::disconnect(job, &id),
            Request::Client(Client::Delete { ids }) => ids.iter().try_for_each(|id| clients::delete(job, id)),
            Request::Bridge(Bridge::Retry { name }) => {
                job.change(Command::RetryBridge(name.clone()))?;
                Ok(writeln!(job.out, "Bridge {} is trying again.", Escaped(name))?)
            }
            Request::Bridge(Bridge::Resync { name }) => {
                job.change(Command::ResyncBridge(name.clone()))?;
                Ok(writeln!(job.out, "Bridge {} will send its retained messages again.", Escaped(name))?)
            }
            Request::Health => {
                let status = self.broker.status().ok_or(admin::Error::Stopping)?;
                Ok(writeln!(job.out, "{}", health(&status)?)?)
            }
            Request::Backup { to } => self.back_up(job, &to),
        }
    }

    fn back_up(&self, job: &mut Job<'_>, to: &str) -> Outcome {
        const NO_FILES: &str = "this broker has no store in files";
        let folder = self.folder.clone().ok_or(NO_FILES)?;
        // All that was acknowledged is in the store even if this fails.
        self.broker.administer(Command::Sync).recv_timeout(BACKUP_SYNC_TIMEOUT).ok();
        let snapshot = self.broker.with_store(|store| Some(Snapshot::of_open(store?, folder)));
        let snapshot = job.wait(&snapshot)?.ok_or(NO_FILES)?;
        let manifest = snapshot.manifest()?;
        let log = |level, what| self.logger.log(level, &format!("A backup to {} {what}.", Escaped(to)));
        log(Level::Notice, format!("begins, of {}", bytes(manifest.bytes)));
        job.send(Frame::Manifest(manifest))?;
        let sent = snapshot.read(|name, piece| Ok(job.send(Frame::Piece(name, piece))?));
        match &sent {
            Ok(()) => log(Level::Notice, "has read all the store's files".into()),
            Err(cause) => log(Level::Warning, format!("is broken off: {cause}")),
        }
        Ok(sent?)
    }
}

fn read_request(stream: &UnixStream) -> Result<Request, Error> {
    stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line)?;
    let advice = "the broker does not know this command: restart it if its program has been upgraded";
    serde_json::from_slice(&line).map_err(|_| advice.into())
}
