//! candle's copies, made to fail with an error. On the CPU they abort when memory runs out, and a
//! broadcast view can claim any size. On a GPU they cannot take an empty tensor.

use candle_core::{DType, Device, Result, Tensor};

use crate::memory;

fn check_room(tensor: &Tensor, dtype: DType) -> Result<()> {
    if tensor.device().is_cpu() {
        let bytes = tensor.elem_count().saturating_mul(dtype.size_in_bytes());
        // The optimiser would drop an allocation that nothing uses.
        std::hint::black_box(memory::reserve::<u8>(bytes)?);
    }
    Ok(())
}

pub(crate) fn zeros(dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    check_room(&Tensor::zeros((), dtype, device)?.broadcast_as(dims)?, dtype)?;
    Tensor::zeros(dims, dtype, device)
}

pub(crate) fn to_dtype(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        return Ok(tensor.clone());
    }
    let device = tensor.device();
    if tensor.elem_count() == 0 && !device.is_cpu() {
        return Tensor::zeros(tensor.shape(), dtype, device);
    }
    // Metal has no cast from F64.
    if tensor.dtype() == DType::F64 && device.is_metal() {
        return to_dtype(&tensor.to_device(&Device::Cpu)?, dtype)?.to_device(device);
    }
    check_room(tensor, dtype)?;
    tensor.to_dtype(dtype)
}

pub(crate) fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    if !tensor.is_contiguous() {
        check_room(tensor, tensor.dtype())?;
    }
    tensor.contiguous()
}
