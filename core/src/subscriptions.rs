//! Finds the subscribers of a topic.
//!
//! A filter with a wildcard is a path in a tree of levels. One without is a single node named by its
//! whole text, so that the usual case is one lookup. One hash table finds both.

use alloc::boxed::Box;
use alloc::vec::Vec;

use hashbrown::HashTable;

use crate::Config;
use crate::budget::Budget;
use crate::codec::{QoS, SubscriptionOptions};
use crate::collections::{FewMap, Key, Slab, TextHasher};
use crate::config::Limits;
use crate::ids::{FilterId, Owner};
use crate::store::DeliveryOptions;
use crate::topic::{has_wildcard, levels, split_level};

/// How one subscriber wants the messages of one filter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Subscription {
    pub options: SubscriptionOptions,
    /// The Subscription Identifier, or 0.
    pub identifier: u32,
}

impl Subscription {
    /// How it delivers a message that was published with this QoS and retain flag.
    #[inline]
    pub fn delivery(self, config: &Config, qos: QoS, retain: bool) -> DeliveryOptions {
        DeliveryOptions {
            qos: if config.upgrade_outgoing_qos { self.options.qos } else { qos.min(self.options.qos) },
            retain: retain && self.options.retain_as_published, // [MQTT-3.3.1-12]
            subscription_id: self.identifier,
        }
    }
}

#[derive(Default)]
struct Node {
    /// `None` for a root, and for a filter with no wildcard.
    parent: Option<FilterId>,
    name: Box<[u8]>,
    plus: Option<FilterId>,
    hash: Option<FilterId>,
    literal_children: u32,
    subscribers: FewMap<Owner, Subscription>,
}

/// A session's subscription has entries in two maps, whose nodes are half full.
pub(crate) const SUBSCRIPTION_COST: usize = 96;

/// A node with its share of the slab and the table.
const NODE_COST: usize = size_of::<Node>() * 3 / 2 + 32;

pub(crate) struct Subscriptions {
    nodes: Slab<FilterId, Node>,
    /// Topics and filters that start with `$` have the second root, as no wildcard in the first level matches them [MQTT-4.7.2-1].
    roots: [FilterId; 2],
    /// Every node but the roots, by parent and name.
    table: HashTable<FilterId>,
    hasher: TextHasher,
    /// Branches that a search has yet to follow, each with the length of the topic that is left.
    branches: Vec<(FilterId, Option<usize>)>,
    bytes: usize,
    /// How many of the subscribers are sessions.
    len: usize,
}

#[inline]
fn hash(hasher: &TextHasher, parent: Option<FilterId>, name: &[u8]) -> u64 {
    hasher.hash(parent.map_or(u32::MAX, |parent| parent.raw().index), name)
}

impl Subscriptions {
    pub fn new(hasher: TextHasher) -> Self {
        let mut nodes = Slab::default();
        let roots = [(); 2].map(|()| nodes.insert(|_| Node::default()));
        Self { nodes, roots, table: HashTable::new(), hasher, branches: Vec::new(), bytes: 0, len: 0 }
    }

    /// The most that adding a filter can cost.
    pub fn cost(filter: &[u8]) -> usize {
        filter.len() + NODE_COST * if has_wildcard(filter) { levels(filter).count() } else { 1 }
    }

    /// Whether the list of nodes can take a filter's without outgrowing the largest allocation.
    pub fn has_slots_for(&self, limits: &Limits, filter: &[u8]) -> bool {
        self.nodes.len() + levels(filter).count() <= limits.longest_list::<Node>()
    }

    pub fn bytes(&self) -> usize {
        self.bytes + self.len * SUBSCRIPTION_COST
    }

