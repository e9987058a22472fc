//! What an operator should look at first, in sentences. The page, `hikyaku status` and an edge's reports have the
//! same ones.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use super::format::{bytes, command, counted, duration, name, number};
use super::{
    Awaited, Backlog, BridgeState, BridgeStatus, Contested, Counters, DeadLetterStatus, GroupStatus, Loss,
    MemberStatus, ParkedStatus, Refusal, Role, SiteState, SiteStatus, SitesStatus, Status, Throughput,
};

/// A message that has waited this long in a queue that is not shrinking is late.
const LATE: Duration = Duration::from_secs(60);
/// A member or a remote broker that has acknowledged nothing for this long is taken to be stuck.
const STUCK: Duration = Duration::from_secs(25);
/// After this many failed attempts in a row, a group's members are taken to fail at every job.
const FAILING: u32 = 3;
/// How long a dial, a CONNECT or a ping may go unanswered.
const SLOW_ANSWER: Duration = Duration::from_secs(10);
/// How long something that has gone wrong stays a problem, if nothing shows that it is mended.
pub const RECENT: Duration = Duration::from_secs(15 * 60);
/// The most sites or members that get a sentence or a command each.
const FEW: usize = 3;

/// How bad a problem is. The worst sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Messages are not getting through.
    Critical,
    /// Something needs an operator's eye.
    Warning,
}

impl Severity {
    /// Its name in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Critical => "critical",
            Self::Warning => "warning",
        }
    }
}

/// Something that is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// How bad it is.
    pub severity: Severity,
    /// What is wrong and why, on one line.
    pub text: String,
    /// The command with which the text ends, if it advises one.
    pub command: Option<String>,
}

fn critical(text: String) -> Problem {
    Problem { severity: Severity::Critical, text, command: None }
}

fn warning(text: String) -> Problem {
    Problem { severity: Severity::Warning, text, command: None }
}

impl Problem {
    fn advise(self, purpose: &str, command: Option<String>) -> Self {
        let Some(command) = command else { return self };
        Self { text: format!("{} {purpose}: {command}", self.text), command: Some(command), ..self }
    }
}

impl Status {
    /// Every problem, the worst first. Messages that were refused or dropped since the `earlier` counters are among
    /// them, and `period` says when that was, as in "in the last hour".
    pub fn problems(&self, earlier: &Counters, period: &str) -> Vec<Problem> {
        let mut problems = Vec::new();
        if self.store.is_some_and(|store| !store.writable) {
            problems
                .push(critical("The store cannot be written, so messages that need it have to wait.".into()));
        }
        if self.role == Role::Disconnected {
            problems.push(critical("This standby cannot use the store. Its log says why.".into()));
        }
        problems.extend(held_up("The store", self.waiting.for_store));
        problems.extend(held_up("A lack of memory", self.waiting.for_memory));
        problems.extend(self.contested.iter().map(|Contested { client_id, addresses: [one, other] }| {
            let [client_id, one, other] = [client_id, one, other].map(|text| name(text));
            critical(format!("Two clients seem to share the identifier {client_id}: {one} and {other} keep taking it from each other."))
        }));
        problems.extend(self.bridges.iter().flat_map(BridgeStatus::problems));
        problems.extend(self.groups.iter().flat_map(GroupStatus::problems));
        problems.extend(self.sources_of_dead_letters());
        problems.extend(nearly_full("Memory", self.memory_used as u64, self.memory_limit as u64));
        let retained = (self.retained_bytes as u64, self.retained_limit as u64);
        problems.extend(nearly_full("The room for retained messages", retained.0, retained.1));
        problems.extend(losses(&self.counters, earlier, period));
        problems.extend(self.sites.problems());
        problems.sort_by_key(|problem| problem.severity);
        problems
    }

    /// One problem for each group or bridge that has given messages up lately, even if something reads the letters.
    fn sources_of_dead_letters(&self) -> impl Iterator<Item = Problem> {
        let letters = &self.recent_dead_letters;
        let are_waiting = self.groups.iter().any(|it| it.holds_dead_letters() && it.backlog.messages > 0);
        let newest = letters.iter().enumerate().filter(|(at, letter)| {
            letter.age < RECENT && letters[..*at].iter().all(|newer| newer.source != letter.source)
        });
        newest.map(move |(_, letter)| {
            let source = letter.bridge().map_or_else(
                || format!("Group {}", name(&letter.source)),
                |bridge| format!("Bridge {}", name(bridge)),
            );
            let (topic, reason) = (name(&letter.topic), &letter.reason);
            let text = format!(
                "{source} has given messages up as dead letters. The last was on '{topic}': {reason}."
            );
            let is_failing = |it: &GroupStatus| it.name == letter.source && it.failures_in_a_row >= FAILING;
            let problem = if self.groups.iter().any(is_failing) { critical(text) } else { warning(text) };
            problem.advise("To put them back", letter.replay_command().filter(|_| are_waiting))
        })
    }
}

