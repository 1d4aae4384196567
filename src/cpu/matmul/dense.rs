//! Dense weights, read where they lie in their tensor.
//!
//! A tile is two or four rows by up to six tokens, with one register of partial sums for each pair,
//! running along K. Sums are reduced after each chunk of K, which keeps a tile's activations in L1
//! while rows stream past them, and bounds the rounding error. Chunks depend on K alone.

use super::inputs::BLOCK;
use super::{Product, for_each_tile};
use crate::cpu::simd::{CACHE_LINE, LANES, Lanes, Simd, floats_mut, unroll};

const TILE_TOKENS: usize = 6;
const MAX_TILE_ROWS: usize = 4;
/// Six tokens' activations for a chunk take 18 KiB.
const MAX_CHUNK: usize = 768;
/// Rows that stay in L2 while every tile of tokens passes over them.
const BLOCK_ROWS: usize = LANES;
/// Bytes by which the prefetching of a streamed row leads its use.
const STREAM_AHEAD: usize = 1024;

/// Besides its sums and its rows, a tile needs a register for a token and one for conversions.
const fn tile_rows<S: Simd>(tokens: usize) -> usize {
    if MAX_TILE_ROWS * (tokens + 1) + 2 <= S::REGISTERS { MAX_TILE_ROWS } else { 2 }
}

/// How one register of weights meets one of activations.
pub(super) trait Element {
    const WEIGHT_BYTES: usize;
    const INPUT_BYTES: usize = 4;

    /// # Safety
    /// `from` is readable for one step of weights.
    #[inline(always)]
    unsafe fn load<S: Simd>(_s: S, from: *const u8) -> S::Part {
        // SAFETY: the caller's promise; here a step fills a register as it is.
        unsafe { from.cast::<S::Part>().read_unaligned() }
    }

    /// # Safety
    /// The tier supports this element.
    #[inline(always)]
    unsafe fn mul_add<S: Simd>(s: S, weights: S::Part, xs: S::Part, sums: S::Part) -> S::Part {
        s.part_mul_add(weights, xs, sums)
    }
}

pub(super) struct F32;
pub(super) struct F16;
pub(super) struct Bf16;
/// BF16 weights by BF16 activations, on a tier that has `bf16_pairs`.
pub(super) struct Bf16Pairs;

impl Element for F32 {
    const WEIGHT_BYTES: usize = 4;
}

impl Element for F16 {
    const WEIGHT_BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const u8) -> S::Part {
        // SAFETY: the caller's promise.
        unsafe { s.part_f16(from.cast()) }
    }
}

impl Element for Bf16 {
    const WEIGHT_BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const u8) -> S::Part {
        // SAFETY: the caller's promise.
        unsafe { s.part_bf16(from.cast()) }
    }
}

impl Element for Bf16Pairs {
    const WEIGHT_BYTES: usize = 2;
    const INPUT_BYTES: usize = 2;

    #[inline(always)]
    unsafe fn mul_add<S: Simd>(s: S, weights: S::Part, xs: S::Part, sums: S::Part) -> S::Part {
        // SAFETY: the caller's promise.
        unsafe { s.part_dot_bf16(weights, xs, sums) }
    }
}

/// Entries of K in one step of a tile.
const fn step<S: Simd, E: Element>() -> usize {
    4 * S::PART_LANES / E::INPUT_BYTES
}

/// What a tile prefetches for each cache line that it reads of its rows.
#[derive(Clone, Copy)]
enum Prefetch {
    /// Each of those rows, a little further on.
    Rows,
    /// The next block, from `at` and from `half` bytes later, since two streams are served faster
    /// than one. The tiles of tokens share the walk, `pace` bytes for each pair of rows.
    PanelBlock { at: *const u8, half: usize, pace: usize },
}

impl Prefetch {
    /// `rows` are a tile's, which is about to read the line at `offset` of each.
    #[inline(always)]
    fn line<S: Simd>(&mut self, s: S, rows: &[*const u8], offset: usize) {
        match self {
            Self::Rows => {
                for row in rows {
                    s.prefetch(row.wrapping_add(offset + STREAM_AHEAD));
                }
            }
            Self::PanelBlock { at, half, pace } => {
                for _ in 0..rows.len() / 2 {
                    s.prefetch(*at);
                    s.prefetch(at.wrapping_add(*half));
                    *at = at.wrapping_add(*pace);
                }
            }
        }
    }
}

