//! Quantised weights times 8-bit activations.
//!
//! A tile is one or two panels, a row to a lane, by a few tokens. With few tokens, blocks are
//! unpacked in registers as they stream in. With more, they are [`staged`], with their integers
//! and scales unchanged, so both ways give the same bits.

use super::Product;
use super::runs::{Packed, Run, accumulate, for_each_run, load_sums, store_sums};
use super::staged::{self, Unpacker};
use super::streams::{Chunk, Prefetcher, for_each_chunk};
use super::unpack::Unpack;
use crate::cpu::simd::{Kernel, Lanes, Simd};
use crate::format::{RUN_LEN, assert_quantised};

/// Runs of 32 weights in a chunk that is unpacked in registers: as many as the longest block has.
const DIRECT_RUNS: usize = 8;
assert_quantised!(
    |format| (DIRECT_RUNS * RUN_LEN).is_multiple_of(format.block_len()),
    "a direct chunk is whole blocks",
);

const fn is_direct<S: Simd, U: Unpack>(tokens: usize) -> bool {
    tokens <= S::DIRECT_TOKENS
        && tokens <= U::DIRECT_TOKENS
        && (!S::COMPACT || U::FORMAT.has_encoder())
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

/// # Safety
/// `product`'s panels of `U` are readable, and its `xs` are whole rows of `Inputs` in their `InputEncoding`.
pub(super) unsafe fn multiply<S: Simd, U: Unpack>(
    s: S,
    unpack: U,
    product: Product,
    out: &mut [Lanes],
) {
    struct Direct<'a, U>(U, Product<'a>, &'a mut [Lanes]);

    impl<U: Unpack> Kernel for Direct<'_, U> {
        type Output = ();

        fn run<S: Simd>(self, s: S) {
            let Self(unpack, product, out) = self;
            // SAFETY: the promise of `multiply`'s caller.
            unsafe {
                match product.xs.len() {
                    1 if const { is_direct::<S, U>(1) } => {
                        direct::<S, U, 1>(s, unpack, product, out)
                    }
                    2 if const { is_direct::<S, U>(2) } => {
                        direct::<S, U, 2>(s, unpack, product, out)
                    }
                    3 if const { is_direct::<S, U>(3) } => {
                        direct::<S, U, 3>(s, unpack, product, out)
                    }
                    4 if const { is_direct::<S, U>(4) } => {
                        direct::<S, U, 4>(s, unpack, product, out)
                    }
                    _ => unreachable!("no tier takes more tokens directly"),
                }
            }
        }
    }
    out.fill(Lanes::ZERO);
    let stager = &Unpacker(s, unpack);
    // SAFETY: the caller's promise.
    unsafe {
        match product.xs.len() {
            0 => {}
            tokens if is_direct::<S, U>(tokens) => s.with_best_dot(Direct(unpack, product, out)),
            _ => staged::multiply::<S, U::CodeClass>(s, stager, product, out),
        }
        staged::add_residuals::<S, U::CodeClass>(s, stager, product, out);
    }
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
