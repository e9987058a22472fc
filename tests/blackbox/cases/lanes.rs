//! A bridge's lanes, as an operator meets them.

use hikyaku_blackbox::{Link, Program, Signal, eventually, numbers, on_both, run};
use serde_json::json;

use crate::status::{LISTENER, get, status};

on_both!(lanes_are_shown_everywhere_and_survive_a_kill);

fn lanes_are_shown_everywhere_and_survive_a_kill(program: Program) {
    let hub = program.start("");
    let mut reader = hub.client("reader").connect();
    reader.subscribe("#", 1);
    let link = Link::to(hub.port());
    link.cut();
    let mut edge = program.start(&format!(
        "{LISTENER}connection hub\naddress 127.0.0.1:{}\nrestart_timeout 1\ntopic # out 1
         bridge_lane urgent alarms/#\nbridge_priority 2 urgent
         bridge_lane state levels/#\nbridge_priority 1 state\nbridge_backlog latest_only state",
        link.port
    ));
    let mut sensor = edge.client("sensor").connect();
    sensor.publish_all("readings", &numbers(0..100));
    sensor.publish_all("levels/tank", &numbers(100..200));
    sensor.publish("alarms/fire", "fire", 1);

    let lanes = status(&edge, "")["bridges"]["list"][0]["lanes"].take();
    let facts = lanes
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["name"], it["backlog"]["messages"], it["dropped"]]));
    assert_eq!(
        Vec::from_iter(facts),
        [json!(["", 100, 0]), json!(["urgent", 1, 0]), json!(["state", 1, 99])]
    );
    assert_eq!(status(&edge, "")["problems"]["list"].to_string().matches("superseded").count(), 0);
    let metrics = get(&edge, "/metrics");
    assert!(
        metrics.contains("hikyaku_bridge_lane_dropped_total{bridge=\"hub\",lane=\"state\"} 99\n"),
        "{metrics}"
    );
    let (_, table) = run(&mut edge.command(&["status", "-c", "broker.conf"]));
    assert!(table.lines().any(|line| line.split_whitespace().take(3).eq(["urgent", "2", "1"])), "{table}");

    edge.stop(Signal::KILL);
    let (_, exported) = run(&mut edge.command(&["store", "-c", "broker.conf", "export", "hub"]));
    assert_eq!(exported.matches("\"topic\"").count(), 102, "{exported}");
    let (_, listed) = run(&mut edge.command(&["store", "-c", "broker.conf", "inspect"]));
    for (lane, policy) in [("urgent", "oldest_first"), ("state", "latest_only")] {
        let start = format!("  bridge hub, lane {lane}, 1 message (");
        assert!(listed.lines().any(|line| line.contains(&start) && line.ends_with(policy)), "{listed}");
    }
    edge.start();
    eventually("the backlog", || status(&edge, "")["bridges"]["list"][0]["backlog"]["messages"] == 102);
    link.mend();
    assert_eq!(reader.receive_texts(102), [vec!["fire".into(), "199".into()], numbers(0..100)].concat());
}
