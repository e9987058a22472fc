//! When and where a bridge dials: start types, back-off, fail-over, fail-back and keep-alive.

use alloc::format;
use alloc::string::{String, ToString};
use core::time::Duration;

use super::{LocalLogin, Phase};
use crate::broker::connection::{Connection, Role, Stage};
use crate::broker::disconnect::Ending;
use crate::broker::{BridgeId, Broker, Owner, SessionId};
use crate::codec::{Packet, Reason, Violation};
use crate::config::{Restart, StartType};
use crate::flights::Leg;
use crate::journal::Promise;
use crate::log::Escaped;
use crate::timers::{Alarm, Timer};
use crate::{Action, ConnectionId, Instant};

/// The time between tries of the primary address, and that which it has to answer once the other link is gone.
pub(super) const PROBE_INTERVAL: Duration = Duration::from_secs(5);

/// Ends a link with a normal DISCONNECT.
const LEAVING: Ending<'static> = Ending::Ours(Violation::new(Reason::SUCCESS, ""));

impl Broker {
    /// Has the bridge looked at once the step in hand is over.
    pub(super) fn tend_soon(&mut self, id: BridgeId) {
        self.cx.timers.set(&mut self.bridges[id].alarm, Timer::Bridge(id), self.cx.now);
    }

    /// Does whatever is due, from the bridge's state alone, and sets the timer for what is due next.
    pub(in crate::broker) fn bridge_timer(&mut self, id: BridgeId) {
        let (bridge, now) = (&mut self.bridges[id], self.cx.now);
        bridge.alarm = Alarm::default();
        let ask_at = match bridge.login {
            LocalLogin::AskAgainAt(at) if now >= at => return self.check_local_login(id),
            LocalLogin::AskAgainAt(at) => at,
            _ => Instant::NEVER,
        };
        let next = match (bridge.phase, bridge.link) {
            _ if !self.cx.life.is_running() => Instant::NEVER,
            (Phase::Up(_), Some(link)) => self.tend_link(id, link),
            (Phase::Waiting(until), _) if now < until => until,
            (Phase::Waiting(_) | Phase::Asleep, _) if bridge.login == LocalLogin::Passed => {
                self.dial_if_wanted(id)
            }
            _ => Instant::NEVER,
        };
        self.cx.timers.set(&mut self.bridges[id].alarm, Timer::Bridge(id), next.min(ask_at));
    }

    fn has_reached_threshold(&self, id: BridgeId) -> bool {
        let session = &self.sessions[self.bridges[id].session];
        let shared = session.groups().into_iter().map(|group| &self.groups[group].queue);
        let queues = session.traffic.iter().map(|traffic| &traffic.queue).chain(shared);
        queues.map(|queue| queue.total().len).sum::<u64>() >= self.bridges[id].config.threshold
    }

    pub(in crate::broker) fn wake_lazy_bridge(&mut self, id: BridgeId) {
        if self.bridges[id].phase == Phase::Asleep
            && (self.has_reached_threshold(id) || self.bridges[id].is_wanted)
        {
            self.tend_soon(id);
        }
    }

    /// A lazy bridge that is full must not wait for a threshold that it cannot reach.
    pub(in crate::broker) fn bridge_is_full(&mut self, session: SessionId) {
        if let Some(id) = self.sessions[session].bridge {
            self.bridges[id].is_wanted = true;
            self.wake_lazy_bridge(id);
        }
    }

    fn dial_if_wanted(&mut self, id: BridgeId) -> Instant {
        let is_wanted =
            !self.bridges[id].is_lazy() || self.bridges[id].is_wanted || self.has_reached_threshold(id);
        let bridge = &mut self.bridges[id];
        bridge.is_wanted = is_wanted;
        if !is_wanted {
            bridge.phase = Phase::Asleep;
            // A group does not tell its offline members what it holds.
            let has_groups = !self.sessions[bridge.session].groups().is_empty();
            return if has_groups { self.cx.now.plus_secs(1u8) } else { Instant::NEVER };
        }
        let address = bridge.address;
        let link = self.dial(id, address);
        (self.bridges[id].phase, self.bridges[id].link) =
            (if link.is_some() { Phase::Dialling } else { Phase::Over }, link);
        Instant::NEVER
    }

    fn dial(&mut self, id: BridgeId, address: usize) -> Option<ConnectionId> {
        let config = &self.bridges[id].config;
        let (bridge, address) = (config.name.clone(), config.addresses.get(address)?.clone());
        let patience = Duration::from_secs(config.keepalive_interval.max(1).into());
        log!(self.cx, Notice, "Connecting bridge {bridge} ({address})");
        let connection =
            Connection::new(Role::Dialled(id), Stage::Dialling, address.to_string().into(), self.cx.now);
        let connection = self.add_connection(connection, patience);
        self.cx.actions.push_back(Action::Dial { connection, bridge, address });
        Some(connection)
    }

