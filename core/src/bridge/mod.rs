//! Bridges. A bridge is a session whose connection is dialled, and its rules are that session's subscriptions.
//!
//! | Subject | What the [`Forwarder`] does | The state that it uses |
//! |---|---|---|
//! | Settings | [`settings`], [`rules`] | |
//! | Dialling | [`dial`], [`handshake`] | [`negotiation`], [`subscriptions`] |
//! | An open link | [`link`], [`reporting`] | [`liveness`], [`silence`] |
//! | Its queues | [`backlog`] | [`lanes`] |
//! | An operator's commands | [`admin`] | |
//! | Messages that fail | [`refusals`], [`retry`] | [`parking`], [`schedule`], [`throttle`], [`hang_ups`] |
//! | What a new link makes up for | [`exactly_once`], [`retained`], [`retained_set`] | [`retained_states`] |

mod admin;
mod backlog;
mod backoff;
mod dial;
mod exactly_once;
mod handshake;
mod hang_ups;
mod lanes;
mod link;
mod liveness;
mod negotiation;
mod parking;
mod refusals;
mod report;
mod reporting;
mod retained;
mod retained_set;
mod retained_states;
mod retry;
mod rules;
mod schedule;
mod settings;
mod silence;
mod subscriptions;
mod throttle;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use self::backoff::Backoff;
use self::dial::Dialler;
use self::exactly_once::Stranded;
use self::hang_ups::HangUps;
use self::lanes::{Lanes, OWN};
use self::liveness::Liveness;
use self::parking::{Key, Parking};
use self::report::History;
use self::reporting::Reporting;
use self::retained::CatchUp;
use self::retained_set::RetainedSet;
pub(crate) use self::retained_states::RetainedEffect;
use self::retained_states::RetainedStates;
pub(crate) use self::retry::{Next, Retry};
use self::settings::LocalLogin;
use self::silence::SilenceWatch;
use self::subscriptions::Subscriptions;
use self::throttle::{Scope, Throttle};
use crate::budget::Audit;
use crate::codec::QoS;
use crate::connection::{Connections, WIDEST_WINDOW};
use crate::context::{Alarm, Context, Timer};
use crate::group::Groups;
use crate::ids::{BridgeId, Owner, SessionId};
use crate::journal::Commit;
use crate::log::Escaped;
use crate::queue::Queue;
use crate::retained::Retained;
use crate::session::{InFlight, SendPolicy, Session};
use crate::store::{OwedRetained, Record};
use crate::topic::{self, Filter};
use crate::{ConnectionId, Instant, config};

/// Nothing new is sent while this many failed messages keep their packet identifiers for a retry.
const MOST_HELD: usize = 4096;

pub(crate) struct Bridge {
    id: BridgeId,
    session: SessionId,
    alarm: Alarm,
    history: History,

    config: config::Bridge,
    /// Settings from a reload, for when the link is next down.
    next_config: Option<Box<config::Bridge>>,
    login: LocalLogin,

    state_topic: String,
    /// Whether the state that was last published on this broker says that the link is up.
    published_state: Option<bool>,
    /// When to send the remote broker the state again.
    resend_state_at: Instant,

    dialler: Dialler,
    /// Whether the link is to a Hikyaku.
    is_to_hub: bool,
    /// `Some` if the latest link's hub takes reports.
    reporting: Option<Reporting>,
    liveness: Liveness,
    silence: SilenceWatch,
    subscriptions: Subscriptions,
    /// When a message last crossed, in either direction.
    active_at: Instant,

    /// Names the remote broker that the bridge's QoS 2 and retained state belong to.
    remote_broker: String,
    stranded: Vec<Stranded>,
    /// The incoming QoS 2 identifiers that the store had at the start, until a PUBLISH comes with each.
    recovered_ids: Vec<u16>,
    retained: RetainedStates,
    retained_set: RetainedSet,
    catch_up: Option<CatchUp>,

    lanes: Lanes,
    hang_ups: HangUps,
    throttle: Throttle,
    parking: Parking,
    last_was_parked: bool,
    /// The bridge is *stalled* until this time: a message has failed and no more topics can be parked, so all wait.
    stalled_until: Option<Instant>,
    stall_backoff: Backoff,
    /// The lane and size of a message that has found the backlog full, and for which parked messages may have to make room.
    room_wanted: Option<(usize, usize)>,
}

