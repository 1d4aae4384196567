//! Every key that bears on routing or experts is honoured or refused, in every family.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_moe_ops::{MoeConfig, MoeLayer};
use candle_nn::{VarBuilder, VarMap};
use serde_json::{Value, json};

use crate::fixture::*;

fn over(map: &VarMap, config: &MoeConfig, prefix: &str) -> candle_core::Result<MoeLayer> {
    MoeLayer::load(config, VarBuilder::from_varmap(map, DType::F32, CPU).pp(prefix))
}

/// transformers ignores these keys, and DeepSeek's own code reads them.
#[test]
fn deepseek_scores_and_renormalises_as_its_own_code_does() -> Result<()> {
    let softmax = json!({"scoring_func": "softmax"});
    let renormalised = json!({"norm_topk_prob": true});
    let cases: [(&str, Value, &[f64]); 8] = [
        ("deepseek_v3", json!({}), &[0.528, 0.472]),
        ("deepseek_v3", softmax.clone(), &[0.622, 0.378]),
        ("kimi_k2", softmax, &[0.622, 0.378]),
        ("deepseek_v2", json!({}), &[0.493, 0.299]),
        ("deepseek_v2", json!({"routed_scaling_factor": 2}), &[0.986, 0.598]),
        ("deepseek_v2", renormalised, &[0.622, 0.378]),
        (
            "deepseek_v2",
            json!({"norm_topk_prob": true, "routed_scaling_factor": 2}),
            &[0.622, 0.378],
        ),
        (
            "deepseek_v2",
            json!({"norm_topk_prob": true, "routed_scaling_factor": 2, "num_experts_per_tok": 1}),
            &[0.986],
        ),
    ];
    for (model_type, keys, expected) in cases {
        let mut config = json!({
            "model_type": model_type, "hidden_size": 4, "moe_intermediate_size": 4,
            "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
            "routed_scaling_factor": 1,
        });
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        let mut map = VarMap::new();
        let layer = over(&map, &MoeConfig::from_json(&config.to_string())?, "mlp")?;
        map.set_one("mlp.gate.weight", Tensor::eye(4, DType::F32, CPU)?)?;
        let routing = layer.route(&Tensor::new(&[0.25f32, 1.5, -0.5, 1.0], CPU)?)?;
        let weights = values(routing.weights())?;
        let rounded: Vec<_> = weights.iter().map(|weight| (weight * 1e3).round() / 1e3).collect();
        assert_eq!(rounded, expected, "{config}");
    }
    Ok(())
}

#[test]
fn a_fresh_map_gets_the_biases_that_the_config_asks_for() -> Result<()> {
    let (fixture, mut map) = (Fixture::open("nemotron_h_biases")?, VarMap::new());
    let prefix = fixture.case["prefixes"]["memory.safetensors"].as_str().unwrap();
    let layer = over(&map, &fixture.config()?, prefix)?;
    map.load(fixture.folder.join("memory.safetensors"))?;
    fixture.check(&layer, EXACT)
}
