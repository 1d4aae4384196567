//! Sweeps softmax, the router and `Linear` against the fastest way to do each in stock candle, on the CPU.
//! A cell is stock candle's time over this crate's, so one below 1 is a loss.

mod linear;
mod race;
mod router;
mod softmax;

use anyhow::Result;
use candle_core::Device;
use clap::{Parser, ValueEnum};

use race::Race;

#[derive(Clone, Copy, ValueEnum)]
enum Op {
    Softmax,
    Router,
    Linear,
}

#[derive(Parser)]
struct Options {
    #[arg(long, value_delimiter = ',', default_value = "softmax,router,linear")]
    ops: Vec<Op>,
    /// Checks every result, and times one call of each.
    #[arg(long)]
    quick: bool,
    /// Also prints this crate's microseconds in each cell.
    #[arg(long)]
    times: bool,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    println!("tier {}", candle_moe_ops::backend_name(&Device::Cpu)?);
    options.ops.iter().try_for_each(|op| {
        let race = Race::new(options.quick, options.times);
        match op {
            Op::Softmax => softmax::sweep(race),
            Op::Linear => linear::sweep(race),
            Op::Router => router::sweep(race),
        }
    })
}
