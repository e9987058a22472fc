//! All groups: how they begin, and how they end.

use alloc::vec::Vec;

use hashbrown::HashTable;

use super::strategy::Ring;
use super::{DEAD_LETTERS, Group, MEMBER_COST};
use crate::accounts::Account;
use crate::codec::{Reason, Result, Violation};
use crate::collections::{Slab, table};
use crate::config::WhenFull;
use crate::connection::Connection;
use crate::context::{Context, Timer};
use crate::dead_letter::LOST;
use crate::ids::{GroupId, HAS_GROUPS, Owner};
use crate::log::Escaped;
use crate::queue::Queue;
use crate::session::Session;
use crate::status::Loss;
use crate::subscriptions::{Subscription, Subscriptions};
use crate::topic::{self, Filter};
use crate::{DeadLetter, Instant};

#[derive(Default)]
pub(crate) struct Groups {
    table: Slab<GroupId, Group>,
    /// The groups that have not ended, by `$share/NAME/FILTER`.
    by_filter: HashTable<GroupId>,
    dead_letters: Option<GroupId>,
}

table!(Groups, GroupId, Group);

fn hash(cx: &Context, filter: Filter<'_>) -> u64 {
    cx.hasher.hash(0, &filter.to_vec())
}

impl Groups {
    pub fn find(&self, cx: &Context, filter: Filter<'_>) -> Option<GroupId> {
        filter.share.filter(|_| HAS_GROUPS)?;
        self.by_filter.find(hash(cx, filter), |id| self[*id].filter() == filter).copied()
    }

    /// A group's ShareName and the number of its queue.
    pub fn name_and_number(&self, id: Option<GroupId>) -> Option<(&[u8], u64)> {
        id.map(|id| (&*self[id].name, self[id].queue.id()))
    }

    pub fn dead_letters(&self) -> GroupId {
        self.dead_letters.expect("every configuration has that group")
    }

    pub fn has_share_name(&self, name: &str) -> bool {
        self.iter().any(|(_, group)| *group.name == *name.as_bytes())
    }

    /// The group that gave a letter up. If the letter names no filter, there must be just one that it can be.
    pub fn source_of(&self, cx: &Context, letter: &DeadLetter<'_>) -> Option<GroupId> {
        let name = letter.source.as_bytes();
        if let Some(filter) = letter.filter {
            return self.find(cx, Filter { share: Some(name), pattern: filter.as_bytes() });
        }
        let could_be = |it: &Group| *it.name == *name && topic::matches(&it.pattern, letter.topic.as_bytes());
        let mut groups = self.by_filter.iter().copied().filter(|id| could_be(&self[*id]));
        groups.next().filter(|_| groups.next().is_none() && name != LOST)
    }

    /// Whether the table has this group, or can take it without outgrowing the largest allocation.
    pub fn has_slot_for(&self, cx: &Context, filter: Filter<'_>) -> bool {
        filter.share.is_none()
            || self.len() < cx.config.limits.longest_list::<Group>()
            || self.find(cx, filter).is_some()
    }

    /// The most memory that joining can take, beyond that of the filter.
    pub fn joining_cost(&self, cx: &Context, filter: Filter<'_>) -> usize {
        let Some(name) = filter.share.filter(|_| HAS_GROUPS) else { return 0 };
        let is_sticky = cx.config.sharing.settings(name).strategy.is_sticky();
        let group = if self.find(cx, filter).is_some() { 0 } else { Group::cost_of(filter) };
        MEMBER_COST + group + if is_sticky { Ring::MEMBER_COST } else { 0 }
    }

    /// Adds a group that counts as ended until it is [opened](Self::open).
    pub fn add(&mut self, cx: &mut Context, filter: Filter<'_>, number: u64, is_durable: bool) -> GroupId {
        let name = filter.share.unwrap_or_default();
        cx.budget.charge(Group::cost_of(filter));
        self.table.insert(|id| Group {
            id,
            name: name.into(),
            pattern: filter.pattern.into(),
            node: None,
            is_declared: false,
            settings: cx.config.sharing.settings(name),
            queue: Queue::new(number, is_durable, Account::GroupsAndBridges),
            set_aside: Default::default(),
            must_reconsider: false,
            rests_until: Instant::default(),
            read_until: 0,
            former_members: Default::default(),
            alarm: Default::default(),
            retries: Default::default(),
            held_keys: Default::default(),
            members: Default::default(),
            online: Default::default(),
            newcomers: Default::default(),

            ready: Default::default(),
            last: None,
            ring: Default::default(),
            handovers: Default::default(),
            delivered: 0,
            redeliveries: 0,
            failures_in_a_row: 0,
            slowest_job: Default::default(),
            dead_letters: 0,
        })
    }

