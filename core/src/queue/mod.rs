//! The one kind of queue, owned by a session, a group or a parked topic: a head in memory and a tail in the store.

mod dead_letter;
mod edit;
mod entry;
mod quota;

use alloc::collections::{BinaryHeap, VecDeque};
use alloc::vec::Vec;
use core::mem::{replace, take};
use core::ops::Range;

pub(crate) use self::dead_letter::DeadLetterReason;
pub(crate) use self::edit::TailVersion;
use self::entry::Storage;
pub(crate) use self::entry::{Entry, Settlement};
pub(crate) use self::quota::{ENTRY_COST, QueueLevel, has_memory_to_queue};
use crate::accounts::{Account, Amount};
use crate::budget::{Audit, Budget, Tier, footprint};
use crate::context::Context;
use crate::ids::Owner;
use crate::journal::{CAN_STORE, Commit, Journal};
use crate::message::SharedMessage;
use crate::status::Loss;
use crate::store::{Change, DeliveryOptions, Item, Load, LoadTicket, Loaded, QueueSummary, Record};
use crate::warning::LimitWarning;
use crate::{Arrival, Instant};

/// Where a new entry goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// Only in memory, and ahead of any tail.
    Qos0,
    /// In memory, and also in the store if the queue is durable.
    Head,
    /// Only in the store.
    Tail,
}

/// A range of entries that are only in the store.
#[derive(Default)]
struct Span {
    positions: Range<u64>,
    amount: Amount,
}

pub(crate) struct Queue {
    id: u64,
    /// All entries that are not settled, those in flight included.
    total: Amount,
    /// An estimate of the bytes in `total` that the store shares with other queues.
    shared_bytes: u64,
    head: VecDeque<Entry>,
    head_bytes: usize,
    qos0_bytes: usize,
    next_position: u64,
    tail: Span,
    /// Entries before the tail that no member of the group could take. They were dropped from memory, not from the
    /// store.
    skipped: Span,
    /// After a rewind, the positions in the tail whose entries are already in memory, sorted.
    in_memory: Vec<u64>,
    /// Numbers the loads, so that the answer to an outdated one can be ignored.
    load_serial: u32,
    is_loading: bool,
    /// If the oldest entry is only in the store, it does not expire before this time.
    front_expires: Instant,
    account: Account,
    is_durable: bool,
    is_in_store: bool,
    warning: LimitWarning,
}

impl Queue {
    pub const fn new(id: u64, is_durable: bool, account: Account) -> Self {
        Self {
            id,
            total: Amount::ZERO,
            shared_bytes: 0,
            head: VecDeque::new(),
            head_bytes: 0,
            qos0_bytes: 0,
            next_position: 0,
            tail: Span { positions: 0..0, amount: Amount::ZERO },
            skipped: Span { positions: 0..0, amount: Amount::ZERO },
            in_memory: Vec::new(),
            load_serial: 0,
            is_loading: false,
            front_expires: Instant::from_millis(0),
            account,
            is_durable,
            is_in_store: false,
            warning: LimitWarning::NONE,
        }
    }

    pub fn warning(&mut self) -> &mut LimitWarning {
        &mut self.warning
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn total(&self) -> Amount {
        self.total
    }

    pub fn is_durable(&self) -> bool {
        self.is_durable
    }

    pub fn has_tail(&self) -> bool {
        CAN_STORE && !self.tail.positions.is_empty()
    }

    /// Whether it is waiting for the store to answer with entries before this position.
    pub fn is_loading_before(&self, position: u64) -> bool {
        CAN_STORE && self.is_loading && self.tail.positions.start < position
    }

    pub fn skipped(&self) -> Amount {
        self.skipped.amount
    }

    pub fn has_skipped(&self) -> bool {
        CAN_STORE && self.skipped.amount.len > 0
    }

    /// Whether nothing waits to be taken.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.head.is_empty() && !self.has_tail()
    }

    pub fn front(&self) -> Option<&Entry> {
        self.head.front()
    }

    /// The front, unless older entries have yet to be loaded. After a rewind, those that stayed in memory wait for them.
    #[inline]
    pub fn next(&self) -> Option<&Entry> {
        self.front().filter(|front| !self.is_among_tail(front))
    }

    #[inline]
    fn is_among_tail(&self, entry: &Entry) -> bool {
        CAN_STORE && !self.in_memory.is_empty() && entry.position >= self.tail.positions.start
    }

