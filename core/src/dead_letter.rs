//! The form of a dead letter: a message that a group or bridge has given up, published again under `$dead/`.
//!
//! Its first user properties say where it was going. `reason` is the last of them, and the publisher's own follow.

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use crate::acl::{BRIDGES, first_topic_of_dead_letter};
use crate::codec::property::{self, USER_PROPERTY, Value};
use crate::codec::{Properties, QoS};
use crate::store::DeliveryOptions;
use crate::{Message, topic};

/// The source of messages whose owner's record the store has lost.
pub(crate) const LOST: &[u8] = b"$lost";

/// The client identifier of the session that keeps dead letters in a build without groups.
pub(crate) const SESSION: &[u8] = b"$dead";

/// What a dead letter says of its message. The time at which that was given up is the dead letter's arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeadLetter<'a> {
    /// Who gave it up: a group's ShareName, or `$bridge/` and a bridge's name.
    pub source: &'a str,
    /// The group's filter, as groups may have the same ShareName.
    pub filter: Option<&'a str>,
    /// The topic to which it was first published.
    pub topic: &'a str,
    /// Why it was given up.
    pub reason: &'a str,
    /// The client identifier of the member that had it last.
    pub worker: Option<&'a str>,
    /// How it was to be delivered, but for the retain flag.
    pub(crate) options: DeliveryOptions,
    /// The publisher's properties.
    pub(crate) properties: &'a [u8],
}

/// As much of the start as is valid, which is all of any topic or identifier that the broker has accepted.
pub(crate) fn valid_text(bytes: &[u8]) -> &str {
    bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

impl<'a> DeadLetter<'a> {
    /// `None` if the message is not a dead letter.
    pub fn read(message: &Message<'a>) -> Option<Self> {
        let topic = first_topic_of_dead_letter(message.topic)?;
        let source = message.topic.strip_prefix(b"$dead/")?.strip_suffix(topic)?.strip_suffix(b"/")?;
        let mut letter = Self { source: valid_text(source), topic: valid_text(topic), ..Self::default() };
        (letter.options.qos, letter.properties) = (QoS::AtLeastOnce, message.properties);
        for (_, value) in Properties(message.properties).iter() {
            let Value::Pair(name, value) = value else { return None };
            // A user property is one byte for its kind, and two strings with their lengths.
            letter.properties = letter.properties.get(5 + name.len() + value.len()..)?;
            match name {
                "filter" => letter.filter = Some(value),
                "worker" => letter.worker = Some(value),
                "topic" => letter.topic = value,
                "qos" => letter.options.qos = QoS::ExactlyOnce,
                "copy" => letter.options.subscription_id = value.parse().ok().filter(|it| *it < 1 << 28)?,
                "reason" => return Some(Self { reason: value, ..letter }),
                _ => return None,
            }
        }
        None
    }

    /// A bridge's name must make one level of a topic.
    pub(crate) fn source_of_bridge(name: &str) -> String {
        let name = name.chars().map(|it| if matches!(it, '/' | '+' | '#' | '\0') { '_' } else { it });
        valid_text(BRIDGES).chars().chain(['/']).chain(name).collect()
    }

    /// The dead letter's topic and properties.
    pub(crate) fn write(&self) -> (Vec<u8>, Vec<u8>) {
        let mut topic = ["$dead/", self.source, "/", self.topic].concat();
        let is_too_long = topic.len() > topic::MAX_LEN;
        topic.truncate(topic.floor_char_boundary(topic::MAX_LEN));
        let copy = self.options.subscription_id.to_string();
        let mut properties = Vec::new();
        for (name, value) in [
            ("filter", self.filter),
            ("worker", self.worker),
            ("topic", is_too_long.then_some(self.topic)),
            ("qos", (self.options.qos == QoS::ExactlyOnce).then_some("2")),
            ("copy", (self.options.subscription_id > 0).then_some(&*copy)),
            ("reason", Some(self.reason)),
        ] {
            value
                .into_iter()
                .for_each(|it| property::put(&mut properties, USER_PROPERTY, Value::Pair(name, it)));
        }
        properties.extend_from_slice(self.properties);
        (topic.into(), properties)
    }
}
