//! The system allocator, with counters that run only on request.
//!
//! Counting is off while anything is timed, or a subject would pay for the counters with each
//! allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// The heap usage of all threads during one [`count`].
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub allocations: usize,
    pub allocated_bytes: usize,
    /// Bytes allocated less bytes freed.
    pub retained_bytes: isize,
}

/// Runs `work` with the counters on. Calls must not overlap.
pub fn count<T>(work: impl FnOnce() -> T) -> (T, Usage) {
    for counter in [&ALLOCATIONS, &ALLOCATED, &FREED] {
        counter.store(0, Relaxed);
    }
    COUNTING.store(true, Relaxed);
    let output = work();
    COUNTING.store(false, Relaxed);
    let allocated_bytes = ALLOCATED.load(Relaxed);
    let retained_bytes = allocated_bytes.wrapping_sub(FREED.load(Relaxed)).cast_signed();
    (output, Usage { allocations: ALLOCATIONS.load(Relaxed), allocated_bytes, retained_bytes })
}

/// Stops glibc from returning large buffers to the kernel, which depends on the heap layout. Freeing
/// a large block raises its mmap and trim thresholds to that block's size.
pub fn keep_large_buffers() {
    std::hint::black_box(Vec::<u8>::with_capacity(31 << 20));
}

static COUNTING: AtomicBool = AtomicBool::new(false);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static ALLOCATED: AtomicUsize = AtomicUsize::new(0);
static FREED: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

fn record(allocated: usize, freed: usize) {
    if COUNTING.load(Relaxed) {
        ALLOCATIONS.fetch_add(usize::from(allocated > 0), Relaxed);
        ALLOCATED.fetch_add(allocated, Relaxed);
        FREED.fetch_add(freed, Relaxed);
    }
}

// SAFETY: each method passes its arguments, and so its caller's guarantees, to `System` unchanged.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record(layout.size(), 0);
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record(layout.size(), 0);
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        record(new_size, layout.size());
        unsafe { System.realloc(block, layout, new_size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        record(0, layout.size());
        unsafe { System.dealloc(block, layout) }
    }
}
