//! Reads and purges a queue that an operator has named.

use alloc::vec::Vec;

use super::{AfterLoad, Outcome};
use crate::admin::{Cursor, Error, Reply};
use crate::ids::Owner;
use crate::queue::{Entry, Queue, Settlement};
use crate::session::Delivery;
use crate::status::Loss;
use crate::store::Item;
use crate::topic::Filter;
use crate::{Broker, Message};

/// A page reaches over at most this many positions, which bounds what is sorted for it.
const POSITIONS_IN_A_PAGE: u64 = 8192;

impl Broker {
    fn find_queue(&self, name: &str) -> Result<Owner, Error> {
        if let Some(number) = name.strip_prefix("queue:").and_then(|number| number.parse().ok()) {
            let sessions = self.sessions.iter().map(|(id, it)| (Owner::Session(id), it.number()));
            let groups = self.groups.iter().map(|(id, it)| (Owner::Group(id), it.queue().id()));
            let others = self.bridges.iter().flat_map(|(_, bridge)| bridge.other_queues());
            let mut all = sessions.chain(groups).chain(others.map(|(owner, queue)| (owner, queue.id())));
            return all.find(|(_, its)| *its == number).map(|(owner, _)| owner).ok_or(Error::NoSuchQueue);
        }
        let group = Filter::parse(name.as_bytes()).and_then(|filter| self.groups.find(&self.cx, filter));
        let bridges =
            self.bridges.iter().filter(|(_, it)| it.config().name == name).map(|(_, it)| it.session());
        let sessions = bridges.chain(self.sessions.find(&self.cx, name.as_bytes()));
        let mut named = sessions.map(Owner::Session).chain(group.map(Owner::Group));
        let first = named.next().ok_or(Error::NoSuchQueue)?;
        named.next().map_or(Ok(first), |_| Err(Error::AmbiguousQueue))
    }

    /// An owner's queue and, for a bridge, those of its parked topics and lanes. Each has a rank: its number, with
    /// the top bit set unless it is a parked topic's. Those come first, as a topic's parked messages are its oldest.
    fn parts_of(&self, named: Owner) -> Vec<(u64, Owner, &Queue)> {
        let bridge = self.bridge_of(named).map(|id| &self.bridges[id]);
        let own = match named {
            Owner::Group(id) => self.groups.get(id).map(|group| group.queue()),
            Owner::Session(id) => self.sessions.get(id).map(|session| session.queue()),
            Owner::Parked(..) | Owner::Lane(..) => bridge.and_then(|bridge| bridge.queue(named)),
        };
        let others = bridge.filter(|_| matches!(named, Owner::Session(_))).map(|it| it.other_queues());
        let all = own.map(|queue| (named, queue)).into_iter().chain(others.into_iter().flatten());
        let rank = |owner, queue: &Queue| queue.id() | u64::from(!matches!(owner, Owner::Parked(..))) << 63;
        let mut parts: Vec<_> = all.map(|(owner, queue)| (rank(owner, queue), owner, queue)).collect();
        parts.sort_unstable_by_key(|(rank, ..)| *rank);
        parts
    }

    /// A queue's entries that are in memory, wherever they are.
    fn entries_in_memory<'a>(&'a self, owner: Owner, queue: &'a Queue) -> impl Iterator<Item = &'a Entry> {
        let group = if let Owner::Group(id) = owner { Some(&self.groups[id]) } else { None };
        let jobs = group
            .into_iter()
            .flat_map(|it| it.jobs_in_flight(&self.sessions).map(|(_, job)| job).chain(it.set_aside()));
        let in_flight = owner.session().into_iter().flat_map(move |id| {
            self.sessions[id].in_flight().iter().filter(move |it| it.owner(id) == owner).map(|it| &it.entry)
        });
        in_flight.chain(jobs).chain(queue.head())
    }

    pub(super) fn read_queue(&mut self, id: u64, name: &str, from: Cursor) -> Outcome {
        let named = self.find_queue(name)?;
        let parts = self.parts_of(named);
        let Some(&(rank, _, queue)) = parts.iter().find(|(rank, ..)| *rank >= from.queue) else {
            return Ok(Some(self.read_page(named, from, Vec::new(), 0)));
        };
        // A QoS 0 entry has the position of the next that can be stored, so the end is one further.
        let start = Cursor { queue: rank, position: 0, end: queue.end() + 1 };
        let from = if rank == from.queue && from.end > 0 { from } else { start };
        if !queue.is_in_store() {
            return Ok(Some(self.read_page(named, from, Vec::new(), from.end)));
        }
        self.load_page(id, queue.id(), from.position..from.end, AfterLoad::Read(named, from));
        Ok(None)
    }