    /// Whether some entries are out of order until a [`rewind`](Self::rewind). One that was stored as a record of its
    /// own comes back at the front after a restart, whatever its position.
    pub fn needs_rewind(&self) -> bool {
        let is_early = |last: &Entry| last.position >= self.tail.positions.start && !self.is_among_tail(last);
        self.has_skipped() || (self.has_tail() && self.head.back().is_some_and(is_early))
    }

    pub fn head(&self) -> impl ExactSizeIterator<Item = &Entry> {
        self.head.iter()
    }

    /// Where this position is, or would be, in the head.
    fn search(&self, position: u64) -> usize {
        self.head.partition_point(|entry| entry.position < position)
    }

    /// The entry at this position in a head whose positions are all different.
    pub fn get(&self, position: u64) -> Option<&Entry> {
        self.head.get(self.search(position)).filter(|entry| entry.position == position)
    }

    /// Whether the message that arrived then is sure to be in the head.
    pub fn holds(&self, arrival: Arrival) -> bool {
        self.head.binary_search_by_key(&arrival, Entry::arrival).is_ok()
    }

    /// Takes out what [`get`](Self::get) finds.
    pub fn take(&mut self, budget: &mut Budget, position: u64) -> Option<Entry> {
        self.head_bytes -= self.get(position)?.message.len();
        let entry = self.head.remove(self.search(position));
        budget.trim(&mut self.head);
        entry
    }

    /// The entries that wait to be sent, in the head and the tail.
    pub fn waiting(&self) -> Amount {
        let tail = self.tail.amount;
        Amount { len: self.head.len() as u64 + tail.len, bytes: self.head_bytes as u64 + tail.bytes }
    }

    pub fn qos0_bytes(&self) -> usize {
        self.qos0_bytes
    }

    #[inline]
    fn count_in(&mut self, cx: &mut Context, amount: Amount) {
        self.total.add(amount);
        cx.accounts.count_in(self.account, amount);
    }

    #[inline]
    fn count_out(&mut self, cx: &mut Context, amount: Amount) {
        self.total.sub(amount);
        self.shared_bytes = self.shared_bytes.min(self.total.bytes);
        cx.accounts.count_out(self.account, amount);
    }

    pub fn count_shared(&mut self, bytes: u64) {
        self.shared_bytes = (self.shared_bytes + bytes).min(self.total.bytes);
    }

    pub fn is_mostly_shared(&self) -> bool {
        CAN_STORE && self.shared_bytes > self.total.bytes / 2
    }

    pub fn move_to(&mut self, cx: &mut Context, account: Account) {
        cx.accounts.count_out(replace(&mut self.account, account), self.total);
        cx.accounts.count_in(account, self.total);
    }

    /// Whether its oldest entry is only in the store, and may have expired.
    pub fn may_have_expired(&self, now: Instant) -> bool {
        self.has_tail() && self.head.is_empty() && now > self.front_expires
    }

    /// Decides whether a new message stays in memory. `aside` is what the owner holds in memory outside the head.
    #[inline]
    pub fn placement(&self, cx: &Context, size: usize, aside: usize) -> Placement {
        let (budget, held) = (&cx.budget, self.head_bytes + aside);
        let fits = || {
            !self.has_tail()
                && (held == 0 || held + size <= budget.head_size())
                && budget.has_room(budget.tier(self.total.bytes as usize + size, Tier::Backlog), size)
        };
        if !cx.journal.has_store() || fits() { Placement::Head } else { Placement::Tail }
    }

    /// Adds a message at the back. Returns what its acknowledgement must wait for.
    #[inline]
    pub fn push(&mut self, cx: &mut Context, entry: Entry, placement: Placement) -> Commit {
        let (entry, commit) = self.push_in_flight(cx, entry, placement);
        if placement == Placement::Tail {
            if !self.has_tail() {
                (self.tail.positions.start, self.front_expires) =
                    (entry.position, entry.message.get().expires_at());
            }
            self.tail.positions.end = entry.position + 1;
            self.tail.amount.add(Amount::of(&entry.message));
            cx.budget.discard(entry.message);
        } else {
            self.push_head(&mut cx.budget, entry);
        }
        commit
    }

