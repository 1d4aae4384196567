//! `Checkpoint`: its options, and folders as people have them.

use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_core::quantized::gguf_file::Value;
use candle_core::{DType, Module, Tensor, safetensors};
use candle_moe_ops::{
    Checkpoint, CheckpointOptions, ExpertWeights, Format, MoeLayer, Projection, Router, mul_mat_id,
};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;
use tempfile::TempDir;

use crate::fixture::*;
use crate::gguf_writer::File;

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

fn layer_of(path: impl AsRef<Path>) -> candle_core::Result<MoeLayer> {
    Ok(Checkpoint::open(path)?.moe_layer(LAYER, CPU)?.unwrap())
}

/// A folder in which the tensors take turns between two shards.
fn sharded(fixture: &Fixture) -> Result<TempDir> {
    let (folder, mut index) = (fixture.save()?, json!({"metadata": {}, "weight_map": {}}));
    fs::remove_file(folder.path().join("model.safetensors"))?;
    for (first, shard) in SHARDS.into_iter().enumerate() {
        let tensors: Tensors = fixture.tensors.clone().into_iter().skip(first).step_by(2).collect();
        tensors.keys().for_each(|name| index["weight_map"][name] = json!(shard));
        safetensors::save(&tensors, folder.path().join(shard))?;
    }
    fs::write(folder.path().join(INDEX), format!("{index:#}"))?;
    Ok(folder)
}

/// Rewrites the JSON at the start of a safetensors file.
pub fn change_header(path: &Path, change: impl Fn(&str) -> String) -> Result<()> {
    let bytes = fs::read(path)?;
    let (header, data) = bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into()?) as usize);
    let header = change(std::str::from_utf8(header)?);
    Ok(fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat())?)
}

#[test]
fn public_types_are_debug_send_sync_and_clone() {
    fn check<T: std::fmt::Debug + Send + Sync + Clone>() {}
    check::<Checkpoint>();
    check::<CheckpointOptions>();
    check::<candle_moe_ops::nn::Linear>();
}

