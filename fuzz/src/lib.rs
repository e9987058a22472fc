//! What the fuzz targets share: a driver that checks the broker as it goes, and generators of
//! configurations, packets and events.
//!
//! With `HIKYAKU_FUZZ_TRACE=1` a target prints all that passes between the driver and the broker.

/// Prints a line of the trace, if that is wanted.
macro_rules! trace {
    ($($format:tt)*) => {
        if *$crate::IS_TRACING {
            eprintln!($($format)*);
        }
    };
}

mod dice;
mod driver;
pub mod events;
pub mod packets;
pub mod setup;
mod wire;

use std::sync::LazyLock;

pub use self::dice::Dice;
pub use self::driver::Driver;
pub use self::wire::Wire;

/// The text as an editor on Windows would save it, if it has no CR already.
pub fn as_saved_on_windows(text: &[u8]) -> Option<Vec<u8>> {
    let lines: Vec<_> = text.split(|&byte| byte == b'\n').collect();
    (!text.contains(&b'\r')).then(|| ["\u{FEFF}".as_bytes(), &lines.join(&b"\r\n"[..])].concat())
}

static IS_TRACING: LazyLock<bool> = LazyLock::new(|| std::env::var_os("HIKYAKU_FUZZ_TRACE").is_some());
