//! Once warm, a QoS 0 message passes through the broker without allocating.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use hikyaku_core::acl::Acl;
use hikyaku_core::codec::{Connect, Filters, Packet, Properties, Publish, SubscriptionOptions, Version};
use hikyaku_core::config::Strategy;
use hikyaku_core::store::Health;
use hikyaku_core::{Action, Broker, Config, ConnectionId, Input, Instant, Peer, Recovery};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: both calls go straight to the system allocator. The default `realloc` goes through `alloc`.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Takes all the broker's output, and gives its length.
fn flush(broker: &mut Broker) -> usize {
    let mut total = 0;
    while let Some(action) = broker.next_action() {
        while let Action::Send(connection) = action
            && let len @ 1.. = broker.output(connection).len()
        {
            broker.sent(connection, len);
            total += len;
        }
    }
    total
}

fn connect(broker: &mut Broker, version: Version, client_id: &str, filter: &str) -> ConnectionId {
    let (mut bytes, mut filters, properties) = (Vec::new(), Vec::new(), Properties::default());
    let (will, username, password) = (None, None, None);
    let connect = Connect {
        version,
        bridge: false,
        clean: true,
        keep_alive: 60,
        properties,
        client_id,
        will,
        username,
        password,
    };
    Packet::Connect(connect).encode(version, &mut bytes);
    Filters::put(&mut filters, filter, Some(SubscriptionOptions::default()));
    Packet::Subscribe(1, properties, Filters(&filters)).encode(version, &mut bytes);
    let connection = broker.accept(Instant::default(), Peer::default()).unwrap();
    broker.handle(Instant::default(), Input::Received(connection, &bytes));
    flush(broker);
    connection
}

/// The allocations that 100 reads of 20 messages cause, each message going to three readers.
fn allocations(config: Config, version: Version, is_split: bool) -> usize {
    let health = Health { room: u64::MAX, writable: true };
    let mut broker = Recovery::new(config, 1, Instant::default(), health).finish();
    for (client_id, filter) in
        [("a", "site/+/heat"), ("b", "site/#"), ("c", "$share/g/site/#"), ("d", "$share/g/site/#")]
    {
        connect(&mut broker, version, client_id, filter);
    }
    let writer = connect(&mut broker, version, "writer", "other");
    let mut bytes = Vec::new();
    for topic in (0..20).map(|number| format!("site/{number}/heat")) {
        let publish = Publish { topic: topic.as_bytes(), payload: &[7; 64], ..Publish::default() };
        Packet::Publish(publish).encode(version, &mut bytes);
    }
    let mut round = |millis| {
        for piece in bytes.chunks(if is_split { 333 } else { bytes.len() }) {
            broker.handle(Instant::from_millis(millis), Input::Received(writer, piece));
        }
        assert_eq!(flush(&mut broker), 3 * bytes.len());
    };
    (0..10).for_each(&mut round);
    let before = ALLOCATIONS.get();
    assert!(before > 0, "the counter counts");
    (10..110).for_each(round);
    ALLOCATIONS.get() - before
}

#[test]
fn qos_0_allocates_nothing() {
    for version in [Version::V311, Version::V5] {
        assert_eq!(allocations(Config::default(), version, false), 0);
    }
}

#[test]
fn nor_does_it_when_reads_split_packets() {
    assert_eq!(allocations(Config::default(), Version::V5, true), 0);
}

#[test]
fn nor_does_it_under_an_acl() {
    let acl = Acl::parse("topic deny site/secret\npattern own/%c\npattern site/#").unwrap();
    let mut config = Config { acls: vec![acl], ..Config::default() };
    config.listeners[0].acl = Some(0);
    assert_eq!(allocations(config, Version::V5, false), 0);
}

#[test]
fn nor_does_it_for_a_sticky_group() {
    let mut config = Config::default();
    config.sharing.defaults.strategy = Strategy::StickyPublisher;
    assert_eq!(allocations(config, Version::V5, false), 0);
}
