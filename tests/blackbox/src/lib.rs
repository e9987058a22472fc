//! A rig for testing the binaries from outside, as an operator and a client meet them.
//!
//! A test is a function of the [`Program`] under test, and [`on_both!`] runs it on each binary:
//!
//! ```text
//! fn a_message_arrives(program: Program) {
//!     let broker = program.start("max_qos 1");
//!     let mut reader = broker.client("reader").connect();
//!     reader.subscribe("door/+", 1);
//!     broker.client("writer").connect().publish("door/1", "open", 1);
//!     assert_eq!(reader.receive().text(), "open");
//! }
//! on_both!(a_message_arrives);
//! ```
//!
//! Everything runs on loopback. The rig panics on whatever a test did not expect, and then prints the logs.

#![cfg(unix)]

mod broker;
mod client;
mod link;
mod packet;
mod port;
mod postgres;
mod process;

use std::thread;
use std::time::{Duration, Instant};

pub use rustix::process::Signal;

pub use self::broker::{Broker, Program};
pub use self::client::{Client, Login, Stream};
pub use self::link::Link;
pub use self::packet::{Message, Version};
pub use self::port::Port;
pub use self::postgres::Postgres;
pub use self::process::{Process, run};

/// How long anything may take before a test fails. It is generous because machines are busy.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The folder of test keys and certificates, which its `make.sh` describes.
pub const CERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../host/tests/certificates");

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// The payloads `"0"`, `"1"` and so on.
pub fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

/// Makes the tests `NAME::hikyaku` and `NAME::hikyaku_std` of each `fn NAME(Program)`, with any attributes.
#[macro_export]
macro_rules! on_both {
    ($($(#[$attribute:meta])* $name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            $(#[$attribute])*
            fn hikyaku() {
                super::$name($crate::Program(env!("CARGO_BIN_EXE_blackbox-hikyaku")));
            }

            #[test]
            $(#[$attribute])*
            fn hikyaku_std() {
                super::$name($crate::Program(env!("CARGO_BIN_EXE_blackbox-hikyaku-std")));
            }
        }
    )+};
}

/// A topic, and about 160 bytes of JSON from one of 50 pumps.
pub fn reading(number: usize) -> (String, String) {
    let mut dice = fastrand::Rng::with_seed(number as u64);
    let [flow, pressure, temperature] =
        [(35.0, 10.0), (2.7, 0.6), (48.0, 14.0)].map(|(low, span)| low + span * dice.f64());
    let (pump, hour, minute, second) = (number % 50, number / 3600, number / 60 % 60, number % 60);
    let payload = format!(
        "{{\"time\": \"2030-01-01T{hour:02}:{minute:02}:{second:02}Z\", \"device\": \"pump{pump:02}\", \
         \"sequence\": {number}, \"flow\": {flow:.2}, \"pressure\": {pressure:.2}, \
         \"temperature\": {temperature:.1}, \"status\": \"running\", \"firmware\": \"2.4.1\"}}"
    );
    (format!("sensors/pump{pump:02}/state"), payload)
}
