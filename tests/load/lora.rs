//! PEFT adapters on a checkpoint's blocks. `generate`'s tests check whole models against PEFT's logits.

use std::fs;

use anyhow::Result;
use candle_core::{DType, Module, Tensor, safetensors};
use candle_moe_ops::{Adapter, Checkpoint, Format, LoraConfig, MoeLayer, backward};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::{
    CPU, EXACT, Fixture, LAYER, Tensors, assert_close, assert_refused, nmse, random,
};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const ATTENTION: &str = "model.layers.1.self_attn.o_proj";

/// An adapter as PEFT saves it, beside the model that it turns `qwen2_moe` into.
struct Peft {
    config: Value,
    tensors: Tensors,
    base: Fixture,
    merged: Fixture,
}

impl Peft {
    fn new() -> Result<Self> {
        let [mut base, mut merged] = [Fixture::open("qwen2_moe")?, Fixture::open("qwen2_moe")?];
        for fixture in [&mut base, &mut merged] {
            fixture.tensors.insert(format!("{ATTENTION}.weight"), random(0, &[5, 7])?);
        }
        let config = json!({ "peft_type": "LORA", "r": 2, "lora_alpha": 3, "bias": "none" });
        Ok(Self { config, tensors: Tensors::new(), base, merged })
    }

    /// Adds random factors for a module of the base, and their product times `scale` to the merged model.
    fn add(&mut self, module: &str, rank: usize, scale: f64) -> Result<()> {
        let weight = self.merged.tensors.get_mut(&format!("{module}.weight")).unwrap();
        let ((n, k), seed) = (weight.dims2()?, self.tensors.len() as u64);
        let (a, b) = ((random(seed, &[rank, k])? * 0.2)?, random(seed + 1, &[n, rank])?);
        *weight = (weight.to_dtype(DType::F32)? + b.matmul(&a)? * scale)?;
        self.put(module, a, b);
        Ok(())
    }

    fn put(&mut self, module: &str, a: Tensor, b: Tensor) {
        for (factor, tensor) in [("A", a), ("B", b)] {
            self.tensors.insert(format!("base_model.model.{module}.lora_{factor}.weight"), tensor);
        }
    }

    fn save(&self) -> candle_core::Result<TempDir> {
        let folder = tempfile::tempdir()?;
        // As an editor on Windows leaves it.
        fs::write(
            folder.path().join(CONFIG),
            format!("\u{feff}{:#}", self.config).replace('\n', "\r\n"),
        )?;
        safetensors::save(&self.tensors, folder.path().join(WEIGHTS))?;
        Ok(folder)
    }

    fn open(&self) -> candle_core::Result<Checkpoint> {
        let adapter = self.save()?;
        Checkpoint::options().dtype(DType::F32).adapter(&adapter).open(self.base.save()?)
    }

    /// Some experts have no adapter, and one has another rank.
    fn of_every_part() -> Result<Self> {
        let mut peft = Self::new()?;
        peft.config["rank_pattern"] = json!({ "experts.3.up_proj": 3 });
        peft.config["alpha_pattern"] = json!({ "shared_expert\\..*": 1 });
        for (leaf, rank, scale) in [
            ("gate", 2, 1.5),
            ("experts.0.gate_proj", 2, 1.5),
            ("experts.1.up_proj", 2, 1.5),
            ("experts.3.up_proj", 3, 1.0),
            ("experts.3.down_proj", 2, 1.5),
            ("shared_expert.gate_proj", 2, 0.5),
            ("shared_expert.down_proj", 2, 0.5),
            ("shared_expert_gate", 2, 1.5),
        ] {
            peft.add(&peft.base.name(leaf), rank, scale)?;
        }
        peft.add(ATTENTION, 2, 1.5)?;
        Ok(peft)
    }
}

fn output(checkpoint: &Checkpoint, fixture: &Fixture) -> Result<Tensor> {
    forward(&checkpoint.moe_layer(LAYER, CPU)?.unwrap(), fixture)
}

fn forward(layer: &MoeLayer, fixture: &Fixture) -> Result<Tensor> {
    let xs = fixture.xs();
    let ids = Tensor::zeros(&xs.dims()[..xs.rank() - 1], DType::U32, CPU)?;
    Ok(layer.forward_routed(xs, &layer.route_tokens(xs, &ids)?)?)
}

