//! Backward passes, and what joins them to candle's graph.
//!
//! Each op is one node, whose backward works on detached tensors. candle allocates and adds twice
//! the size of every gradient that passes through its graph, so the fewer do, the better.

pub(crate) mod direct;
mod experts;
mod linear;
pub(super) mod node;
pub(super) mod router;
mod second_order;
pub(super) mod softmax;

use candle_core::{DType, Result, Tensor};

use crate::tensors::copy;

/// Undoes a broadcast from `dims`. The result keeps the rank of `tensor`.
fn sum_to(tensor: &Tensor, dims: &[usize]) -> Result<Tensor> {
    let dims = [&vec![1; tensor.rank() - dims.len()], dims].concat();
    let axes: Vec<_> = (0..dims.len()).filter(|&axis| dims[axis] != tensor.dims()[axis]).collect();
    match tensor.elem_count() {
        // candle's GPU kernels cannot take an empty tensor.
        0 => Tensor::zeros(dims, tensor.dtype(), tensor.device()),
        _ if axes.is_empty() => Ok(tensor.clone()),
        _ => tensor.sum_keepdim(axes),
    }
}

/// F32 `[T, k, 1]`: the dot products of the rows of `pairs` `[T, k, W]` with those of `others`,
/// which is `[T, k, W]` or `[T, 1, W]`.
fn dot_rows(pairs: &Tensor, others: &Tensor) -> Result<Tensor> {
    let products = pairs.broadcast_mul(&copy::to_dtype(others, DType::F32)?)?;
    sum_to(&products, &[pairs.dims()[0], pairs.dims()[1], 1])
}
