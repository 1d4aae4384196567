//! What only some families have: routing by token id, layers that differ, nested configs, and the
//! error for a model that is not listed.

use anyhow::Result;
use candle_core::quantized::gguf_file::Value as Meta;
use candle_core::{DType, Module, Tensor};
use candle_moe_ops::{Checkpoint, Gguf, MoeConfig, MoeLayer, Router};
use serde_json::{Value, json};

use crate::fixture::*;
use crate::gguf_writer::File;

fn with_keys(name: &str, keys: Value) -> Result<Fixture> {
    let mut fixture = Fixture::open(name)?;
    let config = fixture.text_keys();
    config.extend(keys.as_object().unwrap().clone());
    config.retain(|_, value| value != "absent");
    Ok(fixture)
}

fn sparse_layers(fixture: &Fixture) -> Result<Vec<usize>> {
    let config = fixture.config()?;
    Ok((0..4).filter(|&index| config.layer(index).is_some()).collect())
}

#[test]
fn a_layer_that_routes_by_token_id_needs_the_ids() -> Result<()> {
    let mut fixture = Fixture::open("deepseek_v4_hashed")?;
    let (layer, xs, ids) =
        (fixture.read()?, fixture.xs().clone(), fixture.outputs["token_ids"].clone());
    assert_refused(layer.forward(&xs), &["token id", "route_tokens"]);
    assert_refused(layer.route(&xs), &["token id", "route_tokens"]);
    assert_refused(layer.route_tokens(&xs, &ids.t()?), &["token ids", "[2, 7]", "[7, 2]"]);
    assert_refused(layer.route_tokens(&xs, &ids.to_dtype(DType::F32)?), &["token ids", "F32"]);
    assert_refused(layer.clone().with_router(Router::top_k(2)), &["3 experts by token id"]);

    let weights = |xs: &Tensor, ids: &Tensor| values(layer.route_tokens(xs, ids)?.weights());
    let all = weights(&xs, &ids)?;
    assert_eq!(weights(&xs, &ids.flatten_all()?)?, all);
    assert_eq!(weights(&xs.get(0)?.get(0)?, &ids.get(0)?.get(0)?)?, all[..3]);
    assert!(weights(&xs.narrow(1, 0, 0)?, &ids.narrow(1, 0, 0)?)?.is_empty());

    let plain = Fixture::open("deepseek_v4")?;
    let other = plain.read()?;
    assert_close(
        &other.forward_routed(plain.xs(), &other.route_tokens(plain.xs(), &ids)?)?,
        &plain.outputs["ys"],
        EXACT,
    )?;

    let table = fixture.take("gate.tid2eid");
    fixture.put("gate.tid2eid", table.to_dtype(DType::I32)?);
    fixture.check(&fixture.read()?, EXACT)?;
    fixture.put("gate.tid2eid", (table + 1.0)?);
    fixture.assert_always_refused(&["gate.tid2eid", "below 8", "got 8"])
}

#[test]
fn a_normed_latent_space_cannot_be_sharded() -> Result<()> {
    let fixture = Fixture::open("kimi_k3")?;
    assert_refused(
        fixture.read_with(Checkpoint::options().shard(0, 2)),
        &["shards", "routed_expert_norm"],
    );
    let file = Gguf::open(fixture.folder.join("model.gguf"))?;
    assert_refused(
        MoeLayer::from_gguf_shard(&file, LAYER, 2, 3, CPU),
        &["shards", "ffn_routed_norm"],
    );
    Ok(())
}