    /// Counts and stores a message as [`push`](Self::push) does, but returns it to be sent at once.
    #[inline]
    pub fn push_in_flight(
        &mut self,
        cx: &mut Context,
        entry: Entry,
        placement: Placement,
    ) -> (Entry, Commit) {
        let is_in_order = placement != Placement::Qos0 || !self.has_tail();
        let mut entry = Entry { is_in_order, ..self.adopt(cx, entry) };
        if placement == Placement::Qos0 {
            return (entry, Commit::NONE);
        }
        self.next_position += 1;
        if placement == Placement::Head && !self.is_durable {
            return (entry, Commit::NONE);
        }
        if !self.is_durable && !self.is_in_store {
            cx.journal.put(Record::Scratch { queue: self.id });
        }
        if entry.is_qos0() {
            self.qos0_bytes -= entry.message.len();
        }
        (self.is_in_store, entry.storage) = (true, Storage::Item);
        let earlier = cx.journal.push(self.id, entry.position, entry.options.into(), &entry.message);
        cx.accounts.count_copy(entry.message.len() as u64, earlier);
        (entry, if self.is_durable { cx.journal.current() } else { Commit::NONE })
    }

    /// Counts a message that is sent without ever waiting here: a retained one, or one that was in flight at a restart.
    #[inline]
    pub fn adopt(&mut self, cx: &mut Context, entry: Entry) -> Entry {
        self.count_in(cx, Amount::of(&entry.message));
        self.qos0_bytes += if entry.is_qos0() { entry.message.len() } else { 0 };
        Entry { is_in_order: false, position: self.next_position, ..entry }
    }

    #[inline]
    fn push_head(&mut self, budget: &mut Budget, entry: Entry) {
        self.head_bytes += entry.message.len();
        budget.extend(&mut self.head).push_back(entry);
    }

    #[inline]
    pub fn pop(&mut self, budget: &mut Budget) -> Option<Entry> {
        let entry = self.head.pop_front()?;
        self.head_bytes -= entry.message.len();
        budget.trim(&mut self.head);
        Some(entry)
    }

    /// Takes the oldest entry if it has expired.
    pub fn pop_expired(&mut self, cx: &mut Context) -> Option<Entry> {
        self.front().filter(|entry| entry.message.has_expired(cx.now))?;
        self.pop(&mut cx.budget)
    }

    /// Gives back the memory of an empty head.
    pub fn trim(&mut self, budget: &mut Budget) {
        if self.head.is_empty() {
            budget.take(&mut self.head);
        }
    }

    /// Undoes a [`pop`](Self::pop).
    pub fn push_front(&mut self, budget: &mut Budget, entry: Entry) {
        self.head_bytes += entry.message.len();
        budget.extend(&mut self.head).push_front(entry);
    }

    /// Puts entries that were taken out back into the head, in their original order.
    pub fn restore(&mut self, cx: &mut Context, mut entries: Vec<Entry>) {
        entries.sort_unstable_by_key(|entry| entry.position);
        entries.into_iter().rev().for_each(|entry| self.insert(cx, entry));
    }

    /// Adds a message that stays in memory, and is stored as a record of its own. It goes to the back, or takes the
    /// place of the entry at a position. Returns its position, that entry, and what its acknowledgement must wait for.
    pub fn insert_loose(
        &mut self,
        cx: &mut Context,
        entry: Entry,
        place: Option<u64>,
    ) -> (u64, Option<Entry>, Commit) {
        let position = place.unwrap_or(self.next_position);
        let (at, mut entry) =
            (self.search(position), Entry { is_in_order: true, position, ..self.adopt(cx, entry) });
        // The two records have the same key, so the old one goes first.
        self.head.get_mut(at).into_iter().for_each(|old| old.unstore(&mut cx.journal, self.id));
        self.store_loose(&mut cx.journal, &mut entry);
        let commit = if entry.is_stored() { cx.journal.current() } else { Commit::NONE };
        let Some(old) = self.head.get_mut(at) else {
            self.next_position += 1;
            self.push_head(&mut cx.budget, entry);
            return (position, None, commit);
        };
        self.head_bytes = self.head_bytes + entry.message.len() - old.message.len();
        (position, Some(replace(old, entry)), commit)
    }

    fn insert(&mut self, cx: &mut Context, mut entry: Entry) {
        self.store_loose(&mut cx.journal, &mut entry);
        self.head_bytes += entry.message.len();
        let at = self.search(entry.position);
        cx.budget.extend(&mut self.head).insert(at, entry);
    }

