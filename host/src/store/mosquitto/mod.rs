//! Turns a `mosquitto.db` into batches for a new store.

mod chunk;

use std::collections::{BTreeMap, HashMap};
use std::time::SystemTime;

use hikyaku_core::codec::QoS;
use hikyaku_core::config::ListenerId;
use hikyaku_core::store::{Change, ChangeWriter, DeliveryOptions, OwedRetained, Record};
use hikyaku_core::{Arrival, Config, Instant, Message, topic};

pub use self::chunk::Unreadable;
use self::chunk::{Chunk, Client, Entry, Stage, Subscription};

/// How many of each thing were imported or left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Clients' sessions.
    pub sessions: u64,
    /// Sessions of bridges that are still configured.
    pub bridges: u64,
    pub subscriptions: u64,
    /// Messages in queues or in flight.
    pub queued: u64,
    pub retained: u64,
    /// Sessions and messages that had expired.
    pub expired: u64,
    /// Chunks that are cut short or make no sense.
    pub damaged: u64,
}

/// Reads the bytes of a database, and passes on the [changes](hikyaku_core::store::Batch::changes)
/// that store what it holds, a megabyte or so at a time. `now` and `wall` are the same moment.
pub fn convert(
    database: &[u8],
    config: &Config,
    now: Instant,
    wall: SystemTime,
    emit: &mut dyn FnMut(Vec<u8>),
) -> Result<Summary, Unreadable> {
    let unix_now = wall.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs());
    let (batch, summary, messages, owners, subscriptions, unreleased) = Default::default();
    let mut import =
        Import { config, now, unix_now, emit, batch, summary, messages, owners, subscriptions, unreleased };
    import.read_messages(chunk::read(database)?);
    for chunk in chunk::read(database)? {
        import.take(chunk);
    }
    import.publish_unreleased();
    (import.emit)(import.batch.finish());
    Ok(import.summary)
}

struct Import<'a> {
    config: &'a Config,
    now: Instant,
    unix_now: u64,
    emit: &'a mut dyn FnMut(Vec<u8>),
    batch: ChangeWriter,
    summary: Summary,
    /// By Mosquitto's identifier.
    messages: BTreeMap<u64, Message<'a>>,
    /// By client identifier.
    owners: HashMap<&'a [u8], Owner>,
    subscriptions: Vec<Subscription<'a>>,
    /// Incoming QoS 2 messages that Mosquitto was holding until their PUBREL.
    unreleased: Vec<u64>,
}

/// A session or a bridge.
struct Owner {
    id: u64,
    is_bridge: bool,
    /// The next position in its queue.
    next: u64,
}

impl<'a> Import<'a> {
    /// Seconds from now to a Unix time, unless it has passed.
    fn seconds_until(&mut self, time: u64) -> Option<u32> {
        let left = time.saturating_sub(self.unix_now).min(u64::from(u32::MAX - 1)) as u32;
        self.summary.expired += u64::from(left == 0);
        (left > 0).then_some(left)
    }

    fn read_messages(&mut self, chunks: impl Iterator<Item = Chunk<'a>>) {
        for chunk in chunks {
            let Chunk::Message { id, expires, message } = chunk else { continue };
            let expiry = if expires == 0 { None } else { self.seconds_until(expires) };
            if expires == 0 || expiry.is_some() {
                self.messages.insert(id, Message { expiry, ..message });
            }
        }
        let mut arrival = Arrival::default();
        for message in self.messages.values_mut() {
            arrival = arrival.next(self.now);
            message.arrival = arrival;
        }
    }

    fn take(&mut self, chunk: Chunk<'a>) {
        match chunk {
            Chunk::Client(client) => self.add_owner(client),
            Chunk::Entry(entry) => self.add_entry(entry),
            Chunk::Subscription(subscription) => self.subscribe(subscription),
            Chunk::Retained(id) => self.retain(id),
            Chunk::Damaged => self.summary.damaged += 1,
            Chunk::Message { .. } | Chunk::Other => {}
        }
        if self.batch.len() >= 1 << 20 {
            (self.emit)(self.batch.finish());
        }
    }

