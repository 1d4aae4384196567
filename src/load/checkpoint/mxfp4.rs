//! gpt-oss's MXFP4 matrices, which keep their codes and their scales in separate tensors.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::Init;

use super::Checkpoint;
use crate::cpu::{dequantize, pool};
use crate::format::Format;
use crate::load::within;
use crate::memory;
use crate::weights::{ExpertWeights, with_bytes};

impl Checkpoint<'_> {
    pub fn has_mxfp4(&self, name: &str) -> bool {
        self.has(&format!("{name}_blocks")) || self.has(&format!("{name}_scales"))
    }

    /// gpt-oss's MXFP4 tensor `name` `[E, N, K]`, whose rows belong to `ways` projections in turn.
    pub fn mxfp4(
        &self,
        name: &str,
        (count, rows, k): (usize, usize, usize),
        ways: usize,
    ) -> Result<Vec<ExpertWeights>> {
        const STORED: Format = Format::MXFP4;
        STORED.check_row_len(&self.path(name), k)?;
        let (n, row_blocks) = (rows / ways, k / STORED.block_len());
        let read = |leaf: &str, dims: &[usize]| {
            self.get(&format!("{name}_{leaf}"), dims, Init::Const(0.0), DType::U8, &Device::Cpu)
        };
        let codes = read("blocks", &[count, rows, row_blocks, 16])?;
        let scales = read("scales", &[count, rows, row_blocks])?;
        let format = self.format.unwrap_or(STORED);
        let mut blocks = memory::zeroed::<u8>(n * STORED.row_bytes(k))?;
        let projection = |way: usize| {
            let mut writer = self.writer(name, format, (count, n, k))?;
            for expert in 0..count {
                let scales = scales.get(expert)?.flatten_all()?.to_vec1::<u8>()?;
                with_bytes(&codes.get(expert)?, |codes| {
                    pool::for_each_chunk(&mut blocks, STORED.row_bytes(k), |row, blocks| {
                        let first = (row * ways + way) * row_blocks;
                        let source = codes[16 * first..].chunks_exact(16).zip(&scales[first..]);
                        for (block, (codes, &scale)) in blocks.chunks_exact_mut(17).zip(source) {
                            repack_mxfp4(scale, codes, block);
                        }
                    });
                })?;
                if format == STORED {
                    writer.write_bytes(expert, &blocks)?;
                    continue;
                }
                let matrix = Tensor::from_vec(dequantize(STORED, &blocks)?, (n, k), &Device::Cpu)?;
                within(self.path(name), writer.write_floats(expert, &matrix))?;
            }
            writer.finish(self.vb.device())
        };
        (0..ways).map(projection).collect()
    }
}

/// The checkpoint's byte `j` holds weights `2j` and `2j + 1`. GGUF's, after the scale, holds
/// weights `j` and `j + 16`.
fn repack_mxfp4(scale: u8, codes: &[u8], block: &mut [u8]) {
    block[0] = scale;
    for j in 0..8 {
        let (low, high) = (codes[j], codes[j + 8]);
        block[1 + 2 * j] = (low & 0x0f) | (high << 4);
        block[2 + 2 * j] = (low >> 4) | (high & 0xf0);
    }
}
