//! A client inside the broker's own program.

mod inbox;
mod requests;

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker, ready};

use hikyaku_core::codec::{
    Ack, AckKind, Connect, Filters, Frame, Packet, Properties, Publish, QoS, Reason, SubscriptionOptions,
    Version, property,
};
use hikyaku_core::topic;

pub use self::inbox::{Delivery, Message};
use self::inbox::{Inbox, Receipt};
use self::requests::{Answer, Requests};
use super::pipe::{PipeReader, PipeWriter};

/// The largest Remaining Length (MQTT 5 section 1.5.5), less the longest PUBLISH header.
const MAX_PAYLOAD: usize = 268_435_455 - topic::MAX_LEN - 5;

/// Why a [`Client`]'s call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClientError {
    /// The request was turned down. The client can go on.
    #[error("refused: {0}")]
    Refused(Reason),
    /// The connection has ended, with the broker's reason if it gave one.
    #[error("disconnected{}", .0.map(|reason| format!(": {reason}")).unwrap_or_default())]
    Disconnected(Option<Reason>),
}

/// How long a [`Client`]'s subscriptions and queue last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Session {
    /// They start empty, and end with the client.
    Clean,
    /// They are taken over from the last client with this identifier, and are kept for the next.
    Persistent,
}

/// A publish whose acknowledgement [`Client::finish_publish`] can wait for. Dropping it does not cancel the publish.
#[derive(Debug)]
#[must_use = "only `finish_publish` tells whether the broker has taken the message"]
pub struct PendingPublish {
    client: ClientKey,
    answer: Answer,
}

/// Tells this process's clients apart, since a packet identifier of one means another message to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ClientKey(usize);

/// An MQTT 5 connection that never leaves the process. No password or ACL applies to it.
///
/// Its futures run on any executor. One that is dropped leaves the client usable and loses no
/// message, though its request may still take effect.
pub struct Client {
    key: ClientKey,
    to_broker: PipeWriter,
    from_broker: PipeReader,
    unsent: Vec<u8>,
    unparsed: Vec<u8>,
    connack: Option<Reason>,
    /// The broker's Receive Maximum: how many publishes may be in flight.
    window: u16,
    /// Whether the session was resumed. If so, the broker may still hold an earlier client's QoS 2 identifiers.
    is_resumed: bool,
    requests: Requests,
    inbox: Inbox,
    disconnect_reason: Option<Reason>,
}

impl Client {
    pub(super) async fn connect(
        (to_broker, from_broker): (PipeWriter, PipeReader),
        client_id: &str,
        session: Session,
    ) -> Result<Self, ClientError> {
        static CLIENTS: AtomicUsize = AtomicUsize::new(0);
        require(client_id.len() <= topic::MAX_LEN, Reason::CLIENT_ID_INVALID)?;
        let mut client = Self {
            key: ClientKey(CLIENTS.fetch_add(1, Ordering::Relaxed)),
            to_broker,
            from_broker,
            unsent: Vec::new(),
            unparsed: Vec::new(),
            connack: None,
            window: u16::MAX,
            is_resumed: false,
            requests: Requests::default(),
            inbox: Inbox::default(),
            disconnect_reason: None,
        };
        let mut properties = Vec::new();
        if session == Session::Persistent {
            property::put_number(&mut properties, property::SESSION_EXPIRY, u32::MAX);
        }
        let connect = Connect {
            version: Version::V5,
            bridge: false,
            clean: session == Session::Clean,
            keep_alive: 0,
            properties: Properties(&properties),
            client_id,
            will: None,
            username: None,
            password: None,
        };
        client.queue(Packet::Connect(connect));
        let reason = client.until(|client| client.connack).await?;
        require(!reason.is_error(), reason).map(|()| client)
    }

    /// Publishes a message. Above QoS 0 this waits for the acknowledgement, and so for the disk.
    pub async fn publish(&mut self, topic: &str, payload: &[u8], qos: QoS) -> Result<(), ClientError> {
        let pending = self.start_publish(topic, payload, qos).await?;
        self.finish_publish(pending).await
    }

    /// As [`publish`](Self::publish), and makes it the topic's retained message.
    pub async fn retain(&mut self, topic: &str, payload: &[u8], qos: QoS) -> Result<(), ClientError> {
        let publish = Publish { topic: topic.as_bytes(), payload, qos, retain: true, ..Publish::default() };
        let pending = self.send(publish).await?;
        self.finish_publish(pending).await
    }

