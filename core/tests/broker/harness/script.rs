//! What a test writes down: a CONNECT, a message, and the lists that it compares.

use std::fmt;

use hikyaku_core::codec::{Ack, AckKind, Connect, Properties, Publish, Will};

use super::*;

/// A message, going in or coming out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Msg {
    pub topic: String,
    pub payload: String,
    pub qos: u8,
    pub retain: bool,
    pub dup: bool,
    /// If 0, the sender chooses.
    pub id: u16,
    pub properties: Vec<u8>,
}

/// A message at QoS 1.
pub fn msg(topic: &str, payload: impl ToString) -> Msg {
    Msg { topic: topic.into(), payload: payload.to_string(), qos: 1, ..Msg::default() }
}

/// Messages numbered from 0, each with a payload of `size` bytes.
pub fn bulk(topic: &str, count: usize, size: usize) -> impl Iterator<Item = Msg> {
    (0..count).map(move |number| msg(topic, number).padded(size))
}

impl Msg {
    pub fn qos(self, qos: u8) -> Self {
        Self { qos, ..self }
    }

    pub fn retained(self) -> Self {
        Self { retain: true, ..self }
    }

    pub fn dup(self) -> Self {
        Self { dup: true, ..self }
    }

    pub fn id(self, id: u16) -> Self {
        Self { id, ..self }
    }

    pub fn padded(mut self, size: usize) -> Self {
        self.payload += &" ".repeat(size - self.payload.len());
        self
    }

    pub fn with(self, id: Id, number: u32) -> Self {
        self.with_value(id, Value::Number(number))
    }

    pub fn with_value(mut self, id: Id, value: Value<'_>) -> Self {
        put(&mut self.properties, id, value);
        self
    }

    /// The payload without its padding.
    pub fn text(&self) -> &str {
        self.payload.split_once(' ').map_or(&self.payload, |(text, _)| text)
    }

    pub fn property(&self, id: Id) -> Option<u32> {
        Properties(&self.properties).number(id)
    }

    pub fn user_property(&self, name: &str) -> Option<&str> {
        Properties(&self.properties).iter().find_map(|(_, value)| match value {
            Value::Pair(found, value) if found == name => Some(value),
            _ => None,
        })
    }

    pub fn packet(&self) -> Packet<'_> {
        Packet::Publish(Publish {
            topic: self.topic.as_bytes(),
            payload: self.payload.as_bytes(),
            qos: QoS::from_level(self.qos).unwrap(),
            retain: self.retain,
            dup: self.dup,
            packet_id: self.id,
            properties: Properties(&self.properties),
        })
    }
}

impl From<Publish<'_>> for Msg {
    fn from(publish: Publish<'_>) -> Self {
        Self {
            topic: str::from_utf8(publish.topic).unwrap().into(),
            payload: str::from_utf8(publish.payload).unwrap().into(),
            qos: publish.qos as u8,
            retain: publish.retain,
            dup: publish.dup,
            id: publish.packet_id,
            properties: publish.properties.0.into(),
        }
    }
}

/// As in `door=open q1 retain dup`.
impl fmt::Display for Msg {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (retain, dup) = (if self.retain { " retain" } else { "" }, if self.dup { " dup" } else { "" });
        write!(out, "{}={} q{}{retain}{dup}", self.topic, self.text(), self.qos)
    }
}

pub trait Messages {
    fn lines(&self) -> Vec<String>;
    fn topics(&self) -> Vec<&str>;
    fn payloads(&self) -> Vec<&str>;
    fn numbers(&self) -> Vec<usize> {
        self.payloads().iter().map(|payload| payload.parse().unwrap()).collect()
    }
}

impl Messages for [Msg] {
    fn lines(&self) -> Vec<String> {
        self.iter().map(Msg::to_string).collect()
    }

    fn topics(&self) -> Vec<&str> {
        self.iter().map(|message| &message.topic[..]).collect()
    }

    fn payloads(&self) -> Vec<&str> {
        self.iter().map(Msg::text).collect()
    }
}

pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

pub fn ack(kind: AckKind, packet_id: u16) -> Packet<'static> {
    nack(kind, packet_id, Reason::SUCCESS)
}

pub fn nack(kind: AckKind, packet_id: u16, reason: Reason) -> Packet<'static> {
    Packet::Ack(Ack { kind, packet_id, reason })
}

pub fn properties(numbers: &[(Id, u32)]) -> Properties<'static> {
    let mut bytes = Vec::new();
    numbers.iter().for_each(|&(id, number)| put_number(&mut bytes, id, number));
    Properties(bytes.leak())
}

/// A CONNECT, and the way in that it takes.
#[derive(Clone, Debug)]
pub struct Hello {
    pub client_id: String,
    pub version: Version,
    pub bridge: bool,
    pub clean: bool,
    pub keep_alive: u16,
    pub properties: Vec<u8>,
    pub will: Option<Msg>,
    pub username: Option<String>,
    pub password: Option<String>,
    pub port: u16,
    pub identity: Option<&'static str>,
}

/// An anonymous MQTT 5 client with a clean session and no keep-alive.
pub fn hello(client_id: &str) -> Hello {
    Hello {
        client_id: client_id.into(),
        version: V5,
        bridge: false,
        clean: true,
        keep_alive: 0,
        properties: Vec::new(),
        will: None,
        username: None,
        password: None,
        port: 0,
        identity: None,
    }
}

impl Hello {
    pub fn version(self, version: Version) -> Self {
        Self { version, ..self }
    }

    pub fn persistent(self) -> Self {
        self.expiring(u32::MAX)
    }

    /// Resumes a session, and has it kept for this many seconds.
    pub fn expiring(self, seconds: u32) -> Self {
        Self { clean: false, ..self }.with(SESSION_EXPIRY, seconds)
    }

    pub fn keep_alive(self, keep_alive: u16) -> Self {
        Self { keep_alive, ..self }
    }

    pub fn will(self, will: Msg) -> Self {
        Self { will: Some(will), ..self }
    }

    /// Logs in with the right password.
    pub fn user(self, name: &str) -> Self {
        Self { username: Some(name.into()), password: Some(format!("{name}-secret")), ..self }
    }

    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    pub fn with(mut self, id: Id, number: u32) -> Self {
        put_number(&mut self.properties, id, number);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let will = self.will.as_ref().map(|will| Will {
            topic: will.topic.as_bytes(),
            payload: will.payload.as_bytes(),
            qos: QoS::from_level(will.qos).unwrap(),
            retain: will.retain,
            properties: Properties(&will.properties),
        });
        let connect = Connect {
            version: self.version,
            bridge: self.bridge,
            clean: self.clean,
            keep_alive: self.keep_alive,
            properties: Properties(&self.properties),
            client_id: &self.client_id,
            will,
            username: self.username.as_deref(),
            password: self.password.as_deref().map(str::as_bytes),
        };
        encode(Packet::Connect(connect), self.version)
    }
}

pub fn encode(packet: Packet<'_>, version: Version) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.encode(version, &mut bytes);
    bytes
}
