//! The keys and values of the tokens so far.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use crate::spec::{ACTIVATION_TYPES, check_device, check_dims, check_dtype};
use crate::tensors::copy;

const OP: &str = "KvCache::append";

/// One layer's keys and values, laid out for [`CausalAttention`](super::CausalAttention).
///
/// It stands in for candle's `ConcatKvCache::new(2)`. That one copies the whole cache for each token,
/// and cuts gradients. This one copies only when it doubles its room, and passes gradients. A clone
/// goes on by itself from the same tokens.
#[derive(Clone, Debug, Default)]
pub struct KvCache {
    len: usize,
    /// Keys `[B, G, room, D]` and values `[B, G, W, room]`, so that each head of either is a matrix whose
    /// rows `mul_mat_id` reads in order. They are written in place only while no clone shares them.
    stored: Option<Arc<[Tensor; 2]>>,
}

/// The dimension that counts tokens, in the stored keys and values.
const TOKEN_DIMS: [usize; 2] = [2, 3];

/// Applies `change` to the keys and to the values, with the dimension of their tokens.
fn both(change: impl Fn(usize, usize) -> Result<Tensor>) -> Result<[Tensor; 2]> {
    Ok([change(0, TOKEN_DIMS[0])?, change(1, TOKEN_DIMS[1])?])
}

impl KvCache {
    /// An empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of tokens that it holds.
    pub fn current_seq_len(&self) -> usize {
        self.len
    }

    /// Forgets every token.
    pub fn reset(&mut self) {
        *self = Self::new();
    }

    /// Adds `k` `[B, G, L, D]` and `v` `[B, G, L, W]`, and returns the keys and values of all tokens so
    /// far, in the same form. They are views of the cache, which later calls do not change.
    ///
    /// # Errors
    /// If a shape, type or device does not fit the other's or the earlier ones'. The cache then holds
    /// what it did.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        self.check(k, v)?;
        let (new, end) = ([k.clone(), v.t()?], self.len + k.dims()[2]);
        let earlier = self.stored.as_deref().into_iter().flatten();
        let stored = if earlier.chain(&new).any(Tensor::track_op) {
            self.joined(&new)?
        } else {
            self.written(&new, end)?
        };
        let [keys, values] = both(|part, dim| stored[part].narrow(dim, 0, end))?;
        (self.len, self.stored) = (end, Some(stored));
        Ok((keys, values.t()?))
    }

    fn check(&self, k: &Tensor, v: &Tensor) -> Result<()> {
        let (keys, values) = match self.stored.as_deref() {
            Some([keys, values]) => (keys.clone(), values.t()?),
            None => (k.clone(), v.clone()),
        };
        let (&[batch, groups, _, size], &[.., width], &[_, _, len, _]) =
            (keys.dims(), values.dims(), k.dims())
        else {
            bail!("{OP}: expected k and v [B, G, L, D], got {:?} and {:?}", k.dims(), v.dims())
        };
        for (what, new, earlier, size) in [("k", k, &keys, size), ("v", v, &values, width)] {
            check_dtype(OP, what, new, ACTIVATION_TYPES)?;
            check_dtype(OP, what, new, &[earlier.dtype()])?;
            check_dims(OP, what, new, &[batch, groups, len, size])?;
            check_device(OP, what, new, &keys)?;
        }
        Ok(())
    }

    /// The earlier tokens and the `new` ones, as a part of candle's graph.
    fn joined(&self, new: &[Tensor; 2]) -> Result<Arc<[Tensor; 2]>> {
        let join = |part: usize, dim: usize| match &self.stored {
            Some(stored) => {
                Tensor::cat(&[&stored[part].narrow(dim, 0, self.len)?, &new[part]], dim)
            }
            None => Ok(new[part].clone()),
        };
        both(join).map(Arc::new)
    }

    /// Storage that has the `new` tokens, up to `end`, after the earlier ones.
    fn written(&self, new: &[Tensor; 2], end: usize) -> Result<Arc<[Tensor; 2]>> {
        let write = |to: &Tensor, from: &Tensor, dim, position| match from.elem_count() {
            0 => Ok(()),
            _ => to.slice_set(&copy::contiguous(from)?, dim, position),
        };
        let stored = match &self.stored {
            Some(own) if Arc::strong_count(own) == 1 && end <= own[0].dims()[2] => own.clone(),
            earlier => Arc::new(both(|part, dim| {
                let mut dims = new[part].dims().to_vec();
                // Rows of values that lay a power of two apart would share one set of the CPU's cache.
                dims[dim] = end.max(2 * self.len).next_multiple_of(32) + 16;
                let roomy = copy::zeros(&dims, new[part].dtype(), new[part].device())?;
                if let Some(earlier) = earlier {
                    write(&roomy, &earlier[part].narrow(dim, 0, self.len)?, dim, 0)?;
                }
                Ok(roomy)
            })?),
        };
        for ((stored, new), dim) in stored.iter().zip(new).zip(TOKEN_DIMS) {
            write(stored, new, dim, self.len)?;
        }
        Ok(stored)
    }
}
