//! Owns the core, and passes its actions on to the futures that carry them out.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::future::poll_fn;
use core::hint::black_box;
use core::task::Poll;

use embassy_futures::select::select;
use embassy_futures::yield_now;
use embassy_sync::waitqueue::WakerRegistration;
use embassy_time::Timer;
use hikyaku_core::config::Address;
use hikyaku_core::log::Level;
use hikyaku_core::{Action, Broker, ConnectionId, Input, Instant, Login, Peer, Verdict};

use crate::store::Job;

/// What a broker needs from its firmware, beside its configuration.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Options {
    /// A random number, which keeps clients from choosing hash collisions.
    pub seed: u64,
    /// The TCP port. Its clients have the settings of the configuration's first listener.
    pub port: u16,
    /// Prints a line of the log. It must not use the broker or the network.
    pub log: fn(Level, &str),
    /// Says whether a password is right, if the listener has `checks_passwords`.
    pub check_password: fn(&Login) -> bool,
    /// Says whether the heap has a free block of this size. By default it is asked for one.
    pub has_gap: fn(usize) -> bool,
}

impl Options {
    /// Port 1883, no log, and no password that is right.
    pub fn new(seed: u64) -> Self {
        let has_gap = |size| {
            let mut block = Vec::<u8>::new();
            black_box(&mut block).try_reserve_exact(size).is_ok() && black_box(block).capacity() > 0
        };
        Self { seed, port: 1883, log: |_, _| (), check_password: |_| false, has_gap }
    }
}

/// A bridge's wish for a connection.
pub(crate) struct Dial {
    pub id: ConnectionId,
    #[cfg_attr(not(feature = "tls"), expect(dead_code, reason = "it chooses the CA"))]
    pub bridge: String,
    pub address: Address,
}

/// A connection that the core knows.
struct Link {
    id: ConnectionId,
    is_paused: bool,
    /// The task that serves it.
    task: WakerRegistration,
}

pub(crate) struct State {
    core: Broker,
    links: Vec<Link>,
    pub dials: VecDeque<Dial>,
    /// The task that runs the broker.
    task: WakerRegistration,
    /// When that task's timer ends.
    alarm: Option<Instant>,
}

impl State {
    fn link(&mut self, id: ConnectionId) -> Option<&mut Link> {
        self.links.iter_mut().find(|link| link.id == id)
    }

    fn add(&mut self, id: ConnectionId) {
        self.links.push(Link { id, is_paused: false, task: WakerRegistration::new() });
    }

    fn remove(&mut self, id: ConnectionId) {
        self.link(id).into_iter().for_each(|link| link.task.wake());
        self.links.retain(|link| link.id != id);
        self.dials.retain(|dial| dial.id != id);
    }

    fn is_alarm_late(&self) -> bool {
        self.core.deadline().is_some_and(|deadline| self.alarm.is_none_or(|alarm| deadline < alarm))
    }

    pub fn is_paused(&self, id: ConnectionId) -> bool {
        self.links.iter().any(|link| link.id == id && link.is_paused)
    }
}

pub(crate) fn has_output(state: &State, id: ConnectionId) -> bool {
    !state.core.output(id).is_empty()
}

/// Everything runs on one executor, and no borrow lasts over an `await`.
pub(crate) struct Driver {
    state: RefCell<State>,
    pub jobs: RefCell<VecDeque<Job>>,
    pub options: Options,
    /// The broker's time when the chip started.
    epoch: u64,
}

impl Driver {
    /// The broker's time, on a clock that started at `epoch`.
    pub fn time(epoch: u64) -> Instant {
        Instant::from_millis(epoch + embassy_time::Instant::now().as_millis())
    }

