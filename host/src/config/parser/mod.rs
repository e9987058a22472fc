//! The grammar: lines, the block that each belongs to, and included files.

mod finish;
mod names;
mod structure;

use std::cell::Cell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use hikyaku_core::config::ShareSettings;
use hikyaku_core::log::Levels;

pub use self::names::option_names;
use self::names::{Entry, ONCE};
use super::plugin::Plugin;
use super::report::Seen;
use super::value::{Outcome, Setter, Value};
use super::{DEFAULT_PORT, Error, Host, Note, Place, Settings, Socket, bridge, global, listener, text};

/// A valid configuration, with the notes about it.
#[derive(Clone, Debug)]
pub struct Parsed {
    /// Its settings.
    pub settings: Settings,
    /// To log at the start: ignored options, rules that would loop, and what does not survive an outage.
    pub notes: Vec<Note>,
    /// Where Mosquitto would behave otherwise with this file.
    pub differences: Vec<Note>,
}

/// Reads a configuration from memory. It opens no file, so `include_dir` is an error.
pub fn parse(text: impl AsRef<[u8]>) -> Result<Parsed, Error> {
    let mut parser = Parser::default();
    parser.read_bytes(Path::new("configuration"), text.as_ref(), false)?;
    parser.finish(&[])
}

/// The configuration file, and the flags that override it. It is kept, to be read again at a reload.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Source {
    /// The mosquitto.conf to read; without one, only this machine can connect.
    pub file: Option<PathBuf>,
    /// Ports for this machine's clients, if the file declares no listener. The default is 1883.
    pub ports: Vec<u16>,
    /// The kinds of line to log, whatever the file says.
    pub log_types: Option<Levels>,
    /// Where to write TLS secrets.
    pub tls_keylog: Option<PathBuf>,
}

impl Source {
    /// Reads the file and those that it includes, and no other.
    pub fn read(&self) -> Result<Parsed, Error> {
        let mut parser = Parser::default();
        if let Some(file) = &self.file {
            parser.read_file(file, true)?;
        }
        let mut parsed = parser.finish(&self.ports)?;
        let settings = &mut parsed.settings;
        settings.broker.log_types = self.log_types.unwrap_or(settings.broker.log_types);
        settings.tls_keylog.clone_from(&self.tls_keylog);
        settings.origin = self.file.clone().map(|file| (file, self.ports.first().copied()));
        Ok(parsed)
    }
}

