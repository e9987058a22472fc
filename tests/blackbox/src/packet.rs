//! One face for rumqttc's two codecs, which share no code with the broker's.

use bytes::{Bytes, BytesMut};
use rumqttc::mqttbytes::{self as bytes3, v4};
use rumqttc::v5::mqttbytes::{self as bytes5, v5};

/// A version of MQTT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// 3.1.
    V31,
    /// 3.1.1.
    V311,
    /// 5.
    V5,
}

impl Version {
    /// All three.
    pub const ALL: [Self; 3] = [Self::V31, Self::V311, Self::V5];
}

/// A PUBLISH.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Its topic.
    pub topic: String,
    /// Its payload.
    pub payload: Bytes,
    /// Its QoS.
    pub qos: u8,
    /// Its retain flag.
    pub retain: bool,
    /// Its DUP flag.
    pub dup: bool,
    /// Its packet identifier, which the client fills in.
    pub id: u16,
    /// Its MQTT 5 properties.
    pub properties: Option<v5::PublishProperties>,
}

impl Message {
    /// A message that is not retained.
    pub fn new(topic: &str, payload: impl AsRef<[u8]>, qos: u8) -> Self {
        let payload = Bytes::copy_from_slice(payload.as_ref());
        Self { topic: topic.into(), payload, qos, retain: false, dup: false, id: 0, properties: None }
    }

    /// The same with the retain flag.
    pub fn retained(self) -> Self {
        Self { retain: true, ..self }
    }

    /// The payload as text.
    pub fn text(&self) -> &str {
        str::from_utf8(&self.payload).unwrap()
    }

    /// The packet, for a test that sends it in its own way.
    pub fn encode(&self, version: Version) -> Vec<u8> {
        Outgoing::Publish(self).encode(version)
    }
}

/// What CONNECT says.
#[derive(Clone, Debug)]
pub(crate) struct Connect {
    pub id: String,
    pub persistent: bool,
    pub keep_alive: u16,
    pub user: Option<(String, String)>,
    pub will: Option<Message>,
}

