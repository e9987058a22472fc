//! Gives the publishers that wait for room their turns.

use super::Broker;
use super::route::Publisher;
use crate::codec::{QoS, Reason, Result};
use crate::connection::{Content, Need, Receipt, WaitingPublish};
use crate::journal::Commit;
use crate::status::Loss;
use crate::{ConnectionId, Message};

impl Broker {
    fn owes_acks(&self, link: ConnectionId) -> bool {
        self.connections[link].session().is_some_and(|id| self.sessions[id].owed_acks() > 0)
    }

    /// Keeps a message behind those that its connection has waiting.
    #[inline(never)]
    pub(super) fn keep_waiting(&mut self, link: ConnectionId, receipt: Receipt, message: &Message<'_>) {
        let content = message
            .check_limits(&self.cx.config.limits)
            .map_or_else(Content::Refusal, |()| Content::Message(message));
        let owes_acks = self.owes_acks(link);
        self.connections.keep_waiting(&mut self.cx, link, receipt, content, owes_acks);
    }

    /// Acknowledges a PUBLISH that is not to be routed, after any that wait.
    pub(super) fn answer_in_order(&mut self, link: ConnectionId, receipt: Receipt, reason: Reason) {
        if receipt.qos > QoS::AtMostOnce && self.connections[link].is_waiting() {
            let owes_acks = self.owes_acks(link);
            self.connections.keep_waiting(&mut self.cx, link, receipt, Content::Answer(reason), owes_acks);
        } else {
            self.answer_unrouted(link, receipt, reason);
        }
    }

    fn answer_unrouted(&mut self, link: ConnectionId, receipt: Receipt, reason: Reason) {
        let mut after = Commit::NONE;
        if let Some(id) = self.connections[link].session().filter(|_| !reason.is_error()) {
            // It may be left out as the repeat of a retained value whose first copy is not on disk yet.
            after = self.cx.journal.latest();
            self.sessions[id].leave_out(&mut self.cx, receipt);
        }
        self.connections[link].answer(&mut self.cx, receipt, reason, after);
    }

    /// Lets the waiting connections route one message each, in turn, for as long as there is room.
    #[inline]
    pub(super) fn serve_waiting(&mut self) {
        if self.connections.wait_list_mut().take_due() {
            let mut needs = self.connections.wait_list().needs();
            while !needs.is_empty() && !self.cx.turn.is_over() {
                needs.retain(|need| {
                    self.connections.wait_list().first(*need).is_some_and(|link| self.give_turn(link))
                });
            }
            if !needs.is_empty() {
                self.connections.wait_list_mut().try_again();
            }
        }
    }

    pub(super) fn waiting_timer(&mut self) {
        let (links, next_sweep) = self.connections.wait_list_mut().begin_sweep(&mut self.cx);
        for link in links {
            if !self.cx.turn.is_over() {
                self.give_turn(link);
            }
            let owes_acks = self.owes_acks(link);
            self.connections[link].limit_pause(next_sweep, owes_acks);
            self.resume_reading(link);
        }
    }

    /// Goes on reading a connection whose pause is over, from the packet at which it stopped.
    fn resume_reading(&mut self, link: ConnectionId) {
        if self.connections[link].end_waiting_pause(&mut self.cx) {
            self.read_buffered(link);
        }
    }

    /// Tries a connection's first waiting message. Returns false if it still waits for the same thing.
    #[inline(never)]
    fn give_turn(&mut self, link: ConnectionId) -> bool {
        let connection = &self.connections[link];
        let (Some((need, first)), Some(id)) = (connection.first_waiting(), connection.session()) else {
            return true;
        };
        let outcome = match first {
            Ok(WaitingPublish { receipt, content }) => {
                let first_in_line =
                    Some(need).filter(|it| self.connections.wait_list().first(*it) == Some(link));
                self.route_waiting(&Publisher { link, session: id, receipt, first_in_line }, need, content)
            }
            Err(dropped) => Ok(Some(need).filter(|need| !self.is_met(*need, dropped))),
        };
        let holds_job = self.sessions[id].holds_job();
        match outcome {
            Ok(Some(next)) => self.connections.wait_for(link, next, holds_job),
            _ => {
                let finished =
                    outcome.and_then(|_| self.connections.finish_waiting(&mut self.cx, link, holds_job));
                self.close_on_error(link, finished);
            }
        }
        self.work();
        self.resume_reading(link);
        outcome != Ok(Some(need))
    }

    /// Routes a message as if it had just come, with the rights and subscriptions of this moment.
    fn route_waiting(&mut self, from: &Publisher, need: Need, content: Content) -> Result<Option<Need>> {
        let &Publisher { link, session: id, receipt, .. } = from;
        let reason = match &content {
            Content::Answer(reason) => *reason,
            Content::Refusal(refusal) => self.refuse(link, receipt.qos, *refusal)?,
            Content::Message(message) if message.has_expired(self.cx.now) => {
                self.cx.lose(Loss::Expired, 1);
                Reason::SUCCESS
            }
            Content::Message(message) => {
                let (waited, list, bridge) =
                    (message.get(), self.connections.wait_list(), self.sessions[id].bridge());
                let both_ways = bridge.is_some_and(|bridge| self.bridges[bridge].sends_out(waited.topic));
                let retain = waited.retain && !list.is_outdated(&self.cx, &waited, both_ways);
                // The newer value takes its place, so that must be on disk before this one is acknowledged.
                let after = if retain == waited.retain { Commit::NONE } else { self.cx.journal.latest() };
                if self.cx.journal.pending(after) > Commit::NONE && self.cx.journal.is_failing() {
                    return Ok(Some(Need::Store));
                }
                let (expiry, arrival) = (waited.seconds_left(self.cx.now), self.cx.next_arrival());
                let next = self.try_publish(from, &Message { retain, expiry, arrival, ..waited }, after)?;
                if next.is_none() {
                    let local = bridge.is_none().then_some(arrival);
                    self.connections.wait_list_mut().routed(
                        &self.cx,
                        need,
                        &Message { retain, ..waited },
                        local,
                    );
                }
                return Ok(next);
            }
        };
        self.answer_unrouted(link, receipt, reason);
        Ok(None)
    }
}
