//! Blocks in GGUF's byte layout to f32, on all threads.

use candle_core::Result;

use super::pool;
use crate::format::{Format, assert_quantised, decode::decode};
use crate::memory;

/// Weights in a job.
const JOB_WEIGHTS: usize = 1 << 16;
assert_quantised!(|format| JOB_WEIGHTS.is_multiple_of(format.block_len()), "a job is whole blocks");

/// Every weight of `blocks`, which are whole.
pub(crate) fn dequantize(format: Format, blocks: &[u8]) -> Result<Vec<f32>> {
    let len = (blocks.len() / format.block_bytes()).saturating_mul(format.block_len());
    let mut values = memory::zeroed(len)?;
    pool::for_each_chunk(&mut values, JOB_WEIGHTS, |index, values| {
        let blocks = &blocks[index * format.row_bytes(JOB_WEIGHTS)..];
        decode(format, &blocks[..format.row_bytes(values.len())], values);
    });
    Ok(values)
}
