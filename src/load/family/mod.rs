//! Model families. Tensor names do not tell how a model routes, so `table` has a row for each, which
//! describes its block by the parts defined here.

#[cfg(test)]
mod manual;
mod table;

use candle_core::{Result, bail};

use crate::spec::{Activation, Scoring};

/// The names that one key or tensor goes by. The first is that of published checkpoints.
pub(super) type Aliases = &'static [&'static str];

/// Whether the picked scores are divided by their sum.
#[derive(Clone, Copy, Debug)]
pub(super) enum Renormalize {
    Always,
    /// As the family's key says, and this where it is absent.
    ByKey(bool),
    /// Softmax scores always, and others as with `ByKey(true)`.
    ByKeyUnlessSoftmax,
    /// If the key says so and k exceeds 1, and then the scale is left out.
    InPlaceOfScale,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Grouping {
    None,
    /// By their best expert, if `topk_method` asks for groups.
    ByMethod,
    /// By their best two, with the defaults of `n_group` and `topk_group`.
    TopTwoSum(usize, usize),
}

/// How a token's experts are chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Picking {
    TopK,
    Sparsemixer,
    /// The first layers, this many by default, look them up by token id. The rest take the top k.
    ByTokenAtFirst(usize),
}

/// How `config.json` gives the shared expert's width. A width of 0 means that there is none.
#[derive(Clone, Copy, Debug)]
pub(super) enum SharedWidth {
    Routed,
    Key(&'static str),
    /// A key that may be 0 only if `n_shared_experts` is: the model's code takes 0 for another width.
    Positive(&'static str),
    /// A key, and the width where it is absent.
    KeyOr(Aliases, usize),
    /// A key that counts shared experts, the count where it is absent, and any key for the width of
    /// each, which is the routed experts' by default.
    Multiple(Aliases, usize, Aliases),
}

/// What weighs the shared expert's output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SharedWeight {
    One,
    /// The sigmoid of `shared_expert_gate`.
    Gate,
    /// It is averaged with the routed experts' sum, unless `shared_expert_combination_strategy` is
    /// `sum`.
    Average,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shared {
    /// Its module. One that starts with [`BESIDE`] lies beside the block.
    pub modules: Aliases,
    /// Its `Linear`s, if the checkpoint has none by another of the usual names.
    pub linears: Aliases,
    pub width: SharedWidth,
    pub weight: SharedWeight,
}

pub(super) const BESIDE: &str = "../";

/// The usual names of an expert's `Linear`s: gate, up and down, or gate and up in one and then down.
pub(super) const PROJECTIONS: Aliases = &["gate_proj", "up_proj", "down_proj"];
pub(super) const NUMBERED: Aliases = &["w1", "w3", "w2"];
pub(super) const FUSED: Aliases = &["gate_up_proj", "down_proj"];
pub(super) const INPUT_OUTPUT: Aliases = &["input_linear", "output_linear"];

/// How a tensor that holds every expert is laid out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stacking {
    /// `[E, N, K]`.
    Rows,
    /// `[E, K, N]`.
    Columns,
    /// Either of those: checkpoints differ, and the stored shapes say which.
    RowsOrColumns,
    /// `[E, K, N]`, with gate at even outputs and up at odd ones.
    InterleavedColumns,
    /// `[E, N, K]`, with the same.
    InterleavedRows,
}

impl Stacking {
    /// For each way that it may be stored, the likeliest first: whether that is `[E, K, N]`.
    pub fn transposed(self) -> &'static [bool] {
        match self {
            Self::Rows | Self::InterleavedRows => &[false],
            Self::Columns | Self::InterleavedColumns => &[true],
            Self::RowsOrColumns => &[false, true],
        }
    }
}

/// The tensors that each hold a projection of every expert: gate, up and down, or else up and down.
/// For gated experts that up has the gate too.
pub(super) type Stacks = (Aliases, Stacking);

