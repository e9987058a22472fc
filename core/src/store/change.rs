//! The encoding of a batch. Each change is one byte for its kind, followed by its fields.

use alloc::vec::Vec;
use core::ops::Range;

use super::{Corrupt, Fields, put_bytes, put_number};

const PUT: u8 = 1;
const DELETE: u8 = 2;
const PUSH: u8 = 3;
const PUSH_AGAIN: u8 = 4;
const SETTLE: u8 = 5;
const CLEAR: u8 = 6;

/// One change to the store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    /// Sets a key.
    Put {
        /// The key.
        key: &'a [u8],
        /// Its new value.
        value: &'a [u8],
    },
    /// Removes a key, if it is there.
    Delete {
        /// The key.
        key: &'a [u8],
    },
    /// Adds an item to a queue, which need not exist yet.
    Push {
        /// Which queue.
        queue: u64,
        /// The item's position, which is above that of every earlier item in the queue, and nearly always by one.
        position: u64,
        /// The delivery options, as bits that the store keeps and need not understand.
        label: u32,
        /// The message. Pushes of one message to several queues share the same slice.
        message: &'a [u8],
    },
    /// Removes whatever items a queue has at these positions. Usually they are its oldest.
    Settle {
        /// Which queue.
        queue: u64,
        /// Which items.
        positions: Range<u64>,
    },
    /// Removes a queue, if it is there. Its positions may then start again.
    Clear {
        /// Which queue.
        queue: u64,
    },
}

/// The changes in a batch, in order. An error is the last item.
pub fn changes(batch: &[u8]) -> impl Iterator<Item = Result<Change<'_>, Corrupt>> {
    let (mut fields, mut last_message) = (Fields(batch), None);
    core::iter::from_fn(move || {
        let kind = *fields.0.split_off_first()?;
        Some(read(kind, &mut fields, &mut last_message).inspect_err(|_| fields.0 = &[]))
    })
}

fn read<'a>(kind: u8, fields: &mut Fields<'a>, last: &mut Option<&'a [u8]>) -> Result<Change<'a>, Corrupt> {
    Ok(match kind {
        PUT => Change::Put { key: fields.bytes()?, value: fields.bytes()? },
        DELETE => Change::Delete { key: fields.bytes()? },
        PUSH | PUSH_AGAIN => {
            let (queue, position, label) = (fields.number()?, fields.number()?, fields.number()?);
            if kind == PUSH {
                *last = Some(fields.bytes()?);
            }
            let message = last.filter(|_| position < u64::MAX).ok_or(Corrupt)?;
            Change::Push { queue, position, label, message }
        }
        SETTLE => {
            let (queue, start): (u64, u64) = (fields.number()?, fields.number()?);
            Change::Settle { queue, positions: start..start.checked_add(fields.number()?).ok_or(Corrupt)? }
        }
        CLEAR => Change::Clear { queue: fields.number()? },
        _ => return Err(Corrupt),
    })
}

#[inline]
fn put_change<const N: usize>(out: &mut Vec<u8>, kind: u8, numbers: [u64; N]) {
    out.push(kind);
    numbers.into_iter().for_each(|number| put_number(out, number));
}

/// Builds the bytes of a batch.
#[derive(Debug, Default)]
pub struct ChangeWriter {
    bytes: Vec<u8>,
    /// Where the last pushed message is, so that one that feeds many queues is written once.
    last_message: Option<Range<usize>>,
    /// The last `Settle`, which is held back so that a run of acknowledgements becomes one change.
    settling: Option<(u64, Range<u64>)>,
}

impl ChangeWriter {
    /// Adds a change.
    pub fn write(&mut self, change: Change<'_>) {
        if let Change::Settle { queue, positions } = &change
            && let Some((held_queue, held)) = &mut self.settling
            && (*held_queue, held.end) == (*queue, positions.start)
        {
            held.end = positions.end;
            return;
        }
        self.make_room(match change {
            Change::Put { key, value } => key.len() + value.len(),
            Change::Delete { key } => key.len(),
            Change::Push { message, .. } => message.len(),
            Change::Settle { .. } | Change::Clear { .. } => 0,
        });
        self.end_run();
        let out = &mut self.bytes;
        match change {
            Change::Put { key, value } => {
                out.push(PUT);
                put_bytes(out, key);
                put_bytes(out, value);
            }
            Change::Delete { key } => {
                out.push(DELETE);
                put_bytes(out, key);
            }
            Change::Push { queue, position, label, message } => {
                let again = self.last_message.clone().is_some_and(|last| out[last] == *message);
                put_change(out, if again { PUSH_AGAIN } else { PUSH }, [queue, position, label.into()]);
                if !again {
                    put_bytes(out, message);
                    self.last_message = Some(out.len() - message.len()..out.len());
                }
            }
            Change::Settle { queue, positions } => self.settling = Some((queue, positions)),
            Change::Clear { queue } => put_change(out, CLEAR, [queue]),
        }
    }

    /// Pushes the last message to another queue, without comparing it. Returns false if the batch has none.
    pub(crate) fn push_again(&mut self, queue: u64, position: u64, label: u32) -> bool {
        if self.last_message.is_some() {
            self.make_room(0);
            self.end_run();
            put_change(&mut self.bytes, PUSH_AGAIN, [queue, position, label.into()]);
        }
        self.last_message.is_some()
    }

    /// On a microcontroller the buffer grows in small steps, as the heap may have no free block of twice its size.
    #[inline]
    fn make_room(&mut self, text: usize) {
        // The numbers of a change, and of a `Settle` on either side of it.
        const NUMBERS: usize = 96;
        if cfg!(target_os = "none") && self.bytes.capacity() - self.bytes.len() < text + NUMBERS {
            self.bytes.reserve_exact(text + NUMBERS + self.bytes.len() / 8);
        }
    }

    fn end_run(&mut self) {
        if let Some((queue, Range { start, end })) = self.settling.take() {
            put_change(&mut self.bytes, SETTLE, [queue, start, end.saturating_sub(start)]);
        }
    }

    /// About how many bytes the batch has so far.
    pub fn len(&self) -> usize {
        self.bytes.len() + usize::from(self.settling.is_some())
    }

    /// Whether it has no change.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The batch's bytes. The writer starts a new one.
    pub fn finish(&mut self) -> Vec<u8> {
        self.end_run();
        core::mem::take(self).bytes
    }
}
