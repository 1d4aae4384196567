//! candle's copies, made to fail with an error. On the CPU they abort when memory runs out, and a
//! broadcast view can claim any size.

use candle_core::{DType, Result, Tensor};

use crate::cpu::memory;

fn check_room(tensor: &Tensor, dtype: DType) -> Result<()> {
    if tensor.device().is_cpu() {
        let bytes = tensor.elem_count().saturating_mul(dtype.size_in_bytes());
        // The optimiser would drop an allocation that nothing uses.
        std::hint::black_box(memory::reserve::<u8>(bytes, false)?);
    }
    Ok(())
}

pub(crate) fn to_dtype(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() != dtype {
        check_room(tensor, dtype)?;
    }
    tensor.to_dtype(dtype)
}

pub(crate) fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    if !tensor.is_contiguous() {
        check_room(tensor, tensor.dtype())?;
    }
    tensor.contiguous()
}
