//! A relay between a hub and PostgreSQL that can break a connection at a chosen step of a commit.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hikyaku_blackbox::eventually;

/// What happens to the next `COMMIT`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    /// It never arrives, and the server sees the connection end.
    Before,
    /// It never arrives, and the server's end stays open, in the transaction.
    Silently,
    /// The server carries it out, and its answer is lost.
    After,
}

#[derive(Default)]
struct State {
    cut: Option<Cut>,
    holds_lease: bool,
    /// The server's ends of the connections that were cut silently.
    left_open: Vec<TcpStream>,
}

/// Its threads last as long as the process. The traffic must not be encrypted.
#[derive(Clone, Default)]
pub struct Tap(Arc<Mutex<State>>);

impl Tap {
    /// Gives a port that leads to this one.
    pub fn listen(&self, server_port: u16) -> u16 {
        let (listener, tap) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), self.clone());
        let port = listener.local_addr().unwrap().port();
        thread::spawn(move || {
            for hub in listener.incoming().flatten() {
                let tap = tap.clone();
                thread::spawn(move || tap.relay(hub, server_port));
            }
        });
        port
    }

    /// Sets what happens to the next commit.
    pub fn arm(&self, cut: Cut) {
        self.0.lock().unwrap().cut = Some(cut);
    }

    /// Waits until that has happened.
    pub fn wait_for_cut(&self) {
        eventually("a commit to cut", || self.0.lock().unwrap().cut.is_none());
    }

    /// Holds back, or lets through, all that the hub sends about its lease.
    pub fn hold_lease(&self, holds: bool) {
        self.0.lock().unwrap().holds_lease = holds;
    }

    fn relay(&self, mut hub: TcpStream, server_port: u16) -> io::Result<()> {
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port))?;
        [&hub, &server].iter().try_for_each(|socket| socket.set_nodelay(true))?;
        let (mut answers, mut to_hub) = (server.try_clone()?, hub.try_clone()?);
        let answering = thread::spawn(move || {
            io::copy(&mut answers, &mut to_hub).ok();
            to_hub.shutdown(Shutdown::Both).ok();
        });
        let (mut buffer, mut is_for_lease) = (vec![0; 64 << 10], None);
        while let Ok(count @ 1..) = hub.read(&mut buffer) {
            let bytes = &buffer[..count];
            // The first message has the application_name.
            let is_for_lease =
                *is_for_lease.get_or_insert_with(|| bytes.windows(7).any(|it| it == b" lease\0"));
            while is_for_lease && self.0.lock().unwrap().holds_lease {
                thread::sleep(Duration::from_millis(10));
            }
            let is_commit = !is_for_lease && bytes == b"Q\0\0\0\x0BCOMMIT\0";
            let Some(cut) = self.0.lock().unwrap().cut.take_if(|_| is_commit) else {
                server.write_all(bytes)?;
                continue;
            };
            hub.shutdown(Shutdown::Both)?;
            match cut {
                Cut::Before => break,
                Cut::Silently => {
                    self.0.lock().unwrap().left_open.push(server);
                    return Ok(());
                }
                Cut::After => {
                    server.write_all(bytes)?;
                    answering.join().unwrap();
                    break;
                }
            }
        }
        server.shutdown(Shutdown::Both)
    }
}
