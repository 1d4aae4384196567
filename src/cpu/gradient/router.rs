//! The gradient of a router's logits.
//!
//! With `l` the logarithm of a score and `w` its weight, `dw/dl` is `w`, less what a shared
//! denominator takes back. Working from the weights keeps scores that underflow out of it.

use super::for_rows;
use crate::cpu::buffer::{Buffer, row_of};
use crate::spec::{RouterGradientSpec, Scoring};

/// # Safety
/// `buffers` are the live storages of `spec`. `out` is writable, of the spec's size, and no one
/// else uses it.
pub(super) unsafe fn run(spec: &RouterGradientSpec, buffers: &[Buffer], out: Buffer) {
    for_rows(spec.forward.tokens, spec.forward.experts, &|tokens| {
        // SAFETY: the caller's promise; this job alone has these tokens.
        tokens.for_each(|token| unsafe { one_token(spec, buffers, token, out) });
    });
}

/// The derivative of a score's logarithm, apart from a softmax's denominator.
fn log_slope(scoring: Scoring, logit: f64) -> f64 {
    match scoring {
        Scoring::Softmax => 1.0,
        Scoring::Sigmoid => 1.0 / (1.0 + logit.exp()),
        // Down here the softplus is an exponential.
        Scoring::SqrtSoftplus if logit < -30.0 => 0.5,
        Scoring::SqrtSoftplus => {
            let softplus = logit.max(0.0) + (-logit.abs()).exp().ln_1p();
            0.5 / ((1.0 + (-logit).exp()) * softplus)
        }
    }
}

/// # Safety
/// As [`run`], for this token's row of `out`.
unsafe fn one_token(spec: &RouterGradientSpec, buffers: &[Buffer], token: usize, out: Buffer) {
    let router = &spec.forward;
    let [logits, weights, ids, grads] = [&router.logits, &spec.weights, &spec.ids, &spec.grads]
        .map(|rows| row_of(buffers, rows, token));
    let out = out.run(token * router.experts, 1);
    // SAFETY: the rows have E or k entries, and `picks` has only ids in range.
    unsafe {
        let logit = |expert: usize| (logits.get(expert) as f32).max(f32::NEG_INFINITY);
        let picks = (0..router.k).filter(|&slot| weights.get(slot) != 0.0);
        let picks = picks.map(|slot| (ids.id(slot) as usize, weights.get(slot), grads.get(slot)));
        // The caller holds the ids too, and may have overwritten them since the forward pass.
        let picks = picks.filter(|pick| pick.0 < router.experts);
        let total: f64 = picks.clone().map(|(_, weight, grad)| weight * grad).sum();

        out.fill(router.experts, 0.0);
        if router.scoring == Scoring::Softmax {
            let top = (0..router.experts).map(logit).fold(f32::NEG_INFINITY, f32::max);
            if top.is_infinite() {
                return;
            }
            if !router.renormalize {
                let share = |expert: usize| f64::from((logit(expert) - top).exp());
                let factor = -total / (0..router.experts).map(share).sum::<f64>();
                for (expert, share) in (0..router.experts).map(share).enumerate() {
                    out.set(expert, if share == 0.0 { 0.0 } else { (factor * share) as f32 });
                }
            }
        }
        let mean = if router.renormalize { total / f64::from(router.scale) } else { 0.0 };
        for (expert, weight, grad) in picks {
            let own = weight * (grad - mean) * log_slope(router.scoring, logit(expert).into());
            out.set(expert, (out.get(expert) + own) as f32);
        }
    }
}
