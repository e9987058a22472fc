//! All sessions: how they begin, go online and offline, and end.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::mem::replace;

use foldhash::fast::FixedState;
use hashbrown::{HashMap, HashTable};

use super::eviction::OfflineQueues;
use super::{DueWill, Identity, Kind, NEVER_EXPIRES, Session, expiry_of};
use crate::budget::{Audit, Tier, footprint};
use crate::codec::{Connect, Reason, Result, Violation};
use crate::collections::{FewKeys, Slab, table};
use crate::connection::Connection;
use crate::context::{Alarm, Context, Timer};
use crate::ids::{BridgeId, GroupId, SessionId};
use crate::journal::Commit;
use crate::queue::Entry;
use crate::store::{Corrupt, Record};
use crate::{Instant, Origin, topic};

#[derive(Default)]
pub(crate) struct Sessions {
    pub(super) table: Slab<SessionId, Session>,
    by_client_id: HashTable<SessionId>,
    /// The commits that delete stored sessions, by the hash of the client identifier. A CONNACK that says that there
    /// is no session waits for this, or a crash could bring the session back.
    deletions: HashMap<u64, Commit, FixedState>,
    pub(super) offline_queues: OfflineQueues,
    /// Wills that wait for a turn or for the store. When a network fails, thousands of clients can go at once, each with
    /// a will for all the others.
    pub(super) due_wills: VecDeque<DueWill>,
}

table!(Sessions, SessionId, Session);

impl Sessions {
    pub fn get_mut(&mut self, id: SessionId) -> Option<&mut Session> {
        self.table.get_mut(id)
    }

    pub fn client_count(&self) -> usize {
        self.by_client_id.len()
    }

    pub fn find(&self, cx: &Context, client_id: &[u8]) -> Option<SessionId> {
        let is_it = |id: &SessionId| self[*id].identity.client_id() == client_id;
        self.by_client_id.find(cx.hasher.hash(0, client_id), is_it).copied()
    }

    fn add(
        &mut self,
        cx: &mut Context,
        number: u64,
        kind: Kind,
        identity: Identity,
        expiry: u32,
    ) -> SessionId {
        cx.budget.charge(Session::cost_of(&identity));
        let id = self.table.insert(|id| Session {
            id,
            number,
            kind,
            identity,
            connection: None,
            is_durable: expiry > 0 && cx.journal.has_store(),
            expiry,
            offline_since: cx.now,
            alarm: Alarm::default(),
            commit: Commit::NONE,
            will: None,
            filters: FewKeys::default(),
            state: None,
        });
        if self[id].bridge().is_none() {
            let hash = |id: &SessionId| cx.hasher.hash(0, self.table[*id].identity.client_id());
            self.by_client_id.insert_unique(hash(&id), id, hash);
            cx.counters.sessions_peak = cx.counters.sessions_peak.max(self.client_count() as u64);
        }
        id
    }

    pub fn add_for_bridge(&mut self, cx: &mut Context, bridge: BridgeId, number: u64) -> SessionId {
        let identity = Identity::new(&cx.config, Origin::default());
        let id = self.add(cx, number, Kind::Bridge(bridge), identity, NEVER_EXPIRES);
        self[id].make_state(cx).id
    }

    /// A client's session. If it has none, it gets one that never expires, before it has ever connected.
    pub fn find_or_add_offline(&mut self, cx: &mut Context, client_id: &[u8]) -> SessionId {
        self.find(cx, client_id).unwrap_or_else(|| {
            let identity = Identity::new(&cx.config, Origin { client_id, ..Origin::default() });
            let number = cx.next_number();
            let id = self.add(cx, number, Kind::Mqtt5Client, identity, NEVER_EXPIRES);
            self[id].store(cx, false);
            id
        })
    }

