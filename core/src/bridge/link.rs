//! What a bridge checks while its link is up.

use alloc::format;
use alloc::string::String;
use core::time::Duration;

use super::Forwarder;
use super::silence::Step;
use crate::codec::{Packet, Reason, Version, Violation};
use crate::connection::CloseReason;
use crate::journal::Commit;
use crate::log::Escaped;
use crate::{ConnectionId, Instant};

/// The longest that messages wait for the answers to the state and the subscriptions.
const SETUP_TIMEOUT: Duration = Duration::from_secs(5);

/// How long nothing must have come for a link to be pinged while somebody watches.
const QUIET: Duration = Duration::from_secs(10);

/// When to check again, or why the link is to be closed.
type Check = Result<Instant, CloseReason<'static>>;

impl Forwarder<'_> {
    pub(super) fn check_link(&mut self, link: ConnectionId) -> Check {
        let checks = [
            Self::check_liveness,
            Self::check_silence,
            Self::check_send_quota,
            Self::check_subscriptions,
            Self::check_catch_up,
            Self::check_state,
            Self::check_primary,
            Self::check_idleness,
        ];
        let next = checks
            .into_iter()
            .try_fold(Instant::NEVER, |next, check| check(self, link).map(|at| next.min(at)))?;
        self.bridge.throttle.advance(self.cx.now);
        self.session.wake(self.cx);
        Ok(next)
    }

    pub(super) fn ping(&mut self, link: ConnectionId) {
        self.bridge.liveness.pinged(self.cx.now, self.connections[link].outbox().len());
        self.connections[link].send(self.cx, Packet::PingReq, Commit::NONE);
        // The next check works out how long the answer may take.
        self.bridge.check_soon(self.cx);
    }

    /// Pings ahead of the schedule if nothing has come for a while, and no ping awaits its answer.
    pub fn ping_if_quiet(&mut self) {
        let Some(link) = self.session.connection() else { return };
        let heard = self.connections[link].last_heard(self.cx.now);
        if self.cx.now >= heard + QUIET && self.bridge.liveness.silent_since(heard).is_none() {
            self.ping(link);
        }
    }

    pub fn pingresp(&mut self) {
        self.bridge.liveness.answered(self.cx.now);
        self.bridge.check_soon(self.cx);
    }

    fn check_liveness(&mut self, link: ConnectionId) -> Check {
        let (liveness, now) = (&mut self.bridge.liveness, self.cx.now);
        let deadline = liveness.deadline(self.connections[link].last_heard(now));
        if now >= deadline {
            liveness.timed_out();
            return Err(Violation::new(Reason::KEEP_ALIVE_TIMEOUT, "no PINGRESP came").into());
        } else if now >= liveness.next_ping() {
            self.ping(link);
        }
        Ok(deadline.min(self.bridge.liveness.next_ping()))
    }

    /// Detects a remote broker that answers pings but not messages.
    fn check_silence(&mut self, link: ConnectionId) -> Check {
        let (bridge, connection, now) = (&mut *self.bridge, &mut self.connections[link], self.cx.now);
        // A ping would overtake what is held back for the store here, and so would prove nothing about it.
        if connection.outbox().holds_back_requests() {
            return Ok(bridge.silence.due(now));
        }
        // No send time is kept for PUBRELs and the state message, so the connection's clock stands in for it.
        let in_flight = self.session.in_flight_mut();
        let others = Some(connection.awaiting_ack_since())
            .filter(|_| !in_flight.released().is_empty() || in_flight.awaits_bridge_state());
        match bridge.silence.step(
            now,
            in_flight.oldest_sent().map(|it| it.sent_at).into_iter().chain(others).min(),
            &bridge.liveness,
        ) {
            Step::Wait(until) => return Ok(until),
            Step::Ping => self.ping(link),
            // A Hikyaku answers everything in the end. The pings have still shown that the link is alive.
            Step::Unanswered(_) if bridge.is_to_hub => {}
            Step::Unanswered(before) => {
                if others.is_some_and(|since| since < before) {
                    let next = now + bridge.liveness.keep_alive();
                    if in_flight.give_up_on_bridge_state() {
                        bridge.resend_state_at = next;
                    }
                    connection.restart_ack_clock(next);
                    self.session.resend_pubrels(self.cx, connection);
                }
                self.remote_is_silent(before);
            }
        }
        Ok(now)
    }

    /// Reconnects once unanswered messages fill the remote broker's Receive Maximum, so that other topics can go. In
    /// MQTT 5 such a message counts against that limit for as long as the connection lasts [MQTT-4.9.0-2].
    fn check_send_quota(&mut self, link: ConnectionId) -> Check {
        let (connection, in_flight, now) = (&self.connections[link], self.session.in_flight(), self.cx.now);
        let taken = || in_flight.unanswered_len() + in_flight.sent().iter().filter(|it| it.is_repeat).count();
        if connection.version() < Version::V5
            || in_flight.unanswered_len() == 0
            || taken() < connection.peer().window.into()
        {
            return Ok(Instant::NEVER);
        }
        let oldest = in_flight.iter().filter(|it| it.is_overdue).map(|it| it.sent_at).min();
        let due = oldest.unwrap_or(now) + self.bridge.liveness.keep_alive();
        if now >= due
            && (self.bridge.parking.len() > 1
                || self.session.has_backlog()
                || !self.bridge.lanes.is_drained())
        {
            let name = &self.bridge.config.name;
            log!(
                self.cx,
                Warning,
                "Bridge {name}: unanswered messages fill the Receive Maximum, so it dials again."
            );
            return Err(self.leave());
        }
        Ok(if now < due { due } else { now.plus_secs(1u8) })
    }

    /// Repeats a SUBSCRIBE that is not answered, and lets messages go that waited for the link's first answers.
    fn check_subscriptions(&mut self, link: ConnectionId) -> Check {
        let (bridge, now) = (&mut *self.bridge, self.cx.now);
        let mut next = bridge.history.changed_at + SETUP_TIMEOUT;
        let awaits_state = self.session.in_flight().awaits_bridge_state();
        if now >= next || (bridge.subscriptions.awaited().is_none() && !awaits_state) {
            bridge.hang_ups.setup_is_over();
            next = Instant::NEVER;
        }
        let Some((due, request)) = bridge.subscriptions.next_repeat(&bridge.liveness) else {
            return Ok(next);
        };
        if now >= due {
            let (name, request) = (&bridge.config.name, request.clone());
            log!(self.cx, Warning, "Bridge {name} repeats its {request}, which has not been granted.");
            self.send_request(link, request);
        }
        Ok(next.min(due.max(now)))
    }

    fn check_state(&mut self, link: ConnectionId) -> Check {
        if self.cx.now >= self.bridge.resend_state_at {
            self.send_state(link, true);
            return Ok(self.cx.now);
        }
        Ok(self.bridge.resend_state_at)
    }

    /// A lazy bridge closes its link when nothing has crossed for `idle_timeout`.
    fn check_idleness(&mut self, _: ConnectionId) -> Check {
        let (bridge, in_flight, now) = (&mut *self.bridge, self.session.in_flight(), self.cx.now);
        let due = bridge.active_at + bridge.config.idle_timeout;
        if !bridge.is_lazy() {
            Ok(Instant::NEVER)
        } else if !self.session.is_drained()
            || !bridge.lanes.is_drained()
            || in_flight.len() + in_flight.in_window() > 0
            || !bridge.parking.is_empty()
        {
            Ok(now + bridge.config.idle_timeout.max(Duration::from_secs(1)))
        } else if now < due {
            Ok(due)
        } else {
            log!(self.cx, Notice, "Bridge {} is idle, and closes its link.", bridge.config.name);
            bridge.dialler.is_wanted = false;
            Err(self.leave())
        }
    }

    /// The oldest packet on an open link that the remote broker has not answered, for the log.
    pub(super) fn oldest_unanswered(&self) -> Option<String> {
        let (bridge, in_flight) = (&*self.bridge, self.session.in_flight());
        let with_flag = |retain: bool| if retain { ", with the retain flag" } else { "" };
        Some(if in_flight.awaits_bridge_state() {
            let flag = with_flag(bridge.dialler.negotiations[bridge.dialler.address].retains());
            format!("the PUBLISH of its state{flag}")
        } else if let Some(request) = bridge.subscriptions.awaited() {
            format!("its {request}")
        } else if let Some(delivery) = in_flight.oldest_sent() {
            let topic = Escaped(delivery.entry.message.topic());
            format!("a PUBLISH of '{topic}'{}", with_flag(delivery.options.retain))
        } else if !in_flight.released().is_empty() {
            "a PUBREL".into()
        } else {
            (!bridge.liveness.has_answered(bridge.liveness.next_number() - 1)).then(|| "a PINGREQ".into())?
        })
    }
}
