//! The formats' block sizes, as GGUF and the docs define them, and blocks of random bits.

use candle_core::{Device, Result};
use candle_moe_ops::ExpertWeights;
use candle_moe_ops::Format::{self, *};
use half::{bf16, f16};
use rand::Rng;

/// The formats that have an encoder.
pub const FORMATS: [Format; 16] =
    [F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, IQ4NL, IQ4XS, MXFP4];

/// GGUF's formats that have none.
pub const GGUF_ONLY: [Format; 9] = [IQ1S, IQ1M, IQ2XXS, IQ2XS, IQ2S, IQ3XXS, IQ3S, NVFP4, F8E4M3];

/// The formats that have no GGUF type.
#[rustfmt::skip]
pub const GROUPED: [Format; 20] = [
    F8G32, F8G64, F8G128,
    Int4G32F16Zero, Int4G32BF16Zero, Int4G32F32Zero, Int4G32BF16Bias, Int4G32F32Bias,
    Int4G64F32Zero, Int4G64F16Bias, Int4G64BF16Bias, Int4G64F32Bias, Int4G128F32Zero, Int4G128F32Bias,
    Int8G32F32Zero, Int8G32F16Bias, Int8G32BF16Bias, Int8G32F32Bias, Int8G64F32Bias, Int8G128F32Bias,
];

pub fn without_encoder() -> impl Iterator<Item = Format> {
    GGUF_ONLY.into_iter().chain(GROUPED)
}

pub fn all() -> impl Iterator<Item = Format> {
    FORMATS.into_iter().chain(without_encoder())
}

/// One format for each body of code that the kernels have: most grouped ones share theirs.
pub fn unpackers() -> impl Iterator<Item = Format> {
    let grouped = [F8G128, Int4G32BF16Zero, Int4G64F16Bias, Int8G128F32Bias];
    FORMATS.into_iter().chain(GGUF_ONLY).chain(grouped)
}

/// Of those with no encoder: a grid, a look-up table, a group of several runs, and 8-bit codes.
pub const SOME_WITHOUT_ENCODER: [Format; 4] = [IQ2XS, NVFP4, Int4G128F32Zero, Int8G128F32Bias];

pub fn is_float8(format: Format) -> bool {
    matches!(format, F8E4M3 | F8G32 | F8G64 | F8G128)
}

/// What a grouped format's name says of it.
pub struct Group {
    pub bits: usize,
    pub len: usize,
    /// The dense format of its scale and any bias.
    pub scale: Format,
    pub has_zero: bool,
    pub has_bias: bool,
}

impl Group {
    pub fn of(format: Format) -> Option<Self> {
        let name = GROUPED.contains(&format).then(|| format.to_string())?;
        let parts: Vec<_> = name.split('_').collect();
        Some(Self {
            bits: if parts[0] == "int4" { 4 } else { 8 },
            len: parts[1][1..].parse().ok()?,
            scale: parts.get(2).map_or(Ok(F32), |name| name.parse()).ok()?,
            has_zero: name.ends_with("zero"),
            has_bias: name.ends_with("bias"),
        })
    }

    /// The bytes before the codes.
    pub fn header(&self) -> usize {
        layout(self.scale).1 * (1 + usize::from(self.has_bias)) + usize::from(self.has_zero)
    }
}

/// A block's weights, its bytes, and where its f16 scales are if it is one of GGUF's.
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
        IQ1S => (256, 50, &[0]),
        IQ1M => (256, 56, &[]),
        IQ2XXS => (256, 66, &[0]),
        IQ2XS => (256, 74, &[0]),
        IQ2S => (256, 82, &[0]),
        IQ3XXS => (256, 98, &[0]),
        IQ3S => (256, 110, &[0]),
        NVFP4 => (64, 36, &[]),
        F8E4M3 => (32, 32, &[]),
        _ => {
            let group =
                Group::of(format).unwrap_or_else(|| panic!("{format} is missing from the tests"));
            (group.len, group.header() + group.len * group.bits / 8, &[])
        }
    }
}

pub fn block_len(format: Format) -> usize {
    layout(format).0
}

/// The size of `count` weights.
pub fn stored_bytes(format: Format, count: usize) -> usize {
    count / block_len(format) * layout(format).1
}

