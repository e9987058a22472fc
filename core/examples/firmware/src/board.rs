//! The MPS2 AN385 board's clock and console.

use core::cell::{Cell, RefCell};
use core::fmt::{self, Write};
use core::task::Waker;

use cortex_m::interrupt::{self, Mutex};
use cortex_m::peripheral::syst::SystClkSource;
use embassy_sync::waitqueue::AtomicWaker;
use embassy_time_queue_utils::Queue;

use crate::ethernet::Ethernet;

const CYCLES_PER_MILLISECOND: u32 = 25_000;

// SAFETY: these are registers of UART0.
const UART_DATA: Register = unsafe { Register::at(0x4000_4000) };
// SAFETY: as above.
const UART_STATE: Register = unsafe { Register::at(0x4000_4004) };
// SAFETY: as above.
const UART_CONTROL: Register = unsafe { Register::at(0x4000_4008) };
// SAFETY: as above.
const UART_DIVISOR: Register = unsafe { Register::at(0x4000_4010) };

/// It is woken every millisecond. A board that must save power would wake its network on an interrupt instead.
pub static TICK: AtomicWaker = AtomicWaker::new();

struct Clock {
    milliseconds: Mutex<Cell<u64>>,
    timers: Mutex<RefCell<Queue>>,
}

embassy_time_driver::time_driver_impl!(static CLOCK: Clock = Clock {
    milliseconds: Mutex::new(Cell::new(0)),
    timers: Mutex::new(RefCell::new(Queue::new())),
});

impl embassy_time_driver::Driver for Clock {
    fn now(&self) -> u64 {
        interrupt::free(|section| self.milliseconds.borrow(section).get())
    }

    fn schedule_wake(&self, at: u64, waker: &Waker) {
        interrupt::free(|section| self.timers.borrow(section).borrow_mut().schedule_wake(at, waker));
    }
}

/// A peripheral's 32-bit register.
#[derive(Clone, Copy)]
pub struct Register(*mut u32);

impl Register {
    /// # Safety
    ///
    /// The address must be that of a register which does not touch memory.
    pub const unsafe fn at(address: usize) -> Self {
        Self(address as *mut u32)
    }

    pub fn read(self) -> u32 {
        // SAFETY: promised to `at`.
        unsafe { self.0.read_volatile() }
    }

    pub fn write(self, value: u32) {
        // SAFETY: promised to `at`.
        unsafe { self.0.write_volatile(value) }
    }
}

/// Starts the console, the clock and the network controller.
pub fn start() -> Ethernet {
    const TRANSMIT: u32 = 1;
    UART_DIVISOR.write(CYCLES_PER_MILLISECOND * 1000 / 115_200);
    UART_CONTROL.write(TRANSMIT);

    let mut timer = cortex_m::Peripherals::take().expect("the board is started once").SYST;
    timer.set_clock_source(SystClkSource::Core);
    timer.set_reload(CYCLES_PER_MILLISECOND - 1);
    timer.clear_current();
    timer.enable_interrupt();
    timer.enable_counter();
    Ethernet::start()
}

#[cortex_m_rt::exception]
fn SysTick() {
    interrupt::free(|section| {
        let milliseconds = CLOCK.milliseconds.borrow(section);
        milliseconds.update(|count| count + 1);
        CLOCK.timers.borrow(section).borrow_mut().next_expiration(milliseconds.get());
    });
    TICK.wake();
}

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        const FULL: u32 = 1;
        for byte in text.bytes() {
            while UART_STATE.read() & FULL != 0 {}
            UART_DATA.write(byte.into());
        }
        Ok(())
    }
}

pub fn print_line(line: fmt::Arguments<'_>) {
    _ = writeln!(Console, "{line}");
}
