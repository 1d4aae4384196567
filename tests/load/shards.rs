//! `MoeLayer::load_shard` and `MoeLayer::from_gguf_shard`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::Path;

use anyhow::Result;
use candle_core::quantized::gguf_file::Value;
use candle_core::{DType, Module, Tensor, safetensors};
use candle_moe_ops::{Checkpoint, Format, Gguf, MoeConfig, MoeLayer};
use candle_nn::VarBuilder;
use candle_nn::var_builder::{ShardedSafeTensors, ShardedVarBuilder};
use serde_json::json;

use crate::fixture::*;
use crate::gguf_writer::File;

fn mapped(path: &Path) -> Result<ShardedVarBuilder<'static>> {
    // SAFETY: no test changes a file that it has mapped.
    Ok(unsafe { ShardedSafeTensors::var_builder(&[path], DType::F32, CPU)? })
}

/// `tensors`, through a file.
fn saved(tensors: &Tensors) -> Result<ShardedVarBuilder<'static>> {
    let file = tempfile::NamedTempFile::new()?;
    safetensors::save(tensors, file.path())?;
    mapped(file.path())
}

/// Kimi K3 norms the sum of its experts.
fn splittable() -> Result<impl Iterator<Item = Result<Fixture>>> {
    Ok(Fixture::all()?.filter(|each| !each.as_ref().is_ok_and(|it| it.folder.ends_with("kimi_k3"))))
}

/// Uneven shards of `count` experts must sum to `whole`.
fn check_sum(
    whole: &MoeLayer,
    fixture: &Fixture,
    count: usize,
    shard: impl Fn(usize, usize) -> candle_core::Result<MoeLayer>,
) -> Result<()> {
    let expected = fixture.run(whole)?;
    let mut sum = expected.zeros_like()?;
    for (first, len) in [(0, 1), (1, 2), (3, count - 3)] {
        sum = (sum + fixture.run(&shard(first, len)?)?)?;
    }
    // A latent layer rounds each shard's sum on its way out, but only to F32.
    assert_close(&sum, &expected, 1e-12)?;
    assert_eq!(values(&fixture.run(&shard(0, count)?)?)?, values(&expected)?);
    Ok(())
}

#[test]
fn shards_of_every_family_and_layout_sum_to_the_layer() -> Result<()> {
    for fixture in splittable()? {
        let fixture = fixture?;
        let config = fixture.config()?.layer(LAYER).unwrap();
        let count = config.expert_count()?;
        let bytes = std::fs::read(fixture.folder.join("saved.safetensors"))?;
        let all =
            VarBuilder::from_buffered_safetensors(bytes, DType::F32, CPU)?.pp(&fixture.prefix);
        for (file, prefix) in fixture.case["prefixes"].as_object().unwrap() {
            let (path, prefix) = (fixture.folder.join(file), prefix.as_str().unwrap());
            let vb = mapped(&path)?.pp(prefix);
            for config in [config.clone(), config.clone().quantize(Format::F32)] {
                let whole = MoeLayer::load(&config, all.clone())?;
                check_sum(&whole, &fixture, count, |first, len| {
                    MoeLayer::load_shard(&config, vb.clone(), first, len)
                })?;
            }
        }
        if fixture.folder.join("model.gguf").exists() {
            let file = Gguf::open(fixture.folder.join("model.gguf"))?;
            check_sum(&MoeLayer::from_gguf(&file, LAYER, CPU)?, &fixture, count, |first, len| {
                MoeLayer::from_gguf_shard(&file, LAYER, first, len, CPU)
            })?;
        }
    }
    Ok(())
}

#[test]
fn a_checkpoints_ranks_sum_to_the_layer() -> Result<()> {
    for fixture in splittable()? {
        let fixture = fixture?;
        let (folder, gguf) = (fixture.save()?, fixture.folder.join("model.gguf"));
        for path in [folder.path(), &gguf].into_iter().filter(|path| path.exists()) {
            let whole = Checkpoint::open(path)?;
            let expected = fixture.run(&whole.moe_layer(LAYER, CPU)?.unwrap())?;
            let (count, mut sum, mut next) =
                (whole.expert_count(LAYER)?, expected.zeros_like()?, 0);
            for rank in 0..4 {
                let shard = Checkpoint::options().shard(rank, 4).open(path)?;
                let ids = shard.expert_ids(LAYER)?;
                assert!(ids.start == next && (count / 4..=count.div_ceil(4)).contains(&ids.len()));
                next = ids.end;
                sum = (sum + fixture.run(&shard.moe_layer(LAYER, CPU)?.unwrap())?)?;
            }
            assert_eq!(next, count);
            assert_close(&sum, &expected, 1e-12)?;
        }
    }
    let shard = |rank, ranks| {
        Fixture::open("mixtral").unwrap().read_with(Checkpoint::options().shard(rank, ranks))
    };
    assert_refused(shard(2, 2), &["rank", "2 of 2"]);
    assert_refused(shard(0, 0), &["rank", "0 of 0"]);
    assert_refused(shard(0, 7), &["7 ranks", "6 experts"]);
    Ok(())
}

