//! AVX-512, alone or with its VNNI and BF16 products: a vector is one register.

use std::arch::{asm, x86_64::*};
use std::mem::transmute;

use super::x86::{max_of_eight, sum_of_eight, sum_of_halves};
use super::x86_dot::{FREE_CODE_WITHOUT_VNNI, dots};
use super::{Dot, Kernel, LANES, Simd, Tile, intrinsics};

mod plain {
    super::super::features!(is_x86_feature_detected: "avx512f", "avx512bw", "avx512dq", "avx512vl", "bmi1", "popcnt");
}
mod vnni {
    super::super::features!(is_x86_feature_detected: "avx512f", "avx512bw", "avx512dq", "avx512vl", "bmi1", "popcnt", "avx512vnni");
}

/// Compiled with or without `VNNI`. The CPU has it if either that or the field says so.
#[derive(Clone, Copy)]
pub(crate) struct Avx512<const VNNI: bool = false> {
    vnni: bool,
    bf16: bool,
}

impl Avx512 {
    pub fn detect(vnni: bool) -> Option<Self> {
        let detected = if vnni { vnni::detected() } else { plain::detected() };
        detected.then_some(Self { vnni, bf16: false })
    }

    /// Also uses the BF16 products, if the CPU has them.
    pub fn with_any_bf16(self) -> Self {
        Self { bf16: is_x86_feature_detected!("avx512bf16"), ..self }
    }
}

type F = __m512;
type I = __m512i;

