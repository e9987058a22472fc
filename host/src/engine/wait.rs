//! How a plain thread waits: for a future, or for a socket.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Blocks the calling thread until `future` is done.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    thread_local!(static WAKER: Waker = Arc::new(Unpark(thread::current())).into());
    let mut future = pin!(future);
    WAKER.with(|waker| {
        loop {
            match future.as_mut().poll(&mut Context::from_waker(waker)) {
                Poll::Ready(output) => return output,
                Poll::Pending => thread::park(),
            }
        }
    })
}

/// Dropping this ends the waits of its [`Waiter`].
pub(super) struct Cancel {
    _open: io::PipeWriter,
}

/// Waits for sockets until another thread cancels that.
pub(super) struct Waiter(io::PipeReader);

impl Waiter {
    pub fn new() -> io::Result<(Self, Cancel)> {
        let (reader, writer) = io::pipe()?;
        Ok((Self(reader), Cancel { _open: writer }))
    }

    /// Waits until one of the sockets is ready. Fails with `TimedOut`, or `Interrupted` once cancelled.
    pub fn wait<'a>(
        &'a self,
        sockets: impl IntoIterator<Item = &'a Socket>,
        ready_for: PollFlags,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut watched = vec![PollFd::new(&self.0, PollFlags::IN)];
        watched.extend(sockets.into_iter().map(|socket| PollFd::new(socket, ready_for)));
        match rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))? {
            0 => Err(io::ErrorKind::TimedOut.into()),
            _ if watched[0].revents().is_empty() => Ok(()),
            _ => Err(io::ErrorKind::Interrupted.into()),
        }
    }
}
