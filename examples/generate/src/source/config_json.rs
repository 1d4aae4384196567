//! The keys of `config.json` that shape a model outside its MoE blocks, as transformers reads them.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::{Config, Family, Rope, Yarn};

#[derive(Deserialize)]
struct Keys {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: Option<usize>,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: f64,
    rope_theta: Option<f64>,
    use_sliding_window: Option<bool>,
    sliding_window: Option<usize>,
    layer_types: Option<Vec<String>>,
    tie_word_embeddings: Option<bool>,
    embedding_multiplier: Option<f64>,
    attention_multiplier: Option<f64>,
    residual_multiplier: Option<f64>,
    logits_scaling: Option<f64>,
}

#[derive(Deserialize)]
struct RopeKeys {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
}

fn rope(json: &Value, keys: &Keys, family: Family) -> Result<Rope> {
    let (unstated, base) = match family {
        Family::GptOss => {
            let yarn = json!({
                "rope_type": "yarn",
                "factor": 32,
                "truncate": false,
                "original_max_position_embeddings": 4096,
            });
            (yarn, 150_000.)
        }
        _ => (json!({}), 10_000.),
    };
    let stated = [&json["rope_scaling"], &json["rope_parameters"]];
    let rope =
        RopeKeys::deserialize(stated.into_iter().find(|v| !v.is_null()).unwrap_or(&unstated))?;
    let base = rope
        .rope_theta
        .or(json["rope_parameters"]["rope_theta"].as_f64())
        .or(keys.rope_theta)
        .unwrap_or(base);
    let kind = rope.rope_type.as_deref().or(rope.r#type.as_deref()).unwrap_or("default");
    let factor = || rope.factor.with_context(|| format!("{kind} rope scaling has no factor"));
    let (factor, yarn) = match kind {
        "default" => (1., None),
        "linear" => (factor()?, None),
        "yarn" => {
            let factor = factor()?;
            let gain = |mscale: Option<f64>| {
                mscale.filter(|&m| m != 0.).map(|m| 1. + 0.1 * m * factor.max(1.).ln())
            };
            let ratio = gain(rope.mscale).zip(gain(rope.mscale_all_dim)).map(|(a, b)| a / b);
            let context = keys.max_position_embeddings as f64;
            let yarn = Yarn {
                original_context: rope.original_max_position_embeddings.unwrap_or(context),
                beta_fast: rope.beta_fast.unwrap_or(32.),
                beta_slow: rope.beta_slow.unwrap_or(1.),
                truncate: rope.truncate.unwrap_or(true),
                attention_factor: rope.attention_factor.or(ratio),
            };
            (factor, Some(yarn))
        }
        other => bail!("{other} rope scaling is not supported, only linear and yarn"),
    };
    Ok(Rope { base, factor, yarn, interleaved: false })
}

fn windows(json: &Value, keys: &Keys, family: Family) -> Result<Vec<Option<usize>>> {
    // A null means no window.
    let window =
        |unstated| json.get("sliding_window").map_or(Some(unstated), |_| keys.sliding_window);
    match (family, &keys.layer_types) {
        (Family::Qwen3, _) if keys.use_sliding_window == Some(true) => Ok(vec![window(4096)]),
        (Family::GptOss, None) => Ok(vec![window(128), None]),
        (Family::GptOss, Some(types)) => {
            let (listed, layers) = (types.len(), keys.num_hidden_layers);
            ensure!(listed >= layers, "layer_types lists {listed} of the {layers} layers");
            let window = |kind: &String| match kind.as_str() {
                "sliding_attention" => Ok(window(128)),
                "full_attention" => Ok(None),
                other => bail!("the layer type {other} is not supported"),
            };
            types.iter().map(window).collect()
        }
        _ => Ok(Vec::new()),
    }
}

pub fn config(json: &Value) -> Result<Config> {
    let family = match json["model_type"].as_str().context("missing field `model_type`")? {
        "granitemoe" | "granitemoeshared" => Family::Granite,
        "qwen3_moe" => Family::Qwen3,
        "gpt_oss" => Family::GptOss,
        other => {
            bail!("model_type is {other}; this example runs granitemoe, qwen3_moe and gpt_oss")
        }
    };
    let keys = Keys::deserialize(json)?;
    let heads = keys.num_attention_heads;
    let head_dim = keys.head_dim.unwrap_or(match family {
        Family::GptOss => 64,
        _ => keys.hidden_size / heads.max(1),
    });
    Ok(Config {
        family,
        layers: keys.num_hidden_layers,
        hidden: keys.hidden_size,
        heads,
        kv_heads: keys.num_key_value_heads.unwrap_or(heads),
        head_dim,
        context: keys.max_position_embeddings,
        dense_width: keys.intermediate_size.unwrap_or(0),
        windows: windows(json, &keys, family)?,
        rope: rope(json, &keys, family)?,
        norm_epsilon: keys.rms_norm_eps,
        tied_head: keys.tie_word_embeddings.unwrap_or(false),
        embedding_scale: keys.embedding_multiplier.unwrap_or(1.),
        attention_scale: match family {
            Family::Granite => keys.attention_multiplier.unwrap_or(1.),
            _ => (head_dim as f64).powf(-0.5),
        },
        residual_scale: keys.residual_multiplier.unwrap_or(1.),
        logit_divisor: keys.logits_scaling.unwrap_or(1.),
    })
}
