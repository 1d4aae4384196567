//! The unpackers of the GGUF formats that store a code for each weight.

use super::{Codes, Header, Kept, PanelBlock, Unpack, code_table, max_code};
use crate::cpu::simd::{LANES, Simd};
use crate::format::{Format, RUN_LEN};

/// `low`, with `high` above its `bits` bits.
#[inline(always)]
fn join<S: Simd>(s: S, low: S::I, high: S::I, bits: usize) -> S::I {
    s.or(low, s.shl(high, bits))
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

/// Defines each format's unpacker. A `scale` gets its group's number in the block.
macro_rules! formats {
    ($($name:ident {
        header($hb:ident) $header:block
        codes($b:ident, $run:pat_param, $word:ident) $codes:block
        $(scale($s:ident, $sb:pat_param, $h:pat_param, $group:ident) $scale:block)?
    })*) => {$(
        #[derive(Clone, Copy)]
        #[allow(clippy::upper_case_acronyms, reason = "named as in `Format`")]
        pub(in crate::cpu::matmul) struct $name;

        impl Unpack for $name {
            const FORMAT: Format = Format::$name;
            type CodeClass = Codes<{ Format::$name.group_len() }, { max_code(Format::$name) }>;
            type Header<S: Simd> = Header<S>;

            #[inline(always)]
            fn header<S: Simd>(self, $hb: PanelBlock<S>) -> Header<S> $header

            #[inline(always)]
            fn codes<S: Simd>(self, $b: PanelBlock<S>, _: &Header<S>, $run: usize, $word: usize, _: &mut Kept<S>) -> S::I $codes

            #[inline(always)]
            fn scale<S: Simd>(self, _b: PanelBlock<S>, header: &Header<S>, _run: usize, _group: usize) -> (S::F, S::F) {
                $(if const { Self::FORMAT.group_len() < Self::FORMAT.block_len() } {
                    let groups = const { RUN_LEN / Self::FORMAT.group_len() };
                    let ($s, $sb, $h, $group) = (_b.s, _b, header, _run * groups + _group);
                    return $scale;
                })?
                (header.scale, header.offset)
            }
        }
    )*};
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
        scale(s, _, h, group) {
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
        scale(s, _, h, group) {
            centred(s, s.mul(h.scale, s.sub(h.factor(s, group, 0, 8), s.splat(32.0))), Self::ZERO)
        }
    }
    Q4K {
        header(b) { six_bit_header(b) }
        codes(b, run, word) { b.bits(16, 8 * (run / 2) + word, 4 * (run % 2), 4) }
        scale(s, _, h, group) { six_bit_scale(s, h, group) }
    }
    Q5K {
        header(b) { six_bit_header(b) }
        codes(b, run, word) {
            join(b.s, b.bits(48, 8 * (run / 2) + word, 4 * (run % 2), 4), b.bits(16, word, run, 1), 4)
        }
        scale(s, _, h, group) { six_bit_scale(s, h, group) }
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
        scale(s, _, h, group) {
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
        scale(s, _, h, group) {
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
    NVFP4 {
        header(b) { Header::new(b.s, b.s.splat(0.0), b.s.splat(0.0)) }
        codes(b, run, word) {
            let nibbles = b.bits(4 + 16 * run, 2 * (word / 4) + word % 2, 4 * (word / 2 % 2), 4);
            b.s.lookup(const { code_table(Self::FORMAT) }, nibbles)
        }
        scale(s, b, _, group) {
            // A scale has no sign, so it is an f16 over 256 once it is shifted. The levels are doubled.
            let mut halves: [u16; LANES] = b.field(group / 2 * 2);
            for half in &mut halves {
                *half = (*half >> (8 * (group % 2)) & 127) << 7;
            }
            centred(s, s.mul(s.widen_f16(halves), s.splat(128.0)), Self::ZERO)
        }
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
