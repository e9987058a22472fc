//! The core's own cost per message, with no socket or disk: `cargo bench -p hikyaku-core`.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use hikyaku_core::codec::{
    Ack, AckKind, Connect, Filters, Frame, Packet, Properties, Publish, QoS, Reason, SubscriptionOptions,
    Version, property,
};
use hikyaku_core::log::Levels;
use hikyaku_core::store::Health;
use hikyaku_core::{Action, Broker, Config, ConnectionId, Input, Instant, Peer, Recovery};

/// Messages in one read.
const BURST: u16 = 100;
const TOPIC: &str = "site/7/device/42/reading";
const NOW: Instant = Instant::from_millis(0);

fn encode<'a>(packets: impl IntoIterator<Item = Packet<'a>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    packets.into_iter().for_each(|packet| packet.encode(Version::V5, &mut bytes));
    bytes
}

fn publish(qos: QoS, packet_id: u16) -> Packet<'static> {
    Packet::Publish(Publish {
        topic: TOPIC.as_bytes(),
        payload: &[b'x'; 64],
        qos,
        packet_id,
        ..Publish::default()
    })
}

fn packets(mut bytes: &[u8]) -> impl Iterator<Item = Packet<'_>> {
    std::iter::from_fn(move || {
        let frame = Frame::peek(bytes).unwrap()?;
        Some(Packet::decode(frame, bytes.split_off(..frame.len())?, Version::V5).unwrap())
    })
}

/// A broker whose clients answer at once, and whose store is safe at once.
struct Bench {
    broker: Broker,
    clients: usize,
    replies: Vec<u8>,
}

impl Bench {
    fn new() -> Self {
        let mut config = Config { log_types: Levels::NONE, sys_interval: None, ..Config::default() };
        config.limits.max_inflight_messages = BURST;
        config.limits.max_subscriptions = usize::MAX;
        let broker = Recovery::new(config, 1, NOW, Health { room: 1 << 40, writable: true }).finish();
        Self { broker, clients: 0, replies: Vec::new() }
    }

    fn connect(&mut self, is_persistent: bool) -> ConnectionId {
        let (client, mut properties) = (self.broker.accept(NOW, Peer::default()).unwrap(), Vec::new());
        property::put_number(&mut properties, property::SESSION_EXPIRY, is_persistent.into());
        self.clients += 1;
        let connect = Connect {
            version: Version::V5,
            bridge: false,
            clean: true,
            keep_alive: 0,
            properties: Properties(&properties),
            client_id: &format!("client-{}", self.clients),
            will: None,
            username: None,
            password: None,
        };
        self.feed(client, &encode([Packet::Connect(connect)]));
        client
    }

    fn subscribe(&mut self, client: ConnectionId, filter: &str) {
        let mut list = Vec::new();
        Filters::put(
            &mut list,
            filter,
            Some(SubscriptionOptions { qos: QoS::ExactlyOnce, ..Default::default() }),
        );
        self.feed(client, &encode([Packet::Subscribe(1, Properties::default(), Filters(&list))]));
    }

    /// Runs until the broker is quiet. Returns how many messages it sent.
    fn feed(&mut self, client: ConnectionId, bytes: &[u8]) -> u64 {
        self.broker.handle(NOW, Input::Received(client, bytes));
        let mut delivered = 0;
        while let Some(action) = self.broker.next_action() {
            match action {
                Action::Send(client) => delivered += self.answer(client),
                Action::Store(batch) => self.broker.handle(NOW, Input::Stored(batch.number)),
                other => panic!("unexpected {other:?}"),
            }
        }
        delivered
    }

    fn answer(&mut self, client: ConnectionId) -> u64 {
        let (output, mut delivered) = (self.broker.output(client), 0);
        self.replies.clear();
        for packet in packets(output) {
            delivered += u64::from(matches!(packet, Packet::Publish(_)));
            let (kind, packet_id) = match packet {
                Packet::Publish(Publish { qos: QoS::AtLeastOnce, packet_id, .. }) => {
                    (AckKind::PubAck, packet_id)
                }
                Packet::Publish(Publish { qos: QoS::ExactlyOnce, packet_id, .. }) => {
                    (AckKind::PubRec, packet_id)
                }
                Packet::Ack(Ack { kind: AckKind::PubRec, packet_id, .. }) => (AckKind::PubRel, packet_id),
                Packet::Ack(Ack { kind: AckKind::PubRel, packet_id, .. }) => (AckKind::PubComp, packet_id),
                _ => continue,
            };
            Packet::Ack(Ack { kind, packet_id, reason: Reason::SUCCESS })
                .encode(Version::V5, &mut self.replies);
        }
        self.broker.sent(client, output.len());
        self.broker.handle(NOW, Input::Received(client, &self.replies));
        delivered
    }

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

    fn with_subscribers(count: u64, filter: &str, is_persistent: bool) -> Self {
        let mut bench = Self::new();
        for _ in 0..count {
            let client = bench.connect(is_persistent);
            bench.subscribe(client, filter);
        }
        bench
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