    /// Adds a stored session. If the store had another with its client identifier, the older is returned as well.
    pub fn recover(
        &mut self,
        cx: &mut Context,
        record: Record<'_>,
    ) -> Result<(SessionId, Option<SessionId>), Corrupt> {
        let Record::Session {
            id: number,
            client_id,
            username,
            listener,
            mqtt5,
            edge,
            missed_retained,
            expiry,
            offline_since,
        } = record
        else {
            return Err(Corrupt);
        };
        if client_id.len().max(username.map_or(0, <[u8]>::len)) > topic::MAX_LEN {
            return Err(Corrupt);
        }
        let kind = match (edge, mqtt5) {
            (true, _) => Kind::Edge { missed_retained },
            (_, true) => Kind::Mqtt5Client,
            (_, false) => Kind::Mqtt3Client,
        };
        let identity = Identity::new(&cx.config, Origin { client_id, username, listener: Some(listener) });
        let rival = self.find(cx, client_id);
        let id = self.add(cx, number, kind, identity, expiry);
        // One that was connected went offline when the broker died, which was no later than now.
        (self[id].is_durable, self[id].offline_since) = (true, offline_since.unwrap_or(cx.now).min(cx.now));
        if offline_since.is_none() {
            self[id].store(cx, false);
        }
        Ok((id, rival.map(|rival| if self[rival].number < number { rival } else { id })))
    }

    /// Checks that a client can have a session, and returns the one that it has now. `extra` is the memory that its
    /// will and its password will take.
    pub fn check_login(
        &self,
        cx: &Context,
        identity: &Identity,
        connect: &Connect<'_>,
        extra: usize,
    ) -> Result<Option<SessionId>> {
        let old = self.find(cx, identity.client_id());
        let is_resumed = old.is_some_and(|old| !connect.clean && self[old].expiry > 0);
        let cost = extra + if old.is_some() { identity.text_len() } else { Session::cost_of(identity) };
        if old.is_none() && self.client_count() >= cx.config.limits.global_max_clients {
            Err(Violation::new(Reason::SERVER_BUSY, "global_max_clients is reached"))
        } else if !cx.budget.has_room(if is_resumed { Tier::Resume } else { Tier::State }, cost) {
            Err(Violation::NO_MEMORY)
        } else if expiry_of(connect) > 0 && !is_resumed && cx.journal.is_failing() {
            Err(Violation::new(Reason::SERVER_UNAVAILABLE, "the store cannot take a new session"))
        } else {
            Ok(old)
        }
    }

    /// Starts a new session for a client. Also returns what its CONNACK must wait for.
    pub fn create(
        &mut self,
        cx: &mut Context,
        identity: Identity,
        connect: &Connect<'_>,
    ) -> (SessionId, Commit) {
        let deletion =
            self.deletions.get(&cx.hasher.hash(0, identity.client_id())).copied().unwrap_or_default();
        let number = cx.next_number();
        let id = self.add(cx, number, Kind::of(connect), identity, expiry_of(connect));
        (id, self[id].store(cx, true).max(deletion))
    }

    /// Gives a client its old session. Returns what its CONNACK must wait for.
    pub fn resume(
        &mut self,
        cx: &mut Context,
        id: SessionId,
        identity: Identity,
        connect: &Connect<'_>,
    ) -> Commit {
        let session = &mut self[id];
        session.set_identity(cx, identity);
        session.kind = match (session.kind, Kind::of(connect)) {
            (Kind::Edge { .. }, Kind::Edge { .. }) => session.kind,
            (_, Kind::Edge { .. }) => Kind::Edge { missed_retained: true },
            (_, kind) => kind,
        };
        session.expiry = expiry_of(connect);
        cx.timers.cancel(&mut session.alarm, Timer::Session(id));
        session.store(cx, true)
    }

    pub fn go_online(&mut self, cx: &mut Context, id: SessionId, connection: &mut Connection) {
        self[id].connection = Some(connection.id());
        self.note_presence(cx, id);
        connection.restart_ack_clock(cx.now);
        connection.raise_receive_maximum(self[id].unreleased_count());
        self[id].resend_pubrels(cx, connection); // [MQTT-4.4.0-1]
    }

