//! The broker as one future among others.

use std::cell::Cell;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use hikyaku::QoS::{AtLeastOnce, AtMostOnce, ExactlyOnce};
use hikyaku::rules::{Address, Bridge, DeclaredGroup, Secret};
use hikyaku::{ClientError, Handle, Levels, Listener, Login, Reason, Server, Session, Settings};
use hikyaku_host::engine::Socket;
use smol::io::AsyncReadExt;
use smol::{Async, Timer, channel, future};

fn on_port(port: u16, store: &Path) -> Settings {
    let mut settings = Settings::default();
    settings.broker.log_types = Levels::NONE;
    settings.persistence.location = Some(store.into());
    settings.listeners = vec![Listener::local(port)];
    settings
}

/// Runs the broker and `program` in one task, where either would stall the other by blocking.
async fn beside<T>(server: Server, program: impl AsyncFnOnce(&Handle) -> Result<T, ClientError>) -> T {
    let broker = server.handle();
    let program = async {
        let outcome = program(&broker).await;
        broker.stop();
        outcome
    };
    let (served, outcome) = future::zip(server.run(), program).await;
    served.unwrap();
    outcome.unwrap()
}

#[test]
fn a_broker_restarts_on_its_port_with_its_state() {
    let store = tempfile::tempdir().unwrap();
    let port = smol::block_on(beside(Server::start(on_port(0, store.path())).unwrap(), async |broker| {
        broker.connect("worker", Session::Persistent).await?.subscribe("$share/g/jobs", ExactlyOnce).await?;
        broker.connect("boss", Session::Clean).await?.publish("jobs", b"dig", AtLeastOnce).await?;
        Ok(broker.addresses()[0].port())
    }));
    let job = smol::block_on(beside(Server::start(on_port(port, store.path())).unwrap(), async |broker| {
        broker.connect("worker", Session::Persistent).await?.receive().await
    }));
    assert_eq!(job.payload, b"dig");
}

#[test]
fn dropping_the_future_frees_the_port_and_the_store() {
    let store = tempfile::tempdir().unwrap();
    let server = Server::start(on_port(0, store.path())).unwrap();
    let broker = server.handle();
    let mut client =
        smol::block_on(future::or(async { panic!("it ended: {:?}", server.run().await) }, async {
            let mut client = broker.connect("sensor", Session::Clean).await.unwrap();
            // Nobody waits for this to be stored.
            client.retain("state", b"on", AtMostOnce).await.unwrap();
            client.unsubscribe("nothing").await.unwrap();
            client
        }));
    assert_eq!(smol::block_on(client.receive()), Err(ClientError::Disconnected(Some(Reason::SHUTTING_DOWN))));
    drop(TcpListener::bind(broker.addresses()[0]).unwrap());

    let state = smol::block_on(beside(Server::start(on_port(0, store.path())).unwrap(), async |broker| {
        let mut client = broker.connect("display", Session::Clean).await?;
        client.subscribe("state", AtMostOnce).await?;
        client.receive().await
    }));
    assert_eq!(state.payload, b"on");
}

#[test]
fn dropping_the_future_keeps_an_acknowledgement_that_was_on_its_way() {
    let store = tempfile::tempdir().unwrap();
    for job in ["first", "second"] {
        let server = Server::start(on_port(0, store.path())).unwrap();
        let broker = server.handle();
        let work = async {
            let mut worker = broker.connect("worker", Session::Persistent).await?;
            worker.subscribe("jobs", AtLeastOnce).await?;
            worker.publish("jobs", job.as_bytes(), AtLeastOnce).await?;
            worker.receive().await
        };
        let done = smol::block_on(future::or(async { panic!("it ended: {:?}", server.run().await) }, work));
        assert_eq!(done.unwrap().payload, job.as_bytes());
    }
}