/// # Safety
/// `product`'s rows of `E` are readable, its `xs` are rows of `Inputs` in `E`'s encoding, and the
/// tier supports `E`.
pub(super) unsafe fn multiply<S: Simd, E: Element>(s: S, product: Product, out: &mut [Lanes]) {
    let Product { rows, k, stride, xs, .. } = product;
    let (out, out_stride) = (floats_mut(out), product.panels() * LANES);
    out.fill(0.0);
    let token_tiles = xs.len().div_ceil(TILE_TOKENS);
    let chunk_len = k.div_ceil(k.div_ceil(MAX_CHUNK)).next_multiple_of(BLOCK);
    // With one tile of tokens, memory is the limit. Unless rows are short, a block then takes one
    // from each quarter of them, so that the weights are read as four long streams.
    let streams = token_tiles == 1 && k * E::WEIGHT_BYTES >= STREAM_AHEAD;
    let (half, pace) = (BLOCK_ROWS / 2 * stride, CACHE_LINE.div_ceil(token_tiles));
    let quarter = rows.div_ceil(MAX_TILE_ROWS);
    let (starts, apart) = if streams {
        ((0..quarter).step_by(1), quarter)
    } else {
        ((0..rows).step_by(BLOCK_ROWS), 1)
    };
    for block in starts {
        let count = (rows - block).div_ceil(apart).min(BLOCK_ROWS);
        let end = block + count;
        let at = if end < rows { product.weights.wrapping_add(end * stride) } else { product.next };
        let mut prefetch =
            if streams { Prefetch::Rows } else { Prefetch::PanelBlock { at, half, pace } };
        for first in (0..k).step_by(chunk_len) {
            let chunk = Chunk {
                weights: product.weights.wrapping_add(block * stride + first * E::WEIGHT_BYTES),
                stride: apart * stride,
                rows: count,
                first,
                len: chunk_len.min(k - first),
            };
            for_each_tile!(xs.len(), TILE_TOKENS, |T, token| {
                // SAFETY: the caller's promise; the chunk lies within the rows.
                let totals = unsafe { chunk.tiles::<S, E, T>(s, &xs[token..], &mut prefetch) };
                for (t, Lanes(totals)) in totals.iter().enumerate() {
                    let out = &mut out[(token + t) * out_stride + block..];
                    if streams {
                        (0..count).for_each(|row| out[row * apart] += totals[row]);
                    } else {
                        out[..LANES].iter_mut().zip(totals).for_each(|(sum, total)| *sum += total);
                    }
                }
            });
        }
    }
}

/// Entries `first..first + len` of some rows; `weights` points at the first of them.
#[derive(Clone, Copy)]
struct Chunk {
    weights: *const u8,
    stride: usize,
    rows: usize,
    first: usize,
    len: usize,
}

impl Chunk {
    /// This chunk's products with the first `T` of `xs`, a lane for each row.
    ///
    /// # Safety
    /// As [`multiply`].
    unsafe fn tiles<S: Simd, E: Element, const T: usize>(
        self,
        s: S,
        xs: &[*const u8],
        prefetch: &mut Prefetch,
    ) -> [Lanes; T] {
        let xs: [_; T] = std::array::from_fn(|t| xs[t].wrapping_add(self.first * E::INPUT_BYTES));
        s.run(
            #[inline(always)]
            move || {
                // Copies of what was captured, which would otherwise be kept in memory.
                let (chunk, xs, mut ahead) = (self, xs, *prefetch);
                let (height, mut totals) = (const { tile_rows::<S>(T) }, [Lanes::ZERO; T]);
                for tile in 0..chunk.rows.min(BLOCK_ROWS).div_ceil(height) {
                    // SAFETY: the caller's promise.
                    let sums = unsafe { chunk.tile::<S, E, T>(s, tile * height, xs, &mut ahead) };
                    // Sums are reduced four at a time: one token's, or two tokens'.
                    unroll!(quad in [0, 1, 2, 3, 4, 5] {
                        let place = |i: usize| (((4 * quad + i) / height).min(T - 1), i % height);
                        if 4 * quad < T * height {
                            let parts = std::array::from_fn(|i| sums[place(i).0][place(i).1]);
                            for (i, total) in s.part_sums(parts).into_iter().enumerate() {
                                totals[place(i).0].0[tile * height % LANES + place(i).1] = total;
                            }
                        }
                    });
                }
                *prefetch = ahead;
                totals
            },
        )
    }

