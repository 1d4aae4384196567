//! Whether a tensor lies within its storage.
//!
//! Safe code can make one that does not, with `Tensor::from_storage`, a custom op or `unfold`.
//! candle then panics on the CPU, but kernels here would read and write outside the storage.

use candle_core::{CpuStorage, Result, Storage, Tensor, bail};

use super::check_size;

/// The length of whichever vector or slice `$storage` holds. No kernel reads the other types.
macro_rules! len {
    ($storage:expr, $kind:ident) => {
        match $storage {
            $kind::U8(values) => values.len(),
            $kind::U32(values) => values.len(),
            $kind::I32(values) => values.len(),
            $kind::I64(values) => values.len(),
            $kind::F16(values) => values.len(),
            $kind::BF16(values) => values.len(),
            $kind::F32(values) => values.len(),
            $kind::F64(values) => values.len(),
            _ => usize::MAX,
        }
    };
}

/// How many elements `storage` has room for.
fn capacity(storage: &Storage) -> usize {
    match storage {
        Storage::Cpu(storage) => len!(storage, CpuStorage),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => {
            use candle_core::cuda::CudaStorageSlice;
            len!(&storage.slice, CudaStorageSlice)
        }
        #[cfg(feature = "metal")]
        Storage::Metal(storage) => {
            use candle_core::backend::BackendStorage;
            storage.buffer().length() / storage.dtype().size_in_bytes().max(1)
        }
        // A device without its feature, which the call itself refuses.
        #[allow(unreachable_patterns, reason = "a build may have both features")]
        _ => usize::MAX,
    }
}

/// Refuses a tensor whose size overflows, or that reaches past the end of its storage.
pub(crate) fn check_view(op: &str, what: &str, tensor: &Tensor) -> Result<()> {
    check_size(op, tensor.dims())?;
    if tensor.elem_count() == 0 {
        return Ok(());
    }
    let (storage, layout) = tensor.storage_and_layout();
    // An in-place op is free to replace the storage, and kernels go by the storage's type.
    if storage.dtype() != tensor.dtype() {
        let (expected, got) = (tensor.dtype(), storage.dtype());
        bail!("{op}: expected {what} to have a storage of its type {expected:?}, got {got:?}")
    }
    let axes = layout.dims().iter().zip(layout.stride());
    let last = axes.fold(layout.start_offset(), |last, (&size, &stride)| {
        last.saturating_add((size - 1).saturating_mul(stride))
    });
    let len = capacity(&storage);
    if last >= len {
        bail!(
            "{op}: expected {what} to lie within its storage of {len} elements, got shape {:?} \
             that reaches element {last}",
            layout.dims()
        )
    }
    Ok(())
}