#[test]
fn a_qos_2_identifier_left_by_the_last_client_swallows_nothing() {
    let store = tempfile::tempdir().unwrap();
    smol::block_on(beside(Server::start(on_port(0, store.path())).unwrap(), async |broker| {
        let mut reader = broker.connect("reader", Session::Clean).await?;
        reader.subscribe("t", AtLeastOnce).await?;
        let mut dying = broker.connect("writer", Session::Persistent).await?;
        assert_eq!(future::poll_once(dying.publish("t", b"unreleased", ExactlyOnce)).await, None);
        drop(dying);
        assert_eq!(reader.receive().await?.payload, b"unreleased");

        let mut heir = broker.connect("writer", Session::Persistent).await?;
        for payload in ["held identifier", "free identifier"] {
            heir.publish("t", payload.as_bytes(), ExactlyOnce).await?;
        }
        assert_eq!(reader.receive().await?.payload, b"held identifier");
        let refusal = heir.publish("$SYS/x", b"", ExactlyOnce).await;
        assert_eq!(refusal, Err(ClientError::Refused(Reason::NOT_AUTHORIZED)));
        Ok(())
    }));
}

#[test]
fn an_idle_broker_keeps_its_deadlines() {
    let store = tempfile::tempdir().unwrap();
    let mut settings = on_port(0, store.path());
    settings.broker.limits.connect_timeout = Duration::from_secs(1);
    let read = smol::block_on(beside(Server::start(settings).unwrap(), async |broker| {
        let mut silent = Async::<TcpStream>::connect(broker.addresses()[0]).await.unwrap();
        Ok(silent.read(&mut [0]).await.unwrap())
    }));
    assert_eq!(read, 0);
}

#[test]
fn a_paused_client_does_not_keep_the_task_awake() {
    const CONNECT: &[u8] = b"\x10\x10\0\x04MQTT\x04\x82\0\0\0\x01c\0\x01u";
    const PINGREQ: &[u8] = b"\xC0\0";
    let store = tempfile::tempdir().unwrap();
    let ((started, has_started), (finish, may_finish)) = (channel::bounded(1), channel::bounded::<()>(1));
    // The client is paused for as long as its login is being checked.
    let check = move |_: &Login| started.send_blocking(()).is_ok() && may_finish.recv_blocking().is_ok();
    let server = Server::start(on_port(0, store.path()).with_authenticator(check)).unwrap();
    let mut client = TcpStream::connect(server.handle().addresses()[0]).unwrap();
    let (polls, mut serving) = (Cell::new(0), pin!(server.run()));
    let serving = future::poll_fn(|context| {
        polls.set(polls.get() + 1);
        serving.as_mut().poll(context).map(|outcome| panic!("it ended: {outcome:?}"))
    });
    smol::block_on(future::or(serving, async {
        client.write_all(CONNECT).unwrap();
        has_started.recv().await.unwrap();
        polls.set(0);
        client.write_all(PINGREQ).unwrap();
        Timer::after(Duration::from_millis(100)).await;
        // Closing with a linger time of zero resets the connection.
        Socket::from(client).set_linger(Some(Duration::ZERO)).unwrap();
        Timer::after(Duration::from_millis(100)).await;
    }));
    drop(finish);
    assert!(polls.get() < 50, "{} polls", polls.get());
}

#[test]
fn a_dropped_call_loses_no_message() {
    let store = tempfile::tempdir().unwrap();
    let numbers = smol::block_on(beside(Server::start(on_port(0, store.path())).unwrap(), async |broker| {
        let mut client = broker.connect("impatient", Session::Clean).await?;
        client.subscribe("t", AtLeastOnce).await?;
        for number in 0..30 {
            future::poll_once(client.publish("t", &[number], ExactlyOnce)).await;
        }
        let mut numbers = Vec::new();
        while numbers.len() < 30 {
            match future::poll_once(client.receive()).await {
                Some(message) => numbers.extend(message?.payload),
                None => drop(Timer::after(Duration::from_millis(1)).await),
            }
        }
        Ok(numbers)
    }));
    assert_eq!(numbers, Vec::from_iter(0..30));
}

/// The group `$share/g/jobs` has room for one message.
fn with_tiny_group(store: &Path) -> Server {
    let mut settings = on_port(0, store);
    settings.broker.sharing.declared.push(DeclaredGroup { name: "g".into(), filter: "jobs".into() });
    settings.broker.sharing.defaults.max_queued_bytes = 1;
    Server::start(settings).unwrap()
}

