//! The table of model families. Tensor names do not tell how a model routes, so each is listed.

use candle_core::{Result, bail};

use crate::spec::{Activation, Scoring};

/// Whether the picked scores are divided by their sum.
#[derive(Clone, Copy, Debug)]
pub(super) enum Renormalize {
    Always,
    /// As `norm_topk_prob` says, and this where it is absent.
    ByKey(bool),
    /// If `norm_topk_prob` says so and k exceeds 1, and then `routed_scaling_factor` is left out.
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

/// How `config.json` gives the shared expert's width. A width of 0 means that there is none.
#[derive(Clone, Copy, Debug)]
pub(super) enum SharedWidth {
    Routed,
    Key(&'static str),
    /// A key, and the width where it is absent.
    KeyOr(&'static str, usize),
    /// A key that counts routed widths, and the count where it is absent.
    Multiple(&'static str, usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SharedKind {
    Plain,
    /// Weighed by the sigmoid of `shared_expert_gate`.
    Gated,
    /// Granite's: beside the block, with gate and up in one tensor.
    Beside,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shared {
    pub name: &'static str,
    pub width: SharedWidth,
    pub kind: SharedKind,
}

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
    Interleaved,
}

/// Which keys say that a layer is dense.
#[derive(Clone, Copy, Debug)]
pub(super) enum DenseLayers {
    None,
    /// A key that counts the dense layers at the start, and its default.
    Leading(&'static str, usize),
    /// `decoder_sparse_step` and `mlp_only_layers`.
    SparseStep,
    /// `moe_layers`, or else `interleave_moe_layer_step`.
    Listed,
    /// `moe_layer_start_index`, `moe_layer_end_index` and `moe_layer_interval`.
    Interval,
    /// `layers_block_type` or `hybrid_override_pattern`.
    Pattern,
    /// All are dense unless this key is true.
    Unless(&'static str),
}

/// What sets a block apart from a router and gated experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Variant {
    Plain,
    /// Biases on the logits and on every projection, and an activation with parameters.
    GptOss,
    /// Routing weights multiply the experts' input.
    Llama4,
    /// The router and the experts each normalise their input; outputs have a scale an expert.
    Gemma4,
    /// Ungated experts, which may work in a narrower latent space.
    Nemotron,
}

/// What a GGUF architecture reads from its metadata, and what it fixes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Architecture {
    pub names: &'static [&'static str],
    /// `expert_gating_func` overrides the family's scoring.
    pub stores_scoring: bool,
    /// `None` where `expert_weights_norm` and `expert_weights_scale` are stored.
    pub renormalize: Option<bool>,
    pub needs_selection_bias: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Family {
    pub model_types: &'static [&'static str],
    pub gguf: Architecture,
    /// The keys of E and of k, each with its aliases.
    pub count_keys: &'static [&'static str],
    pub top_k_keys: &'static [&'static str],
    pub width_key: &'static str,
    pub dense_layers: DenseLayers,
    /// The names that the gate projection goes by, without `.weight`.
    pub router: &'static [&'static str],
    /// The default, where there is a key that can choose another.
    pub scoring: Scoring,
    pub scoring_key: Option<&'static str>,
    pub renormalize: Renormalize,
    /// The default of `routed_scaling_factor`, if the family reads it.
    pub scale: Option<f64>,
    pub grouping: Grouping,
    /// The names that the selection bias goes by, and a key that can turn it off.
    pub selection_bias: &'static [&'static str],
    pub selection_bias_key: Option<&'static str>,
    /// The key that names the activation, if one does, and the default.
    pub activation: (Option<&'static str>, Activation),
    pub stacking: Stacking,
    pub shared: Option<Shared>,
    /// The key that gives biases to the shared expert and the latent projections.
    pub linear_bias_key: Option<&'static str>,
    pub variant: Variant,
    /// Keys that bear on the block in other families, and on something else in this one.
    pub unrelated_keys: &'static [&'static str],
}

pub(super) const GPT_OSS_ALPHA: f64 = 1.702;
pub(super) const GPT_OSS_LIMIT: f64 = 7.0;

const fn fixed(names: &'static [&'static str], renormalize: bool) -> Architecture {
    let renormalize = Some(renormalize);
    Architecture { names, stores_scoring: false, renormalize, needs_selection_bias: false }
}

const fn stored(names: &'static [&'static str]) -> Architecture {
    Architecture { names, stores_scoring: true, renormalize: None, needs_selection_bias: false }
}

const fn shared(name: &'static str, width: SharedWidth, kind: SharedKind) -> Option<Shared> {
    Some(Shared { name, width, kind })
}

const MIXTRAL: Family = Family {
    model_types: &["mixtral"],
    gguf: fixed(&["llama"], true),
    count_keys: &["num_local_experts", "num_experts"],
    top_k_keys: &["num_experts_per_tok"],
    width_key: "intermediate_size",
    dense_layers: DenseLayers::None,
    router: &["gate"],
    scoring: Scoring::Softmax,
    scoring_key: None,
    renormalize: Renormalize::Always,
    scale: None,
    grouping: Grouping::None,
    selection_bias: &[],
    selection_bias_key: None,
    activation: (Some("hidden_act"), Activation::Silu),
    stacking: Stacking::Rows,
    shared: None,
    linear_bias_key: None,
    variant: Variant::Plain,
    unrelated_keys: &[],
};

