//! A session's outgoing messages that hold a packet identifier.

use alloc::collections::{BinaryHeap, VecDeque};
use alloc::vec::Vec;

use crate::Instant;
use crate::accounts::Amount;
use crate::budget::{Audit, Budget, footprint};
use crate::codec::QoS;
use crate::collections::prefetch_after;
use crate::connection::PeerLimits;
use crate::context::Context;
use crate::ids::{GroupId, LaneQueueId, Owner, ParkedId, SessionId};
use crate::queue::Entry;
use crate::status::Loss;
use crate::store::{DeliveryOptions, Record};

/// A message in flight.
pub(crate) struct Delivery {
    pub entry: Entry,
    /// The entry's options, as they apply to this receiver.
    pub options: DeliveryOptions,
    /// The group, parked topic or lane whose queue counts the entry. All are `None` for the session's own queue.
    pub group: Option<GroupId>,
    pub parked: Option<ParkedId>,
    pub lane: Option<LaneQueueId>,
    pub sent_at: Instant,
    pub packet_id: u16,
    /// Whether the store has it as a record of its own.
    pub is_stored: bool,
    /// Whether the receiver may have it already.
    pub dup: bool,
    /// Whether the receiver may have had it before it was last sent.
    pub is_repeat: bool,
    /// Whether a bridge has stopped expecting an answer to it on this connection.
    pub is_overdue: bool,
}

impl Delivery {
    /// A delivery from the session's own queue that has just been sent for the first time.
    #[inline]
    pub fn new(entry: Entry, options: DeliveryOptions, packet_id: u16, sent_at: Instant) -> Self {
        let (group, parked, lane) = (None, None, None);
        let (is_stored, dup, is_repeat, is_overdue) = (false, true, false, false);
        Self {
            entry,
            options,
            group,
            parked,
            lane,
            sent_at,
            packet_id,
            is_stored,
            dup,
            is_repeat,
            is_overdue,
        }
    }

    /// The state in which it waits for a bridge's next attempt.
    pub fn held_state(&self) -> DeliveryState {
        if self.is_overdue { DeliveryState::Unanswered } else { DeliveryState::Held }
    }

    #[inline]
    pub fn is_from_session(&self) -> bool {
        self.group.is_none() && self.parked.is_none() && self.lane.is_none()
    }

    /// What it adds to [`InFlight::sent_bytes`], which only lanes need.
    #[inline]
    fn sent_bytes(&self, state: DeliveryState) -> u64 {
        if cfg!(feature = "lanes") && state == DeliveryState::Sent {
            self.entry.message.len() as u64
        } else {
            0
        }
    }

    /// The owner of the queue that counts it.
    #[inline]
    pub fn owner(&self, session: SessionId) -> Owner {
        match (self.group, self.parked) {
            (Some(group), _) => Owner::Group(group),
            (None, Some(parked)) => Owner::Parked(session, parked),
            (None, None) => self.lane.map_or(Owner::Session(session), |lane| Owner::Lane(session, lane)),
        }
    }

    /// Whether the receiver may be holding its packet identifier until a PUBREL.
    #[inline]
    pub fn needs_pubrel(&self) -> bool {
        self.options.qos == QoS::ExactlyOnce && self.dup
    }

