//! Moves bytes between TCP sockets and the core. `embassy-net` has no accept queue, so each socket listens by itself.

use alloc::string::ToString;
use core::future::pending;

use embassy_futures::select::{Either, select};
use embassy_futures::yield_now;
use embassy_net::tcp::{State, TcpReader, TcpSocket, TcpWriter};
use embassy_net::{IpAddress, Stack};
use embassy_time::{Duration, with_timeout};
use hikyaku_core::config::{Address, ListenerId};
use hikyaku_core::{ConnectionId, Input, Peer};

use crate::driver::{Dial, Driver, has_output};

pub(crate) const BUFFER_SIZE: usize = 1024;

/// How long a connection that has ended may take over each of its last steps.
const LINGER: Duration = Duration::from_secs(1);

/// A bridge is read however full the heap is, since its acknowledgements free memory.
pub(crate) const BRIDGE_GAP: usize = 0;

const RESET: &str = "the connection was reset or timed out";

/// One socket's bytes, 1 KiB each way. Keep these in a `static`, and not on the heap.
pub struct Buffers([[u8; BUFFER_SIZE]; 2]);

impl Buffers {
    /// Buffers that no socket has used.
    pub const EMPTY: Self = Self([[0; BUFFER_SIZE]; 2]);

    pub(crate) fn socket<'a>(&'a mut self, stack: Stack<'a>) -> TcpSocket<'a> {
        let [incoming, outgoing] = &mut self.0;
        let mut socket = TcpSocket::new(stack, incoming, outgoing);
        socket.set_nagle_enabled(false);
        // Otherwise a peer that has vanished could keep a socket for ever.
        socket.set_keep_alive(Some(Duration::from_secs(30)));
        socket.set_timeout(Some(Duration::from_secs(90)));
        socket
    }
}

/// The half of a connection that bytes come from.
pub(crate) trait Source {
    /// Waits for bytes, and lends them to `take`. Returns false once no more can come.
    async fn read(&mut self, take: impl FnOnce(&[u8])) -> bool;
}

/// The half of a connection that bytes go to.
pub(crate) trait Sink {
    /// Waits for room, and lends it to `fill`, which says how much it has used. Returns false if writing has failed.
    async fn write(&mut self, fill: impl FnOnce(&mut [u8]) -> usize) -> bool;
}

impl Source for TcpReader<'_> {
    // `wait_read_ready` would never end after a hang-up, and `read_with` does.
    async fn read(&mut self, take: impl FnOnce(&[u8])) -> bool {
        self.read_with(|bytes| (bytes.len(), take(bytes))).await.is_ok()
    }
}

impl Sink for TcpWriter<'_> {
    async fn write(&mut self, fill: impl FnOnce(&mut [u8]) -> usize) -> bool {
        self.write_with(|room| (fill(room), ())).await.is_ok()
    }
}

/// Moves bytes both ways until the peer or the core ends the connection.
///
/// `memory_limit` counts bytes, and cannot see how they are scattered. So the connection is also ended if bytes come
/// while the heap has no `gap` of this size.
pub(crate) async fn carry(
    driver: &Driver,
    id: ConnectionId,
    gap: usize,
    mut source: impl Source,
    mut sink: impl Sink,
) {
    let take = |bytes: &[u8]| {
        driver.feed(match gap == 0 || (driver.options.has_gap)(gap) {
            true => Input::Received(id, bytes),
            false => Input::Closed(id, Some("the heap is too fragmented")),
        })
    };
    let reading = async {
        while driver.wait(id, |state, id| !state.is_paused(id)).await && source.read(take).await {
            // A TLS record holds many reads, and the other connections must have their turns.
            yield_now().await;
        }
    };
    let writing = async {
        let fill = |room: &mut [u8]| {
            driver.send(id, &mut |output| {
                let count = output.len().min(room.len());
                room[..count].copy_from_slice(&output[..count]);
                count
            })
        };
        while driver.wait(id, has_output).await && sink.write(fill).await {}
        // After a reset, what the peer sent before it is still to be read.
        pending::<()>().await;
    };
    select(writing, select(reading, closed(driver, id))).await;
}

