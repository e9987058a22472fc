//! Messages that the far side refuses or hangs up on. Each is kept and tried again, but none can jam the link.

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;
use core::time::Duration;

use super::Bridge;
use crate::broker::dead_letter::Epitaph;
use crate::broker::{BridgeId, Broker, Owner};
use crate::codec::Reason;
use crate::flights::{Flight, Flights, Leg, WIDEST_WINDOW};
use crate::log::Escaped;
use crate::retained::Retained;
use crate::{Arrival, Instant, Message};

/// Failures, with other messages acknowledged between them, after which a message is given up.
const STRIKES: u8 = 5;
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// The most messages that wait for another try, unless the window is wider.
const MOST_DEFERRED: u16 = 100;
/// How long hang-ups say nothing about a message, once the far side has taken one that it had hung up on.
const BENEFIT_OF_THE_DOUBT: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(in crate::broker) struct Trouble {
    /// Messages that the far side has acknowledged.
    pub delivered: u64,
    /// Hang-ups with messages in flight since the last acknowledgement.
    hang_ups: u8,
    /// Whether a deferred message was hung up on. Each is then tried alone, to see if it is the cause.
    has_suspects: bool,
    /// Whether the last to fail was a deferred one.
    was_retry: bool,
    /// An MQTT 3 broker that is full hangs up on any message, and takes it later.
    doubted_until: Instant,
    /// The deferred message that is out.
    retrying: Option<u16>,
    pub(super) retry_at: Instant,
    /// Grows while nothing gets through.
    wait: Duration,
    /// Retained messages that were given up, by arrival. Were they sent with the retained set, each hang-up
    /// would bring a new link, and each link a new hang-up.
    given_up: Vec<(Arrival, Box<[u8]>)>,
    /// Whether the link is draining, to be left for the primary address.
    pub(super) is_switching: bool,
}

/// Whether a failure is the message's own fault. A far side that is full has nothing against it.
#[derive(Clone, Copy, PartialEq)]
enum Blame {
    None,
    Possible,
    Certain,
}

impl Trouble {
    /// Suspects and new messages take turns to go first on a link, which is when a far side that is
    /// merely full has the most room.
    pub(super) fn link_came_up(&mut self, now: Instant) {
        (self.retrying, self.is_switching) = (None, false);
        self.retry_at = if core::mem::take(&mut self.was_retry) { now + SHORTEST_WAIT } else { now };
    }

    pub fn has_given_up(&self, arrival: Arrival) -> bool {
        self.given_up.binary_search_by_key(&arrival, |(arrival, _)| *arrival).is_ok()
    }

    /// New settings may be the cure.
    pub(super) fn forget_given_up(&mut self) {
        self.given_up = Vec::new();
    }

    /// Only those that are still retained are remembered, which bounds the list.
    fn give_up(&mut self, message: &Message<'_>, retained: &Retained) {
        let at = self.given_up.partition_point(|(arrival, _)| *arrival < message.arrival);
        self.given_up.insert(at, (message.arrival, message.topic.into()));
        self.given_up
            .retain(|(arrival, topic)| retained.get(topic).is_some_and(|it| it.get().arrival == *arrival));
    }
}

impl Bridge {
    /// After two hang-ups with no progress between them, messages go one at a time.
    pub fn window(&self, usual: u16) -> u16 {
        if self.trouble.hang_ups >= 2 || (self.trouble.has_suspects && self.trouble.retrying.is_some()) {
            1
        } else {
            usual
        }
    }

    fn most_deferred(&self) -> usize {
        self.window_size.max(MOST_DEFERRED).into()
    }

    #[inline]
    pub fn takes_new(&self, flights: &Flights, now: Instant) -> bool {
        let is_clearing_the_way = self.trouble.has_suspects
            && now >= self.trouble.retry_at
            && !flights.leg(Leg::Deferred).is_empty();
        flights.in_window() < self.window(u16::MAX).into()
            && flights.leg(Leg::Deferred).len() < self.most_deferred()
            && flights.len() < WIDEST_WINDOW.into()
            && !is_clearing_the_way
            && !self.trouble.is_switching
    }

    #[inline]
    pub fn delivered(&mut self, packet_id: u16, now: Instant) {
        let trouble = &mut self.trouble;
        (trouble.delivered, trouble.hang_ups, trouble.wait) = (trouble.delivered + 1, 0, Duration::ZERO);
        self.active_at = now;
        if trouble.retrying.take_if(|retrying| *retrying == packet_id).is_some() {
            trouble.retry_at = now;
            if trouble.has_suspects {
                trouble.doubted_until = now + BENEFIT_OF_THE_DOUBT;
            }
        }
    }
}

impl Broker {
    /// What an online bridge does before its session is served as any other.
    #[inline]
    pub(in crate::broker) fn serve_bridge(&mut self, id: BridgeId) {
        self.bound_bridge_walks(id);
        let (bridge, now) = (&mut self.bridges[id], self.cx.now);
        let (session, trouble) = (bridge.session, &mut bridge.trouble);
        let flights = &mut self.sessions[session].traffic(&mut self.cx).flights;
        if trouble.is_switching {
            return self.tend_soon(id);
        }
        let Some(oldest) = flights.leg(Leg::Deferred).front() else {
            return trouble.has_suspects &= trouble.retrying.is_some();
        };
        trouble.retry_at =
            trouble.retry_at.max(oldest.sent_at + SHORTEST_WAIT * u32::from(oldest.strikes.max(1)));
        if now < trouble.retry_at {
            return self.cx.timers.set(&mut bridge.alarm, crate::timers::Timer::Bridge(id), trouble.retry_at);
        }
        let window = if trouble.has_suspects { 1 } else { bridge.window(bridge.window_size) };
        if bridge.trouble.retrying.is_none()
            && flights.in_window() < window.into()
            && let Some(flight) = flights.pop(&mut self.cx.ledger.budget, Leg::Deferred)
        {
            let packet_id = flight.packet_id;
            self.send_again(session, flight, Leg::Deferred);
            let sent = self.sessions[session].traffic(&mut self.cx).flights.leg(Leg::Sent);
            self.bridges[id].trouble.retrying =
                sent.back().map(|flight| flight.packet_id).filter(|sent| *sent == packet_id);
            if self.bridges[id].trouble.retrying.is_none() {
                self.postpone(Owner::Session(session), Duration::from_millis(10));
            }
        }
    }

