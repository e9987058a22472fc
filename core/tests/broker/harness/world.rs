//! The driver: it moves bytes, keeps the clock, and plays the disk and the password file.

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;

use hikyaku_core::codec::{Frame, Packet, Version};
use hikyaku_core::config::{Config, ListenerId};
use hikyaku_core::store::{Batch, Health, Loaded, MemoryStore};
use hikyaku_core::{Action, Broker, ConnectionId, Input, Instant, Login, Peer, Recovery, Verdict, admin};

#[derive(Default)]
pub struct World {
    /// In milliseconds.
    pub now: u64,
    pub nodes: Vec<Node>,
    pub sockets: Vec<Socket>,
    /// Hosts to which a dial fails at once.
    pub unreachable: Vec<String>,
}

#[derive(Default)]
pub struct Node {
    pub host: String,
    pub config: Config,
    pub broker: Option<Broker>,
    /// How far its clock is behind the world's.
    pub lag: u64,
    pub disk: Option<Disk>,
    pub sockets: BTreeMap<ConnectionId, usize>,
    /// Dials to hosts that are no node, which wait for the test.
    pub calls: VecDeque<usize>,
    /// When it dialled, and whom.
    pub dials: Vec<(u64, String)>,
    pub logins: Vec<Login>,
    pub holds_logins: bool,
    /// Users who are no longer in the password file.
    pub revoked: Vec<String>,
    pub log: Vec<String>,
    pub replies: VecDeque<Result<admin::Reply, admin::Error>>,

    pub has_stopped: bool,
}

/// The least that a store may do: it syncs only when somebody waits, or when time passes.
pub struct Disk {
    pub written: MemoryStore,
    pub safe: MemoryStore,
    pub safe_time: Instant,
    pub unsynced: Vec<Batch>,
    pub loads: Vec<Loaded>,
    pub holds_syncs: bool,
    pub holds_loads: bool,
    pub health: Health,
    pub syncs: usize,
    pub bytes_written: usize,
    pub bytes_read: usize,
}

impl Default for Disk {
    fn default() -> Self {
        Self {
            written: MemoryStore::default(),
            safe: MemoryStore::default(),
            safe_time: Instant::default(),
            unsynced: Vec::new(),
            loads: Vec::new(),
            holds_syncs: false,
            holds_loads: false,
            health: Health { room: 1 << 40, writable: true },
            syncs: 0,
            bytes_written: 0,
            bytes_read: 0,
        }
    }
}

/// A broker's end of a connection. The other is a scripted peer, or another broker's socket.
pub struct Socket {
    pub node: usize,
    pub connection: ConnectionId,
    /// The host, if the broker dialled.
    pub dialled: Option<String>,
    pub linked_to: Option<usize>,
    pub version: Version,
    pub is_open: bool,
    pub is_paused: bool,
    /// The other end reads nothing.
    pub is_stalled: bool,
    pub answers_pings: bool,
    /// The other end has closed, which the broker learns after `inbound`.
    pub has_hung_up: bool,
    pub has_output: bool,
    /// The most that one write takes.
    pub write_size: usize,
    pub inbound: VecDeque<u8>,
    pub outbound: Vec<u8>,
    pub heard: VecDeque<Packet<'static>>,
    /// The length of every packet that was ever heard.
    pub sizes: Vec<usize>,
    last_heard: Option<Packet<'static>>,
    pub aliases: BTreeMap<u32, String>,
    pub last_packet_id: u16,
}

impl World {
    pub fn clock(&self, node: usize) -> Instant {
        Instant::from_millis(self.now - self.nodes[node].lag)
    }

    pub fn start(&mut self, index: usize) {
        let now = self.clock(index);
        let node = &mut self.nodes[index];
        let (config, seed) = (node.config.clone(), index as u64 + 1);
        node.broker = Some(match &node.disk {
            None => Broker::new(config, seed, now),
            Some(disk) => {
                let mut recovery = Recovery::new(config, seed, now, disk.health);
                // Any order must do, and backwards puts most records before their owners'.
                for (key, value) in disk.safe.records().collect::<Vec<_>>().into_iter().rev() {
                    recovery.record(key, value).unwrap();
                }
                disk.safe.queues().for_each(|queue| recovery.queue(queue));
                recovery.finish()
            }
        });
    }

