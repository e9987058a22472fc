//! Works through the work list, the timers and what was deferred, for as long as the turn lasts.

use super::Broker;
use crate::acl::is_dead_letter;
use crate::connection::Pause;
use crate::context::{CHORE_STEPS, Deferred, HAS_ADMIN, Task, Timer};
use crate::ids::{HAS_GROUPS, Owner};

impl Broker {
    /// Does what the last step has left on the work list. No step calls this in its middle, so none finds the broker
    /// half changed, and the stack stays shallow.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn work(&mut self) {
        while self.cx.work.has_tasks() || (self.cx.work.has_runnable() && !self.cx.turn.is_over()) {
            self.work_once();
        }
    }

    #[inline(never)]
    fn work_once(&mut self) {
        match self.cx.work.next_task() {
            Some(Task::Close(id, violation)) => return self.close_connection(id, violation.into()),
            Some(Task::Publish(message)) => {
                if !HAS_GROUPS && is_dead_letter(message.topic()) {
                    self.open_dead_letter_session();
                }
                self.publish_shared(message, None);
                return self.cx.end_turn_if_batch_is_large();
            }
            None => self.cx.turn.spend(1),
        }
        match self.cx.work.next_runnable() {
            Some(owner) if let Some(id) = owner.session().filter(|id| self.sessions.contains(*id)) => {
                self.serve_session(id)
            }
            Some(Owner::Group(id)) if self.groups.contains(id) => {
                self.dispatcher(id).serve();
                self.groups.remove_if_done(&mut self.cx, id);
            }
            _ => {}
        }
    }

    /// Does what is due and what was deferred, one piece of each kind at a time, until the turn is over.
    #[inline]
    pub(super) fn take_turn(&mut self) {
        while !self.cx.turn.is_over() {
            self.work();
            self.sessions.enforce_share(&mut self.cx);
            self.serve_waiting();
            let (timer, deferred, has_will) =
                (self.cx.timers.pop_due(self.cx.now), self.cx.turn.next_deferred(), self.may_publish_will());
            if timer.is_none() && deferred.is_none() && !has_will {
                return;
            }
            if let Some(timer) = timer {
                self.cx.turn.spend(CHORE_STEPS);
                self.fire(timer);
                self.work();
            }
            deferred.into_iter().for_each(|deferred| self.do_deferred(deferred));
            if has_will {
                self.publish_due_will();
            }
            self.work();
            self.connections.wait_list_mut().try_again();
        }
    }

    /// Whether something could be done at once, if the turn were not over.
    #[inline]
    pub(super) fn has_deferred_work(&self) -> bool {
        self.cx.turn.has_deferred()
            || self.cx.work.has_runnable()
            || self.connections.wait_list().is_due()
            || self.may_publish_will()
    }

    /// Publishes all wills that are due and empties the work list, however many turns that takes.
    pub(super) fn finish_work(&mut self) {
        while self.sessions.has_due_wills() || self.cx.work.has_runnable() || self.cx.work.has_tasks() {
            self.cx.turn.begin();
            self.publish_due_will();
            self.work();
        }
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            Timer::Connection(id) => self.connection_timer(id),
            Timer::Session(id) => self.check_offline_session(id),
            Timer::Bridge(id) => self.bridge_timer(id),
            Timer::Group(id) => self.dispatcher(id).timer_fired(),
            Timer::RetainedSweep => self.retained.sweep(&mut self.cx),
            Timer::Sys if cfg!(feature = "sys") => self.sys_timer(),
            Timer::Report if HAS_ADMIN => self.report_timer(),
            Timer::Sys | Timer::Report => {}
            Timer::Stopping => self.stopping_timer(),
            Timer::Waiting => self.waiting_timer(),
            Timer::Postponed => self.cx.work.wake_postponed(&mut self.cx.timers),
        }
    }

    fn do_deferred(&mut self, deferred: Deferred) {
        self.cx.turn.spend(1);
        match deferred {
            Deferred::Replay(id) => {
                self.sessions.get_mut(id).into_iter().for_each(|it| it.resume_replays(&mut self.cx))
            }
            // It is deferred again when the store has caught up.
            Deferred::Read(id)
                if self.connections.get(id).is_some_and(|it| it.is_paused_for(Pause::Store)) => {}
            Deferred::Read(id) => _ = self.read_deferred(id),
        }
    }

    /// The most steps of work that one turn of the loop has had. For tests: a step has no fixed size.
    #[doc(hidden)]
    pub fn busiest_turn(&self) -> usize {
        self.cx.turn.most_steps()
    }
}