#[test]
fn shards_and_files_as_editors_save_them_read_like_one_clean_file() -> Result<()> {
    let fixture = Fixture::open("deepseek_v3")?;
    let (folder, expected) = (sharded(&fixture)?, fixture.read()?.forward(fixture.xs())?);
    assert_close(&layer_of(&folder)?.forward(fixture.xs())?, &expected, 0.0)?;
    let modelopt = json!({"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}});
    fs::write(folder.path().join("hf_quant_config.json"), format!("{modelopt:#}"))?;
    for name in ["config.json", INDEX, "hf_quant_config.json"] {
        let path = folder.path().join(name);
        let keys: serde_json::Map<_, _> = serde_json::from_slice(&fs::read(&path)?)?;
        let lines: Vec<_> =
            keys.iter().rev().map(|(key, value)| format!("{key:?}: {value:#}")).collect();
        fs::write(path, format!("\u{feff}{{\n{}\n}}\n", lines.join(",\n")).replace('\n', "\r\n"))?;
    }
    assert_close(&layer_of(&folder)?.forward(fixture.xs())?, &expected, 0.0)
}

#[cfg(unix)]
#[test]
fn a_snapshot_of_links_reads_like_its_files() -> Result<()> {
    let fixture = Fixture::open("mixtral")?;
    let (blobs, snapshot) = (sharded(&fixture)?, tempfile::tempdir()?);
    for (number, name) in ["config.json", INDEX].into_iter().chain(SHARDS).enumerate() {
        let blob = blobs.path().join(number.to_string());
        fs::rename(blobs.path().join(name), &blob)?;
        std::os::unix::fs::symlink(blob, snapshot.path().join(name))?;
    }
    fixture.check(&layer_of(&snapshot)?, EXACT)?;
    fs::remove_file(blobs.path().join("3"))?;
    assert_refused(Checkpoint::open(&snapshot), &[SHARDS[1], "missing"]);
    Ok(())
}

#[test]
fn a_model_in_the_hubs_cache_opens_at_its_current_snapshot() -> Result<()> {
    let (fixture, cache) = (Fixture::open("mixtral")?, tempfile::tempdir()?);
    for folder in ["refs", "snapshots/older"] {
        fs::create_dir_all(cache.path().join(folder))?;
    }
    fs::rename(fixture.save()?.keep(), cache.path().join("snapshots/current"))?;
    fs::write(cache.path().join("refs/main"), "current\n")?;
    fixture.check(&layer_of(&cache)?, EXACT)
}

#[test]
fn a_damaged_folder_names_the_file_and_the_cause() -> Result<()> {
    let fixture = Fixture::open("mixtral")?;
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n";
    let index = |file: &str| json!({"weight_map": {"lost": file}}).to_string();
    let modelopt = json!({"quantization": {"quant_algo": "NVFP4_AWQ"}}).to_string();
    for (name, text, words) in [
        (SHARDS[1], None, [SHARDS[1], "missing"]),
        (INDEX, None, [INDEX, "found neither"]),
        ("config.json", None, ["no config.json", "GGUF"]),
        (SHARDS[0], Some(pointer), [SHARDS[0], "LFS pointer"]),
        (INDEX, Some(pointer), [INDEX, "LFS pointer"]),
        ("config.json", Some(pointer), ["config.json", "LFS pointer"]),
        (SHARDS[0], Some("<!DOCTYPE html>"), [SHARDS[0], "not a safetensors file"]),
        ("config.json", Some("{\"model_type\""), ["config.json", "invalid JSON"]),
        (INDEX, Some("{\"weight_map\""), [INDEX, "cut off"]),
        (INDEX, Some("{}"), [INDEX, "weight_map"]),
        (INDEX, Some(&index(SHARDS[0])), [SHARDS[0], "missing tensor lost"]),
        (INDEX, Some(&index("../model.safetensors")), [INDEX, "within the folder"]),
        ("hf_quant_config.json", Some(&modelopt), ["hf_quant_config.json", "NVFP4_AWQ"]),
    ] {
        let folder = sharded(&fixture)?;
        let path = folder.path().join(name);
        text.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text))?;
        assert_refused(Checkpoint::open(&folder), &words);
    }
    let folder = fixture.save()?;
    let (gguf, single) =
        (folder.path().join("model.gguf"), folder.path().join("model.safetensors"));
    assert_refused(Checkpoint::open(&single), &["model.safetensors", "folder"]);
    assert_refused(Checkpoint::open(&gguf), &["model.gguf"]);
    fs::write(&gguf, pointer)?;
    assert_refused(Checkpoint::open(&gguf), &["model.gguf", "LFS pointer"]);
    Ok(())
}

#[test]
fn a_file_cut_off_anywhere_and_at_any_time_says_so() -> Result<()> {
    let folder = Fixture::open("mixtral")?.save()?;
    let (path, opened) = (folder.path().join("model.safetensors"), Checkpoint::open(&folder)?);
    let file = fs::File::options().write(true).open(path)?;
    let (len, words) = (file.metadata()?.len(), &["model.safetensors", "cut off"]);
    for len in (0..len).rev().step_by(211).chain([8, 7, 0]) {
        file.set_len(len)?;
        assert_refused(Checkpoint::open(&folder), words);
        assert_refused(opened.moe_layer(LAYER, CPU), words);
    }
    Ok(())
}

#[test]
fn random_damage_to_a_header_never_panics() -> Result<()> {
    let (mut rng, mut loaded, mut refused) = (StdRng::seed_from_u64(0), 0, 0);
    for name in ["gpt_oss_mxfp4", "gemma4", "granitemoeshared"] {
        let fixture = Fixture::open(name)?;
        let folder = fixture.save()?;
        let path = folder.path().join("model.safetensors");
        let bytes = fs::read(&path)?;
        let header = 8 + u64::from_le_bytes(bytes[..8].try_into()?) as usize;
        for _ in 0..300 {
            let (mut spoilt, at) = (bytes.clone(), rng.random_range(0..header + 200));
            spoilt[at] = [b'0', b'1', b' ', rng.random()][rng.random_range(0..4)];
            fs::write(&path, spoilt)?;
            match layer_of(&folder).and_then(|layer| layer.forward(fixture.xs())) {
                Ok(_) => loaded += 1,
                Err(_) => refused += 1,
            }
        }
    }
    assert!(loaded > 100 && refused > 100, "{loaded} loaded and {refused} were refused");
    Ok(())
}

