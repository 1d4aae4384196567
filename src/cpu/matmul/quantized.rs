//! Quantised weights times 8-bit activations.
//!
//! A tile is one panel, a row to a lane, by a few tokens. For each run of 32 weights it takes exact
//! integer dot products and scales them into one f32 sum. With few tokens, blocks are unpacked in
//! registers as they stream in. With more, a chunk of the panel is unpacked into L1 once, with its
//! integers and scales unchanged, so both ways give the same bits.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::inputs::Int8Block;
use super::streams::{Chunk, Walk, for_each_chunk};
use super::unpack::{Block, Class, Header, Unpack};
use super::{Product, for_each_tile};
use crate::cpu::simd::{Dot, Kernel, Lanes, Simd, unroll};

/// Runs of 32 weights in a chunk that is unpacked in registers: as many as the longest block has.
const DIRECT_RUNS: usize = 8;
/// Runs in a chunk that is staged: 12 KiB.
const STAGED_RUNS: usize = 16;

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

/// A run that prefetches as many bytes as it holds as its words are read: memory serves an even
/// flow of requests faster than bursts.
struct Prefetching<'a, S: Simd, U>(&'a Packed<'a, S, U>, Walk);

impl<S: Simd, U: Unpack> Run<S> for Prefetching<'_, S, U> {
    #[inline(always)]
    fn codes(&self, word: usize) -> S::I {
        self.1.eighth(self.0.s, U::RUN_BYTES, word);
        self.0.codes(word)
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> (S::F, S::F) {
        self.0.scale(group)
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
                sums[t] = s.settle(s.mul_add(total, s.splat(blocks[t].scale), sums[t]));
            }
        }
    });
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
    let (panels, xs) = (product.panels(), product.xs);
    out.fill(Lanes::ZERO);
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

    let mut staged = [const { Staged::<S>::UNWRITTEN }; STAGED_RUNS];
    // The staging and the tiles share the prefetching.
    let pace = Walk::pace(U::RUN_BYTES, 1 + xs.len().div_ceil(S::PANEL_TOKENS));
    for_each_chunk(
        product,
        U::RUN_BYTES,
        STAGED_RUNS,
        |Chunk { panel, first, runs, start, mut ahead }| {
            let staged = &mut staged[..runs];
            // SAFETY: the chunk is whole blocks of the panel, and the tiles read what was staged.
            unsafe {
                stage::<S, U>(s, start, staged, (ahead, pace));
                for_each_tile!(xs.len(), S::PANEL_TOKENS, |T, token| {
                    ahead.skip(runs * pace);
                    let out = &mut out[token * panels + panel..];
                    Tiles { staged, first, ahead, pace }.run::<U::Class, T>(
                        s,
                        &xs[token..],
                        out,
                        panels,
                    );
                });
            }
        },
    );
}

/// # Safety
/// As [`multiply`], with `T` tokens.
unsafe fn direct<S: Simd, U: Unpack, const T: usize>(s: S, product: Product, out: &mut [Lanes]) {
    let (xs, panels): ([_; T], _) = (std::array::from_fn(|t| product.xs[t]), product.panels());
    s.run(
        #[inline(always)]
        move || {
            for_each_chunk(
                product,
                U::RUN_BYTES,
                DIRECT_RUNS,
                #[inline(always)]
                // SAFETY: the caller's promise; the chunk is whole blocks of the panel.
                |chunk| unsafe {
                    add_chunk::<S, U, T>(s, chunk, xs, &mut out[chunk.panel..], panels)
                },
            );
        },
    );
}

/// Adds the products with `xs` to every `stride`-th vector of `out`.
///
/// # Safety
/// `chunk` is whole blocks of `U`, and `xs` have blocks for its runs.
#[inline(always)]
unsafe fn add_chunk<S: Simd, U: Unpack, const T: usize>(
    s: S,
    Chunk { first, runs, start, mut ahead, .. }: Chunk,
    xs: [*const u8; T],
    out: &mut [Lanes],
    stride: usize,
) {
    let mut sums = [s.splat(0.0); T];
    for t in 0..T {
        sums[t] = s.load(&out[t * stride]);
    }
    // SAFETY: the caller's promise.
    unsafe {
        for_each_run::<S, U>(
            s,
            start,
            runs,
            #[inline(always)]
            |index, run| {
                let run = &Prefetching(run, ahead);
                accumulate::<S, U::Class, T>(s, run, (xs, first + index), &mut sums);
                ahead.skip(U::RUN_BYTES);
            },
        );
    }
    for t in 0..T {
        s.store(&mut out[t * stride], sums[t]);
    }
}

/// # Safety
/// `staged.len()` runs from `start` on are whole blocks of `U` within a panel.
unsafe fn stage<S: Simd, U: Unpack>(
    s: S,
    start: *const u8,
    staged: &mut [Staged<S>],
    (ahead, pace): (Walk, usize),
) {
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
                    ahead.step(s, pace);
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

/// Staged runs from number `first` on. For each, a tile prefetches `pace` more bytes.
#[derive(Clone, Copy)]
struct Tiles<'a, S: Simd> {
    staged: &'a [Staged<S>],
    first: usize,
    ahead: Walk,
    pace: usize,
}

impl<S: Simd> Tiles<'_, S> {
    /// Adds the products with the first `T` of `xs` to every `stride`-th vector of `out`.
    ///
    /// # Safety
    /// The runs were staged from a format of class `C`, and `xs` have blocks for them.
    unsafe fn run<C: Class, const T: usize>(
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
                    ahead.step(s, self.pace);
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
