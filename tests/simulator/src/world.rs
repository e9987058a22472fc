//! One run: a storm of faults, and then the proof that nothing was lost in it.

use hikyaku_core::codec::QoS;
use hikyaku_core::status::Status;

use crate::client::Client;
use crate::env::{Env, Phase};
use crate::marks::Mark;
use crate::node::Node;
use crate::pair::{Change, Pair, Surroundings};
use crate::plan::{AUDITOR, Persona, Site};

/// The virtual milliseconds within which each phase after the storm must reach its goal.
const PATIENCE: u64 = 2_000_000;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Cut,
    Stall,
    Silence,
    /// Everything stands still for a while, as on a machine that is suspended.
    Freeze,
    Reload,
    Stop,
    Kill,
    PowerCut,
    PowerCutSoon,
    SlowDisk,
    FullDisk,
    FailingDisk,
}

/// Each fault, the odds that a seed has it at all, and then its usual odds in a step.
const FAULTS: [(Fault, u32, u32); 12] = [
    (Fault::Cut, 2, 50),
    (Fault::Stall, 2, 50),
    (Fault::Silence, 3, 200),
    (Fault::Freeze, 4, 400),
    (Fault::Reload, 3, 150),
    (Fault::Stop, 3, 300),
    (Fault::Kill, 3, 300),
    (Fault::PowerCut, 2, 300),
    (Fault::PowerCutSoon, 3, 300),
    (Fault::SlowDisk, 3, 200),
    (Fault::FullDisk, 6, 300),
    (Fault::FailingDisk, 6, 200),
];

pub struct World<'a> {
    env: &'a mut Env,
    nodes: Vec<Node>,
    clients: Vec<Client>,
}

impl<'a> World<'a> {
    pub fn new(env: &'a mut Env) -> Self {
        let (mut sites, mut clients) = (Vec::new(), Vec::new());
        for number in 0..env.dice.pick(&[1, 2, 2, 3]) {
            let site = Site::draw(&sites, &mut env.dice);
            env.note(format_args!("site{number} is {site:?}"));
            clients.push(Client::new(Persona::undertaker(number, &site)));
            sites.push(site);
        }
        for number in 0..env.dice.within(3..=7) as usize {
            let site = env.dice.below(sites.len());
            let persona = Persona::draw(number, site, &sites[site], &mut env.dice);
            env.note(format_args!("c{number} is {persona:?}"));
            clients.push(Client::new(persona));
        }
        let nodes =
            sites.into_iter().enumerate().map(|(number, site)| Node::new(number, site, env)).collect();
        Self { env, nodes, clients }
    }

    pub fn run(mut self) {
        self.storm();

        self.enter(Phase::Calm);
        self.nodes.iter_mut().for_each(|node| node.mend_disk(self.env));
        self.clients.iter_mut().for_each(Client::resubscribe);
        if self.env.dice.one_in(3) {
            // A stop while queues drain must repeat nothing.
            (0..self.env.dice.below(30)).for_each(|_| self.step(20));
            self.nodes.iter_mut().filter(|node| node.site.stored).for_each(|node| node.stop(self.env));
        }
        // Long enough for everybody to be back, since a message that nobody is there to take may wait.
        (0..32).for_each(|_| self.step(80));
        self.run_until(Self::debts_are_settled);
        let statuses = self.statuses().expect("all are up");
        Pair::all(&self.nodes, &statuses).for_each(|pair| pair.mark_progress(&mut self.env.marks));

        self.enter(Phase::Open);
        for node in &mut self.nodes {
            node.site.open_up();
            node.reload(self.env);
        }
        // Some may have been refused for want of memory.
        self.clients.iter_mut().for_each(Client::resubscribe);
        for (number, node) in self.nodes.iter().enumerate() {
            let declared = node.site.groups.iter().filter(|group| group.declared);
            self.clients.extend(declared.map(|group| Client::new(Persona::sweeper(number, group))));
        }
        self.run_until(Self::has_drained);
        self.audit_retained();
        for pair in Pair::all(&self.nodes, &self.statuses().expect("all are up")) {
            pair.check_order(&mut self.env.marks);
            pair.mark_retained(&mut self.env.marks);
        }
        if self.nodes.len() > 1 && self.env.dice.one_in(2) {
            self.outage();
        }

        self.enter(Phase::Aftermath);
        self.clients.clear();
        self.nodes.iter_mut().filter(|node| node.site.stored).for_each(|node| node.cut_power(self.env));
        self.audit_retained();
        self.nodes.iter().for_each(|node| node.add_marks(&mut self.env.marks));
    }

