//! An incoming PUBLISH: its topic, its checks and its acknowledgement.

use alloc::vec::Vec;
use core::mem::take;

use super::Broker;
use super::route::{Outcome, Publisher, Rejection};
use crate::bridge::RetainedEffect;
use crate::codec::{Publish, QoS, Reason, Result, Version, Violation, extension, property};
use crate::config::WhenFull;
use crate::connection::{Need, Parameters, Receipt, Role};
use crate::context::HAS_ADMIN;
use crate::ids::SessionId;
use crate::journal::{CAN_STORE, Commit};
use crate::log::{Escaped, Level};
use crate::status::{Loss, Refusal};
use crate::{ConnectionId, Message};

impl Broker {
    #[inline]
    pub(super) fn publish(&mut self, link: ConnectionId, id: SessionId, publish: &Publish<'_>) -> Result {
        let (connection, &Publish { topic, payload, qos, retain, packet_id, dup, .. }) =
            (&mut self.connections[link], publish);
        if HAS_ADMIN && connection.is_edge() && topic == extension::REPORT_TOPIC && qos == QoS::AtMostOnce {
            self.sites.reported(&mut self.cx, self.sessions[id].identity().client_id(), link, payload);
            return Ok(());
        }
        connection.count_publish();
        self.cx.counters.messages_received += 1;
        self.cx.counters.payload_received += payload.len() as u64;
        let is_ready_as_sent = match connection.listener(&self.cx.config) {
            None => false,
            Some(_) if qos > connection.peer().max_qos => return Err(Reason::QOS_NOT_SUPPORTED.into()),
            Some(_) if retain && !self.cx.config.retain_available => {
                return Err(Reason::RETAIN_NOT_SUPPORTED.into());
            }
            Some(listener) => {
                listener.mount_point.is_empty() && publish.properties.0.is_empty() && !topic.is_empty()
            }
        };
        let message =
            Message { topic, payload, qos, retain, arrival: self.cx.next_arrival(), ..Message::default() };
        let receipt = Receipt { qos, packet_id, dup };
        let from = &Publisher { link, session: id, receipt, first_in_line: None };
        if is_ready_as_sent {
            return self.accept_message(from, &message);
        }
        let (mut topic, mut properties) = (take(&mut self.buffers.topic), take(&mut self.buffers.properties));
        publish.properties.forward(&mut properties);
        let outcome = self.local_topic(link, publish, &mut topic).and_then(|is_wanted| {
            let expiry = publish.properties.number(property::MESSAGE_EXPIRY);
            let message = Message { topic: &topic, properties: &properties, expiry, ..message };
            if let Some(bridge) =
                self.sessions[id].bridge().filter(|_| CAN_STORE && receipt.qos == QoS::ExactlyOnce)
            {
                self.forwarder(bridge).check_recovered_id(receipt.packet_id, publish.dup);
            }
            let is_new = !self.sessions[id].has_received(receipt);
            let incoming = match self.sessions[id].bridge() {
                Some(bridge) if is_wanted && is_new => self.forwarder(bridge).classify_incoming(&message),
                _ => RetainedEffect::Change,
            };
            if (is_new && !is_wanted) || incoming == RetainedEffect::Unchanged {
                self.cx.lose(Loss::Denied, u64::from(!is_wanted));
                self.answer_in_order(link, receipt, Reason::SUCCESS);
                return Ok(());
            } else if self.connections[link].is_refusing(&self.cx, &topic)
                && extension::has(publish.properties, extension::OLDEST)
            {
                self.connections[link].stop_refusing(&mut self.cx, &topic);
            }
            self.accept_message(
                from,
                &Message { retain: retain && incoming == RetainedEffect::Change, ..message },
            )
        });
        for (mut buffer, place) in
            [(topic, &mut self.buffers.topic), (properties, &mut self.buffers.properties)]
        {
            buffer.clear();
            buffer.shrink_to(self.cx.budget.allowance());
            *place = buffer;
        }
        outcome
    }

