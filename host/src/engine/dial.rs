//! Looking up and connecting to a remote broker, on a thread for each attempt.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use hikyaku_core::ConnectionId;
use hikyaku_core::config::{Address, Secret};
use rustix::event::PollFlags;
use rustix::io::Errno;
use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::command::{Command, CommandSender};
use super::proxy::open_tunnel;
use super::wait::{Cancel, Waiter};
use crate::config::{Bridge, BridgeSocket, read_password};
use crate::describe_error;
use crate::transport::{Connector, Transport};

/// How long an address of a name is tried alone, before the next is tried as well (RFC 8305 section 5).
const HEAD_START: Duration = Duration::from_millis(250);
/// The most unsent output that the kernel may hold. The core treats accepted output as proof that a slow link is
/// alive, so megabytes must not vanish into a buffer.
#[cfg(target_os = "linux")]
const MAX_UNSENT: u32 = 16 << 10;

/// How to dial one bridge.
pub(super) struct Dialler {
    pub bridge: Bridge,
    pub tls: Option<Connector>,
}

/// A connection that reaches the remote broker, before any handshake with it.
pub(super) struct Link {
    pub socket: Socket,
    pub transport: Option<Transport>,
    /// What `remote_password_file` holds now.
    pub password: Option<Secret>,
}

impl Dialler {
    /// Starts a dial, whose result arrives as [`Command::Dialled`]. Dropping the [`Cancel`] ends it, but cannot
    /// interrupt a name lookup.
    pub fn start(
        self: Arc<Self>,
        id: ConnectionId,
        address: Address,
        commands: CommandSender,
    ) -> io::Result<Cancel> {
        let (waiter, cancel) = Waiter::new()?;
        let dial = move || commands.send(Command::Dialled(id, self.dial(&address, &waiter).map(Box::new)));
        thread::Builder::new().name("hikyaku-dial".into()).spawn(dial)?;
        Ok(cancel)
    }

    fn dial(&self, address: &Address, waiter: &Waiter) -> io::Result<Link> {
        let Bridge { socket: options, websockets, proxy, password_file, .. } = &self.bridge;
        let password = password_file.as_deref().map(|path| read_password("remote_password_file", path));
        let password = password.transpose().map_err(io::Error::other)?;
        let socket = match proxy {
            None => connect(address, *options, waiter)?,
            Some(proxy) => connect(&proxy.address, *options, waiter)
                .and_then(|socket| {
                    open_tunnel(&mut Blocking(&socket, waiter), proxy, address).map(|()| socket)
                })
                .map_err(|it| {
                    io::Error::other(format!("proxy {}: {}", proxy.address, describe_error(&it)))
                })?,
        };
        // A ClientHello uses up the ticket of the last TLS session, so none is made for a dial that fails.
        let tls =
            self.tls.as_ref().map(|tls| tls.connect(&address.host)).transpose().map_err(io::Error::other)?;
        let transport = match websockets.get(address) {
            Some(path) => Some(tls.unwrap_or_default().with_websocket(address, path)),
            None => tls,
        };
        Ok(Link { socket, transport, password })
    }
}

/// A non-blocking socket whose reads and writes wait, until the dial is cancelled.
struct Blocking<'a>(&'a Socket, &'a Waiter);

impl Blocking<'_> {
    fn retry(
        &self,
        ready_for: PollFlags,
        mut call: impl FnMut(&Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call(self.0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    // A cancelled wait is `Interrupted`, which `read_exact` and `write_all` would retry for ever.
                    self.1.wait([self.0], ready_for, None).map_err(io::Error::other)?;
                }
                outcome => return outcome,
            }
        }
    }
}

impl Read for Blocking<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::IN, |mut socket| socket.read(buffer))
    }
}

impl Write for Blocking<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::OUT, |mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn connect(address: &Address, options: BridgeSocket, waiter: &Waiter) -> io::Result<Socket> {
    let targets = (address.host.as_str(), address.port)
        .to_socket_addrs()?
        .filter(|target| options.bind_address.is_none_or(|source| source.is_ipv4() == target.is_ipv4()));
    race(&interleave(targets.collect()), options, waiter)
}

/// Makes IPv6 and IPv4 take turns, starting with the address that the system prefers (RFC 8305 section 4).
fn interleave(mut targets: Vec<SocketAddr>) -> Vec<SocketAddr> {
    for at in 1..targets.len() {
        let was_ipv4 = targets[at - 1].is_ipv4();
        if let Some(distance) = targets[at..].iter().position(|target| target.is_ipv4() != was_ipv4) {
            targets[at..=at + distance].rotate_right(1);
        }
    }
    targets
}

/// Returns the first connection that succeeds, or the first error once every address has failed. There is no
/// timeout here, because the core has one.
fn race(targets: &[SocketAddr], options: BridgeSocket, waiter: &Waiter) -> io::Result<Socket> {
    let (mut untried, mut attempts, mut errors) = (targets.iter(), Vec::new(), Vec::new());
    loop {
        attempts.extend(
            untried.find_map(|&target| begin_connecting(target, options).map_err(|it| errors.push(it)).ok()),
        );
        if attempts.is_empty() {
            const NONE: &str = "the host has no address of the same family as bridge_bind_address";
            return Err(errors.into_iter().next().unwrap_or_else(|| io::Error::other(NONE)));
        }
        match waiter.wait(&attempts, PollFlags::OUT, (untried.len() > 0).then_some(HEAD_START)) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
            outcome => outcome?,
        }
        for socket in std::mem::take(&mut attempts) {
            match socket.take_error()? {
                Some(error) => errors.push(error),
                None if socket.peer_addr().is_ok() => return Ok(socket),
                None => attempts.push(socket),
            }
        }
    }
}

