//! Shared subscriptions (MQTT 5 section 4.8.2). A group owns one queue, and its members pull from it.
//!
//! [`strategy`] chooses the member for a message, [`dispatch`] sends it, and [`members`] follows who is online. A message
//! that fails waits in [`retry`], and [`order`] and [`handover`] keep a sticky key in order.

mod dispatch;
mod handover;
mod members;
mod order;
mod report;
mod retry;
mod set_aside;
mod strategy;
mod table;

use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use core::fmt;
use core::time::Duration;

use foldhash::fast::FixedState;
use hashbrown::HashMap;

pub(crate) use self::dispatch::Dispatcher;
use self::handover::Handovers;
use self::order::HeldKeys;
pub(crate) use self::report::GroupReader;
use self::retry::Retries;
use self::set_aside::SetAside;
use self::strategy::Ring;
pub(crate) use self::table::Groups;
use crate::accounts::Amount;
use crate::budget::Audit;
use crate::collections::FewKeys;
use crate::config::{ShareSettings, WhenFull};
use crate::context::{Alarm, Context, Timer};
use crate::dead_letter::valid_text;
use crate::ids::{FilterId, GroupId, Owner, SessionId};
use crate::log::Escaped;
use crate::queue::{DeadLetterReason, Entry, Placement, Queue, QueueLevel, Settlement};
use crate::session::{Session, Sessions};
use crate::store::DeliveryOptions;
use crate::store::Record;
use crate::subscriptions::Subscription;
use crate::topic::Filter;
use crate::{DeadLetter, Instant};

/// The built-in group in which dead letters wait.
const DEAD_LETTERS: Filter<'static> = Filter { share: Some(b"dead"), pattern: b"$dead/#" };

/// A member's entries in the group's maps and the session's, whose nodes are half full.
const MEMBER_COST: usize = 160;

struct Member {
    subscription: Subscription,
    delivered: u64,
}

pub(crate) struct Group {
    id: GroupId,
    name: Box<[u8]>,
    pattern: Box<[u8]>,
    /// `None` once it has ended. It stays until its messages have become dead letters.
    node: Option<FilterId>,
    is_declared: bool,
    settings: ShareSettings,
    queue: Queue,
    set_aside: SetAside,
    /// Whether what was set aside must be offered again before anything else is sent.
    must_reconsider: bool,
    /// Doing that takes time if much is set aside. So for retries and new members it is not done again before this.
    rests_until: Instant,
    /// The position up to which the queue has been read before. What is before it is being read again.
    read_until: u64,
    alarm: Alarm,
    retries: Retries,
    held_keys: HeldKeys,

    members: HashMap<SessionId, Member, FixedState>,
    /// Sessions that have left, and may still have jobs in flight.
    former_members: FewKeys<SessionId>,
    online: BTreeSet<SessionId>,
    /// Members that have connected, and become online once the group has rested.
    newcomers: FewKeys<SessionId>,
    /// Online members that have not been found full. The others have this group among their stalled ones.
    ready: BTreeSet<SessionId>,
    /// Whose turn it was last.
    last: Option<SessionId>,
    ring: Ring,
    handovers: Handovers,

    delivered: u64,
    redeliveries: u64,
    failures_in_a_row: u32,
    slowest_job: Duration,
    dead_letters: u64,
}

impl Group {
    /// Its memory, with the first nodes of its maps.
    fn cost_of(filter: Filter<'_>) -> usize {
        size_of::<Self>() + 768 + 2 * (filter.pattern.len() + filter.share.map_or(0, <[u8]>::len))
    }

    pub fn filter(&self) -> Filter<'_> {
        Filter { share: Some(&self.name), pattern: &self.pattern }
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    pub fn queue_mut(&mut self) -> &mut Queue {
        &mut self.queue
    }

    pub fn when_full(&self) -> WhenFull {
        self.settings.queue_full
    }

    pub fn subscription_of(&self, member: SessionId) -> Option<Subscription> {
        self.members.get(&member).map(|member| member.subscription)
    }

    pub fn is_online(&self, member: SessionId) -> bool {
        self.online.contains(&member)
    }

    #[inline]
    fn has_ended(&self) -> bool {
        self.node.is_none()
    }

    fn is_sticky(&self) -> bool {
        self.settings.strategy.is_sticky()
    }

    /// Whether any of its messages is in flight or set aside.
    fn has_entries_out(&self) -> bool {
        self.queue.total() != self.queue.waiting()
    }

