//! Prints tables of this crate's CPU speed against ggml. `benches/versus-ggml` builds the peer and
//! runs this.

#[path = "../common/mod.rs"]
mod common;
mod timing;

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use candle_core::{Device, Module};
use candle_moe_ops::{Format, Router, backend_name, softmax_last_dim};
use clap::{Parser, ValueEnum};

use common::{Layer, Shape, check, normal, stock_router};
use timing::{Peer, Rounds, time};

/// Spare rows of input, so that each call can start at another one and route afresh.
const SPARE_ROWS: usize = 1024;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Op {
    Softmax,
    Router,
    Layer,
}

#[derive(Parser)]
struct Options {
    #[arg(long, value_delimiter = ',', default_value = "softmax,router,layer")]
    ops: Vec<Op>,
    #[arg(long, value_delimiter = ',', default_value = "q4_0,q4_k,q6_k,q8_0,mxfp4,bf16")]
    formats: Vec<Format>,
    #[arg(long, value_delimiter = ',', default_value = "1,32,512")]
    tokens: Vec<usize>,
    /// The layer's experts, top k, hidden size and intermediate size.
    #[arg(long, num_args = 4, default_values_t = [128, 8, 2048, 768])]
    shape: Vec<usize>,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Time for each contender in each round.
    #[arg(long, default_value_t = 0.3)]
    seconds: f64,
    /// NAME=PROGRAM, for a program that takes ggml_peer's arguments. May repeat.
    #[arg(long, value_parser = parse_peer)]
    peer: Vec<Peer>,
    /// The program built from benches/peers/roofline.c.
    #[arg(long)]
    roofline: Option<PathBuf>,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn parse_peer(text: &str) -> Result<Peer> {
    let (name, program) = text.split_once('=').context("expected NAME=PROGRAM")?;
    Ok(Peer { name: name.into(), program: program.into() })
}

/// The machine's ceilings, as `roofline.c` prints them.
struct Limits(String);

impl Limits {
    /// Bytes or operations in a microsecond.
    fn get(&self, name: &str) -> Option<f64> {
        let line = self.0.lines().find(|line| line.starts_with(name))?;
        Some(line.split(' ').nth(1)?.parse::<f64>().ok()? * 1e3)
    }

    /// The share of whichever ceiling is nearer.
    fn share(&self, format: Format, bytes: f64, operations: f64, micros: f64) -> Option<String> {
        let arithmetic = match format {
            Format::F32 | Format::F16 => self.get("f32"),
            Format::BF16 => self.get("bf16").or(self.get("f32")),
            _ => self.get("int8"),
        };
        let (memory, arithmetic) =
            (bytes / self.get("read")? / micros, operations / arithmetic? / micros);
        let name = if memory > arithmetic { "memory" } else { "arithmetic" };
        Some(format!("{:.0}% of {name}", 100.0 * memory.max(arithmetic)))
    }
}

/// A Markdown table, printed as its rows come.
struct Table<'a> {
    peers: &'a [Peer],
    ratios: Vec<(String, Vec<Option<f64>>)>,
}

impl<'a> Table<'a> {
    fn new(title: &str, last: &str, peers: &'a [Peer]) -> Self {
        let names: String =
            peers.iter().map(|peer| format!(" {} | speed-up |", peer.name)).collect();
        println!("\n| {title} | ours |{names} {last} |\n|{}", "---|".repeat(3 + 2 * peers.len()));
        Self { peers, ratios: Vec::new() }
    }

    fn row(&mut self, case: String, (ours, peers): (f64, Vec<Option<f64>>), unit: f64, last: &str) {
        let cell = |time: &Option<f64>| match time {
            Some(time) => format!(" {:.2} | {:.2} |", time / unit, time / ours),
            None => " | |".into(),
        };
        println!(
            "| {case} | {:.2} |{} {last} |",
            ours / unit,
            peers.iter().map(cell).collect::<String>()
        );
        self.ratios.push((case, peers.iter().map(|time| time.map(|time| time / ours)).collect()));
    }

    /// The geometric mean of the speed-ups of the cases that end in `suffix`.
    fn mean(&self, suffix: &str) {
        let cell = |peer: usize| {
            let cases = self.ratios.iter().filter(|row| row.0.ends_with(suffix));
            let logs: Vec<_> = cases.filter_map(|row| row.1[peer]).map(f64::ln).collect();
            format!(" | {:.2} |", (logs.iter().sum::<f64>() / logs.len() as f64).exp())
        };
        println!(
            "| geometric mean{suffix} | |{} |",
            (0..self.peers.len()).map(cell).collect::<String>()
        );
    }
}

