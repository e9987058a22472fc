//! Brokers, clients, links and disks on a virtual clock.