impl DeadLetterStatus {
    /// The command that puts back all dead letters of its source.
    pub fn replay_command(&self) -> Option<String> {
        command("hikyaku dead replay", &[&self.source])
    }
}

fn losses(now: &Counters, then: &Counters, period: &str) -> impl Iterator<Item = Problem> {
    let refused =
        Refusal::ALL.map(|it| ("Refused", it.name(), now.refused[it].saturating_sub(then.refused[it])));
    // These losses follow from what clients or the operator asked for, so they are not problems.
    let losses = Loss::ALL.into_iter().filter(|it| {
        !matches!(it, Loss::Expired | Loss::Offline | Loss::SessionEnded | Loss::Superseded | Loss::Purged)
    });
    let lost = losses.map(|it| ("Dropped", it.name(), now.lost[it].saturating_sub(then.lost[it])));
    refused.into_iter().chain(lost).filter(|(.., count)| *count > 0).map(move |(verb, cause, count)| {
        warning(format!("{verb} {period}: {} ({}).", counted(count, "message"), cause.replace('_', " ")))
    })
}

impl BridgeStatus {
    /// Whether it should have a link that works, and has none.
    pub fn is_down(&self) -> bool {
        self.outage().is_some()
    }

    /// What it waits for in vain, and for how long it has.
    pub fn overdue(&self) -> Option<(Awaited, Duration)> {
        let patience = |awaited| if awaited == Awaited::Acknowledgement { STUCK } else { SLOW_ANSWER };
        self.awaited.iter().copied().find(|(awaited, time)| *time >= patience(*awaited))
    }

    /// The rest of a sentence that says why nothing crosses the link.
    fn outage(&self) -> Option<String> {
        // An error from before the link was closed in good order, as a lazy bridge does, says nothing of the present.
        let error = self.last_error.as_ref().filter(|_| self.last_error_age <= Some(self.since));
        let down = |cause: &str| format!("has been down for {}: {cause}", duration(self.since));
        match (self.state, self.overdue().map(|(awaited, time)| (awaited, duration(time)))) {
            (_, Some((Awaited::Dial, time))) => Some(down(&format!("its dial has had no answer for {time}"))),
            (_, Some((Awaited::ConnAck, time))) => Some(down(&format!(
                "the remote broker took the connection, but has sent no CONNACK for {time}"
            ))),
            (_, Some((Awaited::PingResp, time))) => Some(format!(
                "has had no answer to a ping for {time}: the remote broker is frozen, or the link is dead or very slow"
            )),
            (BridgeState::Connecting | BridgeState::Waiting(_), _) => error.map(|error| down(error)),
            (BridgeState::Stopped, _) => {
                let cause = self.last_error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
                Some(format!("has stopped and will not dial{cause}"))
            }
            (BridgeState::Connected | BridgeState::Idle | BridgeState::Removed, _) => None,
        }
    }

    /// Its problems.
    pub fn problems(&self) -> Vec<Problem> {
        let (bridge, waiting) = (format!("Bridge {}", name(&self.name)), waiting(&self.backlog));
        let mut problems = Vec::from_iter(match (self.outage(), self.overdue(), self.state) {
            (Some(outage), ..) => Some(critical(format!("{bridge} {outage}. {waiting}"))),
            (_, Some((_, time)), _) => Some(critical(format!(
                "{bridge}: the remote broker has acknowledged nothing for {}. {waiting}",
                duration(time)
            ))),
            (.., BridgeState::Connected) => falling_behind(&bridge, &self.backlog, self.throughput),
            (.., BridgeState::Removed) => {
                Some(warning(format!("{bridge} is no longer configured. {waiting}")))
            }
            _ => None,
        });
        problems.extend(self.is_contested.then(|| {
            critical(format!(
                "{bridge} keeps losing its link to another client with the same remote_clientid."
            ))
        }));
        problems.extend(self.refused_filters.iter().map(|(filter, reason)| {
            let filter = name(filter);
            critical(format!(
                "{bridge} gets nothing on '{filter}': the remote broker refused its SUBSCRIBE ({reason})."
            ))
        }));
        problems.extend(lack_of_room(&bridge, &self.backlog, self.waiting_publishers));
        for lane in self.lanes.iter().filter(|lane| !lane.name.is_empty()) {
            let subject = format!("Lane {} of bridge {}", name(&lane.name), name(&self.name));
            problems.extend(lack_of_room(&subject, &lane.backlog, 0));
        }
        problems.extend(self.parked.first().map(|ParkedStatus { topic, reason, others_cross, .. }| {
            let topics = counted(self.parked_topics as u64, "topic");
            let (messages, topic) = (counted(self.parked_messages, "message"), name(topic));
            let which = if self.parked_topics > 1 { "The largest is" } else { "It is" };
            let text = format!("{bridge} has parked {topics}, with {messages}. {which} '{topic}': {reason}.");
            if *others_cross { warning(text) } else { critical(text) }
        }));
        problems.extend(self.rate_limit.map(|rate| {
            let rate = counted(rate.into(), "message");
            warning(format!("{bridge} is throttled by the remote broker, and keeps to {rate} a second."))
        }));
        problems
    }
}

