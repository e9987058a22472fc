//! How much all queues hold, by kind of owner, and how much of the store that takes.

use crate::journal::{CAN_STORE, Commit, Journal};
use crate::message::SharedMessage;

/// The store may keep one copy of a message for many queues. Between its reports, the core assumes that it does so once
/// that saves this many bytes.
const SHARED_SAVING: u64 = 16 << 10;

/// A number of messages, and their size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Amount {
    pub len: u64,
    pub bytes: u64,
}

impl Amount {
    pub const ZERO: Self = Self { len: 0, bytes: 0 };

    pub fn of(message: &SharedMessage) -> Self {
        Self { len: 1, bytes: message.len() as u64 }
    }

    pub fn add(&mut self, more: Self) {
        (self.len, self.bytes) = (self.len + more.len, self.bytes + more.bytes);
    }

    pub fn sub(&mut self, less: Self) {
        (self.len, self.bytes) = (self.len - less.len, self.bytes - less.bytes);
    }
}

impl core::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        let mut total = Self::ZERO;
        amounts.for_each(|amount| total.add(amount));
        total
    }
}

/// The kinds of queue that have separate shares of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Account {
    GroupsAndBridges,
    DeadLetters,
    OnlineClients,
    OfflineClients,
}

#[derive(Default)]
pub(crate) struct Accounts {
    queued: [Amount; 4],
    /// How much less the queues take in the store than they count, because they share messages. `None`
    /// until the store has reported.
    shared: Option<u64>,
    /// The bytes that recent drops free. The store's reports do not show them before this commit.
    freeing: (Commit, u64),
}

impl Accounts {
    #[inline]
    pub fn count_in(&mut self, account: Account, amount: Amount) {
        self.queued[account as usize].add(amount);
    }

    #[inline]
    pub fn count_out(&mut self, account: Account, amount: Amount) {
        self.queued[account as usize].sub(amount);
    }

    #[inline]
    pub fn total(&self) -> Amount {
        self.queued.into_iter().sum()
    }

    #[inline]
    pub fn bytes(&self, account: Account) -> u64 {
        self.queued[account as usize].bytes
    }

    #[inline]
    pub fn client_bytes(&self) -> u64 {
        self.bytes(Account::OnlineClients) + self.bytes(Account::OfflineClients)
    }

    /// What clients' queues take in the store. They are credited with all sharing, as most queues are theirs.
    #[inline]
    pub fn client_bytes_stored(&self) -> u64 {
        self.client_bytes().saturating_sub(self.shared_bytes())
    }

    pub fn has_store_reported(&self) -> bool {
        self.shared.is_some()
    }

    pub fn shared_bytes(&self) -> u64 {
        self.shared.filter(|_| CAN_STORE).unwrap_or(0)
    }

    /// The store says that all queues take this many bytes in it.
    pub fn store_reported(&mut self, journal: &Journal, stored: u64) {
        self.shared =
            Some(self.total().bytes.saturating_sub(stored.saturating_sub(self.being_freed(journal))));
    }

    fn being_freed(&self, journal: &Journal) -> u64 {
        if journal.pending(self.freeing.0) > Commit::NONE { self.freeing.1 } else { 0 }
    }

    /// Estimates what sharing saves when a message is stored for one more queue, after `earlier` others.
    #[inline]
    pub fn count_copy(&mut self, len: u64, earlier: u64) {
        let saving = |copies: u64| Some(len * copies).filter(|saving| *saving >= SHARED_SAVING).unwrap_or(0);
        if let Some(shared) = self.shared.as_mut().filter(|_| CAN_STORE && earlier > 0) {
            *shared += saving(earlier) - saving(earlier - 1);
        }
    }

    /// Clients have lost `dropped` bytes. That frees only `freed` in the store, as they shared the rest.
    pub fn count_drop(&mut self, journal: &Journal, dropped: u64, freed: u64) {
        self.shared = self.shared.map(|shared| shared.saturating_sub(dropped - freed));
        self.freeing = (journal.current(), self.being_freed(journal) + freed);
    }
}
