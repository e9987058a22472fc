//! Dead letters that an operator puts back or deletes.

use hikyaku_core::admin::{Command, Cursor, Error, Progress, Reply};
use hikyaku_core::store::{Change, ChangeWriter};
use hikyaku_core::{DeadLetter, Message};

use crate::harness::*;

const OTHER_JOBS: &str = "$share/h/jobs/#";

fn declare(config: &mut Config, name: &str, filter: &str) {
    config.sharing.declared.push(DeclaredGroup { name: name.into(), filter: filter.into() });
}

/// A worker refuses all that a group holds.
fn refuse_all(hub: &Hub, filter: &str) {
    let worker = hub.subscriber(filter, 2);
    while let jobs @ [_, ..] = &worker.take()[..] {
        jobs.iter().for_each(|job| {
            worker.write(nack([PubAck, PubRec][usize::from(job.qos - 1)], job.id, Reason::UNSPECIFIED))
        });
        worker.ping();
    }
    worker.leave();
}

fn page(hub: &Hub, command: Command) -> Progress {
    match hub.command(command) {
        Ok(Reply::DeadLetters(progress)) => progress,
        other => panic!("{other:?}"),
    }
}

/// Goes on until the end or a full queue, and adds the pages up.
fn run(hub: &Hub, command: impl Fn(Cursor) -> Command) -> Progress {
    let mut all = Progress { next: Some(Cursor::default()), ..Progress::default() };
    while let (Some(from), None) = (all.next, &all.full) {
        let next = page(hub, command(from));
        all = Progress { done: all.done + next.done, left: [all.left, next.left].concat(), ..next };
    }
    all
}

fn replay(hub: &Hub, source: Option<&str>) -> Progress {
    run(hub, |from| Command::ReplayDeadLetters { source: source.map(Into::into), from })
}

/// Dead letters of the groups `g` and `h` alternate, and are more than a queue keeps in memory.
fn with_mixed_letters(make: fn(fn(&mut Config)) -> Hub) -> Hub {
    let hub = make(|config| ["g", "h"].into_iter().for_each(|name| declare(config, name, "jobs/#")));
    for hundred in 0..15 {
        hub.publish_all((0..100).map(|number| msg("jobs/a", 100 * hundred + number).padded(KIB)));
        [JOBS, OTHER_JOBS].into_iter().for_each(|group| refuse_all(&hub, group));
    }
    hub
}

#[test]
fn a_replay_gives_a_message_to_its_own_group_alone_as_it_was_published() {
    let hub =
        Hub::new(|config| ["jobs/#", "jobs/+"].into_iter().for_each(|filter| declare(config, "g", filter)));
    let long = format!("jobs/{}", "\u{98db}".repeat(21_843));
    let own =
        |job: Msg| job.with_value(USER_PROPERTY, Value::Pair("filter", "jobs/+")).with(PAYLOAD_FORMAT, 1);
    let jobs = [own(msg("jobs/a", 1).qos(2)), msg(&long, 2)];
    hub.publish_all(jobs.clone());
    let others = hub.subscriber("$share/g/jobs/+", 1).subscribe("jobs/#", 1).subscribe(OTHER_JOBS, 1);
    others.drain();
    refuse_all(&hub, JOBS);

    assert_eq!(replay(&hub, None), Progress { done: 2, ..Progress::default() });
    others.expect_nothing();
    hub.crash_and_start();
    let again = list(hub.subscriber(JOBS, 2).drain().into_iter().map(|job| job.id(0)));
    assert_eq!((again, hub.read_queue(DEAD_LETTERS)), (jobs.into(), vec![]));
}

#[test]
fn a_name_picks_the_letters_of_one_source_and_leaves_the_others_in_order() {
    for hub in [|it| Hub::new(it), |it| Hub::without_store(it)].map(with_mixed_letters) {
        let Progress { done, total, .. } = replay(&hub, Some("h"));
        assert_eq!((done, total), (1500, 1500));
        assert_eq!(hub.subscriber(OTHER_JOBS, 1).drain().numbers(), list(0..1500));
        assert_eq!(hub.read_queue(DEAD_LETTERS).numbers(), list(0..1500));
        assert_eq!(run(&hub, |from| Command::PurgeDeadLetters { source: Some("h".into()), from }).done, 0);
        assert_eq!(run(&hub, |from| Command::PurgeDeadLetters { source: Some("g".into()), from }).done, 1500);
        assert_eq!((hub.lost(Loss::Purged), hub.status().queued_messages), (1500, 0));
    }
}

