//! Finding an option by its name.

use std::collections::BTreeMap;
use std::iter::repeat;
use std::sync::LazyLock;

use hikyaku_core::config::{self as rules, Config, Lane, Limits, ShareSettings};

use super::{Parser, structure};
use crate::config::value::{Options, Setter};
use crate::config::{Settings, bridge, global, lanes, listener};

/// An option, by what it sets.
#[derive(Clone, Copy)]
pub(super) enum Entry {
    Structure(Setter<Parser>),
    Host(Setter<Settings>),
    Broker(Setter<Config>),
    Limit(Setter<Limits>),
    /// With the number of words that come before any ShareName.
    Share(Setter<ShareSettings>, usize),
    Listener(Setter<listener::Block>),
    Access(Setter<listener::Access>),
    Bridge(Setter<rules::Bridge>),
    BridgeTransport(Setter<bridge::Block>),
    Lane(Setter<Lane>),
    Unsupported(Setter<()>),
}

type Row = (&'static str, Entry);

static ENTRIES: LazyLock<BTreeMap<&str, Entry>> = LazyLock::new(|| {
    fn rows<T>(table: Options<T>, kind: fn(Setter<T>) -> Entry) -> impl Iterator<Item = Row> {
        table.iter().map(move |&(name, set)| (name, kind(set)))
    }
    let unsupported = global::UNSUPPORTED.iter().flat_map(|(names, set)| names.iter().zip(repeat(*set)));
    rows(structure::OPTIONS, Entry::Structure)
        .chain(rows(global::HOST, Entry::Host))
        .chain(rows(global::BROKER, Entry::Broker))
        .chain(rows(global::LIMITS, Entry::Limit))
        .chain(rows(global::SHARE, |set| Entry::Share(set, 1)))
        .chain(rows(global::SHARE_PAIRS, |set| Entry::Share(set, 2)))
        .chain(rows(listener::OPTIONS, Entry::Listener))
        .chain(rows(listener::ACCESS, Entry::Access))
        .chain(rows(bridge::OPTIONS, Entry::Bridge))
        .chain(rows(bridge::TRANSPORT, Entry::BridgeTransport))
        .chain(rows(lanes::OPTIONS, Entry::Lane))
        .chain(unsupported.map(|(&name, set)| (name, Entry::Unsupported(set))))
        .collect()
});

const ALIASES: [(&str, &str); 9] = [
    ("addresses", "address"),
    ("auth_opt_acl_file", "plugin_opt_acl_file"),
    ("auth_opt_password_file", "plugin_opt_password_file"),
    ("auth_plugin", "plugin"),
    ("clientid", "remote_clientid"),
    ("maximum_qos", "max_qos"),
    ("password", "remote_password"),
    ("retained_persistence", "persistence"),
    ("username", "remote_username"),
];

/// Options that a block may have only once. For other options the last line wins, or the lines add up.
pub(super) const ONCE: &[&str] = &[
    "address",
    "auto_id_prefix",
    "bind_address",
    "bridge_alpn",
    "bridge_bind_address",
    "bridge_cafile",
    "bridge_capath",
    "bridge_certfile",
    "bridge_proxy",
    "bridge_tls_version",
    "control_socket",
    "local_clientid",
    "local_password",
    "local_username",
    "log_timestamp_format",
    "notification_topic",
    "persistence_file",
    "persistence_location",
    "persistence_name",
    "persistence_password_file",
    "persistence_url",
    "pid_file",
    "remote_clientid",
    "remote_password",
    "remote_password_file",
    "remote_username",
    "tls_version",
];

/// The name of every option, older spellings included.
pub fn option_names() -> impl Iterator<Item = &'static str> {
    ENTRIES.keys().copied().chain(ALIASES.map(|(alias, _)| alias))
}

/// The option's usual name, and what it does.
pub(super) fn find(word: &str) -> Option<Row> {
    let word = word.to_ascii_lowercase();
    let name = ALIASES.iter().find(|(alias, _)| *alias == word).map_or(word.as_str(), |(_, name)| name);
    ENTRIES.get_key_value(name).map(|(&name, &entry)| (name, entry))
}

/// The error for a line that starts with no option's name.
///
/// The word may be a password that slipped to a line of its own, or lost the space before it. So it is
/// quoted back only if it looks like an option, and not like one that takes a secret.
pub(super) fn unknown(word: &str, value: &str) -> String {
    let is_in_name = |letter: &char| letter.is_ascii_alphanumeric() || "_-.".contains(*letter);
    let name: String = word.chars().take_while(is_in_name).take(64).collect::<String>().to_ascii_lowercase();
    if name.starts_with("plugin_opt_") || name.starts_with("auth_opt_") {
        return "this is an option for a plugin, and plugins are not supported".into();
    }
    let distances = option_names().map(|known| (strsim::damerau_levenshtein(&name, known), known));
    let nearest = distances.min().filter(|&(distance, _)| distance * 2 < name.len());
    let may_be_secret = ["password", "psk"].iter().any(|secret| name.contains(secret)) || value.is_empty();
    let looks_like_option = name.contains('_') || nearest.is_some_and(|(distance, _)| distance <= 2);
    let quoted = if looks_like_option && !may_be_secret { format!(" `{name}`") } else { String::new() };
    match nearest {
        Some((0, known)) => format!("`{known}` must be followed by a space and its value"),
        Some((_, known)) => format!("unknown option{quoted}; did you mean `{known}`?"),
        None => format!("unknown option{quoted}"),
    }
}
