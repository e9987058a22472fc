//! `/api/status`, which the page and `hikyaku status` are drawn from.

use std::collections::BTreeMap;
use std::time::Duration;

use hikyaku_core::status::{
    self, BridgeState, BridgeStatus, ClientStatus, DeadLetterStatus, GroupStatus, LaneStatus, LastReport,
    Loss, MemberStatus, ParkedStatus, Rate, Refusal, Role, Severity, SiteStatus, SitesStatus, Status,
    Throughput,
};
use hikyaku_core::store::Health;
use serde::{Deserialize, Serialize};

use super::format::park_cause;
use super::monitor::{History, Monitor, Point, Snapshot};
use super::search::Search;

/// What the request asks for.
pub(super) struct Query {
    /// List only what matches this.
    pub find: Search,
    /// The most problems, bridges and groups to list.
    limit: usize,
    /// The most sites to list.
    sites: usize,
    /// Whether to add the plots.
    history: bool,
}

impl Query {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let mut query =
            Self { find: Search::default(), limit: usize::MAX, sites: usize::MAX, history: false };
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            match &*name {
                "find" => query.find = Search::new(&value),
                "sites" => query.sites = value.parse().map_err(|_| "`sites` takes a whole number.")?,
                "limit" => query.limit = value.parse().map_err(|_| "`limit` takes a whole number.")?,
                "history" => query.history = value.parse().map_err(|_| "`history` takes true or false.")?,
                _ => return Err("The parameters are `find`, `limit`, `sites` and `history`."),
            }
        }
        Ok(query)
    }

    fn matches_bridge(&self, bridge: &BridgeStatus) -> bool {
        self.find.matches_any(
            [Some(bridge.name.clone()), bridge.address.as_ref().map(ToString::to_string)].iter().flatten(),
        )
    }

    fn matches_site(&self, site: &SiteStatus) -> bool {
        self.find.matches_any([&site.client_id, &site.address].into_iter().chain(&site.username))
    }

    /// The broker has searched already, but may have found a group by a member that the ACL hides.
    fn matches_group(&self, group: &GroupStatus) -> bool {
        let members = group.members.iter().map(|member| &member.client_id);
        self.find.matches_any([&group.name, &group.filter].into_iter().chain(members))
    }
}

/// An item of a list, with the severity of its worst problem.
type Ranked<'a, T> = (&'a T, Option<Severity>);

