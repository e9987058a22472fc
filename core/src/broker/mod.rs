//! The broker, which owns the parts and coordinates them. This file has the driving contract.
//!
//! A PUBLISH goes through [`receive`], [`publish`] and [`route`], perhaps waits in a queue, and leaves
//! through [`deliver`] or its group.

#[cfg(feature = "admin")]
mod admin;
mod bridges;
mod capacity;
mod connections;
mod deliver;
mod lifecycle;
mod login;
mod publish;
mod receive;
mod recovery;
mod report;
mod reporter;
mod route;
mod sessions;
mod subscribe;
mod sys;
mod waiting;
mod work;

pub use self::recovery::Recovery;
use crate::bridge::{Bridge, Forwarder};
use crate::budget::Tier;
use crate::collections::Slab;
use crate::connection::{Connections, Stage};
use crate::context::{Context, RunState};
use crate::group::{Dispatcher, Groups};
use crate::ids::{BridgeId, GroupId, Owner, SessionId};
use crate::journal::{CAN_STORE, Commit};
use crate::queue::Queue;
use crate::retained::Retained;
use crate::session::{Sender, Sessions};
use crate::sites::Sites;
use crate::status::{Loss, StoreUsage};
use crate::store::{Health, Loaded};
use crate::subscriptions::Subscriptions;
use crate::warning::LimitWarning;
use crate::{Action, Arrival, Buffer, Config, ConnectionId, Input, Instant, Message};

/// An MQTT broker.
///
/// Its driver goes round one loop:
///
/// 1. **Feed** it everything that has happened, with [`accept`](Self::accept) and [`handle`](Self::handle).
/// 2. **Drain** [`next_action`](Self::next_action), and write each connection's [`output`](Self::output)
///    when its socket has room.
/// 3. **Sleep** until something happens or the [`deadline`](Self::deadline) comes.
///
/// Any order of calls is safe. Feeding all that is ready before draining makes for fewer writes and syncs.
///
/// ```
/// use hikyaku_core::{Action, Broker, Config, Input, Instant, Peer};
///
/// let now = Instant::from_millis(0);
/// let mut broker = Broker::new(Config::default(), 7, now);
/// let client = broker.accept(now, Peer::default()).expect("no limit is reached");
/// broker.handle(now, Input::Received(client, b"\x10\x0D\0\x04MQTT\x04\x02\0\0\0\x01a"));
///
/// let mut wire = Vec::new();
/// while let Some(action) = broker.next_action() {
///     if let Action::Send(connection) = action {
///         let before = wire.len();
///         wire.extend_from_slice(broker.output(connection));
///         broker.sent(connection, wire.len() - before);
///     }
/// }
/// assert_eq!(wire, b"\x20\x02\0\0"); // CONNACK
/// ```
pub struct Broker {
    cx: Context,
    connections: Connections,
    sessions: Sessions,
    subscriptions: Subscriptions,
    retained: Retained,
    groups: Groups,
    bridges: Slab<BridgeId, Bridge>,
    sites: Sites,
    reporter: reporter::Reporter,
    sys: sys::Sys,
    #[cfg(feature = "admin")]
    commands: admin::Commands,
    buffers: route::Buffers,
    /// Messages up to this one were queued before the start.
    last_recovered: Arrival,
    /// The number by which edges know the store, and the commit that stores it.
    store_id: Option<(u64, Commit)>,
    store_usage: StoreUsage,
    memory_warning: LimitWarning,
    /// What the driver has had charged for its own buffers.
    driver_bytes: usize,
}

impl Broker {
    /// A broker with no store. [`Recovery`] makes one that has a store.
    ///
    /// The seed keeps clients from choosing hash collisions, so it should be random.
    pub fn new(config: Config, seed: u64, now: Instant) -> Self {
        let mut broker = Self::unconfigured(Context::new(config, seed, now, None));
        broker.configure();
        broker.work();
        broker
    }

    fn unconfigured(cx: Context) -> Self {
        Self {
            connections: Connections::default(),
            sessions: Sessions::default(),
            subscriptions: Subscriptions::new(cx.hasher.clone()),
            retained: Retained::default(),
            groups: Groups::default(),
            bridges: Slab::default(),
            sites: Sites::default(),
            reporter: reporter::Reporter::default(),
            sys: sys::Sys::default(),
            #[cfg(feature = "admin")]
            commands: admin::Commands::default(),
            buffers: route::Buffers::default(),
            last_recovered: Arrival::default(),
            store_id: None,
            store_usage: StoreUsage::default(),
            memory_warning: LimitWarning::NONE,
            driver_bytes: 0,
            cx,
        }
    }

