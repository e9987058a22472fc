//! A hub's list of its sites, in the JSON, the metrics and `hikyaku status`.

use hikyaku_blackbox::{Program, Signal, eventually, numbers, on_both, run};
use serde_json::{Value, json};

use crate::access::guarded;
use crate::bridges::block;
use crate::status::{LISTENER, get, get_as, status};

on_both!(
    a_site_that_is_down_is_shown_everywhere_also_after_a_restart,
    an_acl_that_hides_the_clients_hides_the_sites,
    an_idle_lazy_bridge_is_down_in_no_metric,
    #[ignore = "needs mosquitto"]
    mosquitto_is_a_site_in_every_version,
);

fn a_site_that_is_down_is_shown_everywhere_also_after_a_restart(program: Program) {
    let mut hub = program.start(LISTENER);
    let bridge = block("site7", &format!("127.0.0.1:{}", hub.port()));
    let mut edge =
        program.start(&format!("share_group g up/#\n{bridge}cleansession true\nkeepalive_interval 5"));
    edge.client("sensor").connect().publish_all("up/1", &numbers(0..3));
    let problem =
        |status: Value| status["problems"]["list"][0]["text"].as_str().unwrap_or_default().to_owned();
    eventually("a report", || {
        problem(status(&hub, "")).starts_with("Site site7 reports: Group g (up/#) has no")
    });
    assert!(get(&hub, "/metrics").contains("hikyaku_site_problems{site=\"site7\"} 1\n"));

    edge.stop(Signal::KILL);
    eventually("the outage", || status(&hub, "")["sites"]["down"] == 1);
    hub.stop(Signal::TERM);
    hub.start();
    let (now, metrics) = (status(&hub, ""), get(&hub, "/metrics"));
    let site = &now["sites"]["list"][0];
    assert_eq!([&site["state"], &site["report"]["stale"]], [&json!("down"), &json!(true)]);
    assert!(problem(now).starts_with("Site site7 has been down for"));
    for sample in ["sites_down 1", "site_down{site=\"site7\"} 1", "site_problems{site=\"site7\"} NaN"] {
        assert!(metrics.contains(&format!("\nhikyaku_{sample}\n")), "no {sample} in\n{metrics}");
    }
    let (_, output) = run(&mut hub.command(&["status", "-c", "broker.conf"]));
    assert!(
        output.lines().any(|line| line.starts_with("site7  down") && line.contains(", stale")),
        "{output}"
    );

    let (code, output) = run(&mut hub.command(&["client", "delete", "site7", "-c", "broker.conf"]));
    assert_eq!(code, Some(0), "{output}");
    let now = status(&hub, "");
    assert_eq!([&now["sites"]["total"], &now["problems"]["total"]], [0, 0]);
}

fn an_acl_that_hides_the_clients_hides_the_sites(program: Program) {
    let acl = "pattern read $SYS/#\nuser tenant\ntopic deny $SYS/broker/clients/list";
    let hub = guarded(program, &["operator", "tenant"], acl, LISTENER);
    let bridge = block("private", &format!("127.0.0.1:{}", hub.port()));
    let mut edge = program.start(&format!("{bridge}remote_username operator\nremote_password secret"));
    edge.wait_for_bridge("private", true);
    edge.stop(Signal::KILL);
    eventually("the outage", || {
        get_as(&hub, "tenant:secret", "/api/status").1.contains("1 of 1 site is down.")
    });
    for path in ["/api/status", "/metrics"] {
        let [all, some] = ["operator:secret", "tenant:secret"].map(|login| get_as(&hub, login, path).1);
        assert!(all.contains("private") && !some.contains("private"), "{some}");
    }
}

fn an_idle_lazy_bridge_is_down_in_no_metric(program: Program) {
    let hub = program.start(LISTENER);
    let bridge = block("lazy", &format!("127.0.0.1:{}", hub.port()));
    let edge = program.start(&format!("{LISTENER}{bridge}start_type lazy\nthreshold 1\nidle_timeout 1"));
    edge.client("sensor").connect().publish("up/1", "x", 1);
    eventually("the site to be idle", || status(&hub, "")["sites"]["list"][0]["state"] == "idle");
    for (broker, sample) in [(&edge, "bridge_down{bridge=\"lazy\"}"), (&hub, "site_down{site=\"lazy\"}")] {
        let metrics = get(broker, "/metrics");
        assert!(metrics.contains(&format!("\nhikyaku_{sample} 0\n")), "{metrics}");
        assert_eq!(status(broker, "")["problems"]["total"], 0);
    }
}

fn mosquitto_is_a_site_in_every_version(program: Program) {
    let hub = program.start(LISTENER);
    let blocks = ["mqttv31", "mqttv311", "mqttv50"].map(|version| {
        format!("{}bridge_protocol_version {version}\n", block(version, &format!("127.0.0.1:{}", hub.port())))
    });
    let mut edge = Program::mosquitto().start(&blocks.concat());
    eventually("three sites", || status(&hub, "")["sites"]["up"] == 3);
    edge.stop(Signal::TERM);
    eventually("their outage", || status(&hub, "")["sites"]["down"] == 3);
}
