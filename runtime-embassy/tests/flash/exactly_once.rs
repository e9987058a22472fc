//! The whole broker on the flash store, between a publisher and a subscriber at QoS 2, with a power cut at every write
//! and erase.

use std::collections::BTreeSet;
use std::time::Duration;

use hikyaku_core::codec::{
    Ack, AckKind, Connect, Filters, Frame, Packet, Properties, Publish, QoS, Reason, SubscriptionOptions,
    Version,
};
use hikyaku_core::config::Limits;
use hikyaku_core::store::suite::Subject;
use hikyaku_core::{Action, Broker, Config, ConnectionId, Input, Instant, Peer, Recovery};

use crate::Rig;
use crate::chip::Chip;

const MESSAGES: u16 = 100;
/// The subscriber stays away until this many are published, so that some are loaded from the flash.
const BACKLOG: u16 = 15;

/// What the two clients remember while the broker is down.
#[derive(Default)]
struct Clients {
    is_subscribed: bool,
    /// How many messages the publisher has completed, and whether it has the next one's PUBREC.
    completed: u16,
    has_pubrec: bool,
    /// The packet identifiers for which the subscriber waits for PUBREL.
    unreleased: BTreeSet<u16>,
    received: Vec<u16>,
}

fn ack(kind: AckKind, packet_id: u16) -> Packet<'static> {
    Packet::Ack(Ack { kind, packet_id, reason: Reason::SUCCESS })
}

/// The broker, from one start to the next power cut.
struct Run<const WORD: usize> {
    rig: Rig<WORD>,
    broker: Broker,
    now: Instant,
}

impl<const WORD: usize> Run<WORD> {
    fn start(chip: &Chip<WORD>) -> Self {
        let (mut rig, config) = (Rig::open(chip), Config { limits: Limits::small(), ..Config::default() });
        let now = rig.store.time() + Duration::from_secs(1);
        let mut recovery = Recovery::new(config, 7, now, rig.store.health());
        let queues = chip.run(rig.store.recover(&mut |key, value| recovery.record(key, value).unwrap()));
        queues.unwrap().into_iter().for_each(|queue| recovery.queue(queue));
        Self { rig, broker: recovery.finish(), now }
    }

    fn send(&mut self, id: ConnectionId, packet: Packet<'_>) {
        let mut bytes = Vec::new();
        packet.encode(Version::V311, &mut bytes);
        self.broker.handle(self.now, Input::Received(id, &bytes));
    }

    fn connect(&mut self, client_id: &str) -> ConnectionId {
        let id = self.broker.accept(self.now, Peer::default()).unwrap();
        let (version, properties, will, username, password) =
            (Version::V311, Properties::default(), None, None, None);
        let connect = Connect {
            version,
            bridge: false,
            clean: false,
            keep_alive: 0,
            properties,
            client_id,
            will,
            username,
            password,
        };
        self.send(id, Packet::Connect(connect));
        id
    }

    /// Lets the store do what the broker asks. `None` means that the power has failed.
    fn store(&mut self) -> Option<()> {
        self.now = self.now + Duration::from_millis(100);
        self.broker.handle(self.now, Input::Tick);
        while let Some(action) = self.broker.next_action() {
            match action {
                Action::Store(batch) => Subject::store(&mut self.rig, batch),
                Action::Load(load) => Subject::load(&mut self.rig, load),
                Action::Close(_) => panic!("the broker has closed a connection"),
                _ => {}
            }
        }
        self.rig.work()?.unwrap();
        self.rig.reports.drain(..).for_each(|input| self.broker.handle(self.now, input));
        Some(())
    }

    fn read(&mut self, id: ConnectionId, mut visit: impl FnMut(&mut Self, Packet<'_>)) {
        let mut bytes = Vec::new();
        while let output @ [_, ..] = self.broker.output(id) {
            let len = output.len();
            bytes.extend_from_slice(output);
            self.broker.sent(id, len);
        }
        let mut rest = &bytes[..];
        while let Some(frame) = Frame::peek(rest).unwrap() {
            visit(
                self,
                Packet::decode(frame, rest.split_off(..frame.len()).unwrap(), Version::V311).unwrap(),
            );
        }
    }

    /// Sends what the publisher owes next. It uses only three packet identifiers.
    fn publish(&mut self, id: ConnectionId, clients: &Clients) {
        let (packet_id, payload) = (clients.completed % 3 + 1, &clients.completed.to_le_bytes());
        if clients.has_pubrec {
            self.send(id, ack(AckKind::PubRel, packet_id));
        } else if clients.completed < MESSAGES {
            let publish =
                Publish { topic: b"t", payload, qos: QoS::ExactlyOnce, packet_id, ..Publish::default() };
            self.send(id, Packet::Publish(publish));
        }
    }

    /// Goes on until the power fails, or long after all is done.
    fn converse(&mut self, clients: &mut Clients) -> Option<()> {
        if !clients.is_subscribed {
            let (id, mut filters) = (self.connect("subscriber"), Vec::new());
            Filters::put(
                &mut filters,
                "t",
                Some(SubscriptionOptions { qos: QoS::ExactlyOnce, ..Default::default() }),
            );
            self.send(id, Packet::Subscribe(1, Properties::default(), Filters(&filters)));
            while !clients.is_subscribed {
                self.store()?;
                self.read(id, |_, packet| clients.is_subscribed |= packet == Packet::SubAck(1, &[2]));
            }
            self.broker.handle(self.now, Input::Closed(id, None));
        }
        let (publisher, mut subscriber) = (self.connect("publisher"), None);
        self.publish(publisher, clients);
        for _ in 0..4 * MESSAGES {
            self.store()?;
            self.read(publisher, |run, packet| {
                if let Packet::Ack(Ack { kind, .. }) = packet {
                    clients.has_pubrec = kind == AckKind::PubRec;
                    clients.completed += u16::from(kind == AckKind::PubComp);
                    run.publish(publisher, clients);
                }
            });
            if clients.completed >= BACKLOG {
                let id = *subscriber.get_or_insert_with(|| self.connect("subscriber"));
                self.read(id, |run, packet| match packet {
                    Packet::Publish(Publish { packet_id, payload, .. }) => {
                        if clients.unreleased.insert(packet_id) {
                            clients.received.push(u16::from_le_bytes(payload.try_into().unwrap()));
                        }
                        run.send(id, ack(AckKind::PubRec, packet_id));
                    }
                    Packet::Ack(Ack { packet_id, .. }) => {
                        clients.unreleased.remove(&packet_id);
                        run.send(id, ack(AckKind::PubComp, packet_id));
                    }
                    _ => {}
                });
            }
        }
        Some(())
    }
}

fn cuts<const WORD: usize>() {
    for operation in 0.. {
        let (chip, mut clients) = (Chip::<WORD>::new(30, operation), Clients::default());
        chip.state().cut_at = Some(operation);
        let was_cut = Run::start(&chip).converse(&mut clients).is_none();
        chip.state().cut_at = None;
        Run::start(&chip).converse(&mut clients).unwrap();
        assert_eq!(clients.received, Vec::from_iter(0..MESSAGES), "after a cut at operation {operation}");
        if !was_cut {
            return assert!(chip.state().erases[0] > 1, "the log never came back to the first half");
        }
    }
}

#[test]
fn with_words_of_1_byte() {
    cuts::<1>();
}

#[test]
fn with_words_of_4_bytes() {
    cuts::<4>();
}

#[test]
fn with_words_of_16_bytes() {
    cuts::<16>();
}
