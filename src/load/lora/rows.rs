//! How the rows of one of transformers' modules lie in a checkpoint's matrices.

use candle_core::{Result, Tensor};

#[derive(Clone, Copy)]
pub(super) enum Rows {
    All,
    /// Gate's, which is 0, or up's, in a module that has one after the other.
    Half(usize),
    /// The same, in one that has them in turn.
    Alternate(usize),
    /// Within each of this many heads, rows `i` and `i + D / 2` have become neighbours.
    Paired(usize),
}

impl Rows {
    /// The matrix's part of a module's `b` `[E, N, r]`.
    pub fn take(self, b: &Tensor) -> Result<Tensor> {
        let (count, n, rank) = b.dims3()?;
        match self {
            Self::All => Ok(b.clone()),
            Self::Half(index) => b.narrow(1, index * n / 2, n / 2),
            Self::Alternate(index) => b.reshape((count, n / 2, 2, rank))?.get_on_dim(2, index),
            Self::Paired(heads) => {
                b.reshape((count, heads, 2, (), rank))?.transpose(2, 3)?.reshape(b.shape())
            }
        }
    }

    /// The module's `b`, from the `parts` that its matrices have. These are the rows of the first.
    pub fn join(self, parts: &[Tensor]) -> Result<Tensor> {
        let (count, n, rank) = parts[0].dims3()?;
        match self {
            Self::All | Self::Half(_) => Tensor::cat(parts, 1),
            Self::Alternate(_) => Tensor::stack(parts, 2)?.reshape((count, 2 * n, rank)),
            Self::Paired(heads) => parts[0]
                .reshape((count, heads, (), 2, rank))?
                .transpose(2, 3)?
                .reshape((count, n, rank)),
        }
    }
}
