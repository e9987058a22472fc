//! Warnings about a configuration that works.

use hikyaku_host::config;

use crate::{BRIDGE, assert_has, notes};

#[test]
fn a_sound_bridge_draws_no_warning() {
    assert_eq!(notes(&format!("{BRIDGE}topic both/# both 2\ntopic down in 1")), "");
    assert_eq!(notes(&format!("{BRIDGE}bridge_queue_full wait\nshare_queue_full wait")), "");
    assert_eq!(notes("connection down\naddress hub\ntopic t in 1\nbridge_protocol_version mqttv311"), "");
}

#[test]
fn what_does_not_survive_an_outage_is_named_with_its_line() {
    for (lines, warning) in [
        ("topic u", ":4: bridge up carries this rule at QoS 0"),
        ("local_cleansession true", ":4: bridge up queues nothing"),
        ("topic u in 1\ncleansession true", ":5: bridge up misses"),
        ("topic u in 1\nbridge_protocol_version mqttv50\nbridge_session_expiry_interval 9", "remote session"),
        ("start_type once", "does not dial again"),
        ("bridge_queue_full drop_oldest", "drops its oldest"),
        ("topic u in 1\nbridge_session_expiry_interval 9", "remote session"),
        ("bridge_queue_full refuse", ":4: `bridge_queue_full` can lose messages"),
        ("share_queue_full wait\nshare_queue_full refuse w", ":5: `share_queue_full` can lose messages"),
        ("bridge_protocol_version mqttv311", ":4: bridge up speaks MQTT 3, which cannot report"),
        ("bridge_protocol_version mqttv31", ":4: bridge up speaks MQTT 3, which cannot report"),
        ("persistence false", ":4: with `persistence false`"),
        ("persistence_sync 5", ":4: a power cut"),
    ] {
        assert_has(&notes(&format!("{BRIDGE}{lines}")), warning);
    }
    assert_eq!(notes(&format!("{BRIDGE}cleansession true")), "", "the outgoing queue is kept");
}

#[test]
fn rules_that_bring_a_message_back_are_named() {
    let second = "connection down\naddress hub:1883\n";
    for (lines, warning) in [
        ("topic t/x in 1\ntry_private false".into(), ":3: bridge up gets back what this rule sends"),
        ("topic # in 1\ntry_private false".into(), ", through the rule at configuration:4"),
        ("topic t in 1\ntry_private false".into(), ", through the rule at configuration:4"),
        ("topic u both 1\ntry_private false".into(), ":4: bridge up gets back what this rule sends: "),
        ("topic $share/g/t/# in 1".into(), ":3: bridge up gets back what this rule sends"),
        (
            format!("{second}topic t/+ in 1"),
            ":3: bridge up makes an endless loop of this rule and the one at configuration:6",
        ),
        (
            "connection me\naddress localhost\ntopic # out 1 \"\" copy/".into(),
            ":6: bridge me dials this broker",
        ),
    ] {
        assert_has(&notes(&format!("{BRIDGE}{lines}")), warning);
    }
    for lines in [
        "topic u in 1\ntry_private false".into(),
        "topic t/x in 1\ntry_private false\nbridge_protocol_version mqttv50".into(),
        format!("{second}topic t/+ in 1 elsewhere/"),
        "connection other\naddress other-hub\ntopic t/# in 1".into(),
        "connection me\naddress localhost\ntopic # out 1 a/ b/".into(),
    ] {
        assert_eq!(notes(&format!("{BRIDGE}{lines}")), "");
    }
}

#[test]
fn a_link_that_is_less_safe_than_it_looks_is_named() {
    assert_has(&notes(&format!("{BRIDGE}bridge_tls_version tlsv1.2")), "is plain text");
    assert_has(&notes(&format!("{BRIDGE}bridge_cafile c\nbridge_insecure true")), "host name");
    assert_has(&notes("listener 1\ntls_version tlsv1.3"), "is plain text");
    assert_has(&notes("listener 1"), "admits nobody");
}

#[test]
fn only_the_differences_that_affect_a_file_are_named() {
    let differences = |text: &str| -> String {
        config::parse(text).unwrap().differences.iter().map(|note| format!("{note}\n")).collect()
    };
    assert_has(&differences(""), "`persistence false` turns that off");
    assert_has(&differences(&format!("{BRIDGE}start_type lazy")), ":4: A lazy bridge");
    let two = format!("{BRIDGE}start_type automatic\nconnection b\naddress b\ntopic t\nstart_type lazy");
    assert_has(&differences(&two), ":8: A lazy bridge");
    assert!(!differences("persistence false").contains("stored"));
    assert!(!differences(&format!("{BRIDGE}start_type automatic")).contains("lazy"));
}

#[test]
fn settings_for_a_group_that_may_be_misspelt_are_pointed_out() {
    let notes_on = |name| notes(&format!("share_group workers jobs/#\nshare_retry_refused true {name}"));
    assert_has(&notes_on("wrokers"), "the group `wrokers`, which no `share_group` line declares");
    assert!(!notes_on("workers").contains("share_group"));
}
