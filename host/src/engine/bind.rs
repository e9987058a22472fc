//! Opening a listener's sockets.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use hikyaku_core::log::Level;
use rustix::io::Errno;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::Error;
use crate::config::{self, Family, Host, Listener, Protocol};
use crate::log::Logger;

/// The kernel lowers this to its own limit, `net.core.somaxconn` on Linux.
const BACKLOG: i32 = 65_535;

/// A listening socket.
pub(super) struct Bound {
    pub socket: Socket,
    /// `None` for a Unix socket.
    pub address: Option<SocketAddr>,
    pub file: Option<SocketFile>,
}

/// The path of a Unix socket. Dropping it removes the file.
pub(super) struct SocketFile(pub PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

/// The part of a listener that cannot change while it is open.
#[derive(Clone)]
pub(super) struct Endpoint {
    socket: config::Socket,
    domain: Option<Family>,
    interface: Option<String>,
    protocol: Protocol,
    /// The TCP addresses, or why the host's name gave none.
    addresses: Result<Vec<SocketAddr>, String>,
}

impl Endpoint {
    /// Looks up the host's name, so that binding does not have to wait for that.
    pub fn new(listener: &Listener) -> Self {
        let addresses = match &listener.socket {
            config::Socket::Tcp { host, port } => resolve(host, *port, listener.socket_domain),
            config::Socket::Unix(_) => Ok(Vec::new()),
        };
        Self {
            socket: listener.socket.clone(),
            domain: listener.socket_domain,
            interface: listener.bind_interface.clone(),
            protocol: listener.protocol,
            addresses: addresses.map_err(|error| error.to_string()),
        }
    }

    /// Compares the configured values and not the resolved addresses, so that a DNS outage closes no listener.
    pub fn is_same(&self, other: &Self) -> bool {
        (&self.socket, self.domain, &self.interface, self.protocol)
            == (&other.socket, other.domain, &other.interface, other.protocol)
    }

    /// The host's name, if it is one that only this machine can reach.
    #[cfg(feature = "status")]
    pub fn loopback_name(&self) -> Option<&str> {
        let is_loopback = self.addresses.iter().flatten().all(|it| it.ip().to_canonical().is_loopback());
        match &self.socket {
            config::Socket::Tcp { host: Host::Loopback, .. } => Some("localhost"),
            config::Socket::Tcp { host: Host::Named(name), .. } if is_loopback => Some(name),
            _ => None,
        }
    }

    /// Opens at least one socket. None of them blocks.
    pub fn bind(&self, logger: &Logger) -> Result<Vec<Bound>, Error> {
        let outcome = match &self.socket {
            config::Socket::Unix(path) => {
                let line = format!("Opening unix listen socket on path {}.", path.display());
                logger.log(Level::Information, &line);
                bind_unix(path).map(|bound| vec![bound])
            }
            config::Socket::Tcp { port, .. } => self.bind_port(*port, logger),
        };
        outcome.map_err(|error| Error::Listen(self.to_string(), error))
    }

    fn bind_port(&self, port: u16, logger: &Logger) -> io::Result<Vec<Bound>> {
        let addresses = self.addresses.clone().map_err(io::Error::other)?;
        let mut tries_left = if port == 0 { 10 } else { 0 };
        let sockets = loop {
            match bind_all(&addresses, self.interface.as_deref()) {
                // The port that the system chose for the first address is taken on another.
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries_left > 0 => tries_left -= 1,
                outcome => break outcome?,
            }
        };
        for address in sockets.iter().filter_map(|bound| bound.address) {
            let (family, port) = (if address.is_ipv4() { "ipv4" } else { "ipv6" }, address.port());
            logger.log(Level::Information, &format!("Opening {family} listen socket on port {port}."));
        }
        Ok(sockets)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.socket {
            config::Socket::Unix(path) => path.display().fmt(out),
            config::Socket::Tcp { host: Host::Named(name), port } => write!(out, "port {port} of {name}"),
            config::Socket::Tcp { port, .. } => write!(out, "port {port}"),
        }
    }
}

fn resolve(host: &Host, port: u16, only: Option<Family>) -> io::Result<Vec<SocketAddr>> {
    let pair = |v4: Ipv4Addr, v6: Ipv6Addr| [IpAddr::V4(v4), IpAddr::V6(v6)].map(|ip| (ip, port).into());
    let mut addresses: Vec<SocketAddr> = match host {
        Host::Any => pair(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED).into(),
        Host::Loopback => pair(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST).into(),
        Host::Named(name) => (name.as_str(), port).to_socket_addrs()?.collect(),
    };
    addresses.retain(|address| only.is_none_or(|only| address.is_ipv4() == (only == Family::Ipv4)));
    addresses.sort();
    addresses.dedup();
    Ok(addresses)
}

/// Binds one port on all the addresses that this machine has.
fn bind_all(addresses: &[SocketAddr], interface: Option<&str>) -> io::Result<Vec<Bound>> {
    let mut sockets: Vec<Bound> = Vec::new();
    let mut missing = io::Error::other("it has no address of the family that socket_domain names");
    for mut address in addresses.iter().copied() {
        if let Some(first) = sockets.first().and_then(|bound| bound.address) {
            address.set_port(first.port());
        }
        match bind_tcp(address, interface) {
            Ok(bound) => sockets.push(bound),
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL) => missing = error,
                _ => return Err(error),
            },
        }
    }
    if sockets.is_empty() { Err(missing) } else { Ok(sockets) }
}

fn bind_tcp(address: SocketAddr, interface: Option<&str>) -> io::Result<Bound> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    if let Some(interface) = interface {
        let bound: io::Result<()> = cfg_select! {
            target_os = "linux" => socket.bind_device(Some(interface.as_bytes())),
            _ => Err(io::ErrorKind::Unsupported.into()),
        };
        bound.map_err(|error| io::Error::other(format!("bind_interface {interface}: {error}")))?;
    }
    socket.bind(&address.into())?;
    listen(socket, None)
}

fn bind_unix(path: &Path) -> io::Result<Bound> {
    listen(bind_unix_socket(path)?, Some(SocketFile(path.to_owned())))
}

/// Makes the socket's file. Nobody can connect until the socket listens.
pub(super) fn bind_unix_socket(path: &Path) -> io::Result<Socket> {
    // Remove a socket file that a crash left behind, but never a socket in use or any other kind of file.
    let is_socket = fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket());
    if is_socket && UnixStream::connect(path).is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused) {
        fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    Ok(socket)
}

fn listen(socket: Socket, file: Option<SocketFile>) -> io::Result<Bound> {
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    Ok(Bound { address: socket.local_addr()?.as_socket(), socket, file })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_socket_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("mqtt");
        fs::write(&path, "data").unwrap();
        assert!(bind_unix(&path).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"data");
        fs::remove_file(&path).unwrap();

        let living = std::os::unix::net::UnixListener::bind(&path).unwrap();
        assert!(bind_unix(&path).is_err());
        drop(living);
        drop(bind_unix(&path).unwrap());
        assert!(!path.exists());
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn an_unknown_interface_is_an_error_and_never_all_interfaces() {
        let error = bind_all(&[(Ipv4Addr::LOCALHOST, 0).into()], Some("no-such-device")).err().unwrap();
        assert!(error.to_string().contains("bind_interface no-such-device"), "{error}");
    }
}
