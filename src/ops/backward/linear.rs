//! A product with `ExpertWeights`, adapter included, and its gradients.
//!
//! Rows of pairs are detached tensors `[T, C, W]`, of which slot `s` takes row `s % C`.

use candle_core::{DType, Result, Shape, Tensor};

use super::node::{Gradients, Value};
use super::{call, dot_rows, reshaped};
use crate::ops::call::Call;
use crate::ops::copy;
use crate::ops::weights::ExpertWeights;
use crate::spec::{
    GradientSpec, InputGradientSpec, MulMatIdSpec, Operands, PairRows, Pairs, SlotSumSpec, Spec,
    WeightGradientSpec, checked_shape,
};

/// The matrix that each slot of each token picks.
#[derive(Clone)]
pub(in crate::ops) struct Slots {
    pub op: &'static str,
    /// `[.., slots]`. `None` is one slot that picks matrix 0.
    pub ids: Option<Tensor>,
    pub tokens: usize,
    pub slots: usize,
    pub first_id: u32,
    pub experts: usize,
}

fn pair_rows(operands: &mut Operands, what: &str, tensor: &Tensor) -> Result<PairRows> {
    Ok(PairRows { rows: operands.rows(what, tensor)?, per_token: tensor.dims()[1] })
}

impl Slots {
    fn pairs(&self, operands: &mut Operands) -> Result<Pairs> {
        let &Self { tokens, slots, first_id, experts, .. } = self;
        let ids = operands.optional_rows("ids", self.ids.as_ref())?;
        Ok(Pairs { ids, tokens, slots, first_id, experts })
    }

    /// The product without the adapter.
    fn base(&self, weights: &ExpertWeights, xs: &Tensor, out_dtype: DType) -> Result<Call> {
        let mut operands = Operands::new(self.op, xs);
        let Pairs { ids, tokens, slots, first_id, .. } = self.pairs(&mut operands)?;
        let weights = weights.matrices(&mut operands)?;
        let shape = checked_shape(self.op, &[tokens, slots, weights.n])?;
        // Rows for no slots are never read, but a spec has at least one for each token.
        let (inputs, xs) = (xs.dims()[1].max(1), operands.rows("xs", xs)?);
        let spec = MulMatIdSpec { weights, tokens, slots, inputs, xs, ids, first_id, out_dtype };
        Ok(Call::new(Spec::MulMatId(spec), operands, shape))
    }

    /// F32 `[T, k, N]`.
    pub(super) fn product(&self, weights: &ExpertWeights, xs: &Tensor) -> Result<Tensor> {
        let base = self.base(weights, xs, DType::F32)?.run()?;
        match weights.low_rank() {
            Some([a, b]) => base + self.product(b, &self.product(a, xs)?)?,
            None => Ok(base),
        }
    }

    /// F32 `[T, inputs, K]`: the gradient of a product's input.
    pub(super) fn input_gradient(
        &self,
        weights: &ExpertWeights,
        grad: &Tensor,
        inputs: usize,
    ) -> Result<Tensor> {
        let mut operands = Operands::new(self.op, grad);
        let spec = GradientSpec::Input(InputGradientSpec {
            weights: weights.matrices(&mut operands)?,
            pairs: self.pairs(&mut operands)?,
            grads: pair_rows(&mut operands, "the gradient", grad)?,
            inputs,
        });
        let base = call(spec, operands, &[self.tokens, inputs, weights.dims().2])?.run()?;
        let Some([a, b]) = weights.low_rank() else { return Ok(base) };
        base + self.input_gradient(a, &self.input_gradient(b, grad, self.slots)?, inputs)?
    }

    /// `[E, N, K]`: for each expert, the sum of its pairs' outer products, times its `scale`.
    fn outer_sum(
        &self,
        grad: &Tensor,
        xs: &Tensor,
        scale: Option<&Tensor>,
        out_dtype: DType,
    ) -> Result<Tensor> {
        let mut operands = Operands::new(self.op, grad);
        let (n, k) = (grad.dims()[2], xs.dims()[2]);
        let scale = scale.map(|scale| copy::to_dtype(&reshaped(scale, self.experts)?, DType::F32));
        let spec = GradientSpec::Weight(WeightGradientSpec {
            pairs: self.pairs(&mut operands)?,
            grads: pair_rows(&mut operands, "the gradient", grad)?,
            xs: pair_rows(&mut operands, "xs", xs)?,
            n,
            k,
            scale: operands.optional_rows("the weights' scale", scale.transpose()?.as_ref())?,
            out_dtype,
        });
        call(spec, operands, &[self.experts, n, k])?.run()
    }

