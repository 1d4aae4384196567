//! FP8 weights, a row to a lane. Their codes are no integers, so they meet unrounded activations.
//!
//! A few tokens decode them in registers. More go through [`exact`](super::exact), with the same
//! weights in the same order, so both ways give the same bits.

use super::Product;
use super::exact::CHUNK_RUNS;
use super::streams::{Chunk, for_each_chunk};
use super::unpack::{PanelBlock, widen_float8};
use crate::cpu::simd::{LANES, Lanes, Simd};
use crate::format::RUN_LEN;
use crate::format::grouped::GroupLayout;

/// The most tokens whose sums for two panels fit the registers.
pub(super) const fn direct_tokens<S: Simd>() -> usize {
    let fit = (S::REGISTERS - 4) / (2 * LANES / S::PART_LANES);
    if fit < 4 { fit } else { 4 }
}

/// What a block's widened codes are multiplied by.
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
                    let codes = b.field(layout.header_bytes + 2 * pair);
                    for (byte, lanes) in weights.iter_mut().enumerate() {
                        s.store(lanes, s.mul(widen_float8(s, codes, byte), factor));
                    }
                }
            }
        },
    );
}

/// Adds the products with `T` tokens to `out`. It takes two panels at a time, so that there are
/// enough sums in flight.
///
/// # Safety
/// `product`'s panels of `layout` are readable, and its `xs` are `T` rows of `Inputs` in
/// `InputEncoding::F32`.
pub(super) unsafe fn direct<S: Simd, const T: usize>(
    s: S,
    layout: GroupLayout,
    product: Product,
    out: &mut [Lanes],
) {
    let (xs, stride): ([_; T], _) =
        (std::array::from_fn(|t| product.xs[t].cast()), product.panels());
    s.run(
        #[inline(always)]
        move || {
            for_each_chunk(
                product,
                LANES * layout.block_bytes / layout.runs,
                CHUNK_RUNS,
                #[inline(always)]
                |chunk: Chunk<2>| {
                    // SAFETY: the caller's promise; the chunk is whole blocks of its panels.
                    let sums = unsafe { chunk_sums(s, layout, chunk, xs) };
                    for (t, sums) in sums.iter().enumerate() {
                        let places = chunk.panels.map(|panel| t * stride + panel);
                        let totals = [0, 1].map(|p| out[places[p]]);
                        for p in 0..2 {
                            s.store(&mut out[places[p]], s.add(s.load(&totals[p]), sums[p]));
                        }
                    }
                },
            );
        },
    );
}

/// # Safety
/// `chunk` is whole blocks of `layout`, and `xs` have entries for its runs.
#[inline(always)]
unsafe fn chunk_sums<S: Simd, const T: usize>(
    s: S,
    layout: GroupLayout,
    Chunk { first, runs, starts, mut ahead, .. }: Chunk<2>,
    xs: [*const f32; T],
) -> [[S::F; 2]; T] {
    let (mut sums, mut column) = ([[s.splat(0.0); 2]; T], first * RUN_LEN);
    for index in 0..runs / layout.runs {
        let at = index * LANES * layout.block_bytes;
        // SAFETY: the caller's promise.
        let blocks = starts.map(|start| unsafe { PanelBlock::new(s, start.add(at)) });
        let factors = [factor(s, layout, blocks[0]), factor(s, layout, blocks[1])];
        ahead.step(s, 2 * LANES * layout.header_bytes);
        // A step is a cache line of each panel.
        for offset in (layout.header_bytes..layout.block_bytes).step_by(4) {
            ahead.step(s, 2 * LANES * 4);
            for entry in 0..4 {
                for p in 0..2 {
                    let codes = widen_float8(s, blocks[p].field(offset + entry / 2 * 2), entry % 2);
                    let weights = s.mul(codes, factors[p]);
                    for t in 0..T {
                        // SAFETY: the caller's promise.
                        let x = unsafe { xs[t].add(column + entry).read() };
                        sums[t][p] = s.mul_add(weights, s.splat(x), sums[t][p]);
                    }
                }
            }
            column += 4;
        }
    }
    sums
}
