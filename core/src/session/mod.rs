//! Sessions (MQTT 5 section 4.1): what the broker remembers of a client or a bridge, also between connections.

mod backlog;
mod eviction;
mod identity;
mod in_flight;
mod incoming;
mod membership;
mod outgoing;
mod replay;
mod sender;
mod table;
mod will;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::fmt;
use core::mem::replace;

pub(crate) use self::identity::Identity;
pub(crate) use self::in_flight::{Delivery, DeliveryState, InFlight};
pub(crate) use self::outgoing::Acknowledged;
pub(crate) use self::replay::{Replay, Scan};
pub(crate) use self::sender::{SendError, SendPolicy, Sender, Sent, Via};
pub(crate) use self::table::Sessions;
pub(crate) use self::will::{DueWill, Will};
use crate::accounts::Account;
use crate::budget::{Audit, footprint};
use crate::codec::{Connect, QoS, Result, Version, Violation, extension, property};
use crate::collections::FewKeys;
use crate::connection::PacketIds;
use crate::context::{Alarm, Context};
use crate::ids::{BridgeId, FilterId, GroupId, Owner, SessionId};
use crate::journal::Commit;
use crate::log::Escaped;
use crate::queue::Queue;
use crate::store::Record;
use crate::subscriptions::{Subscription, Subscriptions};
use crate::warning::LimitWarning;
use crate::{ConnectionId, Instant};

const NEVER_EXPIRES: u32 = u32::MAX;

/// Who is at the other end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Mqtt3Client,
    Mqtt5Client,
    /// Another Hikyaku's bridge. It relies on getting every retained message, so if it has missed one it is sent
    /// them all when it next connects.
    Edge {
        missed_retained: bool,
    },
    /// The remote broker of one of this broker's bridges.
    Bridge(BridgeId),
}

impl Kind {
    fn of(connect: &Connect<'_>) -> Self {
        match connect.version {
            Version::V5 if extension::has(connect.properties, extension::EDGE) => {
                Self::Edge { missed_retained: false }
            }
            Version::V5 => Self::Mqtt5Client,
            _ => Self::Mqtt3Client,
        }
    }
}

/// The seconds for which a CONNECT asks its session to outlive the connection.
fn expiry_of(connect: &Connect<'_>) -> u32 {
    match connect.version {
        Version::V5 => connect.properties.number(property::SESSION_EXPIRY).unwrap_or(0),
        _ if connect.clean => 0,
        _ => NEVER_EXPIRES,
    }
}

pub(crate) struct Session {
    id: SessionId,
    /// Names it and its queue in the store.
    number: u64,
    kind: Kind,
    identity: Identity,
    connection: Option<ConnectionId>,
    /// Whether the store has it.
    is_durable: bool,
    /// The Session Expiry Interval, in seconds.
    expiry: u32,
    offline_since: Instant,
    alarm: Alarm,
    /// The last change to it that a reply may depend on.
    commit: Commit,
    will: Option<Box<Will>>,
    /// Those of its subscriptions that are not shared.
    filters: FewKeys<FilterId>,
    state: Option<Box<State>>,
}

/// The part of a session that a client which uses only QoS 0 may never need.
struct State {
    queue: Queue,
    in_flight: InFlight,
    /// Incoming QoS 2 messages that await their PUBREL.
    received: PacketIds,
    replays: VecDeque<Replay>,
    /// How many retained messages it has tried against its filters since other sessions last had a turn.
    replay_steps: usize,
    groups: FewKeys<GroupId>,
    /// The groups that have found it full, in the order in which they may send to it again.
    stalled: VecDeque<GroupId>,
    /// Alternates, so that its groups and its own queue share its window.
    groups_go_first: bool,
    retried_at: Instant,
    qos0_warning: LimitWarning,
}

impl Session {
    /// The memory that [`make_state`](Self::make_state) takes.
    pub const STATE_COST: usize = size_of::<State>();

    /// The memory of a session without that, with its share of the tables.
    fn cost_of(identity: &Identity) -> usize {
        size_of::<Self>() * 5 / 4 + 12 * size_of::<usize>() + identity.text_len()
    }