pub(crate) enum Outgoing<'a> {
    Connect(&'a Connect),
    Publish(&'a Message),
    PubAck(u16),
    PubRec(u16),
    PubRel(u16),
    PubComp(u16),
    Subscribe(u16, &'a str, u8),
    Unsubscribe(u16, &'a str),
    PingReq,
    Disconnect,
}

impl Outgoing<'_> {
    pub fn encode(&self, version: Version) -> Vec<u8> {
        let mut bytes = BytesMut::new();
        match version {
            Version::V5 => self.v5().write(&mut bytes, None).unwrap(),
            Version::V31 | Version::V311 => self.v4().write(&mut bytes, usize::MAX).unwrap(),
        };
        let mut bytes = bytes.to_vec();
        if version == Version::V31 && matches!(self, Self::Connect(_)) {
            // rumqttc has no 3.1, which differs on the wire only here.
            assert!(bytes[1] < 126, "too long for a length of one byte");
            bytes[1] += 2;
            bytes.splice(2..9, *b"\0\x06MQIsdp\x03");
        }
        bytes
    }

    fn v4(&self) -> v4::Packet {
        use v4::Packet;
        let qos = |level| bytes3::qos(level).unwrap();
        match *self {
            Self::Connect(connect) => Packet::Connect(v4::Connect {
                keep_alive: connect.keep_alive,
                clean_session: !connect.persistent,
                login: connect.user.as_ref().map(|(name, password)| v4::Login::new(name, password)),
                last_will: (connect.will.as_ref())
                    .map(|will| v4::LastWill::new(&will.topic, will.text(), qos(will.qos), will.retain)),
                ..v4::Connect::new(&connect.id)
            }),
            Self::Publish(message) => {
                let Message { topic, payload, retain, dup, id, .. } = message.clone();
                Packet::Publish(v4::Publish { dup, qos: qos(message.qos), retain, topic, pkid: id, payload })
            }
            Self::PubAck(id) => Packet::PubAck(v4::PubAck::new(id)),
            Self::PubRec(id) => Packet::PubRec(v4::PubRec::new(id)),
            Self::PubRel(id) => Packet::PubRel(v4::PubRel::new(id)),
            Self::PubComp(id) => Packet::PubComp(v4::PubComp::new(id)),
            Self::Subscribe(pkid, filter, level) => {
                Packet::Subscribe(v4::Subscribe { pkid, ..v4::Subscribe::new(filter, qos(level)) })
            }
            Self::Unsubscribe(pkid, filter) => {
                Packet::Unsubscribe(v4::Unsubscribe { pkid, topics: vec![filter.into()] })
            }
            Self::PingReq => Packet::PingReq,
            Self::Disconnect => Packet::Disconnect,
        }
    }

    fn v5(&self) -> v5::Packet {
        use v5::Packet;
        let qos = |level| bytes5::qos(level).unwrap();
        match *self {
            Self::Connect(connect) => Packet::Connect(
                v5::Connect {
                    keep_alive: connect.keep_alive,
                    client_id: connect.id.clone(),
                    clean_start: !connect.persistent,
                    properties: Some(v5::ConnectProperties {
                        session_expiry_interval: connect.persistent.then_some(u32::MAX),
                        ..v5::ConnectProperties::new()
                    }),
                },
                (connect.will.as_ref()).map(|will| {
                    v5::LastWill::new(&will.topic, will.text(), qos(will.qos), will.retain, None)
                }),
                connect.user.as_ref().map(|(name, password)| v5::Login::new(name, password)),
            ),
            Self::Publish(message) => {
                let Message { topic, payload, retain, dup, id, properties, .. } = message.clone();
                let publish = v5::Publish::new(topic, qos(message.qos), payload, properties);
                Packet::Publish(v5::Publish { dup, retain, pkid: id, ..publish })
            }
            Self::PubAck(id) => Packet::PubAck(v5::PubAck::new(id, None)),
            Self::PubRec(id) => Packet::PubRec(v5::PubRec::new(id, None)),
            Self::PubRel(id) => Packet::PubRel(v5::PubRel::new(id, None)),
            Self::PubComp(id) => Packet::PubComp(v5::PubComp::new(id, None)),
            Self::Subscribe(pkid, filter, level) => Packet::Subscribe(v5::Subscribe {
                pkid,
                ..v5::Subscribe::new(v5::Filter::new(filter, qos(level)), None)
            }),
            Self::Unsubscribe(pkid, filter) => {
                Packet::Unsubscribe(v5::Unsubscribe { pkid, ..v5::Unsubscribe::new(filter, None) })
            }
            Self::PingReq => Packet::PingReq(v5::PingReq),
            Self::Disconnect => {
                Packet::Disconnect(v5::Disconnect::new(v5::DisconnectReasonCode::NormalDisconnection))
            }
        }
    }
}

/// Success, or rumqttc's name for the reason code.
pub(crate) type Answer = Result<(), String>;

#[derive(Debug, PartialEq)]
pub(crate) enum Incoming {
    /// With Session Present.
    ConnAck(Answer, bool),
    Publish(Box<Message>),
    PubAck(u16, Answer),
    PubRec(u16, Answer),
    PubRel(u16),
    PubComp(u16),
    SubAck(u16, Answer),
    UnsubAck(u16),
    PingResp,
    Disconnect(String),
}

impl Incoming {
    /// Takes a packet from the front of `bytes`, if a whole one is there.
    pub fn decode(bytes: &mut BytesMut, version: Version) -> Option<Self> {
        match version {
            Version::V5 => match v5::Packet::read(bytes, None) {
                Err(bytes5::Error::InsufficientBytes(_)) => None,
                packet => Some(packet.unwrap().into()),
            },
            Version::V31 | Version::V311 => match v4::Packet::read(bytes, usize::MAX) {
                Err(bytes3::Error::InsufficientBytes(_)) => None,
                packet => Some(packet.unwrap().into()),
            },
        }
    }
}

/// rumqttc has an enum of reasons for each packet and version, and they agree only in their names.
fn answer(reason: impl std::fmt::Debug) -> Answer {
    let name = format!("{reason:?}");
    if name.starts_with("Success") || name == "NoMatchingSubscribers" { Ok(()) } else { Err(name) }
}

impl From<v4::Packet> for Incoming {
    fn from(packet: v4::Packet) -> Self {
        use v4::Packet;
        match packet {
            Packet::ConnAck(ack) => Self::ConnAck(answer(ack.code), ack.session_present),
            Packet::Publish(v4::Publish { dup, qos, retain, topic, pkid, payload }) => Self::Publish(
                Message { topic, payload, qos: qos as u8, retain, dup, id: pkid, properties: None }.into(),
            ),
            Packet::PubAck(ack) => Self::PubAck(ack.pkid, Ok(())),
            Packet::PubRec(ack) => Self::PubRec(ack.pkid, Ok(())),
            Packet::PubRel(ack) => Self::PubRel(ack.pkid),
            Packet::PubComp(ack) => Self::PubComp(ack.pkid),
            Packet::SubAck(ack) => Self::SubAck(ack.pkid, answer(ack.return_codes[0])),
            Packet::UnsubAck(ack) => Self::UnsubAck(ack.pkid),
            Packet::PingResp => Self::PingResp,
            other => panic!("a server sent {other:?}"),
        }
    }
}

impl From<v5::Packet> for Incoming {
    fn from(packet: v5::Packet) -> Self {
        use v5::Packet;
        match packet {
            Packet::ConnAck(ack) => Self::ConnAck(answer(ack.code), ack.session_present),
            Packet::Publish(v5::Publish { dup, qos, retain, topic, pkid, payload, properties }) => {
                let topic = String::from_utf8(topic.into()).unwrap();
                Self::Publish(
                    Message { topic, payload, qos: qos as u8, retain, dup, id: pkid, properties }.into(),
                )
            }
            Packet::PubAck(ack) => Self::PubAck(ack.pkid, answer(ack.reason)),
            Packet::PubRec(ack) => Self::PubRec(ack.pkid, answer(ack.reason)),
            Packet::PubRel(ack) => Self::PubRel(ack.pkid),
            Packet::PubComp(ack) => Self::PubComp(ack.pkid),
            Packet::SubAck(ack) => Self::SubAck(ack.pkid, answer(ack.return_codes[0])),
            Packet::UnsubAck(ack) => Self::UnsubAck(ack.pkid),
            Packet::PingResp(_) => Self::PingResp,
            Packet::Disconnect(farewell) => Self::Disconnect(format!("{:?}", farewell.reason_code)),
            other => panic!("a server sent {other:?}"),
        }
    }
}
