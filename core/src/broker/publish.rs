//! An incoming PUBLISH, and the PUBREL that may follow it.

use alloc::vec::Vec;
use core::mem::take;

use super::connection::Role;
use super::route::Source;
use super::session::Traffic;
use super::{Broker, NO_MEMORY, SessionId};
use crate::acl::is_bridge_state;
use crate::budget::Tier;
use crate::codec::{Ack, AckKind, Publish, QoS, Reason, Version, Violation, property};
use crate::journal::Promise;
use crate::log::{Escaped, Level};
use crate::status::Refusal;
use crate::store::Record;
use crate::{ConnectionId, Message, topic};

impl Refusal {
    pub(super) fn violation(self) -> Violation {
        match self {
            Self::Denied => Reason::NOT_AUTHORIZED.into(),
            Self::TooLarge => {
                Violation::new(Reason::PACKET_TOO_LARGE, "over message_size_limit or max_property_bytes")
            }
            Self::Topic => Violation::new(Reason::TOPIC_INVALID, "too long, or deeper than max_topic_levels"),
            Self::BridgeFull => Violation::quota("a bridge's queue is full"),
            Self::GroupFull => Violation::quota("a group's queue is full"),
            Self::RetainedFull => Violation::quota("there is no room to retain it"),
            Self::Store => Violation::quota("the store cannot be written"),
            Self::Memory => NO_MEMORY,
        }
    }
}

/// What became of a message: the reason for its acknowledgement, and what that must wait for.
pub(super) type Outcome = Result<(Reason, Promise), Refusal>;

impl Broker {
    #[inline]
    pub(super) fn publish(&mut self, link: ConnectionId, publish: &Publish<'_>) -> Result<(), Violation> {
        let connection = &self.connections[link];
        let Some(id) = connection.session else { return Ok(()) };
        self.cx.counters.messages_received += 1;
        self.cx.counters.payload_received += publish.payload.len() as u64;
        let mut is_as_sent = publish.properties.0.is_empty() && !publish.topic.is_empty();
        match connection.role {
            Role::Dialled(_) => is_as_sent = false,
            Role::Accepted(_) if publish.qos > connection.peer.max_qos => {
                return Err(Reason::QOS_NOT_SUPPORTED.into());
            }
            Role::Accepted(_) if publish.retain && !self.cx.config.retain_available => {
                return Err(Reason::RETAIN_NOT_SUPPORTED.into());
            }
            Role::Accepted(listener) => {
                is_as_sent &= self.cx.config.listeners[usize::from(listener)].mount_point.is_empty()
            }
        }
        let message = Message {
            topic: publish.topic,
            payload: publish.payload,
            qos: publish.qos,
            retain: publish.retain,
            arrival: self.cx.arrival(),
            ..Message::default()
        };
        if is_as_sent {
            return self.take_in(link, id, publish, message);
        }
        let (mut topic, mut properties) = (take(&mut self.scratch.topic), take(&mut self.scratch.properties));
        publish.properties.forward(&mut properties);
        let outcome = self.local_topic(link, publish, &mut topic).and_then(|()| {
            let expiry = publish.properties.number(property::MESSAGE_EXPIRY);
            let bridge = self.sessions[id].bridge;
            let retain =
                message.retain && !bridge.is_some_and(|bridge| self.is_sending_retained(bridge, &topic));
            self.take_in(
                link,
                id,
                publish,
                Message { topic: &topic, properties: &properties, expiry, retain, ..message },
            )
        });
        for (mut buffer, place) in
            [(topic, &mut self.scratch.topic), (properties, &mut self.scratch.properties)]
        {
            buffer.clear();
            buffer.shrink_to(self.cx.ledger.budget.allowance());
            *place = buffer;
        }
        outcome
    }

