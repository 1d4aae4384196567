//! Weight formats: one table of block layouts, and the conversions that follow from it.

mod block;
pub(crate) mod decode;
pub(crate) mod encode;
mod fit;
pub(crate) mod panel;

use std::{fmt, str::FromStr};

use candle_core::{DType, Error, Result, bail, quantized::GgmlDType};

use panel::Field::{self, Byte, Half, HighBits, Words};

/// How weights are stored. The names and the byte layouts are GGUF's.
///
/// ```
/// use candle_moe_ops::Format;
/// assert_eq!("Q4_K".parse::<Format>()?, Format::Q4K);
/// assert_eq!(Format::IQ4XS.to_string(), "iq4_xs");
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// 32-bit floats.
    F32,
    /// IEEE 16-bit floats.
    F16,
    /// Brain floats.
    BF16,
    /// 8.5 bits a weight, in blocks of 32.
    Q8_0,
    /// 4.5 bits a weight, in blocks of 32.
    Q4_0,
    /// 5 bits a weight, in blocks of 32 with an offset.
    Q4_1,
    /// 5.5 bits a weight, in blocks of 32.
    Q5_0,
    /// 6 bits a weight, in blocks of 32 with an offset.
    Q5_1,
    /// 2.625 bits a weight, in blocks of 256.
    Q2K,
    /// 3.4375 bits a weight, in blocks of 256.
    Q3K,
    /// 4.5 bits a weight, in blocks of 256.
    Q4K,
    /// 5.5 bits a weight, in blocks of 256.
    Q5K,
    /// 6.5625 bits a weight, in blocks of 256.
    Q6K,
    /// 4.5 bits a weight on a non-linear grid, in blocks of 32.
    IQ4NL,
    /// 4.25 bits a weight on a non-linear grid, in blocks of 256.
    IQ4XS,
    /// 4-bit floats with a power-of-two scale for each 32: 4.25 bits a weight.
    MXFP4,
}

struct Row {
    format: Format,
    name: &'static str,
    gguf_type: u32,
    candle: Option<GgmlDType>,
    block_len: usize,
    fields: &'static [Field],
}

const fn row(
    format: Format,
    name: &'static str,
    gguf_type: u32,
    candle: Option<GgmlDType>,
    block_len: usize,
    fields: &'static [Field],
) -> Row {
    Row { format, name, gguf_type, candle, block_len, fields }
}

/// In the order of `Format`'s variants.
#[rustfmt::skip]
const TABLE: [Row; 16] = [
    row(Format::F32,   "f32",     0, Some(GgmlDType::F32),    1, &[Words(1)]),
    row(Format::F16,   "f16",     1, Some(GgmlDType::F16),    1, &[Half]),
    row(Format::BF16,  "bf16",   30, Some(GgmlDType::BF16),   1, &[Half]),
    row(Format::Q8_0,  "q8_0",    8, Some(GgmlDType::Q8_0),  32, &[Half, Words(8)]),
    row(Format::Q4_0,  "q4_0",    2, Some(GgmlDType::Q4_0),  32, &[Half, Words(4)]),
    row(Format::Q4_1,  "q4_1",    3, Some(GgmlDType::Q4_1),  32, &[Half, Half, Words(4)]),
    row(Format::Q5_0,  "q5_0",    6, Some(GgmlDType::Q5_0),  32, &[Half, HighBits, Words(4)]),
    row(Format::Q5_1,  "q5_1",    7, Some(GgmlDType::Q5_1),  32, &[Half, Half, HighBits, Words(4)]),
    row(Format::Q2K,   "q2_k",   10, Some(GgmlDType::Q2K),  256, &[Words(20), Half, Half]),
    row(Format::Q3K,   "q3_k",   11, Some(GgmlDType::Q3K),  256, &[Words(27), Half]),
    row(Format::Q4K,   "q4_k",   12, Some(GgmlDType::Q4K),  256, &[Half, Half, Words(35)]),
    row(Format::Q5K,   "q5_k",   13, Some(GgmlDType::Q5K),  256, &[Half, Half, Words(43)]),
    row(Format::Q6K,   "q6_k",   14, Some(GgmlDType::Q6K),  256, &[Words(52), Half]),
    row(Format::IQ4NL, "iq4_nl", 20, None,                   32, &[Half, Words(4)]),
    row(Format::IQ4XS, "iq4_xs", 23, None,                  256, &[Half, Half, Words(33)]),
    row(Format::MXFP4, "mxfp4",  39, None,                   32, &[Byte, Words(4)]),
];

/// The values of IQ4_NL's and IQ4_XS's 16 codes.
pub(crate) const IQ4_GRID: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the values of MXFP4's 16 codes, so that they are integers.
pub(crate) const MXFP4_GRID: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl Format {
    const fn row(self) -> &'static Row {
        &TABLE[self as usize]
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().map(|row| row.format)
    }

    /// Weights in one block; 1 for a dense format.
    pub(crate) const fn block_len(self) -> usize {
        self.row().block_len
    }

    pub(crate) const fn block_bytes(self) -> usize {
        let (mut bytes, mut field) = (0, 0);
        while field < self.row().fields.len() {
            bytes += self.row().fields[field].bytes();
            field += 1;
        }
        bytes
    }

    /// The stored size of a row of `len` weights, a whole number of blocks.
    pub(crate) const fn row_bytes(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }

    /// The tensor type of a dense format.
    pub(crate) const fn dtype(self) -> Option<DType> {
        match self {
            Self::F32 => Some(DType::F32),
            Self::F16 => Some(DType::F16),
            Self::BF16 => Some(DType::BF16),
            _ => None,
        }
    }

    pub(crate) fn from_dtype(dtype: DType) -> Option<Self> {
        Self::all().find(|format| format.dtype() == Some(dtype))
    }

    pub(crate) fn from_gguf_type(id: u32) -> Option<Self> {
        Self::all().find(|format| format.row().gguf_type == id)
    }

    /// candle's name for this format, if it has one.
    pub(crate) const fn ggml_dtype(self) -> Option<GgmlDType> {
        self.row().candle
    }

    /// Refuses a row length that is not a whole number of blocks, naming formats that would fit.
    pub(crate) fn check_row_len(self, op: &str, len: usize) -> Result<()> {
        if len.is_multiple_of(self.block_len()) {
            return Ok(());
        }
        let fits =
            if len.is_multiple_of(32) { "q4_0, iq4_nl, q5_0 or q8_0" } else { "f16 or bf16" };
        bail!(
            "{op}: expected K to be a multiple of {self}'s block size {}, got K = {len}; \
             {fits} would fit",
            self.block_len()
        )
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.row().name)
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match Self::all().find(|format| format.row().name.eq_ignore_ascii_case(name)) {
            Some(format) => Ok(format),
            None => {
                let names: Vec<_> = TABLE.iter().map(|row| row.name).collect();
                bail!("unknown format {name:?}: expected one of {}", names.join(", "))
            }
        }
    }
}
