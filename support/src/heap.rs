//! A global allocator that can count what a piece of code allocates.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize, Ordering::Relaxed};

/// Any larger allocation fails, as on a machine with less memory.
pub static LARGEST: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Counts only while asked to, so that other code pays for no atomic writes.
pub struct Counting;

static COUNTING: AtomicBool = AtomicBool::new(false);
static HELD: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);

fn count(bytes: isize) {
    if COUNTING.load(Relaxed) {
        PEAK.fetch_max(HELD.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    }
}

fn counted(layout: Layout, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    let fits = layout.size() <= LARGEST.load(Relaxed);
    let start = if fits { allocate() } else { std::ptr::null_mut() };
    if !start.is_null() {
        count(layout.size() as isize);
    }
    start
}

// SAFETY: every request either fails, or goes to `System` unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        counted(layout, || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        counted(layout, || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise; `System` gave every block.
        unsafe { System.dealloc(start, layout) }
    }
}

/// What `body` gives, the bytes that it left allocated, and the most that it had at once. Every
/// thread's allocations count, in a program whose global allocator is [`Counting`].
pub fn measure<T, E>(body: impl FnOnce() -> Result<T, E>) -> Result<(T, usize, usize), E> {
    HELD.store(0, Relaxed);
    PEAK.store(0, Relaxed);
    COUNTING.store(true, Relaxed);
    let result = body();
    COUNTING.store(false, Relaxed);
    let [held, peak] = [&HELD, &PEAK].map(|bytes| bytes.load(Relaxed).max(0) as usize);
    Ok((result?, held, peak))
}
