//! What the crate parses. An input is a GGUF header or a `config.json` if it starts like one, and
//! otherwise a shape and blocks for `from_bytes`. Any of them may be refused, but none may panic.
#![no_main]


use std::collections::HashMap;
use std::sync::LazyLock;

use support::formats::{FORMATS, block_len, stored_bytes};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_moe_ops::{ExpertWeights, Format, Gguf, MoeConfig, MoeLayer, mul_mat_id};
use candle_nn::VarBuilder;
use serde_json::Value;

const CPU: &Device = &Device::Cpu;
/// The layer that each fixture keeps.
const LAYER: usize = 1;
/// More than any fixture's tensors take.
const DATA_BYTES: usize = 32 << 10;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _refusal = match bytes {
        [b'G', b'G', ..] => gguf(bytes, 0).or_else(|_| gguf(bytes, DATA_BYTES)),
        [b'{' | 0xef, ..] => config(&String::from_utf8_lossy(bytes)),
        &[format, experts, n, k, ref blocks @ ..] => weights(format, [experts, n, k], blocks),
        _ => Ok(()),
    };
});

/// A layer that has loaded must run.
fn run(layer: &MoeLayer, hidden: usize) {
    let xs = Tensor::ones((2, hidden), DType::F32, CPU).unwrap();
    assert_eq!(layer.forward(&xs).unwrap().dims(), xs.dims());
}

/// With `padding` for its tensors, an input can be all header.
fn gguf(bytes: &[u8], padding: usize) -> Result<()> {
    static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());
    let path = FOLDER.path().join("model-00001-of-00002.gguf");
    std::fs::write(&path, [bytes, &vec![0x3c; padding]].concat()).unwrap();
    let file = Gguf::open(&path)?;
    for stem in ["gate_inp", "up_exps", "down_exps"] {
        let name = format!("blk.{LAYER}.ffn_{stem}.weight");
        let _ = (file.tensor(&name, CPU), file.qtensor(&name, CPU), file.experts(&name, CPU));
    }
    let layers = [
        MoeLayer::from_gguf(&file, LAYER, CPU),
        MoeLayer::from_gguf_shard(&file, LAYER, 1, 2, CPU),
    ];
    for layer in layers.iter().flatten() {
        run(layer, file.tensor(&format!("blk.{LAYER}.ffn_gate_inp.weight"), CPU)?.dim(1)?);
    }
    Ok(())
}

/// A fixture's block, and the size of its input.
struct Checkpoint {
    block: VarBuilder<'static>,
    hidden: usize,
}

/// By `model_type`.
static CHECKPOINTS: LazyLock<HashMap<String, Vec<Checkpoint>>> = LazyLock::new(|| {
    let mut all = HashMap::<_, Vec<_>>::new();
    let models = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/models");
    for folder in std::fs::read_dir(models).unwrap().map(|entry| entry.unwrap().path()) {
        let json =
            |name| serde_json::from_slice::<Value>(&std::fs::read(folder.join(name)).ok()?).ok();
        let (Some(case), Some(config)) = (json("case.json"), json("config.json")) else { continue };
        let text = if config["text_config"].is_object() { &config["text_config"] } else { &config };
        let tensors =
            candle_core::safetensors::load(folder.join("saved.safetensors"), CPU).unwrap();
        let prefix = case["prefixes"]["saved.safetensors"].as_str().unwrap();
        all.entry(config["model_type"].as_str().unwrap().to_owned()).or_default().push(
            Checkpoint {
                block: VarBuilder::from_tensors(tensors, DType::F32, CPU).pp(prefix),
                hidden: text["hidden_size"].as_u64().unwrap() as usize,
            },
        );
    }
    all
});

fn config(text: &str) -> Result<()> {
    let config = MoeConfig::from_json(text)?;
    let _ = (config.expert_count(), config.layer(0), config.layer(usize::MAX));
    let config = config.layer(LAYER).unwrap_or(config);
    let config = if text.len() % 4 == 0 { config.quantize(Format::BF16) } else { config };
    let names = text.split('"').filter_map(|name| CHECKPOINTS.get(name));
    for Checkpoint { block, hidden } in names.take(1).flatten() {
        if let Ok(layer) = MoeLayer::load(&config, block.clone()) {
            run(&layer, *hidden);
        }
    }
    Ok(())
}

/// The largest bytes stand for powers of two, up to sizes that overflow.
fn weights(format: u8, sizes: [u8; 3], blocks: &[u8]) -> Result<()> {
    let is_whole = format < 128;
    let format = FORMATS[usize::from(format) % FORMATS.len()];
    let [experts, n, k] = sizes.map(|size| match size {
        ..192 => usize::from(size) % 20,
        _ => 1 << (size - 192),
    });
    let k = if is_whole { k.saturating_mul(block_len(format)) } else { k };
    let count = experts.saturating_mul(n).saturating_mul(k).min(1 << 32);
    let blocks = &blocks[..stored_bytes(format, count).min(blocks.len())];
    let weights = ExpertWeights::from_bytes(blocks, format, (experts, n, k), CPU)?;
    assert_eq!(weights.to_bytes().unwrap(), blocks);
    let floats = weights.dequantize().unwrap();
    // Any bits are weights, so these may be NaN, or too large to round again.
    let _ = ExpertWeights::quantize(&floats, format);
    if !blocks.is_empty() {
        let (xs, ids) = (Tensor::ones((1, k), DType::F32, CPU)?, Tensor::new(&[[0u32, 1]], CPU)?);
        assert_eq!(mul_mat_id(&weights, &xs, &ids).unwrap().dims(), [1, 2, n]);
    }
    Ok(())
}
