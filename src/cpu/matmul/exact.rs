//! Quantised weights times unrounded activations: a chunk of a panel is decoded to f32 in L1, a
//! row to a lane, and multiplied by broadcast activations.

use super::streams::{Chunk, Prefetcher, for_each_chunk};
use super::unpack::{self, CodeClass, PanelBlock, Unpack};
use super::{Product, float_tokens, float8, for_each_tile};
use crate::cpu::simd::{LANES, Lanes, Simd};
use crate::format::grouped::GroupLayout;
use crate::format::{Format, RUN_LEN, assert_quantised};

/// Runs whose products are summed before they join the total.
const CHUNK_RUNS: usize = 8;
const CHUNK: usize = CHUNK_RUNS * RUN_LEN;
assert_quantised!(|format| CHUNK.is_multiple_of(format.block_len()), "a chunk is whole blocks");
/// Columns from one of a tile's prefetches to the next.
const STEP: usize = 8;

/// # Safety
/// `product`'s panels of `format` are readable, and its `xs` are rows of `Inputs` in
/// `InputEncoding::F32`.
#[inline(never)]
pub(super) unsafe fn multiply<S: Simd>(s: S, format: Format, product: Product, out: &mut [Lanes]) {
    out.fill(Lanes::ZERO);
    let (stride, xs) = (product.panels(), product.xs);
    let run_bytes = LANES * format.row_bytes(CHUNK) / CHUNK_RUNS;
    let pace = Prefetcher::pace(run_bytes, RUN_LEN / STEP * xs.len().div_ceil(float_tokens::<S>()));
    let mut decoded = [Lanes::ZERO; CHUNK];
    for_each_chunk(product, run_bytes, CHUNK_RUNS, |chunk| {
        let Chunk { panels: [panel], first, runs, starts: [start], mut ahead } = chunk;
        let decoded = &mut decoded[..runs * RUN_LEN];
        // SAFETY: the caller's promise; the chunk is whole blocks of the panel.
        unsafe {
            decode(s, format, start, decoded);
            for_each_tile!(xs.len(), float_tokens::<S>(), |T, token| {
                let out = (&mut out[token * stride + panel..], stride);
                tile::<S, T>(s, decoded, (&xs[token..], first * RUN_LEN), out, (ahead, pace));
                ahead.skip(decoded.len() / STEP * pace);
            });
        }
    });
}

/// # Safety
/// `decoded.len()` weights from `start` on are whole blocks of `format` within a panel.
pub(super) unsafe fn decode<S: Simd>(
    s: S,
    format: Format,
    start: *const u8,
    decoded: &mut [Lanes],
) {
    // SAFETY: the caller's promise.
    unsafe {
        if format.is_float8() {
            return float8::decode(s, GroupLayout::of(format), start, decoded);
        }
        unpack::with_format!(format, unpack => decode_codes(s, unpack, start, decoded))
    }
}

/// # Safety
/// As [`decode`].
unsafe fn decode_codes<S: Simd, U: Unpack>(
    s: S,
    unpack: U,
    start: *const u8,
    decoded: &mut [Lanes],
) {
    s.run(
        #[inline(always)]
        move || {
            for (index, weights) in decoded.chunks_exact_mut(unpack.runs() * RUN_LEN).enumerate() {
                // SAFETY: the caller's promise.
                let block = unsafe { PanelBlock::new(s, start.add(index * unpack.bytes())) };
                let (mut header, mut kept) = (unpack.header(block), [s.splat_int(0); 2]);
                unpack.complete(block, &mut header);
                let groups = RUN_LEN / U::CodeClass::GROUP;
                for (group, weights) in weights.chunks_exact_mut(U::CodeClass::GROUP).enumerate() {
                    let (scale, offset) =
                        unpack.scale(block, &header, group / groups, group % groups);
                    for (word, weights) in
                        (group * U::CodeClass::GROUP / 4..).zip(weights.as_chunks_mut::<4>().0)
                    {
                        let codes = unpack.codes(block, &header, word / 8, word % 8, &mut kept);
                        for (byte, lanes) in weights.iter_mut().enumerate() {
                            let code = s.to_float(s.and(s.shr(codes, 8 * byte), s.splat_int(255)));
                            s.store(lanes, s.mul_add(code, scale, offset));
                        }
                    }
                }
            }
        },
    );
}

/// Adds the products with the first `T` of `xs` to every `stride`-th vector of `out`. For each
/// [`STEP`] columns it prefetches `pace` more bytes.
///
/// # Safety
/// Each of `xs` has `decoded.len()` f32 from entry `first` on.
unsafe fn tile<S: Simd, const T: usize>(
    s: S,
    decoded: &[Lanes],
    (xs, first): (&[*const u8], usize),
    (out, stride): (&mut [Lanes], usize),
    (ahead, pace): (Prefetcher, usize),
) {
    let xs: [_; T] = std::array::from_fn(|t| xs[t].cast::<f32>().wrapping_add(first));
    s.run(
        #[inline(always)]
        move || {
            let (mut sums, mut ahead, xs) = ([s.splat(0.0); T], ahead, xs);
            for (step, weights) in decoded.as_chunks::<STEP>().0.iter().enumerate() {
                ahead.step(s, pace);
                for (index, weights) in weights.iter().enumerate() {
                    for t in 0..T {
                        // SAFETY: the caller's promise.
                        let x = unsafe { xs[t].add(step * STEP + index).read() };
                        sums[t] = s.mul_add(s.load(weights), s.splat(x), sums[t]);
                    }
                }
            }
            for t in 0..T {
                let total = s.add(s.load(&out[t * stride]), sums[t]);
                s.store(&mut out[t * stride], total);
            }
        },
    );
}
