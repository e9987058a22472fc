//! The requests of a client that the broker has yet to answer.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use hikyaku_core::codec::Reason;

/// Where the broker's answer is put. If the caller has dropped its copy, the answer is forgotten with the request.
pub(super) type Answer = Arc<OnceLock<Reason>>;

#[derive(Default)]
pub(super) struct Requests {
    /// By packet identifier.
    open: HashMap<u16, Request>,
    last_id: u16,
}

struct Request {
    answer: Answer,
    /// Whether the next PUBCOMP answers a PUBREL that was sent ahead of the PUBLISH.
    awaits_extra_pubcomp: bool,
}

impl Requests {
    pub fn len(&self) -> usize {
        self.open.len()
    }

    /// Gives a new request a packet identifier, of which one must be free.
    pub fn open(&mut self, awaits_extra_pubcomp: bool) -> (u16, Answer) {
        let mut ids = (self.last_id..=u16::MAX).skip(1).chain(1..=self.last_id);
        self.last_id = ids.find(|id| !self.open.contains_key(id)).expect("the caller has waited for one");
        let answer = Answer::default();
        self.open.insert(self.last_id, Request { answer: answer.clone(), awaits_extra_pubcomp });
        (self.last_id, answer)
    }

    pub fn answer(&mut self, packet_id: u16, reason: Reason) {
        if let Some(request) = self.open.remove(&packet_id) {
            request.answer.get_or_init(|| reason);
        }
    }

    pub fn answer_with_pubcomp(&mut self, packet_id: u16, reason: Reason) {
        match self.open.get_mut(&packet_id) {
            Some(request) if request.awaits_extra_pubcomp => request.awaits_extra_pubcomp = false,
            _ => self.answer(packet_id, reason),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identifiers_go_round_and_skip_those_in_use() {
        let mut requests = Requests::default();
        let (held, answer) = requests.open(false);
        for expected in (2..=u16::MAX).chain([2, 3]) {
            assert_eq!(requests.open(false).0, expected);
            requests.answer(expected, Reason::SUCCESS);
        }
        assert_eq!((held, answer.get(), requests.len()), (1, None, 1));
    }
}
