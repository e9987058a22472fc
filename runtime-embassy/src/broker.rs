//! Starts the broker, and runs its timer, its store and its sockets in one task.

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;
use core::future::poll_fn;
use core::mem::replace;
use core::pin::Pin;
use core::task::Poll;

use embassy_net::Stack;
use embassy_time::Timer;
use embedded_storage_async::nor_flash::NorFlash;
use hikyaku_core::Recovery;
use hikyaku_core::config::{Bridge, Config, ListenerId};
use hikyaku_core::log::Level;

use crate::client::{Client, ClientError};
use crate::driver::{Driver, Options};
use crate::sockets::{self, Buffers, Plain, Transport};
use crate::store::{FlashStore, OpenError, WriteError};

/// The most seconds between two attempts to write to a flash that fails.
const LONGEST_PAUSE: u64 = 600;

/// A part of the broker's work, which never ends.
type Part<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// An MQTT broker. It and its [`Client`]s belong to the executor that runs the network stack. Its memory is never freed.
pub struct Broker {
    driver: &'static Driver,
    store: Option<Part<'static>>,
    outline: Outline,
}

/// What the runtime needs to know of the configuration.
#[derive(Clone, Copy)]
struct Outline {
    listener: ListenerId,
    max_packet_size: usize,
    /// The free block that the heap must have before a client's bytes are read.
    gap: usize,
    /// The most connections that the bridges can have at once.
    links: usize,
}

impl Outline {
    fn of(config: &Config) -> Self {
        // A bridge that is on another address dials its primary one meanwhile.
        let links = |bridge: &Bridge| 1 + usize::from(bridge.addresses.len() > 1 && !bridge.round_robin);
        Self {
            listener: config.listeners.first().map(|listener| listener.id).unwrap_or_default(),
            max_packet_size: config.limits.max_packet_size,
            gap: if config.limits.bounds_allocations { config.limits.largest_allocation() } else { 0 },
            links: config.bridges.iter().map(links).sum(),
        }
    }
}

impl Broker {
    /// A broker that forgets everything at a reset.
    pub fn new(config: Config, options: Options) -> Self {
        let outline = Outline::of(&config);
        let core = hikyaku_core::Broker::new(config, options.seed, Driver::time(0));
        Self { driver: Driver::new(core, options, 0), store: None, outline }
    }

    /// A broker that stores a message before it acknowledges it, and goes on from what the flash holds.
    ///
    /// It takes **all** of `flash`, so give it a partition.
    pub async fn with_flash(
        config: Config,
        options: Options,
        flash: impl NorFlash + 'static,
    ) -> Result<Self, OpenError> {
        let outline = Outline::of(&config);
        let mut store = Box::new(FlashStore::open(flash, config.limits.memory_limit, options.seed).await?);
        let epoch = store.time().as_millis() + 1;
        let mut recovery = Box::new(Recovery::new(config, options.seed, Driver::time(epoch), store.health()));
        let mut unreadable = 0;
        let queues = store
            .recover(&mut |key, value| unreadable += u32::from(recovery.record(key, value).is_err()))
            .await;
        queues.into_iter().for_each(|queue| recovery.queue(queue));
        report_damage(&options, store.damaged() + unreadable);
        let driver = Driver::new(recovery.finish(), options, epoch);
        Ok(Self { store: Some(Box::pin(keep_store(driver, store))), driver, outline })
    }

    /// A client for one of the firmware's own tasks. Its requests are answered once the broker [runs](Self::run).
    ///
    /// It counts as a connection, and has a clean session. It needs no password, and `id` is also its user name.
    pub fn client(&self, id: &str) -> Result<Client, ClientError> {
        Client::connect(self.driver, self.outline.listener, self.outline.max_packet_size, id)
    }

    /// Serves clients and bridges for ever. The stack's `Runner` must have a task of its own.
    ///
    /// Each of `buffers` makes a socket, for which the stack's `StackResources` must have room. Each bridge takes one,
    /// or two if it has a primary address and others. The rest listen: allow one for each client, and two to spare.
    ///
    /// # Panics
    ///
    /// If there are too few for the bridges.
    pub async fn run(self, stack: Stack<'_>, buffers: &mut [Buffers]) -> ! {
        self.run_over(stack, buffers, || Plain).await
    }

    /// The same as [`run`](Self::run), with TLS for the bridges. Each of their sockets takes 18 KiB of heap for that.
    #[cfg(feature = "tls")]
    pub async fn run_with_tls(self, stack: Stack<'_>, buffers: &mut [Buffers], tls: &impl crate::Tls) -> ! {
        self.run_over(stack, buffers, || crate::tls::Secure::new(tls)).await
    }

    async fn run_over<T: Transport>(
        self,
        stack: Stack<'_>,
        buffers: &mut [Buffers],
        transport: impl Fn() -> T,
    ) -> ! {
        assert!(buffers.len() >= self.outline.links, "every bridge needs a socket");
        let driver = self.driver;
        let mut parts: Vec<Part<'_>> = Vec::with_capacity(buffers.len() + 2);
        parts.push(Box::pin(driver.keep_time()));
        for (number, buffers) in buffers.iter_mut().enumerate() {
            let socket = buffers.socket(stack);
            parts.push(if number < self.outline.links {
                Box::pin(sockets::dial(driver, stack, socket, transport()))
            } else {
                Box::pin(sockets::listen(driver, self.outline.listener, self.outline.gap, socket))
            });
        }
        parts.extend(self.store.map(|store| store as Part<'_>));
        poll_fn(|context| {
            parts.iter_mut().for_each(|part| _ = part.as_mut().poll(context));
            Poll::Pending
        })
        .await
    }
}

fn report_damage(options: &Options, records: u32) {
    if records > 0 {
        (options.log)(Level::Error, &format!("The flash has lost {records} records to damage."));
    }
}

async fn keep_store<F: NorFlash>(driver: &'static Driver, mut store: Box<FlashStore<F>>) {
    let (mut charged, mut damaged, mut failure, mut pause) = (0, store.damaged(), None, 0);
    loop {
        driver.resize_buffer(replace(&mut charged, store.memory_used()), store.memory_used());
        driver.until(|_| (!driver.jobs.borrow().is_empty()).then_some(())).await;
        let error = store.work(&driver.jobs, &mut |input| driver.feed(input)).await.err();
        report_damage(
            &driver.options,
            store.damaged().saturating_sub(replace(&mut damaged, store.damaged())),
        );
        if replace(&mut failure, error) != error {
            let line = match error {
                None => "The flash is written again.",
                Some(WriteError::Flash) => "The flash cannot be written. Publishers wait.",
                Some(WriteError::Full) => "The flash has no room for a batch. Publishers wait.",
            };
            (driver.options.log)(Level::Error, line);
        }
        // Each attempt may erase every sector, so the pauses grow.
        pause = if error.is_some() { (2 * pause).clamp(1, LONGEST_PAUSE) } else { 0 };
        if pause > 0 {
            Timer::after_secs(pause).await;
        }
    }
}
