//! A publisher's QoS 1 and 2 messages that wait because there is no room for them.
//!
//! An error in a PUBACK is final, and most publishers then delete their copy. So the message is neither routed nor
//! acknowledged until there is room, and the connection's later QoS 1 and 2 messages wait behind it. The client
//! keeps them until they are acknowledged, so the broker never stores them.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::time::Duration;

use super::wait_list::WaitList;
use super::{Connection, Connections, Need, PacketIds, Pause, Receipt};
use crate::budget::{Audit, MESSAGE_OVERHEAD, Tier, footprint};
use crate::codec::{Reason, Result, Violation};
use crate::context::Context;
use crate::log::Escaped;
use crate::message::SharedMessage;
use crate::status::Refusal;
use crate::{ConnectionId, Instant, Message};

/// The longest that a client with no Keep Alive goes unread. Only reading shows that it has hung up, and until
/// then it keeps its socket and its will is not published.
const PAUSE_WITHOUT_KEEP_ALIVE: Duration = Duration::from_secs(30);

/// A connection's place among those that wait for the same thing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Place {
    pub need: Need,
    /// A group's member that holds a job goes first, as the others may be waiting for it to finish that job.
    pub holds_job: bool,
    pub ticket: u64,
}

#[derive(Clone)]
pub(crate) struct WaitingPublish {
    pub receipt: Receipt,
    pub content: Content,
}

#[derive(Clone)]
pub(crate) enum Content<M = SharedMessage> {
    Message(M),
    /// It is not to be routed, and only waits so that the acknowledgements keep their order [MQTT-4.6.0-2].
    Answer(Reason),
    /// The message is over a limit, and waits only so that its refusal keeps that order too.
    Refusal(Refusal),
}

impl WaitingPublish {
    fn cost_of(len: usize) -> usize {
        len + MESSAGE_OVERHEAD + 2 * size_of::<Self>()
    }

    pub(super) fn message(&self) -> Option<&SharedMessage> {
        if let Content::Message(message) = &self.content { Some(message) } else { None }
    }

    pub(super) fn cost(&self) -> usize {
        Self::cost_of(self.message().map_or(0, SharedMessage::len))
    }
}

/// What the broker does about a publisher that sends more than may wait.
#[derive(Clone, Copy, PartialEq)]
enum Pressure {
    WithinLimits,
    /// It is not read until this time.
    Paused(Instant),
    /// It is read again, and its next message past the limits is dropped.
    PauseIsOver,
    /// A message of this size was dropped unacknowledged, and so is every later one. The client sends
    /// them again once its connection has been closed.
    Overflowed(usize),
}

pub(super) struct WaitingPublishes {
    place: Place,
    publishes: VecDeque<WaitingPublish>,
    packet_ids: PacketIds,
    pressure: Pressure,
}

impl WaitingPublishes {
    /// The memory of this struct, with its entry in the wait list.
    const COST: usize = size_of::<Self>() + 2 * size_of::<(Place, ConnectionId)>();

    fn move_to(&mut self, list: &mut WaitList, id: ConnectionId, place: Place) {
        if place != self.place {
            list.join(id, place);
            list.leave(id, core::mem::replace(&mut self.place, place));
        }
    }

    pub fn audit(&self, audit: &mut Audit) {
        audit.bytes += Self::COST + footprint(&self.publishes) + self.packet_ids.footprint();
        self.publishes.iter().filter_map(WaitingPublish::message).for_each(|message| audit.message(message));
    }
}

/// The memory for the waiting messages of all connections together.
fn memory_limit(cx: &Context) -> usize {
    cx.budget.limit() / 16
}

impl Connection {
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// What the connection waits for, with its oldest waiting message. If none is left, `Err` has the size of the
    /// first message that was dropped.
    pub fn first_waiting(&self) -> Option<(Need, Result<WaitingPublish, usize>)> {
        let waiting = self.waiting.as_deref()?;
        let dropped = if let Pressure::Overflowed(size) = waiting.pressure { size } else { 0 };
        Some((waiting.place.need, waiting.publishes.front().cloned().ok_or(dropped)))
    }

    /// Until when the connection may be paused. A broker, or a client that owes acknowledgements, is never paused, as
    /// the packets that it sends next may be what makes room.
    fn longest_pause(&self, now: Instant, owes_acks: bool) -> Option<Instant> {
        let pause = match self.parameters.keep_alive {
            0 => PAUSE_WITHOUT_KEEP_ALIVE,
            seconds => Duration::from_millis(u64::from(seconds) * 500),
        };
        (!self.is_broker() && !owes_acks).then_some(now + pause)
    }

    /// Marks the pause in reading this connection as over, if it would run out by `time`. It also does so if the
    /// connection may no longer be paused at all, as when the client now owes acknowledgements.
    pub fn limit_pause(&mut self, time: Instant, owes_acks: bool) {
        let must_read = self.longest_pause(time, owes_acks).is_none();
        if let Some(waiting) = &mut self.waiting
            && matches!(waiting.pressure, Pressure::Paused(until) if until <= time || must_read)
        {
            waiting.pressure = Pressure::PauseIsOver;
        }
    }

    /// Has the driver read it again if its pause is over, and returns whether it has done so now.
    pub fn end_waiting_pause(&mut self, cx: &mut Context) -> bool {
        let must_pause = self.waiting.as_deref().is_some_and(|it| matches!(it.pressure, Pressure::Paused(_)));
        let is_over = self.is_paused_for(Pause::Waiting) && !must_pause;
        if is_over {
            self.pause(cx, Pause::Waiting, false);
        }
        is_over
    }
}

impl Connections {
    pub fn wait_list(&self) -> &WaitList {
        &self.wait_list
    }

