//! Keeping retained messages, and sending them to new subscribers at their own pace.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::mem::take;
use core::time::Duration;

use super::access::origin_may_write;
use super::receiver::Skip;
use super::route::{self, Parcel};
use super::{Broker, Owner, SessionId};
use crate::budget::Tier;
use crate::filters::Terms;
use crate::journal::Promise;
use crate::message::Kept;
use crate::queue::{Gauge, Queue};
use crate::retained::{Found, Retained, step_past};
use crate::status::{Loss, Refusal};
use crate::store::{Label, Record};
use crate::timers::{Alarm, Timer};
use crate::topic::Filter;
use crate::{Arrival, Message};

/// Retained messages looked at in one go, before others get a turn.
const SLICE: usize = 4096;
const NEXT_SLICE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Retention {
    gauge: Gauge,
    /// Messages from this one on came while the store was failing, and are not in it yet.
    unstored_since: Option<Arrival>,
    sweep: Alarm,
    sweep_cursor: Vec<u8>,
}

/// A pass over the retained messages that match a filter.
pub(super) struct Walk {
    filter: Box<[u8]>,
    /// The least topic that has not been looked at.
    cursor: Vec<u8>,
    /// Later messages reach the subscriber live. A bridge learns this from its queue.
    pub until: Option<Arrival>,
    /// Which of a bridge's rules this is for.
    rule: usize,
}

impl Walk {
    pub fn cost(&self) -> usize {
        2 * self.filter.len() + 128
    }

    /// Whether nothing in the queue arrived before the walk began.
    pub fn is_next(&self, queue: &Queue) -> bool {
        match (self.until, queue.front()) {
            (Some(until), Some(entry)) => entry.message.get().arrival > until,
            (until, _) => until.is_some() && !queue.has_tail(),
        }
    }
}

/// The broker's own figures are made anew at every start.
fn is_worth_storing(message: &Message<'_>) -> bool {
    !(message.topic.starts_with(b"$SYS/") && message.origin.client_id.is_empty())
}

fn record(message: &Kept) -> Record<'_> {
    Record::Retained { topic: message.topic(), message: message.bytes() }
}

impl Broker {
    pub(super) fn retained_limit(&self) -> usize {
        self.cx.config.limits.max_retained_bytes.unwrap_or(self.cx.ledger.budget.limit() / 4)
    }

    fn has_room_to_retain(&mut self, message: &Message<'_>, size: usize) -> bool {
        let (cost, limit) = (Retained::cost(size), self.retained_limit());
        let fits = |growth: usize| {
            self.retained.bytes() + growth <= limit && self.cx.ledger.budget.has_room(Tier::Bulk, growth)
        };
        let growth = || {
            cost.saturating_sub(self.retained.get(message.topic).map_or(0, |old| Retained::cost(old.len())))
        };
        let has_room = message.payload.is_empty() || fits(cost) || growth() == 0 || fits(growth());
        if !has_room && self.retention.gauge.full() {
            log!(
                self.cx,
                Warning,
                "Retained messages are at their limit (max_retained_bytes {limit}, or memory_limit); more are refused."
            );
        }
        has_room
    }

    pub(super) fn admit_retained(&mut self, message: &Message<'_>, size: usize) -> Result<(), Refusal> {
        if self.cx.ledger.journal.is_failing() {
            return Err(Refusal::Store);
        }
        self.has_room_to_retain(message, size).then_some(()).ok_or(Refusal::RetainedFull)
    }

