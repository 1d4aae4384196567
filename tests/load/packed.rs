//! Matrices that the quantising tools packed, against the floats that those tools say they hold.
//! `tests/fixtures/packed/make.py` makes them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_moe_ops::{
    Checkpoint, ExpertWeights, Format, MoeConfig, MoeLayer, Projection, mul_mat_id,
};
use candle_nn::VarBuilder;
use candle_nn::var_builder::ShardedSafeTensors;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::*;

/// Each case, and the format of its `up`.
pub const CASES: [(&str, &str); 25] = [
    ("ct_int4_g32", "int4_g32_bf16_zero"),
    ("ct_int4_g64_zero_points", "int4_g64_f32_zero"),
    ("ct_int4_rows", "int4_g64_f32_zero"),
    ("ct_int8_g32_zero_points", "int8_g32_f32_zero"),
    ("ct_int8_bytes", "int8_g64_f32_bias"),
    ("ct_fp8_rows", "f8_g64"),
    ("ct_fp8_matrix", "f8_g64"),
    ("ct_fp8_blocks", "f8_g64"),
    ("ct_nvfp4", "nvfp4"),
    ("ct_mxfp4", "mxfp4"),
    ("modelopt_nvfp4", "nvfp4"),
    ("modelopt_fp8", "f8_g64"),
    ("modelopt_mxfp8", "f8_g32"),
    ("deepseek_v4_fp4", "mxfp4"),
    ("deepseek_v4_fp8", "f8_g128"),
    ("awq_g64", "int4_g64_f32_zero"),
    ("gptq_g128", "int4_g128_f32_zero"),
    ("gptq_rows", "int4_g64_f32_zero"),
    ("gptq_v2_int8", "int8_g32_f32_zero"),
    ("auto_round", "int4_g32_f16_zero"),
    ("mlx_int4_g64", "int4_g64_bf16_bias"),
    ("mlx_int8_g32", "int8_g32_f16_bias"),
    ("mlx_mxfp4", "mxfp4"),
    ("mlx_mxfp8", "f8_g32"),
    ("mlx_nvfp4", "nvfp4"),
];
const EXPERTS: usize = 4;
const BLOCK: &str = "model.layers.0.mlp";
const PROJECTIONS: [(Projection, &str); 3] =
    [(Projection::Gate, "gate"), (Projection::Up, "up"), (Projection::Down, "down")];
/// NMSE of weights that hold a checkpoint's values.
const SAME_VALUES: f64 = 1e-12;

/// A tensor of a file, in any type: candle has no I8, and cannot save F8_E8M0.
#[derive(Clone)]
pub struct Raw {
    pub dtype: Dtype,
    pub dims: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Raw {
    pub fn of(tensor: &Tensor) -> Self {
        use safetensors::View;
        Self {
            dtype: View::dtype(tensor),
            dims: tensor.dims().to_vec(),
            bytes: tensor.data().into(),
        }
    }
}

/// A model of one layer.
#[derive(Clone)]
pub struct Model {
    pub config: Value,
    pub tensors: BTreeMap<String, Raw>,
}

fn folder_of(case: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/packed").join(case)
}

/// The module of the fixture that is this projection of `expert`. Odd experts swap gate and up.
fn module_of(projection: &str, expert: usize) -> &str {
    match (projection, expert % 2) {
        ("gate", 1) => "up",
        ("up", 1) => "gate",
        _ => projection,
    }
}

impl Model {
    /// The case's three modules alone.
    pub fn modules(case: &str) -> Result<Self> {
        let bytes = fs::read(folder_of(case).join("model.safetensors"))?;
        let tensors =
            SafeTensors::deserialize(&bytes)?.tensors().into_iter().map(|(name, view)| {
                (
                    name,
                    Raw {
                        dtype: view.dtype(),
                        dims: view.shape().into(),
                        bytes: view.data().into(),
                    },
                )
            });
        let config = serde_json::from_slice(&fs::read(folder_of(case).join("config.json"))?)?;
        Ok(Self { config, tensors: tensors.collect() })
    }

