//! Activations in the form that a kernel multiplies them in, converted once for all experts.

use candle_core::Result;

use super::unpack::{self, Class, Unpack};
use crate::cpu::buffer::Run;
use crate::cpu::math::{self, ROUND};
use crate::cpu::pool;
use crate::cpu::simd::{CACHE_LINE, LANES, Lanes, PAIR_SUM, Simd};
use crate::format::Format;
use crate::memory;
use crate::spec::Matrices;

/// Rows are padded with zeros to a multiple of this, and written in multiples of it.
pub(in crate::cpu) const BLOCK: usize = 32;

/// Entries that a job converts; one job runs without the pool.
const JOB_ENTRIES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::cpu) enum Form {
    F32,
    Bf16,
    Int8,
    /// [`Int8`](Self::Int8), scaled so that neighbours also sum to within ±[`PAIR_SUM`]. On Gaussian
    /// activations, that takes the NMSE of the rounding from 3e-5 to 5e-5.
    Int8Pairs,
}

impl Form {
    pub fn of<S: Simd>(s: S, weights: &Matrices) -> Self {
        match weights.format {
            _ if weights.exact || weights.step != 1 => Self::F32,
            Format::BF16 if s.has_bf16_pairs() => Self::Bf16,
            Format::F32 | Format::F16 | Format::BF16 => Self::F32,
            format => match unpack::with_format!(format, U => <U as Unpack>::Class::MAX_CODE) {
                max if max > S::FREE_CODE => Self::Int8Pairs,
                _ => Self::Int8,
            },
        }
    }

    fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4 * BLOCK,
            Self::Bf16 => 2 * BLOCK,
            Self::Int8 | Self::Int8Pairs => size_of::<Int8Block>(),
        }
    }

    /// An odd number of cache lines, so that rows do not compete for the same sets of L1.
    pub fn row_bytes(self, len: usize) -> usize {
        ((len.div_ceil(BLOCK) * self.block_bytes()).div_ceil(CACHE_LINE) | 1) * CACHE_LINE
    }
}

/// 32 activations, each about `scale * code`. A NaN or infinite one makes the sums NaN.
#[repr(C)]
pub(super) struct Int8Block {
    /// Within ±127.
    pub codes: [i8; BLOCK],
    pub scale: f32,
    /// The sum of the codes, which a weight format's offset multiplies.
    pub sum: f32,
    pub half_sums: [f32; 2],
}

impl Int8Block {
    #[inline(always)]
    fn new<S: Simd>(s: S, halves: [S::F; 2], pairs: bool) -> Self {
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
        let largest = s.reduce_max(largest);
        let largest = largest.max(127.0 * f32::MIN_POSITIVE);
        let (mut codes, mut half_sums) = ([[0; LANES]; 2], [0.0; 2]);
        for half in 0..2 {
            let shifted = s.mul_add(halves[half], s.splat(127.0 / largest), s.splat(ROUND));
            half_sums[half] = s.reduce_sum(s.sub(shifted, s.splat(ROUND)));
            codes[half] = s.narrow_u8(s.and(s.to_bits(shifted), s.splat_int(255)));
        }
        let sum = half_sums[0] + half_sums[1];
        Self { codes: bytemuck::cast(codes), scale: largest / 127.0, sum, half_sums }
    }
}

/// Rows of activations that the threads of a call fill, and later read.
pub(in crate::cpu) struct Inputs {
    pub form: Form,
    row_bytes: usize,
    start: *mut u8,
    _memory: Vec<u8>,
}

// SAFETY: the rows are reached only by raw pointers, whose users keep threads apart.
unsafe impl Sync for Inputs {}

impl Inputs {
    /// `rows` unwritten rows of `len` entries.
    pub fn new(form: Form, rows: usize, len: usize) -> Result<Self> {
        let row_bytes = form.row_bytes(len);
        let mut memory = memory::reserve::<u8>(
            rows.saturating_mul(row_bytes).saturating_add(CACHE_LINE),
            false,
        )?;
        let start = memory.as_mut_ptr();
        let start = start.wrapping_add(start.addr().wrapping_neg() % CACHE_LINE);
        Ok(Self { form, row_bytes, start, _memory: memory })
    }

    /// Converts `rows` rows of `len` entries.
    ///
    /// # Safety
    /// `source` gives readable runs of `len` floats.
    pub unsafe fn convert<S: Simd>(
        s: S,
        form: Form,
        (rows, len): (usize, usize),
        source: &(dyn Fn(usize) -> Run + Sync),
    ) -> Result<Self> {
        const PIECE: usize = 16 * LANES;
        let inputs = Self::new(form, rows, len)?;
        let per_job = JOB_ENTRIES.div_ceil(len.max(1));
        pool::run(rows.div_ceil(per_job), true, &|jobs| {
            s.run(
                #[inline(always)]
                || {
                    let mut piece = [Lanes::ZERO; PIECE / LANES];
                    for row in jobs.shares(rows, per_job).flatten() {
                        let source = source(row);
                        for first in (0..len).step_by(PIECE) {
                            let count = PIECE.min(len - first);
                            let piece = &mut piece[..count.div_ceil(LANES)];
                            // SAFETY: the entries lie within the row, which this job alone writes.
                            unsafe {
                                source.skip(first).read(s, count, 0.0, piece);
                                inputs.write(s, row, first, piece);
                            }
                        }
                    }
                },
            );
        });
        Ok(inputs)
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> *const u8 {
        self.start.wrapping_add(row * self.row_bytes)
    }

    /// Stores `values`, padded with zeros to whole blocks, from entry `first` of `row` on.
    ///
    /// # Safety
    /// `first` is a multiple of [`BLOCK`], those blocks lie within a row of these inputs, and no
    /// other thread uses them.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, s: S, row: usize, first: usize, values: &[Lanes]) {
        for (block, pair) in (first / BLOCK..).zip(values.chunks(2)) {
            let halves = [s.load(&pair[0]), s.load(pair.get(1).unwrap_or(&Lanes::ZERO))];
            let to = self.row(row).cast_mut().wrapping_add(block * self.form.block_bytes());
            // SAFETY: the caller's promise. Rows start on cache lines, so blocks are aligned.
            unsafe {
                match self.form {
                    Form::F32 => to.cast::<[S::F; 2]>().write(halves),
                    Form::Bf16 => to
                        .cast::<[[u16; LANES]; 2]>()
                        .write([math::narrow_bf16(s, halves[0]), math::narrow_bf16(s, halves[1])]),
                    Form::Int8 | Form::Int8Pairs => to.cast::<Int8Block>().write(Int8Block::new(
                        s,
                        halves,
                        self.form == Form::Int8Pairs,
                    )),
                }
            }
        }
    }
}