fn softmax(rounds: &Rounds, threads: usize) -> Result<()> {
    let mut table = Table::new("softmax, µs", "stock candle", &rounds.peers);
    for (rows, len) in [(1, 151_936), (4096, 128), (4800, 65), (512, 4096), (8192, 4096)] {
        let xs = normal(3.0, &[rows, len])?;
        check("softmax", &softmax_last_dim(&xs)?, &candle_nn::ops::softmax_last_dim(&xs)?, 1e-6)?;
        let times = rounds.run(&[format!("softmax {rows} {len} {threads}")], || {
            time(rounds.seconds, || Ok(()), |()| softmax_last_dim(&xs))
        })?;
        let stock = time(rounds.seconds, || Ok(()), |()| candle_nn::ops::softmax_last_dim(&xs))?;
        table.row(format!("{rows} x {len}"), times, 1.0, &format!("{stock:.2}"));
    }
    Ok(())
}

fn router(rounds: &Rounds, threads: usize) -> Result<()> {
    let mut table = Table::new("router, top 8, µs", "stock candle", &rounds.peers);
    let router = Router::top_k(8);
    for (experts, tokens) in [(128, 1), (128, 512), (256, 4096)] {
        let pool = normal(1.0, &[tokens + SPARE_ROWS, experts])?;
        check("the router", router.route(&pool)?.weights(), &stock_router(&pool, 8)?.0, 1e-9)?;
        let fresh =
            || Ok(pool.narrow(0, rand::random_range(0..SPARE_ROWS), tokens)?.force_contiguous()?);
        let times = rounds.run(&[format!("router {experts} 8 {tokens} {threads}")], || {
            time(rounds.seconds, fresh, |logits| router.route(logits))
        })?;
        let stock = time(rounds.seconds, fresh, |logits| stock_router(logits, 8))?;
        table.row(format!("{experts} experts x {tokens}"), times, 1.0, &format!("{stock:.2}"));
    }
    Ok(())
}

fn layer(options: &Options, rounds: &Rounds, threads: usize, limits: &Limits) -> Result<()> {
    let [experts, top_k, hidden, intermediate] = options.shape[..] else {
        unreachable!("clap takes four")
    };
    let title = format!("layer ({experts}, {top_k}, {hidden}, {intermediate}), tokens, ms");
    let mut table = Table::new(&title, "limit", &rounds.peers);
    for &format in &options.formats {
        let layer =
            Layer::new(Shape { experts, top_k, hidden, intermediate }, format, &Device::Cpu)?;
        let mut expert_bytes = 0;
        for weights in &layer.weights {
            expert_bytes += weights.narrow(0, 1)?.to_bytes()?.len();
        }
        let router_bytes = layer.router.elem_count() * size_of::<f32>();
        for &tokens in &options.tokens {
            let pool = normal(1.0, &[tokens + SPARE_ROWS, hidden])?;
            let fresh = || {
                Ok(pool.narrow(0, rand::random_range(0..SPARE_ROWS), tokens)?.force_contiguous()?)
            };
            let xs = fresh()?;
            layer.check(&xs)?;
            let arguments = format!(
                "layer {format} {experts} {top_k} {hidden} {intermediate} {tokens} {threads}"
            );
            let times = rounds
                .run(&[format!("{arguments} 0"), format!("{arguments} 1")], || {
                    time(rounds.seconds, fresh, |xs| layer.layer.forward(xs))
                })?;
            let picked: HashSet<u32> =
                layer.layer.route(&xs)?.ids().flatten_all()?.to_vec1()?.into_iter().collect();
            let operations = 6 * tokens * top_k * hidden * intermediate;
            let share = limits.share(
                format,
                (picked.len() * expert_bytes + router_bytes) as f64,
                operations as f64,
                times.0,
            );
            table.row(format!("{format}, {tokens}"), times, 1e3, &share.unwrap_or_default());
        }
    }
    if !rounds.peers.is_empty() {
        options.tokens.iter().for_each(|tokens| table.mean(&format!(", {tokens}")));
        table.mean("");
    }
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    let limits = Limits(match &options.roofline {
        Some(program) => String::from_utf8(Command::new(program).output()?.stdout)?,
        None => String::new(),
    });
    let threads = candle_core::utils::barrier_pool().n_workers() + 1;
    println!("tier {}, {threads} threads", backend_name(&Device::Cpu)?);
    if let Ok(mode) = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled") {
        print!("huge pages: {mode}");
    }
    limits.0.lines().for_each(|line| println!("limit: {line}"));
    let rounds =
        Rounds { peers: options.peer.clone(), count: options.rounds, seconds: options.seconds };
    options.ops.iter().try_for_each(|op| match op {
        Op::Softmax => softmax(&rounds, threads),
        Op::Router => router(&rounds, threads),
        Op::Layer => layer(&options, &rounds, threads, &limits),
    })
}
