//! A client for the firmware's own tasks. It speaks MQTT 5 to the core, with no socket between them.

use alloc::collections::VecDeque;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::mem::take;

use embassy_futures::yield_now;
use hikyaku_core::codec::{
    Ack, AckKind, Connect, Filters, Frame, Packet, Properties, Publish, QoS, Reason, SubscriptionOptions,
    Version, property,
};
use hikyaku_core::config::ListenerId;
use hikyaku_core::{ConnectionId, Input, Peer, topic};

use crate::driver::{Driver, State, has_output};

/// A client's Receive Maximum. It also drops QoS 0 messages while this many messages wait in it.
const INBOX: usize = 2;

/// Why a [`Client`]'s request has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientError {
    /// The broker has refused it. The client can go on.
    Refused(Reason),
    /// The broker has ended the connection, perhaps because another client has taken the same identifier.
    /// [`Client::reconnect`] makes a new one.
    Disconnected,
}

impl fmt::Display for ClientError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(reason) => write!(out, "refused: {reason}"),
            Self::Disconnected => out.write_str("disconnected"),
        }
    }
}

impl core::error::Error for ClientError {}

/// A message that a [`Client`] has received.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The topic.
    pub topic: String,
    /// The payload.
    pub payload: Vec<u8>,
    /// The QoS at which it was delivered.
    pub qos: QoS,
    /// Whether it is a retained message, sent because the subscription is new.
    pub retain: bool,
}

/// A connection from inside the firmware, which [`Broker::client`](crate::Broker::client) makes.
///
/// Any of its futures may be dropped. A request that was already sent may then still take effect.
pub struct Client {
    driver: &'static Driver,
    id: ConnectionId,
    listener: ListenerId,
    client_id: String,
    max_packet_size: usize,
    /// The start of a packet from the broker.
    unparsed: Vec<u8>,
    /// Messages that have not been acknowledged, with their packet identifiers.
    inbox: VecDeque<(Message, u16)>,
    dropped: u64,
    /// The packet identifier of the last request, which is 0 for CONNECT.
    request: u16,
    answer: Option<Reason>,
}

impl Client {
    pub(crate) fn connect(
        driver: &'static Driver,
        listener: ListenerId,
        max_packet_size: usize,
        client_id: &str,
    ) -> Result<Self, ClientError> {
        require(client_id.len() <= topic::MAX_LEN, Reason::CLIENT_ID_INVALID)?;
        let id = driver.accept(Peer { listener, address: "firmware", identity: Some(client_id) });
        let id = id.ok_or(ClientError::Refused(Reason::QUOTA_EXCEEDED))?;
        let mut client = Self {
            driver,
            id,
            listener,
            client_id: client_id.into(),
            max_packet_size,
            unparsed: Vec::new(),
            inbox: VecDeque::new(),
            dropped: 0,
            request: 0,
            answer: None,
        };
        let mut properties = Vec::new();
        property::put_number(&mut properties, property::RECEIVE_MAXIMUM, INBOX as u32);
        client.send(Packet::Connect(Connect {
            version: Version::V5,
            bridge: false,
            clean: true,
            keep_alive: 0,
            properties: Properties(&properties),
            client_id,
            will: None,
            username: None,
            password: None,
        }));
        client.read();
        client.answer.map_or(Ok(()), |reason| require(!reason.is_error(), reason)).map(|()| client)
    }

    /// Connects again with a clean session, so the task must subscribe again. If this fails, it can be tried later.
    pub fn reconnect(&mut self) -> Result<(), ClientError> {
        self.driver.feed(Input::Closed(self.id, None));
        *self = Self::connect(self.driver, self.listener, self.max_packet_size, &self.client_id)?;
        Ok(())
    }

    /// Publishes a message. At QoS 1 and 2 this waits until the broker has it safe, and so also while a queue is full.
    pub async fn publish(&mut self, topic: &str, payload: &[u8], qos: QoS) -> Result<(), ClientError> {
        self.send_publish(Publish { topic: topic.as_bytes(), payload, qos, ..Publish::default() }).await
    }

    /// The same, with the retain flag.
    pub async fn retain(&mut self, topic: &str, payload: &[u8], qos: QoS) -> Result<(), ClientError> {
        self.send_publish(Publish {
            topic: topic.as_bytes(),
            payload,
            qos,
            retain: true,
            ..Publish::default()
        })
        .await
    }

    /// Subscribes to a filter.
    pub async fn subscribe(&mut self, filter: &str, qos: QoS) -> Result<(), ClientError> {
        let filters = one_filter(filter, Some(SubscriptionOptions { qos, ..Default::default() }))?;
        let packet_id = self.next_packet_id();
        self.ask(Packet::Subscribe(packet_id, Properties::default(), Filters(&filters)), packet_id).await
    }

    /// Ends a subscription.
    pub async fn unsubscribe(&mut self, filter: &str) -> Result<(), ClientError> {
        let filters = one_filter(filter, None)?;
        let packet_id = self.next_packet_id();
        self.ask(Packet::Unsubscribe(packet_id, Filters(&filters)), packet_id).await
    }

