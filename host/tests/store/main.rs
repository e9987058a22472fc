//! The store against `MemoryStore`, its model, on simulated and real disks.

mod backup;
mod broker;
mod commands;
mod compaction;
mod crashes;
mod damage;
mod faults;
mod folder;
mod format;
mod import;
mod rig;
mod salvage;
mod shared;
mod thread;
