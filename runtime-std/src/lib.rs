//! The Hikyaku MQTT broker on blocking threads, with no async dependency.
//!
//! ```
#![doc = include_str!("../examples/blocking.rs")]
//! ```

mod threads;

use std::thread::{self, JoinHandle};

pub use hikyaku_host::engine::api::*;
use hikyaku_host::engine::{self, Engine, Runtime};
use pollster::block_on;

#[doc(hidden)]
pub use self::threads::Threads;

/// A broker that runs on threads of its own. Dropping it [stops](Self::stop) it.
pub struct Server {
    handle: Handle,
    thread: Option<JoinHandle<Result<(), Error>>>,
}

impl Server {
    /// Starts a broker, and returns once its ports are bound and its store is recovered.
    pub fn start(settings: impl Into<Options>) -> Result<Self, Error> {
        let (engine, threads) = Engine::start::<Threads>(settings.into())?;
        let handle = engine.handle();
        let thread = thread::Builder::new().name("hikyaku".into()).spawn(move || threads.run(engine));
        Ok(Self { handle, thread: Some(thread.map_err(Error::System)?) })
    }

    /// A handle for the broker's addresses and metrics, and to reload it.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Connects a client inside this program.
    pub fn connect(&self, client_id: &str, session: Session) -> Result<Client, ClientError> {
        block_on(self.handle.connect(client_id, session)).map(Client)
    }

    /// Stops the broker cleanly. When it returns, the store is synced and the ports and threads are free.
    pub fn stop(mut self) -> Result<(), Error> {
        self.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn join(&mut self) -> thread::Result<Result<(), Error>> {
        self.handle.stop();
        self.thread.take().map_or(Ok(Ok(())), JoinHandle::join)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.join().ok();
    }
}

/// An MQTT 5 connection that never leaves the process. No password or ACL applies to it.
pub struct Client(engine::Client);

impl Client {
    /// Publishes a message. Above QoS 0 this waits for the acknowledgement, and so for the disk.
    pub fn publish(&mut self, topic: &str, payload: &[u8], qos: QoS) -> Result<(), ClientError> {
        block_on(self.0.publish(topic, payload, qos))
    }

    /// As [`publish`](Self::publish), and makes it the topic's retained message.
    pub fn retain(&mut self, topic: &str, payload: &[u8], qos: QoS) -> Result<(), ClientError> {
        block_on(self.0.retain(topic, payload, qos))
    }

    /// Hands a message to the broker, and does not wait for its acknowledgement, so that many can share one sync.
    /// It waits while the broker's `receive_maximum` of them are in flight.
    pub fn start_publish(
        &mut self,
        topic: &str,
        payload: &[u8],
        qos: QoS,
    ) -> Result<PendingPublish, ClientError> {
        block_on(self.0.start_publish(topic, payload, qos))
    }

    /// Waits for the acknowledgement of a publish that this client has started.
    pub fn finish_publish(&mut self, pending: PendingPublish) -> Result<(), ClientError> {
        block_on(self.0.finish_publish(pending))
    }

    /// Subscribes to a filter, which may be shared.
    pub fn subscribe(&mut self, filter: &str, qos: QoS) -> Result<(), ClientError> {
        block_on(self.0.subscribe(filter, qos))
    }

    /// Ends a subscription.
    pub fn unsubscribe(&mut self, filter: &str) -> Result<(), ClientError> {
        block_on(self.0.unsubscribe(filter))
    }

    /// Waits for the next message, and acknowledges it at once. Stopping the broker ends the wait.
    pub fn receive(&mut self) -> Result<Message, ClientError> {
        block_on(self.0.receive())
    }

    /// Waits for the next message. The broker keeps it until it is [acknowledged](Self::acknowledge) or
    /// [refused](Self::refuse). Several may be held at once, and answered in any order.
    pub fn receive_unacknowledged(&mut self) -> Result<Delivery, ClientError> {
        block_on(self.0.receive_unacknowledged())
    }

    /// Tells the broker that a message has been dealt with.
    pub fn acknowledge(&mut self, delivery: Delivery) -> Result<(), ClientError> {
        block_on(self.0.acknowledge(delivery))
    }

    /// Answers a message with error 0x80. A group makes a dead letter of it, or with `share_retry_refused` tries it
    /// again later. Any other subscription drops it.
    pub fn refuse(&mut self, delivery: Delivery) -> Result<(), ClientError> {
        block_on(self.0.refuse(delivery))
    }

    /// QoS 0 messages dropped because 4 MiB of them already waited for [`receive`](Self::receive).
    pub fn dropped(&self) -> u64 {
        self.0.dropped()
    }
}
