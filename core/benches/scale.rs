//! Whether the cost of an item stays level as their number grows: `cargo bench -p hikyaku-core --bench scale`.

mod rig;

use std::time::Instant;

use hikyaku_core::Input;
use hikyaku_core::codec::{Packet, Publish, QoS};

use crate::rig::{BURST, Bench, NOW, TOPIC, encode, publish};

/// Adds `count` items, and then times messages that pass by them.
fn measure(name: &str, count: u32, mut bench: Bench, mut add: impl FnMut(&mut Bench, u32)) {
    let publisher = bench.connect(false);
    let (before, started) = (bench.broker.memory_used(), Instant::now());
    (0..count).for_each(|n| add(&mut bench, n));
    let (adding, bytes) = (started.elapsed() / count, (bench.broker.memory_used() - before) / count as usize);
    let (burst, started) = (encode((1..=BURST).map(|id| publish(QoS::AtLeastOnce, id))), Instant::now());
    let delivered: u64 = (0..2000).map(|_| bench.feed(publisher, &burst)).sum();
    let passing = started.elapsed() / delivered as u32;
    println!("{count:>9} {name:<17} {adding:>8.1?} and {bytes:>4} bytes each; a message takes {passing:.1?}");
}

fn main() {
    let with_reader = || Bench::with_subscribers(1, TOPIC, false);
    for count in [100_000, 1_000_000] {
        let mut bench = with_reader();
        let client = bench.connect(false);
        measure("subscriptions", count, bench, |bench, n| {
            bench.subscribe(client, &format!("site/+/device/{n}/other"))
        });

        let mut bench = with_reader();
        let client = bench.connect(false);
        measure("retained topics", count, bench, |bench, n| {
            let topic = format!("site/{}/device/{n}/state", n % 10);
            let retained =
                Publish { topic: topic.as_bytes(), payload: &[b'x'; 64], retain: true, ..Publish::default() };
            bench.feed(client, &encode([Packet::Publish(retained)]));
        });

        measure("offline sessions", count, with_reader(), |bench, n| {
            let client = bench.connect(true);
            bench.subscribe(client, &format!("commands/{n}"));
            bench.broker.handle(NOW, Input::Closed(client, None));
        });

        measure("members", count / 100, Bench::new(), |bench, _| {
            let client = bench.connect(false);
            bench.subscribe(client, "$share/workers/site/#");
        });
    }
}
