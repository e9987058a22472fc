//! What a seed decides before the run: the brokers, their limits and bridges, and the clients.
//!
//! Each feature is left out of many seeds. A rule that allows a loss can then hide no bug in the others.

use std::time::Duration;

use hikyaku_core::Config;
use hikyaku_core::acl::Acl;
use hikyaku_core::codec::{QoS, SubscriptionOptions, Version};
use hikyaku_core::config::{
    Address, BacklogPolicy, Bridge, DeclaredGroup, Direction, Lane, LaneSettings, Lanes, Limits, RateLimit,
    Restart, RetryDelay, Rule, Secret, ShareSettings, StartType, Strategy, WhenFull,
};

use crate::dice::Dice;
use crate::gateway::Manners;
use crate::letter::NARROW;
use crate::network::Address as Listener;

/// A topic is a root and a leaf. Bridges swap the root.
pub const ROOTS: [&str; 3] = ["a", "b", "c"];
pub const LEAVES: [&str; 3] = ["x", "y", "z"];
/// The leaf of wills, which is never denied.
pub const WILL_LEAF: &str = "will";
pub const USERS: [&str; 3] = ["ann", "bob", "cyd"];
pub const BRIDGE_USER: &str = "edge";
/// The client that reads retained messages at the end.
pub const AUDITOR: &str = "auditor";

const VERSIONS: [Version; 4] = [Version::V31, Version::V311, Version::V5, Version::V5];
const RELIABLE: [QoS; 2] = [QoS::AtLeastOnce, QoS::ExactlyOnce];
pub const ANY_QOS: [QoS; 5] = [QoS::AtMostOnce, RELIABLE[0], RELIABLE[0], RELIABLE[1], RELIABLE[1]];

