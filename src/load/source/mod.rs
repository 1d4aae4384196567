//! Where tensors come from. A source says which names it has, and gives a tensor's stored type, its
//! shape and its bytes.

mod file;
mod files;
pub(super) mod safetensors;
mod stored;
mod var_builder;

use candle_core::{DType, Result, Tensor, bail};
use candle_nn::Init;

pub(super) use file::DataFile;
pub(super) use files::{Entry, TensorFiles};
pub(super) use stored::{Bytes, StoredTensor, StoredType};
pub(super) use var_builder::{BuilderSource, ShardedSource};

/// What a `VarMap` fills a new matrix with: transformers' default.
pub(super) const RANDOM: Init = Init::Randn { mean: 0.0, stdev: 0.02 };

/// What a tensor is for. A file ignores this. A `VarBuilder` casts and moves what it reads, and a
/// `VarMap` makes what it lacks, so they must be told.
#[derive(Clone, Copy)]
pub(super) enum Role {
    /// A router's weight, a bias or a norm, which is never rounded, and how a `VarMap` fills it.
    Exact(Init),
    /// Matrices that the layer multiplies as they are, if the source has them as a `Tensor`.
    Kept,
    /// Matrices that are copied on the host.
    Copied,
    /// What a tool packed, which is stored in this type.
    Codes(DType),
    /// The scales or biases of quantised matrices, in any type.
    Scales,
}

/// A copy of a variable would get no gradient, and would miss every optimiser step.
pub(super) fn refuse_variable(name: &str, tensor: Option<&Tensor>, advice: &str) -> Result<()> {
    if tensor.is_some_and(Tensor::track_op) {
        bail!("{name} tracks gradients, which a copy of it would lose: {advice}")
    }
    Ok(())
}

pub(super) trait Source {
    fn contains(&self, name: &str) -> bool;

    /// The names that start with `prefix`, if the source can list its tensors.
    fn names_under(&self, _prefix: &str) -> Option<Vec<&str>> {
        None
    }

    /// The tensor `name`, in the first of `shapes` that it has.
    fn open(&self, name: &str, shapes: &[&[usize]], role: Role) -> Result<StoredTensor<'_>>;

    /// Whether the tensors that it gives are its own, so that they may share a variable's storage.
    fn holds_tensors(&self) -> bool {
        false
    }

    /// Whether a tensor comes in the type that its role asks for, whatever it is stored in.
    fn casts(&self) -> bool;
}
