//! A broker, as a test sees it.

use std::cell::{RefCell, RefMut};
use std::ops::Range;
use std::rc::Rc;

use hikyaku_core::status::{Status, StoreUsage};
use hikyaku_core::{Input, Verdict};

use super::world::{Disk, Node, World};
use super::*;

pub struct Hub {
    world: Rc<RefCell<World>>,
    node: usize,
}

impl Default for Hub {
    fn default() -> Self {
        Self::new(|_| {})
    }
}

/// Starting, stopping and time.
impl Hub {
    /// A broker with a store. Its settings start as the defaults, with `$SYS` off.
    pub fn new(configure: impl FnOnce(&mut Config)) -> Self {
        Self::add(Rc::default(), "local", Some(Disk::default()), configure)
    }

    pub fn without_store(configure: impl FnOnce(&mut Config)) -> Self {
        Self::add(Rc::default(), "local", None, configure)
    }

    /// A broker with the one [`bridge`].
    pub fn bridged(rules: &[&str], configure: impl FnOnce(&mut Bridge)) -> Self {
        Self::new(|config| configure(bridge(config, rules)))
    }

    /// A broker named `remote`, for others to dial.
    pub fn remote(configure: impl FnOnce(&mut Config)) -> Self {
        Self::add(Rc::default(), "remote", Some(Disk::default()), configure)
    }

    /// Another broker on the same network.
    pub fn beside(&self, host: &str, configure: impl FnOnce(&mut Config)) -> Self {
        Self::add(self.world.clone(), host, Some(Disk::default()), configure)
    }

    fn add(
        world: Rc<RefCell<World>>,
        host: &str,
        disk: Option<Disk>,
        configure: impl FnOnce(&mut Config),
    ) -> Self {
        let mut config = Config { sys_interval: None, ..Config::default() };
        configure(&mut config);
        let node = world.borrow().nodes.len();
        world.borrow_mut().nodes.push(Node { host: host.into(), config, disk, ..Node::default() });
        let hub = Self { world, node };
        hub.start();
        hub
    }

    pub(super) fn node(&self) -> RefMut<'_, Node> {
        RefMut::map(self.world.borrow_mut(), |world| &mut world.nodes[self.node])
    }

    fn step(&self, change: impl FnOnce(&mut World)) {
        let world = &mut self.world.borrow_mut();
        change(world);
        world.settle();
    }

    pub fn input(&self, input: Input<'_>) {
        self.step(|world| world.handle(self.node, input));
    }

    /// Takes a millisecond.
    pub fn start(&self) {
        self.step(|world| {
            world.start(self.node);
            world.now += 1;
        });
    }

    /// Starts as on a box with no real-time clock, which cannot tell how long it was down.
    pub fn start_unaware_of_downtime(&self) {
        let lag = self.now() - self.disk().safe_time.as_millis();
        self.node().lag = lag;
        self.start();
    }

    /// Cuts the power.
    pub fn crash(&self) {
        self.step(|world| world.crash(self.node));
    }

    pub fn stop(&self) {
        self.input(Input::Stop);
        self.wait_until(|node| node.has_stopped);
        self.crash();
    }

    pub fn has_stopped(&self) -> bool {
        self.node().has_stopped
    }

    pub fn crash_and_start(&self) {
        self.crash();
        self.start();
    }

    pub fn stop_and_start(&self) {
        self.stop();
        self.start();
    }

    /// Changes the configuration, at once if the broker runs.
    pub fn reconfigure(&self, change: impl FnOnce(&mut Config)) {
        change(&mut self.node().config);
        let config = self.node().config.clone();
        if self.node().broker.is_some() {
            self.input(Input::Reconfigure(config.into()));
        }
    }

    /// In milliseconds.
    pub fn now(&self) -> u64 {
        self.world.borrow().now
    }

    pub fn wait(&self, seconds: u64) {
        self.step(|world| world.wait(seconds));
    }

    /// Like the next, this leaves the invariants unchecked, so that it can be called often.
    pub fn wait_millis(&self, millis: u64) {
        let end = self.now() + millis;
        while self.now() < end {
            self.wait_for_deadline(end);
        }
    }

    pub(super) fn wait_for_deadline(&self, limit: u64) {
        self.world.borrow_mut().tick(limit);
    }

    fn wait_until(&self, is_done: impl Fn(&Node) -> bool) {
        self.step(|world| {
            let end = world.now + DAY * 1000;
            while !is_done(&world.nodes[self.node]) {
                assert!(world.now < end, "a day has passed");
                world.tick(end);
            }
        });
    }
}

/// What the operator sees.
impl Hub {
    pub fn status(&self) -> Status {
        self.node().broker.as_ref().unwrap().status()
    }

