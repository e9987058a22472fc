//! What a session's coming and going means for its groups, its messages and its will.

use alloc::vec::Vec;

use super::Broker;
use crate::ConnectionId;
use crate::ids::{Owner, SessionId};
use crate::queue::{DeadLetterReason, Settlement};
use crate::session::DueWill;
use crate::status::Loss;

impl Broker {
    pub(super) fn go_online(&mut self, id: SessionId, link: ConnectionId) {
        self.sessions.go_online(&mut self.cx, id, &mut self.connections[link]);
        self.sessions[id].groups().into_iter().for_each(|group| self.dispatcher(group).member_came(id));
        self.sessions[id].wake(&mut self.cx);
    }

    pub(super) fn go_offline(&mut self, id: SessionId) {
        let keeps_qos0 = self.queues_qos0_offline(id);
        let mut returned = self.sessions.go_offline(&mut self.cx, id, keeps_qos0);
        self.sessions[id].groups().into_iter().for_each(|group| self.dispatcher(group).member_went(id));

        for group in self.sessions[id].in_flight().iter().filter_map(|delivery| delivery.group) {
            self.groups[group].job_went_offline(&mut self.cx);
        }
        while let Some(&(group, _)) = returned.first() {
            let entries: Vec<_> =
                returned.extract_if(.., |(its, _)| *its == group).map(|(_, entry)| entry).collect();
            self.dispatcher(group).take_back(id, entries);
        }
    }

    pub(super) fn queues_qos0_offline(&self, id: SessionId) -> bool {
        let is_asked_to = self.cx.config.queue_qos0_messages;
        self.sessions[id]
            .bridge()
            .map_or(is_asked_to, |bridge| self.bridges[bridge].queues_qos0_offline(is_asked_to))
    }

    /// Publishes an offline client's will, and ends its session, when their times come.
    pub(super) fn check_offline_session(&mut self, id: SessionId) {
        let (has_expired, is_will_due) = self.sessions[id].check_deadlines(&mut self.cx);
        if has_expired {
            self.cx.counters.sessions_expired += 1;
            log!(self.cx, Notice, "Expiring {} due to timeout.", self.sessions[id]);
            self.end_session(id);
        } else if is_will_due {
            self.publish_will(id);
        }
    }

    /// Removes an offline session and all that it has.
    pub(super) fn end_session(&mut self, id: SessionId) {
        self.unsubscribe_all_but(id, &[]);
        self.publish_will(id); // [MQTT-3.1.2-8]
        self.drop_outgoing(id, Loss::SessionEnded);
        self.sessions.remove(&mut self.cx, id);
    }

    /// Gives up all that an offline session is owed. What a group gave it becomes a dead letter [MQTT-4.8.2-5].
    pub(super) fn drop_outgoing(&mut self, id: SessionId, cause: Loss) {
        if !self.sessions[id].has_state() {
            return;
        }
        for delivery in self.sessions[id].in_flight_mut().take_all(&mut self.cx, cause) {
            match self.sessions[id].complete(&mut self.cx, &mut self.connections, delivery) {
                (Owner::Group(group), entry) => self.groups[group].give_up(
                    &mut self.cx,
                    entry,
                    DeadLetterReason::SessionEnded,
                    &self.sessions[id],
                ),
                (owner, entry) => self.settle(owner, entry, Settlement::Lost(cause)),
            }
        }
        self.sessions[id].drop_replays(&mut self.cx);
        if let Some(bridge) = self.sessions[id].bridge() {
            self.forwarder(bridge).drop_other_queues(cause);
        }
        self.sessions[id].queue_mut().clear(&mut self.cx, cause);
    }

    pub(super) fn publish_will(&mut self, id: SessionId) {
        self.sessions[id].take_will(&self.cx).into_iter().for_each(|will| self.route_or_defer_will(will));
    }

    pub(super) fn route_or_defer_will(&mut self, will: DueWill) {
        if self.sessions.has_due_wills() || self.cx.turn.is_over() || self.is_store_behind() {
            self.sessions.defer_will(&mut self.cx, will);
        } else {
            self.route_will(will);
        }
    }

    /// Wills do not wait for a store that is failing, which could take for ever.
    fn is_store_behind(&self) -> bool {
        self.cx.is_store_congested() && !self.cx.journal.is_failing()
    }

    #[inline]
    pub(super) fn may_publish_will(&self) -> bool {
        self.sessions.has_due_wills() && !self.is_store_behind()
    }

    pub(super) fn publish_due_will(&mut self) {
        self.sessions.next_due_will(&mut self.cx).into_iter().for_each(|will| self.route_will(will));
    }

    pub(super) fn route_will(&mut self, will: DueWill) {
        let session = will.session;
        will.into_message(&mut self.cx).into_iter().for_each(|message| self.publish_shared(message, session));
    }
}