const QWEN3: Family = Family {
    model_types: &["qwen3_moe"],
    gguf: fixed(&["qwen3moe"], true),
    count_keys: &["num_experts", "num_local_experts"],
    width_key: "moe_intermediate_size",
    dense_layers: DenseLayers::SparseStep,
    renormalize: Renormalize::ByKey(false),
    ..MIXTRAL
};

const QWEN2: Family = Family {
    model_types: &["qwen2_moe"],
    gguf: fixed(&["qwen2moe"], false),
    shared: shared(
        "shared_expert",
        SharedWidth::Key("shared_expert_intermediate_size"),
        SharedKind::Gated,
    ),
    ..QWEN3
};

const GLM4: Family = Family {
    model_types: &["glm4_moe"],
    gguf: Architecture { needs_selection_bias: true, ..stored(&["glm4moe"]) },
    count_keys: &["n_routed_experts", "num_local_experts", "num_experts"],
    width_key: "moe_intermediate_size",
    dense_layers: DenseLayers::Leading("first_k_dense_replace", 1),
    scoring: Scoring::Sigmoid,
    renormalize: Renormalize::ByKey(true),
    scale: Some(1.0),
    grouping: Grouping::TopTwoSum(1, 1),
    selection_bias: &["gate.e_score_correction_bias"],
    shared: shared(
        "shared_experts",
        SharedWidth::Multiple("n_shared_experts", 1),
        SharedKind::Plain,
    ),
    ..MIXTRAL
};

const GRANITE: Family = Family {
    model_types: &["granitemoe"],
    gguf: fixed(&[], true),
    router: &["router.layer", "router"],
    ..MIXTRAL
};

const fn granite_shared(default_width: usize) -> Option<Shared> {
    let width = SharedWidth::KeyOr("shared_intermediate_size", default_width);
    shared("shared_mlp", width, SharedKind::Beside)
}

