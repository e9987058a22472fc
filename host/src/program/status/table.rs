//! The report of `/api/status` as text for a terminal.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use hikyaku_core::log::Escaped;
use tabwriter::TabWriter;

use crate::status::format::{bytes, counted, duration, number};
use crate::status::json::{
    Backlog, Bridge, Client, DeadLetter, Group, Lane, Member, ParkedTopic, Report, Site, SiteReport,
};

/// Each column's heading, with this row's cell. `None` is shown as a dash.
type Row = Vec<(&'static str, Option<String>)>;

/// The problems come last, so that they stay on the screen after a long report.
pub(super) fn render(report: &Report) -> io::Result<String> {
    let Report { clients, groups, bridges, problems, .. } = report;
    let mut parts = vec![
        table("", clients.list.as_deref().unwrap_or_default(), clients.total, client),
        table("", &groups.list, groups.total, group),
    ];
    for Group { name, filter, members, .. } in &groups.list {
        let title = format!("$share/{}/{}\n", Escaped(name), Escaped(filter));
        parts.push(table(&title, &members.list, members.total, member));
    }
    parts.push(table("", &bridges.list, bridges.total, bridge));
    for Bridge { name, lanes, parked, .. } in &bridges.list {
        let title = format!("Bridge {}\n", Escaped(name));
        parts.push(table(&title, lanes, lanes.len(), lane));
        parts.push(table(&title, &parked.list, parked.total, parked_topic));
    }
    parts.push(table("", &report.sites.list, report.sites.total, site));
    parts.push(table("", &report.recent_dead_letters, 0, dead_letter));
    parts.push(summary(report));
    let lines = problems.list.iter();
    let lines = lines.map(|it| format!("{}: {}\n", Escaped(it.severity.to_uppercase()), Escaped(&it.text)));
    parts.push(if problems.list.is_empty() { "No problems.\n".into() } else { lines.collect() });
    parts.retain(|part| !part.is_empty());

    let mut aligned = TabWriter::new(Vec::new());
    aligned.write_all(parts.join("\n").as_bytes())?;
    String::from_utf8(aligned.into_inner().map_err(io::Error::other)?).map_err(io::Error::other)
}

fn client(it: &Client) -> Row {
    let own = vec![
        ("CLIENT", text(&it.client_id)),
        ("USER", it.username.as_deref().and_then(text)),
        ("ADDRESS", text(it.address.as_deref().unwrap_or("offline"))),
        ("MQTT", it.protocol.as_deref().and_then(text)),
        ("IDLE", time(it.idle_seconds)),
        ("FILTERS", Some(number(it.subscriptions as u64))),
    ];
    [own, backlog(&it.backlog)].concat()
}

fn group(it: &Group) -> Row {
    let online = out_of(it.members.online, it.members.total);
    let own = vec![("GROUP", text(&it.name)), ("FILTER", text(&it.filter)), ("ONLINE", Some(online))];
    let failures = vec![
        ("RETRYING", Some(number(it.retrying as u64))),
        ("REDELIVERED", Some(number(it.redeliveries))),
        ("DEAD", Some(number(it.dead_letters))),
    ];
    [own, backlog(&it.backlog), progress(it.per_second, &it.backlog), failures].concat()
}

fn member(it: &Member) -> Row {
    vec![
        ("MEMBER", text(&it.client_id)),
        ("STATE", text(&it.state)),
        ("WINDOW", it.window.map(|window| out_of(it.in_flight, window.into()))),
        ("SILENT", it.silent_seconds.and_then(time)),
        ("MSG/S", it.per_second.map(rate)),
    ]
}

fn bridge(it: &Bridge) -> Row {
    let own = vec![
        ("BRIDGE", text(&it.name)),
        ("STATE", text(&it.state)),
        ("SINCE", time(it.since_seconds)),
        ("ADDRESS", it.address.as_deref().and_then(text)),
        ("MQTT", it.protocol.as_deref().and_then(text)),
    ];
    let next_try = it.next_attempt_seconds.and_then(time);
    let ago = it.last_error_age_seconds.and_then(time).map(|age| format!(" ({age} ago)")).unwrap_or_default();
    let error = it.last_error.as_ref().map(|error| format!("{}{ago}", Escaped(error)));
    let traffic = vec![("SENT", Some(bytes(it.sent_bytes))), ("RECEIVED", Some(bytes(it.received_bytes)))];
    let failures = vec![("NEXT TRY", next_try), ("LAST ERROR", error)];
    [own, backlog(&it.backlog), progress(it.per_second, &it.backlog), traffic, failures].concat()
}

fn site(it: &Site) -> Row {
    let report = it.report.as_ref();
    let age = |it: &SiteReport| {
        Some(format!("{} ago{}", time(it.age_seconds)?, if it.stale { ", stale" } else { "" }))
    };
    vec![
        ("SITE", text(&it.client_id)),
        ("STATE", text(&it.state)),
        ("SINCE", time(it.since_seconds)),
        ("ADDRESS", text(&it.address)),
        ("MSG/S", it.per_second.map(rate)),
        ("WAITING", report.map(|it| number(it.backlog_messages))),
        ("OLDEST", report.and_then(|it| time(it.oldest_seconds?))),
        ("PROBLEMS", report.map(|it| number(it.problems.total as u64))),
        ("REPORTED", report.and_then(age)),
        ("CAUSE", it.cause.as_deref().and_then(text)),
    ]
}

fn dead_letter(it: &DeadLetter) -> Row {
    vec![
        ("RECENT DEAD LETTER", text(&it.topic)),
        ("SOURCE", text(&it.source)),
        ("AGE", time(it.age_seconds)),
        ("REASON", text(&it.reason)),
    ]
}

fn lane(it: &Lane) -> Row {
    let name = if it.name.is_empty() { "(the bridge's own)" } else { &it.name };
    let own = vec![("LANE", text(name)), ("PRIORITY", Some(it.priority.to_string()))];
    let counts = vec![("SENT", Some(number(it.delivered))), ("DROPPED", Some(number(it.dropped)))];
    [own, backlog(&it.backlog), counts].concat()
}

fn parked_topic(it: &ParkedTopic) -> Row {
    vec![
        ("PARKED TOPIC", text(&it.topic)),
        ("WAITING", Some(number(it.messages))),
        ("SIZE", Some(bytes(it.bytes))),
        ("SINCE", time(it.since_seconds)),
        ("NEXT TRY", it.next_attempt_seconds.and_then(time).or(text("now"))),
        ("REASON", text(&it.reason)),
    ]
}

fn backlog(it: &Backlog) -> Row {
    let oldest = it.oldest_seconds.and_then(time);
    vec![("WAITING", Some(number(it.messages))), ("SIZE", Some(bytes(it.bytes))), ("OLDEST", oldest)]
}

fn progress(per_second: Option<f64>, backlog: &Backlog) -> Row {
    let drains_in = backlog.drain_seconds.filter(|_| backlog.messages > 0).and_then(time);
    vec![("MSG/S", per_second.map(rate)), ("DRAINS IN", drains_in)]
}

fn summary(report: &Report) -> String {
    let Report { clients, received, sent, queued, waiting, memory, store, .. } = report;
    let causes = |counts: &BTreeMap<String, u64>| {
        let counts = counts.iter().filter(|(_, count)| **count > 0);
        let counts = counts.map(|(cause, &count)| format!("{} {}", number(count), Escaped(cause)));
        counts.reduce(|list, next| format!("{list}, {next}")).unwrap_or("none".into())
    };
    let messages = counted(waiting.messages as u64, "message");
    let held_up = match waiting.publishers as u64 {
        0 => "no publisher".into(),
        count => format!("{}, with {messages}", counted(count, "publisher")),
    };
    let store = store.as_ref().map(|it| (bytes(it.bytes), it.last_sync_seconds * 1e3));
    let uptime = time(report.uptime_seconds).unwrap_or_default();
    let lines = [
        format!("Hikyaku\t{}, up {uptime}", Escaped(&report.version)),
        format!("Clients\t{} online", out_of(clients.connected, clients.total)),
        format!("Sites\t{} up, {} down", number(report.sites.up as u64), number(report.sites.down as u64)),
        format!("Msg/s\t{} in, {} out", rate(received.per_second), rate(sent.per_second)),
        format!("Waiting\t{} ({})", number(queued.messages), bytes(queued.bytes)),
        format!("Held up\t{held_up}"),
        format!("Memory\t{} of {}", bytes(memory.bytes as u64), bytes(memory.limit_bytes as u64)),
        store.map_or(format!("Store\t{}", if report.standby { "standby" } else { "none" }), |(size, ms)| {
            format!("Store\t{size}, last sync {ms:.1} ms")
        }),
        format!("Dropped\t{}", causes(&report.dropped)),
        format!("Refused\t{}", causes(&report.refused)),
    ];
    lines.join("\n") + "\n"
}

/// Lines of tab-separated cells. With no items there is no title or heading either.
fn table<T>(title: &str, items: &[T], total: usize, row: fn(&T) -> Row) -> String {
    let Some(first) = items.first() else { return String::new() };
    let mut lines = vec![Vec::from_iter(row(first).iter().map(|(heading, _)| *heading)).join("\t")];
    for item in items {
        lines.push(Vec::from_iter(row(item).into_iter().map(|(_, it)| it.unwrap_or("-".into()))).join("\t"));
    }
    lines.extend(
        (total > items.len()).then(|| format!("({} of {} shown)", items.len(), number(total as u64))),
    );
    format!("{title}{}\n", lines.join("\n"))
}

fn text(text: &str) -> Option<String> {
    Some(Escaped(text).to_string())
}

fn out_of(part: usize, whole: usize) -> String {
    format!("{} of {}", number(part as u64), number(whole as u64))
}

fn time(seconds: f64) -> Option<String> {
    Duration::try_from_secs_f64(seconds).ok().map(duration)
}

fn rate(per_second: f64) -> String {
    format!("{per_second:.1}")
}
