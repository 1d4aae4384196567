//! The grouped formats, which hold safetensors checkpoints' codes and scales as they are. A block
//! is one group: its scale, any zero point or bias, and its codes.

use candle_core::DType;
use half::{bf16, f16};

use super::description::{Codes, Field, Offset, Scalar};
use super::{Format, RUN_LEN};

/// How a group's integer codes become weights.
#[derive(Clone, Copy)]
pub(crate) enum Shift {
    /// `(code - zero) * scale`.
    Zero(u8),
    /// `code * scale + bias`.
    Bias(f32),
}

/// What the kernels need to know of a grouped format. They take it at run time, so that all the
/// formats with one kind of code share their machine code.
#[derive(Clone, Copy)]
pub(crate) struct GroupLayout {
    pub scale: Option<Scalar>,
    pub has_zero_point: bool,
    /// The bytes before the codes, and in all.
    pub header_bytes: usize,
    pub block_bytes: usize,
    pub runs: usize,
}

impl GroupLayout {
    pub fn of(format: Format) -> Self {
        Self {
            scale: format.scale_type(),
            has_zero_point: format.description().offset == Offset::ZeroPoint,
            header_bytes: format.header_bytes(),
            block_bytes: format.block_bytes(),
            runs: format.block_len() / RUN_LEN,
        }
    }
}

/// The format with the fewest bytes a weight among those that `suit`, and whose blocks divide both
/// a group and a row.
fn smallest(group: usize, k: usize, suit: impl Fn(Format) -> bool) -> Option<Format> {
    let divides = |len: usize| group.is_multiple_of(len) && k.is_multiple_of(len);
    let formats = Format::all().filter(|&format| suit(format) && divides(format.block_len()));
    formats.min_by_key(|format| format.row_bytes(256))
}

/// The smallest format that holds codes of `bits` bits in rows of `k`, where `group` columns share
/// a scale of the type `scales`, and a zero point or else a bias of that type.
pub(crate) fn for_integers(
    bits: u32,
    group: usize,
    k: usize,
    scales: DType,
    has_bias: bool,
) -> Option<Format> {
    let stored = match scales {
        DType::F16 => Scalar::F16,
        DType::BF16 => Scalar::BF16,
        DType::F32 => Scalar::F32,
        _ => return None,
    };
    smallest(group, k, |format| {
        let Some(scalar) = integer_scale_type(format) else { return false };
        let holds_shift = match format.description().offset {
            Offset::ZeroPoint => !has_bias,
            // A zero point times its scale needs an F32.
            _ => has_bias || scalar == Scalar::F32,
        };
        matches!(format.codes(), Codes::Unsigned { bits: held, .. } if held == bits)
            && (scalar == stored || scalar == Scalar::F32)
            && holds_shift
    })
}

/// Q4_1's bytes are those of a grouped format with an F16 scale and bias.
fn integer_scale_type(format: Format) -> Option<Scalar> {
    if format == Format::Q4_1 { Some(Scalar::F16) } else { format.scale_type() }
}

/// The smallest format that holds E4M3 codes in rows of `k`, where `columns` share a scale.
pub(crate) fn for_float8(columns: usize, k: usize) -> Option<Format> {
    smallest(columns, k, |format| format.is_float8() && format.scale_type().is_some())
}

/// Writes `value`, and gives the bytes after it.
fn write_number(scalar: Scalar, value: f32, out: &mut [u8]) -> &mut [u8] {
    let (number, rest) = out.split_at_mut(scalar.bytes());
    match scalar {
        Scalar::F16 => number.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        Scalar::BF16 => number.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
        Scalar::F32 => number.copy_from_slice(&value.to_le_bytes()),
    }
    rest
}

fn read_number(scalar: Scalar, bytes: &[u8]) -> f32 {
    match scalar {
        Scalar::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        Scalar::BF16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        Scalar::F32 => f32::from_le_bytes(bytes.as_chunks().0[0]),
    }
}

/// Writes a block of a format from [`for_integers`]. `codes` has a byte for each weight.
pub(crate) fn write_integers(
    format: Format,
    scale: f32,
    shift: Shift,
    codes: &[u8],
    out: &mut [u8],
) {
    let scalar = integer_scale_type(format).expect("the format is a grouped one");
    let out = write_number(scalar, scale, out);
    let out = match (shift, format.description().offset) {
        (Shift::Zero(zero), Offset::ZeroPoint) => {
            out[0] = zero;
            &mut out[1..]
        }
        (Shift::Zero(zero), _) => write_number(scalar, -scale * f32::from(zero), out),
        (Shift::Bias(bias), _) => write_number(scalar, bias, out),
    };
    if out.len() == codes.len() {
        return out.copy_from_slice(codes);
    }
    for (out, run) in out.as_chunks_mut().0.iter_mut().zip(codes.as_chunks::<RUN_LEN>().0) {
        *out = std::array::from_fn::<_, 16, _>(|j| run[j] | run[j + 16] << 4);
    }
}

/// Writes a block of a format from [`for_float8`].
pub(crate) fn write_float8(format: Format, scale: f32, codes: &[u8], out: &mut [u8]) {
    let scalar = format.scale_type().expect("the format has a scale");
    write_number(scalar, scale, out).copy_from_slice(codes);
}

/// The value of an E4M3 code: a sign, four bits of exponent and three of mantissa.
pub(crate) fn e4m3(code: u8) -> f32 {
    let magnitude = match (code >> 3 & 15, u32::from(code & 7)) {
        (15, 7) => f32::NAN,
        (0, mantissa) => mantissa as f32 / 512.0,
        (exponent, mantissa) => ((8 + mantissa) << exponent) as f32 / 1024.0,
    };
    if code < 128 { magnitude } else { -magnitude }
}

/// Whether `blocks` of a format with E4M3 codes hold one that stands for NaN.
pub(crate) fn has_nan_code(format: Format, blocks: &[u8]) -> bool {
    let header = format.header_bytes();
    let mut codes = blocks.chunks_exact(format.block_bytes()).map(|block| &block[header..]);
    codes.any(|codes| codes.iter().fold(false, |found, code| found | (code & 127 == 127)))
}

/// Decodes one block.
pub(super) fn decode(format: Format, block: &[u8], out: &mut [f32]) {
    let (header, codes) = block.split_at(format.header_bytes());
    let (scale, zero, bias) = match *format.description().fields {
        [Field::Number(scalar), Field::Byte, _] => {
            (read_number(scalar, header), header[scalar.bytes()], 0.0)
        }
        [Field::Number(scalar), Field::Number(_), _] => {
            (read_number(scalar, header), 0, read_number(scalar, &header[scalar.bytes()..]))
        }
        [Field::Number(scalar), _] => (read_number(scalar, header), 0, 0.0),
        _ => (1.0, 0, 0.0),
    };
    if format.is_float8() {
        return out.iter_mut().zip(codes).for_each(|(out, &code)| *out = e4m3(code) * scale);
    }
    let has_bytes = codes.len() == out.len();
    for (j, out) in out.iter_mut().enumerate() {
        let nibble = || codes[j / RUN_LEN * 16 + j % 16] >> (4 * (j / 16 % 2)) & 15;
        let level = f64::from(if has_bytes { codes[j] } else { nibble() }) - f64::from(zero);
        *out = (level * f64::from(scale) + f64::from(bias)) as f32;
    }
}