    /// Returns the messages in flight that their groups may now give to other members.
    pub fn go_offline(&mut self, cx: &mut Context, id: SessionId, keeps_qos0: bool) -> Vec<(GroupId, Entry)> {
        (self[id].connection, self[id].offline_since) = (None, cx.now);
        let returned = self[id].stop_sending(cx, keeps_qos0);
        self.note_presence(cx, id);
        returned
    }

    /// Removes a session that is offline, and has no subscription, will or outgoing message left.
    pub fn remove(&mut self, cx: &mut Context, id: SessionId) {
        self.note_presence(cx, id);
        let Some(mut session) = self.table.remove(id) else { return };
        session.forget_released(cx);
        session.forget_received(cx);
        let hash = cx.hasher.hash(0, session.identity.client_id());
        if let Ok(entry) = self.by_client_id.find_entry(hash, |other| *other == id) {
            entry.remove();
        }
        cx.timers.cancel(&mut session.alarm, Timer::Session(id));
        let state_cost = if session.has_state() { Session::STATE_COST } else { 0 };
        cx.budget.release(Session::cost_of(&session.identity) + state_cost);
        if session.is_durable {
            self.deletions.insert(hash, cx.journal.delete(session.record(false)));
        }
    }

    /// The store has made more batches durable.
    pub fn committed(&mut self, cx: &Context) {
        self.deletions.retain(|_, commit| *commit > cx.journal.durable());
        self.deletions.shrink_to_fit();
    }

    pub fn audit(&self, audit: &mut Audit) {
        self.iter().for_each(|(_, session)| session.audit(audit));
        self.due_wills.iter().for_each(|due| due.will.audit(audit));
        audit.bytes += footprint(&self.due_wills);
    }
}

impl Session {
    /// Stores the time at which its client left.
    pub fn store_departure(&self, cx: &mut Context) {
        self.store(cx, false);
    }

    /// For an offline client: whether its session has expired, and whether its will is due. The timer is set for
    /// whichever comes next.
    pub fn check_deadlines(&mut self, cx: &mut Context) -> (bool, bool) {
        let expires = match (self.expiry, cx.config.persistent_client_expiration) {
            (NEVER_EXPIRES, Some(span)) if self.kind == Kind::Mqtt3Client => self.offline_since + span,
            (NEVER_EXPIRES, _) => Instant::NEVER,
            (seconds, _) => self.offline_since.plus_secs(seconds),
        };
        let will_at =
            self.will.as_ref().map_or(Instant::NEVER, |will| self.offline_since.plus_secs(will.delay()));
        let next = if cx.now < will_at { expires.min(will_at) } else { expires };
        cx.timers.cancel(&mut self.alarm, Timer::Session(self.id));
        cx.timers.set(&mut self.alarm, Timer::Session(self.id), next);
        (cx.now >= expires, cx.now >= will_at)
    }

    /// An edge that has missed a retained message is sent them all again when it next connects.
    pub fn note_missed_retained(&mut self, cx: &mut Context) {
        if self.kind == (Kind::Edge { missed_retained: false }) {
            self.kind = Kind::Edge { missed_retained: true };
            self.store(cx, self.connection.is_some());
        }
    }

    /// Prepares an edge's session for a new connection. Returns whether it is to be sent the retained messages again.
    pub fn resume_edge(&mut self, cx: &mut Context) -> bool {
        // An edge that crashes just as it learns of a new session still holds QoS 2 identifiers of the old one, and
        // would take a message with one of those for a repeat. So each connection begins at another identifier.
        let start = cx.hasher.scatter(0, &cx.now.as_millis().to_le_bytes()) as u16;
        self.make_state(cx).in_flight_mut().resume_after(start);
        let has_missed = replace(&mut self.kind, Kind::Edge { missed_retained: false }) != self.kind;
        if has_missed {
            self.store(cx, true);
        }
        has_missed
    }
}
