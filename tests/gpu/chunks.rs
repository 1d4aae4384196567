//! A batch that runs in chunks gives the bits of one that runs whole.

use std::{cell::Cell, rc::Rc};

use anyhow::{Result, ensure};
use candle_core::{Device, Module, Tensor, Var};
use candle_moe_ops::hooks::plan::{Plan, Target};
use candle_moe_ops::hooks::{Executor, with_executor};
use candle_moe_ops::{ExpertWeights, Experts, Format, MoeLayer, Router, mul_mat_id};
use candle_nn::Linear;
use libtest_mimic::Trial;
use rand::{Rng, SeedableRng, rngs::StdRng};
use support::emulator::Emulator;

const TOKENS: usize = 23;
const SIZE: usize = 64;

/// An emulator that counts launches.
struct Counting(Emulator, Cell<usize>);

impl Executor for Counting {
    fn target(&self) -> Target {
        self.0.target()
    }

    fn run(
        &self,
        plan: &Plan,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
    ) -> candle_core::Result<()> {
        self.1.set(self.1.get() + plan.launches.len());
        self.0.run(plan, operands, results)
    }
}

fn random(rng: &mut StdRng, dims: &[usize]) -> candle_core::Result<Tensor> {
    let values = (0..dims.iter().product()).map(|_| rng.random_range(-0.5f32..0.5));
    Tensor::from_vec(values.collect(), dims, &Device::Cpu)
}

fn compare(
    target: Target,
    budgets: [usize; 2],
    op: impl Fn() -> candle_core::Result<Tensor>,
) -> Result<()> {
    let run = |max_scratch_bytes| -> Result<(Vec<f32>, usize)> {
        let emulator = Emulator::new(Target { max_scratch_bytes, ..target });
        let counting = Rc::new(Counting(emulator, Cell::new(0)));
        let ys = with_executor(counting.clone(), &op)?;
        Ok((ys.flatten_all()?.to_vec1()?, counting.1.get()))
    };
    let (whole, launches) = run(target.max_scratch_bytes)?;
    for budget in budgets {
        let (chunked, more_launches) = run(budget)?;
        ensure!(more_launches > launches, "a budget of {budget} bytes made no chunks");
        ensure!(chunked == whole, "a budget of {budget} bytes changed the result");
    }
    Ok(())
}

fn product(target: Target, format: Format) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(1);
    let weights = ExpertWeights::quantize(&random(rng, &[3, 20, SIZE])?, format)?;
    let xs = random(rng, &[TOKENS, 2, SIZE])?;
    let ids = (0..3 * TOKENS).map(|_| rng.random_range(0..4u32)).collect();
    let ids = Tensor::from_vec(ids, (TOKENS, 3), &Device::Cpu)?;
    // Float tiles keep only the grouping, so only tiny budgets split them.
    let budgets = if target.compute_capability >= 80 { [1, 2000] } else { [1, 100] };
    compare(target, budgets, || mul_mat_id(&weights, &xs, &ids))
}

/// With a row of `xs` for each slot, the gradient needs no scratch but the grouping.
fn input_gradient(target: Target, format: Format) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(3);
    let weights = ExpertWeights::quantize(&random(rng, &[3, 20, SIZE])?, format)?;
    let ids = (0..3 * TOKENS).map(|_| rng.random_range(0..4u32)).collect();
    let (ids, seed) =
        (Tensor::from_vec(ids, (TOKENS, 3), &Device::Cpu)?, random(rng, &[TOKENS, 3, 20])?);
    [(2, [1, 5000]), (3, [1, 100])].into_iter().try_for_each(|(inputs, budgets)| {
        let xs = Var::from_tensor(&random(rng, &[TOKENS, inputs, SIZE])?)?;
        let loss = (mul_mat_id(&weights, &xs, &ids)? * &seed)?;
        compare(target, budgets, || Ok(loss.backward()?.remove(&xs).expect("xs has a gradient")))
    })
}

fn layer(target: Target, format: Format) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(2);
    let mut experts = |count| {
        let mut weights = || ExpertWeights::quantize(&random(rng, &[count, SIZE, SIZE])?, format);
        Experts::new(weights()?, weights()?, weights()?)
    };
    let (routed, shared) = (experts(3)?, experts(1)?);
    let mut gate = |rows| random(rng, &[rows, SIZE]).map(|weight| Linear::new(weight, None));
    let layer =
        MoeLayer::new(gate(3)?, Router::top_k(2), routed)?.shared(shared, Some(gate(1)?))?;
    let xs = random(rng, &[TOKENS, SIZE])?;
    let counting = Rc::new(Counting(Emulator::new(target), Cell::new(0)));
    with_executor(counting.clone(), || layer.forward(&xs.narrow(0, 0, 1)?))?;
    ensure!(counting.1.get() == 5, "one token takes {} launches", counting.1.get());
    compare(target, [8000, 20_000], || layer.forward(&xs))
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (name, target) in [
        ("h100", Target::H100),
        ("a100", Target::A100),
        ("t4", Target::T4),
        ("apple", Target::APPLE),
    ] {
        for format in [Format::F16, Format::BF16, Format::Q4_1] {
            let name = |op| format!("chunks::{name}::{op}_{format}");
            trials.push(crate::emulated(name("mul_mat_id"), move || product(target, format)));
            trials.push(crate::emulated(name("input_gradient"), move || {
                input_gradient(target, format)
            }));
            trials.push(crate::emulated(name("layer"), move || layer(target, format)));
        }
    }
    trials
}
