//! What a bridge does when the remote broker refuses a message, hangs up on it or does not answer it.
//!
//! Nothing is given up on a guess. The message's topic is parked, and [`retry`](super::retry) sends it again.

use alloc::format;

use super::hang_ups::{HangUp, Suspicion};
use super::lanes::OWN;
use super::parking::Key;
use super::rules::UNRENAMED;
use super::{Bridge, Forwarder};
use crate::Instant;
use crate::codec::Reason;
use crate::ids::{Owner, ParkedId};
use crate::log::Escaped;
use crate::queue::{DeadLetterReason, Entry, Placement, Settlement};
use crate::session::{Delivery, DeliveryState};
use crate::status::ParkReason;
use crate::store::DeliveryOptions;

/// Whether a reason code means that the same message can never be accepted.
fn is_final(reason: Reason) -> bool {
    matches!(reason, Reason::TOPIC_INVALID | Reason::PAYLOAD_FORMAT_INVALID | Reason::PACKET_TOO_LARGE)
}

/// The options that a delivery's message has in a parked topic's queue.
fn parked_options(delivery: &Delivery) -> DeliveryOptions {
    let of_job = DeliveryOptions { subscription_id: UNRENAMED, ..delivery.options };
    if delivery.group.is_some() { of_job } else { delivery.entry.options }
}

pub(super) fn key_of(delivery: &Delivery) -> Key<'_> {
    Key { topic: delivery.entry.message.topic(), copy: parked_options(delivery).subscription_id }
}

impl Bridge {
    /// Looks up the lane of a parked topic.
    pub(super) fn assign_lane(&mut self, id: ParkedId) {
        let key = self.parking.get(id).map(|topic| topic.key()).filter(|key| key.copy != UNRENAMED);
        self.parking.set_lane(id, self.lane_of(key.map(|key| key.topic)));
    }
}

