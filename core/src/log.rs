//! Kinds of log line, and clients' text made safe for one.

use core::fmt::{self, Write};

/// The kind of a log line, as Mosquitto's `log_type` names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Something is lost or broken.
    Error,
    /// Something needs an operator's eye.
    Warning,
    /// Clients and bridges coming and going.
    Notice,
    /// Starting, stopping and reloading.
    Information,
    /// Every PUBLISH.
    Debug,
    /// Every subscription.
    Subscribe,
    /// Every unsubscription.
    Unsubscribe,
}

/// A set of [`Level`]s. Lines of other levels are never formatted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Levels(u8);

impl Levels {
    /// No line at all.
    pub const NONE: Self = Self(0);
    /// Every line.
    pub const ALL: Self = Self(0x7F);

    /// This set and `level`.
    pub const fn with(self, level: Level) -> Self {
        Self(self.0 | 1 << level as u8)
    }

    /// Whether `level` is in the set.
    pub const fn contains(self, level: Level) -> bool {
        self.0 & 1 << level as u8 != 0
    }
}

impl Default for Levels {
    fn default() -> Self {
        Self::NONE.with(Level::Error).with(Level::Warning).with(Level::Notice).with(Level::Information)
    }
}

/// Escapes whatever would break or reorder a line.
pub(crate) struct OneLine<W>(pub W);

impl<W: Write> Write for OneLine<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|letter| {
            if letter.is_control() || matches!(letter, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}') {
                write!(self.0, "{}", letter.escape_default())
            } else {
                self.0.write_char(letter)
            }
        })
    }
}

/// Shows a peer's text on one line: control characters are escaped, and a long text is cut.
pub struct Escaped<T>(pub T);

impl<T: AsRef<[u8]>> fmt::Display for Escaped<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LONGEST: usize = 512;
        let text = self.0.as_ref();
        for chunk in text[..text.len().min(LONGEST)].utf8_chunks() {
            OneLine(&mut *out).write_str(chunk.valid())?;
            if !chunk.invalid().is_empty() {
                out.write_char(char::REPLACEMENT_CHARACTER)?;
            }
        }
        out.write_str(if text.len() > LONGEST { "..." } else { "" })
    }
}
