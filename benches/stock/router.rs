//! The router, by tokens, experts and k.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_moe_ops::Router;
use candle_nn::ops;

use crate::race::{Op, Race};

const VOCABULARY: usize = 151_936;

/// Tokens, experts, and each k.
const CASES: [(&str, usize, usize, &[usize]); 7] = [
    ("one token", 1, 8, &[1, 2]),
    ("one token", 1, 128, &[1, 8]),
    ("512 tokens", 512, 8, &[1, 2, 8]),
    ("512 tokens", 512, 32, &[1, 4, 16]),
    ("512 tokens", 512, 128, &[1, 8, 10, 12, 16, 17, 24, 32, 48, 64, 128]),
    ("512 tokens", 512, 512, &[8, 12, 16, 32]),
    ("a vocabulary", 1, VOCABULARY, &[1, 40, 1000, VOCABULARY]),
];

/// Ranking the logits first leaves a softmax of only k entries.
fn stock_ids(logits: &Tensor, k: usize) -> candle_core::Result<Tensor> {
    match k {
        1 => logits.argmax_keepdim(1),
        _ => logits.arg_sort_last_dim(false)?.narrow(1, 0, k)?.contiguous(),
    }
}

pub fn sweep(mut race: Race) -> Result<()> {
    let columns = ["f32", "bf16", "f32 with many ties", "backward f32"].map(String::from);
    race.header("tokens x experts, k", &columns);
    for (group, tokens, experts, ks) in CASES {
        let logits = Tensor::randn(0f32, 1.0, (tokens, experts), &Device::Cpu)?;
        let inputs = [logits.clone(), logits.to_dtype(DType::BF16)?, logits.sign()?];
        for &k in ks {
            race.row(group, format!("{tokens} x {experts}, {k}"));
            let router = Router::top_k(k);
            let ours: Op = &|logits| Ok(router.route(logits)?.weights().clone());
            let picked = |logits: &Tensor| logits.gather(&stock_ids(&logits.detach(), k)?, 1);
            for (logits, column) in inputs.iter().zip(&columns) {
                // candle's sort may break a tie the other way, so this compares the picked logits.
                let own = logits.gather(router.route(logits)?.ids(), 1)?;
                let differ = own.ne(&picked(logits)?)?.max_all()?.to_scalar::<u8>()?;
                ensure!(differ == 0, "the router picks other experts");
                race.forward(column, [ours, &|xs| ops::softmax_last_dim(&picked(xs)?)], logits)?;
            }
            // With the ids given, so that both sides break ties alike.
            let ids = router.route(&logits)?.ids().clone();
            let stock: Op = &|logits| ops::softmax(&logits.gather(&ids, 1)?, 1);
            race.backward(&columns[3], [ours, stock], &logits)?;
        }
    }
    race.summarize();
    Ok(())
}
