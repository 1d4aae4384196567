//! The backward pass of `Experts`.
//!
//! Only the gate and up projections are kept for it. The activations are cheap to compute again,
//! and a routing weight's gradient is the dot product of the activations with their gradient, so
//! the experts' outputs are not needed.

use candle_core::{DType, Result, Tensor};

use super::dot_rows;
use super::node::Gradients;
use crate::ops::stepwise::{Pass, Saved, reshaped};
use crate::tensors::copy;
use crate::weights::ExpertWeights;

impl Pass {
    pub fn backward(&self, saved: &Saved, grad: &Tensor, gradients: &mut Gradients) -> Result<()> {
        let (pairs, after) = (&self.pairs, saved.after.as_ref());
        let grad = reshaped(grad, saved.xs.shape())?;
        if self.down.tracks_gradients() {
            let hidden = self.activate(saved, after, None)?.run()?;
            pairs.weight_gradients(&self.down, (&hidden, after), &grad, gradients)?;
        }
        let weights = self.weights.as_ref().filter(|weights| weights.track_op());
        let first_is_trained = self.first.iter().any(ExpertWeights::tracks_gradients);
        if !(self.xs.track_op() || weights.is_some() || first_is_trained) {
            return Ok(());
        }

        let (mut of_projections, of_weights) = {
            let of_hidden = pairs.input_gradient(&self.down, &grad, pairs.slots)?;
            let call = self.activate(saved, after, Some(&of_hidden))?;
            (call.run()?, call.second((pairs.tokens, pairs.slots, 1).into())?)
        };
        if self.is_interleaved {
            let halves = (pairs.tokens, pairs.slots, 2, self.down.dims().2);
            of_projections =
                reshaped(&reshaped(&of_projections, halves)?.t()?, of_projections.shape())?;
        }
        if let Some(weights) = weights.filter(|_| after.is_some()) {
            gradients.add(weights, || Ok(of_weights));
            if let Some(bias) = self.down.biases() {
                let dtype = if bias.dtype() == DType::F64 { DType::F32 } else { bias.dtype() };
                let bias = copy::to_dtype(&bias.detach(), dtype)?.unsqueeze(1)?;
                let bias = ExpertWeights::from_tensor(&bias)?.exact_activations(true);
                let term = pairs.product(&bias, &grad)?;
                gradients.add(weights, || Ok(term));
            }
        }

        let (inputs, mut of_inputs) = (saved.inputs()?, None);
        let weights = weights.filter(|_| saved.before.is_some());
        for (index, matrices) in self.first.iter().enumerate() {
            let n = matrices.dims().1;
            let grad = of_projections.narrow(2, index * n, n)?;
            pairs.weight_gradients(matrices, (&inputs, None), &grad, gradients)?;
            if self.xs.track_op() || weights.is_some() {
                let rows = if saved.before.is_some() { pairs.slots } else { 1 };
                let term = pairs.input_gradient(matrices, &grad, rows)?;
                of_inputs = Some(of_inputs.map_or(Ok(term.clone()), |sum: Tensor| sum + term)?);
            }
        }
        let Some(mut of_inputs) = of_inputs else { return Ok(()) };
        if let Some(weights) = weights {
            let term = dot_rows(&of_inputs, &saved.xs)?;
            gradients.add(weights, || Ok(term));
        }
        if let Some(before) = &saved.before {
            of_inputs =
                pairs.sum(&of_inputs, Some(before), (self.xs.shape(), DType::F32))?.run()?;
        }
        gradients.add(&self.xs, || Ok(of_inputs));
        Ok(())
    }
}