    /// The status after telling the broker the time, which it does not know while it has nothing to do.
    pub fn status_now(&self) -> Status {
        self.input(Input::Tick);
        self.status()
    }

    /// The text of each problem, the worst first.
    pub fn problems(&self) -> Vec<String> {
        list(self.status_now().problems(&Default::default(), "since the start").into_iter().map(|it| it.text))
    }

    pub fn ping_quiet_links(&self) {
        self.input(Input::Tick);
        self.step(|world| world.nodes[self.node].broker.as_mut().unwrap().ping_quiet_links());
    }

    pub fn memory(&self) -> usize {
        self.node().broker.as_ref().unwrap().memory_used()
    }

    pub fn peak_memory(&self) -> usize {
        self.status().memory_peak
    }

    /// The most steps of work that one turn of the loop has had.
    pub fn busiest_turn(&self) -> usize {
        self.node().broker.as_ref().unwrap().busiest_turn()
    }

    pub fn lost(&self, cause: Loss) -> u64 {
        self.status().counters.lost[cause]
    }

    pub fn refused(&self, cause: Refusal) -> u64 {
        self.status().counters.refused[cause]
    }

    /// How many lines of the log hold all these words.
    pub fn logged(&self, words: &[&str]) -> usize {
        self.node().log.iter().filter(|line| words.iter().all(|word| line.contains(word))).count()
    }
}

/// The store and the password file.
impl Hub {
    pub fn disk(&self) -> RefMut<'_, Disk> {
        RefMut::map(self.node(), |node| node.disk.as_mut().unwrap())
    }

    pub fn hold_syncs(&self) {
        self.disk().holds_syncs = true;
    }

    pub fn hold_loads(&self) {
        self.disk().holds_loads = true;
    }

    /// Answers the oldest load that is held.
    pub fn load_once(&self) {
        let loaded = self.disk().loads.extract_if(.., |_| true).next();
        loaded.into_iter().for_each(|loaded| self.input(Input::Loaded(loaded)));
    }

    pub fn hold_logins(&self) {
        self.node().holds_logins = true;
    }

    /// Answers whatever was held, and holds nothing more.
    pub fn release(&self) {
        self.step(|world| {
            let node = &mut world.nodes[self.node];
            node.holds_logins = false;
            node.disk.iter_mut().for_each(|disk| (disk.holds_syncs, disk.holds_loads) = (false, false));
        });
    }

    /// Makes safe what the store has been handed so far, and holds what comes after.
    pub fn sync_once(&self) {
        self.step(|world| {
            world.nodes[self.node].disk.as_mut().unwrap().holds_syncs = false;
            world.sync(self.node);
            world.nodes[self.node].disk.as_mut().unwrap().holds_syncs = true;
        });
    }

    pub fn set_health(&self, health: Health) {
        self.disk().health = health;
        self.input(Input::StoreHealth(health));
    }

    pub fn set_writable(&self, writable: bool) {
        let health = Health { writable, ..self.disk().health };
        self.set_health(health);
    }

    /// Reports what the store's queues take, as a store does from time to time.
    pub fn report_stored(&self, queued_bytes: u64) {
        self.input(Input::StoreUsage(StoreUsage { queued_bytes, ..StoreUsage::default() }));
    }

    /// Messages in the store's queues.
    pub fn stored_messages(&self) -> u64 {
        self.disk().written.queues().map(|queue| queue.len).sum()
    }

    /// Takes a user out of the password file. Until then `NAME-secret` is everybody's password.
    pub fn revoke(&self, user: &str) {
        self.node().revoked.push(user.into());
    }

    pub fn answer_logins_in_reverse(&self) {
        self.node().logins.reverse();
        self.release();
    }

    /// Answers the oldest login that is held, and gives it.
    pub fn answer_login(&self, verdict: Verdict) -> hikyaku_core::Login {
        let login = self.node().logins.remove(0);
        self.input(Input::Authenticated(login.ticket, verdict));
        login
    }
}

/// Clients.
impl Hub {
    /// Opens a connection and says nothing. `None` if it is not accepted.
    pub fn open(&self, hello: &Hello) -> Option<Peer> {
        let mut socket = None;
        self.step(|world| socket = world.accept(self.node, hello.port, hello.identity));
        self.world.borrow_mut().sockets[socket?].version = hello.version;
        Some(Peer::new(self.world.clone(), socket?))
    }

    /// Sends CONNECT, and leaves the answer unread.
    pub fn knock(&self, hello: Hello) -> Peer {
        let peer = self.open(&hello).expect("the connection is accepted");
        peer.send_bytes(&hello.bytes());
        peer
    }

    #[track_caller]
    pub fn connect(&self, hello: Hello) -> Peer {
        let mut peer = self.knock(hello);
        peer.connack = peer.read_connack();
        assert_eq!(peer.connack.reason, Reason::SUCCESS);
        peer
    }

