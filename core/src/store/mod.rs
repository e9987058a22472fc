//! The core's side of storage.
//!
//! To its driver the store is a map of opaque keys and values, and a set of numbered queues of opaque
//! items. The core changes them through [`Batch`]es, which are plain bytes that can be appended to a
//! file or to flash as they are. It reads the map once, through a [`Recovery`](crate::Recovery), and
//! reads queues through [`Load`]s. [`MemoryStore`] is the smallest store that keeps these rules:
//!
//! - Batches and loads take effect in the order in which they were handed out.
//! - After a crash the store holds every batch that it reported durable, and of the later ones a prefix,
//!   each whole or not at all.
//! - A batch is never given up. While it cannot be written the store says so in its [`Health`], keeps
//!   answering loads, and tries again.

mod change;
mod memory;
mod record;
#[cfg(feature = "store-suite")]
pub mod suite;

use alloc::vec::Vec;
use core::fmt;
use core::ops::Range;

pub use self::change::{Change, ChangeWriter, changes};
pub use self::memory::MemoryStore;
pub use self::record::{DeliveryOptions, OwedRetained, ParkReason, Record};
use crate::Instant;

/// Changes to apply all together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    /// Counts from 1 each time the broker starts.
    pub number: u64,
    /// The time on the broker's clock. After a restart the clock must continue from here.
    pub time: Instant,
    /// Whether a reply waits for this batch, so that the store should sync it, and all earlier ones, at once.
    pub awaited: bool,
    /// The encoded changes, which [`changes`] decodes. There may be none.
    pub changes: Vec<u8>,
}

/// A request for the first unsettled items in a part of a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Load {
    /// Pass this back in [`Loaded`].
    pub ticket: LoadTicket,
    /// Which queue.
    pub queue: u64,
    /// The positions to read from.
    pub positions: Range<u64>,
    /// The most bytes of messages to return. The first message is returned even if it is larger.
    pub max_bytes: usize,
}

/// Ties a [`Loaded`] to its [`Load`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadTicket {
    pub(crate) owner: Option<crate::ids::Owner>,
    pub(crate) serial: u32,
    pub(crate) reserved: usize,
}

impl LoadTicket {
    /// For reading a store when no broker has asked.
    pub const NONE: Self = Self { owner: None, serial: 0, reserved: 0 };
}

/// The answer to a [`Load`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loaded {
    /// From the request.
    pub ticket: LoadTicket,
    /// In order of position. Items that were lost to damage are left out.
    pub items: Vec<Item>,
    /// Where the next load starts: the end of the requested part if nothing is left in it.
    pub next: u64,
}

/// A message in a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    /// Its position in the queue.
    pub position: u64,
    /// The `label` of the [`Change::Push`] that added it.
    pub label: u32,
    /// The encoded message, which [`Message::decode`](crate::Message::decode) reads.
    pub message: Vec<u8>,
}

/// A queue that has not been cleared, as found at the start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueSummary {
    /// Which queue.
    pub queue: u64,
    /// Covers every unsettled item, and ends after every position that the store still knows of.
    pub positions: Range<u64>,
    /// The number of unsettled items.
    pub len: u64,
    /// The sum of their messages' lengths.
    pub bytes: u64,
}

/// The store's condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    /// Bytes of messages that all queues together may hold, those already there included.
    pub room: u64,
    /// False while writes fail or the disk is down to its reserve. What needs the disk then waits.
    pub writable: bool,
}

/// The error for stored bytes that the core cannot have written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

impl fmt::Display for Corrupt {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a stored record cannot be read")
    }
}

impl core::error::Error for Corrupt {}

/// Reads the integers and byte strings of the stored formats.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// An unsigned LEB128 number.
    pub fn number<T: TryFrom<u64>>(&mut self) -> Result<T, Corrupt> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.0.split_off_first().ok_or(Corrupt)?;
            value |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return value.try_into().map_err(|_| Corrupt);
            }
        }
        Err(Corrupt)
    }

    /// A length, then that many bytes.
    pub fn bytes(&mut self) -> Result<&'a [u8], Corrupt> {
        let len: usize = self.number()?;
        self.0.split_off(..len).ok_or(Corrupt)
    }
}

pub(crate) fn put_number(out: &mut Vec<u8>, value: impl Into<u64>) {
    let mut value = value.into();
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub(crate) fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_number(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}