/// Writes `value` in the dense format `format`.
pub fn write_number(format: Format, value: f32, out: &mut [u8]) {
    match format {
        F32 => out[..4].copy_from_slice(&value.to_le_bytes()),
        F16 => out[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        _ => out[..2].copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
    }
}

/// Changes what no weights may hold: FP8 codes that are NaN, and NVFP4 scales that are NaN or negative.
pub fn clear_invalid_codes(format: Format, blocks: &mut [u8]) {
    let (len, size, _) = layout(format);
    for block in blocks.chunks_exact_mut(size) {
        if is_float8(format) {
            block[size - len..].iter_mut().for_each(|code| *code -= u8::from(*code & 127 == 127));
        } else if format == NVFP4 {
            block[..4].iter_mut().for_each(|scale| *scale = (*scale & 127).min(0x7e));
        }
    }
}

/// Gives each of `blocks` moderate scales of either sign, and leaves its other bits if it can.
pub fn tame_scales(rng: &mut impl Rng, format: Format, blocks: &mut [u8]) {
    write_scales(rng, format, blocks, 1.0);
}

/// As [`tame_scales`], with `gain` times the scales where they are floats of 16 bits or more.
fn write_scales(rng: &mut impl Rng, format: Format, blocks: &mut [u8], gain: f32) {
    let ((_, size, scales), group) = (layout(format), Group::of(format));
    clear_invalid_codes(format, blocks);
    for block in blocks.chunks_exact_mut(size) {
        match format {
            F32 | F16 | BF16 => write_number(format, rng.random_range(-1f32..1.), block),
            MXFP4 => block[0] = rng.random_range(122..125),
            _ => {}
        }
        let mut scale =
            || gain * rng.random_range(0.002..0.004) * if rng.random() { 1. } else { -1. };
        scales.iter().for_each(|&at| write_number(F16, scale(), &mut block[at..]));
        if format == IQ1M {
            let bits = f16::from_f32(scale()).to_bits();
            for (nibble, byte) in block[49..].iter_mut().step_by(2).enumerate() {
                *byte = *byte & 15 | ((bits >> (4 * nibble)) as u8) << 4;
            }
        }
        if let Some(group) = &group {
            write_number(group.scale, scale(), block);
            if group.has_zero && group.bits == 4 {
                // GPTQ's go up to 16.
                block[group.header() - 1] %= 17;
            }
            if group.has_bias {
                let bias = scale() * (1 << (group.bits - 1)) as f32;
                write_number(group.scale, bias, &mut block[group.header() / 2..]);
            }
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

/// Gives groups of integers the offset that a quantiser of Gaussians would, near their middle code. With
/// a large mean in each, a token's error would rest on one sum for each group, and so vary widely.
fn centre_groups(rng: &mut impl Rng, format: Format, blocks: &mut [u8]) {
    let Some(group) = Group::of(format) else { return };
    for block in blocks.chunks_exact_mut(layout(format).1) {
        let middle = ((1 << group.bits) - 1) as f32 * rng.random_range(0.45..0.55);
        let scale = match group.scale {
            F32 => f32::from_le_bytes([block[0], block[1], block[2], block[3]]),
            F16 => f16::from_le_bytes([block[0], block[1]]).to_f32(),
            _ => bf16::from_le_bytes([block[0], block[1]]).to_f32(),
        };
        if group.has_zero {
            block[group.header() - 1] = middle.round() as u8;
        } else if group.has_bias {
            write_number(group.scale, -scale * middle, &mut block[group.header() / 2..]);
        }
    }
}

/// Random weights of about the size `deviation`, for a format that has no encoder.
pub fn random_weights(
    rng: &mut impl Rng,
    format: Format,
    dims: (usize, usize, usize),
    deviation: f32,
) -> Result<ExpertWeights> {
    let mut blocks = random_blocks(rng, format, dims.0 * dims.1 * dims.2);
    let weights = |blocks: &[u8]| ExpertWeights::from_bytes(blocks, format, dims, &Device::Cpu);
    // These two have only E4M3 numbers, which are kept below about twice `largest`.
    let small = |largest: f32| (8.0 * (largest.log2() + 8.0)).clamp(2.0, 126.0) as u8;
    match format {
        F8E4M3 => blocks.iter_mut().for_each(|x| *x = *x & 128 | ((*x & 127) % small(deviation))),
        NVFP4 => blocks.chunks_mut(36).flat_map(|block| &mut block[..4]).for_each(|x| {
            *x %= small(deviation / 3.0);
        }),
        _ if blocks.is_empty() => {}
        _ => {
            centre_groups(rng, format, &mut blocks);
            let square = weights(&blocks)?.dequantize()?.sqr()?.mean_all()?.to_scalar::<f32>()?;
            write_scales(rng, format, &mut blocks, deviation / square.sqrt());
            centre_groups(rng, format, &mut blocks);
        }
    }
    weights(&blocks)
}
