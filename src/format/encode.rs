//! f32 to blocks in GGUF's byte layout.

use std::hint::select_unpredictable;

use half::{bf16, f16};

use super::block::{QuantBlock, mxfp4_scale};
use super::description::Offset;
use super::fit::{IQ4, Integers, Levels, Line, MXFP4, fit, peak};
use super::table::{grid_formats, grouped_formats, nvfp4};
use super::{Format, assert_quantised};

/// Encodes whole blocks of finite `values` into `out`, or returns false if one is too large for
/// the format, which has an encoder.
pub(crate) fn encode(format: Format, values: &[f32], out: &mut [u8]) -> bool {
    debug_assert_eq!(out.len(), format.row_bytes(values.len()));
    let signed = |zero: u8| Integers { low: -f32::from(zero), high: f32::from(zero - 1), zero };
    let up_to = |high: f32| Integers { low: 0.0, high, zero: 0 };
    let (job, levels) = (Job { format, values, out }, Integers::of(format));
    // More trials (see `fit`) buy little: each list is about where the error stops falling.
    const STRETCHES: &[f32] = &[0.0, -0.5, 0.4, 0.8];
    const IQ4_PEAKS: &[f32] = &[-127.0, -119.0, -135.0, 117.0];
    match format {
        Format::F32 => job.dense(|x| (x.to_le_bytes(), true)),
        Format::F16 => job.dense(|x| (f16::from_f32(x).to_le_bytes(), x.abs() < F16_OVERFLOW)),
        Format::BF16 => job.dense(|x| {
            let rounded = bf16::from_f32(x);
            (rounded.to_le_bytes(), rounded.is_finite())
        }),
        Format::Q8_0 => job.single(levels, &[127.0]),
        Format::Q4_0 => job.single(levels, &[-8.0, -7.5, -8.5]),
        Format::Q5_0 => job.single(levels, &[-16.0, -15.5, -16.5]),
        Format::Q4_1 | Format::Q5_1 => job.single(levels, &STRETCHES[..1]),
        Format::IQ4NL => job.single(&IQ4, IQ4_PEAKS),
        Format::MXFP4 => job.blocks(mxfp4),
        Format::Q2K => job.nested(levels, up_to(15.0), &[0.0, 0.7]),
        Format::Q3K => job.nested(levels, signed(32), &[-4.0, -3.5, -4.5]),
        Format::Q4K | Format::Q5K => job.nested(levels, up_to(63.0), STRETCHES),
        Format::Q6K => job.nested(levels, signed(128), &[-32.0, -31.5, -31.0, -32.5]),
        Format::IQ4XS => job.nested(&IQ4, signed(32), IQ4_PEAKS),
        grid_formats!() | nvfp4!() | grouped_formats!() => unreachable!("{format} has no encoder"),
    }
}

/// The least value that rounds to an infinite f16.
const F16_OVERFLOW: f32 = 65520.0;

/// Rounds a scale to f16, if it fits. Subnormal ones are coarse, and go up so as not to clip.
fn half_scale(scale: f32) -> Option<f32> {
    let mut half = f16::from_f32(scale);
    if half.to_f32().abs() < scale.abs() && scale.abs() < f16::MIN_POSITIVE.to_f32() {
        half = f16::from_bits(half.to_bits() + 1);
    }
    half.is_finite().then(|| half.to_f32())
}

assert_quantised!(
    |format| !format.has_encoder() || matches!(format.group_len(), 16 | 32),
    "`nested` fits groups of 16 or 32"
);

struct Job<'a> {
    format: Format,
    values: &'a [f32],
    out: &'a mut [u8],
}

