//! The messages that have come for a client, until the program asks for them.

use std::collections::VecDeque;

use hikyaku_core::codec::{self, Publish, QoS};

use super::ClientKey;
use crate::properties::Properties;

/// The most bytes of QoS 0 messages that are kept for a program that is not calling `receive`.
const MAX_QOS0_BYTES: usize = 4 << 20;

/// A message that a [`Client`](super::Client) received.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Its topic.
    pub topic: String,
    /// Its payload.
    pub payload: Vec<u8>,
    /// The QoS at which it was delivered.
    pub qos: QoS,
    /// Whether it is a retained message, brought by subscribing.
    pub retained: bool,
}

/// A message that has yet to be acknowledged or refused, by the client that received it.
///
/// Dropping it does neither. The message then takes up a place in the client's window until the client ends.
#[derive(Debug)]
#[must_use = "pass it to `acknowledge` or `refuse`"]
pub struct Delivery {
    /// The message.
    pub message: Message,
    /// Its MQTT 5 properties.
    pub properties: Properties,
    pub(super) receipt: Receipt,
}

/// What the answer to a delivery needs. The program cannot change it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Receipt {
    pub client: ClientKey,
    pub qos: QoS,
    pub packet_id: u16,
}

/// Messages above QoS 0 need no limit here, because the broker's window bounds them.
#[derive(Default)]
pub(super) struct Inbox {
    unread: VecDeque<Unread>,
    qos0_bytes: usize,
    dropped: u64,
}

struct Unread {
    message: Message,
    /// As on the wire.
    properties: Vec<u8>,
    packet_id: u16,
}

impl Unread {
    fn qos0_bytes(&self) -> usize {
        let Message { topic, payload, qos: QoS::AtMostOnce, .. } = &self.message else { return 0 };
        size_of::<Self>() + topic.len() + payload.len() + self.properties.len()
    }
}

impl Inbox {
    pub fn push(&mut self, publish: Publish<'_>) {
        if publish.qos == QoS::AtMostOnce && self.qos0_bytes >= MAX_QOS0_BYTES {
            self.dropped += 1;
            return;
        }
        let message = Message {
            topic: String::from_utf8_lossy(publish.topic).into_owned(),
            payload: publish.payload.to_vec(),
            qos: publish.qos,
            retained: publish.retain,
        };
        let unread =
            Unread { message, properties: publish.properties.0.into(), packet_id: publish.packet_id };
        self.qos0_bytes += unread.qos0_bytes();
        self.unread.push_back(unread);
    }

    pub fn pop(&mut self, client: ClientKey) -> Option<Delivery> {
        let unread = self.unread.pop_front()?;
        self.qos0_bytes -= unread.qos0_bytes();
        let Unread { message, properties, packet_id } = unread;
        let receipt = Receipt { client, qos: message.qos, packet_id };
        Some(Delivery { message, properties: Properties::decode(codec::Properties(&properties)), receipt })
    }

    pub fn dropped(&self) -> u64 {
        self.dropped
    }
}
