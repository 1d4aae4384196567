//! compressed-tensors' `weight_packed`, of integers or of 4-bit floats, and its 8-bit integers. Its
//! FP8 is like any other tool's.

use candle_core::{DType, Result, bail};

use super::integers::{Offsets, Reader, WORD_BYTES, check_words, code_at, words};
use super::parts::{Part, Parts};
use super::rows::{self, Rows};
use super::scales::{Grid, Scales, Tiling};
use super::{Packed, Request, fp4, open_as, widened};
use crate::load::source::{Role, StoredTensor, StoredType, TensorFiles};

pub(super) const TOOL: &str = "compressed-tensors";

pub(super) fn dims(files: &TensorFiles, parts: &Parts) -> Result<Vec<usize>> {
    if !parts.has(Part::Shape) {
        return widened(files, &parts.name(Part::PackedWeight), 2);
    }
    let shape = files.tensor(&parts.name(Part::Shape))?;
    let size = match shape.stored_type {
        StoredType::Other(dtype @ (DType::I32 | DType::I64)) => dtype.size_in_bytes(),
        other => bail!("expected {} in I32 or I64, got {other}", shape.name),
    };
    // Its last entry is K. The codes vouch for that, and give the rest.
    let bytes = shape.read()?;
    let k = bytes.iter().rev().take(size).fold(0, |k: usize, &byte| k << 8 | usize::from(byte));
    let mut dims = widened(files, &parts.name(Part::PackedWeight), 1)?;
    dims.pop();
    dims.push(k);
    Ok(dims)
}

pub(super) fn open<'a>(parts: &mut Parts<'a, '_>, request: Request) -> Result<Packed<'a>> {
    let (name, scales) = (parts.take(Part::PackedWeight)?, parts.take(Part::Scale)?);
    let (source, Request { n, k, .. }) = (parts.source, request);
    if let Some(divisor) = parts.take_if_present(Part::Divisor) {
        return fp4::open_nvfp4(source, [&name, &scales], fp4::Factor::Over(divisor), request);
    }
    if parts.take_if_present(Part::Shape).is_none() {
        let lacks =
            format_args!("{name} has no weight_shape or weight_global_scale, so it is MXFP4");
        return crate::load::within(lacks, fp4::open_mxfp4(source, [&name, &scales], request));
    }
    let reader = Reader { tool: TOOL, source, request };
    let (codes, bits) = reader.codes(&name, DType::I32, |bits| [n, words(k, bits)])?;
    let codes = move |index| rows::codes(&codes, index, (n, words(k, bits)), WORD_BYTES, false);
    integers(parts, reader, (codes, bits), &scales)
}

/// `codes` are I8.
pub(super) fn open_bytes<'a>(
    parts: &mut Parts<'a, '_>,
    codes: StoredTensor<'a>,
    scales: &str,
    request: Request,
) -> Result<Packed<'a>> {
    let (reader, dims) =
        (Reader { tool: TOOL, source: parts.source, request }, (request.n, request.k));
    let codes = move |index| Ok(Box::new(Signed(rows::codes(&codes, index, dims, 1, false)?)) as _);
    integers(parts, reader, (codes, 8), scales)
}

fn integers<'a>(
    parts: &mut Parts<'a, '_>,
    reader: Reader<'a, '_>,
    codes: (impl Fn(usize) -> Result<Box<dyn Rows>> + 'a, usize),
    scales: &str,
) -> Result<Packed<'a>> {
    let scales = reader.scales(scales, false)?;
    reader.check_order(parts.take_if_present(Part::GroupIndex), &scales, "actorder group")?;
    let offsets = match parts.has(Part::ZeroPoint) || parts.encoding.needs_zero_points() {
        true => zero_points(&reader, &parts.take(Part::ZeroPoint)?, &scales, codes.1)?,
        false => Offsets::Middle,
    };
    reader.packed(codes, scales, offsets)
}

/// They are packed down the rows, or else are signed bytes in the shape of the scales.
fn zero_points<'a>(
    reader: &Reader<'a, '_>,
    name: &str,
    scales: &Scales,
    bits: usize,
) -> Result<Offsets<'a>> {
    let (Reader { source, request, .. }, middle) = (*reader, 1 << (bits - 1));
    let ([rows, groups], tiling) = Tiling::new(request, scales.tiling.block, false);
    let shapes =
        [(request.shape(&[words(rows, bits), groups]), ()), (scales.stored.dims.clone(), ())];
    let (stored, ()) = open_as(source, name, shapes, Role::Codes(DType::I32))?;
    let is_packed = stored.stored_type != StoredType::I8;
    if is_packed {
        check_words(&stored)?;
    }
    let count = request.count.unwrap_or(1);
    let size = if is_packed { words(rows, bits) * WORD_BYTES } else { rows } * groups;
    if stored.size() != count * size {
        bail!("expected {name} to be packed in I32, or to have an I8 for each scale")
    }
    let is_stack = request.count.is_some() && !stored.dims.is_empty();
    Ok(Offsets::Zeros(Box::new(move |index| {
        let bytes = stored.read_entry(is_stack.then_some(index))?;
        let per_word = WORD_BYTES * 8 / bits;
        let zero = |row: usize, group: usize| match is_packed {
            true => {
                code_at(&bytes, bits, (row / per_word * groups + group) * per_word + row % per_word)
            }
            false => bytes[row * groups + group].wrapping_add(middle),
        };
        let values = (0..rows).flat_map(|row| (0..groups).map(move |group| (row, group)));
        Ok(Grid { values: values.map(|(row, group)| zero(row, group)).collect(), tiling })
    })))
}

/// Signed bytes, as unsigned ones that are greater by 128.
struct Signed(Box<dyn Rows>);

impl Rows for Signed {
    fn read(&self, first_and_step: (usize, usize), out: &mut [u8]) -> Result<()> {
        self.0.read(first_and_step, out)?;
        out.iter_mut().for_each(|byte| *byte ^= 0x80);
        Ok(())
    }
}