    /// The subscriptions that are not shared.
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn root(&self, text: &[u8]) -> FilterId {
        self.roots[usize::from(text.starts_with(b"$"))]
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn child(&self, parent: Option<FilterId>, name: &[u8]) -> Option<FilterId> {
        let is_it = |id: &FilterId| {
            self.nodes.get(*id).is_some_and(|node| node.parent == parent && *node.name == *name)
        };
        self.table.find(hash(&self.hasher, parent, name), is_it).copied()
    }

    pub fn find(&self, filter: &[u8]) -> Option<FilterId> {
        if !has_wildcard(filter) {
            return self.child(None, filter);
        }
        levels(filter).try_fold(self.root(filter), |parent, level| self.child(Some(parent), level))
    }

    fn child_or_new(&mut self, budget: &mut Budget, parent: Option<FilterId>, name: &[u8]) -> FilterId {
        if let Some(id) = self.child(parent, name) {
            return id;
        }
        budget.charge(NODE_COST + name.len());
        self.bytes += NODE_COST + name.len();
        let id = self.nodes.insert(|_| Node { parent, name: name.into(), ..Node::default() });
        let Self { nodes, table, hasher, .. } = self;
        table.insert_unique(hash(hasher, parent, name), id, |&id| {
            hash(hasher, nodes[id].parent, &nodes[id].name)
        });
        match (parent, name) {
            (None, _) => {}
            (Some(parent), b"+") => nodes[parent].plus = Some(id),
            (Some(parent), b"#") => nodes[parent].hash = Some(id),
            (Some(parent), _) => nodes[parent].literal_children += 1,
        }
        id
    }

    /// Adds a subscriber, or replaces its subscription.
    pub fn insert(
        &mut self,
        budget: &mut Budget,
        filter: &[u8],
        owner: Owner,
        subscription: Subscription,
    ) -> FilterId {
        let id = if has_wildcard(filter) {
            levels(filter)
                .fold(self.root(filter), |parent, level| self.child_or_new(budget, Some(parent), level))
        } else {
            self.child_or_new(budget, None, filter)
        };
        if let (None, Owner::Session(_)) = (self.nodes[id].subscribers.insert(owner, subscription), owner) {
            budget.charge(SUBSCRIPTION_COST);
            self.len += 1;
        }
        id
    }

    pub fn remove(&mut self, budget: &mut Budget, mut id: FilterId, owner: Owner) {
        if let (Some(_), Owner::Session(_)) = (self.nodes[id].subscribers.remove(owner), owner) {
            budget.release(SUBSCRIPTION_COST);
            self.len -= 1;
        }
        let is_bare = |node: &Node| {
            node.subscribers.is_empty() && node.literal_children == 0 && node.plus.or(node.hash).is_none()
        };
        while !self.roots.contains(&id)
            && is_bare(&self.nodes[id])
            && let Some(Node { parent, name, .. }) = self.nodes.remove(id)
        {
            budget.release(NODE_COST + name.len());
            self.bytes -= NODE_COST + name.len();
            if let Ok(entry) = self.table.find_entry(hash(&self.hasher, parent, &name), |other| *other == id)
            {
                entry.remove();
            }
            let Some(parent) = parent else { return };
            match &*name {
                b"+" => self.nodes[parent].plus = None,
                b"#" => self.nodes[parent].hash = None,
                _ => self.nodes[parent].literal_children -= 1,
            }
            id = parent;
        }
    }

    #[inline]
    pub fn subscribers(&self, id: FilterId) -> &FewMap<Owner, Subscription> {
        &self.nodes[id].subscribers
    }

    pub fn get(&self, filter: &[u8], owner: Owner) -> Option<Subscription> {
        self.subscribers(self.find(filter)?).get(owner)
    }

    /// The filter that a node stands for.
    pub fn text(&self, id: FilterId) -> Vec<u8> {
        let path = core::iter::successors(Some(id), |&id| {
            self.nodes[id].parent.filter(|up| !self.roots.contains(up))
        });
        let mut names: Vec<&[u8]> = path.map(|id| &*self.nodes[id].name).collect();
        names.reverse();
        names.join(&b'/')
    }

    /// Appends the filters that match a topic name. Returns how many nodes it has looked at.
    #[inline]
    pub fn matching(&mut self, topic: &[u8], found: &mut Vec<FilterId>) -> usize {
        let mut visited = 0;
        if let Some(exact) = self.child(None, topic) {
            found.push(exact);
        }
        let (mut id, mut rest) = (self.root(topic), Some(topic));
        loop {
            visited += 1;
            let node = &self.nodes[id];
            if let Some(hash) = node.hash {
                found.push(hash);
            }
            let mut next = None;
            match rest {
                None if !node.subscribers.is_empty() => found.push(id),
                Some(text) if node.plus.is_some() || node.literal_children > 0 => {
                    let (level, after) = split_level(text);
                    let literal = if node.literal_children > 0 { self.child(Some(id), level) } else { None };
                    let after = after.map(<[u8]>::len);
                    if let (Some(_), Some(plus)) = (literal, node.plus) {
                        self.branches.push((plus, after));
                    }
                    next = literal.or(node.plus).map(|child| (child, after));
                }
                _ => {}
            }
            let Some((child, left)) = next.or_else(|| self.branches.pop()) else { return visited };
            (id, rest) = (child, left.map(|left| &topic[topic.len() - left..]));
        }
    }
}
