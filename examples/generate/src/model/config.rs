//! A model's shape, outside its MoE blocks.

use anyhow::{Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Scales its embeddings, attention scores, residuals and logits.
    Granite,
    /// Normalises each head's query and key.
    Qwen3,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub family: Family,
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The longest sequence that the model is meant for.
    pub context: usize,
    pub rope_base: f64,
    pub norm_epsilon: f64,
    /// The output projection is the embedding matrix.
    pub tied_head: bool,
    pub embedding_scale: f64,
    pub attention_scale: f64,
    pub residual_scale: f64,
    pub logit_divisor: f64,
}

impl Config {
    pub(super) fn check(&self) -> Result<()> {
        let Self { layers, hidden, heads, kv_heads, head_dim, .. } = *self;
        let sizes = [layers, hidden, heads, kv_heads, head_dim];
        ensure!(
            sizes.iter().all(|size| (1..1 << 16).contains(size))
                && heads.is_multiple_of(kv_heads)
                && head_dim.is_multiple_of(2),
            "impossible model: {layers} layers of width {hidden}, with {heads} heads of size \
             {head_dim} and {kv_heads} key-value heads"
        );
        Ok(())
    }
}
