//! Dense weights whose rows' entries are not adjacent, read where they lie. Most are transposed,
//! so that a column's entries are.
//!
//! A lane holds a row, and each column is multiplied by a broadcast activation. A few tokens read
//! the columns straight from memory. More share a block that is first packed as f32. Both sum each
//! chunk of K from zero, in order, and then add it to the total, so they give the same bits.

use candle_core::DType;

use super::for_each_tile;
use crate::cpu::buffer::Strided;
use crate::cpu::math::widen_bf16;
use crate::cpu::simd::{CACHE_LINE, LANES, Lanes, Simd, floats, floats_mut, unroll};

/// Columns in a chunk. It bounds the rounding error, and a packed strip stays in L1.
const CHUNK: usize = 128;

/// Up to this many tokens, packing would cost more than it saves.
const DIRECT_TOKENS: usize = 8;
/// Columns that are read side by side.
const STREAMS: usize = 8;
/// The most vectors of a column that one token takes at a time. Several take a quarter, so that
/// what the first has read is still in L1 for the others.
const STREAM_VECTORS: usize = 128;
const SUM_VECTORS: usize = DIRECT_TOKENS * STREAM_VECTORS / 4;

/// Vectors in a packed column, and from one to the next: odd, to spread a strip over L1's sets.
const BLOCK_VECTORS: usize = 8;
const BLOCK_STRIDE: usize = BLOCK_VECTORS + 1;
/// Columns by which prefetching leads the packing.
const COLUMNS_AHEAD: usize = 8;
const TILE_TOKENS: usize = 6;

/// `k` columns of `rows` weights each.
#[derive(Clone, Copy)]
pub(super) struct Columns {
    pub first: Strided,
    pub dtype: DType,
    pub rows: usize,
    pub k: usize,
    /// Elements from one entry of a column to the next, and from one column to the next.
    pub spacing: usize,
    pub stride: usize,
}

impl Columns {
    /// Fills `out` with a vector for each 16 rows, for each of `xs`.
    ///
    /// # Safety
    /// The columns lie within a live buffer of `dtype`, and each of `xs` has `k` f32.
    #[inline(never)]
    pub unsafe fn multiply<S: Simd>(self, s: S, xs: &[*const u8], out: &mut [Lanes]) {
        let vectors = self.rows.div_ceil(LANES);
        // The lanes between interleaved rows are multiplied too, and dropped at the end.
        let is_direct = xs.len() <= DIRECT_TOKENS && matches!(self.spacing, 1 | 2);
        let stream = if xs.len() > 1 { STREAM_VECTORS / 4 } else { STREAM_VECTORS };
        let most = LANES * if is_direct { stream / self.spacing } else { BLOCK_VECTORS };
        out.fill(Lanes::ZERO);
        for top in (0..self.rows).step_by(most) {
            let part =
                Self { first: self.first.skip(top), rows: most.min(self.rows - top), ..self };
            let out = (&mut out[top / LANES..], vectors);
            // SAFETY: the caller's promise; the part is some of the rows.
            unsafe {
                match self.dtype {
                    _ if !is_direct || part.rows < LANES => part.packed(s, xs, out),
                    DType::F32 => part.direct(
                        s,
                        xs,
                        out,
                        #[inline(always)]
                        |at: *const f32| s.read(at),
                    ),
                    DType::F16 => part.direct(
                        s,
                        xs,
                        out,
                        #[inline(always)]
                        |at| s.widen_f16(halves(at)),
                    ),
                    _ => part.direct(
                        s,
                        xs,
                        out,
                        #[inline(always)]
                        |at| widen_bf16(s, halves(at)),
                    ),
                }
            }
        }
    }

    /// Reads columns from `first` on, one into every `apart`-th run of vectors of `to`.
    ///
    /// # Safety
    /// The columns lie within a live buffer, and there are `first + count` of them.
    #[inline(always)]
    pub unsafe fn pack<S: Simd>(
        self,
        s: S,
        (first, count): (usize, usize),
        to: &mut [Lanes],
        apart: usize,
    ) {
        for (column, to) in (first..first + count).zip(to.chunks_mut(apart)) {
            if self.spacing <= 2 {
                let ahead = self.first.moved((column + COLUMNS_AHEAD) * self.stride);
                ahead.adjacent().prefetch(s, self.rows * self.spacing);
            }
            let to = &mut to[..self.rows.div_ceil(LANES)];
            // SAFETY: the caller's promise.
            unsafe { self.first.moved(column * self.stride).read(s, self.rows, 0.0, to) };
        }
    }

