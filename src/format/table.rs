//! The one description of each format. The decoders, the CPU's kernels and the device code all take
//! their constants from it.
//!
//! `build.rs` includes this file, so it uses only `std`.

use super::description::Codes::{self, E4M3, Float, Grid, LookUp, Signed, Unsigned};
use super::description::Field::{self, Byte, Bytes, Half, Halves, Number, Shuffled, Words};
use super::description::Offset::{Any, NotPositive, Zero, ZeroPoint};
use super::description::Scalar::{self, BF16, F16, F32};
use super::description::Shuffle::{BytesAndSigns, HighBits, IndicesAndSigns, SevenSigns, Signs};
use super::description::{Description, RUN_LEN};
use super::grid_layouts as layouts;

const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of the 4-bit floats, so that they are integers.
const E2M1_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// What the dense formats have in common.
const FLOATS: Description = Description {
    name: "",
    gguf_type: None,
    fields: &[],
    block_len: 1,
    group_len: 1,
    codes: Float,
    offset: Zero,
};

/// What a grouped format's `fields` say of it. Its codes have `bits` bits.
const fn integers(bits: u32, fields: &'static [Field]) -> Description {
    let [Number(_), shift, codes] = fields else { panic!("expected a scale, a shift and codes") };
    let (len, offset) =
        (codes.bytes() * 8 / bits as usize, if let Byte = shift { ZeroPoint } else { Any });
    let codes = Unsigned { bits, zero: 0 };
    Description { fields, block_len: len, group_len: len, codes, offset, ..FLOATS }
}

/// The same for E4M3 codes.
const fn float8(fields: &'static [Field]) -> Description {
    let len = fields[fields.len() - 1].bytes();
    Description { fields, block_len: len, group_len: len, codes: E4M3, ..FLOATS }
}

/// What the formats with a grid have in common.
const GRIDS: Description = Description { block_len: 256, group_len: 32, ..FLOATS };

