//! What a commit checks, and what it leaves in the tables.

use hikyaku_blackbox::{Link, Postgres};
use hikyaku_core::Input;
use hikyaku_core::store::suite::{encode, load_all, push};
use hikyaku_core::store::{Change, Health, MemoryStore};

use crate::driver::{Holder, expect_deposed, is_stored};
use crate::tap::{Cut, Tap, through};
use crate::{EXPIRE, LONG_LEASE};

fn positions(holder: &Holder, queue: u64) -> Vec<u64> {
    holder.contents().load(&load_all(queue)).items.iter().map(|item| item.position).collect()
}

fn wait_for_queued_bytes(holder: &Holder, bytes: u64) {
    holder.wait_for(|input| matches!(input, Input::StoreUsage(usage) if usage.queued_bytes == bytes));
}

#[test]
#[ignore = "needs postgresql"]
fn a_hub_that_wrongly_trusts_its_lease_commits_nothing() {
    let (server, tap) = (Postgres::start(""), Tap::default());
    let old = Holder::start(&through(&tap, &server), LONG_LEASE);
    old.commit(1, [push(1, 0, b"old")]);
    // Its next commit is tried again and again, so no check of an idle holder comes first.
    server.sql("ALTER TABLE hikyaku_runs ADD CONSTRAINT refuse CHECK (false) NOT VALID");
    old.store(2, [push(1, 1, b"old")]);
    old.wait_for(|input| matches!(input, Input::StoreHealth(Health { writable: false, .. })));
    server.sql(EXPIRE);
    let new = Holder::start(&server.url(), LONG_LEASE);
    assert!(new.active.is_some());
    server.sql("ALTER TABLE hikyaku_runs DROP CONSTRAINT refuse");
    expect_deposed(&old);
    assert_eq!(positions(&new, 1), [0]);
}

#[test]
#[ignore = "needs postgresql"]
fn a_commit_that_is_cut_is_neither_dropped_nor_applied_twice() {
    let (server, tap, large) = (Postgres::start(""), Tap::default(), vec![1; 20_000]);
    let holder = Holder::start(&through(&tap, &server), LONG_LEASE);
    holder.commit(1, [push(1, 0, &large), push(2, 0, &large)]);
    for (position, cut) in (1..).zip([Cut::After, Cut::Before, Cut::Silently, Cut::After]) {
        tap.arm(cut);
        let settle = |queue| Change::Settle { queue, positions: 0..position };
        holder.commit(
            position + 1,
            [push(1, position, &large), push(2, position, &large), settle(1), settle(2)],
        );
        tap.wait_for_cut();
        assert_eq!([positions(&holder, 1), positions(&holder, 2)], [[position]; 2]);
        assert_eq!(server.sql("SELECT users FROM hikyaku_shared"), "2");
    }
    assert_eq!(server.sql("SELECT last_commit FROM hikyaku_stores"), "5");
    wait_for_queued_bytes(&holder, 20_000);
}

#[test]
#[ignore = "needs postgresql"]
fn an_open_transaction_does_not_keep_the_next_holder_out() {
    let (server, tap) = (Postgres::start(""), Tap::default());
    let link = Link::to(tap.listen(server.port.number));
    let old = Holder::start(&format!("{}?sslmode=disable", Postgres::url_through(&[link.port])), LONG_LEASE);
    // The old holder cannot connect again, and so cannot end the transaction itself.
    server.sql("ALTER USER hub NOLOGIN");
    tap.arm(Cut::Silently);
    old.store(1, [push(1, 0, b"old")]);
    tap.wait_for_cut();
    server.wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE state = 'idle in transaction'");
    link.cut();
    server.sql(&format!("{EXPIRE}; ALTER USER hub LOGIN"));
    let new = Holder::start(&server.url(), LONG_LEASE);
    new.commit(1, [push(1, 7, b"new")]);
    link.mend();
    expect_deposed(&old);
    assert_eq!(positions(&new, 1), [7]);
}

#[test]
#[ignore = "needs postgresql"]
fn a_commit_that_the_replica_lacks_is_not_reported() {
    let (mut primary, mut replica) = (Postgres::start(""), Postgres::unmade());
    replica.follow(&primary);
    primary.set("synchronous_standby_names", "*");
    let holder =
        Holder::start(&Postgres::url_through(&[replica.port.number, primary.port.number]), LONG_LEASE);
    replica.kill();
    holder.store(1, [push(1, 0, b"message")]);
    // Either makes the commit visible on the primary. After a cancel, the server even reports success.
    for end in ["pg_cancel_backend", "pg_terminate_backend"] {
        primary.wait_until(&format!("SELECT {end}(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"));
    }
    let inputs = holder.wait_for(|input| matches!(input, Input::StoreHealth(Health { writable: false, .. })));
    assert!(!inputs.iter().any(is_stored));
    assert_eq!(positions(&holder, 1), [0]);

    // The replica is promoted without that commit, so the holder must still have it.
    primary.kill();
    replica.restart();
    replica.promote();
    holder.wait_for(is_stored);
    assert_eq!(positions(&holder, 1), [0]);
    assert!(!holder.log().contains("GONE BACK"));
}

