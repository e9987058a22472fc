//! Members that join, leave, come online and go offline, and what that does to the messages that were meant for them.

use core::iter::from_fn;
use core::mem::take;
use core::time::Duration;

use super::set_aside::Awaited;
use super::{Dispatcher, MEMBER_COST, Member};
use crate::codec::QoS;
use crate::context::Alarm;
use crate::ids::SessionId;
use crate::subscriptions::Subscription;

impl<P> Dispatcher<'_, P> {
    pub fn join(&mut self, member: SessionId, subscription: Subscription) {
        if let Some(known) = self.group.members.get_mut(&member) {
            return known.subscription = subscription;
        }
        self.cx.budget.charge(MEMBER_COST);
        self.group.members.insert(member, Member { subscription, delivered: 0 });
        self.group.former_members.remove(member);
        self.sessions[member].join(self.cx, self.group.id);
        if self.sessions[member].is_durable() {
            self.make_durable();
        }
        if self.sessions[member].connection().is_some() {
            self.member_came(member);
        }
    }

    /// What the member has in flight stays with it, until it answers or its connection ends.
    pub fn leave(&mut self, member: SessionId) {
        self.member_went(member);
        self.group.members.remove(&member);
        self.group.members.shrink_to(2 * self.group.members.len());
        self.cx.budget.release(MEMBER_COST);
        self.sessions[member].leave(self.group.id);
        let group = &mut *self.group;
        for id in take(&mut group.former_members).keys().chain([member]) {
            if self.sessions.get(id).is_some_and(|it| it.jobs_of(group.id).next().is_some()) {
                group.note_worker(id);
            }
        }
    }

    pub fn member_came(&mut self, member: SessionId) {
        self.group.newcomers.insert(member);
        self.offer_again();
    }

    pub fn timer_fired(&mut self) {
        self.group.alarm = Alarm::default();
        self.offer_again();
    }

    /// Puts any new members to work and offers all that was set aside again, once the group has rested. So neither
    /// retries nor a client that comes and goes in a loop can take all the broker's time.
    fn offer_again(&mut self) {
        let (group, now) = (&mut *self.group, self.cx.now);
        if now < group.rests_until {
            return group.reconsider_at(self.cx, now);
        } else if group.queue.is_loading_before(group.read_until) && !group.ready.is_empty() {
            // If it began again each time, a slow store would never get to the jobs behind those that must wait.
            return group.reconsider_at(self.cx, now + Duration::from_millis(50));
        }
        if group.newcomers.len() > 0 {
            self.begin_handovers();
        }
        for member in take(&mut self.group.newcomers).keys() {
            self.group.online.insert(member);
            self.group.ready.insert(member);
            self.update_ring(member);
        }
        self.reconsider();
    }

    pub fn member_went(&mut self, member: SessionId) {
        self.begin_handovers();
        let group = &mut *self.group;
        group.newcomers.remove(member);
        group.online.remove(&member);
        group.ready.remove(&member);
        let waiting =
            from_fn(|| group.set_aside.pop_waiting(&mut self.cx.budget, Awaited::Member(member))).collect();
        group.queue.restore(self.cx, waiting);
        group.wake(self.cx);

        self.update_ring(member);
    }

    fn update_ring(&mut self, member: SessionId) {
        let belongs = self.group.is_sticky() && self.group.is_online(member);
        self.group.ring.update(self.cx, &self.sessions[member], belongs);
    }

    /// Puts all that was set aside back in the queue, as who can take what has changed.
    pub fn reconsider(&mut self) {
        let (group, now) = (&mut *self.group, self.cx.now);
        let (skipped, set_aside) = (group.queue.skipped(), &group.set_aside);
        let steps = (set_aside.unclaimed_len() + set_aside.waiting_bytes() / 256) as u64
            + skipped.len
            + skipped.bytes / 4096;
        if now >= group.rests_until {
            group.rests_until = now + Duration::from_millis(steps / 100).min(Duration::from_secs(10));
        }
        let entries = group.set_aside.take_all(&mut self.cx.budget);
        group.queue.restore(self.cx, entries);
        if group.queue.needs_rewind() {
            let in_flight = group.jobs_in_flight(self.sessions).map(|(_, job)| job.position()).collect();
            group.read_until = group.read_until.max(group.queue.rewind(&mut self.cx.budget, in_flight));
        }
        group.retries.reconsider();
        group.must_reconsider = false;
        group.wake(self.cx);
        self.hold_keys_in_flight();
    }

    /// Applies the settings that a start or a reload has given the group.
    pub fn configured(&mut self) {
        if self.group.is_declared {
            self.make_durable();
        }
        self.begin_handovers();
        for member in self.group.online.clone() {
            self.update_ring(member);
            // Its window may be wider now.
            self.sessions[member].wake(self.cx);
        }
        self.reconsider();
    }

    /// The group has ended, and its messages are to become dead letters.
    pub fn ended(&mut self) {
        if self.group.queue.is_durable() {
            self.cx.journal.put(self.group.record());
        } else if self.group.queue.has_tail() || self.group.queue.has_skipped() {
            // Reading the tail back takes time, and the broker may stop before it is through.
            self.make_durable();
        }
        self.reconsider();
    }

    /// Stores the group with all its messages, unless it is stored already.
    pub fn make_durable(&mut self) {
        if self.group.queue.is_durable() || !self.cx.journal.has_store() {
            return;
        }
        self.group.queue.set_durable(self.cx, true);
        self.cx.journal.put(self.group.record());
        self.group.retries.store_all(self.cx, &self.group.queue);
        let (group, journal) = (&*self.group, &mut self.cx.journal);
        for id in group.workers() {
            let deliveries =
                self.sessions.get_mut(id).into_iter().flat_map(|session| session.deliveries_mut());
            for delivery in deliveries.filter(|it| it.group == Some(group.id)) {
                match delivery.options.qos {
                    // No other member may get it after a crash [MQTT-4.8.2-5].
                    QoS::ExactlyOnce => delivery.entry.unstore(journal, group.queue.id()),
                    _ => group.queue.store_loose(journal, &mut delivery.entry),
                }
            }
        }
        self.reconsider();
    }
}
