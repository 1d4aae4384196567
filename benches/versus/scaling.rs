//! The layer's time and memory as the tokens grow tenfold.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};
use std::time::Instant;

use anyhow::Result;
use candle_core::Device;
use candle_moe_ops::Format;

use crate::Fresh;
use crate::common::{Layer, Shape};

const TOKENS: [usize; 4] = [512, 5120, 2048, 20_480];

/// Counts only while asked to, so that other benchmarks pay for no atomic writes.
struct Counting;

static COUNTING: AtomicBool = AtomicBool::new(false);
static HELD: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    if COUNTING.load(Relaxed) {
        PEAK.fetch_max(HELD.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    }
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

/// The result of `op`, and the most megabytes that it held beside that result.
fn scratch<T>(op: impl FnOnce() -> candle_core::Result<T>) -> Result<(T, f64)> {
    HELD.store(0, Relaxed);
    PEAK.store(0, Relaxed);
    COUNTING.store(true, Relaxed);
    let result = op();
    COUNTING.store(false, Relaxed);
    Ok((result?, (PEAK.load(Relaxed) - HELD.load(Relaxed)) as f64 / 1e6))
}

pub fn run(shape: Shape, format: Format) -> Result<()> {
    let layer = Layer::new(shape, format, &Device::Cpu)?;
    let rows = Fresh::new(TOKENS[TOKENS.len() - 1], shape.hidden)?;
    println!("\n| {format} layer, tokens | ms | µs a token | scratch, MB |\n|---|---|---|---|");
    for tokens in TOKENS {
        let xs = rows.take(tokens)?;
        let start = Instant::now();
        let (routing, to_route) = scratch(|| layer.layer.route(&xs))?;
        let (ys, to_mix) = scratch(|| layer.layer.forward_routed(&xs, &routing))?;
        let ms = start.elapsed().as_secs_f64() * 1e3;
        layer.check(&xs, &ys)?;
        let (each, megabytes) = (ms * 1e3 / tokens as f64, to_route.max(to_mix));
        println!("| {tokens} | {ms:.0} | {each:.0} | {megabytes:.1} |");
    }
    Ok(())
}
