//! Options that apply to the whole broker, wherever they stand.

use std::time::Duration;

use hikyaku_core::config::{Config, DeclaredGroup, Limits, RetryDelay, ShareSettings, Strategy};
use hikyaku_core::log::{Level, Levels};
use hikyaku_core::topic;

use super::Settings;
use super::value::{DAY, Options, Outcome, Setter, Value, from_value};
use crate::log::{Destination, LogFormat, Timestamp};

pub(super) const HOST: Options<Settings> = &[
    ("user", |s, v| v.set(&mut s.user)),
    ("pid_file", |s, v| v.set(&mut s.pid_file)),
    ("control_socket", |s, v| v.set(&mut s.control_socket)),
    ("set_tcp_nodelay", |s, v| v.set(&mut s.tcp_nodelay)),
    ("persistence", |s, v| v.set(&mut s.persistence.enabled)),
    ("persistence_location", |s, v| v.set(&mut s.persistence.location)),
    ("persistence_file", |s, v| v.set(&mut s.persistence.file)),
    ("persistence_sync", |s, v| v.limit(&mut s.persistence.sync_interval)),
    ("persistence_url", |s, v| v.set(&mut s.persistence.url)),
    ("persistence_password_file", |s, v| v.set(&mut s.persistence.password_file)),
    ("persistence_name", |s, v| store_name(v).map(|name| s.persistence.name = name)),
    ("persistence_lease", |s, v| v.within(1..=3600).map(|n| s.persistence.lease = Duration::from_secs(n))),
    ("persistence_max_bytes", |s, v| v.at_least(1 << 20, &mut s.persistence.max_bytes)),
    ("log_dest", |s, v| log_dest(&mut s.log.destinations, v)),
    ("log_format", |s, v| v.set(&mut s.log.format)),
    ("log_timestamp", |s, v| v.set(&mut s.log.timestamp)),
    ("log_timestamp_format", |s, v| v.set(&mut s.log.timestamp_format)),
    ("log_facility", |s, v| v.within(0..=7).map(|local| s.log.facility = Some(local))),
];

pub(super) const BROKER: Options<Config> = &[
    ("clientid_prefixes", |c, v| v.set(&mut c.clientid_prefixes)),
    ("check_retain_source", |c, v| v.set(&mut c.check_retain_source)),
    ("retain_available", |c, v| v.set(&mut c.retain_available)),
    ("retain_expiry_interval", |c, v| v.raised_to(1).map(|n: u32| c.retain_expiry_interval = MINUTE * n)),
    ("queue_qos0_messages", |c, v| v.set(&mut c.queue_qos0_messages)),
    ("upgrade_outgoing_qos", |c, v| v.set(&mut c.upgrade_outgoing_qos)),
    ("allow_duplicate_messages", |c, v| v.set(&mut c.allow_duplicate_messages)),
    ("persistent_client_expiration", |c, v| expiration(v).map(|span| c.persistent_client_expiration = span)),
    ("retry_interval", |c, v| v.limit(&mut c.retry_interval)),
    ("sys_interval", |c, v| v.limit(&mut c.sys_interval)),
    ("log_type", |c, v| log_type(&mut c.log_types, v)),
    ("connection_messages", |c, v| v.set(&mut c.connection_messages)),
    ("share_group", |c, v| v.get().map(|group| c.sharing.declared.push(group))),
];

