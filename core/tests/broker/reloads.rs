//! A new configuration while the broker runs.

use hikyaku_core::Verdict;

use crate::harness::*;

#[test]
fn only_clients_whose_login_no_longer_passes_are_dropped() {
    let hub = Hub::new(|config| config.listeners[0].checks_passwords = true);
    let certified = Hello { identity: Some("bob"), ..hello("certified") };
    let clients = [hello("ann").user("ann"), hello("bob").user("bob"), hello("anonymous"), certified]
        .map(|login| hub.connect(login));
    hub.revoke("bob");
    hub.reconfigure(|config| config.listeners[0].allow_anonymous = false);
    assert_eq!(clients.each_ref().map(Peer::is_closed), [false, true, true, false]);
    assert_eq!(clients[1].goodbye(), Some(Reason::NOT_AUTHORIZED));
}

#[test]
fn a_password_file_that_is_added_drops_those_whose_passwords_were_never_checked() {
    let hub = Hub::default();
    let clients = [hello("ann").user("ann"), hello("anonymous")].map(|login| hub.connect(login));
    hub.reconfigure(|config| config.listeners[0].checks_passwords = true);
    assert_eq!(clients.map(|client| client.is_closed()), [true, false]);
}

#[test]
fn a_client_that_matched_an_entry_is_asked_about_without_its_password() {
    let hub = Hub::new(|config| config.listeners[0].checks_passwords = true);
    hub.hold_logins();
    let ann = hub.knock(hello("ann").user("ann"));
    hub.answer_login(Verdict::Matched(7));
    assert_eq!(ann.read_connack().reason, Reason::SUCCESS);
    for (verdict, is_dropped) in [(Verdict::Matched(7), false), (Verdict::Rejected, true)] {
        hub.reconfigure(|_| {});
        let login = hub.answer_login(verdict);
        assert_eq!((login.password, login.ticket.matched_entry()), (None, Some(7)));
        assert_eq!(ann.is_closed(), is_dropped);
    }
}

#[test]
fn a_verdict_from_before_a_reload_admits_nobody() {
    let hub = Hub::new(|config| config.listeners[0].checks_passwords = true);
    hub.hold_logins();
    let bob = hub.knock(hello("bob").user("bob"));
    hub.revoke("bob");
    hub.reconfigure(|_| {});
    hub.answer_login(Verdict::Accepted);
    hub.release();
    assert_eq!(bob.read_connack().reason, Reason::NOT_AUTHORIZED);
}

#[test]
fn a_busy_password_check_is_repeated_and_drops_nobody_meanwhile() {
    let hub = Hub::new(|config| config.listeners[0].checks_passwords = true);
    let bob = hub.connect(hello("bob").user("bob"));
    hub.hold_logins();
    hub.revoke("bob");
    hub.reconfigure(|_| {});
    hub.answer_login(Verdict::Busy);
    bob.ping();
    hub.release();
    hub.wait(60);
    assert!(bob.is_closed());
}

#[test]
fn a_new_acl_applies_to_what_is_already_queued() {
    let hub = Hub::new(|config| secure(config, "topic #\nuser bob\ntopic #"));
    let bob = hub.connect(hello("bob").user("bob").with(RECEIVE_MAXIMUM, 1)).subscribe("#", 1);
    hub.publish_all(["open", "closed", "open"].map(|topic| msg(topic, 1)));
    hub.reconfigure(|config| secure(config, "topic #\nuser ann\ntopic #\nuser bob\ntopic read open"));
    assert_eq!((bob.drain().topics(), hub.lost(Loss::Denied)), (vec!["open"; 2], 1));
    assert_eq!(bob.offer(msg("open", 1)), Reason::NOT_AUTHORIZED);
}

