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
use crate::cpu::simd::{CACHE_LINE, Dot, Kernel, Lanes, Simd, unroll};

/// Runs of 32 weights in a chunk: as many as the longest block has.
const CHUNK_RUNS: usize = 8;
/// Runs that are staged at once: 12 KiB.
const STAGED_RUNS: usize = 16;
/// How far ahead of the end of a chunk the unstaged kernel prefetches.
const PREFETCH_BYTES: usize = 512;

const fn is_signed<S: Simd, C: Class>() -> bool {
    C::MAX_CODE > 127 && S::SIGNED_CODES
}

/// A run of 32 weights of 16 rows, in the form that the tier multiplies.
trait Run<S: Simd> {
    fn codes(&self, word: usize) -> S::I;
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
    fn codes(&self, word: usize) -> S::I {
        let (s, codes) = (self.s, U::codes(self.block, self.run, word));
        if const { is_signed::<S, U::Class>() } {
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

/// Only the groups that the format has are written.
#[repr(C, align(64))]
struct Staged<S: Simd> {
    scales: [MaybeUninit<(S::F, S::F)>; 2],
    codes: [MaybeUninit<S::I>; 8],
}

impl<S: Simd> Staged<S> {
    const UNWRITTEN: Self =
        Self { scales: [MaybeUninit::uninit(); 2], codes: [MaybeUninit::uninit(); 8] };
}

/// A staged run that [`stage`] has written, for the class that it is read as.
struct Written<'a, S: Simd>(&'a Staged<S>);

impl<S: Simd> Run<S> for Written<'_, S> {
    #[inline(always)]
    fn codes(&self, word: usize) -> S::I {
        // SAFETY: the type's promise.
        unsafe { self.0.codes[word].assume_init() }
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
    let dot = Dot { words: C::GROUP / 4, max: C::MAX_CODE };
    unroll!(group in [0, 1] {
        if group * C::GROUP < 32 {
            let codes = std::array::from_fn(|t| blocks[t].codes[group * C::GROUP..].as_ptr());
            let first = group * dot.words;
            // SAFETY: a group's codes lie within the block. Only one whose sums are NaN, and so
            // whose products do not matter, can hold -128.
            let dots = unsafe { s.dot::<T>(dot, #[inline(always)] |word| run.codes(first + word), codes) };
            let (scale, offset) = run.scale(group);
            for t in 0..T {
                let sum = if C::GROUP == 32 { blocks[t].sum } else { blocks[t].half_sums[group] };
                let total = s.mul_add(s.to_float(dots[t]), scale, s.mul(offset, s.splat(sum)));
                sums[t] = s.mul_add(total, s.splat(blocks[t].scale), sums[t]);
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

/// Prefetches `pace` more bytes at each step.
#[derive(Clone, Copy)]
struct Walk {
    at: *const u8,
    pace: usize,
}

impl Walk {
    #[inline(always)]
    fn step<S: Simd>(&mut self, s: S) {
        s.prefetch(self.at);
        let mut line = CACHE_LINE;
        while line < self.pace {
            s.prefetch(self.at.wrapping_add(line));
            line += CACHE_LINE;
        }
        self.at = self.at.wrapping_add(self.pace);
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
/// `product`'s panels of `U` are readable, and its `xs` are rows of `Inputs` in their `Form`.
pub(super) unsafe fn multiply<S: Simd, U: Unpack>(s: S, product: Product, out: &mut [Lanes]) {
    struct Multiply<'a, U>(Product<'a>, &'a mut [Lanes], PhantomData<U>);

    impl<U: Unpack> Kernel for Multiply<'_, U> {
        type Output = ();

        fn run<S: Simd>(self, s: S) {
            // SAFETY: the promise of `multiply`'s caller.
            unsafe { multiply_on::<S, U>(s, self.0, self.1) }
        }
    }
    s.with_best_dot(Multiply::<U>(product, out, PhantomData));
}

/// # Safety
/// As [`multiply`].
unsafe fn multiply_on<S: Simd, U: Unpack>(s: S, product: Product, out: &mut [Lanes]) {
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
    let mut staged = [const { Staged::<S>::UNWRITTEN }; STAGED_RUNS];
    let (run_bytes, stream) = (U::BYTES / U::RUNS, Stream::new(product, panels));
    // The staging and the tiles share the prefetching of the next chunk.
    let pace = run_bytes.div_ceil(1 + xs.len().div_ceil(S::PANEL_TOKENS));
    for panel in 0..panels {
        for first in (0..runs).step_by(STAGED_RUNS) {
            let staged = &mut staged[..STAGED_RUNS.min(runs - first)];
            let offset = panel * product.stride + first * run_bytes;
            // SAFETY: the chunk is whole blocks of the panel, and the tiles read what it wrote.
            unsafe {
                let (mut ahead, share) = (offset + STAGED_RUNS * run_bytes, pace * staged.len());
                stage::<S, U>(s, stream.at(offset), staged, Walk { at: stream.at(ahead), pace });
                for_each_tile!(xs.len(), S::PANEL_TOKENS, |T, token| {
                    ahead += share;
                    let chunk = Chunk { staged, first, ahead: Walk { at: stream.at(ahead), pace } };
                    let out = &mut out[token * panels + panel..];
                    chunk.tile::<U::Class, T>(s, &xs[token..], out, panels);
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
unsafe fn stage<S: Simd, U: Unpack>(s: S, start: *const u8, staged: &mut [Staged<S>], ahead: Walk) {
    // SAFETY: the caller's promise.
    s.run(
        #[inline(always)]
        move || unsafe {
            let mut ahead = ahead;
            for_each_run::<S, U>(
                s,
                start,
                staged.len(),
                #[inline(always)]
                |index, run| {
                    ahead.step(s);
                    let to = &mut staged[index];
                    unroll!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
                        to.codes[word].write(run.codes(word));
                    });
                    for group in 0..32 / U::Class::GROUP {
                        to.scales[group].write(run.scale(group));
                    }
                },
            );
        },
    );
}

/// Staged runs from number `first` on. For each, a tile takes a step `ahead`.
#[derive(Clone, Copy)]
struct Chunk<'a, S: Simd> {
    staged: &'a [Staged<S>],
    first: usize,
    ahead: Walk,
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
                    ahead.step(s);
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
