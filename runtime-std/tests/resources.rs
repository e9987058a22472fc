//! Stopping frees everything. This is alone in its process, so that it can count threads.

#![cfg(target_os = "linux")]

use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{fs, thread};

use hikyaku_std::rules::{Address, Bridge};
use hikyaku_std::{Listener, Server, Session, Settings};

fn threads_and_descriptors() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|folder| fs::read_dir(folder).unwrap().count())
}

#[test]
fn a_stopped_broker_holds_no_port_thread_or_descriptor() {
    let folder = tempfile::tempdir().unwrap();
    let silent_hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut bridge = Bridge::new("up", "edge");
    bridge
        .addresses
        .push(Address { host: "127.0.0.1".into(), port: silent_hub.local_addr().unwrap().port() });
    bridge.rules.push("# out 1".parse().unwrap());
    let mut settings = Settings { bridges: vec![bridge.into()], ..Settings::default() };
    settings.persistence.location = Some(folder.path().into());
    let before = threads_and_descriptors();

    let (mut port, mut handles) = (0, Vec::new());
    for _ in 0..2 {
        let server = Server::start(Settings { listeners: vec![Listener::local(port)], ..settings.clone() });
        let server = server.unwrap();
        let address = server.handle().addresses()[0];
        let _peers = (TcpStream::connect(address).unwrap(), silent_hub.accept().unwrap());
        handles.push((server.handle().clone(), server.connect("inside", Session::Clean).unwrap()));
        server.stop().unwrap();
        port = address.port();
    }

    // The kernel lists a thread for a moment after it has been joined.
    let start = Instant::now();
    while threads_and_descriptors() != before && start.elapsed() < Duration::from_secs(30) {
        thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(threads_and_descriptors(), before);
}
