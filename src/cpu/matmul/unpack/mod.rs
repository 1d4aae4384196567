//! Each quantised format but FP8, as seen by the kernels: unsigned integer codes, and for each group of 16
//! or 32 a scale and an offset, so that `weight = scale * code + offset`.
//!
//! Offsets below are those of the stored block. In a panel each names a vector with that byte, f16 or
//! word of 16 rows; see `format::panel`.

pub(super) mod blocks;
pub(super) mod grids;
pub(super) mod grouped;

use crate::cpu::simd::{LANES, Simd};
use crate::format::{Format, RUN_LEN};

/// What the integer kernel needs to know of a format.
pub(super) trait CodeClass {
    /// Weights that share a scale: 16 or 32.
    const GROUP: usize;
    const MAX_CODE: u8;
}

pub(super) struct Codes<const GROUP: usize, const MAX: u8>;

impl<const GROUP: usize, const MAX: u8> CodeClass for Codes<GROUP, MAX> {
    const GROUP: usize = GROUP;
    const MAX_CODE: u8 = MAX;
}

/// What levels are raised by, so that none is negative: 128 if they are signed and need
/// the whole byte, so that a tier with signed products only has to flip a bit.
const fn zero_code(format: Format) -> u8 {
    let (low, high) = format.codes().range();
    if low < 0 && high - low > 127 { 128 } else { -low as u8 }
}

/// The levels from one code to the next: 2 if they are all odd or all even. Smaller codes have
/// faster tiles.
const fn level_step(format: Format) -> u8 {
    let (levels, mut index) = (format.codes().table(), 0);
    while index < levels.len() && (levels[index] ^ levels[0]) & 1 == 0 {
        index += 1;
    }
    if index > 0 && index == levels.len() { 2 } else { 1 }
}

/// A bound on the codes. It is rounded up, so that more formats share a class, and its tiles' code.
pub(super) const fn max_code(format: Format) -> u8 {
    let highest = (format.codes().range().1 + zero_code(format) as i16) as u8 / level_step(format);
    u8::MAX >> (highest | 15).leading_zeros()
}

/// One block of each of a panel's 16 rows.
#[derive(Clone, Copy)]
pub(super) struct PanelBlock<S> {
    s: S,
    start: *const u8,
}

impl<S: Simd> PanelBlock<S> {
    /// # Safety
    /// A panel's block of the format that this will be unpacked as is readable at `start`, for as
    /// long as this is used.
    #[inline(always)]
    pub unsafe fn new(s: S, start: *const u8) -> Self {
        Self { s, start }
    }

    #[inline(always)]
    fn address(self, offset: usize) -> *const u8 {
        self.start.wrapping_add(LANES * offset)
    }

    #[inline(always)]
    pub fn field<T>(self, offset: usize) -> [T; LANES] {
        // SAFETY: `new`'s promise; each format names only offsets within its block.
        unsafe { self.start.add(LANES * offset).cast::<[T; LANES]>().read_unaligned() }
    }

    #[inline(always)]
    fn half(self, offset: usize) -> S::F {
        self.s.widen_f16(self.field(offset))
    }

    /// Word `index` of the array at `offset`.
    #[inline(always)]
    pub fn word(self, offset: usize, index: usize) -> S::I {
        // SAFETY: as in `field`.
        unsafe { self.s.read_int(self.start.add(LANES * (offset + 4 * index))) }
    }

    /// From each byte of that word, `count` bits from bit `first` on.
    #[inline(always)]
    fn bits(self, offset: usize, index: usize, first: usize, count: usize) -> S::I {
        byte_bits(self.s, self.word(offset, index), first, count)
    }

    /// The nibbles of 32 weights in 16 bytes: the first 16 are the low ones.
    #[inline(always)]
    fn nibbles(self, offset: usize, word: usize) -> S::I {
        self.bits(offset, word % 4, 4 * (word / 4), 4)
    }
}

#[inline(always)]
fn byte_bits<S: Simd>(s: S, bytes: S::I, first: usize, count: usize) -> S::I {
    s.and(s.shr(bytes, first), s.splat_int(((1 << count) - 1) * 0x0101_0101))
}

/// A block's scales, decoded once for all its groups.
#[derive(Clone, Copy)]
pub(super) struct Header<S: Simd> {
    scale: S::F,
    offset: S::F,
    /// Up to 16 bytes of integer factors.
    factors: [S::I; 4],
}

impl<S: Simd> Header<S> {
    #[inline(always)]
    fn new(s: S, scale: S::F, offset: S::F) -> Self {
        Self { scale, offset, factors: [s.splat_int(0); 4] }
    }

