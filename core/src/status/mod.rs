//! Snapshots of the broker's state and counters.
//!
//! A client's text of more than [`LONGEST_TEXT`] bytes is cut here, and ends in `…` and a number that
//! keeps it apart from others.

pub mod format;
mod problems;
mod rates;
mod report;
mod sites;
mod topics;

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::{Index, IndexMut};
use core::time::Duration;

pub use self::problems::{Problem, RECENT, Severity};
pub use self::rates::{Rate, Throughput};
pub use self::report::Report;
pub use self::sites::{LastReport, SiteState, SiteStatus, SitesStatus};
use crate::acl::BRIDGES;
use crate::codec::{Reason, Version, Violation};
use crate::config::Address;
use crate::store::Health;
pub use crate::store::ParkReason;

/// The most bytes of a client's text that a snapshot shows.
pub const LONGEST_TEXT: usize = 200;

macro_rules! causes {
    ($(#[$doc:meta])* $name:ident { $($(#[$cause_doc:meta])* $cause:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$cause_doc])* $cause,)*
        }

        impl $name {
            /// Every cause.
            pub const ALL: [Self; [$($text),*].len()] = [$(Self::$cause),*];

            /// Its name in metrics and topics.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$cause => $text,)*
                }
            }
        }

        impl Index<$name> for [u64; $name::ALL.len()] {
            type Output = u64;

            fn index(&self, cause: $name) -> &u64 {
                &self[cause as usize]
            }
        }

        impl IndexMut<$name> for [u64; $name::ALL.len()] {
            fn index_mut(&mut self, cause: $name) -> &mut u64 {
                &mut self[cause as usize]
            }
        }
    };
}

causes! {
    /// Why a message that the broker accepted will never reach one of its receivers.
    Loss {
        /// Its Message Expiry Interval ran out.
        Expired = "expired",
        /// The receiver lost the right to read it while it waited.
        Denied = "denied",
        /// It is larger than the receiver accepts.
        TooLarge = "too_large",
        /// The queue was full, and the message could not be refused.
        QueueFull = "queue_full",
        /// It was the oldest in a full queue.
        Oldest = "oldest",
        /// It is QoS 0, and the receiver was too slow.
        SlowReader = "slow_reader",
        /// Nothing of its kind is queued for a receiver that is offline.
        Offline = "offline",
        /// The receiver answered with an error.
        Rejected = "rejected",
        /// The session ended first.
        SessionEnded = "session_ended",
        /// It was a dead letter already, and failed again.
        DeadLetter = "dead_letter",
        /// There was no room to retain it. Subscribers did get it.
        NotRetained = "not_retained",
        /// The store lost it.
        Damaged = "damaged",
        /// It was older than its lane's `bridge_max_age`.
        TooOld = "too_old",
        /// A newer message on its topic replaced it in a `latest_only` lane.
        Superseded = "superseded",
        /// An operator purged it.
        Purged = "purged",
    }
}

causes! {
    /// Why the broker did not take a message.
    Refusal {
        /// The publisher may not write there.
        Denied = "denied",
        /// Its payload or properties are over a limit.
        TooLarge = "too_large",
        /// Its topic has too many levels or a control character, or is not valid once renamed.
        Topic = "topic",
        /// A bridge's queue is full.
        BridgeFull = "bridge_full",
        /// A group's queue is full.
        GroupFull = "group_full",
        /// There is no room to retain it.
        RetainedFull = "retained_full",
        /// It needs the store, which cannot be written.
        Store = "store",
        /// Memory is short.
        Memory = "memory",
    }
}

impl Refusal {
    /// The reason code and the text for a client that is told of it.
    pub(crate) fn violation(self) -> Violation {
        match self {
            Self::Denied => Reason::NOT_AUTHORIZED.into(),
            Self::TooLarge => {
                Violation::new(Reason::PACKET_TOO_LARGE, "over message_size_limit or max_property_bytes")
            }
            Self::Topic => {
                Violation::new(Reason::TOPIC_INVALID, "too long, too deep, or with a control character")
            }
            Self::BridgeFull => Violation::quota("a bridge's queue is full"),
            Self::GroupFull => Violation::quota("a group's queue is full"),
            Self::RetainedFull => Violation::quota("there is no room to retain it"),
            Self::Store => Violation::quota("the store cannot be written"),
            Self::Memory => Violation::NO_MEMORY,
        }
    }
}

