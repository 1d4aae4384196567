//! The keys that bear on routing or experts in any family, and what each says about a block.
//!
//! A family reads a few of them. Any other that a config has must say what the block does anyway:
//! otherwise the model's own code may differ from its family's, and the config is refused.

use candle_core::{Result, bail};
use serde_json::Value;

use super::json::{Keys, number, size, sizes};
use super::model::{Model, PerLayer, activation_named, scoring_named};
use super::sparse::enumerated;
use crate::spec::{Activation, Scoring};

/// The names that one setting goes by, and whether a value of it describes a model.
type Setting = (&'static [&'static str], fn(&Value, &Model) -> bool);

const EXPERTS: &[Setting] = &[
    (
        &["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"],
        |value, model| equals(value, &model.count),
    ),
    (
        &[
            "moe_intermediate_size",
            "expert_intermediate_size",
            "expert_ffn_hidden_size",
            "expert_hidden_dim",
        ],
        |value, model| equals(value, &model.width),
    ),
    (&["moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size"], |value, model| {
        size(value) == model.latent.or(Some(model.hidden))
    }),
    (&["mlp_bias", "use_bias"], |value, model| value == model.has_linear_bias),
    (&["hidden_act", "hidden_activation", "mlp_hidden_act"], |value, model| {
        match model.activation {
            // gpt-oss's own configs say silu.
            Activation::SwigluOai { .. } => value == "silu" || value == "swigluoai",
            // And so do Inkling's.
            Activation::Situ { .. } => value == "silu" || value == "situ",
            activation => value.as_str().and_then(activation_named) == Some(activation),
        }
    }),
    (&["zero_expert_type"], |value, _| value == "identity"),
    (&["swiglu_alpha"], |value, model| match model.activation {
        Activation::SwigluOai { alpha, .. } => number(value) == Some(alpha),
        _ => number(value) == Some(1.0),
    }),
    (
        &[
            "swiglu_limit",
            "swiglu_limits",
            "swiglu_limits_shared",
            "expert_swiglu_limit_list",
            "share_expert_swiglu_limit_list",
        ],
        |value, model| {
            each(value, |value| match model.activation {
                Activation::SwigluOai { limit, .. } => number(value) == Some(limit),
                _ => is_off(value) || number(value) == Some(f64::INFINITY),
            })
        },
    ),
];

const SHARED_EXPERT: &[Setting] = &[
    (
        &[
            "shared_expert_intermediate_size",
            "shared_experts_intermediate_size",
            "shared_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "share_expert_dim",
            "share_expert_dims",
        ],
        |value, model| equals(value, &model.shared_width),
    ),
    (
        &["n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts"],
        |value, model| {
            each(value, |count| match size(count) {
                // One shared expert may have a width of its own.
                Some(1) => !model.shared_width.is_zero(),
                Some(count) => {
                    let widths = model.width.0.iter().map(|width| width.saturating_mul(count));
                    PerLayer(widths.collect()) == model.shared_width
                }
                None => false,
            })
        },
    ),
    (&["use_mixed_mlp_moe"], |value, model| value == !model.shared_width.is_zero()),
    (&["shared_expert_combination_strategy"], |value, _| value == "sum"),
];

const ROUTING: &[Setting] = &[
    (
        &[
            "num_experts_per_tok",
            "num_experts_per_token",
            "experts_per_token",
            "top_k_experts",
            "moe_topk",
            "moe_top_k",
            "moe_k",
        ],
        |value, model| equals(value, &model.top_k),
    ),
    (
        &[
            "scoring_func",
            "score_func",
            "score_function",
            "expert_selection_fn",
            "moe_gate_act",
            "moe_router_activation",
            "moe_router_activation_func",
            "router_score_func",
            "router_score_function",
        ],
        |value, model| value.as_str().and_then(scoring_named) == Some(model.scoring),
    ),
    // It divides the logits.
    (&["gate_temp"], |value, _| number(value) == Some(1.0)),
    (&["moe_router_use_sigmoid"], |value, model| value == (model.scoring == Scoring::Sigmoid)),
    (&["norm_topk_prob", "norm_expert_weight", "moe_renormalize", "route_norm"], |value, model| {
        value == model.renormalize
    }),
    // The router puts no floor under the sum that it divides by. ERNIE's is too low to matter.
    (&["moe_norm_min"], |value, _| number(value).is_some_and(|floor| floor <= 1e-12)),
    (
        &[
            "routed_scaling_factor",
            "moe_routed_scaling_factor",
            "moe_router_scaling_factor",
            "router_scaling_factor",
            "route_scale",
            "router_scale",
        ],
        |value, model| number(value) == Some(model.scale),
    ),
    (&["n_group", "num_expert_group", "num_expert_groups"], |value, model| {
        size(value).map(|count| count.max(1)) == Some(model.groups.map_or(1, |groups| groups.count))
    }),
    (&["topk_group", "num_limited_groups"], |value, model| {
        size(value).map(|keep| keep.max(1)) == Some(model.groups.map_or(1, |groups| groups.keep))
    }),
    (&["use_grouped_topk", "group_limited_greedy"], |value, model| {
        value == true || value == model.groups.is_some_and(|groups| groups.keep < groups.count)
    }),
    (&["topk_method"], |value, model| match value.as_str() {
        Some("noaux_tc") => model.has_selection_bias,
        Some("group_limited_greedy") => !model.has_selection_bias,
        Some("greedy") => {
            !model.has_selection_bias
                && model.groups.is_none_or(|groups| groups.keep == groups.count)
        }
        _ => false,
    }),
    (
        &[
            "use_expert_bias",
            "use_routing_bias",
            "use_moe_router_bias",
            "moe_router_enable_expert_bias",
            "moe_use_aux_free",
            "router_expert_bias",
        ],
        |value, model| value == model.has_selection_bias,
    ),
    (&["router_bias"], |value, model| value == model.family.has_biases),
    (&["moe_apply_router_weight_on_input"], |value, model| value == model.family.weighs_input),
];

