use anyhow::{Context, Result};
use candle_core::DType::{F32, U32};
use candle_core::Tensor;
use candle_moe_ops::{GroupScore, Scoring};
use support::compare::{exactly, nmse, values};
use support::reference;

use super::Case;
use super::checks::{all_zero, bound, compare, gradients};
use crate::backend::Backend;
use crate::cases::for_seeds;
use crate::cases::router::{SCORINGS, build, variants};
use crate::inputs::{INF, NAN, Random, VIEWS, View, tensor};

pub fn cases() -> Vec<Vec<Case>> {
    vec![cases![Nothing;
        router_with_every_scoring, router_with_random_options, router_whose_scores_underflow,
        router_of_non_finite_logits, router_of_nothing, router_whose_ids_are_overwritten,
        router_of_a_long_peaked_row, sparsemixer,
    ]]
}

fn weights(backend: &Backend, options: &reference::Router, logits: &Tensor) -> Result<Tensor> {
    Ok(build(backend, options, View::Contiguous)?.route(logits)?.weights().clone())
}

/// `logits` are `[T, E]`. Tokens whose picks a small step could change are left out of the loss.
fn check(
    backend: &Backend,
    view: View,
    options: &reference::Router,
    logits: Tensor,
) -> Result<Tensor> {
    let ((tokens, experts), k) = (logits.dims2()?, options.k);
    let mut seed = Random::new(7).normals(tokens * k, 1.0);
    for (row, seed) in values(&logits)?.chunks(experts).zip(seed.chunks_mut(k)) {
        let picks = options.route(row);
        let is_near = |id: usize| row.iter().filter(|&&x| (x - row[id]).abs() < 1e-3).count() > 1;
        if picks.too_close || picks.ids.into_iter().any(is_near) {
            seed.fill(0.0);
        }
    }
    let (bound, seed, inputs) = (bound(F32), tensor(&seed, (tokens, k), F32)?, [logits]);
    let expected =
        |v: &[Vec<f64>]| v[0].chunks(experts).flat_map(|row| options.route(row).weights).collect();
    let got = gradients(backend, view, &inputs, &|t| weights(backend, options, &t[0]), &seed)?;
    compare(&got, &inputs, &expected, &seed, bound).context(format!("{options:?}, {view:?}"))?;
    Ok(got[0].clone())
}

fn router_with_every_scoring(backend: &Backend) -> Result<()> {
    let mut random = Random::new(1);
    for (tokens, experts, k) in [(6, 8, 2), (5, 40, 35), (70, 300, 8)] {
        for options in variants(k) {
            check(
                backend,
                View::Contiguous,
                &options,
                random.normal(&[tokens, experts], 3.0, F32)?,
            )?;
        }
    }
    Ok(())
}

fn router_with_random_options(backend: &Backend) -> Result<()> {
    for_seeds(backend, 60, |random| {
        let score = random.pick(&[GroupScore::Max, GroupScore::TopTwoSum]);
        let options = reference::Router {
            k: random.between(2, 5),
            scoring: random.pick(&SCORINGS),
            renormalize: random.chance(0.5),
            bias: random.chance(0.5).then(|| random.normals(24, 0.1)),
            groups: random.pick(&[None, Some((4, 2, score))]),
            scale: random.pick(&[1.0, 2.5, -0.5]),
            sparsemixer: None,
        };
        let dtype = random.pick(backend.float_types());
        check(backend, random.pick(&VIEWS), &options, random.normal(&[8, 24], 1.5, dtype)?)
            .map(drop)
    })
}

fn sparsemixer(backend: &Backend) -> Result<()> {
    let mut random = Random::new(2);
    for (jitter, experts, view) in [(0.1, 16, VIEWS[1]), (0.3, 40, VIEWS[2]), (0.7, 3, VIEWS[0])] {
        let options = reference::Router { scale: 1.5, ..reference::Router::sparsemixer(jitter) };
        check(backend, view, &options, random.normal(&[20, experts], 2.0, F32)?)?;
    }
    let logits = tensor(&[1.4, NAN, -INF, 1.5, -INF, -INF, -INF, -INF], (2, 4), F32)?;
    all_zero(
        &check(backend, View::Contiguous, &reference::Router::sparsemixer(0.1), logits)?.get(1)?,
    )
}

