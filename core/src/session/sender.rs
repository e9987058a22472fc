//! The one place where a message is sent, and so where every delivery is checked.

use super::{Delivery, InFlight, Session};
use crate::codec::{PublishHeader, QoS, Version, property};
use crate::collections::Slab;
use crate::connection::{Connection, Connections, HopProperties, Order, OutgoingPublish, Receipt};
use crate::context::Context;
use crate::ids::{BridgeId, GroupId, LaneQueueId, ParkedId};
use crate::journal::Commit;
use crate::log::Escaped;
use crate::message::SharedMessage;
use crate::queue::{DeadLetterReason, Entry, Queue, Settlement};
use crate::status::Loss;
use crate::store::DeliveryOptions;
use crate::{Config, Instant, Message, topic};

/// What a bridge adds to sending: it renames topics, and holds messages back after failures.
pub(crate) trait SendPolicy {
    /// Whether no topic is parked and no rate limit applies, so that a message may bypass the queue.
    fn is_unrestricted(&self, now: Instant) -> bool;
    /// `unsent` is the size of what waits in the connection's outbox.
    fn may_send_qos0(&self, now: Instant, unsent: usize) -> bool;
    /// Whether a QoS 1 or 2 message may go for the first time.
    fn may_send_new(&self, in_flight: &InFlight, now: Instant) -> bool;
    /// The same for one that has been sent before, or whose topic is parked.
    fn may_retry(&self, in_flight: &InFlight, now: Instant, is_parked: bool) -> bool;
    /// Whether a group's message on this topic is parked, so that no other may follow it for now.
    fn has_parked_job(&self, topic: &[u8]) -> bool;
    /// The name on the remote broker, in two parts, for this copy of a message.
    fn remote_topic<'a>(&'a self, topic: &'a [u8], copy: u32) -> [&'a [u8]; 2];
    /// Whether the remote broker is a Hikyaku.
    fn is_to_hub(&self) -> bool;
    /// A PUBLISH of this size has been written. It has no `topic` if it is a job from a local group.
    fn sent(&mut self, cx: &mut Context, topic: Option<&[u8]>, size: usize, qos: QoS, is_parked: bool);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SendError {
    Denied,
    /// [MQTT-3.1.2-25]
    TooLarge,
    /// Try again later.
    NoMemory,
}

impl SendError {
    /// What becomes of an entry that can never be sent. Groups and bridges keep it as a dead letter.
    pub fn settlement(self, entry: &Entry, is_clients: bool) -> Settlement {
        let (loss, reason) = match self {
            Self::TooLarge => (Loss::TooLarge, DeadLetterReason::TooLarge),
            _ => (Loss::Denied, DeadLetterReason::Denied),
        };
        if is_clients || entry.options.qos == QoS::AtMostOnce {
            Settlement::Lost(loss)
        } else {
            Settlement::DeadLetter(reason)
        }
    }
}

/// What comes of sending. The entry or delivery is returned if it needs no acknowledgement, or was not sent.
pub(crate) type Sent<T> = Result<Option<T>, (T, SendError)>;

/// The queue that an entry comes from.
#[derive(Clone, Copy)]
pub(crate) enum Via<'a> {
    Session,
    /// With the group's ShareName.
    Group(GroupId, &'a Queue, &'a [u8]),
    /// With the number of the queue, and whether no other message of the topic is in flight.
    Parked(ParkedId, u64, bool),
    /// With the number of the queue.
    Lane(LaneQueueId, u64),
}

/// How one PUBLISH goes out.
#[derive(Clone, Copy, Default)]
struct Attempt {
    options: DeliveryOptions,
    packet_id: u16,
    dup: bool,
    is_from_group: bool,
    is_parked: bool,
    /// Whether a Hikyaku hub is to stop refusing its topic.
    is_oldest: bool,
    after: Commit,
}

/// An online session, with all that sending to it touches.
pub(crate) struct Sender<'a, P> {
    session: &'a mut Session,
    connection: &'a mut Connection,
    bridge: Option<&'a mut P>,
    cx: &'a mut Context,
}

impl<'a, P: SendPolicy> Sender<'a, P> {
    /// `None` if the session is offline.
    #[inline]
    pub fn new(
        cx: &'a mut Context,
        session: &'a mut Session,
        connections: &'a mut Connections,
        bridges: &'a mut Slab<BridgeId, P>,
    ) -> Option<Self> {
        let bridge = session.bridge().map(|id| &mut bridges[id]);
        Self::with_policy(cx, session, connections, bridge)
    }

    #[inline]
    pub fn with_policy(
        cx: &'a mut Context,
        session: &'a mut Session,
        connections: &'a mut Connections,
        bridge: Option<&'a mut P>,
    ) -> Option<Self> {
        Some(Self { connection: &mut connections[session.connection?], session, bridge, cx })
    }

