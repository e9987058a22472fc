//! A database that is there, but slow.

use std::thread;
use std::time::Duration;

use hikyaku_blackbox::{Link, Postgres};
use hikyaku_core::store::suite::{load_all, push};
use hikyaku_host::postgres::Snapshot;
use hikyaku_host::store::Source;

use crate::LONG_LEASE;
use crate::driver::{Holder, expect_deposed, is_stored, settings};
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
fn the_lease_is_renewed_while_commits_wait() {
    let server = Postgres::start("");
    let holder = Holder::start(&server.url(), "persistence_lease 50");
    server.set("synchronous_standby_names", "absent");
    holder.store(1, [push(1, 0, b"message")]);
    server.wait_until("SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
    let expires = server.sql("SELECT expires FROM hikyaku_leases");
    server.wait_until(&format!("SELECT expires > '{expires}' FROM hikyaku_leases"));
    assert!(!std::iter::from_fn(|| holder.next(Duration::ZERO)).any(|input| is_stored(&input)));
    server.set("synchronous_standby_names", "");
    holder.wait_for(is_stored);
}

#[test]
#[ignore = "needs postgresql"]
fn a_hub_that_can_renew_its_lease_but_never_commit_gives_it_up() {
    let server = Postgres::start("");
    let mut holder = Holder::start(&server.url(), "persistence_lease 1");
    if holder.active.is_none() {
        holder.take_over();
    }
    server.sql("ALTER TABLE hikyaku_runs ADD CHECK (false) NOT VALID");
    holder.store(1, [push(1, 0, b"message")]);
    expect_deposed(&holder);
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