    /// Takes in something that has happened. A `now` that is earlier than the last is read as the last.
    pub fn handle(&mut self, now: Instant, input: Input<'_>) {
        self.cx.now = self.cx.now.max(now);
        match input {
            _ if self.cx.state == RunState::Stopped => {}
            Input::Tick => self.cx.turn.begin(),
            Input::Received(id, bytes) => self.receive(id, bytes),
            Input::Dialled(id) => self.dialled(id, None),
            Input::DialledWithPassword(id, password) => self.dialled(id, Some(password)),
            Input::Closed(id, error) => self.socket_closed(id, error),
            Input::Authenticated(ticket, verdict) => self.authenticated(ticket, verdict),
            Input::Stored(_) | Input::Loaded(_) | Input::StoreHealth(_) | Input::StoreUsage(_)
                if !CAN_STORE => {}
            Input::Stored(number) => self.stored(number),
            Input::Loaded(loaded) => self.loaded(loaded),
            Input::StoreHealth(health) => self.store_health_changed(health),
            Input::StoreUsage(usage) => {
                self.cx.accounts.store_reported(&self.cx.journal, usage.queued_bytes);
                self.store_usage = usage;
            }
            Input::Announce { topic, payload } => {
                self.announce(Message { topic: topic.as_bytes(), payload, ..Message::default() })
            }
            #[cfg(feature = "admin")]
            Input::Command(id, command) => self.command(id, command),
            Input::Reconfigure(config) => self.reconfigure(*config),
            Input::Stop => self.stop(),
        }
        self.work();
        self.connections.wait_list_mut().try_again();
    }

    /// The next thing for the driver to do. Timers that are due run here, after the inputs that
    /// might have put them off.
    pub fn next_action(&mut self) -> Option<Action> {
        if self.cx.state == RunState::Stopped {
            return None;
        }
        self.take_turn();
        let is_done =
            self.cx.state == RunState::Closing && self.connections.len() == 0 && !self.has_deferred_work();
        if let Some(batch) = self.cx.journal.flush(self.cx.now, &mut self.cx.budget, is_done) {
            return Some(Action::Store(batch));
        } else if let Some(load) = self.cx.journal.next_load() {
            return Some(Action::Load(load));
        }
        let limit = self.cx.budget.limit();
        if self.memory_warning.check(self.memory_used() as u64, limit as u64).is_some() {
            log!(self.cx, Warning, "Memory is over 80% of memory_limit ({limit} bytes).");
        }
        if let count @ 1.. = self.cx.actions.take_skipped_lines() {
            log!(self.cx, Warning, "{count} lines came too fast to be logged.");
        }
        while let Some(action) = self.cx.actions.pop() {
            match action {
                Action::Send(id) | Action::Pause(id) | Action::Resume(id) if self.is_closed(id) => {}
                // The driver never learns of this connection, so it must not be told to close it either.
                Action::Dial { connection: id, .. } if self.is_closed(id) => {
                    self.connections.remove(&mut self.cx, id);
                }
                Action::Close(id) if !self.connections.remove(&mut self.cx, id) => {}
                action => return Some(action),
            }
        }
        if !self.cx.turn.is_over() {
            self.cx.turn.begin();
        }
        is_done.then(|| {
            self.cx.state = RunState::Stopped;
            Action::Stopped
        })
    }

    /// When the broker next needs an [`Input::Tick`], if nothing else happens. Ask after draining. It is the
    /// present when there was more work than fits into one turn.
    pub fn deadline(&self) -> Option<Instant> {
        let Context { timers, journal, turn, now, state, .. } = &self.cx;
        let deadlines = [timers.deadline(), journal.deadline(), turn.is_over().then_some(*now)];
        deadlines.into_iter().flatten().min().filter(|_| *state != RunState::Stopped)
    }

    /// The bytes that are charged to [`memory_limit`](crate::config::Limits::memory_limit).
    pub fn memory_used(&self) -> usize {
        self.cx.budget.used()
    }

