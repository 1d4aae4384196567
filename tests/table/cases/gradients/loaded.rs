//! The parts of a layer that only a loader can give it, forward and backward.

use anyhow::{Context, Result};
use candle_core::DType::{F32, I64};
use candle_core::{Device, Module, Tensor};
use candle_moe_ops::{MoeConfig, MoeLayer, Scoring};
use candle_nn::VarBuilder;
use serde_json::{Value, json};
use support::compare::{exactly, nmse, probabilities, values};
use support::reference;

use super::Case;
use super::checks::{bound, compare, gradients};
use crate::backend::Backend;
use crate::cases::router::{build, variants};
use crate::inputs::{ID_TYPES, Random, VIEWS, View, tensor};

pub fn cases() -> Vec<Vec<Case>> {
    vec![cases![Nothing; loaded_token_table, loaded_identity_experts]]
}

/// H, and the rows of the gate.
const CHOICES: usize = 40;
const SLOTS: usize = 3;

/// A layer whose logits are its input, and whose `count` experts give zeros.
fn load(
    backend: &Backend,
    mut config: Value,
    count: usize,
    others: Vec<(&str, Tensor)>,
) -> Result<MoeLayer> {
    config["hidden_size"] = json!(CHOICES);
    config["n_routed_experts"] = json!(count);
    config["num_experts_per_tok"] = json!(SLOTS);
    let zeros = |dims: &[usize]| Tensor::zeros(dims, F32, &Device::Cpu);
    let stacks = [
        ("experts.gate_up_proj", zeros(&[count, 2, CHOICES])?),
        ("experts.down_proj", zeros(&[count, CHOICES, 1])?),
    ];
    let tensors = others.into_iter().chain(stacks).map(|(name, tensor)| (name.to_owned(), tensor));
    let vb = VarBuilder::from_tensors(tensors.collect(), F32, &Device::Cpu);
    let config = MoeConfig::from_json(&config.to_string())?.layer(0).context("a dense layer")?;
    Ok(MoeLayer::load(&config, vb)?.to_device(backend.put(&zeros(&[1])?)?.device())?)
}

fn loaded_token_table(backend: &Backend) -> Result<()> {
    let table = [[39, 0, 7], [5, 5, 33], [2, 9, 2]];
    let config = json!({"model_type": "deepseek_v4", "moe_intermediate_size": 1, "vocab_size": 3});
    let zeros = |dims| Tensor::zeros(dims, F32, &Device::Cpu);
    let layer = load(
        backend,
        config,
        CHOICES,
        vec![
            ("gate.weight", Tensor::eye(CHOICES, F32, &Device::Cpu)?),
            (
                "gate.tid2eid",
                tensor(
                    &table.concat().into_iter().map(|id| id as f64).collect::<Vec<_>>(),
                    (3, SLOTS),
                    I64,
                )?,
            ),
            ("shared_experts.gate_proj.weight", zeros((1, CHOICES))?),
            ("shared_experts.up_proj.weight", zeros((1, CHOICES))?),
            ("shared_experts.down_proj.weight", zeros((CHOICES, 1))?),
        ],
    )?;
    let mut random = Random::new(1);
    for (turn, options) in variants(SLOTS).enumerate() {
        let (options, id_type) = (reference::Router { scale: 1.5, ..options }, ID_TYPES[turn % 3]);
        let beyond = [f64::from(u32::MAX), -1.0, (1u64 << 32) as f64][turn % 3];
        let tokens = [1., 0., 3., 2., beyond, 0.];
        let row = |token: f64| (token >= 0.0).then(|| table.get(token as usize)).flatten();
        let weights = |v: &[Vec<f64>]| {
            let of_token = |(logits, &token): (&[f64], &f64)| {
                let Some(ids) = row(token) else { return [0.0; SLOTS] };
                let score = |id: usize| match options.scoring {
                    Scoring::Softmax => {
                        logits[id].exp() / logits.iter().map(|x| x.exp()).sum::<f64>()
                    }
                    Scoring::Sigmoid => reference::sigmoid(logits[id]),
                    _ => logits[id].exp().ln_1p().sqrt(),
                };
                let sum = if options.renormalize { ids.map(score).iter().sum() } else { 1.0 };
                ids.map(|id| options.scale * score(id) / sum)
            };
            v[0].chunks(CHOICES).zip(&tokens).flat_map(of_token).collect::<Vec<_>>()
        };
        let layer = layer.clone().with_router(build(backend, &options, View::Contiguous)?)?;
        let token_ids = VIEWS[turn % 5].of(backend, &tensor(&tokens, (2, 3), id_type)?)?;
        let xs = [random.normal(&[2, 3, CHOICES], 2.0, F32)?];
        let routing = layer.route_tokens(&backend.put(&xs[0])?, &token_ids)?;
        let ids =
            tokens.iter().flat_map(|&token| row(token).unwrap_or(&[0, 1, 2]).map(|id| id as f64));
        exactly(routing.ids(), &ids.collect::<Vec<_>>())?;
        probabilities(routing.weights(), &weights(&[values(&xs[0])?]))
            .context(format!("{options:?}"))?;

        let seed = random.normal(&[2, 3, SLOTS], 1.0, F32)?;
        let op = |t: &[Tensor]| Ok(layer.route_tokens(&t[0], &token_ids)?.weights().clone());
        let got = gradients(backend, View::Contiguous, &xs, &op, &seed)?;
        compare(&got, &xs, &weights, &seed, bound(F32)).context(format!("{options:?}"))?;
    }
    Ok(())
}

fn loaded_identity_experts(backend: &Backend) -> Result<()> {
    let config =
        json!({"model_type": "longcat_flash", "expert_ffn_hidden_size": 1, "zero_expert_num": 15});
    let layer = load(
        backend,
        config,
        CHOICES - 15,
        vec![
            ("router.classifier.weight", Tensor::eye(CHOICES, F32, &Device::Cpu)?),
            ("router.e_score_correction_bias", Tensor::zeros(CHOICES, F32, &Device::Cpu)?),
        ],
    )?;
    let options =
        reference::Router { renormalize: false, scale: 6.0, ..reference::Router::top_k(SLOTS) };
    let expected = |v: &[Vec<f64>]| {
        let of_token = |xs: &[f64]| {
            let picks = options.route(xs);
            let own = picks.ids.iter().zip(picks.weights).filter(|(id, _)| **id >= CHOICES - 15);
            let share: f64 = own.map(|(_, weight)| weight).sum();
            xs.iter().map(|x| x * share).collect::<Vec<_>>()
        };
        v[0].chunks(CHOICES).flat_map(of_token).collect::<Vec<_>>()
    };
    let mut random = Random::new(2);
    let (xs, seed) =
        ([random.normal(&[9, CHOICES], 2.0, F32)?], random.normal(&[9, CHOICES], 1.0, F32)?);
    for (tokens, view) in [1, 2, 9, 70, 300].into_iter().zip(VIEWS) {
        let xs = random.normal(&[tokens, CHOICES], 2.0, F32)?;
        nmse(&layer.forward(&view.of(backend, &xs)?)?, &expected(&[values(&xs)?]), 3e-10)?;
    }
    let got = gradients(backend, View::Contiguous, &xs, &|t| Ok(layer.forward(&t[0])?), &seed)?;
    compare(&got, &xs, &expected, &seed, bound(F32))
}
