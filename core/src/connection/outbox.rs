//! A connection's unsent bytes. Some are held back until the store has made a commit durable.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::mem::take;

use crate::budget::{Audit, Budget, Tier, footprint};
use crate::collections::prefetch_after;
use crate::journal::{CAN_STORE, Commit};
use crate::message::SharedMessage;

/// Which of the packets that are held back a new one may overtake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// A ping overtakes everything but the CONNACK, so that a failing disk does not look like a dead connection.
    Ping,
    /// A message overtakes acknowledgements, so that a slow disk delays only those who need it.
    Message,
    /// An acknowledgement overtakes nothing [MQTT-4.6.0-2].
    Ack,
    /// A PUBREL is ordered like an acknowledgement, but the peer has to answer it.
    PubRel,
    /// A packet that overtakes nothing, and that only pings overtake.
    Barrier,
    /// Nothing overtakes the CONNACK [MQTT-3.2.0-1].
    ConnAck,
}

enum Piece {
    Bytes(Vec<u8>),
    /// A large payload, sent from where it is.
    Payload(SharedMessage),
}

impl Piece {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Payload(message) => message.get().payload,
        }
    }

    fn free(self, budget: &mut Budget) {
        match self {
            Self::Bytes(bytes) => budget.recycle(bytes),
            Self::Payload(message) => budget.discard(message),
        }
    }
}

/// Bytes leave in the order `sealed`, `open`, `held`. New packets are appended to `open`, or to `held` if they must
/// wait for a commit. `open` is moved to `sealed` when it is partly written, or a separate piece has to follow it.
#[derive(Default)]
pub(crate) struct Outbox {
    open: Vec<u8>,
    len: usize,
    /// Whether the first packet in `held` is the CONNACK.
    holds_connack: bool,
    /// The commit of the last packet in `held` that messages may not overtake.
    barrier: Commit,
    /// The commit of the last packet in `held` that the peer will have to answer.
    request: Commit,
    held: VecDeque<(Commit, Piece)>,
    sealed: VecDeque<Piece>,
    /// How many bytes of the first sealed piece have been written.
    cursor: usize,
}

