//! A *run* is one row with some of one queue's items, in order. It never changes, and is deleted once all its items
//! are settled.

use hikyaku_core::store::Corrupt;

/// A run ends once its messages have this many bytes. It bounds what one unsettled item can keep in the database.
pub const RUN_BYTES: u64 = 64 << 10;

/// An item without its message.
#[derive(Clone, Copy)]
pub struct Entry {
    pub position: u64,
    pub label: u32,
    /// The length of the message.
    pub len: u64,
    /// The row of `hikyaku_shared` that has the message, unless the run itself has it.
    pub shared: Option<i64>,
}

/// The columns of a new row of `hikyaku_runs`.
#[derive(Default)]
pub struct Run {
    pub generation: i64,
    pub first: u64,
    pub last: u64,
    /// The length of all its messages, shared or not.
    pub bytes: u64,
    pub items: Vec<u8>,
    pub messages: Vec<u8>,
}

impl Run {
    pub fn push(&mut self, Entry { position, label, len, shared }: Entry, message: &[u8]) {
        if self.items.is_empty() {
            self.first = position;
        }
        let shared_id = shared.unwrap_or(0).cast_unsigned();
        put_numbers(&mut self.items, [position - self.last, label.into(), len, shared_id]);
        (self.last, self.bytes) = (position, self.bytes + len);
        if shared.is_none() {
            self.messages.extend_from_slice(message);
        }
    }
}

/// Reads the column `items`.
pub fn entries(mut items: &[u8]) -> Result<Vec<Entry>, Corrupt> {
    let (mut entries, mut position) = (Vec::new(), 0_u64);
    while !items.is_empty() {
        let [step, label, len, shared] = take_numbers(&mut items)?;
        position = position.checked_add(step).filter(|&position| position < u64::MAX).ok_or(Corrupt)?;
        let (label, len) = (label.try_into().or(Err(Corrupt))?, u32::try_from(len).or(Err(Corrupt))?.into());
        entries.push(Entry { position, label, len, shared: (shared != 0).then_some(shared.cast_signed()) });
    }
    Ok(entries)
}

pub fn put_numbers<const N: usize>(out: &mut Vec<u8>, numbers: [u64; N]) {
    for number in numbers {
        leb128::write::unsigned(out, number).expect("a vector takes any write");
    }
}

pub fn take_numbers<const N: usize>(bytes: &mut &[u8]) -> Result<[u64; N], Corrupt> {
    let mut numbers = [0; N];
    for number in &mut numbers {
        *number = leb128::read::unsigned(bytes).or(Err(Corrupt))?;
    }
    Ok(numbers)
}
