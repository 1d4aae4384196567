//! Blocks in GGUF's byte layout to f32.

use half::{bf16, f16};

use super::block::{QuantBlock, group_len};
use super::{Format, IQ4_GRID, MXFP4_GRID};

/// Decodes whole blocks; `out` has one entry for each weight in `blocks`.
pub(crate) fn decode(format: Format, blocks: &[u8], out: &mut [f32]) {
    debug_assert_eq!(blocks.len(), format.row_bytes(out.len()));
    let centred = |middle: i8| move |code: u8| code as i8 - middle;
    let on_grid = |grid: [i8; 16]| move |code: u8| grid[usize::from(code & 15)];
    match format {
        Format::F32 => dense(blocks, out, f32::from_le_bytes),
        Format::F16 => dense(blocks, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
        Format::BF16 => dense(blocks, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        Format::Q8_0 | Format::Q4_1 | Format::Q5_1 | Format::Q2K | Format::Q4K | Format::Q5K => {
            quantised(format, blocks, out, centred(0))
        }
        Format::Q3K => quantised(format, blocks, out, centred(4)),
        Format::Q4_0 => quantised(format, blocks, out, centred(8)),
        Format::Q5_0 => quantised(format, blocks, out, centred(16)),
        Format::Q6K => quantised(format, blocks, out, centred(32)),
        Format::IQ4NL | Format::IQ4XS => quantised(format, blocks, out, on_grid(IQ4_GRID)),
        Format::MXFP4 => quantised(format, blocks, out, on_grid(MXFP4_GRID)),
    }
}

fn dense<const SIZE: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; SIZE]) -> f32) {
    for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = value(bytes);
    }
}

fn quantised(format: Format, blocks: &[u8], out: &mut [f32], level: impl Fn(u8) -> i8) {
    let blocks = blocks.chunks_exact(format.block_bytes());
    for (bytes, out) in blocks.zip(out.chunks_exact_mut(format.block_len())) {
        let block = QuantBlock::read(format, bytes);
        let codes = block.codes.chunks_exact(group_len(format));
        for (g, (codes, out)) in codes.zip(out.chunks_exact_mut(group_len(format))).enumerate() {
            let (scale, min) = match format {
                Format::Q4_1 | Format::Q5_1 => (block.scale, -block.min),
                _ if format.block_len() == 32 => (block.scale, 0.0),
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