    /// Whether `memory_limit` leaves the driver this many more bytes for a buffer of its own.
    pub fn has_room_for_buffer(&self, buffer: Buffer, bytes: usize) -> bool {
        let tier = match buffer {
            Buffer::Output => Tier::Backlog,
            Buffer::Connection => Tier::State,
            Buffer::Input => Tier::Traffic,
            Buffer::Essential => Tier::Resume,
        };
        self.cx.budget.has_room(tier, bytes)
    }

    /// Counts a buffer of the driver's against `memory_limit`. A new one had the `old` size 0, and one that is freed
    /// has the `new` size 0.
    pub fn resize_buffer(&mut self, old: usize, new: usize) {
        let old = old.min(self.driver_bytes);
        self.driver_bytes = self.driver_bytes - old + new;
        self.cx.budget.release(old);
        self.cx.budget.charge(new);
    }

    fn is_closed(&self, id: ConnectionId) -> bool {
        self.connections.get(id).is_none_or(|it| it.stage() == Stage::Closed)
    }

    fn stored(&mut self, number: u64) {
        self.cx.journal.confirm(&mut self.cx.budget, number);
        self.sessions.committed(&self.cx);
        self.connections.committed(&mut self.cx);
        self.cx.work.wake_postponed(&mut self.cx.timers);
        #[cfg(feature = "admin")]
        self.send_replies();
    }

    fn loaded(&mut self, loaded: Loaded) {
        self.cx.journal.loaded(&mut self.cx.budget, loaded.ticket);
        #[cfg(feature = "admin")]
        if loaded.ticket.owner.is_none() {
            return self.page_loaded(loaded);
        }
        let Some(owner) = loaded.ticket.owner.filter(|owner| self.exists(*owner)) else { return };
        let (queue, cx) = self.queue(owner);
        cx.turn.spend(loaded.items.len());
        if let lost @ 1.. = queue.loaded(cx, loaded) {
            let name = self.name_of(owner);
            self.cx.lose(Loss::Damaged, lost);
            log!(self.cx, Error, "The store has lost {lost} messages of {name}.");
        }
        self.cx.work.wake(owner);
    }

    fn store_health_changed(&mut self, health: Health) {
        if self.cx.journal.is_failing() && health.writable {
            self.retained.store_backlog(&mut self.cx);
        }
        self.cx.journal.set_health(health);
        self.connections.unthrottle(&mut self.cx);
    }

    /// `None` if the session is offline.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn sender(&mut self, id: SessionId) -> Option<Sender<'_, Bridge>> {
        Sender::new(&mut self.cx, &mut self.sessions[id], &mut self.connections, &mut self.bridges)
    }

    #[inline]
    fn dispatcher(&mut self, id: GroupId) -> Dispatcher<'_, Bridge> {
        let Self { cx, groups, sessions, connections, bridges, .. } = self;
        Dispatcher { cx, group: &mut groups[id], sessions, connections, bridges }
    }

    #[inline]
    fn forwarder(&mut self, id: BridgeId) -> Forwarder<'_> {
        let Self { cx, bridges, sessions, connections, groups, retained, .. } = self;
        let (session, bridge) = (&mut sessions[bridges[id].session()], &mut bridges[id]);
        Forwarder { cx, bridge, session, connections, groups, retained }
    }

    /// The bridge whose queue this is.
    #[inline]
    fn bridge_of(&self, owner: Owner) -> Option<BridgeId> {
        self.sessions.get(owner.session()?)?.bridge()
    }

    fn exists(&self, owner: Owner) -> bool {
        match owner {
            Owner::Session(id) => self.sessions.contains(id),
            Owner::Group(id) => self.groups.contains(id),
            _ => self.bridge_of(owner).is_some_and(|id| self.bridges[id].queue(owner).is_some()),
        }
    }

    /// An owner's queue. A session that has none yet is given one.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn queue(&mut self, owner: Owner) -> (&mut Queue, &mut Context) {
        let queue = match owner {
            Owner::Session(id) => self.sessions[id].make_state(&mut self.cx).queue_mut(),
            Owner::Group(id) => self.groups[id].queue_mut(),
            Owner::Parked(id, _) | Owner::Lane(id, _) => {
                let bridge = self.sessions[id].bridge().expect("only a bridge has such a queue");
                self.bridges[bridge].queue_mut(&mut self.sessions[id], owner)
            }
        };
        (queue, &mut self.cx)
    }
}
