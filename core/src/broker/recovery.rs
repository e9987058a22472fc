//! Builds a broker from what its store holds.

use alloc::collections::BinaryHeap;
use alloc::string::String;
use alloc::vec::Vec;
use core::mem::take;

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::Broker;
use crate::codec::QoS;
use crate::context::{Context, HAS_ADMIN};
use crate::dead_letter::LOST;
use crate::ids::{GroupId, HAS_GROUPS, Owner, SessionId};
use crate::journal::Commit;
use crate::message::SharedMessage;
use crate::queue::Entry;
use crate::session::{Delivery, DeliveryState, DueWill, Replay, Will};
use crate::store::{Change, Corrupt, Health, QueueSummary, Record};
use crate::subscriptions::Subscription;
use crate::topic::{self, Filter};
use crate::{Arrival, Config, Instant, Message};

/// Makes a [`Broker`] that has a store. Hand it everything in the store, in any order, and then
/// [`finish`](Self::finish).
///
/// ```
/// use hikyaku_core::store::{Health, MemoryStore};
/// use hikyaku_core::{Config, Instant, Recovery};
///
/// let store = MemoryStore::default();
/// let health = Health { room: 1 << 20, writable: true };
/// let mut recovery = Recovery::new(Config::default(), 7, Instant::from_millis(0), health);
/// store.records().try_for_each(|(key, value)| recovery.record(key, value))?;
/// store.queues().for_each(|queue| recovery.queue(queue));
/// assert_eq!(recovery.finish().status().store, Some(health));
/// # Ok::<(), hikyaku_core::store::Corrupt>(())
/// ```
pub struct Recovery {
    broker: Broker,
    owners: HashMap<u64, Owner, FixedState>,
    /// The order, key and value of records that belong to a session, group or bridge. They wait for `finish`, as their
    /// owner's record may come later.
    dependents: Vec<(u64, Vec<u8>, Vec<u8>)>,
    /// The records of parked topics and lanes, whose bridges may not have come yet.
    bridge_queues: Vec<(Vec<u8>, Vec<u8>)>,
    queues: Vec<QueueSummary>,
    shared_bytes: HashMap<u64, u64, FixedState>,
    scratch: Vec<u64>,
    /// Sessions that a later one with the same client identifier has replaced.
    replaced: Vec<SessionId>,
    /// The messages that stay in the store untouched, because they need a group and this build has none.
    unowned: u64,
}

impl Recovery {
    /// `now` must be later than the [`time`](crate::store::Batch::time) of the last stored batch.
    pub fn new(config: Config, seed: u64, now: Instant, health: Health) -> Self {
        let mut broker = Broker::unconfigured(Context::new(config, seed, now, Some(health)));
        broker.cx.last_arrival = Arrival::default().next(now);
        Self {
            broker,
            owners: HashMap::default(),
            dependents: Vec::new(),
            bridge_queues: Vec::new(),
            queues: Vec::new(),
            shared_bytes: HashMap::default(),
            scratch: Vec::new(),
            replaced: Vec::new(),
            unowned: 0,
        }
    }

    /// Takes one stored key with its value. After an error that record is skipped, and recovery can go on.
    pub fn record(&mut self, key: &[u8], value: &[u8]) -> Result<(), Corrupt> {
        let record = Record::decode(key, value)?;
        let (number, order) = match record {
            Record::Retained { topic, message } => return self.retained(topic, message),
            Record::Session { id, .. } | Record::Bridge { id, .. } | Record::Group { id, .. } => {
                return self.owner(id, record);
            }
            Record::Scratch { queue } => (queue, 0),
            Record::Site { .. } if !HAS_ADMIN => return Ok(()),
            Record::Site { .. } => return self.broker.sites.recover(&mut self.broker.cx, record),
            Record::Identity(identity) => {
                self.broker.store_id = Some((identity, Commit::NONE));
                return Ok(());
            }
            Record::Parked { queue, topic, .. } => {
                topic::is_valid_name(topic).then_some((queue, 0)).ok_or(Corrupt)?
            }
            Record::Lane { queue, .. } | Record::Retry { queue, .. } => (queue, 0),
            Record::RetainedState { session, .. }
            | Record::RemoteFilter { session, .. }
            | Record::OutRules { session, .. }
            | Record::LaneLayouts { session, .. } => (session, 0),
            Record::Subscription { session, filter, .. } => {
                Filter::parse(filter).map(|_| (session, 0)).ok_or(Corrupt)?
            }
            Record::Received { session, packet_id } | Record::Stranded { session, packet_id, .. } => {
                (session, packet_id.into())
            }
            Record::Replay { session, until, .. } => (session, until),
            Record::InFlight { place: Some((_, position)), .. } if position >> 56 != 0 => {
                return Err(Corrupt);
            }
            Record::InFlight { session, order, message: None, .. } => (session, order),
            Record::InFlight { session, order, message: Some(message), .. } => {
                check(message).map(|_| (session, order))?
            }
            Record::Will { session, message, .. } => check(message).map(|_| (session, 0))?,
            Record::Loose { position, options, .. }
                if position >> 56 != 0 || options.qos == QoS::AtMostOnce =>
            {
                return Err(Corrupt);
            }
            Record::Loose { queue, position, message, .. } => check(message).map(|_| (queue, position))?,
        };
        self.note_number(number)?;
        match record {
            Record::Scratch { queue } => self.scratch.push(queue),
            Record::Parked { .. } | Record::Lane { .. } => {
                self.bridge_queues.push((key.into(), value.into()))
            }
            _ => self.dependents.push((order, key.into(), value.into())),
        }
        Ok(())
    }

