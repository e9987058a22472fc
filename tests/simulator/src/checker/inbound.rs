//! Messages that come to the broker, and what it takes on by acknowledging them.

use hikyaku_core::codec::property::{MESSAGE_EXPIRY, WILL_DELAY};
use hikyaku_core::codec::{Ack, AckKind, Publish, QoS, Version, Will};

use hikyaku_core::config::Direction;

use super::ledger::{Debt, Entry, Sink};
use super::session::{Link, Standing};
use super::{BRIDGE, Checker, Stamp, matches};
use crate::letter::{self, LASTING, Letter};
use crate::marks::Mark;
use crate::stream::text;

/// One PUBLISH, or one will.
#[derive(Clone, Default)]
pub struct Arrival {
    stamp: Stamp,
    qos: QoS,
    pub entry: Option<usize>,
    /// Whether the broker may take it for a new message.
    counts: bool,
    /// Its topic, if it asks to be retained.
    retains: Option<String>,
    /// Whether it may leave the retained value as it is all the same.
    may_yield: bool,
    /// The stamp of the arrival that an acknowledgement vouches for: its own, or that of the QoS 2
    /// message which it repeats.
    vouches_for: Option<Stamp>,
    /// Whether an acknowledgement would make a bridge drop a message that was not taken.
    must_fail: bool,
}

/// A QoS 2 packet identifier that is in use.
pub struct Received {
    letter: Option<Letter>,
    /// When it came, unless the ACL denied it.
    taken: Option<Stamp>,
    /// Whether the broker may have forgotten it with the session.
    pub in_doubt: bool,
}

/// How a sink stands to a message at the moment of its arrival.
struct Interest {
    sink: Sink,
    sure: bool,
    durable: bool,
}

impl Checker {
    pub(super) fn arrive(&mut self, link: &mut Link, publish: Publish<'_>) {
        let (letter, stamp) = (letter::read(publish.topic, publish.payload), self.stamp);
        let topic = self.local_name(link, text(publish.topic));
        let allowed = link.session == BRIDGE || self.rights().allow(&link.login.user, &topic);
        let mut arrival =
            Arrival { stamp, qos: publish.qos, counts: true, vouches_for: Some(stamp), ..Arrival::default() };
        let mut is_repeat = false;
        if publish.qos == QoS::ExactlyOnce {
            let received = &mut self.sessions[link.session].received;
            match received.get(&publish.packet_id) {
                Some(first) if first.letter == letter && first.taken.is_some() => {
                    self.marks.hit(Mark::QoS2Repeated);
                    (is_repeat, arrival.counts, arrival.vouches_for) = (true, first.in_doubt, first.taken);
                }
                // Its sender lost the session. The broker cannot know that this is no repeat.
                Some(_) => (is_repeat, arrival.vouches_for) = (true, None),
                None => {
                    let first = Received { letter, taken: allowed.then_some(stamp), in_doubt: false };
                    received.insert(publish.packet_id, first);
                }
            }
        }
        if !allowed {
            self.marks.hit(Mark::WriteDenied);
            arrival.must_fail = !is_repeat && (link.is_bridge || link.version == Version::V5);
        } else if !topic.starts_with('$') {
            if publish.retain {
                self.retained.of(&topic).push((stamp, letter));
                if publish.qos == QoS::AtMostOnce && self.site.is_short_of_memory() {
                    self.retained.of(&topic).push((stamp, None)); // MQTT 3.1.1 [MQTT-3.3.1-7]
                }
                arrival.retains = Some(topic.clone());
                // Where two values cross on a bridge, both sides settle on the one that is going out.
                let mut both_ways =
                    self.site.routes.iter().filter(|route| route.direction == Direction::Both);
                arrival.may_yield =
                    link.session == BRIDGE && both_ways.any(|route| topic.starts_with(route.local));
            }
            arrival.entry = letter.map(|letter| self.enter(link, letter, topic, publish, false));
        }
        if let Some(entry) = arrival.entry {
            self.ledger.entries[entry].arrivals += u32::from(arrival.counts);
            self.stake_claims(entry, link.session, publish.qos, is_repeat);
        }
        if publish.qos > QoS::AtMostOnce {
            link.unanswered.push_back((publish.packet_id, arrival));
        }
    }

    /// The name that a topic on the wire has on this broker.
    pub(super) fn local_name(&self, link: &Link, topic: &str) -> String {
        let (root, leaf) = topic.split_once('/').expect("two levels");
        if link.session != BRIDGE || root == "$SYS" {
            return topic.into();
        }
        let route = self.site.routes.iter().find(|route| route.remote == root);
        [route.unwrap_or_else(|| panic!("no rule carries {topic}")).local, leaf].join("/")
    }

    fn enter(
        &mut self,
        link: &Link,
        letter: Letter,
        topic: String,
        publish: Publish<'_>,
        will: bool,
    ) -> usize {
        let number = self.ledger.enter(Entry {
            letter,
            topic,
            len: publish.payload.len(),
            qos: publish.qos,
            retain: publish.retain,
            is_will: will,
            expires: publish.properties.number(MESSAGE_EXPIRY).is_some_and(|seconds| seconds < LASTING / 2),
            source: link.session,
            first: self.stamp,
            last: self.stamp,
            arrivals: 0,
            claims: Vec::new(),
        });
        let entry = &mut self.ledger.entries[number];
        entry.retain |= publish.retain;
        assert!(entry.retain || entry.source == link.session, "m{letter} has come round in a loop");
        (entry.last, entry.qos) = (self.stamp, entry.qos.max(publish.qos));
        number
    }

