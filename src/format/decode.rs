//! Blocks in GGUF's byte layout to f32.

use half::{bf16, f16};

use super::Format;
use super::block::QuantBlock;
use super::table::{Codes, Offset};

/// Decodes whole blocks; `out` has one entry for each weight in `blocks`.
pub(crate) fn decode(format: Format, blocks: &[u8], out: &mut [f32]) {
    debug_assert_eq!(blocks.len(), format.row_bytes(out.len()));
    match (format, format.codes()) {
        (Format::F32, _) => dense(blocks, out, f32::from_le_bytes),
        (Format::F16, _) => dense(blocks, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
        (Format::BF16, _) => dense(blocks, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        (_, Codes::LookUp(levels)) => {
            quantised(format, blocks, out, |code| levels[usize::from(code)])
        }
        (_, codes) => quantised(format, blocks, out, |code| code.wrapping_sub(codes.zero()) as i8),
    }
}

fn dense<const SIZE: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; SIZE]) -> f32) {
    for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = value(bytes);
    }
}

fn quantised(format: Format, blocks: &[u8], out: &mut [f32], level: impl Fn(u8) -> i8) {
    let is_one_group = format.group_len() == format.block_len();
    let blocks = blocks.chunks_exact(format.block_bytes());
    for (bytes, out) in blocks.zip(out.chunks_exact_mut(format.block_len())) {
        let block = QuantBlock::read(format, bytes);
        let codes = block.codes.chunks_exact(format.group_len());
        for (g, (codes, out)) in codes.zip(out.chunks_exact_mut(format.group_len())).enumerate() {
            let (scale, min) = match format.description().offset {
                Offset::Any if is_one_group => (block.scale, -block.min),
                _ if is_one_group => (block.scale, 0.0),
                _ => (
                    block.scale * f32::from(block.group_scales[g]),
                    block.min * f32::from(block.group_mins[g]),
                ),
            };
            for (out, &code) in out.iter_mut().zip(codes) {
                *out = scale * f32::from(level(code)) - min;
            }
        }
    }
}
