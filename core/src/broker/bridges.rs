//! What a bridge's settings and its links mean for its session, its subscriptions and its connections.

use super::Broker;
use crate::bridge::Bridge;
use crate::codec::ConnAck;
use crate::connection::{CloseReason, Role, Stage};
use crate::context::HAS_ADMIN;
use crate::ids::BridgeId;
use crate::status::Loss;
use crate::store::OwedRetained;
use crate::topic::Filter;
use crate::{ConnectionId, config};

impl Broker {
    pub(super) fn add_bridge(
        &mut self,
        number: u64,
        name: &str,
        remote_broker: &str,
        owes_retained: OwedRetained,
    ) -> BridgeId {
        self.bridges.insert(|id| {
            let session = self.sessions.add_for_bridge(&mut self.cx, id, number);
            Bridge::new(id, &self.sessions[session], name, remote_broker, owes_retained)
        })
    }

    /// Makes the bridges agree with the configuration.
    pub(super) fn configure_bridges(&mut self) {
        let mut unconfigured = self.bridges.keys();
        for config in self.cx.config.bridges.clone() {
            let known = unconfigured.iter().position(|&id| self.bridges[id].config().name == config.name);
            let id = known.map(|at| unconfigured.remove(at)).unwrap_or_else(|| {
                let number = self.cx.next_number();
                let id = self.add_bridge(number, &config.name, "", OwedRetained::BeforeQueue);
                self.forwarder(id).store();
                id
            });
            let bridge = &mut self.bridges[id];
            bridge.take_next_config();
            if bridge.is_configured() && *bridge.config() == config {
            } else if bridge.is_up() && !config.reload_immediately {
                self.apply_rules(id, &config);
                self.forwarder(id).set_config_later(config);
            } else {
                self.hang_up(id);
                self.apply_bridge_config(id, config);
            }
            self.forwarder(id).forget_failures();
            self.forwarder(id).check_local_login();
        }
        unconfigured.into_iter().for_each(|id| self.remove_bridge(id));
    }

    /// Gives a bridge its rules and lanes, and subscribes its session to what the rules send out.
    fn apply_rules(&mut self, id: BridgeId, config: &config::Bridge) {
        self.forwarder(id).set_rules(&config.rules);
        #[cfg(feature = "lanes")]
        self.forwarder(id).set_lanes(&config.lanes);
        let (session, subscriptions) = (self.bridges[id].session(), self.bridges[id].local_subscriptions());
        // The new rules go in before the old come out, so that a group that is in both does not end.
        for (filter, subscription) in &subscriptions {
            Filter::parse(filter)
                .into_iter()
                .for_each(|filter| self.add_subscription(session, filter, *subscription));
        }
        self.unsubscribe_all_but(session, &subscriptions);
    }

    /// Sets up a bridge whose link is down.
    fn apply_bridge_config(&mut self, id: BridgeId, config: config::Bridge) {
        self.apply_rules(id, &config);
        self.forwarder(id).set_config(config);
        self.drop_queue_if_clean(id);
    }

    fn drop_queue_if_clean(&mut self, id: BridgeId) {
        if self.bridges[id].is_clean() {
            self.drop_outgoing(self.bridges[id].session(), Loss::Offline);
        }
    }

    fn remove_bridge(&mut self, id: BridgeId) {
        let session = self.bridges[id].session();
        self.bridges[id].take_next_config();
        self.hang_up(id);
        self.unsubscribe_all_but(session, &[]);
        if self.forwarder(id).unconfigure() {
            self.end_session(session);
            self.bridges.remove(id);
        }
    }

    /// Closes a bridge's connections in good order.
    pub(super) fn hang_up(&mut self, id: BridgeId) {
        let reason = self.forwarder(id).leave();
        for link in [self.bridges[id].probe(), self.bridges[id].link()].into_iter().flatten() {
            self.close_connection(link, reason);
        }
    }

    pub(super) fn bridge_timer(&mut self, id: BridgeId) {
        if let (Err(reason), Some(link)) = (self.forwarder(id).timer_fired(), self.bridges[id].link()) {
            self.close_connection(link, reason);
        }
    }

    /// Makes each bridge ping a link on which nothing has come for 10 seconds. A driver calls this while somebody
    /// watches the [status](Self::status), which then shows a dead link without waiting for the next keep-alive.
    pub fn ping_quiet_links(&mut self) {
        for id in self.bridges.keys() {
            self.forwarder(id).ping_if_quiet();
        }
        self.work();
    }

    pub(super) fn dialled(&mut self, link: ConnectionId, password: Option<&config::Secret>) {
        if let Some((Stage::Dialling, Role::Dialled(id))) =
            self.connections.get(link).map(|it| (it.stage(), it.role()))
        {
            self.forwarder(id).dialled(link, password);
        }
    }

    pub(super) fn connack(
        &mut self,
        id: BridgeId,
        link: ConnectionId,
        connack: &ConnAck<'_>,
        is_mqtt3: bool,
    ) {
        match self.forwarder(id).connack(link, connack, is_mqtt3) {
            Ok(Some(has_subscriptions)) => {
                self.go_online(self.bridges[id].session(), link);
                self.forwarder(id).link_opened(link, has_subscriptions);
                if HAS_ADMIN {
                    self.plan_report();
                }
            }
            Ok(None) => {}
            Err(reason) => self.close_connection(link, reason),
        }
    }

    /// The primary address has sent its CONNACK, and has waited long enough for the other link to end.
    pub(super) fn switch_to_primary(&mut self, id: BridgeId, probe: ConnectionId) {
        if let Some(link) = self.bridges[id].link().filter(|link| *link != probe) {
            let reason = self.forwarder(id).leave();
            return self.close_connection(link, reason);
        }
        self.connections[probe].resume_handshake(&mut self.cx, Stage::Approved);
        self.read_buffered(probe);
    }

    pub(super) fn bridge_connection_closed(
        &mut self,
        id: BridgeId,
        link: ConnectionId,
        stage: Stage,
        reason: CloseReason<'_>,
    ) {
        self.forwarder(id).connection_closed(link, stage, reason);
        if let Stage::Open(session) = stage {
            self.go_offline(session);
        }
        if self.bridges[id].link().is_none() {
            if let Some(probe) = self.bridges[id].probe() {
                self.close_connection(probe, CloseReason::NORMAL);
            }
            self.drop_queue_if_clean(id);
            if let Some(config) = self.bridges[id].take_next_config().filter(|_| self.cx.is_running()) {
                self.apply_bridge_config(id, config);
                self.forwarder(id).check_local_login();
            }
        }
    }
}