pub(super) const LIMITS: Options<Limits> = &[
    (
        "memory_limit",
        |l, v| if v.integer()? == 0 { Ok(()) } else { v.at_least(1 << 16, &mut l.memory_limit) },
    ),
    ("max_packet_size", |l, v| v.at_least(20, &mut l.max_packet_size)),
    ("max_connect_size", |l, v| v.at_least(20, &mut l.max_connect_size)),
    ("message_size_limit", |l, v| v.limit(&mut l.message_size_limit)),
    ("max_property_bytes", |l, v| v.at_least(1, &mut l.max_property_bytes)),
    ("max_topic_levels", |l, v| v.at_least(1, &mut l.max_topic_levels)),
    ("max_subscriptions", |l, v| v.at_least(1, &mut l.max_subscriptions)),
    ("max_retained_bytes", |l, v| v.at_least(1, &mut l.max_retained_bytes)),
    ("max_inflight_messages", |l, v| window(v).map(|size| l.max_inflight_messages = size)),
    ("max_inflight_bytes", |l, v| v.limit(&mut l.max_inflight_bytes)),
    ("receive_maximum", |l, v| window(v).map(|size| l.receive_maximum = size)),
    ("max_queued_messages", |l, v| v.limit(&mut l.max_queued_messages)),
    ("max_queued_bytes", |l, v| v.limit(&mut l.max_queued_bytes)),
    ("max_session_bytes", |l, v| v.at_least(1, &mut l.max_session_bytes)),
    ("max_qos0_bytes", |l, v| v.at_least(1, &mut l.max_qos0_bytes)),
    ("max_memory_queue_bytes", |l, v| v.at_least(1, &mut l.max_memory_queue_bytes)),
    ("global_max_connections", |l, v| v.limit(&mut l.global_max_connections)),
    ("global_max_clients", |l, v| if v.integer()? > 0 { v.set(&mut l.global_max_clients) } else { Ok(()) }),
    ("max_pending_logins", |l, v| v.at_least(1, &mut l.max_pending_logins)),
    ("connect_timeout", |l, v| v.at_least(1, &mut l.connect_timeout)),
    ("max_keepalive", |l, v| v.limit(&mut l.max_keepalive)),
];

/// Each may end with the ShareName that it is for.
pub(super) const SHARE: Options<ShareSettings> = &[
    ("share_strategy", |s, v| v.set(&mut s.strategy)),
    ("share_ack_timeout", |s, v| v.limit(&mut s.ack_timeout)),
    ("share_max_attempts", |s, v| v.at_least(1, &mut s.max_attempts)),
    ("share_retry_refused", |s, v| v.set(&mut s.retry_refused)),
    ("share_max_inflight_messages", |s, v| v.limit(&mut s.max_inflight_messages)),
    ("share_sticky_levels", |s, v| v.limit(&mut s.sticky_levels)),
    ("share_max_queued_bytes", |s, v| v.at_least(1, &mut s.max_queued_bytes)),
    ("share_queue_full", |s, v| v.set(&mut s.queue_full)),
];

/// The same, for those that take two words.
pub(super) const SHARE_PAIRS: Options<ShareSettings> =
    &[("share_retry_delay", |s, v| v.set(&mut s.retry_delay))];

const ALWAYS_SAVED: &str = "has no effect: every change is stored as it happens";
const MODERN_CIPHERS: &str = "is ignored: only forward-secret AEAD cipher suites are offered";
const RETIRED: &str = "is ignored: it is an option of Mosquitto 1.x";
const NO_PSK: &str = "TLS with a pre-shared key is not supported; use certificates";
const NO_ENGINE: &str = "OpenSSL engines are not supported; the key must be in a PEM file";
const NO_PROXY: &str = "the PROXY protocol is not supported";

/// Options that are ignored where that is safe, and refused where it is not.
pub(super) const UNSUPPORTED: &[(&[&str], Setter<()>)] = &[
    (&["autosave_interval"], |_, v| v.integer().and(v.warn(ALWAYS_SAVED))),
    (&["autosave_on_changes"], |_, v| v.get::<bool>().and(v.warn(ALWAYS_SAVED))),
    (&["ciphers", "ciphers_tls1.3", "dhparamfile"], |_, v| v.warn(MODERN_CIPHERS)),
    (&["bridge_ciphers", "bridge_ciphers_tls1.3"], |_, v| v.warn(MODERN_CIPHERS)),
    (&["http_dir"], |_, v| v.warn("is ignored: no files are served")),
    (&["websockets_log_level", "websockets_headers_size"], |_, v| v.warn("is ignored")),
    (&["packet_buffer_size", "auth_plugin_deny_special_chars"], |_, v| v.warn("is ignored")),
    (&["enable_control_api"], |_, v| v.warn("is ignored: there is no $CONTROL API")),
    (&["store_clean_interval", "max_log_entries"], |_, v| v.warn(RETIRED)),
    (&["trace_level", "trace_output", "ffdc_output"], |_, v| v.warn(RETIRED)),
    (&["tls_keyform"], |_, v| v.keyword(&[("pem", ())]).map_err(|_| NO_ENGINE.into())),
    (&["tls_engine", "tls_engine_kpass_sha1"], |_, _| Err(NO_ENGINE.into())),
    (&["psk_file", "psk_hint", "bridge_psk", "bridge_identity"], |_, _| Err(NO_PSK.into())),
    (&["bridge_require_ocsp"], |_, v| v.must_be_false("OCSP stapling is not supported")),
    (&["enable_proxy_protocol"], |_, _| Err(NO_PROXY.into())),
    (&["proxy_protocol_v2_require_tls"], |_, v| v.must_be_false(NO_PROXY)),
];

