//! Payloads that say which message they are.

/// Names a message, wherever it goes.
pub type Letter = u32;

/// A Maximum Packet Size that small payloads fit and large ones do not.
pub const NARROW: usize = 200;

/// A Message Expiry Interval that outlasts any run.
pub const LASTING: u32 = 100_000_000;

const HEADER_LEN: usize = 6;

/// The letter and the length, then bytes that follow from them.
pub fn payload(letter: Letter, len: usize) -> Vec<u8> {
    let len = len.max(HEADER_LEN);
    let header = letter.to_be_bytes().into_iter().chain((len as u16).to_be_bytes());
    header.chain((HEADER_LEN..len).map(|at| letter as u8 ^ at as u8)).collect()
}

/// The letter in a message. Those of the broker itself, and the removal of a retained one, have none.
pub fn read(topic: &[u8], bytes: &[u8]) -> Option<Letter> {
    if topic.starts_with(b"$SYS/") || bytes.is_empty() {
        return None;
    }
    let letter = bytes.first_chunk().map(|first| Letter::from_be_bytes(*first));
    assert!(letter.is_some_and(|letter| payload(letter, bytes.len()) == bytes), "a payload was altered");
    letter
}