    /// A block whose experts are made of the case's modules, each apart or all `stacked`.
    pub fn new(case: &str, stacked: bool) -> Result<Self> {
        let Self { config, tensors: modules } = Self::modules(case)?;
        let hidden = config["hidden_size"].as_u64().unwrap() as usize;
        let mut model = Self { config, tensors: BTreeMap::new() };
        model.put("gate.weight", Raw::of(&random(0, &[EXPERTS, hidden])?));
        for expert in 0..EXPERTS {
            for (_, projection) in PROJECTIONS {
                let module = format!("{}.", module_of(projection, expert));
                for (name, raw) in &modules {
                    let Some(leaf) = name.strip_prefix(&module) else { continue };
                    if !stacked {
                        model.put(
                            &format!("experts.{expert}.{projection}_proj.{leaf}"),
                            raw.clone(),
                        );
                        continue;
                    }
                    let dims = [&[EXPERTS], &raw.dims[..]].concat();
                    let stack =
                        model.tensors.entry(format!("{BLOCK}.switch_mlp.{projection}_proj.{leaf}"));
                    stack
                        .or_insert(Raw { dims, bytes: Vec::new(), ..*raw })
                        .bytes
                        .extend(&raw.bytes);
                }
            }
        }
        Ok(model)
    }

    pub fn put(&mut self, leaf: &str, raw: Raw) {
        self.tensors.insert(format!("{BLOCK}.{leaf}"), raw);
    }

    pub fn take(&mut self, leaf: &str) -> Raw {
        self.tensors.remove(&format!("{BLOCK}.{leaf}")).unwrap()
    }

