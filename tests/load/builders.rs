//! `MoeLayer::load`: quantised checkpoints, and quantising on the way in.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_moe_ops::{ExpertWeights, Experts, Format, Gguf, MoeConfig, MoeLayer, Router};
use candle_nn::{Linear, VarBuilder, VarMap};
use serde_json::json;

use crate::fixture::*;

#[test]
fn mxfp4_matches_transformers_and_its_gguf_twin() -> Result<()> {
    let fixture = Fixture::open("gpt_oss_mxfp4")?;
    let load = |format| MoeLayer::load(&fixture.config()?.quantize(format), fixture.vb(DType::F32));
    fixture.check(&load(Format::F32)?, EXACT)?;

    let layer = fixture.load()?;
    fixture.check(&layer, QUANTISED)?;
    let twin = MoeLayer::from_gguf(&Gguf::open(fixture.folder.join("model.gguf"))?, LAYER, CPU)?;
    let ys = values(&layer.forward(fixture.xs())?)?;
    assert_eq!(values(&twin.forward(fixture.xs())?)?, ys);
    assert_eq!(values(&load(Format::MXFP4)?.forward(fixture.xs())?)?, ys);
    Ok(())
}

#[test]
fn fp8_takes_the_builders_type() -> Result<()> {
    let fixture = Fixture::open("deepseek_v3_fp8")?;
    let run = |config: MoeConfig, dtype| {
        MoeLayer::load(&config, fixture.vb(dtype))?.forward(fixture.xs())
    };
    let ys = run(fixture.config()?, DType::F16)?;
    assert_close(&ys, &fixture.outputs["ys"], 1e-5)?;
    assert_eq!(values(&ys)?, values(&run(fixture.config()?.quantize(Format::F16), DType::F32)?)?);
    Ok(())
}

#[test]
fn fp8_is_never_read_without_its_scales() -> Result<()> {
    let mut fixture = Fixture::open("deepseek_v3_fp8")?;
    fixture.config["quantization_config"]["weight_block_size"] = json!([128, 128]);
    assert_refused(fixture.load(), &["gate_proj.weight_scale_inv", "shape"]);
    fixture.config["quantization_config"] = json!(null);
    assert_refused(fixture.load(), &["weight_scale_inv", "quantization_config"]);
    Ok(())
}

#[test]
fn fp8_may_go_by_its_name_in_pytorch() -> Result<()> {
    let mut fixture = Fixture::open("deepseek_v3_fp8")?;
    fixture.config["quantization_config"]["fmt"] = json!("float8_e4m3fn");
    fixture.check(&fixture.load()?, EXACT)
}

#[test]
fn scales_of_a_scheme_that_the_config_omits_are_refused() -> Result<()> {
    for (name, scale) in [
        ("nemotron_h", "experts.3.up_proj.weight_scale"),
        ("nemotron_h", "shared_experts.down_proj.weight_scale"),
        ("nemotron_h", "gate.weight_scale"),
        ("llama4", "experts.gate_up_proj_weight_scale"),
        ("llama4", "experts.down_proj_weight_scale_inv"),
    ] {
        let mut fixture = Fixture::open(name)?;
        fixture.put(scale, Tensor::new(0.01f32, CPU)?);
        assert_refused(fixture.load(), &[scale, "not supported"]);
    }
    Ok(())
}

#[test]
fn an_fp8_checkpoint_may_leave_a_block_in_floats() -> Result<()> {
    let mut fixture = Fixture::open("deepseek_v3")?;
    fixture.config["quantization_config"] = json!({"quant_method": "fp8"});
    fixture.check(&fixture.load()?, EXACT)
}

/// The stacked tensors of `name` with their last two dimensions swapped.
fn transposed(name: &str) -> Result<Fixture> {
    let mut fixture = Fixture::open(name)?;
    for leaf in ["experts.gate_up_proj", "experts.down_proj"] {
        let swapped = fixture.take(leaf).t()?.contiguous()?;
        fixture.put(leaf, swapped);
    }
    Ok(fixture)
}

