//! Elementary functions on vectors. Each keeps a NaN, and states a bound that its test checks.

use super::simd::{LANE_NUMBERS, LANES, Simd, unroll};

/// Adding this rounds a float below 2^22 to an integer, which is left in the low bits.
pub(super) const ROUND: f32 = 12_582_912.0;

/// 2^r - 1 = r * P(r) on [-1/2, 1/2], highest degree first, fitted for least relative error.
const EXP2: [f32; 5] = [0.0013264727, 0.009671513, 0.055507336, 0.24022242, std::f32::consts::LN_2];

#[inline(always)]
fn polynomial<S: Simd>(s: S, x: S::F, coefficients: &[f32]) -> S::F {
    let mut sum = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = s.mul_add(sum, x, s.splat(coefficient));
    }
    sum
}

#[inline(always)]
pub(super) fn abs<S: Simd>(s: S, x: S::F) -> S::F {
    s.as_float(s.and(s.to_bits(x), s.splat_int(i32::MAX)))
}

#[inline(always)]
pub(super) fn clamp<S: Simd>(s: S, x: S::F, limit: f32) -> S::F {
    s.min(s.splat(limit), s.max(s.splat(-limit), x))
}

/// Replaces NaN with `-inf`.
#[inline(always)]
pub(super) fn nan_to_least<S: Simd>(s: S, x: S::F) -> S::F {
    s.max(x, s.splat(f32::NEG_INFINITY))
}

/// 0, 1, .. 15.
#[inline(always)]
pub(super) fn lane_numbers<S: Simd>(s: S) -> S::F {
    s.to_float(s.widen_u8(LANE_NUMBERS))
}

/// e^x for x up to 88: exactly 1 at 0, exactly 0 below -87.7, and within `3e-7 + 8e-8 * |x|`,
/// relatively, from -87 on. Of the second term, 6e-8 is the rounding of `x * log2(e)`, which only
/// tiers without a fused multiply-add have.
#[inline(always)]
pub(super) fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    let x = s.max(s.splat(-88.0), x);
    let (log2_e, magic) = (s.splat(std::f32::consts::LOG2_E), s.splat(ROUND + 127.0));
    let exponent = s.mul_add(x, log2_e, magic);
    let rest = s.mul_add(x, log2_e, s.sub(magic, exponent));
    let power = s.as_float(s.shl(s.to_bits(exponent), 23));
    s.mul(s.mul_add(polynomial(s, rest, &EXP2), rest, s.splat(1.0)), power)
}

/// e^x in f64 for x up to 0: exactly 1 at 0, exactly 0 below -745, and within 4e-16, relatively, where
/// the result is normal. It has no branch, so that the compiler vectorises a loop of it.
#[inline(always)]
pub(super) fn exp_f64<S: Simd>(_: S, x: f64) -> f64 {
    /// Adding this leaves, in the low bits, the exponent field of 2^64 times 2 to the nearest
    /// integer. The 2^64 keeps that power normal where the result is not.
    const ROUND: f64 = 1.5 * (1u64 << 52) as f64 + 1023.0 + 64.0;
    /// ln 2 in two parts, of which the first times any exponent is exact.
    const LN_2: [f64; 2] = [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10];
    /// 1 / n!
    const SERIES: [f64; 14] = {
        let (mut series, mut n) = ([1.0; 14], 2);
        while n < series.len() {
            series[n] = series[n - 1] / n as f64;
            n += 1;
        }
        series
    };
    #[inline(always)]
    fn mul_add<S: Simd>(a: f64, b: f64, c: f64) -> f64 {
        if S::HAS_FMA { a.mul_add(b, c) } else { a * b + c }
    }
    // A product that underflows is slow, so such an input is replaced.
    let vanishes = x < -745.0;
    let x = if vanishes { 0.0 } else { x };
    let rounded = mul_add::<S>(x, std::f64::consts::LOG2_E, ROUND);
    let exponent = rounded - ROUND;
    let rest = mul_add::<S>(exponent, -LN_2[1], mul_add::<S>(exponent, -LN_2[0], x));
    let (square, mut even, mut odd) = (rest * rest, SERIES[12], SERIES[13]);
    unroll!(n in [10, 8, 6, 4, 2] {
        even = mul_add::<S>(even, square, SERIES[n]);
        odd = mul_add::<S>(odd, square, SERIES[n + 1]);
    });
    let near = 1.0 + mul_add::<S>(square, mul_add::<S>(odd, rest, even), rest);
    let power = f64::from_bits(if vanishes { 0 } else { rounded.to_bits() << 52 });
    near * power * (1.0 / (1u128 << 64) as f64)
}

/// `x * sigmoid(z)`.
#[inline(always)]
pub(super) fn times_sigmoid<S: Simd>(s: S, x: S::F, z: S::F) -> S::F {
    let minus_z = s.sub(s.splat(0.0), z);
    let gated = s.div(x, s.add(s.splat(1.0), exp(s, s.min(s.splat(88.0), minus_z))));
    s.select(s.gt(minus_z, s.splat(88.0)), s.mul(x, s.splat(0.0)), gated)
}

/// `cap * tanh(x / cap)`, within 2e-7 relatively. Each branch subtracts a small correction from
/// an exact term, since an error here is multiplied by `cap` in the exponent of a softmax.
#[inline(always)]
pub(super) fn softcap<S: Simd>(s: S, x: S::F, cap: f32) -> S::F {
    let z = s.div(abs(s, x), s.splat(cap));
    let square = s.mul(z, z);
    let near = s.gt(s.splat(1.0), z);
    // Near zero, 1 - tanh(z) / z by Lambert's continued fraction; beyond, 1 - tanh(z).
    let decay = exp(s, s.mul(z, s.splat(-2.0)));
    let above = s.mul(square, polynomial(s, square, &[1.0, 189.0, 3465.0]));
    let below = polynomial(s, square, &[1.0, 210.0, 4725.0, 10395.0]);
    let above = s.select(near, above, s.add(decay, decay));
    let below = s.select(near, below, s.add(decay, s.splat(1.0)));
    let sign = s.and(s.to_bits(x), s.splat_int(i32::MIN));
    let lead = s.select(near, x, s.as_float(s.or(sign, s.to_bits(s.splat(cap)))));
    s.mul_add(s.sub(s.splat(0.0), lead), s.div(above, below), lead)
}

