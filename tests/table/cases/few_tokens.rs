//! Calls that reach each matrix-vector GPU kernel, and each way that one hands values to the next.

use anyhow::{Context, Result, ensure};
use candle_core::DType::{BF16, F32, I32, U32};
use candle_moe_ops::{Experts, Format, Routing};
use support::compare::{nmse, values};
use support::formats::FORMATS;
use support::reference;

use super::Case;
use super::mul_mat_id::check;
use crate::backend::Backend;
use crate::inputs::{INF, NAN, Random, tensor};
use crate::sets::{Kind, Plan, Set};

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing, FORMATS; lanes_take_several_pieces],
        cases![Nothing;
            each_projection_dense_rounded_or_exact, rows_past_shared_memory, fewer_pairs_than_experts,
            tokens_of_every_size, non_finite_hidden_values,
        ],
    ]
}

fn lanes_take_several_pieces(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(1);
    let weights = random.weights(format, (2, 37, 4352))?;
    check(
        backend,
        &weights,
        &random.normal(&[2, 4352], 1.0, BF16)?,
        &random.ids(&[2, 2], 2, U32)?,
    )?;

    // 25 slots of eight runs or more are more than a block takes at once.
    let plan =
        Plan { hidden: 256, width: 256, experts: 2, kind: Kind::Ungated, ..Plan::of(format) };
    let weights = backend.put(&(random.normal(&[1, 25], 0.1, F32)? + 0.5)?)?;
    let routing = Routing::new(weights, backend.put(&random.ids(&[1, 25], 3, U32)?)?)?;
    let xs = backend.put(&random.normal(&[1, 256], 1.0, F32)?)?;
    plan.draw(backend, &mut random)?.check(&xs, &routing).map(drop)
}

fn each_projection_dense_rounded_or_exact(backend: &Backend) -> Result<()> {
    let kinds = [(Format::F32, false), (Format::Q5_1, false), (Format::Q4_0, true)];
    let (plan, mut random) = (Plan::of(Format::Q4_0), Random::new(2));
    let (xs, routing) = plan.inputs(backend, 3)?;
    for choice in 0..27 {
        let mut draw = |kind: usize, n, k| {
            let (format, exact) = kinds[kind % 3];
            random.weights(format, (plan.experts, n, k))?.exact(exact).biased(&mut random)
        };
        let gate = draw(choice, plan.width, plan.hidden)?;
        let up = draw(choice / 3, plan.width, plan.hidden)?;
        let down = draw(choice / 9, plan.hidden, plan.width)?;
        let bound = 3.0 * gate.bound.max(up.bound).max(down.bound);
        let actual = Experts::new(gate.on(backend)?, up.on(backend)?, down.on(backend)?)?;
        let (gate, up, down) = (Some(gate.expected), up.expected, down.expected);
        let expected = reference::Experts { gate, up, down, activation: plan.activation };
        let set = Set { plan, actual, expected, bound };
        set.check(&xs, &routing).with_context(|| format!("choice {choice}"))?;
    }
    Ok(())
}

/// The longest row that a block rounds, and one group more.
fn rows_past_shared_memory(backend: &Backend) -> Result<()> {
    let mut random = Random::new(3);
    [32_768, 32_800].into_iter().try_for_each(|k| {
        let weights = random.weights(Format::Q8_0, (1, 40, k))?;
        let (xs, ids) = (random.normal(&[2, k], 1.0, F32)?, random.ids(&[2, 1], 1, U32)?);
        check(backend, &weights, &xs, &ids).map(drop)
    })
}

fn fewer_pairs_than_experts(backend: &Backend) -> Result<()> {
    let plan = Plan { experts: 40, ..Plan::of(Format::Q4_1) };
    let set = plan.draw(backend, &mut Random::new(4))?;
    [20, 21].into_iter().try_for_each(|tokens| {
        let (xs, routing) = plan.inputs(backend, tokens)?;
        set.check(&xs, &routing).map(drop)
    })
}

/// Each token is held to the bound on its own.
fn tokens_of_every_size(backend: &Backend) -> Result<()> {
    let (plan, mut random) = (Plan { hidden: 256, ..Plan::of(Format::Q4_1) }, Random::new(5));
    let (set, sizes) = (plan.draw(backend, &mut random)?, [1e5, 1e-9, 0.0, 1.0]);
    let rows: Vec<_> = sizes.iter().flat_map(|&size| random.normals(plan.hidden, size)).collect();
    let xs = backend.put(&tensor(&rows, (sizes.len(), plan.hidden), F32)?)?;
    let routing = plan.inputs(backend, sizes.len())?.1;
    let ys = set.actual.forward(&xs, &routing)?;
    for (token, expected) in set.expect(&xs, &routing)?.chunks(plan.hidden).enumerate() {
        nmse(&ys.get(token)?, expected, set.bound)
            .with_context(|| format!("a token of size {:e}", sizes[token]))?;
    }
    Ok(())
}

/// One hidden value of expert 1 is not finite. Rounding must not lose it, nor pass it to token 0.
fn non_finite_hidden_values(backend: &Backend) -> Result<()> {
    let mut random = Random::new(6);
    let up = random.weights(Format::Q8_0, (2, 64, 32))?.on(backend)?;
    let down = random.weights(Format::Q8_0, (2, 32, 64))?.on(backend)?;
    let xs = backend.put(&random.normal(&[2, 32], 1.0, F32)?)?;
    let ids = backend.put(&tensor(&[0.0, 1.0], (2, 1), I32)?)?;
    let routing = Routing::new(backend.put(&tensor(&[1.0; 2], (2, 1), F32)?)?, ids)?;
    for (value, row) in [(NAN, 0), (INF, 31), (NAN, 63)] {
        let mut bias = vec![0.0; 128];
        bias[64 + row] = value;
        let up = up.clone().bias(&backend.put(&tensor(&bias, (2, 64), F32)?)?)?;
        let ys = values(&Experts::ungated(up, down.clone())?.forward(&xs, &routing)?)?;
        let finite: Vec<_> = ys.iter().map(|y| y.is_finite()).collect();
        ensure!(finite == [[true; 32], [false; 32]].concat(), "{value} in row {row} gives {ys:?}");
    }
    Ok(())
}
