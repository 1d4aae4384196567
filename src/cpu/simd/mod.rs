//! Vector operations: one trait, and one file for each instruction set.
//!
//! Every tier has vectors of 16 lanes, made of as many registers as that takes, so a kernel is one
//! body with one order of operations. Only dense dot products use a single register, [`Simd::Part`],
//! since they need as many independent accumulators as fit.

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
pub(super) mod portable;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_dot;

use bytemuck::{Pod, Zeroable};

pub(super) const LANES: usize = 16;
pub(super) const LANE_NUMBERS: [u8; LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
pub(super) const CACHE_LINE: usize = 64;

/// One vector in memory.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub(super) struct Lanes(pub [f32; LANES]);

// SAFETY: 64 bytes of floats with no padding; any bits are valid.
unsafe impl Zeroable for Lanes {}
// SAFETY: as above.
unsafe impl Pod for Lanes {}

impl Lanes {
    pub const ZERO: Self = Self([0.0; LANES]);
}

pub(super) fn floats(lanes: &[Lanes]) -> &[f32] {
    bytemuck::cast_slice(lanes)
}

pub(super) fn floats_mut(lanes: &mut [Lanes]) -> &mut [f32] {
    bytemuck::cast_slice_mut(lanes)
}

/// See [`Simd::FREE_CODE`].
pub(super) const PAIR_SUM: u8 = 128;

/// A run of integer products: `words` vectors of four codes a lane, none above `max`.
#[derive(Clone, Copy)]
pub(super) struct Dot {
    pub words: usize,
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub max: u8,
}

/// The outputs whose sums a quantised kernel holds in registers.
pub(super) struct Tile {
    /// One or two.
    pub panels: usize,
    pub tokens: usize,
}

/// Work that is generic over the instruction set.
pub(super) trait Kernel {
    type Output;
    fn run<S: Simd>(self, s: S) -> Self::Output;
}

/// Proof that this CPU has an instruction set, and that set's operations.
///
/// # Safety
/// A value may exist only if the CPU has the set. `F` and `I` are 64 bytes, and `Part` is
/// `4 * PART_LANES`, with lanes in memory order and any bits valid.
pub(super) unsafe trait Simd: Copy + Send + Sync + 'static {
    /// 16 f32.
    type F: Copy;
    /// 16 i32.
    type I: Copy;
    /// 16 truth values.
    type Mask: Copy;
    /// One register of f32.
    type Part: Copy;

    /// Whether the standard library's `mul_add` is one instruction within [`run`](Self::run).
    const HAS_FMA: bool = true;
    const PART_LANES: usize;
    /// Vector registers.
    const REGISTERS: usize;
    /// Tokens in a tile of one panel.
    const PANEL_TOKENS: usize;
    /// The tile for many tokens of 8-bit activations.
    const TILE: Tile = Tile { panels: 1, tokens: Self::PANEL_TOKENS };
    /// Up to this many tokens, blocks are unpacked in registers and not staged in memory.
    const DIRECT_TOKENS: usize;
    /// Whether the tier's code is so large that, to keep the build short, a block's runs are not
    /// unrolled, and the formats without an encoder are always staged.
    const COMPACT: bool = false;
    /// Whether [`dot`](Self::dot) takes codes that need all 8 bits as signed, and so less 128.
    const SIGNED_CODES: bool = false;
    /// The largest code that [`dot`](Self::dot) can multiply by any activations. For larger ones,
    /// activations `2 * i` and `2 * i + 1` must sum to within ±[`PAIR_SUM`].
    const FREE_CODE: u8 = u8::MAX;

    /// Runs `kernel`, an `#[inline(always)]` closure, as a function compiled for this set.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Runs `kernel` on the token with the tier's fastest [`dot`](Self::dot). Tiers that differ only
    /// there share a type, so that every other kernel is compiled once for them all.
    #[inline(always)]
    fn with_best_dot<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }

    fn splat(self, value: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    fn sqrt(self, a: Self::F) -> Self::F;
    /// `a * b + c`, fused where the set can.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `b` if either is NaN, here and in [`min`](Self::min).
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// Unspecified if a lane is NaN.
    fn reduce_max(self, a: Self::F) -> f32;
    /// Adds the upper half of the lanes to the lower until one is left.
    fn reduce_sum(self, a: Self::F) -> f32;

    fn gt(self, a: Self::F, b: Self::F) -> Self::Mask;
    fn ge(self, a: Self::F, b: Self::F) -> Self::Mask;
    fn eq(self, a: Self::F, b: Self::F) -> Self::Mask;
    fn select(self, mask: Self::Mask, yes: Self::F, no: Self::F) -> Self::F;
    /// Lane `i` in bit `i`.
    fn bits(self, mask: Self::Mask) -> u32;
    /// Adds 1 to the lanes of `counts` where `mask` holds.
    fn count(self, counts: Self::I, mask: Self::Mask) -> Self::I;

    fn splat_int(self, value: i32) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    /// `bits` is below 32, here and in [`shr`](Self::shr).
    fn shl(self, a: Self::I, bits: usize) -> Self::I;
    /// Shifts zeros in.
    fn shr(self, a: Self::I, bits: usize) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;
    /// Replaces each byte, which is below 16, with that entry of `table`.
    fn lookup(self, table: [u8; 16], bytes: Self::I) -> Self::I;

    fn widen_u8(self, values: [u8; LANES]) -> Self::I;
    fn widen_u16(self, values: [u16; LANES]) -> Self::I;
    fn widen_f16(self, values: [u16; LANES]) -> Self::F;
    /// Lanes are in 0..256.
    fn narrow_u8(self, a: Self::I) -> [u8; LANES];
    /// Lanes are in 0..65536.
    fn narrow_u16(self, a: Self::I) -> [u16; LANES];
    /// Rounds to nearest, ties to even.
    fn narrow_f16(self, a: Self::F) -> [u16; LANES];

    /// For each of `T` tokens and each lane: the sum over words `w` and bytes `b` of byte `b` of
    /// `codes(w)` times `xs[t][4 * w + b]`. Unspecified for a token that holds -128.
    ///
    /// # Safety
    /// `dot.words` is 4 or 8, and each of `xs` is readable for as many words.
    unsafe fn dot<const T: usize>(
        self,
        dot: Dot,
        codes: impl Fn(usize) -> Self::I,
        xs: [*const i8; T],
    ) -> [Self::I; T];

    /// [`dot`](Self::dot) for `P` panels, whose words are `codes(panel, word)`.
    ///
    /// # Safety
    /// As `dot`.
    #[inline(always)]
    unsafe fn dots<const P: usize, const T: usize>(
        self,
        dot: Dot,
        codes: impl Fn(usize, usize) -> Self::I,
        xs: [*const i8; T],
    ) -> [[Self::I; P]; T] {
        let mut all = [[self.splat_int(0); P]; T];
        for panel in 0..P {
            // SAFETY: the caller's promise.
            let sums = unsafe {
                self.dot(
                    dot,
                    #[inline(always)]
                    |word| codes(panel, word),
                    xs,
                )
            };
            for (all, sums) in all.iter_mut().zip(sums) {
                all[panel] = sums;
            }
        }
        all
    }

    /// # Safety
    /// `from` is readable for `PART_LANES` values.
    unsafe fn part_f16(self, from: *const u16) -> Self::Part;
    /// # Safety
    /// `from` is readable for `PART_LANES` values.
    unsafe fn part_bf16(self, from: *const u16) -> Self::Part;
    fn part_mul_add(self, a: Self::Part, b: Self::Part, c: Self::Part) -> Self::Part;
    /// The sum of each part's lanes, all four in the same order of additions.
    fn part_sums(self, parts: [Self::Part; 4]) -> [f32; 4];

    /// Whether [`part_dot_bf16`](Self::part_dot_bf16) may be called.
    fn has_bf16_pairs(self) -> bool {
        false
    }

    /// `c` plus, in each lane, the products of the two bf16 that `a` and `b` hold there.
    ///
    /// # Safety
    /// [`has_bf16_pairs`](Self::has_bf16_pairs) holds.
    unsafe fn part_dot_bf16(self, _a: Self::Part, _b: Self::Part, _c: Self::Part) -> Self::Part {
        unreachable!("this tier has no bf16 pairs")
    }

    /// `a`, with a hint to compute it before going on, for tiers on which the compiler would put
    /// that off and spill its operands.
    #[inline(always)]
    fn settle(self, a: Self::F) -> Self::F {
        a
    }

    /// A hint that may name any address.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// The first 16 of `values`, or all of them followed by `fill`.
    #[inline(always)]
    fn load_partial(self, values: &[f32], fill: f32) -> Self::F {
        let mut lanes = Lanes([fill; LANES]);
        for (lane, &value) in lanes.0.iter_mut().zip(values) {
            *lane = value;
        }
        self.load(&lanes)
    }

    /// # Safety
    /// `from` is readable for 16 values.
    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> Self::F {
        // SAFETY: the caller's promise, and the trait's that any 64 bytes are an `F`.
        unsafe { from.cast::<Self::F>().read_unaligned() }
    }

    /// # Safety
    /// `from` is readable for 64 bytes.
    #[inline(always)]
    unsafe fn read_int(self, from: *const u8) -> Self::I {
        // SAFETY: the caller's promise, and the trait's that any 64 bytes are an `I`.
        unsafe { from.cast::<Self::I>().read_unaligned() }
    }

    /// # Safety
    /// `to` is writable for 16 values.
    #[inline(always)]
    unsafe fn write(self, to: *mut f32, a: Self::F) {
        // SAFETY: the caller's promise, and the trait's that an `F` is 16 floats.
        unsafe { to.cast::<Self::F>().write_unaligned(a) }
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Self::F {
        // SAFETY: `lanes` holds 16 values.
        unsafe { self.read(lanes.0.as_ptr()) }
    }

    #[inline(always)]
    fn store(self, lanes: &mut Lanes, a: Self::F) {
        // SAFETY: `lanes` holds 16 values.
        unsafe { self.write(lanes.0.as_mut_ptr(), a) }
    }

    #[inline(always)]
    fn to_array(self, a: Self::F) -> [f32; LANES] {
        // SAFETY: the trait's promise that an `F` is 16 floats.
        unsafe { std::mem::transmute_copy(&a) }
    }

    #[inline(always)]
    fn to_bits(self, a: Self::F) -> Self::I {
        // SAFETY: the trait's promise that both are 64 bytes of any bits.
        unsafe { std::mem::transmute_copy(&a) }
    }

    #[inline(always)]
    fn as_float(self, a: Self::I) -> Self::F {
        // SAFETY: the trait's promise that both are 64 bytes of any bits.
        unsafe { std::mem::transmute_copy(&a) }
    }

    #[inline(always)]
    fn part_zero(self) -> Self::Part {
        // SAFETY: the trait's promise that any bits are a `Part`.
        unsafe { std::mem::zeroed() }
    }
}

/// Runs the block once for each listed value of the name. The compiler will not always unroll a
/// large body, and shifts and addresses fold only when it is.
macro_rules! unroll {
    ($name:ident in [$($value:expr),*] $body:block) => {
        $({
            let $name: usize = $value;
            $body
        })*
    };
}
pub(super) use unroll;

/// Writes a tier's features once, for both its detection and its `Simd::run`.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! features {
    ($detect:ident: $($feature:tt),*) => {
        pub(super) fn detected() -> bool {
            [$(std::arch::$detect!($feature)),*].iter().all(|&found| found)
        }

        $(#[target_feature(enable = $feature)])*
        #[inline(never)]
        pub(super) fn enter<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use features;

/// Defines `Simd` methods whose bodies are intrinsics that touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the CPU has these instructions, and any transmute is
            // between vectors and arrays of one size.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
