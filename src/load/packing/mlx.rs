//! MLX packs the codes of every mode into U32 words. Integers have `scales` and `biases`; the modes
//! with floats for codes have only `scales`, in bytes.

use candle_core::{DType, Result, bail};

use super::config::MlxModes;
use super::fp4::{self, MX_BLOCK, NV_BLOCK};
use super::integers::{Offsets, Reader, WORD_BITS, WORD_BYTES, words};
use super::parts::{Part, Parts};
use super::{Encoding, Packed, Request, fp8, rows, widened};
use crate::format::Format;
use crate::load::source::{Role, StoredType, TensorFiles};

pub(super) const TOOL: &str = "MLX";

fn modes<'a>(parts: &Parts<'_, 'a>) -> Result<&'a MlxModes> {
    match parts.encoding {
        Encoding::Mlx(modes) => Ok(modes),
        _ => bail!(
            "found {}, but the config has no quantization for MLX",
            parts.name(if parts.has(Part::Scales) { Part::Scales } else { Part::Biases })
        ),
    }
}

/// The shapes leave K open: 4 bits in groups of 64 look like 8 bits in groups of 32.
pub(super) fn dims(files: &TensorFiles, parts: &Parts) -> Result<Vec<usize>> {
    let (name, (bits, group)) = (parts.matrix, modes(parts)?.of(parts.matrix));
    let dims = widened(files, &parts.name(Part::Scales), group)?;
    if widened(files, name, WORD_BITS)?.last()
        != dims.last().map(|k| k.saturating_mul(bits)).as_ref()
    {
        bail!(
            "the shapes of {name} and its scales do not fit MLX's bits {bits} and group_size {group}"
        )
    }
    Ok(dims)
}

pub(super) fn open<'a>(parts: &mut Parts<'a, '_>, request: Request) -> Result<Packed<'a>> {
    let (has_float_codes, Request { n, k, .. }) = (modes(parts)?.has_float_codes, request);
    let reader = Reader { tool: TOOL, source: parts.source, request };
    let name = parts.take(Part::Weight)?;
    let (codes, bits) = reader.codes(&name, DType::U32, |bits| [n, words(k, bits)])?;
    let codes = move |index| rows::codes(&codes, index, (n, words(k, bits)), WORD_BYTES, false);
    let scales = reader.scales(&parts.take(Part::Scales)?, false)?;
    if parts.has(Part::Biases) || !has_float_codes {
        let biases = reader.scales(&parts.take(Part::Biases)?, false)?;
        if biases.stored.dims != scales.stored.dims {
            bail!("expected {} in the shape of {}", biases.stored.name, scales.stored.name)
        }
        return reader.packed((codes, bits), scales, Offsets::Biases(biases));
    }
    let (scales, upright) = (scales.allow_cast_exponents()?, request.lying(false));
    match (bits, scales.tiling.block) {
        (4, (1, NV_BLOCK)) => {
            Format::NVFP4.check_row_len(&name, k)?;
            let role = Role::Codes(DType::U8);
            let (bytes, _) = upright.open(parts.source, &scales.stored.name, k / NV_BLOCK, role)?;
            if bytes.stored_type != StoredType::Other(DType::U8) {
                bail!("expected {} in U8, got {}", bytes.name, bytes.stored_type)
            }
            Ok(fp4::nvfp4(codes, bytes, |_| Ok(1.0), upright))
        }
        (_, (1, MX_BLOCK)) if scales.are_exponents => {
            Format::MXFP4.check_row_len(&name, k)?;
            Ok(if bits == 4 {
                fp4::mxfp4(codes, scales, k)
            } else {
                fp8::packed(codes, scales, k, false)
            })
        }
        _ => bail!("missing tensor {}", parts.name(Part::Biases)),
    }
}
