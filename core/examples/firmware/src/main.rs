//! Hikyaku on a Cortex-M3, with smoltcp: eight clients, and a bridge to a hub. See `docs/porting.md`.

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
mod driver;
mod ethernet;
mod memory;

use alloc::vec;
use core::time::Duration;

use hikyaku_core::codec::Version;
use hikyaku_core::config::{Address, Bridge, Limits, Restart};
use hikyaku_core::{Broker, Config};

use self::driver::{Buffers, Driver};

const CLIENTS: usize = 8;

/// The board has no source of randomness. Take this from the one on yours.
const SEED: u64 = 0x6869_6B79_616B_7521;

fn config() -> Config {
    let limits = Limits {
        // The rest of the heap is for what is not charged to this, and for the gaps between allocations.
        memory_limit: 40 << 10,
        max_packet_size: 2048,
        max_connect_size: 512,
        max_topic_levels: 16,
        max_subscriptions: 32,
        receive_maximum: 16,
        global_max_connections: Some(CLIENTS),
        global_max_clients: 2 * CLIENTS,
        connect_timeout: Duration::from_secs(10),
        ..Limits::default()
    };
    let rules = [r#"sensor/# out 2 "" site/"#, r#"command/# in 2 "" site/"#];
    let hub = Bridge {
        addresses: vec![Address { host: "10.0.2.100".into(), port: 1883 }],
        rules: rules.iter().map(|rule| rule.parse().expect("the rule is valid")).collect(),
        protocol_version: Some(Version::V5),
        restart_timeout: Restart { base: Duration::from_secs(1), ..Restart::default() },
        ..Bridge::new("hub", "firmware")
    };
    Config { limits, bridges: vec![hub], sys_interval: None, ..Config::default() }
}

#[cortex_m_rt::entry]
fn main() -> ! {
    // `entry` turns this into a `&'static mut`.
    static mut BUFFERS: Buffers = [[[0; _]; _]; _];

    memory::start();
    let device = board::start();
    let mut driver = Driver::new(Broker::new(config(), SEED, board::now()), device, BUFFERS, SEED);
    let mut report_due = board::now();
    println!("Hikyaku is running.");
    loop {
        let now = board::now();
        if now >= report_due {
            memory::report();
            report_due = now + Duration::from_secs(2);
        }
        if !driver.turn(now) {
            // Until the next millisecond. A board that must save power would sleep until a frame comes,
            // or the earlier of `Broker::deadline` and `Interface::poll_at`.
            cortex_m::asm::wfi();
        }
    }
}

/// Leaving the details unread lets the linker drop every panic's text and place.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    println!("The firmware has panicked.");
    cortex_m::peripheral::SCB::sys_reset()
}
