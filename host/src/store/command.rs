//! `hikyaku store`: looking into a store, and emptying a queue.

mod contents;
pub(crate) mod output;

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use hikyaku_core::Message;
use hikyaku_core::codec::QoS;
use hikyaku_core::log::Escaped;
use hikyaku_core::store::{Change, ChangeWriter, OwedRetained, Record};

use self::contents::{Contents, Tally};
use self::output::{message_json, write_json_line, write_purged};
use super::files::Files;
use super::folder::files_of_store;
use super::name::{DAMAGED, Name};
use super::{Error, Folder, Problems, Source, Store};

/// Works on a store without a broker.
#[derive(Clone, Debug, PartialEq, Eq, clap::Subcommand)]
pub enum Command {
    /// List sessions, queues, lanes, parked topics, sizes and damage, and change nothing
    Inspect {
        /// Print one JSON object for each queue, lane and parked topic
        #[arg(long)]
        json: bool,
    },
    /// Write a queue's messages as JSON lines, and change nothing
    Export {
        /// A name that `inspect` lists, or `queue:NUMBER`
        queue: String,
    },
    /// Delete a queue's messages, and keep its session, group or bridge
    Purge {
        /// A name that `inspect` lists, or `queue:NUMBER`
        queue: String,
    },
}

impl Command {
    /// Runs the command on the store in a folder. Only `inspect` may run beside a broker.
    pub fn run(self, folder: &Path, out: &mut dyn Write) -> Result<(), Error> {
        let names = files_of_store(folder)?.ok_or_else(|| Error::no_store(folder))?;
        let problems = Problems::default();
        let read = || problems.read_store(Folder::unlocked(folder));
        let mut out = BufWriter::new(out);
        match self {
            Self::Inspect { json: true } => {
                let mut store = read()?;
                store.read_all_runs()?;
                list_as_json(&mut store, &mut out)?;
            }
            Self::Inspect { json: false } => {
                let format = format_of(folder, &names).map_or("unknown".into(), |format| format.to_string());
                writeln!(out, "Store in {}, format {format}", folder.display())?;
                if Folder::is_in_use(folder) {
                    writeln!(out, "A broker is using it. What it is changing may look like damage.")?;
                }
                inspect(&mut read()?, &mut out)?;
                let aside = names.iter().filter(|name| name.ends_with(DAMAGED));
                let aside = aside.map(|name| format!("{} has been set aside.", Escaped(name)));
                let lines: Vec<_> = problems.lines().into_iter().chain(aside).collect();
                writeln!(out, "\nDamage: {}", if lines.is_empty() { "none" } else { "found" })?;
                lines.iter().try_for_each(|line| writeln!(out, "  {line}"))?;
                return Ok(out.flush()?);
            }
            Self::Export { .. } if Folder::is_in_use(folder) => return Err(Error::Locked(folder.into())),
            Self::Export { queue } => export(&mut read()?, &queue, &mut out)?,
            Self::Purge { queue } => {
                let mut store = problems.read_store(Folder::lock(folder)?)?;
                let purge = plan_purge(&mut store, &queue)?;
                store.start_writing()?;
                store.apply_changes(purge.changes.clone());
                store.sync()?;
                while store.step() {}
                purge.describe(&mut out)?;
                store.close()?;
            }
        }
        out.flush()?;
        problems.into_outcome()
    }
}

/// Describes each parked topic of the store in a folder, if there is one. It changes nothing, and may run
/// beside a broker.
pub fn parked_topics(folder: &Path) -> Result<Vec<String>, Error> {
    if files_of_store(folder)?.is_none() {
        return Ok(Vec::new());
    }
    let contents = Contents::read(&mut Problems::default().read_store(Folder::unlocked(folder))?)?;
    Ok(contents.parked.keys().map(|&queue| contents.describe_parked(queue)).collect())
}

/// The newest format among these files, which is the one that a broker must know to open the store.
fn format_of(folder: &Path, names: &[String]) -> Option<u32> {
    let files = Files::new(Box::new(Folder::unlocked(folder)), Arc::new(|_, _| ()));
    names.iter().filter_map(|name| files.read(Name::parse(name)?).ok()?.header().ok()?.0).max()
}

fn inspect(store: &mut Store, out: &mut impl Write) -> Result<(), Error> {
    store.read_all_runs()?;
    writeln!(out, "Files: {} ({} bytes)", store.files().count(), store.files().total_bytes())?;
    list(store, out)
}

fn read_for_listing(store: &mut impl Source) -> Result<Contents, Error> {
    let contents = Contents::read(store)?;
    if contents.unreadable > 0 {
        store.report(format!("{} records make no sense.", contents.unreadable));
    }
    Ok(contents)
}

pub(crate) fn list_as_json(store: &mut impl Source, out: &mut impl Write) -> Result<(), Error> {
    let contents = read_for_listing(store)?;
    Ok(contents.queues.keys().try_for_each(|&queue| write_json_line(out, &contents.json(queue)))?)
}

