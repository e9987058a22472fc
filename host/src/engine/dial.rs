//! Looking up and connecting to a bridge's far side, on a thread for each attempt.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use hikyaku_core::ConnectionId;
use hikyaku_core::config::Address;
use rustix::event::PollFlags;
use rustix::io::Errno;
use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::mailbox::{Letter, Mailbox};
use super::wait::{Cancel, Waiter};
use crate::config::BridgeSocket;

/// How long one address of a name may stay silent before the next is tried.
const PATIENCE: Duration = Duration::from_secs(5);

/// Starts an attempt, whose result comes by mail. Dropping the [`Cancel`] ends it, though a name
/// lookup that has begun runs its course.
pub(super) fn start(
    connection: ConnectionId,
    address: Address,
    options: BridgeSocket,
    mailbox: Mailbox,
) -> io::Result<Cancel> {
    let (waiter, cancel) = Waiter::new()?;
    thread::Builder::new()
        .name("hikyaku-dial".into())
        .spawn(move || mailbox.post(Letter::Dialled(connection, dial(&address, options, &waiter))))?;
    Ok(cancel)
}

fn dial(address: &Address, options: BridgeSocket, waiter: &Waiter) -> io::Result<Socket> {
    let mut targets = (address.host.as_str(), address.port)
        .to_socket_addrs()?
        .filter(|target| options.bind_address.is_none_or(|source| source.is_ipv4() == target.is_ipv4()))
        .peekable();
    while let Some(target) = targets.next() {
        let is_last = targets.peek().is_none();
        match connect(target, options, waiter, (!is_last).then_some(PATIENCE)) {
            Err(error) if !is_last && error.kind() != io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
    Err(io::Error::other("the host has no address of the same family as bridge_bind_address"))
}

fn connect(
    target: SocketAddr,
    options: BridgeSocket,
    waiter: &Waiter,
    timeout: Option<Duration>,
) -> io::Result<Socket> {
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
    match socket.connect(&target.into()) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INPROGRESS) => {
            waiter.wait([&socket], PollFlags::OUT, timeout)?;
            socket.take_error()?.map_or(Ok(socket), Err)
        }
        outcome => outcome.map(|()| socket),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};

    use super::*;
    use crate::config;

    fn dial_loopback(options: BridgeSocket) -> io::Result<Socket> {
        let far = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (waiter, _cancel) = Waiter::new()?;
        dial(&Address { host: "127.0.0.1".into(), port: far.local_addr()?.port() }, options, &waiter)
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
    }

    #[test]
    fn a_source_of_another_family_is_named_as_the_cause() {
        let options = BridgeSocket { bind_address: Some(Ipv6Addr::LOCALHOST.into()), ..Default::default() };
        assert!(dial_loopback(options).unwrap_err().to_string().contains("bridge_bind_address"));
    }
}
