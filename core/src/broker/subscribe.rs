//! SUBSCRIBE and UNSUBSCRIBE.

use alloc::vec::Vec;
use core::mem::replace;

use super::Broker;
use crate::budget::Tier;
use crate::codec::{Filters, QoS, Reason, Result, RetainHandling, SubscriptionOptions, Version, Violation};
use crate::context::CHORE_STEPS;
use crate::ids::{GroupId, HAS_GROUPS, Owner, SessionId};
use crate::journal::Commit;
use crate::log::Escaped;
use crate::session::Session;
use crate::store::Record;
use crate::subscriptions::{SUBSCRIPTION_COST, Subscription, Subscriptions};
use crate::topic::{self, Filter};
use crate::{ConnectionId, acl, dead_letter};

fn record(session: u64, filter: &[u8], Subscription { options, identifier }: Subscription) -> Record<'_> {
    Record::Subscription { session, filter, options, identifier }
}

impl Broker {
    /// Returns the reason codes for the SUBACK.
    pub(super) fn subscribe(
        &mut self,
        link: ConnectionId,
        id: SessionId,
        identifier: u32,
        filters: Filters<'_>,
    ) -> Result<Vec<u8>> {
        let parameters = *self.connections[link].parameters();
        self.check_filter_count(filters.with_options().count())?;
        let (mut codes, mut has_refused) = (Vec::new(), false);
        for (text, mut options) in filters.with_options() {
            self.cx.turn.spend(CHORE_STEPS);
            let is_shared = text.starts_with(b"$share/");
            if is_shared && options.no_local {
                return Err(Violation::protocol("No Local on a shared subscription")); // [MQTT-3.8.3-4]
            }
            options.qos = options.qos.min(parameters.peer.max_qos);
            options.no_local |= parameters.is_private_bridge && !is_shared;
            options.retain_as_published |= parameters.is_private_bridge;
            let mounted = self.mounted(link, text);
            let filter = mounted.as_deref().and_then(Filter::parse).ok_or(Reason::FILTER_INVALID.into());
            let outcome = filter
                .and_then(|filter| self.try_subscribe(id, filter, Subscription { options, identifier }));
            let (client, text) = (Escaped(self.sessions[id].identity().client_id()), Escaped(text));
            match outcome {
                Ok(()) => {
                    codes.push(options.qos as u8);
                    log!(self.cx, Subscribe, "{client} {} {text}", options.qos as u8);
                }
                // MQTT 3.1 has no code for a refusal.
                Err(violation) if parameters.version == Version::V31 => return Err(violation),
                Err(violation) => {
                    self.cx.counters.subscriptions_refused += 1;
                    if !replace(&mut has_refused, true) {
                        log!(self.cx, Notice, "Client {client} cannot subscribe to '{text}': {violation}.");
                    }
                    let is_v5 = parameters.version == Version::V5;
                    codes.push(if is_v5 { violation.reason.0 } else { Reason::UNSPECIFIED.0 });
                }
            }
        }
        Ok(codes)
    }

    fn check_filter_count(&self, count: usize) -> Result {
        // If there are only a few too many, each of them is refused instead, which tells the client more.
        let is_plausible = count <= self.cx.config.limits.max_subscriptions.max(1000);
        is_plausible
            .then_some(())
            .ok_or(Violation::quota("more filters in one packet than max_subscriptions"))
    }

    /// A client's filter with its listener's mount point, which goes after any `$share/NAME/`.
    fn mounted(&self, link: ConnectionId, text: &[u8]) -> Option<Vec<u8>> {
        let (listener, filter) = (self.connections[link].listener(&self.cx.config)?, Filter::parse(text)?);
        let pattern = &[listener.mount_point.as_bytes(), filter.pattern].concat();
        Some(Filter { pattern, ..filter }.to_vec())
    }

    pub(super) fn subscription(&self, id: SessionId, filter: Filter<'_>) -> Option<Subscription> {
        match filter.share {
            None => self.subscriptions.get(filter.pattern, Owner::Session(id)),
            Some(_) => self.groups[self.groups.find(&self.cx, filter)?].subscription_of(id),
        }
    }

    fn try_subscribe(&mut self, id: SessionId, filter: Filter<'_>, subscription: Subscription) -> Result {
        let (session, limits, old) =
            (&self.sessions[id], &self.cx.config.limits, self.subscription(id, filter));
        let (is_failing, is_change) =
            (session.is_durable() && self.cx.journal.is_failing(), old != Some(subscription));
        let mut cost = filter.pattern.len() + if session.has_state() { 0 } else { Session::STATE_COST };
        if old.is_none() {
            cost += SUBSCRIPTION_COST
                + Subscriptions::cost(filter.pattern)
                + self.groups.joining_cost(&self.cx, filter);
        }
        let has_slots = || {
            self.subscriptions.has_slots_for(limits, filter.pattern)
                && self.groups.has_slot_for(&self.cx, filter)
        };
        if topic::levels(filter.pattern).count() > limits.max_topic_levels {
            return Err(Violation::new(Reason::FILTER_INVALID, "it is deeper than max_topic_levels"));
        } else if filter.share.is_some() && !HAS_GROUPS {
            return Err(Reason::SHARED_NOT_SUPPORTED.into());
        } else if filter.share == Some(acl::BRIDGES) {
            return Err(Violation::new(Reason::FILTER_INVALID, "that ShareName is reserved"));
        } else if old.is_none() && session.subscription_count() >= limits.max_subscriptions {
            return Err(Violation::quota("max_subscriptions is reached"));
        } else if !self.cx.budget.has_room(Tier::State, cost) || (old.is_none() && !has_slots()) {
            return Err(Violation::NO_MEMORY);
        } else if is_failing && is_change {
            return Err(Violation::quota("the store cannot be written"));
        }
        self.add_subscription(id, filter, subscription);
        let wants_retained = match subscription.options.retain_handling {
            RetainHandling::Always => true,
            RetainHandling::IfNew => old.is_none(),
            RetainHandling::Never => false,
        };
        let (session, mut commit) = (&mut self.sessions[id], Commit::NONE);
        if session.is_durable() && is_change {
            commit = self.cx.journal.put(record(session.number(), &filter.to_vec(), subscription));
        }
        if wants_retained && filter.share.is_none() {
            let Self { cx, retained, subscriptions, .. } = self;
            commit = commit.max(session.begin_replay(cx, retained, subscriptions, filter.pattern));
        }
        if !is_failing {
            session.depend_on(commit);
        }
        Ok(())
    }

