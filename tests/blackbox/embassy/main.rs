//! `hikyaku-embassy` on Linux, behind a tap device.

#![cfg(target_os = "linux")]

mod rig;
mod tls_server;

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use hikyaku_blackbox::{Client, Login, PATIENCE, Process, Program, Signal, numbers};
use hikyaku_embassy::config::{Address, Bridge, Config, Limits};
use tempfile::TempDir;

use self::rig::{BOARD, LINUX, in_namespace, log_has, shell, wait_for_log};
use self::tls_server::Server;

fn small() -> Config {
    // The other tests bring in the core's `$SYS`, which firmware does not have, and these limits have no room for.
    Config { limits: Limits::small(), sys_interval: None, ..Config::default() }
}

fn try_connect(login: Login) -> Result<Client, String> {
    let stream = TcpStream::connect((BOARD, 1883)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    login.try_connect_over(stream)
}

fn client(id: &str) -> Client {
    try_connect(Login::new(0, id)).unwrap()
}

fn mosquitto(program: &str, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(["-h", &BOARD.to_string()]).args(arguments.split(' '));
    command
}

#[test]
#[ignore = "needs iproute2, mosquitto-clients and the right to make a network namespace"]
fn mosquittos_clients_use_it_and_a_killed_ones_will_arrives() {
    in_namespace(|| {
        rig::start(small(), Vec::new());
        // There are more connections than sockets, so each socket must be freed after its client.
        for (qos, version) in [(0, "31"), (1, "311"), (2, "5")].repeat(4) {
            shell(&mut mosquitto(
                "mosquitto_pub",
                &format!("-V {version} -q {qos} -t door/{qos} -m open -r"),
            ));
            let arguments = format!("-V {version} -q 2 -t door/{qos} -C 1 -F %q,%p");
            assert_eq!(shell(&mut mosquitto("mosquitto_sub", &arguments)), format!("{qos},open\n"));
        }
        assert!(!log_has("reset or timed out"), "an orderly end was taken for an error");

        let mut watcher = client("watcher");
        watcher.subscribe("will", 1);
        // Its keep-alive is far longer than the test waits, so only the hang-up can bring the will.
        let mut victim = Process::spawn(&mut mosquitto(
            "mosquitto_sub",
            "-i victim -k 6000 -t t --will-topic will --will-payload gone",
        ));
        wait_for_log("as victim");
        victim.signal(Signal::KILL);
        assert_eq!(watcher.receive().text(), "gone");
    });
}

#[test]
#[ignore = "needs iproute2 and the right to make a network namespace"]
fn a_task_publishes_and_subscribes_at_every_qos_without_a_password() {
    in_namespace(|| {
        let mut config = small();
        (config.listeners[0].allow_anonymous, config.listeners[0].checks_passwords) = (false, true);
        rig::start(config, Vec::new());
        assert!(try_connect(Login::new(0, "asker").user("asker", "wrong")).is_err());
        let mut asker = try_connect(Login::new(0, "asker").user("asker", "secret")).unwrap();
        asker.subscribe("state", 1);
        assert_eq!(asker.receive().text(), "ready");
        asker.subscribe("answer", 2);
        for (qos, len) in [0, 1, 2].into_iter().flat_map(|qos| [0, 5, 200, 1900, 7].map(|len| (qos, len))) {
            asker.publish("ask", vec![b'x'; len], qos);
            let answer = asker.receive();
            assert_eq!((answer.qos, answer.payload.len()), (qos, len));
        }
        asker.publish_all("ask", &numbers(0..15));
        assert_eq!(asker.receive_texts(15), numbers(0..15));

        // The task may take its identifier back before this is answered.
        _ = try_connect(Login::new(0, "task").user("task", "secret"));
        wait_for_log("The task is back");
        asker.publish("ask", "again", 1);
        assert_eq!(asker.receive().text(), "again");
    });
}

/// Makes the CAs `ca` and `stranger`, and certificates for the name `hub.test`. Only `good` deserves trust.
const CERTIFICATES: &str = r#"
    set -e
    key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for name in ca stranger; do openssl req -x509 $key -subj "/CN=$name" -keyout $name.key -out $name.crt; done
    openssl x509 -in ca.crt -outform der -out ca.der
    issue() {
        openssl req $key -subj "/CN=$1" -addext "subjectAltName=DNS:$3" -keyout $1.key -out request
        openssl x509 -req -in request -copy_extensions copy -CA $2.crt -CAkey $2.key -days ${4:-1} -out $1.crt
    }
    issue good ca hub.test
    issue foreign stranger hub.test
    issue misnamed ca other.test
    issue expired ca hub.test -1
    issue forged misnamed hub.test
    cat misnamed.crt >>forged.crt
    openssl x509 -in good.crt -outform der -out good.der
    openssl pkcs8 -topk8 -nocrypt -in good.key -outform der -out good.p8
"#;

#[test]
#[ignore = "needs iproute2, openssl and the right to make a network namespace"]
fn it_bridges_over_tls_and_refuses_a_wrong_certificate() {
    in_namespace(|| {
        let folder = TempDir::new().unwrap();
        shell(Command::new("sh").args(["-c", CERTIFICATES]).current_dir(&folder));
        let (mut lines, mut config) = (String::new(), small());
        // Each link takes memory, and the limits are for one.
        config.limits.memory_limit *= 4;
        let wrong = ["foreign", "misnamed", "expired", "forged"];
        for (name, port) in ["good"].into_iter().chain(wrong).zip(8883..) {
            let files = folder.path().join(name).display().to_string();
            lines += &format!("listener {port} {LINUX}\ncertfile {files}.crt\nkeyfile {files}.key\n");
            let rules = [format!("{name}/out out 2"), format!("{name}/in in 2")];
            config.bridges.push(Bridge {
                addresses: vec![Address { host: "hub.test".into(), port }],
                rules: rules.iter().map(|rule| rule.parse().unwrap()).collect(),
                ..Bridge::new(name, name)
            });
        }
        let hub = Program(env!("CARGO_BIN_EXE_blackbox-hikyaku")).start(&lines);
        let mut office = hub.client("office").connect();
        office.subscribe("+/out", 2);
        rig::start(config, std::fs::read(folder.path().join("ca.der")).unwrap());

        let mut sensor = client("sensor");
        for (name, port) in wrong.into_iter().zip(8884..) {
            sensor.publish(&format!("{name}/out"), "secret", 1);
            wait_for_log(&format!("hub.test:{port}: the server's certificate is not trusted"));
        }
        hub.wait_for_bridge("good", true);
        sensor.subscribe("good/in", 2);
        let payloads = Vec::from_iter((0..40).map(|number| format!("{number:0$}", number * 45)));
        for payload in &payloads {
            sensor.publish("good/out", payload, 2);
            assert_eq!(office.receive().text(), payload);
        }
        office.publish_all("good/in", &payloads[..12]);
        assert_eq!(sensor.receive_texts(12), payloads[..12]);
    });
}

type Misbehaviour = fn(&mut Server);

/// What a server does after its first messages, and what the bridge must log.
const MISBEHAVIOURS: [(Misbehaviour, &str); 7] = [
    (|server| server.finished(), "the server's certificate is not trusted"),
    (|server| server.certificate().finished(), "the server's certificate is not trusted"),
    (|server| _ = server.signature(), "the TLS handshake failed"),
    (|server| server.send_encrypted(b""), "the TLS handshake failed"),
    (|server| server.complete().send_encrypted(b""), "the TLS connection ended"),
    // EncryptedExtensions in plain text, which anybody on the path can send.
    (|server| server.complete().send_record(22, b"\x08\0\0\x02\0\0"), "the TLS connection ended"),
    // A KeyUpdate.
    (|server| server.complete().send_encrypted(b"\x18\0\0\x01\0\x16"), "the TLS connection ended"),
];

#[test]
#[ignore = "needs iproute2, openssl and the right to make a network namespace"]
fn a_tls_server_that_proves_nothing_or_sends_bad_records_loses_its_link() {
    in_namespace(|| {
        let folder = TempDir::new().unwrap();
        shell(Command::new("sh").args(["-c", CERTIFICATES]).current_dir(&folder));
        let read = |name| std::fs::read(folder.path().join(name)).unwrap();
        let (mut config, mut listeners) = (small(), Vec::new());
        config.limits.memory_limit *= 4;
        for number in 0..MISBEHAVIOURS.len() {
            let (port, name) = (24_000 + number as u16, format!("bridge{number}"));
            listeners.push(TcpListener::bind((LINUX, port)).unwrap());
            config.bridges.push(Bridge {
                addresses: vec![Address { host: "hub.test".into(), port }],
                rules: vec!["t out 1".parse().unwrap()],
                ..Bridge::new(&name, &name)
            });
        }
        rig::start(config, read("ca.der"));
        for (listener, (misbehave, error)) in listeners.iter().zip(MISBEHAVIOURS) {
            let mut server = Server::accept(listener, read("good.der"), read("good.p8"));
            misbehave(&mut server);
            wait_for_log(&format!("hub.test:{}: {error}", listener.local_addr().unwrap().port()));
        }
        client("sensor").publish("t", "still running", 1);
    });
}
