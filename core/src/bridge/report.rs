//! A bridge's part of a status snapshot.

use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use super::dial::Phase;
use super::settings::LocalLogin;
use super::{Bridge, lanes};
use crate::collections::{Key, Largest};
use crate::connection::{Burst, Connection, Connections, Need, Stage};
use crate::context::Context;
use crate::queue::Entry;
use crate::session::{DeliveryState, Session};
use crate::status::{Awaited, BridgeState, BridgeStatus, LaneStatus, ParkedStatus, Throughput, text};
use crate::{Compression, Instant};

/// What has happened to a bridge, for the status and the log.
#[derive(Default)]
pub(super) struct History {
    /// When the link last came up or went down, and how often it has come up.
    pub changed_at: Instant,
    pub links: u64,
    /// Messages that the remote broker has acknowledged.
    pub delivered: u64,
    pub delivered_at: Instant,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub takeovers: Burst,
    pub last_warning: String,
    last_error: Option<(Instant, String)>,
}

impl History {
    pub fn new(changed_at: Instant) -> Self {
        Self { changed_at, ..Self::default() }
    }

    pub fn set_error(&mut self, now: Instant, error: String) {
        self.last_error = Some((now, error));
    }
}

impl Bridge {
    pub fn count_wire_bytes(&mut self, received: usize, sent: usize) {
        self.history.bytes_received += received as u64;
        self.history.bytes_sent += sent as u64;
    }

    pub fn status(&self, cx: &Context, session: &Session, connections: &Connections) -> BridgeStatus {
        let (now, in_flight, named) = (cx.now, session.in_flight(), self.config.lanes().named.len());
        let lanes = (0..=named).filter(|_| named > 0 && self.lanes.is_active());
        let fronts = self.lanes.queues().filter_map(|lane| lane.queue.front()).map(Entry::arrival);
        let oldest = session.oldest().into_iter().chain(self.parking.oldest(|_| true)).chain(fronts).min();
        let waiting =
            self.queues(session).map(|it| connections.wait_list().publishers(Need::Queue(it.owner)));
        BridgeStatus {
            name: self.config.name.clone(),
            state: match (self.dialler.phase, self.login) {
                (Phase::Up(_), _) => BridgeState::Connected,
                (Phase::Removed, _) => BridgeState::Removed,
                (Phase::Over, _) | (_, LocalLogin::Failed) => BridgeState::Stopped,
                (Phase::Idle, _) => BridgeState::Idle,
                (Phase::Waiting(until), LocalLogin::Passed) => BridgeState::Waiting(until.since(now)),
                _ => BridgeState::Connecting,
            },
            since: now.since(self.history.changed_at),
            links: self.history.links,
            address: self.config.addresses.get(self.dialler.address).cloned(),
            last_error: self.history.last_error.as_ref().map(|(_, error)| error.clone()),
            last_error_age: self.history.last_error.as_ref().map(|(at, _)| now.since(*at)),
            awaited: self
                .dialler
                .link
                .map_or(Vec::new(), |link| self.awaited(now, session, &connections[link])),
            refused_filters: session
                .connection()
                .map_or(Vec::new(), |_| self.subscriptions.refused(&self.config)),
            backlog: self.level(cx, session).backlog(now, oldest),
            in_flight: in_flight.len() - in_flight.with_state(DeliveryState::Held).len(),
            delivered: self.history.delivered,
            throughput: Throughput::default(),
            bytes_received: self.history.bytes_received,
            bytes_sent: self.history.bytes_sent,
            is_compressed: session
                .connection()
                .is_some_and(|it| connections[it].compression() == Compression::On),
            version: session.connection().map(|link| connections[link].version()),
            is_sending_retained: session.has_replays(),
            is_contested: self.history.takeovers.are_too_many(now),
            rate_limit: self.throttle.rate(),
            waiting_publishers: waiting.sum(),
            parked_topics: self.parking.len(),
            parked_messages: self.parking.total().len,
            parked: self.fullest_parked(now),
            lanes: lanes.map(|lane| self.lane_status(cx, session, lane)).collect(),
        }
    }

    fn awaited(&self, now: Instant, session: &Session, link: &Connection) -> Vec<(Awaited, Duration)> {
        let (heard, is_open) = (link.last_heard(now), link.session().is_some());
        let oldest_sent = session.in_flight().oldest_sent().filter(|_| is_open);
        let starts = [
            (Awaited::Dial, (link.stage() == Stage::Dialling).then_some(heard)),
            (Awaited::ConnAck, (link.stage() == Stage::Handshake).then_some(heard)),
            (Awaited::PingResp, self.liveness.silent_since(heard).filter(|_| is_open)),
            (Awaited::Acknowledgement, oldest_sent.map(|it| it.sent_at.max(link.awaiting_ack_since()))),
        ];
        starts.into_iter().filter_map(|(awaited, start)| Some((awaited, now.since(start?)))).collect()
    }

    fn lane_status(&self, cx: &Context, session: &Session, lane: usize) -> LaneStatus {
        let (config, state) = (self.config.lanes(), self.lanes.state(lane));
        let fronts =
            self.queues(session).filter(|it| it.lane == Some(lane)).filter_map(|it| it.queue.front());
        let sent =
            session.in_flight().iter().filter(|it| self.lane_of_queue(it.owner(self.session)) == Some(lane));
        let parked = self.parking.oldest(|topic| topic.lane() == lane);
        let oldest =
            fronts.chain(sent.map(|delivery| &delivery.entry)).map(Entry::arrival).chain(parked).min();
        LaneStatus {
            name: lanes::name(config, lane).into(),
            priority: lanes::settings(config, lane).priority,
            backlog: self.level_of_lane(cx, session, lane).backlog(cx.now, oldest),
            delivered: state.delivered,
            dropped: state.dropped,
        }
    }

    fn fullest_parked(&self, now: Instant) -> Vec<ParkedStatus> {
        let mut fullest = Largest::new(20);
        self.parking.iter().for_each(|(id, topic)| fullest.offer(topic.queue().total().len, id.raw()));
        let status = fullest.keys().filter_map(|id| self.parking.get(id)).map(|topic| ParkedStatus {
            topic: text(topic.topic(), topic.queue().id()),
            reason: topic.reason(),
            messages: topic.queue().total().len,
            bytes: topic.queue().total().bytes,
            since: now.since(topic.since()),
            others_cross: self.history.delivered_at > topic.since(),
            next_attempt: self.parking.next_attempt(topic).map(|at| at.since(now)),
        });
        status.collect()
    }
}