    /// Stores it as a record of its own. `group` has the ShareName and the queue's number of its group, if it has one.
    pub fn store(&self, cx: &mut Context, session: u64, group: Option<(&[u8], u64)>) {
        let (packet_id, options, order) = (self.packet_id, self.options, cx.next_arrival().bits());
        let (share, message) = (group.unwrap_or_default().0, Some(self.entry.message.bytes()));
        let place =
            group.filter(|_| self.entry.is_in_order()).map(|(_, queue)| (queue, self.entry.position()));
        cx.journal.put(Record::InFlight { session, packet_id, order, options, share, place, message });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeliveryState {
    /// It was sent on this connection, and awaits PUBACK or PUBREC.
    Sent,
    /// It is to be sent again before anything new.
    Due,
    /// It waits for a bridge's next attempt.
    Held,
    /// It waits for a bridge's next attempt, after going unanswered on this connection. An answer may still come.
    Unanswered,
}

impl DeliveryState {
    /// The states, ordered so that the deliveries from a session's own queue come oldest first.
    const ALL: [Self; 4] = [Self::Held, Self::Unanswered, Self::Sent, Self::Due];
}

pub(crate) struct InFlight {
    by_state: [VecDeque<Delivery>; DeliveryState::ALL.len()],
    /// Messages to a session that ends with its connection. They can never be sent again, so only their identifiers
    /// are kept until their PUBACK or PUBREC.
    id_only: VecDeque<(u16, QoS)>,
    /// The identifiers that await PUBCOMP.
    released: VecDeque<u16>,
    amount: Amount,
    /// The size of those that have been sent and are awaited.
    sent_bytes: u64,
    /// How many deliveries are overdue, in whichever state.
    overdue: usize,
    /// The packet identifier of a bridge's state message. That counts in the window, and is not resent on a later link.
    bridge_state: Option<u16>,
    /// The identifier of a state message that has gone unanswered. The message is repeated under it.
    overdue_bridge_state: Option<u16>,
    /// Whether the due deliveries are repeats on the same connection, as `retry_interval` makes them.
    is_retrying: bool,
    last_id: u16,
    /// How many identifiers after `last_id` are known to be free.
    free_run: u16,
}

impl InFlight {
    pub(super) const fn new() -> Self {
        Self {
            by_state: [const { VecDeque::new() }; _],
            id_only: VecDeque::new(),
            released: VecDeque::new(),
            amount: Amount::ZERO,
            sent_bytes: 0,
            overdue: 0,
            bridge_state: None,
            overdue_bridge_state: None,
            is_retrying: false,
            last_id: 0,
            free_run: 0,
        }
    }

    /// How many packets count against the receiver's Receive Maximum [MQTT-4.9.0-2].
    #[inline]
    pub fn in_window(&self) -> usize {
        self.sent().len() + self.id_only.len() + self.released.len() + usize::from(self.awaits_bridge_state())
    }

    /// How many packet identifiers messages hold.
    pub fn len(&self) -> usize {
        self.amount.len as usize + self.id_only.len() + self.released.len()
    }

    #[inline]
    pub fn is_all_sent(&self) -> bool {
        self.with_state(DeliveryState::Due).is_empty()
    }

    pub fn amount(&self) -> Amount {
        self.amount
    }

    #[inline]
    pub fn with_state(&self, state: DeliveryState) -> &VecDeque<Delivery> {
        &self.by_state[state as usize]
    }

    #[inline]
    pub fn sent(&self) -> &VecDeque<Delivery> {
        self.with_state(DeliveryState::Sent)
    }

    #[inline]
    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    #[inline]
    pub fn oldest_sent(&self) -> Option<&Delivery> {
        self.sent().front()
    }

    /// Messages that a bridge has sent on this connection, and no longer expects an answer to.
    #[inline]
    pub fn unanswered_len(&self) -> usize {
        self.overdue + usize::from(self.overdue_bridge_state.is_some())
    }

    /// Chooses the packet identifier for a bridge's state message, and says whether it repeats an unanswered one, which
    /// has kept its place in the window [MQTT-3.3.4-7]. The identifier is 0 if the message has to go at QoS 0.
    pub fn begin_bridge_state(&mut self, peer: &PeerLimits, may_repeat: bool) -> (u16, bool) {
        let (in_window, window) = (self.in_window(), usize::from(peer.window));
        let repeated = self.overdue_bridge_state.take_if(|_| may_repeat && in_window < window);
        let has_room = in_window + self.unanswered_len() < window && self.bridge_state.is_none();
        let packet_id =
            repeated.or_else(|| (has_room && peer.max_qos > QoS::AtMostOnce).then(|| self.use_id()));
        self.bridge_state = self.bridge_state.or(packet_id);
        (packet_id.unwrap_or(0), repeated.is_some())
    }

    pub fn awaits_bridge_state(&self) -> bool {
        self.bridge_state.is_some()
    }

    pub fn has_overdue_bridge_state(&self) -> bool {
        self.overdue_bridge_state.is_some()
    }

    /// Stops expecting an answer to the state message. Returns whether there was one.
    pub fn give_up_on_bridge_state(&mut self) -> bool {
        self.bridge_state.take().inspect(|id| self.overdue_bridge_state = Some(*id)).is_some()
    }

    /// Returns whether this was the identifier of a bridge's state message.
    pub(super) fn take_bridge_state(&mut self, packet_id: u16) -> bool {
        [&mut self.bridge_state, &mut self.overdue_bridge_state]
            .into_iter()
            .any(|state| state.take_if(|state| *state == packet_id).is_some())
    }

    /// The deliveries that wait for a bridge's next attempt.
    pub fn held(&self) -> impl Iterator<Item = &Delivery> {
        self.with_state(DeliveryState::Held).iter().chain(self.with_state(DeliveryState::Unanswered))
    }

    #[inline]
    pub fn held_len(&self) -> usize {
        self.with_state(DeliveryState::Held).len() + self.with_state(DeliveryState::Unanswered).len()
    }

    /// Puts the held deliveries that belong to no parked topic first in line to be sent again.
    pub fn make_held_due(&mut self, budget: &mut Budget) {
        for state in [DeliveryState::Unanswered, DeliveryState::Held] {
            for delivery in self.take_with_state(budget, state).into_iter().rev() {
                let state = if delivery.parked.is_some() { state } else { DeliveryState::Due };
                self.push_front(budget, state, delivery);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Delivery> {
        self.by_state.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Delivery> {
        self.by_state.iter_mut().flatten()
    }

    #[inline]
    fn count_in(&mut self, state: DeliveryState, delivery: &Delivery) {
        self.sent_bytes += delivery.sent_bytes(state);
        self.amount.add(Amount::of(&delivery.entry.message));
        self.overdue += usize::from(delivery.is_overdue);
    }

    #[inline]
    fn count_out(&mut self, state: DeliveryState, delivery: &Delivery) {
        self.sent_bytes -= delivery.sent_bytes(state);
        self.amount.sub(Amount::of(&delivery.entry.message));
        self.overdue -= usize::from(delivery.is_overdue);
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn push(&mut self, budget: &mut Budget, state: DeliveryState, delivery: Delivery) {
        self.count_in(state, &delivery);
        let last = budget.extend(&mut self.by_state[state as usize]).push_back_mut(delivery);
        prefetch_after(core::slice::from_ref(last).as_ptr_range().end);
    }

    pub fn push_front(&mut self, budget: &mut Budget, state: DeliveryState, delivery: Delivery) {
        self.count_in(state, &delivery);
        budget.extend(&mut self.by_state[state as usize]).push_front(delivery);
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn pop(&mut self, budget: &mut Budget, state: DeliveryState) -> Option<Delivery> {
        let delivery = self.by_state[state as usize].pop_front()?;
        self.count_out(state, &delivery);
        budget.trim(&mut self.by_state[state as usize]);
        Some(delivery)
    }

    /// Takes the delivery that an acknowledgement names, which is nearly always the oldest.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn take(&mut self, budget: &mut Budget, packet_id: u16) -> Option<Delivery> {
        if self.oldest_sent().is_some_and(|oldest| oldest.packet_id == packet_id) {
            return self.pop(budget, DeliveryState::Sent);
        }
        let (state, delivery) = DeliveryState::ALL.into_iter().rev().find_map(|state| {
            let at = self.with_state(state).iter().position(|delivery| delivery.packet_id == packet_id)?;
            Some((state, self.by_state[state as usize].remove(at)?))
        })?;
        self.count_out(state, &delivery);
        Some(delivery)
    }

    #[inline]
    pub(super) fn push_id_only(&mut self, budget: &mut Budget, packet_id: u16, qos: QoS) {
        budget.extend(&mut self.id_only).push_back((packet_id, qos));
    }

    /// Takes a delivery of which only the identifier is kept, and returns its QoS.
    #[inline]
    pub(super) fn take_id_only(&mut self, packet_id: u16) -> Option<QoS> {
        let is_it = |(id, _): &(u16, QoS)| *id == packet_id;
        let oldest = self.id_only.pop_front_if(|first| is_it(first));
        oldest.or_else(|| self.id_only.remove(self.id_only.iter().position(is_it)?)).map(|(_, qos)| qos)
    }

    /// Takes every delivery, oldest first, and counts those of which only the identifier was kept as lost.
    pub fn take_all(&mut self, cx: &mut Context, cause: Loss) -> impl Iterator<Item = Delivery> + use<> {
        let id_only = cx.budget.take(&mut self.id_only);
        cx.lose(cause, id_only.len() as u64);
        DeliveryState::ALL.map(|state| self.take_with_state(&mut cx.budget, state)).into_iter().flatten()
    }

    /// Takes those that `is_wanted` picks of the deliveries that wait to be sent again.
    pub fn take_unsent_if(
        &mut self,
        budget: &mut Budget,
        is_wanted: impl Fn(&Delivery) -> bool,
    ) -> Vec<Delivery> {
        let mut taken = Vec::new();
        for state in [DeliveryState::Held, DeliveryState::Due] {
            for delivery in self.take_with_state(budget, state) {
                if is_wanted(&delivery) { taken.push(delivery) } else { self.push(budget, state, delivery) }
            }
        }
        taken
    }

    /// Marks all deliveries to be resent on the next connection. Returns those that go back to their groups instead.
    pub(super) fn connection_ended(&mut self, budget: &mut Budget) -> Vec<(GroupId, Entry)> {
        (self.bridge_state, self.overdue_bridge_state, self.is_retrying) = (None, None, false);
        let mut returned = Vec::new();
        for delivery in
            DeliveryState::ALL.map(|state| self.take_with_state(budget, state)).into_iter().flatten()
        {
            let state = if delivery.parked.is_some() { DeliveryState::Held } else { DeliveryState::Due };
            match delivery.group {
                // A QoS 2 delivery stays with its member [MQTT-4.8.2-4].
                Some(group) if delivery.options.qos < QoS::ExactlyOnce && !delivery.is_stored => {
                    returned.push((group, delivery.entry))
                }
                _ => self.push(budget, state, Delivery { is_overdue: false, ..delivery }),
            }
        }
        returned
    }

    /// Makes all that was sent on this connection due again.
    pub(super) fn retry_sent(&mut self, budget: &mut Budget) {
        for delivery in self.take_with_state(budget, DeliveryState::Sent).into_iter().rev() {
            self.push_front(budget, DeliveryState::Due, delivery);
            self.is_retrying = true;
        }
    }

    /// Returns whether the acknowledgement clock should restart: nothing else is in flight, and this is not a retry on
    /// the same connection.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn push_sent(&mut self, budget: &mut Budget, delivery: Delivery, is_new: bool) -> bool {
        self.is_retrying &= !is_new;
        let is_first = self.in_window() == 0 && !self.is_retrying;
        self.push(budget, DeliveryState::Sent, delivery);
        is_first
    }

    fn take_with_state(&mut self, budget: &mut Budget, state: DeliveryState) -> VecDeque<Delivery> {
        let in_flight = budget.take(&mut self.by_state[state as usize]);
        in_flight.iter().for_each(|delivery| self.count_out(state, delivery));
        in_flight
    }

    pub fn released(&self) -> &VecDeque<u16> {
        &self.released
    }

    #[inline]
    pub fn release(&mut self, budget: &mut Budget, packet_id: u16) {
        budget.extend(&mut self.released).push_back(packet_id);
    }

    #[inline]
    pub(super) fn complete(&mut self, packet_id: u16) -> bool {
        let ids = &mut self.released;
        ids.pop_front_if(|first| *first == packet_id).is_some()
            || ids.iter().position(|&id| id == packet_id).and_then(|at| ids.remove(at)).is_some()
    }

    pub(super) fn take_released(&mut self, budget: &mut Budget) -> VecDeque<u16> {
        budget.take(&mut self.released)
    }

    /// The next free packet identifier [MQTT-2.2.1-4]. It is not taken until [`use_id`](Self::use_id) is called.
    #[inline]
    pub fn free_id(&mut self) -> u16 {
        if self.free_run == 0 {
            self.find_free_run();
        }
        self.last_id + 1
    }

    #[inline]
    pub fn use_id(&mut self) -> u16 {
        self.last_id = self.free_id();
        self.free_run -= 1;
        self.last_id
    }

    /// Continues with the next free identifier after this one. Needed after adding any that `use_id` did not give.
    pub fn resume_after(&mut self, packet_id: u16) {
        (self.last_id, self.free_run) = (packet_id, 0);
    }

    fn ids(&self) -> impl Iterator<Item = u16> {
        self.iter()
            .map(|delivery| delivery.packet_id)
            .chain(self.id_only.iter().map(|(packet_id, _)| *packet_id))
            .chain(self.released.iter().copied())
            .chain(self.bridge_state)
            .chain(self.overdue_bridge_state)
    }

    #[cold]
    fn find_free_run(&mut self) {
        // A heap sort is a tenth of the code of `sort_unstable`, which counts in firmware.
        let used = BinaryHeap::from_iter(self.ids()).into_sorted_vec();
        for _ in 0..u16::MAX {
            self.last_id %= u16::MAX;
            let next_used = used.get(used.partition_point(|&id| id <= self.last_id));
            self.free_run = next_used.map_or(u16::MAX, |id| id - 1) - self.last_id;
            if self.free_run > 0 {
                return;
            }
            self.last_id += 1;
        }
        unreachable!("no window holds every packet identifier");
    }

    pub fn audit(&self, audit: &mut Audit) {
        audit.bytes += self.by_state.iter().map(footprint).sum::<usize>()
            + footprint(&self.id_only)
            + footprint(&self.released);
        self.iter().for_each(|delivery| audit.message(&delivery.entry.message));
        let mut ids: Vec<u16> = self.ids().collect();
        ids.sort_unstable();
        assert!(ids.is_sorted_by(|a, b| a < b), "a packet identifier is in use twice");
    }
}