#[test]
fn the_block_is_found_under_any_prefix() -> Result<()> {
    let base = Fixture::open("qwen3_moe")?;
    let moved = |stack: &str| -> Tensors {
        let rename =
            |(name, tensor): (&String, &Tensor)| (name.replace("model.", stack), tensor.clone());
        base.tensors.iter().map(rename).collect()
    };
    for stack in ["", "language_model.model.", "model.language_model."] {
        let mut fixture = Fixture::open("qwen3_moe")?;
        fixture.tensors = moved(stack);
        fixture.tensors.extend(moved("mtp.").into_keys().map(|name| (name, base.xs().clone())));
        fixture.tensors.insert("visual.layers.1.mlp.gate.weight".into(), base.xs().clone());
        fixture.check(&fixture.read()?, EXACT)?;
        fixture.tensors.extend(moved("critic."));
        assert_refused(fixture.read(), &["one block", "critic.layers.1.mlp"]);
    }
    Ok(())
}

#[test]
fn a_dense_layer_is_none_and_an_absent_one_is_an_error() -> Result<()> {
    let mut fixture = Fixture::open("deepseek_v3")?;
    let (folder, layers) = (fixture.save()?, fixture.case["has_experts"].as_array().unwrap().len());
    for path in [folder.path(), &fixture.folder.join("model.gguf")] {
        let checkpoint = Checkpoint::open(path)?;
        assert_eq!(
            (checkpoint.layer_count()?, checkpoint.gguf().is_some()),
            (layers, path.is_file())
        );
        assert!(checkpoint.moe_layer(0, CPU)?.is_none());
        assert_eq!((checkpoint.expert_count(0)?, checkpoint.expert_ids(0)?), (0, 0..0));
        assert_refused(checkpoint.moe_layer(2, CPU), &["layer 2", "no tensor"]);
        for index in [layers, usize::MAX] {
            assert_refused(checkpoint.moe_layer(index, CPU), &[&format!("only {layers} layers")]);
        }
    }
    fixture.config["first_k_dense_replace"] = json!(2);
    assert_refused(fixture.read(), &["model.layers.1.mlp", "dense"]);

    // A layer for multi-token prediction follows the last.
    fixture.config["first_k_dense_replace"] = json!(0);
    fixture.config["num_hidden_layers"] = json!(1);
    fixture.check(&fixture.read()?, EXACT)
}

#[test]
fn read_as_names_the_family_of_an_unlisted_model() -> Result<()> {
    let (mut fixture, options) = (Fixture::open("qwen2_moe")?, Checkpoint::options);
    fixture.config["model_type"] = json!("novel_moe");
    assert_refused(fixture.read(), &["config.json", "novel_moe"]);
    fixture.check(&fixture.read_with(options().read_as("qwen2_moe"))?, EXACT)?;
    assert_refused(fixture.read_with(options().read_as("qwen3_moe")), &["shared_expert"]);
    assert_refused(fixture.read_with(options().read_as("qwen9")), &["read_as", "qwen9"]);

    let (mut file, path) = (File::of_fixture("qwen2_moe")?, tempfile::NamedTempFile::new()?);
    let rename = |(key, value): (String, Value)| (key.replace("qwen2moe", "novel"), value);
    file.metadata = file.metadata.into_iter().map(rename).collect();
    file.set("general.architecture", Value::String("novel".into()));
    fs::write(&path, file.to_bytes())?;
    assert_refused(Checkpoint::open(&path), &["unknown architecture", "novel"]);
    fixture
        .check(&options().read_as("qwen2_moe").open(&path)?.moe_layer(LAYER, CPU)?.unwrap(), EXACT)
}

