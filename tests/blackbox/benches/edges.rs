//! What a hub spends on each edge and each message. One process with a bridge for each plays all the edges.
//!
//! Run it on Linux with `cargo bench -p hikyaku-blackbox --bench edges`. `EDGES` sets their number, and `HIKYAKU`
//! names another binary. The hub has its default, synced store, and a declared group with one worker.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use hikyaku_blackbox::{Broker, Client, Message, Program, Signal, Version, eventually};

const FILTER: &str = "sites/#";
/// Messages that each edge sends in a phase, and how many in a second.
const STEADY: [(usize, usize); 2] = [(10, 1), (50, 10)];
const BACKLOG: usize = 100;

fn main() {
    let edges = env::var("EDGES").map_or(1000, |count| count.parse().expect("EDGES is a number"));
    let program =
        Program(env::var("HIKYAKU").map_or(env!("CARGO_BIN_EXE_blackbox-hikyaku"), |path| path.leak()));
    let mut hub = program.start(&format!("share_group ingest {FILTER}\nmax_inflight_messages 1000"));
    let empty = memory(&mut hub, "VmRSS");
    let block = |edge| {
        let port = hub.port();
        format!(
            "connection e{edge}\naddress 127.0.0.1:{port}\nrestart_timeout 1\ntopic {edge}/# out 1 \"\" sites/\n"
        )
    };
    let site = program
        .start(&format!("persistence false\nsys_interval 0\n{}", String::from_iter((0..edges).map(block))));
    eventually("every bridge", || site.log().matches("is connected to").count() >= edges);
    println!("{edges} edges connected: {empty} KiB resident before, {} KiB after", memory(&mut hub, "VmRSS"));

    let mut sensors = site.client("sensors").connect();
    for (each, rate) in STEADY {
        let (worker, before) = (worker(&hub), processor_time(&mut hub));
        let (count, start) = (each * edges, Instant::now());
        thread::scope(|scope| {
            scope.spawn(|| {
                publish(&mut sensors, edges, count, Duration::from_secs(1) / (rate * edges) as u32)
            });
            receive(worker, count);
        });
        report(&format!("{rate} a second from each"), count, start, processor_time(&mut hub) - before);
    }

    assert!(hub.stop(Signal::TERM).success());
    publish(&mut sensors, edges, BACKLOG * edges, Duration::ZERO);
    let start = Instant::now();
    hub.start();
    receive(worker(&hub), BACKLOG * edges);
    report(
        &format!("a restart, with {BACKLOG} waiting at each"),
        BACKLOG * edges,
        start,
        processor_time(&mut hub),
    );
    println!("at most {} KiB resident since the restart", memory(&mut hub, "VmHWM"));
}

fn worker(hub: &Broker) -> Client {
    let mut worker = hub.client("worker").connect();
    worker.subscribe(&format!("$share/ingest/{FILTER}"), 1);
    worker
}

/// Numbered messages of 100 bytes at QoS 1, to each edge in turn. What arrives is checked, not what is acknowledged.
fn publish(sensors: &mut Client, edges: usize, count: usize, gap: Duration) {
    let start = Instant::now();
    for number in 0..count {
        thread::sleep((gap * number as u32).saturating_sub(start.elapsed()));
        let message = Message::new(&format!("{}/t", number % edges), format!("{count:50}{number:50}"), 1);
        sensors.write(&Message { id: (number % 65_535) as u16 + 1, ..message }.encode(Version::V5)).unwrap();
    }
}

/// Goes on until none is missing. A phase's messages carry its count, so a repeat from the last is passed over.
fn receive(mut worker: Client, count: usize) {
    let (mut is_missing, mut left) = (vec![true; count], count);
    while left > 0 {
        let message = worker.receive();
        let (phase, number) = message.text().split_at(50);
        if phase.trim().parse() == Ok(count) {
            left -= usize::from(std::mem::take(&mut is_missing[number.trim().parse::<usize>().unwrap()]));
        }
    }
    worker.disconnect();
}

fn report(phase: &str, count: usize, start: Instant, processor: Duration) {
    let (elapsed, each) = (start.elapsed(), processor / count as u32);
    println!(
        "{phase}: {count} messages in {elapsed:.1?}; the hub used {processor:.2?} of CPU, {each:.1?} each"
    );
}

/// Of all its threads, in user mode and in the kernel.
fn processor_time(broker: &mut Broker) -> Duration {
    let threads = fs::read_dir(format!("/proc/{}/task", broker.process().id())).unwrap();
    let figures = threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap());
    figures.map(|line| Duration::from_nanos(line.split(' ').next().unwrap().parse().unwrap())).sum()
}

/// In KiB.
fn memory(broker: &mut Broker, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", broker.process().id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
