//! Every key that bears on routing or experts is honoured or refused, in every family.
//! `tests/fixtures/models/keys.py` records what transformers does with each.

use std::collections::BTreeMap;

use anyhow::Result;
use candle_core::{DType, Module, Tensor, quantized::gguf_file};
use candle_moe_ops::{Checkpoint, MoeConfig, MoeLayer};
use candle_nn::{VarBuilder, VarMap};
use serde_json::{Value, json};

use crate::fixture::*;
use crate::gguf_writer::File;

fn over(map: &VarMap, config: &MoeConfig, prefix: &str) -> candle_core::Result<MoeLayer> {
    MoeLayer::load(config, VarBuilder::from_varmap(map, DType::F32, CPU).pp(prefix))
}

/// The script's `filling`.
fn filling(dims: &[usize]) -> candle_core::Result<Tensor> {
    let (count, size) = (dims.iter().product::<usize>(), if dims.len() == 3 { 4.0 } else { 1.0 });
    let value = |i: usize| (((i + 37 * count) % 10007).pow(2) * 7919 % 10007) as f32 / 10007.0;
    Tensor::from_iter((0..count).map(|i| (value(i) - 0.5) * size), CPU)?.reshape(dims)
}

/// The layers that have experts, and the sum of each token's output from the last of them.
#[derive(PartialEq)]
struct Outcome(Vec<usize>, Vec<f32>);

/// One family's part of `keys.json`.
struct Family {
    name: String,
    config: Value,
    record: Value,
}

impl Family {
    fn all() -> Result<(Vec<Value>, Vec<Self>)> {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/keys.json");
        let file: Value = serde_json::from_slice(&std::fs::read(path)?)?;
        let families = file["families"].as_object().unwrap().iter().map(|(name, record)| {
            let config = Fixture::open(name)?.config;
            Ok(Self { name: name.clone(), config, record: record.clone() })
        });
        Ok((file["changes"].as_array().unwrap().clone(), families.collect::<Result<_>>()?))
    }

    /// The keys of the text model.
    fn keys(&self) -> &Value {
        self.config.get("text_config").unwrap_or(&self.config)
    }

    fn run(&self, changes: &Value) -> candle_core::Result<Outcome> {
        let mut config = self.config.clone();
        let level = if config.get("text_config").is_some() { "/text_config" } else { "" };
        let keys = config.pointer_mut(level).unwrap().as_object_mut().unwrap();
        keys.extend(changes.as_object().unwrap().clone());
        keys.retain(|_, value| value != "absent");
        let config = MoeConfig::from_json(&config.to_string())?;
        let layers: Vec<_> = (0..4).filter(|&index| config.layer(index).is_some()).collect();
        let Some(&last) = layers.last() else { return Ok(Outcome(layers, vec![])) };
        let map = VarMap::new();
        let layer = over(&map, &config.layer(last).unwrap(), "layer.block")?;
        map.all_vars().iter().try_for_each(|each| each.set(&filling(each.dims())?))?;
        let ys = layer.forward(&filling(&[1, 8, 16])?)?;
        Ok(Outcome(layers, ys.squeeze(0)?.sum(1)?.to_vec1()?))
    }

    /// Whether `got` is the recorded outcome with this `index`.
    fn matches(&self, got: &Outcome, index: &Value) -> Result<bool> {
        let expected = &self.record["outcomes"][index.as_u64().unwrap() as usize];
        if expected.is_null() {
            // transformers cannot run a block of no experts. Here loading one is the error.
            return Ok(got.0.is_empty());
        }
        let sums: Vec<f32> = serde_json::from_value(expected["sums"].clone())?;
        let error = || nmse(&Tensor::new(&got.1[..], CPU)?, &Tensor::new(&sums[..], CPU)?);
        Ok(expected["layers"] == json!(got.0) && (sums.is_empty() || error()? <= EXACT))
    }
}

/// A key that does nothing in a family's own code, which real configs have with either value.
const IDLE: [(&str, &str); 2] =
    [("llama4", "interleave_moe_layer_step"), ("nemotron_h", "use_bias")];