/// A bridge, with its session and all else that forwarding its messages touches.
pub(crate) struct Forwarder<'a> {
    pub cx: &'a mut Context,
    pub bridge: &'a mut Bridge,
    pub session: &'a mut Session,
    pub connections: &'a mut Connections,
    pub groups: &'a mut Groups,
    pub retained: &'a Retained,
}

impl Bridge {
    /// A bridge that is not configured yet. The store knows a bridge by its name alone.
    pub fn new(
        id: BridgeId,
        session: &Session,
        name: &str,
        remote_broker: &str,
        owes_retained: OwedRetained,
    ) -> Self {
        Self {
            id,
            session: session.id(),
            alarm: Alarm::default(),
            history: History::new(session.offline_since()),
            config: config::Bridge::new(name, ""),
            next_config: None,
            login: LocalLogin::Passed,
            state_topic: String::new(),
            published_state: None,
            resend_state_at: Instant::NEVER,
            dialler: Dialler::default(),
            is_to_hub: false,
            reporting: None,
            liveness: Liveness::default(),
            silence: SilenceWatch::default(),
            subscriptions: Subscriptions::default(),
            active_at: session.offline_since(),
            remote_broker: remote_broker.into(),
            stranded: Vec::new(),
            recovered_ids: Vec::new(),
            retained: RetainedStates::new(session.number()),
            retained_set: RetainedSet::new(owes_retained),
            catch_up: None,
            lanes: Lanes::default(),
            hang_ups: HangUps::default(),
            throttle: Throttle::default(),
            parking: Parking::default(),
            last_was_parked: false,
            stalled_until: None,
            stall_backoff: Backoff::default(),
            room_wanted: None,
        }
    }

    pub fn session(&self) -> SessionId {
        self.session
    }

    pub fn config(&self) -> &config::Bridge {
        &self.config
    }

    /// The queue of one of its parked topics or lanes.
    pub fn queue(&self, owner: Owner) -> Option<&Queue> {
        match owner {
            Owner::Parked(_, id) => self.parking.get(id).map(|topic| topic.queue()),
            Owner::Lane(_, id) => self.lanes.get(id).map(|lane| &lane.queue),
            Owner::Session(_) | Owner::Group(_) => None,
        }
    }

    /// The same, or the queue of its session.
    #[inline]
    pub fn queue_mut<'a>(&'a mut self, session: &'a mut Session, owner: Owner) -> &'a mut Queue {
        match owner {
            Owner::Parked(_, id) => self.parking.queue_mut(id),
            Owner::Lane(_, id) if lanes::HAS_LANES => self.lanes.queue_mut(id),
            _ => session.queue_mut(),
        }
    }

    /// The queues of its parked topics and lanes.
    pub fn other_queues(&self) -> impl Iterator<Item = (Owner, &Queue)> {
        let parked = self.parking.iter().map(|(id, topic)| (Owner::Parked(self.session, id), topic.queue()));
        parked.chain(self.lanes.queues().map(|lane| (lane.owner(self.session), &lane.queue)))
    }

    /// The lane of a message. One with no topic is a job from a local group.
    fn lane_of(&self, topic: Option<&[u8]>) -> usize {
        topic
            .filter(|_| self.lanes.is_active())
            .map_or(OWN, |topic| lanes::lane_of(self.config.lanes(), topic))
    }

    #[inline]
    fn set_timer(&mut self, cx: &mut Context, at: Instant) {
        cx.timers.set(&mut self.alarm, Timer::Bridge(self.id), at);
    }

    /// Makes its timer fire once the current step is over.
    fn check_soon(&mut self, cx: &mut Context) {
        self.set_timer(cx, cx.now);
    }

    #[inline]
    pub fn wrote(&mut self, link: ConnectionId, now: Instant, count: usize, waiting_since: Instant) {
        if self.dialler.link == Some(link) {
            self.liveness.wrote(now, count, waiting_since);
        }
    }

