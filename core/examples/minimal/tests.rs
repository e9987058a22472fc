use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use hikyaku_core::Config;
use hikyaku_core::config::{Address, Bridge};

/// Starts a broker on a port of its own.
fn start(config: Config) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(|| super::serve(listener, config));
    port
}

#[track_caller]
fn exchange(client: &mut TcpStream, request: &[u8], expected: &[u8]) {
    client.write_all(request).unwrap();
    let mut answer = vec![0; expected.len()];
    client.read_exact(&mut answer).unwrap();
    assert_eq!(answer, expected);
}

fn connect(port: u16) -> TcpStream {
    let mut client = TcpStream::connect(("127.0.0.1", port)).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    exchange(&mut client, b"\x10\x0C\0\x04MQTT\x04\x02\0\0\0\0", b"\x20\x02\0\0");
    client
}

#[test]
fn a_message_crosses_a_bridge_between_two_drivers() {
    let hub = start(Config::default());
    let mut reader = connect(hub);
    exchange(&mut reader, b"\x82\x09\0\x01\0\x04door\0", b"\x90\x03\0\x01\0");

    let bridge = Bridge {
        addresses: vec![Address { host: "127.0.0.1".into(), port: hub }],
        rules: vec!["door out 1".parse().unwrap()],
        ..Bridge::new("hub", "edge")
    };
    let mut writer = connect(start(Config { bridges: vec![bridge], ..Config::default() }));
    exchange(&mut writer, b"\x32\x0C\0\x04door\0\x07open", b"\x40\x02\0\x07");
    exchange(&mut reader, b"", b"\x30\x0A\0\x04dooropen");

    writer.write_all(b"\xE0\0").unwrap();
    assert_eq!(writer.read(&mut [0]).unwrap(), 0, "DISCONNECT closes the socket");
}

#[test]
fn the_porting_guide_shows_this_driver() {
    let (driver, _) = include_str!("main.rs").split_once("\n#[cfg(test)]").unwrap();
    let guide = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/porting.md")).unwrap();
    assert!(guide.contains(driver));
}
