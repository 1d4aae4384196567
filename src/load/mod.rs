//! Layers from checkpoints: one table of families, read through safetensors or GGUF.

mod checkpoint;
pub(crate) mod config;
mod family;
mod from_gguf;
mod from_safetensors;
pub(crate) mod gguf;
mod json;
mod shard;
mod sparse;
mod unread;

use std::fmt::Display;

use candle_core::{Error, Result};

/// Says where an error arose, on the same line as the error.
fn within<T>(place: impl Display, result: Result<T>) -> Result<T> {
    result.map_err(|error| Error::Msg(format!("{place}: {error}")))
}