    /// `[T, 1, 1]`, with no memory.
    fn ones(&self, beside: &Tensor) -> Result<Tensor> {
        Tensor::ones((), DType::F32, beside.device())?.broadcast_as((self.tokens, 1, 1))
    }

    /// Adds the gradients of all that `weights` holds. `grad` has one row for each token or for
    /// each slot. If `gains` `[T, k, 1]` multiplied the product, `xs` has been multiplied by them.
    pub(super) fn weight_gradients(
        &self,
        weights: &ExpertWeights,
        (xs, gains): (&Tensor, Option<&Tensor>),
        grad: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<()> {
        let kept = || (self.clone(), weights.clone(), xs.clone(), grad.clone());
        let ((slots, w, x, g), (trained, is_transposed)) = (kept(), weights.trained());
        gradients.add_to_weights(trained, move || {
            let (rows, columns) = if is_transposed { (&x, &g) } else { (&g, &x) };
            slots.outer_sum(rows, columns, w.scales(), w.stored().dtype())
        });
        if let Some(scale) = weights.scales() {
            let (slots, w, x, g) = kept();
            gradients.add_to_weights(scale, move || {
                let dots = dot_rows(&slots.product(&w.bare(), &x)?, &g)?;
                slots.outer_sum(&dots, &slots.ones(&g)?, None, DType::F32)
            });
        }
        if let Some(bias) = weights.biases() {
            let (slots, g, gains) = (self.clone(), grad.clone(), gains.cloned());
            gradients.add_to_weights(bias, move || {
                slots.outer_sum(&g, &gains.map_or_else(|| slots.ones(&g), Ok)?, None, DType::F32)
            });
        }
        let Some([a, b]) = weights.low_rank() else { return Ok(()) };
        if a.tracks_gradients() {
            let grad = self.input_gradient(b, grad, self.slots)?;
            self.weight_gradients(a, (xs, None), &grad, gradients)?;
        }
        if b.tracks_gradients() {
            self.weight_gradients(b, (&self.product(a, xs)?, None), grad, gradients)?;
        }
        Ok(())
    }

    /// Sums F32 `terms` `[T, k, W]` over the slots, each times its entry of `weights` `[T, k, 1]`.
    pub(super) fn sum(
        &self,
        terms: &Tensor,
        weights: Option<&Tensor>,
        (shape, out_dtype): (&Shape, DType),
    ) -> Result<Call> {
        let mut operands = Operands::new(self.op, terms);
        let weights = weights.map(|weights| weights.squeeze(2)).transpose()?;
        let spec = GradientSpec::SlotSum(SlotSumSpec {
            pairs: self.pairs(&mut operands)?,
            terms: operands.rows("the products", terms)?,
            width: terms.dims()[2],
            weights: operands.optional_rows("the routing's weights", weights.as_ref())?,
            out_dtype,
        });
        call(spec, operands, shape.dims())
    }

    /// A validated product that has an adapter or tracks gradients. `xs` has `inputs` rows for each
    /// token, and the result has `shape` and `dtype`.
    pub fn multiply(
        self,
        weights: &ExpertWeights,
        (xs, inputs): (&Tensor, usize),
        (shape, dtype): (Shape, DType),
    ) -> Result<Tensor> {
        let rows = reshaped(xs, (self.tokens, inputs, weights.dims().2))?;
        let storage = if weights.low_rank().is_none() {
            Value::of(&self.base(weights, &rows, dtype)?)?.0
        } else {
            let ys = copy::to_dtype(&self.product(weights, &rows)?, dtype)?;
            if !(xs.track_op() || weights.tracks_gradients()) {
                return ys.reshape(shape);
            }
            Value::copy_of(&ys)?.0
        };
        let tracked = [xs].into_iter().chain(weights.tensors());
        let (op, weights, xs) = (self.op, weights.clone(), xs.clone());
        Value(storage, shape).track(op, tracked, move |_, grad, gradients| {
            let grad = reshaped(grad, (self.tokens, self.slots, weights.dims().1))?;
            self.weight_gradients(&weights, (&rows, None), &grad, gradients)?;
            let (slots, weights) = (self.clone(), weights.clone());
            gradients.add(&xs, move || slots.input_gradient(&weights, &grad, inputs));
            Ok(())
        })
    }
}
