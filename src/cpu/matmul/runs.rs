//! A run of 32 quantised weights times a block of 8-bit activations: exact integer dot products,
//! scaled into one f32 sum. Every quantised kernel is made of this step, so all give the same bits.

use std::cell::Cell;

use super::int8::Int8Block;
use super::unpack::{CodeClass, Kept, PanelBlock, Unpack};
use crate::cpu::simd::{Dot, Lanes, Simd, unroll};
use crate::format::{RUN_LEN, assert_quantised};

const _: () = assert!(RUN_LEN == 32, "a run is eight words of codes, and one `Int8Block`");
assert_quantised!(
    |format| format.group_len() == 16 || format.group_len().is_multiple_of(RUN_LEN),
    "`accumulate` takes a run as one group or two",
);

const fn is_signed<S: Simd, C: CodeClass>() -> bool {
    C::MAX_CODE > 127 && S::SIGNED_CODES
}

/// A run of 32 weights of 16 rows, in the encoding that the tier multiplies.
pub(super) trait Run<S: Simd> {
    /// Words are asked for in order.
    fn codes(&self, word: usize) -> S::I;
    fn scale(&self, group: usize) -> (S::F, S::F);
}

/// A run that is unpacked as it is read.
pub(super) struct Packed<'a, S: Simd, U: Unpack> {
    pub s: S,
    block: PanelBlock<S>,
    header: &'a U::Header<S>,
    run: usize,
    unpack: U,
    kept: Cell<Kept<S>>,
}

impl<'a, S: Simd, U: Unpack> Packed<'a, S, U> {
    /// # Safety
    /// `block` is one of `U`, and `run` is below `unpack.runs()`.
    #[inline(always)]
    pub unsafe fn new(
        s: S,
        unpack: U,
        block: PanelBlock<S>,
        header: &'a U::Header<S>,
        run: usize,
    ) -> Self {
        Self { s, block, header, run, unpack, kept: Cell::new([s.splat_int(0); 2]) }
    }
}

impl<S: Simd, U: Unpack> Run<S> for Packed<'_, S, U> {
    #[inline(always)]
    fn codes(&self, word: usize) -> S::I {
        let (s, mut kept) = (self.s, self.kept.get());
        let codes = self.unpack.codes(self.block, self.header, self.run, word, &mut kept);
        self.kept.set(kept);
        if const { is_signed::<S, U::CodeClass>() } {
            s.xor(codes, s.splat_int(0x8080_8080_u32 as i32))
        } else {
            codes
        }
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> (S::F, S::F) {
        let s = self.s;
        let (scale, offset) = self.unpack.scale(self.block, self.header, self.run, group);
        if const { is_signed::<S, U::CodeClass>() } {
            return (scale, s.mul_add(scale, s.splat(128.0), offset));
        }
        (scale, offset)
    }
}

/// Adds the products of a run of each of `P` panels to `sums`.
///
/// # Safety
/// Each of `xs` has a block number `index`, in the encoding for `C` on this tier.
#[inline(always)]
pub(super) unsafe fn accumulate<S: Simd, C: CodeClass, const P: usize, const T: usize>(
    s: S,
    runs: &[impl Run<S>; P],
    (xs, index): ([*const u8; T], usize),
    sums: &mut [[S::F; P]; T],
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
            let dots = unsafe {
                s.dots::<P, T>(dot, #[inline(always)] |p, word| runs[p].codes(first + word), codes)
            };
            let mut scales = [(s.splat(0.0), s.splat(0.0)); P];
            for p in 0..P {
                scales[p] = runs[p].scale(group);
            }
            for t in 0..T {
                let sum = if C::GROUP == 32 { blocks[t].sum } else { blocks[t].half_sums[group] };
                for (p, &(scale, offset)) in scales.iter().enumerate() {
                    let total = s.mul_add(s.to_float(dots[t][p]), scale, s.mul(offset, s.splat(sum)));
                    sums[t][p] = s.settle(s.mul_add(total, s.splat(blocks[t].scale), sums[t][p]));
                }
            }
        }
    });
}

/// The sums of `panels` for `T` tokens, whose rows of `out` are `stride` apart.
#[inline(always)]
pub(super) fn load_sums<S: Simd, const P: usize, const T: usize>(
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
pub(super) fn store_sums<S: Simd, const P: usize, const T: usize>(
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

/// Calls `body` with each of `runs` runs from `start` on, and its number.
///
/// # Safety
/// Those runs are whole blocks of `U` within a panel.
#[inline(always)]
pub(super) unsafe fn for_each_run<S: Simd, U: Unpack>(
    s: S,
    unpack: U,
    start: *const u8,
    runs: usize,
    mut body: impl FnMut(usize, &Packed<S, U>),
) {
    for index in 0..runs >> unpack.runs().trailing_zeros() {
        // SAFETY: the caller's promise.
        let block = unsafe { PanelBlock::new(s, start.add(index * unpack.bytes())) };
        let (header, first) = (&mut unpack.header(block), index * unpack.runs());
        unpack.complete(block, header);
        if const { U::UNROLLS && !S::COMPACT } {
            // Up to four runs share bytes, and unrolling them fixes their shifts. Each reads those bytes
            // afresh: with the address in view, the compiler would keep them by spilling them.
            for quad in 0..unpack.runs() / 4 {
                unroll!(run in [4 * quad, 4 * quad + 1, 4 * quad + 2, 4 * quad + 3] {
                    let block = std::hint::black_box(block);
                    // SAFETY: the block has this run.
                    body(first + run, &unsafe { Packed::new(s, unpack, block, header, run) });
                });
            }
        } else if const { !S::COMPACT && U::FORMAT.block_len() == 2 * RUN_LEN } {
            unroll!(run in [0, 1] {
                // SAFETY: the block has this run.
                body(first + run, &unsafe { Packed::new(s, unpack, block, header, run) });
            });
        } else {
            for run in 0..unpack.runs() {
                // SAFETY: the block has this run.
                body(first + run, &unsafe { Packed::new(s, unpack, block, header, run) });
            }
        }
    }
}