    /// Cuts the power: what was not synced is gone.
    pub fn crash(&mut self, index: usize) {
        for socket in std::mem::take(&mut self.nodes[index].sockets).into_values() {
            self.forget(socket);
        }
        let node = &mut self.nodes[index];
        (node.broker, node.has_stopped) = (None, false);
        node.calls.clear();
        node.logins.clear();
        if let Some(disk) = &mut node.disk {
            let (safe, safe_time, health) = (disk.safe.clone(), disk.safe_time, disk.health);
            *disk = Disk { written: safe.clone(), safe, safe_time, health, ..Disk::default() };
        }
    }

    pub fn handle(&mut self, node: usize, input: Input<'_>) {
        let now = self.clock(node);
        self.nodes[node].broker.as_mut().expect("the broker runs").handle(now, input);
    }

    pub fn accept(&mut self, node: usize, port: u16, identity: Option<&str>) -> Option<usize> {
        let peer = Peer { listener: ListenerId { port, ordinal: 0 }, address: "192.0.2.1:5000", identity };
        let now = self.clock(node);
        let connection = self.nodes[node].broker.as_mut()?.accept(now, peer)?;
        Some(self.add_socket(node, connection, None))
    }

    fn add_socket(&mut self, node: usize, connection: ConnectionId, dialled: Option<String>) -> usize {
        self.nodes[node].sockets.insert(connection, self.sockets.len());
        self.sockets.push(Socket {
            node,
            connection,
            dialled,
            linked_to: None,
            version: Version::V5,
            is_open: true,
            is_paused: false,
            is_stalled: false,
            answers_pings: true,
            has_hung_up: false,
            has_output: false,
            write_size: usize::MAX,
            inbound: VecDeque::new(),
            outbound: Vec::new(),
            heard: VecDeque::new(),
            sizes: Vec::new(),
            last_heard: None,
            aliases: BTreeMap::new(),
            last_packet_id: 0,
        });
        self.sockets.len() - 1
    }

    /// Ends a connection from outside the broker.
    pub fn close(&mut self, socket: usize, error: Option<&str>) {
        let Socket { node, connection, is_open, .. } = self.sockets[socket];
        if is_open {
            self.forget(socket);
            self.handle(node, Input::Closed(connection, error));
        }
    }

    /// Both ends of every connection that was dialled to a host.
    pub fn links_to(&self, host: &str) -> Vec<usize> {
        let local = (0..self.sockets.len()).filter(|&end| self.sockets[end].dialled.as_deref() == Some(host));
        local.flat_map(|end| [Some(end), self.sockets[end].linked_to]).flatten().collect()
    }

    fn forget(&mut self, index: usize) {
        let socket = &mut self.sockets[index];
        socket.is_open = false;
        self.nodes[socket.node].sockets.remove(&socket.connection);
        self.nodes[socket.node].calls.retain(|&call| call != index);
        if let Some(other) = socket.linked_to.filter(|_| !socket.is_stalled) {
            self.sockets[other].has_hung_up = true;
        }
    }

    /// Runs until nothing more happens, and checks the invariants.
    pub fn settle(&mut self) {
        self.run();
        self.nodes.iter().filter_map(|node| node.broker.as_ref()).for_each(Broker::check_invariants);
    }

    pub fn run(&mut self) {
        for _ in 0..20_000 {
            if !(0..self.nodes.len()).any(|node| self.step(node)) {
                return;
            }
        }
        panic!("the brokers never fall quiet");
    }

    pub fn wait(&mut self, seconds: u64) {
        let end = self.now + seconds * 1000;
        while self.now < end {
            self.tick(end);
        }
    }