#[test]
fn qwen3_vl_loads_transposed_even_where_one_matrix_is_square() -> Result<()> {
    let fixture = transposed("qwen3_vl_moe")?;
    fixture.check(&fixture.load()?, EXACT)?;

    // With F = H it is down that is square.
    let mut fixture = Fixture::open("qwen3_vl_moe")?;
    fixture.config["text_config"]["moe_intermediate_size"] = json!(16);
    let (gate_up, down) = (random(1, &[6, 32, 16])?, random(2, &[6, 16, 16])?);
    let mut run = |gate_up: Tensor, down: Tensor| {
        fixture.put("experts.gate_up_proj", gate_up);
        fixture.put("experts.down_proj", down);
        fixture.load()?.forward(fixture.xs())
    };
    assert_close(&run(gate_up.t()?, down.t()?)?, &run(gate_up, down)?, EXACT)
}

#[test]
fn stacked_fp8_is_scaled_as_it_is_stored() -> Result<()> {
    for mut fixture in [Fixture::open("qwen3_vl_moe")?, transposed("qwen3_vl_moe")?] {
        let mut packed = Vec::new();
        for leaf in ["experts.gate_up_proj", "experts.down_proj"] {
            let codes = fixture.take(leaf).to_dtype(DType::F8E4M3)?;
            let (count, rows, columns) = codes.dims3()?;
            let factors = (random(3, &[count, rows / 2, 1, columns / 4, 1])? + 2.0)?;
            let blocks =
                codes.to_dtype(DType::F32)?.reshape((count, rows / 2, 2, columns / 4, 4))?;
            fixture.put(leaf, blocks.broadcast_mul(&factors)?.reshape(codes.shape())?);
            packed.push((leaf, codes, factors.reshape((count, rows / 2, columns / 4))?));
        }
        let expected = fixture.load()?.forward(fixture.xs())?;
        for (leaf, codes, factors) in packed {
            fixture.put(leaf, codes);
            fixture.put(&format!("{leaf}_scale_inv"), factors);
        }
        fixture.config["quantization_config"] =
            json!({"quant_method": "fp8", "weight_block_size": [2, 4]});
        assert_close(&fixture.load()?.forward(fixture.xs())?, &expected, EXACT)?;
    }
    Ok(())
}

#[test]
fn quantizing_on_load_equals_quantizing_afterwards() -> Result<()> {
    [DType::F32, DType::BF16].into_iter().try_for_each(quantize_checkpoint_of)
}

fn quantize_checkpoint_of(dtype: DType) -> Result<()> {
    let (count, size) = (3, 256);
    let keys = json!({"model_type": "qwen3_moe", "hidden_size": size, "moe_intermediate_size": size,
        "num_experts": count, "num_experts_per_tok": 2, "norm_topk_prob": true});
    let config = MoeConfig::from_json(&keys.to_string())?;
    let (router, xs) = (random(0, &[count, size])?, random(1, &[5, size])?);
    let dims = [count, size, size];
    let stored = |seed| anyhow::Ok(random(seed, &dims)?.to_dtype(dtype)?);
    let (gate, up, down) = (stored(2)?, stored(3)?, stored(4)?);
    let mut separate = Tensors::from([("gate.weight".into(), router.clone())]);
    let mut stacked = separate.clone();
    stacked.insert("experts.gate_up_proj".into(), Tensor::cat(&[&gate, &up], 1)?);
    stacked.insert("experts.down_proj".into(), down.clone());
    for (name, weights) in [("gate", &gate), ("up", &up), ("down", &down)] {
        for expert in 0..count {
            separate.insert(format!("experts.{expert}.{name}_proj.weight"), weights.get(expert)?);
        }
    }
    for format in [Format::BF16, Format::Q8_0, Format::Q4K, Format::MXFP4] {
        let round = |weights| ExpertWeights::quantize(weights, format);
        let experts = Experts::new(round(&gate)?, round(&up)?, round(&down)?)?;
        let expected = MoeLayer::new(Linear::new(router.clone(), None), Router::top_k(2), experts)?;
        for tensors in [&separate, &stacked] {
            let vb = VarBuilder::from_tensors(tensors.clone(), DType::F32, CPU);
            let layer = MoeLayer::load(&config.clone().quantize(format).layer(0).unwrap(), vb)?;
            assert_eq!(values(&layer.forward(&xs)?)?, values(&expected.forward(&xs)?)?, "{format}");
        }
    }
    Ok(())
}

#[test]
fn a_width_that_the_format_cannot_take_names_one_that_fits() -> Result<()> {
    let quantize = |name: &str, format| {
        let fixture = Fixture::open(name).unwrap();
        MoeLayer::load(&fixture.config()?.quantize(format), fixture.vb(DType::F32))
    };
    assert_refused(quantize("gpt_oss_mxfp4", Format::Q4K), &["gate_up_proj", "K = 64", "q4_0"]);
    assert_refused(quantize("mixtral", Format::Q8_0), &["experts.0.w1", "K = 16", "f16"]);
    assert_refused(quantize("granitemoe", Format::Q8_0), &["input_linear", "K = 16", "f16"]);
    Ok(())
}

