//! Quantised weights times 8-bit activations.
//!
//! A tile is one or two panels, a row to a lane, by a few tokens. With few tokens, blocks are
//! unpacked in registers as they stream in. With more, a chunk is unpacked into L1 once, with its
//! integers and scales unchanged, so both ways give the same bits.

use std::mem::MaybeUninit;

use super::int8::Int8Row;
use super::runs::{Packed, Run, accumulate, for_each_run};
use super::streams::{Chunk, Prefetcher, for_each_chunk};
use super::unpack::{CodeClass, PanelBlock, Unpack};
use super::{Product, for_each_tile};
use crate::cpu::simd::{Kernel, Lanes, Simd, unroll};
use crate::format::{RUN_LEN, assert_quantised};

/// Runs of 32 weights in a chunk that is unpacked in registers: as many as the longest block has.
const DIRECT_RUNS: usize = 8;
/// Runs that are staged at a time, of all a tile's panels: 12 KiB.
const STAGED_RUNS: usize = 16;
assert_quantised!(
    |format| (DIRECT_RUNS * RUN_LEN).is_multiple_of(format.block_len()),
    "a direct chunk is whole blocks",
);

const fn is_direct<S: Simd, U: Unpack>(tokens: usize) -> bool {
    tokens <= S::DIRECT_TOKENS && tokens <= U::DIRECT_TOKENS
}

/// A run that prefetches as many bytes as it holds as its words are read: memory serves an even
/// flow of requests faster than bursts.
struct Prefetching<'a, S: Simd, U: Unpack>(&'a Packed<'a, S, U>, Prefetcher);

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

/// # Safety
/// `product`'s panels of `U` are readable, and its `xs` are whole rows of `Inputs` in their `InputEncoding`.
pub(super) unsafe fn multiply<S: Simd, U: Unpack>(
    s: S,
    unpack: U,
    product: Product,
    out: &mut [Lanes],
) {
    struct Multiply<'a, U>(Product<'a>, &'a mut [Lanes], U);

    impl<U: Unpack> Kernel for Multiply<'_, U> {
        type Output = ();

        fn run<S: Simd>(self, s: S) {
            let Self(product, out, unpack) = self;
            out.fill(Lanes::ZERO);
            // SAFETY: the promise of `multiply`'s caller.
            unsafe {
                match product.xs.len() {
                    1 => direct::<S, U, 1>(s, unpack, product, out),
                    2 if const { is_direct::<S, U>(2) } => {
                        direct::<S, U, 2>(s, unpack, product, out)
                    }
                    3 if const { is_direct::<S, U>(3) } => {
                        direct::<S, U, 3>(s, unpack, product, out)
                    }
                    4 if const { is_direct::<S, U>(4) } => {
                        direct::<S, U, 4>(s, unpack, product, out)
                    }
                    _ if const { S::TILE.panels == 2 } => {
                        staged::<S, U, 2>(s, unpack, product, out)
                    }
                    _ if const { S::TILE.panels == 1 } => {
                        staged::<S, U, 1>(s, unpack, product, out)
                    }
                    _ => unreachable!("a tile has one or two panels"),
                }
                for (&x, out) in product.xs.iter().zip(out.chunks_mut(product.panels())) {
                    for (run, block) in Int8Row::new(x, product.k).residuals() {
                        add_run(s, unpack, product, run, (&raw const block).cast(), out);
                    }
                }
            }
        }
    }
    s.with_best_dot(Multiply(product, out, unpack));
}

/// Adds each panel's run number `run` times `x` to `out`.
///
/// # Safety
/// As [`multiply`]; the panels have that run, and `x` is a block in their `InputEncoding`.
unsafe fn add_run<S: Simd, U: Unpack>(
    s: S,
    unpack: U,
    product: Product,
    run: usize,
    x: *const u8,
    out: &mut [Lanes],
) {
    let start = product.weights.wrapping_add(run / unpack.runs() * unpack.bytes());
    s.run(
        #[inline(always)]
        move || {
            for (panel, out) in out.iter_mut().enumerate() {
                let mut sums = [[s.load(out)]];
                // SAFETY: the caller's promise.
                unsafe {
                    let block = PanelBlock::new(s, start.add(panel * product.stride));
                    let mut header = unpack.header(block);
                    unpack.complete(block, &mut header);
                    let run = Packed::new(s, unpack, block, &header, run % unpack.runs());
                    accumulate::<S, U::CodeClass, 1, 1>(s, &[run], ([x], 0), &mut sums);
                }
                s.store(out, sums[0][0]);
            }
        },
    );
}

/// # Safety
/// As [`multiply`], with `T` tokens.
unsafe fn direct<S: Simd, U: Unpack, const T: usize>(
    s: S,
    unpack: U,
    product: Product,
    out: &mut [Lanes],
) {
    let (xs, panels): ([_; T], _) = (std::array::from_fn(|t| product.xs[t]), product.panels());
    s.run(
        #[inline(always)]
        move || {
            for_each_chunk(
                product,
                unpack.run_bytes(),
                DIRECT_RUNS,
                #[inline(always)]
                // SAFETY: the caller's promise; the chunk is whole blocks of the panel.
                |chunk| unsafe { add_chunk(s, unpack, chunk, xs, out, panels) },
            );
        },
    );
}

