//! The gradient of a product's input.
//!
//! A job owns some columns of some rows of the output, and goes through the experts that those
//! rows' slots picked. Each expert's weights are packed a block at a time, and decoded on the way if
//! they are quantised. A row's terms are added by expert, then block, then slot.

use candle_core::Result;

use super::block::{BLANK_TILE, DEPTH, HEIGHT, PackedBlock, ROWS_AHEAD, Tile, WIDTH};
use super::{BLANK, Piece, for_rows, read, row_for, sorted_pairs, spans};
use crate::cpu::buffer::{Buffer, Strided};
use crate::cpu::grouping::Pair;
use crate::cpu::matmul::{self, Weights, scale_of};
use crate::cpu::pool;
use crate::cpu::simd::{LANES, Lanes, Simd, floats};
use crate::format::assert_quantised;
use crate::spec::{InputGradientSpec, Matrices};

/// Floats from one row of gradients to the next, in a tile's copy of them.
const LEFT_STRIDE: usize = DEPTH + LANES;
/// Narrower jobs would spend more time on copying gradients than on multiplying them.
const LEAST_WIDTH: usize = 64;
/// Rows of the next block that a tile prefetches: all of them, for an expert of 128 pairs.
const ROWS_PER_TILE: usize = 12;
const JOBS_PER_THREAD: usize = 2;
assert_quantised!(|format| WIDTH.is_multiple_of(format.block_len()), "a job decodes whole blocks");

/// # Safety
/// `buffers` are the live storages of `spec`. `out` is writable, of the spec's size, which is not
/// zero, and no one else uses it.
pub(super) unsafe fn run<S: Simd>(
    s: S,
    spec: &InputGradientSpec,
    buffers: &[Buffer],
    out: Buffer,
) -> Result<()> {
    let (m, tokens) = (&spec.weights, spec.pairs.tokens);
    for_rows(tokens * spec.inputs, m.k, &|rows| {
        // SAFETY: the output has these rows, and this job alone writes them.
        unsafe { out.strided(rows.start * m.k, 1).fill(rows.len() * m.k, 0.0) };
    });
    // SAFETY: the caller's promise.
    let mut pairs = unsafe { sorted_pairs(&spec.pairs, buffers) }?;

    // Parts write different rows. If a token's slots share rows, they are runs of tokens, each of
    // which packs the weights again: so there are as few as keep the threads busy.
    let wanted = JOBS_PER_THREAD * pool::threads();
    let (mut width, mut part_tokens) = (WIDTH, None);
    if spec.inputs < spec.pairs.slots || m.experts < wanted {
        width =
            (m.k / wanted).clamp(LEAST_WIDTH, WIDTH).next_multiple_of(m.format.block_len().max(32));
        let len = tokens.div_ceil(wanted.div_ceil(m.k.div_ceil(width)));
        pairs.sort_by_key(|pair| pair.token / len);
        part_tokens = Some(len);
    }
    let part_of = |pair: &Pair| part_tokens.map_or(pair.expert, |len| pair.token / len);
    let parts: Vec<_> = pairs.chunk_by(|a, b| part_of(a) == part_of(b)).collect();

    let columns = m.k.div_ceil(width);
    pool::run(parts.len() * columns, matmul::worth_threads(pairs.len(), m), &|jobs| {
        let mut worker = Worker {
            spec,
            buffers,
            out,
            block: PackedBlock::new::<S>(m.n.min(DEPTH), width.min(m.k)),
            left: [Lanes::ZERO; HEIGHT * LEFT_STRIDE / LANES],
            tile: BLANK_TILE,
            spare: BLANK,
            ahead: Vec::new(),
        };
        for job in jobs {
            let first = job % columns * width;
            let columns = (first, width.min(m.k - first));
            let experts = parts[job / m.k.div_ceil(width)].chunk_by(|a, b| a.expert == b.expert);
            let mut blocks =
                experts.flat_map(|same| spans(m.n, DEPTH).map(move |rows| (same, rows))).peekable();
            while let Some((same, rows)) = blocks.next() {
                let next = blocks.peek().map(|(same, rows)| (same[0].expert, *rows));
                // SAFETY: the rows and columns are the matrix's, and this job alone has those
                // columns of the pairs' output rows.
                unsafe {
                    worker.pack(s, same[0].expert, rows, columns);
                    worker.add_products(s, same, rows, columns, next);
                }
            }
        }
    });
    Ok(())
}

/// Other weights are packed 16 rows at a time, from columns.
fn has_dense_rows(m: &Matrices) -> bool {
    m.format.is_dense() && m.step == 1
}