    pub(super) fn retain(&mut self, parcel: &mut Parcel<'_>, is_admitted: bool) -> Promise {
        let message = parcel.message;
        if !self.cx.config.retain_available && !message.topic.starts_with(b"$SYS/") {
            return Promise::NONE;
        } else if message.payload.is_empty() {
            // Waits even if nothing is retained, as an earlier removal may not be safe yet.
            return self.forget_retained(message.topic).max(self.cx.ledger.journal.latest()); // [MQTT-3.3.1-6]
        } else if !is_admitted && !self.has_room_to_retain(message, self.size_of(parcel)) {
            self.cx.lose(Loss::NotRetained, 1);
            return Promise::NONE;
        }
        let kept = self.keep(parcel);
        let (is_stored, journal) = (is_worth_storing(&kept.get()), &mut self.cx.ledger.journal);
        let mut promise = Promise::NONE;
        if is_stored && journal.is_failing() {
            self.retention.unstored_since.get_or_insert(message.arrival);
        } else if is_stored {
            promise = journal.put(record(&kept));
        }
        if let Some(old) = self.insert_retained(kept) {
            if !is_stored && is_worth_storing(&old.get()) {
                self.cx.ledger.journal.delete(record(&old));
            }
            self.cx.ledger.budget.discard(old);
        }
        let limit = self.retained_limit();
        if self.retention.gauge.check(self.retained.bytes() as u64, limit as u64).is_some() {
            log!(self.cx, Warning, "Retained messages are at 80% of max_retained_bytes ({limit}).");
        }
        promise
    }

    pub(super) fn insert_retained(&mut self, message: Kept) -> Option<Kept> {
        if message.get().expiry.is_some() {
            self.plan_sweep(self.cx.config.retain_expiry_interval);
        }
        self.retained.insert(&mut self.cx.ledger.budget, message)
    }

    fn forget_retained(&mut self, topic: &[u8]) -> Promise {
        let Some(old) = self.retained.remove(&mut self.cx.ledger.budget, topic) else { return Promise::NONE };
        let promise = self.cx.ledger.journal.delete(record(&old));
        self.cx.ledger.budget.discard(old);
        promise
    }

    pub(super) fn store_retained_backlog(&mut self) {
        let Some(since) = self.retention.unstored_since.take() else { return };
        for kept in self
            .retained
            .iter_from(&[])
            .filter(|kept| kept.get().arrival >= since && is_worth_storing(&kept.get()))
        {
            self.cx.ledger.journal.put(record(kept));
        }
    }

    fn plan_sweep(&mut self, delay: Duration) {
        self.cx.timers.set(
            &mut self.retention.sweep,
            Timer::RetainedSweep,
            self.cx.now + delay.max(NEXT_SLICE),
        );
    }

    pub(super) fn sweep_retained(&mut self) {
        self.retention.sweep = Alarm::default();
        let from = take(&mut self.retention.sweep_cursor);
        let (mut expired, mut will_expire) = (Vec::new(), !from.is_empty());
        for (count, kept) in self.retained.iter_from(&from).enumerate() {
            if count == SLICE {
                self.retention.sweep_cursor = kept.topic().into();
                break;
            } else if kept.has_expired(self.cx.now) {
                expired.push(kept.topic().to_vec());
            } else {
                will_expire |= kept.get().expiry.is_some();
            }
        }
        expired.iter().for_each(|topic| _ = self.forget_retained(topic));
        if !self.retention.sweep_cursor.is_empty() {
            self.plan_sweep(NEXT_SLICE);
        } else if will_expire {
            self.plan_sweep(self.cx.config.retain_expiry_interval);
        }
    }

    /// Starts a subscriber on its retained messages. Returns false if it is quick to see that there are none.
    pub(super) fn begin_walk(&mut self, id: SessionId, filter: &[u8]) -> bool {
        let mut cursor = Vec::new();
        let mut looks = (0..8).map(|_| self.retained.look(filter, &mut cursor));
        let is_empty = matches!(looks.find(|found| !matches!(found, Found::Miss)), Some(Found::End));
        if !is_empty {
            self.add_walk(id, filter, Some(self.cx.last_arrival), 0);
        }
        !is_empty
    }