/// Matrices of several bands, whose rows do not fill their last panel.
#[test]
fn every_layout_loads_the_weights_that_rounding_afterwards_gives() -> Result<()> {
    let (count, width, hidden) = (2, 160, 264);
    let stored = |seed, n, k| anyhow::Ok(random(seed, &[count, n, k])?.to_dtype(DType::BF16)?);
    let (gate, up) = (stored(0, width, hidden)?, stored(1, width, hidden)?);
    let (down, halves) = (stored(2, hidden, width)?, Tensor::cat(&[&gate, &up], 1)?);
    let in_turns = Tensor::stack(&[&gate, &up], 2)?.reshape(halves.shape())?;
    for (family, gate_up, stored_down) in [
        ("mixtral", halves.clone(), down.clone()),
        ("qwen3_vl_moe", halves.t()?, down.t()?),
        ("gpt_oss", in_turns.t()?, down.t()?),
    ] {
        let mut fixture = Fixture::open("mixtral")?;
        let key =
            if family == "qwen3_vl_moe" { "moe_intermediate_size" } else { "intermediate_size" };
        fixture.config = json!({"model_type": family, "hidden_size": hidden, key: width,
            "num_experts": count, "num_experts_per_tok": 1});
        fixture.tensors.clear();
        fixture.put("experts.gate_up_proj", gate_up);
        fixture.put("experts.down_proj", stored_down);
        let router = if family == "gpt_oss" { "router.weight" } else { "gate.weight" };
        fixture.put(router, random(3, &[count, hidden])?);
        if family == "gpt_oss" {
            fixture.put("router.bias", random(3, &[count])?);
            fixture.put("experts.gate_up_proj_bias", random(3, &[count, 2 * width])?);
            fixture.put("experts.down_proj_bias", random(3, &[count, hidden])?);
        }
        let options = Checkpoint::options;
        for (options, format) in [
            (options(), Format::BF16),
            (options().dtype(DType::F32), Format::F32),
            (options().dtype(DType::F32).quantize(Format::F16), Format::F16),
        ] {
            let layer = fixture.read_with(options)?;
            for (projection, floats) in
                [(Projection::Gate, &gate), (Projection::Up, &up), (Projection::Down, &down)]
            {
                let got = layer.experts().weights(projection).unwrap();
                assert_eq!(got.format(), format);
                assert!(got.to_bytes()? == ExpertWeights::quantize(floats, format)?.to_bytes()?);
            }
        }
        assert_refused(fixture.read_with(options().quantize(Format::Q8_0)), &["K = 264"]);
        assert_refused(fixture.read_with(options().dtype(DType::U8)), &["dtype", "U8"]);
    }
    Ok(())
}

#[test]
fn quantised_experts_stay_as_stored_unless_they_are_quantised_again() -> Result<()> {
    let (fixture, options) = (Fixture::open("gpt_oss_mxfp4")?, Checkpoint::options);
    let (folder, expected) = (fixture.save()?, fixture.load()?.forward(fixture.xs())?);
    for path in [folder.path(), &fixture.folder.join("model.gguf")] {
        let layer = |options: CheckpointOptions| options.open(path)?.moe_layer(LAYER, CPU);
        let kept = layer(options().dtype(DType::F16))?.unwrap();
        assert_close(&kept.forward(fixture.xs())?, &expected, 0.0)?;
        fixture.check(&layer(options().quantize(Format::F32))?.unwrap(), EXACT)?;
        let rounded = layer(options().quantize(Format::Q8_0))?.unwrap();
        let [got, kept] = [&rounded, &kept].map(|l| l.experts().weights(Projection::Up).unwrap());
        assert_eq!(
            got.to_bytes()?,
            ExpertWeights::quantize(&kept.dequantize()?, Format::Q8_0)?.to_bytes()?
        );
    }
    Ok(())
}