    /// Why this CONNECT is refused.
    #[track_caller]
    pub fn refusal(&self, hello: Hello) -> Reason {
        let peer = self.knock(hello);
        let connack = peer.read_connack();
        assert!(connack.reason.is_error() && !connack.session_present && peer.is_closed(), "{connack:?}");
        connack.reason
    }

    /// A new MQTT 5 client with a clean session.
    #[track_caller]
    pub fn client(&self) -> Peer {
        let name = format!("c{}", self.world.borrow().sockets.len());
        self.connect(hello(&name))
    }

    #[track_caller]
    pub fn subscriber(&self, filter: &str, options: u8) -> Peer {
        self.client().subscribe(filter, options)
    }

    /// Leaves a persistent session behind, subscribed to the filter.
    #[track_caller]
    pub fn absentee(&self, client_id: &str, filter: &str, options: u8) {
        self.connect(hello(client_id).persistent()).subscribe(filter, options).leave();
    }

    /// Connects to a session that must be there.
    #[track_caller]
    pub fn resume(&self, client_id: &str) -> Peer {
        let peer = self.connect(hello(client_id).persistent());
        assert!(peer.connack.session_present, "{client_id} has no session");
        peer
    }

    /// A client comes, publishes these and leaves. Gives the number that were accepted.
    #[track_caller]
    pub fn offer_all(&self, messages: impl IntoIterator<Item = Msg>) -> usize {
        let writer = self.client();
        let accepted = writer.offer_all(messages).iter().filter(|reason| !reason.is_error()).count();
        writer.leave();
        accepted
    }

    /// The client `w` offers numbered messages of 1 KiB. Gives the number that were accepted before the first had
    /// to wait or was refused.
    #[track_caller]
    pub fn fill(&self, topic: &str, count: usize) -> usize {
        let writer = self.connect(hello("w"));
        let reasons = writer.offer_all(bulk(topic, count, KIB));
        writer.leave();
        let accepted = reasons.iter().take_while(|reason| !reason.is_error()).count();
        assert!(reasons[accepted..].iter().all(|&reason| reason == Reason::QUOTA_EXCEEDED), "{reasons:?}");
        accepted
    }

    #[track_caller]
    pub fn publish_all(&self, messages: impl IntoIterator<Item = Msg>) {
        let messages = list(messages);
        assert_eq!(messages.len(), self.offer_all(messages), "some were refused");
    }

    #[track_caller]
    pub fn publish(&self, message: Msg) {
        self.publish_all([message]);
    }

    #[track_caller]
    pub fn publish_numbers(&self, topic: &str, numbers: Range<usize>) {
        self.publish_all(numbers.map(|number| msg(topic, number)));
    }

    /// The retained messages that a new subscriber gets.
    #[track_caller]
    pub fn retained(&self, filter: &str) -> Vec<Msg> {
        let reader = self.subscriber(filter, 2);
        let messages = reader.drain();
        reader.leave();
        messages
    }
}

/// Bridges.
impl Hub {
    /// Waits for the next dial to a host that is no broker.
    pub fn call(&self) -> Peer {
        self.wait_until(|node| !node.calls.is_empty());
        self.pending_call().unwrap()
    }

    pub(super) fn pending_call(&self) -> Option<Peer> {
        let socket = self.node().calls.pop_front()?;
        Some(Peer::new(self.world.clone(), socket))
    }

    /// Waits for the next dial and accepts its CONNECT, with no session.
    pub fn answer(&self) -> Peer {
        self.call().welcome(false, &[])
    }

    /// The same, with a session.
    pub fn answer_again(&self) -> Peer {
        self.call().welcome(true, &[])
    }

    /// Every dial so far: its time in milliseconds, and its host.
    pub fn dials(&self) -> Vec<(u64, String)> {
        self.node().dials.clone()
    }

    /// Breaks the links to a host, and makes dials to it fail.
    pub fn cut(&self, host: &str) {
        self.step(|world| {
            world.unreachable.push(host.into());
            world.links_to(host).into_iter().for_each(|end| world.close(end, Some("connection reset")));
        });
    }

    /// Makes the links to a host go silent, and dials to it fail.
    pub fn freeze(&self, host: &str) {
        self.step(|world| {
            world.unreachable.push(host.into());
            world.links_to(host).into_iter().for_each(|end| world.sockets[end].is_stalled = true);
        });
    }

    /// Lets dials to a host through again, and waits for the next.
    pub fn mend(&self, host: &str) {
        self.world.borrow_mut().unreachable.retain(|cut| cut != host);
        let before = self.dials().len();
        self.wait_until(|node| node.dials[before..].iter().any(|(_, dialled)| dialled == host));
    }
}
