//! Which messages have arrived, and who may or must get them.

use std::collections::{BTreeMap, BTreeSet};

use hikyaku_core::codec::QoS;

use super::Stamp;
use crate::letter::Letter;

/// What a message can be owed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sink {
    /// A client's own subscriptions, or the bridge's.
    Session(usize),
    Group(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Debt {
    None,
    /// Owed as soon as the arrival with this stamp is acknowledged.
    Pending(Stamp),
    Owed,
    Paid,
}

/// A sink's right to a message.
#[derive(Debug)]
pub struct Claim {
    pub sink: Sink,
    pub debt: Debt,
    /// Whether the debt outlives a restart. That of a session goes with the session instead.
    pub durable: bool,
    /// The time of the arrival that made the debt.
    pub since: u64,
    /// When the broker acknowledged that arrival.
    pub owed_at: Stamp,
    /// Deliveries begun at QoS 2.
    pub exact_copies: u32,
    /// Other deliveries that the broker surely knows to be over. A crash may make it forget them.
    pub loose_copies: u32,
    /// When either was last counted.
    pub copied_at: u64,
    /// The connection on which it was last sent.
    pub sent_on: Option<Stamp>,
    /// Whether a receiver has answered with a failure.
    pub refused: bool,
    /// How often an operator may have put it back.
    pub replays: u32,
    /// Whether it may come after later messages: it was put back, or a crash may undo its deletion.
    pub is_out_of_order: bool,
}

impl Claim {
    pub fn forgive(&mut self) {
        if self.debt != Debt::Paid {
            self.debt = Debt::None;
        }
    }
}

/// A message that has arrived, perhaps more than once.
#[derive(Debug)]
pub struct Entry {
    pub letter: Letter,
    pub topic: String,
    pub len: usize,
    pub qos: QoS,
    pub retain: bool,
    pub is_will: bool,
    /// Whether its lifetime is short enough to run out.
    pub expires: bool,
    /// The session that published it.
    pub source: usize,
    pub first: Stamp,
    pub last: Stamp,
    /// How many times it came as a new message and was not refused. No sink may get it more often.
    pub arrivals: u32,
    /// The arrivals that were not refused, and the first one that was acknowledged.
    pub unrefused: Vec<Stamp>,
    pub acknowledged: Option<Stamp>,
    /// The arrivals that the ACL denied, but that were acknowledged because MQTT 3 cannot refuse.
    pub dropped: Vec<Stamp>,
    pub claims: Vec<Claim>,
}

impl Entry {
    pub fn claim(&self, sink: Sink) -> Option<&Claim> {
        self.claims.iter().find(|claim| claim.sink == sink)
    }

    pub fn add_claim(&mut self, sink: Sink) {
        if self.claim(sink).is_none() {
            self.claims.push(Claim {
                sink,
                debt: Debt::None,
                durable: true,
                since: 0,
                owed_at: 0,
                exact_copies: 0,
                loose_copies: 0,
                copied_at: 0,
                sent_on: None,
                refused: false,
                replays: 0,
                is_out_of_order: false,
            });
        }
    }

    /// Whether it must stay behind another: one publisher's messages on one topic at one QoS keep their order
    /// (MQTT 5, section 4.6).
    pub fn follows(&self, earlier: &Self) -> bool {
        (self.source, self.qos) == (earlier.source, earlier.qos)
            && self.first > earlier.last
            && self.is_ordinary()
            && self.topic == earlier.topic
    }

    /// Whether its place among others is fixed. A retained message comes again with each subscription,
    /// and a will has no moment of arrival that can be seen.
    pub fn is_ordinary(&self) -> bool {
        !self.retain && !self.is_will
    }
}

/// What a PUBLISH from the broker carries: an entry, on account of a sink.
#[derive(Clone, Copy, Debug)]
pub struct Cargo {
    pub entry: usize,
    pub sink: Sink,
    /// False for a retained copy or a dead letter, whose number is not limited.
    pub counted: bool,
}

/// A repeat may have lost the retain flag, and is still the same delivery.
impl PartialEq for Cargo {
    fn eq(&self, other: &Self) -> bool {
        (self.entry, self.sink) == (other.entry, other.sink)
    }
}

#[derive(Default)]
pub struct Accounts {
    /// In order of first arrival.
    pub entries: Vec<Entry>,
    by_letter: BTreeMap<Letter, usize>,
}

impl Accounts {
    pub fn find(&self, letter: Letter) -> Option<usize> {
        self.by_letter.get(&letter).copied()
    }

    /// The entry for a message, which is this one if it is new.
    pub fn enter(&mut self, entry: Entry) -> usize {
        *self.by_letter.entry(entry.letter).or_insert_with(|| {
            self.entries.push(entry);
            self.entries.len() - 1
        })
    }

    /// Changes a claim, unless it went with its session.
    pub fn update(&mut self, cargo: Cargo, change: impl FnOnce(&mut Claim)) {
        let claims = &mut self.entries[cargo.entry].claims;
        claims.iter_mut().find(|claim| claim.sink == cargo.sink).map(change);
    }

    /// Undoes the count of a QoS 2 delivery that may rightly be made again.
    pub fn refund(&mut self, cargo: Cargo) {
        self.update(cargo, |claim| {
            claim.exact_copies = claim.exact_copies.saturating_sub(cargo.counted.into())
        });
    }

    pub fn forgive(&mut self, sink: Sink, which: impl Fn(&Entry, &Claim) -> bool) {
        for entry in &mut self.entries {
            if let Some(at) = entry.claims.iter().position(|claim| claim.sink == sink && which(entry, claim))
            {
                entry.claims[at].forgive();
            }
        }
    }

    pub fn put_out_of_order(&mut self, sink: Sink) {
        let claims = self.entries.iter_mut().flat_map(|entry| &mut entry.claims);
        claims.filter(|claim| claim.sink == sink).for_each(|claim| claim.is_out_of_order = true);
    }

    /// Takes away even the right to what has arrived so far.
    pub fn remove_claims(&mut self, sink: Sink) {
        self.entries.iter_mut().for_each(|entry| entry.claims.retain(|claim| claim.sink != sink));
    }

    pub fn restart(&mut self, crashed: bool) {
        for claim in self.entries.iter_mut().flat_map(|entry| &mut entry.claims) {
            claim.copied_at = 0;
            if !claim.durable {
                claim.forgive();
            }
            if crashed {
                claim.loose_copies = 0;
            }
        }
    }
}

/// For each topic, what may be retained there: the last value that was acknowledged, or any later one.
#[derive(Default)]
pub struct Retained {
    pub candidates: BTreeMap<String, Vec<(Stamp, Option<Letter>)>>,
    /// Topics whose last value may be known to a neighbour only: it was denied in silence, or passed on and then
    /// lost in a crash before it was acknowledged.
    pub unsure: BTreeSet<String>,
    /// Topics of which an operator may have purged a change that was on its way to a neighbour.
    pub purged: BTreeSet<String>,
    /// Each topic with each session that has asked to change it, and to what.
    pub writers: BTreeSet<(String, usize, Option<Letter>)>,
    /// The payloads that the auditor has been given.
    pub audited: BTreeMap<String, Vec<u8>>,
}

impl Retained {
    pub fn crash(&mut self) {
        let open = self.candidates.iter().filter(|(_, candidates)| candidates.len() > 1);
        self.unsure.extend(open.map(|(topic, _)| topic.clone()));
    }

    pub fn of(&mut self, topic: &str) -> &mut Vec<(Stamp, Option<Letter>)> {
        self.candidates.entry(topic.into()).or_insert_with(|| vec![(0, None)])
    }
}
