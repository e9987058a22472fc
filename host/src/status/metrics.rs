//! `/metrics`, in Prometheus's text format.
//!
//! The number of series depends only on the configuration and on the list of sites, which is bounded. Clients choose
//! the names of undeclared groups, so those are summed, and no topic is ever a label.

use std::borrow::Borrow;
use std::fmt::Write;
use std::time::Duration;

use hikyaku_core::codec::Version;
use hikyaku_core::status::{
    Backlog, BridgeState, BridgeStatus, GroupStatus, LaneStatus, Loss, Refusal, Role, Severity, SiteStatus,
    Status, Throughput,
};

use super::format::{PARK_CAUSES, park_cause};
use super::monitor::Snapshot;

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A metric of some subject: its name, its help, and its value if it has one now. A name that ends in
/// `_total` is a counter's.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const BROKER: &[Metric<Status>] = &[
    ("uptime_seconds", "Time since the start.", |s| time(Some(s.uptime))),
    ("standby", "1 if this hub is a standby.", |s| count((s.role != Role::Active).into())),
    ("clients_connected", "Clients that are logged in.", |s| size(s.clients_connected)),
    ("sessions", "Sessions, offline ones included.", |s| size(s.sessions)),
    ("sessions_expired_total", "Offline sessions that expired.", |s| count(s.counters.sessions_expired)),
    ("sockets_total", "Sockets accepted.", |s| count(s.counters.sockets)),
    ("logins_total", "Logins accepted.", |s| count(s.counters.logins)),
    ("connections_refused_total", "Sockets and logins turned away.", |s| {
        count(s.counters.connections_refused)
    }),
    ("subscriptions", "Plain subscriptions.", |s| size(s.subscriptions)),
    ("shared_subscriptions", "Memberships of groups.", |s| size(s.shared_subscriptions)),
    ("subscriptions_refused_total", "Subscriptions turned away.", |s| {
        count(s.counters.subscriptions_refused)
    }),
    ("packets_received_total", "Packets of every type received.", |s| count(s.counters.packets_received)),
    ("packets_sent_total", "Packets of every type sent.", |s| count(s.counters.packets_sent)),
    ("received_bytes_total", "Bytes of MQTT received.", |s| count(s.counters.bytes_received)),
    ("sent_bytes_total", "Bytes of MQTT sent.", |s| count(s.counters.bytes_sent)),
    ("unsent_bytes", "Bytes that wait to be written to sockets.", |s| size(s.unsent_bytes)),
    ("messages_received_total", "PUBLISH packets received.", |s| count(s.counters.messages_received)),
    ("messages_sent_total", "PUBLISH packets sent.", |s| count(s.counters.messages_sent)),
    ("dead_letters_total", "Messages that a bridge or group gave up.", |s| count(s.counters.dead_letters)),
    ("queued_messages", "Messages in all queues.", |s| count(s.queued_messages)),
    ("queued_bytes", "Bytes in all queues.", |s| count(s.queued_bytes)),
    ("session_queued_bytes", "Bytes in the queues of all clients.", |s| count(s.session_bytes)),
    ("waiting_publishers", "Publishers that wait for room, anywhere.", |s| size(s.waiting.publishers)),
    ("waiting_for_store_publishers", "Publishers that wait for the store.", |s| size(s.waiting.for_store)),
    ("waiting_for_memory_publishers", "Publishers that wait for memory.", |s| size(s.waiting.for_memory)),
    ("waiting_messages", "Messages not yet acknowledged for lack of room.", |s| size(s.waiting.messages)),
    ("waiting_bytes", "The memory that those messages take.", |s| size(s.waiting.bytes)),
    ("messages_waited_total", "Messages whose publishers had to wait.", |s| count(s.counters.waited)),
    ("retained_messages", "Retained messages.", |s| size(s.retained_messages)),
    ("retained_bytes", "What retained messages count against their limit.", |s| size(s.retained_bytes)),
    ("retained_limit_bytes", "The limit for retained messages.", |s| size(s.retained_limit)),
    ("memory_bytes", "Memory that counts against memory_limit.", |s| size(s.memory_used)),
    ("memory_limit_bytes", "The memory_limit.", |s| size(s.memory_limit)),
    ("sites", "Bridges that have dialled in.", |s| size(s.sites.total)),
    ("sites_down", "Those whose link is down, and not just idle.", |s| size(s.sites.down)),
    ("undeclared_groups", "Groups that clients have made.", |s| size(s.undeclared.groups)),
    ("undeclared_backlog_messages", "Messages in those groups.", |s| count(s.undeclared.messages)),
    ("undeclared_backlog_bytes", "Bytes in those groups.", |s| count(s.undeclared.bytes)),
    ("undeclared_backlog_age_seconds", "The age of their oldest message.", |s| {
        age(s.undeclared.messages, s.undeclared.oldest)
    }),
];