async fn until_a_publisher_waits(broker: &Handle) {
    let broker = broker.clone();
    smol::unblock(move || while broker.status().unwrap().waiting.publishers == 0 {}).await;
}

#[test]
fn a_publish_waits_for_room_and_is_still_routed_if_its_future_is_dropped() {
    let store = tempfile::tempdir().unwrap();
    let jobs = smol::block_on(beside(with_tiny_group(store.path()), async |broker| {
        let mut boss = broker.connect("boss", Session::Clean).await?;
        boss.publish("jobs", &[0], AtLeastOnce).await?;
        let waiting =
            async { panic!("it did not wait: {:?}", boss.publish("jobs", &[1], ExactlyOnce).await) };
        future::or(waiting, until_a_publisher_waits(broker)).await;
        boss.subscribe("news", AtLeastOnce).await?;

        let mut worker = broker.connect("worker", Session::Clean).await?;
        worker.subscribe("$share/g/jobs", AtLeastOnce).await?;
        let work = async {
            Ok([worker.receive().await?, worker.receive().await?, worker.receive().await?]
                .map(|job| job.payload))
        };
        Ok(future::try_zip(boss.publish("jobs", &[2], AtLeastOnce), work).await?.1)
    }));
    assert_eq!(jobs, [[0], [1], [2]]);
}

#[test]
fn a_client_can_feed_its_own_full_group() {
    let store = tempfile::tempdir().unwrap();
    smol::block_on(beside(with_tiny_group(store.path()), async |broker| {
        let (mut client, mut pending) = (broker.connect("both", Session::Clean).await?, Vec::new());
        client.subscribe("$share/g/jobs", AtLeastOnce).await?;
        for number in 0..50 {
            pending.push(client.start_publish("jobs", &[number], AtLeastOnce).await?);
        }
        for number in 0..50 {
            let job = client.receive_unacknowledged().await?;
            assert_eq!(job.message.payload, [number]);
            client.acknowledge(job).await?;
        }
        for publish in pending {
            client.finish_publish(publish).await?;
        }
        Ok(())
    }));
}

#[test]
fn a_stop_ends_a_publish_that_waits() {
    let store = tempfile::tempdir().unwrap();
    let outcome = smol::block_on(beside(with_tiny_group(store.path()), async |broker| {
        let mut boss = broker.connect("boss", Session::Clean).await?;
        boss.publish("jobs", b"fits", AtLeastOnce).await?;
        let stop = async {
            until_a_publisher_waits(broker).await;
            broker.stop();
        };
        Ok(future::zip(boss.publish("jobs", b"waits", AtLeastOnce), stop).await.0)
    }));
    assert_eq!(outcome, Err(ClientError::Disconnected(Some(Reason::SHUTTING_DOWN))));
}

#[test]
fn a_bridge_logs_in_through_the_authenticator_of_a_hub_on_the_same_thread() {
    let stores = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (logins, seen) = std::sync::mpsc::channel();
    let hub = Server::start(on_port(0, stores[0].path()).with_authenticator(move |login| {
        logins.send((login.username.clone(), login.password.clone())).is_ok()
    }));
    let message = smol::block_on(beside(hub.unwrap(), async |hub| {
        let mut reader = hub.connect("reader", Session::Clean).await?;
        reader.subscribe("t", AtLeastOnce).await?;
        let bridge = Bridge {
            addresses: vec![Address { host: "localhost".into(), port: hub.addresses()[0].port() }],
            rules: vec!["t out 1".parse().unwrap()],
            remote_username: Some("edge".into()),
            remote_password: Some(Secret::new("secret")),
            ..Bridge::new("up", "edge")
        };
        let edge = Server::start(Settings { bridges: vec![bridge.into()], ..on_port(0, stores[1].path()) });
        let relay = beside(edge.unwrap(), async |edge| {
            edge.connect("sensor", Session::Clean).await?.publish("t", b"reading", AtLeastOnce).await?;
            reader.receive().await
        });
        Ok(relay.await)
    }));
    assert_eq!(message.payload, b"reading");
    assert_eq!(seen.recv().unwrap(), ("edge".into(), Some(Secret::new("secret"))));
}