    /// Stores an entry that was queued before the queue became durable, as a [`Storage::LooseRecord`].
    pub fn store_loose(&self, journal: &mut Journal, entry: &mut Entry) {
        if self.is_durable && !entry.is_stored() && !entry.is_qos0() {
            journal.put(entry.loose_record(self.id));
            entry.storage = Storage::LooseRecord;
        }
    }

    /// Decides whether entries survive a restart. Turning that on also stores those that are in the head.
    pub fn set_durable(&mut self, cx: &mut Context, is_durable: bool) {
        let is_durable = is_durable && cx.journal.has_store();
        let was_durable = replace(&mut self.is_durable, is_durable);
        if is_durable && !was_durable {
            cx.journal.delete(Record::Scratch { queue: self.id });
            let mut head = take(&mut self.head);
            head.iter_mut().for_each(|entry| self.store_loose(&mut cx.journal, entry));
            self.head = head;
        }
    }

    /// Removes an entry that was taken from this queue from the totals and from the store.
    #[inline]
    pub fn settle(&mut self, cx: &mut Context, mut entry: Entry, settlement: Settlement) {
        if let Settlement::Lost(cause) = settlement {
            cx.lose(cause, 1);
        }
        self.qos0_bytes -= if entry.is_qos0() { entry.message.len() } else { 0 };
        entry.unstore(&mut cx.journal, self.id);
        self.count_out(cx, Amount::of(&entry.message));
        cx.budget.discard(entry.message);
    }

    /// Drops the entries of the head that `is_unwanted` picks.
    pub fn discard_if(&mut self, cx: &mut Context, cause: Loss, is_unwanted: fn(&Entry) -> bool) {
        self.head_bytes = 0;
        for entry in cx.budget.take(&mut self.head) {
            if is_unwanted(&entry) {
                self.settle(cx, entry, Settlement::Lost(cause))
            } else {
                self.push_head(&mut cx.budget, entry)
            }
        }
    }

    /// Drops the oldest waiting entries until `bytes` are freed. The tail is not read for that, so its messages are
    /// assumed to be of equal size. A later load corrects the totals.
    pub fn drop_oldest(&mut self, cx: &mut Context, bytes: u64) {
        let goal = self.total.bytes.saturating_sub(bytes);
        while self.total.bytes > goal
            && let Some(entry) = self.pop(&mut cx.budget)
        {
            self.settle(cx, entry, Settlement::Lost(Loss::Oldest));
        }
        if self.total.bytes > goal && self.has_tail() {
            let Span { positions: Range { start, end }, amount } = self.tail;
            let average = (amount.bytes / amount.len.max(1)).max(1);
            let len = (self.total.bytes - goal).div_ceil(average);
            let (dropped, next) = match len < amount.len.min(end - start) {
                true => (Amount { len, bytes: amount.bytes.min(len * average) }, start + len),
                false => (amount, end),
            };
            cx.journal.write(Change::Settle { queue: self.id, positions: start..next });
            self.tail.amount.sub(dropped);
            self.count_out(cx, dropped);
            cx.lose(Loss::Oldest, dropped.len);
            (self.tail.positions.start, self.front_expires) = (next, Instant::default());
            self.forget_load();
        }
    }

    /// Drops everything. No entry may be in flight.
    pub fn clear(&mut self, cx: &mut Context, cause: Loss) {
        self.discard_if(cx, cause, |_| true);
        cx.lose(cause, self.total.len);
        self.count_out(cx, self.total);
        if self.is_in_store {
            cx.journal.write(Change::Clear { queue: self.id });
            cx.journal.delete(Record::Scratch { queue: self.id });
        }
        self.forget_load();
        *self = Self { load_serial: self.load_serial, ..Self::new(self.id, self.is_durable, self.account) };
    }

    /// Asks the store for more of the tail if the head is running low, or tries again later if memory is short.
    ///
    /// The owner may hold entries outside the head. Those that are `waiting` for a receiver count as part of the
    /// head. Those that are `stuck` do not, so that they cannot hold up what is behind them.
    #[inline]
    pub fn load(&mut self, cx: &mut Context, owner: Owner, waiting: usize, stuck: impl FnOnce() -> usize) {
        if !self.has_tail() || self.is_loading || !cx.is_running() {
            return;
        }
        let early = if self.next().is_none() { self.head_bytes } else { 0 };
        if (self.head_bytes - early).saturating_sub(self.qos0_bytes) + waiting <= cx.budget.head_size() / 2 {
            self.ask_for_tail(cx, owner, stuck() + early);
        }
    }

