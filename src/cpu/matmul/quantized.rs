//! Quantised weights times 8-bit activations.
//!
//! A tile is one panel, a row to a lane, by a few tokens. For each run of 32 weights it takes exact
//! integer dot products and scales them into one f32 sum. With few tokens, blocks are unpacked in
//! registers as they stream in. With more, a chunk of the panel is unpacked into L1 once, with its
//! integers and scales unchanged, so both ways give the same bits.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::inputs::Int8Block;
use super::unpack::{Block, Class, Header, Unpack};
use super::{Product, for_each_tile};
use crate::cpu::simd::{CACHE_LINE, Dot, Lanes, Simd, WideCodes, unroll};

/// Runs of 32 weights in a chunk: as many as the longest block has.
const CHUNK_RUNS: usize = 8;
/// How far ahead of the end of a chunk the unstaged kernel prefetches.
const PREFETCH_BYTES: usize = 512;

/// Whether codes of this class take two products, one for each nibble.
const fn in_nibbles<S: Simd, C: Class>() -> bool {
    C::MAX_CODE > 127 && matches!(S::WIDE_CODES, WideCodes::Nibbles)
}

const fn is_signed<S: Simd, C: Class>() -> bool {
    C::MAX_CODE > 127 && matches!(S::WIDE_CODES, WideCodes::Signed)
}

/// A run of 32 weights of 16 rows, in the form that the tier multiplies.
trait Run<S: Simd> {
    /// `plane` is 1 only for high nibbles.
    fn codes(&self, plane: usize, word: usize) -> S::I;
    fn scale(&self, group: usize) -> (S::F, S::F);
}

struct Packed<'a, S: Simd, U> {
    s: S,
    block: Block<S>,
    header: &'a Header<S>,
    run: usize,
    format: PhantomData<U>,
}

impl<S: Simd, U: Unpack> Run<S> for Packed<'_, S, U> {
    #[inline(always)]
    fn codes(&self, plane: usize, word: usize) -> S::I {
        let (s, codes) = (self.s, U::codes(self.block, self.run, word));
        if const { in_nibbles::<S, U::Class>() } {
            s.and(s.shr(codes, 4 * plane), s.splat_int(0x0f0f_0f0f))
        } else if const { is_signed::<S, U::Class>() } {
            s.xor(codes, s.splat_int(0x8080_8080_u32 as i32))
        } else {
            codes
        }
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> (S::F, S::F) {
        let s = self.s;
        let (scale, offset) = U::scale(s, self.header, self.run * (32 / U::Class::GROUP) + group);
        if const { is_signed::<S, U::Class>() } {
            return (scale, s.mul_add(scale, s.splat(128.0), offset));
        }
        (scale, offset)
    }
}

/// Only the planes and groups that the format has are written.
#[repr(C, align(64))]
struct Staged<S: Simd> {
    scales: [MaybeUninit<(S::F, S::F)>; 2],
    codes: [[MaybeUninit<S::I>; 8]; 2],
}

/// A staged run that [`stage`] has written, for the class that it is read as.
struct Written<'a, S: Simd>(&'a Staged<S>);

impl<S: Simd> Run<S> for Written<'_, S> {
    #[inline(always)]
    fn codes(&self, plane: usize, word: usize) -> S::I {
        // SAFETY: the type's promise.
        unsafe { self.0.codes[plane][word].assume_init() }
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> (S::F, S::F) {
        // SAFETY: the type's promise.
        unsafe { self.0.scales[group].assume_init() }
    }
}