#[test]
fn each_key_does_as_in_transformers_or_is_refused() -> Result<()> {
    let (changes, families) = Family::all()?;
    let mut faults = Vec::new();
    for family in &families {
        let indices = family.record["changed"].as_array().unwrap();
        assert_eq!(indices.len(), changes.len());
        let mut by_key = BTreeMap::<_, Vec<_>>::new();
        for (change, index) in changes.iter().zip(indices) {
            let (keys, got) = (change.as_object().unwrap(), family.run(change));
            let mut fault = |what: &str| faults.push(format!("{} {change}: {what}", family.name));
            match &got {
                Ok(got) if !family.matches(got, index)? => fault("differs from transformers"),
                Ok(_) => {}
                // The router finds a k or groups that do not fit, and speaks in its own terms.
                Err(error) if error.to_string().starts_with("MoeLayer::load") => {}
                Err(error) if keys.keys().any(|key| error.to_string().contains(key)) => {}
                Err(error) => fault(&format!("the error names no key: {error}")),
            }
            if let [key] = keys.keys().collect::<Vec<_>>()[..] {
                by_key.entry(key.as_str()).or_default().push(got.ok());
            }
        }
        for (key, outcomes) in by_key {
            // No block has both of a key's first two values.
            let is_passed_over = outcomes[0].is_some() && outcomes[0] == outcomes[1];
            if is_passed_over && !IDLE.contains(&(&family.name, key)) {
                faults.push(format!("{} passes over {key}", family.name));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

#[test]
fn the_keys_of_published_models_load() -> Result<()> {
    for family in Family::all()?.1 {
        for case in family.record["published"].as_array().unwrap() {
            println!("{} {case}", family.name);
            assert!(case[1] != 0 && family.matches(&family.run(&case[0])?, &case[1])?);
        }
    }
    Ok(())
}

/// Refusing everything would pass the first test.
#[test]
fn a_key_that_transformers_saves_and_reads_is_honoured() -> Result<()> {
    // transformers runs these too, in the family that is named or in any that reads the key.
    let refused = [
        ("", json!({"topk_group": 0})),
        ("deepseek_v2", json!({"n_routed_experts": 6})),
        ("ernie4_5_moe", json!({"moe_norm_min": 0.9})),
        ("gpt_oss", json!({"swiglu_limit": 0.0})),
        ("nemotron_h", json!({"moe_shared_expert_intermediate_size": 0})),
    ];
    let (changes, families) = Family::all()?;
    let mut faults = Vec::new();
    for family in &families {
        for (change, index) in changes.iter().zip(family.record["changed"].as_array().unwrap()) {
            let keys = change.as_object().unwrap();
            let is_saved = keys.keys().all(|key| family.keys().get(key).is_some());
            let is_odd = |value: &Value| {
                let is_negative = value.to_string().contains('-');
                is_negative || value.is_null() || value == "absent"
            };
            let is_known =
                refused.iter().any(|(name, keys)| family.name.contains(name) && keys == change);
            if index.as_u64() > Some(1) && is_saved && !is_known && !keys.values().any(is_odd) {
                let error = family.run(change).err();
                faults.extend(error.map(|error| format!("{} {change}: {error}", family.name)));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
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

/// PhiMoE has Mixtral's keys and tensors, and only its name shows that it routes otherwise.
#[test]
fn read_as_passes_over_no_key_and_no_name_that_shows_other_routing() -> Result<()> {
    let (mut fixture, options) =
        (Fixture::open("mixtral")?, Checkpoint::options().read_as("mixtral"));
    fixture.config["model_type"] = json!("novel_moe");
    fixture.config["route_scale"] = json!(2.5);
    assert_refused(fixture.read_with(options.clone()), &["route_scale is 2.5", "mixtral"]);
    fixture.config["route_scale"] = json!(1);
    fixture.check(&fixture.read_with(options.clone())?, EXACT)?;
    fixture.config["model_type"] = json!("phimoe");
    assert_refused(fixture.read_with(options.clone()), &["phimoe", "sparsemixer"]);

    let (mut file, path) = (File::of_fixture("mixtral")?, tempfile::NamedTempFile::new()?);
    file.set("general.architecture", gguf_file::Value::String("phimoe".into()));
    std::fs::write(&path, file.to_bytes())?;
    assert_refused(options.open(&path), &["phimoe", "sparsemixer"]);
    Ok(())
}
