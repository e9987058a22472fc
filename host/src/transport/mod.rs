//! TLS, WebSocket and compression as layers that own no socket: bytes go in, and bytes come out.
//!
//! An [`Acceptor`] (for a listener) or a [`Connector`] (for a bridge) reads its certificates once, and makes a
//! [`Transport`] for each connection. A plain MQTT connection needs none.

mod compression;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
mod tls;
mod websocket;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use hikyaku_core::config::Address;

use self::compression::Compression;
pub use self::compression::MAX_EXPANSION;
#[cfg(feature = "postgres")]
pub(crate) use self::tls::database_tls;
use self::tls::{ClientTls, ServerTls, Tls};
use self::websocket::WebSocket;
use crate::config::{BridgeTls, Listener, Protocol};

/// Once this many bytes wait for the socket, no more plaintext is taken.
const OUTPUT_LIMIT: usize = 64 << 10;
/// The memory that a full output can take, since a buffer grows by doubling.
pub const MAX_OUTPUT_MEMORY: usize = 2 * OUTPUT_LIMIT + (16 << 10);
/// An empty output can take this much plaintext without adding to [`Transport::memory`].
pub const FREE_OUTPUT: usize = 1 << 10;
/// The memory that is counted in advance for [`FREE_OUTPUT`] and the layers' headers.
const RESERVED_OUTPUT: usize = 2 * FREE_OUTPUT;

/// The state of the peer's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// The peer may send more.
    Open,
    /// The peer has closed a layer.
    Ended,
}

/// Why one of a connection's layers failed. The peer's text in it is escaped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn tls(cause: impl Display) -> Self {
        Self(format!("TLS: {cause}"))
    }

    fn websocket(cause: impl Display) -> Self {
        Self(format!("WebSocket: {cause}"))
    }
}

/// Makes the transports of one listener. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Acceptor {
    tls: Option<ServerTls>,
    websocket_origins: Option<Arc<[String]>>,
}

impl Acceptor {
    /// Reads the listener's certificates, so a reload makes a new acceptor. TLS secrets are appended to `keylog`.
    pub fn new(listener: &Listener, keylog: Option<&Path>) -> Result<Self, crate::Error> {
        let tls = listener.tls.as_ref().map(|tls| ServerTls::new(tls, keylog)).transpose()?;
        let origins = || listener.websockets_origins.as_slice().into();
        Ok(Self { tls, websocket_origins: (listener.protocol == Protocol::Websockets).then(origins) })
    }

    /// The layers for a new connection, or `None` if the listener has none.
    pub fn accept(&self) -> Option<Transport> {
        let tls = self.tls.as_ref().map(ServerTls::accept);
        let websocket = self.websocket_origins.clone().map(WebSocket::server);
        (tls.is_some() || websocket.is_some()).then(|| Transport::new(tls, websocket))
    }

    /// Whether a client that connected before a reload may stay under this listener's new settings.
    pub fn recheck(&self, transport: Option<&Transport>) -> Result<(), Error> {
        match (&self.tls, transport.and_then(|transport| transport.tls.as_ref())) {
            (None, None) => Ok(()),
            (Some(ours), Some(theirs)) => ours.recheck(theirs),
            (Some(_), None) => Err(Error::tls("its listener now requires it")),
            (None, Some(_)) => Err(Error::tls("its listener no longer offers it")),
        }
    }
}

/// Makes the transports of one bridge. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Connector(ClientTls);

impl Connector {
    /// Reads the bridge's certificates, so a reload makes a new connector. TLS secrets are appended to `keylog`.
    pub fn new(tls: &BridgeTls, keylog: Option<&Path>) -> Result<Self, crate::Error> {
        ClientTls::new(tls, keylog).map(Self)
    }

    /// The layer for a connection to `host`, a name or an IP address. Its output already holds the ClientHello.
    pub fn connect(&self, host: &str) -> Result<Transport, Error> {
        Ok(Transport::new(Some(self.0.connect(host)?), None))
    }
}

/// One connection's layers: any of compression inside WebSocket inside TLS. The default has none.
///
/// Hand what the socket yields to [`receive`](Self::receive), and what the broker has to say to
/// [`send`](Self::send). After either, write [`output`](Self::output) and report it with
/// [`sent`](Self::sent). However the peer behaves, a transport holds little more than 64 KiB each way.
#[derive(Debug, Default)]
pub struct Transport {
    tls: Option<Tls>,
    websocket: Option<WebSocket>,
    compression: Option<Box<Compression>>,
    output: Vec<u8>,
    /// How much of `output` the socket has taken.
    written: usize,
    /// Set by `close`, after which nothing passes either way.
    is_closed: bool,
}

impl Transport {
    fn new(mut tls: Option<Tls>, websocket: Option<WebSocket>) -> Self {
        let mut output = Vec::new();
        if let Some(tls) = &mut tls {
            tls.flush(&mut output);
        }
        Self { tls, websocket, output, ..Self::default() }
    }

    /// Adds a client's WebSocket layer to a transport that has carried nothing yet.
    #[must_use]
    pub fn with_websocket(mut self, address: &Address, path: &str) -> Self {
        self.websocket = Some(WebSocket::client(address, if self.tls.is_some() { 443 } else { 80 }, path));
        self.reply();
        self
    }

    /// Sends `last_plain` as it is, and compresses all later bytes, both ways. `received` is what has come of the
    /// peer's stream already.
    pub fn start_compression(&mut self, last_plain: &[u8], received: &[u8]) {
        if !last_plain.is_empty() && !self.is_closed {
            self.encode_data(last_plain);
        }
        self.compression = Some(Box::new(Compression::new(received)));
    }

