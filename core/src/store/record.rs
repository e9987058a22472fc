//! What the store's keys and values mean. Only the core and tools that look into a store need this.

use alloc::vec::Vec;
use core::fmt;

use super::{Change, ChangeWriter, Corrupt, Fields, put_bytes, put_number};
use crate::Instant;
use crate::codec::{QoS, Reason, SubscriptionOptions};
use crate::config::{BacklogPolicy, ListenerId};

/// The retained messages that a bridge has yet to send, apart from those in its queue.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum OwedRetained {
    /// The remote broker has had them all.
    #[default]
    Nothing,
    /// Those that are older than the queue's oldest message. The queue has the rest.
    BeforeQueue,
    /// The queue may lack newer ones too, as it does after a new rule or a purge.
    All,
}

/// How one queue is to deliver a message.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeliveryOptions {
    /// The QoS, unless the receiver's is lower.
    pub qos: QoS,
    /// The retain flag.
    pub retain: bool,
    /// The Subscription Identifier, or 0. A bridge's rules may give a topic several names on the remote broker, and
    /// for a bridge this says which of them the copy is for, from 0.
    pub subscription_id: u32,
}

impl From<DeliveryOptions> for u32 {
    fn from(options: DeliveryOptions) -> Self {
        options.subscription_id << 3 | u32::from(options.retain) << 2 | options.qos as u32
    }
}

impl TryFrom<u32> for DeliveryOptions {
    type Error = Corrupt;

    fn try_from(bits: u32) -> Result<Self, Corrupt> {
        let qos = QoS::from_level(bits as u8 & 3).filter(|_| bits >> 31 == 0).ok_or(Corrupt)?;
        Ok(Self { qos, retain: bits & 4 != 0, subscription_id: bits >> 3 })
    }
}

/// Why a bridge has parked a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParkReason {
    /// The remote broker answered a message with this error.
    Refused(Reason),
    /// It ended the link when it was sent a message.
    HungUp,
    /// It answered pings, but not a message.
    Unanswered,
}

impl fmt::Display for ParkReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(reason) => write!(out, "refused with {:#04X} ({reason})", reason.0),
            Self::HungUp => out.write_str("the remote broker hangs up on it"),
            Self::Unanswered => out.write_str("the remote broker does not answer it"),
        }
    }
}

