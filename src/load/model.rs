//! A family's row, filled in from the keys of a `config.json`.

use std::collections::BTreeMap;

use candle_core::{Result, bail};
use serde_json::Value;

use super::family::{
    ActivationRule, Clamp, DenseLayers, Family, GPT_OSS_ALPHA, GPT_OSS_LIMIT, Grouping, Picking,
    Renormalize, SPARSEMIXER_JITTER, SharedWeight, SharedWidth,
};
use super::json::Keys;
use super::sparse::{Layers, read_kinds};
use super::{unread, within};
use crate::ops::router::Router;
use crate::spec::{Activation, GroupScore, Groups, Scoring};

#[derive(Debug)]
pub(super) struct Model {
    pub family: &'static Family,
    pub hidden: usize,
    pub count: PerLayer,
    pub top_k: PerLayer,
    pub width: PerLayer,
    /// 0 if there is no shared expert.
    pub shared_width: PerLayer,
    pub averages_shared: bool,
    pub identity_experts: usize,
    pub latent: Option<usize>,
    pub has_latent_norm: bool,
    /// Whether the shared expert and the latent projections have biases.
    pub has_linear_bias: bool,
    pub scoring: Scoring,
    pub renormalize: bool,
    pub scale: f64,
    pub groups: Option<Groups>,
    pub has_selection_bias: bool,
    /// Before any of the family's [`Clamp`].
    pub activation: Activation,
    pub norm_eps: f64,
    /// How many layers the keys about dense layers are compared over.
    pub depth: usize,
    jitter: f64,
    /// For each layer, the limit of the routed and of the shared experts, where 0 is none.
    limits: [Vec<f64>; 2],
    /// Whether each layer routes by token id, and how many ids there are.
    by_token: (Vec<bool>, usize),
    layers: Layers,
    /// The model as some layers have it, by `per_layer_config`. `None` has no experts.
    exceptions: BTreeMap<usize, Option<Model>>,
}

/// What may differ from layer to layer.
pub(super) struct LayerSettings {
    pub count: usize,
    pub width: usize,
    pub shared_width: usize,
    /// Without its selection bias.
    pub router: Router,
    /// The shape of the table that gives each token id its experts.
    pub token_table: Option<[usize; 2]>,
    /// Of the routed and of the shared experts.
    pub activations: [Activation; 2],
}

/// One value for all layers, or one for each.
#[derive(Clone, Debug)]
pub(super) struct PerLayer(pub Vec<usize>);

/// More layers than any model has.
const MAX_DEPTH: usize = 1024;
const LAYERS_DIFFER: &str = "this model's layers differ: choose one with MoeConfig::layer";

impl PartialEq for PerLayer {
    fn eq(&self, other: &Self) -> bool {
        (0..self.0.len().max(other.0.len())).all(|n| self.at(Some(n)) == other.at(Some(n)))
    }
}

impl PerLayer {
    fn optional(keys: &Keys, key: &str) -> Result<Option<Self>> {
        match keys.sizes(key)? {
            Some(each) if each.is_empty() => {
                bail!("expected {key} to have an entry for each layer")
            }
            each => Ok(each.map(Self)),
        }
    }

    fn read(keys: &Keys, aliases: &[&str]) -> Result<Self> {
        keys.required(aliases, Self::optional)
    }

    /// With no `layer`, the value that all layers share.
    pub fn at(&self, layer: Option<usize>) -> Option<usize> {
        match (&self.0[..], layer) {
            ([only], _) => Some(*only),
            (each, Some(layer)) => each.get(layer).copied(),
            (each, None) => each.first().copied().filter(|first| each.iter().all(|n| n == first)),
        }
    }

    pub fn is_zero(&self) -> bool {
        self.0.iter().all(|&value| value == 0)
    }
}

/// The config's own name for its model.
pub(super) fn model_type(keys: &Keys) -> Result<Option<&str>> {
    let class = || keys.value("architectures")?.get(0)?.as_str();
    Ok(keys.text("model_type")?.or_else(|| Family::model_type_of_class(class()?)))
}

