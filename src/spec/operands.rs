//! The buffers that a call reads, and strided views of them.

use candle_core::{DType, Layout, Result, Tensor};

use super::{check_device, check_view};

/// A strided tensor seen as numbered rows. Entry `i` of row `r` is element
/// `start(r) + i * step` of buffer `buffer`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rows {
    pub buffer: usize,
    pub dtype: DType,
    pub offset: usize,
    /// Size and stride of the axes that number the rows, outermost first, merged where they can
    /// be. None has size 1, so a single row has none.
    pub axes: Vec<(usize, usize)>,
    pub step: usize,
}

impl Rows {
    /// The rows of `layout` that run along `dim`.
    pub fn along(buffer: usize, dtype: DType, layout: &Layout, dim: usize) -> Self {
        let mut axes: Vec<(usize, usize)> = Vec::new();
        for (axis, (&size, &stride)) in layout.dims().iter().zip(layout.stride()).enumerate() {
            match axes.last_mut() {
                _ if axis == dim || size == 1 => {}
                Some(outer) if outer.1 == size * stride => *outer = (outer.0 * size, stride),
                _ => axes.push((size, stride)),
            }
        }
        let step = if layout.dims()[dim] > 1 { layout.stride()[dim] } else { 1 };
        Self { buffer, dtype, offset: layout.start_offset(), axes, step }
    }

    /// [`along`](Self::along) for a new, contiguous tensor.
    pub fn contiguous(dtype: DType, dims: &[usize], dim: usize) -> Self {
        let [outer, inner] = [&dims[..dim], &dims[dim + 1..]].map(|dims| dims.iter().product());
        let (axes, step) = match dims[dim] {
            0 | 1 => ([(outer * inner, 1), (1, 1)], 1),
            len => ([(outer, len * inner), (inner, 1)], inner),
        };
        let axes = axes.into_iter().filter(|axis| axis.0 != 1).collect();
        Self { buffer: 0, dtype, offset: 0, axes, step }
    }

    #[inline]
    pub fn start(&self, mut row: usize) -> usize {
        let Some((outermost, inner)) = self.axes.split_first() else { return self.offset };
        let mut start = self.offset;
        for &(size, stride) in inner.iter().rev() {
            start += row % size * stride;
            row /= size;
        }
        start + row * outermost.1
    }
}

/// The distinct storages that a call reads, each held by one tensor. Specs name them by index.
/// Buffer 0 is the op's main input, whose device picks the backend.
#[derive(Debug)]
pub(crate) struct Operands {
    pub op: &'static str,
    main: Tensor,
    /// Each with its [`storage_key`].
    others: Vec<(usize, Tensor)>,
}

/// Equal for two live tensors exactly when they share storage.
pub(crate) fn storage_key(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}

pub(crate) fn share_storage(a: &Tensor, b: &Tensor) -> bool {
    storage_key(a) == storage_key(b)
}

impl Operands {
    pub fn new(op: &'static str, main: &Tensor) -> Self {
        Self { op, main: main.detach(), others: Vec::new() }
    }

    /// The index of `tensor`'s storage. Each storage is listed once, so that it is locked once.
    pub fn buffer(&mut self, what: &str, tensor: &Tensor) -> Result<usize> {
        check_device(self.op, what, tensor, &self.main)?;
        check_view(self.op, what, tensor)?;
        if tensor.id() == self.main.id() {
            return Ok(0);
        }
        let key = storage_key(tensor);
        if key == storage_key(&self.main) {
            return Ok(0);
        }
        Ok(1 + self.others.iter().position(|entry| entry.0 == key).unwrap_or_else(|| {
            self.others.push((key, tensor.detach()));
            self.others.len() - 1
        }))
    }

    pub fn rows_along(&mut self, what: &str, tensor: &Tensor, dim: usize) -> Result<Rows> {
        Ok(Rows::along(self.buffer(what, tensor)?, tensor.dtype(), tensor.layout(), dim))
    }

    /// Rows along the last dimension of a tensor of rank 1 or more.
    pub fn rows(&mut self, what: &str, tensor: &Tensor) -> Result<Rows> {
        self.rows_along(what, tensor, tensor.rank() - 1)
    }

    pub fn optional_rows(&mut self, what: &str, tensor: Option<&Tensor>) -> Result<Option<Rows>> {
        tensor.map(|tensor| self.rows(what, tensor)).transpose()
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.main].into_iter().chain(self.others.iter().map(|entry| &entry.1))
    }
}
