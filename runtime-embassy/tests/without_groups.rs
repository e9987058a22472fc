//! The core as it is built without `groups`: `cargo test -p hikyaku-embassy --no-default-features`.

#![cfg(not(feature = "groups"))]

use hikyaku_core::config::{Address, Bridge};
use hikyaku_core::store::suite::{encode, load_all, push};
use hikyaku_core::store::{Health, MemoryStore};
use hikyaku_core::{Action, Broker, Config, ConnectionId, Input, Instant, Peer, Recovery};

const NOW: Instant = Instant::from_millis(0);

struct Rig {
    broker: Broker,
    store: MemoryStore,
    link: Option<ConnectionId>,
    log: String,
}

impl Rig {
    fn start(store: MemoryStore) -> Self {
        let addresses = vec![Address { host: "hub".into(), port: 1883 }];
        let hub = Bridge { addresses, rules: vec!["t out 1".parse().unwrap()], ..Bridge::new("hub", "edge") };
        let config = Config { bridges: vec![hub], ..Config::default() };
        let mut recovery = Recovery::new(config, 7, NOW, Health { room: 1 << 20, writable: true });
        store.records().try_for_each(|(key, value)| recovery.record(key, value)).unwrap();
        store.queues().for_each(|queue| recovery.queue(queue));
        let mut rig = Self { broker: recovery.finish(), store, link: None, log: String::new() };
        rig.feed(Input::Tick);
        rig
    }

    fn feed(&mut self, input: Input<'_>) {
        self.broker.handle(NOW, input);
        while let Some(action) = self.broker.next_action() {
            match action {
                Action::Dial { connection, .. } => self.link = Some(connection),
                Action::Store(batch) => {
                    self.store.apply(&batch.changes).unwrap();
                    self.broker.handle(NOW, Input::Stored(batch.number));
                }
                Action::Load(load) => self.broker.handle(NOW, Input::Loaded(self.store.load(&load))),
                Action::Log(_, line) => self.log += &line,
                _ => {}
            }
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

    /// Connects a client of MQTT 5 whose session lasts for ever. Gives all that it is sent at once.
    fn connect(&mut self, client_id: &[u8; 5]) -> (ConnectionId, Vec<u8>) {
        let id = self.broker.accept(NOW, Peer::default()).unwrap();
        (
            id,
            self.say(
                id,
                &[b"\x10\x17\0\x04MQTT\x05\0\0\0\x05\x11\xFF\xFF\xFF\xFF\0\x05", &client_id[..]].concat(),
            ),
        )
    }
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

#[test]
fn a_client_is_told_that_there_are_no_shared_subscriptions() {
    let mut rig = Rig::start(MemoryStore::default());
    let (id, connack) = rig.connect(b"meter");
    assert!(contains(&connack, b"\x2A\0"));
    assert_eq!(rig.say(id, b"\x82\x10\0\x01\0\0\x0A$share/g/t\x01"), b"\x90\x04\0\x01\0\x9E");
}

#[test]
fn a_dead_letter_is_logged_and_kept_for_the_client_named_dead() {
    let mut rig = Rig::start(MemoryStore::default());
    let (id, _) = rig.connect(b"meter");
    assert_eq!(rig.say(id, &[b"\x32\x7E\0\x01t\0\x01\0", &[b'x'; 120][..]].concat())[0], 0x40);
    rig.feed(Input::Closed(id, None));

    // The hub takes packets of at most 100 bytes.
    let link = rig.link.unwrap();
    rig.feed(Input::Dialled(link));
    rig.say(link, b"\x20\x08\0\0\x05\x27\0\0\0\x64");
    rig.broker.handle(Instant::from_millis(600), Input::Tick);
    rig.feed(Input::Tick);
    assert!(rig.log.contains("A message on 't' for bridge hub is given up: too large."), "{}", rig.log);

    let (_, sent) = Rig::start(rig.store).connect(b"$dead");
    assert!(contains(&sent, b"$dead/$bridge/hub/t") && contains(&sent, &[b'x'; 120]));
}

#[test]
fn messages_that_need_a_group_stay_in_the_store() {
    let mut store = MemoryStore::default();
    store.apply(&encode([push(1, 0, b"job"), push(1, 1, b"job")])).unwrap();
    let mut rig = Rig::start(store.clone());
    rig.connect(b"meter");
    assert!(rig.log.contains("2 stored messages are kept for a build that has groups."), "{}", rig.log);
    assert_eq!(rig.store.load(&load_all(1)), store.load(&load_all(1)));
}
