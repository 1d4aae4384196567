//! `MoeConfig`, from files as people have them.

use anyhow::Result;
use candle_core::{DType, Module};
use candle_moe_ops::{Gguf, MoeConfig, MoeLayer};
use serde_json::{Value, json};

use crate::fixture::*;

fn changed(name: &str, keys: Value) -> candle_core::Result<MoeConfig> {
    let mut fixture = Fixture::open(name).unwrap();
    fixture.config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    fixture.config()
}

fn layers_with_experts(config: &MoeConfig) -> Vec<usize> {
    (0..6).filter(|&index| config.layer(index).is_some()).collect()
}

#[test]
fn public_types_are_debug_send_sync_and_clone() {
    fn check<T: std::fmt::Debug + Send + Sync + Clone>() {}
    check::<MoeConfig>();
    check::<Gguf>();
    check::<MoeLayer>();
}

#[test]
fn messy_files_read_like_clean_ones() -> Result<()> {
    let fixture = Fixture::open("qwen3_moe")?;
    let clean = serde_json::to_string_pretty(&fixture.config)?;
    let entries = fixture.config.as_object().unwrap().iter().rev();
    let reversed: Vec<_> = entries.map(|(key, value)| format!("{key:?}:{value}")).collect();
    let with = |keys: &str| format!("{},{keys}}}", clean.trim_end_matches('}'));
    for text in [
        format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n")),
        with(r#""limit": [0.0, Infinity], "low": -Infinity, "odd": NaN"#),
        with(r#""note": "é \" NaN \\", "after": Infinity, "NaN": {"unknown": [null]}"#),
        with(r#""mlp_only_layers": null, "hidden_act": null, "quantization_config": null"#),
        with(r#""num_experts_per_tok": 3.0, "text_config": null"#),
        with(r#""text_config": {"hidden_size": null, "model_type": ""}"#),
        with(r#""n_group": null, "routed_scaling_factor": 1, "num_experts": [6, 6, 6, 6]"#),
        format!("{{{}}}", reversed.join(",")),
        format!(r#"{{"model_type": "wrapper", "hidden_size": 99, "text_config": {clean}}}"#),
        clean.replace("num_local_experts", "num_experts"),
        clean.replace("\"num_experts\"", "\"num_local_experts\""),
    ] {
        println!("{text}");
        fixture.check(
            &MoeLayer::load(&MoeConfig::from_json(&text)?, fixture.vb(DType::F32))?,
            EXACT,
        )?;
    }
    Ok(())
}

#[test]
fn an_infinite_limit_is_no_limit() -> Result<()> {
    let mut fixture = Fixture::open("gpt_oss")?;
    fixture.config["swiglu_limit"] = json!(123456);
    let expected = fixture.load()?.forward(fixture.xs())?;
    assert!(nmse(&expected, &fixture.outputs["ys"])? > 1e-3);
    for infinity in ["Infinity", r#"{"__float__": "Infinity"}"#] {
        let config = MoeConfig::from_json(&fixture.config.to_string().replace("123456", infinity))?;
        let layer = MoeLayer::load(&config, fixture.vb(DType::F32))?;
        assert_close(&layer.forward(fixture.xs())?, &expected, 0.0)?;
    }
    Ok(())
}

#[test]
fn text_that_is_no_config_is_refused() {
    for text in ["", "config.json", r#"{"model_type": "mixtral""#, &"[".repeat(100_000)] {
        assert_refused(MoeConfig::from_json(text), &["MoeConfig::from_json", "invalid JSON"]);
    }
    assert_refused(MoeConfig::from_json("[1]"), &["JSON object"]);
}

#[test]
fn a_missing_or_wrong_key_is_named() {
    for (name, key) in [
        ("mixtral", "model_type"),
        ("mixtral", "hidden_size"),
        ("mixtral", "intermediate_size"),
        ("mixtral", "num_local_experts"),
        ("mixtral", "num_experts_per_tok"),
        ("qwen2_moe", "shared_expert_intermediate_size"),
        ("deepseek_v2", "topk_group"),
        ("gemma4", "top_k_experts"),
        ("nemotron_h", "layers_block_type"),
    ] {
        assert_refused(changed(name, json!({key: null})), &["missing key", key]);
        for wrong in [json!(-1), json!(1.5), json!(1e30), json!({})] {
            assert_refused(changed(name, json!({key: wrong})), &["expected", key]);
        }
    }
    for (name, key, wrong) in [
        ("mixtral", "hidden_size", json!(0)),
        ("mixtral", "hidden_act", json!("mish")),
        ("qwen3_moe", "decoder_sparse_step", json!(0)),
        ("qwen3_moe", "norm_topk_prob", json!("yes")),
        ("deepseek_v2", "topk_method", json!("noaux_tc")),
        ("gpt_oss", "swiglu_limit", json!(-1)),
    ] {
        assert_refused(changed(name, json!({key: wrong})), &[key]);
    }
}

#[test]
fn keys_that_contradict_the_block_are_named() {
    let pattern = json!({"hybrid_override_pattern": "EM*E"});
    for (name, keys, words) in [
        ("mixtral", json!({"num_experts": 8}), ["num_local_experts and num_experts", "6 and 8"]),
        ("nemotron_h", pattern, ["layers_block_type and hybrid_override_pattern", "EM*E"]),
        ("nemotron_h", json!({"layers_block_type": ["moe", "MoE"]}), ["layers_block_type", "MoE"]),
        ("mixtral", json!({"num_local_experts": []}), ["num_local_experts", "each layer"]),
        ("mixtral", json!({"norm_topk_prob": false}), ["norm_topk_prob is false", "mixtral"]),
        ("mixtral", json!({"layer_types": ["moe", "mlp"]}), ["layer_types", "cannot be honoured"]),
        ("mixtral", json!({"block_configs": [{}]}), ["block_configs", "cannot be honoured"]),
        ("deepseek_v3", json!({"use_grouped_topk": false}), ["use_grouped_topk", "deepseek_v3"]),
        ("deepseek_v3", json!({"n_group": null}), ["n_group is null", "1 or the default of 8"]),
        ("gemma4", json!({"per_layer_config": {"1": {"n_group": 2}}}), ["n_group", "layer 1"]),
        ("gemma4", json!({"per_layer_config": {"2": {"skip": ["mlp"]}}}), ["skip", "layer 2"]),
        ("qwen3_vl_moe", json!({"norm_topk_prob": false}), ["norm_topk", "outside text_config"]),
        ("qwen3_moe", json!({"text_config": {"hidden_act": "relu2"}}), ["relu2", "in text_config"]),
    ] {
        assert_refused(changed(name, keys), &words);
    }
}

/// transformers gives the text model only the keys under `text_config`.
#[test]
fn a_key_outside_text_config_is_no_default_for_the_text_model() -> Result<()> {
    let mut fixture = Fixture::open("qwen3_vl_moe")?;
    fixture.config["hidden_act"] = json!("relu2");
    fixture.check(&fixture.load()?, EXACT)?;
    fixture.config["text_config"].as_object_mut().unwrap().remove("hidden_act");
    assert_refused(fixture.config(), &["hidden_act", "outside text_config"]);
    Ok(())
}

#[test]
fn what_cannot_be_got_right_is_refused_by_name() {
    for (name, why) in [("kolibri1", "selection bias"), ("dbrx", "unknown")] {
        assert_refused(changed("mixtral", json!({"model_type": name})), &[name, why]);
    }
}

#[test]
fn other_ways_to_mark_dense_layers() -> Result<()> {
    for (name, keys, expected) in [
        ("llama4", json!({"moe_layers": [0, 4]}), &[0, 4][..]),
        ("llama4", json!({"moe_layers": null, "interleave_moe_layer_step": 3}), &[2, 5]),
        (
            "nemotron_h",
            json!({"layers_block_type": null, "hybrid_override_pattern": "ME*-E"}),
            &[1, 4],
        ),
        ("ernie4_5_moe", json!({"moe_layer_end_index": -1, "moe_layer_interval": 2}), &[1, 3, 5]),
        ("hunyuan_v1_moe", json!({"num_experts": [6, 0, 4]}), &[0, 2]),
    ] {
        assert_eq!(layers_with_experts(&changed(name, keys)?), expected, "{name}");
    }
    assert!(changed("qwen3_moe", json!({"decoder_sparse_step": 3}))?.layer(usize::MAX).is_none());
    Ok(())
}

#[test]
fn a_model_with_no_experts_has_only_dense_layers() -> Result<()> {
    for (name, keys) in [
        ("granitemoehybrid", json!({"num_local_experts": 0, "num_experts_per_tok": 0})),
        ("gemma4", json!({"enable_moe_block": false, "num_experts": null})),
    ] {
        let config = changed(name, keys)?;
        assert!(layers_with_experts(&config).is_empty());
        assert_refused(MoeLayer::load(&config, Fixture::open(name)?.vb(DType::F32)), &["dense"]);
    }
    Ok(())
}

#[test]
fn layers_that_differ_must_be_chosen() -> Result<()> {
    let fixture = Fixture::open("hunyuan_v1_moe")?;
    let load = |config: &MoeConfig| MoeLayer::load(config, fixture.vb(DType::F32));
    fixture.check(&load(&fixture.config()?)?, EXACT)?;
    let config = changed("hunyuan_v1_moe", json!({"moe_topk": [1, 3]}))?;
    assert_refused(load(&config), &["MoeConfig::layer"]);
    assert_refused(load(&config.layer(2).unwrap()), &["moe_topk", "layer 2"]);
    fixture.check(&load(&config.layer(1).unwrap())?, EXACT)
}