    /// Takes one stored queue. Pass empty ones too, so that their numbers are not given out again.
    pub fn queue(&mut self, summary: QueueSummary) {
        let is_possible =
            [summary.len, summary.bytes, summary.positions.end].iter().all(|count| count >> 56 == 0);
        if is_possible && self.note_number(summary.queue).is_ok() {
            self.queues.push(summary);
        }
    }

    /// Says about how many of a queue's bytes the store keeps in one copy for several queues. When sessions must make
    /// room, those that share messages then lose the oldest together, as nothing is freed otherwise.
    pub fn shared(&mut self, queue: u64, bytes: u64) {
        self.shared_bytes.insert(queue, bytes.min(1 << 56));
    }

    fn note_number(&mut self, number: u64) -> Result<(), Corrupt> {
        self.broker.cx.last_number =
            self.broker.cx.last_number.max(Some(number).filter(|it| it >> 56 == 0).ok_or(Corrupt)?);
        Ok(())
    }

    /// Copies a message that has passed [`check`].
    fn keep(&mut self, bytes: &[u8]) -> SharedMessage {
        let (cx, message) = (&mut self.broker.cx, Message::decode(bytes).unwrap_or_default());
        cx.last_arrival = cx.last_arrival.max(message.arrival);
        cx.budget.keep(&message)
    }

    fn retained(&mut self, topic: &[u8], bytes: &[u8]) -> Result<(), Corrupt> {
        (check(bytes)?.topic == topic).then_some(()).ok_or(Corrupt)?;
        let message = self.keep(bytes);
        self.broker.retained.insert(&mut self.broker.cx, message);
        Ok(())
    }

    fn owner(&mut self, number: u64, record: Record<'_>) -> Result<(), Corrupt> {
        self.note_number(number)?;
        let broker = &mut self.broker;
        let owner = match record {
            _ if self.owners.contains_key(&number) => return Err(Corrupt),
            Record::Bridge { name, address, owes_retained, .. } => {
                let [name, address] = [name, address].map(String::from_utf8_lossy);
                let id = broker.add_bridge(number, &name, &address, owes_retained);
                Owner::Session(broker.bridges[id].session())
            }
            Record::Group { .. } if !HAS_GROUPS => return Ok(()),
            Record::Group { name, filter, ended, .. } => {
                let filter = Filter { share: Some(name), pattern: filter };
                (Filter::parse(&filter.to_vec()) == Some(filter)).then_some(()).ok_or(Corrupt)?;
                let id = broker.groups.add(&mut broker.cx, filter, number, true);
                if !ended && broker.groups.find(&broker.cx, filter).is_none() {
                    broker.groups.open(&mut broker.cx, &mut broker.subscriptions, id);
                }
                Owner::Group(id)
            }
            _ => {
                let (id, replaced) = broker.sessions.recover(&mut broker.cx, record)?;
                self.replaced.extend(replaced);
                Owner::Session(id)
            }
        };
        self.owners.insert(number, owner);
        Ok(())
    }

