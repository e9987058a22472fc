//! What the broker is doing, in figures.

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::{Index, IndexMut};
use core::time::Duration;

use crate::config::Address;
use crate::store::Health;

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
    /// Why a receiver will never get a message that the broker took.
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
    }
}

causes! {
    /// Why the broker did not take a message.
    Refusal {
        /// The publisher may not write there.
        Denied = "denied",
        /// Its payload or properties are over a limit.
        TooLarge = "too_large",
        /// Its topic has too many levels, or is not valid once renamed.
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
}

/// A snapshot of the broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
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
    /// What they count against their limit.
    pub retained_bytes: usize,
    /// That limit.
    pub retained_limit: usize,
    /// Messages in all queues.
    pub queued_messages: u64,
    /// Their bytes.
    pub queued_bytes: u64,
    /// The part of them in clients' sessions.
    pub session_bytes: u64,
    /// Bytes charged to the budget.
    pub memory_used: usize,
    /// The most that ever were.
    pub memory_peak: usize,
    /// The budget.
    pub memory_limit: usize,
    /// The store's condition, if there is one.
    pub store: Option<Health>,
    /// Every bridge, and every removed one that still has a backlog.
    pub bridges: Vec<BridgeStatus>,
    /// Every group, the one for dead letters included.
    pub groups: Vec<GroupStatus>,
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

/// A snapshot of a bridge.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BridgeStatus {
    /// The `connection` name.
    pub name: String,
    /// What it is doing.
    pub state: BridgeState,
    /// The address in use, or the next to try.
    pub address: Option<Address>,
    /// What last went wrong, in plain words.
    pub last_error: Option<String>,
    /// What waits to go out.
    pub backlog: Backlog,
    /// Messages that the far side has not yet acknowledged.
    pub in_flight: usize,
    /// Messages that it has acknowledged since the start.
    pub delivered: u64,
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
    /// Messages that came back from a member, since the start.
    pub redeliveries: u64,
    /// Messages that it gave up, since the start.
    pub dead_letters: u64,
    /// Its members.
    pub members: Vec<MemberStatus>,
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
    /// Messages that the group has sent to it.
    pub delivered: u64,
}