/// In assembly, so that one compiled tier serves CPUs with and without the instruction.
///
/// # Safety
/// The CPU has AVX-512 BF16.
#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn dot_bf16(a: F, b: F, mut sum: F) -> F {
    // SAFETY: the caller's promise; the instruction touches only these registers.
    unsafe {
        asm!(
            "vdpbf16ps {}, {}, {}",
            inout(zmm_reg) sum,
            in(zmm_reg) a,
            in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

// SAFETY: only `detect` and `with_best_dot` make a token, neither above what was detected, and the
// types are 64-byte registers.
unsafe impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type F = F;
    type I = I;
    type Mask = __mmask16;
    type Part = F;

    const PART_LANES: usize = 16;
    const REGISTERS: usize = 32;
    const PANEL_TOKENS: usize = 8;
    /// 12 integer sums and 12 float sums, with half the broadcasts that one panel would need.
    const TILE: Tile = Tile { panels: 2, tokens: 6 };
    const DIRECT_TOKENS: usize = 4;
    const FREE_CODE: u8 = if VNNI { u8::MAX } else { FREE_CODE_WITHOUT_VNNI };

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves the features.
        unsafe { if const { VNNI } { vnni::enter(kernel) } else { plain::enter(kernel) } }
    }

    #[inline(always)]
    fn with_best_dot<K: Kernel>(self, kernel: K) -> K::Output {
        let Self { vnni, bf16 } = self;
        if vnni { kernel.run(Avx512::<true> { vnni, bf16 }) } else { kernel.run(self) }
    }

    intrinsics! {
        fn splat(value: f32) -> F { _mm512_set1_ps(value) }
        fn add(a: F, b: F) -> F { _mm512_add_ps(a, b) }
        fn sub(a: F, b: F) -> F { _mm512_sub_ps(a, b) }
        fn mul(a: F, b: F) -> F { _mm512_mul_ps(a, b) }
        fn div(a: F, b: F) -> F { _mm512_div_ps(a, b) }
        fn sqrt(a: F) -> F { _mm512_sqrt_ps(a) }
        fn mul_add(a: F, b: F, c: F) -> F { _mm512_fmadd_ps(a, b, c) }
        fn max(a: F, b: F) -> F { _mm512_max_ps(a, b) }
        fn min(a: F, b: F) -> F { _mm512_min_ps(a, b) }
        fn reduce_max(a: F) -> f32 {
            max_of_eight(_mm256_max_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)))
        }
        fn reduce_sum(a: F) -> f32 {
            sum_of_eight(_mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)))
        }

        fn gt(a: F, b: F) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b) }
        fn ge(a: F, b: F) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_GE_OQ>(a, b) }
        fn eq(a: F, b: F) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b) }
        fn select(mask: __mmask16, yes: F, no: F) -> F { _mm512_mask_blend_ps(mask, no, yes) }
        fn bits(mask: __mmask16) -> u32 { _cvtmask16_u32(mask) }
        fn count(counts: I, mask: __mmask16) -> I {
            _mm512_mask_add_epi32(counts, mask, counts, _mm512_set1_epi32(1))
        }

        fn splat_int(value: i32) -> I { _mm512_set1_epi32(value) }
        fn add_int(a: I, b: I) -> I { _mm512_add_epi32(a, b) }
        fn and(a: I, b: I) -> I { _mm512_and_si512(a, b) }
        fn or(a: I, b: I) -> I { _mm512_or_si512(a, b) }
        fn xor(a: I, b: I) -> I { _mm512_xor_si512(a, b) }
        fn shl(a: I, bits: usize) -> I { _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shr(a: I, bits: usize) -> I { _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn to_float(a: I) -> F { _mm512_cvtepi32_ps(a) }
        fn lookup(table: [u8; 16], bytes: I) -> I {
            _mm512_shuffle_epi8(transmute::<[[u8; 16]; 4], I>([table; 4]), bytes)
        }

        fn widen_u8(values: [u8; LANES]) -> I {
            _mm512_cvtepu8_epi32(transmute::<[u8; LANES], __m128i>(values))
        }
        fn widen_u16(values: [u16; LANES]) -> I {
            _mm512_cvtepu16_epi32(transmute::<[u16; LANES], __m256i>(values))
        }
        fn widen_f16(values: [u16; LANES]) -> F {
            _mm512_cvtph_ps(transmute::<[u16; LANES], __m256i>(values))
        }
        fn narrow_u8(a: I) -> [u8; LANES] { transmute::<__m128i, [u8; LANES]>(_mm512_cvtepi32_epi8(a)) }
        fn narrow_u16(a: I) -> [u16; LANES] {
            transmute::<__m256i, [u16; LANES]>(_mm512_cvtepi32_epi16(a))
        }
        fn narrow_f16(a: F) -> [u16; LANES] {
            let halves = _mm512_cvtps_ph::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a);
            transmute::<__m256i, [u16; LANES]>(halves)
        }

        fn part_mul_add(a: F, b: F, c: F) -> F { _mm512_fmadd_ps(a, b, c) }
        fn part_sums(parts: [F; 4]) -> [f32; 4] {
            // A 4 x 4 transposition within each 128 bits, summed as it goes.
            let [a, b, c, d] = parts;
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let low = _mm512_shuffle_ps::<0b01_00_01_00>(ab, cd);
            let all = _mm512_add_ps(low, _mm512_shuffle_ps::<0b11_10_11_10>(ab, cd));
            sum_of_halves(_mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all)))
        }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    unsafe fn dot<const T: usize>(
        self,
        dot: Dot,
        codes: impl Fn(usize) -> I,
        xs: [*const i8; T],
    ) -> [I; T] {
        // SAFETY: the caller's promise.
        unsafe { self.dots::<1, T>(dot, |_, word| codes(word), xs) }.map(|[sums]| sums)
    }

    #[inline(always)]
    unsafe fn dots<const P: usize, const T: usize>(
        self,
        dot: Dot,
        codes: impl Fn(usize, usize) -> I,
        xs: [*const i8; T],
    ) -> [[I; P]; T] {
        // SAFETY: `self` proves the features, and the caller the rest.
        unsafe {
            dots::<_, VNNI, P, T>(
                dot,
                #[inline(always)]
                |word| {
                    let mut all = [self.splat_int(0); P];
                    for (panel, one) in all.iter_mut().enumerate() {
                        *one = codes(panel, word);
                    }
                    all
                },
                xs,
            )
        }
    }

    #[inline(always)]
    unsafe fn part_f16(self, from: *const u16) -> F {
        // SAFETY: the caller promises 16 readable values.
        self.widen_f16(unsafe { from.cast::<[u16; LANES]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn part_bf16(self, from: *const u16) -> F {
        // SAFETY: the caller promises 16 readable values.
        let values = unsafe { from.cast::<[u16; LANES]>().read_unaligned() };
        self.as_float(self.shl(self.widen_u16(values), 16))
    }

    fn has_bf16_pairs(self) -> bool {
        self.bf16
    }

    #[inline(always)]
    unsafe fn part_dot_bf16(self, a: F, b: F, c: F) -> F {
        // SAFETY: the caller has checked `self.bf16`.
        unsafe { dot_bf16(a, b, c) }
    }

    #[inline(always)]
    fn load_partial(self, values: &[f32], fill: f32) -> F {
        let mask = ((1u32 << values.len().min(LANES)) - 1) as __mmask16;
        // SAFETY: `self` proves the features, and a masked load touches only lanes within `values`.
        unsafe { _mm512_mask_loadu_ps(self.splat(fill), mask, values.as_ptr()) }
    }
}