impl Job<'_> {
    #[inline(always)]
    fn dense<const SIZE: usize>(self, convert: impl Fn(f32) -> ([u8; SIZE], bool)) -> bool {
        self.values.iter().zip(self.out.as_chunks_mut().0).fold(true, |all_fit, (&x, out)| {
            let (bytes, fits) = convert(x);
            *out = bytes;
            all_fit & fits
        })
    }

    #[inline(always)]
    fn blocks<const LEN: usize>(
        self,
        fill: impl Fn(&[f32; LEN], &mut QuantBlock) -> Option<()>,
    ) -> bool {
        let mut block = QuantBlock::ZERO;
        let outs = self.out.chunks_exact_mut(self.format.block_bytes());
        self.values.as_chunks().0.iter().zip(outs).all(|(values, out)| {
            fill(values, &mut block).map(|()| block.write(self.format, out)).is_some()
        })
    }

    /// Blocks of 32 with an f16 scale, and perhaps an f16 offset.
    fn single(self, levels: impl Levels, trials: &[f32]) -> bool {
        let offset = self.format.description().offset;
        self.blocks(|values: &[f32; 32], block| {
            let line = fit(values, levels, offset, trials);
            block.scale = half_scale(line.scale)?;
            block.min = Some(f16::from_f32(line.offset).to_f32()).filter(|min| min.is_finite())?;
            // On a grid without a zero, even the least scale may be worse than none.
            let error = |scale| Line { scale, offset: block.min }.squared_error(values, levels);
            if block.scale.abs() < f16::MIN_POSITIVE.to_f32() && error(0.0) <= error(block.scale) {
                block.scale = 0.0;
            }
            let line = Line { scale: block.scale, offset: block.min };
            block.codes[..32].copy_from_slice(&line.round(values, levels));
            Some(())
        })
    }

    /// Blocks of 256 whose groups' scales and offsets are themselves rounded, to `steps`.
    fn nested(self, levels: impl Levels, steps: Integers, trials: &[f32]) -> bool {
        match self.format.group_len() {
            16 => self.in_groups::<16>(levels, steps, trials),
            _ => self.in_groups::<32>(levels, steps, trials),
        }
    }

    fn in_groups<const LEN: usize>(
        self,
        levels: impl Levels,
        steps: Integers,
        trials: &[f32],
    ) -> bool {
        let offset = self.format.description().offset;
        let widest = if offset == Offset::Zero { steps.low } else { steps.high };
        // The steps on either side of `value / unit`.
        let around = |value: f32, unit: f32| {
            let exact = if unit == 0.0 { 0.0 } else { value / unit };
            [steps.nearest(exact - 0.499), steps.nearest(exact + 0.499)]
        };
        self.blocks(|values: &[f32; 256], block| {
            let groups = values.as_chunks::<LEN>().0;
            let (mut scales, mut mins) = ([0.0; 16], [0.0; 16]);
            for (g, group) in groups.iter().enumerate() {
                let line = fit(group, levels, offset, trials);
                (scales[g], mins[g]) = (line.scale, (-line.offset).max(0.0));
            }
            block.scale = half_scale(peak(&scales) / widest)?;
            block.min = half_scale(peak(&mins) / steps.high)?;
            let min_choices = if offset == Offset::Zero { 1 } else { 2 };
            for (g, group) in groups.iter().enumerate() {
                let line = |(scale, min): (f32, f32)| Line {
                    scale: block.scale * scale,
                    offset: -block.min * min,
                };
                let (mut best, mut least) = ((0.0, 0.0), f32::INFINITY);
                for scale in around(scales[g], block.scale) {
                    for &min in &around(mins[g], block.min)[..min_choices] {
                        let error = line((scale, min)).squared_error(group, levels);
                        (best, least) = select_unpredictable(
                            error < least,
                            ((scale, min), error),
                            (best, least),
                        );
                    }
                }
                (block.group_scales[g], block.group_mins[g]) = (best.0 as i8, best.1 as u8);
                block.codes[g * LEN..][..LEN].copy_from_slice(&line(best).round(group, levels));
            }
            Some(())
        })
    }
}

/// Tries the power of two that puts the peak in 8..16, where the top level is 12, and the next.
fn mxfp4(values: &[f32; 32], block: &mut QuantBlock) -> Option<()> {
    const LAST_FINITE: u8 = 252;
    let exponent = ((peak(values).abs().to_bits() >> 23) as u8).saturating_sub(2);
    let scale = mxfp4_scale(exponent);
    // In units of the scale, whose square may be far outside f32's range.
    let values = values.map(|x| x / scale);
    let [tight, loose] = [1.0, 2.0].map(|scale| Line { scale, offset: 0.0 });
    let clips = exponent < LAST_FINITE
        && loose.squared_error(&values, &MXFP4) < tight.squared_error(&values, &MXFP4);
    let line = if clips { loose } else { tight };
    block.scale = scale * line.scale;
    block.codes[..32].copy_from_slice(&line.round(&values, &MXFP4));
    Some(())
}
