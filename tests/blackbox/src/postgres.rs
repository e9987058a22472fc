use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, geteuid, kill_process};
use tempfile::TempDir;

use crate::{Port, Process, Signal, eventually, run};

/// Where Debian puts each version's programs.
const VERSIONS: &str = "/usr/lib/postgresql";
/// PostgreSQL refuses to run as root, so root's tests run it as `nobody`.
const NOBODY: u32 = 65_534;

/// A PostgreSQL server of the test's own, on loopback. Its superuser `postgres` needs no password. The ordinary user
/// `hub` owns the database `mqtt`, and has the password [`Postgres::PASSWORD`].
#[derive(Debug)]
pub struct Postgres {
    process: Option<Process>,
    folder: TempDir,
    /// Where it listens.
    pub port: Port,
}

impl Postgres {
    /// The password of `hub`.
    pub const PASSWORD: &str = "sesame-4711";

    /// Makes a server and starts it, with these lines in its `postgresql.conf`.
    pub fn start(lines: &str) -> Self {
        let mut server = Self::unmade();
        succeed(server.command("initdb").args([
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
            "-U",
            "postgres",
            "data",
        ]));
        let rules =
            "host all,replication postgres 127.0.0.1/32 trust\nhost all hub 127.0.0.1/32 scram-sha-256\n";
        fs::write(server.data().join("pg_hba.conf"), rules).unwrap();
        let usual =
            "listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\ndynamic_shared_memory_type = mmap";
        fs::write(server.data().join("postgresql.conf"), format!("{usual}\n{lines}\n")).unwrap();
        server.restart();
        server.psql("postgres", &format!("CREATE USER hub PASSWORD '{}'", Self::PASSWORD));
        server.psql("postgres", "CREATE DATABASE mqtt OWNER hub");
        server
    }

    /// A server with no data, which can [follow](Self::follow) another.
    pub fn unmade() -> Self {
        let server = Self { process: None, folder: TempDir::new().unwrap(), port: Port::reserve() };
        give_to_server(server.folder.path());
        server
    }

    /// Throws this stopped server's data away, and starts it as a streaming replica of `primary`.
    pub fn follow(&mut self, primary: &Self) {
        fs::remove_dir_all(self.data()).ok();
        let source = format!("host=127.0.0.1 port={} user=postgres", primary.port);
        succeed(self.command("pg_basebackup").args(["-D", "data", "-R", "-N", "-c", "fast", "-d", &source]));
        self.restart();
    }

    /// Makes a primary of this replica.
    pub fn promote(&self) {
        assert_eq!(self.sql("SELECT pg_promote()"), "t");
    }

    /// Takes a backup of `mqtt` with `pg_dump`.
    pub fn dump(&self) {
        succeed(self.command("pg_dump").args(["-Fc", "-f", "dump", "-d", &self.target("mqtt")]));
    }

    /// Replaces the tables with those of that backup.
    pub fn restore(&self) {
        succeed(self.command("pg_restore").args(["--clean", "-d", &self.target("mqtt"), "dump"]));
    }

    /// Starts it again after a [kill](Self::kill), and waits until it answers.
    pub fn restart(&mut self) {
        assert!(self.process.is_none(), "the server is already running");
        let port = self.port.to_string();
        let process = Process::spawn(self.command("postgres").args(["-D", "data", "-p", &port]));
        let process = self.process.insert(process);
        eventually("PostgreSQL to be ready", || {
            assert!(process.is_running(), "PostgreSQL exited");
            process.output().contains("database system is ready to accept")
        });
    }

    /// Ends all its processes with SIGKILL.
    pub fn kill(&mut self) {
        let mut server = self.process.take().expect("the server is running");
        // It must start no more processes, and each is in a session of its own, so there is no group to signal.
        server.signal(Signal::STOP);
        let id = server.id();
        eventually("PostgreSQL to stop", || state_of(id) == Some('T'));
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
        for child in children.split_whitespace().map(|child| child.parse::<u32>().unwrap()) {
            kill_process(Pid::from_raw(child.cast_signed()).unwrap(), Signal::KILL).unwrap();
            eventually("a process of PostgreSQL to end", || matches!(state_of(child), None | Some('Z')));
        }
    }

    /// Runs SQL in `mqtt` as the superuser, and gives the result without headings.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.psql("mqtt", sql)
    }

    /// Waits until a query gives `t`.
    #[track_caller]
    pub fn wait_until(&self, sql: &str) {
        eventually(sql, || self.sql(sql) == "t");
    }

    /// Changes a setting, and waits until it is in force.
    pub fn set(&self, name: &str, value: &str) {
        self.sql(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.sql("SELECT pg_reload_conf()");
        self.wait_until(&format!("SELECT current_setting('{name}') = '{value}'"));
    }

    /// Copies a file into its data folder, for its user alone.
    pub fn install(&self, file: &str, name: &str) {
        let path = self.data().join(name);
        fs::copy(file, &path).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        give_to_server(&path);
    }

    /// The URL of `mqtt` for `hub`, through these ports on loopback.
    pub fn url_through(ports: &[u16]) -> String {
        let hosts = Vec::from_iter(ports.iter().map(|port| format!("127.0.0.1:{port}")));
        format!("postgresql://hub:{}@{}/mqtt", Self::PASSWORD, hosts.join(","))
    }

    /// The URL of `mqtt` for `hub`.
    pub fn url(&self) -> String {
        Self::url_through(&[self.port.number])
    }

    #[track_caller]
    fn psql(&self, database: &str, sql: &str) -> String {
        succeed(self.command("psql").args(["-XAtq", "-d", &self.target(database), "-c", sql])).trim().into()
    }

    fn target(&self, database: &str) -> String {
        format!("host=127.0.0.1 port={} user=postgres dbname={database} sslmode=disable", self.port)
    }

    fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    fn command(&self, program: &str) -> Command {
        let versions =
            fs::read_dir(VERSIONS).expect("PostgreSQL is installed").map(|entry| entry.unwrap().path());
        let newest = versions.filter(|version| version.join("bin/postgres").exists()).max().unwrap();
        let mut command = Command::new(newest.join("bin").join(program));
        command.current_dir(self.folder.path()).env_clear().env("HOME", self.folder.path());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // An immediate shutdown, unlike a kill, ends its other processes and frees its shared memory.
        if let Some(server) = &mut self.process
            && server.is_running()
        {
            server.signal(Signal::QUIT);
            server.wait();
        }
    }
}

fn give_to_server(path: &Path) {
    if geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

fn state_of(process: u32) -> Option<char> {
    fs::read_to_string(format!("/proc/{process}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let (code, output) = run(command);
    assert_eq!(code, Some(0), "{command:?}: {output}");
    output
}