impl Forwarder<'_> {
    /// PUBACK or PUBREC.
    #[inline]
    pub fn acknowledged(&mut self, delivery: Delivery, reason: Reason) {
        self.bridge.parking.link_answered(self.cx.now);
        if !reason.is_error() {
            self.accepted(&delivery);
            let (owner, entry) = self.session.complete(self.cx, self.connections, delivery);
            self.settle(owner, entry, Settlement::Delivered);
        } else if is_final(reason) {
            self.give_up(delivery, reason);
        } else {
            self.failed(Delivery { is_overdue: false, ..delivery }, ParkReason::Refused(reason));
        }
    }

    #[inline]
    fn accepted(&mut self, delivery: &Delivery) {
        let (bridge, now) = (&mut *self.bridge, self.cx.now);
        (bridge.history.delivered, bridge.active_at) = (bridge.history.delivered + 1, now);
        bridge.history.delivered_at = now;
        bridge.liveness.message_crossed();
        bridge.hang_ups.acknowledged();
        bridge.throttle.count_accepted(now);
        if bridge.lanes.is_active() {
            let lane = bridge.lane_of_queue(delivery.owner(bridge.session)).unwrap_or(OWN);
            bridge.lanes.acknowledged(lane, now, delivery.sent_at, delivery.entry.message.len());
        }
        if delivery.is_overdue {
            self.accepted_late(delivery);
        } else if let Some(parked) = delivery.parked {
            // A Hikyaku hub refuses only topics that it has no room for, and never because of the rate.
            if let Some(recovery) = bridge.parking.accepted(parked, now).filter(|_| !bridge.is_to_hub) {
                bridge.throttle.topic_recovered(now, recovery.sample, recovery.is_newly_parked);
            }
        } else {
            bridge.stall_backoff = Default::default();
        }
        if delivery.entry.options.retain && key_of(delivery).copy != UNRENAMED {
            self.retained_was_accepted(delivery);
        }
    }

    /// Takes an acknowledgement that came after the bridge had stopped expecting it. The remote broker was only slow.
    #[cold]
    fn accepted_late(&mut self, delivery: &Delivery) {
        let (bridge, now) = (&mut *self.bridge, self.cx.now);
        let unanswered = self.session.in_flight().with_state(DeliveryState::Unanswered);
        let has_more = unanswered.iter().any(|other| other.parked == delivery.parked);
        let next = if has_more { now + bridge.liveness.keep_alive() } else { now };
        bridge.silence.extend_timeout(bridge.liveness.keep_alive());
        bridge.throttle.lift();
        match delivery.parked {
            Some(parked) => bridge.parking.start_over(parked, next),
            None => bridge.stalled_until = bridge.stalled_until.map(|_| next),
        }
    }

    #[cold]
    fn give_up(&mut self, delivery: Delivery, reason: Reason) {
        let topic = Escaped(delivery.entry.message.topic());
        let error = format!("the remote broker refused a PUBLISH of '{topic}': {reason}");
        self.bridge.history.set_error(self.cx.now, error);
        let (owner, entry) = self.session.complete(self.cx, self.connections, delivery);
        self.settle(owner, entry, Settlement::DeadLetter(DeadLetterReason::Refused(reason)));
    }

    /// Fails the messages in flight that were sent before this time. The remote broker has read and not answered them.
    pub(super) fn remote_is_silent(&mut self, before: Instant) {
        while self.session.in_flight().oldest_sent().is_some_and(|oldest| oldest.sent_at < before)
            && let Some(delivery) = self.session.in_flight_mut().pop(&mut self.cx.budget, DeliveryState::Sent)
        {
            self.bridge.parking.went_unanswered();
            self.failed(Delivery { is_overdue: true, ..delivery }, ParkReason::Unanswered);
        }
    }

    /// Parks the topic that is to blame, if any, after the remote broker has closed an open link.
    pub(super) fn remote_hung_up(&mut self, reason: Option<Reason>) {
        let (bridge, in_flight, now) = (&mut *self.bridge, self.session.in_flight_mut(), self.cx.now);
        if reason == Some(Reason::SESSION_TAKEN_OVER) && bridge.history.takeovers.count(now) {
            let (name, client_id) = (&bridge.config.name, &bridge.config.remote_clientid);
            log!(
                self.cx,
                Warning,
                "Bridge {name}: another client keeps taking the identifier {client_id}. Give each its own remote_clientid."
            );
        }
        let (oldest, is_slowed) = (in_flight.oldest_sent(), bridge.throttle.is_at_first_step());
        let suspicion = bridge.hang_ups.hung_up(HangUp {
            reason,
            uptime: now.since(bridge.history.changed_at),
            oldest: oldest.map(|delivery| delivery.entry.arrival()),
            sample: bridge.throttle.sample(oldest.map_or(now, |delivery| delivery.sent_at)),
            is_slowed,
            was_setting_up: in_flight.awaits_bridge_state() || bridge.subscriptions.awaited().is_some(),
        });
        if is_slowed && matches!(suspicion, Suspicion::Message | Suspicion::NotTheRate) {
            bridge.throttle.lift();
        }
        // Less evidence is needed against a topic that is parked already, as it is only tried alone next time.
        let is_blamed = suspicion == Suspicion::Message
            || (suspicion != Suspicion::None && oldest.is_some_and(|it| it.parked.is_some()));
        let is_certain = suspicion == Suspicion::Message && in_flight.sent().len() == 1;
        if is_blamed && let Some(delivery) = in_flight.pop(&mut self.cx.budget, DeliveryState::Sent) {
            match reason.filter(|reason| is_certain && is_final(*reason)) {
                Some(reason) => self.give_up(delivery, reason),
                None => self.failed(delivery, ParkReason::HungUp),
            }
        }
    }

    #[cold]
    fn failed(&mut self, delivery: Delivery, reason: ParkReason) {
        let parked = delivery.parked.or_else(|| self.find_or_park(key_of(&delivery), reason));
        let (bridge, now) = (&mut *self.bridge, self.cx.now);
        let (is_worth_logging, consequence) = if let Some(parked) = parked {
            let sample = bridge.throttle.sample(delivery.sent_at);
            let is_worth_logging =
                bridge.parking.failed(self.cx, self.session.number(), parked, reason, sample);
            (is_worth_logging, "The topic is parked, and will be tried again")
        } else {
            let is_worth_logging = bridge.stalled_until.is_none();
            bridge.stalled_until.get_or_insert_with(|| now + bridge.stall_backoff.fail(reason));
            (is_worth_logging, "No more topics can be parked, so the bridge waits")
        };
        if is_worth_logging {
            let error =
                format!("a message on '{}' is kept: {reason}", Escaped(delivery.entry.message.topic()));
            if self.cx.may_log_topic() {
                log!(self.cx, Warning, "Bridge {}: {error}. {consequence}.", bridge.config.name);
            }
            bridge.history.set_error(now, error);
        }
        match parked {
            Some(parked) => self.park(parked, delivery),
            None => self.hold(delivery),
        }
        self.session.wake(self.cx);
    }

    /// While the bridge is stalled it parks nothing new, as the topic's older messages may be among those held.
    fn find_or_park(&mut self, key: Key<'_>, reason: ParkReason) -> Option<ParkedId> {
        let (known, bridge) = (self.bridge.parking.find(key), &mut *self.bridge);
        let may_park = bridge.stalled_until.is_none() && bridge.parking.has_room(&self.cx.budget, key.topic);
        if known.is_some() || !may_park {
            return known;
        }
        let may_be_the_rate = !bridge.is_to_hub && reason != ParkReason::Refused(Reason::NOT_AUTHORIZED);
        if may_be_the_rate && !bridge.parking.is_empty() {
            bridge.hang_ups.narrow();
        }
        let queue = (self.cx.next_number(), self.session.queue().is_durable());
        bridge
            .parking
            .insert(self.cx, key, queue, reason, Default::default())
            .inspect(|id| bridge.assign_lane(*id))
    }

    /// Hands a delivery to its parked topic. It normally gives up its packet identifier and joins the topic's queue. It
    /// stays in flight instead if the remote broker may have it already, or if later messages are in that queue.
    pub(super) fn park(&mut self, id: ParkedId, delivery: Delivery) {
        let (arrival, options, is_parked) =
            (delivery.entry.arrival(), parked_options(&delivery), delivery.parked.is_some());
        let is_newest = self.bridge.parking.get(id).is_some_and(|topic| topic.ends_before(arrival));
        if !delivery.dup && is_parked && delivery.entry.is_in_order() {
            let (_, entry) = self.session.complete(self.cx, self.connections, delivery);
            let queue = self.bridge.parking.queue_mut(id);
            queue.restore(self.cx, [entry].into());
            let front = queue.front().map_or(arrival, Entry::arrival);
            if queue.total() == queue.waiting() {
                queue.unload(&mut self.cx.budget);
            }
            self.bridge.parking.note_front(id, front);
        } else if !delivery.dup && !is_parked && is_newest {
            let (from, entry) = self.session.complete(self.cx, self.connections, delivery);
            self.move_to_parked(id, from, entry, options);
        } else if is_parked {
            self.hold(delivery);
        } else {
            let (from, queue) = (delivery.owner(self.bridge.session), self.bridge.parking.queue_mut(id));
            let entry = queue.adopt(self.cx, Entry::new(delivery.entry.message.clone(), options));
            let is_stored = delivery.is_stored || queue.is_durable();
            self.moved(from, delivery.entry);
            let options = DeliveryOptions { subscription_id: options.subscription_id, ..delivery.options };
            let delivery =
                Delivery { entry, options, group: None, parked: Some(id), lane: None, is_stored, ..delivery };
            if is_stored {
                delivery.store(self.cx, self.session.number(), None);
            }
            self.hold(delivery);
        }
    }

    /// Moves an entry from the queue that counts it to the back of a parked topic's, within one batch.
    pub(super) fn move_to_parked(
        &mut self,
        id: ParkedId,
        from: Owner,
        entry: Entry,
        options: DeliveryOptions,
    ) {
        self.bridge.parking.note_back(id, entry.arrival());
        let is_resuming = self.bridge.parking.get(id).is_some_and(|topic| topic.is_resuming());
        let queue = self.bridge.parking.queue_mut(id);
        let stays_in_store = self.cx.journal.has_store() && !is_resuming;
        let placement =
            if stays_in_store { Placement::Tail } else { queue.placement(self.cx, entry.message.len(), 0) };
        queue.push(self.cx, Entry::new(entry.message.clone(), options), placement);
        self.moved(from, entry);
    }

    /// Takes an entry out of its old queue, now that another queue owes its message.
    pub(super) fn moved(&mut self, from: Owner, entry: Entry) {
        match from {
            Owner::Group(id) => self.groups[id].settle(self.cx, entry, Settlement::Delivered),
            _ => self.bridge.queue_mut(self.session, from).settle(self.cx, entry, Settlement::Delivered),
        }
        self.cx.turn.spend(1);
        self.cx.work.wake(from);
    }

    /// Keeps a delivery with its packet identifier until its next attempt.
    fn hold(&mut self, delivery: Delivery) {
        self.session.in_flight_mut().push(&mut self.cx.budget, delivery.held_state(), delivery);
    }
}
