//! The dense layers, on weights of any format.

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_moe_ops::{ExpertWeights, Format, nn::Linear};

use super::Weights;

/// The linear layer `name`, which must take K to N.
pub fn linear(weights: &dyn Weights, name: &str, (n, k): (usize, usize)) -> Result<Linear> {
    let mut matrix = weights.matrix(&format!("{name}.weight"))?;
    let dims = matrix.dims();
    ensure!(dims == (1, n, k), "expected {name} to be {n} x {k}, got {} x {}", dims.1, dims.2);
    let bias = format!("{name}.bias");
    if weights.contains(&bias) {
        matrix = matrix.bias(&weights.vector(&bias)?.unsqueeze(0)?)?;
    }
    Ok(matrix.try_into()?)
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
