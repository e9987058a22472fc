//! The broker with its sockets and slow jobs, ready for a runtime to drive.
//!
//! A [`Runtime`] only waits. Its whole loop is:
//!
//! ```text
//! while engine.turn().is_continue() {
//!     wait for a socket, for the waker, or for engine.timeout()
//!     engine.ready(token, readable, writable) for each socket that is ready
//! }
//! ```
//!
//! A turn never blocks. Accepting, dialling, password checks and the disk have threads of their own, which send
//! their results to the engine as commands.

mod accept;
mod bind;
mod client;
mod command;
mod connection;
mod connections;
#[cfg(feature = "program")]
pub(crate) mod control;
mod dial;
#[cfg(feature = "postgres")]
mod failover;
mod handle;
mod handshakes;
mod logins;
mod pipe;
pub(crate) mod prepared;
mod proxy;
mod runtime;
mod start;
mod wait;

use std::collections::HashMap;
use std::io;
use std::ops::ControlFlow;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::{self, Duration};

use hikyaku_core::config::{Address, Secret};
use hikyaku_core::log::Level;
use hikyaku_core::status::Role;
use hikyaku_core::{Action, Broker, ConnectionId, Input, Instant, Peer};
pub use socket2::Socket;

use self::accept::{Accepted, Listeners, Throttle};
pub use self::client::{Client, ClientError, Delivery, Message, PendingPublish, Session};
use self::command::{Command, CommandSender};
use self::connection::{ClientHandshake, Connection, Phase};
use self::connections::{Connections, READ_QUANTUM};
use self::dial::Link;
pub use self::handle::Handle;
use self::handle::ReloadState;
use self::logins::Logins;
pub use self::pipe::{PipeReader, PipeStream, PipeWriter};
use self::prepared::{IN_PROCESS, Prepared};
pub use self::runtime::{Reactor, Runtime, Stream, Token};
pub use self::start::Options;
use self::wait::Cancel;
use crate::log::Logger;
use crate::store::StoreThread;
use crate::{Error, describe_error};

/// What a program needs to start and use a broker, which both runtimes export as their own.
pub mod api {
    pub use hikyaku_core::codec::{QoS, Reason};
    pub use hikyaku_core::{Login, config as rules, log::Levels, status};

    pub use super::{ClientError, Delivery, Handle, Message, Options, PendingPublish, Session};
    pub use crate::config::{self, Listener, Settings};
    pub use crate::properties::Properties;
    pub use crate::store::Error as StoreError;
    pub use crate::{Error, log};
}

const COMMANDS_PER_TURN: usize = 1024;
/// How long a stop waits for peers to close.
const STOP_GRACE: Duration = Duration::from_millis(100);

/// A running broker. Dropping it closes every connection, syncs the store and frees all its threads.
pub struct Engine {
    /// This field is dropped first, which wakes every thread that still waits for the answer to a command.
    inbox: Receiver<Command>,
    core: Core,
    stage: Stage,
    prepared: Prepared,
    connections: Connections,
    reactor: Box<dyn Reactor>,
    listeners: Listeners,
    dials: HashMap<ConnectionId, Cancel>,
    logins: Logins,
    #[cfg(feature = "program")]
    control: control::Control,
    /// For the answers to this core's logins and dials.
    jobs: CommandSender,
    store: Option<StoreThread>,
    /// This field is dropped after the store, whose lease it then gives up.
    #[cfg(feature = "postgres")]
    failover: Option<failover::Failover>,
    #[cfg(feature = "status")]
    http: Option<crate::status::Server>,
    refusals: Throttle,
    handle: Handle,
    /// Handles hold this weakly, so that they do not keep the log's thread alive after a stop.
    _reload: Arc<Mutex<ReloadState>>,
}

/// The core, with the clock and the log that it does not have itself.
struct Core {
    broker: Broker,
    /// The start, on the system's clock and on the core's clock.
    origin: (time::Instant, Instant),
    /// When this turn began.
    now: Instant,
    logger: Logger,
}

impl Core {
    fn read_clock(&mut self) {
        self.now = self.origin.1 + self.origin.0.elapsed();
    }

    fn tell(&mut self, input: Input<'_>) {
        self.broker.handle(self.now, input);
    }