    /// Whether it compresses.
    pub fn is_compressed(&self) -> bool {
        self.compression.is_some()
    }

    /// Whether compressed input is left for [`expand`](Self::expand). Read no more from the socket while it is.
    pub fn can_expand(&self) -> bool {
        self.compression.as_deref().is_some_and(Compression::can_expand)
    }

    /// Appends up to [`MAX_EXPANSION`] bytes of that input to `plain`, even if the peer has closed a layer since.
    pub fn expand(&mut self, plain: &mut Vec<u8>) -> Result<(), Error> {
        let outcome = self.compression.as_mut().map_or(Ok(()), |compression| compression.expand(plain));
        outcome.inspect_err(|_| self.close())
    }

    /// Whether every handshake is done.
    pub fn is_ready(&self) -> bool {
        self.tls.as_ref().is_none_or(Tls::is_ready) && self.websocket.as_ref().is_none_or(WebSocket::is_ready)
    }

    /// The user name that the client's certificate proves, on a listener that asks for one.
    pub fn identity(&self) -> Option<&str> {
        self.tls.as_ref()?.identity()
    }

    /// About how many bytes it holds, apart from those that the core sets aside for compression.
    pub fn memory(&self) -> usize {
        size_of::<Self>()
            + self.tls.as_ref().map_or(0, Tls::memory)
            + self.websocket.as_ref().map_or(0, WebSocket::memory)
            + self.compression.as_ref().map_or(0, |compression| compression.input.capacity())
            + self.output.capacity().max(RESERVED_OUTPUT)
    }

    /// Takes bytes from the socket, split anywhere, and appends what they carry to `plain`.
    ///
    /// After [`Flow::Ended`] or an error, `plain` is still valid and [`output`](Self::output) holds the closing
    /// messages for the peer. Write those, and then close the socket.
    pub fn receive(&mut self, input: &[u8], plain: &mut Vec<u8>) -> Result<Flow, Error> {
        if self.is_closed {
            return Ok(Flow::Ended);
        }
        let result = self.decode(input, plain);
        match result {
            Ok(Flow::Open) => self.reply(),
            Ok(Flow::Ended) | Err(_) => self.close(),
        }
        self.expand(plain).and(result)
    }

    /// Takes as much of `plain` as there is room for, and says how much that was: none until the transport
    /// [is ready](Self::is_ready), or while much output waits.
    ///
    /// Each call ends with a flush of the compressor, which costs bytes. So with compression it takes nothing while
    /// any output waits, and packets gather in the broker meanwhile.
    pub fn send(&mut self, plain: &[u8]) -> usize {
        let count = plain.len().min(OUTPUT_LIMIT.saturating_sub(self.output.len()));
        if count == 0
            || self.is_closed
            || !self.is_ready()
            || (self.is_compressed() && !self.output.is_empty())
        {
            return 0;
        }
        let packed = self.compression.as_mut().map(|compression| compression.compress(&plain[..count]));
        self.encode_data(packed.as_deref().unwrap_or(&plain[..count]));
        count
    }

    /// The bytes that wait for the socket.
    pub fn output(&self) -> &[u8] {
        &self.output[self.written..]
    }

    /// Notes that the socket took `count` bytes of [`output`](Self::output), which may then be refilled.
    pub fn sent(&mut self, count: usize) {
        self.written += count;
        if self.output().is_empty() {
            // An idle connection holds no buffer.
            self.output = Vec::new();
            self.written = 0;
            self.reply();
        }
    }

    /// Adds each layer's closing message to [`output`](Self::output). After it nothing passes either way.
    pub fn close(&mut self) {
        if std::mem::replace(&mut self.is_closed, true) {
            return;
        }
        if let Some(close_frame) = self.websocket.as_mut().map(WebSocket::close) {
            self.encode(&close_frame, &[]);
        }
        if let Some(tls) = &mut self.tls {
            tls.close(&mut self.output);
        }
    }

    fn decode(&mut self, input: &[u8], plain: &mut Vec<u8>) -> Result<Flow, Error> {
        let websocket = &mut self.websocket;
        let plain = self.compression.as_mut().map_or(plain, |compression| &mut compression.input);
        let mut deliver = |bytes: &[u8]| match websocket {
            Some(websocket) => websocket.receive(bytes, plain),
            None => {
                plain.extend_from_slice(bytes);
                Ok(Flow::Open)
            }
        };
        match &mut self.tls {
            Some(tls) => tls.receive(input, &mut self.output, deliver),
            None => deliver(input),
        }
    }

    /// Queues the WebSocket layer's pending HTTP head or pong, if it can go.
    fn reply(&mut self) {
        if self.output.len() < OUTPUT_LIMIT
            && self.tls.as_ref().is_none_or(Tls::is_ready)
            && let Some(reply) = self.websocket.as_mut().and_then(WebSocket::take_reply)
        {
            self.encode(&reply, &[]);
        }
    }

    /// Passes bytes through WebSocket and TLS, if there are any, to the output.
    fn encode_data(&mut self, bytes: &[u8]) {
        let (head, body) = self.websocket.as_ref().map_or((Vec::new(), bytes), |it| it.data_frame(bytes));
        self.encode(&head, body);
    }

    /// Passes bytes through TLS, if there is any, to the output.
    fn encode(&mut self, head: &[u8], body: &[u8]) {
        // Room for the records' headers too, so that the buffer does not grow once for each record.
        self.output.reserve(head.len() + body.len() + body.len() / 16 + 32);
        match &mut self.tls {
            Some(tls) => tls.send(head, body, &mut self.output),
            None => {
                self.output.extend_from_slice(head);
                self.output.extend_from_slice(body);
            }
        }
    }
}