fn router_whose_scores_underflow(backend: &Backend) -> Result<()> {
    let logits = [[-200., -201., -199.5, -300.], [-20., -21., -19.5, -25.], [-4., -5., -3.5, -6.]];
    variants(3).try_for_each(|options| {
        check(backend, View::Contiguous, &options, tensor(&logits.concat(), (3, 4), F32)?).map(drop)
    })
}

/// Two large scores among many that a running f32 sum would round away.
fn router_of_a_long_peaked_row(backend: &Backend) -> Result<()> {
    let (mut row, seed) = (vec![0.0; 151_936], [1.0, -0.25]);
    row[..2].fill(17.0);
    let sum: f64 = row.iter().map(|logit: &f64| logit.exp()).sum();
    let shares: Vec<_> = row.iter().map(|logit| logit.exp() / sum).collect();
    let total = shares[0] * seed[0] + shares[1] * seed[1];
    let of_logit = |(id, share): (usize, &f64)| share * (seed.get(id).unwrap_or(&0.0) - total);
    let expected: Vec<_> = shares.iter().enumerate().map(of_logit).collect();

    let options = reference::Router { renormalize: false, ..reference::Router::top_k(2) };
    let (logits, seed) = ([tensor(&row, row.len(), F32)?], tensor(&seed, 2, F32)?);
    let op = |t: &[Tensor]| weights(backend, &options, &t[0]);
    let got = &gradients(backend, View::Contiguous, &logits, &op, &seed)?[0];
    nmse(got, &expected, bound(F32))?;
    nmse(&got.narrow(0, 2, row.len() - 2)?, &expected[2..], bound(F32)).context("those not picked")
}

fn router_of_non_finite_logits(backend: &Backend) -> Result<()> {
    for options in variants(3) {
        let logits = tensor(&[0.5, NAN, -INF, 1.5, -INF, -INF, -INF, -INF], (2, 4), F32)?;
        let got = check(backend, View::Contiguous, &options, logits)?;
        all_zero(&got.get(0)?.narrow(0, 1, 2)?)?;
        all_zero(&got.get(1)?)?;

        let (logits, seed) = (tensor(&[INF, 1., INF, 0.], 4, F32)?, tensor(&[1., 2., 3.], 3, F32)?);
        let got = gradients(
            backend,
            View::Contiguous,
            &[logits],
            &|t| weights(backend, &options, &t[0]),
            &seed,
        )?;
        let rest = values(&got[0])?[1];
        anyhow::ensure!(
            rest.is_finite() && (options.scoring != Scoring::Softmax || rest == 0.0),
            "{options:?}"
        );
        exactly(&got[0], &[0., rest, 0., 0.]).context(format!("{options:?}"))?;
    }
    Ok(())
}

fn router_of_nothing(backend: &Backend) -> Result<()> {
    for (tokens, scale) in [(0, 1.0), (3, 0.0)] {
        let options = reference::Router { scale, ..reference::Router::top_k(2) };
        let mut random = Random::new(3);
        let (logits, seed) =
            (random.normal(&[tokens, 4], 1.0, F32)?, random.normal(&[tokens, 2], 1.0, F32)?);
        all_zero(
            &gradients(
                backend,
                View::Contiguous,
                &[logits],
                &|t| weights(backend, &options, &t[0]),
                &seed,
            )?[0],
        )?;
    }
    Ok(())
}

/// The caller holds the ids that the backward pass reads. One past the experts would reach the next
/// token's gradient, and the largest would leave the buffer.
fn router_whose_ids_are_overwritten(backend: &Backend) -> Result<()> {
    let (mut random, tokens, experts, k) = (Random::new(4), 3, 8, 2);
    let logits = [random.normal(&[tokens, experts], 1.0, F32)?];
    let seed = random.normal(&[tokens, k], 1.0, F32)?;
    for (scoring, id) in SCORINGS.into_iter().flat_map(|s| [(s, experts as u32), (s, u32::MAX)]) {
        let options = reference::Router { scoring, ..reference::Router::top_k(k) };
        let op = |t: &[Tensor]| {
            let routing = build(backend, &options, View::Contiguous)?.route(&t[0])?;
            let ids = tensor(&vec![id.into(); tokens * k], (tokens, k), U32)?;
            routing.ids().slice_set(&backend.put(&ids)?, 0, 0)?;
            Ok(routing.weights().clone())
        };
        let got = gradients(backend, View::Contiguous, &logits, &op, &seed);
        got.and_then(|got| all_zero(&got[0])).context(format!("{scoring:?}, id {id}"))?;
    }
    Ok(())
}
