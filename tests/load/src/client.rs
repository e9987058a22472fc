//! One MQTT connection: blocking while it is set up, and not after.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use hikyaku_core::codec::{
    Connect, Filters, Frame, Packet, Properties, QoS, SubscriptionOptions, Version, property,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use crate::{Options, Result};

pub struct Dialler<'a> {
    options: &'a Options,
    tls: Option<Arc<ClientConfig>>,
}

pub struct Client {
    pub socket: TcpStream,
    tls: Option<Box<ClientConnection>>,
    pub version: Version,
    pub receive_maximum: u64,
    pub unsent: Vec<u8>,
    /// The bytes of a packet that has not arrived in full.
    unread: Vec<u8>,
}

impl<'a> Dialler<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let Some(cafile) = &options.cafile else { return Ok(Self { options, tls: None }) };
        let mut roots = RootCertStore::empty();
        roots.add(
            CertificateDer::from_pem_file(cafile)
                .map_err(|error| format!("{}: {error}", cafile.display()))?,
        )?;
        #[allow(deprecated, reason = "a benchmark needs no post-quantum key exchange")]
        let config = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { options, tls: Some(Arc::new(config)) })
    }

    pub fn connect(&self, port: u16, client_id: &str, is_persistent: bool) -> Result<Client> {
        let socket =
            TcpStream::connect(("127.0.0.1", port)).map_err(|error| format!("port {port}: {error}"))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(Duration::from_secs(20)))?;
        let tls = match &self.tls {
            Some(config) => Some(Box::new(ClientConnection::new(config.clone(), "localhost".try_into()?)?)),
            None => None,
        };
        let version = if self.options.mqtt311 { Version::V311 } else { Version::V5 };
        let mut client =
            Client { socket, tls, version, receive_maximum: 0, unsent: Vec::new(), unread: Vec::new() };
        let mut properties = Vec::new();
        property::put_number(&mut properties, property::RECEIVE_MAXIMUM, 1000);
        property::put_number(&mut properties, property::SESSION_EXPIRY, if is_persistent { 3600 } else { 0 });
        let connect = Connect {
            version,
            bridge: false,
            clean: version == Version::V5 || !is_persistent,
            keep_alive: 600,
            properties: Properties(&properties),
            client_id,
            will: None,
            username: self.options.username.as_deref(),
            password: None,
        };
        client.receive_maximum = client.ask(Packet::Connect(connect), |reply| match reply {
            Packet::ConnAck(connack) if !connack.reason.is_error() => {
                Some(connack.properties.number(property::RECEIVE_MAXIMUM).unwrap_or(u16::MAX.into()).into())
            }
            _ => None,
        })?;
        Ok(client)
    }
}

impl Client {
    pub fn subscribe(&mut self, filters: &[String], qos: QoS) -> Result<()> {
        filters.chunks(100).try_for_each(|chunk| {
            let (mut list, options) = (Vec::new(), SubscriptionOptions { qos, ..Default::default() });
            chunk.iter().for_each(|filter| Filters::put(&mut list, filter, Some(options)));
            self.ask(Packet::Subscribe(1, Properties::default(), Filters(&list)), |reply| {
                matches!(reply, Packet::SubAck(_, codes) if codes.iter().all(|&code| code == qos as u8))
                    .then_some(())
            })
        })
    }

    fn ask<T>(&mut self, request: Packet<'_>, accept: impl Fn(Packet<'_>) -> Option<T>) -> Result<T> {
        request.encode(self.version, &mut self.unsent);
        while !self.flush()? {}
        let mut answer = None;
        while answer.is_none() {
            let read = self.read_once(&mut [0; 4096], |reply, _| {
                answer = Some(accept(reply).ok_or_else(|| format!("the broker answered {reply:?}"))?);
                Ok(())
            })?;
            if read == 0 {
                return Err("the broker did not answer".into());
            }
        }
        answer.ok_or_else(|| "no answer".into())
    }

    /// Writes what the socket takes. Returns whether that was everything.
    pub fn flush(&mut self) -> Result<bool> {
        if !self.unsent.is_empty() {
            let written = or_nothing(match &mut self.tls {
                Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).write(&self.unsent),
                None => self.socket.write(&self.unsent),
            })?;
            self.unsent.drain(..written);
        } else if let Some(tls) = &mut self.tls {
            or_nothing(tls.write_tls(&mut self.socket))?;
        }
        Ok(self.unsent.is_empty() && self.tls.as_ref().is_none_or(|tls| !tls.wants_write()))
    }

    /// Hands each packet that has come to `handle`, with the bytes to send back.
    pub fn read(
        &mut self,
        buffer: &mut [u8],
        mut handle: impl FnMut(Packet<'_>, &mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        loop {
            let room = buffer.len() - self.unread.len();
            // A short read has emptied the socket, unless TLS is in between.
            match self.read_once(buffer, &mut handle)? {
                read if read == room || (read > 0 && self.tls.is_some()) => {}
                _ => return Ok(()),
            }
        }
    }

    fn read_once(
        &mut self,
        buffer: &mut [u8],
        mut handle: impl FnMut(Packet<'_>, &mut Vec<u8>) -> Result<()>,
    ) -> Result<usize> {
        let (kept, room) = buffer.split_at_mut(self.unread.len());
        kept.copy_from_slice(&self.unread);
        let outcome = match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).read(room),
            None => self.socket.read(room),
        };
        if matches!(outcome, Ok(0)) {
            return Err("the broker hung up".into());
        }
        let read = or_nothing(outcome)?;
        let mut rest = &buffer[..self.unread.len() + read];
        while let Some(frame) = Frame::peek(rest)?
            && let Some(packet) = rest.split_off(..frame.len())
        {
            handle(Packet::decode(frame, packet, self.version)?, &mut self.unsent)?;
        }
        rest.clone_into(&mut self.unread);
        Ok(read)
    }
}

fn or_nothing(outcome: io::Result<usize>) -> io::Result<usize> {
    outcome.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}