    pub(in crate::broker) fn bridge_spoke(&mut self, id: BridgeId, link: ConnectionId) {
        if let Some(bridge) = self.bridges.get_mut(id).filter(|bridge| bridge.link == Some(link)) {
            bridge.spoke_at = self.cx.now;
        }
    }

    pub(in crate::broker) fn bridge_pinged(&mut self, id: BridgeId) {
        self.bridges[id].pinged_at = None;
        self.tend_soon(id);
    }

    /// Whether the link is to be left for the primary address, which has answered.
    pub(super) fn is_switching(&self, id: BridgeId) -> bool {
        self.bridges[id].probe.is_some_and(|probe| self.connections[probe].stage == Stage::Held)
    }

    fn tend_link(&mut self, id: BridgeId, link: ConnectionId) -> Instant {
        let (now, is_switching) = (self.cx.now, self.is_switching(id));
        let (bridge, connection) = (&mut self.bridges[id], &mut self.connections[link]);
        let (session, period) = (&self.sessions[bridge.session], connection.keep_alive);
        let is_owed = session.owed_acknowledgements() > 0;
        if connection.is_paused || connection.outbox.holds_back_questions() {
            (connection.heard, connection.progress) = (now, now);
        }
        // Answers can be stuck behind a long packet that is still coming in.
        let progress = if connection.unread.is_empty() {
            connection.progress
        } else {
            connection.progress.max(connection.heard)
        };
        let acks_due = if is_owed { progress.plus_secs(period) } else { Instant::NEVER };
        let ping_due = match bridge.pinged_at {
            Some(at) => at.max(connection.heard).max(progress).plus_secs(period),
            None => connection.heard.min(bridge.spoke_at).plus_secs(period),
        };
        let is_drained = session.traffic.as_deref().is_none_or(|it| it.is_drained() && it.flights.len() == 0);
        let is_idle = bridge.is_lazy() && !is_owed && is_drained;
        let idle_due = if is_idle { bridge.active_at + bridge.config.idle_timeout } else { Instant::NEVER };
        let idle_check = if bridge.is_lazy() && !is_idle {
            now + bridge.config.idle_timeout.max(Duration::from_secs(1))
        } else {
            idle_due
        };
        let silence = |detail| Ending::Ours(Violation::new(Reason::KEEP_ALIVE_TIMEOUT, detail));
        if is_switching && !is_owed {
            self.leave(id, link);
        } else if now >= acks_due {
            self.end_connection(link, silence("the far side stopped acknowledging"));
        } else if now >= ping_due && bridge.pinged_at.is_some() {
            self.end_connection(link, silence("no PINGRESP came"));
        } else if now >= idle_due {
            log!(self.cx, Notice, "Bridge {} is idle, and closes its link.", bridge.config.name);
            bridge.is_wanted = false;
            self.hang_up(id);
            self.apply_next_config(id);
        } else if now >= ping_due {
            (bridge.pinged_at, bridge.last_sent) = (Some(now), "PINGREQ");
            connection.send(link, &mut self.cx, Packet::PingReq, Promise::NONE);
        } else if now >= bridge.announce_at {
            self.send_state(id, link, true);
        } else if now >= bridge.probe_at {
            bridge.probe_at = Instant::NEVER;
            self.bridges[id].probe = self.dial(id, 0);
        } else {
            let has_deferred =
                session.traffic.as_deref().is_some_and(|it| !it.flights.leg(Leg::Deferred).is_empty());
            let retry_due = if has_deferred && !bridge.trouble.is_switching {
                bridge.trouble.retry_at
            } else {
                Instant::NEVER
            };
            let (owner, chores_due) =
                (Owner::Session(bridge.session), bridge.probe_at.min(bridge.announce_at));
            if now >= retry_due {
                self.wake(owner);
            }
            return [acks_due, ping_due, idle_check, chores_due, retry_due]
                .into_iter()
                .filter(|at| *at > now)
                .min()
                .unwrap_or(Instant::NEVER);
        }
        now
    }

    /// Ends a link in good order, leaving the state `0` on the far side.
    fn leave(&mut self, id: BridgeId, link: ConnectionId) {
        if self.connections[link].stage == Stage::Open {
            self.send_state(id, link, false);
        }
        self.end_connection(link, LEAVING);
    }

    /// Ends the link and any probe, with no fault on either side.
    pub(super) fn hang_up(&mut self, id: BridgeId) {
        for link in [self.bridges[id].probe, self.bridges[id].link].into_iter().flatten() {
            self.leave(id, link);
        }
    }

