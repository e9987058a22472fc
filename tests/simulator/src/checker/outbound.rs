//! Messages that leave the broker: to whom, how often, in what order and how many at once.

use hikyaku_core::codec::{Ack, AckKind, Publish, QoS, Reason};

use super::accounts::{Cargo, Debt, Entry, Sink};
use super::session::Link;
use super::{BRIDGE, Checker, LINGER, Stamp, matches};
use crate::letter::{self, Letter};
use crate::marks::Mark;
use crate::plan::{AUDITOR, BRIDGE_USER};
use crate::stream::text;

/// A QoS 2 delivery, as its receiver must remember it.
pub struct Delivery {
    pub cargo: Option<Cargo>,
    /// Whether its PUBREL has been sent.
    pub released: bool,
    /// Whether the broker may have forgotten it with the session.
    pub in_doubt: bool,
}

/// Something that gives a group or bridge a reason to depart from the plain course.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Upset {
    /// Messages may change places.
    Disorder,
    /// That, and a message may be charged an attempt.
    Failure,
}

/// A fault, unless it is explained by connections that the broker has ended but not yet closed.
pub struct Suspicion {
    sink: Sink,
    upset: Upset,
    missing: usize,
    pub until: u64,
    pub charge: String,
}

impl Checker {
    pub(super) fn deliver(&mut self, link: &mut Link, publish: Publish<'_>) {
        let (letter, packet_id) = (letter::read(publish.topic, publish.payload), publish.packet_id);
        let topic = self.local_name(link, text(publish.topic));
        if publish.retain && self.sessions[link.session].client_id == AUDITOR {
            self.retained.audited.insert(topic.clone(), publish.payload.into());
        }
        let cargo = letter.map(|letter| self.identify(link, letter, &topic, publish));
        // Other brokers drop messages in silence, so a bridge asks them again. The answer may cross the repeat.
        let may_repeat = link.session == BRIDGE && !link.is_hikyaku && publish.dup;
        if may_repeat && link.accepted.get(&packet_id) == Some(&cargo) {
            return;
        }
        let delivery = self.sessions[link.session].deliveries.get(&packet_id).filter(|_| packet_id != 0);
        let is_resend = delivery.is_some_and(|delivery| delivery.cargo == cargo && !delivery.released);
        let is_free = delivery.is_none_or(|delivery| delivery.in_doubt);
        assert!(is_resend || is_free, "packet identifier {packet_id} still belongs to a QoS 2 message");
        assert!(!is_resend || is_free || publish.dup, "a repeat lacks the DUP flag"); // [MQTT-3.3.1-1]
        if publish.qos > QoS::AtMostOnce {
            link.topics.extend((link.session == BRIDGE).then_some((packet_id, (topic, link.ping_responses))));
            let before = link.unacknowledged.insert(packet_id, cargo);
            let is_right = before.is_none_or(|before| may_repeat && before == cargo);
            self.marks.count(Mark::RepeatedOnLink, before.is_some().into());
            assert!(is_right, "packet identifier {packet_id} is in use");
            assert!(link.in_flight() <= link.window, "more than {} are in flight", link.window);
        }
        let deliveries = &mut self.sessions[link.session].deliveries;
        if publish.qos == QoS::ExactlyOnce {
            deliveries.insert(packet_id, Delivery { cargo, released: false, in_doubt: false });
        } else {
            deliveries.remove(&packet_id);
        }
        if let Some(cargo) = cargo.filter(|cargo| cargo.counted) {
            self.check_order(link, cargo);
            // QoS 0 passes a message that was chosen before it, but waits in the output for a sync.
            if link.session == BRIDGE && publish.qos > QoS::AtMostOnce {
                self.check_priority(link, cargo.entry);
            }
            self.count_copy(link, cargo, publish.qos, is_resend);
        }
    }

    /// Finds on whose account a message is sent, and checks that this receiver may have it.
    fn identify(&mut self, link: &Link, letter: Letter, topic: &str, publish: Publish<'_>) -> Cargo {
        let number = self.accounts.find(letter).unwrap_or_else(|| panic!("m{letter} was never taken here"));
        let entry = &self.accounts.entries[number];
        assert!(entry.arrivals > 0 || entry.is_will, "m{letter} was refused and delivered");
        assert!(link.session == BRIDGE || self.could_read(link, entry), "the ACL denies m{letter}");
        let subscriptions = &self.sessions[link.session].subscriptions;
        let subscription = subscriptions.iter().find(|subscription| matches(&subscription.filter, topic));
        let subscription = subscription.unwrap_or_else(|| panic!("nothing was subscribed to {topic}"));
        if let Some(dead) = topic.strip_prefix("$dead/") {
            return self.identify_dead_letter(number, dead);
        }
        assert_eq!(entry.topic, topic, "m{letter} has the wrong topic");
        assert!(entry.retain || !publish.retain, "m{letter} was not published to be retained");
        assert!(
            entry.retain || publish.qos == entry.qos.min(subscription.qos).min(link.max_qos),
            "m{letter} has the wrong QoS"
        );
        // A broker is sent the value without the flag once a newer one has replaced it.
        let is_to_broker = link.login.user == BRIDGE_USER;
        let is_retained_copy = (publish.retain || (entry.retain && is_to_broker))
            && subscription.sink == Sink::Session(link.session);
        let counted = !is_retained_copy && !entry.is_will;
        let has_claim = entry.claim(subscription.sink).is_some();
        assert!(has_claim || !counted, "m{letter} came when its receiver was not subscribed");
        Cargo { entry: number, sink: subscription.sink, counted }
    }

