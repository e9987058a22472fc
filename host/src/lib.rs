//! What both of Hikyaku's runtimes need from an operating system, so that both stay thin.

pub mod cli;
pub mod config;
pub mod engine;
pub mod log;
pub mod password;
pub mod service;
pub mod status;
pub mod store;
pub mod transport;
