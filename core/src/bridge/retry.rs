//! Sends a bridge's parked topics again, and keeps their later messages behind them.

use core::cmp::Ordering;
use core::time::Duration;

use super::parking::Key;
use super::refusals::key_of;
use super::rules::UNRENAMED;
use super::{Bridge, Forwarder, has_id_to_spare};
use crate::codec::QoS;
use crate::ids::{Owner, ParkedId};
use crate::log::Escaped;
use crate::queue::Entry;
use crate::session::{Delivery, DeliveryState, Sender, Via};
use crate::status::{Loss, ParkReason};

/// How long an attempt is put off when there is no memory to read its message from the store.
const NO_MEMORY_DELAY: Duration = Duration::from_secs(1);

/// What became of a message that was next to be sent.
#[derive(PartialEq)]
pub(crate) enum Next {
    /// Its topic is not parked.
    Send,
    /// It has joined its parked topic.
    Parked,
    /// It stays where it is, for now.
    Wait,
}

/// What a parked topic does in its turn.
pub(crate) enum Retry {
    Nothing,
    /// It has sent nothing, but has dropped an expired message or is no longer parked.
    Progressed,
    Send(Entry, Via<'static>),
    /// The flag says that no other message of the topic is in flight.
    Resend(Delivery, bool),
}

impl Bridge {
    /// Whether serving the bridge could do anything, even if its own queue is empty.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.is_held_back()
            || self.lanes.is_active()
            || self.dialler.is_switching
            || self.retained.has_changes()
    }

    #[inline]
    fn is_held_back(&self) -> bool {
        !self.parking.is_empty() || self.stalled_until.is_some() || self.throttle.rate().is_some()
    }

    /// How many parked topics may have something to send.
    pub fn parked_turns(&self) -> usize {
        self.parking.turns()
    }
}

