//! The broker inside a program, on blocking threads.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hikyaku_core::codec::{Connect, Packet, Properties, Publish, Version, property};
use hikyaku_std::QoS::{AtLeastOnce, AtMostOnce, ExactlyOnce};
use hikyaku_std::rules::{Address, Bridge, DeclaredGroup};
use hikyaku_std::{Client, ClientError, Levels, Listener, Message, Reason, Server, Session, Settings};

fn settings(store: Option<&Path>) -> Settings {
    let mut settings = Settings { listeners: vec![Listener::local(0)], ..Settings::default() };
    settings.persistence.enabled = store.is_some();
    settings.persistence.location = store.map(Path::to_owned);
    settings.broker.log_types = Levels::NONE;
    settings
}

fn start() -> (Server, Client) {
    let server = Server::start(settings(None)).unwrap();
    let client = server.connect("first", Session::Clean).unwrap();
    (server, client)
}

/// The return code of the CONNACK for an MQTT 3.1.1 login over TCP.
fn log_in(address: SocketAddr, login: Option<(&str, &str)>) -> u8 {
    let mut connack = [0; 4];
    knock(address, login).read_exact(&mut connack).unwrap();
    connack[3]
}

/// Dials, and sends CONNECT.
fn knock(address: SocketAddr, login: Option<(&str, &str)>) -> TcpStream {
    let mut bytes = Vec::new();
    let connect = Connect {
        version: Version::V311,
        bridge: false,
        clean: true,
        keep_alive: 0,
        properties: Properties::default(),
        client_id: "outsider",
        will: None,
        username: login.map(|(name, _)| name),
        password: login.map(|(_, password)| password.as_bytes()),
    };
    Packet::Connect(connect).encode(Version::V311, &mut bytes);
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.write_all(&bytes).unwrap();
    socket
}

#[test]
fn messages_pass_at_every_qos() {
    let (server, mut writer) = start();
    let mut reader = server.connect("reader", Session::Clean).unwrap();
    reader.subscribe("t/#", ExactlyOnce).unwrap();
    // More than a window of each, so that a missing acknowledgement would show.
    for qos in [AtMostOnce, AtLeastOnce, ExactlyOnce] {
        (0..50).for_each(|number| writer.publish("t/n", &[number], qos).unwrap());
        for number in 0..50 {
            let expected = Message { topic: "t/n".into(), payload: vec![number], qos, retained: false };
            assert_eq!(reader.receive().unwrap(), expected);
        }
    }
}

#[test]
fn a_large_message_comes_back_to_its_own_publisher() {
    let (_server, mut client) = start();
    let payload: Vec<u8> = (0..3_000_000_u32).map(|index| (index % 251) as u8).collect();
    client.subscribe("t", AtLeastOnce).unwrap();
    client.publish("t", &payload, AtLeastOnce).unwrap();
    assert!(client.receive().unwrap().payload == payload);
}

#[test]
fn subscribing_brings_the_retained_message_and_unsubscribing_ends_the_flow() {
    let (_server, mut client) = start();
    client.retain("old", b"kept", AtLeastOnce).unwrap();
    for filter in ["old", "new"] {
        client.subscribe(filter, AtLeastOnce).unwrap();
    }
    assert!(client.receive().unwrap().retained);
    client.unsubscribe("old").unwrap();
    for topic in ["old", "new"] {
        client.publish(topic, b"", AtLeastOnce).unwrap();
    }
    assert_eq!(client.receive().unwrap().topic, "new");
}

#[test]
fn a_refusal_leaves_the_client_usable() {
    let (_server, mut client) = start();
    let refused = |reason| Err(ClientError::Refused(reason));
    assert_eq!(client.publish("a/+", b"", AtMostOnce), refused(Reason::TOPIC_INVALID));
    assert_eq!(client.publish(&"a".repeat(70_000), b"", AtMostOnce), refused(Reason::TOPIC_INVALID));
    assert_eq!(client.subscribe("a/#/b", AtMostOnce), refused(Reason::FILTER_INVALID));
    assert_eq!(client.publish("$SYS/x", b"", ExactlyOnce), refused(Reason::NOT_AUTHORIZED));
    assert_eq!(client.publish("a", b"", AtLeastOnce), Ok(()));
}

