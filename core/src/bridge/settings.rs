//! How a bridge takes its settings at the start and at a reload, and publishes its state on this broker.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::backoff::Backoff;
use super::dial::Phase;

use super::{Bridge, Forwarder, rules};
use crate::codec::QoS;
use crate::config::{self, StartType, Way};
use crate::context::Timer;
use crate::interface::LoginSubject;
use crate::log::Escaped;
use crate::session::Identity;
use crate::store::Record;
use crate::subscriptions::Subscription;
use crate::{Instant, Message, Origin, Verdict, topic};

/// Whether `local_username` may log in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LocalLogin {
    Passed,
    Pending,
    AskAgainAt(Instant),
    Failed,
}

impl Bridge {
    pub(super) fn is_lazy(&self) -> bool {
        self.config.start_type == StartType::Lazy
    }

    /// Whether the bridge drops its queue when the link goes down, and queues nothing until it is back.
    pub fn is_clean(&self) -> bool {
        self.config.local_cleansession && !self.is_lazy()
    }

    pub fn queues_qos0_offline(&self, is_asked_to: bool) -> bool {
        self.is_lazy() || (is_asked_to && !self.is_clean())
    }

    #[inline]
    pub fn is_own_state(&self, topic: &[u8]) -> bool {
        self.config.notifications && topic == self.state_topic.as_bytes()
    }

    pub(super) fn sends_state(&self) -> bool {
        self.config.notifications && !self.config.notifications_local_only
    }

    pub fn is_configured(&self) -> bool {
        self.dialler.phase != Phase::Removed
    }

    pub fn is_up(&self) -> bool {
        matches!(self.dialler.phase, Phase::Up(_))
    }

    /// The settings that a reload has left for when the link is down.
    pub fn take_next_config(&mut self) -> Option<config::Bridge> {
        self.next_config.take().map(|config| *config)
    }

    /// The filters on this broker to which its rules subscribe it.
    pub fn local_subscriptions(&self) -> Vec<(Vec<u8>, Subscription)> {
        let rules = self.config.rules.iter().filter(|rule| rule.covers(Way::Out));
        rules
            .map(|rule| (rule.local_filter().as_bytes().into(), rules::subscription(rule.qos(), 0)))
            .collect()
    }
}