    fn add_owner(&mut self, client: Client<'a>) {
        let Client { client_id, username, port, expiry_interval, expires } = client;
        if self.owners.contains_key(client_id) {
            return;
        }
        let id = self.owners.len() as u64 + 1;
        let bridge = self.config.bridges.iter().find(|bridge| bridge.local_clientid.as_bytes() == client_id);
        if let Some(bridge) = bridge {
            let address = bridge.addresses.first().map(ToString::to_string).unwrap_or_default();
            let (name, address) = (bridge.name.as_bytes(), address.as_bytes());
            Record::Bridge { id, name, address, owes_retained: OwedRetained::Nothing }.put(&mut self.batch);
            self.summary.bridges += 1;
        } else {
            // A client that was connected when the file was saved has no expiry time yet.
            let ends = if expires == 0 { self.unix_now + u64::from(expiry_interval) } else { expires };
            let mqtt5 = expiry_interval != u32::MAX;
            let Some(expiry) = (if mqtt5 { self.seconds_until(ends) } else { Some(u32::MAX) }) else {
                return;
            };
            let expiry = expiry.min(expiry_interval);
            let first = self.config.listeners.first().map(|listener| listener.id).filter(|_| port == 0);
            let (listener, offline_since) =
                (first.unwrap_or(ListenerId { port, ordinal: 0 }), Some(self.now));
            Record::Session {
                id,
                client_id,
                username,
                listener,
                mqtt5,
                edge: false,
                missed_retained: false,
                expiry,
                offline_since,
            }
            .put(&mut self.batch);
            self.summary.sessions += 1;
        }
        self.owners.insert(client_id, Owner { id, is_bridge: bridge.is_some(), next: 0 });
    }

    fn add_entry(&mut self, entry: Entry<'a>) {
        let Entry { client_id, message: id, packet_id, label, stage } = entry;
        let Some(owner) = self.owners.get_mut(client_id) else { return };
        let (session, order) = (owner.id, owner.next);
        match stage {
            Stage::Queued => self.push(client_id, id, label),
            Stage::Sent | Stage::Released => {
                let message = self.messages.get(&id).filter(|_| stage == Stage::Sent).map(Message::encode);
                if message.is_some() || label.qos == QoS::ExactlyOnce {
                    let message = message.as_deref();
                    Record::InFlight {
                        session,
                        packet_id,
                        order,
                        options: label,
                        share: &[],
                        place: None,
                        message,
                    }
                    .put(&mut self.batch);
                    owner.next += 1;
                    self.summary.queued += u64::from(message.is_some());
                }
            }
            Stage::Unreleased => {
                Record::Received { session, packet_id }.put(&mut self.batch);
                self.unreleased.push(id);
            }
            Stage::Done => {}
        }
    }

    fn push(&mut self, client_id: &[u8], message: u64, label: DeliveryOptions) {
        let Some((owner, message)) = self.owners.get_mut(client_id).zip(self.messages.get(&message)) else {
            return;
        };
        let (queue, position, label) = (owner.id, owner.next, label.into());
        self.batch.write(Change::Push { queue, position, label, message: &message.encode() });
        owner.next += 1;
        self.summary.queued += 1;
    }

    fn subscribe(&mut self, subscription: Subscription<'a>) {
        let Subscription { client_id, filter, options, identifier } = subscription;
        self.subscriptions.push(subscription);
        // A bridge's subscriptions come from its `topic` lines.
        if let Some(&Owner { id: session, is_bridge: false, .. }) = self.owners.get(client_id) {
            Record::Subscription { session, filter, options, identifier }.put(&mut self.batch);
            self.summary.subscriptions += 1;
        }
    }

    fn retain(&mut self, id: u64) {
        if let Some(message) = self.messages.get(&id).filter(|message| !message.payload.is_empty()) {
            let (topic, message) = (message.topic, &Message { retain: true, ..*message }.encode());
            Record::Retained { topic, message }.put(&mut self.batch);
            self.summary.retained += 1;
        }
    }

    /// Mosquitto passes a QoS 2 message on at its PUBREL, and Hikyaku at its PUBLISH. The sender has had
    /// its PUBREC and will not send it again, so the subscribers must be given it now.
    fn publish_unreleased(&mut self) {
        self.unreleased.sort_unstable();
        let subscriptions = std::mem::take(&mut self.subscriptions);
        for id in std::mem::take(&mut self.unreleased) {
            let Some(&message) = self.messages.get(&id) else { continue };
            let mut copies = BTreeMap::<_, DeliveryOptions>::new();
            for &Subscription { client_id, filter, options, identifier } in &subscriptions {
                let is_own = options.no_local && client_id == message.origin.client_id;
                if !is_own && options.qos > QoS::AtMostOnce && topic::matches(filter, message.topic) {
                    let retain = message.retain && options.retain_as_published;
                    let label = DeliveryOptions { qos: options.qos, retain, subscription_id: identifier };
                    let copy = copies.entry(client_id).or_insert(label);
                    copy.qos = copy.qos.max(label.qos);
                }
            }
            copies.into_iter().for_each(|(client_id, label)| self.push(client_id, id, label));
            match (message.retain, message.payload) {
                (true, []) => Record::Retained { topic: message.topic, message: &[] }.delete(&mut self.batch),
                (true, _) => self.retain(id),
                (false, _) => {}
            }
        }
    }
}
