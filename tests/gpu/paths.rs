//! Device code that the emulated table does not reach, mostly as it leaves out the largest inputs.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_moe_ops::hooks::plan::Target;
use candle_moe_ops::{GroupScore, NonFinite, Router, Scoring, Softmax};
use libtest_mimic::Trial;
use rand::{Rng, SeedableRng, rngs::StdRng};
use support::emulator::Emulator;

use crate::plans::plan_of;

pub fn random(dims: &[usize], seed: u64) -> Result<Tensor> {
    let mut rng = StdRng::seed_from_u64(seed);
    let values = (0..dims.iter().product()).map(|_: usize| rng.random_range(-6f32..6.0));
    Ok(Tensor::from_iter(values, &Device::Cpu)?.reshape(dims)?)
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}

/// Each side is within `bound` of the truth.
fn agree(got: &Tensor, expected: &Tensor, bound: f64) -> Result<()> {
    ensure!(got.dims() == expected.dims());
    for (at, (got, expected)) in values(got)?.into_iter().zip(values(expected)?).enumerate() {
        ensure!(
            (got - expected).abs() <= 2.0 * bound * expected,
            "entry {at}: {got}, not {expected}"
        );
    }
    Ok(())
}

/// Against the CPU backend, which the table checks. Rows fit the stash wholly or in part.
fn softmax_sweeps(target: Target) -> Result<()> {
    let target = Target { multiprocessors: 2, hopper: false, ..target };
    for (dims, dim, dtype, kernel) in [
        ([3, 17_001], 1, DType::F32, "softmax_sweep"),
        ([2, 70_000], 1, DType::F32, "softmax_sweep"),
        ([2, 40_008], 1, DType::BF16, "softmax_sweep"),
        ([500, 45], 0, DType::F32, "softmax_block"),
        ([700, 45], 0, DType::F32, "softmax_sweep"),
        ([1900, 45], 0, DType::F32, "softmax_sweep"),
        ([9000, 9], 0, DType::F32, "softmax_partial"),
        ([1, 150_001], 1, DType::BF16, "softmax_partial"),
    ] {
        let (xs, mask) = (random(&dims, 1)?.to_dtype(dtype)?, random(&dims, 2)?.to_dtype(dtype)?);
        let adjusted = Softmax::new()
            .scale(0.7)
            .mask(&mask)
            .valid_len(dims[dim] - 13)
            .non_finite(NonFinite::Saturate);
        for op in [Softmax::new(), adjusted] {
            let first = &plan_of(target, || op.apply(&xs, dim))?.launches[0].kernel.name;
            ensure!(first == kernel, "{dims:?} runs {first}");
            let ys = Emulator::new(target).scoped(|| op.apply(&xs, dim))?;
            agree(&ys, &op.apply(&xs, dim)?, if dtype == DType::F32 { 2e-5 } else { 4e-3 })?;
            let overwritten = xs.force_contiguous()?;
            Emulator::new(target).scoped(|| op.apply_in_place(&overwritten, dim))?;
            ensure!(values(&overwritten)? == values(&ys)?, "{dims:?}: in place differs");
        }
    }
    Ok(())
}

/// The bare kernels give the bits of the general ones, which rows that start off 16 bytes get.
fn bare_softmax(target: Target) -> Result<()> {
    let long = if target.hopper { "softmax_cluster" } else { "softmax_block" };
    for (len, kernel) in [(104, "softmax_warp"), (5000, "softmax_block"), (16_376, long)] {
        for (dtype, scale, bound) in [
            (DType::F32, 1.0, 2e-5),
            (DType::F32, 0.3, 2e-5),
            (DType::BF16, 1.0, 4e-3),
            (DType::BF16, 1.7, 4e-3),
        ] {
            let op = Softmax::new().scale(scale);
            let shifted = random(&[3, len + 1], 4)?.to_dtype(dtype)?.narrow(1, 1, len)?;
            let mut results = Vec::new();
            for (xs, suffix) in [(shifted.force_contiguous()?, "_bare"), (shifted, "")] {
                let name = &plan_of(target, || op.apply(&xs, 1))?.launches[0].kernel.name;
                ensure!(*name == format!("{kernel}{suffix}"), "{len} entries run {name}");
                let plain = plan_of(Target { plain: true, ..target }, || op.apply(&xs, 1))?;
                ensure!(plain.launches[0].kernel.name == kernel);
                let ys = Emulator::new(target).scoped(|| op.apply(&xs, 1))?;
                agree(&ys, &op.apply(&xs, 1)?, bound)?;
                results.push(values(&ys)?);
            }
            ensure!(results[0] == results[1], "{len} entries in {dtype:?} differ");
        }
    }
    Ok(())
}

/// An input of -inf stays excluded, whatever it is multiplied by.
fn scales_keep_exclusions(target: Target) -> Result<()> {
    let xs = Tensor::new(&[2f32, f32::NEG_INFINITY, 2.0, f32::NEG_INFINITY], &Device::Cpu)?;
    for scale in [0.5, 0.0, -0.5, 1e-60] {
        let ys = Emulator::new(target).scoped(|| Softmax::new().scale(scale).apply(&xs, 0))?;
        ensure!(values(&ys)? == [0.5, 0.0, 0.5, 0.0], "a scale of {scale} gives {ys}");
    }
    Ok(())
}

/// More tokens than the scratch has warps, so that each warp takes several.
fn router_in_device_memory(target: Target) -> Result<()> {
    let experts = 65_536;
    let logits = random(&[140, experts], 3)?;
    let router = Router::top_k(3).scoring(Scoring::Sigmoid).groups(experts, 4, GroupScore::Max);
    let launch = &plan_of(target, || router.route(&logits))?.launches[0];
    ensure!(launch.kernel.name == "router_wide" && launch.grid[0] < 140);
    let (got, expected) =
        (Emulator::new(target).scoped(|| router.route(&logits))?, router.route(&logits)?);
    ensure!(values(got.ids())? == values(expected.ids())?);
    agree(got.weights(), expected.weights(), 2e-5)
}

/// Metal rounds doubles in integer arithmetic. The router's ranking shows each rounded value.
fn doubles_round_to_nearest_even(target: Target) -> Result<()> {
    let ulp = f64::from(f32::EPSILON);
    let steps = (0..24).map(|quarters| 2.0 - f64::from(quarters) * ulp / 4.0);
    let edges = [0.0, 1e-300, 2e-38, 3.4e38, 3.5e38, 1e300, f64::INFINITY, f64::NAN];
    let logits = steps.rev().chain(edges).flat_map(|value| [value, -value]);
    let wide = Tensor::from_iter(logits, &Device::Cpu)?;
    let (narrow, router) = (wide.to_dtype(DType::F32)?, Router::top_k(wide.elem_count()));
    let [got, expected] =
        Emulator::new(target).scoped(|| [&wide, &narrow].map(|logits| router.route(logits)));
    ensure!(values(got?.ids())? == values(expected?.ids())?);
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let targets = [("h100", Target::H100), ("t4", Target::T4), ("apple", Target::APPLE)];
    let mut trials = Vec::new();
    for (device, target) in targets {
        let mut add = |name: &str, test: fn(Target) -> Result<()>| {
            trials.push(crate::emulated(format!("paths::{device}::{name}"), move || test(target)));
        };
        add("softmax_sweeps", softmax_sweeps);
        add("bare_softmax", bare_softmax);
        add("scales_keep_exclusions", scales_keep_exclusions);
        add("router_in_device_memory", router_in_device_memory);
        add("doubles_round_to_nearest_even", doubles_round_to_nearest_even);
    }
    trials
}
