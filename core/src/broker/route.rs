//! From a message to the queues and connections that get it. All of them are asked for room before any is given the
//! message, so one that is refused, or has to wait, changes nothing.

use alloc::vec::Vec;
use core::mem::take;

use super::Broker;
use crate::codec::{QoS, Reason};
use crate::collections::Key;
use crate::connection::{Need, Receipt};
use crate::context::Context;
use crate::ids::{FilterId, GroupId, Owner, SessionId};
use crate::journal::Commit;
use crate::message::SharedMessage;
use crate::queue::{Entry, Placement};
use crate::session::{Kind, Sessions, Via};
use crate::status::{Loss, Refusal};
use crate::store::DeliveryOptions;
use crate::{ConnectionId, Message, topic};

/// Buffers that keep their memory from one message to the next.
#[derive(Default)]
pub(super) struct Buffers {
    pub topic: Vec<u8>,
    pub properties: Vec<u8>,
    filters: Vec<FilterId>,
    targets: Vec<Target>,
    /// For each slot of the session table, where that session's target last was.
    places: Vec<u32>,
}

/// A client or bridge that is publishing now, and so can be refused or made to wait.
#[derive(Clone, Copy)]
pub(super) struct Publisher {
    pub link: ConnectionId,
    pub session: SessionId,
    pub receipt: Receipt,
    /// What the message has waited for, if it is the first in line for that.
    pub first_in_line: Option<Need>,
}

/// Why a message was not taken.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rejection {
    /// The message may be taken later.
    NoRoom(Need),
    /// Waiting would not help.
    Refused(Refusal),
    /// An older message of this edge on the same topic was refused, and has not come again yet.
    OutOfOrder,
}

impl From<Need> for Rejection {
    fn from(need: Need) -> Self {
        Self::NoRoom(need)
    }
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// What became of a message: the reason code for its acknowledgement, and what that must wait for.
pub(super) type Outcome = Result<(Reason, Commit), Rejection>;

#[derive(Clone, Copy)]
struct Target {
    owner: Owner,
    options: DeliveryOptions,
}

/// A message that is being routed. It is copied only if a target must keep it, and then once for all of them.
struct Routing<'a> {
    message: &'a Message<'a>,
    publisher: Option<&'a Publisher>,
    shared: Option<SharedMessage>,
    /// Whether the current target is the last, and so can have `shared` itself.
    is_last: bool,
}

