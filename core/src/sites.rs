//! The sites: every bridge that has dialled in, known by its client identifier.
//!
//! A site outlives its session and a restart, since one that has gone is what an operator must hear of. Only the
//! operator removes it.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::{String, ToString};

use crate::acl::is_bridge_state;
use crate::budget::{Audit, Tier};
use crate::codec::{Connect, Reason, Violation, extension};
use crate::connection::{Burst, CloseReason, Connection, Connections};
use crate::context::Context;

use crate::log::Escaped;
use crate::status::{LastReport, Report, SiteState, SiteStatus, SitesStatus, unnumbered_text};
use crate::store::{Corrupt, Record};
use crate::{ConnectionId, Instant, Origin};

const MOST_SITES: usize = 10_000;
/// The list may take one part in this many of `memory_limit`.
const MEMORY_SHARE: usize = 16;

#[derive(Default)]
pub(crate) struct Sites {
    table: BTreeMap<Box<[u8]>, Site>,
    /// What is charged for them.
    bytes: usize,
    /// Whether a site has found no room, since one was last forgotten.
    is_full: bool,
}

struct Site {
    link: Link,
    since: Instant,
    username: Option<String>,
    address: String,
    links: u64,
    logins: Burst,
    /// The messages that came over its earlier links.
    received: u64,
    /// When its last report came, and the report's bytes.
    report: Option<(Instant, Box<[u8]>)>,
}

enum Link {
    Up { connection: ConnectionId, is_lazy: bool, has_reported: bool },
    Idle,
    Down(String),
}

/// Whether a CONNECT is a bridge's. A Hikyaku says so, and a Mosquitto sets a bit in MQTT 3. In MQTT 5 a Mosquitto
/// shows it only by its will.
fn is_bridge(connect: &Connect<'_>) -> bool {
    connect.bridge
        || extension::has(connect.properties, extension::EDGE)
        || connect.will.is_some_and(|will| is_bridge_state(will.topic))
}

fn cause_of(reason: CloseReason<'_>) -> String {
    match reason {
        CloseReason::ByPeer(_) => format!("it disconnected{reason}"),
        CloseReason::Lost(None) => "it hung up".into(),
        CloseReason::Lost(Some(error)) => Escaped(error).to_string(),
        CloseReason::ByUs(Violation { reason: Reason::SHUTTING_DOWN, .. }) => NOT_BACK.into(),
        CloseReason::ByUs(_) if reason.is_timeout() => "it fell silent".into(),
        CloseReason::ByUs(violation) => format!("this broker closed the link ({violation})"),
    }
}

const NOT_BACK: &str = "it has not dialled since this broker restarted";

impl Site {
    fn cost(&self, client_id: &[u8]) -> usize {
        let cause = if let Link::Down(cause) = &self.link { cause.len() } else { 0 };
        let texts =
            client_id.len() + self.username.as_ref().map_or(0, String::len) + self.address.len() + cause;
        // A node of the tree may be half empty.
        2 * size_of::<(Box<[u8]>, Self)>()
            + texts
            + self.report.as_ref().map_or(0, |(_, report)| report.len())
    }

    fn record<'a>(&'a self, client_id: &'a [u8]) -> Record<'a> {
        Record::Site {
            client_id,
            username: self.username.as_deref().unwrap_or_default().as_bytes(),
            address: self.address.as_bytes(),
            since: self.since,
            is_idle: matches!(self.link, Link::Idle),
            cause: if let Link::Down(cause) = &self.link { cause.as_bytes() } else { &[] },
            report: self.report.as_ref().map(|(at, report)| (*at, &**report)),
        }
    }

    fn is_linked_by(&self, id: ConnectionId) -> bool {
        matches!(self.link, Link::Up { connection, .. } if connection == id)
    }

    fn status(&self, client_id: &[u8], now: Instant, connections: &Connections) -> SiteStatus {
        let (state, received) = match &self.link {
            Link::Up { connection, .. } => (SiteState::Up, connections[*connection].publishes()),
            Link::Idle => (SiteState::Idle, 0),
            Link::Down(cause) => (SiteState::Down(cause.clone()), 0),
        };
        let is_stale = !matches!(self.link, Link::Up { has_reported: true, .. });
        SiteStatus {
            client_id: unnumbered_text(client_id),
            username: self.username.clone(),
            address: self.address.clone(),
            state,
            since: now.since(self.since),
            links: self.links,
            is_flapping: self.logins.are_too_many(now),
            received: self.received + received,
            rate: None,
            report: self.report.as_ref().and_then(|(at, report)| {
                Some(LastReport { content: Report::decode(report).ok()?, age: now.since(*at), is_stale })
            }),
        }
    }
}

impl Sites {
    fn has_room(&self, cx: &Context, bytes: usize) -> bool {
        self.bytes + bytes <= cx.budget.limit() / MEMORY_SHARE && cx.budget.has_room(Tier::State, bytes)
    }

    /// Lists a new site, if there is room. One that is down never makes way, as that would hide its outage.
    fn add(&mut self, cx: &mut Context, client_id: &[u8], site: Site) {
        let cost = site.cost(client_id);
        if self.table.len() < MOST_SITES && self.has_room(cx, cost) {
            cx.budget.charge(cost);
            self.bytes += cost;
            self.table.insert(client_id.into(), site);
        } else if !core::mem::replace(&mut self.is_full, true) {
            log!(cx, Warning, "The list of sites is full, so {} is not watched.", Escaped(client_id));
        }
    }

