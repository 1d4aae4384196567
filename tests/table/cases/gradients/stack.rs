//! Weights whose parts are trained.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use candle_moe_ops::ExpertWeights;
use support::reference::Matrices;

use crate::backend::Backend;
use crate::inputs::{Random, Weights};

const ADAPTER_SCALE: f64 = 0.5;

/// A stack of matrices whose parts are the inputs of an op: the matrices unless they are frozen,
/// then, with `extras`, a scale, a bias and an adapter's two.
#[derive(Clone)]
pub struct Stack {
    pub dims: (usize, usize, usize),
    pub frozen: Option<Weights>,
    pub extras: bool,
}

impl Stack {
    pub fn draw(&self, random: &mut Random, dtype: DType) -> Result<Vec<Tensor>> {
        let ((experts, n, k), rank) = (self.dims, 3);
        let std = (k.max(1) as f64).sqrt().recip();
        let mut parts = Vec::new();
        if self.frozen.is_none() {
            parts.push(random.normal(&[experts, n, k], std, dtype)?);
        }
        if self.extras {
            let scale = (random.normal(&[experts], 0.2, dtype)? + 1.0)?;
            parts.extend([scale, random.normal(&[experts, n], 0.3, dtype)?]);
            parts.extend([
                random.normal(&[experts, rank, k], std, dtype)?,
                random.normal(&[experts, n, rank], 0.5, dtype)?,
            ]);
        }
        Ok(parts)
    }

    /// Takes its parts from the front of `parts`, here and in [`expected`](Self::expected).
    pub fn actual(
        &self,
        backend: &Backend,
        parts: &mut std::slice::Iter<Tensor>,
    ) -> Result<ExpertWeights> {
        let mut next = || parts.next().context("too few inputs");
        let weights = match &self.frozen {
            Some(frozen) => frozen.on(backend)?,
            None => ExpertWeights::from_tensor(next()?)?.exact_activations(true),
        };
        if !self.extras {
            return Ok(weights);
        }
        Ok(weights.scale(next()?)?.bias(next()?)?.adapter(next()?, next()?, ADAPTER_SCALE)?)
    }

    /// With the scale and the adapter merged into the matrices.
    pub fn expected(&self, parts: &mut std::slice::Iter<Vec<f64>>) -> Matrices {
        let (mut next, (experts, n, k)) =
            (|| parts.next().expect("an input for each part"), self.dims);
        let mut matrices = match &self.frozen {
            Some(frozen) => frozen.expected.clone(),
            None => Matrices::new(self.dims, next().clone()),
        };
        if self.extras {
            let (scale, bias, a, b) = (next(), next(), next(), next());
            let rank = a.len().checked_div(experts * k).unwrap_or(0);
            for (at, value) in matrices.values.iter_mut().enumerate() {
                let (expert, row, column) = (at / k / n, at / k, at % k);
                let update: f64 = (0..rank)
                    .map(|r| b[row * rank + r] * a[(expert * rank + r) * k + column])
                    .sum();
                *value = scale[expert] * *value + ADAPTER_SCALE * update;
            }
            matrices.bias = bias.clone();
        }
        matrices
    }
}
