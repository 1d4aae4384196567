//! Activations rounded to 8 bits, with a scale for each 32.
//!
//! A channel that is hundreds of times the rest would round its block's other values to zero. So
//! each block also keeps its residual: what the rounding lost, in finer steps. The few blocks whose
//! scales dwarf their row's others are multiplied a second time, with that. The choice rests on the
//! row alone, and an ordinary row has no such block.

use crate::cpu::math::{self, ROUND};
use crate::cpu::simd::{LANES, Lanes, PAIR_SUM, Simd};

const LEN: usize = 2 * LANES;

/// A row is harmed if its mean squared scale, which its error follows, is this many times the square
/// of its typical scale: one that a quarter of its blocks exceed. Just below that, a Gaussian row's
/// NMSE is about 5e-4.
const HARM: f64 = 8.0;
/// In a harmed row, the blocks whose scale is this many times the typical one use their residual.
/// There is always one, since `HARM` needs a scale of 5.4 times.
const OUTLIER: f32 = 5.0;
/// A residual's steps in one step of its block. Its codes are then within ±64, so that any two sum
/// to within ±[`PAIR_SUM`].
const RESIDUAL_STEPS: f32 = PAIR_SUM as f32;

/// 32 activations, each about `scale * code`. A NaN or infinite one makes the sums NaN.
#[repr(C)]
pub(super) struct Int8Block {
    /// Within ±127.
    pub codes: [i8; LEN],
    pub scale: f32,
    /// The sum of the codes, which a weight format's offset multiplies.
    pub sum: f32,
    pub half_sums: [f32; 2],
}

type Residual = [i8; LEN];

/// With `pairs`, neighbouring codes also sum to within ±[`PAIR_SUM`].
#[inline(always)]
fn round<S: Simd>(s: S, halves: [S::F; 2], pairs: bool) -> (Int8Block, Residual) {
    let mut largest = s.max(math::abs(s, halves[0]), math::abs(s, halves[1]));
    if const { S::FREE_CODE < u8::MAX } && pairs {
        // Rounding two values adds less than 1 to a sum that is just short of the limit.
        const SHARE: f32 = 127.0 / (PAIR_SUM as f32 - 1e-4);
        for half in halves {
            let values = s.to_array(half);
            let swapped = s.load(&Lanes(std::array::from_fn(|lane| values[lane ^ 1])));
            largest = s.max(s.mul(math::abs(s, s.add(half, swapped)), s.splat(SHARE)), largest);
        }
    }
    let largest = s.reduce_max(largest).max(127.0 * f32::MIN_POSITIVE);
    let (steps, shift, byte) = (s.splat(127.0 / largest), s.splat(ROUND), s.splat_int(255));
    let (mut codes, mut residual, mut half_sums) = ([[0; LANES]; 2], [[0; LANES]; 2], [0.0; 2]);
    for half in 0..2 {
        let shifted = s.mul_add(halves[half], steps, shift);
        half_sums[half] = s.reduce_sum(s.sub(shifted, shift));
        codes[half] = s.narrow_u8(s.and(s.to_bits(shifted), byte));
        let lost = s.mul_add(halves[half], steps, s.sub(shift, shifted));
        let lost = s.mul_add(lost, s.splat(RESIDUAL_STEPS), shift);
        residual[half] = s.narrow_u8(s.and(s.to_bits(lost), byte));
    }
    let (scale, sum) = (largest / 127.0, half_sums[0] + half_sums[1]);
    (Int8Block { codes: bytemuck::cast(codes), scale, sum, half_sums }, bytemuck::cast(residual))
}

/// A row in memory: its blocks, the scale above which a block uses its residual, and the residuals.
#[derive(Clone, Copy)]
pub(super) struct Int8Row {
    start: *mut Int8Block,
    blocks: usize,
}

impl Int8Row {
    /// Keeps the residuals from straddling cache lines more than they must.
    const LIMIT_BYTES: usize = 16;

    pub const fn bytes(blocks: usize) -> usize {
        blocks * (size_of::<Int8Block>() + size_of::<Residual>()) + Self::LIMIT_BYTES
    }

    /// # Safety
    /// `start` is aligned for a block, and has the [`bytes`](Self::bytes) for `len` entries for as
    /// long as this is used.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start: start.cast_mut().cast(), blocks: len.div_ceil(LEN) }
    }

    #[inline(always)]
    fn limit(self) -> *mut f32 {
        self.start.wrapping_add(self.blocks).cast()
    }

    #[inline(always)]
    fn residual(self, block: usize) -> *mut Residual {
        self.limit().wrapping_byte_add(Self::LIMIT_BYTES).cast::<Residual>().wrapping_add(block)
    }

    /// # Safety
    /// The row has that block, and no other thread uses it.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(self, s: S, block: usize, halves: [S::F; 2], pairs: bool) {
        let (rounded, residual) = round(s, halves, pairs);
        // SAFETY: the caller's promise.
        unsafe {
            self.start.add(block).write(rounded);
            self.residual(block).write(residual);
        }
    }

    /// Chooses the blocks that use their residual.
    ///
    /// # Safety
    /// Every block is written, and no other thread uses the row.
    pub unsafe fn finish(self) {
        // SAFETY: the caller's promise.
        let blocks = unsafe { std::slice::from_raw_parts(self.start, self.blocks) };
        let squares = || blocks.iter().map(|block| f64::from(block.scale).powi(2));
        let low = squares().sum::<f64>() / (HARM * blocks.len() as f64);
        let typical = (3 * blocks.len() / 4).saturating_sub(1);
        let limit = if squares().filter(|&square| square < low).count() > typical {
            let mut scales: Vec<_> = blocks.iter().map(|block| block.scale).collect();
            OUTLIER * *scales.select_nth_unstable_by(typical, f32::total_cmp).1
        } else {
            f32::INFINITY
        };
        // SAFETY: the caller's promise.
        unsafe { self.limit().write(limit) };
    }

    /// The residuals to be multiplied, each with its block's number.
    ///
    /// # Safety
    /// The row is [finished](Self::finish), and stays unchanged.
    #[inline]
    pub unsafe fn residuals(self) -> impl Iterator<Item = (usize, Int8Block)> {
        // SAFETY: the caller's promise.
        let (limit, blocks) =
            unsafe { (self.limit().read(), std::slice::from_raw_parts(self.start, self.blocks)) };
        let blocks = if limit.is_finite() { blocks } else { &[] };
        let outliers = blocks.iter().enumerate().filter(move |(_, block)| block.scale > limit);
        outliers.map(move |(index, block)| {
            // SAFETY: the caller's promise; the row has this block.
            let codes = unsafe { self.residual(index).read() };
            let sum = |half: &[i8]| half.iter().map(|&code| i16::from(code)).sum::<i16>();
            let half_sums = [&codes[..LANES], &codes[LANES..]].map(sum).map(f32::from);
            let (scale, sum) = (block.scale / RESIDUAL_STEPS, half_sums[0] + half_sums[1]);
            (index, Int8Block { codes, scale, sum, half_sums })
        })
    }
}