/// Which keys say that a layer is dense.
#[derive(Clone, Copy, Debug)]
pub(super) enum DenseLayers {
    None,
    /// A key that counts the dense layers at the start, and its default.
    Leading(&'static str, usize),
    /// `first_k_dense_replace`, with this default, and `moe_layer_freq`.
    Frequency(usize),
    /// A flag for each layer in `moe_layer_freq`, or else this many at the start.
    Flags(usize),
    /// `moe_layers_enum`, or else as `Flags`.
    Enumerated(usize),
    /// `decoder_sparse_step`, and `mlp_only_layers` with this default.
    SparseStep(&'static [usize]),
    /// `moe_layers`, or else `interleave_moe_layer_step`.
    Listed,
    /// `moe_layer_start_index`, `moe_layer_end_index` and `moe_layer_interval`.
    Interval,
    /// `expert_layer_period` and `expert_layer_offset`.
    Period,
    /// `layers_block_type`, `hybrid_override_pattern` or `block_configs`.
    Pattern,
    /// All are dense unless this key is true.
    Unless(&'static str),
    /// `mlp_layer_types`, or else this rule.
    TypesOr(&'static DenseLayers),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ActivationRule {
    Fixed(Activation),
    /// A key that names it, and the name where that is absent.
    Named(&'static str, &'static str),
    /// gpt-oss's, with `swiglu_alpha` and `swiglu_limit`.
    SwigluOai,
    /// SiTU, with `mlp_gate_softcap` and `mlp_up_softcap`.
    SoftCaps,
}

/// Limits on SiLU experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Clamp {
    None,
    /// `swiglu_limit`, before the activation, and whether the shared expert has it too.
    Before {
        is_shared: bool,
    },
    /// After it, with a limit for each layer, and another for its shared expert.
    After,
}

/// A narrower space in which the routed experts work, if the config gives its width.
#[derive(Clone, Copy, Debug)]
pub(super) struct Latent {
    pub width_key: &'static str,
    /// The projections into it and out of it.
    pub linears: [&'static str; 2],
    /// The key that asks for an RMS norm before the second, and its module.
    pub norm: Option<(&'static str, &'static str)>,
}

/// What a GGUF architecture reads from its metadata, and what it fixes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Architecture {
    pub names: Aliases,
    /// Whether `expert_gating_func`, `expert_weights_norm` and `expert_weights_scale` are read.
    pub stores_scoring: bool,
    pub stores_renormalize: bool,
    pub stores_scale: bool,
    /// The default, or the fixed setting.
    pub renormalize: bool,
    pub needs_selection_bias: bool,
    /// Tensors of the decoder layer whose names start like the block's, beside `ffn_norm`.
    pub others: Aliases,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Family {
    pub model_types: Aliases,
    pub gguf: Architecture,
    /// The module of a decoder layer that is the block in published checkpoints, or "" for the layer.
    pub block: &'static str,
    /// The keys of the number of layers, E, k and F.
    pub depth_key: &'static str,
    pub count_keys: Aliases,
    pub top_k_keys: Aliases,
    pub width_key: &'static str,
    pub dense_layers: DenseLayers,
    /// The gate projection, without `.weight`.
    pub router: Aliases,
    pub picking: Picking,
    /// The default, and any key that can choose another of these.
    pub scoring: Scoring,
    pub scoring_key: Option<(&'static str, &'static [Scoring])>,
    pub renormalize: Renormalize,
    pub renormalize_keys: Aliases,
    /// The key of the factor on the routing weights, and its default.
    pub scale: Option<(Aliases, f64)>,
    pub grouping: Grouping,
    pub group_count_keys: Aliases,
    /// The selection bias, and any key that turns it on or off, with its default.
    pub selection_bias: Aliases,
    pub selection_bias_key: Option<(&'static str, bool)>,
    /// The key that counts experts that give back their input, and its default.
    pub identity_experts: Option<(&'static str, usize)>,
    /// Routing weights multiply the experts' input.
    pub weighs_input: bool,
    /// The weights of the RMS norms through which the router and the experts read their input.
    pub input_norms: Option<[&'static str; 2]>,
    /// A factor on each expert's output.
    pub expert_scale: Option<&'static str>,
    pub latent: Option<Latent>,
    pub is_gated: bool,
    pub activation: ActivationRule,
    pub clamp: Clamp,
    /// Whether the logits and the routed experts' projections have biases.
    pub has_biases: bool,
    /// The key that gives biases to the shared expert and the latent projections.
    pub linear_bias_key: Option<&'static str>,
    /// The layouts that it may have in place of `Linear`s for each expert.
    pub stacks: &'static [Stacks],
    pub shared: Option<Shared>,
    /// Keys that bear on the block in other families, and on something else in this one.
    pub unrelated_keys: Aliases,
    /// Tensors of the block that text tokens have no use for.
    pub unused_tensors: Aliases,
}

pub(super) const GPT_OSS_ALPHA: f64 = 1.702;
pub(super) const GPT_OSS_LIMIT: f64 = 7.0;
/// PhiMoE's `router_jitter_noise`, by default and as published.
pub(super) const SPARSEMIXER_JITTER: f64 = 0.01;

impl Family {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        table::FAMILIES.iter()
    }

    /// The family that lists `name`, which may be that of a multimodal model's text model.
    pub fn of_model_type(name: &str) -> Option<&'static Self> {
        let name = name.strip_suffix("_text").unwrap_or(name);
        Self::all().find(|family| family.model_types.contains(&name))
    }

    pub fn of_architecture(name: &str) -> Option<&'static Self> {
        Self::all().find(|family| family.gguf.names.contains(&name))
    }

    /// The `model_type` of a class whose published configs have none.
    pub fn model_type_of_class(class: &str) -> Option<&'static str> {
        table::UNTYPED.iter().find(|(known, _)| *known == class).map(|(_, model_type)| *model_type)
    }

    /// The family that the user has named.
    pub fn chosen(model_type: &str) -> Result<&'static Self> {
        match Self::of_model_type(model_type) {
            Some(family) => Ok(family),
            None => bail!(
                "unknown model_type {model_type:?}: docs/families.md lists those that are known"
            ),
        }
    }

    /// Refuses a model that would be wrong if it was read as `family`, or as any, although its keys
    /// and tensors might fit.
    pub fn refuse_known(what: &str, name: &str, family: Option<&Self>) -> Result<()> {
        if let Some((_, reason)) = table::REFUSED.iter().find(|(names, _)| names.contains(&name)) {
            bail!("{what} {name:?} is not supported: {reason}")
        }
        let own = Self::of_model_type(name).or_else(|| Self::of_architecture(name));
        let is_mixer = |family: &Self| family.picking == Picking::Sparsemixer;
        if own.is_some_and(is_mixer) && !family.is_none_or(is_mixer) {
            bail!("{what} {name:?} routes by sparsemixer, and the family to read it as does not")
        }
        Ok(())
    }
}