#[test]
fn a_member_that_gains_a_right_gets_the_work_that_was_waiting() {
    let hub = Hub::new(|config| {
        secure(config, "topic #");
        declare_jobs(config);
    });
    let bob = hub.connect(hello("bob").user("bob")).subscribe(JOBS, 1);
    hub.publish_all(bulk("jobs/a", 3000, KIB));
    bob.expect_nothing();
    hub.reconfigure(|config| secure(config, "pattern #"));
    assert_eq!(bob.drain().numbers(), list(0..3000));
}

#[test]
fn listeners_may_change_places_and_one_that_is_gone_leaves_the_rules_of_the_first() {
    let hub = Hub::new(|config| {
        secure(config, "topic open");
        listen(config, 1);
    });
    let [bound, free] =
        [0, 1].map(|port| hub.connect(hello(&format!("c{port}")).port(port).persistent()).subscribe("#", 1));
    hub.reconfigure(|config| config.listeners.reverse());
    free.publish(msg("closed", 1));
    assert_eq!((bound.drain().len(), free.drain().len()), (0, 1));
    free.leave();
    hub.reconfigure(|config| _ = config.listeners.remove(0));
    bound.publish(msg("open", 2));
    assert_eq!(hub.resume("c1").drain().numbers(), [2]);
}

#[test]
fn a_group_may_be_declared_and_undeclared() {
    let hub = Hub::default();
    let worker = hub.subscriber(JOBS, 1);
    hub.publish_numbers("jobs/a", 0..30);
    hub.reconfigure(declare_jobs);
    worker.vanish();
    hub.publish_numbers("jobs/a", 30..40);
    hub.crash_and_start();
    hub.reconfigure(|config| config.sharing.declared.clear());
    hub.publish(msg("jobs/a", 40));
    assert_eq!(hub.subscriber(DEAD_LETTERS, 1).drain().numbers(), list(0..40));
}

#[test]
fn new_limits_apply_at_once_and_lose_nothing() {
    let hub = Hub::new(declare_jobs);
    let reader = hub.subscriber("jobs/#", 1);
    hub.publish_numbers("jobs/a", 0..50);
    hub.reconfigure(|config| {
        (config.sharing.defaults.max_queued_bytes, config.limits.max_inflight_messages) = (100, 1)
    });
    assert_eq!(hub.offer_all([msg("jobs/a", 50)]), 0);
    assert_eq!([reader, hub.subscriber(JOBS, 1)].map(|reader| reader.drain().len()), [50; 2]);
}

#[test]
fn an_unchanged_bridge_stays_connected_while_another_is_added() {
    let hub = Hub::bridged(&["t out 1"], |bridge| bridge.reload_immediately = true);
    let old = hub.answer();
    hub.publish(msg("t", 1));
    hub.reconfigure(|config| {
        let new = bridge(config, &["t out 1"]);
        (new.name, new.local_clientid, new.addresses) = ("new".into(), "new".into(), vec![address("other")]);
        config.bridges.reverse();
    });
    let new = hub.answer();
    hub.publish(msg("t", 2));
    assert_eq!(
        (old.drain().lines(), new.drain().lines()),
        (vec!["t=1 q1".into(), "t=2 q1".into()], vec!["t=2 q1".into()])
    );
}

#[test]
fn a_changed_bridge_keeps_its_queue() {
    let hub = Hub::bridged(&["t out 1"], |bridge| bridge.notifications = true);
    hub.publish_numbers("t", 0..500);
    hub.reconfigure(|config| {
        (config.bridges[0].remote_username, config.bridges[0].remote_password) =
            (Some("gate".into()), Some(Secret::new("new")));
    });
    hub.reconfigure(|config| config.bridges[0].notifications = false);
    hub.call().vanish();
    let remote = hub.call();
    let connect = remote.pick_up();
    assert_eq!((connect.password, connect.will), (Some(&b"new"[..]), None));
    remote.send_connack(false, Reason::SUCCESS, &[]);
    assert_eq!(remote.drain().numbers(), list(0..500));
}

