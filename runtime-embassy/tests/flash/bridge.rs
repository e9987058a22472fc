//! The whole broker on the flash store, with a bridge whose queue fills the flash.

use std::time::Duration;

use hikyaku_core::codec::{Frame, Packet, Version};
use hikyaku_core::config::{Address, Bridge, Limits};
use hikyaku_core::store::suite::Subject;
use hikyaku_core::{Action, Broker, Config, ConnectionId, Input, Instant, Peer, Recovery};

use crate::Rig;
use crate::chip::Chip;

struct Edge {
    rig: Rig<4>,
    broker: Broker,
    now: Instant,
    link: Option<ConnectionId>,
}

impl Edge {
    fn start(chip: &Chip<4>) -> Self {
        let hub = Bridge {
            addresses: vec![Address { host: "hub".into(), port: 1883 }],
            rules: vec!["t out 1".parse().unwrap()],
            protocol_version: Some(Version::V311),
            max_queued_bytes: Some(1 << 30),
            ..Bridge::new("hub", "edge")
        };
        let config =
            Config { limits: Limits::small(), bridges: vec![hub], sys_interval: None, ..Config::default() };
        let mut rig = Rig::open(chip);
        let now = rig.store.time() + Duration::from_secs(1);
        let mut recovery = Recovery::new(config, 7, now, rig.store.health());
        let queues = chip.run(rig.store.recover(&mut |key, value| recovery.record(key, value).unwrap()));
        queues.unwrap().into_iter().for_each(|queue| recovery.queue(queue));
        Self { rig, broker: recovery.finish(), now, link: None }
    }

    /// Feeds an input, and lets the store do all that follows from it.
    fn feed(&mut self, input: Input<'_>) {
        self.broker.handle(self.now, input);
        self.now = self.now + Duration::from_millis(1);
        self.broker.handle(self.now, Input::Tick);
        while let Some(action) = self.broker.next_action() {
            match action {
                Action::Store(batch) => Subject::store(&mut self.rig, batch),
                Action::Load(load) => Subject::load(&mut self.rig, load),
                Action::Dial { connection, .. } => self.link = Some(connection),
                _ => {}
            }
            assert_eq!(self.rig.work(), Some(Ok(())));
            self.rig.reports.drain(..).for_each(|input| self.broker.handle(self.now, input));
        }
    }

    /// Sends bytes, and gives the answer.
    fn say(&mut self, id: ConnectionId, bytes: &[u8]) -> Vec<u8> {
        self.feed(Input::Received(id, bytes));
        let mut answer = Vec::new();
        while let len @ 1.. = self.broker.output(id).len() {
            answer.extend_from_slice(self.broker.output(id));
            self.broker.sent(id, len);
        }
        answer
    }

    /// A client connects with a will of 100 bytes for the bridge, and goes.
    fn leave_a_will(&mut self) {
        let id = self.broker.accept(self.now, Peer::default()).unwrap();
        let connect = [b"\x10\x76\0\x04MQTT\x04\x0E\0\0\0\x01w\0\x01t\0\x64", &[b'w'; 100][..]].concat();
        assert_eq!(self.say(id, &connect), b"\x20\x02\0\0");
        self.feed(Input::Closed(id, None));
    }

    /// Plays the hub until the bridge has no more to send. Gives the payloads on `t`.
    fn drain(&mut self) -> Vec<Vec<u8>> {
        self.feed(Input::Tick);
        let (link, mut reply, mut payloads) = (self.link.unwrap(), b"\x20\x02\0\0".to_vec(), Vec::new());
        self.feed(Input::Dialled(link));
        while !reply.is_empty() {
            let bytes = self.say(link, &std::mem::take(&mut reply));
            let mut rest = &bytes[..];
            while let Some(frame) = Frame::peek(rest).unwrap() {
                let packet = Packet::decode(frame, rest.split_off(..frame.len()).unwrap(), Version::V311);
                if let Ok(Packet::Publish(publish)) = packet {
                    reply.extend([[0x40, 2], publish.packet_id.to_be_bytes()].concat());
                    payloads.extend((publish.topic == b"t").then(|| publish.payload.to_vec()));
                }
            }
        }
        payloads
    }
}

#[test]
fn wills_cannot_use_up_the_room_that_draining_needs() {
    let chip = Chip::new(400, 1);
    let (mut edge, mut acknowledged) = (Edge::start(&chip), 0u16);
    let sensor = edge.broker.accept(edge.now, Peer::default()).unwrap();
    edge.say(sensor, b"\x10\x0D\0\x04MQTT\x04\x02\0\0\0\x01s");
    while !edge.say(sensor, &[b"\x32\x07\0\x01t\0\x01", &acknowledged.to_be_bytes()[..]].concat()).is_empty()
    {
        acknowledged += 1;
    }
    assert!(!edge.rig.store.health().writable);
    for _ in 0..5 {
        (0..100).for_each(|_| edge.leave_a_will());
        edge = Edge::start(&chip);
    }

    let readings = edge.drain().into_iter().filter(|payload| payload.len() == 2);
    assert!(readings.eq((0..acknowledged).map(u16::to_be_bytes)));
    assert!(edge.rig.store.health().writable);
}