    /// Writes the topic as this broker knows it: its alias resolved, and then mounted or renamed.
    fn local_topic(
        &mut self,
        link: ConnectionId,
        publish: &Publish<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), Violation> {
        let connection = &mut self.connections[link];
        let topic = match publish.properties.number(property::TOPIC_ALIAS) {
            Some(alias) if alias == 0 || alias > connection.alias_maximum.into() => {
                return Err(Reason::TOPIC_ALIAS_INVALID.into()); // [MQTT-3.3.2-8] [MQTT-3.3.2-9]
            }
            Some(alias) if publish.topic.is_empty() => {
                let known = connection.aliases.as_deref().and_then(|aliases| aliases.topic(alias as u16));
                known.ok_or(Violation::protocol("a topic alias that was never set"))?
            }
            Some(alias)
                if !connection.aliases.get_or_insert_default().learn(
                    &mut self.cx.ledger.budget,
                    alias as u16,
                    publish.topic,
                ) =>
            {
                return Err(NO_MEMORY);
            }
            None if publish.topic.is_empty() => return Err(Violation::protocol("a PUBLISH with no topic")),
            _ => publish.topic,
        };
        let parts = match connection.role {
            Role::Dialled(bridge) => self.bridges[bridge].local_topic(topic, self.cx.now),
            Role::Accepted(_) if publish.properties.get(property::SUBSCRIPTION_ID).is_some() => {
                return Err(Violation::protocol("a client sent a subscription identifier")); // [MQTT-3.3.4-6]
            }
            Role::Accepted(listener) => {
                [self.cx.config.listeners[usize::from(listener)].mount_point.as_bytes(), topic]
            }
        };
        parts.into_iter().for_each(|part| out.extend_from_slice(part));
        Ok(())
    }

    #[inline]
    fn take_in(
        &mut self,
        link: ConnectionId,
        id: SessionId,
        publish: &Publish<'_>,
        message: Message<'_>,
    ) -> Result<(), Violation> {
        let packet_id = publish.packet_id;
        let outcome = match publish.qos {
            QoS::ExactlyOnce => self.take_in_once(link, id, packet_id, &message)?,
            _ => self.pass_on(id, &message),
        };
        if self.cx.config.log_types.contains(Level::Debug) {
            self.log_publish(id, publish, message.topic, outcome.err());
        }
        let (reason, promise) = match outcome {
            Ok(accepted) => accepted,
            Err(refusal) => (self.refuse(link, &message, refusal)?, Promise::NONE),
        };
        let kind = match publish.qos {
            QoS::AtMostOnce => return Ok(()),
            QoS::AtLeastOnce => AckKind::PubAck,
            QoS::ExactlyOnce => AckKind::PubRec,
        };
        self.connections[link].acknowledge(link, &mut self.cx, Ack { kind, packet_id, reason }, promise);
        Ok(())
    }

    /// QoS 2: the message is passed on at once, and its identifier is kept until PUBREL [MQTT-4.3.3-10].
    fn take_in_once(
        &mut self,
        link: ConnectionId,
        id: SessionId,
        packet_id: u16,
        message: &Message<'_>,
    ) -> Result<Outcome, Violation> {
        let (session, connection) = (&mut self.sessions[id], &self.connections[link]);
        let (number, is_durable, promise) = (session.number, session.is_durable, session.promise);
        if session.traffic.is_none() && !self.cx.ledger.budget.has_room(Tier::State, size_of::<Traffic>()) {
            return Ok(Err(Refusal::Memory));
        }
        let traffic = session.traffic(&mut self.cx);
        let received = &traffic.received;
        if traffic.has_received(packet_id) {
            return Ok(Ok((Reason::SUCCESS, promise)));
        } else if connection.version == Version::V5 && received.len() >= connection.receive_maximum.into() {
            return Err(Reason::RECEIVE_MAXIMUM_EXCEEDED.into()); // [MQTT-3.3.4-7]
        } else if is_durable && self.cx.ledger.journal.is_failing() {
            return Ok(Err(Refusal::Store));
        } else if received.len() == received.capacity()
            && !self.cx.ledger.budget.has_room(Tier::Traffic, received.len())
        {
            return Ok(Err(Refusal::Memory));
        }
        if is_durable {
            // Set first, as the message may be written to its subscribers while it is routed.
            self.cx.qos2_promise = self.cx.ledger.journal.current();
        }
        let (reason, mut promise) = match self.pass_on(id, message) {
            Ok(accepted) => accepted,
            refused => return Ok(refused),
        };
        let session = &mut self.sessions[id];
        if is_durable {
            promise = self.cx.ledger.journal.put(Record::Received { session: number, packet_id });
        }
        session.promise = session.promise.max(promise);
        session.traffic(&mut self.cx).add_received(&mut self.cx.ledger.budget, packet_id);
        Ok(Ok((reason, promise)))
    }

