//! Loads every MoE layer of a model, and prints the time and the peak private memory.
//!
//! `cargo bench --bench load -- MODEL [--format q4_k]`

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_moe_ops::{Checkpoint, Format, MoeLayer};
use clap::Parser;
use support::{heap, resident};

#[global_allocator]
static ALLOCATOR: heap::Counting = heap::Counting;

#[derive(Parser)]
struct Args {
    /// A GGUF file, or a folder with config.json and safetensors files.
    model: Option<PathBuf>,
    /// What the experts are quantised to.
    #[arg(long)]
    format: Option<Format>,
    /// What float weights are converted to.
    #[arg(long)]
    dtype: Option<DType>,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn load(path: &Path, args: &Args) -> candle_core::Result<Vec<MoeLayer>> {
    let mut options = Checkpoint::options();
    if let Some(format) = args.format {
        options = options.quantize(format);
    }
    if let Some(dtype) = args.dtype {
        options = options.dtype(dtype);
    }
    let checkpoint = options.open(path)?;
    let layers =
        (0..checkpoint.layer_count()?).map(|index| checkpoint.moe_layer(index, &Device::Cpu));
    layers.filter_map(Result::transpose).collect()
}

fn main() -> Result<()> {
    let args = Args::parse();
    let Some(path) = &args.model else {
        println!("skipped: give the path of a model");
        return Ok(());
    };
    let start = Instant::now();
    let (layers, held, peak) = heap::measure(|| load(path, &args))?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(!layers.is_empty(), "{} has no MoE layers", path.display());

    println!("{} MoE layers, {:.0} MB, in {seconds:.2} s", layers.len(), held as f64 / 1e6);
    println!("peak private memory: {:.3} times that", peak as f64 / held as f64);
    // This also shows what the allocator has not returned.
    if let Some(resident) = resident::bytes("RssAnon") {
        println!("resident afterwards: {:.3} times that", resident as f64 / held as f64);
    }
    Ok(())
}