    /// Hands a message to the broker, and does not wait for its acknowledgement, so that many can share one sync.
    /// It waits while the broker's `receive_maximum` of them are in flight.
    pub async fn start_publish(
        &mut self,
        topic: &str,
        payload: &[u8],
        qos: QoS,
    ) -> Result<PendingPublish, ClientError> {
        self.send(Publish { topic: topic.as_bytes(), payload, qos, ..Publish::default() }).await
    }

    /// Waits for the acknowledgement of a publish that this client has started.
    pub async fn finish_publish(&mut self, pending: PendingPublish) -> Result<(), ClientError> {
        require(pending.client == self.key, Reason::PACKET_ID_NOT_FOUND)?;
        self.wait_for(&pending.answer).await
    }

    /// Subscribes to a filter, which may be shared.
    pub async fn subscribe(&mut self, filter: &str, qos: QoS) -> Result<(), ClientError> {
        let filters = one_filter(filter, Some(SubscriptionOptions { qos, ..Default::default() }))?;
        self.ask(|packet_id| Packet::Subscribe(packet_id, Properties::default(), Filters(&filters))).await
    }

    /// Ends a subscription.
    pub async fn unsubscribe(&mut self, filter: &str) -> Result<(), ClientError> {
        let filters = one_filter(filter, None)?;
        self.ask(|packet_id| Packet::Unsubscribe(packet_id, Filters(&filters))).await
    }

    /// Waits for the next message, and acknowledges it at once. If the program then crashes, the message is lost:
    /// a worker should use [`receive_unacknowledged`](Self::receive_unacknowledged).
    pub async fn receive(&mut self) -> Result<Message, ClientError> {
        let Delivery { message, receipt, .. } = self.receive_unacknowledged().await?;
        self.queue_answer(receipt, Reason::SUCCESS);
        self.write(&Context::from_waker(Waker::noop()));
        Ok(message)
    }

    /// Waits for the next message. The broker keeps it until it is [acknowledged](Self::acknowledge) or
    /// [refused](Self::refuse). Several may be held at once, and answered in any order.
    pub async fn receive_unacknowledged(&mut self) -> Result<Delivery, ClientError> {
        self.until(|client| client.inbox.pop(client.key)).await
    }

    /// Tells the broker that a message has been dealt with.
    pub async fn acknowledge(&mut self, delivery: Delivery) -> Result<(), ClientError> {
        self.answer(delivery.receipt, Reason::SUCCESS).await
    }

    /// Answers a message with error 0x80. A group makes a dead letter of it, or with `share_retry_refused` tries it
    /// again later. Any other subscription drops it.
    pub async fn refuse(&mut self, delivery: Delivery) -> Result<(), ClientError> {
        self.answer(delivery.receipt, Reason::UNSPECIFIED).await
    }

    /// QoS 0 messages dropped because 4 MiB of them already waited for [`receive`](Self::receive).
    pub fn dropped(&self) -> u64 {
        self.inbox.dropped()
    }

    async fn send(&mut self, mut publish: Publish<'_>) -> Result<PendingPublish, ClientError> {
        require(topic::is_valid_name(publish.topic), Reason::TOPIC_INVALID)?;
        require(publish.payload.len() <= MAX_PAYLOAD, Reason::PACKET_TOO_LARGE)?;
        let answer = if publish.qos == QoS::AtMostOnce {
            Arc::new(Reason::SUCCESS.into())
        } else {
            // If the broker still held this identifier, it would take the PUBLISH for a duplicate [MQTT-4.3.3-10].
            // A PUBREL releases the identifier first.
            let needs_release = self.is_resumed && publish.qos == QoS::ExactlyOnce;
            self.wait_for_fewer_requests_than(self.window).await?;
            let (packet_id, answer) = self.requests.open(needs_release);
            if needs_release {
                self.queue_ack(AckKind::PubRel, packet_id, Reason::SUCCESS);
            }
            publish.packet_id = packet_id;
            answer
        };
        self.queue(Packet::Publish(publish));
        self.flush().await?;
        Ok(PendingPublish { client: self.key, answer })
    }