    pub fn id(&self) -> SessionId {
        self.id
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn connection(&self) -> Option<ConnectionId> {
        self.connection
    }

    pub fn is_durable(&self) -> bool {
        self.is_durable
    }

    pub fn offline_since(&self) -> Instant {
        self.offline_since
    }

    /// What a reply that confirms anything about the session must wait for.
    pub fn commit(&self) -> Commit {
        self.commit
    }

    pub fn depend_on(&mut self, commit: Commit) {
        self.commit = self.commit.max(commit);
    }

    #[inline]
    pub fn bridge(&self) -> Option<BridgeId> {
        if let Kind::Bridge(id) = self.kind { Some(id) } else { None }
    }

    pub fn is_edge(&self) -> bool {
        matches!(self.kind, Kind::Edge { .. })
    }

    /// Whether the other end is a broker that relies on getting every retained message.
    #[inline]
    pub fn mirrors_retained(&self) -> bool {
        matches!(self.kind, Kind::Edge { .. } | Kind::Bridge(_))
    }

    #[inline]
    pub fn is_offline_client(&self) -> bool {
        self.connection.is_none() && self.bridge().is_none()
    }

    /// Whether it is a client's that the store has. A bridge's subscriptions come from its rules, and are not stored.
    pub fn is_durable_client(&self) -> bool {
        self.is_durable && self.bridge().is_none()
    }

    pub fn has_state(&self) -> bool {
        self.state.is_some()
    }

    /// Gives it a queue and a list of messages in flight, unless it has them. A bridge, an edge, a group's member and
    /// a subscriber at QoS 1 or 2 have them from the start.
    #[inline]
    pub fn make_state(&mut self, cx: &mut Context) -> &mut Self {
        if self.state.is_none() {
            cx.budget.charge(Self::STATE_COST);
            self.state = Some(State::new(Queue::new(self.number, self.is_durable, self.account())));
        }
        self
    }

    fn account(&self) -> Account {
        match (self.kind, self.connection) {
            (Kind::Bridge(_), _) => Account::GroupsAndBridges,
            (_, Some(_)) => Account::OnlineClients,
            (_, None) => Account::OfflineClients,
        }
    }

    #[inline]
    fn state_mut(&mut self) -> &mut State {
        self.state.as_deref_mut().expect("`make_state` has been called")
    }

    #[inline]
    pub fn queue(&self) -> &Queue {
        const EMPTY: &Queue = &Queue::new(0, false, Account::OfflineClients);
        self.state.as_deref().map_or(EMPTY, |state| &state.queue)
    }

    #[inline]
    pub fn queue_mut(&mut self) -> &mut Queue {
        &mut self.state_mut().queue
    }

    #[inline]
    pub fn in_flight(&self) -> &InFlight {
        const EMPTY: &InFlight = &InFlight::new();
        self.state.as_deref().map_or(EMPTY, |state| &state.in_flight)
    }

    #[inline]
    pub fn in_flight_mut(&mut self) -> &mut InFlight {
        &mut self.state_mut().in_flight
    }

    pub fn deliveries_mut(&mut self) -> impl Iterator<Item = &mut Delivery> {
        self.state.iter_mut().flat_map(|state| state.in_flight.iter_mut())
    }

    /// How many acknowledgements the other end owes.
    #[inline]
    pub fn owed_acks(&self) -> usize {
        self.in_flight().in_window()
    }

    pub fn wake(&self, cx: &mut Context) {
        cx.work.wake(Owner::Session(self.id));
    }

    pub fn set_identity(&mut self, cx: &mut Context, identity: Identity) {
        cx.budget.charge(identity.text_len());
        cx.budget.release(replace(&mut self.identity, identity).text_len());
    }

    /// Looks its rights up in a new configuration. If the ACLs have changed, an edge may now read more retained values.
    pub fn reconfigure(&mut self, cx: &mut Context, has_new_acls: bool) {
        self.identity.refresh(&cx.config);
        if has_new_acls {
            self.note_missed_retained(cx);
        }
    }

    /// Takes the Session Expiry Interval in a DISCONNECT.
    pub fn set_expiry(&mut self, expiry: u32) -> Result {
        if self.expiry == 0 && expiry != 0 {
            return Err(Violation::protocol("a session that was to end cannot be kept")); // Section 3.14.2.2.2
        }
        self.expiry = expiry;
        Ok(())
    }

    pub fn expiry(&self) -> u32 {
        self.expiry
    }

    pub fn ends_with_connection(&self) -> bool {
        self.expiry == 0
    }

    /// Adds or replaces a subscription that is not shared.
    pub fn subscribe(
        &mut self,
        cx: &mut Context,
        all: &mut Subscriptions,
        filter: &[u8],
        subscription: Subscription,
    ) {
        if subscription.options.qos > QoS::AtMostOnce {
            // The state is allocated now, while SUBSCRIBE can be refused. Later, one message could need it for many
            // sessions.
            self.make_state(cx);
        }
        self.filters.insert(all.insert(&mut cx.budget, filter, Owner::Session(self.id), subscription));
    }

    pub fn unsubscribe(&mut self, cx: &mut Context, all: &mut Subscriptions, filter: FilterId) {
        self.filters.remove(filter);
        all.remove(&mut cx.budget, filter, Owner::Session(self.id));
    }

    pub fn filters(&self) -> impl Iterator<Item = FilterId> {
        self.filters.keys()
    }

    pub fn subscription_count(&self) -> usize {
        self.filters.len() + self.state.as_deref().map_or(0, |state| state.groups.len())
    }

    fn record(&self, is_online: bool) -> Record<'_> {
        let origin = self.identity.origin();
        Record::Session {
            id: self.number,
            client_id: origin.client_id,
            username: origin.username,
            listener: origin.listener.unwrap_or_default(),
            mqtt5: self.kind != Kind::Mqtt3Client,
            edge: self.is_edge(),
            missed_retained: self.kind == Kind::Edge { missed_retained: true },
            expiry: self.expiry,
            offline_since: (!is_online).then_some(self.offline_since),
        }
    }

    fn store(&self, cx: &mut Context, is_online: bool) -> Commit {
        if self.is_durable { cx.journal.put(self.record(is_online)) } else { Commit::NONE }
    }

    fn audit(&self, audit: &mut Audit) {
        audit.bytes += Self::cost_of(&self.identity);
        self.will.iter().for_each(|will| will.audit(audit));
        let Some(state) = self.state.as_deref() else { return };
        audit.bytes += Self::STATE_COST + state.received.footprint() + footprint(&state.stalled);
        audit.bytes += footprint(&state.replays) + state.replays.iter().map(Replay::cost).sum::<usize>();
        state.in_flight.audit(audit);
    }
}

impl State {
    #[cold]
    fn new(queue: Queue) -> Box<Self> {
        Box::new(Self {
            queue,
            in_flight: InFlight::new(),
            received: PacketIds::default(),
            replays: VecDeque::new(),
            replay_steps: 0,
            groups: FewKeys::default(),
            stalled: VecDeque::new(),
            groups_go_first: false,
            retried_at: Instant::default(),
            qos0_warning: LimitWarning::NONE,
        })
    }
}

impl fmt::Display for Session {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "client {}", Escaped(self.identity.client_id()))
    }
}