    /// Returns the broker, which may already have actions to drain.
    pub fn finish(mut self) -> Broker {
        for (key, value) in take(&mut self.bridge_queues) {
            Record::decode(&key, &value).into_iter().for_each(|record| self.bridge_queue(record));
        }
        self.scratch = BinaryHeap::from(take(&mut self.scratch)).into_sorted_vec();
        for &queue in &self.scratch {
            self.broker.cx.journal.write(Change::Clear { queue });
            self.broker.cx.journal.delete(Record::Scratch { queue });
        }
        for summary in take(&mut self.queues) {
            let is_wanted = summary.len > 0 || self.owners.contains_key(&summary.queue);
            if is_wanted && self.scratch.binary_search(&summary.queue).is_err() {
                let Some(owner) = self.owner_of_queue(summary.queue, summary.len) else { continue };
                let (queue, cx) = self.broker.queue(owner);
                queue.recover_tail(cx, &summary);
                queue.count_shared(self.shared_bytes.get(&summary.queue).copied().unwrap_or(0));
            }
        }
        let mut dependents = take(&mut self.dependents);
        dependents.sort_unstable();
        let mut orphaned_wills = Vec::new();
        for record in dependents.iter().filter_map(|(_, key, value)| Record::decode(key, value).ok()) {
            self.dependent(record, &mut orphaned_wills);
        }
        // Groups and bridges must be listening before anything is published.
        let Self { mut broker, replaced, unowned, .. } = self;
        if !HAS_GROUPS && unowned > 0 {
            log!(broker.cx, Error, "{unowned} stored messages are kept for a build that has groups.");
        }
        broker.last_recovered = broker.cx.last_arrival;
        broker.configure();
        for id in replaced {
            if broker.sessions.contains(id) {
                broker.end_session(id);
            }
        }
        orphaned_wills.into_iter().for_each(|will| broker.route_or_defer_will(will));
        broker.check_offline_sessions();
        broker.work();
        broker
    }

    fn group(&self, number: u64) -> Option<GroupId> {
        match self.owners.get(&number) {
            Some(&Owner::Group(id)) => Some(id),
            _ => None,
        }
    }

    fn session(&self, number: u64) -> Option<SessionId> {
        match self.owners.get(&number) {
            Some(&Owner::Session(id)) => Some(id),
            _ => None,
        }
    }

    /// Gives a parked topic to its bridge. If the bridge's record is lost, the topic's messages become dead letters.
    fn bridge_queue(&mut self, record: Record<'_>) {
        let (Record::Parked { queue, session, .. } | Record::Lane { queue, session, .. }) = record else {
            return;
        };
        let bridge = self.session(session).and_then(|id| self.broker.sessions[id].bridge());
        let bridge = bridge.filter(|_| !self.owners.contains_key(&queue));
        match bridge.and_then(|bridge| self.broker.bridges[bridge].recover_queue(&mut self.broker.cx, record))
        {
            Some(owner) => _ = self.owners.insert(queue, owner),
            None => _ = self.broker.cx.journal.delete(record),
        }
    }

    /// Adds a group that has already ended, to turn messages whose owner is gone into dead letters. Its `pattern` is
    /// empty if it is not known.
    fn ended_group(&mut self, name: &[u8], pattern: &[u8], number: u64, is_durable: bool) -> GroupId {
        let name = if topic::is_valid_name(name) && !name.contains(&b'/') { name } else { LOST };
        self.broker.groups.add(&mut self.broker.cx, Filter { share: Some(name), pattern }, number, is_durable)
    }

    /// The owner of a queue in which `count` messages were found.
    fn owner_of_queue(&mut self, number: u64, count: u64) -> Option<Owner> {
        let owner = match self.owners.get(&number) {
            Some(owner) => *owner,
            None if HAS_GROUPS => Owner::Group(self.ended_group(LOST, &[], number, true)),
            None => {
                self.unowned = self.unowned.saturating_add(count);
                return None;
            }
        };
        self.owners.insert(number, owner);
        Some(owner)
    }

    fn dependent(&mut self, record: Record<'_>, orphaned_wills: &mut Vec<DueWill>) {
        match record {
            Record::Loose { queue, position, options, message } => {
                let Some(owner) = self.owner_of_queue(queue, 1) else { return };
                let message = self.keep(message);
                let (queue, cx) = self.broker.queue(owner);
                queue.recover_loose(cx, Entry::new(message, options), position);
            }
            Record::Will { session, delay, message } => {
                let will = Will::recovered(self.keep(message), delay);
                let orphan = match self.session(session) {
                    Some(id) => self.broker.sessions[id].recover_will(will),
                    None => Some(will),
                };
                orphaned_wills.extend(orphan.map(|will| will.into_due(&self.broker.cx, session, None)));
            }
            Record::InFlight { message: Some(_), .. } => self.delivery(record),
            Record::Retry { queue, arrival, attempts, due } if let Some(id) = self.group(queue) => {
                self.broker.groups[id].recover_retry(&mut self.broker.cx, arrival, due, attempts)
            }
            _ if self.attach(record).is_some() => {}
            _ => _ = self.broker.cx.journal.delete(record),
        }
    }

