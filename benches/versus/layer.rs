//! The MoE layer, beside its peers and the machine's limits.

use std::collections::HashSet;

use anyhow::{Context, Result};
use candle_core::{Device, Module, Tensor};
use candle_moe_ops::Format;
use support::formats::is_float8;
use support::layers::{Layer, Shape};

use crate::replay::Replay;
use crate::table::Table;
use crate::timing::{PAUSE, Peer, Rounds, median_and_spread, time};
use crate::{Fresh, threads};

/// A turn of `roofline.c`: for reading, a trial of each of its ways.
const LIMIT_SECONDS: [f64; 2] = [0.05, 0.01];

/// The read bandwidth and the arithmetic peak, in 10^9 a second. Each is the best trial in the
/// rounds that it is to bound, so that it is a ceiling for their median.
#[derive(Default)]
struct Limits([Option<f64>; 2]);

impl Limits {
    fn round(&mut self, roofline: &mut Peer, format: Format) -> Result<()> {
        let arithmetic = match format {
            Format::F32 | Format::F16 => "f32",
            Format::BF16 => "bf16",
            _ if is_float8(format) => "f32",
            _ => "int8",
        };
        for ((best, case), seconds) in
            self.0.iter_mut().zip(["read", arithmetic]).zip(LIMIT_SECONDS)
        {
            let rates = roofline.turn(case, seconds)?.into_iter().map(|micros| 1e6 / micros);
            *best = rates.chain(*best).reduce(f64::max);
        }
        std::thread::sleep(PAUSE);
        Ok(())
    }

    /// The share of whichever limit is nearer.
    fn share(&self, bytes: usize, operations: usize, micros: f64) -> Option<String> {
        let (read, peak) = (self.0[0]?, self.0[1]?);
        let percent = |amount: usize, limit: f64| amount as f64 / micros / limit / 10.0;
        Some(match (percent(bytes, read), percent(operations, peak)) {
            (memory, arithmetic) if memory > arithmetic => {
                format!("{memory:.0}% of {read:.0} GB/s")
            }
            (_, arithmetic) => format!("{arithmetic:.0}% of {peak:.0} Gop/s"),
        })
    }
}

/// The bytes of weights that `xs` need.
fn bytes_read(layer: &Layer, xs: &Tensor, expert_bytes: usize) -> Result<usize> {
    let ids = layer.layer.route(xs)?.ids().flatten_all()?.to_vec1::<u32>()?;
    let picked = ids.into_iter().collect::<HashSet<_>>().len();
    Ok(picked * expert_bytes + layer.router.elem_count() * size_of::<f32>())
}

pub fn run(
    rounds: &mut Rounds,
    mut roofline: Option<&mut Peer>,
    (shape, replay): (Shape, Option<&Replay>),
    (formats, against): (&[Format], &[Format]),
    batches: &[usize],
) -> Result<()> {
    let Shape { experts, top_k, hidden, intermediate } = shape;
    let name = if replay.is_some() { "replay" } else { "layer" };
    let title = format!("{name} ({experts}, {top_k}, {hidden}, {intermediate}), tokens, ms");
    let mut table = Table::new(&title, "share of the limit", &rounds.peers);
    let random = Fresh::new(batches.iter().copied().max().unwrap_or(0), hidden)?;
    let rows = replay.map_or(&random, |replay| &replay.rows);
    let file = replay.map(|replay| replay.file.path().display().to_string()).unwrap_or_default();
    let build = |format: Format| {
        let layer = Layer::new(shape, format, &Device::Cpu)?;
        match replay {
            Some(replay) => replay.gated(layer),
            None => Ok(layer),
        }
    };
    let others = against.iter().copied().map(build).collect::<Result<Vec<_>>>()?;
    for &format in formats {
        let layer = build(format)?;
        let expert_bytes = 3 * layer.weights[0].narrow(0, 1)?.to_bytes()?.len();
        for &tokens in batches {
            let case = format!("layer {format} {experts} {top_k} {hidden} {intermediate} {tokens}");
            let cases = [0, 1].map(|repack| format!("{case} {} {repack} {file}", threads()));
            let (mut limits, mut last) = (Limits::default(), None);
            let mut ratios = vec![Vec::new(); others.len()];
            let times = rounds.run(&cases, |seconds| {
                if let Some(roofline) = &mut roofline {
                    limits.round(roofline, format)?;
                }
                let call = |xs: &Tensor| Ok(last.replace((xs.clone(), layer.layer.forward(xs)?)));
                let own = time(seconds, || rows.take(tokens), call)?;
                for (other, ratios) in others.iter().zip(&mut ratios) {
                    ratios.push(
                        own / time(seconds, || rows.take(tokens), |xs| other.layer.forward(xs))?,
                    );
                }
                Ok(own)
            })?;
            let (xs, ys) = last.context("no call was timed")?;
            layer.check(&xs, &ys)?;
            let bytes = bytes_read(&layer, &xs, expert_bytes)?;
            let share = limits.share(bytes, 6 * tokens * top_k * hidden * intermediate, times.ours);
            let ratios = against.iter().zip(ratios).filter_map(|(other, ratios)| {
                let (median, (least, most)) = median_and_spread(ratios)?;
                Some(format!("{median:.2} ({least:.2} to {most:.2}) of {other}'s time"))
            });
            let notes: Vec<_> = share.into_iter().chain(ratios).collect();
            table.row(format!("{format}, {tokens}"), times, 1e3, &notes.join("; "));
        }
    }
    batches.iter().for_each(|tokens| table.mean(&format!(", {tokens}")));
    Ok(())
}
