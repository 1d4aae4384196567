//! The formats' block sizes, as GGUF defines them, and blocks of random bits.

use candle_moe_ops::Format::{self, *};
use half::{bf16, f16};
use rand::Rng;

pub const FORMATS: [Format; 16] =
    [F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, IQ4NL, IQ4XS, MXFP4];

/// A block's weights, its bytes, and where its f16 scales are.
fn layout(format: Format) -> (usize, usize, &'static [usize]) {
    match format {
        F32 => (1, 4, &[]),
        F16 | BF16 => (1, 2, &[]),
        Q8_0 => (32, 34, &[0]),
        Q4_0 | IQ4NL => (32, 18, &[0]),
        Q4_1 => (32, 20, &[0, 2]),
        Q5_0 => (32, 22, &[0]),
        Q5_1 => (32, 24, &[0, 2]),
        Q2K => (256, 84, &[80, 82]),
        Q3K => (256, 110, &[108]),
        Q4K => (256, 144, &[0, 2]),
        Q5K => (256, 176, &[0, 2]),
        Q6K => (256, 210, &[208]),
        IQ4XS => (256, 136, &[0]),
        MXFP4 => (32, 17, &[]),
        _ => panic!("{format} is missing from the tests"),
    }
}

pub fn block_len(format: Format) -> usize {
    layout(format).0
}

/// The size of `count` weights.
pub fn stored_bytes(format: Format, count: usize) -> usize {
    count / block_len(format) * layout(format).1
}

/// Gives each of `blocks` moderate scales of either sign, and leaves its other bits.
pub fn tame_scales(rng: &mut impl Rng, format: Format, blocks: &mut [u8]) {
    let (_, size, scales) = layout(format);
    for block in blocks.chunks_exact_mut(size) {
        match format {
            F32 => block.copy_from_slice(&rng.random_range(-1f32..1.).to_le_bytes()),
            F16 => block.copy_from_slice(&f16::from_f32(rng.random_range(-1.0..1.)).to_le_bytes()),
            BF16 => {
                block.copy_from_slice(&bf16::from_f32(rng.random_range(-1.0..1.)).to_le_bytes())
            }
            MXFP4 => block[0] = rng.random_range(122..125),
            _ => {}
        }
        for &at in scales {
            let scale = rng.random_range(0.002..0.004) * if rng.random() { 1. } else { -1. };
            block[at..at + 2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        }
    }
}

/// `count` finite weights whose codes take every value, as no quantiser's would.
pub fn random_blocks(rng: &mut impl Rng, format: Format, count: usize) -> Vec<u8> {
    let mut blocks = vec![0; stored_bytes(format, count)];
    rng.fill_bytes(&mut blocks);
    tame_scales(rng, format, &mut blocks);
    blocks
}