    pub(in crate::broker) fn link_ended(
        &mut self,
        id: BridgeId,
        link: ConnectionId,
        stage: Stage,
        ending: Ending<'_>,
    ) {
        let (bridge, now) = (&mut self.bridges[id], self.cx.now);
        let is_ours =
            matches!(ending, Ending::Ours(Violation { reason: Reason::SUCCESS | Reason::SHUTTING_DOWN, .. }));
        let is_hang_up = !matches!(ending, Ending::Ours(_));
        if bridge.probe.take_if(|probe| *probe == link).is_some() {
            bridge.probe_at = now + PROBE_INTERVAL;
            self.learn_from_silence(id, 0, stage, ending);
            return self.tend_soon(id);
        }
        let (phase, session, address) = (bridge.phase, bridge.session, bridge.address);
        (bridge.link, bridge.pinged_at, bridge.probe_at) = (None, None, Instant::NEVER);
        // Where both addresses are nodes of one cluster, the probe's CONNECT is what ends the old link.
        let successor = bridge.probe.filter(|&probe| match self.connections[probe].stage {
            Stage::Held => true,
            stage => stage == Stage::Greeting && is_hang_up,
        });
        if stage == Stage::Open {
            self.bridges[id].changed_at = now;
            if is_hang_up && successor.is_none() {
                self.hung_up(id);
            }
            self.go_offline(session);
        }
        self.tend_soon(id);
        if let Some(probe) = successor.filter(|_| self.cx.life.is_running()) {
            return self.fail_back(id, probe);
        }
        if let Some(probe) = self.bridges[id].probe {
            self.end_connection(probe, LEAVING);
        }
        self.forget_if_told_to(id);
        self.publish_state(id, false);
        self.wake(Owner::Session(session));
        let bridge = &mut self.bridges[id];
        bridge.probe_at = Instant::NEVER;
        if is_ours {
            return (bridge.phase, bridge.address) = (Phase::Waiting(now), 0);
        }
        let Restart { base, cap, stable } = bridge.config.restart_timeout;
        let (base, cap, last) =
            (base.as_millis() as u64, cap.as_millis() as u64, bridge.delay.as_millis() as u64);
        let was_stable = matches!(phase, Phase::Up(since) if now.since(since) >= stable);
        let delay =
            if was_stable { base } else { self.random.u64(base..=last.saturating_mul(3).max(base)).min(cap) };
        bridge.delay = Duration::from_millis(delay.max(1));
        bridge.address = (address + 1) % bridge.config.addresses.len();
        bridge.phase = if bridge.config.start_type == StartType::Once {
            Phase::Over
        } else {
            Phase::Waiting(now + bridge.delay)
        };
        self.report_failure(id, link, stage, ending);
        self.learn_from_silence(id, address, stage, ending);
        self.apply_next_config(id);
    }

    fn fail_back(&mut self, id: BridgeId, probe: ConnectionId) {
        let (bridge, connection) = (&mut self.bridges[id], &mut self.connections[probe]);
        log!(self.cx, Notice, "Bridge {} goes back to its primary address.", bridge.config.name);
        (bridge.link, bridge.probe, bridge.address, bridge.phase) = (Some(probe), None, 0, Phase::Dialling);
        // It is read on the connection's timer, as this may be the middle of a step.
        let until =
            self.cx.now + if connection.stage == Stage::Held { Duration::ZERO } else { PROBE_INTERVAL };
        connection.allow(probe, &mut self.cx, until);
    }

    /// The timer of a held connection to the primary address.
    pub(in crate::broker) fn probe_is_due(&mut self, id: BridgeId, probe: ConnectionId) {
        match self.bridges[id].link {
            Some(link) if link != probe => self.leave(id, link),
            _ => self.read_again(probe, Stage::Cleared),
        }
    }

    fn report_failure(&mut self, id: BridgeId, link: ConnectionId, stage: Stage, ending: Ending<'_>) {
        let bridge = &mut self.bridges[id];
        let error: String = match (ending, stage) {
            (Ending::Theirs(reason), Stage::Open) => format!("the far side disconnected: {reason}"),
            (Ending::Theirs(reason), _) => format!("the far side refused the connection: {reason}"),
            (Ending::Lost(None), _) => "the far side hung up".into(),
            (Ending::Lost(Some(error)), _) => Escaped(error).to_string(),
            (Ending::Ours(violation), _) => violation.to_string(),
        };
        let (name, address) = (&bridge.config.name, &self.connections[link].address);
        if stage == Stage::Dialling {
            log!(self.cx, Warning, "Bridge {name} cannot reach {address}: {error}.");
        } else {
            log!(
                self.cx,
                Warning,
                "Bridge {name} lost its link to {address}: {error}. The last packet sent was {}.",
                bridge.last_sent
            );
        }
        bridge.last_error = Some(error);
    }
}