    /// Writes the topic as this broker knows it: its alias resolved, and then mounted or renamed.
    /// Returns false if a bridge's rules no longer want it.
    fn local_topic(&mut self, link: ConnectionId, publish: &Publish<'_>, out: &mut Vec<u8>) -> Result<bool> {
        let role = self.connections[link].role();
        let topic = self.connections[link].topic_of(&mut self.cx, publish)?;
        let parts = match role {
            Role::Dialled(bridge) => self.bridges[bridge].local_topic(topic, self.cx.now),
            Role::Accepted(_) if publish.properties.get(property::SUBSCRIPTION_ID).is_some() => {
                return Err(Violation::protocol("a client sent a subscription identifier")); // [MQTT-3.3.4-6]
            }
            Role::Accepted(listener) => {
                Some([self.cx.config.listeners[usize::from(listener)].mount_point.as_bytes(), topic])
            }
        };
        parts.into_iter().flatten().for_each(|part| out.extend_from_slice(part));
        Ok(parts.is_some())
    }

    #[inline]
    fn accept_message(&mut self, from: &Publisher, message: &Message<'_>) -> Result {
        let &Publisher { link, session: id, receipt, .. } = from;
        if self.sessions[id].has_received(receipt) {
            // A repeat never waits, as its PUBREL could overtake it and make it look new.
            self.connections[link].answer(&mut self.cx, receipt, Reason::SUCCESS, self.sessions[id].commit());
        } else if receipt.qos > QoS::AtMostOnce && self.connections[link].is_waiting() {
            self.keep_waiting(link, receipt, message);
        } else if let Some(need) = self.try_publish(from, message, Commit::NONE)? {
            self.connections.begin_waiting(&mut self.cx, link, need, self.sessions[id].holds_job());
            self.keep_waiting(link, receipt, message);
        }
        Ok(())
    }

