//! The integer products of every x86 tier: one body for both register widths, with or without VNNI.

use std::arch::{asm, x86_64::*};

use super::{Dot, PAIR_SUM, unroll};

/// The largest code of which eight words cannot overflow a 16-bit sum, whatever the activations.
pub(super) const FREE_CODE_WITHOUT_VNNI: u8 = 15;

/// A register of integers.
///
/// # Safety
/// Each method needs a CPU with the instruction that it names, at this width.
pub(super) trait Register: Copy {
    unsafe fn splat(word: i32) -> Self;
    /// `vpmaddubsw`: saturated 16-bit sums of two products of bytes.
    unsafe fn pair_products(self, xs: Self) -> Self;
    /// `vpaddw`.
    unsafe fn add_narrow(self, other: Self) -> Self;
    /// `vpmaddwd` and `vpaddd`: adds both 16-bit halves of each word of `narrow`.
    unsafe fn add_widened(self, narrow: Self) -> Self;
    /// `vpdpbusd`: adds the four products of each word's bytes.
    unsafe fn add_products(self, codes: Self, xs: Self) -> Self;
    /// Hides a sum from the optimiser, which would otherwise turn chains of additions into trees
    /// and spill their operands.
    unsafe fn pin(self) -> Self;
}

macro_rules! register {
    ($type:ty, $class:ident, $feature:literal:
     $splat:ident, $pairs:ident, $add16:ident, $madd:ident, $add32:ident, $vnni:ident) => {
        #[allow(unsafe_op_in_unsafe_fn, reason = "each body is the instruction of its contract")]
        impl Register for $type {
            #[inline(always)]
            unsafe fn splat(word: i32) -> Self {
                $splat(word)
            }

            #[inline(always)]
            unsafe fn pair_products(self, xs: Self) -> Self {
                $pairs(self, xs)
            }

            #[inline(always)]
            unsafe fn add_narrow(self, other: Self) -> Self {
                $add16(self, other)
            }

            #[inline(always)]
            unsafe fn add_widened(self, narrow: Self) -> Self {
                $add32(self, $madd(narrow, $splat(0x0001_0001)))
            }

            #[inline(always)]
            unsafe fn add_products(self, codes: Self, xs: Self) -> Self {
                $vnni(self, codes, xs)
            }

            #[target_feature(enable = $feature)]
            #[inline]
            unsafe fn pin(mut self) -> Self {
                asm!("/* {} */", inout($class) self, options(nomem, nostack, preserves_flags));
                self
            }
        }
    };
}

register!(__m256i, ymm_reg, "avx2": _mm256_set1_epi32, _mm256_maddubs_epi16, _mm256_add_epi16,
    _mm256_madd_epi16, _mm256_add_epi32, _mm256_dpbusd_avx_epi32);
register!(__m512i, zmm_reg, "avx512f": _mm512_set1_epi32, _mm512_maddubs_epi16, _mm512_add_epi16,
    _mm512_madd_epi16, _mm512_add_epi32, _mm512_dpbusd_epi32);

/// [`Simd::dot`](super::Simd::dot) for `N` registers of rows, which share each broadcast of
/// activations. Without VNNI, products are added in 16 bits for as many words as cannot overflow,
/// and only then widened.
///
/// # Safety
/// As `Simd::dot`, on a CPU that has `R`'s instructions, of which `vpdpbusd` only if `VNNI`.
#[inline(always)]
pub(super) unsafe fn dots<R: Register, const VNNI: bool, const N: usize, const T: usize>(
    dot: Dot,
    codes: impl Fn(usize) -> [R; N],
    xs: [*const i8; T],
) -> [[R; N]; T] {
    let pair = if dot.max > FREE_CODE_WITHOUT_VNNI { PAIR_SUM as usize } else { 2 * 127 };
    let depth = (1 << (i16::MAX as usize / (pair * dot.max as usize)).ilog2()).min(dot.words);
    // SAFETY: the caller's promise.
    unsafe {
        let zero = [[R::splat(0); N]; T];
        let (mut wide, mut narrow) = (zero, zero);
        let four = |t: usize, word: usize| xs[t].cast::<i32>().add(word).read_unaligned();
        if const { !VNNI } && depth == 2 {
            // Both words at once, so that no 16-bit sum waits in a register.
            unroll!(word in [0, 2, 4, 6] {
                if word < dot.words {
                    let (first, second) = (codes(word), codes(word + 1));
                    for (t, wide) in wide.iter_mut().enumerate() {
                        let (x, next) = (R::splat(four(t, word)), R::splat(four(t, word + 1)));
                        for n in 0..N {
                            let sums = first[n].pair_products(x).add_narrow(second[n].pair_products(next));
                            wide[n] = wide[n].add_widened(sums).pin();
                        }
                    }
                }
            });
            return wide;
        }
        unroll!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
            if word < dot.words {
                let codes = codes(word);
                for t in 0..T {
                    let x = R::splat(four(t, word));
                    for n in 0..N {
                        if const { VNNI } {
                            wide[t][n] = wide[t][n].add_products(codes[n], x).pin();
                            continue;
                        }
                        let mut sums = codes[n].pair_products(x);
                        if !word.is_multiple_of(depth) {
                            sums = narrow[t][n].add_narrow(sums);
                        }
                        if (word + 1).is_multiple_of(depth) {
                            wide[t][n] = wide[t][n].add_widened(sums).pin();
                        } else {
                            narrow[t][n] = sums.pin();
                        }
                    }
                }
            }
        });
        wide
    }
}
