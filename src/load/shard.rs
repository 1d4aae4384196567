//! Reads a range of experts, and no byte of the others.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::{Shard, ShardedVarBuilder, SimpleBackend};
use candle_nn::{Init, VarBuilder};

use crate::ops::experts::Experts;

/// The ids of `len` experts from `first` on, in a layer of `count`.
pub(super) fn checked_range(first: usize, len: usize, count: usize) -> Result<Range<usize>> {
    match first.checked_add(len) {
        Some(end) if len > 0 && end <= count => Ok(first..end),
        _ => bail!("expected a range of 1 or more within {count} experts, got {len} from {first}"),
    }
}

/// `experts` with the ids `held`: a shard, unless they are all of a layer's `count`.
pub(super) fn placed(experts: Experts, held: &Range<usize>, count: usize) -> Result<Experts> {
    Ok(if held.len() == count { experts } else { experts.first_id(held.start.try_into()?) })
}

/// Safetensors files as a plain `VarBuilder`'s backend, which by itself reads only whole tensors.
pub(super) struct Files<'a> {
    root: ShardedVarBuilder<'a>,
    /// The entries to read along each tensor's first dimension, and how many it has.
    entries: Option<(Range<usize>, usize)>,
}

impl<'a> Files<'a> {
    /// The tensors of `vb`, whole.
    pub fn whole(vb: &ShardedVarBuilder<'a>) -> VarBuilder<'a> {
        Self { root: vb.root(), entries: None }.at(vb)
    }

    /// The tensors of `vb`, taken for stacks of `count` experts of which only `held` show.
    pub fn stacks(vb: &ShardedVarBuilder<'a>, held: Range<usize>, count: usize) -> VarBuilder<'a> {
        Self { root: vb.root(), entries: Some((held, count)) }.at(vb)
    }

    fn at(self, vb: &ShardedVarBuilder) -> VarBuilder<'a> {
        let root = VarBuilder::from_backend(Box::new(self), vb.dtype(), vb.device().clone());
        let prefix = vb.prefix();
        if prefix.is_empty() { root } else { root.pp(prefix) }
    }

    /// Entry `expert` of the tensor `name`, which must have the shape `stored`, on the host.
    fn entry(&self, name: &str, stored: &[usize], expert: usize, dtype: DType) -> Result<Tensor> {
        let host = self.root.clone().set_device(Device::Cpu);
        let part = Shard { dim: 0, rank: expert, world_size: stored[0] };
        // candle indexes the shape unchecked, so it panics on a scalar. It tells a rank only by
        // reading the whole tensor.
        let read = AssertUnwindSafe(|| host.get_with_hints_dtype(stored, name, part, dtype));
        let Ok(entry) = catch_unwind(read) else {
            bail!("expected shape {stored:?}, got a scalar")
        };
        let entry = entry?;
        if entry.dims()[0] != 1 || entry.dims()[1..] != stored[1..] {
            let mut found = entry.dims().to_vec();
            found[0] *= stored[0];
            bail!("expected shape {stored:?}, got {found:?}")
        }
        Ok(entry)
    }
}

impl SimpleBackend for Files<'_> {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, on: &Device) -> Result<Tensor> {
        let Some((held, count)) = &self.entries else {
            let vb = self.root.clone().set_device(on.clone());
            return vb.get_with_hints_dtype(shape, name, Shard::default(), dtype);
        };
        let stored = [&[*count], &shape.dims()[1..]].concat();
        // The file vouches for the shape before anything that large is allocated.
        let mut first = Some(self.entry(name, &stored, held.start, dtype)?);
        let stack = Tensor::zeros(shape, dtype, &Device::Cpu)?;
        for (index, expert) in held.clone().enumerate() {
            let entry =
                first.take().map_or_else(|| self.entry(name, &stored, expert, dtype), Ok)?;
            stack.slice_set(&entry, 0, index)?;
        }
        stack.to_device(on)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> Result<Tensor> {
        self.root.get_unchecked_dtype(name, dtype)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.root.contains_tensor(name)
    }
}
