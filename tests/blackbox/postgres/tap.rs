//! A relay between a hub and PostgreSQL that can break a connection at a chosen step of a commit.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hikyaku_blackbox::{Postgres, eventually};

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

/// Its threads last as long as the process. The traffic must not be encrypted.
#[derive(Clone, Default)]
pub struct Tap {
    cut: Arc<Mutex<Option<Cut>>>,
    holds_lease: Arc<AtomicBool>,
    /// The server's ends of the connections that were cut silently.
    left_open: Arc<Mutex<Vec<TcpStream>>>,
}

impl Tap {
    /// A tap for another hub. Arming either cuts the next commit of whichever hub is active by then.
    pub fn sibling(&self) -> Self {
        Self { holds_lease: Arc::default(), ..self.clone() }
    }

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
        *self.cut.lock().unwrap() = Some(cut);
    }

    /// Waits until that has happened.
    pub fn wait_for_cut(&self) {
        eventually("a commit to cut", || self.cut.lock().unwrap().is_none());
    }

    /// Holds back, or lets through, all that the hub sends about its lease.
    pub fn hold_lease(&self, holds: bool) {
        self.holds_lease.store(holds, Relaxed);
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
            while is_for_lease && self.holds_lease.load(Relaxed) {
                thread::sleep(Duration::from_millis(10));
            }
            let is_commit = !is_for_lease && bytes == b"Q\0\0\0\x0BCOMMIT\0";
            let Some(cut) = self.cut.lock().unwrap().take_if(|_| is_commit) else {
                server.write_all(bytes)?;
                continue;
            };
            hub.shutdown(Shutdown::Both)?;
            match cut {
                Cut::Before => break,
                Cut::Silently => {
                    self.left_open.lock().unwrap().push(server);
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

/// The URL of a server through a tap.
pub fn through(tap: &Tap, server: &Postgres) -> String {
    format!("{}?sslmode=disable", Postgres::url_through(&[tap.listen(server.port.number)]))
}
