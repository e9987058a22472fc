//! `-d`: going into the background, while the command waits to tell how the start went.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};

use nix::unistd::{self, ForkResult};

use super::{Exit, Failure, print_error};
use crate::log::LogSettings;

/// The daemon's pipe to the process that was started from the command line.
pub(super) struct Parent(PipeWriter);

impl Parent {
    /// Makes the parent exit: with 0, or with this failure's message and code.
    pub fn release(mut self, failure: Option<&Failure>) {
        let report = failure.map_or(vec![0], |it| [&[it.exit as u8], it.message.as_bytes()].concat());
        // A parent that was killed needs no answer.
        self.0.write_all(&report).ok();
    }
}

/// Forks into the background, so it must be called before any thread starts. The working directory stays. On
/// success it returns only in the daemon.
pub(super) fn daemonize(log: &LogSettings) -> io::Result<Parent> {
    let (reader, writer) = io::pipe()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    // SAFETY: there is no other thread yet, so the child inherits no lock that is held.
    #[allow(unsafe_code, reason = "daemon(3) is safe to call, but its parent exits with 0 at once")]
    if let ForkResult::Parent { .. } = unsafe { unistd::fork() }? {
        drop(writer);
        exit_as_told(reader, log);
    }
    unistd::setsid()?;
    unistd::dup2_stdin(&null)?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    Ok(Parent(writer))
}

fn exit_as_told(mut daemon: PipeReader, log: &LogSettings) -> ! {
    let mut report = Vec::new();
    daemon.read_to_end(&mut report).ok();
    let silence = (&(Exit::Failed as u8), &b"the broker ended while it was starting"[..]);
    let (&code, message) = report.split_first().unwrap_or(silence);
    if code != 0 {
        print_error(log, &String::from_utf8_lossy(message));
    }
    std::process::exit(code.into())
}