/// The standard normal distribution function and its density, each within `1e-6 + 1e-7 * x²`,
/// relatively, for |x| up to 12.
#[inline(always)]
pub(super) fn normal<S: Simd>(s: S, x: S::F) -> (S::F, S::F) {
    /// The tail beyond |x| is `t * P(t) * exp(-x² / 2)` for `t = 1 / (1 + 0.28 |x|)`. P is fitted for
    /// least relative error.
    const TAIL: [f32; 9] = [
        0.022790823,
        -0.083363384,
        0.069777496,
        0.020842392,
        0.053262904,
        0.09207697,
        0.10093077,
        0.11199478,
        0.111687265,
    ];
    /// 1 over the root of 2π.
    const PEAK: f32 = 0.398_942_3;
    let (one, bell) = (s.splat(1.0), exp(s, s.mul(s.mul(x, s.splat(-0.5)), x)));
    let t = s.div(one, s.mul_add(abs(s, x), s.splat(0.28), one));
    let tail = s.mul(s.mul(t, polynomial(s, t, &TAIL)), bell);
    (s.select(s.gt(x, s.splat(0.0)), s.sub(one, tail), tail), s.mul(bell, s.splat(PEAK)))
}

/// `ln(1 + u) / u` for u in [0, 1], within 3e-7 relatively, from the series of atanh.
#[inline(always)]
pub(super) fn ln_1p_ratio<S: Simd>(s: S, u: S::F) -> S::F {
    const SERIES: [f32; 7] = [2. / 13., 2. / 11., 2. / 9., 2. / 7., 2. / 5., 2. / 3., 2.];
    let inverse = s.div(s.splat(1.0), s.add(s.splat(2.0), u));
    let z = s.mul(u, inverse);
    s.mul(inverse, polynomial(s, s.mul(z, z), &SERIES))
}

#[inline(always)]
pub(super) fn widen_bf16<S: Simd>(s: S, values: [u16; LANES]) -> S::F {
    s.as_float(s.shl(s.widen_u16(values), 16))
}

/// Rounds to nearest, ties to even.
#[inline(always)]
pub(super) fn narrow_bf16<S: Simd>(s: S, x: S::F) -> [u16; LANES] {
    let bits = s.to_bits(s.select(s.eq(x, x), x, s.splat(f32::NAN)));
    let odd = s.and(s.shr(bits, 16), s.splat_int(1));
    s.narrow_u16(s.shr(s.add_int(bits, s.add_int(odd, s.splat_int(0x7fff))), 16))
}

#[cfg(test)]
mod tests {
    use crate::cpu::simd::{Kernel, Simd};
    use crate::cpu::{Tier, math};

    struct Bounds(&'static str);

    impl Kernel for Bounds {
        type Output = ();

        fn run<S: Simd>(self, s: S) {
            let check = |name: &str, x: f32, got: S::F, expected: f64, bound: f64| {
                let error = (f64::from(s.to_array(got)[0]) / expected - 1.0).abs();
                assert!(error <= bound, "{} {name}({x}) errs by {error:e}", self.0);
            };
            for step in 1..=20_000 {
                let unit = step as f32 / 20_000.0;
                let x = 175.0 * unit - 87.0;
                check(
                    "exp",
                    x,
                    math::exp(s, s.splat(x)),
                    f64::from(x).exp(),
                    3e-7 + 8e-8 * f64::from(x.abs()),
                );
                let x = 300.0 * unit * unit * if step % 2 == 0 { 1.0 } else { -1.0 };
                check(
                    "softcap",
                    x,
                    math::softcap(s, s.splat(x), 50.0),
                    50.0 * (f64::from(x) / 50.0).tanh(),
                    2e-7,
                );
                let expected = f64::from(unit).ln_1p() / f64::from(unit);
                check("ln_1p_ratio", unit, math::ln_1p_ratio(s, s.splat(unit)), expected, 3e-7);
                let x = 24.0 * unit - 12.0;
                let ((share, density), wide) = (math::normal(s, s.splat(x)), f64::from(x));
                let bound = 1e-6 + 1e-7 * wide * wide;
                check("normal", x, share, support::reference::normal_share(wide), bound);
                let bell = (-wide * wide / 2.0).exp() / std::f64::consts::TAU.sqrt();
                check("normal density", x, density, bell, bound);
                let x = -750.0 * f64::from(unit * unit);
                let (got, least) = (math::exp_f64(s, x), f64::from_bits(1));
                assert!((got - x.exp()).abs() <= 4e-16 * x.exp() + least, "exp({x}) is {got:e}");
            }
            let edges = [0.0, -745.1, f64::MIN, f64::NEG_INFINITY];
            assert_eq!(edges.map(|x| math::exp_f64(s, x)), [1.0, 0.0, 0.0, 0.0]);
            let exp = |x: f32| s.to_array(math::exp(s, s.splat(x)))[0];
            assert_eq!([exp(0.0), exp(-87.71), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
            assert!(exp(f32::NAN).is_nan());
        }
    }

    #[test]
    fn functions_keep_their_bounds() {
        Tier::available().for_each(|tier| tier.run(Bounds(tier.name())));
    }
}