#[test]
fn stacked_fp8_keeps_each_experts_scales() -> Result<()> {
    let mut fixture = Fixture::open("qwen3_vl_moe")?;
    for leaf in ["experts.gate_up_proj", "experts.down_proj"] {
        let codes = fixture.take(leaf).to_dtype(DType::F8E4M3)?;
        let (count, rows, columns) = codes.dims3()?;
        fixture.put(&format!("{leaf}_scale_inv"), random(0, &[count, rows / 2, columns / 2])?);
        fixture.put(leaf, codes);
    }
    fixture.config["quantization_config"] =
        json!({"quant_method": "fp8", "weight_block_size": [2, 2]});
    let (config, vb) = (fixture.config()?, saved(&fixture.tensors)?.pp(&fixture.prefix));
    check_sum(&fixture.load()?, &fixture, 6, |first, len| {
        MoeLayer::load_shard(&config, vb.clone(), first, len)
    })
}

#[test]
fn old_gguf_files_are_read_by_expert() -> Result<()> {
    let (mut file, fixture) = (File::of_fixture("mixtral")?, Fixture::open("mixtral")?);
    for projection in ["gate", "up", "down"] {
        let stack = file.take(&format!("blk.1.ffn_{projection}_exps.weight"))?;
        for expert in 0..6 {
            file.put(&format!("blk.1.ffn_{projection}.{expert}.weight"), &stack.get(expert)?)?;
        }
    }
    let file = file.open()?;
    check_sum(&MoeLayer::from_gguf(&file, LAYER, CPU)?, &fixture, 6, |first, len| {
        MoeLayer::from_gguf_shard(&file, LAYER, first, len, CPU)
    })
}

#[test]
fn a_shard_needs_neither_the_other_experts_nor_the_shared_one() -> Result<()> {
    let mut fixture = Fixture::open("qwen2_moe")?;
    let (whole, xs) = (fixture.load()?, fixture.xs().clone());
    let expected = whole.experts().shard(2, 2)?.forward(&xs, &whole.route(&xs)?)?;
    let kept = ["gate.", "experts.2.", "experts.3."].map(|start| fixture.name(start));
    fixture.tensors.retain(|name, _| kept.iter().any(|start| name.starts_with(start)));
    let (config, vb) = (fixture.config()?, saved(&fixture.tensors)?.pp(&fixture.prefix));
    assert_close(&MoeLayer::load_shard(&config, vb.clone(), 2, 2)?.forward(&xs)?, &expected, 0.0)?;
    assert_refused(MoeLayer::load_shard(&config, vb, 2, 3), &["missing", "experts.4."]);
    Ok(())
}

#[test]
fn wrong_ranges_and_stacks_are_refused() -> Result<()> {
    let (mut fixture, mut file) = (Fixture::open("granitemoe")?, File::of_fixture("granitemoe")?);
    let config = fixture.config()?;
    let load = |fixture: &Fixture, first, len| {
        let vb = saved(&fixture.tensors).unwrap().pp(&fixture.prefix);
        MoeLayer::load_shard(&config, vb, first, len)
    };
    let from_gguf =
        |file: &File, first, len| MoeLayer::from_gguf_shard(&file.open()?, LAYER, first, len, CPU);
    for (first, len) in [(0, 0), (0, 7), (6, 1), (usize::MAX, 2)] {
        let range = format!("6 experts, got {len} from {first}");
        assert_refused(load(&fixture, first, len), &["load_shard", &range]);
        assert_refused(from_gguf(&file, first, len), &["from_gguf_shard", &range]);
    }
    let (leaf, name) = ("output_linear.weight", "blk.1.ffn_down_exps.weight");
    for dims in [&[5, 16, 10][..], &[12, 16, 10], &[6, 10, 16], &[6], &[]] {
        fixture.put(leaf, random(0, dims)?);
        assert_refused(load(&fixture, 1, 2), &[leaf, "shape"]);
    }
    for count in [1, 5, 12] {
        file.take(name)?;
        file.put(name, &random(0, &[count, 16, 10])?)?;
        assert_refused(from_gguf(&file, 2, 2), &[name, "shape"]);
    }
    Ok(())
}

/// Counts by thread, since tests run side by side. Loaders allocate weights on the caller's.
struct Counting;

