//! `docs/configuration.md` is true.

use std::collections::BTreeSet;

use hikyaku_host::config;

use crate::{BRIDGE, settings};

const PAGE: &str = include_str!("../../../docs/configuration.md");

fn code(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

/// The first two cells of each row that starts with an option.
fn rows() -> impl Iterator<Item = (&'static str, &'static str)> {
    let tables = PAGE.split("\n\n").filter(|paragraph| paragraph.starts_with("| Option |"));
    tables.flat_map(|table| table.lines().skip(2)).map(|row| {
        let mut cells = row.split('|').skip(1).map(str::trim);
        (cells.next().unwrap(), cells.next().unwrap())
    })
}

fn names(cell: &str) -> impl Iterator<Item = &str> {
    code(cell).map(|usage| usage.split(' ').next().unwrap())
}

#[test]
fn every_option_is_listed_and_nothing_else() {
    let listed: BTreeSet<_> = rows().flat_map(|(options, _)| names(options)).collect();
    let known: BTreeSet<_> = config::option_names().collect();
    assert_eq!(Vec::from_iter(listed.symmetric_difference(&known)), [""; 0].each_ref());
}

#[test]
fn writing_out_a_listed_default_changes_nothing() {
    let base = format!("listener 1\ncertfile c\nkeyfile k\ncafile a\n{BRIDGE}bridge_cafile a\n");
    let mut checked = 0;
    for (options, default) in rows().filter(|(_, default)| default.starts_with('`') && default.ends_with('`'))
    {
        for name in names(options) {
            let lines: String = code(default).map(|value| format!("{name} {value}\n")).collect();
            // `max_inflight_messages` would set this one too.
            let pinned = if name == "max_inflight_messages" { "receive_maximum 1024" } else { "" };
            assert_eq!(settings(&format!("{base}{lines}{pinned}")), settings(&base), "{lines}");
            checked += 1;
        }
    }
    assert!(checked > 70, "only {checked} defaults were found");
}

#[test]
fn every_example_is_accepted() {
    let examples = PAGE.split("```conf\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    assert!(examples.map(settings).count() > 0);
}
