//! Retained values end up the same on both sides of a bridge.

use hikyaku_core::store::{Change, ChangeWriter, Record};

use crate::harness::*;

/// Over MQTT 3 the hub behaves as any other broker does.
fn pair(version: Version, configure: impl FnOnce(&mut Bridge)) -> (Hub, Hub) {
    let hub = Hub::remote(|_| {});
    let edge = hub.beside("local", |config| {
        let bridge = bridge(config, &["r/# both 1"]);
        bridge.protocol_version = Some(version);
        configure(bridge);
    });
    // Until the hub's values are all in, the two sides count as meeting for the first time.
    edge.wait(2);
    (hub, edge)
}

fn set(hub: &Hub, values: &[(&str, &str)]) {
    hub.publish_all(values.iter().map(|(topic, value)| msg(&format!("r/{topic}"), value).retained()));
}

fn values(hub: &Hub) -> Vec<String> {
    list(hub.retained("r/#").iter().map(|message| format!("{}={}", &message.topic[2..], message.text())))
}

#[test]
fn a_change_on_one_side_is_never_undone_and_the_dialling_side_wins_a_conflict() {
    let interruptions = [|_: &Hub| {}, Hub::crash_and_start, Hub::stop_and_start];
    for (version, interruption) in
        VERSIONS.into_iter().flat_map(|version| interruptions.map(|it| (version, it)))
    {
        let (hub, edge) = pair(version, |_| {});
        // Enough that the hub's own values come in long after the edge's have been acknowledged.
        let filler = list((0..100).map(|number| format!("-{number}")));
        set(&hub, &list(filler.iter().map(|topic| (&topic[..], "x"))));
        set(&edge, &[("a", "0"), ("b", "0"), ("c", "0"), ("g", "0")]);
        set(&hub, &[("d", "0"), ("e", "0"), ("f", "0"), ("h", "0")]);
        edge.cut("remote");
        set(&edge, &[("a", ""), ("d", "edge"), ("c", "edge"), ("f", ""), ("h", "edge")]);
        set(&hub, &list(filler.iter().map(|topic| (&topic[..], ""))));
        set(&hub, &[("e", ""), ("b", "hub"), ("c", "hub"), ("f", "hub"), ("h", "")]);
        interruption(&edge);
        edge.mend("remote");
        for _ in 0..2 {
            edge.wait(10);
            assert_eq!(
                [values(&edge), values(&hub)],
                [["b=hub", "c=edge", "d=edge", "g=0", "h=edge"]; 2],
                "{version:?}"
            );
            edge.crash_and_start();
        }
    }
}

#[test]
fn a_new_link_delivers_only_the_values_that_have_changed() {
    for (version, cleansession) in [(V311, false), (V311, true), (V5, false), (V5, true)] {
        let (hub, edge) = pair(version, |bridge| bridge.cleansession = cleansession);
        set(&hub, &[("same", "0"), ("changed", "0")]);
        set(&edge, &[("ours", "0")]);
        edge.wait(1);
        edge.cut("remote");
        set(&hub, &[("changed", "1")]);
        edge.wait(1);
        edge.crash_and_start();
        let readers = [&edge, &hub].map(|side| side.subscriber("r/#", 1 | NO_RETAINED));
        edge.mend("remote");
        assert_eq!(readers.each_ref().map(|reader| reader.drain().topics().concat()), ["r/changed", ""]);
        edge.wait(10);
        set(&hub, &[("same", "0"), ("same", "0")]);
        assert_eq!(readers[0].drain().len(), 2, "a value that is published again is a message");
    }
}

#[test]
fn a_hikyaku_hub_queues_retained_qos_0_and_is_not_asked_for_its_values_again() {
    let (hub, edge) = pair(V5, |_| {});
    set(&hub, &[("a", "0"), ("b", "0"), ("c", "0")]);
    edge.cut("remote");
    hub.wait(1);
    hub.crash_and_start();
    hub.publish_all([msg("r/a", "").qos(0).retained(), msg("r/b", 1).qos(0).retained()]);
    hub.stop_and_start();
    edge.mend("remote");
    assert_eq!((values(&edge), hub.status().counters.messages_sent), (vec!["b=1".into(), "c=0".into()], 2));
}