impl<'a> Routing<'a> {
    /// The message with its publisher's identity, which is looked up only when it is needed.
    #[inline]
    fn with_origin(&self, sessions: &'a Sessions) -> Message<'a> {
        let origin = self.publisher.map(|it| sessions[it.session].identity().origin());
        Message { origin: origin.unwrap_or(self.message.origin), ..*self.message }
    }

    /// What the message counts in a queue.
    #[inline]
    fn size(&self, sessions: &Sessions) -> usize {
        self.with_origin(sessions).encoded_len()
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn share(&mut self, cx: &mut Context, sessions: &Sessions) -> SharedMessage {
        let shared = self.shared.take().unwrap_or_else(|| cx.budget.keep(&self.with_origin(sessions)));
        if !self.is_last {
            self.shared = Some(shared.clone());
        }
        shared
    }
}

impl Broker {
    /// Publishes in the broker's own name. There is nobody to make wait, so a queue that is full misses the message.
    pub(super) fn announce(&mut self, message: Message<'_>) {
        if topic::is_valid_name(message.topic) {
            self.broadcast(message, None);
        }
    }

    /// The same for a will or a dead letter. `from` is the session whose No Local subscriptions do not get it.
    pub(super) fn publish_shared(&mut self, message: SharedMessage, from: Option<SessionId>) {
        self.broadcast(message.get(), from);
        self.cx.budget.discard(message);
    }

    fn broadcast(&mut self, message: Message<'_>, from: Option<SessionId>) {
        let arrival = self.cx.next_arrival();
        let outcome = self.route(&Message { arrival, ..message }, from, None);
        debug_assert!(outcome.is_ok(), "only a publisher is refused");
    }

    pub(super) fn route(
        &mut self,
        message: &Message<'_>,
        from: Option<SessionId>,
        publisher: Option<&Publisher>,
    ) -> Outcome {
        let mut targets = take(&mut self.buffers.targets);
        self.find_targets(message, from, &mut targets);
        // To copy a message straight to a receiver is less than a step. To queue it or send it from a queue costs more.
        self.cx.turn.spend(targets.len() / 2);
        let mut routing = Routing { message, publisher, shared: None, is_last: false };
        let outcome = self
            .check_room(&routing, &targets)
            .map(|may_retain| self.deliver_to_all(&mut routing, &targets, may_retain));
        routing.shared.into_iter().for_each(|shared| self.cx.budget.discard(shared));
        let reason = if targets.is_empty() { Reason::NO_MATCHING_SUBSCRIBERS } else { Reason::SUCCESS };
        targets.clear();
        self.buffers.targets = targets;
        outcome.map(|commit| (reason, commit))
    }

    /// Gives a message to one queue, which has been found to have room.
    pub(super) fn route_to(&mut self, owner: Owner, options: DeliveryOptions, message: &Message<'_>) {
        self.enqueue(
            owner,
            options,
            &mut Routing { message, publisher: None, shared: None, is_last: true },
            true,
        );
    }

    #[inline]
    fn find_targets(&mut self, message: &Message<'_>, from: Option<SessionId>, targets: &mut Vec<Target>) {
        self.buffers.filters.clear();
        self.cx.turn.spend(self.subscriptions.matching(message.topic, &mut self.buffers.filters));
        let (config, mut must_merge) = (&self.cx.config, false);
        for &filter in &self.buffers.filters {
            self.subscriptions.subscribers(filter).for_each(|owner, subscription| {
                let options = match owner {
                    Owner::Group(id) if self.groups[id].takes(&self.cx, &self.sessions, message.topic) => {
                        DeliveryOptions { qos: message.qos, retain: message.retain, subscription_id: 0 }
                    }
                    Owner::Group(_) | Owner::Parked(..) | Owner::Lane(..) => return,
                    Owner::Session(id) if subscription.options.no_local && from == Some(id) => return, // [MQTT-3.8.3-3]
                    Owner::Session(id) => {
                        // The right to read is usually checked later. It is checked here too if this queue could make
                        // the publisher wait, which it must not do for a message that it would not get.
                        let session = &self.sessions[id];
                        let could_hold_up = session.bridge().is_some() || self.cx.journal.is_failing();
                        if could_hold_up && !session.identity().may_read(config, message.topic) {
                            return;
                        }
                        must_merge |= self.takes_one_copy(id);
                        subscription.delivery(config, message.qos, message.retain)
                    }
                };
                targets.push(Target { owner, options });
            });
        }
        if must_merge {
            self.merge_targets(message, targets);
        }
    }

    /// Whether a session gets one copy of a message, however many of its filters match.
    #[inline]
    fn takes_one_copy(&self, id: SessionId) -> bool {
        match self.sessions[id].kind() {
            Kind::Bridge(_) => true,
            Kind::Mqtt3Client => !self.cx.config.allow_duplicate_messages,
            Kind::Mqtt5Client | Kind::Edge { .. } => false,
        }
    }

    /// Leaves each such session one target, at the highest QoS. A bridge then gets one for each name that its rules give
    /// the topic on the remote broker.
    fn merge_targets(&mut self, message: &Message<'_>, targets: &mut Vec<Target>) {
        if self.buffers.filters.len() > 1 {
            self.drop_second_copies(targets);
        }
        for at in (0..targets.len()).rev() {
            let Some(bridge) = self.bridge_of(targets[at].owner) else { continue };
            let owner = self.bridges[bridge].queue_for(message.topic);
            let mut copies = self.bridges[bridge]
                .copies(&self.cx.config, message)
                .map(|options| Target { owner, options });
            match copies.next() {
                Some(first) => targets[at] = first,
                None => _ = targets.swap_remove(at),
            }
            targets.extend(copies);
        }
    }

    fn drop_second_copies(&mut self, targets: &mut Vec<Target>) {
        let mut kept = 0;
        for at in 0..targets.len() {
            let target = targets[at];
            if let Owner::Session(id) = target.owner
                && self.takes_one_copy(id)
            {
                let (places, slot) = (&mut self.buffers.places, id.raw().index as usize);
                places.resize(places.len().max(slot + 1), 0);
                if let Some(first) =
                    targets[..kept].get_mut(places[slot] as usize).filter(|it| it.owner == target.owner)
                {
                    first.options.qos = first.options.qos.max(target.options.qos);
                    continue;
                }
                places[slot] = kept as u32;
            }
            (targets[kept], kept) = (target, kept + 1);
        }
        targets.truncate(kept);
    }

    /// Checks that all targets can take a publisher's message. Returns whether room to retain it has been found.
    #[inline]
    fn check_room(&mut self, routing: &Routing<'_>, targets: &[Target]) -> Result<bool, Rejection> {
        let (Some(publisher), message) = (routing.publisher, routing.message) else { return Ok(false) };
        // In these two cases even a QoS 0 message may be stored.
        if (message.retain || self.cx.config.upgrade_outgoing_qos)
            && !self.cx.journal.has_room(&self.cx.budget, routing.size(&self.sessions))
        {
            return Err(Need::Memory.into());
        } else if message.qos == QoS::AtMostOnce {
            return Ok(false);
        }
        let may_retain = message.retain && self.check_room_to_retain(routing)?;
        let size = routing.size(&self.sessions);
        for target in targets.iter().filter(|target| target.options.qos > QoS::AtMostOnce) {
            self.check_room_in(target.owner, size, publisher)?;
        }
        Ok(may_retain)
    }

    #[inline(never)]
    fn check_room_to_retain(&mut self, routing: &Routing<'_>) -> Result<bool, Rejection> {
        if self.cx.journal.is_failing() {
            return Err(Need::Store.into());
        }
        let is_broker = routing.publisher.is_some_and(|it| self.connections[it.link].is_broker());
        match self.retained.check_room(&mut self.cx, &routing.with_origin(&self.sessions)) {
            Ok(()) => Ok(true),
            Err(Refusal::Memory) => Err(Need::Memory.into()),
            // Another broker's message is delivered without being retained. That broker would otherwise send it again and
            // again, and its other messages would wait.
            Err(_) if is_broker => Ok(false),
            Err(refusal) => Err(refusal.into()),
        }
    }

    #[inline]
    fn deliver_to_all(&mut self, routing: &mut Routing<'_>, targets: &[Target], may_retain: bool) -> Commit {
        let (message, shared_before) = (routing.message, self.cx.accounts.shared_bytes());
        let mut commit = if message.retain { self.retain(routing, may_retain) } else { Commit::NONE };
        for (at, &Target { owner, mut options }) in targets.iter().enumerate() {
            routing.is_last = at + 1 == targets.len();
            let has_room = routing.publisher.is_some() && message.qos.min(options.qos) > QoS::AtMostOnce;
            match owner.session() {
                Some(id) if options.retain && self.sessions[id].mirrors_retained() => {
                    options = self.sessions[id].upgrade_retained(options);
                }
                Some(id) if self.sender(id).is_some_and(|mut it| it.pass_through(message, options)) => {
                    continue;
                }
                _ => {}
            }
            match owner {
                _ if options.qos > QoS::AtMostOnce => {
                    commit = commit.max(self.enqueue(owner, options, routing, has_room))
                }
                Owner::Group(id) => self.offer_to_group(id, routing),
                _ => self.enqueue_qos0(owner, options, routing),
            }
        }
        if self.cx.accounts.shared_bytes() > shared_before {
            self.count_shared(routing.size(&self.sessions), targets);
        }
        commit
    }

    #[inline(never)]
    fn retain(&mut self, routing: &mut Routing<'_>, has_room: bool) -> Commit {
        let message = routing.with_origin(&self.sessions);
        self.connections.wait_list_mut().retained_changed(&self.cx, message.topic, message.arrival);
        self.retained.set(&mut self.cx, &message, has_room, |cx| routing.share(cx, &self.sessions))
    }

    /// The store keeps one copy of this message for all its targets.
    #[inline(never)]
    fn count_shared(&mut self, size: usize, targets: &[Target]) {
        for target in targets.iter().filter(|target| target.options.qos > QoS::AtMostOnce) {
            if let Owner::Session(_) = target.owner {
                self.queue(target.owner).0.count_shared(size as u64);
            }
        }
    }

    /// Adds a message to a queue. `has_room` says that the queue has been asked already.
    #[inline]
    fn enqueue(
        &mut self,
        owner: Owner,
        options: DeliveryOptions,
        routing: &mut Routing<'_>,
        has_room: bool,
    ) -> Commit {
        let (session, topic) = (owner.session(), routing.message.topic);
        if session.is_some_and(|id| !self.sessions[id].identity().may_read(&self.cx.config, topic)) {
            return Commit::NONE;
        }
        let placement = self.find_place(owner, options, routing.size(&self.sessions), has_room);
        if let Some(id) = session.filter(|_| options.retain) {
            match (self.sessions[id].bridge(), placement) {
                (Some(bridge), Some(_)) => self.forwarder(bridge).retained_was_queued(routing.message),
                (Some(bridge), None) => self.forwarder(bridge).retained_was_dropped(routing.message),
                (None, Some(_)) => {}
                (None, None) => self.sessions[id].note_missed_retained(&mut self.cx),
            }
        }
        let Some(placement) = placement else { return Commit::NONE };
        let entry = Entry::new(routing.share(&mut self.cx, &self.sessions), options);
        if placement == Placement::Head && self.is_keeping_up(owner, options.qos) {
            let (queue, cx) = self.queue(owner);
            let (entry, commit) = queue.push_in_flight(cx, entry, placement);
            match owner {
                Owner::Group(id) => self.dispatcher(id).assign(entry),
                Owner::Session(id) | Owner::Parked(id, _) | Owner::Lane(id, _) => {
                    _ = self.send(id, owner, entry, Via::Session)
                }
            }
            return commit;
        }
        self.cx.turn.spend(1);
        if let (Owner::Lane(..), Some(bridge)) = (owner, self.bridge_of(owner)) {
            return self.forwarder(bridge).push(owner, entry, routing.message.arrival);
        }
        match session.filter(|&id| self.sessions[id].is_offline_client()) {
            Some(id) => self.sessions.note_message(id),
            None => self.cx.work.wake(owner),
        }
        let (queue, cx) = self.queue(owner);
        queue.push(cx, entry, placement)
    }

    /// Whether a new entry would be taken from the queue as soon as it was added, so that both steps can be left out.
    #[inline]
    fn is_keeping_up(&mut self, owner: Owner, qos: QoS) -> bool {
        match owner {
            Owner::Session(id) => {
                !self.has_work(id) && self.sender(id).is_some_and(|sender| sender.has_room(qos))
            }
            Owner::Group(id) => self.groups[id].is_keeping_up(),
            Owner::Parked(..) | Owner::Lane(..) => false,
        }
    }

    fn offer_to_group(&mut self, id: GroupId, routing: &mut Routing<'_>) {
        let message = routing.with_origin(&self.sessions);
        let (key, size) = (self.groups[id].key(&message), message.encoded_len());
        if let Some((member, options)) = self.dispatcher(id).assign_qos0(routing.message, key, size)
            && !self.sender(member).is_some_and(|mut sender| sender.pass_through(routing.message, options))
        {
            self.enqueue_qos0(Owner::Session(member), options, routing);
        }
    }

    /// Keeps a QoS 0 message in memory until its receiver's socket has room.
    #[inline(never)]
    fn enqueue_qos0(&mut self, owner: Owner, options: DeliveryOptions, routing: &mut Routing<'_>) {
        let Some(id) = owner.session() else { return };
        self.cx.turn.spend(1);
        let (session, bridge) = (&self.sessions[id], self.bridge_of(owner));
        let held =
            bridge.and_then(|it| self.bridges[it].queue(owner)).unwrap_or(session.queue()).qos0_bytes();
        if !session.identity().may_read(&self.cx.config, routing.message.topic) {
        } else if session.connection().is_none() && !self.queues_qos0_offline(id) {
            self.cx.lose(Loss::Offline, 1);
        } else if session.has_room_for_qos0(&self.cx, &self.connections, held, routing.size(&self.sessions)) {
            let entry = Entry::new(routing.share(&mut self.cx, &self.sessions), options);
            self.sessions.note_message(id);
            match (owner, bridge) {
                (Owner::Lane(..), Some(bridge)) => {
                    _ = self.forwarder(bridge).push(owner, entry, routing.message.arrival)
                }
                _ => self.sessions[id].push_qos0(&mut self.cx, entry),
            }
        } else {
            self.sessions[id].drop_qos0(&mut self.cx);
            bridge.into_iter().for_each(|bridge| self.forwarder(bridge).found_full(owner, 0));
        }
    }
}
