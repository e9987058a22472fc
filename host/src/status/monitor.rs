//! Snapshots of the broker, and enough of the past for rates and plots.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use hikyaku_core::Broker;
use hikyaku_core::status::{ClientStatus, Counters, Problem, Rate, Role, Status};

use super::search::Search;
use crate::lock;

pub(super) const SAMPLE_EVERY: Duration = Duration::from_secs(5);
const HISTORY_MINUTES: usize = 15;
const SAMPLES: usize = HISTORY_MINUTES * 60 / SAMPLE_EVERY.as_secs() as usize;
const MAX_CLIENTS: usize = 100;
/// How long to wait for the broker's thread to take a snapshot.
const TIMEOUT: Duration = Duration::from_secs(5);
/// After a snapshot, the next waits this many times as long as it took. So snapshots use at most a tenth of the
/// broker's time, however many people are watching.
const REST_FACTOR: u32 = 9;

/// Something for the broker's thread to do between turns.
pub(crate) type Inspection = Box<dyn FnOnce(&mut Broker) + Send>;

/// The broker as it is now.
#[derive(Default)]
pub(super) struct Snapshot {
    /// The status, with the rates of its queues filled in.
    pub status: Status,
    pub clients: Option<Vec<ClientStatus>>,
    /// The groups that a search has found, in a status that has nothing else.
    pub found: Option<Status>,
    /// Messages a second, in and out.
    pub rates: [Rate; 2],
    /// The counters where the history begins.
    pub oldest_counters: Counters,
}

impl Snapshot {
    pub fn problems(&self) -> Vec<Problem> {
        self.status.problems(&self.oldest_counters, &format!("in the last {HISTORY_MINUTES} minutes"))
    }
}

/// One moment of a plot: the uptime, messages a second, and messages waiting.
#[derive(Clone, Copy)]
pub(super) struct Point(pub Duration, pub Rate, pub u64);

/// A bridge's name, or a group's with its filter.
type QueueName = (String, Option<String>);

#[derive(Default)]
pub(super) struct History {
    /// The last two samples. Rates are measured from the older one, so they always span at least one interval.
    recent: VecDeque<Status>,
    counters: VecDeque<Counters>,
    /// The plot of received messages.
    pub received: VecDeque<Point>,
    /// The plot of sent messages.
    pub sent: VecDeque<Point>,
    queues: HashMap<QueueName, VecDeque<Point>>,
}

impl History {
    pub fn of_queue(&self, name: &str, filter: Option<&str>) -> impl Iterator<Item = &Point> {
        self.queues.get(&(name.into(), filter.map(Into::into))).into_iter().flatten()
    }

    fn record(&mut self, mut status: Status) {
        if let Some(last) = self.recent.back() {
            status.measure_since(last);
            let [received, sent] = rates(&status, last);
            push(&mut self.received, SAMPLES, Point(status.uptime, received, status.queued_messages));
            push(&mut self.sent, SAMPLES, Point(status.uptime, sent, status.queued_messages));
        }
        let bridges = status.bridges.iter().map(|it| (&it.name, None, it.throughput, it.backlog));
        let groups = status.groups.iter().map(|it| (&it.name, Some(&it.filter), it.throughput, it.backlog));
        // Rebuild the map, so that a bridge or group that is gone loses its history.
        let mut known = std::mem::take(&mut self.queues);
        for (name, filter, throughput, backlog) in bridges.chain(groups) {
            let name = (name.clone(), filter.cloned());
            let mut points = known.remove(&name).unwrap_or_default();
            if let Some(rate) = throughput.rate {
                push(&mut points, SAMPLES, Point(status.uptime, rate, backlog.messages));
            }
            self.queues.insert(name, points);
        }
        push(&mut self.counters, SAMPLES, status.counters.clone());
        push(&mut self.recent, 2, status);
    }
}

fn push<T>(list: &mut VecDeque<T>, most: usize, item: T) {
    if list.len() == most {
        list.pop_front();
    }
    list.push_back(item);
}

fn rates(status: &Status, earlier: &Status) -> [Rate; 2] {
    let (now, then) = (&status.counters, &earlier.counters);
    let elapsed = status.uptime.saturating_sub(earlier.uptime);
    [(now.messages_received, then.messages_received), (now.messages_sent, then.messages_sent)]
        .map(|(now, then)| Rate::per_second(now.saturating_sub(then), elapsed))
}

