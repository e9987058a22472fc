//! TLS and WebSocket layers, joined in memory. `certificates/make.sh` describes the certificates.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hikyaku_host::config::{BridgeTls, Identity, Listener, ListenerTls, Protocol, TlsVersion};
use hikyaku_host::transport::{Acceptor, Connector, Error, Flow, Transport};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, RootCertStore, SupportedProtocolVersion};
use tungstenite::client::IntoClientRequest;
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};
use tungstenite::{Message, WebSocket};

fn file(name: &str) -> PathBuf {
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

fn serving(name: &str) -> ListenerTls {
    ListenerTls { certfile: file(&format!("{name}.crt")), keyfile: key(name), ..ListenerTls::default() }
}

fn mutual() -> ListenerTls {
    ListenerTls { cafile: Some(file("ca.crt")), require_certificate: true, ..serving("server") }
}

fn trusting(ca: &str) -> BridgeTls {
    BridgeTls { cafile: Some(file(&format!("{ca}.crt"))), ..BridgeTls::default() }
}

fn showing(name: &str) -> BridgeTls {
    BridgeTls { certfile: Some(file(&format!("{name}.crt"))), keyfile: Some(key(name)), ..trusting("ca") }
}

fn listener(tls: ListenerTls) -> Listener {
    Listener { tls: Some(tls), ..Listener::local(0) }
}

/// Writes several of the test files into one.
fn joined(folder: &Path, names: &[&str]) -> PathBuf {
    let path = folder.join(names.concat());
    fs::write(&path, names.iter().flat_map(|name| fs::read(file(name)).unwrap()).collect::<Vec<_>>())
        .unwrap();
    path
}

/// Moves all output, `step` bytes at a time, and returns what it carried.
fn carry(from: &mut Transport, to: &mut Transport, step: usize) -> Result<Vec<u8>, Error> {
    let mut plain = Vec::new();
    while !from.output().is_empty() {
        let count = from.output().len().min(step);
        to.receive(&from.output()[..count], &mut plain)?;
        from.sent(count);
    }
    Ok(plain)
}

/// The server and the client after a handshake, or the first complaint of either.
fn shake(server: &Listener, client: &BridgeTls, host: &str) -> Result<(Transport, Transport), Error> {
    let mut server = Acceptor::new(server, None).unwrap().accept().unwrap();
    let mut client = Connector::new(client, None).unwrap().connect(host)?;
    while !client.output().is_empty() {
        carry(&mut client, &mut server, 100)?;
        carry(&mut server, &mut client, 100)?;
    }
    assert!(server.is_ready() && client.is_ready());
    Ok((server, client))
}

fn connect(server: ListenerTls, client: BridgeTls) -> Result<(Transport, Transport), Error> {
    shake(&listener(server), &client, "localhost")
}

/// A handshake with a client that speaks one version, and signs with `ec.key` whatever its certificate.
fn visit(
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
fn assert_fails<T>(result: Result<T, impl ToString>, cause: &str) {
    let Err(error) = result else { panic!("no error, where {cause:?} was due") };
    assert!(error.to_string().contains(cause), "{:?} lacks {cause:?}", error.to_string());
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

mod stream {
    use super::*;

    #[test]
    fn a_plain_listener_has_no_transport() {
        assert!(Acceptor::new(&Listener::local(0), None).unwrap().accept().is_none());
    }

    #[test]
    fn bytes_cross_both_ways_however_they_are_split() {
        let (mut first, mut second) = connect(serving("server"), trusting("ca")).unwrap();
        for (step, length) in [(1, 20_000), (7, 70_000), (5_000, 300_000), (usize::MAX, 300_000)] {
            let (message, mut received) = (pattern(length), Vec::new());
            while received.len() < length {
                assert!(first.send(&message[received.len()..]) > 0);
                received.extend(carry(&mut first, &mut second, step).unwrap());
            }
            assert!(received == message, "in steps of {step}");
            std::mem::swap(&mut first, &mut second);
        }
    }

    #[test]
    fn a_peer_that_does_not_read_stops_the_sender() {
        let (mut server, mut client) = connect(serving("server"), trusting("ca")).unwrap();
        let taken: usize = (0..1_000).map(|_| server.send(&[0; 1_000])).sum();
        assert!(server.output().len() < 70_000);
        assert_eq!(carry(&mut server, &mut client, 999).unwrap().len(), taken);
        assert_eq!(server.send(b"more"), 4);
    }

    #[test]
    fn nothing_is_sent_before_the_handshake_or_after_the_goodbye() {
        assert_eq!(
            Connector::new(&trusting("ca"), None).unwrap().connect("localhost").unwrap().send(b"secret"),
            0
        );
        let (mut server, mut client) = connect(serving("server"), trusting("ca")).unwrap();
        client.send(b"last");
        client.goodbye();
        assert_eq!(client.send(b"late"), 0);
        let mut plain = Vec::new();
        assert_eq!(server.receive(client.output(), &mut plain), Ok(Flow::Ended));
        assert_eq!(plain, b"last");
    }

    #[test]
    fn a_forged_record_ends_the_stream_after_the_genuine_ones() {
        let (mut server, mut client) = connect(serving("server"), trusting("ca")).unwrap();
        client.send(b"genuine");
        client.send(b"forged");
        let (mut wire, mut plain) = (client.output().to_vec(), Vec::new());
        *wire.last_mut().unwrap() ^= 1;
        assert_fails(server.receive(&wire, &mut plain), "cannot decrypt");
        assert_eq!(plain, b"genuine");
    }

    #[test]
    fn plain_mqtt_on_a_tls_port_is_named() {
        let mut server = Acceptor::new(&listener(serving("server")), None).unwrap().accept().unwrap();
        assert_fails(
            server.receive(b"\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0", &mut Vec::new()),
            "does not speak TLS",
        );
        assert!(!server.is_ready());
    }

    #[test]
    fn the_hello_names_the_host_the_protocol_and_the_versions() {
        let hello = |min_version| {
            let tls = BridgeTls { alpn: Some("x-amzn-mqtt-ca".into()), min_version, ..trusting("ca") };
            Connector::new(&tls, None).unwrap().connect("hub.example.invalid").unwrap().output().to_vec()
        };
        let holds = |hello: &[u8], part: &[u8]| hello.windows(part.len()).any(|window| window == part);
        let usual = hello(TlsVersion::V12);
        assert!(holds(&usual, b"\x13hub.example.invalid") && holds(&usual, b"\x0ex-amzn-mqtt-ca"));
        // The supported_versions extension (RFC 8446 section 4.2.1).
        assert!(holds(&usual, b"\0\x2b\0\x05\x04\x03\x04\x03\x03"));
        assert!(holds(&hello(TlsVersion::V13), b"\0\x2b\0\x03\x02\x03\x04"));
    }

    #[test]
    fn a_listener_refuses_versions_below_its_lowest() {
        let strict = || ListenerTls { min_version: TlsVersion::V13, ..mutual() };
        visit(strict(), &TLS13, "client.crt").unwrap();
        assert_fails(visit(strict(), &TLS12, "client.crt"), "no version or cipher in common");
    }

    #[test]
    fn the_key_log_has_the_secrets() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys");
        let mut server = Acceptor::new(&listener(serving("server")), Some(&path)).unwrap().accept().unwrap();
        let mut client = Connector::new(&trusting("ca"), None).unwrap().connect("localhost").unwrap();
        carry(&mut client, &mut server, usize::MAX).unwrap();
        let log = fs::read_to_string(path).unwrap();
        let line = log.lines().find_map(|line| line.strip_prefix("SERVER_TRAFFIC_SECRET_0 "));
        assert_eq!(line.unwrap().split(' ').next().unwrap().len(), 64);
    }
}

mod server_certificates {
    use super::*;

    #[test]
    fn the_usual_recipes_work() {
        connect(serving("server-v1"), trusting("ca")).expect("version 1, a CN only, a PKCS #1 key");
        connect(serving("self-signed"), trusting("self-signed")).expect("a CA's certificate as the server's");
        connect(serving("server-other-ca"), trusting("other-ca")).expect("a version 1 CA");
        shake(&listener(serving("server")), &trusting("ca"), "127.0.0.1").expect("an IP address");
    }

    #[test]
    fn an_intermediate_comes_from_the_certfile_or_the_cafile() {
        let folder = tempfile::tempdir().unwrap();
        let lone = serving("server-chained");
        assert_fails(connect(lone.clone(), trusting("ca")), "not signed by a trusted CA");
        let certfile = joined(folder.path(), &["server-chained.crt", "intermediate.crt"]);
        connect(ListenerTls { certfile, ..lone.clone() }, trusting("ca")).unwrap();
        connect(ListenerTls { cafile: Some(file("intermediate.crt")), ..lone }, trusting("ca")).unwrap();
    }

    #[test]
    fn insecure_skips_the_name_and_nothing_else() {
        for insecure in [false, true] {
            let attempt = |server, ca| connect(serving(server), BridgeTls { insecure, ..trusting(ca) });
            for server in ["server", "server-v1", "self-signed"] {
                assert_fails(attempt(server, "other-ca"), "not signed by a trusted CA");
                assert_fails(attempt(server, "impostor"), "not signed by a trusted CA");
            }
            assert_fails(attempt("server-expired", "ca"), "expired on Jan  1 00:00:00 2021");
            assert_eq!(attempt("server-elsewhere", "ca").is_ok(), insecure);
        }
    }

    #[test]
    fn the_common_name_counts_only_without_alternative_names() {
        assert_fails(connect(serving("server-elsewhere"), trusting("ca")), "elsewhere.invalid");
        let dial = |server, host| shake(&listener(serving(server)), &trusting("ca"), host);
        assert_fails(dial("server-v1", "127.0.0.1"), "not for the host name 127.0.0.1 but for CN=localhost");
        dial("server-v1", "LocalHost.").unwrap();
        dial("server-wildcard", "hub.example.invalid").unwrap();
        for host in ["example.invalid", "a.hub.example.invalid", "hub.notexample.invalid"] {
            assert_fails(dial("server-wildcard", host), "not for the host name");
        }
    }

    #[test]
    fn a_common_name_does_not_escape_name_constraints() {
        let server = ListenerTls { cafile: Some(file("constrained.crt")), ..serving("server-constrained") };
        assert_fails(connect(server, trusting("ca")), "name constraints");
        assert_fails(connect(serving("server-constrained"), trusting("constrained")), "name constraints");
    }

    #[test]
    fn a_certificate_that_is_no_cas_is_trusted_only_as_itself() {
        connect(serving("pinned"), trusting("pinned")).unwrap();
        assert_fails(connect(serving("server-expired"), trusting("server-expired")), "expired");
        for forged in ["client-forged", "client-v1-forged"] {
            assert_fails(connect(serving(forged), trusting("pinned")), "not signed by a trusted CA");
        }
    }

    #[test]
    fn a_self_signed_certificate_must_be_for_a_server() {
        connect(serving("server-only"), trusting("server-only")).unwrap();
        assert_fails(connect(serving("client-only"), trusting("client-only")), "lacks serverAuth");
    }

    #[test]
    fn capath_trusts_only_hashed_names() {
        let folder = tempfile::tempdir().unwrap();
        let client = BridgeTls { capath: Some(folder.path().into()), ..BridgeTls::default() };
        fs::copy(file("other-ca.crt"), folder.path().join("other-ca.crt")).unwrap();
        assert_fails(Connector::new(&client, None), "openssl rehash");
        fs::copy(file("ca.crt"), folder.path().join("0123abcd.0")).unwrap();
        connect(serving("server"), client.clone()).unwrap();
        assert_fails(connect(serving("server-other-ca"), client), "not signed by a trusted CA");
    }
}

mod client_certificates {
    use super::*;

    const VERSIONS: [&str; 2] = ["client", "client-v1"];

    #[test]
    fn both_versions_obey_the_same_rules() {
        let server = ListenerTls { crlfile: Some(file("ca.crl")), ..mutual() };
        assert_fails(connect(server.clone(), trusting("ca")), "the client has no certificate");
        for client in VERSIONS {
            let attempt = |kind| connect(server.clone(), showing(&format!("{client}{kind}")));
            assert_eq!(attempt("").unwrap().0.identity(), None);
            assert_fails(attempt("-impostor"), "not signed by a trusted CA");
            assert_fails(attempt("-expired"), "expired");
            assert_fails(attempt("-early"), "not valid until");
            assert_fails(attempt("-revoked"), "revoked");
            assert_fails(attempt("-sha1"), "too weak");
        }
        assert_fails(connect(server, showing("server")), "does not allow extended key usage");
    }

    #[test]
    fn date_checks_can_be_turned_off_alone() {
        let server =
            ListenerTls { disable_client_cert_date_checks: true, crlfile: Some(file("ca.crl")), ..mutual() };
        for client in VERSIONS {
            let attempt = |kind| connect(server.clone(), showing(&format!("{client}{kind}")));
            attempt("-expired").unwrap();
            attempt("-early").unwrap();
            assert_fails(attempt("-impostor"), "not signed by a trusted CA");
            assert_fails(attempt("-revoked"), "revoked");
        }
    }

    #[test]
    fn a_version_1_certificate_needs_its_own_ca_to_be_trusted() {
        let folder = tempfile::tempdir().unwrap();
        let bundle =
            Some(joined(folder.path(), &["ca.crt", "intermediate.crt", "constrained.crt", "client.crt"]));
        let with_chain = |name| BridgeTls { cafile: bundle.clone(), ..showing(name) };
        connect(mutual(), with_chain("client-chained")).unwrap();
        assert_fails(connect(mutual(), with_chain("client-v1-chained")), "must itself be in the CA file");
        let server = ListenerTls { cafile: bundle.clone(), ..mutual() };
        connect(server.clone(), showing("client-v1-chained")).unwrap();
        assert_fails(connect(server, showing("client-v1-constrained")), "not signed by a trusted CA");
    }

    #[test]
    fn revocation_needs_a_current_list_from_the_ca() {
        let folder = tempfile::tempdir().unwrap();
        let listing = |names| ListenerTls { crlfile: Some(joined(folder.path(), names)), ..mutual() };
        assert_fails(connect(listing(&["ca-stale.crl"]), showing("client")), "ran out on");
        connect(listing(&["ca.crl", "ca-stale.crl"]), showing("client")).unwrap();
        assert_fails(
            Acceptor::new(&listener(listing(&["impostor.crl"])), None),
            "not signed by the trusted CA",
        );
        let server = ListenerTls { cafile: Some(file("intermediate.crt")), ..listing(&["ca.crl"]) };
        assert_fails(connect(server, showing("client-chained")), "no list from its CA, CN=Intermediate");
    }

    #[test]
    fn a_pinned_device_cannot_sign_for_others() {
        let folder = tempfile::tempdir().unwrap();
        for names in [&["pinned.crt"][..], &["ca.crt", "pinned.crt"]] {
            let server = ListenerTls { cafile: Some(joined(folder.path(), names)), ..mutual() };
            connect(server.clone(), showing("pinned")).unwrap();
            for client in VERSIONS {
                let lone = showing(&format!("{client}-forged"));
                assert_fails(connect(server.clone(), lone.clone()), "not signed by a trusted CA");
                let certfile = Some(joined(folder.path(), &[&format!("{client}-forged.crt"), "pinned.crt"]));
                assert_fails(connect(server.clone(), BridgeTls { certfile, ..lone }), "is refused");
            }
        }
    }

    #[test]
    fn a_directly_trusted_certificate_must_be_for_a_client() {
        let attempt =
            |name| connect(ListenerTls { cafile: trusting(name).cafile, ..mutual() }, showing(name));
        attempt("client-only").unwrap();
        assert_fails(attempt("server-only"), "lacks clientAuth");
        assert_fails(attempt("server"), "lacks clientAuth");
    }

    #[test]
    fn a_revoked_intermediate_counts_though_the_client_leaves_it_out() {
        let folder = tempfile::tempdir().unwrap();
        let listing = |list| ListenerTls {
            cafile: Some(joined(folder.path(), &["ca.crt", "intermediate.crt"])),
            crlfile: Some(joined(folder.path(), &[list, "intermediate.crl"])),
            ..mutual()
        };
        for client in ["client-chained", "client-v1-chained"] {
            connect(listing("ca.crl"), showing(client)).unwrap();
            assert_fails(connect(listing("ca-revokes-intermediate.crl"), showing(client)), "revoked");
        }
        connect(listing("ca-revokes-intermediate.crl"), showing("client")).unwrap();
    }

    #[test]
    fn identities_are_spelt_as_openssl_spells_them() {
        let identity = |part, client| {
            let server = ListenerTls { identity: Some(part), ..mutual() };
            connect(server, showing(client)).map(|(server, _)| server.identity().unwrap().to_owned())
        };
        for client in VERSIONS {
            assert_eq!(identity(Identity::CommonName, client).unwrap(), "sensor-1");
            assert_eq!(identity(Identity::Subject, client).unwrap(), "CN=sensor-1,O=Plant");
        }
        let printed = fs::read_to_string(file("client-odd.subject")).unwrap();
        assert_eq!(
            format!("subject={}", identity(Identity::Subject, "client-odd").unwrap()),
            printed.trim_end()
        );
        assert_fails(identity(Identity::CommonName, "client-nameless"), "no name");
    }

    #[test]
    fn a_refused_client_delivers_nothing_and_is_told_why() {
        for (name, told) in
            [("client-nameless", None), ("client-revoked", Some("our certificate is revoked"))]
        {
            let tls = ListenerTls {
                identity: Some(Identity::CommonName),
                crlfile: Some(file("ca.crl")),
                ..mutual()
            };
            let mut server = Acceptor::new(&listener(tls), None).unwrap().accept().unwrap();
            let mut client = Connector::new(&showing(name), None).unwrap().connect("localhost").unwrap();
            carry(&mut client, &mut server, usize::MAX).unwrap();
            carry(&mut server, &mut client, usize::MAX).unwrap();
            // In TLS 1.3 the client speaks before the server has seen its certificate.
            assert_eq!(client.send(b"eager"), 5);
            let mut plain = Vec::new();
            assert!(server.receive(client.output(), &mut plain).is_err());
            assert!(plain.is_empty() && !server.is_ready());
            match (client.receive(server.output(), &mut plain), told) {
                (answer, Some(cause)) => assert_fails(answer, cause),
                (answer, None) => assert_eq!(answer, Ok(Flow::Ended)),
            }
        }
    }

    #[test]
    fn a_damaged_version_1_certificate_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut random) = (folder.path().join("damaged.crt"), fastrand::Rng::with_seed(1));
        let sound = CertificateDer::from_pem_file(file("client-v1.crt")).unwrap();
        // The parameters of the signature's algorithm, which it does not cover, come before its 261 bytes.
        let unsigned = sound.len() - 263;
        for index in (0..sound.len()).step_by(11).chain([unsigned]) {
            let mut der = sound.to_vec();
            der[index] ^= if index == unsigned { 1 } else { random.u8(1..) };
            let text = data_encoding::BASE64_MIME.encode(&der);
            fs::write(&path, format!("-----BEGIN CERTIFICATE-----\n{text}-----END CERTIFICATE-----\n"))
                .unwrap();
            assert!(visit(mutual(), &TLS13, path.to_str().unwrap()).is_err(), "byte {index}");
        }
    }

    /// A certificate is public, so showing one must not be enough.
    #[test]
    fn a_certificate_without_its_key_is_refused_in_both_tls_versions() {
        for version in [&TLS12, &TLS13] {
            visit(mutual(), version, "client-v1.crt").unwrap();
            // Both of these are good certificates, of other keys.
            assert!(visit(mutual(), version, "ca.crt").is_err());
            assert!(visit(mutual(), version, "server-v1.crt").is_err());
        }
    }
}

