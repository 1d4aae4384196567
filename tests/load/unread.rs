//! A tensor or a GGUF key that bears on the block is used, or is an error.

use anyhow::Result;
use candle_core::quantized::gguf_file::Value;
use candle_core::{DType, Module, Tensor};
use candle_moe_ops::Checkpoint;
use serde_json::json;

use crate::fixture::*;
use crate::gguf_writer::File;

#[test]
fn a_tensor_of_another_family_is_refused() -> Result<()> {
    for (name, leaf) in [
        ("mixtral", "gate.bias"),
        ("mixtral", "gate.e_score_correction_bias"),
        ("mixtral", "gate.tid2eid"),
        ("mixtral", "experts.6.w1.weight"),
        ("mixtral", "experts.4.w2.bias"),
        ("mixtral", "experts.2.w2.scale"),
        ("mixtral", "experts.gate_up_proj"),
        ("qwen3_moe", "shared_expert.up_proj.weight"),
        ("qwen2_moe", "shared_expert_gate.bias"),
        ("deepseek_v3", "shared_expert_gate.weight"),
        ("llama4", "experts.down_proj_bias"),
        ("llama4", "router.bias"),
        ("gemma4", "router.proj.bias"),
        ("nemotron_h", "experts.0.gate_proj.weight"),
        ("nemotron_h", "fc1_latent_proj.weight"),
        ("gpt_oss_mxfp4", "experts.down_proj"),
    ] {
        let mut fixture = Fixture::open(name)?;
        fixture.put(leaf, random(0, &[6])?);
        fixture.assert_always_refused(&[leaf])?;
    }
    Ok(())
}

#[test]
fn a_checkpoint_refuses_any_unknown_tensor_within_the_block_alone() -> Result<()> {
    for (name, within) in [("mixtral", "novelty"), ("gemma4", "router.novelty")] {
        let mut fixture = Fixture::open(name)?;
        for beside in ["self_attn.q_proj.weight", "mlp.up_proj.weight", "input_layernorm.weight"] {
            fixture.tensors.insert(format!("model.layers.1.{beside}"), random(0, &[6])?);
        }
        fixture.put("experts.0.w1.input_scale", random(0, &[])?);
        for layer in fixture.every_way()? {
            fixture.check(&layer?, EXACT)?;
        }
        fixture.put(within, random(0, &[6])?);
        assert_refused(fixture.read(), &[within]);
    }
    Ok(())
}

#[test]
fn a_shared_expert_that_the_config_omits_is_refused() -> Result<()> {
    let mut fixture = Fixture::open("deepseek_v3")?;
    fixture.config["n_shared_experts"] = json!(0);
    fixture.assert_always_refused(&["shared_experts.", "n_shared_experts"])?;

    let mut fixture = Fixture::open("granitemoeshared")?;
    fixture.config.as_object_mut().unwrap().remove("shared_intermediate_size");
    fixture.assert_always_refused(&["shared_mlp.", "shared_intermediate_size"])?;
    fixture.config["model_type"] = json!("granitemoe");
    fixture.assert_always_refused(&["shared_mlp."])
}

#[test]
fn a_shared_expert_of_width_0_may_be_saved_as_empty_matrices() -> Result<()> {
    let mut fixture = Fixture::open("qwen2_moe")?;
    let whole = fixture.load()?;
    let expected = whole.experts().forward(fixture.xs(), &whole.route(fixture.xs())?)?;
    fixture.config["shared_expert_intermediate_size"] = json!(0);
    for (leaf, dims) in [("gate", (0, 16)), ("up", (0, 16)), ("down", (16, 0))] {
        let empty = Tensor::zeros(dims, DType::F32, CPU)?;
        fixture.put(&format!("shared_expert.{leaf}_proj.weight"), empty);
    }
    for layer in fixture.every_way()? {
        assert_close(&layer?.forward(fixture.xs())?, &expected, 0.0)?;
    }
    Ok(())
}

#[test]
fn a_gguf_tensor_that_has_no_use_is_refused() -> Result<()> {
    for (name, leaf, is_refused) in [
        ("mixtral", "ffn_norm.weight", false),
        ("mixtral", "ffn_up_exps.input_scale", false),
        ("gemma4", "ffn_up.weight", false),
        ("mixtral", "ffn_up.weight", true),
        ("mixtral", "ffn_gate_tid2eid.weight", true),
        ("mixtral", "ffn_gate_inp.scale", true),
        ("mixtral", "ffn_gate_inp_shexp.weight", true),
        ("mixtral", "ffn_norm_exps.weight", true),
        ("mixtral", "exp_probs_b.weight", true),
        ("nemotron_h", "ffn_gate_exps.weight", true),
    ] {
        let mut file = File::of_fixture(name)?;
        file.put(&format!("blk.1.{leaf}"), &random(0, &[6])?)?;
        match is_refused {
            true => assert_refused(file.layer(), &[leaf]),
            false => Fixture::open(name)?.check(&file.layer()?, EXACT)?,
        }
    }
    Ok(())
}

#[test]
fn a_gguf_key_that_the_architecture_cannot_honour_is_refused() -> Result<()> {
    let (mut base, fixture) = (File::of_fixture("qwen3_moe")?, Fixture::open("qwen3_moe")?);
    base.set("qwen3moe.expert_group_used_count", Value::U32(2));
    let each_layer = |limit| Value::Array(vec![Value::F32(7.0), Value::F32(limit)]);
    for (key, agrees, disagrees) in [
        ("expert_gating_func", Value::U32(1), Value::U32(2)),
        ("expert_weights_norm", Value::Bool(true), Value::Bool(false)),
        ("expert_weights_scale", Value::F32(1.0), Value::F32(2.5)),
        ("expert_group_count", Value::U32(2), Value::U32(3)),
        ("swiglu_clamp_exp", each_layer(0.0), each_layer(7.0)),
        ("hash_layer_count", Value::U32(0), Value::U32(3)),
    ] {
        let (mut file, key) = (base.clone(), &format!("qwen3moe.{key}"));
        file.set(key, agrees);
        fixture.check(&file.layer()?, EXACT)?;
        file.set(key, disagrees);
        assert_refused(file.layer(), &[key]);
    }
    Ok(())
}

#[test]
fn weights_that_expect_rotated_activations_are_refused() -> Result<()> {
    let (mut file, path) = (File::of_fixture("qwen3_moe")?, tempfile::NamedTempFile::new()?);
    file.set("prism.hadamard.block_size", Value::U32(16));
    std::fs::write(&path, file.to_bytes())?;
    assert_refused(file.open(), &["prism.hadamard.block_size", "rotated"]);
    assert_refused(Checkpoint::open(&path), &["prism.hadamard.block_size", "rotated"]);
    Ok(())
}