/// Waits until the core has closed a connection.
pub(crate) fn closed(driver: &Driver, id: ConnectionId) -> impl Future<Output = bool> {
    driver.wait(id, |_, _| false)
}

/// Serves a connection that has no TLS.
pub(crate) async fn serve(driver: &Driver, id: ConnectionId, gap: usize, socket: &mut TcpSocket<'_>) {
    let (reader, writer) = socket.split();
    carry(driver, id, gap, reader, writer).await;
    driver.feed(Input::Closed(id, (socket.state() != State::CloseWait).then_some(RESET)));
}

/// Closes a socket in good order if its peer allows, and leaves it ready for the next connection.
pub(crate) async fn close(socket: &mut TcpSocket<'_>) {
    socket.close();
    let farewell = async {
        while Source::read(&mut socket.split().0, |_| ()).await {}
        socket.flush().await
    };
    if with_timeout(LINGER, farewell).await.is_err() {
        socket.abort();
        _ = with_timeout(LINGER, socket.flush()).await;
    }
}

/// Serves one client after another.
pub(crate) async fn listen(driver: &Driver, listener: ListenerId, gap: usize, mut socket: TcpSocket<'_>) {
    loop {
        if socket.accept(driver.options.port).await.is_ok()
            && let Some(remote) = socket.remote_endpoint()
            && let Some(id) =
                driver.accept(Peer { listener, address: &remote.addr.to_string(), identity: None })
        {
            serve(driver, id, gap, &mut socket).await;
        }
        close(&mut socket).await;
        yield_now().await;
    }
}

/// What a bridge does with its socket once that is connected.
pub(crate) trait Transport {
    /// Tells the core that the link is up, and serves it to its end.
    async fn serve(&mut self, driver: &Driver, dial: &Dial, socket: &mut TcpSocket<'_>);
}

pub(crate) struct Plain;

impl Transport for Plain {
    async fn serve(&mut self, driver: &Driver, dial: &Dial, socket: &mut TcpSocket<'_>) {
        driver.feed(Input::Dialled(dial.id));
        serve(driver, dial.id, BRIDGE_GAP, socket).await;
    }
}

/// Serves one bridge's link after another.
pub(crate) async fn dial(
    driver: &Driver,
    stack: Stack<'_>,
    mut socket: TcpSocket<'_>,
    mut transport: impl Transport,
) {
    loop {
        let dial = driver.until(|state| state.dials.pop_front()).await;
        match select(connect(stack, &mut socket, &dial.address), closed(driver, dial.id)).await {
            Either::First(Ok(())) => transport.serve(driver, &dial, &mut socket).await,
            Either::First(Err(error)) => driver.feed(Input::Closed(dial.id, Some(error))),
            Either::Second(_) => {}
        }
        close(&mut socket).await;
    }
}

async fn connect(
    stack: Stack<'_>,
    socket: &mut TcpSocket<'_>,
    address: &Address,
) -> Result<(), &'static str> {
    let host = resolve(stack, &address.host).await?;
    socket.connect((host, address.port)).await.map_err(|_| "the connection was refused, or there is no route")
}

#[cfg(feature = "dns")]
async fn resolve(stack: Stack<'_>, host: &str) -> Result<IpAddress, &'static str> {
    let addresses = stack.dns_query(host, embassy_net::dns::DnsQueryType::A).await;
    addresses.ok().and_then(|all| all.first().copied()).ok_or("the name cannot be resolved")
}

#[cfg(not(feature = "dns"))]
async fn resolve(_: Stack<'_>, host: &str) -> Result<IpAddress, &'static str> {
    host.parse().map(IpAddress::Ipv4).map_err(|_| "the host is not an IPv4 address")
}
