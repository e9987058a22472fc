//! A count of what a store holds, and whose it is.

use std::collections::BTreeMap;

use hikyaku_core::config::BacklogPolicy;
use hikyaku_core::log::Escaped;
use hikyaku_core::status::ParkReason;
use hikyaku_core::store::Record;
use serde_json::{Value, json};

use super::output::unknown_queue;
use crate::store::{Error, Source};

#[derive(Default)]
pub(super) struct Contents {
    pub queues: BTreeMap<u64, Queue>,
    /// By the number of their own queues.
    pub parked: BTreeMap<u64, Parked>,
    /// By the number of their own queues.
    pub lanes: BTreeMap<u64, Lane>,
    pub retained: Tally,
    pub wills: Tally,
    pub unreadable: u64,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Its owner's kind and name.
    pub owner: Option<(&'static str, String)>,
    pub subscriptions: u64,
    messages: Tally,
}

/// A queue of one of a bridge's lanes.
pub(super) struct Lane {
    /// The number of the bridge's queue.
    bridge: u64,
    /// Empty for the bridge's own lane.
    name: Vec<u8>,
    policy: BacklogPolicy,
}

/// A topic that a bridge has parked.
pub(super) struct Parked {
    /// The number of the bridge's queue.
    pub bridge: u64,
    pub topic: Vec<u8>,
    reason: ParkReason,
}

#[derive(Default)]
pub(super) struct Tally {
    pub count: u64,
    pub bytes: u64,
}

impl Tally {
    fn add(&mut self, count: u64, bytes: u64) {
        self.count += count;
        self.bytes += bytes;
    }
}

impl Contents {
    pub fn read(store: &mut impl Source) -> Result<Self, Error> {
        let mut contents = Self::default();
        store.records(|key, value| match Record::decode(key, value) {
            Ok(record) => contents.count(record),
            Err(_) => contents.unreadable += 1,
        })?;
        for summary in store.queues()? {
            contents.queue(summary.queue).messages.add(summary.len, summary.bytes);
        }
        Ok(contents)
    }

    fn queue(&mut self, number: u64) -> &mut Queue {
        self.queues.entry(number).or_default()
    }

    fn count(&mut self, record: Record<'_>) {
        let owner = |kind, name: &[u8]| Some((kind, Escaped(name).to_string()));
        match record {
            Record::Session { id, client_id, .. } => self.queue(id).owner = owner("session", client_id),
            Record::Bridge { id, name, .. } => self.queue(id).owner = owner("bridge", name),
            Record::Group { id, name, filter, .. } => {
                self.queue(id).owner = owner("group", &[b"$share/", name, b"/", filter].concat());
            }
            Record::Parked { queue, session, topic, reason, .. } => {
                // Either may have no other trace in the store.
                self.queue(queue);
                self.queue(session);
                self.parked.insert(queue, Parked { bridge: session, topic: topic.into(), reason });
            }
            Record::Lane { queue, session, name, policy } => {
                self.queue(queue);
                self.queue(session);
                self.lanes.insert(queue, Lane { bridge: session, name: name.into(), policy });
            }
            Record::Subscription { session, .. } => self.queue(session).subscriptions += 1,
            Record::InFlight { session: queue, message: Some(message), .. }
            | Record::Loose { queue, message, .. } => {
                self.queue(queue).messages.add(1, message.len() as u64);
            }
            Record::Retained { message, .. } => self.retained.add(1, message.len() as u64),
            Record::Will { message, .. } => self.wills.add(1, message.len() as u64),
            _ => {}
        }
    }

    /// The number of the queue that an operator has named.
    pub fn find(&self, wanted: &str) -> Result<u64, Error> {
        let is_named = |(number, queue): &(&u64, &Queue)| {
            wanted == format!("queue:{number}")
                || queue.owner.as_ref().is_some_and(|(_, name)| name == wanted)
        };
        match self.queues.iter().filter(is_named).collect::<Vec<_>>()[..] {
            [(&number, _)] => Ok(number),
            ref found => Err(Error::Command(unknown_queue(wanted, !found.is_empty()))),
        }
    }

    /// A queue, between those of its parked topics and its lanes. A topic's parked messages are older than the rest.
    pub fn with_parts(&self, queue: u64) -> Vec<u64> {
        let parked = self.parked.iter().filter(|(_, parked)| parked.bridge == queue);
        let lanes = self.lanes.iter().filter(|(_, lane)| lane.bridge == queue).map(|(&number, _)| number);
        parked.map(|(&number, _)| number).chain([queue]).chain(lanes).collect()
    }

    /// What a queue holds, with its parked topics and lanes.
    pub fn messages(&self, queue: u64) -> Tally {
        let mut all = Tally::default();
        for number in self.with_parts(queue) {
            let Tally { count, bytes } = self.queues[&number].messages;
            all.add(count, bytes);
        }
        all
    }

    pub fn json(&self, queue: u64) -> Value {
        let (Queue { owner, subscriptions, .. }, Tally { count, bytes }) =
            (&self.queues[&queue], self.messages(queue));
        let mut object = match (self.parked.get(&queue), self.lanes.get(&queue)) {
            (Some(Parked { bridge, topic, reason }), _) => json!({
                "kind": "parked", "name": Escaped(topic).to_string(), "bridge": bridge, "reason": reason.to_string(),
            }),
            (_, Some(Lane { bridge, name, .. })) => {
                json!({ "kind": "lane", "name": Escaped(name).to_string(), "bridge": bridge })
            }
            _ => {
                let (kind, name) = owner.clone().unzip();
                json!({ "kind": kind, "name": name, "subscriptions": subscriptions })
            }
        };
        for (key, number) in [("queue", queue), ("messages", count), ("bytes", bytes)] {
            object[key] = number.into();
        }
        object
    }

    pub fn describe_parked(&self, queue: u64) -> String {
        let Parked { bridge, topic, reason } = &self.parked[&queue];
        format!("{}: {reason}", self.describe_part(*bridge, &format!("topic '{}'", Escaped(topic)), queue))
    }

    pub fn describe_lane(&self, queue: u64) -> String {
        let Lane { bridge, name, policy } = &self.lanes[&queue];
        let lane = if name.is_empty() { "its own lane".into() } else { format!("lane {}", Escaped(name)) };
        let policy =
            BacklogPolicy::NAMES.iter().find(|(_, named)| named == policy).map_or("", |(name, _)| name);
        format!("{}: {policy}", self.describe_part(*bridge, &lane, queue))
    }

    fn describe_part(&self, bridge: u64, part: &str, queue: u64) -> String {
        let bridge = self.queues[&bridge].owner.as_ref().map_or("-", |(_, name)| name);
        let Tally { count, bytes } = self.queues[&queue].messages;
        let noun = if count == 1 { "message" } else { "messages" };
        format!("bridge {bridge}, {part}, {count} {noun} ({bytes} bytes)")
    }
}
