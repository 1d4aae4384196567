//! RMS norm and rotary embeddings, on F32 rows. Memory bounds them, so they are plain loops that
//! serve every tier.

use candle_core::Result;

use super::pool;
use crate::memory;
use crate::spec::Rows;

/// Entries in a job: enough to pay for waking a thread.
const JOB_ENTRIES: usize = 1 << 15;
/// Independent running sums, so that the compiler can keep them in vectors.
const SUMS: usize = 16;

/// `count` rows of `width` adjacent entries.
pub(crate) struct F32Rows<'a> {
    pub values: &'a [f32],
    pub rows: Rows,
    pub count: usize,
    pub width: usize,
}

impl F32Rows<'_> {
    fn row(&self, index: usize) -> &[f32] {
        &self.values[self.rows.start(index)..][..self.width]
    }

    /// Rows of the same size, which `fill` makes from each of these and its number.
    fn map(&self, fill: impl Fn(usize, &[f32], &mut [f32]) + Sync) -> Result<Vec<f32>> {
        let mut out = memory::zeroed(self.count * self.width)?;
        let per_job = JOB_ENTRIES.div_ceil(self.width.max(1));
        pool::for_each_chunk(&mut out, per_job * self.width, |job, out| {
            for (index, out) in (job * per_job..).zip(out.chunks_exact_mut(self.width)) {
                fill(index, self.row(index), out);
            }
        });
        Ok(out)
    }
}

fn dot(xs: &[f32], ys: &[f32]) -> f32 {
    let ((xs, x_tail), (ys, y_tail)) = (xs.as_chunks::<SUMS>(), ys.as_chunks::<SUMS>());
    let mut sums = [0.0; SUMS];
    for (xs, ys) in xs.iter().zip(ys) {
        (0..SUMS).for_each(|lane| sums[lane] += xs[lane] * ys[lane]);
    }
    sums.iter().sum::<f32>() + x_tail.iter().zip(y_tail).map(|(x, y)| x * y).sum::<f32>()
}

fn inverse_rms(xs: &[f32], eps: f32) -> f32 {
    (dot(xs, xs) / xs.len() as f32 + eps).sqrt().recip()
}

pub(crate) fn rms_norm(xs: &F32Rows, weight: &[f32], eps: f32) -> Result<Vec<f32>> {
    xs.map(|_, xs, out| {
        let scale = inverse_rms(xs, eps);
        out.iter_mut().zip(xs).zip(weight).for_each(|((out, x), w)| *out = x * scale * w);
    })
}

/// The gradient of [`rms_norm`]'s input, if `grads` are those of its result.
pub(crate) fn rms_norm_gradient(
    xs: &F32Rows,
    weight: &[f32],
    eps: f32,
    grads: &F32Rows,
) -> Result<Vec<f32>> {
    xs.map(|index, xs, out| {
        let scale = inverse_rms(xs, eps);
        out.iter_mut().zip(grads.row(index)).zip(weight).for_each(|((out, g), w)| *out = g * w);
        let along = dot(out, xs) * scale * scale / xs.len() as f32;
        out.iter_mut().zip(xs).for_each(|(out, x)| *out = (*out - x * along) * scale);
    })
}

/// Which two entries of a head turn together.
#[derive(Clone, Copy)]
pub(crate) enum Pairing {
    /// `i` and `i + D / 2`.
    Halves,
    /// `2 i` and `2 i + 1`.
    Neighbours,
}

/// Turns the pairs of each row by the angles in row `position(row)` of `cos` and `sin`.
pub(crate) fn rotate(
    xs: &F32Rows,
    pairing: Pairing,
    [cos, sin]: [&[f32]; 2],
    position: impl Fn(usize) -> usize + Sync,
) -> Result<Vec<f32>> {
    let half = xs.width / 2;
    let turn = |x: f32, y: f32, (cos, sin): (&f32, &f32)| [x * cos - y * sin, x * sin + y * cos];
    xs.map(|index, xs, out| {
        let first = position(index) * half;
        let angles = cos[first..][..half].iter().zip(&sin[first..][..half]);
        match pairing {
            Pairing::Halves => {
                let ((xs, ys), (low, high)) = (xs.split_at(half), out.split_at_mut(half));
                let pairs = low.iter_mut().zip(high).zip(xs.iter().zip(ys));
                pairs.zip(angles).for_each(|(((low, high), (&x, &y)), angle)| {
                    [*low, *high] = turn(x, y, angle);
                });
            }
            Pairing::Neighbours => {
                let pairs = out.as_chunks_mut().0.iter_mut().zip(xs.as_chunks().0);
                pairs.zip(angles).for_each(|((out, &[x, y]), angle)| *out = turn(x, y, angle));
            }
        }
    })
}
