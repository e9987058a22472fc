//! The URL, passwords, TLS, and what a hub refuses or warns of at its start.

use std::net::TcpListener;

use hikyaku_blackbox::{Broker, CERTS, Port, Postgres, Signal, eventually, run};

use crate::{HIKYAKU, LONG_LEASE, is_active};

#[track_caller]
fn refusal(hub: &Broker) -> String {
    let (code, output) = run(&mut hub.command(&["-c", "broker.conf"]));
    assert_eq!(code, Some(1), "{output}");
    output
}

#[test]
#[ignore = "needs postgresql"]
fn a_password_comes_from_the_url_a_file_or_the_environment_and_is_never_shown() {
    let server = Postgres::start("");
    let bare = format!(
        "log_type all\n{LONG_LEASE}\npersistence_url postgresql://hub@127.0.0.1:{}/mqtt",
        server.port
    );
    let mut hub = HIKYAKU.prepare(&bare);
    let works = |hub: &mut Broker, variable: &str| {
        hub.start_with(hub.command(&["-c", "broker.conf"]).env("PGPASSWORD", variable));
        assert!(is_active(hub) && hub.stop(Signal::TERM).success());
        assert!(!hub.log().contains("sesame"));
    };
    works(&mut hub, Postgres::PASSWORD);
    hub.configure(&format!("log_type all\n{LONG_LEASE}\npersistence_url {}", server.url()));
    works(&mut hub, "wrong");
    hub.configure(&format!("{bare}\npersistence_password_file password"));
    assert!(refusal(&hub).contains("persistence_password_file password: no such file"));
    hub.write("password", &format!("\u{FEFF}{}\r", Postgres::PASSWORD));
    works(&mut hub, "wrong");

    hub.write("password", "sesame-but-wrong");
    let output = refusal(&hub);
    assert!(output.contains("password authentication failed") && !output.contains("sesame"), "{output}");
    assert!(!hub.path("store").exists());
}

#[test]
#[ignore = "needs postgresql"]
fn sslmode_means_what_it_does_in_libpq() {
    let server = Postgres::start("");
    let hub = HIKYAKU.start(&format!("persistence_url {}\n{LONG_LEASE}", server.url()));
    let connects = |query: &str| {
        let tool = HIKYAKU.prepare(&format!("persistence_url {}?{query}\n{LONG_LEASE}", server.url()));
        let mut inspect = tool.command(&["store", "inspect", "-c", "broker.conf"]);
        let (code, output) = run(inspect.env("HOME", tool.path("")).env_remove("PGSSLMODE"));
        println!("{query}: {output}");
        code == Some(0)
    };
    let serve = |certificate: &str| {
        server.install(&format!("{CERTS}/{certificate}"), certificate);
        server.set("ssl_cert_file", certificate);
    };
    assert!(connects("sslmode=prefer") && connects("sslmode=allow") && !connects("sslmode=require"));

    server.install(&format!("{CERTS}/ec.key"), "server.key");
    serve("server.crt");
    server.set("ssl", "on");
    let (ours, other) = ("sslrootcert=$CERTS/ca.crt", "sslrootcert=$CERTS/other-ca.crt");
    assert!(connects(&format!("sslmode=verify-full&channel_binding=require&{ours}")));
    assert!(connects("sslmode=require") && !connects("sslmode=verify-ca") && !connects("sslrootcert=system"));
    assert!(
        !connects(&format!("sslmode=require&{other}")) && !connects(&format!("sslmode=verify-ca&{other}"))
    );
    assert!(connects(&format!("sslmode=prefer&{other}")), "prefer falls back to plain text");
    assert!(!connects("sslmode=disable&channel_binding=require"));
    serve("server-elsewhere.crt");
    assert!(
        connects(&format!("sslmode=verify-ca&{ours}")) && !connects(&format!("sslmode=verify-full&{ours}"))
    );

    // From here on the server wants TLS, with a client certificate.
    hub.write(
        "rules",
        "host all postgres 127.0.0.1/32 trust\nhostssl all hub 127.0.0.1/32 trust clientcert=verify-ca",
    );
    server.install(hub.path("rules").to_str().unwrap(), "pg_hba.conf");
    server.install(&format!("{CERTS}/ca.crt"), "ca.crt");
    server.set("ssl_ca_file", "ca.crt");
    let own = "sslcert=$CERTS/client.crt&sslkey=$CERTS/ec.key";
    assert!(connects(&format!("sslmode=allow&{own}")) && connects(own) && !connects("sslmode=require"));
}

#[test]
#[ignore = "needs postgresql"]
fn hosts_that_are_closed_or_silent_are_passed_over_and_an_absent_database_is_waited_for() {
    let (mut server, closed) = (Postgres::start(""), Port::reserve());
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url =
        Postgres::url_through(&[closed.number, silent.local_addr().unwrap().port(), server.port.number]);
    server.kill();
    let hub = HIKYAKU.start(&format!(
        "persistence_url {url}?connect_timeout=1&target_session_attrs=read-write\n{LONG_LEASE}"
    ));
    hub.wait_for_log("no answer within 5.0 s");
    assert!(!is_active(&hub));
    server.restart();
    eventually("the hub to serve", || is_active(&hub));
    hub.client("reader").persistent().connect().subscribe("a", 1);
}

#[test]
#[ignore = "needs postgresql"]
fn a_newer_store_is_refused_untouched_and_unsafe_settings_are_named() {
    const ROWS: &str = "SELECT s.xmin, l.xmin, * FROM hikyaku_stores s, hikyaku_leases l";
    let server = Postgres::start("fsync = off\nautovacuum = off");
    let mut hub = HIKYAKU.start(&format!("persistence_url {}\n{LONG_LEASE}", server.url()));
    assert!(hub.log().contains("fsync is off") && hub.log().contains("autovacuum is off"));
    assert!(!hub.log().contains("replica"));
    hub.stop(Signal::TERM);
    for (change, error) in [
        ("UPDATE hikyaku_stores SET format = 99", "it has format 99"),
        ("INSERT INTO hikyaku_schema VALUES (2)", "its tables have version 2"),
    ] {
        server.sql(change);
        let before = server.sql(ROWS);
        assert!(refusal(&hub).contains(error));
        assert_eq!(server.sql(ROWS), before);
    }
}

#[test]
fn options_for_the_other_kind_of_store_are_errors() {
    for (lines, error) in [
        ("persistence_url postgresql://a\npersistence_location b", "cannot be used with `persistence_url`"),
        ("persistence_url postgresql://a\npersistence false", "cannot be used with `persistence false`"),
        ("persistence_name a", "needs `persistence_url`"),
        ("persistence_url postgresql://a\npersistence_lease 0", "from 1 to 3600"),
    ] {
        let found = hikyaku_host::config::parse(lines).unwrap_err().to_string();
        assert!(found.contains(error), "{found}");
    }
}