    fn ask_for_tail(&mut self, cx: &mut Context, owner: Owner, stuck: usize) {
        let (budget, cost) = (&cx.budget, |max_bytes| self.load_cost(max_bytes));
        let held = self.total.bytes - self.tail.amount.bytes - self.skipped.amount.bytes - stuck as u64;
        // A queue with nothing in memory must be able to load one message even when sessions fill more than `Bulk`.
        let small = if stuck == 0 { Tier::Traffic } else { Tier::State };
        let alone = if cost(0) <= budget.limit() / 32 { small } else { Tier::Bulk };
        let scarce = if held == 0 { alone } else { Tier::Backlog };
        let sizes = [(budget.head_size() / 2, Tier::Backlog), (budget.allowance() / 2, scarce)];
        match sizes.into_iter().find(|(size, tier)| budget.has_room(*tier, cost(*size))) {
            Some((max_bytes, _)) => self.request(cx, owner, max_bytes),
            None => cx.wait_for_memory(owner),
        }
    }

    /// Loads a little of one of many queues, such as parked topics. Returns false if there is no memory for that.
    pub fn load_at_most(&mut self, cx: &mut Context, owner: Owner, max_bytes: usize) -> bool {
        if !self.has_tail() || self.is_loading || self.head_bytes > max_bytes || !cx.is_running() {
            return true;
        }
        let one = if self.load_cost(0) <= cx.budget.limit() / 32 { Tier::State } else { Tier::Bulk };
        let sizes = [(max_bytes, Tier::Backlog), (0, one)];
        let size = sizes.into_iter().find(|(size, tier)| cx.budget.has_room(*tier, self.load_cost(*size)));
        size.map(|(max_bytes, _)| self.request(cx, owner, max_bytes)).is_some()
    }

    /// The memory to reserve for a load. The store answers with at least one message, however large.
    fn load_cost(&self, max_bytes: usize) -> usize {
        let Amount { len, bytes } = self.tail.amount;
        (2 * bytes.min(max_bytes as u64)).max(bytes / len.max(1)) as usize
    }

    fn request(&mut self, cx: &mut Context, owner: Owner, max_bytes: usize) {
        let ticket =
            LoadTicket { owner: Some(owner), serial: self.load_serial, reserved: self.load_cost(max_bytes) };
        let load = Load { ticket, queue: self.id, positions: self.tail.positions.clone(), max_bytes };
        cx.journal.request(&mut cx.budget, load);
        self.is_loading = true;
    }

    /// Makes sure that the answer to any load that is under way is ignored.
    fn forget_load(&mut self) {
        (self.is_loading, self.load_serial) = (false, self.load_serial.wrapping_add(1));
    }

    /// Frees the memory of entries that the store has too. No entry in flight may be newer than those in the head.
    pub fn unload(&mut self, budget: &mut Budget) {
        while let Some(entry) = self.head.pop_back_if(|entry| CAN_STORE && entry.is_reloadable()) {
            self.front_expires = entry.message.get().expires_at();
            let end = if self.has_tail() { self.tail.positions.end } else { self.next_position };
            self.tail.positions = entry.position..end;
            self.tail.amount.add(Amount::of(&entry.message));
            self.head_bytes -= entry.message.len();
            self.forget_load();
            budget.discard(entry.message);
        }
        self.trim(budget);
    }

    /// Takes the answer to a load. Returns how many entries the store has lost.
    pub fn loaded(&mut self, cx: &mut Context, loaded: Loaded) -> u64 {
        if !self.is_loading || loaded.ticket.serial != self.load_serial {
            return 0;
        }
        self.forget_load();
        for item in loaded.items {
            match self.take_item(cx, item) {
                Some(entry) if self.in_memory.is_empty() => self.push_head(&mut cx.budget, entry),
                Some(entry) => self.insert(cx, entry),
                None => {}
            }
        }
        self.tail.positions.start = loaded.next;
        if self.has_tail() {
            return 0;
        }
        let lost = take(&mut self.tail.amount);
        self.count_out(cx, lost);
        self.in_memory = Vec::new();
        lost.len
    }

