//! The Hikyaku MQTT broker for microcontrollers, on `embassy-net` and NOR flash. It needs `alloc`.
//!
//! ```
//! use embassy_net::Stack;
//! use embedded_storage_async::nor_flash::NorFlash;
//! use hikyaku_embassy::config::{Config, Limits};
//! use hikyaku_embassy::{Broker, Buffers, Options};
//!
//! async fn serve(stack: Stack<'_>, flash: impl NorFlash + 'static, seed: u64, sockets: &mut [Buffers; 10]) {
//!     let config = Config { limits: Limits::small(), ..Config::default() };
//!     let broker = Broker::with_flash(config, Options::new(seed), flash).await.expect("the flash is ours");
//!     broker.run(stack, sockets).await
//! }
//! ```
//!
//! `docs/porting.md` is the guide.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod broker;
mod client;
mod driver;
mod sockets;
pub mod store;
#[cfg(feature = "tls")]
mod tls;

pub use hikyaku_core::codec::{QoS, Reason, Version};
pub use hikyaku_core::log::Level;
pub use hikyaku_core::{Login, acl, config};

pub use self::broker::Broker;
pub use self::client::{Client, ClientError, Message};
pub use self::driver::Options;
pub use self::sockets::Buffers;
#[cfg(feature = "tls")]
pub use self::tls::Tls;
