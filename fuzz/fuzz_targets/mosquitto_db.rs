//! Mosquitto's database. Whatever is imported from it, the broker must be able to recover and deliver.

#![no_main]

use std::time::{Duration, SystemTime};

use hikyaku_core::codec::{Connect, Packet, Properties, Version};
use hikyaku_core::store::{MemoryStore, Record};
use hikyaku_core::{Config, Instant, Peer};
use hikyaku_fuzz::packets::{self, encode};
use hikyaku_fuzz::{Dice, Driver, setup};
use hikyaku_host::store::mosquitto::convert;

libfuzzer_sys::fuzz_target!(|database: &[u8]| {
    let config = Config { bridges: vec![setup::bridge(&mut Dice(&[]))], ..setup::plain() };
    let (mut store, wall) = (MemoryStore::default(), SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30));
    let apply = &mut |changes: Vec<u8>| store.apply(&changes).unwrap();
    if convert(database, &config, Instant::default(), wall, apply).is_err() {
        return;
    }
    let mut driver = Driver::new(config, Some(store.clone()));
    for (key, value) in store.records() {
        let Ok(Record::Session { client_id, .. }) = Record::decode(key, value) else { continue };
        let connect = Connect {
            version: Version::V5,
            bridge: false,
            clean: false,
            keep_alive: 0,
            properties: Properties::default(),
            client_id: &String::from_utf8_lossy(client_id),
            will: None,
            username: None,
            password: None,
        };
        let wire = driver.accept(Peer::default(), Version::V5).unwrap();
        wire.is_prompt = true;
        wire.unread = encode(Packet::Connect(connect), Version::V5);
        wire.unread.extend(packets::subscribe(&mut Dice(&[0, 0, 0, 3]), Version::V5));
        driver.read(driver.wires.len() - 1, usize::MAX);
        driver.settle();
    }
    driver.stop();
});