const STORE: &[Metric<Status>] = &[
    ("writable", "1 if the store can be written.", |s| count(s.store?.writable.into())),
    ("room_bytes", "What all queues together may hold.", |s| count(s.store?.room)),
    ("size_bytes", "The size of the store's files or tables.", |s| count(s.store_usage.bytes)),
    ("syncs_total", "Syncs to the disk.", |s| count(s.store_usage.syncs)),
    ("sync_seconds_total", "Time spent in syncs.", |s| time(Some(s.store_usage.sync_time))),
];

const BRIDGE: &[Metric<BridgeStatus>] = &[
    ("up", "1 if the link is up.", |b| count((b.state == BridgeState::Connected).into())),
    ("down", "1 if the link has failed or is not answered; 0 for an idle lazy bridge.", |b| {
        count(b.is_down().into())
    }),
    ("refused_subscriptions", "Filters whose SUBSCRIBE the remote broker refused.", |b| {
        size(b.refused_filters.len())
    }),
    ("since_seconds", "How long the link has been up, or else down.", |b| time(Some(b.since))),
    ("links_total", "Times that the link came up.", |b| count(b.links)),
    ("next_attempt_seconds", "Time until the next dial, or 0.", |b| {
        time(b.state.next_attempt()).or(Some(0.0))
    }),
    ("in_flight_messages", "Messages sent and not yet acknowledged.", |b| size(b.in_flight)),
    ("delivered_total", "Messages that the remote broker acknowledged.", |b| count(b.delivered)),
    ("sent_bytes_total", "Bytes written to its sockets.", |b| count(b.bytes_sent)),
    ("received_bytes_total", "Bytes read from its sockets.", |b| count(b.bytes_received)),
    ("compressed", "1 if the link is up and compressed.", |b| count(b.is_compressed.into())),
    ("waiting_publishers", "Publishers that wait for room in its queue.", |b| size(b.waiting_publishers)),
    ("parked_topics", "Topics that the remote broker does not take at present.", |b| size(b.parked_topics)),
    ("parked_messages", "Messages of those topics.", |b| count(b.parked_messages)),
    ("rate_limit", "The messages a second that it keeps to; NaN unless it is throttled.", |b| {
        count(b.rate_limit?.into())
    }),
];

const SITE: &[Metric<SiteStatus>] = &[
    ("down", "1 if its link is down; 0 if it is up or idle.", |s| count(s.state.cause().is_some().into())),
    ("messages_received_total", "Messages that it has sent.", |s| count(s.received)),
    ("backlog_messages", "The backlog that it reports; NaN without a current report.", |s| {
        count(s.current_report()?.messages)
    }),
    ("problems", "The problems that it reports; NaN without a current report.", |s| {
        size(s.current_report()?.problems_total)
    }),
];

const LANE: &[Metric<LaneStatus>] = &[
    ("backlog_messages", "Messages that wait or are in flight.", |l| count(l.backlog.messages)),
    ("backlog_bytes", "Their bytes.", |l| count(l.backlog.bytes)),
    ("backlog_limit_bytes", "The most that the lane takes.", |l| count(l.backlog.limit)),
    ("backlog_age_seconds", "The age of the oldest message.", |l| age(l.backlog.messages, l.backlog.oldest)),
    ("delivered_total", "Messages that the remote broker acknowledged.", |l| count(l.delivered)),
    ("dropped_total", "Messages that were dropped from its queue.", |l| count(l.dropped)),
];

const GROUP: &[Metric<GroupStatus>] = &[
    ("members", "Members, offline ones included.", |g| size(g.members_total)),
    ("members_online", "Members that are online.", |g| size(g.members_online)),
    ("window_messages", "The windows of the online members together.", |g| size(g.window)),
    ("in_flight_messages", "How much of those windows is taken.", |g| size(g.in_flight)),
    ("longest_silence_seconds", "The longest that a member has gone without acknowledging.", |g| {
        time(g.members.iter().filter_map(|member| member.silent).max()).or(Some(0.0))
    }),
    ("delivered_total", "Messages sent to members.", |g| count(g.delivered)),
    ("redeliveries_total", "Messages that came back from a member.", |g| count(g.redeliveries)),
    ("retrying_messages", "Messages that have failed, and wait for a retry or are in one.", |g| {
        size(g.retrying)
    }),
    ("dead_letters_total", "Messages given up.", |g| count(g.dead_letters)),
    ("waiting_publishers", "Publishers that wait for room in its queue.", |g| size(g.waiting_publishers)),
];

const QUEUE: &[Metric<(Backlog, Throughput)>] = &[
    ("backlog_messages", "Messages that wait or are in flight.", |(backlog, _)| count(backlog.messages)),
    ("backlog_bytes", "Their bytes.", |(backlog, _)| count(backlog.bytes)),
    ("backlog_limit_bytes", "The most that the queue takes.", |(backlog, _)| count(backlog.limit)),
    ("backlog_age_seconds", "The age of the oldest message.", |(backlog, _)| {
        age(backlog.messages, backlog.oldest)
    }),
    ("drain_seconds", "Time until the backlog is gone; NaN if it is not shrinking.", |(_, throughput)| {
        time(throughput.time_to_drain)
    }),
];

