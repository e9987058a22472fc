//! The store at scale, measured on the real binary. It needs Linux, strace and 2 GB of disk.
//!
//! Run it with `cargo bench -p hikyaku-blackbox --bench store`, or add `-- NAME` for one part.
//! `HIKYAKU` names another binary to measure.

mod measure;

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use hikyaku_blackbox::{Broker, Port, Signal, eventually};
use rumqttc::{ConnAck, ConnectReturnCode, Packet, PubAck, Publish, QoS, UnsubAck};

use self::measure::{Wire, field, is_wanted, peak_megabytes, program, publish, timed};

/// In place of the default of half the machine's memory.
const RETAINED_ROOM: &str = "memory_limit 4000000000";

fn main() {
    let parts =
        [("backlog", backlog as fn()), ("retained", retained), ("slow-sync", slow_sync), ("wear", wear)];
    for (name, part) in parts {
        if is_wanted(name) {
            println!("{name}");
            part();
        }
    }
}

/// Ten million messages wait for a bridge, outlive a kill, and drain.
fn backlog() {
    const COUNT: usize = 10_000_000;
    let far = Port::reserve();
    let mut edge = program().start(&format!(
        "connection hub
         address 127.0.0.1:{far}
         bridge_protocol_version mqttv311
         restart_timeout 1
         notifications false
         try_private false
         topic site/# out 1"
    ));
    let began = Instant::now();
    publish(&edge, COUNT, 10_000, |number| reading("site/reading", number));
    println!("  {COUNT} queued in {}; {} MB on disk", cost(&mut edge, began), store_megabytes(&edge));

    edge.stop(Signal::KILL);
    let began = Instant::now();
    edge.start();
    println!("  restarted after a kill in {}", cost(&mut edge, began));

    let (stream, _) = TcpListener::bind(("127.0.0.1", far.number)).unwrap().accept().unwrap();
    stream.set_nodelay(true).unwrap();
    let (mut hub, began, mut next) = (Wire::new(stream), Instant::now(), 0);
    while next < COUNT {
        match hub.next().expect("the bridge hung up") {
            Packet::Connect(_) => hub.send(Packet::ConnAck(ConnAck::new(ConnectReturnCode::Success, false))),
            Packet::Unsubscribe(request) => hub.send(Packet::UnsubAck(UnsubAck::new(request.pkid))),
            Packet::Publish(message) => {
                assert_eq!(message.payload[..8], next.to_le_bytes(), "message {next} is out of order");
                hub.send(Packet::PubAck(PubAck::new(message.pkid)));
                next += 1;
            }
            _ => {}
        }
    }
    hub.flush();
    println!("  drained in order in {}", cost(&mut edge, began));
    eventually("the room to come back", || store_megabytes(&edge) < 30);
    println!("  {} MB on disk, the reserve included", store_megabytes(&edge));
}

/// Starting on many retained messages, and the pauses while all of them are replaced.
fn retained() {
    let message =
        |number| Publish { retain: true, ..reading(&format!("device/{}/{number}", number % 1_000), number) };
    for count in [250_000, 500_000, 1_000_000] {
        let mut broker = program().start(RETAINED_ROOM);
        publish(&broker, count, 10_000, message);
        broker.stop(Signal::TERM);
        let began = Instant::now();
        broker.start();
        println!("  started on {count} in {}", cost(&mut broker, began));
        if count < 1_000_000 {
            continue;
        }
        let (mut watcher, is_done) = (broker.client("watcher").connect(), AtomicBool::new(false));
        let (mut pings, mut acks) = (Vec::new(), Vec::new());
        thread::scope(|scope| {
            scope.spawn(|| {
                publish(&broker, 2 * count, 100, |number| message(number % count));
                is_done.store(true, Ordering::Relaxed);
            });
            let probe = hikyaku_blackbox::Message::new("probe", "1", 1).retained();
            while !is_done.load(Ordering::Relaxed) {
                pings.push(timed(|| watcher.ping()));
                acks.push(timed(|| watcher.try_publish(probe.clone()).unwrap()));
                thread::sleep(Duration::from_millis(1));
            }
        });
        println!("  while each is replaced twice, which compacts all the tables:");
        for (name, mut waits) in [("a ping", pings), ("a synced publish", acks)] {
            waits.sort();
            let [median, p99, longest] =
                [50, 99, 100].map(|percent| waits[(waits.len() - 1) * percent / 100]);
            println!(
                "    {name} takes {median:.1?}, {p99:.1?} at the 99th percentile, {longest:.1?} at most"
            );
        }
    }
}