#[test]
#[ignore = "needs postgresql"]
fn a_message_for_many_queues_is_stored_once_and_settled_rows_are_deleted() {
    const ROWS: &str = "SELECT (SELECT count(*) FROM hikyaku_runs), (SELECT count(*) FROM hikyaku_shared),
        (SELECT count(*) FROM hikyaku_queues)";
    let (server, large) = (Postgres::start(""), vec![1; 100_000]);
    let holder = Holder::start(&server.url(), LONG_LEASE);
    holder.commit(1, (0..1_000).map(|queue| push(queue, 0, &large)));
    wait_for_queued_bytes(&holder, 100_000);
    assert_eq!(server.sql(ROWS), "1000|1|1000");
    holder.commit(2, (1..1_000).map(|queue| Change::Settle { queue, positions: 0..1 }));
    assert_eq!(holder.contents().load(&load_all(0)).items[0].message, large);
    assert_eq!(server.sql(ROWS), "1|1|1");

    // The oldest message stays, and does not keep the runs behind it.
    let messages = Vec::from_iter((1..=600_u32).map(|number| number.to_le_bytes().repeat(16 << 10)));
    holder.commit(3, (1..).zip(&messages).map(|(position, message)| push(0, position, message)));
    assert_eq!(server.sql(ROWS), "601|1|1");
    holder.commit(4, [Change::Settle { queue: 0, positions: 1..600 }]);
    wait_for_queued_bytes(&holder, 100_000 + (64 << 10));
    assert_eq!(server.sql(ROWS), "2|1|1");

    // The next holder deletes what this one had no time for.
    drop(holder);
    server.sql("DELETE FROM hikyaku_queues");
    wait_for_queued_bytes(&Holder::start(&server.url(), LONG_LEASE), 0);
    assert_eq!(server.sql(ROWS), "0|0|0");
}

#[test]
#[ignore = "needs postgresql"]
fn a_small_change_to_a_queue_with_many_holes_is_a_small_commit() {
    const WRITTEN: &str =
        "SELECT sum(length(unsettled)) FROM hikyaku_queues WHERE xmin = (SELECT xmin FROM hikyaku_stores)";
    let server = Postgres::start("");
    let holder = Holder::start(&server.url(), LONG_LEASE);
    holder.commit(1, (0..100_000).map(|number| push(1, number * 2, b"waits")));
    holder.commit(2, [Change::Settle { queue: 1, positions: 0..1 }, push(1, 200_000, b"new")]);
    let written: usize = server.sql(WRITTEN).parse().unwrap();
    assert!(written < 20_000, "{written} bytes were written");
}

/// The suite of rules has only short queues, each of which fits one row of `hikyaku_queues`.
#[test]
#[ignore = "needs postgresql"]
fn long_queues_with_holes_keep_just_their_unsettled_items() {
    let (server, mut random) = (Postgres::start(""), fastrand::Rng::with_seed(1));
    let (mut holder, mut model) = (Holder::start(&server.url(), LONG_LEASE), MemoryStore::default());
    let mut ends = [0; 3];
    for number in 1..=60 {
        let changes = Vec::from_iter((0..40).map(|_| {
            let queue = random.u64(..3);
            let end = &mut ends[queue as usize];
            let start = random.u64(..=*end);
            match random.u8(..) {
                0 => {
                    *end = 0;
                    Change::Clear { queue }
                }
                1..60 => Change::Settle { queue, positions: start..start + random.u64(..5_000) },
                _ => {
                    *end += random.u64(1..2_000);
                    push(queue, *end, b"x")
                }
            }
        }));
        model.apply(&encode(changes.clone())).unwrap();
        holder.commit(number, changes);
        if number % 20 == 0 {
            drop(holder);
            holder = Holder::start(&server.url(), LONG_LEASE);
            assert_eq!(holder.contents(), model);
        }
    }
    // Each queue's first item is left, and keeps no run but its own.
    let settle = |queue, start| Change::Settle { queue, positions: start..u64::MAX };
    holder.commit(61, model.queues().map(|it| settle(it.queue, it.positions.start + 1)));
    server.wait_until("SELECT count(*) = 3 FROM hikyaku_runs");
    assert_eq!(server.sql("SELECT count(*) FROM hikyaku_queues"), "3");
}

#[test]
#[ignore = "needs postgresql"]
fn the_brokers_clock_goes_on_by_the_databases() {
    let server = Postgres::start("");
    Holder::start(&server.url(), LONG_LEASE).commit(5_000_000, []);
    let resumed = |shift: i64| {
        server.sql(&format!("UPDATE hikyaku_stores SET wall_time = wall_time + {shift}"));
        Holder::start(&server.url(), LONG_LEASE).active().now.as_millis()
    };
    assert!((8_600_000..9_000_000).contains(&resumed(-3_600_000)));
    assert_eq!(resumed(7_200_000), 5_000_001);
}
