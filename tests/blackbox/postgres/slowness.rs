//! A database that is there, but slow.

use std::thread;
use std::time::Duration;

use hikyaku_blackbox::{Link, Postgres};
use hikyaku_core::store::suite::{load_all, push};
use hikyaku_host::postgres::Snapshot;
use hikyaku_host::store::Source;

use crate::LONG_LEASE;
use crate::driver::{Holder, settings};
use crate::tap::{Tap, through};

#[test]
#[ignore = "needs postgresql"]
fn a_login_may_take_longer_than_the_connect_timeout() {
    let (server, tap) = (Postgres::start(""), Tap::default());
    let url = format!("{}&connect_timeout=4", through(&tap, &server));
    tap.hold_lease(true);
    thread::spawn(move || {
        thread::sleep(Duration::from_secs(5));
        tap.hold_lease(false);
    });
    assert!(Holder::start(&url, LONG_LEASE).active.is_some());
}

#[test]
#[ignore = "needs postgresql"]
fn a_message_is_read_however_long_it_takes_to_arrive() {
    let (server, message) = (Postgres::start(""), vec![1; 1_200_000]);
    Holder::start(&server.url(), LONG_LEASE).commit(1, [push(1, 0, &message)]);
    let link = Link::narrow(server.port.number, Duration::ZERO, 100_000.0);
    let settings = settings(&Postgres::url_through(&[link.port]), "persistence_lease 1");
    let loaded = Snapshot::of_complete(&settings).unwrap().load(&load_all(1)).unwrap();
    assert!(loaded.items[0].message == message);
}