    /// Moves the clock to the next deadline, but not past `limit`.
    pub fn tick(&mut self, limit: u64) {
        (0..self.nodes.len()).for_each(|node| self.sync(node));
        self.run();
        let deadline = |node: &Node| Some(node.broker.as_ref()?.deadline()?.as_millis() + node.lag);
        let next = self.nodes.iter().filter_map(deadline).fold(limit, u64::min);
        assert!(next > self.now, "a deadline stays in the past");
        self.now = next;
        self.run();
    }

    pub fn sync(&mut self, node: usize) {
        let Some(disk) = self.nodes[node].disk.as_mut().filter(|disk| !disk.holds_syncs) else { return };
        let Some(&Batch { number, time, .. }) = disk.unsynced.last() else { return };
        disk.unsynced.drain(..).for_each(|batch| disk.safe.apply(&batch.changes).unwrap());
        (disk.safe_time, disk.syncs) = (time, disk.syncs + 1);
        self.handle(node, Input::Stored(number));
    }

    /// Does one round of a node's work, and tells whether there was any.
    fn step(&mut self, index: usize) -> bool {
        let now = self.clock(index);
        let Some(broker) = &mut self.nodes[index].broker else { return false };
        if let Some(action) = broker.next_action() {
            self.perform(index, action);
            return true;
        }
        let is_due = broker.deadline().is_some_and(|deadline| deadline <= now);
        let sockets: Vec<usize> = self.nodes[index].sockets.values().copied().collect();
        if sockets.into_iter().filter(|&socket| self.write(socket) || self.read(socket)).count() > 0 {
            return true;
        }
        if is_due {
            self.handle(index, Input::Tick);
            return true;
        }
        self.answer(index)
    }

    /// Answers a login, a load or a sync.
    fn answer(&mut self, index: usize) -> bool {
        let node = &mut self.nodes[index];
        if !node.holds_logins && !node.logins.is_empty() {
            let login = node.logins.remove(0);
            let secret = format!("{}-secret", login.username);
            let is_right = login.password.is_some_and(|password| password.expose() == secret.as_bytes());
            let is_known = !node.revoked.contains(&login.username);
            let verdict = if is_right && is_known { Verdict::Accepted } else { Verdict::Rejected };
            self.handle(index, Input::Authenticated(login.ticket, verdict));
            return true;
        }
        let Some(disk) = &mut node.disk else { return false };
        if !disk.holds_loads && !disk.loads.is_empty() {
            let loaded = disk.loads.remove(0);
            self.handle(index, Input::Loaded(loaded));
            return true;
        }
        let is_awaited = disk.unsynced.iter().any(|batch| batch.awaited || node.has_stopped);
        let must_sync = is_awaited && !disk.holds_syncs;
        if must_sync {
            self.sync(index);
        }
        must_sync
    }

    fn perform(&mut self, index: usize, action: Action) {
        let node = &mut self.nodes[index];
        let socket = |connection| node.sockets.get(&connection).copied();
        match action {
            Action::Send(id) => socket(id).into_iter().for_each(|at| self.sockets[at].has_output = true),
            Action::Pause(id) => socket(id).into_iter().for_each(|at| self.sockets[at].is_paused = true),
            Action::Resume(id) => socket(id).into_iter().for_each(|at| self.sockets[at].is_paused = false),
            Action::Close(id) => socket(id).into_iter().for_each(|at| self.forget(at)),
            Action::Dial { connection, address, .. } => self.dial(index, connection, address.host),
            Action::Authenticate(login) => node.logins.push(login),
            Action::Store(batch) => {
                let disk = node.disk.as_mut().expect("only a broker with a store stores");
                disk.written.apply(&batch.changes).unwrap();
                disk.bytes_written += batch.changes.len();
                disk.unsynced.push(batch);
            }
            Action::Load(load) => {
                let disk = node.disk.as_mut().expect("only a broker with a store loads");
                let loaded = disk.written.load(&load);
                disk.bytes_read += loaded.items.iter().map(|item| item.message.len()).sum::<usize>();
                disk.loads.push(loaded);
            }
            Action::Log(_, line) => {
                println!("{:>9} {}: {line}", self.now, node.host);
                node.log.push(line);
            }
            Action::Reply(_, reply) => node.replies.push_back(*reply),
            Action::Stopped => node.has_stopped = true,
        }
    }

