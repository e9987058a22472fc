//! Rates. They are computed by comparing two snapshots, so that they cost nothing for each message.

use core::fmt;
use core::time::Duration;

use super::{Backlog, BridgeStatus, GroupStatus, MemberStatus, SiteState, Status};

/// A rate in hundredths, as the core uses no floating point. It is shown with two decimals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rate(pub u64);

impl Rate {
    /// How much a count grew in a second, if it grew by `growth` in `elapsed`.
    pub fn per_second(growth: u64, elapsed: Duration) -> Self {
        Self(growth.saturating_mul(100_000) / (elapsed.as_millis() as u64).max(1))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}{}", self.0 / 100, self.0 / 10 % 10, self.0 % 10)
    }
}

/// How fast a queue is served. It is empty until [measured](Status::measure_since).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Throughput {
    /// Messages delivered in a second.
    pub rate: Option<Rate>,
    /// When the backlog will be gone if it goes on shrinking as it has. `None` if it is not shrinking.
    pub time_to_drain: Option<Duration>,
}

impl Throughput {
    fn new(delivered: u64, [before, now]: [Backlog; 2], elapsed: Duration) -> Self {
        let millis = match now.messages {
            0 => Some(0),
            left => left
                .saturating_mul(elapsed.as_millis() as u64)
                .checked_div(before.messages.saturating_sub(left)),
        };
        Self {
            rate: Some(Rate::per_second(delivered, elapsed)),
            time_to_drain: millis.map(Duration::from_millis),
        }
    }
}

impl Status {
    /// Fills in the throughput of every bridge, site, group and member that an earlier snapshot lists too.
    pub fn measure_since(&mut self, earlier: &Self) {
        let elapsed = self.uptime.saturating_sub(earlier.uptime);
        if elapsed.is_zero() {
            return;
        }
        for (at, bridge) in self.bridges.iter_mut().enumerate() {
            let Some(old) = earlier.same_bridge(bridge, at) else { continue };
            let delivered = bridge.delivered.saturating_sub(old.delivered);
            bridge.throughput = Throughput::new(delivered, [old.backlog, bridge.backlog], elapsed);
        }
        for site in self.sites.list.iter_mut().filter(|site| site.state == SiteState::Up) {
            let old = earlier.sites.list.binary_search_by_key(&&site.client_id, |old| &old.client_id);
            let received = old.map(|at| site.received.saturating_sub(earlier.sites.list[at].received));
            site.rate = received.ok().map(|received| Rate::per_second(received, elapsed));
        }
        for (at, group) in self.groups.iter_mut().enumerate() {
            let Some(old) = earlier.same_group(group, at) else { continue };
            let delivered = group.delivered.saturating_sub(old.delivered);
            group.throughput = Throughput::new(delivered, [old.backlog, group.backlog], elapsed);
            for member in &mut group.members {
                let delivered =
                    old.same_member(member).map(|old| member.delivered.saturating_sub(old.delivered));
                member.rate = delivered.map(|delivered| Rate::per_second(delivered, elapsed));
            }
        }
    }

    /// Finds a bridge of another snapshot in this one. `at` is its index there, which is tried first.
    pub(crate) fn same_bridge(&self, other: &BridgeStatus, at: usize) -> Option<&BridgeStatus> {
        self.bridges.get(at).into_iter().chain(&self.bridges).find(|it| it.name == other.name)
    }

    pub(crate) fn same_group(&self, other: &GroupStatus, at: usize) -> Option<&GroupStatus> {
        let mut groups = self.groups.get(at).into_iter().chain(&self.groups);
        groups.find(|it| it.name == other.name && it.filter == other.filter)
    }
}

impl GroupStatus {
    pub(crate) fn same_member(&self, other: &MemberStatus) -> Option<&MemberStatus> {
        self.members.iter().find(|it| it.client_id == other.client_id)
    }
}
