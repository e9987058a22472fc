//! The TLS layer.

#[cfg(feature = "postgres")]
mod database;
mod error;
mod hello;
mod identity;
mod names;
mod path;
mod pem;
mod resumption;
mod revocation;
mod setup;
mod trust;
mod verifier;

use std::io::{BufRead, ErrorKind, IoSlice, Write};
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::{ClientConnection, Connection, HandshakeKind, ServerConfig};

#[cfg(feature = "postgres")]
pub(crate) use self::database::database_tls;
use self::hello::Hello;
use self::resumption::ResumptionCheck;
pub(super) use self::setup::{ClientTls, ServerTls};
use super::{Error, Flow};
use crate::config::Identity;

/// What rustls holds for an idle connection: its keys, its queues and a buffer of 4 KiB for input.
const BASE_MEMORY: usize = 7 << 10;
/// The most input that rustls buffers, for a handshake message that spans records.
const MAX_INPUT: usize = 64 << 10;

#[derive(Debug, Default)]
pub(crate) struct Tls {
    /// A server has no `connection` until this has received the whole ClientHello.
    hello: Option<Box<Hello>>,
    connection: Option<Connection>,
    /// The field of the peer's certificate to take `identity` from, once the handshake is done.
    identity_field: Option<Identity>,
    identity: Option<String>,
    /// It is run once the handshake is done, if that has resumed a session.
    resumption_check: Option<ResumptionCheck>,
    failed: bool,
    /// The bytes that rustls has taken since it last gave plaintext.
    buffered: usize,
    /// The peak of `buffered`. rustls does not report the size of its buffer, which may have stayed that large.
    peak_buffered: usize,
}

impl Tls {
    fn server(
        config: Arc<ServerConfig>,
        identity_field: Option<Identity>,
        resumption_check: Option<ResumptionCheck>,
    ) -> Self {
        Self {
            hello: Some(Box::new(Hello::new(config))),
            identity_field,
            resumption_check,
            ..Self::default()
        }
    }

    fn client(connection: ClientConnection, check: ResumptionCheck) -> Self {
        Self { connection: Some(unlimited(connection)), resumption_check: Some(check), ..Self::default() }
    }

    pub(super) fn memory(&self) -> usize {
        // A handshake keeps copies of what it has received.
        let copies = match self.is_ready() {
            true => self.certificates().iter().map(|certificate| certificate.len()).sum(),
            false => 2 * self.peak_buffered,
        };
        BASE_MEMORY + self.peak_buffered + copies
    }

    pub(super) fn is_ready(&self) -> bool {
        !self.failed && self.connection.as_ref().is_some_and(|connection| !connection.is_handshaking())
    }

    pub(super) fn identity(&self) -> Option<&str> {
        self.identity.as_deref()
    }

    /// What the peer has presented, with its own certificate first.
    fn certificates(&self) -> &[CertificateDer<'static>] {
        self.connection.as_ref().and_then(|connection| connection.peer_certificates()).unwrap_or_default()
    }

    /// Decrypts `input` for `deliver`. Handshake messages and alerts go to `output`.
    pub(super) fn receive(
        &mut self,
        mut input: &[u8],
        output: &mut Vec<u8>,
        mut deliver: impl FnMut(&[u8]) -> Result<Flow, Error>,
    ) -> Result<Flow, Error> {
        while !input.is_empty() {
            let offered = input.len();
            let outcome = self.feed(&mut input, output);
            self.buffered = MAX_INPUT.min(self.buffered + offered - input.len());
            self.peak_buffered = self.peak_buffered.max(self.buffered);
            self.flush(output);
            // Records that came before a bad one are authentic, so deliver them, unless the handshake never
            // succeeded.
            let flow = self.drain(&mut deliver);
            self.failed |= outcome.is_err();
            if outcome.and(flow)? == Flow::Ended {
                return Ok(Flow::Ended);
            }
        }
        Ok(Flow::Open)
    }

    /// Encrypts `head` and `body`, in as few records as they fit.
    pub(super) fn send(&mut self, head: &[u8], body: &[u8], output: &mut Vec<u8>) {
        if self.is_ready()
            && let Some(connection) = &mut self.connection
        {
            let written = connection.writer().write_vectored(&[IoSlice::new(head), IoSlice::new(body)]);
            assert_eq!(written.ok(), Some(head.len() + body.len()), "rustls has no buffer limit");
            self.flush(output);
        }
    }

    pub(super) fn close(&mut self, output: &mut Vec<u8>) {
        if let Some(connection) = &mut self.connection {
            // rustls adds nothing after a fatal alert.
            connection.send_close_notify();
        }
        self.flush(output);
    }

    pub(super) fn flush(&mut self, output: &mut Vec<u8>) {
        while let Some(connection) = self.connection.as_mut().filter(|connection| connection.wants_write()) {
            connection.write_tls(output).expect("writing to a Vec cannot fail");
        }
    }

    /// Feeds rustls as much of `input` as it takes at once.
    fn feed(&mut self, input: &mut &[u8], output: &mut Vec<u8>) -> Result<(), Error> {
        if let Some(hello) = &mut self.hello {
            self.connection = hello.feed(input, output)?.map(unlimited);
        } else if let Some(connection) = &mut self.connection
            && connection.read_tls(input).map_err(Error::tls)? == 0
        {
            return Err(Error::tls("the peer ended the handshake"));
        }
        let Some(connection) = &mut self.connection else { return Ok(()) };
        self.hello = None;
        let processed = connection.process_new_packets();
        if connection.is_handshaking() {
            return processed.map(drop).map_err(Error::from);
        }
        let is_resumed = connection.handshake_kind() == Some(HandshakeKind::Resumed);
        if let Some(check) = self.resumption_check.take().filter(|_| is_resumed) {
            // The connection goes with all that it has yet to send, which may hold a ticket for another session.
            check.run(self.certificates()).inspect_err(|_| self.connection = None)?;
        }
        if let Some(field) = self.identity_field.take() {
            self.identity = self.certificates().first().and_then(|own| identity::username(own, field));
            if self.identity.is_none() {
                self.failed = true;
                return Err(Error::tls("the client's certificate has no name that can be a user name"));
            }
        }
        processed.map(drop).map_err(Error::from)
    }

    fn drain(&mut self, deliver: &mut impl FnMut(&[u8]) -> Result<Flow, Error>) -> Result<Flow, Error> {
        let is_ready = self.is_ready();
        let Some(connection) = self.connection.as_mut().filter(|_| is_ready) else { return Ok(Flow::Open) };
        let mut reader = connection.reader();
        loop {
            let chunk = match reader.fill_buf() {
                Ok([]) => return Ok(Flow::Ended),
                Ok(chunk) => chunk,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Flow::Open),
                Err(error) => return Err(Error::tls(error)),
            };
            let (length, flow) = (chunk.len(), deliver(chunk)?);
            reader.consume(length);
            self.buffered = 0;
            if flow == Flow::Ended {
                return Ok(Flow::Ended);
            }
        }
    }
}

/// `Transport` bounds what it offers, and every call of `Tls` ends with a flush, so rustls needs no limit of its own.
fn unlimited(connection: impl Into<Connection>) -> Connection {
    let mut connection = connection.into();
    connection.set_buffer_limit(None);
    connection
}
