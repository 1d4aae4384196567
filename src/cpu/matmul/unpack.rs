//! Each quantised format, as seen by the kernels: unsigned integer codes, and for each group of 16
//! or 32 a scale and an offset, so that `weight = scale * code + offset`.
//!
//! Offsets below are those of GGUF's block. In a panel each names a vector with that byte, f16 or
//! word of 16 rows; see `format::panel`.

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

/// The code that stands for 0. Levels are raised so that none is negative: by 128 if they need
/// the whole byte, so that a tier with signed products only has to flip a bit.
const fn zero_code(format: Format) -> u8 {
    let (low, high) = format.codes().range();
    if high - low > 127 { 128 } else { -low as u8 }
}

/// A bound on the codes. It is rounded up, so that more formats share a class, and its tiles' code.
const fn max_code(format: Format) -> u8 {
    let highest = (format.codes().range().1 + zero_code(format) as i16) as u8;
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
    fn field<T>(self, offset: usize) -> [T; LANES] {
        // SAFETY: `new`'s promise; each format names only offsets within its block.
        unsafe { self.start.add(LANES * offset).cast::<[T; LANES]>().read_unaligned() }
    }

    #[inline(always)]
    fn half(self, offset: usize) -> S::F {
        self.s.widen_f16(self.field(offset))
    }

    /// Word `index` of the array at `offset`.
    #[inline(always)]
    fn word(self, offset: usize, index: usize) -> S::I {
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

/// `low`, with `high` above its `bits` bits.
#[inline(always)]
fn join<S: Simd>(s: S, low: S::I, high: S::I, bits: usize) -> S::I {
    s.or(low, s.shl(high, bits))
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

/// The scale, and the offset that makes the code `zero` stand for 0.
#[inline(always)]
fn centred<S: Simd>(s: S, scale: S::F, zero: u8) -> (S::F, S::F) {
    (scale, s.mul(scale, s.splat(-f32::from(zero))))
}

#[inline(always)]
fn centred_header<S: Simd>(s: S, scale: S::F, zero: u8) -> Header<S> {
    let (scale, offset) = centred(s, scale, zero);
    Header::new(s, scale, offset)
}

/// The header of a format whose offsets are stored as amounts to subtract.
#[inline(always)]
fn less_minimum<S: Simd>(b: PanelBlock<S>, offset: usize, factors: [S::I; 4]) -> Header<S> {
    Header { scale: b.half(offset), offset: b.s.sub(b.s.splat(0.0), b.half(offset + 2)), factors }
}

/// The format's lookup table, as codes.
const fn code_table(format: Format) -> [u8; 16] {
    let (levels, zero) = (format.codes().table(), zero_code(format));
    assert!(levels.len() == 16, "`Simd::lookup` takes a table of 16");
    let (mut codes, mut index) = ([0; 16], 0);
    while index < 16 {
        codes[index] = zero.wrapping_add_signed(levels[index]);
        index += 1;
    }
    codes
}

pub(super) trait Unpack {
    const FORMAT: Format;
    type CodeClass: CodeClass;

    const ZERO: u8 = zero_code(Self::FORMAT);
    /// Runs in a block.
    const RUNS: usize = Self::FORMAT.block_len() / RUN_LEN;
    /// A block's size in a panel.
    const BYTES: usize = LANES * Self::FORMAT.block_bytes();
    const RUN_BYTES: usize = Self::BYTES / Self::RUNS;

    fn header<S: Simd>(b: PanelBlock<S>) -> Header<S>;

    /// The codes of weights `4 * word..4 * word + 4` of run `run`. [`PanelBlock`]'s reads rest on `run`
    /// being below [`RUNS`](Self::RUNS), and `word` below 8.
    fn codes<S: Simd>(b: PanelBlock<S>, run: usize, word: usize) -> S::I;

    /// The scale and the offset of the block's group `group`.
    #[inline(always)]
    fn scale<S: Simd>(_s: S, header: &Header<S>, _group: usize) -> (S::F, S::F) {
        const { assert!(Self::FORMAT.group_len() == Self::FORMAT.block_len(), "groups need a `scale`") };
        (header.scale, header.offset)
    }
}

/// Defines each format's unpacker, and `with_format!`, which picks one at run time. Its match
/// does not compile while a format has none.
macro_rules! formats {
    ($($name:ident {
        header($hb:ident) $header:block
        codes($b:ident, $run:pat_param, $word:ident) $codes:block
        $(scale($s:ident, $h:ident, $group:ident) $scale:block)?
    })*) => {
        $(
            #[allow(clippy::upper_case_acronyms, reason = "named as in `Format`")]
            pub(super) struct $name;

            impl Unpack for $name {
                const FORMAT: Format = Format::$name;
                type CodeClass =
                    Codes<{ Format::$name.group_len() }, { max_code(Format::$name) }>;

                #[inline(always)]
                fn header<S: Simd>($hb: PanelBlock<S>) -> Header<S> $header

                #[inline(always)]
                fn codes<S: Simd>($b: PanelBlock<S>, $run: usize, $word: usize) -> S::I $codes

                $(#[inline(always)]
                fn scale<S: Simd>($s: S, $h: &Header<S>, $group: usize) -> (S::F, S::F) $scale)?
            }
        )*

        macro_rules! with_format {
            ($format:expr, $unpack:ident => $body:expr) => {
                match $format {
                    $(Format::$name => {
                        type $unpack = unpack::$name;
                        $body
                    })*
                    Format::F32 | Format::F16 | Format::BF16 => unreachable!("dense formats have no blocks"),
                }
            };
        }
        pub(super) use with_format;
    };
}

formats! {
    Q8_0 {
        header(b) { centred_header(b.s, b.half(0), Self::ZERO) }
        codes(b, _, word) { b.s.xor(b.word(2, word), b.s.splat_int(0x8080_8080_u32 as i32)) }
    }
    Q4_0 {
        header(b) { centred_header(b.s, b.half(0), Self::ZERO) }
        codes(b, _, word) { b.nibbles(2, word) }
    }
    Q4_1 {
        header(b) { Header::new(b.s, b.half(0), b.half(2)) }
        codes(b, _, word) { b.nibbles(4, word) }
    }
    Q5_0 {
        header(b) { centred_header(b.s, b.half(0), Self::ZERO) }
        codes(b, _, word) { join(b.s, b.nibbles(6, word), b.bits(2, 0, word, 1), 4) }
    }
    Q5_1 {
        header(b) { Header::new(b.s, b.half(0), b.half(2)) }
        codes(b, _, word) { join(b.s, b.nibbles(8, word), b.bits(4, 0, word, 1), 4) }
    }
    Q2K {
        header(b) { less_minimum(b, 80, [b.word(0, 0), b.word(0, 1), b.word(0, 2), b.word(0, 3)]) }
        codes(b, run, word) { b.bits(16, 8 * (run / 4) + word, 2 * (run % 4), 2) }
        scale(s, h, group) {
            (s.mul(h.scale, h.factor(s, group, 0, 4)), s.mul(h.offset, h.factor(s, group, 4, 4)))
        }
    }
    Q3K {
        header(b) {
            let mut header = Header::new(b.s, b.half(108), b.s.splat(0.0));
            for (word, factors) in header.factors.iter_mut().enumerate() {
                *factors = join(b.s, b.bits(96, word % 2, 4 * (word / 2), 4), b.bits(96, 2, 2 * word, 2), 4);
            }
            header
        }
        codes(b, run, word) {
            join(b.s, b.bits(32, 8 * (run / 4) + word, 2 * (run % 4), 2), b.bits(0, word, run, 1), 2)
        }
        scale(s, h, group) {
            centred(s, s.mul(h.scale, s.sub(h.factor(s, group, 0, 8), s.splat(32.0))), Self::ZERO)
        }
    }
    Q4K {
        header(b) { six_bit_header(b) }
        codes(b, run, word) { b.bits(16, 8 * (run / 2) + word, 4 * (run % 2), 4) }
        scale(s, h, group) { six_bit_scale(s, h, group) }
    }
    Q5K {
        header(b) { six_bit_header(b) }
        codes(b, run, word) {
            join(b.s, b.bits(48, 8 * (run / 2) + word, 4 * (run % 2), 4), b.bits(16, word, run, 1), 4)
        }
        scale(s, h, group) { six_bit_scale(s, h, group) }
    }
    Q6K {
        header(b) {
            let mut header = Header::new(b.s, b.half(208), b.s.splat(0.0));
            for (word, factors) in header.factors.iter_mut().enumerate() {
                *factors = b.s.xor(b.word(192, word), b.s.splat_int(0x8080_8080_u32 as i32));
            }
            header
        }
        codes(b, run, word) {
            let low = b.bits(0, 16 * (run / 4) + 8 * (run % 2) + word, 4 * (run / 2 % 2), 4);
            join(b.s, low, b.bits(128, 8 * (run / 4) + word, 2 * (run % 4), 2), 4)
        }
        scale(s, h, group) {
            centred(s, s.mul(h.scale, s.sub(h.factor(s, group, 0, 8), s.splat(128.0))), Self::ZERO)
        }
    }
    IQ4NL {
        header(b) { centred_header(b.s, b.half(0), Self::ZERO) }
        codes(b, _, word) { b.s.lookup(const { code_table(Self::FORMAT) }, b.nibbles(2, word)) }
    }
    IQ4XS {
        header(b) {
            let mut header = Header::new(b.s, b.half(0), b.s.splat(0.0));
            (header.factors[0], header.factors[1]) = (b.word(4, 0), b.s.widen_u16(b.field(2)));
            header
        }
        codes(b, run, word) { b.s.lookup(const { code_table(Self::FORMAT) }, b.nibbles(8 + 16 * run, word)) }
        scale(s, h, group) {
            let low = s.and(s.shr(h.factors[0], 4 * group), s.splat_int(15));
            let high = s.and(s.shr(h.factors[1], 2 * group), s.splat_int(3));
            centred(s, s.mul(h.scale, s.sub(s.to_float(join(s, low, high, 4)), s.splat(32.0))), Self::ZERO)
        }
    }
    MXFP4 {
        header(b) {
            // 2^(e - 128), since the grid is doubled. Exponents 0 and 1 give subnormals.
            let (s, exponent) = (b.s, b.s.widen_u8(b.field(0)));
            let normal = s.as_float(s.shl(s.add_int(exponent, s.splat_int(-1)), 23));
            let subnormal = s.as_float(s.shl(s.add_int(exponent, s.splat_int(1)), 21));
            centred_header(s, s.select(s.gt(s.splat(2.0), s.to_float(exponent)), subnormal, normal), Self::ZERO)
        }
        codes(b, _, word) { b.s.lookup(const { code_table(Self::FORMAT) }, b.nibbles(1, word)) }
    }
}

/// Q4_K's and Q5_K's 12 bytes, as eight scales and then eight minima.
#[inline(always)]
fn six_bit_header<S: Simd>(b: PanelBlock<S>) -> Header<S> {
    let late_scales = join(b.s, b.bits(4, 2, 0, 4), b.bits(4, 0, 6, 2), 4);
    let late_minima = join(b.s, b.bits(4, 2, 4, 4), b.bits(4, 1, 6, 2), 4);
    less_minimum(b, 0, [b.bits(4, 0, 0, 6), late_scales, b.bits(4, 1, 0, 6), late_minima])
}

#[inline(always)]
fn six_bit_scale<S: Simd>(s: S, h: &Header<S>, group: usize) -> (S::F, S::F) {
    (s.mul(h.scale, h.factor(s, group, 0, 8)), s.mul(h.offset, h.factor(s, 8 + group, 0, 8)))
}