/// The items that are wanted, starting with those that have the worst problems.
fn worst_first<T, P: IntoIterator<Item = status::Problem>>(
    items: &[T],
    is_wanted: impl Fn(&T) -> bool,
    problems: fn(&T) -> P,
) -> Vec<Ranked<'_, T>> {
    let worst = |item| problems(item).into_iter().map(|problem| problem.severity).min();
    let mut items =
        Vec::from_iter(items.iter().filter(|item| is_wanted(item)).map(|item| (item, worst(item))));
    items.sort_by_key(|(_, severity)| (severity.is_none(), *severity));
    items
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
        problems: Problems = Problems::new(&snapshot.problems(), query),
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
        standby: bool = status.role != Role::Active,
        store: Option<Store> = status.store.map(|health| Store::new(health, &status.store_usage)),
        dropped: BTreeMap<String, u64> = Loss::ALL.map(|it| (it.name().into(), status.counters.lost[it])).into(),
        refused: BTreeMap<String, u64> =
            Refusal::ALL.map(|it| (it.name().into(), status.counters.refused[it])).into(),
        dead_letters: u64 = status.counters.dead_letters,
        dead_letters_waiting: Option<u64> =
            status.groups.iter().find(|it| it.holds_dead_letters()).map(|it| it.backlog.messages),
        recent_dead_letters: Vec<DeadLetter> = {
            let is_wanted = |it: &&DeadLetterStatus| query.find.matches_any([&it.source, &it.topic]);
            status.recent_dead_letters.iter().filter(is_wanted).map(DeadLetter::new).collect()
        },
        bridges: Bridges = {
            let found = worst_first(&status.bridges, |it| query.matches_bridge(it), BridgeStatus::problems);
            Bridges::new(&status.bridges, &found, query, history)
        },
        sites: Sites = {
            let mut found = worst_first(&status.sites.list, |it| query.matches_site(it), SiteStatus::problem);
            found.sort_by_key(|(site, _)| site.state.cause().is_none());
            Sites::new(&status.sites, &found, query)
        },
        groups: Groups = {
            let groups = &snapshot.found.as_ref().unwrap_or(status).groups;
            let found = worst_first(groups, |it| query.matches_group(it), GroupStatus::problems);
            Groups::new(status, &found, query, history)
        },
        clients: Clients = Clients::new(status, snapshot.clients.as_deref()),
    }
    Problems(all: &[status::Problem], query: &Query) {
        total: usize = all.len(),
        list: Vec<Problem> = all.iter().take(query.limit).map(Problem::new).collect(),
    }
    Problem(problem: &status::Problem) {
        severity: String = problem.severity.name().into(),
        text: String = problem.text.clone(),
        command: Option<String> = problem.command.clone(),
    }
    DeadLetter(letter: &DeadLetterStatus) {
        topic: String = letter.topic.clone(),
        source: String = letter.source.clone(),
        reason: String = letter.reason.clone(),
        age_seconds: f64 = seconds(letter.age),
        command: Option<String> = letter.replay_command(),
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
    Bridges(all: &[BridgeStatus], found: &[Ranked<BridgeStatus>], query: &Query, history: Option<&History>) {
        total: usize = all.len(),
        connected: usize = all.iter().filter(|it| it.state == BridgeState::Connected).count(),
        found: usize = found.len(),
        list: Vec<Bridge> = found.iter().take(query.limit).map(|it| Bridge::new(it.0, it.1, history)).collect(),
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
        last_error_age_seconds: Option<f64> = bridge.last_error_age.map(seconds),
        unanswered_seconds: Option<f64> = bridge.overdue().map(|(_, time)| seconds(time)),
        refused_filters: Vec<String> = bridge.refused_filters.iter().map(|(filter, _)| filter.clone()).collect(),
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
    Sites(all: &SitesStatus, found: &[Ranked<SiteStatus>], query: &Query) {
        total: usize = all.total,
        up: usize = all.up,
        down: usize = all.down,
        found: usize = found.len(),
        list: Vec<Site> = found.iter().take(query.sites).map(|it| Site::new(it.0, it.1)).collect(),
    }
    Site(site: &SiteStatus, severity: Option<Severity>) {
        client_id: String = site.client_id.clone(),
        severity: Option<String> = severity.map(|it| it.name().into()),
        username: Option<String> = site.username.clone(),
        address: String = site.address.clone(),
        state: String = site.state.name().into(),
        cause: Option<String> = site.state.cause().map(Into::into),
        since_seconds: f64 = seconds(site.since),
        links: u64 = site.links,
        received: u64 = site.received,
        per_second: Option<f64> = site.rate.map(per_second),
        report: Option<SiteReport> = site.report.as_ref().map(SiteReport::new),
    }
    SiteReport(report: &LastReport) {
        stale: bool = report.is_stale,
        age_seconds: f64 = seconds(report.age),
        backlog_messages: u64 = report.content.messages,
        backlog_bytes: u64 = report.content.bytes,
        oldest_seconds: Option<f64> = report.content.oldest.map(seconds),
        problems: Problems = Problems {
            total: report.content.problems_total,
            list: report.content.problems.iter().map(Problem::new).collect(),
        },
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
    Groups(status: &Status, found: &[Ranked<GroupStatus>], query: &Query, history: Option<&History>) {
        total: usize = status.groups.iter().filter(|it| it.declared).count() + status.undeclared.groups,
        found: usize = found.len(),
        list: Vec<Group> = found.iter().take(query.limit).map(|it| Group::new(it.0, it.1, history)).collect(),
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
        retrying: usize = group.retrying,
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
        state: String = String::from(match member.window {
            None => "offline",
            _ if member.is_stuck() => "stuck",
            Some(window) if member.in_flight >= window.into() => "full",
            _ => "ready",
        }),
        window: Option<u16> = member.window,
        in_flight: usize = member.in_flight,
        held: usize = member.held,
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