/// What has been read so far.
#[derive(Default)]
pub(super) struct Parser {
    settings: Settings,
    notes: Vec<Note>,
    cursor: Cursor,
    /// The first line of each option.
    seen: Seen,
    /// The options of [`ONCE`] that were given, each with the index of its block.
    given: HashSet<(&'static str, usize)>,
    warned: HashSet<(&'static str, &'static str)>,
    per_listener_settings: bool,
    access: listener::Access,
    listeners: Vec<listener::Block>,
    /// The index of Mosquitto's default listener, which takes the options that come before any `listener` line.
    default_listener: Option<usize>,
    /// The first option that restricts access to the default listener. If that listener is never opened, the option
    /// is an error, because ignoring it could leave the broker open.
    default_restriction: Option<(&'static str, Place)>,
    bridges: Vec<bridge::Block>,
    plugins: Vec<Plugin>,
    /// The `share_*` lines for a single ShareName: that name, the option and its value. They are applied last,
    /// because they build on defaults that a later line may set.
    named_shares: Vec<(String, Setter<ShareSettings>, String)>,
    /// The files that an `include_dir` line has just named. They are read before the next line.
    includes: Vec<PathBuf>,
}

/// The position in one file. An included file starts outside any block.
#[derive(Default)]
struct Cursor {
    place: Place,
    may_include: bool,
    listener: Option<usize>,
    bridge: Option<usize>,
}

impl Parser {
    fn read_file(&mut self, file: &Path, may_include: bool) -> Result<(), Error> {
        let bytes = text::read(file).map_err(|error| Error::Unreadable(file.into(), error))?;
        self.read_bytes(file, &bytes, may_include)
    }

    fn read_bytes(&mut self, file: &Path, bytes: &[u8], may_include: bool) -> Result<(), Error> {
        let start = Cursor { place: Place::new(file, 0), may_include, ..Cursor::default() };
        let outer = std::mem::replace(&mut self.cursor, start);
        for line in text::clean(file, bytes)?.lines() {
            self.cursor.place.line += 1;
            if !line.is_empty() {
                self.read_line(line).map_err(|cause| self.cursor.place.error(cause))?;
            }
            for included in std::mem::take(&mut self.includes) {
                self.read_file(&included, false)?;
            }
        }
        self.cursor = outer;
        Ok(())
    }

    fn read_line(&mut self, line: &str) -> Outcome {
        let (word, text) = text::first_word(line);
        let (name, entry) = names::find(word).ok_or_else(|| names::unknown(word, text))?;
        if text.is_empty() {
            return Err(format!("`{name}` needs a value"));
        }
        // The first line of a list replaces its default.
        match name {
            _ if self.seen.contains_key(name) => {}
            "log_dest" => self.settings.log.destinations.clear(),
            "log_type" => self.settings.broker.log_types = Levels::NONE,
            _ => {}
        }
        let (value, place) = (Value { text, warning: &Cell::new(None) }, self.cursor.place.clone());
        let block = self.apply(entry, value).map_err(|cause| format!("`{name}`: {cause}"))?;
        if ONCE.contains(&name) && !self.given.insert((name, block)) {
            return Err(format!("`{name}` is given twice"));
        }
        if let Some(warning) = value.warning.get().filter(|&warning| self.warned.insert((name, warning))) {
            self.notes.push(place.warning(format!("`{name}` {warning}")));
        }
        if let Entry::Bridge(_) | Entry::BridgeTransport(_) | Entry::Lane(_) = entry {
            self.bridges[block].seen.insert(name, place.clone());
        }
        if self.default_restriction.is_none()
            && self.default_listener.is_some_and(|index| self.restricts_access(index))
        {
            self.default_restriction = Some((name, place.clone()));
        }
        self.seen.entry(name).or_insert(place);
        Ok(())
    }

    fn restricts_access(&self, listener: usize) -> bool {
        self.listeners[listener].restricts_access()
            || self.plugins.iter().any(|plugin| plugin.is_chosen_by(listener))
    }

    /// Applies an option, and returns the index of the listener or bridge that took it, else 0.
    fn apply(&mut self, entry: Entry, value: Value<'_>) -> Outcome<usize> {
        let index = match entry {
            Entry::Listener(_) => self.current_listener(),
            Entry::Access(_) if self.per_listener_settings => self.current_listener(),
            Entry::Bridge(_) | Entry::BridgeTransport(_) | Entry::Lane(_) => self.current_bridge()?,
            _ => 0,
        };
        match entry {
            Entry::Structure(set) => set(self, value),
            Entry::Host(set) => set(&mut self.settings, value),
            Entry::Broker(set) => set(&mut self.settings.broker, value),
            Entry::Limit(set) => set(&mut self.settings.broker.limits, value),
            Entry::Share(set, words) => self.share(set, words, value),
            Entry::Listener(set) => set(&mut self.listeners[index], value),
            Entry::Access(set) if self.per_listener_settings => set(&mut self.listeners[index].access, value),
            Entry::Access(set) => set(&mut self.access, value),
            Entry::Bridge(set) => set(&mut self.bridges[index].bridge, value),
            Entry::BridgeTransport(set) => set(&mut self.bridges[index], value),
            Entry::Lane(set) => self.bridges[index].lanes.set(set, &self.cursor.place, value),
            Entry::Unsupported(set) => set(&mut (), value),
        }?;
        Ok(index)
    }

    fn share(&mut self, set: Setter<ShareSettings>, words: usize, value: Value<'_>) -> Outcome {
        let Some(name) = value.words().nth(words) else {
            return set(&mut self.settings.broker.sharing.defaults, value);
        };
        set(&mut ShareSettings::default(), value)?;
        self.named_shares.push((global::share_name(name)?, set, value.text.into()));
        Ok(())
    }

    fn current_bridge(&self) -> Outcome<usize> {
        self.cursor.bridge.ok_or_else(|| "must follow a `connection` line in the same file".into())
    }

    fn current_listener(&mut self) -> usize {
        self.cursor.listener.unwrap_or_else(|| self.default_listener())
    }

    fn default_listener(&mut self) -> usize {
        *self.default_listener.get_or_insert_with(|| {
            let socket = Socket::Tcp { host: Host::Any, port: DEFAULT_PORT };
            self.listeners.push(listener::Block::new(self.cursor.place.clone(), socket));
            self.listeners.len() - 1
        })
    }
}