impl Forwarder<'_> {
    /// Prepares an online bridge to send. Returns whether its parked topics go before its other queues.
    /// Priority decides that, and equals alternate.
    #[inline]
    pub fn begin_sending(&mut self) -> bool {
        self.session.bound_replays(self.cx, self.bridge.lanes.is_active());
        self.queue_missed_retained();
        let (bridge, in_flight) = (&mut *self.bridge, self.session.in_flight_mut());
        if bridge.dialler.is_switching && in_flight.in_window() == 0 {
            bridge.check_soon(self.cx);
        } else if bridge.stalled_until.is_some_and(|until| self.cx.now >= until)
            && in_flight.sent().iter().all(|it| it.parked.is_some())
        {
            // The messages that could not be parked are sent again, in their order and starting with one.
            in_flight.make_held_due(&mut self.cx.budget);
            bridge.stalled_until = None;
            bridge.hang_ups.start_from_one();
        }
        let lanes =
            self.bridge.parking.iter().filter(|(_, topic)| topic.window() > 0).map(|(_, topic)| topic.lane());
        let priority = |lane: &usize| super::lanes::settings(self.bridge.config.lanes(), *lane).priority;
        let best = lanes.take_while(|_| self.bridge.lanes.is_active()).max_by_key(priority);
        match best.map_or(Ordering::Equal, |lane| self.compare_with_next(lane)) {
            Ordering::Equal => !self.bridge.parking.is_empty() && !self.bridge.last_was_parked,
            order => order.is_gt(),
        }
    }

    /// Sets the timer for when the bridge may send more.
    #[inline]
    pub fn finish_sending(&mut self) {
        let (bridge, now) = (&mut *self.bridge, self.cx.now);
        if bridge.lanes.is_active() {
            bridge.set_timer(self.cx, bridge.lanes.next_send(now));
        }
        if bridge.is_held_back() {
            let times = [bridge.parking.deadline(now), bridge.throttle.next_send()]
                .into_iter()
                .chain(bridge.stalled_until);
            times.filter(|at| *at > now).min().into_iter().for_each(|at| bridge.set_timer(self.cx, at));
        }
    }

    /// Gives turns to the parked topics whose attempts are due.
    #[inline]
    pub fn start_attempts(&mut self) {
        let (bridge, in_flight) = (&mut *self.bridge, self.session.in_flight());
        if !bridge.parking.is_empty() {
            let is_link_empty =
                in_flight.sent().is_empty() && (in_flight.is_all_sent() || bridge.stalled_until.is_some());
            bridge.parking.start_due(self.cx.now, is_link_empty);
        }
    }

    fn sender(&mut self) -> Option<Sender<'_, Bridge>> {
        Sender::with_policy(self.cx, self.session, self.connections, Some(self.bridge))
    }

    fn has_room_to_retry(&mut self, qos: QoS, is_overdue: bool) -> bool {
        self.sender().is_some_and(|sender| sender.has_room_to_retry(qos, true, is_overdue))
    }

    /// Lets the next parked topic take its turn. `None` if none can send.
    pub fn next_retry(&mut self) -> Option<(ParkedId, Retry)> {
        let id = self
            .has_room_to_retry(QoS::AtLeastOnce, true)
            .then(|| self.bridge.parking.next_turn(self.cx.now))??;
        if self.awaits_earlier_messages(id) {
            return Some((id, Retry::Nothing));
        }
        let retry = if self.unpark_if_empty(id) { Some(Retry::Progressed) } else { self.take_oldest(id) };
        Some((id, retry.unwrap_or(Retry::Nothing)))
    }

    /// Takes a parked topic's oldest message, if its window has room.
    fn take_oldest(&mut self, id: ParkedId) -> Option<Retry> {
        let (topic, in_flight) = (self.bridge.parking.get(id)?, self.session.in_flight());
        let (queue, held) =
            (topic.queue(), || in_flight.held().filter(|delivery| delivery.parked == Some(id)));
        let sent = (queue.total().len - queue.waiting().len) as usize - held().count();
        if !self.bridge.lanes.allows(topic.lane(), self.cx.now) {
            return None;
        } else if sent >= topic.window() || sent as u64 == queue.total().len {
            self.bridge.parking.skip_turns(id);
            return None;
        } else if queue.front().is_none() && queue.has_tail() {
            if !self.load_parked(id) {
                self.bridge.parking.put_off(id, self.cx.now + NO_MEMORY_DELAY);
            }
            return None;
        }
        let is_older = |delivery: &&Delivery| {
            queue.front().is_none_or(|front| delivery.entry.arrival() <= front.arrival())
        };
        if let Some(&Delivery { options, packet_id, is_overdue, .. }) =
            held().min_by_key(|it| it.entry.arrival()).filter(is_older)
        {
            self.has_room_to_retry(options.qos, is_overdue).then_some(())?;
            let delivery = self.session.in_flight_mut().take(&mut self.cx.budget, packet_id)?;
            return Some(Retry::Resend(delivery, sent == 0));
        }
        let qos = queue.front().filter(|_| has_id_to_spare(in_flight))?.options.qos;
        let (via, is_resuming) = (Via::Parked(id, queue.id(), sent == 0), topic.is_resuming());
        self.has_room_to_retry(qos, false).then_some(())?;
        let entry = self.bridge.parking.queue_mut(id).pop(&mut self.cx.budget)?;
        self.bridge.parking.note_front(id, entry.arrival());
        if is_resuming {
            self.load_parked(id);
        }
        Some(
            self.keep_if_fresh(self.parked(id), entry)
                .map_or(Retry::Progressed, |entry| Retry::Send(entry, via)),
        )
    }

    /// Reads more of a parked topic from the store. Returns false if there is no memory for that.
    fn load_parked(&mut self, id: ParkedId) -> bool {
        let (owner, parking) = (self.parked(id), &mut self.bridge.parking);
        // An attempt needs only one message. Topics that have been accepted again share the memory of one queue.
        let is_resuming = parking.get(id).is_some_and(|topic| topic.is_resuming());
        let most = if is_resuming { self.cx.budget.head_size() / 2 / parking.resuming() } else { 0 };
        parking.queue_mut(id).load_at_most(self.cx, owner, most)
    }

    /// Whether messages that were sent before their topic was parked have yet to be answered, or to join it.
    /// Nothing newer may join it until they have.
    fn awaits_earlier_messages(&mut self, id: ParkedId) -> bool {
        let may_have = self.bridge.parking.get(id).is_some_and(|topic| topic.may_have_earlier_messages());
        let states = [DeliveryState::Sent, DeliveryState::Due];
        let has = may_have && states.into_iter().any(|state| self.has_earlier_message(id, state));
        if may_have && !has {
            self.bridge.parking.earlier_messages_are_in(id);
        }
        has
    }

    fn has_earlier_message(&self, id: ParkedId, state: DeliveryState) -> bool {
        let key = self.bridge.parking.get(id).map(|topic| topic.key());
        self.session
            .in_flight()
            .with_state(state)
            .iter()
            .rev()
            .any(|it| it.parked.is_none() && Some(key_of(it)) == key)
    }

    /// Moves the next delivery that is due for a resend to its topic, if that is parked. A stalled bridge checks all
    /// due deliveries, since a parked topic is not retried before its earlier messages have joined it.
    #[inline]
    pub fn divert_due(&mut self) -> Next {
        let (due, is_stalled) =
            (self.session.in_flight().with_state(DeliveryState::Due), self.bridge.stalled_until.is_some());
        let mut next = due.iter().take(if is_stalled { due.len() } else { 1 });
        let Some((id, packet_id)) =
            next.find_map(|it| Some((self.bridge.parking.find(key_of(it))?, it.packet_id)))
        else {
            return if is_stalled { Next::Wait } else { Next::Send };
        };
        if self.has_earlier_message(id, DeliveryState::Sent) {
            return Next::Wait;
        }
        if let Some(delivery) = self.session.in_flight_mut().take(&mut self.cx.budget, packet_id) {
            self.park(id, delivery);
        }
        Next::Parked
    }

    /// Takes the next message to send, with the queue that it is from. If there is none, the error says whether to ask
    /// again at once.
    #[inline]
    pub fn take_next(&mut self) -> Result<(Owner, Entry), bool> {
        let (owner, position) = if self.bridge.lanes.is_active() {
            self.choose_queue().ok_or(false)?
        } else {
            (self.own(), None)
        };
        if position.is_none()
            && !self.bridge.parking.is_empty()
            && let Some(next) = self.divert_front(owner)
        {
            return Err(next == Next::Parked);
        }
        let queue = self.bridge.queue_mut(self.session, owner);
        let qos = position.map_or(queue.front(), |position| queue.get(position)).ok_or(false)?.options.qos;
        self.sender().filter(|sender| sender.has_room(qos)).ok_or(false)?;
        self.session.give_groups_a_turn();
        let (queue, cx) = self.queue(owner);
        let entry = match position {
            Some(position) => queue.take(&mut cx.budget, position),
            None => queue.pop(&mut cx.budget),
        };
        Ok((owner, self.keep_if_fresh(owner, entry.ok_or(false)?).ok_or(true)?))
    }

    /// Moves the front of a queue to its topic's queue, if that topic is parked. `None` if the front is to be sent.
    #[inline(never)]
    fn divert_front(&mut self, owner: Owner) -> Option<Next> {
        let entry = self.bridge.queue(owner).unwrap_or(self.session.queue()).front()?;
        let (options, id) = (entry.options, self.bridge.parking.find(Key::of(entry))?);
        let topic = self.bridge.parking.get(id)?;
        if entry.is_qos0() {
            // QoS 0 is never stored, so it is sent anyway, unless that would end the link.
            let would_end_link = topic.reason() == ParkReason::HungUp && !topic.is_resuming();
            return (would_end_link && self.drop_front(owner, Loss::Rejected)).then_some(Next::Parked);
        }
        // If the topic has caught up, the message waits here: the topic is unparked once its last message is answered.
        if (topic.is_resuming() && topic.queue().is_drained()) || self.awaits_earlier_messages(id) {
            return Some(Next::Wait);
        } else if self.cx.is_store_congested() {
            self.cx.wait_for_memory(self.own());
            return Some(Next::Wait);
        }
        let entry = self.bridge.queue_mut(self.session, owner).pop(&mut self.cx.budget)?;
        self.move_to_parked(id, owner, entry, options);
        Some(Next::Parked)
    }

    /// Returns whether the topic had no message left.
    pub fn unpark_if_empty(&mut self, id: ParkedId) -> bool {
        let Some(topic) = self.bridge.parking.get(id).filter(|topic| topic.queue().total().len == 0) else {
            return false;
        };
        if topic.is_resuming() && self.cx.may_log_topic() {
            let (name, topic) = (&self.bridge.config.name, Escaped(topic.topic()));
            log!(self.cx, Notice, "Bridge {name}: '{topic}' is no longer parked.");
        }
        self.unpark(id, Loss::Offline);
        true
    }

    /// Removes a parked topic. Any messages that it still holds are counted as lost, for this cause.
    fn unpark(&mut self, id: ParkedId, cause: Loss) {
        if self.bridge.parking.get(id).is_some_and(|topic| topic.key().copy == UNRENAMED) {
            self.session.groups().into_iter().for_each(|group| self.groups[group].reconsider_soon(self.cx));
        }
        self.bridge.parking.remove(self.cx, self.session.number(), id, cause);
        // If the bridge had stopped sending because it could park no more topics, it may now go on.
        self.bridge.stalled_until = self.bridge.stalled_until.map(|_| self.cx.now);
        self.session.wake(self.cx);
    }

    /// Empties the lanes and the parked topics of a bridge that has nothing in flight.
    pub fn drop_other_queues(&mut self, cause: Loss) {
        self.bridge.lanes.clear(self.cx, cause);
        while let Some(id) = { self.bridge.parking.iter().next().map(|(id, _)| id) } {
            self.unpark(id, cause);
        }
    }
}