    fn record(&self, id: u64) -> Record<'_> {
        let (name, address) = (self.config.name.as_bytes(), self.remote_broker.as_bytes());
        Record::Bridge { id, name, address, owes_retained: self.retained_set.owed }
    }

    /// Takes one of its stored records. Returns `None` if it has no use for it.
    pub fn recover(&mut self, cx: &mut Context, record: Record<'_>) -> Option<()> {
        match record {
            Record::RetainedState { topic, remote, change, .. }
                if topic::is_valid_name(topic) && remote | change != 0 =>
            {
                self.retained.recover(cx, topic, remote, change)
            }
            Record::RemoteFilter { filter, .. } => {
                self.subscriptions.recover(Filter::parse(filter).and(str::from_utf8(filter).ok())?)
            }
            Record::OutRules { digests, .. } => self.retained_set.rules = Some(digests.into()),
            Record::Stranded { address, packet_id, arrival, .. } => {
                self.stranded.push(Stranded::new(address, packet_id, arrival))
            }
            Record::Received { packet_id, .. } => self.recovered_ids.push(packet_id),
            Record::LaneLayouts { changed_at, layouts, .. } => {
                self.lanes.recover_layouts(changed_at, layouts)
            }
            _ => return None,
        }
        Some(())
    }

    /// Takes the record of a parked topic or of a lane's queue.
    pub fn recover_queue(&mut self, cx: &mut Context, record: Record<'_>) -> Option<Owner> {
        let Record::Parked { queue, topic, copy, reason, .. } = record else {
            return self.lanes.recover_queue(cx, self.session, record);
        };
        let id = self.parking.insert(cx, Key { topic, copy }, (queue, true), reason, cx.last_arrival)?;
        Some(Owner::Parked(self.session, id))
    }

    pub fn audit(&self, audit: &mut Audit) {
        self.lanes.audit(audit);
        self.parking.audit(audit);
        self.retained.audit(audit);
    }
}

fn has_id_to_spare(in_flight: &InFlight) -> bool {
    in_flight.len() < WIDEST_WINDOW.into()
}

impl SendPolicy for Bridge {
    #[inline]
    fn is_unrestricted(&self, now: Instant) -> bool {
        self.parking.is_empty() && !self.lanes.is_active() && self.throttle.scope(now) != Some(Scope::All)
    }

    #[inline]
    fn may_send_qos0(&self, now: Instant, unsent: usize) -> bool {
        self.throttle.allows(now, false)
            && self.lanes.allows(OWN, now)
            && self.lanes.has_window(unsent as u64)
    }

    #[inline]
    fn may_send_new(&self, in_flight: &InFlight, now: Instant) -> bool {
        self.may_retry(in_flight, now, false)
            && self.stalled_until.is_none()
            && !self.parking.needs_link_alone(now)
            && has_id_to_spare(in_flight)
            && in_flight.held_len() < MOST_HELD
    }

    #[inline]
    fn may_retry(&self, in_flight: &InFlight, now: Instant, is_parked: bool) -> bool {
        self.hang_ups.allows(in_flight.sent().len())
            && self.throttle.allows(now, is_parked)
            && !self.dialler.is_switching
            && self.lanes.allows(OWN, now)
            && self.lanes.has_window(in_flight.sent_bytes())
    }

    #[inline]
    fn has_parked_job(&self, topic: &[u8]) -> bool {
        self.parking.find(Key { topic, copy: rules::UNRENAMED }).is_some()
    }

    /// The name is worked out as the message is sent, so a rule that is mended during an outage applies to the backlog.
    fn remote_topic<'a>(&'a self, topic: &'a [u8], copy: u32) -> [&'a [u8]; 2] {
        self.name_of_copy(topic, copy)
    }

    fn is_to_hub(&self) -> bool {
        self.is_to_hub
    }

    /// Sets the timer for when the answer is overdue, or the rate allows the next message.
    #[inline]
    fn sent(&mut self, cx: &mut Context, topic: Option<&[u8]>, size: usize, qos: QoS, is_parked: bool) {
        if self.lanes.is_active() {
            self.lanes.sent(self.config.lanes(), self.lane_of(topic), cx.now, size);
            self.set_timer(cx, self.lanes.next_send(cx.now));
        }
        (self.active_at, self.last_was_parked) = (cx.now, is_parked);
        self.throttle.count_sent(cx.now, is_parked);
        let answer_due = if qos > QoS::AtMostOnce { self.silence.due(cx.now) } else { Instant::NEVER };
        let next_send = Some(self.throttle.next_send()).filter(|at| *at > cx.now).unwrap_or(Instant::NEVER);
        self.set_timer(cx, answer_due.min(next_send));
    }
}

impl fmt::Display for Bridge {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "bridge {}", Escaped(&self.config.name))
    }
}

impl Forwarder<'_> {
    pub fn store(&mut self) -> Commit {
        self.cx.journal.put(self.bridge.record(self.session.number()))
    }
}
