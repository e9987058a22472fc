//! Checking passwords away from the broker's thread.

use std::io;
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hikyaku_core::{Input, Login, Verdict};

use super::mailbox::{Letter, Mailbox};

const MAX_WORKERS: usize = 4;
const MAX_WAITING: usize = 10_000;
/// A login that has waited this long is not checked, so a flood leaves no backlog of work behind it.
const MAX_WAIT: Duration = Duration::from_secs(10);

pub(super) type Checker = Arc<dyn Fn(&Login) -> Verdict + Send + Sync>;

struct Job {
    login: Login,
    checker: Checker,
    queued: Instant,
}

/// A pool of threads that yield to the broker's. Dropping it waits for the checks that have begun.
pub(super) struct Logins {
    jobs: Option<SyncSender<Job>>,
    closing: Arc<AtomicBool>,
    workers: Vec<JoinHandle<()>>,
}

impl Logins {
    pub fn start(mailbox: &Mailbox) -> io::Result<Self> {
        let (jobs, queue) = mpsc::sync_channel(MAX_WAITING);
        let queue = Arc::new(Mutex::new(queue));
        let mut pool = Self { jobs: Some(jobs), closing: Arc::default(), workers: Vec::new() };
        for _ in 0..thread::available_parallelism().map_or(1, NonZero::get).min(MAX_WORKERS) {
            let (queue, closing, mailbox) = (queue.clone(), pool.closing.clone(), mailbox.clone());
            let worker = thread::Builder::new().name("hikyaku-login".into());
            pool.workers.push(worker.spawn(move || work(&queue, &closing, &mailbox))?);
        }
        Ok(pool)
    }

    /// Whether there was room for the login. If so, its verdict comes by mail.
    #[must_use]
    pub fn check(&self, login: Login, checker: Checker) -> bool {
        let job = Job { login, checker, queued: Instant::now() };
        self.jobs.as_ref().is_some_and(|jobs| jobs.try_send(job).is_ok())
    }
}

impl Drop for Logins {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::Relaxed);
        self.jobs = None;
        for worker in self.workers.drain(..) {
            worker.join().ok();
        }
    }
}

fn work(queue: &Mutex<Receiver<Job>>, closing: &AtomicBool, mailbox: &Mailbox) {
    // Only Linux keeps a nice value for each thread. Without one the checks merely compete.
    #[cfg(target_os = "linux")]
    rustix::process::nice(10).ok();
    let next = || queue.lock().ok()?.recv().ok().filter(|_| !closing.load(Ordering::Relaxed));
    while let Some(Job { login, checker, queued }) = next() {
        let verdict = if queued.elapsed() > MAX_WAIT {
            Verdict::Busy
        } else {
            // A program's hook that panics admits nobody, and leaves the pool whole.
            catch_unwind(AssertUnwindSafe(|| checker(&login))).unwrap_or(Verdict::Rejected)
        };
        mailbox.post(Letter::Input(Input::Authenticated(login.ticket, verdict)));
    }
}
