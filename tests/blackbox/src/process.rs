use std::fs;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::eventually;

/// A running program. It is killed when dropped, and what it printed is shown if the test has failed.
#[derive(Debug)]
pub struct Process {
    child: Child,
    description: String,
    /// Its standard output and error together.
    output: NamedTempFile,
}

impl Process {
    /// Starts `command` with nothing on its standard input.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_input(command, Stdio::null())
    }

    /// Starts `command`.
    pub fn spawn_with_input(command: &mut Command, input: impl Into<Stdio>) -> Self {
        let output = NamedTempFile::new().unwrap();
        let writer = || output.as_file().try_clone().unwrap();
        let description = format!("{command:?}");
        let child = command.stdin(input).stdout(writer()).stderr(writer()).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("{description}: {error}")), description, output }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// What it has printed so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).into_owned()
    }

    /// Waits until it has printed `text`.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        eventually(&format!("{text:?}"), || self.output().contains(text));
    }

    /// Whether it has not yet exited.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Sends it a signal.
    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "{} has already exited", self.description);
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for it to exit.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("a process to exit", || !self.is_running());
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let status = self.child.wait();
        if thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            eprintln!("--- {}: {status:?}", self.description);
            for line in &lines[lines.len().saturating_sub(60)..] {
                eprintln!("{line:.300}");
            }
        }
    }
}

/// Runs `command` to its end. Gives its exit code, or `None` after a signal, and all that it printed.
#[track_caller]
pub fn run(command: &mut Command) -> (Option<i32>, String) {
    let mut process = Process::spawn(command);
    (process.wait().code(), process.output())
}
