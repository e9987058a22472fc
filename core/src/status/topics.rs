//! The name and value of each metric under `$SYS/broker/`.

use alloc::string::String;
use core::fmt::{self, Display, Write};
use core::time::Duration;

use super::{
    Backlog, BridgeStatus, DeadLetterStatus, Evictions, GroupStatus, Loss, MemberStatus, Refusal, Status,
    Throughput,
};
use crate::codec::Version;
use crate::log::Escaped;
use crate::topic::is_disallowed;

/// Is called with each metric's topic and value. The value is empty if the metric has none at present.
type Visit<'a> = &'a mut dyn FnMut(&str, &str);

struct Metrics<'a> {
    topic: String,
    value: String,
    visit: Visit<'a>,
}

impl<'a> Metrics<'a> {
    /// Starts a branch under `$SYS/broker/`. Each text is percent-encoded, so that it stays exactly one topic level.
    fn under(levels: &[&str], visit: Visit<'a>) -> Self {
        let mut topic = String::from("$SYS/broker/");
        for level in levels {
            for letter in level.chars() {
                // A receiver may hang up on a control character or a noncharacter (MQTT 5 section 1.5.4).
                if matches!(letter, '/' | '+' | '#' | '%') || is_disallowed(letter) {
                    letter.encode_utf8(&mut [0; 4]).bytes().for_each(|byte| _ = write!(topic, "%{byte:02X}"));
                } else {
                    topic.push(letter);
                }
            }
            topic.push('/');
        }
        Self { topic, value: String::new(), visit }
    }

    fn put(&mut self, name: &str, value: Option<&dyn Display>) {
        let stem = self.topic.len();
        self.topic.push_str(name);
        self.value.clear();
        if let Some(value) = value {
            _ = write!(self.value, "{value}");
        }
        (self.visit)(&self.topic, &self.value);
        self.topic.truncate(stem);
    }

    fn numbers(&mut self, metrics: &[(&str, u64)]) {
        metrics.iter().for_each(|(name, number)| self.put(name, Some(number)));
    }

    fn seconds(&mut self, name: &str, time: Option<Duration>) {
        self.put(name, time.map(|time| time.as_secs()).as_ref().map(shown));
    }

    fn queue(&mut self, backlog: &Backlog, throughput: &Throughput, delivered: u64, in_flight: usize) {
        self.numbers(&[
            ("backlog/messages", backlog.messages),
            ("backlog/bytes", backlog.bytes),
            ("backlog/limit", backlog.limit),
            ("delivered", delivered),
            ("in_flight", in_flight as u64),
        ]);
        self.seconds("backlog/age", backlog.oldest);
        self.seconds("time_to_drain", throughput.time_to_drain);
        self.put("rate", throughput.rate.as_ref().map(shown));
    }
}

fn shown(value: &impl Display) -> &dyn Display {
    value
}

impl Status {
    /// Calls `visit` with the topic and value of each metric of the whole broker. A missing value is empty.
    pub fn metrics(&self, visit: Visit<'_>) {
        let (counters, usage) = (&self.counters, &self.store_usage);
        let online = self.clients_connected as u64;
        let offline = (self.sessions as u64).saturating_sub(online);
        let mut out = Metrics::under(&[], visit);
        out.put("version", Some(&concat!("hikyaku version ", env!("CARGO_PKG_VERSION"))));
        out.put("uptime", Some(&format_args!("{} seconds", self.uptime.as_secs())));
        out.numbers(&[
            ("clients/total", self.sessions as u64),
            ("clients/maximum", counters.sessions_peak),
            ("clients/connected", online),
            ("clients/active", online),
            ("clients/disconnected", offline),
            ("clients/inactive", offline),
            ("clients/expired", counters.sessions_expired),
            ("messages/received", counters.packets_received),
            ("messages/sent", counters.packets_sent),
            ("bytes/received", counters.bytes_received),
            ("bytes/sent", counters.bytes_sent),
            ("publish/messages/received", counters.messages_received),
            ("publish/messages/sent", counters.messages_sent),
            ("publish/messages/dropped", counters.lost.iter().sum()),
            ("publish/bytes/received", counters.payload_received),
            ("publish/bytes/sent", counters.payload_sent),
            ("messages/stored", self.queued_messages + self.retained_messages as u64),
            ("store/messages/count", self.queued_messages + self.retained_messages as u64),
            ("store/messages/bytes", self.queued_bytes + self.retained_bytes as u64),
            ("retained messages/count", self.retained_messages as u64),
            ("subscriptions/count", self.subscriptions as u64),
            ("shared_subscriptions/count", self.shared_subscriptions as u64),
            ("heap/current", self.memory_used as u64),
            ("heap/maximum", self.memory_peak as u64),
            ("heap/limit", self.memory_limit as u64),
            ("packet/out/count", self.unsent_connections as u64),
            ("packet/out/bytes", self.unsent_bytes as u64),
            ("connections/socket/count", counters.sockets),
            ("connections/refused", counters.connections_refused),
            ("subscriptions/refused", counters.subscriptions_refused),
            ("dead_letters", counters.dead_letters),
            ("sites/total", self.sites.total as u64),
            ("sites/down", self.sites.down as u64),
            ("waiting/publishers", self.waiting.publishers as u64),
            ("waiting/for_store", self.waiting.for_store as u64),
            ("waiting/for_memory", self.waiting.for_memory as u64),
            ("waiting/messages", self.waiting.messages as u64),
            ("waiting/bytes", self.waiting.bytes as u64),
            ("waiting/total", counters.waited),
        ]);
        if let Some(health) = self.store {
            out.numbers(&[
                ("store/writable", health.writable.into()),
                ("store/room", health.room),
                ("store/size", usage.bytes),
                ("store/syncs", usage.syncs),
                ("store/sync_microseconds", usage.last_sync.as_micros() as u64),
            ]);
        }
        let mut out = Metrics::under(&["dropped"], out.visit);
        Loss::ALL.into_iter().for_each(|cause| out.put(cause.name(), Some(&counters.lost[cause])));
        let mut out = Metrics::under(&["refused"], out.visit);
        Refusal::ALL.into_iter().for_each(|cause| out.put(cause.name(), Some(&counters.refused[cause])));
    }
}

