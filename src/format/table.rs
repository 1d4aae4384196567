//! The one description of each format. The decoders, the CPU's kernels and the device code all take
//! their constants from it.
//!
//! `build.rs` includes this file, so it uses only `std`.

use Codes::{Float, LookUp, Signed, Unsigned};
use Field::{Byte, Half, HighBits, Words};
use Offset::{Any, NotPositive, Zero};

/// Rows in a panel.
pub(crate) const PANEL_ROWS: usize = 16;
/// Weights in a run: the adjacent ones of a row that a quantised kernel takes in one step.
pub(crate) const RUN_LEN: usize = 32;

/// A quantised weight is `scale * level + offset`, with the scale and the offset of its group.
pub(crate) struct Description {
    pub name: &'static str,
    pub gguf_type: Option<u32>,
    /// A block's bytes, in order.
    pub fields: &'static [Field],
    /// Weights that are stored together.
    pub block_len: usize,
    /// Weights that share a scale.
    pub group_len: usize,
    pub codes: Codes,
    pub offset: Offset,
}

/// Some of a block's bytes, and the unit by which a panel interleaves them.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    Byte,
    Half,
    Words(usize),
    /// Q5_0's and Q5_1's word of fifth bits. A panel keeps that of weight `4 * w + b` in bit `w`
    /// of byte `b`, so that a shift and a mask line it up with the weight's low bits.
    HighBits,
}

/// What is stored for each weight, and the integer level that it stands for.
#[derive(Clone, Copy)]
pub(crate) enum Codes {
    /// The weight itself, in a dense format.
    Float,
    /// The level, as a signed byte.
    Signed,
    /// The level plus `zero`.
    Unsigned { bits: u32, zero: u8 },
    /// The level's place in this table.
    LookUp(&'static [i8]),
}

/// Which offsets a format can store.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Offset {
    Zero,
    /// It stores an amount to subtract.
    NotPositive,
    Any,
}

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

macro_rules! table {
    ($($(#[$doc:meta])* $format:ident $description:tt)*) => {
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

table! {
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
        name: "q5_0", gguf_type: Some(6), fields: &[Half, HighBits, Words(4)],
        block_len: 32, group_len: 32, codes: Unsigned { bits: 5, zero: 16 }, offset: Zero,
    }
    /// 6 bits a weight, in blocks of 32 with an offset.
    Q5_1 {
        name: "q5_1", gguf_type: Some(7), fields: &[Half, Half, HighBits, Words(4)],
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
}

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

impl Field {
    pub const fn bytes(self) -> usize {
        match self {
            Byte => 1,
            Half => 2,
            Words(count) => 4 * count,
            HighBits => 4,
        }
    }
}

impl Codes {
    /// The lowest and the highest level.
    pub const fn range(self) -> (i16, i16) {
        match self {
            Float => (0, 0),
            Signed => (i8::MIN as i16, i8::MAX as i16),
            Unsigned { bits, zero } => (-(zero as i16), (1 << bits) - 1 - zero as i16),
            LookUp(levels) => {
                let (mut low, mut high, mut code) = (levels[0], levels[0], 1);
                while code < levels.len() {
                    low = if levels[code] < low { levels[code] } else { low };
                    high = if levels[code] > high { levels[code] } else { high };
                    code += 1;
                }
                (low as i16, high as i16)
            }
        }
    }

    /// What a decoded code exceeds its level by. Looking a code up decodes it to its level.
    pub const fn zero(self) -> u8 {
        if let Unsigned { zero, .. } = self { zero } else { 0 }
    }

    /// The lookup table, or nothing.
    pub const fn table(self) -> &'static [i8] {
        if let LookUp(levels) = self { levels } else { &[] }
    }
}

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
