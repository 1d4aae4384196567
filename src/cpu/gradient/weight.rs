//! The gradient of the weights: for each expert, the sum of its pairs' outer products.
//!
//! A job owns a rectangle of one expert's matrix and goes through its pairs in order, a block at a
//! time. Most experts have one block, and their results go straight to the output.

use std::array::from_fn;

use candle_core::Result;

use super::block::{BLANK_TILE, DEPTH, HEIGHT, PackedBlock, ROWS_AHEAD, Tile, WIDTH};
use super::{BLANK, Piece, read, row_for, sorted_pairs, spans};
use crate::cpu::buffer::{Buffer, Strided};
use crate::cpu::grouping::Pair;
use crate::cpu::matmul::scale_of;
use crate::cpu::pool;
use crate::cpu::simd::{LANES, Lanes, Simd, floats};
use crate::spec::WeightGradientSpec;

/// The most rows in a job.
const ROWS: usize = 512;
/// Floats from one pair's gradients to the next's: an odd number of cache lines.
const LEFT_STRIDE: usize = ROWS + LANES;
/// Below this many multiplications and outputs, waking the pool costs more than it saves.
const PARALLEL_WORK: usize = 1 << 17;
const JOBS_PER_THREAD: usize = 4;

/// # Safety
/// `buffers` are the live storages of `spec`. `out` is writable, of the spec's size, which is not
/// zero, and no one else uses it.
pub(super) unsafe fn run<S: Simd>(
    s: S,
    spec: &WeightGradientSpec,
    buffers: &[Buffer],
    out: Buffer,
) -> Result<()> {
    let (n, k, experts) = (spec.n, spec.k, spec.pairs.experts);
    // SAFETY: the caller's promise.
    let pairs = unsafe { sorted_pairs(&spec.pairs, buffers) }?;
    let depth = pairs.chunk_by(|a, b| a.expert == b.expert).map(<[_]>::len).max().unwrap_or(0);
    // Whole rows where there are enough: their gradients are then copied once, and no two threads
    // wait for the same fresh page of the output.
    let down = n.div_ceil(ROWS);
    let span = if experts * down >= JOBS_PER_THREAD * pool::threads() { k } else { WIDTH };
    let across = k.div_ceil(span);
    let parallel = (pairs.len() + experts).saturating_mul(n * k) >= PARALLEL_WORK;
    pool::run(experts * down * across, parallel, &|jobs| {
        let mut worker = Worker {
            spec,
            buffers,
            block: PackedBlock::new::<S>(depth.min(DEPTH), k.min(WIDTH)),
            left: vec![Lanes::ZERO; depth.min(DEPTH) * LEFT_STRIDE / LANES],
            sums: vec![BLANK; if depth > DEPTH { n.min(ROWS) } else { 0 }],
            tile: BLANK_TILE,
            spare: BLANK,
        };
        for job in jobs {
            let (expert, top, first) =
                (job / across / down, job / across % down * ROWS, job % across * span);
            let mine = &pairs[pairs.partition_point(|pair| pair.expert < expert)..];
            let mine = &mine[..mine.partition_point(|pair| pair.expert == expert)];
            for (column, width) in spans(span.min(k - first), WIDTH) {
                let (rows, columns) = ((top, ROWS.min(n - top)), (first + column, width));
                let corner = out.strided((expert * n + top) * k + first + column, 1);
                // SAFETY: the rectangle lies within the output, and this job alone has it.
                unsafe {
                    worker.rectangle(
                        s,
                        mine,
                        rows,
                        columns,
                        corner,
                        column > 0 && mine.len() <= DEPTH,
                    )
                };
            }
        }
    });
    Ok(())
}

struct Worker<'a> {
    spec: &'a WeightGradientSpec,
    buffers: &'a [Buffer],
    block: PackedBlock,
    left: Vec<Lanes>,
    /// A rectangle's rows, between one block of pairs and the next.
    sums: Vec<Piece>,
    tile: Tile,
    spare: Piece,
}

impl Worker<'_> {
    /// Writes those rows and columns, which start at `corner`, for the expert that `pairs` share.
    /// With `has_left`, the last call left these rows' gradients for all of `pairs`.
    ///
    /// # Safety
    /// The matrix has those rows and columns, and no other thread uses them.
    unsafe fn rectangle<S: Simd>(
        &mut self,
        s: S,
        pairs: &[Pair],
        (top, height): (usize, usize),
        (first, width): (usize, usize),
        corner: Strided,
        has_left: bool,
    ) {
        let (spec, buffers) = (self.spec, self.buffers);
        let Some(pair) = pairs.first() else {
            // SAFETY: the caller's promise.
            return (0..height)
                .for_each(|row| unsafe { corner.skip(row * spec.k).fill(width, 0.0) });
        };
        // SAFETY: the scale has an entry for each expert.
        let scale = unsafe { scale_of(buffers, spec.scale.as_ref(), pair.expert) };
        s.run(
            #[inline(always)]
            || {
                for (start, depth) in spans(pairs.len(), DEPTH) {
                    for (index, left) in
                        self.left.chunks_mut(LEFT_STRIDE / LANES).take(depth).enumerate()
                    {
                        if let Some(ahead) = pairs.get(start + index + ROWS_AHEAD) {
                            if !has_left {
                                row_for(buffers, &spec.grads, ahead).skip(top).prefetch(s, height);
                            }
                            row_for(buffers, &spec.xs, ahead).skip(first).prefetch(s, width);
                        }
                        let pair = &pairs[start + index];
                        let xs = row_for(buffers, &spec.xs, pair).skip(first);
                        // SAFETY: a pair has a gradient for each row, and an input for each column.
                        unsafe {
                            if !has_left {
                                read(
                                    s,
                                    row_for(buffers, &spec.grads, pair),
                                    (top, height),
                                    0.0,
                                    left,
                                );
                            }
                            self.block.pack_row(s, index, (xs, width), &mut self.spare);
                        }
                    }
                    for (row, count) in spans(height, HEIGHT) {
                        let (left, sizes) = (&floats(&self.left)[row..], (count, depth, width));
                        let ahead: [_; HEIGHT] =
                            from_fn(|i| corner.skip((row + i) * spec.k).address());
                        self.block.multiply::<S, 1, LEFT_STRIDE>(
                            s,
                            left,
                            sizes,
                            &ahead[..count],
                            &mut self.tile,
                        );
                        for (row, terms) in (row..row + count).zip(&mut self.tile) {
                            if start > 0 {
                                for (term, sum) in terms.iter_mut().zip(&self.sums[row]) {
                                    s.store(term, s.add(s.load(sum), s.load(term)));
                                }
                            }
                            if start + depth < pairs.len() {
                                self.sums[row] = *terms;
                            } else {
                                // SAFETY: the caller's promise.
                                unsafe { corner.skip(row * spec.k).write(s, width, terms, scale) };
                            }
                        }
                    }
                }
            },
        );
    }
}
