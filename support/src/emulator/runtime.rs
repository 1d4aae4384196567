//! The Rust side of `runtime.cpp`.

use std::ffi::CStr;

use anyhow::Result;
use candle_moe_ops::hooks::plan::Launch;

use super::compile::{self, Entry};
use super::memory::Guarded;

#[repr(C)]
struct RawLaunch {
    kernel: unsafe extern "C" fn(*const usize),
    parameters: *const usize,
    shared: usize,
    shared_bytes: u32,
    threads: u32,
    grid: [u32; 3],
    cluster: u32,
    backwards: u32,
    fault_address: usize,
    error: [u8; 256],
}

/// Why a kernel was stopped.
pub struct Fault {
    pub message: String,
    /// Of an illegal access.
    pub address: Option<usize>,
}

/// `slots` holds one value for each of `entry`'s parameters.
pub fn launch(
    entry: &Entry,
    launch: &Launch,
    slots: &[usize],
    shared: &Guarded,
    backwards: bool,
) -> Result<Result<(), Fault>> {
    const NO_FAULT: usize = usize::MAX;
    let mut raw = RawLaunch {
        kernel: entry.run,
        parameters: slots.as_ptr(),
        shared: shared.address(),
        shared_bytes: launch.shared_bytes,
        threads: launch.threads,
        grid: launch.grid.map(|blocks| blocks as u32),
        cluster: launch.kernel.cluster,
        backwards: backwards.into(),
        fault_address: NO_FAULT,
        error: [0; 256],
    };
    // SAFETY: the type is `emu_launch`'s, and the slots were checked against the kernel's
    // signature. Its buffers are guarded, and the runtime turns a fault into an error.
    let finished = unsafe {
        compile::runtime()?
            .library
            .get::<unsafe extern "C" fn(*mut RawLaunch) -> bool>(b"emu_launch")?(&mut raw)
    };
    if finished {
        return Ok(Ok(()));
    }
    let message = CStr::from_bytes_until_nul(&raw.error)?.to_string_lossy().into_owned();
    Ok(Err(Fault { message, address: Some(raw.fault_address).filter(|&at| at != NO_FAULT) }))
}