    /// Routes or refuses a message, and acknowledges it no sooner than `after`. If it must wait instead, returns what for.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn try_publish(
        &mut self,
        from: &Publisher,
        message: &Message<'_>,
        after: Commit,
    ) -> Result<Option<Need>> {
        let &Publisher { link, receipt, .. } = from;
        let outcome = match receipt.qos {
            QoS::AtMostOnce => self.check_and_route(from, message),
            _ if self.connections[link].is_refusing(&self.cx, message.topic) => Err(Rejection::OutOfOrder),
            QoS::AtLeastOnce => self.check_and_route(from, message),
            QoS::ExactlyOnce => self.route_once(from, message)?,
        };
        let (reason, commit) = match outcome {
            Ok(accepted) => accepted,
            Err(Rejection::NoRoom(need)) if self.must_wait(link, message, need) => return Ok(Some(need)),
            Err(rejection) => (self.reject(from, message, rejection)?, Commit::NONE),
        };
        if outcome.is_ok() && self.cx.config.log_types.contains(Level::Debug) {
            self.log_publish("Received", from, message);
        }
        self.connections[link].answer(&mut self.cx, receipt, reason, commit.max(after));
        Ok(None)
    }

    /// QoS 2: the message is routed at once, and its identifier is kept until PUBREL [MQTT-4.3.3-10].
    fn route_once(&mut self, from: &Publisher, message: &Message<'_>) -> Result<Outcome> {
        let Parameters { version, receive_maximum, .. } = *self.connections[from.link].parameters();
        let (session, packet_id) = (&mut self.sessions[from.session], from.receipt.packet_id);
        if version == Version::V5 && session.unreleased_count() >= receive_maximum.into() {
            return Err(Reason::RECEIVE_MAXIMUM_EXCEEDED.into()); // [MQTT-3.3.4-7]
        } else if let Err(need) = session.prepare_to_receive(&mut self.cx) {
            return Ok(Err(need.into()));
        }
        // The journal is told first, as the message may be written to its subscribers while it is routed.
        let is_durable = session.is_durable();
        if is_durable {
            self.cx.journal.add_incoming_qos2(&mut self.cx.budget, message.arrival);
        }
        let outcome = self.check_and_route(from, message);
        if is_durable && outcome.is_err() {
            self.cx.journal.cancel_incoming_qos2();
        }
        let session = &mut self.sessions[from.session];
        Ok(outcome.map(|(reason, routed)| (reason, session.receive(&mut self.cx, packet_id, routed))))
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn check_and_route(&mut self, publisher: &Publisher, message: &Message<'_>) -> Outcome {
        message.check_limits(&self.cx.config.limits)?;
        let session = &self.sessions[publisher.session];
        let bridge = session.bridge();
        if bridge.is_some_and(|bridge| self.bridges[bridge].is_own_state(message.topic)) {
            // A bridge ignores its state topic when it comes in, as only this end knows the state.
            return Ok((Reason::SUCCESS, Commit::NONE));
        } else if !session.identity().may_write(&self.cx.config, message.topic) {
            return Err(Refusal::Denied.into());
        }
        let accepted = self.route(message, Some(publisher.session), Some(publisher))?;
        if let Some(bridge) = bridge.filter(|_| message.retain) {
            self.forwarder(bridge).retained_came_in(message);
        }
        Ok(accepted)
    }

    /// Whether a message that has found no room waits for it. An edge's does not, as an edge sends it again.
    #[cold]
    fn must_wait(&mut self, link: ConnectionId, message: &Message<'_>, need: Need) -> bool {
        let may_wait = match need {
            // What a bridge brings in always waits, since the remote broker would discard a refused message.
            Need::Queue(owner) => {
                self.when_full(owner) == Some(WhenFull::Wait) || self.connections[link].is_dialled()
            }
            Need::Store => true,
            // A larger one would never fit, as it needs three copies: waiting, queued and on its way to the store.
            Need::Memory => message.encoded_len() <= self.cx.budget.limit() / 4,
        };
        message.qos > QoS::AtMostOnce
            && may_wait
            && !self.connections[link].start_refusing(&mut self.cx, message.topic)
    }

    /// Returns the reason code for the acknowledgement of a message that is not taken.
    #[cold]
    fn reject(&mut self, from: &Publisher, message: &Message<'_>, rejection: Rejection) -> Result<Reason> {
        let &Publisher { link, session: id, receipt, .. } = from;
        let refusal = match rejection {
            Rejection::NoRoom(need) => need.refusal(),
            Rejection::Refused(refusal) => refusal,
            Rejection::OutOfOrder => return Ok(Reason::QUOTA_EXCEEDED),
        };
        let identity = self.sessions[id].identity();
        if refusal == Refusal::Topic {
            // A store may hold a value under a topic that was allowed then, and it must be possible to clear it.
            let is_deletion = message.retain && message.payload.is_empty();
            if is_deletion && identity.may_write(&self.cx.config, message.topic) {
                self.retained.remove(&mut self.cx, message.topic);
            }
        } else if receipt.qos > QoS::AtMostOnce && refusal != Refusal::TooLarge {
            self.connections[link].start_refusing(&mut self.cx, message.topic);
        }
        // MQTT 3 has no way to tell the publisher, so the operator is told.
        let is_unnoticed = receipt.qos > QoS::AtMostOnce && self.connections[link].version() < Version::V5;
        if matches!(refusal, Refusal::Denied | Refusal::TooLarge) && is_unnoticed && self.cx.may_log_topic() {
            let fault = if refusal == Refusal::Denied { "denied" } else { "over message_size_limit" };
            let (client, topic) = (Escaped(identity.client_id()), Escaped(message.topic));
            log!(
                self.cx,
                Warning,
                "A message of {client} on '{topic}' is {fault}. It is acknowledged and dropped."
            );
        }
        self.log_publish(if refusal == Refusal::Denied { "Denied" } else { "Refused" }, from, message);
        self.refuse(link, receipt.qos, refusal)
    }

    /// Returns the reason code that says no, or fails if the only way to say so is to close the connection.
    #[cold]
    pub(super) fn refuse(&mut self, link: ConnectionId, qos: QoS, refusal: Refusal) -> Result<Reason> {
        self.cx.counters.refused[refusal] += 1;
        let (connection, violation) = (&self.connections[link], refusal.violation());
        match refusal {
            _ if qos == QoS::AtMostOnce || refusal == Refusal::Denied => Ok(violation.reason),
            // If a bridge closed its link, the remote broker would only send the message again on the next.
            _ if connection.is_dialled() => Ok(Reason::IMPLEMENTATION_SPECIFIC),
            // No acknowledgement may have the code for "too large" (section 3.4.2.1), but an edge understands it.
            Refusal::TooLarge if !connection.is_edge() => Ok(Reason::IMPLEMENTATION_SPECIFIC),
            _ if connection.version() < Version::V5 => Err(violation),
            _ => Ok(violation.reason),
        }
    }

    #[cold]
    fn log_publish(&mut self, verb: &str, from: &Publisher, message: &Message<'_>) {
        let client = Escaped(self.sessions[from.session].identity().client_id());
        log!(
            self.cx,
            Debug,
            "{verb} PUBLISH from {client} {}",
            from.receipt.describe(message.retain, message)
        );
    }
}