/// The sums of `panels` for `T` tokens, whose rows of `out` are `stride` apart.
#[inline(always)]
fn load_sums<S: Simd, const P: usize, const T: usize>(
    s: S,
    out: &[Lanes],
    (panels, stride): ([usize; P], usize),
) -> [[S::F; P]; T] {
    let mut sums = [[s.splat(0.0); P]; T];
    for t in 0..T {
        for p in 0..P {
            sums[t][p] = s.load(&out[t * stride + panels[p]]);
        }
    }
    sums
}

#[inline(always)]
fn store_sums<S: Simd, const P: usize, const T: usize>(
    s: S,
    out: &mut [Lanes],
    (panels, stride): ([usize; P], usize),
    sums: [[S::F; P]; T],
) {
    for t in 0..T {
        for p in 0..P {
            s.store(&mut out[t * stride + panels[p]], sums[t][p]);
        }
    }
}

/// Adds the products with `xs` to `out`, which has `stride` vectors for each.
///
/// # Safety
/// `chunk` is whole blocks of `U`, and `xs` have blocks for its runs.
#[inline(always)]
unsafe fn add_chunk<S: Simd, U: Unpack, const T: usize>(
    s: S,
    unpack: U,
    Chunk { panels, first, runs, starts: [start], mut ahead }: Chunk<1>,
    xs: [*const u8; T],
    out: &mut [Lanes],
    stride: usize,
) {
    let mut sums = load_sums(s, out, (panels, stride));
    // SAFETY: the caller's promise.
    unsafe {
        for_each_run(
            s,
            unpack,
            start,
            runs,
            #[inline(always)]
            |index, run| {
                let run = &[Prefetching(run, ahead)];
                accumulate::<S, U::CodeClass, 1, T>(s, run, (xs, first + index), &mut sums);
                ahead.skip(unpack.run_bytes());
            },
        );
    }
    store_sums(s, out, (panels, stride), sums);
}

/// # Safety
/// As [`multiply`].
#[inline(never)]
unsafe fn staged<S: Simd, U: Unpack, const P: usize>(
    s: S,
    unpack: U,
    product: Product,
    out: &mut [Lanes],
) {
    const { assert!((STAGED_RUNS / P).is_multiple_of(DIRECT_RUNS), "a chunk is whole blocks") };
    let (stride, xs) = (product.panels(), product.xs);
    let mut staged = [const { Staged::<S>::UNWRITTEN }; STAGED_RUNS];
    let (staged, _) = staged.as_chunks_mut::<P>();
    // The staging and the tiles share the prefetching.
    let pace = Prefetcher::pace(P * unpack.run_bytes(), P + xs.len().div_ceil(S::TILE.tokens));
    for_each_chunk(product, unpack.run_bytes(), STAGED_RUNS / P, |chunk: Chunk<P>| {
        let Chunk { panels, first, runs, starts, mut ahead } = chunk;
        let staged = &mut staged[..runs];
        // SAFETY: the chunk is whole blocks of its panels, and the tiles read what was staged.
        unsafe {
            for (panel, start) in starts.into_iter().enumerate() {
                stage(s, unpack, start, (staged, panel), (ahead, pace));
                ahead.skip(runs * pace);
            }
            for_each_tile!(xs.len(), S::TILE.tokens, |T, token| {
                let tile = Tile { staged, panels, first, ahead, pace };
                tile.run::<U::CodeClass, T>(s, &xs[token..], &mut out[token * stride..], stride);
                ahead.skip(runs * pace);
            });
        }
    });
}

/// Unpacks runs into place `panel` of each of `staged`.
///
/// # Safety
/// `staged.len()` runs from `start` on are whole blocks of `U` within a panel.
unsafe fn stage<S: Simd, U: Unpack, const P: usize>(
    s: S,
    unpack: U,
    start: *const u8,
    (staged, panel): (&mut [[Staged<S>; P]], usize),
    (ahead, pace): (Prefetcher, usize),
) {
    // SAFETY: the caller's promise.
    s.run(
        #[inline(always)]
        move || unsafe {
            let mut ahead = ahead;
            for_each_run(
                s,
                unpack,
                start,
                staged.len(),
                #[inline(always)]
                |index, run| {
                    ahead.step(s, pace);
                    let to = &mut staged[index][panel % P];
                    unroll!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
                        to.codes[word].write(run.codes(word));
                    });
                    for group in 0..32 / U::CodeClass::GROUP {
                        to.scales[group].write(run.scale(group));
                    }
                },
            );
        },
    );
}

/// Staged runs of `panels`, from number `first` on. For each, a tile prefetches `pace` more bytes.
#[derive(Clone, Copy)]
struct Tile<'a, S: Simd, const P: usize> {
    staged: &'a [[Staged<S>; P]],
    panels: [usize; P],
    first: usize,
    ahead: Prefetcher,
    pace: usize,
}

impl<S: Simd, const P: usize> Tile<'_, S, P> {
    /// Adds the products with the first `T` of `xs` to `out`, which has `stride` vectors for each.
    ///
    /// # Safety
    /// The runs were staged from a format of class `C`, and `xs` have blocks for them.
    unsafe fn run<C: CodeClass, const T: usize>(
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
                let (mut sums, mut ahead) = (load_sums(s, out, (self.panels, stride)), self.ahead);
                for (index, runs) in (self.first..).zip(self.staged) {
                    ahead.step(s, self.pace);
                    let runs = &std::array::from_fn(|p| Written(&runs[p]));
                    // SAFETY: the caller's promise.
                    unsafe { accumulate::<S, C, P, T>(s, runs, (xs, index), &mut sums) };
                }
                store_sums(s, out, (self.panels, stride), sums);
            },
        );
    }
}