    /// Gives a record that has no message to its session, if that is there.
    fn attach(&mut self, record: Record<'_>) -> Option<()> {
        let (Record::Subscription { session, .. }
        | Record::Replay { session, .. }
        | Record::Received { session, .. }
        | Record::Stranded { session, .. }
        | Record::RetainedState { session, .. }
        | Record::RemoteFilter { session, .. }
        | Record::OutRules { session, .. }
        | Record::LaneLayouts { session, .. }
        | Record::InFlight { session, .. }) = record
        else {
            return None;
        };
        let (id, broker) = (self.session(session)?, &mut self.broker);
        let (cx, session) = (&mut broker.cx, &mut broker.sessions[id]);
        match (record, session.bridge()) {
            (Record::Subscription { filter, options, identifier, .. }, None) => {
                broker.add_subscription(id, Filter::parse(filter)?, Subscription { options, identifier });
            }
            (Record::Replay { filter, until, cursor, .. }, None) => {
                let until = Some(Arrival::from_bits(until).min(cx.last_arrival));
                let (filter, cursor) = (filter.into(), cursor.into());
                session.add_replay(cx, Replay { filter, cursor, until, ..Replay::default() });
            }
            (Record::Received { packet_id, .. }, bridge) => {
                session.recover_received(cx, packet_id);
                bridge.into_iter().for_each(|bridge| _ = broker.bridges[bridge].recover(cx, record));
            }
            (Record::InFlight { packet_id, .. }, _) if session.can_recover_delivery() => {
                session.make_state(cx).in_flight_mut().release(&mut cx.budget, packet_id);
                session.in_flight_mut().resume_after(packet_id);
            }
            (_, bridge) => broker.bridges[bridge?].recover(cx, record)?,
        }
        Some(())
    }

    /// Restores a message that was in flight. One from a group stays with its member. If the member's session did not
    /// survive the restart, a stand-in group that has ended makes a dead letter of it.
    fn delivery(&mut self, record: Record<'_>) {
        let Record::InFlight { session, packet_id, options, share, place, message: Some(message), .. } =
            record
        else {
            return;
        };
        let session = self
            .session(session)
            .filter(|&id| self.broker.sessions[id].can_recover_delivery() && options.qos > QoS::AtMostOnce);
        let place = place.and_then(|(queue, position)| Some((self.group(queue)?, position)));
        let (owner, group) = match (session, place) {
            (Some(id), _) if share.is_empty() => (Owner::Session(id), None),
            (Some(_), Some((group, _))) => (Owner::Group(group), Some(group)),
            _ if !HAS_GROUPS => return self.unowned = self.unowned.saturating_add(1),
            _ => {
                let pattern = place.map(|(group, _)| self.broker.groups[group].filter().pattern.to_vec());
                let number = self.broker.cx.next_number();
                let group = self.ended_group(share, &pattern.unwrap_or_default(), number, false);
                (Owner::Group(group), Some(group))
            }
        };
        let entry = Entry::new(self.keep(message), options);
        let (queue, cx) = self.broker.queue(owner);
        let entry = match place {
            Some((_, position)) => queue.recover_in_flight(cx, entry, position),
            None => queue.adopt(cx, entry),
        };
        let Some(id) = session else {
            queue.push_front(&mut cx.budget, entry);
            cx.journal.delete(record);
            return;
        };
        group.into_iter().for_each(|group| self.broker.groups[group].note_worker(id));
        let (cx, session) = (&mut self.broker.cx, &mut self.broker.sessions[id]);
        let delivery =
            Delivery { group, is_stored: true, ..Delivery::new(entry, options, packet_id, cx.now) };
        session.make_state(cx).in_flight_mut().push(&mut cx.budget, DeliveryState::Due, delivery);
        session.in_flight_mut().resume_after(packet_id);
    }
}

fn check(bytes: &[u8]) -> Result<Message<'_>, Corrupt> {
    Some(Message::decode(bytes)?).filter(|message| topic::is_valid_name(message.topic)).ok_or(Corrupt)
}
