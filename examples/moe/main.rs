//! Builds a random MoE layer, checks it against the plain candle loop over experts, and times both.

#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_core::{Device, Module, Tensor};
use candle_moe_ops::{ExpertWeights, Experts, Format, MoeLayer, Router, backend_name};
use candle_nn::Linear;
use clap::{Parser, builder::RangedU64ValueParser};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;
use support::cli;
use support::expert_loop::{ExpertLoop, candle_type};

const TIME_PER_SIDE: Duration = Duration::from_millis(500);
const BAR_WIDTH: usize = 40;

/// Checks a random MoE layer against the plain candle loop over experts, and times both.
#[derive(Parser)]
struct Args {
    /// Experts in the layer
    #[arg(long, default_value_t = 32, value_parser = size())]
    experts: usize,
    /// Experts that each token passes through
    #[arg(long, default_value_t = 8, value_parser = size())]
    top_k: usize,
    /// Width of a token
    #[arg(long, default_value_t = 1024, value_parser = size())]
    hidden: usize,
    /// Width inside an expert
    #[arg(long, default_value_t = 512, value_parser = size())]
    intermediate: usize,
    /// Tokens in the batch
    #[arg(long, default_value_t = 32, value_parser = size())]
    tokens: usize,
    /// Weight format: f32, f16, bf16, q8_0, q4_0, q4_k, q6_k, mxfp4 and so on
    #[arg(long, default_value = "q4_k", value_parser = cli::format)]
    format: Format,
    /// Where to run
    #[arg(long, value_enum, default_value = "cpu")]
    device: cli::DeviceName,
}

fn size() -> RangedU64ValueParser<usize> {
    (1..=1 << 20).into()
}

fn main() -> ExitCode {
    #[cfg(test)]
    tests::main();
    cli::main(run)
}

/// candle aborts if it cannot allocate, so this first asks for about what a run holds at once.
fn check_room(&Args { experts, hidden, intermediate, tokens, .. }: &Args) -> Result<()> {
    let floats = 3 * (experts * hidden * intermediate + tokens * (experts + hidden + intermediate));
    let mut room = Vec::<f32>::new();
    ensure!(
        room.try_reserve_exact(floats).is_ok(),
        "out of memory: {experts} experts of {hidden} x {intermediate} with {tokens} tokens take \
         {:.0} GB",
        floats as f64 * 4e-9
    );
    // The optimiser would drop an allocation that nothing uses.
    std::hint::black_box(room);
    Ok(())
}

fn run(args: Args) -> Result<()> {
    check_room(&args)?;
    let Args { experts, top_k, hidden, intermediate, tokens, format, device } = args;
    ensure!(top_k <= experts, "--top-k {top_k} is more than --experts {experts}");
    let device = device.open(0)?;
    let backend = backend_name(&device)?;

    let mut rng = SmallRng::seed_from_u64(0);
    let mut stack = |n: usize, k: usize| -> Result<ExpertWeights> {
        let weights = gaussian(&mut rng, &[experts, n, k], (k as f32).powf(-0.5))?;
        Ok(ExpertWeights::quantize(&weights, format)?)
    };
    let weights =
        [stack(intermediate, hidden)?, stack(intermediate, hidden)?, stack(hidden, intermediate)?];
    // On these grids every logit is exact in F32, in any order of summation, so that rounding
    // cannot make the two sides pick different experts.
    let router = gaussian(&mut rng, &[experts, hidden], (hidden as f32).powf(-0.5))?;
    let router = snap(&router, 1024.)?.to_device(&device)?;
    let xs = snap(&gaussian(&mut rng, &[tokens, hidden], 1.)?, 256.)?.to_device(&device)?;

    let [gate, up, down] = weights.clone();
    let layer = MoeLayer::new(
        Linear::new(router.clone(), None),
        Router::top_k(top_k),
        Experts::new(gate, up, down)?.to_device(&device)?,
    )?;

    let expected = ExpertLoop::new(&router, top_k, &weights, false)?.forward(&xs)?;
    let (error, bound) = (nmse(&layer.forward(&xs)?, &expected)?, error_bound(format));
    ensure!(error <= bound, "the layer differs from the loop: NMSE {error:.1e}, over {bound:.0e}");

    let mut out = io::stdout().lock();
    writeln!(
        out,
        "layer        {experts} experts, top {top_k}, {hidden} x {intermediate}, {format}"
    )?;
    writeln!(out, "tokens       {tokens}")?;
    writeln!(out, "backend      {backend}")?;
    writeln!(out, "error        NMSE {error:.1e} against the loop in f32 (bound {bound:.0e})")?;
    let ours = milliseconds(&layer, &xs)?;
    writeln!(out, "MoeLayer     {ours:.2} ms")?;
    let theirs = milliseconds(&ExpertLoop::new(&router, top_k, &weights, true)?, &xs)?;
    let loop_format = candle_type(format).map_or(Format::F32, |_| format);
    writeln!(out, "candle loop  {theirs:.2} ms, in {loop_format}")?;
    writeln!(out, "speed-up     {:.1}x", theirs / ours)?;

    let mut loads = vec![0; experts];
    for id in layer.route(&xs)?.ids().flatten_all()?.to_vec1::<u32>()? {
        loads[id as usize] += 1;
    }
    writeln!(out, "\nexpert  tokens")?;
    let busiest = loads.iter().copied().fold(1, usize::max);
    for (expert, load) in loads.iter().enumerate() {
        let bar = "█".repeat((load * BAR_WIDTH).div_ceil(busiest));
        writeln!(out, "{expert:6}  {load:6}  {bar}")?;
    }
    Ok(())
}

fn gaussian(rng: &mut SmallRng, dims: &[usize], deviation: f32) -> Result<Tensor> {
    let values = rng.sample_iter::<f32, _>(StandardNormal).map(|value| value * deviation);
    Ok(Tensor::from_vec(values.take(dims.iter().product()).collect(), dims, &Device::Cpu)?)
}

/// Rounds to multiples of `1 / steps`.
fn snap(xs: &Tensor, steps: f64) -> Result<Tensor> {
    Ok(((xs * steps)?.round()? / steps)?)
}

/// What the crate promises for `Experts`.
fn error_bound(format: Format) -> f32 {
    match format {
        Format::F32 => 3e-10,
        Format::F16 => 3e-6,
        Format::BF16 => 3e-5,
        _ => 3e-4,
    }
}

fn nmse(actual: &Tensor, expected: &Tensor) -> Result<f32> {
    let energy = |xs: &Tensor| xs.sqr()?.sum_all()?.to_scalar::<f32>();
    Ok(energy(&(actual - expected)?)? / energy(expected)?.max(f32::MIN_POSITIVE))
}

/// The median time of a forward pass, after one that warms it up.
fn milliseconds(module: &dyn Module, xs: &Tensor) -> Result<f64> {
    let time = || -> Result<Duration> {
        let start = Instant::now();
        module.forward(xs)?.device().synchronize()?;
        Ok(start.elapsed())
    };
    time()?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed() < TIME_PER_SIDE {
        times.push(time()?);
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e3)
}
