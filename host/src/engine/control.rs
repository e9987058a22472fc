//! The Unix socket on which an operator's commands arrive, and their way to the core and back.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::Sender;
use std::time::Duration;
use std::{io, thread};

use hikyaku_core::{Input, admin};
use rustix::event::PollFlags;
use socket2::{SockAddr, Socket};

use super::Engine;
use super::bind::{SocketFile, bind_unix_socket};
use super::wait::{Cancel, Waiter};

const BACKLOG: i32 = 128;
const DELAY_AFTER_ERROR: Duration = Duration::from_millis(100);

/// The core's answer to a command.
pub(crate) type Answer = Result<admin::Reply, admin::Error>;

#[derive(Default)]
pub(super) struct Control {
    /// Dropping this removes the socket's file, and ends the thread that accepts.
    socket: Option<(SocketFile, Cancel)>,
    /// Who waits for the answer to each command that the core has.
    unanswered: HashMap<u64, Sender<Answer>>,
    last_id: u64,
}

impl Control {
    /// This must come before the store is closed, or it might remove the socket of the next broker.
    pub fn close_socket(&mut self) {
        self.socket = None;
    }

    /// The input for a command whose answer is to go to `sender`.
    pub fn ask(&mut self, command: admin::Command, sender: Sender<Answer>) -> Input<'static> {
        self.last_id += 1;
        self.unanswered.insert(self.last_id, sender);
        Input::Command(self.last_id, command)
    }

    /// Fails the commands that a core will never answer, because its hub has become a standby.
    #[cfg(feature = "postgres")]
    pub fn abandon(&mut self) {
        self.unanswered.drain().for_each(|(_, sender)| drop(sender.send(Err(admin::Error::Standby))));
    }

    pub fn answer(&mut self, id: u64, answer: Answer) {
        if let Some(sender) = self.unanswered.remove(&id) {
            // The operator may have given up.
            sender.send(answer).ok();
        }
    }
}

impl Engine {
    /// Opens a socket that only this user and root can connect to. Until the broker is asked to stop, a thread calls
    /// `take` with each connection.
    pub(crate) fn open_control_socket(
        &mut self,
        path: &Path,
        mut take: impl FnMut(UnixStream) + Send + 'static,
    ) -> io::Result<()> {
        let (socket, file) = (with_short_path(path, bind_unix_socket)?, SocketFile(path.into()));
        // Nobody can connect until it listens, so the mode that the umask gave it has let nobody in.
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        socket.listen(BACKLOG)?;
        socket.set_nonblocking(true)?;
        let (waiter, cancel) = Waiter::new()?;
        thread::Builder::new().name("hikyaku-control".into()).spawn(move || {
            loop {
                match waiter.wait([&socket], PollFlags::IN, None).and_then(|()| accept(&socket)) {
                    Ok(stream) => take(stream),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => return,
                    // The connection may still be in the backlog, so trying again at once would spin.
                    Err(_) => drop(waiter.wait([], PollFlags::IN, Some(DELAY_AFTER_ERROR))),
                }
            }
        })?;
        self.control.socket = Some((file, cancel));
        Ok(())
    }
}

fn accept(listener: &Socket) -> io::Result<UnixStream> {
    let (socket, _) = listener.accept()?;
    // Some systems pass the listener's mode on.
    socket.set_nonblocking(false)?;
    Ok(OwnedFd::from(socket).into())
}

/// Connects to a broker's control socket.
pub(crate) fn connect(path: &Path) -> io::Result<UnixStream> {
    with_short_path(path, |path| UnixStream::connect(path))
}

/// A socket's address holds only about 100 bytes. Linux can reach a longer path through its folder's descriptor.
fn with_short_path<T>(path: &Path, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match path.parent().zip(path.file_name()) {
        Some((folder, name)) if cfg!(target_os = "linux") && SockAddr::unix(path).is_err() => {
            let folder = File::open(folder)?;
            work(&Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
        }
        _ => work(path),
    }
}
