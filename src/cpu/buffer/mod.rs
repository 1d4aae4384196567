//! The memory of a call's tensors: those that it reads, and the new ones that it fills.

mod strided;

use candle_core::{CpuStorage, DType, Result, bail};

use crate::memory;
pub(super) use strided::{Strided, row_of};

/// Evaluates `$body` with the vector inside a storage of any type that an op takes.
macro_rules! with_vec {
    ($storage:expr, |$values:ident| $body:expr, else $other:expr) => {
        match $storage {
            CpuStorage::F32($values) => $body,
            CpuStorage::F16($values) => $body,
            CpuStorage::BF16($values) => $body,
            CpuStorage::F64($values) => $body,
            CpuStorage::U8($values) => $body,
            CpuStorage::U32($values) => $body,
            CpuStorage::I32($values) => $body,
            CpuStorage::I64($values) => $body,
            _ => $other,
        }
    };
}

/// A storage's memory, which the threads of one call share. It does not keep the storage alive.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    start: *mut u8,
    dtype: DType,
}

// SAFETY: every access is `unsafe`, and leaves it to the caller to keep threads apart.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// For reading only.
    pub fn of(storage: &CpuStorage) -> Result<Self> {
        use candle_core::backend::BackendStorage;
        let dtype = storage.dtype();
        let start = with_vec!(storage, |v| v.as_ptr().cast_mut().cast(), else bail!("no op takes {dtype:?}"));
        Ok(Self { start, dtype })
    }

    pub fn of_mut(storage: &mut CpuStorage) -> Result<Self> {
        let dtype = Self::of(storage)?.dtype;
        let start =
            with_vec!(storage, |v| v.as_mut_ptr().cast(), else unreachable!("`of` took it"));
        Ok(Self { start, dtype })
    }

    /// The address of element `index`, which need not exist.
    #[inline(always)]
    pub fn address(self, index: usize) -> *mut u8 {
        self.start.wrapping_add(index.wrapping_mul(self.dtype.size_in_bytes()))
    }
}

/// A new storage that a kernel fills.
pub(super) struct Output {
    storage: CpuStorage,
    buffer: Buffer,
    len: usize,
}

impl Output {
    pub fn new(dtype: DType, len: usize) -> Result<Self> {
        let mut storage = match dtype {
            DType::F32 => CpuStorage::F32(memory::reserve(len)?),
            DType::F16 => CpuStorage::F16(memory::reserve(len)?),
            DType::BF16 => CpuStorage::BF16(memory::reserve(len)?),
            DType::F64 => CpuStorage::F64(memory::reserve(len)?),
            DType::U32 => CpuStorage::U32(memory::reserve(len)?),
            _ => bail!("no op gives {dtype:?}"),
        };
        Ok(Self { buffer: Buffer::of_mut(&mut storage)?, storage, len })
    }

    pub fn buffer(&self) -> Buffer {
        self.buffer
    }

    /// # Safety
    /// Every element has been written.
    pub unsafe fn finish(mut self) -> CpuStorage {
        // SAFETY: the capacity is `len`, and the caller promises the contents.
        unsafe { with_vec!(&mut self.storage, |v| v.set_len(self.len), else ()) };
        self.storage
    }
}
