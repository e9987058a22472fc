//! An operator's commands about queues, clients and bridges.

use hikyaku_core::admin::{Command, Cursor, Error, Reply};

use crate::harness::*;

fn purge(hub: &Hub, queue: &str) -> (u64, u64) {
    match hub.command(Command::Purge { queue: queue.into() }) {
        Ok(Reply::Purged { deleted, kept }) => (deleted, kept),
        other => panic!("{other:?}"),
    }
}

type Configure = fn(&mut Config);

/// A queue's name, what makes it, and what brings its reader online.
const QUEUES: [(&str, Configure, Reader); 3] = [
    ("away", |_| (), |hub| hub.resume("away")),
    (JOBS, declare_jobs, |hub| hub.subscriber(JOBS, 1)),
    ("up", |config| _ = bridge(config, &["jobs/# out 1"]), Hub::answer),
];

#[test]
fn reading_a_queue_gives_each_message_once_in_order_and_takes_none() {
    for (name, configure, reader) in QUEUES {
        for hub in [Hub::new(configure), Hub::without_store(configure)] {
            hub.absentee("away", "jobs/#", 1);
            hub.publish_all(bulk("jobs/a", 3000, KIB));
            assert_eq!(hub.read_queue(name).numbers(), list(0..3000));
            let reader = reader(&hub);
            let held = reader.take();
            reader.ack(&held[1]);
            assert_eq!(hub.read_queue(name).numbers(), list([0].into_iter().chain(2..3000)), "{name}");
            assert_eq!(reader.drain_patiently().numbers(), list(held.len()..3000));
        }
    }
}

#[test]
fn a_bridges_queue_includes_its_parked_topics() {
    let hub = Hub::bridged(&["# out 1"], |_| ());
    hub.publish_numbers("bad", 0..3);
    Remote::new(&hub).serve(1, on_bad(Answer::Refuse(Reason::NOT_AUTHORIZED)));
    hub.crash_and_start();
    hub.publish_numbers("bad", 3..5);
    assert_eq!(hub.read_queue("up").numbers(), list(0..5));
    assert_eq!(purge(&hub, "up"), (5, 0));
    hub.crash_and_start();
    assert_eq!((hub.status().bridges[0].parked.len(), hub.stored_messages()), (0, 0));
}

#[test]
fn a_name_must_fit_just_one_queue() {
    let hub = Hub::bridged(&["# out 1"], |_| ());
    hub.absentee("up", "a", 1);
    for (queue, error) in
        [("up", Error::AmbiguousQueue), ("down", Error::NoSuchQueue), ("queue:99", Error::NoSuchQueue)]
    {
        assert_eq!(hub.command(Command::Purge { queue: queue.into() }), Err(error));
    }
    hub.publish(msg("b", 1));
    assert_eq!(hub.read_queue("queue:2").numbers(), [1]);
}

#[test]
fn a_purge_is_durable_and_keeps_only_what_a_receiver_has() {
    for (name, configure, reader) in QUEUES {
        let hub = Hub::new(configure);
        hub.absentee("away", "jobs/#", 1);
        hub.publish_all(bulk("jobs/a", 3000, KIB));
        let held = reader(&hub).take().len();
        assert_eq!(purge(&hub, name), (3000 - held as u64, held as u64));
        assert_eq!((hub.lost(Loss::Purged), hub.logged(&["operator", "purged"])), (3000 - held as u64, 1));
        hub.crash_and_start();
        hub.publish(msg("jobs/a", 3000));
        assert_eq!(reader(&hub).drain_patiently().numbers(), list((0..held).chain([3000])), "{name}");
    }
}

#[test]
fn a_purge_takes_what_an_offline_client_has_not_acknowledged_except_at_qos_2() {
    let hub = Hub::default();
    let client = hub.connect(hello("away").persistent()).subscribe("a", 2);
    hub.publish_all([msg("a", 1), msg("a", 2).qos(2)]);
    client.vanish();
    assert_eq!(purge(&hub, "away"), (1, 1));
    hub.crash_and_start();
    assert_eq!(hub.resume("away").drain().numbers(), [2]);
}

#[test]
fn a_purge_ends_the_retries_and_lets_waiting_publishers_in() {
    let hub = Hub::new(|config| {
        let settings = &mut config.sharing.defaults;
        (settings.strategy, settings.retry_refused) = (Strategy::StickyTopic, true);
        settings.max_queued_bytes = room_for(1000);
    });
    let [worker] = members(&hub);
    assert_eq!(hub.fill("jobs/a", 1000), 1000);
    worker.refuse(&worker.one(), Reason::UNSPECIFIED);
    let writer = hub.client();
    writer.send_publish(msg("jobs/a", 1000));
    assert_eq!(writer.read_acks(), []);
    assert_eq!(purge(&hub, JOBS), (1000, 0));
    assert_eq!((writer.read_acks().len(), worker.drain_patiently().numbers()), (1, vec![1000]));
}

