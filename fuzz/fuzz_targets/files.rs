//! What the crate parses. An input is a GGUF header, a `config.json`, an index of shards or a
//! safetensors header if it starts like one, and otherwise a shape and blocks for `from_bytes`. Any
//! of them may be refused, but none may panic.
#![no_main]

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use candle_core::{DType, Device, Result, Tensor};
use candle_moe_ops::{Checkpoint, ExpertWeights, Format, Gguf, MoeConfig, MoeLayer, mul_mat_id};
use candle_nn::VarBuilder;
use serde_json::Value;
use support::formats::{FORMATS, block_len, stored_bytes};

const CPU: &Device = &Device::Cpu;
/// The layer that each fixture keeps.
const LAYER: usize = 1;
/// More than any fixture's tensors take.
const DATA_BYTES: usize = 32 << 10;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _refusal = match bytes {
        [b'G', b'G', ..] => gguf(bytes, 0).or_else(|_| gguf(bytes, DATA_BYTES)),
        [b'{' | 0xef, ..] if bytes.windows(10).any(|word| word == b"weight_map") => index(bytes),
        [_, _, 0, 0, 0, 0, 0, 0, b'{', ..] => safetensors(bytes),
        [b'{' | 0xef, ..] => config(&String::from_utf8_lossy(bytes)),
        &[format, experts, n, k, ref blocks @ ..] => weights(format, [experts, n, k], blocks),
        _ => Ok(()),
    };
});

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// A layer that has loaded must run.
fn run(layer: &MoeLayer, hidden: usize) {
    let xs = Tensor::ones((2, hidden), DType::F32, CPU).unwrap();
    let routing = layer.route_tokens(&xs, &Tensor::new(&[0u32, 99], CPU).unwrap()).unwrap();
    assert_eq!(layer.forward_routed(&xs, &routing).unwrap().dims(), xs.dims());
}

/// With `padding` for its tensors, an input can be all header.
fn gguf(bytes: &[u8], padding: usize) -> Result<()> {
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
    read_all(&path, None)
}

/// Reads all that the checkpoint at `path` offers, and runs its layer if `hidden` is known.
fn read_all(path: &Path, hidden: Option<usize>) -> Result<()> {
    for options in [Checkpoint::options(), Checkpoint::options().dtype(DType::F16).shard(1, 2)] {
        let checkpoint = options.open(path)?;
        let _ = (checkpoint.layer_count(), checkpoint.expert_ids(usize::MAX));
        for name in checkpoint.names() {
            let _ = (checkpoint.tensor(&name, CPU), checkpoint.weights(&name, CPU));
        }
        if let (Ok(Some(layer)), Some(hidden)) = (checkpoint.moe_layer(LAYER, CPU), hidden) {
            run(&layer, hidden);
        }
    }
    Ok(())
}

/// A header, with as much data as its last offset asks for, beside the config of each fixture that
/// has its last tensor.
fn safetensors(bytes: &[u8]) -> Result<()> {
    let end = (8 + usize::from(u16::from_le_bytes([bytes[0], bytes[1]]))).min(bytes.len());
    let header = serde_json::from_slice::<Value>(&bytes[8..end]).unwrap_or_default();
    let tensors = || header.as_object().into_iter().flatten();
    let data = tensors().filter_map(|(_, info)| info["data_offsets"][1].as_u64()).max();
    let data = vec![0x3c; data.unwrap_or(0).min(1 << 20) as usize];
    let folder = FOLDER.path().join("single");
    std::fs::create_dir_all(&folder)?;
    std::fs::write(folder.join("model.safetensors"), [&bytes[..end], &data].concat())?;
    let last = tensors().next_back().map_or("", |(name, _)| name);
    let all = FIXTURES.values().flatten();
    let fitting = all.filter(|fixture| fixture.block.root().contains_tensor(last));
    for Fixture { folder: original, hidden, .. } in fitting.chain(&FIXTURES["mixtral"]) {
        std::fs::copy(original.join("config.json"), folder.join("config.json"))?;
        read_all(&folder, Some(*hidden))?;
    }
    Ok(())
}

/// An index for Mixtral's two files, which have no tensor in common.
fn index(bytes: &[u8]) -> Result<()> {
    let (fixture, folder) = (&FIXTURES["mixtral"][0], FOLDER.path().join("sharded"));
    if std::fs::create_dir(&folder).is_ok() {
        for name in ["config.json", "saved.safetensors", "outputs.safetensors"] {
            std::fs::copy(fixture.folder.join(name), folder.join(name))?;
        }
    }
    std::fs::write(folder.join("model.safetensors.index.json"), bytes)?;
    read_all(&folder, Some(fixture.hidden))
}

/// A fixture's block, and the size of its input.
struct Fixture {
    folder: PathBuf,
    block: VarBuilder<'static>,
    hidden: usize,
}

/// By `model_type`.
static FIXTURES: LazyLock<HashMap<String, Vec<Fixture>>> = LazyLock::new(|| {
    let mut all = HashMap::<_, Vec<_>>::new();
    let models = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/models");
    for folder in std::fs::read_dir(models).unwrap().map(|entry| entry.unwrap().path()) {
        let json =
            |name| serde_json::from_slice::<Value>(&std::fs::read(folder.join(name)).ok()?).ok();
        let (Some(case), Some(config)) = (json("case.json"), json("config.json")) else { continue };
        let inner = config.get("thinker_config").unwrap_or(&config);
        let text = inner.get("text_config").unwrap_or(inner);
        let tensors =
            candle_core::safetensors::load(folder.join("saved.safetensors"), CPU).unwrap();
        let prefix = case["prefixes"]["saved.safetensors"].as_str().unwrap();
        all.entry(config["model_type"].as_str().unwrap().to_owned()).or_default().push(Fixture {
            folder,
            block: VarBuilder::from_tensors(tensors, DType::F32, CPU).pp(prefix),
            hidden: text["hidden_size"].as_u64().unwrap() as usize,
        });
    }
    all
});

fn config(text: &str) -> Result<()> {
    let config = MoeConfig::from_json(text)?;
    let _ = (config.expert_count(), config.layer(0), config.layer(usize::MAX));
    let config = config.layer(LAYER).unwrap_or(config);
    let config = if text.len() % 4 == 0 { config.quantize(Format::BF16) } else { config };
    let names = text.split('"').filter_map(|name| FIXTURES.get(name));
    for Fixture { block, hidden, .. } in names.take(1).flatten() {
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