    fn dial(&mut self, node: usize, connection: ConnectionId, host: String) {
        self.nodes[node].dials.push((self.now, host.clone()));
        let local = self.add_socket(node, connection, Some(host.clone()));
        if self.unreachable.contains(&host) {
            return self.close(local, Some("no route to host"));
        }
        let Some(remote_node) = self.nodes.iter().position(|node| node.host == host) else {
            return self.nodes[node].calls.push_back(local);
        };
        let Some(remote) = self.accept(remote_node, 0, None) else {
            return self.close(local, Some("connection refused"));
        };
        (self.sockets[local].linked_to, self.sockets[remote].linked_to) = (Some(remote), Some(local));
        self.handle(node, Input::Dialled(connection));
    }

    fn read(&mut self, index: usize) -> bool {
        let socket = &mut self.sockets[index];
        if socket.is_paused || (socket.inbound.is_empty() && !socket.has_hung_up) {
            return false;
        }
        let mut bytes = vec![0; socket.inbound.len().min(64 << 10)];
        socket.inbound.read_exact(&mut bytes).unwrap();
        let (node, connection) = (socket.node, socket.connection);
        if bytes.is_empty() {
            self.close(index, None);
        } else {
            self.handle(node, Input::Received(connection, &bytes));
        }
        true
    }

    pub fn write(&mut self, index: usize) -> bool {
        let socket = &mut self.sockets[index];
        if !socket.has_output || socket.is_stalled {
            return false;
        }
        let broker = self.nodes[socket.node].broker.as_mut().unwrap();
        let output = broker.output(socket.connection);
        let bytes = output[..output.len().min(socket.write_size)].to_vec();
        socket.has_output = !bytes.is_empty();
        if socket.has_output {
            broker.sent(socket.connection, bytes.len());
        }
        match socket.linked_to {
            Some(other) => self.sockets[other].inbound.extend(&bytes),
            None => socket.hear(&bytes),
        }
        true
    }
}

impl Socket {
    /// Splits what the broker wrote into packets. They are leaked, so that tests can hold them freely.
    fn hear(&mut self, bytes: &[u8]) {
        self.outbound.extend(bytes);
        let mut at = 0;
        while let Some(frame) = Frame::peek(&self.outbound[at..]).unwrap()
            && let Some(whole) = self.outbound.get(at..at + frame.len())
        {
            at += frame.len();
            let packet = Packet::decode(frame, whole.to_vec().leak(), self.version).unwrap();
            self.check_order(packet);
            match packet {
                Packet::Connect(connect) => self.version = connect.version,
                Packet::PingReq if self.answers_pings => {
                    self.inbound.extend(&super::encode(Packet::PingResp, self.version))
                }
                _ => {}
            }
            self.heard.push_back(packet);
            self.sizes.push(frame.len());
        }
        self.outbound.drain(..at);
    }

    /// CONNECT or CONNACK comes first and only once, and nothing follows a DISCONNECT.
    fn check_order(&mut self, packet: Packet<'static>) {
        let is_handshake = matches!(packet, Packet::Connect(_) | Packet::ConnAck(_));
        match self.last_heard.replace(packet) {
            None => assert!(is_handshake, "{packet:?} came first"),
            Some(Packet::Disconnect(..)) => panic!("{packet:?} followed DISCONNECT"),
            Some(Packet::ConnAck(refusal)) if refusal.reason.is_error() => panic!("{packet:?} came too late"),
            Some(_) => assert!(!is_handshake, "{packet:?} came again"),
        }
        if let (Packet::Disconnect(_, properties), None) = (packet, &self.dialled) {
            assert_eq!(self.version, Version::V5, "an MQTT 3 server sends no DISCONNECT");
            assert_eq!(properties.get(super::SESSION_EXPIRY), None);
        }
    }
}