mod files {
    use super::*;

    #[test]
    fn unusable_files_are_explained() {
        let setup = |tls| Acceptor::new(&listener(tls), None);
        let with_key = |name| setup(ListenerTls { keyfile: file(name), ..serving("server") });
        assert_fails(with_key("encrypted.key"), "openssl pkey -in");
        assert_fails(with_key("encrypted-legacy.key"), "pass phrase");
        assert_fails(with_key("p521.key"), "Use RSA of 2048 to 4096 bits");
        assert_fails(with_key("rsa.key"), "not the key of the first certificate");
        assert_fails(with_key("server.crt"), "no private key in PEM form");
        assert_fails(with_key("missing.key"), "keyfile ");
        assert_fails(
            setup(ListenerTls { certfile: file("ec.key"), ..serving("server") }),
            "openssl x509 -inform der",
        );
        assert_fails(setup(ListenerTls { cafile: None, ..mutual() }), "need a cafile");
        assert_fails(
            Connector::new(&BridgeTls { keyfile: None, ..showing("client") }, None),
            "given together",
        );
    }

    #[test]
    fn files_work_as_editors_save_them() {
        let folder = tempfile::tempdir().unwrap();
        let both = joined(folder.path(), &["ec.key", "server.crt"]);
        let text = fs::read_to_string(&both).unwrap();
        fs::write(&both, format!("\u{feff}{}", text.replace('\n', " \r\n\t"))).unwrap();
        let server = ListenerTls { certfile: both.clone(), keyfile: both.clone(), ..ListenerTls::default() };
        connect(server.clone(), trusting("ca")).unwrap();

        fs::write(&both, &text[..text.len() - 100]).unwrap();
        assert_fails(Acceptor::new(&listener(server), None), "cut short");
    }
}