    fn enter(&mut self, phase: Phase) {
        self.env.phase = phase;
        self.env.note(format_args!("======== {phase:?}"));
    }

    fn step(&mut self, millis: u64) {
        self.env.now += millis;
        self.clients.iter_mut().for_each(|client| client.step(self.env));
        self.nodes.iter_mut().for_each(|node| node.step(self.env));
    }

    fn storm(&mut self) {
        let dice = &mut self.env.dice;
        let faults = FAULTS
            .map(|(fault, rarity, odds)| (fault, dice.maybe(rarity, &[odds / 3, odds, odds]).unwrap_or(0)));
        for _ in 0..dice.within(200..=900) {
            self.env.is_lull ^= self.env.dice.one_in(if self.env.is_lull { 30 } else { 120 });
            for (fault, odds) in faults {
                if self.env.dice.one_in(odds) {
                    self.inject(fault);
                }
            }
            let longest = if self.env.dice.one_in(12) { 400 } else { 30 };
            let millis = self.env.dice.within(0..=longest);
            self.step(millis);
        }
    }

    fn inject(&mut self, fault: Fault) {
        let env = &mut *self.env;
        let victim = env.dice.below(self.nodes.len());
        let node = &mut self.nodes[victim];
        match fault {
            Fault::Cut | Fault::Stall | Fault::Silence => {
                let Some(socket) = env.network.victim(&mut env.dice) else { return };
                env.note(format_args!("*** {fault:?} [{}]", socket.0));
                match fault {
                    Fault::Cut => env.network.cut(socket),
                    Fault::Stall => env.network.stall(socket, env.now + env.dice.within(100..=7000)),
                    _ => env.network.silence(socket),
                }
            }
            Fault::Freeze => env.now += env.dice.pick(&[2000, 7000, 40_000]),
            // A broker on its way down takes no new configuration.
            Fault::Reload if node.is_stopping() => {}
            Fault::Reload => {
                node.site.revise(&mut env.dice);
                node.reload(env);
            }
            // Without a store, nothing is guaranteed across a restart.
            _ if !node.site.stored => {}
            Fault::Stop => node.stop(env),
            Fault::Kill => node.kill(env),
            Fault::PowerCut => node.cut_power(env),
            Fault::PowerCutSoon => node.cut_power_soon(env),
            Fault::SlowDisk => node.stall_disk(env),
            Fault::FullDisk | Fault::FailingDisk if env.dice.one_in(3) => node.mend_disk(env),
            Fault::FullDisk => node.fill_disk(env),
            Fault::FailingDisk => node.fail_disk(env),
        }
    }

    fn run_until(&mut self, goal: impl Fn(&Self) -> Result<(), String>) {
        let deadline = self.env.now + PATIENCE;
        for round in 1.. {
            if round % 16 == 0 {
                // A full queue may have dropped a change, so they read everything afresh.
                let auditors = self.clients.iter_mut().filter(|client| client.name() == AUDITOR);
                auditors.for_each(|auditor| auditor.hang_up(self.env));
            }
            (0..16).for_each(|_| self.step(80));
            let Err(lack) = goal(self) else { return };
            if self.env.now >= deadline {
                for (number, node) in self.nodes.iter().enumerate() {
                    self.env.note(format_args!("site{number} ends as {:?}", node.status()));
                }
                panic!("no progress: {lack}");
            }
        }
    }

    fn statuses(&self) -> Result<Vec<Status>, String> {
        let nodes = self.nodes.iter().enumerate();
        nodes.map(|(number, node)| node.status().ok_or_else(|| format!("site{number} is down"))).collect()
    }

