//! A machine with a disk and a wall clock, on which a broker lives, dies and starts again.

use std::time::{Duration, SystemTime};

use hikyaku_core::status::{Counters, Loss, Refusal, Status};
use hikyaku_core::{Broker, Input, Instant};

use crate::checker::{Checker, Ending, Excuses};
use crate::disk::{Fault, SimDisk};
use crate::env::{Env, Phase};
use crate::gateway::Gateway;
use crate::marks::{Mark, Marks};
use crate::network::Address;
use crate::operator::Operator;
use crate::plan::Site;
use crate::process::{Host, Process};
use crate::storage::Storage;

/// The wall clock at the start of a run, in Unix milliseconds.
const TODAY: u64 = 1_800_000_000_000;
const HOUR: u64 = 3_600_000;
const ROOMY: u64 = 1 << 40;

pub struct Node {
    pub number: usize,
    pub site: Site,
    pub checker: Checker,
    gateway: Option<Gateway>,
    disk: SimDisk,
    process: Option<Process>,
    operator: Operator,
    down_until: u64,
    /// What the wall clock would have said at the start of the run.
    wall_origin: u64,
    /// The counters of the broker's earlier lives.
    past: Vec<Counters>,
    has_disk_faults: bool,
    is_cut_off: bool,
}

impl Node {
    pub fn new(number: usize, site: Site, env: &mut Env) -> Self {
        Self {
            number,
            checker: Checker::new(&site),
            gateway: site.parent.map(|parent| Gateway::new(number, parent)),
            site,
            disk: SimDisk::new(env.dice.seed()),
            process: None,
            operator: Operator::default(),
            down_until: 0,
            wall_origin: TODAY,
            past: Vec::new(),
            has_disk_faults: false,
            is_cut_off: false,
        }
    }

    fn note(&self, what: &str, env: &mut Env) {
        env.note(format_args!("site{} *** {what}", self.number));
    }

    pub fn step(&mut self, env: &mut Env) {
        let wall = SystemTime::UNIX_EPOCH + Duration::from_millis(self.wall_origin + env.now);
        if self.process.is_none() && env.now >= self.down_until {
            self.start(wall, env);
        }
        if let Some(process) = &mut self.process {
            let (site, uplink, link_speed) = (
                self.number,
                self.site.uplink(self.number).filter(|_| !self.is_cut_off),
                self.site.link_speed,
            );
            process.step(&mut Host { site, uplink, link_speed, wall, checker: &mut self.checker, env });
            self.operator.step(process, &self.site, &mut self.checker, env);
            process.storage.iter_mut().for_each(|storage| storage.step(site, env));
            let (used, limit) = (process.broker.memory_used(), self.site.settings.limits.memory_limit);
            assert!(used <= limit, "{used} bytes are in use, of {limit}");
            if process.has_stopped {
                let is_stored = process.storage.take().is_none_or(|storage| storage.close(env));
                env.marks.count(Mark::CleanStop, is_stored.into());
                self.go_down(if is_stored { Ending::Stopped } else { Ending::Crashed }, env);
            }
        } else {
            while let Some(socket) = env.network.accept(Address::Site(self.number)) {
                env.network.cut(socket);
            }
        }
        if let Some((gateway, manners)) = self.gateway.as_mut().zip(self.site.remote.as_ref()) {
            gateway.step(manners, env);
        }
        if self.site.stored && self.disk.is_off() {
            self.cut_power(env);
        }
    }

    fn start(&mut self, wall: SystemTime, env: &mut Env) {
        let config = self.site.config();
        let started = if self.site.stored {
            let opened = Storage::open(&self.disk, config, wall, &mut env.dice);
            opened.iter().for_each(|(storage, ..)| self.checker.set_store_writable(storage.health.writable));
            opened.map(|(storage, broker, now)| Process::new(broker, Some(storage), now, env))
        } else {
            let now = Instant::from_millis(env.now);
            Ok(Process::new(Broker::new(config, env.dice.seed(), now), None, now, env))
        };
        match started {
            Ok(process) => {
                self.note("starts", env);
                (self.process, self.operator) = (Some(process), Operator::default());
            }
            Err(error) => {
                self.note(&format!("cannot start: {error}"), env);
                assert!(self.has_disk_faults || self.disk.is_off(), "a sound store does not open: {error}");
                env.marks.hit(Mark::StartFailed);
                self.down_until = env.now + 500;
            }
        }
    }

    fn go_down(&mut self, ending: Ending, env: &mut Env) {
        let Some(process) = self.process.take() else { return };
        self.note("is down", env);
        self.past.push(process.broker.status().counters);
        for socket in process.sockets() {
            self.checker.closed(socket, if process.is_stopping() { Ending::Stopped } else { ending });
            if env.dice.one_in(4) {
                env.network.silence(socket)
            } else {
                env.network.cut(socket)
            }
            env.network.close(socket);
        }
        self.checker.went_down(ending);
        self.down_until = env.now + env.dice.pick(&[0, 50, 500, 3000]);
        if let Some(origin) = env.dice.maybe(4, &[0, TODAY - HOUR, TODAY + 4000, TODAY + HOUR]) {
            env.marks.hit(Mark::ClockJump);
            self.wall_origin = origin;
        }
    }

