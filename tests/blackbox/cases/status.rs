//! The `http_api` listener, and `hikyaku status`.

use std::io::{Read, Seek, Write};
use std::process::Command;

use data_encoding::BASE64;
use hikyaku_blackbox::{
    Broker, CERTS, Client, Link, Login, Message, Process, Program, Signal, Version, eventually, numbers,
    on_both, run,
};
use serde_json::{Value, json};

use crate::access::{guarded, set_passwords};
use crate::bridges::bridge_to;
use crate::streams::secure;
use crate::tls::mutual;

on_both!(
    an_outage_is_explained_and_then_clears,
    parked_topics_and_waiting_publishers_are_shown_everywhere,
    series_do_not_grow_with_clients_or_topics,
    #[ignore = "needs promtool"]
    promtool_accepts_the_metrics,
    passwords_and_the_acl_apply_and_follow_a_reload,
    a_certificate_names_the_viewer,
    a_page_from_another_site_is_not_answered,
    odd_requests_get_a_clear_refusal,
    silent_connections_keep_nobody_out_and_hold_up_no_stop,
    the_command_prints_tables,
);

pub const LISTENER: &str = "listener $PORT2 127.0.0.1\nprotocol http_api\n";
const PATHS: [&str; 5] = ["/", "/page.js", "/api/status", "/metrics", "/health"];
pub const MARKUP: &str = "<img src=x onerror=\"document.title='owned'\">\\";

fn door(broker: &Broker) -> Login {
    Login::new(broker.ports[1].number, "")
}

/// The status code and the body.
fn exchange(mut stream: impl Read + Write, request: &str) -> Option<(u16, String)> {
    let mut answer = String::new();
    stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut answer)).ok()?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
}

/// `login` is `user:password`, or empty.
pub fn get_as(broker: &Broker, login: &str, path: &str) -> (u16, String) {
    let header = if login.is_empty() {
        "X-None: none".into()
    } else {
        format!("authorization: basic {}", BASE64.encode(login.as_bytes()))
    };
    exchange(door(broker).dial(), &format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n"))
        .unwrap()
}

#[track_caller]
pub fn get(broker: &Broker, path: &str) -> String {
    let (code, body) = get_as(broker, "", path);
    assert_eq!(code, 200, "{body}");
    body
}

pub fn status(broker: &Broker, query: &str) -> Value {
    get(broker, &format!("/api/status?{query}")).parse().unwrap()
}

fn names<'a>(listing: &'a Value, key: &str) -> Vec<&'a str> {
    listing["list"].as_array().unwrap().iter().map(|item| item[key].as_str().unwrap()).collect()
}

/// A broker with a declared group, and a bridge that is down with 300 messages for it.
pub fn cut_off(program: Program, far_port: u16) -> (Broker, Link) {
    let link = Link::to(far_port);
    link.cut();
    let edge = program.start(&format!(
        "{LISTENER}share_group \"odd\\name jobs/#
         connection hub
         address 127.0.0.1:{}
         restart_timeout 1
         topic up/# out 1",
        link.port
    ));
    edge.client("sensor").connect().publish_all("up/1", &numbers(0..300));
    eventually("a failed dial", || status(&edge, "")["bridges"]["list"][0]["last_error"].is_string());
    (edge, link)
}

fn an_outage_is_explained_and_then_clears(program: Program) {
    let hub = program.start("");
    let (edge, link) = cut_off(program, hub.port());
    let down = status(&edge, "");
    let (bridge, problem) = (&down["bridges"]["list"][0], &down["problems"]["list"][0]);
    assert_eq!((&bridge["backlog"]["messages"], &problem["severity"]), (&json!(300), &json!("critical")));
    let text = problem["text"].as_str().unwrap();
    assert!(text.contains(bridge["last_error"].as_str().unwrap()) && text.contains("300 messages"), "{text}");
    assert!(get(&edge, "/metrics").contains("hikyaku_bridge_backlog_messages{bridge=\"hub\"} 300\n"));
    assert_eq!(get(&edge, "/health"), "ok\n", "a restart would not mend a link");

    link.mend();
    eventually("the backlog to drain", || status(&edge, "")["bridges"]["list"][0]["delivered"] == 300);
    assert_eq!(status(&edge, "")["problems"]["total"], 0);
    eventually("the store's figures and a plot", || {
        let now = status(&edge, "history=true");
        let is_counted = |key| now["store"][key].as_f64() > Some(0.0);
        is_counted("bytes")
            && is_counted("sync_seconds")
            && now["bridges"]["list"][0]["history"][0].is_array()
    });
}