#[test]
fn layers_may_differ_in_experts_k_and_width() -> Result<()> {
    let own = json!({"num_local_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 6});
    let block = json!({"block_type": "moe", "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 4});
    let other = json!({"block_type": "moe", "num_experts_per_tok": 1, "moe_intermediate_size": 9});
    for (name, keys) in [
        (
            "qwen3_moe",
            json!({"num_local_experts": [2, 6, 2, 8], "num_experts_per_tok": [1, 3, 1, 1], "moe_intermediate_size": [2, 6, 2, 9]}),
        ),
        (
            "qwen3_moe",
            json!({"num_local_experts": 8, "num_experts_per_tok": 1, "moe_intermediate_size": 9, "per_layer_config": {"1": own}}),
        ),
        (
            "nemotron_h",
            json!({
                "model_type": "nemotron_h_puzzle", "layers_block_type": "absent", "n_routed_experts": 8,
                "num_experts_per_tok": "absent", "moe_intermediate_size": "absent",
                "block_configs": [{"block_type": "mamba"}, block, {"block_type": "attention"}, other],
            }),
        ),
    ] {
        let fixture = with_keys(name, keys)?;
        for layer in fixture.every_way()? {
            fixture.check(&layer?, EXACT)?;
        }
        let config = fixture.config()?;
        assert_refused(config.expert_count(), &["layers differ", "MoeConfig::layer"]);
        let map = candle_nn::VarMap::new();
        let vb = candle_nn::VarBuilder::from_varmap(&map, DType::F32, CPU);
        let last = MoeLayer::load(&config.layer(LAYER).unwrap().layer(3).unwrap(), vb)?;
        assert_eq!(
            last.experts().weights(candle_moe_ops::Projection::Up).unwrap().dims(),
            (8, 9, 16)
        );
        assert_eq!(last.route(fixture.xs())?.ids().dims(), [2, 7, 1]);
    }
    for name in ["step3p5", "deepseek_v4_hashed"] {
        assert_refused(Fixture::open(name)?.config()?.expert_count(), &["layers differ"]);
    }
    Ok(())
}

/// transformers saves other keys than these models were published with.
#[test]
fn the_keys_of_published_configs_give_the_same_layer() -> Result<()> {
    let no_types = || json!({"mlp_layer_types": "absent"});
    let limits = |limit| json!([null, limit, 0, 0]);
    let cases: [(&str, Value, &[usize]); 9] = [
        (
            "deepseek_v32",
            json!({"first_k_dense_replace": 1, "moe_layer_freq": 1, "topk_method": "noaux_tc"}),
            &[1, 2, 3],
        ),
        (
            "deepseek_v4_hashed",
            json!({"num_hash_layers": 2, "topk_method": "noaux_tc", "n_group": null}),
            &[0, 1, 2, 3],
        ),
        ("axk2", json!({"first_k_dense_replace": 1, "moe_layer_freq": [1, 1, 0, 1]}), &[1, 3]),
        (
            "mimo_v2_flash",
            json!({"moe_layer_freq": [0, 1, 1, 0], "n_shared_experts": null, "routed_scaling_factor": null}),
            &[1, 2],
        ),
        (
            "minimax_m3_vl",
            json!({"model_type": "absent", "moe_layer_freq": [0, 1, 0, 1], "hidden_act": "swigluoai", "n_shared_experts": 1}),
            &[1, 3],
        ),
        (
            "step3p5",
            json!({
                "moe_layers_enum": "1, 2", "moe_num_experts": 8, "num_local_experts": "absent", "moe_top_k": 3,
                "num_experts_per_tok": "absent", "moe_every_n_layer": 1, "moe_layer_offset": 0, "use_moe": true,
            }),
            &[1, 2],
        ),
        (
            "bailing_hybrid",
            json!({
                "swiglu_limits": "absent", "expert_swiglu_limit_list": limits(0.75), "swiglu_limits_shared": "absent",
                "share_expert_swiglu_limit_list": limits(0.25), "moe_shared_expert_intermediate_size": 3,
            }),
            &[1, 2, 3],
        ),
        (
            "kimi_k3",
            json!({"first_k_dense_replace": 1, "use_grouped_topk": true, "topk_method": "noaux_tc"}),
            &[1, 2, 3],
        ),
        (
            "longcat_flash",
            json!({"model_type": "absent", "architectures": ["LongcatFlashNgramForCausalLM"], "zero_expert_type": "identity"}),
            &[0, 1, 2, 3],
        ),
    ];
    for (name, mut keys, layers) in cases {
        println!("{name}");
        keys.as_object_mut().unwrap().extend(no_types().as_object().unwrap().clone());
        let fixture = with_keys(name, keys)?;
        assert_eq!(sparse_layers(&fixture)?, layers);
        fixture.check(&fixture.read()?, EXACT)?;
    }
    for (name, key, wrong) in [
        ("phimoe", "num_experts_per_tok", json!(3)),
        ("longcat_flash", "zero_expert_type", json!("zero")),
        ("laguna", "moe_router_logit_softcapping", json!(30)),
        ("glm5_next", "hidden_act", json!("gelu")),
        ("step3p5", "swiglu_limits", json!([0, -1])),
        ("step3p5", "moe_layers_enum", json!("1-3")),
        ("deepseek_v4", "scoring_func", json!("softmax")),
        ("deepseek_v32", "mlp_layer_types", json!(["hash_moe"])),
        ("kimi_k3", "activation_situ_beta", json!(0)),
    ] {
        assert_refused(with_keys(name, json!({key: wrong}))?.config(), &[key]);
    }
    Ok(())
}

#[test]
fn a_text_model_is_found_however_it_is_nested() -> Result<()> {
    let mut fixture = Fixture::open("deepseek_v2")?;
    let text = fixture.config.clone();
    // Qwen3-Omni's talker has experts too.
    let talker =
        fixture.tensors.iter().map(|(name, tensor)| (format!("talker.{name}"), tensor.clone()));
    fixture.tensors.extend(talker.collect::<Vec<_>>());
    for (key, nested) in [
        ("language_config", text.clone()),
        ("llm_config", text.clone()),
        ("thinker_config", json!({"model_type": "thinker", "text_config": text})),
    ] {
        fixture.config = json!({"model_type": "wrapper", key: nested});
        fixture.check(&fixture.read()?, EXACT)?;
    }
    Ok(())
}

fn renamed(name: &str, architecture: &str) -> Result<File> {
    let mut file = File::of_fixture(name)?;
    let own = format!("{}.", file.metadata["general.architecture"].to_string()?);
    let rename =
        |(key, value): (String, Meta)| (key.replace(&own, &format!("{architecture}.")), value);
    file.metadata = file.metadata.into_iter().map(rename).collect();
    file.set("general.architecture", Meta::String(architecture.into()));
    Ok(file)
}

/// The converter cannot make these from transformers' models. llama.cpp builds each one's block as it
/// does the fixture's.
#[test]
fn architectures_that_differ_only_in_name() -> Result<()> {
    for (name, architectures) in [
        ("mixtral", &["minicpm", "mistral3", "dbrx", "arctic", "maple", "maion-coder"][..]),
        ("qwen3_moe", &["rnd1"]),
        ("olmoe", &["llada-moe"]),
        ("qwen3_5_moe", &["clover_moe"]),
        ("granitemoeshared", &["granite"]),
        ("bailing_moe", &["deepseek", "deepseek2-ocr", "mistral4", "mistral-large4", "xing4_0"]),
        ("exaone_moe", &["k2-horizon"]),
        ("deepseek_v4", &["deepseek41"]),
        ("kimi_k3", &["kimi-k31"]),
    ] {
        for architecture in architectures {
            println!("{architecture}");
            Fixture::open(name)?.check(&renamed(name, architecture)?.layer()?, EXACT)?;
        }
    }
    Ok(())
}

#[test]
fn an_unlisted_model_is_told_which_families_fit() -> Result<()> {
    let fitting = |message: String| -> Vec<String> {
        assert!(
            message.contains("\"novel\"") && message.contains("CheckpointOptions::read_as"),
            "{message}"
        );
        let list = message.split_once("read_as: ").map(|(_, list)| list.lines().next().unwrap());
        list.into_iter().flat_map(|list| list.split(", ")).map(str::to_owned).collect()
    };
    let has = |names: &[String], name: &str| names.iter().any(|each| each == name);
    let mut fixture = with_keys("qwen2_moe", json!({"model_type": "novel"}))?;
    let names = fitting(fixture.read().unwrap_err().to_string());
    assert!(
        has(&names, "qwen2_moe") && has(&names, "qwen3_next") && !has(&names, "lara_mini"),
        "{names:?}"
    );
    for name in &names {
        fixture.read_with(Checkpoint::options().read_as(name))?;
    }
    // Its keys alone do not show that the shared expert has a gate.
    let by_keys =
        fitting(MoeConfig::from_json(&fixture.config.to_string()).unwrap_err().to_string());
    assert!(has(&by_keys, "lara_mini") && !has(&by_keys, "qwen3_moe"), "{by_keys:?}");
    fixture.put("novelty", random(0, &[6])?);
    assert!(fitting(fixture.read().unwrap_err().to_string()).is_empty());

    let names = fitting(renamed("qwen2_moe", "novel")?.layer().unwrap_err().to_string());
    assert!(has(&names, "qwen2_moe") && !has(&names, "gpt_oss"), "{names:?}");
    Ok(())
}
