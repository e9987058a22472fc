//! TLS 1.3 for bridges, with the server verified.

use alloc::boxed::Box;
use alloc::{format, vec};
use core::cell::{Cell, RefCell};
use core::future::poll_fn;
use core::marker::PhantomData;
use core::mem::replace;
use core::pin::pin;

use embassy_futures::select::{Either, select};
use embassy_net::tcp::TcpSocket;
use embedded_io_async::{Error, ErrorKind, ErrorType, Read, Write};
use embedded_tls::pki::CertVerifier;
use embedded_tls::{
    Aes128GcmSha256, Certificate, CertificateRef, CertificateVerifyRef, CryptoProvider, CryptoRngCore,
    Sha256, TlsClock, TlsConfig, TlsConnection, TlsContext, TlsError, TlsReader, TlsVerifier, TlsWriter,
};
use hikyaku_core::Input;

use crate::driver::{Dial, Driver};
use crate::sockets::{BRIDGE_GAP, BUFFER_SIZE, Plain, Sink, Source, Transport, carry, closed};

/// The largest record that a server may send.
const RECORD_SIZE: usize = 16_640;

/// The most bytes in the server's list of certificates.
const CERTIFICATES_SIZE: usize = 4096;

/// What TLS needs from the firmware.
///
/// A server's certificate must have a P-256 key, be signed with ECDSA and SHA-256 by the CA itself, and name the host in
/// the bridge's address.
pub trait Tls {
    /// The certificate, in DER, of the CA that the bridge with this name trusts. With `None` that bridge has no TLS.
    fn ca(&self, bridge: &str) -> Option<&[u8]>;

    /// Fills `bytes` from a source of randomness that is fit for keys.
    fn fill_random(&self, bytes: &mut [u8]);

    /// The seconds since 1970. With `None`, a certificate's dates are not checked.
    fn unix_time() -> Option<u64>;
}

/// The transport of one socket. Its buffers are allocated once, while the heap still has gaps of that size.
pub(crate) struct Secure<'a, T> {
    tls: &'a T,
    incoming: Box<[u8]>,
    outgoing: Box<[u8]>,
}

impl<'a, T> Secure<'a, T> {
    pub fn new(tls: &'a T) -> Self {
        Self { tls, incoming: vec![0; RECORD_SIZE].into(), outgoing: vec![0; BUFFER_SIZE].into() }
    }
}

impl<T: Tls> Transport for Secure<'_, T> {
    async fn serve(&mut self, driver: &Driver, dial: &Dial, socket: &mut TcpSocket<'_>) {
        let Some(ca) = self.tls.ca(&dial.bridge) else { return Plain.serve(driver, dial, socket).await };
        let (socket, records) = (&RefCell::new(socket), &Cell::default());
        let mut connection =
            TlsConnection::new(Shared { socket, records }, &mut self.incoming, &mut self.outgoing);
        let handshake = async {
            let config = TlsConfig::new().with_server_name(&dial.address.host);
            let verifier = Verifier { inner: CertVerifier::new(Certificate::X509(ca)), stage: Stage::Start };
            let mut provider = Provider { tls: self.tls, verifier };
            connection.open(TlsContext::new(&config, &mut provider)).await?;
            // `open` also succeeds with a server that leaves out its certificate or its signature.
            (provider.verifier.stage == Stage::Signed).then_some(()).ok_or(TlsError::InvalidCertificate)
        };
        match select(handshake, closed(driver, dial.id)).await {
            Either::First(Ok(())) => driver.feed(Input::Dialled(dial.id)),
            Either::First(Err(error)) => {
                let text = match error {
                    TlsError::InvalidCertificate | TlsError::InvalidSignature => {
                        "the server's certificate is not trusted"
                    }
                    error => &format!("the TLS handshake failed: {error:?}"),
                };
                return driver.feed(Input::Closed(dial.id, Some(text)));
            }
            Either::Second(_) => return,
        }
        let (reader, writer) = connection.split();
        carry(driver, dial.id, BRIDGE_GAP, reader, writer).await;
        driver.feed(Input::Closed(dial.id, Some("the TLS connection ended")));
    }
}

impl<'a, S: Read + 'a> Source for TlsReader<'a, S, Aes128GcmSha256> {
    async fn read(&mut self, take: impl FnOnce(&[u8])) -> bool {
        self.read_buffered().await.map(|mut bytes| take(bytes.pop(bytes.len().min(BUFFER_SIZE)))).is_ok()
    }
}

impl<'a, S: Write + 'a> Sink for TlsWriter<'a, S, Aes128GcmSha256> {
    async fn write(&mut self, fill: impl FnOnce(&mut [u8]) -> usize) -> bool {
        let mut bytes = [0; BUFFER_SIZE / 2];
        let count = fill(&mut bytes);
        self.write_all(&bytes[..count]).await.is_ok() && self.flush().await.is_ok()
    }
}

/// A socket that both halves of a TLS connection use. It is borrowed only during a poll, which loses nothing because a
/// socket's futures keep no state.
#[derive(Clone, Copy)]
struct Shared<'a, 'b, 'c> {
    socket: &'a RefCell<&'b mut TcpSocket<'c>>,
    records: &'a Cell<Records>,
}