/// Totals since the start.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Sockets accepted.
    pub sockets: u64,
    /// Logins accepted.
    pub logins: u64,
    /// Sockets and logins turned away.
    pub connections_refused: u64,
    /// Subscriptions turned away.
    pub subscriptions_refused: u64,
    /// Offline sessions that expired.
    pub sessions_expired: u64,
    /// The most sessions at once.
    pub sessions_peak: u64,
    /// Packets of every type.
    pub packets_received: u64,
    /// Packets of every type.
    pub packets_sent: u64,
    /// Their bytes.
    pub bytes_received: u64,
    /// Their bytes.
    pub bytes_sent: u64,
    /// PUBLISH packets.
    pub messages_received: u64,
    /// PUBLISH packets.
    pub messages_sent: u64,
    /// Their payloads' bytes.
    pub payload_received: u64,
    /// Their payloads' bytes.
    pub payload_sent: u64,
    /// Dead letters made.
    pub dead_letters: u64,
    /// Copies of messages given up, indexed by [`Loss`].
    pub lost: [u64; Loss::ALL.len()],
    /// Messages not taken, indexed by [`Refusal`].
    pub refused: [u64; Refusal::ALL.len()],
    /// Messages whose publishers had to wait for room.
    pub waited: u64,
}

/// A snapshot of the broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// Whether it serves clients. The core always does, so only a driver sets this.
    pub role: Role,
    /// The time since the start.
    pub uptime: Duration,
    /// Totals since the start.
    pub counters: Counters,
    /// Clients that are logged in.
    pub clients_connected: usize,
    /// Clients' sessions, offline ones included.
    pub sessions: usize,
    /// Plain subscriptions.
    pub subscriptions: usize,
    /// Memberships of groups.
    pub shared_subscriptions: usize,
    /// Retained messages.
    pub retained_messages: usize,
    /// The bytes that retained messages count against their limit.
    pub retained_bytes: usize,
    /// The limit on retained bytes.
    pub retained_limit: usize,
    /// Messages in all queues.
    pub queued_messages: u64,
    /// Their bytes.
    pub queued_bytes: u64,
    /// The part of them in clients' sessions.
    pub session_bytes: u64,
    /// Publishers whose messages are not acknowledged yet, because there is no room for them.
    pub waiting: Waiting,
    /// Up to 10 client identifiers that connections keep taking from each other.
    pub contested: Vec<Contested>,
    /// Connections with bytes that wait to be written.
    pub unsent_connections: usize,
    /// Those bytes.
    pub unsent_bytes: usize,
    /// Bytes charged to the budget.
    pub memory_used: usize,
    /// The peak of `memory_used`.
    pub memory_peak: usize,
    /// `memory_limit`, in bytes.
    pub memory_limit: usize,
    /// The store's condition, if there is one.
    pub store: Option<Health>,
    /// The store's size and sync times, as the driver last reported them.
    pub store_usage: StoreUsage,
    /// Every bridge, and every removed one that still has a backlog.
    pub bridges: Vec<BridgeStatus>,
    /// Every declared group, the one for dead letters included, and then the others with the longest backlogs.
    pub groups: Vec<GroupStatus>,
    /// All the groups that are not declared, listed or not.
    pub undeclared: Undeclared,
    /// The bridges that have dialled this broker.
    pub sites: SitesStatus,
    /// Up to 10 of the dead letters that were made since the start, newest first. They need not be waiting still.
    pub recent_dead_letters: Vec<DeadLetterStatus>,
}

/// A message that was given up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetterStatus {
    /// Who gave it up: a group's ShareName, or `$bridge/` and a bridge's name.
    pub source: String,
    /// The topic to which it was first published.
    pub topic: String,
    /// Why it was given up.
    pub reason: String,
    /// How long ago that was.
    pub age: Duration,
}

impl DeadLetterStatus {
    /// The name of its source, if that is a bridge.
    pub fn bridge(&self) -> Option<&str> {
        self.source.split_once('/').filter(|(first, _)| first.as_bytes() == BRIDGES).map(|(_, name)| name)
    }
}

/// A client identifier that two clients seem to share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contested {
    /// The identifier.
    pub client_id: String,
    /// The address that has it now, and the one from which it was taken.
    pub addresses: [String; 2],
}

/// Publishers that wait for room. Each bridge and group also says how many wait for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Waiting {
    /// Their connections, whatever they wait for.
    pub publishers: usize,
    /// Those that wait until the store can be written.
    pub for_store: usize,
    /// Those that wait for memory.
    pub for_memory: usize,
    /// The messages that they have sent.
    pub messages: usize,
    /// The memory that these take.
    pub bytes: usize,
}

