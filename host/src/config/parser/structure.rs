//! Options that open a block, or change how later lines are read.

use std::path::PathBuf;
use std::{fs, io};

use hikyaku_core::log::Escaped;

use super::Parser;
use crate::config::plugin::{Kind, Plugin};
use crate::config::value::{Options, Outcome, Value};
use crate::config::{Host, Socket, bridge, listener};

pub(super) const OPTIONS: Options<Parser> = &[
    ("include_dir", include_dir),
    ("listener", listener),
    ("port", |p, v| v.port().map(|port| *default_socket(p).1 = port)),
    ("bind_address", |p, v| v.set(default_socket(p).0)),
    ("per_listener_settings", per_listener_settings),
    ("connection", connection),
    ("topic", |p, v| p.current_bridge().and_then(|at| p.bridges[at].add_rule(p.cursor.place.clone(), v))),
    ("plugin", plugin),
    ("global_plugin", |p, v| Plugin::new(p.cursor.place.clone(), v, None).map(|new| p.plugins.push(new))),
    ("plugin_load", plugin_load),
    ("plugin_use", plugin_use),
    ("plugin_opt_password_file", |p, v| Plugin::set_file(&mut p.plugins, Kind::Passwords, v)),
    ("plugin_opt_acl_file", |p, v| Plugin::set_file(&mut p.plugins, Kind::Acl, v)),
];

fn include_dir(parser: &mut Parser, value: Value<'_>) -> Outcome {
    if !parser.cursor.may_include {
        return Err("is allowed only in the main file".into());
    }
    let list =
        || fs::read_dir(value.text)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<PathBuf>>>();
    let mut files = list().map_err(|error| format!("cannot read {}: {error}", Escaped(value.text)))?;
    files.retain(|file| file.extension().is_some_and(|ending| ending == "conf") && !file.is_dir());
    files.sort_by_cached_key(|file| (file.as_os_str().to_ascii_lowercase(), file.clone()));
    parser.includes = files;
    Ok(())
}

fn listener(parser: &mut Parser, value: Value<'_>) -> Outcome {
    parser.cursor.listener = Some(parser.listeners.len());
    parser.listeners.push(listener::Block::new(parser.cursor.place.clone(), value.get()?));
    Ok(())
}

/// Selects the default listener, and gives its host and port.
fn default_socket(parser: &mut Parser) -> (&mut Host, &mut u16) {
    let index = parser.default_listener();
    parser.cursor.listener = Some(index);
    match &mut parser.listeners[index].listener.socket {
        Socket::Tcp { host, port } => (host, port),
        Socket::Unix(_) => unreachable!("the default listener is TCP"),
    }
}

fn per_listener_settings(parser: &mut Parser, value: Value<'_>) -> Outcome {
    let mut affected = listener::ACCESS.iter().map(|(name, _)| *name).chain(["plugin"]);
    match affected.find(|name| parser.seen.contains_key(name)) {
        Some(name) if value.get::<bool>()? != parser.per_listener_settings => {
            Err(format!("must come before `{name}`, which is at {}", parser.seen[name]))
        }
        _ => value.set(&mut parser.per_listener_settings),
    }
}

fn connection(parser: &mut Parser, value: Value<'_>) -> Outcome {
    if value.word().starts_with('#') || value.word().len() > 1000 {
        return value.expected("a name");
    }
    parser.cursor.bridge = Some(parser.bridges.len());
    parser.bridges.push(bridge::Block::new(parser.cursor.place.clone(), value.word()));
    Ok(())
}

fn plugin(parser: &mut Parser, value: Value<'_>) -> Outcome {
    let listeners = parser.per_listener_settings.then(|| vec![parser.current_listener()]);
    parser.plugins.push(Plugin::new(parser.cursor.place.clone(), value, listeners)?);
    Ok(())
}

fn plugin_load(parser: &mut Parser, value: Value<'_>) -> Outcome {
    let mut plugin = Plugin::new(parser.cursor.place.clone(), value.rest(), Some(Vec::new()))?;
    plugin.name = Some(value.word().into());
    if parser.plugins.iter().any(|other| other.name == plugin.name) {
        return value.expected("a name that no other plugin has");
    }
    parser.plugins.push(plugin);
    Ok(())
}

fn plugin_use(parser: &mut Parser, value: Value<'_>) -> Outcome {
    let listener = parser.current_listener();
    match parser.plugins.iter_mut().find(|plugin| plugin.name.as_deref() == Some(value.word())) {
        Some(plugin) => plugin.listeners.get_or_insert_default().push(listener),
        None => return value.expected("a name from an earlier `plugin_load`"),
    }
    Ok(())
}
