//! Quantised weights that are unpacked into L1 once, and then multiplied by tiles of tokens.
//!
//! Only the unpacking is compiled for each format, and only the tiles for each integer product. That
//! keeps the build short.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::int8::Int8Row;
use super::runs::{Packed, Run, accumulate, for_each_run, load_sums, store_sums};
use super::streams::{Chunk, Prefetcher, for_each_chunk};
use super::unpack::{CodeClass, PanelBlock, Unpack};
use super::{Product, for_each_tile};
use crate::cpu::simd::{Kernel, Lanes, Simd, unroll};
use crate::format::{RUN_LEN, assert_quantised};

/// Runs that are staged at a time, of all a tile's panels: 12 KiB.
const STAGED_RUNS: usize = 16;
assert_quantised!(
    |format| (STAGED_RUNS / 2 * RUN_LEN).is_multiple_of(format.block_len()),
    "a chunk of each of two panels is whole blocks",
);

/// One run. Only the groups that the format has are written.
#[repr(C)]
pub(super) struct Staged {
    scales: [MaybeUninit<[Lanes; 2]>; 2],
    codes: [MaybeUninit<Lanes>; 8],
}

impl Staged {
    const UNWRITTEN: Self =
        Self { scales: [MaybeUninit::uninit(); 2], codes: [MaybeUninit::uninit(); 8] };

    #[inline(always)]
    fn write<S: Simd, U: Unpack>(&mut self, run: &Packed<S, U>) {
        let s = run.s;
        unroll!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
            self.codes[word].write(Lanes(s.to_array(s.as_float(run.codes(word)))));
        });
        for group in 0..RUN_LEN / U::CodeClass::GROUP {
            let (scale, offset) = run.scale(group);
            self.scales[group].write([Lanes(s.to_array(scale)), Lanes(s.to_array(offset))]);
        }
    }
}

/// A staged run that has been written, for the class that it is read as.
struct Written<'a, S>(S, &'a Staged);

impl<S: Simd> Run<S> for Written<'_, S> {
    #[inline(always)]
    fn codes(&self, word: usize) -> S::I {
        // SAFETY: the type's promise.
        unsafe { self.0.read_int(self.1.codes[word].as_ptr().cast()) }
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> (S::F, S::F) {
        // SAFETY: the type's promise.
        let [scale, offset] = unsafe { self.1.scales[group].assume_init_ref() };
        (self.0.load(scale), self.0.load(offset))
    }
}

/// Unpacks one format's runs.
pub(super) trait Stager {
    fn run_bytes(&self) -> usize;

    /// Unpacks runs from `start` on into place `panel` of each of `staged`'s steps, which have a
    /// place for each panel of the tier's tile. For each run it prefetches `pace` more bytes.
    ///
    /// # Safety
    /// Those runs are whole blocks within a panel.
    unsafe fn stage(
        &self,
        start: *const u8,
        staged: (&mut [Staged], usize),
        ahead: (Prefetcher, usize),
    );

    /// # Safety
    /// The panel at `start` has a run number `run`.
    unsafe fn stage_one(&self, start: *const u8, run: usize, staged: &mut Staged);
}

pub(super) struct Unpacker<S, U>(pub S, pub U);

impl<S: Simd, U: Unpack> Stager for Unpacker<S, U> {
    fn run_bytes(&self) -> usize {
        self.1.run_bytes()
    }

    unsafe fn stage(
        &self,
        start: *const u8,
        (staged, panel): (&mut [Staged], usize),
        (ahead, pace): (Prefetcher, usize),
    ) {
        let Self(s, unpack) = *self;
        s.run(
            #[inline(always)]
            // SAFETY: the caller's promise.
            move || unsafe {
                let (mut ahead, panels) = (ahead, S::TILE.panels);
                for_each_run(
                    s,
                    unpack,
                    start,
                    staged.len() / panels,
                    #[inline(always)]
                    |index, run| {
                        ahead.step(s, pace);
                        staged[index * panels + panel % panels].write(run);
                    },
                );
            },
        );
    }

    unsafe fn stage_one(&self, start: *const u8, run: usize, staged: &mut Staged) {
        let Self(s, unpack) = *self;
        s.run(
            #[inline(always)]
            // SAFETY: the caller's promise.
            move || unsafe {
                let block = PanelBlock::new(s, start.add(run / unpack.runs() * unpack.bytes()));
                let mut header = unpack.header(block);
                unpack.complete(block, &mut header);
                staged.write(&Packed::new(s, unpack, block, &header, run % unpack.runs()));
            },
        );
    }
}

/// A product with codes of the class `C`, or with only its tokens' `RESIDUALS`.
struct Job<'a, C, const RESIDUALS: bool>(
    &'a dyn Stager,
    Product<'a>,
    &'a mut [Lanes],
    PhantomData<C>,
);