/// A store's size and sync times. The driver reports them in [`Input::StoreUsage`](crate::Input::StoreUsage).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoreUsage {
    /// The size of its files.
    pub bytes: u64,
    /// What the unsettled items of all queues take in them. A message that is stored once for many queues
    /// counts once.
    pub queued_bytes: u64,
    /// Syncs since the start.
    pub syncs: u64,
    /// The time that they took together.
    pub sync_time: Duration,
    /// The time that the last one took.
    pub last_sync: Duration,
}

/// Whether a broker serves, or waits to take the place of another that shares its store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// It serves clients.
    #[default]
    Active,
    /// Another broker has the store.
    Standby,
    /// A standby that cannot reach the store, and so could not take over.
    Disconnected,
}

/// Totals over the groups that clients have made, which may be too many to list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Undeclared {
    /// How many there are.
    pub groups: usize,
    /// The messages that wait in them.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
    /// The age of the oldest.
    pub oldest: Option<Duration>,
}

/// What waits in a queue, those messages in flight included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    /// Messages.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
    /// The most bytes that the queue takes.
    pub limit: u64,
    /// The age of the oldest message that is in memory.
    pub oldest: Option<Duration>,
}

/// What a bridge is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BridgeState {
    /// The link is up.
    Connected,
    /// It is dialling, or logging in.
    Connecting,
    /// It will dial again after this time.
    Waiting(Duration),
    /// It is lazy, and has too little to send.
    Idle,
    /// It will not dial: it starts only once, or its local login failed.
    Stopped,
    /// It is no longer configured.
    Removed,
}

impl BridgeState {
    /// Every [name](Self::name).
    pub const NAMES: [&str; 6] = ["connected", "connecting", "waiting", "idle", "stopped", "removed"];

    /// Its name in metrics and topics.
    pub fn name(self) -> &'static str {
        let [connected, connecting, waiting, idle, stopped, removed] = Self::NAMES;
        match self {
            Self::Connected => connected,
            Self::Connecting => connecting,
            Self::Waiting(_) => waiting,
            Self::Idle => idle,
            Self::Stopped => stopped,
            Self::Removed => removed,
        }
    }

    /// The time until it dials again, if that is set.
    pub fn next_attempt(self) -> Option<Duration> {
        if let Self::Waiting(time) = self { Some(time) } else { None }
    }
}

/// An answer that a bridge waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// To its dial, with any TLS handshake.
    Dial,
    /// To its CONNECT.
    ConnAck,
    /// To a ping.
    PingResp,
    /// To any of its messages in flight.
    Acknowledgement,
}

/// A snapshot of a bridge.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BridgeStatus {
    /// The `connection` name.
    pub name: String,
    /// What it is doing.
    pub state: BridgeState,
    /// How long the link has been up, or else how long it has not.
    pub since: Duration,
    /// How often the link has come up.
    pub links: u64,
    /// The address in use, or the next to try.
    pub address: Option<Address>,
    /// What last went wrong, in plain words.
    pub last_error: Option<String>,
    /// How long ago that was.
    pub last_error_age: Option<Duration>,
    /// The answers that it waits for, each with the time that it has waited.
    pub awaited: Vec<(Awaited, Duration)>,
    /// The filters on the remote broker whose SUBSCRIBE was refused on this link, each with the reason.
    pub refused_filters: Vec<(String, Reason)>,
    /// What waits to go out.
    pub backlog: Backlog,
    /// Messages that the remote broker has not yet acknowledged.
    pub in_flight: usize,
    /// Messages that it has acknowledged since the start.
    pub delivered: u64,
    /// The delivery rate, and the time until the backlog is gone.
    pub throughput: Throughput,
    /// The bytes that its sockets have read since the start, if the driver [counts](crate::Broker::count_wire_bytes).
    pub bytes_received: u64,
    /// The bytes that they have written.
    pub bytes_sent: u64,
    /// Whether the link is up and compressed.
    pub is_compressed: bool,
    /// Whether the remote broker keeps ending the link because another client has the same identifier.
    pub is_contested: bool,
    /// Whether it is in the middle of sending the remote broker all its retained messages.
    pub is_sending_retained: bool,
    /// The version of MQTT on the link, while it is up.
    pub version: Option<Version>,
    /// The bridge's own limit in messages a second, while the remote broker throttles it.
    pub rate_limit: Option<u32>,
    /// Publishers that wait for room in its queue.
    pub waiting_publishers: usize,
    /// Topics that the remote broker does not take at present.
    pub parked_topics: usize,
    /// Their messages, which are part of the backlog.
    pub parked_messages: u64,
    /// Up to 20 of those topics, with the most messages first.
    pub parked: Vec<ParkedStatus>,
    /// Its own lane and then the named ones, or nothing if it has no named lane.
    pub lanes: Vec<LaneStatus>,
}

