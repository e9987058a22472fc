//! Makes room when clients' sessions have used up their share of the store, or of memory.
//!
//! A session never holds a publisher up, so something must go. The clients that have been offline longest lose their
//! oldest messages first, as they are the least likely to come back for them.

use alloc::vec::Vec;
use core::time::Duration;

use super::Sessions;
use crate::accounts::Account;
use crate::budget::Tier;
use crate::collections::Ranking;
use crate::context::{CHORE_STEPS, Context};
use crate::ids::SessionId;

/// How long after the start the store has to say what its queues really take.
const FIRST_REPORT: Duration = Duration::from_secs(10);

pub(super) struct OfflineQueues {
    /// The offline clients that have messages waiting, by when they left.
    sessions: Ranking<SessionId>,
    /// The bytes that all clients' queues may take in the store.
    share: u64,
}

impl Default for OfflineQueues {
    fn default() -> Self {
        Self { sessions: Ranking::default(), share: u64::MAX }
    }
}

impl OfflineQueues {
    /// The bytes that offline clients must lose to bring all clients down to this many sixteenths of their share.
    #[inline]
    fn excess(&mut self, cx: &Context, sixteenths: u64) -> Option<u64> {
        let excess = match cx.journal.capacity() {
            Some(_) if !cx.accounts.has_store_reported() && cx.now < cx.started + FIRST_REPORT => 0,
            Some(capacity) => {
                // The share is half of the capacity. If another program fills the disk, sessions keep what they have
                // and a little more, so that only new messages push old ones out.
                let taken = cx.accounts.client_bytes_stored();
                self.share = self.share.min(taken.saturating_add(taken / 8)).max(capacity / 2);
                taken.saturating_sub(self.share / 16 * sixteenths)
            }
            // Other backlogs may fill the memory too, so offline clients always keep a sixteenth of it.
            None => {
                let (budget, offline) = (&cx.budget, cx.accounts.bytes(Account::OfflineClients));
                let over =
                    budget.used().saturating_sub(budget.ceiling(Tier::Backlog) / 16 * sixteenths as usize);
                offline.saturating_sub(budget.limit() as u64 / 16).min(over as u64)
            }
        };
        Some(excess).filter(|excess| *excess > 0)
    }
}

impl Sessions {
    /// Notes that a client has come or gone.
    pub fn note_presence(&mut self, cx: &mut Context, id: SessionId) {
        let session = &mut self.table[id];
        let (since, account) = (session.offline_since.as_millis(), session.account());
        let Some(state) = session.state.as_deref_mut() else { return };
        state.queue.move_to(cx, account);
        if account == Account::OfflineClients && !state.queue.is_drained() {
            self.offline_queues.sessions.insert(since, id);
        } else {
            self.offline_queues.sessions.remove(since, id);
        }
    }

    /// A session is about to get a message, which may be the first since its client left.
    #[inline]
    pub fn note_message(&mut self, id: SessionId) {
        let session = &self.table[id];
        if session.is_offline_client() && session.queue().is_drained() {
            self.offline_queues.sessions.insert(session.offline_since.as_millis(), id);
        }
    }

    #[inline]
    pub fn enforce_share(&mut self, cx: &mut Context) {
        if !self.offline_queues.sessions.is_empty() && self.offline_queues.excess(cx, 16).is_some() {
            self.evict(cx);
        }
    }

    /// Frees a little more than it must, so that it does not have to run for every message.
    #[cold]
    fn evict(&mut self, cx: &mut Context) {
        while let Some(excess) = self.offline_queues.excess(cx, 15)
            && let Some((_, id)) = self.offline_queues.sessions.first()
        {
            let is_shared = self[id].queue().is_mostly_shared();
            let freed = self.drop_from(cx, id, excess);
            let dropped = if is_shared { freed + self.drop_from_others(cx, id, freed) } else { freed };
            cx.accounts.count_drop(&cx.journal, dropped, freed);
        }
    }

    /// A message that many queues share is freed only when all of them have lost it. A client that left later than
    /// `first` holds only the end of the same messages, so it is cut down to as many bytes as `first` has left.
    fn drop_from_others(&mut self, cx: &mut Context, first: SessionId, most: u64) -> u64 {
        let (left, mut dropped) = (self[first].queue().total().bytes, 0);
        // The queues may share less than was assumed, and only the store's reports show that.
        let shared = cx.accounts.shared_bytes();
        for id in self.offline_queues.sessions.keys().collect::<Vec<_>>() {
            cx.turn.spend(1);
            let surplus = self[id]
                .queue()
                .total()
                .bytes
                .saturating_sub(left)
                .min(most)
                .min(shared.saturating_sub(dropped));
            if surplus > 0 && self[id].queue().is_mostly_shared() {
                dropped += self.drop_from(cx, id, surplus);
            }
        }
        dropped
    }

    /// Drops at least this many bytes of a session's oldest messages, if it has them. Returns how many it was.
    fn drop_from(&mut self, cx: &mut Context, id: SessionId, bytes: u64) -> u64 {
        cx.turn.spend(CHORE_STEPS);
        let session = &mut self.table[id];
        let before = session.queue().total();
        session.make_state(cx).queue_mut().drop_oldest(cx, bytes);
        if session.queue().is_drained() {
            self.offline_queues.sessions.remove(session.offline_since.as_millis(), id);
        }
        session.note_missed_retained(cx);
        if session.queue_mut().warning().dropping() && session.queue().total().len < before.len {
            log!(
                cx,
                Warning,
                "Sessions have used up their share, so {session}, which has been away longest, loses its oldest messages."
            );
        }
        before.bytes - session.queue().total().bytes
    }
}
