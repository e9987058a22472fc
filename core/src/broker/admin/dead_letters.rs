//! Takes dead letters out of their queue, to delete them or to give them back to whoever gave them up.
//!
//! A letter leaves its queue in the same batch in which its message joins the other, so a crash loses neither.

use alloc::string::String;
use alloc::vec::Vec;

use super::{AfterLoad, Outcome};
use crate::admin::{Cursor, Progress, Reply};
use crate::ids::Owner;
use crate::log::Escaped;
use crate::queue::{Entry, Settlement, TailVersion, has_memory_to_queue};
use crate::status::Loss;
use crate::store::{Item, Loaded};
use crate::{Broker, DeadLetter, Message};

/// The most letters that one page takes from memory, where taking one from the middle moves its neighbours.
const MOST_FROM_MEMORY: usize = 512;

/// Which dead letters a command is about, and what it does with them.
pub(super) struct Selection {
    source: Option<String>,
    from: Cursor,
    is_replay: bool,
}

impl Selection {
    pub fn to_replay(source: Option<String>, from: Cursor) -> Self {
        Self { source, from, is_replay: true }
    }

    pub fn to_purge(source: Option<String>, from: Cursor) -> Self {
        Self { source, from, is_replay: false }
    }
}

/// A dead letter that has not been taken out of its queue yet.
enum Candidate {
    InHead(u64),
    InTail(Item),
}

impl Candidate {
    fn position(&self) -> u64 {
        match self {
            Self::InHead(position) | Self::InTail(Item { position, .. }) => *position,
        }
    }
}

enum Verdict {
    Take,
    Leave,
    NoRoom(Owner),
}

impl Broker {
    /// Handles the next page: what is in memory, or else what a load brings.
    pub(super) fn select(&mut self, id: u64, mut selection: Selection) -> Outcome {
        let group = self.groups.dead_letters();
        if let Some(name) = selection.source.as_mut().filter(|name| !self.groups.has_share_name(name))
            && self.bridges.iter().any(|(_, bridge)| bridge.config().name == *name)
        {
            *name = DeadLetter::source_of_bridge(name);
        }
        // After this every letter that is not with a reader is in the head or the tail.
        self.dispatcher(group).reconsider();
        let (page_size, queue) = (self.page_size(), self.groups[group].queue_mut());
        if selection.from.queue == 0 {
            selection.from = Cursor { queue: queue.id(), position: 0, end: queue.end() };
        }
        let (Cursor { position, end, .. }, tail) = (selection.from, queue.tail());
        // Letters in memory whose positions are among the tail's are taken with the page that is loaded, in their order.
        let head_end = if tail.is_empty() || tail.end <= position { end } else { end.min(tail.start) };
        let (mut page, mut bytes, mut until) = (Vec::new(), 0, head_end);
        for entry in queue.head_within(position..head_end) {
            if bytes > page_size || page.len() == MOST_FROM_MEMORY {
                until = entry.position();
                break;
            }
            bytes += entry.message.len();
            page.push(Candidate::InHead(entry.position()));
        }
        if !page.is_empty() || head_end == end {
            return Ok(Some(self.take_selected(selection, page, until)));
        }
        let (number, version) = (queue.id(), queue.cancel_load());
        selection.from.position = position.max(tail.start);
        self.load_page(
            id,
            number,
            selection.from.position..end.min(tail.end),
            AfterLoad::Select(selection, version),
        );
        Ok(None)
    }

    pub(super) fn select_loaded(
        &mut self,
        selection: Selection,
        version: TailVersion,
        loaded: Loaded,
    ) -> Reply {
        let (group, start) = (self.groups.dead_letters(), selection.from.position);
        let queue = self.groups[group].queue();
        if queue.tail_version() != version {
            // Some of these letters may have been read meanwhile. The next page asks again.
            return self.take_selected(selection, Vec::new(), start);
        }
        let in_head = queue.head_within(start..loaded.next).map(|it| Candidate::InHead(it.position()));
        let in_tail =
            loaded.items.into_iter().filter(|item| !queue.is_in_memory(item)).map(Candidate::InTail);
        let mut page: Vec<_> = in_head.chain(in_tail).collect();
        page.sort_unstable_by_key(Candidate::position);
        self.take_selected(selection, page, loaded.next)
    }

