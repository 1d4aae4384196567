//! The transformer: one body for Granite MoE and Qwen3-MoE, with F32 activations.
//!
//! Every matrix product is a `mul_mat_id`. candle's `matmul` runs on rayon, whose threads would
//! compete for the cores with the pool that the MoE layer runs on.

mod attention;
mod cache;
mod config;
mod layers;
mod rowwise;

use anyhow::{Result, ensure};
use candle_core::{Device, Module, Tensor};
use candle_moe_ops::nn::Linear;
use candle_moe_ops::{Checkpoint, ExpertWeights, MoeLayer};
use indicatif::ProgressIterator;

use attention::{Attention, Rotation};
pub use cache::Cache;
pub use config::{Config, Family};
use layers::{Embedding, linear};
use rowwise::{RmsNorm, add_scaled};

/// Tokens in one pass through the layers. It bounds the activations' memory.
const BATCH: usize = 512;

/// Where a model's weights come from. Names are GGUF's, such as `blk.0.attn_q.weight`.
pub trait Weights {
    fn checkpoint(&self) -> &Checkpoint;
    fn contains(&self, name: &str) -> bool;
    /// A norm's weights or a bias, as F32 on the model's device.
    fn vector(&self, name: &str) -> Result<Tensor>;
    /// One matrix (E = 1) on the model's device, in the format that it is to run in.
    fn matrix(&self, name: &str) -> Result<ExpertWeights>;
    /// The token embeddings (E = 1) on the host, as stored.
    fn embeddings(&self) -> Result<ExpertWeights>;
    /// A layer's feed-forward block.
    fn feed_forward(&self, layer: usize) -> Result<MoeLayer>;
}

struct DecoderLayer {
    attention_norm: RmsNorm,
    attention: Attention,
    moe_norm: RmsNorm,
    moe: Box<dyn Module>,
}

pub struct Model {
    config: Config,
    device: Device,
    embedding: Embedding,
    blocks: Vec<DecoderLayer>,
    norm: RmsNorm,
    head: Linear,
}

impl Model {
    pub fn load(config: &Config, weights: &dyn Weights, device: &Device) -> Result<Self> {
        Self::load_with(config, weights, device, |layer| Ok(Box::new(weights.feed_forward(layer)?)))
    }

    /// A model whose `feed_forward` block for each layer is the caller's.
    pub fn load_with(
        config: &Config,
        weights: &dyn Weights,
        device: &Device,
        mut feed_forward: impl FnMut(usize) -> Result<Box<dyn Module>>,
    ) -> Result<Self> {
        config.check()?;
        let norm = |name: &str| RmsNorm::load(weights, name, config.hidden, config.norm_epsilon);
        let blocks = (0..config.layers).progress().map(|layer| {
            Ok(DecoderLayer {
                attention_norm: norm(&format!("blk.{layer}.attn_norm"))?,
                attention: Attention::load(config, weights, layer, device)?,
                moe_norm: norm(&format!("blk.{layer}.ffn_norm"))?,
                moe: feed_forward(layer)?,
            })
        });
        let blocks = blocks.collect::<Result<_>>()?;
        let embedding = Embedding::new(&weights.embeddings()?, config.hidden)?;
        let head = if config.tied_head { "token_embd" } else { "output" };
        let head = linear(weights, head, (embedding.rows(), config.hidden))?;
        let (config, device, norm) = (config.clone(), device.clone(), norm("output_norm")?);
        Ok(Self { config, device, embedding, blocks, norm, head })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The state of a sequence that has no tokens yet, with `room` for so many before it grows.
    pub fn cache(&self, room: usize) -> Cache {
        Cache::new(self.blocks.len(), room)
    }

    /// Appends `tokens` to the sequence in `cache`, and returns the logits `[rows, vocabulary]`
    /// that follow each of the last `rows` of them.
    pub fn forward(&self, tokens: &[u32], rows: usize, cache: &mut Cache) -> Result<Tensor> {
        ensure!((1..=tokens.len()).contains(&rows), "{} tokens lack {rows} rows", tokens.len());
        let mut outputs = Vec::new();
        let mut later = tokens.len();
        for batch in tokens.chunks(BATCH) {
            later -= batch.len();
            let rows = rows.saturating_sub(later).min(batch.len());
            outputs.extend(self.hidden_states(batch, rows, cache)?);
        }
        let xs = self.norm.forward(&Tensor::cat(&outputs, 0)?)?;
        Ok(self.head.forward(&(xs / self.config.logit_divisor)?)?)
    }

    /// The last `rows` of the last layer's output. That layer computes nothing else for the other
    /// tokens but their keys and values.
    fn hidden_states(
        &self,
        tokens: &[u32],
        rows: usize,
        cache: &mut Cache,
    ) -> Result<Option<Tensor>> {
        let Config { embedding_scale, residual_scale, .. } = self.config;
        let position = cache.advance(tokens.len());
        let rotation = Rotation::new(&self.config, position, tokens.len(), &self.device)?;
        let mut xs =
            (self.embedding.look_up(tokens)? * embedding_scale)?.to_device(&self.device)?;
        for (layer, (block, past)) in self.blocks.iter().zip(cache.layers()).enumerate() {
            let mut normed = block.attention_norm.forward(&xs)?;
            let seen = block.attention.remember(&normed, &rotation, position, past)?;
            if layer + 1 == self.blocks.len() {
                if rows == 0 {
                    return Ok(None);
                }
                xs = xs.narrow(0, tokens.len() - rows, rows)?;
                normed = normed.narrow(0, tokens.len() - rows, rows)?;
            }
            let attended = block.attention.forward(&normed, &rotation, &seen)?;
            xs = add_scaled(xs, &attended, residual_scale)?;
            let mixed = block.moe.forward(&block.moe_norm.forward(&xs)?)?;
            xs = add_scaled(xs, &mixed, residual_scale)?;
        }
        Ok(Some(xs))
    }
}
