//! One life of a broker: the loop that every runtime has, with the checker listening on each socket.

use std::collections::VecDeque;
use std::time::SystemTime;

use hikyaku_core::admin;
use hikyaku_core::codec::Version;
use hikyaku_core::status::{BridgeState, BridgeStatus, ParkReason, Status};
use hikyaku_core::{Action, Broker, ConnectionId, Input, Instant, LoginTicket, Peer, Verdict};

use crate::checker::{Checker, Ending};
use crate::env::{Env, Phase};
use crate::marks::{Mark, Marks};
use crate::network::{Address, Read, Socket};
use crate::storage::{Request, Storage};
use crate::stream::{Brief, Stream};

/// The most steps of work in one turn. A run has so few clients that more means work which sets itself off again.
const LONGEST_TURN: usize = 2048;

struct Wire {
    id: ConnectionId,
    socket: Socket,
    version: Version,
    heard: Stream,
    said: Stream,
    is_dialled: bool,
    is_paused: bool,
    /// Set only by [`Action::Send`], so that output which the broker does not announce is never sent.
    has_output: bool,
    /// Set while this may be a bridge's probe, whose input the broker leaves unread until the link moves to it.
    probe: Option<Probe>,
}

struct Probe {
    /// How many links the bridge had had before.
    links: u64,
    unread: Vec<u8>,
}

impl Wire {
    fn new(id: ConnectionId, socket: Socket) -> Self {
        let (heard, said) = Default::default();
        Self {
            id,
            socket,
            version: Version::V311,
            heard,
            said,
            is_dialled: false,
            is_paused: false,
            has_output: false,
            probe: None,
        }
    }

    fn hear(&mut self, bytes: &[u8], host: &mut Host<'_>) {
        if let Some(probe) = &mut self.probe {
            return probe.unread.extend_from_slice(bytes);
        }
        let socket = self.socket;
        self.heard.feed(bytes, &mut self.version, |packet, _| {
            host.note(format_args!("[{}] <- {}", socket.0, Brief(packet)));
            host.checker.heard(socket, packet);
        });
    }

    /// Shows the checker what a probe has brought, once the broker has read it.
    fn catch_up(&mut self, broker: &Broker, host: &mut Host<'_>) {
        if let Some(probe) =
            self.probe.take_if(|probe| !probe.unread.is_empty() && bridge(broker).links > probe.links)
        {
            host.env.marks.hit(Mark::FailedBack);
            self.hear(&probe.unread, host);
        }
    }
}

fn bridge(broker: &Broker) -> BridgeStatus {
    broker.status().bridges.remove(0)
}

/// Counts the states that last a while, and that no packet shows.
fn mark_pressure(status: &Status, marks: &mut Marks) {
    marks.count(Mark::WaitedForStore, (status.waiting.for_store > 0).into());
    marks.count(Mark::JobWaited, status.groups.iter().any(|group| group.retrying > 0).into());
    for bridge in &status.bridges {
        marks.count(Mark::RateLimited, bridge.rate_limit.is_some().into());
        for parked in &bridge.parked {
            marks.hit(match parked.reason {
                ParkReason::Refused(_) => Mark::ParkedRefused,
                ParkReason::HungUp => Mark::ParkedHungUp,
                ParkReason::Unanswered => Mark::ParkedUnanswered,
            });
        }
    }
}

/// What a process needs from the machine that it runs on, for one step.
pub struct Host<'a> {
    pub site: usize,
    pub uplink: Option<Address>,
    pub link_speed: Option<u64>,
    pub wall: SystemTime,
    pub checker: &'a mut Checker,
    pub env: &'a mut Env,
}

impl Host<'_> {
    fn note(&mut self, line: std::fmt::Arguments<'_>) {
        self.env.note(format_args!("site{} {line}", self.site));
    }
}

pub struct Process {
    pub broker: Broker,
    pub storage: Option<Storage>,
    /// The broker's clock less the simulator's.
    offset: u64,
    now: Instant,
    wires: Vec<Wire>,
    /// Each with its host.
    dials: VecDeque<(ConnectionId, String)>,
    logins: VecDeque<LoginTicket>,
    /// The last batch that output may be waiting for.
    awaited: Option<u64>,
    /// Whether the broker has had an input since its actions were last drained.
    is_stirred: bool,
    is_stopping: bool,
    pub has_stopped: bool,
    pub replies: Vec<Result<admin::Reply, admin::Error>>,
}

