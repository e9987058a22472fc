//! The firmware in `core/examples/firmware`, in QEMU. Its only network is two forwards on loopback.

#![cfg(unix)]

mod floods;
mod store;

use std::process::Command;

use hikyaku_blackbox::{Client, Link, Login, Port, Process, Program, Version, eventually, numbers, run};
use tempfile::NamedTempFile;

const IMAGE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../core/examples/firmware/target/thumbv7m-none-eabi/release/hikyaku-firmware"
);

struct Board {
    qemu: Process,
    port: Port,
    /// The memory that stands for the board's flash.
    flash: NamedTempFile,
}

impl Board {
    /// Starts the firmware. Its bridge reaches the far end of `link`.
    fn start(link: &Link) -> Self {
        Self::start_on(NamedTempFile::new().unwrap(), link)
    }

    /// Kills QEMU, and starts another that has nothing of it but the flash.
    fn reset(self, link: &Link) -> Self {
        drop(self.qemu);
        Self::start_on(self.flash, link)
    }

    fn start_on(flash: NamedTempFile, link: &Link) -> Self {
        let port = Port::reserve();
        // With `cmd`, QEMU makes a new connection for each of the guest's.
        let network = format!(
            "user,model=lan9118,restrict=on,hostfwd=tcp:127.0.0.1:{port}-10.0.2.15:1883,\
             guestfwd=tcp:10.0.2.100:1883-cmd:socat -lf /dev/null STDIO TCP:127.0.0.1:{}",
            link.port
        );
        let memory =
            format!("memory-backend-file,id=psram,size=16M,share=on,mem-path={}", flash.path().display());
        let machine =
            "-M mps2-an385,memory-backend=psram -display none -monitor none -serial stdio -no-reboot"
                .split(' ');
        let qemu = Process::spawn(
            Command::new("qemu-system-arm")
                .args(machine)
                .args(["-object", &memory, "-kernel", IMAGE, "-nic", &network]),
        );
        qemu.wait_for("Hikyaku is running.");
        Self { qemu, port, flash }
    }

    fn login(&self, id: &str) -> Login {
        Login::new(self.port.number, id)
    }

    /// Connects as soon as the board has a socket free.
    fn connect(&self, login: &Login) -> Client {
        let mut client = None;
        eventually("the board to take a client", || {
            assert!(!self.qemu.output().contains("panicked"));
            client = login.try_connect().ok();
            client.is_some()
        });
        client.unwrap()
    }

    fn client(&self, id: &str) -> Client {
        self.connect(&self.login(id))
    }

    /// Runs `mosquitto_pub` or `mosquitto_sub`, and gives what it printed.
    fn mosquitto(&self, program: &str, arguments: &str) -> String {
        let address = ["-h", "127.0.0.1", "-p", &self.port.to_string()];
        let (code, output) = run(Command::new(program).args(address).args(arguments.split(' ')));
        assert_eq!(code, Some(0), "{output}");
        output
    }
}

fn cut_link() -> Link {
    let link = Link::to(Port::reserve().number);
    link.cut();
    link
}

#[test]
#[ignore = "needs QEMU, socat, Mosquitto and the image that .ci/embedded builds"]
fn mosquittos_clients_use_it_at_every_qos() {
    let link = cut_link();
    let board = Board::start(&link);
    for (qos, version) in [(0, "31"), (1, "311"), (2, "5")] {
        board.mosquitto("mosquitto_pub", &format!("-V {version} -q {qos} -t door/{qos} -m open -r"));
        let heard =
            board.mosquitto("mosquitto_sub", &format!("-V {version} -q 2 -t door/{qos} -C 1 -F %q,%p"));
        assert_eq!(heard, format!("{qos},open\n"));
    }
    assert_eq!(board.mosquitto("mosquitto_sub", "-t door/2 -C 1 -F %r"), "1\n");
}

#[test]
#[ignore = "needs QEMU, socat, Mosquitto and the image that .ci/embedded builds"]
fn it_serves_eight_clients_and_bridges_across_a_cut() {
    let hub = Program::mosquitto().start("");
    let mut office = hub.client("office").connect();
    office.subscribe("site/sensor/#", 2);
    let link = Link::to(hub.port());
    let board = Board::start(&link);
    hub.wait_for_bridge("firmware", true);

    let mut sensor = board.client("sensor");
    let subscriber = |(number, filter): (usize, &str)| {
        let mut client = board.connect(&board.login(&format!("c{number}")).version(Version::ALL[number % 3]));
        client.subscribe(filter, 2);
        client
    };
    let filters =
        ["$share/g/sensor/#", "$share/g/sensor/#", "$share/g/sensor/#", "command/#", "+/1", "+/1", "+/1"];
    let mut clients: Vec<_> = filters.into_iter().enumerate().map(subscriber).collect();
    assert!(board.login("ninth").try_connect().is_err());
    board.qemu.wait_for("global_max_connections exceeded");

    for qos in 0..=2 {
        sensor.publish("sensor/1", "21", qos);
        for reader in clients[4..].iter_mut().chain([&mut office]) {
            let message = reader.receive();
            assert_eq!((message.text(), message.qos), ("21", qos));
        }
    }
    let mut shares: Vec<_> = clients[..3].iter_mut().map(|worker| worker.receive().qos).collect();
    shares.sort_unstable();
    assert_eq!(shares, [0, 1, 2], "each worker gets one");

    link.cut();
    hub.wait_for_bridge("firmware", false);
    let payloads = numbers(0..30);
    payloads.iter().for_each(|payload| sensor.publish("sensor/2", payload, 2));
    office.publish("site/command/valve", "shut", 2);
    link.mend();
    assert_eq!(office.receive_texts(30), payloads);
    assert_eq!(clients[3].receive().text(), "shut");
    sensor.publish("sensor/2", "last", 2);
    assert_eq!(office.receive().text(), "last", "nothing came twice");
}
