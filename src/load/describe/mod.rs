//! Describes a layer's block, from its family's row and a config or GGUF metadata.

mod gguf;
mod transformers;

pub(super) use gguf::GgufLayer;
pub(super) use transformers::{describe, find_blocks, names_of_any_family};
