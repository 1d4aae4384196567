//! Allocations that fail with an error, and that ask for huge pages when they are large.

use std::alloc::{self, Layout};

use bytemuck::Zeroable;
use candle_core::{CpuStorage, DType, Result, bail};

/// Below two huge pages, an allocation may not contain a whole aligned one.
#[cfg(all(target_os = "linux", not(miri)))]
const HUGE_PAGE_THRESHOLD: usize = 4 << 20;

/// A fault on a fresh 4 KiB page costs several times the writing of it, and streaming weights
/// through small pages misses the TLB on each.
fn advise_huge_pages(_start: *mut u8, _bytes: usize) {
    #[cfg(all(target_os = "linux", not(miri)))]
    if _bytes >= HUGE_PAGE_THRESHOLD {
        const LARGEST_BASE_PAGE: usize = 64 << 10;
        let skip = _start.addr().wrapping_neg() % LARGEST_BASE_PAGE;
        let len = (_bytes - skip) / LARGEST_BASE_PAGE * LARGEST_BASE_PAGE;
        // SAFETY: the range lies within the caller's allocation, and this advice changes no
        // contents. A refusal only costs speed.
        unsafe { libc::madvise(_start.add(skip).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

/// An empty vector with room for exactly `len` values, whose bytes are zero if `zero`.
pub(crate) fn reserve<T>(len: usize, zero: bool) -> Result<Vec<T>> {
    const { assert!(size_of::<T>() > 0) };
    if len == 0 {
        return Ok(Vec::new());
    }
    let start = Layout::array::<T>(len).map_or(std::ptr::null_mut(), |layout| {
        // SAFETY: neither `len` nor the size of `T` is 0, so the layout is not empty.
        unsafe { if zero { alloc::alloc_zeroed(layout) } else { alloc::alloc(layout) } }
    });
    if start.is_null() {
        bail!("out of memory: cannot allocate {len} values of {} bytes", size_of::<T>())
    }
    advise_huge_pages(start, len * size_of::<T>());
    // SAFETY: `start` comes from the global allocator, with the layout of `len` values.
    Ok(unsafe { Vec::from_raw_parts(start.cast(), 0, len) })
}

pub(crate) fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    let mut values = reserve(len, true)?;
    // SAFETY: the capacity is `len`, and zero bytes are a valid `T`.
    unsafe { values.set_len(len) };
    Ok(values)
}

/// Zeros of one of the types that weights are stored in.
pub(crate) fn zeroed_storage(dtype: DType, len: usize) -> Result<CpuStorage> {
    Ok(match dtype {
        DType::F32 => CpuStorage::F32(zeroed(len)?),
        DType::F16 => CpuStorage::F16(zeroed(len)?),
        DType::BF16 => CpuStorage::BF16(zeroed(len)?),
        DType::U8 => CpuStorage::U8(zeroed(len)?),
        _ => bail!("weights cannot be stored as {dtype:?}"),
    })
}
