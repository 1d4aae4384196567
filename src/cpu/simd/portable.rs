//! Plain arrays, for the compiler to vectorise. The definition of each operation.
//!
//! Its lane counts, tile sizes and code forms are AVX-512's, which no emulator runs, so the paths
//! that tier takes through the kernels are tested on any CPU.

use std::array::from_fn;

use half::f16;

use super::{Dot, LANES, Simd, Tile};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

type F = [f32; LANES];
type I = [i32; LANES];
type Mask = [bool; LANES];

#[inline]
fn fold_halves(mut a: F, join: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            a[lane] = join(a[lane], a[lane + width]);
        }
    }
    a[0]
}

/// Defines operations that work lane by lane.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$lane:pat_param| $value:expr;)*) => {$(
        #[inline]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$lane| $value)
        }
    )*};
}

// SAFETY: no special instruction is used, and the types are arrays of 16 four-byte lanes.
unsafe impl Simd for Portable {
    type F = F;
    type I = I;
    type Mask = Mask;
    type Part = F;

    const HAS_FMA: bool = false;
    const PART_LANES: usize = 16;
    const REGISTERS: usize = 32;
    const PANEL_TOKENS: usize = 8;
    const TILE: Tile = Tile { panels: 2, tokens: 6 };
    /// Fewer than AVX-512's, to keep the build short.
    const DIRECT_TOKENS: usize = 1;
    const COMPACT: bool = true;

    #[inline(never)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    lanewise! {
        fn splat(value: f32) -> F = |_| value;
        fn add(a: F, b: F) -> F = |i| a[i] + b[i];
        fn sub(a: F, b: F) -> F = |i| a[i] - b[i];
        fn mul(a: F, b: F) -> F = |i| a[i] * b[i];
        fn div(a: F, b: F) -> F = |i| a[i] / b[i];
        fn sqrt(a: F) -> F = |i| a[i].sqrt();
        fn mul_add(a: F, b: F, c: F) -> F = |i| a[i] * b[i] + c[i];
        fn max(a: F, b: F) -> F = |i| if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: F, b: F) -> F = |i| if a[i] < b[i] { a[i] } else { b[i] };
        fn gt(a: F, b: F) -> Mask = |i| a[i] > b[i];
        fn ge(a: F, b: F) -> Mask = |i| a[i] >= b[i];
        fn eq(a: F, b: F) -> Mask = |i| a[i] == b[i];
        fn select(mask: Mask, yes: F, no: F) -> F = |i| if mask[i] { yes[i] } else { no[i] };
        fn count(counts: I, mask: Mask) -> I = |i| counts[i].wrapping_add(mask[i].into());
        fn splat_int(value: i32) -> I = |_| value;
        fn add_int(a: I, b: I) -> I = |i| a[i].wrapping_add(b[i]);
        fn and(a: I, b: I) -> I = |i| a[i] & b[i];
        fn or(a: I, b: I) -> I = |i| a[i] | b[i];
        fn xor(a: I, b: I) -> I = |i| a[i] ^ b[i];
        fn shl(a: I, bits: usize) -> I = |i| a[i] << bits;
        fn shr(a: I, bits: usize) -> I = |i| (a[i] as u32 >> bits) as i32;
        fn to_float(a: I) -> F = |i| a[i] as f32;
        fn lookup(table: [u8; 16], bytes: I) -> I =
            |i| i32::from_le_bytes(bytes[i].to_le_bytes().map(|byte| table[byte as usize & 15]));
        fn widen_u8(values: [u8; LANES]) -> I = |i| values[i].into();
        fn widen_u16(values: [u16; LANES]) -> I = |i| values[i].into();
        fn widen_f16(values: [u16; LANES]) -> F = |i| widen_half(values[i]);
        fn narrow_u8(a: I) -> [u8; LANES] = |i| a[i] as u8;
        fn narrow_u16(a: I) -> [u16; LANES] = |i| a[i] as u16;
        fn narrow_f16(a: F) -> [u16; LANES] = |i| f16::from_f32(a[i]).to_bits();
        fn part_mul_add(a: F, b: F, c: F) -> F = |i| a[i] * b[i] + c[i];
        fn part_sums(parts: [F; 4]) -> [f32; 4] = |i| fold_halves(parts[i], |a, b| a + b);
    }

    #[inline]
    fn reduce_max(self, a: F) -> f32 {
        fold_halves(a, |a, b| if a > b { a } else { b })
    }

    #[inline]
    fn reduce_sum(self, a: F) -> f32 {
        fold_halves(a, |a, b| a + b)
    }

    #[inline]
    fn bits(self, mask: Mask) -> u32 {
        (0..LANES).map(|lane| u32::from(mask[lane]) << lane).sum()
    }

    #[inline]
    unsafe fn dot<const T: usize>(
        self,
        dot: Dot,
        codes: impl Fn(usize) -> I,
        xs: [*const i8; T],
    ) -> [I; T] {
        let mut sums = [[0; LANES]; T];
        for word in 0..dot.words {
            let codes = codes(word);
            for (sums, x) in sums.iter_mut().zip(xs) {
                // SAFETY: the caller promises that the word is readable.
                add_products(sums, &codes, unsafe { x.cast::<[i8; 4]>().add(word).read() });
            }
        }
        sums
    }

    #[inline]
    unsafe fn part_f16(self, from: *const u16) -> F {
        // SAFETY: the caller promises 16 readable values.
        self.widen_f16(unsafe { from.cast::<[u16; LANES]>().read_unaligned() })
    }

    #[inline]
    unsafe fn part_bf16(self, from: *const u16) -> F {
        // SAFETY: the caller promises 16 readable values.
        let values = unsafe { from.cast::<[u16; LANES]>().read_unaligned() };
        self.as_float(self.shl(self.widen_u16(values), 16))
    }

    fn has_bf16_pairs(self) -> bool {
        true
    }

    #[inline]
    unsafe fn part_dot_bf16(self, a: F, b: F, c: F) -> F {
        let low = |pair: f32| f32::from_bits(pair.to_bits() << 16);
        let high = |pair: f32| f32::from_bits(pair.to_bits() & 0xffff_0000);
        from_fn(|i| c[i] + high(a[i]) * high(b[i]) + low(a[i]) * low(b[i]))
    }
}

/// In the shape of 16-bit multiplications, which every vector unit has.
#[inline(never)]
fn add_products(sums: &mut I, codes: &I, x: [i8; 4]) {
    let byte = |word: i32, byte: usize| i32::from((word >> (8 * byte)) as i16 & 255);
    for (sum, &word) in sums.iter_mut().zip(codes) {
        *sum += (0..4).map(|b| byte(word, b) * i32::from(x[b])).sum::<i32>();
    }
}

/// Without branches, so that it vectorises: rescaling by 2^112 moves the exponent's bias and
/// normalises subnormals.
#[inline]
fn widen_half(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let finite = f32::from_bits(magnitude << 13) * f32::from_bits((127 + 112) << 23);
    let exponent = if magnitude >= 0x7c00 { 0xff << 23 } else { 0 };
    f32::from_bits(finite.to_bits() | exponent | sign)
}
