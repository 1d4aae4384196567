//! Matrix products in which ids choose each row's matrix.

use candle_core::{DType, Result, Tensor};

use super::call::Call;
use super::stepwise::PairIds;
use crate::spec::{MulMatIdSpec, Operands, Spec, count_inputs, count_tokens};
use crate::weights::ExpertWeights;

/// `out[t, s, :] = weights[ids[t, s]] · xs[t, s % C, :]`.
///
/// `xs` is `[T, C, K]`, or `[T, K]` for C = 1, in F32, F16 or BF16. `ids` is `[T, k]` in U32, I32
/// or I64. The result is `[T, k, N]` in the type of `xs`. An id may repeat; one that is negative
/// or too large gives a row of zeros. Gradients reach `xs`, in any format, and dense weights, scales,
/// biases and adapters.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// use candle_moe_ops::{ExpertWeights, mul_mat_id};
/// let matrices = Tensor::new(&[[[1f32, 0.]], [[0., 1.]]], &Device::Cpu)?;
/// let xs = Tensor::new(&[[3f32, 4.]], &Device::Cpu)?;
/// let ids = Tensor::new(&[[1i64, 0, -1]], &Device::Cpu)?;
/// let ys = mul_mat_id(&ExpertWeights::from_tensor(&matrices)?, &xs, &ids)?;
/// assert_eq!(ys.to_vec3::<f32>()?, [[[4.], [3.], [0.]]]);
/// # candle_core::Result::Ok(())
/// ```
///
/// # Errors
/// If a shape, type or device does not fit.
pub fn mul_mat_id(weights: &ExpertWeights, xs: &Tensor, ids: &Tensor) -> Result<Tensor> {
    let op = "mul_mat_id";
    if xs.track_op() || !weights.is_fusable() {
        let (experts, n, k) = weights.dims();
        let (tokens, inputs, slots) = count_inputs(op, xs, k, ids)?;
        let pairs = PairIds { op, ids: Some(ids.detach()), tokens, slots, first_id: 0, experts };
        return pairs.multiply(weights, (xs, inputs), ((tokens, slots, n).into(), xs.dtype()));
    }
    let mut operands = Operands::new(op, xs);
    let matrices = weights.matrices(&mut operands)?;
    let spec = MulMatIdSpec::new(&mut operands, matrices, xs, ids)?;
    let shape = (spec.tokens, spec.slots, spec.weights.n).into();
    Call::new(Spec::MulMatId(spec), operands, shape).run()
}

/// `xs` `[.., K]` through the first matrix of `weights`, to F32 `[.., N]`. Errors name `op`.
pub(crate) fn project(op: &'static str, weights: &ExpertWeights, xs: &Tensor) -> Result<Tensor> {
    project_to(op, weights, xs, DType::F32)
}

/// [`project`], to F32 or the type of `xs`.
pub(crate) fn project_to(
    op: &'static str,
    weights: &ExpertWeights,
    xs: &Tensor,
    out_dtype: DType,
) -> Result<Tensor> {
    let (experts, n, k) = weights.dims();
    let tokens = count_tokens(op, xs, k)?;
    let shape = [&xs.dims()[..xs.rank() - 1], &[n]].concat().into();
    if xs.track_op() || !weights.is_fusable() {
        let pairs = PairIds { op, ids: None, tokens, slots: 1, first_id: 0, experts };
        return pairs.multiply(weights, (xs, 1), (shape, out_dtype));
    }
    let mut operands = Operands::new(op, xs);
    let matrices = weights.matrices(&mut operands)?;
    let spec = MulMatIdSpec::projection(&mut operands, matrices, xs, out_dtype)?;
    Call::new(Spec::MulMatId(spec), operands, shape).run()
}