#[test]
fn an_adapter_gives_the_merged_model() -> Result<()> {
    let peft = Peft::of_every_part()?;
    let (checkpoint, expected) = (peft.open()?, peft.merged.read()?.forward(peft.base.xs())?);
    assert!(nmse(&peft.base.outputs["ys"], &expected)? > 0.01);
    let layer = checkpoint.moe_layer(LAYER, CPU)?.unwrap();
    assert_close(&forward(&layer, &peft.base)?, &expected, EXACT)?;
    assert_close(&forward(&layer.merge_adapters()?, &peft.base)?, &expected, EXACT)?;

    let (adapter, model) = (peft.save()?, peft.base.save()?);
    let shard = |rank| {
        output(&Checkpoint::options().shard(rank, 2).adapter(&adapter).open(&model)?, &peft.base)
    };
    assert_close(&(shard(0)? + shard(1)?)?, &expected, EXACT)
}

#[test]
fn no_way_to_a_matrix_loses_its_adapter() -> Result<()> {
    let (peft, name) = (Peft::of_every_part()?, format!("{ATTENTION}.weight"));
    let (checkpoint, expected, xs) =
        (peft.open()?, &peft.merged.tensors[&name], random(9, &[2, 7])?);
    let linear = checkpoint.linear(ATTENTION, CPU)?;
    assert_close(&linear.forward(&xs)?, &xs.matmul(&expected.t()?)?, EXACT)?;
    assert_close(&linear.quantize(Format::F16)?.forward(&xs)?, &xs.matmul(&expected.t()?)?, 1e-6)?;
    assert_close(&checkpoint.tensor(&name, CPU)?, expected, EXACT)?;
    assert_close(&checkpoint.var_builder(DType::F32, CPU).get((5, 7), &name)?, expected, EXACT)?;
    assert_refused(checkpoint.tensor(&peft.base.name("gate.weight"), CPU), &["moe_layer(1)"]);
    assert_refused(
        checkpoint.linear(&peft.base.name("shared_expert.up_proj"), CPU),
        &["moe_layer(1)"],
    );

    let plain = Checkpoint::open(peft.base.save()?)?;
    let (trained, _) = plain.add_lora(&LoraConfig::new(2).targets(["o_proj"]), CPU)?;
    assert_refused(
        trained.var_builder(DType::F32, CPU).get((5, 7), &name),
        &["Checkpoint::linear"],
    );
    assert_refused(checkpoint.add_lora(&LoraConfig::new(2), CPU), &["has an adapter already"]);
    Ok(())
}

#[test]
fn what_cannot_be_applied_is_refused_by_name() -> Result<()> {
    for (key, value, words) in [
        ("peft_type", json!("IA3"), "IA3"),
        ("use_dora", json!(true), "DoRA"),
        ("bias", json!("all"), "bias"),
        ("modules_to_save", json!(["lm_head"]), "modules_to_save"),
        ("alora_invocation_tokens", json!([7]), "alora_invocation_tokens"),
        ("init_lora_weights", json!("pissa_niter_4"), "pissa"),
        ("use_rslora", json!("yes"), "use_rslora"),
        ("lora_alpha", json!(null), "lora_alpha"),
        ("alpha_pattern", json!({ "(": 1 }), "alpha_pattern"),
        ("r", json!(4), "rank 2"),
    ] {
        let mut peft = Peft::of_every_part()?;
        peft.config[key] = value;
        assert_refused(peft.open(), &[words]);
    }
    let hidden = Peft::new()?.base.xs().dim(2)?;
    for (module, words) in [
        ("model.layers.1.mlp.experts.0.up_proj", "for another model"),
        ("model.layers.1.mlp.experts.99.up_proj", "experts: the adapter is for another model"),
        ("model.layers.9.mlp.gate", "has no model.layers.9.mlp.gate.weight"),
        ("model.visual.layers.1.self_attn.o_proj", "has no model.visual"),
        ("model.layers.1.mlp.experts", "target_parameters"),
    ] {
        let mut peft = Peft::new()?;
        peft.put(module, random(0, &[2, hidden + 1])?, random(1, &[3, 2])?);
        assert_refused(peft.open(), &[module, words]);
    }
    for name in [
        "model.embed_tokens.lora_embedding_A",
        "base_model.model.lm_head.base_layer.weight",
        "lm_head.lora_A.weight",
    ] {
        let mut peft = Peft::of_every_part()?;
        peft.tensors.insert(name.into(), random(0, &[2, 2])?);
        assert_refused(peft.open(), &[WEIGHTS, name]);
    }
    let mut twice = Peft::of_every_part()?;
    twice.put(
        "model.language_model.layers.1.self_attn.o_proj",
        random(0, &[2, 7])?,
        random(1, &[5, 2])?,
    );
    assert_refused(twice.open(), &["adapts the same matrix"]);
    assert_refused(Peft::new()?.open(), &["no tensors"]);

    let (folder, model) = (twice.save()?, twice.base.save()?);
    let open = |path: &std::path::Path| Checkpoint::options().adapter(path).open(&model);
    assert_refused(open(&folder.path().join(WEIGHTS)), &["folder"]);
    assert_refused(open(model.path()), &[CONFIG]);
    fs::rename(folder.path().join(WEIGHTS), folder.path().join("adapter_model.bin"))?;
    assert_refused(open(folder.path()), &["safe_serialization"]);
    Ok(())
}

