//! Starting, reloading and stopping.

use core::mem::replace;
use core::time::Duration;

use super::Broker;
use crate::Config;
use crate::codec::{Reason, Violation};
use crate::connection::{CloseReason, Role};
use crate::context::{Alarm, RunState, Timer};
use crate::ids::{HAS_GROUPS, SessionId};

/// How long a stop waits for the acknowledgements that are on their way, and how often it checks.
const GRACE: Duration = Duration::from_secs(1);
const GRACE_STEP: Duration = Duration::from_millis(10);

impl Broker {
    pub(super) fn configure(&mut self) {
        if HAS_GROUPS {
            self.groups.configure(&mut self.cx, &mut self.subscriptions);
        } else if !self.cx.config.sharing.declared.is_empty() {
            log!(self.cx, Error, "This build has no groups, so the declared ones collect nothing.");
        }
        self.groups.keys().into_iter().for_each(|id| self.dispatcher(id).configured());
        self.configure_bridges();
        // Only now, as a bridge may have become a group's member.
        self.groups.keys().into_iter().for_each(|id| self.end_group_if_unused(id));
        self.configure_sys();
    }

    pub(super) fn reconfigure(&mut self, config: Config) {
        if !self.cx.is_running() {
            return;
        }
        // Connections are closed while the listeners that they came through are still known.
        for id in self.connections.keys() {
            if let Role::Accepted(index) = self.connections[id].role()
                && let Some(old) = self.cx.config.listeners.get(usize::from(index))
                && config.listeners.iter().all(|new| new.id != old.id)
            {
                let violation = Violation::new(Reason::ADMINISTRATIVE_ACTION, "its listener is gone");
                self.close_connection(id, violation.into());
            }
        }
        let old = replace(&mut self.cx.config, config);
        self.cx.reloads = self.cx.reloads.wrapping_add(1);
        self.cx.budget.set_limit(self.cx.config.limits.memory_limit);
        self.connections.renumber_listeners(&old.listeners, &self.cx.config.listeners);
        let has_new_acls = old.acls != self.cx.config.acls;
        for id in self.sessions.keys() {
            self.sessions[id].reconfigure(&mut self.cx, has_new_acls);
        }
        for id in self.connections.keys() {
            let Some(session) = self.connections[id].session() else { continue };
            let outcome = self.connections[id]
                .check_login_again(&mut self.cx, self.sessions[session].identity().origin());
            self.close_on_error(id, outcome);
        }
        if old.persistent_client_expiration != self.cx.config.persistent_client_expiration {
            self.check_offline_sessions();
        }
        self.configure();
    }

    pub(super) fn check_offline_sessions(&mut self) {
        for id in self.sessions.keys() {
            if self.sessions[id].is_offline_client() {
                self.sessions.note_presence(&mut self.cx, id);
                self.check_offline_session(id);
            }
        }
    }

    pub(super) fn stop(&mut self) {
        if !self.cx.is_running() {
            return;
        }
        self.finish_work();
        // Wills go first, while there is somebody to receive them.
        for id in self.sessions.keys() {
            if self.sessions[id].connection().is_some() && self.sessions[id].has_immediate_will() {
                self.publish_will(id);
            }
        }
        self.finish_work();
        self.cx.state = RunState::Draining(self.cx.now + GRACE);
        self.stopping_timer();
    }

    /// Waits for acknowledgements that would otherwise be repeated after the restart, then closes everything.
    pub(super) fn stopping_timer(&mut self) {
        let RunState::Draining(until) = self.cx.state else { return };
        let is_owed = (self.connections.sessions().map(|id| &self.sessions[id]))
            .any(|session| session.owed_acks() > 0 && (session.is_durable() || !session.groups().is_empty()));
        if is_owed && self.cx.now < until {
            return self.cx.timers.set(&mut Alarm::default(), Timer::Stopping, self.cx.now + GRACE_STEP);
        }
        self.cx.state = RunState::Closing;
        for id in self.connections.keys() {
            self.close_connection(id, CloseReason::ByUs(Reason::SHUTTING_DOWN.into()));
        }
        self.finish_work();
        self.retained.store_backlog(&mut self.cx);
        self.cx.journal.store_time();
        self.sessions.keys().into_iter().for_each(|id| self.store_in_flight(id));
    }

    /// Stores unacknowledged messages with their packet identifiers, to be sent again under them [MQTT-4.4.0-1].
    fn store_in_flight(&mut self, id: SessionId) {
        let session = &mut self.sessions[id];
        let (number, is_durable, bridge) =
            (session.number(), session.is_durable(), session.bridge().map(|it| &self.bridges[it]));
        for delivery in session.deliveries_mut().filter(|_| is_durable) {
            if delivery.group.is_none() {
                let queue = bridge.and_then(|bridge| bridge.queue(delivery.owner(id)));
                delivery.entry.unstore(&mut self.cx.journal, queue.map_or(number, |queue| queue.id()));
            }
            delivery.is_stored = true;
            delivery.store(&mut self.cx, number, self.groups.name_and_number(delivery.group));
        }
    }
}