#[test]
fn a_change_ends_the_link_only_if_the_bridge_reloads_immediately() {
    let changes: [fn(&mut Bridge); 2] =
        [|bridge| bridge.keepalive_interval = 30, |bridge| bridge.transport_digest = 1];
    for (change, reload_immediately) in
        changes.into_iter().flat_map(|change| [(change, false), (change, true)])
    {
        let hub = Hub::bridged(&["t out 1"], |bridge| bridge.reload_immediately = reload_immediately);
        let remote = hub.answer();
        hub.publish(msg("t", 1));
        hub.reconfigure(|config| change(&mut config.bridges[0]));
        hub.wait(10);
        assert_eq!(remote.is_closed(), reload_immediately);
        remote.vanish();
        assert_eq!(hub.answer_again().drain().numbers(), [1]);
    }
}

#[test]
fn a_backlog_survives_a_change_of_rules() {
    let hub = Hub::bridged(&["t out 1"], |_| {});
    hub.publish_numbers("t", 0..3);
    hub.call().vanish();
    hub.reconfigure(|config| config.bridges[0].rules = vec!["other out 1".parse().unwrap()]);
    hub.publish_all([msg("t", 3), msg("other", 4)]);
    let (sent, dead) = (hub.answer().drain(), hub.subscriber(DEAD_LETTERS, 1).drain());
    assert_eq!([dead, sent].concat().numbers(), [0, 1, 2, 4]);
}

#[test]
fn a_removed_bridge_leaves_its_state_at_0_and_keeps_its_backlog() {
    let remote = Hub::remote(|_| {});
    let add = |config: &mut Config| bridge(config, &["t out 1"]).notifications = true;
    let (local, reader) = (remote.beside("local", add), remote.subscriber("t", 1));
    local.reconfigure(|config| config.bridges.clear());
    local.wait(10);
    assert_eq!([&local, &remote].map(|hub| hub.retained("$SYS/#").payloads().concat()), ["0", "0"]);

    local.cut("remote");
    local.reconfigure(add);
    local.publish(msg("t", 1));
    local.reconfigure(|config| config.bridges.clear());
    local.publish(msg("t", 2));
    local.reconfigure(add);
    local.mend("remote");
    assert_eq!(reader.drain().numbers(), [1]);
}

#[test]
fn a_new_rule_sends_its_retained_messages_although_older_ones_are_queued() {
    let hub = Hub::bridged(&["t out 1"], |bridge| bridge.reload_immediately = true);
    hub.publish_all([msg("t", 1), msg("r", 2).retained()]);
    hub.reconfigure(|config| config.bridges[0].rules.push("r out 1".parse().unwrap()));
    assert_eq!(sorted(hub.answer().drain().numbers()), [1, 2]);
}

#[test]
fn a_rule_that_is_added_during_a_stop_sends_its_retained_messages_once() {
    let hub = Hub::bridged(&["t out 1"], |_| {});
    hub.answer().drain();
    hub.publish(msg("r", 1).retained());
    hub.stop();
    hub.reconfigure(|config| config.bridges[0].rules.push("r out 1".parse().unwrap()));
    hub.start();
    assert_eq!(hub.answer_again().drain_patiently().numbers(), [1]);
    hub.stop_and_start();
    assert_eq!(hub.answer_again().drain_patiently().len(), 0);
}

