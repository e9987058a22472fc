//! Reading the files of keys and certificates.

use std::fs;

use hikyaku_host::config::{BridgeTls, ListenerTls};
use hikyaku_host::transport::{Acceptor, Connector};

use crate::rig::{assert_fails, connect, file, joined, listener, mutual, serving, showing, trusting};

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
    assert_fails(Connector::new(&BridgeTls { keyfile: None, ..showing("client") }, None), "given together");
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