    fn audit_each(&self, audit: impl Fn(&Node, &Status) -> Result<(), String>) -> Result<(), String> {
        self.nodes.iter().zip(&self.statuses()?).enumerate().try_for_each(|(number, (node, status))| {
            audit(node, status).map_err(|lack| format!("at site{number}, {lack}"))
        })
    }

    fn audit_pairs(&self, audit: impl Fn(Pair<'_>) -> Result<(), String>) -> Result<(), String> {
        Pair::all(&self.nodes, &self.statuses()?).try_for_each(audit)
    }

    fn debts_are_settled(&self) -> Result<(), String> {
        let statuses = self.statuses()?;
        self.audit_each(|node, status| {
            let outside = Surroundings { node, nodes: &self.nodes, statuses: &statuses };
            node.checker.audit_waiting(status)?;
            node.checker.audit_debts(status, node.excuses(&status.counters), &outside)
        })
    }

    fn has_drained(&self) -> Result<(), String> {
        self.is_at_rest()?;
        self.debts_are_settled()?;
        self.audit_pairs(|pair| pair.audit_subscriptions())
    }

    fn clients_are_content(&self) -> Result<(), String> {
        let unserved = self.clients.iter().find(|client| !client.is_content());
        unserved.map_or(Ok(()), |client| Err(format!("{} is not served", client.name())))
    }

    fn is_at_rest(&self) -> Result<(), String> {
        self.clients_are_content()?;
        self.audit_each(|node, status| match node.is_haunted(self.env) {
            true => Err("a dead connection is still open".into()),
            false => node.checker.audit_rest(status),
        })
    }

    /// A new client on each site reads what is retained, the bridges' states included.
    fn audit_retained(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.checker.forget_auditor());
        self.clients.extend((0..self.nodes.len()).map(|site| Client::new(Persona::auditor(site))));
        self.run_until(Self::retained_values_are_right);
    }

    fn retained_values_are_right(&self) -> Result<(), String> {
        self.audit_each(|node, status| node.checker.audit_retained(status))?;
        if self.env.phase == Phase::Aftermath {
            return Ok(());
        }
        self.audit_pairs(|pair| pair.audit_state().and_then(|()| pair.audit_retained()))
    }

    /// Nothing shows that a bridge has yet to fetch the hub's retained values, so it is given some time.
    fn let_retained_sets_cross(&mut self) {
        self.run_until(Self::has_drained);
        (0..32).for_each(|_| self.step(80));
        self.run_until(|world| {
            world.audit_pairs(|pair| pair.audit_retained_set())?;
            world.has_drained().and_then(|()| world.retained_values_are_right())
        });
    }

    /// Retained values change while one bridge is down. No change may be undone when it is back.
    fn outage(&mut self) {
        self.let_retained_sets_cross();
        let statuses = self.statuses().expect("all are up");
        let pairs: Vec<_> = Pair::all(&self.nodes, &statuses).collect();
        let pair = &pairs[self.env.dice.below(pairs.len())];
        let (edge, changes) = (pair.edge.number, pair.draw_changes(self.env));
        let before = self.nodes[edge].checker.fresh_starts;
        self.enter(Phase::Outage);
        self.nodes[edge].set_cut_off(true, self.env);
        for site in 0..self.nodes.len() {
            let mut scribe = Client::new(Persona::scribe(site));
            for Change { topic, payload, .. } in changes.iter().filter(|change| change.site == site) {
                let qos = self.env.dice.pick(&[QoS::AtMostOnce, QoS::AtLeastOnce]);
                scribe.publish(topic.clone(), payload.clone(), Vec::new(), qos, true);
            }
            // Its acknowledgement shows that those at QoS 0 have been read.
            scribe.publish("end/x".into(), Vec::new(), Vec::new(), QoS::AtLeastOnce, false);
            self.clients.push(scribe);
        }
        self.run_until(Self::clients_are_content);
        self.nodes[edge].set_cut_off(false, self.env);
        self.let_retained_sets_cross();
        self.run_until(|world| {
            world.retained_values_are_right()?;
            changes.iter().try_for_each(|change| change.audit(&world.nodes, &world.nodes[edge], before))
        });
        self.env.marks.count(Mark::ChangedInOutage, changes.len() as u64);
    }
}
