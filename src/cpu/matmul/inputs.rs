//! Activations in the encoding that a kernel multiplies them in, converted once for all experts.

use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};

use candle_core::Result;

use super::int8::Int8Row;
use super::unpack::max_code;
use crate::cpu::buffer::Strided;
use crate::cpu::simd::{CACHE_LINE, Kernel, LANES, Lanes, Simd};
use crate::cpu::{math, pool};
use crate::format::Format;
use crate::memory;
use crate::spec::Matrices;

/// Rows are padded with zeros to a multiple of this, and written in multiples of it.
pub(in crate::cpu) const BLOCK: usize = 32;

/// Entries that a job converts; one job runs without the pool.
const JOB_ENTRIES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::cpu) enum InputEncoding {
    F32,
    Bf16,
    Int8,
    /// [`Int8`](Self::Int8), scaled so that neighbours also sum to within ±`PAIR_SUM`. On Gaussian
    /// activations, that takes the NMSE of the rounding from 3e-5 to 5e-5.
    Int8Pairs,
}

struct FreeCode;

impl Kernel for FreeCode {
    type Output = u8;

    fn run<S: Simd>(self, _: S) -> u8 {
        S::FREE_CODE
    }
}

impl InputEncoding {
    pub fn of<S: Simd>(s: S, weights: &Matrices) -> Self {
        match weights.format {
            _ if weights.exact || weights.step != 1 => Self::F32,
            Format::BF16 if s.has_bf16_pairs() => Self::Bf16,
            Format::F32 | Format::F16 | Format::BF16 => Self::F32,
            format if format.is_float8() => Self::F32,
            format if max_code(format) > s.with_best_dot(FreeCode) => Self::Int8Pairs,
            _ => Self::Int8,
        }
    }

    /// An odd number of cache lines, so that rows do not compete for the same sets of L1.
    pub fn row_bytes(self, len: usize) -> usize {
        let blocks = len.div_ceil(BLOCK);
        let bytes = match self {
            Self::F32 => 4 * BLOCK * blocks,
            Self::Bf16 => 2 * BLOCK * blocks,
            Self::Int8 | Self::Int8Pairs => Int8Row::bytes(blocks),
        };
        (bytes.div_ceil(CACHE_LINE) | 1) * CACHE_LINE
    }
}

/// Rows of activations that the threads of a call fill, and later read.
pub(in crate::cpu) struct Inputs {
    pub encoding: InputEncoding,
    len: usize,
    row_bytes: usize,
    /// The blocks written so far of each 8-bit row. Whoever writes the last finishes the row.
    written: Vec<AtomicUsize>,
    start: *mut u8,
    _memory: Vec<u8>,
}

// SAFETY: the rows are reached only by raw pointers, whose users keep threads apart.
unsafe impl Sync for Inputs {}

impl Inputs {
    /// `rows` unwritten rows of `len` entries.
    pub fn new(encoding: InputEncoding, rows: usize, len: usize) -> Result<Self> {
        let row_bytes = encoding.row_bytes(len);
        let mut memory =
            memory::reserve::<u8>(rows.saturating_mul(row_bytes).saturating_add(CACHE_LINE))?;
        let start = memory.as_mut_ptr();
        let start = start.wrapping_add(start.addr().wrapping_neg() % CACHE_LINE);
        let counted = if matches!(encoding, InputEncoding::Int8 | InputEncoding::Int8Pairs) {
            rows
        } else {
            0
        };
        let mut written = memory::reserve(counted)?;
        written.resize_with(counted, AtomicUsize::default);
        Ok(Self { encoding, len, row_bytes, written, start, _memory: memory })
    }

    /// Converts `rows` rows of `len` entries.
    ///
    /// # Safety
    /// `source` gives readable rows of `len` floats.
    pub unsafe fn convert<S: Simd>(
        s: S,
        encoding: InputEncoding,
        (rows, len): (usize, usize),
        source: &(dyn Fn(usize) -> Strided + Sync),
    ) -> Result<Self> {
        const PIECE: usize = 16 * LANES;
        let inputs = Self::new(encoding, rows, len)?;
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
    /// other call writes them.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, s: S, row: usize, first: usize, values: &[Lanes]) {
        let to = self.row(row).cast_mut();
        // SAFETY: the caller's promise. Rows start on cache lines, so blocks are aligned. The count
        // orders the other threads' writes of a row before its finishing.
        unsafe {
            for (block, pair) in (first / BLOCK..).zip(values.chunks(2)) {
                let halves = [s.load(&pair[0]), s.load(pair.get(1).unwrap_or(&Lanes::ZERO))];
                match self.encoding {
                    InputEncoding::F32 => to.cast::<[S::F; 2]>().add(block).write(halves),
                    InputEncoding::Bf16 => to
                        .cast::<[[u16; LANES]; 2]>()
                        .add(block)
                        .write([math::narrow_bf16(s, halves[0]), math::narrow_bf16(s, halves[1])]),
                    encoding => Int8Row::new(to, self.len).write(
                        s,
                        block,
                        halves,
                        encoding == InputEncoding::Int8Pairs,
                    ),
                }
            }
            let blocks = values.len().div_ceil(2);
            if let Some(written) = self.written.get(row)
                && written.fetch_add(blocks, AcqRel) + blocks == self.len.div_ceil(BLOCK)
            {
                Int8Row::new(to, self.len).finish();
            }
        }
    }
}
