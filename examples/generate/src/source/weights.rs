//! A model's weights from a `Checkpoint`, under GGUF's names whatever the files are.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_moe_ops::{
    Checkpoint, CheckpointOptions, ExpertWeights, Experts, Format, MoeLayer, Router,
};
use candle_nn::Linear;

use super::Source;
use crate::model::{Family, Weights};

/// GGUF's names and transformers'.
const NAMES: [(&str, &str); 15] = [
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
    (".ffn_gate.", ".mlp.gate_proj."),
    (".ffn_up.", ".mlp.up_proj."),
    (".ffn_down.", ".mlp.down_proj."),
    ("output.", "lm_head."),
];

pub struct CheckpointWeights {
    checkpoint: Checkpoint,
    device: Device,
    /// The format of the matrices outside the experts, if they are quantised. They are a small
    /// share of the weights and every token passes through them, so they keep 8 bits.
    dense_format: Option<Format>,
    /// The size of a head, if the files order its queries and keys so that the rotation pairs
    /// neighbours, as Granite's GGUF files do.
    paired_head: Option<usize>,
}

impl CheckpointWeights {
    pub fn open(
        source: &(impl Source + ?Sized),
        options: CheckpointOptions,
        format: Option<Format>,
        device: &Device,
    ) -> Result<Self> {
        let (options, dense_format) = match format {
            None => (options, None),
            Some(Format::F32) => (options.dtype(DType::F32), None),
            Some(Format::F16) => (options.dtype(DType::F16), None),
            Some(Format::BF16) => (options.dtype(DType::BF16), None),
            Some(format) => (options.quantize(format), Some(Format::Q8_0)),
        };
        let (checkpoint, config) = (options.open(source.fetch_weights()?)?, source.config());
        let is_gguf = checkpoint.gguf().is_some();
        ensure!(
            !is_gguf || format.is_none(),
            "--format is for safetensors: a GGUF file runs as it is stored"
        );
        let paired_head = (is_gguf && config.family == Family::Granite).then_some(config.head_dim);
        Ok(Self { checkpoint, device: device.clone(), dense_format, paired_head })
    }

    fn stored_name(&self, name: &str) -> String {
        let names = NAMES.iter().filter(|_| self.checkpoint.gguf().is_none());
        names.fold(name.to_owned(), |name, (gguf, stored)| name.replace(gguf, stored))
    }

    /// For queries and keys in paired order, the stored row for each of transformers' rows.
    fn row_order(&self, name: &str, rows: usize) -> Option<impl Iterator<Item = usize>> {
        let rotated = name.contains(".attn_q.") || name.contains(".attn_k.");
        let size = self.paired_head.filter(|&size| rotated && rows.is_multiple_of(size))?;
        let half = size / 2;
        Some((0..rows).map(move |row| row / size * size + row % half * 2 + row % size / half))
    }

    /// A dense MLP, as a layer of one expert.
    fn dense(&self, layer: usize) -> Result<MoeLayer> {
        let matrix = |part: &str| self.matrix(&format!("blk.{layer}.ffn_{part}.weight"));
        let (gate, up, down) = (matrix("gate")?, matrix("up")?, matrix("down")?);
        let router = Tensor::zeros((1, up.dims().2), DType::F32, &self.device)?;
        let experts = Experts::new(gate, up, down)?;
        Ok(MoeLayer::new(Linear::new(router, None), Router::top_k(1), experts)?)
    }
}

impl Weights for CheckpointWeights {
    fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    fn contains(&self, name: &str) -> bool {
        self.checkpoint.contains(&self.stored_name(name))
    }

    fn vector(&self, name: &str) -> Result<Tensor> {
        let vector = self.checkpoint.tensor(&self.stored_name(name), &self.device)?;
        let vector = vector.to_dtype(DType::F32)?;
        let Some(order) = self.row_order(name, vector.dim(0)?) else { return Ok(vector) };
        let order = Tensor::from_iter(order.map(|row| row as u32), &self.device)?;
        Ok(vector.index_select(&order, 0)?)
    }

    fn matrix(&self, name: &str) -> Result<ExpertWeights> {
        let stored = self.stored_name(name);
        if let Some(format) = self.dense_format {
            let floats = self.checkpoint.tensor(&stored, &Device::Cpu)?.unsqueeze(0)?;
            let matrix = ExpertWeights::quantize(&floats, format).context(stored)?;
            return Ok(matrix.to_device(&self.device)?);
        }
        let matrix = self.checkpoint.weights(&stored, &self.device)?;
        let Some(order) = self.row_order(name, matrix.dims().1) else { return Ok(matrix) };
        let bytes = matrix.to_bytes()?;
        let len = bytes.len() / matrix.dims().1.max(1);
        let rows: Vec<_> = order.map(|row| &bytes[row * len..][..len]).collect();
        Ok(ExpertWeights::from_bytes(&rows.concat(), matrix.format(), matrix.dims(), &self.device)?)
    }

    fn embeddings(&self) -> Result<ExpertWeights> {
        Ok(self.checkpoint.weights(&self.stored_name("token_embd.weight"), &Device::Cpu)?)
    }

    fn feed_forward(&self, layer: usize) -> Result<MoeLayer> {
        self.checkpoint.moe_layer(layer, &self.device)?.map_or_else(|| self.dense(layer), Ok)
    }
}
