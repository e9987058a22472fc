//! A broker to measure.

use hikyaku_core::codec::{
    Ack, AckKind, Connect, Filters, Frame, Packet, Properties, Publish, QoS, Reason, SubscriptionOptions,
    Version, property,
};
use hikyaku_core::log::Levels;
use hikyaku_core::store::Health;
use hikyaku_core::{Action, Broker, Config, ConnectionId, Input, Instant, Peer, Recovery};

/// Messages in one read.
pub const BURST: u16 = 100;
pub const TOPIC: &str = "site/7/device/42/reading";
pub const NOW: Instant = Instant::from_millis(0);

pub fn encode<'a>(packets: impl IntoIterator<Item = Packet<'a>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    packets.into_iter().for_each(|packet| packet.encode(Version::V5, &mut bytes));
    bytes
}

pub fn publish(qos: QoS, packet_id: u16) -> Packet<'static> {
    Packet::Publish(Publish {
        topic: TOPIC.as_bytes(),
        payload: &[b'x'; 64],
        qos,
        packet_id,
        ..Publish::default()
    })
}

pub fn packets(mut bytes: &[u8]) -> impl Iterator<Item = Packet<'_>> {
    std::iter::from_fn(move || {
        let frame = Frame::peek(bytes).unwrap()?;
        Some(Packet::decode(frame, bytes.split_off(..frame.len())?, Version::V5).unwrap())
    })
}

/// A broker whose clients answer at once, and whose store is safe at once.
pub struct Bench {
    pub broker: Broker,
    clients: usize,
    replies: Vec<u8>,
}

impl Bench {
    pub fn new() -> Self {
        let mut config = Config { log_types: Levels::NONE, sys_interval: None, ..Config::default() };
        config.limits.max_inflight_messages = BURST;
        config.limits.max_subscriptions = usize::MAX;
        config.limits.memory_limit = usize::MAX;
        let broker = Recovery::new(config, 1, NOW, Health { room: 1 << 40, writable: true }).finish();
        Self { broker, clients: 0, replies: Vec::new() }
    }

    pub fn connect(&mut self, is_persistent: bool) -> ConnectionId {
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

    pub fn subscribe(&mut self, client: ConnectionId, filter: &str) {
        let mut list = Vec::new();
        Filters::put(
            &mut list,
            filter,
            Some(SubscriptionOptions { qos: QoS::ExactlyOnce, ..Default::default() }),
        );
        self.feed(client, &encode([Packet::Subscribe(1, Properties::default(), Filters(&list))]));
    }

    /// Runs until the broker is quiet. Returns how many messages it sent.
    pub fn feed(&mut self, client: ConnectionId, bytes: &[u8]) -> u64 {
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

    pub fn with_subscribers(count: u64, filter: &str, is_persistent: bool) -> Self {
        let mut bench = Self::new();
        for _ in 0..count {
            let client = bench.connect(is_persistent);
            bench.subscribe(client, filter);
        }
        bench
    }
}
