//! Layers from checkpoints.
//!
//! `describe` makes a plain `MoeBlock` from a family's row and a config or GGUF metadata. `reader`
//! builds a layer from that and a `source` of tensors, whose matrices `packing` unpacks.

mod block;
pub(crate) mod checkpoint;
pub(crate) mod config;
mod describe;
mod entries;
mod family;
mod fitting;
pub(crate) mod gguf;
mod json;
pub(crate) mod lora;
mod matrices;
mod model;
mod packing;
mod reader;
mod source;
mod sparse;
mod unread;

use std::fmt::Display;
use std::path::Path;

use candle_core::{Error, Result};

/// Says where an error arose, on the same line as the error.
fn within<T>(place: impl Display, result: Result<T>) -> Result<T> {
    result.map_err(|error| Error::Msg(format!("{place}: {error}")))
}

/// A text file, less any byte-order mark.
fn read_text(path: &Path) -> Result<String> {
    let text = std::io::read_to_string(source::DataFile::open(path)?.stream())?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
