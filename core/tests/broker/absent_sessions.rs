//! What sessions cost while their clients are away, and who loses when their share is used up.

use crate::harness::*;

/// A broker whose sessions have room for this many messages from [`Hub::fill`].
fn with_share_for(count: u64) -> Hub {
    let hub = Hub::new(|config| config.limits.memory_limit = 16 * MIB);
    hub.set_health(Health { room: room_for(2 * count), writable: true });
    hub.report_stored(0);
    hub
}

#[test]
fn those_that_have_been_away_longest_lose_their_oldest_messages() {
    let hub = with_share_for(1000);
    for id in ["a", "b", "c"] {
        hub.absentee(id, &format!("jobs/{id}"), 1);
        hub.wait(60);
    }
    let slow = hub.connect(hello("slow").persistent()).subscribe("jobs/d", 1);
    // The order of the messages is not that of the absences.
    assert_eq!(["jobs/c", "jobs/b", "jobs/a", "jobs/d"].map(|topic| hub.fill(topic, 350)), [350; 4]);

    let [a, b, c] = ["a", "b", "c"].map(|id| hub.resume(id).drain().numbers());
    assert_eq!((a.len(), &c, slow.drain().numbers()), (0, &list(0..350), list(0..350)));
    assert!((200..=300).contains(&b.len()) && b == list(350 - b.len()..350), "{b:?}");
    assert_eq!(hub.lost(Loss::Oldest), 700 - b.len() as u64);
    assert_eq!(
        ["a", "b", "c"].map(|id| hub.logged(&[&format!("client {id}, which has been away")])),
        [1, 1, 0]
    );
}

#[test]
fn the_order_of_absence_outlives_a_restart() {
    let hub = with_share_for(1000);
    for id in ["b", "a"] {
        hub.absentee(id, &format!("jobs/{id}"), 1);
        hub.wait(60);
    }
    hub.fill("jobs/b", 600);
    hub.crash_and_start();
    hub.report_stored(room_for(600));
    hub.fill("jobs/a", 600);
    assert_eq!((hub.resume("a").drain().len(), hub.resume("b").drain().numbers().last()), (600, Some(&599)));
    assert!(hub.lost(Loss::Oldest) >= 200);
}

#[test]
fn a_connected_session_that_fills_the_share_is_disconnected_and_loses_nothing_old() {
    let hub = with_share_for(800);
    let slow = hub.connect(hello("slow").persistent()).subscribe("jobs/#", 1);
    assert_eq!((hub.fill("jobs/a", 701), slow.goodbye()), (701, Some(Reason::QUOTA_EXCEEDED)));
    assert_eq!(hub.resume("slow").drain().numbers(), list(0..700));
}

#[test]
fn a_large_message_for_many_sessions_counts_once() {
    let hub = with_share_for(1000);
    (0..100).for_each(|number| hub.absentee(&format!("c{number}"), "firmware", 1));
    hub.publish(msg("firmware", 7).padded(500 * KIB));
    hub.report_stored(501 * KIB as u64);
    hub.crash_and_start();
    hub.wait(1);
    hub.report_stored(501 * KIB as u64);
    hub.wait(60);
    assert_eq!(["c0", "c99"].map(|id| hub.resume(id).drain().numbers()), [[7], [7]]);
    assert_eq!(hub.lost(Loss::Oldest) + hub.lost(Loss::QueueFull), 0);
}

#[test]
fn a_store_that_keeps_a_copy_for_each_session_is_believed() {
    let hub = with_share_for(1000);
    (0..10).for_each(|number| hub.absentee(&format!("c{number}"), "jobs/#", 1));
    hub.publish(msg("jobs/a", 7).padded(300 * KIB));
    hub.report_stored(hub.status().queued_bytes);
    assert!(hub.lost(Loss::Oldest) >= 7);
}

