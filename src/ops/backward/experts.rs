//! `Experts` step by step, for adapters and for training, and its backward pass.
//!
//! Only the gate and up projections are kept for the backward pass. The activations are cheap to
//! compute again, and a routing weight's gradient is the dot product of the activations with their
//! gradient, so the experts' outputs are not needed.

use candle_core::{DType, Result, Tensor};

use super::linear::Slots;
use super::node::{Gradients, Value};
use super::{call, dot_rows, reshaped};
use crate::ops::call::Call;
use crate::ops::copy;
use crate::ops::view::every_other;
use crate::ops::weights::ExpertWeights;
use crate::spec::{Activation, ActivationSpec, GradientSpec, Operands};

/// A validated pass through a set of experts.
pub(in crate::ops) struct Pass {
    pub slots: Slots,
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
struct Saved {
    /// `[T, 1, H]`.
    xs: Tensor,
    /// F32 `[T, k, 1]`: the routing weights, on the side that they multiply.
    before: Option<Tensor>,
    after: Option<Tensor>,
    /// F32 `[T, k, _]`: the product with each of `Pass::first`.
    projections: Vec<Tensor>,
}

impl Saved {
    /// What gate and up multiply.
    fn inputs(&self) -> Result<Tensor> {
        match &self.before {
            Some(weights) => copy::to_dtype(&self.xs, DType::F32)?.broadcast_mul(weights),
            None => Ok(self.xs.clone()),
        }
    }
}

impl Pass {
    /// The weighted sum, in the shape of `xs`.
    pub fn run(self, dtype: DType) -> Result<Tensor> {
        let Slots { op, tokens, slots, .. } = self.slots;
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
            saved.projections.push(self.slots.product(weights, &inputs)?);
        }
        let terms = self.slots.product(&self.down, &self.activate(&saved, None, None)?.run()?)?;
        let sum = self.slots.sum(&terms, saved.after.as_ref(), (self.xs.shape(), dtype))?;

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
    fn activate(
        &self,
        saved: &Saved,
        weights: Option<&Tensor>,
        grad: Option<&Tensor>,
    ) -> Result<Call> {
        let (&Slots { op, tokens, slots, .. }, width) = (&self.slots, self.down.dims().2);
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

    fn backward(&self, saved: &Saved, grad: &Tensor, gradients: &mut Gradients) -> Result<()> {
        let (slots, after) = (&self.slots, saved.after.as_ref());
        let grad = reshaped(grad, saved.xs.shape())?;
        if self.down.tracks_gradients() {
            let hidden = self.activate(saved, after, None)?.run()?;
            slots.weight_gradients(&self.down, (&hidden, after), &grad, gradients)?;
        }
        let weights = self.weights.as_ref().filter(|weights| weights.track_op());
        let first_is_trained = self.first.iter().any(ExpertWeights::tracks_gradients);
        if !(self.xs.track_op() || weights.is_some() || first_is_trained) {
            return Ok(());
        }

        let (mut of_projections, of_weights) = {
            let of_hidden = slots.input_gradient(&self.down, &grad, slots.slots)?;
            let call = self.activate(saved, after, Some(&of_hidden))?;
            (call.run()?, call.second((slots.tokens, slots.slots, 1).into())?)
        };
        if self.is_interleaved {
            let halves = (slots.tokens, slots.slots, 2, self.down.dims().2);
            of_projections =
                reshaped(&reshaped(&of_projections, halves)?.t()?, of_projections.shape())?;
        }
        if let Some(weights) = weights.filter(|_| after.is_some()) {
            gradients.add(weights, || Ok(of_weights));
            if let Some(bias) = self.down.biases() {
                let dtype = if bias.dtype() == DType::F64 { DType::F32 } else { bias.dtype() };
                let bias = copy::to_dtype(&bias.detach(), dtype)?.unsqueeze(1)?;
                let bias = ExpertWeights::from_tensor(&bias)?.exact_activations(true);
                let term = slots.product(&bias, &grad)?;
                gradients.add(weights, || Ok(term));
            }
        }

        let (inputs, mut of_inputs) = (saved.inputs()?, None);
        let weights = weights.filter(|_| saved.before.is_some());
        for (index, matrices) in self.first.iter().enumerate() {
            let n = matrices.dims().1;
            let grad = of_projections.narrow(2, index * n, n)?;
            slots.weight_gradients(matrices, (&inputs, None), &grad, gradients)?;
            if self.xs.track_op() || weights.is_some() {
                let rows = if saved.before.is_some() { slots.slots } else { 1 };
                let term = slots.input_gradient(matrices, &grad, rows)?;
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
                slots.sum(&of_inputs, Some(before), (self.xs.shape(), DType::F32))?.run()?;
        }
        gradients.add(&self.xs, || Ok(of_inputs));
        Ok(())
    }
}
