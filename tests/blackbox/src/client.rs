use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use bytes::BytesMut;

use crate::packet::{Answer, Connect, Incoming, Outgoing};
use crate::{Message, PATIENCE, Version};

/// Unacknowledged messages in [`Client::publish_all`].
const WINDOW: usize = 20;

/// What a client can talk over. Its reads should time out after [`PATIENCE`].
pub trait Stream: Read + Write + Send + 'static {}

impl<T: Read + Write + Send + 'static> Stream for T {}

/// A client that has yet to connect. By default it speaks MQTT 5 with a clean session and no keep-alive.
#[derive(Clone, Debug)]
pub struct Login {
    port: u16,
    version: Version,
    connect: Connect,
}

impl Login {
    /// A client for a port on 127.0.0.1.
    pub fn new(port: u16, id: &str) -> Self {
        let connect = Connect { id: id.into(), persistent: false, keep_alive: 0, user: None, will: None };
        Self { port, version: Version::V5, connect }
    }

    /// Dials another port.
    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// Speaks another version.
    pub fn version(self, version: Version) -> Self {
        Self { version, ..self }
    }

    /// Asks for a session that never expires.
    pub fn persistent(mut self) -> Self {
        self.connect.persistent = true;
        self
    }

    /// Promises to speak this often, in seconds. The client does not do so by itself.
    pub fn keep_alive(mut self, seconds: u16) -> Self {
        self.connect.keep_alive = seconds;
        self
    }

    /// Gives a user name and a password.
    pub fn user(mut self, name: &str, password: &str) -> Self {
        self.connect.user = Some((name.into(), password.into()));
        self
    }

    /// Leaves a will.
    pub fn will(mut self, will: Message) -> Self {
        self.connect.will = Some(will);
        self
    }

    /// The CONNECT packet, for a test that sends it in its own way.
    pub fn encode(&self) -> Vec<u8> {
        Outgoing::Connect(&self.connect).encode(self.version)
    }

    /// Opens the TCP connection, and says nothing.
    #[track_caller]
    pub fn dial(&self) -> TcpStream {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    /// Connects.
    #[track_caller]
    pub fn connect(&self) -> Client {
        self.try_connect().unwrap()
    }

    /// Connects, or gives the name of the reason code, such as `NotAuthorized`, or how the connection ended.
    #[track_caller]
    pub fn try_connect(&self) -> Result<Client, String> {
        self.try_connect_over(self.dial())
    }

    /// The same over a stream of the caller's.
    #[track_caller]
    pub fn try_connect_over(&self, stream: impl Stream) -> Result<Client, String> {
        let mut client = Client {
            stream: Box::new(stream),
            version: self.version,
            unread: BytesMut::new(),
            inbox: VecDeque::new(),
            last_id: 0,
            session_present: false,
        };
        client.write(&self.encode())?;
        match client.read()? {
            Incoming::ConnAck(answer, session_present) => {
                answer.map(|()| Client { session_present, ..client })
            }
            other => panic!("{other:?} came before CONNACK"),
        }
    }
}

/// A connected client that does nothing unless it is told to. Dropping it cuts the connection.
pub struct Client {
    stream: Box<dyn Stream>,
    version: Version,
    unread: BytesMut,
    /// Messages that came while something else was awaited.
    inbox: VecDeque<Message>,
    last_id: u16,
    /// What CONNACK said.
    pub session_present: bool,
}

impl Client {
    /// Subscribes.
    #[track_caller]
    pub fn subscribe(&mut self, filter: &str, qos: u8) {
        self.try_subscribe(filter, qos).unwrap();
    }

    /// Subscribes, or gives the name of the reason code, or how the connection ended.
    #[track_caller]
    pub fn try_subscribe(&mut self, filter: &str, qos: u8) -> Answer {
        let id = self.next_id();
        self.send(Outgoing::Subscribe(id, filter, qos))?;
        match self.reply()? {
            Incoming::SubAck(acknowledged, answer) if acknowledged == id => answer,
            other => panic!("{other:?} came in place of SUBACK {id}"),
        }
    }

    /// Unsubscribes.
    #[track_caller]
    pub fn unsubscribe(&mut self, filter: &str) {
        let id = self.next_id();
        self.exchange(Outgoing::Unsubscribe(id, filter), Incoming::UnsubAck(id));
    }

    /// Publishes, and waits for the acknowledgement if there is one.
    #[track_caller]
    pub fn publish(&mut self, topic: &str, payload: impl AsRef<[u8]>, qos: u8) {
        self.try_publish(Message::new(topic, payload, qos)).unwrap();
    }

    /// The same, or gives the name of the reason code, or how the connection ended.
    #[track_caller]
    pub fn try_publish(&mut self, mut message: Message) -> Answer {
        let id = self.next_id();
        message.id = if message.qos == 0 { 0 } else { id };
        self.send(Outgoing::Publish(&message))?;
        if message.qos == 0 {
            return Ok(());
        }
        match (self.reply()?, message.qos) {
            (Incoming::PubAck(acknowledged, answer), 1) if acknowledged == id => answer,
            (Incoming::PubRec(acknowledged, answer), 2) if acknowledged == id => {
                answer?;
                self.send(Outgoing::PubRel(id))?;
                assert_eq!(self.reply()?, Incoming::PubComp(id));
                Ok(())
            }
            (other, _) => panic!("{other:?} came in answer to PUBLISH {id}"),
        }
    }