impl Process {
    pub fn new(broker: Broker, storage: Option<Storage>, now: Instant, env: &Env) -> Self {
        Self {
            broker,
            storage,
            offset: now.as_millis().wrapping_sub(env.now),
            now,
            wires: Vec::new(),
            dials: VecDeque::new(),
            logins: VecDeque::new(),
            awaited: None,
            is_stirred: true,
            is_stopping: false,
            has_stopped: false,
            replies: Vec::new(),
        }
    }

    pub fn handle(&mut self, input: Input<'_>) {
        self.is_stirred = true;
        self.is_stopping |= matches!(input, Input::Stop);
        self.broker.handle(self.now, input);
    }

    pub fn command(&mut self, command: admin::Command) {
        self.handle(Input::Command(0, command));
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    pub fn step(&mut self, host: &mut Host<'_>) {
        self.now = Instant::from_millis(host.env.now.wrapping_add(self.offset));
        host.checker.set_time(self.now.as_millis());
        let is_due = self.broker.deadline().is_some_and(|deadline| deadline <= self.now);
        self.open_sockets(host);
        self.read(host);
        self.finish_jobs(host);
        if is_due {
            self.handle(Input::Tick);
        }
        let was_stirred = self.is_stirred;
        self.drain(host);
        while self.write(host) {
            self.drain(host);
        }
        let has_output = |socket| self.wires.iter().any(|wire| wire.socket == socket && wire.has_output);
        host.checker.caught_up(|socket| self.awaited.is_some() || has_output(socket));
        let busiest = self.broker.busiest_turn();
        assert!(busiest <= LONGEST_TURN, "a turn took {busiest} steps");
        let is_overdue = self.broker.deadline().is_some_and(|deadline| deadline < self.now);
        assert!(!(is_due && is_overdue), "a tick has left a deadline in the past");
        if was_stirred && host.env.dice.one_in(16) {
            self.broker.check_invariants();
            mark_pressure(&self.broker.status(), &mut host.env.marks);
        }
    }

    fn open_sockets(&mut self, host: &mut Host<'_>) {
        let env = &mut *host.env;
        while let Some(socket) = env.network.accept(Address::Site(host.site)) {
            self.is_stirred = true;
            match self.broker.accept(self.now, Peer { address: "peer", ..Peer::default() }) {
                Some(id) => self.wires.push(Wire::new(id, socket)),
                None => env.network.close(socket),
            }
        }
        if let Some((id, name)) = self.dials.pop_front_if(|_| env.dice.one_in(3)) {
            let fails = env.phase == Phase::Aftermath || (env.phase == Phase::Storm && env.dice.one_in(8));
            match host.uplink.filter(|_| name != "nowhere" && !fails) {
                Some(uplink) => {
                    let BridgeStatus { state, links, .. } = bridge(&self.broker);
                    let probe =
                        (state == BridgeState::Connected).then_some(Probe { links, unread: Vec::new() });
                    let socket = env.network.connect(uplink, &mut env.dice);
                    host.link_speed
                        .into_iter()
                        .for_each(|speed| env.network.slow_down(socket, speed, env.now));
                    host.checker.dialled(socket, name);
                    self.wires.push(Wire { probe, is_dialled: true, ..Wire::new(id, socket) });
                    self.handle(Input::Dialled(id));
                }
                None => self.handle(Input::Closed(id, Some("no route to the host"))),
            }
        }
    }

    fn read(&mut self, host: &mut Host<'_>) {
        let mut wires = std::mem::take(&mut self.wires);
        wires.retain_mut(|wire| {
            let Wire { id, socket, .. } = *wire;
            if wire.is_paused || host.env.dice.one_in(4) {
                return true;
            }
            match host.env.network.read(socket, host.env.now, &mut host.env.dice) {
                Read::Nothing => {}
                Read::Bytes(bytes) => {
                    wire.hear(&bytes, host);
                    self.handle(Input::Received(id, &bytes));
                    wire.catch_up(&self.broker, host);
                }
                Read::End => {
                    self.handle(Input::Closed(id, None));
                    if wire.is_dialled && wire.has_output {
                        host.checker.link_ended_with_output();
                    }
                    self.hang_up(socket, "ends", host);
                    return false;
                }
            }
            true
        });
        self.wires = wires;
    }

    fn finish_jobs(&mut self, host: &mut Host<'_>) {
        if let Some(ticket) = self.logins.pop_front_if(|_| host.env.dice.one_in(2)) {
            let is_busy = host.env.phase == Phase::Storm && host.env.dice.one_in(20);
            self.handle(Input::Authenticated(
                ticket,
                if is_busy { Verdict::Busy } else { Verdict::Accepted },
            ));
        }
        while let Some(storage) = &mut self.storage
            && let Some(answer) = storage.answers.pop_front_if(|_| !host.env.dice.one_in(4))
        {
            match answer {
                Input::StoreHealth(health) => host.checker.set_store_writable(health.writable),
                Input::Stored(safe) => self.awaited = self.awaited.filter(|&awaited| awaited > safe),
                _ => {}
            }
            match &answer {
                Input::Loaded(loaded) => host.note(format_args!("loaded {} items", loaded.items.len())),
                other => host.note(format_args!("{other:?}")),
            }
            self.handle(answer);
        }
    }

    fn drain(&mut self, host: &mut Host<'_>) {
        if !std::mem::take(&mut self.is_stirred) {
            return;
        }
        while let Some(action) = self.broker.next_action() {
            self.wires.iter_mut().for_each(|wire| wire.catch_up(&self.broker, host));
            self.perform(action, host);
        }
    }

    fn perform(&mut self, action: Action, host: &mut Host<'_>) {
        let mut change =
            |id, change: fn(&mut Wire)| self.wires.iter_mut().filter(|wire| wire.id == id).for_each(change);
        let mut request = |request| self.storage.as_mut().expect("a store").requests.push_back(request);
        match action {
            Action::Send(id) => change(id, |wire| wire.has_output = true),
            Action::Pause(id) => {
                host.env.marks.hit(Mark::Paused);
                change(id, |wire| wire.is_paused = true);
            }
            Action::Resume(id) => change(id, |wire| wire.is_paused = false),
            Action::Close(id) => {
                self.dials.retain(|(dialled, _)| *dialled != id);
                if let Some(at) = self.wires.iter().position(|wire| wire.id == id) {
                    let socket = self.wires.remove(at).socket;
                    self.hang_up(socket, "is closed", host);
                }
            }
            Action::Dial { connection, address, .. } => self.dials.push_back((connection, address.host)),
            Action::Authenticate(login) => self.logins.push_back(login.ticket),
            Action::Store(batch) => {
                host.note(format_args!("batch {}, awaited: {}", batch.number, batch.awaited));
                self.awaited = batch.awaited.then_some(batch.number).or(self.awaited);
                request(Request::Store(batch, host.wall));
            }
            Action::Load(load) => request(Request::Load(load)),
            Action::Log(_, line) => host.note(format_args!("log: {line}")),
            Action::Reply(_, reply) => self.replies.push(*reply),
            Action::Stopped => self.has_stopped = true,
        }
    }

    /// Whether any socket took anything.
    fn write(&mut self, host: &mut Host<'_>) -> bool {
        for wire in self.wires.iter_mut().filter(|wire| wire.has_output) {
            let (socket, output) = (wire.socket, self.broker.output(wire.id));
            wire.has_output = !output.is_empty();
            let count = host.env.network.write(socket, output);
            if count == 0 {
                continue;
            }
            host.env.marks.count(Mark::ShortWrite, (count < output.len()).into());
            wire.said.feed(&output[..count], &mut wire.version, |packet, size| {
                host.note(format_args!("[{}] -> {}", socket.0, Brief(packet)));
                host.checker.said(socket, packet, size);
            });
            self.broker.sent(wire.id, count);
            self.is_stirred = true;
        }
        self.is_stirred
    }

    fn hang_up(&self, socket: Socket, how: &str, host: &mut Host<'_>) {
        host.note(format_args!("[{}] {how}", socket.0));
        host.env.network.close(socket);
        host.checker.closed(socket, if self.is_stopping { Ending::Stopped } else { Ending::Closed });
    }

    pub fn dialled(&self) -> impl Iterator<Item = Socket> {
        self.wires.iter().filter(|wire| wire.is_dialled).map(|wire| wire.socket)
    }

    pub fn sockets(&self) -> impl Iterator<Item = Socket> {
        self.wires.iter().map(|wire| wire.socket)
    }
}
