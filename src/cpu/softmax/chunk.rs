//! The steps of a softmax along a row, a chunk at a time.
//!
//! Each chunk is read once into L1 and weighed against its own maximum; the chunks' sums are then
//! combined in f64. That bounds the rounding error at any length, and lets threads share one long
//! row with no change in the bits.

use super::SoftmaxCall;
use crate::cpu::buffer::row_of;
use crate::cpu::math;
use crate::cpu::simd::{LANES, Lanes, Simd};

/// Each lane adds 128 weights, which errs by 8e-6 at the very worst.
pub(super) const CHUNK: usize = 2048;
pub(super) const CHUNK_VECTORS: usize = CHUNK / LANES;

/// A chunk's weights are `exp(logit - max)`. If `max` is `+inf`, they are 1 for each NaN or `+inf`
/// and 0 elsewhere.
#[derive(Clone, Copy)]
pub(super) struct MaxAndSum {
    pub max: f32,
    sum: f32,
}

pub(super) const NO_ENTRIES: MaxAndSum = MaxAndSum { max: f32::MIN, sum: 0.0 };

/// A whole row's maximum and the sum of its weights. `total` is NaN if the row is.
#[derive(Clone, Copy)]
pub(super) struct Normalizer {
    max: f32,
    total: f64,
}

impl Normalizer {
    #[inline(always)]
    pub(super) fn of(call: SoftmaxCall, row: usize, chunks: &[MaxAndSum]) -> Self {
        let (max, total) = match (chunks, &call.spec.sinks) {
            ([only], None) => (only.max, only.sum.into()),
            _ => Self::combine(call, row, chunks),
        };
        let total = match call.saturates() {
            false if max == f32::INFINITY || total == 0.0 => f64::NAN,
            true if total == 0.0 => 1.0,
            _ => total,
        };
        Self { max, total }
    }

    fn combine(call: SoftmaxCall, row: usize, chunks: &[MaxAndSum]) -> (f32, f64) {
        let sink = call.sink(row).map_or(NO_ENTRIES, |sink| match sink as f32 {
            f32::NEG_INFINITY => NO_ENTRIES,
            max => MaxAndSum { max: if max.is_nan() { f32::INFINITY } else { max }, sum: 1.0 },
        });
        let max = chunks.iter().fold(sink.max, |max, chunk| max.max(chunk.max));
        let all = chunks.iter().chain([&sink]);
        (max, all.map(|partial| f64::from(partial.sum) * relative(partial.max, max)).sum())
    }

    /// Turns `chunk`'s weights into results.
    #[inline(always)]
    pub(super) fn factor(self, chunk: MaxAndSum) -> f32 {
        (relative(chunk.max, self.max) / self.total) as f32
    }
}

#[inline(always)]
fn relative(logit: f32, max: f32) -> f64 {
    if logit == max { 1.0 } else { (f64::from(logit) - f64::from(max)).exp() }
}

/// The sum of `exp(logit - max)`, which replace the logits if `keep`. Memory would stand idle
/// meanwhile, so for each vector this prefetches `step` bytes further from each of `ahead`.
#[inline(always)]
pub(super) fn exponentiate<S: Simd>(
    s: S,
    logits: &mut [Lanes],
    max: f32,
    keep: bool,
    (ahead, step): ([*const u8; 2], usize),
) -> f32 {
    let mut sums = s.splat(0.0);
    for (index, lanes) in logits.iter_mut().enumerate() {
        s.prefetch(ahead[0].wrapping_add(index * step));
        s.prefetch(ahead[1].wrapping_add(index * step));
        let weights = math::exp(s, s.sub(s.load(lanes), s.splat(max)));
        sums = s.add(sums, weights);
        if keep {
            s.store(lanes, weights);
        }
    }
    s.reduce_sum(sums)
}

/// Entries `first..first + len` of `row`, of which the first `included` lie within its limit.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    row: usize,
    pub first: usize,
    pub len: usize,
    included: usize,
}

impl Chunk {
    #[inline(always)]
    pub(super) fn new(call: SoftmaxCall, row: usize, index: usize) -> Self {
        let first = index * CHUNK;
        let len = CHUNK.min(call.spec.len - first);
        Self { row, first, len, included: len.min(call.spec.limit(row).saturating_sub(first)) }
    }