#[test]
fn tensors_come_as_stored_or_in_the_chosen_type() -> Result<()> {
    let mut fixture = Fixture::open("mixtral")?;
    let shapes: [&[usize]; 5] = [&[], &[5], &[0, 4], &[3, 5], &[2, 1, 3, 5]];
    let dtypes = [DType::BF16, DType::F16, DType::F32, DType::F64, DType::U8, DType::I64];
    fixture.tensors.clear();
    for (dims, dtype) in shapes.into_iter().flat_map(|dims| dtypes.map(|dtype| (dims, dtype))) {
        let tensor = ((random(0, dims)? + 1.0)? * 50.0)?.to_dtype(dtype)?;
        fixture.tensors.insert(format!("{dtype:?} {dims:?}"), tensor);
    }
    let folder = fixture.save()?;
    let plain = Checkpoint::open(&folder)?;
    let cast = Checkpoint::options().dtype(DType::F16).quantize(Format::Q4K).open(&folder)?;
    assert!(plain.names().is_sorted() && plain.names().len() == fixture.tensors.len());
    for (name, tensor) in &fixture.tensors {
        let chosen = if tensor.dtype().is_float() { DType::F16 } else { tensor.dtype() };
        for (checkpoint, expected) in [(&plain, tensor.clone()), (&cast, tensor.to_dtype(chosen)?)]
        {
            let got = checkpoint.tensor(name, CPU)?;
            assert_eq!((got.dtype(), got.dims()), (expected.dtype(), expected.dims()));
            assert_eq!(values(&got)?, values(&expected)?, "{name}");
        }
    }
    assert_eq!(cast.weights("F32 [3, 5]", CPU)?.format(), Format::F16);
    assert_refused(plain.weights("I64 [3, 5]", CPU), &["I64 [3, 5]", "got I64"]);
    assert_refused(plain.tensor("absent", CPU), &["missing tensor absent"]);
    change_header(&folder.path().join("model.safetensors"), |text| {
        text.replace("\"U8\"", "\"F8_E5M2\"")
    })?;
    assert_refused(Checkpoint::open(&folder)?.tensor("U8 [5]", CPU), &["F8_E5M2", "not supported"]);

    let gguf = Checkpoint::open(Fixture::open("gpt_oss_mxfp4")?.folder.join("model.gguf"))?;
    let name = "blk.1.ffn_up_exps.weight";
    let weights = gguf.weights(name, CPU)?;
    assert!(gguf.contains(name) && weights.format() == Format::MXFP4);
    assert_close(&gguf.tensor(name, CPU)?, &weights.dequantize()?, 0.0)
}

#[test]
fn a_conversion_keeps_infinities_and_makes_none_at_any_rank() -> Result<()> {
    let mut fixture = Fixture::open("mixtral")?;
    let (bf16, f64) = (DType::BF16, DType::F64);
    for (dims, stored) in [(&[2][..], bf16), (&[1, 2], bf16), (&[1, 1, 1, 2], bf16), (&[2], f64)] {
        for (name, first) in [("mask", f32::NEG_INFINITY), ("large", 1e6)] {
            let tensor = Tensor::from_slice(&[first, 0.5], dims, CPU)?;
            fixture.tensors.insert(name.into(), tensor.to_dtype(stored)?);
        }
        let folder = fixture.save()?;
        let open = |dtype| Checkpoint::options().dtype(dtype).open(&folder);
        for dtype in [DType::F16, DType::F32] {
            assert_eq!(values(&open(dtype)?.tensor("mask", CPU)?)?, [f64::NEG_INFINITY, 0.5]);
        }
        assert_refused(open(DType::F16)?.tensor("large", CPU), &["large", "too large for f16"]);
    }
    Ok(())
}

#[test]
fn weights_multiply_as_the_layers_own_or_are_refused() -> Result<()> {
    let gemma = Checkpoint::open(Fixture::open("gemma4")?.folder.join("model.gguf"))?;
    let layer = gemma.moe_layer(LAYER, CPU)?.unwrap();
    let own = layer.experts().weights(Projection::Down).unwrap();
    let (xs, ids) = (random(0, &[1, own.dims().2])?, Tensor::new(&[[0u32, 1, 2]], CPU)?);
    let named = gemma.weights("blk.1.ffn_down_exps.weight", CPU)?;
    assert_close(&mul_mat_id(&named, &xs, &ids)?, &mul_mat_id(own, &xs, &ids)?, 0.0)?;
    let matrix = gemma.tensor("blk.1.ffn_down_exps.weight", CPU)?.get(2)?;
    assert_close(&xs.matmul(&matrix.t()?)?, &mul_mat_id(own, &xs, &ids)?.get_on_dim(1, 2)?, EXACT)?;
    gemma.weights("blk.1.ffn_gate_inp.weight", CPU)?;
    let path = tempfile::NamedTempFile::new()?;
    let mut bytes = fs::read(Fixture::open("gemma4")?.folder.join("model.gguf"))?;
    // Gives the router's weight and its scale, which has another size, an ordinary layer's name.
    while let Some(at) = bytes.windows(12).position(|name| name == b"ffn_gate_inp") {
        bytes[at..at + 12].copy_from_slice(b"attn_outputs");
    }
    fs::write(&path, bytes)?;
    assert_refused(Checkpoint::open(&path)?.linear("blk.1.attn_outputs", CPU), &["outputs.scale"]);

    let fixture = Fixture::open("gpt_oss")?;
    let name = fixture.name("experts.down_proj");
    assert_refused(Checkpoint::open(fixture.save()?)?.weights(&name, CPU), &[&name, "[E, K, N]"]);

    let fixture = Fixture::open("gpt_oss_mxfp4")?;
    let (folder, layer) = (fixture.save()?, fixture.read()?);
    let (packed, own) =
        (Checkpoint::open(&folder)?, layer.experts().weights(Projection::Down).unwrap());
    assert!(packed.weights(&name, CPU)?.to_bytes()? == own.to_bytes()?);
    let plain = ExpertWeights::from_bytes(&own.to_bytes()?, Format::MXFP4, own.dims(), CPU)?;
    assert_close(&packed.tensor(&name, CPU)?, &plain.dequantize()?, 0.0)
}

