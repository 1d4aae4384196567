//! The dense layers, on weights of any format.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_moe_ops::{ExpertWeights, Format, mul_mat_id};

use super::Weights;

/// A linear layer `[T, K]` to `[T, N]`: a `mul_mat_id` in which every token picks the one expert.
pub struct Projection {
    weights: ExpertWeights,
    id: Tensor,
}

impl Projection {
    pub fn load(
        weights: &dyn Weights,
        name: &str,
        (n, k): (usize, usize),
        device: &Device,
    ) -> Result<Self> {
        let mut matrix = weights.matrix(&format!("{name}.weight"))?;
        let dims = matrix.dims();
        ensure!(dims == (1, n, k), "expected {name} to be {n} x {k}, got {} x {}", dims.1, dims.2);
        let bias = format!("{name}.bias");
        if weights.contains(&bias) {
            matrix = matrix.bias(&weights.vector(&bias)?.unsqueeze(0)?)?;
        }
        Ok(Self { weights: matrix, id: Tensor::zeros(1, DType::U32, device)? })
    }
}

impl Module for Projection {
    fn forward(&self, xs: &Tensor) -> candle_core::Result<Tensor> {
        mul_mat_id(&self.weights, xs, &self.id.broadcast_as((xs.dim(0)?, 1))?)?.squeeze(1)
    }
}

/// Token embeddings. They stay on the host as stored, and only the rows asked for are decoded.
pub struct Embedding {
    bytes: Vec<u8>,
    format: Format,
    rows: usize,
    width: usize,
}

impl Embedding {
    pub fn new(weights: &ExpertWeights, hidden: usize) -> Result<Self> {
        let (count, rows, width) = weights.dims();
        ensure!(
            count == 1 && rows > 0 && width == hidden,
            "expected token embeddings of width {hidden}, got {rows} x {width}"
        );
        Ok(Self { bytes: weights.to_bytes()?, format: weights.format(), rows, width })
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// F32 `[T, H]`, on the host.
    pub fn look_up(&self, tokens: &[u32]) -> Result<Tensor> {
        let mut bytes = Vec::new();
        for &token in tokens {
            let row = self.bytes.chunks_exact(self.bytes.len() / self.rows).nth(token as usize);
            bytes.extend(row.with_context(|| format!("the model has no token {token}"))?);
        }
        let dims = (1, tokens.len(), self.width);
        let rows = ExpertWeights::from_bytes(&bytes, self.format, dims, &Device::Cpu)?;
        Ok(rows.dequantize()?.squeeze(0)?)
    }
}
