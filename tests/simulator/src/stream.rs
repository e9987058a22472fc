//! Packets out of one direction of a connection.

use std::collections::BTreeMap;
use std::fmt;

use hikyaku_core::codec::property::TOPIC_ALIAS;
use hikyaku_core::codec::{Frame, Packet, Version};

use crate::letter;

#[derive(Default)]
pub struct Stream {
    unread: Vec<u8>,
    aliases: BTreeMap<u32, Vec<u8>>,
}

impl Stream {
    /// Calls `each` with every packet that the bytes complete, and its size. Topic aliases are resolved,
    /// and a CONNECT sets the version.
    pub fn feed(&mut self, bytes: &[u8], version: &mut Version, mut each: impl FnMut(Packet<'_>, usize)) {
        self.unread.extend_from_slice(bytes);
        let mut rest = &self.unread[..];
        while let Some(frame) = Frame::peek(rest).expect("a valid length")
            && let Some(whole) = rest.split_off(..frame.len())
        {
            let mut packet = Packet::decode(frame, whole, *version).expect("a valid packet");
            if let Packet::Connect(connect) = packet {
                *version = connect.version;
            }
            if let Packet::Publish(publish) = &mut packet
                && let Some(alias) = publish.properties.number(TOPIC_ALIAS)
            {
                if !publish.topic.is_empty() {
                    self.aliases.insert(alias, publish.topic.to_vec());
                }
                publish.topic = self.aliases.get(&alias).expect("a topic alias that was set");
            }
            each(packet, whole.len());
        }
        self.unread.drain(..self.unread.len() - rest.len());
    }
}

/// The simulator writes only ASCII.
pub fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).expect("text")
}

/// A packet on one line of a trace.
pub struct Brief<'a>(pub Packet<'a>);

impl fmt::Display for Brief<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flag = |set: bool, name: &'static str| if set { name } else { "" };
        match self.0 {
            Packet::Connect(connect) => {
                let (id, version, user) = (connect.client_id, connect.version, connect.username);
                write!(out, "Connect {id} {version:?} {user:?}{}", flag(connect.clean, " clean"))?;
                write!(
                    out,
                    " will {:?}",
                    connect.will.and_then(|will| letter::read(will.topic, will.payload))
                )?;
                connect.properties.iter().try_for_each(|(id, value)| write!(out, " {id:x?}={value:?}"))
            }
            Packet::ConnAck(connack) => {
                write!(out, "ConnAck {}{}", connack.reason, flag(connack.session_present, " present"))
            }
            Packet::Publish(publish) => {
                let (topic, qos, id) = (text(publish.topic), publish.qos as u8, publish.packet_id);
                match letter::read(publish.topic, publish.payload) {
                    Some(letter) => write!(out, "Publish m{letter} ({} bytes)", publish.payload.len())?,
                    None => write!(out, "Publish \"{}\"", publish.payload.escape_ascii())?,
                }
                let flags = [flag(publish.dup, " dup"), flag(publish.retain, " retain")].concat();
                write!(out, " {topic} q{qos} #{id}{flags}")
            }
            Packet::Ack(ack) => write!(out, "{:?} #{} {}", ack.kind, ack.packet_id, ack.reason),
            Packet::Subscribe(id, _, filters) => filters.with_options().try_for_each(|(filter, options)| {
                write!(out, "Subscribe #{id} {} q{}", text(filter), options.qos as u8)
            }),
            Packet::Unsubscribe(id, filters) => {
                filters.plain().try_for_each(|filter| write!(out, "Unsubscribe #{id} {}", text(filter)))
            }
            Packet::Disconnect(reason, _) => write!(out, "Disconnect {reason}"),
            other => write!(out, "{other:?}"),
        }
    }
}