    /// Subscribes a group to its filter.
    pub fn open(&mut self, cx: &mut Context, all: &mut Subscriptions, id: GroupId) {
        self[id].node =
            Some(all.insert(&mut cx.budget, &self[id].pattern, Owner::Group(id), Subscription::default()));
        let hash = |id: &GroupId| hash(cx, self.table[*id].filter());
        self.by_filter.insert_unique(hash(&id), id, hash);
    }

    pub fn find_or_open(&mut self, cx: &mut Context, all: &mut Subscriptions, filter: Filter<'_>) -> GroupId {
        self.find(cx, filter).unwrap_or_else(|| {
            let number = cx.next_number();
            let id = self.add(cx, filter, number, false);
            self.open(cx, all, id);
            id
        })
    }

    /// Opens the groups that the configuration declares, and gives every group its settings.
    pub fn configure(&mut self, cx: &mut Context, all: &mut Subscriptions) {
        let declared = cx.config.sharing.declared.iter();
        let declared =
            declared.map(|it| Filter { share: Some(it.name.as_bytes()), pattern: it.filter.as_bytes() });
        let declared: Vec<_> = declared.chain([DEAD_LETTERS]).map(Filter::to_vec).collect();
        let declared: Vec<_> =
            declared.iter().filter_map(|it| Some(self.find_or_open(cx, all, Filter::parse(it)?))).collect();
        for id in self.keys() {
            let group = &mut self.table[id];
            (group.is_declared, group.settings) =
                (declared.contains(&id), cx.config.sharing.settings(&group.name));
            if group.holds_dead_letters() {
                (group.settings.queue_full, self.dead_letters) = (WhenFull::DropOldest, Some(id));
                group.queue.move_to(cx, Account::DeadLetters);
            }
        }
    }

    /// Ends a group that is not declared and has no member. Returns whether it has ended now.
    pub fn end_if_unused(&mut self, cx: &mut Context, all: &mut Subscriptions, id: GroupId) -> bool {
        let group = &mut self.table[id];
        let Some(node) = group.node.take_if(|_| !group.is_declared && group.members.is_empty()) else {
            return false;
        };
        all.remove(&mut cx.budget, node, Owner::Group(id));
        if let Ok(entry) = self.by_filter.find_entry(hash(cx, group.filter()), |other| *other == id) {
            entry.remove();
        }
        if let left @ 1.. = group.queue.total().len {
            let filter = Escaped(group.filter().to_vec());
            log!(cx, Warning, "Group {filter} has ended; its {left} messages become dead letters.");
        }
        true
    }

    /// Removes a group that has ended, once it has no message left.
    pub fn remove_if_done(&mut self, cx: &mut Context, id: GroupId) {
        if self[id].has_ended()
            && self[id].queue.total().len == 0
            && let Some(mut group) = self.table.remove(id)
        {
            if group.queue.is_durable() {
                cx.journal.delete(group.record());
            }
            group.queue.clear(cx, Loss::SessionEnded);
            group.end_retries_but(cx, &[]);
            cx.timers.cancel(&mut group.alarm, Timer::Group(id));
            cx.budget
                .release(Group::cost_of(group.filter()) + group.handovers.bytes() + group.held_keys.bytes());
        }
    }

    /// Whether dead letters can take a message of this size without dropping their oldest.
    pub fn has_room_for_dead_letter(&self, cx: &Context, size: usize) -> bool {
        // What a dead letter's topic and reason add to a message, with some to spare.
        const ADDED: usize = 256;
        self.dead_letters.is_some_and(|id| {
            let mut level = self[id].level(cx);
            level.held.bytes += cx.work.unpublished_bytes() as u64;
            level.has_room_for(size + ADDED)
        })
    }

    /// `share_ack_timeout`: fails if a member is stuck while another could work, and otherwise says when to check again.
    pub fn check_ack_timeout(
        &self,
        cx: &mut Context,
        member: &Session,
        connection: &Connection,
    ) -> Result<Instant> {
        let is_full = member.owed_acks() > 0 || connection.outbox().has_output();
        let stalled = member
            .stalled()
            .filter(|id| is_full && self.get(*id).is_some_and(|it| it.is_online(member.id())));
        let (mut next, now) = (Instant::NEVER, cx.now);
        for group in member.in_flight().iter().filter_map(|it| it.group).chain(stalled).map(|id| &self[id]) {
            let Some(timeout) = group.settings.ack_timeout else { continue };
            let due = connection.awaiting_ack_since() + timeout;
            let has_others = || group.online.iter().any(|&other| other != member.id());
            if now >= due && has_others() && !connection.outbox().holds_back_requests() {
                group.note_eviction(cx, member);
                let detail = "it acknowledged nothing for share_ack_timeout";
                return Err(Violation::new(Reason::ADMINISTRATIVE_ACTION, detail));
            }
            next = next.min(if now < due { due } else { now.plus_secs(1u8) });
        }
        Ok(next)
    }
}
