//! Softmax along an inner dimension: each lane is one of several neighbouring rows, so memory is
//! read in runs and nothing is summed across lanes.

use super::Call;
use crate::cpu::buffer::{Buffer, Run};
use crate::cpu::simd::{CACHE_LINE, LANES, Lanes, Simd};
use crate::cpu::{math, pool};
use crate::spec::{Rows, SoftmaxSpec};

/// A tile holds its rows whole, so longer ones go to the row kernel.
const MAX_LEN: usize = 1 << 15;
/// Vectors in a tile, where the rows are short enough: 256 KiB, to stay in L2.
const TILE_VECTORS: usize = 4096;
/// Vectors side by side in a tile: at least a cache line of half types, which threads must not share.
const MIN_WIDTH: usize = 2;
const MAX_WIDTH: usize = 16;
/// Vectors by which prefetching leads a tile's reads and writes.
const AHEAD: usize = 32;
/// Weights are summed in runs of this many, and runs in runs, to bound rounding error.
const SUM_RUN: usize = 32;

pub(super) fn suits(spec: &SoftmaxSpec) -> bool {
    spec.inner > 1 && spec.len <= MAX_LEN && spec.inner >= spec.len.min(4)
}

/// How many rows from `row` on are evenly spaced in `rows`.
fn neighbours(rows: &Rows, row: usize) -> usize {
    rows.axes.last().map_or(1, |&(size, _)| size - row % size)
}

/// Entry `index` of `row`, and of the rows after it.
fn across(buffer: Buffer, rows: &Rows, start: usize, index: usize) -> Run {
    buffer.run(start + index * rows.step, rows.axes.last().map_or(1, |axis| axis.1))
}

pub(super) fn run<S: Simd>(s: S, call: Call) {
    let spec = call.spec;
    let width =
        (TILE_VECTORS / spec.len).clamp(MIN_WIDTH, MAX_WIDTH).min(spec.inner.div_ceil(LANES));
    let tile_rows = width * LANES;
    let tiles_across = spec.inner.div_ceil(tile_rows);
    let tiles = spec.rows / spec.inner * tiles_across;
    let per_job = (256 / (width * spec.len)).max(1);
    pool::run(tiles.div_ceil(per_job), call.parallel(), &|jobs| {
        let mut scratch = Vec::new();
        for index in jobs.flat_map(|job| job * per_job..tiles.min((job + 1) * per_job)) {
            scratch.resize(width * spec.len, Lanes::ZERO);
            let (outer, column) = (index / tiles_across, index % tiles_across * tile_rows);
            let mut row = outer * spec.inner + column;
            let end = outer * spec.inner + spec.inner.min(column + tile_rows);
            while row < end {
                let views = [&spec.xs, &spec.out].into_iter().chain(&spec.mask);
                let count = views.fold(end - row, |count, rows| count.min(neighbours(rows, row)));
                s.run(
                    #[inline(always)]
                    || tile(s, call, row, count, &mut scratch),
                );
                row += count;
            }
        }
    });
}

#[inline(always)]
fn tile<S: Simd>(s: S, call: Call, row: usize, count: usize, scratch: &mut [Lanes]) {
    let (spec, width) = (call.spec, count.div_ceil(LANES));
    let scratch = &mut scratch[..width * spec.valid_len];
    let mut maxima = [s.splat(f32::MIN); MAX_WIDTH];
    let mut masks = [Lanes::ZERO; MAX_WIDTH];
    let masks = &mut masks[..if spec.mask.is_some() { width } else { 0 }];
    let (xs_start, out_start) = (spec.xs.start(row), spec.out.start(row));
    let mask = spec.mask.as_ref().map(|mask| (mask, mask.start(row)));

    // A tile's short runs, far apart, are no stream to the CPU's own prefetcher.
    let (size, ahead) = (spec.xs.dtype.size_in_bytes(), AHEAD.div_ceil(width));
    let prefetch = |run: Run| {
        for line in 0..(count * size).div_ceil(CACHE_LINE) {
            s.prefetch(run.address().wrapping_add(line * CACHE_LINE));
        }
    };

    for (index, logits) in scratch.chunks_exact_mut(width).enumerate() {
        prefetch(across(call.buffers[spec.xs.buffer], &spec.xs, xs_start, index + ahead));
        // SAFETY: `count` rows are evenly spaced in each view, and `index` is within a row.
        unsafe {
            across(call.buffers[spec.xs.buffer], &spec.xs, xs_start, index)
                .read(s, count, 0.0, logits);
            if let Some((mask, start)) = mask {
                across(call.buffers[mask.buffer], mask, start, index).read(s, count, 0.0, masks);
            }
        }
        if !call.is_plain() {
            call.to_logits(s, logits, masks, None);
        }
        for (lanes, max) in logits.iter_mut().zip(&mut maxima) {
            // NaN becomes `+inf`, as both policies treat them alike.
            let logit = s.min(s.load(lanes), s.splat(f32::INFINITY));
            s.store(lanes, logit);
            *max = s.max(*max, logit);
        }
    }

    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    let mut sums = [[zero; 3]; MAX_WIDTH];
    for (index, logits) in scratch.chunks_exact_mut(width).enumerate() {
        for ((lanes, &max), sums) in logits.iter_mut().zip(&maxima).zip(&mut sums) {
            let logit = s.load(lanes);
            let shifted = s.select(s.eq(logit, max), zero, s.sub(logit, max));
            let weight = math::exp(s, shifted);
            s.store(lanes, if spec.log { shifted } else { weight });
            sums[0] = s.add(sums[0], weight);
            if (index + 1).is_multiple_of(SUM_RUN) {
                (sums[0], sums[1]) = (zero, s.add(sums[1], sums[0]));
                if (index + 1).is_multiple_of(SUM_RUN * SUM_RUN) {
                    (sums[1], sums[2]) = (zero, s.add(sums[2], sums[1]));
                }
            }
        }
    }

    // The factor of each row, or the logarithm to subtract.
    let mut norms = [zero; MAX_WIDTH];
    for ((norm, sums), &max) in norms[..width].iter_mut().zip(&sums).zip(&maxima) {
        let total = s.add(s.add(sums[0], sums[1]), sums[2]);
        let total = if call.saturates() {
            s.max(total, one)
        } else {
            let total = s.select(s.eq(total, zero), s.splat(f32::NAN), total);
            s.select(s.eq(max, s.splat(f32::INFINITY)), s.splat(f32::NAN), total)
        };
        *norm = if spec.log {
            s.load(&Lanes(s.to_array(total).map(f32::ln)))
        } else {
            s.div(one, total)
        };
    }

    let mut results = [Lanes::ZERO; MAX_WIDTH];
    for index in 0..spec.len {
        prefetch(across(call.out, &spec.out, out_start, index + ahead));
        for (column, (result, &norm)) in results[..width].iter_mut().zip(&norms).enumerate() {
            let value = match scratch.get(index * width + column) {
                Some(lanes) => s.load(lanes),
                None => zero,
            };
            s.store(result, if spec.log { s.sub(value, norm) } else { s.mul(value, norm) });
        }
        // SAFETY: as for the reads, and this job alone has these rows.
        unsafe { across(call.out, &spec.out, out_start, index).write(s, count, &results, 1.0) };
    }
}
