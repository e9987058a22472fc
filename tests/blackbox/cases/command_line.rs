//! Flags, exit codes and signals.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use hikyaku_blackbox::{Message, Process, Program, Signal, eventually, on_both, run};

on_both!(
    help_and_version_succeed,
    man_pages_go_into_a_new_folder,
    a_port_alone_starts_a_local_broker,
    a_local_broker_names_the_two_lines_that_let_others_in,
    each_kind_of_failure_has_its_exit_code,
    a_second_broker_leaves_the_first_alone,
    test_config_touches_nothing,
    a_signal_stops_it_cleanly,
    verbose_and_quiet_beat_the_file,
);

fn help_and_version_succeed(program: Program) {
    let broker = program.prepare("");
    for (flag, text) in
        [("--help", "--test-config"), ("-h", "--config-file"), ("--version", env!("CARGO_PKG_VERSION"))]
    {
        let (code, output) = run(&mut broker.command(&[flag]));
        assert!(code == Some(0) && output.contains(text), "{flag} gave {code:?}: {output}");
    }
}

fn man_pages_go_into_a_new_folder(program: Program) {
    let broker = program.prepare("");
    assert_eq!(run(&mut broker.command(&["manual", "man/man1"])).0, Some(0));
    assert!(fs::read_dir(broker.path("man/man1")).unwrap().count() > 1);
    let (code, output) = run(&mut broker.command(&["manual", "broker.conf/man1"]));
    assert!(code == Some(1) && output.contains("broker.conf/man1"), "{output}");
}

fn a_port_alone_starts_a_local_broker(program: Program) {
    let mut broker = program.prepare("");
    let [first, second, _] = broker.ports.each_ref().map(|port| port.number);
    broker.start_with(&mut broker.command(&["-p", &first.to_string(), "-p", &second.to_string()]));
    broker.wait_for_log("local only mode");
    for port in [first, second] {
        broker.client("anybody").port(port).connect().ping();
    }
}

fn a_local_broker_names_the_two_lines_that_let_others_in(program: Program) {
    let mut broker = program.prepare("");
    // A local broker does not listen on this address, so it stands for the one that other machines use.
    let outside = (Ipv4Addr::new(127, 0, 0, 2), broker.port());
    let mut command = broker.command(&["-p", &broker.port().to_string()]);
    broker.start_with(command.env_remove("STATE_DIRECTORY").env("XDG_STATE_HOME", broker.path("state")));
    assert!(TcpStream::connect(outside).is_err());
    let log = broker.log();
    let advice = log.lines().find(|line| line.contains("To let other machines in")).unwrap();
    broker.client("sensor").connect().try_publish(Message::new("door", "open", 1).retained()).unwrap();
    broker.stop(Signal::TERM);

    let lines = advice.split('`').skip(1).step_by(2).filter(|line| !line.starts_with("password_file"));
    broker.configure_whole(&Vec::from_iter(lines).join("\n"));
    broker.start();
    let mut stranger =
        broker.client("stranger").try_connect_over(TcpStream::connect(outside).unwrap()).unwrap();
    stranger.subscribe("door", 1);
    assert_eq!(stranger.receive().text(), "open");
    assert!(!broker.log().contains("other machines"));
}

fn each_kind_of_failure_has_its_exit_code(program: Program) {
    let broker = program.prepare("");
    let _squatter = TcpListener::bind((Ipv4Addr::LOCALHOST, broker.ports[1].number)).unwrap();
    broker.write("garbage", "user:plain text");
    for (lines, expected, words) in [
        ("allow_anonymus true", 3, &["broker.conf:3", "allow_anonymous"][..]),
        ("max_qos 7", 3, &["broker.conf:3", "max_qos"]),
        ("psk_hint hello", 3, &["pre-shared key"]),
        ("password_file garbage", 3, &["garbage:1"]),
        ("acl_file garbage", 3, &["garbage:1"]),
        ("password_file missing", 13, &["missing"]),
        ("pid_file missing/pid", 14, &["missing/pid"]),
        ("listener $PORT2 127.0.0.1", 1, &["in use"]),
        ("certfile $CERTS/server.crt\nkeyfile $CERTS/encrypted.key", 1, &["encrypted.key", "pass phrase"]),
        ("persistence_location garbage/store", 1, &["garbage/store"]),
    ] {
        broker.configure(lines);
        let (code, output) = run(&mut broker.command(&["-c", "broker.conf"]));
        assert!(
            code == Some(expected) && words.iter().all(|word| output.contains(word)),
            "{lines}: {code:?} {output}"
        );
    }
    for arguments in [&["--frobnicate"][..], &["-p", "70000"], &["-c", "missing.conf"], &["--test-config"]] {
        assert_eq!(run(&mut broker.command(arguments)).0, Some(3), "{arguments:?}");
    }
}

fn a_second_broker_leaves_the_first_alone(program: Program) {
    let mut broker = program.start("pid_file pid");
    let (code, output) = run(&mut broker.command(&["-c", "broker.conf"]));
    assert_eq!(code, Some(1), "{output}");
    assert_eq!(fs::read_to_string(broker.path("pid")).unwrap(), broker.process().id().to_string());
    broker.client("client").persistent().connect().subscribe("t", 1);
}

fn test_config_touches_nothing(program: Program) {
    let broker =
        program.prepare("pid_file pid\nlog_dest file log\npassword_file missing\npersistence_location .");
    let _squatter = TcpListener::bind((Ipv4Addr::LOCALHOST, broker.port())).unwrap();
    broker.write("pid", "1234");
    let check = || run(&mut broker.command(&["-c", "broker.conf", "--test-config"]));
    let (code, output) = check();
    assert!(code == Some(0) && output.contains("Configuration file is OK."), "{code:?} {output}");

    broker.configure("pid_file pid\nconnection lonely");
    let (code, output) = check();
    assert!(code == Some(3) && output.contains("broker.conf:4"), "{code:?} {output}");
    assert_eq!(fs::read_dir(broker.path("")).unwrap().count(), 2);
    assert_eq!(fs::read_to_string(broker.path("pid")).unwrap(), "1234\n");
}

fn a_signal_stops_it_cleanly(program: Program) {
    for signal in [Signal::TERM, Signal::INT] {
        let mut broker = program.start("pid_file pid");
        let login = broker.client("client").persistent();
        let mut client = login.clone().will(Message::new("t", "gone", 1)).connect();
        client.subscribe("t", 1);
        client.publish("t", "done with", 1);
        client.receive();
        client.ping();
        broker.process().signal(signal);
        assert_eq!(client.wait_for_close(), "ServerShuttingDown");
        assert_eq!(broker.process().wait().code(), Some(0));
        assert!(broker.log().contains("terminating") && !broker.path("pid").exists());

        // The will was published, and what was acknowledged is not repeated.
        broker.start();
        assert_eq!(login.connect().receive().text(), "gone");
    }
}

fn verbose_and_quiet_beat_the_file(program: Program) {
    let mut broker = program.prepare("log_type error");
    broker.start_with(&mut broker.command(&["-c", "broker.conf", "-v"]));
    broker.client("talker").connect().publish("t", "hello", 1);
    broker.wait_for_log("Received PUBLISH from talker");
    broker.stop(Signal::TERM);

    broker.configure("log_type all\npid_file pid");
    let mut quiet = Process::spawn(&mut broker.command(&["-c", "broker.conf", "-q"]));
    eventually("the pid file", || broker.path("pid").exists());
    broker.client("talker").connect().publish("t", "hello", 1);
    quiet.signal(Signal::TERM);
    assert!(quiet.wait().success());
    assert_eq!(quiet.output(), "");
}
