//! A network namespace with a tap device and a name server, and the broker on a thread behind that device.

use std::net::{Ipv4Addr, UdpSocket};
use std::process::Command;
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, thread};

use embassy_executor::{Executor, Spawner};
use embassy_net::{Ipv4Cidr, Runner, StackResources, StaticConfigV4};
use embassy_net_tuntap::TunTapDevice;
use hikyaku_blackbox::{eventually, run};
use hikyaku_embassy::config::Config;
use hikyaku_embassy::{Broker, Buffers, Client, ClientError, Options, QoS, Reason, Tls};

/// The two ends of the tap device.
pub const LINUX: Ipv4Addr = Ipv4Addr::new(192, 168, 69, 1);
pub const BOARD: Ipv4Addr = Ipv4Addr::new(192, 168, 69, 2);

static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn log_has(text: &str) -> bool {
    LOG.lock().unwrap().iter().any(|line| line.contains(text))
}

#[track_caller]
pub fn wait_for_log(text: &str) {
    eventually(text, || log_has(text));
}

/// Runs a command that must succeed, and gives what it printed.
#[track_caller]
pub fn shell(command: &mut Command) -> String {
    let (code, output) = run(command);
    assert_eq!(code, Some(0), "{output}");
    output
}

/// Runs the calling test again, in a process with a network namespace of its own, and calls `test` there.
pub fn in_namespace(test: fn()) {
    const INSIDE: &str = "HIKYAKU_IN_NAMESPACE";
    if env::var_os(INSIDE).is_none() {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net"]).arg(env::current_exe().unwrap()).env(INSIDE, "1");
        let output =
            command.args(["--exact", "--ignored", thread::current().name().unwrap()]).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        return assert!(output.status.success() && text.contains("1 passed"), "{text}");
    }
    let address = format!("address add {LINUX}/24 dev tap0");
    for step in ["link set lo up", "tuntap add tap0 mode tap", &address, "link set tap0 up"] {
        shell(Command::new("ip").args(step.split(' ')));
    }
    let names = UdpSocket::bind((LINUX, 53)).unwrap();
    thread::spawn(move || serve_names(names));
    test();
}

/// Answers that every name is Linux's end of the device.
fn serve_names(socket: UdpSocket) {
    let mut query = [0; 512];
    while let Ok((len, asker)) = socket.recv_from(&mut query) {
        let (counts, record) = (b"\x81\x80\0\x01\0\x01\0\0\0\0", b"\xC0\x0C\0\x01\0\x01\0\0\0\x3C\0\x04");
        socket
            .send_to(&[&query[..2], counts, &query[12..len], record, &LINUX.octets()].concat(), asker)
            .unwrap();
    }
}

/// The CA that every bridge trusts.
struct Trust(Vec<u8>);

impl Tls for Trust {
    fn ca(&self, _: &str) -> Option<&[u8]> {
        Some(&self.0)
    }

    fn fill_random(&self, bytes: &mut [u8]) {
        fastrand::fill(bytes);
    }

    fn unix_time() -> Option<u64> {
        Some(SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs())
    }
}

/// Starts the broker. It has a task of its own that answers each message on `ask` with one on `answer`.
pub fn start(config: Config, ca: Vec<u8>) {
    thread::spawn(|| {
        Box::leak(Box::new(Executor::new())).run(|spawner| spawner.spawn(serve(spawner, config, ca).unwrap()))
    });
    wait_for_log("The task has subscribed");
}

#[embassy_executor::task]
async fn serve(spawner: Spawner, config: Config, ca: Vec<u8>) {
    let mut network =
        StaticConfigV4 { address: Ipv4Cidr::new(BOARD, 24), gateway: None, dns_servers: Default::default() };
    network.dns_servers.push(LINUX).unwrap();
    let (device, resources) =
        (TunTapDevice::new("tap0").unwrap(), Box::leak(Box::new(StackResources::<17>::new())));
    let (stack, runner) = embassy_net::new(device, embassy_net::Config::ipv4_static(network), resources, 7);
    spawner.spawn(run_network(runner).unwrap());

    let mut options = Options::new(7);
    options.log = |_, line| {
        println!("{line}");
        LOG.lock().unwrap().push(line.into());
    };
    options.check_password = |login| login.password.as_ref().is_some_and(|it| it.expose() == b"secret");
    let broker = Broker::new(config, options);
    spawner.spawn(answer(broker.client("task").unwrap()).unwrap());
    broker.run_with_tls(stack, &mut [Buffers::EMPTY; 16], &Trust(ca)).await
}

#[embassy_executor::task]
async fn run_network(mut runner: Runner<'static, TunTapDevice>) {
    runner.run().await
}

#[embassy_executor::task]
async fn answer(mut client: Client) {
    let refusal = |reason| Err(ClientError::Refused(reason));
    assert_eq!(client.publish("#", b"", QoS::AtLeastOnce).await, refusal(Reason::TOPIC_INVALID));
    assert_eq!(client.publish("t", &[0; 2048], QoS::AtLeastOnce).await, refusal(Reason::PACKET_TOO_LARGE));
    client.retain("state", b"ready", QoS::AtLeastOnce).await.unwrap();
    client.subscribe("other", QoS::AtMostOnce).await.unwrap();
    client.unsubscribe("other").await.unwrap();
    client.subscribe("ask", QoS::ExactlyOnce).await.unwrap();
    LOG.lock().unwrap().push("The task has subscribed".into());
    loop {
        match client.receive().await {
            Ok(message) => client.publish("answer", &message.payload, message.qos).await.unwrap(),
            Err(error) => {
                assert_eq!(error, ClientError::Disconnected);
                client.reconnect().unwrap();
                client.subscribe("ask", QoS::ExactlyOnce).await.unwrap();
                LOG.lock().unwrap().push("The task is back".into());
            }
        }
    }
}
