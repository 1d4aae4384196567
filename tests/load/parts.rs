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
        let fixture = Fixture::open(name)?;
        let config = fixture.config()?;
        assert_refused(MoeLayer::load(&config, fixture.vb(DType::F32)), &["layers differ"]);
        assert_eq!(config.expert_count()?, 8);
    }
    for keys in [
        json!({"num_local_experts": [0, 6, 6, 6]}),
        json!({"num_local_experts": 6, "per_layer_config": {"1": {"num_experts_per_tok": 1}}}),
    ] {
        assert_eq!(with_keys("qwen3_moe", keys)?.config()?.expert_count()?, 6);
    }
    Ok(())
}

/// transformers saves other keys than these models were published with.
#[test]
fn the_keys_of_published_configs_give_the_same_layer() -> Result<()> {
    let no_types = || json!({"mlp_layer_types": "absent"});
    let limits = |limit| json!([null, limit, 0, 0]);
    let cases: [(&str, Value, &[usize]); 12] = [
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
        ("deepseek_v4", json!({"model_type": "deepseek_v41", "gate_temp": 1.0}), &[0, 1, 2, 3]),
        ("mimo_v2_flash", json!({"model_type": "mimo_v2"}), &[1, 2, 3]),
        ("unlimited_ocr", json!({"model_type": "unlimited-ocr"}), &[1, 2, 3]),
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
        ("deepseek_v4", "gate_temp", json!(2.0)),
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
    // DeepSeek-OCR's text model has no type of its own.
    let mut untyped = text;
    untyped.as_object_mut().unwrap().remove("model_type");
    fixture.config = json!({"model_type": "deepseek_vl_v2", "language_config": untyped});
    fixture.check(&fixture.read()?, EXACT)
}

#[test]
fn the_bias_for_image_tokens_is_passed_over() -> Result<()> {
    let bias = random(0, &[8])?;
    for (name, model_type, architecture) in [
        ("deepseek_v4", "deepseek_v4", "deepseek4"),
        ("deepseek_v4_hashed", "deepseek_v4", "deepseek4"),
        ("deepseek_v4", "deepseek_v41", "deepseek41"),
    ] {
        let mut fixture = with_keys(name, json!({"model_type": model_type}))?;
        fixture.put("gate.bias_vl", bias.clone());
        for layer in fixture.every_way()? {
            fixture.check(&layer?, EXACT)?;
        }
        let mut file = renamed("deepseek_v4", architecture)?;
        file.put("blk.1.exp_probs_b_vl.bias", &bias)?;
        Fixture::open("deepseek_v4")?.check(&file.layer()?, EXACT)?;
    }
    let mut other = Fixture::open("deepseek_v3")?;
    other.put("gate.bias_vl", bias);
    other.assert_always_refused(&["gate.bias_vl", "no use"])
}

/// mlx-lm gives these modules other names, and calls each block `mlp`.
#[test]
fn the_names_of_mlx_give_the_same_layer() -> Result<()> {
    let ling = [("mlp.gate.weight", "mlp.gate.gate_proj.weight")];
    let kimi = [("block_sparse_moe.", "mlp."), ("gate.e_score", "e_score")];
    let laguna = [("mlp.gate.weight", "mlp.gate.proj.weight"), ("experts.e_score", "gate.e_score")];
    let step = [
        (".moe.gate.weight", ".mlp.gate.gate.weight"),
        (".moe.router_bias", ".mlp.gate.router_bias"),
        (".moe.", ".mlp.switch_mlp."),
        (".share_expert.", ".mlp.share_expert."),
    ];
    for (name, changes) in [
        ("bailing_moe", &ling[..]),
        ("bailing_moe_v2", &ling),
        ("kimi_linear", &kimi),
        ("kimi_k3", &kimi),
        ("laguna", &laguna),
        ("step3p5", &step),
    ] {
        println!("{name}");
        let mut fixture = Fixture::open(name)?;
        for (old, new) in changes {
            assert!(fixture.tensors.keys().any(|name| name.contains(old)), "{old}");
            let rename = |(name, tensor): (String, Tensor)| (name.replace(old, new), tensor);
            fixture.tensors = fixture.tensors.into_iter().map(rename).collect();
        }
        fixture.prefix = format!("{}.mlp", fixture.prefix.rsplit_once('.').unwrap().0);
        for layer in fixture.every_way()? {
            fixture.check(&layer?, EXACT)?;
        }
    }

    let mut fixture = with_keys("deepseek_v4", json!({"model_type": "deepseek_v41"}))?;
    for (old, new) in [("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")] {
        let each: Vec<_> =
            (0..8).map(|n| fixture.take(&format!("experts.{n}.{old}.weight"))).collect();
        fixture.put(&format!("experts.switch_mlp.{new}.weight"), Tensor::stack(&each, 0)?);
    }
    fixture.check(&fixture.read()?, EXACT)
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
fn maple_clamps_before_the_activation() -> Result<()> {
    const LIMIT: f32 = 0.25;
    let mut file = renamed("mixtral", "maple")?;
    let fixture = Fixture::open("mixtral")?;
    file.set("maple.swiglu_clamp_exp", Meta::Array(vec![Meta::F32(LIMIT); 4]));
    let (layer, xs) = (file.layer()?, fixture.xs().flatten_to(1)?);

    let routing = fixture.read()?.route(&xs)?;
    let (ids, (tokens, k)) = (routing.ids().flatten_all()?, routing.ids().dims2()?);
    let mut product = |name: &str, columns: &Tensor| -> Result<Tensor> {
        let stack = file.take(&format!("blk.1.ffn_{name}_exps.weight"))?;
        Ok(stack.index_select(&ids, 0)?.matmul(columns)?)
    };
    let columns = xs.repeat((1, k))?.reshape((tokens * k, (), 1))?;
    let gate = product("gate", &columns)?.minimum(LIMIT)?.silu()?;
    let up = product("up", &columns)?.clamp(-LIMIT, LIMIT)?;
    let each = product("down", &(gate * up)?)?.reshape((tokens, k, ()))?;
    let expected = each.broadcast_mul(&routing.weights().unsqueeze(2)?)?.sum(1)?;
    assert!(nmse(&expected, &fixture.outputs["ys"].flatten_to(1)?)? > 0.01);
    assert_close(&layer.forward(&xs)?, &expected, EXACT)
}

#[test]
fn maion_coder_routes_outside_its_latent_space() -> Result<()> {
    let (fixture, mut file) = (Fixture::open("mixtral")?, renamed("mixtral", "maion-coder")?);
    let (plain, xs) = (fixture.read()?, fixture.xs());
    let hidden = xs.dim(2)?;
    let (down, up) = (random(0, &[hidden, hidden])?, random(1, &[hidden, hidden])?);
    file.set("maion-coder.moe_latent_size", Meta::U32(hidden as u32));
    file.put("blk.1.ffn_latent_down.weight", &down)?;
    file.put("blk.1.ffn_latent_up.weight", &up)?;
    let inner = plain.forward_routed(&xs.broadcast_matmul(&down.t()?)?, &plain.route(xs)?)?;
    assert_close(&file.layer()?.forward(xs)?, &inner.broadcast_matmul(&up.t()?)?, EXACT)
}

#[test]
fn arctic_leaves_its_parallel_mlp_to_the_model() -> Result<()> {
    let layer = |architecture| -> Result<_> {
        let mut file = renamed("mixtral", architecture)?;
        for stem in ["ffn_gate", "ffn_up", "ffn_down", "ffn_norm_exps"] {
            file.put(&format!("blk.1.{stem}.weight"), &random(0, &[4, 4])?)?;
        }
        Ok(file.layer())
    };
    assert_refused(layer("dbrx")?, &["blk.1.ffn_", "no use"]);
    Fixture::open("mixtral")?.check(&layer("arctic")??, EXACT)
}

#[test]
fn renamed_architectures_read_their_scale_and_norm() -> Result<()> {
    let fixture = Fixture::open("bailing_moe")?;
    let raw = fixture.read()?.route(fixture.xs())?.weights().clone();
    let normed = raw.broadcast_div(&raw.sum_keepdim(2)?)?;
    for architecture in ["deepseek", "deepseek2-ocr", "mistral4", "mistral-large4", "xing4_0"] {
        println!("{architecture}");
        let mut file = renamed("bailing_moe", architecture)?;
        file.set(&format!("{architecture}.expert_weights_scale"), Meta::F32(1.75));
        assert_close(file.layer()?.route(fixture.xs())?.weights(), &(&raw * 1.75)?, EXACT)?;
        file.set(&format!("{architecture}.expert_weights_norm"), Meta::Bool(true));
        if architecture == "deepseek" {
            assert_refused(file.layer(), &["expert_weights_norm"]);
        } else {
            assert_close(file.layer()?.route(fixture.xs())?.weights(), &(&normed * 1.75)?, EXACT)?;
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
