//! `/api/status`, which the page and `hikyaku status` are drawn from.

use std::collections::BTreeMap;
use std::time::Duration;

use hikyaku_core::status::{
    self, BridgeState, BridgeStatus, ClientStatus, GroupStatus, LaneStatus, Loss, MemberStatus, ParkedStatus,
    Rate, Refusal, Status, Throughput,
};
use hikyaku_core::store::Health;
use serde::{Deserialize, Serialize};

use super::format::park_cause;
use super::monitor::{History, Monitor, Point, Snapshot};
use super::problems::{self, STUCK, Severity};

/// What the request asks for.
pub(super) struct Query {
    /// List only the bridges, groups and clients whose names hold this.
    pub find: String,
    /// The most problems, bridges and groups to list.
    limit: usize,
    /// Whether to add the plots.
    history: bool,
}

impl Query {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let mut query = Self { find: String::new(), limit: usize::MAX, history: false };
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            match &*name {
                "find" => query.find = value.into(),
                "limit" => query.limit = value.parse().map_err(|_| "`limit` takes a whole number.")?,
                "history" => query.history = value.parse().map_err(|_| "`history` takes true or false.")?,
                _ => return Err("The parameters are `find`, `limit` and `history`."),
            }
        }
        Ok(query)
    }

    /// The first `limit` of `items`, starting with those that have the worst problems.
    fn worst_first<'a, T: 'a>(
        &self,
        items: impl Iterator<Item = &'a T>,
        problems: fn(&T) -> Vec<problems::Problem>,
    ) -> impl Iterator<Item = (&'a T, Option<Severity>)> {
        let mut items = Vec::from_iter(items.map(|item| (item, problems(item).iter().map(|it| it.0).min())));
        items.sort_by_key(|(_, severity)| (severity.is_none(), *severity));
        items.into_iter().take(self.limit)
    }

    fn matches_group(&self, group: &GroupStatus) -> bool {
        let members = group.members.iter().map(|member| &member.client_id);
        [&group.name, &group.filter].into_iter().chain(members).any(|name| name.contains(&self.find))
    }
}

pub(super) fn render(snapshot: &Snapshot, query: &Query, monitor: &Monitor) -> String {
    let history = query.history.then(|| monitor.history());
    let report = Report::new(snapshot, &snapshot.status, query, history.as_deref());
    // Going through a `Value` sorts the keys.
    serde_json::json!(report).to_string()
}

/// A client as `/api/status` lists it.
#[cfg(feature = "program")]
pub(crate) fn client_json(client: &ClientStatus) -> serde_json::Value {
    serde_json::json!(Client::new(client))
}

/// Declares a serde struct for each JSON object, with a `new` that takes the listed arguments. A field is written
/// `key: Type = value`. Missing keys are read as defaults, so `hikyaku status` also works with an older broker.
macro_rules! objects {
    ($($name:ident($($argument:ident: $from:ty),*) { $($key:ident: $type:ty = $value:expr,)* })*) => {$(
        #[derive(Default, Serialize, Deserialize)]
        #[serde(default)]
        pub(crate) struct $name {
            $(pub $key: $type,)*
        }

        impl $name {
            fn new($($argument: $from),*) -> Self {
                Self { $($key: $value,)* }
            }
        }
    )*};
}

