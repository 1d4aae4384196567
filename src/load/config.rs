//! What a Hugging Face `config.json` says about a model's MoE blocks.

use std::sync::Arc;

use candle_core::{Result, bail};

use super::checkpoint::Encoding;
use super::family::{
    Family, GPT_OSS_ALPHA, GPT_OSS_LIMIT, Grouping, Renormalize, SharedWidth, Variant,
};
use super::json::Keys;
use super::sparse::Layers;
use super::within;
use crate::format::Format;
use crate::spec::{Activation, GroupScore, Groups, Scoring};

/// The MoE settings of a model, for [`MoeLayer::load`](crate::MoeLayer::load).
///
/// ```
/// use candle_moe_ops::{Format, MoeConfig};
/// let config = MoeConfig::from_json(
///     r#"{"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768,
///         "num_experts": 128, "num_experts_per_tok": 8, "mlp_only_layers": [0]}"#,
/// )?
/// .quantize(Format::Q4K);
/// assert!(config.layer(0).is_none() && config.layer(1).is_some());
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct MoeConfig {
    /// `None` if every layer is dense.
    model: Option<Arc<Model>>,
    layer: Option<usize>,
    pub(super) format: Option<Format>,
}

#[derive(Debug)]
pub(super) struct Model {
    pub family: &'static Family,
    pub hidden: usize,
    pub width: usize,
    /// 0 if there is no shared expert.
    pub shared_width: usize,
    pub latent: Option<usize>,
    /// Whether the shared expert and the latent projections have biases.
    pub has_linear_bias: bool,
    pub scoring: Scoring,
    pub renormalize: bool,
    pub scale: f64,
    pub groups: Option<Groups>,
    pub has_selection_bias: bool,
    pub activation: Activation,
    pub norm_eps: f64,
    pub encoding: Encoding,
    count: PerLayer,
    top_k: PerLayer,
    layers: Layers,
}

/// One value for all layers, or one for each.
#[derive(Debug)]
struct PerLayer(Vec<usize>);

impl PerLayer {
    /// With no `layer`, the value that all layers share.
    fn at(&self, layer: Option<usize>) -> Option<usize> {
        match (&self.0[..], layer) {
            ([only], _) => Some(*only),
            (each, Some(layer)) => each.get(layer).copied(),
            (each, None) => each.first().copied().filter(|first| each.iter().all(|n| n == first)),
        }
    }
}

impl MoeConfig {
    /// Reads the text of a Hugging Face `config.json`.
    ///
    /// A byte-order mark, unknown keys, nulls, `Infinity`, `NaN` and keys under `text_config` are
    /// all accepted. Sizes must be present; an absent option takes its default in transformers.
    ///
    /// # Errors
    /// If the text is not JSON, a key is missing or has a wrong value, or the `model_type`, the
    /// activation or the `quantization_config` is not supported. The error names which.
    pub fn from_json(config: &str) -> Result<Self> {
        within("MoeConfig::from_json", Self::read(config, None))
    }

    /// Reads `config` as the family `read_as`, or else as its own `model_type`.
    pub(super) fn read(config: &str, read_as: Option<&str>) -> Result<Self> {
        let model = Model::read(&Keys::parse(config)?, read_as)?.map(Arc::new);
        Ok(Self { model, layer: None, format: None })
    }

    /// The settings of layer `index`, or `None` if that layer is dense.
    ///
    /// `index` is not held to `num_hidden_layers`: multi-token prediction layers follow the last.
    pub fn layer(&self, index: usize) -> Option<Self> {
        let model = self.model.as_ref()?;
        (model.layers.contains(index) && model.count.at(Some(index))? > 0)
            .then(|| Self { layer: Some(index), ..self.clone() })
    }

