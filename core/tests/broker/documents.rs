//! The tables in `docs/` that speak of these tests stay true.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::*;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// The text of a file, or of all the files under a folder.
fn read(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| read(&entry.unwrap().path())).collect(),
        Err(_) => {
            String::from_utf8_lossy(&fs::read(path).unwrap_or_else(|error| panic!("{path:?}: {error}")))
                .into()
        }
    }
}

#[test]
fn every_test_that_is_named_exists() {
    let pages = ["docs/conformance.md", "docs/limits.md"].map(|page| read(&in_repository(page))).concat();
    let cells = pages.lines().filter(|line| line.starts_with('|')).flat_map(|row| row.split('`'));
    let names = list(cells.filter_map(|text| text.split_once("::")));
    assert!(names.len() > 80);
    for (module, name) in names {
        let source = if module == "websocket" {
            "host/tests".into()
        } else {
            format!("core/tests/broker/{module}.rs")
        };
        let words = list(read(&in_repository(&source)).split_whitespace().map(String::from)).join(" ");
        assert!(words.contains(&format!("#[test] fn {name}()")), "{module}::{name}");
    }
}

#[test]
fn every_clause_is_listed_once() {
    let page = read(&in_repository("docs/conformance.md"));
    for (column, total) in [(1, 251), (2, 141)] {
        let cells = page.lines().filter_map(|row| row.split('|').nth(column).map(str::trim));
        let mut sections = BTreeMap::<&str, Vec<usize>>::new();
        for clauses in cells.filter(|cell| cell.starts_with(char::is_numeric)).flat_map(str::split_whitespace)
        {
            let (section, runs) = clauses.split_once('-').unwrap();
            for (first, last) in runs.split(',').map(|run| run.split_once("..").unwrap_or((run, run))) {
                sections
                    .entry(section)
                    .or_default()
                    .extend(first.parse().unwrap()..=last.parse::<usize>().unwrap());
            }
        }
        assert_eq!(sections.values().flatten().count(), total);
        for (section, numbers) in sections {
            // MQTT 5 has no 2.2.1-1.
            let first = 1 + usize::from(section == "2.2.1");
            assert_eq!(sorted(numbers.clone()), list(first..first + numbers.len()), "section {section}");
        }
    }
}

/// Reads a default such as `10,000`, `16 MiB`, `false` or `none`, and gives it as `Debug` would.
fn as_debug(default: &str) -> String {
    if default.parse::<bool>().is_ok() {
        return default.into();
    }
    let mut words = default.split(' ');
    let Ok(number) = words.next().unwrap().replace(',', "").parse::<u64>() else { return "None".into() };
    match words.next() {
        Some("s") => format!("{number}s"),
        unit => (number
            << (10
                * [None, Some("KiB"), Some("MiB"), Some("GiB")]
                    .iter()
                    .position(|&known| known == unit)
                    .unwrap()))
        .to_string(),
    }
}

#[test]
fn every_limit_is_listed_with_its_default() {
    let page = read(&in_repository("docs/limits.md"));
    for (name, default) in
        format!("{:#?}", Limits::default()).lines().filter_map(|line| line.trim().split_once(": "))
    {
        let row = page
            .lines()
            .find_map(|row| row.strip_prefix(&format!("| `{name}` | ")))
            .unwrap_or_else(|| panic!("{name} is missing"));
        assert_eq!(as_debug(row.split(" |").next().unwrap()), default.trim_end_matches(','), "{name}");
    }
}