/// The pairs of a user and a topic that an ACL denies, for reading and writing alike.
#[derive(Clone, Debug, Default)]
pub struct Rights(Vec<(&'static str, String)>);

impl Rights {
    fn draw(dice: &mut Dice) -> Self {
        let denial = |dice: &mut Dice| {
            let user = if dice.one_in(6) { BRIDGE_USER } else { dice.pick(&USERS) };
            (user, [dice.pick(&ROOTS), dice.pick(&LEAVES)].join("/"))
        };
        Self((0..dice.below(8)).map(|_| denial(dice)).collect())
    }

    pub fn allow(&self, user: &str, topic: &str) -> bool {
        !self.0.iter().any(|(who, what)| *who == user && what == topic)
    }

    pub fn mention(&self, topic: &str) -> bool {
        self.0.iter().any(|(_, what)| what == topic)
    }

    fn acl(&self) -> Acl {
        let mut text = String::new();
        for user in USERS.into_iter().chain([BRIDGE_USER]) {
            text += &format!("user {user}\ntopic #\ntopic $SYS/#\ntopic read $dead/#\n");
            let denied = self.0.iter().filter(|(who, _)| *who == user);
            text.extend(denied.map(|(_, topic)| format!("topic deny {topic}\n")));
        }
        Acl::parse(&text).expect("a valid ACL")
    }
}

/// A bridge's rule, in a form that owes nothing to the core's remapping.
#[derive(Clone, Debug)]
pub struct Route {
    pub local: &'static str,
    pub remote: &'static str,
    pub direction: Direction,
    pub qos: QoS,
    /// The remote group that an incoming rule joins.
    pub share: Option<String>,
}

/// A shared subscription that clients may join.
#[derive(Clone, Debug)]
pub struct Group {
    pub name: String,
    pub root: &'static str,
    pub declared: bool,
}

impl Group {
    pub fn shared_filter(&self) -> String {
        format!("$share/{}/{}/#", self.name, self.root)
    }
}

/// One broker.
#[derive(Clone, Debug)]
pub struct Site {
    /// All but the ACL, which is written from `rights`.
    pub settings: Config,
    pub rights: Option<Rights>,
    pub stored: bool,
    pub groups: Vec<Group>,
    /// The earlier site that its bridge dials. So the sites form a tree, in which nothing loops.
    pub parent: Option<usize>,
    pub routes: Vec<Route>,
    /// Set if a gateway makes the parent look like another broker.
    pub remote: Option<Manners>,
    /// The bytes that its bridge's link carries in a second, if it is slow.
    pub link_speed: Option<u64>,
    /// The odds that its operator gives a command in a step.
    pub command_odds: u32,
}

impl Site {
    pub fn draw(earlier: &[Site], dice: &mut Dice) -> Self {
        let group =
            |number| Group { name: format!("g{number}"), root: dice.pick(&ROOTS), declared: dice.one_in(2) };
        let groups: Vec<_> = (0..2 + usize::from(earlier.is_empty())).map(group).collect();
        let mut settings = Config {
            limits: limits(dice),
            queue_qos0_messages: dice.one_in(4),
            sys_interval: None,
            ..Config::default()
        };
        settings.listeners[0].checks_passwords = dice.one_in(3);
        settings.listeners[0].max_qos = if dice.one_in(12) { QoS::AtLeastOnce } else { QoS::ExactlyOnce };
        settings.sharing.defaults = sharing(dice);
        settings.sharing.by_name = vec![("dead".into(), ShareSettings::default())];
        settings.sharing.declared = (groups.iter().filter(|group| group.declared))
            .map(|group| DeclaredGroup { name: group.name.clone(), filter: format!("{}/#", group.root) })
            .collect();
        let parent = (!earlier.is_empty()).then(|| dice.below(earlier.len()));
        let routes = parent.map_or(Vec::new(), |parent| routes(&earlier[parent], dice));
        settings.bridges.extend(parent.map(|parent| bridge(earlier.len(), &earlier[parent], &routes, dice)));
        let mut remote = (parent.is_some() && dice.one_in(2)).then(|| Manners::draw(dice));
        // Priorities can be checked only where nothing else may hold a message back.
        if let Some(bridge) = settings.bridges.first_mut().filter(|_| dice.one_in(8)) {
            let mut urgent = Lane { name: "l0".into(), ..Lane::default() };
            urgent.settings.priority = 1;
            bridge.lanes =
                Lanes { named: vec![urgent], filters: vec![("+/x".into(), 0)], ..Lanes::default() };
            (bridge.queue_full, settings.limits.memory_limit, remote) =
                (WhenFull::Wait, Limits::default().memory_limit, None);
        }
        if let Some(remote) = &mut remote {
            // Only a bridge that is free to choose finds another protocol, and without the bit a two-way rule loops.
            let is_fixed = settings.bridges[0].protocol_version.is_some();
            remote.speaks_mqtt5 |= is_fixed;
            remote.knows_bridge_bit |=
                is_fixed || routes.iter().any(|route| route.direction == Direction::Both);
        }
        // A gateway passes on only whole packets, so the hub behind it would see no life in a long one.
        let link_speed =
            if remote.is_some() { dice.maybe(6, &[500]) } else { dice.maybe(3, &[125, 125, 500]) };
        // A job that takes longer to cross than `share_ack_timeout` would rightly never be acknowledged.
        let has_timeout =
            parent.is_some_and(|parent| earlier[parent].settings.sharing.defaults.ack_timeout.is_some());
        let link_speed =
            link_speed.filter(|_| !(has_timeout && routes.iter().any(|route| route.share.is_some())));
        let rights = dice.one_in(3).then(|| Rights::draw(dice));
        let (stored, command_odds) = (!dice.one_in(10), dice.pick(&[0, 0, 5, 30]));
        Self { settings, rights, stored, groups, parent, routes, remote, link_speed, command_odds }
    }

    /// What the bridge of this site, which has this number, dials.
    pub fn uplink(&self, number: usize) -> Option<Listener> {
        if self.remote.is_some() { Some(Listener::Gateway(number)) } else { self.parent.map(Listener::Site) }
    }

    pub fn config(&self) -> Config {
        let mut config = self.settings.clone();
        config.acls.extend(self.rights.as_ref().map(Rights::acl));
        config.listeners[0].acl = self.rights.as_ref().map(|_| 0);
        config
    }

    pub fn max_qos(&self) -> QoS {
        self.settings.listeners[0].max_qos
    }

    pub fn is_short_of_memory(&self) -> bool {
        self.settings.limits.memory_limit < 1 << 20
    }

    pub fn limits_sessions(&self) -> bool {
        let limits = &self.settings.limits;
        limits.max_queued_messages.is_some() || limits.max_session_bytes < 1 << 20
    }

    pub fn groups_drop_oldest(&self) -> bool {
        self.settings.sharing.defaults.queue_full == WhenFull::DropOldest
    }

    pub fn bridge_drops_oldest(&self) -> bool {
        self.settings.bridges.iter().any(|bridge| bridge.queue_full == WhenFull::DropOldest)
    }

    pub fn lanes(&self) -> Lanes {
        self.settings.bridges.first().map(|bridge| bridge.lanes.clone()).unwrap_or_default()
    }

    pub fn may_refuse(&self) -> bool {
        let bridges = self.settings.bridges.iter().map(|bridge| bridge.queue_full);
        bridges.chain([self.settings.sharing.defaults.queue_full]).any(|policy| policy == WhenFull::Refuse)
    }

    /// The rule that carries a local topic out.
    pub fn route_out(&self, topic: &str) -> Option<&Route> {
        self.routes.iter().find(|route| route.direction != Direction::In && topic.starts_with(route.local))
    }

    /// Takes away whatever could keep a receiver from its messages for good.
    pub fn open_up(&mut self) {
        self.rights = self.rights.as_ref().map(|_| Rights::default());
        self.remote.iter_mut().for_each(|remote| remote.bans.clear());
        // A lazy bridge may sleep on a queue that is nearly full, which would then hold publishers up in an outage.
        for bridge in self.settings.bridges.iter_mut().filter(|bridge| bridge.start_type == StartType::Lazy) {
            bridge.max_queued_bytes = None;
            bridge.lanes.named.iter_mut().for_each(|lane| lane.max_queued_bytes = None);
        }
        self.settings.limits.memory_limit = self.settings.limits.memory_limit.max(256 << 10);
    }

    /// Changes what an operator might between two reloads.
    pub fn revise(&mut self, dice: &mut Dice) {
        if let Some(rights) = &mut self.rights {
            *rights = Rights::draw(dice);
        }
        if dice.one_in(2) {
            self.settings.sharing.defaults.strategy = strategy(dice);
        }
        if let Some(bridge) = self.settings.bridges.first_mut().filter(|_| dice.one_in(2)) {
            bridge.remote_password = Some(Secret::new(dice.seed().to_string()));
        }
        if let Some(bridge) = self.settings.bridges.first_mut().filter(|_| dice.one_in(6)) {
            bridge.lanes = lanes(dice);
        }
    }
}

fn limits(dice: &mut Dice) -> Limits {
    let usual = Limits::default();
    Limits {
        memory_limit: dice.pick(&[48 << 10, 64 << 10, 128 << 10, 512 << 10, usual.memory_limit]),
        max_inflight_messages: dice.pick(&[1, 2, 5, 20]),
        max_inflight_bytes: dice.maybe(8, &[100, 1000]),
        receive_maximum: dice.pick(&[1, 3, 10, usual.receive_maximum]),
        max_queued_messages: dice.maybe(16, &[2, 10]),
        max_session_bytes: dice.maybe(16, &[1500, 6000]).unwrap_or(usual.max_session_bytes),
        max_qos0_bytes: dice.maybe(4, &[300, 2000]).unwrap_or(usual.max_qos0_bytes),
        connect_timeout: Duration::from_secs(10),
        ..usual
    }
}

fn strategy(dice: &mut Dice) -> Strategy {
    dice.maybe(2, &[Strategy::StickyTopic, Strategy::StickyPublisher]).unwrap_or(Strategy::RoundRobin)
}

fn when_full(dice: &mut Dice) -> WhenFull {
    dice.maybe(3, &[WhenFull::DropOldest, WhenFull::Refuse]).unwrap_or(WhenFull::Wait)
}

fn sharing(dice: &mut Dice) -> ShareSettings {
    ShareSettings {
        strategy: strategy(dice),
        ack_timeout: dice.maybe(2, &[3, 8]).map(Duration::from_secs),
        max_attempts: dice.pick(&[1, 2, 3, 5, 20]),
        retry_delay: RetryDelay {
            base: Duration::from_secs(1),
            cap: Duration::from_secs(dice.pick(&[1, 8])),
        },
        retry_refused: dice.one_in(3),
        max_inflight_messages: dice.maybe(4, &[1, 2]),
        sticky_levels: dice.maybe(4, &[1]),
        max_queued_bytes: dice.maybe(4, &[1500, 6000]).unwrap_or(1 << 30),
        queue_full: when_full(dice),
    }
}

/// No two share a root on either side, so a message has one name on each site.
fn routes(parent: &Site, dice: &mut Dice) -> Vec<Route> {
    let roots = dice.shuffled(ROOTS).into_iter().zip(dice.shuffled(ROOTS)).take(1 + dice.below(3));
    let route = |(local, remote)| {
        let direction = dice.pick(&[Direction::Out, Direction::Out, Direction::In, Direction::Both]);
        let group = parent.groups.iter().find(|group| group.root == remote);
        let share = group.filter(|_| direction == Direction::In && dice.one_in(2));
        let qos = dice.pick(if share.is_some() { &RELIABLE } else { &ANY_QOS });
        Route { local, remote, direction, qos, share: share.map(|group| group.name.clone()) }
    };
    roots.map(route).collect()
}

fn bridge(site: usize, parent: &Site, routes: &[Route], dice: &mut Dice) -> Bridge {
    let rule = |route: &Route| {
        let share = route.share.as_ref().map_or(String::new(), |name| format!("$share/{name}/"));
        let (local, remote) = (format!("{}/", route.local), format!("{share}{}/", route.remote));
        Rule::new("#", route.direction, route.qos, &local, &remote).expect("a valid rule")
    };
    let hosts =
        dice.pick::<&[_]>(&[&["hub"], &["hub"], &["hub", "nowhere"], &["nowhere", "hub"], &["hub", "alias"]]);
    let only_out = routes.iter().all(|route| route.direction == Direction::Out);
    let lazy = only_out && dice.one_in(2);
    Bridge {
        addresses: hosts.iter().map(|&host| Address { host: host.into(), port: 1883 }).collect(),
        round_robin: dice.one_in(2),
        rules: routes.iter().map(rule).collect(),
        remote_username: Some(BRIDGE_USER.into()),
        remote_password: Some(Secret::new("first")),
        protocol_version: match parent.max_qos() {
            QoS::ExactlyOnce => dice.maybe(2, &VERSIONS),
            _ => Some(Version::V5), // No other can be told of the limit.
        },
        cleansession: dice.one_in(5),
        keepalive_interval: dice.pick(&[5, 20]),
        start_type: if lazy { StartType::Lazy } else { StartType::Automatic },
        threshold: dice.pick(&[1, 4]),
        idle_timeout: Duration::from_secs(dice.pick(&[1, 5])),
        restart_timeout: Restart {
            base: Duration::from_secs(1),
            cap: Duration::from_secs(dice.pick(&[1, 3])),
            stable: Duration::ZERO,
        },
        max_packet_size: dice.maybe(10, &[NARROW]),
        max_topic_alias: dice.pick(&[Some(0), Some(2), None]),
        receive_maximum: dice.maybe(2, &[1, 4]),
        session_expiry_interval: dice.maybe(6, &[2, 15]),
        max_inflight_messages: dice.maybe(2, &[1, 3]),
        max_queued_bytes: dice.maybe(5, &[1500, 6000]),
        queue_full: when_full(dice),
        reload_immediately: dice.one_in(2),
        lanes: lanes(dice),
        ..Bridge::new("up", &format!("site{site}"))
    }
}

fn lanes(dice: &mut Dice) -> Lanes {
    if dice.one_in(2) {
        return Lanes::default();
    }
    let settings = |dice: &mut Dice| LaneSettings {
        priority: dice.pick(&[-1, 0, 1]),
        backlog: dice.maybe(3, &[BacklogPolicy::LiveFirst, BacklogPolicy::LatestOnly]).unwrap_or_default(),
        max_age: dice.maybe(6, &[3, 20]).map(Duration::from_secs),
    };
    let rate_limit =
        |dice: &mut Dice| RateLimit { messages: dice.maybe(8, &[5, 50]), bytes: dice.maybe(8, &[2000]) };
    let lane = |number| Lane {
        name: format!("l{number}"),
        settings: settings(dice),
        rate_limit: rate_limit(dice),
        max_queued_bytes: dice.maybe(6, &[1500]),
        queue_full: dice.one_in(4).then(|| when_full(dice)),
    };
    let named: Vec<_> = (0..2).map(lane).collect();
    let named = named[..dice.below(3)].to_vec();
    let filter = |lane| (dice.pick(&["+/x", "+/y", "+/will", "a/#", "b/#"]).into(), lane);
    let filters = (0..named.len()).map(filter).collect();
    Lanes { own: settings(dice), rate_limit: rate_limit(dice), named, filters }
}

/// A client's habits. Odds are per step, and 0 is never.
#[derive(Clone, Debug)]
pub struct Persona {
    pub name: String,
    pub site: usize,
    pub version: Version,
    pub user: &'static str,
    /// Its usual Session Expiry Interval. Before MQTT 5 all that counts is whether this is 0.
    pub expiry: u32,
    /// No two match the same topic, so the checker can tell which one a message came by.
    pub filters: Vec<(String, SubscriptionOptions)>,
    pub receive_maximum: Option<u32>,
    /// Whether it sets a Maximum Packet Size that large messages exceed.
    pub narrow: bool,
    pub publish_odds: u32,
    pub max_qos: QoS,
    /// The most messages that it leaves unacknowledged.
    pub window: usize,
    /// Whether it deletes what is unacknowledged when it connects with a clean session, as Paho does.
    pub forgets: bool,
    /// For coming back when it is offline.
    pub return_odds: u32,
    /// For each of its whims: to leave, unsubscribe, sulk, and so on.
    pub whim_odds: u32,
}

impl Persona {
    /// Only listens, and has no whims.
    fn listener(name: &str, site: usize, filters: &[&str]) -> Self {
        let options = SubscriptionOptions { qos: QoS::AtLeastOnce, ..SubscriptionOptions::default() };
        Self {
            name: name.into(),
            site,
            version: Version::V5,
            user: USERS[0],
            expiry: 0,
            filters: filters.iter().map(|&filter| (filter.into(), options)).collect(),
            receive_maximum: None,
            narrow: false,
            publish_odds: 0,
            max_qos: QoS::AtMostOnce,
            window: 0,
            forgets: false,
            return_odds: 100,
            whim_odds: 0,
        }
    }

    /// Reads the dead letters. It is slow to come where there is an operator, who could otherwise replay none.
    pub fn undertaker(site: usize, plan: &Site) -> Self {
        let return_odds = if plan.command_odds > 0 { 1000 } else { 100 };
        Self { return_odds, ..Self::listener("undertaker", site, &["$share/dead/$dead/#"]) }
    }

    /// Joins a group at the end, in case it has no member.
    pub fn sweeper(site: usize, group: &Group) -> Self {
        Self::listener(&format!("sweeper-{}", group.name), site, &[&group.shared_filter()])
    }

    /// Publishes only what it is told to.
    pub fn scribe(site: usize) -> Self {
        Self::listener("scribe", site, &[])
    }

    pub fn auditor(site: usize) -> Self {
        let mut auditor = Self::listener(AUDITOR, site, &["#", "$SYS/broker/connection/+/state"]);
        // A value may still change while it listens.
        auditor.filters.iter_mut().for_each(|(_, options)| options.retain_as_published = true);
        auditor
    }

    pub fn draw(number: usize, site: usize, plan: &Site, dice: &mut Dice) -> Self {
        let version = dice.pick(&VERSIONS);
        let is_v5 = version == Version::V5;
        let plain = |filter: String, dice: &mut Dice| {
            let (qos, no_local) = (dice.pick(&ANY_QOS), is_v5 && dice.one_in(4));
            (filter, SubscriptionOptions { qos, no_local, ..SubscriptionOptions::default() })
        };
        let shared = |group: &Group, dice: &mut Dice| {
            let options = SubscriptionOptions { qos: dice.pick(&RELIABLE), ..SubscriptionOptions::default() };
            (group.shared_filter(), options)
        };
        let mut filters = Vec::new();
        if let Some(filter) = dice.maybe(6, &["#", "+/x", "+/+"]) {
            filters.push(plain(filter.into(), dice));
        } else {
            for root in ROOTS {
                let group = plan.groups.iter().find(|group| group.root == root && !dice.one_in(3));
                if let Some(group) = group {
                    filters.push(shared(group, dice));
                } else if let Some(leaf) = dice.maybe(2, &["#", "+", "y"]) {
                    filters.push(plain(format!("{root}/{leaf}"), dice));
                }
            }
        }
        Self {
            name: format!("c{number}"),
            site,
            version,
            user: dice.pick(&USERS),
            expiry: dice.pick(&[0, 0, 2, 12, u32::MAX, u32::MAX, u32::MAX]),
            filters,
            receive_maximum: dice.maybe(2, &[1, 2, 6]),
            narrow: is_v5 && dice.one_in(6),
            publish_odds: dice.pick(&[0, 4, 12, 40]),
            max_qos: plan.max_qos(),
            // MQTT 3 cannot be told the Receive Maximum.
            window: dice.pick(&[1, 3, 8]).min(if is_v5 {
                plan.settings.limits.receive_maximum.into()
            } else {
                8
            }),
            forgets: dice.one_in(2),
            return_odds: dice.pick(&[2, 10, 100]),
            whim_odds: dice.pick(&[0, 150, 600]),
        }
    }
}