    #[inline]
    fn pass_on(&mut self, id: SessionId, message: &Message<'_>) -> Outcome {
        self.check_limits(message)?;
        let session = &self.sessions[id];
        if session.bridge.is_some_and(|bridge| self.bridges[bridge].is_own_state(message.topic)) {
            return Ok((Reason::SUCCESS, Promise::NONE)); // Only this end knows the state.
        } else if !session.identity.may_write(&self.cx.config, message.topic) {
            return Err(Refusal::Denied);
        }
        self.route(message, Source { session: Some(id), is_publisher: true })
    }

    #[inline]
    pub(super) fn check_limits(&self, message: &Message<'_>) -> Result<(), Refusal> {
        let (limits, topic) = (&self.cx.config.limits, message.topic);
        let is_too_deep = || {
            topic.len() >= limits.max_topic_levels && topic::levels(topic).count() > limits.max_topic_levels
        };
        if topic.is_empty() || topic.len() > topic::MAX_LEN || is_too_deep() {
            Err(Refusal::Topic)
        } else if message.payload.len() > limits.message_size_limit.unwrap_or(usize::MAX)
            || message.properties.len() > limits.max_property_bytes
        {
            Err(Refusal::TooLarge)
        } else {
            Ok(())
        }
    }

    /// Says no in a way that leaves the message with its sender: with a reason if the sender can take one,
    /// else by closing the connection.
    #[cold]
    fn refuse(
        &mut self,
        link: ConnectionId,
        message: &Message<'_>,
        refusal: Refusal,
    ) -> Result<Reason, Violation> {
        self.cx.counters.refused[refusal] += 1;
        let (connection, violation) = (&self.connections[link], refusal.violation());
        let must_close = match (refusal, connection.role) {
            _ if message.qos == QoS::AtMostOnce => false,
            (Refusal::Denied, _) => connection.is_private_bridge && !is_bridge_state(message.topic),
            // A far broker discards what its subscriber refuses, which is right only if no retry can help.
            (Refusal::Topic | Refusal::TooLarge, Role::Dialled(_)) => {
                return Ok(Reason::IMPLEMENTATION_SPECIFIC);
            }
            (_, Role::Dialled(_)) => true,
            (Refusal::TooLarge, _) => true, // No acknowledgement has a reason for it.
            _ => connection.version < Version::V5,
        };
        if must_close { Err(violation) } else { Ok(violation.reason) }
    }

    #[cold]
    fn log_publish(&mut self, id: SessionId, publish: &Publish<'_>, topic: &[u8], refusal: Option<Refusal>) {
        let verb = refusal
            .map_or("Received", |refusal| if refusal == Refusal::Denied { "Denied" } else { "Refused" });
        let (client, topic) = (Escaped(&self.sessions[id].identity.client_id), Escaped(topic));
        let (dup, qos, retain) = (u8::from(publish.dup), publish.qos as u8, u8::from(publish.retain));
        let (packet_id, len) = (publish.packet_id, publish.payload.len());
        log!(
            self.cx,
            Debug,
            "{verb} PUBLISH from {client} (d{dup}, q{qos}, r{retain}, m{packet_id}, '{topic}', ... ({len} bytes))"
        );
    }

    /// PUBREL. Its PUBCOMP frees the identifier, so the store must have forgotten it first.
    #[inline]
    pub(super) fn released(&mut self, link: ConnectionId, id: SessionId, packet_id: u16) {
        let session = &mut self.sessions[id];
        let was_held =
            session.traffic.as_deref_mut().is_some_and(|traffic| traffic.remove_received(packet_id));
        if was_held && session.is_durable {
            session.promise =
                self.cx.ledger.journal.delete(Record::Received { session: session.number, packet_id });
        }
        let reason = if was_held { Reason::SUCCESS } else { Reason::PACKET_ID_NOT_FOUND };
        let ack = Ack { kind: AckKind::PubComp, packet_id, reason };
        self.connections[link].acknowledge(link, &mut self.cx, ack, session.promise);
    }
}
