//! Hands CPU tensors to the loops of `cpu::rowwise`, and their results back.

use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, Tensor, bail};

use super::backward::node::Value;
use crate::cpu::rowwise::F32Rows;
use crate::spec::Rows;
use crate::tensors::copy;

/// Calls `read` with the rows along the last dimension of `tensor`, copied only if they are not F32
/// or their entries lie apart.
pub(super) fn with_rows<T>(tensor: &Tensor, read: impl FnOnce(&F32Rows) -> Result<T>) -> Result<T> {
    let (mut tensor, last) = (copy::to_dtype(&tensor.detach(), DType::F32)?, tensor.rank() - 1);
    if tensor.stride()[last] != 1 {
        tensor = copy::contiguous(&tensor)?;
    }
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(CpuStorage::F32(values)) = &*storage else { bail!("expected a CPU tensor") };
    let (count, width) = (tensor.dims()[..last].iter().product(), tensor.dims()[last]);
    read(&F32Rows { values, rows: Rows::along(0, DType::F32, layout, last), count, width })
}

/// A small tensor's entries, in order.
pub(super) fn entries(tensor: &Tensor) -> Result<Vec<f32>> {
    copy::to_dtype(&copy::contiguous(&tensor.detach())?, DType::F32)?.flatten_all()?.to_vec1()
}

pub(super) fn tensor(values: Vec<f32>, shape: &Shape) -> Result<Tensor> {
    Tensor::from_vec(values, shape.clone(), &Device::Cpu)
}

pub(super) fn value(values: Vec<f32>, shape: &Shape) -> Value {
    Value(Storage::Cpu(CpuStorage::F32(values)), shape.clone())
}