    pub fn wait_list_mut(&mut self) -> &mut WaitList {
        &mut self.wait_list
    }

    /// Puts a connection at the back of the line for what its message needs.
    #[cold]
    pub fn begin_waiting(&mut self, cx: &mut Context, id: ConnectionId, need: Need, holds_job: bool) {
        let place = Place { need, holds_job, ticket: self.wait_list.next_ticket() };
        self.wait_list.join(id, place);
        self.wait_list.plan_sweep(cx);
        cx.budget.charge(WaitingPublishes::COST);
        let (publishes, packet_ids, pressure) =
            (VecDeque::new(), PacketIds::default(), Pressure::WithinLimits);
        self[id].waiting = Some(Box::new(WaitingPublishes { place, publishes, packet_ids, pressure }));
    }

    /// Keeps a PUBLISH behind those that its connection has waiting.
    #[inline(never)]
    pub fn keep_waiting(
        &mut self,
        cx: &mut Context,
        id: ConnectionId,
        receipt: Receipt,
        content: Content<&Message<'_>>,
        owes_acks: bool,
    ) {
        let len = if let Content::Message(message) = content { message.encoded_len() } else { 0 };
        let (cost, limit) = (WaitingPublish::cost_of(len), memory_limit(cx));
        let (total, connection) = (self.wait_list.bytes() + cost, &mut self.table[id]);
        let pause = connection.longest_pause(cx.now, owes_acks);
        let Some(waiting) = connection.waiting.as_deref_mut() else { return };
        // A repeat takes no second place, and nothing is kept after a message that was dropped.
        if waiting.packet_ids.contains(receipt.packet_id)
            || matches!(waiting.pressure, Pressure::Overflowed(_))
        {
            return;
        }
        let count = waiting.publishes.len();
        let is_past_limits =
            count > 0 && (count >= connection.parameters.receive_maximum.into() || total > limit);
        if let (true, Some(until), Pressure::WithinLimits) = (is_past_limits, pause, waiting.pressure) {
            waiting.pressure = Pressure::Paused(until);
        }
        // The message that takes a connection past the limits has been read already, and so is kept as well.
        let is_paused = matches!(waiting.pressure, Pressure::Paused(_));
        let is_kept = total <= (2 * limit).max(cost)
            && cx.budget.has_room(Tier::State, cost)
            && (!is_past_limits || (is_paused && pause.is_some()));
        if is_kept {
            let content = match content {
                Content::Message(message) => Content::Message(cx.budget.keep(message)),
                Content::Answer(reason) => Content::Answer(reason),
                Content::Refusal(refusal) => Content::Refusal(refusal),
            };
            let publish = WaitingPublish { receipt, content };
            self.wait_list.count_in(cx, &publish);
            waiting.packet_ids.insert(&mut cx.budget, receipt.packet_id);
            cx.budget.extend(&mut waiting.publishes).push_back(publish);
            cx.counters.waited += 1;
        } else {
            waiting.pressure = Pressure::Overflowed(len);
            let address = Escaped(connection.address());
            log!(
                cx,
                Notice,
                "The connection of {address} sends more than may wait. It will be closed once there is room, so that it sends the rest again."
            );
        }
        connection.pause(cx, Pause::Waiting, is_kept && is_paused);
    }

    /// A connection's first message now waits for something else. It stays ahead of those that came after it.
    pub fn wait_for(&mut self, id: ConnectionId, need: Need, holds_job: bool) {
        let Some(waiting) = self.table[id].waiting.as_deref_mut() else { return };
        waiting.move_to(&mut self.wait_list, id, Place { need, holds_job, ..waiting.place });
    }

    /// A connection's first message is through, and it goes to the back of its line with the rest. Fails if it is to
    /// be closed, so that its client sends the messages that were dropped again.
    pub fn finish_waiting(&mut self, cx: &mut Context, id: ConnectionId, holds_job: bool) -> Result {
        let connection = &mut self.table[id];
        let Some(waiting) = connection.waiting.as_deref_mut() else { return Ok(()) };
        if let Some(publish) = waiting.publishes.pop_front() {
            waiting.packet_ids.remove(publish.receipt.packet_id);
            self.wait_list.count_out(cx, publish);
        }
        let (count, has_overflowed) =
            (waiting.publishes.len(), matches!(waiting.pressure, Pressure::Overflowed(_)));
        // It must be well within the limits, so that it is not stopped and started for every message.
        let is_low = count <= usize::from(connection.parameters.receive_maximum) / 2;
        if is_low && !has_overflowed && self.wait_list.bytes() <= memory_limit(cx) / 2 {
            waiting.pressure = Pressure::WithinLimits;
        }
        if count > 0 {
            let place = Place { holds_job, ticket: self.wait_list.next_ticket(), ..waiting.place };
            waiting.move_to(&mut self.wait_list, id, place);
        } else if has_overflowed {
            return Err(Violation::quota("it sent more than may wait, and must send the rest again"));
        } else {
            // The time that it has waited does not count towards `share_ack_timeout`.
            connection.restart_ack_clock(cx.now);
            self.forget_waiting(cx, id);
        }
        Ok(())
    }

    /// Forgets what a connection has waiting. Its client still has those messages.
    pub(super) fn forget_waiting(&mut self, cx: &mut Context, id: ConnectionId) {
        let Some(mut waiting) = self[id].waiting.take() else { return };
        self.wait_list.leave(id, waiting.place);
        cx.budget.release(WaitingPublishes::COST);
        waiting.packet_ids.take(&mut cx.budget);
        for publish in cx.budget.take(&mut waiting.publishes) {
            self.wait_list.count_out(cx, publish);
        }
    }
}
