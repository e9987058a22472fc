//! Which lane a message joins, and which lane sends next.

use core::cmp::{Ordering, Reverse};

use super::{OWN, lane_of, settings};
use crate::Arrival;
use crate::bridge::parking::Key;
use crate::bridge::{Bridge, Forwarder};
use crate::config::BacklogPolicy;
use crate::ids::{LaneQueueId, Owner};
use crate::journal::Commit;
use crate::queue::{Entry, Queue, Settlement};
use crate::session::Session;
use crate::status::Loss;

/// One of the queues that a bridge sends from in order.
pub(in crate::bridge) struct QueueOfLane<'a> {
    pub owner: Owner,
    /// `None` if its lane is no longer configured.
    pub lane: Option<usize>,
    pub policy: BacklogPolicy,
    pub queue: &'a Queue,
}

impl Bridge {
    /// The queue that a new message on this topic joins.
    #[inline]
    pub fn queue_for(&self, topic: &[u8]) -> Owner {
        if !self.lanes.is_active() {
            return Owner::Session(self.session);
        }
        let lane = lane_of(self.config.lanes(), topic);
        let is_live = || {
            self.lanes
                .find(lane, BacklogPolicy::LiveFirst)
                .is_some_and(|live| self.is_up() || !live.queue.is_drained())
        };
        match settings(self.config.lanes(), lane).backlog {
            // Until the live queue has been moved to the backlog, messages line up behind it.
            BacklogPolicy::LiveFirst if !is_live() => self.queue_of(lane, BacklogPolicy::OldestFirst),
            policy => self.queue_of(lane, policy),
        }
    }

    /// The queue for an old message, in which it replaces no newer one and is not taken for a live one.
    pub(in crate::bridge) fn backlog_of(&self, topic: Option<&[u8]>) -> Owner {
        self.queue_of(self.lane_of(topic), BacklogPolicy::OldestFirst)
    }

    fn queue_of(&self, lane: usize, policy: BacklogPolicy) -> Owner {
        self.lanes.find(lane, policy).map_or(Owner::Session(self.session), |queue| queue.owner(self.session))
    }

    /// The lane whose settings apply to a queued message. That is its topic's, even if it is still in another's queue.
    pub(in crate::bridge) fn lane_of_entry(&self, owner: Owner, entry: &Entry) -> usize {
        match self.lane_of_queue(owner) {
            Some(lane) if self.lanes.changed_at.is_none() || matches!(owner, Owner::Parked(..)) => lane,
            _ => lane_of(self.config.lanes(), entry.message.topic()),
        }
    }

    pub fn may_reorder(&self) -> bool {
        self.lanes.may_reorder()
    }

    /// The lane that one of its queues belongs to. `None` if that lane is no longer configured.
    pub(in crate::bridge) fn lane_of_queue(&self, owner: Owner) -> Option<usize> {
        match owner {
            Owner::Lane(_, id) => self.lanes.get(id)?.lane,
            Owner::Parked(_, id) => Some(self.parking.get(id)?.lane()),
            Owner::Session(_) | Owner::Group(_) => Some(OWN),
        }
    }

    /// The session's queue and those of the lanes.
    pub(in crate::bridge) fn queues<'a>(
        &'a self,
        session: &'a Session,
    ) -> impl Iterator<Item = QueueOfLane<'a>> {
        let (owner, policy) = (Owner::Session(self.session), BacklogPolicy::OldestFirst);
        let others = self.lanes.queues().map(|it| QueueOfLane {
            owner: it.owner(self.session),
            lane: it.lane,
            policy: it.policy,
            queue: &it.queue,
        });
        [QueueOfLane { owner, lane: Some(OWN), policy, queue: session.queue() }].into_iter().chain(others)
    }

    pub fn keeps_latest_only(&self, owner: Owner) -> bool {
        matches!(owner, Owner::Lane(_, id) if self.lanes.get(id).is_some_and(|it| it.policy == BacklogPolicy::LatestOnly))
    }

    /// A queue's next entry. With `latest_only`, those of parked topics stay where newer messages can replace them.
    fn next_in<'a>(&self, policy: BacklogPolicy, queue: &'a Queue) -> Option<&'a Entry> {
        queue
            .head()
            .find(|entry| policy != BacklogPolicy::LatestOnly || self.parking.find(Key::of(entry)).is_none())
    }
}

