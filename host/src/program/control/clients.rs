//! `client list`, `show`, `disconnect` and `delete`.

use std::io::{self, Write};
use std::time::Duration;

use hikyaku_core::admin::{Command, Cursor, Reply};
use hikyaku_core::codec::SubscriptionOptions;
use hikyaku_core::log::Escaped;
use hikyaku_core::status::ClientStatus;
use serde_json::{Value, json};

use super::job::{Job, Outcome, WRONG_REPLY};
use super::table::Table;
use crate::status::format::{bytes, counted, duration, number};
use crate::status::json::client_json;
use crate::store::output::write_json_line;

pub(super) fn list(job: &mut Job<'_>, json: bool) -> Outcome {
    let mut table = Table::new(["CLIENT", "USER", "ADDRESS", "MQTT", "IDLE", "FILTERS", "WAITING", "SIZE"]);
    let (mut cursor, mut count) = (Some(Cursor::default()), 0);
    while let Some(from) = cursor {
        let Reply::Clients { clients, next } = job.ask(Command::ListClients { from })? else {
            return Err(WRONG_REPLY.into());
        };
        for client in &clients {
            if json {
                write_json_line(&mut job.out, &client_json(client))?;
            } else {
                table.add(row(client).each_ref().map(String::as_str), &mut job.out)?;
            }
        }
        (cursor, count) = (next, count + clients.len() as u64);
        job.show_progress(format_args!("Listed {}.", counted(count, "client")))?;
    }
    if json { Ok(()) } else { Ok(table.finish("There are no clients.", &mut job.out)?) }
}

fn row(client: &ClientStatus) -> [String; 8] {
    let (address, version) =
        client.link.as_ref().map_or(("offline", ""), |(address, it)| (address, it.name()));
    [
        client.client_id.clone(),
        client.username.clone().unwrap_or_default(),
        address.into(),
        version.into(),
        duration(client.idle),
        number(client.subscriptions as u64),
        number(client.backlog.messages),
        bytes(client.backlog.bytes),
    ]
}

pub(super) fn show(job: &mut Job<'_>, id: String, json: bool) -> Outcome {
    let Reply::Client { status, expiry, subscriptions } = job.ask(Command::ShowClient(id))? else {
        return Err(WRONG_REPLY.into());
    };
    if json {
        let mut object = client_json(&status);
        object["session_expiry_seconds"] = expiry.into();
        object["filters"] =
            subscriptions.iter().map(|(filter, options)| subscription_json(filter, options)).collect();
        return Ok(write_json_line(&mut job.out, &object)?);
    }
    describe(&status, expiry, &mut job.out)?;
    let mut table = Table::new(["FILTER", "QOS", "OPTIONS"]);
    for (filter, options) in &subscriptions {
        table.add([filter, &(options.qos as u8).to_string(), &describe_options(options)], &mut job.out)?;
    }
    Ok(table.finish("It has no subscriptions.", &mut job.out)?)
}

fn describe(client: &ClientStatus, expiry: u32, out: &mut impl Write) -> io::Result<()> {
    let ClientStatus { client_id, username, link, backlog, .. } = client;
    let idle = duration(client.idle);
    let connection = match link {
        Some((address, version)) => format!("{}, MQTT {}, idle for {idle}", Escaped(address), version.name()),
        None => format!("offline for {idle}"),
    };
    let session = match expiry {
        0 => "ends with the connection".into(),
        u32::MAX => "never expires".into(),
        seconds => format!("expires after {} offline", duration(Duration::from_secs(seconds.into()))),
    };
    let oldest = backlog.oldest.map(|age| format!(", the oldest for {}", duration(age))).unwrap_or_default();
    writeln!(out, "Client      {}", Escaped(client_id))?;
    writeln!(out, "User        {}", Escaped(username.as_deref().unwrap_or("-")))?;
    writeln!(out, "Connection  {connection}")?;
    writeln!(out, "Session     {session}")?;
    writeln!(out, "Waiting     {} ({}){oldest}", counted(backlog.messages, "message"), bytes(backlog.bytes))?;
    writeln!(out, "In flight   {}\n", number(client.in_flight as u64))
}

fn describe_options(options: &SubscriptionOptions) -> String {
    let handling = format!("retain handling {}", options.retain_handling as u8);
    let all = [
        ("no local", options.no_local),
        ("retain as published", options.retain_as_published),
        (&handling, options.retain_handling != Default::default()),
    ];
    Vec::from_iter(all.into_iter().filter_map(|(name, is_set)| is_set.then_some(name))).join(", ")
}

fn subscription_json(filter: &str, options: &SubscriptionOptions) -> Value {
    json!({
        "filter": filter,
        "qos": options.qos as u8,
        "no_local": options.no_local,
        "retain_as_published": options.retain_as_published,
        "retain_handling": options.retain_handling as u8,
    })
}

pub(super) fn disconnect(job: &mut Job<'_>, id: &str) -> Outcome {
    job.change(Command::DisconnectClient(id.into()))?;
    Ok(writeln!(job.out, "Disconnected {}.", Escaped(id))?)
}

pub(super) fn delete(job: &mut Job<'_>, id: &str) -> Outcome {
    let Reply::Deleted { messages, was_site } = job.change(Command::DeleteClient(id.into()))? else {
        return Err(WRONG_REPLY.into());
    };
    if let Some(messages) = messages {
        writeln!(job.out, "Deleted the session of {}, with {}.", Escaped(id), counted(messages, "message"))?;
    }
    if was_site {
        writeln!(job.out, "Removed {} from the list of sites.", Escaped(id))?;
    }
    Ok(())
}
