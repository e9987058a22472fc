//! Keeps the retained values on the two sides of a bridge the same.
//!
//! A change on one side reaches the other and is never undone by an older value. If both sides have changed
//! a value, this one wins.

use core::time::Duration;

use super::liveness::PingNumber;
use super::retained_states::{Digest, LocalValue, RetainedEffect};
use super::{Bridge, Forwarder, rules};
use crate::codec::QoS;
use crate::connection::CloseReason;
use crate::queue::{Entry, has_memory_to_queue};
use crate::retained::Retained;
use crate::session::Delivery;
use crate::store::DeliveryOptions;
use crate::{ConnectionId, Instant, Message};

/// The longest that the bridge waits for the remote broker's backlog to end.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(300);

/// How soon to check again while acknowledgements are held up on this side.
const NEXT_CHECK: Duration = Duration::from_millis(100);

/// How much later a second copy of one message may seem to expire, because of the time that it took to come.
const TRANSIT: Duration = Duration::from_secs(2);

/// How many quiet pings end a catch-up. A broker may answer the first before it has refilled its window.
const QUIET_PINGS: u8 = 2;

/// How long it must be quiet before those pings, as a broker may also answer them while it reads its backlog from a disk.
const QUIET_TIME: Duration = Duration::from_secs(1);

/// The time in which the remote broker sends its backlog, and the retained messages that a SUBSCRIBE asks for. MQTT does
/// not mark their end, so the bridge assumes it when its pings are answered with no such message in between.
pub(super) struct CatchUp {
    until: Instant,
    ping: Option<PingNumber>,
    /// When the last such message came, and the pings that have been sent since.
    quiet_since: Instant,
    quiet_pings: u8,
}

impl CatchUp {
    fn new(now: Instant) -> Self {
        Self { until: now + LONGEST_CATCH_UP, ping: None, quiet_since: now, quiet_pings: 0 }
    }
}

impl Bridge {
    /// Whether a filter's retained messages need not be fetched again, because a Hikyaku hub has queued every change.
    pub(super) fn is_up_to_date(&self, filter: &str) -> bool {
        self.is_to_hub && self.subscriptions.is_fetched(filter)
    }

    /// Whether no later message for the remote broker replaces this retained one.
    pub fn is_latest_retained(&self, retained: &Retained, message: &Message<'_>, now: Instant) -> bool {
        let queued = self.retained.queued_change(message.topic);
        queued.map_or_else(|| retained.is_current(message, now), |latest| latest == message.arrival)
    }
}

