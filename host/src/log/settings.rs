//! The `log_*` options.

use std::fmt::Write;
use std::path::PathBuf;
use std::time::SystemTime;

use chrono::format::{Item, StrftimeItems};
use chrono::{DateTime, Local, SecondsFormat, Utc};
use hikyaku_core::log::Level;
use serde_json::Value;

/// Where log lines go, and what they look like.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogSettings {
    /// Each line goes to all of these.
    pub destinations: Vec<Destination>,
    /// Whether a line is plain text or JSON.
    pub format: LogFormat,
    /// Whether a line starts with the time. Syslog and `tracing` add their own.
    pub timestamp: bool,
    /// The format of that time in plain text.
    pub timestamp_format: Timestamp,
    /// Syslog's `local0` to `local7`; `None` is `daemon`.
    pub facility: Option<u8>,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self {
            destinations: vec![Destination::Stderr],
            format: LogFormat::Text,
            timestamp: true,
            timestamp_format: Timestamp::default(),
            facility: None,
        }
    }
}

impl LogSettings {
    /// A whole line for a stream, a file or a topic, without its line feed.
    pub(super) fn line(&self, level: Level, time: SystemTime, text: &str) -> String {
        let mut line = String::new();
        if self.timestamp && self.format == LogFormat::Text {
            // Formatting fails at a code that is only for parsing, such as `%#z`. The timestamp is then cut short.
            let stamp = DateTime::<Local>::from(time).format_with_items(self.timestamp_format.0.iter());
            write!(line, "{stamp}: ").ok();
        }
        line + &self.message(level, time, text)
    }

    /// The same without the timestamp that plain text starts with.
    pub(crate) fn message(&self, level: Level, time: SystemTime, text: &str) -> String {
        if self.format == LogFormat::Text {
            return text.into();
        }
        let mut object = String::from("{");
        if self.timestamp {
            let time = DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Millis, true);
            object += &format!(r#""time":"{time}","#);
        }
        object + &format!(r#""level":"{}","message":{}}}"#, log_type(level), Value::from(text))
    }
}

fn log_type(level: Level) -> &'static str {
    match level {
        Level::Error => "error",
        Level::Warning => "warning",
        Level::Notice => "notice",
        Level::Information => "information",
        Level::Debug => "debug",
        Level::Subscribe => "subscribe",
        Level::Unsubscribe => "unsubscribe",
    }
}

/// A `log_format`. Events for `tracing` are always plain text, since its subscriber formats them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    /// Mosquitto's lines.
    Text,
    /// One object a line, with `time`, `level` and `message`.
    Json,
}

/// A `log_dest`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
    /// The local syslog daemon.
    Syslog,
    /// Topics under `$SYS/broker/log/`.
    Topic,
    /// The end of a file.
    File(PathBuf),
    /// Events of the `tracing` crate, for a program that embeds the broker.
    Tracing,
}

/// A `strftime` format, for local time. The default is Unix seconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timestamp(Vec<Item<'static>>);

impl Timestamp {
    /// `None` if the format has an unknown `%` code.
    pub fn format(format: &str) -> Option<Self> {
        StrftimeItems::new(format).parse_to_owned().ok().map(Self)
    }
}

impl Default for Timestamp {
    fn default() -> Self {
        Self::format("%s").expect("a valid format")
    }
}