#[test]
fn a_linear_layer_has_its_weight_and_any_bias() -> Result<()> {
    let mut fixture = Fixture::open("mixtral")?;
    let (weight, bias, xs) = (random(0, &[3, 5])?, random(1, &[3])?, random(2, &[2, 5])?);
    for (name, tensor) in [
        ("plain.weight", &weight),
        ("biased.weight", &weight),
        ("biased.bias", &bias),
        ("odd.weight", &weight),
        ("odd.bias", &xs.get(0)?),
        ("stack.weight", &random(3, &[2, 3, 5])?),
    ] {
        fixture.tensors.insert(name.into(), tensor.clone());
    }
    let folder = fixture.save()?;
    let checkpoint = Checkpoint::open(&folder)?;
    for (name, bias) in [("plain", None), ("biased", Some(bias))] {
        let expected = candle_nn::Linear::new(weight.clone(), bias).forward(&xs)?;
        assert_close(&checkpoint.linear(name, CPU)?.forward(&xs)?, &expected, EXACT)?;
    }
    assert_refused(checkpoint.linear("odd", CPU), &["odd", "a bias"]);
    assert_refused(checkpoint.linear("stack", CPU), &["stack", "(2, 3, 5)"]);
    assert_refused(checkpoint.linear("absent", CPU), &["missing tensor absent.weight"]);
    Ok(())
}

#[test]
fn the_rest_of_a_model_comes_from_the_same_files() -> Result<()> {
    let (mut fixture, table) = (Fixture::open("mixtral")?, (random(0, &[3, 5])? * 1e7)?);
    fixture.tensors.insert("model.words.weight".into(), table.clone());
    let folder = fixture.save()?;
    let checkpoint = Checkpoint::open(&folder)?;
    assert_eq!(checkpoint.config::<serde_json::Value>()?["model_type"], "mixtral");
    assert_refused(checkpoint.config::<Vec<u32>>(), &["config.json", "expected a sequence"]);

    let words = checkpoint.embedding("model.words", CPU)?;
    assert_close(&words.forward(&Tensor::new(2u32, CPU)?)?, &table.get(2)?, EXACT)?;

    let vb = |dtype| checkpoint.var_builder(dtype, CPU).pp("model.words");
    assert_eq!(
        values(&vb(DType::BF16).get((3, 5), "weight")?)?,
        values(&table.to_dtype(DType::BF16)?)?
    );
    assert!(vb(DType::F32).contains_tensor("weight") && !vb(DType::F32).contains_tensor("bias"));
    assert_refused(vb(DType::F32).get((5, 3), "weight"), &["model.words.weight", "[5, 3]"]);
    assert_refused(vb(DType::F32).get(3, "bias"), &["missing tensor model.words.bias"]);
    assert_refused(vb(DType::F16).get((3, 5), "weight"), &["too large"]);
    Ok(())
}

#[test]
fn a_loaded_layer_takes_another_router() -> Result<()> {
    let fixture = Fixture::open("mixtral")?;
    let (layer, xs) = (fixture.read()?, fixture.xs());
    let doubled = layer.clone().with_router(layer.router().clone().scale(2.0))?;
    assert_close(&doubled.forward(xs)?, &(&fixture.outputs["ys"] * 2.0)?, EXACT)?;
    let greedy = layer.clone().with_router(Router::top_k(1))?.route(xs)?;
    assert_eq!(values(greedy.ids())?, values(&layer.route(xs)?.ids().narrow(2, 0, 1)?)?);
    assert_refused(layer.with_router(Router::top_k(7)), &["with_router", "7"]);
    Ok(())
}