    fn dialled(&mut self, id: ConnectionId, password: Option<&Secret>) {
        self.tell(password.map_or(Input::Dialled(id), |password| Input::DialledWithPassword(id, password)));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    /// A stop was requested. This turn reads the input that came before it, and then tells the core.
    AskedToStop,
    /// The core is disconnecting the clients and bridges.
    Stopping,
    /// The core has stopped, and the peers have until this time to close their sockets.
    Stopped(Instant),
}

impl Engine {
    /// Control of this broker from other threads and tasks.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Records that a stream is ready, for the next turn.
    pub fn ready(&mut self, token: Token, readable: bool, writable: bool) {
        self.connections.ready(token, readable, writable);
    }

    /// How long the runtime may wait before the next turn; `None` is until something happens.
    pub fn timeout(&self) -> Option<Duration> {
        if self.connections.has_work() {
            return Some(Duration::ZERO);
        }
        let stage_end = match self.stage {
            Stage::Stopped(until) if until > self.core.now => Some(until),
            _ => None,
        };
        let deadlines = [self.core.broker.deadline(), self.connections.deadline(), stage_end];
        let timeout = deadlines.into_iter().flatten().min().map(|deadline| deadline.since(self.core.now));
        #[cfg(feature = "postgres")]
        let timeout = timeout.into_iter().chain(self.lease_left()).min();
        timeout
    }

