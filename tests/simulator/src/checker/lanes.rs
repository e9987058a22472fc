//! What a bridge's lanes promise, and what their settings allow them to do to a message.

use hikyaku_core::codec::QoS;
use hikyaku_core::config::{BacklogPolicy, Lane, Lanes, WhenFull};

use super::accounts::{Debt, Entry, Sink};
use super::session::Link;
use super::{BRIDGE, Checker, Stamp, matches};
use crate::marks::Mark;

impl Checker {
    /// A topic's lane, with the bridge's own settings filled in where they apply.
    fn lane_in(&self, lanes: &Lanes, topic: &str) -> Lane {
        let first = lanes.filters.iter().find(|(filter, _)| matches(filter, topic));
        let own = || Lane { settings: lanes.own, ..Lane::default() };
        self.inheriting(first.map_or_else(own, |(_, index)| lanes.named[*index].clone()))
    }

    fn inheriting(&self, lane: Lane) -> Lane {
        let of_bridge = self.site.settings.bridges.first().map(|bridge| bridge.queue_full);
        Lane { queue_full: lane.queue_full.or(of_bridge), ..lane }
    }

    pub(super) fn lane_of(&self, topic: &str) -> Lane {
        self.lane_in(&self.lanes.last().expect("there is a first").1, topic)
    }

    /// The settings that a message's topic has had since it came.
    fn lanes_of<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = Lane> + 'a {
        self.lanes_since(entry).map(|lanes| self.lane_in(lanes, &entry.topic))
    }

    fn lanes_since(&self, entry: &Entry) -> impl Iterator<Item = &Lanes> + Clone {
        let held = self.lanes.partition_point(|(from, _)| *from < entry.first) - 1;
        self.lanes[held..].iter().map(|(_, lanes)| lanes)
    }

    /// The same, and those of every other lane once the topic may have moved. Its messages stay in their old lane.
    fn may_have_met(&self, entry: &Entry, has_setting: impl Fn(&Lane) -> bool) -> bool {
        let others = self.lanes_since(entry).skip(1).flat_map(|lanes| {
            let named = lanes.named.iter().map(|lane| self.inheriting(lane.clone()));
            named.chain([self.lane_in(lanes, "")])
        });
        self.lanes_of(entry).chain(others).any(|lane| has_setting(&lane))
    }

    pub(super) fn may_be_overtaken(&self, entry: &Entry) -> bool {
        let qos = self.site.route_out(&entry.topic).map_or(entry.qos, |route| route.qos.min(entry.qos));
        (qos == QoS::AtMostOnce && self.lanes_since(entry).count() > 1)
            || entry.claim(Sink::Session(BRIDGE)).is_some_and(|claim| claim.is_out_of_order)
            || self.lanes_of(entry).any(|lane| lane.settings.backlog == BacklogPolicy::LiveFirst)
    }

    pub(super) fn may_be_too_old(&self, entry: &Entry) -> bool {
        self.lanes_of(entry).any(|lane| lane.settings.max_age.is_some())
    }

    pub(super) fn may_be_dropped_as_oldest(&self, entry: &Entry) -> bool {
        self.may_have_met(entry, |lane| lane.queue_full == Some(WhenFull::DropOldest))
    }

    pub(super) fn may_be_superseded(&self, entry: &Entry) -> bool {
        // A message is queued at some moment before its acknowledgement. A will has no such moment that can be seen, and
        // a retained value may be queued again at any time.
        let queued_by = |other: &Entry| match other.claim(Sink::Session(BRIDGE)) {
            Some(claim) if claim.owed_at > 0 && other.is_ordinary() => claim.owed_at.max(other.last),
            _ if other.qos == QoS::AtMostOnce && other.is_ordinary() => 0,
            _ => Stamp::MAX,
        };
        let is_newer = |other: &Entry| queued_by(other) > entry.first;
        let mut others = self.accounts.entries.iter().filter(|other| other.letter != entry.letter);
        let was_deleted =
            self.retained.writers.iter().any(|(topic, _, to)| *topic == entry.topic && to.is_none());
        self.lanes_of(entry).any(|lane| lane.settings.backlog == BacklogPolicy::LatestOnly)
            && (was_deleted || others.any(|other| other.topic == entry.topic && is_newer(other)))
    }

    /// A message that goes for the first time must not pass one of a higher lane that is surely ready to go.
    pub(super) fn check_priority(&mut self, link: &Link, number: usize) {
        let sent = &self.accounts.entries[number];
        let is_unsent =
            |entry: &Entry| entry.claim(Sink::Session(BRIDGE)).is_some_and(|it| it.sent_on.is_none());
        // Otherwise a lane may have to be read from the store, or a topic may be parked unseen.
        let may_be_held = self.lanes.len() > 1 || self.is_cramped || self.has_unseen_deliveries;
        // What was in flight goes first on a new link [MQTT-4.4.0-1], even if it was never seen on the last.
        if may_be_held || sent.first < self.link_ended || !is_unsent(sent) {
            return;
        }
        let priority = |entry: &Entry| self.lane_of(&entry.topic).settings.priority;
        let ready = self
            .accounts
            .entries
            .iter()
            .filter(|entry| is_unsent(entry) && self.is_ready(link, entry, link.number.max(sent.first)));
        let (mut passed, is_troubled) = (false, self.is_troubled(&sent.topic));
        for other in ready.filter(|_| !is_troubled) {
            assert!(
                priority(other) <= priority(sent),
                "m{} went before m{} of a higher lane",
                sent.letter,
                other.letter
            );
            passed |= priority(other) < priority(sent) && other.first < sent.first;
        }
        self.marks.count(Mark::PriorityPassed, passed.into());
    }

    /// Whether the message has been in the bridge's memory since before a moment, and nothing may hold it back.
    fn is_ready(&self, link: &Link, entry: &Entry, since: Stamp) -> bool {
        let lane = self.lane_of(&entry.topic);
        entry
            .claim(Sink::Session(BRIDGE))
            .is_some_and(|claim| claim.debt == Debt::Owed && claim.owed_at < since)
            && entry.first > self.went_down
            && entry.is_ordinary()
            && !entry.expires
            && entry.len <= link.login.max_packet
            && lane.rate_limit == Default::default()
            && !(self.may_be_too_old(entry)
                || self.may_be_dropped_as_oldest(entry)
                || self.may_be_superseded(entry))
            && !self.is_troubled(&entry.topic)
    }

    /// Whether the topic may be parked.
    fn is_troubled(&self, topic: &str) -> bool {
        self.unwelcome.contains(topic) || self.refused_topics.contains(topic) || !self.only_met_hikyaku
    }
}
