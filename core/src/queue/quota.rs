//! How much each kind of queue may hold.
//!
//! A queue has a limit of its own, and a share of what all queues have left, so that one that is stuck never takes
//! the room that the others need.

use core::fmt::Display;

use crate::accounts::{Account, Amount};
use crate::budget::{MESSAGE_OVERHEAD, Tier};
use crate::context::Context;
use crate::status::Backlog;
use crate::{Arrival, Instant};

/// The memory that a queued message takes beyond its own bytes: its entry, in a list that has room to grow.
pub(crate) const ENTRY_COST: usize = MESSAGE_OVERHEAD + 2 * (size_of::<super::Entry>() + 32);

/// What a queue holds, and the bytes that it may hold at the moment.
#[derive(Clone, Copy)]
pub(crate) struct QueueLevel {
    pub held: Amount,
    pub limit: u64,
}

/// Seven eighths of what the other queues have left of `capacity`. `used` includes the queue's own `held`.
#[inline]
fn share(held: u64, capacity: u64, used: u64) -> u64 {
    held.saturating_add(capacity).saturating_sub(used) / 8 * 7
}

/// The bytes that a queue may always hold, so that one that keeps up is not blocked by those that do not.
#[inline]
fn least(cx: &Context) -> u64 {
    cx.budget.allowance() as u64
}

#[inline]
fn share_of_memory(cx: &Context, held: u64) -> u64 {
    let of = |tier| share(held, cx.budget.ceiling(tier) as u64, (cx.budget.used() + ENTRY_COST) as u64);
    of(Tier::Bulk).max(least(cx).min(of(Tier::Traffic)))
}

/// The share of the store, or of memory if there is no store, for a queue that has no limit of its own.
#[inline]
fn default_limit(cx: &Context, held: u64) -> u64 {
    let Some(capacity) = cx.journal.capacity() else {
        return share_of_memory(cx, held).min(cx.config.limits.max_memory_queue_bytes);
    };
    let clients = cx.accounts.client_bytes_stored().min(capacity / 2);
    share(held, capacity, cx.accounts.bytes(Account::GroupsAndBridges) + clients).max(least(cx))
}

impl QueueLevel {
    /// Without a store a queue's entries are all in one list, so it is also full once that is as long as a list may be.
    #[inline]
    fn new(cx: &Context, held: Amount, limit: u64) -> Self {
        if !cx.config.limits.bounds_allocations || cx.journal.has_store() {
            return Self { held, limit };
        }
        let most = cx.config.limits.longest_list::<super::Entry>().max(1) as u64;
        Self { held, limit: if held.len < most { limit } else { limit.min(held.bytes / held.len * most) } }
    }

    /// Clients have half of the store, whatever groups and bridges hold. Offline clients give way when that is used
    /// up, so they do not count against those that are online.
    #[inline]
    pub fn of_client(cx: &Context, held: Amount, is_online: bool) -> Self {
        let available = match cx.journal.capacity() {
            None => default_limit(cx, held.bytes),
            Some(_) if !is_online => u64::MAX,
            Some(capacity) => {
                let stored = cx.accounts.client_bytes_stored().max(held.bytes);
                share(held.bytes, capacity / 2, cx.accounts.bytes(Account::OnlineClients).min(stored))
                    .max(least(cx))
            }
        };
        Self::new(cx, held, cx.config.limits.max_session_bytes.min(available))
    }

    #[inline]
    pub fn of_group(cx: &Context, held: Amount, max_bytes: u64) -> Self {
        Self::new(cx, held, max_bytes.min(default_limit(cx, held.bytes)))
    }

    /// Dead letters have room of their own, so that making one frees room in the queue that it leaves.
    pub fn of_dead_letters(cx: &Context, held: Amount, max_bytes: u64) -> Self {
        let in_memory = cx.config.limits.max_memory_queue_bytes.min(cx.budget.limit() as u64 / 16);
        Self::new(cx, held, max_bytes.min(cx.journal.capacity().map_or(in_memory, |capacity| capacity / 4)))
    }

    #[inline]
    pub fn of_bridge(cx: &Context, held: Amount, max_bytes: Option<u64>) -> Self {
        let limit = match max_bytes {
            Some(bytes) if cx.journal.has_store() => bytes,
            Some(bytes) => bytes.min(share_of_memory(cx, held.bytes)),
            None => default_limit(cx, held.bytes),
        };
        Self::new(cx, held, limit)
    }

    /// The level of a lane that holds this much of a bridge's. If there are other lanes, it leaves them room.
    pub fn of_lane(self, held: Amount, max_bytes: Option<u64>, has_others: bool) -> Self {
        let left = if has_others {
            share(held.bytes, self.limit, self.held.bytes)
        } else {
            held.bytes.saturating_add(self.limit).saturating_sub(self.held.bytes)
        };
        Self { held, limit: left.min(max_bytes.unwrap_or(u64::MAX)) }
    }

    /// The same level, if `in_memory` bytes of what is held, and all that is added, cannot be left to the store. Half of
    /// its share of memory is for the messages, and half for keeping track of them.
    pub fn partly_in_memory(self, cx: &Context, in_memory: u64) -> Self {
        let limit = self.held.bytes - in_memory + share_of_memory(cx, 2 * in_memory) / 2;
        Self { limit: self.limit.min(limit), ..self }
    }

    /// An empty queue takes a message of any size.
    #[inline]
    pub fn has_room_for(self, size: usize) -> bool {
        self.held.bytes + size as u64 <= self.limit || self.held.bytes == 0
    }

    /// Whether a queue that drops its oldest messages has to. It always keeps the newest.
    pub fn is_over_limit(self) -> bool {
        self.held.len > 1 && self.held.bytes > self.limit
    }

    #[cold]
    pub fn warn(self, cx: &mut Context, owner: &dyn Display, state: &str) {
        log!(cx, Warning, "The queue of {owner} is {state} (limit {} bytes).", self.limit);
    }

    pub fn backlog(self, now: Instant, oldest: Option<Arrival>) -> Backlog {
        let oldest = oldest.map(|arrival| now.since(arrival.time()));
        Backlog { messages: self.held.len, bytes: self.held.bytes, limit: self.limit, oldest }
    }
}

/// Whether memory has room for one more queued message, and for its copy on the way to the store.
#[inline]
pub(crate) fn has_memory_to_queue(cx: &Context, size: usize) -> bool {
    let journal = if cx.journal.has_store() { size + cx.journal.unflushed_bytes() } else { 0 };
    cx.budget.has_room(Tier::Traffic, size + ENTRY_COST + journal)
}
