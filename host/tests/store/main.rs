//! The store against `MemoryStore`, its model, on simulated and real disks.

mod broker;
mod commands;
mod crashes;
mod damage;
mod faults;
mod format;
mod import;
mod rig;
mod salvage;
mod thread;
mod upkeep;
