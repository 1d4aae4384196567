//! The gradient of a router's logits.
//!
//! With `l` the logarithm of a score and `w` its weight, `dw/dl` is `w`, less what a shared
//! denominator takes back. Working from the weights keeps scores that underflow out of it.

use super::{BLANK, PIECE, Piece, for_rows, read, spans};
use crate::cpu::buffer::{Buffer, Strided, row_of};
use crate::cpu::math;
use crate::cpu::router::sparsemixer;
use crate::cpu::simd::{Lanes, Simd};
use crate::spec::{RouterGradientSpec, Scoring};

/// A slot costs about as much as this many logits.
const SLOT_ENTRIES: usize = 16;

/// # Safety
/// `buffers` are the live storages of `spec`. `out` is writable, of the spec's size, and no one
/// else uses it.
pub(super) unsafe fn run<S: Simd>(
    s: S,
    spec: &RouterGradientSpec,
    buffers: &[Buffer],
    out: Buffer,
) {
    for_rows(
        spec.forward.tokens,
        spec.forward.experts + SLOT_ENTRIES * spec.forward.k,
        &|tokens| {
            s.run(
                #[inline(always)]
                || {
                    let (experts, mut piece) = (spec.forward.experts, BLANK);
                    // SAFETY: the caller's promise; this job alone has these tokens.
                    unsafe {
                        out.strided(tokens.start * experts, 1).fill(tokens.len() * experts, 0.0)
                    };
                    for token in tokens {
                        // SAFETY: as above.
                        unsafe { one_token(s, spec, buffers, (token, out), &mut piece) };
                    }
                },
            );
        },
    );
}

/// `exp(logit - top)` for a span of logits, and 0 for NaN.
///
/// # Safety
/// The span lies within the row.
#[inline(always)]
unsafe fn shares<S: Simd>(
    s: S,
    logits: Strided,
    span: (usize, usize),
    top: f32,
    piece: &mut Piece,
) -> &mut [Lanes] {
    // SAFETY: the caller's promise.
    let values = unsafe { read(s, logits, span, f32::NEG_INFINITY, piece) };
    for lanes in &mut *values {
        s.store(lanes, math::exp(s, s.sub(math::nan_to_least(s, s.load(lanes)), s.splat(top))));
    }
    values
}

/// The derivative of a score's logarithm, apart from a softmax's denominator.
#[inline(always)]
fn log_slope(scoring: Scoring, logit: impl Fn() -> f64) -> f64 {
    match scoring {
        Scoring::Softmax => 1.0,
        Scoring::Sigmoid => 1.0 / (1.0 + logit().exp()),
        Scoring::SqrtSoftplus => match logit() {
            // Down here the softplus is an exponential.
            logit if logit < -30.0 => 0.5,
            logit => {
                let softplus = logit.max(0.0) + (-logit.abs()).exp().ln_1p();
                0.5 / ((1.0 + (-logit).exp()) * softplus)
            }
        },
    }
}

/// # Safety
/// As [`run`], for this token's row of `out`, which holds zeros.
#[inline(always)]
unsafe fn one_token<S: Simd>(
    s: S,
    spec: &RouterGradientSpec,
    buffers: &[Buffer],
    (token, out): (usize, Buffer),
    piece: &mut Piece,
) {
    let router = &spec.forward;
    let (logits, ids) = (row_of(buffers, &router.logits, token), row_of(buffers, &spec.ids, token));
    let weights = row_of(buffers, &spec.weights, token);
    let grads = row_of(buffers, &spec.grads, token);
    let out = out.strided(token * router.experts, 1);
    // The caller holds the ids too, and may have overwritten them since the forward pass.
    let counts = |expert: usize, weight: f64| expert < router.experts && weight != 0.0;
    // SAFETY: the rows have E or k entries, and only ids in range are used.
    unsafe {
        let logit = |expert: usize| (logits.get(expert) as f32).max(f32::NEG_INFINITY);
        if let Some(gap) = router.sparsemixer_gap {
            // Each pick has a softmax of its own, whose denominator is the scale over its weight.
            for slot in 0..router.k {
                let (id, weight) = (ids.id(slot) as usize, weights.get(slot));
                if !counts(id, weight) || logit(id).is_infinite() {
                    continue;
                }
                let (own, unit) = (weight * grads.get(slot), weight / f64::from(router.scale));
                for expert in 0..router.experts {
                    let share = sparsemixer::share(gap, (id, logit(id)), (expert, logit(expert)));
                    if share > 0.0 {
                        let slope = f64::from(expert == id) - f64::from(share) * unit;
                        out.set(expert, (out.get(expert) + own * slope) as f32);
                    }
                }
            }
            return;
        }
        let mut total = 0.0;
        for slot in 0..router.k {
            if counts(ids.id(slot) as usize, weights.get(slot)) {
                total += weights.get(slot) * grads.get(slot);
            }
        }

        let is_softmax = router.scoring == Scoring::Softmax;
        let picks_by_logit =
            router.bias.is_none() && router.groups.is_none() && router.lookup.is_none();
        if is_softmax && router.renormalize && picks_by_logit {
            // Only the picked experts matter, and the first has the largest logit.
            let first = ids.id(0) as usize;
            if first < router.experts && logit(first).is_infinite() {
                return;
            }
        } else if is_softmax {
            let mut maxima = s.splat(f32::NEG_INFINITY);
            for span in spans(router.experts, PIECE) {
                for lanes in read(s, logits, span, f32::NEG_INFINITY, piece) {
                    maxima = s.max(s.load(lanes), maxima);
                }
            }
            let top = s.reduce_max(maxima);
            if top.is_infinite() {
                return;
            }
            if !router.renormalize {
                let (zero, mut sum) = (s.splat(0.0), 0.0);
                for span in spans(router.experts, PIECE) {
                    let mut sums = zero;
                    for lanes in shares(s, logits, span, top, piece) {
                        sums = s.add(sums, s.load(lanes));
                    }
                    sum += f64::from(s.reduce_sum(sums));
                }
                let factor = s.splat((-total / sum) as f32);
                for span in spans(router.experts, PIECE) {
                    for lanes in shares(s, logits, span, top, piece) {
                        let share = s.load(lanes);
                        s.store(lanes, s.select(s.eq(share, zero), zero, s.mul(share, factor)));
                    }
                    out.skip(span.0).write(s, span.1, piece, 1.0);
                }
            }
        }
        let mean = if router.renormalize { total / f64::from(router.scale) } else { 0.0 };
        for slot in 0..router.k {
            let (expert, weight) = (ids.id(slot) as usize, weights.get(slot));
            if counts(expert, weight) {
                let slope = log_slope(router.scoring, || logit(expert).into());
                let own = weight * (grads.get(slot) - mean) * slope;
                out.set(expert, (out.get(expert) + own) as f32);
            }
        }
    }
}
