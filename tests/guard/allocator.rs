//! An allocator that puts every allocation against a page that cannot be touched.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

/// Whether new allocations start at a guard page. Otherwise they end at one.
pub static GUARD_BEFORE: AtomicBool = AtomicBool::new(false);

/// Freed single pages, each of which starts with the address of the next. Nearly all allocations
/// are that small, and mapping each afresh would take most of the time.
static SPARE: Mutex<usize> = Mutex::new(0);

pub struct Guarded;

fn page() -> usize {
    // SAFETY: this only reads a constant of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// `len` bytes of whole pages between two guard pages, or null.
fn map(len: usize) -> *mut u8 {
    let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: a spare page is mapped and is no one's. A new mapping overlaps nothing.
    unsafe {
        if len == page() && *spare != 0 {
            let start = *spare as *mut usize;
            *spare = start.read();
            return start.cast();
        }
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let all = libc::mmap(null_mut(), len + 2 * page(), libc::PROT_NONE, flags, -1, 0);
        let start = all.wrapping_byte_add(page());
        let access = libc::PROT_READ | libc::PROT_WRITE;
        if all == libc::MAP_FAILED || libc::mprotect(start, len, access) != 0 {
            return null_mut();
        }
        start.cast()
    }
}

// SAFETY: each allocation has pages of its own, and starts at a multiple of its alignment in them.
unsafe impl GlobalAlloc for Guarded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let size = layout.pad_to_align().size();
        let len = size.next_multiple_of(page());
        let pages = if layout.align() <= page() { map(len) } else { null_mut() };
        if pages.is_null() {
            return pages;
        }
        let start = pages.wrapping_add(if GUARD_BEFORE.load(Relaxed) { 0 } else { len - size });
        // SAFETY: the allocation is mapped. These bytes are NaN in every float type, so an output
        // that was left unwritten fails its comparison.
        unsafe { start.write_bytes(0xff, size) };
        start
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        let len = layout.size().next_multiple_of(page());
        let pages = start.wrapping_sub(start.addr() % page());
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: `map` gave these pages, and the caller is done with them.
        unsafe {
            if len == page() {
                pages.cast::<usize>().write(*spare);
                *spare = pages as usize;
            } else {
                libc::munmap(pages.sub(page()).cast(), len + 2 * page());
            }
        }
    }
}
