//! A model's shape, outside its MoE blocks.

use anyhow::{Result, ensure};

use super::Rope;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Scales its embeddings, attention scores, residuals and logits.
    Granite,
    /// Normalises each head's query and key.
    Qwen3,
    /// Has attention sinks.
    GptOss,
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
    /// The intermediate size of a layer with no experts.
    pub dense_width: usize,
    /// The sliding window of each layer that has one. The list repeats.
    pub windows: Vec<Option<usize>>,
    pub rope: Rope,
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
        let Rope { base, factor, .. } = self.rope;
        ensure!(base > 1. && factor > 0., "impossible model: rope base {base}, scaled by {factor}");
        Ok(())
    }
}