    /// Publishes at QoS 1, and says whether the broker took it without a wait. Only for a broker with no store,
    /// which answers a later ping first only if it has no room.
    #[track_caller]
    pub fn is_taken_at_once(&mut self, mut message: Message) -> bool {
        message.id = self.next_id();
        self.send(Outgoing::Publish(&message)).and_then(|()| self.send(Outgoing::PingReq)).is_ok()
            && self.reply() == Ok(Incoming::PubAck(message.id, Ok(())))
            && self.reply() == Ok(Incoming::PingResp)
    }

    /// Publishes at QoS 1, several at a time, until all are acknowledged.
    #[track_caller]
    pub fn publish_all(&mut self, topic: &str, payloads: &[impl AsRef<[u8]>]) {
        for batch in payloads.chunks(WINDOW) {
            let messages: Vec<_> = batch
                .iter()
                .map(|payload| Message { id: self.next_id(), ..Message::new(topic, payload, 1) })
                .collect();
            self.write(&messages.iter().flat_map(|message| message.encode(self.version)).collect::<Vec<_>>())
                .unwrap();
            for message in messages {
                assert_eq!(self.reply(), Ok(Incoming::PubAck(message.id, Ok(()))));
            }
        }
    }

    /// Waits for a message, and acknowledges it.
    #[track_caller]
    pub fn receive(&mut self) -> Message {
        let message = self.receive_unacknowledged();
        self.acknowledge(&message);
        message
    }

    /// The payloads of the next `count` messages.
    #[track_caller]
    pub fn receive_texts(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.receive().text().into()).collect()
    }

    /// Waits for a message.
    #[track_caller]
    pub fn receive_unacknowledged(&mut self) -> Message {
        self.inbox.pop_front().unwrap_or_else(|| match self.read() {
            Ok(Incoming::Publish(message)) => *message,
            other => panic!("{other:?} came in place of a message"),
        })
    }

    /// Acknowledges a message, to the end of the exchange at QoS 2.
    #[track_caller]
    pub fn acknowledge(&mut self, message: &Message) {
        match message.qos {
            0 => {}
            1 => self.send(Outgoing::PubAck(message.id)).unwrap(),
            _ => {
                self.exchange(Outgoing::PubRec(message.id), Incoming::PubRel(message.id));
                self.send(Outgoing::PubComp(message.id)).unwrap();
            }
        }
    }

    /// Answers a QoS 1 message with error 0x80, which needs MQTT 5.
    #[track_caller]
    pub fn refuse(&mut self, message: &Message) {
        let [high, low] = message.id.to_be_bytes();
        self.write(&[0x40, 3, high, low, 0x80]).unwrap();
    }

    /// Makes a round trip, after which the broker has read all that was sent.
    #[track_caller]
    pub fn ping(&mut self) {
        self.exchange(Outgoing::PingReq, Incoming::PingResp);
    }

    /// Pings every 2 ms until `is_done` is set, and gives the longest round trip.
    pub fn longest_ping_until(&mut self, is_done: &AtomicBool) -> Duration {
        let mut longest = Duration::ZERO;
        while !is_done.load(Ordering::Relaxed) {
            let began = Instant::now();
            self.ping();
            longest = longest.max(began.elapsed());
            thread::sleep(Duration::from_millis(2));
        }
        longest
    }

    /// Sends DISCONNECT, and waits for the broker to hang up.
    #[track_caller]
    pub fn disconnect(mut self) {
        self.send(Outgoing::Disconnect).unwrap();
        self.wait_for_close();
    }

    /// Waits for the broker to hang up. Gives the name of the reason code in its DISCONNECT, or `closed`.
    #[track_caller]
    pub fn wait_for_close(mut self) -> String {
        self.reply().expect_err("the connection goes on")
    }

    /// Sends any bytes.
    pub fn write(&mut self, bytes: &[u8]) -> Answer {
        self.stream.write_all(bytes).and_then(|()| self.stream.flush()).map_err(|error| error.to_string())
    }

    fn send(&mut self, packet: Outgoing<'_>) -> Answer {
        self.write(&packet.encode(self.version))
    }

    #[track_caller]
    fn exchange(&mut self, request: Outgoing<'_>, expected: Incoming) {
        self.send(request).unwrap();
        assert_eq!(self.reply(), Ok(expected));
    }

    fn next_id(&mut self) -> u16 {
        self.last_id = self.last_id.checked_add(1).unwrap_or(1);
        self.last_id
    }

    /// The next packet that is not a message.
    #[track_caller]
    fn reply(&mut self) -> Result<Incoming, String> {
        loop {
            match self.read()? {
                Incoming::Publish(message) => self.inbox.push_back(*message),
                other => return Ok(other),
            }
        }
    }

    #[track_caller]
    fn read(&mut self) -> Result<Incoming, String> {
        let mut buffer = [0; 16 << 10];
        loop {
            match Incoming::decode(&mut self.unread, self.version) {
                Some(Incoming::Disconnect(reason)) => return Err(reason),
                Some(packet) => return Ok(packet),
                None => {}
            }
            match self.stream.read(&mut buffer) {
                Ok(0) => return Err("closed".into()),
                Ok(count) => self.unread.extend_from_slice(&buffer[..count]),
                Err(error) => match error.kind() {
                    ErrorKind::Interrupted => {}
                    ErrorKind::WouldBlock => panic!("the broker was silent for {PATIENCE:?}"),
                    ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof => return Err("closed".into()),
                    _ => return Err(error.to_string()),
                },
            }
        }
    }
}
