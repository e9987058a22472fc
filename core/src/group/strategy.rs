//! Which member gets a message. Each variant of [`Strategy`] has its rule here.

use alloc::collections::BTreeSet;
use core::ops::Bound::{Excluded, Unbounded};

use xxhash_rust::xxh64::xxh64;

use super::set_aside::Awaited;
use super::{Dispatcher, Group};
use crate::budget::Tier;
use crate::codec::QoS;
use crate::collections::Ranking;
use crate::config::Strategy;
use crate::context::Context;
use crate::ids::SessionId;
use crate::queue::Entry;
use crate::session::{SendPolicy, Session};
use crate::status::Loss;
use crate::store::DeliveryOptions;
use crate::{Message, topic};

/// A sticky group's online members, placed on a circle of hashes. A key belongs to the next member on the circle, so
/// when a member comes or goes only its own keys move.
#[derive(Default)]
pub(super) struct Ring(Ranking<SessionId>);

/// The points that each member has on the ring. More would share the keys more evenly.
const POINTS: u32 = 64;
const POINT_COST: usize = 2 * size_of::<(u64, SessionId)>();

/// This hash has no secret seed, so that a key goes to the same member after a restart.
fn place_on_ring(text: &[u8], salt: u32) -> u64 {
    xxh64(text, salt.into())
}

impl Ring {
    pub const MEMBER_COST: usize = POINTS as usize * POINT_COST;

    pub fn bytes(&self) -> usize {
        self.0.len() * POINT_COST
    }

    /// Adds or removes a member. Its points follow from its client identifier, so it gets its old keys when it returns.
    pub fn update(&mut self, cx: &mut Context, member: &Session, belongs: bool) {
        if !belongs && self.0.is_empty() {
            return;
        }
        for salt in 0..POINTS {
            let point = place_on_ring(member.identity().client_id(), salt);
            // When memory is short, a member gets only its first point.
            let may_add = salt == 0 || cx.budget.has_room(Tier::State, POINT_COST);
            if belongs && may_add && self.0.insert(point, member.id()) {
                cx.budget.charge(POINT_COST);
            } else if !belongs && self.0.remove(point, member.id()) {
                cx.budget.release(POINT_COST);
            }
        }
    }
}

/// The member whose turn follows that of `last`.
#[inline]
fn next_in_turn(members: &BTreeSet<SessionId>, last: Option<SessionId>) -> Option<SessionId> {
    last.and_then(|last| members.range((Excluded(last), Unbounded)).next())
        .or_else(|| members.first())
        .copied()
}

impl Group {
    /// A message's place on the ring.
    pub fn key(&self, message: &Message<'_>) -> u64 {
        let text = match (self.settings.strategy, self.settings.sticky_levels) {
            (Strategy::RoundRobin, _) => return 0,
            (Strategy::StickyTopic, None) => message.topic,
            (Strategy::StickyTopic, Some(count)) => topic::first_levels(message.topic, count.into()),
            (Strategy::StickyPublisher, _) => message.origin.client_id,
        };
        place_on_ring(text, u32::MAX)
    }

    fn options_for(&self, cx: &Context, member: SessionId, like: DeliveryOptions) -> DeliveryOptions {
        self.members[&member].subscription.delivery(&cx.config, like.qos, like.retain)
    }
}