fn count(count: u64) -> Option<f64> {
    Some(count as f64)
}

fn size(size: usize) -> Option<f64> {
    Some(size as f64)
}

fn time(time: Option<Duration>) -> Option<f64> {
    time.map(|time| time.as_secs_f64())
}

fn age(messages: u64, oldest: Option<Duration>) -> Option<f64> {
    if messages == 0 { Some(0.0) } else { time(oldest) }
}

/// A series' labels, without their braces.
fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect::<Vec<_>>().join(",")
}

#[derive(Default)]
struct Text(String);

impl Text {
    /// A value that is missing is NaN, so that series do not come and go.
    fn family(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (String, Option<f64>)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        for (at, (labels, value)) in series.into_iter().enumerate() {
            if at == 0 {
                _ = writeln!(self.0, "# HELP hikyaku_{name} {help}\n# TYPE hikyaku_{name} {kind}");
            }
            let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
            _ = writeln!(self.0, "hikyaku_{name}{labels} {}", value.unwrap_or(f64::NAN));
        }
    }

    fn families<T>(&mut self, prefix: &str, metrics: &[Metric<T>], subjects: &[(String, impl Borrow<T>)]) {
        for (name, help, value) in metrics {
            let series = subjects.iter().map(|(labels, subject)| (labels.clone(), value(subject.borrow())));
            self.family(&format!("{prefix}{name}"), help, series);
        }
    }
}

pub(super) fn render(snapshot: &Snapshot) -> String {
    let (status, problems) = (&snapshot.status, snapshot.problems());
    let (mut text, counters) = (Text::default(), &status.counters);
    let version = labels(&[("version", env!("CARGO_PKG_VERSION"))]);
    text.family("build_info", "The version.", [(version, count(1))]);
    let severities = [Severity::Critical, Severity::Warning].map(|severity| {
        (
            labels(&[("severity", severity.name())]),
            size(problems.iter().filter(|it| it.severity == severity).count()),
        )
    });
    text.family("problems", "The problems that the status page lists.", severities);
    text.families("", BROKER, &[(String::new(), status)]);
    if status.store.is_some() {
        text.families("store_", STORE, &[(String::new(), status)]);
    }
    let lost = Loss::ALL.map(|cause| (labels(&[("cause", cause.name())]), count(counters.lost[cause])));
    text.family("messages_dropped_total", "Copies of messages that a receiver will never get.", lost);
    let refused =
        Refusal::ALL.map(|cause| (labels(&[("cause", cause.name())]), count(counters.refused[cause])));
    text.family("messages_refused_total", "Messages that were not taken.", refused);

    let states = status.bridges.iter().flat_map(|it| {
        let is = |state| count((it.state.name() == state).into());
        BridgeState::NAMES.map(|state| (labels(&[("bridge", &it.name), ("state", state)]), is(state)))
    });
    text.family("bridge_state", "1 for the state that the bridge is in.", states);
    let versions = status.bridges.iter().flat_map(|it| {
        let is = |version| count((it.version == Some(version)).into());
        [Version::V31, Version::V311, Version::V5]
            .map(|version| (labels(&[("bridge", &it.name), ("version", version.name())]), is(version)))
    });
    text.family("bridge_protocol", "1 for the version of MQTT on the link, while it is up.", versions);
    let causes = status.bridges.iter().flat_map(|it| {
        let topics = |cause| size(it.parked.iter().filter(|topic| park_cause(topic.reason) == cause).count());
        PARK_CAUSES.map(|cause| (labels(&[("bridge", &it.name), ("cause", cause)]), topics(cause)))
    });
    text.family("bridge_parked_causes", "Parked topics by cause, of the 20 with the most messages.", causes);
    let bridges = status.bridges.iter().map(|it| (labels(&[("bridge", &it.name)]), it));
    text.families("bridge_", BRIDGE, &Vec::from_iter(bridges.clone()));
    let queues = bridges.map(|(name, it)| (name, (it.backlog, it.throughput)));
    text.families("bridge_", QUEUE, &Vec::from_iter(queues));
    let lanes = status.bridges.iter().flat_map(|it| {
        it.lanes.iter().map(|lane| (labels(&[("bridge", &it.name), ("lane", &lane.name)]), lane))
    });
    text.families("bridge_lane_", LANE, &Vec::from_iter(lanes));

    let sites = status.sites.list.iter().map(|it| (labels(&[("site", &it.client_id)]), it));
    text.families("site_", SITE, &Vec::from_iter(sites));

    let groups = status.groups.iter().filter(|group| group.declared);
    let groups = groups.map(|it| (labels(&[("group", &it.name), ("filter", &it.filter)]), it));
    text.families("group_", GROUP, &Vec::from_iter(groups.clone()));
    let queues = groups.map(|(name, it)| (name, (it.backlog, it.throughput)));
    text.families("group_", QUEUE, &Vec::from_iter(queues));
    text.0
}
