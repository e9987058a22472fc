//! What one broker's books say about another's, across a bridge.

use hikyaku_core::codec::QoS;

use super::accounts::{Entry, Sink};
use super::{BRIDGE, Checker};
use crate::letter::{self, Letter};
use crate::marks::{Mark, Marks};

impl Checker {
    /// The hub must take one publisher's messages on one topic at one QoS in the order in which they came here,
    /// however often it has refused them.
    pub fn check_order_at(&self, hub: &Checker, marks: &mut Marks) {
        let crossed = self.accounts.entries.iter().filter_map(|entry| {
            entry
                .claim(Sink::Session(BRIDGE))
                .filter(|_| entry.is_ordinary() && !self.may_be_overtaken(entry))?;
            Some((entry, &hub.accounts.entries[hub.accounts.find(entry.letter)?]))
        });
        let crossed: Vec<(&Entry, &Entry)> = crossed.collect();
        for (at, (entry, there)) in crossed.iter().enumerate() {
            // One that had expired may not have, if a crash takes the clock back.
            let may_revive = entry.expires && self.crashed > entry.first;
            let Some(&earliest) = there.unrefused.iter().chain(&there.dropped).min().filter(|_| !may_revive)
            else {
                continue;
            };
            for (later, later_there) in crossed[at..].iter().filter(|(later, _)| later.follows(entry)) {
                let has_overtaken = later_there.acknowledged.is_some_and(|taken| taken < earliest);
                assert!(!has_overtaken, "m{} overtook m{} on the bridge", later.letter, entry.letter);
                marks.count(Mark::OrderCompared, (earliest > there.first).into());
            }
        }
    }

    /// The retained value that the auditor was last told of.
    pub fn value(&self, topic: &str) -> Option<Letter> {
        self.audited(topic).and_then(|payload| letter::read(topic.as_bytes(), payload))
    }

    /// Such a value may overtake older ones that are queued at a higher QoS.
    pub fn value_is_at_qos0(&self, topic: &str) -> bool {
        let entry = self.value(topic).and_then(|letter| self.accounts.find(letter));
        entry.is_some_and(|entry| self.accounts.entries[entry].qos == QoS::AtMostOnce)
    }

    pub fn was_short_of_memory(&self) -> bool {
        self.site.is_short_of_memory()
    }

    /// Whether a neighbour may hold a later value than this broker ever stored.
    pub fn is_unsure_of(&self, topic: &str) -> bool {
        self.retained.unsure.contains(topic) || self.retained.purged.contains(topic)
    }

    /// How many links its bridge has had.
    pub fn link_count(&self) -> usize {
        self.remote_hosts.len()
    }

    /// Whether anybody has changed the retained value but this client, or else the bridge.
    pub fn has_other_writer(&self, topic: &str, client_id: Option<&str>) -> bool {
        let mut writers = self.retained.writers.iter().filter(|(written, ..)| written == topic);
        writers.any(|(_, writer, _)| self.sessions[*writer].client_id != client_id.unwrap_or(""))
    }

    /// Whether the retained value, or its deletion, can have come from this client, or else by the bridge.
    pub fn may_have_value_from(&self, topic: &str, client_id: Option<&str>) -> bool {
        let mut writers = self
            .retained
            .writers
            .iter()
            .filter(|(written, _, to)| written == topic && *to == self.value(topic));
        writers.any(|(_, writer, _)| self.sessions[*writer].client_id == client_id.unwrap_or(""))
    }

    /// Whether any ACL so far has denied the topic to anybody. A retained value is not sent to one who may not
    /// read it, nor while its publisher may not write it.
    pub fn has_denied(&self, topic: &str) -> bool {
        self.rights.iter().any(|(_, rights)| rights.mention(topic))
    }

    /// Whether the retained value, or its deletion, may have become the bridge's dead letter.
    pub fn may_have_given_up(&self, topic: &str) -> bool {
        let entry = self.value(topic).and_then(|letter| self.accounts.find(letter));
        self.bridge_may_give_up(topic, entry.map_or(0, |entry| self.accounts.entries[entry].len))
    }
}