#[test]
fn unread_qos_0_is_bounded_and_counted() {
    let (_server, mut client) = start();
    client.subscribe("t", AtMostOnce).unwrap();
    for _ in 0..10 {
        client.publish("t", &vec![0; 1 << 20], AtLeastOnce).unwrap();
    }
    // Its answer comes after all that was delivered.
    client.unsubscribe("t").unwrap();
    assert_eq!(client.dropped(), 6);
}

#[test]
fn stopping_ends_a_wait_for_messages() {
    let (server, mut client) = start();
    let handle = server.handle().clone();
    let waiting = thread::spawn(move || client.receive());
    assert!(handle.status().is_some());
    server.stop().unwrap();
    assert_eq!(waiting.join().unwrap(), Err(ClientError::Disconnected(Some(Reason::SHUTTING_DOWN))));
    assert!(handle.status().is_none());
    assert!(handle.reload(settings(None)).is_err());
}

#[test]
fn a_restart_keeps_what_was_not_received_and_repeats_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::start(settings(Some(folder.path()))).unwrap();
    let mut client = server.connect("worker", Session::Persistent).unwrap();
    client.subscribe("jobs", AtLeastOnce).unwrap();
    client.publish("jobs", b"done", AtLeastOnce).unwrap();
    client.publish("jobs", b"open", AtLeastOnce).unwrap();
    assert_eq!(client.receive().unwrap().payload, b"done");
    server.stop().unwrap();

    let server = Server::start(settings(Some(folder.path()))).unwrap();
    assert_eq!(server.connect("worker", Session::Persistent).unwrap().receive().unwrap().payload, b"open");
}

#[test]
fn the_authenticator_decides_who_logs_in() {
    let mut settings = settings(None);
    settings.listeners[0].rules.allow_anonymous = false;
    let server = Server::start(settings.with_authenticator(|login| {
        assert_ne!(login.username, "trouble", "a hook that panics");
        login.password.as_ref().is_some_and(|password| password.expose() == login.username.as_bytes())
    }))
    .unwrap();
    let address = server.handle().addresses()[0];
    for refused in [None, Some(("ann", "bob")), Some(("trouble", "trouble"))] {
        assert_eq!(log_in(address, refused), 5);
    }
    assert_eq!(log_in(address, Some(("ann", "ann"))), 0);
    assert!(server.connect("insider", Session::Clean).is_ok());
}

#[test]
fn the_login_of_a_client_that_has_gone_is_not_checked() {
    // Every worker is kept busy until the test lets go of the lock.
    let (gate, asked) = (Arc::new(Mutex::new(())), Arc::new(Mutex::new(Vec::new())));
    let (theirs, names) = (gate.clone(), asked.clone());
    let server = Server::start(settings(None).with_authenticator(move |login| {
        names.lock().unwrap().push(login.username.clone());
        theirs.lock().is_ok()
    }))
    .unwrap();
    let (handle, shut) = (server.handle(), gate.lock().unwrap());
    let address = handle.addresses()[0];
    let busy = [(); 4].map(|()| knock(address, Some(("busy", ""))));
    while handle.status().unwrap().counters.bytes_received < 4 * 30 {
        thread::yield_now();
    }
    for _ in 0..20 {
        let mut gone = knock(address, Some(("gone", "")));
        gone.shutdown(Shutdown::Write).unwrap();
        assert_eq!(gone.read(&mut [0]).unwrap(), 0, "the broker hangs up too");
    }
    handle.status();
    drop(shut);
    assert_eq!(log_in(address, Some(("last", ""))), 0);
    drop((busy, server));
    assert!(!asked.lock().unwrap().contains(&"gone".into()));
}

