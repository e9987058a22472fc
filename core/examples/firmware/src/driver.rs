//! Moves bytes between smoltcp's sockets and the broker.

use alloc::string::ToString;
use core::time::Duration;

use hikyaku_core::config::Address;
use hikyaku_core::{Action, Broker, ConnectionId, Input, Instant, Peer};
use smoltcp::iface::{self, Interface, PollResult, SocketHandle, SocketSet, SocketStorage};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time;
use smoltcp::wire::{IpAddress, IpCidr, Ipv4Address};

use crate::ethernet::{self, Ethernet};
use crate::memory;

const OWN_ADDRESS: IpCidr = IpCidr::Ipv4(smoltcp::wire::Ipv4Cidr::new(Ipv4Address::new(10, 0, 2, 15), 24));
const PORT: u16 = 1883;

/// smoltcp has no accept queue. The two spares answer while others are closing, or all clients are in.
const LISTENERS: usize = crate::CLIENTS + 2;
/// The last is the bridge's.
const SOCKETS: usize = LISTENERS + 1;
const BUFFER_SIZE: usize = 1024;

/// How long a socket that the broker has closed may take to send its last bytes.
const LINGER: Duration = Duration::from_secs(1);

/// Each socket's bytes, coming and going. They are not on the heap.
pub type Buffers = [[[u8; BUFFER_SIZE]; 2]; SOCKETS];

/// What a socket is doing.
#[derive(Clone, Copy)]
enum Duty {
    Idle,
    Dialling(ConnectionId),
    Open(ConnectionId),
    Paused(ConnectionId),
    Closing { until: Instant },
}

impl Duty {
    fn connection(self) -> Option<ConnectionId> {
        match self {
            Self::Dialling(id) | Self::Open(id) | Self::Paused(id) => Some(id),
            Self::Idle | Self::Closing { .. } => None,
        }
    }
}

pub struct Driver {
    broker: Broker,
    device: Ethernet,
    interface: Interface,
    sockets: SocketSet<'static>,
    handles: [SocketHandle; SOCKETS],
    duties: [Duty; SOCKETS],
    dials: u16,
}