impl<P: SendPolicy> Dispatcher<'_, P> {
    /// Sends an entry to a member, or sets it aside, or puts it back if all members are full.
    #[inline]
    pub fn assign(&mut self, entry: Entry) {
        match self.group.settings.strategy {
            Strategy::RoundRobin => self.assign_in_turn(entry),
            Strategy::StickyTopic | Strategy::StickyPublisher => self.assign_by_key(entry),
        }
    }

    #[inline]
    fn assign_in_turn(&mut self, mut entry: Entry) {
        let mut last = self.group.last;
        for _ in 0..self.group.ready.len() {
            let Some(member) = next_in_turn(&self.group.ready, last) else { break };
            last = Some(member);
            match self.send(member, entry) {
                Ok(()) => return self.group.last = last,
                Err((returned, _)) => entry = returned,
            }
        }
        if self.group.ready.is_empty() {
            return self.group.queue.push_front(&mut self.cx.budget, entry);
        }
        // No member that has room can take it, so it is set aside for one that is full. Any member may take it from
        // there. The search always starts at the first member, which keeps such messages together and in order.
        let member = self.first_able(None, &entry.message.get(), entry.options, |_, _| true);
        self.set_aside(member, entry);
    }

    fn assign_by_key(&mut self, mut entry: Entry) {
        let message = entry.message.get();
        let member = self.owner_of_key(self.group.key(&message), &message, entry.options);
        if let Some(member) = member.filter(|member| self.group.ready.contains(member)) {
            let Err((returned, _)) = self.send(member, entry) else { return };
            entry = returned;
        } else if member.is_none() && self.group.retries.due(&entry).is_none() {
            // It may wait for long, and its key's later jobs would fill the memory meanwhile.
            self.group.release_key(self.cx, &entry);
        }
        self.set_aside(member, entry);
    }

    fn set_aside(&mut self, member: Option<SessionId>, entry: Entry) {
        self.group.set_aside.push(
            &mut self.cx.budget,
            &mut self.group.queue,
            member.map(Awaited::Member),
            entry,
        );
    }

    /// Chooses the member for a QoS 0 message, which is never queued for a group. Round robin takes a member whose
    /// window has room, or failing that one that can hold `size` bytes until its socket has room.
    pub fn assign_qos0(
        &mut self,
        message: &Message<'_>,
        key: u64,
        size: usize,
    ) -> Option<(SessionId, DeliveryOptions)> {
        let like = DeliveryOptions { qos: QoS::AtMostOnce, retain: message.retain, subscription_id: 0 };
        let keeps_up =
            |this: &mut Self, member| this.sender(member).is_some_and(|it| it.has_room(QoS::AtLeastOnce));
        let can_hold = |this: &mut Self, member| {
            let session = &this.sessions[member];
            session.has_room_for_qos0(this.cx, this.connections, session.queue().qos0_bytes(), size)
        };
        let member = match (self.group.settings.strategy, self.group.last) {
            (Strategy::RoundRobin, last) => self
                .first_able(last, message, like, keeps_up)
                .or_else(|| self.first_able(last, message, like, can_hold)),
            (Strategy::StickyTopic | Strategy::StickyPublisher, _) => self.owner_of_key(key, message, like),
        };
        let Some(member) = member else {
            self.cx.lose(if self.group.online.is_empty() { Loss::Offline } else { Loss::SlowReader }, 1);
            return None;
        };
        (self.group.last, self.group.delivered) = (Some(member), self.group.delivered + 1);
        self.group.members.entry(member).and_modify(|member| member.delivered += 1);
        let options = self.group.options_for(self.cx, member, like);
        Some((member, DeliveryOptions { qos: QoS::AtMostOnce, ..options }))
    }

    /// Whether a member could take a message, if it had room. It may lack the right to read it, for one.
    fn could_take(&mut self, member: SessionId, message: &Message<'_>, like: DeliveryOptions) -> bool {
        let options = self.group.options_for(self.cx, member, like);
        self.sender(member).is_some_and(|sender| sender.could_take(message, options))
    }

    /// The next online member after `last` that could take a message, and of which `is_wanted` holds.
    fn first_able(
        &mut self,
        mut last: Option<SessionId>,
        message: &Message<'_>,
        like: DeliveryOptions,
        is_wanted: impl Fn(&mut Self, SessionId) -> bool,
    ) -> Option<SessionId> {
        for _ in 0..self.group.online.len() {
            last = next_in_turn(&self.group.online, last);
            if is_wanted(self, last?) && self.could_take(last?, message, like) {
                return last;
            }
        }
        None
    }

    /// The first member on the ring after a key that could take the message.
    fn owner_of_key(&mut self, key: u64, message: &Message<'_>, like: DeliveryOptions) -> Option<SessionId> {
        let mut point = (key, *self.group.online.first()?);
        for step in 0..self.group.ring.0.len() {
            point = self.group.ring.0.after(point.0, point.1).or(self.group.ring.0.first())?;
            if self.could_take(point.1, message, like) {
                return Some(point.1);
            } else if step == 0 {
                // If nobody could take it, asking each member once is quicker than going round all their points.
                self.first_able(None, message, like, |_, _| true)?;
            }
        }
        None
    }
}