    pub(super) fn add_walk(&mut self, id: SessionId, filter: &[u8], until: Option<Arrival>, rule: usize) {
        let walk = Walk { filter: filter.into(), cursor: Vec::new(), until, rule };
        let walks = &mut self.sessions[id].traffic(&mut self.cx).walks;
        self.cx.ledger.budget.charge(walk.cost());
        self.cx.ledger.budget.extend(walks).push_back(walk);
        self.wake(Owner::Session(id));
    }

    pub(super) fn drop_walks(&mut self, id: SessionId) {
        let (walks, budget) =
            (&mut self.sessions[id].traffic(&mut self.cx).walks, &mut self.cx.ledger.budget);
        budget.take(walks).iter().for_each(|walk| budget.release(walk.cost()));
    }

    /// Goes on with a session's first walk. Returns whether that is over.
    #[inline(never)]
    pub(super) fn walk(&mut self, id: SessionId, looks: &mut usize) -> bool {
        let Some(mut walk) = self.sessions[id].traffic(&mut self.cx).walks.pop_front() else { return true };
        let terms = self
            .filters
            .find(&walk.filter)
            .and_then(|node| self.filters.subscribers(node).get(Owner::Session(id)));
        let is_over = terms.is_none_or(|terms| self.send_retained(id, &mut walk, terms, looks));
        let session = &mut self.sessions[id];
        let walks = &mut session.traffic(&mut self.cx).walks;
        if !is_over {
            walks.push_front(walk);
            return false;
        }
        let is_last = walks.is_empty();
        self.cx.ledger.budget.release(walk.cost());
        if is_last {
            self.cx.ledger.budget.take(walks);
        }
        match (session.bridge, terms) {
            (Some(bridge), _) if is_last => self.bridge_sent_retained(bridge),
            (None, Some(terms)) => {
                _ = self.store_subscription(id, Filter { share: None, pattern: &walk.filter }, terms, false)
            }
            _ => {}
        }
        true
    }

    fn send_retained(&mut self, id: SessionId, walk: &mut Walk, terms: Terms, looks: &mut usize) -> bool {
        let owner = Owner::Session(id);
        while *looks < SLICE {
            *looks += 1;
            let kept = match self.retained.look(&walk.filter, &mut walk.cursor) {
                Found::Match(kept) => kept.clone(),
                Found::Miss => continue,
                Found::End => return true,
            };
            if let Some(label) = self.retained_label(id, walk, terms, &kept.get()) {
                let Some(mut receiver) = receiver!(self, id).filter(|receiver| receiver.has_room(label.qos))
                else {
                    return false;
                };
                let entry = receiver.session.traffic(receiver.cx).queue.adopt(
                    &mut receiver.cx.ledger,
                    kept.clone(),
                    label,
                );
                match receiver.launch(entry, label, None) {
                    Ok(None) => {}
                    Ok(Some(entry)) | Err((entry, Skip::Denied)) => self.settle(owner, entry),
                    Err((entry, Skip::TooLarge)) => self.lose(owner, entry, Loss::TooLarge),
                    Err((entry, Skip::NoMemory)) => {
                        self.settle(owner, entry);
                        self.wait_for_memory(owner);
                        return false;
                    }
                }
            }
            step_past(&mut walk.cursor, kept.topic());
        }
        self.postpone(owner, NEXT_SLICE);
        false
    }

    /// How a walk sends a message, if it does.
    fn retained_label(
        &self,
        id: SessionId,
        walk: &Walk,
        terms: Terms,
        message: &Message<'_>,
    ) -> Option<Label> {
        let config = &self.cx.config;
        if Some(message.arrival) > walk.until
            || message.has_expired(self.cx.now)
            || (config.check_retain_source && !origin_may_write(config, message.origin, message.topic))
        {
            return None;
        }
        let terms = match self.sessions[id].bridge {
            Some(bridge) => self.bridges[bridge].retained_terms(message.topic, walk.rule)?,
            None => terms,
        };
        Some(Label { retain: true, ..route::label(config, terms, message.qos, true) }) // [MQTT-3.3.1-9]
    }
}