    /// Its jobs that are in flight, each with the session that has it.
    pub fn jobs_in_flight<'a>(
        &'a self,
        sessions: &'a Sessions,
    ) -> impl Iterator<Item = (&'a Session, &'a Entry)> {
        let sessions = self.workers().filter_map(|id| sessions.get(id));
        sessions.flat_map(|session| session.jobs_of(self.id).map(move |job| (session, job)))
    }

    /// The sessions that may have its jobs in flight.
    fn workers(&self) -> impl Iterator<Item = SessionId> {
        self.members.keys().copied().chain(self.former_members.keys()).take_while(|_| self.has_entries_out())
    }

    /// The entries that have left its queue, are in memory and are not in flight.
    pub fn set_aside(&self) -> impl Iterator<Item = &Entry> {
        self.set_aside.iter()
    }

    #[inline]
    pub fn holds_dead_letters(&self) -> bool {
        self.is_declared && self.filter() == DEAD_LETTERS
    }

    fn wake(&self, cx: &mut Context) {
        cx.work.wake(Owner::Group(self.id));
    }

    /// An undeclared group takes only what some member may read.
    #[inline]
    pub fn takes(&self, cx: &Context, sessions: &Sessions, topic: &[u8]) -> bool {
        self.is_declared
            || cx.config.acls.is_empty()
            || self.members.keys().any(|&member| sessions[member].identity().may_read(&cx.config, topic))
    }

    #[inline]
    pub fn level(&self, cx: &Context) -> QueueLevel {
        let (held, max_bytes) = (self.queue.total(), self.settings.max_queued_bytes);
        if self.holds_dead_letters() {
            QueueLevel::of_dead_letters(cx, held, max_bytes)
        } else {
            QueueLevel::of_group(cx, held, max_bytes)
        }
    }

    #[inline]
    pub fn placement(&self, cx: &Context, size: usize) -> Placement {
        self.queue.placement(cx, size, self.set_aside.bytes())
    }

    /// Whether a new message could go straight to a member, without passing through the queue.
    #[inline]
    pub fn is_keeping_up(&self) -> bool {
        (!self.is_sticky() && self.settings.queue_full != WhenFull::DropOldest)
            && (self.queue.is_drained() && !self.must_reconsider && !self.ready.is_empty())
            && !self.retries.is_full()
    }

    /// A QoS 2 job stays with a session that has gone offline, and so does its sticky key.
    pub fn job_went_offline(&mut self, cx: &mut Context) {
        if self.is_sticky() {
            self.reconsider_soon(cx);
        }
    }

    /// Notes that a session has one of its jobs in flight, whether it is a member or not.
    pub fn note_worker(&mut self, id: SessionId) {
        if !self.members.contains_key(&id) {
            self.former_members.insert(id);
        }
    }

    /// A member can now take messages that it could not take before.
    pub fn reconsider_soon(&mut self, cx: &mut Context) {
        self.must_reconsider = true;
        self.wake(cx);
    }

    /// Has what was set aside offered again at this time, or when the group has rested.
    fn reconsider_at(&mut self, cx: &mut Context, at: Instant) {
        cx.timers.set(&mut self.alarm, Timer::Group(self.id), at.max(self.rests_until));
    }

    #[inline]
    pub fn settle(&mut self, cx: &mut Context, entry: Entry, settlement: Settlement) {
        if let Settlement::DeadLetter(reason) = settlement {
            self.publish_dead_letter(cx, &entry, reason, None);
        }
        self.remove(cx, entry, settlement);
    }

    /// Settles an entry whose dead letter, if it needs one, has been made.
    #[inline]
    fn remove(&mut self, cx: &mut Context, entry: Entry, settlement: Settlement) {
        if self.retries.len() > 0 {
            self.end_retry(cx, entry.arrival().bits());
        }
        if !self.held_keys.is_empty() {
            self.release_key(cx, &entry);
        }
        self.queue.settle(cx, entry, settlement);
        if self.has_ended() { self.wake(cx) } else { self.handovers.wake_successors(cx) }
    }

    /// Makes a dead letter of a job that this worker had last.
    pub fn give_up(&mut self, cx: &mut Context, entry: Entry, reason: DeadLetterReason, worker: &Session) {
        self.publish_dead_letter(cx, &entry, reason, Some(valid_text(worker.identity().client_id())));
        self.remove(cx, entry, Settlement::DeadLetter(reason));
    }

    #[cold]
    fn publish_dead_letter(
        &mut self,
        cx: &mut Context,
        entry: &Entry,
        reason: DeadLetterReason,
        worker: Option<&str>,
    ) {
        let filter = Some(valid_text(&self.pattern)).filter(|filter| !filter.is_empty());
        let options = DeliveryOptions { subscription_id: 0, ..entry.options };
        let letter =
            DeadLetter { source: valid_text(&self.name), filter, worker, options, ..DeadLetter::default() };
        self.dead_letters += u64::from(reason.publish(cx, self, letter, entry.message.get()));
    }

    fn record(&self) -> Record<'_> {
        let Self { name, pattern: filter, queue, .. } = self;
        Record::Group { id: queue.id(), name, filter, ended: self.has_ended() }
    }

    pub fn audit(&self, audit: &mut Audit, mut in_flight: Amount) {
        audit.bytes += Self::cost_of(self.filter()) + self.members.len() * MEMBER_COST;
        audit.bytes +=
            self.ring.bytes() + self.handovers.bytes() + self.retries.bytes() + self.held_keys.bytes();
        self.set_aside.audit(audit);
        self.set_aside.iter().for_each(|entry| in_flight.add(Amount::of(&entry.message)));
        self.queue.audit(audit, in_flight);
        assert!(self.ready.is_subset(&self.online), "an offline member is ready");
        assert!(
            self.set_aside.members().all(|id| !self.ready.contains(&id)),
            "a message waits for a ready member"
        );
    }
}

impl fmt::Display for Group {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "group {}", Escaped(self.filter().to_vec()))
    }
}
