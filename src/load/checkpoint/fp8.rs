//! FP8 matrices, with a factor for each block of weights.

use candle_core::{DType, Device, Result, Tensor};

use crate::cpu::pool;

/// Matrices `[E, _, _]` as the checkpoint has them.
pub(super) struct Stored {
    pub values: Tensor,
    /// For FP8: `[E, _, _]`, and the block that each covers.
    pub factors: Option<(Tensor, usize, usize)>,
}

impl Stored {
    /// Matrix `index`, as floats.
    pub fn matrix(&self, index: usize) -> Result<Tensor> {
        let values = self.values.get(index)?;
        let Some((factors, block_rows, block_columns)) = &self.factors else { return Ok(values) };
        let (rows, columns) = values.dims2()?;
        let factors = factors.get(index)?.to_vec2::<f32>()?;
        let mut floats = values.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
        pool::for_each_chunk(&mut floats, rows.min(*block_rows) * columns, |band, floats| {
            for row in floats.chunks_mut(columns) {
                for (block, factor) in row.chunks_mut(*block_columns).zip(&factors[band]) {
                    block.iter_mut().for_each(|value| *value *= factor);
                }
            }
        });
        Tensor::from_vec(floats, (rows, columns), &Device::Cpu)
    }
}

/// Whether the first weights all have E4M3's three bits of mantissa, as those of a wider type never
/// do. A `VarBuilder` casts what it reads, and does not tell from which type.
pub(super) fn looks_like_fp8(values: &Tensor) -> Result<bool> {
    let values = values.flatten_all()?;
    let sample = values.narrow(0, 0, values.elem_count().min(4096))?;
    let sample = sample.to_dtype(DType::F32)?.to_vec1::<f32>()?;
    Ok(sample.iter().any(|&value| value != 0.0)
        && sample.iter().all(|value| value.to_bits().trailing_zeros() >= 20))
}