/// Defines `Format`, and for each section but the first a macro that is a pattern for its formats.
macro_rules! table {
    ({ $($rows:tt)* } $section:ident { $($(#[$doc:meta])* $format:ident $description:tt)* } $($rest:tt)*) => {
        macro_rules! $section {
            () => { $($crate::format::table::Format::$format)|* };
        }
        pub(crate) use $section;
        table! { { $($rows)* $($(#[$doc])* $format $description)* } $($rest)* }
    };
    ({ $($(#[$doc:meta])* $format:ident $description:tt)* }) => {
        /// How weights are stored. The names and the byte layouts are GGUF's, up to [`F8E4M3`](Self::F8E4M3).
        /// [`ExpertWeights::quantize`](crate::ExpertWeights::quantize) makes those up to
        /// [`MXFP4`](Self::MXFP4).
        ///
        /// The formats after `F8E4M3` hold what safetensors checkpoints store, and have no GGUF type.
        /// A row is blocks of 32, 64 or 128 weights, as the `G` in the name says. A block is, with no
        /// padding and with numbers in little-endian order:
        ///
        /// | format | bytes | a weight is |
        /// |---|---|---|
        /// | `F8G…` | an F32 scale, then an E4M3 code for each weight | `code * scale` |
        /// | `Int…Zero` | a scale of the named type, a zero point in one byte, then the codes | `(code - zero) * scale` |
        /// | `Int…Bias` | a scale and a bias of the named type, then the codes | `code * scale + bias` |
        ///
        /// Integer codes are unsigned. One of 8 bits is a byte. Each 32 of 4 bits take 16 bytes, whose
        /// low nibbles are the first 16 codes and whose high nibbles are the others.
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
            $($(#[$doc])* $format,)*
        }

        impl Format {
            pub(crate) const ALL: &[Self] = &[$(Self::$format),*];
            /// The variants' names, which device code has too.
            pub(crate) const IDENTIFIERS: &[&str] = &[$(stringify!($format)),*];

            pub(crate) const fn description(self) -> &'static Description {
                const ALL: &[Description] = &[$(Description $description),*];
                &ALL[self as usize]
            }
        }
    };
}

table! { {
    /// 32-bit floats.
    F32 { name: "f32", gguf_type: Some(0), fields: &[Words(1)], ..FLOATS }
    /// IEEE 16-bit floats.
    F16 { name: "f16", gguf_type: Some(1), fields: &[Half], ..FLOATS }
    /// Brain floats.
    BF16 { name: "bf16", gguf_type: Some(30), fields: &[Half], ..FLOATS }
    /// 8.5 bits a weight, in blocks of 32.
    Q8_0 {
        name: "q8_0", gguf_type: Some(8), fields: &[Half, Words(8)],
        block_len: 32, group_len: 32, codes: Signed, offset: Zero,
    }
    /// 4.5 bits a weight, in blocks of 32.
    Q4_0 {
        name: "q4_0", gguf_type: Some(2), fields: &[Half, Words(4)],
        block_len: 32, group_len: 32, codes: Unsigned { bits: 4, zero: 8 }, offset: Zero,
    }
    /// 5 bits a weight, in blocks of 32 with an offset.
    Q4_1 {
        name: "q4_1", gguf_type: Some(3), fields: &[Half, Half, Words(4)],
        block_len: 32, group_len: 32, codes: Unsigned { bits: 4, zero: 0 }, offset: Any,
    }
    /// 5.5 bits a weight, in blocks of 32.
    Q5_0 {
        name: "q5_0", gguf_type: Some(6), fields: &[Half, Shuffled(HighBits, 1), Words(4)],
        block_len: 32, group_len: 32, codes: Unsigned { bits: 5, zero: 16 }, offset: Zero,
    }
    /// 6 bits a weight, in blocks of 32 with an offset.
    Q5_1 {
        name: "q5_1", gguf_type: Some(7), fields: &[Half, Half, Shuffled(HighBits, 1), Words(4)],
        block_len: 32, group_len: 32, codes: Unsigned { bits: 5, zero: 0 }, offset: Any,
    }
    /// 2.625 bits a weight, in blocks of 256.
    Q2K {
        name: "q2_k", gguf_type: Some(10), fields: &[Words(20), Half, Half],
        block_len: 256, group_len: 16, codes: Unsigned { bits: 2, zero: 0 }, offset: NotPositive,
    }
    /// 3.4375 bits a weight, in blocks of 256.
    Q3K {
        name: "q3_k", gguf_type: Some(11), fields: &[Words(27), Half],
        block_len: 256, group_len: 16, codes: Unsigned { bits: 3, zero: 4 }, offset: Zero,
    }
    /// 4.5 bits a weight, in blocks of 256.
    Q4K {
        name: "q4_k", gguf_type: Some(12), fields: &[Half, Half, Words(35)],
        block_len: 256, group_len: 32, codes: Unsigned { bits: 4, zero: 0 }, offset: NotPositive,
    }
    /// 5.5 bits a weight, in blocks of 256.
    Q5K {
        name: "q5_k", gguf_type: Some(13), fields: &[Half, Half, Words(43)],
        block_len: 256, group_len: 32, codes: Unsigned { bits: 5, zero: 0 }, offset: NotPositive,
    }
    /// 6.5625 bits a weight, in blocks of 256.
    Q6K {
        name: "q6_k", gguf_type: Some(14), fields: &[Words(52), Half],
        block_len: 256, group_len: 16, codes: Unsigned { bits: 6, zero: 32 }, offset: Zero,
    }
    /// 4.5 bits a weight on a non-linear grid, in blocks of 32.
    IQ4NL {
        name: "iq4_nl", gguf_type: Some(20), fields: &[Half, Words(4)],
        block_len: 32, group_len: 32, codes: LookUp(&IQ4_LEVELS), offset: Zero,
    }
    /// 4.25 bits a weight on a non-linear grid, in blocks of 256.
    IQ4XS {
        name: "iq4_xs", gguf_type: Some(23), fields: &[Half, Half, Words(33)],
        block_len: 256, group_len: 32, codes: LookUp(&IQ4_LEVELS), offset: Zero,
    }
    /// 4-bit floats with a power-of-two scale for each 32: 4.25 bits a weight.
    MXFP4 {
        name: "mxfp4", gguf_type: Some(39), fields: &[Byte, Words(4)],
        block_len: 32, group_len: 32, codes: LookUp(&E2M1_LEVELS), offset: Zero,
    }
} grid_formats {
    /// 1.5625 bits a weight, in blocks of 256.
    IQ1S {
        name: "iq1_s", gguf_type: Some(19), fields: &[Half, Bytes(32), Words(4)],
        codes: Grid(&layouts::IQ1_S), ..GRIDS
    }
    /// 1.75 bits a weight, in blocks of 256.
    IQ1M {
        name: "iq1_m", gguf_type: Some(29), fields: &[Bytes(32), Words(6)],
        group_len: 16, codes: Grid(&layouts::IQ1_M), ..GRIDS
    }
    /// 2.0625 bits a weight, in blocks of 256.
    IQ2XXS {
        name: "iq2_xxs", gguf_type: Some(16), fields: &[Half, Shuffled(BytesAndSigns, 8)],
        codes: Grid(&layouts::IQ2_XXS), ..GRIDS
    }
    /// 2.3125 bits a weight, in blocks of 256.
    IQ2XS {
        name: "iq2_xs", gguf_type: Some(17), fields: &[Half, Shuffled(IndicesAndSigns, 8), Words(2)],
        group_len: 16, codes: Grid(&layouts::IQ2_XS), ..GRIDS
    }
    /// 2.5625 bits a weight, in blocks of 256.
    IQ2S {
        name: "iq2_s", gguf_type: Some(22), fields: &[Half, Bytes(32), Shuffled(Signs, 8), Words(4)],
        group_len: 16, codes: Grid(&layouts::IQ2_S), ..GRIDS
    }
    /// 3.0625 bits a weight, in blocks of 256.
    IQ3XXS {
        name: "iq3_xxs", gguf_type: Some(18), fields: &[Half, Bytes(64), Shuffled(SevenSigns, 8)],
        codes: Grid(&layouts::IQ3_XXS), ..GRIDS
    }
    /// 3.4375 bits a weight, in blocks of 256.
    IQ3S {
        name: "iq3_s", gguf_type: Some(21), fields: &[Half, Bytes(64), Words(2), Shuffled(Signs, 8), Words(1)],
        codes: Grid(&layouts::IQ3_S), ..GRIDS
    }
} nvfp4 {
    /// 4-bit floats with an E4M3 scale for each 16: 4.5 bits a weight, in blocks of 64. A model's
    /// factor for a whole matrix goes in [`ExpertWeights::scale`](crate::ExpertWeights::scale).
    NVFP4 {
        name: "nvfp4", gguf_type: Some(40), fields: &[Halves(2), Words(8)],
        block_len: 64, group_len: 16, codes: LookUp(&E2M1_LEVELS), offset: Zero,
    }
} grouped_formats {
    /// 8-bit floats with no scale. K is a multiple of 32.
    F8E4M3 { name: "f8_e4m3", gguf_type: Some(43), ..float8(&[Halves(16)]) }
    /// 9 bits a weight.
    F8G32 { name: "f8_g32", ..float8(&[Number(F32), Halves(16)]) }
    /// 8.5 bits a weight.
    F8G64 { name: "f8_g64", ..float8(&[Number(F32), Halves(32)]) }
    /// 8.25 bits a weight.
    F8G128 { name: "f8_g128", ..float8(&[Number(F32), Halves(64)]) }
    /// 4.75 bits a weight.
    Int4G32F16Zero {
        name: "int4_g32_f16_zero", ..integers(4, &[Number(F16), Byte, Words(4)])
    }
    /// 4.75 bits a weight.
    Int4G32BF16Zero {
        name: "int4_g32_bf16_zero", ..integers(4, &[Number(BF16), Byte, Words(4)])
    }
    /// 5.25 bits a weight.
    Int4G32F32Zero {
        name: "int4_g32_f32_zero", ..integers(4, &[Number(F32), Byte, Words(4)])
    }
    /// 5 bits a weight.
    Int4G32BF16Bias {
        name: "int4_g32_bf16_bias", ..integers(4, &[Number(BF16), Number(BF16), Words(4)])
    }
    /// 6 bits a weight.
    Int4G32F32Bias {
        name: "int4_g32_f32_bias", ..integers(4, &[Number(F32), Number(F32), Words(4)])
    }
    /// 4.625 bits a weight.
    Int4G64F32Zero {
        name: "int4_g64_f32_zero", ..integers(4, &[Number(F32), Byte, Words(8)])
    }
    /// 4.5 bits a weight.
    Int4G64F16Bias {
        name: "int4_g64_f16_bias", ..integers(4, &[Number(F16), Number(F16), Words(8)])
    }
    /// 4.5 bits a weight.
    Int4G64BF16Bias {
        name: "int4_g64_bf16_bias", ..integers(4, &[Number(BF16), Number(BF16), Words(8)])
    }
    /// 5 bits a weight.
    Int4G64F32Bias {
        name: "int4_g64_f32_bias", ..integers(4, &[Number(F32), Number(F32), Words(8)])
    }
    /// 4.3125 bits a weight.
    Int4G128F32Zero {
        name: "int4_g128_f32_zero", ..integers(4, &[Number(F32), Byte, Words(16)])
    }
    /// 4.5 bits a weight.
    Int4G128F32Bias {
        name: "int4_g128_f32_bias", ..integers(4, &[Number(F32), Number(F32), Words(16)])
    }
    /// 9.25 bits a weight.
    Int8G32F32Zero {
        name: "int8_g32_f32_zero", ..integers(8, &[Number(F32), Byte, Words(8)])
    }
    /// 9 bits a weight.
    Int8G32F16Bias {
        name: "int8_g32_f16_bias", ..integers(8, &[Number(F16), Number(F16), Words(8)])
    }
    /// 9 bits a weight.
    Int8G32BF16Bias {
        name: "int8_g32_bf16_bias", ..integers(8, &[Number(BF16), Number(BF16), Words(8)])
    }
    /// 10 bits a weight.
    Int8G32F32Bias {
        name: "int8_g32_f32_bias", ..integers(8, &[Number(F32), Number(F32), Words(8)])
    }
    /// 9 bits a weight.
    Int8G64F32Bias {
        name: "int8_g64_f32_bias", ..integers(8, &[Number(F32), Number(F32), Words(16)])
    }
    /// 8.5 bits a weight.
    Int8G128F32Bias {
        name: "int8_g128_f32_bias", ..integers(8, &[Number(F32), Number(F32), Words(32)])
    }
} }

/// Stops the build unless `$holds` for every quantised `$format`. It states what some code assumes.
macro_rules! assert_quantised {
    (|$format:ident| $holds:expr, $message:literal $(,)?) => {
        const _: () = {
            let (formats, mut index) = ($crate::format::table::Format::ALL, 0);
            while index < formats.len() {
                let $format = formats[index];
                assert!($format.is_dense() || $holds, $message);
                index += 1;
            }
        };
    };
}
pub(crate) use assert_quantised;

assert_quantised!(
    |format| format.block_len().is_multiple_of(RUN_LEN)
        && format.block_len().is_multiple_of(format.group_len()),
    "a block is whole runs, and whole groups",
);

impl Format {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied()
    }

    #[allow(dead_code, reason = "a build for the CPU alone has no device code")]
    pub(crate) const fn identifier(self) -> &'static str {
        Self::IDENTIFIERS[self as usize]
    }

    pub(crate) const fn codes(self) -> Codes {
        self.description().codes
    }

    pub(crate) const fn is_dense(self) -> bool {
        matches!(self.codes(), Float)
    }

    pub(crate) const fn is_float8(self) -> bool {
        matches!(self.codes(), E4M3)
    }

    /// Whether a block is one group: any scale, any zero point or bias, and then plain codes.
    pub(crate) const fn is_grouped(self) -> bool {
        matches!(self, grouped_formats!())
    }

    pub(crate) const fn has_encoder(self) -> bool {
        !matches!(self, grid_formats!() | nvfp4!() | grouped_formats!())
    }

    /// The type of a grouped format's scale, if it has one.
    pub(crate) const fn scale_type(self) -> Option<Scalar> {
        if let Number(scalar) = self.description().fields[0] { Some(scalar) } else { None }
    }

    /// The bytes before a grouped format's codes.
    pub(crate) const fn header_bytes(self) -> usize {
        let fields = self.description().fields;
        self.block_bytes() - fields[fields.len() - 1].bytes()
    }

    /// Weights in one block; 1 for a dense format.
    pub(crate) const fn block_len(self) -> usize {
        self.description().block_len
    }

    pub(crate) const fn group_len(self) -> usize {
        self.description().group_len
    }

    pub(crate) const fn block_bytes(self) -> usize {
        let (fields, mut bytes, mut field) = (self.description().fields, 0, 0);
        while field < fields.len() {
            bytes += fields[field].bytes();
            field += 1;
        }
        bytes
    }

    /// The stored size of a row of `len` weights, a whole number of blocks.
    pub(crate) const fn row_bytes(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }
}