impl Model {
    /// `None` if every layer is dense. Errors call the family `name`.
    pub fn read(keys: &Keys, family: &'static Family, name: &str) -> Result<Option<Self>> {
        let unfolded = unfold_block_configs(keys, family)?;
        let (overrides, keys) =
            (keys.entries("per_layer_config")?, unfolded.as_ref().unwrap_or(keys));
        let Some(mut model) = Self::read_own(keys, family, name)? else { return Ok(None) };
        // transformers lets any layer override any key, or skip a part of itself.
        for (layer, changes) in overrides {
            let (Ok(index), Some(changes)) = (layer.parse(), changes.as_object()) else {
                bail!(
                    "expected per_layer_config to have an object for each of some layers, got {layer}"
                )
            };
            if changes.contains_key("skip") {
                bail!("per_layer_config sets skip for layer {layer}, which is not supported")
            }
            if changes.keys().any(|key| keys.was_read(key) || unread::bears_on_blocks(key)) {
                let own = Self::read_own(&keys.with(changes.clone()), family, name);
                model
                    .exceptions
                    .insert(index, within(format_args!("per_layer_config of layer {layer}"), own)?);
            }
        }
        Ok(Some(model))
    }

    fn read_own(keys: &Keys, family: &'static Family, name: &str) -> Result<Option<Self>> {
        let layers = Layers::read(keys, family.dense_layers)?;
        if matches!(&layers, Layers::Listed(layers) if layers.is_empty()) {
            return Ok(None);
        }
        let count = PerLayer::read(keys, family.count_keys)?;
        // Jamba has a plain MLP in place of a lone expert.
        if count.is_zero() || (matches!(family.dense_layers, DenseLayers::Period) && count.0 == [1])
        {
            return Ok(None);
        }
        let width = PerLayer::read(keys, &[family.width_key])?;
        if width.is_zero() {
            bail!("expected {} above 0", family.width_key)
        }
        let top_k = PerLayer::read(keys, family.top_k_keys)?;
        let scoring = read_scoring(keys, family)?;
        let (renormalize, scale) = read_weighting(keys, family, scoring, &top_k.0)?;
        let flag = |key: Option<&str>| key.map_or(Ok(false), |key| keys.flag(key, false));
        let latent = family.latent.map_or(Ok(None), |latent| keys.positive(latent.width_key))?;
        let norm_key = family.latent.and_then(|latent| latent.norm).map(|norm| norm.0);
        let has_latent_norm = flag(norm_key)? && latent.is_some();
        let depth = keys.positive(family.depth_key)?.unwrap_or(MAX_DEPTH).min(MAX_DEPTH);
        let activation = read_activation(keys, family)?;
        let model = Self {
            family,
            hidden: keys.required(&["hidden_size"], Keys::positive)?,
            shared_width: read_shared_width(keys, family, &width)?,
            averages_shared: read_averaging(keys, family)?,
            identity_experts: family
                .identity_experts
                .map_or(Ok(0), |(key, count)| size_or(keys, key, count))?,
            latent,
            has_latent_norm,
            has_linear_bias: flag(family.linear_bias_key)?,
            scoring,
            renormalize,
            scale,
            groups: read_groups(keys, family)?,
            has_selection_bias: match family.selection_bias_key {
                Some((key, default)) => keys.flag(key, default)?,
                None => !family.selection_bias.is_empty(),
            },
            activation,
            norm_eps: match (family.input_norms, has_latent_norm) {
                (Some(_), _) => keys.optional("rms_norm_eps", Keys::number, 1e-6, 0.0)?,
                (_, true) => keys.required(&["rms_norm_eps"], Keys::number)?,
                _ => 0.0,
            },
            jitter: read_jitter(keys, family, &top_k)?,
            limits: read_limits(keys, family, activation)?,
            by_token: read_hashed_layers(keys, family)?,
            count,
            top_k,
            width,
            depth,
            layers,
            exceptions: BTreeMap::new(),
        };
        unread::check(keys, &model, name)?;
        Ok(Some(model))
    }

    /// The model as `layer` has it, if that has experts at all.
    pub fn for_layer(&self, layer: Option<usize>) -> Option<&Self> {
        layer.and_then(|layer| self.exceptions.get(&layer)).map_or(Some(self), Option::as_ref)
    }

    pub fn has_experts(&self, layer: usize) -> bool {
        self.layers.contains(layer) && self.count.at(Some(layer)).is_some_and(|count| count > 0)
    }

    /// The E of every layer that has experts, whatever else differs between them.
    pub fn common_count(&self) -> Result<usize> {
        let counts = (0..self.depth).filter_map(|layer| {
            let own = self.for_layer(Some(layer)).filter(|own| own.has_experts(layer))?;
            own.count.at(Some(layer))
        });
        let counts = PerLayer(counts.collect());
        match if counts.0.is_empty() { &self.count } else { &counts }.at(None) {
            Some(count) => Ok(count),
            None => bail!("{LAYERS_DIFFER}"),
        }
    }

