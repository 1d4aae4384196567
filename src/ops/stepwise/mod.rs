//! Forward passes made of several calls of a backend, for what the fused kernels do not do: LoRA
//! adapters, transposed weights, and keeping values for a backward pass.

mod experts;
mod product;

use candle_core::{Result, Shape, Tensor};

use super::call::Call;
use crate::spec::{GradientSpec, Operands, Spec, checked_shape};
use crate::tensors::copy;

pub(super) use experts::{Pass, Saved};
pub(super) use product::PairIds;

pub(super) fn call(spec: GradientSpec, operands: Operands, dims: &[usize]) -> Result<Call> {
    let shape = checked_shape(operands.op, dims)?;
    Ok(Call::new(Spec::Gradient(Box::new(spec)), operands, shape))
}

/// `tensor`, detached, in another shape.
pub(super) fn reshaped(tensor: &Tensor, shape: impl Into<Shape>) -> Result<Tensor> {
    match tensor.elem_count() {
        0 => Tensor::zeros(shape, tensor.dtype(), tensor.device()),
        _ => copy::contiguous(&tensor.detach())?.reshape(shape.into()),
    }
}