impl Forwarder<'_> {
    pub(super) fn begin_catch_up(&mut self) {
        let (bridge, now) = (&mut *self.bridge, self.cx.now);
        // If no value is known, and no topic goes both ways, everything that comes in is a change.
        if !bridge.retained.is_empty() || rules::could_echo(&bridge.config) {
            bridge.retained.begin_fetch(now);
            bridge.catch_up = Some(CatchUp::new(now));
        }
    }

    /// Makes the retained set wait for the remote broker's backlog, even if nothing is fetched. It could otherwise undo
    /// the changes in that backlog.
    pub(super) fn catch_up_before_retained_set(&mut self) {
        let bridge = &mut *self.bridge;
        if bridge.retained_set.could_undo_changes(&bridge.config) {
            bridge.catch_up.get_or_insert(CatchUp::new(self.cx.now));
            bridge.check_soon(self.cx);
        }
    }

    pub(super) fn check_catch_up(&mut self, link: ConnectionId) -> Result<Instant, CloseReason<'static>> {
        let (bridge, connection, now) = (&mut *self.bridge, &self.connections[link], self.cx.now);
        let Some(catch_up) = &mut bridge.catch_up else { return Ok(Instant::NEVER) };
        let (until, is_answered) =
            (catch_up.until, catch_up.ping.is_none_or(|ping| bridge.liveness.has_answered(ping)));
        Ok(if now >= until || (is_answered && catch_up.quiet_pings == QUIET_PINGS) {
            bridge.catch_up = None;
            bridge.retained.has_caught_up(self.cx);
            Instant::NEVER
        } else if !is_answered || bridge.subscriptions.awaits_suback() {
            until
        } else if self.session.unreleased_count() > 0
            || connection.outbox().awaits_commit()
            || connection.is_waiting()
        {
            // The remote broker may be quiet only because its window is full.
            catch_up.quiet_since = now;
            now + NEXT_CHECK
        } else if now < catch_up.quiet_since + QUIET_TIME {
            catch_up.quiet_since + QUIET_TIME
        } else {
            (catch_up.ping, catch_up.quiet_pings) =
                (Some(bridge.liveness.next_number()), catch_up.quiet_pings + 1);
            self.ping(link);
            until
        })
    }

    /// Decides whether an incoming message, already under its local topic, changes the retained value.
    #[inline]
    pub fn classify_incoming(&mut self, message: &Message<'_>) -> RetainedEffect {
        if let Some(catch_up) =
            self.bridge.catch_up.as_mut().filter(|_| message.qos > QoS::AtMostOnce || message.retain)
        {
            (catch_up.quiet_since, catch_up.quiet_pings) = (self.cx.now, 0);
        }
        if !message.retain || self.bridge.is_own_state(message.topic) {
            return RetainedEffect::Change;
        }
        let (local, has_suback) = (self.local_value(message), self.bridge.subscriptions.has_been_answered());
        let digest = Digest::of(message.payload);
        let incoming = self.bridge.retained.classify(self.cx, message.topic, digest, local, has_suback);
        if incoming == RetainedEffect::Overruled {
            self.session.wake(self.cx);
        }
        incoming
    }

    /// This broker's retained value for an incoming message's topic. A value that came in over the bridge and expires
    /// sooner than the incoming one is ignored, so that the incoming one replaces it.
    fn local_value(&self, incoming: &Message<'_>) -> Option<LocalValue> {
        let local = self.retained.current(incoming.topic, self.cx.now)?;
        let has_come_in = self.has_come_in(&local);
        let is_unsent = !has_come_in
            && self.bridge.sends_out(incoming.topic)
            && (self.bridge.retained_set.includes(incoming.topic) || self.may_be_queued(&local));
        let expires_sooner = has_come_in && incoming.expires_at().since(local.expires_at()) > TRANSIT;
        (!expires_sooner).then(|| LocalValue { digest: Digest::of(local.payload), is_unsent })
    }

    pub(super) fn has_come_in(&self, value: &Message<'_>) -> bool {
        value.origin.client_id == self.session.identity().client_id()
    }

    /// Whether a message may still be in the queue, or in one of its lane's.
    fn may_be_queued(&self, message: &Message<'_>) -> bool {
        let (lane, own) = (self.bridge.lane_of(Some(message.topic)), self.session.oldest_owed());
        self.bridge.queues(self.session).filter(|it| it.lane == Some(lane)).any(|it| {
            let oldest = if it.owner == self.own() { own } else { it.queue.front().map(Entry::arrival) };
            oldest.map_or(it.queue.has_tail(), |oldest| oldest <= message.arrival)
        })
    }

    pub fn retained_came_in(&mut self, message: &Message<'_>) {
        let has_suback = self.bridge.subscriptions.has_been_answered();
        self.bridge.retained.came_in(self.cx, message.topic, Digest::of(message.payload), has_suback);
    }

    /// Records that a retained message has joined the bridge's queue, if a later decision may depend on that.
    pub fn retained_was_queued(&mut self, message: &Message<'_>) {
        let bridge = &mut *self.bridge;
        if bridge.is_clean() || bridge.brings_in(message.topic) || bridge.retained.has_change(message.topic) {
            bridge.retained.change_is_queued(self.cx, message.topic, message.arrival);
        }
    }

    pub(super) fn retained_was_accepted(&mut self, delivery: &Delivery) {
        let (bridge, message, is_qos2) =
            (&mut *self.bridge, delivery.entry.message.get(), delivery.options.qos == QoS::ExactlyOnce);
        if delivery.options.retain {
            let digest = bridge.brings_in(message.topic).then(|| Digest::of(message.payload));
            // Only a Hikyaku is known to acknowledge a value before it sends a newer one.
            let may_be_old = !bridge.is_to_hub || (delivery.is_repeat && is_qos2);
            bridge.retained.acknowledged(self.cx, message.topic, message.arrival, digest, may_be_old);
        }
        // Mosquitto applies a QoS 2 message only at its PUBREL, and so after a newer QoS 1 value that was sent behind it.
        // That holds for a repeat without the retain flag too, as Mosquitto has kept the first copy.
        let is_newer = |other: &Delivery| {
            other.options.retain
                && other.options.qos < QoS::ExactlyOnce
                && other.entry.message.topic() == message.topic
        };
        if (is_qos2 && !bridge.is_to_hub)
            && !bridge.is_latest_retained(self.retained, &message, self.cx.now)
            && self.session.in_flight().sent().iter().any(is_newer)
        {
            bridge.retained.change_is_unqueued(self.cx, message.topic);
            self.session.wake(self.cx);
        }
    }

    /// Notes that a retained message has left the queue, whether it was delivered or not.
    pub(super) fn retained_was_settled(&mut self, message: &Message<'_>) {
        if self.bridge.retained.queued_change(message.topic) == Some(message.arrival) {
            self.bridge.retained.change_is_given_up(self.cx, message.topic);
        }
    }

    /// Notes that the queue has dropped a retained message. If that is its topic's present value, it is queued later.
    pub fn retained_was_dropped(&mut self, message: &Message<'_>) {
        let is_retained = self.retained.get(message.topic).is_some_and(|it| it.arrival() == message.arrival);
        let is_latest = is_retained || self.retained.is_current(message, self.cx.now);
        if is_latest && !self.bridge.retained.change_is_unqueued(self.cx, message.topic) {
            // There is no memory to remember the topic, so the whole set is sent.
            self.make_up_for_gaps();
        }
    }

    /// Queues the present values, or the deletions, that the bridge's queue has missed.
    #[inline]
    pub(super) fn queue_missed_retained(&mut self) {
        if self.bridge.held(self.session).len == 0 {
            self.bridge.retained.queues_are_empty(self.cx);
        }
        while let Some(topic) = self.bridge.retained.first_unqueued(self.cx) {
            let deletion = Message { topic: &topic, ..Message::default() };
            let value = self.retained.current(&topic, self.cx.now).unwrap_or(deletion);
            if !self.queue_retained(&value) {
                return;
            }
            if self.bridge.retained.queued_change(&topic).is_none() {
                // No rule sends the topic any more, or the bridge may not read it.
                self.bridge.retained.change_is_given_up(self.cx, &topic);
            }
        }
    }

    /// Adds a retained value to the back of its lane, and notes that, so that the next retained set leaves it out while it
    /// waits. Returns false if there is no room for it now.
    pub(super) fn queue_retained(&mut self, value: &Message<'_>) -> bool {
        let (size, owner) = (value.encoded_len(), self.bridge.queue_for(value.topic));
        let may_read = self.session.identity().may_read(&self.cx.config, value.topic);
        let copies = self.bridge.copies(&self.cx.config, value).filter(|_| may_read).count();
        if !self.bridge.level_of(self.cx, self.session, owner).has_room_for(size.saturating_mul(copies)) {
            return false;
        } else if !has_memory_to_queue(self.cx, size) || self.cx.is_store_congested() {
            self.cx.wait_for_memory(owner);
            return false;
        }
        let (qos, expiry, arrival) =
            (QoS::AtLeastOnce, value.seconds_left(self.cx.now), self.cx.next_arrival());
        let shared = self.cx.budget.keep(&Message { qos, retain: true, expiry, arrival, ..*value });
        for subscription_id in 0..copies as u32 {
            self.bridge.retained.change_is_queued(self.cx, value.topic, arrival);
            let entry = Entry::new(shared.clone(), DeliveryOptions { qos, retain: true, subscription_id });
            self.push(owner, entry, value.arrival);
        }
        self.cx.budget.discard(shared);
        true
    }
}