    #[inline]
    fn outbox_has_room(&self) -> bool {
        self.connection.outbox().len() < self.cx.budget.outbox_size()
    }

    /// Whether a new message can go now at this QoS.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn has_room(&self, qos: QoS) -> bool {
        let (in_flight, now) = (self.session.in_flight(), self.cx.now);
        if qos == QoS::AtMostOnce || self.connection.peer().max_qos == QoS::AtMostOnce {
            let unsent = self.connection.outbox().len();
            return self.outbox_has_room()
                && self.bridge.as_deref().is_none_or(|bridge| bridge.may_send_qos0(now, unsent));
        }
        let is_allowed = || match &self.bridge {
            Some(bridge) => bridge.may_send_new(in_flight, now),
            None => {
                self.cx.config.limits.max_inflight_bytes.is_none_or(|most| in_flight.amount().bytes < most)
            }
        };
        in_flight.is_all_sent()
            && self.has_window(qos, false)
            && is_allowed()
            && self.outbox_has_room()
            && self.cx.is_running()
    }

    /// Whether a message that has been sent before, or is of a parked topic, can go now. One that is
    /// `overdue` has its place in the window already.
    #[inline]
    pub fn has_room_to_retry(&self, qos: QoS, is_parked: bool, is_overdue: bool) -> bool {
        let (in_flight, now) = (self.session.in_flight(), self.cx.now);
        self.outbox_has_room()
            && self.has_window(qos, is_overdue)
            && self.bridge.as_deref().is_none_or(|bridge| bridge.may_retry(in_flight, now, is_parked))
            && (!is_parked || self.cx.is_running())
    }

    #[inline]
    fn has_window(&self, qos: QoS, is_overdue: bool) -> bool {
        let (peer, in_flight) = (self.connection.peer(), self.session.in_flight());
        let window = usize::from(if qos == QoS::ExactlyOnce { peer.qos2_window } else { peer.window });
        let held = match (self.connection.version(), qos) {
            _ if self.bridge.is_none() => 0,
            (Version::V5, _) => in_flight.unanswered_len().saturating_sub(is_overdue.into()), // [MQTT-3.3.4-7]
            // A message that waits for a retry may still take up the remote broker's quota. Most do not, so together
            // they may block only half of the window.
            (_, QoS::ExactlyOnce) => in_flight.held_len().min(window / 2),
            _ => 0,
        };
        in_flight.in_window() + held < window
    }

    /// A first attempt, within the peer's limits.
    #[inline]
    fn attempt(&self, options: DeliveryOptions) -> Attempt {
        let peer = self.connection.peer();
        let (qos, retain) = (options.qos.min(peer.max_qos), options.retain && peer.retain);
        Attempt { options: DeliveryOptions { qos, retain, ..options }, ..Attempt::default() }
    }

    /// Whether it could be sent a group's message, if it had room.
    pub fn could_take(&self, message: &Message<'_>, options: DeliveryOptions) -> bool {
        let attempt = Attempt { is_from_group: true, ..self.attempt(options) };
        let topic = topic_for(&self.cx.config, self.connection, None::<&P>, message, attempt);
        self.bridge.as_deref().is_none_or(|bridge| !bridge.has_parked_job(message.topic))
            && topic
                .is_some_and(|topic| self.header(message, topic, attempt, &mut HopProperties::new()).is_ok())
    }

    /// Copies a message straight into the outbox, if nothing is ahead of it and it could never have to be sent again.
    /// Returns false if it has to be queued instead.
    #[inline]
    pub fn pass_through(&mut self, message: &Message<'_>, options: DeliveryOptions) -> bool {
        // A large payload is better shared between its receivers than copied for each.
        let is_next = self.session.is_drained()
            && self.outbox_has_room()
            && message.payload.len() <= self.cx.budget.allowance()
            && self.bridge.as_deref().is_none_or(|bridge| bridge.is_unrestricted(self.cx.now));
        let is_final =
            || options.qos == QoS::AtMostOnce || (self.never_resends() && self.has_room(options.qos));
        if !is_next || !is_final() {
            return false;
        }
        let mut attempt = self.attempt(options);
        let qos = attempt.options.qos;
        if qos > QoS::AtMostOnce {
            attempt.packet_id = self.session.in_flight_mut().free_id();
        }
        if qos == QoS::ExactlyOnce {
            attempt.after = self.cx.journal.commit_of_qos2(message.arrival);
        }
        match self.write(message, None, attempt) {
            Ok(()) if qos > QoS::AtMostOnce => {
                let in_flight = self.session.in_flight_mut();
                if in_flight.in_window() == 0 {
                    self.connection.restart_ack_clock(self.cx.now);
                }
                let packet_id = in_flight.use_id();
                in_flight.push_id_only(&mut self.cx.budget, packet_id, qos);
            }
            Ok(()) | Err(SendError::Denied) => {}
            Err(SendError::TooLarge) => self.cx.lose(Loss::TooLarge, 1),
            Err(SendError::NoMemory) => return false,
        }
        true
    }

    /// Whether nothing would ever need a copy of a message that it has been sent at QoS 1 or 2.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn never_resends(&self) -> bool {
        let config = &self.cx.config;
        (self.session.expiry == 0 && !self.session.is_durable && self.session.stalled_count() == 0)
            && (config.retry_interval.is_none() && config.limits.max_inflight_bytes.is_none())
    }

    /// Sends an entry for the first time.
    #[inline]
    pub fn send(&mut self, entry: Entry, options: DeliveryOptions, via: Via<'_>) -> Sent<Entry> {
        let mut attempt = self.attempt(options);
        let (mut group, mut parked, mut lane, mut share) = (None, None, None, None);
        let (mut queue, mut is_durable) = (self.session.number, self.session.is_durable);
        match via {
            Via::Session => {}
            Via::Lane(id, its) => (lane, queue) = (Some(id), its),
            Via::Group(id, its, name) => {
                (group, share, queue, attempt.is_from_group) =
                    (Some(id), Some((name, its.id())), its.id(), true);
                is_durable |= its.is_durable();
            }
            Via::Parked(id, its, is_oldest) => {
                (parked, queue, attempt.is_parked, attempt.is_oldest) = (Some(id), its, true, is_oldest);
            }
        }
        let (options, message) = (attempt.options, entry.message.get());
        // Two kinds of delivery get a record of their own: QoS 2, which must keep its packet identifier over a crash,
        // and a retained message from a replay, which is in no stored queue.
        let is_stored = match options.qos {
            QoS::AtMostOnce => false,
            QoS::AtLeastOnce => !entry.is_stored() && group.is_none() && self.session.queue().is_durable(),
            QoS::ExactlyOnce => is_durable,
        };
        if is_stored && !self.cx.has_room_for_record(entry.message.len()) {
            return Err((entry, SendError::NoMemory));
        }
        if options.qos > QoS::AtMostOnce {
            attempt.packet_id = self.session.in_flight_mut().free_id();
        }
        if options.qos == QoS::ExactlyOnce {
            attempt.after = if is_stored {
                self.cx.journal.current()
            } else {
                self.cx.journal.commit_of_qos2(message.arrival)
            };
        }
        if let Err(error) = self.write(&message, Some(&entry.message), attempt) {
            return Err((entry, error));
        } else if options.qos == QoS::AtMostOnce {
            return Ok(Some(entry));
        }
        let packet_id = self.session.in_flight_mut().use_id();
        let mut delivery = Delivery {
            group,
            parked,
            lane,
            is_stored,
            ..Delivery::new(entry, options, packet_id, self.cx.now)
        };
        if is_stored {
            delivery.entry.unstore(&mut self.cx.journal, queue);
            delivery.store(self.cx, self.session.number, share);
            self.session.depend_on(attempt.after);
        }
        self.await_ack(delivery, true);
        Ok(None)
    }

    /// Sends a delivery again, with its own packet identifier.
    pub fn resend(&mut self, mut delivery: Delivery, is_oldest: bool) -> Sent<Delivery> {
        let Attempt { options, mut after, .. } = self.attempt(delivery.options);
        delivery.options = options;
        if options.qos == QoS::ExactlyOnce {
            after = self.session.commit.max(self.cx.journal.commit_of_qos2(delivery.entry.arrival()));
        }
        let (packet_id, dup) = (delivery.packet_id, delivery.dup && options.qos > QoS::AtMostOnce); // [MQTT-3.3.1-1]
        let (is_from_group, is_parked) = (delivery.group.is_some(), delivery.parked.is_some());
        let attempt = Attempt { options, packet_id, dup, is_from_group, is_parked, is_oldest, after };
        match self.write(&delivery.entry.message.get(), Some(&delivery.entry.message), attempt) {
            Err(error) => Err((delivery, error)),
            Ok(()) if options.qos == QoS::AtMostOnce => Ok(Some(delivery)),
            Ok(()) => {
                (delivery.dup, delivery.is_repeat, delivery.is_overdue) = (true, dup, false);
                self.await_ack(Delivery { sent_at: self.cx.now, ..delivery }, false);
                Ok(None)
            }
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn await_ack(&mut self, delivery: Delivery, is_new: bool) {
        if self.session.in_flight_mut().push_sent(&mut self.cx.budget, delivery, is_new) {
            self.connection.restart_ack_clock(self.cx.now);
        }
        if let Some(interval) = self.cx.config.retry_interval
            && self.connection.version() < Version::V5
        {
            self.connection.set_timer(self.cx, self.cx.now + interval);
        }
    }

    /// The packet without an alias, and its size. The properties for this hop are put into `hop`.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn header<'m>(
        &self,
        message: &Message<'m>,
        topic: [&'m [u8]; 2],
        attempt: Attempt,
        hop: &mut HopProperties,
    ) -> Result<(PublishHeader<'m>, usize), SendError> {
        if !self.session.identity.may_read(&self.cx.config, message.topic) {
            return Err(SendError::Denied);
        }
        if let Some(seconds) = message.seconds_left(self.cx.now) {
            property::put_number(hop, property::MESSAGE_EXPIRY, seconds);
        }
        if attempt.options.subscription_id != 0 && self.bridge.is_none() {
            property::put_number(hop, property::SUBSCRIPTION_ID, attempt.options.subscription_id);
        }
        let header = PublishHeader {
            version: self.connection.version(),
            qos: attempt.options.qos,
            retain: attempt.options.retain,
            dup: attempt.dup,
            packet_id: attempt.packet_id,
            topic,
            properties: [&[], message.properties],
            payload_len: message.payload.len(),
        };
        let size = PublishHeader { properties: [hop, message.properties], ..header }.packet_len();
        let fits =
            size <= self.connection.peer().max_packet_size as usize && header.topic_len() <= topic::MAX_LEN;
        fits.then_some((header, size)).ok_or(SendError::TooLarge)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn write(
        &mut self,
        message: &Message<'_>,
        shared: Option<&SharedMessage>,
        attempt: Attempt,
    ) -> Result<(), SendError> {
        let (bridge, mut hop) = (self.bridge.as_deref(), HopProperties::new());
        let topic =
            topic_for(&self.cx.config, self.connection, bridge, message, attempt).ok_or(SendError::Denied)?;
        let (header, size) = self.header(message, topic, attempt, &mut hop)?;
        // A retained message must not overtake acknowledgements in two cases. An edge takes one that comes before the
        // PUBACK for its own value to be the older. And Mosquitto applies a QoS 2 value only when its PUBREL comes.
        let DeliveryOptions { qos, retain, .. } = attempt.options;
        let follows_pubrel =
            || qos < QoS::ExactlyOnce && bridge.is_some() && !self.session.in_flight().released().is_empty();
        let publish = OutgoingPublish {
            header,
            size,
            payload: message.payload,
            shared,
            is_marked_oldest: attempt.is_oldest && bridge.is_some_and(P::is_to_hub),
            order: if retain && (self.session.is_edge() || follows_pubrel()) {
                Order::Barrier
            } else {
                Order::Message
            },
            after: attempt.after,
        };
        if !self.connection.publish(self.cx, publish, &mut hop) {
            return Err(SendError::NoMemory);
        }
        // A message that passes straight through was counted when it was routed.
        self.cx.turn.spend(shared.is_some().into());
        self.cx.counters.messages_sent += 1;
        self.cx.counters.payload_sent += message.payload.len() as u64;
        if let Some(bridge) = &mut self.bridge {
            bridge.sent(
                self.cx,
                (!attempt.is_from_group).then_some(message.topic),
                size,
                qos,
                attempt.is_parked,
            );
        }
        let (client, Attempt { packet_id, dup, .. }) = (Escaped(self.session.identity.client_id()), attempt);
        let receipt = Receipt { qos, packet_id, dup };
        log!(self.cx, Debug, "Sending PUBLISH to {client} {}", receipt.describe(retain, message));
        Ok(())
    }
}

/// The topic as the receiver knows it: renamed by a bridge's rules, or without its listener's mount point. `None` if it
/// lies outside the mount point.
#[cfg_attr(not(target_os = "none"), inline(always))]
fn topic_for<'m>(
    config: &Config,
    connection: &Connection,
    bridge: Option<&'m impl SendPolicy>,
    message: &Message<'m>,
    attempt: Attempt,
) -> Option<[&'m [u8]; 2]> {
    match (connection.listener(config).map(|listener| listener.mount_point.as_bytes()), bridge) {
        (Some(mount_point @ [_, ..]), _) => {
            Some([&[], message.topic.strip_prefix(mount_point).filter(|it| !it.is_empty())?])
        }
        (_, Some(bridge)) if !attempt.is_from_group => {
            Some(bridge.remote_topic(message.topic, attempt.options.subscription_id))
        }
        _ => Some([&[], message.topic]),
    }
}
