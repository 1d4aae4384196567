//! What a Hugging Face `config.json` says about a model's MoE blocks.

use std::sync::Arc;

use candle_core::{Result, bail};

use super::family::{
    Family, GPT_OSS_ALPHA, GPT_OSS_LIMIT, Grouping, Renormalize, SharedWidth, Stacking, Variant,
};
use super::json::Keys;
use super::packing::Encoding;
use super::sparse::Layers;
use super::{unread, within};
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
    encoding: Arc<Encoding>,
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
    pub count: PerLayer,
    pub top_k: PerLayer,
    /// How many layers the keys about dense layers are compared over.
    pub depth: usize,
    layers: Layers,
}

/// One value for all layers, or one for each.
#[derive(Debug)]
pub(super) struct PerLayer(pub Vec<usize>);

/// More layers than any model has.
const MAX_DEPTH: usize = 1024;

impl PartialEq for PerLayer {
    fn eq(&self, other: &Self) -> bool {
        (0..self.0.len().max(other.0.len())).all(|n| self.at(Some(n)) == other.at(Some(n)))
    }
}

impl PerLayer {
    fn read(keys: &Keys, aliases: &[&str]) -> Result<Self> {
        keys.required(aliases, |keys, key| match keys.sizes(key)? {
            Some(each) if each.is_empty() => {
                bail!("expected {key} to have an entry for each layer")
            }
            each => Ok(each.map(Self)),
        })
    }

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
    /// A byte-order mark, `Infinity`, `NaN`, keys under `text_config` and keys that do not bear on
    /// the block are all accepted. Sizes must be present; an absent option takes its default in
    /// transformers. A null flag is false, and a null count of shared experts is 0.
    ///
    /// # Errors
    /// If the text is not JSON; a key is missing, has a wrong value or an ambiguous null, or
    /// disagrees with its alias; a key asks for routing or experts that the family does not have; or
    /// the `model_type`, the activation or the `quantization_config` is not supported. The error
    /// names which.
    pub fn from_json(config: &str) -> Result<Self> {
        within("MoeConfig::from_json", Self::read(config, None))
    }

    /// Reads `config` as the family `read_as`, or else as its own `model_type`.
    pub(super) fn read(config: &str, read_as: Option<&str>) -> Result<Self> {
        let keys = Keys::parse(config)?;
        let model = Model::read(&keys, read_as)?.map(Arc::new);
        Ok(Self { model, layer: None, encoding: Arc::new(Encoding::read(&keys)?), format: None })
    }

