//! What the transports' tests share.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hikyaku_host::config::{BridgeTls, Listener, ListenerTls};
use hikyaku_host::transport::{Acceptor, Connector, Error, Flow, Transport};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, RootCertStore, SupportedProtocolVersion};

pub fn file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/certificates").join(name)
}

/// The key of a certificate.
fn key(name: &str) -> PathBuf {
    file(match name {
        "server-v1" => "rsa.key",
        "server-wildcard" => "ed25519.key",
        _ => "ec.key",
    })
}

pub fn serving(name: &str) -> ListenerTls {
    ListenerTls { certfile: file(&format!("{name}.crt")), keyfile: key(name), ..ListenerTls::default() }
}

pub fn mutual() -> ListenerTls {
    ListenerTls { cafile: Some(file("ca.crt")), require_certificate: true, ..serving("server") }
}

pub fn trusting(ca: &str) -> BridgeTls {
    BridgeTls { cafile: Some(file(&format!("{ca}.crt"))), ..BridgeTls::default() }
}

pub fn showing(name: &str) -> BridgeTls {
    BridgeTls { certfile: Some(file(&format!("{name}.crt"))), keyfile: Some(key(name)), ..trusting("ca") }
}

pub fn listener(tls: ListenerTls) -> Listener {
    Listener { tls: Some(tls), ..Listener::local(0) }
}

/// Writes several of the test files into one.
pub fn joined(folder: &Path, names: &[&str]) -> PathBuf {
    let path = folder.join(names.concat());
    fs::write(&path, names.iter().flat_map(|name| fs::read(file(name)).unwrap()).collect::<Vec<_>>())
        .unwrap();
    path
}

/// Moves all output, `step` bytes at a time, and returns what it carried.
pub fn carry(from: &mut Transport, to: &mut Transport, step: usize) -> Result<Vec<u8>, Error> {
    let mut plain = Vec::new();
    while !from.output().is_empty() {
        let count = from.output().len().min(step);
        to.receive(&from.output()[..count], &mut plain)?;
        from.sent(count);
    }
    Ok(plain)
}

/// The server and the client after a handshake, or the first complaint of either.
pub fn shake(server: &Listener, client: &BridgeTls, host: &str) -> Result<(Transport, Transport), Error> {
    let mut server = Acceptor::new(server, None).unwrap().accept().unwrap();
    let mut client = Connector::new(client, None).unwrap().connect(host)?;
    while !client.output().is_empty() {
        carry(&mut client, &mut server, 100)?;
        carry(&mut server, &mut client, 100)?;
    }
    assert!(server.is_ready() && client.is_ready());
    Ok((server, client))
}

pub fn connect(server: ListenerTls, client: BridgeTls) -> Result<(Transport, Transport), Error> {
    shake(&listener(server), &client, "localhost")
}

/// A handshake with a client that speaks one version, and signs with `ec.key` whatever its certificate.
pub fn visit(
    server: ListenerTls,
    version: &'static SupportedProtocolVersion,
    certificate: &str,
) -> Result<(), Error> {
    #[allow(deprecated, reason = "it picks ring, as the broker does")]
    let builder = ClientConfig::builder_with_protocol_versions(&[version]);
    let key = PrivateKeyDer::from_pem_file(file("ec.key")).unwrap();
    let key = builder.crypto_provider().key_provider.load_private_key(key).unwrap();
    let own = CertifiedKey::new(vec![CertificateDer::from_pem_file(file(certificate)).unwrap()], key);
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(file("ca.crt")).unwrap()).unwrap();
    let config = builder
        .with_root_certificates(roots)
        .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
    let mut client = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
    let mut server = Far::new(&listener(server));
    while client.is_handshaking() && client.complete_io(&mut server).is_ok() {}
    server.last.map(|_| assert!(server.transport.is_ready()))
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T, impl ToString>, cause: &str) {
    let Err(error) = result else { panic!("no error, where {cause:?} was due") };
    assert!(error.to_string().contains(cause), "{:?} lacks {cause:?}", error.to_string());
}

pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

/// A server's transport as a stream for a client library, which it hears in small pieces.
#[derive(Debug)]
pub struct Far {
    pub transport: Transport,
    pub plain: Vec<u8>,
    pub last: Result<Flow, Error>,
}

impl Far {
    pub fn new(listener: &Listener) -> Self {
        let transport = Acceptor::new(listener, None).unwrap().accept().unwrap();
        Self { transport, plain: Vec::new(), last: Ok(Flow::Open) }
    }
}

impl Read for Far {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.transport.output().read(buffer)?;
        self.transport.sent(count);
        if count == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(count) }
    }
}

impl Write for Far {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut rest = bytes;
        for step in (1..20).cycle() {
            if rest.is_empty() || self.last != Ok(Flow::Open) {
                break;
            }
            let piece = rest.split_off(..step.min(rest.len())).unwrap();
            self.last = self.transport.receive(piece, &mut self.plain);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
