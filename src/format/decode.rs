//! Blocks in GGUF's byte layout to f32.
use super::Format;

/// Decodes whole blocks; `out` has one entry for each weight in `blocks`.
pub(crate) fn decode(_format: Format, _blocks: &[u8], _out: &mut [f32]) {
    todo!()
}
