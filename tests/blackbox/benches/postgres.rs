//! A hub on PostgreSQL, with the database on the same machine and at its default settings.
//!
//! Run it with `cargo bench -p hikyaku-blackbox --bench postgres`, or add `-- NAME` for one part. `takeover` takes
//! a minute, `rate` half a minute, and `level` ten minutes. `HIKYAKU` names another binary to measure.

mod measure;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};
use std::{net, thread};

use hikyaku_blackbox::{Broker, Postgres, Signal, eventually};
use rumqttc::{Packet, PubAck, Publish, QoS};

use self::measure::{Wire, is_wanted, peak_megabytes, program, publish, timed};

const GROUP: &str = "$share/work/site/#";
const TABLES: &str = "SELECT sum(pg_total_relation_size(oid)) / 1000000 FROM pg_class
    WHERE relname LIKE 'hikyaku%' AND relkind = 'r'";

fn main() {
    let parts = [
        ("takeover", takeover as fn()),
        ("rate", || flow(None, 20, 5)),
        ("level", || flow(Some(50_000), 600, 60)),
    ];
    for (name, part) in parts {
        if is_wanted(name) {
            println!("{name}");
            part();
        }
    }
}

fn reading(number: usize) -> Publish {
    Publish::new("site/reading", QoS::AtLeastOnce, format!("{number:100}"))
}

fn start_hub(server: &Postgres) -> Broker {
    let lines = "share_group work site/#\nmax_inflight_messages 1000\nreceive_maximum 10000";
    program().start(&format!("persistence_url {}\n{lines}", server.url()))
}

/// The time from a `kill -9` of the active hub until the standby hands out jobs and passes on a new message from an
/// edge. The lease is the default one.
fn takeover() {
    for queued in [0, 1_000_000] {
        let server = Postgres::start("");
        let mut hubs = [start_hub(&server), start_hub(&server)];
        publish(&hubs[0], queued, 10_000, reading);
        let [first, second] = hubs.each_ref().map(Broker::port);
        let edge = program().start(&format!(
            "connection hub
             address 127.0.0.1:{first} 127.0.0.1:{second}
             round_robin true
             restart_timeout 1
             remote_clientid edge
             topic site/# out 1"
        ));
        for _ in 0..3 {
            edge.wait_for_bridge("edge", true);
            let [active, standby] = &mut hubs;
            let mut watcher = standby.client("watcher").port(active.port()).persistent().connect();
            watcher.subscribe("site/new", 1);
            watcher.disconnect();
            let took = timed(|| {
                active.stop(Signal::KILL);
                edge.client("sensor").connect().publish("site/new", "new", 1);
                eventually("the standby", || net::TcpStream::connect(("127.0.0.1", standby.port())).is_ok());
                let mut watcher = standby.client("watcher").persistent().connect();
                watcher.receive();
                watcher.disconnect();
                let mut worker = standby.client("worker").connect();
                worker.subscribe(GROUP, 1);
                worker.receive_unacknowledged();
            });
            println!("  with {queued} messages queued, traffic flows again after {took:.1?}");
            active.start();
            hubs.reverse();
        }
    }
}

/// One publisher with up to 5,000 messages in flight, at most at `pace` a second, and three workers.
fn flow(pace: Option<usize>, seconds: u64, report_every: u64) {
    const WINDOW: usize = 5_000;
    let server = Postgres::start("");
    let mut hub = start_hub(&server);
    let [acknowledged, received] = &[AtomicUsize::new(0), AtomicUsize::new(0)];
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        for id in ["worker1", "worker2", "worker3"] {
            hub.client(id).persistent().connect().subscribe(GROUP, 1);
            let (mut wire, _) = Wire::connect(hub.client(id).persistent());
            scope.spawn(move || {
                while let Some(Packet::Publish(message)) = wire.next() {
                    wire.send(Packet::PubAck(PubAck::new(message.pkid)));
                    received.fetch_add(1, Relaxed);
                }
            });
        }
        let ((mut wire, _), start) = (Wire::connect(hub.client("sensor")), Instant::now());
        let publisher = scope.spawn(move || {
            for number in (0..).take_while(|_| !is_over.load(Relaxed)) {
                if let Some(pace) = pace.filter(|_| number % 500 == 0) {
                    wire.flush();
                    let due = Duration::from_secs_f64(number as f64 / pace as f64);
                    thread::sleep(due.saturating_sub(start.elapsed()));
                }
                if number >= WINDOW {
                    assert!(matches!(wire.next(), Some(Packet::PubAck(_))));
                    acknowledged.fetch_add(1, Relaxed);
                }
                wire.send(Packet::Publish(Publish { pkid: (number % 60_000 + 1) as u16, ..reading(number) }));
            }
        });
        for second in (report_every..=seconds).step_by(report_every as usize) {
            thread::sleep(Duration::from_secs(second).saturating_sub(start.elapsed()));
            let rate = |count: &AtomicUsize| count.load(Relaxed) as f64 / start.elapsed().as_secs_f64();
            println!(
                "  after {second} s: {:.0} acknowledged and {:.0} delivered a second, tables {:.0} MB, hub {} MB",
                rate(acknowledged),
                rate(received),
                server.sql(TABLES).parse::<f64>().unwrap(),
                peak_megabytes(&mut hub),
            );
        }
        is_over.store(true, Relaxed);
        publisher.join().unwrap();
        hub.stop(Signal::TERM);
    });
}
