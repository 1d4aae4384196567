//! `nn::Linear` beside candle's `Linear` for F32, and beside its `QMatMul` for quantised weights.

use anyhow::Result;
use candle_core::{Device, Module};
use candle_moe_ops::{Format, nn::Linear};
use support::expert_loop::candle_matrix;
use support::layers::{check, normal, stack};

use crate::race::Race;

const FORMATS: [Format; 5] = [Format::F32, Format::Q8_0, Format::Q4_0, Format::Q4K, Format::Q6K];

/// N, K, and each number of tokens. A model's head sees only the last tokens of a prompt.
const CASES: [(usize, usize, &[usize]); 3] = [
    (1024, 1024, &[1, 4, 32, 512, 2048]),
    (4096, 2048, &[1, 4, 32, 512]),
    (151_936, 2048, &[1, 4]),
];

pub fn sweep(mut race: Race) -> Result<()> {
    let columns = FORMATS.map(|format| format.to_string());
    race.header("N x K, tokens", &columns);
    for (n, k, batches) in CASES {
        let layers = FORMATS.into_iter().map(|format| {
            let (matrix, _) = stack(format, (1, n, k), &Device::Cpu)?;
            Ok((candle_matrix(&matrix, true, &Device::Cpu)?, Linear::try_from(matrix)?))
        });
        let layers = layers.collect::<Result<Vec<_>>>()?;
        for &tokens in batches {
            race.row("linear", format!("{n} x {k}, {tokens}"));
            let xs = normal(1.0, &[tokens, k])?;
            for ((stock, ours), column) in layers.iter().zip(&columns) {
                // Each side rounds the activations in its own way.
                check(column, &ours.forward(&xs)?, &stock.forward(&xs)?, 3e-4)?;
                let pass = if column == "f32" { "over Linear" } else { "over QMatMul" };
                race.cell(pass, column, &|| Ok(ours.forward(&xs)?), &|| Ok(stock.forward(&xs)?))?;
            }
        }
    }
    race.summarize();
    Ok(())
}
