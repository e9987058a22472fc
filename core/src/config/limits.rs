use core::time::Duration;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Bounds on what peers can make the broker hold. `None` is no bound but [`memory_limit`](Self::memory_limit).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Bytes for everything that peers cause the core to allocate. Its buffers are sized from this.
    pub memory_limit: usize,
    /// Whether the core keeps to the [largest allocation](Self::largest_allocation), as a heap with no virtual memory
    /// needs. It then holds fewer filters, groups and small messages than `memory_limit` would allow.
    pub bounds_allocations: bool,
    /// The largest packet that is read. A larger one closes its connection.
    pub max_packet_size: usize,
    /// The largest packet that is read before a client has logged in.
    pub max_connect_size: usize,
    /// The largest payload. A larger one is refused.
    pub message_size_limit: Option<usize>,
    /// The most bytes of MQTT 5 properties on a message. More are refused.
    pub max_property_bytes: usize,
    /// The most levels in a topic or filter. A deeper one is refused.
    pub max_topic_levels: usize,
    /// The most subscriptions of one session. One more is refused.
    pub max_subscriptions: usize,
    /// Bytes for retained messages; by default a quarter of the memory. More are refused.
    pub max_retained_bytes: Option<usize>,
    /// The most unacknowledged messages to one client, if its Receive Maximum is not lower.
    pub max_inflight_messages: u16,
    /// The unacknowledged bytes at which a client is sent no more.
    pub max_inflight_bytes: Option<u64>,
    /// The Receive Maximum that clients are told.
    pub receive_maximum: u16,
    /// Messages that wait for one session, beyond those in flight. One more is dropped.
    pub max_queued_messages: Option<u64>,
    /// Bytes that wait for one session, beyond those in flight. A message past this is dropped.
    pub max_queued_bytes: Option<u64>,
    /// Bytes that one session may hold. It then takes no more, and is disconnected.
    pub max_session_bytes: u64,
    /// Bytes of QoS 0 that wait in memory for one receiver. More are dropped.
    pub max_qos0_bytes: usize,
    /// Bytes that any one queue may hold when there is no store.
    pub max_memory_queue_bytes: u64,
    /// The most connections on all listeners together.
    pub global_max_connections: Option<usize>,
    /// The most sessions, offline ones included. One more is refused.
    pub global_max_clients: usize,
    /// The most connections that have not logged in yet. One more is closed.
    pub max_pending_logins: usize,
    /// The time that a connection has to log in.
    pub connect_timeout: Duration,
    /// The longest Keep Alive, in seconds.
    pub max_keepalive: Option<u16>,
}

impl Limits {
    /// For a microcontroller with a heap of 64 KiB: eight clients, and packets of 2 KiB.
    pub fn small() -> Self {
        Self {
            memory_limit: 32 * KIB,
            bounds_allocations: true,
            max_packet_size: 2 * KIB,
            max_connect_size: 512,
            max_topic_levels: 16,
            max_subscriptions: 32,
            max_inflight_bytes: Some(KIB as u64),
            receive_maximum: 16,
            global_max_connections: Some(8),
            global_max_clients: 16,
            connect_timeout: Duration::from_secs(10),
            ..Self::default()
        }
    }

    /// The most bytes that peers can make the core ask the allocator for at once: a quarter of `memory_limit`, or
    /// five packets if that is more. The tables of connections and sessions have limits of their own.
    /// It is `usize::MAX` without [`bounds_allocations`](Self::bounds_allocations).
    ///
    /// With a store, set [`max_inflight_bytes`](Self::max_inflight_bytes) too. When a group ends or becomes durable, all that
    /// its members have in flight is written in one batch, which may be larger than this.
    #[inline]
    pub fn largest_allocation(&self) -> usize {
        match self.bounds_allocations {
            true => (self.memory_limit / 4).max(self.max_packet_size.saturating_mul(5)),
            false => usize::MAX,
        }
    }

    /// The most items in a list that must fit the largest allocation, and may have grown by half.
    #[inline]
    pub(crate) fn longest_list<T>(&self) -> usize {
        self.largest_allocation() / (size_of::<T>() * 3 / 2 + 1)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory_limit: 1024 * MIB,
            bounds_allocations: false,
            max_packet_size: 16 * MIB,
            max_connect_size: 256 * KIB,
            message_size_limit: None,
            max_property_bytes: 256 * KIB,
            max_topic_levels: 200,
            max_subscriptions: 100_000,
            max_retained_bytes: None,
            max_inflight_messages: 20,
            max_inflight_bytes: None,
            receive_maximum: 1024,
            max_queued_messages: None,
            max_queued_bytes: None,
            max_session_bytes: 1 << 30,
            max_qos0_bytes: 4 * MIB,
            max_memory_queue_bytes: 16 << 20,
            global_max_connections: None,
            global_max_clients: 10_000_000,
            max_pending_logins: 10_000,
            connect_timeout: Duration::from_secs(30),
            max_keepalive: None,
        }
    }
}
