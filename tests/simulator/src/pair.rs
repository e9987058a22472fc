//! The two ends of a bridge, and what must hold between them.

use hikyaku_core::config::{Bridge, Direction, StartType};
use hikyaku_core::status::{BridgeState, Loss, Status};

use crate::checker::{FreshStarts, Obstacles, lacks_memory};
use crate::env::Env;
use crate::gateway::Manners;
use crate::letter;
use crate::marks::{Mark, Marks};
use crate::node::Node;
use crate::plan::{BRIDGE_USER, LEAVES, Route, WILL_LEAF};

/// A retained value that is set, or deleted, while a bridge is down.
pub struct Change {
    pub site: usize,
    pub topic: String,
    pub payload: Vec<u8>,
    /// Whether the edge sends its own value of this topic to the hub, and whether it changes that too.
    is_exposed: bool,
    is_contested: bool,
    /// How many links that site's own bridge had had.
    link_count: usize,
}

impl Change {
    /// Fails if it was undone, although it had to last. `before` is from the start of the outage.
    pub fn audit(&self, nodes: &[Node], edge: &Node, before: FreshStarts) -> Result<(), String> {
        let now = edge.checker.fresh_starts;
        let is_session_lost =
            now.new_sessions > before.new_sessions && !edge.site.settings.bridges[0].cleansession;
        // The edge then sends all that it has, less what it can see that the hub has changed.
        let may_be_resent = now.moves > before.moves || (is_session_lost && self.payload.is_empty());
        let Node { site, checker, .. } = &nodes[self.site];
        let holds = checker.value(&self.topic) == letter::read(self.topic.as_bytes(), &self.payload);
        // The hub may itself be an edge, and fetch the value again if the topic only comes in.
        let only_comes_in =
            |route: &Route| route.direction == Direction::In && self.topic.starts_with(route.local);
        let is_fetched = checker.link_count() > self.link_count && site.routes.iter().any(only_comes_in);
        match holds || is_fetched || self.is_contested || (self.is_exposed && may_be_resent) {
            true => Ok(()),
            false => Err(format!("the change to {} at site{} was undone", self.topic, self.site)),
        }
    }
}

/// A bridge, with the broker that dials and the one that is dialled.
pub struct Pair<'a> {
    bridge: &'a Bridge,
    pub edge: &'a Node,
    edge_status: &'a Status,
    hub: &'a Node,
    hub_status: &'a Status,
}

impl<'a> Pair<'a> {
    pub fn all(nodes: &'a [Node], statuses: &'a [Status]) -> impl Iterator<Item = Self> {
        nodes.iter().zip(statuses).filter_map(|(edge, edge_status)| {
            let (bridge, hub) = edge.site.settings.bridges.first().zip(edge.site.parent)?;
            Some(Self { bridge, edge, edge_status, hub: &nodes[hub], hub_status: &statuses[hub] })
        })
    }

    /// Whether the hub does not take this local topic of the edge, whatever it does with others.
    fn refuses(&self, topic: &str, len: usize) -> bool {
        let Some((route, (_, leaf))) = self.edge.site.route_out(topic).zip(topic.split_once('/')) else {
            return false;
        };
        let topic = [route.remote, leaf].join("/");
        let ban = self.edge.site.remote.as_ref().and_then(|remote| remote.ban(&topic));
        ban.is_some()
            || self.hub.site.rights.as_ref().is_some_and(|rights| !rights.allow(BRIDGE_USER, &topic))
            || self.hub.checker.lacks_room(self.hub_status, &topic, len)
    }

    /// Whether nothing can go out: the hub makes the whole link wait, or no more topics can be parked.
    fn is_blocked_outwards(&self) -> bool {
        let most_parked = (self.edge_status.memory_limit / 32_768).clamp(4, 1024);
        let parked = self.edge_status.bridges[0].parked_topics;
        let cannot_park = parked >= most_parked || lacks_memory(self.edge_status, 0);
        let routes = self.edge.site.routes.iter();
        let topics = routes
            .flat_map(|route| LEAVES.iter().chain([&WILL_LEAF]).map(|leaf| [route.local, leaf].join("/")));
        let refused = topics.filter(|topic| self.refuses(topic, self.edge.checker.largest_for_bridge(topic)));
        self.hub.checker.keeps_waiting(self.hub_status, Some(&self.bridge.remote_clientid))
            || self.cannot_read()
            || (cannot_park && refused.count() > parked)
    }

