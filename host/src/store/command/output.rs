//! What `store export` and `store purge` print, which is the same whether or not a broker is running.

use std::io::{self, Write};

use data_encoding::BASE64;
use hikyaku_core::log::Escaped;
use hikyaku_core::{Message, codec};
use serde_json::{Value, json};

use crate::properties::Properties;
pub use crate::store::clock::Timestamp;

/// Describes a message. `clocks` turns its arrival into Unix time.
pub fn message_json(message: &Message<'_>, clocks: Timestamp) -> Value {
    let text = String::from_utf8_lossy;
    let mut object = json!({
        "topic": text(message.topic),
        "qos": message.qos as u8,
        "retain": message.retain,
        "client_id": text(message.origin.client_id),
        "username": message.origin.username.map(text),
        "arrived_ms": clocks.wall_at(message.arrival.time()),
        "expiry_interval": message.expiry,
    });
    match str::from_utf8(message.payload) {
        Ok(payload) => object["payload"] = payload.into(),
        Err(_) => object["payload_base64"] = BASE64.encode(message.payload).into(),
    }
    let properties = Properties::decode(codec::Properties(message.properties));
    let pairs = Some(properties.user_properties).filter(|pairs| !pairs.is_empty());
    for (name, value) in [
        ("payload_format", json!(properties.payload_format)),
        ("content_type", json!(properties.content_type)),
        ("response_topic", json!(properties.response_topic)),
        ("correlation_data_base64", json!(properties.correlation_data.map(|data| BASE64.encode(&data)))),
        ("user_properties", json!(pairs)),
    ] {
        if !value.is_null() {
            object[name] = value;
        }
    }
    object
}

/// Writes JSON on one line that is safe to show in a terminal.
pub fn write_json_line(out: &mut impl Write, value: &Value) -> io::Result<()> {
    // JSON lets these stand in a string, but they can break or reorder a line, or command a terminal.
    let is_unsafe =
        |it| matches!(it, '\u{7F}'..='\u{9F}' | '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    let line = serde_json::to_string(value)?;
    let mut rest = &*line;
    while let Some((at, letter)) = rest.char_indices().find(|&(_, letter)| is_unsafe(letter)) {
        write!(out, "{}\\u{:04x}", &rest[..at], u32::from(letter))?;
        rest = &rest[at + letter.len_utf8()..];
    }
    writeln!(out, "{rest}")
}

/// The error for a name that no queue has, or that several have.
pub fn unknown_queue(name: &str, is_ambiguous: bool) -> String {
    let how_many = if is_ambiguous { "more than one" } else { "no" };
    format!(
        "{how_many} queue is called {}: give a name that `store inspect` lists, or queue:NUMBER",
        Escaped(name)
    )
}

pub fn write_purged(out: &mut impl Write, deleted: u64, kept: u64) -> io::Result<()> {
    writeln!(out, "Deleted {deleted} messages.")?;
    if kept > 0 {
        writeln!(out, "Kept {kept} whose delivery has begun.")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_json_holds_no_control_character_and_reads_back_the_same() {
        let (value, mut line) = (json!({"é": "\n\u{1B}[2J\u{7F}\u{9B}\\\u{202E}é\u{2028}"}), Vec::new());
        write_json_line(&mut line, &value).unwrap();
        let expected = concat!(r#"{"é":"\n\u001b[2J\u007f\u009b\\\u202eé\u2028"}"#, "\n");
        assert_eq!(str::from_utf8(&line).unwrap(), expected);
        assert_eq!(serde_json::from_slice::<Value>(&line).unwrap(), value);
    }
}