/// An edge, whose topic of markup the hub denies, and a client that waits for room in the edge's group.
pub fn under_pressure(program: Program) -> (Broker, Broker, Client) {
    let mut hub = program.prepare(&format!("acl_file acl\n{LISTENER}"));
    hub.write("acl", "topic up/open\ntopic read $SYS/#");
    hub.start();
    let lines = "sys_interval 1\nshare_group g jobs\nshare_max_queued_bytes 1000 g";
    let edge = program.start(&format!("{LISTENER}{lines}\n{}keepalive_interval 5", bridge_to(hub.port())));
    let mut sensor = edge.client("sensor").connect();
    sensor.publish_all(&format!("up/{MARKUP}"), &numbers(0..3));
    sensor.publish("jobs", [0; 900], 1);
    sensor.write(&Message { id: 99, ..Message::new("jobs", [0; 900], 1) }.encode(Version::V5)).unwrap();
    edge.wait_for_figure("bridges/edge/parked/messages", "3");
    edge.wait_for_figure("waiting/publishers", "1");
    (edge, hub, sensor)
}

fn parked_topics_and_waiting_publishers_are_shown_everywhere(program: Program) {
    let (mut edge, _hub, _sensor) = under_pressure(program);
    let (topic, reason) = (format!("up/{MARKUP}"), "refused with 0x87 (not authorised)");
    let all = status(&edge, "");
    let (bridge, group) = (&all["bridges"]["list"][0], &all["groups"]["list"][0]);
    assert_eq!(names(&bridge["parked"], "topic"), [&topic]);
    assert_eq!(names(&bridge["parked"], "reason"), [reason]);
    assert_eq!((&bridge["protocol"], &bridge["limit_per_second"]), (&json!("5"), &json!(null)));
    assert_eq!([&all["waiting"]["publishers"], &group["waiting_publishers"]], [1, 1]);

    let metrics = get(&edge, "/metrics");
    for sample in [
        "waiting_publishers 1",
        "messages_waited_total 1",
        r#"group_waiting_publishers{group="g",filter="jobs"} 1"#,
        r#"bridge_parked_messages{bridge="edge"} 3"#,
        r#"bridge_parked_causes{bridge="edge",cause="denied"} 1"#,
        r#"bridge_protocol{bridge="edge",version="5"} 1"#,
    ] {
        assert!(metrics.contains(&format!("\nhikyaku_{sample}\n")), "no {sample} in\n{metrics}");
    }
    assert!(!metrics.contains("<img"));
    edge.wait_for_figure("bridges/edge/parked/reasons", &format!("{topic}\t{reason}\n"));

    let prints = |edge: &Broker, arguments: &[&str], parts: &[&str]| {
        let (code, output) = run(edge.command(arguments).args(["-c", "broker.conf"]));
        let has_line = output.lines().any(|line| parts.iter().all(|part| line.contains(part)));
        assert!(code == Some(0) && has_line, "no {parts:?} in\n{output}");
    };
    prints(&edge, &["status"], &[&format!("{topic}  3 "), reason]);
    prints(&edge, &["status"], &["CRITICAL: Group g (jobs)'s queue is making 1 publisher wait."]);
    edge.stop(Signal::TERM);
    prints(&edge, &["--test-config"], &["bridge edge", &topic, reason]);
    prints(&edge, &["store", "purge", "edge"], &["Deleted 3 messages."]);
    edge.start();
    let bridge = &status(&edge, "")["bridges"]["list"][0];
    assert_eq!([&bridge["parked"]["total"], &bridge["backlog"]["messages"]], [0, 0]);
}