    /// The settings of layer `index`, or `None` if that layer is dense.
    ///
    /// `index` is not held to `num_hidden_layers`: multi-token prediction layers follow the last.
    pub fn layer(&self, index: usize) -> Option<Self> {
        self.model.as_ref()?.has_experts(index).then(|| Self { layer: Some(index), ..self.clone() })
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

    pub(super) fn stacking(&self) -> Stacking {
        self.model.as_ref().map_or(Stacking::Rows, |model| model.family.stacking)
    }

    pub(super) fn encoding(&self) -> &Encoding {
        &self.encoding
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
    pub fn has_experts(&self, layer: usize) -> bool {
        self.layers.contains(layer) && self.count.at(Some(layer)).is_some_and(|count| count > 0)
    }

    fn read(keys: &Keys, read_as: Option<&str>) -> Result<Option<Self>> {
        Family::refuse_known("model_type", keys.text("model_type")?.unwrap_or_default())?;
        let model_type = read_as.map_or_else(|| keys.required(&["model_type"], Keys::text), Ok)?;
        let family = Family::of_model_type(model_type.strip_suffix("_text").unwrap_or(model_type))?;
        let layers = Layers::read(keys, family.dense_layers)?;
        if matches!(&layers, Layers::Listed(layers) if layers.is_empty()) {
            return Ok(None);
        }
        let count = PerLayer::read(keys, family.count_keys)?;
        if count.0.iter().all(|&count| count == 0) {
            return Ok(None);
        }
        let width = keys.required(&[family.width_key], Keys::positive)?;
        let top_k = PerLayer::read(keys, family.top_k_keys)?;
        let (renormalize, scale) = read_weighting(keys, family, &top_k.0)?;
        let model = Self {
            family,
            hidden: keys.required(&["hidden_size"], Keys::positive)?,
            width,
            shared_width: read_shared_width(keys, family, width)?,
            latent: match family.variant {
                Variant::Nemotron => keys.positive("moe_latent_size")?,
                _ => None,
            },
            has_linear_bias: match family.linear_bias_key {
                Some(key) => keys.flag(key, false)?,
                None => false,
            },
            scoring: read_scoring(keys, family)?,
            renormalize,
            scale,
            groups: read_groups(keys, family.grouping)?,
            has_selection_bias: match family.selection_bias_key {
                Some(key) => keys.flag(key, true)?,
                None => !family.selection_bias.is_empty(),
            },
            activation: read_activation(keys, family)?,
            norm_eps: match family.variant {
                Variant::Gemma4 => keys.optional("rms_norm_eps", Keys::number, 1e-6, 0.0)?,
                _ => 0.0,
            },
            count,
            top_k,
            depth: keys.positive("num_hidden_layers")?.unwrap_or(MAX_DEPTH).min(MAX_DEPTH),
            layers,
        };
        unread::check(keys, &model, model_type)?;
        Ok(Some(model))
    }
}

fn read_shared_width(keys: &Keys, family: &Family, routed: usize) -> Result<usize> {
    // A null means that there is no shared expert, as in DeepSeek's own code.
    let size = |key, default| {
        Result::Ok(keys.size(key)?.unwrap_or(if keys.is_null(key) { 0 } else { default }))
    };
    match family.shared.map(|shared| shared.width) {
        None => Ok(0),
        Some(SharedWidth::Routed) => Ok(routed),
        Some(SharedWidth::Key(key)) => match keys.required(&[key], Keys::size)? {
            // Nemotron's code takes a width of 0 for that of its dense layers.
            0 if family.variant == Variant::Nemotron && size("n_shared_experts", 1)? > 0 => {
                bail!("expected {key} above 0, or n_shared_experts of 0 too")
            }
            width => Ok(width),
        },
        Some(SharedWidth::KeyOr(key, default)) => size(key, default),
        Some(SharedWidth::Multiple(key, default)) => Ok(routed.saturating_mul(size(key, default)?)),
    }
}

pub(super) fn scoring_named(name: &str) -> Option<Scoring> {
    match name {
        "softmax" => Some(Scoring::Softmax),
        "sigmoid" => Some(Scoring::Sigmoid),
        _ => None,
    }
}

fn read_scoring(keys: &Keys, family: &Family) -> Result<Scoring> {
    let Some(key) = family.scoring_key else { return Ok(family.scoring) };
    let Some(name) = keys.text(key)? else { return Ok(family.scoring) };
    match scoring_named(name) {
        Some(scoring) => Ok(scoring),
        None => bail!("expected {key} softmax or sigmoid, got {name:?}"),
    }
}

/// Whether the picked scores are divided by their sum, and the factor that follows.
fn read_weighting(keys: &Keys, family: &Family, top_k: &[usize]) -> Result<(bool, f64)> {
    let scale = match family.scale {
        Some(default) => keys.optional("routed_scaling_factor", Keys::number, default, 1.0)?,
        None => 1.0,
    };
    let asked = |default| keys.flag("norm_topk_prob", default);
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
            None | Some("greedy") => {
                // The method turns off any groups that these two describe.
                keys.size("n_group").and(keys.size("topk_group"))?;
                None
            }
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
            count: keys.optional("n_group", Keys::positive, count, 1)?,
            keep: keys.optional("topk_group", Keys::positive, keep, 1)?,
            score: GroupScore::TopTwoSum,
        }),
    })
}

pub(super) fn activation_named(name: &str) -> Option<Activation> {
    match name {
        "silu" | "swish" => Some(Activation::Silu),
        "gelu_pytorch_tanh" | "gelu_new" => Some(Activation::GeluTanh),
        "relu2" => Some(Activation::Relu2),
        _ => None,
    }
}

fn read_activation(keys: &Keys, family: &Family) -> Result<Activation> {
    if family.variant == Variant::GptOss {
        let activation = Activation::SwigluOai {
            alpha: keys.optional("swiglu_alpha", Keys::number, GPT_OSS_ALPHA, 1.0)?,
            limit: keys.optional("swiglu_limit", Keys::number, GPT_OSS_LIMIT, f64::INFINITY)?,
        };
        activation.check("swiglu_alpha and swiglu_limit")?;
        return Ok(activation);
    }
    let (Some(key), default) = family.activation else { return Ok(family.activation.1) };
    let Some(name) = keys.text(key)? else { return Ok(default) };
    match activation_named(name) {
        Some(activation) => Ok(activation),
        None => bail!("expected {key} silu, gelu_pytorch_tanh or relu2, got {name:?}"),
    }
}