    #[cold]
    pub(in crate::broker) fn far_side_refused(&mut self, id: BridgeId, flight: Flight, reason: Reason) {
        let bridge = &mut self.bridges[id];
        let error = format!(
            "the far side refused a PUBLISH of '{}': {reason}",
            Escaped(flight.entry.message.topic())
        );
        // A window's worth of refusals at once is one piece of news.
        let is_news = bridge.trouble.retrying == Some(flight.packet_id)
            || self.sessions[bridge.session].traffic(&mut self.cx).flights.leg(Leg::Deferred).is_empty();
        if is_news {
            log!(self.cx, Warning, "Bridge {}: {error}.", bridge.config.name);
        }
        bridge.last_error = Some(error);
        let blame = match reason {
            Reason::TOPIC_INVALID | Reason::PAYLOAD_FORMAT_INVALID | Reason::PACKET_TOO_LARGE => {
                Blame::Certain
            }
            Reason::QUOTA_EXCEEDED | Reason::SERVER_BUSY | Reason::RATE_TOO_HIGH => Blame::None,
            _ => Blame::Possible,
        };
        self.defer(id, flight, blame, Epitaph::Refused(reason));
    }

    /// The far side ended an open link. If one message was out alone, that one is suspected.
    pub(super) fn hung_up(&mut self, id: BridgeId) {
        let bridge = &mut self.bridges[id];
        let was_careful = bridge.window(u16::MAX) == 1;
        let flights = &mut self.sessions[bridge.session].traffic(&mut self.cx).flights;
        let Some(oldest) = flights.leg(Leg::Sent).front() else { return };
        bridge.trouble.hang_ups = bridge.trouble.hang_ups.saturating_add(1);
        if was_careful
            && oldest.group.is_none()
            && flights.in_window() == 1
            && let Some(flight) = flights.pop(&mut self.cx.ledger.budget, Leg::Sent)
        {
            log!(
                self.cx,
                Warning,
                "Bridge {}: the far side hung up on a PUBLISH of '{}'.",
                bridge.config.name,
                Escaped(flight.entry.message.topic())
            );
            bridge.trouble.has_suspects = true;
            let blame =
                if self.cx.now < bridge.trouble.doubted_until { Blame::None } else { Blame::Possible };
            self.defer(id, flight, blame, Epitaph::HungUp);
        }
    }

    fn defer(&mut self, id: BridgeId, mut flight: Flight, blame: Blame, epitaph: Epitaph) {
        let (bridge, now) = (&mut self.bridges[id], self.cx.now);
        let (session, most_deferred, trouble) = (bridge.session, bridge.most_deferred(), &mut bridge.trouble);
        trouble.was_retry = trouble.retrying.take_if(|retrying| *retrying == flight.packet_id).is_some();
        // While nothing gets through, a failure says nothing about the message.
        let is_stuck = trouble.was_retry && flight.failed_at == trouble.delivered as u16;
        let is_strike = blame == Blame::Possible && !is_stuck;
        if is_stuck {
            trouble.wait = (trouble.wait * 2).clamp(SHORTEST_WAIT, LONGEST_WAIT);
            trouble.retry_at = now + trouble.wait;
        }
        flight.strikes += u8::from(is_strike);
        flight.entry.is_in_line = false;
        (flight.failed_at, flight.sent_at) = (trouble.delivered as u16, now);
        let traffic = self.sessions[session].traffic(&mut self.cx);
        let is_clogged = traffic.flights.leg(Leg::Deferred).len() + 1 >= most_deferred
            && traffic.flights.is_all_sent()
            && !(traffic.queue.is_drained() && traffic.stalled.is_empty());
        // A group that has ended would make a dead letter of it.
        let may_wait_in_queue =
            !flight.holds_receivers_id() && flight.group.is_none_or(|group| !self.groups[group].has_ended());
        if blame == Blame::Certain || flight.strikes >= STRIKES {
            if matches!(epitaph, Epitaph::HungUp) {
                trouble.give_up(&flight.entry.message.get(), &self.retained);
            }
            let (owner, entry) = self.land(session, flight);
            self.bury(owner, entry, epitaph);
        } else if is_clogged && trouble.was_retry && !is_strike && may_wait_in_queue {
            // It goes to the back of the queue, so that one that has not been tried can have its place.
            let (owner, entry) = self.land(session, flight);
            let (queue, cx) = self.queue(owner);
            let placement = queue.placement(&cx.ledger, entry.message.len(), 0);
            queue.push(&mut cx.ledger, entry.message.clone(), entry.label, placement);
            self.settle(owner, entry);
            self.wake(owner);
        } else {
            self.sessions[session].traffic(&mut self.cx).flights.push(
                &mut self.cx.ledger.budget,
                Leg::Deferred,
                flight,
            );
        }
        self.wake(Owner::Session(session));
    }
}