    /// The settings of `layer`, or else those that all layers share.
    pub fn settings(&self, layer: Option<usize>) -> Result<LayerSettings> {
        let family = self.family;
        let at = |values: &PerLayer, key: &str| match (values.at(layer), layer) {
            (Some(value), _) => Ok(value),
            (None, Some(layer)) => bail!("{key} has no entry for layer {layer}"),
            (None, None) => bail!("{LAYERS_DIFFER}"),
        };
        let is_even = |limits: &Vec<f64>| limits.iter().all(|&limit| limit == limits[0]);
        let is_uniform = self.exceptions.is_empty()
            && self.limits.iter().all(is_even)
            && !self.by_token.0.contains(&true);
        if layer.is_none() && !is_uniform {
            bail!("{LAYERS_DIFFER}")
        }
        let (index, top_k) = (layer.unwrap_or(0), at(&self.top_k, family.top_k_keys[0])?);
        let width = at(&self.width, family.width_key)?;
        if width == 0 {
            bail!("expected {} above 0 for layer {index}", family.width_key)
        }
        let shared_width = at(&self.shared_width, "the shared expert's width")?;
        let router = match family.picking {
            Picking::Sparsemixer => Router::sparsemixer(self.jitter),
            _ => Router::top_k(top_k).scoring(self.scoring).renormalize(self.renormalize),
        };
        let router = router.scale(if self.averages_shared && shared_width > 0 {
            self.scale / 2.0
        } else {
            self.scale
        });
        let limit = |limits: &Vec<f64>| match family.clamp {
            Clamp::After => limits.get(index).copied(),
            _ => limits.first().copied(),
        };
        Ok(LayerSettings {
            count: at(&self.count, family.count_keys[0])?,
            width,
            shared_width,
            router: self.groups.iter().fold(router, |router, groups| {
                router.groups(groups.count, groups.keep, groups.score)
            }),
            token_table: (self.by_token.0.get(index) == Some(&true))
                .then_some([self.by_token.1, top_k]),
            activations: self
                .limits
                .each_ref()
                .map(|limits| clamped(self.activation, family.clamp, limit(limits))),
        })
    }
}

/// SiLU with a `limit`, or else `activation`.
pub(super) fn clamped(activation: Activation, clamp: Clamp, limit: Option<f64>) -> Activation {
    match (clamp, limit.filter(|&limit| limit != 0.0)) {
        (Clamp::Before { .. }, Some(limit)) => Activation::ClampedSilu { limit },
        (Clamp::After, Some(limit)) => Activation::SiluThenClamp { limit },
        _ => activation,
    }
}

/// Nemotron's pruned models give each layer's kind and sizes in `block_configs`. This makes a list
/// of each key there.
fn unfold_block_configs(keys: &Keys, family: &Family) -> Result<Option<Keys>> {
    if !matches!(family.dense_layers, DenseLayers::Pattern) {
        return Ok(None);
    }
    let Some(blocks) = keys.value("block_configs") else { return Ok(None) };
    let Some(blocks) = blocks.as_array() else { bail!("expected block_configs to be a list") };
    let own = |block: &Value, key: &str| block.get(key).filter(|value| !value.is_null()).cloned();
    let kinds = blocks.iter().map(|block| own(block, "block_type").unwrap_or_default());
    let mut changes = BTreeMap::from([
        ("block_configs".to_owned(), Value::Null),
        ("layers_block_type".to_owned(), kinds.collect()),
    ]);
    let is_sparse = |block: &&Value| block["block_type"] == "moe";
    let set = blocks.iter().filter(is_sparse).filter_map(Value::as_object).flatten();
    for (key, _) in set.filter(|(key, value)| *key != "block_type" && !value.is_null()) {
        if !changes.contains_key(key) {
            // A dense layer's entry is not used, so it takes any other's.
            let other = keys
                .value(key)
                .cloned()
                .or_else(|| blocks.iter().find_map(|block| own(block, key)));
            let entry = |block| {
                own(block, key)
                    .or(keys.value(key).cloned())
                    .or(other.clone().filter(|_| !is_sparse(&block)))
            };
            changes.insert(
                key.clone(),
                blocks.iter().map(|block| entry(block).unwrap_or_default()).collect(),
            );
        }
    }
    Ok(Some(keys.with(changes)))
}

/// A null means none, as in DeepSeek's own code.
fn size_or(keys: &Keys, key: &str, default: usize) -> Result<usize> {
    Ok(keys.size(key)?.unwrap_or(if keys.is_null(key) { 0 } else { default }))
}