fn series_do_not_grow_with_clients_or_topics(program: Program) {
    let broker = program.start(&format!("{LISTENER}share_group g jobs/#"));
    let series = || {
        let metrics = get(&broker, "/metrics");
        let samples = metrics.lines().filter(|line| !line.starts_with('#'));
        samples.map(|line| line.rsplit_once(' ').unwrap().0.to_owned()).collect::<Vec<_>>()
    };
    let before = series();
    let _clients = Vec::from_iter((0..120).map(|number| {
        let mut client = broker.client(&format!("client{number}")).connect();
        client.subscribe("$share/g/jobs/#", 1);
        client.subscribe(&format!("$share/own{number}/topic{number}"), 1);
        client.publish(&format!("topic{number}"), "x", 1);
        client
    }));
    assert_eq!(series(), before);
    assert!(get(&broker, "/metrics").contains("hikyaku_undeclared_backlog_messages 120\n"));
    let (all, found) = (status(&broker, "limit=5"), status(&broker, "find=client119"));
    assert_eq!([names(&all["clients"], "client_id").len(), names(&all["groups"], "name").len()], [100, 5]);
    assert_eq!(names(&found["clients"], "client_id"), ["client119"]);
}

fn promtool_accepts_the_metrics(program: Program) {
    let hub = program.prepare("");
    let (edge, _link) = cut_off(program, hub.port());
    let mut metrics = tempfile::tempfile().unwrap();
    metrics.write_all(get(&edge, "/metrics").as_bytes()).and_then(|()| metrics.rewind()).unwrap();
    let mut promtool =
        Process::spawn_with_input(Command::new("promtool").args(["check", "metrics"]), metrics);
    assert_eq!((promtool.wait().code(), promtool.output()), (Some(0), String::new()));
}

fn passwords_and_the_acl_apply_and_follow_a_reload(program: Program) {
    let acl = "user operator
        topic read $SYS/#
        user tenant
        topic read $SYS/#
        topic deny $SYS/broker/groups/private/#
        topic deny $SYS/broker/groups/+/+/member/#
        topic deny $SYS/broker/clients/list
        user sensor
        topic readwrite #";
    let lines = format!("{LISTENER}share_group private t\nshare_group public t");
    let mut broker = guarded(program, &["operator", "tenant", "sensor"], acl, &lines);
    let mut worker = broker.client("private-worker").user("sensor", "secret").connect();
    worker.subscribe("$share/public/t", 1);
    worker.publish("t", "unread in one group", 1);
    // A group that ends leaves a dead letter, whose source the ACL hides.
    let mut leaver = broker.client("leaver").user("sensor", "secret").connect();
    leaver.subscribe("$share/private/private-topic", 1);
    worker.publish("private-topic", "never acknowledged", 1);
    leaver.disconnect();
    eventually("a dead letter", || {
        get_as(&broker, "operator:secret", "/api/status").1.contains("dead replay private")
    });
    for path in PATHS {
        let logins = ["operator:secret", "", "operator:wrong", "nobody:secret", "sensor:secret"];
        assert_eq!(logins.map(|login| get_as(&broker, login, path).0), [200, 401, 401, 401, 403], "{path}");
    }
    for path in ["/api/status?history=true", "/metrics"] {
        let [all, some] = ["operator:secret", "tenant:secret"].map(|login| get_as(&broker, login, path).1);
        assert!(all.contains("private") && some.contains("public") && !some.contains("private"), "{some}");
    }
    broker.wait_for_log("user 'nobody' is not authorised");
    assert!(!broker.log().contains("wrong"));

    set_passwords(&broker, &[("operator", "new:one")]);
    broker.reload("Config loaded from");
    assert_eq!(
        ["operator:secret", "operator:new:one"].map(|login| get_as(&broker, login, "/").0),
        [401, 200]
    );
    let mut command = broker.command(&["status", "-c", "broker.conf", "-u", "operator"]);
    let codes = ["secret", "new:one"].map(|password| run(command.env("HIKYAKU_PASSWORD", password)).0);
    assert_eq!(codes, [Some(1), Some(0)]);
}

fn a_certificate_names_the_viewer(program: Program) {
    let lines = format!("{LISTENER}{}use_identity_as_username true", mutual("server"));
    let broker = guarded(program, &[], "pattern read $SYS/#\ntopic deny $SYS/#", &lines);
    let request = "GET /page.js HTTP/1.1\r\n\r\n";
    let ask = |own| exchange(secure(&door(&broker), "ca", own), request).map(|(code, _)| code);
    assert_eq!([Some("client"), Some("client-revoked"), None].map(ask), [Some(200), None, None]);
    assert_eq!(exchange(door(&broker).dial(), request), None);

    let (cert, key) = (format!("{CERTS}/client.crt"), format!("{CERTS}/ec.key"));
    let (code, output) =
        run(&mut broker.command(&["status", "-c", "broker.conf", "--cert", &cert, "--key", &key]));
    assert!(code == Some(0) && output.ends_with("No problems.\n"), "{output}");
}