static FAMILIES: [Family; 21] = [
    MIXTRAL,
    QWEN2,
    QWEN3,
    Family {
        model_types: &["qwen3_vl_moe"],
        gguf: fixed(&["qwen3vlmoe"], true),
        renormalize: Renormalize::Always,
        stacking: Stacking::RowsOrColumns,
        ..QWEN3
    },
    Family {
        model_types: &["qwen3_next"],
        gguf: fixed(&["qwen3next"], true),
        renormalize: Renormalize::ByKey(true),
        ..QWEN2
    },
    Family {
        model_types: &["qwen3_5_moe"],
        gguf: fixed(&["qwen35moe"], true),
        dense_layers: DenseLayers::None,
        renormalize: Renormalize::Always,
        ..QWEN2
    },
    Family {
        model_types: &["olmoe"],
        gguf: fixed(&["olmoe"], false),
        width_key: "intermediate_size",
        dense_layers: DenseLayers::None,
        ..QWEN3
    },
    Family {
        model_types: &["deepseek_v2"],
        gguf: stored(&["deepseek2"]),
        dense_layers: DenseLayers::Leading("first_k_dense_replace", 0),
        scoring: Scoring::Softmax,
        renormalize: Renormalize::InPlaceOfScale,
        grouping: Grouping::ByMethod,
        selection_bias: &[],
        shared: shared(
            "shared_experts",
            SharedWidth::Multiple("n_shared_experts", 2),
            SharedKind::Plain,
        ),
        linear_bias_key: Some("mlp_bias"),
        ..GLM4
    },
    Family {
        model_types: &["deepseek_v3", "kimi_k2"],
        // Its GGUF files share V2's architecture, which stores every difference.
        gguf: stored(&[]),
        dense_layers: DenseLayers::Leading("first_k_dense_replace", 3),
        scoring_key: Some("scoring_func"),
        scale: Some(2.5),
        grouping: Grouping::TopTwoSum(8, 4),
        ..GLM4
    },
    GLM4,
    GRANITE,
    Family {
        model_types: &["granitemoeshared"],
        gguf: fixed(&["granitemoe"], true),
        shared: granite_shared(0),
        ..GRANITE
    },
    Family {
        model_types: &["granitemoehybrid"],
        gguf: fixed(&["granitehybrid"], true),
        shared: granite_shared(1024),
        ..GRANITE
    },
    Family {
        model_types: &["gpt_oss"],
        gguf: fixed(&["gpt-oss"], true),
        top_k_keys: &["num_experts_per_tok", "experts_per_token"],
        router: &["router"],
        activation: (None, Activation::SwigluOai { alpha: GPT_OSS_ALPHA, limit: GPT_OSS_LIMIT }),
        stacking: Stacking::Interleaved,
        variant: Variant::GptOss,
        ..MIXTRAL
    },
    Family {
        model_types: &["llama4"],
        gguf: fixed(&["llama4"], false),
        dense_layers: DenseLayers::Listed,
        router: &["router"],
        scoring: Scoring::Sigmoid,
        renormalize: Renormalize::Never,
        stacking: Stacking::Columns,
        shared: shared("shared_expert", SharedWidth::Routed, SharedKind::Plain),
        variant: Variant::Llama4,
        ..MIXTRAL
    },
    Family {
        model_types: &["gemma4"],
        gguf: fixed(&["gemma4"], true),
        top_k_keys: &["top_k_experts"],
        dense_layers: DenseLayers::Unless("enable_moe_block"),
        router: &["router.proj"],
        renormalize: Renormalize::Always,
        activation: (Some("hidden_activation"), Activation::GeluTanh),
        variant: Variant::Gemma4,
        ..QWEN3
    },
    Family {
        model_types: &["nemotron_h"],
        gguf: Architecture {
            stores_scoring: false,
            needs_selection_bias: true,
            ..stored(&["nemotron_h_moe"])
        },
        dense_layers: DenseLayers::Pattern,
        activation: (Some("mlp_hidden_act"), Activation::Relu2),
        shared: shared(
            "shared_experts",
            SharedWidth::Key("moe_shared_expert_intermediate_size"),
            SharedKind::Plain,
        ),
        linear_bias_key: Some("mlp_bias"),
        variant: Variant::Nemotron,
        // It is for the Mamba layers.
        unrelated_keys: &["use_bias"],
        ..GLM4
    },
    Family {
        model_types: &["minimax_m2"],
        gguf: Architecture {
            stores_scoring: true,
            needs_selection_bias: true,
            ..fixed(&["minimax-m2"], true)
        },
        scoring: Scoring::Sigmoid,
        selection_bias: &["e_score_correction_bias"],
        ..MIXTRAL
    },
    Family {
        model_types: &["lfm2_moe"],
        gguf: Architecture { stores_scoring: true, ..fixed(&["lfm2moe"], true) },
        dense_layers: DenseLayers::Leading("num_dense_layers", 2),
        scoring: Scoring::Sigmoid,
        renormalize: Renormalize::ByKey(true),
        scale: Some(1.0),
        selection_bias: &["expert_bias"],
        selection_bias_key: Some("use_expert_bias"),
        activation: (None, Activation::Silu),
        ..QWEN3
    },
    Family {
        model_types: &["ernie4_5_moe"],
        gguf: fixed(&["ernie4_5-moe"], true),
        count_keys: &["moe_num_experts", "num_experts"],
        top_k_keys: &["moe_k", "num_experts_per_tok"],
        width_key: "moe_intermediate_size",
        dense_layers: DenseLayers::Interval,
        selection_bias: &[
            "moe_statics.e_score_correction_bias",
            "gate.moe_statics.e_score_correction_bias",
        ],
        shared: shared(
            "shared_experts",
            SharedWidth::Multiple("moe_num_shared_experts", 2),
            SharedKind::Plain,
        ),
        linear_bias_key: Some("use_bias"),
        ..MIXTRAL
    },
    Family {
        model_types: &["hunyuan_v1_moe"],
        gguf: fixed(&["hunyuan-moe"], true),
        count_keys: &["num_experts", "num_local_experts"],
        top_k_keys: &["moe_topk", "num_experts_per_tok"],
        router: &["gate.wg"],
        shared: shared("shared_mlp", SharedWidth::Routed, SharedKind::Plain),
        ..MIXTRAL
    },
];

/// Known families that no layer here would get right: their names, and the reason.
const REFUSED: [(&[&str], &str); 2] = [
    (&["phimoe"], "it routes by sparsemixer"),
    (&["deepseek_v4", "deepseek4"], "its first layers route by token id"),
];

impl Family {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        FAMILIES.iter()
    }

    pub fn of_model_type(name: &str) -> Result<&'static Self> {
        Self::find("model_type", name, |family| family.model_types)
    }

    pub fn of_architecture(name: &str) -> Result<&'static Self> {
        Self::find("architecture", name, |family| family.gguf.names)
    }

    /// Refuses a model that would be wrong whichever family it was read as.
    pub fn refuse_known(what: &str, name: &str) -> Result<()> {
        match REFUSED.iter().find(|(names, _)| names.contains(&name)) {
            Some((_, reason)) => bail!("{what} {name:?} is not supported: {reason}"),
            None => Ok(()),
        }
    }

    fn find(
        what: &str,
        name: &str,
        names: fn(&Self) -> &'static [&'static str],
    ) -> Result<&'static Self> {
        if let Some(family) = FAMILIES.iter().find(|family| names(family).contains(&name)) {
            return Ok(family);
        }
        Self::refuse_known(what, name)?;
        let known: Vec<_> = FAMILIES.iter().flat_map(names).copied().collect();
        bail!("unknown {what} {name:?}: expected one of {}", known.join(", "))
    }
}