#[test]
fn routing_is_the_same_under_a_half_precision_builder() -> Result<()> {
    let fixture = Fixture::open("deepseek_v3")?;
    let half = MoeLayer::load(&fixture.config()?, fixture.vb(DType::BF16))?;
    let (got, expected) = (half.route(fixture.xs())?, fixture.load()?.route(fixture.xs())?);
    assert_eq!(values(got.ids())?, values(expected.ids())?);
    assert_eq!(values(got.weights())?, values(expected.weights())?);
    fixture.check(&half, 1e-4)?;
    assert_refused(MoeLayer::load(&fixture.config()?, fixture.vb(DType::F64)), &["F64"]);
    Ok(())
}

#[test]
fn each_expert_may_have_biases() -> Result<()> {
    let mut fixture = Fixture::open("mixtral")?;
    let bias = random(0, &[16])?;
    (0..6).for_each(|expert| fixture.put(&format!("experts.{expert}.w2.bias"), bias.clone()));
    // The routing weights sum to 1.
    let expected = fixture.outputs["ys"].broadcast_add(&bias)?;
    assert_close(&fixture.load()?.forward(fixture.xs())?, &expected, EXACT)
}

#[test]
fn sizes_that_the_tensors_lack_are_refused() -> Result<()> {
    for (name, key, words) in [
        ("mixtral", "intermediate_size", ["experts.0.w1.weight", "shape"]),
        ("granitemoe", "intermediate_size", ["input_linear.weight", "shape"]),
        ("mixtral", "num_local_experts", ["gate.weight", "shape"]),
        ("mixtral", "num_experts_per_tok", ["expected k", "6"]),
        ("deepseek_v3", "n_group", ["group count", "16"]),
    ] {
        let mut fixture = Fixture::open(name)?;
        fixture.config[key] = json!(1 << 24);
        assert_refused(fixture.load(), &words);
    }
    Ok(())
}

#[test]
fn an_empty_var_map_gets_stacked_random_experts() -> Result<()> {
    let (fixture, map) = (Fixture::open("mixtral")?, VarMap::new());
    MoeLayer::load(&fixture.config()?, VarBuilder::from_varmap(&map, DType::F32, CPU))?;
    let made = map.data().lock().unwrap();
    assert_eq!(made.len(), 3);
    assert_eq!(made["experts.gate_up_proj"].dims(), [6, 20, 16]);
    assert!(values(&made["experts.down_proj"])?.iter().any(|&value| value != 0.0));
    Ok(())
}

#[test]
fn a_builder_of_zeros_gives_zeros() -> Result<()> {
    for name in ["gpt_oss_mxfp4", "deepseek_v3_fp8", "gemma4"] {
        let fixture = Fixture::open(name)?;
        let layer = MoeLayer::load(&fixture.config()?, VarBuilder::zeros(DType::F32, CPU))?;
        assert!(values(&layer.forward(fixture.xs())?)?.iter().all(|&value| value == 0.0));
    }
    Ok(())
}

#[test]
fn a_latent_layer_takes_a_gated_shared_expert() -> Result<()> {
    let mut fixture = Fixture::open("nemotron_h_latent")?;
    let whole = fixture.load()?.forward(fixture.xs())?;
    let mut matrix = |leaf| ExpertWeights::from_tensor(&fixture.take(leaf).unsqueeze(0)?);
    let (up, down) = ("shared_experts.up_proj.weight", "shared_experts.down_proj.weight");
    let expert = Experts::ungated(matrix(up)?, matrix(down)?)?;
    fixture.config["moe_shared_expert_intermediate_size"] = json!(0);
    fixture.config["n_shared_experts"] = json!(0);
    let bare = fixture.load()?;
    let routed = bare.forward(fixture.xs())?;
    let gate = Linear::new(random(0, &[1, 16])?, None);
    let weight = candle_nn::ops::sigmoid(&gate.forward(fixture.xs())?)?;
    let layer = bare.shared(expert.activation(candle_moe_ops::Activation::Relu2), Some(gate))?;
    let expected = ((whole - &routed)?.broadcast_mul(&weight)? + routed)?;
    assert_close(&layer.forward(fixture.xs())?, &expected, EXACT)
}
