//! The broker as its peers and its driver see it: one file for each behaviour, on a virtual clock.

mod harness;

mod acl;
mod bridge_delivery;
mod bridge_dialling;
mod bridge_exactly_once;
mod bridge_greeting;
mod bridge_refusals;
mod bridge_retained;
mod codec;
mod connecting;
mod dead_letters;
mod delivery;
mod documents;
mod figures;
mod full_queues;
mod groups;
mod journal_memory;
mod limits;
mod logging;
mod memory;
mod properties;
mod reloads;
mod restarts;
mod retained;
mod rights;
mod rules;
mod sessions;
mod sticky_groups;
mod stopping;
mod subscribing;
mod syncing;
mod topics;
mod wills;