impl Outbox {
    /// Unsent bytes, those that are held back included.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn awaits_commit(&self) -> bool {
        CAN_STORE && !self.held.is_empty()
    }

    pub fn awaits_commit_before(&self, commit: Commit) -> bool {
        self.held.front().is_some_and(|(first, _)| *first < commit)
    }

    /// Whether a packet that the peer would have to answer is held back.
    pub fn holds_back_requests(&self) -> bool {
        self.request > Commit::NONE
    }

    pub fn has_output(&self) -> bool {
        !self.open.is_empty() || !self.sealed.is_empty()
    }

    /// Adds a packet of at most `size` bytes, followed by `payload` if that is too large to copy. The packet is sent
    /// once `after` is durable. Returns false, having added nothing, if the tier has no room.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn write(
        &mut self,
        budget: &mut Budget,
        (order, after): (Order, Commit),
        (size, tier): (usize, Tier),
        payload: Option<&SharedMessage>,
        encode: impl FnOnce(&mut Vec<u8>),
    ) -> bool {
        let is_blocked = match order {
            Order::Ping => self.holds_connack,
            Order::Message => self.barrier > Commit::NONE,
            _ => self.awaits_commit(),
        };
        let waits = CAN_STORE && (is_blocked || after > Commit::NONE);
        let buffer = if waits {
            self.held_buffer(budget, (order, after), (size, tier))
        } else {
            budget.reserve(&mut self.open, size, tier).then_some(&mut self.open)
        };
        let Some(buffer) = buffer else { return false };
        let before = buffer.len();
        encode(buffer);
        let written = buffer.len() - before;
        debug_assert!(written <= size, "a packet outgrew its reservation");
        prefetch_after(buffer.as_ptr_range().end);
        self.len += written;
        if let Some(message) = payload {
            self.attach(budget, message, waits);
        }
        true
    }

    #[inline(never)]
    fn held_buffer(
        &mut self,
        budget: &mut Budget,
        (order, after): (Order, Commit),
        (size, tier): (usize, Tier),
    ) -> Option<&mut Vec<u8>> {
        let after = self.held.back().map_or(after, |(last, _)| after.max(*last));
        match self.held.back_mut() {
            Some((last, Piece::Bytes(buffer))) if *last == after => {
                budget.reserve(buffer, size, tier).then_some(())?
            }
            _ => {
                let mut buffer = Vec::new();
                budget.reserve(&mut buffer, size, tier).then_some(())?;
                budget.extend(&mut self.held).push_back((after, Piece::Bytes(buffer)));
            }
        }
        match order {
            Order::Ping | Order::Ack => {}
            Order::PubRel => self.request = after,
            Order::Message | Order::Barrier | Order::ConnAck => (self.barrier, self.request) = (after, after),
        }
        self.holds_connack |= order == Order::ConnAck;
        match self.held.back_mut() {
            Some((_, Piece::Bytes(buffer))) => Some(buffer),
            _ => None,
        }
    }

    #[cold]
    fn attach(&mut self, budget: &mut Budget, message: &SharedMessage, waits: bool) {
        let piece = Piece::Payload(message.clone());
        self.len += piece.bytes().len();
        match self.held.back() {
            Some(&(after, _)) if waits => budget.extend(&mut self.held).push_back((after, piece)),
            _ => self.append(budget, piece),
        }
    }

    fn seal(&mut self, budget: &mut Budget) {
        if !self.open.is_empty() {
            budget.extend(&mut self.sealed).push_back(Piece::Bytes(take(&mut self.open)));
        }
    }

    /// Joins bytes to those before them where it can, so that they leave in one write.
    fn append(&mut self, budget: &mut Budget, piece: Piece) {
        match piece {
            Piece::Bytes(bytes) if self.open.is_empty() => self.open = bytes,
            Piece::Bytes(bytes) if budget.reserve(&mut self.open, bytes.len(), Tier::Backlog) => {
                self.open.extend_from_slice(&bytes);
                budget.recycle(bytes);
            }
            piece => {
                self.seal(budget);
                budget.extend(&mut self.sealed).push_back(piece);
            }
        }
    }

    /// Lets out what was held back for the batches up to `durable`.
    pub fn committed(&mut self, budget: &mut Budget, durable: Commit) {
        while let Some((_, piece)) = self.held.pop_front_if(|(after, _)| *after <= durable) {
            self.append(budget, piece);
            self.holds_connack = false;
        }
        for mark in [&mut self.barrier, &mut self.request].into_iter().filter(|mark| **mark <= durable) {
            *mark = Commit::NONE;
        }
        if self.held.is_empty() {
            budget.take(&mut self.held);
        }
    }

    #[inline]
    pub fn output(&self) -> &[u8] {
        self.sealed.front().map_or(&self.open, |piece| &piece.bytes()[self.cursor..])
    }

    #[inline]
    pub fn consume(&mut self, budget: &mut Budget, count: usize) {
        let available = self.output().len();
        self.len -= count.min(available);
        if count < available {
            if self.sealed.is_empty() {
                self.seal(budget);
            }
            self.cursor += count;
        } else if let Some(piece) = self.sealed.pop_front() {
            piece.free(budget);
            self.cursor = 0;
            if self.sealed.is_empty() {
                budget.take(&mut self.sealed);
            }
        } else {
            budget.recycle(take(&mut self.open));
        }
    }

    pub fn free(mut self, budget: &mut Budget) {
        let held = budget.take(&mut self.held).into_iter().map(|(_, piece)| piece);
        budget.take(&mut self.sealed).into_iter().chain(held).for_each(|piece| piece.free(budget));
        budget.recycle(self.open);
    }

    pub fn audit(&self, audit: &mut Audit) {
        audit.bytes += self.open.capacity() + footprint(&self.held) + footprint(&self.sealed);
        let mut len = self.open.len();
        for piece in self.sealed.iter().chain(self.held.iter().map(|(_, piece)| piece)) {
            len += piece.bytes().len();
            match piece {
                Piece::Bytes(bytes) => audit.bytes += bytes.capacity(),
                Piece::Payload(message) => audit.message(message),
            }
        }
        assert_eq!(self.len, len - self.cursor, "an outbox's length is wrong");
    }
}
