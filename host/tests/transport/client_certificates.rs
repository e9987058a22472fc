//! Which clients' certificates a listener trusts, and the names that it takes from them.

use std::fs;

use hikyaku_host::config::{BridgeTls, Identity, ListenerTls};
use hikyaku_host::transport::{Acceptor, Connector, Flow};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::version::{TLS12, TLS13};

use crate::rig::{assert_fails, carry, connect, file, joined, listener, mutual, showing, trusting, visit};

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
    assert_fails(Acceptor::new(&listener(listing(&["impostor.crl"])), None), "not signed by the trusted CA");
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
    let attempt = |name| connect(ListenerTls { cafile: trusting(name).cafile, ..mutual() }, showing(name));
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
    assert_eq!(format!("subject={}", identity(Identity::Subject, "client-odd").unwrap()), printed.trim_end());
    assert_fails(identity(Identity::CommonName, "client-nameless"), "no name");
}

#[test]
fn a_refused_client_delivers_nothing_and_is_told_why() {
    for (name, told) in [("client-nameless", None), ("client-revoked", Some("our certificate is revoked"))] {
        let tls =
            ListenerTls { identity: Some(Identity::CommonName), crlfile: Some(file("ca.crl")), ..mutual() };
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
        fs::write(&path, format!("-----BEGIN CERTIFICATE-----\n{text}-----END CERTIFICATE-----\n")).unwrap();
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
