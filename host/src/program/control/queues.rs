//! The commands about messages: `dead list`, `replay` and `purge`, and `store export` and `purge`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use chrono::{DateTime, SecondsFormat};
use hikyaku_core::admin::{Command, Cursor, DEAD_LETTERS, Reply};
use hikyaku_core::log::Escaped;
use hikyaku_core::{DeadLetter, Message};
use serde_json::json;

use super::job::{Job, Outcome, WRONG_REPLY};
use super::table::Table;
use crate::status::format::{counted, number};
use crate::store::output::{Timestamp, message_json, write_json_line, write_purged};

/// How long a replay waits for a full group or bridge to take one more message.
const PATIENCE_WHEN_FULL: Duration = Duration::from_secs(10);
const PAUSE_WHEN_FULL: Duration = Duration::from_millis(50);

pub(super) fn export(job: &mut Job<'_>, queue: &str) -> Outcome {
    read(job, queue, |job, message, clocks| write_json_line(&mut job.out, &message_json(message, clocks)))
}

pub(super) fn purge(job: &mut Job<'_>, queue: String) -> Outcome {
    let Reply::Purged { deleted, kept } = job.change(Command::Purge { queue })? else {
        return Err(WRONG_REPLY.into());
    };
    Ok(write_purged(&mut job.out, deleted, kept)?)
}

pub(super) fn list_dead_letters(job: &mut Job<'_>, json: bool) -> Outcome {
    let mut table = Table::new(["TIME", "SOURCE", "WORKER", "REASON", "TOPIC"]);
    read(job, DEAD_LETTERS, |job, message, clocks| {
        let DeadLetter { source, filter, topic, reason, worker, .. } =
            DeadLetter::read(message).unwrap_or_default();
        // One whose form cannot be read is still listed, under the topic that it has.
        let topic = if topic.is_empty() { String::from_utf8_lossy(message.topic) } else { topic.into() };
        if json {
            let mut object = message_json(message, clocks);
            for (key, text) in [
                ("topic", Some(&*topic)),
                ("source", Some(source)),
                ("filter", filter),
                ("reason", Some(reason)),
                ("worker", worker),
            ] {
                object[key] = json!(text);
            }
            return write_json_line(&mut job.out, &object);
        }
        let time = clocks.wall_at(message.arrival.time()).and_then(utc).unwrap_or_default();
        table.add([&time, source, worker.unwrap_or_default(), reason, &topic], &mut job.out)
    })?;
    if json { Ok(()) } else { Ok(table.finish("There are no dead letters.", &mut job.out)?) }
}

fn utc(unix_millis: u64) -> Option<String> {
    let time = DateTime::from_timestamp_millis(unix_millis.try_into().ok()?)?;
    Some(time.to_rfc3339_opts(SecondsFormat::Secs, true))
}

/// Calls `each` with every message of a queue, oldest first.
fn read(
    job: &mut Job<'_>,
    queue: &str,
    mut each: impl FnMut(&mut Job<'_>, &Message<'_>, Timestamp) -> io::Result<()>,
) -> Outcome {
    let (mut cursor, mut clocks, mut count) = (Some(Cursor::default()), None, 0);
    while let Some(from) = cursor {
        let Reply::Messages { messages, total, now, next } =
            job.ask(Command::Read { queue: queue.into(), from })?
        else {
            return Err(WRONG_REPLY.into());
        };
        // Reading the wall clock again for each page could put the times out of order.
        let clocks = *clocks.get_or_insert_with(|| Timestamp::new(now, SystemTime::now()));
        for message in &messages {
            each(job, &Message::decode(message)?, clocks)?;
        }
        (cursor, count) = (next, count + messages.len() as u64);
        job.show_progress(format_args!(
            "Read {} of {}.",
            number(count),
            counted(total.max(count), "message")
        ))?;
    }
    Ok(())
}

pub(super) fn replay_dead_letters(job: &mut Job<'_>, source: Option<String>) -> Outcome {
    take_dead_letters(job, "Replayed", |from| Command::ReplayDeadLetters { source: source.clone(), from })
}

pub(super) fn purge_dead_letters(job: &mut Job<'_>, source: Option<String>) -> Outcome {
    take_dead_letters(job, "Deleted", |from| Command::PurgeDeadLetters { source: source.clone(), from })
}

/// Says how many were taken, even if it then fails.
fn take_dead_letters(job: &mut Job<'_>, verb: &str, command: impl Fn(Cursor) -> Command) -> Outcome {
    let mut done = 0;
    let outcome = take_pages(job, verb, command, &mut done);
    let synced = job.sync();
    if done > 0 || outcome.is_ok() {
        writeln!(job.out, "{verb} {}.", counted(done, "dead letter"))?;
    }
    outcome.and(synced)
}

fn take_pages(job: &mut Job<'_>, verb: &str, command: impl Fn(Cursor) -> Command, done: &mut u64) -> Outcome {
    let (mut cursor, mut left, mut moved_at) = (Some(Cursor::default()), BTreeMap::new(), Instant::now());
    while let Some(from) = cursor {
        let Reply::DeadLetters(page) = job.ask(command(from))? else { return Err(WRONG_REPLY.into()) };
        (cursor, *done) = (page.next, *done + page.done);
        page.left.into_iter().for_each(|(source, count)| *left.entry(source).or_insert(0) += count);
        if cursor.is_none() && page.is_source_unknown && *done == 0 && left.is_empty() {
            return Err(
                "no group, bridge or dead letter has that name: give a SOURCE that `dead list` shows".into(),
            );
        }
        if page.done > 0 || page.full.is_none() {
            moved_at = Instant::now();
        }
        let progress =
            format!("{verb} {}; {} in the queue", number(*done), counted(page.total, "dead letter"));
        match page.full.map(Escaped) {
            None => job.show_progress(format_args!("{progress}."))?,
            Some(name) if moved_at.elapsed() < PATIENCE_WHEN_FULL => {
                job.show_progress(format_args!("{progress}. Waiting for room in {name}."))?;
                thread::sleep(PAUSE_WHEN_FULL);
            }
            Some(name) => {
                let (seconds, advice) = (PATIENCE_WHEN_FULL.as_secs(), "run this again when it has drained");
                return Err(format!(
                    "{name} has been full for {seconds} seconds, so the rest stay: {advice}"
                )
                .into());
            }
        }
    }
    let lines = left.iter().map(|(source, &count)| format!("\n  {}: {}", Escaped(source), number(count)));
    match String::from_iter(lines) {
        lines if lines.is_empty() => Ok(()),
        lines => Err(format!(
            "these stay, because their group or bridge is gone or no longer takes their topic:{lines}"
        )
        .into()),
    }
}