#[test]
fn a_reload_opens_and_closes_listeners() {
    let server = Server::start(Settings { listeners: vec![], ..settings(None) }).unwrap();
    let handle = server.handle();
    handle.reload(settings(None)).unwrap();
    let address = handle.addresses()[0];
    assert_eq!(log_in(address, None), 0);
    handle.reload(settings(None)).unwrap();
    assert_eq!(handle.addresses()[0], address);
    handle.reload(Settings { listeners: vec![], ..settings(None) }).unwrap();
    assert_eq!(handle.addresses(), []);
}

#[test]
fn a_reload_applies_all_or_nothing() {
    let (server, mut client) = start();
    let (handle, mut closed) = (server.handle(), settings(None));
    closed.listeners[0].rules.allow_anonymous = false;
    let mut broken = closed.clone();
    broken.listeners[0].acl_file = Some("no such file".into());
    assert!(handle.reload(broken).is_err());
    assert_eq!(log_in(handle.addresses()[0], None), 0);
    handle.reload(closed).unwrap();
    assert_eq!(log_in(handle.addresses()[0], None), 5);
    assert_eq!(client.publish("t", b"still here", AtLeastOnce), Ok(()));
}

#[test]
fn a_bridge_dials_though_clients_have_taken_all_the_threads() {
    let mut settings = settings(None);
    settings.broker.limits.memory_limit = 64 * (640 << 10);
    settings.broker.limits.connect_timeout = Duration::from_secs(600);
    let server = Server::start(settings.clone()).unwrap();
    let connect = || TcpStream::connect(server.handle().addresses()[0]).unwrap();
    let first_byte = |socket: TcpStream| {
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let mut byte = Vec::new();
        socket.take(1).read_to_end(&mut byte).unwrap();
        byte.pop()
    };
    let _crowd = [(); 64].map(|()| connect());
    assert_eq!(first_byte(connect()), None);

    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let addresses = vec![Address { host: "127.0.0.1".into(), port: hub.local_addr().unwrap().port() }];
    let rules = vec!["t out 1".parse().unwrap()];
    settings.bridges.push(Bridge { addresses, rules, ..Bridge::new("up", "edge") }.into());
    server.handle().reload(settings).unwrap();
    assert_eq!(first_byte(hub.accept().unwrap().0), Some(0x10), "CONNECT");
}

#[test]
fn a_port_in_use_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let failure = Server::start(Settings { listeners: vec![Listener::local(port)], ..settings(None) });
    assert!(failure.err().unwrap().to_string().contains(&format!("port {port}")));
}

/// A broker with the group `$share/g/jobs`, and a client that has published jobs 0 to 2.
fn with_jobs(store: Option<&Path>, qos: hikyaku_std::QoS) -> (Server, Client) {
    let mut settings = settings(store);
    settings.broker.sharing.declared.push(DeclaredGroup { name: "g".into(), filter: "jobs".into() });
    let server = Server::start(settings).unwrap();
    let mut boss = server.connect("boss", Session::Clean).unwrap();
    (0..3).for_each(|number| boss.publish("jobs", &[number], qos).unwrap());
    (server, boss)
}

fn worker(server: &Server, session: Session) -> Client {
    let mut worker = server.connect("worker", session).unwrap();
    worker.subscribe("$share/g/jobs", ExactlyOnce).unwrap();
    worker
}

#[test]
fn only_what_a_worker_has_not_acknowledged_comes_again() {
    for (qos, session) in [(AtLeastOnce, Session::Clean), (ExactlyOnce, Session::Persistent)] {
        let (server, mut boss) = with_jobs(None, qos);
        let mut first = worker(&server, session);
        let [stale, done, _] = [(); 3].map(|()| first.receive_unacknowledged().unwrap());
        first.acknowledge(done).unwrap();
        // The answer shows that the broker has read the acknowledgement.
        first.unsubscribe("nothing").unwrap();
        drop(first);

        let mut second = worker(&server, session);
        assert_eq!(second.acknowledge(stale), Err(ClientError::Refused(Reason::PACKET_ID_NOT_FOUND)));
        boss.publish("jobs", &[3], qos).unwrap();
        assert_eq!([(); 3].map(|()| second.receive().unwrap().payload), [[0], [2], [3]]);
    }
}

