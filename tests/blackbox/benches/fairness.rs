//! What one heavy job costs the broker and a bystander, at one size and at ten times that. It needs Linux,
//! 12,000 file descriptors and 20 GB of disk.
//!
//! Run it with `cargo bench -p hikyaku-blackbox --bench fairness`, or add `-- NAME` for one job.
//! `HIKYAKU` names another binary to measure.

mod measure;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use hikyaku_blackbox::{Broker, Message, Signal};
use rumqttc::{Connect, Packet, PubAck, Publish, QoS, Subscribe, SubscribeFilter};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::measure::{Wire, field, is_wanted, peak_megabytes, program, publish, timed};

/// What a stored message takes beyond its payload, and what a reference to one takes.
const OVERHEAD: usize = 40;

fn main() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let jobs = [
        ("abandoned", abandoned as fn(usize)),
        ("large", large),
        ("wills", wills),
        ("full", full),
        ("drain", drain),
        ("filters", filters),
        ("retained", retained),
    ];
    println!("| Job | Time | Memory, of its limit | Read | Written | The job's bytes | Longest ping |");
    for (_, job) in jobs.into_iter().filter(|(name, _)| is_wanted(name)) {
        [1, 10].into_iter().for_each(job);
    }
}

/// Abandoned sessions collect what a healthy subscriber reads.
fn abandoned(scale: usize) {
    let (sessions, count) = (100 * scale, 3_000);
    let run = Run::start(32, "");
    leave_sessions(&run.broker, sessions, "news");
    let mut reader = subscriber(&run.broker, "healthy", ["news"]);
    let name = format!("{count} messages of 1 kB to a reader and {sessions} abandoned sessions");
    run.measure(&name, count * (1_000 + (sessions + 1) * OVERHEAD), |broker| {
        thread::scope(|scope| {
            scope.spawn(|| publish(broker, count, 20, |_| padded("news", 1_000)));
            receive(&mut reader, count);
        });
    });
}

/// One large message waits for many sessions.
fn large(scale: usize) {
    let (sessions, size) = (10_000 * scale, 1_900_000);
    let run = Run::start(32 * scale, "");
    leave_sessions(&run.broker, sessions, "firmware");
    run.measure(
        &format!("One message of 1.9 MB to {sessions} offline sessions"),
        size + sessions * OVERHEAD,
        |broker| {
            publish(broker, 1, 1, |_| padded("firmware", size));
            for number in [0, sessions - 1] {
                receive(&mut Wire::connect(broker.client(&format!("away{number}")).persistent()).0, 1);
            }
        },
    );
}

/// Clients that watch each other's wills all go at once. The work grows with the square of their number.
fn wills(scale: usize) {
    let clients = (9_000_000 * scale).isqrt();
    let run = Run::start(32, "");
    let mortal = |number| {
        let login = run.broker.client(&format!("c{number}")).persistent();
        let mut client = login.will(Message::new("wills", "gone", 1)).connect();
        client.subscribe("wills", 1);
        client
    };
    let (mortals, mut watcher) =
        ((0..clients).map(mortal).collect::<Vec<_>>(), subscriber(&run.broker, "watcher", ["wills"]));
    run.measure(
        &format!("The wills of {clients} clients that watch each other"),
        clients * clients * (4 + OVERHEAD),
        |_| {
            drop(mortals);
            receive(&mut watcher, clients);
        },
    );
}

/// Offline queues fill up to `max_queued_messages`, and more comes.
fn full(scale: usize) {
    let sessions = 3_000 * scale;
    let run = Run::start(32 * scale.isqrt(), "max_queued_messages 1000");
    leave_sessions(&run.broker, sessions, "news");
    run.measure(
        &format!("1,010 messages to {sessions} offline queues that hold 1,000"),
        sessions * 1_000 * (100 + OVERHEAD),
        |broker| {
            publish(broker, 1_010, 20, |_| padded("news", 100));
        },
    );
}

/// Sessions whose messages lie interleaved in the store come back after a restart, one by one.
fn drain(scale: usize) {
    let (sessions, each, size) = (500, 100 * scale, 10_000);
    let mut run = Run::start(32, "");
    (0..sessions)
        .for_each(|number| drop(subscriber(&run.broker, &format!("away{number}"), [format!("to/{number}")])));
    publish(&run.broker, sessions * each, 100, |number| padded(&format!("to/{}", number % sessions), size));
    run.broker.stop(Signal::TERM);
    run.broker.start();
    run.measure(
        &format!("{sessions} sessions drain {} MB", 500 * scale),
        sessions * each * (size + OVERHEAD),
        |broker| {
            for number in 0..sessions {
                receive(&mut Wire::connect(broker.client(&format!("away{number}")).persistent()).0, each);
            }
        },
    );
}

