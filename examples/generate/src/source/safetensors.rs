//! Weights from safetensors, under transformers' names.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_moe_ops::{ExpertWeights, Experts, Format, MoeConfig, MoeLayer, Router};
use candle_nn::var_builder::{ShardedSafeTensors, ShardedVarBuilder};
use candle_nn::{Linear, VarBuilder};

use crate::model::{Family, Weights};

const EMBEDDINGS: &str = "model.embed_tokens.weight";

/// GGUF's names and transformers'.
const NAMES: [(&str, &str); 12] = [
    ("token_embd.", "model.embed_tokens."),
    ("output_norm.", "model.norm."),
    ("blk.", "model.layers."),
    (".attn_norm.", ".input_layernorm."),
    (".ffn_norm.", ".post_attention_layernorm."),
    (".attn_q.", ".self_attn.q_proj."),
    (".attn_k.", ".self_attn.k_proj."),
    (".attn_v.", ".self_attn.v_proj."),
    (".attn_output.", ".self_attn.o_proj."),
    (".attn_q_norm.", ".self_attn.q_norm."),
    (".attn_k_norm.", ".self_attn.k_norm."),
    ("output.", "lm_head."),
];

fn rename(name: &str) -> String {
    NAMES.iter().fold(name.to_owned(), |name, (gguf, ours)| name.replace(gguf, ours))
}

pub struct Safetensors {
    /// On the model's device, in the type that unquantised weights run in.
    vb: VarBuilder<'static>,
    /// The same files, for parts of tensors.
    sharded: ShardedVarBuilder<'static>,
    family: Family,
    moe: MoeConfig,
    /// The format of the matrices outside the experts, if they are quantised. They are a small
    /// share of the weights and every token passes through them, so they keep 8 bits.
    dense_format: Option<Format>,
}

impl Safetensors {
    pub fn open(
        shards: &[PathBuf],
        family: Family,
        moe: MoeConfig,
        format: Option<Format>,
        device: &Device,
    ) -> Result<Self> {
        // SAFETY: the files are mapped, so nothing may change them while the model loads.
        let tensors = unsafe { candle_core::safetensors::MmapedSafetensors::multi(shards)? };
        let stored = DType::try_from(tensors.get(EMBEDDINGS)?.dtype())?;
        let (dtype, moe, dense_format) = match format {
            None => (stored, moe, None),
            Some(Format::F32) => (DType::F32, moe, None),
            Some(Format::F16) => (DType::F16, moe, None),
            Some(Format::BF16) => (DType::BF16, moe, None),
            Some(format) => (stored, moe.quantize(format), Some(Format::Q8_0)),
        };
        let vb = VarBuilder::from_backend(Box::new(tensors), dtype, device.clone());
        // SAFETY: as above.
        let sharded = unsafe { ShardedSafeTensors::var_builder(shards, dtype, device)? };
        Ok(Self { vb, sharded, family, moe, dense_format })
    }

    fn block(&self, layer: usize) -> String {
        match self.family {
            Family::Granite => format!("model.layers.{layer}.block_sparse_moe"),
            Family::Qwen3 => format!("model.layers.{layer}.mlp"),
        }
    }

    /// A dense MLP, as a layer of one expert.
    fn dense(&self, block: &str) -> Result<MoeLayer> {
        let matrix = |part: &str| self.matrix(&format!("{block}.{part}_proj.weight"));
        let (gate, up, down) = (matrix("gate")?, matrix("up")?, matrix("down")?);
        let router = Tensor::zeros((1, up.dims().2), DType::F32, self.vb.device())?;
        let experts = Experts::new(gate, up, down)?;
        Ok(MoeLayer::new(Linear::new(router, None), Router::top_k(1), experts)?)
    }
}

impl Weights for Safetensors {
    fn contains(&self, name: &str) -> bool {
        self.vb.contains_tensor(&rename(name))
    }

    fn vector(&self, name: &str) -> Result<Tensor> {
        Ok(self.vb.get_unchecked_dtype(&rename(name), DType::F32)?)
    }

    fn matrix(&self, name: &str) -> Result<ExpertWeights> {
        let name = rename(name);
        let matrix = self.vb.get_unchecked(&name)?.unsqueeze(0)?;
        match self.dense_format {
            Some(format) => ExpertWeights::quantize(&matrix, format),
            None => ExpertWeights::from_tensor(&matrix),
        }
        .context(name)
    }

    fn embeddings(&self) -> Result<ExpertWeights> {
        let table = self.vb.clone().set_device(Device::Cpu).get_unchecked(EMBEDDINGS)?;
        Ok(ExpertWeights::from_tensor(&table.unsqueeze(0)?)?)
    }

    fn feed_forward(&self, layer: usize) -> Result<MoeLayer> {
        let block = self.block(layer);
        match self.moe.layer(layer) {
            Some(config) => Ok(MoeLayer::load(&config, self.vb.pp(block))?),
            None => self.dense(&block),
        }
    }

    fn expert_count(&self, layer: usize) -> Result<Option<usize>> {
        Ok(self.moe.layer(layer).map(|config| config.expert_count()).transpose()?)
    }

    fn shard(&self, layer: usize, experts: Range<usize>) -> Result<MoeLayer> {
        let config = self.moe.layer(layer).with_context(|| format!("layer {layer} is dense"))?;
        let vb = self.sharded.pp(self.block(layer));
        Ok(MoeLayer::load_shard(&config, vb, experts.start, experts.len())?)
    }
}