/// Adapters for every part of the block, with random values.
fn trained(model: &Checkpoint, config: LoraConfig) -> Result<(Checkpoint, Adapter)> {
    let targets = ["experts", "router", "shared_expert"];
    let add = |count| model.add_lora(&config.clone().targets(targets.into_iter().take(count)), CPU);
    let (checkpoint, adapter) = add(3).or_else(|_| add(2))?;
    for (seed, variable) in (0..).zip(adapter.vars()) {
        variable.set(&(random(seed, variable.dims())? * 0.2)?)?;
    }
    Ok((checkpoint, adapter))
}

#[test]
fn every_family_trains_saves_and_loads() -> Result<()> {
    for fixture in Fixture::all()? {
        let (fixture, saved) = (fixture?, tempfile::tempdir()?);
        let (folder, options) = (fixture.save()?, Checkpoint::options().dtype(DType::F32));
        let plain = options.clone().open(&folder)?;
        let before = output(&plain, &fixture)?;
        // 8-bit activations may round differently step by step.
        let bound = if fixture.config["quantization_config"].is_null() { EXACT } else { 1e-3 };
        assert_close(
            &output(&plain.add_lora(&LoraConfig::new(2), CPU)?.0, &fixture)?,
            &before,
            bound,
        )?;

        let (checkpoint, adapter) = trained(&plain, LoraConfig::new(3).alpha(2.0).rslora(true))?;
        let after = output(&checkpoint, &fixture)?;
        assert!(nmse(&after, &before)? > 10.0 * bound);
        let gradients = backward(&after.sqr()?.sum_all()?)?;
        assert!(adapter.vars().iter().all(|variable| gradients.get(variable).is_some()));
        adapter.save(&saved)?;
        assert_close(&output(&options.adapter(&saved).open(&folder)?, &fixture)?, &after, bound)?;
    }
    Ok(())
}

/// PEFT 0.18 took each stack for its transpose.
#[test]
fn stacks_load_as_either_version_of_peft_lays_them_out() -> Result<()> {
    let (fixture, saved) = (Fixture::open("qwen3_moe")?, tempfile::tempdir()?);
    let folder = fixture.save()?;
    let (checkpoint, adapter) = trained(&Checkpoint::open(&folder)?, LoraConfig::new(3))?;
    adapter.save(&saved)?;
    let mut tensors = safetensors::load(saved.path().join(WEIGHTS), CPU)?;
    for wrapper in ["experts", "experts.base_layer"] {
        let [a, b] = ["A", "B"].map(|factor| {
            format!("base_model.model.{}.lora_{factor}.weight", fixture.name(wrapper))
        });
        let count = tensors[&a].dim(0)? / 3;
        let old_b = tensors[&a].reshape((count, 3, ()))?.permute((2, 1, 0))?.flatten_from(1)?;
        let old_a = tensors[&b].reshape(((), 3, count))?.permute((2, 1, 0))?.flatten_to(1)?;
        tensors.extend([(a, old_a), (b, old_b)]);
    }
    safetensors::save(&tensors, saved.path().join(WEIGHTS))?;
    let loaded = Checkpoint::options().adapter(&saved).open(&folder)?;
    assert_close(&output(&loaded, &fixture)?, &output(&checkpoint, &fixture)?, EXACT)
}

#[test]
fn unsloths_order_of_columns_is_read_or_asked_for() -> Result<()> {
    let (fixture, saved) = (Fixture::open("qwen3_moe")?, tempfile::tempdir()?);
    let folder = fixture.save()?;
    let (checkpoint, adapter) = trained(&Checkpoint::open(&folder)?, LoraConfig::new(3))?;
    adapter.save(&saved)?;
    let mut tensors = safetensors::load(saved.path().join(WEIGHTS), CPU)?;
    let b = tensors.get_mut("base_model.model.model.layers.1.mlp.experts.lora_B.weight").unwrap();
    *b = b.reshape((b.dim(0)?, 3, ()))?.t()?.flatten_from(1)?;
    safetensors::save(&tensors, saved.path().join(WEIGHTS))?;
    let mut config: Value = serde_json::from_slice(&fs::read(saved.path().join(CONFIG))?)?;
    let open = |config: &Value| {
        fs::write(saved.path().join(CONFIG), config.to_string())?;
        Checkpoint::options().adapter(&saved).open(&folder)
    };
    config["auto_mapping"] = json!({ "unsloth_fixed": true });
    assert_refused(open(&config), &["Unsloth", "lora_B_layout"]);
    config["lora_B_layout"] = "rank_major".into();
    config["unsloth_fused_expert_lora"]["parameters"]["down_proj"]["lora_B_layout"] =
        "grouped_by_expert".into();
    assert_close(&output(&open(&config)?, &fixture)?, &output(&checkpoint, &fixture)?, EXACT)
}

