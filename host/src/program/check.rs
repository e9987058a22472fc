//! `--test-config`.

use hikyaku_core::config::Way;
use hikyaku_core::log::Escaped;

use super::explain::when_full;
use super::store::folder_of;
use crate::config::{Error, Settings, Source};
use crate::store;

/// The report on a valid configuration.
pub(super) fn report(source: &Source) -> Result<String, Error> {
    let parsed = source.read()?;
    let mut lines = Vec::new();
    let differences = parsed.differences.iter().map(ToString::to_string).collect();
    for (heading, items) in [
        ("Where this differs from Mosquitto:", differences),
        ("When a queue is full (`hikyaku status` shows who waits now):", full_queues(&parsed.settings)),
        ("Parked topics in the store:", parked_topics(&parsed.settings)),
    ] {
        lines.extend((!items.is_empty()).then(|| heading.to_owned()));
        lines.extend(items.iter().map(|item| format!("  {item}")));
    }
    lines.extend(parsed.notes.iter().map(ToString::to_string));
    lines.push("Configuration file is OK.\n".into());
    Ok(lines.join("\n"))
}

fn full_queues(settings: &Settings) -> Vec<String> {
    let bridges = settings.bridges.iter().map(|bridge| &bridge.rules);
    let bridges = bridges.filter(|bridge| bridge.rules.iter().any(|rule| rule.covers(Way::Out)));
    let bridges = bridges.flat_map(|bridge| {
        let name = Escaped(&bridge.name);
        let lanes = bridge.lanes.named.iter().filter_map(move |lane| {
            Some(format!(
                "bridge {}, lane {}: {}",
                Escaped(&bridge.name),
                lane.name,
                when_full(lane.queue_full?)
            ))
        });
        [format!("bridge {name}: {}", when_full(bridge.queue_full))].into_iter().chain(lanes)
    });
    let sharing = &settings.broker.sharing;
    let groups = sharing.declared.iter().map(|group| {
        let policy = sharing.settings(group.name.as_bytes()).queue_full;
        format!("group $share/{}/{}: {}", Escaped(&group.name), Escaped(&group.filter), when_full(policy))
    });
    bridges.chain(groups).collect()
}

/// The store is not part of the configuration, so one that cannot be read does not fail the check.
fn parked_topics(settings: &Settings) -> Vec<String> {
    // A check opens no connection, so it leaves a store in a database alone.
    if !settings.persistence.enabled || settings.persistence.url.is_some() || settings.bridges.is_empty() {
        return Vec::new();
    }
    let parked = folder_of(settings).and_then(|folder| store::parked_topics(&folder));
    parked.unwrap_or_else(|error| vec![format!("not known: {error}")])
}