impl<C: CodeClass, const RESIDUALS: bool> Kernel for Job<'_, C, RESIDUALS> {
    type Output = ();

    fn run<S: Simd>(self, s: S) {
        let Self(stager, product, out, _) = self;
        // SAFETY: the promise of whoever made the job.
        unsafe {
            match () {
                _ if const { RESIDUALS } => residuals::<S, C>(s, stager, product, out),
                _ if const { S::TILE.panels == 2 } => tiles::<S, C, 2>(s, stager, product, out),
                _ if const { S::TILE.panels == 1 } => tiles::<S, C, 1>(s, stager, product, out),
                _ => unreachable!("a tile has one or two panels"),
            }
        }
    }
}

/// Adds `product` to `out`.
///
/// # Safety
/// `stager` is for `s` and for `product`'s format, whose class is `C`. The panels are readable, and
/// the `xs` are whole rows of `Inputs` in their `InputEncoding`.
pub(super) unsafe fn multiply<S: Simd, C: CodeClass>(
    s: S,
    stager: &dyn Stager,
    product: Product,
    out: &mut [Lanes],
) {
    s.with_best_dot(Job::<C, false>(stager, product, out, PhantomData));
}

/// Adds the products with the tokens' residuals to `out`.
///
/// # Safety
/// As [`multiply`].
pub(super) unsafe fn add_residuals<S: Simd, C: CodeClass>(
    s: S,
    stager: &dyn Stager,
    product: Product,
    out: &mut [Lanes],
) {
    s.with_best_dot(Job::<C, true>(stager, product, out, PhantomData));
}

/// # Safety
/// As [`multiply`].
#[inline(never)]
unsafe fn residuals<S: Simd, C: CodeClass>(
    s: S,
    stager: &dyn Stager,
    product: Product,
    out: &mut [Lanes],
) {
    let mut staged = Staged::UNWRITTEN;
    for (&x, out) in product.xs.iter().zip(out.chunks_mut(product.panels())) {
        // SAFETY: the caller's promise; a residual's run is one of the panels'.
        unsafe {
            for (run, block) in Int8Row::new(x, product.k).residuals() {
                s.run(
                    #[inline(always)]
                    || {
                        for (panel, out) in out.iter_mut().enumerate() {
                            stager.stage_one(
                                product.weights.add(panel * product.stride),
                                run,
                                &mut staged,
                            );
                            let (mut sums, xs) = ([[s.load(out)]], [(&raw const block).cast()]);
                            accumulate::<S, C, 1, 1>(s, &[Written(s, &staged)], (xs, 0), &mut sums);
                            s.store(out, sums[0][0]);
                        }
                    },
                );
            }
        }
    }
}

/// # Safety
/// As [`multiply`].
#[inline(never)]
unsafe fn tiles<S: Simd, C: CodeClass, const P: usize>(
    s: S,
    stager: &dyn Stager,
    product: Product,
    out: &mut [Lanes],
) {
    let (stride, xs, run_bytes) = (product.panels(), product.xs, stager.run_bytes());
    let mut staged = [const { Staged::UNWRITTEN }; STAGED_RUNS];
    // The staging and the tiles share the prefetching.
    let pace = Prefetcher::pace(P * run_bytes, P + xs.len().div_ceil(S::TILE.tokens));
    for_each_chunk(product, run_bytes, STAGED_RUNS / P, |chunk: Chunk<P>| {
        let Chunk { panels, first, runs, starts, mut ahead } = chunk;
        let staged = &mut staged[..P * runs];
        // SAFETY: the chunk is whole blocks of its panels, and the tiles read what was staged.
        unsafe {
            for (panel, start) in starts.into_iter().enumerate() {
                stager.stage(start, (staged, panel), (ahead, pace));
                ahead.skip(runs * pace);
            }
            for_each_tile!(xs.len(), S::TILE.tokens, |T, token| {
                let tile = Tile { staged: staged.as_chunks().0, panels, first, ahead, pace };
                tile.run::<S, C, T>(s, &xs[token..], &mut out[token * stride..], stride);
                ahead.skip(runs * pace);
            });
        }
    });
}

/// Staged runs of `panels`, from number `first` on. For each, a tile prefetches `pace` more bytes.
#[derive(Clone, Copy)]
struct Tile<'a, const P: usize> {
    staged: &'a [[Staged; P]],
    panels: [usize; P],
    first: usize,
    ahead: Prefetcher,
    pace: usize,
}

impl<const P: usize> Tile<'_, P> {
    /// Adds the products with the first `T` of `xs` to `out`, which has `stride` vectors for each.
    ///
    /// # Safety
    /// The runs were staged from a format of class `C`, and `xs` have blocks for them.
    unsafe fn run<S: Simd, C: CodeClass, const T: usize>(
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
                    let runs = &std::array::from_fn(|p| Written(s, &runs[p]));
                    // SAFETY: the caller's promise.
                    unsafe { accumulate::<S, C, P, T>(s, runs, (xs, index), &mut sums) };
                }
                store_sums(s, out, (self.panels, stride), sums);
            },
        );
    }
}
