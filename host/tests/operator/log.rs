//! The log's destinations.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::thread;
use std::time::{SystemTime, UNIX_EPOCH};

use chrono::DateTime;
use hikyaku_core::log::{Level, Levels};
use hikyaku_host::log::Logger;
use nix::sys::stat::Mode;
use serde_json::{Value, json};

use crate::{Folder, assert_has};

const PLAIN: &str = "log_dest file {dir}/log\nlog_timestamp false\n";

fn open(folder: &Folder, text: &str) -> Logger {
    let settings = folder.parse(text).unwrap().settings;
    Logger::open(&settings.log, settings.broker.log_types).unwrap()
}

#[test]
fn lines_of_the_chosen_kinds_are_appended_to_every_file() {
    let folder = Folder::new();
    folder.write("log", "earlier\n");
    let logger = open(&folder, &format!("{PLAIN}log_dest file {{dir}}/copy"));
    logger.log(Level::Debug, "hidden");
    logger.log(Level::Notice, "shown");
    logger.flush();
    assert_eq!([folder.read("log"), folder.read("copy")], ["earlier\nshown\n", "shown\n"]);
    assert_eq!(logger.announcements(), []);
}

#[test]
fn a_line_starts_with_unix_seconds_or_the_format() {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let line = |text| {
        let logger = open(&Folder::new(), text);
        logger.log(Level::Warning, "text");
        logger.announcements().remove(0)
    };
    let (before, (topic, stamped)) = (now(), line("log_dest topic"));
    assert_eq!(topic, "$SYS/broker/log/W");
    assert!((before..=now()).contains(&stamped.strip_suffix(": text").unwrap().parse().unwrap()));
    assert_eq!(line("log_dest topic\nlog_timestamp_format [century %C]").1, "[century 20]: text");
}

#[test]
fn json_is_one_object_a_line_whose_level_is_the_log_type() {
    const TEXT: &str = "a\",\"level\":\"forged\"}\r\n{\\ \u{1b}[2J 飛脚";
    use Level::*;
    for level in [Error, Warning, Notice, Information, Debug, Subscribe, Unsubscribe] {
        let (folder, name) = (Folder::new(), format!("{level:?}").to_lowercase());
        let logger = open(&folder, &format!("{PLAIN}log_format json\nlog_type {name}"));
        logger.log(level, TEXT);
        logger.flush();
        let line = folder.read("log");
        assert!(!line.strip_suffix('\n').unwrap().contains(char::is_control), "{line}");
        assert_eq!(line.parse::<Value>().unwrap(), json!({"level": name, "message": TEXT}));
    }
}

#[test]
fn the_time_in_json_is_utc_whatever_the_timestamp_format() {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
    let logger = open(&Folder::new(), "log_dest topic\nlog_format json\nlog_timestamp_format \"%H");
    let before = now();
    logger.log(Level::Warning, "text");
    let object: Value = logger.announcements().remove(0).1.parse().unwrap();
    let time = object["time"].as_str().unwrap();
    assert!(time.ends_with('Z'), "{time}");
    assert!((before..=now()).contains(&DateTime::parse_from_rfc3339(time).unwrap().timestamp_millis()));
}

#[test]
fn debug_lines_are_never_published_and_others_only_once() {
    let logger = open(&Folder::new(), "log_dest topic\nlog_type all\nlog_timestamp false");
    logger.log(Level::Debug, "Sending PUBLISH");
    logger.log(Level::Subscribe, "id 1 t");
    assert_eq!(logger.announcements(), [("$SYS/broker/log/M/subscribe", "id 1 t".into())]);
    assert_eq!(logger.announcements(), []);
}

#[test]
fn after_a_rotation_the_file_is_made_anew() {
    let folder = Folder::new();
    let logger = open(&folder, PLAIN);
    logger.log(Level::Notice, "old");
    logger.flush();
    fs::rename(folder.path("log"), folder.path("log.1")).unwrap();
    logger.reopen();
    logger.log(Level::Notice, "new");
    logger.flush();
    assert_eq!([folder.read("log.1"), folder.read("log")], ["old\n", "new\n"]);
}

#[test]
fn new_settings_take_effect_whole_or_not_at_all() {
    let folder = Folder::new();
    let logger = open(&folder, PLAIN);
    let change = |file| {
        logger.reconfigure(&folder.parse(&PLAIN.replace("/log", file)).unwrap().settings.log, Levels::ALL)
    };
    assert_has(&change("/missing/log").unwrap_err().to_string(), "/missing/log");
    logger.log(Level::Debug, "hidden");
    logger.log(Level::Notice, "first");
    change("/other").unwrap();
    logger.log(Level::Debug, "second");
    logger.flush();
    assert_eq!([folder.read("log"), folder.read("other")], ["first\n", "second\n"]);
}

#[test]
fn a_stuck_destination_blocks_nobody_and_what_it_missed_is_counted() {
    const LINES: usize = 10_000;
    let folder = Folder::new();
    let pipe = folder.path("log");
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    let reader = thread::spawn(|| File::open(pipe).unwrap());
    let (logger, reader) = (open(&folder, PLAIN), reader.join().unwrap());
    (0..LINES).for_each(|_| logger.log(Level::Notice, &"x".repeat(1000)));
    drop(logger);
    let mut lines: Vec<_> = BufReader::new(reader).lines().map(Result::unwrap).collect();
    assert_has(&lines.pop().unwrap(), &format!("Warning: {} log lines were dropped", LINES - lines.len()));
}
