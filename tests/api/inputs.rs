//! Seeded inputs, checks, and tests that need a process of their own.

use std::fmt::Debug;
use std::ops::Deref;
use std::process::Command;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_moe_ops::{ExpertWeights, Experts, Format, MoeLayer, Router};
use candle_nn::Linear;
use rand::{Rng, SeedableRng, rngs::StdRng};
use rand_distr::StandardNormal;
use support::formats::random_blocks;

pub const CPU: &Device = &Device::Cpu;

/// F32 Gaussians.
pub fn normal(seed: u64, dims: &[usize]) -> Result<Tensor> {
    let values = StdRng::seed_from_u64(seed).sample_iter::<f32, _>(StandardNormal);
    Tensor::from_vec(values.take(dims.iter().product()).collect(), dims, CPU)
}

pub fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

/// The bits of a tensor, which must be finite.
pub fn bits(tensor: &Tensor) -> Result<Vec<u32>> {
    let values = floats(tensor)?;
    assert!(values.iter().all(|value| value.is_finite()), "not finite: {tensor}");
    Ok(values.into_iter().map(f32::to_bits).collect())
}

/// The sum of the squares of an F32 tensor.
pub fn energy(tensor: &Tensor) -> Result<f32> {
    tensor.sqr()?.sum_all()?.to_scalar()
}

#[track_caller]
pub fn refused<T: Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.expect_err("the call should fail").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

pub fn random_weights(
    seed: u64,
    format: Format,
    dims: (usize, usize, usize),
) -> Result<ExpertWeights> {
    let blocks = random_blocks(&mut StdRng::seed_from_u64(seed), format, dims.0 * dims.1 * dims.2);
    ExpertWeights::from_bytes(&blocks, format, dims, CPU)
}

pub fn random_experts(
    format: Format,
    count: usize,
    hidden: usize,
    width: usize,
) -> Result<Experts> {
    let gate_up = random_weights(1, format, (count, 2 * width, hidden))?;
    Experts::from_fused(gate_up, random_weights(2, format, (count, hidden, width))?)
}

/// Top 2 of 4 experts and a gated shared one, all 256 by 256.
pub fn random_layer(format: Format) -> Result<MoeLayer> {
    let gate = |rows| Result::Ok(Linear::new((normal(3, &[rows, 256])? / 16.0)?, None));
    MoeLayer::new(gate(4)?, Router::top_k(2), random_experts(format, 4, 256, 256)?)?
        .shared(random_experts(format, 1, 256, 256)?, Some(gate(1)?))
}

/// The gate, gate and up, and down of 4 experts, 300 by 40.
pub fn variables() -> Result<Vec<Var>> {
    let shapes: [&[usize]; 3] = [&[4, 300], &[4, 80, 300], &[4, 300, 40]];
    shapes.into_iter().map(|dims| Var::from_tensor(&(normal(1, dims)? / 16.0)?)).collect()
}

/// A layer that shares the storage of [`variables`], or of copies of them.
pub fn layer_of(tensors: &[impl Deref<Target = Tensor>]) -> Result<MoeLayer> {
    let stack = |index: usize| ExpertWeights::from_tensor(&tensors[index]);
    let gate = Linear::new(Tensor::clone(&tensors[0]), None);
    MoeLayer::new(gate, Router::top_k(2), Experts::from_fused(stack(1)?, stack(2)?)?)
}

/// Runs the current test again in a new process with `env`, and returns what `body` gave there.
/// In that process, a call with the same `env` runs `body` and exits, and any other gives nothing.
pub fn in_child(env: &[(&str, &str)], body: impl FnOnce() -> Result<String>) -> Option<String> {
    const CHILD: &str = "CANDLE_MOE_TEST_CHILD";
    const MARK: &str = "<<child>>";
    let thread = std::thread::current();
    let (test, key) = (thread.name().expect("libtest names its threads"), format!("{env:?}"));
    if let Ok(wanted) = std::env::var(CHILD) {
        if wanted == key {
            println!("{MARK}{}{MARK}", body().expect("the child's body succeeds"));
            std::process::exit(0);
        }
        return None;
    }
    let output = Command::new(std::env::current_exe().expect("the test binary has a path"))
        .args(["--exact", test, "--nocapture"])
        .env(CHILD, key)
        .envs(env.iter().copied())
        .output()
        .expect("the test binary starts");
    let (out, errors) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    match out.split(MARK).nth(1) {
        Some(result) if output.status.success() => Some(result.into()),
        _ => panic!("the child with {env:?} failed:\n{out}\n{errors}"),
    }
}