    #[inline(always)]
    fn vectors(self) -> usize {
        self.included.div_ceil(LANES)
    }

    /// Fills `values` with the logits, padded with `-inf`, and returns their maximum.
    #[inline(always)]
    pub(super) fn load<S: Simd>(
        self,
        s: S,
        call: SoftmaxCall,
        values: &mut [Lanes],
        masks: &mut [Lanes],
    ) -> f32 {
        let (spec, values) = (call.spec, &mut values[..self.vectors()]);
        let xs = row_of(call.buffers, &spec.xs, self.row).skip(self.first);
        // SAFETY: the chunk lies within its row.
        let max = unsafe { xs.read(s, self.included, f32::NEG_INFINITY, values) };
        if call.is_plain() {
            return s.reduce_max(max);
        }
        s.run(
            #[inline(always)]
            move || {
                let masks = &mut masks[..if spec.mask.is_some() { values.len() } else { 0 }];
                if let Some(mask) = &spec.mask {
                    let mask = row_of(call.buffers, mask, self.row).skip(self.first);
                    // SAFETY: the mask has the shape of `xs`.
                    unsafe { mask.read(s, self.included, 0.0, masks) };
                }
                let ahead = || spec.position(self.row) - self.first as i64;
                let alibi = call.slope(self.row).map(|slope| (slope as f32, ahead()));
                s.reduce_max(call.to_logits(s, values, masks, alibi))
            },
        )
    }

    /// Replaces the logits with their weights, unless this is a log-softmax.
    #[inline(always)]
    pub(super) fn weigh<S: Simd>(
        self,
        s: S,
        call: SoftmaxCall,
        max: f32,
        (values, masks): (&mut [Lanes], &mut [Lanes]),
        ahead: [*const u8; 2],
    ) -> MaxAndSum {
        let step = LANES * call.spec.xs.dtype.size_in_bytes();
        let sum =
            exponentiate(s, &mut values[..self.vectors()], max, !call.spec.log, (ahead, step));
        if !sum.is_nan() {
            return MaxAndSum { max, sum };
        }
        s.run(
            #[inline(always)]
            move || {
                self.load(s, call, values, masks);
                let mut sums = s.splat(0.0);
                for lanes in &mut values[..self.vectors()] {
                    let finite = s.gt(s.splat(f32::INFINITY), s.load(lanes));
                    s.store(lanes, s.select(finite, s.splat(0.0), s.splat(1.0)));
                    sums = s.add(sums, s.load(lanes));
                }
                MaxAndSum { max: f32::INFINITY, sum: s.reduce_sum(sums) }
            },
        )
    }

    /// Where the chunk's input and output would start, `entries` further on in memory.
    #[inline(always)]
    pub(super) fn ahead(self, call: SoftmaxCall, entries: usize) -> [*const u8; 2] {
        let (spec, skip) = (call.spec, self.first + entries);
        let xs = call.buffers[spec.xs.buffer].address(spec.xs.start(self.row) + skip);
        [xs, call.out.address(spec.out.start(self.row) + self.first)]
    }

    /// Writes the results from what [`weigh`](Self::weigh) left in `values`.
    #[inline(always)]
    pub(super) fn emit<S: Simd>(
        self,
        s: S,
        call: SoftmaxCall,
        partial: MaxAndSum,
        norm: Normalizer,
        values: &mut [Lanes],
    ) {
        let mut factor = 1.0;
        if call.spec.log {
            let log_total = s.splat((norm.total as f32).ln());
            for lanes in &mut values[..self.vectors()] {
                s.store(lanes, s.sub(s.sub(s.load(lanes), s.splat(norm.max)), log_total));
            }
        } else {
            factor = norm.factor(partial);
        }
        self.write(s, call, values, factor);
    }

    /// Writes `values * factor`, and `0 * factor` past the limit.
    #[inline(always)]
    pub(super) fn write<S: Simd>(self, s: S, call: SoftmaxCall, values: &[Lanes], factor: f32) {
        let out = call.out.row(&call.spec.out, self.row).skip(self.first);
        let written = self.len.min(self.vectors() * LANES);
        // SAFETY: the chunk lies within its row, and one job has it.
        unsafe {
            out.write(s, written, values, factor);
            if written < self.len {
                out.skip(written).fill(self.len - written, 0.0 * factor);
            }
        }
    }
}