fn read_shared_width(keys: &Keys, family: &Family, routed: &PerLayer) -> Result<PerLayer> {
    match family.shared.map(|shared| shared.width) {
        None => Ok(PerLayer(vec![0])),
        Some(SharedWidth::Routed) => Ok(routed.clone()),
        Some(SharedWidth::Key(key)) => PerLayer::read(keys, &[key]),
        Some(SharedWidth::Positive(key)) => match PerLayer::read(keys, &[key])? {
            width if width.0.contains(&0) && size_or(keys, "n_shared_experts", 1)? > 0 => {
                bail!("expected {key} above 0, or n_shared_experts of 0 too")
            }
            width => Ok(width),
        },
        Some(SharedWidth::KeyOr(aliases, default)) => {
            let key = keys.alias(aliases)?;
            PerLayer::optional(keys, key)?
                .map_or_else(|| Ok(PerLayer(vec![size_or(keys, key, default)?])), Ok)
        }
        Some(SharedWidth::Multiple(aliases, default, width_keys)) => {
            let count = size_or(keys, keys.alias(aliases)?, default)?;
            let own = if width_keys.is_empty() {
                None
            } else {
                PerLayer::optional(keys, keys.alias(width_keys)?)?
            };
            let each = &own.as_ref().unwrap_or(routed).0;
            Ok(PerLayer(each.iter().map(|width| width.saturating_mul(count)).collect()))
        }
    }
}

fn read_averaging(keys: &Keys, family: &Family) -> Result<bool> {
    if family.shared.is_none_or(|shared| shared.weight != SharedWeight::Average) {
        return Ok(false);
    }
    match keys.text("shared_expert_combination_strategy")? {
        None | Some("average") => Ok(true),
        Some("sum") => Ok(false),
        Some(name) => {
            bail!("expected shared_expert_combination_strategy average or sum, got {name:?}")
        }
    }
}

const SCORINGS: [(&str, Scoring); 3] = [
    ("softmax", Scoring::Softmax),
    ("sigmoid", Scoring::Sigmoid),
    ("sqrtsoftplus", Scoring::SqrtSoftplus),
];

pub(super) fn scoring_named(name: &str) -> Option<Scoring> {
    SCORINGS.iter().find(|(known, _)| *known == name).map(|(_, scoring)| *scoring)
}

fn read_scoring(keys: &Keys, family: &Family) -> Result<Scoring> {
    let Some((key, choices)) = family.scoring_key else { return Ok(family.scoring) };
    let Some(name) = keys.text(key)? else { return Ok(family.scoring) };
    match scoring_named(name).filter(|scoring| choices.contains(scoring)) {
        Some(scoring) => Ok(scoring),
        None => {
            let names = SCORINGS.iter().filter(|each| choices.contains(&each.1)).map(|each| each.0);
            bail!("expected {key} {}, got {name:?}", names.collect::<Vec<_>>().join(" or "))
        }
    }
}

/// Whether the picked scores are divided by their sum, and the factor that follows.
fn read_weighting(
    keys: &Keys,
    family: &Family,
    scoring: Scoring,
    top_k: &[usize],
) -> Result<(bool, f64)> {
    let scale = match family.scale {
        Some((aliases, default)) => {
            keys.optional(keys.alias(aliases)?, Keys::number, default, 1.0)?
        }
        None => 1.0,
    };
    let asked = |default| keys.flag(keys.alias(family.renormalize_keys)?, default);
    Ok(match family.renormalize {
        Renormalize::Always => (true, scale),
        Renormalize::ByKey(default) => (asked(default)?, scale),
        Renormalize::ByKeyUnlessSoftmax => (asked(true)? || scoring == Scoring::Softmax, scale),
        Renormalize::InPlaceOfScale if asked(false)? && top_k.iter().any(|&k| k > 1) => {
            if top_k.contains(&1) {
                bail!("norm_topk_prob is not supported where only some layers pick one expert")
            }
            (true, 1.0)
        }
        Renormalize::InPlaceOfScale | Renormalize::Never => (false, scale),
    })
}

fn read_groups(keys: &Keys, family: &Family) -> Result<Option<Groups>> {
    Ok(match family.grouping {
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
            count: keys.optional(keys.alias(family.group_count_keys)?, Keys::positive, count, 1)?,
            keep: keys.optional("topk_group", Keys::positive, keep, 1)?,
            score: GroupScore::TopTwoSum,
        }),
    })
}

