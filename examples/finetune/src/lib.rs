//! QLoRA fine-tuning of `generate`'s models: the parts of the `finetune` command.

pub mod batch;
pub mod data;

use anyhow::Result;
use candle_moe_ops::{Adapter, LoraConfig};
use generate::model::{Model, Weights};

/// The model of `weights`, with fresh adapters.
pub fn with_lora(weights: Weights, config: &LoraConfig) -> Result<(Model, Adapter)> {
    let (checkpoint, adapter) = weights.checkpoint.add_lora(config, &weights.device)?;
    Ok((Model::load(&Weights { checkpoint, ..weights })?, adapter))
}
