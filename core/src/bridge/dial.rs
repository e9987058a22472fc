//! When and where a bridge dials: start types, back-off, moving on to the next address, and going back to the first.

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use alloc::{format, vec};
use core::time::Duration;

use super::negotiation::Negotiation;
use super::settings::LocalLogin;
use super::{Bridge, Forwarder, rules};
use crate::codec::{Reason, Violation};
use crate::config::{self, Restart, StartType};
use crate::connection::{CloseReason, Stage};
use crate::context::Alarm;
use crate::log::Escaped;
use crate::store::OwedRetained;
use crate::{ConnectionId, Instant};

/// The time between probes of the primary address. It is also the time that a probe has for its CONNACK at a switch.
pub(super) const PROBE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    /// The bridge dials at this time, unless it is lazy and has too little to send.
    Waiting(Instant),
    /// The bridge is lazy, and waits until its queue reaches `threshold`.
    Idle,
    Dialling,
    /// The link has been up since this time.
    Up(Instant),
    /// The bridge has `start_type once`, and its one connection has ended.
    Over,
    /// The bridge is no longer in the configuration. Its backlog is kept, in case it is put back.
    #[default]
    Removed,
}

#[derive(Default)]
pub(super) struct Dialler {
    pub phase: Phase,
    /// The index of the address in use. `negotiations` has one entry for each address.
    pub address: usize,
    pub negotiations: Vec<Negotiation>,
    pub link: Option<ConnectionId>,
    /// A connection to the primary address while the link is to another, and when the next is due.
    pub probe: Option<ConnectionId>,
    pub probe_at: Instant,
    /// Whether the primary address has answered, so that the link is to end once nothing is in flight.
    pub is_switching: bool,
    /// Whether a lazy bridge has reason to be connected.
    pub is_wanted: bool,
    /// The last back-off delay, from which the next one is drawn.
    delay: Duration,
}

impl Dialler {
    pub fn start(&mut self, config: &config::Bridge, now: Instant) {
        (self.phase, self.address, self.delay) = (Phase::Waiting(now), 0, config.restart_timeout.base);
        self.start_negotiations(config);
    }

    pub fn start_negotiations(&mut self, config: &config::Bridge) {
        self.negotiations = vec![Negotiation::new(config, rules::could_echo(config)); config.addresses.len()];
    }

    /// The negotiation for the address that the link, or the probe, is connected to.
    pub fn negotiation(&mut self, connection: ConnectionId) -> &mut Negotiation {
        &mut self.negotiations[if self.probe == Some(connection) { 0 } else { self.address }]
    }

    /// Plans the next dial after a failure, with a random wait that grows as Mosquitto's does.
    fn back_off(&mut self, config: &config::Bridge, random: &mut fastrand::Rng, now: Instant) {
        let Restart { base, cap, stable } = config.restart_timeout;
        let [base, cap, last] = [base, cap, self.delay].map(|span| span.as_millis() as u64);
        let was_stable = matches!(self.phase, Phase::Up(since) if now.since(since) >= stable);
        let delay =
            if was_stable { base } else { random.u64(base..=last.saturating_mul(3).max(base)).min(cap) };
        self.delay = Duration::from_millis(delay.max(1));
        self.address = (self.address + 1) % config.addresses.len();
        self.phase =
            if config.start_type == StartType::Once { Phase::Over } else { Phase::Waiting(now + self.delay) };
    }
}

impl Bridge {
    pub fn link(&self) -> Option<ConnectionId> {
        self.dialler.link
    }

    pub fn probe(&self) -> Option<ConnectionId> {
        self.dialler.probe
    }
}

