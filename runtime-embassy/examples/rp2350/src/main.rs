//! Hikyaku on a W5500-EVB-Pico2, with DHCP, a store and a bridge. It is linked, but has not run on hardware.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::string::ToString;
use alloc::vec;

use embassy_embedded_hal::adapter::BlockingAsync;
use embassy_embedded_hal::flash::partition::Partition;
use embassy_executor::Spawner;
use embassy_net::StackResources;
use embassy_net_wiznet::chip::W5500;
use embassy_net_wiznet::{Device, State};
use embassy_rp::flash::{Blocking, Flash};
use embassy_rp::gpio::{Input, Level, Output, Pull};
use embassy_rp::peripherals::{DMA_CH0, DMA_CH1, FLASH, SPI0, TRNG};
use embassy_rp::{bind_interrupts, dma, spi, trng};
use embassy_sync::blocking_mutex::raw::NoopRawMutex;
use embassy_sync::mutex::Mutex;
use embassy_time::{Delay, Instant, Timer};
use embedded_hal_bus::spi::ExclusiveDevice;
use hikyaku_embassy::config::{Address, Bridge, Config, Limits};
use hikyaku_embassy::{Broker, Buffers, Client, Options, QoS};
use static_cell::{ConstStaticCell, StaticCell};

const MIB: usize = 1 << 20;
const SOCKETS: usize = 11;

/// Give each board an address of its own.
const MAC_ADDRESS: [u8; 6] = [0x02, 0, 0, 0, 0, 1];

type Spi = ExclusiveDevice<spi::Spi<'static, SPI0, spi::Async>, Output<'static>, Delay>;
type WholeFlash = Mutex<NoopRawMutex, BlockingAsync<Flash<'static, FLASH, Blocking, { 2 * MIB }>>>;

#[global_allocator]
static HEAP: embedded_alloc::LlffHeap = embedded_alloc::LlffHeap::empty();

bind_interrupts!(struct Interrupts {
    DMA_IRQ_0 => dma::InterruptHandler<DMA_CH0>, dma::InterruptHandler<DMA_CH1>;
    TRNG_IRQ => trng::InterruptHandler<TRNG>;
});

#[embassy_executor::main]
async fn main(spawner: Spawner) {
    static ETHERNET: StaticCell<State<4, 4>> = StaticCell::new();
    // DHCP and DNS take a socket each.
    static RESOURCES: StaticCell<StackResources<{ SOCKETS + 2 }>> = StaticCell::new();
    static BUFFERS: ConstStaticCell<[Buffers; SOCKETS]> = ConstStaticCell::new([Buffers::EMPTY; _]);
    static WHOLE_FLASH: StaticCell<WholeFlash> = StaticCell::new();

    // SAFETY: this runs once, before the first allocation.
    unsafe {
        embedded_alloc::init!(HEAP, 128 << 10);
    }
    let board = embassy_rp::init(Default::default());
    let mut random = trng::Trng::new(board.TRNG, Interrupts, Default::default());

    let mut speed = spi::Config::default();
    speed.frequency = 25_000_000;
    let bus = spi::Spi::new(
        board.SPI0,
        board.PIN_18,
        board.PIN_19,
        board.PIN_16,
        board.DMA_CH0,
        board.DMA_CH1,
        Interrupts,
        speed,
    );
    let spi = ExclusiveDevice::new(bus, Output::new(board.PIN_17, Level::High), Delay).unwrap();
    let (interrupt, reset) = (Input::new(board.PIN_21, Pull::Up), Output::new(board.PIN_20, Level::High));
    let state = ETHERNET.init_with(State::new);
    let (device, ethernet) =
        embassy_net_wiznet::new(MAC_ADDRESS, state, spi, interrupt, reset).await.unwrap();
    let (dhcp, resources) =
        (embassy_net::Config::dhcpv4(Default::default()), RESOURCES.init_with(StackResources::new));
    let (stack, network) = embassy_net::new(device, dhcp, resources, random.blocking_next_u64());
    spawner.spawn(run_ethernet(ethernet).unwrap());
    spawner.spawn(run_network(network).unwrap());

    let hub = Bridge {
        addresses: vec![Address { host: "hub.example.com".into(), port: 1883 }],
        rules: vec![r#"sensor/# out 1 "" site7/"#.parse().unwrap()],
        ..Bridge::new("hub", "site7")
    };
    let config = Config { limits: Limits::small(), bridges: vec![hub], ..Config::default() };
    let flash = WHOLE_FLASH.init(Mutex::new(BlockingAsync::new(Flash::new_blocking(board.FLASH))));
    let partition = Partition::new(flash, MIB as u32, MIB as u32);
    let broker =
        Broker::with_flash(config, Options::new(random.blocking_next_u64()), partition).await.unwrap();
    spawner.spawn(report_uptime(broker.client("board").unwrap()).unwrap());
    broker.run(stack, BUFFERS.take()).await
}

#[embassy_executor::task]
async fn report_uptime(mut client: Client) {
    loop {
        let seconds = Instant::now().as_secs().to_string();
        if client.publish("sensor/uptime", seconds.as_bytes(), QoS::AtLeastOnce).await.is_err() {
            _ = client.reconnect();
        }
        Timer::after_secs(60).await;
    }
}

#[embassy_executor::task]
async fn run_ethernet(
    runner: embassy_net_wiznet::Runner<'static, W5500, Spi, Input<'static>, Output<'static>>,
) {
    runner.run().await
}

#[embassy_executor::task]
async fn run_network(mut runner: embassy_net::Runner<'static, Device<'static>>) {
    runner.run().await
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    cortex_m::peripheral::SCB::sys_reset()
}
