//! Sends a Hikyaku hub this broker's report: at most once in a keep-alive, and only when it has changed.

use xxhash_rust::xxh64::xxh64;

use super::{Bridge, Forwarder};
use crate::Instant;
use crate::budget::Tier;
use crate::codec::{ConnAck, Packet, Publish, extension};
use crate::context::HAS_ADMIN;
use crate::journal::Commit;
use crate::status::{Backlog, Problem, Report};

/// The most that a PUBLISH adds to a report.
const HEADER_LEN: usize = 6 + extension::REPORT_TOPIC.len();

/// What has been reported on one link.
#[derive(Default)]
pub(super) struct Reporting {
    not_before: Instant,
    digest: Option<u64>,
}

impl Reporting {
    pub fn agreed(connack: &ConnAck<'_>) -> Option<Self> {
        (HAS_ADMIN && extension::has(connack.properties, extension::REPORTS)).then(Self::default)
    }
}

impl Bridge {
    pub fn sends_reports(&self) -> bool {
        self.is_up() && self.reporting.is_some() && !self.config.notifications_local_only
    }
}

impl Forwarder<'_> {
    /// Sends a report if one is due. It is never queued: if it cannot go now, the next offer replaces it.
    pub fn offer_report(&mut self, backlog: &Backlog, problems: &[Problem]) {
        let link = self.session.connection().filter(|_| self.bridge.sends_reports());
        let Some((link, reporting)) = link.zip(self.bridge.reporting.as_mut()) else { return };
        let (connection, now) = (&mut self.connections[link], self.cx.now);
        let room = (connection.peer().max_packet_size as usize).saturating_sub(HEADER_LEN);
        let report = Report::encode(backlog, problems, room);
        let digest = Some(xxh64(&report, 0));
        // A link is closed if it finds no memory for a packet, so there must be enough for its buffer to grow.
        let memory = 2 * (connection.outbox().len() + HEADER_LEN + report.len());
        let fits = report.len() <= room && self.cx.budget.has_room(Tier::State, memory);
        if now >= reporting.not_before && digest != reporting.digest && fits {
            *reporting = Reporting { not_before: now + self.bridge.liveness.keep_alive(), digest };
            let publish = Publish { topic: extension::REPORT_TOPIC, payload: &report, ..Publish::default() };
            connection.send(self.cx, Packet::Publish(publish), Commit::NONE);
        }
    }
}
