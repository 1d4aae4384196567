//! Softmax and log-softmax, by shape and type.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::ops;

use crate::race::{Op, Race};

const TYPES: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];
const PASSES: [&str; 4] = ["softmax", "log", "backward", "log backward"];

/// The softmax is along dimension 1.
const SHAPES: [(&str, &[&[usize]]); 4] = [
    ("tiny tensors", &[&[1, 1], &[1, 8], &[1, 32], &[1, 128], &[4, 8], &[1, 3, 2]]),
    ("short rows", &[&[32_768, 1], &[16_384, 2], &[10_000, 3], &[4096, 8], &[3000, 12]]),
    ("longer rows", &[&[2000, 17], &[500, 65], &[32, 1024], &[8, 4096], &[1, 151_936]]),
    (
        "inner dimensions",
        &[&[8192, 2, 2], &[512, 8, 8], &[4, 3, 4096], &[1, 256, 256], &[5, 1000, 7], &[4, 4096, 2]],
    ),
];

pub fn sweep(mut race: Race) -> Result<()> {
    let columns = PASSES.map(|pass| TYPES.map(|dtype| format!("{pass} {}", dtype.as_str())));
    race.header("shape", columns.as_flattened());
    for (group, shapes) in SHAPES {
        for &dims in shapes {
            race.row(group, Vec::from_iter(dims.iter().map(usize::to_string)).join(" x "));
            let logits = Tensor::randn(0f64, 2.0, dims, &Device::Cpu)?;
            let plain: [Op; 2] = [&|xs| candle_moe_ops::softmax(xs, 1), &|xs| ops::softmax(xs, 1)];
            let log: [Op; 2] =
                [&|xs| candle_moe_ops::log_softmax(xs, 1), &|xs| ops::log_softmax(xs, 1)];
            // candle's fused softmax has no backward pass.
            let fused: [Op; 2] = [plain[0], &ops::softmax_last_dim];
            let passes = [if dims.len() == 2 { fused } else { plain }, log, plain, log];
            for (pass, (ops, columns)) in passes.into_iter().zip(&columns).enumerate() {
                let run = if pass < 2 { Race::forward } else { Race::backward };
                for (dtype, column) in TYPES.into_iter().zip(columns) {
                    run(&mut race, column, ops, &logits.to_dtype(dtype)?)?;
                }
            }
        }
    }
    race.summarize();
    Ok(())
}