    /// The process dies, but the operating system keeps what it had written.
    pub fn kill(&mut self, env: &mut Env) {
        self.note("is killed", env);
        env.marks.hit(Mark::Crash);
        self.go_down(Ending::Crashed, env);
    }

    pub fn cut_power(&mut self, env: &mut Env) {
        self.note("loses power", env);
        env.marks.hit(Mark::PowerCut);
        self.go_down(Ending::Crashed, env);
        self.disk.cut_power();
    }

    /// Cuts the power in the middle of whatever the store does next, be it a recovery.
    pub fn cut_power_soon(&mut self, env: &mut Env) {
        self.disk.cut_power_after(env.dice.within(0..=30));
    }

    pub fn stop(&mut self, env: &mut Env) {
        self.note("is told to stop", env);
        if let Some(process) = &mut self.process {
            self.checker.told_to_stop();
            process.handle(Input::Stop);
        }
    }

    pub fn reload(&mut self, env: &mut Env) {
        self.note(&format!("reloads: {:?} {:?}", self.site.rights, self.site.lanes()), env);
        env.marks.count(Mark::Reload, (env.phase == Phase::Storm).into());
        self.checker.reloaded(&self.site);
        if let Some(process) = &mut self.process {
            process.handle(Input::Reconfigure(Box::new(self.site.config())));
        }
    }

    pub fn stall_disk(&mut self, env: &mut Env) {
        if let Some(storage) = self.process.as_mut().and_then(|process| process.storage.as_mut()) {
            storage.stalled_until = env.now + env.dice.within(100..=6000);
        }
    }

    fn inject_disk_fault(&mut self) {
        self.has_disk_faults = true;
        self.checker.may_lack_room();
    }

    pub fn fill_disk(&mut self, env: &mut Env) {
        self.note("has little room on its disk", env);
        self.inject_disk_fault();
        self.disk.set_capacity(self.disk.usage().held + env.dice.pick(&[0, 500, 10_000]));
    }

    pub fn fail_disk(&mut self, env: &mut Env) {
        let fault = env.dice.pick(&[Fault::Write, Fault::Sync, Fault::Any]);
        self.note(&format!("has a disk fault: {fault:?}"), env);
        self.inject_disk_fault();
        self.disk.fail(fault, env.dice.within(0..=10), env.dice.pick(&[1, 3, 50]));
    }

    pub fn mend_disk(&mut self, env: &mut Env) {
        self.note("has a sound disk", env);
        self.disk.heal();
        self.disk.set_capacity(ROOMY);
        self.disk.cut_power_after(u64::MAX);
    }

    /// Whether the broker still holds a connection that nothing gets through.
    pub fn is_haunted(&self, env: &Env) -> bool {
        self.process.iter().flat_map(Process::sockets).any(|socket| env.network.is_stalled(socket, env.now))
    }

    pub fn is_stopping(&self) -> bool {
        self.process.as_ref().is_some_and(Process::is_stopping)
    }

    /// The broker's state, unless it is down or on its way there.
    pub fn status(&self) -> Option<Status> {
        let process = self.process.as_ref().filter(|process| !process.is_stopping())?;
        Some(process.broker.status())
    }

    /// A counter's sum over all the broker's lives, of which `now` is the last.
    fn total(&self, now: &Counters, counter: impl Fn(&Counters) -> u64) -> u64 {
        self.past.iter().chain([now]).map(counter).sum()
    }

    pub fn excuses(&self, now: &Counters) -> Excuses {
        Loss::ALL.map(|loss| self.total(now, |counters| counters.lost[loss]))
    }

    pub fn lacked_room_to_retain(&self, status: &Status) -> bool {
        self.total(&status.counters, |counters| counters.lost[Loss::NotRetained]) > 0
    }

    /// Breaks the bridge's link, and fails its dials for as long as this is set.
    pub fn set_cut_off(&mut self, is_cut_off: bool, env: &mut Env) {
        self.note(if is_cut_off { "is cut off" } else { "can reach its hub again" }, env);
        self.is_cut_off = is_cut_off;
        self.process.iter().flat_map(Process::dialled).for_each(|socket| env.network.cut(socket));
    }

    pub fn add_marks(&self, marks: &mut Marks) {
        let now = self.status().unwrap_or_default().counters;
        marks.add(&self.checker.marks);
        marks.count(Mark::SessionExpired, self.total(&now, |counters| counters.sessions_expired));
        marks.count(Mark::Waited, self.total(&now, |counters| counters.waited));
        for (mark, loss) in [
            (Mark::Expired, Loss::Expired),
            (Mark::ReadDenied, Loss::Denied),
            (Mark::TooLarge, Loss::TooLarge),
            (Mark::SessionFull, Loss::QueueFull),
            (Mark::OldestDropped, Loss::Oldest),
            (Mark::TooOld, Loss::TooOld),
            (Mark::Superseded, Loss::Superseded),
        ] {
            marks.count(mark, self.excuses(&now)[loss]);
        }
        for (mark, refusal) in
            [(Mark::GroupFull, Refusal::GroupFull), (Mark::BridgeFull, Refusal::BridgeFull)]
        {
            marks.count(mark, self.total(&now, |counters| counters.refused[refusal]));
        }
    }
}
