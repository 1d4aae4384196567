//! The angles of rotary position embeddings, with YaRN for a context longer than the model's first.

use std::f64::consts::TAU;

use candle_core::{Device, Result, Tensor};
use candle_moe_ops::nn;

#[derive(Clone, Debug)]
pub struct Rope {
    pub base: f64,
    /// Positions are divided by it: for every pair, or for those that `yarn` picks.
    pub factor: f64,
    pub yarn: Option<Yarn>,
    /// Neighbouring entries of a head turn together, and not its halves.
    pub interleaved: bool,
}

/// Pairs that turn more than `beta_fast` times in the original context keep their speed, and those that
/// turn fewer than `beta_slow` times are slowed by the whole factor. Those between are blended.
#[derive(Clone, Debug)]
pub struct Yarn {
    pub original_context: f64,
    pub beta_fast: f64,
    pub beta_slow: f64,
    /// The blend starts and ends at whole pairs.
    pub truncate: bool,
    /// Multiplies queries and keys. By default it grows with the factor's logarithm.
    pub attention_factor: Option<f64>,
}

impl Rope {
    /// The share of the factor that applies to pair `index` of `pairs`.
    fn slowed(&self, index: usize, pairs: usize) -> f64 {
        let Some(yarn) = &self.yarn else { return 1. };
        let pair_with =
            |turns: f64| pairs as f64 * (yarn.original_context / (turns * TAU)).log(self.base);
        let (start, end) = (pair_with(yarn.beta_fast), pair_with(yarn.beta_slow));
        let (start, end) = if yarn.truncate { (start.floor(), end.ceil()) } else { (start, end) };
        let (start, end) = (start.max(0.), end.min(2. * pairs as f64 - 1.));
        let span = if start == end { 0.001 } else { end - start };
        ((index as f64 - start) / span).clamp(0., 1.)
    }

    /// For heads of `size` entries, at `tokens` positions from the `first`.
    pub(super) fn at(
        &self,
        size: usize,
        first: usize,
        tokens: usize,
        on: &Device,
    ) -> Result<Rotation> {
        let pairs = size / 2;
        let frequency = |index: usize| {
            let slowed = self.slowed(index, pairs);
            self.base.powf(-(index as f64) / pairs as f64) * (1. - slowed + slowed / self.factor)
        };
        let frequencies: Vec<_> = (0..pairs).map(|index| frequency(index) as f32).collect();
        let gain = self.yarn.as_ref().map_or(1., |yarn| {
            yarn.attention_factor.unwrap_or(1. + 0.1 * self.factor.max(1.).ln()) as f32
        });
        let angles = (first..first + tokens)
            .flat_map(|position| frequencies.iter().map(move |step| position as f32 * step));
        let table = |f: fn(f32) -> f32| {
            Tensor::from_vec(angles.clone().map(|x| f(x) * gain).collect(), (tokens, pairs), on)
        };
        Ok(Rotation { cos: table(f32::cos)?, sin: table(f32::sin)?, interleaved: self.interleaved })
    }
}

/// The angles for a run of positions.
pub(super) struct Rotation {
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
}

impl Rotation {
    /// Rotates `xs` `[B, heads, L, D]`.
    pub fn apply(&self, xs: &Tensor) -> Result<Tensor> {
        let rope = if self.interleaved { nn::rope_i } else { nn::rope };
        rope(xs, &self.cos, &self.sin)
    }
}
