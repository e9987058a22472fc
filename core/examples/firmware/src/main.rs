//! Hikyaku on a Cortex-M3, with Embassy: eight clients, a store, and a bridge to a hub. See `docs/porting.md`.

#![no_std]
#![no_main]

extern crate alloc;

/// Prints a line on the console.
macro_rules! println {
    ($($format:tt)*) => {
        $crate::board::print_line(format_args!($($format)*))
    };
}

mod board;
mod ethernet;
mod flash;
mod memory;

use alloc::vec;
use core::time::Duration;

use embassy_executor::Spawner;
use embassy_net::{Ipv4Address, Ipv4Cidr, Runner, StackResources, StaticConfigV4};
use embassy_time::Timer;
use hikyaku_embassy::config::{Address, Bridge, Config, Limits, Restart};
use hikyaku_embassy::{Broker, Buffers, Options, Version};
use static_cell::{ConstStaticCell, StaticCell};

use self::ethernet::Ethernet;
use self::flash::Flash;

/// Eight for clients, two that answer while others are closing or all clients are in, and one for the bridge.
const SOCKETS: usize = 11;

/// The board has no source of randomness. Take this from the one on yours.
const SEED: u64 = 0x6869_6B79_616B_7521;

fn config() -> Config {
    let rules = [r#"sensor/# out 2 "" site/"#, r#"command/# in 2 "" site/"#];
    let hub = Bridge {
        addresses: vec![Address { host: "10.0.2.100".into(), port: 1883 }],
        rules: rules.iter().map(|rule| rule.parse().expect("the rule is valid")).collect(),
        protocol_version: Some(Version::V5),
        restart_timeout: Restart { base: Duration::from_secs(1), ..Restart::default() },
        ..Bridge::new("hub", "firmware")
    };
    Config { limits: Limits::small(), bridges: vec![hub], sys_interval: None, ..Config::default() }
}

#[embassy_executor::main]
async fn main(spawner: Spawner) {
    static RESOURCES: StaticCell<StackResources<SOCKETS>> = StaticCell::new();
    static BUFFERS: ConstStaticCell<[Buffers; SOCKETS]> = ConstStaticCell::new([Buffers::EMPTY; _]);

    memory::start();
    let address = Ipv4Cidr::new(Ipv4Address::new(10, 0, 2, 15), 24);
    let network = embassy_net::Config::ipv4_static(StaticConfigV4 {
        address,
        gateway: None,
        dns_servers: Default::default(),
    });
    let (stack, runner) =
        embassy_net::new(board::start(), network, RESOURCES.init_with(StackResources::new), SEED);
    spawner.spawn(run_network(runner).expect("it is spawned once"));
    spawner.spawn(report_memory().expect("it is spawned once"));

    let mut options = Options::new(SEED);
    options.has_gap = memory::has_gap;
    options.log = |_, line| println!("{line}");
    // SAFETY: `main` runs once.
    match Broker::with_flash(config(), options, unsafe { Flash::take() }).await {
        Ok(broker) => {
            println!("Hikyaku is running.");
            broker.run(stack, BUFFERS.take()).await
        }
        Err(error) => println!("Hikyaku cannot start: {error}."),
    }
}

#[embassy_executor::task]
async fn run_network(mut runner: Runner<'static, Ethernet>) {
    runner.run().await
}

#[embassy_executor::task]
async fn report_memory() {
    loop {
        memory::report();
        Timer::after_secs(2).await;
    }
}

/// Leaving the details unread lets the linker drop every panic's text and place.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    println!("The firmware has panicked.");
    cortex_m::peripheral::SCB::sys_reset()
}