#[test]
fn a_crash_at_any_page_neither_loses_nor_doubles_a_letter() {
    let hub = with_mixed_letters(|it| Hub::new(it));
    hub.wait(1);
    for is_synced in [true, false].repeat(4) {
        let command = Command::ReplayDeadLetters { source: None, from: Cursor::default() };
        if !is_synced {
            hub.hold_syncs();
        }
        assert_eq!(hub.send_command(command).is_some(), is_synced);
        hub.crash_and_start();
    }
    assert!((1..3000).contains(&replay(&hub, None).done));
    for group in [JOBS, OTHER_JOBS] {
        assert_eq!(hub.subscriber(group, 1).drain().numbers(), list(0..1500));
    }
}

#[test]
fn a_letter_goes_either_to_a_reader_or_back_to_its_group() {
    let hub = with_mixed_letters(|it| Hub::new(it));
    let (reader, mut read, mut next) = (hub.subscriber(DEAD_LETTERS, 1), Vec::new(), Some(Cursor::default()));
    while let Some(from) = next {
        hub.hold_loads();
        let reply = hub.send_command(Command::ReplayDeadLetters { source: Some("g".into()), from });
        for _ in 0..5 {
            read.extend(reader.take().into_iter().inspect(|letter| reader.ack(letter)));
        }
        hub.release();
        let Some(Ok(Reply::DeadLetters(progress))) = reply.or_else(|| hub.reply()) else { panic!() };
        next = progress.next;
    }
    read.extend(reader.drain());
    let (of_g, of_h): (Vec<_>, _) = read.into_iter().partition(|letter| letter.topic.starts_with("$dead/g"));
    let replayed = hub.subscriber(JOBS, 1).drain();
    assert!(!of_g.is_empty() && !replayed.is_empty());
    assert_eq!((sorted([of_g, replayed].concat().numbers()), of_h.numbers()), (list(0..1500), list(0..1500)));
}

#[test]
fn a_reader_that_may_not_read_the_letters_hides_none_from_a_replay() {
    let hub = with_mixed_letters(|it| Hub::new(it));
    let reader = hub.connect(hello("small").with(MAXIMUM_PACKET_SIZE, 100)).subscribe(DEAD_LETTERS, 1);
    assert_eq!(replay(&hub, Some("h")).done, 1500);
    assert_eq!(hub.subscriber(OTHER_JOBS, 1).drain().numbers(), list(0..1500));
    reader.expect_nothing();
}

#[test]
fn a_replay_stops_at_a_full_group_and_goes_on_when_it_has_room() {
    for when_full in [WhenFull::Wait, WhenFull::DropOldest] {
        let hub = Hub::new(declare_jobs);
        hub.publish_all(bulk("jobs/a", 30, KIB));
        refuse_all(&hub, JOBS);
        let small =
            ShareSettings { max_queued_bytes: 21 * KIB as u64, queue_full: when_full, ..Default::default() };
        hub.reconfigure(|config| config.sharing.by_name.push(("g".into(), small)));
        let first = replay(&hub, None);
        assert_eq!((first.full.as_deref(), first.done + first.total), (Some("group $share/g/jobs/#"), 30));

        let [worker] = members(&hub);
        let mut jobs = worker.drain();
        assert_eq!(
            page(&hub, Command::ReplayDeadLetters { source: None, from: first.next.unwrap() }).total,
            0
        );
        jobs.extend(worker.drain());
        assert_eq!(jobs.numbers(), list(0..30));
    }
}

#[test]
fn a_job_that_fails_again_is_not_replayed_again_by_the_same_command() {
    let hub = Hub::new(declare_jobs);
    hub.publish_all(bulk("jobs/a", 600, KIB));
    refuse_all(&hub, JOBS);
    let progress = run(&hub, |from| {
        refuse_all(&hub, JOBS);
        Command::ReplayDeadLetters { source: None, from }
    });
    assert!(progress.done == 600 && progress.total > 0);
}

#[test]
fn letters_stay_while_their_group_is_gone_and_a_replay_to_clean_workers_survives_a_crash() {
    let hub = Hub::default();
    let worker = hub.subscriber(JOBS, 1);
    hub.publish(msg("jobs/a", 1));
    worker.vanish();
    let namesake = hub.subscriber("$share/g/#", 1);
    assert_eq!(replay(&hub, None), Progress { left: vec![("g".into(), 1)], total: 1, ..Progress::default() });
    namesake.expect_nothing();

    let [worker] = members(&hub);
    assert_eq!((replay(&hub, None).done, worker.take().numbers()), (1, vec![1]));
    hub.crash_and_start();
    assert_eq!(hub.read_queue(DEAD_LETTERS).numbers(), [1]);
}