    pub fn save(&self) -> Result<TempDir> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("config.json"), self.config.to_string())?;
        let views = self.tensors.iter().map(|(name, raw)| {
            (name, TensorView::new(raw.dtype, raw.dims.clone(), &raw.bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors"))?;
        Ok(folder)
    }

    fn has_i8(&self) -> bool {
        self.tensors.values().any(|raw| raw.dtype == Dtype::I8)
    }

    /// The layer from a `Checkpoint` and from a `VarBuilder`, and then its upper half from each.
    pub fn every_way(&self, format: Option<Format>) -> Result<[candle_core::Result<MoeLayer>; 4]> {
        let (folder, options) = (self.save()?, Checkpoint::options());
        let path = folder.path().join("model.safetensors");
        let options = format.map_or(options.clone(), |format| options.quantize(format));
        let config = || {
            let config = MoeConfig::from_json(&self.config.to_string())?;
            candle_core::Result::Ok(format.map_or(config.clone(), |format| config.quantize(format)))
        };
        let vb = VarBuilder::from_buffered_safetensors(fs::read(&path)?, DType::F32, CPU)?;
        // SAFETY: nothing changes the file while it is mapped.
        let sharded = unsafe { ShardedSafeTensors::var_builder(&[path], DType::F32, CPU)? };
        let read = |options: candle_moe_ops::CheckpointOptions| {
            options.open(&folder)?.moe_layer(0, CPU).map(Option::unwrap)
        };
        let half = EXPERTS / 2;
        Ok([
            read(options.clone()),
            config().and_then(|config| MoeLayer::load(&config, vb.pp(BLOCK))),
            read(options.shard(1, 2)),
            config()
                .and_then(|config| MoeLayer::load_shard(&config, sharded.pp(BLOCK), half, half)),
        ])
    }

    /// Asserts that each way in gives an error with each of `words`.
    #[track_caller]
    pub fn assert_always_refused(&self, words: &[&str]) -> Result<()> {
        for result in self.every_way(None)? {
            assert_refused(result, words);
        }
        Ok(())
    }
}

/// `[K, 2]` in F64, as in `make.py`.
fn probe(k: usize) -> Result<Tensor> {
    Ok(Tensor::from_iter((0..2 * k).map(|i| (i as f64).powi(2).sin()), CPU)?.reshape((k, 2))?)
}

/// The tool's floats for `module`, times the probe.
fn truth(case: &str, module: &str) -> Result<Tensor> {
    Ok(Checkpoint::open(folder_of(case))?.tensor(&format!("probed.{module}"), CPU)?)
}

#[track_caller]
fn check_floats(floats: &Tensor, truth: &Tensor) -> Result<()> {
    assert_close(&floats.to_dtype(DType::F64)?.matmul(&probe(floats.dim(1)?)?)?, truth, SAME_VALUES)
}

/// Asserts that matrix `index` has the values that gave `truth`.
#[track_caller]
fn check_matrix(weights: &ExpertWeights, index: usize, truth: &Tensor) -> Result<()> {
    // `dequantize` leaves out NVFP4's factor, so the products show that.
    if weights.format() != Format::NVFP4 {
        check_floats(&weights.dequantize()?.get(index)?, truth)?;
    }
    let xs = probe(weights.dims().2)?.t()?.to_dtype(DType::F32)?;
    let ids = Tensor::full(index as u32, (2, 1), CPU)?;
    let ys = mul_mat_id(&weights.clone().exact_activations(true), &xs, &ids)?;
    assert_close(&ys.squeeze(1)?.t()?, truth, 1e-10)
}

/// Asserts that `layer` has the last experts of a block that was made from `case`.
#[track_caller]
fn check_layer(case: &str, layer: &MoeLayer) -> Result<()> {
    for (projection, name) in PROJECTIONS {
        let weights = layer.experts().weights(projection).unwrap();
        let truths = [truth(case, module_of(name, 0))?, truth(case, module_of(name, 1))?];
        for index in 0..weights.dims().0 {
            check_matrix(weights, index, &truths[index % 2])?;
        }
    }
    Ok(())
}

fn up_format(layer: &MoeLayer) -> Format {
    layer.experts().weights(Projection::Up).unwrap().format()
}

#[test]
fn a_matrix_holds_the_tools_values_in_about_its_stored_size() -> Result<()> {
    for (case, format) in CASES {
        println!("{case}");
        let (checkpoint, truth) = (Checkpoint::open(folder_of(case))?, truth(case, "up")?);
        assert!(checkpoint.contains("up.weight") && !checkpoint.contains("up.bias"));
        check_floats(&checkpoint.tensor("up.weight", CPU)?, &truth)?;
        let weights = checkpoint.weights("up.weight", CPU)?;
        assert_eq!(weights.format().to_string(), format);
        check_matrix(&weights, 0, &truth)?;

        let xs = probe(weights.dims().2)?.t()?.to_dtype(DType::F32)?;
        let ys = checkpoint.linear("up", CPU)?.forward(&xs)?;
        assert_close(
            &ys,
            &mul_mat_id(&weights, &xs, &Tensor::zeros((2, 1), DType::U32, CPU)?)?.squeeze(1)?,
            0.0,
        )?;

        let tensors = Model::modules(case)?.tensors;
        let own = tensors.iter().filter(|(name, _)| name.starts_with("up."));
        let stored: usize = own.map(|(_, raw)| raw.bytes.len()).sum();
        assert!(weights.to_bytes()?.len() * 10 <= stored * 11);
    }
    Ok(())
}

#[test]
fn experts_load_apart_or_stacked_by_every_way_in() -> Result<()> {
    for ((case, format), stacked) in
        CASES.into_iter().flat_map(|case| [(case, false), (case, true)])
    {
        println!("{case}, stacked: {stacked}");
        let model = Model::new(case, stacked)?;
        for chosen in [None, Some(Format::F32)] {
            for (way, layer) in model.every_way(chosen)?.into_iter().enumerate() {
                if way % 2 == 1 && model.has_i8() {
                    assert_refused(layer, &["I8", "Checkpoint"]);
                    continue;
                }
                let layer = layer?;
                assert_eq!(up_format(&layer), chosen.unwrap_or(format.parse()?));
                check_layer(case, &layer)?;
            }
        }
    }
    Ok(())
}

#[test]
fn a_checkpoints_builder_shows_the_dequantised_model() -> Result<()> {
    for case in ["ct_fp8_rows", "ct_nvfp4", "modelopt_nvfp4", "awq_g64", "mlx_int4_g64"] {
        let model = Model::new(case, false)?;
        let (folder, config) = (model.save()?, MoeConfig::from_json(&model.config.to_string())?);
        let checkpoint = Checkpoint::open(&folder)?;
        check_layer(
            case,
            &MoeLayer::load(&config, checkpoint.var_builder(DType::F32, CPU).pp(BLOCK))?,
        )?;
        for name in checkpoint.names() {
            checkpoint.tensor(&name, CPU)?;
        }
    }
    Ok(())
}

#[test]
fn deepseek_v4_loads_under_its_published_names() -> Result<()> {
    for case in ["deepseek_v4_fp4", "deepseek_v4_fp8"] {
        let Model { config: sizes, tensors: modules } = Model::modules(case)?;
        let mut model = Model { config: Fixture::open("deepseek_v4")?.config, tensors: [].into() };
        for key in ["hidden_size", "moe_intermediate_size", "quantization_config"] {
            model.config[key] = sizes[key].clone();
        }
        let size = |key: &str| model.config[key].as_u64().unwrap() as usize;
        let (count, hidden) = (size("n_routed_experts"), size("hidden_size"));
        let mut put = |leaf: &str, raw| model.tensors.insert(format!("layers.1.ffn.{leaf}"), raw);
        put("gate.weight", Raw::of(&random(0, &[count, hidden])?));
        put("gate.bias", Raw::of(&random(1, &[count])?));
        let experts = (0..count).map(|id| format!("experts.{id}"));
        for (id, expert) in experts.chain(["shared_experts".into()]).enumerate() {
            for (short, projection) in [("w1", "gate"), ("w3", "up"), ("w2", "down")] {
                for leaf in ["weight", "scale"] {
                    let raw = &modules[&format!("{}.{leaf}", module_of(projection, id))];
                    put(&format!("{expert}.{short}.{leaf}"), raw.clone());
                }
            }
        }
        check_layer(case, &Checkpoint::open(model.save()?)?.moe_layer(1, CPU)?.unwrap())?;
    }
    Ok(())
}

#[test]
fn modelopt_may_state_its_algorithm_outside_the_config() -> Result<()> {
    for (case, algorithm) in
        [("modelopt_nvfp4", "NVFP4"), ("modelopt_fp8", "FP8"), ("modelopt_mxfp8", "MXFP8")]
    {
        let mut model = Model::new(case, false)?;
        model.config["quantization_config"] = json!(null);
        for layer in model.every_way(None)? {
            check_layer(case, &layer?)?;
        }
        let (folder, keys) = (model.save()?, json!({"quantization": {"quant_algo": algorithm}}));
        fs::write(folder.path().join("hf_quant_config.json"), keys.to_string())?;
        check_layer(case, &Checkpoint::open(&folder)?.moe_layer(0, CPU)?.unwrap())?;
    }
    Ok(())
}

#[test]
fn floats_may_stand_for_a_projection_or_for_one_expert() -> Result<()> {
    for (case, format) in [CASES[0], CASES[8], CASES[10], CASES[15], CASES[20]] {
        let modules = Checkpoint::open(folder_of(case))?;
        let mut model = Model::new(case, false)?;
        let all_down = (0..EXPERTS).map(|expert| (expert, "down"));
        for (expert, projection) in all_down.chain([(3, "gate")]) {
            let module = format!("experts.{expert}.{projection}_proj.");
            model.tensors.retain(|name, _| !name.contains(&module));
            let floats =
                modules.tensor(&format!("{}.weight", module_of(projection, expert)), CPU)?;
            model.put(&format!("{module}weight"), Raw::of(&floats));
        }
        for layer in model.every_way(None)? {
            let layer = layer?;
            assert_eq!(up_format(&layer).to_string(), format);
            check_layer(case, &layer)?;
        }
    }
    Ok(())
}

#[test]
fn experts_of_one_projection_may_differ_in_their_packing() -> Result<()> {
    // The cases have the same sizes, but 4 bits, 8 bits and FP8.
    let cases = ["ct_int4_g32", "ct_int4_g32", "ct_int8_g32_zero_points", "ct_fp8_rows"];
    let mut model = Model::new(cases[0], false)?;
    for (expert, case) in cases.into_iter().enumerate() {
        let is_its = |name: &String| name.contains(&format!("experts.{expert}."));
        model.tensors.retain(|name, _| !is_its(name));
        model
            .tensors
            .extend(Model::new(case, false)?.tensors.into_iter().filter(|(name, _)| is_its(name)));
    }
    for layer in model.every_way(None)? {
        let layer = layer?;
        let down = layer.experts().weights(Projection::Down).unwrap();
        for (index, case) in cases[EXPERTS - down.dims().0..].iter().enumerate() {
            check_matrix(down, index, &truth(case, "down")?)?;
        }
    }
    Ok(())
}

#[test]
fn an_experts_scales_may_have_another_type_than_the_rest() -> Result<()> {
    let mut model = Model::new("auto_round", false)?;
    let dims = model.take("experts.2.up_proj.scales").dims;
    // F16 cannot hold this.
    let tiny = Tensor::full(2f32.powi(-30), dims, CPU)?.to_dtype(DType::BF16)?;
    model.put("experts.2.up_proj.scales", Raw::of(&tiny));
    let alone = Checkpoint::open(model.save()?)?
        .tensor(&format!("{BLOCK}.experts.2.up_proj.weight"), CPU)?;
    for layer in model.every_way(None)? {
        let layer = layer?;
        let up = layer.experts().weights(Projection::Up).unwrap();
        assert_eq!(up.format().to_string(), "int4_g32_f32_zero");
        assert_close(&up.dequantize()?.get(up.dims().0 - 2)?, &alone, 0.0)?;
        check_matrix(up, up.dims().0 - 1, &truth("auto_round", "gate")?)?;
    }
    Ok(())
}

/// AutoAWQ packs only 4 bits, so GPTQ's codes are put in vLLM's order for AWQ.
#[test]
fn awq_of_8_bits_has_its_even_columns_first() -> Result<()> {
    let case = "gptq_v2_int8";
    let mut model = Model::new(case, false)?;
    model.config["quantization_config"] =
        json!({"quant_method": "awq", "bits": 8, "version": "GEMM"});
    model.tensors.retain(|name, _| !name.ends_with("g_idx"));
    for (name, raw) in &mut model.tensors {
        if name.ends_with("qweight") {
            let (k, n) = (4 * raw.dims[0], raw.dims[1]);
            let code = |at: usize| raw.bytes[(at / n / 4 * n + at % n) * 4 + at / n % 4];
            (raw.bytes, raw.dims) = ((0..k * n).map(code).collect(), vec![k, n / 4]);
        }
        if name.ends_with("qweight") || name.ends_with("qzeros") {
            raw.bytes.chunks_mut(4).for_each(|word| word.swap(1, 2));
        }
    }
    model.every_way(None)?.into_iter().try_for_each(|layer| check_layer(case, &layer?))
}

/// GPTQ's first format has no room for a zero point of 0.
#[test]
fn gptq_zero_points_of_0_load_as_gptqmodel_stores_them() -> Result<()> {
    for (case, ones, lowest) in [("gptq_g128", 0x1111_1111, 15), ("gptq_v2_int8", 0x0101_0101, 255)]
    {
        let stored = |format: &str, tool: &str, less: u32| {
            let mut model = Model::modules(case)?;
            model.config["quantization_config"]["checkpoint_format"] = format.into();
            model.config["quantization_config"]["meta"]["quantizer"] = json!([tool]);
            for word in model.tensors.get_mut("up.qzeros").unwrap().bytes.as_chunks_mut().0 {
                *word = (u32::from_le_bytes(*word) & !lowest).wrapping_sub(less).to_le_bytes();
            }
            anyhow::Ok(Checkpoint::open(model.save()?)?.tensor("up.weight", CPU))
        };
        assert_close(&stored("gptq", "gptqmodel:2.2.0", ones)??, &stored("gptq_v2", "", 0)??, 0.0)?;
        assert_refused(stored("gptq", "other", ones)?, &["up.qzeros", "gptq_v2"]);
    }
    Ok(())
}

#[test]
fn mlx_blocks_match_mlx_lm() -> Result<()> {
    for family in ["qwen3_next", "gpt_oss", "nemotron_h", "gemma4"] {
        println!("{family}");
        let fixture = Fixture::open(&format!("../packed/mlx_blocks/{family}"))?;
        for layer in fixture.every_way()? {
            let layer = layer?;
            assert_ne!(up_format(&layer), Format::F32);
            fixture.check(&layer.exact_activations(true), EXACT)?;
        }
    }
    // A module has its own width, which the shapes alone leave open.
    let fixture = Fixture::open("../packed/mlx_blocks/qwen3_next")?;
    let router = Checkpoint::open(fixture.save()?)?.weights(&fixture.name("gate.weight"), CPU)?;
    assert_eq!(router.dims(), (1, 6, 64));
    Ok(())
}