    pub fn new(core: Broker, options: Options, epoch: u64) -> &'static Self {
        let state = State {
            core,
            links: Vec::new(),
            dials: VecDeque::new(),
            task: WakerRegistration::new(),
            alarm: None,
        };
        Box::leak(Box::new(Self { state: RefCell::new(state), jobs: RefCell::default(), options, epoch }))
    }

    pub fn accept(&self, peer: Peer<'_>) -> Option<ConnectionId> {
        let state = &mut *self.state.borrow_mut();
        let id = state.core.accept(Self::time(self.epoch), peer);
        id.into_iter().for_each(|id| state.add(id));
        self.drain(state);
        id
    }

    pub fn feed(&self, input: Input<'_>) {
        let state = &mut *self.state.borrow_mut();
        if let Input::Closed(id, _) = input {
            state.remove(id);
        }
        state.core.handle(Self::time(self.epoch), input);
        self.drain(state);
    }

    /// Offers a connection's output to `take`, which says how many bytes it has taken.
    pub fn send(&self, id: ConnectionId, take: &mut dyn FnMut(&[u8]) -> usize) -> usize {
        let state = &mut *self.state.borrow_mut();
        let count = take(state.core.output(id));
        state.core.sent(id, count);
        self.drain(state);
        count
    }

    /// Counts memory of the runtime's against `memory_limit`.
    pub fn resize_buffer(&self, old: usize, new: usize) {
        self.state.borrow_mut().core.resize_buffer(old, new);
    }

    /// Actions that wait are not charged to the budget, so this follows every input.
    fn drain(&self, state: &mut State) {
        while let Some(action) = state.core.next_action() {
            match action {
                Action::Send(id) if let Some(link) = state.link(id) => link.task.wake(),
                Action::Pause(id) | Action::Resume(id) if let Some(link) = state.link(id) => {
                    link.is_paused = matches!(action, Action::Pause(_));
                    link.task.wake();
                }
                Action::Close(id) => state.remove(id),
                Action::Dial { connection: id, bridge, address } => {
                    state.add(id);
                    state.dials.push_back(Dial { id, bridge, address });
                    state.task.wake();
                }
                Action::Authenticate(login) => {
                    let verdict = if (self.options.check_password)(&login) {
                        Verdict::Accepted
                    } else {
                        Verdict::Rejected
                    };
                    state.core.handle(Self::time(self.epoch), Input::Authenticated(login.ticket, verdict));
                }
                Action::Store(batch) => self.add_job(state, Job::Store(batch)),
                Action::Load(load) => self.add_job(state, Job::Load(load)),
                Action::Log(level, line) => (self.options.log)(level, &line),
                // This driver neither stops the broker nor sends it commands.
                _ => {}
            }
        }
        if state.is_alarm_late() {
            state.task.wake();
        }
    }

    fn add_job(&self, state: &mut State, job: Job) {
        self.jobs.borrow_mut().push_back(job);
        state.task.wake();
    }

    /// Waits, in the task that runs the broker, until `find` gives something.
    pub fn until<T>(&self, mut find: impl FnMut(&mut State) -> Option<T>) -> impl Future<Output = T> {
        poll_fn(move |context| {
            let state = &mut *self.state.borrow_mut();
            state.task.register(context.waker());
            find(state).map_or(Poll::Pending, Poll::Ready)
        })
    }

    /// Waits, in a connection's task, until a condition holds. Returns false if the connection has been closed.
    pub fn wait(
        &self,
        id: ConnectionId,
        condition: fn(&State, ConnectionId) -> bool,
    ) -> impl Future<Output = bool> {
        poll_fn(move |context| {
            let state = &mut *self.state.borrow_mut();
            let Some(link) = state.link(id) else { return Poll::Ready(false) };
            link.task.register(context.waker());
            if condition(state, id) { Poll::Ready(true) } else { Poll::Pending }
        })
    }

    pub fn is_paused(&self, id: ConnectionId) -> bool {
        self.state.borrow().is_paused(id)
    }

    /// Feeds the core a tick whenever its deadline comes.
    pub async fn keep_time(&self) {
        loop {
            self.feed(Input::Tick);
            let alarm = self.until(|state| {
                state.alarm = state.core.deadline();
                state.alarm
            });
            let delay = alarm.await.as_millis().saturating_sub(Self::time(self.epoch).as_millis());
            // The cap keeps a far deadline from overflowing the timer's ticks.
            let timer = Timer::after_millis(delay.min(60_000));
            select(timer, self.until(|state| state.is_alarm_late().then_some(()))).await;
            yield_now().await;
        }
    }
}
