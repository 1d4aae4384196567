//! Grouped-query attention. Its two products are `mul_mat_id`s in which the cache's heads are the
//! experts, read in place, and each query head is a slot that picks the head it shares.

use candle_core::{D, Device, Module, Result, Tensor};
use candle_moe_ops::nn::Linear;
use candle_moe_ops::{ExpertWeights, Softmax, mul_mat_id};

use super::cache::{Buffer, KeysValues};
use super::layers::linear;
use super::rowwise::{RmsNorm, rotate};
use super::{Config, Family, Weights};

/// Queries scored at once. Each block skips the keys after its last query, and bounds the scores'
/// memory.
const QUERY_BLOCK: usize = 64;

/// Rotary embeddings for a run of positions.
pub struct Rotation {
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    pub fn new(config: &Config, first: usize, tokens: usize, device: &Device) -> Result<Self> {
        let pairs = config.head_dim / 2;
        let frequencies: Vec<f32> =
            (0..pairs).map(|i| config.rope_base.powf(-(i as f64) / pairs as f64) as f32).collect();
        let angles = (first..first + tokens)
            .flat_map(|position| frequencies.iter().map(move |step| position as f32 * step));
        let table = |f: fn(f32) -> f32| {
            Tensor::from_vec(angles.clone().map(f).collect(), (tokens, pairs), device)
        };
        Ok(Self { cos: table(f32::cos)?, sin: table(f32::sin)? })
    }

    /// Rotates `xs` `[T, heads, head_dim]` as the last T positions.
    fn apply(&self, xs: Tensor) -> Result<Tensor> {
        let tokens = xs.dim(0)?;
        let last = |table: &Tensor| table.narrow(0, table.dim(0)? - tokens, tokens);
        rotate(xs, &last(&self.cos)?, &last(&self.sin)?)
    }
}

/// Projects `[T, H]` to `[T, heads, head_dim]`.
struct Heads {
    projection: Linear,
    norm: Option<RmsNorm>,
    head_dim: usize,
}

impl Module for Heads {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let heads = self.projection.forward(xs)?.reshape((xs.dim(0)?, (), self.head_dim))?;
        self.norm.as_ref().forward(&heads)
    }
}

pub struct Attention {
    queries: Heads,
    keys: Heads,
    values: Heads,
    output: Linear,
    softmax: Softmax,
    /// `[heads]`: the key-value head of each query head.
    shared_head: Tensor,
}

impl Attention {
    pub fn load(
        config: &Config,
        weights: &dyn Weights,
        layer: usize,
        device: &Device,
    ) -> anyhow::Result<Self> {
        let Config { hidden, heads, kv_heads, head_dim, norm_epsilon, .. } = *config;
        let load = |part: &str, heads: usize, normed: bool| {
            let name = format!("blk.{layer}.attn_{part}");
            let projection = linear(weights, &name, (heads * head_dim, hidden))?;
            let norm = || RmsNorm::load(weights, &format!("{name}_norm"), head_dim, norm_epsilon);
            anyhow::Ok(Heads { projection, norm: normed.then(norm).transpose()?, head_dim })
        };
        let normed = config.family == Family::Qwen3;
        let output = format!("blk.{layer}.attn_output");
        let shared_head = (0..heads).map(|head| (head / (heads / kv_heads)) as u32);
        Ok(Self {
            queries: load("q", heads, normed)?,
            keys: load("k", kv_heads, normed)?,
            values: load("v", kv_heads, false)?,
            output: linear(weights, &output, (hidden, heads * head_dim))?,
            softmax: Softmax::new().scale(config.attention_scale).causal(),
            shared_head: Tensor::from_iter(shared_head, device)?,
        })
    }

    /// Stores the keys and values of `xs` `[T, H]` at `position`, and returns all so far.
    pub(super) fn remember(
        &self,
        xs: &Tensor,
        rotation: &Rotation,
        position: usize,
        buffer: &mut Buffer,
    ) -> Result<KeysValues> {
        let keys = rotation.apply(self.keys.forward(xs)?)?.transpose(0, 1)?;
        let values = self.values.forward(xs)?.permute((1, 2, 0))?;
        buffer.append(&KeysValues { keys, values }, position)
    }

    /// The output `[T, H]` for `xs` `[T, H]`, which are the last T of the tokens `seen`.
    pub(super) fn forward(
        &self,
        xs: &Tensor,
        rotation: &Rotation,
        seen: &KeysValues,
    ) -> Result<Tensor> {
        let queries = rotation.apply(self.queries.forward(xs)?)?;
        let tokens = xs.dim(0)?;
        let blocks = (0..tokens).step_by(QUERY_BLOCK).map(|first| {
            let len = QUERY_BLOCK.min(tokens - first);
            let visible = seen.prefix(seen.tokens() - tokens + first + len)?;
            self.attend(&queries.narrow(0, first, len)?, &visible)
        });
        let heads = Tensor::cat(&blocks.collect::<Result<Vec<_>>>()?, 0)?;
        self.output.forward(&heads.flatten_from(1)?)
    }

    fn attend(&self, queries: &Tensor, seen: &KeysValues) -> Result<Tensor> {
        let ids = self.shared_head.broadcast_left(queries.dim(0)?)?;
        let scores = mul_mat_id(&ExpertWeights::from_tensor(&seen.keys)?, queries, &ids)?;
        // The causal limit wants [heads, queries, keys]; a view in that order will do.
        self.softmax.apply_in_place(&scores.transpose(0, 1)?, D::Minus1)?;
        mul_mat_id(&ExpertWeights::from_tensor(&seen.values)?, &scores, &ids)
    }
}