const DENSE_LAYERS: &[Setting] = &[
    (&["enable_moe_block", "use_moe", "is_moe"], |value, _| value == true),
    (
        &[
            "first_k_dense_replace",
            "num_dense_layers",
            "num_dense_blocks",
            "dense_mlp_idx",
            "moe_layer_num_skipped",
            "moe_layer_start_index",
        ],
        |value, model| size(value).is_some_and(|first| sparse(model).all(|layer| layer >= first)),
    ),
    (&["moe_layer_end_index"], |value, model| {
        value == -1 || size(value).is_some_and(|last| sparse(model).all(|layer| layer <= last))
    }),
    (
        &["decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"],
        |value, model| {
            size(value)
                .is_some_and(|step| sparse(model).all(|layer| (layer + 1).is_multiple_of(step)))
        },
    ),
    (&["moe_layer_freq"], |value, model| match value {
        Value::Array(flags) => marks(model, flags.iter().map(|flag| !is_off(flag))),
        _ => size(value).is_some_and(|step| sparse(model).all(|layer| layer.is_multiple_of(step))),
    }),
    (&["moe_every_n_layer", "expert_layer_period"], |value, _| size(value) == Some(1)),
    (&["mlp_only_layers"], |value, model| {
        sizes(value).is_some_and(|dense| dense.into_iter().all(|layer| !model.has_experts(layer)))
    }),
    (&["moe_layers", "moe_layers_enum"], |value, model| {
        enumerated(value)
            .is_some_and(|listed| marks(model, (0..model.depth).map(|n| listed.contains(&n))))
    }),
    (&["mlp_layer_types", "layers_block_type", "layer_types"], |value, model| {
        let is_sparse = |kind: &Value| kind == "sparse" || kind == "moe";
        // Most such lists only name kinds of attention.
        each(value, |kind| !is_sparse(kind) && kind != "dense")
            || value.as_array().is_some_and(|kinds| marks(model, kinds.iter().map(is_sparse)))
    }),
    (&["hybrid_override_pattern"], |value, model| {
        value.as_str().is_some_and(|kinds| marks(model, kinds.chars().map(|kind| kind == 'E')))
    }),
];

/// What only the families that read these keys do, or none.
const UNSUPPORTED: &[Setting] = &[(
    &[
        "block_configs",
        "expert_capacity",
        "expert_layer_offset",
        "latent_moe_use_norm",
        "mlp_gate_softcap",
        "mlp_up_softcap",
        "moe_drop_tokens",
        "moe_layer_offset",
        "moe_router_logit_softcapping",
        "num_hash_layers",
        "router_hidden_size",
        "scale_router_input",
        "shared_expert_sink",
        "use_dynamic_rsf",
        "zero_expert_num",
    ],
    |value, _| each(value, is_off),
)];

fn settings() -> impl Iterator<Item = &'static Setting> {
    [EXPERTS, SHARED_EXPERT, ROUTING, DENSE_LAYERS, UNSUPPORTED].into_iter().flatten()
}

/// Whether a value `holds`, or each of a list that has one for each layer.
fn each(value: &Value, holds: impl Fn(&Value) -> bool) -> bool {
    value.as_array().map_or_else(|| holds(value), |values| values.iter().all(&holds))
}

fn equals(value: &Value, expected: &PerLayer) -> bool {
    sizes(value).is_some_and(|sizes| PerLayer(sizes) == *expected)
}

fn is_off(value: &Value) -> bool {
    value.is_null() || value == false || number(value) == Some(0.0)
}

/// The layers that have experts.
fn sparse(model: &Model) -> impl Iterator<Item = usize> {
    (0..model.depth).filter(|&layer| model.has_experts(layer))
}

/// Whether `flags`, one for each layer, mark just those that have experts.
fn marks(model: &Model, flags: impl Iterator<Item = bool>) -> bool {
    flags.take(model.depth).enumerate().all(|(layer, flag)| flag == model.has_experts(layer))
}

/// Refuses any of the `keys` that `model` was not read from, if it describes another model.
pub(super) fn check(keys: &Keys, model: &Model, model_type: &str) -> Result<()> {
    for (names, describes) in settings() {
        for name in names.iter().filter(|name| !model.family.unrelated_keys.contains(name)) {
            if let Some((place, value)) = keys.unread(name).find(|(_, v)| !describes(v, model)) {
                bail!(
                    "{name} is {:.80}{place}, which cannot be honoured: the blocks of this \
                     {model_type} model work otherwise. If the model ignores this key, remove it",
                    value.to_string()
                )
            }
        }
    }
    Ok(())
}

pub(super) fn bears_on_blocks(key: &str) -> bool {
    settings().any(|(names, _)| names.contains(&key))
}
