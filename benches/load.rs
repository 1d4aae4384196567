//! Loads every MoE layer of a model, and prints the time and the peak private memory.
//!
//! `cargo bench --bench load -- MODEL [--format q4_k]`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device};
use candle_moe_ops::{Format, Gguf, MoeConfig, MoeLayer};
use candle_nn::VarBuilder;
use clap::Parser;
use support::heap;
use support::resident;

#[global_allocator]
static ALLOCATOR: support::heap::Counting = support::heap::Counting;

/// More layers than any model has.
const MAX_LAYERS: usize = 1024;

#[derive(Parser)]
struct Args {
    /// A GGUF file, or a folder with config.json and safetensors files, or one of those files.
    model: Option<PathBuf>,
    /// What safetensors experts are quantised to.
    #[arg(long)]
    format: Option<Format>,
    /// The type that safetensors are read as.
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn from_gguf(path: &Path) -> Result<Vec<MoeLayer>> {
    let file = Gguf::open(path)?;
    (0..MAX_LAYERS)
        .filter(|layer| file.contains(&format!("blk.{layer}.ffn_gate_inp.weight")))
        .map(|layer| Ok(MoeLayer::from_gguf(&file, layer, &Device::Cpu)?))
        .collect()
}

/// The layer and the prefix of the block that has an expert tensor of this name.
fn block_of(name: &str) -> Option<(usize, String)> {
    let layer = name.split_once(".layers.")?.1.split('.').next()?.parse().ok()?;
    let granite = name.strip_suffix(".input_linear.weight").filter(|p| p.ends_with("moe"));
    Some((layer, granite.or(name.split_once(".experts.").map(|(prefix, _)| prefix))?.to_owned()))
}

fn from_safetensors(path: &Path, args: &Args) -> Result<Vec<MoeLayer>> {
    let folder = if path.is_dir() { path.to_owned() } else { path.with_file_name(".") };
    let mut config = MoeConfig::from_json(&std::fs::read_to_string(folder.join("config.json"))?)?;
    if let Some(format) = args.format {
        config = config.quantize(format);
    }
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        files.extend(
            Some(entry?.path()).filter(|p| p.extension().is_some_and(|e| e == "safetensors")),
        );
    }
    // SAFETY: nothing changes the model's files while the benchmark runs.
    let tensors = unsafe { MmapedSafetensors::multi(&files)? };
    let blocks: BTreeMap<_, _> = tensors.tensors().iter().filter_map(|t| block_of(&t.0)).collect();
    let vb = VarBuilder::from_backend(Box::new(tensors), args.dtype, Device::Cpu);
    let layers = blocks.iter().filter_map(|(&layer, prefix)| Some((config.layer(layer)?, prefix)));
    layers.map(|(config, prefix)| Ok(MoeLayer::load(&config, vb.pp(prefix))?)).collect()
}

fn main() -> Result<()> {
    let args = Args::parse();
    let Some(path) = &args.model else {
        println!("skipped: give the path of a model");
        return Ok(());
    };
    let start = Instant::now();
    let is_gguf = path.extension().is_some_and(|extension| extension == "gguf");
    // The heap is all the private memory that loading takes: files are mapped, and their pages
    // belong to the page cache.
    let (layers, held, peak) =
        heap::measure(|| if is_gguf { from_gguf(path) } else { from_safetensors(path, &args) })?;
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
