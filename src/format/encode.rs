//! f32 to blocks in GGUF's byte layout.
use super::Format;

/// Encodes whole blocks of finite `values` into `out`, or returns false if one is too large for
/// the format.
pub(crate) fn encode(_format: Format, _values: &[f32], _out: &mut [u8]) -> bool {
    todo!()
}