    /// Rounds routed and shared experts to `format` as they load, one at a time and on all cores.
    /// Routers, norms and latent projections keep their precision.
    #[must_use]
    pub fn quantize(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// The number of routed experts, E.
    ///
    /// # Errors
    /// If the model has no experts, or its layers differ and [`layer`](Self::layer) chose none.
    pub fn expert_count(&self) -> Result<usize> {
        Ok(within("MoeConfig::expert_count", self.block())?.1)
    }

    /// The model, with E and k of the chosen layer.
    pub(super) fn block(&self) -> Result<(&Model, usize, usize)> {
        let Some(model) = &self.model else {
            bail!("expected a model with experts, but every layer of this one is dense")
        };
        match (model.count.at(self.layer), model.top_k.at(self.layer), self.layer) {
            (Some(count), Some(top_k), _) => Ok((model, count, top_k)),
            (.., Some(layer)) => {
                bail!("{} has no entry for layer {layer}", model.family.top_k_keys[0])
            }
            _ => bail!("this model's layers differ: choose one with MoeConfig::layer"),
        }
    }
}

impl Model {
    fn read(keys: &Keys, read_as: Option<&str>) -> Result<Option<Self>> {
        let model_type = read_as.map_or_else(|| keys.required(&["model_type"], Keys::text), Ok)?;
        let family = Family::of_model_type(model_type.strip_suffix("_text").unwrap_or(model_type))?;
        let layers = Layers::read(keys, family.dense_layers)?;
        if matches!(&layers, Layers::Listed(layers) if layers.is_empty()) {
            return Ok(None);
        }
        let count = keys.required(family.count_keys, Keys::sizes)?;
        if count.iter().all(|&count| count == 0) {
            return Ok(None);
        }
        let width = keys.required(&[family.width_key], Keys::positive)?;
        let top_k = keys.required(family.top_k_keys, Keys::sizes)?;
        let (renormalize, scale) = read_weighting(keys, family, &top_k)?;
        Ok(Some(Self {
            family,
            hidden: keys.required(&["hidden_size"], Keys::positive)?,
            width,
            shared_width: match family.shared.map(|shared| shared.width) {
                None => 0,
                Some(SharedWidth::Routed) => width,
                Some(SharedWidth::Key(key)) => keys.required(&[key], Keys::size)?,
                Some(SharedWidth::KeyOr(key, default)) => keys.size(key)?.unwrap_or(default),
                Some(SharedWidth::Multiple(key, default)) => {
                    width.saturating_mul(keys.size(key)?.unwrap_or(default))
                }
            },
            latent: match family.variant {
                Variant::Nemotron => keys.positive("moe_latent_size")?,
                _ => None,
            },
            has_linear_bias: match family.linear_bias_key {
                Some(key) => keys.flag(key)?.unwrap_or(false),
                None => false,
            },
            scoring: read_scoring(keys, family)?,
            renormalize,
            scale,
            groups: read_groups(keys, family.grouping)?,
            has_selection_bias: match family.selection_bias_key {
                Some(key) => keys.flag(key)?.unwrap_or(true),
                None => !family.selection_bias.is_empty(),
            },
            activation: read_activation(keys, family)?,
            norm_eps: match family.variant {
                Variant::Gemma4 => keys.number("rms_norm_eps")?.unwrap_or(1e-6),
                _ => 0.0,
            },
            encoding: match keys.object("quantization_config")? {
                Some(keys) => within("quantization_config", read_encoding(&keys, family))?,
                None => Encoding::Floats,
            },
            count: PerLayer(count),
            top_k: PerLayer(top_k),
            layers,
        }))
    }
}

fn read_scoring(keys: &Keys, family: &Family) -> Result<Scoring> {
    let Some(key) = family.scoring_key else { return Ok(family.scoring) };
    Ok(match keys.text(key)? {
        None => family.scoring,
        Some("softmax") => Scoring::Softmax,
        Some("sigmoid") => Scoring::Sigmoid,
        Some(name) => bail!("expected {key} softmax or sigmoid, got {name:?}"),
    })
}

/// Whether the picked scores are divided by their sum, and the factor that follows.
fn read_weighting(keys: &Keys, family: &Family, top_k: &[usize]) -> Result<(bool, f64)> {
    let scale = match family.scale {
        Some(default) => keys.number("routed_scaling_factor")?.unwrap_or(default),
        None => 1.0,
    };
    let asked = |default| Result::Ok(keys.flag("norm_topk_prob")?.unwrap_or(default));
    Ok(match family.renormalize {
        Renormalize::Always => (true, scale),
        Renormalize::ByKey(default) => (asked(default)?, scale),
        Renormalize::InPlaceOfScale if asked(false)? && top_k.iter().any(|&k| k > 1) => {
            if top_k.contains(&1) {
                bail!("norm_topk_prob is not supported where only some layers pick one expert")
            }
            (true, 1.0)
        }
        Renormalize::InPlaceOfScale | Renormalize::Never => (false, scale),
    })
}

fn read_groups(keys: &Keys, grouping: Grouping) -> Result<Option<Groups>> {
    Ok(match grouping {
        Grouping::None => None,
        Grouping::ByMethod => match keys.text("topk_method")? {
            None | Some("greedy") => None,
            Some("group_limited_greedy") => Some(Groups {
                count: keys.required(&["n_group"], Keys::positive)?,
                keep: keys.required(&["topk_group"], Keys::positive)?,
                score: GroupScore::Max,
            }),
            Some(method) => {
                bail!("expected topk_method greedy or group_limited_greedy, got {method:?}")
            }
        },
        Grouping::TopTwoSum(count, keep) => Some(Groups {
            count: keys.positive("n_group")?.unwrap_or(count),
            keep: keys.positive("topk_group")?.unwrap_or(keep),
            score: GroupScore::TopTwoSum,
        }),
    })
}

fn read_activation(keys: &Keys, family: &Family) -> Result<Activation> {
    if family.variant == Variant::GptOss {
        let activation = Activation::SwigluOai {
            alpha: keys.number("swiglu_alpha")?.unwrap_or(GPT_OSS_ALPHA),
            limit: keys.number("swiglu_limit")?.unwrap_or(GPT_OSS_LIMIT),
        };
        activation.check("swiglu_alpha and swiglu_limit")?;
        return Ok(activation);
    }
    let (key, default) = family.activation;
    Ok(match keys.text(key)? {
        None => default,
        Some("silu" | "swish") => Activation::Silu,
        Some("gelu_pytorch_tanh" | "gelu_new") => Activation::GeluTanh,
        Some("relu2") => Activation::Relu2,
        Some(name) => bail!("expected {key} silu, gelu_pytorch_tanh or relu2, got {name:?}"),
    })
}

fn read_encoding(keys: &Keys, family: &Family) -> Result<Encoding> {
    match keys.required(&["quant_method"], Keys::text)? {
        "mxfp4" if family.variant == Variant::GptOss => Ok(Encoding::Mxfp4),
        "fp8" => {
            // MiniMax gives the type its name in PyTorch.
            let names = ["e4m3", "float8_e4m3fn"];
            if let Some(name) = keys.text("fmt")?.filter(|name| !names.contains(name)) {
                bail!("expected fmt {}, got {name:?}", names.join(" or "))
            }
            match keys.sizes("weight_block_size")?.as_deref().unwrap_or(&[128, 128]) {
                &[rows @ (1..), columns @ (1..)] => Ok(Encoding::Fp8 { rows, columns }),
                sizes => bail!("expected weight_block_size of two positive sizes, got {sizes:?}"),
            }
        }
        method => {
            bail!("quant_method {method:?} is not supported: expected fp8, or mxfp4 for gpt_oss")
        }
    }
}
