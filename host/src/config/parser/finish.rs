//! What can be settled only when every line has been read.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};

use hikyaku_core::log::{Escaped, Level};

use super::{Parsed, Parser};
use crate::config::value::Value;
use crate::config::{DEFAULT_PORT, Error, Host, Note, Socket, advice, loops};

impl Parser {
    /// `local_ports` are opened if no line declares a listener.
    pub(super) fn finish(mut self, local_ports: &[u16]) -> Result<Parsed, Error> {
        self.finish_listeners(local_ports)?;
        self.finish_bridges()?;
        self.finish_sharing();
        self.check_persistence()?;
        if self.seen.contains_key("max_inflight_messages") && !self.seen.contains_key("receive_maximum") {
            let limits = &mut self.settings.broker.limits;
            limits.receive_maximum = limits.max_inflight_messages;
        }
        self.notes.extend(loops::find(&self.settings, &self.bridges));
        self.notes.extend(advice::losses(&self.settings, &self.bridges, &self.seen));
        let differences = advice::differences(&self.settings, &self.bridges, &self.seen);
        Ok(Parsed { settings: self.settings, notes: self.notes, differences })
    }

    fn finish_listeners(&mut self, local_ports: &[u16]) -> Result<(), Error> {
        let has_port = self.seen.contains_key("port") || self.seen.contains_key("bind_address");
        let is_local_only = !has_port && !self.seen.contains_key("listener");
        if is_local_only {
            self.default_listener();
        } else if !local_ports.is_empty() {
            let text = "-p has no effect, because the configuration declares a listener".into();
            self.notes.push(Note { level: Level::Warning, place: None, text });
        }
        self.settings.listeners.clear();
        for (index, mut block) in std::mem::take(&mut self.listeners).into_iter().enumerate() {
            if !self.per_listener_settings {
                block.access = self.access.clone();
            }
            self.plugins.iter().try_for_each(|plugin| plugin.apply(index, &mut block))?;
            if is_local_only {
                for &port in if local_ports.is_empty() { &[DEFAULT_PORT] } else { local_ports } {
                    block.listener.socket = Socket::Tcp { host: Host::Loopback, port };
                    self.settings.listeners.push(block.clone().finish(&mut self.notes)?);
                }
            } else if self.default_listener == Some(index) && !has_port {
                if let Some((name, place)) = &self.default_restriction {
                    let cause = "would protect no listener here; put it after a `listener` line of this file";
                    return Err(place.error(format!("`{name}` {cause}")));
                }
                let text =
                    "options for a listener have no effect here, before any `listener` line of this file";
                self.notes.push(block.place.warning(text));
            } else {
                self.settings.listeners.push(block.finish(&mut self.notes)?);
            }
        }
        Ok(())
    }

    fn finish_bridges(&mut self) -> Result<(), Error> {
        let mut taken = HashMap::new();
        for block in &mut self.bridges {
            let bridge = block.finish(&mut self.notes)?;
            let rules = &bridge.rules;
            for (what, key) in [("name", &rules.name), ("`local_clientid`", &rules.local_clientid)] {
                if let Some(first) = taken.insert((what, key.clone()), block.place.clone()) {
                    let cause = format!("has the same {what} as the one at {first}: {}", Escaped(key));
                    return Err(block.place.error(block.about(&cause)));
                }
            }
            self.settings.bridges.push(bridge);
        }
        Ok(())
    }

    /// A hub that keeps its store in another place than its operator thinks would seem to have lost it.
    fn check_persistence(&self) -> Result<(), Error> {
        let persistence = &self.settings.persistence;
        let (options, cause): (&[_], _) = match persistence.url {
            Some(_) if !persistence.enabled => {
                (&["persistence_url"], "cannot be used with `persistence false`")
            }
            Some(_) => (
                &["persistence_location", "persistence_file", "persistence_sync"],
                "is for a store in files, and cannot be used with `persistence_url`",
            ),
            None => (
                &[
                    "persistence_name",
                    "persistence_password_file",
                    "persistence_lease",
                    "persistence_max_bytes",
                ],
                "needs `persistence_url`",
            ),
        };
        let found = options.iter().find_map(|option| Some((option, self.seen.get(option)?)));
        found.map_or(Ok(()), |(option, place)| Err(place.error(format!("`{option}` {cause}"))))
    }

    fn finish_sharing(&mut self) {
        let sharing = &mut self.settings.broker.sharing;
        let mut by_name = BTreeMap::new();
        for (name, set, text) in self.named_shares.drain(..) {
            let value = Value { text: &text, warning: &Cell::new(None) };
            set(by_name.entry(name).or_insert(sharing.defaults), value).expect("checked when it was read");
        }
        sharing.by_name = by_name.into_iter().collect();
        let mut declared = HashSet::new();
        sharing.declared.retain(|group| declared.insert((group.name.clone(), group.filter.clone())));
    }
}
