//! Snapshots of the sites: the other brokers whose bridges have dialled this one.

use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use super::{Rate, Report};

/// All sites.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SitesStatus {
    /// How many there are.
    pub total: usize,
    /// Those that are up.
    pub up: usize,
    /// Those that are down. The rest are idle.
    pub down: usize,
    /// Whether a site has dialled in for which the list had no room.
    pub is_full: bool,
    /// Each of them, in the order of their client identifiers.
    pub list: Vec<SiteStatus>,
}

/// The state of a site's link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SiteState {
    /// It is connected.
    Up,
    /// It is a lazy bridge that has closed its link, because it had nothing to send.
    Idle,
    /// Its link has ended, for this reason.
    Down(String),
}

impl SiteState {
    /// Its name in metrics.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Idle => "idle",
            Self::Down(_) => "down",
        }
    }

    /// Why the link is down, if it is.
    pub fn cause(&self) -> Option<&str> {
        if let Self::Down(cause) = self { Some(cause) } else { None }
    }
}

/// A snapshot of a site.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SiteStatus {
    /// Its bridge's client identifier.
    pub client_id: String,
    /// The user name of its latest link.
    pub username: Option<String>,
    /// The address of that link.
    pub address: String,
    /// The state of the link.
    pub state: SiteState,
    /// How long it has been in that state.
    pub since: Duration,
    /// How often the link has come up since the start.
    pub links: u64,
    /// Whether it has had to dial again several times in a row, and the last was not long ago.
    pub is_flapping: bool,
    /// The messages that it has sent since the start.
    pub received: u64,
    /// Those in a second, while it is up and once [measured](super::Status::measure_since).
    pub rate: Option<Rate>,
    /// The last report of a Hikyaku.
    pub report: Option<LastReport>,
}

/// A site's last report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LastReport {
    /// What it says.
    pub content: Report,
    /// The time since it came. A site reports only changes, so an old report may still be true.
    pub age: Duration,
    /// Whether the link on which it came has ended.
    pub is_stale: bool,
}

impl SiteStatus {
    /// Its last report, unless that is stale.
    pub fn current_report(&self) -> Option<&Report> {
        self.report.as_ref().filter(|report| !report.is_stale).map(|report| &report.content)
    }
}