thread_local! {
    /// The bytes that are live, and the most that have been.
    static BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

fn count(change: isize) {
    let (live, peak) = BYTES.get();
    BYTES.set((live + change, peak.max(live + change)));
}

// SAFETY: every request goes to `System` unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let start = unsafe { System.alloc(layout) };
        count(if start.is_null() { 0 } else { layout.size() as isize });
        start
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_shard_never_holds_the_other_experts() -> Result<()> {
    let (count, size) = (64, 128);
    let keys = json!({"model_type": "qwen3_moe", "hidden_size": size, "moe_intermediate_size": size,
        "num_experts": count, "num_experts_per_tok": 2});
    let config = MoeConfig::from_json(&keys.to_string())?;
    let (router, stack) = (random(0, &[count, size])?, random(1, &[count, size, size])?);
    let mut separate = Tensors::from([("gate.weight".into(), router.clone())]);
    let mut stacked = separate.clone();
    stacked.insert("experts.gate_up_proj".into(), Tensor::cat(&[&stack, &stack], 1)?);
    stacked.insert("experts.down_proj".into(), stack.clone());
    let mut file = File::of_fixture("qwen3_moe")?;
    file.tensors.clear();
    file.set("qwen3moe.expert_count", Value::U32(count as u32));
    file.put("blk.1.ffn_gate_inp.weight", &router)?;
    for name in ["gate", "up", "down"] {
        file.put(&format!("blk.1.ffn_{name}_exps.weight"), &stack)?;
        for expert in 0..count {
            separate.insert(format!("experts.{expert}.{name}_proj.weight"), stack.get(expert)?);
        }
    }
    let (separate, stacked, file) = (saved(&separate)?, saved(&stacked)?, file.open()?);
    // Four experts stay. Two more experts' worth may pass through: one whole stack is 21.
    let check = |load: &dyn Fn() -> candle_core::Result<MoeLayer>| {
        BYTES.set((0, 0));
        let _layer = load()?;
        let (live, peak) = BYTES.get();
        let [live, peak] = [live, peak].map(|bytes| bytes as f64 / (3 * size * size * 4) as f64);
        assert!((4.0..4.5).contains(&live) && peak < 6.5, "{live} experts, {peak} at most");
        anyhow::Ok(())
    };
    check(&|| MoeLayer::load_shard(&config, separate.clone(), 9, 4))?;
    check(&|| MoeLayer::load_shard(&config, stacked.clone(), 9, 4))?;
    check(&|| MoeLayer::from_gguf_shard(&file, LAYER, 9, 4, CPU))
}

#[test]
fn a_checkpoint_holds_little_more_than_it_loads() -> Result<()> {
    let (count, size) = (64, 256);
    for family in ["qwen3_moe", "qwen3_vl_moe"] {
        let mut fixture = Fixture::open("qwen3_moe")?;
        fixture.config = json!({"model_type": family, "hidden_size": size,
            "moe_intermediate_size": size, "num_experts": count, "num_experts_per_tok": 2});
        let ones = |dims: &[usize]| Tensor::ones(dims, DType::BF16, CPU);
        // The second family's stacks are transposed.
        let gate_up = if family == "qwen3_moe" { [2 * size, size] } else { [size, 2 * size] };
        fixture.tensors.clear();
        fixture.put("gate.weight", ones(&[count, size])?);
        fixture.put("experts.gate_up_proj", ones(&[count, gate_up[0], gate_up[1]])?);
        fixture.put("experts.down_proj", ones(&[count, size, size])?);
        let (folder, options) = (fixture.save()?, Checkpoint::options);
        for (options, bytes_a_weight) in [
            (options(), 2.0),
            (options().shard(1, 2), 1.0),
            (options().dtype(DType::F32), 4.0),
            (options().quantize(Format::Q8_0), 1.0625),
        ] {
            let checkpoint = options.open(&folder)?;
            BYTES.set((0, 0));
            let _layer = checkpoint.moe_layer(LAYER, CPU)?;
            let (peak, size) = (BYTES.get().1 as f64, (3 * count * size * size) as f64);
            let ratio = peak / (size * bytes_a_weight);
            assert!((1.0..1.05).contains(&ratio), "{checkpoint:?}: {ratio}");
        }
    }
    Ok(())
}

#[test]
fn the_experts_of_a_whole_layer_are_no_shard() -> Result<()> {
    let fixture = Fixture::open("mixtral")?;
    let file = Gguf::open(fixture.folder.join("model.gguf"))?;
    let xs = fixture.xs().flatten_to(fixture.xs().rank() - 2)?;
    let wide = candle_moe_ops::Router::top_k(2).route(&random(0, &[xs.dim(0)?, 7])?)?;
    for whole in [fixture.load()?, MoeLayer::from_gguf(&file, LAYER, CPU)?] {
        assert_refused(whole.experts().forward(&xs, &wide), &["7 experts", "got 6"]);
    }
    MoeLayer::from_gguf_shard(&file, LAYER, 0, 3, CPU)?.experts().forward(&xs, &wide)?;
    Ok(())
}
