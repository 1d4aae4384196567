//! `MoeLayer::from_gguf` on the forms that the converter does not write for the fixtures.

use anyhow::Result;
use candle_core::quantized::gguf_file::Value;
use candle_core::{Module, Tensor};
use candle_moe_ops::{ExpertWeights, Experts, Format, MoeLayer, Projection, Router, Scoring};
use candle_nn::Linear;

use crate::fixture::*;
use crate::gguf_writer::File;

#[test]
fn old_files_have_a_tensor_for_each_expert() -> Result<()> {
    let (mut file, fixture) = (File::of_fixture("mixtral")?, Fixture::open("mixtral")?);
    for projection in ["gate", "up", "down"] {
        let stack = file.take(&format!("blk.1.ffn_{projection}_exps.weight"))?;
        for expert in 0..6 {
            file.put(&format!("blk.1.ffn_{projection}.{expert}.weight"), &stack.get(expert)?)?;
        }
    }
    fixture.check(&file.layer()?, EXACT)?;

    let name = "blk.1.ffn_up.4.weight";
    file.take(name)?;
    assert_refused(file.layer(), &["missing", name]);
    file.put_bytes(name, &[10, 16], 1, vec![0; 320]);
    // One expert in F16, among others in F32.
    let up = file.layer()?.experts().weights(Projection::Up).unwrap().dequantize()?;
    let whole = fixture.load()?.experts().weights(Projection::Up).unwrap().dequantize()?;
    assert!(values(&up.get(4)?)?.iter().all(|&value| value == 0.0));
    assert_close(&up.get(5)?, &whole.get(5)?, 0.0)?;
    Ok(())
}

/// Empty tensors take no room in a file, so each can claim the most matrices that a shape may have.
#[test]
fn a_stack_whose_size_overflows_is_refused() -> Result<()> {
    let mut file = File::of_fixture("mixtral")?;
    file.take("blk.1.ffn_up_exps.weight")?;
    for expert in 0..6 {
        file.put_bytes(&format!("blk.1.ffn_up.{expert}.weight"), &[1 << 59, 1, 0], 0, vec![]);
    }
    assert_eq!(file.open()?.tensor("blk.1.ffn_up.1.weight", CPU)?.dims(), [1 << 59, 1, 0]);
    assert_refused(file.layer(), &["blk.1.ffn_up.0.weight", "shape"]);
    Ok(())
}

#[test]
fn any_projection_may_have_scales_and_gate_and_up_may_be_fused() -> Result<()> {
    let (mut file, fixture) = (File::of_fixture("qwen3_moe")?, Fixture::open("qwen3_moe")?);
    for (seed, projection) in [(0, "gate"), (1, "up"), (2, "down")] {
        let name = |leaf| format!("blk.1.ffn_{projection}_exps.{leaf}");
        let scale = (random(seed, &[6])? + 2.0)?;
        let weights = file.take(&name("weight"))?.broadcast_div(&scale.reshape((6, 1, 1))?)?;
        file.put(&name("weight"), &weights)?;
        file.put(&name("scale"), &scale)?;
    }
    fixture.check(&file.layer()?, EXACT)?;

    let halves = [file.take("blk.1.ffn_gate_exps.weight")?, file.take("blk.1.ffn_up_exps.weight")?];
    file.put("blk.1.ffn_gate_up_exps.weight", &Tensor::cat(&halves, 1)?)?;
    fixture.check(&file.layer()?, EXACT)
}

#[test]
fn gpt_oss_needs_its_biases_when_gate_and_up_are_fused() -> Result<()> {
    let (mut file, fixture) = (File::of_fixture("gpt_oss")?, Fixture::open("gpt_oss")?);
    for (leaf, biases) in [("weight", ["up", "down"]), ("bias", ["gate_up", "down"])] {
        let name = |projection| format!("blk.1.ffn_{projection}_exps.{leaf}");
        let halves = [file.take(&name("gate"))?, file.take(&name("up"))?];
        file.put(&name("gate_up"), &Tensor::cat(&halves, 1)?)?;
        fixture.check(&file.layer()?, EXACT)?;
        for projection in biases {
            let mut file = file.clone();
            file.take(&format!("blk.1.ffn_{projection}_exps.bias"))?;
            assert_refused(file.layer(), &["missing", "_exps.bias"]);
        }
    }
    Ok(())
}

#[test]
fn each_projection_has_its_own_format() -> Result<()> {
    let (mut file, gate) = (File::default(), random(0, &[4, 256])?);
    file.set("general.architecture", Value::String("qwen3moe".into()));
    file.set("qwen3moe.expert_used_count", Value::U32(2));
    file.put("blk.1.ffn_gate_inp.weight", &gate)?;
    let mut put = |name: &str, dims: [usize; 3], format, type_id: u32| {
        let weights = ExpertWeights::quantize(&random(type_id.into(), &dims)?, format)?;
        file.put_bytes(
            &format!("blk.1.ffn_{name}_exps.weight"),
            &dims,
            type_id,
            weights.to_bytes()?,
        );
        anyhow::Ok(weights)
    };
    let experts = Experts::new(
        put("gate", [4, 96, 256], Format::Q4K, 12)?,
        put("up", [4, 96, 256], Format::IQ4XS, 23)?,
        put("down", [4, 256, 96], Format::Q5_0, 6)?,
    )?;
    let expected = MoeLayer::new(Linear::new(gate, None), Router::top_k(2), experts)?;
    let xs = random(1, &[3, 256])?;
    assert_close(&file.layer()?.forward(&xs)?, &expected.forward(&xs)?, 0.0)
}