    fn is_blocked_inwards(&self) -> bool {
        self.edge.checker.keeps_waiting(self.edge_status, None) || self.cannot_read()
    }

    /// Whether the edge ends each link because it has no memory to read a message that comes in.
    fn cannot_read(&self) -> bool {
        let last_error = self.edge_status.bridges[0].last_error.as_ref();
        lacks_memory(self.edge_status, 1000) && last_error.is_some_and(|error| error.contains("memory_limit"))
    }

    /// Counts what stayed blocked while the rest was settled.
    pub fn mark_progress(&self, marks: &mut Marks) {
        let (outwards, inwards) = (self.is_blocked_outwards(), self.is_blocked_inwards());
        let (status, routes) = (&self.edge_status.bridges[0], &self.edge.site.routes);
        marks
            .count(Mark::TopicPassed, (!outwards && status.parked_topics > 0 && status.delivered > 0).into());
        let has = |other: Direction| routes.iter().any(|route| route.direction != other);
        marks.count(
            Mark::DirectionPassed,
            (outwards != inwards && has(Direction::In) && has(Direction::Out)).into(),
        );
    }

    /// The hub owes a bridge only what the bridge has asked for.
    pub fn audit_subscriptions(&self) -> Result<(), String> {
        let name = &self.bridge.remote_clientid;
        let incoming = self.edge.site.routes.iter().filter(|route| route.direction != Direction::Out);
        let mut filters = incoming.map(|route| format!("{}/#", route.remote));
        match filters.find(|filter| !self.hub.checker.is_subscribed(name, filter)) {
            Some(filter) => Err(format!("{name} is not subscribed to {filter}")),
            None => Ok(()),
        }
    }

    pub fn audit_retained_set(&self) -> Result<(), String> {
        let bridge = &self.edge_status.bridges[0];
        match bridge.state != BridgeState::Idle && bridge.is_sending_retained {
            true => Err(format!("{} is still sending its retained set", self.bridge.remote_clientid)),
            false => Ok(()),
        }
    }

    /// Both sides say that the link is up.
    pub fn audit_state(&self) -> Result<(), String> {
        let is_up = |end: &Node| end.checker.audited(&self.bridge.state_topic()) == Some(b"1");
        match self.bridge.start_type == StartType::Lazy || (is_up(self.edge) && is_up(self.hub)) {
            true => Ok(()),
            false => Err(format!("the state of {} is not true", self.bridge.remote_clientid)),
        }
    }

    /// Each topic that carries retained values, with its names at the edge and at the hub.
    fn topics(&self) -> impl Iterator<Item = (&'a Route, String, String)> {
        let routes = self.edge.site.routes.iter().filter(|route| route.share.is_none());
        routes.flat_map(|route| {
            LEAVES.map(|leaf| (route, [route.local, leaf].join("/"), [route.remote, leaf].join("/")))
        })
    }

    /// Both sides hold the same retained values.
    pub fn audit_retained(&self) -> Result<(), String> {
        for (route, local, remote) in self.topics() {
            let (here, there) = (self.edge.checker.value(&local), self.hub.checker.value(&remote));
            if here != there && !self.may_differ(route, &local, &remote) {
                return Err(format!(
                    "site{} retains {here:?} on {local}, and its hub {there:?} on {remote}",
                    self.edge.number
                ));
            }
        }
        Ok(())
    }

    fn may_differ(&self, route: &Route, local: &str, remote: &str) -> bool {
        let (edge, hub) = (&self.edge.checker, &self.hub.checker);
        let lacked_room = self.edge.lacked_room_to_retain(self.edge_status)
            || self.hub.lacked_room_to_retain(self.hub_status);
        let is_own = match route.direction {
            Direction::Out => hub.has_other_writer(remote, Some(&self.bridge.remote_clientid)),
            Direction::In => edge.has_other_writer(local, None),
            Direction::Both => false,
        };
        let is_asleep = self.edge_status.bridges[0].state == BridgeState::Idle
            && self.edge_status.bridges[0].backlog.messages > 0;
        // A full bridge sends a value later, but it takes memory to remember a deletion.
        let losses = self.edge.excuses(&self.edge_status.counters);
        let may_have_forgotten = edge.value(local).is_none()
            && edge.was_short_of_memory()
            && losses[Loss::QueueFull] + losses[Loss::Oldest] + losses[Loss::TooOld] > 0;
        // Two changes crossed on a live link. Only a Hikyaku hub shows which of them it had last.
        let have_crossed = route.direction == Direction::Both
            && !edge.only_met_hikyaku
            && edge.may_have_value_from(local, None)
            && hub.may_have_value_from(remote, Some(&self.bridge.remote_clientid));
        is_own
            || have_crossed
            || lacked_room
            || edge.is_unsure_of(local)
            || hub.is_unsure_of(remote)
            || (route.direction != Direction::In
                && (is_asleep || may_have_forgotten || edge.may_have_given_up(local)))
            || (route.direction != Direction::Out && self.may_have_missed(remote))
    }