impl Driver {
    pub fn new(broker: Broker, mut device: Ethernet, buffers: &'static mut Buffers, seed: u64) -> Self {
        let mut config = iface::Config::new(ethernet::ADDRESS.into());
        config.random_seed = seed;
        let mut interface = Interface::new(config, &mut device, time::Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([OWN_ADDRESS]));

        let storage = cortex_m::singleton!(: [SocketStorage<'static>; SOCKETS] = [SocketStorage::EMPTY; _]);
        let mut sockets = SocketSet::new(&mut storage.expect("there is one driver")[..]);
        let handles = buffers.each_mut().map(|[incoming, outgoing]| {
            let mut socket =
                Socket::new(SocketBuffer::new(&mut incoming[..]), SocketBuffer::new(&mut outgoing[..]));
            socket.set_nagle_enabled(false);
            socket.set_ack_delay(None);
            // Otherwise a peer that vanished could keep a socket for ever.
            socket.set_keep_alive(Some(time::Duration::from_secs(30)));
            socket.set_timeout(Some(time::Duration::from_secs(90)));
            sockets.add(socket)
        });
        Self { broker, device, interface, sockets, handles, duties: [Duty::Idle; _], dials: 0 }
    }

    /// Does all that can be done now, and says whether anything moved.
    pub fn turn(&mut self, now: Instant) -> bool {
        let timestamp = time::Instant::from_millis(now.as_millis() as i64);
        let mut has_moved =
            self.interface.poll(timestamp, &mut self.device, &mut self.sockets) != PollResult::None;
        self.broker.handle(now, Input::Tick);
        for index in 0..SOCKETS {
            has_moved |= self.serve(index, now);
            // Actions that wait are not charged to the budget, so they are not left to pile up.
            while let Some(action) = self.broker.next_action() {
                self.act(action, now);
            }
        }
        has_moved
    }

    /// Says whether bytes moved.
    fn serve(&mut self, index: usize, now: Instant) -> bool {
        let (broker, socket) = (&mut self.broker, self.sockets.get_mut::<Socket<'_>>(self.handles[index]));
        let duty = &mut self.duties[index];
        match *duty {
            Duty::Idle if socket.may_send() => {
                let address =
                    socket.remote_endpoint().map(|remote| remote.addr.to_string()).unwrap_or_default();
                let accepted = broker.accept(now, Peer { address: &address, ..Peer::default() });
                *duty = accepted.map_or_else(|| close(socket, now), Duty::Open);
            }
            Duty::Idle if index < LISTENERS && !socket.is_open() => _ = socket.listen(PORT),
            Duty::Dialling(id) if socket.may_send() => {
                broker.handle(now, Input::Dialled(id));
                *duty = Duty::Open(id);
            }
            Duty::Open(id) if !socket.may_recv() && socket.is_open() => {
                broker.handle(now, Input::Closed(id, None));
                *duty = close(socket, now);
            }
            Duty::Dialling(id) | Duty::Open(id) | Duty::Paused(id)
                if !socket.is_open() && !socket.can_recv() =>
            {
                broker.handle(now, Input::Closed(id, Some("reset or timed out")));
                *duty = Duty::Idle;
            }
            // The bridge is still read, since its acknowledgements free memory.
            Duty::Open(id) if index < LISTENERS && socket.can_recv() && !memory::has_reserve() => {
                broker.handle(now, Input::Closed(id, Some("the heap is too fragmented")));
                *duty = close(socket, now);
            }
            Duty::Open(id) => return read(broker, id, socket, now) | write(broker, id, socket),
            Duty::Paused(id) => return write(broker, id, socket),
            Duty::Closing { .. } if !socket.is_open() => *duty = Duty::Idle,
            Duty::Closing { until } if now >= until => socket.abort(),
            Duty::Idle | Duty::Dialling(_) | Duty::Closing { .. } => {}
        }
        false
    }

    fn act(&mut self, action: Action, now: Instant) {
        let index_of = |id| self.duties.iter().position(|duty| duty.connection() == Some(id));
        match action {
            Action::Close(id) if let Some(index) = index_of(id) => {
                self.duties[index] = close(self.sockets.get_mut(self.handles[index]), now);
            }
            Action::Pause(id) if let Some(index) = index_of(id) => self.duties[index] = Duty::Paused(id),
            Action::Resume(id) if let Some(index) = index_of(id) => self.duties[index] = Duty::Open(id),
            Action::Dial { connection, address, .. } => match self.dial(&address) {
                Ok(()) => self.duties[LISTENERS] = Duty::Dialling(connection),
                Err(error) => self.broker.handle(now, Input::Closed(connection, Some(error))),
            },
            Action::Log(_, line) => println!("{line}"),
            // Every turn looks for output, and there is no store or password.
            _ => {}
        }
    }

    fn dial(&mut self, address: &Address) -> Result<(), &'static str> {
        const FIRST_EPHEMERAL_PORT: u16 = 0xC000;
        let host = IpAddress::Ipv4(address.host.parse().map_err(|_| "the host is not an IPv4 address")?);
        self.dials = self.dials.wrapping_add(1);
        let socket = self.sockets.get_mut::<Socket<'_>>(self.handles[LISTENERS]);
        socket
            .connect(self.interface.context(), (host, address.port), FIRST_EPHEMERAL_PORT | self.dials)
            .map_err(|_| "the socket is busy, or the address cannot be reached")
    }
}

fn read(broker: &mut Broker, id: ConnectionId, socket: &mut Socket<'_>, now: Instant) -> bool {
    let feed = |bytes: &mut [u8]| (bytes.len(), broker.handle(now, Input::Received(id, bytes)));
    socket.can_recv() && socket.recv(feed).is_ok()
}

fn write(broker: &mut Broker, id: ConnectionId, socket: &mut Socket<'_>) -> bool {
    let count = socket.send_slice(broker.output(id)).unwrap_or(0);
    broker.sent(id, count);
    count > 0
}

fn close(socket: &mut Socket<'_>, now: Instant) -> Duty {
    socket.close();
    Duty::Closing { until: now + LINGER }
}
