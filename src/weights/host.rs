//! Builds weights in host memory.

use std::sync::OnceLock;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::ExpertWeights;
use super::transfer::{AlignedStorage, move_to, with_bytes};
use crate::cpu::pool;
use crate::format::panel::{self, PANEL_ROWS};
use crate::format::{Format, decode::decode, encode::encode, grouped};
use crate::memory;
use crate::spec::{check_dims, checked_shape};
use crate::tensors::copy;

/// Weights in one job of [`in_bands`]: enough to pay for a read from a file, and few enough that
/// they stay in the cache from step to step.
const BAND_WEIGHTS: usize = 1 << 15;

/// Calls `fill` on all cores for each band of whole panels in `matrix`, whose rows hold `k` weights
/// in `row_bytes`, with the number of the band's first row. It stops at an error.
pub(crate) fn in_bands(
    matrix: &mut [u8],
    k: usize,
    row_bytes: usize,
    fill: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
) -> Result<()> {
    let rows = BAND_WEIGHTS.div_ceil(k.max(1)).next_multiple_of(PANEL_ROWS);
    let failure = OnceLock::new();
    pool::for_each_chunk(matrix, rows * row_bytes, |index, band| {
        if failure.get().is_none()
            && let Err(error) = fill(index * rows, band)
        {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Refuses the E4M3 codes that the kernels would misread.
fn check_codes(op: &str, format: Format, blocks: &[u8]) -> Result<()> {
    if format.is_float8() && grouped::has_nan_code(format, blocks) {
        bail!("{op}: expected finite FP8 weights, got the code 0x7F or 0xFF, which is NaN")
    }
    let scales = blocks.chunks_exact(format.block_bytes()).flat_map(|block| &block[..4]);
    if format == Format::NVFP4 && scales.max() > Some(&0x7e) {
        bail!("{op}: expected NVFP4 scales up to 0x7E, got one that is negative or NaN")
    }
    Ok(())
}

/// Fills a stack of matrices an expert at a time, so that a loader never holds a second copy.
pub(crate) struct WeightsWriter {
    op: &'static str,
    format: Format,
    dims: (usize, usize, usize),
    storage: AlignedStorage,
}

impl WeightsWriter {
    /// Matrices of zeros. Errors name `op`.
    pub fn new(op: &'static str, format: Format, dims: (usize, usize, usize)) -> Result<Self> {
        checked_shape(op, &[dims.0, dims.1.saturating_add(PANEL_ROWS), dims.2])?;
        format.check_row_len(op, dims.2)?;
        let (dtype, shape) = Self::stored_as(format, dims);
        Ok(Self { op, format, dims, storage: AlignedStorage::new(dtype, shape.iter().product())? })
    }

    fn stored_as(format: Format, (experts, n, k): (usize, usize, usize)) -> (DType, [usize; 3]) {
        match format.dtype() {
            Some(dtype) => (dtype, [experts, n, k]),
            None => {
                (DType::U8, [experts, n.div_ceil(PANEL_ROWS), PANEL_ROWS * format.row_bytes(k)])
            }
        }
    }

    /// Calls `fill` on all cores for each run of up to 16 rows in `count` matrices from `first` on,
    /// with the rows' numbers, counted from that matrix, and the bytes that store them.
    fn fill(
        &mut self,
        first: usize,
        count: usize,
        fill: impl Fn(std::ops::Range<usize>, &mut [u8]) + Sync,
    ) {
        let (n, row_bytes) = (self.dims.1, self.format.row_bytes(self.dims.2));
        let stored_rows =
            if self.format.dtype().is_some() { n } else { n.next_multiple_of(PANEL_ROWS) };
        let matrix_bytes = stored_rows * row_bytes;
        let bytes = &mut self.storage.bytes_mut()[first * matrix_bytes..];
        let is_dense = self.format.dtype().is_some();
        pool::for_each_chunk(
            &mut bytes[..count * matrix_bytes],
            PANEL_ROWS * row_bytes,
            |index, chunk| {
                let row = index * PANEL_ROWS;
                if is_dense {
                    return fill(row..row + chunk.len() / row_bytes, chunk);
                }
                let (matrix, row) = (row / stored_rows, row % stored_rows);
                fill(matrix * n + row..matrix * n + n.min(row + PANEL_ROWS), chunk);
            },
        );
    }

    /// Stores whole matrices in GGUF's byte layout, from matrix `first` on.
    pub fn write_bytes(&mut self, first: usize, blocks: &[u8]) -> Result<()> {
        let (format, (experts, n, k)) = (self.format, self.dims);
        let row_bytes = format.row_bytes(k);
        let count = blocks.len().checked_div(n * row_bytes).unwrap_or(0);
        if count * n * row_bytes != blocks.len() || first + count > experts {
            let (op, len) = (self.op, blocks.len());
            bail!(
                "{op}: {len} bytes are not whole matrices from {first} on of {:?} in {format}",
                self.dims
            )
        }
        check_codes(self.op, format, blocks)?;
        self.fill(first, count, |rows, stored| {
            let rows = &blocks[rows.start * row_bytes..rows.end * row_bytes];
            match format.dtype() {
                Some(_) => stored.copy_from_slice(rows),
                None => panel::pack(format, rows, stored),
            }
        });
        Ok(())
    }

    /// Fills matrix `expert` on all cores, a few rows at a time. `read` gives the rows from a number
    /// on, in the format `stored` and GGUF's byte layout. They are rounded if that is another format.
    pub fn write_rows(
        &mut self,
        expert: usize,
        stored: Format,
        read: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        if stored == self.format {
            return self.write_bands(expert, read);
        }
        self.write_rounded(expert, |first, values| {
            let mut bytes = memory::zeroed(stored.row_bytes(values.len()))?;
            read(first, &mut bytes)?;
            decode(stored, &bytes, values);
            Ok(())
        })
    }

    /// Rounds `matrix` `[N, K]`, of any float type, layout and device, into matrix `expert`.
    pub fn write_floats(&mut self, expert: usize, matrix: &Tensor) -> Result<()> {
        let (_, n, k) = self.dims;
        check_dims(self.op, "an expert's weights", matrix, &[n, k])?;
        with_bytes(&copy::to_dtype(&matrix.detach(), DType::F32)?, |bytes| {
            let all: &[f32] = bytemuck::cast_slice(bytes);
            self.write_rounded(expert, |first, values| {
                values.copy_from_slice(&all[first * k..][..values.len()]);
                Ok(())
            })
        })?
    }

    fn write_rounded(
        &mut self,
        expert: usize,
        read: impl Fn(usize, &mut [f32]) -> Result<()> + Sync,
    ) -> Result<()> {
        let (op, format, k) = (self.op, self.format, self.dims.2);
        format.check_encoder(op)?;
        self.write_bands(expert, |first, blocks| {
            let mut values = memory::zeroed::<f32>(blocks.len() / format.row_bytes(k) * k)?;
            read(first, &mut values)?;
            let finite = values.iter().fold(true, |finite, value| finite & value.is_finite());
            if !(finite && encode(format, &values, blocks)) {
                bail!(
                    "{op}: expected finite weights that {format} can hold, got NaN, an infinity or too large a value in expert {expert}"
                )
            }
            Ok(())
        })
    }

    /// `read` gives rows in this writer's format.
    fn write_bands(
        &mut self,
        expert: usize,
        read: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let (op, format, (_, n, k)) = (self.op, self.format, self.dims);
        let (row_bytes, is_dense) = (format.row_bytes(k), format.dtype().is_some());
        let size = row_bytes * if is_dense { n } else { n.next_multiple_of(PANEL_ROWS) };
        let matrix = &mut self.storage.bytes_mut()[expert * size..][..size];
        in_bands(matrix, k, row_bytes, |first, stored| {
            if is_dense {
                return read(first, stored);
            }
            let mut rows = memory::zeroed(stored.len().min((n - first) * row_bytes))?;
            read(first, &mut rows)?;
            check_codes(op, format, &rows)?;
            let panel_bytes = PANEL_ROWS * row_bytes;
            for (rows, panel) in rows.chunks(panel_bytes).zip(stored.chunks_mut(panel_bytes)) {
                panel::pack(format, rows, panel);
            }
            Ok(())
        })
    }

    pub fn finish(self, device: &Device) -> Result<ExpertWeights> {
        let stored = self.storage.into_tensor(&Self::stored_as(self.format, self.dims).1)?;
        Ok(ExpertWeights::plain(self.format, self.dims, move_to(&stored, device)?))
    }
}
