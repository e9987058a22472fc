//! The TLS layer.

use std::io::{BufRead, ErrorKind, IoSlice, Write};

use rustls::Connection;

use super::{Error, Flow, identity};
use crate::config::Identity;

#[derive(Debug)]
pub(super) struct Tls {
    connection: Connection,
    /// The part of the peer's certificate that is still to be made its `identity`.
    naming: Option<Identity>,
    identity: Option<String>,
    failed: bool,
}

impl Tls {
    pub(super) fn new(connection: impl Into<Connection>, naming: Option<Identity>) -> Self {
        let mut connection = connection.into();
        // `Transport` bounds what it offers, and every call here ends with a flush.
        connection.set_buffer_limit(None);
        Self { connection, naming, identity: None, failed: false }
    }

    pub(super) fn is_ready(&self) -> bool {
        !self.failed && !self.connection.is_handshaking()
    }

    pub(super) fn identity(&self) -> Option<&str> {
        self.identity.as_deref()
    }

    /// Decrypts `wire` for `deliver`. Handshake messages and alerts go to `output`.
    pub(super) fn receive(
        &mut self,
        mut wire: &[u8],
        output: &mut Vec<u8>,
        mut deliver: impl FnMut(&[u8]) -> Result<Flow, Error>,
    ) -> Result<Flow, Error> {
        while !wire.is_empty() {
            let outcome = self.absorb(&mut wire);
            self.flush(output);
            // Whole records that came before a bad one are genuine, unless the peer was never accepted.
            let flow = if self.is_ready() { self.drain(&mut deliver) } else { Ok(Flow::Open) };
            self.failed |= outcome.is_err();
            if outcome.and(flow)? == Flow::Ended {
                return Ok(Flow::Ended);
            }
        }
        Ok(Flow::Open)
    }

    /// Encrypts `head` and `body`, in as few records as they fit.
    pub(super) fn send(&mut self, head: &[u8], body: &[u8], output: &mut Vec<u8>) {
        if self.is_ready() {
            let written = self.connection.writer().write_vectored(&[IoSlice::new(head), IoSlice::new(body)]);
            assert_eq!(written.ok(), Some(head.len() + body.len()), "rustls has no buffer limit");
            self.flush(output);
        }
    }

    pub(super) fn goodbye(&mut self, output: &mut Vec<u8>) {
        // rustls adds nothing after a fatal alert.
        self.connection.send_close_notify();
        self.flush(output);
    }

    pub(super) fn flush(&mut self, output: &mut Vec<u8>) {
        while self.connection.wants_write() {
            self.connection.write_tls(output).expect("writing to a Vec cannot fail");
        }
    }

    /// Feeds rustls as much of `wire` as it takes at once.
    fn absorb(&mut self, wire: &mut &[u8]) -> Result<(), Error> {
        match self.connection.read_tls(wire) {
            Ok(0) => return Err(Error::tls("the peer ended the handshake")),
            Ok(_) => {}
            Err(error) => return Err(Error::tls(error)),
        }
        let processed = self.connection.process_new_packets();
        if !self.connection.is_handshaking()
            && let Some(naming) = self.naming.take()
        {
            let certificate = self.connection.peer_certificates().and_then(<[_]>::first);
            self.identity = certificate.and_then(|certificate| identity::username(certificate, naming));
            if self.identity.is_none() {
                self.failed = true;
                return Err(Error::tls("the client's certificate has no name that can be a user name"));
            }
        }
        processed.map(drop).map_err(Error::from)
    }

    fn drain(&mut self, deliver: &mut impl FnMut(&[u8]) -> Result<Flow, Error>) -> Result<Flow, Error> {
        let mut reader = self.connection.reader();
        loop {
            let chunk = match reader.fill_buf() {
                Ok([]) => return Ok(Flow::Ended),
                Ok(chunk) => chunk,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Flow::Open),
                Err(error) => return Err(Error::tls(error)),
            };
            let (length, flow) = (chunk.len(), deliver(chunk)?);
            reader.consume(length);
            if flow == Flow::Ended {
                return Ok(Flow::Ended);
            }
        }
    }
}
