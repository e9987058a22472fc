//! The core's own cost per message, with no socket or disk: `cargo bench -p hikyaku-core --bench core`.

mod rig;

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use hikyaku_core::codec::{QoS, Version};

use crate::rig::{BURST, Bench, TOPIC, encode, packets, publish};

impl Bench {
    /// Measures a burst that reaches `copies` subscribers.
    fn measure(
        mut self,
        criterion: &mut Criterion,
        (group, case): (&str, BenchmarkId),
        qos: QoS,
        copies: u64,
    ) {
        let (publisher, burst) = (self.connect(false), encode((1..=BURST).map(|id| publish(qos, id))));
        let deliveries = u64::from(BURST) * copies;
        let mut group = criterion.benchmark_group(group);
        group.throughput(Throughput::Elements(deliveries));
        group.bench_function(case, |bencher| {
            bencher.iter(|| assert_eq!(self.feed(publisher, &burst), deliveries))
        });
    }
}

fn codec(criterion: &mut Criterion) {
    let mut bytes = encode((1..=BURST).map(|id| publish(QoS::AtLeastOnce, id)));
    let mut group = criterion.benchmark_group("codec");
    group.throughput(Throughput::Elements(BURST.into()));
    group.bench_function("decode", |bencher| {
        bencher.iter(|| packets(black_box(&bytes)).map(black_box).count())
    });
    group.bench_function("encode", |bencher| {
        bencher.iter(|| {
            bytes.clear();
            (1..=BURST)
                .for_each(|id| black_box(publish(QoS::AtLeastOnce, id)).encode(Version::V5, &mut bytes));
        });
    });
}

fn publishing(criterion: &mut Criterion) {
    for qos in [QoS::AtMostOnce, QoS::AtLeastOnce, QoS::ExactlyOnce] {
        for (session, is_persistent) in [("clean", false), ("persistent", true)] {
            let case = BenchmarkId::new(session, format!("qos{}", qos as u8));
            Bench::with_subscribers(1, TOPIC, is_persistent).measure(criterion, ("publish", case), qos, 1);
        }
    }
    let case = BenchmarkId::new("fan-out", 500);
    Bench::with_subscribers(500, "site/+/device/+/reading", false).measure(
        criterion,
        ("publish", case),
        QoS::AtMostOnce,
        500,
    );
}

fn matching(criterion: &mut Criterion) {
    for idle in [1_000, 100_000] {
        let mut bench = Bench::with_subscribers(1, TOPIC, false);
        let client = bench.connect(false);
        (0..idle).for_each(|n| bench.subscribe(client, &format!("site/+/device/{}/other{n}/#", n % 50)));
        bench.measure(criterion, ("matching", BenchmarkId::new("idle-filters", idle)), QoS::AtMostOnce, 1);
    }
}

fn groups(criterion: &mut Criterion) {
    for members in [10, 1_000, 10_000] {
        let case = BenchmarkId::new("members", members);
        Bench::with_subscribers(members, "$share/workers/site/#", false).measure(
            criterion,
            ("group", case),
            QoS::AtLeastOnce,
            1,
        );
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    [codec, publishing, matching, groups].iter().for_each(|bench| bench(&mut criterion));
    criterion.final_summary();
}