/// One key with its value.
///
/// Sessions, groups and bridges are numbered from one counter, and the number is also their queue's.
/// A `message` is what [`Message::decode`](crate::Message::decode) reads.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    /// A client's persistent session.
    Session {
        id: u64,
        client_id: &'a [u8],
        /// The user who last connected to it.
        username: Option<&'a [u8]>,
        /// The listener through which they did.
        listener: ListenerId,
        /// Whether they spoke MQTT 5.
        mqtt5: bool,
        /// Whether it is a Hikyaku's bridge, for which every retained publish is queued.
        edge: bool,
        /// Whether that bridge has missed a retained message, and so is to be sent them all again.
        missed_retained: bool,
        /// The Session Expiry Interval in seconds; `u32::MAX` is for ever.
        expiry: u32,
        /// When they left, unless they were still connected.
        offline_since: Option<Instant>,
    },
    /// A bridge's session.
    Bridge {
        id: u64,
        /// The `connection` name.
        name: &'a [u8],
        /// The remote broker that its QoS 2 state belongs to: its address and, for a Hikyaku, a space and the
        /// identity of its store.
        address: &'a [u8],
        owes_retained: OwedRetained,
    },
    /// A topic that a bridge has parked. Its messages are in a queue of their own.
    Parked {
        queue: u64,
        session: u64,
        /// The topic's name on this broker.
        topic: &'a [u8],
        /// The [`DeliveryOptions::subscription_id`] of its messages.
        copy: u32,
        reason: ParkReason,
    },
    /// A queue of one of a bridge's lanes.
    Lane {
        queue: u64,
        session: u64,
        /// Empty for the bridge's own lane.
        name: &'a [u8],
        /// Which of the lane's messages the queue is for.
        policy: BacklogPolicy,
    },
    /// How a bridge has divided its messages between its queues.
    LaneLayouts {
        session: u64,
        /// The last arrival before that changed, or 0 once all such messages have been sent.
        changed_at: u64,
        layouts: &'a [u8],
    },
    /// What a bridge knows of one retained topic.
    RetainedState {
        session: u64,
        /// The topic's name on this broker.
        topic: &'a [u8],
        /// A digest of the value that the remote broker was last known to hold, or 0.
        remote: u64,
        /// The arrival of a local change that is in the bridge's queue, as in a message's header. It is 1
        /// for a change that has yet to be queued, and 0 if there is none. The top bit is set once another
        /// value has come in meanwhile.
        change: u64,
    },
    /// A filter to which a bridge may be subscribed on the remote broker.
    RemoteFilter { session: u64, filter: &'a [u8] },
    /// The rules by which a bridge sends retained messages, as a digest of eight bytes for each.
    OutRules { session: u64, digests: &'a [u8] },
    /// A bridge that has dialled this broker.
    Site {
        client_id: &'a [u8],
        /// Empty if it had none.
        username: &'a [u8],
        address: &'a [u8],
        /// When its link last came up or ended.
        since: Instant,
        /// Whether it is lazy, and has closed its link.
        is_idle: bool,
        /// Why its link is down; empty if it is up or idle.
        cause: &'a [u8],
        /// When its last report came, and that report as it was sent.
        report: Option<(Instant, &'a [u8])>,
    },
    /// The random number by which other Hikyakus know this store.
    Identity(u64),
    /// A stored group.
    Group {
        id: u64,
        /// The ShareName.
        name: &'a [u8],
        filter: &'a [u8],
        /// Whether it has ended, and its messages are on their way to becoming dead letters.
        ended: bool,
    },
    /// A group's message that has failed, and has to wait before it is sent again.
    Retry {
        queue: u64,
        /// As in the message's header.
        arrival: u64,
        /// How often it has failed.
        attempts: u16,
        due: Instant,
    },
    /// Marks a queue that is not durable, and is on disk only to save memory. It is cleared at startup.
    Scratch { queue: u64 },
    /// A subscription.
    Subscription {
        session: u64,
        /// The filter, with its mount point and any `$share/NAME/`.
        filter: &'a [u8],
        options: SubscriptionOptions,
        /// Its Subscription Identifier, or 0.
        identifier: u32,
    },
    /// Retained messages that a subscription has yet to be sent.
    Replay {
        session: u64,
        /// The filter, with its mount point.
        filter: &'a [u8],
        /// The last arrival that it covers, as in a message's header.
        until: u64,
        /// The least topic that is still owed.
        cursor: &'a [u8],
    },
    /// A will that has not been published.
    Will {
        /// Whose. That session need not be stored.
        session: u64,
        /// The Will Delay Interval in seconds.
        delay: u32,
        message: &'a [u8],
    },
    /// An incoming QoS 2 message that has been passed on, and awaits its PUBREL.
    Received { session: u64, packet_id: u16 },
    /// An outgoing message that has left its queue and keeps its packet identifier.
    InFlight {
        /// To whom. If that session is not stored, a group's message becomes a dead letter.
        session: u64,
        packet_id: u16,
        /// Sorts a session's messages in flight into the order in which they were sent.
        order: u64,
        options: DeliveryOptions,
        /// The ShareName of the group that it came from; empty if none.
        share: &'a [u8],
        /// The number of that group's queue, and the message's position in it.
        place: Option<(u64, u64)>,
        /// `None` once it awaits only its PUBCOMP.
        message: Option<&'a [u8]>,
    },
    /// An outgoing QoS 2 identifier that a remote broker may still hold, after a bridge has left it for another.
    Stranded {
        session: u64,
        /// That remote broker.
        address: &'a [u8],
        packet_id: u16,
        /// The arrival of its message, as in that message's header; 0 if only PUBCOMP was awaited.
        arrival: u64,
    },
    /// A queue's entry from before the queue was durable. It comes before the queue's stored items.
    Loose { queue: u64, position: u64, options: DeliveryOptions, message: &'a [u8] },
    /// A retained message.
    Retained { topic: &'a [u8], message: &'a [u8] },
}

/// The bit above the options of a [`Record::InFlight`] that says that its place follows them.
const HAS_PLACE: u64 = 1 << 32;

impl<'a> Record<'a> {
    /// Adds the change that stores this record.
    pub fn put(&self, batch: &mut ChangeWriter) {
        batch.write(Change::Put { key: &self.key(), value: &self.value() });
    }

    /// Adds the change that removes the record with this one's key.
    pub fn delete(&self, batch: &mut ChangeWriter) {
        batch.write(Change::Delete { key: &self.key() });
    }

    fn key(&self) -> Vec<u8> {
        let (kind, owner, number, text): (u8, _, _, &[u8]) = match *self {
            Self::Session { id, .. } => (b's', id, 0, &[]),
            Self::Bridge { id, .. } => (b'b', id, 0, &[]),
            Self::Parked { queue, .. } => (b'p', queue, 0, &[]),
            Self::RetainedState { session, topic, .. } => (b't', session, 0, topic),
            Self::RemoteFilter { session, filter } => (b'v', session, 0, filter),
            Self::OutRules { session, .. } => (b'o', session, 0, &[]),
            Self::Lane { queue, .. } => (b'q', queue, 0, &[]),
            Self::LaneLayouts { session, .. } => (b'm', session, 0, &[]),
            Self::Site { client_id, .. } => (b'e', 0, 0, client_id),
            Self::Identity(_) => (b'n', 0, 0, &[]),
            Self::Group { id, .. } => (b'g', id, 0, &[]),
            Self::Retry { queue, arrival, .. } => (b'y', queue, arrival, &[]),
            Self::Scratch { queue } => (b'x', queue, 0, &[]),
            Self::Subscription { session, filter, .. } => (b'u', session, 0, filter),
            Self::Replay { session, filter, .. } => (b'k', session, 0, filter),
            Self::Will { session, .. } => (b'w', session, 0, &[]),
            Self::Received { session, packet_id } => (b'i', session, packet_id.into(), &[]),
            Self::InFlight { session, packet_id, .. } => (b'f', session, packet_id.into(), &[]),
            Self::Stranded { session, address, packet_id, .. } => (b'a', session, packet_id.into(), address),
            Self::Loose { queue, position, .. } => (b'l', queue, position, &[]),
            Self::Retained { topic, .. } => (b'r', 0, 0, topic),
        };
        let mut key = Vec::with_capacity(16 + text.len());
        key.push(kind);
        put_number(&mut key, owner);
        put_number(&mut key, number);
        key.extend_from_slice(text);
        key
    }

    /// Numbers, then byte strings with their lengths, then one that runs to the end.
    fn value(&self) -> Vec<u8> {
        let join = |numbers: &[u64], strings: &[&[u8]], last: &[u8]| {
            let mut value = Vec::with_capacity(16 + last.len());
            numbers.iter().for_each(|&number| put_number(&mut value, number));
            strings.iter().for_each(|string| put_bytes(&mut value, string));
            value.extend_from_slice(last);
            value
        };
        match *self {
            Self::Session {
                client_id,
                username,
                listener,
                mqtt5,
                edge,
                missed_retained,
                expiry,
                offline_since,
                ..
            } => {
                let flags = u64::from(username.is_some())
                    | u64::from(mqtt5) << 1
                    | u64::from(edge) << 2
                    | u64::from(missed_retained) << 3;
                let left = offline_since.map_or(0, |time| time.as_millis().saturating_add(1));
                let numbers = [flags, listener.port.into(), listener.ordinal.into(), expiry.into(), left];
                join(&numbers, &[client_id], username.unwrap_or_default())
            }
            Self::Bridge { name, address, owes_retained, .. } => {
                join(&[owes_retained as u64], &[name], address)
            }
            Self::Group { name, filter, ended, .. } => join(&[ended.into()], &[name], filter),
            Self::Parked { session, topic, copy, reason, .. } => {
                let reason = match reason {
                    ParkReason::HungUp => 0,
                    ParkReason::Unanswered => 1,
                    ParkReason::Refused(reason) => reason.0,
                };
                join(&[session, copy.into(), reason.into()], &[], topic)
            }
            Self::RetainedState { remote, change, .. } => join(&[remote, change], &[], &[]),
            Self::Lane { session, name, policy, .. } => join(&[session, policy as u64], &[], name),
            Self::LaneLayouts { changed_at, layouts, .. } => join(&[changed_at], &[], layouts),
            Self::Site { username, address, since, is_idle, cause, report, .. } => {
                let (at, report) = report.unwrap_or_default();
                join(
                    &[since.as_millis(), is_idle.into(), at.as_millis()],
                    &[username, address, cause],
                    report,
                )
            }
            Self::OutRules { digests, .. } => digests.into(),
            Self::Identity(number) => join(&[number], &[], &[]),
            Self::Scratch { .. } | Self::Received { .. } | Self::RemoteFilter { .. } => Vec::new(),
            Self::Subscription { options, identifier, .. } => {
                join(&[options.to_byte().into(), identifier.into()], &[], &[])
            }
            Self::Replay { until, cursor, .. } => join(&[until], &[], cursor),
            Self::Will { delay, message, .. } => join(&[delay.into()], &[], message),
            Self::InFlight { order, options, share, place, message, .. } => {
                let (options, (queue, position)) = (u32::from(options).into(), place.unwrap_or_default());
                let numbers = match place {
                    Some(_) => &[order, options | HAS_PLACE, queue, position][..],
                    None => &[order, options],
                };
                join(numbers, &[share], message.unwrap_or_default())
            }
            Self::Retry { attempts, due, .. } => join(&[attempts.into(), due.as_millis()], &[], &[]),
            Self::Stranded { arrival, .. } => join(&[arrival], &[], &[]),
            Self::Loose { options, message, .. } => join(&[u32::from(options).into()], &[], message),
            Self::Retained { message, .. } => message.into(),
        }
    }

    /// Reads a key with its value.
    pub fn decode(key: &'a [u8], value: &'a [u8]) -> Result<Self, Corrupt> {
        // Only the canonical encoding of a key is accepted. A record under another could never be replaced or deleted.
        Some(Self::read(Fields(key), Fields(value))?).filter(|record| record.key() == key).ok_or(Corrupt)
    }

    fn read(mut key: Fields<'a>, mut value: Fields<'a>) -> Result<Self, Corrupt> {
        let (kind, id, number): (u8, u64, u64) = (key.number()?, key.number()?, key.number()?);
        let packet_id = u16::try_from(number).ok().filter(|&id| id != 0).ok_or(Corrupt);
        let flag = |fields: &mut Fields<'_>| fields.number::<u8>().map(|flag| flag != 0);
        let options = |fields: &mut Fields<'_>| DeliveryOptions::try_from(fields.number::<u32>()?);
        Ok(match kind {
            b's' => {
                let flags: u8 = value.number()?;
                Self::Session {
                    id,
                    mqtt5: flags & 2 != 0,
                    edge: flags & 4 != 0,
                    missed_retained: flags & 8 != 0,
                    listener: ListenerId { port: value.number()?, ordinal: value.number()? },
                    expiry: value.number()?,
                    offline_since: value.number::<u64>()?.checked_sub(1).map(Instant::from_millis),
                    client_id: value.bytes()?,
                    username: (flags & 1 != 0).then_some(value.0),
                }
            }
            b'b' => {
                let owed = [OwedRetained::Nothing, OwedRetained::BeforeQueue, OwedRetained::All];
                let owes_retained = *owed.get(value.number::<usize>()?).ok_or(Corrupt)?;
                Self::Bridge { id, owes_retained, name: value.bytes()?, address: value.0 }
            }
            b'g' => Self::Group { id, ended: flag(&mut value)?, name: value.bytes()?, filter: value.0 },
            b'p' => Self::Parked {
                queue: id,
                session: value.number()?,
                copy: value.number()?,
                reason: match value.number()? {
                    0 => ParkReason::HungUp,
                    1 => ParkReason::Unanswered,
                    code => ParkReason::Refused(Reason(code)),
                },
                topic: value.0,
            },
            b't' => Self::RetainedState {
                session: id,
                topic: key.0,
                remote: value.number()?,
                change: value.number()?,
            },
            b'v' => Self::RemoteFilter { session: id, filter: key.0 },
            b'o' => Self::OutRules { session: id, digests: value.0 },
            b'q' => Self::Lane {
                queue: id,
                session: value.number()?,
                policy: BacklogPolicy::NAMES.get(value.number::<usize>()?).ok_or(Corrupt)?.1,
                name: value.0,
            },
            b'm' => Self::LaneLayouts { session: id, changed_at: value.number()?, layouts: value.0 },
            b'e' => {
                let (since, is_idle, at) = (value.number()?, flag(&mut value)?, value.number()?);
                Self::Site {
                    client_id: key.0,
                    since: Instant::from_millis(since),
                    is_idle,
                    username: value.bytes()?,
                    address: value.bytes()?,
                    cause: value.bytes()?,
                    report: (!value.0.is_empty()).then_some((Instant::from_millis(at), value.0)),
                }
            }
            b'n' => Self::Identity(value.number()?),
            b'x' => Self::Scratch { queue: id },
            b'u' => Self::Subscription {
                session: id,
                filter: key.0,
                options: SubscriptionOptions::from_byte(value.number()?).map_err(|_| Corrupt)?,
                identifier: Some(value.number::<u32>()?).filter(|id| id >> 28 == 0).ok_or(Corrupt)?,
            },
            b'k' => Self::Replay { session: id, filter: key.0, until: value.number()?, cursor: value.0 },
            b'w' => Self::Will { session: id, delay: value.number()?, message: value.0 },
            b'i' => Self::Received { session: id, packet_id: packet_id? },
            b'f' => {
                let (order, bits): (u64, u64) = (value.number()?, value.number()?);
                Self::InFlight {
                    session: id,
                    packet_id: packet_id?,
                    order,
                    options: u32::try_from(bits & !HAS_PLACE).map_err(|_| Corrupt)?.try_into()?,
                    place: if bits & HAS_PLACE == 0 {
                        None
                    } else {
                        Some((value.number()?, value.number()?))
                    },
                    share: value.bytes()?,
                    message: Some(value.0).filter(|message| !message.is_empty()),
                }
            }
            b'y' => Self::Retry {
                queue: id,
                arrival: number,
                attempts: value.number()?,
                due: Instant::from_millis(value.number()?),
            },
            b'a' => Self::Stranded {
                session: id,
                address: key.0,
                packet_id: packet_id?,
                arrival: value.number()?,
            },
            b'l' => {
                Self::Loose { queue: id, position: number, options: options(&mut value)?, message: value.0 }
            }
            b'r' => Self::Retained { topic: key.0, message: value.0 },
            _ => return Err(Corrupt),
        })
    }
}
