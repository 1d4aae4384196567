//! FP8 weights, a row to a lane. Their codes are no integers, so they meet unrounded activations.
//!
//! A chunk of two panels becomes f16 in L1, which takes only shifts. Tiles widen that as they load
//! it, which is cheaper than widening a register. A block's sums are scaled and join the total at
//! its end, so every tile gives the same bits.

use super::streams::{Chunk, Prefetcher, for_each_chunk};
use super::unpack::PanelBlock;
use super::{Product, float_tokens, for_each_tile};
use crate::cpu::simd::{LANES, Lanes, Simd};
use crate::format::grouped::GroupLayout;
use crate::format::{RUN_LEN, assert_quantised};

const CHUNK_RUNS: usize = 4;
const CHUNK: usize = CHUNK_RUNS * RUN_LEN;
assert_quantised!(
    |format| !format.is_float8() || CHUNK.is_multiple_of(format.block_len()),
    "a chunk is whole blocks",
);
/// Columns from one prefetch to the next.
const STEP: usize = 8;

/// A column of a panel, as f16.
#[derive(Clone, Copy)]
#[repr(align(32))]
struct Halves([u16; LANES]);

/// A chunk of one panel.
struct Staged {
    columns: [Halves; CHUNK],
    /// What each block's columns are multiplied by.
    factors: [Lanes; CHUNK_RUNS],
}

/// Columns `2 * pair` and the next, over 256: a code's bits are an f16's, less the top bit of its
/// exponent.
#[inline(always)]
fn columns<S: Simd>(layout: GroupLayout, b: PanelBlock<S>, pair: usize) -> [Halves; 2] {
    let codes: [u16; LANES] = b.field(layout.header_bytes + 2 * pair);
    let mut columns = [Halves(codes); 2];
    for (byte, Halves(halves)) in columns.iter_mut().enumerate() {
        for half in halves {
            *half = ((*half << (8 - 8 * byte)) as i16 >> 1) as u16 & 0xbf80;
        }
    }
    columns
}

#[inline(always)]
fn factor<S: Simd>(s: S, layout: GroupLayout, b: PanelBlock<S>) -> S::F {
    let unit = s.splat(256.0);
    if layout.scale.is_some() { s.mul(s.as_float(b.word(0, 0)), unit) } else { unit }
}

/// # Safety
/// `decoded.len()` weights from `start` on are whole blocks of `layout` within a panel.
pub(super) unsafe fn decode<S: Simd>(
    s: S,
    layout: GroupLayout,
    start: *const u8,
    decoded: &mut [Lanes],
) {
    s.run(
        #[inline(always)]
        move || {
            for (index, weights) in decoded.chunks_exact_mut(layout.runs * RUN_LEN).enumerate() {
                // SAFETY: the caller's promise.
                let b =
                    unsafe { PanelBlock::new(s, start.add(index * LANES * layout.block_bytes)) };
                let factor = factor(s, layout, b);
                for (pair, weights) in weights.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                    for (lanes, Halves(halves)) in weights.iter_mut().zip(columns(layout, b, pair))
                    {
                        s.store(lanes, s.mul(s.widen_f16(halves), factor));
                    }
                }
            }
        },
    );
}

/// # Safety
/// `product`'s panels of `layout` are readable, and its `xs` are rows of `Inputs` in
/// `InputEncoding::F32`.
#[inline(never)]
pub(super) unsafe fn multiply<S: Simd>(
    s: S,
    layout: GroupLayout,
    product: Product,
    out: &mut [Lanes],
) {
    out.fill(Lanes::ZERO);
    let (stride, xs) = (product.panels(), product.xs);
    let run_bytes = LANES * layout.block_bytes / layout.runs;
    // The staging and the tiles share the prefetching.
    let walkers = 1 + xs.len().div_ceil(float_tokens::<S>());
    let pace = Prefetcher::pace(2 * run_bytes, RUN_LEN / STEP * walkers);
    let mut staged = [const {
        Staged { columns: [Halves([0; LANES]); CHUNK], factors: [Lanes::ZERO; CHUNK_RUNS] }
    }; 2];
    for_each_chunk(product, run_bytes, CHUNK_RUNS, |chunk: Chunk<2>| {
        let Chunk { panels, first, runs, starts, mut ahead } = chunk;
        let (blocks, steps) = (runs >> layout.runs.trailing_zeros(), runs * RUN_LEN / STEP);
        // SAFETY: the caller's promise; the chunk is whole blocks of its panels.
        unsafe {
            stage(s, layout, (starts, blocks), &mut staged, (ahead, pace));
            for_each_tile!(xs.len(), float_tokens::<S>(), |T, token| {
                ahead.skip(steps * pace);
                let (len, first) = (layout.runs * RUN_LEN, first * RUN_LEN);
                let mut tile = Tile { blocks, len, first, stride, ahead, pace };
                let (xs, out) = (&xs[token..], &mut out[token * stride..]);
                // Both panels at once keep more sums in flight, if the registers hold them.
                if const { 2 * T <= float_tokens::<S>() } {
                    tile.run::<S, 2, T>(s, staged.each_ref(), panels, xs, out);
                } else {
                    tile.pace = (pace / 2).next_multiple_of(2);
                    for p in 0..if panels[0] == panels[1] { 1 } else { 2 } {
                        tile.run::<S, 1, T>(s, [&staged[p]], [panels[p]], xs, out);
                        tile.ahead.skip(steps * tile.pace);
                    }
                }
            });
        }
    });
}

