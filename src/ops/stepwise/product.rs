//! A product with `ExpertWeights`, LoRA adapter included.
//!
//! Rows of pairs are detached tensors `[T, C, W]`, of which slot `s` takes row `s % C`.

use candle_core::{DType, Result, Shape, Tensor};

use super::{call, reshaped};
use crate::ops::backward::node::Value;
use crate::ops::call::Call;
use crate::spec::{GradientSpec, MulMatIdSpec, Operands, Pairs, SlotSumSpec, Spec, checked_shape};
use crate::tensors::copy;
use crate::weights::ExpertWeights;

/// The matrix that each slot of each token picks.
#[derive(Clone)]
pub(in crate::ops) struct PairIds {
    pub op: &'static str,
    /// `[.., slots]`. `None` is one slot that picks matrix 0.
    pub ids: Option<Tensor>,
    pub tokens: usize,
    pub slots: usize,
    pub first_id: u32,
    pub experts: usize,
}

impl PairIds {
    pub fn pairs(&self, operands: &mut Operands) -> Result<Pairs> {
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
    pub fn product(&self, weights: &ExpertWeights, xs: &Tensor) -> Result<Tensor> {
        let base = self.base(weights, xs, DType::F32)?.run()?;
        match weights.low_rank() {
            Some([a, b]) => base + self.product(b, &self.product(a, xs)?)?,
            None => Ok(base),
        }
    }

    /// Sums F32 `terms` `[T, k, W]` over the slots, each times its entry of `weights` `[T, k, 1]`.
    pub fn sum(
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
        self.track(Value(storage, shape), weights, xs, rows)
    }
}
