//! Tokens that route as the real Granite's did: some experts get most tokens, and others few.

use std::io::Write;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use support::layers::{Layer, Shape};
use tempfile::NamedTempFile;

use crate::Fresh;

pub const SHAPE: Shape = Shape { experts: 32, top_k: 8, hidden: 1024, intermediate: 512 };

/// Each token's experts, best first, from `record_routing.py`.
const TRACE: &[u8] = include_bytes!("granite_routing.bin");

/// A gate that takes a token's first entries as its logits, and those tokens.
pub struct Replay {
    pub gate: Tensor,
    pub rows: Fresh,
    /// The gate and then the rows as F32, for the peers.
    pub file: NamedTempFile,
}

impl Replay {
    /// For batches of up to `most` tokens. The trace repeats if it must.
    pub fn new(most: usize) -> Result<Self> {
        let Shape { experts, top_k, hidden, .. } = SHAPE;
        let mut rows = Fresh::new(most, hidden)?.0.to_vec2::<f32>()?;
        for (row, ids) in rows.iter_mut().zip(TRACE.chunks(top_k).cycle()) {
            row[..experts].iter_mut().for_each(|logit| *logit = -logit.abs());
            for (rank, &id) in ids.iter().enumerate() {
                row[usize::from(id)] = 0.2 * (top_k - rank) as f32;
            }
        }
        let rows = Tensor::new(rows, &Device::Cpu)?;
        let gate = Tensor::eye(hidden, DType::F32, &Device::Cpu)?.narrow(0, 0, experts)?;
        let mut file = NamedTempFile::new()?;
        let values = Tensor::cat(&[&gate, &rows], 0)?.flatten_all()?.to_vec1::<f32>()?;
        file.write_all(bytemuck::cast_slice(&values))?;
        Ok(Self { gate, rows: Fresh(rows), file })
    }

    /// `layer` with this gate, which is checked to give the trace back.
    pub fn gated(&self, layer: Layer) -> Result<Layer> {
        let layer = layer.with_gate(&self.gate)?;
        let ids = layer.layer.route(&self.rows.0)?.ids().flatten_all()?.to_vec1::<u32>()?;
        let traced = TRACE.iter().cycle().map(|&id| u32::from(id));
        ensure!(ids.iter().copied().eq(traced.take(ids.len())), "the routing is not the trace's");
        Ok(layer)
    }
}
