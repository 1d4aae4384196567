//! The gradients of a product with `ExpertWeights`, LoRA adapter included.

use candle_core::{DType, Result, Tensor};

use super::dot_rows;
use super::node::{Gradients, Value};
use crate::ops::stepwise::{PairIds, call, reshaped};
use crate::spec::{GradientSpec, InputGradientSpec, Operands, PairRows, WeightGradientSpec};
use crate::tensors::copy;
use crate::weights::ExpertWeights;

fn pair_rows(operands: &mut Operands, what: &str, tensor: &Tensor) -> Result<PairRows> {
    Ok(PairRows { rows: operands.rows(what, tensor)?, per_token: tensor.dims()[1] })
}

impl PairIds {
    /// F32 `[T, inputs, K]`: the gradient of a product's input.
    pub fn input_gradient(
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
        let ((pairs, w, x, g), (trained, is_transposed)) = (kept(), weights.trained());
        gradients.add_to_weights(trained, move || {
            let (rows, columns) = if is_transposed { (&x, &g) } else { (&g, &x) };
            pairs.outer_sum(rows, columns, w.scales(), w.stored().dtype())
        });
        if let Some(scale) = weights.scales() {
            let (pairs, w, x, g) = kept();
            gradients.add_to_weights(scale, move || {
                let dots = dot_rows(&pairs.product(&w.bare(), &x)?, &g)?;
                pairs.outer_sum(&dots, &pairs.ones(&g)?, None, DType::F32)
            });
        }
        if let Some(bias) = weights.biases() {
            let (pairs, g, gains) = (self.clone(), grad.clone(), gains.cloned());
            gradients.add_to_weights(bias, move || {
                pairs.outer_sum(&g, &gains.map_or_else(|| pairs.ones(&g), Ok)?, None, DType::F32)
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

    /// `value`, the product of `weights` and `xs`, as a node of candle's graph. `rows` is `xs`,
    /// detached, as `[T, inputs, K]`.
    pub fn track(
        self,
        value: Value,
        weights: &ExpertWeights,
        xs: &Tensor,
        rows: Tensor,
    ) -> Result<Tensor> {
        let tracked = [xs].into_iter().chain(weights.tensors());
        let inputs = rows.dims()[1];
        let (op, weights, xs) = (self.op, weights.clone(), xs.clone());
        value.track(op, tracked, move |_, grad, gradients| {
            let grad = reshaped(grad, (self.tokens, self.slots, weights.dims().1))?;
            self.weight_gradients(&weights, (&rows, None), &grad, gradients)?;
            let (pairs, weights) = (self.clone(), weights.clone());
            gradients.add(&xs, move || pairs.input_gradient(&weights, &grad, inputs));
            Ok(())
        })
    }
}
