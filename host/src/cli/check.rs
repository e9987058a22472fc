//! `--test-config`.

use crate::config::{Error, Source};

/// What there is to say about a configuration that makes sense.
pub(super) fn report(source: &Source) -> Result<String, Error> {
    let parsed = source.read()?;
    let mut lines = Vec::new();
    if !parsed.differences.is_empty() {
        lines.push("Where this differs from Mosquitto:".into());
    }
    lines.extend(parsed.differences.iter().map(|note| format!("  {note}")));
    lines.extend(parsed.notes.iter().map(ToString::to_string));
    lines.push("Configuration file is OK.\n".into());
    Ok(lines.join("\n"))
}
