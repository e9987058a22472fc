//! Telling the operator how far a long command has come.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

/// Prints a line on standard error now and then. A command that ends within a second prints none.
pub(super) struct Progress {
    began: Instant,
    last_line: Option<Instant>,
}

impl Progress {
    pub fn new() -> Self {
        Self { began: Instant::now(), last_line: None }
    }

    /// Prints the line, unless there was one within the last two seconds.
    pub fn show(&mut self, line: impl Display) {
        if self.last_line.is_none_or(|last| last.elapsed() >= Duration::from_secs(2)) {
            self.show_stage(line);
        }
    }

    /// Prints the line however recent the last one is.
    pub fn show_stage(&mut self, line: impl Display) {
        if self.began.elapsed() >= Duration::from_secs(1) {
            self.last_line = Some(Instant::now());
            // The work goes on even if nobody reads this.
            writeln!(io::stderr(), "{line}").ok();
        }
    }
}