    /// Whether the edge may rightly not have heard of the hub's last change.
    fn may_have_missed(&self, remote: &str) -> bool {
        let (edge, hub) = (&self.edge.checker, &self.hub.checker);
        let losses = self.hub.excuses(&self.hub_status.counters);
        let has_dropped = losses[Loss::SlowReader] + losses[Loss::QueueFull] > 0;
        // Only a bridge or an MQTT 5 client is told that a live message is to be retained.
        let is_plain = |remote: &Manners| !remote.speaks_mqtt5 && !remote.knows_bridge_bit;
        hub.has_denied(remote)
            || self.edge.site.remote.as_ref().is_some_and(is_plain)
            || (!edge.only_met_hikyaku && (has_dropped || hub.value_is_at_qos0(remote)))
            || (hub.value(remote).is_none()
                && (!edge.only_met_hikyaku
                    || has_dropped
                    || edge.fresh_starts.new_sessions + edge.fresh_starts.refused_filters > 0))
    }

    /// Changes to values on which both sides agree, for an outage. Where both sides make one, the edge's wins.
    pub fn draw_changes(&self, env: &mut Env) -> Vec<Change> {
        let mut changes = Vec::new();
        for (route, local, remote) in self.topics() {
            if self.edge.checker.value(&local) != self.hub.checker.value(&remote) {
                continue;
            }
            let at_edge = route.direction != Direction::In && env.dice.one_in(3);
            let at_hub = route.direction != Direction::Out && env.dice.one_in(3);
            let is_two_way = route.direction == Direction::Both;
            for (node, topic, is_made, is_hub) in
                [(self.edge, local, at_edge, false), (self.hub, remote, at_hub, true)]
            {
                let deletes = node.checker.value(&topic).is_some() && env.dice.one_in(2);
                let payload = if deletes { Vec::new() } else { env.new_payload(10) };
                let (is_exposed, is_contested) = (is_hub && is_two_way, is_hub && at_edge);
                changes.extend(is_made.then_some(Change {
                    site: node.number,
                    topic,
                    payload,
                    is_exposed,
                    is_contested,
                    link_count: node.checker.link_count(),
                }));
            }
        }
        changes
    }

    pub fn mark_retained(&self, marks: &mut Marks) {
        let agreed = self.topics().filter(|(_, local, remote)| {
            self.edge.checker.value(local).is_some_and(|value| self.hub.checker.value(remote) == Some(value))
        });
        marks.count(Mark::RetainedCompared, agreed.count() as u64);
    }

    /// Only a Hikyaku hub keeps a topic in order when it refuses a message.
    pub fn check_order(&self, marks: &mut Marks) {
        if self.edge.site.remote.is_none() {
            self.edge.checker.check_order_at(&self.hub.checker, marks);
        }
    }
}

/// The bridges that begin or end at one broker.
pub struct Surroundings<'a> {
    pub node: &'a Node,
    pub nodes: &'a [Node],
    pub statuses: &'a [Status],
}

impl Obstacles for Surroundings<'_> {
    fn blocks_bridge(&self, topic: &str, len: usize) -> bool {
        let mut own =
            Pair::all(self.nodes, self.statuses).filter(|pair| pair.edge.number == self.node.number);
        own.any(|pair| pair.refuses(topic, len) || pair.is_blocked_outwards())
    }

    fn blocks_client(&self, client_id: &str) -> bool {
        let mut pairs = Pair::all(self.nodes, self.statuses);
        pairs.any(|pair| pair.bridge.remote_clientid == client_id && pair.is_blocked_inwards())
    }
}
