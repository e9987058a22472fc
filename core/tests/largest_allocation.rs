//! Whatever clients send, the core asks for no block that is larger than `Limits::largest_allocation`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use hikyaku_core::codec::{Connect, Filters, Packet, Properties, Publish, QoS, SubscriptionOptions, Version};
use hikyaku_core::config::{Address, Bridge, Limits};
use hikyaku_core::store::{Health, MemoryStore};
use hikyaku_core::{Action, Broker, Config, ConnectionId, Input, Instant, Peer, Recovery};

thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

struct Measuring;

// SAFETY: both calls go straight to the system allocator. The default `realloc` goes through `alloc`.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Measuring {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Measuring = Measuring;

const NOW: Instant = Instant::from_millis(0);

/// A broker whose peers read all that it sends, unless they are deaf, and acknowledge nothing.
struct Rig {
    broker: Broker,
    store: MemoryStore,
    link: Option<ConnectionId>,
    is_deaf: bool,
}

impl Rig {
    fn new(limits: Limits, has_store: bool) -> Self {
        let addresses = vec![Address { host: "hub".into(), port: 1883 }];
        let hub = Bridge { addresses, rules: vec!["b out 2".parse().unwrap()], ..Bridge::new("hub", "edge") };
        let config = Config { limits, bridges: vec![hub], sys_interval: None, ..Config::default() };
        let broker = match has_store {
            true => Recovery::new(config, 7, NOW, Health { room: 1 << 20, writable: true }).finish(),
            false => Broker::new(config, 7, NOW),
        };
        let mut rig = Self { broker, store: MemoryStore::default(), link: None, is_deaf: false };
        rig.feed(Input::Tick);
        rig
    }

    fn feed(&mut self, input: Input<'_>) {
        self.broker.handle(NOW, input);
        while let Some(action) = self.broker.next_action() {
            match action {
                Action::Dial { connection, .. } => self.link = Some(connection),
                Action::Send(id) if !self.is_deaf => {
                    while let len @ 1.. = self.broker.output(id).len() {
                        self.broker.sent(id, len);
                    }
                }
                Action::Store(batch) => {
                    self.store.apply(&batch.changes).unwrap();
                    self.broker.handle(NOW, Input::Stored(batch.number));
                }
                Action::Load(load) => self.broker.handle(NOW, Input::Loaded(self.store.load(&load))),
                _ => {}
            }
        }
        if self.broker.deadline() == Some(NOW) {
            self.feed(Input::Tick);
        }
    }

    /// Feeds packets in reads of about a kilobyte, as a microcontroller's socket gives them.
    fn send<'a>(&mut self, id: ConnectionId, packets: impl IntoIterator<Item = Packet<'a>>) {
        let mut bytes = Vec::new();
        for packet in packets {
            packet.encode(Version::V311, &mut bytes);
            if bytes.len() >= 1024 {
                bytes.chunks(1024).for_each(|read| self.feed(Input::Received(id, read)));
                bytes.clear();
            }
        }
        self.feed(Input::Received(id, &bytes));
    }

    fn connect(&mut self, client_id: &str) -> Option<ConnectionId> {
        let id = self.broker.accept(NOW, Peer::default())?;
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
        self.send(id, [Packet::Connect(connect)]);
        Some(id)
    }

    fn subscribe(&mut self, id: ConnectionId, filter: &str) {
        let mut filters = Vec::new();
        Filters::put(
            &mut filters,
            filter,
            Some(SubscriptionOptions { qos: QoS::ExactlyOnce, ..Default::default() }),
        );
        self.send(id, [Packet::Subscribe(1, Properties::default(), Filters(&filters))]);
    }

    /// Connects this many clients, each with the filters that `filter` gives for its numbers.
    fn subscribers(
        &mut self,
        count: usize,
        filters: usize,
        filter: fn(usize) -> String,
    ) -> Vec<ConnectionId> {
        let ids = Vec::from_iter((0..count).filter_map(|number| self.connect(&number.to_string())));
        (0..ids.len() * filters).for_each(|number| self.subscribe(ids[number % ids.len()], &filter(number)));
        ids
    }

    fn publish(&mut self, topic: &str, len: usize, qos: QoS, retain: bool) {
        let (id, payload) = (self.connect("p").unwrap(), &vec![0; len]);
        let publish = Publish { topic: topic.as_bytes(), payload, qos, retain, ..Publish::default() };
        self.send(id, (1..1000).map(|packet_id| Packet::Publish(Publish { packet_id, ..publish })));
    }
}

