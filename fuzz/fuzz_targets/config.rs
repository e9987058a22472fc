//! Configuration files. A broker must start and stop on any that is accepted.

#![no_main]

use std::sync::LazyLock;

use hikyaku_core::Peer;
use hikyaku_core::codec::Version;
use hikyaku_core::store::MemoryStore;
use hikyaku_fuzz::{Dice, Driver, as_saved_on_windows, packets};
use hikyaku_host::config::{option_names, parse};

static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let mut names: Vec<_> = option_names().collect();
    names.sort_unstable();
    names
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let text: Vec<u8> = input.split_inclusive(|&byte| byte == b'\n').flat_map(expand).collect();
    let read = |text: &[u8]| parse(text).map(|parsed| parsed.settings).map_err(|error| error.to_string());
    let outcome = read(&text);
    if let Some(saved) = as_saved_on_windows(&text) {
        assert_eq!(read(&saved), outcome);
    }
    let Ok(mut settings) = outcome else { return };
    // No file that the input names is opened.
    for listener in &mut settings.listeners {
        (listener.password_file, listener.acl_file) = (None, None);
    }
    let config = settings.load().unwrap().config;
    let listeners: Vec<_> = config.listeners.iter().map(|listener| listener.id).collect();
    let mut driver = Driver::new(config, Some(MemoryStore::default()));
    for listener in listeners {
        if let Some(wire) = driver.accept(Peer { listener, ..Peer::default() }, Version::V5) {
            let packets = [packets::connect, packets::subscribe, packets::publishes];
            wire.unread.extend(packets.iter().flat_map(|packet| packet(&mut Dice(&[]), Version::V5)));
        }
    }
    for _ in 0..2 {
        (0..driver.wires.len()).for_each(|index| driver.read(index, usize::MAX));
        driver.settle();
        driver.sleep();
    }
    driver.stop();
});

/// `@` and two more bytes at the start of a line stand for the name of an option, which is hard to guess.
fn expand(line: &[u8]) -> Vec<u8> {
    let [b'@', low, high, value @ ..] = line else { return line.into() };
    let name = NAMES[usize::from(u16::from_le_bytes([*low, *high])) % NAMES.len()];
    [name.as_bytes(), b" ", value].concat()
}