    /// Waits for the next message, and acknowledges it.
    pub async fn receive(&mut self) -> Result<Message, ClientError> {
        loop {
            if let Some((message, packet_id)) = self.inbox.pop_front() {
                match message.qos {
                    QoS::AtMostOnce => {}
                    QoS::AtLeastOnce => self.acknowledge(AckKind::PubAck, packet_id),
                    QoS::ExactlyOnce => self.acknowledge(AckKind::PubRec, packet_id),
                }
                return Ok(message);
            }
            self.wait_until(has_output).await?;
        }
    }

    /// How many QoS 0 messages it has dropped, because they came while it waited for the answer to a request.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    async fn send_publish(&mut self, publish: Publish<'_>) -> Result<(), ClientError> {
        require(topic::is_valid_name(publish.topic), Reason::TOPIC_INVALID)?;
        require(publish.payload.len() <= self.max_packet_size, Reason::PACKET_TOO_LARGE)?;
        let packet_id = if publish.qos == QoS::AtMostOnce { 0 } else { self.next_packet_id() };
        self.ask(Packet::Publish(Publish { packet_id, ..publish }), packet_id).await
    }

    fn next_packet_id(&self) -> u16 {
        self.request % u16::MAX + 1
    }

    /// Sends a request, and waits for the answer unless its packet identifier is 0.
    async fn ask(&mut self, packet: Packet<'_>, packet_id: u16) -> Result<(), ClientError> {
        // A task that publishes in a loop might otherwise never let the others run.
        yield_now().await;
        // The last request is still open if its future was dropped.
        self.wait_for_answer().await?;
        loop {
            self.wait_until(|state, id| !state.is_paused(id) || has_output(state, id)).await?;
            if !self.driver.is_paused(self.id) {
                break;
            }
        }
        let bytes = encode(packet);
        require(bytes.len() <= self.max_packet_size, Reason::PACKET_TOO_LARGE)?;
        self.driver.feed(Input::Received(self.id, &bytes));
        drop(bytes);
        if packet_id == 0 {
            return Ok(());
        }
        (self.request, self.answer) = (packet_id, None);
        let reason = self.wait_for_answer().await?;
        require(!reason.is_error(), reason)
    }

    async fn wait_for_answer(&mut self) -> Result<Reason, ClientError> {
        loop {
            match self.answer {
                Some(reason) => return Ok(reason),
                None => self.wait_until(has_output).await?,
            }
        }
    }

    /// Waits for a condition, and then reads what the broker has sent.
    async fn wait_until(&mut self, condition: fn(&State, ConnectionId) -> bool) -> Result<(), ClientError> {
        self.driver.wait(self.id, condition).await.then(|| self.read()).ok_or(ClientError::Disconnected)
    }

    /// Reads as far as the end of one packet. The rest waits in the broker, which counts it against its limits.
    fn read(&mut self) {
        let mut bytes = take(&mut self.unparsed);
        loop {
            let frame = Frame::peek(&bytes).expect("the broker frames its packets");
            let missing = frame.map_or(1, |frame| frame.len() - bytes.len());
            if let (Some(frame), 0) = (frame, missing) {
                return self.handle(
                    Packet::decode(frame, &bytes, Version::V5).expect("the broker's packets are valid"),
                );
            }
            let count = self.driver.send(self.id, &mut |output| {
                let part = &output[..output.len().min(missing)];
                bytes.extend_from_slice(part);
                part.len()
            });
            if count == 0 {
                return self.unparsed = bytes;
            }
        }
    }

    fn handle(&mut self, packet: Packet<'_>) {
        match packet {
            Packet::Publish(Publish { topic, payload, qos, retain, packet_id, .. }) => {
                if qos == QoS::AtMostOnce && self.inbox.len() >= INBOX {
                    return self.dropped += 1;
                }
                let topic = String::from_utf8_lossy(topic).into_owned();
                self.inbox.push_back((Message { topic, payload: payload.into(), qos, retain }, packet_id));
            }
            Packet::Ack(Ack { kind: AckKind::PubRel, packet_id, .. }) => {
                self.acknowledge(AckKind::PubComp, packet_id)
            }
            Packet::Ack(Ack { kind: AckKind::PubRec, packet_id, reason }) if !reason.is_error() => {
                self.acknowledge(AckKind::PubRel, packet_id)
            }
            Packet::Ack(Ack { reason, .. }) => self.answer = Some(reason),
            Packet::ConnAck(connack) => self.answer = Some(connack.reason),
            Packet::SubAck(_, &[code]) | Packet::UnsubAck(_, &[code]) => self.answer = Some(Reason(code)),
            _ => {}
        }
    }

    fn acknowledge(&self, kind: AckKind, packet_id: u16) {
        self.send(Packet::Ack(Ack { kind, packet_id, reason: Reason::SUCCESS }));
    }

    fn send(&self, packet: Packet<'_>) {
        self.driver.feed(Input::Received(self.id, &encode(packet)));
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.driver.feed(Input::Closed(self.id, None));
    }
}

fn encode(packet: Packet<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.encode(Version::V5, &mut bytes);
    bytes
}

fn require(condition: bool, reason: Reason) -> Result<(), ClientError> {
    if condition { Ok(()) } else { Err(ClientError::Refused(reason)) }
}

fn one_filter(filter: &str, options: Option<SubscriptionOptions>) -> Result<Vec<u8>, ClientError> {
    require(topic::Filter::parse(filter.as_bytes()).is_some(), Reason::FILTER_INVALID)?;
    let mut payload = Vec::new();
    Filters::put(&mut payload, filter, options);
    Ok(payload)
}
