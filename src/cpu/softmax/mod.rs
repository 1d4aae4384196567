//! Softmax: the order of summation follows from the logical shape alone, so that the bits do not
//! depend on the layout, on working in place or on the thread count.

mod chunk;
mod columns;
mod double;
mod packed;
mod rows;
pub(super) mod strips;
pub(super) mod tiles;

use candle_core::DType;

use super::buffer::{Buffer, row_of};
use super::math;
use super::simd::{Lanes, Simd};
use crate::spec::{NonFinite, SoftmaxSpec};

/// Below this many entries, waking the pool costs more than it saves.
const PARALLEL_ENTRIES: usize = 8192;

/// A call's spec and memory. Only [`run`] makes one, so the spec's views lie within the buffers.
#[derive(Clone, Copy)]
struct SoftmaxCall<'a> {
    spec: &'a SoftmaxSpec,
    buffers: &'a [Buffer],
    out: Buffer,
}

/// Writes every element of `spec.out`.
///
/// # Safety
/// `buffers` are the live storages that `spec` was validated against. `out` is writable, holds
/// `spec.out`, and no one else uses it.
pub(super) unsafe fn run<S: Simd>(s: S, spec: &SoftmaxSpec, buffers: &[Buffer], out: Buffer) {
    let call = SoftmaxCall { spec, buffers, out };
    if spec.rows == 0 || spec.len == 0 {
    } else if spec.xs.dtype == DType::F64 {
        double::run(s, call);
    } else if columns::suits(spec) {
        columns::run(s, call);
    } else if packed::suits(call) {
        packed::run(s, call);
    } else {
        rows::run(s, call);
    }
}

fn is_parallel(spec: &SoftmaxSpec) -> bool {
    spec.rows * spec.len >= PARALLEL_ENTRIES
}

impl SoftmaxCall<'_> {
    fn parallel(self) -> bool {
        is_parallel(self.spec)
    }

    /// Whether an input is its own logit.
    fn is_plain(self) -> bool {
        let spec = self.spec;
        spec.scale == 1.0 && spec.softcap.is_none() && spec.mask.is_none() && spec.slopes.is_none()
    }

    fn saturates(self) -> bool {
        self.spec.non_finite == NonFinite::Saturate
    }

    fn slope(self, row: usize) -> Option<f64> {
        let slopes = row_of(self.buffers, self.spec.slopes.as_ref()?, 0);
        // SAFETY: the slopes have an entry for each head.
        Some(unsafe { slopes.get(self.spec.head(row)) })
    }

    fn sink(self, row: usize) -> Option<f64> {
        let sinks = row_of(self.buffers, self.spec.sinks.as_ref()?, 0);
        // SAFETY: the sinks have an entry for each head.
        Some(unsafe { sinks.get(self.spec.head(row)) })
    }

    /// Turns inputs into logits, with `-inf` for those excluded, and returns each lane's maximum.
    /// `alibi` is the slope, and how far the query stands past the first of these entries.
    #[inline(always)]
    fn to_logits<S: Simd>(
        self,
        s: S,
        values: &mut [Lanes],
        masks: &[Lanes],
        alibi: Option<(f32, i64)>,
    ) -> S::F {
        let (scale, softcap) = (self.spec.scale as f32, self.spec.softcap.map(|cap| cap as f32));
        let (excluded, mut max) = (s.splat(f32::NEG_INFINITY), s.splat(f32::MIN));
        for (index, lanes) in values.iter_mut().enumerate() {
            let input = s.load(lanes);
            let mut logit = s.mul(input, s.splat(scale));
            if let Some(cap) = softcap {
                logit = math::softcap(s, logit, cap);
            }
            let mask = masks.get(index);
            if let Some(mask) = mask {
                logit = s.add(logit, s.load(mask));
            }
            if let Some((slope, ahead)) = alibi {
                let ahead = s.splat((ahead - (index * lanes.0.len()) as i64) as f32);
                let distance = math::abs(s, s.sub(ahead, math::lane_numbers(s)));
                logit = s.sub(logit, s.mul(s.splat(slope), distance));
            }
            if let Some(mask) = mask {
                logit = s.select(s.eq(s.load(mask), excluded), excluded, logit);
            }
            logit = s.select(s.eq(input, excluded), excluded, logit);
            s.store(lanes, logit);
            max = s.max(logit, max);
        }
        max
    }
}