#[test]
fn a_topics_retained_value_still_crosses_a_bridge_that_is_purged() {
    let hub = Hub::bridged(&["# out 1"], |_| ());
    hub.answer().vanish();
    hub.publish_all([msg("head", 1).retained(), msg("head", 2).retained()]);
    hub.publish_all(bulk("readings", 3000, KIB));
    hub.publish(msg("tail", 3).retained());
    assert_eq!(purge(&hub, "up"), (3003, 0));
    hub.crash_and_start();
    assert_eq!(
        sorted(hub.answer_again().drain_patiently().lines()),
        ["head=2 q1 retain", "tail=3 q1 retain"]
    );
}

#[test]
fn a_purged_retained_value_crosses_after_a_crash_although_an_older_message_was_kept() {
    let hub = Hub::bridged(&["# out 1"], |bridge| bridge.max_inflight_messages = Some(1));
    hub.answer().drain();
    hub.publish(msg("kept", 1));
    hub.publish_all(bulk("readings", 3000, KIB));
    hub.publish(msg("tail", 2).retained());
    assert_eq!(purge(&hub, "up"), (3001, 1));
    hub.crash_and_start();
    assert_eq!(hub.answer_again().drain_patiently().topics(), ["kept", "tail"]);
}

#[test]
fn a_lazy_bridge_dials_for_a_retained_value_that_was_purged_in_memory_or_unread() {
    for readings in [0, 3000] {
        let hub = Hub::bridged(&["# out 1"], |bridge| {
            (bridge.start_type, bridge.threshold) = (StartType::Lazy, 5000)
        });
        hub.publish_all(bulk("readings", readings, KIB));
        hub.publish(msg("t", 1).retained());
        assert_eq!(purge(&hub, "up"), (readings as u64 + 1, 0));
        hub.crash_and_start();
        assert_eq!(hub.answer().drain().lines(), ["t=1 q1 retain"]);
    }
}

#[test]
fn a_lazy_bridge_that_sends_no_retained_values_goes_idle_after_a_resync() {
    for rule in ["t in 1", "$share/g/t out 1"] {
        let remote = Hub::remote(|_| {});
        let local = remote.beside("local", |config| bridge(config, &[rule]).start_type = StartType::Lazy);
        local.command(Command::ResyncBridge("up".into())).unwrap();
        local.wait(1000);
        assert_eq!(local.dials().len(), 1, "{rule}");
    }
}

#[test]
fn a_resync_undoes_no_change_that_is_still_in_the_hubs_backlog() {
    let remote = Hub::remote(|_| {});
    let local = remote.beside("local", |config| _ = bridge(config, &["+ both 1"]));
    local.absentee("reader", "backlog", 1);
    local.publish(msg("t", 0).retained());
    local.wait(20);
    // The edge acknowledges nothing, so the hub sends no more than one window.
    local.hold_syncs();
    remote.publish_all(bulk("backlog", 3000, 100).chain([msg("t", 1).retained()]));
    local.wait(2);
    local.send_command(Command::ResyncBridge("up".into()));
    local.release();
    local.wait(60);
    assert_eq!([&local, &remote].map(|hub| hub.retained("#").numbers()), [[1], [1]]);
}

#[test]
fn a_resync_waits_five_minutes_for_a_busy_hub_however_often_the_rules_change() {
    let remote = Hub::remote(|_| {});
    let local = remote.beside("local", |config| _ = bridge(config, &["+ both 1"]));
    local.publish(msg("t", 1).retained());
    local.wait(20);
    let (writer, reader) = (remote.client(), remote.subscriber("t", 1));
    reader.drain();
    local.command(Command::ResyncBridge("up".into())).unwrap();
    for minute in 0..6 {
        assert_eq!(reader.drain().len(), usize::from(minute == 5), "after {minute} minutes");
        let rule = format!("new/{minute} out 1").parse().unwrap();
        local.reconfigure(|config| config.bridges[0].rules.push(rule));
        for number in 0..121 {
            writer.publish(msg("tick", number));
            local.wait_millis(500);
        }
    }
}

