//! Gradients from `tests/fixtures/gradients/make.py`.

use std::collections::HashMap;

use anyhow::{Context, Result};
use candle_core::{Device, Module, Tensor};
use candle_moe_ops::{
    ExpertWeights, Experts, MoeLayer, Router, Routing, Softmax, log_softmax, mul_mat_id, softmax,
};
use candle_nn::Linear;
use support::compare::{nmse, values};

use super::Case;
use super::checks::gradients;
use crate::backend::Backend;
use crate::cases::router::SCORINGS;
use crate::inputs::View;
use crate::sets::{ACTIVATION_NAMES, ACTIVATIONS};

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing; pytorch_softmaxes, pytorch_routers, pytorch_product, pytorch_experts, pytorch_layer],
    ]
}

/// A case's inputs by name, and the fixture's `ids`.
type Given<'a> = HashMap<&'a str, Tensor>;

fn check(
    backend: &Backend,
    case: &str,
    op: impl Fn(&Given) -> candle_core::Result<Tensor>,
) -> Result<()> {
    let file = include_bytes!("../../../fixtures/gradients/gradients.safetensors");
    let all = candle_core::safetensors::load_buffer(file, &Device::Cpu)?;
    let seed = all.get(&format!("{case}.seed")).context(format!("no {case} in the fixture"))?;
    let names = all
        .keys()
        .filter_map(|key| key.strip_prefix(case)?.strip_prefix('.')?.strip_suffix(".grad"));
    let mut names: Vec<_> = names.collect();
    names.sort_unstable();
    let inputs: Vec<_> = names.iter().map(|name| all[&format!("{case}.{name}")].clone()).collect();
    let op = |t: &[Tensor]| {
        let ids = ("ids", backend.put(&all["ids"])?);
        Ok(op(&names.iter().copied().zip(t.iter().cloned()).chain([ids]).collect())?)
    };
    let got = gradients(backend, View::Contiguous, &inputs, &op, seed)?;
    got.iter().zip(&names).try_for_each(|(got, name)| {
        nmse(got, &values(&all[&format!("{case}.{name}.grad")])?, 1e-10)
            .context(format!("{case}.{name}"))
    })
}

fn matrices(given: &Given, name: &str) -> candle_core::Result<ExpertWeights> {
    let part = |suffix: &str| &given[&*format!("{name}{suffix}")];
    let weights =
        ExpertWeights::from_tensor(part(""))?.scale(part(".scale"))?.bias(part(".bias"))?;
    weights.adapter(part(".a"), part(".b"), 0.5)
}

fn experts(given: &Given, prefix: &str) -> candle_core::Result<Experts> {
    Experts::from_fused(
        matrices(given, &format!("{prefix}gate_up"))?,
        matrices(given, &format!("{prefix}down"))?,
    )
}

fn pytorch_softmaxes(backend: &Backend) -> Result<()> {
    check(backend, "softmax", |given| softmax(&given["xs"], 0))?;
    check(backend, "log_softmax", |given| log_softmax(&given["xs"], 1))?;
    check(backend, "attention", |given| {
        let op =
            Softmax::new().scale(0.25).softcap(5.0).causal().valid_len(10).mask(&given["mask"]);
        op.alibi(&given["slopes"]).sinks(&given["sinks"]).apply(&given["xs"], 3)
    })
}

fn pytorch_routers(backend: &Backend) -> Result<()> {
    for (name, scoring) in ["softmax", "sigmoid", "sqrt_softplus"].into_iter().zip(SCORINGS) {
        for renormalize in [false, true] {
            let router = Router::top_k(3).scoring(scoring).renormalize(renormalize).scale(2.5);
            let weights = |given: &Given| Ok(router.route(&given["logits"])?.weights().clone());
            check(backend, &format!("router.{name}.{renormalize}"), weights)?;
        }
    }
    Ok(())
}

fn pytorch_product(backend: &Backend) -> Result<()> {
    check(backend, "mul_mat_id", |given| {
        mul_mat_id(&matrices(given, "up")?, &given["xs"], &given["ids"])
    })
}

fn pytorch_experts(backend: &Backend) -> Result<()> {
    ACTIVATION_NAMES.into_iter().zip(ACTIVATIONS).try_for_each(|(name, activation)| {
        check(backend, &format!("experts.{name}"), |given| {
            let routing = Routing::new(given["weights"].clone(), given["ids"].clone())?;
            experts(given, "")?.activation(activation).forward(&given["xs"], &routing)
        })
    })
}

fn pytorch_layer(backend: &Backend) -> Result<()> {
    check(backend, "layer", |given| {
        let gate = Linear::new(given["gate"].clone(), Some(given["gate.bias"].clone()));
        let shared_gate = Linear::new(given["shared_gate"].clone(), None);
        let layer = MoeLayer::new(gate, Router::top_k(2), experts(given, "")?)?;
        layer.shared(experts(given, "shared.")?, Some(shared_gate))?.forward(&given["xs"])
    })
}