impl MemberStatus {
    /// Whether it holds messages of this group, and has acknowledged nothing for much longer than a job takes.
    pub fn is_stuck(&self) -> bool {
        self.silent >= Some(STUCK.max(self.slowest_job.saturating_mul(2)))
    }
}

impl GroupStatus {
    /// Its problems.
    pub fn problems(&self) -> Vec<Problem> {
        let (group, backlog) =
            (format!("Group {} ({})", name(&self.name), name(&self.filter)), &self.backlog);
        let mut problems = Vec::from_iter(match self.members_online {
            0 if backlog.messages == 0 => None,
            0 if self.holds_dead_letters() => {
                let text = format!("Nobody has read {}.", counted(backlog.messages, "dead letter"));
                Some(warning(text).advise("To see them", Some("hikyaku dead list".into())))
            }
            0 => Some(
                self.say_how_to_end(critical(format!("{group} has no member online. {}", waiting(backlog)))),
            ),
            _ if self.failures_in_a_row > 0 && self.retrying == 0 && backlog.oldest >= Some(STUCK) => {
                let attempts = counted(self.failures_in_a_row.into(), "attempt");
                Some(warning(format!(
                    "{group} has finished no job since {attempts} failed. {}",
                    waiting(backlog)
                )))
            }
            // Every message is in flight or waits for a retry. Both are reported below.
            _ if backlog.messages <= (self.held + self.retrying) as u64 => None,
            _ => falling_behind(&group, backlog, self.throughput),
        });
        problems.extend((self.retrying > 0).then(|| {
            let jobs = counted(self.retrying as u64, "job");
            let text = format!(
                "{group} is retrying {jobs} that its members refused, or lost their connection over."
            );
            // A single job that fails may be at fault itself.
            if self.failures_in_a_row >= FAILING && backlog.messages > 1 {
                critical(text)
            } else {
                warning(text)
            }
        }));
        problems.extend(lack_of_room(&group, backlog, self.waiting_publishers));
        for member in self.members.iter().filter(|member| member.is_stuck()) {
            let (id, held) = (name(&member.client_id), counted(member.held as u64, "message"));
            let silent = duration(member.silent.unwrap_or_default());
            problems.push(warning(format!(
                "{group}: {id} holds {held} and has acknowledged nothing for {silent}."
            )));
        }
        problems.extend(self.evictions.as_ref().filter(|it| it.age < RECENT).map(|evictions| {
            let (id, count) = (name(&evictions.last_member), number(evictions.count));
            let repeats = format!(" That has happened {count} times in this group.");
            let repeats = if evictions.count > 1 { &repeats } else { "" };
            warning(format!(
                "{group}: {id} was disconnected, as it acknowledged nothing for share_ack_timeout.{repeats}"
            ))
        }));
        problems
    }

    /// A group that nobody uses any more fills up, and then holds up all who publish on its topics.
    fn say_how_to_end(&self, problem: Problem) -> Problem {
        if self.waiting_publishers == 0 && nearly_full("", self.backlog.bytes, self.backlog.limit).is_none() {
            return problem;
        }
        let ids = Vec::from_iter(self.members.iter().map(|member| &*member.client_id));
        let deletion = command("hikyaku client delete", &ids)
            .filter(|_| ids.len() == self.members_total && ids.len() <= FEW);
        let line =
            format!("remove the line 'share_group {} {}' and reload", name(&self.name), name(&self.filter));
        let first = if self.declared { format!("{line}, and ") } else { String::new() };
        let purpose = format!("If it is no longer needed, {first}delete its absent members");
        match deletion {
            _ if self.members_total == 0 => {
                Problem { text: format!("{} If it is no longer needed, {line}.", problem.text), ..problem }
            }
            Some(deletion) => problem.advise(&purpose, Some(deletion)),
            None => problem.advise(&format!("{purpose}, each with"), Some("hikyaku client delete ID".into())),
        }
    }
}