fn read_jitter(keys: &Keys, family: &Family, top_k: &PerLayer) -> Result<f64> {
    if family.picking != Picking::Sparsemixer {
        return Ok(0.0);
    }
    if top_k.at(None) != Some(2) {
        bail!("expected {} of 2 for sparsemixer, got {:?}", family.top_k_keys[0], top_k.0)
    }
    keys.optional("router_jitter_noise", Keys::number, SPARSEMIXER_JITTER, 0.0)
}

fn read_hashed_layers(keys: &Keys, family: &Family) -> Result<(Vec<bool>, usize)> {
    let Picking::ByTokenAtFirst(default) = family.picking else { return Ok((vec![], 0)) };
    let leading =
        vec![true; keys.optional("num_hash_layers", Keys::size, default, 0)?.min(MAX_DEPTH)];
    let hashed = read_kinds(keys, "mlp_layer_types", &["hash_moe", "moe"])?.unwrap_or(leading);
    let ids =
        if hashed.contains(&true) { keys.required(&["vocab_size"], Keys::positive)? } else { 0 };
    Ok((hashed, ids))
}

const ACTIVATIONS: [(&str, Activation); 6] = [
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
    ("gelu", Activation::Gelu),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_new", Activation::GeluTanh),
    ("relu2", Activation::Relu2),
];

pub(super) fn activation_named(name: &str) -> Option<Activation> {
    ACTIVATIONS.iter().find(|(known, _)| *known == name).map(|(_, activation)| *activation)
}

/// SiTU as Kimi K3 states it, where an `up_cap` that is not positive is none.
pub(super) fn situ(gate_cap: f64, up_cap: Option<f64>) -> Activation {
    Activation::Situ { gate_cap, up_cap: up_cap.filter(|&cap| cap > 0.0).unwrap_or(f64::INFINITY) }
}

fn read_activation(keys: &Keys, family: &Family) -> Result<Activation> {
    let limit = |key, default| keys.optional(key, Keys::number, default, f64::INFINITY);
    let (activation, read) = match family.activation {
        ActivationRule::Fixed(activation) => return Ok(activation),
        ActivationRule::SwigluOai => {
            let alpha = keys.optional("swiglu_alpha", Keys::number, GPT_OSS_ALPHA, 1.0)?;
            let limit = limit("swiglu_limit", GPT_OSS_LIMIT)?;
            (Activation::SwigluOai { alpha, limit }, "swiglu_alpha and swiglu_limit")
        }
        ActivationRule::SoftCaps => {
            let (gate_cap, up_cap) =
                (limit("mlp_gate_softcap", 4.0)?, limit("mlp_up_softcap", 25.0)?);
            (Activation::Situ { gate_cap, up_cap }, "mlp_gate_softcap and mlp_up_softcap")
        }
        ActivationRule::Named(key, default) => match keys.text(key)?.unwrap_or(default) {
            "situ" => {
                let gate_cap = keys.required(&["activation_situ_beta"], Keys::number)?;
                (
                    situ(gate_cap, keys.number("activation_situ_linear_beta")?),
                    "activation_situ_beta",
                )
            }
            name => match activation_named(name) {
                Some(activation) => return Ok(activation),
                None => {
                    let names = ACTIVATIONS.map(|(name, _)| name).join(", ");
                    bail!("expected {key} {names} or situ, got {name:?}")
                }
            },
        },
    };
    activation.check(read)?;
    Ok(activation)
}

fn read_limits(keys: &Keys, family: &Family, activation: Activation) -> Result<[Vec<f64>; 2]> {
    let checked = |key: &str, limits: Vec<f64>| {
        if let Some(limit) = limits.iter().find(|&&limit| limit < 0.0) {
            bail!("expected {key} of 0 or more, got {limit}")
        }
        if activation != Activation::Silu && limits.iter().any(|&limit| limit > 0.0) {
            bail!("{key} is supported only with a hidden_act of silu")
        }
        Ok(limits)
    };
    let each_layer = |aliases| {
        let key = keys.alias(aliases)?;
        checked(key, keys.numbers(key)?.unwrap_or_default())
    };
    Ok(match family.clamp {
        Clamp::None => Default::default(),
        Clamp::Before { is_shared } => {
            let limit = keys.optional("swiglu_limit", Keys::number, 10.0, 0.0)?;
            let routed = checked("swiglu_limit", vec![limit])?;
            [routed.clone(), if is_shared { routed } else { vec![] }]
        }
        Clamp::After => [
            each_layer(&["swiglu_limits", "expert_swiglu_limit_list"])?,
            each_layer(&["swiglu_limits_shared", "share_expert_swiglu_limit_list"])?,
        ],
    })
}