    /// `count` bits of factor `index`, from bit `first` on.
    #[inline(always)]
    fn factor(&self, s: S, index: usize, first: usize, count: usize) -> S::F {
        let shifted = s.shr(self.factors[index / 4 % 4], 8 * (index % 4) + first);
        s.to_float(s.and(shifted, s.splat_int((1 << count) - 1)))
    }
}

/// The format's lookup table, as codes.
const fn code_table(format: Format) -> [u8; 16] {
    let (levels, zero) = (format.codes().table(), zero_code(format));
    assert!(levels.len() == 16, "`Simd::lookup` takes a table of 16");
    let (mut codes, mut index) = ([0; 16], 0);
    while index < 16 {
        codes[index] = zero.wrapping_add_signed(levels[index]) / level_step(format);
        index += 1;
    }
    codes
}

/// What an unpacker keeps from one word of a run to the next.
pub(super) type Kept<S> = [<S as Simd>::I; 2];

pub(super) trait Unpack: Copy {
    /// The format. Of several that share an unpacker, the one with the most bytes a weight.
    const FORMAT: Format;
    type CodeClass: CodeClass;
    /// What is decoded once for all the runs of a block.
    type Header<S: Simd>;

    const ZERO: u8 = zero_code(Self::FORMAT);
    /// The most bytes that a run takes in a panel.
    const RUN_BYTES: usize =
        LANES * RUN_LEN * Self::FORMAT.block_bytes() / Self::FORMAT.block_len();
    /// Whether a block is fours of runs that share bytes, and gain by being unrolled.
    const UNROLLS: bool = Self::FORMAT.block_len().is_multiple_of(4 * RUN_LEN);

    /// The most tokens for which unpacking in registers is worth its code.
    const DIRECT_TOKENS: usize = usize::MAX;

    /// Runs in a block.
    #[inline(always)]
    fn runs(self) -> usize {
        const { Self::FORMAT.block_len() / RUN_LEN }
    }

    /// A block's size in a panel.
    #[inline(always)]
    fn bytes(self) -> usize {
        const { LANES * Self::FORMAT.block_bytes() }
    }

    #[inline(always)]
    fn run_bytes(self) -> usize {
        self.bytes() >> self.runs().trailing_zeros()
    }

    fn header<S: Simd>(self, b: PanelBlock<S>) -> Self::Header<S>;

    /// Fills in the rest of a header that is too large to move. Every header takes this step.
    #[inline(always)]
    fn complete<S: Simd>(self, _b: PanelBlock<S>, _header: &mut Self::Header<S>) {}

    /// The codes of weights `4 * word..4 * word + 4` of run `run`. A run's words are asked for in
    /// order, with the same `kept`. [`PanelBlock`]'s reads rest on `run` being below
    /// [`runs`](Self::runs), and `word` below 8.
    fn codes<S: Simd>(
        self,
        b: PanelBlock<S>,
        header: &Self::Header<S>,
        run: usize,
        word: usize,
        kept: &mut Kept<S>,
    ) -> S::I;

    /// The scale and the offset of a run's group `group`.
    fn scale<S: Simd>(
        self,
        b: PanelBlock<S>,
        header: &Self::Header<S>,
        run: usize,
        group: usize,
    ) -> (S::F, S::F);
}

/// Runs `$body` with the unpacker of a format whose levels are integers. Its match does not compile
/// while a format has none.
macro_rules! with_format {
    ($format:expr, $unpack:ident => $body:expr) => {
        unpack::with_format!($format, $unpack => $body;
            blocks: Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2K Q3K Q4K Q5K Q6K IQ4NL IQ4XS MXFP4 NVFP4;
            grids: IQ1S IQ1M IQ2XXS IQ2XS IQ2S IQ3XXS IQ3S)
    };
    ($format:expr, $unpack:ident => $body:expr; $($module:ident: $($name:ident)*);*) => {
        match $format {
            $($(Format::$name => {
                let $unpack = unpack::$module::$name;
                $body
            })*)*
            format @ $crate::format::table::grouped_formats!() => {
                let layout = $crate::format::grouped::GroupLayout::of(format);
                match format.codes().range().1 {
                    15 => {
                        let $unpack = unpack::grouped::Integers::<15>(layout);
                        $body
                    }
                    255 => {
                        let $unpack = unpack::grouped::Integers::<255>(layout);
                        $body
                    }
                    _ => unreachable!("{format} has no integer codes"),
                }
            }
            Format::F32 | Format::F16 | Format::BF16 => unreachable!("dense formats have no blocks"),
        }
    };
}
pub(super) use with_format;