#[test]
fn a_reply_waits_until_the_change_is_durable() {
    let hub = Hub::default();
    hub.absentee("away", "a", 1);
    hub.hold_syncs();
    assert_eq!(hub.send_command(Command::DeleteClient("away".into())), None);
    hub.release();
    assert_eq!(hub.reply(), Some(Ok(Reply::Deleted { messages: Some(0), was_site: false })));
    hub.crash_and_start();
    assert_eq!(hub.status().sessions, 0);
}

#[test]
fn clients_are_listed_in_pages_and_shown_with_their_subscriptions() {
    let hub = Hub::bridged(&["a out 1"], |_| ());
    let names = list((0..600).map(|number| format!("{number:0300}")));
    names.iter().for_each(|name| hub.absentee(name, "b", 1));
    let (mut next, mut listed) = (Some(Cursor::default()), Vec::new());
    while let Some(from) = next {
        let Ok(Reply::Clients { clients, next: after }) = hub.command(Command::ListClients { from }) else {
            panic!()
        };
        listed.extend(clients.into_iter().map(|client| client.client_id));
        next = after;
    }
    assert_eq!(sorted(listed), names);

    hub.resume(&names[7]).subscribe(JOBS, 2).leave();
    hub.publish(msg("b", 1));
    let Ok(Reply::Client { status, subscriptions, .. }) = hub.command(Command::ShowClient(names[7].clone()))
    else {
        panic!()
    };
    let subscriptions = list(subscriptions.iter().map(|(filter, options)| (&**filter, options.qos as u8)));
    assert_eq!((status.backlog.messages, subscriptions), (1, vec![(JOBS, 2), ("b", 1)]));
}

#[test]
fn a_client_that_is_disconnected_is_told_why_and_keeps_its_session() {
    let hub = Hub::default();
    let (client, watcher) =
        (hub.connect(hello("c").persistent().will(msg("will", 1))), hub.subscriber("will", 1));
    assert_eq!(hub.command(Command::DisconnectClient("c".into())), Ok(Reply::Done));
    assert_eq!((client.goodbye(), watcher.take().numbers()), (Some(Reason::ADMINISTRATIVE_ACTION), vec![1]));
    assert_eq!(hub.command(Command::DisconnectClient("c".into())), Err(Error::NotConnected));
    assert_eq!(hub.command(Command::DisconnectClient("d".into())), Err(Error::NoSuchClient));
    hub.resume("c");
}

#[test]
fn deleting_the_last_member_of_a_forgotten_group_ends_it_and_keeps_its_jobs_as_dead_letters() {
    let hub = Hub::default();
    hub.absentee("old", JOBS, 1);
    hub.publish_all(bulk("jobs/a", 3000, KIB));
    hub.command(Command::DeleteClient("old".into())).unwrap();
    hub.crash_and_start();
    assert_eq!(hub.client().offer(msg("jobs/a", 1)), Reason::NO_MATCHING_SUBSCRIBERS);
    assert_eq!(hub.read_queue(DEAD_LETTERS).numbers(), list(0..3000));
}

#[test]
fn a_bridge_can_be_made_to_retry_its_parked_topics_and_to_dial_now() {
    let hub = Hub::bridged(&["# out 1"], |bridge| bridge.restart_timeout = Restart::fixed(secs(600)));
    let mut remote = Remote::new(&hub);
    hub.publish(msg("bad", 1));
    remote.serve(100, on_bad(Answer::Refuse(Reason::NOT_AUTHORIZED)));
    hub.command(Command::RetryBridge("up".into())).unwrap();
    remote.serve(1, take_all);
    assert_eq!(remote.numbers("bad"), [1]);

    hub.crash_and_start();
    hub.call().vanish();
    let dials = hub.dials().len();
    hub.command(Command::RetryBridge("up".into())).unwrap();
    assert_eq!(hub.dials().len(), dials + 1);
    assert_eq!(hub.command(Command::RetryBridge("down".into())), Err(Error::NoSuchBridge));
}

#[test]
fn a_bridge_can_be_made_to_send_its_retained_messages_again() {
    for (rule, is_up) in [("# out 1", true), ("# both 1", true), ("# out 1", false)] {
        let hub = Hub::bridged(&[rule], |_| ());
        let mut remote = Remote::new(&hub);
        remote.serve(10, take_all);
        hub.publish(msg("a", 1).retained());
        remote.serve(10, take_all);
        if is_up {
            hub.command(Command::ResyncBridge("up".into())).unwrap();
            remote.serve(10, take_all);
            assert_eq!(remote.numbers("a"), [1, 1], "{rule}");
        } else {
            hub.stop_and_start();
            hub.command(Command::ResyncBridge("up".into())).unwrap();
            hub.crash_and_start();
            assert_eq!(hub.answer_again().drain_patiently().numbers(), [1]);
        }
    }
}