    /// A will is owed to those who are subscribed from its CONNECT on.
    pub(super) fn register_will(&mut self, link: &Link, will: Will<'_>) -> Option<Arrival> {
        let publish = Publish { payload: will.payload, qos: will.qos, ..Publish::default() };
        let entry =
            self.enter(link, letter::read(will.topic, will.payload)?, text(will.topic).into(), publish, true);
        self.stake_claims(entry, link.session, will.qos, false);
        let arrival = Arrival { entry: Some(entry), vouches_for: Some(self.stamp), ..Arrival::default() };
        (will.properties.number(WILL_DELAY).unwrap_or(0) == 0).then_some(arrival)
    }

    /// Every sink that may want the message. A group is listed once for each reason that it has.
    fn interests(&self, entry: &Entry, source: usize) -> Vec<Interest> {
        let mut interests = Vec::new();
        for (number, group) in self.site.groups.iter().enumerate() {
            if group.declared && entry.topic.starts_with(group.root) {
                interests.push(Interest { sink: Sink::Group(number), sure: true, durable: true });
            }
        }
        for (number, session) in self.sessions.iter().enumerate() {
            for subscription in &session.subscriptions {
                if subscription.standing == Standing::Absent
                    || (subscription.no_local && number == source)
                    || !matches(&subscription.filter, &entry.topic)
                {
                    continue;
                }
                let is_own = subscription.sink == Sink::Session(number);
                let sure = subscription.standing == Standing::Sure
                    && subscription.qos > QoS::AtMostOnce
                    && self.now < session.ends
                    && session.can_take(self.rights(), &entry.topic, entry.len)
                    && (is_own || !entry.is_will);
                interests.push(Interest {
                    sink: subscription.sink,
                    sure,
                    durable: is_own || session.is_persistent(),
                });
            }
        }
        interests
    }

    fn stake_claims(&mut self, entry: usize, source: usize, qos: QoS, is_repeat: bool) {
        let interests = self.interests(&self.ledger.entries[entry], source);
        let entry = &mut self.ledger.entries[entry];
        interests.iter().for_each(|interest| entry.add_claim(interest.sink));
        for claim in
            entry.claims.iter_mut().filter(|claim| matches!(claim.debt, Debt::None | Debt::Pending(_)))
        {
            let mut sure = interests.iter().filter(|interest| interest.sure && interest.sink == claim.sink);
            let (is_owed, durable) = (sure.clone().next().is_some(), sure.any(|interest| interest.durable));
            if !is_owed || qos == QoS::AtMostOnce {
                claim.forgive();
            } else if is_repeat {
                // Either arrival may be the one that took effect.
                claim.durable &= durable;
            } else {
                (claim.debt, claim.durable) = (Debt::Pending(self.stamp), durable);
            }
            claim.since = self.now;
        }
    }

    /// The broker's PUBACK or PUBREC.
    pub(super) fn answer(&mut self, link: &mut Link, ack: Ack) {
        let qos = if ack.kind == AckKind::PubAck { QoS::AtLeastOnce } else { QoS::ExactlyOnce };
        let oldest = link.unanswered.iter().position(|(_, arrival)| arrival.qos == qos);
        let (packet_id, arrival) =
            oldest.and_then(|at| link.unanswered.remove(at)).expect("a PUBLISH to answer");
        assert_eq!(packet_id, ack.packet_id, "acknowledgements are out of order"); // [MQTT-4.6.0-2]
        if ack.reason.0 < 0x80 {
            assert!(!arrival.must_fail, "a message that the ACL denies was acknowledged");
            self.confirm(&arrival);
        } else if !self.is_superseded(link) {
            self.refuse(link, packet_id, &arrival);
        }
    }

    pub(super) fn confirm(&mut self, arrival: &Arrival) {
        let Some(vouched) = arrival.vouches_for else { return };
        if let Some(topic) = arrival.retains.as_ref().filter(|_| !arrival.may_yield) {
            self.retained.of(topic).retain(|(stamp, _)| *stamp >= vouched);
        }
        let claims = arrival.entry.map_or(&mut [][..], |entry| &mut self.ledger.entries[entry].claims);
        for claim in claims.iter_mut().filter(|claim| claim.debt == Debt::Pending(vouched)) {
            claim.debt = Debt::Owed;
        }
    }

    /// To refuse is to deliver to nobody, and to leave the retained value as it was.
    fn refuse(&mut self, link: &Link, packet_id: u16, arrival: &Arrival) {
        if arrival.qos == QoS::ExactlyOnce {
            self.sessions[link.session].received.remove(&packet_id);
        }
        if let Some(topic) = &arrival.retains {
            self.retained.of(topic).retain(|(stamp, _)| *stamp != arrival.stamp);
        }
        if let Some(entry) = arrival.entry.map(|entry| &mut self.ledger.entries[entry]) {
            self.marks.hit(Mark::Refused);
            entry.arrivals -= u32::from(arrival.counts);
            let was_sent = entry.claims.iter().any(|claim| claim.sent_on.is_some());
            assert!(entry.arrivals > 0 || !was_sent, "m{} was delivered and refused", entry.letter);
        }
    }

    /// The publisher's PUBREL.
    pub(super) fn release(&mut self, link: &Link, ack: Ack) {
        self.sessions[link.session].received.remove(&ack.packet_id);
    }
}