#[test]
fn a_refused_job_becomes_a_dead_letter_that_says_why() {
    for qos in [AtLeastOnce, ExactlyOnce] {
        let (server, mut boss) = with_jobs(None, qos);
        let mut worker = worker(&server, Session::Clean);
        let job = worker.receive_unacknowledged().unwrap();
        worker.refuse(job).unwrap();
        boss.subscribe("$share/dead/$dead/#", AtLeastOnce).unwrap();
        let letter = boss.receive_unacknowledged().unwrap();
        assert_eq!((&*letter.message.topic, &*letter.message.payload), ("$dead/g/jobs", &[0][..]));
        let reason = ("reason".into(), "refused with 0x80 (unspecified error)".into());
        assert!(letter.properties.user_properties.contains(&reason), "{letter:?}");
    }
}

#[test]
fn a_delivery_shows_every_property() {
    use property::Value::{Bytes, Number, Pair};
    let (server, mut reader) = start();
    reader.subscribe("t", AtMostOnce).unwrap();
    let mut encoded = Vec::new();
    for (id, value) in [
        (property::PAYLOAD_FORMAT, Number(1)),
        (property::MESSAGE_EXPIRY, Number(3600)),
        (property::CONTENT_TYPE, Bytes(b"text/plain")),
        (property::RESPONSE_TOPIC, Bytes(b"answers")),
        (property::CORRELATION_DATA, Bytes(b"\xFF")),
        (property::USER_PROPERTY, Pair("unit", "C")),
        (property::USER_PROPERTY, Pair("unit", "K")),
    ] {
        property::put(&mut encoded, id, value);
    }
    let mut bytes = b"\x10\x0E\0\x04MQTT\x05\x02\0\0\0\0\x01c".to_vec();
    let publish = Publish { topic: b"t", properties: Properties(&encoded), ..Publish::default() };
    Packet::Publish(publish).encode(Version::V5, &mut bytes);
    let mut outsider = TcpStream::connect(server.handle().addresses()[0]).unwrap();
    outsider.write_all(&bytes).unwrap();

    let found = reader.receive_unacknowledged().unwrap().properties;
    assert_eq!((found.payload_format, found.correlation_data), (Some(1), Some(vec![0xFF])));
    assert_eq!([found.content_type.unwrap(), found.response_topic.unwrap()], ["text/plain", "answers"]);
    assert_eq!(found.user_properties, [("unit".into(), "C".into()), ("unit".into(), "K".into())]);
    assert!(found.expiry_interval.is_some_and(|seconds| (3000..=3600).contains(&seconds)));
}

#[test]
fn many_publishes_are_in_flight_within_the_receive_maximum_and_each_has_its_own_answer() {
    let store = tempfile::tempdir().unwrap();
    let mut settings = settings(Some(store.path()));
    settings.broker.limits.receive_maximum = 8;
    let server = Server::start(settings).unwrap();
    let mut reader = server.connect("reader", Session::Persistent).unwrap();
    reader.subscribe("t", AtLeastOnce).unwrap();
    // The second writer resumes the first one's session.
    for qos in [AtLeastOnce, ExactlyOnce] {
        let mut writer = server.connect("writer", Session::Persistent).unwrap();
        let topic = |number| if number == 50 { "$SYS/denied" } else { "t" };
        let pending = Vec::from_iter((0..100).map(|it| writer.start_publish(topic(it), &[it], qos).unwrap()));
        for (number, publish) in pending.into_iter().enumerate().rev() {
            let refusal = (number == 50).then_some(ClientError::Refused(Reason::NOT_AUTHORIZED));
            assert_eq!(writer.finish_publish(publish).err(), refusal);
        }
        (0..100).filter(|&it| it != 50).for_each(|it| assert_eq!(reader.receive().unwrap().payload, [it]));
        let foreign = writer.start_publish("other", b"", qos).unwrap();
        assert_eq!(reader.finish_publish(foreign), Err(ClientError::Refused(Reason::PACKET_ID_NOT_FOUND)));
    }
}
