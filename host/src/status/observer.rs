//! Snapshots of the broker, and enough of the past for rates and plots.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use hikyaku_core::Broker;
use hikyaku_core::status::{Backlog, ClientStatus, Counters, Pace, Rate, Status};

use super::lock;

pub(super) const SAMPLE_EVERY: Duration = Duration::from_secs(5);
pub(super) const HISTORY_MINUTES: usize = 15;
const SAMPLES: usize = HISTORY_MINUTES * 60 / SAMPLE_EVERY.as_secs() as usize;
const MOST_CLIENTS: usize = 100;
/// How long the broker's thread may take to get round to a look.
const PATIENCE: Duration = Duration::from_secs(5);
/// It is left alone for this many times as long as a look took, however many people are watching.
const REST_FACTOR: u32 = 9;

/// Something for the broker's thread to do between turns.
pub(crate) type Look = Box<dyn FnOnce(&Broker) + Send>;

/// The broker as it is now.
#[derive(Default)]
pub(super) struct View {
    /// With its paces.
    pub status: Status,
    pub clients: Option<Vec<ClientStatus>>,
    /// Messages a second, in and out.
    pub rates: [Rate; 2],
    /// The counters where the history begins.
    pub long_ago: Counters,
}

/// One moment of a plot: the uptime, messages a second, and messages waiting.
#[derive(Clone, Copy)]
pub(super) struct Point(pub Duration, pub Rate, pub u64);

/// A bridge's name, or a group's with its filter.
type QueueName = (String, Option<String>);

#[derive(Default)]
pub(super) struct History {
    /// The last two samples. Rates are measured from the older, so that they never rest on an instant.
    recent: VecDeque<Status>,
    counters: VecDeque<Counters>,
    /// The rate at which messages came in, and all that waited.
    pub received: VecDeque<Point>,
    /// The same for those that went out.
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
        // What is no longer listed is forgotten.
        let mut known = std::mem::take(&mut self.queues);
        let mut note = |name: QueueName, pace: Pace, backlog: Backlog| {
            let mut points = known.remove(&name).unwrap_or_default();
            if let Some(rate) = pace.rate {
                push(&mut points, SAMPLES, Point(status.uptime, rate, backlog.messages));
            }
            self.queues.insert(name, points);
        };
        status.bridges.iter().for_each(|it| note((it.name.clone(), None), it.pace, it.backlog));
        status
            .groups
            .iter()
            .for_each(|it| note((it.name.clone(), Some(it.filter.clone())), it.pace, it.backlog));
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
    [(now.messages_received, then.messages_received), (now.messages_sent, then.messages_sent)].map(
        |(now, then)| {
            Rate::per_second(now.saturating_sub(then), status.uptime.saturating_sub(earlier.uptime))
        },
    )
}

pub(super) struct Observer {
    inspect: Box<dyn Fn(Look) + Send + Sync>,
    next_look: Mutex<Instant>,
    history: Mutex<History>,
}

impl Observer {
    pub fn new(inspect: impl Fn(Look) + Send + Sync + 'static) -> Self {
        Self { inspect: Box::new(inspect), next_look: Mutex::new(Instant::now()), history: Mutex::default() }
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        lock(&self.history)
    }

    pub fn sample(&self) {
        if let Some(status) = self.look(Broker::status) {
            self.history().record(status);
        }
    }

    /// With the clients whose identifiers hold `find`, if there is one. `None` if the broker does not answer.
    pub fn view(&self, find: Option<&str>) -> Option<View> {
        let find = find.map(str::to_owned);
        let (status, clients) = self.look(move |broker| {
            let matching = |find: String| {
                broker.clients(MOST_CLIENTS, |id| {
                    find.is_empty() || str::from_utf8(id).is_ok_and(|id| id.contains(&find))
                })
            };
            (broker.status(), find.map(matching))
        })?;
        let (mut view, history) = (View { status, clients, ..View::default() }, self.history());
        if let (Some(earlier), Some(long_ago)) = (history.recent.front(), history.counters.front()) {
            view.status.measure_since(earlier);
            (view.rates, view.long_ago) = (rates(&view.status, earlier), long_ago.clone());
        }
        Some(view)
    }

    fn look<T: Send + 'static>(&self, look: impl FnOnce(&Broker) -> T + Send + 'static) -> Option<T> {
        let asked = Instant::now();
        let mut next_look = lock(&self.next_look);
        // Those who have waited behind a look that got no answer do not each wait as long again.
        let patience = PATIENCE.checked_sub(asked.elapsed())?;
        thread::sleep(next_look.saturating_duration_since(Instant::now()));
        let (reply, answer) = mpsc::channel();
        (self.inspect)(Box::new(move |broker| {
            let start = Instant::now();
            reply.send((look(broker), start.elapsed())).ok();
        }));
        let (seen, took) = answer.recv_timeout(patience).ok()?;
        *next_look = Instant::now() + (took * REST_FACTOR).min(PATIENCE / 5);
        Some(seen)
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