#[test]
fn a_disk_that_something_else_fills_for_a_while_costs_no_backlog() {
    let hub = with_share_for(1000);
    hub.absentee("away", "jobs/#", 1);
    hub.fill("jobs/a", 800);
    hub.set_health(Health { room: room_for(400), writable: true });
    hub.wait(5);
    hub.crash_and_start();
    hub.report_stored(room_for(800));
    hub.fill("jobs/a", 50);
    assert_eq!(hub.lost(Loss::Oldest), 0);

    hub.fill("jobs/a", 2000);
    assert!((800..=900).contains(&hub.resume("away").drain().len()), "new messages push out only as much");
}

#[test]
fn a_session_with_messages_of_its_own_loses_only_what_shared_ones_need() {
    let hub = with_share_for(1000);
    hub.absentee("old", "jobs/#", 1);
    hub.fill("jobs/a", 800);
    hub.wait(60);
    (0..100).for_each(|number| hub.absentee(&format!("c{number}"), "news/#", 1));
    hub.fill("news/a", 300);
    assert!((630..=700).contains(&hub.resume("old").drain().len()));
    assert_eq!(["c0", "c99"].map(|id| hub.resume(id).drain().len()), [300, 300]);
}

#[test]
fn all_that_hold_the_oldest_shared_messages_lose_them_together() {
    let hub = with_share_for(200);
    (0..40).for_each(|number| hub.absentee(&format!("c{number}"), "news/#", 1));
    hub.fill("news/a", 500);
    hub.wait(60);
    hub.absentee("brief", "news/#", 1);
    hub.fill("news/a", 100);
    let [first, last, brief] = ["c0", "c39", "brief"].map(|id| hub.resume(id).drain().len());
    assert!((180..=200).contains(&first) && (last, brief) == (first, 100), "{first} {last} {brief}");
}

#[test]
fn short_messages_that_many_share_count_once_too() {
    let hub = with_share_for(200);
    (0..60).for_each(|number| hub.absentee(&format!("c{number}"), "news", 1));
    hub.publish_all(bulk("news", 1000, 400));
    let [first, last] = ["c0", "c59"].map(|id| hub.resume(id).drain().len());
    assert!(first > 400 && last == first, "{first} {last}");
}

#[test]
fn if_the_store_shares_less_than_was_assumed_only_the_longest_absent_lose() {
    let hub = with_share_for(3000);
    (0..40).for_each(|number| hub.absentee(&format!("c{number}"), "news/#", 1));
    hub.fill("news/a", 100);
    hub.report_stored(hub.status().queued_bytes);
    assert_eq!(["c0", "c20", "c39"].map(|id| hub.resume(id).drain().len()), [0, 100, 100]);
}

#[test]
fn a_full_queue_that_nobody_reads_stays_in_the_store() {
    let hub = Hub::new(|config| config.limits.max_queued_messages = Some(100));
    (0..100).for_each(|number| hub.absentee(&format!("c{number}"), "jobs/#", 1));
    hub.fill("jobs/a", 1);
    let before = hub.memory();
    hub.fill("jobs/a", 150);
    hub.crash_and_start();
    hub.fill("jobs/a", 1);
    // After a start, the front of each is read once, to see whether it has expired.
    let read = hub.disk().bytes_read;
    hub.fill("jobs/a", 50);
    assert!(hub.memory() < before + 100 * KIB, "{} more", hub.memory() - before);
    assert!(read < 100 * 4 * KIB && hub.disk().bytes_read == read, "{read}");
    assert_eq!(hub.resume("c7").drain().numbers(), list([0].into_iter().chain(0..99)));
}

#[test]
fn without_a_store_absent_sessions_give_way_to_connected_ones() {
    let hub = Hub::without_store(|config| config.limits.memory_limit = 4 * MIB);
    for number in 0..10 {
        hub.absentee(&format!("c{number}"), &format!("jobs/{number}"), 1);
        hub.fill(&format!("jobs/{number}"), 500);
        hub.wait(1);
    }
    let slow = hub.subscriber("jobs/a", 1);
    hub.fill("jobs/a", 500);
    assert_eq!([slow, hub.resume("c9"), hub.resume("c0")].map(|reader| reader.drain().len()), [500, 500, 0]);
}