    async fn ask<'a>(&mut self, request: impl FnOnce(u16) -> Packet<'a>) -> Result<(), ClientError> {
        self.wait_for_fewer_requests_than(u16::MAX).await?;
        let (packet_id, answer) = self.requests.open(false);
        self.queue(request(packet_id));
        self.wait_for(&answer).await
    }

    async fn answer(&mut self, receipt: Receipt, reason: Reason) -> Result<(), ClientError> {
        require(receipt.client == self.key, Reason::PACKET_ID_NOT_FOUND)?;
        self.queue_answer(receipt, reason);
        self.flush().await
    }

    fn queue_answer(&mut self, Receipt { qos, packet_id, .. }: Receipt, reason: Reason) {
        match qos {
            QoS::AtMostOnce => {}
            QoS::AtLeastOnce => self.queue_ack(AckKind::PubAck, packet_id, reason),
            QoS::ExactlyOnce => self.queue_ack(AckKind::PubRec, packet_id, reason),
        }
    }

    fn queue_ack(&mut self, kind: AckKind, packet_id: u16, reason: Reason) {
        self.queue(Packet::Ack(Ack { kind, packet_id, reason }));
    }

    fn queue(&mut self, packet: Packet<'_>) {
        packet.encode(Version::V5, &mut self.unsent);
    }

    async fn wait_for_fewer_requests_than(&mut self, limit: u16) -> Result<(), ClientError> {
        self.until(|client| (client.requests.len() < limit.into()).then_some(())).await
    }

    async fn wait_for(&mut self, answer: &Answer) -> Result<(), ClientError> {
        let reason = self.until(|_| answer.get().copied()).await?;
        require(!reason.is_error(), reason)
    }

    async fn flush(&mut self) -> Result<(), ClientError> {
        self.until(|client| client.unsent.is_empty().then_some(())).await
    }

    /// Reads and writes until `done` returns a value.
    async fn until<T>(&mut self, mut done: impl FnMut(&mut Self) -> Option<T>) -> Result<T, ClientError> {
        poll_fn(|context| {
            loop {
                self.write(context);
                if let Some(outcome) = done(self) {
                    return Poll::Ready(Ok(outcome));
                }
                ready!(self.poll_read(context))?;
            }
        })
        .await
    }

    /// Writes as much as the pipe takes. If the broker has closed it, the next read reports that.
    fn write(&mut self, context: &Context<'_>) {
        while !self.unsent.is_empty()
            && let Poll::Ready(Ok(count)) = self.to_broker.poll_write(context, &self.unsent)
        {
            self.unsent.drain(..count);
        }
    }

    fn poll_read(&mut self, context: &Context<'_>) -> Poll<Result<(), ClientError>> {
        let mut buffer = [0; 8 << 10];
        let Ok(count @ 1..) = ready!(self.from_broker.poll_read(context, &mut buffer)) else {
            return Poll::Ready(Err(ClientError::Disconnected(self.disconnect_reason)));
        };
        let mut bytes = std::mem::take(&mut self.unparsed);
        bytes.extend_from_slice(&buffer[..count]);
        let mut rest = &bytes[..];
        while let Some(frame) = Frame::peek(rest).expect("the broker frames its packets")
            && let Some(packet) = rest.split_off(..frame.len())
        {
            self.handle(Packet::decode(frame, packet, Version::V5).expect("the broker's packets are valid"));
        }
        bytes.drain(..bytes.len() - rest.len());
        self.unparsed = bytes;
        Poll::Ready(Ok(()))
    }

    fn handle(&mut self, packet: Packet<'_>) {
        match packet {
            Packet::ConnAck(connack) => {
                self.is_resumed = connack.session_present;
                let window = connack.properties.number(property::RECEIVE_MAXIMUM);
                self.window = window.and_then(|window| window.try_into().ok()).unwrap_or(u16::MAX);
                self.connack = Some(connack.reason);
            }
            Packet::Publish(publish) => self.inbox.push(publish),
            Packet::Ack(Ack { kind, packet_id, reason }) => match kind {
                AckKind::PubRel => self.queue_ack(AckKind::PubComp, packet_id, Reason::SUCCESS),
                AckKind::PubRec if !reason.is_error() => {
                    self.queue_ack(AckKind::PubRel, packet_id, Reason::SUCCESS);
                }
                AckKind::PubAck | AckKind::PubRec => self.requests.answer(packet_id, reason),
                AckKind::PubComp => self.requests.answer_with_pubcomp(packet_id, reason),
            },
            Packet::SubAck(packet_id, &[code]) | Packet::UnsubAck(packet_id, &[code]) => {
                self.requests.answer(packet_id, Reason(code));
            }
            Packet::Disconnect(reason, _) => self.disconnect_reason = Some(reason),
            // The broker sends nothing else to a client that never pings.
            _ => {}
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.queue(Packet::Disconnect(Reason::SUCCESS, Properties::default()));
        self.write(&Context::from_waker(Waker::noop()));
    }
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