fn a_page_from_another_site_is_not_answered(program: Program) {
    let mut broker = program.start(LISTENER);
    let ask = |broker: &Broker, path, headers: &str| {
        exchange(door(broker).dial(), &format!("GET {path} HTTP/1.1\r\n{headers}\r\n\r\n")).unwrap().0
    };
    for path in PATHS {
        assert_eq!(ask(&broker, path, "Host: rebound.invalid:9883"), 403);
        assert_eq!(ask(&broker, path, "Host: 127.0.0.1:9883"), 200);
    }

    // Behind a password, a proxy may pass on any name.
    set_passwords(&broker, &[("ann", "secret")]);
    broker.configure(&format!("password_file passwords\n{LISTENER}listener_allow_anonymous false"));
    broker.reload("Config loaded from");
    let login = format!("Host: hub.invalid\r\nAuthorization: Basic {}", BASE64.encode(b"ann:secret"));
    assert_eq!(ask(&broker, "/health", &login), 200);
}

fn odd_requests_get_a_clear_refusal(program: Program) {
    let broker = program.start(LISTENER);
    let ask = |request: &str| exchange(door(&broker).dial(), request).unwrap();
    for (request, code) in [
        ("POST /api/status HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}", 405),
        ("GET /../broker.conf HTTP/1.1\r\n\r\n", 404),
        ("GET /api/status?limit=-1 HTTP/1.1\r\n\r\n", 400),
        ("GET /api/status?fnid=x HTTP/1.1\r\n\r\n", 400),
        ("\x10\x0d\0\x04MQTT", 400),
        (&format!("GET / HTTP/1.1\r\nCookie: {}\r\n\r\n", "x".repeat(20_000)), 431),
        (&format!("GET / HTTP/1.1\r\n{}\r\n", "A: b\r\n".repeat(200)), 431),
    ] {
        assert_eq!(ask(request).0, code, "{request:.60}");
    }
    assert_eq!(ask("HEAD /metrics HTTP/1.0\n\n"), (200, String::new()));
}

fn silent_connections_keep_nobody_out_and_hold_up_no_stop(program: Program) {
    let mut broker = program.start(LISTENER);
    let mut silent = Vec::from_iter((0..60).map(|_| door(&broker).dial()));
    assert_eq!(get(&broker, "/health"), "ok\n");
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
    assert!(broker.stop(Signal::TERM).success());
}

fn the_command_prints_tables(program: Program) {
    let hub = program.prepare("");
    let (mut edge, _link) = cut_off(program, hub.port());
    let mut worker = edge.client("worker\u{202E}1").connect();
    worker.subscribe("$share/g/t", 1);
    worker.publish("t", "held", 1);
    let url = format!("http://127.0.0.1:{}/", edge.ports[1]);
    let (code, output) = run(&mut edge.command(&["status", &url]));
    let rows =
        Vec::from_iter(output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")));
    let has_row = |start: &str| rows.iter().any(|row| row.starts_with(start));
    assert_eq!(code, Some(0), "{output}");
    for start in
        ["hub ", "g t 1 of 1 1 ", r"worker\u{202e}1 ready 1 of 20", "Waiting 301 ", "CRITICAL: Bridge hub"]
    {
        assert!(has_row(start), "no {start:?} in\n{output}");
    }
    let (_, output) =
        run(&mut edge.command(&["status", "-c", "broker.conf", "--json", "--find", "\u{202E}"]));
    assert_eq!(names(&output.parse::<Value>().unwrap()["groups"], "name"), ["g"]);

    edge.stop(Signal::TERM);
    let (code, output) = run(&mut edge.command(&["status", &url]));
    assert!(code == Some(1) && output.contains("cannot get the status from 127.0.0.1:"), "{output}");
    let (code, output) = run(&mut hub.command(&["status", "-c", "broker.conf"]));
    assert!(code == Some(3) && output.contains("protocol http_api"), "{output}");
}
