//! The Python worker in `examples/worker`, on the real Paho, with a database that fails.

use std::fs;
use std::process::Command;

use hikyaku_blackbox::{Broker, Process, Program, Signal, eventually, on_both, run};

use crate::administration::objects;

on_both!(
    #[ignore = "needs the Paho that .ci/python installs"]
    workers_that_refuse_outlast_their_database,
    #[ignore = "needs the Paho that .ci/python installs"]
    workers_that_crash_outlast_their_database,
    #[ignore = "needs the Paho that .ci/python installs"]
    the_worker_outlasts_its_broker,
);

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const WORKER: &str = "examples/worker/worker.py";
const GROUP: &str = "share_group workers jobs/#\nshare_retry_refused true\n";
const JOBS: usize = 12;

fn python(hub: &Broker) -> Command {
    let mut command = hub.beside(&format!("{ROOT}/target/python/bin/python"));
    command.env("PYTHONPATH", format!("{ROOT}/examples/worker")).env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

/// Runs a statement in the workers' database, and gives the first column of its first row.
fn sql(hub: &Broker, statement: &str) -> String {
    let script =
        "import sqlite3, sys\nprint(*(sqlite3.connect('jobs.db').execute(sys.argv[1]).fetchone() or []))";
    let (code, output) = run(python(hub).args(["-c", script, statement]));
    assert_eq!(code, Some(0), "{output}");
    output.trim().into()
}

fn start_hub(program: Program, lines: &str) -> Broker {
    let hub = program.start(&format!("{GROUP}{lines}"));
    sql(&hub, "CREATE TABLE jobs (id TEXT PRIMARY KEY, body TEXT)");
    hub
}

fn publish(hub: &Broker, id: &str) {
    hub.client("boss").connect().publish(&format!("jobs/{id}"), format!(r#"{{"id": "{id}"}}"#), 1);
}

/// Three workers, each of which is started again when it has crashed.
struct Workers {
    script: &'static str,
    running: [Process; 3],
    /// What those that have crashed printed.
    past_output: String,
}

impl Workers {
    fn start(hub: &Broker, script: &'static str) -> Self {
        let running = [(); 3].map(|()| Self::spawn(hub, script));
        running.iter().for_each(|worker| worker.wait_for("Granted QoS 1"));
        Self { script, running, past_output: String::new() }
    }

    fn spawn(hub: &Broker, script: &str) -> Process {
        let port = hub.port().to_string();
        let arguments = [&format!("{ROOT}/{script}"), "jobs.db", "--host", "127.0.0.1", "--port", &port];
        Process::spawn(python(hub).args(arguments))
    }

    /// How often the jobs whose identifiers begin so have failed.
    fn failures_of(&self, start: &str) -> usize {
        let output = self.past_output.clone() + &String::from_iter(self.running.iter().map(Process::output));
        output.matches(&format!("a job on 'jobs/{start}")).count()
    }

    #[track_caller]
    fn work_until(&mut self, hub: &Broker, what: &str, condition: impl Fn(&Self) -> bool) {
        eventually(what, || {
            for worker in &mut self.running {
                if !worker.is_running() {
                    self.past_output += &std::mem::replace(worker, Self::spawn(hub, self.script)).output();
                }
            }
            condition(self)
        });
    }

    /// Waits until the database holds so many jobs, and the broker none.
    #[track_caller]
    fn finish(&mut self, hub: &Broker, count: usize) {
        self.work_until(hub, "the queue to drain", |_| {
            hub.ask("store export $share/workers/jobs/#").is_empty()
        });
        assert_eq!(sql(hub, "SELECT count(*) FROM jobs"), count.to_string());
    }
}

fn workers_that_refuse_outlast_their_database(program: Program) {
    outlast_the_database(program, WORKER);
}

fn workers_that_crash_outlast_their_database(program: Program) {
    outlast_the_database(program, "tests/blackbox/paho_crash.py");
}

fn outlast_the_database(program: Program, script: &'static str) {
    // With the waits between them, ten attempts take over two minutes. Without, this outage would use them up.
    let mut hub = start_hub(program, "share_max_attempts 10");
    let mut workers = Workers::start(&hub, script);
    publish(&hub, "before");
    workers.finish(&hub, 1);

    fs::rename(hub.path("jobs.db"), hub.path("down")).unwrap();
    (0..JOBS).for_each(|number| publish(&hub, &format!("during-{number}")));
    workers.work_until(&hub, "many failures", |it| it.failures_of("during") >= 3 * JOBS);
    fs::rename(hub.path("down"), hub.path("jobs.db")).unwrap();
    workers.finish(&hub, 1 + JOBS);
    assert_eq!(hub.ask("dead list"), "There are no dead letters.\n");

    hub.configure(&format!("{GROUP}share_retry_delay 1 1\nshare_max_attempts 4"));
    hub.reload("Config loaded");
    sql(
        &hub,
        "CREATE TRIGGER bug BEFORE INSERT ON jobs WHEN new.id = 'poison' BEGIN SELECT raise(ABORT, 'bug'); END",
    );
    publish(&hub, "poison");
    workers.work_until(&hub, "the poison to fail", |it| it.failures_of("poison") > 0);
    publish(&hub, "after");
    workers.finish(&hub, 2 + JOBS);
    let letters = objects(&hub.ask("dead list --json"));
    assert!(letters.len() == 1 && letters[0]["topic"] == "jobs/poison", "{letters:?}");

    sql(&hub, "DROP TRIGGER bug");
    assert_eq!(hub.ask("dead replay workers"), "Replayed 1 dead letter.\n");
    workers.finish(&hub, 3 + JOBS);
    assert_eq!(hub.ask("dead list --json"), "");
}

fn the_worker_outlasts_its_broker(program: Program) {
    let mut hub = start_hub(program, "");
    let mut workers = Workers::start(&hub, WORKER);
    hub.stop(Signal::KILL);
    workers.running.iter().for_each(|worker| worker.wait_for("Cannot reach the broker"));
    hub.start();
    publish(&hub, "twice");
    publish(&hub, "twice");
    workers.finish(&hub, 1);
    assert_eq!(workers.past_output, "");
}
