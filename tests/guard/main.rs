//! Random calls of every op, forward and backward, in which each tensor and each piece of scratch
//! memory lies against a guard page. A kernel that steps outside one ends the process.
#![cfg(target_os = "linux")]

mod allocator;

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use rand::{Rng, SeedableRng, rngs::StdRng};
use support::calls;

#[global_allocator]
static ALLOCATOR: allocator::Guarded = allocator::Guarded;

const CALLS: u64 = 4000;

/// Asks the system, which answers with an error where a read would be a fault.
fn is_readable(address: *const u8) -> Result<bool> {
    let (_reader, writer) = std::io::pipe()?;
    // SAFETY: the system checks the address.
    Ok(unsafe { libc::write(writer.as_raw_fd(), address.cast(), 1) } == 1)
}

/// One test, since the side that is guarded is the whole process's.
#[test]
fn no_op_steps_outside_its_buffers() -> Result<()> {
    // Naming a backtrace's frames would take more allocations than a process may have mappings.
    for name in ["RUST_BACKTRACE", "RUST_LIB_BACKTRACE"] {
        // SAFETY: no pool has started, and the harness's thread only waits for this, its one test.
        unsafe { std::env::set_var(name, "0") };
    }
    let mut failures = 0;
    for before in [false, true] {
        allocator::GUARD_BEFORE.store(before, Relaxed);
        let probe = std::hint::black_box(vec![0u8; 3]);
        let outside = probe.as_ptr().wrapping_offset(if before { -1 } else { 3 });
        ensure!(is_readable(probe.as_ptr())? && !is_readable(outside)?, "there is no guard");
        for seed in (0..CALLS).map(|call| call + u64::from(before) * CALLS) {
            let bytes: [u8; 256] = StdRng::seed_from_u64(seed).random();
            if let Err(error) = calls::check(&bytes) {
                println!("seed {seed}: {error:#}");
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} calls failed");
    Ok(())
}