    /// By any ACL that has held while both the connection and the message were there.
    fn could_read(&self, link: &Link, entry: &Entry) -> bool {
        let held = self.rights.partition_point(|(from, _)| *from < link.number.max(entry.first)) - 1;
        self.rights[held..].iter().any(|(_, rights)| rights.allow(&link.login.user, &entry.topic))
    }

    /// A dead letter pays the debt to the group or bridge that gave it up, which must have had cause.
    pub(super) fn identify_dead_letter(&mut self, number: usize, name: &str) -> Cargo {
        let entry = &self.accounts.entries[number];
        let owner = name.strip_suffix(&entry.topic).and_then(|owner| owner.strip_suffix('/'));
        let sink = match owner.unwrap_or_else(|| panic!("m{} died as {name}", entry.letter)) {
            "$bridge/up" => Sink::Session(BRIDGE),
            group => self.group_named(group),
        };
        let (letter, first, claim) = (entry.letter, entry.first, entry.claim(sink));
        assert!(claim.is_some() || !entry.is_ordinary(), "m{letter} died in a queue that it was never in");
        if sink == Sink::Session(BRIDGE) {
            self.marks.hit(Mark::BridgeDeadLetter);
            assert!(self.bridge_may_give_up(&entry.topic, entry.len), "m{letter} was given up on a guess");
        } else {
            self.marks.hit(Mark::GroupDeadLetter);
            let may_end = !self.is_declared(sink) || entry.qos == QoS::ExactlyOnce;
            let is_explained = may_end || claim.is_none_or(|claim| claim.refused);
            let failures =
                if is_explained { 0 } else { self.site.settings.sharing.defaults.max_attempts.into() };
            self.demand(sink, Upset::Failure, failures, first, || format!("m{letter} was given up too soon"));
        }
        Cargo { entry: number, sink, counted: false }
    }

    pub(super) fn bridge_may_give_up(&self, topic: &str, len: usize) -> bool {
        let bridge = &self.site.settings.bridges[0];
        let lanes = || self.lanes.iter().flat_map(|(_, lanes)| &lanes.named);
        let is_limited =
            bridge.max_queued_bytes.is_some() || lanes().any(|lane| lane.max_queued_bytes.is_some());
        let may_wait = !self.site.bridge_drops_oldest() || lanes().any(|lane| lane.queue_full.is_some());
        bridge.max_packet_size.is_some_and(|most| len > most)
            || self.invalid.contains(topic)
            || ((is_limited || self.is_cramped)
                && may_wait
                && (self.has_unseen_deliveries || self.unwelcome.contains(topic)))
    }

    fn count_copy(&mut self, link: &Link, cargo: Cargo, qos: QoS, is_resend: bool) {
        let Entry { letter, arrivals, .. } = self.accounts.entries[cargo.entry];
        self.accounts.update(cargo, |claim| {
            self.marks.count(Mark::Redelivered, claim.sent_on.replace(link.number).is_some().into());
            // This may be the last output of a member whose work has gone to another.
            let is_late = matches!(cargo.sink, Sink::Group(_)) && link.alive_at <= claim.copied_at;
            if is_resend || (is_late && qos == QoS::AtLeastOnce) {
                return;
            }
            let arrivals = arrivals + claim.replays;
            assert!(claim.exact_copies < arrivals, "m{letter} was doubled at QoS 2");
            assert!(claim.exact_copies + claim.loose_copies < arrivals, "m{letter} was repeated needlessly");
            match qos {
                QoS::AtMostOnce => claim.loose_copies += 1,
                QoS::AtLeastOnce => {}
                QoS::ExactlyOnce => {
                    (claim.exact_copies, claim.copied_at) = (claim.exact_copies + 1, self.now)
                }
            }
        });
    }