#[test]
fn routing_follows_the_metadata() -> Result<()> {
    let xs = Fixture::open("deepseek_v2")?.xs().clone();
    let mut base = File::of_fixture("deepseek_v2")?;
    let routing_keys = ["expert_group", "expert_weights", "expert_gating"];
    base.metadata.retain(|key, _| !routing_keys.iter().any(|word| key.contains(word)));
    let raw = || Router::top_k(3).renormalize(false);
    let per_layer = Value::Array(vec![Value::I32(1), Value::I32(5)]);
    for (keys, expected) in [
        (vec![], raw()),
        (vec![("expert_weights_scale", Value::F32(0.0))], raw()),
        (vec![("expert_weights_scale", Value::F32(2.5))], raw().scale(2.5)),
        (vec![("expert_weights_norm", Value::Bool(true))], Router::top_k(3)),
        (vec![("expert_gating_func", Value::U32(2))], raw().scoring(Scoring::Sigmoid)),
        (vec![("expert_gating_func", Value::U32(3))], Router::top_k(3)),
        (vec![("expert_gating_func", Value::U32(4))], raw().scoring(Scoring::SqrtSoftplus)),
        (vec![("expert_used_count", per_layer)], Router::top_k(5).renormalize(false)),
        (vec![("block_count", Value::U32(47))], raw()),
        // GLM-4.7 Lite.
        (
            vec![("block_count", Value::U32(47)), ("vocab_size", Value::U32(154_880))],
            raw().scoring(Scoring::Sigmoid),
        ),
    ] {
        println!("{keys:?}");
        let mut file = base.clone();
        keys.into_iter().for_each(|(key, value)| file.set(&format!("deepseek2.{key}"), value));
        let got = file.layer()?.route(&xs)?;
        let expected = expected.route(got.logits().unwrap())?;
        assert_eq!(values(got.ids())?, values(expected.ids())?);
        assert_eq!(values(got.weights())?, values(expected.weights())?);
    }
    Ok(())
}

#[test]
fn wrong_metadata_is_named() -> Result<()> {
    let base = File::of_fixture("deepseek_v3")?;
    let text = |text: &str| Some(Value::String(text.into()));
    for (key, value, words) in [
        ("general.architecture", None, &["missing key general.architecture"][..]),
        ("general.architecture", text("kolibri1"), &["kolibri1", "selection bias"]),
        ("general.architecture", text("smallthinker"), &["smallthinker", "not supported"]),
        ("general.architecture", text("novel"), &["unknown architecture", "novel"]),
        ("deepseek2.expert_used_count", None, &["missing key deepseek2.expert_used_count"]),
        ("deepseek2.expert_used_count", text("3"), &["expert_used_count", "whole number"]),
        ("deepseek2.expert_used_count", Some(Value::U32(0)), &["expected k"]),
        ("deepseek2.expert_used_count", Some(Value::Array(vec![])), &["only 0 layers"]),
        ("deepseek2.expert_count", Some(Value::U32(7)), &["expert_count is 7"]),
        ("deepseek2.expert_group_used_count", None, &["expert_group_used_count"]),
        ("deepseek2.expert_gating_func", Some(Value::U32(9)), &["expert_gating_func", "9"]),
    ] {
        let mut file = base.clone();
        file.metadata.remove(key);
        file.metadata.extend(value.map(|value| (key.to_owned(), value)));
        assert_refused(file.layer(), words);
    }
    for layer in [0, usize::MAX] {
        assert_refused(MoeLayer::from_gguf(&base.open()?, layer, CPU), &["dense"]);
    }
    Ok(())
}

#[test]
fn a_tensor_of_the_wrong_shape_is_named() -> Result<()> {
    let base = File::of_fixture("gpt_oss")?;
    for tensor in base.tensors.iter().filter(|tensor| !tensor.name.ends_with("inp.weight")) {
        let mut file = base.clone();
        let short = file.take(&tensor.name)?.narrow(0, 0, 3)?;
        file.put(&tensor.name, &short)?;
        assert_refused(file.layer(), &[&tensor.name, "shape"]);
    }
    Ok(())
}

#[test]
fn exact_activations_reach_routed_shared_and_latent_weights() -> Result<()> {
    let mut rounded = File::default();
    rounded.set("general.architecture", Value::String("nemotron_h_moe".into()));
    rounded.set("nemotron_h_moe.expert_used_count", Value::U32(2));
    rounded.put("blk.1.ffn_gate_inp.weight", &random(0, &[4, 64])?)?;
    rounded.put("blk.1.exp_probs_b.bias", &random(1, &[4])?)?;
    let mut floats = rounded.clone();
    for (seed, (stem, dims)) in (2..).zip([
        ("latent_down", [1, 32, 64]),
        ("latent_up", [1, 64, 32]),
        ("up_exps", [4, 32, 32]),
        ("down_exps", [4, 32, 32]),
        ("up_shexp", [1, 32, 64]),
        ("down_shexp", [1, 64, 32]),
    ]) {
        let name = format!("blk.1.ffn_{stem}.weight");
        let weights = ExpertWeights::quantize(&(random(seed, &dims)? / 4.0)?, Format::Q8_0)?;
        rounded.put_bytes(&name, &dims, 8, weights.to_bytes()?);
        floats.put(&name, &weights.dequantize()?)?;
    }
    let (layer, xs) = (rounded.layer()?, random(9, &[3, 64])?);
    let (expected, exact) = (floats.layer()?.forward(&xs)?, layer.clone().exact_activations(true));
    assert!(nmse(&layer.forward(&xs)?, &expected)? > 1e3 * EXACT);
    assert_close(&exact.forward(&xs)?, &expected, EXACT)?;
    assert_close(&exact.exact_activations(false).forward(&xs)?, &layer.forward(&xs)?, 0.0)
}
