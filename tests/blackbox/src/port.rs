use std::fmt;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};

/// Below the ports that systems give to outgoing connections, one of which could otherwise take ours.
const RANGE: std::ops::Range<u32> = 20_000..32_000;

/// A free TCP port that no other test, in this process or another, is given while this value lives.
#[derive(Debug)]
pub struct Port {
    /// Its number.
    pub number: u16,
    /// The UDP port of the same number serves as the lock.
    _lock: UdpSocket,
}

impl Port {
    /// Finds one.
    pub fn reserve() -> Self {
        static TRIED: AtomicU32 = AtomicU32::new(0);
        let attempt = |_| {
            let offset =
                std::process::id().wrapping_mul(997).wrapping_add(TRIED.fetch_add(1, Ordering::Relaxed));
            let number = (RANGE.start + offset % (RANGE.end - RANGE.start)) as u16;
            let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _lock: lock })
        };
        RANGE.into_iter().find_map(attempt).expect("no free port")
    }
}

impl fmt::Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(out)
    }
}
