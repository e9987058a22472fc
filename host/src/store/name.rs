//! The names of the store's files.

use std::fmt;

/// Ends the name of a file that is still being made.
pub const UNFINISHED: &str = ".new";
/// Ends the name of a file that has been set aside.
pub const DAMAGED: &str = ".damaged";

/// This file is in the folder while an import is unfinished, so that the next start begins it again.
pub const IMPORTING: &str = "hikyaku.importing";
/// This file is in a backup's folder until the backup is finished.
pub const INCOMPLETE: &str = "hikyaku.incomplete";

/// What a file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Batches, in the order in which they came.
    Journal,
    /// What a range of journals did to the keys and to the index of runs.
    Table,
    /// Runs of queued messages.
    Spill,
}

/// A file's name. Those of one kind sort from the oldest to the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub kind: Kind,
    /// For a table, the number of the last journal that it covers.
    pub number: u64,
    /// For a table, that of the first. Otherwise the same as `number`.
    pub first: u64,
    /// Goes into every checksum. It is in the name so that no damage to the file can lose it.
    pub salt: u32,
}

impl Name {
    /// No store reaches this number, and adding to a lower one cannot overflow.
    pub const MAX_NUMBER: u64 = 1 << 56;

    /// The name of a journal or a spill file.
    pub fn new(kind: Kind, number: u64, salt: u32) -> Self {
        Self { kind, number, first: number, salt }
    }

    /// `None` for a file that is not the store's: the folder may hold others.
    pub fn parse(text: &str) -> Option<Self> {
        let (stem, extension) = text.split_once('.')?;
        let kinds = [Kind::Journal, Kind::Table, Kind::Spill];
        let kind = kinds.into_iter().find(|kind| kind.extension() == extension)?;
        let (numbers, salt) = stem.rsplit_once('-')?;
        let (first, number) = numbers.split_once('-').unwrap_or((numbers, numbers));
        let salt = u32::from_str_radix(salt, 16).ok()?;
        let name = Self { kind, number: number.parse().ok()?, first: first.parse().ok()?, salt };
        (name.first <= name.number && name.number < Self::MAX_NUMBER && name.to_string() == text)
            .then_some(name)
    }

    /// The name with a further ending.
    pub fn with(self, ending: &str) -> String {
        format!("{self}{ending}")
    }
}

impl Kind {
    fn extension(self) -> &'static str {
        match self {
            Self::Journal => "journal",
            Self::Table => "table",
            Self::Spill => "spill",
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind == Kind::Table {
            write!(out, "{:08}-", self.first)?;
        }
        write!(out, "{:08}-{:08x}.{}", self.number, self.salt, self.kind.extension())
    }
}