impl Forwarder<'_> {
    /// Does whatever is due, and sets the timer for what is due next. Fails if the link is to be closed.
    pub fn timer_fired(&mut self) -> Result<(), CloseReason<'static>> {
        self.bridge.alarm = Alarm::default();
        match self.bridge.login {
            LocalLogin::AskAgainAt(at) if self.cx.now >= at => self.check_local_login(),
            LocalLogin::AskAgainAt(at) => self.bridge.set_timer(self.cx, at),
            _ => {}
        }
        let next = match (self.bridge.dialler.phase, self.bridge.dialler.link) {
            _ if !self.cx.is_running() => Instant::NEVER,
            (Phase::Up(_), Some(link)) => self.check_link(link)?,
            (Phase::Waiting(until), _) if self.cx.now < until => until,
            (Phase::Waiting(_) | Phase::Idle, _) if self.bridge.login == LocalLogin::Passed => {
                self.dial_if_wanted()
            }
            _ => Instant::NEVER,
        };
        self.bridge.set_timer(self.cx, next);
        Ok(())
    }

    fn is_wanted(&self) -> bool {
        let in_groups =
            || self.session.groups().into_iter().map(|id| self.groups[id].queue().total().len).sum::<u64>();
        let bridge = &*self.bridge;
        // A retained value that is missing from the queue cannot count towards the threshold.
        let lacks_retained = bridge.retained_set.owed == OwedRetained::All || bridge.retained.has_unqueued();
        !bridge.is_lazy()
            || bridge.dialler.is_wanted
            || lacks_retained
            || bridge.level(self.cx, self.session).held.len + in_groups() >= bridge.config.threshold
    }

    pub(super) fn wake_if_idle(&mut self) {
        if self.bridge.dialler.phase == Phase::Idle && self.cx.is_running() && self.is_wanted() {
            self.bridge.check_soon(self.cx);
        }
    }

    fn dial_if_wanted(&mut self) -> Instant {
        self.bridge.dialler.is_wanted = self.is_wanted();
        if !self.bridge.dialler.is_wanted {
            self.bridge.dialler.phase = Phase::Idle;
            // A group does not tell its offline members what it holds, so the bridge has to keep asking.
            return if self.session.groups().is_empty() {
                Instant::NEVER
            } else {
                self.cx.now.plus_secs(1u8)
            };
        }
        let link = self.dial(self.bridge.dialler.address);
        (self.bridge.dialler.phase, self.bridge.dialler.link) =
            (link.map_or(Phase::Over, |_| Phase::Dialling), link);
        Instant::NEVER
    }

    fn dial(&mut self, address: usize) -> Option<ConnectionId> {
        let (id, config) = (self.bridge.id, &self.bridge.config);
        let link = self.connections.dial(self.cx, id, &config.name, config.addresses.get(address)?);
        self.connections[link]
            .set_timeout(self.cx, Duration::from_secs(config.keepalive_interval.max(1).into()));
        Some(link)
    }

    /// Tries the primary address when that is due, and leaves the link for it once nothing is in flight.
    pub(super) fn check_primary(&mut self, _: ConnectionId) -> Result<Instant, CloseReason<'static>> {
        if self.bridge.dialler.is_switching && self.session.owed_acks() == 0 {
            return Err(self.leave());
        } else if self.cx.now >= self.bridge.dialler.probe_at {
            (self.bridge.dialler.probe, self.bridge.dialler.probe_at) = (self.dial(0), Instant::NEVER);
        }
        Ok(self.bridge.dialler.probe_at)
    }

    /// Prepares to close the link in good order. The remote broker will not publish the will, so it is sent the state.
    pub fn leave(&mut self) -> CloseReason<'static> {
        self.session.connection().into_iter().for_each(|link| self.send_state(link, false));
        CloseReason::NORMAL
    }

    /// The link or the probe has begun to close. The session is still online if the link was open.
    pub fn connection_closed(&mut self, link: ConnectionId, stage: Stage, reason: CloseReason<'_>) {
        let (dialler, now) = (&mut self.bridge.dialler, self.cx.now);
        // Some brokers answer what they dislike in a CONNECT by hanging up, or not at all.
        let is_silence =
            stage == Stage::Handshake && (matches!(reason, CloseReason::Lost(_)) || reason.is_timeout());
        if is_silence && dialler.negotiation(link).got_no_connack() {
            log!(
                self.cx,
                Warning,
                "Bridge {}: the remote broker sends no CONNACK. The usual causes are the version \
                 (bridge_protocol_version), the bridge bit (try_private false), the will (notifications false) and \
                 the client id (remote_clientid).",
                self.bridge.config.name
            );
        }
        let has_new_connect = dialler.negotiation(link).take_redial();
        if dialler.probe.take_if(|probe| *probe == link).is_some() {
            (dialler.probe_at, dialler.is_switching) =
                (if has_new_connect { now } else { now + PROBE_INTERVAL }, false);
        } else {
            self.link_closed(link, stage, reason, has_new_connect);
        }
        self.bridge.check_soon(self.cx);
    }

    fn link_closed(
        &mut self,
        link: ConnectionId,
        stage: Stage,
        reason: CloseReason<'_>,
        has_new_connect: bool,
    ) {
        let (now, is_hang_up) = (self.cx.now, !matches!(reason, CloseReason::ByUs(_)));
        self.bridge.dialler.link = None;
        // The probe becomes the link if it has its CONNACK. It also does if the remote broker hung up during its
        // handshake: when both addresses are nodes of one cluster, the probe's CONNECT takes the session over.
        let successor = self.bridge.dialler.probe.filter(|&probe| match self.connections[probe].stage() {
            Stage::Suspended => true,
            stage => stage == Stage::Handshake && is_hang_up,
        });
        let mut unanswered = (!matches!(reason, CloseReason::ByPeer(_))).then(|| "CONNECT".into());
        if let Stage::Open(_) = stage {
            unanswered = self.oldest_unanswered();
            if is_hang_up && successor.is_none() {
                self.remote_hung_up(if let CloseReason::ByPeer(reason) = reason {
                    Some(reason)
                } else {
                    None
                });
            }
            // A hang-up does not end a stall. A message that ends every link at once would otherwise starve parked
            // topics.
            self.bridge.stalled_until.take_if(|_| !is_hang_up);
            self.bridge.history.changed_at = now;
            self.bridge.parking.link_ended(now);
            let keeps_qos0 = self.bridge.queues_qos0_offline(self.cx.config.queue_qos0_messages);
            self.bridge.lanes.link_ended(self.cx, keeps_qos0);
        }
        if let Some(probe) = successor.filter(|_| self.cx.is_running()) {
            return self.fail_back(probe);
        }
        self.publish_state(false);
        self.session.wake(self.cx);
        let Bridge { dialler, config, .. } = &mut *self.bridge;
        if has_new_connect {
            dialler.phase = Phase::Waiting(now);
            let (name, version) = (&config.name, dialler.negotiation(link).protocol().version);
            log!(self.cx, Notice, "Bridge {name} changes its CONNECT, and dials again with {version}.");
        } else if let CloseReason::ByUs(Violation {
            reason: Reason::SUCCESS | Reason::SHUTTING_DOWN, ..
        }) = reason
        {
            (dialler.phase, dialler.address) = (Phase::Waiting(now), 0);
        } else {
            dialler.back_off(config, &mut self.cx.random, now);
            self.report_failure(link, stage, reason, unanswered);
        }
    }

    /// Makes the connection to the primary address the link.
    fn fail_back(&mut self, probe: ConnectionId) {
        let (dialler, connection) = (&mut self.bridge.dialler, &mut self.connections[probe]);
        log!(self.cx, Notice, "Bridge {} goes back to its primary address.", self.bridge.config.name);
        (dialler.link, dialler.probe, dialler.address, dialler.phase) =
            (Some(probe), None, 0, Phase::Dialling);
        // If its CONNACK has come, that is handled when the connection's timer fires, after the current step.
        let has_connack = connection.stage() == Stage::Suspended;
        connection.set_timeout(self.cx, if has_connack { Duration::ZERO } else { PROBE_INTERVAL });
    }

    fn report_failure(
        &mut self,
        link: ConnectionId,
        stage: Stage,
        reason: CloseReason<'_>,
        unanswered: Option<String>,
    ) {
        let error = match (reason, stage) {
            (CloseReason::ByPeer(reason), Stage::Open(_)) => {
                format!("the remote broker disconnected: {reason}")
            }
            (CloseReason::ByPeer(reason), _) => format!("the remote broker refused the connection: {reason}"),
            (CloseReason::Lost(None), _) => "the remote broker hung up".into(),
            (CloseReason::Lost(Some(error)), _) => Escaped(error).to_string(),
            (CloseReason::ByUs(violation), _) => violation.to_string(),
        };
        let (name, address) = (&self.bridge.config.name, self.connections[link].address());
        if stage == Stage::Dialling {
            log!(self.cx, Warning, "Bridge {name} cannot reach {address}: {error}.");
        } else {
            let packet =
                unanswered.map(|it| format!(" The oldest unanswered packet was {it}.")).unwrap_or_default();
            log!(self.cx, Warning, "Bridge {name} lost its link to {address}: {error}.{packet}");
        }
        self.bridge.history.set_error(self.cx.now, error);
    }
}
