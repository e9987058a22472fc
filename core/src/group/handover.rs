//! Keeps a sticky key in order while it changes member.

use alloc::vec::Vec;
use core::mem::take;

use super::Dispatcher;
use crate::collections::{FewKeys, Ranking};
use crate::context::Context;
use crate::ids::{Owner, SessionId};
use crate::queue::Entry;

/// The keys that were in flight when the members last changed. Such a key goes to nobody else until its
/// messages have been settled or have come back.
#[derive(Default)]
pub(super) struct Handovers {
    /// Each member that has a key in flight, by that key.
    holders: Ranking<SessionId>,
    /// Members whose next message waits for such a key.
    successors: FewKeys<SessionId>,
}

const KEY_COST: usize = 2 * size_of::<(u64, SessionId)>();

impl Handovers {
    pub fn bytes(&self) -> usize {
        self.holders.len() * KEY_COST
    }

    /// One of the group's messages is no longer in flight.
    #[inline]
    pub fn wake_successors(&mut self, cx: &mut Context) {
        if self.successors.len() > 0 {
            take(&mut self.successors).keys().for_each(|member| cx.work.wake(Owner::Session(member)));
        }
    }
}

impl<P> Dispatcher<'_, P> {
    /// The keys of this group that a connected session has in flight.
    fn keys_in_flight(&self, holder: SessionId) -> impl Iterator<Item = u64> {
        let session = self.sessions.get(holder).filter(|session| session.connection().is_some());
        session
            .into_iter()
            .flat_map(|it| it.jobs_of(self.group.id))
            .map(|job| self.group.key(&job.message.get()))
    }

    /// Notes who holds which key, as the members are about to change.
    pub(super) fn begin_handovers(&mut self) {
        let holders = self.group.workers().take_while(|_| self.group.is_sticky());
        let keys: Vec<_> =
            holders.flat_map(|holder| self.keys_in_flight(holder).map(move |key| (key, holder))).collect();
        let handovers = &mut self.group.handovers;
        self.cx.budget.release(handovers.bytes());
        self.cx.turn.spend(keys.len());
        handovers.holders = Ranking::default();
        keys.into_iter().for_each(|(key, holder)| _ = handovers.holders.insert(key, holder));
        self.cx.budget.charge(handovers.bytes());
        handovers.wake_successors(self.cx);
    }

    /// Whether a member must wait for an entry, because another still has a message with its key.
    #[inline]
    pub(super) fn awaits_handover(&mut self, member: SessionId, entry: &Entry) -> bool {
        if self.group.handovers.holders.is_empty() {
            return false;
        }
        let key = self.group.key(&entry.message.get());
        let first = self.group.handovers.holders.first_from(key);
        let Some((_, holder)) = first.filter(|&(held, holder)| held == key && holder != member) else {
            return false;
        };
        let is_held = self.keys_in_flight(holder).any(|held| held == key);
        if is_held {
            self.group.handovers.successors.insert(member);
        } else {
            self.group.handovers.holders.remove(key, holder);
            self.cx.budget.release(KEY_COST);
        }
        is_held
    }
}
