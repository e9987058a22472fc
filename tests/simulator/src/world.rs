//! One run: a storm of faults, and then the proof that nothing was lost in it.

use hikyaku_core::config::{Bridge, Direction, StartType};
use hikyaku_core::status::{Refusal, Status};

use crate::checker::Obstacles;
use crate::client::Client;
use crate::env::{Env, Phase};
use crate::node::Node;
use crate::plan::{Persona, Site};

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
            clients.push(Client::new(Persona::undertaker(number)));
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
        self.run_until(|world| {
            world.is_at_rest()?;
            world.debts_are_settled()?;
            world.bridges_are_subscribed()
        });
        self.audit_retained();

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
                    self.strike(fault);
                }
            }
            let longest = if self.env.dice.one_in(12) { 400 } else { 30 };
            let millis = self.env.dice.within(0..=longest);
            self.step(millis);
        }
    }

    fn strike(&mut self, fault: Fault) {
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
            // Without a store, nothing is promised across a restart.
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
        loop {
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

    fn audit_each(&self, audit: impl Fn(&Node, &Status) -> Result<(), String>) -> Result<(), String> {
        self.nodes.iter().enumerate().try_for_each(|(number, node)| {
            let status = node.status().ok_or(format!("site{number} is down"))?;
            audit(node, &status).map_err(|lack| format!("at site{number}, {lack}"))
        })
    }

    fn debts_are_settled(&self) -> Result<(), String> {
        let is_full = |status: Status| {
            let causes = [Refusal::GroupFull, Refusal::BridgeFull, Refusal::RetainedFull, Refusal::Memory];
            causes.into_iter().any(|cause| status.counters.refused[cause] > 0)
        };
        let links_jammed =
            self.env.phase == Phase::Calm && self.nodes.iter().filter_map(Node::status).any(is_full);
        self.audit_each(|node, status| {
            let far_rights = node.site.parent.and_then(|parent| self.nodes[parent].site.rights.clone());
            let far_rights = far_rights.unwrap_or_default();
            let outside = Obstacles { far_rights, links_jammed, disk_troubled: node.disk_troubled };
            node.checker.audit_debts(status, node.excuses(&status.counters), &outside)
        })
    }

    fn is_at_rest(&self) -> Result<(), String> {
        if let Some(client) = self.clients.iter().find(|client| !client.is_content()) {
            return Err(format!("{} is not served", client.name()));
        }
        self.audit_each(|node, status| match node.is_haunted(self.env) {
            true => Err("a dead connection is still open".into()),
            false => node.checker.audit_rest(status),
        })
    }

    /// Each bridge, with the nodes at its near and far ends.
    fn bridges(&self) -> impl Iterator<Item = (&Bridge, &Node, &Node)> {
        let nodes = self.nodes.iter();
        nodes.filter_map(|near| {
            Some((near.site.settings.bridges.first()?, near, &self.nodes[near.site.parent?]))
        })
    }

    /// The far side owes a bridge only what the bridge has asked for.
    fn bridges_are_subscribed(&self) -> Result<(), String> {
        for (Bridge { remote_clientid: name, .. }, near, far) in self.bridges() {
            let incoming = near.site.routes.iter().filter(|route| route.direction != Direction::Out);
            let mut filters = incoming.map(|route| format!("{}/#", route.remote));
            if let Some(filter) = filters.find(|filter| !far.checker.is_subscribed(name, filter)) {
                return Err(format!("{name} is not subscribed to {filter}"));
            }
        }
        Ok(())
    }

    fn bridges_say_they_are_up(&self) -> Result<(), String> {
        for (bridge, near, far) in self.bridges().filter(|(bridge, ..)| bridge.start_type != StartType::Lazy)
        {
            if [near, far].iter().any(|end| end.checker.audited(&bridge.state_topic()) != Some(b"1")) {
                return Err(format!("the state of {} is not true", bridge.remote_clientid));
            }
        }
        Ok(())
    }

    /// A new client on each site reads what is retained, the bridges' states included.
    fn audit_retained(&mut self) {
        self.clients.extend((0..self.nodes.len()).map(|site| Client::new(Persona::auditor(site))));
        self.run_until(|world| {
            world.audit_each(|node, status| node.checker.audit_retained(status))?;
            if world.env.phase == Phase::Open { world.bridges_say_they_are_up() } else { Ok(()) }
        });
        self.nodes.iter_mut().for_each(|node| node.checker.forget_auditor());
    }
}