/// Every filter of a client matches every message.
fn filters(scale: usize) {
    let run = Run::start(32 * scale, "");
    let filter =
        |bits: usize| (0..14).map(|level| ["a", "+"][bits >> level & 1]).collect::<Vec<_>>().join("/");
    let _greedy: Vec<_> = (0..scale)
        .map(|number| subscriber(&run.broker, &format!("greedy{number}"), (0..1 << 14).map(filter)))
        .collect();
    run.measure(&format!("2,000 messages that match {} filters", scale << 14), 0, |broker| {
        let mut writer = broker.client("writer").connect();
        (0..2_000).for_each(|_| writer.publish(&filter(0), "", 0));
        writer.ping();
    });
}

/// Wildcard subscribers each search all retained topics for the last.
fn retained(scale: usize) {
    let (readers, topics) = (1_000 * scale, 100_000);
    let run = Run::start(256, "");
    let topic = |number| if number == 0 { "last/wanted".into() } else { format!("{number}/other") };
    publish(&run.broker, topics, 1_000, |number| Publish { retain: true, ..padded(&topic(number), 10) });
    let connect = |_| {
        // The searches take turns, so even the first ends late.
        let stream = run.broker.client("").dial();
        stream.set_read_timeout(None).unwrap();
        let mut wire = Wire::new(stream);
        wire.send(Packet::Connect(Connect { keep_alive: 0, ..Connect::new("") }));
        assert!(matches!(wire.next(), Some(Packet::ConnAck(_))));
        wire
    };
    let mut wires: Vec<_> = (0..readers).map(connect).collect();
    run.measure(&format!("{readers} wildcard subscribers over {topics} retained topics"), 0, |_| {
        for wire in &mut wires {
            wire.send(Packet::Subscribe(Subscribe {
                pkid: 1,
                ..Subscribe::new("+/wanted", QoS::AtMostOnce)
            }));
            wire.flush().unwrap();
        }
        wires.iter_mut().for_each(|wire| receive(wire, 1));
    });
}

struct Run {
    broker: Broker,
    limit_megabytes: usize,
}

impl Run {
    fn start(limit_megabytes: usize, lines: &str) -> Self {
        let lines = format!("memory_limit {limit_megabytes}000000\nconnection_messages false\n{lines}");
        Self { broker: program().start(&lines), limit_megabytes }
    }

    /// Does a job while a bystander pings, and prints a row.
    fn measure(mut self, name: &str, job_bytes: usize, job: impl FnOnce(&Broker)) {
        let disk = |broker: &mut Broker| ["rchar:", "write_bytes:"].map(|name| field(broker, "io", name));
        let (mut bystander, is_done) = (self.broker.client("bystander").connect(), AtomicBool::new(false));
        // What the preparations left unwritten is not the job's.
        thread::sleep(Duration::from_secs(2));
        let before = disk(&mut self.broker);
        let (time, ping) = thread::scope(|scope| {
            let pings = scope.spawn(|| bystander.longest_ping_until(&is_done));
            let time = catch_unwind(AssertUnwindSafe(|| timed(|| job(&self.broker))));
            // The store may go on writing.
            thread::sleep(Duration::from_secs(3));
            is_done.store(true, Ordering::Relaxed);
            (time.expect("the job has failed"), pings.join().unwrap())
        });
        let after = disk(&mut self.broker);
        let [read, written, job] =
            [after[0] - before[0], after[1] - before[1], job_bytes as u64].map(|bytes| bytes as f64 / 1e6);
        let (memory, limit) = (peak_megabytes(&mut self.broker), self.limit_megabytes);
        println!(
            "| {name} | {time:.1?} | {memory} of {limit} MB | {read:.1} MB | {written:.1} MB | {job:.1} MB | {ping:.0?} |"
        );
    }
}

fn padded(topic: &str, size: usize) -> Publish {
    Publish::new(topic, QoS::AtLeastOnce, vec![b'.'; size])
}

/// A persistent session with these filters at QoS 1.
fn subscriber(broker: &Broker, id: &str, filters: impl IntoIterator<Item = impl Into<String>>) -> Wire {
    let (mut wire, _) = Wire::connect(broker.client(id).persistent());
    let filters = filters.into_iter().map(|filter| SubscribeFilter::new(filter.into(), QoS::AtLeastOnce));
    wire.send(Packet::Subscribe(Subscribe { pkid: 1, ..Subscribe::new_many(filters) }));
    assert!(matches!(wire.next(), Some(Packet::SubAck(_))));
    wire
}

/// Leaves the sessions `away0` and on. Many at a time share their syncs.
fn leave_sessions(broker: &Broker, count: usize, filter: &str) {
    const THREADS: usize = 50;
    thread::scope(|scope| {
        for first in 0..THREADS {
            let ids = (first..count).step_by(THREADS).map(|number| format!("away{number}"));
            scope.spawn(move || ids.for_each(|id| drop(subscriber(broker, &id, [filter]))));
        }
    });
}

fn receive(wire: &mut Wire, mut count: usize) {
    while count > 0 {
        if let Packet::Publish(message) = wire.next().expect("a message is missing") {
            count -= 1;
            if message.qos != QoS::AtMostOnce {
                wire.send(Packet::PubAck(PubAck::new(message.pkid)));
            }
        }
    }
    wire.flush().unwrap();
}
