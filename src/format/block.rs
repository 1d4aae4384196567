//! Where each quantised format that has an encoder keeps a block's scales and codes, in GGUF's byte layout.

use half::f16;

use super::table::{grid_formats, grouped_formats, nvfp4};
use super::{Format, assert_quantised};

/// A block with its bit fields taken apart. A weight of group `g` is
/// `scale * group_scales[g] * level(code) - min * group_mins[g]`.
pub(super) struct QuantBlock {
    pub scale: f32,
    pub min: f32,
    pub group_scales: [i8; 16],
    pub group_mins: [u8; 16],
    pub codes: [u8; 256],
}

assert_quantised!(
    |format| format.block_len() <= 256 && format.block_len() / format.group_len() <= 16,
    "a `QuantBlock` holds 256 codes in 16 groups",
);

/// MXFP4's scale, halved to suit its doubled levels: 2^(exponent - 128).
pub(super) fn mxfp4_scale(exponent: u8) -> f32 {
    let exponent = u32::from(exponent);
    f32::from_bits(if exponent < 2 { 0x0020_0000 << exponent } else { (exponent - 1) << 23 })
}

/// One direction of travel between bytes and a [`QuantBlock`], so that [`layout`] serves both.
trait Transfer {
    fn half(&mut self, at: usize, value: &mut f32);
    fn exponent(&mut self, at: usize, value: &mut f32);
    /// Bits `shift..shift + WIDTH` of each of `values`. Each `RUN` bytes from `at` hold `RUN`
    /// values in their lowest bits, the next `RUN` values above those, and so on.
    fn bits<const WIDTH: usize, const RUN: usize>(&mut self, at: usize, shift: u8, of: &mut [u8]);
}

struct Reader<'a>(&'a [u8]);

impl Transfer for Reader<'_> {
    fn half(&mut self, at: usize, value: &mut f32) {
        *value = f16::from_le_bytes([self.0[at], self.0[at + 1]]).to_f32();
    }

    fn exponent(&mut self, at: usize, value: &mut f32) {
        *value = mxfp4_scale(self.0[at]);
    }

    #[inline(always)]
    fn bits<const WIDTH: usize, const RUN: usize>(&mut self, at: usize, shift: u8, of: &mut [u8]) {
        let mask = u8::MAX >> (8 - WIDTH);
        for (index, run) in of.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            let bytes = &self.0[at + index * WIDTH / 8 * RUN..][..RUN];
            for (value, byte) in run.iter_mut().zip(bytes) {
                *value |= (byte >> (index * WIDTH % 8) & mask) << shift;
            }
        }
    }
}

struct Writer<'a>(&'a mut [u8]);

impl Transfer for Writer<'_> {
    fn half(&mut self, at: usize, value: &mut f32) {
        self.0[at..at + 2].copy_from_slice(&f16::from_f32(*value).to_le_bytes());
    }

    fn exponent(&mut self, at: usize, value: &mut f32) {
        let biased = (value.to_bits() >> 23) as u8;
        self.0[at] = if *value == mxfp4_scale(0) { 0 } else { biased + 1 };
    }

    #[inline(always)]
    fn bits<const WIDTH: usize, const RUN: usize>(&mut self, at: usize, shift: u8, of: &mut [u8]) {
        let mask = u8::MAX >> (8 - WIDTH);
        for (index, runs) in of.as_chunks::<RUN>().0.chunks_exact(8 / WIDTH).enumerate() {
            let mut bytes = [0; RUN];
            for (place, run) in runs.iter().enumerate() {
                for (byte, value) in bytes.iter_mut().zip(run) {
                    *byte |= (value >> shift & mask) << (place * WIDTH);
                }
            }
            self.0[at + index * RUN..][..RUN].copy_from_slice(&bytes);
        }
    }
}

/// What a format adds to its group scales to store them unsigned.
const fn scale_bias(format: Format) -> i8 {
    if matches!(format, Format::Q3K | Format::IQ4XS) { 32 } else { 0 }
}

