//! Brings the far side's retained messages up to date.

use core::mem::{replace, take};

use crate::broker::walk::Walk;
use crate::broker::{BridgeId, Broker};
use crate::config::Way;

impl Broker {
    pub(super) fn owe_retained(&mut self, id: BridgeId, owes_retained: bool) {
        if replace(&mut self.bridges[id].owes_retained, owes_retained) != owes_retained {
            self.store_bridge(id);
        }
    }

    /// A far side with no session may have lost everything. Even so, walks that were cut short go on from
    /// where they were: starting over on each link, they would never end on links that keep breaking.
    pub(super) fn offer_retained(&mut self, id: BridgeId, has_session: bool) {
        if !has_session {
            self.bridges[id].must_walk_again = true;
            self.owe_retained(id, true);
        }
        let bridge = &self.bridges[id];
        if bridge.owes_retained && self.sessions[bridge.session].traffic(&mut self.cx).walks.is_empty() {
            self.begin_bridge_walks(id);
        }
    }

    /// They take their turn behind the backlog, which they could otherwise hold up on every link.
    fn begin_bridge_walks(&mut self, id: BridgeId) {
        let (bridge, behind) = (&mut self.bridges[id], self.cx.last_arrival);
        let (session, rules) = (bridge.session, bridge.config.rules.clone());
        bridge.must_walk_again = false;
        // The queue has nothing of what only a new rule carries, and a repeat is better than a gap.
        let until = take(&mut bridge.has_new_rules).then_some(behind);
        for (index, rule) in
            rules.iter().enumerate().filter(|(_, rule)| rule.covers(Way::Out) && !rule.joins_local_group())
        {
            let filter = rule.local_filter().as_bytes().into();
            self.add_walk(session, Walk { filter, until, behind, rule: index, ..Walk::default() });
        }
    }

    /// The retained set leaves out what is still in the queue, which is all that came since the oldest
    /// message there. That is known once the head is in memory.
    pub(super) fn bound_bridge_walks(&mut self, id: BridgeId) {
        let traffic = self.sessions[self.bridges[id].session].traffic(&mut self.cx);
        if traffic.walks.front().is_none_or(|walk| walk.until.is_some())
            || (traffic.queue.front().is_none() && traffic.queue.has_tail())
        {
            return;
        }
        let until = traffic.oldest_queued().map_or(self.cx.last_arrival, |oldest| oldest.before());
        traffic.walks.iter_mut().for_each(|walk| walk.until = Some(until));
    }

    pub(in crate::broker) fn bridge_sent_retained(&mut self, id: BridgeId) {
        if self.bridges[id].must_walk_again {
            self.begin_bridge_walks(id)
        } else {
            self.owe_retained(id, false)
        }
    }

    /// Whether the value retained here for a topic is still on its way out, and so will replace the far
    /// side's. If that one were retained here meanwhile, the two sides would end up swapping values.
    pub(in crate::broker) fn is_sending_retained(&self, id: BridgeId, topic: &[u8]) -> bool {
        let (bridge, session) = (&self.bridges[id], &self.sessions[self.bridges[id].session]);
        let Some(local) = self.retained.get(topic).map(|kept| kept.get()) else { return false };
        *local.origin.client_id != *session.identity.client_id
            && bridge.far_topics(topic).next().is_some()
            && session.traffic.as_deref().is_some_and(|traffic| {
                traffic.oldest_queued().is_some_and(|oldest| oldest <= local.arrival)
                    || traffic.flights.defers(local.arrival)
            })
    }
}