type Flood = fn(&mut Rig);

const FLOODS: [(&str, Flood); 9] = [
    ("a bridge's backlog", |rig| rig.publish("b", 0, QoS::AtLeastOnce, false)),
    ("a bridge's window", |rig| {
        let link = rig.link.unwrap();
        rig.feed(Input::Dialled(link));
        rig.feed(Input::Received(link, b"\x20\x03\0\0\0"));
        rig.publish("b", 0, QoS::AtLeastOnce, false);
    }),
    ("QoS 0 for a client that does not read", |rig| {
        rig.subscribers(1, 1, |_| "t".into());
        rig.is_deaf = true;
        rig.publish("t", 0, QoS::AtMostOnce, false);
    }),
    ("a group's backlog", |rig| {
        rig.subscribers(1, 1, |_| "$share/g/t".into());
        rig.publish("t", 0, QoS::AtLeastOnce, false);
    }),
    ("small messages for offline sessions", |rig| {
        rig.subscribers(7, 1, |_| "t".into()).into_iter().for_each(|id| rig.feed(Input::Closed(id, None)));
        rig.publish("t", 0, QoS::AtLeastOnce, false);
    }),
    ("large retained messages at QoS 2", |rig| {
        rig.subscribers(7, 1, |_| "t".into());
        rig.publish("t", 2030, QoS::ExactlyOnce, true);
    }),
    ("a group that ends with large messages in flight", |rig| {
        let member = rig.subscribers(1, 1, |_| "$share/g/t".into())[0];
        rig.publish("t", 1400, QoS::AtLeastOnce, false);
        rig.send(member, [Packet::Unsubscribe(2, Filters(b"\0\x0A$share/g/t"))]);
    }),
    ("filters", |rig| _ = rig.subscribers(7, 32, |number| format!("{number}/+/+/+/+/+/+/#"))),
    ("groups", |rig| _ = rig.subscribers(2, 32, |number| format!("$share/{number}/t"))),
];

#[test]
fn no_flood_makes_the_core_ask_for_more_than_the_largest_allocation() {
    let mut too_large = Vec::new();
    for (has_store, (name, flood)) in
        [false, true].into_iter().flat_map(|has_store| FLOODS.map(|it| (has_store, it)))
    {
        LARGEST.set(0);
        flood(&mut Rig::new(Limits::small(), has_store));
        if LARGEST.get() > Limits::small().largest_allocation() {
            too_large.push((name, has_store, LARGEST.get()));
        }
    }
    assert_eq!(too_large, []);
}

#[test]
fn by_default_filters_may_fill_the_memory() {
    let memory_limit = 4 << 20;
    let mut rig = Rig::new(Limits { memory_limit, max_packet_size: 2048, ..Limits::default() }, false);
    rig.subscribers(1, 10_000, |number| format!("{number}/+/+/#"));
    assert!(rig.broker.memory_used() > memory_limit / 4 * 3, "{}", rig.broker.memory_used());
}

/// Each makes a dead letter of a message that took memory only once, and the heap may have no block for all of those.
#[test]
fn groups_that_end_together_do_not_share_one_batch() {
    let (mut rig, mut filters) = (Rig::new(Limits::small(), true), Vec::new());
    let member = rig.subscribers(1, 5, |number| format!("$share/{number}/t"))[0];
    let (publisher, payload) = (rig.connect("p").unwrap(), &[0; 1400]);
    let publish = Publish { topic: b"t", payload, qos: QoS::AtLeastOnce, ..Publish::default() };
    rig.send(publisher, (1..4).map(|packet_id| Packet::Publish(Publish { packet_id, ..publish })));
    (0..5).for_each(|number| Filters::put(&mut filters, &format!("$share/{number}/t"), None));
    LARGEST.set(0);
    rig.send(member, [Packet::Unsubscribe(2, Filters(&filters))]);
    assert!((payload.len()..2 * payload.len()).contains(&LARGEST.get()), "{}", LARGEST.get());
}
