//! Both binaries, tested from outside. The subjects share one test binary because linking is slow.
//!
//! To show that a message does not arrive, a test sends a later one and finds that it comes first.

#![cfg(unix)]

mod abuse;
mod access;
mod administration;
mod backups;
mod basics;
mod bridges;
mod browser;
mod command_line;
mod full_queues;
mod groups;
mod kills;
mod lanes;
mod listeners;
mod main_job;
mod nats;
mod operator;
mod page;
mod peers;
mod reload;
mod service;
mod signals;
mod sites;
mod sockets;
mod status;
mod store;
mod streams;
mod tls;
mod ways_out;
mod wire;
mod workers;