impl SitesStatus {
    fn problems(&self) -> Vec<Problem> {
        // Many sites often go down together. They then share a sentence, which leaves room for other problems.
        let has_sentence_each = self.down <= FEW && self.list.len() == self.total;
        let mut problems = Vec::from_iter((self.down > 0 && !has_sentence_each).then(|| self.outages()));
        let (down, others): (Vec<_>, Vec<_>) =
            self.list.iter().partition(|site| site.state.cause().is_some());
        problems.extend(down.into_iter().filter(|_| has_sentence_each).filter_map(SiteStatus::problem));
        let mut others = Vec::from_iter(others.into_iter().filter_map(SiteStatus::problem));
        others.sort_by_key(|problem| problem.severity);
        if let Some(&Problem { severity, .. }) = others.get(FEW + 1).and(others.get(FEW)) {
            let text = format!("{} more sites have problems.", number(others.split_off(FEW).len() as u64));
            others.push(Problem { severity, text, command: None });
        }
        problems.extend(others);
        problems.extend(self.is_full.then(|| {
            let text = warning("The list of sites is full, so some are not watched.".into());
            text.advise("To forget a retired site", Some("hikyaku client delete ID".into()))
        }));
        problems
    }

    fn outages(&self) -> Problem {
        let down = self.list.iter().filter(|site| site.state.cause().is_some());
        let mut names = Vec::from_iter(down.take(10).map(|site| name(&site.client_id)));
        if let (1.., more @ 1..) = (names.len(), self.down.saturating_sub(names.len())) {
            names.push(format!("and {} more", number(more as u64)));
        }
        let (down, total) = (number(self.down as u64), counted(self.total as u64, "site"));
        let (verb, colon) =
            (if self.down == 1 { "is" } else { "are" }, if names.is_empty() { "" } else { ": " });
        critical(format!("{down} of {total} {verb} down{colon}{}.", names.join(", ")))
    }
}

impl SiteStatus {
    /// That it is down or keeps going down, or else the worst of the problems that it reports.
    pub fn problem(&self) -> Option<Problem> {
        let site = || format!("Site {}", name(&self.client_id));
        if let Some(cause) = self.state.cause() {
            return Some(critical(format!(
                "{} has been down for {}: {cause}.",
                site(),
                duration(self.since)
            )));
        }
        if self.is_flapping && self.state == SiteState::Up {
            return Some(warning(format!(
                "{} keeps losing its link. It has been up for {}.",
                site(),
                duration(self.since)
            )));
        }
        let report = self.current_report().filter(|report| report.problems_total > 0)?;
        let count = counted(report.problems_total as u64, "problem");
        let Some(Problem { severity, text, .. }) = report.problems.first() else {
            return Some(warning(format!("{} reports {count}.", site())));
        };
        let among = if report.problems_total > 1 {
            format!(" {count}, of which the worst is")
        } else {
            String::new()
        };
        Some(Problem {
            severity: *severity,
            text: format!("{} reports{among}: {text}", site()),
            command: None,
        })
    }
}

fn waiting(backlog: &Backlog) -> String {
    let age = backlog.oldest.map(|age| format!(", the oldest for {}", duration(age))).unwrap_or_default();
    match backlog.messages {
        0 => "Nothing is waiting.".into(),
        count => format!("Waiting: {}{age}.", counted(count, "message")),
    }
}

fn falling_behind(subject: &str, backlog: &Backlog, throughput: Throughput) -> Option<Problem> {
    let is_late = backlog.oldest.is_some_and(|age| age >= LATE);
    (is_late && throughput.rate.is_some() && throughput.time_to_drain.is_none())
        .then(|| warning(format!("{subject} is not catching up. {}", waiting(backlog))))
}

fn lack_of_room(
    subject: &str,
    backlog: &Backlog,
    waiting_publishers: usize,
) -> impl Iterator<Item = Problem> {
    let queue = format!("{subject}'s queue");
    nearly_full(&queue, backlog.bytes, backlog.limit).into_iter().chain(held_up(&queue, waiting_publishers))
}

fn held_up(what: &str, publishers: usize) -> Option<Problem> {
    (publishers > 0)
        .then(|| critical(format!("{what} is making {} wait.", counted(publishers as u64, "publisher"))))
}

/// A problem from 80% on, which is also where the log warns.
fn nearly_full(what: &str, used: u64, limit: u64) -> Option<Problem> {
    let percent = used.saturating_mul(100) / limit.max(1);
    let severity = if percent >= 95 { Severity::Critical } else { Severity::Warning };
    let text = format!("{what} is {percent}% full: {} of {}.", bytes(used), bytes(limit));
    (percent >= 80).then_some(Problem { severity, text, command: None })
}
