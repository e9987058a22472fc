//! Clean and persistent sessions, their expiry, and takeover.

use crate::harness::*;

fn has_session(hub: &Hub, client_id: &str) -> bool {
    hub.connect(hello(client_id).persistent()).connack.session_present
}

#[test]
fn a_persistent_session_keeps_its_subscriptions_and_its_backlog_in_order() {
    for hub in [Hub::default(), Hub::without_store(|_| {})] {
        for version in VERSIONS {
            let away = hello(&format!("{version:?}")).version(version).persistent();
            let first = hub.connect(away.clone()).subscribe("t", 2);
            assert!(!first.connack.session_present);
            first.leave();
            hub.publish_all((0..500).map(|number| msg("t", number).qos([1, 2][number % 2])));
            let back = hub.connect(away);
            assert_eq!(back.connack.session_present, version > V31, "MQTT 3.1 has no such flag");
            hub.publish_numbers("t", 500..510);
            assert_eq!(back.drain().numbers(), list(0..510));
        }
    }
}

#[test]
fn a_clean_start_discards_the_session() {
    for version in VERSIONS {
        let hub = Hub::default();
        hub.absentee("c", "t", 1);
        hub.publish(msg("t", 1));
        let fresh = hub.connect(hello("c").version(version));
        hub.publish(msg("t", 2));
        assert!(!fresh.connack.session_present && fresh.take().is_empty());
        assert_eq!((hub.stored_messages(), hub.lost(Loss::SessionEnded)), (0, 1));
    }
}

#[test]
fn a_clean_session_ends_with_its_connection() {
    let hub = Hub::default();
    for brief in [hello("c"), hello("c").version(V311), hello("c").expiring(0)] {
        hub.connect(brief).subscribe("t", 1).vanish();
        assert!(!hub.connect(hello("c").expiring(0)).connack.session_present);
    }
}

#[test]
fn a_clean_session_is_not_inherited_by_a_takeover() {
    let hub = Hub::default();
    hub.connect(hello("c").version(V311)).subscribe("t", 1);
    let heir = hub.connect(hello("c").version(V311).persistent());
    hub.publish(msg("t", 1));
    assert!(!heir.connack.session_present && heir.take().is_empty());
}

#[test]
fn a_session_expires_only_after_its_interval_offline() {
    let hub = Hub::default();
    let clients = ["early", "late"].map(|id| hub.connect(hello(id).expiring(60)).subscribe("t", 1));
    hub.wait(600);
    clients.iter().for_each(Peer::vanish);
    hub.publish(msg("t", 1));
    hub.wait(59);
    assert_eq!(hub.resume("early").drain().len(), 1);
    hub.wait(3);
    assert_eq!((hub.stored_messages(), has_session(&hub, "late")), (0, false));
}

#[test]
fn a_clean_start_may_begin_a_lasting_session() {
    let hub = Hub::default();
    hub.connect(hello("c").with(SESSION_EXPIRY, u32::MAX)).leave();
    hub.wait(200 * 365 * DAY);
    assert!(has_session(&hub, "c"));
}

#[test]
fn disconnect_may_change_the_expiry_unless_it_was_zero() {
    let hub = Hub::default();
    let leave = |client: &Peer, seconds| {
        client.send(Packet::Disconnect(Reason::SUCCESS, properties(&[(SESSION_EXPIRY, seconds)])))
    };
    leave(&hub.connect(hello("longer").expiring(5)), 100);
    leave(&hub.connect(hello("shorter").persistent()), 0);
    let brief = hub.connect(hello("brief"));
    leave(&brief, 100);
    assert_eq!(brief.goodbye(), Some(Reason::PROTOCOL_ERROR));
    hub.wait(50);
    assert_eq!(["longer", "shorter", "brief"].map(|id| has_session(&hub, id)), [true, false, false]);
}

#[test]
fn an_mqtt_3_session_expires_only_if_the_operator_says_so() {
    for (expiration, is_kept) in [(None, true), (Some(secs(DAY)), false)] {
        let hub = Hub::new(|config| config.persistent_client_expiration = expiration);
        hub.connect(hello("old").version(V311).persistent()).leave();
        hub.connect(hello("new").persistent()).leave();
        hub.wait(DAY + 1);
        assert_eq!((has_session(&hub, "old"), has_session(&hub, "new")), (is_kept, true));
    }
}

#[test]
fn a_second_connection_takes_the_session_over() {
    for version in VERSIONS {
        let hub = Hub::default();
        let old = hub.connect(hello("same").version(version).persistent()).subscribe("t", 1);
        hub.publish(msg("t", 1));
        let held = old.one();
        let new = hub.resume("same");
        hub.publish(msg("t", 2));
        assert_eq!(old.goodbye(), (version == V5).then_some(Reason::SESSION_TAKEN_OVER));
        old.expect_nothing();
        assert_eq!(new.drain()[..], [held.dup(), msg("t", 2).id(2)]);
    }
}

#[test]
fn a_refused_connect_takes_nothing_over() {
    let hub = Hub::new(|config| config.listeners[0].checks_passwords = true);
    let owner = hub.connect(hello("same").user("ann"));
    hub.revoke("eve");
    hub.refusal(hello("same").user("eve"));
    owner.ping();
}

#[test]
fn qos_0_waits_for_an_offline_session_only_if_asked() {
    for (is_queued, wanted) in [(false, &["1"][..]), (true, &["0", "1", "2"])] {
        let hub = Hub::new(|config| config.queue_qos0_messages = is_queued);
        hub.absentee("away", "t", 1);
        hub.publish_all([msg("t", 0).qos(0), msg("t", 1), msg("t", 2).qos(0)]);
        assert_eq!(hub.lost(Loss::Offline), 3 - wanted.len() as u64);
        assert_eq!(sorted(hub.resume("away").drain().payloads()), wanted);
    }
}

#[test]
fn a_session_may_change_its_version_and_limits_between_connections() {
    let hub = Hub::new(|config| listen(config, 1).max_qos = QoS::AtMostOnce);
    let newer = hub.connect(hello("c").persistent()).subscribe_as(7, "t", 2);
    hub.publish(msg("t", 0).qos(2));
    newer.leave();
    hub.publish(msg("t", 1).qos(2).with(MESSAGE_EXPIRY, 60));
    let older = hub.connect(hello("c").version(V311).persistent().port(1));
    assert_eq!(older.drain(), [0, 1].map(|number| msg("t", number).qos(0)));
}
