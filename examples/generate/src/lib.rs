//! Granite MoE and Qwen3-MoE on `candle-moe-ops`: the parts of the `generate` command.

pub mod chat;
pub mod model;
pub mod perplexity;
pub mod sampler;
pub mod source;
pub mod stream;

/// The model that runs when none is named.
pub const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