    /// `page` has the letters from the cursor up to `until`.
    fn take_selected(&mut self, selection: Selection, page: Vec<Candidate>, mut until: u64) -> Reply {
        let (group, mut progress) = (self.groups.dead_letters(), Progress::default());
        self.cx.turn.spend(page.len());
        for candidate in page {
            let in_head = self.groups[group].queue().get(candidate.position()).map(|it| it.message.clone());
            let verdict = match (&candidate, &in_head) {
                (Candidate::InTail(item), _) => self.handle_letter(&selection, &item.message, &mut progress),
                (_, Some(message)) => self.handle_letter(&selection, message.bytes(), &mut progress),
                (_, None) => Verdict::Leave,
            };
            in_head.into_iter().for_each(|message| self.cx.budget.discard(message));
            let queue = self.groups[group].queue_mut();
            let entry: Option<Entry> = match (verdict, candidate) {
                (Verdict::Leave, _) => None,
                (Verdict::Take, Candidate::InHead(position)) => queue.take(&mut self.cx.budget, position),
                (Verdict::Take, Candidate::InTail(item)) => queue.take_from_tail(&mut self.cx, item),
                (Verdict::NoRoom(owner), candidate) => {
                    (progress.full, until) = (Some(self.name_of(owner)), candidate.position());
                    break;
                }
            };
            if let Some(entry) = entry {
                let settlement =
                    if selection.is_replay { Settlement::Delivered } else { Settlement::Lost(Loss::Purged) };
                self.groups[group].settle(&mut self.cx, entry, settlement);
                progress.done += 1;
            }
        }
        if progress.done > 0 {
            let verb = if selection.is_replay { "replayed" } else { "purged" };
            let source = Escaped(selection.source.as_deref().unwrap_or("any source"));
            log!(self.cx, Notice, "An operator has {verb} {} dead letters of {source}.", progress.done);
        }
        self.cx.work.wake(Owner::Group(group));
        progress.is_source_unknown = selection.source.as_deref().is_some_and(|source| {
            let mut bridges =
                self.bridges.iter().map(|(_, it)| DeadLetter::source_of_bridge(&it.config().name));
            !self.groups.has_share_name(source) && !bridges.any(|it| it == source)
        });
        progress.total = self.groups[group].queue().total().len;
        progress.next = Some(Cursor { position: until, ..selection.from }).filter(|it| it.position < it.end);
        Reply::DeadLetters(progress)
    }

    /// Decides whether a letter leaves its queue, and if it is to be replayed gives its message back.
    fn handle_letter(&mut self, selection: &Selection, bytes: &[u8], progress: &mut Progress) -> Verdict {
        let Ok(message) = Message::decode(bytes) else { return Verdict::Leave };
        let letter = DeadLetter::read(&message).unwrap_or_default();
        if selection.source.as_deref().is_some_and(|name| letter.source != name) {
            return Verdict::Leave;
        } else if !selection.is_replay {
            self.cx.incidents.forget_dead_letters(letter.source);
            return Verdict::Take;
        }
        let (topic, properties, qos) = (letter.topic.as_bytes(), letter.properties, letter.options.qos);
        let message = Message { topic, properties, qos, ..message };
        let Some(owner) = self.source_of(&letter) else {
            match progress.left.iter_mut().find(|(source, _)| source == letter.source) {
                Some((_, count)) => *count += 1,
                None => progress.left.push((letter.source.into(), 1)),
            }
            return Verdict::Leave;
        };
        let size = message.encoded_len();
        if !self.has_room_in(owner, size) || !has_memory_to_queue(&self.cx, size) {
            self.bridge_of(owner).into_iter().for_each(|bridge| self.forwarder(bridge).found_full(owner, 0));
            return Verdict::NoRoom(owner);
        }
        if let Owner::Group(id) = owner {
            // The letter was durable, and a crash must not lose it now.
            self.dispatcher(id).make_durable();
        }
        self.cx.incidents.forget_dead_letters(letter.source);
        let arrival = self.cx.next_arrival();
        self.route_to(owner, letter.options, &Message { arrival, ..message });
        Verdict::Take
    }

    /// The queue of the group or bridge that gave a letter up, if that would take its message now.
    fn source_of(&self, letter: &DeadLetter<'_>) -> Option<Owner> {
        let group = self.groups.source_of(&self.cx, letter).map(Owner::Group);
        group.or_else(|| {
            let mut owners = self.bridges.iter().filter_map(|(_, it)| it.queue_for_replay(letter));
            let owner =
                owners.next().filter(|owner| owners.next().is_none() && !self.queues_nothing_now(*owner))?;
            let identity = self.sessions[owner.session()?].identity();
            identity.may_read(&self.cx.config, letter.topic.as_bytes()).then_some(owner)
        })
    }
}
