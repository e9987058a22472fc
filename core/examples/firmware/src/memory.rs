//! The heap, and a gauge of the most heap and stack that have been used.

use core::alloc::{GlobalAlloc, Layout};
use core::mem::MaybeUninit;

use core::ptr::NonNull;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use embedded_alloc::LlffHeap;

const HEAP_SIZE: usize = 64 << 10;

static mut ARENA: [MaybeUninit<u8>; HEAP_SIZE] = [MaybeUninit::uninit(); _];

#[global_allocator]
static HEAP: Heap = Heap {
    inner: LlffHeap::empty(),
    peak: AtomicUsize::new(0),
    reach: AtomicUsize::new(0),
    largest: AtomicUsize::new(0),
};

struct Heap {
    inner: LlffHeap,
    /// The most bytes that were allocated at once.
    peak: AtomicUsize,
    /// How far into the arena they ever went. With first fit, a heap of this size would have done.
    reach: AtomicUsize,
    /// The largest single allocation.
    largest: AtomicUsize,
}

// SAFETY: every call goes to the inner heap unchanged.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        let block = unsafe { self.inner.alloc(layout) };
        if block.is_null() {
            println!("The heap has no block of {} bytes, with {} in use.", layout.size(), self.inner.used());
        }
        self.largest.fetch_max(layout.size(), Relaxed);
        self.peak.fetch_max(self.inner.used(), Relaxed);
        self.reach
            .fetch_max((block.addr() + layout.size()).saturating_sub((&raw const ARENA).addr()), Relaxed);
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { self.inner.dealloc(block, layout) }
    }
}

/// Must come before the first allocation.
pub fn start() {
    // SAFETY: nothing else uses the arena, and `init` panics if it is called again.
    unsafe { HEAP.inner.init(&raw mut ARENA as usize, HEAP_SIZE) }
}

/// Whether the heap has a free block of this size. Asking does not count towards the peaks.
pub fn has_gap(size: usize) -> bool {
    Layout::array::<u8>(size.max(1)).is_ok_and(|layout| {
        // SAFETY: the layout is not empty.
        let block = NonNull::new(unsafe { HEAP.inner.alloc(layout) });
        // SAFETY: the block has just come from this heap, with this layout.
        block.map(|block| unsafe { HEAP.inner.dealloc(block.as_ptr(), layout) }).is_some()
    })
}

/// The most bytes of stack that have been used: those that no longer have the paint from the reset.
fn stack_peak() -> usize {
    unsafe extern "C" {
        static _stack_end: u32;
        static _stack_start: u32;
    }
    let mut addresses = (&raw const _stack_end as usize..&raw const _stack_start as usize).step_by(4);
    // SAFETY: the linker puts the stack between these symbols, and the reset handler has filled it.
    addresses.find(|&at| unsafe { (at as *const u32).read_volatile() } != cortex_m_rt::STACK_PAINT_VALUE);
    4 * addresses.len()
}

/// Prints the most heap and stack that have been used.
pub fn report() {
    let [heap, reach, largest] = [&HEAP.peak, &HEAP.reach, &HEAP.largest].map(|gauge| gauge.load(Relaxed));
    println!(
        "Peak bytes: {largest} in one block, {heap} of heap, {reach} with its gaps, {} of stack.",
        stack_peak()
    );
}
