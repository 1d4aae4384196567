//! Picks the next token from logits.

use anyhow::{Result, ensure};
use candle_core::Tensor;
use candle_moe_ops::Softmax;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::{SeedableRng, rngs::StdRng};

/// Greedy at temperature 0, and a seeded draw from the softmax above it.
pub struct Sampler {
    temperature: f64,
    rng: StdRng,
}

impl Sampler {
    /// Below this the softmax is all but one-hot, and its scale heads for overflow.
    const GREEDY: f64 = 1e-6;

    pub fn new(temperature: f64, seed: u64) -> Result<Self> {
        ensure!(
            temperature.is_finite() && temperature >= 0.,
            "the temperature must be 0 or more, got {temperature}"
        );
        Ok(Self { temperature, rng: StdRng::seed_from_u64(seed) })
    }

    /// `logits` are F32 `[1, vocabulary]`.
    pub fn pick(&mut self, logits: &Tensor) -> Result<u32> {
        let logits = logits.squeeze(0)?;
        if self.temperature < Self::GREEDY {
            let logits = logits.to_vec1::<f32>()?;
            let mut best = (0, f32::NEG_INFINITY);
            for (token, &logit) in logits.iter().enumerate() {
                if logit > best.1 {
                    best = (token, logit);
                }
            }
            ensure!(best.1.is_finite(), "the model's logits are not finite");
            return Ok(best.0 as u32);
        }
        let chances = Softmax::new().scale(self.temperature.recip()).apply(&logits, 0)?;
        Ok(WeightedIndex::new(chances.to_vec1::<f32>()?)?.sample(&mut self.rng) as u32)
    }
}