    /// Changes a site, charges for it anew, and stores it. Nothing waits for the store.
    fn update(&mut self, cx: &mut Context, client_id: &[u8], change: impl FnOnce(&mut Site)) {
        let Some(site) = self.table.get_mut(client_id) else { return };
        let before = site.cost(client_id);
        change(site);
        let after = site.cost(client_id);
        cx.budget.release(before);
        cx.budget.charge(after);
        self.bytes = self.bytes - before + after;
        // While the store fails its batches pile up in memory, which messages need more.
        if !cx.journal.is_failing() {
            cx.journal.put(site.record(client_id));
        }
    }

    /// A client has logged in. It is a site if it is a bridge that will come back under the same identifier.
    pub fn logged_in(&mut self, cx: &mut Context, who: Origin<'_>, link: &Connection, connect: &Connect<'_>) {
        let is_assigned = connect.client_id.is_empty() && who.username != Some(who.client_id);
        if !is_bridge(connect) || is_assigned {
            return;
        }
        let (is_lazy, now) = (extension::has(connect.properties, extension::LAZY), cx.now);
        let new = || Site {
            link: Link::Up { connection: link.id(), is_lazy, has_reported: false },
            since: now,
            username: who.username.map(unnumbered_text),
            address: unnumbered_text(link.address().as_bytes()),
            links: 0,
            logins: Burst::default(),
            received: 0,
            report: None,
        };

        if !self.table.contains_key(who.client_id) {
            self.add(cx, who.client_id, new());
        }
        self.update(cx, who.client_id, |site| {
            // A lazy bridge dials whenever it has something to send.
            if !matches!(site.link, Link::Idle) {
                site.logins.count(now);
            }
            *site = Site {
                links: site.links + 1,
                logins: site.logins,
                received: site.received,
                report: site.report.take(),
                ..new()
            };
        });
    }

    /// A client's connection has begun to close.
    pub fn disconnected(
        &mut self,
        cx: &mut Context,
        client_id: &[u8],
        link: &Connection,
        reason: CloseReason<'_>,
    ) {
        if !self.table.get(client_id).is_some_and(|site| site.is_linked_by(link.id())) {
            return;
        }
        let since = if reason.is_timeout() { link.last_heard(cx.now) } else { cx.now };
        self.update(cx, client_id, |site| {
            (site.since, site.received) = (since, site.received + link.publishes());
            site.link = match (&site.link, reason) {
                (Link::Up { is_lazy: true, .. }, CloseReason::ByPeer(Reason::SUCCESS)) => Link::Idle,
                _ => Link::Down(unnumbered_text(cause_of(reason).as_bytes())),
            };
        });
    }

    /// Takes an edge's report. If it cannot be read or kept, the report before it becomes stale.
    pub fn reported(&mut self, cx: &mut Context, client_id: &[u8], link: ConnectionId, report: &[u8]) {
        let Some(site) = self.table.get(client_id).filter(|site| site.is_linked_by(link)) else { return };
        let growth = report.len().saturating_sub(site.report.as_ref().map_or(0, |(_, old)| old.len()));
        let is_kept = (growth == 0 || self.has_room(cx, growth)) && Report::decode(report).is_ok();
        let now = cx.now;
        self.update(cx, client_id, |site| {
            if let Link::Up { has_reported, .. } = &mut site.link {
                *has_reported = is_kept;
            }
            if is_kept {
                site.report = Some((now, report.into()));
            }
        });
    }

    /// Removes a site until it next dials in. Returns whether there was one.
    pub fn forget(&mut self, cx: &mut Context, client_id: &[u8]) -> bool {
        let Some(site) = self.table.remove(client_id) else { return false };
        log!(cx, Notice, "An operator removes {} from the list of sites.", Escaped(client_id));
        cx.budget.release(site.cost(client_id));
        (self.bytes, self.is_full) = (self.bytes - site.cost(client_id), false);
        cx.journal.delete(site.record(client_id));
        true
    }

    pub fn recover(&mut self, cx: &mut Context, record: Record<'_>) -> Result<(), Corrupt> {
        let Record::Site { client_id, username, address, since, is_idle, cause, report } = record else {
            return Err(Corrupt);
        };
        if self.table.contains_key(client_id) || report.is_some_and(|(_, it)| Report::decode(it).is_err()) {
            return Err(Corrupt);
        }
        let whole = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let site = Site {
            link: if is_idle { Link::Idle } else { Link::Down(Escaped(cause).to_string()) },
            since: since.min(cx.now),
            username: Some(whole(username)).filter(|name| !name.is_empty()),
            address: whole(address),
            links: 0,
            logins: Burst::default(),
            received: 0,
            report: report.map(|(at, report)| (at, report.into())),
        };
        self.add(cx, client_id, site);
        // One that was up went down when the broker died, which was no later than now.
        if !is_idle && cause.is_empty() {
            let now = cx.now;
            self.update(cx, client_id, |site| (site.link, site.since) = (Link::Down(NOT_BACK.into()), now));
        }
        Ok(())
    }

    /// The totals, with an empty list.
    pub fn totals(&self) -> SitesStatus {
        let count = |is_it: fn(&Link) -> bool| self.table.values().filter(|site| is_it(&site.link)).count();
        SitesStatus {
            total: self.table.len(),
            up: count(|link| matches!(link, Link::Up { .. })),
            down: count(|link| matches!(link, Link::Down(_))),
            is_full: self.is_full,
            ..SitesStatus::default()
        }
    }

    pub fn list(&self, now: Instant, connections: &Connections) -> impl Iterator<Item = SiteStatus> {
        self.table.iter().map(move |(client_id, site)| site.status(client_id, now, connections))
    }

    pub fn audit(&self, audit: &mut Audit) {
        audit.bytes += self.table.iter().map(|(client_id, site)| site.cost(client_id)).sum::<usize>();
    }
}
