//! The latest dead letters and evictions, for the status. Both lists are short, and their texts are cut.

use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use crate::Instant;
use crate::ids::GroupId;
use crate::status::{DeadLetterStatus, Evictions, RECENT, unnumbered_text};

const MOST: usize = 10;

#[derive(Default)]
pub(crate) struct Incidents {
    /// Oldest first, each with its time.
    dead_letters: Vec<(Instant, DeadLetterStatus)>,
    /// One for each group, with the time of its latest. The oldest is first.
    evictions: Vec<(GroupId, Instant, Evictions)>,
}

impl Incidents {
    pub fn add_dead_letter(&mut self, now: Instant, source: &str, topic: &[u8], reason: String) {
        let letters = &mut self.dead_letters;
        let (source, topic) = (unnumbered_text(source.as_bytes()), unnumbered_text(topic));
        letters.push((now, DeadLetterStatus { source, topic, reason, age: Duration::ZERO }));
        if letters.len() > MOST {
            // Each source keeps its newest, so that a flood from one does not hide the others.
            let has_newer =
                |&at: &usize| letters[at + 1..].iter().any(|it| it.1.source == letters[at].1.source);
            letters.remove((0..MOST).find(has_newer).unwrap_or(0));
        }
    }

    /// An operator is replaying or purging the dead letters of this source, so they are no longer a problem.
    pub fn forget_dead_letters(&mut self, source: &str) {
        self.dead_letters.retain(|(_, letter)| letter.source != unnumbered_text(source.as_bytes()));
    }

    /// Newest first.
    pub fn dead_letters(&self, now: Instant) -> impl Iterator<Item = DeadLetterStatus> {
        let letters = self.dead_letters.iter().rev();
        letters.map(move |(at, letter)| DeadLetterStatus { age: now.since(*at), ..letter.clone() })
    }

    /// Notes that a member is disconnected for `share_ack_timeout`.
    pub fn add_eviction(&mut self, now: Instant, group: GroupId, last_member: String) {
        let earlier = self.evictions.extract_if(.., |(its, ..)| *its == group).next();
        let count = earlier.filter(|(_, at, _)| now.since(*at) < RECENT).map_or(0, |(.., it)| it.count) + 1;
        self.evictions.push((group, now, Evictions { count, last_member, age: Duration::ZERO }));
        if self.evictions.len() > MOST {
            self.evictions.remove(0);
        }
    }

    pub fn evictions(&self, now: Instant, group: GroupId) -> Option<Evictions> {
        let (_, at, evictions) = self.evictions.iter().find(|(its, ..)| *its == group)?;
        Some(Evictions { age: now.since(*at), ..evictions.clone() })
    }
}
