//! Applies a bridge's `topic` rules. If they give a topic several remote names, a message has one *copy* for each.

use super::Bridge;
use crate::codec::{QoS, SubscriptionOptions};
use crate::config::{self, Way};
use crate::store::DeliveryOptions;
use crate::subscriptions::Subscription;
use crate::topic::{self, Filter};
use crate::{Config, Instant, Message};

/// The copy number of a message that comes from a local group. No rule renames such a message.
pub(super) const UNRENAMED: u32 = (1 << 28) - 1;

/// Whether a topic that goes out also matches an `in` rule, so that the remote broker could send it back.
pub(super) fn could_echo(config: &config::Bridge) -> bool {
    let remote_filters = |way| {
        let rules = config.rules.iter().filter(move |rule| rule.covers(way));
        rules.filter_map(|rule| Filter::parse(rule.remote_filter().as_bytes()))
    };
    remote_filters(Way::Out)
        .any(|out| remote_filters(Way::In).any(|back| topic::overlap(out.pattern, back.pattern)))
}

/// The filters for the local topics under which messages come in.
pub(super) fn local_patterns_in(config: &config::Bridge) -> impl Iterator<Item = &[u8]> {
    let rules = config.rules.iter().filter(|rule| rule.covers(Way::In));
    rules.filter_map(|rule| Some(Filter::parse(rule.local_filter().as_bytes())?.pattern))
}

/// A bridge's subscriptions use No Local, so that nothing goes back where it came from, and keep the retain flag.
pub(super) fn subscription(qos: QoS, identifier: u32) -> Subscription {
    Subscription {
        options: SubscriptionOptions { qos, no_local: true, retain_as_published: true, ..Default::default() },
        identifier,
    }
}

/// One name of a local topic on the remote broker, as a prefix and the rest.
struct RemoteTopic<'a> {
    name: [&'a [u8]; 2],
    /// The first rule that gives this name, and the highest QoS of any that does.
    rule: usize,
    qos: QoS,
}

impl RemoteTopic<'_> {
    fn is_named_as(&self, other: &Self) -> bool {
        self.name.into_iter().flatten().eq(other.name.into_iter().flatten())
    }
}

impl Bridge {
    fn names_by_rule<'a>(&'a self, topic: &'a [u8]) -> impl Iterator<Item = RemoteTopic<'a>> + Clone {
        let rules = self.config.rules.iter().enumerate().filter(|(_, rule)| !rule.joins_local_group());
        let all = rules.filter_map(|(index, rule)| {
            Some(RemoteTopic { name: rule.carry(Way::Out, topic)?, rule: index, qos: rule.qos() })
        });
        // The bridge sends its state itself, and an older state from the backlog would overwrite that.
        let is_announced = self.sends_state() && topic == self.state_topic.as_bytes();
        all.filter(move |remote| !is_announced || !remote.name.into_iter().flatten().eq(topic))
    }

    /// Whether a rule brings messages in under this local topic.
    pub(super) fn brings_in(&self, topic: &[u8]) -> bool {
        local_patterns_in(&self.config).any(|pattern| topic::matches(pattern, topic))
    }

    /// The distinct names of a local topic on the remote broker, in the order of the rules.
    fn remote_topics<'a>(&'a self, topic: &'a [u8]) -> impl Iterator<Item = RemoteTopic<'a>> {
        let mut rest = self.names_by_rule(topic);
        let mut is_first = true;
        core::iter::from_fn(move || {
            loop {
                let remote = rest.next()?;
                let mut earlier = self.names_by_rule(topic).take_while(|other| other.rule < remote.rule);
                if core::mem::take(&mut is_first) || !earlier.any(|other| other.is_named_as(&remote)) {
                    let same = rest.clone().filter(|other| other.is_named_as(&remote));
                    let qos = same.fold(remote.qos, |qos, other| qos.max(other.qos));
                    return Some(RemoteTopic { qos, ..remote });
                }
            }
        })
    }

    /// The delivery options for each copy of a message. Their `subscription_id` is the number of the copy.
    pub fn copies<'a>(
        &'a self,
        config: &'a Config,
        message: &'a Message<'_>,
    ) -> impl Iterator<Item = DeliveryOptions> {
        let topics = self.remote_topics(message.topic).zip(0..);
        topics.map(|(it, copy)| subscription(it.qos, copy).delivery(config, message.qos, message.retain))
    }

    pub fn sends_out(&self, topic: &[u8]) -> bool {
        self.names_by_rule(topic).next().is_some()
    }

    pub(super) fn count_names(&self, topic: &[u8]) -> usize {
        self.remote_topics(topic).count()
    }

    /// The name on the remote broker for a queued copy. If no rule is left for it, the topic is unchanged.
    pub(super) fn name_of_copy<'a>(&'a self, topic: &'a [u8], copy: u32) -> [&'a [u8]; 2] {
        if copy == UNRENAMED {
            return [&[], topic];
        }
        let later = (copy > 0).then(|| self.remote_topics(topic).nth(copy as usize)).flatten();
        later.or_else(|| self.names_by_rule(topic).next()).map_or([&[], topic], |remote| remote.name)
    }

    /// How one rule sends a retained message. `None` if an earlier rule gives it the same name.
    pub(super) fn subscription_of_rule(&self, topic: &[u8], rule: usize) -> Option<Subscription> {
        let (remote, copy) = self.remote_topics(topic).zip(0..).find(|(remote, _)| remote.rule == rule)?;
        Some(subscription(remote.qos, copy))
    }

    /// The local topic for an incoming message, or `None` if it comes only because of a rule that has been removed.
    pub fn local_topic<'a>(&'a mut self, topic: &'a [u8], now: Instant) -> Option<[&'a [u8]; 2]> {
        self.active_at = now;
        let name = self.config.renaming_in(topic).map_or([&[], topic], |(_, name)| name);
        (!self.subscriptions.is_outdated(&self.config, topic)).then_some(name)
    }
}
