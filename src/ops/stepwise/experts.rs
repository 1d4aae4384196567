//! `Experts` step by step, keeping what its backward pass needs.

use candle_core::{DType, Result, Tensor};

use super::{PairIds, call, reshaped};
use crate::ops::backward::node::Value;
use crate::ops::call::Call;
use crate::spec::{Activation, ActivationSpec, GradientSpec, Operands};
use crate::tensors::{copy, view::every_other};
use crate::weights::ExpertWeights;

/// A validated pass through a set of experts.
pub(in crate::ops) struct Pass {
    pub pairs: PairIds,
    /// Gate and up, both in one, or up alone.
    pub first: Vec<ExpertWeights>,
    /// Both in one have their rows in turn, and not gate's first.
    pub is_interleaved: bool,
    pub down: ExpertWeights,
    pub activation: Activation,
    pub xs: Tensor,
    /// `[.., k]`. Without them, every pair has weight 1.
    pub weights: Option<Tensor>,
    /// The weights multiply an expert's input, and not its output.
    pub weigh_input: bool,
}

/// What the forward pass leaves for the backward one, detached.
pub(in crate::ops) struct Saved {
    /// `[T, 1, H]`.
    pub xs: Tensor,
    /// F32 `[T, k, 1]`: the routing weights, on the side that they multiply.
    pub before: Option<Tensor>,
    pub after: Option<Tensor>,
    /// F32 `[T, k, _]`: the product with each of `Pass::first`.
    projections: Vec<Tensor>,
}

impl Saved {
    /// What gate and up multiply.
    pub fn inputs(&self) -> Result<Tensor> {
        match &self.before {
            Some(weights) => copy::to_dtype(&self.xs, DType::F32)?.broadcast_mul(weights),
            None => Ok(self.xs.clone()),
        }
    }
}

impl Pass {
    /// The weighted sum, in the shape of `xs`.
    pub fn run(self, dtype: DType) -> Result<Tensor> {
        let PairIds { op, tokens, slots, .. } = self.pairs;
        let weights = self
            .weights
            .as_ref()
            .map(|weights| copy::to_dtype(&reshaped(weights, (tokens, slots, 1))?, DType::F32));
        let weights = weights.transpose()?;
        let (before, after) = if self.weigh_input { (weights, None) } else { (None, weights) };
        let xs = reshaped(&self.xs, (tokens, 1, self.down.dims().1))?;
        let mut saved = Saved { xs, before, after, projections: Vec::new() };
        let inputs = saved.inputs()?;
        for weights in &self.first {
            saved.projections.push(self.pairs.product(weights, &inputs)?);
        }
        let terms = self.pairs.product(&self.down, &self.activate(&saved, None, None)?.run()?)?;
        let sum = self.pairs.sum(&terms, saved.after.as_ref(), (self.xs.shape(), dtype))?;

        // The largest gradient comes first, while no other takes room beside it.
        let matrices = self.first.iter().chain([&self.down]).flat_map(ExpertWeights::tensors);
        let inputs: Vec<_> =
            [&self.xs].into_iter().chain(&self.weights).chain(matrices).cloned().collect();
        if !inputs.iter().any(Tensor::track_op) {
            return sum.run();
        }
        Value::of(&sum)?
            .track(op, &inputs, move |_, grad, gradients| self.backward(&saved, grad, gradients))
    }

    /// The activations times `weights` or, given their gradient `grad`, the gradients of the
    /// projections and of `weights`.
    pub fn activate(
        &self,
        saved: &Saved,
        weights: Option<&Tensor>,
        grad: Option<&Tensor>,
    ) -> Result<Call> {
        let (&PairIds { op, tokens, slots, .. }, width) = (&self.pairs, self.down.dims().2);
        let (gate, up) = match &saved.projections[..] {
            [gate, up] => (Some(gate.clone()), up.clone()),
            [up] if up.dims()[2] == width => (None, up.clone()),
            [both] if self.is_interleaved => {
                (Some(every_other(both, 2, 0)?), every_other(both, 2, 1)?)
            }
            both => (Some(both[0].narrow(2, 0, width)?), both[0].narrow(2, width, width)?),
        };
        let mut operands = Operands::new(op, &up);
        let spec = ActivationSpec {
            activation: self.activation,
            pairs: tokens * slots,
            width,
            gate: operands.optional_rows("the gate projection", gate.as_ref())?,
            up: operands.rows("the up projection", &up)?,
            weights: operands.optional_rows("the routing's weights", weights)?,
            grads: operands.optional_rows("the gradient", grad)?,
        };
        let dims = [tokens, slots, spec.out_width()];
        call(GradientSpec::Activation(spec), operands, &dims)
    }
}
