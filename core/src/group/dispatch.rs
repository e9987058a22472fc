//! Moves a group's messages from its queue to its members.

use alloc::vec::Vec;

use super::Group;
use super::set_aside::Awaited;
use crate::collections::Slab;
use crate::config::WhenFull;
use crate::connection::Connections;
use crate::context::Context;
use crate::ids::{BridgeId, Owner, SessionId};
use crate::queue::{DeadLetterReason, Entry, Settlement};
use crate::session::{SendError, SendPolicy, Sender, Sessions, Via};
use crate::status::Loss;

/// A group, with the sessions and connections of its members. `P` is what a member that is a bridge adds to sending.
pub(crate) struct Dispatcher<'a, P> {
    pub cx: &'a mut Context,
    pub group: &'a mut Group,
    pub sessions: &'a mut Sessions,
    pub connections: &'a mut Connections,
    pub bridges: &'a mut Slab<BridgeId, P>,
}

/// Why a member did not take an entry.
pub(super) enum Miss {
    Full,
    /// It may not read the entry, finds it too large, or is a bridge that has parked its topic.
    Unable,
}

impl<P: SendPolicy> Dispatcher<'_, P> {
    #[inline]
    pub(super) fn sender(&mut self, member: SessionId) -> Option<Sender<'_, P>> {
        Sender::new(self.cx, &mut self.sessions[member], self.connections, self.bridges)
    }

    /// Does all that can be done for the group now.
    pub fn serve(&mut self) {
        if self.group.must_reconsider {
            self.reconsider();
        }
        if self.group.has_ended() {
            while let Some(entry) = self.group.queue.pop(&mut self.cx.budget) {
                self.group.settle(self.cx, entry, Settlement::DeadLetter(DeadLetterReason::GroupEnded));
            }
            if self.group.queue.has_tail() && self.cx.is_store_congested() {
                return self.cx.wait_for_memory(Owner::Group(self.group.id));
            }
        } else {
            self.dispatch();
            self.drop_oldest();
            if self.group.retries.len() > 0 {
                self.end_stale_retries();
            }
        }
        self.load_tail();
    }

    #[inline]
    fn dispatch(&mut self) {
        while !self.group.ready.is_empty()
            && let Some(entry) = self.take_next()
        {
            let group = &mut *self.group;
            if entry.message.has_expired(self.cx.now) {
                group.settle(self.cx, entry, Settlement::Lost(Loss::Expired));
            } else if !group.may_hold_back() {
                self.assign(entry);
            } else if let Some(entry) = group.hold_back(self.cx, entry) {
                self.assign(entry);
            }
        }
    }

    #[inline]
    fn take_next(&mut self) -> Option<Entry> {
        let (group, budget) = (&mut *self.group, &mut self.cx.budget);
        if !group.held_keys.is_empty()
            && let Some(entry) = group.set_aside.pop_waiting(budget, Awaited::Dispatch)
        {
            return Some(entry);
        }
        // What is waiting may be waiting for the next job, if that holds a key.
        let may_go =
            |next: &Entry| group.set_aside.waiting_bytes() <= budget.head_size() || group.has_taken_key(next);
        group.queue.next().filter(|next| !group.retries.holds_up(next) && may_go(next))?;
        group.queue.pop(budget)
    }

    /// Sends an entry to a member. One that is found full is not asked again until it has room.
    #[inline]
    pub(super) fn send(&mut self, member: SessionId, entry: Entry) -> Result<(), (Entry, Miss)> {
        let bridge = self.sessions[member].bridge();
        if bridge.is_some_and(|id| self.bridges[id].has_parked_job(entry.message.topic())) {
            return Err((entry, Miss::Unable));
        }
        let window = self.group.settings.max_inflight_messages;
        let must_wait = window.is_some_and(|most| self.sessions[member].holds_jobs(self.group.id, most))
            || self.awaits_handover(member, &entry);
        let Group { id, name, queue, members, delivered, ready, settings, .. } = &mut *self.group;
        let Some(membership) = members.get_mut(&member) else { return Err((entry, Miss::Unable)) };
        let options =
            membership.subscription.delivery(&self.cx.config, entry.options.qos, entry.options.retain);
        let (via, session) = (Via::Group(*id, queue, name), &mut self.sessions[member]);
        let outcome = match Sender::new(self.cx, session, self.connections, self.bridges) {
            Some(mut sender) if !must_wait && sender.has_room(options.qos) => match sender
                .send(entry, options, via)
            {
                Ok(settled) => Ok(settled),
                Err((entry, SendError::Denied | SendError::TooLarge)) => return Err((entry, Miss::Unable)),
                Err((entry, SendError::NoMemory)) => {
                    self.cx.wait_for_memory(Owner::Session(member));
                    Err(entry)
                }
            },
            _ => Err(entry),
        };
        let has_just_stalled = outcome.is_err() && ready.remove(&member);
        if let Some(connection) = session.connection().map(|link| &mut self.connections[link]) {
            // A member that is full although it owes no acknowledgement falls behind only from now.
            if has_just_stalled && session.owed_acks() == 0 {
                connection.restart_ack_clock(self.cx.now);
            }
            if let Some(timeout) = settings.ack_timeout {
                connection.set_timer(self.cx, connection.awaiting_ack_since() + timeout);
            }
        }
        match outcome {
            Ok(settled) => {
                (membership.delivered, *delivered) = (membership.delivered + 1, *delivered + 1);
                settled
                    .into_iter()
                    .for_each(|entry| self.group.settle(self.cx, entry, Settlement::Delivered));
                Ok(())
            }
            Err(entry) => {
                session.stall(self.cx, *id);
                Err((entry, Miss::Full))
            }
        }
    }

    /// Serves a member that has room again. It first gets what was set aside for it or, in round robin, for any member.
    #[inline]
    pub fn member_has_room(&mut self, member: SessionId) {
        let others = (!self.group.is_sticky()).then(|| self.group.set_aside.members());
        let others: Vec<_> = others.into_iter().flatten().filter(|other| *other != member).collect();
        if self.group.must_reconsider {
            self.reconsider();
        }
        if [member].into_iter().chain(others).all(|holder| self.send_set_aside(holder, member)) {
            self.group.ready.insert(member);
        }
        self.serve();
    }

    /// Sends `member` what was set aside for `holder`. Returns whether it still has room.
    fn send_set_aside(&mut self, holder: SessionId, member: SessionId) -> bool {
        while let Some(entry) = self.group.set_aside.pop_waiting(&mut self.cx.budget, Awaited::Member(holder))
        {
            if entry.message.has_expired(self.cx.now) {
                self.group.settle(self.cx, entry, Settlement::Lost(Loss::Expired));
                continue;
            }
            match self.send(member, entry) {
                Ok(()) => {}
                Err((entry, Miss::Unable)) if holder == member => {
                    self.group.queue.restore(self.cx, [entry].into())
                }
                Err((entry, miss)) => {
                    self.group.set_aside.put_back(&mut self.cx.budget, Awaited::Member(holder), entry);
                    return matches!(miss, Miss::Unable);
                }
            }
        }
        true
    }

    /// `share_queue_full drop_oldest`. Messages that nobody can take go first.
    #[inline]
    fn drop_oldest(&mut self) {
        while self.group.when_full() == WhenFull::DropOldest && self.group.level(self.cx).is_over_limit() {
            self.reload_skipped();
            let unclaimed = self.group.set_aside.pop_unclaimed_if(|_| true);
            let Some(entry) = unclaimed.or_else(|| self.group.queue.pop(&mut self.cx.budget)) else { return };
            self.group.settle(self.cx, entry, Settlement::Lost(Loss::Oldest));
        }
    }

    /// Drops the oldest messages for as long as they have expired, and loads more to check.
    #[cold]
    pub fn drop_expired(&mut self) {
        while let Some(entry) =
            self.group.set_aside.pop_unclaimed_if(|it| it.message.has_expired(self.cx.now))
        {
            self.group.settle(self.cx, entry, Settlement::Lost(Loss::Expired));
        }
        self.reload_skipped();
        while let Some(entry) = self.group.queue.pop_expired(self.cx) {
            self.group.settle(self.cx, entry, Settlement::Lost(Loss::Expired));
        }
        self.load_tail();
    }

    /// Reads back what was left in the store, once the oldest message that nobody can take is among it.
    fn reload_skipped(&mut self) {
        let queue = &self.group.queue;
        if self.group.set_aside.unclaimed_len() == 0 && queue.has_skipped() && !queue.has_tail() {
            self.reconsider();
        }
    }

    #[inline]
    fn load_tail(&mut self) {
        let Group { id, queue, set_aside, .. } = &mut *self.group;
        queue.load(self.cx, Owner::Group(*id), set_aside.waiting_bytes(), || {
            set_aside.bytes() - set_aside.waiting_bytes()
        });
    }
}
