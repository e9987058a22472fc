//! SUBSCRIBE and UNSUBSCRIBE, options and identifiers.

use hikyaku_core::codec::Properties;

use crate::harness::*;

fn identifiers(messages: &[Msg]) -> Vec<Value<'_>> {
    let all = messages.iter().flat_map(|message| Properties(&message.properties).iter());
    list(all.filter(|(id, _)| *id == SUBSCRIPTION_ID).map(|(_, value)| value))
}

#[test]
fn each_filter_gets_its_own_code_in_order() {
    for (version, refusal, removals) in [(V311, 0x80, &[][..]), (V5, 0x8F, &[0, 0x11, 0])] {
        let hub = Hub::default();
        let (client, too_deep) = (hub.connect(hello("c").version(version)), "/".repeat(500));
        assert_eq!(client.request(&[("a", 2), (&too_deep, 1), ("b", 0), ("c", 1)], &[]), [2, refusal, 0, 1]);
        assert_eq!(client.unsubscribe(&["a", "never", "c"]), removals);
        hub.publish_all(["a", "b", "c"].map(|topic| msg(topic, 1)));
        assert_eq!(client.drain().topics(), ["b"]);
    }
}

#[test]
fn subscribing_again_replaces_the_subscription_and_loses_nothing() {
    let hub = Hub::default();
    let reader = hub.connect(hello("r").with(RECEIVE_MAXIMUM, 1)).subscribe_as(1, "t", 1);
    hub.publish_numbers("t", 0..3);
    reader.subscribe("t", 2);
    hub.publish(msg("t", 3).qos(2));
    let messages = reader.drain();
    assert_eq!(messages.lines(), ["t=0 q1", "t=1 q1", "t=2 q1", "t=3 q2"]);
    assert_eq!(messages[3].property(SUBSCRIPTION_ID), None);
}

#[test]
fn unsubscribing_needs_the_exact_filter() {
    let hub = Hub::default();
    let reader = hub.subscriber("a/+", 0);
    assert_eq!(reader.unsubscribe(&["a/b", "a/#", "A/+", "$share/g/a/+"]), [0x11; 4]);
    hub.publish(msg("a/b", 1));
    assert_eq!(reader.unsubscribe(&["a/+", "a+"]), [0, 0x8F]);
    hub.publish(msg("a/b", 2));
    assert_eq!(reader.take().numbers(), [1]);
}

#[test]
fn a_delivery_that_has_begun_outlives_its_subscription() {
    let hub = Hub::default();
    let reader = hub.connect(hello("r").persistent()).subscribe("t", 2);
    hub.publish_all([msg("t", 1), msg("t", 2).qos(2)]);
    reader.unsubscribe(&["t"]);
    assert_eq!(hub.resume("r").drain().lines(), ["t=1 q1 dup", "t=2 q2 dup"]);
}

#[test]
fn overlapping_subscriptions_each_have_their_qos_and_identifier() {
    let hub = Hub::new(|config| config.allow_duplicate_messages = false);
    let reader = hub.client().subscribe_as(1, "a/#", 0).subscribe_as(268_435_455, "a/+", 2).subscribe("#", 1);
    hub.publish(msg("a/b", "x").qos(2));
    let mut messages = reader.drain();
    messages.sort_by_key(|message| message.qos);
    assert_eq!(messages.lines(), ["a/b=x q0", "a/b=x q1", "a/b=x q2"]);
    assert_eq!(identifiers(&messages), [1, 268_435_455].map(Value::Number));
}

#[test]
fn mqtt_3_may_get_one_copy_at_the_highest_qos() {
    for (allowed, wanted) in [(true, &["a/b=x q0", "a/b=x q1", "a/b=x q2"][..]), (false, &["a/b=x q2"])] {
        let hub = Hub::new(|config| config.allow_duplicate_messages = allowed);
        let reader =
            hub.connect(hello("r").version(V311)).subscribe("a/#", 0).subscribe("a/+", 2).subscribe("#", 1);
        hub.publish(msg("a/b", "x").qos(2));
        assert_eq!(sorted(reader.drain().lines()), wanted);
    }
}

#[test]
fn an_identifier_comes_with_retained_and_queued_messages() {
    let hub = Hub::default();
    hub.publish(msg("t", 1).retained());
    hub.connect(hello("r").persistent()).subscribe_as(300, "t", 1).vanish();
    hub.publish(msg("t", 2));
    hub.crash_and_start();
    let messages = hub.resume("r").drain();
    assert_eq!((messages.numbers(), identifiers(&messages)), (vec![1, 2], vec![Value::Number(300); 2]));
}

#[test]
fn a_client_cannot_publish_with_a_subscription_identifier() {
    let writer = Hub::default().client();
    writer.send_publish(msg("t", 1).with(SUBSCRIPTION_ID, 1));
    assert_eq!(writer.goodbye(), Some(Reason::PROTOCOL_ERROR));
}

#[test]
fn no_local_leaves_out_the_clients_own_messages() {
    let hub = Hub::default();
    let (quiet, echoing) = (hub.subscriber("t", 1 | NO_LOCAL), hub.subscriber("t", 1));
    quiet.publish(msg("t", 1).retained());
    quiet.subscribe("t", 1 | NO_LOCAL);
    echoing.publish(msg("t", 2));
    assert_eq!((quiet.drain().numbers(), echoing.drain().numbers()), (vec![2], vec![1, 2]));
}

#[test]
fn no_local_on_a_shared_subscription_is_a_protocol_error() {
    let client = Hub::default().client();
    client.send_subscribe(&[(JOBS, 1 | NO_LOCAL)], &[]);
    assert_eq!(client.goodbye(), Some(Reason::PROTOCOL_ERROR));
}

#[test]
fn a_client_that_says_it_is_a_bridge_gets_no_echo_and_keeps_the_retain_flag() {
    for version in [V31, V311] {
        let hub = Hub::default();
        let caller = hub.connect(Hello { bridge: true, ..hello("b").version(version) }).subscribe("t", 1);
        caller.publish(msg("t", 1));
        hub.publish(msg("t", 2).retained());
        assert_eq!(caller.drain().lines(), ["t=2 q1 retain"]);
        caller.subscribe(JOBS, 1);
    }
}