#[test]
fn an_output_layer_takes_an_adapter_unless_it_is_tied() -> Result<()> {
    let (mut peft, head) = (Peft::new()?, random(7, &[5, 3])?);
    peft.base.tensors.insert("lm_head.weight".into(), head.zeros_like()?);
    peft.merged.tensors.insert("lm_head.weight".into(), head.clone());
    peft.add("lm_head", 2, 1.5)?;
    peft.tensors.insert("base_model.model.lm_head.base_layer.weight".into(), head);
    assert_close(
        &peft.open()?.tensor("lm_head.weight", CPU)?,
        &peft.merged.tensors["lm_head.weight"],
        EXACT,
    )?;
    peft.base.config["tie_word_embeddings"] = true.into();
    assert_refused(peft.open(), &["lm_head", "ties"]);
    Ok(())
}

#[test]
fn a_failed_save_keeps_the_earlier_adapter() -> Result<()> {
    let model = Checkpoint::open(Fixture::open("mixtral")?.save()?)?;
    let parent = tempfile::tempdir()?;
    let folder = parent.path().join("runs/first");
    let contents = || -> Result<Vec<_>> {
        let paths =
            fs::read_dir(&folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        let mut all = Vec::from_iter(paths.into_iter().map(|path| (fs::read(&path).ok(), path)));
        all.sort();
        Ok(all)
    };
    trained(&model, LoraConfig::new(2))?.1.save(&folder)?;
    fs::write(folder.join("notes.txt"), "mine")?;
    let (first, (_, other)) = (contents()?, trained(&model, LoraConfig::new(3))?);
    let (variable, finite) = (&other.vars()[0], other.vars()[0].ones_like()?);
    variable.set(&(&finite * f64::NAN)?)?;
    assert_refused(other.save(&folder), &["first", "not finite"]);
    assert_eq!(contents()?, first);

    // The rename of the weights fails, after the config has been set aside.
    variable.set(&finite)?;
    fs::remove_file(folder.join(WEIGHTS))?;
    fs::create_dir(folder.join(WEIGHTS))?;
    let blocked = contents()?;
    assert_refused(other.save(&folder), &["Adapter::save"]);
    assert_eq!(contents()?, blocked);

    fs::remove_dir(folder.join(WEIGHTS))?;
    other.save(&folder)?;
    assert_eq!((contents()?.len(), fs::read(folder.join("notes.txt"))?), (3, b"mine".to_vec()));
    assert!(fs::read_to_string(folder.join(CONFIG))?.contains("\"r\": 3"));
    Ok(())
}

#[test]
fn fresh_adapters_follow_their_config() -> Result<()> {
    let folder = Fixture::open("mixtral")?.save()?;
    let model = Checkpoint::open(&folder)?;
    let first = |seed| -> Result<_> {
        Ok(model.add_lora(&LoraConfig::new(2).seed(seed), CPU)?.1.vars().remove(0))
    };
    assert_eq!(nmse(first(1)?.as_tensor(), first(1)?.as_tensor())?, 0.0);
    assert!(nmse(first(1)?.as_tensor(), first(2)?.as_tensor())? > 1.0);
    for (config, words) in [
        (LoraConfig::new(0), "rank"),
        (LoraConfig::new(2).alpha(f64::NAN), "alpha"),
        (LoraConfig::new(2).targets(["shared_expert"]), "no \"shared_expert\""),
        (LoraConfig::new(2).targets(["w4"]), "no \"w4\""),
        (LoraConfig::new(2).targets([""; 0]), "at least one"),
    ] {
        assert_refused(model.add_lora(&config, CPU), &["Checkpoint::add_lora", words]);
    }
    // A's and B's, of gate and up together, and of down.
    for (target, count) in [("up_proj", 3), ("down_proj", 2), ("experts", 5)] {
        let ((_, adapter), saved) =
            (model.add_lora(&LoraConfig::new(2).targets([target]), CPU)?, tempfile::tempdir()?);
        assert_eq!(adapter.vars().len(), count);
        adapter.save(&saved)?;
        Checkpoint::options().adapter(&saved).open(&folder)?;
    }
    let shard = Checkpoint::options().shard(0, 2).open(&folder)?;
    assert_refused(shard.add_lora(&LoraConfig::new(2), CPU), &["shard"]);
    Ok(())
}
