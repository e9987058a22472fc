//! What both of Hikyaku's runtimes need from an operating system, so that both stay thin.
//!
//! Each module imports only those before it in this list: `properties`, `log`, `store`, `config`, `error`,
//! `transport`, `postgres`, `status`, `engine`, `program`.

pub mod config;
pub mod engine;
mod error;
pub mod log;
#[cfg(feature = "postgres")]
#[doc(hidden)]
pub mod postgres;
#[cfg(feature = "program")]
pub mod program;
mod properties;
#[cfg(feature = "status")]
mod status;
#[cfg_attr(not(feature = "program"), allow(dead_code, reason = "parts of it serve only `hikyaku store`"))]
pub mod store;
pub mod transport;

pub use self::error::Error;

/// Locks a mutex even if a thread panicked with it. A panic in a program's password hook must not stop the rest.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// An error's text for use inside a log line: in lower case, and without `(os error N)`.
fn describe_error(error: &std::io::Error) -> String {
    let text = error.to_string();
    text.split_once(" (os error ").map(|(words, _)| words.to_lowercase()).unwrap_or(text)
}