/// Adds one run's products to `sums`.
///
/// # Safety
/// Each of `xs` has a block number `index`.
#[inline(always)]
unsafe fn accumulate<S: Simd, C: Class, const T: usize>(
    s: S,
    run: &impl Run<S>,
    (xs, index): ([*const u8; T], usize),
    sums: &mut [S::F; T],
) {
    // SAFETY: the caller's promise.
    let blocks: [&Int8Block; T] =
        std::array::from_fn(|t| unsafe { &*xs[t].cast::<Int8Block>().add(index) });
    let nibbles = const { in_nibbles::<S, C>() };
    let dot = Dot { words: C::GROUP / 4, max: if nibbles { 15 } else { C::MAX_CODE }, factor: 1 };
    let mut totals = [s.splat(0.0); T];
    unroll!(group in [0, 1] {
        if group * C::GROUP < 32 {
            let (first, codes) = (group * dot.words, std::array::from_fn(|t| blocks[t].codes[group * C::GROUP..].as_ptr()));
            // SAFETY: a group's codes lie within the block. Only one whose sums are NaN, and so
            // whose products do not matter, can hold -128.
            let mut dots = unsafe { s.dot::<T>(dot, #[inline(always)] |word| run.codes(0, first + word), codes) };
            if const { in_nibbles::<S, C>() } {
                // SAFETY: as above.
                let high = unsafe { s.dot::<T>(Dot { factor: 16, ..dot }, #[inline(always)] |word| run.codes(1, first + word), codes) };
                for t in 0..T {
                    dots[t] = s.add_int(dots[t], high[t]);
                }
            }
            let (scale, offset) = run.scale(group);
            for t in 0..T {
                let sum = s.splat(if C::GROUP == 32 { blocks[t].sum } else { blocks[t].half_sums[group] });
                let rest = if group == 0 { s.mul(offset, sum) } else { s.mul_add(offset, sum, totals[t]) };
                totals[t] = s.mul_add(s.to_float(dots[t]), scale, rest);
                if (group + 1) * C::GROUP == 32 {
                    sums[t] = s.mul_add(totals[t], s.splat(blocks[t].scale), sums[t]);
                }
            }
        }
    });
}

/// The `len` bytes from `start` on that are being read, and those that will be read next.
#[derive(Clone, Copy)]
struct Stream {
    start: *const u8,
    len: usize,
    next: *const u8,
}

impl Stream {
    #[inline(always)]
    fn new(product: Product, panels: usize) -> Self {
        Self { start: product.weights, len: panels * product.stride, next: product.next }
    }

    #[inline(always)]
    fn at(self, offset: usize) -> *const u8 {
        match offset.checked_sub(self.len) {
            Some(beyond) => self.next.wrapping_add(beyond),
            None => self.start.wrapping_add(offset),
        }
    }
}

#[inline(always)]
fn prefetch<S: Simd>(s: S, from: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        s.prefetch(from.wrapping_add(line * CACHE_LINE));
    }
}

/// Calls `body` with each of `runs` runs from `start` on, and its number.
///
/// # Safety
/// Those runs are whole blocks of `U` within a panel.
#[inline(always)]
unsafe fn for_each_run<S: Simd, U: Unpack>(
    s: S,
    start: *const u8,
    runs: usize,
    mut body: impl FnMut(usize, &Packed<S, U>),
) {
    for index in 0..runs / U::RUNS {
        // SAFETY: the caller's promise.
        let block = unsafe { Block::new(s, start.add(index * U::BYTES)) };
        let header = &U::header(block);
        if const { U::RUNS == 1 } {
            body(index, &Packed { s, block, header, run: 0, format: PhantomData });
        } else {
            // Up to four runs share bytes, and unrolling them fixes their shifts. Each reads those bytes
            // afresh: with the address in view, the compiler would keep them by spilling them.
            for quad in 0..U::RUNS / 4 {
                unroll!(run in [4 * quad, 4 * quad + 1, 4 * quad + 2, 4 * quad + 3] {
                    let block = std::hint::black_box(block);
                    body(index * U::RUNS + run, &Packed { s, block, header, run, format: PhantomData });
                });
            }
        }
    }
}

/// # Safety
/// `product`'s panels of `U` are readable, and its `xs` are rows of `Inputs` in `Form::Int8`.
pub(super) unsafe fn multiply<S: Simd, U: Unpack>(s: S, product: Product, out: &mut [Lanes]) {
    let (panels, runs, xs) = (product.panels(), product.k / 32, product.xs);
    // SAFETY: the caller's promise.
    unsafe {
        match xs.len() {
            1 => return direct::<S, U, 1>(s, product, out),
            2 if const { S::DIRECT_TOKENS >= 2 } => return direct::<S, U, 2>(s, product, out),
            3 if const { S::DIRECT_TOKENS >= 3 } => return direct::<S, U, 3>(s, product, out),
            4 if const { S::DIRECT_TOKENS >= 4 } => return direct::<S, U, 4>(s, product, out),
            _ => {}
        }
    }

    out.fill(Lanes::ZERO);
    let mut staged = [const { MaybeUninit::<Staged<S>>::uninit() }; CHUNK_RUNS];
    // SAFETY: every field of `Staged` may be uninitialised.
    let staged = unsafe { &mut *staged.as_mut_ptr().cast::<[Staged<S>; CHUNK_RUNS]>() };
    let (run_bytes, stream) = (U::BYTES / U::RUNS, Stream::new(product, panels));
    for panel in 0..panels {
        for first in (0..runs).step_by(CHUNK_RUNS) {
            let staged = &mut staged[..CHUNK_RUNS.min(runs - first)];
            let offset = panel * product.stride + first * run_bytes;
            // SAFETY: the chunk is whole blocks of the panel, and the tiles read what it wrote.
            unsafe {
                stage::<S, U>(s, stream.at(offset), staged);
                // The tiles share the prefetching of the next chunk, a line or more a run.
                let mut ahead = stream.at(offset + staged.len() * run_bytes);
                let mut lines = run_bytes.div_ceil(CACHE_LINE) * CHUNK_RUNS;
                let each = lines.div_ceil(xs.len().div_ceil(S::PANEL_TOKENS) * staged.len());
                for_each_tile!(xs.len(), S::PANEL_TOKENS, |T, token| {
                    let chunk = Chunk {
                        staged,
                        first,
                        ahead,
                        lines: each.min(lines.div_ceil(staged.len())),
                    };
                    chunk.tile::<U::Class, T>(
                        s,
                        &xs[token..],
                        &mut out[token * panels + panel..],
                        panels,
                    );
                    ahead = ahead.wrapping_add(chunk.lines * staged.len() * CACHE_LINE);
                    lines = lines.saturating_sub(chunk.lines * staged.len());
                });
            }
        }
    }
}

/// Walks the two halves of the rows side by side, a chunk of each in turn: memory serves two
/// streams a quarter faster than one.
///
/// # Safety
/// As [`multiply`], with `T` tokens.
unsafe fn direct<S: Simd, U: Unpack, const T: usize>(s: S, product: Product, out: &mut [Lanes]) {
    out.fill(Lanes::ZERO);
    s.run(
        #[inline(always)]
        move || {
            let xs: [_; T] = std::array::from_fn(|t| product.xs[t]);
            let (panels, runs, run_bytes) = (product.panels(), product.k / 32, U::BYTES / U::RUNS);
            let half = panels.div_ceil(2);
            let stream = Stream::new(product, half);
            let second = if panels > 1 { stream.len } else { 0 };
            for row in 0..half {
                for first in (0..runs).step_by(CHUNK_RUNS) {
                    let (count, offset) =
                        (CHUNK_RUNS.min(runs - first), row * product.stride + first * run_bytes);
                    let mut ahead = offset + CHUNK_RUNS * run_bytes + PREFETCH_BYTES;
                    for panel in (row..panels).step_by(half) {
                        let start = product
                            .weights
                            .wrapping_add(panel * product.stride + first * run_bytes);
                        let mut sums = [s.splat(0.0); T];
                        for t in 0..T {
                            sums[t] = s.load(&out[t * panels + panel]);
                        }
                        // SAFETY: the caller's promise; the chunk is whole blocks of the panel.
                        unsafe {
                            for_each_run::<S, U>(
                                s,
                                start,
                                count,
                                #[inline(always)]
                                |index, run| {
                                    prefetch(s, stream.at(ahead), run_bytes / 2);
                                    prefetch(
                                        s,
                                        stream.at(ahead).wrapping_add(second),
                                        run_bytes / 2,
                                    );
                                    ahead += run_bytes / 2;
                                    accumulate::<S, U::Class, T>(
                                        s,
                                        run,
                                        (xs, first + index),
                                        &mut sums,
                                    );
                                },
                            );
                        }
                        for t in 0..T {
                            s.store(&mut out[t * panels + panel], sums[t]);
                        }
                    }
                }
            }
        },
    );
}

/// # Safety
/// `staged.len()` runs from `start` on are whole blocks of `U` within a panel.
unsafe fn stage<S: Simd, U: Unpack>(s: S, start: *const u8, staged: &mut [Staged<S>]) {
    // SAFETY: the caller's promise.
    s.run(
        #[inline(always)]
        move || unsafe {
            for_each_run::<S, U>(
                s,
                start,
                staged.len(),
                #[inline(always)]
                |index, run| {
                    let to = &mut staged[index];
                    unroll!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
                        let planes = [run.codes(0, word), run.codes(1, word)];
                        to.codes[0][word].write(planes[0]);
                        if const { in_nibbles::<S, U::Class>() } {
                            to.codes[1][word].write(planes[1]);
                        }
                    });
                    for group in 0..32 / U::Class::GROUP {
                        to.scales[group].write(run.scale(group));
                    }
                },
            );
        },
    );
}

/// Staged runs from number `first` on. For each, a tile prefetches `lines` lines from `ahead` on.
#[derive(Clone, Copy)]
struct Chunk<'a, S: Simd> {
    staged: &'a [Staged<S>],
    first: usize,
    ahead: *const u8,
    lines: usize,
}

impl<S: Simd> Chunk<'_, S> {
    /// Adds the products with the first `T` of `xs` to every `stride`-th vector of `out`.
    ///
    /// # Safety
    /// The runs were staged from a format of class `C`, and `xs` have blocks for them.
    unsafe fn tile<C: Class, const T: usize>(
        self,
        s: S,
        xs: &[*const u8],
        out: &mut [Lanes],
        stride: usize,
    ) {
        let xs: [_; T] = std::array::from_fn(|t| xs[t]);
        s.run(
            #[inline(always)]
            move || {
                let mut sums = [s.splat(0.0); T];
                for t in 0..T {
                    sums[t] = s.load(&out[t * stride]);
                }
                let mut ahead = self.ahead;
                for (index, run) in (self.first..).zip(self.staged) {
                    let end = ahead.wrapping_add(self.lines * CACHE_LINE);
                    while ahead < end {
                        s.prefetch(ahead);
                        ahead = ahead.wrapping_add(CACHE_LINE);
                    }
                    // SAFETY: the caller's promise.
                    unsafe { accumulate::<S, C, T>(s, &Written(run), (xs, index), &mut sums) };
                }
                for t in 0..T {
                    s.store(&mut out[t * stride], sums[t]);
                }
            },
        );
    }
}
