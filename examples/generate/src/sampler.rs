//! Picks the next token from logits.

use anyhow::{Result, ensure};
use candle_core::Tensor;
use candle_moe_ops::Softmax;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::{SeedableRng, rngs::StdRng};

/// How to pick tokens. By default, the likeliest is picked.
#[derive(Default, clap::Args)]
pub struct Sampling {
    /// 0 always picks the likeliest token [default: 0, or 1 with --top-k or --top-p]
    #[arg(long, allow_negative_numbers = true)]
    pub temperature: Option<f64>,
    /// Sample from only this many of the likeliest tokens
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    pub top_k: Option<usize>,
    /// Sample from only the fewest of the likeliest tokens whose chances sum to this
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub top_p: Option<f64>,
    /// Seeds the sampling
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

/// Greedy at temperature 0, and a seeded draw from the softmax above it. As in transformers, the
/// temperature applies first, then top-k, then top-p.
pub struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    rng: StdRng,
}

impl Sampler {
    /// Below this the softmax is all but one-hot, and its scale heads for overflow.
    const GREEDY: f64 = 1e-6;

    pub fn new(&Sampling { temperature, top_k, top_p, seed }: &Sampling) -> Result<Self> {
        let temperature = temperature.unwrap_or(f64::from(top_k.is_some() || top_p.is_some()));
        let (top_k, top_p) = (top_k.unwrap_or(usize::MAX), top_p.unwrap_or(1.));
        ensure!(
            temperature.is_finite() && temperature >= 0.,
            "the temperature must be 0 or more, got {temperature}"
        );
        ensure!(top_k > 0, "--top-k must be 1 or more; leave it out to keep every token");
        ensure!(top_p > 0. && top_p <= 1., "--top-p must be above 0 and at most 1, got {top_p}");
        Ok(Self { temperature, top_k, top_p, rng: StdRng::seed_from_u64(seed) })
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
        let tokens = self.likeliest((0..).zip(chances.to_vec1::<f32>()?).collect());
        let drawn = WeightedIndex::new(tokens.iter().map(|token| token.1))?.sample(&mut self.rng);
        Ok(tokens[drawn].0)
    }

    /// Those of the `tokens`, each with its chance, that top-k and top-p keep.
    fn likeliest(&self, mut tokens: Vec<(u32, f32)>) -> Vec<(u32, f32)> {
        let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if self.top_k < tokens.len() {
            tokens.select_nth_unstable_by(self.top_k, order);
            tokens.truncate(self.top_k);
        }
        if self.top_p < 1. {
            tokens.sort_unstable_by(order);
            let mut lacking =
                self.top_p * tokens.iter().map(|token| f64::from(token.1)).sum::<f64>();
            tokens.retain(|token| {
                let is_needed = lacking > 0.;
                lacking -= f64::from(token.1);
                is_needed
            });
        }
        tokens
    }
}