impl BridgeStatus {
    /// Calls `visit` with the topic and value of each of its metrics.
    pub fn metrics(&self, visit: Visit<'_>) {
        let mut out = Metrics::under(&["bridges", &self.name], visit);
        out.put("state", Some(&self.state.name()));
        out.put("address", self.address.as_ref().map(shown));
        out.put("last_error", self.last_error.as_ref().map(shown));
        out.put("protocol", self.version.map(Version::name).as_ref().map(shown));
        out.put("rate_limit", self.rate_limit.as_ref().map(shown));
        out.numbers(&[
            ("links", self.links),
            ("waiting_publishers", self.waiting_publishers as u64),
            ("parked/topics", self.parked_topics as u64),
            ("parked/messages", self.parked_messages),
        ]);
        // Clients choose the topics, so those are lines of one payload and never levels under `$SYS`.
        let reasons = fmt::from_fn(|out| {
            self.parked.iter().try_for_each(|it| writeln!(out, "{}\t{}", Escaped(&it.topic), it.reason))
        });
        out.put("parked/reasons", Some(&reasons));
        out.seconds("since", Some(self.since));
        out.seconds("next_attempt", self.state.next_attempt());
        out.queue(&self.backlog, &self.throughput, self.delivered, self.in_flight);
    }
}

impl GroupStatus {
    /// Calls `visit` with the topic and value of each of its metrics, but not its members'.
    pub fn metrics(&self, visit: Visit<'_>) {
        let mut out = Metrics::under(&["groups", &self.name, &self.filter], visit);
        out.numbers(&[
            ("redeliveries", self.redeliveries),
            ("retrying", self.retrying as u64),
            ("dead_letters", self.dead_letters),
            ("waiting_publishers", self.waiting_publishers as u64),
            ("members/total", self.members_total as u64),
            ("members/online", self.members_online as u64),
        ]);
        out.queue(&self.backlog, &self.throughput, self.delivered, self.in_flight);
    }
}

impl DeadLetterStatus {
    /// Calls `visit` with a topic among its source's metrics, by which an ACL can hide it.
    pub fn metric_of_source(&self, visit: Visit<'_>) {
        match self.bridge() {
            Some(bridge) => Metrics::under(&["bridges", bridge], visit).put("state", None),
            None => Metrics::under(&["groups", &self.source, "#"], visit).put("dead_letters", None),
        }
    }
}

impl Evictions {
    /// Calls `visit` with a topic among the last member's metrics, by which an ACL can hide it.
    pub fn metric_of_member(&self, group: &GroupStatus, visit: Visit<'_>) {
        Metrics::under(&["groups", &group.name, &group.filter, "member", &self.last_member], visit)
            .put("silent", None);
    }
}

impl MemberStatus {
    /// Calls `visit` with the topic and value of each of its metrics in a group.
    pub fn metrics(&self, group: &GroupStatus, visit: Visit<'_>) {
        let mut out =
            Metrics::under(&["groups", &group.name, &group.filter, "member", &self.client_id], visit);
        out.numbers(&[("window", self.window.unwrap_or(0).into()), ("in_flight", self.in_flight as u64)]);
        out.seconds("silent", self.silent);
        out.put("rate", self.rate.as_ref().map(shown));
    }
}
