use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use tempfile::TempDir;

use crate::{CERTS, Login, Port, Process, Signal, eventually};

/// What [`Broker::configure`] starts with. Later lines can change or add to this listener.
const PREAMBLE: &str = "listener $PORT 127.0.0.1\nallow_anonymous true\n";

/// The path of a broker's binary.
#[derive(Clone, Copy, Debug)]
pub struct Program(pub &'static str);

impl Program {
    /// Mosquitto: the one that `MOSQUITTO` names, or else the system's.
    pub fn mosquitto() -> Self {
        match std::env::var("MOSQUITTO") {
            Ok(path) => Self(path.leak()),
            Err(_) if Path::new("/usr/sbin/mosquitto").exists() => Self("/usr/sbin/mosquitto"),
            Err(_) => Self("mosquitto"),
        }
    }

    /// Gives a broker a folder and ports, and [configures](Broker::configure) it, but does not start it.
    pub fn prepare(self, lines: &str) -> Broker {
        let ports = std::array::from_fn(|_| Port::reserve());
        let broker = Broker { process: None, program: self, folder: TempDir::new().unwrap(), ports };
        broker.configure(lines);
        broker
    }

    /// [Prepares](Self::prepare) a broker and [starts](Broker::start) it.
    #[track_caller]
    pub fn start(self, lines: &str) -> Broker {
        let mut broker = self.prepare(lines);
        broker.start();
        broker
    }
}

/// A broker with a temporary working directory, which holds its files and its store.
#[derive(Debug)]
pub struct Broker {
    process: Option<Process>,
    program: Program,
    folder: TempDir,
    /// `$PORT`, `$PORT2` and `$PORT3`.
    pub ports: [Port; 3],
}

impl Broker {
    /// Writes `broker.conf`: an open listener on `$PORT` and then `lines`.
    pub fn configure(&self, lines: &str) {
        self.configure_whole(&format!("{PREAMBLE}{lines}"));
    }

    /// Writes `broker.conf`, with no listener but those in `lines`.
    ///
    /// `$PORT`, `$PORT2`, `$PORT3` and `$CERTS` are filled in, and indentation is taken out.
    pub fn configure_whole(&self, lines: &str) {
        let [first, second, third] = self.ports.each_ref().map(Port::to_string);
        let lines = lines.replace("$PORT3", &third).replace("$PORT2", &second).replace("$PORT", &first);
        // Run by root, a broker would change to a user who cannot enter the folder.
        self.write("broker.conf", &format!("{}\nuser root\n", lines.replace("$CERTS", CERTS)));
    }

    /// Writes a file in its working directory, without the indentation.
    pub fn write(&self, name: &str, text: &str) {
        fs::write(
            self.path(name),
            text.lines().flat_map(|line| [line.trim_start(), "\n"]).collect::<String>(),
        )
        .unwrap();
    }

    /// A path in its working directory. The store is under `store`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The number of `$PORT`.
    pub fn port(&self) -> u16 {
        self.ports[0].number
    }

    /// A command for `program` with the broker's working directory and store.
    pub fn beside(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.folder.path())
            .env("STATE_DIRECTORY", self.path("store"))
            .env_remove("NOTIFY_SOCKET");
        command
    }

    /// The broker's binary with these arguments.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.beside(self.program.0);
        command.args(arguments);
        command
    }

    /// A subcommand for `broker.conf`. `words` is split at spaces.
    pub fn subcommand(&self, words: &str) -> Command {
        let mut command = self.command(&Vec::from_iter(words.split(' ')));
        command.args(["-c", "broker.conf"]);
        command
    }

    /// Runs a [subcommand](Self::subcommand) that must succeed, and gives its standard output.
    #[track_caller]
    pub fn ask(&self, words: &str) -> String {
        let output = self.subcommand(words).output().unwrap();
        assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Starts it on `broker.conf`, with an empty log, and waits until it is ready.
    #[track_caller]
    pub fn start(&mut self) {
        self.start_with(&mut self.command(&["-c", "broker.conf"]));
    }

    /// The same under the shell's `ulimit` with these arguments.
    #[track_caller]
    pub fn start_limited(&mut self, ulimit: &str) {
        let script = format!("ulimit {ulimit} && exec \"$0\" -c broker.conf");
        self.start_with(self.beside("sh").args(["-c", &script, self.program.0]));
    }

    /// The same with any command.
    #[track_caller]
    pub fn start_with(&mut self, command: &mut Command) {
        assert!(!self.process.as_mut().is_some_and(Process::is_running), "the broker is already running");
        let process = self.process.insert(Process::spawn(command));
        eventually("the broker to be ready", || {
            assert!(process.is_running(), "the broker exited");
            process.output().lines().any(|line| line.ends_with(" running"))
        });
    }

    /// Its latest process.
    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the broker was never started")
    }

    /// Sends it a signal that ends it, and waits for that.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.process().signal(signal);
        self.process().wait()
    }

    /// Sends SIGHUP, and waits for the log to say `outcome` once more.
    #[track_caller]
    pub fn reload(&mut self, outcome: &str) {
        let before = self.log().matches(outcome).count();
        self.process().signal(Signal::HUP);
        eventually(outcome, || self.log().matches(outcome).count() > before);
    }

    /// What it has logged since its latest start.
    pub fn log(&self) -> String {
        self.process.as_ref().map(Process::output).unwrap_or_default()
    }

    /// Waits until the log holds `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("{text:?} in the log"), || self.log().contains(text));
    }

    /// A client for `$PORT`, not yet connected.
    pub fn client(&self, id: &str) -> Login {
        Login::new(self.port(), id)
    }

    /// Waits until `$SYS/broker/{name}` has this value. The broker needs a short `sys_interval`.
    #[track_caller]
    pub fn wait_for_figure(&self, name: &str, value: &str) {
        let mut watcher = self.client("watch-figure").connect();
        watcher.subscribe(&format!("$SYS/broker/{name}"), 0);
        eventually(&format!("{name} to be {value}"), || watcher.receive().text() == value);
    }

    /// Waits until the retained state of the bridge with this `remote_clientid` is as given.
    #[track_caller]
    pub fn wait_for_bridge(&self, remote_clientid: &str, up: bool) {
        let mut watcher = self.client(&format!("watch-{remote_clientid}")).connect();
        watcher.subscribe(&format!("$SYS/broker/connection/{remote_clientid}/state"), 1);
        let state = if up { "1" } else { "0" };
        eventually("the bridge's state", || watcher.receive().text() == state);
    }
}
