use alloc::vec::Vec;

use super::wire::{put_binary, put_varint, varint_len};
use super::{Ack, Connect, Packet, Properties, QoS, Reason, Version};

/// A PUBLISH up to its payload, in pieces, so that nothing is joined before it is copied out.
#[derive(Clone, Copy)]
pub(crate) struct PublishHeader<'a> {
    pub version: Version,
    pub qos: QoS,
    pub retain: bool,
    pub dup: bool,
    pub packet_id: u16,
    pub topic: [&'a [u8]; 2],
    pub properties: [&'a [u8]; 2],
    pub payload_len: usize,
}

impl PublishHeader<'_> {
    #[inline]
    pub fn topic_len(&self) -> usize {
        self.topic[0].len() + self.topic[1].len()
    }

    #[inline]
    fn properties_len(&self) -> usize {
        self.properties[0].len() + self.properties[1].len()
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn body_len(&self) -> usize {
        let id_len = if self.qos == QoS::AtMostOnce { 0 } else { 2 };
        let properties = self.properties_len();
        let properties = if self.version == Version::V5 { varint_len(properties) + properties } else { 0 };
        2 + self.topic_len() + id_len + properties + self.payload_len
    }

    /// The length of the whole packet, payload included.
    #[inline]
    pub fn packet_len(&self) -> usize {
        let body = self.body_len();
        1 + varint_len(body) + body
    }

    // If this is inlined, the compiler no longer inlines the appends in it, which is slower.
    #[inline(never)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let append = |out: &mut Vec<u8>, [first, second]: [&[u8]; 2]| {
            if !first.is_empty() {
                out.extend_from_slice(first);
            }
            if !second.is_empty() {
                out.extend_from_slice(second);
            }
        };
        let first = 0x30 | u8::from(self.dup) << 3 | (self.qos as u8) << 1 | u8::from(self.retain);
        let [high, low] = (self.topic_len() as u16).to_be_bytes();
        match self.body_len() {
            short @ ..0x80 => out.extend_from_slice(&[first, short as u8, high, low]),
            long => {
                out.push(first);
                put_varint(out, long);
                out.extend_from_slice(&[high, low]);
            }
        }
        append(out, self.topic);
        if self.qos > QoS::AtMostOnce {
            out.extend(self.packet_id.to_be_bytes());
        }
        if self.version == Version::V5 {
            put_varint(out, self.properties_len());
            append(out, self.properties);
        }
    }
}

impl Ack {
    /// The longest acknowledgement that is written.
    pub(crate) const MAX_LEN: usize = 5;

    #[inline]
    pub(crate) fn encode(self, version: Version, out: &mut Vec<u8>) {
        let [high, low] = self.packet_id.to_be_bytes();
        if version == Version::V5 && self.reason != Reason::SUCCESS {
            out.extend([self.kind as u8, 3, high, low, self.reason.0]);
        } else {
            out.extend([self.kind as u8, 2, high, low]);
        }
    }
}

impl Packet<'_> {
    /// Appends the packet. Its strings must fit their 16-bit lengths.
    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        let is_v5 = version == Version::V5;
        let mut body = Vec::new();
        let mut listed = |packet_id: u16, properties, list: &[u8]| {
            body.extend(packet_id.to_be_bytes());
            put_properties(&mut body, version, properties);
            body.extend_from_slice(list);
        };
        let first = match *self {
            Self::Publish(publish) => {
                let header = PublishHeader {
                    version,
                    qos: publish.qos,
                    retain: publish.retain,
                    dup: publish.dup,
                    packet_id: publish.packet_id,
                    topic: [&[], publish.topic],
                    properties: [&[], publish.properties.0],
                    payload_len: publish.payload.len(),
                };
                header.encode(out);
                return out.extend_from_slice(publish.payload);
            }
            Self::Ack(ack) => return ack.encode(version, out),
            Self::Connect(connect) => {
                put_connect(&mut body, &connect);
                0x10
            }
            Self::ConnAck(connack) => {
                body.push(u8::from(connack.session_present && version > Version::V31));
                body.push(if is_v5 { connack.reason.0 } else { connack.reason.to_return_code() });
                put_properties(&mut body, version, connack.properties);
                0x20
            }
            Self::Subscribe(packet_id, properties, filters) => {
                listed(packet_id, properties, filters.0);
                0x82
            }
            Self::SubAck(packet_id, codes) => {
                listed(packet_id, Properties::default(), codes);
                0x90
            }
            Self::Unsubscribe(packet_id, filters) => {
                listed(packet_id, Properties::default(), filters.0);
                0xA2
            }
            Self::UnsubAck(packet_id, codes) => {
                listed(packet_id, Properties::default(), if is_v5 { codes } else { &[] });
                0xB0
            }
            Self::PingReq => 0xC0,
            Self::PingResp => 0xD0,
            Self::Disconnect(reason, properties) => {
                if is_v5 {
                    body.push(reason.0);
                    put_properties(&mut body, version, properties);
                }
                0xE0
            }
        };
        out.push(first);
        put_varint(out, body.len());
        out.extend_from_slice(&body);
    }
}

fn put_properties(out: &mut Vec<u8>, version: Version, properties: Properties<'_>) {
    if version == Version::V5 {
        put_varint(out, properties.0.len());
        out.extend_from_slice(properties.0);
    }
}

fn put_connect(out: &mut Vec<u8>, connect: &Connect<'_>) {
    let will_flags = connect.will.map_or(0, |will| 4 | (will.qos as u8) << 3 | u8::from(will.retain) << 5);
    let login_flags = u8::from(connect.username.is_some()) << 7 | u8::from(connect.password.is_some()) << 6;
    put_binary(out, connect.version.protocol_name());
    out.push(connect.version as u8 | u8::from(connect.bridge) << 7);
    out.push(u8::from(connect.clean) << 1 | will_flags | login_flags);
    out.extend(connect.keep_alive.to_be_bytes());
    put_properties(out, connect.version, connect.properties);
    put_binary(out, connect.client_id.as_bytes());
    if let Some(will) = connect.will {
        put_properties(out, connect.version, will.properties);
        put_binary(out, will.topic);
        put_binary(out, will.payload);
    }
    for field in [connect.username.map(str::as_bytes), connect.password].into_iter().flatten() {
        put_binary(out, field);
    }
}
