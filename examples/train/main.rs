//! Trains a small MoE layer with AdamW: all of it, or adapters over frozen Q4_K experts.

mod data;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor, Var};
use candle_moe_ops::{
    Format, MoeConfig, MoeLayer, Projection, backend_name, load_balancing_loss, router_z_loss,
};
use candle_nn::{AdamW, Optimizer, VarBuilder, loss::mse};
use clap::{Parser, builder::RangedU64ValueParser};
use indicatif::ProgressBar;
use support::cli;

use data::{HIDDEN, Random, Task};

const EXPERTS: usize = 8;
const TOP_K: usize = 2;
const ADAPTER_RANK: usize = 16;
const BATCH: usize = 256;
const HELD_OUT: usize = 1024;
const Z_LOSS_WEIGHT: f64 = 1e-3;
/// Lines of the table after the first.
const REPORTS: usize = 10;

/// Trains a small MoE layer on a task that it makes, and shows its loss and its experts' load.
#[derive(Parser)]
struct Args {
    /// Freeze the experts in Q4_K, and train low-rank adapters on them and the router
    #[arg(long)]
    adapters: bool,
    /// Optimiser steps
    #[arg(long, default_value_t = 100, value_parser = RangedU64ValueParser::<usize>::from(1..=1 << 30))]
    steps: usize,
    /// Weight of the load-balancing loss
    #[arg(long, default_value_t = 0.3, allow_negative_numbers = true)]
    balance: f64,
    /// Seeds the task and the first weights
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Where to run
    #[arg(long, value_enum, default_value = "cpu")]
    device: cli::DeviceName,
}

fn main() -> ExitCode {
    #[cfg(test)]
    tests::main();
    cli::main(|args| train(&args, &mut io::stdout().lock()).map(drop))
}

/// The layer, and the variables that train it. It shares their storage, so it sees every step.
fn build(adapters: bool, random: &mut Random, device: &Device) -> Result<(MoeLayer, Vec<Var>)> {
    let mut config = MoeConfig::from_json(&format!(
        r#"{{"model_type": "mixtral", "hidden_size": {HIDDEN}, "intermediate_size": {HIDDEN},
            "num_local_experts": {EXPERTS}, "num_experts_per_tok": {TOP_K}}}"#
    ))?;
    let mut variables = Vec::new();
    let mut variable = |values: Tensor| {
        variables.push(Var::from_tensor(&values)?);
        anyhow::Ok(variables[variables.len() - 1].as_tensor().clone())
    };
    let mut matrices = |dims: &[usize]| random.tensor(dims, (HIDDEN as f32).powf(-0.5), device);

    let router = variable(matrices(&[EXPERTS, HIDDEN])?)?;
    let mut tensors = HashMap::from([("gate.weight".to_owned(), router)]);
    for (name, rows) in [("experts.gate_up_proj", 2 * HIDDEN), ("experts.down_proj", HIDDEN)] {
        let stack = matrices(&[EXPERTS, rows, HIDDEN])?;
        tensors.insert(name.to_owned(), if adapters { stack } else { variable(stack)? });
    }
    if adapters {
        config = config.quantize(Format::Q4K);
    }
    let mut layer = MoeLayer::load(&config, VarBuilder::from_tensors(tensors, DType::F32, device))?;
    if adapters {
        for projection in [Projection::Gate, Projection::Up, Projection::Down] {
            // With `b` at zero, training starts from the frozen layer.
            let a = variable(matrices(&[EXPERTS, ADAPTER_RANK, HIDDEN])?)?;
            let b = variable(Tensor::zeros((EXPERTS, HIDDEN, ADAPTER_RANK), DType::F32, device)?)?;
            layer = layer.adapter(projection, &a, &b, 2.)?;
        }
    }
    Ok((layer, variables))
}

/// How the layer does on tokens that it has not trained on.
#[derive(Debug)]
struct Score {
    loss: f32,
    /// Each expert's tokens, over the mean.
    loads: [f32; EXPERTS],
}

impl Score {
    fn of(layer: &MoeLayer, [xs, ys]: &[Tensor; 2]) -> Result<Self> {
        let routing = layer.route(xs)?;
        let mut loads = [0.; EXPERTS];
        for id in routing.ids().flatten_all()?.to_vec1::<u32>()? {
            loads[id as usize] += EXPERTS as f32 / routing.ids().elem_count() as f32;
        }
        Ok(Self { loss: mse(&layer.forward_routed(xs, &routing)?, ys)?.to_scalar()?, loads })
    }

    fn busiest(&self) -> f32 {
        self.loads.into_iter().fold(0., f32::max)
    }

    /// A bar for each expert, half full at the mean load.
    fn chart(&self) -> String {
        const BARS: [char; 9] = ['_', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        self.loads.iter().map(|load| BARS[(load * 4.).round().min(8.) as usize]).collect()
    }
}

/// Writes a table to `out` as it goes, and returns its scores.
fn train(args: &Args, out: &mut dyn Write) -> Result<Vec<Score>> {
    let &Args { adapters, steps, balance, seed, device } = args;
    ensure!((0.0..=1e3).contains(&balance), "--balance must be from 0 to 1000, got {balance}");
    let device = &device.open(0)?;
    let backend = backend_name(device)?;
    let random = &mut Random::new(seed);
    let task = Task::new(random);
    let held_out = task.batch(random, HELD_OUT, device)?;
    let (layer, variables) = build(adapters, random, device)?;
    let parameters: usize = variables.iter().map(|variable| variable.elem_count()).sum();
    let (what, rate) = if adapters { ("adapters over q4_k", 5e-3) } else { ("all weights", 3e-3) };
    let mut optimiser = AdamW::new_lr(variables, rate)?;

    writeln!(out, "{EXPERTS} experts, top {TOP_K}; {what}: {parameters} parameters; {backend}")?;
    writeln!(out, "\n step    loss  load      busiest / mean")?;
    let (bar, start) = (ProgressBar::new(steps as u64), Instant::now());
    let mut scores = Vec::new();
    let mut report = |step: usize| {
        let score = Score::of(&layer, &held_out)?;
        let (loss, chart, busiest) = (score.loss, score.chart(), score.busiest());
        bar.suspend(|| writeln!(out, "{step:5}  {loss:6.4}  {chart}  {busiest:.2}"))?;
        scores.push(score);
        anyhow::Ok(())
    };
    report(0)?;
    for step in 1..=steps {
        let [xs, ys] = task.batch(random, BATCH, device)?;
        // The auxiliary losses take the routing of every layer; here there is one.
        let routings = [layer.route(&xs)?];
        let error = mse(&layer.forward_routed(&xs, &routings[0])?, &ys)?;
        let uneven = (load_balancing_loss(&routings, None)? * balance)?;
        let large = (router_z_loss(&routings, None)? * Z_LOSS_WEIGHT)?;
        optimiser.set_learning_rate(rate * (1. - (step - 1) as f64 / steps as f64));
        optimiser.backward_step(&(error + uneven + large)?)?;
        bar.inc(1);
        if step.is_multiple_of(steps.div_ceil(REPORTS)) || step == steps {
            report(step)?;
        }
    }
    bar.finish_and_clear();
    writeln!(out, "\ntrained in {:.1} s", start.elapsed().as_secs_f64())?;
    Ok(scores)
}
