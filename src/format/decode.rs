//! The reference decoder: stored blocks to f32.

use half::{bf16, f16};

use super::block::QuantBlock;
use super::description::{Codes, Offset};
use super::{Format, grid_block, grouped};

/// Decodes whole blocks; `out` has one entry for each weight in `blocks`.
pub(crate) fn decode(format: Format, blocks: &[u8], out: &mut [f32]) {
    debug_assert_eq!(blocks.len(), format.row_bytes(out.len()));
    match (format, format.codes()) {
        (Format::F32, _) => dense(blocks, out, f32::from_le_bytes),
        (Format::F16, _) => dense(blocks, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
        (Format::BF16, _) => dense(blocks, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        (Format::NVFP4, codes) => {
            each_block(format, blocks, out, |block, out| nvfp4(codes.table(), block, out))
        }
        (_, Codes::Grid(grid)) => each_block(format, blocks, out, |block, out| {
            grid_block::decode(format, grid, block, out)
        }),
        _ if format.is_grouped() => {
            each_block(format, blocks, out, |block, out| grouped::decode(format, block, out))
        }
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

fn each_block(format: Format, blocks: &[u8], out: &mut [f32], decode: impl Fn(&[u8], &mut [f32])) {
    let blocks = blocks.chunks_exact(format.block_bytes());
    blocks
        .zip(out.chunks_exact_mut(format.block_len()))
        .for_each(|(block, out)| decode(block, out));
}

/// A scale is halved, as `levels` are doubled.
fn nvfp4(levels: &[i8], block: &[u8], out: &mut [f32]) {
    for (group, out) in out.chunks_exact_mut(16).enumerate() {
        let scale = grouped::e4m3(block[group]) / 2.0;
        for (j, out) in out.iter_mut().enumerate() {
            let code = block[4 + 8 * group + j % 8] >> (4 * (j / 8)) & 15;
            *out = scale * f32::from(levels[usize::from(code)]);
        }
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