    /// The partial sums of the rows from `first` on. Past the last row, the last row stands in.
    ///
    /// # Safety
    /// As [`multiply`]; `xs` point at the chunk's first entries.
    #[inline(always)]
    unsafe fn tile<S: Simd, E: Element, const T: usize>(
        self,
        s: S,
        first: usize,
        xs: [*const u8; T],
        prefetch: &mut Prefetch,
    ) -> [[S::Part; MAX_TILE_ROWS]; T] {
        let (step, line) = const { (step::<S, E>(), CACHE_LINE / E::WEIGHT_BYTES) };
        let rows: [_; MAX_TILE_ROWS] = std::array::from_fn(|r| {
            self.weights.wrapping_add((first + r).min(self.rows - 1) * self.stride)
        });
        let (mut sums, mut at) = ([[s.part_zero(); MAX_TILE_ROWS]; T], 0);
        // SAFETY: whole steps lie within the rows. The tail's weights are copied out and padded
        // with zeros, as `Inputs` pads the activations.
        unsafe {
            while at < self.len / line * line {
                prefetch.line(s, &rows[..const { tile_rows::<S>(T) }], at * E::WEIGHT_BYTES);
                for _ in 0..line / step {
                    advance::<S, E, T>(s, (rows, at), (xs, at), &mut sums);
                    at += step;
                }
            }
            while at + step <= self.len {
                advance::<S, E, T>(s, (rows, at), (xs, at), &mut sums);
                at += step;
            }
            if at < self.len {
                let tails = tails(rows, at * E::WEIGHT_BYTES, (self.len - at) * E::WEIGHT_BYTES);
                let tails = std::array::from_fn(|r| tails[r].as_ptr());
                advance::<S, E, T>(s, (tails, 0), (xs, at), &mut sums);
            }
        }
        sums
    }
}

/// # Safety
/// Each row is readable for `len` bytes from `first` on, at most a cache line.
#[inline(always)]
unsafe fn tails(
    rows: [*const u8; MAX_TILE_ROWS],
    first: usize,
    len: usize,
) -> [[u8; CACHE_LINE]; MAX_TILE_ROWS] {
    let mut tails = [[0; CACHE_LINE]; MAX_TILE_ROWS];
    for byte in (0..len).step_by(2) {
        for (tail, row) in tails.iter_mut().zip(rows) {
            // SAFETY: the caller's promise; `len` is even. A volatile read keeps this from becoming
            // a call to `memcpy`, around which every accumulator would be spilled.
            unsafe {
                tail.as_mut_ptr()
                    .add(byte)
                    .cast::<u16>()
                    .write_unaligned(row.add(first + byte).cast::<u16>().read_volatile())
            };
        }
    }
    tails
}

/// One step along K, at the given entry of the rows and of the activations.
///
/// # Safety
/// A step of each is readable there, and the tier supports `E`.
#[inline(always)]
unsafe fn advance<S: Simd, E: Element, const T: usize>(
    s: S,
    (rows, row_at): ([*const u8; MAX_TILE_ROWS], usize),
    (xs, x_at): ([*const u8; T], usize),
    sums: &mut [[S::Part; MAX_TILE_ROWS]; T],
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut weights = [s.part_zero(); MAX_TILE_ROWS];
        let weights = &mut weights[..const { tile_rows::<S>(T) }];
        for (weights, row) in weights.iter_mut().zip(rows) {
            *weights = E::load(s, row.add(row_at * E::WEIGHT_BYTES));
        }
        for t in 0..T {
            let values = xs[t].add(x_at * E::INPUT_BYTES).cast::<S::Part>().read();
            for (sum, &weights) in sums[t].iter_mut().zip(&*weights) {
                *sum = E::mul_add(s, weights, values, *sum);
            }
        }
    }
}