objects! {
    Report(snapshot: &Snapshot, status: &Status, query: &Query, history: Option<&History>) {
        version: String = env!("CARGO_PKG_VERSION").into(),
        uptime_seconds: f64 = seconds(status.uptime),
        problems: Problems = Problems::new(&problems::of_all(snapshot), query),
        received: Traffic = {
            let status::Counters { messages_received: messages, bytes_received: bytes, .. } = status.counters;
            Traffic::new(messages, bytes, snapshot.rates[0], history.map(|it| plot(&it.received)))
        },
        sent: Traffic = {
            let status::Counters { messages_sent: messages, bytes_sent: bytes, .. } = status.counters;
            Traffic::new(messages, bytes, snapshot.rates[1], history.map(|it| plot(&it.sent)))
        },
        queued: Queued = Queued::new(status),
        waiting: Waiting = Waiting::new(status),
        retained: Retained = Retained::new(status),
        memory: Memory = Memory::new(status),
        store: Option<Store> = status.store.map(|health| Store::new(health, &status.store_usage)),
        dropped: BTreeMap<String, u64> = Loss::ALL.map(|it| (it.name().into(), status.counters.lost[it])).into(),
        refused: BTreeMap<String, u64> =
            Refusal::ALL.map(|it| (it.name().into(), status.counters.refused[it])).into(),
        dead_letters: u64 = status.counters.dead_letters,
        bridges: Bridges = Bridges::new(&status.bridges, query, history),
        groups: Groups = Groups::new(status, query, history),
        clients: Clients = Clients::new(status, snapshot.clients.as_deref()),
    }
    Problems(all: &[problems::Problem], query: &Query) {
        total: usize = all.len(),
        list: Vec<Problem> = all.iter().take(query.limit).map(Problem::new).collect(),
    }
    Problem(problem: &problems::Problem) {
        severity: String = problem.0.name().into(),
        text: String = problem.1.clone(),
    }
    Traffic(messages: u64, bytes: u64, rate: Rate, history: Option<Plot>) {
        messages: u64 = messages,
        bytes: u64 = bytes,
        per_second: f64 = per_second(rate),
        history: Option<Plot> = history,
    }
    Queued(status: &Status) {
        messages: u64 = status.queued_messages,
        bytes: u64 = status.queued_bytes,
    }
    Waiting(status: &Status) {
        publishers: usize = status.waiting.publishers,
        for_store: usize = status.waiting.for_store,
        for_memory: usize = status.waiting.for_memory,
        messages: usize = status.waiting.messages,
        bytes: usize = status.waiting.bytes,
        total_messages: u64 = status.counters.waited,
    }
    Retained(status: &Status) {
        messages: usize = status.retained_messages,
        bytes: usize = status.retained_bytes,
        limit_bytes: usize = status.retained_limit,
    }
    Memory(status: &Status) {
        bytes: usize = status.memory_used,
        peak_bytes: usize = status.memory_peak,
        limit_bytes: usize = status.memory_limit,
    }
    Store(health: Health, usage: &status::StoreUsage) {
        writable: bool = health.writable,
        bytes: u64 = usage.bytes,
        room_bytes: u64 = health.room,
        syncs: u64 = usage.syncs,
        sync_seconds: f64 = seconds(usage.sync_time),
        last_sync_seconds: f64 = seconds(usage.last_sync),
    }
    Bridges(all: &[BridgeStatus], query: &Query, history: Option<&History>) {
        total: usize = all.len(),
        connected: usize = all.iter().filter(|it| it.state == BridgeState::Connected).count(),
        list: Vec<Bridge> = query
            .worst_first(all.iter().filter(|it| it.name.contains(&query.find)), problems::of_bridge)
            .map(|(bridge, severity)| Bridge::new(bridge, severity, history))
            .collect(),
    }
    Bridge(bridge: &BridgeStatus, severity: Option<Severity>, history: Option<&History>) {
        name: String = bridge.name.clone(),
        severity: Option<String> = severity.map(|it| it.name().into()),
        state: String = bridge.state.name().into(),
        since_seconds: f64 = seconds(bridge.since),
        links: u64 = bridge.links,
        address: Option<String> = bridge.address.as_ref().map(ToString::to_string),
        protocol: Option<String> = bridge.version.map(|it| it.name().into()),
        last_error: Option<String> = bridge.last_error.clone(),
        next_attempt_seconds: Option<f64> = bridge.state.next_attempt().map(seconds),
        backlog: Backlog = Backlog::new(bridge.backlog, bridge.throughput),
        in_flight: usize = bridge.in_flight,
        delivered: u64 = bridge.delivered,
        per_second: Option<f64> = bridge.throughput.rate.map(per_second),
        sent_bytes: u64 = bridge.bytes_sent,
        received_bytes: u64 = bridge.bytes_received,
        compressed: bool = bridge.is_compressed,
        limit_per_second: Option<u32> = bridge.rate_limit,
        waiting_publishers: usize = bridge.waiting_publishers,
        parked: ParkedTopics = ParkedTopics::new(bridge),
        lanes: Vec<Lane> = bridge.lanes.iter().map(Lane::new).collect(),
        history: Option<Plot> = history.map(|it| plot(it.of_queue(&bridge.name, None))),
    }
    Lane(lane: &LaneStatus) {
        name: String = lane.name.clone(),
        priority: i32 = lane.priority,
        backlog: Backlog = Backlog::new(lane.backlog, Default::default()),
        delivered: u64 = lane.delivered,
        dropped: u64 = lane.dropped,
    }
    ParkedTopics(bridge: &BridgeStatus) {
        total: usize = bridge.parked_topics,
        messages: u64 = bridge.parked_messages,
        list: Vec<ParkedTopic> = bridge.parked.iter().map(ParkedTopic::new).collect(),
    }
    ParkedTopic(parked: &ParkedStatus) {
        topic: String = parked.topic.clone(),
        cause: String = park_cause(parked.reason).into(),
        reason: String = parked.reason.to_string(),
        messages: u64 = parked.messages,
        bytes: u64 = parked.bytes,
        since_seconds: f64 = seconds(parked.since),
        next_attempt_seconds: Option<f64> = parked.next_attempt.map(seconds),
    }
    Groups(status: &Status, query: &Query, history: Option<&History>) {
        total: usize = status.groups.iter().filter(|it| it.declared).count() + status.undeclared.groups,
        list: Vec<Group> = query
            .worst_first(status.groups.iter().filter(|it| query.matches_group(it)), problems::of_group)
            .map(|(group, severity)| Group::new(group, severity, history))
            .collect(),
    }
    Group(group: &GroupStatus, severity: Option<Severity>, history: Option<&History>) {
        name: String = group.name.clone(),
        filter: String = group.filter.clone(),
        severity: Option<String> = severity.map(|it| it.name().into()),
        declared: bool = group.declared,
        holds_dead_letters: bool = group.holds_dead_letters(),
        backlog: Backlog = Backlog::new(group.backlog, group.throughput),
        in_flight: usize = group.in_flight,
        window: usize = group.window,
        delivered: u64 = group.delivered,
        per_second: Option<f64> = group.throughput.rate.map(per_second),
        redeliveries: u64 = group.redeliveries,
        dead_letters: u64 = group.dead_letters,
        waiting_publishers: usize = group.waiting_publishers,
        members: Members = Members::new(group),
        history: Option<Plot> = history.map(|it| plot(it.of_queue(&group.name, Some(&group.filter)))),
    }
    Members(group: &GroupStatus) {
        total: usize = group.members_total,
        online: usize = group.members_online,
        list: Vec<Member> = group.members.iter().map(Member::new).collect(),
    }
    Member(member: &MemberStatus) {
        client_id: String = member.client_id.clone(),
        state: String = String::from(match (member.window, member.silent) {
            (None, _) => "offline",
            (_, Some(silent)) if silent >= STUCK => "stuck",
            (Some(window), _) if member.in_flight >= window.into() => "full",
            _ => "ready",
        }),
        window: Option<u16> = member.window,
        in_flight: usize = member.in_flight,
        silent_seconds: Option<f64> = member.silent.map(seconds),
        delivered: u64 = member.delivered,
        per_second: Option<f64> = member.rate.map(per_second),
    }
    Clients(status: &Status, listed: Option<&[ClientStatus]>) {
        total: usize = status.sessions,
        connected: usize = status.clients_connected,
        refused: u64 = status.counters.connections_refused,
        subscriptions: usize = status.subscriptions + status.shared_subscriptions,
        list: Option<Vec<Client>> = listed.map(|clients| clients.iter().map(Client::new).collect()),
    }
    Client(client: &ClientStatus) {
        client_id: String = client.client_id.clone(),
        username: Option<String> = client.username.clone(),
        online: bool = client.link.is_some(),
        address: Option<String> = client.link.as_ref().map(|(address, _)| address.clone()),
        protocol: Option<String> = client.link.as_ref().map(|(_, version)| version.name().into()),
        idle_seconds: f64 = seconds(client.idle),
        subscriptions: usize = client.subscriptions,
        backlog: Backlog = Backlog::new(client.backlog, Throughput::default()),
        in_flight: usize = client.in_flight,
    }
    Backlog(backlog: status::Backlog, throughput: Throughput) {
        messages: u64 = backlog.messages,
        bytes: u64 = backlog.bytes,
        limit_bytes: u64 = backlog.limit,
        oldest_seconds: Option<f64> = backlog.oldest.map(seconds),
        drain_seconds: Option<f64> = throughput.time_to_drain.map(seconds),
    }
}

/// For each sample: the uptime in seconds, messages a second, and messages waiting.
type Plot = Vec<(u64, f64, u64)>;

fn plot<'a>(points: impl IntoIterator<Item = &'a Point>) -> Plot {
    points.into_iter().map(|&Point(at, rate, waiting)| (at.as_secs(), per_second(rate), waiting)).collect()
}

fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

fn per_second(rate: Rate) -> f64 {
    rate.0 as f64 / 100.0
}
