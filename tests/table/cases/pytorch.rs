//! Results from `tests/fixtures/pytorch/make.py`, which check the reference's reading of each op too.

use std::collections::HashMap;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use candle_moe_ops::{
    ExpertWeights, Experts, GroupScore, Router, Routing, Scoring, Softmax, log_softmax, mul_mat_id,
    softmax,
};
use support::compare::{exactly, log_probabilities, nmse, probabilities, values};

use super::Case;
use crate::backend::Backend;
use crate::sets::{ACTIVATION_NAMES, ACTIVATIONS};

pub fn cases() -> Vec<Vec<Case>> {
    vec![cases![Nothing; softmaxes, attention, routers, products, activations]]
}

struct Fixture<'a>(&'a Backend, HashMap<String, Tensor>);

impl<'a> Fixture<'a> {
    fn load(backend: &'a Backend) -> Result<Self> {
        let file = include_bytes!("../../fixtures/pytorch/ops.safetensors");
        Ok(Self(backend, candle_core::safetensors::load_buffer(file, &Device::Cpu)?))
    }

    fn input(&self, name: &str) -> Result<Tensor> {
        self.0.put(self.1.get(name).context(format!("no {name} in the fixture"))?)
    }

    fn result(&self, name: &str) -> Result<Vec<f64>> {
        values(self.1.get(name).context(format!("no {name} in the fixture"))?)
    }

    fn weights(&self, name: &str) -> Result<ExpertWeights> {
        let bias = self.input(&format!("{name}.bias"))?;
        Ok(ExpertWeights::from_tensor(&self.input(name)?)?.bias(&bias)?)
    }
}

fn softmaxes(backend: &Backend) -> Result<()> {
    let fixture = Fixture::load(backend)?;
    let xs = fixture.input("softmax.xs")?;
    (0..2).try_for_each(|dim| {
        probabilities(&softmax(&xs, dim)?, &fixture.result(&format!("softmax.{dim}"))?)?;
        log_probabilities(&log_softmax(&xs, dim)?, &fixture.result(&format!("log_softmax.{dim}"))?)
    })
}

fn attention(backend: &Backend) -> Result<()> {
    let fixture = Fixture::load(backend)?;
    let op =
        Softmax::new().scale(0.25).softcap(5.0).causal().mask(&fixture.input("attention.mask")?);
    let op =
        op.alibi(&fixture.input("attention.slopes")?).sinks(&fixture.input("attention.sinks")?);
    probabilities(&op.apply(&fixture.input("attention.xs")?, 3)?, &fixture.result("attention")?)
}

fn routers(backend: &Backend) -> Result<()> {
    let fixture = Fixture::load(backend)?;
    let (top, logits) = (Router::top_k(4), fixture.input("router.logits")?);
    let biased = top.clone().selection_bias(&fixture.input("router.bias")?).scale(2.5);
    let routers = [
        ("softmax", top.clone()),
        ("softmax_groups", top.renormalize(false).groups(4, 2, GroupScore::Max)),
        (
            "sigmoid_groups",
            biased.clone().scoring(Scoring::Sigmoid).groups(4, 2, GroupScore::TopTwoSum),
        ),
        ("sqrt_softplus", biased.scoring(Scoring::SqrtSoftplus)),
    ];
    routers.into_iter().try_for_each(|(name, router)| {
        let routing = router.route(&logits)?;
        exactly(routing.ids(), &fixture.result(&format!("router.{name}.ids"))?).context(name)?;
        probabilities(routing.weights(), &fixture.result(&format!("router.{name}.weights"))?)
            .context(name)
    })
}

fn products(backend: &Backend) -> Result<()> {
    let fixture = Fixture::load(backend)?;
    let ys =
        mul_mat_id(&fixture.weights("gate_up")?, &fixture.input("xs")?, &fixture.input("ids")?)?;
    nmse(&ys, &fixture.result("mul_mat_id")?, 1e-10)
}

fn activations(backend: &Backend) -> Result<()> {
    let fixture = Fixture::load(backend)?;
    let experts = Experts::from_fused(fixture.weights("gate_up")?, fixture.weights("down")?)?;
    let routing = Routing::new(fixture.input("weights")?, fixture.input("ids")?)?;
    ACTIVATION_NAMES.into_iter().zip(ACTIVATIONS).try_for_each(|(name, activation)| {
        let ys = experts.clone().activation(activation).forward(&fixture.input("xs")?, &routing)?;
        nmse(&ys, &fixture.result(&format!("experts.{name}"))?, 3e-10).context(name)
    })
}