    fn check_order(&mut self, link: &Link, cargo: Cargo) {
        let (entry, later) = self.accounts.entries[cargo.entry..].split_first().expect("it is there");
        if !entry.is_ordinary()
            || entry.claim(cargo.sink).is_some_and(|it| it.debt == Debt::Paid || it.is_out_of_order)
        {
            return;
        }
        // One that had expired may not have, if a crash takes the clock back.
        let is_strict =
            cargo.sink == Sink::Session(link.session) && !(entry.expires && self.crashed > entry.first);
        let overtook = |other: &&Entry| {
            other.follows(entry)
                && other.claim(cargo.sink).is_some_and(|claim| {
                    claim.sent_on == Some(link.number)
                        || (is_strict && claim.sent_on.is_some() && claim.debt == Debt::Paid)
                })
        };
        let Some(other) = later.iter().find(overtook) else { return };
        let charge = format!("m{} overtook m{}", other.letter, entry.letter);
        match cargo.sink {
            // A retry follows what was in flight behind it. The order that counts is the one in which they are taken.
            Sink::Session(BRIDGE) if entry.claim(cargo.sink).is_some_and(|claim| claim.sent_on.is_some()) => {
            }
            Sink::Session(BRIDGE) if self.may_be_overtaken(entry) => self.marks.hit(Mark::LiveFirst),
            Sink::Session(_) => panic!("{charge}"),
            Sink::Group(_) => self.demand(cargo.sink, Upset::Disorder, 1, entry.first, || charge),
        }
    }

    /// The receiver's PUBACK, PUBREC or PUBCOMP.
    pub(super) fn receiver_answers(&mut self, link: &mut Link, ack: Ack) {
        let (cargo, refused) =
            (link.unacknowledged.get(&ack.packet_id).copied().flatten(), ack.reason.0 >= 0x80);
        if let Some((topic, _)) = link.topics.get(&ack.packet_id).cloned() {
            link.accepted.extend((!refused).then_some((ack.packet_id, cargo)));
            self.refused_topics.extend(refused.then(|| topic.clone()));
            match ack.reason {
                Reason::NOT_AUTHORIZED => self.unwelcome.insert(topic),
                Reason::TOPIC_INVALID => self.invalid.insert(topic),
                _ => false,
            };
        }
        if ack.kind != AckKind::PubRec || refused {
            link.topics.remove(&ack.packet_id);
            link.unacknowledged.remove(&ack.packet_id);
            self.sessions[link.session].deliveries.remove(&ack.packet_id);
        }
        let Some(cargo) = cargo.filter(|_| ack.kind != AckKind::PubComp) else { return };
        if refused && ack.kind == AckKind::PubRec {
            self.accounts.refund(cargo);
        }
        // A client may turn down its own copy. A group or bridge still answers for it.
        if refused && (link.session == BRIDGE || cargo.sink != Sink::Session(link.session)) {
            self.accounts.update(cargo, |claim| claim.refused = true);
            return self.upset(cargo.sink, Upset::Failure);
        }
        self.marks.hit(if link.session == BRIDGE { Mark::Bridged } else { Mark::Delivered });
        if link.session == BRIDGE {
            let (len, keep_alive) =
                (self.accounts.entries[cargo.entry].len, self.site.settings.bridges[0].keepalive_interval);
            let is_slow =
                self.site.link_speed.is_some_and(|speed| len as u64 > speed * u64::from(keep_alive));
            self.marks.count(Mark::SlowMessage, is_slow.into());
        }
        self.accounts.update(cargo, |claim| {
            self.marks.count(Mark::RetryTaken, (link.session == BRIDGE && claim.refused).into());
            claim.debt = Debt::Paid;
        });
        if ack.kind == AckKind::PubAck {
            link.unproven.push_back((self.now, cargo));
        }
    }

    /// The broker's PUBREL.
    pub(super) fn released(&mut self, link: &Link, ack: Ack) {
        if let Some(delivery) = self.sessions[link.session].deliveries.get_mut(&ack.packet_id) {
            (delivery.released, delivery.in_doubt) = (true, false);
        }
    }

    /// Asks for so many upsets since a moment. Those still missing must show within [`LINGER`].
    fn demand(
        &mut self,
        sink: Sink,
        upset: Upset,
        count: usize,
        since: Stamp,
        charge: impl FnOnce() -> String,
    ) {
        let recent = self.upsets.iter().rev().take_while(|(stamp, ..)| *stamp > since);
        let seen = recent.filter(|(_, whose, kind)| *whose == sink && *kind >= upset).count();
        if seen < count {
            let (missing, until) = (count - seen, self.now + LINGER);
            self.suspicions.push(Suspicion { sink, upset, missing, until, charge: charge() });
        }
    }

    pub(super) fn upset(&mut self, sink: Sink, upset: Upset) {
        self.upsets.push((self.stamp, sink, upset));
        self.suspicions.retain_mut(|suspicion| {
            suspicion.missing -= usize::from(suspicion.sink == sink && upset >= suspicion.upset);
            suspicion.missing > 0
        });
    }

    pub(super) fn upset_groups(&mut self, session: usize, upset: Upset) {
        self.sessions[session].groups().into_iter().for_each(|sink| self.upset(sink, upset));
    }

    pub(super) fn upset_all(&mut self) {
        (0..self.site.groups.len()).for_each(|group| self.upset(Sink::Group(group), Upset::Disorder));
    }
}