#[inline(always)]
fn layout(format: Format, io: &mut impl Transfer, block: &mut QuantBlock) {
    let QuantBlock { scale, min, group_scales, group_mins: mins, codes } = block;
    let scales: &mut [u8] = bytemuck::cast_slice_mut(group_scales);
    match format {
        Format::F32 | Format::F16 | Format::BF16 => unreachable!("{format} has no blocks"),
        grid_formats!() | nvfp4!() | grouped_formats!() => {
            unreachable!("{format} has its own decoder")
        }
        Format::Q8_0 => {
            io.half(0, scale);
            io.bits::<8, 32>(2, 0, &mut codes[..32]);
        }
        Format::Q4_0 | Format::IQ4NL => {
            io.half(0, scale);
            io.bits::<4, 16>(2, 0, &mut codes[..32]);
        }
        Format::Q4_1 => {
            io.half(0, scale);
            io.half(2, min);
            io.bits::<4, 16>(4, 0, &mut codes[..32]);
        }
        Format::Q5_0 => {
            io.half(0, scale);
            io.bits::<1, 1>(2, 4, &mut codes[..32]);
            io.bits::<4, 16>(6, 0, &mut codes[..32]);
        }
        Format::Q5_1 => {
            io.half(0, scale);
            io.half(2, min);
            io.bits::<1, 1>(4, 4, &mut codes[..32]);
            io.bits::<4, 16>(8, 0, &mut codes[..32]);
        }
        Format::MXFP4 => {
            io.exponent(0, scale);
            io.bits::<4, 16>(1, 0, &mut codes[..32]);
        }
        Format::Q2K => {
            let mut both = [[0; 16]; 2];
            both[0].copy_from_slice(scales);
            both[1] = *mins;
            io.bits::<4, 16>(0, 0, both.as_flattened_mut());
            scales.copy_from_slice(&both[0]);
            *mins = both[1];
            io.bits::<2, 32>(16, 0, codes);
            io.half(80, scale);
            io.half(82, min);
        }
        Format::Q3K => {
            io.bits::<1, 32>(0, 2, codes);
            io.bits::<2, 32>(32, 0, codes);
            io.bits::<4, 8>(96, 0, scales);
            io.bits::<2, 4>(104, 4, scales);
            io.half(108, scale);
        }
        Format::Q4K | Format::Q5K => {
            io.half(0, scale);
            io.half(2, min);
            // Eight scales and eight mins of 6 bits. The first four of each are whole, under the
            // top bits of the last four, whose low nibbles follow.
            let mut packed = [0; 12];
            for g in 0..4 {
                packed[g] = scales[g] | scales[g + 4] >> 4 << 6;
                packed[g + 4] = mins[g] | mins[g + 4] >> 4 << 6;
                packed[g + 8] = scales[g + 4] & 15 | mins[g + 4] << 4;
            }
            io.bits::<8, 12>(4, 0, &mut packed);
            for g in 0..4 {
                (scales[g], mins[g]) = (packed[g] & 63, packed[g + 4] & 63);
                scales[g + 4] = packed[g + 8] & 15 | packed[g] >> 6 << 4;
                mins[g + 4] = packed[g + 8] >> 4 | packed[g + 4] >> 6 << 4;
            }
            if format == Format::Q5K {
                io.bits::<1, 32>(16, 4, codes);
            }
            io.bits::<4, 32>(format.block_bytes() - 128, 0, codes);
        }
        Format::Q6K => {
            io.bits::<4, 64>(0, 0, codes);
            io.bits::<2, 32>(128, 4, codes);
            io.bits::<8, 16>(192, 0, scales);
            io.half(208, scale);
        }
        Format::IQ4XS => {
            io.half(0, scale);
            io.bits::<2, 1>(2, 4, &mut scales[..8]);
            io.bits::<4, 1>(4, 0, &mut scales[..8]);
            io.bits::<4, 16>(8, 0, codes);
        }
    }
}

impl QuantBlock {
    pub const ZERO: Self =
        Self { scale: 0.0, min: 0.0, group_scales: [0; 16], group_mins: [0; 16], codes: [0; 256] };

    /// A block that is one group has no group scales or mins, and adds its `min` if it has one.
    #[inline(always)]
    pub fn read(format: Format, bytes: &[u8]) -> Self {
        let mut block = Self::ZERO;
        layout(format, &mut Reader(bytes), &mut block);
        block.group_scales = block.group_scales.map(|scale| scale - scale_bias(format));
        block
    }

    /// The inverse of [`Self::read`], which spoils `self`'s group scales.
    #[inline(always)]
    pub fn write(&mut self, format: Format, bytes: &mut [u8]) {
        self.group_scales = self.group_scales.map(|scale| scale.wrapping_add(scale_bias(format)));
        layout(format, &mut Writer(bytes), self);
    }
}
