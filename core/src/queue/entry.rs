//! One message in one queue.

use core::mem::replace;

use super::DeadLetterReason;
use crate::Arrival;
use crate::codec::QoS;
use crate::journal::Journal;
use crate::message::SharedMessage;
use crate::status::Loss;
use crate::store::{Change, DeliveryOptions, Record};

/// Where an entry is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Storage {
    /// Only in memory, and never in the store.
    Qos0,
    /// Only in memory, so far.
    Memory,
    /// Also in the store's copy of its queue.
    Item,
    /// Also in the store, as a separate record. A stored queue can only be appended to, and has later entries already.
    LooseRecord,
}

/// A message in a queue. It counts against that queue, also while in flight, until it is *settled*: delivered or given
/// up.
pub(crate) struct Entry {
    pub message: SharedMessage,
    pub options: DeliveryOptions,
    pub(super) position: u64,
    pub(super) storage: Storage,
    pub(super) is_in_order: bool,
    /// How often a group's member has failed to acknowledge it, until it has to wait and the group keeps the count.
    pub attempts: u16,
}

/// How an entry leaves its queue for good.
#[derive(Clone, Copy)]
pub(crate) enum Settlement {
    Delivered,
    Lost(Loss),
    DeadLetter(DeadLetterReason),
}

impl Entry {
    #[inline]
    pub fn new(message: SharedMessage, options: DeliveryOptions) -> Self {
        let storage = if options.qos == QoS::AtMostOnce { Storage::Qos0 } else { Storage::Memory };
        Self { message, options, position: 0, storage, is_in_order: true, attempts: 0 }
    }

    #[inline]
    pub fn arrival(&self) -> Arrival {
        self.message.arrival()
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn is_stored(&self) -> bool {
        matches!(self.storage, Storage::Item | Storage::LooseRecord)
    }

    pub fn is_qos0(&self) -> bool {
        self.storage == Storage::Qos0
    }

    /// Whether it has a place in its queue's order. One that the queue has only [adopted](super::Queue::adopt) has not.
    /// Nor has a QoS 0 message that went ahead of the tail, so older entries may be behind it.
    pub fn is_in_order(&self) -> bool {
        self.is_in_order
    }

    /// Whether this is a retained message that another broker will not get, although it could have taken it.
    pub fn is_missed_retained(&self, settlement: Settlement) -> bool {
        self.options.retain
            && matches!(
                settlement,
                Settlement::Lost(Loss::Oldest | Loss::Offline | Loss::Expired | Loss::TooOld | Loss::Purged)
            )
    }

    /// Removes the store's copy of it.
    #[inline]
    pub fn unstore(&mut self, journal: &mut Journal, queue: u64) {
        match replace(&mut self.storage, Storage::Memory) {
            Storage::Qos0 => self.storage = Storage::Qos0,
            Storage::Memory => {}
            Storage::Item => {
                journal.write(Change::Settle { queue, positions: self.position..self.position + 1 })
            }
            Storage::LooseRecord => _ = journal.delete(self.loose_record(queue)),
        }
    }

    /// Whether a load would bring it back just as it is.
    pub(super) fn is_reloadable(&self) -> bool {
        self.storage == Storage::Item && self.attempts == 0
    }

    pub(super) fn loose_record(&self, queue: u64) -> Record<'_> {
        Record::Loose { queue, position: self.position, options: self.options, message: self.message.bytes() }
    }
}