/// The socket becomes writable when it has connected or failed.
fn begin_connecting(target: SocketAddr, options: BridgeSocket) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(target), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    if let Some(source) = options.bind_address {
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    if let Some(probes) = options.tcp_keepalive {
        let keepalive = TcpKeepalive::new().with_time(probes.idle).with_interval(probes.interval);
        socket.set_tcp_keepalive(&keepalive.with_retries(probes.count))?;
    }
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(options.tcp_user_timeout)?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
    match socket.connect(&target.into()) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};

    use super::*;
    use crate::config;

    fn dial_loopback(options: BridgeSocket) -> io::Result<Socket> {
        let far = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (waiter, _cancel) = Waiter::new()?;
        connect(&Address { host: "127.0.0.1".into(), port: far.local_addr()?.port() }, options, &waiter)
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_bridges_options_reach_its_socket() {
        let (source, seconds) = (Ipv4Addr::new(127, 0, 0, 2), Duration::from_secs);
        let socket = dial_loopback(BridgeSocket {
            bind_address: Some(source.into()),
            tcp_keepalive: Some(config::TcpKeepalive { idle: seconds(11), interval: seconds(7), count: 3 }),
            tcp_user_timeout: Some(seconds(5)),
        })
        .unwrap();
        assert_eq!(*socket.local_addr().unwrap().as_socket_ipv4().unwrap().ip(), source);
        assert!(socket.keepalive().unwrap());
        assert_eq!(socket.tcp_keepalive_time().unwrap(), seconds(11));
        assert_eq!(socket.tcp_keepalive_interval().unwrap(), seconds(7));
        assert_eq!(socket.tcp_keepalive_retries().unwrap(), 3);
        assert_eq!(socket.tcp_user_timeout().unwrap(), Some(seconds(5)));
        assert_eq!(socket.tcp_notsent_lowat().unwrap(), 16_384);
    }

    /// A socket on loopback that refuses connections until it listens.
    fn bound() -> (Socket, SocketAddr) {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let address = socket.local_addr().unwrap().as_socket().unwrap();
        (socket, address)
    }

    /// Makes the system ignore attempts to connect, for as long as the result is kept.
    fn fill_backlog(socket: &Socket, address: SocketAddr) -> Vec<TcpStream> {
        socket.listen(1).unwrap();
        std::iter::from_fn(|| TcpStream::connect_timeout(&address, HEAD_START).ok()).collect()
    }

    fn winner(targets: &[SocketAddr]) -> io::Result<SocketAddr> {
        let (waiter, _cancel) = Waiter::new()?;
        Ok(race(targets, BridgeSocket::default(), &waiter)?.peer_addr()?.as_socket().unwrap())
    }

    #[test]
    fn the_families_take_turns_and_each_keeps_its_order() {
        let parse =
            |text: &str| Vec::from_iter(text.split(' ').map(|ip| SocketAddr::new(ip.parse().unwrap(), 1)));
        for (found, tried) in [
            ("::1 ::2 ::3 ::4 127.0.0.1 127.0.0.2", "::1 127.0.0.1 ::2 127.0.0.2 ::3 ::4"),
            ("127.0.0.1 127.0.0.2 127.0.0.3 ::1", "127.0.0.1 ::1 127.0.0.2 127.0.0.3"),
            ("::2 ::1", "::2 ::1"),
        ] {
            assert_eq!(interleave(parse(found)), parse(tried));
        }
    }

    #[test]
    fn silent_and_refusing_addresses_do_not_hide_one_that_answers() {
        let [(full, silent), (_closed, refusing), (open, answering)] = [(); 3].map(|()| bound());
        let _backlog = fill_backlog(&full, silent);
        open.listen(8).unwrap();
        assert_eq!(winner(&[silent, refusing, silent, answering, silent]).unwrap(), answering);
        assert_eq!(winner(&[refusing, refusing]).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    }

    #[test]
    fn a_slow_address_is_not_given_up_when_later_ones_fail() {
        let [(full, slow), (_closed, refusing)] = [(); 2].map(|()| bound());
        let _backlog = fill_backlog(&full, slow);
        let racing = thread::spawn(move || winner(&[slow, refusing]));
        thread::sleep(HEAD_START * 2);
        full.listen(64).unwrap();
        assert_eq!(racing.join().unwrap().unwrap(), slow);
    }

    #[test]
    fn a_race_ends_when_it_is_cancelled() {
        let (full, silent) = bound();
        let _backlog = fill_backlog(&full, silent);
        let (waiter, _) = Waiter::new().unwrap();
        let outcome = race(&[silent, silent], BridgeSocket::default(), &waiter);
        assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::Interrupted);
    }

    #[test]
    fn a_wait_for_a_silent_proxy_ends_when_it_is_cancelled() {
        let (silent, address) = bound();
        silent.listen(1).unwrap();
        let (waiter, cancel) = Waiter::new().unwrap();
        let socket = race(&[address], BridgeSocket::default(), &waiter).unwrap();
        drop(cancel);
        assert_eq!(Blocking(&socket, &waiter).read_exact(&mut [0]).unwrap_err().kind(), io::ErrorKind::Other);
    }

    #[test]
    fn a_source_of_another_family_is_named_as_the_cause() {
        let options = BridgeSocket { bind_address: Some(Ipv6Addr::LOCALHOST.into()), ..Default::default() };
        assert!(dial_loopback(options).unwrap_err().to_string().contains("bridge_bind_address"));
    }
}