    /// `load` widens 16 adjacent entries. A token's results are `apart` vectors after the last's.
    ///
    /// # Safety
    /// As [`multiply`](Self::multiply), for entries of type `T`. There are at least 16 rows, and
    /// the sums of all tokens fit [`SUM_VECTORS`].
    unsafe fn direct<S: Simd, T>(
        self,
        s: S,
        xs: &[*const u8],
        (out, apart): (&mut [Lanes], usize),
        load: impl Fn(*const T) -> S::F,
    ) {
        // The last vector ends with the column, and so may overlap the one before it.
        let span = (self.rows - 1) * self.spacing + 1;
        let (vectors, last) = (span.div_ceil(LANES), span - LANES);
        let [mut sums, mut totals] = [[Lanes::ZERO; SUM_VECTORS]; 2];
        let (sums, totals) = (&mut sums[..xs.len() * vectors], &mut totals[..xs.len() * vectors]);
        s.run(
            #[inline(always)]
            || {
                let (start, stride, k) = (self.first.address().cast::<T>(), self.stride, self.k);
                for first in (0..k).step_by(STREAMS) {
                    let (count, columns) =
                        (STREAMS.min(k - first), start.wrapping_add(first * stride));
                    for (token, (x, sums)) in xs.iter().zip(sums.chunks_mut(vectors)).enumerate() {
                        // SAFETY: the caller's promise, for the `count` entries that are read.
                        let x =
                            |column: usize| unsafe { x.cast::<f32>().add(first + column).read() };
                        let sums = sums.iter_mut().enumerate();
                        if count < STREAMS {
                            for (vector, lanes) in sums {
                                let at = columns.wrapping_add(last.min(vector * LANES));
                                for column in 0..count {
                                    let weights = load(at.wrapping_add(column * stride));
                                    s.store(
                                        lanes,
                                        s.mul_add(weights, s.splat(x(column)), s.load(lanes)),
                                    );
                                }
                            }
                            continue;
                        }
                        let x: [f32; STREAMS] = std::array::from_fn(x);
                        // The tokens take turns to prefetch a line of each of the next columns.
                        let line = CACHE_LINE / LANES / size_of::<T>();
                        let mut due = token * line;
                        for (vector, lanes) in sums {
                            let at = columns.wrapping_add(last.min(vector * LANES));
                            let mut sum = s.load(lanes);
                            if vector == due {
                                due += xs.len() * line;
                                for column in STREAMS..2 * STREAMS {
                                    s.prefetch(at.wrapping_add(column * stride).cast());
                                }
                            }
                            unroll!(column in [0, 1, 2, 3, 4, 5, 6, 7] {
                                let weights = load(at.wrapping_add(column * stride));
                                sum = s.mul_add(weights, s.splat(x[column]), sum);
                            });
                            s.store(lanes, sum);
                        }
                    }
                    if (first + count).is_multiple_of(CHUNK) || first + count == k {
                        for (total, sum) in totals.iter_mut().zip(sums.iter_mut()) {
                            s.store(total, s.add(s.load(total), s.load(sum)));
                            *sum = Lanes::ZERO;
                        }
                    }
                }
            },
        );
        for (out, totals) in out.chunks_mut(apart).zip(totals.chunks(vectors)) {
            for (row, result) in floats_mut(out)[..self.rows].iter_mut().enumerate() {
                let entry = row * self.spacing;
                let overlap = if entry >= last { vectors * LANES - span } else { 0 };
                *result = floats(totals)[entry + overlap];
            }
        }
    }

    /// Adds each token's results to `out`, `apart` vectors after the last's.
    ///
    /// # Safety
    /// As [`multiply`](Self::multiply). The rows fit a block.
    unsafe fn packed<S: Simd>(self, s: S, xs: &[*const u8], (out, apart): (&mut [Lanes], usize)) {
        let mut block = [Lanes::ZERO; CHUNK * BLOCK_STRIDE];
        let vectors = self.rows.div_ceil(LANES);
        for first in (0..self.k).step_by(CHUNK) {
            let count = CHUNK.min(self.k - first);
            s.run(
                #[inline(always)]
                // SAFETY: the caller's promise.
                || unsafe { self.pack(s, (first, count), &mut block, BLOCK_STRIDE) },
            );
            let block = &block.as_chunks().0[..count];
            for vector in (0..vectors).step_by(strip_vectors::<S>()) {
                for_each_tile!(xs.len(), TILE_TOKENS, |T, token| {
                    let out = (&mut out[token * apart..], apart);
                    // SAFETY: the caller's promise; the chunk lies within K.
                    unsafe { tile::<S, T>(s, block, vector..vectors, (&xs[token..], first), out) };
                });
            }
        }
    }
}

/// # Safety
/// `at` is readable for 16 values.
#[inline(always)]
unsafe fn halves(at: *const u16) -> [u16; LANES] {
    // SAFETY: the caller's promise.
    unsafe { at.cast::<[u16; LANES]>().read() }
}

/// Vectors across a tile, whose sums then take 12 registers, or 24 of NEON's.
const fn strip_vectors<S: Simd>() -> usize {
    if S::PART_LANES == LANES { 2 } else { 1 }
}

/// Adds the products of the first `T` of `xs` with the strip of `block` that `vectors` start with.
///
/// # Safety
/// Each of `xs` has an f32 for each column of the block, from entry `first` on.
unsafe fn tile<S: Simd, const T: usize>(
    s: S,
    block: &[[Lanes; BLOCK_STRIDE]],
    vectors: std::ops::Range<usize>,
    (xs, first): (&[*const u8], usize),
    (out, apart): (&mut [Lanes], usize),
) {
    let xs: [_; T] = std::array::from_fn(|t| xs[t].cast::<f32>().wrapping_add(first));
    s.run(
        #[inline(always)]
        move || {
            let (across, start) = (const { strip_vectors::<S>() }, vectors.start % BLOCK_VECTORS);
            let (xs, mut sums) = (xs, [[s.splat(0.0); 2]; T]);
            for (index, column) in block.iter().enumerate() {
                let weights = [s.load(&column[start]), s.load(&column[start + across - 1])];
                for t in 0..T {
                    // SAFETY: the caller's promise.
                    let x = s.splat(unsafe { xs[t].add(index).read() });
                    for v in 0..across {
                        sums[t][v] = s.mul_add(weights[v], x, sums[t][v]);
                    }
                }
            }
            for t in 0..T {
                for v in 0..across {
                    if start + v < vectors.end {
                        let total = &mut out[t * apart + start + v];
                        s.store(total, s.add(s.load(total), sums[t][v]));
                    }
                }
            }
        },
    );
}