/// A snapshot of one of a bridge's lanes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LaneStatus {
    /// Its name, which is empty for the bridge's own lane.
    pub name: String,
    /// Its `bridge_priority`.
    pub priority: i32,
    /// What it holds, with its parked topics.
    pub backlog: Backlog,
    /// Messages that the remote broker has acknowledged.
    pub delivered: u64,
    /// Messages that were dropped from its queue.
    pub dropped: u64,
}

/// A snapshot of a parked topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParkedStatus {
    /// Its name on this broker.
    pub topic: String,
    /// How the last attempt failed.
    pub reason: ParkReason,
    /// The messages that wait.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
    /// How long it has been parked, since the start at most.
    pub since: Duration,
    /// Whether the remote broker has accepted any message since then.
    pub others_cross: bool,
    /// The time until it is next tried, or `None` while it is being sent.
    pub next_attempt: Option<Duration>,
}

/// A snapshot of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupStatus {
    /// The ShareName.
    pub name: String,
    /// The topic filter.
    pub filter: String,
    /// Whether it outlives its members.
    pub declared: bool,
    /// What waits for a member.
    pub backlog: Backlog,
    /// Messages sent to members since the start, redeliveries included.
    pub delivered: u64,
    /// The delivery rate, and the time until the backlog is gone.
    pub throughput: Throughput,
    /// Messages that came back from a member, since the start.
    pub redeliveries: u64,
    /// Messages that have failed and had to wait for a retry, and are neither done nor given up yet.
    pub retrying: usize,
    /// The attempts that have failed since a member last finished a job.
    pub failures_in_a_row: u32,
    /// Messages that it gave up, since the start.
    pub dead_letters: u64,
    /// Publishers that wait for room in its queue.
    pub waiting_publishers: usize,
    /// Its members, listed or not.
    pub members_total: usize,
    /// Those that are online.
    pub members_online: usize,
    /// The sum of the online members' windows.
    pub window: usize,
    /// How much of those windows is taken, by this group's messages or others.
    pub in_flight: usize,
    /// This group's messages that are in flight to the online members.
    pub held: usize,
    /// The members that it has lately disconnected for `share_ack_timeout`.
    pub evictions: Option<Evictions>,
    /// Some of its members: first those that have been silent longest, and last those that are offline.
    pub members: Vec<MemberStatus>,
}

impl GroupStatus {
    /// Whether this is the built-in group in which dead letters wait.
    pub fn holds_dead_letters(&self) -> bool {
        self.name == "dead" && self.filter == "$dead/#"
    }
}

/// A group's disconnections of members for `share_ack_timeout`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evictions {
    /// How many have followed each other, each within [`RECENT`] of the last.
    pub count: u64,
    /// The client identifier of the last.
    pub last_member: String,
    /// The time since the last.
    pub age: Duration,
}

/// A snapshot of a group's member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberStatus {
    /// The client identifier.
    pub client_id: String,
    /// Its window, if it is online.
    pub window: Option<u16>,
    /// How much of the window is taken.
    pub in_flight: usize,
    /// How many of those messages are this group's.
    pub held: usize,
    /// How long it has sent no acknowledgement, if it holds any of this group's messages.
    pub silent: Option<Duration>,
    /// About the longest that a member of this group has lately taken over a job that it finished.
    pub slowest_job: Duration,
    /// Messages that the group has sent to it.
    pub delivered: u64,
    /// Messages sent to it in a second, once [measured](Status::measure_since).
    pub rate: Option<Rate>,
}

/// A snapshot of a client's session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientStatus {
    /// The client identifier.
    pub client_id: String,
    /// The user name.
    pub username: Option<String>,
    /// Its address and version of MQTT, if it is online.
    pub link: Option<(String, Version)>,
    /// The time since it last sent anything, or since it went offline.
    pub idle: Duration,
    /// Its subscriptions, shared ones included.
    pub subscriptions: usize,
    /// What waits for it.
    pub backlog: Backlog,
    /// Messages that it has not yet acknowledged.
    pub in_flight: usize,
}

/// A client's text for a snapshot. One that has to be cut ends with the number of its session or group.
pub(crate) fn text(bytes: &[u8], number: u64) -> String {
    let whole = String::from_utf8_lossy(bytes);
    if whole.len() <= LONGEST_TEXT {
        return whole.into_owned();
    }
    alloc::format!("{}…{number}", &whole[..whole.floor_char_boundary(LONGEST_TEXT)])
}

/// The same for a text that has no number of its own.
pub(crate) fn unnumbered_text(bytes: &[u8]) -> String {
    text(bytes, xxhash_rust::xxh64::xxh64(bytes, 0) % 1_000_000)
}