#[test]
fn a_hub_that_had_to_drop_a_value_sends_its_values_again() {
    let (hub, edge) = pair(V5, |_| {});
    hub.reconfigure(|config| config.limits.max_session_bytes = 2 * KIB as u64);
    edge.cut("remote");
    hub.publish_all(bulk("r/flood", 100, 20));
    set(&hub, &[("valve", "open-and-then-some-more")]);
    hub.reconfigure(|config| config.limits.max_session_bytes = MIB as u64);
    edge.mend("remote");
    assert_eq!(values(&edge), ["valve=open-and-then-some-more"]);
}

#[test]
fn a_lost_session_brings_the_set_again_without_undoing_the_remote_brokers_changes() {
    let (hub, edge) = pair(V5, |bridge| bridge.session_expiry_interval = Some(60));
    set(&edge, &[("a", "0"), ("b", "0")]);
    edge.cut("remote");
    edge.wait(100);
    set(&hub, &[("a", "hub")]);
    edge.mend("remote");
    assert_eq!([values(&edge), values(&hub)], [["a=hub", "b=0"]; 2]);
}

#[test]
fn a_value_that_the_queue_goes_without_still_arrives() {
    let settings: [fn(&mut Bridge); 3] = [
        |bridge| (bridge.max_queued_bytes, bridge.queue_full) = (Some(10 * KIB as u64), WhenFull::DropOldest),
        |bridge| bridge.max_queued_bytes = Some(10 * KIB as u64),
        |bridge| (bridge.cleansession, bridge.local_cleansession) = (true, true),
    ];
    for (setting, rule) in
        settings.into_iter().flat_map(|setting| [(setting, "r/# out 1"), (setting, "r/# both 1")])
    {
        let (hub, edge) = pair(V5, |bridge| {
            bridge.rules = vec![rule.parse().unwrap()];
            setting(bridge);
        });
        set(&edge, &[("early", "0"), ("late", "0"), ("gone", "0")]);
        edge.cut("remote");
        set(&edge, &[("early", "1")]);
        edge.offer_all(bulk("r/flow", 500, 8));
        edge.publish_all([
            msg("r/late", "1-and-more").qos(0).retained(),
            msg("r/gone", "").qos(0).retained(),
        ]);
        edge.offer_all(bulk("r/flow", 500, 8));
        edge.stop_and_start();
        edge.mend("remote");
        assert_eq!(values(&hub), ["early=1", "late=1-and-more"], "{rule}");
    }
}

#[test]
fn a_retry_never_replaces_a_newer_value() {
    for (newer, interruption) in
        ["2", ""].into_iter().flat_map(|newer| [(newer, (|_| {}) as fn(&Hub)), (newer, Hub::crash_and_start)])
    {
        let edge = Hub::bridged(&["r/# out 1"], |_| {});
        let mut remote = Remote::new(&edge);
        remote.serve(1, take_all);
        set(&edge, &[("valve", "1"), ("valve", newer)]);
        remote.serve(5, |message| {
            if message.text() == "1" { Answer::Refuse(Reason::QUOTA_EXCEEDED) } else { Answer::Take }
        });
        interruption(&edge);
        remote.serve(10, take_all);
        assert_eq!(remote.taken.lines(), [format!("r/valve={newer} q1 retain"), "r/valve=1 q1".into()]);
    }
}

#[test]
fn a_parked_value_is_not_queued_again_for_each_lost_session() {
    let edge = Hub::bridged(&["r/# out 1"], |_| {});
    set(&edge, &[("valve", "1")]);
    for _ in 0..20 {
        let remote = edge.answer();
        remote.take().iter().for_each(|message| remote.refuse(message, Reason::NOT_AUTHORIZED));
        remote.vanish();
    }
    assert!(edge.status().bridges[0].backlog.messages <= 2);
}

#[test]
fn an_old_value_that_is_published_again_just_after_a_fetch_is_a_message() {
    for version in [V311, V5] {
        let hub = Hub::remote(|_| {});
        set(&hub, &[("valve", "closed")]);
        let edge =
            hub.beside("local", |config| bridge(config, &["r/# both 1"]).protocol_version = Some(version));
        set(&edge, &[("valve", "open")]);
        edge.wait(2);
        let reader = edge.subscriber("r/#", 1 | NO_RETAINED);
        set(&hub, &[("valve", "closed")]);
        assert_eq!(reader.drain().payloads(), ["closed"], "{version:?}");
        assert_eq!([values(&edge), values(&hub)], [["valve=closed"]; 2]);
    }
}