/// # Safety
/// Each of `starts` has `blocks` blocks of `layout`, which are no more than a chunk.
unsafe fn stage<S: Simd>(
    s: S,
    layout: GroupLayout,
    (starts, blocks): ([*const u8; 2], usize),
    staged: &mut [Staged; 2],
    (ahead, pace): (Prefetcher, usize),
) {
    s.run(
        #[inline(always)]
        move || {
            let (layout, mut ahead, steps) = (layout, ahead, layout.runs * RUN_LEN / STEP);
            for index in 0..blocks {
                let at = index * LANES * layout.block_bytes;
                // SAFETY: the caller's promise.
                let both = starts.map(|start| unsafe { PanelBlock::new(s, start.add(at)) });
                for (staged, b) in staged.iter_mut().zip(both) {
                    s.store(&mut staged.factors[index], factor(s, layout, b));
                }
                for step in 0..steps {
                    ahead.step(s, pace);
                    for (staged, b) in staged.iter_mut().zip(both) {
                        let to =
                            &mut staged.columns[(index * steps + step) * STEP % CHUNK..][..STEP];
                        for (pair, to) in to.as_chunks_mut().0.iter_mut().enumerate() {
                            *to = columns(layout, b, step * STEP / 2 + pair);
                        }
                    }
                }
            }
        },
    );
}

/// `blocks` staged blocks of `len` columns, from column `first` on.
#[derive(Clone, Copy)]
struct Tile {
    blocks: usize,
    len: usize,
    first: usize,
    /// Vectors in a token's output.
    stride: usize,
    /// Walked by `pace` bytes for each [`STEP`].
    ahead: Prefetcher,
    pace: usize,
}

impl Tile {
    /// Adds the products of `panels` with the first `T` of `xs` to `out`.
    ///
    /// # Safety
    /// Each of `xs` has an f32 for each of the columns.
    unsafe fn run<S: Simd, const P: usize, const T: usize>(
        self,
        s: S,
        staged: [&Staged; P],
        panels: [usize; P],
        xs: &[*const u8],
        out: &mut [Lanes],
    ) {
        let xs: [_; T] = std::array::from_fn(|t| xs[t].cast::<f32>().wrapping_add(self.first));
        s.run(
            #[inline(always)]
            move || {
                // Copies of what was captured, which would otherwise be kept in memory.
                let (Self { blocks, len, stride, mut ahead, pace, .. }, xs, staged) =
                    (self, xs, staged);
                for block in 0..blocks {
                    let mut sums = [[s.splat(0.0); P]; T];
                    for first in (block * len..(block + 1) * len).step_by(STEP) {
                        ahead.step(s, pace);
                        let columns = staged.map(|staged| &staged.columns[first..][..STEP]);
                        for entry in 0..STEP {
                            for (p, columns) in columns.into_iter().enumerate() {
                                let weights = s.widen_f16(columns[entry].0);
                                for (sums, x) in sums.iter_mut().zip(xs) {
                                    // SAFETY: the caller's promise. A volatile read is repeated for
                                    // each panel, where a kept value would spill a sum.
                                    let x =
                                        s.splat(unsafe { x.add(first + entry).read_volatile() });
                                    sums[p] = s.settle(s.mul_add(weights, x, sums[p]));
                                }
                            }
                        }
                    }
                    for (t, sums) in sums.into_iter().enumerate() {
                        // A panel may stand in for a missing second.
                        for p in (0..P).filter(|&p| p == 0 || panels[p] != panels[0]) {
                            let (factor, out) =
                                (&staged[p].factors[block], &mut out[t * stride + panels[p]]);
                            s.store(out, s.mul_add(sums[p], s.load(factor), s.load(out)));
                        }
                    }
                }
            },
        );
    }
}