/// Throughput when every sync takes 50 ms, as on an SD card.
fn slow_sync() {
    for (setting, publishers, window, count) in
        [("", 1, 1, 100), ("", 50, 20, 2_000), ("", 10, 1_000, 50_000), ("persistence_sync 5", 1, 1, 5_000)]
    {
        let broker = traced(setting, "--inject=fsync,fdatasync:delay_exit=50ms");
        let wait = timed(|| {
            thread::scope(|scope| {
                for _ in 0..publishers {
                    scope.spawn(|| publish(&broker, count, window, |number| reading("site/reading", number)));
                }
            });
        });
        let rate = (publishers * count) as f64 / wait.as_secs_f64();
        println!("  {publishers} publishers with {window} in flight each: {rate:.0} a second {setting}");
    }
}

/// What a day at ten messages a second does to a disk, from a minute of it.
fn wear() {
    const SECONDS: u64 = 60;
    for setting in ["", "persistence_sync 10"] {
        let mut broker = traced(setting, "--successful-only");
        let (mut reader, mut sensor) =
            (broker.client("away").persistent().connect(), broker.client("sensor").connect());
        let counters = |broker: &mut Broker| {
            let syncs = fs::read_to_string(broker.path("syncs")).unwrap().matches("sync(").count() as u64;
            [syncs, store_bytes(broker), field(broker, "io", "write_bytes:")]
        };
        let (before, began) = (counters(&mut broker), Instant::now());
        for tick in 1..=10 * SECONDS {
            sensor.publish("site/reading", [0; 100], 1);
            reader.receive();
            thread::sleep(Duration::from_millis(100 * tick).saturating_sub(began.elapsed()));
        }
        let after = counters(&mut broker);
        let [syncs, appended, pages] =
            [0, 1, 2].map(|index| (after[index] - before[index]) * 86_400 / SECONDS);
        let [appended, pages] = [appended, pages].map(|bytes| bytes / 1_000_000);
        println!("  a day: {syncs} syncs, {appended} MB appended, {pages} MB in whole pages {setting}");
    }
}

/// A broker whose syncs strace sees, with a persistent subscriber that is away.
fn traced(setting: &str, option: &str) -> Broker {
    let mut broker = program().prepare(setting);
    let mut strace = broker.beside("strace");
    strace.args([
        "--daemonize",
        "--follow-forks",
        "--seccomp-bpf",
        "--output=syncs",
        "--trace=fsync,fdatasync",
    ]);
    broker.start_with(strace.args([option, program().0, "-c", "broker.conf"]));
    broker.client("away").persistent().connect().subscribe("site/#", 1);
    broker
}

/// A QoS 1 message of 100 bytes that begins with a number.
fn reading(topic: &str, number: usize) -> Publish {
    let mut payload = number.to_le_bytes().to_vec();
    payload.resize(100, b'.');
    Publish::new(topic, QoS::AtLeastOnce, payload)
}

/// The time since `began`, and all that the process has used since it started.
fn cost(broker: &mut Broker, began: Instant) -> String {
    let (wall, megabytes) = (began.elapsed(), peak_megabytes(broker));
    let threads = fs::read_dir(format!("/proc/{}/task", broker.process().id())).unwrap();
    let nanos = |stat: String| stat.split(' ').next().unwrap().parse::<u64>().unwrap();
    let stats = threads.flat_map(|thread| fs::read_to_string(thread?.path().join("schedstat")));
    let cpu = Duration::from_nanos(stats.map(nanos).sum());
    format!("{wall:.2?} ({cpu:.2?} of CPU, at most {megabytes} MB resident)")
}

fn store_bytes(broker: &Broker) -> u64 {
    let files = fs::read_dir(broker.path("store")).unwrap();
    files.flat_map(|file| file?.metadata()).map(|file| file.len()).sum()
}

fn store_megabytes(broker: &Broker) -> u64 {
    store_bytes(broker) / 1_000_000
}