    /// Without groups, a persistent session keeps the dead letters. No limit may refuse it, as they were acknowledged.
    pub(super) fn open_dead_letter_session(&mut self) {
        let id = self.sessions.find_or_add_offline(&mut self.cx, dead_letter::SESSION);
        let filter = Filter { share: None, pattern: b"$dead/#" };
        let options = SubscriptionOptions { qos: QoS::AtLeastOnce, ..Default::default() };
        let subscription = Subscription { options, identifier: 0 };
        if self.subscription(id, filter) != Some(subscription) {
            self.add_subscription(id, filter, subscription);
            if self.sessions[id].is_durable() {
                self.cx.journal.put(record(self.sessions[id].number(), filter.pattern, subscription));
            }
        }
    }

    /// Adds or replaces a subscription, in memory.
    pub(super) fn add_subscription(&mut self, id: SessionId, filter: Filter<'_>, subscription: Subscription) {
        if filter.share.is_none() {
            self.sessions[id].subscribe(&mut self.cx, &mut self.subscriptions, filter.pattern, subscription);
        } else if HAS_GROUPS {
            let group = self.groups.find_or_open(&mut self.cx, &mut self.subscriptions, filter);
            self.dispatcher(group).join(id, subscription);
        } else {
            log!(self.cx, Error, "This build has no groups, so '{}' gets nothing.", Escaped(filter.to_vec()));
        }
    }

    pub(super) fn unsubscribe(
        &mut self,
        link: ConnectionId,
        id: SessionId,
        filters: Filters<'_>,
    ) -> Result<Vec<u8>> {
        self.check_filter_count(filters.plain().count())?;
        let mut codes = Vec::new();
        for text in filters.plain() {
            let reason = match self.mounted(link, text).as_deref().and_then(Filter::parse) {
                None => Reason::FILTER_INVALID,
                Some(filter) if self.remove_subscription(id, filter) => Reason::SUCCESS,
                Some(_) => Reason::NO_SUBSCRIPTION_EXISTED,
            };
            codes.push(reason.0);
            let client = Escaped(self.sessions[id].identity().client_id());
            log!(self.cx, Unsubscribe, "{client} {}", Escaped(text));
        }
        Ok(codes)
    }

    /// Returns whether there was one.
    fn remove_subscription(&mut self, id: SessionId, filter: Filter<'_>) -> bool {
        self.cx.turn.spend(CHORE_STEPS);
        let Some(subscription) = self.subscription(id, filter) else { return false };
        let session = &mut self.sessions[id];
        if session.is_durable_client() {
            let commit = self.cx.journal.delete(record(session.number(), &filter.to_vec(), subscription));
            session.depend_on(commit);
        }
        if let Some(group) = self.groups.find(&self.cx, filter) {
            self.dispatcher(group).leave(id);
            self.end_group_if_unused(group);
        } else if let Some(node) = self.subscriptions.find(filter.pattern) {
            session.unsubscribe(&mut self.cx, &mut self.subscriptions, node);
        }
        true
    }

    pub(super) fn end_group_if_unused(&mut self, id: GroupId) {
        if self.groups.end_if_unused(&mut self.cx, &mut self.subscriptions, id) {
            self.dispatcher(id).ended();
        }
    }

    /// A session's filters as it would write them, but with their mount point.
    pub(super) fn filters_of(&self, id: SessionId) -> Vec<Vec<u8>> {
        let shared = self.sessions[id].groups().into_iter().map(|group| self.groups[group].filter().to_vec());
        self.sessions[id].filters().map(|node| self.subscriptions.text(node)).chain(shared).collect()
    }

    pub(super) fn unsubscribe_all_but(&mut self, id: SessionId, kept: &[(Vec<u8>, Subscription)]) {
        for text in self.filters_of(id).iter().filter(|text| kept.iter().all(|(kept, _)| kept != *text)) {
            Filter::parse(text).map(|filter| self.remove_subscription(id, filter));
        }
    }

    /// Every subscription, as its client identifier, its filter and its QoS.
    pub fn subscriptions(&self) -> impl Iterator<Item = (&[u8], Vec<u8>, QoS)> {
        self.sessions.iter().flat_map(move |(id, session)| {
            self.filters_of(id).into_iter().filter_map(move |text| {
                let qos = self.subscription(id, Filter::parse(&text)?)?.options.qos;
                Some((session.identity().client_id(), text, qos))
            })
        })
    }
}