impl ErrorType for Shared<'_, '_, '_> {
    type Error = ErrorKind;
}

impl Read for Shared<'_, '_, '_> {
    async fn read(&mut self, bytes: &mut [u8]) -> Result<usize, ErrorKind> {
        let reading =
            poll_fn(|context| pin!(TcpSocket::read(&mut self.socket.borrow_mut(), bytes)).poll(context));
        let count = reading.await.map_err(|error| error.kind())?;
        let mut records = self.records.get();
        let is_sound = bytes[..count].iter().all(|byte| records.accept(*byte));
        self.records.set(records);
        if is_sound { Ok(count) } else { Err(ErrorKind::InvalidData) }
    }
}

impl Write for Shared<'_, '_, '_> {
    async fn write(&mut self, bytes: &[u8]) -> Result<usize, ErrorKind> {
        let writing =
            poll_fn(|context| pin!(TcpSocket::write(&mut self.socket.borrow_mut(), bytes)).poll(context));
        writing.await.map_err(|error| error.kind())
    }

    /// The socket sends what it has at once. Its own `flush` would wait a round trip for the acknowledgement.
    async fn flush(&mut self) -> Result<(), ErrorKind> {
        Ok(())
    }
}

/// Follows the server's records, to refuse two kinds that RFC 8446 forbids, and on which `embedded-tls` panics.
#[derive(Clone, Copy, Default)]
struct Records {
    header: [u8; 5],
    /// How many bytes of the next header have come.
    filled: usize,
    /// The bytes still to come of the last record's body.
    unread: u16,
    has_begun: bool,
}

impl Records {
    const HANDSHAKE: u8 = 22;
    const ENCRYPTED: u8 = 23;
    const TAG_LEN: u16 = 16;

    fn accept(&mut self, byte: u8) -> bool {
        if self.unread > 0 {
            self.unread -= 1;
            return true;
        }
        self.header[self.filled] = byte;
        self.filled = (self.filled + 1) % self.header.len();
        if self.filled > 0 {
            return true;
        }
        let [kind, _, _, high, low] = self.header;
        self.unread = u16::from_be_bytes([high, low]);
        let is_first = !replace(&mut self.has_begun, true);
        match kind {
            // Every handshake message after ServerHello is encrypted.
            Self::HANDSHAKE => is_first,
            // It must at least say what type its content has.
            Self::ENCRYPTED => self.unread > Self::TAG_LEN,
            _ => true,
        }
    }
}

struct Provider<'a, T: Tls> {
    tls: &'a T,
    verifier: Verifier<'a, T>,
}

impl<T: Tls> CryptoProvider for Provider<'_, T> {
    type CipherSuite = Aes128GcmSha256;
    /// The bridge has no certificate, and signs nothing.
    type Signature = [u8; 0];

    fn rng(&mut self) -> impl CryptoRngCore {
        Random(self.tls)
    }

    fn verifier(&mut self) -> Result<&mut impl TlsVerifier<Aes128GcmSha256>, TlsError> {
        Ok(&mut self.verifier)
    }
}

/// How much the server has proved.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Start,
    Certified,
    Signed,
}

/// Adds to the verifier of `embedded-tls` the checks that it lacks.
struct Verifier<'a, T: Tls> {
    inner: CertVerifier<'a, Aes128GcmSha256, Clock<T>, CERTIFICATES_SIZE>,
    stage: Stage,
}

impl<T: Tls> TlsVerifier<Aes128GcmSha256> for Verifier<'_, T> {
    fn set_hostname_verification(&mut self, hostname: &str) -> Result<(), TlsError> {
        self.inner.set_hostname_verification(hostname)
    }

    fn verify_certificate(
        &mut self,
        transcript: &Sha256,
        mut chain: CertificateRef<'_>,
    ) -> Result<(), TlsError> {
        (self.stage == Stage::Start).then_some(()).ok_or(TlsError::InvalidHandshake)?;
        // The inner verifier takes any certificate for an intermediate CA's, so one device could sign for the server.
        chain.entries.truncate(1);
        self.inner.verify_certificate(transcript, chain).map(|()| self.stage = Stage::Certified)
    }

    fn verify_signature(&mut self, signature: CertificateVerifyRef<'_>) -> Result<(), TlsError> {
        // The inner verifier panics if it has no certificate.
        (self.stage == Stage::Certified).then_some(()).ok_or(TlsError::InvalidHandshake)?;
        self.inner.verify_signature(signature).map(|()| self.stage = Stage::Signed)
    }
}

struct Clock<T>(PhantomData<T>);

impl<T: Tls> TlsClock for Clock<T> {
    fn now() -> Option<u64> {
        T::unix_time()
    }
}

struct Random<'a, T>(&'a T);

impl<T: Tls> rand_core::CryptoRng for Random<'_, T> {}

impl<T: Tls> rand_core::RngCore for Random<'_, T> {
    fn next_u32(&mut self) -> u32 {
        rand_core::impls::next_u32_via_fill(self)
    }

    fn next_u64(&mut self) -> u64 {
        rand_core::impls::next_u64_via_fill(self)
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        self.0.fill_random(bytes);
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), rand_core::Error> {
        self.fill_bytes(bytes);
        Ok(())
    }
}
