//! The gradient with a lane for each row: along an inner dimension, and for very short rows.

use super::{SoftmaxGradientCall, rows};
use crate::cpu::buffer::Strided;
use crate::cpu::gradient::{BLANK, PIECE, Piece, read, spans};
use crate::cpu::math;
use crate::cpu::simd::{LANES, Lanes, Simd, floats, floats_mut};
use crate::cpu::softmax::tiles::{self, MIN_INNER, Tile};
use crate::spec::SoftmaxSpec;

/// Entries in a tile, where the rows are short enough.
const TILE_ENTRIES: usize = 16 << 10;
/// Entries by which prefetching leads a tile's reads and writes.
const AHEAD: usize = 4;
/// Terms that are added in f32, which bounds the rounding error of their sum.
const SUM_RUN: usize = 32;

pub(super) fn suits(spec: &SoftmaxSpec) -> bool {
    spec.inner >= MIN_INNER || spec.len < LANES
}

pub(super) fn run<S: Simd>(s: S, call: SoftmaxGradientCall) {
    let (spec, forward) = (call.spec, &call.spec.forward);
    let tile_rows = (TILE_ENTRIES / forward.len).clamp(PIECE / 2, PIECE).next_multiple_of(LANES);
    tiles::share(forward, &[&spec.ys, &spec.grads, &forward.out], tile_rows, &|tiles| {
        let (mut pieces, mut totals) = ([BLANK; 3], [0.0; PIECE]);
        for tile in tiles {
            s.run(
                #[inline(always)]
                || one_tile(s, call, tile, &mut pieces, &mut totals[..tile.count]),
            );
        }
    });
}

/// Reads `count` results and their gradients. The gradient of a constant becomes 0.
///
/// # Safety
/// Both views are readable for `count` elements.
#[inline(always)]
unsafe fn read_pairs<'a, S: Simd>(
    s: S,
    (ys, grads): (Strided, Strided),
    (count, nothing): (usize, f32),
    to: (&'a mut Piece, &'a mut Piece),
) -> (&'a [Lanes], &'a mut [Lanes]) {
    // SAFETY: the caller's promise.
    let (ys, grads) =
        unsafe { (read(s, ys, (0, count), nothing, to.0), read(s, grads, (0, count), 0.0, to.1)) };
    for (grad, y) in grads.iter_mut().zip(&*ys) {
        s.store(grad, s.select(s.eq(s.load(y), s.splat(nothing)), s.splat(0.0), s.load(grad)));
    }
    (ys, grads)
}

#[inline(always)]
fn one_tile<S: Simd>(
    s: S,
    call: SoftmaxGradientCall,
    tile: Tile,
    pieces: &mut [Piece; 3],
    totals: &mut [f64],
) {
    let (spec, forward, count) = (call.spec, &call.spec.forward, tile.count);
    let [ys, grads] =
        [&spec.ys, &spec.grads].map(|view| tile.entries(call.buffers[view.buffer], view));
    let out = tile.entries(call.out, &forward.out);
    let ([y_piece, grad_piece, sums], sizes) = (pieces, (count, call.nothing()));
    let sums = &mut sums[..count.div_ceil(LANES)];
    // Runs with gaps between them are no stream to the CPU's own prefetcher.
    let prefetched = if count < forward.inner { count } else { 0 };

    totals.fill(0.0);
    for (first, len) in spans(forward.len, SUM_RUN) {
        sums.fill(Lanes::ZERO);
        for index in first..first + len {
            ys(index + AHEAD).prefetch(s, prefetched);
            grads(index + AHEAD).prefetch(s, prefetched);
            // SAFETY: the tile's rows are evenly spaced in each view, and `index` is within a row.
            let (ys, grads) =
                unsafe { read_pairs(s, (ys(index), grads(index)), sizes, (y_piece, grad_piece)) };
            for ((sums, y), grad) in sums.iter_mut().zip(ys).zip(&*grads) {
                let (y, grad) = (s.load(y), s.load(grad));
                let term = if forward.log { s.select(s.eq(y, y), grad, y) } else { s.mul(y, grad) };
                s.store(sums, s.add(s.load(sums), term));
            }
        }
        totals.iter_mut().zip(floats(sums)).for_each(|(total, &sum)| *total += f64::from(sum));
    }
    floats_mut(sums).iter_mut().zip(&*totals).for_each(|(sum, &total)| *sum = total as f32);

    for index in 0..forward.len {
        for ahead in [ys(index + AHEAD), grads(index + AHEAD), out(index + AHEAD)] {
            ahead.prefetch(s, prefetched);
        }
        // SAFETY: as above.
        let (ys, grads) =
            unsafe { read_pairs(s, (ys(index), grads(index)), sizes, (y_piece, grad_piece)) };
        for ((grad, y), total) in grads.iter_mut().zip(ys).zip(&*sums) {
            let value = match forward.log {
                true => s.sub(s.load(grad), s.mul(math::exp(s, s.load(y)), s.load(total))),
                false => s.mul(s.load(y), s.sub(s.load(grad), s.load(total))),
            };
            s.store(grad, value);
        }
        // SAFETY: as above, and this job alone has these rows.
        unsafe { out(index).write(s, count, grads, call.factor() as f32) };
    }
    for (lane, _) in totals.iter().enumerate().filter(|(_, total)| !total.is_finite()) {
        // SAFETY: as above.
        unsafe { rows::in_scalars(call, tile.row(lane)) };
    }
}
