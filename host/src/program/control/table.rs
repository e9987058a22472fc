//! Columns for a listing of any length.

use std::io::{self, Write};

use hikyaku_core::log::Escaped;
use tabwriter::TabWriter;

/// So many rows are aligned with each other. Aligning all would keep them all in memory.
const ROWS_IN_A_BLOCK: usize = 1000;

pub(super) struct Table<const COLUMNS: usize> {
    /// They are written with the first row.
    headings: Option<[&'static str; COLUMNS]>,
    /// Lines of cells with tabs between them.
    block: Vec<String>,
}

impl<const COLUMNS: usize> Table<COLUMNS> {
    pub fn new(headings: [&'static str; COLUMNS]) -> Self {
        Self { headings: Some(headings), block: Vec::new() }
    }

    /// Adds a row. Its cells may be clients' text, and an empty one is shown as a dash.
    pub fn add(&mut self, cells: [&str; COLUMNS], out: &mut impl Write) -> io::Result<()> {
        self.block.extend(self.headings.take().map(|headings| headings.join("\t")));
        self.block
            .push(cells.map(|cell| Escaped(if cell.is_empty() { "-" } else { cell }).to_string()).join("\t"));
        if self.block.len() > ROWS_IN_A_BLOCK { self.write_block(out) } else { Ok(()) }
    }

    /// Writes the last rows, or `if_empty` if there were none.
    pub fn finish(mut self, if_empty: &str, out: &mut impl Write) -> io::Result<()> {
        if self.headings.is_some() { writeln!(out, "{if_empty}") } else { self.write_block(out) }
    }

    fn write_block(&mut self, out: &mut impl Write) -> io::Result<()> {
        let mut aligned = TabWriter::new(out);
        self.block.drain(..).try_for_each(|line| writeln!(aligned, "{line}"))?;
        aligned.flush()
    }
}
