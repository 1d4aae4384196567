//! E4M3 codes, with a scale for each block, row or matrix.

use candle_core::{DType, Error, Result, bail};

use super::parts::Parts;
use super::rows::{self, Rows};
use super::scales::{Grid, Scales, Tiling};
use super::{Encoding, Packed, Request};
use crate::format::{Format, decode::decode, grouped};
use crate::load::source::{Role, Source, StoredTensor, StoredType};
use crate::memory;

/// MXFP8's block, whose scales every tool stores as exponents.
const MX_BLOCK: (usize, usize) = (1, 32);

pub(in crate::load) fn missing_scales(name: &str) -> Error {
    Error::Msg(format!("missing tensor {name}_scale_inv or {name}_scale, the scale of FP8 weights"))
}

/// `request` has the one way in which `codes` are stored.
pub(super) fn open<'a>(
    parts: &Parts<'a, '_>,
    codes: StoredTensor<'a>,
    scales: &str,
    request: Request,
) -> Result<Packed<'a>> {
    let (Parts { source, encoding, matrix: name, .. }, Request { n, k, .. }) = (parts, request);
    if codes.stored_type != StoredType::Other(DType::F8E4M3) {
        bail!("found {scales}, so expected {name} in F8E4M3, got {}", codes.stored_type)
    }
    if source.casts() && !encoding.has_fp8() {
        let (floats, _) = request.open(*source, name, k, Role::Copied)?;
        if precision(&floats)? == Precision::Higher {
            bail!("found {scales} beside floats, a quantisation that is not supported")
        }
    }
    if scales.ends_with("_scale_inv") && matches!(encoding, Encoding::Floats) {
        bail!("found {scales}, but the config has no quantization_config for fp8")
    }
    let transposed = request.transposed[0];
    let mut scales = Scales::open(*source, scales, scale_shapes(encoding, request), request)?;
    if encoding.may_store_exponents() || scales.tiling.block == MX_BLOCK {
        scales = scales.allow_cast_exponents()?;
    }
    let codes = move |index| rows::codes(&codes, index, (n, k), 1, transposed);
    Ok(packed(codes, scales, k, transposed))
}

/// FP8 whose rows are read by `codes`.
pub(super) fn packed<'a>(
    codes: impl Fn(usize) -> Result<Box<dyn Rows>> + 'a,
    scales: Scales<'a>,
    k: usize,
    transposed: bool,
) -> Packed<'a> {
    let format = grouped::for_float8(scales.tiling.block.1, k).unwrap_or(Format::F32);
    Packed::new(format, transposed, move |index| {
        Ok(Fp8Matrix { codes: codes(index)?, scales: scales.grid(index)?, format, k })
    })
}

fn scale_shapes(encoding: &Encoding, request: Request) -> Vec<(Vec<usize>, Tiling)> {
    let (Request { n, k, .. }, transposed) = (request, request.transposed[0]);
    // A config gives the blocks of the tensor as it lies.
    let upright = |&(rows, columns): &_| if transposed { (columns, rows) } else { (rows, columns) };
    let grid = |block| {
        let (dims, tiling) = Tiling::new(request, block, transposed);
        (request.shape(&dims), tiling)
    };
    let blocks: Vec<_> = encoding.fp8_blocks().iter().map(upright).map(grid).collect();
    let mut shapes = blocks.clone();
    shapes.extend([grid((1, k)), (request.shape(&[n]), grid((1, k)).1)]);
    shapes.extend(Tiling::whole(request));
    shapes.extend([grid(MX_BLOCK), grid((n, 1))]);
    // ModelOpt keeps the dimensions of a block, with a size of 1.
    for (mut dims, tiling) in blocks {
        dims.insert(dims.len() - 1, 1);
        shapes.push(([&dims[..], &[1]].concat(), tiling));
    }
    shapes
}

#[derive(PartialEq)]
enum Precision {
    AllZero,
    /// E4M3 has the precision for every value.
    Fp8,
    Higher,
}

/// The first row of real floats settles it.
fn precision(floats: &StoredTensor) -> Result<Precision> {
    let (StoredType::Format(format), [lead @ .., n, k]) = (floats.stored_type, &floats.dims[..])
    else {
        return Ok(Precision::Higher);
    };
    let (mut bytes, mut row) = (memory::zeroed(format.row_bytes(*k))?, memory::zeroed(*k)?);
    let mut is_all_zero = true;
    for index in 0..lead.iter().product() {
        let matrix = floats.matrix(index)?;
        for first in 0..*n {
            matrix.read_rows(bytes.len(), (first, 1), &mut bytes)?;
            decode(format, &bytes, &mut row);
            // E4M3 has three of F32's 23 bits of mantissa.
            if row.iter().any(|value| value.to_bits().trailing_zeros() < 20) {
                return Ok(Precision::Higher);
            }
            is_all_zero &= row.iter().all(|&value| value == 0.0);
        }
    }
    Ok(if is_all_zero { Precision::AllZero } else { Precision::Fp8 })
}

/// An FP8 checkpoint may leave a matrix in floats, with no scale. A `VarBuilder` does not tell that
/// from FP8 whose scale is lost, so `floats` that could be either are refused.
pub(in crate::load) fn refuse_lost_scales(
    source: &dyn Source,
    encoding: &Encoding,
    floats: &StoredTensor,
) -> Result<()> {
    if source.casts() && encoding.has_fp8() && precision(floats)? == Precision::Fp8 {
        return Err(missing_scales(&floats.name));
    }
    Ok(())
}

struct Fp8Matrix {
    codes: Box<dyn Rows>,
    scales: Grid<f32>,
    /// F32 if no format has blocks that fit the scales.
    format: Format,
    k: usize,
}

impl Rows for Fp8Matrix {
    fn read(&self, (first, step): (usize, usize), out: &mut [u8]) -> Result<()> {
        let Self { format, k, .. } = *self;
        let (row_bytes, len) = (format.row_bytes(k), format.block_len());
        let codes = self.codes.to_vec((first, step), out.len() / row_bytes * k)?;
        for (index, (out, codes)) in out.chunks_mut(row_bytes).zip(codes.chunks(k)).enumerate() {
            let scale = self.scales.row(first + index * step);
            let blocks = out.chunks_exact_mut(format.block_bytes()).zip(codes.chunks_exact(len));
            for (block, (out, codes)) in blocks.enumerate() {
                let scale = scale(block * len);
                match format {
                    Format::F32 => {
                        out.copy_from_slice(&(grouped::e4m3(codes[0]) * scale).to_le_bytes())
                    }
                    _ => grouped::write_float8(format, scale, codes, out),
                }
            }
        }
        Ok(())
    }
}