impl Forwarder<'_> {
    /// The queue that sends next. If it keeps only the latest, this also gives the position of its entry.
    pub(in crate::bridge) fn choose_queue(&self) -> Option<(Owner, Option<u64>)> {
        self.best_lane().map(|(_, owner, position)| (owner, position))
    }

    /// Forgets the earlier layouts once no message is left from their time. One that is in flight counts, because a
    /// restart would put it back into its queue.
    fn finish_change(&mut self) {
        let Some(changed_at) = self.bridge.lanes.changed_at else { return };
        let mut in_flight =
            self.session.in_flight().iter().filter(|it| it.parked.is_none() && it.group.is_none());
        if matches!(self.oldest_queue(), Err(AllSent)) && in_flight.all(|it| it.entry.arrival() > changed_at)
        {
            self.bridge.lanes.forget_earlier_layouts(self.cx, self.session.number());
        }
    }

    /// The lane with the highest priority that can send now. Among equals, it is the one that has waited longest.
    fn best_lane(&self) -> Option<(i32, Owner, Option<u64>)> {
        let (bridge, lanes) = (&*self.bridge, &self.bridge.lanes);
        let candidates =
            bridge.queues(self.session).filter_map(|QueueOfLane { owner, policy, queue, .. }| {
                let entry = bridge.next_in(policy, queue)?;
                let lane = bridge.lane_of_entry(owner, entry);
                let (priority, last_turn) =
                    (settings(bridge.config.lanes(), lane).priority, lanes.state(lane).last_turn);
                let next = if lanes.changed_at.is_some()
                    && lanes.layouts.has_moved(entry.message.topic())
                    && let Ok(oldest) = self.oldest_queue()
                {
                    // Its topic may have older messages in any other queue, so the oldest of all goes in its turn.
                    (oldest?, None)
                } else {
                    let position = (policy == BacklogPolicy::LatestOnly).then_some(entry.position());
                    lanes.allows(lane, self.cx.now).then_some((owner, position))?
                };
                Some(((priority, Reverse(last_turn), policy == BacklogPolicy::LiveFirst), next))
            });
        let ((priority, ..), (owner, position)) = candidates.max_by_key(|(rank, _)| *rank)?;
        Some((priority, owner, position))
    }

    /// The queue with the oldest message from before the lanes changed. `None` if that cannot go yet, or is not known.
    fn oldest_queue(&self) -> Result<Option<Owner>, AllSent> {
        let mut oldest: Option<(Arrival, Owner, &Entry)> = None;
        for QueueOfLane { owner, queue, .. } in self.bridge.queues(self.session) {
            let Some(entry) = queue.front() else {
                if queue.has_tail() { return Ok(None) } else { continue }
            };
            // Older messages may be behind one that is out of order, so that goes first.
            let arrival = if entry.is_in_order() { entry.arrival() } else { Arrival::default() };
            if Some(arrival) <= oldest.map(|(oldest, ..)| oldest).or(self.bridge.lanes.changed_at) {
                oldest = Some((arrival, owner, entry))
            }
        }
        let (_, owner, entry) = oldest.ok_or(AllSent)?;
        Ok(self.bridge.lanes.allows(self.bridge.lane_of_entry(owner, entry), self.cx.now).then_some(owner))
    }

    /// How a lane's priority compares with that of the lane that would send next.
    pub(in crate::bridge) fn compare_with_next(&self, lane: usize) -> Ordering {
        let priority = settings(self.bridge.config.lanes(), lane).priority;
        self.best_lane().map_or(Ordering::Equal, |(best, ..)| priority.cmp(&best))
    }

    /// Whether jobs from local groups, which use the bridge's own lane, get the first of the window.
    pub fn groups_go_first(&self) -> bool {
        let has_both = self.bridge.lanes.is_active() && self.session.stalled_count() > 0;
        let order = if has_both { self.compare_with_next(OWN) } else { Ordering::Equal };
        order.is_gt() || (order.is_eq() && self.session.groups_go_first())
    }

    /// `latest_only`: adds a message in the place of the oldest that it replaces, so that a busy topic gets its turn.
    pub(in crate::bridge) fn replace_latest(
        &mut self,
        id: LaneQueueId,
        entry: Entry,
        published: Arrival,
    ) -> Commit {
        let (owner, it) = (Owner::Lane(self.bridge.session, id), self.bridge.lanes.get_mut(id));
        let replaced = it.index.replaced_by(self.cx, &it.queue, &entry, published);
        let (position, mut old, commit) =
            it.queue.insert_loose(self.cx, entry, replaced.iter().copied().min());
        it.index.insert(self.cx, &it.queue, position);
        for other in replaced {
            let queue = self.bridge.lanes.queue_mut(id);
            let old = if other == position { old.take() } else { queue.take(&mut self.cx.budget, other) };
            old.into_iter().for_each(|old| self.settle(owner, old, Settlement::Lost(Loss::Superseded)));
        }
        commit
    }

    /// `live_first`: moves what the last link has left in a live queue to the back of its lane's backlog.
    fn demote_live(&mut self) {
        let is_stale =
            |bridge: &Bridge, entry: &Entry| !bridge.is_up() || entry.arrival() <= bridge.lanes.live_after;
        while let Some((live, backlog)) = {
            self.bridge.lanes.queues().find_map(|it| {
                it.queue
                    .front()
                    .filter(|entry| it.policy == BacklogPolicy::LiveFirst && is_stale(self.bridge, entry))?;
                Some((
                    it.owner(self.bridge.session),
                    self.bridge.queue_of(it.lane?, BacklogPolicy::OldestFirst),
                ))
            })
        } {
            if self.cx.is_store_congested() {
                return self.cx.wait_for_memory(live);
            }
            let Some(entry) = self.bridge.queue_mut(self.session, live).pop(&mut self.cx.budget) else {
                return;
            };
            self.push(backlog, Entry::new(entry.message.clone(), entry.options), entry.arrival());
            self.moved(live, entry);
        }
    }

    /// Loads the lanes' queues, and frees what they no longer need.
    pub(in crate::bridge) fn maintain_lanes(&mut self) {
        self.finish_change();
        self.demote_live();
        for it in &mut self.bridge.lanes.queues {
            let (id, in_flight) = (Some(it.id), self.session.in_flight());
            let held =
                || in_flight.held().filter(|held| held.lane == id).map(|held| held.entry.message.len()).sum();
            it.queue.load(self.cx, it.owner(self.bridge.session), 0, held);
            it.index.prune(self.cx, &it.queue);
        }
        self.bridge.lanes.remove_unused(self.cx, self.session.number());
    }
}

/// No message waits that came before the lanes changed.
struct AllSent;
