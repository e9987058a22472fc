//! A database that has gone back in time, and one that only looks as if it might have.

use hikyaku_blackbox::{Broker, Link, Postgres, Signal};
use hikyaku_core::store::suite::{batch, encode, push};
use hikyaku_core::store::{Change, ChangeWriter, MemoryStore, Record};
use rumqttc::{Packet, PubRel, Publish, QoS};

use crate::driver::{Holder, expect_deposed, is_stored};
use crate::wire::Wire;
use crate::{EXPIRE, HIKYAKU, LONG_LEASE};

const SUSPICION: &str = "may have gone back in time";

/// Stores what a hub knows of its peers' QoS 2 exchanges, which is void after a restore.
fn store_exchanges(holder: &Holder) {
    let mut changes = ChangeWriter::default();
    [Record::Identity(7), Record::Received { session: 1, packet_id: 1 }]
        .iter()
        .for_each(|it| it.put(&mut changes));
    holder.active().store.store(batch(1, changes.finish()));
    holder.wait_for(is_stored);
}

fn model<'a>(changes: impl IntoIterator<Item = Change<'a>>) -> MemoryStore {
    let mut model = MemoryStore::default();
    model.apply(&encode(changes)).unwrap();
    model
}

/// Leaves the replica, which is then stopped, without the last two commits.
fn leave_behind(holder: &Holder, primary: &Postgres, replica: &mut Postgres) {
    store_exchanges(holder);
    holder.commit(2, [push(1, 0, b"kept")]);
    replica.follow(primary);
    replica.kill();
    holder.commit(3, [push(1, 1, b"lost")]);
    holder.commit(4, [push(1, 2, b"lost")]);
}

/// Starts a hub that knows nothing of what was before, and says whether it has forgotten the QoS 2 exchanges.
fn next_hub_forgets(server: &Postgres) -> bool {
    server.sql(&format!("SET synchronous_commit = local; {EXPIRE}"));
    let holder = Holder::start(&server.url(), LONG_LEASE);
    let has_forgotten = holder.contents().records().count() == 0;
    assert_eq!(holder.log().contains(SUSPICION), has_forgotten);
    has_forgotten
}

#[test]
#[ignore = "needs postgresql"]
fn a_database_that_has_gone_back_in_time_is_noticed() {
    let (mut primary, mut replica) = (Postgres::start(""), Postgres::unmade());
    let mut holder =
        Holder::start(&Postgres::url_through(&[primary.port.number, replica.port.number]), LONG_LEASE);
    assert!(holder.log().contains("does not wait for a replica"));
    leave_behind(&holder, &primary, &mut replica);
    primary.kill();
    holder.store(5, [push(1, 3, b"never acknowledged")]);
    replica.restart();
    replica.promote();
    expect_deposed(&holder);

    holder.take_over();
    assert!(holder.log().contains("GONE BACK IN TIME. It lacks 2 commits"));
    assert_eq!(holder.contents(), model([push(1, 0, b"kept")]));
}

#[test]
#[ignore = "needs postgresql"]
fn it_is_noticed_after_another_hub_has_taken_over_and_committed_more() {
    let (mut primary, mut replica) = (Postgres::start(""), Postgres::unmade());
    let link = Link::to(replica.port.number);
    let mut old = Holder::start(&Postgres::url_through(&[primary.port.number, link.port]), LONG_LEASE);
    leave_behind(&old, &primary, &mut replica);
    link.cut();
    primary.kill();
    replica.restart();
    replica.promote();
    replica.sql(EXPIRE);
    let mut new = Holder::start(&replica.url(), LONG_LEASE);
    let later = || (1..=5).map(|position| push(1, position, b"later"));
    (1..).zip(later()).for_each(|(number, change)| new.commit(number, [change]));

    link.mend();
    expect_deposed(&old);
    old.active = None;
    expect_deposed(&new);
    assert!(old.log().contains("GONE BACK IN TIME. It lacks 2 commits"));
    drop(old);
    new.take_over();
    assert_eq!(new.contents(), model([push(1, 0, b"kept")].into_iter().chain(later())));
}

#[test]
#[ignore = "needs postgresql"]
fn after_a_restore_from_a_dump_an_old_packet_identifier_swallows_no_message() {
    let server = Postgres::start("");
    let mut hub =
        HIKYAKU.start(&format!("persistence_url {}\n{LONG_LEASE}\nshare_group work jobs", server.url()));
    let publish = |hub: &Broker, text: &str| {
        let (mut wire, _) = Wire::connect(hub.client("writer").persistent());
        wire.send(Packet::Publish(Publish { pkid: 1, ..Publish::new("jobs", QoS::ExactlyOnce, text) }));
        assert!(matches!(wire.next(), Some(Packet::PubRec(_))));
        wire
    };
    let mut wire = publish(&hub, "before");
    server.dump();
    wire.send(Packet::PubRel(PubRel::new(1)));
    assert!(matches!(wire.next(), Some(Packet::PubComp(_))));
    hub.stop(Signal::TERM);
    server.restore();
    server.sql(EXPIRE);

    hub.start();
    publish(&hub, "after");
    let mut worker = hub.client("worker").connect();
    worker.publish("jobs", "last", 2);
    worker.subscribe("$share/work/jobs", 1);
    assert_eq!(worker.receive_texts(2), ["before", "after"]);
    assert!(hub.log().contains(SUSPICION));
}

#[test]
#[ignore = "needs postgresql"]
fn a_new_hub_mistrusts_a_promoted_replica_that_commits_did_not_wait_for() {
    let (mut primary, mut replica) = (Postgres::start(""), Postgres::unmade());
    replica.follow(&primary);
    store_exchanges(&Holder::start(&primary.url(), LONG_LEASE));
    replica.wait_until(&format!(
        "SELECT pg_last_wal_replay_lsn() >= '{}'",
        primary.sql("SELECT pg_current_wal_lsn()")
    ));
    primary.kill();
    replica.promote();
    assert!(next_hub_forgets(&replica));

    // It does so once, and neither a crash nor a vacuum makes it do so again.
    store_exchanges(&Holder::start(&replica.url(), LONG_LEASE));
    replica.kill();
    replica.restart();
    replica.sql("VACUUM FULL FREEZE");
    assert!(!next_hub_forgets(&replica));
}

#[test]
#[ignore = "needs postgresql"]
fn a_new_hub_trusts_a_promoted_synchronous_replica_but_not_a_backup_of_the_same_primary() {
    let (mut primary, [mut replica, mut backup]) =
        (Postgres::start(""), [(); 2].map(|()| Postgres::unmade()));
    replica.follow(&primary);
    primary.set("synchronous_standby_names", "*");
    store_exchanges(&Holder::start(&primary.url(), LONG_LEASE));
    backup.follow(&primary);
    backup.kill();
    primary.kill();
    replica.promote();
    assert!(!next_hub_forgets(&replica));

    backup.restart();
    backup.promote();
    backup.set("synchronous_standby_names", "");
    assert!(next_hub_forgets(&backup));
}