#[inline(always)]
fn dense_row(m: &Matrices, buffers: &[Buffer], expert: usize, row: usize) -> Strided {
    buffers[m.buffer].strided(m.offset + expert * m.expert_stride + row * m.row_stride, 1)
}

struct Worker<'a> {
    spec: &'a InputGradientSpec,
    buffers: &'a [Buffer],
    out: Buffer,
    block: PackedBlock,
    left: [Lanes; HEIGHT * LEFT_STRIDE / LANES],
    tile: Tile,
    spare: Piece,
    ahead: Vec<*const u8>,
}

impl Worker<'_> {
    /// # Safety
    /// The matrix has those rows, from a multiple of 16 on, and those columns, in whole blocks.
    unsafe fn pack<S: Simd>(
        &mut self,
        s: S,
        expert: usize,
        (top, depth): (usize, usize),
        (first, width): (usize, usize),
    ) {
        let (m, buffers) = (&self.spec.weights, self.buffers);
        if !has_dense_rows(m) {
            let mut decoded = [Lanes::ZERO; WIDTH];
            for row in (0..depth).step_by(LANES) {
                // SAFETY: the caller's promise.
                unsafe {
                    let panel = Weights::new(m, buffers).slice(expert, top + row, LANES);
                    panel.decode(s, first, &mut decoded[..width]);
                }
                s.run(
                    #[inline(always)]
                    || self.block.pack_columns::<S>(row, &decoded[..width.next_multiple_of(LANES)]),
                );
            }
            return;
        }
        s.run(
            #[inline(always)]
            || {
                let source = |row: usize| dense_row(m, buffers, expert, top + row).skip(first);
                for row in 0..depth {
                    source(row + ROWS_AHEAD).prefetch(s, width);
                    // SAFETY: the caller's promise.
                    unsafe { self.block.pack_row(s, row, (source(row), width), &mut self.spare) };
                }
            },
        );
    }

    #[inline(always)]
    fn out_row(&self, pair: &Pair) -> Strided {
        let (inputs, k) = (self.spec.inputs, self.spec.weights.k);
        self.out.strided((pair.token * inputs + pair.slot % inputs) * k, 1)
    }

    /// `next` is the expert and the rows that will be packed next. Dense rows are prefetched.
    ///
    /// # Safety
    /// The block holds those rows and columns of the expert that `pairs` share, and no other thread
    /// uses those columns of their output rows.
    unsafe fn add_products<S: Simd>(
        &mut self,
        s: S,
        pairs: &[Pair],
        (top, depth): (usize, usize),
        (first, width): (usize, usize),
        next: Option<(usize, (usize, usize))>,
    ) {
        let (spec, buffers) = (self.spec, self.buffers);
        let next = next.filter(|_| has_dense_rows(&spec.weights));
        let mut next = next.into_iter().flat_map(|(expert, (top, depth))| {
            (top..top + depth)
                .map(move |row| dense_row(&spec.weights, buffers, expert, row).skip(first))
        });
        // SAFETY: the scale has an entry for each expert.
        let scale = unsafe { scale_of(buffers, spec.weights.scale.as_ref(), pairs[0].expert) };
        s.run(
            #[inline(always)]
            || {
                for (index, few) in pairs.chunks(HEIGHT).enumerate() {
                    for (pair, left) in few.iter().zip(self.left.chunks_mut(LEFT_STRIDE / LANES)) {
                        // SAFETY: a pair's gradient has an entry for each row of the matrix.
                        unsafe {
                            read(s, row_for(buffers, &spec.grads, pair), (top, depth), 0.0, left)
                        };
                    }
                    self.ahead.clear();
                    for pair in few {
                        self.ahead.push(self.out_row(pair).skip(first).address());
                    }
                    for pair in pairs.iter().skip((index + 1) * HEIGHT).take(HEIGHT) {
                        self.ahead.push(row_for(buffers, &spec.grads, pair).skip(top).address());
                    }
                    self.ahead.extend(next.by_ref().take(ROWS_PER_TILE).map(Strided::address));
                    let (left, sizes) = (floats(&self.left), (few.len(), depth, width));
                    self.block.multiply::<S, LEFT_STRIDE, 1>(
                        s,
                        left,
                        sizes,
                        &self.ahead,
                        &mut self.tile,
                    );
                    for (pair, terms) in few.iter().zip(&self.tile) {
                        let out = self.out_row(pair);
                        // SAFETY: the caller's promise.
                        unsafe {
                            let sums = read(s, out, (first, width), 0.0, &mut self.spare);
                            for (sum, term) in sums.iter_mut().zip(terms) {
                                s.store(sum, s.mul_add(s.load(term), s.splat(scale), s.load(sum)));
                            }
                            out.skip(first).write(s, width, sums, 1.0);
                        }
                    }
                }
            },
        );
    }
}