const MINUTE: Duration = Duration::from_secs(60);

from_value! {
    Strategy: |value| value.keyword(&[
        ("round_robin", Self::RoundRobin),
        ("sticky_topic", Self::StickyTopic),
        ("sticky_publisher", Self::StickyPublisher),
    ]);
    LogFormat: |value| value.keyword(&[("text", Self::Text), ("json", Self::Json)]);
    Timestamp: |value| Self::format(value.text).ok_or("this is not a strftime format".into());
    RetryDelay: |value| match (value.get(), value.rest().get()) {
        (Ok(base), Ok(cap)) if Duration::ZERO < base && base <= cap => Ok(Self { base, cap }),
        _ => Err("expected the first and the longest wait in seconds, as in `1 300`".into()),
    };
    DeclaredGroup: |value| {
        let filter = value.rest().text;
        if !topic::is_valid_filter(filter.as_bytes()) || filter.starts_with("$share/") {
            return Err("expected a ShareName and a topic filter, as in `workers jobs/#`".into());
        }
        Ok(Self { name: share_name(value)?, filter: filter.into() })
    };
}

pub(super) fn share_name(value: Value<'_>) -> Outcome<String> {
    match value.word() {
        name if topic::is_valid_name(name.as_bytes()) && !name.contains('/') => Ok(name.into()),
        _ => value.expected("a ShareName without /, + or #"),
    }
}

fn store_name(value: Value<'_>) -> Outcome<String> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
    match value.word() {
        name if name.len() <= 63 && name.chars().all(is_allowed) => Ok(name.into()),
        _ => value.expected("up to 63 letters, digits, dots, hyphens and underscores"),
    }
}

/// A number of messages in flight. 0 is as many as there are packet identifiers.
pub(super) fn window(value: Value<'_>) -> Outcome<u16> {
    Ok(if value.integer()? > 0 { value.get()? } else { u16::MAX })
}

fn expiration(value: Value<'_>) -> Outcome<Option<Duration>> {
    let units = [("s", 1), ("h", 3600), ("d", DAY), ("w", 7 * DAY), ("m", 30 * DAY), ("y", 365 * DAY)];
    value.span(&units, "a number and then s, h, d, w, m (months) or y")
}

fn log_dest(destinations: &mut Vec<Destination>, value: Value<'_>) -> Outcome {
    let destination = match value.word().to_ascii_lowercase().as_str() {
        "stdout" => Destination::Stdout,
        "stderr" => Destination::Stderr,
        "syslog" => Destination::Syslog,
        "topic" => Destination::Topic,
        "file" if value.rest().text.is_empty() => return Err("`file` needs a path".into()),
        "file" => Destination::File(value.rest().get()?),
        "dlt" | "android" => return value.warn("is ignored for dlt and android"),
        "none" => {
            destinations.clear();
            return Ok(());
        }
        _ => return value.expected("one of stdout, stderr, syslog, topic, file PATH, none"),
    };
    if !destinations.contains(&destination) {
        destinations.push(destination);
    }
    Ok(())
}

fn log_type(levels: &mut Levels, value: Value<'_>) -> Outcome {
    *levels = value.keyword(&[
        ("error", levels.with(Level::Error)),
        ("warning", levels.with(Level::Warning)),
        ("notice", levels.with(Level::Notice)),
        ("information", levels.with(Level::Information)),
        ("debug", levels.with(Level::Debug)),
        ("subscribe", levels.with(Level::Subscribe)),
        ("unsubscribe", levels.with(Level::Unsubscribe)),
        ("websockets", *levels),
        ("internal", *levels),
        ("all", Levels::ALL),
        ("none", Levels::NONE),
    ])?;
    Ok(())
}