#[test]
fn an_edge_that_has_lost_its_store_fetches_the_values_of_a_hub_that_has_kept_its_session() {
    let (hub, edge) = pair(V5, |_| {});
    set(&hub, &[("a", "0")]);
    edge.crash();
    edge.disk().safe = Default::default();
    edge.crash_and_start();
    assert_eq!(values(&edge), ["a=0"]);
}

#[test]
fn a_rule_with_a_new_local_prefix_fetches_the_values_again() {
    for is_linked in [true, false] {
        let (hub, edge) = pair(V5, |bridge| bridge.rules = vec![r#"r/# in 1 old/ """#.parse().unwrap()]);
        set(&hub, &[("a", "0")]);
        if !is_linked {
            edge.cut("remote");
        }
        edge.reconfigure(|config| config.bridges[0].rules = vec!["r/# in 1".parse().unwrap()]);
        if !is_linked {
            edge.mend("remote");
        }
        assert_eq!(values(&edge), ["a=0"]);
    }
}

#[test]
fn an_edge_gets_the_values_that_a_reload_has_let_it_read() {
    let (hub, edge) = pair(V5, |_| {});
    hub.reconfigure(|config| secure(config, "topic write #"));
    set(&hub, &[("a", "0")]);
    hub.reconfigure(|config| secure(config, "topic #"));
    edge.stop_and_start();
    assert_eq!(values(&edge), ["a=0"]);
}

#[test]
fn a_store_with_no_record_of_the_remote_values_undoes_no_change_and_loses_none() {
    let (hub, edge) = pair(V311, |_| {});
    set(&edge, &[("theirs", "0"), ("ours", "0")]);
    edge.cut("remote");
    edge.publish_all(bulk("r/flow", 200, 8));
    set(&edge, &[("ours", "edge")]);
    set(&hub, &[("theirs", "hub")]);
    edge.stop();
    let (stored, mut older) = (edge.disk().safe.clone(), ChangeWriter::default());
    for (key, value) in stored.records() {
        if matches!(Record::decode(key, value), Ok(Record::RetainedState { .. })) {
            older.write(Change::Delete { key });
        }
    }
    edge.disk().safe.apply(&older.finish()).unwrap();
    edge.crash_and_start();
    edge.mend("remote");
    assert_eq!([values(&edge), values(&hub)], [["ours=edge", "theirs=hub"]; 2]);
}

#[test]
fn a_value_that_was_given_a_longer_life_during_an_outage_gets_it_here_too() {
    for outage in [10, 100] {
        let (hub, edge) = pair(V5, |bridge| bridge.cleansession = true);
        hub.publish(msg("r/a", "on").retained().with(MESSAGE_EXPIRY, 60));
        edge.cut("remote");
        hub.publish(msg("r/a", "on").retained().with(MESSAGE_EXPIRY, 3600));
        edge.wait(outage);
        edge.mend("remote");
        edge.wait(100);
        assert_eq!(values(&edge), ["a=on"]);
    }
}

#[test]
fn a_value_that_has_overtaken_one_of_qos_2_is_sent_again_behind_its_pubrel() {
    for newer in ["new", ""] {
        let edge = Hub::bridged(&["r/# out 2"], |_| {});
        let remote = edge.answer_again();
        edge.publish_all([msg("r/a", "old").qos(2).retained(), msg("r/a", newer).retained()]);
        remote.take().iter().for_each(|message| remote.ack(message));
        edge.wait(1);
        let rest = remote.pick(|packet| match packet {
            Packet::Ack(_) => Some("PUBREL".into()),
            Packet::Publish(publish) => Some(Msg::from(publish).to_string()),
            _ => None,
        });
        assert_eq!(rest, ["PUBREL".into(), format!("r/a={newer} q1 retain")]);
    }
}

#[test]
fn a_hub_with_no_room_to_retain_an_edges_message_still_delivers_it() {
    let (hub, edge) = pair(V5, |_| {});
    hub.reconfigure(|config| config.limits.max_retained_bytes = Some(0));
    let reader = hub.subscriber("r/#", 1);
    set(&edge, &[("a", "0")]);
    assert_eq!(
        (reader.drain().len(), hub.lost(Loss::NotRetained), edge.status().bridges[0].parked_topics),
        (1, 1, 0)
    );
}
