//! The measuring loop.

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use hikyaku_core::codec::{Ack, AckKind, Packet, Publish, QoS, Reason};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use crate::client::{Client, Dialler};
use crate::tally::Tally;
use crate::workload::Shape;
use crate::{Options, Result, process};

/// The silence after which the messages that have not come count as missing.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const STRANGER: &str = "a message arrived that was not published in this run";

#[derive(Default)]
struct Publisher {
    topics: Vec<String>,
    published: u64,
    delivered: u64,
    unacknowledged: u64,
}

struct Load {
    shape: Shape,
    /// The publishers, and then the subscribers.
    clients: Vec<Client>,
    publishers: Vec<Publisher>,
    /// Clients that may have something to send.
    busy: BTreeSet<usize>,
    /// The payload, which starts with the publisher's number, the time and the message's number.
    payload: Vec<u8>,
    /// The time between two messages, if the rate is set.
    gap: Option<Duration>,
    started: Instant,
    tally: Tally,
}

/// Returns the results as a line of JSON.
pub fn run(options: &Options) -> Result<String> {
    let (shape, dialler, mut clients) = (options.workload.shape(), Dialler::new(options)?, Vec::new());
    let resident = process::resident_bytes(options.pid[0])?;
    for n in 0..shape.publishers {
        clients.push(dialler.connect(options.port, &format!("pub{n}"), false)?);
    }
    for n in 0..shape.subscribers {
        let port = options.subscriber_port.unwrap_or(options.port);
        let mut client = dialler.connect(port, &format!("sub{n}"), shape.is_persistent)?;
        client.subscribe(&shape.filters(n, options.topics), shape.qos)?;
        clients.push(client);
    }
    if shape.publishers == 0 {
        std::thread::sleep(Duration::from_secs(1));
        let growth = process::resident_bytes(options.pid[0])?.saturating_sub(resident);
        return Ok(format!(r#"{{"bytes_per_connection":{}}}"#, growth / shape.subscribers as u64));
    }
    let publisher = |n| Publisher { topics: shape.topics(n, options.topics), ..Publisher::default() };
    let mut load = Load {
        clients,
        publishers: (0..shape.publishers).map(publisher).collect(),
        busy: (0..shape.publishers).collect(),
        payload: vec![b'x'; shape.payload_len],
        tally: Tally::new(shape.publishers)?,
        shape,
        gap: options.rate.map(|rate| Duration::from_secs(1) / rate.get()),
        started: Instant::now(),
    };
    let cpu = || options.pid.iter().map(|pid| process::cpu_time(*pid)).collect::<Result<Vec<_>>>();
    let before = cpu()?;
    load.drive(Duration::from_secs(options.seconds))?;
    let used = Vec::from_iter(cpu()?.into_iter().zip(before).map(|(after, before)| after - before));
    load.tally.report(load.expected(), &used)
}

impl Load {
    /// How many deliveries all that has been published makes.
    fn expected(&self) -> u64 {
        self.publishers.iter().map(|publisher| publisher.published).sum::<u64>() * self.shape.copies()
    }

    fn drive(&mut self, span: Duration) -> Result<()> {
        let (mut poll, mut events, mut buffer) =
            (Poll::new()?, Events::with_capacity(1024), vec![0; 256 << 10]);
        for (n, client) in self.clients.iter().enumerate() {
            client.socket.set_nonblocking(true)?;
            poll.registry().register(
                &mut SourceFd(&client.socket.as_raw_fd()),
                Token(n),
                Interest::READABLE,
            )?;
        }
        loop {
            let now = self.started.elapsed();
            let is_silent = now > self.tally.last_delivery() + DRAIN_TIMEOUT;
            if now > span && (is_silent || self.tally.delivered() == self.expected()) {
                return Ok(());
            }
            if self.gap.is_some() {
                self.busy.extend(0..self.publishers.len());
            }
            for n in std::mem::take(&mut self.busy) {
                if now <= span {
                    self.fill_window(n, now);
                }
                if !self.clients[n].flush()? {
                    self.busy.insert(n);
                }
            }
            let idle = if self.gap.is_some() { 1 } else { 50 };
            poll.poll(&mut events, Some(Duration::from_millis(if self.busy.is_empty() { idle } else { 0 })))?;
            events.iter().try_for_each(|event| self.read(event.token().0, &mut buffer))?;
        }
    }

    fn fill_window(&mut self, n: usize, now: Duration) {
        let (Some(publisher), client, shape) =
            (self.publishers.get_mut(n), &mut self.clients[n], &self.shape)
        else {
            return;
        };
        self.payload[..4].copy_from_slice(&(n as u32).to_le_bytes());
        while publisher.published.saturating_sub(publisher.delivered / shape.copies()) < shape.window
            && publisher.unacknowledged < client.receive_maximum.min(shape.window)
            && let number = publisher.published as f64 * shape.publishers as f64 + n as f64
            && let due = self.gap.map_or(now, |gap| gap.mul_f64(number))
            && due <= now
        {
            self.payload[4..12].copy_from_slice(&(due.as_nanos() as u64).to_le_bytes());
            self.payload[12..20].copy_from_slice(&publisher.published.to_le_bytes());
            let topic = publisher.topics[publisher.published as usize % publisher.topics.len()].as_bytes();
            let packet_id = (publisher.published % u64::from(u16::MAX)) as u16 + 1;
            let publish =
                Publish { topic, payload: &self.payload, qos: shape.qos, packet_id, ..Publish::default() };
            Packet::Publish(publish).encode(client.version, &mut client.unsent);
            publisher.published += 1;
            publisher.unacknowledged += u64::from(shape.qos > QoS::AtMostOnce);
        }
    }

    fn read(&mut self, n: usize, buffer: &mut [u8]) -> Result<()> {
        let (version, now, mut last_source) = (self.clients[n].version, self.started.elapsed(), n);
        let copies = self.shape.copies();
        self.busy.insert(n);
        self.clients[n].read(buffer, |packet, out| {
            let mut answer = |kind, packet_id| {
                Packet::Ack(Ack { kind, packet_id, reason: Reason::SUCCESS }).encode(version, out)
            };
            match packet {
                Packet::Publish(Publish { qos, packet_id, payload, .. }) => {
                    let stamp: &[u8; 20] = payload.first_chunk().ok_or(STRANGER)?;
                    let source = u32::from_le_bytes(stamp[..4].try_into()?) as usize;
                    let sent = Duration::from_nanos(u64::from_le_bytes(stamp[4..12].try_into()?));
                    let number = u64::from_le_bytes(stamp[12..].try_into()?);
                    let publisher = self.publishers.get_mut(source).filter(|it| number < it.published);
                    let delivered = &mut publisher.ok_or(STRANGER)?.delivered;
                    let delivery = (number * copies + n as u64 % copies).try_into()?;
                    *delivered += u64::from(self.tally.count(source, delivery, sent, now)?);
                    if std::mem::replace(&mut last_source, source) != source {
                        self.busy.insert(source);
                    }
                    match qos {
                        QoS::AtMostOnce => {}
                        QoS::AtLeastOnce => answer(AckKind::PubAck, packet_id),
                        QoS::ExactlyOnce => answer(AckKind::PubRec, packet_id),
                    }
                }
                Packet::Ack(Ack { kind, packet_id, reason }) if !reason.is_error() => match kind {
                    AckKind::PubRec => answer(AckKind::PubRel, packet_id),
                    AckKind::PubRel => answer(AckKind::PubComp, packet_id),
                    AckKind::PubAck | AckKind::PubComp => {
                        self.publishers.get_mut(n).ok_or("a stray answer")?.unacknowledged -= 1
                    }
                },
                other => return Err(format!("the broker sent {other:?}").into()),
            }
            Ok(())
        })
    }
}
