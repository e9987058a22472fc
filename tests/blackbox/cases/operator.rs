//! What an operator's scripts and containers rely on.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use hikyaku_blackbox::{Process, Program, Signal, on_both, run};
use rustix::process;

use crate::administration::{assert_fails, objects};

on_both!(
    every_file_belongs_to_the_user_that_the_environment_names,
    the_log_can_be_read_from_a_topic,
    every_line_of_a_json_log_is_an_object,
    health_needs_no_login_and_fails_without_a_broker,
    passwd_reads_a_password_twice_from_a_pipe,
);

fn every_file_belongs_to_the_user_that_the_environment_names(program: Program) {
    const STRANGER: u32 = 54321;
    let mut broker = program.prepare("log_dest file log\nlog_dest stderr");
    fs::set_permissions(broker.path(""), Permissions::from_mode(0o777)).unwrap();
    let mut command = broker.command(&["-c", "broker.conf"]);
    broker.start_with(command.env("PUID", STRANGER.to_string()).env("UMASK_SET", "077"));
    let mut client = broker.client("c").persistent().connect();
    client.subscribe("t", 1);
    client.publish("t", "waiting", 1);
    broker.stop(Signal::TERM);
    let (code, output) = run(&mut broker.command(&["store", "purge", "c"]));
    assert_eq!(code, Some(0), "{output}");

    let own = process::geteuid();
    let expected = if own.is_root() { STRANGER } else { own.as_raw() };
    let stored = fs::read_dir(broker.path("store")).unwrap().map(|entry| entry.unwrap().path());
    for path in stored.chain(["log", "store"].map(|name| broker.path(name))) {
        let file = path.metadata().unwrap();
        assert_eq!((file.uid(), file.mode() & 0o077), (expected, 0), "{path:?}");
    }
}

fn the_log_can_be_read_from_a_topic(program: Program) {
    let broker = program.start("log_dest stderr\nlog_dest topic\nlog_type all");
    let mut reader = broker.client("reader").connect();
    reader.subscribe("$SYS/broker/log/N", 0);
    let _visitor = broker.client("visitor").connect();
    assert!((0..10).any(|_| reader.receive().text().contains(" as visitor ")));
}

fn every_line_of_a_json_log_is_an_object(program: Program) {
    const ID: &str = r#"x","level":"error"}\"#;
    let broker = program.prepare("log_format json\nlog_type all\nautosave_interval 1");
    let mut process = Process::spawn(&mut broker.command(&["-c", "broker.conf"]));
    process.wait_for(" running");
    broker.client(ID).connect().publish(ID, "", 1);
    let later_starts = [&["-c", "broker.conf"][..], &["-d", "-c", "broker.conf"]]
        .map(|flags| run(&mut broker.command(flags)));
    process.signal(Signal::TERM);
    process.wait();

    let has = |log: &str, level: &str, text: &str| {
        objects(log)
            .iter()
            .any(|line| line["level"] == level && line["message"].as_str().unwrap().contains(text))
    };
    for (level, text) in [("warning", "autosave_interval"), ("notice", ID), ("debug", ID)] {
        assert!(has(&process.output(), level, text), "no {level} with {text}");
    }
    for (code, output) in later_starts {
        assert!(code == Some(1) && has(&output, "error", "in use"), "{output}");
    }
}

fn health_needs_no_login_and_fails_without_a_broker(program: Program) {
    let mut broker = program.start("allow_anonymous false");
    assert_eq!(broker.ask("health"), "ok\n");
    broker.stop(Signal::KILL);
    assert_fails(&broker, "health", "no broker is listening");
}

fn passwd_reads_a_password_twice_from_a_pipe(program: Program) {
    let mut broker = program.prepare("password_file passwords");
    let pipe = |input: &str| {
        let script = format!("printf '{input}' | \"$0\" passwd -I 5 -c passwords ann");
        run(broker.beside("sh").args(["-c", &script, program.0])).0
    };
    assert_eq!(pipe(r"one\ntwo\n"), Some(1));
    assert!(!broker.path("passwords").exists());
    assert_eq!(pipe(r"pass word\r\npass word\r\n"), Some(0));
    broker.start();
    broker.client("c").user("ann", "pass word").connect().ping();
}