/// Lists what a store holds.
pub(crate) fn list(store: &mut impl Source, out: &mut impl Write) -> Result<(), Error> {
    let contents = read_for_listing(store)?;
    let Contents { queues, parked, lanes, retained, wills, .. } = &contents;
    writeln!(out, "Retained messages: {} ({} bytes)", retained.count, retained.bytes)?;
    writeln!(out, "Pending wills: {} ({} bytes)", wills.count, wills.bytes)?;
    writeln!(out, "\n QUEUE  KIND     SUBSCRIPTIONS    MESSAGES         BYTES  NAME")?;
    for (&number, queue) in
        queues.iter().filter(|(number, _)| !parked.contains_key(number) && !lanes.contains_key(number))
    {
        let (kind, name) = queue.owner.as_ref().map_or(("-", "-"), |(kind, name)| (kind, name));
        let (subscriptions, Tally { count, bytes }) = (queue.subscriptions, contents.messages(number));
        writeln!(out, "{number:>6}  {kind:<7}  {subscriptions:>13}  {count:>10}  {bytes:>12}  {name}")?;
    }
    if !lanes.is_empty() {
        writeln!(out, "\nLanes, which are counted with their bridges above:")?;
    }
    lanes.keys().try_for_each(|&queue| writeln!(out, "{queue:>6}  {}", contents.describe_lane(queue)))?;
    if !parked.is_empty() {
        writeln!(out, "\nParked topics, which are counted with their bridges above:")?;
    }
    Ok(parked
        .keys()
        .try_for_each(|&queue| writeln!(out, "{queue:>6}  {}", contents.describe_parked(queue)))?)
}

pub(crate) fn export<S: Source>(store: &mut S, name: &str, out: &mut impl Write) -> Result<(), Error> {
    let contents = Contents::read(store)?;
    let wanted = contents.find(name)?;
    let queues = contents.with_parts(wanted);
    let (mut in_flight, mut put_back) = (BTreeMap::new(), BTreeMap::new());
    store.records(|key, value| match Record::decode(key, value) {
        Ok(Record::InFlight { session, order, message: Some(message), .. }) if session == wanted => {
            in_flight.insert(order, message.to_vec());
        }
        Ok(Record::Loose { queue, position, message, .. }) if queues.contains(&queue) => {
            put_back.insert((queue, position), message.to_vec());
        }
        _ => {}
    })?;
    let stamp = store.stamp();
    let mut write = |store: &S, message: &[u8]| match Message::decode(message) {
        Ok(message) => write_json_line(out, &message_json(&message, stamp)),
        Err(error) => {
            store.report(error.to_string());
            Ok(())
        }
    };
    // What is in flight comes first. In each queue, so does what was put back at its front.
    in_flight.values().try_for_each(|message| write(store, message))?;
    for queue in queues {
        put_back.range((queue, 0)..=(queue, u64::MAX)).try_for_each(|(_, message)| write(store, message))?;
        store.items(queue, |store, item| Ok(write(store, &item.message)?))?;
    }
    Ok(())
}

/// The changes that empty a queue.
pub(crate) struct Purge {
    pub changes: Vec<u8>,
    deleted: u64,
    kept: u64,
}

impl Purge {
    pub fn describe(&self, out: &mut impl Write) -> io::Result<()> {
        write_purged(out, self.deleted, self.kept)
    }
}

pub(crate) fn plan_purge(store: &mut impl Source, name: &str) -> Result<Purge, Error> {
    /// In a [`Record::RetainedState`]: the change is not in the queue, and the bridge has yet to queue it.
    const UNQUEUED: u64 = 1;
    let contents = Contents::read(store)?;
    let wanted = contents.find(name)?;
    let (queues, parked) = (contents.with_parts(wanted), contents.parked.get(&wanted));
    let is_purged = |session, topic: &[u8]| {
        parked.map_or(session == wanted, |it| it.bridge == session && it.topic == topic)
    };
    let (mut batch, mut kept) = (ChangeWriter::default(), 0);
    queues.iter().for_each(|&queue| batch.write(Change::Clear { queue }));
    store.records(|key, value| match Record::decode(key, value) {
        // Its receiver may hold the packet identifier, and would take the next use of it for a repeat.
        Ok(Record::InFlight { session, options, message, .. }) if options.qos == QoS::ExactlyOnce => {
            kept += u64::from(session == wanted && message.is_some());
        }
        Ok(
            Record::InFlight { session: queue, .. }
            | Record::Loose { queue, .. }
            | Record::Parked { queue, .. }
            | Record::Retry { queue, .. },
        ) if queues.contains(&queue) => batch.write(Change::Delete { key }),
        // Any of the messages may have been a topic's retained value, which must still cross.
        Ok(Record::Bridge { id, name, address, .. }) if contents.with_parts(id).contains(&wanted) => {
            Record::Bridge { id, name, address, owes_retained: OwedRetained::All }.put(&mut batch);
        }
        Ok(Record::RetainedState { session, topic, remote, change })
            if change > UNQUEUED && is_purged(session, topic) =>
        {
            Record::RetainedState { session, topic, remote, change: UNQUEUED }.put(&mut batch);
        }
        _ => {}
    })?;
    Ok(Purge { changes: batch.finish(), deleted: contents.messages(wanted).count - kept, kept })
}
