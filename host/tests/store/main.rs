//! The store against `MemoryStore`, its model, on simulated and real disks.

mod crashes;
mod damage;
mod faults;
mod rig;
mod thread;
mod upkeep;
