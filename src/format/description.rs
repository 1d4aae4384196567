//! The terms in which [`table`](super::table) describes a format.
//!
//! `build.rs` includes this file, so it uses only `std`.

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
    Bytes(usize),
    Halves(usize),
    Words(usize),
    /// A grouped format's scale or bias.
    Number(Scalar),
    /// So many units whose bits a panel keeps in another order.
    Shuffled(Shuffle, usize),
}

/// The type of a grouped format's scale and bias.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scalar {
    F16,
    BF16,
    F32,
}

/// An order of a run's bits in which a shift and a mask line them up with its weights' codes.
#[derive(Clone, Copy)]
pub(crate) enum Shuffle {
    /// Q5_0's and Q5_1's word of fifth bits. That of weight `4 * w + b` goes to bit `w` of byte `b`.
    HighBits,
    /// A word of signs. That of weight `8 * g + j` goes to bit `g` of the nibble that weight `j`
    /// has in a [`Grid`]'s entry.
    Signs,
    /// A word with seven of each eight signs, which have even parity, and four other bits on top.
    /// Those stay, over 28 bits `x` such that `x ^ x << 4` is the word of [`Signs`](Self::Signs).
    SevenSigns,
    /// Four bytes that stay as they are, and a word of [`SevenSigns`](Self::SevenSigns).
    BytesAndSigns,
    /// Four times an index of 9 bits and seven signs. They become the indices' low bytes,
    /// and a word of [`SevenSigns`](Self::SevenSigns) with the indices' ninth bits on top.
    IndicesAndSigns,
}

/// What is stored for each weight, and the level that it stands for.
#[derive(Clone, Copy)]
pub(crate) enum Codes {
    /// The weight itself, in a dense format.
    Float,
    /// The level, as an 8-bit float. It is no integer, so no integer kernel takes it.
    E4M3,
    /// The level, as a signed byte.
    Signed,
    /// The level plus `zero`.
    Unsigned { bits: u32, zero: u8 },
    /// The level's place in this table.
    LookUp(&'static [i8]),
    /// An index for every four or eight weights.
    Grid(&'static Grid),
}

/// Which offsets a format can store.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Offset {
    Zero,
    /// It stores an amount to subtract.
    NotPositive,
    /// It stores the code that stands for 0.
    ZeroPoint,
    Any,
}

/// How a panel's block of an IQ1, IQ2 or IQ3 format decodes. An index picks an entry, which has a
/// code for each of its weights. A sign adds 8 to a code, and IQ1's codes are 1 higher unless they
/// are `lowered`. A group's scale is `unit * (2 * scales + 1)` times the block's.
pub(crate) struct Grid {
    pub entries: &'static [u32],
    /// Weights in an entry: 4 or 8.
    pub entry_len: usize,
    pub levels: [i8; 16],
    pub unit: f32,
    /// An index's low byte, which a panel interleaves by itself, and its other bits.
    pub low: Bits,
    pub high: Bits,
    /// A word of [`Shuffle::Signs`], or 28 bits of [`Shuffle::SevenSigns`].
    pub signs: Bits,
    pub lowered: Bits,
    pub scales: Bits,
}

/// Where each run of a block keeps some items of `width` bits. Places count bits from the block's
/// first word. A run's items lie within a word, unless they are bytes.
#[derive(Clone, Copy)]
pub(crate) struct Bits {
    pub first: usize,
    /// From an even run to the next run, and to the next even one.
    pub run: usize,
    pub pair: usize,
    /// From one item of a run to the next.
    pub item: usize,
    pub width: usize,
}

impl Bits {
    pub const NONE: Self = Self::new(0, 0, 0, 0);

    pub const fn new(first: usize, run: usize, item: usize, width: usize) -> Self {
        Self { first, run, pair: 2 * run, item, width }
    }

    /// The place of a run's first item.
    #[inline(always)]
    pub const fn of_run(self, run: usize) -> usize {
        self.first + run * self.run + run / 2 * (self.pair - 2 * self.run)
    }
}

impl Scalar {
    pub const fn bytes(self) -> usize {
        if let Self::F32 = self { 4 } else { 2 }
    }
}

impl Shuffle {
    /// The words in a unit. A panel interleaves the first of two by bytes.
    pub const fn words(self) -> usize {
        if let Self::BytesAndSigns | Self::IndicesAndSigns = self { 2 } else { 1 }
    }
}

impl Field {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Byte => 1,
            Self::Half => 2,
            Self::Bytes(count) => count,
            Self::Halves(count) => 2 * count,
            Self::Words(count) => 4 * count,
            Self::Number(scalar) => scalar.bytes(),
            Self::Shuffled(shuffle, count) => 4 * shuffle.words() * count,
        }
    }
}

impl Codes {
    /// The lowest and the highest level, if they are integers.
    pub const fn range(self) -> (i16, i16) {
        match self {
            Self::Float | Self::E4M3 => (0, 0),
            Self::Signed => (i8::MIN as i16, i8::MAX as i16),
            Self::Unsigned { bits, zero } => (-(zero as i16), (1 << bits) - 1 - zero as i16),
            Self::LookUp(_) | Self::Grid(_) => {
                let levels = self.table();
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
        if let Self::Unsigned { zero, .. } = self { zero } else { 0 }
    }

    /// The lookup table, or nothing.
    pub const fn table(self) -> &'static [i8] {
        match self {
            Self::LookUp(levels) => levels,
            Self::Grid(grid) => &grid.levels,
            _ => &[],
        }
    }
}