/// A server's transport as a stream for a client library, which it hears in small pieces.
#[derive(Debug)]
struct Far {
    transport: Transport,
    plain: Vec<u8>,
    last: Result<Flow, Error>,
}

impl Far {
    fn new(listener: &Listener) -> Self {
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

mod websocket {
    use super::*;

    const REQUEST: &str = "GET /mqtt HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
        Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";

    fn websockets() -> Listener {
        let websockets_origins = vec!["https://panel.example.invalid".into()];
        Listener { protocol: Protocol::Websockets, websockets_origins, ..Listener::local(0) }
    }

    fn open() -> WebSocket<Far> {
        let mut request = "ws://localhost/mqtt".into_client_request().unwrap();
        request.headers_mut().insert("Sec-WebSocket-Protocol", "mqtt".parse().unwrap());
        tungstenite::client(request, Far::new(&websockets())).unwrap().0
    }

    fn response(request: &str) -> String {
        let mut far = Far::new(&websockets());
        far.write_all(request.as_bytes()).unwrap();
        let response = String::from_utf8(far.transport.output().to_vec()).unwrap();
        assert_eq!(far.transport.is_ready(), response.starts_with("HTTP/1.1 101"));
        assert_eq!(far.transport.is_ready(), far.last.is_ok());
        response
    }

    #[test]
    fn the_request_is_checked() {
        for (header, answer) in [
            ("Sec-WebSocket-Protocol: chat, mqtt", "sec-websocket-protocol: mqtt\r\n"),
            ("Sec-WebSocket-Protocol: mqttv3.1", "sec-websocket-protocol: mqttv3.1\r\n"),
            ("Sec-WebSocket-Protocol: mq", " 400 "),
            ("Origin: https://Panel.example.invalid", " 101 "),
            ("Origin: https://panel.example", " 403 "),
            ("Origin: https://panel.example.invalid.evil.invalid", " 403 "),
            (&format!("Cookie: {}", "x".repeat(20_000)), " 101 "),
            (&format!("Cookie: {}", "x".repeat(40_000)), " 431 "),
        ] {
            let response = response(&format!("{REQUEST}{header}\r\n\r\n"));
            assert!(response.contains(answer), "{header:.60} got {response}");
        }
        assert!(response("GET / HTTP/1.1\r\n\r\n").contains("this port is for MQTT over WebSocket"));
        assert!(response("\x10\x0c\0\x04MQTT").contains(" 400 "));
    }

    #[test]
    fn frames_become_one_stream() {
        let mut client = open();
        let mut expected = Vec::new();
        for length in [0, 1, 125, 126, 65_535, 65_536] {
            client.send(Message::binary(pattern(length))).unwrap();
            expected.extend(pattern(length));
        }
        client.send(Message::Frame(Frame::message(&b"sp"[..], OpCode::Data(Data::Binary), false))).unwrap();
        client.send(Message::Ping("there?".into())).unwrap();
        client.send(Message::Frame(Frame::message(&b"lit"[..], OpCode::Data(Data::Continue), true))).unwrap();
        assert!(client.get_ref().plain == [&expected, &b"split"[..]].concat());
        assert_eq!(client.read().unwrap(), Message::Pong("there?".into()));

        for length in [1, 126, 65_536] {
            assert_eq!(client.get_mut().transport.send(&pattern(length)), length);
            assert_eq!(client.read().unwrap(), Message::binary(pattern(length)));
        }
        client.close(None).unwrap();
        assert_eq!(client.get_ref().last, Ok(Flow::Ended));
        assert!(client.read().unwrap().is_close());
    }

    #[test]
    fn payload_is_passed_on_before_its_frame_ends() {
        let mut far = Far::new(&websockets());
        let wire =
            [REQUEST.as_bytes(), b"\r\n\x82\xff\x7f\xff\xff\xff\xff\xff\xff\xff\0\0\0\0early"].concat();
        assert_eq!(far.transport.receive(&wire, &mut far.plain), Ok(Flow::Open));
        assert_eq!(far.plain, b"early");
    }

    #[test]
    fn bad_frames_close_the_connection() {
        for (frame, cause) in [
            (&b"\x82\x00"[..], "not masked"),
            (b"\x81\x80\0\0\0\0", "not text"),
            (b"\xc2\x80\0\0\0\0", "extension"),
            (b"\x80\x80\0\0\0\0", "out of order"),
            (b"\x02\x80\0\0\0\0\x82\x80\0\0\0\0", "out of order"),
            (b"\x09\x80\0\0\0\0", "split or too long"),
            (b"\x89\xfe\0\x7e\0\0\0\0", "split or too long"),
            (b"\x83\x80\0\0\0\0", "opcode"),
        ] {
            let mut client = open();
            client.get_mut().write_all(frame).unwrap();
            assert_fails(client.get_ref().last.clone(), cause);
            let Message::Close(Some(close)) = client.read().unwrap() else { panic!("no Close frame") };
            assert_eq!(u16::from(close.code), 1002);
            let Far { transport, plain, .. } = client.get_mut();
            assert_eq!(transport.receive(b"\x82\x81\0\0\0\0!", plain), Ok(Flow::Ended));
            assert!(plain.is_empty());
        }
    }

    #[test]
    fn damaged_input_means_the_same_however_it_is_split() {
        let frames = b"\x02\x82abcdxy\x89\x81abcdp\x80\xfe\0\x02abcdxy\x8a\x80abcd\x82\x81abcdz\x88\x80abcd";
        let sound = [REQUEST.as_bytes(), b"\r\n", frames].concat();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5_000 {
            let mut wire = sound.clone();
            for _ in 0..random.usize(1..4) {
                let start = if random.bool() { 0 } else { REQUEST.len() };
                wire[random.usize(start..sound.len())] = random.u8(..);
            }
            let (mut whole, mut split) = (Far::new(&websockets()), Far::new(&websockets()));
            whole.last = whole.transport.receive(&wire, &mut whole.plain);
            split.write_all(&wire).unwrap();
            assert_eq!(whole.plain, split.plain, "{}", wire.escape_ascii());
            assert_eq!(whole.transport.is_ready(), split.transport.is_ready());
            assert!(!whole.transport.is_ready() || whole.last == split.last, "{}", wire.escape_ascii());
        }
    }

    #[test]
    fn unread_pongs_do_not_pile_up() {
        let mut client = open();
        for _ in 0..2_000 {
            client.send(Message::Ping(pattern(125).into())).unwrap();
        }
        client.send(Message::Ping("last".into())).unwrap();
        assert!(client.get_ref().transport.output().len() < 70_000);
        assert_eq!(std::iter::from_fn(|| client.read().ok()).last(), Some(Message::Pong("last".into())));
    }

    #[test]
    fn it_stacks_on_tls() {
        let secure = Listener {
            tls: Some(ListenerTls { identity: Some(Identity::CommonName), ..mutual() }),
            ..websockets()
        };
        let mut server = Acceptor::new(&secure, None).unwrap().accept().unwrap();
        let mut client = Connector::new(&showing("client"), None).unwrap().connect("localhost").unwrap();
        for _ in 0..2 {
            carry(&mut client, &mut server, 9).unwrap();
            carry(&mut server, &mut client, 9).unwrap();
        }
        assert!(client.is_ready() && !server.is_ready());
        client.send(&[REQUEST.as_bytes(), b"\r\n\x82\x82\x01\x02\x03\x04\x69\x6b"].concat());
        assert_eq!(carry(&mut client, &mut server, 9).unwrap(), b"hi");
        assert_eq!((server.is_ready(), server.identity()), (true, Some("sensor-1")));
        server.send(b"ho");
        server.goodbye();
        let heard = carry(&mut server, &mut client, usize::MAX).unwrap();
        assert!(heard.starts_with(b"HTTP/1.1 101") && heard.ends_with(b"\r\n\r\n\x82\x02ho\x88\x02\x03\xe8"));
    }
}
