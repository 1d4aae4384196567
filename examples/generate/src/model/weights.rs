//! A model's layers from a `Checkpoint`, under transformers' names whatever the files are.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_moe_ops::nn::{Embedding, Linear, RmsNorm};
use candle_moe_ops::{Checkpoint, Format};

use super::{Config, Family};

/// transformers' names and GGUF's.
const NAMES: [(&str, &str); 17] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub struct Weights {
    pub checkpoint: Checkpoint,
    pub config: Config,
    pub device: Device,
    /// The format to round the matrices outside the experts to.
    pub dense_format: Option<Format>,
}

impl Weights {
    fn stored_name(&self, name: &str) -> String {
        if self.checkpoint.gguf().is_none() {
            return name.to_owned();
        }
        let name = NAMES.iter().fold(name.to_owned(), |name, (own, gguf)| name.replace(own, gguf));
        match self.config.family {
            Family::GptOss => name.replace("ffn_norm", "post_attention_norm"),
            _ => name,
        }
    }

    pub(super) fn has_linear(&self, name: &str) -> bool {
        self.checkpoint.contains(&format!("{}.weight", self.stored_name(name)))
    }

    /// F32 `[len]`.
    pub(super) fn vector(&self, name: &str, len: usize) -> Result<Tensor> {
        Ok(self
            .checkpoint
            .var_builder(DType::F32, &self.device)
            .get(len, &self.stored_name(name))?)
    }

    pub(super) fn norm(&self, name: &str, width: usize) -> Result<RmsNorm> {
        Ok(RmsNorm::new(self.vector(&format!("{name}.weight"), width)?, self.config.norm_epsilon))
    }

    /// The layer `name`, which must take K to N.
    pub(super) fn linear(&self, name: &str, (n, k): (usize, usize)) -> Result<Linear> {
        let name = self.stored_name(name);
        let linear = self.checkpoint.linear(&name, &self.device)?;
        let (_, rows, columns) = linear.weights().context("it has no matrix")?.dims();
        ensure!(
            (rows, columns) == (n, k),
            "expected {name} to be {n} x {k}, got {rows} x {columns}"
        );
        self.rounded(linear).context(name)
    }

    fn rounded(&self, linear: Linear) -> Result<Linear> {
        let is_float = linear.weights().is_some_and(|weights| {
            matches!(weights.format(), Format::F32 | Format::F16 | Format::BF16)
        });
        match self.dense_format {
            Some(format) if is_float => Ok(linear.quantize(format)?),
            _ => Ok(linear),
        }
    }

    /// The token embeddings and the output head.
    pub(super) fn ends(&self) -> Result<(Embedding, Linear)> {
        let (name, hidden) = (self.stored_name("model.embed_tokens"), self.config.hidden);
        let embedding = self.checkpoint.embedding(&name, &self.device)?;
        let tied = embedding.tied_head();
        let (_, tokens, width) = tied.weights().context("it has no matrix")?.dims();
        ensure!(width == hidden, "expected {name} of width {hidden}, got {tokens} x {width}");
        let head = match self.config.tied_head {
            true => self.rounded(tied).context(name)?,
            false => self.linear("lm_head", (tokens, hidden))?,
        };
        Ok((embedding, head))
    }

    /// A layer's MoE block, or its dense MLP.
    pub fn feed_forward(&self, layer: usize) -> Result<Box<dyn Module>> {
        if let Some(moe) = self.checkpoint.moe_layer(layer, &self.device)? {
            return Ok(Box::new(moe));
        }
        let Config { hidden, dense_width, .. } = self.config;
        let linear = |part, dims| self.linear(&format!("model.layers.{layer}.mlp.{part}"), dims);
        let gate = linear("gate_proj", (dense_width, hidden))?;
        let up = linear("up_proj", (dense_width, hidden))?;
        let down = linear("down_proj", (hidden, dense_width))?;
        Ok(Box::new(move |xs: &Tensor| (xs.apply(&gate)?.silu()? * xs.apply(&up)?)?.apply(&down)))
    }
}
