//! The smallest complete driver: one thread that polls its sockets. It has no store and no passwords.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use hikyaku_core::{Action, Broker, Config, ConnectionId, Input, Instant, Peer};

fn main() -> io::Result<()> {
    serve(TcpListener::bind("127.0.0.1:1883")?, Config::default())
}

fn serve(listener: TcpListener, config: Config) -> io::Result<()> {
    let start = std::time::Instant::now();
    let mut broker = Broker::new(config, RandomState::new().hash_one(0), Instant::default());
    // Each connection's socket, and whether to read from it.
    let mut sockets = BTreeMap::<ConnectionId, (TcpStream, bool)>::new();
    listener.set_nonblocking(true)?;
    loop {
        // Feed.
        let now = Instant::default() + start.elapsed();
        broker.handle(now, Input::Tick);
        if let Ok((socket, address)) = listener.accept()
            && socket.set_nonblocking(true).is_ok()
            && let Some(id) = broker.accept(now, Peer { address: &address.to_string(), ..Peer::default() })
        {
            sockets.insert(id, (socket, true));
        }
        sockets.retain(|&id, (socket, is_read)| {
            let error = match exchange(&mut broker, now, id, socket, *is_read) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => None,
                Err(error) if error.kind() != ErrorKind::WouldBlock => Some(error.to_string()),
                _ => return true,
            };
            broker.handle(now, Input::Closed(id, error.as_deref()));
            false
        });

        // Drain.
        while let Some(action) = broker.next_action() {
            match action {
                Action::Close(id) => drop(sockets.remove(&id)),
                Action::Pause(id) => _ = sockets.entry(id).and_modify(|(_, is_read)| *is_read = false),
                Action::Resume(id) => _ = sockets.entry(id).and_modify(|(_, is_read)| *is_read = true),
                // This blocks, as a serious driver would not.
                Action::Dial { connection, address, .. } => match TcpStream::connect(address.to_string()) {
                    Ok(socket) => {
                        socket.set_nonblocking(true)?;
                        sockets.insert(connection, (socket, true));
                        broker.handle(now, Input::Dialled(connection));
                    }
                    Err(error) => broker.handle(now, Input::Closed(connection, Some(&error.to_string()))),
                },
                Action::Log(_, line) => eprintln!("{line}"),
                // `Send` only says that there is output, and every turn looks for that.
                _ => {}
            }
        }

        // Sleep. With a poller, that would be until a socket is ready or `broker.deadline()` comes.
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Writes what the socket will take, and reads once.
fn exchange(
    broker: &mut Broker,
    now: Instant,
    id: ConnectionId,
    socket: &mut TcpStream,
    is_read: bool,
) -> io::Result<()> {
    while !broker.output(id).is_empty() {
        match socket.write(broker.output(id)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            count => broker.sent(id, count?),
        }
    }
    if is_read {
        let mut buffer = [0; 16 << 10];
        match socket.read(&mut buffer)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => broker.handle(now, Input::Received(id, &buffer[..count])),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