    /// Merges the stored items from the cursor up to `until` with the entries that are in memory.
    pub(super) fn read_page(&mut self, named: Owner, from: Cursor, items: Vec<Item>, until: u64) -> Reply {
        let (parts, mut page, mut until) = (self.parts_of(named), Vec::new(), until);
        let mut messages = Vec::new();
        if let Some(&(_, owner, queue)) = parts.iter().find(|(rank, ..)| *rank == from.queue) {
            // What was in flight at a restart has no position, and is older than the rest.
            let position = |it: &Entry| if it.is_in_order() || it.is_qos0() { it.position() } else { 0 };
            let in_memory =
                || self.entries_in_memory(owner, queue).map(|it| (position(it), it.message.bytes()));
            let all = || in_memory().chain(items.iter().map(|item| (item.position, &item.message[..])));
            let first = all().map(|(position, _)| position).filter(|it| *it >= from.position).min();
            until = first.map_or(until, |first| until.min(first + POSITIONS_IN_A_PAGE));
            let within = all().filter(|(position, _)| (from.position..until).contains(position));
            page.extend(
                within.filter_map(|(at, bytes)| Some((at, Message::decode(bytes).ok()?.arrival, bytes))),
            );
            page.sort_unstable();
            page.dedup();
        } else {
            until = from.end;
        }
        let mut bytes = 0;
        for same_position in page.chunk_by(|one, other| one.0 == other.0) {
            if bytes > self.page_size() {
                until = same_position[0].0;
                break;
            }
            bytes += same_position.iter().map(|(.., message)| message.len()).sum::<usize>();
            messages.extend(same_position.iter().map(|(.., message)| message.to_vec()));
        }
        let next_part = parts.iter().map(|(rank, ..)| *rank).find(|rank| *rank > from.queue);
        let next = match until < from.end {
            true => Some(Cursor { position: until, ..from }),
            false => next_part.map(|queue| Cursor { queue, ..Cursor::default() }),
        };
        let total = parts.iter().map(|(.., queue)| queue.total().len).sum();
        self.cx.turn.spend(messages.len());
        Reply::Messages { messages, total, now: self.cx.now, next }
    }

    pub(super) fn purge(&mut self, name: &str) -> Result<Reply, Error> {
        let named = self.find_queue(name)?;
        let (name, count) =
            (self.name_of(named), |it: &Self| it.parts_of(named).iter().map(|it| it.2.total().len).sum());
        let before: u64 = count(self);
        let owners: Vec<_> = self.parts_of(named).iter().map(|(_, owner, _)| *owner).collect();

        owners.into_iter().for_each(|owner| self.purge_part(owner));
        let kept = count(self);
        let deleted = before - kept;
        log!(self.cx, Notice, "An operator has purged {deleted} messages of {name}.");
        Ok(Reply::Purged { deleted, kept })
    }

    fn purge_part(&mut self, owner: Owner) {
        if let Owner::Group(id) = owner {
            self.dispatcher(id).reconsider();
        }
        let parts = self.parts_of(owner);
        let Some(&(.., queue)) = parts.iter().find(|(_, its, queue)| *its == owner && queue.total().len > 0)
        else {
            return;
        };
        let in_memory = self.entries_in_memory(owner, queue).filter(|it| it.is_stored()).map(Entry::position);
        let kept = in_memory.collect();
        let (queue, cx) = self.queue(owner);
        let unread = queue.drop_stored(cx, kept);
        let mut entries: Vec<_> = core::iter::from_fn(|| queue.pop(&mut cx.budget)).collect();
        if let Some(id) = owner.session() {
            // A receiver that holds a QoS 2 identifier would take the next use of it for a repeat.
            let can_go = |it: &Delivery| it.owner(id) == owner && !it.needs_pubrel() && !it.is_overdue;
            let session = &mut self.sessions[id];
            for delivery in session.in_flight_mut().take_unsent_if(&mut self.cx.budget, can_go) {
                entries.push(session.complete(&mut self.cx, &mut self.connections, delivery).1);
            }
            match session.bridge() {
                _ if unread == 0 => {}
                Some(bridge) => self.forwarder(bridge).purged_unread(),
                None => session.note_missed_retained(&mut self.cx),
            }
        }
        self.cx.turn.spend(entries.len());
        entries.into_iter().for_each(|entry| self.settle(owner, entry, Settlement::Lost(Loss::Purged)));
        match (owner, self.bridge_of(owner)) {
            (Owner::Parked(_, id), Some(bridge)) => _ = self.forwarder(bridge).unpark_if_empty(id),
            (Owner::Session(id), None) => self.sessions.note_presence(&mut self.cx, id),
            _ => {}
        }
        self.cx.work.wake(owner);
    }
}