impl Forwarder<'_> {
    pub fn set_rules(&mut self, rules: &[config::Rule]) {
        let bridge = &mut *self.bridge;
        let is_reload = bridge.is_configured();
        for rule in rules.iter().filter(|rule| is_reload && !bridge.config.rules.contains(rule)) {
            if rule.covers(Way::In) {
                // The new rule may map the retained values of a known filter to new local topics.
                bridge.subscriptions.fetch_again(rule.remote_filter());
            }
        }
        if bridge.config.rules != rules {
            bridge.config.rules = rules.into();
            self.session.drop_replays(self.cx);
        }
        self.note_out_rules(rules);
    }

    /// Takes the lane settings, which apply at once even while the link is up.
    #[cfg(feature = "lanes")]
    pub fn set_lanes(&mut self, lanes: &config::Lanes) {
        let (bridge, cx) = (&mut *self.bridge, &mut *self.cx);
        let has_changed = bridge.lanes.configure(cx, self.session.number(), &bridge.config.lanes, lanes);
        if has_changed && bridge.held(self.session).len > 0 {
            log!(
                cx,
                Notice,
                "Bridge {}: topics that have changed lanes wait for its present backlog.",
                bridge.config.name
            );
        }
        bridge.lanes.set_durable(cx, self.session.queue().is_durable());
        bridge.config.lanes = lanes.clone();
        for id in Vec::from_iter(bridge.parking.iter().map(|(id, _)| id)) {
            bridge.assign_lane(id);
        }
    }

    /// Takes all the other settings, while the link is down. The queue stays.
    pub fn set_config(&mut self, config: config::Bridge) {
        let (bridge, state_topic) = (&mut *self.bridge, config.state_topic());
        let first_listener = self.cx.config.listeners.first().map(|listener| listener.id).unwrap_or_default();
        let username = config.local_username.as_deref().map(str::as_bytes);
        let listener = username.and(Some(first_listener));
        let origin = Origin { client_id: config.local_clientid.as_bytes(), username, listener };
        self.session.set_identity(self.cx, Identity::new(&self.cx.config, origin));
        bridge.published_state = bridge.published_state.filter(|_| bridge.state_topic == state_topic);
        bridge.dialler.start(&config, self.cx.now);
        (bridge.config, bridge.state_topic) = (config, state_topic);
        self.session.queue_mut().set_durable(self.cx, !bridge.is_clean());
        bridge.lanes.set_durable(self.cx, !bridge.is_clean());
        self.session.wake(self.cx);
        self.publish_state(false);
    }

    /// Takes the queue's limits while the link is up. The other settings would end the link, and so wait for its end.
    pub fn set_config_later(&mut self, config: config::Bridge) {
        let current = &mut self.bridge.config;
        (current.max_queued_bytes, current.queue_full) = (config.max_queued_bytes, config.queue_full);
        if let Some(link) = self.bridge.dialler.link {
            self.send_subscriptions(link, true);
            self.offer_retained_set();
        }
        if self.bridge.config != config {
            let name = &config.name;
            log!(self.cx, Notice, "Bridge {name} takes its new settings when its link is next down.");
            self.bridge.next_config = Some(Box::new(config));
        }
    }

    /// A reload may have mended whatever the remote broker disliked, so everything is tried again.
    pub fn forget_failures(&mut self) {
        let (bridge, now) = (&mut *self.bridge, self.cx.now);
        // A CONNACK that is on its way must still be matched with the CONNECT that was sent.
        if bridge.dialler.phase != Phase::Dialling && bridge.dialler.probe.is_none() {
            bridge.dialler.start_negotiations(&bridge.config);
        }
        bridge.parking.try_all_now(now);
        (bridge.stalled_until, bridge.stall_backoff) =
            (bridge.stalled_until.map(|_| now), Backoff::default());
        bridge.history.last_warning.clear();
        self.session.wake(self.cx);
    }

    /// Stops a bridge that has left the configuration. If it has no message left, deletes it from the store and returns
    /// true.
    pub fn unconfigure(&mut self) -> bool {
        let (left, bridge) = (
            self.bridge.level(self.cx, self.session).held.len.max(self.session.in_flight().amount().len),
            &mut *self.bridge,
        );
        (bridge.dialler.phase, bridge.login) = (Phase::Removed, LocalLogin::Passed);
        self.cx.timers.cancel(&mut bridge.alarm, Timer::Bridge(bridge.id));
        self.session.drop_replays(self.cx);
        if left > 0 {
            let name = Escaped(&bridge.config.name);
            log!(
                self.cx,
                Warning,
                "Bridge {name} is not configured; its {left} messages are kept until they are purged."
            );
            self.note_out_rules(&[]);
            return false;
        }
        self.cx.journal.delete(bridge.record(self.session.number()));
        self.cx.journal.delete(Record::OutRules { session: self.session.number(), digests: &[] });
        bridge.subscriptions.forget_all(&mut self.cx.journal, self.session.number());
        bridge.retained.clear(self.cx);
        bridge.lanes.remove_all(self.cx, self.session.number());
        true
    }

    pub fn check_local_login(&mut self) {
        let (bridge, listener) =
            (&mut *self.bridge, self.cx.config.listeners.first().filter(|it| it.checks_passwords));
        bridge.login = LocalLogin::Passed;
        if let (Some(username), Some(listener)) = (&bridge.config.local_username, listener) {
            let (client_id, username) = (bridge.config.local_clientid.as_bytes(), Some(username.as_bytes()));
            let who = Origin { client_id, username, listener: Some(listener.id) };
            let password = bridge.config.local_password.clone();
            self.cx.authenticate(LoginSubject::Bridge(bridge.id), who, password, None);
            bridge.login = LocalLogin::Pending;
        }
        bridge.check_soon(self.cx);
    }

    /// Takes the driver's verdict on the local login. Returns false if the bridge may not run.
    pub fn authenticated(&mut self, verdict: Verdict) -> bool {
        const ERROR: &str = "its local_username and local_password are not in the password file";
        let bridge = &mut *self.bridge;
        bridge.login = match verdict {
            _ if bridge.login != LocalLogin::Pending => return true,
            Verdict::Accepted | Verdict::Matched(_) => LocalLogin::Passed,
            Verdict::Busy => LocalLogin::AskAgainAt(self.cx.now.plus_secs(1u8)),
            Verdict::Rejected => {
                let name = &bridge.config.name;
                log!(self.cx, Error, "Bridge {name} cannot start: {ERROR}. Its queue is kept.");
                bridge.history.set_error(self.cx.now, ERROR.into());
                LocalLogin::Failed
            }
        };
        bridge.check_soon(self.cx);
        bridge.login != LocalLogin::Failed
    }

    /// Publishes a change of the link's state on this broker.
    pub(super) fn publish_state(&mut self, is_up: bool) {
        let Bridge { state_topic, config, published_state, .. } = &mut *self.bridge;
        let (topic, payload, qos) =
            (state_topic.as_bytes(), if is_up { b"1" } else { b"0" }, QoS::AtLeastOnce);
        if config.notifications
            && topic::is_valid_name(topic)
            && published_state.replace(is_up) != Some(is_up)
        {
            self.cx.publish(&Message { topic, payload, qos, retain: true, ..Message::default() });
        }
    }
}