pub(super) struct Monitor {
    inspect: Box<dyn Fn(Inspection) + Send + Sync>,
    role: Arc<Mutex<Role>>,
    next_inspection: Mutex<Instant>,
    history: Mutex<History>,
}

impl Monitor {
    pub fn new(inspect: impl Fn(Inspection) + Send + Sync + 'static, role: Arc<Mutex<Role>>) -> Self {
        let next_inspection = Mutex::new(Instant::now());
        Self { inspect: Box::new(inspect), role, next_inspection, history: Mutex::default() }
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        lock(&self.history)
    }

    pub fn sample(&self) {
        if let Some(status) = self.read(|broker| broker.status()) {
            self.history().record(status);
        }
    }

    /// Takes a snapshot, or returns `None` if the broker does not answer. One with a `search` is for a person. It
    /// lists the clients and groups that match, and has quiet links pinged, so that a dead one soon shows.
    pub fn snapshot(&self, search: Option<&Search>) -> Option<Snapshot> {
        let (search, role) = (search.cloned(), Arc::clone(&self.role));
        let mut snapshot = self.read(move |broker| {
            let mut snapshot = Snapshot { status: broker.status(), ..Snapshot::default() };
            snapshot.status.role = *lock(&role);
            if let Some(search) = search {
                let (uptime, is_wanted) = (snapshot.status.uptime, |text: &[u8]| search.matches(text));
                snapshot.clients = Some(broker.clients(MAX_CLIENTS, is_wanted));
                snapshot.found = (!search.is_empty()).then(|| Status {
                    uptime,
                    groups: broker.groups(is_wanted),
                    ..Status::default()
                });
                broker.ping_quiet_links();
            }
            snapshot
        })?;
        let history = self.history();
        if let (Some(earlier), Some(oldest_counters)) = (history.recent.front(), history.counters.front()) {
            snapshot.found.iter_mut().for_each(|found| found.measure_since(earlier));
            snapshot.status.measure_since(earlier);
            (snapshot.rates, snapshot.oldest_counters) =
                (rates(&snapshot.status, earlier), oldest_counters.clone());
        }
        Some(snapshot)
    }

    fn read<T: Send + 'static>(&self, read: impl FnOnce(&mut Broker) -> T + Send + 'static) -> Option<T> {
        let asked = Instant::now();
        let mut next_inspection = lock(&self.next_inspection);
        // Time spent waiting for the lock counts, so queued requests do not each wait in full for a stuck broker.
        let timeout = TIMEOUT.checked_sub(asked.elapsed())?;
        thread::sleep(next_inspection.saturating_duration_since(Instant::now()));
        let (reply, answer) = mpsc::channel();
        (self.inspect)(Box::new(move |broker| {
            let start = Instant::now();
            reply.send((read(broker), start.elapsed())).ok();
        }));
        let (result, took) = answer.recv_timeout(timeout).ok()?;
        *next_inspection = Instant::now() + (took * REST_FACTOR).min(TIMEOUT / 5);
        Some(result)
    }
}

#[cfg(test)]
mod tests {
    use hikyaku_core::{Config, Input};

    use super::*;

    #[test]
    fn the_history_is_bounded_and_forgets_what_is_gone() {
        let mut broker = Broker::new(Config::default(), 1, hikyaku_core::Instant::default());
        let mut history = History::default();
        for sample in 0..2 * SAMPLES as u64 {
            broker.handle(hikyaku_core::Instant::from_millis(sample * 5000), Input::Tick);
            let mut status = broker.status();
            (status.counters.messages_received, status.groups[0].delivered) = (sample * 50, sample * 5);
            history.record(status);
        }
        let points: Vec<_> = history.of_queue("dead", Some("$dead/#")).map(|point| point.1).collect();
        assert_eq!(points, [Rate(100); SAMPLES]);
        assert_eq!(Vec::from_iter(history.received.iter().map(|point| point.1)), [Rate(1000); SAMPLES]);
        history.record(Status::default());
        assert!(history.queues.is_empty());
    }
}
