//! A session's side of the groups that it has joined.

use alloc::vec::Vec;

use super::Session;
use crate::collections::FewKeys;
use crate::context::Context;
use crate::ids::GroupId;
use crate::queue::Entry;

impl Session {
    pub fn groups(&self) -> Vec<GroupId> {
        self.state.iter().flat_map(|state| state.groups.keys()).collect()
    }

    pub fn join(&mut self, cx: &mut Context, group: GroupId) {
        self.make_state(cx).state_mut().groups.insert(group);
    }

    pub fn leave(&mut self, group: GroupId) {
        let state = self.state_mut();
        state.groups.remove(group);
        // Searching the list at every departure would be slow, so it is cleaned only when it has grown long.
        if state.stalled.len() > 2 * state.groups.len() {
            let mut seen = FewKeys::default();
            state.stalled.retain(|&group| state.groups.contains(group) && seen.insert(group));
        }
    }

    /// Whether it has been sent a group's message, and has not acknowledged it.
    pub fn holds_job(&self) -> bool {
        self.in_flight().sent().iter().any(|delivery| delivery.group.is_some())
    }

    /// Its messages in flight that are a group's.
    pub fn jobs_of(&self, group: GroupId) -> impl Iterator<Item = &Entry> {
        self.in_flight().iter().filter(move |it| it.group == Some(group)).map(|it| &it.entry)
    }

    /// Whether it has been sent this many of a group's messages, and has not acknowledged them.
    pub fn holds_jobs(&self, group: GroupId, count: u16) -> bool {
        let (sent, count) = (self.in_flight().sent(), usize::from(count));
        sent.len() >= count && sent.iter().filter(|delivery| delivery.group == Some(group)).count() >= count
    }

    /// The groups that have found it full, longest waiting first. It may have left some of them since.
    pub fn stalled(&self) -> impl Iterator<Item = GroupId> {
        self.state.iter().flat_map(|state| state.stalled.iter().copied())
    }

    #[inline]
    pub fn stalled_count(&self) -> usize {
        self.state.as_deref().map_or(0, |state| state.stalled.len())
    }

    pub fn stall(&mut self, cx: &mut Context, group: GroupId) {
        cx.budget.extend(&mut self.state_mut().stalled).push_back(group);
    }

    /// Takes the first stalled group off the list. If that now gets to send, the session's own queue has the next turn.
    pub fn unstall(&mut self, is_served: bool) {
        let state = self.state_mut();
        state.stalled.pop_front();
        state.groups_go_first &= !is_served;
    }

    /// It has sent a message of its own, so its groups have the next turn.
    #[inline]
    pub fn give_groups_a_turn(&mut self) {
        self.state_mut().groups_go_first = true;
    }

    pub fn groups_go_first(&self) -> bool {
        self.state.as_deref().is_some_and(|state| state.groups_go_first)
    }
}
