//! The last steps of a reduction, which AVX2 and AVX-512 share: each comes down to eight lanes.

use std::arch::x86_64::*;

/// Joins the upper half of the lanes to the lower until one is left.
macro_rules! fold_halves {
    ($eight:ident, $packed:ident, $single:ident) => {{
        let four = $packed(_mm256_castps256_ps128($eight), _mm256_extractf128_ps::<1>($eight));
        let two = $packed(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($single(two, _mm_movehdup_ps(two)))
    }};
}

#[target_feature(enable = "avx")]
#[inline]
pub(super) fn max_of_eight(eight: __m256) -> f32 {
    fold_halves!(eight, _mm_max_ps, _mm_max_ss)
}

#[target_feature(enable = "avx")]
#[inline]
pub(super) fn sum_of_eight(eight: __m256) -> f32 {
    fold_halves!(eight, _mm_add_ps, _mm_add_ss)
}

/// The lower four lanes plus the upper four.
#[target_feature(enable = "avx")]
#[inline]
pub(super) fn sum_of_halves(eight: __m256) -> [f32; 4] {
    let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
    bytemuck::cast(four)
}