#[test]
fn a_bridge_gets_back_the_copy_that_it_gave_up_without_its_retain_flag() {
    let hub = Hub::bridged(&[r##"# out 1 "" good/"##, r##"# out 1 "" bad/"##], |bridge| {
        bridge.name = "to/hub".into()
    });
    let mut remote = Remote::new(&hub);
    remote.serve(1, take_all);
    hub.publish(msg("a", 1).retained());
    remote.serve(1, on_bad(Answer::Refuse(Reason::TOPIC_INVALID)));
    hub.stop_and_start();
    assert_eq!(hub.read_queue(DEAD_LETTERS).topics(), ["$dead/$bridge/to_hub/a"]);
    assert_eq!(replay(&hub, Some("to/hub")).done, 1);
    assert_eq!(hub.answer_again().drain().lines(), ["bad/a=1 q1"]);
}

#[test]
fn a_replayed_message_replaces_no_newer_one_in_a_latest_only_lane() {
    let hub = Hub::bridged(&["# out 1"], |bridge| bridge.lanes.own.backlog = BacklogPolicy::LatestOnly);
    hub.publish(msg("bad", 1));
    Remote::new(&hub).serve(1, on_bad(Answer::Refuse(Reason::TOPIC_INVALID)));
    hub.stop_and_start();
    hub.publish(msg("bad", 2));
    assert_eq!(replay(&hub, None).done, 1);
    assert_eq!(sorted(hub.answer_again().drain_patiently().numbers()), [1, 2]);
}

#[test]
fn a_letter_that_has_only_its_reason_goes_to_the_one_group_that_it_can_be_from() {
    let hub =
        Hub::new(|config| ["jobs/#", "other/#"].into_iter().for_each(|filter| declare(config, "g", filter)));
    hub.stop();
    let letter = msg("$dead/g/jobs/a", 1).with_value(USER_PROPERTY, Value::Pair("reason", "too large"));
    let (topic, properties) = (letter.topic.as_bytes(), &letter.properties);
    let message = Message { topic, properties, payload: b"1", qos: QoS::AtLeastOnce, ..Message::default() };
    let read = DeadLetter::read(&message).unwrap();
    assert_eq!((read.source, read.topic, read.reason, read.filter), ("g", "jobs/a", "too large", None));
    let mut batch = ChangeWriter::default();
    batch.write(Change::Push { queue: 3, position: 0, label: 1, message: &message.encode() });
    hub.disk().safe.apply(&batch.finish()).unwrap();
    hub.crash_and_start();
    assert_eq!(replay(&hub, None).done, 1);
    assert_eq!(hub.subscriber(JOBS, 1).one().id(0), msg("jobs/a", 1));
}

#[test]
fn nothing_is_replayed_into_a_store_that_fails() {
    let hub = Hub::default();
    hub.set_writable(false);
    let command = Command::ReplayDeadLetters { source: None, from: Cursor::default() };
    assert_eq!(hub.command(command), Err(Error::StoreIsFailing));
}

#[test]
fn a_replay_gives_no_letter_of_an_unknown_owner_to_a_group_that_a_client_has_named_so() {
    let hub = Hub::default();
    hub.stop();
    let message = Message { topic: b"a", payload: b"1", qos: QoS::AtLeastOnce, ..Default::default() };
    let mut batch = ChangeWriter::default();
    batch.write(Change::Push { queue: 77, position: 0, label: 1, message: &message.encode() });
    hub.disk().safe.apply(&batch.finish()).unwrap();
    hub.crash_and_start();
    assert_eq!(hub.read_queue(DEAD_LETTERS).topics(), ["$dead/$lost/a"]);
    let stranger = hub.client();
    stranger.request(&[("$share/$lost/#", 1)], &[]);
    hub.command(Command::ReplayDeadLetters { source: None, from: Cursor::default() }).unwrap();
    assert_eq!(stranger.take().numbers(), []);
}

#[test]
fn a_name_that_a_group_and_a_bridge_share_is_the_groups() {
    let hub = Hub::bridged(&["bad out 1"], |bridge| bridge.name = "g".into());
    hub.reconfigure(declare_jobs);
    hub.publish_all([msg("bad", 1), msg("jobs/a", 2)]);
    Remote::new(&hub).serve(1, on_bad(Answer::Refuse(Reason::TOPIC_INVALID)));
    refuse_all(&hub, JOBS);
    for (source, left) in [("g", vec![1]), ("$bridge/g", vec![])] {
        run(&hub, |from| Command::PurgeDeadLetters { source: Some(source.into()), from });
        assert_eq!(hub.read_queue(DEAD_LETTERS).numbers(), left);
    }
}
