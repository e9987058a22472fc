//! Tells each Hikyaku hub that this broker has dialled its backlog and its problems.

use alloc::boxed::Box;
use core::mem::replace;
use core::time::Duration;

use super::Broker;
use crate::Instant;
use crate::context::{Alarm, Timer};
use crate::status::{Counters, RECENT, Status};

/// How often the broker looks for something new to report.
const INTERVAL: Duration = Duration::from_secs(5);
/// A link's first report waits this long, so that it can tell of what the hub has refused.
const FIRST_DELAY: Duration = Duration::from_secs(2);
/// A report has only the worst few problems, so its snapshot lists this many undeclared groups and members.
const LISTED: usize = 8;

#[derive(Default)]
pub(super) struct Reporter {
    alarm: Alarm,
    past: Option<Box<Past>>,
}

#[derive(Default)]
struct Past {
    /// The last snapshot, from which rates are measured. It is `None` while no link takes reports.
    status: Option<Status>,
    /// The counters at two earlier times. Losses since the older one are reported. They move on only while a link
    /// is up, so that the hub hears of what was dropped during an outage.
    counters: [Counters; 2],
    move_on_at: Instant,
}

impl Broker {
    /// A bridge's link has come up.
    pub(super) fn plan_report(&mut self) {
        if self.bridges.iter().any(|(_, bridge)| bridge.sends_reports()) {
            self.cx.timers.set(&mut self.reporter.alarm, Timer::Report, self.cx.now + FIRST_DELAY);
        }
    }

    pub(super) fn report_timer(&mut self) {
        self.reporter.alarm = Alarm::default();
        let earlier = self.reporter.past.as_mut().and_then(|past| past.status.take());
        if !self.cx.is_running() || !self.bridges.iter().any(|(_, bridge)| bridge.sends_reports()) {
            return;
        }
        let mut status = self.snapshot(LISTED, LISTED);
        earlier.iter().for_each(|earlier| status.measure_since(earlier));
        let mut past = self.reporter.past.take().unwrap_or_default();
        if self.cx.now >= past.move_on_at {
            past.counters[0] = replace(&mut past.counters[1], status.counters.clone());
            past.move_on_at = self.cx.now + RECENT / 2;
        }
        let problems = status.problems(&past.counters[0], "lately");
        for (id, bridge) in self.bridges.keys().into_iter().zip(&status.bridges) {
            self.forwarder(id).offer_report(&bridge.backlog, &problems);
        }
        past.status = Some(status);
        self.reporter.past = Some(past);
        self.cx.timers.set(&mut self.reporter.alarm, Timer::Report, self.cx.now + INTERVAL);
    }
}
