use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use super::WhenFull;

/// The settings of shared subscriptions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sharing {
    /// Groups that collect work even with no member.
    pub declared: Vec<DeclaredGroup>,
    /// The settings of a ShareName that has none of its own.
    pub defaults: ShareSettings,
    /// Settings by ShareName.
    pub by_name: Vec<(String, ShareSettings)>,
}

impl Sharing {
    /// The settings that apply to a ShareName.
    pub fn settings(&self, name: &[u8]) -> ShareSettings {
        self.by_name.iter().find(|(own, _)| own.as_bytes() == name).map_or(self.defaults, |(_, own)| *own)
    }
}

/// A `share_group` line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredGroup {
    /// The ShareName.
    pub name: String,
    /// The topic filter.
    pub filter: String,
}

/// The `share_*` options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShareSettings {
    /// How a message's member is chosen.
    pub strategy: Strategy,
    /// How long a member may acknowledge nothing, while another is online, before it is disconnected.
    pub ack_timeout: Option<Duration>,
    /// Failed deliveries after which a message becomes a dead letter.
    pub max_attempts: u16,
    /// How long a job that keeps failing waits between its attempts.
    pub retry_delay: RetryDelay,
    /// Whether a negative acknowledgement is a failed attempt, and does not make a dead letter at once.
    pub retry_refused: bool,
    /// The most of the group's messages that one member may have unacknowledged.
    pub max_inflight_messages: Option<u16>,
    /// How many of a topic's first levels [`Strategy::StickyTopic`] looks at, if not all.
    pub sticky_levels: Option<u16>,
    /// Bytes that the group may hold.
    pub max_queued_bytes: u64,
    /// What happens to a new message when the group is full.
    pub queue_full: WhenFull,
}

impl Default for ShareSettings {
    fn default() -> Self {
        Self {
            strategy: Strategy::RoundRobin,
            ack_timeout: Some(Duration::from_secs(300)),
            max_attempts: 20,
            retry_delay: RetryDelay { base: Duration::from_secs(1), cap: Duration::from_secs(300) },
            retry_refused: false,
            max_inflight_messages: None,
            sticky_levels: None,
            max_queued_bytes: 1 << 30,
            queue_full: WhenFull::Wait,
        }
    }
}

/// A wait that doubles each time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryDelay {
    /// The first wait.
    pub base: Duration,
    /// The longest.
    pub cap: Duration,
}

impl RetryDelay {
    /// The wait that follows this many earlier ones.
    pub(crate) fn after(self, waits: u16) -> Duration {
        self.base.saturating_mul(1 << waits.min(31)).min(self.cap)
    }
}

/// How a group chooses the member for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// Each in turn.
    RoundRobin,
    /// One topic stays with one member.
    StickyTopic,
    /// One publisher stays with one member.
    StickyPublisher,
}

impl Strategy {
    pub(crate) fn is_sticky(self) -> bool {
        self != Self::RoundRobin
    }
}
