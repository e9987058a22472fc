//! What an edge tells its hub about itself, and how that is encoded.

use alloc::string::ToString;
use alloc::vec::Vec;
use core::time::Duration;

use super::{Backlog, Problem, Severity};
use crate::log::Escaped;
use crate::store::{Corrupt, Fields, put_bytes, put_number};

/// A site's own account of its state. The hub cannot check it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The messages that wait there for this hub.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
    /// The age of the oldest, in whole seconds.
    pub oldest: Option<Duration>,
    /// How many problems it has, listed or not.
    pub problems_total: usize,
    /// The worst of them.
    pub problems: Vec<Problem>,
}

impl Report {
    /// The most bytes that an encoded report may have.
    pub(crate) const MAX_LEN: usize = 1024;
    const MOST_PROBLEMS: usize = 5;
    const LONGEST_PROBLEM: usize = 400;

    /// Encodes four numbers, and then the severity and text of as many problems as fit into `room` bytes.
    pub(crate) fn encode(backlog: &Backlog, problems: &[Problem], room: usize) -> Vec<u8> {
        let (mut out, oldest) = (Vec::new(), backlog.oldest.map_or(0, |age| age.as_secs() + 1));
        for number in [backlog.messages, backlog.bytes, oldest, problems.len() as u64] {
            put_number(&mut out, number);
        }
        for Problem { severity, text, .. } in problems.iter().take(Self::MOST_PROBLEMS) {
            let fitted = out.len();
            put_number(&mut out, *severity == Severity::Critical);
            put_bytes(&mut out, &text.as_bytes()[..text.floor_char_boundary(Self::LONGEST_PROBLEM)]);
            if out.len() > room.min(Self::MAX_LEN) {
                out.truncate(fitted);
                break;
            }
        }
        out
    }

    /// Reads a peer's bytes. Each problem becomes one line of text.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Corrupt> {
        let mut fields = Fields(Some(bytes).filter(|it| it.len() <= Self::MAX_LEN).ok_or(Corrupt)?);
        let mut report = Self {
            messages: fields.number()?,
            bytes: fields.number()?,
            oldest: fields.number::<u64>()?.checked_sub(1).map(Duration::from_secs),
            problems_total: fields.number::<u32>()? as usize,
            problems: Vec::new(),
        };
        while !fields.0.is_empty() && report.problems.len() < report.problems_total.min(Self::MOST_PROBLEMS) {
            let severity = if fields.number::<u8>()? == 0 { Severity::Warning } else { Severity::Critical };
            let text = Escaped(fields.bytes()?).to_string();
            report.problems.push(Problem { severity, text, command: None });
        }
        Ok(report)
    }
}
