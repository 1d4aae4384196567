//! FP8 matrices, with a factor for each block of weights.

use std::sync::LazyLock;

use candle_core::{DType, Device, Error, Result, bail};

use super::{Encoding, Packed, Rows};
use crate::format::{Format, decode::decode};
use crate::load::source::{Bytes, Role, Source, StoredTensor, StoredType};
use crate::memory;

pub(super) const SCALES: &str = "_scale_inv";
const EXPONENT_BIAS: f64 = 127.0;
/// The byte after it stands for NaN.
const MAX_EXPONENT: u8 = 254;
/// As exponents, numbers up to this would leave nothing of the weights. As factors they are common.
const MAX_WHOLE_FACTOR: f32 = 64.0;

/// The value of each E4M3 code: a sign, four bits of exponent and three of mantissa.
static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|code| {
        let magnitude = match ((code >> 3) & 15, code & 7) {
            (15, 7) => f32::NAN,
            (0, mantissa) => mantissa as f32 / 512.0,
            (exponent, mantissa) => ((8 + mantissa) << exponent) as f32 / 1024.0,
        };
        if code < 128 { magnitude } else { -magnitude }
    })
});

pub(in crate::load) fn missing_scales(name: &str) -> Error {
    Error::Msg(format!("missing tensor {name}{SCALES}, the scale of FP8 weights"))
}

pub(super) fn open<'a>(
    source: &'a dyn Source,
    encoding: Encoding,
    name: &str,
    shapes: &[&[usize]],
) -> Result<Packed<'a>> {
    let scales_name = format!("{name}{SCALES}");
    let Encoding::Fp8 { rows, columns, may_store_exponents } = encoding else {
        bail!("found {scales_name}, but the config has no quantization_config for fp8")
    };
    let codes = source.open(name, shapes, Role::Fp8)?;
    if codes.stored_type != StoredType::Other(DType::F8E4M3) {
        bail!("found {scales_name}, so expected {name} in F8E4M3, got {}", codes.stored_type)
    }
    let (dims, rank) = (codes.dims.clone(), codes.dims.len());
    let (k, grid) =
        (dims[rank - 1], [dims[rank - 2].div_ceil(rows), dims[rank - 1].div_ceil(columns)]);
    let scales =
        source.open(&scales_name, &[&[&dims[..rank - 2], &grid].concat()], Role::Fp8Scales)?;
    for stored in [&codes, &scales] {
        stored.refuse_variable("FP8 weights cannot be trained")?;
    }
    let factors = factors(&scales, may_store_exponents && source.casts())?;
    let matrix = move |index: usize| {
        let factors = factors[index * grid[0] * grid[1]..][..grid[0] * grid[1]].to_vec();
        Ok(Box::new(Fp8Matrix { codes: codes.matrix(index)?, k, factors, block: (rows, columns) })
            as _)
    };
    Ok(Packed { dims, format: Format::F32, tensor: None, matrix: Box::new(matrix) })
}

/// A scale that is stored in a byte is an exponent. A `VarBuilder` casts U8 to floats, so where
/// `may_be_cast`, so are floats that could all be such bytes.
fn factors(scales: &StoredTensor, may_be_cast: bool) -> Result<Vec<f32>> {
    let exponents = match scales.stored_type {
        StoredType::Other(DType::U8 | DType::F8E8M0) => scales.read()?,
        _ => {
            let floats = scales.floats(&Device::Cpu)?.to_dtype(DType::F32)?;
            let floats = floats.flatten_all()?.to_vec1::<f32>()?;
            let is_exponent = |&x: &f32| f32::from((x as u8).min(MAX_EXPONENT)) == x;
            let is_large = floats.iter().any(|&x| x > MAX_WHOLE_FACTOR);
            if !(may_be_cast && is_large && floats.iter().all(is_exponent)) {
                return Ok(floats);
            }
            floats.iter().map(|&exponent| exponent as u8).collect()
        }
    };
    if exponents.iter().any(|&exponent| exponent > MAX_EXPONENT) {
        bail!("expected exponents up to {MAX_EXPONENT} in {}, got 255, which is NaN", scales.name)
    }
    Ok(exponents.iter().map(|&byte| (f64::from(byte) - EXPONENT_BIAS).exp2() as f32).collect())
}

/// An FP8 checkpoint may leave a matrix in floats, with no scale. A `VarBuilder` does not tell that
/// from FP8 whose scale is lost, so matrices that could be either are refused. The first row of
/// real floats settles it.
pub(super) fn refuse_if_cast(name: &str, packed: &Packed, (n, k): (usize, usize)) -> Result<()> {
    let count: usize = packed.dims[..packed.dims.len() - 2].iter().product();
    let (mut bytes, mut row) = (memory::zeroed(packed.format.row_bytes(k))?, memory::zeroed(k)?);
    let mut is_all_zero = true;
    for index in 0..count {
        let matrix = (packed.matrix)(index)?;
        for first in 0..n {
            matrix.read((first, 1), &mut bytes)?;
            decode(packed.format, &bytes, &mut row);
            // E4M3 has three of F32's 23 bits of mantissa.
            if row.iter().any(|value| value.to_bits().trailing_zeros() < 20) {
                return Ok(());
            }
            is_all_zero &= row.iter().all(|&value| value == 0.0);
        }
    }
    if is_all_zero { Ok(()) } else { Err(missing_scales(name)) }
}

struct Fp8Matrix {
    codes: Bytes,
    k: usize,
    /// Row by row.
    factors: Vec<f32>,
    block: (usize, usize),
}

impl Rows for Fp8Matrix {
    fn read(&self, (first, step): (usize, usize), out: &mut [u8]) -> Result<()> {
        let (out, (rows, columns), values) = (out.as_chunks_mut::<4>().0, self.block, &*E4M3);
        let mut codes = memory::zeroed(out.len())?;
        self.codes.read_rows(self.k, (first, step), &mut codes)?;
        for (index, (out, codes)) in out.chunks_mut(self.k).zip(codes.chunks(self.k)).enumerate() {
            let factors = &self.factors[(first + index * step) / rows * self.k.div_ceil(columns)..];
            let blocks = out.chunks_mut(columns).zip(codes.chunks(columns));
            for ((out, codes), factor) in blocks.zip(factors) {
                for (out, &code) in out.iter_mut().zip(codes) {
                    *out = (values[usize::from(code)] * factor).to_le_bytes();
                }
            }
        }
        Ok(())
    }
}