    /// Does a bounded amount of the work that needs no waiting. Returns `Break` once the broker has stopped.
    pub fn turn(&mut self) -> ControlFlow<()> {
        #[cfg(feature = "postgres")]
        self.check_lease();
        self.core.read_clock();
        if self.handle.commands.take_wake_up() {
            self.run_commands();
        }
        self.read_connections();
        self.connections.report_hang_ups(&mut self.core);
        self.connections.advance_handshakes(&mut self.core);
        self.connections.expire(&self.prepared.config.limits, &mut self.core);
        if self.stage == Stage::AskedToStop {
            self.stage = Stage::Stopping;
            self.core.tell(Input::Stop);
        }
        // The core gets no new turn until all its output has been offered to the sockets, or that would pile up.
        if !self.connections.is_in_write_round() {
            self.core.tell(Input::Tick);
        }
        self.act();
        if self.connections.take_any_ended() {
            self.logins.retain(|ticket| self.core.broker.awaits(ticket));
        }
        if self.prepared.logs_to_topic {
            self.announce_log();
        }
        let Stage::Stopped(end) = self.stage else { return ControlFlow::Continue(()) };
        let is_done =
            self.connections.is_empty() || (end <= self.core.now && !self.connections.is_flushing());
        if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// Blocks until the store is synced and every thread has ended. It fails if the store could not be written.
    pub fn finish(mut self) -> Result<(), Error> {
        self.halt();
        let closed = self.store.take().map_or(Ok(()), StoreThread::close);
        self.core.logger.flush();
        closed.map_err(Error::Save)
    }

    /// Stops the core without waiting for any peer, so that it hands the store everything that is still unsaved.
    fn halt(&mut self) {
        // Read once more, because the input since the last turn may hold acknowledgements.
        self.core.read_clock();
        self.ask_to_stop();
        self.run_commands();
        self.connections.assume_all_ready();
        self.read_connections();
        // A round that is under way would leave out the connections that it has passed already.
        self.finish_write_round();
        self.core.tell(Input::Stop);
        self.act();
        self.finish_write_round();
        self.connections.abandon(&mut self.core);
        self.perform_actions();
        while let Some(deadline) = self.core.broker.deadline() {
            self.core.now = deadline;
            self.core.tell(Input::Tick);
            self.perform_actions();
        }
    }

    fn finish_write_round(&mut self) {
        while self.connections.is_in_write_round() {
            self.act();
        }
    }

    fn ask_to_stop(&mut self) {
        if self.stage == Stage::Running {
            self.listeners.close();
            #[cfg(feature = "program")]
            self.control.close_socket();
            self.stage = Stage::AskedToStop;
        }
    }

    /// Reads each ready connection once. After every `READ_QUANTUM` bytes it also sends the output so far, while
    /// that is still in the processor's cache.
    fn read_connections(&mut self) {
        let mut bytes_read = 0;
        for _ in 0..self.connections.waiting_to_be_read() {
            if bytes_read >= READ_QUANTUM {
                self.act();
                bytes_read = 0;
            }
            bytes_read += self.connections.read_next(&mut self.core);
        }
    }

    fn act(&mut self) {
        // The process may have been frozen since the turn began.
        #[cfg(feature = "postgres")]
        self.check_lease();
        self.perform_actions();
        self.connections.write_some(&mut self.core);
        self.perform_actions();
    }

    fn perform_actions(&mut self) {
        const NO_STORE: &str = "a broker that was started without a store has no use for one";
        while let Some(action) = self.core.broker.next_action() {
            match action {
                Action::Send(id) => self.connections.send(id),
                Action::Pause(id) => self.connections.set_paused(id, true),
                Action::Resume(id) => self.connections.set_paused(id, false),
                Action::Close(id) => {
                    self.dials.remove(&id);
                    self.connections.close(id, self.core.now);
                }
                Action::Dial { connection, bridge, address } => {
                    if let Err(error) = self.dial(connection, &bridge, address) {
                        self.report_failure(connection, &error);
                    }
                }
                Action::Authenticate(login) => {
                    let ticket = login.ticket;
                    if let Some(verdict) = self.logins.check(login, &self.prepared.checker) {
                        self.core.tell(Input::Authenticated(ticket, verdict));
                    }
                }
                Action::Store(batch) => self.store.as_ref().expect(NO_STORE).store(batch),
                Action::Load(load) => self.store.as_ref().expect(NO_STORE).load(load),
                #[cfg(feature = "program")]
                Action::Reply(id, answer) => self.control.answer(id, *answer),
                #[cfg(not(feature = "program"))]
                Action::Reply(..) => unreachable!("only the binaries take commands"),
                Action::Log(level, line) => self.core.logger.log(level, &line),
                Action::Stopped => self.stage = Stage::Stopped(self.core.now + STOP_GRACE),
            }
        }
    }

    /// Publishes this turn's lines for `log_dest topic`.
    fn announce_log(&mut self) {
        let lines = self.core.logger.announcements();
        if !lines.is_empty() {
            for (topic, line) in &lines {
                self.core.tell(Input::Announce { topic, payload: line.as_bytes() });
            }
            self.act();
        }
    }

    fn run_commands(&mut self) {
        #[cfg(feature = "postgres")]
        self.handle_events();
        let (mut clients, mut commands) = (0, 0);
        while clients < accept::BATCH
            && let Some(accepted) = self.listeners.next()
        {
            self.add_client(accepted);
            clients += 1;
        }
        while commands < COMMANDS_PER_TURN
            && let Ok(command) = self.inbox.try_recv()
        {
            self.run_command(command);
            commands += 1;
        }
        if clients == accept::BATCH || commands == COMMANDS_PER_TURN {
            self.handle.commands.wake();
        }
    }

    fn run_command(&mut self, command: Command) {
        let is_running = self.stage == Stage::Running;
        match command {
            Command::Input(input) => self.core.tell(input),
            Command::ForCore(core, command) if self.jobs.is_for(core) => self.run_command(*command),
            Command::Ready(token) => self.ready(token, true, true),
            Command::Dialled(id, outcome) => {
                if let Err(error) = self.finish_dial(id, outcome) {
                    self.report_failure(id, &error);
                }
            }
            Command::Inspect(read) => {
                // An idle core has not been told the time since its last turn.
                if !self.connections.is_in_write_round() {
                    self.core.tell(Input::Tick);
                }
                read(&mut self.core.broker);
            }
            #[cfg(feature = "program")]
            Command::Save => self.store.iter().for_each(StoreThread::sync),
            #[cfg(feature = "program")]
            Command::Administer(_, sender) if self.handle.role() != Role::Active => {
                drop(sender.send(Err(hikyaku_core::admin::Error::Standby)))
            }
            #[cfg(feature = "program")]
            Command::Administer(command, sender) => self.core.tell(self.control.ask(command, sender)),
            #[cfg(feature = "program")]
            Command::WithStore(work) => match &self.store {
                #[cfg(feature = "postgres")]
                Some(_) if self.failover.is_some() => work(None),
                Some(thread) => thread.run(move |store| work(Some(store))),
                None => work(None),
            },
            Command::Client(incoming, outgoing) if is_running && self.handle.role() == Role::Active => {
                self.add_in_process(incoming, outgoing)
            }
            Command::Reload(prepared) if is_running => self.reload(*prepared),
            Command::Stop => self.ask_to_stop(),
            Command::Client(..) | Command::ForCore(..) | Command::Reload(_) => {}
        }
    }

    fn add_client(&mut self, Accepted { socket, listener, address }: Accepted) {
        #[cfg(feature = "status")]
        if let Some(access) = self.prepared.http.get(&listener) {
            return self.http.as_mut().expect("it starts before any listener").serve(socket, address, access);
        }
        if self.handle.role() != Role::Active {
            return;
        }
        let transport = self.prepared.acceptors[&listener].accept();
        let phase = if transport.is_some() {
            let until = self.core.now + self.prepared.config.limits.connect_timeout;
            Phase::Accepting(Box::new(ClientHandshake { listener, address: address.clone(), until }))
        } else {
            let peer = Peer { listener, address: &address, identity: None };
            let Some(id) = self.core.broker.accept(self.core.now, peer) else { return };
            Phase::Open(id)
        };
        match self.reactor.check_capacity(self.connections.len()).and_then(|()| self.attach(socket)) {
            Ok(stream) => self.connections.insert(Connection::new(stream, Some(listener), transport, phase)),
            Err(error) if let Phase::Open(id) = phase => self.report_failure(id, &error),
            Err(error) if self.refusals.allows() => {
                let line = format!("Client connection from {address} denied: {}.", describe_error(&error));
                self.core.logger.log(Level::Warning, &line);
            }
            Err(_) => {}
        }
    }

    fn add_in_process(&mut self, incoming: PipeReader, outgoing: PipeWriter) {
        let peer = Peer { listener: IN_PROCESS, address: "this program", identity: None };
        if let Some(id) = self.core.broker.accept(self.core.now, peer) {
            let waker = self.handle.commands.waker(self.connections.next_token());
            let stream = Box::new(PipeStream::new(incoming, outgoing, waker));
            self.connections.insert(Connection::new(stream, None, None, Phase::Open(id)));
        }
    }

    /// Registers the socket under the next free token, so its connection must be inserted next.
    fn attach(&mut self, socket: Socket) -> io::Result<Box<dyn Stream>> {
        // This fails for a Unix socket, which has no Nagle delay to turn off.
        socket.set_tcp_nodelay(self.prepared.tcp_nodelay).ok();
        let token = self.connections.next_token();
        self.reactor.attach(socket, token, &|| self.handle.commands.waker(token))
    }

    fn dial(&mut self, id: ConnectionId, bridge: &str, address: Address) -> io::Result<()> {
        let dialler = self.prepared.bridges.get(bridge).cloned();
        let dialler = dialler.ok_or_else(|| io::Error::other("a reload has removed the bridge"))?;
        self.dials.insert(id, dialler.start(id, address, self.jobs.clone())?);
        Ok(())
    }

    fn finish_dial(&mut self, id: ConnectionId, outcome: io::Result<Box<Link>>) -> io::Result<()> {
        // The core may have cancelled this dial in the meantime.
        let Some(_cancel) = self.dials.remove(&id) else { return Ok(()) };
        let Link { socket, transport, password } = *outcome?;
        let stream = self.attach(socket)?;
        let phase = if transport.is_some() {
            Phase::Connecting(id, password.map(Box::new))
        } else {
            self.core.dialled(id, password.as_ref());
            Phase::Open(id)
        };
        self.connections.insert(Connection::of_bridge(stream, transport, phase));
        Ok(())
    }

    fn report_failure(&mut self, id: ConnectionId, error: &io::Error) {
        self.core.tell(Input::Closed(id, Some(&describe_error(error))));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // After a panic the core's state cannot be trusted. The store already holds all that was acknowledged.
        if self.store.is_some() && !std::thread::panicking() {
            self.halt();
        }
    }
}
