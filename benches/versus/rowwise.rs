//! Softmax and the router.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32};
use candle_moe_ops::{Router, Softmax};
use support::layers::{check, normal, stock_router};

use crate::table::Table;
use crate::timing::{Rounds, time};
use crate::{Fresh, threads};

/// The sizes before, along and after the softmax's dimension.
const LAST: [[usize; 3]; 5] =
    [[1, 151_936, 1], [4096, 128, 1], [4800, 65, 1], [512, 4096, 1], [8192, 4096, 1]];
const INNER: [[usize; 3]; 5] =
    [[1, 4096, 128], [1, 128, 4096], [64, 512, 64], [4, 21, 16_384], [32, 1000, 7]];

pub fn softmax(rounds: &mut Rounds) -> Result<()> {
    let mut table = Table::new("softmax, µs", "ours in place", &rounds.peers);
    for [outer, len, inner] in LAST.into_iter().chain(INNER) {
        let (dims, name) = match inner {
            1 => (vec![outer, len], format!("{outer} x {len}")),
            _ => (vec![outer, len, inner], format!("{outer} x {len} x {inner}")),
        };
        let logits = normal(3.0, &dims)?;
        for (dtype, bound) in [(F32, 1e-9), (F16, 1e-6), (BF16, 2e-5)] {
            let (xs, op) = (logits.to_dtype(dtype)?, Softmax::new());
            let sample = |tensor: &candle_core::Tensor| tensor.get(outer - 1)?.to_dtype(F32);
            let expected = candle_nn::ops::softmax(&sample(&xs)?, 0)?;
            check("softmax", &sample(&op.apply(&xs, 1)?)?, &expected, bound)?;
            let case = format!("softmax {} {outer} {len} {inner} {}", dtype.as_str(), threads());
            let times =
                rounds.run(&[case], |seconds| time(seconds, || Ok(()), |()| op.apply(&xs, 1)))?;
            let copy = xs.copy()?;
            let in_place = time(rounds.seconds, || Ok(()), |()| op.apply_in_place(&copy, 1))?;
            table.row(format!("{name}, {}", dtype.as_str()), times, 1.0, &format!("{in_place:.2}"));
        }
    }
    Ok(())
}

pub fn router(rounds: &mut Rounds) -> Result<()> {
    let mut table = Table::new("router, top 8, µs", "stock candle", &rounds.peers);
    let router = Router::top_k(8);
    for (experts, tokens) in [(128, 1), (128, 512), (256, 4096)] {
        let rows = Fresh::new(tokens, experts)?;
        let fresh = || rows.take(tokens);
        let logits = fresh()?;
        check("the router", router.route(&logits)?.weights(), &stock_router(&logits, 8)?.0, 1e-9)?;
        let case = format!("router {experts} 8 {tokens} {}", threads());
        let times = rounds.run(&[case], |seconds| time(seconds, fresh, |xs| router.route(xs)))?;
        let stock = time(rounds.seconds, fresh, |logits| stock_router(logits, 8))?;
        table.row(format!("{experts} experts x {tokens}"), times, 1.0, &format!("{stock:.2}"));
    }
    Ok(())
}
