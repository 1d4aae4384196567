//! A view that candle has no op for.

use candle_core::{Result, Tensor, bail};

/// Every other entry along `dim`, whose size is even, from entry `first` on, which is 0 or 1. It
/// shares the tensor's storage.
pub(crate) fn every_other(tensor: &Tensor, dim: usize, first: usize) -> Result<Tensor> {
    let (half, last) = (tensor.dim(dim)? / 2, tensor.rank() - 1);
    // `reshape` would copy any other layout.
    if tensor.is_contiguous() || tensor.elem_count() == 0 {
        let mut pairs = tensor.dims().to_vec();
        pairs.splice(dim..=dim, [half, 2]);
        return tensor.reshape(pairs)?.narrow(dim + 1, first, 1)?.squeeze(dim + 1);
    }
    let swapped = tensor.transpose(dim, last)?;
    if swapped.is_contiguous() {
        return every_other(&swapped, last, first)?.transpose(dim, last);
    }
    // `unfold` has no backward pass of its own.
    if tensor.track_op() {
        bail!(
            "expected interleaved weights that track gradients to be contiguous or transposed, \
             got strides {:?}",
            tensor.stride()
        )
    }
    tensor.narrow(dim, first, 2 * half - 1)?.unfold(dim, 1, 2)?.squeeze(last + 1)
}
