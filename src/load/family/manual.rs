//! The table in `docs/families.md`, which is made from the rows.

use super::{
    ActivationRule, Aliases, BESIDE, Clamp, Family, Grouping, Picking, Renormalize, SharedWeight,
};
use crate::spec::Scoring;

fn quoted(names: Aliases) -> String {
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

fn chosen(phrases: &[(bool, &str)]) -> String {
    phrases.iter().filter(|each| each.0).map(|each| each.1).collect::<Vec<_>>().join(", ")
}

/// When the weights are renormalised, and the default scale. A row that has no `model_type` shows
/// its architecture's.
fn weighting(family: &Family) -> (&'static str, String) {
    let gguf = family.gguf;
    let (rule, scale) = match (family.model_types, gguf.stores_renormalize, gguf.renormalize) {
        ([_, ..], ..) => (family.renormalize, family.scale.map(|(_, default)| default)),
        (_, true, default) => (Renormalize::ByKey(default), gguf.stores_scale.then_some(1.0)),
        (_, _, true) => (Renormalize::Always, gguf.stores_scale.then_some(1.0)),
        (_, _, false) => (Renormalize::Never, gguf.stores_scale.then_some(1.0)),
    };
    let when = match rule {
        Renormalize::Always => "always",
        Renormalize::ByKey(true) => "by default",
        Renormalize::ByKey(false) => "if asked",
        Renormalize::ByKeyUnlessSoftmax => "softmax always, sigmoid by default",
        Renormalize::InPlaceOfScale => "if asked, in place of the scale",
        Renormalize::Never => "never",
    };
    (when, scale.map(|scale| scale.to_string()).unwrap_or_default())
}

fn row(family: &Family) -> String {
    let scores = |scoring| family.picking != Picking::Sparsemixer && family.scoring == scoring;
    let routing = chosen(&[
        (scores(Scoring::Softmax), "softmax"),
        (scores(Scoring::Sigmoid), "sigmoid"),
        (scores(Scoring::SqrtSoftplus), "sqrt-softplus"),
        (family.picking == Picking::Sparsemixer, "sparsemixer"),
        (!family.selection_bias.is_empty(), "bias"),
        (family.grouping != Grouping::None, "groups"),
        (matches!(family.picking, Picking::ByTokenAtFirst(1..)), "by token id"),
        (family.weighs_input, "weighs the input"),
    ]);
    let weight = family.shared.map(|shared| shared.weight);
    let is_named = |name| matches!(family.activation, ActivationRule::Named(_, own) if own == name);
    let parts = chosen(&[
        (weight == Some(SharedWeight::One), "shared expert"),
        (weight == Some(SharedWeight::Gate), "gated shared expert"),
        (weight == Some(SharedWeight::Average), "averaged shared expert"),
        (
            family.shared.is_some_and(|shared| shared.modules[0].starts_with(BESIDE)),
            "stored beside the block",
        ),
        (family.identity_experts.is_some(), "identity experts"),
        (family.input_norms.is_some(), "input norms"),
        (family.expert_scale.is_some(), "a scale for each expert"),
        (family.latent.is_some(), "latent space"),
        (family.has_biases, "biases"),
        (!family.is_gated, "ungated"),
        (is_named("relu2"), "ReLU²"),
        (is_named("gelu_pytorch_tanh"), "GELU"),
        (is_named("situ") || family.activation == ActivationRule::SoftCaps, "SiTU"),
        (family.activation == ActivationRule::SwigluOai, "clamped SwiGLU"),
        (matches!(family.clamp, Clamp::Before { .. }), "clamp before SiLU"),
        (family.clamp == Clamp::After, "clamp after SiLU"),
    ]);
    let block = match family.block {
        _ if family.model_types.is_empty() => String::new(),
        "" => "the layer".to_owned(),
        module => format!("`{module}`"),
    };
    let (types, architectures) = (quoted(family.model_types), quoted(family.gguf.names));
    let (when, scale) = weighting(family);
    format!("| {types} | {architectures} | {block} | {routing} | {when} | {scale} | {parts} |\n")
        .replace("  ", " ")
}

#[test]
fn the_manual_lists_every_family() {
    let table: String = Family::all().map(row).collect();
    let manual = include_str!("../../../docs/families.md").replace('\r', "");
    assert!(
        manual.contains(&format!("|---|\n{table}\n")),
        "docs/families.md needs these rows:\n{table}"
    );
}

#[test]
fn no_name_is_in_two_rows() {
    for names in [|family: &Family| family.model_types, |family: &Family| family.gguf.names] {
        let mut all: Vec<_> = Family::all().flat_map(names).collect();
        all.sort_unstable();
        assert_eq!(all.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}
