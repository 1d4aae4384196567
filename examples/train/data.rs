//! A seeded regression task that suits experts: each topic has a rule of its own.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;

/// One Q4_K block.
pub const HIDDEN: usize = 256;
const TOPICS: usize = 32;
/// The numbers that tell the tokens of one topic apart.
const FEATURES: usize = 4;

pub struct Random(SmallRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed))
    }

    fn values(&mut self, len: usize, deviation: f32) -> Vec<f32> {
        (0..len).map(|_| self.0.sample::<f32, _>(StandardNormal) * deviation).collect()
    }

    pub fn tensor(&mut self, dims: &[usize], deviation: f32, device: &Device) -> Result<Tensor> {
        Ok(Tensor::from_vec(self.values(dims.iter().product(), deviation), dims, device)?)
    }
}

/// A token is its topic's centre plus a mix of `axes`. Its target is the same mix of the topic's
/// `rules`.
pub struct Task {
    centres: Vec<Vec<f32>>,
    axes: Vec<f32>,
    rules: Vec<Vec<f32>>,
}

impl Task {
    pub fn new(random: &mut Random) -> Self {
        // Like real hidden states, tokens have much in common, so a new router favours a few experts.
        let common = random.values(HIDDEN, 0.7);
        let centres = (0..TOPICS).map(|_| mix(&common, &[1.], &random.values(HIDDEN, 0.5)));
        let centres = centres.collect();
        let rules = (0..TOPICS).map(|_| random.values(FEATURES * HIDDEN, 0.5)).collect();
        Self { centres, rules, axes: random.values(FEATURES * HIDDEN, 0.25) }
    }

    /// Tokens and their targets, both `[tokens, HIDDEN]`. The targets have variance 1.
    pub fn batch(&self, random: &mut Random, tokens: usize, on: &Device) -> Result<[Tensor; 2]> {
        let (mut xs, mut ys) = (Vec::new(), Vec::new());
        for topic in (0..TOPICS).cycle().take(tokens) {
            let features = random.values(FEATURES, 1.);
            xs.extend(mix(&self.centres[topic], &features, &self.axes));
            ys.extend(mix(&[0.; HIDDEN], &features, &self.rules[topic]));
        }
        Ok([
            Tensor::from_vec(xs, (tokens, HIDDEN), on)?,
            Tensor::from_vec(ys, (tokens, HIDDEN), on)?,
        ])
    }
}

/// `start`, plus each of `rows` times its weight.
fn mix(start: &[f32], weights: &[f32], rows: &[f32]) -> Vec<f32> {
    let mut sum = start.to_vec();
    for (weight, row) in weights.iter().zip(rows.chunks(HIDDEN)) {
        sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
    }
    sum
}
