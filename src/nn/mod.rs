//! The rest of a transformer, on this crate's kernels and threads, with gradients. Where `candle_nn`
//! has the same layer, the names and signatures are its own, so a model changes a `use` line.

mod attention;
mod embedding;
mod kv_cache;
mod linear;
mod norm;

pub use attention::CausalAttention;
pub use embedding::Embedding;
pub use kv_cache::KvCache;
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use norm::{RmsNorm, rms_norm};

pub use crate::ops::rope::{rope, rope_i};