    /// Makes an entry of an item of the tail, unless it is in memory already or is damaged.
    fn take_item(&mut self, cx: &mut Context, item: Item) -> Option<Entry> {
        if self.is_in_memory(&item) {
            return None;
        }
        let position = item.position;
        let (Ok(message), Ok(options)) =
            (SharedMessage::from_stored(item.message), DeliveryOptions::try_from(item.label))
        else {
            cx.journal.write(Change::Settle { queue: self.id, positions: position..position + 1 });
            return None;
        };
        // The subtraction is capped, as a damaged store may return more than its summary announced.
        let (size, expected) = (Amount::of(&message), self.tail.amount);
        let known = Amount { len: expected.len.min(1), bytes: expected.bytes.min(size.bytes) };
        self.tail.amount.sub(known);
        self.count_out(cx, known);
        self.count_in(cx, size);
        Some(Entry { position, storage: Storage::Item, ..Entry::new(cx.budget.adopt(message), options) })
    }

    /// Drops an entry from memory until a [`rewind`](Self::rewind). It is returned if the store cannot bring it back.
    pub fn skip(&mut self, budget: &mut Budget, entry: Entry) -> Option<Entry> {
        if !entry.is_reloadable() {
            return Some(entry);
        }
        let first = if self.has_skipped() { self.skipped.positions.start } else { u64::MAX };
        self.skipped.positions.start = first.min(entry.position);
        self.skipped.amount.add(Amount::of(&entry.message));
        budget.discard(entry.message);
        None
    }

    /// Moves the start of the tail back to the first skipped entry, and returns where it was. `positions` are those of all
    /// the entries that are in flight.
    pub fn rewind(&mut self, budget: &mut Budget, mut positions: Vec<u64>) -> u64 {
        let read_until = if self.has_tail() { self.tail.positions.start } else { self.next_position };
        self.head_bytes = 0;
        for entry in budget.take(&mut self.head) {
            if let Some(entry) = self.skip(budget, entry) {
                self.push_head(budget, entry);
            }
        }
        let skipped = take(&mut self.skipped);
        let start = if self.has_tail() { self.tail.positions.start } else { u64::MAX };
        let first_skipped = if skipped.amount.len > 0 { skipped.positions.start } else { u64::MAX };
        self.tail.positions = start.min(first_skipped)..self.next_position;
        self.tail.amount.add(skipped.amount);
        positions.extend(self.head.iter().map(|entry| entry.position));
        // A heap sort is a tenth of the code of `sort_unstable`, which counts in firmware.
        self.in_memory = BinaryHeap::from(positions).into_sorted_vec();
        self.forget_load();
        read_until
    }

    /// Makes the entries that the store holds at startup the tail.
    pub fn recover_tail(&mut self, cx: &mut Context, summary: &QueueSummary) {
        self.is_in_store = true;
        self.next_position = self.next_position.max(summary.positions.end);
        if summary.len > 0 && !summary.positions.is_empty() {
            let amount = Amount { len: summary.len, bytes: summary.bytes };
            self.count_in(cx, amount);
            self.tail = Span { positions: summary.positions.clone(), amount };
        }
    }

    /// Adds an entry that was stored as a record of its own. They must come in order.
    pub fn recover_loose(&mut self, cx: &mut Context, entry: Entry, position: u64) {
        self.next_position = self.next_position.max(position + 1);
        self.count_in(cx, Amount::of(&entry.message));
        self.push_head(&mut cx.budget, Entry { position, storage: Storage::LooseRecord, ..entry });
    }

    /// Counts a group's message that was in flight at a restart, and gives it its old position.
    pub fn recover_in_flight(&mut self, cx: &mut Context, entry: Entry, position: u64) -> Entry {
        self.next_position = self.next_position.max(position + 1);
        Entry { position, is_in_order: true, ..self.adopt(cx, entry) }
    }

    /// Checks the totals against the head, the tail and what has been `taken` out of the head.
    pub fn audit(&self, audit: &mut Audit, taken: Amount) {
        let mut sum = taken;
        for entry in &self.head {
            audit.message(&entry.message);
            sum.add(Amount::of(&entry.message));
        }
        audit.bytes += footprint(&self.head);
        assert_eq!(self.head_bytes as u64, sum.bytes - taken.bytes, "a head's size is wrong");
        sum.add(self.tail.amount);
        sum.add(self.skipped.amount);
        assert_eq!(self.total, sum, "a queue has lost count");
    }
}