#[test]
fn the_stored_digest_of_a_rule_never_changes_and_goes_with_its_bridge() {
    let hub = Hub::bridged(&[r#"t/# out 1 "" site/"#, "commands in 1"], |_| {});
    let stored = || {
        hub.wait(2);
        list(hub.disk().written.records().filter(|(key, _)| key[0] == b'o').map(|(_, value)| value.to_vec()))
    };
    assert_eq!(stored(), [0xd26f_e7b6_1574_f6e0_u64.to_le_bytes()]);
    hub.reconfigure(|config| config.bridges.clear());
    assert_eq!(stored().len(), 0);
}

#[test]
fn a_rule_that_is_added_during_an_outage_undoes_no_change_at_the_hub() {
    for is_stopped in [true, false] {
        let remote = Hub::remote(|_| {});
        let local = remote.beside("local", |config| _ = bridge(config, &["+ both 1"]));
        local.publish_all([msg("changed", 0).retained(), msg("deleted", 0).retained()]);
        local.wait(20);
        if is_stopped {
            local.stop()
        } else {
            local.cut("remote")
        }
        remote.publish_all([msg("changed", 1).retained(), msg("deleted", "").retained()]);
        local.reconfigure(|config| config.bridges[0].rules.push("other/# out 1".parse().unwrap()));
        if is_stopped {
            local.start()
        } else {
            local.mend("remote")
        }
        local.wait(60);
        assert_eq!([&local, &remote].map(|hub| hub.retained("#").numbers()), [[1], [1]]);
    }
}

#[test]
fn a_new_rule_sends_only_its_own_values_and_does_not_wait_for_a_busy_hub() {
    let remote = Hub::remote(|_| {});
    let local = remote.beside("local", |config| _ = bridge(config, &["both/# both 1", "old out 1"]));
    local.publish_all(["both/t", "old", "new"].map(|topic| msg(topic, 1).retained()));
    local.wait(20);
    let (writer, reader) = (remote.client(), remote.subscriber("#", 1));
    reader.drain();
    local.cut("remote");
    local.reconfigure(|config| config.bridges[0].rules.push("new out 1".parse().unwrap()));
    local.mend("remote");
    for number in 0..60 {
        writer.publish(msg("both/tick", number));
        local.wait_millis(500);
    }
    assert_eq!(list(reader.drain().topics().into_iter().filter(|topic| *topic != "both/tick")), ["new"]);
}

#[test]
fn a_new_rule_does_not_repeat_a_queued_value_of_another() {
    let hub = Hub::bridged(&["t both 2"], |_| {});
    hub.publish(msg("t", 1).qos(2).retained());
    hub.call().vanish();
    hub.reconfigure(|config| config.bridges[0].rules.push("other out 1".parse().unwrap()));
    let mut remote = Remote::new(&hub);
    remote.serve(60, take_all);
    assert_eq!(remote.taken.lines(), ["t=1 q2 retain"]);
}

#[test]
fn a_value_goes_out_again_when_its_only_name_changes() {
    let hub = Hub::bridged(&["t in 1", r#"t out 1 "" old/"#], |_| {});
    let remote = hub.answer();
    remote.drain_patiently();
    hub.publish(msg("t", 1).retained());
    assert_eq!(remote.drain().topics(), ["old/t"]);
    hub.reconfigure(|config| config.bridges[0].rules[1] = r#"t out 1 "" new/"#.parse().unwrap());
    assert_eq!(remote.drain_patiently().topics(), ["new/t"]);
}

#[test]
fn a_value_that_has_gone_out_on_the_link_gets_the_name_of_a_new_rule() {
    let hub = Hub::bridged(&["+ both 1"], |_| {});
    let remote = hub.answer();
    remote.drain_patiently();
    remote.publish(msg("theirs", 0).retained());
    hub.publish(msg("t", 1).retained());
    assert_eq!(remote.drain().topics(), ["t"]);
    hub.reconfigure(|config| config.bridges[0].rules.push(r#"+ out 1 "" mirror/"#.parse().unwrap()));
    assert_eq!(sorted(remote.drain_patiently().topics()), ["mirror/t", "t"]);
}

#[test]
fn the_clients_of_a_listener_that_is_gone_are_disconnected() {
    let hub = Hub::new(|config| _ = listen(config, 1));
    let client = hub.connect(hello("c").port(1));
    hub.reconfigure(|config| config.listeners.truncate(1));
    assert_eq!(client.goodbye(), Some(Reason::ADMINISTRATIVE_ACTION));
    assert!(hub.open(&hello("c").port(1)).is_none());
}

#[test]
fn a_group_may_change_its_strategy_with_work_waiting() {
    let hub = Hub::default();
    let workers = [(); 2].map(|()| hub.subscriber(JOBS, 1));
    for (round, strategy) in
        [Strategy::StickyTopic, Strategy::StickyPublisher, Strategy::RoundRobin].into_iter().enumerate()
    {
        hub.publish_numbers("jobs/a", round * 100..round * 100 + 100);
        hub.reconfigure(|config| config.sharing.defaults.strategy = strategy);
    }
    assert_eq!(sorted(workers.map(|worker| worker.drain()).concat().numbers()), list(0..300));
}

#[test]
fn a_new_expiration_applies_to_sessions_that_are_already_offline() {
    let hub = Hub::default();
    hub.connect(hello("old").version(V311).persistent()).leave();
    hub.reconfigure(|config| config.persistent_client_expiration = Some(secs(60)));
    hub.wait(61);
    assert_eq!(hub.status().sessions, 0);
}

#[test]
fn a_bridge_whose_local_user_is_removed_hangs_up_and_keeps_its_queue() {
    let hub = Hub::new(|config| {
        config.listeners[0].checks_passwords = true;
        let bridge = bridge(config, &["t out 1"]);
        (bridge.local_username, bridge.local_password) =
            (Some("gate".into()), Some(Secret::new("gate-secret")));
    });
    let remote = hub.answer();
    hub.publish(msg("t", 1));
    hub.revoke("gate");
    hub.reconfigure(|_| {});
    hub.wait(600);
    assert!(remote.is_closed() && hub.dials().len() == 1);
    hub.reconfigure(|config| config.bridges[0].local_username = None);
    assert_eq!(hub.answer().drain().numbers(), [1]);
}

#[test]
fn the_name_of_a_bridge_that_only_the_store_knows_is_escaped_in_the_log() {
    let hub = Hub::bridged(&["t out 1"], |bridge| bridge.name = "a\u{7}b".into());
    hub.publish(msg("t", 1));
    hub.reconfigure(|config| config.bridges.clear());
    assert_eq!(hub.logged(&["Bridge a\\u{7}b is not configured"]), 1);
}

#[test]
fn new_rules_apply_at_once_on_a_link_that_stays_up() {
    let hub =
        Hub::bridged(&["a out 1", "old/# in 1", "kept in 1"], |bridge| bridge.attempt_unsubscribe = true);
    let remote = hub.answer();
    remote.drain();
    hub.publish(msg("b", 0).retained());
    hub.reconfigure(|config| {
        config.bridges[0].rules =
            list(["a out 1", "b out 1", "old/1 in 1", "kept in 1"].map(|rule| rule.parse().unwrap()))
    });
    hub.publish(msg("b", 1));
    assert_eq!(remote.requests(), ["-b", "+old/1 0x0d", "-old/#"]);
    assert_eq!((remote.drain().numbers(), hub.dials().len()), (vec![0, 1], 1));
}

#[test]
fn a_rule_that_is_narrowed_during_a_stop_brings_in_nothing_that_it_no_longer_names() {
    let remote = Hub::remote(|_| {});
    let local = remote.beside("local", |config| _ = bridge(config, &[r#"# in 1 hub/ """#]));
    local.stop();
    remote.publish_all([msg("plant/2/valve", 0), msg("plant/1/valve", 1)]);
    local.reconfigure(|config| config.bridges[0].rules = vec![r#"plant/1/# in 1 hub/ """#.parse().unwrap()]);
    local.cut("remote");
    local.start();
    let reader = local.subscriber("#", 1);
    local.mend("remote");
    remote.publish_all([msg("plant/2/valve", 2), msg("plant/1/valve", 3)]);
    assert_eq!(
        (reader.drain().lines(), remote.status().subscriptions),
        (list([1, 3].map(|n| format!("hub/plant/1/valve={n} q1"))), 1)
    );
}
